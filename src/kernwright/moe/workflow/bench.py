"""Carry a plan's test out on Kernwright's experts: gates, build target, ablation and verdict."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernwright.errors import BadInput, MissingTool
from kernwright.judge.records import Timings, median_interval
from kernwright.machine import Target
from kernwright.moe import running
from kernwright.moe.choices import default_settings
from kernwright.moe.generated import Compilation
from kernwright.moe.layer import Layer
from kernwright.moe.planner import Acceptance
from kernwright.moe.settings import SWITCHES, Settings
from kernwright.moe.tuned import settings_for
from kernwright.moe.workflow import compiled, tensors, work
from kernwright.moe.workflow.domain import ABLATIONS, PATTERNS, SPLIT_K_WITH_SORT
from kernwright.moe.workflow.engines import Compilers, Engine, MachineCode, cpu_code, engine_for
from kernwright.moe.workflow.gates import Expected, awkward_routings, gradient_mismatch
from kernwright.moe.workflow.planning import Planned, arch_of
from kernwright.moe.workflow.records import (
    Ablation,
    Bench,
    BuildCheck,
    Gate,
    ModelGeometry,
    Router,
    Workload,
    counted,
)
from kernwright.moe.workflow.staged import StagedLayer
from kernwright.moe.workflow.stopwatch import Call, Stopwatch, device_of, stopwatch
from kernwright.targets.archs import processor

WITH, WITHOUT, STAGED = "with", "without", "staged"
_ROUNDS = 13
_INTERPRETED_EXPERTS = 4


def run_bench(
    planned: Planned,
    key: str | None,
    target: Target,
    seconds: float | None,
    progress: Callable[[str], None],
) -> Bench:
    """Without `seconds` nothing is timed. `key` names a pattern to test in place of the plan's."""
    plan, key = planned.plan, key or planned.plan.pattern_key
    name = next(pattern.name for pattern in PATTERNS if pattern.key == key)
    is_whole = _is_generated_only(planned.profile.workload)
    _require_switch(planned, key, name)
    if seconds is not None and target.execution != "native":
        raise MissingTool(
            f"This machine cannot run {target.arch} code, so it cannot time the plan.",
            "Run it on that hardware. --check-only compiles the kernels and checks their logic here.",
        )
    notes: list[str] = []
    workload = tensors.for_our_experts(planned.profile.workload, notes)
    cases = [replace(workload, tokens=c["tokens"], routing=c["routing"]) for c in plan.timing_workloads]
    trial = (
        _WholeTrial(target, cases, notes, progress)
        if is_whole
        else _Trial(engine_for(target), key, cases, notes, progress)
    )
    ablations: list[Ablation] = []
    with contextlib.ExitStack() as stack:
        watch = stack.enter_context(stopwatch(target, notes)) if seconds is not None else None
        trial.check()
        if watch and seconds and all(gate.passed for gate in trial.gates):
            ablations = trial.time(watch, seconds, plan.acceptance)
    build = confirm(plan.build_target, trial.codes, trial.build_evidence)
    reasons = tuple(objections(trial.gates, build, ablations))
    return Bench(
        "reject" if reasons else "accept" if ablations else None,
        reasons,
        name,
        key,
        trial.compared,
        planned.profile.workload,
        target.hardware.name,
        arch_of(target),
        bool(ablations),
        build,
        tuple(trial.gates),
        tuple(ablations),
        tuple(dict.fromkeys(notes)),
    )


def _is_generated_only(workload: Workload) -> bool:
    geometry = workload.geometry
    return (
        workload.is_training
        or bool(geometry.packing)
        or not geometry.is_gated
        or geometry.activation == "relu2"
    )


def _require_switch(planned: Planned, key: str, name: str) -> None:
    if key not in ABLATIONS and not (key == "block_sparse" and planned.profile.workload.is_training):
        fallback = planned.plan.fallback_key
        others = f"its fallback, {fallback}" if fallback in ABLATIONS else f"one of {', '.join(ABLATIONS)}"
        raise BadInput(f"Kernwright's kernels have no switch for {name}.", f"Test {others}, with --pattern.")


