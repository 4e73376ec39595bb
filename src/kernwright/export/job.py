"""Write one form of some cases into a folder."""

from __future__ import annotations

import keyword
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from kernwright.build.job import require_writable
from kernwright.case import CaseFolder
from kernwright.errors import BadInput
from kernwright.export.cases import read_cases
from kernwright.export.cmake import cmake_project
from kernwright.export.package import kernels_folder, torch_project
from kernwright.export.solution import solutions
from kernwright.problem.names import c_identifier
from kernwright.records import to_plain

Form = Literal["torch", "kernels", "solution", "cmake"]

MANIFEST = "export.json"
# A package of such a name would hide what it needs, or take a namespace of PyTorch's.
_TAKEN = {
    "torch",
    "kernels",
    "kernwright",
    "setuptools",
    "build",
    "aten",
    "prim",
    "prims",
    "c10d",
    "quantized",
}


@dataclass(frozen=True)
class ExportedCase:
    name: str
    target: str
    arch: str
    has_backward: bool


@dataclass(frozen=True)
class Export:
    """`next_step` is a line that uses it."""

    form: str
    name: str
    cases: tuple[ExportedCase, ...]
    files: tuple[str, ...]
    next_step: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def export(
    places: Sequence[Path],
    form: str,
    out_dir: Path,
    name: str | None,
    version: str,
    force: bool,
    progress: Callable[[str], None],
) -> Export:
    if form not in get_args(Form):
        raise BadInput(f"--as is {form!r}.", f"Use one of: {', '.join(get_args(Form))}.")
    if not re.fullmatch(r"\d{1,9}(\.\d{1,9}){0,3}", version, re.ASCII):
        raise BadInput(f"--version is {version!r}.", "Give numbers with dots, such as 1.2.0.")
    name = _name(name, out_dir)
    require_writable(out_dir)
    folder = CaseFolder(out_dir, force)
    if folder.written_digests().keys() and MANIFEST not in folder.written_digests():
        raise BadInput(f"{out_dir} holds the results of another command.", "Give --out-dir another folder.")
    cases, place = read_cases(places), shlex.quote(str(out_dir if out_dir.is_absolute() else f"./{out_dir}"))
    if form == "torch":
        files, step = torch_project(name, version, cases), f"pip wheel --no-deps {place}"
    elif form == "kernels":
        files = kernels_folder(name, version, cases, progress)
        step = f"kernels.get_local_kernel(Path({str(out_dir)!r}))"
    elif form == "solution":
        files = solutions(cases)
        step = f"sol-execbench PROBLEM --solution {shlex.quote(str(out_dir / next(iter(files))))}"
    else:
        files, step = cmake_project(name, version, cases), f"cmake -S {place} -B build && cmake --build build"
    described = tuple(
        ExportedCase(c.name, c.kernel.kind, c.kernel.recipe.arch, "backward" in c.kernels) for c in cases
    )
    with folder.changing():
        for file, content in files.items():
            folder.write(file, content)
        folder.write_json(MANIFEST, {"form": form, "name": name, "cases": list(map(to_plain, described))})
        folder.drop_unwritten()
    warnings = tuple(warning for case in cases for warning in case.warnings)
    return Export(form, name, described, tuple(folder.written), step, tuple(folder.notes), warnings)


def _name(asked: str | None, out_dir: Path) -> str:
    name = asked.replace("-", "_") if asked else c_identifier(out_dir.resolve().name).strip("_")
    is_free = name not in _TAKEN | sys.stdlib_module_names and not keyword.iskeyword(name)
    if asked and not (is_free and re.fullmatch(r"[A-Za-z]\w*[A-Za-z0-9]", name, re.ASCII)):
        raise BadInput(
            f"--name is {asked!r}.", "Give letters, digits and underscores that no known module has."
        )
    return name if is_free and len(name) > 1 else f"{name}_ops".lstrip("_")
