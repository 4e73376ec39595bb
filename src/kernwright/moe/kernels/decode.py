"""A layer for very few tokens: two matrix-vector kernels, which do nothing but stream weights."""

import torch
import triton
import triton.language as tl

from kernwright.moe.kernels.common import activate_block, await_inputs, local_expert, weight_rows
from kernwright.moe.kernels.launch import ASSERTING, Launches, cdiv, kernel, power_of_two
from kernwright.moe.kernels.products import weight_arguments
from kernwright.moe.kernels.rows import activation_arguments, add_combine
from kernwright.moe.kernels.sort import choices
from kernwright.moe.layer import Layer
from kernwright.moe.settings import Settings, Tile
from kernwright.moe.weights import Projection


def add_decode(plan: Launches, layer: Layer, x: torch.Tensor, settings: Settings) -> None:
    tokens, top_k = layer.top_k_index.shape
    _, width, inner = layer.down.weight.shape
    hidden, pieces = plan.buffer(tokens * top_k, inner), settings.split_k
    shared = {**choices(layer), "hidden": hidden, "tokens": tokens, "TOP_K": top_k}
    plan.add(
        "gemv1",
        _gate_up,
        tokens * top_k * cdiv(2 * inner, settings.gemv1.block_n),
        **shared,
        **_tiled(layer.gate_up, settings.gemv1, 1),
        **activation_arguments(layer.activation),
        x=x,
        x_stride=x.stride(0),
        **ASSERTING,
    )
    out = plan.out if pieces == 1 else plan.buffer(pieces, tokens, width, dtype=torch.float32)
    plan.add(
        "gemv2",
        _down,
        tokens * cdiv(width, settings.gemv2.block_n) * pieces,
        **shared,
        **_tiled(layer.down, settings.gemv2, pieces),
        weights=layer.top_k_weights.contiguous(),
        out=out,
        CHOICES=power_of_two(top_k),
        PIECES=pieces,
    )
    if pieces > 1:
        add_combine(plan, out, None, None, by_slot=True)


