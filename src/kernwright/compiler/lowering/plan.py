"""From a graph and a target to the steps of its two sources, and the schedules of the tuned one."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kernwright.compiler.ir.attention import Attention
from kernwright.compiler.ir.graph import Graph, Matmul
from kernwright.compiler.ir.loop import CoupledRecurrence, Recurrence
from kernwright.compiler.ir.steps import Contraction, GroupedContraction, RowKernel, Step
from kernwright.compiler.lowering.attention_space import (
    CpuAttentionSpace,
    GpuAttentionSpace,
    Layout,
    suits_partners,
)
from kernwright.compiler.lowering.contraction_space import (
    ContractionSettings,
    ContractionSpace,
    is_memory_bound,
    prepare_contractions,
)
from kernwright.compiler.lowering.contraction_space_cpu import CpuContractionSpace
from kernwright.compiler.lowering.contraction_space_gpu import GpuContractionSpace
from kernwright.compiler.lowering.convolution_space import ConvolutionSpace
from kernwright.compiler.lowering.coupled import CoupledSpace, on_chip
from kernwright.compiler.lowering.cpu_space import CpuSpace
from kernwright.compiler.lowering.gpu_space import GpuSettings, GpuSpace
from kernwright.compiler.lowering.grouped_space import GroupedSpace, prepare_grouped
from kernwright.compiler.lowering.knobs import Schedule, Space
from kernwright.compiler.lowering.launches import share_launches
from kernwright.compiler.lowering.matmul_space import TensorCoreSpace, tile_matmul
from kernwright.compiler.lowering.quantized_space import QuantizedSpace
from kernwright.compiler.lowering.recurrence import CpuRecurrenceSpace, GpuRecurrenceSpace
from kernwright.compiler.passes.algebra import move_sums
from kernwright.compiler.passes.attention.partners import with_partners
from kernwright.compiler.passes.attention.recognise import fuse_attention
from kernwright.compiler.passes.channels_last import with_channels_last
from kernwright.compiler.passes.chunks import chunk_recurrences
from kernwright.compiler.passes.epilogues import Joining, with_epilogue
from kernwright.compiler.passes.grouped import expand_grouped, with_settled_rights
from kernwright.compiler.passes.memory_order import in_memory_order
from kernwright.compiler.passes.narrowing import narrow_operands
from kernwright.compiler.passes.operands import with_prologues
from kernwright.compiler.passes.program import Program, make_program, plan_workspace, unique_names
from kernwright.compiler.passes.rewrite import (
    expand_contractions,
    in_every_body,
    pad_before_scans,
    separate_windows,
    split_long_reductions,
    split_long_scans,
)
from kernwright.compiler.passes.selection import select_for_sorts
from kernwright.dtypes import DType
from kernwright.machine import Cpu, Target
from kernwright.problem.options import allows_tf32

# One thread of the baseline would take minutes over a reduction much longer than this.
_LONGEST_BASELINE_LOOP = 1 << 20
_BASELINE_PIECE = 4096
# Beyond this, a CPU's vector is filled mostly by shuffles, or lane by lane.
_DENSEST_VECTOR_STRIDE = 2
# The elements of a recurrence's state that keep one multiprocessor busy.
_ENOUGH_STATE = 512
_MOST_STORED_SCORES = 1 << 30


def baseline_program(graph: Graph) -> Program:
    def plain(each: Graph) -> Graph:
        return split_long_reductions(
            expand_contractions(expand_grouped(each)), _LONGEST_BASELINE_LOOP, _BASELINE_PIECE
        )

    return make_program(in_every_body(graph, plain), fused=False)


def is_tunable(step: Step) -> bool:
    """Single elements keep their plain form, as do stores that combine, or that each have a condition."""
    if not isinstance(step, RowKernel) or not (step.rows or step.columns):
        return False
    last = (step.columns or step.rows)[-1]
    return not any(store.combine or (store.when and last in store.when.axes) for store in step.stores)


@dataclass(frozen=True)
class Plan:
    program: Program
    target: Target
    libraries: frozenset[str] = frozenset()
    may_rewrite: bool = False
    graph_rewrites: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # As it was traced.
    graph: Graph | None = None

    @cached_property
    def spaces(self) -> dict[str, Space]:
        """What can be tuned in each step, by its name."""
        return {step.name: self._space(step) for step in self.program.steps}

    def _space(self, step: Step) -> Space:
        hardware, dims = self.target.hardware, self.program.problem.dims
        if isinstance(step, Attention):
            if isinstance(hardware, Cpu):
                return CpuAttentionSpace(Layout(step, dims), hardware)
            tf32 = allows_tf32(self.program.problem.precision, is_convolution=False)
            return GpuAttentionSpace(Layout(step, dims), self.target, hardware, tf32)
        if isinstance(step, Contraction):
            common = step.node, self.target, dims, self.libraries, self.may_rewrite
            if isinstance(hardware, Cpu):
                return CpuContractionSpace(*common, hardware, self.program.steps, step)
            tf32 = allows_tf32(self.program.problem.precision, not isinstance(step.node, Matmul))
            if isinstance(step, GroupedContraction):
                return GroupedSpace(*common, hardware, tf32, self.program.steps, step)
            own = TensorCoreSpace if isinstance(step.node, Matmul) else ConvolutionSpace
            if own.serves(step.node, self.target):
                quantized = QuantizedSpace(*common, hardware, tf32, self.program.steps, step)
                return (
                    quantized if quantized.applies else own(*common, hardware, tf32, self.program.steps, step)
                )
            return GpuContractionSpace(*common, hardware, tf32)
        if isinstance(step, CoupledRecurrence):
            return CoupledSpace(step, self.target, self.program.problem)
        if isinstance(step, Recurrence):
            if isinstance(hardware, Cpu):
                return CpuRecurrenceSpace(step.kernel, hardware, dims)
            return GpuRecurrenceSpace(step, hardware, dims)
        if not isinstance(step, RowKernel) or not is_tunable(step):
            return Space()
        return (
            CpuSpace(step, hardware, dims)
            if isinstance(hardware, Cpu)
            else GpuSpace(step, hardware, dims, self.target.has_clusters)
        )

    def program_for(self, schedule: Schedule) -> Program:
        """A matmul on our own kernels takes its neighbours in, and may add steps."""
        program, dims = self.program, self.program.problem.dims
        steps: Sequence[Step] = program.steps
        new_name = unique_names({*program.problem.names, *self.spaces, *(b.name for b in program.buffers)})
        for step in program.steps:
            settings = schedule.of(step.name)
            is_generated = isinstance(settings, ContractionSettings) and settings.takes_neighbours
            if is_generated and any(each is step for each in steps):
                space = self.spaces[step.name]
                assert isinstance(space, ContractionSpace) and isinstance(settings, ContractionSettings)
                steps = space.generated(steps, settings, new_name)
        if self.target.kind != "cpu":
            own = dict(schedule.steps)
            names = [
                name
                for name, each in own.items()
                if isinstance(each, ContractionSettings) and each.channels_last
            ]
            steps = with_channels_last(steps, names, dims, new_name)
            steps = share_launches(steps, lambda step: own.get(step.name), self._serves, dims)
            steps = with_settled_rights(
                steps, [name for name, each in own.items() if getattr(each, "early", 0)]
            )
        if len(steps) == len(program.steps) and all(map(operator.is_, steps, program.steps)):
            return program
        return replace(program, steps=tuple(steps), slots=plan_workspace(steps, dims))

    def _serves(self, kernel: RowKernel, settings: GpuSettings) -> bool:
        space = self.spaces[kernel.name]
        return isinstance(space, GpuSpace) and settings.vec <= space.widest(settings)

    def completed(self, schedule: Schedule, program: Program) -> Schedule:
        """The settings of each step of `program_for(schedule)`. Those that it added have their defaults."""
        return Schedule(
            tuple(
                (
                    step.name,
                    schedule.of(step.name) if step.name in self.spaces else self._space(step).default(),
                )
                for step in program.steps
            )
        )

    def libraries_used(self, schedule: Schedule) -> tuple[str, ...]:
        """What the build command of this schedule's source must link."""
        calls = (schedule.of(s.name) for s in self.program_for(schedule).steps if isinstance(s, Contraction))
        used = {each.back_end for each in calls if isinstance(each, ContractionSettings)}
        return tuple(sorted(used & self.libraries))

    def rewrites(self, schedule: Schedule) -> tuple[str, ...]:
        """Where this schedule computes by other algebra than the reference, in words."""
        transformed = [
            "Fast transforms may compute the convolution" + "".join(f" at {line}" for line in step.lines)
            for step in self.program.steps
            if isinstance(settings := schedule.of(step.name), ContractionSettings) and settings.transforms
        ]
        return tuple(dict.fromkeys([*self.graph_rewrites, *transformed]))

    def default_schedule(self) -> Schedule:
        return Schedule(tuple((name, space.default()) for name, space in self.spaces.items()))


