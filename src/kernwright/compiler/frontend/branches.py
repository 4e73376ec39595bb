"""Read the user's statement that asks about a tensor's values.

An `assert`, or a test that only raises, becomes a check. A test that skips the rest of an iteration, as in
`if slot < 0: continue`, masks that iteration. Any other in a loop forks it: see `paths.py`.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import TypeVar

import torch

from kernwright.compiler.frontend.bytecode import instruction_of
from kernwright.compiler.frontend.calls import current_frames, is_users, user_line
from kernwright.errors import SourceLine

_Statement = TypeVar("_Statement", bound=ast.stmt)
# These ask once for each item of a sequence. From Python 3.13 on, the first also asks about plain operands.
_COMPARING = ("COMPARE_OP", "CONTAINS_OP")
_ASKING = ("POP_JUMP", "JUMP_IF", "TO_BOOL", *_COMPARING)


def _asking_frame() -> tuple[FrameType, int]:
    return next(each for each in current_frames() if is_users(each[0]))


def _statements(frame: FrameType, kind: type[_Statement]) -> list[_Statement]:
    """Those of the frame's file. An outer one comes before those in it."""
    nodes = _parsed("".join(linecache.getlines(frame.f_code.co_filename)))
    return [node for node in nodes if isinstance(node, kind)]


@functools.lru_cache(4)
def _parsed(source: str) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError):
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    return []


def _is_no_sequence(operand: ast.expr, variables: Mapping[str, object]) -> bool:
    match operand:
        case ast.Constant(int() | float()) | ast.UnaryOp() | ast.Call(ast.Name("int" | "len")):
            return True
        case ast.Name(name):
            return isinstance(variables.get(name), int | float | torch.SymInt | torch.Tensor)
        case ast.Subscript(ast.Name(name)):
            return isinstance(variables.get(name), torch.Tensor)
    return False


def _may_compare_items(test: ast.expr, frame: FrameType) -> bool:
    if instruction_of(frame) not in _COMPARING:
        return False
    variables = {**frame.f_globals, **frame.f_locals}
    return any(
        isinstance(op, ast.In | ast.NotIn) or not any(_is_no_sequence(each, variables) for each in pair)
        for node in ast.walk(test)
        if isinstance(node, ast.Compare)
        for op, pair in zip(node.ops, itertools.pairwise([node.left, *node.comparators]), strict=True)
    )


def _only_answer(test: ast.expr, wanted: bool, frame: FrameType, number: int) -> bool | None:
    """If the test is on this line, and all its parts must get one answer for it to be as wanted."""
    if not test.lineno <= number <= (test.end_lineno or 0) or _may_compare_items(test, frame):
        return None
    answers = _answers(test, wanted)
    return answers.pop() if len(answers) == 1 else None


def required_answer() -> bool | None:
    """If any other answer to the user's current question makes the reference raise."""
    frame, number = _asking_frame()
    tests = [(each.test, True) for each in _statements(frame, ast.Assert)]
    tests += [
        (each.test, False) for each in _statements(frame, ast.If) if isinstance(each.body[0], ast.Raise)
    ]
    answers = (_only_answer(test, wanted, frame, number) for test, wanted in tests)
    return next((answer for answer in answers if answer is not None), None)


def is_branching() -> bool:
    return instruction_of(_asking_frame()[0]).startswith(_ASKING)


def skipping_answer() -> bool | None:
    """If the user's current question may skip the rest of a loop's body: the answer that goes on."""
    frame, number = _asking_frame()
    guards = (guard for loop in _statements(frame, ast.For) for guard in _guards(loop.body))
    answers = (_only_answer(test, goes_on, frame, number) for test, goes_on in guards)
    return next((answer for answer in answers if answer is not None), None)


def _guards(body: list[ast.stmt]) -> Iterator[tuple[ast.expr, bool]]:
    """Each test, with the value that it must have for anything after it to run."""
    for statement in body:
        match statement:
            case ast.If(test, [ast.Continue()], []):
                yield test, False
            case ast.If(test, inner, [] | [ast.Continue() | ast.Pass()]) if statement is body[-1]:
                if inner[0].lineno != test.end_lineno:  # Questions are told apart by their lines.
                    yield test, True
                yield from _guards(inner)


def _answers(test: ast.expr, wanted: bool) -> set[bool | None]:
    """Those that its parts must all get. None stands for a part that leaves a choice."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _answers(test.operand, not wanted)
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == wanted:
        return set().union(*(_answers(part, wanted) for part in test.values))
    is_chain = isinstance(test, ast.Compare) and len(test.ops) > 1
    asks_more = any(
        isinstance(node, ast.BoolOp | ast.IfExp | ast.comprehension | ast.Not) for node in ast.walk(test)
    )
    return {None if asks_more or (is_chain and not wanted) else wanted}


def innermost_loop() -> SourceLine | None:
    """The `for` around the user's current question."""
    frame, number = _asking_frame()
    found = None
    for loop in _statements(frame, ast.For):
        found = loop.lineno if loop.body[0].lineno <= number <= (loop.end_lineno or 0) else found
    return user_line([(frame, found)]) if found else None
