"""The layer as PyTorch runs it without fusion, one stage after another, forward and backward."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernwright.moe.layer import Layer
from kernwright.moe.weights import Projection
from kernwright.moe.workflow.records import Router

_MOST_GROUPS = 1023  # of torch._grouped_mm


@dataclass(frozen=True)
class Step:
    stage: str
    is_backward: bool
    run: Callable[[], object]


@dataclass(frozen=True)
class _Stage:
    name: str
    inputs: tuple[str, ...]
    output: str
    function: Callable[..., Tensor]


class StagedLayer:
    """The router runs and gives the weights, but tokens go where `top_k_index` says.

    The counts of rows are read once, beforehand, so that no stage waits for the device. With `experts`
    beyond the layer's matrices, expert e uses matrix e modulo their number. `shared` has the tokens of the
    shared experts and their two matrices.
    """

    def __init__(
        self,
        layer: Layer,
        router: tuple[Router, Tensor] | None = None,
        experts: int | None = None,
        training: bool = False,
        shared: Sequence[Tensor] = (),
    ) -> None:
        self._layer, self._training = layer, training
        self._experts = experts or len(layer.down.weight)
        self._index = local_index(layer, self._experts)
        counts = torch.bincount(self._index.flatten(), minlength=self._experts + 1)[: self._experts]
        self._counts: list[int] = counts.tolist()
        self._numbers = torch.arange(self._experts, device=layer.x.device)
        self.is_grouped = self._experts == len(layer.down.weight) and _has_grouped_product(layer)
        self.values = {"x": layer.x, "weights": layer.top_k_weights}
        self.values |= {"gate_up_proj": layer.gate_up.weight, "down_proj": layer.down.weight}
        self.gradients: dict[str, Tensor] = {}
        self._tapes: dict[str, tuple[Tensor, list[Tensor]]] = {}
        self._stages = [
            _Stage("dispatch", ("x",), "rows", self._dispatch),
            _Stage(
                "gemm1", ("rows", "gate_up_proj"), "gate_up", functools.partial(self._product, layer.gate_up)
            ),
            _Stage("activation", ("gate_up",), "hidden", layer.activation),
            _Stage("gemm2", ("hidden", "down_proj"), "results", functools.partial(self._product, layer.down)),
            _Stage("combine", ("results", "weights"), "out", self._combine),
        ]
        if shared:
            self.values |= zip(("shared_x", "shared_first", "shared_second"), shared, strict=True)
            self._stages += [
                _Stage("gemm1", ("shared_x", "shared_first"), "shared_gate_up", torch.nn.functional.linear),
                _Stage("activation", ("shared_gate_up",), "shared_hidden", layer.activation),
                _Stage("gemm2", ("shared_hidden", "shared_second"), "shared_out", torch.nn.functional.linear),
            ]
        if router is not None:
            self.values["router"] = router[1]
            route = functools.partial(_route, router[0], self._index.shape[1])
            self._stages.insert(0, _Stage("routing", ("x", "router"), "weights", route))

    @property
    def steps(self) -> list[Step]:
        steps = [Step(s.name, False, functools.partial(self._forward, s)) for s in self._stages]
        if self._training:
            steps += [Step(s.name, True, functools.partial(self._backward, s)) for s in self._stages[::-1]]
        return steps

    def __call__(self) -> Tensor:
        for step in self.steps:
            step.run()
        return self.values["out"]

    def _forward(self, stage: _Stage) -> None:
        inputs = [self.values[name] for name in stage.inputs]
        self.values.pop(stage.output, None)  # so that its memory serves again
        if self._training:
            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.set_grad_enabled(self._training):
            output = self.values[stage.output] = stage.function(*inputs)
        if self._training:
            self._tapes[stage.output] = output, inputs

    def _backward(self, stage: _Stage) -> None:
        if stage is self._stages[-1]:  # The loss is half the sum of squares.
            self.gradients = {
                name: self.values[name].detach() for name in ("out", "shared_out") if name in self.values
            }
        output, inputs = self._tapes.pop(stage.output)
        found = torch.autograd.grad(output, inputs, self.gradients.pop(stage.output))
        for name, gradient in zip(stage.inputs, found, strict=True):
            self.gradients[name] = self.gradients[name] + gradient if name in self.gradients else gradient

    def _dispatch(self, x: Tensor) -> Tensor:
        chosen, order = self._index.flatten().sort(stable=True)
        rows = sum(self._counts)
        self._ends = torch.searchsorted(chosen, self._numbers, right=True, out_int32=True)
        self._chosen, self._order = chosen[:rows], order[:rows]
        self._tokens = self._order // self._index.shape[1]
        return x.index_select(0, self._tokens)

    def _product(self, projection: Projection, rows: Tensor, weight: Tensor) -> Tensor:
        if self.is_grouped:
            result = torch._grouped_mm(rows, weight.transpose(1, 2), offs=self._ends)
        else:
            result = _EachExpert.apply(rows, weight, self._counts)  # type: ignore[no-untyped-call]
        if projection.bias is None:
            return result
        return result + projection.bias.to(result.dtype).index_select(0, self._chosen % len(weight))

    def _combine(self, results: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = self._index.shape
        weighted = results * weights.flatten().index_select(0, self._order).to(results.dtype)[:, None]
        if len(results) < tokens * top_k:
            return results.new_zeros(tokens, results.shape[1]).index_add_(0, self._tokens, weighted)
        return torch.empty_like(results).index_copy_(0, self._order, weighted).view(tokens, top_k, -1).sum(1)


def local_index(layer: Layer, experts: int) -> Tensor:
    """Each choice among this rank's `experts`, or their number. A workload's indices are never negative."""
    if layer.expert_map is None:
        return layer.top_k_index
    table = torch.nn.functional.pad(layer.expert_map.long(), (0, 1), value=-1)
    return table.where(table >= 0, experts)[layer.top_k_index]


def _route(router: Router, top_k: int, x: Tensor, weight: Tensor) -> Tensor:
    logits = torch.nn.functional.linear(x, weight).float()
    if router.scoring == "sqrtsoftplus":
        scores = torch.nn.functional.softplus(logits).sqrt()
    else:
        scores = logits.sigmoid() if router.scoring == "sigmoid" else logits.softmax(-1)
    if router.top_groups < router.groups:
        groups = scores.view(len(x), router.groups, -1)
        counted = min(2 if router.scoring == "sigmoid" else 1, groups.shape[2])
        merits = groups.detach().topk(counted).values.sum(-1)
        is_out = torch.ones_like(merits, dtype=torch.bool).scatter_(
            1, merits.topk(router.top_groups).indices, False
        )
        scores = groups.masked_fill(is_out[..., None], 0.0).flatten(1)
    weights = scores.topk(top_k).values
    return weights / weights.sum(-1, keepdim=True) if router.normalises else weights


def _has_grouped_product(layer: Layer) -> bool:
    """Elsewhere on a GPU, `torch._grouped_mm` copies its offsets to the host and loops there."""
    experts, hidden, intermediate = layer.down.weight.shape
    if hidden * layer.x.element_size() % 16 or intermediate * layer.x.element_size() % 16:
        return False
    if not layer.x.is_cuda:
        return True
    has_kernel = torch.version.hip is None and torch.cuda.get_device_capability(layer.x.device)[0] in (9, 10)
    return has_kernel and layer.x.dtype == torch.bfloat16 and experts <= _MOST_GROUPS


class _EachExpert(torch.autograd.Function):
    """A product for each expert that has rows, written in place: concatenating them would add a copy."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, counts: Sequence[int]) -> Tensor:
        ends = enumerate(zip(itertools.accumulate(counts), counts, strict=True))
        context.spans = [(expert % len(weight), slice(end - n, end)) for expert, (end, n) in ends if n]
        context.save_for_backward(rows, weight)
        result = rows.new_empty(len(rows), weight.shape[1])
        for matrix, span in context.spans:
            torch.mm(rows[span], weight[matrix].T, out=result[span])
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weight = context.saved_tensors
        of_rows, of_weight = torch.empty_like(rows), torch.zeros_like(weight)
        for matrix, span in context.spans:
            torch.mm(gradient[span], weight[matrix], out=of_rows[span])
            of_weight[matrix].addmm_(gradient[span].T, rows[span])
        return of_rows, of_weight, None
