"""Python's `range`, `len`, `int` and their like, for symbolic numbers. The real ones would fix their values.

They are put into a module's globals only while it is traced, and only once it has shown a need for them.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernwright.compiler.frontend.calls import current_frames, current_line, is_users
from kernwright.compiler.frontend.loops import Loops
from kernwright.compiler.frontend.tape import Namespace
from kernwright.compiler.ir.varying import Unroll
from kernwright.problem.running import flex

_SYMBOLIC = (torch.SymInt, torch.SymFloat)
_KEYWORDS: dict[Any, set[str]] = {zip: {"strict"}, enumerate: {"start"}}
# They hand on the user's calls.
_INTEGRATIONS = str(Path(__file__).parents[2] / "integrations")
_PASSING = ("__iter__", "_to_scan", "__torch_function__")


@dataclass(frozen=True, eq=False)
class Items:
    """A sequence of a symbolic length, such as a range or a tensor's rows. Iterating over it keeps a loop.

    It may be the numbers of a `vector`.
    """

    loops: Loops
    length: Any
    item: Callable[[Any], Any]
    vector: torch.Tensor | None = None

    def __iter__(self) -> Iterator[Any]:
        return _each(self)

    def __reversed__(self) -> Iterator[Any]:
        return _each(self[::-1])

    def __len__(self) -> int:
        return int(self.length)

    def __contains__(self, item: object) -> bool:
        raise Unroll(current_line(), "its range is searched")

    def __getitem__(self, at: Any) -> Any:
        if not isinstance(at, slice):
            at = at.item() if isinstance(at, torch.Tensor) else at
            return self.item(self.length + at if at < 0 else at)
        if at == slice(None, None, -1):
            return Items(self.loops, self.length, lambda number: self.item(self.length - 1 - number))
        if at.step is not None:
            return [self.item(number) for number in range(len(self))[at]]
        start, stop = at.start or 0, self.length if at.stop is None else at.stop
        start, stop = (self.length + each if each < 0 else each for each in (start, stop))
        if not 0 <= start <= stop <= self.length:
            return [self.item(number) for number in range(len(self))[at]]
        return Items(self.loops, stop - start, lambda number: self.item(start + number))


def _each(items: Items) -> Iterator[Any]:
    for number in items.loops.count(items.length):
        yield items.item(number)


def rows_of(loops: Loops, input: torch.Tensor, dim: int = 0) -> Any:
    """For `unbind`, which iterating over a tensor calls too."""
    if input.dim() == 0 or not _is_called_by_user() or not loops.keeps(input.shape[dim]):
        return NotImplemented
    loops.tape.ask_for_stand_ins(None)
    loops.has_items = True
    return Items(loops, input.shape[dim], functools.partial(input.select, dim))


def _is_called_by_user() -> bool:
    """Perhaps through iteration, `scan` or a mode."""
    for frame, _ in current_frames():
        code = frame.f_code
        is_ours = code.co_filename in (__file__, flex.__file__) or code.co_filename.startswith(_INTEGRATIONS)
        if is_users(frame) or not (is_ours or code.co_name in _PASSING):
            return is_users(frame)
    return False


def numbers_of(loops: Loops, input: torch.Tensor) -> Any:
    """For `tolist`."""
    if input.is_floating_point() or input.dtype is torch.bool:
        return NotImplemented
    loops.tape.ask_for_stand_ins(None)
    loops.has_items = True
    if input.dim() == 0:
        return input.item()
    vector = input if input.dim() == 1 else None
    return Items(loops, input.shape[0], lambda at: numbers_of(loops, input[at]), vector)


def pieces_of(loops: Loops, input: torch.Tensor, sizes: Any = None, dim: int = 0, **_: Any) -> Any:
    """For `split` by a tensor's `tolist`."""
    if not isinstance(sizes, Items) or sizes.vector is None:
        return NotImplemented
    offsets = loops.tape.offsets(sizes.vector)
    loops.tape.require(offsets[-1].item() == input.shape[dim])

    def bounds(number: Any) -> slice:
        start, length = offsets[number].item(), sizes.item(number)
        loops.tape.require(length >= 0)
        return slice(start, start + length)

    return _pieces(loops, input, dim, sizes.length, bounds)


def between_indices(loops: Loops, input: torch.Tensor, indices: Any = None, dim: int = 0, **_: Any) -> Any:
    """For `tensor_split` by a tensor."""
    if not isinstance(indices, torch.Tensor) or indices.dim() != 1:
        return NotImplemented
    loops.tape.ask_for_stand_ins(None)
    loops.has_items = True
    ends = torch.cat([indices.new_zeros(1), indices, indices.new_full([1], input.shape[dim])])
    return _pieces(loops, input, dim, ends.shape[0] - 1, lambda n: slice(ends[n].item(), ends[n + 1].item()))


