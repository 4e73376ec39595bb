"""A process that builds one problem after another, and asks the pool before each phase."""

from __future__ import annotations

import ctypes
import dataclasses
import gc
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent import futures
from multiprocessing.connection import Connection
from typing import Any

import torch

from kernwright.build.job import Case, build
from kernwright.build.result import medians
from kernwright.case import CaseFolder
from kernwright.errors import BadInput, Error, Unsupported
from kernwright.problem.read import read_problem
from kernwright.problem.readers.fit import fit
from kernwright.search.gate import Gate
from kernwright.search.tuning import BEST
from kernwright.suite.records import Entry, Job, Status

_PR_SET_PDEATHSIG = 1
_SIGNS_OF_NO_MEMORY = ("out of memory", "allocate memory", "ALLOC_FAILED", "MemoryError")


class PoolGate(Gate):
    def __init__(self, connection: Connection, compilers: int) -> None:
        self._connection = connection
        self._compilers = compilers
        self.phase = "prepare"

    @property
    def compilers(self) -> int:
        return self._compilers

    def _enter(self, phase: str, memory_bytes: int | None = None) -> None:
        if phase != self.phase:
            started = time.monotonic()
            self._connection.send((phase, memory_bytes))
            self._connection.recv()
            self.waited_seconds += time.monotonic() - started
            self.phase = phase

    def admit(self, memory_bytes: int, seconds: float, compiling: Sequence[futures.Future[Any]]) -> None:
        self._connection.send(("need", seconds))
        # Waiting for a compiler must not hold memory that another problem could use.
        futures.wait(compiling)
        self._enter("share", memory_bytes)

    def share(self) -> None:
        self._enter("share")

    def alone(self) -> None:
        self._enter("alone")

    def release(self) -> None:
        _free_memory()
        self._connection.send(("release", None))
        self.phase = "prepare"

    def progress(self, message: str) -> None:
        self._connection.send(("progress", message))


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _build(job: Job, gate: PoolGate) -> Entry:
    gate.progress(f"Reading {job.ref.name}")
    options, scaled = job.options, ""
    if job.fit_bytes is None:
        problem = read_problem(job.ref, options)
    else:
        fitted = fit(job.ref, options, job.fit_bytes)
        problem, options, scaled = fitted.problem, fitted.options, str(fitted) if fitted.changes else ""
    folder = CaseFolder(job.folder, inputs=(job.ref,))
    case = build(problem, options, job.target, folder, job.effort, gate.progress, gate)
    return dataclasses.replace(_entry(job, case), scaled=scaled)


def _entry(job: Job, case: Case) -> Entry:
    tuned = case.tuned
    notes = (*tuned.verdict.notes, *tuned.verdict.warnings, *tuned.notes, *tuned.warnings, *case.notes)
    entry = Entry(job.name, "passed", dims=dict(case.problem.dims), notes=notes)
    if failure := tuned.failure:
        source = case.source if tuned.verdict.failure else case.baseline
        lacked_memory = failure.code == "out_of_memory"
        return dataclasses.replace(
            entry,
            status="failed",
            message=f"{source.relative_to(job.folder)}: {failure}",
            lacked_memory=lacked_memory,
        )
    if not tuned.verdict.checked:
        return dataclasses.replace(entry, status="unchecked", message=" ".join(tuned.verdict.notes))
    if not tuned.timings:
        return entry
    race = tuned.timings[0]
    fits = race.floor.fits_in_cache if race.floor else None
    return dataclasses.replace(entry, timing_ms=medians(race), spread=race[BEST].spread, fits_in_cache=fits)


def _attempt(job: Job, gate: PoolGate) -> Entry:
    try:
        return _build(job, gate)
    except Error as error:
        status: Status = "unsupported" if isinstance(error, Unsupported) else "error"
        # Once a problem is admitted, the judge refuses it for little else.
        lacked_memory = type(error) is BadInput and gate.phase != "prepare"
        return Entry(job.name, status, str(error), lacked_memory=lacked_memory)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__} at {place.filename}:{place.lineno}: {error}"
        return Entry(
            job.name, "crashed", message, lacked_memory=any(s in message for s in _SIGNS_OF_NO_MEMORY)
        )


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection, cores = Connection(int(sys.argv[1])), int(sys.argv[2])
    # Spinning threads of several checks would starve each other. The judge sets a timed peer's own count.
    torch.set_num_threads(cores)
    # What the imports made need not be scanned again after each problem.
    gc.freeze()
    default_dtype = torch.get_default_dtype()
    while True:
        job, gate = connection.recv(), PoolGate(connection, compilers=max(cores, 2))
        started = time.monotonic()
        entry = _attempt(job, gate)
        torch.set_default_dtype(default_dtype)
        if entry.keeps_worker and gate.phase != "prepare":
            _free_memory()
        seconds = time.monotonic() - started - gate.waited_seconds
        connection.send(("done", dataclasses.replace(entry, seconds=seconds)))