def make_plan(graph: Graph, target: Target, libraries: Collection[str] = (), rewrites: bool = False) -> Plan:
    """`libraries` are the names of those installed. Without them, generated kernels serve.

    `rewrites` admits algebra that rounds differently, which only the judge can accept.
    """
    traced = graph
    graph, notes = fuse_attention(graph, _scores_worth_storing(graph, target)) if rewrites else (graph, ())
    graph, of_sorts = select_for_sorts(graph) if rewrites else (graph, ())
    if rewrites and not isinstance(target.hardware, Cpu):
        graph = chunk_recurrences(graph, _ENOUGH_STATE * target.hardware.multiprocessors)

    def prepared(each: Graph) -> Graph:
        each = prepare_grouped(each, target, rewrites)
        each = in_memory_order(prepare_contractions(each, target, "cudnn" in libraries, rewrites))
        if isinstance(target.hardware, Cpu):
            return pad_before_scans(separate_windows(each, _DENSEST_VECTOR_STRIDE))
        return pad_before_scans(split_long_scans(each, target.hardware.multiprocessors))

    graph = in_every_body(move_sums(graph) if rewrites else graph, prepared)
    program = make_program(graph, fused=True, of_loop=lambda loop: on_chip(loop, target, graph.problem))
    steps = with_partners(program.steps, lambda step: suits_partners(step, target, graph.problem.dims))
    if steps is not program.steps:
        program = replace(program, steps=tuple(steps), slots=plan_workspace(steps, graph.problem.dims))
    return Plan(program, target, frozenset(libraries), rewrites, graph.rewrites, (*notes, *of_sorts), traced)


