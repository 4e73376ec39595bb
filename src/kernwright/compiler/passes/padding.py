"""Give every size that varies at run time its largest value, and mask what lies past the real one.

A padded node has the real elements in their places. Its others are arbitrary, so whatever gathers elements
together leaves them out: a reduction, a matmul, a scatter, a lookup. Elements that a mask chose stay where
they were, and are counted only where their position matters.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import (
    Convolution,
    Iota,
    Map,
    Mask,
    Matmul,
    Node,
    Number,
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
from kernwright.compiler.ir.index import ONE, ZERO, Atom, Axis, Binary, Index, Shape, nonnegative
from kernwright.compiler.ir.varying import (
    Bordered,
    Chosen,
    Counter,
    Datum,
    Length,
    Unroll,
    extremes,
    has_data,
    indices_of,
    varying_in,
)
from kernwright.dtypes import DType
from kernwright.errors import Unsupported

_OPS = {"//": "floor_div", "%": "mod", "min": "minimum"}


def refusal(sizes: Iterable[Index], what: str) -> BaseException:
    """A size that only a counter changes is no trouble once its loop is unrolled."""
    atoms = varying_in(sizes)
    if counter := next((atom for atom in atoms if isinstance(atom, Counter)), None):
        return Unroll(counter.line, f"the loop's variable decides {what}", first_may_differ=True)
    return Unsupported(
        f"A tensor's values decide {what}.",
        "Keep the whole tensor, and mask it with torch.where.",
    )


def _mask_of(size: Index) -> Node | None:
    return size.atom.mask if isinstance(size.atom, Length) else None


def _all(conditions: Iterable[Node | None]) -> Node | None:
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(functools.partial(g.apply, "and"), given) if given else None


def _along(vector: Node, rank: int, axis: int) -> Node:
    return g.reshape(vector, (vector.size, *[ONE] * (rank - axis - 1)))


def _has_border(node: Node, axis: int, fill: Number) -> bool:
    if isinstance(node, Bordered):
        return (node.axis, node.fill) == (axis, fill)
    if isinstance(node, View) and not node.conditions and not node.lookups:
        source, at = node.inputs[0], places(node.shape)[axis]
        same = (
            n for n, each in enumerate(node.coordinates) if each == at and source.shape[n] == node.shape[axis]
        )
        return any(_has_border(source, own, fill) for own in same)
    is_cast = isinstance(node, Map) and node.op == "cast" and node.dtype.is_float
    return is_cast and _has_border(node.inputs[0], axis, fill)


class Padding:
    """Each node is padded once, so what two callers share stays shared."""

    def __init__(self) -> None:
        self.done: dict[Node, Node] = {}
        # For the sizes that no bound of their own has: that of a slice which was asked to be as long.
        self.limits: dict[Index, Index] = {}
        self.unchecked: set[Index] = set()
        self.live = functools.cache(self._live)
        self.value = functools.cache(self._value)
        self.counted = functools.cache(self._counted)
        self.positions = functools.cache(self._positions)

    def __call__(self, root: Node) -> Node:
        for node in topological([root], self.done):
            if node not in self.done:
                with from_line(node.line):
                    try:
                        self.done[node] = self._padded(node)
                    except Unsupported as error:
                        raise Unsupported(error.cause, error.remedy, error.line or node.line) from None
                self.done[self.done[node]] = self.done[node]
        return self.done[root]

    def largest(self, size: Index) -> Index:
        if not varying_in([size]):
            return size
        if (span := extremes(size)) is not None:
            return span[1]
        if size not in self.limits:
            raise refusal([size], "a size, and no tensor's length bounds it")
        self.unchecked.add(size)
        return self.limits[size]

    def excesses(self) -> Iterator[Node]:
        """True where a size is past the limit that was taken for it."""
        while self.unchecked:
            size = self.unchecked.pop()
            yield g.lt(g.cast(self.limits[size], DType.I64), self.value(size, ()))

    def _padded(self, node: Node) -> Node:
        inputs = tuple(self.done[source] for source in node.inputs)
        sizes = [size for each in (node, *node.inputs) for size in each.shape]
        if not varying_in(sizes) and not has_data(*indices_of(node)):
            return node if inputs == node.inputs else replace(node, inputs=inputs)
        shape = tuple(map(self.largest, node.shape))
        match node:
            case Chosen():
                return inputs[0]
            case Bordered():
                return inputs[0] if node.is_known else self._masked(node.inputs[0], [node.axis], node.fill)
            case View():
                return self._view(node, shape)
            case Scatter():
                return self._scatter(node, shape)
            case Iota():
                return g.expand(self.value(node.index, node.shape), shape)
            case Mask():
                return g.expand(self._holds(node.conditions, node.shape) or g.cast(True, DType.BOOL), shape)
            case Reduce():
                return self._reduce(node, shape)
            case Scan():
                inputs = (self._masked(node.inputs[0], [node.axis], g.identity(node.kind, node.dtype)),)
            case Matmul():
                a, b = node.inputs
                if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
                    b = g.expand(b, (*a.shape[:-2], a.shape[-1], b.shape[-1]))
                inputs = self._masked(a, [a.rank - 1], 0), self._masked(b, [b.rank - 2], 0)
            case Sort() if varying_in([node.inputs[0].shape[-1], node.shape[-1]]):
                raise refusal(sizes, "the length of what is sorted")
            case Convolution() if varying_in([*node.inputs[0].shape[1:], *node.inputs[1].shape]):
                raise refusal(sizes, "a size of a convolution")
        return replace(node, shape=shape, inputs=inputs)

    def _live(self, shape: Shape, axes: tuple[int, ...]) -> Node | None:
        """True at the real elements along these axes. It broadcasts to the padded shape."""
        tests = []
        for axis in (axis for axis in axes if varying_in([shape[axis]])):
            size = shape[axis]
            mask = _mask_of(size)
            vector = (
                self(mask) if mask else self._holds([size - 1 - places((size,))[0]], (size,), known=False)
            )
            assert vector
            tests.append(_along(vector, len(shape), axis))
        return _all(tests)

    def _masked(self, node: Node, axes: Sequence[int], fill: Number) -> Node:
        live = self.live(node.shape, tuple(axis for axis in axes if not _has_border(node, axis, fill)))
        return self(node) if live is None else g.cast(g.where(live, self(node), fill), node.dtype)

    def _counted(self, mask: Node) -> Node:
        """For each element under the mask, how many come before it."""
        return g.sub(g.scan("sum", g.cast(self(mask), DType.I64), 0), 1)

    def _positions(self, mask: Node) -> Node:
        """Where the first element under the mask lies, then the second, and so on."""
        return compacted(self(mask), self.counted(mask), g.full(self(mask).shape, 0, DType.I64))

    def _is_plain(self, index: Index, shape: Shape) -> bool:
        """Whether an index still says it once the shape is padded."""
        scattered = {
            axis for size, at in zip(shape, places(shape), strict=True) if _mask_of(size) for axis in at.axes
        }
        return not has_data(index) and scattered.isdisjoint(index.axes)

    def _moved(self, index: Index, shape: Shape) -> Index:
        return index.substitute(bind(shape, places(tuple(map(self.largest, shape)))))

    def _value(self, index: Index, shape: Shape, lookups: tuple[tuple[Axis, Node], ...] = ()) -> Node:
        """An index over the places of `shape` as an int64 tensor, with size 1 where it does not vary."""
        known = dict(lookups)

        def of_atom(atom: Atom) -> Node:
            if isinstance(atom, Datum):
                return self(atom.value)
            if isinstance(atom, Binary):
                left, right = (self.value(side, shape, lookups) for side in (atom.left, atom.right))
                return g.apply(_OPS[atom.op], left, right if atom.op == "min" else g.maximum(right, 1))
            assert isinstance(atom, Axis)
            if atom in known:
                return g.cast(known[atom], DType.I64)
            axis = places(shape).index(atom.index)
            return _along(self.counted(_mask_of(shape[axis])), len(shape), axis)

        def is_plain(part: Index) -> bool:
            return self._is_plain(part, shape) and known.keys().isdisjoint(part.axes)

        plain, terms = ZERO, []
        for monomial, factor in index.terms:
            if is_plain(term := Index({monomial: factor})):
                plain += term
                continue
            rest = Index({tuple(atom for atom in monomial if is_plain(atom.index)): factor})
            parts = [of_atom(atom) for atom in monomial if not is_plain(atom.index)]
            terms.append(functools.reduce(g.mul, parts + [self.value(rest, shape)] * (rest != 1)))
        if plain != 0 or not terms:
            used = [
                size if at.axes & plain.axes else ONE for size, at in zip(shape, places(shape), strict=True)
            ]
            terms.append(g.iota(tuple(map(self.largest, used)), self._moved(plain, shape)))
        return functools.reduce(g.add, terms)

    def _holds(self, conditions: Sequence[Index], shape: Shape, known: bool = True) -> Node | None:
        """Where none is negative. What is `known` of the real elements needs no test."""
        tests = []
        for condition in (each for each in conditions if not (known and nonnegative(each))):
            if self._is_plain(condition, shape):
                used = [
                    n if at.axes & condition.axes else ONE for n, at in zip(shape, places(shape), strict=True)
                ]
                tests.append(g.mask(tuple(map(self.largest, used)), self._moved(condition, shape)))
                continue
            falling = -Index(
                {monomial: factor for monomial, factor in condition.terms if monomial and factor < 0}
            )
            tests.append(g.lt(self.value(falling, shape), self.value(condition + falling + 1, shape)))
        return _all(tests)

    def _coordinates(
        self, node: View | Scatter, space: Shape, inside: Node | None
    ) -> tuple[list[Index], list[tuple[Axis, Node]]]:
        """Each that could leave the tensor becomes a lookup, which is 0 where its element is not real."""
        given = tuple((axis, self.done[source]) for axis, source in lookups_of(node))
        coordinates: list[Index] = []
        lookups: list[tuple[Axis, Node]] = []
        for at, size in zip(node.coordinates, node.inputs[0].shape, strict=True):
            largest, mask = self.largest(size), _mask_of(size)
            own = [axis for axis, place in enumerate(places(space)) if place.axes & at.axes]
            if mask and isinstance(at.atom, Axis) and own and space[own[0]] == size:
                coordinates.append(self._moved(at, space))
                continue
            is_looked_up = not at.axes.isdisjoint(node.lookups)
            is_within = not varying_in([size]) or (not is_looked_up and g.unproven(g.within(at, size)) == ())
            if not mask and not is_looked_up and is_within and self._is_plain(at, space):
                moved = self._moved(at, space)
                stays = g.unproven(g.within(moved, largest)) == ()
                if stays or (inside is None and not varying_in(space[axis] for axis in own)):
                    coordinates.append(moved)
                    continue
            value = self.value(at, space, given)
            if not is_within:
                value = g.where(g.lt(value, self.value(size, ())), value, -1)
            if real := _all([inside, self.live(space, tuple(range(len(space))))]):
                value = g.where(real, value, 0)
            value = _taken(self.positions(mask), value) if mask else value
            is_given = is_looked_up or any(type(atom) is Datum for atom in at.atoms())
            lookups.append((g.lookup_axis(len(coordinates), largest, is_safe=not is_given), value))
            coordinates.append(lookups[-1][0].index)
        return coordinates, lookups

    def _view(self, node: View, shape: Shape) -> Node:
        source, inside = self.done[node.inputs[0]], self._holds(node.conditions, node.shape)
        coordinates, lookups = self._coordinates(node, node.shape, inside)
        result = (
            g.gather(source, shape, coordinates, lookups) if lookups else g.view(source, shape, coordinates)
        )
        return result if inside is None else g.cast(g.where(inside, result, node.fill), node.dtype)

    def _scatter(self, node: Scatter, shape: Shape) -> Node:
        space, values = node.values.shape, self.done[node.values]
        coordinates, lookups = self._coordinates(node, space, None)
        masks = [
            self.live(space, tuple(range(len(space)))),
            self.done[node.inputs[2]] if node.is_masked else None,
        ]
        return g.scatter(
            self.done[node.inputs[0]],
            values,
            coordinates,
            lookups,
            node.combine,
            _all(masks),
            node.keeps_last,
        )

    def _reduce(self, node: Reduce, shape: Shape) -> Node:
        (source,), sizes = node.inputs, [node.inputs[0].shape[axis] for axis in node.axes]
        if node.kind == "m2" and varying_in(sizes):
            deviations = g.sub(source, g.div(g.reduce("sum", source, node.axes), node.length))
            return self(g.reduce("sum", g.mul(deviations, deviations), node.axes))
        if node.kind.startswith("arg") and (varying_in(sizes[1:]) or _mask_of(sizes[0])):
            raise refusal(sizes, "the positions that an argmax or an argmin counts")
        masked = self._masked(source, node.axes, g.identity(node.kind, source.dtype))
        return g.reduce(node.kind, masked, node.axes, node.window, node.dtype)


def _taken(vector: Node, index: Node) -> Node:
    lookup = g.lookup_axis(0, vector.size, is_safe=True)
    return g.gather(vector, index.shape, [lookup.index], [(lookup, index)])


def compacted(mask: Node, before: Node, base: Node) -> Node:
    """`base`, starting with the positions at which a vector is true, for as many as it has room."""
    lookup, fits = g.lookup_axis(0, base.size, is_safe=True), g.apply("and", mask, g.lt(before, base.size))
    positions = g.iota(mask.shape, places(mask.shape)[0])
    return g.scatter(base, positions, [lookup.index], [(lookup, g.where(fits, before, 0))], mask=fits)
