"""What AOTAutograd knows of a graph's values. No symbolic sizes are compared: that would add guards."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

Order = tuple[int, ...]
# A compiled graph. It takes its arguments in a list.
Boxed = Callable[[list[Any]], Any]


def name_of(node: Node) -> str:
    """An ATen operator's own name, and any other's with its namespace."""
    target = node.target
    if not isinstance(target, OpOverload):
        return str(getattr(target, "__name__", target))
    name = target.overloadpacket.__name__
    return str(name) if target.namespace == "aten" else f"{target.namespace}::{name}"


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return name_of(node) == "_unsafe_view" or getattr(node.target, "is_view", False)


def is_write(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_pointwise(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags


def storage_of(node: Node) -> Node:
    """The input or the result in whose memory it lies."""
    while (is_view(node) or is_write(node)) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> set[Node]:
    """With the nodes themselves. One that `stop` accepts is included but not entered."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if stop(node) else node.all_input_nodes
    return found


def forward_nodes(joint: Graph, forward_outputs: int) -> set[Node]:
    outputs = tree_leaves(joint.output_node().args)[:forward_outputs]
    return ancestors(output for output in outputs if isinstance(output, Node))


def is_tangent(placeholder: Node) -> bool:
    return str(placeholder.target).startswith("tangents")


def results_of(node: Node) -> list[Node]:
    """The nodes that stand for those of its results which are used."""
    if isinstance(value_of(node), list | tuple):
        return [user for user in node.users if user.users]
    return [node]


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hints(sizes: Iterable[int | torch.SymInt]) -> list[int]:
    """As they were in the call that is being compiled. One that depends on values counts as 0."""
    return [int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size for size in sizes]


def elements_of(node: Node) -> int:
    """0 for what is not a tensor."""
    return math.prod(hints(value.shape)) if isinstance(value := value_of(node), torch.Tensor) else 0


def flops_of(node: Node) -> int:
    """Of a matrix product or a convolution."""
    operands = [value_of(each) for each in node.args if isinstance(each, Node)]
    if name_of(node) != "convolution":
        return 2 * math.prod(hints([*value_of(node).shape, operands[-1].shape[-2]]))
    image = operands[0] if node.args[6] else value_of(node)  # A transposed one spreads each input.
    return 2 * math.prod(hints([*image.shape, *operands[1].shape[1:]]))


def memory_order(tensor: torch.Tensor) -> Order | None:
    """Its axes from the outermost, or None if it has gaps or repeats its elements."""
    shape, strides = hints(tensor.shape), hints(tensor.stride())

    def is_dense_in(order: Sequence[int]) -> bool:
        step = 1
        for axis in reversed(order):
            if shape[axis] != 1 and strides[axis] != step:
                return False
            step *= shape[axis]
        return True

    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    return tuple(order) if is_dense_in(order) else None


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


class Symbols:
    """Where a graph's inputs hold the value of each symbol in its sizes."""

    def __init__(self, graph: Graph) -> None:
        self.sources: dict[sympy.Expr, tuple[Node, int | None]] = {}
        self._hints: dict[sympy.Expr, sympy.Integer] = {}
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(value := value_of(node), torch.SymInt):
                self._add(value, node, None)
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
                for axis, size in enumerate(value.shape):
                    self._add(size, node, axis)

    def _add(self, size: int | torch.SymInt, node: Node, axis: int | None) -> None:
        if (symbol := expression(size)).is_Symbol and hints([size]) != [0]:
            self.sources.setdefault(symbol, (node, axis))
            self._hints[symbol] = sympy.Integer(*hints([size]))

    def knows(self, size: int | torch.SymInt) -> bool:
        return bool(expression(size).free_symbols <= self.sources.keys())

    def gives(self, size: torch.SymInt) -> bool:
        """Not one that is read from data and then asserted to be known: the assertion needs the real one."""
        return self.knows(size) and not free_unbacked_symbols(size.node._expr)

    def hint(self, size: sympy.Expr) -> int:
        return int(size.xreplace(self._hints))


def evaluator(size: sympy.Expr, symbols: Sequence[sympy.Expr]) -> Callable[..., int]:
    @functools.lru_cache(maxsize=4096)
    def remembered(*values: int) -> int:
        return int(size.xreplace(dict(zip(symbols, map(sympy.Integer, values), strict=True))))

    def evaluate(*values: int) -> int:
        return remembered(*values)

    return evaluate