def confirm(target: str, codes: Sequence[MachineCode], evidence: str) -> BuildCheck:
    """Code for `sm_90a` serves a plan for `sm_90`, but not the reverse."""
    built = sorted({arch for code in codes for arch in code.targets})
    confirmed = bool(built) and all(target in (arch, processor(arch)) for arch in built)
    used = sorted({name for code in codes for name in code.instructions})
    return BuildCheck(target, tuple(built), confirmed, evidence, tuple(used))


def ablation(case: Workload, timings: Timings, floor_ms: float, required: float, risk: float) -> Ablation:
    gains = timings.speedups(WITH, WITHOUT)
    interval = median_interval(gains, risk)
    return Ablation(
        case.tokens,
        case.routing,
        {name: timing.median_ms for name, timing in timings.times.items()},
        {name: timing.spread for name, timing in timings.times.items()},
        floor_ms,
        statistics.median(gains),
        interval,
        required,
        passed=interval[0] >= required,
    )


def objections(gates: Sequence[Gate], build: BuildCheck, ablations: Sequence[Ablation]) -> Iterator[str]:
    yield from (f"A gate failed ({gate.name}): {gate.detail}" for gate in gates if not gate.passed)
    if not build.confirmed:
        yield f"The code was built for {', '.join(build.built_for)}, and the plan is for {build.target}."
    for found in (found for found in ablations if not found.passed):
        low, high = found.interval
        shortfall = "under" if high < found.required else "not surely (try a larger --budget) at"
        yield (
            f"At {counted(found.tokens, 'token')} with {found.routing} routing the gain is {found.gain:.3f} "
            f"[{low:.3f}, {high:.3f}], {shortfall} the {found.required} required."
        )


class _Timed:
    """What both kinds of trial share."""

    def __init__(self, cases: Sequence[Workload], notes: list[str], progress: Callable[[str], None]) -> None:
        self._cases, self._notes, self._progress = cases, notes, progress
        self.gates: list[Gate] = []
        self.codes: list[MachineCode] = []
        self.compared = "Kernwright's experts as a whole, against the staged layer"

    def time(self, watch: Stopwatch, seconds: float, acceptance: Acceptance) -> list[Ablation]:
        geometry, found = self._cases[0].geometry, list[Ablation]()
        rates = watch.rates(geometry.local_experts * geometry.expert_bytes, geometry.product_dtype)
        risk = (1 - acceptance.confidence) / len(self._cases)
        for case in self._cases:
            self._progress(f"Timing {counted(case.tokens, 'token')} with {case.routing} routing.")
            is_first = not found
            timings = self._race(watch, case, seconds / len(self._cases), is_first)
            required = acceptance.least_gain if is_first else acceptance.least_elsewhere
            floor_ms = work.fused_floor_ms(case, work.count(case), rates)
            found.append(ablation(case, timings, floor_ms, required, risk))
        return found

    def _race(self, watch: Stopwatch, case: Workload, seconds: float, with_others: bool) -> Timings:
        raise NotImplementedError

    def _staged(self, layer: Layer, case: Workload) -> StagedLayer:
        if case.geometry.is_quantized:
            plain = tensors.runnable(case, (), "The staged layer", self._notes)
            tensors.require_all_weights(plain, work.count(plain), layer.x.device)
            layer = tensors.routed(tensors.make_layer(plain, layer.x.device), plain)
        return StagedLayer(layer, training=case.is_training)


