"""Matmuls over groups whose sizes a tensor gives."""

from __future__ import annotations

from kernwright.compiler.frontend.operators.registry import Site, operator
from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import Grouped, Matmul, Node
from kernwright.dtypes import DType

_LONGEST_SIDE = 1 << 30


def _transposed(node: Node) -> Node:
    return g.permute(node, [*range(node.rank - 2), node.rank - 1, node.rank - 2])


@operator("_grouped_mm", any_size=True)
def _grouped_product(site: Site, a: Node, mat2: Node, offs: Node | None, bias: Node | None) -> Node:
    if bias is not None:
        raise site.refuse("with a bias", "Add the bias to the result.")
    a, b = g.cast(a, site.dtype), g.cast(mat2, site.dtype)
    site.require_equal(a.shape[-1], b.shape[-2])
    if a.size == 0 or b.size == 0:
        return g.full(site.shape, 0, site.dtype)
    if offs is None:
        site.require_equal(a.shape[0], b.shape[0])
        return Matmul(site.shape, site.dtype, (a, b))
    for size in (*a.shape[-2:], b.shape[-1]):
        site.sizes.require_nonnegative(_LONGEST_SIDE - size, "positions in groups have 32 bits")
    ends = g.cast(offs, DType.I32)
    for stacked in (each for each in (a, b) if each.rank == 3):
        site.require_equal(stacked.shape[0], ends.size)
    if a.rank == 2:
        return Grouped(site.shape, site.dtype, (a, b, ends))
    return _transposed(Grouped(site.shape[::-1], site.dtype, (_transposed(b), _transposed(a), ends)))
