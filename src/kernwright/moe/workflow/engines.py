"""Kernwright's own experts, wherever they can run: on a GPU, on a CPU, or in Triton's interpreter."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import re
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernwright.errors import BadInput, Error, MissingTool
from kernwright.judge.memory import available_bytes
from kernwright.machine import Gpu, Target
from kernwright.moe import running
from kernwright.moe.chip import CPU, chip_of
from kernwright.moe.choices import candidate_settings
from kernwright.moe.layer import Layer
from kernwright.moe.settings import Settings
from kernwright.moe.weights import Projection
from kernwright.moe.workflow.stopwatch import device_of
from kernwright.problem.running.triton_on_cpu import interpreted_triton
from kernwright.targets.archs import ISAS
from kernwright.targets.probe import probe_machine

_WORKER_BYTES = 1 << 30
_MOST_WORKERS = 32
_INSTRUCTIONS = ("wgmma", "tcgen05", "mma.sync", "cp.async.bulk.tensor")


@dataclass(frozen=True)
class MachineCode:
    """What the compiler made: its targets, and which telling instructions are in it."""

    targets: frozenset[str]
    instructions: frozenset[str] = frozenset()


def cpu_code() -> MachineCode:
    chosen = torch.backends.cpu.get_cpu_capability().lower()
    return MachineCode(frozenset({chosen if chosen in ISAS else probe_machine(None).native_isa}))


class Engine:
    """The CPU path, which is PyTorch's operators and has no settings."""

    executed_on = "native"
    has_settings = False
    build_evidence = "PyTorch's operators choose their code for this CPU as they run"

    def __init__(self, device: torch.device, chip: Gpu) -> None:
        self.device = device
        self.chip = chip

    def run(self, layer: Layer, settings: Settings) -> Tensor:
        return running.infer(layer, settings)

    def candidates(self, layer: Layer, around: Settings) -> list[Settings]:
        if not self.has_settings:
            return [around]
        return candidate_settings(layer.geometry, layer.tokens, self.chip, around)

    def code(self, layer: Layer, settings: Settings) -> MachineCode:
        return cpu_code()


class GpuEngine(Engine):
    has_settings = True
    build_evidence = "read from the PTX of the kernels that ran"

    def code(self, layer: Layer, settings: Settings) -> MachineCode:
        return _code(layer, settings, self.chip)


class InterpretedEngine(GpuEngine):
    """For a GPU that is absent: its kernels are compiled for it, and their logic runs on the CPU."""

    executed_on = "interpreter"
    build_evidence = "compiled only, and read from the PTX"

    def run(self, layer: Layer, settings: Settings) -> Tensor:
        from kernwright.moe.kernels.pipeline import plan

        with interpreted_triton():
            return plan(layer, settings, CPU).run()

    def code(self, layer: Layer, settings: Settings) -> MachineCode:
        return _code(without_data(layer), settings, self.chip)


def engine_for(target: Target) -> Engine:
    if not isinstance(card := target.hardware, Gpu):
        return Engine(device_of(target), CPU)
    if target.kind != "cuda":
        raise BadInput(
            f"The expert kernels are not built for {target.arch} here.", "Plan for an sm_NN target."
        )
    if importlib.util.find_spec("triton") is None:
        raise MissingTool("The expert kernels need Triton.", "pip install triton")
    if target.execution == "native":
        return GpuEngine(device := device_of(target), chip_of(device))
    return InterpretedEngine(torch.device("cpu"), card)


def without_data(layer: Layer) -> Layer:
    """The same shapes, strides and types, which is all that the compiler sees."""

    def hollow(record: Layer | Projection) -> dict[str, object]:
        tensors = {name: value for name, value in vars(record).items() if isinstance(value, Tensor)}
        return {
            n: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
            for n, t in tensors.items()
        }

    projections = {
        name: replace(vars(layer)[name], **hollow(vars(layer)[name])) for name in ("gate_up", "down")
    }
    return replace(layer, **projections, **hollow(layer))  # type: ignore[arg-type]


def _code(layer: Layer, settings: Settings, chip: Gpu) -> MachineCode:
    from kernwright.moe.kernels.built import build
    from kernwright.moe.kernels.pipeline import plan

    kernels = build(plan(layer, settings, chip))
    text = "\n".join(kernel.ptx for kernel in kernels)
    used = (name for name in _INSTRUCTIONS if re.search(rf"\s{re.escape(name)}\.", text))
    return MachineCode(frozenset(kernel.arch for kernel in kernels), frozenset(used))


def _compile(layer: Layer, settings: Settings, chip: Gpu) -> str:
    try:
        _code(layer, settings, chip)
    except Exception as error:  # Triton's front end, its passes and ptxas each raise their own.
        return first_line(error)
    return ""


def first_line(error: Exception) -> str:
    return (error.cause if isinstance(error, Error) else str(error)).strip().partition("\n")[0][:200] or repr(
        error
    )


class Compilers:
    """Processes that fill Triton's cache on disk, side by side and without touching the device."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pool: ProcessPoolExecutor | None = None

    def failures(self, layer: Layer, candidates: Sequence[Settings]) -> dict[Settings, str]:
        """Why each that does not compile does not. One that kills its compiler is found by running alone."""
        if not self._engine.chip.capability:
            return {}
        hollow, found = without_data(layer), {}
        jobs = {settings: self._submit(hollow, settings) for settings in candidates if not settings.generated}
        for settings, job in jobs.items():
            with contextlib.suppress(BrokenProcessPool):
                found[settings] = job.result()
        if len(found) < len(jobs):
            self.close()
        for settings in [settings for settings in jobs if settings not in found]:
            try:
                found[settings] = self._submit(hollow, settings).result()
            except BrokenProcessPool:
                found[settings] = "The compiler crashed."
                self.close()
        return {settings: reason for settings, reason in found.items() if reason}

    def _submit(self, layer: Layer, settings: Settings) -> Future[str]:
        if self._pool is None:
            workers = min(
                len(os.sched_getaffinity(0)), available_bytes("cpu") // _WORKER_BYTES, _MOST_WORKERS
            )
            # A forked child would inherit a CUDA context that it cannot use.
            self._pool = ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_compile, layer, settings, self._engine.chip)
        except BrokenProcessPool as error:
            failed = Future[str]()
            failed.set_exception(error)
            return failed

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
