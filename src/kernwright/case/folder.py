"""Write into a case folder without ever losing what the user wrote or edited."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kernwright.case.journal import File, Journal, is_inside, locked
from kernwright.case.sources import Record, is_same_reference, whereabouts
from kernwright.errors import BadInput
from kernwright.files import content_digest, file_digest, json_text, read_json, write_json

FORMAT = 1
LEDGER = ".kernwright.json"

ORIGINAL = "ref_original.py"
ADAPTER = "ref.py"
ANALYSIS = "ref_analysis.json"
MANIFEST = "baseline_manifest.json"
PREFLIGHT = "preflight.json"
BASELINE_BENCH = "baseline_bench.json"
RESULT = "result.json"
PORT_MANIFEST = "cuda_to_hip_manifest.json"
PASSED_BENCH = "passed_bench.json"
FAILED = "failed"
# Other commands look for these by name, so no copy of the user's files may take one.
RESERVED = (LEDGER, ORIGINAL, ANALYSIS, MANIFEST, BASELINE_BENCH, RESULT, PORT_MANIFEST, PASSED_BENCH, FAILED)

# A result keeps every sample of every timing.
_MOST_BYTES = 256 << 20


class CaseFolder:
    """A ledger in the folder holds a hash of each file as we wrote it. Any other file is the user's.

    Where the user's file has the name, ours goes beside it (`kernel_generated.hip`), and `notes` say so.
    With `force` theirs is replaced, unless it is among `inputs`. The ledger also says whose case this is,
    and only with `force` can another reference replace it.
    """

    def __init__(self, path: Path, force: bool = False, inputs: tuple[Path, ...] = ()) -> None:
        if path.exists() and not path.is_dir():
            raise BadInput(f"{path} is a file.", "Give --out-dir a folder.")
        self.path = path
        self.force = force
        self.inputs = inputs
        self.notes: list[str] = []
        # What the latest change consists of, whether or not the folder had it already.
        self.written: dict[str, File] = {}
        self._copies: dict[str, File] = {}
        self._pending: dict[str, File | None] = {}
        self._ledger: dict[str, Any] = {}
        self._journal: Journal | None = None
        self._is_visible = False

    @contextlib.contextmanager
    def changing(self, reference: Path | None = None, is_visible: bool = False) -> Iterator[None]:
        """What is written inside takes effect whole, or not at all. Other commands wait meanwhile.

        Files appear at the end, or as they are written if `is_visible`. A `reference` must own the case.
        """
        if self._journal:
            yield
            return
        with contextlib.ExitStack() as stack:
            if not self.path.exists():
                with self._writing():
                    self.path.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, self.path)
            stack.enter_context(locked(self.path))
            if reference:
                self._require_own(reference)
            self._ledger = _document(self.path / LEDGER) | {"files": self.written_digests()}
            self.written, self._copies, self._pending = {}, {}, {}
            self._journal, self._is_visible = Journal(self.path), is_visible
            try:
                yield
                if self._pending or self._ledger != _document(self.path / LEDGER):
                    self._apply()
                with self._writing():
                    self._journal.commit()
            finally:
                journal, self._journal = self._journal, None
                journal.undo()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"Cannot write {self.path}: {error.strerror}. It is left as it was."
            raise BadInput(cause, "Make room, or choose another place for it.") from None

    def _apply(self) -> None:
        assert self._journal
        self._ledger["format"] = FORMAT
        with self._writing():
            self._journal.apply({LEDGER: File(json_text(self._ledger).encode()), **self._pending})
        self._pending = {}

    def require_own(self, reference: Path) -> None:
        """Raises if the folder holds the case of another reference."""
        with locked(self.path):
            self._require_own(reference)

    def _require_own(self, reference: Path) -> None:
        owner = self._owner()
        if (
            self.force
            or not owner
            or self.is_copy(reference)
            or is_same_reference(owner, reference, self.path)
        ):
            return
        known = self.path / owner["from_here"] if owner["from_here"] else None
        other = known.resolve() if known and known.is_file() else f"another {owner['name']}"
        raise BadInput(
            f"{self.path} is the case of {other}, and {reference} is a different reference.",
            "Give --out-dir another folder. To replace that case, add --force.",
        )

    def is_copy(self, reference: Path) -> bool:
        """Whether it is the case's own adapter, or its copy of the reference."""
        manifest = _document(self.path / MANIFEST)
        own = [manifest.get("ref"), manifest.get("original_ref")]
        return reference.name in own and reference.resolve().parent == self.path.resolve()

    def _owner(self) -> Record | None:
        if not any((self.path / name).is_file() for name in (MANIFEST, RESULT, PORT_MANIFEST)):
            return None
        ledger, analysis = _document(self.path / LEDGER), _document(self.path / ANALYSIS)
        if "reference" in ledger or not ledger or not isinstance(analysis.get("ref_file"), str):
            return ledger.get("reference")
        # A ledger that names no reference is older, and so is the analysis, which has an absolute path.
        if self.is_copy(path := self.path / analysis["ref_file"]):
            return None
        known = {"from_here": analysis.get("ref_file_from_here"), "sha256": file_digest(self.path / ORIGINAL)}
        return {**whereabouts(path, self.path), **known, "files": []}

    def claim(self, reference: Path, record: Record) -> None:
        """Makes it the case of this reference. Copies that only the earlier one needed go."""
        earlier = self._ledger.get("reference") or {}
        for file in earlier.get("files", ()):
            if file["copied"] and file["name"] not in self.written:
                self._delete(file["name"])
        # Built from its own copy, a case still belongs to the user's file.
        owner = self._owner() if self.is_copy(reference) else None
        self._ledger["reference"] = {**owner, "files": earlier.get("files", [])} if owner else record

    def drop_unwritten(self) -> None:
        """Our earlier files go, unless the current change has written them again."""
        for name in self._ledger["files"].keys() - self.written.keys():
            self._delete(name)

    def _delete(self, name: str) -> None:
        path = self.path / name
        if is_inside(name) and self.is_ours(path) and not self._is_input(path):
            self._pending[name] = None
            self._ledger["files"].pop(name, None)

    @property
    def holds_good_case(self) -> bool:
        if result := _document(self.path / RESULT):
            return result.get("ok") is True
        if port := _document(self.path / PORT_MANIFEST):
            return port.get("status") == "verified"
        return _document(self.path / MANIFEST).get("status") == "generated"

    def for_failure(self) -> CaseFolder:
        """Where an attempt that failed goes, if this folder holds a good case."""
        places = (self.path / f"{FAILED}{n if n > 1 else ''}" for n in itertools.count(1))
        aside = CaseFolder(
            next(p for p in places if (p / LEDGER).exists() or not p.exists()), False, self.inputs
        )
        aside.notes.append(f"The earlier case is kept. This attempt is in its subfolder {aside.path.name}/.")
        return aside

    @contextlib.contextmanager
    def replacing(self, reference: Path, is_good: bool, is_checked: bool = True) -> Iterator[CaseFolder]:
        """`changing`, for a whole case. Gives the folder to write to: this one, or that `for_failure`.

        Only with `force` does a kernel that could not be checked replace one that passed.
        """
        with self.changing(reference):
            if not (is_checked or self.force) and _document(self.path / RESULT).get("correctness", {}).get(
                "passed"
            ):
                is_good = False
            if is_good or not self.holds_good_case:
                yield self
            else:
                with (aside := self.for_failure()).changing():
                    yield aside
        if is_good and (self.path / FAILED / LEDGER).is_file():
            with contextlib.suppress(BadInput, OSError):
                CaseFolder(self.path / FAILED, inputs=self.inputs)._empty()

    def _empty(self) -> None:
        """Of our files. The folder goes too, unless the user has some in it."""
        with self.changing():
            for name in self.written_digests():
                self._delete(name)
        if all(path.is_dir() or path.name == LEDGER for path in self.path.rglob("*")):
            (self.path / LEDGER).unlink()
            for folder in sorted([self.path, *self.path.rglob("*")], reverse=True):
                folder.rmdir()

    def set_aside(self, aside: CaseFolder) -> None:
        """Takes back all of the current change, and writes it there instead."""
        assert self._journal
        with aside.changing():
            for name, file in self.written.items():
                aside.write_copy(name, file)
        self._journal.undo()
        self._pending, self._ledger = {}, _document(self.path / LEDGER)

    def write(self, name: str, content: str | bytes) -> Path:
        """Returns where the content lies."""
        return self.write_named(name, lambda chosen: content)

    def write_copy(self, name: str, file: File) -> None:
        """For a file that the reference needs. None of ours then takes its name."""
        self.write_named(name, lambda chosen: file.data, file.mode)
        self._copies[name] = file

    def write_named(self, name: str, content: Callable[[str], str | bytes], mode: int = 0o666) -> Path:
        """For content that states its own file's name, as a source's build command does."""
        wanted = self.path / name
        beside = (
            wanted.with_stem(f"{wanted.stem}_generated{n if n > 1 else ''}") for n in itertools.count(1)
        )
        with self.changing():
            for path in itertools.chain([wanted], beside):
                text, key = content(path.name), self._key(path)
                file = File(text.encode(errors="surrogateescape") if isinstance(text, str) else text, mode)
                if key not in self._pending and _holds(path, file.data):
                    break
                if key not in self._copies and (key in self._pending or self._is_free(path)):
                    self._pending[key] = file
                    self._ledger["files"][key] = content_digest(file.data)
                    break
            self.written[key] = file
            if self._is_visible and self._pending:
                self._apply()
        if path != wanted:
            self.notes.append(f"{wanted.name} is yours and was left as it is; ours is {path.name}.")
        return path

    def write_json(self, name: str, document: Mapping[str, Any]) -> Path:
        return self.write(name, json_text({"format": FORMAT, **document}))

    def write_report(self, name: str, document: Mapping[str, Any]) -> Path:
        """For measurements, which replace an earlier run's whichever command wrote those."""
        with self.changing():
            if isinstance(_document(self.path / name).get("format"), int):
                self._pending[name] = None
            return self.write_json(name, document)

    def digests(self) -> dict[str, str]:
        """Of what the latest change has written so far: a result's `checked_files`."""
        # The reference finds what it needs by name, whoever's file has that name.
        return {name: content_digest(file.data) for name, file in (self.written | self._copies).items()}

    def is_ours(self, path: Path) -> bool:
        """Whether we wrote the file and nobody has changed it since."""
        known = (self._ledger["files"] if self._journal else self.written_digests()).get(self._key(path))
        return known is not None and known == file_digest(path)

    def written_digests(self) -> dict[str, str]:
        """Without a readable ledger every file counts as the user's."""
        files = _document(self.path / LEDGER).get("files")
        return files if isinstance(files, dict) else {}

    def _is_free(self, path: Path) -> bool:
        if not path.exists():
            return not path.is_symlink()
        return self.is_ours(path) or (self.force and path.is_file() and not self._is_input(path))

    def _is_input(self, path: Path) -> bool:
        return any(source.exists() and path.samefile(source) for source in self.inputs)

    def _key(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()


def write_named_report(path: Path, document: Mapping[str, Any], *inputs: Path) -> None:
    """For --out and --json-out. A slip of the hand must not put a report in place of source code."""
    is_input = path.exists() and any(source.exists() and path.samefile(source) for source in inputs)
    if is_input or (path.is_file() and path.suffix in (".py", ".hip", ".cu", ".cuh", ".cpp", ".cc", ".h")):
        raise BadInput(f"The report would overwrite {path}.", "Give it a name of its own, ending in .json.")
    checked = {"checked_files": _checked_files(path.parent, inputs)} if path.name == BASELINE_BENCH else {}
    write_json(path, {"format": FORMAT, **document, **checked})


def _checked_files(folder: Path, inputs: tuple[Path, ...]) -> dict[str, str]:
    """The inputs that lie in the case and, if its adapter is one, what that runs."""
    found = [path.name for path in inputs if path.resolve().parent == folder.resolve()]
    manifest, record = _document(folder / MANIFEST), _document(folder / LEDGER).get("reference") or {}
    if manifest.get("ref") in found:
        found += [manifest["original_ref"], *(f["name"] for f in record.get("files", ()) if f["copied"])]
    return {name: digest for name in found if (digest := file_digest(folder / name))}


def _document(path: Path) -> dict[str, Any]:
    """Empty, where there is none that can be read."""
    with contextlib.suppress(BadInput):
        if isinstance(document := read_json(path, _MOST_BYTES), dict):
            return document
    return {}


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
