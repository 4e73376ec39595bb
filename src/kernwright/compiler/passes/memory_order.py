"""Compute in the order of memory, where permuted inputs give results that are permuted back.

Otherwise a value in between is stored in the order of the reference's axes, and transposed on both ways.
"""

from __future__ import annotations

from dataclasses import replace

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import Graph, Input, Map, Node, Reduce, View, places
from kernwright.compiler.passes.rewrite import rewrite

Order = tuple[int, ...]

_UNORDERED = ("sum", "max", "min", "m2")


def in_memory_order(graph: Graph) -> Graph:
    """A node is turned if it has the shape of such an input or result, or windows over that."""
    entering = {
        (node.shape[: len(order)], order)
        for node in graph.nodes
        if (order := _undoing(node)) and isinstance(node.inputs[0], Input)
    }
    results = map(_without_casts, graph.outputs.values())
    leaving = {
        (node.inputs[0].shape[: len(order)], _inverse(order)) for node in results if (order := _undoing(node))
    }
    shared = {order for _, order in entering} & {order for _, order in leaving}
    orders = [(shape, order) for shape, order in {*entering, *leaving} if {order} == shared]

    def change(_: Node, node: Node) -> Node:
        if isinstance(node, View) and not node.lookups and not node.conditions:
            return g.view(node.inputs[0], node.shape, node.coordinates)
        if not isinstance(node, Map) and not (isinstance(node, Reduce) and node.kind in _UNORDERED):
            return node
        own = node.inputs[0].shape
        if not (leading := next((order for shape, order in orders if own[: len(shape)] == shape), None)):
            return node
        order = (*leading, *range(len(leading), node.rank))
        if isinstance(node, Reduce):
            node = replace(node, axes=tuple(sorted(map(order.index, node.axes))))
        inputs = tuple(g.permute(source, order) for source in node.inputs)
        inner = replace(node, shape=tuple(node.shape[axis] for axis in order), inputs=inputs)
        return g.permute(inner, _inverse(order))

    return rewrite(graph, change) if orders else graph


def _without_casts(node: Node) -> Node:
    return _without_casts(node.inputs[0]) if isinstance(node, Map) and len(node.inputs) == 1 else node


def _undoing(node: Node) -> Order | None:
    """For a view that moves axes: which of its own walks each of its input's. A window's follow."""
    if not isinstance(node, View) or node.lookups:
        return None
    count = min(node.rank, node.inputs[0].rank)
    own = places(node.shape)[:count]
    single = (axis for axis in range(count) if node.shape[axis] == 1)
    walking = [
        [axis for axis, place in enumerate(own) if place.axes & at.axes] for at in node.coordinates[:count]
    ]
    order = tuple(axes[0] if len(axes) == 1 else next(single, -1) for axes in walking)
    is_moved = (moving := [axes for axes in walking if axes]) != sorted(moving)
    return order if is_moved and sorted(order) == list(range(count)) else None


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))