def _scores_worth_storing(graph: Graph, target: Target) -> int:
    """Where separate products would have TF32, which fused attention has only for aligned vectors."""
    has_tf32 = target.kind == "cuda" and getattr(target.hardware, "capability", 0) >= 80
    is_float32 = {tensor.dtype for tensor in graph.problem.tensors if tensor.dtype.is_float} == {DType.F32}
    return (
        _MOST_STORED_SCORES if has_tf32 and is_float32 and allows_tf32(graph.problem.precision, False) else 0
    )


def portable_plan(plan: Plan) -> Plan:
    """The same work with no instruction of the target's own: row kernels, and fused matmuls."""
    assert plan.graph
    graph, dims = (
        narrow_operands(expand_grouped(plan.graph), (DType.I8,), rewrites=False),
        plan.graph.problem.dims,
    )
    graph = expand_contractions(
        graph, lambda node: isinstance(node, Matmul) and is_memory_bound(node, [dims])
    )
    program = make_program(graph, fused=True)
    steps: Sequence[Step] = program.steps
    joining = Joining(
        dims, unique_names({*program.problem.names, *(b.name for b in program.buffers)}), 0, 1, False
    )
    for step in program.steps:
        if isinstance(step, Contraction) and isinstance(step.node, Matmul):
            steps = with_epilogue(steps, step, joining)
            steps, _ = with_prologues(steps, tile_matmul(steps, step.name))
    return Plan(replace(program, steps=tuple(steps)), plan.target)
