"""Which lines became which kernel, and how a call's time divides among those."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from kernwright.compiler.ir.loop import Boundary
from kernwright.compiler.lowering.knobs import Schedule
from kernwright.compiler.passes.step_work import matmul_flops, moved_bytes, outermost
from kernwright.judge import Judge, Work
from kernwright.search.records import KernelStep
from kernwright.search.workshop import Workshop

_SECONDS, _ROUNDS = 0.1, 2


def kernel_steps(
    workshop: Workshop,
    schedule: Schedule,
    judge: Judge,
    whole_ms: float | None,
    progress: Callable[[str], None],
) -> tuple[KernelStep, ...]:
    """At the first dims. `whole_ms` is the time of a call, or None if the steps are not to be timed."""
    groups = list(outermost(workshop.plan.program_for(schedule).steps))
    dims, times = workshop.graph.problem.dims, [whole_ms] * len(groups)
    if whole_ms and len(groups) > 1:
        progress("Timing each kernel")
        times = [*_times(workshop, schedule, judge, len(groups))] or [None] * len(groups)
    return tuple(
        KernelStep(
            tuple(step.name for step in group if not isinstance(step, Boundary)),
            tuple(dict.fromkeys(line for step in group for line in step.lines)),
            Work(*moved_bytes(group, dims), matmul_flops(group, dims)),
            ms,
        )
        for group, ms in zip(groups, times, strict=True)
    )


def _times(workshop: Workshop, schedule: Schedule, judge: Judge, count: int) -> list[float]:
    """From a copy of the source with a clock between its steps, which the judge runs as it runs any."""
    if workshop.target.remote:
        return []
    with tempfile.NamedTemporaryFile("r", prefix="kernwright-") as file:
        source = workshop.marked(schedule, Path(file.name)).wait()
        if judge.time({"steps": source}, seconds=_SECONDS, rounds=_ROUNDS).failures:
            return []
        calls = [list(map(float, words)) for line in file if len(words := line.split()) == count]
    return list(map(statistics.median, zip(*calls, strict=True)))
