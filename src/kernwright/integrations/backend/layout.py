"""Keep images channels-last between convolutions, which otherwise reorder them in and out."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from kernwright.integrations.backend.options import Options
from kernwright.integrations.backend.placement import has_wgmma
from kernwright.integrations.backend.values import (
    flops_of,
    hints,
    is_item,
    memory_order,
    name_of,
    results_of,
    value_of,
)
from kernwright.integrations.tf32 import Tf32

# The place of the weights, which come after the images.
_CONVOLUTIONS = {"convolution": 1, "convolution_backward": 2}
# With the pointwise ones, these give the same elements for any layout, and run well channels-last.
_INDIFFERENT = frozenset(
    """_native_batch_norm_legit_no_training _native_batch_norm_legit_functional native_batch_norm_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d _adaptive_avg_pool2d mean cat
    hardtanh hardswish threshold_backward detach""".split()  # noqa: SIM905
)


def to_channels_last(module: GraphModule) -> None:
    """Any other operator, and the graph's result, gets a copy with the strides that it was traced with."""
    graph = module.graph
    operators, turned = _chosen(list(graph.nodes))
    entering = {image for node in operators for image in _images(node) if image not in turned}
    leaving = [node for node in graph.nodes if node in turned and _outsiders(node, operators)]
    # The gradient of a convolution's weights is no image, though it is turned.
    copies = len(entering) + sum(not _is_weight_gradient(node) for node in leaving)
    if copies >= sum(name_of(node) in _CONVOLUTIONS for node in operators):
        return
    for node in leaving:
        users, copy = _outsiders(node, operators), _copy_after(node, torch.contiguous_format)
        for user in users:
            user.replace_input_with(node, copy)
    for node in [node for node in graph.nodes if node in entering]:
        users = [user for user in node.users if user in operators and node in _images(user)]
        copy = _copy_after(node, torch.channels_last)
        for user in users:
            user.replace_input_with(node, copy)
    _turn_weights(node for node in graph.nodes if node in operators and name_of(node) in _CONVOLUTIONS)
    for node in turned:
        node.meta["val"] = _blank_like(value_of(node), torch.channels_last)
    module.recompile()


def _turn_weights(convolutions: Iterable[Node]) -> None:
    """Once for both passes, and side by side. cuDNN would do it in each call, with a launch from Python."""
    copies: dict[Node, Node] = {}
    for node in list(convolutions):
        weight = node.args[_CONVOLUTIONS[name_of(node)]]
        assert isinstance(weight, Node)
        if value_of(weight).is_cuda and not value_of(weight).is_contiguous(memory_format=torch.channels_last):
            if weight not in copies:
                copies[weight] = _copy_after(weight, torch.channels_last)
                copies[weight].meta["recompute"] = CheckpointPolicy.MUST_SAVE
            node.update_arg(_CONVOLUTIONS[name_of(node)], copies[weight])


def suits_kernels(module: GraphModule, options: Options) -> bool:
    """Whether most of its convolutions' work is of the kind at which kernels beat a channels-last library."""
    if options.products != "auto":
        return options.products == "kernwright"

    def suits(node: Node) -> bool:
        if value_of(node).is_cuda:
            return has_wgmma(value_of(node).device)
        _, weight, _, stride, _, dilation, transposed, _, groups = node.args
        assert isinstance(weight, Node) and isinstance(stride, list) and isinstance(dilation, list)
        is_plain = {*stride, *dilation, groups} == {1} and not transposed
        is_winograd = is_plain and options.rewrites and hints(value_of(weight).shape[2:]) == [3, 3]
        return bool(is_winograd and value_of(node).itemsize > 2)

    convolutions = [node for node in module.graph.nodes if node.target is torch.ops.aten.convolution.default]
    return 2 * sum(map(flops_of, filter(suits, convolutions))) > sum(map(flops_of, convolutions))


def _is_image(node: Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and value.dim() == 4 and 0 not in hints(value.shape)


def _images(node: Node) -> list[Node]:
    """The operands whose layout is to follow the operator's."""
    if name_of(node) in _CONVOLUTIONS:
        return [each for each in node.args[: _CONVOLUTIONS[name_of(node)]] if isinstance(each, Node)]
    images = filter(_is_image, node.all_input_nodes)
    return [image for image in images if hints(value_of(image).shape[2:]) != [1, 1]]


def _outsiders(node: Node, operators: set[Node]) -> list[Node]:
    return [user for user in node.users if user not in operators and name_of(user) != "sym_size"]


def _is_weight_gradient(node: Node) -> bool:
    return is_item(node) and name_of(node.all_input_nodes[0]) == "convolution_backward" and 1 in node.args[1:]


def _chosen(nodes: list[Node]) -> tuple[set[Node], set[Node]]:
    """The operators that will work channels-last, and their results of rank 4."""
    operators, turned = set[Node](), set[Node]()
    for node in nodes:
        if not isinstance(node.target, OpOverload) or node.target._schema.is_mutable:
            continue
        name, results = name_of(node), list(filter(_is_image, results_of(node)))
        if name in _CONVOLUTIONS:
            takes_it = _gains(node)
        else:
            is_pointwise = torch.Tag.pointwise in node.target.tags and name != "clone"
            takes_it = (is_pointwise or name in _INDIFFERENT) and any(i in turned for i in _images(node))
        if takes_it and all(memory_order(value_of(result)) == (0, 1, 2, 3) for result in results):
            operators.add(node)
            turned.update(results)
    return operators, turned


def _gains(node: Node) -> bool:
    """The weights are turned at each call, which pays only where they are smaller than the image."""
    place = _CONVOLUTIONS[name_of(node)]
    image, weight = node.args[place - 1 : place + 1]
    if not isinstance(image, Node) or not isinstance(weight, Node) or not _is_image(image):
        return False
    value = value_of(image)
    if value.is_cuda:
        return bool(value.itemsize == 2 or Tf32.current().convolutions)  # cuDNN would turn all three.
    is_served = value.device.type == "cpu" and value.dtype in (torch.float32, torch.bfloat16)
    return is_served and math.prod(hints(value_of(weight).shape)) < math.prod(hints(value.shape))


def _blank_like(value: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    return torch.empty_like(value, memory_format=layout)


def _copy_after(node: Node, layout: torch.memory_format) -> Node:
    place = node
    while place.next.op == "placeholder":
        place = place.next
    with node.graph.inserting_after(place):
        copy = node.graph.call_function(torch.ops.aten.clone.default, (node,), {"memory_format": layout})
    copy.meta["val"] = _blank_like(value_of(node), layout)
    return copy
