"""Random numbers that a seed and an offset decide, so that a kernel can draw the same ones as its reference.

Element `i` of a tensor takes the first word of Philox4x32-10 at the counter `offset + i`, as Triton's
`tl.randint` does. A seed or an offset is an int or an int64 tensor of one element.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

__all__ = ["dropout", "multinomial", "uniform"]


def philox(counter: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    """A word for each counter. All are int64, and a kernel computes it with one routine."""
    if torch.overrides.has_torch_function((counter, seed)):
        return torch.overrides.handle_torch_function(philox, (counter, seed), counter, seed)
    low = 0xFFFFFFFF
    words = [counter & low, counter >> 32 & low, torch.zeros_like(counter), torch.zeros_like(counter)]
    for number in range(10):
        keys = (seed + number * 0x9E3779B9) & low, ((seed >> 32) + number * 0xBB67AE85) & low
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        high = (second >> 32 & low) ^ words[1] ^ keys[0], (first >> 32 & low) ^ words[3] ^ keys[1]
        words = [high[0], second & low, high[1], first & low]
    return words[0]


def uniform(
    shape: Sequence[int],
    seed: int | torch.Tensor,
    offset: int | torch.Tensor = 0,
    device: torch.device | str | None = None,
) -> torch.Tensor:
    """float32 in [0, 1), in steps of 2**-24. It uses as many counters as it has elements."""
    tensors = [each for each in (seed, offset) if isinstance(each, torch.Tensor)]
    if any(each.dtype is not torch.int64 or each.numel() != 1 for each in tensors):
        raise TypeError("A seed or an offset must be an int, or an int64 tensor of one element.")
    zero = torch.zeros((), dtype=torch.int64, device=device or next((each.device for each in tensors), None))
    seed, offset = (
        zero + (each.reshape(()) if isinstance(each, torch.Tensor) else each) for each in (seed, offset)
    )
    counters = torch.arange(math.prod(shape), device=zero.device).view(tuple(shape)) + offset
    return (philox(counters, seed) >> 8).int().float() * 2.0**-24


def dropout(
    x: torch.Tensor, p: float, seed: int | torch.Tensor, offset: int | torch.Tensor = 0
) -> torch.Tensor:
    """An element is 0 with the probability `p`, which is below 1, and the others are scaled up."""
    return torch.where(uniform(x.shape, seed, offset, x.device) >= p, x * (1 / (1 - p)), 0)


def multinomial(
    weights: torch.Tensor, seed: int | torch.Tensor, offset: int | torch.Tensor = 0
) -> torch.Tensor:
    """One position along the last dim, which stays with size 1. Each is as likely as its weight's share."""
    # The first of independent exponential clocks to ring. It needs no sum, and so no normalised weights.
    waits = -torch.log1p(-uniform(weights.shape, seed, offset, weights.device)).clamp(max=-(2.0**-25))
    return (weights.float() / waits).argmax(-1, keepdim=True)
