"""Find a folder's problems, build those that an earlier run has not, and keep the results on disk."""

from __future__ import annotations

import contextlib
import fnmatch
import math
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from kernwright.build.job import require_writable
from kernwright.build.summary import describe_target
from kernwright.case import CaseFolder
from kernwright.case import folder as names
from kernwright.case.changes import changes_in_case, tool_digest
from kernwright.case.journal import locked
from kernwright.case.sources import differences
from kernwright.errors import BadInput
from kernwright.files import file_digest, read_json
from kernwright.problem.source.published import (
    DEFINITION,
    is_definition,
    reference_in,
    title_of,
    workload_file,
)
from kernwright.records import from_plain, to_plain
from kernwright.suite.cluster import connect
from kernwright.suite.pool import default_workers, run_jobs, runnable_target
from kernwright.suite.records import REPORT, Entry, Job, Machine, Row, SuiteResult
from kernwright.suite.table import entry_line, machines_of, markdown, statistics_of
from kernwright.targets import TargetOptions, environment
from kernwright.targets.cache import digest

ENTRY, TABLE = "suite_entry.json", "suite.md"
_LOCK = ".suite.lock"


@dataclass(frozen=True)
class Conditions:
    """`time_limit` is in seconds, for each problem. `fresh` ignores the results of earlier runs.

    `ray` is a cluster's address. `workers` are then for each of its devices.
    """

    workers: int | None = None
    time_limit: float = 300
    fresh: bool = False
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise BadInput(f"--jobs is {self.workers}.", "Give at least 1.")
        if not 0 < self.time_limit < math.inf:
            raise BadInput(f"--time-limit is {self.time_limit}.", "Give the seconds that a problem may take.")


@dataclass(frozen=True)
class Suite:
    """`entries` are those of the `count` problems that have ended, in the problems' order."""

    count: int
    entries: tuple[Entry, ...]
    seconds: float

    @property
    def is_ok(self) -> bool:
        return len(self.entries) == self.count and all(entry.is_settled for entry in self.entries)

    def result(self) -> SuiteResult:
        machines = tuple(machines_of(self.entries))
        first = machines[0].environment if machines else None
        rows: list[dict[str, Any]] = [
            vars(e) | {"machine": e.machine and e.machine.name} for e in self.entries
        ]
        return SuiteResult(
            ok=self.is_ok,
            target=first.target if first else None,
            arch=first.arch if first else None,
            summary=statistics_of(self.entries, self.count),
            problems=tuple(Row(**row) for row in rows),
            seconds=self.seconds,
            environment=first,
            machines=machines,
        )

    def markdown(self) -> str:
        return markdown(self.entries, self.count)


def find_problems(places: Sequence[Path], patterns: Sequence[str] = ()) -> dict[str, Path]:
    """References by the name of their case. Cases, and names that start with . or _, are passed over."""
    found: dict[str, Path] = {}
    for place in map(reference_in, places):
        if not place.exists():
            raise BadInput(f"{place} does not exist.", "Give folders of references, or single files.")
        for path in sorted(_references(place), key=_natural_order) if place.is_dir() else [place]:
            stem = path.parent if path.name == DEFINITION else path.with_suffix("")
            parts = stem.relative_to(place).parts if place.is_dir() else (title_of(path),)
            prefix = (place.resolve().name,) if len(places) > 1 and place.is_dir() else ()
            name = "_".join((*prefix, *parts))
            if not found.setdefault(name, path).samefile(path):
                raise BadInput(f"{found[name]} and {path} would share the case {name}.", "Rename one.")
    if not found:
        raise BadInput(f"There is no Python file or definition in {', '.join(map(str, places))}.")
    for pattern in patterns:
        if not any(_matches(name, path, pattern) for name, path in found.items()):
            raise BadInput(
                f"--only {pattern} matches no problem.", f"They have names like {next(iter(found))}."
            )
    return {
        n: path for n, path in found.items() if not patterns or any(_matches(n, path, p) for p in patterns)
    }


def _matches(name: str, path: Path, pattern: str) -> bool:
    return any(
        fnmatch.fnmatchcase(text.lower(), pattern.lower()) for text in (name, title_of(path), path.name)
    )


def _references(folder: Path) -> Iterator[Path]:
    """What lies beside a `definition.json` is its solutions."""
    if (folder / DEFINITION).is_file():
        yield folder / DEFINITION
        return
    for path in folder.iterdir():
        if path.name.startswith((".", "_")):
            continue
        if path.is_dir() and not path.is_symlink() and not (path / names.LEDGER).exists():
            yield from _references(path)
        elif path.is_file() and (path.suffix == ".py" or (is_definition(path) and _defines_a_problem(path))):
            yield path


def _defines_a_problem(path: Path) -> bool:
    with contextlib.suppress(BadInput):
        return isinstance(document := read_json(path), dict) and {"axes", "reference"} <= document.keys()
    return False


def _natural_order(path: Path) -> list[int | str]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


class Builders(Protocol):
    """This machine, or a cluster."""

    @property
    def identity(self) -> object:
        """Results are resumed only while this stays the same."""

    def build(self, jobs: Sequence[Job]) -> Generator[Entry, None, None]:
        """Entries as they end. A later entry for a problem replaces an earlier one."""