class _WholeTrial(_Timed):
    """For what only the compiler's kernels do. They have every pattern at once, and no switch for one."""

    def __init__(
        self, target: Target, cases: Sequence[Workload], notes: list[str], progress: Callable[[str], None]
    ) -> None:
        super().__init__(cases, notes, progress)
        self._target, self._is_native = target, target.execution == "native"
        device, largest = (
            device_of(target) if self._is_native else torch.device("meta"),
            max(cases, key=lambda c: c.tokens),
        )
        if self._is_native:
            tensors.require_all_weights(largest, work.count(largest), device)
        self._weights = tensors.make_layer(largest, device)
        self._is_generated = target.kind != "cpu" and self._weights.x.dtype is not torch.float32
        self.build_evidence = (
            "the target that the source was compiled for" if self._is_generated else Engine.build_evidence
        )
        notes.append("These kernels have no switches: the verdict is on them as a whole, not on the pattern.")

    def _run(self, layer: Layer) -> Sequence[Tensor]:
        return compiled.step(layer) if self._cases[0].is_training else [running.infer(layer)]

    def _gate(self, name: str, layer: Layer, results: Sequence[Tensor]) -> None:
        fault = Expected(layer).mismatch(results[0])
        if results[1:] and not fault:
            fault = gradient_mismatch(
                layer, results[0], dict(zip(compiled.trained(layer), results[1:], strict=True))
            )
        self.gates.append(Gate(name, not fault, "native", fault))

    def check(self) -> None:
        first, target = self._cases[0], self._target
        layer = tensors.routed(self._weights, first)
        self.codes = [cpu_code() if target.kind == "cpu" else MachineCode(frozenset({target.arch}))]
        for which in compiled.passes(layer, first.is_training) if self._is_generated else ():
            self._progress(f"Compiling and checking: {which}.")
            compilation = Compilation(layer, which, target)
            verdict = compilation.verdict(compilation.text(), "full")
            fault = "" if verdict.passed else str(verdict.failure or " ".join(verdict.notes))
            self.gates.append(
                Gate(f"the judge, on a reduced layer: {which}", not fault, target.execution, fault)
            )
        if not self._is_native:
            if not self._is_generated:
                raise BadInput("The compiler's kernels take no float32 experts.", "Add --dtype bf16.")
            return
        routings = [
            (f"{counted(case.tokens, 'token')}, {case.routing} routing", case, None) for case in self._cases
        ]
        for name, case, indices in [
            *routings,
            *((n, first, i) for n, i in awkward_routings(first.geometry, 64)),
        ]:
            own = tensors.routed(self._weights, case, indices)
            self._gate(name, own, self._run(own))
        is_same = all(map(torch.equal, self._run(layer), self._run(layer)))
        self.gates.append(
            Gate("two runs give the same bits", is_same, "native", "" if is_same else "They differ.")
        )

    def _race(self, watch: Stopwatch, case: Workload, seconds: float, with_others: bool) -> Timings:
        layer = tensors.routed(self._weights, case)
        ours = watch.replayable(functools.partial(self._run, layer))
        times = watch.race(
            {WITH: ours, WITHOUT: watch.replayable(self._staged(layer, case))}, _ROUNDS, seconds
        )
        layer.x.neg_()
        self._gate(
            f"the timed call with new inputs, {counted(case.tokens, 'token')}, {case.routing}", layer, ours()
        )
        return Timings({}, times)


