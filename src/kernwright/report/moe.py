"""The page of an MoE layer: its profile, its plan, the plan's test and a tuning, whichever the folder has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kernwright import words
from kernwright.machine import Environment
from kernwright.moe.workflow.costs import costs
from kernwright.moe.workflow.records import (
    BENCH_FILE,
    PLAN_FILE,
    PROFILE_FILE,
    TUNE_FILE,
    Ablation,
    Bench,
    ModelGeometry,
    Profile,
    StageTime,
    StoredPlan,
    Tuning,
)
from kernwright.moe.workflow.routing import is_recorded
from kernwright.records import from_plain, read_if_there
from kernwright.report import charts, evidence
from kernwright.report.page import (
    Badge,
    Block,
    Columns,
    Facts,
    Figure,
    Heading,
    Missing,
    Notes,
    Page,
    Section,
    Table,
    Text,
    Verdict,
)
from kernwright.report.races import doubts
from kernwright.targets.archs import kinds_of

_MOST_KERNELS = 15
_SOURCES = {
    "staged": "a plain layer, stage by stage",
    "layer": "your layer, under PyTorch's profiler",
    "trace": "a profiler's trace",
    "given": "the command line",
    "model": "a cost model",
}
_NO_PROFILE = Missing("`moe profile` measures this.")


def moe_page(folder: Path) -> Page:
    own, plan = read_if_there(Profile, folder / PROFILE_FILE), read_if_there(StoredPlan, folder / PLAN_FILE)
    profile, warnings = own or (plan.profile if plan else None), []
    bench = read_if_there(Bench, folder / BENCH_FILE)
    if own and plan and plan.profile.stages != own.stages:
        plan, warnings = None, [f"{PLAN_FILE} was made from other times, and is left out."]
    if profile and bench and bench.workload != profile.workload:
        bench, warnings = None, [*warnings, f"{BENCH_FILE} is of another workload, and is left out."]
    subject, tuning = profile or bench, read_if_there(Tuning, folder / TUNE_FILE)
    if not subject:
        assert tuning, "the folder has one of the four files"
        return _tuning_page(tuning)
    if tuning and replace(subject.workload.geometry, shared_intermediate=0) != tuning.geometry:
        tuning, warnings = None, [*warnings, f"{TUNE_FILE} is of another layer, and is left out."]
    workload, shape = subject.workload, subject.workload.geometry
    spreads = [s.spread for s in profile.stages.values() if s.spread is not None] if profile else []
    if bench:
        spreads += [spread for each in bench.workloads for spread in each.spreads.values()]
        warnings += bench.notes
    judged = bench or subject
    verdict = _tested(judged) if isinstance(judged, Bench) else _profiled(judged, plan)
    return Page(
        "Mixture of experts",
        shape.model or "MoE layer",
        [
            _device(subject),
            _sizes(shape),
            f"{words.count(workload.tokens, 'token')}, {workload.phase}, {workload.routing} routing",
        ],
        replace(verdict, warnings=[*warnings, *doubts((), spreads)]),
        [
            Section("Roofline", [_roofline(profile) if profile else _NO_PROFILE]),
            Section("Times", [*_stages(profile), Notes(profile.notes)] if profile else [_NO_PROFILE]),
            Section("Ablation", list(_ablation(bench))),
            Section("Tuning", list(_tuning(tuning)) if tuning else []),
            Section("Plan", list(_plan(plan)) if plan else []),
            Section("Routing", list(_routing(profile)) if profile else []),
            Section("Kernels", list(_kernels(profile)) if profile else []),
            _environment(subject),
        ],
    )


def _sizes(shape: ModelGeometry) -> str:
    sizes = {"H": shape.hidden, "I": shape.intermediate, "E": shape.experts, "k": shape.top_k}
    return f"{words.dims(sizes)}, {shape.dtype}"


def _tuning_page(tuning: Tuning) -> Page:
    best = max(tuning.ranges, key=lambda each: each.default_ms / each.best_ms)
    gains = sum(each.best_ms < each.default_ms for each in tuning.ranges)
    figures = [
        Figure(
            words.ratio(best.default_ms / best.best_ms), "The largest gain", words.count(best.tokens, "token")
        ),
        Figure(f"{sum(each.tried for each in tuning.ranges):,}", "Settings tried"),
    ]
    headline = f"Tuning beat the default at {gains} of {words.count(len(tuning.ranges), 'count')} of tokens."
    stored = f"The settings are in {tuning.store}." if tuning.store else "Nothing was stored."
    return Page(
        "Mixture of experts",
        tuning.geometry.model or "MoE layer",
        [tuning.device, _sizes(tuning.geometry), "training" if tuning.is_training else "inference"],
        Verdict(Badge("Measured", "ours"), headline, stored, figures),
        [Section("Tuning", list(_tuning(tuning)))],
    )


def _tuning(tuning: Tuning) -> Iterator[Block]:
    rows = [
        [
            f"{each.tokens:,}",
            f"{each.min_tokens:,} to {each.max_tokens:,}",
            *map(words.duration, (each.default_ms, each.best_ms)),
            words.ratio(each.default_ms / each.best_ms),
            words.duration(each.floor_ms),
            str(each.tried),
            str(each.failed),
        ]
        for each in tuning.ranges
    ]
    yield Table(
        ["Tokens", "Serves", "Default", "Best", "Gain", "Floor", "Tried", "Dropped"],
        rows,
        (0, 2, 3, 4, 5, 6, 7),
    )
    yield Notes(tuning.notes)


def _device(subject: Profile | Bench) -> str:
    return f"{subject.device} ({subject.arch})" if subject.device else subject.arch


def _profiled(profile: Profile, plan: StoredPlan | None) -> Verdict:
    worst = next(c for c in plan.costs if c.boundary == plan.bottleneck) if plan else costs(profile)[0]
    badge = Badge(worst.evidence.capitalize(), "ours" if worst.evidence == "measured" else "warn")
    if plan and not plan.measured:
        badge = Badge("Hypothesis", "warn")
    kinds = ", ".join(dict.fromkeys(stage.evidence for stage in profile.stages.values()))
    figures = [
        Figure(words.duration(profile.total_ms), "The layer", kinds),
    ]
    if profile.doubt:
        return Verdict(Badge("Unknown", "warn"), "The bottleneck is unknown.", f"{profile.doubt}.", figures)
    is_assumed = not is_recorded(profile.workload.routing)
    if is_assumed and worst.boundary in ("padding", "imbalance") and worst.boundary not in profile.stages:
        headline = f"If the routing is {profile.workload.routing}, the bottleneck is {worst.boundary}."
        return Verdict(
            Badge("Assumed routing", "warn"), headline, "Pass the model's own as --routing FILE.", figures
        )
    figures.append(Figure(words.duration(worst.ms), f"At stake in {worst.boundary}", worst.evidence))
    if not is_assumed:
        figures.append(
            Figure(words.ratio(profile.counts.imbalance), "Imbalance", "the busiest expert over the mean")
        )
    if plan and plan.gain_at_most:
        figures.append(Figure(words.ratio(plan.gain_at_most), "The plan gains at most", "a bound, untested"))
    headline = f"The bottleneck is {worst.boundary}." + (f" Try {plan.pattern}." if plan else "")
    return Verdict(badge, headline, plan.why if plan else f"Here {worst.basis}.", figures)


def _tested(bench: Bench) -> Verdict:
    badge, outcome = {
        "accept": (Badge("Accepted", "good"), "passed"),
        "reject": (Badge("Rejected", "bad"), "failed"),
        None: (Badge("Checked only", "warn"), "is incomplete: nothing was timed"),
    }[bench.verdict]
    first, gates = next(iter(bench.workloads), None), bench.gates
    figures = [
        Figure(words.ratio(first.gain), "Gain", _case(first)) if first else Figure(None, "Gain"),
        Figure(words.duration(first.times_ms["with"]) if first else None, "Time with it"),
        Figure(
            f"{sum(gate.passed for gate in gates)} of {len(gates)}",
            "Gates passed",
            ", ".join(dict.fromkeys(gate.executed_on for gate in gates)),
        ),
    ]
    return Verdict(
        badge,
        f"The test for {bench.pattern} {outcome}.",
        "\n".join([f"Compared: {bench.compared}", *bench.reasons]),
        figures,
    )


def _case(workload: Ablation) -> str:
    return f"{words.count(workload.tokens, 'token')}, {workload.routing}"


def _roofline(profile: Profile) -> Block:
    rates = profile.rates
    stages = {n: s for n, s in profile.stages.items() if s.flops and s.ms and s.evidence != "modelled"}
    if not rates or not stages:
        return Missing("It takes the products' real times, and the machine's rates.")
    bandwidth = max(rates.read_bytes, rates.write_bytes, rates.copy_bytes)
    reached = {name: stage.flops / stage.ms * 1e3 for name, stage in stages.items()}
    return charts.roofline(
        bandwidth / 1e9,
        rates.flops / 1e9,
        [
            charts.Point(stage.flops / stage.bytes, reached[name] / 1e9, "ours", name, name)
            for name, stage in stages.items()
        ],
        (words.metric(bandwidth, "B/s"), words.metric(rates.flops, "FLOP/s")),
        ("FLOP per byte", "GFLOP/s"),
        Facts(
            [
                (name, f"{words.metric(reached[name], 'FLOP/s')}, {s.bound}-bound")
                for name, s in stages.items()
            ]
        ),
        f"The roofs are {rates.evidence}. Stages that only move data are not drawn.",
    )


def _stages(profile: Profile) -> Iterator[Block]:
    def remark(stage: StageTime) -> str:
        remarks = [f"{stage.evidence}, not measured here"] if stage.evidence != "measured" else []
        if stage.backward_ms:
            remarks.append(f"{words.duration(stage.backward_ms)} of it in the backward pass")
        return "; ".join(remarks)

    rows = [
        charts.Row(
            name,
            stage.ms,
            [
                words.duration(stage.ms),
                "" if stage.spread is None else words.share(stage.spread),
                words.duration(stage.floor_ms) if stage.floor_ms else "",
            ],
            "ours" if stage.evidence == "measured" else "plain",
            box=(0, stage.floor_ms) if stage.floor_ms else None,
            note=remark(stage),
        )
        for name, stage in profile.stages.items()
    ]
    if unmapped := profile.unmapped_ms:
        rows.append(charts.Row("in no stage", unmapped, [words.duration(unmapped), "", ""], "plain"))
    caption = f"From {_SOURCES[profile.source]}."
    if profile.rates:
        caption += f" The thick mark is a stage's floor, at {profile.rates.evidence} rates."
    yield charts.time_bars(["Stage", "Time", "Spread", "Floor"], rows, caption, is_whole=True)
    if all(stage.spread is None for stage in profile.stages.values()):
        yield Missing("The stages' spread.")


def _ablation(bench: Bench | None) -> Iterator[Block]:
    if not bench or not bench.workloads:
        yield Missing("`moe bench` times the plan's pattern against its absence, on the device.")
    for workload in bench.workloads if bench else ():
        low, high = workload.interval
        yield Heading(_case(workload), Badge("Passed", "good") if workload.passed else Badge("Failed", "bad"))
        rows = [
            charts.Row(
                name,
                ms,
                [words.duration(ms), words.share(workload.spreads[name])],
                "ours" if name == "with" else "plain",
            )
            for name, ms in workload.times_ms.items()
        ]
        caption = f"The gain is {words.ratio(workload.gain)} ({low:.2f} to {high:.2f}); "
        caption += f"it needs {workload.required:g}."
        yield charts.time_bars(["Shorter is better", "Median", "Spread"], rows, caption, workload.floor_ms)
    if bench:
        build = bench.build
        gates = [(g.name, g.passed, g.executed_on, g.detail) for g in bench.gates]
        gates.append((f"built for {build.target}", build.confirmed, "", build.evidence))
        yield Table(
            ["Gate", "Verdict", "Ran on", "Detail"],
            [
                [name, Badge("Passed", "good") if ok else Badge("Failed", "bad"), *rest]
                for name, ok, *rest in gates
            ],
        )


def _plan(plan: StoredPlan) -> Iterator[Block]:
    fields = {
        "pattern": "Pattern",
        "stage_class": "Class",
        "boundary_change": "What changes",
        "build_target": "Build for",
        "accept_if": "Accept if",
        "fallback": "Otherwise",
    }
    yield Facts([(title, vars(plan)[key]) for key, title in fields.items()])
    yield from (Heading("Correctness gates"), Notes(plan.correctness_gates))
    yield Table(["Passed over", "Why"], [[each.pattern, each.why] for each in plan.rejected])


def _routing(profile: Profile) -> Iterator[Block]:
    counts, source = profile.counts, profile.workload.routing
    if not is_recorded(source):
        yield Text(f"The routing is assumed to be {source}, and was not recorded from a model.")
    rows = sorted(counts.rows_per_expert, reverse=True)
    caption = (
        f"Rows at each of {words.count(len(rows), 'expert')}, sorted: from {rows[0]:,} down to {rows[-1]:,}. "
        f"Tiles of {counts.tile_rows} add {counts.padded_rows:,} rows of padding to {counts.rows:,}."
    )
    yield Columns([round(100 * count / max(rows[0], 1), 1) for count in rows], caption)


def _kernels(profile: Profile) -> Iterator[Block]:
    kernels = sorted(profile.kernels, key=lambda kernel: -kernel.ms)
    if kernels:
        rows = [[k.name, k.stage, k.by, f"{k.launches:g}", words.duration(k.ms)] for k in kernels]
        yield Table(["Name", "Stage", "Placed by", "Launches", "Time"], rows[:_MOST_KERNELS], (3, 4))
    if len(kernels) > _MOST_KERNELS:
        yield Text(f"{len(kernels) - _MOST_KERNELS} shorter ones are in {PROFILE_FILE}.")


def _environment(subject: Profile | Bench) -> Section:
    if isinstance(subject, Bench) or "hardware" not in subject.environment:
        return evidence.environment_section(None, ("For", _device(subject)))
    known = {"target": kinds_of(subject.arch)[0], "arch": subject.arch, "executed_on": "native"}
    return evidence.environment_section(
        from_plain(Environment, {**known, **subject.environment}, PROFILE_FILE)
    )
