"""Whether the experts' result is right: every element, against the same layer in a wider type."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kernwright.judge.reference import precision_policy
from kernwright.moe import plain
from kernwright.moe.layer import Layer
from kernwright.moe.weights import Projection
from kernwright.moe.workflow.records import ModelGeometry
from kernwright.moe.workflow.routing import Choices
from kernwright.moe.workflow.staged import local_index

# In units of the type's rounding, relative to a row's size: for one element, and for a row's mean square.
_ELEMENT_UNITS, _ROW_UNITS = 8, 2
_LONG_ROW = 64
# Of the norm of one token's or one expert's gradient.
_GRADIENT_UNITS, _JUMPS = 4, 0.25
_FP8_UNIT = 1 / 16  # The kernels round their activations to fp8 as well.
_ROWS_AT_ONCE = 4096


class Expected:
    """A token's `size` is the root mean square that its result has if its experts do not cancel."""

    def __init__(self, layer: Layer) -> None:
        wide = torch.float64 if layer.x.dtype == torch.float32 else torch.float32
        experts, hidden, inner = layer.down.shape
        self.values = torch.zeros(layer.x.shape, dtype=wide, device=layer.x.device)
        squares = torch.zeros(layer.tokens, dtype=wide, device=layer.x.device)
        index = local_index(layer, experts)
        with precision_policy():
            for expert in index[index < experts].unique().tolist():
                gate_up, down = (_Widened(each, expert, wide) for each in (layer.gate_up, layer.down))
                for places in (index == expert).nonzero().split(_ROWS_AT_ONCE):
                    tokens, slots = places.unbind(1)
                    results = down(layer.activation(gate_up(layer.x[tokens].to(wide))))
                    weights, powers = layer.top_k_weights[tokens, slots].to(wide), results.square().mean(1)
                    self.values.index_add_(0, tokens, results * weights[:, None])
                    squares.index_add_(0, tokens, weights.square() * powers.maximum(powers.mean()))
        self.size = squares.sqrt()[:, None]
        unit = torch.finfo(layer.x.dtype).eps if layer.geometry.dtype != "fp8" else _FP8_UNIT
        self.unit = unit + torch.finfo(torch.float32).eps * max(hidden, inner) ** 0.5

    def mismatch(self, result: Tensor) -> str:
        """Nothing if it agrees. A token with no expert here must be exactly zero."""
        error = (result.to(self.values.dtype) - self.values).abs_()
        is_wrong = ~(error <= self.unit * (_ELEMENT_UNITS * self.size + self.values.abs()))
        if error.shape[1] >= _LONG_ROW:
            is_off = error.square().mean(1, keepdim=True).sqrt() > _ROW_UNITS * self.unit * self.size
            is_wrong |= is_off & (error == error.amax(1, keepdim=True))
        if not (rows := int(is_wrong.any(1).sum())):
            return ""
        token = int(is_wrong.any(1).int().argmax())
        column = int(is_wrong[token].int().argmax())
        got, wanted = float(result[token, column]), float(self.values[token, column])
        return (
            f"{rows} of {len(result)} tokens are wrong: [{token}, {column}] is {got:.4g}, not {wanted:.4g}."
        )


class _Widened:
    def __init__(self, projection: Projection, expert: int, dtype: torch.dtype) -> None:
        self._weight = projection.only(expert).widened(dtype)[0]
        self._bias = None if projection.bias is None else projection.bias[expert].to(dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.linear(rows, self._weight, self._bias)


def gradient_mismatch(layer: Layer, out: Tensor, found: Mapping[str, Tensor]) -> str:
    """Against autograd in a wider type, where `out` is the result's gradient. Nothing if they agree."""
    wide = torch.float64 if layer.x.dtype == torch.float32 else torch.float32
    gate_up, down = (Projection(each.widened(wide), each.bias) for each in (layer.gate_up, layer.down))
    plain_layer = replace(layer, gate_up=gate_up, down=down)
    tensors = plain_layer.tensors()
    tensors |= {name: tensors[name].detach().to(wide).requires_grad_() for name in found}
    with precision_policy(), torch.enable_grad():
        result = plain.forward(plain_layer.with_tensors(tensors))[0]
        expected = torch.autograd.grad(
            result, [tensors[name] for name in found], out.to(wide), materialize_grads=True
        )
    unit = torch.finfo(layer.x.dtype).eps if layer.geometry.dtype != "fp8" else _FP8_UNIT
    unit += torch.finfo(torch.float32).eps * max(layer.down.shape[1:]) ** 0.5
    for (name, own), wanted in zip(found.items(), expected, strict=True):
        errors = ((own.mT if name in layer.transposed else own) - wanted).flatten(1).norm(dim=1)
        sizes = wanted.flatten(1).norm(dim=1)
        # A gate with a limit has a gradient that jumps, so a rounding can change an element by all its size.
        allowed = (
            _JUMPS if layer.activation.function in ("clamped_swiglu", "relu") else _GRADIENT_UNITS * unit
        )
        if len(wrong := (~(errors <= allowed * sizes.maximum(sizes.mean()))).nonzero()):
            return f"The gradient of {name} is wrong in {len(wrong)} of its {len(sizes)} tokens or experts."
    return ""


def awkward_routings(geometry: ModelGeometry, tile_rows: int) -> Iterator[tuple[str, Choices]]:
    same = np.arange(geometry.top_k)
    for tokens in (tile_rows - 1, tile_rows, tile_rows + 1):
        yield f"all of {tokens} tokens on the same experts, the others empty", np.tile(same, (tokens, 1))
    spread = np.resize(np.arange(geometry.experts), (max(tile_rows // 2, 3), geometry.top_k))
    spread[0], spread[2::2, 0] = geometry.experts, geometry.experts
    yield "indices of another rank's experts", spread
