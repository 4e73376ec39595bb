"""Compute all iterations of a loop at once, for whatever does not depend on an earlier iteration."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import (
    Check,
    Convolution,
    Iota,
    Map,
    Mask,
    Matmul,
    Node,
    Reduce,
    Scan,
    Scatter,
    Sort,
    View,
    bind,
    from_line,
    lookups_of,
    places,
    topological,
)
from kernwright.compiler.ir.index import Atom, Index, Shape, product, recombine
from kernwright.compiler.ir.varying import Counter


def is_vectorisable(node: Node, varies: Iterable[bool]) -> bool:
    """`varies` says which of its inputs differ between iterations."""
    if isinstance(node, Convolution):
        return not list(varies)[1]
    return isinstance(node, Check | Iota | Map | Mask | Matmul | Reduce | Scan | Scatter | Sort | View)


class Vectoriser:
    """Gives a node a first dim, along which lie its values in each iteration. Only the `variant` differ."""

    def __init__(self, counter: Counter, variant: set[Node]) -> None:
        self.counter, self.variant = counter, variant
        self.done: dict[Node, Node] = {}

    def shape(self, shape: Shape) -> Shape:
        return self.counter.trips, *shape

    def __call__(self, root: Node) -> Node:
        if root not in self.variant:
            return g.expand(root, self.shape(root.shape))
        for node in topological([root], self.done) if root not in self.done else ():
            if node in self.variant and node not in self.done:
                with from_line(node.line):
                    self.done[node] = self._vectorised(node)
        return self.done[root]

    def moved(self, indices: Iterable[Index], shape: Shape) -> list[Index]:
        first, *rest = places(self.shape(shape))
        values: dict[Atom, Index] = {self.counter: first}
        values.update(bind(shape, rest).items())
        return [recombine(index.rewrite(values.get)) for index in indices]

    def scatter(self, node: Scatter, base: Node, leading: tuple[Index, ...] = ()) -> Node:
        """Those of all iterations, on one base."""
        coordinates = [*leading, *self.moved(node.coordinates, node.values.shape)]
        lookups = [(axis, self(index)) for axis, index in lookups_of(node)]
        mask = self(node.inputs[2]) if node.is_masked else None
        return g.scatter(base, self(node.values), coordinates, lookups, node.combine, mask, node.keeps_last)

    def _vectorised(self, node: Node) -> Node:
        shape = self.shape(node.shape)
        match node:
            case Iota():
                return g.iota(shape, *self.moved([node.index], node.shape))
            case Mask():
                return g.mask(shape, *self.moved(node.conditions, node.shape))
            case View():
                return self._view(node)
            case Scatter():
                return self.scatter(node, self(node.inputs[0]), places(shape)[:1])
            case Reduce():
                axes = tuple(axis + 1 for axis in node.axes)
                return replace(node, shape=shape, inputs=(self(node.inputs[0]),), axes=axes)
            case Scan():
                return replace(node, shape=shape, inputs=(self(node.inputs[0]),), axis=node.axis + 1)
            case Check():
                return replace(node, inputs=(g.reshape(g.reduce("max", self(node.inputs[0]), [0]), ()),))
            case Matmul() | Convolution():
                return g.reshape(self._contraction(node), shape)
        return replace(node, shape=shape, inputs=tuple(map(self, node.inputs)))

    def _view(self, node: View) -> Node:
        source, shape = node.inputs[0], self.shape(node.shape)
        coordinates, conditions = (
            self.moved(each, node.shape) for each in (node.coordinates, node.conditions)
        )
        if source in self.variant:
            source, coordinates = self(source), [places(shape)[0], *coordinates]
        if node.lookups:
            return g.gather(
                source, shape, coordinates, [(axis, self(index)) for axis, index in lookups_of(node)]
            )
        return g.view(source, shape, coordinates, conditions, node.fill)

    def _contraction(self, node: Matmul | Convolution) -> Node:
        """Iterations that share a weight are more rows, or more images. Others are a batch."""

        def merged(operand: Node, kept: int) -> Node:
            whole = self(operand)
            return g.reshape(whole, (product(whole.shape[:-kept]), *whole.shape[-kept:]))

        a, b = node.inputs
        if b not in self.variant and (isinstance(node, Convolution) or b.rank == 2):
            rows = merged(a, a.rank - 1)
            return replace(node, shape=(rows.shape[0], *node.shape[1:]), inputs=(rows, b))
        a, b = merged(a, 2), merged(b, 2)
        return replace(node, shape=(a.shape[0], *node.shape[-2:]), inputs=(a, b))
