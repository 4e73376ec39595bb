"""What a workload must move and compute, whatever runs it, and how long that takes at best."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernwright.judge.records import Floor, Work
from kernwright.moe.workflow import routing
from kernwright.moe.workflow.records import GEMMS, WEIGHT_BITS, Counts, Rates, StageTime, Workload
from kernwright.targets.archs import assumed_gpu

USUAL_TILE_ROWS = 128
_TILE_ROWS = (16, 32, 64, 128)
_CHOICE_BYTES = 8  # an index and a weight
_LINK_GB_PER_S, _EXCHANGE_MS = 450.0, 0.01
_FP32_SLOWDOWN = 12


def count(workload: Workload) -> Counts:
    geometry = workload.geometry
    rank, local = routing.on_busiest_rank(routing.choices(workload), geometry)
    each = np.bincount(local.ravel(), minlength=geometry.local_experts)[: geometry.local_experts]
    rows, tile_rows = int(each.sum()), workload.tile_rows or USUAL_TILE_ROWS
    padded = {tile: int((-each % tile).sum()) for tile in sorted({*_TILE_ROWS, tile_rows})}
    size, hidden, intermediate = _token_bytes(workload), geometry.hidden, geometry.intermediate
    widths = {"dispatch": hidden, "gemm1": geometry.width, "activation": intermediate, "gemm2": hidden}
    return Counts(
        rank,
        rows,
        tuple(each.tolist()),
        empty_experts=int((each == 0).sum()),
        imbalance=float(each.max() / each.mean()) if rows else 1.0,
        tile_rows=tile_rows,
        padded_rows=padded[tile_rows],
        padded_rows_by_tile={str(tile): extra for tile, extra in padded.items()},
        intermediate_bytes={stage: rows * width * size for stage, width in widths.items()},
    )


def stage_work(workload: Workload, counts: Counts) -> dict[str, Work]:
    """Each stage as one kernel that reads its inputs once and writes its result once."""
    geometry, made = workload.geometry, counts.intermediate_bytes
    tokens = workload.tokens * geometry.hidden * _token_bytes(workload)
    touched = min(tokens, made["dispatch"])
    router = (workload.tokens + geometry.experts) * geometry.token_width * _token_bytes(workload)
    choices = workload.tokens * geometry.top_k * _CHOICE_BYTES
    first = 1 + geometry.is_gated
    matrix = counts.active_experts * geometry.expert_bytes // (first + 1)
    product = 2 * counts.rows * geometry.hidden * geometry.intermediate
    # The shared experts are a dense MLP on this rank's own tokens, and count with the same stages.
    own, side = shared_rows(workload), geometry.token_width * geometry.shared_intermediate
    outer, inner = (
        own * n * _token_bytes(workload) for n in (geometry.token_width, geometry.shared_intermediate)
    )
    matrix, product = matrix + round(side * geometry.weight_bytes), product + 2 * own * side
    forward = {
        "routing": Work(router, choices, 2 * workload.tokens * geometry.token_width * geometry.experts),
        "dispatch": Work(touched + choices // 2, made["dispatch"], 0),
        "gemm1": Work(
            made["dispatch"] + outer + first * matrix, made["gemm1"] + first * inner, first * product
        ),
        "activation": Work(made["gemm1"] + first * inner, made["activation"] + inner, 0),
        "gemm2": Work(made["activation"] + inner + matrix, made["gemm2"] + outer, product),
        "combine": Work(made["gemm2"] + choices, tokens, 0),
    }
    if not workload.is_training:
        return forward
    return {name: _with_backward(work, keeps_inputs=name != "dispatch") for name, work in forward.items()}


def shared_rows(workload: Workload) -> int:
    return -(-workload.tokens // workload.geometry.ranks) * bool(workload.geometry.shared_intermediate)


def _with_backward(work: Work, keeps_inputs: bool) -> Work:
    """The backward pass reads the result's gradient and the inputs, and writes the inputs' gradients."""
    moved = work.read_bytes + work.written_bytes
    return Work(moved + keeps_inputs * work.read_bytes, moved, 3 * work.flops)


def floor(work: Work, rates: Rates) -> Floor:
    return Floor(
        work, rates.read_bytes, rates.write_bytes, rates.copy_bytes, rates.flops, rates.fits_in_cache
    )


def fused_floor_ms(workload: Workload, counts: Counts, rates: Rates) -> float:
    """Of the experts as one operator that stores nothing between its stages."""
    geometry = workload.geometry
    tokens = workload.tokens * geometry.hidden * _token_bytes(workload)
    flops = 2 * counts.rows * geometry.hidden * (geometry.width + geometry.intermediate)
    needed = Work(tokens + counts.active_experts * geometry.expert_bytes, tokens, flops)
    return floor(_with_backward(needed, keeps_inputs=True) if workload.is_training else needed, rates).ms


def with_floors(
    stages: Mapping[str, StageTime], workload: Workload, counts: Counts, rates: Rates | None
) -> dict[str, StageTime]:
    result = dict(stages)
    for name, work in stage_work(workload, counts).items():
        if name in result:
            result[name] = replace(result[name], bytes=work.read_bytes + work.written_bytes, flops=work.flops)
            if rates is not None:
                least = floor(work, rates)
                result[name] = replace(result[name], floor_ms=least.ms, bound=least.bound)
    if "launch" in result:
        result["launch"] = replace(result["launch"], floor_ms=0.0)
    return result


def at_least_as_seen(
    rates: Rates, stages: Mapping[str, StageTime], workload: Workload, counts: Counts
) -> Rates:
    """A probe can only fall short of the hardware, so a product that beat it corrects it."""
    for name, needed in stage_work(workload, counts).items():
        if name in GEMMS and (ms := stages[name].ms):
            least = floor(needed, rates)
            memory = max(least.memory_ms / ms, 1)
            rates = replace(
                rates,
                read_bytes=rates.read_bytes * memory,
                write_bytes=rates.write_bytes * memory,
                copy_bytes=rates.copy_bytes * memory,
                flops=rates.flops * max(least.compute_ms / ms, 1),
            )
    return rates


def with_communication(
    stages: Mapping[str, StageTime], workload: Workload, counts: Counts, notes: list[str]
) -> dict[str, StageTime]:
    """Experts on several ranks cost two exchanges of other ranks' rows, and divided ones an all-reduce."""
    geometry, link = workload.geometry, workload.link_gb_per_s or _LINK_GB_PER_S
    ranks, parts, passes = geometry.ranks, geometry.tensor_parallel, 1 + workload.is_training
    if ranks == parts == 1 or "communication" in stages:
        return dict(stages)
    rows = counts.intermediate_bytes["dispatch"]
    summed = min(rows, workload.tokens * geometry.hidden * _token_bytes(workload))
    exchanges = 2 * passes * ((ranks > 1) + (parts > 1))
    moved, ranks = 2 * passes * (rows * (ranks - 1) // ranks + summed * (parts - 1) // parts), ranks * parts
    notes.append(
        f"Communication is modelled, not measured: {exchanges} exchanges between {ranks} ranks, at "
        f"{link:g} GB/s (--link-gb-per-s) and {1e3 * _EXCHANGE_MS:g} us each."
    )
    ms = moved / link / 1e6 + exchanges * _EXCHANGE_MS
    return {**stages, "communication": StageTime(ms, "modelled", bytes=moved)}


def assumed_rates(arch: str, dtype: str) -> Rates | None:
    card = assumed_gpu(arch)
    if card.bandwidth is None or card.half_flops is None:
        return None
    flops = {"fp32": card.half_flops / _FP32_SLOWDOWN, "fp8": card.fp8_flops}.get(dtype) or card.half_flops
    return Rates(card.bandwidth, card.bandwidth, card.bandwidth, flops, "assumed")


def _token_bytes(workload: Workload) -> int:
    return WEIGHT_BITS[workload.geometry.token_dtype] // 8
