"""The kernels that move rows: gather, quantize, activate and combine."""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from kernwright.moe.activation import Activation
from kernwright.moe.kernels.common import activate_block, await_inputs, weight_rows
from kernwright.moe.kernels.launch import Launches, cdiv, kernel, power_of_two
from kernwright.moe.kernels.sort import Sorted
from kernwright.moe.settings import SCALE_BLOCK

_WIDTH = 1024
_ROWS = 16


@dataclass(frozen=True)
class Rows:
    """A product's left operand. In fp8, each row has a scale for every 128 values."""

    values: Tensor
    scale: Tensor | None = None


def activation_arguments(activation: Activation | None) -> dict[str, object]:
    if activation is None:
        return {"FUNCTION": "", "INTERLEAVED": False, "ALPHA": 0.0, "LIMIT": 0.0}
    return {
        "FUNCTION": activation.function,
        "INTERLEAVED": activation.interleaved,
        "ALPHA": float(activation.alpha),
        "LIMIT": float(activation.limit),
    }


def add_gather(plan: Launches, x: Tensor, sort: Sorted, top_k: int) -> Tensor:
    rows, width = len(sort.order), x.shape[1]
    out = plan.buffer(rows, width)
    programs = cdiv(rows, _ROWS) * cdiv(width, 256)
    tensors = {"x": x, "out": out, "order": sort.order, "used": sort.used, "stride": x.stride(0)}
    plan.add("gather", _gather, programs, **tensors, TOP_K=top_k, N=width, ROWS=_ROWS, BLOCK=256)
    return out


@kernel()
def _gather(
    x, out, order, used, stride,
    TOP_K: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    NAME: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    across: tl.constexpr = (N + BLOCK - 1) // BLOCK
    rows = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_used = rows < tl.load(used + 1)
    slots = tl.load(order + rows, is_used, -1)
    values = tl.load(x + (slots // TOP_K).to(tl.int64) * stride + columns, (slots >= 0) & (columns < N), 0.0)
    tl.store(out + rows * N + columns, values, is_used & (columns < N))


def add_quantize(plan: Launches, name: str, x: Tensor, used: Tensor | None) -> Rows:
    """With a sort's `used`, only the rows in use."""
    rows, width = x.shape
    blocks = cdiv(width, SCALE_BLOCK)
    out = plan.buffer(rows, width, dtype=torch.float8_e4m3fn)
    scale = plan.buffer(rows, blocks, dtype=torch.float32)
    tensors = {"x": x, "out": out, "scale": scale, "used": used}
    sizes = {"count": rows, "stride": x.stride(0), "N": width, "ROWS": 2 * _ROWS, "BLOCK": SCALE_BLOCK}
    plan.add(name, _quantize, cdiv(rows, 2 * _ROWS) * blocks, **tensors, **sizes)
    return Rows(out, scale)


@kernel("count")
def _quantize(
    x, out, scale, used, count, stride,
    N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, NAME: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    across: tl.constexpr = (N + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % across
    rows = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_used = rows < (count if used is None else tl.load(used + 1))
    mask = is_used[:, None] & (columns < N)
    values = tl.load(x + rows[:, None] * stride + columns, mask, 0.0).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / 448  # The largest e4m3.
    tl.store(out + rows[:, None] * N + columns, (values * (1 / step)[:, None]).to(tl.float8e4nv), mask)
    tl.store(scale + rows * across + block, step, is_used)


def add_activate(plan: Launches, gate_up: Tensor, used: Tensor, activation: Activation) -> Tensor:
    rows, width = gate_up.shape
    out = plan.buffer(rows, width // 2)
    programs = cdiv(rows, _ROWS) * cdiv(width, 256)
    tensors = {"gate_up": gate_up, "out": out, "used": used}
    plan.add(
        "activate",
        _activate,
        programs,
        **tensors,
        **activation_arguments(activation),
        N=width,
        ROWS=_ROWS,
        BLOCK=256,
    )
    return out


@kernel()
def _activate(
    gate_up, out, used,
    FUNCTION: tl.constexpr, INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, NAME: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    across: tl.constexpr = (N + BLOCK - 1) // BLOCK
    column = tl.program_id(0) % across
    rows = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    is_used = rows < tl.load(used + 1)
    sources, exists = weight_rows(column, N, BLOCK, not INTERLEAVED)
    block = tl.load(gate_up + rows * N + sources[None, :], is_used & exists[None, :], 0.0).to(tl.float32)
    columns = column * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    hidden = activate_block(block, FUNCTION, INTERLEAVED, ALPHA, LIMIT, False)
    tl.store(out + rows * (N // 2) + columns, hidden, is_used & (columns < N // 2))


def add_combine(
    plan: Launches, parts: Tensor, weights: Tensor | None, position: Tensor | None, by_slot: bool
) -> None:
    """Sum `parts`, [pieces, rows, H], into the plan's output. Without weights, each token has one row."""
    tokens, width = plan.out.shape
    block = min(power_of_two(width), _WIDTH)
    plan.add(
        "combine",
        _combine,
        tokens * cdiv(width, block),
        parts=parts,
        weights=weights,
        position=position,
        out=plan.out,
        rows=parts.shape[1],
        TOP_K=1 if weights is None else weights.shape[1],
        PIECES=len(parts),
        BY_SLOT=by_slot,
        N=width,
        BLOCK=block,
    )


@kernel("rows")
def _combine(
    parts, weights, position, out, rows,
    TOP_K: tl.constexpr, PIECES: tl.constexpr, BY_SLOT: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
    NAME: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One program owns an output, and adds in a fixed order: no atomics, so every run gives the same bits."""
    await_inputs(OVERLAP)
    across: tl.constexpr = (N + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        place = slot if position is None else tl.load(position + slot).to(tl.int64)
        row = slot if BY_SLOT else place
        weight = 1.0 if weights is None else tl.where(place >= 0, tl.load(weights + slot).to(tl.float32), 0.0)
        for piece in tl.static_range(PIECES):
            source = parts + (row + piece * rows) * N + columns
            total += weight * tl.load(source, columns < tl.where(place >= 0, N, 0), 0.0).to(tl.float32)
    tl.store(out + token * N + columns, total, columns < N)
