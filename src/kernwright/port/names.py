"""Finds the uses of CUDA's names and headers, and proposes what HIP might call them."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass

from kernwright.port.project import File, Project
from kernwright.port.wrappers import (
    CUB_NAMES,
    FALLBACKS,
    HOST_OVERLOADS,
    PROPERTY_FIELDS,
    SUPPLEMENTS,
    wrapper_for,
)

HIP_MACRO = re.compile(r"__HIP|USE_ROCM|__AMDGCN|__gfx")
TORCH_HEADER = re.compile(r"(torch|ATen|c10|THC|pybind11)/")

_LIBRARIES = "blas|sparse|rand|fft|solver"
_CUDA_NAME = re.compile(
    rf"(make_)?cu(da)?[A-Z]\w+|CU[a-z]\w+|CU(DA|DART)?_\w+|cu({_LIBRARIES}|dnn)[A-Z_]\w+"
    rf"|CU({_LIBRARIES.upper()}|DNN)_\w+|(nvrtc|nvtx|nvml|npp)[A-Z]\w+|NVRTC_\w+|__nv_\w+"
)
_CUDA_HEADER = re.compile(
    rf"cuda[_/.A-Z]|cu({_LIBRARIES}|dnn|tlass|te/|b/)|nv[a-zA-Z0-9]+[./]|npp|thrust/|mma\.h|cooperative_groups"
)
_RUNTIME = ("hip/hip_runtime.h",)
# Counterparts that no family's rule gives. Like any guess, they count only if the toolkit has them.
_COUNTERPARTS = {
    **dict.fromkeys(
        ("builtin_types.h", "device_launch_parameters.h", "vector_functions.h", "device_atomic_functions.h"),
        _RUNTIME,
    ),
    "cudaTypedefs.h": _RUNTIME,
    "math_functions.h": ("hip/math_functions.h",),
    "cuda_gl_interop.h": ("hip/hip_gl_interop.h", "hip/hip_runtime_api.h"),
    "__DRIVER_TYPES_H__": ("HIP_INCLUDE_HIP_DRIVER_TYPES_H",),
    "__CUDA_RUNTIME_H__": ("HIP_INCLUDE_HIP_HIP_RUNTIME_H",),
    "cudaDevAttrMultiProcessorCount": ("hipDeviceAttributeMultiprocessorCount",),
    "cudaDevAttrGlobalMemoryBusWidth": ("hipDeviceAttributeMemoryBusWidth",),
    "__cuda_cuda_h__": ("HIP_INCLUDE_HIP_HIP_RUNTIME_H",),
    **{
        f"cudaGraphicsMapFlags{use}": (f"hipGraphicsRegisterFlags{use}",)
        for use in ("None", "ReadOnly", "WriteDiscard")
    },
    "cudaDeviceBlockingSync": ("hipDeviceScheduleBlockingSync",),
}
_FAMILIES = (
    (r"cudaDevAttr", "hipDeviceAttribute"),
    (r"cudaHostAlloc(?=\w)", "hipHostMalloc"),
    (rf"cu(?={_LIBRARIES})", "hip"),
    (rf"CU(?={_LIBRARIES.upper()})", "HIP"),
    (r"cudnn", "miopen"),
    (r"cub::", "hipcub::"),
    (r"nvrtc", "hiprtc"),
    (r"NVRTC", "HIPRTC"),
    (r"nvtx", "roctx"),
    (r"__nv_", "__hip_"),
    (r"make_cu(da)?", "make_hip"),
    (r"cu(da)?(?=[A-Z])", "hip"),
    (r"CU(DA)?_", "HIP_"),
)


@dataclass(frozen=True)
class Use:
    """`span` is the tokens that the new name replaces."""

    name: str
    file: File
    span: range
    is_header: bool = False

    @property
    def line(self) -> int:
        return self.file.code.tokens[self.span.start].line

    @property
    def is_conditional(self) -> bool:
        """Whether the preprocessor may skip it, or it lies in a macro that may never be used."""
        code, index = self.file.code, self.span.start
        in_macro = bool(code.tokens[index].directive) and not self.is_header
        return in_macro or any(index in branch.body and not branch.is_guard for branch in code.branches)


def find_uses(project: Project, known: Container[str]) -> list[Use]:
    """`known` are the names of the tables. The project's own names are never among the uses."""
    return [use for file in project.files.values() for use in _uses(project, file, known)]


