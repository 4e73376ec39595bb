"""Keep one rounding for each value where a graph is cut: into kernels, and into forward and backward."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from kernwright.integrations.backend.values import (
    ancestors,
    forward_nodes,
    is_item,
    name_of,
    results_of,
    value_of,
)

# Step functions whose results are floats.
_STEPS = frozenset(
    """floor ceil trunc round frac sign sgn copysign heaviside floor_divide remainder fmod nan_to_num
    threshold hardshrink""".split()  # noqa: SIM905
)
_POLES = frozenset(["log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "div"])


def seen_by_steps(graph: Graph) -> set[Node]:
    """The nodes whose last bits can decide a comparison, an index, another step function or a pole."""

    def is_step(node: Node) -> bool:
        used = tree_leaves([value_of(result) for result in results_of(node) if node.op != "output"])
        results = [each for each in used if isinstance(each, torch.Tensor)]
        is_rounded_division = name_of(node) == "div" and node.kwargs.get("rounding_mode") is not None
        return (
            name_of(node) in _STEPS or is_rounded_division or not all(r.is_floating_point() for r in results)
        )

    stepped = [operand for node in graph.nodes if is_step(node) for operand in node.all_input_nodes]
    at_poles = (node.args[-1] for node in graph.nodes if name_of(node) in _POLES)
    differences = [each for each in at_poles if isinstance(each, Node) and name_of(each) in ("sub", "rsub")]
    return ancestors(stepped + differences)


def save_matched_operands(joint: Graph, forward_outputs: int) -> None:
    """The gradient of `amax` looks for the element that equals the result; that of `logsumexp` subtracts it.

    PyTorch may run one pass and a kernel the other, and they do not give `tanh` the same last bit. So such an
    operand is saved, as in eager, and never computed again.
    """
    forward = forward_nodes(joint, forward_outputs)
    matched = [
        operand
        for node in joint.nodes
        if (name_of(node) in ("eq", "ne") and node not in forward and len(node.all_input_nodes) == 2)
        or name_of(node) == "logsumexp"
        for operand in node.all_input_nodes
    ]

    def is_computed_forward(node: Node) -> bool:
        return node in forward and not is_item(node) and not getattr(node.target, "is_view", False)

    for node in filter(is_computed_forward, ancestors(matched, is_computed_forward)):
        if node.op == "call_function" and not isinstance(value_of(node), torch.SymInt):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
