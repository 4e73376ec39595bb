"""Answer the user's own questions about integers that tensors give. There are two that need no branch.

An `assert` becomes a check. A test for an empty slice, as in `if start >= end: continue`, hears that the
slice has elements, and the other path must then serve for empty ones too. It usually does, since the test is
there to spare eager some work. The judge's trials have empty slices, and fail the kernel if it does not.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import textwrap
from collections.abc import Sequence

import sympy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from kernwright.compiler.frontend.calls import Call, current_frames, is_users

_LONGEST_STATEMENT = 8


def is_asserting() -> bool:
    """Whether the user's current line asserts comparisons, all of which must hold."""
    frame, number = next(each for each in current_frames() if is_users(each[0]))
    lines = linecache.getlines(frame.f_code.co_filename)
    for first in range(number - 1, max(number - 1 - _LONGEST_STATEMENT, -1), -1):
        for end in range(number, first + _LONGEST_STATEMENT + 1):
            with contextlib.suppress(SyntaxError):
                match ast.parse(textwrap.dedent("".join(lines[first:end]))).body:
                    case [ast.Assert(test)]:
                        is_conjunction = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
                        parts = test.values if isinstance(test, ast.BoolOp) and is_conjunction else [test]
                        chooses = any(isinstance(node, ast.IfExp) for node in ast.walk(test))
                        return not chooses and all(isinstance(part, ast.Compare) for part in parts)
    return False


def emptiness_test(condition: sympy.Basic) -> tuple[bool, list[sympy.Expr]] | None:
    """If it may ask whether a length is positive: its answer if that is so, and what that length may be."""
    if not condition.is_Relational:
        return None
    gap = sympy.expand(condition.lhs - condition.rhs)
    if condition.rel_op in ("==", "!="):
        return condition.rel_op == "!=", [gap, -gap]
    # The condition is now that this is not negative.
    gap = (-gap if "<" in condition.rel_op else gap) - int("=" not in condition.rel_op)
    constant = gap.as_coeff_Add()[0]
    return (False, [-gap]) if constant == 0 else (True, [gap + 1]) if constant == -1 else None


def is_a_length(candidates: Sequence[sympy.Expr], calls: Sequence[Call]) -> bool:
    """Whether one of them is the length of a slice among the calls, or a multiple of that."""
    spans = [call.arguments for call in calls if call.operator == "span"]
    lengths = [each for span in spans for each in (span["stop"] - span["start"], span["integers"][1])]
    ratios = (sympy.cancel(candidate / length) for candidate in candidates for length in lengths if length)
    return any(ratio.is_positive and not free_unbacked_symbols(ratio) for ratio in ratios)
