"""How to compile a case's source on another machine, and which machines then run it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from kernwright.build.result import BuildResult
from kernwright.errors import Unsupported
from kernwright.machine import Cpu, Target
from kernwright.targets.archs import NATIVE, capability_of, is_nvidia, isa_of
from kernwright.targets.flags import compile_flags
from kernwright.targets.libraries import KNOWN


@dataclass(frozen=True)
class Library:
    """`stem` is as after -l. `wheels` have it, where it came from a wheel that PyTorch does not bring."""

    name: str
    headers: tuple[str, ...]
    stem: str
    wheels: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    """`machine` and `features` are a CPU's, as `uname` and /proc/cpuinfo name them."""

    compiler: str
    arch: str
    flags: tuple[str, ...]
    libraries: tuple[Library, ...]
    machine: str = ""
    features: tuple[str, ...] = ()

    @property
    def rank(self) -> tuple[int, int]:
        """Of two that run on one machine, the higher uses more of it."""
        return capability_of(self.arch), len(self.features)


_WHEELS = {"scipy_openblas": ("scipy-openblas32",), "dnnl": ("onednn-cpu-gomp", "onednn-devel-cpu-gomp")}


def recipe_of(result: BuildResult, command: Sequence[str], text: str) -> Recipe:
    if result.target == "hip" and is_nvidia(result.arch):
        cause = f"{result.name} is HIP that was built for an NVIDIA GPU, which serves only to test it."
        raise Unsupported(cause, "Build it with --target cuda, or for an AMD architecture.")
    hardware = result.environment.hardware
    types = {tensor["dtype"] for tensor in result.problem["tensors"]}
    arch = (
        _named_cpu(hardware, text, types)
        if result.arch == NATIVE and isinstance(hardware, Cpu)
        else result.arch
    )
    flags = compile_flags(Target(result.target, arch, hardware))
    # A wheel of OpenBLAS has its own names for the functions.
    flags += [word for word in command if word.startswith("-D")]
    if result.target == "cuda" and arch[-1].isdigit():
        flags[flags.index(f"-arch={arch}")] = (
            f"-gencode=arch=compute_{arch[3:]},code=[{arch},compute_{arch[3:]}]"
        )
    compiler = {"cpu": "c++", "cuda": "nvcc", "hip": "hipcc"}[result.target]
    stems = [
        w.removeprefix("-l").removeprefix(":lib").partition(".so")[0] for w in command if w.startswith("-l")
    ]
    libraries = tuple(
        Library(name, known.headers, stem, _WHEELS.get(stem, ()))
        for stem, (name, known) in itertools.product(stems, KNOWN.items())
        if stem in known.stems
    )
    isa = isa_of(arch)
    return Recipe(
        compiler,
        arch,
        tuple(flags),
        libraries,
        isa.machine if isa else "",
        tuple(sorted(isa.features)) if isa else (),
    )


def _named_cpu(cpu: Cpu, text: str, types: set[str]) -> str:
    """`-march=native` would mean whatever builds the package. Extensions count if the source has them."""
    marks = {"int8": ("VNNI", "DOTPROD"), "i8mm": ("MATMUL_INT8",), "bf16": ("AVX512BF16", "FEATURE_BF16")}
    used = {kind for kind in cpu.dot_products if any(mark in text for mark in marks.get(kind, ()))}
    # Helpers mention bf16 whether or not a kernel has any.
    used -= set() if "bfloat16" in types else {"bf16"}
    if cpu.isa == "avx512" and "bf16" in used:
        return "avx512-bf16"
    if cpu.isa in ("avx2", "avx512") and "int8" in used:
        return f"{cpu.isa}-vnni"
    if cpu.isa == "neon" and used:
        return "+".join(["armv8.2-a", *sorted(kind.replace("int8", "dotprod") for kind in used)])
    return cpu.isa
