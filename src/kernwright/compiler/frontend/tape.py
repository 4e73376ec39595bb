"""A trace in the making: its calls, its tensors' values, and its integers that vary at run time."""

# mypy: disable-error-code="attr-defined, no-untyped-call"

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import Any

import sympy
import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from kernwright.compiler.frontend.branches import is_branching, required_answer
from kernwright.compiler.frontend.calls import Call, Value, current_frames, current_line, is_users, symbolic
from kernwright.compiler.frontend.guards import Shapes
from kernwright.errors import SourceLine, Unsupported

Namespace = dict[str, Any]

_NO_END = 2**62


@dataclass
class Approach:
    """How the reference is traced. A trace that fails, or learns something, changes this for the next."""

    # How often a loop's body runs; with 0, every loop is unrolled. The others are, by their line, and why.
    repeats: int = 3
    unrolled: dict[SourceLine | None, str] = field(default_factory=dict)
    # The modules' globals that get stand-ins, or None if none may.
    namespaces: list[Namespace] | None = field(default_factory=list)
    # The loops whose first iteration runs on its own, as it must after `h = None` or with `if t == 0`.
    peeled: set[SourceLine | None] = field(default_factory=set)
    # By its line, the length of a `repeat_interleave` of counts, as the code after it requires that to be.
    output_sizes: dict[SourceLine | None, sympy.Expr] = field(default_factory=dict)
    tells_ones: bool = False
    # What PyTorch is told of the sizes from the start, by the line that showed it.
    guards: dict[sympy.Basic, SourceLine | None] = field(default_factory=dict)
    # Whether the last trace kept, or tried to keep, a loop.
    met_loop: bool = False
    # The loops that branch on a tensor's values, and so are kept however short they are.
    branching: set[SourceLine | None] = field(default_factory=set)


class Again(BaseException):
    """The approach has changed."""


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    if not torch._is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


