"""Writes converted text: as a tree like the original's, or as one file for a case."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernwright.cxx import Edit, apply_edits
from kernwright.port.conversion import Conversion
from kernwright.port.extensions import ROCM_MACRO, stand_in
from kernwright.port.file_hazards import inline_ptx
from kernwright.port.names import TORCH_HEADER
from kernwright.port.preprocessor import version_macros
from kernwright.port.project import File, Project
from kernwright.port.slicing import sliced
from kernwright.port.syntax import CudaSource
from kernwright.port.wrappers import compat_text

KERNEL = "kernel.hip"

_COMPAT = "cuda_compat.h"
_RUNTIME = "#include <hip/hip_runtime.h>\n"


@dataclass(frozen=True)
class Tree:
    """The converted files by name, and the name that each original has among them."""

    contents: Mapping[str, bytes]
    names: Mapping[File, str]


def bindings(code: CudaSource) -> list[int]:
    """The macros whose bodies offer functions to Python, and a project's own wrappers of them."""
    pattern = re.compile(r"PYBIND11_MODULE|(STABLE_)?TORCH_LIBRARY\w*")
    return [index for index, token in enumerate(code.tokens) if pattern.fullmatch(token.text)]


def uses_torch(project: Project) -> bool:
    return any(TORCH_HEADER.match(i.name) for file in project.files.values() for i in file.code.includes())


def render_tree(conversion: Conversion, main: File | None) -> Tree:
    """It builds with no flags: includes that needed -I become relative, and -D becomes #define."""
    project = conversion.project
    names: dict[File, str] = {main: KERNEL} if main else {}
    for file in project.files.values():
        name = re.sub(r'["\\\n]', "_", re.sub(r"\.cu$", ".hip" if conversion.is_hip else ".cu", file.name))
        while file not in names and name in (*names.values(), _COMPAT, "kernel_original.cu"):
            name = "_".join(posixpath.splitext(name))
        names.setdefault(file, name)
    # C cannot read the shared wrappers, so a file that may be read as C holds its own.
    in_c = {file for unit in project.units if unit.is_c for file in project.reached_from(unit)}
    in_c = {file for file in in_c if conversion.parts[file] == {"openmp"}}
    needing = [file for file, parts in conversion.parts.items() if parts and file not in in_c]
    wrappers = compat_text({part for parts in conversion.parts.values() for part in parts})
    is_inline = needing == [main]
    contents = (
        {_COMPAT: f"#pragma once\n{_RUNTIME}\n{wrappers}".encode()} if needing and not is_inline else {}
    )
    for file, name in names.items():
        folder = posixpath.dirname(name) or "."
        edits = list(conversion.edits[file])
        quoted = {each.index: posixpath.normpath(each.name) for each in file.code.includes() if each.quoted}
        for index, header in file.includes.items():
            if (relative := posixpath.relpath(names[project.files[header]], folder)) != quoted.get(index):
                edits.append(file.code.replace(file.code.directive_at(index - 2)[2:], f'"{relative}"'))
        preamble = _defines(project.units.get(file, ()))
        if file in in_c:
            preamble += compat_text(conversion.parts[file])
        elif file in needing:
            preamble += (
                f"{_RUNTIME}\n{wrappers}\n"
                if is_inline
                else f'#include "{posixpath.relpath(_COMPAT, folder)}"\n'
            )
        elif conversion.is_hip and file.has_device_code and not _starts_with_runtime(file, edits):
            preamble += _RUNTIME
        contents[name] = apply_edits(file.code.text, [_prefix(file, preamble), *edits]).encode(
            file.encoding, "surrogateescape"
        )
    return Tree(contents, names)


def render_whole(
    conversion: Conversion, units: Sequence[File], epilogue: str = "", stands_in: bool = True
) -> bytes:
    """The units and their headers as one file. With `stands_in`, it needs no PyTorch."""
    project = conversion.project
    reached = [file for unit in units for file in project.reached_from(unit)]
    first = units[0]
    defines = list(dict.fromkeys(define for unit in units for define in project.units.get(unit, ())))
    if uses_torch(project):
        defines += [*[ROCM_MACRO] * conversion.is_hip, *version_macros() * stands_in]
    preamble = _defines(defines)
    if conversion.is_hip:
        wrappers = compat_text({part for file in reached for part in conversion.parts[file]})
        if wrappers or uses_torch(project) or not _starts_with_runtime(first, conversion.edits[first]):
            preamble += _RUNTIME + f"\n{wrappers}\n" * bool(wrappers)
    if uses_torch(project) and stands_in:
        preamble += stand_in(conversion.is_hip)
    joiner = _Joiner(conversion, stands_in)
    texts = [joiner.text(unit, _prefix(unit, preamble * (unit is first)), False) for unit in units]
    text = _line_ends(first, "\n").join(texts) + _line_ends(first, epilogue)
    return text.encode(first.encoding, "surrogateescape")


