"""Choose which of a static group's sizes its kernel takes as dims.

With dims the judge tries small sizes too, and computes large ones in slices, which is far quicker. Sizes are
told apart by their values, and any choice is right: at the real sizes the group computes what it did. Where a
choice ties two sizes that the code holds equal, tracing pins the dim again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from kernwright.integrations.backend.values import memory_order, name_of, results_of, value_of

# Up to so many elements, all of the judge's trials are quick at full size.
MOST_STATIC_ELEMENTS = 1 << 21

_IMAGE_WORDS = ("convolution", "batch_norm", "pool", "group_norm")
_WEIGHTS = ("weight", "bias", "mat2", "running_mean", "running_var", "save_mean", "save_invstd")
_TAKE_SHAPES = ("view", "_unsafe_view", "reshape", "expand", "slice_backward", "select_backward")


class Freeing:
    """Frees the leading sizes of activations: the batch and the tokens, and never the features."""

    def __init__(self, members: Sequence[Node]) -> None:
        tensors = [value_of(each) for member in members for each in results_of(member)]
        self._has_images = any(word in name_of(member) for member in members for word in _IMAGE_WORDS)
        self._features = {
            _in_memory_order(each)[-1] for each in tensors if each.dim() > 1 and _is_static(each)
        }
        if all(name_of(member) == "sum" for member in members):
            tensors = [value_of(members[0].all_input_nodes[0])]
        largest = max(tensors, key=lambda each: each.numel() if _is_static(each) else 0)
        self._factors: dict[int, tuple[int, ...]] = {}
        is_copy = all(name_of(member) in ("clone", "copy_") for member in members)
        if is_copy or not all(map(_is_static, tensors)) or largest.numel() <= MOST_STATIC_ELEMENTS:
            return
        operands = (value_of(each) for member in members for each in member.all_input_nodes)
        shapes = [_in_memory_order(each) for each in (*tensors, *operands) if _is_static(each)]
        rows = math.prod(_in_memory_order(largest)[:-1])
        leading = {size for shape in shapes if math.prod(shape[:-1]) == rows for size in shape[:-1]}
        for size in sorted({largest.shape[0]} if self._has_images else {*leading, rows}):
            if size > 1:
                self._factors[size] = _factored(size, self._factors)

    def of_input(self, label: str, sizes: Sequence[int]) -> list[tuple[int, ...] | None]:
        """For each size in the order of memory, the freed sizes whose product it is."""
        is_row_vector = len(sizes) == 1 and sizes[0] not in self._features
        count = int(len(sizes) > 1) if self._has_images else len(sizes) - (not is_row_vector)
        return self._leading(sizes, 0 if label in _WEIGHTS else count)

    def of_argument(self, node: Node, sizes: Sequence[Any]) -> list[tuple[int, ...] | None]:
        """The same for a shape that an operator is given."""
        if name_of(node) not in _TAKE_SHAPES or not all(isinstance(size, int) for size in sizes):
            return [None] * len(sizes)
        return self.of_input("", sizes)

    def _leading(self, sizes: Sequence[int], count: int) -> list[tuple[int, ...] | None]:
        return [self._factors.get(size) if axis < count else None for axis, size in enumerate(sizes)]


def _is_static(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)


def _in_memory_order(tensor: torch.Tensor) -> list[int]:
    return [tensor.shape[axis] for axis in memory_order(tensor) or range(tensor.dim())]


def _factored(size: int, known: Collection[int]) -> tuple[int, ...]:
    choices: Iterable[tuple[int, ...]] = (c for n in (2, 3) for c in itertools.combinations(known, n))
    return next((choice for choice in choices if math.prod(choice) == size), (size,))
