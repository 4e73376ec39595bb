"""`experts`: check a call, and hand it to whatever runs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kernwright.errors import BadInput
from kernwright.moe import operators, plain, running
from kernwright.moe.activation import Activation
from kernwright.moe.layer import Layer, Pair
from kernwright.moe.settings import Settings
from kernwright.moe.weights import Packed, Projection

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def experts(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_proj: Tensor | Packed,
    down_proj: Tensor | Packed,
    *,
    activation: str | Activation = "silu",
    biases: Pair | None = None,
    scales: Pair | None = None,
    expert_map: Tensor | None = None,
    settings: Settings | None = None,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """For each token, the weighted sum of its chosen experts' MLPs.

    `x` is [tokens, H]; `top_k_index` and `top_k_weights` are [tokens, k]; `gate_up_proj` is [E, 2I, H],
    gate first, and `down_proj` [E, H, I]. `biases` and `scales` are pairs, for gate_up and for down.
    `expert_map` gives each expert's index in these weights, or -1. An expert that is not here adds nothing,
    and neither does the index -1 or E. Any other is an error: on a GPU, a device-side assertion.
    `settings` replaces the tuned or default ones of a call that needs no gradient.

    With a `process_group`, rank r holds the experts from r * E on. Each passes its own tokens.
    """
    if settings is not None and not isinstance(settings, Settings):
        raise BadInput("settings must be a Settings.", "Make one with kernwright.moe.Settings(...).")
    layer = _layer(
        x, top_k_index, top_k_weights, gate_up_proj, down_proj, activation, biases, scales, expert_map
    )
    if process_group is not None:
        from kernwright.moe.parallel import across_ranks

        return across_ranks(layer.checked(), process_group, settings)
    return run(layer, settings)


def run(layer: Layer, settings: Settings | None = None) -> Tensor:
    if torch.compiler.is_compiling() and settings is None:
        return operators.run(layer, keeps=bool(layer.wanted_gradients()))
    if layer.checked().wanted_gradients():
        return operators.run(layer, keeps=True)
    return running.infer(layer, settings)


def plain_experts(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_proj: Tensor | Packed,
    down_proj: Tensor | Packed,
    *,
    activation: str | Activation = "silu",
    biases: Pair | None = None,
    scales: Pair | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """`experts` in PyTorch's own operators, for a reference that `kernwright build` makes one source of."""
    layer = _layer(
        x, top_k_index, top_k_weights, gate_up_proj, down_proj, activation, biases, scales, expert_map
    )
    return plain.forward(layer)[0]


def _layer(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_proj: Tensor | Packed,
    down_proj: Tensor | Packed,
    activation: str | Activation,
    biases: Pair | None,
    scales: Pair | None,
    expert_map: Tensor | None,
) -> Layer:
    if not isinstance(activation, Activation):
        activation = Activation(activation)
    biases, scales = _pair("biases", biases), _pair("scales", scales)
    gate_up, down = (
        _projection(gate_up_proj, biases[0], scales[0]),
        _projection(down_proj, biases[1], scales[1]),
    )
    return Layer(x, top_k_index, top_k_weights, gate_up, down, activation, expert_map)


def _projection(weight: Tensor | Packed, bias: Tensor | None, scale: Tensor | None) -> Projection:
    if not isinstance(weight, Packed):
        return Projection(weight, bias, scale)
    if scale is not None:
        raise BadInput("Packed weights have their own scales.", "Leave scales out.")
    return weight.projection(bias)


def _pair(name: str, given: Pair | None) -> Pair:
    if given is None:
        return None, None
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise BadInput(f"{name} must be a pair.", f"Pass {name}=(for gate_up_proj, for down_proj).")
    return given[0], given[1]