def _uses(project: Project, file: File, known: Container[str]) -> Iterator[Use]:
    code, own_names, live_names = file.code, project.own_names[file], project.live_names[file]
    for include in code.includes():
        name = include.name
        is_cuda = name in known or name in _COUNTERPARTS or name in FALLBACKS or _CUDA_HEADER.match(name)
        if is_cuda and include.index not in file.includes and not TORCH_HEADER.match(name):
            yield Use(name, file, range(include.index, include.index + 1), is_header=True)
    has_math = any(include.name == "math.h" for include in code.includes())
    for_hip = [b.body for b in code.branches if HIP_MACRO.search(b.condition) and _asks_for_hip(b.condition)]
    for name in dict.fromkeys(token.text for token in code.tokens if token.kind == "name"):
        is_wrapped = wrapper_for(name) is not None
        listed = name in known or is_wrapped or name in FALLBACKS or name in _COUNTERPARTS
        if not (listed or name == "cuda" or _CUDA_NAME.fullmatch(name)):
            continue
        if name in PROPERTY_FIELDS:
            yield from (Use(name, file, range(i, i + 1)) for i in _property_reads(project, file, name))
            continue
        places = code.declarations.get(name, ())
        # A function of the project that has an intrinsic's name is one more overload of it.
        is_overload = is_wrapped and name.startswith("__") and not project.has_macro(name)
        is_for_device = name in SUPPLEMENTS and project.is_for_device(file)
        for index in code.find(name):
            before, after = code.at(index - 1), code.at(index + 1)
            is_qualified = before == "::" and index > 1 and code.tokens[index - 2].kind == "name"
            is_qualified &= code.at(index - 2) not in ("return", "else")
            # PyTorch's build renames the API in a branch for HIP too. Its intrinsics there are HIP's own.
            is_hips = any(index in body for body in for_hip) and not (name in known and name.startswith("cu"))
            if before in (".", "->", "define") or is_qualified or is_hips:
                continue
            if name in SUPPLEMENTS and name.islower():  # the overloads give way to any of the project's own
                is_needed = name not in ("rsqrt", "rsqrtf", *HOST_OVERLOADS) or _is_on_host(file, index)
                is_needed &= not (has_math and name in HOST_OVERLOADS)
                if after == "(" and is_for_device and index not in places and is_needed:
                    yield Use(name, file, range(index, index + 1))
            elif name == "cuda":
                if after == "::" and wrapper_for(qualified := f"cuda::{code.at(index + 2)}"):
                    yield Use(qualified, file, range(index, index + 3))
            elif name == "cub" and after == "::" and code.at(index + 2) not in CUB_NAMES:
                yield Use(f"cub::{code.at(index + 2)}", file, range(index, index + 3))
            elif name not in own_names or (
                listed and (is_overload or name not in live_names or _is_not_the_own(file, index))
            ):
                # What CUDA declares as a struct or an enum, HIP may declare as a typedef.
                is_tagged = before in ("struct", "enum") and after != ";" and file.path.suffix != ".c"
                yield Use(name, file, range(index - is_tagged, index + 1))


def _property_reads(project: Project, file: File, name: str) -> list[int]:
    """None where the project has a member of that name. A local variable often has it too."""
    declarations = (
        (each.code, i) for each in project.files.values() for i in each.code.declarations.get(name, ())
    )
    if any(code.function_at(index) is None for code, index in declarations):
        return []
    return [index for index in file.code.find(name) if file.code.at(index - 1) in (".", "->")]


def _is_on_host(file: File, index: int) -> bool:
    function = file.code.function_at(index)
    head = file.code.spell(function.head) if function else "__device__"
    return "__host__" in head or not re.search("__device__|__global__", head)


def _asks_for_hip(condition: str) -> bool:
    negations = condition.removesuffix(condition.lstrip("!( ")).count("!")
    return negations % 2 == 0 and "CUDA" not in condition


def _is_not_the_own(file: File, index: int) -> bool:
    """A local variable, as in `cudaError_t cudaError`, hides CUDA's name in one function only."""
    code = file.code
    places = code.declarations.get(code.at(index), ())
    functions = [code.function_at(place) for place in places]
    if not places or any(f is None or f.index == place for f, place in zip(functions, places, strict=True)):
        return False
    return code.function_at(index) not in functions or index < min(places)


def guesses(name: str, is_header: bool) -> list[str]:
    """By the families' rules: hipblas and then rocblas, hipcub and then rocprim, and so on."""
    if name in _COUNTERPARTS:
        return list(_COUNTERPARTS[name])
    if is_header:
        if library := re.fullmatch(rf"cu({_LIBRARIES})(?:_v2|Dn|Sp)?(\w*)\.h", name):
            stems = [f"{prefix}{library[1]}" for prefix in ("hip", "roc")]
            return [f"{folder}{stem}{library[2]}.h" for stem in stems for folder in (f"{stem}/", "")]
        if name.startswith("cub/"):
            return ["hipcub/hipcub.hpp", "rocprim/rocprim.hpp"]
        return [f"hip/hip{name[4:]}"] if name.startswith("cuda_") else [name] * name.startswith("thrust/")
    found = [re.sub(f"^{cuda}", hip, name) for cuda, hip in _FAMILIES if re.match(cuda, name)][:1]
    if driver_type := re.fullmatch(r"CU([a-z]\w+)", name):
        found.append(f"hip{driver_type[1][0].upper()}{driver_type[1][1:]}_t")
    found += [guess.removesuffix("_v2") for guess in found if guess.endswith("_v2")]
    if library := re.fullmatch(rf"(?i:cu({_LIBRARIES}))_?(\w+?)(?:_v2|_t)?|cub::(\w+)", name):
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", library[2] or library[3]).lower()
        found.append(f"roc{library[1].lower()}_{words}" if library[1] else f"rocprim::{words}")
    return found or [name] * (name in FALLBACKS)
