"""The compiler's kernels in the workflow: its judge checks them, and its search tunes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import torch
from torch import Tensor

from kernwright.judge import Judge
from kernwright.machine import Target
from kernwright.moe import running
from kernwright.moe.generated import Compilation, rounded_tokens
from kernwright.moe.layer import DIFFERENTIABLE, Layer
from kernwright.moe.settings import Knobs, Pass, Settings
from kernwright.search.climb import Search
from kernwright.search.gate import Gate
from kernwright.search.workshop import Workshop


def trained(layer: Layer) -> tuple[str, ...]:
    """All that can have a gradient."""
    is_frozen = layer.down.scale is not None
    return tuple(
        n for n in layer.tensors() if n in DIFFERENTIABLE and not (is_frozen and n.endswith("_weight"))
    )


def passes(layer: Layer, is_training: bool) -> list[Pass]:
    return [Pass(keeps=True), Pass(gradients=trained(layer))] if is_training else [Pass()]


def step(layer: Layer, settings: Settings | None = None) -> Sequence[Tensor]:
    """The result and all gradients, where the loss is half the sum of squares."""
    with torch.no_grad():
        out, before = running.forward(layer, settings)
        return out, *running.backward(layer, before, out, trained(layer), settings)


def searched(
    layer: Layer, which: Pass, target: Target, seconds: float, progress: Callable[[str], None]
) -> tuple[Knobs, int]:
    """The best knobs for the layer's own routing, and how many were tried."""
    graph, gate = Compilation(layer, which, target).graph, Gate()
    index = layer.top_k_index[
        torch.arange(rounded_tokens(layer.tokens), device=layer.x.device) % layer.tokens
    ]
    routing = {"top_k_index": index, **({} if layer.expert_map is None else {"expert_map": layer.expert_map})}
    # The judge cannot check the kept rows of experts that are not here.
    routing = {} if which.keeps and layer.expert_map is not None else routing
    problem = replace(graph.problem, examples=lambda dims, _: routing if dims == graph.problem.dims else {})
    with Workshop(replace(graph, problem=problem), target, gate.compilers, libraries=False) as workshop:
        with Judge(problem, target) as judge:
            (search := Search(workshop, judge, gate, progress)).climb(seconds)
        changed = (pair for pair in search.champion.steps if pair not in workshop.default.steps)
        return tuple((name, tuple(asdict(settings).items())) for name, settings in changed), search.log.tried
