"""Group stored nodes into kernels.

A kernel's first reduction or scan gives it rows and columns. Another node joins if its elements can be
laid over the same rows, or rows and columns, so that it reads the kernel's results only where they are made.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.attention import Attend, Statistic
from kernwright.compiler.ir.graph import (
    Contract,
    Graph,
    Grouping,
    Input,
    Node,
    Reduce,
    Scan,
    Scatter,
    Sort,
    Table,
)
from kernwright.compiler.ir.index import ZERO, Axis, Index, Shape, flatten, product, reshape_coordinates
from kernwright.compiler.ir.loop import Loop, Outcome
from kernwright.compiler.ir.scalar import Apply, Buffer, Column, Expr, Lookup, Prefix, Reduction, find
from kernwright.compiler.ir.steps import RowKernel, Store
from kernwright.compiler.passes.axes import tidy_axes
from kernwright.compiler.passes.in_place import safe_form
from kernwright.compiler.passes.inline import Conditions, Coordinates, Inliner, loop_axes, reduced_values
from kernwright.compiler.passes.materialise import MAX_DEPTH, depth_of, is_large_stencil, without_reshapes
from kernwright.errors import SourceLine
from kernwright.problem.model import Dims

MAX_MEMBERS = 12
MAX_EXPRESSIONS = 400
UNROLLED_TAPS = 32
_LONG_COLUMN = 2048


class _Apart(Exception):
    """These nodes cannot share a kernel."""


def _crossed_axes(node: Node) -> tuple[int, ...]:
    """The axes of its input that a node runs across together with other threads."""
    if isinstance(node, Scan):
        return (node.axis,)
    return node.axes if isinstance(node, Reduce) and not node.window else ()


def _domain(node: Node) -> Shape:
    """The positions at which a kernel makes the node."""
    return node.values.shape if isinstance(node, Scatter) else node.shape


class _KernelBuilder(Inliner):
    """If `mirrored`, what follows a scan is made from the row's end: a suffix sum is flipped back."""

    def __init__(self, members: Sequence[Node], buffers: Mapping[Node, Buffer], mirrored: bool) -> None:
        super().__init__(buffers, UNROLLED_TAPS)
        self.members = members
        anchor = next((node for node in members if _crossed_axes(node)), members[0])
        crossed = _crossed_axes(anchor)
        self.shape = anchor.inputs[0].shape if crossed else _domain(anchor)
        axes = [
            Column(f"c{i}", size) if i in crossed else Axis(f"r{i}", size)
            for i, size in enumerate(self.shape)
        ]
        self.at = tuple(ZERO if axis.extent == 1 else axis.index for axis in axes)
        self.columns = tuple(axes[i] for i in crossed)
        self.rows = tuple(axis for axis in axes if axis not in self.columns and axis.extent != 1)
        self.homes = {node: self.home(node, self.at) for node in members}
        if mirrored:
            if not isinstance(anchor, Scan):
                raise _Apart
            backwards = g.replaced(self.at, anchor.axis, self.shape[anchor.axis] - 1 - self.at[anchor.axis])
            self.homes |= {node: self.home(node, backwards) for node in members[members.index(anchor) :]}

    def spread(self, axes: Sequence[Axis], shape: Sequence[Index]) -> Coordinates:
        extents = tuple(axis.extent for axis in axes)
        if product(extents) != product(shape):
            raise _Apart
        return reshape_coordinates([axis.index for axis in axes], extents, tuple(shape))

    def source_coordinates(self, node: Node) -> Coordinates:
        crossed, shape = _crossed_axes(node), node.inputs[0].shape
        columns = iter(self.spread(self.columns, [shape[axis] for axis in crossed]))
        rows = iter(self.spread(self.rows, [size for axis, size in enumerate(shape) if axis not in crossed]))
        return tuple(next(columns if axis in crossed else rows) for axis in range(len(shape)))

    def home(self, node: Node, position: Coordinates) -> Coordinates:
        """The element of the node that the kernel makes at each of its positions."""
        if crossed := _crossed_axes(node):
            at = self.source_coordinates(node)
            return (
                at if isinstance(node, Scan) else tuple(ZERO if i in crossed else c for i, c in enumerate(at))
            )
        if product(_domain(node)) == product(self.shape):
            return reshape_coordinates(position, self.shape, _domain(node))
        return self.spread(self.rows, _domain(node))

    def stored(self, node: Node, at: Coordinates, conditions: Conditions) -> Expr:
        if node not in self.homes:
            return super().stored(node, at, conditions)
        if isinstance(node, Scatter):
            raise _Apart
        offset = flatten(at, node.shape)
        if offset == flatten(self.homes[node], node.shape):
            return self.made(node)
        # Once for each row, such as its first element, is cheap enough to compute again.
        once = all(a in self.rows or isinstance(a, Lookup) for a in offset.axes)
        if _crossed_axes(node) or not self.columns or not once:
            raise _Apart
        return self.compute(node, at, conditions)

    def made(self, node: Node) -> Expr:
        key = node, self.homes[node], ()
        if key not in self.done:
            self.done[key] = self.collective(node) if _crossed_axes(node) else self.compute(*key)
        return self.done[key]

    def collective(self, node: Node) -> Expr:
        self.computed[node] = None
        at = self.source_coordinates(node)
        value = self.element(node.inputs[0], at)
        if isinstance(node, Scan):
            return Prefix(node.dtype, (value,), node.kind)
        assert isinstance(node, Reduce)
        return Reduction(node.dtype, reduced_values(node, value, [at[axis] for axis in node.axes]), node.kind)

    def kernel(self, kept: Sequence[Node]) -> RowKernel:
        stores, scatters = tuple(map(self.store, kept)), any(isinstance(node, Scatter) for node in kept)
        return RowKernel(self.rows, self.columns, stores, scatters, name="", lines=lines_of(self.computed))

    def store(self, node: Node) -> Store:
        at, along_row = self.homes[node], bool(self.columns) and product(_domain(node)) == product(self.shape)
        if not isinstance(node, Scatter):
            return _store(self.buffers[node], flatten(at, node.shape), self.made(node), along_row)
        self.computed[node] = None
        offset = flatten(self.coordinates(node, at, ()), node.shape)
        store = _store(self.buffers[node], offset, self.element(node.values, at), along_row)
        when = self.element(node.inputs[2], at) if node.is_masked else None
        return replace(store, combine=node.combine, when=when)


