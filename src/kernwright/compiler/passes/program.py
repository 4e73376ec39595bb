"""Turn a graph into steps over named buffers, and plan the workspace that they share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kernwright.compiler.ir.attention import Attend, Attention, Statistic
from kernwright.compiler.ir.graph import (
    TRANSCENDENTAL,
    Alias,
    BlockScaled,
    Contract,
    Convolution,
    Crossing,
    Graph,
    Grouped,
    Grouping,
    Input,
    Map,
    Matmul,
    Node,
    Reduce,
    Scan,
    Scatter,
    Sort,
    Table,
    View,
    places,
)
from kernwright.compiler.ir.index import ONE, ZERO, product
from kernwright.compiler.ir.loop import Boundary, Loop, Outcome, Recurrence, Repeat, laid_out
from kernwright.compiler.ir.scalar import Apply, Buffer, Failure, Fold, Prefix, Reduction
from kernwright.compiler.ir.steps import (
    Contraction,
    CountingSort,
    GroupedContraction,
    Operand,
    RowKernel,
    Selecting,
    Sorting,
    Step,
)
from kernwright.compiler.ir.varying import varying_in
from kernwright.compiler.passes import fuse
from kernwright.compiler.passes.attention.steps import attention_step, with_epilogues
from kernwright.compiler.passes.axes import tidy_axes
from kernwright.compiler.passes.fast_math import fast_functions
from kernwright.compiler.passes.in_place import overwritten, reuse_contraction_results
from kernwright.compiler.passes.loops import counters_of, is_apart
from kernwright.compiler.passes.materialise import (
    operand_source,
    stored_nodes,
    strided_source,
    without_reshapes,
)
from kernwright.compiler.passes.unpacking import with_plain_unpacking
from kernwright.problem.model import Dims, Problem


@dataclass(frozen=True)
class Program:
    """`slots` are the parts of the workspace; the buffers of one slot are never alive together."""

    problem: Problem
    steps: tuple[Step, ...]
    slots: tuple[tuple[Buffer, ...], ...]
    is_tuned: bool = False
    fast_functions: frozenset[str] = frozenset()

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for step in self.steps for buffer in step.buffers))

    @cached_property
    def counters(self) -> tuple[str, ...]:
        """The names of those of its loops, which their steps take as they take dims."""
        return tuple(dict.fromkeys(step.counter.name for step in self.steps if isinstance(step, Boundary)))


def make_program(graph: Graph, fused: bool, of_loop: Callable[[Repeat], Step] = lambda loop: loop) -> Program:
    """With `fused`, reductions share kernels with their neighbours; without, each is a plain loop.

    `of_loop` may put a step in the place of a loop that the host would run.
    """
    problem = graph.problem
    unique = unique_names(set(problem.names))
    inputs = {node.name: node for node in graph.nodes if type(node) is Input}
    given = {
        name: Buffer(name, node.dtype, node.size, "argument")
        for name, node in (inputs | graph.outputs).items()
    }
    steps = laid_out(
        of_loop(s) if isinstance(s, Repeat) else s for s in _steps_of(graph, given, unique, fused)
    )
    named = tuple(replace(step, name=unique(_step_name(step))) for step in steps)
    return Program(problem, named, plan_workspace(named, problem.dims), fused, fast_functions(named))


def _steps_of(
    graph: Graph,
    given: Mapping[str, Buffer],
    unique: Callable[[str], str],
    fused: bool,
    repeats: bool = False,
) -> list[Step]:
    """`given` are the buffers of its inputs and its outputs."""
    graph, results = _distinct_results(graph)
    dims, read = graph.problem.dims, {node.name for node in graph.nodes if isinstance(node, Input)}
    stored = stored_nodes(graph, [*results, *graph.checks], fused, repeats)
    buffers: dict[Node, Buffer] = {}
    for node in graph.nodes:
        if isinstance(node, Alias):
            name = unique(f"{node.name}_as_{node.dtype.name.lower()}")
            buffers[node] = Buffer(name, node.dtype, node.size, "argument", alias_of=node.name)
        elif isinstance(node, Input):
            buffers[node] = given[node.name]
        elif isinstance(node, Table):
            buffers[node] = Buffer(unique("table"), node.dtype, node.size, "table", node.values)
        elif node in results and results[node] not in read:
            buffers[node] = given[results[node]]
        elif node in stored:
            buffers[node] = Buffer(unique(f"{_role(node)}_out"), node.dtype, node.size, "workspace")

    groups = fuse.group_nodes(graph, buffers, fused, as_one=repeats)
    reads = fuse.stored_inputs(graph, buffers)
    needed = {read for members in groups for node in members for read in reads[node] if read not in members}
    needed |= {*results, *graph.checks}
    steps: list[Step] = []
    for members in groups:
        if isinstance(members[0], Loop):
            steps += _loop_steps(members[0], buffers, unique, fused)
        else:
            steps += _steps(members, needed, buffers, fused, dims)
    steps = [with_plain_unpacking(s) if fused and isinstance(s, RowKernel) else s for s in steps]
    steps = [tidy_axes(step, dims) if isinstance(step, RowKernel) else step for step in steps]
    steps = with_epilogues(steps, [buffers[node] for node in results], graph)
    steps = _in_place(steps, graph, buffers, {node: given[name] for node, name in results.items()})
    steps = reuse_contraction_results(steps, set(given.values())) if fused else steps
    return [_inside_its_kernel(step) if fused and isinstance(step, Repeat) else step for step in steps]


def _loop_steps(
    loop: Loop, buffers: Mapping[Node, Buffer], unique: Callable[[str], str], fused: bool
) -> Iterator[Step]:
    outcomes = {
        n.name: buffer for n, buffer in buffers.items() if isinstance(n, Outcome) and n.inputs[0] is loop
    }
    state = {
        name: outcomes.get(name) or Buffer(unique("state"), node.dtype, node.size, "workspace")
        for name, node in loop.body.outputs.items()
    }
    given = dict(state)
    for name, node in zip(loop.names, loop.inputs, strict=True):
        if name in state:
            yield fuse.plain_kernel(node, state[name], buffers, load=True)
        else:
            given[name] = buffers[node]

    scatters = (
        node for node in loop.body.nodes if isinstance(node, Scatter) and loop.counter in counters_of(node)
    )
    apart = all(is_apart(node, loop.counter, loop.body.problem.dims) for node in scatters)

    def repeat(repeats: bool) -> Repeat:
        steps = tuple(_steps_of(loop.body, given, unique, fused, repeats))
        return Repeat(loop.counter, steps, tuple(state.values()), apart, name="", lines=fuse.lines_of([loop]))

    # One kernel for the whole loop is worth computing a value for each of its readers.
    whole = (
        repeat(repeats=True)
        if fused and not any(isinstance(n, Contract | Loop) for n in loop.body.nodes)
        else None
    )
    yield whole if whole and len(whole.steps) == 1 else repeat(repeats=False)


def _inside_its_kernel(loop: Repeat) -> Step:
    """Where an iteration is one kernel, and no row touches what another row writes in any iteration."""
    kernel, counter = loop.steps[0], loop.counter
    if len(loop.steps) > 1 or not isinstance(kernel, RowKernel) or kernel.scans or kernel.may_collide:
        return loop
    for store in kernel.stores:
        offset, moves = store.offset, counter in varying_in([store.offset])
        is_state = not moves and all(e.offset == offset for e in kernel.loads if e.buffer == store.buffer)
        is_result = store.buffer not in kernel.reads and loop.writes_apart
        if store.when or isinstance(store.value, Failure) or not (is_state or is_result):
            return loop
    if len(kernel.writes) < len(kernel.stores) or not (kernel.rows or kernel.columns):
        return loop
    return Recurrence(counter, kernel, name="", lines=tuple(dict.fromkeys([*loop.lines, *kernel.lines])))


def unique_names(taken: set[str]) -> Callable[[str], str]:
    counts: Counter[str] = Counter()

    def unique(base: str) -> str:
        name = base
        while name in taken:
            counts[base] += 1
            name = f"{base}{counts[base] + 1}"
        taken.add(name)
        return name

    return unique


def _distinct_results(graph: Graph) -> tuple[Graph, dict[Node, str]]:
    """A node of its own for each output, so that the output can be that node's buffer."""
    results: dict[Node, str] = {}
    for name, output in graph.outputs.items():
        node = without_reshapes(output)
        if node in results or isinstance(node, Input | Table):
            node = View(node.shape, node.dtype, (node,), places(node.shape), line=output.line)
        results[node] = name
    return replace(graph, outputs={name: node for node, name in results.items()}), results


