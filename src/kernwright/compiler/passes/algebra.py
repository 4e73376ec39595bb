"""Move sums through matrix products and convolutions, where that saves most of their work.

`(x @ w).sum(1)` is `x @ w.sum(1)`, and a pool or a mean after a convolution can be taken of its image.
Rounding differs, and an infinite input may give NaN in place of an infinity, or the reverse.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import (
    Convolution,
    Fill,
    Graph,
    Map,
    Matmul,
    Node,
    Reduce,
    View,
    places,
)
from kernwright.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Binary,
    Index,
    exact_quotient,
    flatten,
    position,
    power_of_two_at_least,
    product,
)
from kernwright.compiler.passes.materialise import strided_source
from kernwright.compiler.passes.rewrite import Contraction, rewrite
from kernwright.compiler.passes.work import FLOPS_PER_BYTE, contraction_flops
from kernwright.problem.model import Dims

Coordinates = Sequence[Index]

# The estimate is rough, and a rewrite changes the rounding, so it has to promise this much.
_LEAST_GAIN = 1.25
# A sum this short is one element's own loop.
_LONGEST_WINDOW = 8
# Biases and factors between a contraction and its sum.
_DEEPEST_CHAIN = 32


def move_sums(graph: Graph) -> Graph:
    """Each rewrite is named in the result's `rewrites`."""
    while (moved := _move_once(graph)).rewrites != graph.rewrites:
        graph = moved
    return graph


def _move_once(graph: Graph) -> Graph:
    readers = Counter([*graph.outputs.values(), *(source for node in graph.nodes for source in node.inputs)])
    shared: set[Node] = set()
    names: list[str] = []

    def change(old: Node, node: Node) -> Node:
        if isinstance(node, Reduce) and node.kind == "sum" and node.dtype.is_float:
            (source,) = node.inputs
            axes = _axes("s", source.shape)
            kept = [Axis(axis.name, size) for axis, size in zip(axes, node.shape, strict=True)]
            total = _Sum(kept, [axes[i] for i in node.axes], shared, graph.problem.dim_sets, names)
            if (moved := total.moved(source, _coordinates(axes))) is not None:
                node = g.expand(moved, node.shape)
        if readers[old] > 1:
            shared.add(node)
        return node

    changed = rewrite(graph, change)
    return replace(changed, rewrites=(*graph.rewrites, *names)) if names else graph


def _axes(prefix: str, shape: Sequence[Index]) -> list[Axis]:
    return [Axis(f"{prefix}{i}", size) for i, size in enumerate(shape)]


def _coordinates(axes: Sequence[Axis]) -> list[Index]:
    return [position(axis.name, axis.extent) for axis in axes]