def reached_part(whole: bytes, root: str, is_hip: bool) -> bytes:
    """Of a whole file, what the function `root` reaches."""
    text = sliced(whole.decode("utf-8-sig", "surrogateescape"), root, is_hip)
    code = CudaSource(text)
    if is_hip and (places := inline_ptx(code)):
        ends = {index: code.partner(index + 1 + (code.at(index + 1) != "(")) for index in places}
        edits = [code.replace(range(i, end + 1), "kw_inline_ptx()") for i, end in ends.items() if end]
        text = f"{_RUNTIME}{compat_text(['ptx'])}\n{apply_edits(text, edits)}"
    return text.encode(errors="surrogateescape")


class _Joiner:
    def __init__(self, conversion: Conversion, stands_in: bool) -> None:
        self.project, self.conversion, self.stands_in = conversion.project, conversion, stands_in
        self.settled: set[File] = set()  # written once, where no #if can skip them
        self.open: list[File] = []

    def text(self, file: File, prefix: Edit, is_conditional: bool) -> str:
        self.open.append(file)
        # The conversion's edits inside what is replaced here are dropped.
        edits = [prefix, *self._edits(file, is_conditional), *self.conversion.edits[file]]
        self.open.pop()
        return apply_edits(file.code.text, edits)

    def _edits(self, file: File, is_conditional: bool) -> Iterator[Edit]:
        code = file.code
        for index, header in sorted(file.includes.items()):
            may_skip = is_conditional or any(index in b.body and not b.is_guard for b in code.branches)
            yield code.replace(
                code.directive_at(index - 2), self._header(self.project.files[header], may_skip)
            )
        for include in code.includes():
            is_torchs = include.name == "Python.h" or (self.stands_in and TORCH_HEADER.match(include.name))
            if is_torchs and include.index not in file.includes:
                directive = range(include.index - 2, include.index + 1)
                yield code.replace(directive, f"// {include.name} is stood in for above.")
        for index in _pragma_once(file):
            yield code.replace(range(index - 2, index + 1), "")
        for index in bindings(code):
            if not code.tokens[index].directive and (body := code.body_after(index)):
                yield code.replace(
                    range(index, body.stop), f"// {code.at(index)} is left out: solve takes its place."
                )

    def _header(self, header: File, is_conditional: bool) -> str:
        if header in self.settled or header in self.open:
            return f"// {_in_comment(header.name)} is above."
        is_once = bool(_pragma_once(header))
        if not is_conditional and (
            is_once or any(b.is_guard and b.directive.start == 0 for b in header.code.branches)
        ):
            self.settled.add(header)
        text = self.text(header, Edit(0, 0, ""), is_conditional).rstrip()
        if is_once:
            guard = "KW_ONCE_" + re.sub(r"\W", "_", header.name, flags=re.ASCII)
            text = f"#ifndef {guard}\n#define {guard}\n{text}\n#endif"
        return f"// Start of {_in_comment(header.name)}\n{text}\n// End of {_in_comment(header.name)}"


def _in_comment(name: str) -> str:
    """A line break would end the comment, and a backslash or a trigraph would extend it."""
    return re.sub(r"[^\S ]|[\\?]", "_", name)


def _pragma_once(file: File) -> list[int]:
    return [index for index in file.code.find("once") if file.code.at(index - 1) == "pragma"]


def _defines(defines: Sequence[str]) -> str:
    pairs = (define.partition("=") for define in defines)
    return "".join(
        f"#ifndef {name.partition('(')[0]}\n#define {name} {value if equals else 1}\n#endif\n"
        for name, equals, value in pairs
    )


def _starts_with_runtime(file: File, edits: Sequence[Edit]) -> bool:
    """nvcc includes its runtime unasked, and hipcc does not."""
    replaced = {edit.start: edit.text for edit in edits}
    for place, include in enumerate(file.code.includes()):
        text = replaced.get(file.code.tokens[include.index].start)
        if include.index != 3 * place + 2 or include.index in file.includes or text:
            return include.index == 3 * place + 2 and text == "<hip/hip_runtime.h>"
    return False


def _prefix(file: File, text: str) -> Edit:
    """After an opening comment, unless that comment belongs to the code under it."""
    tokens = file.code.tokens
    start = tokens[0].start if tokens and tokens[0].directive else 0
    return Edit(start, start, _line_ends(file, text))


def _line_ends(file: File, text: str) -> str:
    return text.replace("\n", "\r\n") if "\r\n" in file.code.text else text
