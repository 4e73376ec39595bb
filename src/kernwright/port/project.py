"""Finds the files of a port: what was named, and the headers that those include."""

from __future__ import annotations

import codecs
import itertools
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernwright.cxx import Include
from kernwright.errors import BadInput, Unsupported
from kernwright.files import read_bytes, read_json, read_text_bytes
from kernwright.port.preprocessor import Expansion, Input, expand, version_macros
from kernwright.port.syntax import CudaSource, Function

MANIFEST = "cuda_to_hip_manifest.json"

_UNIT_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_HEADER_SUFFIXES = (".cuh", ".h", ".hpp", ".hh", ".hxx", ".inl")
# A folder with one of these holds a toolkit's or a library's headers, which are not ours to convert.
_FOREIGN_HEADERS = (
    "cuda_runtime.h",
    "cub/cub.cuh",
    "torch/extension.h",
    "torch/torch.h",
    "Python.h",
    "stdio.h",
)


@dataclass(frozen=True, eq=False)
class File:
    """`name` is its path in reports and in the output. `includes` are by the index of the header's token."""

    path: Path
    name: str
    data: bytes
    encoding: str
    code: CudaSource
    includes: Mapping[int, Path]

    @property
    def is_c(self) -> bool:
        return self.path.suffix == ".c"

    @property
    def has_device_code(self) -> bool:
        return self.path.suffix in (".cu", ".cuh") or bool(self.code.find("__global__", "__device__"))


@dataclass(frozen=True)
class Flags:
    include_dirs: tuple[Path, ...] = ()
    defines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Project:
    """`units` are what a compiler is given, each with the macros that its command defines."""

    root: Path
    files: Mapping[Path, File]
    units: Mapping[File, tuple[str, ...]]

    @cached_property
    def own_names(self) -> Mapping[File, set[str]]:
        """For each file, what the project declares in the units that the file is part of."""
        names: dict[File, set[str]] = {file: set() for file in self.files.values()}
        for top in (*self.units, *self.files.values()):
            if not names[top]:
                reached = self.reached_from(top)
                declared = {name for file in reached for name in file.code.declarations}
                for file in reached:
                    names[file] |= declared | {define.partition("=")[0] for define in self.units.get(top, ())}
        return names

    @cached_property
    def live_names(self) -> Mapping[File, set[str]]:
        """Those of `own_names` that are declared in a branch which the preprocessor keeps."""
        names: dict[File, set[str]] = {file: set() for file in self.files.values()}
        for unit, defines in self.units.items():
            reached, declared = self.reached_from(unit), {define.partition("=")[0] for define in defines}
            passes = [self.expansion(unit, on_device) for on_device in (True, False)]
            for number, file in enumerate(reached):
                skipped = set.intersection(*(each.skipped(number, file.code) for each in passes))
                declared |= {
                    n for n, places in file.code.declarations.items() if not skipped.issuperset(places)
                }
            for file in reached:
                names[file] |= declared
        return {file: live or self.own_names[file] for file, live in names.items()}

    def expansion(self, unit: File, on_device: bool = False) -> Expansion:
        """As nvcc reads it. Inputs are numbered as in `reached_from`."""
        reached = self.reached_from(unit)
        numbers = {file.path: number for number, file in enumerate(reached)}
        inputs = [
            Input(f.code, {index: numbers[path] for index, path in f.includes.items()}) for f in reached
        ]
        return expand(inputs, [*self.units.get(unit, ()), *version_macros()], False, on_device)

    def has_macro(self, name: str) -> bool:
        """Whether a branch that the preprocessor keeps defines it."""
        return any(
            name in self.live_names[file] and file.code.at(index - 1) == "define"
            for file in self.files.values()
            for index in file.code.find(name)
        )

    def is_for_device(self, file: File) -> bool:
        """Whether nvcc reads it, and not only the host's compiler."""
        unit = self.unit_of(file)
        return file.has_device_code or unit.has_device_code or unit.path.suffix not in _UNIT_SUFFIXES[1:]

    def reached_from(self, file: File) -> list[File]:
        reached = [file]
        for including in reached:
            reached += {
                self.files[p]: None for p in including.includes.values() if self.files[p] not in reached
            }
        return reached

    def definitions(self, name: str) -> list[tuple[File, Function]]:
        return [(file, f) for file in self.files.values() for f in file.code.functions if f.name == name]

    def unit_of(self, file: File) -> File:
        return next((unit for unit in self.units if file in self.reached_from(unit)), file)


def read_project(
    sources: Sequence[Path], flags: Flags, compile_commands: Path | None, out_dir: Path
) -> Project:
    databases = [path for path in [*sources, compile_commands] if path and path.suffix == ".json"]
    if compile_commands and compile_commands not in databases:
        databases.append(
            compile_commands / "compile_commands.json" if compile_commands.is_dir() else compile_commands
        )
    commands = {path: found for database in databases for path, found in _read_commands(database)}
    sources = [path for path in sources if path not in databases] or list(commands)
    if not sources:
        raise BadInput(
            "There is nothing to port.", "Name a .cu file or a folder, or pass --compile-commands."
        )
    for folder in flags.include_dirs:
        if not folder.is_dir():
            raise BadInput(f"--include-dir {folder} is not a folder.", "Check the path.")
    named = list(dict.fromkeys(path for source in sources for path in _expand(source, out_dir.resolve())))
    recorded = [folder for path in named for folder in commands.get(path, Flags()).include_dirs]
    folders = [
        folder.resolve()
        for folder in dict.fromkeys([*flags.include_dirs, *recorded])
        if not any((folder / header).exists() for header in _FOREIGN_HEADERS)
    ]
    defines = {path: (*commands.get(path, Flags()).defines, *flags.defines) for path in named}
    computed: dict[Path, dict[int, Include]] = defaultdict(dict)
    while _learns_includes(project := _assembled(defines, folders, computed), computed):
        pass
    return project


