"""What a running frame is doing and may still do, as its bytecode tells."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType, FrameType

# One instruction may make two, as STORE_FAST_LOAD_FAST does.
_ACCESS = re.compile("(LOAD|STORE)_(?:FAST|DEREF|CLOSURE)")
_NO_NEXT = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")


def instruction_of(frame: FrameType) -> str:
    """The name of the one that it is running."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@functools.lru_cache(16)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _place(code: CodeType, offset: int) -> int:
    return sum(each.offset <= offset for each in _instructions(code)) - 1


def _successors(code: CodeType, place: int) -> Iterator[int]:
    """A jump's target comes last."""
    instruction = _instructions(code)[place]
    if not instruction.opname.startswith(_NO_NEXT):
        yield place + 1
    if instruction.opcode in dis.hasjrel:
        yield _place(code, instruction.argval)


def is_live(frame: FrameType, name: str, after_loop: bool = False) -> bool:
    """Whether the variable may be read before it is set again. The frame is taking a loop's next item."""
    code, seen = frame.f_code, set()
    if name not in (*code.co_varnames, *code.co_cellvars):
        return True
    pending = [*_successors(code, _place(code, frame.f_lasti))][-1 if after_loop else 0 :]
    while pending:
        if (place := pending.pop()) in seen:
            continue
        seen.add(place)
        instruction = _instructions(code)[place]
        names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        accesses = zip(_ACCESS.findall(instruction.opname), names, strict=False)
        first = next((access for access, each in accesses if each == name), None)
        if first == "LOAD":
            return True
        pending += [] if first else _successors(code, place)
    return False


def is_in_comprehension(frame: FrameType) -> bool:
    """Whether the loop whose next item it takes is one's, or a generator expression's."""
    code = frame.f_code
    *_, end = _successors(code, _place(code, frame.f_lasti))
    body = [each.opname for each in _instructions(code)[:end] if each.opname != "EXTENDED_ARG"]
    return code.co_name == "<genexpr>" or (body[-1] == "JUMP_BACKWARD" and body[-2] in _COLLECTING)