def _count(axes: Sequence[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def _total(
    node: Node,
    at: Coordinates,
    kept: Sequence[Axis],
    summed: Sequence[Axis],
    conditions: Coordinates = (),
    factor: float = 1,
) -> Node:
    """The sum of `node` at these coordinates, as a tensor with one dim for each kept axis."""
    axes = [*kept, *summed]
    shape = tuple(axis.extent for axis in axes)
    values = {axis: ZERO for c in at for axis in c.axes} | dict(zip(axes, places(shape), strict=True))
    terms = g.view(
        node, shape, [c.substitute(values) for c in at], [c.substitute(values) for c in conditions]
    )
    terms = terms if factor == 1 else g.mul(terms, factor)
    length = _count(summed).constant
    is_short = length is not None and length <= _LONGEST_WINDOW
    return g.reshape(g.reduce("sum", terms, range(len(kept), len(axes)), is_short), shape[: len(kept)])


def _through_views(node: Node, at: Coordinates) -> tuple[Node, Coordinates]:
    if not isinstance(node, View) or node.conditions or node.lookups:
        return node, at
    return node.inputs[0], node.source_at(at)


def _axes_read(node: Node, at: Coordinates) -> set[Axis]:
    node, at = _through_views(node, at)
    return set() if isinstance(node, Fill) else {axis for coordinate in at for axis in coordinate.axes}


@dataclass(frozen=True)
class _Sum:
    """One sum over `summed`. What it gives has a dim for each `kept` axis, of size 1 where it broadcasts."""

    kept: Sequence[Axis]
    summed: Sequence[Axis]
    shared: set[Node]
    dim_sets: Sequence[Dims]
    names: list[str]

    def moved(self, node: Node, at: Coordinates, depth: int = 0) -> Node | None:
        """None unless the node is linear in a contraction that nothing else needs, and moving pays."""
        if node in self.shared or depth > _DEEPEST_CHAIN:
            return None
        if (read := _through_views(node, at))[0] is not node:
            return self.moved(*read, depth + 1)
        if isinstance(node, Contraction):
            return self.absorbed(node, at)
        if not isinstance(node, Map) or node.op not in ("add", "sub", "mul", "div", "neg"):
            return None
        for side, operand in enumerate(node.inputs[:1] if node.op == "div" else node.inputs):
            others = [self.beside(node.op, other, at) for other in node.inputs if other is not operand]
            if None not in others and (moved := self.moved(operand, at, depth + 1)) is not None:
                operands = [other for other in others if other is not None]
                return g.apply(node.op, *operands[:side], moved, *operands[side:])
        return None

    def beside(self, op: str, node: Node, at: Coordinates) -> Node | None:
        """A factor must be the same in every term. An addend must be a broadcast, since a full one may
        cancel most of each term, and would then cancel the digits of the total."""
        used = _axes_read(node, at)
        varying = [axis for axis in self.summed if axis in used]
        if op in ("mul", "div"):
            return None if varying else self.plain(node, at, [])
        if all(axis in used or axis.extent == 1 for axis in [*self.kept, *self.summed]):
            return None
        return g.mul(self.plain(node, at, varying), _count([a for a in self.summed if a not in used]))

    def plain(self, node: Node, at: Coordinates, summed: Sequence[Axis]) -> Node:
        used = _axes_read(node, at)
        kept = [axis if axis in used else Axis(axis.name, ONE) for axis in self.kept]
        return _total(node, at, kept, summed)

    def absorbed(self, node: Contraction, at: Coordinates) -> Node | None:
        if node.operand_type.is_half:
            return None
        (at, summed), smaller, scale = _unflattened(at, self.summed), node, 1.0
        for dim, coordinate in enumerate(list(at)):
            own = [axis for axis in summed if axis in coordinate.axes]
            if not own or any(not c.axes.isdisjoint(own) for i, c in enumerate(at) if i != dim):
                continue
            kept = [axis for axis in self.kept if axis in coordinate.axes]
            # The terms shrink by a power of two, lest an operand's sum overflow where no result does.
            shrink = power_of_two_at_least(max(_count(own).at(dims) for dims in self.dim_sets))
            candidate = _summed_along(smaller, dim, coordinate, kept, own, 1 / shrink)
            if candidate is not None and all(_pays(smaller, candidate, dims) for dims in self.dim_sets):
                smaller, summed = candidate, [axis for axis in summed if axis not in own]
                scale *= shrink
                at[dim] = flatten(_coordinates(kept), [axis.extent for axis in kept])
        if smaller is node:
            return None
        kind = "matrix product" if isinstance(node, Matmul) else "convolution"
        self.names.append(f"A sum is taken before the {kind}" + f" at {node.line}" * bool(node.line))
        return g.mul(self.plain(smaller, at, summed), scale)


def _unflattened(at: Coordinates, summed: Sequence[Axis]) -> tuple[list[Index], list[Axis]]:
    """Splits each summed axis that runs over several dims."""
    for atom in (atom for coordinate in at for atom in coordinate.atoms()):
        if isinstance(atom, Binary) and atom.op != "min" and isinstance(axis := atom.left.atom, Axis):
            times = exact_quotient(axis.extent, atom.right)
            if times is not None and times != 1 and axis in summed:
                outer, inner = _axes(axis.name + "_", (times, atom.right))
                split = [c.substitute({axis: outer.index * atom.right + inner.index}) for c in at]
                return _unflattened(split, [*(other for other in summed if other != axis), outer, inner])
    return list(at), list(summed)


def _pays(old: Contraction, new: Contraction, dims: Dims) -> bool:
    def cost(node: Contraction, also: Sequence[Node] = ()) -> int:
        moved = sum(each.size.at(dims) for each in (node, *node.inputs, *also)) * node.dtype.size
        return contraction_flops(node, dims) + FLOPS_PER_BYTE * moved

    summed = [each for pair in zip(old.inputs, new.inputs, strict=True) if len({*pair}) > 1 for each in pair]
    return cost(old, [old]) >= _LEAST_GAIN * cost(new, summed)


def _summed_along(
    node: Contraction,
    dim: int,
    coordinate: Index,
    kept: Sequence[Axis],
    summed: Sequence[Axis],
    factor: float,
) -> Contraction | None:
    """The contraction that gives `factor` times the sums along one dim, now over the kept axes."""

    def operand(tensor: Node, along: int) -> Node:
        axes = _axes("o", tensor.shape)
        at = g.replaced(_coordinates(axes), along, coordinate)
        total = _total(tensor, at, [*axes[:along], *kept, *axes[along + 1 :]], summed, (), factor)
        return g.reshape(total, g.replaced(tensor.shape, along, _count(kept)))

    def matrix(tensor: Node) -> Node:
        """One that lies transposed is summed as it lies."""
        found, turn = strided_source(tensor), [*range(node.rank - 2), node.rank - 1, node.rank - 2]
        if found is None or found[2][-2] != 1:
            return operand(tensor, dim)
        return g.permute(operand(g.permute(tensor, turn), turn[dim]), turn)

    (left, right), shape = node.inputs, g.replaced(node.shape, dim, _count(kept))
    if isinstance(node, Matmul):
        if dim < node.rank - 2:
            return None
        inputs = (left, matrix(right)) if dim == node.rank - 1 else (matrix(left), right)
    elif dim == 0:
        inputs = operand(left, 0), right
    elif dim == 1 and node.groups == 1:
        inputs = left, operand(right, int(node.transposed))
    else:
        return _summed_over_image(node, dim, coordinate, kept, summed, factor) if dim > 1 else None
    return replace(node, shape=shape, inputs=inputs)


def _summed_over_image(
    node: Convolution,
    dim: int,
    coordinate: Index,
    kept: Sequence[Axis],
    summed: Sequence[Axis],
    factor: float,
) -> Convolution | None:
    """What each tap along this dim meets is summed first, and the taps become channels."""
    (image, weight), side = node.inputs, dim - 2
    tap, axes = Axis("tap", weight.shape[dim]), _axes("o", image.shape)
    reach = position(tap.name, tap.extent) * node.dilation[side] - node.padding[side]
    if not node.transposed:
        read = coordinate * node.stride[side] + reach
        conditions = g.within(read, image.shape[dim])
    elif coordinate.atom == summed[0] and summed[0].extent == node.shape[dim]:
        read, summed = _coordinates(axes)[dim], [axes[dim]]
        conditions = g.within(read * node.stride[side] + reach, node.shape[dim])
    else:
        return None
    order = [*axes[:2], tap, *axes[2:dim], *kept, *axes[dim + 1 :]]
    sums = _total(image, g.replaced(_coordinates(axes), dim, read), order, summed, conditions, factor)
    channels, others = int(not node.transposed), [i for i in range(weight.rank) if i != dim]
    taps_as_channels = g.permute(weight, [*others[: channels + 1], dim, *others[channels + 1 :]])

    def widened(tensor: Node, like: Node, channel_dim: int, length: Index) -> Node:
        shape = g.replaced(like.shape, channel_dim, like.shape[channel_dim] * tap.extent)
        return g.reshape(tensor, g.replaced(shape, dim, length))

    def reset(values: tuple[int, ...], neutral: int) -> tuple[int, ...]:
        return (*values[:side], neutral, *values[side + 1 :])

    return replace(
        node,
        shape=g.replaced(node.shape, dim, _count(kept)),
        inputs=(widened(sums, image, 1, _count(kept)), widened(taps_as_channels, weight, channels, ONE)),
        stride=reset(node.stride, 1),
        padding=reset(node.padding, 0),
        dilation=reset(node.dilation, 1),
    )