def _learns_includes(project: Project, computed: Mapping[Path, dict[int, Include]]) -> bool:
    """Adds what the first `#include MACRO` that is still unread names. That may define the next one's."""
    if not any(file.code.computed_includes for file in project.files.values()):
        return False
    for unit, on_device in itertools.product(project.units, (True, False)):
        for number, include in project.expansion(unit, on_device).headers:
            file = project.reached_from(unit)[number]
            if include.index not in computed[file.path]:
                computed[file.path][include.index] = include
                return True
            if (known := computed[file.path][include.index]) != include and include.index in file.includes:
                place = f"{file.name}:{file.code.tokens[include.index].line}"
                raise Unsupported(
                    f"The #include at {place} names both {known.name} and {include.name}.",
                    "Include each by its name, or port one unit at a time.",
                )
    return False


def _assembled(
    defines: Mapping[Path, tuple[str, ...]],
    folders: Sequence[Path],
    computed: Mapping[Path, dict[int, Include]],
) -> Project:
    """`defines` has the files that were named."""
    named = list(defines)
    read = _read_with_includes(named, folders, computed)
    root = Path(os.path.commonpath([path.parent for path in named]))
    outside = [path.parent for path in read if not path.is_relative_to(root)]
    files = {}
    for path, (data, encoding, code, includes) in read.items():
        is_inside = path.is_relative_to(root)
        name = (
            path.relative_to(root) if is_inside else "include" / path.relative_to(os.path.commonpath(outside))
        )
        files[path] = File(path, name.as_posix(), data, encoding, code, includes)
    included = {path for file in files.values() for path in file.includes.values() if path != file.path}
    tops = [path for path in named if path not in included] or named[:1]
    units = [path for path in tops if path.suffix in _UNIT_SUFFIXES] or tops
    return Project(root, files, {files[path]: defines[path] for path in units})


def _expand(source: Path, out_dir: Path) -> list[Path]:
    suffixes = (*_UNIT_SUFFIXES, *_HEADER_SUFFIXES)
    if not source.is_dir():
        read_bytes(source)
        if source.suffix not in suffixes:
            raise BadInput(
                f"{source} is not CUDA or C++ source.",
                f"Name a folder, or files that end in {', '.join(suffixes)}.",
            )
        return [source.resolve()]
    if source.resolve() == out_dir:
        raise BadInput(f"The port of {source} would lie among its originals.", "Choose another --out-dir.")
    found = []
    for folder, folders, names in os.walk(source.resolve()):
        folders[:] = sorted(
            name
            for name in folders
            if not (
                name.startswith(".")
                or name == "CMakeFiles"
                or Path(folder, name) == out_dir
                or Path(folder, name, MANIFEST).exists()
            )
        )
        paths = (Path(folder, name) for name in sorted(names) if name != "kernel_original.cu")
        found += [path.resolve() for path in paths if path.suffix in suffixes and path.is_file()]
    if not found:
        raise BadInput(f"{source} holds no CUDA or C++ source.", "Check the path.")
    return found


def _read_with_includes(
    named: Sequence[Path], folders: Sequence[Path], computed: Mapping[Path, dict[int, Include]]
) -> dict[Path, tuple[bytes, str, CudaSource, dict[int, Path]]]:
    read: dict[Path, tuple[bytes, str, CudaSource, dict[int, Path]]] = {}
    pending = list(named)
    for path in pending:
        if path in read:
            continue
        data = read_text_bytes(path)
        encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        text = data.decode(encoding, "surrogateescape")  # Every byte that is not edited is written back.
        code, includes = CudaSource(text), {}
        for include in [*code.includes(), *computed[path].values()]:
            places = [folder / include.name for folder in ([path.parent] * include.quoted + list(folders))]
            # A project's own include folder is seldom named to us, but its headers were.
            alike = [other for other in named if other.as_posix().endswith(f"/{include.name}")]
            is_plausible = len(alike) == 1 and (
                include.quoted or not Path("/usr/include", include.name).exists()
            )
            if found := next(filter(os.path.isfile, places + alike * is_plausible), None):
                includes[include.index] = found.resolve()
        read[path] = data, encoding, code, includes
        pending += includes.values()
    return read


def _read_commands(database: Path) -> Iterator[tuple[Path, Flags]]:
    entries = read_json(database, limit=2**28)
    try:
        for entry in entries:
            folder = database.parent / entry.get("directory", ".")
            words = entry.get("arguments") or shlex.split(entry["command"])
            # CMake gives nvcc its include folders in a file.
            for options in _values(words, "--options-file"):
                if (folder / options).is_file():
                    words = [*words, *shlex.split((folder / options).read_text(errors="replace"))]
            include_dirs = [
                folder / name for name in _values(words, "-I", "-isystem", "-iquote", "--include-path")
            ]
            flags = Flags(tuple(include_dirs), tuple(_values(words, "-D", "--define-macro")))
            if Path(entry["file"]).suffix in _UNIT_SUFFIXES:
                yield (folder / entry["file"]).resolve(), flags
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadInput(
            f"{database} is not a compilation database.",
            'It is a list of objects with "directory", "file", and "command" or "arguments".',
        ) from None


def _values(words: Sequence[str], *options: str) -> list[str]:
    return [
        word.removeprefix(option).removeprefix("=") or following
        for word, following in zip(words, [*words[1:], ""], strict=True)
        for option in options
        if word.startswith(option)
    ]
