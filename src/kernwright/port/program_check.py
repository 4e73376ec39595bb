"""Compiles a converted tree and, where it has a `main`, runs it beside the original."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernwright.errors import CompileFailed, MissingTool, Unsupported
from kernwright.files import write_atomic
from kernwright.machine import Gpu, Target
from kernwright.port.comparison import compare
from kernwright.port.conversion import Conversion
from kernwright.port.programs import (
    SHUFFLED,
    Program,
    Unit,
    c_object,
    compile_units,
    cuda_target,
    data_files,
    emulated_program,
    hip_units,
    link_program,
    shipped_program,
)
from kernwright.port.project import File, Project
from kernwright.port.records import NOT_HIPCCS_CODE, SAME_ROUNDING, Step
from kernwright.port.rendering import Tree, render_tree, render_whole, uses_torch
from kernwright.targets import emulator
from kernwright.targets.commands import Completed
from kernwright.targets.compiler import Rejected
from kernwright.targets.emulated_hip import HipBuild, HipUnit, same_rounding
from kernwright.targets.emulator.reports import REFUSAL
from kernwright.targets.toolchains import Toolchain, compiler_for

_SHORTEST_PHRASE = 6
_LIBRARIES = ("blas", "sparse", "rand", "fft", "solver")


@dataclass(frozen=True)
class Running:
    arguments: tuple[str, ...] = ()
    timeout: float = 120


def count_mains(project: Project) -> int:
    return len({project.unit_of(file) for file, _ in project.definitions("main")})


def compile_tree(
    conversion: Conversion, tree: Tree, hipcc: Toolchain, target: Target
) -> tuple[str, Program | None]:
    """Raises CompileFailed. Says how far it got, and gives the program where the units make one."""
    project, build = conversion.project, HipBuild(hipcc, target)
    units = _units(conversion, tree)
    if target.execution == "emulator" or uses_torch(project):
        # These are the first steps of a run in the emulator.
        for number, unit in enumerate(_hip_units(conversion, tree)):
            if unit.has_device_code:
                build.device_object(unit)
            build.host_object(unit, number)
        return "hipcc accepts it.", None
    objects = compile_units(hipcc, target, tree.contents, units)
    if count_mains(project) != 1:
        return "hipcc accepts it.", None
    try:
        return "hipcc compiles and links it.", link_program(
            hipcc, target, objects, _libraries(project, "hip")
        )
    except Rejected as error:
        missing = re.findall(r"undefined (?:reference to|symbol:) [`']?(\w+)", error.diagnostics)
        if not missing or any(name.startswith(("hip", "cu", "__")) for name in missing):
            raise
        return (
            f"hipcc compiles it. It is not linked: nothing given defines {missing[0]}.",
            None,
        )


def _units(conversion: Conversion, tree: Tree) -> list[Unit]:
    project = conversion.project

    def needs_hip(unit: File) -> bool:
        parts = {part for file in project.reached_from(unit) for part in conversion.parts[file]}
        return project.is_for_device(unit) or bool(parts - {"openmp"} if unit.is_c else parts)

    return [Unit(tree.names[unit], needs_hip(unit)) for unit in project.units]


def _hip_units(conversion: Conversion, tree: Tree) -> list[HipUnit]:
    if not uses_torch(conversion.project):
        return hip_units(tree.contents, _units(conversion, tree))
    wholes = {tree.names[unit]: render_whole(conversion, [unit]) for unit in conversion.project.units}
    return [unit for name, text in wholes.items() for unit in hip_units({name: text}, [Unit(name, True)])]


def _libraries(project: Project, prefix: str) -> list[str]:
    headers = [include.name for file in project.files.values() for include in file.code.includes()]
    return [
        f"-l{prefix}{name}"
        for name in _LIBRARIES
        if any(header.startswith(f"cu{name}") for header in headers)
    ]


def check_program(
    conversion: Conversion,
    tree: Tree,
    hipcc: Toolchain | None,
    compiled: Program | None,
    target: Target,
    running: Running,
) -> Iterator[Step]:
    """In the emulator, where device memory can be compared, and then on any device.

    `hipcc` is None unless it accepted the port.
    """
    project, cuda = conversion.project, cuda_target()
    original_tree = render_tree(Conversion.unchanged(project), None)
    strings = (t.text[1:-1] for f in project.files.values() for t in f.code.tokens if t.kind == "string")
    data = data_files(project.root, [*strings, *(word.rpartition("=")[2] for word in running.arguments)])
    phrases = set(_phrases_about_hardware(project))
    assert isinstance(target.hardware, Gpu)

    @functools.cache
    def run(executable: Path, order: int) -> Completed:
        done = programs[executable].run(running.arguments, data, running.timeout, order)
        lines = done.stdout.splitlines(keepends=True)
        return replace(done, stdout="".join(each for each in lines if not any(p in each for p in phrases)))

    programs: dict[Path, Program] = {}

    def step(name: str, original: Program, port: Program) -> Step:
        programs.update({program.executable: program for program in (original, port)})
        if failure := _failure(run(original.executable, SHUFFLED), running.timeout):
            return Step(name, None, f"The original {failure}", "original")
        got = run(port.executable, SHUFFLED)
        if failure := _failure(got, running.timeout):
            return Step(name, None if got.timed_out or REFUSAL in failure else False, f"The port {failure}")
        first, second = (functools.partial(run, each.executable) for each in (original, port))
        return compare(name, first, second, _kernels_print(project), _has_host_threads(project))

    def has_ended(program: Program) -> bool:
        return not _failure(run(program.executable, SHUFFLED), running.timeout)

    def shipped(name: str, original: Program, build: HipBuild) -> Step:
        units = _hip_units(conversion, tree)
        result = step(name, original, port := shipped_program(build, units))
        if result.passed or not has_ended(original) or not has_ended(port):
            return result
        alike = [
            replace(unit, files={**unit.files, unit.main: same_rounding(unit.files[unit.main])})
            if unit.has_device_code
            else unit
            for unit in units
        ]
        again = step(name, original, shipped_program(build, alike))
        return replace(again, message=f"{again.message} {SAME_ROUNDING}") if again.passed else again

    name, original = f"run in the emulator, at 32 and at {target.hardware.warp_size} lanes", None
    try:
        original = _emulated(conversion, original_tree, cuda)
        if hipcc:
            yield shipped(name, original, HipBuild(hipcc, target))
        else:
            result = step(name, original, _emulated(conversion, tree, target))
            yield replace(result, message=f"{result.message} {NOT_HIPCCS_CODE}")
    except (Unsupported, CompileFailed) as error:
        yield Step(name, None, str(error))
    if target.execution == "native" and compiled:
        name = f"run on {target.hardware.name}"
        try:
            original = _native(project, original_tree, cuda) if cuda.execution == "native" else original
        except (CompileFailed, MissingTool) as error:
            yield Step("compile the original with nvcc", None, str(error))
        yield (
            step(name, original, compiled)
            if original
            else Step(name, None, "Nothing here runs the original.")
        )


def _kernels_print(project: Project) -> bool:
    places = ((file.code, index) for file in project.files.values() for index in file.code.find("printf"))
    return any((function := code.function_at(index)) and function.is_kernel for code, index in places)


def _phrases_about_hardware(project: Project) -> Iterator[str]:
    """The longest plain text in each line that a `printf` of the device's properties prints."""
    for code in (file.code for file in project.files.values()):
        devices = {code.at(index + 1) for index in code.find("cudaDeviceProp")}
        for index in code.find("printf"):
            tokens = [code.tokens[each] for span in code.arguments(index + 1) for each in span]
            if any(token.kind == "name" and token.text in devices for token in tokens):
                text = "".join(token.text[1:-1] for token in tokens if token.kind == "string")
                for line in (line for line in text.split("\\n") if "%" in line):
                    phrase = max(re.split(r"%[^a-zA-Z]*[hlz]*[a-zA-Z]|\\.", line), key=len)
                    yield from [phrase] * (len(phrase.strip()) >= _SHORTEST_PHRASE)


