"""What has changed since a result was checked."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernwright.case.folder import ADAPTER, PASSED_BENCH, RESULT, CaseFolder
from kernwright.case.journal import is_inside
from kernwright.case.sources import differences
from kernwright.errors import BadInput
from kernwright.files import file_digest, read_json

_CODE = (".py", ".h", ".cpp", ".j2")


@functools.cache
def tool_digest() -> str:
    """Differs between any two versions of Kernwright, numbered or not."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for path in package.rglob("*") if path.suffix in _CODE):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def changes_since(folder: Path, result: Mapping[str, Any]) -> list[str]:
    """A sentence for each file that is not the one which was checked. A reference that is gone has moved."""
    found = changes_in_case(folder, result)
    record = result.get("reference")
    if (
        isinstance(record, dict)
        and record.get("from_here")
        and (ref := folder / record["from_here"]).is_file()
    ):
        found += [
            f"Your {name} has changed since the case was built."
            for name in differences(record, ref, is_strict=False)
            if not any(text.startswith(f"{name} ") for text in found)
        ]
    return found


def changes_in_case(folder: Path, result: Mapping[str, Any]) -> list[str]:
    checked = result.get("checked_files") or _older(folder, result)
    return [
        f"{name} was {'edited' if now else 'deleted'} after it was checked."
        for name, digest in checked.items()
        if is_inside(name) and (now := file_digest(folder / name)) != digest
    ]


def note_bench(kernel: Path, ref: Path, kind: str, arch: str, passed: bool) -> None:
    """Records the verdict on a case's own kernel, if it is by the case's own reference and for its target."""
    folder = kernel.absolute().parent
    with contextlib.suppress(BadInput, KeyError, TypeError):
        result = read_json(folder / RESULT)
        is_own = kernel.name == result["source"] and ref.resolve() == (folder / ADAPTER).resolve()
        checked = {name: file_digest(folder / name) for name in result.get("checked_files") or [kernel.name]}
        is_news = not result["correctness"]["passed"] or changes_in_case(folder, result)
        if is_own and is_news and (kind, arch) == (result["target"], result["arch"]):
            CaseFolder(folder).write_report(PASSED_BENCH, {"checked_files": checked if passed else {}})


def passed_bench(folder: Path, digests: Mapping[str, str | None]) -> bool:
    """Whether `bench` has passed the case's kernel since the build, with its files as these."""
    with contextlib.suppress(BadInput, KeyError, TypeError, AttributeError):
        return bool(digests.items() <= read_json(folder / PASSED_BENCH)["checked_files"].items())
    return False


def _older(folder: Path, result: Mapping[str, Any]) -> dict[str, str]:
    """A result without `checked_files` has the tuned kernel's digest, and the ledger has the others."""
    if "source_sha256" not in result:
        return {}
    ledger = CaseFolder(folder).written_digests()
    others = (result.get("baseline"), result.get("header"))
    known = {name: digest for name, digest in ledger.items() if name in others or name.endswith(".py")}
    return {result["source"]: result["source_sha256"], **known}
