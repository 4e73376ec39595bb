"""Whether two of a caller's tensors share memory."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
import torch

from kernwright.errors import BadInput

_MOST_WORK = 100_000


class Aliased(BadInput):
    """`same` has the pairs that overlap, if each is one tensor under two names."""

    def __init__(self, pair: tuple[str, str], same: tuple[tuple[str, str], ...]) -> None:
        written, other = pair
        cause = f"{written} and {other} share memory, and {other} is used after {written} is written."
        super().__init__(cause, "Pass a clone() of one of them.")
        self.same = same


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Exact: the query and key slices of one projection interleave, and share no element."""
    if first.device != second.device or not first.numel() or not second.numel():
        return False
    try:
        return bool(np.shares_memory(_layout(first), _layout(second), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def has_overlap(extents: list[tuple[int, int, bool]]) -> bool:
    """Whether a written one meets another. Each is an address, its bytes, and whether it is written.

    An optimizer's step has hundreds, which are too many to compare in pairs.
    """
    end = written_end = 0
    for start, size, is_written in sorted(extents):
        if start < (end if is_written else written_end):
            return True
        if start + size > end:
            end = start + size
        if is_written:
            written_end = start + size
    return False


def is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    views = [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (first, second)]
    return views[0] == views[1]


def _layout(tensor: torch.Tensor) -> Any:
    """An array with the tensor's addresses. It is never read, so they may be a device's."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"<u{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * size for step in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
