"""Long-lived workers, and the rules by which they share the machine.

A problem is prepared (traced and compiled), admitted by its memory need, checked beside others, and timed
alone. On a GPU, others go on preparing while one is timed; on a CPU, nothing else runs.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, Literal

from kernwright.judge.memory import available_bytes
from kernwright.machine import Gpu, Target
from kernwright.suite.records import Entry, Job
from kernwright.targets import TargetOptions, resolve
from kernwright.targets.toolchains import compiler_for

Phase = Literal["prepare", "share", "alone"]

_START = (
    "import gc, sys; gc.set_threshold(50_000); sys.path.append(sys.argv.pop()); "
    "from kernwright.suite.worker import main; main()"
)
_START_SECONDS = 120
_USABLE_MEMORY = 0.95
_CONTEXT_BYTES = 640 << 20
_MOST_WORKERS = {"host": 8, "device": 12}


@dataclass(eq=False)
class Seat:
    """A problem in progress. While it has a `wish` for the next phase, it waits and uses only memory."""

    phase: Phase = "prepare"
    wish: Phase | None = None
    memory_bytes: int = 0


@dataclass(frozen=True)
class Rules:
    capacity_bytes: int
    # Whether the kernels run on the cores that trace and compile.
    times_on_host: bool

    def granted(self, seats: Sequence[Seat]) -> list[Seat]:
        """Whose wishes come true now. The oldest seat is first."""
        running = [seat for seat in seats if seat.wish is None]
        if any(seat.phase == "alone" for seat in running):
            return []
        if timers := [seat for seat in seats if seat.wish == "alone"]:
            is_quiet = not any(seat.phase == "share" or self.times_on_host for seat in running)
            return timers[:1] if is_quiet else []
        granted = [seat for seat in seats if seat.wish and seat.phase != "prepare"]
        held = sum(seat.memory_bytes for seat in seats if seat.phase != "prepare")
        for seat in seats:
            # One that needs more than there is may try, with all of it.
            if (
                seat.wish
                and seat.phase == "prepare"
                and (not held or held + seat.memory_bytes <= self.capacity_bytes)
            ):
                granted.append(seat)
                held += seat.memory_bytes
        return granted

    def may_prepare(self, seats: Sequence[Seat]) -> bool:
        return not self.times_on_host or not any((seat.wish or seat.phase) == "alone" for seat in seats)


def runnable_target(options: TargetOptions) -> Target:
    """A missing compiler is reported once, not by every problem."""
    target = resolve(options)
    if target.execution == "native":
        compiler_for(target)
    return target


def _has_device(target: Target) -> bool:
    return isinstance(target.hardware, Gpu) and target.execution == "native" and target.remote is None


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def default_workers(target: Target, cores: int | None = None) -> int:
    return min(cores or _cores(), _MOST_WORKERS["device" if _has_device(target) else "host"])


def _rules(target: Target, workers: int) -> Rules:
    if isinstance(target.hardware, Gpu) and _has_device(target):
        return Rules(int(_USABLE_MEMORY * target.hardware.memory_bytes) - workers * _CONTEXT_BYTES, False)
    return Rules(int(_USABLE_MEMORY * available_bytes("cpu")) - workers * _CONTEXT_BYTES // 2, True)


class _Worker:
    def __init__(self, cores: int) -> None:
        # Each would otherwise start a pool of compilers as large as the machine.
        settings = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        arguments = [str(theirs.fileno()), str(cores), str(Path(__file__).parents[2])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | settings,
                start_new_session=True,
            )
        self.job: Job | None = None
        self.seat = Seat()
        self.activity = ""
        self.seconds = self.allowance = 0.0

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # its death is noticed when it is next read
            self.connection.send(message)

    def begin(self, job: Job) -> None:
        self.job, self.seat, self.activity, self.seconds = job, Seat(), "", 0.0
        self.allowance = 0.0
        self.send(job)

    def read(self) -> Entry | None:
        assert self.job is not None
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            return self._death(self.job)
        if kind == "progress":
            self.seconds *= bool(self.activity)  # Starting up is not the problem's time.
            self.activity = value
        elif kind == "need":
            self.allowance += value * self.job.has_allowance
        elif kind == "release":
            self.seat.phase, self.seat.memory_bytes = "prepare", 0
        elif kind != "done":
            self.seat.wish, self.seat.memory_bytes = kind, value or self.seat.memory_bytes
        return value if kind == "done" else None

    def _death(self, job: Job) -> Entry:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode or 0
        how = signal.Signals(-status).name if -status in set(signal.Signals) else f"status {status}"
        size = os.fstat(self._log.fileno()).st_size
        said = os.pread(self._log.fileno(), 2048, max(size - 2048, 0)).decode(errors="replace")
        lines = [
            f"Its process ended with {how}, at: {self.activity or 'its start'}.",
            *said.splitlines()[-3:],
        ]
        return Entry(job.name, "crashed", "\n".join(lines), lacked_memory=status == -signal.SIGKILL)

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self.connection.close()
        self._log.close()


class Pool:
    """Up to `count` problems in progress. `time_limit` is for each, and its waiting does not count."""

    def __init__(self, target: Target, count: int, time_limit: float, cores: int | None = None) -> None:
        self._count, self._time_limit, self._rules = count, time_limit, _rules(target, count)
        self._cores_each = max(1, (cores or _cores()) // count)
        self.waiting: deque[Job] = deque()
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._busy)

    def advance(self) -> list[Entry]:
        """Those that end within a moment."""
        busy, rules = self._busy, self._rules
        for seat in rules.granted([worker.seat for worker in busy]):
            assert seat.wish is not None
            seat.phase, seat.wish = seat.wish, None
            next(worker for worker in busy if worker.seat is seat).send("go")
        while self.waiting and len(busy) < self._count and rules.may_prepare([w.seat for w in busy]):
            busy.append(self._idle.pop() if self._idle else _Worker(self._cores_each))
            busy[-1].begin(self.waiting.popleft())
        ended = _listen(busy, self._time_limit)
        for worker, entry in ended:
            busy.remove(worker)
            if entry.keeps_worker:
                self._idle.append(worker)
            else:
                worker.close()
        return [entry for _, entry in ended]

    def dismiss_idle(self) -> None:
        """An idle worker holds memory."""
        while self._idle:
            self._idle.pop().close()

    def close(self) -> None:
        self._idle, self._busy = [*self._idle, *self._busy], []
        for worker in self._idle:
            worker.kill()
        self.dismiss_idle()


def run_jobs(jobs: Sequence[Job], target: Target, count: int, time_limit: float) -> Iterator[Entry]:
    """Entries as they end."""
    with contextlib.closing(Pool(target, min(count, len(jobs)), time_limit)) as pool:
        pool.waiting.extend(jobs)
        while pool.has_work:
            ended = pool.advance()
            if not pool.waiting:
                pool.dismiss_idle()
            yield from ended


def _listen(busy: Sequence[_Worker], time_limit: float) -> list[tuple[_Worker, Entry]]:
    started = time.monotonic()
    ready: list[Any] = wait([worker.connection for worker in busy], timeout=0.5)
    elapsed, ended = time.monotonic() - started, []
    for worker in busy:
        assert worker.job is not None
        worker.seconds += elapsed if worker.seat.wish is None else 0
        entry = worker.read() if worker.connection in ready else None
        limit = time_limit + round(worker.allowance)
        if entry is None and worker.seconds > (limit if worker.activity else _START_SECONDS):
            message = f"It did not finish in {limit:g} s, at: {worker.activity or 'its start'}."
            entry = Entry(worker.job.name, "timeout", message, seconds=worker.seconds)
        if entry:
            ended.append((worker, entry))
    return ended
