"""`torch.compile(model, backend="kernwright")`.

Dynamo -> AOTAutograd -> partition -> subgraphs -> checked kernels -> the graph, with calls to them
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from kernwright.integrations.backend import workers
from kernwright.integrations.backend.attention import simplify_attention
from kernwright.integrations.backend.compiler import compile_graph, left_whole
from kernwright.integrations.backend.cuda_graphs import CudaGraphs
from kernwright.integrations.backend.decompositions import mend_decompositions
from kernwright.integrations.backend.hooks import guard_hooks
from kernwright.integrations.backend.layout import suits_kernels, to_channels_last
from kernwright.integrations.backend.losses import fuse_losses
from kernwright.integrations.backend.options import Options
from kernwright.integrations.backend.patches import multiply_patches
from kernwright.integrations.backend.rounding import save_matched_operands
from kernwright.integrations.backend.sharing import (
    close_up_chains,
    copy_factories,
    copy_masks,
    keep_views_in_backward,
    share_views,
)
from kernwright.integrations.backend.tangents import for_given_tangents, place_of_loss, without_zeros
from kernwright.integrations.backend.values import Boxed
from kernwright.integrations.backend.writes import stack_in_place, write_in_place


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.of(mode, options or {})
    guard_hooks()
    for device in {each.device for each in example_inputs if isinstance(each, torch.Tensor)}:
        workers.warm_up(device)
    if differing := mend_decompositions(module):
        return left_whole(chosen, module, differing)
    loss = place_of_loss(module)
    if chosen.rewrites:
        simplify_attention(module, chosen.products)
        fuse_losses(module)
        multiply_patches(module)
        module.recompile()
    passes = _Passes(chosen)
    function = aot_autograd(
        inference_compiler=passes.inference,
        fw_compiler=passes.forward,
        bw_compiler=passes.backward,
        partition_fn=passes.split,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    return function if loss is None else without_zeros(function, loss)


@dataclass
class _Passes:
    """What AOTAutograd calls with its graphs."""

    options: Options
    graphs: CudaGraphs = field(default_factory=CudaGraphs)

    def inference(self, module: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        if not suits_kernels(module, self.options):
            to_channels_last(module)
        if self.options.cuda_graphs:
            self.graphs.admit(module)
        return self._compiled("inference", module)

    def split(self, joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        """Layouts are chosen for both passes at once, so that what one saves for the other is not copied."""
        if self.options.products != "kernwright":
            to_channels_last(joint)
        if self.options.cuda_graphs:
            self.graphs.admit(joint)
        save_matched_operands(joint.graph, kwargs["num_fwd_outputs"])
        keep_views_in_backward(joint.graph, kwargs["num_fwd_outputs"])
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def forward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        return self._compiled("forward", module)

    def backward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        return for_given_tangents(functools.partial(self._compiled, "backward"), module)

    def _compiled(self, kind: str, module: GraphModule) -> Boxed:
        share_views(module.graph)
        copy_factories(module.graph)
        if kind == "backward":
            close_up_chains(module.graph)
            stack_in_place(module.graph)
        if kind == "inference":
            copy_masks(module.graph)
            write_in_place(module.graph)
        return self.graphs.replayed(kind, module, compile_graph(kind, self.options, module))
