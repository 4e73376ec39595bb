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
        (node.shape, order)
        for node in graph.nodes
        if (order := _undoing(node)) and isinstance(node.inputs[0], Input)
    }
    leaving = {(n.inputs[0].shape, _inverse(order)) for n in graph.outputs.values() if (order := _undoing(n))}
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


def _undoing(node: Node) -> Order | None:
    """If it only moves its input's axes: the permutation of it that gives that input again."""
    if not isinstance(node, View) or node.lookups or node.conditions or node.size != node.inputs[0].size:
        return None
    own = places(node.shape)
    if len(node.coordinates) != node.rank or len({*own}) < node.rank or {*node.coordinates} != {*own}:
        return None
    order = tuple(map(own.index, node.coordinates))
    return order if order != tuple(range(node.rank)) else None


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))