class Tape:
    """Integers that vary at run time are PyTorch's unbacked symbols, to which it never gives a value."""

    def __init__(self, approach: Approach, most_calls: int) -> None:
        self.approach, self.most_calls = approach, most_calls
        self.shapes = Shapes(approach.tells_ones)
        self.shapes.on_conversion = partial(self.ask_for_stand_ins, None)
        self.shapes.on_requirement = self.require
        self.shapes.on_question = self.answer
        self.calls: list[Call] = []
        # Holding each tensor keeps its id from being reused.
        self.values: dict[int, tuple[torch.Tensor, Value]] = {}
        # Each iteration of a loop gets the same integers, and starts from what was `known` before the loop.
        self.integers: dict[tuple[int, int | None], torch.SymInt] = {}
        self.integers_made = 0
        self.known: dict[Hashable, Any] = {}
        self.counters: set[sympy.Symbol] = set()
        # Those of such lengths that nothing has required yet.
        self.open_sizes: dict[sympy.Symbol, SourceLine | None] = {}
        # Gives the answer on the current path through a loop, if there is one.
        self.on_test: Callable[[sympy.Basic], bool | None] = lambda test: None

    def integer(self, least: int | None = None) -> torch.SymInt:
        key, self.integers_made = (self.integers_made, least), self.integers_made + 1
        if key not in self.integers:
            with self.shapes.ignore_fresh_unbacked_symbols():
                self.integers[key] = self.shapes.create_unbacked_symint()
            if least is not None:
                self.shapes.constrain_symbol_range(symbolic(self.integers[key]), least, _NO_END - 1)
        return self.integers[key]

    def varies(self, *numbers: Any) -> bool:
        return any(
            free_unbacked_symbols(each) for each in numbers if isinstance(each, torch.SymInt | sympy.Basic)
        )

    def is_data(self, *numbers: Any) -> bool:
        return any(free_unbacked_symbols(each) - self.counters for each in numbers if self.varies(each))

    def note(self, name: str, **arguments: Any) -> None:
        self.calls.append(Call(name, tree_map(symbolic, arguments), (), current_line()))

    def require(self, condition: Any) -> None:
        if isinstance(equation := symbolic(condition), sympy.Eq):
            for own, other in (equation.args, equation.args[::-1]):
                if own in self.open_sizes and not self.varies(other):
                    self.approach.output_sizes[self.open_sizes[own]] = other
                    raise Again
        if symbolic(condition) not in (True, sympy.true):
            self.note("require", condition=condition)

    def answer(self, condition: sympy.Basic) -> bool | None:
        if current_line() is None or not self.is_data(condition) or not is_branching():
            return None
        if (answer := required_answer()) is None:
            return self.on_test(condition)
        self.require(condition if answer else sympy.Not(condition))
        return answer

    def tensor_of(self, value: Value) -> torch.Tensor:
        return next(tensor for tensor, own in self.values.values() if own is value)

    def offsets(self, lengths: torch.Tensor) -> torch.Tensor:
        """Where each of these lengths starts if they are laid end to end, and where the last one ends."""
        key = "offsets", self.value_of(lengths)
        if key not in self.known:
            self.known[key] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
            self.note("offsets", lengths=key[1], offsets=self.value_of(self.known[key]))
        offsets: torch.Tensor = self.known[key]
        return offsets

    def made(
        self, name: str, arguments: dict[str, Any], shape: Sequence[Any], dtype: torch.dtype
    ) -> torch.Tensor:
        """The result of a call of our own."""
        tensor = torch.empty(shape, dtype=dtype)
        self.calls[-1] = replace(self.calls[-1], operator=name, arguments=arguments)
        return tensor

    def value_of(self, tensor: torch.Tensor) -> Value:
        value: Value = self.value(unwrapped(tensor))
        return value

    def latest(self, tensor: torch.Tensor) -> Value | None:
        """Its value when it was last used. Unlike `value_of`, this adds nothing to the trace."""
        inner = torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor
        return self.values.get(id(inner), (inner, None))[1]

    def read(self, name: str, value: Value, least: int | None) -> torch.SymInt:
        if (name, value) not in self.known:
            self.known[name, value] = self.integer(least)
            self.note(name, value=value, integer=self.known[name, value])
        integer: torch.SymInt = self.known[name, value]
        return integer

    def count(self, mask: torch.Tensor) -> torch.SymInt:
        return self.read("count", self.value_of(mask), 0)

    def span(self, start: Any, stop: Any, size: Any) -> tuple[Any, Any]:
        """The start and the length of a slice. Bounds that only a counter moves must lie within the size."""
        start = 0 if start is None else start
        stop = size if stop is None or (isinstance(stop, int) and stop >= _NO_END) else stop
        if symbolic(start) == 0 and symbolic(stop) == symbolic(size):
            return 0, size
        if not self.is_data(start, stop, size) and not any(
            isinstance(n, int) and n < 0 for n in (start, stop)
        ):
            for condition in (start >= 0, stop >= start, size >= stop):
                self.require(condition)
            return start, stop - start
        key = "span", *map(symbolic, (start, stop, size))
        if key not in self.known:
            self.known[key] = self.integer(0), self.integer(0)
            self.note("span", start=start, stop=stop, size=size, integers=list(self.known[key]))
        return self.known[key]  # type: ignore[no-any-return]

    def know_guards_from_the_start(self) -> None:
        """Start again if there are new ones. What PyTorch learns in an iteration changes the next."""
        guards = zip((guard.expr for guard in self.shapes.guards), self.shapes.guard_lines, strict=False)
        if new := {expr: line for expr, line in guards if expr not in self.approach.guards}:
            self.approach.guards |= new
            raise Again

    def ask_for_stand_ins(self, frames: Iterable[tuple[FrameType, int]] | None) -> None:
        """Start again if the user's code in these frames, or in the current ones, has none yet."""
        if (known := self.approach.namespaces) is None:
            return
        spaces = {
            id(frame.f_globals): frame.f_globals for frame, _ in frames or current_frames() if is_users(frame)
        }
        if new := [space for key, space in spaces.items() if key not in map(id, known)]:
            known += new
            raise Again

    def define(self, tensor: torch.Tensor, data: torch.Tensor | None = None, is_part: bool = False) -> Value:
        with self.shapes.suppress_guards():
            is_fixed = not is_part and not free_unbacked_symbols(tensor)
            contiguous = is_fixed and tensor.is_contiguous() and bool(tensor.storage_offset() == 0)
        value = Value(tuple(sympy.sympify(symbolic(s)) for s in tensor.shape), tensor.dtype, contiguous, data)
        self.values[id(tensor)] = tensor, value
        return value

    def value(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return symbolic(argument)
        if id(argument) in self.values:
            return self.values[id(argument)][1]
        if isinstance(argument, fake_tensor.FakeTensor):
            raise Unsupported(
                "This tensor was made outside the reference's call.",
                "Pass it as an argument.",
                current_line(),
            )
        with _disable_current_modes():
            return self.define(argument, argument.detach().cpu().clone())