def _has_host_threads(project: Project) -> bool:
    """Their results come in any order."""
    return any(
        re.search(r"\bpthread_create\b|\bstd::(j?thread|async)\b", f.code.text)
        for f in project.files.values()
    )


def _emulated(conversion: Conversion, tree: Tree, target: Target) -> Program:
    """C that calls CUDA is read as C++, as the emulator's headers are."""
    project = conversion.project
    calling = {use.file for use in conversion.uses if use.name != "omp.h"}
    in_c = [unit for unit in project.units if unit.is_c and calling.isdisjoint(project.reached_from(unit))]
    objects = [c_object(tree.contents, tree.names[unit]) for unit in in_c]
    with tempfile.TemporaryDirectory(prefix="kernwright-") as folder:
        for name, data in tree.contents.items():
            write_atomic(Path(folder, name), data)
        texts = [emulator.translate(Path(folder, tree.names[u])) for u in project.units if u not in in_c]
    return emulated_program(texts, target, objects)


def _native(project: Project, tree: Tree, cuda: Target) -> Program:
    units = [Unit(tree.names[unit], project.is_for_device(unit)) for unit in project.units]
    nvcc = compiler_for(cuda)
    return link_program(
        nvcc, cuda, compile_units(nvcc, cuda, tree.contents, units), _libraries(project, "cu")
    )


def _failure(run: Completed, timeout: float) -> str | None:
    if run.timed_out:
        return f"did not finish in {timeout:g} s. Give it a smaller problem with --args, or raise --timeout."
    if fault := emulator.fault(run.stderr):
        return f"fails: {fault}"
    last: Sequence[str] = (run.stderr.strip() or run.stdout.strip()).splitlines()[-1:]
    return f"ends with status {run.status}: {''.join(last)[:200]}" if run.status else None
