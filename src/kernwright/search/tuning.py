"""From a graph to a checked kernel and its times. Nothing here writes to a case."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kernwright import targets
from kernwright.compiler.ir import graph as nodes
from kernwright.compiler.ir.attention import Attention
from kernwright.compiler.ir.graph import Graph
from kernwright.compiler.ir.loop import Loop
from kernwright.compiler.lowering.knobs import Schedule
from kernwright.compiler.passes.work import cost
from kernwright.errors import BadInput, CompileFailed, MissingTool, Unsupported
from kernwright.judge import Depth, Failure, Judge, Peer, Timings, Verdict
from kernwright.judge.records import describe_dims
from kernwright.machine import Target
from kernwright.search.climb import MOST_CONTESTANTS, Search
from kernwright.search.gate import Gate
from kernwright.search.records import Ablation, KernelStep, SearchLog
from kernwright.search.steps import kernel_steps
from kernwright.search.subject import Subject
from kernwright.search.workshop import Source, Workshop

BEST, DEFAULT, BASELINE = "best", "default", "baseline"

# Operations in a second of plain code, and the longest call of it that is worth waiting for.
_BASELINE_RATE = {"cpu": 1e9, "gpu": 2e11}
_LONGEST_BASELINE_SECONDS = 2.0
# A call's operations for each second that all its trials may take, and the time to compile and rerun a node.
_CHECKING_RATE, _SECONDS_FOR_A_NODE = {"cpu": 2e8, "gpu": 2e10}, 0.1
# The judge shortens a longer loop in most of its trials.
_MOST_TRIPS = 256
_ABLATION_SHARE = 0.25
_NOISY_SPREAD = 0.3
_PROCESS_BYTES = {"cpu": 256 << 20, "gpu": 1 << 30}


@dataclass(frozen=True)
class Effort:
    """`seconds` and `rounds` are each contestant's in the final race, which `is_timed` asks for."""

    budget: float = 10.0
    peers: tuple[Peer, ...] = ("eager",)
    is_timed: bool = True
    ablates: bool = True
    baseline: Literal["timed", "checked", "unchecked"] = "timed"
    seconds: float = 0.3
    rounds: int = 7
    rewrites: bool = True
    libraries: bool = True

    def __post_init__(self) -> None:
        is_number = isinstance(self.budget, int | float)
        if not is_number or not 0 <= self.budget < math.inf:
            raise BadInput(f"The budget is {self.budget!r}.", "Give seconds of search, or 0 for none.")


