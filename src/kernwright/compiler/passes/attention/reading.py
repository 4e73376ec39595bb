"""Read the nodes that follow from a matrix of scores as expressions, at that matrix's own coordinates."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.attention import DOTS, LARGEST_HEAD, Vectors
from kernwright.compiler.ir.graph import (
    TRANSCENDENTAL,
    Fill,
    Iota,
    Map,
    Mask,
    Matmul,
    Node,
    Scatter,
    View,
    bind,
    places,
)
from kernwright.compiler.ir.index import ONE, ZERO, Atom, Axis, Index, Shape, flatten, product, recombine
from kernwright.compiler.ir.scalar import (
    Apply,
    Buffer,
    Const,
    Expr,
    IndexValue,
    Inside,
    Load,
    Lookup,
    Param,
    find,
    lookups_in,
)
from kernwright.compiler.passes.attention.coordinates import coordinate, inverse
from kernwright.compiler.passes.attention.scores import applied, as_index, is_number, is_uniform, simplified
from kernwright.compiler.passes.inline import Conditions, Coordinates, Inliner, constant
from kernwright.dtypes import DType
from kernwright.problem.model import Dims

FLOATS = (DType.F16, DType.BF16, DType.F32)
FEATURE = "feature"
# A longer chain is no score, and would take the passes past Python's limit on recursion.
_MOST_NODES = 200


class NotAttention(Exception):
    """The scores must be stored after all. An argument says why, where users should hear of it."""


@dataclass(frozen=True)
class Product:
    """A matmul's operands, as the vectors of its rows and of its columns."""

    node: Matmul
    sides: tuple[Vectors, Vectors]


def depth_of(node: Matmul) -> Index:
    return node.inputs[0].shape[-1]


