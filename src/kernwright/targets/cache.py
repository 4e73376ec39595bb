"""A store of built files, safe under threads, other processes, kills and damage.

An entry is a folder that appears by one rename, with a list of checksums that every use verifies.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from kernwright.errors import BadInput

_FORMAT = 1
_MANIFEST = "entry.json"
_PARTIAL = ".partial"


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        total.update(len(data).to_bytes(8, "little") + data)
    return total.hexdigest()[:32]


def cache_folder() -> Path:
    """Under XDG_CACHE_HOME, or a folder for this process alone where that cannot be written."""
    configured = Path(os.environ.get("XDG_CACHE_HOME", ""))
    with contextlib.suppress(OSError, RuntimeError):
        folder = (configured if configured.is_absolute() else Path.home() / ".cache") / "kernwright"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _temporary_folder()


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="kernwright-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@dataclass(frozen=True)
class Cache:
    """Past `limit_bytes` the least recently used entries go, except those that may be about to be loaded."""

    folder: Path
    limit_bytes: int = 2**30
    in_use_seconds: float = 600
    prune_every_seconds: float = 60

    def get(self, key: str, make: Callable[[], Mapping[str, bytes]]) -> Path:
        """The folder that holds the files of `key`. Of all who ask at once, one calls `make`."""
        entry = self.folder / "entries" / key
        try:
            with self._lock(key):
                if _is_intact(entry):
                    os.utime(entry)
                    return entry
                _store(entry, make())
            self._prune()
        except OSError as error:
            raise BadInput(
                f"Cannot write a build's files: {error}",
                f"Free some space, or set XDG_CACHE_HOME to move {self.folder}.",
            ) from error
        return entry

    def has(self, key: str) -> bool:
        return _is_intact(self.folder / "entries" / key)

    def _lock(self, key: str) -> FileLock:
        # A lock file cannot be removed safely, so keys share a bounded number of them.
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / key[:3])

    def _prune(self) -> None:
        stamp, now = self.folder / "pruned", time.time()
        with contextlib.suppress(FileNotFoundError):
            if 0 <= now - stamp.stat().st_mtime < self.prune_every_seconds:
                return
        stamp.touch()
        entries = []
        for entry in (self.folder / "entries").iterdir():
            with contextlib.suppress(OSError):
                size = sum(file.stat().st_size for file in entry.iterdir())
                entries.append((entry.stat().st_mtime, size, entry))
        excess = sum(size for _, size, _ in entries) - self.limit_bytes
        for used, size, entry in sorted(entries):
            if now - used >= self.in_use_seconds and (excess > 0 or entry.suffix == _PARTIAL):
                with contextlib.suppress(Timeout, OSError), self._lock(entry.name).acquire(timeout=0):
                    if entry.stat().st_mtime == used:
                        shutil.rmtree(entry)
                        excess -= size


def build_cache() -> Cache:
    return Cache(cache_folder() / "build")


def _is_intact(entry: Path) -> bool:
    try:
        files = {file.name: file.read_bytes() for file in entry.iterdir()}
        return files.pop(_MANIFEST) == _manifest(files)
    except (OSError, KeyError):
        return False


def _manifest(files: Mapping[str, bytes]) -> bytes:
    checksums = {name: digest(data) for name, data in files.items()}
    return json.dumps({"format": _FORMAT, "files": checksums}, sort_keys=True).encode()


def _store(entry: Path, files: Mapping[str, bytes]) -> None:
    partial = entry.with_suffix(_PARTIAL)
    for stale in (entry, partial):
        shutil.rmtree(stale, ignore_errors=True)
        stale.unlink(missing_ok=True)
    partial.mkdir(parents=True)
    for name, data in {**files, _MANIFEST: _manifest(files)}.items():
        (partial / name).write_bytes(data)
    partial.rename(entry)
