"""Sort small integers into groups, as `torch._grouped_mm` wants its rows. A GPU does it by counting."""

from __future__ import annotations

import itertools

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import handle_torch_function, has_torch_function

__all__ = ["group", "grouped_matmul"]


def group(keys: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The `order` of a stable sort of the flattened keys, each key's `position` in it, and groups' `ends`.

    All are int32. The keys -1 and `count` belong to no group, and come last. Any other outside is an error.
    """
    size = keys.numel()
    found = grouped_keys(keys.reshape(size), count)
    return found.narrow(0, 0, size), found.narrow(0, size, size), found.narrow(0, 2 * size, count)


def grouped_keys(keys: torch.Tensor, count: int) -> torch.Tensor:
    """The three results of `group`, one after another."""
    if has_torch_function((keys,)):
        return handle_torch_function(grouped_keys, (keys,), keys, count)
    return by_sorting(keys, count)


def by_sorting(keys: torch.Tensor, count: int) -> torch.Tensor:
    groups = torch.arange(count + 1, device=keys.device)
    keys = groups.index_select(0, torch.where(keys == -1, count, keys))
    order = keys.argsort(stable=True)
    position = torch.zeros_like(order).scatter(0, order, torch.arange(keys.shape[0], device=keys.device))
    counts = torch.zeros_like(groups).scatter_add(0, keys, torch.ones_like(keys))
    return torch.cat([order, position, counts.cumsum(0).narrow(0, 0, count)]).int()


def grouped_matmul(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`torch._grouped_mm` of a matrix `a`, for every device, type and stride."""
    if has_torch_function((a, b, ends)):
        return handle_torch_function(grouped_matmul, (a, b, ends), a, b, ends)
    return group_by_group(a, b, ends)


def group_by_group(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """What lies after the last group, which PyTorch leaves undefined, is zero."""
    if a.ndim == 3:
        return group_by_group(b.mT, a.mT, ends).mT
    if ends.is_meta or is_fake(ends):  # Only sizes count.
        torch._check(b.ndim == 2 or b.shape[0] == ends.shape[0])
        return a @ b[0] if b.ndim == 3 else (a @ b).repeat(ends.shape[0], 1, 1)
    bounds, length = [0, *ends.tolist()], a.shape[b.ndim == 2]
    if sorted(bounds) != bounds or bounds[-1] > length:
        raise IndexError(f"The ends of groups must rise from 0 to at most {length}.")
    spans = [slice(*pair) for pair in itertools.pairwise(bounds)]
    if b.ndim == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    products = [
        a[span] @ matrix for span, matrix in zip(spans, b.unbind(), strict=True) if span.stop > span.start
    ]
    return torch.cat([*products, a.new_zeros(length - bounds[-1], b.shape[2])])
