"""Decide, before a graph is cut, where its cheap values are made: once, early, or by each reader."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from kernwright.integrations.backend.placement import ATTENTION, FACTORIES
from kernwright.integrations.backend.values import (
    forward_nodes,
    is_pointwise,
    is_view,
    memory_order,
    name_of,
    value_of,
)

_MOST_MASK_OPERATORS = 32


def share_views(graph: Graph) -> None:
    """Tracing takes a view anew for each reader. A kernel should see that they read one tensor."""
    first: dict[tuple[object, str], Node] = {}
    for node in graph.nodes:
        if node.op == "call_function" and is_view(node) and all(user.op != "output" for user in node.users):
            twin = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def copy_factories(graph: Graph) -> None:
    """A kernel computes a range or a constant for less than it would load it."""
    for node in [node for node in graph.nodes if name_of(node) in FACTORIES and len(node.users) > 1]:
        if all(is_pointwise(user) for user in node.users):
            for user in list(node.users):
                with graph.inserting_before(user):
                    user.replace_input_with(node, graph.node_copy(node))
            graph.erase_node(node)


def keep_views_in_backward(joint: Graph, forward_outputs: int) -> None:
    """The partitioner may take a view with gaps in the forward pass. A kernel could then only copy it."""
    forward = forward_nodes(joint, forward_outputs)
    for node in joint.nodes:
        value = value_of(node)
        if (
            node not in forward
            and is_view(node)
            and isinstance(value, torch.Tensor)
            and memory_order(value) is None
        ):
            node.meta["partitioner_tag"] = "must_be_in_backward"


def close_up_chains(graph: Graph) -> None:
    """Autograd may put a product between two elementwise steps. The second follows the first at once."""
    for node in [node for node in graph.nodes if is_pointwise(node)]:
        operands = node.all_input_nodes
        if any(is_pointwise(each) and len(each.users) == 1 for each in operands):
            latest = max(operands)
            if latest.next is not node:
                latest.append(node)


def copy_masks(graph: Graph) -> None:
    """Each attention gets the arithmetic of its mask. It then skips tiles, and reads no mask."""
    for node in [node for node in graph.nodes if name_of(node) == ATTENTION]:
        if isinstance(mask := node.args[3], Node):
            copies: dict[Node, Node] = {}
            with graph.inserting_before(node):
                node.update_arg(3, _copied(mask, copies))
            for old in sorted(copies, reverse=True):
                if not old.users:
                    graph.erase_node(old)


def _copied(node: Node, copies: dict[Node, Node]) -> Node:
    value = value_of(node)
    is_cheap = is_pointwise(node) or is_view(node) or name_of(node) in FACTORIES
    is_index = isinstance(value, torch.Tensor) and not value.is_floating_point()
    if node not in copies and is_cheap and is_index and len(copies) < _MOST_MASK_OPERATORS:
        copies[node] = node.graph.node_copy(node, lambda operand: _copied(operand, copies))
    return copies.get(node, node)
