"""Time PyTorch, eager or compiled, under the conditions that kernels get."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from kernwright.judge.memory import trim_heap
from kernwright.machine import Cpu, Target
from kernwright.problem.model import Problem

Call = Callable[[Mapping[str, torch.Tensor]], object]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_SPINNING_SECONDS = 0.25
_SPARE_BYTES = 16 << 20


@contextlib.contextmanager
def same_conditions(target: Target) -> Iterator[None]:
    """The kernel's thread count, and an allocator that keeps its pages, as a kernel's ready buffers do."""
    if not isinstance(target.hardware, Cpu):
        yield
        return
    libc, threads = ctypes.CDLL(None), torch.get_num_threads()
    torch.set_num_threads(target.hardware.threads)
    trim_heap()
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # The judge's own temporaries take the smallest free block. With this one, which an untouched neighbour
    # keeps apart, they do not cut into those that a peer has warmed and leave them too short.
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    spare, neighbour = libc.malloc(_SPARE_BYTES), libc.malloc(_SPARE_BYTES)
    libc.free(spare)
    try:
        yield
    finally:
        libc.free(neighbour)
        torch.set_num_threads(threads)
        # glibc no longer adapts its thresholds once one was set, so they go to where it would take them.
        for setting, value in (
            (_M_MMAP_MAX, 65536),
            (_M_MMAP_THRESHOLD, 32 << 20),
            (_M_TRIM_THRESHOLD, 64 << 20),
        ):
            libc.mallopt(setting, value)
        trim_heap()


def wait_until_idle() -> None:
    """PyTorch's OpenMP threads spin for milliseconds after their work, on the cores that a kernel needs."""
    deadline, me = time.monotonic() + _SPINNING_SECONDS, str(threading.get_native_id())
    while time.monotonic() < deadline:
        if not any(_is_running(task) for task in Path("/proc/self/task").iterdir() if task.name != me):
            return
        time.sleep(0.001)


def _is_running(task: Path) -> bool:
    try:
        return (task / "stat").read_text().rpartition(") ")[2].startswith("R")
    except OSError:
        return False


def eager_call(problem: Problem, numbers: Mapping[str, Any]) -> Call:
    reference = problem.reference
    # PyTorch's own generator is far faster than its operators are at Philox.
    others = {**numbers, **{tensor.name: None for tensor in problem.tensors if tensor.is_seed}}

    def call(tensors: Mapping[str, torch.Tensor]) -> object:
        return reference({**tensors, **others})

    return call


def compiled_call(eager: Call, tensors: Mapping[str, torch.Tensor]) -> tuple[Call | None, str]:
    """The compiled peer, and what a reader should know of it."""
    assert isinstance(eager, types.FunctionType)
    reason = ""
    for whole in (True, False):
        # Dynamo counts recompilations for each code object, and falls back to eager after a few.
        fresh = types.FunctionType(eager.__code__.replace(), eager.__globals__, closure=eager.__closure__)
        compiled = torch.compile(fresh, fullgraph=whole, dynamic=False)
        try:
            compiled(tensors)
        except Exception as error:
            reason = reason or str(error).strip().partition("\n")[0]
        else:
            return compiled, "" if whole else f"torch.compile ran the reference in several graphs: {reason}"
    return None, f"torch.compile failed, and was not timed: {reason}"
