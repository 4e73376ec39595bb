"""Keep a Python loop a loop. Its body runs a few times with one symbolic counter, and must do the same.

A tensor that one iteration makes and the next reads is carried. If the iterations differ in anything else, or
the counter decides anything in Python, `Unroll` has the reference traced again with that loop unrolled.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import sympy
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from kernwright.compiler.frontend import branches, bytecode, paths
from kernwright.compiler.frontend.calls import Call, Value, current_line, symbolic
from kernwright.compiler.frontend.python_state import Made, Snapshot, outlives
from kernwright.compiler.frontend.tape import Again, Tape, unwrapped
from kernwright.compiler.ir.varying import Unroll
from kernwright.errors import SourceLine, Unsupported

# A loop of a fixed length is unrolled unless it is this long.
SHORTEST_KEPT = 32


@dataclass(eq=False)
class _Loop:
    counter: torch.SymInt
    trips: int | torch.SymInt
    line: SourceLine | None
    # The frame that takes its items, and where that stands. Those of a `zip` share it.
    taker: tuple[FrameType, int]
    # Where a tensor gives the trips: their number, which is not negative, as a size.
    length: torch.SymInt | None
    iterations: list[list[Call]] = field(default_factory=list)
    # For an integer that iterations add up: the sum of the earlier ones. `opening` reads it.
    totals: dict[sympy.Symbol, sympy.Symbol] = field(default_factory=dict)
    opening: list[Call] = field(default_factory=list)
    # Its path through the body: the answers to the tests that fork, and how many this iteration has had.
    answers: list[bool] = field(default_factory=list)
    asked: int = 0
    # The tape's count of integers where an iteration starts.
    integers_made: int = 0
    # Python's symbolic integers at the latest test, and whether any grows after that.
    at_test: dict[str, str] = field(default_factory=dict)
    adds_after_test: bool = False

    def differs(self) -> Unroll:
        reason = "its iterations differ in more than the tensors that one hands to the next"
        return Unroll(self.line, reason, first_may_differ=True)


class Loops:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.unrolled, self.repeats = tape, tape.approach.unrolled, tape.approach.repeats
        self.open: list[_Loop] = []
        self.kept: list[_Loop] = []
        # For what an iteration made: its loop, the iteration's number, and the same value of the last one.
        self.origins: dict[Value, tuple[_Loop, int, Value]] = {}
        self.lines_unrolled: set[SourceLine | None] = set()
        # By their counters, the loops that fill a list as far as a tensor's values decide.
        self.collecting: dict[sympy.Symbol, SourceLine | None] = {}
        self.has_users_loop = self.has_items = False
        tape.on_test = self.answer

    def answer(self, test: sympy.Basic | torch.Tensor) -> bool | None:
        """To a test of a tensor's values, on the current path through the loop around it."""
        if current_line() is None or not branches.is_branching() or branches.required_answer() is not None:
            return None
        if isinstance(test, torch.Tensor) and getattr(unwrapped(test), "constant", None) is not None:
            return None
        around, known = branches.innermost_loop(), self.tape.approach.branching
        is_own = bool(self.open) and self.open[-1].line == around
        if around and not is_own and around not in known:
            known.add(around)
            self.tape.ask_for_stand_ins(None)
            raise Again
        if not self.open:
            return None
        loop = self.open[-1]
        if loop.line not in known:
            known.add(loop.line)
            raise Again
        if not is_own or (answer := branches.skipping_answer()) is None:
            if loop.asked == paths.MOST_PATHS:
                raise paths.too_many_paths(loop.line)
            loop.answers += [True] * (loop.asked == len(loop.answers))
            answer, loop.asked = loop.answers[loop.asked], loop.asked + 1
        given = self.tape.value_of(test.reshape(()).bool()) if isinstance(test, torch.Tensor) else test
        self.tape.note("only_if", test=given, answer=answer)
        loop.at_test = _symbolic_integers(loop.taker[0])
        return answer

    def keeps(self, trips: int | torch.SymInt) -> bool:
        size = sympy.sympify(symbolic(trips))
        if self.repeats == 0 or current_line() in self.unrolled:
            return False
        if self.tape.varies(size):
            return self.tape.is_data(size)
        shortest = 1 if current_line() in self.tape.approach.branching else SHORTEST_KEPT
        return bool(size >= shortest) if size.is_Integer else bool(trips.node.hint >= 1)  # type: ignore[union-attr]

    def count(self, trips: int | torch.SymInt, is_users: bool = True) -> Iterator[Any]:
        """In place of `range(trips)`."""
        frame = sys._getframe(1)
        while frame.f_code.co_name.startswith("_each") and frame.f_back:
            frame = frame.f_back
        if bytecode.instruction_of(frame) == "UNPACK_SEQUENCE":
            yield from range(int(trips))
            return
        if not self.keeps(trips):
            if self.tape.is_data(trips) and (reason := self.unrolled.get(current_line())):
                raise Unsupported(
                    f"A tensor's values give this loop's length, but it has to be unrolled, since {reason}.",
                    "Let every iteration do the same, and start from tensors, as in acc = x.new_zeros(()).",
                    current_line(),
                )
            self.lines_unrolled.add(current_line())
            yield from self._unrolled(int(trips))
        elif (
            current_line() in self.tape.approach.peeled
            and not self.tape.varies(trips)
            and self.keeps(trips - 1)
        ):
            yield 0
            yield from (counter + 1 for counter in self._kept(trips - 1, frame, is_users))
        else:
            yield from self._kept(trips, frame, is_users)

    def _kept(self, trips: int | torch.SymInt, frame: FrameType, is_users: bool) -> Iterator[torch.SymInt]:
        taker, tape = (frame, frame.f_lasti), self.tape
        if self.open and self.open[-1].taker == taker:
            yield from self._beside(self.open[-1], trips)
            return
        self.has_users_loop |= is_users
        traced: dict[_Loop, list[Call]] = {}
        pending: list[list[bool]] = [[]]
        while pending:
            length, given = tape.integer(least=0) if tape.varies(trips) else None, pending.pop()
            loop = _Loop(tape.integer(least=0), trips, current_line(), taker, length, answers=[*given])
            traced[loop] = yield from self._path(loop)
            tape.calls.extend(traced[loop])
            self.kept.append(loop)
            pending += [[*loop.answers[:n], False] for n in range(len(given), len(loop.answers))]
            if len(traced) + len(pending) > paths.MOST_PATHS:
                raise paths.too_many_paths(loop.line)
        if loop.line in tape.approach.branching:
            earlier = paths.reads_of_first_values([*traced.values()])
            for calls in (tape.calls, *traced.values()):
                calls[:] = [earlier.get(id(call), call) for call in calls]
        if len(traced) > 1:
            yield from self._each_path_again(traced)

    def _path(self, loop: _Loop) -> Generator[torch.SymInt, None, list[Call]]:
        tape, frame = self.tape, loop.taker[0]
        is_conditional = loop.line in tape.approach.branching or tape.is_data(loop.trips)
        before = Snapshot(tape) if is_conditional else None
        guards, loop.integers_made = len(tape.shapes.guards), tape.integers_made
        tape.counters.add(symbolic(loop.counter))
        for _ in range(self.repeats):
            numbers = _plain_numbers(frame.f_locals)
            loop.iterations.append((yield from self._iteration(loop)))
        if numbers != _plain_numbers(frame.f_locals):
            raise Unroll(loop.line, "it changes a Python number")
        loop.adds_after_test = not loop.at_test.items() <= _symbolic_integers(frame).items()
        try:
            calls = self._folded(loop)
        except Unroll:
            if len(tape.shapes.guards) > guards:
                tape.know_guards_from_the_start()
            raise
        if before:
            self._require_reproduced(loop, calls, before)
        return calls

    def _require_reproduced(self, loop: _Loop, calls: Sequence[Call], before: Snapshot) -> None:
        carried = [*zip(calls[0].arguments["first"], calls[-1].arguments["following"], strict=True)]
        own = {value for value, origin in self.origins.items() if origin[0] is loop}
        before.require_reproduced(Made(own, carried, self.origins.keys() - own), loop.line)
        if before.has_collected or (not carried and bytecode.is_in_comprehension(loop.taker[0])):
            self.collecting[symbolic(loop.counter)] = loop.line

    def _iteration(self, loop: _Loop) -> Generator[torch.SymInt, None, list[Call]]:
        tape, start, known = self.tape, len(self.tape.calls), self.tape.known
        tape.integers_made, tape.known, loop.asked = loop.integers_made, dict(known), 0
        self.open.append(loop)
        yield loop.counter
        if self.open.pop() is not loop:
            raise Unroll(loop.line, "it is left early, or runs in turn with another")
        calls, tape.calls[start:], tape.known = tape.calls[start:], [], known
        return calls

    def _each_path_again(self, traced: Mapping[_Loop, list[Call]]) -> Iterator[torch.SymInt]:
        """Only to compare. Afterwards, Python's tensors stand for the values that they had before."""
        tape, made, loops, repeated = self.tape, self.tape.integers_made, [*traced.values()], []
        paths.require_own_rows(loops)
        for loop in traced:
            repeated.append((yield from self._iteration(loop)))
        twins = paths.twins_of(loops, repeated, _is_same)
        tape.values = {key: (tensor, twins.get(value, value)) for key, (tensor, value) in tape.values.items()}
        tape.integers_made = made

    def why_unrolled(self, line: SourceLine | None) -> str:
        """In words, if a loop at this line was."""
        reason = self.unrolled.get(line) or self.unrolled.get(None)
        if not line or not reason or line not in self.unrolled.keys() | self.lines_unrolled:
            return ""
        return f"the loop at {line.file}:{line.number} is unrolled, since {reason}"

    def _beside(self, loop: _Loop, trips: int | torch.SymInt) -> Iterator[torch.SymInt]:
        if trips != loop.trips:
            raise Unroll(loop.line, "it takes its items from sequences of different lengths")
        while self.open and self.open[-1].taker == loop.taker:
            yield self.open[-1].counter

    def _unrolled(self, trips: int) -> Iterator[int]:
        """One that would be too long is refused after its first iteration."""
        start, line = len(self.tape.calls), current_line()
        for number in range(trips):
            if number == 1 and (len(self.tape.calls) - start) * trips > self.tape.most_calls:
                reason = self.unrolled.get(line) or self.unrolled.get(None, "its length varies")
                raise Unsupported(
                    f"This loop has to be unrolled, since {reason}. "
                    f"That takes more than {self.tape.most_calls} operators.",
                    "Let every iteration do the same to its tensors, or pass smaller --dims.",
                    line,
                )
            yield number

    def _folded(self, loop: _Loop) -> list[Call]:
        """The last iteration, reading carried values where it read those of the one before."""
        # PyTorch's caches spare later iterations some of its requirements.
        runs = [[call for call in calls if call.operator != "require"] for calls in loop.iterations]
        counter = symbolic(loop.counter)
        if not runs[0] or len({len(calls) for calls in runs}) > 1:
            raise loop.differs()
        for calls in zip(*runs, strict=True):
            if len({(call.operator, *map(_form, call.results)) for call in calls}) > 1:
                raise loop.differs()
            for number, call in enumerate(calls):
                pairs = zip(call.results, calls[-1].results, strict=True)
                self.origins |= {value: (loop, number, last) for value, last in pairs if value and last}
        carried: dict[tuple[Any, Value], Value] = {}
        body = []
        for calls in zip(*runs, strict=True):
            flat = [tree_flatten(call.arguments) for call in (self._in_order(calls), *calls[1:])]
            if any(structure != flat[0][1] for _, structure in flat):
                raise loop.differs()
            leaves = [self._argument(loop, each, carried) for each in zip(*(f[0] for f in flat), strict=True)]
            body.append(replace(calls[-1], arguments=tree_unflatten(leaves, flat[0][1])))
        for place, call in enumerate(loop.iterations[0]):
            body[place:place] = [call] * (call.operator == "require")
        first, following = ([pair[side] for pair in carried] for side in (0, 1))
        added = [*loop.totals] * loop.adds_after_test
        head = {"counter": counter, "trips": symbolic(loop.trips), "length": symbolic(loop.length)}
        return [
            Call("begin", head | {"first": first}, (*carried.values(),), loop.line),
            *loop.opening,
            *body,
            Call("end", {"counter": counter, "following": following, "added": added}, (), loop.line),
        ]

    def _in_order(self, calls: Sequence[Call]) -> Call:
        """The first of them. Python has turned `0 + x` round, where later iterations have `total + x`."""
        first, given, last = calls[0], calls[0].arguments, calls[-1].arguments
        if (
            first.name not in ("add", "mul")
            or given.get("alpha", 1) != 1
            or not isinstance(last["other"], Value)
        ):
            return first
        origin = self.origins.get(last["self"])
        if isinstance(given["other"], int | float) and origin and origin[1] == len(calls) - 2:
            return replace(first, arguments=given | {"self": given["other"], "other": given["self"]})
        return first

    def _argument(self, loop: _Loop, given: Sequence[Any], carried: dict[tuple[Any, Value], Value]) -> Any:
        """`given` is one argument of one call, in each iteration."""
        first, last = given[0], given[-1]
        origins = [self.origins.get(each) if isinstance(each, Value) else None for each in given]
        ages = [
            (number - each[1], each[2]) if each and each[0] is loop else None
            for number, each in enumerate(origins)
        ]
        if not any(ages) and all(_is_same(each, last) for each in given):
            return last
        if all(isinstance(each, int | sympy.Expr) for each in given):
            return self._running(loop, given)
        if ages[-1] and ages[-1][0] == 0 and len(set(ages)) == 1:
            return last
        is_start = isinstance(first, Value | int | float) and not ages[0]
        if not (is_start and ages[-1] and ages[-1][0] == 1 and len(set(ages[1:])) == 1):
            raise loop.differs()
        if isinstance(first, Value) and first.dtype != last.dtype:
            raise Unroll(loop.line, "a tensor that it carries changes its dtype", first_may_differ=True)
        return carried.setdefault((first, ages[-1][1]), Value(last.shape, last.dtype, last.contiguous))

    def _running(self, loop: _Loop, given: Sequence[Any]) -> sympy.Expr:
        """An integer that grows as in `start += lengths[b]`, from the sums of those lengths."""
        steps = {sympy.expand(later - earlier) for earlier, later in itertools.pairwise(given)}
        step, read = (
            steps.pop(),
            {c.arguments["integer"]: c for c in loop.iterations[-1] if c.operator == "item"},
        )
        factors = {each: step.coeff(each) for each in sorted(step.free_symbols & read.keys(), key=str)}
        is_linear = sympy.expand(step - sum(each * factor for each, factor in factors.items())) == 0
        if steps or not is_linear or self.tape.varies(*factors.values()):
            raise loop.differs()
        for integer in (each for each in factors if each not in loop.totals):
            offsets = self.tape.offsets(self.tape.tensor_of(self._vector_of(loop, read[integer])))
            start = len(self.tape.calls)
            loop.totals[integer] = symbolic(offsets.select(0, loop.counter).item())
            loop.opening += self.tape.calls[start:]
            del self.tape.calls[start:]
        return given[0] + sum(factor * loop.totals[each] for each, factor in factors.items())

    def _vector_of(self, loop: _Loop, item: Call) -> Value:
        """The one from before the loop, of which the iteration reads its own element."""
        makers = {value: call for calls in loop.iterations for call in calls for value in call.results}
        call = makers.get(item.arguments["value"])
        if call and call.name == "select" and call.arguments["index"] == symbolic(loop.counter):
            vector: Value = call.arguments["self"]
            if vector not in makers and len(vector.shape) == 1:
                return vector
        raise loop.differs()

    def joined(self, name: str, tensors: Any, dim: int = 0, **others: Any) -> Any:
        """`stack` or `cat` of a list with one tensor from each iteration of a loop, and perhaps others."""
        dim = others.pop("axis", dim)
        if others or not self.kept or not isinstance(tensors, list | tuple):
            return NotImplemented
        origins = [self.origins.get(self.tape.value_of(tensor)) for tensor in tensors]
        parts: list[torch.Tensor] = []
        place, forwards = 0, list(range(self.repeats))
        while place < len(tensors):
            run, tensor = origins[place : place + self.repeats], tensors[place]
            numbers = [each[1] for each in run if each and run[0] and each[::2] == run[0][::2]]
            if run[0] and run[0][0] not in self.open and numbers in (forwards, forwards[::-1]):
                parts.append(self._stacked(name, tensor, run[0], dim, numbers != forwards))
                place += self.repeats
            else:
                parts.append(tensor.unsqueeze(dim) if name == "stack" else tensor)
                place += 1
        if len(parts) == len(tensors):
            return NotImplemented
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def _stacked(
        self, name: str, like: torch.Tensor, origin: tuple[_Loop, int, Value], dim: int, backwards: bool
    ) -> torch.Tensor:
        loop, _, value = origin
        axis = dim % (like.dim() + (name == "stack"))
        shape = *like.shape[:axis], loop.trips if loop.length is None else loop.length, *like.shape[axis:]
        arguments = {"counter": symbolic(loop.counter), "value": value, "axis": axis, "backwards": backwards}
        if name == "cat" and (span := self._span_as_long_as(value.shape[axis])):
            # Together they are as long as what they were sliced from.
            whole = self.tape.shapes.create_symintnode(sympy.sympify(span["size"]), hint=None)
            shape = *like.shape[:axis], whole, *like.shape[axis + 1 :]
            return self.tape.made("stacked", arguments | {"start": span["integers"][0]}, shape, like.dtype)
        result = self.tape.made("stacked", arguments, shape, like.dtype)
        return result if name == "stack" else result.flatten(axis, axis + 1)

    def _span_as_long_as(self, size: sympy.Expr) -> Mapping[str, Any] | None:
        spans = (call.arguments for call in self.tape.calls if call.operator == "span")
        return next((s for s in spans if size in (s["integers"][1], s["stop"] - s["start"])), None)

    def require_closed(self, calls: Sequence[Call], results: Sequence[Value]) -> None:
        """After a loop, only its last values may be used."""
        if self.open:
            raise Unroll(self.open[-1].line, "it is left early")
        joined = {call.arguments["counter"] for call in calls if call.operator == "stacked"}
        for counter in self.collecting.keys() - joined:
            raise outlives("a list that it does not stack or concatenate", self.collecting[counter])
        # The integers that each loop around the call has made so far, and those of the loops that have ended.
        made: list[list[sympy.Symbol]] = [[]]
        ended: dict[sympy.Symbol, SourceLine | None] = {}
        for call in [*calls, Call("return", {"results": list(results)}, (), None)]:
            for each in tree_leaves(call.arguments):
                origin = self.origins.get(each) if isinstance(each, Value) else None
                if origin and origin[2] is not each:
                    raise Unroll(origin[0].line, "the results of its iterations are used one by one")
                late = each.free_symbols & ended.keys() if isinstance(each, sympy.Basic) else ()
                if late and call.operator != "stacked":
                    raise Unroll(ended[late.pop()], "one of its integers is used after it")
            made[-1] += [call.arguments["length"]] if call.operator == "begin" else []
            made += [[call.arguments["counter"]]] if call.operator == "begin" else []
            made[-1] += tree_leaves([call.arguments.get(key, []) for key in ("integer", "integers")])
            if call.operator == "end":
                ended |= dict.fromkeys(made.pop(), call.line)


def _plain_numbers(variables: Mapping[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in variables.items() if type(value) in (bool, int, float)}


def _symbolic_integers(frame: FrameType) -> dict[str, str]:
    return {name: str(value) for name, value in frame.f_locals.items() if isinstance(value, torch.SymInt)}


def _form(value: Value | None) -> object:
    return value and (value.shape, value.dtype)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value) and a.data is not None and b.data is not None:
        with _disable_current_modes():
            return _form(a) == _form(b) and torch.equal(a.data, b.data)
    return a is b or (not isinstance(a, Value) and type(a) is type(b) and repr(a) == repr(b))
