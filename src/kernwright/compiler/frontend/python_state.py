"""Python's own state around a loop in which a tensor's values decide what runs.

The trace runs every path, so whatever one leaves in a variable or an object would seem to be always there.
Only what the kernel reproduces may change: the tensors that the loop carries or collects, and its sums.
"""

from __future__ import annotations

import collections
import gc
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from kernwright.compiler.frontend import bytecode
from kernwright.compiler.frontend.calls import Value, current_frames, is_users, is_users_code, symbolic
from kernwright.compiler.frontend.tape import Tape
from kernwright.errors import SourceLine, Unsupported
from kernwright.problem.source.mentions import nested_names

_UNBOUND = object()
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE = (*_PLAIN, torch.Tensor, ModuleType, BuiltinFunctionType, CodeType, FrameType)
# Of a state that is rebuilt in each iteration, such as a tuple of tensors.
_MOST_NESTING = 4


def outlives(what: str, line: SourceLine | None) -> Unsupported:
    return Unsupported(
        f"A tensor's values decide whether this loop changes {what}.",
        "Keep it in a tensor, as in seen[i] = True, or compute it with torch.where.",
        line,
    )


@dataclass(frozen=True)
class _Names:
    """The part of a namespace that some code names."""

    space: Mapping[str, Any]
    names: Collection[str]


@dataclass(frozen=True)
class Made:
    """What a loop made, and the first and the following value of each tensor that it carries."""

    values: Collection[Value | None]
    carried: Collection[tuple[Any, Value]]
    # Those of the loops before it.
    earlier: Collection[Value]


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "kernwright", "sympy", "logging")


def _slots(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, FrameType):
        return dict(owner.f_locals)
    if isinstance(owner, _Names):
        named = {name: owner.space.get(name, _UNBOUND) for name in owner.names}
        return {name: each for name, each in named.items() if not isinstance(each, ModuleType)}
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, np.ndarray | bytearray):
        return {0: np.asarray(owner).tobytes()}
    if isinstance(owner, list | tuple | collections.deque):
        return dict(enumerate(owner))
    if isinstance(owner, type):
        return {} if _is_library(owner) else dict(vars(owner))
    if isinstance(owner, FunctionType):
        return dict(enumerate([owner.__closure__, owner.__defaults__, vars(owner)]))
    return {"attributes": getattr(owner, "__dict__", None)} | dict(enumerate(gc.get_referents(owner)))


def _namespaces(code: CodeType, variables: Mapping[str, Any]) -> Iterator[_Names]:
    """The globals that the code names, and what it may name in the modules among them."""
    names = nested_names(code)
    yield _Names(variables, names)
    yield from (
        _Names(vars(each), names) for each in map(variables.get, names) if isinstance(each, ModuleType)
    )


def _is_followed(each: Any) -> bool:
    if isinstance(each, FunctionType):
        return is_users_code(each.__code__)
    return isinstance(each, torch.nn.Module) or not (isinstance(each, _OPAQUE) or _is_library(type(each)))


class Snapshot:
    """Of all that the user's running code can reach."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        # Each owner, with the variable that leads to it and its slots.
        self.owners: dict[int, tuple[Any, str, dict[Any, Any]]] = {}
        self.tensors: dict[int, Value | None] = {}
        # Whether a list has gained the loop's tensors.
        self.has_collected = False
        pending = collections.deque[tuple[Any, str]]()
        for frame in (frame for frame, _ in current_frames() if is_users(frame)):
            pending += ((each, "") for each in (frame, *_namespaces(frame.f_code, frame.f_globals)))
        while pending:
            owner, name = pending.popleft()
            if id(owner) in self.owners:
                continue
            self.owners[id(owner)] = owner, name, (slots := _slots(owner))
            if isinstance(owner, FunctionType):
                pending += ((each, "") for each in _namespaces(owner.__code__, owner.__globals__))
            pending += ((each, name or key) for key, each in slots.items() if _is_followed(each))
            self.tensors |= {id(t): tape.latest(t) for t in slots.values() if isinstance(t, torch.Tensor)}

    def require_reproduced(self, made: Made, line: SourceLine | None) -> None:
        for owner, name, before in self.owners.values():
            now = _slots(owner)
            for key in before | now:
                old, new = before.get(key, _UNBOUND), now.get(key, _UNBOUND)
                if old is new or (isinstance(owner, _Names) and key not in now):  # A module was imported.
                    continue
                if isinstance(owner, FrameType):
                    is_reproduced = self._is_harmless(owner, key, old, new, made)
                elif isinstance(owner, list) and old is _UNBOUND:
                    is_reproduced = self.has_collected = self._follows(old, new, made)
                else:
                    is_reproduced = old is not _UNBOUND and self._follows(old, new, made)
                if not is_reproduced:
                    raise outlives(f"`{name or key}`, which outlives the iteration", line)

    def _is_harmless(self, frame: FrameType, name: str, old: Any, new: Any, made: Made) -> bool:
        if isinstance(new, torch.SymInt) and self.tape.varies(new):
            # Tracing finds a sum of these, and refuses any other use in an operator.
            is_new = old is _UNBOUND or self.tape.varies(old)
            return is_new or not bytecode.is_live(frame, name, after_loop=True)
        return self._follows(old, new, made) or not bytecode.is_live(frame, name)

    def _follows(self, old: Any, new: Any, made: Made, depth: int = 0) -> bool:
        """Whether the new one is the same, or is carried from the old, or is the iteration's own."""
        if old is new or isinstance(new, _PLAIN):
            return old is new or (type(old) is type(new) and repr(symbolic(old)) == repr(symbolic(new)))
        if isinstance(new, torch.Tensor):
            return id(new) not in self.tensors and self._tensor_follows(old, self.tape.latest(new), made)
        if id(new) in self.owners or depth == _MOST_NESTING or not _is_followed(new):
            return False
        slots = _slots(new)
        if old is _UNBOUND:
            return bool(slots) and all(self._follows(old, each, made, depth + 1) for each in slots.values())
        if type(old) is not type(new) or isinstance(new, FunctionType) or _slots(old).keys() != slots.keys():
            return False
        return all(self._follows(each, slots[key], made, depth + 1) for key, each in _slots(old).items())

    def _tensor_follows(self, old: Any, new: Value | None, made: Made) -> bool:
        is_tensor = isinstance(old, torch.Tensor)
        olds = [self.tensors.get(id(old)), self.tape.latest(old)] if is_tensor else [old]
        if starts := [first for first, following in made.carried if following is new]:
            is_start = (is_tensor or type(old) in (int, float)) and any(each in starts for each in olds)
            return is_start or old is _UNBOUND
        # Lowering refuses any use of it beyond its iteration.
        is_own = new is not None and new in made.values
        return is_own and (old is _UNBOUND or (is_tensor and olds[0] in made.earlier))
