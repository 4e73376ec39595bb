"""The layer in PyTorch's own operators, for devices that the kernels do not serve."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from kernwright.errors import IndexOutOfRange
from kernwright.moe.layer import Layer
from kernwright.moe.settings import SCALE_BLOCK
from kernwright.moe.weights import Projection

# From this many rows on, widening an expert's weights costs less than a CPU's emulated half products.
_WIDEN_FROM_ROWS = 8


def run(layer: Layer) -> Tensor:
    """Each expert multiplies its own rows, once. Sums are in fp32, in the order of the experts."""
    experts = len(layer.down.weight)
    chosen, order = local_experts(layer).flatten().sort(stable=True)
    counts = torch.bincount(chosen, minlength=experts + 1).tolist()
    tokens = order // max(layer.top_k_index.shape[1], 1)
    weights = layer.top_k_weights.flatten()[order].float()
    total = torch.zeros(layer.x.shape, dtype=torch.float32, device=layer.x.device)
    for expert, rows, weight in zip(
        range(experts), tokens.split(counts), weights.split(counts), strict=False
    ):
        if len(rows):
            gate_up = _project(layer.x[rows], layer.gate_up, expert)
            hidden = layer.activation(gate_up).to(layer.x.dtype)
            total.index_add_(0, rows, _project(hidden, layer.down, expert).mul_(weight[:, None]))
    return total.to(layer.x.dtype)


def local_experts(layer: Layer) -> Tensor:
    """Each choice as an index into the weights, or their number where the expert is elsewhere."""
    index, experts = layer.top_k_index.long(), len(layer.down.weight)
    if layer.expert_map is not None:
        _require_experts("top_k_index", index, len(layer.expert_map))
        # Both -1 and the number of experts find the entry that is added.
        index = functional.pad(layer.expert_map.long(), (0, 1), value=-1)[index]
    _require_experts("top_k_index" if layer.expert_map is None else "expert_map", index, experts)
    return torch.where(index >= 0, index, experts)


def _require_experts(name: str, index: Tensor, experts: int) -> None:
    if len(wrong := index[(index < -1) | (index > experts)]):
        cause = f"{name} names expert {int(wrong[0])}, and there are {experts}."
        raise IndexOutOfRange(cause, f"Use 0 to {experts - 1}, or -1 or {experts} for no expert.")


def _project(rows: Tensor, projection: Projection, expert: int) -> Tensor:
    weight = projection.weight[expert]
    if projection.packing:
        weight = projection.only(expert).matrices(torch.float32)[0]
    elif projection.scale is not None:
        scales = projection.scale[expert].repeat_interleave(SCALE_BLOCK, dim=0)[: len(weight)]
        weight = weight.float()
        for block, scale in zip(weight.split(SCALE_BLOCK, dim=1), scales.unbind(1), strict=True):
            block.mul_(scale[:, None])
    elif rows.is_cpu and len(rows) >= _WIDEN_FROM_ROWS and not _multiplies_natively(weight.dtype):
        weight = weight.float()
    product = functional.linear(rows.to(weight.dtype), weight).float()
    if (overall := projection.output_scales()) is not None:
        product.mul_(overall[expert])
    return product if projection.bias is None else product.add_(projection.bias[expert])


def _multiplies_natively(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
