"""Sums that move through matrix products and convolutions."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Traced

from kernwright.compiler.ir.graph_text import verify
from kernwright.compiler.passes.algebra import move_sums
from kernwright.compiler.passes.work import cost

LINEAR = [(40, 48), (96, 48), (96,)]
IMAGE = [(3, 6, 21, 26), (40, 6, 3, 3), (40,)]
SPREAD = [(3, 6, 11, 14), (6, 40, 3, 4), (40,)]

MOVED = {
    "columns": (lambda x, w, b: (F.linear(x, w, b) / 2).sum(1), LINEAR),
    "rows": (lambda x, w, b: (b - x @ w.T * b).mean(0), LINEAR),
    "everything": (lambda x, w, b: (-F.linear(x, w, b)).sum(), LINEAR),
    "pooled columns": (lambda x, w, b: F.avg_pool1d(F.linear(x, w, b)[:, None], 6).relu(), LINEAR),
    "two layers": (lambda x, w, b: (F.linear(x, w, b) @ w).sum(0), LINEAR),
    "sequence": (lambda x, w: F.linear(x, w).mean(1), [(5, 24, 32), (40, 32)]),
    "batch and rows": (lambda a, b: (a @ b).sum((0, 1)), [(3, 40, 24), (3, 24, 56)]),
    "image": (lambda x, w, b: F.conv2d(x, w, b, 2, 1).mean((2, 3)), IMAGE),
    "flattened image": (lambda x, w, b: F.conv2d(x, w, b, dilation=2).flatten(2).sum(2), IMAGE),
    "pooled image": (lambda x, w, b: F.avg_pool2d(F.conv2d(x, w, b, padding=1), 4).tanh(), IMAGE),
    "channels": (lambda x, w, b: F.conv2d(x, w, b).sum(1), IMAGE),
    "images": (lambda x, w, b: F.conv2d(x, w, b).sum(0), IMAGE),
    "grouped": (lambda x, w: F.conv1d(x, w, groups=2).sum(2), [(2, 8, 70), (48, 4, 5)]),
    "transposed": (lambda x, w, b: (F.conv_transpose2d(x, w, b, 2, 1, 1) * 0.5).mean((2, 3)), SPREAD),
    "transposed height": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 2, groups=1).sum(2), SPREAD),
    "transposed channels": (lambda x, w, b: F.conv_transpose2d(x, w, b).sum(1), SPREAD),
}


def needed_twice(x, w, b):
    y = F.linear(x, w, b)
    return y, y.sum(1)


LEFT = {
    "not linear": (lambda x, w, b: F.linear(x, w, b).relu().sum(1), LINEAR),
    "a factor for each term": (lambda x, w, b: (x @ w.T * b).sum(1), LINEAR),
    "divided by it": (lambda x, w, b: (2 / F.linear(x, w, b)).sum(1), LINEAR),
    "a full addend": (lambda x, w, y: (x @ w - y).sum(1), [(40, 48), (48, 96), (40, 96)]),
    "needed twice": (needed_twice, LINEAR),
    "a diagonal": (lambda x, w: (x @ w).diagonal().sum(), [(40, 48), (48, 40)]),
    "halves": (lambda x, w, b: (x.bfloat16() @ w.bfloat16().T).float().sum(1), LINEAR),
}


def draw(shapes):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)


@pytest.mark.parametrize("name", MOVED)
@pytest.mark.sampled
def test_a_moved_sum_does_less_work_and_gives_the_same(name):
    function, shapes = MOVED[name]
    traced = Traced(function, draw(shapes))
    moved, dims = move_sums(traced.graph), traced.graph.problem.dims
    verify(moved)
    assert 2 * cost(moved, dims).flops < cost(traced.graph, dims).flops
    kernel = traced.kernel("cpu-tuned", rewrites=True)
    assert "Rewritten: A sum is taken before" in kernel.source
    kernel.check(*traced.examples, units=64)
    first, *rest = traced.examples
    smaller = first[:1, :, 3:] if first.dim() > 3 or name == "grouped" else first[:1]
    if traced.admits(smaller, *rest):
        kernel.check(smaller, *rest, units=64)


@pytest.mark.parametrize("name", LEFT)
def test_other_sums_stay_where_they_are(name):
    function, shapes = LEFT[name]
    graph = Traced(function, draw(shapes)).graph
    assert move_sums(graph) is graph
