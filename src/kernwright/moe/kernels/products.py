"""Launch the grouped product, with the copy engine wherever the chip and the layout allow it."""

from __future__ import annotations

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from kernwright.moe.activation import Activation
from kernwright.moe.kernels.grouped import grouped_product
from kernwright.moe.kernels.launch import Launches, cdiv
from kernwright.moe.kernels.rows import Rows, activation_arguments
from kernwright.moe.kernels.sort import Sorted
from kernwright.moe.settings import SCALE_BLOCK, Settings, Tile
from kernwright.moe.weights import Projection

_HALVED_FROM = 128


def weight_arguments(projection: Projection) -> dict[str, object]:
    weight, bias, scale = projection.weight, projection.bias, projection.scale
    return {
        "w": weight,
        "w_scale": None if scale is None else scale.contiguous(),
        "bias": None if bias is None else bias.contiguous(),
        **dict(zip(("N", "K"), weight.shape[1:], strict=True)),
        **dict(zip(("W_EXPERT", "W_ROW", "W_DEPTH"), weight.stride(), strict=True)),
    }


def add_product(
    plan: Launches,
    name: str,
    a: Rows,
    projection: Projection,
    out: Tensor,
    sort: Sorted,
    settings: Settings,
    tile: Tile,
    *,
    gather_top_k: int = 0,
    activation: Activation | None = None,
    scatter: bool = False,
) -> None:
    """`out` is [pieces of the sum, rows, outputs]."""
    height, (pieces, out_rows, _) = settings.block_m, out.shape
    block_k = tile.block_k if projection.scale is None else min(tile.block_k, SCALE_BLOCK)
    out_block = tile.block_n // 2 if activation else tile.block_n
    store_n = out_block if tile.block_n < _HALVED_FROM else tile.block_n // 2
    a_tma = w_tma = out_tma = None
    if plan.chip.has_tma and tile.tma_loads:
        halves = activation is not None and not activation.interleaved
        if not (halves and tile.swap):  # As a left operand, Triton would join the halves in registers.
            w_tma = _weight_descriptor(projection.weight, tile.block_n, block_k, halves)
        a_tma = None if gather_top_k else _descriptor(a.values, [height, block_k])
    if plan.chip.has_tma and tile.tma_stores and not scatter and _is_aligned(out):
        out_tma = create_ragged_descriptor(out.flatten(0, 1), [height, store_n])
    items = len(sort.tiles) * cdiv(projection.weight.shape[1], tile.block_n) * pieces
    persistent = settings.persistent and tile.resident > 0
    short_tails = tile.short_tails and height > 16
    plan.add(
        name,
        grouped_product,
        min(items, tile.resident * plan.chip.multiprocessors) if persistent else items,
        a=a.values,
        a_tma=a_tma,
        a_scale=a.scale,
        a_stride=a.values.stride(0),
        **weight_arguments(projection),
        w_tma=w_tma,
        out=out,
        out_tma=out_tma,
        out_rows=out_rows,
        order=sort.order,
        tiles=sort.tiles,
        used=sort.used,
        GATHER_TOP_K=gather_top_k,
        SCATTER=scatter,
        FAST_SIGMOID=settings.fast_sigmoid and out.dtype == torch.bfloat16 and plan.chip.capability >= 75,
        **activation_arguments(activation),
        BLOCK_M=height,
        BLOCK_N=tile.block_n,
        BLOCK_K=block_k,
        STORE_N=store_n,
        GROUP_M=tile.group_m,
        PIECES=pieces,
        SWAP=tile.swap,
        SHORT_TAILS=short_tails,
        PERSISTENT=persistent,
        FLATTEN=persistent and tile.flatten and not short_tails,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _weight_descriptor(weight: Tensor, block_n: int, block_k: int, halves: bool) -> TensorDescriptor | None:
    if halves:  # One copy brings gate and up, so that one wide instruction multiplies both.
        return _descriptor(weight.unflatten(1, (2, -1)), [1, 2, block_n // 2, block_k])
    if weight.stride(2) == 1:
        return _descriptor(weight, [1, block_n, block_k])
    return _descriptor(weight.mT, [1, block_k, block_n])


def _descriptor(tensor: Tensor, block: list[int]) -> TensorDescriptor | None:
    return TensorDescriptor.from_tensor(tensor, block) if _is_aligned(tensor) else None


def _is_aligned(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    steps = [stride * tensor.element_size() for stride in outer]
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(step and step % 16 == 0 for step in steps)
