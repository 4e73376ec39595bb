"""What the C++ preprocessor makes of a source: which branches it keeps, and the text with macros expanded."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from kernwright.cxx import Edit, Include, apply_edits
from kernwright.port.syntax import CudaSource
from kernwright.targets.commands import Command
from kernwright.targets.toolchains import host_compiler

ARCH = "sm_80"
# What the toolkits' compilers and headers define and sources ask about, in both passes and in the device's.
_CUDA = "__CUDACC__ __NVCC__ __DRIVER_TYPES_H__ __CUDA_RUNTIME_H__ CUDART_VERSION=12000 CUDA_VERSION=12000"
_CUDA += " __CUDACC_VER_MAJOR__=12 __CUDACC_VER_MINOR__=0 CUB_VERSION=200700"
_HIP = "__HIPCC__ __HIP__ __HIP_PLATFORM_AMD__ HIP_INCLUDE_HIP_DRIVER_TYPES_H HIP_INCLUDE_HIP_HIP_RUNTIME_H"
_ON_DEVICE = {False: "__CUDA_ARCH__=800", True: "__HIP_DEVICE_COMPILE__ __AMDGCN__"}
_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "else", "endif")


@dataclass(frozen=True)
class Input:
    """`includes` gives the number of the input that a header's token names. Other headers are left out."""

    code: CudaSource
    includes: Mapping[int, int]


@dataclass(frozen=True)
class Expansion:
    """`places` has the input's number and line for each line of `code`, from line 1.

    `taken` are the branches that were kept, as the input's number and the branch's first token. `headers` are
    what each `#include MACRO` came to, by the input's number and the macro's token.
    """

    code: CudaSource
    places: Sequence[tuple[int, int]]
    taken: frozenset[tuple[int, int]]
    headers: Sequence[tuple[int, Include]]

    def place(self, index: int) -> tuple[int, int]:
        return self.places[self.code.tokens[index].line - 1]

    def skipped(self, number: int, code: CudaSource) -> set[int]:
        """The tokens of an input that lie in branches which were not kept."""
        dead = (branch for branch in code.branches if (number, branch.directive.start) not in self.taken)
        return {index for branch in dead for index in branch.body}


@functools.cache
def version_macros() -> tuple[str, ...]:
    """Those of the installed PyTorch."""
    major, minor = metadata.version("torch").split(".")[:2]
    return f"TORCH_VERSION_MAJOR={major}", f"TORCH_VERSION_MINOR={minor}"


def expand(inputs: Sequence[Input], defines: Sequence[str], is_hip: bool, on_device: bool) -> Expansion:
    """Of the first input, in one of the compiler's two passes."""
    own = (_HIP if is_hip else _CUDA).split() + _ON_DEVICE[is_hip].split() * on_device
    texts = tuple(_marked(source, number) for number, source in enumerate(inputs))
    lines, places, taken, place = [], [], set(), (-1, 0)
    headers = []
    for line in _preprocessed(texts, (*own, *defines)).split("\n"):
        if marker := re.match(r'# (\d+) "(?:(?:\./)?(\d+)\.cpp")?', line):
            place = int(marker[2] or -1), int(marker[1])
            continue
        if branch := re.match(r"\s*#pragma kw_taken (\d+) (\d+)", line):
            taken.add((int(branch[1]), int(branch[2])))
        elif named := re.match(r'\s*kw_include (\d+) (\d+) *(["<]?)(.*?)[">]?\s*$', line):
            headers += [(int(named[1]), Include(int(named[2]), named[4], named[3] == '"'))] * bool(named[3])
        elif place[0] >= 0 and line.strip() and not line.lstrip().startswith("#"):
            lines.append(line)
            places.append(place)
        place = place[0], place[1] + 1
    return Expansion(CudaSource("\n".join(lines)), places, frozenset(taken), headers)


def _marked(source: Input, number: int) -> str:
    code, edits = source.code, []
    for start in code.find("#"):
        token, word = code.tokens[start], code.at(start + 1)
        if token.directive != token.line:
            continue
        directive = code.directive_at(start)
        header = f'"{source.includes[start + 2]}.cpp"' if start + 2 in source.includes else None
        if start + 2 in code.computed_includes:
            # The macro is expanded as ordinary text too, to tell what it names this time.
            text = f"kw_include {number} {start + 2} {code.spell(directive[2:])}\n"
            text += f"#include {header}\n" if header else ""
            edits.append(code.replace(directive, f"{text}#line {code.tokens[directive[-1]].line + 1}"))
        elif word == "include" and header:
            edits.append(code.replace(directive[2:3], header))
        elif word in ("include", "include_next", "import", "error", "warning", "line"):
            edits.append(Edit(token.start, token.end, "//"))
        elif word in _CONDITIONALS:
            # A branch that is skipped skips its #line too, so each arm and each #endif has one.
            last = code.tokens[directive[-1]]
            edits.append(
                Edit(last.end, last.end, f"\n#pragma kw_taken {number} {start}\n#line {last.line}\n")
            )
    return apply_edits(code.text, edits) + f"\n// {number}\n"  # #pragma once takes equal files for one


@functools.lru_cache(maxsize=16)
def _preprocessed(texts: tuple[str, ...], defines: tuple[str, ...]) -> str:
    """An error, such as a condition on a macro of a header that was left out, does not stop it."""
    compiler = host_compiler()
    flags = [
        "-E",
        "-w",
        "-std=gnu++17",
        "-imacros",
        "limits.h",
        "-imacros",
        "cstddef",
        *(f"-D{define}" for define in defines),
    ]
    files = {f"{number}.cpp": text.encode(errors="surrogateescape") for number, text in enumerate(texts)}
    return compiler.execute(Command((*compiler.program, *flags, "0.cpp"), files)).stdout
