"""Check a graph's kernel for a caller in Python, once for all processes."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernwright.compiler.ir.graph import Graph
from kernwright.errors import CheckFailed
from kernwright.judge import Verdict
from kernwright.judge.reference import allow_tf32_convolutions
from kernwright.machine import Target
from kernwright.problem.record import problem_to_json
from kernwright.search.gate import Gate
from kernwright.search.tuning import Effort, tune
from kernwright.search.workshop import Workshop
from kernwright.targets.cache import Cache, cache_folder, digest

# Tracing changes PyTorch's global state, and two searches would spoil each other's times.
BUILDING = threading.RLock()

_WARNINGS = "warnings.txt"


class WrongKernel(CheckFailed):
    def __init__(self, name: str, verdict: Verdict) -> None:
        reason = verdict.failure or " ".join(verdict.notes)
        outcome = "did not pass its check" if verdict.failure else "has no verdict"
        super().__init__(f"The kernel for {name} {outcome}. {reason}")
        self.verdict = verdict


@dataclass(frozen=True)
class Checked:
    """`source` lies in the cache. `warnings` are the judge's."""

    source: Path
    warnings: tuple[str, ...]


def effort_for(budget: float, rewrites: bool = True, libraries: bool = True) -> Effort:
    return Effort(
        budget, is_timed=False, ablates=False, baseline="unchecked", rewrites=rewrites, libraries=libraries
    )


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """PyTorch has an old and a new set of switches for float32, and raises where the two disagree."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    before = [switch.fp32_precision for switch in switches]
    # An old switch cannot be read once a new one was set, and then it still has its default.
    products, convolutions = "highest", True
    with contextlib.suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    allow_tf32_convolutions(True)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        allow_tf32_convolutions(convolutions)
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def plain_modes() -> contextlib.ExitStack:
    """The caller's modes must not decide what the kernel computes, nor hinder the judge."""
    modes = contextlib.ExitStack()
    modes.enter_context(torch.inference_mode(False))
    modes.enter_context(_full_precision())
    if has_saving_hooks():
        # Checkpointing counts what autograd saves.
        modes.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x))
    for device_type in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device_type):
            modes.enter_context(torch.autocast(device_type, enabled=False))
    if torch.cuda.is_initialized():
        # The judge works on the default stream, and the examples may come from another.
        torch.cuda.synchronize()
        modes.enter_context(torch.cuda.stream(torch.cuda.default_stream()))
    return modes


def checked_kernel(graph: Graph, target: Target, effort: Effort) -> Checked:
    """The default schedule's source says all that the code computes, so it is the key of the checked one."""
    gate = Gate()
    with Workshop(graph, target, gate.compilers, effort.rewrites, effort.libraries) as workshop:
        name = workshop.tuned_name

        def check() -> dict[str, bytes]:
            tuned = tune(workshop, effort, gate, lambda message: None)
            if not tuned.verdict.passed:
                raise WrongKernel(graph.problem.name, tuned.verdict)
            warnings = "\n".join(tuned.verdict.warnings)
            return {name: workshop.tuned_text(tuned.schedule, name).encode(), _WARNINGS: warnings.encode()}

        record = problem_to_json(graph.problem)
        record["scalars"] = [scalar for scalar in record["scalars"] if scalar["pinned"]]
        libraries = repr(sorted(workshop.plan.libraries))  # A search may take any of them.
        facts = json.dumps(record), repr(target.hardware), repr(float(effort.budget)), libraries, _WARNINGS
        key = digest(workshop.tuned_text(workshop.default, name), *facts)
        entry = Cache(cache_folder() / "checked").get(key, check)
    return Checked(entry / name, tuple((entry / _WARNINGS).read_text(encoding="utf-8").splitlines()))
