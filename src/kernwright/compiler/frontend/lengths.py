"""Sizes that come from a tensor's values: slices with such bounds, and what a boolean mask chooses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernwright.compiler.frontend.calls import current_line, symbolic
from kernwright.compiler.frontend.composites import COMPOSITES, assign
from kernwright.compiler.frontend.tape import Tape


def _is_mask(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.dtype is torch.bool and part.dim() > 0


def _number(given: Any) -> Any:
    return given.item() if isinstance(given, torch.Tensor) else given


def _parts(where: Any) -> tuple[Any, ...]:
    """With numbers in place of the tensors that bound slices. PyTorch would fix their values."""

    parts = where if isinstance(where, tuple) else (where,)
    return tuple(
        slice(*map(_number, (p.start, p.stop, p.step))) if isinstance(p, slice) else p for p in parts
    )


def _is_position(part: Any) -> bool:
    is_lone = (
        isinstance(part, torch.Tensor) and part.dim() == 0 and part.dtype not in (torch.bool, torch.uint8)
    )
    return isinstance(part, torch.SymInt) or (is_lone and not part.is_floating_point())


def _selected(x: torch.Tensor, parts: tuple[Any, ...]) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """The tensor at the symbolic positions, which PyTorch would fix too, and the other parts."""
    for taken, (dim, part) in enumerate(_positions(x, parts).items()):
        x = x.select(dim - taken, _number(part))
    return x, tuple(part for part in parts if not _is_position(part))


def _positions(x: torch.Tensor, parts: tuple[Any, ...]) -> dict[int, Any]:
    """By their dims."""
    widths = [
        p.dim() if _is_mask(p) else int(p is not None and p is not ... and not isinstance(p, bool))
        for p in parts
    ]
    widths = [
        x.dim() - sum(widths) if part is ... else width for part, width in zip(parts, widths, strict=True)
    ]
    return {sum(widths[:place]): part for place, part in enumerate(parts) if _is_position(part)}


def _lone_mask(parts: tuple[Any, ...]) -> int | None:
    """Its place, if all other parts take their whole dim."""
    others = [
        place for place, part in enumerate(parts) if not (isinstance(part, slice) and part == slice(None))
    ]
    return others[0] if len(others) == 1 and _is_mask(parts[others[0]]) else None


def _chosen(tape: Tape, x: torch.Tensor, mask: torch.Tensor, dim: int = 0) -> torch.Tensor:
    if x.shape[dim : dim + mask.dim()] != mask.shape:
        raise IndexError(f"a mask of shape {list(mask.shape)} does not match the shape {list(x.shape)}")
    flat = x.flatten(dim, dim + mask.dim() - 1)
    shape = *flat.shape[:dim], tape.count(mask), *flat.shape[dim + 1 :]
    return tape.made("chosen", {"value": tape.value_of(flat)}, shape, x.dtype)


def _nonzero(tape: Tape, input: torch.Tensor, as_tuple: bool = False) -> Any:
    if input.dim() == 0:
        return NotImplemented
    mask = input if input.dtype is torch.bool else input != 0
    ranges = (torch.arange(size, device=mask.device) for size in mask.shape)
    along = (each.view(-1, *[1] * (mask.dim() - 1 - dim)) for dim, each in enumerate(ranges))
    columns = tuple(_chosen(tape, each.expand(mask.shape), mask) for each in along)
    return columns if as_tuple else torch.stack(columns, 1)


def _as_indices(tape: Tape, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each for p in parts for each in (_nonzero(tape, p, True) if _is_mask(p) else [p]))


def _needs_us(where: Any) -> bool:
    parts = where if isinstance(where, tuple) else (where,)
    bounds = (
        each for part in parts if isinstance(part, slice) for each in (part.start, part.stop, part.step)
    )
    return any(_is_mask(p) or _is_position(p) for p in parts) or any(
        isinstance(bound, torch.Tensor) for bound in bounds
    )


def _get(tape: Tape, x: torch.Tensor, where: Any) -> Any:
    if not _needs_us(where):
        return NotImplemented
    x, parts = _selected(x, _parts(where))
    if (dim := _lone_mask(parts)) is not None:
        return _chosen(tape, x, parts[dim], dim)
    return x[_as_indices(tape, parts)] if parts else x


def _set(tape: Tape, x: torch.Tensor, where: Any, values: Any) -> Any:
    if not _needs_us(where):
        return assign(x, where, values)
    x, parts = _selected(x, _parts(where))
    if (dim := _lone_mask(parts)) is None:
        x[_as_indices(tape, parts) or ...] = values
        return None
    mask = parts[dim]
    rest = x.shape[dim + mask.dim() :]
    if x.shape[dim : dim + mask.dim()] != mask.shape:
        return NotImplemented
    if not isinstance(values, torch.Tensor):
        x.masked_fill_(mask.reshape(*mask.shape, *[1] * len(rest)), values)
        return None
    if values.dim() == len(rest) + 1 and not tape.varies(rows := values.shape[0]):
        # One row is broadcast.
        tape.require((tape.count(mask) == rows) | (rows == 1))
        if symbolic(rows) == 0:
            values = values.new_zeros(rows := 1, *values.shape[1:])
        places = (mask.flatten().cumsum(0) - 1).clamp(min=0).clamp(max=rows - 1)
        values = values.index_select(0, places).view(*mask.shape, *values.shape[1:])
    elif values.dim() > len(rest):
        values = values.expand(*x.shape[:dim], tape.count(mask), *rest)
        shape = *x.shape[:dim], mask.numel(), *rest
        values = tape.made("chosen", {"value": tape.value_of(values)}, shape, values.dtype).view(x.shape)
    x.copy_(torch.where(mask.reshape(*mask.shape, *[1] * len(rest)), values.to(x.dtype), x))
    return None


def _index_put(tape: Tape, x: torch.Tensor, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if accumulate or not any(map(_is_mask, indices)):
        return NotImplemented
    return NotImplemented if _set(tape, x, tuple(indices), values) is NotImplemented else x


def _masked_select(tape: Tape, input: torch.Tensor, mask: torch.Tensor) -> Any:
    input, mask = torch.broadcast_tensors(input, mask)
    return _chosen(tape, input, mask) if mask.dim() else NotImplemented


def _where(tape: Tape, *args: Any, **kwargs: Any) -> Any:
    return _nonzero(tape, args[0], True) if len(args) == 1 and not kwargs else NotImplemented


def _narrow(tape: Tape, input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
    start, length = _number(start), _number(length)
    if not tape.varies(start, length):
        return NotImplemented
    part = input[(*[slice(None)] * (dim % input.dim()), slice(start, start + length))]
    torch._check(part.shape[dim] == length)
    return part


def _copy(tape: Tape, x: torch.Tensor, src: Any, *_: Any, **__: Any) -> Any:
    """torch 2.11 would ask whether the shapes are equal."""
    if not isinstance(src, torch.Tensor) or src.dim() > x.dim() or not tape.varies(*x.shape, *src.shape):
        return NotImplemented
    is_alike = list(map(symbolic, x.shape)) == list(map(symbolic, src.shape))
    return NotImplemented if is_alike else x.copy_(src.expand(x.shape))


def _repeat_interleave(
    tape: Tape, input: torch.Tensor, repeats: Any = None, dim: int | None = None, **given: Any
) -> Any:
    """With no `output_size`, the first trace only learns which size the result meets."""
    counts, line = input if repeats is None else repeats, current_line()
    repeated = partial(COMPOSITES["repeat_interleave"], input, repeats, dim)
    if given.get("output_size") is not None or not isinstance(counts, torch.Tensor) or counts.dim() != 1:
        return repeated(**given)
    if (size := tape.approach.output_sizes.get(line)) is not None:
        return repeated(
            output_size=int(size) if size.is_Integer else tape.shapes.create_symintnode(size, hint=None)
        )
    tape.open_sizes[symbolic(length := tape.integer(least=0))] = line
    shape: list[Any] = [1] if dim is None else list(input.shape)
    shape[dim or 0] = length
    return input.new_empty(shape)


def composites(tape: Tape) -> dict[str, Callable[..., Any]]:
    own: dict[str, Callable[..., Any]] = {
        "__getitem__": _get,
        "__setitem__": _set,
        **dict.fromkeys(["nonzero", "argwhere"], _nonzero),
        "index_put_": _index_put,
        "masked_select": _masked_select,
        "where": _where,
        "narrow": _narrow,
        "repeat_interleave": _repeat_interleave,
        "copy_": _copy,
    }
    return {name: partial(function, tape) for name, function in own.items()}
