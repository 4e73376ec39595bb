"""Measure a layer's stages: of the staged layer, of the user's own, or from a trace."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kernwright.errors import BadInput, MissingTool
from kernwright.judge.memory import describe_bytes
from kernwright.machine import Target
from kernwright.moe.layer import Layer
from kernwright.moe.workflow import mapping, routing, tensors, work
from kernwright.moe.workflow.costs import UNEVEN
from kernwright.moe.workflow.planning import arch_of
from kernwright.moe.workflow.records import (
    GEMMS,
    LAYER_STAGES,
    STAGES,
    Counts,
    KernelTime,
    Profile,
    Rates,
    Source,
    StageTime,
    Workload,
    counted,
)
from kernwright.moe.workflow.staged import StagedLayer, local_index
from kernwright.moe.workflow.stopwatch import Call, Stopwatch, stopwatch
from kernwright.moe.workflow.trace import Trace, read_trace
from kernwright.moe.workflow.user_layer import UserLayer
from kernwright.targets.archs import processor
from kernwright.targets.inventory import versions

Progress = Callable[[str], None]

_CPU_WEIGHT_BYTES = 1 << 30  # More than this, and than several caches, reads no slower.
_HOLLOW_WIDTH = 8
_TRACED_CALLS = 5
_CALL_LABEL = "the whole layer"
_NOISE, _UNKNOWN_SPREAD = 0.05, 0.15
_FEW_SAMPLES = 4


@dataclass(frozen=True)
class _Times:
    stages: Mapping[str, StageTime]
    kernels: tuple[KernelTime, ...] = ()
    launches: float | None = None

    @property
    def products_ms(self) -> float:
        return sum(self.stages[name].ms for name in GEMMS if name in self.stages)


def profile_staged(
    workload: Workload, target: Target, seconds: float, notes: list[str], progress: Progress
) -> Profile:
    ran = tensors.runnable(workload, (), "PyTorch's grouped product", notes)
    geometry, counts = ran.geometry, work.count(ran)
    with stopwatch(target, notes) as watch:
        matrices = tensors.matrices_that_fit(ran, counts, watch.device)
        if not watch.is_gpu:
            enough = max(_CPU_WEIGHT_BYTES, 4 * target.hardware.last_cache_bytes)
            matrices = min(matrices, -(-enough // geometry.expert_bytes))
        if matrices < geometry.local_experts:
            notes.append(
                f"To save memory, {geometry.local_experts} experts share {matrices} sets of weights "
                f"({describe_bytes(matrices * geometry.expert_bytes)}). Shapes and arithmetic are unchanged."
            )
        rates = _rates(watch, ran, counts, progress)
        weights = tensors.make_layer(ran, watch.device, matrices)

        def measure(chosen: routing.Choices) -> _Times:
            return _staged_times(watch, tensors.routed(weights, ran, chosen), ran, seconds)

        times, imbalance_ms = _with_imbalance(measure, ran, counts)
    if times.stages["gemm1"].spread is None:
        notes.append(f"The layer ran fewer than {_FEW_SAMPLES} times in --budget, so the times are rough.")
    rates = work.at_least_as_seen(rates, times.stages, ran, counts)
    if not watch.is_gpu:
        notes.append("On a CPU, launch is what the same operators take on almost empty tensors.")
    profile = _profile(ran, target, "staged", times, counts, rates, notes)
    return replace(profile, workload=workload, imbalance_ms=imbalance_ms)


def profile_layer(
    text: str,
    workload: Workload,
    target: Target,
    rules: mapping.Rules,
    seconds: float,
    notes: list[str],
    progress: Progress,
) -> Profile:
    with stopwatch(target, notes) as watch:
        user = UserLayer(text, watch.device)
        takes_weights = user.takes("gate_up_proj", "down_proj")
        takes_fp8 = user.takes("scales") and not workload.is_training
        ran = workload
        if takes_weights:
            ran = tensors.routed_only(tensors.runnable(workload, ("fp8",) * takes_fp8, user.name, notes))
        counts = work.count(ran)
        if takes_weights:
            tensors.require_all_weights(ran, counts, watch.device)
        rates = _rates(watch, ran, counts, progress)
        plain = replace(tensors.runnable(ran, ("fp8",), "", []).geometry, is_transposed=False)
        sized = replace(ran, geometry=plain if takes_weights else replace(plain, intermediate=1))
        weights = tensors.make_layer(sized, watch.device)

        def measure(chosen: routing.Choices) -> _Times:
            call = user.bound(tensors.routed(weights, ran, chosen), ran)
            return _layer_times(watch, call, ran, rules, seconds, notes)

        if user.takes("top_k_index", "router_logits"):
            times, imbalance_ms = _with_imbalance(measure, ran, counts)
        else:
            times, imbalance_ms = measure(routing.choices(ran)), None
            notes.append(f"{user.name} routes by itself; the counts and floors assume {ran.routing} routing.")
    profile = _profile(ran, target, "layer", times, counts, rates, notes)
    return replace(profile, workload=workload, imbalance_ms=imbalance_ms)


def profile_trace(
    path: Path,
    within: str | None,
    workload: Workload,
    target: Target,
    rules: mapping.Rules,
    notes: list[str],
    progress: Progress,
) -> Profile:
    """`target` is this machine, or what --arch names."""
    trace, counts = read_trace(path, within), work.count(workload)
    arch = trace.arch or arch_of(target)
    if not trace.arch and trace.is_gpu == (target.kind == "cpu"):
        example = "--arch sm_90a or --arch gfx942" if trace.is_gpu else "--target cpu"
        raise BadInput(f"{path} does not say which processor it is from.", f"Name it, as in {example}.")
    is_here = target.execution == "native" and trace.device in ("", target.hardware.name)
    if is_here and target.kind != "hip" and processor(arch) == processor(arch_of(target)):
        with stopwatch(target, notes) as watch:
            rates: Rates | None = replace(_rates(watch, workload, counts, progress), evidence="assumed")
        notes.append("The floors were measured here, and hold if the trace is from such a machine.")
    else:
        rates = work.assumed_rates(arch, workload.geometry.product_dtype)
        notes.append(f"The floors are assumed for {arch}." if rates else f"No floors are known for {arch}.")
    notes.append(f"Times are means over {counted(trace.calls, 'call')} (--range). Profiling widens the gaps.")
    if not routing.is_recorded(workload.routing):
        notes.append(f"A trace holds no routing: the counts assume {workload.routing} routing (--routing).")
    times = _trace_times(trace, workload, rules, trace.idle_us / trace.calls / 1e3, notes)
    if any(item.is_backward for item in trace.items) != workload.is_training:
        notes.append("The floors have a backward pass and the trace none, or the reverse: check --phase.")
    profile = _profile(workload, target, "trace", times, counts, rates, notes)
    return replace(profile, arch=arch, device=trace.device, environment={})


def _rates(watch: Stopwatch, workload: Workload, counts: Counts, progress: Progress) -> Rates:
    geometry = workload.geometry
    moved = counts.active_experts * geometry.expert_bytes + sum(counts.intermediate_bytes.values())
    rates = watch.rates(moved, geometry.product_dtype)
    least_ms = sum(work.floor(needed, rates).ms for needed in work.stage_work(workload, counts).values())
    if least_ms > 1e3:
        progress(f"One pass takes at least {least_ms / 1e3:.0f} s here; fewer --tokens would be quicker.")
    return rates


def _profile(
    workload: Workload,
    target: Target,
    source: Source,
    times: _Times,
    counts: Counts,
    rates: Rates | None,
    notes: list[str],
) -> Profile:
    geometry = workload.geometry
    stages = work.with_floors(times.stages, workload, counts, rates)
    stages = work.with_communication(stages, workload, counts, notes)
    for name in GEMMS:
        if name in stages and stages[name].ms < (stages[name].floor_ms or 0) / 2:
            notes.append(
                f"{name} is far under its floor: check the kernels' stages and the workload's flags."
            )
    if geometry.shared_intermediate:
        notes.append(
            f"The products and the activation include shared experts, {geometry.shared_intermediate} wide."
        )
    if geometry.model_hidden:
        notes.append(
            f"The projections between {geometry.model_hidden} values and the experts' are in no floor."
        )
    unmapped_ms = sum(kernel.ms for kernel in times.kernels if kernel.stage == mapping.UNMAPPED)
    return Profile(
        workload,
        arch_of(target),
        target.hardware.name,
        source,
        {name: stages[name] for name in STAGES if name in stages},
        counts,
        rates,
        times.launches,
        unmapped_ms=unmapped_ms,
        kernels=times.kernels,
        notes=tuple(dict.fromkeys(notes)),
        environment={**versions(), "hardware": asdict(target.hardware)},
    )


def _with_imbalance(
    measure: Callable[[routing.Choices], _Times], workload: Workload, counts: Counts
) -> tuple[_Times, float | None]:
    """What uneven rows cost depends on the schedule, so the layer runs again with even ones."""
    chosen = routing.choices(workload)
    times = measure(chosen)
    if max(counts.rows_per_expert) < max(UNEVEN * counts.rows / counts.active_experts, counts.tile_rows):
        return times, None
    geometry = workload.geometry
    even = measure(routing.evened(chosen, geometry))
    products = [run.stages[name] for run in (times, even) for name in GEMMS if name in run.stages]
    spreads = (_UNKNOWN_SPREAD if stage.spread is None else stage.spread for stage in products)
    gained = times.products_ms - even.products_ms
    return times, gained if gained > max(_NOISE, *spreads, 0) * times.products_ms else 0.0


def _staged(layer: Layer, workload: Workload) -> StagedLayer:
    geometry = workload.geometry
    router = geometry.router, tensors.router_weight(layer, geometry)
    return StagedLayer(
        layer, router, geometry.local_experts, workload.is_training, tensors.shared(layer, workload)
    )


def _staged_times(watch: Stopwatch, layer: Layer, workload: Workload, seconds: float) -> _Times:
    staged = _staged(layer, workload)
    steps = staged.steps
    laps = watch.laps([step.run for step in steps], seconds)
    ms = [lap.median_ms for lap in laps]
    if watch.is_gpu:
        launch_ms = max(watch.laps([staged], seconds / 2, queued=False)[0].median_ms - sum(ms), 0)
    else:
        hollow = watch.laps([step.run for step in _hollow(layer, workload).steps], seconds / 8)
        overheads = [min(*lap.samples_ms, whole) for lap, whole in zip(hollow, ms, strict=True)]
        launch_ms, ms = sum(overheads), [whole - part for whole, part in zip(ms, overheads, strict=True)]
    stages, samples = {"launch": StageTime(launch_ms, "measured")}, len(laps[0].samples_ms)
    for name in LAYER_STAGES:
        own = [n for n, step in enumerate(steps) if step.stage == name]
        backward_ms = sum(ms[n] for n in own if steps[n].is_backward) if workload.is_training else None
        spread = max(laps[n].spread for n in own) if samples >= _FEW_SAMPLES else None
        stages[name] = StageTime(sum(ms[n] for n in own), "measured", backward_ms, spread)
    return _Times(stages)


def _hollow(layer: Layer, workload: Workload) -> StagedLayer:
    """The same operators and the same active experts, with next to no data."""
    top_k, experts = workload.geometry.top_k, workload.geometry.local_experts
    chosen = layer.top_k_index.numpy()
    active = np.unique(chosen[local_index(layer, experts).numpy() < experts])
    widths = ("hidden", "intermediate", "shared_intermediate", "model_hidden")
    narrow: dict[str, Any] = {name: _HOLLOW_WIDTH for name in widths if getattr(workload.geometry, name)}
    small = replace(workload, geometry=replace(workload.geometry, **narrow))
    weights = tensors.make_layer(small, layer.x.device, len(layer.down.weight))
    return _staged(
        tensors.routed(weights, small, np.resize(active, (-(-len(active) // top_k), top_k))), small
    )


def _layer_times(
    watch: Stopwatch, call: Call, workload: Workload, rules: mapping.Rules, seconds: float, notes: list[str]
) -> _Times:
    """The profiler gives each kernel's time. It slows the host, so the whole is timed without it."""
    call()
    whole_ms = watch.laps([call], seconds / 2, queued=False)[0].median_ms
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if watch.is_gpu else [kinds.CPU]
    with tempfile.TemporaryDirectory() as folder:
        with torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True) as recording:
            watch.laps([functools.partial(_labelled, call)], seconds / 2, queued=False, samples=_TRACED_CALLS)
        path = Path(folder) / "trace.json"
        recording.export_chrome_trace(str(path))
        try:
            trace = read_trace(path, _CALL_LABEL)
        except BadInput:
            trace = None
    if trace is None or trace.is_gpu != watch.is_gpu:
        raise MissingTool(
            "The profiler saw none of the layer's work on the device.",
            "Check that it runs there, and that no other profiler is attached. Put native CPU code under "
            "torch.profiler.record_function, named after its stage.",
        )
    busy_ms = sum(item.duration for item in trace.items) / trace.calls / 1e3
    return _trace_times(trace, workload, rules, max(whole_ms - busy_ms, 0), notes)


def _labelled(call: Call) -> None:
    with torch.profiler.record_function(_CALL_LABEL):
        call()


def _trace_times(
    trace: Trace, workload: Workload, rules: mapping.Rules, launch_ms: float, notes: list[str]
) -> _Times:
    placed = mapping.place(trace, workload.geometry, rules, notes)

    def mean_ms(chosen: Sequence[mapping.Placed]) -> float:
        return sum(one.item.duration for one in chosen) / trace.calls / 1e3

    stages = {"launch": StageTime(launch_ms, "measured")}
    for name in STAGES:
        if own := [one for one in placed if one.stage == name]:
            backward = [one for one in own if one.item.is_backward]
            stages[name] = StageTime(mean_ms(own), "measured", mean_ms(backward) if backward else None)
    launches = sum(one.stage != mapping.IGNORE for one in placed) / trace.calls
    return _Times(stages, mapping.kernel_times(placed, trace.calls), launches)
