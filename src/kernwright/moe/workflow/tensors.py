"""Random tensors for a workload, and whether they fit in memory."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kernwright.errors import BadInput
from kernwright.judge.memory import available_bytes, describe_bytes
from kernwright.moe.activation import Activation
from kernwright.moe.layer import DTYPES, Layer
from kernwright.moe.samples import random_packed
from kernwright.moe.settings import PACKINGS, SCALE_BLOCK
from kernwright.moe.weights import Projection
from kernwright.moe.workflow import routing
from kernwright.moe.workflow.records import OWN_ACTIVATION, Counts, ModelGeometry, Workload
from kernwright.moe.workflow.work import shared_rows

_POOL = 1_048_573  # a prime, so that no two rows of weights are the same
_USABLE_SHARE = 0.8


def runnable(workload: Workload, dtypes: tuple[str, ...], what: str, notes: list[str]) -> Workload:
    """The workload with bf16 weights, if `what` cannot take its own."""
    geometry = workload.geometry
    is_fp8 = geometry.dtype in dtypes and geometry.scale_format == "block128"
    is_whole = not (geometry.hidden % geometry.group_size or geometry.intermediate % geometry.group_size)
    if not geometry.is_quantized or is_fp8 or (geometry.packing in dtypes and is_whole):
        return workload
    notes.append(
        f"{what} cannot take {geometry.dtype} weights with {geometry.scale_format} scales, so bf16 "
        "weights stand in, for the floors too."
    )
    return replace(workload, geometry=replace(geometry, dtype="bf16", scale_format="none", packing=""))


def for_our_experts(workload: Workload, notes: list[str]) -> Workload:
    if workload.geometry.shared_intermediate:
        notes.append("The shared experts are no part of Kernwright's, and are left out.")
    return routed_only(runnable(workload, ("fp8", *PACKINGS), "Kernwright's experts", notes))


def routed_only(workload: Workload) -> Workload:
    return replace(workload, geometry=replace(workload.geometry, shared_intermediate=0))


def shared(layer: Layer, workload: Workload) -> list[Tensor]:
    """This rank's tokens and the shared experts' matrices, if there are any."""
    geometry, device = workload.geometry, layer.x.device
    outer, inner = geometry.token_width, geometry.shared_intermediate
    shapes = (shared_rows(workload), outer), ((1 + geometry.is_gated) * inner, outer), (outer, inner)
    pool = torch.randn(_POOL * bool(inner), generator=_generator(device, workload.seed), device=device)
    return [_tiled((pool / outer**0.5).to(layer.x.dtype), shape) for shape in shapes if inner]


def matrices_that_fit(workload: Workload, counts: Counts, device: torch.device) -> int:
    """How many experts' weights fit beside the intermediates: at least one, or it is an error."""
    geometry, copies = workload.geometry, 3 if workload.is_training else 1
    tokens = workload.tokens * (4 * geometry.hidden + 3 * geometry.experts) * 4
    intermediates = (copies + 1) * (sum(counts.intermediate_bytes.values()) + tokens)
    room = int(_USABLE_SHARE * available_bytes(device))
    if (fitting := (room - intermediates) // (copies * geometry.expert_bytes)) < 1:
        raise BadInput(
            f"The layer's intermediates take about {describe_bytes(intermediates)} and one expert "
            f"{describe_bytes(copies * geometry.expert_bytes)}, and {describe_bytes(room)} can be used.",
            "Pass fewer --tokens or smaller sizes. `kernwright moe plan` allocates nothing.",
        )
    return min(fitting, geometry.local_experts)


def require_all_weights(workload: Workload, counts: Counts, device: torch.device) -> None:
    geometry = workload.geometry
    if (fitting := matrices_that_fit(workload, counts, device)) < geometry.local_experts:
        size = describe_bytes(geometry.local_experts * geometry.expert_bytes)
        raise BadInput(
            f"The weights of {geometry.local_experts} experts take {size}, and those of {fitting} fit.",
            f"Take one rank's share with --local-experts {2 ** int(math.log2(fitting))}.",
        )


def make_layer(workload: Workload, device: torch.device, matrices: int | None = None) -> Layer:
    """Without its routing, which `routed` adds. gpt-oss's weights lie as that model keeps them."""
    geometry = workload.geometry
    generator = _generator(device, workload.seed)
    pool = torch.randn(_POOL, generator=generator, device=device)
    experts, hidden, inner = matrices or geometry.local_experts, geometry.hidden, geometry.intermediate
    gate_up = _projection(pool.roll(1), geometry, experts, geometry.width, hidden)
    down = _projection(pool.roll(2), geometry, experts, hidden, inner)
    x = torch.empty(0, hidden, dtype=DTYPES[geometry.token_dtype], device=device)
    index = torch.empty(0, geometry.top_k, dtype=torch.int64, device=device)
    function = "silu" if geometry.activation == OWN_ACTIVATION else geometry.activation
    activation = Activation(
        function, function == "clamped_swiglu" and geometry.is_transposed, gated=geometry.is_gated
    )
    return Layer(x, index, index.float(), gate_up, down, activation)


def routed(layer: Layer, workload: Workload, chosen: routing.Choices | None = None) -> Layer:
    """The same weights with the workload's tokens, as the busiest rank sees them."""
    geometry, device = workload.geometry, layer.x.device
    chosen = routing.choices(workload) if chosen is None else chosen
    generator = _generator(device, workload.seed + 1)
    x = torch.randn(len(chosen), geometry.hidden, generator=generator, device=device).to(layer.x.dtype)
    weights = torch.randn(chosen.shape, generator=generator, device=device).softmax(-1)
    expert_map = None
    if geometry.ranks > 1:
        first = routing.on_busiest_rank(chosen, geometry)[0] * geometry.local_experts
        local = torch.arange(geometry.experts, dtype=torch.int32, device=device) - first
        expert_map = local.where((local >= 0) & (local < geometry.local_experts), -1)
    index = torch.tensor(np.ascontiguousarray(chosen)).to(device)
    return replace(layer, x=x, top_k_index=index, top_k_weights=weights, expert_map=expert_map)


def router_weight(layer: Layer, geometry: ModelGeometry) -> Tensor:
    generator = _generator(layer.x.device, 0)
    weight = torch.randn(geometry.experts, geometry.hidden, generator=generator, device=layer.x.device)
    return weight.mul_(geometry.hidden**-0.5).to(layer.x.dtype)


def _generator(device: torch.device, seed: int) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)


