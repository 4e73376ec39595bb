"""Search the expert kernels' settings for each count of tokens, and keep the best for `experts`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernwright.errors import CheckFailed
from kernwright.machine import Target
from kernwright.moe import running
from kernwright.moe.choices import default_settings
from kernwright.moe.layer import Layer
from kernwright.moe.settings import Settings
from kernwright.moe.tuned import Tuned, read_tuned, save_tuned, settings_for
from kernwright.moe.workflow import compiled, tensors, work
from kernwright.moe.workflow.engines import Compilers, Engine, engine_for, first_line
from kernwright.moe.workflow.gates import Expected, gradient_mismatch
from kernwright.moe.workflow.records import Dropped, TunedRange, Tuning, Workload, counted
from kernwright.moe.workflow.stopwatch import Call, Stopwatch, device_of, stopwatch

GPU_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
CPU_TOKENS = (1, 16, 256)

_MOST_STEPS = 4
_FINALISTS, _FINAL_ROUNDS = 3, 7
_GLANCE_SECONDS, _FINAL_SECONDS = 0.03, 0.5
_LEAST_GAIN = 1.01


def tune(
    workloads: Sequence[Workload],
    target: Target,
    seconds: float,
    notes: list[str],
    progress: Callable[[str], None],
) -> Tuning:
    """`workloads` differ in their tokens, fewest first. Each range is saved as soon as it is found."""
    device, engine, is_training = device_of(target), engine_for(target), workloads[0].is_training
    cases = [tensors.for_our_experts(workload, notes) for workload in workloads]
    geometry, store, ranges = cases[0].geometry, None, list[TunedRange]()
    deadline = time.monotonic() + seconds
    if engine.has_settings:
        read_tuned()  # A damaged store should stop the search before it starts.
    else:
        notes.append("The CPU path has no settings, so it was checked and timed, and nothing is stored.")
    with stopwatch(target, notes) as watch, contextlib.closing(Compilers(engine)) as compilers:
        tensors.require_all_weights(cases[-1], work.count(cases[-1]), device)
        rates = watch.rates(geometry.local_experts * geometry.expert_bytes, geometry.product_dtype)
        weights = tensors.make_layer(cases[0], device)
        for case, (least, most) in zip(cases, token_ranges([case.tokens for case in cases]), strict=True):
            layer = tensors.routed(weights, case)
            search = Search(engine, compilers, watch, layer, is_training, progress)
            best, default_ms, best_ms = search.run((deadline - time.monotonic()) / (len(cases) - len(ranges)))
            if engine.has_settings:
                store = save_tuned(Tuned(engine.chip.name, layer.geometry, least, most, best))
            floor_ms = work.fused_floor_ms(case, work.count(case), rates)
            dropped = tuple(Dropped(*pair) for pair in search.dropped.items())
            counts = len(search.times) + len(dropped) + search.schedules, len(dropped)
            ranges.append(
                TunedRange(case.tokens, least, most, default_ms, best_ms, floor_ms, *counts, best, dropped)
            )
            progress(f"{counted(case.tokens, 'token')}: {best_ms:.4g} ms, from {default_ms:.4g}.")
    return Tuning(
        geometry, target.hardware.name, store, tuple(ranges), tuple(dict.fromkeys(notes)), is_training
    )


def token_ranges(counts: Sequence[int]) -> list[tuple[int, int]]:
    """Each count stands for those nearest to it by ratio, from over half of it to twice it."""
    borders = [0, *(math.isqrt(low * high) for low, high in itertools.pairwise(counts)), 2 * counts[-1]]
    return [
        (max(borders[n], count // 2) + 1, min(borders[n + 1], 2 * count)) for n, count in enumerate(counts)
    ]


class Search:
    """Climbs from the default through neighbours. Only settings whose result is right get a time."""

    def __init__(
        self,
        engine: Engine,
        compilers: Compilers,
        watch: Stopwatch,
        layer: Layer,
        is_training: bool = False,
        progress: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._is_training, self._progress, self.schedules = is_training, progress, 0
        self._engine, self._compilers, self._watch, self._layer = engine, compilers, watch, layer
        self._expected = Expected(layer)
        self._yardstick: Call | None = None
        self.times: dict[Settings, float] = {}
        self.dropped: dict[Settings, str] = {}

    def run(self, seconds: float) -> tuple[Settings, float, float]:
        """The best settings, the default's time and theirs. The default and the stored ones always run."""
        deadline, layer, chip = time.monotonic() + seconds, self._layer, self._engine.chip
        default = default_settings(layer.geometry, layer.tokens, chip)
        stored = settings_for(layer.geometry, layer.tokens, chip)
        # What was tuned for the other phase stays.
        own = [str(which) for which in compiled.passes(layer, self._is_training)]
        others = tuple(pair for pair in stored.schedules if pair[0] not in own)
        default = replace(stored if self._is_training else default, schedules=others)
        incumbents = list(dict.fromkeys([default, stored]))
        self._try(incumbents, math.inf)
        if default in self.dropped:
            raise CheckFailed(
                f"The default settings fail at {counted(layer.tokens, 'token')}: {self.dropped[default]}"
            )
        by_triton = not self._is_training and running.suits_triton(layer)
        if target := running.target_for(layer, is_needed=False):
            # Each kind of kernel gets its share of the time, and the one that leads gets more.
            self._compile(
                default, target, seconds * (1 if not by_triton else 0.75 if default.generated else 0.25)
            )
        if by_triton:
            self._climb(replace(default, generated=False), deadline)
        # The fastest of many glances is partly luck, so the best few meet again.
        finalists = list(
            dict.fromkeys([*(s for s in incumbents if s in self.times), *self._ranked()[:_FINALISTS]])
        )
        calls = {str(n): self._replayable(settings) for n, settings in enumerate(finalists)}
        final = [
            timing.median_ms for timing in self._watch.race(calls, _FINAL_ROUNDS, _FINAL_SECONDS).values()
        ]
        best = final.index(min(final)) if min(final) * _LEAST_GAIN <= final[0] else 0
        return finalists[best], final[0], final[best]

    def _compile(self, default: Settings, target: Target, seconds: float) -> None:
        passes, schedules = compiled.passes(self._layer, self._is_training), list(default.schedules)
        for which in passes:
            knobs, tried = compiled.searched(
                self._layer, which, target, seconds / len(passes), self._progress
            )
            schedules += [(str(which), knobs)] * bool(knobs)
            self.schedules += tried
        found = replace(
            default, generated=default.generated or not self._is_training, schedules=tuple(schedules)
        )
        self._try([found], math.inf)

    def _climb(self, start: Settings, deadline: float) -> None:
        self._try([start], math.inf)
        for _ in range(_MOST_STEPS):
            times = {settings: ms for settings, ms in self.times.items() if not settings.generated}
            base = min(times, key=times.__getitem__, default=start)
            self._try(self._engine.candidates(self._layer, base), deadline)
            times = {settings: ms for settings, ms in self.times.items() if not settings.generated}
            if base not in times:
                break
            self._try([merged(base, times)], deadline)
            if min(ms for each, ms in self.times.items() if not each.generated) * _LEAST_GAIN > times[base]:
                break

    def _ranked(self) -> list[Settings]:
        return sorted(self.times, key=self.times.__getitem__)

    def _replayable(self, settings: Settings) -> Callable[[], Sequence[torch.Tensor]]:
        if self._is_training:
            return self._watch.replayable(functools.partial(compiled.step, self._layer, settings))
        return self._watch.replayable(lambda: [self._engine.run(self._layer, settings)])

    def _mismatch(self, out: torch.Tensor, *gradients: torch.Tensor) -> str:
        found = dict(zip(compiled.trained(self._layer), gradients, strict=False))
        return self._expected.mismatch(out) or (gradient_mismatch(self._layer, out, found) if found else "")

    def _try(self, candidates: Sequence[Settings], deadline: float) -> None:
        new = [
            settings for settings in candidates if settings not in self.times and settings not in self.dropped
        ]
        if not new or time.monotonic() > deadline:
            return
        # A batch that was compiled is timed whatever the clock says: that is the cheap part.
        self.dropped |= {} if self._is_training else self._compilers.failures(self._layer, new)
        for settings in (settings for settings in new if settings not in self.dropped):
            try:
                call = self._replayable(settings)
                if fault := self._mismatch(*call()):
                    self.dropped[settings] = f"Its result is wrong. {fault}"
                else:
                    self.times[settings] = self._glance(call)
            except Exception as error:  # Triton finds some shortages only as it launches.
                self.dropped[settings] = first_line(error)
                self._require_working_device(settings)

    def _glance(self, call: Call) -> float:
        """Its time over the default's, taken in turns: a card slows by a tenth as it heats."""
        if self._yardstick is None:
            self._yardstick = call
            return 1.0
        times = self._watch.race({"it": call, "default": self._yardstick}, 2, 2 * _GLANCE_SECONDS)
        return times["it"].median_ms / times["default"].median_ms

    def _require_working_device(self, settings: Settings) -> None:
        try:
            self._layer.x.sum().item()
        except RuntimeError:
            raise CheckFailed(
                f"The device failed under {settings}: {self.dropped[settings]}",
                "The ranges that were finished are saved. Run the others again.",
            ) from None


def merged(base: Settings, times: Mapping[Settings, float]) -> Settings:
    """Every single change that beat `base`, at once: the two products' tiles hardly affect each other."""
    changes: dict[str, Any] = {}
    for settings in sorted(times, key=times.__getitem__, reverse=True):
        changed = {name: value for name, value in vars(settings).items() if value != vars(base)[name]}
        if len(changed) == 1 and times[settings] < times[base]:
            changes |= changed
    return replace(base, **changes)
