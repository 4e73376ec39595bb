"""Replay a compiled graph as a CUDA graph.

PyTorch's graph trees share one pool between passes, and make a result raise once a replay has overwritten it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from kernwright.integrations.backend.report import LOG
from kernwright.integrations.backend.values import hints, is_write, name_of, storage_of, value_of

Boxed = Callable[[list[Any]], Any]


@dataclass
class CudaGraphs:
    """Of one graph of Dynamo's. Its forward and backward passes are both captured, or neither."""

    device: int | None = None

    def admit(self, module: GraphModule) -> None:
        """With the inference graph, or the joint one."""
        # Inductor takes a second to import.
        from torch._inductor.utils import get_first_incompatible_cudagraph_node

        tensors = [node for node in module.graph.nodes if isinstance(value_of(node), torch.Tensor)]
        on_gpu = next((value_of(node).device for node in tensors if value_of(node).is_cuda), None)
        if on_gpu is None:
            return
        if elsewhere := next((node for node in tensors if value_of(node).device != on_gpu), None):
            LOG.warning(
                "Kernwright captures no CUDA graph: %s is on %s.", elsewhere, value_of(elsewhere).device
            )
        elif waiting := get_first_incompatible_cudagraph_node(module):
            LOG.warning("Kernwright captures no CUDA graph: %s cannot be captured.", name_of(waiting))
        else:
            self.device = on_gpu.index

    def replayed(self, kind: str, module: GraphModule, function: Boxed) -> Boxed:
        if self.device is None:
            return function
        from torch._inductor.cudagraph_trees import cudagraphify_impl
        from torch._inductor.cudagraph_utils import get_placeholder_info

        placeholders = module.graph.find_nodes(op="placeholder")
        if kind == "backward":
            static = [n for n, node in enumerate(placeholders) if not str(node.target).startswith("tangents")]
        else:
            static = TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
        written = {storage_of(node) for node in module.graph.nodes if is_write(node)}
        values = map(value_of, placeholders)
        outputs: Any = module.graph.output_node().args[0]
        run = cudagraphify_impl(
            function,
            [hints([value])[0] if isinstance(value, torch.SymInt) else value for value in values],
            static,
            device_index=self.device,
            is_backward=kind == "backward",
            is_inference=kind == "inference",
            stack_traces=[node.stack_trace if isinstance(node, Node) else None for node in outputs],
            placeholders=tuple(get_placeholder_info(module.graph)),
            mutated_input_idxs=tuple(n for n, node in enumerate(placeholders) if node in written),
        )
        run._boxed_call = True  # type: ignore[attr-defined]
        return run
