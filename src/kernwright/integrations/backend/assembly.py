"""Write a graph again, with one call in place of each run of groups that have kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from kernwright.integrations.backend.partition import Partition
from kernwright.integrations.backend.runner import Runner
from kernwright.integrations.backend.sequence import Sequence
from kernwright.integrations.backend.subgraph import Site
from kernwright.integrations.backend.values import (
    elements_of,
    evaluator,
    expression,
    is_item,
    is_write,
    memory_order,
    value_of,
)

Calls = Mapping[Node, tuple[Site, Runner]]

# A run's results are all allocated before it, and its inputs freed after it. Past this, that costs more
# memory than another call costs time.
_MOST_RUN_BYTES = 256 << 20


def assembled(module: GraphModule, partition: Partition, calls: Calls) -> Callable[[list[Any]], Any]:
    """`calls` are by their site's last operator. PyTorch's operators keep their order, and so their draws.

    The result takes its arguments in a list, and empties it, so that each is freed after its last use.
    """
    forward = GraphModule(module, _Assembly(module.graph, partition, calls).graph).forward

    def run(arguments: list[Any]) -> Any:
        return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _item(node: Node, position: int) -> Node:
    return node.graph.call_function(operator.getitem, (node, position))


class _Assembly:
    def __init__(self, old: Graph, partition: Partition, calls: Calls) -> None:
        self.graph, self._partition = Graph(), partition
        self._copies: dict[Node, Node] = {}
        self._sizes: dict[sympy.Expr, Node] = {}
        self._run: list[tuple[Site, Runner]] = []
        arguments = self.graph.placeholder("arguments")
        for position, node in enumerate(old.find_nodes(op="placeholder")):
            self._copies[node] = _item(arguments, position)
        self.graph.call_method("clear", (arguments,))
        for symbol, (node, axis) in partition.placement.symbols.sources.items():
            given = self._copies[node]
            self._sizes[symbol] = given if axis is None else self.graph.call_method("size", (given, axis))
        replaced = {member for site, _ in calls.values() for member in site.members}
        for node in old.nodes:
            is_on_demand = node in partition.views or is_item(node) or partition.placement.is_size(node)
            if node in calls:
                self._extend_run(*calls[node])
            elif not is_on_demand and node not in replaced and node not in self._copies:
                self._end_run()
                self._copy(node)
                # Taken out at once, so that one result does not keep the others alive.
                for user in filter(is_item, node.users):
                    self._copy(user)

    def _copy(self, node: Node) -> Any:
        if self._partition.placement.is_size(node):
            return self._size(expression(value_of(node)))
        if node not in self._copies:
            self._copies[node] = copy = self.graph.node_copy(node, self._copy)
            copy.meta = {}  # Fake tensors are not needed again.
        return self._copies[node]

    def _size(self, size: sympy.Expr) -> Node | int:
        if size.is_Integer:
            return int(size)
        if size not in self._sizes:
            symbols = list(size.free_symbols)
            values = tuple(self._sizes[symbol] for symbol in symbols)
            self._sizes[size] = self.graph.call_function(evaluator(size, symbols), values)
        return self._sizes[size]

    def _extend_run(self, site: Site, runner: Runner) -> None:
        needs_copies = any(memory_order(value_of(node)) is None for node in site.inputs)
        if needs_copies or any(other.subgraph.device != site.subgraph.device for other, _ in self._run[:1]):
            self._end_run()
        self._run.append((site, runner))
        sizes = (
            elements_of(node) * value_of(node).itemsize for each, _ in self._run for node in each.outputs
        )
        if needs_copies or sum(sizes) > _MOST_RUN_BYTES:
            self._end_run()

    def _end_run(self) -> None:
        if not self._run:
            return
        run, self._run = _Run(self._partition, self._run), []
        given = (*map(self._size, run.sizes), *map(self._copy, run.inputs))
        results = self.graph.call_function(run.sequence, given)
        self._copies |= {node: _item(results, position) for position, node in enumerate(run.outputs)}
        self._copies |= {node: self._copy(node.all_input_nodes[0]) for node in run.writes if node.users}


class _Run:
    """The sequence takes the `sizes` and the `inputs`, and gives the `outputs`."""

    def __init__(self, partition: Partition, calls: list[tuple[Site, Runner]]) -> None:
        self._graph, self._partition = Graph(), partition
        self._copies: dict[Node, Node] = {}
        self.sizes: dict[sympy.Expr, Node] = {}
        self.inputs: dict[Node, Node] = {}
        for site, runner in calls:
            given = (*map(self._size, site.sizes), *map(self._copy, site.inputs))
            results = self._graph.call_function(runner, given)
            self._copies |= {node: _item(results, position) for position, node in enumerate(site.outputs)}
        members = {member for site, _ in calls for member in site.members}
        self.writes = sorted(filter(is_write, members))
        made = (node for site, _ in calls for node in site.outputs)
        self.outputs = [node for node in made if partition.is_read_outside(node, members)]
        self._graph.output(tuple(self._copies[node] for node in self.outputs))
        for placeholder in reversed([*self.sizes.values(), *self.inputs.values()]):
            if (first := next(iter(self._graph.nodes))) is not placeholder:
                first.prepend(placeholder)
        self.sequence = Sequence(GraphModule({}, self._graph), len(self.sizes), calls[0][0].subgraph.device)

    def _size(self, size: sympy.Expr) -> Node | int:
        if not size.is_Integer and size not in self.sizes:
            self.sizes[size] = self._graph.placeholder(f"size_{len(self.sizes)}")
        return int(size) if size.is_Integer else self.sizes[size]

    def _copy(self, node: Node) -> Any:
        if isinstance(value_of(node), torch.SymInt):
            return self._size(expression(value_of(node)))
        if node not in self._copies and node in self._partition.views:
            self._copies[node] = self._graph.node_copy(node, self._copy)
            self._copies[node].meta = {}
        elif node not in self._copies:
            self._copies[node] = self.inputs[node] = self._graph.placeholder(f"input_{len(self.inputs)}")
        return self._copies[node]
