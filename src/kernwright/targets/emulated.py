"""Build CUDA or HIP source into a library that the emulator runs on this CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from kernwright.machine import Gpu, Target
from kernwright.targets import emulator
from kernwright.targets.compiler import Rejected, compile_cached, device_support
from kernwright.targets.toolchains import host_compiler

_SOURCE, _KERNEL, _RUNTIME, _LIBRARY = map(Path, ("kernel.cpp", "kernel.o", "runtime.o", "libemulated.so"))
_PROGRAM = Path("program")


def build_emulated(source: Path, target: Target, sanitize: bool) -> Path:
    text = emulator.translate(source).encode(errors="surrogateescape") + device_support(target.kind)
    return _build([text], target, sanitize, _LIBRARY, f"{source}, built for the emulator")


def build_emulated_program(units: Sequence[str], target: Target, objects: Sequence[bytes] = ()) -> Path:
    """An executable, from translated sources and compiled objects, of which one has a `main`."""
    texts = [unit.encode(errors="surrogateescape") for unit in units]
    return _build(texts, target, False, _PROGRAM, "the program, built for the emulator", objects)


def _build(
    texts: Sequence[bytes],
    target: Target,
    sanitize: bool,
    result: Path,
    subject: str,
    others: Sequence[bytes] = (),
) -> Path:
    emulation = emulation_for(target, sanitize)
    command = emulation.compile_command(_SOURCE, _KERNEL)
    objects = [_make(command, {_SOURCE: text}, _KERNEL, subject).read_bytes() for text in texts]
    return link([*objects, *others], emulation, result == _LIBRARY, subject)


def emulation_for(target: Target, sanitize: bool = False) -> emulator.Emulation:
    assert isinstance(target.hardware, Gpu)
    family = "clang++" if host_compiler().is_clang else "g++"
    return emulator.Emulation(target.kind, target.hardware.warp_size, sanitize, family, target.arch)


def link(
    objects: Sequence[bytes],
    emulation: emulator.Emulation,
    is_library: bool,
    subject: str,
    for_hipcc: bool = False,
) -> Path:
    """With the emulator's runtime."""
    runtime = _make(emulation.runtime_command(_RUNTIME, for_hipcc), {}, _RUNTIME, "the emulator's runtime")
    files = {Path(f"unit{number}.o"): data for number, data in enumerate(objects)}
    files[_RUNTIME] = runtime.read_bytes()
    result = _LIBRARY if is_library else _PROGRAM
    command = emulation.link_command(list(files), result, shared=is_library)
    # A function of HIP that the emulator lacks must fail here, not when the library is loaded.
    return _make([*command, *["-Wl,-z,defs"] * for_hipcc], files, result, subject)


def _make(argv: Sequence[str], files: Mapping[Path, bytes], output: Path, subject: str) -> Path:
    named = {str(name): data for name, data in files.items()}
    try:
        return compile_cached(
            host_compiler(),
            argv[1:],
            named,
            str(output),
            subject=subject,
            depends_on=[emulator.fingerprint()],
        )
    except Rejected as error:
        raise emulator.explain(error.diagnostics) or error from None
