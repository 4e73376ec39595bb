"""Profiles and plans as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from kernwright.moe.workflow.costs import costs
from kernwright.moe.workflow.planning import Planned
from kernwright.moe.workflow.records import Profile, counted

_WIDTH = 110
_SHOWN_KERNELS = 12
_SOURCES = {"staged": "The staged layer", "layer": "Your layer", "trace": "The trace"}


def table(rows: Sequence[Sequence[str]], left: tuple[int, ...] = (0,)) -> list[str]:
    """Columns without a value under their heading are left out."""
    used = [n for n in range(len(rows[0])) if any(row[n] for row in rows[1:])]
    widths = {n: max(len(row[n]) for row in rows) for n in used}
    cells = (
        [row[n].ljust(widths[n]) if n in left else row[n].rjust(widths[n]) for n in used] for row in rows
    )
    return [f"  {'  '.join(row)}".rstrip() for row in cells]


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 1000 else f"{value:.3f}"


def wrapped(heading: str, texts: Iterable[str], indent: int = 14) -> list[str]:
    """Commands in backquotes stay on one line, so that they can be copied."""
    lines = [
        line
        for text in texts
        for line in (
            [text]
            if "`" in text
            else textwrap.wrap(
                text,
                _WIDTH - indent,
                subsequent_indent="  " * text.startswith("- "),
                break_on_hyphens=False,
                break_long_words=False,
            )
        )
    ]
    return [f"{heading if n == 0 else '':{indent}}{line}" for n, line in enumerate(lines)]


def note_lines(notes: Iterable[str]) -> list[str]:
    return [line for note in notes for line in wrapped("note:", [note], 6)]


def profile_text(profile: Profile) -> list[str]:
    counts, found = profile.counts, costs(profile)
    stakes = {cost.boundary: cost.ms for cost in found}
    rows = [["stage", "ms", "backward", "share", "floor", "bound", "at stake", ""]]
    for name, stage in profile.stages.items():
        times = figure(stage.ms), figure(stage.backward_ms), f"{stage.ms / profile.total_ms:.0%}"
        label = "" if stage.evidence == "measured" else stage.evidence
        rows.append([name, *times, figure(stage.floor_ms), stage.bound or "", figure(stakes[name]), label])
    rows += [[name, *[""] * 5, figure(ms), ""] for name, ms in stakes.items() if name not in profile.stages]
    if profile.unmapped_ms:
        rows.append(
            [
                "unmapped",
                figure(profile.unmapped_ms),
                "",
                f"{profile.unmapped_ms / profile.total_ms:.0%}",
                *[""] * 4,
            ]
        )
    rows.append(["total", figure(profile.total_ms), *[""] * 6])
    device = f"{profile.device} ({profile.arch})" if profile.device else profile.arch
    return [
        str(profile.workload),
        f"{_SOURCES[profile.source]} on {device}:",
        *table(rows, left=(0, 5, 7)),
        *_kernel_lines(profile),
        f"{counted(counts.rows, 'row')}; {counts.padded_rows} more would pad tiles of {counts.tile_rows}. "
        f"{counts.empty_experts} of {len(counts.rows_per_expert)} experts are empty; the busiest has "
        f"{counts.imbalance:.1f} times the mean.",
        f"Intermediates: {sum(counts.intermediate_bytes.values()) / 1e6:,.1f} MB.{_rates_text(profile)}",
        *note_lines(profile.notes),
        *wrapped(
            "Bottleneck:",
            [f"unknown: {profile.doubt}." if profile.doubt else f"{found[0].boundary}: {found[0].basis}."],
            12,
        ),
    ]


def _rates_text(profile: Profile) -> str:
    if (rates := profile.rates) is None:
        return ""
    cached = " from cache" if rates.fits_in_cache else ""
    return (
        f" Floors, {rates.evidence}: {rates.read_bytes / 1e9:.0f} GB/s read{cached}, "
        f"{rates.copy_bytes / 1e9:.0f} copied, {rates.flops / 1e12:.3g} TFLOP/s."
    )


def _kernel_lines(profile: Profile) -> list[str]:
    if not profile.kernels:
        return []
    rows = [["kernel", "stage", "by", "launches", "ms"]]
    for kernel in profile.kernels[:_SHOWN_KERNELS]:
        name = kernel.name if len(kernel.name) <= 60 else f"{kernel.name[:57]}..."
        rows.append([name, kernel.stage, kernel.by, f"{kernel.launches:.4g}", figure(kernel.ms)])
    others = len(profile.kernels) - _SHOWN_KERNELS
    return ["", *table(rows, left=(0, 1, 2)), *([f"  and {others} more"] if others > 0 else []), ""]


def plan_text(planned: Planned) -> list[str]:
    plan = planned.plan
    gain = f" Mending it gains at most {plan.gain_at_most:.2f}x." if plan.gain_at_most else ""
    evidence = "measured" if plan.measured else "NOT measured"
    workloads = (f"{counted(case['tokens'], 'token')}, {case['routing']}" for case in plan.timing_workloads)
    return [
        f"{planned.profile.workload}; {plan.arch}",
        *wrapped(
            "Bottleneck",
            [f"{plan.bottleneck} ({plan.stage_class}), {evidence}.{gain}"],
        ),
        *wrapped("Pattern", [plan.pattern]),
        *wrapped("Why", [plan.why]),
        *wrapped("Boundary", [plan.boundary_change]),
        *wrapped("Build target", [plan.build_target, *_bullets(plan.mechanisms)]),
        *wrapped("Rejected", _bullets(f"{other.pattern}: {other.why}" for other in plan.rejected)),
        *wrapped("Gates", _bullets(plan.correctness_gates)),
        *wrapped("Workloads", ["; ".join(workloads)]),
        *wrapped("Accept if", [plan.accept_if]),
        *wrapped("Fallback", [plan.fallback]),
        *wrapped("Steps", (f"{n}. {step}" for n, step in enumerate(plan.steps, 1))),
        *note_lines(planned.profile.notes),
    ]


def _bullets(texts: Iterable[str]) -> list[str]:
    return [f"- {text}" for text in texts]