class _Trial(_Timed):
    def __init__(
        self,
        engine: Engine,
        key: str,
        cases: Sequence[Workload],
        notes: list[str],
        progress: Callable[[str], None],
    ) -> None:
        super().__init__(cases, notes, progress)
        self._engine, self.build_evidence = engine, engine.build_evidence
        self._is_reduced = engine.executed_on != "native"
        largest = max(cases, key=lambda case: case.tokens)
        if not self._is_reduced:
            tensors.require_all_weights(largest, work.count(largest), engine.device)
        self._weights = tensors.make_layer(
            largest, torch.device("meta") if self._is_reduced else engine.device
        )
        self._on, self._off = ABLATIONS[key] if engine.has_settings else ({}, None)
        if self._on.get("decode"):
            usual = default_settings(
                tensors.routed(self._weights, cases[0]).geometry, cases[0].tokens, engine.chip
            )
            self._on, self._off = ABLATIONS[key] if usual.decode else SPLIT_K_WITH_SORT
        if self._off is not None:
            changed = [name for name in self._on if self._on[name] != self._off[name]]
            self.compared = f"Kernwright's experts with {' and '.join(changed)} on, against off"
        elif not engine.has_settings:
            notes.append("The CPU path has no switches: the verdict is on it as a whole, not on the pattern.")

    def _variants(self, layer: Layer, with_others: bool = False) -> dict[str, Settings]:
        base = replace(settings_for(layer.geometry, layer.tokens, self._engine.chip), generated=False)
        if self._on.get("persistent"):
            tiles = {name: vars(base)[name] for name in ("gemm1", "gemm2")}
            base = replace(
                base, **{n: replace(tile, resident=tile.resident or 1) for n, tile in tiles.items()}
            )
        variants = {WITH: (chosen := replace(base, **self._on))}
        if self._off is not None:
            variants[WITHOUT] = replace(base, **self._off)
        if with_others and self._engine.has_settings:
            acting = ("decode", "overlap_launches") if chosen.decode else SWITCHES
            others = (name for name in acting if getattr(chosen, name) and name not in self._on)
            variants |= {f"no {name}": replace(chosen, **{name: False}) for name in others}  # type: ignore[arg-type]
        return variants

    def check(self) -> None:
        layers = [tensors.routed(self._weights, case) for case in self._cases]
        variants = [self._variants(layer) for layer in layers]
        if self._engine.has_settings:
            self._progress(f"Compiling for {self._engine.chip.name}.")
        self.codes = [
            self._engine.code(layer, each[WITH]) for layer, each in zip(layers, variants, strict=True)
        ]
        first, weights, cases = self._cases[0], self._weights, self._cases
        if self._is_reduced:
            # The decode path starts a program for every few outputs of every token.
            most, width = (2, 32) if any(each.decode for each in variants[0].values()) else (24, 128)
            first = replace(first, geometry=_reduced(first.geometry, width))
            weights = tensors.make_layer(first, self._engine.device)
            cases = [replace(first, tokens=min(first.tokens, most), routing="skewed")]
            self._notes.append(
                f"The gates ran in Triton's interpreter, on a reduced layer: {first.geometry}."
            )
        for case, each in zip(cases, variants, strict=False):
            self._gate(
                f"{counted(case.tokens, 'token')}, {case.routing} routing",
                tensors.routed(weights, case),
                each,
            )
        chosen = {WITH: variants[0][WITH]}
        tile_rows = 2 if chosen[WITH].decode else chosen[WITH].block_m  # The decode path has no tiles.
        for name, indices in awkward_routings(first.geometry, tile_rows):
            self._gate(name, tensors.routed(weights, first, indices), chosen)
        layer = tensors.routed(weights, cases[0])
        is_same = torch.equal(*(self._engine.run(layer, chosen[WITH]) for _ in range(2)))
        self._add("two runs give the same bits", "" if is_same else "They differ.")

    def _gate(self, name: str, layer: Layer, variants: Mapping[str, Settings]) -> None:
        expected = Expected(layer)
        found = {label: expected.mismatch(self._engine.run(layer, each)) for label, each in variants.items()}
        self._add(
            name, " ".join(f"{label.capitalize()} the pattern, {why}" for label, why in found.items() if why)
        )

    def _add(self, name: str, fault: str) -> None:
        self.gates.append(Gate(name, not fault, self._engine.executed_on, fault))

    def _race(self, watch: Stopwatch, case: Workload, seconds: float, with_others: bool) -> Timings:
        layer = tensors.routed(self._weights, case)
        variants = self._variants(layer, with_others)
        if with_others:
            with contextlib.closing(Compilers(self._engine)) as compilers:
                failures = compilers.failures(layer, list(variants.values())[2 if self._off else 1 :])
            self._notes += [f"{n} was left out: {failures[s]}" for n, s in variants.items() if s in failures]
            variants = {name: settings for name, settings in variants.items() if settings not in failures}
        calls = {
            n: watch.replayable(functools.partial(self._engine.run, layer, s)) for n, s in variants.items()
        }
        staged: dict[str, Call] = {}
        if self._off is None or not case.geometry.is_quantized:
            staged = {WITHOUT if self._off is None else STAGED: watch.replayable(self._staged(layer, case))}
        times = watch.race({**calls, **staged}, _ROUNDS, seconds)
        # What was timed must be right, and must follow new values at the same addresses.
        layer.x.neg_()
        layer.top_k_index.copy_(layer.top_k_index.roll(1, 0).flip(1))
        expected = Expected(layer)
        faults = (f"{name}: {why}" for name, call in calls.items() if (why := expected.mismatch(call())))
        self._add(
            f"the timed calls with new inputs, {counted(case.tokens, 'token')}, {case.routing}",
            " ".join(faults),
        )
        return Timings({}, times)


def _reduced(geometry: ModelGeometry, width: int) -> ModelGeometry:
    """Small enough to interpret, with the same remainders at the tiles' edges."""
    hidden, inner = (min(n, width + n % width) for n in (geometry.hidden, geometry.intermediate))
    local = min(geometry.local_experts, _INTERPRETED_EXPERTS)
    return replace(
        geometry,
        hidden=hidden,
        intermediate=inner,
        experts=local * min(geometry.ranks, 2),
        local_experts=local,
        top_k=min(geometry.top_k, 2),
        router=Router(),
    )