def _pieces(loops: Loops, input: torch.Tensor, dim: int, count: Any, bounds: Callable[[Any], slice]) -> Any:
    before = [slice(None)] * (dim % input.dim())
    pieces = Items(loops, count, lambda number: input[(*before, bounds(number))])
    return pieces if loops.keeps(count) else tuple(pieces)


class _StandIn:
    """Is the `real` function or type to all but the tracing thread's calls for which `own` has an answer."""

    def __init__(self, real: Any, own: Callable[..., Any]) -> None:
        self.real, self.own, self.thread = real, own, threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_known = kwargs.keys() <= _KEYWORDS.get(self.real, set())
        is_ours = args and is_known and threading.get_ident() == self.thread
        result = self.own(*args, **kwargs) if is_ours else NotImplemented
        return self.real(*args, **kwargs) if result is NotImplemented else result

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.real

    def __hash__(self) -> int:
        return hash(self.real)


class _Math:
    def __init__(self, **own: Any) -> None:
        vars(self).update(vars(math) | own)


def _number(value: Any) -> Any:
    """The integer in a tensor of one."""
    return value.item() if isinstance(value, torch.Tensor) and not value.is_floating_point() else value


def _range(loops: Loops, *limits: Any) -> Any:
    limits = tuple(map(_number, limits))
    if len(limits) > 3 or not all(isinstance(each, int | torch.SymInt) for each in limits):
        return NotImplemented
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    if step == 0:
        return NotImplemented
    length = (stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step
    if isinstance(length, int) and not loops.keeps(length):
        return NotImplemented
    return Items(loops, length, lambda number: start + number * step)


def _enumerate(items: Any, start: int = 0) -> Any:
    rows = items.unbind() if isinstance(items, torch.Tensor) else items
    rows = rows.items if isinstance(rows, _Zipped) else rows
    if not isinstance(rows, Items):
        return NotImplemented
    return iter(Items(rows.loops, rows.length, lambda number: (start + number, rows.item(number))))


class _Zipped:
    """An iterator, which `enumerate` may take back to its `items` before it has begun."""

    def __init__(self, items: Items) -> None:
        self.items, self._rest = items, iter(items)

    def __iter__(self) -> Iterator[Any]:
        return self._rest

    def __next__(self) -> Any:
        return next(self._rest)


def _zip(*sequences: Any, strict: bool = False) -> Any:
    rows: list[Any] = [s.unbind() if isinstance(s, torch.Tensor) and s.dim() else s for s in sequences]
    if not all(isinstance(each, Items) for each in rows) or any(
        each.length != rows[0].length for each in rows
    ):
        return NotImplemented
    return _Zipped(
        Items(rows[0].loops, rows[0].length, lambda number: tuple(each.item(number) for each in rows))
    )


def _len(value: Any, *_: Any) -> Any:
    if isinstance(value, Items):
        return value.length
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else NotImplemented


def _converting(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def own(value: Any, *others: Any) -> Any:
        value = _number(value)
        return function(value) if isinstance(value, _SYMBOLIC) and not others else NotImplemented

    return own


def _divmod(*numbers: Any) -> Any:
    is_symbolic = len(numbers) == 2 and any(isinstance(each, torch.SymInt) for each in numbers)
    return (numbers[0] // numbers[1], numbers[0] % numbers[1]) if is_symbolic else NotImplemented


def _extreme(function: Callable[[Any, Any], Any], *values: Any) -> Any:
    values = tuple(_number(each) if getattr(each, "ndim", 1) == 0 else each for each in values)
    are_integers = len(values) > 1 and all(isinstance(each, int | torch.SymInt) for each in values)
    return functools.reduce(function, values) if are_integers else NotImplemented


@contextlib.contextmanager
def standing_in(namespaces: Iterable[Namespace], loops: Loops) -> Iterator[None]:
    own: dict[Any, Callable[..., Any]] = {
        range: functools.partial(_range, loops),
        enumerate: _enumerate,
        zip: _zip,
        len: _len,
        divmod: _divmod,
        int: _converting(torch.sym_int),
        float: _converting(torch.sym_float),
        min: functools.partial(_extreme, torch.sym_min),
        max: functools.partial(_extreme, torch.sym_max),
        math.sqrt: _converting(torch.sym_sqrt),
    }
    by_name: Namespace = {real.__name__: _StandIn(real, function) for real, function in own.items()}
    by_name["math"] = _Math(sqrt=by_name["sqrt"])
    reals = {**vars(builtins), "math": math, "sqrt": math.sqrt}
    with contextlib.ExitStack() as undo:
        for namespace in namespaces:
            for name, stand_in in by_name.items():
                if namespace.get(name) is reals[name]:
                    undo.callback(namespace.__setitem__, name, reals[name])
                elif name not in namespace and hasattr(builtins, name):
                    undo.callback(namespace.pop, name, None)
                else:
                    continue
                namespace[name] = stand_in
        yield
