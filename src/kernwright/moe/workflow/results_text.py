"""A bench's verdict and a tuning as text for a terminal."""

from __future__ import annotations

from pathlib import Path

from kernwright.moe.workflow.records import Bench, Tuning
from kernwright.moe.workflow.text import figure, note_lines, table, wrapped


def bench_text(bench: Bench, fallback: str) -> list[str]:
    build, passed = bench.build, sum(gate.passed for gate in bench.gates)
    uses = f" It uses {', '.join(build.instructions)}." if build.instructions else ""
    verdict = bench.verdict or "none, since nothing was timed"
    return [
        f"{bench.workload}; {bench.device}",
        *wrapped("Pattern", [f"{bench.pattern}: {bench.compared}."]),
        *wrapped("Build", [f"{', '.join(build.built_for)} ({build.evidence}).{uses}"]),
        *wrapped("Gates", [f"{passed} of {len(bench.gates)} passed ({bench.gates[0].executed_on})."]),
        *_ablation_lines(bench),
        *note_lines(bench.notes),
        *wrapped("Verdict", [verdict, *(f"- {reason}" for reason in bench.reasons)]),
        *wrapped("Fallback", [fallback] if bench.verdict == "reject" else []),
    ]


def _ablation_lines(bench: Bench) -> list[str]:
    if not bench.workloads:
        return []
    usual = ("with", "without", "staged")
    rows = [["tokens", "routing", *(f"{name} ms" for name in usual), "floor", "gain", "interval", "needs"]]
    for found in bench.workloads:
        times = [figure(found.times_ms.get(name)) for name in usual]
        gain = f"{found.gain:.3f}", "[{:.3f}, {:.3f}]".format(*found.interval), f"{found.required}"
        rows.append([str(found.tokens), Path(found.routing).name, *times, figure(found.floor_ms), *gain])
    first = bench.workloads[0].times_ms
    others = [f"{name}: {figure(ms)} ms" for name, ms in first.items() if name not in usual]
    return [*table(rows, left=(1,)), *wrapped("Switches", others)]


def tuning_text(tuning: Tuning) -> list[str]:
    rows = [["tokens", "serves", "default ms", "best ms", "gain", "floor", "tried", "dropped"]]
    for found in tuning.ranges:
        times = figure(found.default_ms), figure(found.best_ms), f"{found.default_ms / found.best_ms:.2f}x"
        serves = f"{found.min_tokens}-{found.max_tokens}"
        rows.append(
            [str(found.tokens), serves, *times, figure(found.floor_ms), str(found.tried), str(found.failed)]
        )
    saved = [f"Saved in {tuning.store}, where `experts` finds them."] if tuning.store else []
    return [
        f"{tuning.geometry}{', training' * tuning.is_training}; {tuning.device}",
        *table(rows, left=()),
        *note_lines(tuning.notes),
        *saved,
    ]
