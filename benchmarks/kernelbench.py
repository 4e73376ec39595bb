"""Time default schedules at full size on a GPU, beside eager PyTorch and torch.compile, in minutes.

    python benchmarks/kernelbench.py KernelBench/level1 KernelBench/level2 --out kernelbench.json

`kernwright suite --compare` checks each kernel first, which holds the device several times as long. Here a
result is only compared with eager's on the file's own inputs. Workers compile side by side, and take turns on
the device. The clock and the peers are the judge's.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx
from filelock import FileLock
from torch._subclasses import FakeTensorMode

from kernwright.build.calling import used_after_writes
from kernwright.compiler.frontend import trace
from kernwright.files import write_json
from kernwright.integrations.kernel import BoundKernel, Launch, target_on
from kernwright.judge import Judge
from kernwright.judge.clock import Clock, CudaClock, Turn
from kernwright.judge.peers import compiled_call, eager_call
from kernwright.judge.reference import precision_policy
from kernwright.problem.model import Problem
from kernwright.problem.options import ProblemOptions
from kernwright.problem.read import read_problem
from kernwright.problem.running.execution import torch_dtype
from kernwright.search.workshop import Workshop
from kernwright.suite.campaign import find_problems

Row = dict[str, Any]

ROUNDS, TURN = 3, Turn(warmup=1, samples=7, seconds=0.015)
# Of the largest result. Past this the judge decides, since a norm can magnify TF32's error that far.
MOST_ERROR = 1e-3
SLOW_MS = 30.0


def numbers_of(problem: Problem) -> dict[str, Any]:
    return {**problem.dims, **{scalar.name: scalar.value for scalar in problem.scalars}}


def fill_compile_cache(problem: Problem, device: torch.device) -> None:
    """Inductor's work, on tensors without memory. Its kernels are tuned later, on a quiet device."""

    def stop_after_compiling(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        torch._dynamo.lookup_backend("inductor")(graph, inputs)
        raise InterruptedError

    with FakeTensorMode():
        tensors = {
            t.name: torch.empty(t.shape_at(problem.dims), dtype=torch_dtype(t.dtype), device=device)
            for t in problem.tensors
            if not t.returned
        }
    with contextlib.suppress(Exception):
        call = eager_call(problem, numbers_of(problem))
        torch.compile(call, backend=stop_after_compiling, fullgraph=True, dynamic=False)(tensors)
    torch._dynamo.reset()


def error_of(ours: Any, eager: Sequence[torch.Tensor]) -> float:
    errors = []
    for got, wanted in zip(ours if isinstance(ours, tuple) else [ours], eager, strict=True):
        pieces = list(zip(got.flatten().split(1 << 27), wanted.flatten().split(1 << 27), strict=True))
        error = torch.stack([(a.float() - b.float()).abs_().max() for a, b in pieces]).max()
        errors.append(error / max(wanted.max().abs(), wanted.min().abs(), 1e-3))
    return float(torch.stack(errors).max())


def race(calls: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    with contextlib.closing(CudaClock(device.index) if device.type == "cuda" else Clock()) as clock:
        for number in range(ROUNDS):
            for name in list(calls)[:: -1 if number % 2 else 1]:
                is_slow = number and min(samples[name]) > SLOW_MS
                samples[name] += clock.run(calls[name], Turn() if is_slow else TURN)
    return {name: statistics.median(each) for name, each in samples.items()}


def kernel_times(call: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in profile.events():
        times[event.name] += event.device_time_total / 1e3
    return dict(+times)


def contest(problem: Problem, source: Path, kernel: BoundKernel, device: torch.device, profiles: bool) -> Row:
    examples, numbers = problem.examples(problem.dims, str(device)), numbers_of(problem)
    given = [tensor.name for tensor in problem.tensors if tensor.is_given]
    tensors = {name: examples[name].detach().to(device).contiguous() for name in given}
    launch = Launch(kernel, device, tensors | numbers, {name: n for n, name in enumerate(given)}, None)
    eager = eager_call(problem, numbers)
    calls = {"ours": lambda: launch(list(tensors.values())), "eager": lambda: eager(tensors)}
    if not (error := error_of(calls["ours"](), calls["eager"]())) <= MOST_ERROR:
        with Judge(problem, target_on(device)) as judge:
            if not (verdict := judge.check(source, "quick")).passed:
                return {"failure": f"It differs from eager by {error:.2g}. {verdict.failure}"}
    compiled, note = compiled_call(eager, tensors)
    if compiled is None:
        return {"failure": note}
    calls["compiled"] = lambda: compiled(tensors)
    ms = race(calls, device)
    peer = min(("eager", "compiled"), key=ms.__getitem__)
    kernels = {name: kernel_times(calls[name]) for name in ("ours", peer) if profiles}
    return {"speedup": ms[peer] / ms["ours"], "ms": ms, "error": error, "kernels_ms": kernels}


def measure(named: tuple[str, Path], options: argparse.Namespace, lock: Path) -> Row:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    row: Row = {"name": named[0]}
    try:
        graph = trace(read_problem(named[1], ProblemOptions.parse(precision=options.precision)))
        problem, target = graph.problem, target_on(device)
        with Workshop(graph, target, 1) as workshop, precision_policy(problem.precision):
            row["rewrites"] = workshop.plan.rewrites(workshop.default)
            row["is_shortened"] = bool(workshop.plan.graph_rewrites)
            source = workshop.tuned(workshop.default).wait()
            kernel = BoundKernel.built(source, problem, target, used_after_writes(problem))
            fill_compile_cache(problem, device)
            with contextlib.suppress(Exception):
                problem.examples(problem.dims, "meta")  # Draws the weights, on the host.
            gc.collect()
            with FileLock(lock, poll_interval=0.005):
                started = time.monotonic()
                try:
                    row |= contest(problem, source, kernel, device, options.profile)
                except Exception as error:  # Caught here, so that its tensors are freed under the lock.
                    row["failure"] = f"{type(error).__name__}: {error}"
                gc.collect()
                torch.cuda.empty_cache()
                row["device_seconds"] = time.monotonic() - started
    except Exception as error:
        row["failure"] = f"{type(error).__name__}: {error}"
    return row


def start_worker() -> None:
    """What the imports made need not be scanned again after each problem."""
    torch.set_num_threads(1)
    gc.freeze()


def table(rows: Sequence[Row], folders: Sequence[Path]) -> str:
    timed = [row for row in rows if "speedup" in row]
    groups = {"All": timed}
    groups |= {f.name: [row for row in timed if row["name"].startswith(f"{f.name}_")] for f in folders}
    groups["Not shortened by algebra"] = [row for row in timed if not row["is_shortened"]]
    lines = ["| Problems | Count | Geometric mean | Median | Worst |", "| --- | --: | --: | --: | --: |"]
    for name, group in groups.items():
        if gains := [row["speedup"] for row in group]:
            figures = statistics.geometric_mean(gains), statistics.median(gains), min(gains)
            lines.append(f"| {name} | {len(gains)} | {' | '.join(f'{each:.2f}x' for each in figures)} |")
    return "\n".join(lines + [f"{row['name']} failed: {row['failure']}" for row in rows if "failure" in row])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, help="of references in KernelBench's form")
    add("--only", action="append", default=[], metavar="PATTERN", help="a subset by name; repeatable")
    add("--precision", choices=["strict", "tf32"], default="strict", help="for the kernel and its peers")
    add("--profile", action="store_true", help="also record each kernel's time, ours and the faster peer's")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes; 1 without a GPU")
    add("--out", type=Path, help="a JSON file, rewritten as results arrive")
    options = parser.parse_args()
    problems, rows = find_problems(options.folders, options.only), list[Row]()
    has_gpu = torch.cuda.device_count() > 0
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    pool = multiprocessing.get_context("spawn").Pool(
        min(options.jobs if has_gpu else 1, len(problems)), start_worker
    )
    with tempfile.TemporaryDirectory() as scratch, pool:
        device = torch.cuda.get_device_name() if has_gpu else "cpu"
        work = functools.partial(measure, options=options, lock=Path(scratch, "device"))
        for row in pool.imap_unordered(work, problems.items()):
            rows.append(row)
            outcome = row.get("failure") or f"{row['speedup']:.2f}x"
            print(f"[{len(rows)}/{len(problems)}] {row['name']} {outcome}", file=sys.stderr, flush=True)
            if options.out:
                setting = {"command": sys.argv, "device": device, "torch": torch.__version__}
                write_json(options.out, {"format": 1, **setting, "rows": rows})
    print(f"{device}, {options.precision}\n\n{table(rows, options.folders)}")
    return any("failure" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
