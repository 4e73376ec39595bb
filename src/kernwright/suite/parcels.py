"""A reference on its way to another machine, and its case on the way back, as bytes."""

from __future__ import annotations

import ast
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kernwright.case import CaseFolder
from kernwright.case import folder as names
from kernwright.case.sources import whereabouts
from kernwright.errors import BadInput
from kernwright.files import MAX_FILE_BYTES, read_bytes, write_atomic
from kernwright.problem.source.published import is_definition, workload_file
from kernwright.problem.source.script import Script
from kernwright.suite.records import Entry, Job

Files = Mapping[str, bytes]

_MOST_BYTES = 256 << 20
# The result is last: once it is there, so is the case.
_MEASUREMENTS = (names.BASELINE_BENCH, names.RESULT)


@dataclass(frozen=True)
class Parcel:
    """`sources` lie beside the reference. `users_own` lie in its case, and our files must avoid them."""

    job: Job
    sources: Files
    users_own: Files


@dataclass(frozen=True)
class Reply:
    entry: Entry
    case: Files


def pack(job: Job) -> Parcel:
    home = job.ref.resolve().parent
    sources, unread = {job.ref.name: read_bytes(job.ref)}, [job.ref]
    if is_definition(job.ref) and (workloads := workload_file(job.ref)):
        sources[job.ref.with_suffix(".jsonl").name] = read_bytes(workloads)
    while unread:
        for path in _mentioned(unread.pop(), home):
            if (name := path.relative_to(home).as_posix()) not in sources:
                sources[name] = read_bytes(path, _MOST_BYTES)
                unread += [path] if path.suffix == ".py" else []
    case = CaseFolder(job.folder)
    present = (path for path in job.folder.glob("[!.]*") if path.is_file())
    users_own = {
        path.name: read_bytes(path) if path.stat().st_size <= MAX_FILE_BYTES else b""
        for path in present
        if not case.is_ours(path)
    }
    return Parcel(job, sources, users_own)


def _mentioned(source: Path, home: Path) -> Iterator[Path]:
    """The modules and packages in `home` that a file imports, and the files there that its strings name."""
    try:
        script = Script(source)
    except BadInput:
        return  # The build reports it, with its line.
    for root in {name.split(".")[0] for name in script.imports} - {""}:
        yield from filter(Path.is_file, [home / f"{root}.py", *(home / root).rglob("*.py")])
    for node in ast.walk(script.tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            path = Path(os.path.normpath(home / node.value))
            if path.is_relative_to(home) and os.path.isfile(path):  # noqa: PTH113 (never raises)
                yield path


def unpack(parcel: Parcel, scratch: Path) -> Job:
    """The job, with its paths in `scratch`."""
    job = replace(parcel.job, ref=scratch / "sources" / parcel.job.ref.name, folder=scratch / "case")
    for folder, files in ((job.ref.parent, parcel.sources), (job.folder, parcel.users_own)):
        for name, data in files.items():
            write_atomic(folder / name, data)
    return job


def collect(entry: Entry, unpacked: Job, original: Job) -> Reply:
    """Messages name the files as the user knows them."""
    case = CaseFolder(unpacked.folder)
    written = filter(case.is_ours, unpacked.folder.rglob("*"))
    message = entry.message.replace(str(unpacked.ref.parent), str(original.ref.parent))
    return Reply(
        replace(entry, message=message),
        {path.relative_to(case.path).as_posix(): path.read_bytes() for path in written},
    )


def deliver(result: Reply, job: Job) -> None:
    """The records of where the reference lies were made on the other machine, and are made again."""
    if names.RESULT not in result.case:
        return
    documents = {
        name: json.loads(result.case[name])
        for name in (names.ANALYSIS, *_MEASUREMENTS)
        if name in result.case
    }
    outcome = documents[names.RESULT]
    case = CaseFolder(job.folder, inputs=(job.ref,))
    with case.replacing(job.ref, outcome["ok"], outcome["correctness"]["checked"]) as folder:
        for name in result.case.keys() - documents.keys():
            folder.write(name, result.case[name])
        outcome["reference"] |= whereabouts(job.ref, folder.path)
        folder.claim(job.ref, outcome["reference"])
        place = outcome["reference"]["from_here"] or names.ORIGINAL
        documents.get(names.ANALYSIS, {}).update(ref_file=place, ref_file_from_here=place)
        for name, document in documents.items():
            (folder.write_report if name in _MEASUREMENTS else folder.write_json)(name, document)
