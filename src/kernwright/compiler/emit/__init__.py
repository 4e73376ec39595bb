"""Print source for every target. Nothing here starts a process."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from kernwright.compiler.emit.calls import contraction_routine, fused_routine, sorting_routine
from kernwright.compiler.emit.cpu import cpu_routine
from kernwright.compiler.emit.entry import header
from kernwright.compiler.emit.gpu import gpu_routine
from kernwright.compiler.emit.routine import Context, Routine
from kernwright.compiler.emit.slots import filled_routine
from kernwright.compiler.emit.source import Fallback, assemble
from kernwright.compiler.ir.graph import Graph
from kernwright.compiler.ir.kernel import Call
from kernwright.compiler.ir.slots import Filled
from kernwright.compiler.ir.steps import Contraction, Sorting, Step
from kernwright.compiler.ir.tile_matmul import TileMatmul
from kernwright.compiler.lowering.knobs import Schedule, Settings
from kernwright.compiler.lowering.lower import lower
from kernwright.compiler.lowering.pipelines import expand_pipelines
from kernwright.compiler.lowering.plan import Plan, baseline_program, make_plan
from kernwright.machine import Target

__all__ = ["baseline", "header", "step_routine", "tuned"]


def baseline(graph: Graph, target: Target, command: Sequence[str]) -> str:
    """The boring kernel. `command` builds it, and stands in its heading."""
    context = Context(baseline_program(graph.general or graph), target)
    return assemble(context, partial(step_routine, context), command)


def tuned(plan: Plan, schedule: Schedule, command: Sequence[str], times_file: str = "") -> str:
    """With a `times_file`, each call appends to it a line with the milliseconds of each outermost step."""
    context = Context(plan.program_for(schedule), plan.target, times_file)
    completed = plan.completed(schedule, context.program)
    rewrites, fallback = plan.rewrites(schedule), _fallback(plan)
    return assemble(context, partial(step_routine, context), command, completed, rewrites, fallback)


def _fallback(plan: Plan) -> Fallback | None:
    if plan.graph is None or plan.graph.general is None:
        return None
    general = make_plan(plan.graph.general, plan.target)
    schedule = general.default_schedule()
    context = Context(general.program_for(schedule), plan.target)
    completed = general.completed(schedule, context.program)
    return Fallback(plan.graph.special, context, partial(step_routine, context), completed)


def step_routine(context: Context, step: Step, settings: Settings) -> Routine:
    procedure = expand_pipelines(lower(context.program, context.target, step, settings))
    if isinstance(procedure, Filled):
        return filled_routine(context, step, procedure)
    if isinstance(only := procedure.body[0], Call):
        if isinstance(step, Sorting):
            return sorting_routine(context, step, only)
        if isinstance(step, TileMatmul):
            return fused_routine(context, step, procedure, only)
        assert isinstance(step, Contraction)
        return contraction_routine(context, step, only)
    return (gpu_routine if context.dialect.is_gpu else cpu_routine)(context, step, procedure)
