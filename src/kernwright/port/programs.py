"""Builds and runs sources that have a `main`: with a device's compiler, or in the emulator."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernwright.machine import Target
from kernwright.port.preprocessor import ARCH
from kernwright.targets import TargetOptions, resolve
from kernwright.targets.commands import Command, Completed
from kernwright.targets.compiler import compile_cached
from kernwright.targets.emulated import build_emulated_program
from kernwright.targets.emulated_hip import HipBuild, HipUnit
from kernwright.targets.flags import arch_flags
from kernwright.targets.hosts import execute
from kernwright.targets.toolchains import Toolchain, host_compiler

RECORD = "kernwright.record"
# The orders in which the emulator runs a block's threads.
SHUFFLED, ASCENDING, DESCENDING = range(3)

_PROGRAM = "program"
_MOST_DATA_BYTES = 2**26
# The file `kernwright.order` picks the order of threads, so that one program serves for several.
# The clock starts at a fixed time, so that `srand(time(0))` gives the original and the port the same inputs.
# So does memory from malloc, which is filled with zeros.
_RECORDER = f"""
#include <malloc.h>
#include <stdio.h>
#include <time.h>
extern "C" time_t time(time_t* place) noexcept {{
  static time_t now = 1700000000;
  return place ? *place = now++ : now++;
}}
extern "C" void kernwright_emulator_record(const char*, unsigned);
__attribute__((constructor)) static void start() {{
  mallopt(M_PERTURB, 255);
  if (FILE* order = fopen("kernwright.order", "r")) kernwright_emulator_record("{RECORD}", fgetc(order));
}}
"""


@dataclass(frozen=True)
class Unit:
    name: str
    has_device_code: bool


@dataclass(frozen=True)
class Program:
    """`toolchain` is the device's, and None for an emulated program."""

    executable: Path
    toolchain: Toolchain | None = None

    def run(
        self, arguments: Sequence[str], data: Mapping[str, bytes], timeout: float, order: int | None = None
    ) -> Completed:
        """In a fresh folder that holds `data`. With `order`, an emulated program leaves a RECORD."""
        files = {**data, _PROGRAM: self.executable.read_bytes()}
        if order is not None:
            files["kernwright.order"] = bytes([order])
        command = Command((f"./{_PROGRAM}", *arguments), files, (RECORD,), timeout=timeout)
        return self.toolchain.execute(command) if self.toolchain else execute(command)


def compile_units(
    toolchain: Toolchain,
    target: Target,
    files: Mapping[str, bytes],
    units: Sequence[Unit],
    flags: Sequence[str] = (),
) -> dict[str, bytes]:
    """An object for each unit."""
    objects = {}
    for number, unit in enumerate(units):
        if unit.has_device_code:
            source, language = f"unit{target.suffix}", arch_flags(target)
        elif target.kind == "hip":
            source, language = (
                "unit.cpp",
                ("-x", "c" if unit.name.endswith(".c") else "c++", "-D__HIP_PLATFORM_AMD__"),
            )
        else:
            source, language = "unit.c" if unit.name.endswith(".c") else "unit.cpp", ()
        standard = () if unit.name.endswith(".c") and not unit.has_device_code else ("-std=c++17",)
        staged = _staged(files, unit, source)
        arguments = ["-O2", *standard, *language, *flags, "-c", source, "-o", "unit.o"]
        objects[f"unit{number}.o"] = compile_cached(
            toolchain, arguments, staged, "unit.o", subject=unit.name
        ).read_bytes()
    return objects


def link_program(
    toolchain: Toolchain, target: Target, objects: Mapping[str, bytes], libraries: Sequence[str]
) -> Program:
    arguments = [*arch_flags(target), *objects, "-o", _PROGRAM, *libraries]
    return Program(compile_cached(toolchain, arguments, objects, _PROGRAM, subject="the program"), toolchain)


def cuda_target() -> Target:
    """Where the original runs: on an NVIDIA GPU, or in the emulator as the preprocessor read it."""
    found = resolve(TargetOptions("cuda"))
    return found if found.execution == "native" else resolve(TargetOptions("cuda", ARCH))


def hip_units(files: Mapping[str, bytes], units: Sequence[Unit]) -> list[HipUnit]:
    return [_hip_unit(files, unit) for unit in units]


def _hip_unit(files: Mapping[str, bytes], unit: Unit) -> HipUnit:
    language = ["-x", "c"] if unit.name.endswith(".c") else ["-x", "c++", "-std=c++17"]
    flags = () if unit.has_device_code else (*language, "-D__HIP_PLATFORM_AMD__")
    source = "unit.hip" if unit.has_device_code else "unit.cpp"
    return HipUnit(_staged(files, unit, source), source, unit.name, flags, unit.has_device_code)


def _staged(files: Mapping[str, bytes], unit: Unit, source: str) -> dict[str, bytes]:
    """hipcc and nvcc hand file names to a shell, so ours is the only one on the command line."""
    staged = {f"source/{name}": data for name, data in files.items()}
    return staged | {source: os.fsencode(f'#include "source/{unit.name}"\n')}


def shipped_program(build: HipBuild, units: Sequence[HipUnit]) -> Program:
    """What hipcc compiled, in the emulator. Raises Unsupported for what that cannot run."""
    recorder = HipUnit(
        {"recorder.cpp": _RECORDER.encode()}, "recorder.cpp", "a recorder", ("-x", "c++"), False
    )
    return Program(build.program([*units, recorder]))


def c_object(files: Mapping[str, bytes], name: str) -> bytes:
    """For an emulated program."""
    arguments = ["-O1", "-w", "-fPIC", "-ffp-contract=off", "-x", "c", "-c", "unit.c", "-o", "unit.o"]
    staged = _staged(files, Unit(name, False), "unit.c")
    return compile_cached(host_compiler(), arguments, staged, "unit.o", subject=name).read_bytes()


def emulated_program(texts: Sequence[str], target: Target, objects: Sequence[bytes] = ()) -> Program:
    """`texts` are translated units. Raises Unsupported for what the emulator cannot run."""
    return Program(build_emulated_program([*texts, _RECORDER], target, objects))


def data_files(folder: Path, words: Iterable[str]) -> dict[str, bytes]:
    """What a program may read: the files in its folder that these words name, and its `data` folder."""
    files, total = {}, 0
    names = (Path(word) for word in sorted(set(words)))
    named = [folder / name for name in names if not name.is_absolute() and ".." not in name.parts]
    for path in filter(os.path.isfile, dict.fromkeys([*named, *sorted(folder.glob("data/**/*"))])):
        if total + path.stat().st_size <= _MOST_DATA_BYTES:
            total += path.stat().st_size
            files[path.relative_to(folder).as_posix()] = path.read_bytes()
    return files