class _ThisMachine:
    def __init__(
        self, options: TargetOptions, conditions: Conditions, progress: Callable[[str], None]
    ) -> None:
        self._target, self._conditions, self._progress = runnable_target(options), conditions, progress
        self.machine = Machine("local", describe_target(self._target), environment(self._target))
        for note in self._target.notes:
            progress(note)

    @property
    def identity(self) -> object:
        return self.machine.environment

    def build(self, jobs: Sequence[Job]) -> Generator[Entry, None, None]:
        target, by_name = self._target, {job.name: job for job in jobs}
        workers = min(self._conditions.workers or default_workers(target), len(jobs))
        while jobs:
            self._progress(f"Building {len(jobs)} for {target.kind} ({target.arch}), {workers} at a time")
            crowded = []
            for entry in run_jobs(jobs, target, workers, self._conditions.time_limit):
                yield replace(entry, machine=self.machine)
                crowded += [by_name[entry.name]] if entry.lacked_memory and workers > 1 else []
            jobs, workers = crowded, 1


def run_suite(
    jobs: Sequence[Job], out_dir: Path, conditions: Conditions, progress: Callable[[str], None]
) -> Suite:
    """The report is rewritten as each problem ends, so an interrupted run leaves one."""
    require_writable(out_dir)
    for job in jobs:
        _require_own(job)
    if conditions.ray is None:
        here = _ThisMachine(jobs[0].target, conditions, progress)
        return _run(jobs, out_dir, conditions.fresh, here, progress, here.machine)
    with connect(
        conditions.ray, jobs[0].target, conditions.workers, conditions.time_limit, progress
    ) as cluster:
        return _run(jobs, out_dir, conditions.fresh, cluster, progress)


def _run(
    jobs: Sequence[Job],
    out_dir: Path,
    is_fresh: bool,
    builders: Builders,
    progress: Callable[[str], None],
    default_machine: Machine | None = None,
) -> Suite:
    """`default_machine` is that of stored entries that name none."""
    started, folder = time.monotonic(), CaseFolder(out_dir)
    by_name, keys = {job.name: job for job in jobs}, {job.name: _key(job, builders.identity) for job in jobs}

    def report(entries: Mapping[str, Entry]) -> Suite:
        ended = (entries[name] for name in by_name if name in entries)
        placed = tuple(replace(entry, machine=entry.machine or default_machine) for entry in ended)
        so_far = Suite(len(jobs), placed, time.monotonic() - started)
        with folder.changing():
            folder.write(TABLE, so_far.markdown())
            folder.write_report(REPORT, to_plain(so_far.result()))
        return so_far

    with _locked(out_dir):
        earlier = {} if is_fresh else {j.name: e for j in jobs if (e := _stored(j, keys[j.name]))}
        entries = {name: entry for name, entry in earlier.items() if entry.is_settled}
        if entries:
            progress(f"Resuming: {len(entries)} of {len(jobs)} are done. --fresh builds them again.")
        # What failed before is tried again, after what was never tried.
        waiting = sorted(
            (job for job in jobs if job.name not in entries), key=lambda job: job.name in earlier
        )
        with contextlib.closing(builders.build(waiting)) as ending:
            for entry in ending:
                job, entries[entry.name] = by_name[entry.name], entry
                stamp = {"key": keys[job.name], "result_sha256": file_digest(job.folder / names.RESULT)}
                CaseFolder(job.folder).write_report(ENTRY, stamp | to_plain(entry))
                seconds = report(entries).seconds
                progress(f"[{len(entries)}/{len(jobs)}, {seconds:.0f} s] {entry_line(entry)}")
        return report(entries)


@contextlib.contextmanager
def _locked(out_dir: Path) -> Iterator[None]:
    out_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out_dir / _LOCK).acquire(timeout=0)
    except Timeout:
        raise BadInput(
            f"Another suite is running in {out_dir}.", "Wait, or give another --out-dir."
        ) from None
    with lock:
        yield


def _require_own(job: Job) -> None:
    try:
        if job.folder.is_dir():
            CaseFolder(job.folder).require_own(job.ref)
    except BadInput as error:
        raise BadInput(error.cause, "Give --out-dir another folder, or delete that case.") from None


def _key(job: Job, builders: object) -> str:
    """Whatever would make an earlier result another problem's, another machine's or another version's."""
    workloads = workload_file(job.ref) if is_definition(job.ref) else None
    return digest(
        repr(
            (
                file_digest(job.ref),
                workloads and file_digest(workloads),
                job.options,
                job.effort,
                job.fit_bytes,
                builders,
            )
        ),
        tool_digest(),
    )


def _stored(job: Job, key: str) -> Entry | None:
    """A success stands only while the case, and all that its reference needs, are as they were."""
    with contextlib.suppress(BadInput, KeyError, TypeError), locked(job.folder):
        document = read_json(job.folder / ENTRY)
        entry = from_plain(Entry, document, ENTRY)
        if document["key"] != key or not entry.is_settled:
            return entry if document["key"] == key else None
        if document["result_sha256"] == file_digest(job.folder / names.RESULT):
            result = read_json(job.folder / names.RESULT)
            moved = differences(result["reference"], job.ref, is_strict=True)
            return None if any(moved) or changes_in_case(job.folder, result) else entry
    return None
