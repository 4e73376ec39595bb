"""Answer PyTorch's questions about symbolic sizes, and note what the answers rely on."""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, free_unbacked_symbols

from kernwright.compiler.frontend.calls import TORCH, current_frames, current_line, is_users
from kernwright.errors import SourceLine

# The frames between a question about a size and its answer, and the askers that only pick a layout.
_BETWEEN = ("symbolic_shapes.py", "sym_node.py", "recording.py", str(Path("torch", "__init__.py")), __file__)
_LAYOUT_FILES = ("_prims", "_meta_registrations", "_subclasses", "_ops.py")
_LAYOUT_NAMES = re.compile(
    "broadcast|expand|reshape|view|contiguous|should_fold|matmul|masked_fill|run_backward"
)
_CONVERSIONS = ("__index__", "__int__", "__float__")


class Shapes(ShapeEnv):
    """Remembers the user's line behind each guard.

    PyTorch asks whether a size is 1 to broadcast it, or to choose strides. Where it succeeds on hearing no,
    the result is right at size 1 too. So unless `tells_ones`, that is the answer, and it leaves no guard.
    """

    # Called before the user's code takes a symbol's value, and with what must hold of varying integers.
    on_conversion: Callable[[], None]
    on_requirement: Callable[[sympy.Basic], None]
    # May answer the user's question about those.
    on_question: Callable[[sympy.Basic], bool | None]

    def __init__(self, tells_ones: bool) -> None:
        super().__init__(duck_shape=False, specialize_zero_one=False)
        self.tells_ones = tells_ones
        self.guard_lines: list[SourceLine | None] = []

    def evaluate_expr(self, orig_expr: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        if not self.tells_ones and _asks_for_one(self.replace(orig_expr)) and _is_about_layout():
            return sympy.true if isinstance(orig_expr, sympy.Ne) else sympy.false
        if isinstance(orig_expr, sympy.Lt) and orig_expr.rhs == 0 and _is_asked_by("_broadcast_shapes"):
            return sympy.false  # Such as `end - start`. Making a tensor of that size has required as much.
        is_varying = isinstance(orig_expr, sympy.Eq | sympy.And) and free_unbacked_symbols(orig_expr)
        if is_varying and _is_asked_by("check_same_shape", "extract_shape"):
            self.on_requirement(orig_expr)
            return sympy.true
        if not self.tells_ones and _asks_for_channels(orig_expr):
            with self.suppress_guards():
                return super().evaluate_expr(orig_expr, *args, **kwargs)
        if isinstance(orig_expr, sympy.Expr) and self.replace(orig_expr).free_symbols and _is_converted():
            self.on_conversion()
        try:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if not _is_converted(("__bool__",)) or (answer := self.on_question(orig_expr)) is None:
                raise
            return sympy.sympify(answer)
        finally:
            self._note_lines()

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> bool:  # type: ignore[override]
        """PyTorch learns nothing of a varying integer, so that every iteration of a loop is traced alike."""
        if not free_unbacked_symbols(orig_expr):
            return super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs)
        self.on_requirement(orig_expr)
        return True

    def assume(self, guards: Mapping[sympy.Basic, SourceLine | None]) -> None:
        for condition, line in guards.items():
            super().evaluate_expr(condition)
            self.guard_lines += [line] * (len(self.guards) - len(self.guard_lines))

    def _note_lines(self) -> None:
        if new := len(self.guards) - len(self.guard_lines):
            self.guard_lines += [current_line()] * new


def _asks_for_one(condition: sympy.Basic) -> bool:
    if not isinstance(condition, sympy.Eq | sympy.Ne) or not condition.free_symbols:
        return False
    return sympy.S.One in condition.args and all(symbol.is_integer for symbol in condition.free_symbols)


def _asks_for_channels(condition: sympy.Basic) -> bool:
    """To guess a memory format, PyTorch asks whether a stride is above 1."""
    if not isinstance(condition, sympy.Gt) or condition.rhs != 1 or not (asker := _asker()):
        return False
    return asker.co_filename.startswith(TORCH) and "strides_like_channels_last" in asker.co_name


def _asker(helper: str = "") -> CodeType | None:
    codes = (frame.f_code for frame, _ in current_frames() if frame.f_code.co_name != helper)
    return next((code for code in codes if not code.co_filename.endswith(_BETWEEN)), None)


def _is_asked_by(*functions: str) -> bool:
    asker = _asker(helper="is_same_shape")
    return asker is not None and asker.co_filename.startswith(TORCH) and asker.co_name in functions


def _is_about_layout() -> bool:
    """Whether PyTorch's code for shapes and strides asks about a size. Other code may compute by it."""
    asker = _asker()
    if asker is None or Path(asker.co_filename) == Path(__file__).with_name("record.py"):
        return True  # C++ has no frames.
    is_layout = any(part in asker.co_filename for part in _LAYOUT_FILES)
    return asker.co_filename.startswith(TORCH) and (is_layout or bool(_LAYOUT_NAMES.search(asker.co_name)))


def _is_converted(by: tuple[str, ...] = _CONVERSIONS) -> bool:
    """Whether the user's own code asks for a plain number."""
    name = ""
    for frame, _ in current_frames():
        if not frame.f_code.co_filename.endswith(_BETWEEN):
            return is_users(frame) and name in by
        name = frame.f_code.co_name
    return False
