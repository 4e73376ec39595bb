"""The judge's peak memory during `kernwright build --budget 0` on a CPU, over the problem's own.

    python benchmarks/judge_memory.py
    python benchmarks/judge_memory.py KernelBench/level2/12_*.py

Each problem is fitted to `--fit` and built in a process of its own, which is sampled every 2 ms. The peak is
the private memory of that process and its workers, plus their shared arena once, less what it held before its
first tensor. A problem's memory is what `--fit` counts: inputs, weights, and results or largest temporary.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent import futures
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kernwright.build.job import build
from kernwright.case import CaseFolder
from kernwright.problem.options import ProblemOptions
from kernwright.problem.readers.fit import fit, parse_bytes
from kernwright.search.gate import Gate
from kernwright.search.tuning import Effort
from kernwright.targets import TargetOptions

MOST_TIMES = 5
_TEMPLATE = """
import torch
from torch import nn
from torch.nn import functional as F

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}

    def forward(self, x):
        return {result}

M, N = {sizes}

def get_inputs():
    return [torch.rand({shape}, dtype=torch.{dtype})]

def get_init_inputs():
    return []
"""


def _source(
    result: str, sizes: str = "8192, 4096", shape: str = "M, N", layer: str = "None", dtype: str = "float32"
) -> str:
    return _TEMPLATE.format(result=result, sizes=sizes, shape=shape, layer=layer, dtype=dtype)


PROBLEMS = {
    "gelu": _source("F.gelu(x)"),
    "swish": _source("x * torch.sigmoid(x)"),
    "softmax": _source("x.softmax(-1)"),
    "softmax_bf16": _source("x.softmax(-1)", "16384, 4096", dtype="bfloat16"),
    "row_sum": _source("x.sum(-1)", "16380, 4096"),
    "mean_square": _source("((x - 0.5) ** 2).mean()"),
    "batch_norm": _source("self.layer(x)", "127, 4096", "M, 64, N", "nn.BatchNorm1d(64)"),
    "linear_relu": _source("F.relu(self.layer(x) * 2)", "512, 0", "M, 7168", "nn.Linear(7168, 8192)"),
    "conv_relu": _source("F.relu(self.layer(x)) + 1", "42, 128", "M, 32, N, N", "nn.Conv2d(32, 64, 3)"),
    "conv_norm_scale": _source(
        "self.layer(x) * 2",
        "56, 128",
        "M, 8, N, N",
        "nn.Sequential(nn.Conv2d(8, 64, 3), nn.BatchNorm2d(64))",
    ),
    "conv_five_steps": _source(
        "((self.layer(x) + 0.5).clamp(0, 1) * 2).clamp(0, 1) / 2",
        "48, 64",
        "M, 64, N, N",
        "nn.ConvTranspose2d(64, 64, 3, 2, 1, 1)",
    ),
}


class _Announcing(Gate):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def admit(self, memory_bytes: int, seconds: float, compiling: Sequence[futures.Future[Any]]) -> None:
        futures.wait(compiling)
        self._connection.send(("idle", None))
        self._connection.recv()

    def release(self) -> None:
        self._connection.send(("judged", None))


def _build(ref: Path, limit: int, connection: Connection) -> None:
    fitted = fit(ref, ProblemOptions(), limit)
    with tempfile.TemporaryDirectory() as folder:
        case = build(
            fitted.problem,
            fitted.options,
            TargetOptions("cpu"),
            CaseFolder(Path(folder)),
            Effort(budget=0),
            lambda step: connection.send(("step", step)),
            _Announcing(connection),
        )
    connection.send(("done", (fitted.bytes, case.is_ok)))


def _held_bytes(pid: int) -> int:
    process, shared = Path("/proc", str(pid)), {}
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:" in str(descriptor.readlink()):
                status = descriptor.stat()
                shared[status.st_ino] = 512 * status.st_blocks
    # A child that has not yet called exec shows its parent's pages; a compiler is not the judge.
    children = [
        Path("/proc", child) for child in (process / "task" / str(pid) / "children").read_text().split()
    ]
    private = 0
    for member in (process, *children):
        with contextlib.suppress(OSError):
            if member == process or b"judge.worker" in (member / "cmdline").read_bytes():
                found = re.search(r"RssAnon:\s+(\d+)", (member / "status").read_text())
                private += 1024 * int(found[1]) if found else 0
    return private + sum(shared.values())


def measure(ref: Path, limit: int) -> tuple[int, dict[str, int], bool]:
    """The problem's bytes, the peak of each step, and whether both kernels passed."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_build, args=(ref, limit, theirs))
    process.start()
    theirs.close()
    assert process.pid is not None
    idle, step = None, ""
    peaks: dict[str, int] = {}
    while True:
        if ours.poll(None if idle is None else 0):
            kind, value = ours.recv()
            if kind == "done":
                process.join()
                return value[0], peaks, value[1]
            if kind == "step":
                step = value.partition(" at ")[0]
            idle = {"idle": _held_bytes(process.pid), "judged": None}.get(kind, idle)
            if kind == "idle":
                ours.send(None)
        elif idle is not None:
            peaks[step] = max(peaks.get(step, 0), _held_bytes(process.pid) - idle)
            time.sleep(0.002)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*", help=f"reference files, or some of {', '.join(PROBLEMS)}")
    parser.add_argument("--fit", default="256MB")
    arguments = parser.parse_args()
    print("| Problem | MB | Checking | Timing |\n| --- | --: | --: | --: |")
    is_ok = True
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.problems or PROBLEMS:
            ref = Path(folder, f"{name}.py") if name in PROBLEMS else Path(name)
            if name in PROBLEMS:
                ref.write_text(PROBLEMS[name])
            size, peaks, passed = measure(ref, parse_bytes(arguments.fit))
            timing, checking = peaks.pop("Timing", 0) / size, max(peaks.values()) / size
            label = ref.stem if passed else f"{ref.stem} (FAILED)"
            print(f"| {label} | {size / 2**20:.0f} | {checking:.1f} | {timing:.1f} |", flush=True)
            is_ok &= passed and max(checking, timing) < MOST_TIMES
    return 0 if is_ok else 1


if __name__ == "__main__":
    sys.exit(main())
