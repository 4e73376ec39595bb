"""The outcome of a port, as a manifest and as a page to read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernwright import markdown
from kernwright.port.records import NOT_HIPCCS_CODE, Hazard, PortManifest, Renaming, Status, Step, Unresolved

_MEANINGS: dict[Status, str] = {
    "converted": "The source is converted, and hipcc has not accepted it.",
    "compiled": "hipcc accepts the port. Its results are not checked.",
    "verified": "hipcc accepts the port, and its results agree with the original's or the reference's.",
}


@dataclass(frozen=True)
class Outcome:
    """`files` gives each original's name in the output folder. The first step is the compile."""

    arch: str
    toolkit: str | None
    files: Mapping[str, str]
    renamings: Sequence[Renaming]
    unresolved: Sequence[Unresolved]
    hazards: Sequence[Hazard]
    steps: Sequence[Step]
    notes: Sequence[str]
    next_command: str | None = None
    # Where the files are, if not in the folder that was asked for.
    folder: Path | None = None

    @property
    def failed(self) -> bool:
        return bool(self.unresolved) or any(step.passed is False for step in self.steps)

    @property
    def status(self) -> Status:
        if not self.steps[0].passed:
            return "converted"
        runs = [
            step for step in self.steps[1:] if step.subject == "port" and NOT_HIPCCS_CODE not in step.message
        ]
        return "verified" if not self.failed and any(step.passed for step in runs) else "compiled"

    @property
    def _meaning(self) -> str:
        is_wrong = any(step.passed is False and step.subject != "original" for step in self.steps[1:])
        return (
            "hipcc accepts the port, and it fails a check."
            if is_wrong and self.status == "compiled"
            else _MEANINGS[self.status]
        )

    def manifest(self, checked_files: Mapping[str, str] | None = None) -> PortManifest:
        return PortManifest(
            status=self.status,
            arch=self.arch,
            toolkit=self.toolkit,
            files=self.files,
            mappings=tuple(self.renamings),
            unresolved=tuple(self.unresolved),
            hazards=tuple(self.hazards),
            proof=tuple(self.steps),
            notes=tuple(self.notes),
            next_command=self.next_command,
            checked_files=checked_files,
        )

    def summary(self) -> str:
        open_hazards = [hazard for hazard in self.hazards if not hazard.repair]
        lines = [f"{self.status}: {self._meaning}"]
        lines += [f"  {_verdict(step)}: {step.name}. {_indented(step.message)}" for step in self.steps]
        lines.append(
            f"{len(self.renamings)} mappings, {len(self.unresolved)} unresolved;"
            f" {len(self.hazards)} hazards, {len(open_hazards)} of them left to you."
        )
        lines += [f"  {item.file}:{item.line}: {item.message}" for item in self.unresolved[:10]]
        lines += [f"  {h.file}:{h.line}: {h.kind}: {h.message} {h.remedy}" for h in open_hazards[:10]]
        return "\n".join([*lines, *self.notes])

    def markdown(self) -> str:
        sections = [
            f"# CUDA to HIP: {self.status}",
            f"{self._meaning} Target: {self.arch}. Toolkit: {_cell(self.toolkit or 'none')}.",
            *map(_cell, self.notes),
            "## Checks",
            *(
                f"**{_verdict(step).capitalize()}: {step.name}.**\n\n{markdown.block(step.message)}"
                for step in self.steps
            ),
            _table(
                "Unresolved",
                ("Where", "What is wrong", "Tried"),
                ((f"{u.file}:{u.line}", u.message, ", ".join(u.tried)) for u in self.unresolved),
            ),
            _table(
                "Hazards",
                ("Where in the original", "Kind", "Hazard", "Repair made", "Remedy"),
                (
                    (f"{h.file}:{h.line}", h.kind, h.message, h.repair or "None.", h.remedy)
                    for h in self.hazards
                ),
            ),
            _table(
                "Mappings", ("CUDA", "HIP", "Evidence", "Caveat"), map(dataclasses.astuple, self.renamings)
            ),
            _table("Files", ("Original", "Port"), self.files.items()),
        ]
        sections += [f"## Next\n\n{markdown.block(self.next_command)}"] if self.next_command else []
        return "\n\n".join(sections) + "\n"


def _verdict(step: Step) -> str:
    return {True: "passed", False: "failed", None: "not done"}[step.passed]


def _indented(text: str) -> str:
    return text.replace("\n", "\n    ")


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(map(_cell, row)) + " |" for row in rows]
    head = f"| {' | '.join(heads)} |\n|{' --- |' * len(heads)}\n"
    return f"## {title}\n\n" + (head + "\n".join(lines) if lines else "None.")


def _cell(text: str) -> str:
    """Words that Markdown would take for emphasis or markup become code."""
    words = text.replace("`", "").split()
    is_code = ["|" not in word and any(mark in word for mark in ("__", "<", "*", "[")) for word in words]
    return markdown.text(" ".join(f"`{w}`" if code else w for w, code in zip(words, is_code, strict=True)))
