"""What a trace records: values, the calls that make them, and the user's line behind each."""

from __future__ import annotations

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from kernwright.errors import SourceLine

TORCH = str(Path(torch.__file__).parent)
_LIBRARIES = (TORCH, str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), "<")


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the trace. `data` holds the elements of one that the reference itself defines."""

    shape: tuple[sympy.Expr, ...]
    dtype: torch.dtype
    contiguous: bool = False
    data: torch.Tensor | None = None


@dataclass(frozen=True)
class Call:
    """An operator with its arguments by name. Tensors are `Value`s, and symbolic numbers sympy's.

    An operator that is only a name is one of ours, for loops and lengths: see `structure.py`.
    """

    operator: OpOverload | str
    arguments: dict[str, Any]
    results: tuple[Value | None, ...]
    line: SourceLine | None

    @property
    def name(self) -> str:
        return self.operator if isinstance(self.operator, str) else str(self.operator.overloadpacket.__name__)


@dataclass(frozen=True)
class Guard:
    """A condition on dims or scalars that the trace relied on."""

    condition: sympy.Basic
    line: SourceLine | None
    reason: str = ""


@dataclass(frozen=True)
class Recording:
    """`written` holds the last value of each argument, `symbols` what each of torch's stands for.

    `temporaries` lie inside a decomposition, where eager never rounds them. It rounds all the `half_steps`
    of an operator.
    """

    arguments: dict[str, Value]
    written: dict[str, Value]
    returned: tuple[Value, ...]
    calls: tuple[Call, ...]
    guards: tuple[Guard, ...]
    symbols: dict[sympy.Symbol, sympy.Symbol]
    temporaries: frozenset[Value]
    half_steps: tuple[frozenset[Value], ...]
    has_users_loop: bool = False

    def spelling(self) -> list[str]:
        """Equal for two traces that do the same."""
        numbers: dict[Value, int] = {}

        def spelt(each: Any) -> object:
            if not isinstance(each, Value):
                return each
            data = None if each.data is None else each.data.tolist()
            return numbers.setdefault(each, len(numbers)), each.shape, each.dtype, data

        parts = [
            self.arguments,
            *((c.name, c.arguments, c.results) for c in self.calls if c.name != "require"),
            self.written,
            self.returned,
        ]
        return [repr(list(map(spelt, tree_leaves(part)))) for part in parts]


def symbolic(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def is_users_code(code: CodeType) -> bool:
    return not code.co_filename.startswith(_LIBRARIES)


def is_users(frame: FrameType) -> bool:
    return is_users_code(frame.f_code)


def user_line(frames: Iterable[tuple[FrameType, int]]) -> SourceLine | None:
    """The first of these frames that is neither PyTorch's nor ours."""
    for frame, number in frames:
        if is_users(frame):
            file = frame.f_code.co_filename
            return SourceLine(Path(file).name, number, linecache.getline(file, number).strip())
    return None


def current_frames() -> Iterator[tuple[FrameType, int]]:
    """Within the reference: whoever asked for the trace has no part in the kernel."""
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "_run_functional" and not is_users(frame):
            return
        yield frame, number


def current_line() -> SourceLine | None:
    return user_line(current_frames())