class Reader(Inliner):
    """`axes` are the batch, the rows and the columns of the `first` product. `chain` follows from that.

    Every node that is not computed in place stands for itself as a buffer, and `nodes` leads back.
    """

    def __init__(self, first: Matmul, chain: Collection[Node], dims: Dims) -> None:
        self.stand_ins: dict[Node, Buffer] = {}
        super().__init__(self.stand_ins)
        self.first, self.chain, self.dims = first, chain, dims
        names = ("batch", "row", "column")
        self.axes = tuple(map(Axis, names, (ONE, *first.shape)[-3:]))
        self.at = tuple(map(coordinate, self.axes))[-first.rank :]
        self.nodes: dict[Buffer, Node] = {}
        self.products: dict[Expr, Product] = {}
        self.copies: dict[tuple[object, ...], Node] = {}
        self.rounds_scores = first.dtype is DType.BF16

    def buffer(self, node: Node) -> Buffer:
        if node not in self.stand_ins:
            buffer = self.stand_ins[node] = Buffer(f"@{len(self.nodes)}", node.dtype, node.size, "workspace")
            self.nodes[buffer] = node
        return self.stand_ins[node]

    def place_in_first(self, node: Node, at: Coordinates) -> Coordinates | None:
        """The one element of the first product that this element follows from."""
        found, pending, seen = set(), [(node, at)], set()
        while pending:
            if (each := pending.pop()) in seen:
                continue
            seen.add(each)
            node, at = each
            if node is self.first:
                found.add(at)
            elif isinstance(node, View):
                here = bind(node.shape, at)
                conditions = g.unproven(recombine(c.substitute(here)) for c in node.conditions)
                if conditions is not None:
                    pending.append(
                        (node.inputs[0], tuple(recombine(c.substitute(here)) for c in node.coordinates))
                    )
            else:
                pending += [(source, at) for source in node.inputs if source in self.chain]
        if len(found) > 1:
            raise NotAttention
        return next(iter(found), None)

    def shows_no_score(self, view: View) -> bool:
        is_narrower = view.size.at(self.dims) < view.inputs[0].size.at(self.dims)
        return is_narrower and self.place_in_first(view, places(view.shape)) is None

    def aligned(
        self, node: Node, at: Coordinates, own: Sequence[Axis]
    ) -> tuple[Coordinates, dict[Axis, Index]]:
        """The first product's coordinates in terms of these axes, and the axes in terms of the product's."""
        place, first = self.place_in_first(node, at), self.first
        back = place and inverse(flatten(place, first.shape), own, self.at, first.shape, self.dims)
        if not place or not back or self.place_in_first(node, moved(at, back)) != self.at:
            raise NotAttention
        if product(axis.extent for axis in own).at(self.dims) != first.size.at(self.dims):
            raise NotAttention
        return (ZERO, *place)[-3:], back

    def element(self, node: Node, at: Coordinates, conditions: Conditions = ()) -> Expr:
        if len(self.computed) > _MOST_NODES:
            raise NotAttention
        if isinstance(node, Matmul) and (dot := self.dot(node, at, conditions)):
            return dot
        if node in self.chain and isinstance(node, Map) and node.op == "cast" and node.dtype.is_half:
            return self.element(node.inputs[0], at, conditions)
        if self.is_inlined(node, at):
            if (key := (node, at, conditions)) not in self.done:
                self.done[key] = self.compute(*key)
            return self.done[key]
        self.buffer(node)
        return self.stored(node, at, conditions)

    def coordinates(self, node: View | Scatter, at: Coordinates, conditions: Conditions) -> Coordinates:
        """An index from `arange` that is always in range is no lookup."""

        def known(atom: Atom) -> Index | None:
            index = as_index(simplified(atom.value.args[0])) if isinstance(atom, Lookup) else None
            is_inside = index is not None and g.unproven(g.within(index, cast(Lookup, atom).extent)) == ()
            return index if is_inside else None

        return tuple(each.rewrite(known) for each in super().coordinates(node, at, conditions))

    def is_inlined(self, node: Node, at: Coordinates) -> bool:
        """Whatever is as large as the scores is. So is anything cheap, in which a mask may hide."""
        if not isinstance(node, Map) or node in self.chain:
            return isinstance(node, Map | View | Fill | Iota | Mask)
        axes = {axis for index in at for axis in index.axes}
        return node.op not in TRANSCENDENTAL or not axes or axes >= set(self.axes[1:])

    def dot(self, node: Matmul, at: Coordinates, conditions: Conditions) -> Expr | None:
        """A matmul whose elements are those of the first, or of its transpose, is another dot product."""
        sides = [coordinate(axis) for axis in self.axes[1:]]
        is_small = depth_of(node).at(self.dims) <= LARGEST_HEAD and node.operand_type in FLOATS
        if node is not self.first and (
            conditions or not is_small or list(at[-2:]) not in (sides, sides[::-1])
        ):
            return None
        feature = Axis(FEATURE, depth_of(node))
        *batch, row, column = at
        left, a = self.vectors(node.inputs[0], (*batch, row, coordinate(feature)), feature, node.rank - 1)
        right, b = self.vectors(node.inputs[1], (*batch, coordinate(feature), column), feature, node.rank - 2)
        found = Product(node, (left, right) if [row, column] == sides else (right, left))
        dot = next((dot for dot in DOTS if self.products.setdefault(dot, found) == found), None)
        if dot is None:
            raise NotAttention
        return applied("mul", dot, applied("mul", a, b))

    def vectors(self, node: Node, at: Coordinates, feature: Axis, axis: int) -> tuple[Vectors, Expr]:
        """An operand whose features lie along `axis`, and a factor that was taken out of it."""
        source, place, factor = self.source(node, at)
        offset = flatten(place, source.shape)
        if not _is_dense(offset, feature):
            order = [*(each for each in range(node.rank) if each != axis), axis]
            source, factor = self.dense_copy(node, order), constant(1, DType.F32)
            offset = flatten([at[each] for each in order], source.shape)
        return Vectors(self.buffer(source), offset.substitute({feature: ZERO}), feature.extent), factor

    def live_vectors(self, node: Node, at: Coordinates, feature: Axis) -> Vectors | None:
        """An operand that is `where(live, vectors, 0)`, with no copy."""
        dtype = node.dtype
        while op := getattr(node, "op", isinstance(node, View) and not node.conditions):
            if isinstance(node, View):
                at = self.coordinates(node, at, ())
            elif op != "cast" or node.dtype not in (dtype, DType.F32):
                break
            node = node.inputs[0]
        if op != "where" or not is_number(simplified(self.element(node.inputs[2], at)), 0):
            return None
        live = simplified(self.element(node.inputs[0], at))
        source, place, _ = self.source(node.inputs[1], at, scales=False)
        offset = flatten(place, source.shape)
        if source.dtype is not dtype or feature in live.axes or not _is_dense(offset, feature):
            return None
        return Vectors(self.buffer(source), offset.substitute({feature: ZERO}), feature.extent, live)

    def dense_copy(self, node: Node, order: Sequence[int]) -> Node:
        """The operand with its features last. One that was widened is copied as the half that it was."""
        dtype = self.source(node, places(node.shape), scales=False)[0].dtype
        return self.copies.setdefault((node, *order), g.cast(g.permute(node, order), dtype))

    def source(self, node: Node, at: Coordinates, scales: bool = True) -> tuple[Node, Coordinates, Expr]:
        """What an operand shows, through views, casts and uniform factors."""
        if isinstance(node, View) and not node.conditions:
            return self.source(node.inputs[0], self.coordinates(node, at, ()), scales)
        if isinstance(node, Map) and node.op == "cast" and node.inputs[0].dtype in FLOATS:
            found = self.source(node.inputs[0], at, scales)
            if not node.dtype.is_half or found[0].dtype is node.dtype:
                return found
        if scales and isinstance(node, Map) and node.op in ("mul", "div"):
            for value, number in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "mul")]:
                if _is_one_number(number) and is_uniform(scale := self.element(number, at)):
                    source, place, factor = self.source(value, at)
                    return source, place, applied(node.op, factor, scale)
        return node, at, constant(1, DType.F32)

    def as_node(self, expr: Expr, axes: Sequence[Axis], given: Mapping[Expr, Node]) -> Node:
        """The way back, for an expression of these axes."""
        shape: Shape = tuple(axis.extent for axis in axes)
        here, made = dict(zip(axes, places(shape), strict=True)), dict(given)

        def make(expr: Expr) -> Node:
            if expr not in made:
                made[expr] = g.expand(node_of(expr), shape)
            return made[expr]

        def node_of(expr: Expr) -> Node:
            match expr:
                case Const():
                    return g.full((), expr.value, expr.dtype)
                case Param():
                    return Fill((), expr.dtype, (), expr.name)
                case IndexValue():
                    return g.iota(shape, expr.index.substitute(here))
                case Inside():
                    return g.mask(shape, *(condition.substitute(here) for condition in expr.conditions))
                case Load() if not lookups_in(expr.indices):
                    source = self.nodes[expr.buffer]
                    conditions = [condition.substitute(here) for condition in expr.conditions]
                    flat = g.reshape(source, (source.size,))
                    return g.widen(g.view(flat, shape, [expr.offset.substitute(here)], conditions, expr.fill))
                case Load() if not expr.conditions:
                    source = self.nodes[expr.buffer]
                    found = dict.fromkeys(atom for atom in expr.offset.atoms() if isinstance(atom, Lookup))
                    own = {each: g.lookup_axis(number, each.extent) for number, each in enumerate(found)}
                    offset = expr.offset.substitute(here | {each: axis.index for each, axis in own.items()})
                    lookups = [(axis, make(each.value.args[0])) for each, axis in own.items()]
                    return g.widen(g.gather(g.reshape(source, (source.size,)), shape, [offset], lookups))
                case Apply(op="cast"):
                    return g.cast(make(expr.args[0]), expr.dtype)
                case Apply(op="float16" | "bfloat16"):
                    return g.widen(g.cast(make(expr.args[0]), DType(expr.op)))
                case Apply():
                    return g.apply(expr.op, *map(make, expr.args))
            raise NotAttention

        return make(expr)

    def loaded(self, expr: Expr) -> list[Node]:
        return [self.nodes[load.buffer] for load in find(Load, [expr])]


def _is_dense(offset: Index, feature: Axis) -> bool:
    is_gathered = any(feature in value.axes for value in lookups_in([offset]))
    return feature.extent == 1 or (not is_gathered and offset.stride(feature) == 1)


def _is_one_number(node: Node) -> bool:
    return isinstance(node, Fill) or (isinstance(node, View) and not node.inputs[0].shape)


def moved(at: Sequence[Index], values: Mapping[Axis, Index]) -> Coordinates:
    return tuple(recombine(index.substitute(values)) for index in at)