def _projection(pool: Tensor, geometry: ModelGeometry, experts: int, outputs: int, inputs: int) -> Projection:
    """Copies of one pool of numbers: drawing billions would take longer than the profile."""
    size, scale, bias = inputs**-0.5, None, None
    if geometry.has_biases:
        bias = _tiled((0.1 * pool).to(DTYPES[geometry.token_dtype]), (experts, outputs))
    if geometry.packing:
        shape, generator = (experts, outputs, inputs), _generator(pool.device, outputs)
        return replace(
            random_packed(geometry.packing, shape, pool.device, generator, geometry.group_size), bias=bias
        )
    if geometry.dtype == "fp8":
        blocks = (experts, -(-outputs // SCALE_BLOCK), -(-inputs // SCALE_BLOCK))
        scale, size = _tiled(size * (0.5 + pool.sigmoid()), blocks), 1.0
    values = (size * pool).to(DTYPES[geometry.dtype])
    if geometry.is_transposed:
        weight = _tiled(values, (experts, inputs, outputs)).transpose(1, 2)
    else:
        weight = _tiled(values, (experts, outputs, inputs))
    return Projection(weight, bias, scale)


def _tiled(pool: Tensor, shape: tuple[int, ...]) -> Tensor:
    result = pool.new_empty(shape)
    whole, rest = divmod(result.numel(), len(pool))
    result.view(-1)[: whole * len(pool)].view(whole, len(pool)).copy_(pool)
    result.view(-1)[whole * len(pool) :].copy_(pool[:rest])
    return result