def _store(buffer: Buffer, offset: Index, value: Expr, along_row: bool = False) -> Store:
    rounds_anyway = isinstance(value, Apply) and value.op == buffer.dtype.value
    return Store(buffer, offset, value.args[0] if rounds_anyway else value, along_row)


def lines_of(nodes: Mapping[Node, None] | Sequence[Node]) -> tuple[SourceLine, ...]:
    lines = {node.line for node in nodes if node.line is not None}
    return tuple(sorted(lines, key=lambda line: (line.file, line.number)))


def fused_kernel(members: Sequence[Node], kept: Sequence[Node], buffers: Mapping[Node, Buffer]) -> RowKernel:
    """The kernel that computes `members` and stores those that are `kept`."""
    try:
        return _KernelBuilder(members, buffers, mirrored=False).kernel(kept)
    except _Apart:
        return _KernelBuilder(members, buffers, mirrored=True).kernel(kept)


def plain_kernel(node: Node, buffer: Buffer, buffers: Mapping[Node, Buffer], load: bool = False) -> RowKernel:
    """One position for each element, with any reduction as that element's own loop."""
    inliner = Inliner(buffers)
    rows, at = loop_axes(node.shape)
    value = inliner.element(node, at) if load else inliner.compute(node, at)
    store = _store(buffer, flatten(at, node.shape), value)
    return RowKernel(rows, (), (store,), name="", lines=lines_of(inliner.computed))


@dataclass(eq=False)
class Group:
    """Nodes that one step computes, with how deep each one's expression is.

    `after` has a bit for each group that must run first, and `readers` are those that read this one.
    """

    bit: int
    members: list[Node] = field(default_factory=list)
    depths: dict[Node, int] = field(default_factory=dict)
    after: int = 0
    readers: set[Group] = field(default_factory=set)

    def run_after(self, bits: int) -> None:
        pending = [self]
        while pending:
            if bits & ~(group := pending.pop()).after:
                group.after |= bits
                pending += group.readers

    @property
    def is_open(self) -> bool:
        return len(self.members) < MAX_MEMBERS and _is_fusable(self.members[0])


def _is_fusable(node: Node) -> bool:
    if isinstance(node, Scatter):
        return node.is_slice
    return not isinstance(node, Contract | Sort | Grouping | Attend | Statistic | Loop | Outcome)


def stored_inputs(graph: Graph, buffers: Mapping[Node, Buffer]) -> dict[Node, tuple[Node, ...]]:
    """For each node, the stored nodes that computing it reads."""
    reads: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        found = (
            read for source in node.inputs for read in ((source,) if source in buffers else reads[source])
        )
        reads[node] = tuple(dict.fromkeys(found))
    return reads


