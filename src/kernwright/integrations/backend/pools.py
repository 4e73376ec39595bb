"""The gradient of a max pool as a gather: each pixel asks the few windows over it whether they chose it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

POOL_GRADIENT = "max_pool2d_with_indices_backward"

_MOST_WINDOWS = 9


def _pair(sizes: Sequence[int]) -> list[int]:
    return [sizes[0], sizes[-1]]


def _windows_over_a_pixel(window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> list[int]:
    axes = zip(_pair(window), _pair(stride or window), _pair(dilation), strict=True)
    return [gap * (taps - 1) // step + 1 for taps, step, gap in axes]


def suits_gathering(node: Node) -> bool:
    window, stride, _, dilation = node.args[2:6]
    assert isinstance(window, list) and isinstance(stride, list) and isinstance(dilation, list)
    is_static = all(isinstance(size, int) for size in (*window, *stride, *dilation))
    return is_static and math.prod(_windows_over_a_pixel(window, stride, dilation)) <= _MOST_WINDOWS


def pool_gradient(
    gradient: Tensor,
    image: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    (height, width), counts = image.shape[-2:], _windows_over_a_pixel(window, stride, dilation)
    (down, across), (top, left) = _pair(stride or window), _pair(padding)

    def spread(pooled: Tensor, fill: int) -> Tensor:
        """At each pixel of the padded image, the last window that starts before it."""
        rows, columns = (height - 1 + top) // down + 1, (width - 1 + left) // across + 1
        margins = counts[1] - 1, columns - pooled.shape[-1], counts[0] - 1, rows - pooled.shape[-2]
        padded = functional.pad(pooled, margins, value=fill)
        return padded.repeat_interleave(down, -2).repeat_interleave(across, -1)

    places = torch.arange(height * width, device=image.device).view(height, width)
    chosen, values = (
        spread(indices, -1),
        spread(gradient, 0).to(torch.promote_types(gradient.dtype, torch.float32)),
    )
    terms = []
    for row, column in itertools.product(*map(range, counts)):
        y, x = top + row * down, left + column * across
        part = ..., slice(y, y + height), slice(x, x + width)
        terms.append(torch.where(chosen[part] == places, values[part], 0))
    return sum(terms[1:], terms[0]).to(gradient.dtype)