def _role(node: Node) -> str:
    if isinstance(node, Reduce):
        return node.kind
    if isinstance(node, Map):
        return _role(node.inputs[0]) if node.op == "cast" and node.inputs[0].inputs else node.op
    return "state" if isinstance(node, Outcome) else type(node).__name__.lower()


def _step_name(step: Step) -> str:
    """What the step does, such as `max_exp_sum`, and never the name of a library function."""
    if isinstance(step, GroupedContraction):
        return "run_grouped_matmul"
    if isinstance(step, Contraction):
        return f"run_{type(step.node).__name__.lower()}"
    if isinstance(step, Boundary | Recurrence):
        return "run_recurrence" if isinstance(step, Recurrence) else "loop" if step.is_start else "end_loop"
    if isinstance(step, Selecting):
        return "run_selection"
    if not isinstance(step, RowKernel):
        return "run_attention" if isinstance(step, Attention) else "run_sort"
    if step.may_collide:
        return "run_scatter"
    if all(isinstance(store.value, Failure) for store in step.stores):
        return "run_check"
    notable = [
        e.op if isinstance(e, Apply) else f"cum{e.kind}" if isinstance(e, Prefix) else e.kind
        for e in step.expressions
        if isinstance(e, Reduction | Fold | Prefix) or (isinstance(e, Apply) and e.op in TRANSCENDENTAL)
    ]
    applied = (e.op for e in step.expressions if isinstance(e, Apply))
    ops = notable or ["add" if op == "multiply_add" else op for op in applied] or ["copy"]
    return "_".join(["run", *list(dict.fromkeys(ops))[:3]])


