"""Gather a graph's operators into the groups that become kernels.

A group runs where its last operator stood, and grows until something outside it reads one of its results. So
no path leaves a group and comes back, and a model's repeated layers give equal groups. Views belong to no
group: whoever reads one, makes it. A matmul of a few rows is a reduction like any other. Larger products
start alone, and `joining.py` gives them their neighbours.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from kernwright.integrations.backend.placement import LOOKUPS, Placement, Reason, is_light, sums_rows
from kernwright.integrations.backend.pools import POOL_GRADIENT
from kernwright.integrations.backend.values import (
    elements_of,
    is_item,
    is_write,
    name_of,
    results_of,
    storage_of,
    value_of,
)

# Compile time grows faster than a kernel's length, and the gain from fusing does not.
_MOST_OPERATORS = 48
_TABLE_SHARE = 16
_SMALL_COPY = 1 << 22


@dataclass(eq=False)
class Group:
    members: list[Node] = field(default_factory=list)
    is_open: bool = True


class Partition:
    """`left` has the operators that are in no group. `banned` ones are among them."""

    def __init__(self, graph: Graph, placement: Placement, banned: Mapping[Node, Reason]) -> None:
        self.placement = placement
        self.views = {node for node in graph.nodes if node.op == "call_function" and placement.is_view(node)}
        self.left: dict[Node, Reason] = {}
        self._owners: dict[Node, Group] = {}
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._writes: list[Node] = []
        self._sums: list[Node] = []
        self._copies: list[Node] = []
        self._after_products: set[Node] = set()
        for node in graph.nodes:
            if node in self.views or is_item(node) or placement.is_size(node):
                continue
            if node.op == "call_function" and (reason := banned.get(node) or placement.reason_to_stay(node)):
                self.left[node] = reason
            self._order_with_writes(node)
            if node in self.left or (node.op == "call_function" and placement.is_wide_product(node)):
                # Nothing is gained by keeping the operand of a column sum alive for what reads the sum.
                self._close(self._producers(self._sums))
                self._sums.clear()
            self._sums += [node] * sums_rows(node)
            if node.op == "call_function" and node not in self.left:
                self._add(node)
            else:
                self._close(self.groups if is_write(node) else self._producers(node.all_input_nodes))
            self._writes += [node] * is_write(node)
        self._close(self.groups)

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self._owners.values()))

    def base(self, node: Node) -> Node:
        """The tensor that it is a view of, or itself."""
        while node in self.views:
            node = node.all_input_nodes[0]
        return node

    def maker(self, node: Node) -> Node:
        """The operator that computes its elements."""
        node = self.base(node)
        return node.all_input_nodes[0] if is_item(node) else node

    def owner(self, node: Node) -> Group | None:
        return self._owners.get(self.maker(node))

    def readers(self, node: Node) -> set[Node]:
        """The operators that read its results, through views too."""
        users = (user for user in node.users if not self.placement.is_size(user))
        through = (self.readers(user) if user in self.views or is_item(user) else {user} for user in users)
        return set().union(*through)

    def is_read_outside(self, node: Node, members: set[Node]) -> bool:
        return not self.readers(node) <= members

    def move(self, nodes: Iterable[Node], group: Group) -> bool:
        """Into a later group, unless something needs them before that runs, or writes in between."""
        moved = set(nodes)
        members = sorted({*moved, *group.members}, key=self._position.__getitem__)
        first, last = min(map(self._position.__getitem__, moved)), self._position[group.members[-1]]
        outside = {reader for node in moved for reader in self.readers(node)}.difference(members)
        if members[-1] in moved or any(self._position[reader] < last for reader in outside):
            return False
        touched = {storage_of(operand) for node in moved for operand in node.all_input_nodes}
        between = (write for write in self._writes if first <= self._position[write] < last)
        if any(write in self.left or storage_of(write) in touched for write in between):
            return False
        for node in moved:
            self._owners[node].members.remove(node)
            self._owners[node] = group
        group.members = members
        return True

    def _producers(self, nodes: Iterable[Node]) -> list[Group]:
        return list(dict.fromkeys(group for group in map(self.owner, nodes) if group and group.is_open))

    def _close(self, groups: list[Group]) -> None:
        for group in groups:
            group.is_open = False

    def _order_with_writes(self, node: Node) -> None:
        """A write must have run before its tensor is met again."""
        if self._writes:
            touched = {storage_of(operand) for operand in node.all_input_nodes}
            self._close(self._producers(write for write in self._writes if storage_of(write) in touched))

    def _add(self, node: Node) -> None:
        operands = node.all_input_nodes
        # Random indices leave a pool's gradient mostly zero, which would hide faults in what follows it.
        stands_alone = self.placement.is_wide_product(node) or name_of(node) == POOL_GRADIENT
        if name_of(node) in LOOKUPS:
            # The judge can draw valid indices only where they are inputs.
            tensors = [each for each in operands if isinstance(value_of(each), torch.Tensor)]
            self._close(self._producers([each for each in tensors if not value_of(each).is_floating_point()]))
        self._close([group for group in self._producers(operands) if self._is_shared_table(group, node)])
        following = [each for each in operands if self.maker(each) in self._after_products]
        if not is_light(node):
            # It needs the whole of a product, so no launch would be saved, and layers stay apart.
            self._close(self._producers(following))
        if self.placement.is_thin_product(node) or self._producers(following):
            self._after_products.add(node)
        producers = self._producers(operands)
        if name_of(node) == "copy_" and self._writes and name_of(self._writes[-1]) == "copy_":
            # A graph ends with the new values of its inputs, which can share a launch.
            producers = self._producers([*operands, self._writes[-1]])
        if not producers and self._is_small_copy(node):
            # Such as weights and their gradients, on the way to another layout.
            producers, self._copies = self._producers(self._copies), [node]
        # Where a pool's indices are used, rounding before it could move them to a near tie.
        selects = "max_pool" in name_of(node) and any(each.args[1:] == (1,) for each in results_of(node))
        if stands_alone or selects or sum(len(group.members) for group in producers) >= _MOST_OPERATORS:
            self._close(producers)
            producers = []
        if is_write(node):
            readers = self._producers(self._readers_of_memory(storage_of(node)))
            self._close([group for group in readers if group not in producers])
        earlier = (member for group in producers for member in group.members)
        group = Group([*sorted(earlier, key=self._position.__getitem__), node], is_open=not stands_alone)
        self._owners.update(dict.fromkeys(group.members, group))

    def _is_small_copy(self, node: Node) -> bool:
        if name_of(node) != "clone" or not self.placement.joins_neighbours(node):
            return False
        is_final = all(
            reader.op == "output" or "convolution" in name_of(reader) for reader in self.readers(node)
        )
        return is_final and elements_of(node) <= _SMALL_COPY

    def _is_shared_table(self, group: Group, reader: Node) -> bool:
        """Small work that many read, such as RoPE's angles. Its first reader stays equal to the others."""
        touched = [each for node in group.members for each in (*node.all_input_nodes, *results_of(node))]
        if _TABLE_SHARE * max(map(elements_of, touched), default=0) > elements_of(reader):
            return False
        return any(len(self.readers(node)) > 2 for node in group.members)

    def _readers_of_memory(self, node: Node) -> list[Node]:
        shared = [user for user in node.users if storage_of(user) is storage_of(node)]
        return [*node.users, *(reader for user in shared for reader in self._readers_of_memory(user))]