def group_nodes(
    graph: Graph, buffers: Mapping[Node, Buffer], fused: bool, as_one: bool = False
) -> list[list[Node]]:
    """The stored nodes, grouped, in an order in which the groups can run.

    `as_one` also joins nodes that share no input.
    """
    reads, dims = stored_inputs(graph, buffers), graph.problem.dims
    groups: list[Group] = []
    group_of: dict[Node, Group] = {}
    singles: list[Group] = []
    last_reader: dict[Node, Group] = {}
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depths[node] = depth_of(node, [0 if source in buffers else depths[source] for source in node.inputs])
        if node not in buffers or isinstance(node, Input | Table) or node.size == 0:
            continue
        producers = list(dict.fromkeys(group_of[read] for read in reads[node] if read in group_of))
        work = node.inputs[0].size if _crossed_axes(node) else product(_domain(node))
        large = [read for read in reads[node] if 2 * read.size.at(dims) > work.at(dims)]
        if isinstance(node, Reduce) and _crossed_axes(node):
            # The parts of a concatenation.
            parts = [read for read in reads[node] if read.size.at(dims) > node.size.at(dims)]
            large = large or parts * (sum(read.size.at(dims) for read in parts) == work.at(dims))
            # Matrices that multiply one vector.
            large += [read for read in reads[node] if read.size != 1 and read.size * node.size == work]
        siblings = [last_reader[read] for read in large if read in last_reader] + groups * as_one
        siblings += singles[-1:] if work == 1 else []
        candidates = dict.fromkeys([*reversed(producers), *siblings] if fused and _is_fusable(node) else [])
        within = {
            each: depths[node] + max((each.depths.get(r, 0) for r in reads[node]), default=0)
            for each in candidates
        }
        # What a scatter changes is in memory before its kernel starts.
        bases = node.inputs[:1] if isinstance(node, Scatter) else ()
        first = [
            group_of.get(each) for base in bases for each in ([base] if base in buffers else reads[base])
        ]
        shallow = (each for each in candidates if within[each] <= MAX_DEPTH and each not in first)
        group = next((each for each in shallow if _can_join(node, each, producers, buffers, dims)), None)
        if group is None:
            groups.append(group := Group(1 << len(groups)))
        group.members.append(node)
        group.depths[node] = within.get(group, depths[node])
        group_of[node] = group
        singles += [group] * (work == 1 and len(group.members) == 1)
        last_reader.update(dict.fromkeys(large, group))
        for producer in producers:
            if producer is not group:
                group.run_after(producer.bit | producer.after)
                producer.readers.add(group)
    needs = {
        group: [
            group_of[r] for node in group.members for r in reads[node] if group_of.get(r, group) is not group
        ]
        for group in groups
    }
    return [group.members for group in _in_order(needs)]


def _in_order(needs: Mapping[Group, Sequence[Group]]) -> list[Group]:
    """As near to the reference's own order as the dependencies allow, which keeps few buffers alive.

    Scatters wait for whatever else can run, which may still read what they overwrite.
    """
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    order: list[Group] = []
    ready: list[tuple[bool, int, Group]] = []
    while sorter.is_active():
        for group in sorter.get_ready():
            scatters = any(isinstance(node, Scatter) for node in group.members)
            heapq.heappush(ready, (scatters, group.bit, group))
        order.append(heapq.heappop(ready)[-1])
        sorter.done(order[-1])
    return order


def _can_join(
    node: Node, group: Group, producers: Sequence[Group], buffers: Mapping[Node, Buffer], dims: Dims
) -> bool:
    if not group.is_open or any(producer.after & group.bit for producer in producers):
        return False
    members = [*group.members, node]
    try:
        kernel = fused_kernel(members, members, buffers)
    except _Apart:
        return False
    if _would_merge_again(kernel, dims) or _holds_a_large_stencil(kernel, members, dims):
        return False
    if _transposes_long_rows(kernel, dims):
        return False
    changed = [(without_reshapes(each.inputs[0]), each) for each in members if isinstance(each, Scatter)]
    return len(kernel.expressions) <= MAX_EXPRESSIONS and all(
        safe_form(kernel, buffers[old], buffers[new]) for old, new in changed if old in buffers
    )


def _holds_a_large_stencil(kernel: RowKernel, members: Sequence[Node], dims: Dims) -> bool:
    """Alone, a stencil shares taps between neighbouring rows. A norm's long rows leave no room for that."""
    has_window = any(isinstance(node, Reduce) and node.window for node in members)
    if not has_window or not kernel.columns or kernel.row_length.at(dims) < _LONG_COLUMN:
        return False
    taps = max(Counter(load.buffer for load in kernel.loads if load.along_row).values(), default=0)
    return is_large_stencil(taps, (kernel.row_count * kernel.row_length).at(dims))


def _transposes_long_rows(kernel: RowKernel, dims: Dims) -> bool:
    """Apart, the reduction walks its input as it lies, and the step after it transposes whole tiles."""
    stores_rows = any(store.along_row for store in kernel.stores)
    if not stores_rows or kernel.scans or kernel.row_length.at(dims) < _LONG_COLUMN:
        return False
    kernel = tidy_axes(kernel, dims)
    *outer, last = kernel.columns
    loads = (load for load in kernel.loads if {*kernel.rows, *kernel.columns} <= load.axes)
    is_across = any(
        load.offset.stride(axis) == 1 != load.offset.stride(last) for load in loads for axis in outer
    )
    return is_across and any(store.offset.stride(last) == 1 for store in kernel.stores)


def _would_merge_again(kernel: RowKernel, dims: Dims) -> bool:
    """A few long columns of a matrix are split many ways. In a second pass, each part would merge all."""
    again = [store for store in kernel.stores if store.along_row and find(Reduction, [store.value])]
    if not kernel.rows or not any(store.offset.stride(kernel.rows[-1]) == 1 for store in again):
        return False
    return kernel.row_length.at(dims) >= max(4 * kernel.row_count.at(dims), _LONG_COLUMN)