def _steps(
    members: Sequence[Node], needed: set[Node], buffers: Mapping[Node, Buffer], fused: bool, dims: Dims
) -> Iterator[Step]:
    node, lines = members[0], fuse.lines_of(members)

    def operand(tensor: Node) -> Operand:
        source = operand_source(node, tensor, dict(dims))
        # A tensor that is stored itself is read from its own buffer, where it is contiguous.
        own = tensor in buffers or not isinstance(node, Matmul | Grouped) or source is tensor
        found = strided_source(Input(tensor.shape, tensor.dtype, (), "") if own else tensor)
        assert found is not None
        return Operand(buffers[tensor if tensor in buffers else source], found[1], tensor.shape, found[2])

    if isinstance(node, Matmul | Convolution):
        left, right, *scales = map(operand, node.inputs)
        yield Contraction(node, left, right, buffers[node], tuple(scales), name="", lines=lines)
    elif isinstance(node, Grouped):
        yield replace(_over_groups(node, list(map(operand, node.inputs)), buffers[node]), lines=lines)
    elif isinstance(node, Grouping):
        keys = operand(node.inputs[0])
        yield CountingSort(
            keys.buffer, buffers[node], ONE, keys.shape[0], node.count, False, name="", lines=lines
        )
    elif isinstance(node, Attend | Statistic | Outcome):
        yield from [attention_step(node, buffers, lines)] if isinstance(node, Attend) else ()
    elif isinstance(node, Sort):
        keys, *others = map(operand, node.inputs)
        assert all(each.start == ZERO for each in (keys, *others))
        sizes = product(node.shape[:-1]), keys.shape[-1], node.shape[-1]
        common = keys.buffer, buffers[node], *sizes, node.descending
        if isinstance(node, Crossing):
            yield Selecting(*common, node.or_equal, *(each.buffer for each in others), name="", lines=lines)
        else:
            yield Sorting(*common, name="", lines=lines)
    elif fused or isinstance(node, Scan | Scatter):
        for scatter in (member for member in members if isinstance(member, Scatter)):
            yield fuse.plain_kernel(scatter.inputs[0], buffers[scatter], buffers, load=True)
        yield fuse.fused_kernel(members, [member for member in members if member in needed], buffers)
    else:
        yield fuse.plain_kernel(node, buffers[node], buffers)


