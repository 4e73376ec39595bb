"""Gather the evidence for a plan: a profile, times that the user gives, or else a model."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from kernwright.errors import BadInput
from kernwright.files import parse_json, read_json
from kernwright.machine import Cpu, Target
from kernwright.moe.planner import Evidence, MoePlan, make_plan
from kernwright.moe.workflow import work
from kernwright.moe.workflow.costs import costs
from kernwright.moe.workflow.domain import MOE, Facts
from kernwright.moe.workflow.options import LayerOptions, choice
from kernwright.moe.workflow.records import BOUNDARIES, GEMMS, Profile, Rates, StageTime, Workload, flag
from kernwright.targets import TargetOptions, resolve
from kernwright.targets.archs import ISAS, processor

_GPU_TOKENS, _CPU_TOKENS = 4096, 256
_FLOOR_SLACK = 0.8  # An assumed floor may be this far off before a time under it refutes it.

# The model of a staged layer.
_SHARE_OF_FLOOR = 0.85
_LAUNCHES, _LAUNCH_MS = 20, 0.005
_PLAIN_RATES = Rates(1e11, 1e11, 1e11, 2e12, "assumed")


@dataclass(frozen=True)
class Planned:
    plan: MoePlan
    profile: Profile


def arch_of(target: Target) -> str:
    return target.hardware.isa if isinstance(target.hardware, Cpu) else target.arch


def usual_tokens(target: Target) -> int:
    return _CPU_TOKENS if target.kind == "cpu" else _GPU_TOKENS


def as_it_runs(where: TargetOptions) -> Target:
    """PyTorch uses all that a processor has, so --arch cannot narrow what is measured."""
    target = resolve(where)
    return resolve(replace(where, target=target.kind, arch=None)) if target.execution == "native" else target


def target_for(arch: str, where: TargetOptions) -> Target:
    """What the flags name, or else `arch`."""
    is_named = where.arch is not None or where.target != "auto"
    return resolve(where if is_named else replace(where, arch=arch))


def plan_layer(
    options: LayerOptions, where: TargetOptions, profile: Profile | None, stage_ms: str | None
) -> Planned:
    if profile is not None and stage_ms is not None:
        raise BadInput("--profile and --stage-ms are both measurements.", "Give one of them.")
    notes: list[str] = []
    # The sizes alone would lose the model's router, biases and layout.
    planned = functools.partial(_plan, ("--config", str(options.config)) if options.config else ())
    if profile is None:
        target = resolve(where)
        workload = options.workload(usual_tokens(target), notes)
        if stage_ms is not None:
            return planned(_given(workload, arch_of(target), parse_stage_ms(stage_ms), notes))
        return planned(_modelled(workload, arch_of(target), notes), "nothing was measured")
    workload = options.workload(profile.workload.tokens, notes, profile.workload)
    arch = arch_of(target_for(profile.arch, where))
    if processor(arch) != processor(profile.arch):
        return planned(_modelled(workload, arch, notes), f"the profile is of {profile.arch}, not of {arch}")
    if _flags(workload) != _flags(profile.workload):
        return planned(_modelled(workload, arch, notes), "the profile is of another workload")
    return planned(replace(profile, arch=arch), profile.doubt)


def _plan(config: tuple[str, ...], profile: Profile, doubt: str = "") -> Planned:
    facts = Facts(profile, (*config, *_flags(profile.workload), "--arch", profile.arch))
    return Planned(
        make_plan(MOE, Evidence(facts, profile.arch, costs(profile), profile.total_ms, doubt)), profile
    )


def _flags(workload: Workload) -> list[str]:
    geometry = workload.geometry
    values = {
        name: getattr(geometry, name) for name in ("hidden", "intermediate", "experts", "top_k", "dtype")
    }
    parts = geometry.tensor_parallel
    values |= {"intermediate": geometry.intermediate * parts, "tensor_parallel": parts} if parts > 1 else {}
    values |= (
        {"shared_intermediate": geometry.shared_intermediate * parts} if geometry.shared_intermediate else {}
    )
    values |= {"local_experts": geometry.local_experts} if geometry.ranks > 1 else {}
    values |= {"scale_format": geometry.scale_format} if geometry.is_quantized else {}
    values |= {name: getattr(workload, name) for name in ("tokens", "phase", "routing")}
    values |= {
        name: vars(workload)[name] for name in ("seed", "tile_rows", "link_gb_per_s") if vars(workload)[name]
    }
    return [word for name, value in values.items() for word in (flag(name), str(value))]


def parse_stage_ms(text: str) -> dict[str, float]:
    """JSON, a file of it, or `gemm1=1.5,combine=0.4`."""
    remedy = """Give milliseconds for each stage, as in '{"dispatch": 0.4, "gemm1": 1.5}'."""
    document: object
    if text.lstrip().startswith(("{", "[")):
        document = parse_json(text, "--stage-ms")
    elif pairs := re.findall(r"(\w+)\s*=\s*([^,\s]*)", text):
        document = dict(pairs)
    elif text.strip():
        document = read_json(Path(text))
    else:
        document = None
    if not isinstance(document, dict):
        raise BadInput("--stage-ms is no table of stages.", remedy)
    times = {}
    for name, value in document.items():
        stage = choice("A stage of --stage-ms", str(name), BOUNDARIES, {})
        try:
            times[stage] = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            times[stage] = math.nan
        if not 0 <= times[stage] < 1e12:
            raise BadInput(f"--stage-ms gives {value!r:.40} for {stage}.", remedy)
    if not any(times.values()):
        raise BadInput("--stage-ms gives no time above zero.", remedy)
    return times


def _given(workload: Workload, arch: str, times: dict[str, float], notes: list[str]) -> Profile:
    counts, rates = work.count(workload), work.assumed_rates(arch, workload.geometry.product_dtype)
    given = {name: StageTime(ms, "given") for name, ms in times.items()}
    stages = work.with_floors(given, workload, counts, rates)
    if any(stages[name].ms < _FLOOR_SLACK * (stages[name].floor_ms or 0) for name in GEMMS if name in stages):
        notes.append(f"A product is faster than {arch} allows for this workload. Check the flags.")
        rates, stages = None, work.with_floors(given, workload, counts, None)
    notes.append(
        f"The floors are assumed for {arch}." if rates else "No floors are used: stages are ranked by time."
    )
    stages = work.with_communication(stages, workload, counts, notes)
    return Profile(workload, arch, "", "given", stages, counts, rates, notes=tuple(notes))


def _modelled(workload: Workload, arch: str, notes: list[str]) -> Profile:
    counts = work.count(workload)
    rates = work.assumed_rates(arch, workload.geometry.product_dtype) or _PLAIN_RATES
    stretch = 1 if arch in ISAS else 1 + counts.padded_rows / max(counts.rows, 1)
    stages = {}
    for name, needed in work.stage_work(workload, counts).items():
        padded = replace(needed, flops=round(needed.flops * stretch)) if name in GEMMS else needed
        stages[name] = StageTime(work.floor(padded, rates).ms / _SHARE_OF_FLOOR, "modelled")
    # The host runs ahead of a GPU, so only what it cannot hide is a gap.
    hidden_ms = 0 if arch in ISAS else sum(stage.ms for stage in stages.values())
    launches = _LAUNCHES * (3 if workload.is_training else 1)
    stages["launch"] = StageTime(max(launches * _LAUNCH_MS - hidden_ms, 0), "modelled")
    notes.append(
        f"The times are modelled: each stage at {_SHARE_OF_FLOOR:.0%} of an assumed floor, and {launches} "
        f"launches of {1e3 * _LAUNCH_MS:g} us."
    )
    stages = work.with_communication(
        work.with_floors(stages, workload, counts, rates), workload, counts, notes
    )
    return Profile(workload, arch, "", "model", stages, counts, rates, notes=tuple(notes))
