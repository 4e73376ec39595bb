"""Time a layer's steps on the CPU or on a CUDA device, and measure what that device can do at best."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernwright.errors import BadInput, CheckFailed, MissingTool
from kernwright.judge.clock import Clock, CudaClock, Turn
from kernwright.judge.memory import available_bytes
from kernwright.judge.peers import same_conditions
from kernwright.judge.records import Fault, Timing
from kernwright.machine import Target
from kernwright.moe.layer import DTYPES
from kernwright.moe.workflow.records import Rates

Call = Callable[[], object]
Result = TypeVar("Result")

_MOST_SAMPLES = 200
_PROBE = Turn(warmup=1, samples=15, seconds=0.03)
_PROBE_GRANULE = 1 << 13
_PROBE_BYTES = {"cpu": (1 << 20, 1 << 29), "cuda": (1 << 30, 1 << 30)}
_PROBE_SIDES = {"cpu": (256, 512, 1024, 2048), "cuda": (4096, 8192)}
_LONG_PRODUCT_MS = 4.0
_SLOW_CALL_MS = 100.0
_BUSY_SHARE = 0.2


class Stopwatch:
    """On a GPU every call starts from a flushed L2, and is queued whole before the device starts it."""

    def __init__(self, target: Target, device: torch.device, clock: Clock) -> None:
        self.target = target
        self.device = device
        self.is_gpu = device.type == "cuda"
        self._clock = clock

    def laps(
        self, steps: Sequence[Call], seconds: float, queued: bool = True, samples: int = _MOST_SAMPLES
    ) -> list[Timing]:
        """Each step's time, as they run one after another. Unless `queued`, the device waits for the host."""
        runs: list[list[Any]] = []

        def run() -> None:
            if self.is_gpu and not queued:
                torch.cuda.synchronize()
            marks = [self._mark()]
            for step in steps:
                step()
                marks.append(self._mark())
            runs.append(marks)

        kept = len(self._samples(run, Turn(warmup=1, samples=samples, seconds=seconds)))
        times = ([self._between(*pair) for pair in itertools.pairwise(marks)] for marks in runs[-kept:])
        return [Timing((lap,)) for lap in zip(*times, strict=True)]

    def _samples(self, call: Call, turn: Turn) -> list[float]:
        if self.is_gpu:
            call()  # Loading a library can take so long that the clock would keep that time as the only one.
        return self._clock.run(call, turn)

    def _mark(self) -> Any:
        if not self.is_gpu:
            return time.perf_counter_ns()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: Any, stop: Any) -> float:
        return max(float(start.elapsed_time(stop) if self.is_gpu else (stop - start) / 1e6), 1e-6)

    def replayable(self, call: Callable[[], Result]) -> Callable[[], Result]:
        """On a GPU, the call as a CUDA graph. A call that waits for the device cannot be captured."""
        if not self.is_gpu:
            return call
        call()  # Compiling, and a library's first call, must not happen in a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
        # The graph holds addresses only, so the call has to keep its tensors alive.
        return functools.partial(_replay, graph, result, call)

    def race(self, calls: Mapping[str, Call], rounds: int, seconds: float) -> dict[str, Timing]:
        """Interleaved rounds, every other one reversed, which share `seconds`."""
        turn = Turn(warmup=1, samples=_MOST_SAMPLES, seconds=seconds / rounds / len(calls))
        times: dict[str, list[tuple[float, ...]]] = {name: [] for name in calls}
        for number in range(rounds):
            for name in list(calls)[:: -1 if number % 2 else 1]:
                is_slow = number and min(times[name][-1]) > _SLOW_CALL_MS  # It needs no warming.
                times[name].append(tuple(self._clock.run(calls[name], Turn() if is_slow else turn)))
        return {name: Timing(tuple(samples)) for name, samples in times.items()}

    def rates(self, moved_bytes: int, dtype: str) -> Rates:
        """A CPU is probed with as many bytes as the layer moves, since its caches are not flushed."""
        least, most = _PROBE_BYTES[self.device.type]
        size = min(max(moved_bytes, least), most, available_bytes(self.device) // 4)
        rows = torch.empty(max(size // _PROBE_GRANULE // 2, 1) * 2, _PROBE_GRANULE // 4, device=self.device)
        rows.copy_(torch.randn(rows.shape[1], device=self.device))
        first, second = rows.chunk(2)
        read = self._rate(rows.nbytes, rows.sum, lambda: rows.sum(1))
        copy = self._rate(rows.nbytes, lambda: second.copy_(first), lambda: torch.neg(first, out=second))
        write = self._rate(rows.nbytes, lambda: rows.fill_(1.5))
        fits = not self.is_gpu and moved_bytes <= self.target.hardware.last_cache_bytes
        return Rates(read, write, copy, self._peak_flops(dtype), "measured", fits)

    def _rate(self, amount: int, *calls: Call) -> float:
        """From the faster samples, since a neighbour's work only ever lowers a rate."""
        return max(
            1e3 * amount / Timing((tuple(self._samples(call, _PROBE)),)).quantile_ms(0.25) for call in calls
        )

    def _peak_flops(self, dtype: str) -> float:
        """Of the library's dense product. A CPU without half products would widen to fp32."""
        has_fp8 = self.is_gpu and torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 9)
        dtype = "bf16" if dtype == "fp8" and not has_fp8 else dtype
        best = 0.0
        for name in {dtype} if self.is_gpu else {dtype, "fp32"}:
            for side in _PROBE_SIDES[self.device.type]:
                matrix = torch.randn(side, side, device=self.device).to(DTYPES[name])
                rate = self._rate(
                    2 * side**3, functools.partial(_square, matrix, matrix.new_ones((), dtype=torch.float32))
                )
                best = max(best, rate)
                if 2e3 * side**3 / rate > _LONG_PRODUCT_MS:
                    break
        return best


def _square(matrix: Tensor, scale: Tensor) -> Tensor:
    if matrix.dtype == DTYPES["fp8"]:
        return torch._scaled_mm(matrix, matrix.T, scale, scale, out_dtype=torch.bfloat16)
    return matrix @ matrix.T


def _replay(graph: torch.cuda.CUDAGraph, result: Result, call: Call) -> Result:
    graph.replay()
    return result


def device_of(target: Target) -> torch.device:
    if target.execution != "native":
        raise MissingTool(
            f"This machine cannot run {target.arch} code, so it cannot time it.",
            f"Leave --arch and --target out to measure here. `kernwright moe plan --arch {target.arch}` "
            "needs no device.",
        )
    if target.kind == "cpu":
        return torch.device("cpu")
    if target.kind != "cuda":
        raise BadInput("Layers are timed on CUDA devices and CPUs.", "Profile a trace instead, with --trace.")
    if not torch.cuda.is_available():
        raise MissingTool("This PyTorch cannot use the GPU.", "Install a CUDA build, or pass --target cpu.")
    return torch.device("cuda", target.device_index)


@contextlib.contextmanager
def stopwatch(target: Target, notes: list[str]) -> Iterator[Stopwatch]:
    device, started, waited = device_of(target), time.perf_counter(), _seconds_waited()
    with contextlib.ExitStack() as stack:
        stack.enter_context(same_conditions(target))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        clock = CudaClock(target.device_index) if device.type == "cuda" else Clock()
        stack.callback(clock.close)
        try:
            yield Stopwatch(target, device, clock)
        except Fault as fault:
            raise CheckFailed(str(fault)) from None
        except torch.OutOfMemoryError:
            raise BadInput(
                "The device ran out of memory.", "Pass fewer --tokens or --local-experts."
            ) from None
    share = (_seconds_waited() - waited) / (time.perf_counter() - started)
    if share > _BUSY_SHARE:
        notes.append(
            f"Other programs held the CPU for {share:.0%} of this run. Measure again on an idle one."
        )


def _seconds_waited() -> float:
    """How long this thread has been ready to run without a core, where Linux counts that."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
