"""What the tests of the `torch.compile` back end share."""

import copy

import pytest
import torch
from torch.testing import assert_close

import kernwright
from kernwright.integrations.backend.report import REPORTS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    REPORTS.clear()


def compiled(function, **settings):
    return torch.compile(function, backend="kernwright", **settings)


def kernels():
    return [kernel for report in kernwright.backend_reports() for kernel in report.kernels]


def fused():
    return {operator for kernel in kernels() for operator in kernel.operators}


def left():
    return {left.operator: left for report in kernwright.backend_reports() for left in report.left}


def assert_no_trouble():
    assert not [each for each in left().values() if each.is_trouble]
    assert not any(report.refused_calls for report in kernwright.backend_reports())


def trained(model, function, *inputs, **named):
    torch.manual_seed(1)
    model.zero_grad()
    result = function(*inputs, **named)
    result = result if isinstance(result, torch.Tensor) else result[0]
    (result.float() * torch.randn(result.shape, device=result.device)).sum().backward()
    return result, {n: p.grad for n, p in model.named_parameters()}, dict(model.named_buffers())


def assert_trains_alike(model, *inputs, tolerance=1e-4, **settings):
    twin = copy.deepcopy(model)
    expected, results = trained(twin, twin, *inputs), trained(model, compiled(model, **settings), *inputs)
    assert_close(results, expected, atol=tolerance, rtol=tolerance)
    assert_no_trouble()