def _tiled(projection: Projection, tile: Tile, pieces: int) -> dict[str, object]:
    weight = projection.weight
    block_k = min(tile.block_k, power_of_two(cdiv(weight.shape[2], pieces)))
    # The neighbours that one thread loads together, and so adds up without any exchange.
    vector = min(16 // weight.element_size(), block_k) if weight.stride(2) == 1 else 1
    sizes = {"BLOCK_N": tile.block_n, "BLOCK_K": block_k, "VECTOR": vector}
    sizes["EVICT_FIRST"] = tile.evict_first
    return {**weight_arguments(projection), **sizes, "num_warps": tile.warps, "num_stages": 1}


@kernel("tokens")
def _gate_up(
    x, x_stride, index, expert_map, w, w_scale, bias, hidden, tokens,
    EXPERTS: tl.constexpr, MAPPED: tl.constexpr, TOP_K: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, W_EXPERT: tl.constexpr, W_ROW: tl.constexpr, W_DEPTH: tl.constexpr,
    FUNCTION: tl.constexpr, INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, VECTOR: tl.constexpr, EVICT_FIRST: tl.constexpr,
    NAME: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    # Slots vary fastest: those that share an expert then read it at one time, and L2 serves all but one.
    slot = (tl.program_id(0) % (tokens * TOP_K)).to(tl.int64)
    column = tl.program_id(0) // (tokens * TOP_K)
    expert = local_expert(index, expert_map, slot, True, EXPERTS, MAPPED, True)
    if expert >= 0:
        features, exists = weight_rows(column, N, BLOCK_N, not INTERLEAVED)
        one = tl.zeros([1], tl.int64)
        block = _products(
            x + slot // TOP_K * x_stride + one, w, w_scale, bias, expert + one, one == 0, features, exists, 0,
            N, K, W_EXPERT, W_ROW, W_DEPTH, BLOCK_K, VECTOR, 1, EVICT_FIRST, False,
        )  # fmt: skip
        columns = column * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        activated = activate_block(block, FUNCTION, INTERLEAVED, ALPHA, LIMIT, False)
        tl.store(hidden + slot * (N // 2) + columns, activated, columns < N // 2)


@kernel("tokens")
def _down(
    hidden, index, expert_map, weights, w, w_scale, bias, out, tokens,
    EXPERTS: tl.constexpr, MAPPED: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, W_EXPERT: tl.constexpr, W_ROW: tl.constexpr, W_DEPTH: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, VECTOR: tl.constexpr, PIECES: tl.constexpr,
    EVICT_FIRST: tl.constexpr, NAME: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes a few outputs of all of a token's experts, so it combines them as well.

    Only `hidden` comes from the kernel before: the first weights are on their way while that one ends.
    """
    token = (tl.program_id(0) % tokens).to(tl.int64)
    piece, column = tl.program_id(0) // tokens % PIECES, tl.program_id(0) // tokens // PIECES
    slots = token * TOP_K + tl.arange(0, CHOICES)
    experts = local_expert(index, expert_map, slots, tl.arange(0, CHOICES) < TOP_K, EXPERTS, MAPPED)
    shares = tl.load(weights + slots, experts >= 0, 0.0).to(tl.float32)
    features, exists = weight_rows(column, N, BLOCK_N, False)
    block = _products(
        hidden + slots * K, w, w_scale, bias, experts.to(tl.int64), experts >= 0, features, exists, piece,
        N, K, W_EXPERT, W_ROW, W_DEPTH, BLOCK_K, VECTOR, PIECES, EVICT_FIRST, OVERLAP,
    )  # fmt: skip
    tl.store(out + (piece * tokens + token) * N + features, tl.sum(block * shares[:, None], 0), exists)


@triton.jit
def _products(
    vectors, w, w_scale, bias, experts, is_here, features, exists, piece,
    N: tl.constexpr, K: tl.constexpr, W_EXPERT: tl.constexpr, W_ROW: tl.constexpr, W_DEPTH: tl.constexpr,
    BLOCK_K: tl.constexpr, VECTOR: tl.constexpr, PIECES: tl.constexpr,
    EVICT_FIRST: tl.constexpr, AWAIT: tl.constexpr,
):  # fmt: skip
    """[experts, features]: each expert's rows times its own vector. Weights are loaded a step ahead."""
    STEPS: tl.constexpr = (K + BLOCK_K * PIECES - 1) // (BLOCK_K * PIECES)
    RAGGED: tl.constexpr = K % (BLOCK_K * PIECES) != 0
    vectors, has_vector = vectors[:, None, None], is_here[:, None, None]
    is_real = is_here[:, None] & exists[None, :]
    rows = (w + experts[:, None] * W_EXPERT + features.to(tl.int64)[None, :] * W_ROW)[:, :, None]
    if w_scale is not None:
        w_scale += (experts[:, None] * ((N + 127) // 128) + features[None, :] // 128) * ((K + 127) // 128)
    depth = piece * (STEPS * BLOCK_K)
    matrix = _along(rows, is_real[:, :, None], depth, K, W_DEPTH, BLOCK_K, RAGGED, EVICT_FIRST)
    await_inputs(AWAIT)
    total = tl.zeros([experts.shape[0], features.shape[0], BLOCK_K // VECTOR], tl.float32)
    for _ in range(STEPS - 1):
        vector = _along(vectors, has_vector, depth, K, 1, BLOCK_K, RAGGED, False)
        ahead = _along(rows, is_real[:, :, None], depth + BLOCK_K, K, W_DEPTH, BLOCK_K, RAGGED, EVICT_FIRST)
        total += _partial_sums(matrix, vector, w_scale, is_real, depth, K, VECTOR)
        matrix = ahead
        depth += BLOCK_K
    vector = _along(vectors, has_vector, depth, K, 1, BLOCK_K, RAGGED, False)
    block = tl.sum(total + _partial_sums(matrix, vector, w_scale, is_real, depth, K, VECTOR), 2)
    if bias is not None:
        offsets = tl.load(bias + experts[:, None] * N + features[None, :], is_real, 0.0)
        block += tl.where(piece == 0, offsets.to(tl.float32), 0.0)
    return block


@triton.jit
def _along(
    rows, mask, depth,
    K: tl.constexpr, STRIDE: tl.constexpr, BLOCK_K: tl.constexpr, RAGGED: tl.constexpr, ONCE: tl.constexpr,
):  # fmt: skip
    depths = depth + tl.arange(0, BLOCK_K)[None, None, :]
    if RAGGED:
        mask = mask & (depths < K)
    return tl.load(
        rows + depths.to(tl.int64) * STRIDE, mask, 0.0, eviction_policy="evict_first" if ONCE else ""
    )


@triton.jit
def _partial_sums(matrix, vector, w_scale, is_real, depth, K: tl.constexpr, VECTOR: tl.constexpr):
    RUNS: tl.constexpr = matrix.shape[2] // VECTOR
    products = matrix.to(tl.float32) * vector.to(tl.float32)
    sums = tl.sum(products.reshape(matrix.shape[0], matrix.shape[1], RUNS, VECTOR), 3)
    if w_scale is not None:
        depths = depth + VECTOR * tl.arange(0, RUNS)[None, None, :]
        sums *= tl.load(w_scale[:, :, None] + depths // 128, is_real[:, :, None] & (depths < K), 0.0).to(
            tl.float32
        )
    return sums
