"""What Dynamo's graph says of the calls that the user made. Unlike AOTAutograd's, it may write in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kernwright.integrations.backend.values import expression


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def called(node: Node) -> str:
    """The name of a method, or of a function of PyTorch or Python. Empty for anything else."""
    if node.op == "call_method":
        return str(node.target).removeprefix("__").removesuffix("__")
    home = getattr(node.target, "__module__", None) or ""
    is_known = node.op == "call_function" and home in ("torch", "torch._C._nn", "_operator")
    return node.target.__name__ if is_known else ""  # type: ignore[union-attr]


def calls_of(module: GraphModule, function: Callable[..., Any], *names: str) -> Iterator[tuple[Node, Any]]:
    """Those on plain tensors, each with its arguments by name."""
    for node in module.graph.find_nodes(op="call_function", target=function):
        values = [example(each) for each in (node, *node.all_input_nodes)]
        if all(value is not None and is_plain(value) for value in values) and len(node.args) <= len(names):
            yield node, dict(zip(names, node.args, strict=False)) | node.kwargs


def is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return True
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
    is_fake = type(value) is torch._subclasses.FakeTensor
    return is_fake and value.layout == torch.strided and not value.is_nested and not is_wrapped


def is_never_written(node: Node) -> bool:
    """Neither it nor a view of it, anywhere in the graph."""
    value = example(node)
    return not isinstance(value, torch.Tensor) or (not value.is_inference() and value._version == 0)


def sizes_of(node: Node) -> Sequence[Any]:
    return [expression(size) for size in example(node).shape]


def replace(node: Node, function: Callable[..., Any], *args: Any) -> None:
    node.target, node.args, node.kwargs = function, args, {}
