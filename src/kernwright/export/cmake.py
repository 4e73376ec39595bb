"""`--as cmake`: a C library in which each kernel's entry points have names of their own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kernwright.errors import BadInput
from kernwright.export.cases import Exported
from kernwright.export.package import Files, templates
from kernwright.machine import SOURCE_SUFFIX

_ENTRY_POINTS = re.compile(r"\bsolve(?:_ex|_ex_double|_workspace_bytes)?\b")
_INCLUDE = re.compile(r"^#include <.*>$", re.MULTILINE)


def cmake_project(name: str, version: str, cases: Sequence[Exported]) -> Files:
    pairs = [(f"{c.name}_{stem}" if stem else c.name, k) for c in cases for stem, k in c.kernels.items()]
    if len(kernels := dict(pairs)) < len(pairs):
        raise BadInput("Two cases have one name, and C has no overloads.", "Name them: NAME=CASE.")
    files: Files = {}
    for own, kernel in kernels.items():
        suffix, entries = SOURCE_SUFFIX[kernel.kind], sorted(set(_ENTRY_POINTS.findall(kernel.header)))
        files[f"include/{name}/{own}.h"] = _ENTRY_POINTS.sub(rf"{own}_\g<0>", kernel.header)
        files[f"kernels/{own}{suffix}"] = kernel.text
        files[f"src/{own}{suffix}"] = templates.render(
            "named.cpp", name=own, suffix=suffix, includes=_INCLUDE.findall(kernel.text), entries=entries
        )
    libraries = {each.stem: each for kernel in kernels.values() for each in kernel.recipe.libraries}
    fields = {"name": name, "version": version, "kernels": kernels, "suffixes": SOURCE_SUFFIX}
    kinds = {kernel.kind for kernel in kernels.values()}
    files["CMakeLists.txt"] = templates.render("CMakeLists.txt", kinds=kinds, libraries=libraries, **fields)
    files[f"include/{name}.h"] = "#pragma once\n\n" + "".join(
        f'#include "{name}/{own}.h"\n' for own in kernels
    )
    return files
