"""Which code runs a checked layer: the compiler's kernels, the Triton kernels, or PyTorch's operators."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from kernwright.errors import Error
from kernwright.machine import Target
from kernwright.moe import plain, portable
from kernwright.moe.activation import derivative
from kernwright.moe.chip import chip_of
from kernwright.moe.layer import Layer
from kernwright.moe.settings import Pass, Settings
from kernwright.moe.tuned import settings_for


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def suits_triton(layer: Layer) -> bool:
    activation = layer.activation
    return activation.gated and activation.function not in ("traced", "relu2") and not layer.down.packing


@functools.cache
def _target_on(device: torch.device) -> Target | Error | None:
    """None where the compiler has no tensor cores to use."""
    from kernwright.compiler.lowering.matmul_space import atom_for
    from kernwright.dtypes import DType
    from kernwright.integrations.kernel import target_on

    try:
        target = target_on(device)
    except Error as error:
        return error
    return target if target.execution == "native" and atom_for(target, DType.BF16) else None


def target_for(layer: Layer, is_needed: bool = True) -> Target | None:
    """Where the compiler's kernels can run it."""
    if not layer.x.is_cuda or layer.x.dtype is torch.float32 or layer.down.shape[0] > plain.MOST_EXPERTS:
        return None
    if not isinstance(target := _target_on(layer.x.device), Error):
        return target
    if is_needed:
        warnings.warn(f"These experts run in PyTorch's operators, which is slow. {target}", stacklevel=1)
    return None


def _settings(layer: Layer) -> Settings:
    return settings_for(layer.geometry, layer.tokens, chip_of(layer.x.device))


def infer(layer: Layer, settings: Settings | None = None) -> Tensor:
    if not layer.top_k_index.numel():
        return layer.x.new_zeros(layer.x.shape)
    if not layer.x.is_cuda:
        return portable.run(layer)
    settings, by_triton = settings or _settings(layer), suits_triton(layer) and has_triton()
    if (settings.generated or not by_triton) and (target := target_for(layer, not by_triton)):
        from kernwright.moe import generated

        return generated.run(layer, Pass(), target, settings)[0]
    if not by_triton:
        return portable.run(layer)
    from kernwright.moe.kernels.pipeline import plan

    return plan(layer, settings, chip_of(layer.x.device)).run()


def forward(layer: Layer, settings: Settings | None = None) -> Sequence[Tensor]:
    """The result, and the rows before the activation."""
    if not layer.top_k_index.numel():
        return layer.x.new_zeros(layer.x.shape), layer.x.new_empty(0, layer.gate_up.shape[1])
    if target := target_for(layer):
        from kernwright.moe import generated

        return generated.run(layer, Pass(keeps=True), target, settings or _settings(layer))
    with torch.autocast(layer.x.device.type, enabled=False):
        return plain.forward(layer)


def backward(
    layer: Layer, before: Tensor, gradient: Tensor, wanted: tuple[str, ...], settings: Settings | None = None
) -> Sequence[Tensor]:
    """A weight's gradient has the shape that the weight has in memory."""
    if not layer.top_k_index.numel():
        return [(tensor := layer.in_memory()[name]).new_zeros(tensor.shape) for name in wanted]
    if target := target_for(layer):
        from kernwright.moe import generated

        which = Pass(gradients=wanted)
        return generated.run(
            layer, which, target, settings or _settings(layer), before=before, gradient=gradient
        )
    with torch.autocast(layer.x.device.type, enabled=False):
        found = plain.backward(
            layer, before, gradient, derivative(layer.activation, layer.down.shape[2]), wanted
        )
    return [tensor.contiguous() for tensor in found.values()]
