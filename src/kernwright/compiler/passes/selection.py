"""Select where the reference sorts only to cut a row in two, as top-p and top-k sampling do.

Maps and reductions give the same on a row in any order. What needs the order is a running sum, or a place,
that is compared with a threshold. Such a comparison changes once along the sorted row, and selection finds
the element there. Each element can then tell from its own key on which side it lies.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, replace

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import (
    Crossing,
    Fill,
    Graph,
    Iota,
    Map,
    Mask,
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
)
from kernwright.compiler.ir.index import ONE, ZERO, Index, is_within_a_dim, nonnegative
from kernwright.compiler.passes.loops import downstream
from kernwright.compiler.passes.materialise import without_reshapes
from kernwright.compiler.passes.rewrite import rewrite
from kernwright.compiler.passes.signs import are_never_negative
from kernwright.dtypes import DType
from kernwright.problem.model import INT_MAX

# A shorter row is sorted in one launch, within a block.
_SHORTEST_ROW = 1024

_At = tuple[Index, ...]


class _NeedsOrder(Exception):
    pass


@dataclass(frozen=True)
class _Cut:
    """A comparison of a running sum with a threshold. Without `weights`, the sum is the place itself."""

    weights: Node | None
    # Whether the sum leaves out each place's own weight.
    is_exclusive: bool
    threshold: Node
    or_equal: bool
    # Whether it holds before the sum has passed the threshold, and not after.
    is_below: bool


def select_for_sorts(graph: Graph) -> tuple[Graph, tuple[str, ...]]:
    """With a note for each sort that only a domain would save."""
    if not any(_is_long_sort(node, graph) for node in graph.nodes):
        return graph, ()
    notes, kept, graph = [], 0, rewrite(graph, _with_plain_indices)
    while sort := next(iter([node for node in graph.nodes if _is_long_sort(node, graph)][kept:]), None):
        assert isinstance(sort, Sort)
        where, kept = f" at {sort.line}" if sort.line else "", kept + 1
        with contextlib.suppress(_NeedsOrder):
            row = _SortedRow(sort, graph)
            outputs = {name: row.plain(node) for name, node in graph.outputs.items()}
            checks = tuple(map(row.plain, graph.checks))
            weights = [weight for crossing in row.crossings for weight in crossing.inputs[2:]]
            if not are_never_negative(weights, graph.problem):
                notes.append(
                    f"The sort{where} stays, since the values that it adds up might be negative. If they "
                    "are an input, a domain such as 'probs >= 0' allows a faster selection."
                )
                continue
            rewrites = (*graph.rewrites, f"Selection takes the place of the sort{where}")
            graph, kept = replace(graph, outputs=outputs, checks=checks, rewrites=rewrites), kept - 1
    return graph, tuple(notes)


def _with_plain_indices(_: Node, node: Node) -> Node:
    """`x[arange(B), order[mask]]` guards indices that a sort made, and looks up rows that it could count."""
    match node:
        case Map(op="where", inputs=(Map(op="lt", inputs=(Sort() as order, Fill(value=0))), _, same)):
            return order if same is order else node
        case Scatter(is_masked=True, inputs=(*others, Map(op="where", inputs=(mask, Sort() as order, _)))):
            node = replace(node, inputs=(*others, order)) if mask is others[2] else node
    if not isinstance(node, View | Scatter) or len(node.lookups) < 2:
        return node
    (axis, index), first = lookups_of(node)[0], len(node.inputs) - len(node.lookups)
    counted, at = _through_views(index, places(index.shape))
    row = counted.index.substitute(bind(counted.shape, at)) if isinstance(counted, Iota) else None
    if (
        row is None
        or g.unproven(g.within(row, axis.extent)) != ()
        or (isinstance(node, View) and node.conditions)
    ):
        return node
    coordinates = tuple(each.substitute({axis: row}) for each in node.coordinates)
    inputs = (*node.inputs[:first], *node.inputs[first + 1 :])
    return replace(node, inputs=inputs, coordinates=coordinates, lookups=node.lookups[1:])


def _is_long_sort(node: Node, graph: Graph) -> bool:
    """A key and its position must fit in 64 bits. A dim that fits an int is passed as one."""
    if type(node) is not Sort or node.shape != (keys := node.inputs[0]).shape or keys.dtype.size > 4:
        return False
    length = node.shape[-1]
    fits = nonnegative(INT_MAX - length) or is_within_a_dim(length, INT_MAX, graph.problem.dim_sets)
    return fits and nonnegative(length - 1) and length.at(graph.problem.dims) >= _SHORTEST_ROW


def _negated(mask: Node) -> Node:
    return g.apply("not", mask)


def _is_greater(a: Node, b: Node) -> Node:
    """NaN is the largest key."""
    return g.apply("and", _negated(g.le(a, b)), g.eq(b, b))


def _through_views(node: Node, at: _At) -> tuple[Node, _At]:
    while isinstance(node, View) and not node.lookups and not node.conditions:
        at, node = node.source_at(at), node.inputs[0]
    return node, at


def _fields(crossing: Crossing) -> list[Node]:
    return [g.narrow(crossing, crossing.rank - 1, ONE * number, ONE) for number in range(4)]


class _SortedRow:
    """What follows from one sort. An `at` is over its shape, whose last axis counts sorted places."""

    def __init__(self, sort: Sort, graph: Graph) -> None:
        self._sort, self._keys, self._shape = sort, sort.inputs[0], sort.shape
        self._own, self._axis = places(sort.shape), sort.rank - 1
        self._length, self._place = sort.shape[-1], self._own[-1]
        self._per_row = (*sort.shape[:-1], ONE)
        self._follows = downstream(graph.nodes, [sort])
        # Those whose last axis is in sorted order.
        self._ordered: set[Node] = {sort}
        for node in graph.nodes:
            if self._is_ordered(node):
                self._ordered.add(node)
        self.crossings: list[Crossing] = []
        self.plain, self._unsorted = functools.cache(self._plain), functools.cache(self._unsorted_once)
        self._crossing, self._position = (
            functools.cache(self._new_crossing),
            functools.cache(self._position_once),
        )
        self._of_row = functools.cache(self._of_row_once)
        # The integers of each row that are the place of a crossing, or that of an end.
        self._counts: dict[Node, Crossing] = {}

    def _is_ordered(self, node: Node) -> bool:
        if isinstance(node, View) and node.lookups:
            return node.inputs[-1] is self._sort
        if isinstance(node, View):
            return node.inputs[0] in self._ordered and bool(node.coordinates[-1].axes)
        return isinstance(node, Map | Scan) and not self._ordered.isdisjoint(node.inputs)

    def _plain(self, node: Node) -> Node:
        """The same values, without the sort."""
        if node not in self._follows:
            return node
        if node in self._ordered:
            raise _NeedsOrder
        with from_line(node.line):
            if isinstance(node, Scatter) and self._goes_by(node, self._sort) and not node.combine:
                values = self._unsorted(node.values, self._own)
                if node.is_masked:
                    values = g.where(
                        self._unsorted(node.inputs[2], self._own), values, self.plain(node.inputs[0])
                    )
                return g.cast(values, node.dtype)
            if isinstance(node, View) and node.inputs[0] in self._ordered:
                return self._read(node)
            if isinstance(node, Reduce) and node.inputs[0] in self._ordered:
                return self._reduced(node)
            if isinstance(node, Map) and node.op in ("lt", "le") and any(map(self._is_inverse, node.inputs)):
                # Each element's place, as from `argsort().argsort()`.
                place = g.iota(self._shape, self._place)
                inputs = tuple(place if self._is_inverse(each) else each for each in node.inputs)
                if cut := self._cut(replace(node, inputs=inputs), self._own):
                    return self._side(cut)
        return replace(node, inputs=tuple(map(self.plain, node.inputs)))

    def _goes_by(self, node: View | Scatter, order: Node) -> bool:
        """Whether it moves the elements of each row by that order."""
        is_alone = len(node.lookups) == 1 and node.inputs[-1] is order and node.inputs[0].shape == self._shape
        return is_alone and node.coordinates == (*self._own[:-1], node.lookups[0].index)

    def _is_inverse(self, order: Node) -> bool:
        if isinstance(order, Scatter) and order.values.shape == self._shape and order.dtype is DType.I64:
            values, at = _through_views(order.values, self._own)
            is_place = (
                isinstance(values, Iota) and values.index.substitute(bind(values.shape, at)) == self._place
            )
            return is_place and self._goes_by(order, self._sort) and not order.combine and not order.is_masked
        is_whole = type(order) is Sort and order.shape == self._shape and not order.descending
        return is_whole and order.inputs[0] is self._sort

    def _read(self, view: View) -> Node:
        """A sorted tensor in the first order again, or one place of each of its rows."""
        source, place = view.inputs[0], view.coordinates[-1]
        if source.shape != self._shape:
            raise _NeedsOrder
        if (
            view.shape == self._shape
            and self._goes_by(view, view.inputs[-1])
            and self._is_inverse(view.inputs[-1])
        ):
            return self._unsorted(source, self._own)
        lookups = [(axis, self.plain(index)) for axis, index in lookups_of(view)]
        if not place.axes:
            found = self._at_place(source, place)
            rest = (found, *(index for _, index in lookups))
            return replace(view, inputs=rest, coordinates=(*view.coordinates[:-1], ZERO))
        index = lookups[-1][1]
        if view.shape == self._shape:
            found_place = self._of_row(index, self._own)
        else:
            found_place = (
                g.reshape(index, self._per_row) if view.shape in (self._per_row, self._shape[:-1]) else None
            )
        if not found_place or len(lookups) > 1 or view.coordinates != (*self._own[:-1], lookups[0][0].index):
            raise _NeedsOrder
        position = self._position(g.cast(found_place, DType.I64))
        found = g.take_along(self._unsorted(source, self._own), self._axis, position)
        return g.expand(found, view.shape) if view.rank == found.rank else g.reshape(found, view.shape)

    def _at_place(self, node: Node, place: Index) -> Node:
        is_sum = isinstance(node, Scan) and (node.kind, node.axis, node.dtype) == (
            "sum",
            self._axis,
            DType.F32,
        )
        if is_sum and place == self._length - 1:
            # Rounded down, so that the running sum reaches any share of it, as it does in the reference.
            exact = g.reduce(
                "sum", g.cast(self._unsorted(node.inputs[0], self._own), DType.F64), [self._axis]
            )
            near = g.cast(exact, DType.F32)
            return g.where(g.lt(exact, near), g.mul(near, 1 - 2.0**-24), near)
        return g.take_along(self._unsorted(node, self._own), self._axis, self._fixed_position(place))

    def _reduced(self, node: Reduce) -> Node:
        source = mask = node.inputs[0]
        if node.axes[-1] != self._axis or source.shape != self._shape:
            raise _NeedsOrder
        is_negated = False
        while isinstance(mask, Map) and (
            mask.op == "cast" or (mask.op == "not" and mask.dtype is DType.BOOL)
        ):
            is_negated, mask = is_negated != (mask.op == "not"), mask.inputs[0]
        cut = self._cut(mask, self._own) if len(node.axes) == 1 and not node.dtype.is_float else None
        if cut and not cut.is_exclusive and node.kind == ("sum" if cut.is_below != is_negated else "argmax"):
            crossing = self._crossing(cut.weights, cut.threshold, cut.or_equal)
            place = _fields(crossing)[0]
            if node.kind == "argmax":
                count = g.where(g.apply("and", g.le(0, place), g.lt(place, self._length)), place, 0)
            else:
                count = g.where(g.lt(place, 0), g.cast(self._length * is_negated, DType.I64), place)
            self._counts[count] = crossing
            return g.cast(count, node.dtype)
        if node.kind.startswith("arg"):
            raise _NeedsOrder
        return replace(node, inputs=(self._unsorted(source, self._own),))

    def _new_crossing(self, weights: Node | None, threshold: Node, or_equal: bool) -> Crossing:
        inputs = (self._keys, g.cast(threshold, DType.F64), *filter(None, [weights]))
        shape = (*self._shape[:-1], ONE * 4)
        self.crossings.append(Crossing(shape, DType.I64, inputs, self._sort.descending, or_equal))
        return self.crossings[-1]

    def _fixed_position(self, place: Index) -> Node:
        if place in (ZERO, self._length - 1) and self.crossings:
            return _fields(self.crossings[0])[2 if place == ZERO else 3]
        return _fields(self._crossing(None, self._uniform(place), False))[1]

    def _uniform(self, value: Index) -> Node:
        return g.expand(g.cast(value, DType.I64), self._per_row)

    def _position_once(self, place: Node) -> Node:
        """A place outside the row stays as it is, so that reading there is still an error."""
        crossing = self._counted(place) or self._crossing(None, place, False)
        own, position, first, last = _fields(crossing)
        inside = g.where(g.eq(place, own), position, g.where(g.eq(place, 0), first, last))
        return g.where(g.apply("and", g.le(0, place), g.lt(place, self._length)), inside, place)

    def _counted(self, place: Node) -> Crossing | None:
        """The crossing, if this is its place or an end of the row."""
        place = without_reshapes(place)
        if place in self._counts or not isinstance(place, Map):
            return self._counts.get(place)
        operands = [_through_views(source, places(place.shape))[0] for source in place.inputs]
        bound = operands[-1].index if isinstance(operands[-1], Iota) else getattr(operands[-1], "value", None)
        keeps = place.op == "cast" and place.dtype in (DType.I32, DType.I64)
        keeps |= (place.op, bound) in (("minimum", self._length - 1), ("maximum", 0))
        # A negative index counts from the end, and none of these is negative.
        match operands:
            case [Map(op="lt", inputs=(tested, Fill(value=0))), _, _] if tested is place.inputs[2]:
                return self._counted(tested)
        return self._counted(place.inputs[0]) if keeps else None

    def _varies(self, at: _At) -> bool:
        return any(self._place.axes & each.axes for each in at)

    def _of_row_once(self, node: Node, at: _At) -> Node | None:
        """Its value in each row, if it has only one."""
        node, at = _through_views(node, at)
        if isinstance(node, Fill):
            return replace(node, shape=self._per_row)
        if isinstance(node, Map) and self._varies(at):
            inputs = [self._of_row(source, at) for source in node.inputs]
            known = tuple(filter(None, inputs))
            return replace(node, shape=self._per_row, inputs=known) if len(known) == len(inputs) else None
        if isinstance(node, View) and node.lookups and not node.conditions and self._varies(at):
            reads_one_place = not self._varies(node.source_at(at))
            if reads_one_place and all(self._of_row(index, at) for index in node.inputs[1:]):
                at = tuple(each.substitute(dict.fromkeys(self._place.axes, ZERO)) for each in at)
        if self._varies(at):
            return None
        if node in self._ordered and node.shape == self._shape:
            return g.view(self._at_place(node, at[-1]), self._per_row, (*at[:-1], ZERO))
        return g.view(self.plain(node), self._per_row, at)

    def _unsorted_once(self, node: Node, at: _At) -> Node:
        """Its values there, each moved back to where that place's key came from."""
        node, at = _through_views(node, at)
        with from_line(node.line):
            if value := self._of_row(node, at):
                return g.expand(value, self._shape)
            if at == (*self._own[:-1], (self._place - 1) % self._length) and node.shape == self._shape:
                rolled = self._unsorted(node, (*at[:-1], self._place - 1))
                last = self._at_place(node, self._length - 1)
                return g.cast(g.where(self._before_place(ONE), last, rolled), node.dtype)
            if isinstance(node, Map):
                return self._mapped(node, at)
            if (
                isinstance(node, View)
                and node.lookups
                and node.inputs[1:] == (self._sort,)
                and at == self._own
            ):
                coordinates = [each.substitute({node.lookups[0]: self._place}) for each in node.coordinates]
                if not self._varies(node.coordinates) and nonnegative(node.lookups[0].extent - self._length):
                    return g.view(self.plain(node.inputs[0]), self._shape, coordinates)
            if isinstance(node, Mask):
                return self._holding(node, at)
            if isinstance(node, View) and not node.lookups:
                inside = self._unsorted(node.inputs[0], node.source_at(at))
                return g.cast(g.where(self._holding(node, at), inside, node.fill), node.dtype)
        if node is self._sort and at == self._own:
            return g.iota(self._shape, self._place)
        raise _NeedsOrder

    def _mapped(self, node: Map, at: _At) -> Node:
        if cut := self._cut(node, at):
            return self._side(cut)
        for number, side in enumerate(node.inputs if node.op in ("lt", "le") else ()):
            # As in `total - kept > p`, where `kept` has zeros in place of some of the terms.
            match side:
                case Map(op="sub", inputs=(Scan() as total, Map(op="where", inputs=(chosen, *terms)))):
                    sides = [
                        total if isinstance(t, Fill) and t.value == 0 else g.sub(total, t) for t in terms
                    ]
                    tests = [
                        replace(node, inputs=(*node.inputs[:number], s, *node.inputs[number + 1 :]))
                        for s in sides
                    ]
                    return self._unsorted(g.where(chosen, *tests), at)
        # A condition comes last: where it picks an end of the row, a crossing has found that by then.
        inputs = [self._unsorted(source, at) for source in reversed(node.inputs)]
        return replace(node, shape=self._shape, inputs=tuple(reversed(inputs)))

    def _holding(self, node: Mask | View, at: _At) -> Node:
        masks = []
        for condition in (each.substitute(bind(node.shape, at)) for each in node.conditions):
            if not (start := self._place - condition).axes:
                masks.append(_negated(self._before_place(start)))
            elif not (last := condition + self._place).axes:
                masks.append(self._before_place(last + 1))
            else:
                raise _NeedsOrder
        return functools.reduce(functools.partial(g.apply, "and"), masks)

    def _before_place(self, place: Index) -> Node:
        if place in (ONE, self._length - 1):
            return self._before(self._fixed_position(ZERO if place == ONE else place), place == ONE)
        return self._side(
            _Cut(None, is_exclusive=True, threshold=self._uniform(place), or_equal=True, is_below=True)
        )

    def _cut(self, node: Node, at: _At) -> _Cut | None:
        if not isinstance(node, Map) or node.op not in ("lt", "le"):
            return None
        unshifted = (*at[:-1], self._place)  # so that a mask and its shifted copy share a crossing
        for is_below, (total, other) in ((True, node.inputs), (False, node.inputs[::-1])):
            if (running := self._running(total, at)) and (threshold := self._of_row(other, unshifted)):
                return _Cut(*running, threshold, (node.op == "lt") == is_below, is_below)
        return None

    def _running(self, node: Node, at: _At) -> tuple[Node | None, bool] | None:
        """The terms of a running sum, and whether it leaves out each place's own. A place sums ones."""
        node, at = _through_views(node, at)
        match node:
            case Iota() if (lead := node.index.substitute(bind(node.shape, at)) - self._place) in (ZERO, ONE):
                return None, lead == ZERO
            case Map(op="cast", dtype=DType.I32 | DType.I64) if not node.inputs[0].dtype.is_float:
                return self._running(node.inputs[0], at)
            case Scan(kind="sum", dtype=DType.F32) if node.shape == self._shape and node.axis == self._axis:
                if at[:-1] == self._own[:-1] and (lag := self._place - at[-1]) in (ZERO, ONE):
                    return self._unsorted(node.inputs[0], self._own), lag == ONE
            case Map(op="sub", inputs=(Scan() as total, term)) if total.inputs[0] is term and at == self._own:
                return (running[0], True) if (running := self._running(total, at)) else None
            case Map(op="mul" | "div", inputs=(total, scale)):
                if (
                    (running := self._running(total, at))
                    and running[0]
                    and (factor := self._of_row(scale, at))
                ):
                    return g.apply(node.op, running[0], factor), running[1]
        return None

    def _side(self, cut: _Cut) -> Node:
        """Where a running sum has not passed the threshold yet, or where it has. Neither holds for NaN."""
        place, position, _, _ = _fields(self._crossing(cut.weights, cut.threshold, cut.or_equal))
        before = self._before(position, cut.is_exclusive)
        if cut.is_exclusive:
            below = g.apply("and", before, (g.lt if cut.or_equal else g.le)(0, cut.threshold))
        else:
            below = g.apply("or", before, g.eq(place, self._length))
        return g.apply("and", below if cut.is_below else _negated(below), g.le(0, place))

    def _before(self, position: Node, or_at: bool) -> Node:
        """Whether each element sorts before the one at that position."""
        lookup = g.lookup_axis(0, self._length, is_safe=True)
        other = g.gather(self._keys, self._per_row, (*self._own[:-1], lookup.index), [(lookup, position)])
        early, late = (self._keys, other) if self._sort.descending else (other, self._keys)
        wins_ties = (g.le if or_at else g.lt)(g.cast(g.iota(self._shape, self._place), DType.I32), position)
        return g.where(wins_ties, _negated(_is_greater(late, early)), _is_greater(early, late))
