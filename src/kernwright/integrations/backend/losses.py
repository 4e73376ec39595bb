"""Cross entropy that keeps two numbers for each row, and no log-probabilities, for its backward pass."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from kernwright.integrations.backend.calls import (
    called,
    calls_of,
    example,
    is_never_written,
    is_plain,
    replace,
    sizes_of,
)
from kernwright.integrations.backend.values import hints

_PARAMETERS = (
    "input",
    "target",
    "weight",
    "size_average",
    "ignore_index",
    "reduce",
    "reduction",
    "label_smoothing",
)
_NO_REDUCTION = 0
# Logits beyond this many are computed again, this many at a time. That costs a fourth product.
MOST_LOGITS = 1 << 26
_CHUNK_UNIT = 256


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _losses(logits: Tensor, target: Tensor, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """With each row's maximum, and the logarithm of its sum. Added up, the first would absorb the second."""
    logits = _wide(logits)
    peak = logits.amax(1, keepdim=True)
    rest = (logits - peak).exp().sum(1, keepdim=True).log()
    negated = torch.ops.aten.nll_loss_forward(logits, target, None, _NO_REDUCTION, ignored)[0]
    return torch.where(target == ignored, 0, negated + peak.squeeze(1) + rest.squeeze(1)), peak, rest


def _gradient(logits: Tensor, target: Tensor, peak: Tensor, rest: Tensor, scale: Tensor) -> Tensor:
    is_target = torch.arange(logits.shape[1], device=logits.device) == target.unsqueeze(1)
    chances = (_wide(logits) - peak - rest).exp()
    return (torch.where(is_target, chances - 1, chances) * scale.unsqueeze(1)).to(logits.dtype)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignored: int) -> Tensor:
        losses, peak, rest = _losses(logits, target, ignored)
        ctx.save_for_backward(logits, target, peak, rest)
        ctx.ignored = ignored
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, peak, rest = ctx.saved_tensors
        return (
            _gradient(logits, target, peak, rest, torch.where(target == ctx.ignored, 0, gradient)),
            None,
            None,
        )


class _LinearCrossEntropy(torch.autograd.Function):
    """Chunks are of the classes, so each row of the weights' gradient is summed in one product."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignored: int
    ) -> Tensor:
        losses, peak, rest = _losses(functional.linear(x, weight, bias), target, ignored)
        ctx.save_for_backward(x, weight, bias, target, peak, rest)
        ctx.ignored = ignored
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, peak, rest = ctx.saved_tensors
        scale, (rows, classes) = (
            torch.where(target == ctx.ignored, 0, gradient),
            hints([x.shape[0], weight.shape[0]]),
        )
        width = math.ceil(classes / math.ceil(rows * classes / MOST_LOGITS) / _CHUNK_UNIT) * _CHUNK_UNIT
        of_x, of_weight, of_bias = None, [], []
        for start in range(0, classes, width):
            own = weight[start : start + width]
            logits = functional.linear(x, own, None if bias is None else bias[start : start + width])
            of_logits = _gradient(logits, target - start, peak, rest, scale)
            is_widened = x.is_cuda and x.itemsize == 2
            part = torch.mm(of_logits, own, torch.float32) if is_widened else _wide(of_logits @ own)
            of_x = part if of_x is None else of_x + part
            of_weight.append(of_logits.T @ x)
            of_bias.append(of_logits.sum(0))
        assert of_x is not None
        return (
            of_x.to(x.dtype),
            torch.cat(of_weight),
            None if bias is None else torch.cat(of_bias),
            None,
            None,
        )


def _reduced(losses: Tensor, target: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> Tensor:
    if reduction == "mean":
        return (losses.sum() / (target != ignored).sum()).to(dtype)
    return (losses.sum() if reduction == "sum" else losses).to(dtype)


def _cross_entropy(
    logits: Tensor, target: Tensor, ignored: int, reduction: str, dtype: torch.dtype
) -> Tensor:
    with torch.autocast(logits.device.type, enabled=False):
        losses = _CrossEntropy.apply(logits, target, ignored)  # type: ignore[no-untyped-call]
        return _reduced(losses, target, ignored, reduction, dtype)


def _linear_cross_entropy(
    operands: tuple[Tensor, Tensor, Tensor | None],
    operand_type: torch.dtype,
    target: Tensor,
    ignored: int,
    reduction: str,
    dtype: torch.dtype,
) -> Tensor:
    x, weight, bias = (each if each is None else each.to(operand_type) for each in operands)
    assert x is not None
    with torch.autocast(x.device.type, enabled=False):
        rows = x.reshape(-1, x.shape[-1])
        losses = _LinearCrossEntropy.apply(rows, weight, bias, target, ignored)  # type: ignore[no-untyped-call]
        return _reduced(losses, target, ignored, reduction, dtype)


def fuse_losses(module: GraphModule) -> None:
    for node, given in calls_of(module, functional.cross_entropy, *_PARAMETERS):
        logits, target = given.pop("input"), given.pop("target")
        ignored, reduction = given.pop("ignore_index", -100), given.pop("reduction", "mean")
        is_usual = all(option in (None, 0.0) for option in given.values()) and isinstance(ignored, int)
        if not is_usual or example(logits).dim() != 2 or example(target).dtype != torch.int64:
            continue
        if (
            0 in hints(example(logits).shape)
            or given.get("size_average") is False
            or given.get("reduce") is False
        ):
            continue
        options = target, ignored, reduction, example(node).dtype
        if linear := _linear_before(logits):
            operands = (*linear.args, *linear.kwargs.values(), None)[:3]
            replace(node, _linear_cross_entropy, operands, example(linear).dtype, *options)
        else:
            replace(node, _cross_entropy, logits, *options)


def _linear_before(logits: Node) -> Node | None:
    """The layer that makes these logits, if they are large and nothing else reads them."""
    if math.prod(hints(example(logits).shape)) <= MOST_LOGITS or not example(logits).requires_grad:
        return None
    classes, node = sizes_of(logits)[1], logits
    while sum(called(user) != "size" for user in node.users) == 1 and is_never_written(node):
        if sizes_of(node)[-1] != classes or not classes.is_Integer:
            return None
        if node.target is functional.linear:
            operands = node.all_input_nodes
            is_usual = len(node.args) >= 2 and [example(each).dim() for each in operands[1:]] in ([2], [2, 1])
            return (
                node
                if is_usual and all(is_plain(example(n)) and is_never_written(n) for n in operands)
                else None
            )
        if called(node) not in ("view", "reshape", "flatten", "contiguous", "float"):
            return None
        node = node.all_input_nodes[0]
    return None
