"""A reference and the files that it needs, as a build found them, and the record that a case keeps of them.

No record holds an absolute path. A place is relative, and is left out where it would spell one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernwright.case.journal import File, is_inside
from kernwright.files import content_digest, file_digest, read_bytes
from kernwright.problem.origin import Dependency
from kernwright.problem.source.published import is_definition, python_text

Record = Mapping[str, Any]

MOST_COPIED_BYTES = 256 << 20
COPIED, NOT_COPIED = "Copied into the case", "Not copied into the case"

_READS_VARIABLE = re.compile(rb"""(?:environ\.get\(|getenv\(|environ\[)\s*["'](\w+)["'](?!\]\s*=[^=])""")
# A digest would let a guess at these be tested.
_SECRET = re.compile(r"(?i)token|key|secret|passw|credential")


@dataclass(frozen=True)
class Needed:
    """`name` is that of its copy in the case. Without a `copy`, `obstacle` says why there is none."""

    dependency: Dependency
    name: str
    digest: str | None
    copy: File | None = None
    obstacle: str = ""


@dataclass(frozen=True)
class Sources:
    """`python` is the file's `data`, or the code that was written from a benchmark's definition."""

    path: Path
    data: bytes
    python: bytes
    needed: tuple[Needed, ...] = ()

    @classmethod
    def read(
        cls, path: Path, dependencies: Sequence[Dependency] = (), reserved: Sequence[str] = ()
    ) -> Sources:
        """`reserved` are the names that no copy can have."""
        needed: list[Needed] = []
        for dependency in dependencies:
            taken = [*reserved, *(each.name for each in needed if each.copy)]
            needed.append(_needed(dependency, path, taken))
        data = read_bytes(path)
        return cls(path, data, python_text(path).encode() if is_definition(path) else data, tuple(needed))

    @property
    def copies(self) -> dict[str, File]:
        return {each.name: each.copy for each in self.needed if each.copy}

    @property
    def runs_in_its_folder(self) -> bool:
        """Whether the copy needs the case as its working directory, and finds everything there."""
        relative = [each for each in self.needed if each.dependency.opened_as]
        return bool(relative) and all(each.copy for each in relative)

    def record(self, folder: Path) -> dict[str, Any]:
        files = [
            {
                "name": each.name,
                "sha256": each.digest,
                "copied": each.copy is not None,
                "from_reference": self._place(each.dependency.path),
                "from_working_directory": each.dependency.opened_as,
            }
            for each in self.needed
        ]
        modules = (each.copy.data for each in self.needed if each.copy and each.name.endswith(".py"))
        read = sorted(
            {name.decode() for text in (self.python, *modules) for name in _READS_VARIABLE.findall(text)}
        )
        return {
            **whereabouts(self.path, folder),
            "sha256": content_digest(self.data),
            "files": files,
            "environment": {name: _variable_digest(name) for name in read if not _SECRET.search(name)},
        }

    def _place(self, path: Path) -> str | None:
        # The copy of the reference shows this path already.
        is_spelt = os.fsencode(path) in self.data
        return place_of(path, self.path.resolve().parent) or (str(path) if is_spelt else None)

    def notes(self, folder: Path) -> Iterator[str]:
        moved = [
            each.name
            for each in self.needed
            if each.copy and (folder / each.name).resolve() != each.dependency.path.resolve()
        ]
        if moved:
            yield f"{COPIED}, since the reference imports or reads them: {', '.join(moved)}."
        left = [each for each in self.needed if not each.copy]
        for obstacle in dict.fromkeys(each.obstacle for each in left):
            names = [each.name for each in left if each.obstacle == obstacle]
            subject = "each" if len(names) > 1 else "it"
            yield f"{NOT_COPIED}: {', '.join(names)}, which the reference needs, since {subject} {obstacle}."


def _variable_digest(name: str) -> str | None:
    return content_digest(os.fsencode(os.environ[name])) if name in os.environ else None


def _needed(dependency: Dependency, reference: Path, taken: Sequence[str]) -> Needed:
    path = dependency.path
    homes = [Path(os.path.normpath(reference.absolute().parent)), reference.resolve().parent]
    beside = (path.relative_to(home).as_posix() for home in homes if path.is_relative_to(home))
    name = dependency.opened_as or next(beside, None)
    if name is None or not is_inside(name):
        return Needed(dependency, path.name, file_digest(path), obstacle="lies outside its folder")
    if name in taken:
        return Needed(
            dependency, name, file_digest(path), obstacle="has the name of another file of the case"
        )
    if path.stat().st_size > MOST_COPIED_BYTES:
        return Needed(dependency, name, file_digest(path), obstacle=f"is over {MOST_COPIED_BYTES >> 20} MB")
    # What only its owner could read stays so.
    copy = File(read_bytes(path, MOST_COPIED_BYTES), path.stat().st_mode & 0o666 | 0o600)
    return Needed(dependency, name, content_digest(copy.data), copy)


def place_of(path: Path, folder: Path) -> str | None:
    """The way from a folder to a file, unless it leads through the root."""
    path, folder = path.parent.resolve() / path.name, folder.resolve()
    return os.path.relpath(path, folder) if os.path.commonpath([path, folder]) != os.sep else None


def whereabouts(path: Path, folder: Path) -> dict[str, Any]:
    """The place still holds when both have moved together, and the path's digest when the case has alone."""
    whole = path.resolve()
    return {
        "name": path.name,
        "from_here": place_of(whole, folder),
        "path_sha256": content_digest(os.fsencode(whole)),
    }


def is_same_reference(record: Record, path: Path, folder: Path) -> bool:
    """It is if it lies where it did, whatever was edited, or if it has moved and nothing was."""
    now = whereabouts(path, folder)
    if any(record.get(key) and record[key] == now[key] for key in ("from_here", "path_sha256")):
        return True
    return not any(differences(record, path, is_strict=False))


def differences(record: Record, path: Path, is_strict: bool) -> Iterator[str]:
    """The names of the recorded files that are no longer so, for the reference at `path`.

    If `is_strict`, it is about to be read in this directory and environment, and a missing file counts.
    """
    if file_digest(path) != record["sha256"]:
        yield path.name
    if is_strict:
        yield from (
            f"${n}" for n, digest in record.get("environment", {}).items() if _variable_digest(n) != digest
        )
    for file in record["files"]:
        place = file["from_reference"] and path.resolve().parent / file["from_reference"]
        if opened_as := file["from_working_directory"]:
            place = Path(opened_as) if is_strict or not (place and place.exists()) else place
            place = place if is_strict or place.exists() else None
        if file_digest(place) != file["sha256"] if place else is_strict:
            yield file["name"]