@dataclass(frozen=True)
class Tuned:
    """`timings` has one entry for each set of dims, or none where nothing was timed."""

    schedule: Schedule
    verdict: Verdict
    baseline_verdict: Verdict
    timings: tuple[Timings, ...] = ()
    search: SearchLog | None = None
    ablations: tuple[Ablation, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rewrites: tuple[str, ...] = ()
    # The steps that a matmul runs as its epilogue. Their knobs do nothing.
    epilogues: frozenset[str] = frozenset()
    steps: tuple[KernelStep, ...] = ()

    @property
    def failure(self) -> Failure | None:
        return self.verdict.failure or self.baseline_verdict.failure


def memory_need(graph: Graph, target: Target, effort: Effort) -> int:
    """What judging is likely to take: the tensors several times over, and the reference's temporaries."""
    problem, unstored = graph.problem, nodes.View | nodes.Fill | nodes.Iota | nodes.Mask
    needs = []
    for dims in problem.dim_sets:
        tensors = sum(math.prod(tensor.shape_at(dims)) * tensor.dtype.size for tensor in problem.tensors)
        sizes = (n.size.at(dims) * n.dtype.size for n in graph.nodes if not isinstance(n, unstored))
        needs.append(4 * tensors + 3 * max(sizes, default=0))
    # On a GPU, each kernel's process has a context of its own and a buffer that flushes L2.
    processes = MOST_CONTESTANTS if effort.budget and target.kind != "cpu" else 1
    return sum(needs) + processes * _PROCESS_BYTES[_family(target)]


def _time_need(graph: Graph, target: Target) -> float:
    flops = sum(cost(graph, dims).flops for dims in graph.problem.dim_sets)
    loops = (node for node in graph.nodes if isinstance(node, Loop))
    repeated = (
        len(loop.body.nodes) * min(loop.counter.trips.at(graph.problem.dims), _MOST_TRIPS) for loop in loops
    )
    return (len(graph.nodes) + sum(repeated)) * _SECONDS_FOR_A_NODE + flops / _CHECKING_RATE[_family(target)]


def _family(target: Target) -> str:
    return "cpu" if target.kind == "cpu" else "gpu"


def tune(workshop: Workshop, effort: Effort, gate: Gate, progress: Callable[[str], None]) -> Tuned:
    graph, target = workshop.graph, workshop.target
    progress(f"Compiling for {target.kind} ({target.arch})")
    default = workshop.tuned(workshop.default)
    baseline = None if effort.baseline == "unchecked" else workshop.baseline()
    compiling = [source.compiling for source in (default, baseline) if source]
    gate.admit(memory_need(graph, target, effort), _time_need(graph, target), compiling)
    with Judge(graph.problem, target, special_values="fail") as judge:
        if target.execution == "native" and not default.compiling.done():
            judge.warm_up()
        tuned = _Tuning(workshop, judge, effort, gate, progress).run(baseline)
    gate.release()
    return tuned


@dataclass
class _Tuning:
    workshop: Workshop
    judge: Judge
    effort: Effort
    gate: Gate
    progress: Callable[[str], None]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def run(self, baseline: Source | None) -> Tuned:
        workshop, effort = self.workshop, self.effort
        is_native = workshop.target.execution == "native"
        verdict = self._check_default()
        baseline_verdict, times_baseline = self._check_baseline(baseline)
        tuned = Tuned(workshop.default, verdict, baseline_verdict)
        if not is_native:
            self.notes.append(_emulation_note(workshop.target))
        elif verdict.passed:
            tuned = self._searched(tuned) if effort.budget else tuned
            if effort.is_timed:
                tuned = self._timed(tuned, baseline if times_baseline else None)
        whole_ms = tuned.timings[0].median_ms(BEST) if tuned.timings and effort.ablates else None
        steps = (
            kernel_steps(workshop, tuned.schedule, self.judge, whole_ms, self.progress)
            if effort.is_timed
            else ()
        )
        self.notes += workshop.plan.notes
        notes, warnings = (tuple(dict.fromkeys(texts)) for texts in (self.notes, self.warnings))
        rewrites = workshop.plan.rewrites(tuned.schedule)
        own = {step.name for step in workshop.plan.program_for(tuned.schedule).steps}
        epilogues = frozenset(workshop.plan.spaces.keys() - own)
        return dataclasses.replace(
            tuned, notes=notes, warnings=warnings, rewrites=rewrites, epilogues=epilogues, steps=steps
        )

    def _check_default(self) -> Verdict:
        """Rewrites stay only if the result is within the same bound as without them."""
        workshop = self.workshop
        verdict = self._check(workshop.tuned(workshop.default), "full")
        if verdict.failure is None or not workshop.plan.rewrites(workshop.default):
            return verdict
        has_attention = any(isinstance(step, Attention) for step in workshop.plan.program.steps)
        loss = " Attention then runs as separate products, with its scores in memory." * has_attention
        self.notes.append(
            f"With rewrites the kernel failed its check, so it has none.{loss} {verdict.failure}"
        )
        workshop.forgo_rewrites()
        return self._check(workshop.tuned(workshop.default), "full")

    def _check(self, source: Source, depth: Depth) -> Verdict:
        self.gate.share()
        self.progress(f"Checking {source.path.name}")
        try:
            verdict = self.judge.check(source.wait(), depth)
        except Unsupported as error:
            if self.workshop.target.execution == "native":
                raise
            verdict = _compiled_only(source.path, self.workshop.target, error)
        if verdict.failure is None:
            return verdict
        message = verdict.failure.message.replace(str(source.path), source.path.name)
        return dataclasses.replace(verdict, failure=dataclasses.replace(verdict.failure, message=message))

    def _check_baseline(self, baseline: Source | None) -> tuple[Verdict, bool]:
        """The verdict, and whether the baseline joins the final race."""
        graph, target = self.workshop.graph, self.workshop.target
        if baseline is None:
            return Verdict(checked=False, executed_on=target.execution), False
        flops = max(cost(graph, dims).flops for dims in graph.problem.dim_sets)
        seconds = flops / _BASELINE_RATE[_family(target)]
        is_slow = seconds > _LONGEST_BASELINE_SECONDS and target.execution == "native"
        if is_slow:
            self.notes.append(
                f"The baseline would take an estimated {seconds:,.0f} s a call at full size, so it was "
                "checked at reduced dims and not timed."
            )
        is_timed = self.effort.baseline == "timed" and not is_slow
        verdict = self._check(baseline, "full" if is_timed else "reduced")
        return verdict, is_timed and verdict.passed

    def _searched(self, tuned: Tuned) -> Tuned:
        budget, workshop = self.effort.budget, self.workshop
        self.progress(f"Searching for up to {budget:g} s")
        search = Search(workshop, self.judge, self.gate, self.progress)
        search.climb(budget * (1 - _ABLATION_SHARE * self.effort.ablates))
        if search.champion != workshop.default:
            verdict = self._check(workshop.tuned(search.champion), "full")
            if verdict.passed:
                tuned = dataclasses.replace(tuned, schedule=search.champion, verdict=verdict)
            else:
                self._fall_back(verdict.failure)
                search.champion = workshop.default
        ablations = []
        if self.effort.ablates:
            self.progress("Switching each method off")
            ablations = search.ablate(max(budget - search.log.seconds, budget * _ABLATION_SHARE))
        return dataclasses.replace(tuned, search=search.log, ablations=tuple(ablations))

    def _fall_back(self, failure: Failure | None) -> None:
        self.warnings.append(
            f"The search's champion failed its full check, so this is the default schedule. {failure}"
        )

    def _timed(self, tuned: Tuned, baseline: Source | None) -> Tuned:
        workshop, judge, effort = self.workshop, self.judge, self.effort
        sources = {BEST: workshop.tuned(tuned.schedule).wait()}
        if tuned.schedule != workshop.default:
            sources[DEFAULT] = workshop.tuned(workshop.default).wait()
        if baseline:
            sources[BASELINE] = baseline.wait()
        dim_sets, subject = judge.problem.dim_sets, Subject(judge.problem, workshop.target, workshop.graph)
        if "compiled" in effort.peers:
            self.gate.share()
            self.progress("Waiting for torch.compile")
            for dims in dim_sets:
                judge.time({}, ("compiled",), dims, rounds=0)
        self.gate.alone()
        timings = []
        for dims in dim_sets:
            self.progress(f"Timing at {describe_dims(dims)}" if dims else "Timing")
            work = subject.work(judge, dims)
            timings.append(
                judge.time(sources, effort.peers, dims, work, seconds=effort.seconds, rounds=effort.rounds)
            )
        failures = {name: failure for race in timings for name, failure in race.failures.items()}
        if BEST in failures and DEFAULT in sources:
            self._fall_back(failures[BEST])
            verdict = self._check(workshop.tuned(workshop.default), "full")
            tuned = dataclasses.replace(tuned, schedule=workshop.default, verdict=verdict, ablations=())
            return self._timed(tuned, baseline) if verdict.passed else tuned
        self.notes += [note for race in timings for note in race.notes]
        self.warnings += [warning for race in timings for warning in race.warnings]
        if any(timing.spread > _NOISY_SPREAD for race in timings for timing in race.times.values()):
            self.warnings.append("The times are widely spread. Is something else using this machine?")
        return dataclasses.replace(
            tuned,
            verdict=dataclasses.replace(tuned.verdict, failure=failures.get(BEST)),
            baseline_verdict=dataclasses.replace(
                tuned.baseline_verdict, failure=tuned.baseline_verdict.failure or failures.get(BASELINE)
            ),
            timings=tuple(timings),
        )


def _compiled_only(source: Path, target: Target, reason: Unsupported) -> Verdict:
    """For source that the emulator cannot run, such as a library call."""
    unchecked = f"Not checked: {reason.cause}"
    try:
        targets.compile_only(source, target)
    except CompileFailed as error:
        return Verdict(True, target.execution, failure=Failure("compile_failed", str(error)))
    except MissingTool as error:
        return Verdict(False, target.execution, notes=(unchecked, f"Not compiled: {error.cause}"))
    return Verdict(False, target.execution, notes=(unchecked, f"Compiled only for {target.arch}."))


def _emulation_note(target: Target) -> str:
    absent = "such a CPU" if target.kind == "cpu" else "a GPU"
    return (
        f"Nothing ran on {absent}: this machine has none for {target.arch}. Nothing was timed or searched, "
        "and the cost model assumed the hardware's figures."
    )
