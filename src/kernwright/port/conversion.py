"""From a project to the edits that make it HIP, with what is known of each."""

from __future__ import annotations

import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kernwright.cxx import Edit
from kernwright.machine import Gpu, Target
from kernwright.port.file_hazards import cudas_branches
from kernwright.port.hazards import Review
from kernwright.port.mapping import Decision, decide
from kernwright.port.names import TORCH_HEADER, Use, find_uses
from kernwright.port.project import File, Project
from kernwright.port.records import Hazard, Renaming, Unresolved
from kernwright.port.tables import Entry, Table, torch_table
from kernwright.targets.toolchains import Toolchain

_MOVED_HEADERS = {
    "THC/THCAtomics.cuh": "ATen/cuda/Atomic.cuh",
    "THC/THCDeviceUtils.cuh": "ATen/cuda/DeviceUtils.cuh",
}
_UNDECLARED = re.compile(
    r"^(?P<file>[^:\n]+):(?P<line>\d+):\d+: (?:fatal )?error: (?P<complaint>(?:use of undeclared identifier "
    r"|unknown type name |no (?:member|type|template) named |no matching function for call to "
    r"|reference to __\w+ function |(?='[^']+' file not found))'(?P<name>[^']+)'[^;\n]*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Conversion:
    """`parts` are the compatibility wrappers that each file needs."""

    project: Project
    edits: Mapping[File, Sequence[Edit]]
    parts: Mapping[File, set[str]]
    uses: Sequence[Use]
    decisions: Mapping[str, Decision]
    hazards: Sequence[Hazard]
    is_hip: bool = True

    @classmethod
    def unchanged(cls, project: Project) -> Conversion:
        files = project.files.values()
        return cls(
            project, dict.fromkeys(files, ()), {file: set() for file in files}, (), {}, (), is_hip=False
        )

    @property
    def renamings(self) -> list[Renaming]:
        decisions = self.decisions.values()
        return [
            d.renaming for d in decisions if d.renaming and (d.parts or d.renaming.hip != d.renaming.cuda)
        ]

    def with_cudas_branches(self) -> Conversion | None:
        """The port of the very branches that nvcc compiles. None if that is the same."""
        findings = [finding for file in self.edits for finding in cudas_branches(file)]
        if not findings:
            return None
        edits = {file: list(own) for file, own in self.edits.items()}
        parts = {file: set(own) for file, own in self.parts.items()}
        for finding in findings:
            assert finding.edit is not None
            edits[finding.file] = [e for e in edits[finding.file] if e.start != finding.edit.start]
            edits[finding.file].append(finding.edit)
            parts[finding.file] |= {"arch"} if finding.hazard.kind == "cuda_arch" else set()
        repaired = {(f.hazard.kind, f.hazard.file, f.hazard.line): f.hazard for f in findings}
        hazards = [repaired.pop((h.kind, h.file, h.line), h) for h in self.hazards]
        return replace(self, edits=edits, parts=parts, hazards=[*hazards, *repaired.values()])

    def renaming_own(self, name: str, other: str) -> Conversion:
        edits = {
            file: [
                *edits,
                *(file.code.replace(range(index, index + 1), other) for index in file.code.find(name)),
            ]
            for file, edits in self.edits.items()
        }
        return replace(self, edits=edits)

    def unresolved(
        self, diagnostics: str | None, compiled: str | None = None
    ) -> tuple[list[Unresolved], list[Hazard]]:
        """The names that stop the port, and a hazard for each file that has more in code that is skipped.

        `diagnostics` are hipcc's: empty if it accepted the port, and None if it did not run.
        `compiled` is the text that it was given, where that is only a part of the port.
        """
        unresolved: dict[str, Unresolved] = {}
        skipped: dict[File, list[Use]] = defaultdict(list)
        for use in self.uses:
            decision = self.decisions[use.name]
            if not decision.lack or use.name in unresolved:
                continue
            spelt = decision.renaming.hip if decision.renaming else use.name
            if compiled is not None and spelt not in compiled:
                continue
            is_rejected = any(f"'{part}'" in (diagnostics or "") for part in spelt.split("::"))
            if is_rejected or (not use.is_conditional and diagnostics != ""):
                kind = "missing_in_toolkit" if decision.renaming else "no_evidence"
                message = f"{use.name}: {decision.lack}"
                unresolved[use.name] = Unresolved(
                    kind, use.file.name, use.line, message, use.name, decision.tried
                )
            else:
                skipped[use.file].append(use)
        unresolved = {item.symbol: item for item in self._undeclared(diagnostics or "")} | unresolved
        hazards = []
        for file, uses in skipped.items():
            if names := [name for name in dict.fromkeys(use.name for use in uses) if name not in unresolved]:
                listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
                message = f"Code that this build seems to skip uses names that the toolkit lacks: {listed}."
                line = min(use.line for use in uses if use.name in names)
                hazards.append(
                    Hazard(
                        "skipped_code", file.name, line, message, "Port again with the -D that enables it."
                    )
                )
        return list(unresolved.values()), hazards

    def _undeclared(self, diagnostics: str) -> Iterator[Unresolved]:
        """Whatever else hipcc misses: an intrinsic, an overload, a header, or a field of a HIP struct."""
        originals = {d.renaming.hip: name for name, d in self.decisions.items() if d.renaming}
        for found in _UNDECLARED.finditer(diagnostics):
            name = originals.get(found["name"], found["name"])
            places = [(file, index) for file in self.edits for index in file.code.find(name)[:1]]
            places += [(use.file, use.span.start) for use in self.uses if use.name == name]
            file, line = found["file"].removeprefix("./").removeprefix("source/"), int(found["line"])
            if places:
                file, line = places[0][0].name, places[0][0].code.tokens[places[0][1]].line
            if not (name in self.decisions and self.decisions[name].lack):
                yield Unresolved(
                    "no_evidence", file, line, f"{name}: hipcc says: {found['complaint']}.", name, (name,)
                )


def convert(project: Project, tables: Sequence[Table], hipcc: Toolchain | None, target: Target) -> Conversion:
    """Branches on the platform and on the architecture stay as they are: see `with_cudas_branches`."""
    assert isinstance(target.hardware, Gpu)
    uses = find_uses(project, ChainMap(*map(dict, tables)))
    decisions = decide(uses, tables, hipcc, target.arch)
    edits: dict[File, list[Edit]] = {file: [] for file in project.files.values()}
    parts: dict[File, set[str]] = {file: set() for file in edits}
    for use in uses:
        if renaming := decisions[use.name].renaming:
            edits[use.file].append(
                use.file.code.replace(use.span, f"<{renaming.hip}>" if use.is_header else renaming.hip)
            )
            parts[use.file].update(decisions[use.name].parts)
    has_halves = any(re.search("half|bfloat16", t.text) for file in edits for t in file.code.tokens)
    for file in edits:
        edits[file] += _chevrons(file)
        for index in _dispatched_types(file):
            edits[file].append(file.code.replace(range(index, index + 1), "scalar_type"))
            why = "Newer PyTorch dispatches only on the scalar type."
            decisions["type()"] = Decision(Renaming("type()", "scalar_type()", "PyTorch's own macros", why))
        if has_halves and file.code.find("atomicAdd"):
            parts[file].add("half_atomics")
        calls = file.code.find("cudaStreamWaitEvent", "cudaEventCreate")
        if any(len(file.code.arguments(index + 1)) == 2 for index in calls):
            parts[file].add("overloads")
        for include in file.code.includes():
            entry = torch_table().get(_MOVED_HEADERS.get(include.name, include.name))
            if include.name in _MOVED_HEADERS:
                entry = entry or Entry(_MOVED_HEADERS[include.name], "PyTorch's header forwards to it")
            if TORCH_HEADER.match(include.name) and entry:
                decisions[include.name] = Decision(
                    Renaming(include.name, entry.hip, entry.source, "Needs PyTorch for ROCm.")
                )
                edits[file].append(
                    file.code.replace(range(include.index, include.index + 1), f"<{entry.hip}>")
                )
    findings = Review(project, uses, target.hardware.shared_bytes_per_block).findings()
    for finding in findings:
        if finding.edit:
            edits[finding.file].append(finding.edit)
    hazards = list(dict.fromkeys(finding.hazard for finding in findings))
    return Conversion(project, edits, parts, uses, decisions, hazards)


def _dispatched_types(file: File) -> Iterator[int]:
    """The `type` of each `AT_DISPATCH_...(tensor.type(), ...)`."""
    code = file.code
    for index, token in enumerate(code.tokens):
        if token.text.startswith("AT_DISPATCH_") and code.at(index + 1) == "(":
            spans = code.arguments(index + 1)
            yield from (span[-3] for span in spans if [*map(code.at, span[-4:])] == [".", "type", "(", ")"])


def _chevrons(file: File) -> Iterator[Edit]:
    """nvcc takes `<< <` and `>> >`, as some editors write them. clang does not."""
    code = file.code
    for launch in code.launches():
        for start in (launch.kernel.stop, launch.configuration[-1].stop if launch.configuration else 0):
            span = range(start, start + (2 if code.at(start) == "<<" else 3))
            if (spelt := code.spell(span)).replace(" ", "") in ("<<<", ">>>") and " " in spelt:
                yield code.replace(span, spelt.replace(" ", ""))
