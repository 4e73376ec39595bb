"""What a PyTorch extension is compiled against: a stand-in to run it, and the installed PyTorch's headers."""

from __future__ import annotations

import importlib.util
import re
import sysconfig
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from kernwright.machine import Target
from kernwright.port.records import Step
from kernwright.port.tables import torch_table
from kernwright.port.wrappers import dialect_text
from kernwright.targets.cache import build_cache, digest
from kernwright.targets.commands import Command
from kernwright.targets.compiler import short_diagnostics
from kernwright.targets.flags import arch_flags
from kernwright.targets.toolchains import Toolchain

# PyTorch's extension builder defines it for every ROCm build, and its own headers ask for it.
ROCM_MACRO = "USE_ROCM"

_SOURCE = "extension.hip"
_GPU_HEADER = re.compile(r'#\s*include\s*[<"]((?:c10|ATen)/(?:cuda|hip)/[\w/.]+)[>"]')
_LIBRARY_HEADER = re.compile(r"#\s*include\s*<(?:hip|cu|roc)(?:blas|sparse|solver|dss)[^>]*>")
# PyTorch's complex numbers convert to rocThrust's, which a machine without PyTorch for ROCm need not have.
_THRUST_COMPLEX = b"""#pragma once
#include <complex>
namespace thrust {
using namespace std;
template <class T> struct complex : std::complex<T> {
  using std::complex<T>::complex;
  complex(const std::complex<T>&);
};
}
"""
_HANDLES = ("hipblas", "hipblasLt", "hipsparse", "hipsolver", "hipsolverDn")


def stand_in(is_hip: bool) -> str:
    headers = ["hip/hip_fp16.h"] if is_hip else ["cuda_fp16.h", "cuda_bf16.h"]
    includes = "".join(f"#include <{header}>\n" for header in headers)
    return f"{includes}{dialect_text('torch_stable', is_hip)}{''.join(_dispatch_macros())}\n"


def _dispatch_macros() -> Iterator[str]:
    """Each set of types, alone and with up to three more."""
    for types in (
        "FLOATING_TYPES",
        "INTEGRAL_TYPES",
        "ALL_TYPES",
        "REDUCED_FLOATING_TYPES",
        "FLOATING_TYPES_AND_HALF",
    ):
        for count in range(1 if types.startswith("RED") or types.endswith("HALF") else 4):
            name = types + ("", "_AND", "_AND2", "_AND3")[count]
            more = "".join(f"{letter}, " for letter in "ABC"[:count])
            if count:
                cases = "".join(f" AT_DISPATCH_CASE({letter}, __VA_ARGS__)" for letter in "ABC"[:count])
                cases = f"AT_DISPATCH_CASE_{types}(__VA_ARGS__){cases}"
                yield f"#define AT_DISPATCH_CASE_{name}({more}...) {cases}\n"
            switch = f"AT_DISPATCH_SWITCH(element, name, AT_DISPATCH_CASE_{name}({more}__VA_ARGS__))"
            yield f"#define AT_DISPATCH_{name}({more}element, name, ...) {switch}\n"


def check_against_torch(text: bytes, hipcc: Toolchain, target: Target) -> Step:
    """The host's side of `text`, which includes PyTorch's own headers."""
    name = f"compile the host side against PyTorch {metadata.version('torch')}"
    if hipcc.remote:
        return Step(name, None, "PyTorch's headers are here, and hipcc is on another machine.", "build")
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    root = Path(spec.origin).parent / "include"
    is_rocm = (root / "c10/hip").exists()
    files = {_SOURCE: text, **({} if is_rocm else _gpu_headers(text.decode("latin-1"), root))}
    folders = ["gpu", root, root / "torch/csrc/api/include", sysconfig.get_path("include")]
    argv = [*hipcc.program, "-std=c++17", *arch_flags(target), "--cuda-host-only", "-fsyntax-only", "-w"]
    argv += ["-ferror-limit=0", "-DTORCH_EXTENSION_NAME=extension", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    # hipcc hands its arguments to a shell, and the compiler reads these folders without one.
    command = Command((*argv, _SOURCE), files, (), {"CPATH": ":".join(map(str, folders))}, 600)

    def make() -> Mapping[str, bytes]:
        done = hipcc.execute(command)
        return {"log": (done.output or "It did not finish.").encode() if done.status else b""}

    key = digest(hipcc.version, name, repr(command))
    log = (build_cache().get(key, make) / "log").read_text(errors="replace")
    own = re.search(rf"^{_SOURCE}:\d+:\d+: (fatal )?error.*", log, re.MULTILINE)
    if own and ("file not found" not in own[0] or "Python.h" not in own[0]):
        return Step(name, False, f"hipcc rejects it:\n{short_diagnostics(log[own.start() :])}", "build")
    if log:
        return Step(name, None, f"hipcc rejects PyTorch's own headers:\n{short_diagnostics(log)}", "build")
    renamed = " This PyTorch is not for ROCm, so its headers for CUDA were renamed." * (not is_rocm)
    return Step(name, True, f"hipcc accepts it.{renamed}", "build")


def _gpu_headers(text: str, root: Path) -> dict[str, bytes]:
    """As PyTorch's ROCm build makes them, by its own table. The libraries' handles are left opaque."""
    table = torch_table()
    originals = {entry.hip: name for name, entry in table.items() if name.startswith(("c10/", "ATen/"))}
    handles = "".join(
        f"typedef void* {library}Handle_t; typedef int {library}Status_t; " for library in _HANDLES
    )
    files, pending = {"gpu/thrust/complex.h": _THRUST_COMPLEX}, _GPU_HEADER.findall(text)
    pending.append("torch/csrc/stable/macros.h")
    for name in pending:
        original = originals.get(name, name.replace("/hip/", "/cuda/").replace("HIP", "CUDA"))
        if f"gpu/{name}" in files or not (root / original).is_file():
            continue
        content = f"#include <{original}>\n"
        if name == original:
            content = _LIBRARY_HEADER.sub(handles, (root / original).read_text(errors="replace"))
            content = re.sub(
                r"(?<![\w/])\w+(\.h(?=>))?",
                lambda word: table[word[0]].hip if word[0] in table else word[0],
                content,
            )
        files[f"gpu/{name}"] = content.encode()
        pending += _GPU_HEADER.findall(content)
    return files