def _over_groups(node: Grouped, operands: list[Operand], result: Buffer) -> GroupedContraction:
    """Every group gets the whole of an operand that they divide."""
    ends = operands.pop(2)
    operands = [
        replace(each, shape=(*ends.shape, *each.shape), strides=(ZERO, *each.strides))
        if len(each.shape) == 2
        else each
        for each in operands
    ]
    inputs = tuple(Input(each.shape, each.buffer.dtype, (), "") for each in operands)
    batch = (*ends.shape, *node.shape[-2:]), node.dtype, inputs
    matmul = BlockScaled(*batch, node.lines, line=node.line) if node.lines else Matmul(*batch, line=node.line)
    left, right, *scales = operands
    return GroupedContraction(
        matmul, left, right, result, tuple(scales), name="", ends=ends, has_ragged_rows=node.has_ragged_rows
    )


def _changes(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each node that starts as a copy of another, with that one."""
    for node in (node for node in graph.nodes if node.size != 0):
        if isinstance(node, Scatter):
            yield node, node.inputs[0]
        elif (
            isinstance(node, Outcome) and isinstance(loop := node.inputs[0], Loop) and node.name in loop.names
        ):
            yield node, loop.inputs[loop.names.index(node.name)]


def _in_place(
    steps: list[Step], graph: Graph, buffers: dict[Node, Buffer], results: Mapping[Node, Buffer]
) -> list[Step]:
    """Scatters and loops change a temporary in place. An argument is stored directly, or copied last."""
    for changed, before in _changes(graph):
        base = without_reshapes(before)
        old, new = buffers.get(base), buffers[changed]
        is_temporary = (
            isinstance(base, Scatter | Outcome) and old and old.storage == "workspace" and base not in results
        )
        if old and is_temporary and (shared := overwritten(steps, old, new, new)) is not None:
            steps = shared
    for node, argument in results.items():
        if buffers[node] == argument or node.size == 0:
            continue
        if (shared := overwritten(steps, argument, buffers[node], argument)) is not None:
            steps = shared
        else:
            steps.append(tidy_axes(fuse.plain_kernel(node, argument, buffers, load=True), graph.problem.dims))
    return steps


def plan_workspace(steps: Sequence[Step], dims: Dims) -> tuple[tuple[Buffer, ...], ...]:
    """Give each buffer the free slot nearest in size, or a new one."""
    steps = [step for step in steps if not (isinstance(step, RowKernel) and step.checks_scalars)]
    last_use = {buffer: index for index, step in enumerate(steps) for buffer in step.buffers}
    slots: list[list[Buffer]] = []
    sizes: list[int] = []
    slot_of: dict[Buffer, int] = {}
    free: set[int] = set()
    for index, step in enumerate(steps):
        for buffer in step.writes:
            if buffer.storage != "workspace" or buffer in slot_of:
                continue
            wanted = buffer.size.at(dims) * buffer.dtype.size
            slot = min(free, key=lambda slot: (abs(sizes[slot] - wanted), slot), default=len(slots))
            if slot == len(slots):
                slots.append([])
                sizes.append(0)
            slots[slot].append(buffer)
            sizes[slot], slot_of[buffer] = max(sizes[slot], wanted), slot
            free.discard(slot)
        free.update(slot_of[b] for b in step.buffers if b in slot_of and last_use[b] == index)
    return tuple(map(tuple, slots))
