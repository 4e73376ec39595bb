"""Random layers, to tune, time and test with."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from kernwright.moe.activation import Activation
from kernwright.moe.layer import DTYPES, Layer
from kernwright.moe.settings import PACKINGS, SCALE_BLOCK, Geometry
from kernwright.moe.weights import Projection


def random_packed(
    packing: str,
    shape: tuple[int, int, int],
    device: torch.device,
    generator: torch.Generator | None,
    group: int = 128,
) -> Projection:
    """Every code is as likely as any other, and the scales keep the results near the inputs' size."""
    experts, outputs, inputs = shape
    size = inputs**-0.5 / 4

    def codes(*sizes: int, dtype: torch.dtype = torch.int32) -> Tensor:
        memory = torch.empty(experts, *sizes, dtype=dtype, device=device)
        return memory.view(torch.uint8).random_(256, generator=generator).view(dtype)

    def scales(*sizes: int) -> Tensor:
        return torch.empty(experts, *sizes, device=device).uniform_(0.5, 1.5, generator=generator)

    if packing == "mxfp4":
        exponents = codes(outputs, inputs // 32, dtype=torch.uint8) % 3 + (126 + round(math.log2(size)))
        return Projection(codes(outputs, inputs // 2, dtype=torch.uint8), None, exponents, packing=packing)
    if packing == "nvfp4":
        blocks = scales(outputs, inputs // 16).to(DTYPES["fp8"])
        return Projection(
            codes(outputs, inputs // 2, dtype=torch.uint8), None, blocks, None, size * scales(1), packing
        )
    groups = inputs // math.gcd(inputs, group)
    if packing == "int4":
        return Projection(
            codes(outputs, inputs // 8), None, (size * scales(outputs, groups)).bfloat16(), packing=packing
        )
    words = codes(inputs // 8, outputs) if packing == "gptq" else codes(inputs, outputs // 8)
    return Projection(
        words, None, (size * scales(groups, outputs)).bfloat16(), codes(groups, outputs // 8), None, packing
    )


def random_layer(
    geometry: Geometry,
    tokens: int,
    device: torch.device | str = "cpu",
    index: Tensor | None = None,
    seed: int = 0,
) -> Layer:
    """Routing is uniform unless `index` gives it. The local experts are the first ones.

    A transposed geometry is gpt-oss's in all: biased, interleaved and clamped.
    """
    device = torch.device(device)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
    dtype = torch.bfloat16 if geometry.dtype in ("fp8", *PACKINGS) else DTYPES[geometry.dtype]
    local = geometry.local_experts

    def normal(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(generator=generator)

    def projection(outputs: int, inputs: int) -> Projection:
        if geometry.dtype in PACKINGS:
            packed = random_packed(geometry.dtype, (local, outputs, inputs), device, generator)
            return replace(packed, bias=normal(local, outputs)) if geometry.transposed else packed
        weight = normal(local, inputs, outputs).mT if geometry.transposed else normal(local, outputs, inputs)
        bias = normal(local, outputs) if geometry.transposed else None
        if geometry.dtype != "fp8":
            return Projection(weight.mul_(inputs**-0.5), bias)
        spread = normal(local, -(-outputs // SCALE_BLOCK), -(-inputs // SCALE_BLOCK)).float()
        return Projection(
            weight.mul_(64).to(DTYPES["fp8"]), bias, functional.softplus(spread) * inputs**-0.5 / 64
        )

    gate_up = projection(2 * geometry.intermediate, geometry.hidden)
    down = projection(geometry.hidden, geometry.intermediate)
    if index is None:
        index = (
            torch.rand(tokens, geometry.experts, device=device, generator=generator)
            .topk(geometry.top_k)
            .indices
        )
    weights = normal(tokens, geometry.top_k).float().softmax(1)
    everyone = torch.arange(geometry.experts, device=device)
    expert_map = torch.where(everyone < local, everyone, -1) if local < geometry.experts else None
    activation = Activation("clamped_swiglu", interleaved=True) if geometry.transposed else Activation()
    return Layer(
        normal(tokens, geometry.hidden), index.to(device), weights, gate_up, down, activation, expert_map
    )
