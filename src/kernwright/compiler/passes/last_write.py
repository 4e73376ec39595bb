"""Where iterations of a loop write one place through indices, the last one's value stays.

A GPU's stores have no order. So each element first enters its position in a table with an entry for each
place, and only the one with the greatest position is stored.
"""

from __future__ import annotations

from dataclasses import replace

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import Fill, Graph, Node, Scatter, lookups_of, places
from kernwright.compiler.ir.index import ONE, ZERO, Index, flatten
from kernwright.compiler.passes.rewrite import rewrite
from kernwright.dtypes import DType


def with_last_writes_only(graph: Graph) -> Graph:
    def change(_: Node, node: Node) -> Node:
        if not isinstance(node, Scatter) or not node.keeps_last:
            return node
        if isinstance(node.values, Fill):
            return replace(node, keeps_last=False)
        return g.scatter(node.inputs[0], node.values, node.coordinates, lookups_of(node), mask=_is_last(node))

    return rewrite(graph, change)


def _competing(node: Scatter) -> tuple[list[int], list[Index]]:
    """The dims of the values along which elements may meet, and the coordinates that decide if they do."""
    at, lookups = places(node.values.shape), set(node.lookups)
    used = {axis for coordinate in node.coordinates for axis in coordinate.axes}
    choosers = [g.without_repeats(each) for each in node.inputs[2:]]
    dims = [
        dim
        for dim, place in enumerate(at)
        if used.isdisjoint(place.axes) or any(each.shape[dim] != 1 for each in choosers)
    ]
    while True:
        axes = lookups.union(*(at[dim].axes for dim in dims))
        deciding = [each for each in node.coordinates if not axes.isdisjoint(each.axes)]
        reached = axes.union(*(each.axes for each in deciding))
        if reached == axes:
            return dims, [each if each in deciding else ZERO for each in node.coordinates]
        dims = [dim for dim, place in enumerate(at) if not reached.isdisjoint(place.axes)]


def _is_last(node: Scatter) -> Node:
    dims, coordinates = _competing(node)
    shape = tuple(size if dim in dims else ONE for dim, size in enumerate(node.values.shape))
    at = places(shape)
    own = g.iota(shape, flatten(at, shape))
    lookups = [(axis, g.view(index, shape, at)) for axis, index in lookups_of(node)]
    goes = g.view(node.inputs[2], shape, at) if node.is_masked else None
    if goes:
        lookups = [(axis, g.cast(g.where(goes, index, 0), index.dtype)) for axis, index in lookups]
    sizes = tuple(ONE if each == 0 else size for each, size in zip(coordinates, node.shape, strict=True))
    table = g.scatter(g.full(sizes, -1, DType.I64), own, coordinates, lookups, "max", goes)
    return g.eq(g.gather(table, shape, coordinates, lookups), own)
