"""Lower the calls that are no operators: a loop's ends, integers that tensors give, and random words."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import sympy
from torch.utils._pytree import tree_leaves

from kernwright.compiler.frontend.calls import Call, Recording, Value
from kernwright.compiler.frontend.checks import out_of_range
from kernwright.compiler.frontend.operators import dtype_of
from kernwright.compiler.frontend.segments import TILE, Segments, Tiles, clamped, find_segments, tiled
from kernwright.compiler.frontend.sizes import Refined, Sizes, because
from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import Graph, Grouping, Input, Map, Node, View, places
from kernwright.compiler.ir.index import ONE, Index, Shape, nonnegative, smaller
from kernwright.compiler.ir.varying import (
    Chosen,
    Counter,
    Datum,
    Length,
    Unroll,
    extremes,
    has_data,
    varying_in,
)
from kernwright.compiler.passes import loops
from kernwright.compiler.passes.padding import Padding, refusal
from kernwright.dtypes import DType
from kernwright.errors import SourceLine, Unsupported
from kernwright.problem.model import Problem


class Lowering(Protocol):
    """The work on the other calls."""

    problem: Problem
    recording: Recording
    sizes: Sizes
    padding: Padding
    nodes: dict[Value, Node]
    checks: dict[Node, list[Node]]

    def shape(self, value: Value) -> Shape: ...
    def node(self, value: Value) -> Node: ...
    def argument(self, argument: Any) -> Any: ...
    def forget(self, values: Iterable[Value]) -> None: ...
    def needed_checks(
        self, checks: Mapping[Node, list[Node]], outputs: Collection[Node]
    ) -> tuple[Node, ...]: ...


@dataclass
class _Open:
    """A loop whose body is being lowered. `outside` are the values from before it."""

    begin: Call
    counter: Counter
    outside: set[Value]
    checks_before: set[Node]
    data: dict[Any, Index]
    # Where a tensor gives the trips, their number. The counter runs on to the most that there can be.
    length: Index | None
    segments: Segments | None
    # Where the counter counts these, and not the sequences.
    tiles: Tiles | None
    state: list[Input] = field(default_factory=list)
    first: dict[str, Node] = field(default_factory=dict)
    # What must hold for an iteration to do anything, and the values that it makes before it knows.
    tests: list[Node] = field(default_factory=list)
    untested: set[Value | None] = field(default_factory=set)


def _half_skipped(line: SourceLine | None) -> Unsupported:
    return Unsupported(
        "A tensor's values decide whether this loop skips half an iteration, or a result that it collects.",
        "Test before the iteration changes anything, and write into a tensor. Or use torch.where.",
        line,
    )


class Structure:
    """A method for each kind of call, which takes the call's arguments."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering, self.sizes, self.recording = lowering, lowering.sizes, lowering.recording
        self.open: list[_Open] = []
        self.data: dict[Any, Index] = {}
        self.required: set[sympy.Basic] = set()
        self.length_bounds: dict[str, Index] = {}
        # For `end - start`, the length of the slice between them.
        self.same_sizes: dict[Index, Index] = {}
        self.line: SourceLine | None = None
        self.names = (f"@state{number}" for number in itertools.count())

    def lower(self, call: Call) -> None:
        self.line = call.line
        getattr(self, call.name)(call, **call.arguments)

    def index(self, number: Any) -> Index:
        return Index.of(self.lowering.argument(number))

    def define(self, symbol: sympy.Symbol, index: Index) -> None:
        self.sizes.varying[self.recording.symbols[symbol].name] = index

    def item(self, call: Call, value: Value, integer: sympy.Symbol) -> None:
        node = self.lowering.node(value)
        number = Datum(value=g.reshape(g.cast(node, DType.I64), ()))
        self.define(integer, self.data.setdefault(node, number.index))

    def count(self, call: Call, value: Value, integer: sympy.Symbol) -> None:
        node = self.lowering.node(value)
        if varying_in(node.shape):
            raise refusal(node.shape, "the length of a mask that chooses elements")
        mask = g.reshape(node, (node.size,))
        total = g.reshape(g.reduce("sum", g.cast(mask, DType.I64), [0]), ())
        length = Length(value=total, most=node.size, mask=mask)
        self.define(integer, self.data.setdefault((node, "count"), length.index))

    def span(self, call: Call, start: Any, stop: Any, size: Any, integers: list[sympy.Symbol]) -> None:
        """A slice's start and length. As in Python, a computed bound is clamped, or counts from the end."""
        start, stop, size = map(self.index, (start, stop, size))
        widest = extremes(size)
        if widest is None:
            raise refusal([size], "a size, and no tensor's length bounds it")

        def inside(bound: Index) -> Node:
            value = g.cast(bound, DType.I64)
            return value if bound in (0, size) else clamped(value, size)

        def length(key: object, value: Node, most: Index) -> Index:
            return self.data.setdefault(key, Length(value=value, most=most).index)

        first, last, most = inside(start), inside(stop), widest[1]
        are_exact = [bound == 0 or self._require_within(bound, size) for bound in (start, stop)]
        # Then every tensor's slice between these bounds has one length.
        clamp = None if all(are_exact) else size
        if not varying_in([stop - start]) and nonnegative(stop - start - 1):
            most = smaller(most, stop - start)
        self.lowering.padding.limits.setdefault(stop - start, most)
        self.define(integers[0], start if start == 0 else length((start, clamp), first, widest[1]))
        extent = last if start == 0 else g.maximum(g.sub(last, first), 0)
        self.define(integers[1], length((start, stop, clamp), extent, most))
        if clamp is None and start != 0:
            self.same_sizes.setdefault(stop - start, self.index(integers[1]))

    def _require_within(self, bound: Index, size: Index) -> bool:
        """A length or an offset that an argument holds is checked as an index is. Says whether it is one."""
        source = bound.atom.value if type(bound.atom) is Datum else None
        while isinstance(source, View) or (isinstance(source, Map) and source.op == "cast"):
            source = source.inputs[0]
        if varying_in([size]) or not isinstance(source, Input) or source.name not in self.recording.arguments:
            return False
        self.length_bounds[source.name] = smaller(self.length_bounds.get(source.name, size), size)
        self.lowering.checks |= {
            each: [] for each in out_of_range(g.mask((), bound, size - bound), self.line)
        }
        return True

    def offsets(self, call: Call, **_: Any) -> None:
        """Only says what `find_segments` looks for."""

    def only_if(self, call: Call, test: Value | sympy.Basic, answer: bool) -> None:
        loop = self.open[-1]
        holds = self.lowering.node(test) if isinstance(test, Value) else g.cast(self._truth(test), DType.BOOL)
        loop.tests.append(holds if answer else g.apply("not", holds))
        before = list(itertools.takewhile(lambda each: each is not call, self._later(loop.begin)))
        state = set(loop.begin.results)
        for each in before:
            loop.untested.update(each.results)
            if any(isinstance(leaf, Value) and leaf in state for leaf in tree_leaves(each.arguments)):
                if not (each.operator == "item" or getattr(each.operator, "is_view", False)):
                    raise _half_skipped(call.line)
                state.update(each.results)

    def chosen(self, call: Call, value: Value) -> None:
        (result,), node = call.results, self.lowering.node(value)
        assert result
        self.lowering.nodes[result] = Chosen(self.lowering.shape(result), node.dtype, (node,))

    def philox(self, call: Call, counter: Value, seed: Value) -> None:
        (result,), lowering = call.results, self.lowering
        assert result
        lowering.nodes[result] = g.apply("philox", lowering.node(counter), lowering.node(seed))

    def grouping(self, call: Call, keys: Value) -> None:
        (result,), node = call.results, self.lowering.node(keys)
        assert result
        shape, node = self.lowering.shape(result), g.cast(node, DType.I64) if node.dtype.size < 4 else node
        self.sizes.require_nonnegative((1 << 30) - node.size, "positions in groups have 32 bits")
        self.lowering.nodes[result] = Grouping(shape, DType.I32, (node,), shape[0] - 2 * node.size)

    def require(self, call: Call, condition: sympy.Basic) -> None:
        """What PyTorch would raise on. On a counter alone, it is a condition on the dims."""
        for part in (each for each in sympy.And.make_args(condition) if each not in self.required):
            self.required.add(part)
            is_ordering = part.is_Relational and part.rel_op not in ("==", "!=")
            if is_ordering and not has_data(gap := self._gap(part)):
                self.sizes.require_nonnegative(gap, because(call.line))
                continue
            holds = g.cast(self._truth(part), DType.BOOL)
            self.lowering.checks |= {each: [] for each in out_of_range(holds, call.line)}

    def _gap(self, relation: sympy.Rel) -> Index:
        """Not negative where an ordering holds."""
        gap = self.index(relation.lhs) - self.index(relation.rhs)
        return (-gap if "<" in relation.rel_op else gap) - ("=" not in relation.rel_op)

    def _truth(self, condition: sympy.Basic) -> Node | bool:
        if isinstance(condition, sympy.Not | sympy.Ne):
            inner = self._truth(
                condition.args[0] if isinstance(condition, sympy.Not) else sympy.Eq(*condition.args)
            )
            return not inner if isinstance(inner, bool) else g.apply("not", inner)
        if isinstance(condition, sympy.And | sympy.Or):
            decisive, parts = isinstance(condition, sympy.Or), list(map(self._truth, condition.args))
            nodes = [part for part in parts if isinstance(part, Node)]
            if any(part is decisive for part in parts) or not nodes:
                return any(part is decisive for part in parts) == decisive
            return functools.reduce(functools.partial(g.apply, "or" if decisive else "and"), nodes)
        gap = self._gap(condition)
        if isinstance(condition, sympy.Eq) and self.sizes.settles(gap, self.line):
            return True
        rest = g.unproven([gap, -gap] if isinstance(condition, sympy.Eq) else [gap])
        return g.mask((), *rest) if rest else rest is not None

    def begin(
        self, call: Call, counter: sympy.Symbol, trips: Any, length: sympy.Symbol | None, first: list[Any]
    ) -> None:
        lowering, count, real = self.lowering, self.index(trips), None
        if length is not None:
            asked, count = g.maximum(g.cast(count, DType.I64), 0), self._most_trips(call, counter)
            self.define(length, real := Length(value=asked, most=count).index)
            lowering.checks |= {each: [] for each in out_of_range(g.le(asked, count), call.line)}
        self.sizes.require_nonnegative(count - 1, f"a loop runs at least once: {because(call.line)}")
        segments, tiles = find_segments(self.recording.calls, counter), None
        if real is not None or (segments and segments.offsets not in lowering.nodes):
            segments = None
        if (
            segments
            and counter not in self.sizes.untiled
            and not varying_in([size := self.index(segments.size)])
        ):
            tiles = Tiles(self._offsets(segments, count), size)
            lowering.checks |= {each: [] for each in out_of_range(tiles.fits, call.line)}
        name = f"@step{len(self.open) + 1 if self.open else ''}"
        loop = _Open(
            call,
            Counter(name, trips=tiles.count if tiles else count, line=call.line),
            set(lowering.nodes),
            set(lowering.checks),
            dict(self.data),
            real,
            segments,
            tiles,
        )
        self.open.append(loop)
        sequence = tiles and Length(value=tiles.sequence(loop.counter), most=count - 1)
        self.define(counter, (sequence or loop.counter).index)
        for value, given in zip(call.results, first, strict=True):
            assert value
            shape, dtype = self._fixed_shape(value), dtype_of(value.dtype)
            loop.state.append(state := Input(shape, dtype, (), next(self.names), True))
            start = g.expand(g.cast(lowering.argument(given), dtype), shape)
            loop.first[state.name], lowering.nodes[value] = lowering.padding(start), state

    def _offsets(self, segments: Segments, trips: Index) -> Node:
        offsets = self.lowering.node(segments.offsets)
        self.sizes.require_nonnegative(offsets.size - segments.shift - trips - 1, because(self.line))
        return g.narrow(offsets, 0, Index.of(segments.shift), trips + 1)

    def _most_trips(self, begin: Call, counter: sympy.Symbol) -> Index:
        """After these, the counter would have walked off a tensor that it indexes."""

        def is_fixed(*numbers: sympy.Basic) -> bool:
            return all(
                self.recording.symbols[s].name in self.sizes.dims for n in numbers for s in n.free_symbols
            )

        limits = []
        for call in (call for call in self._later(begin) if call.name in ("select", "select_scatter")):
            at, size = (
                sympy.sympify(call.arguments["index"]),
                call.arguments["self"].shape[call.arguments["dim"]],
            )
            at, divisor = at.args if type(at).__name__ == "FloorDiv" else (at, sympy.S.One)
            step, rest = at.coeff(counter), at.subs(counter, 0)
            if step in (1, -1) and at == step * counter + rest and is_fixed(size, divisor):
                limits.append(self.index(size * divisor - (rest if step == 1 and is_fixed(rest) else 0)))
        if not limits:
            raise Unsupported(
                "A tensor's values decide the length of this loop, and nothing bounds it.",
                "Index a tensor with its variable, or loop over a dim and mask with torch.where.",
            )
        return functools.reduce(smaller, limits)

    def _fixed_shape(self, value: Value) -> tuple[Index, ...]:
        shape = self.lowering.shape(value)
        if varying_in(shape):
            raise refusal(
                [*shape, self.open[-1].counter.index], "the shape of a tensor that outlives an iteration"
            )
        return shape

    def _later(self, call: Call) -> Iterator[Call]:
        calls = self.recording.calls
        yield from calls[next(place for place, each in enumerate(calls) if each is call) + 1 :]
        yield Call("return", {"values": [self.recording.returned, self.recording.written]}, (), None)

    def end(self, call: Call, counter: sympy.Symbol, following: list[Value], added: list[Any]) -> None:
        lowering, loop = self.lowering, self.open[-1]

        def output(value: Value) -> Node:
            self._fixed_shape(value)
            return finished(g.cast(lowering.node(value), dtype_of(value.dtype)))

        @functools.cache
        def tile() -> tuple[Index, Index, Index]:
            assert loop.tiles and loop.segments
            length = self.index(loop.segments.length)
            return length, *loop.tiles.rows(loop.counter, length)

        def finished(node: Node) -> Node:
            if loop.tiles and node not in loop.state:
                write = tiled(node, *tile())
                if write is None or not isinstance(write.inputs[0], Input):
                    self.sizes.untiled.add(counter)
                    raise Refined
                node = write
            return lowering.padding(node)

        outputs = {state.name: output(value) for state, value in zip(loop.state, following, strict=True)}
        # The name of the output that each value which is used after the loop then is.
        after = {value: state.name for state, value in zip(loop.state, following, strict=True)}
        inside = {value for value in lowering.nodes if value not in loop.outside and value.data is None}
        stacks, written = {}, loop.state
        uncounted = Unroll(loop.counter.line, "a tensor gives its length")
        for later in self._later(call):
            if later.operator == "stacked" and later.arguments["counter"] == counter:
                _, value, axis, backwards, *start = later.arguments.values()
                if backwards and loop.length is not None:
                    raise uncounted
                stacks[later.results[0]] = name = next(self.names)
                if start:
                    outputs[name] = finished(self._concatenated(name, value, axis, backwards))
                    loop.first[name] = g.full(outputs[name].shape, 0, outputs[name].dtype)
                    whole = outputs[name].inputs[0]
                    assert loop.segments and isinstance(whole, Input)
                    written, added = [*written, whole], [*added, loop.segments.length]
                else:
                    outputs[name] = loops.stacked(name, output(value), loop.counter, axis, backwards)
                continue
            for value in (each for each in tree_leaves(later.arguments) if isinstance(each, Value)):
                if value in inside and value not in after:
                    if loop.length is not None:
                        raise uncounted
                    after[value] = next(self.names)
                    outputs[after[value]] = output(value)
        own = {
            each: lowering.checks.pop(each)
            for each in list(lowering.checks)
            if each not in loop.checks_before
        }
        checks = lowering.needed_checks(
            own, [*outputs.values(), *(lowering.padding(lowering.node(value)) for value in loop.outside)]
        )
        body = Graph(lowering.problem, outputs, checks, (), self.sizes.equalities())
        if loop.tests and (
            outputs.keys() - {s.name for s in written} or loop.untested.intersection(following)
        ):
            raise _half_skipped(call.line)
        # An earlier test guards the indices of a later one.
        for test in reversed(loop.tests):
            body = self._with_nothing_skipped(
                loops.guarded(body, lowering.padding(test), written, loop.counter), test, added
            )
        if loop.length is not None:
            is_real = lowering.padding(g.mask((), loop.length - 1 - loop.counter.index))
            body = loops.guarded(body, is_real, loop.state, loop.counter)
        closed = loops.close(body, loop.counter, loop.first, may_meet=not loop.segments)
        lowering.forget(inside)
        self.data = loop.data
        lowering.nodes |= {value: closed.outputs[name] for value, name in (after | stacks).items() if value}
        lowering.checks |= {each: [] for each in closed.checks}
        if loop.length is not None and stacks:
            lowering.checks |= {each: [] for each in out_of_range(g.mask((), loop.length - 1), call.line)}
            for value in filter(None, stacks):
                shape = lowering.shape(value)
                lowering.nodes[value] = g.view(lowering.nodes[value], shape, places(shape))
        self.open.pop()

    def _with_nothing_skipped(self, body: Graph, test: Node, added: Collection[Any]) -> Graph:
        """Offsets count the `added` lengths of all iterations, so those of a skipped one must be 0."""
        for length in map(self.index, added):
            holds = g.apply("or", test, g.mask((), -length, length))
            checks = map(self.lowering.padding, out_of_range(holds, self.line))
            body = replace(body, checks=(*body.checks, *checks))
        return body

    def _concatenated(self, name: str, value: Value, axis: int, backwards: bool) -> Node:
        """Each sequence's result lies where the sequence did, so the offsets must span their dim."""
        loop, lowering = self.open[-1], self.lowering
        if backwards or not loop.segments or lowering.shape(value)[axis] != self.index(loop.segments.length):
            raise refusal([*lowering.shape(value), loop.counter.index], "the shape of a concatenation")
        node, size = g.cast(lowering.node(value), dtype_of(value.dtype)), self.index(loop.segments.size)
        spans = [call.arguments for call in self.recording.calls if call.operator == "span"]
        start = next(span["start"] for span in spans if span["integers"][0] == loop.segments.start)
        for other in (self.index(span["size"]) for span in spans if span["start"] == start):
            self.sizes.require_nonnegative(other - size, because(self.line))
        offsets = self._offsets(loop.segments, loop.counter.trips - (size // TILE if loop.tiles else 0))
        ends = g.view(offsets, (ONE * 2,), [places((ONE * 2,))[0] * (offsets.size - 1)])
        rises = g.le(*(g.narrow(offsets, 0, ONE * shift, offsets.size - 1) for shift in (0, 1)))
        reaches = g.eq(g.cast(ends, DType.I64), g.iota(ends.shape, places(ends.shape)[0] * size))
        checks = [*out_of_range(reaches, self.line), *out_of_range(rises, self.line)]
        lowering.checks |= {each: [] for each in checks}
        loop.checks_before.update(checks)
        whole, at = Input(g.replaced(node.shape, axis, size), node.dtype, (), name), places(node.shape)
        return g.scatter(whole, node, g.replaced(at, axis, self.index(loop.segments.start) + at[axis]))

    def stacked(self, call: Call, **_: Any) -> None:
        """The end of its loop has made it."""
