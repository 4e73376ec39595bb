"""What the port supplies itself: whatever would change its meaning in HIP, and what a toolkit may lack."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from importlib import resources

from kernwright.port.intrinsics import Definition, definitions
from kernwright.targets.emulator.commands import HOME
from kernwright.targets.emulator.translate import CUB_PRIMITIVES


@dataclass(frozen=True)
class Wrapper:
    """`parts` are files of compat/, or names that have a `Definition`.

    `basis` is the toolkit's name or header that the wrapper is built on.
    """

    hip: str
    parts: tuple[str, ...] = ()
    basis: str = ""
    caveat: str = ""


_HALVES = "Works on the caller's half of a 64-lane wavefront."
_SAME_CALL = f"{_HALVES} The lanes of the mask must make the same call, not one on each side of a branch."
_SHUFFLES = ("shfl", "shfl_up", "shfl_down", "shfl_xor")
_REDUCTIONS = ("match_any", "match_all", *(f"reduce_{n}" for n in ("add", "min", "max", "and", "or", "xor")))

# Used whatever the toolkit has: its own functions of these names span 64 lanes.
WARP = {
    "warpSize": Wrapper(
        "kw_warp_size", ("warp",), caveat="Stays 32, the width of the ported warp operations."
    ),
    "C10_WARP_SIZE": Wrapper("32", caveat="PyTorch's is 64 under ROCm."),
    **{
        f"WARP_{name.upper()}": Wrapper(f"kw_warp_{name}", ("torch_warps",), "__shfl", _SAME_CALL)
        for name in (*_SHUFFLES, "ballot")
    },
    "__syncwarp": Wrapper("kw_syncwarp", ("syncwarp",), caveat=_SAME_CALL),
    "__activemask": Wrapper("kw_activemask", ("votes",), "__ballot", _HALVES),
    **{
        f"__{name}{suffix}": Wrapper(f"kw_{name}{suffix}", ("shuffles",), "__shfl", _SAME_CALL)
        for name in _SHUFFLES
        for suffix in ("", "_sync")
    },
    **{
        f"__{name}{suffix}": Wrapper(f"kw_{name}{suffix}", ("votes",), "__ballot", _SAME_CALL)
        for name in ("ballot", "any", "all")
        for suffix in ("", "_sync")
    },
    **{
        f"__{name}_sync": Wrapper(
            f"kw_{name}_sync", ("collectives",), "__shfl", f"{_SAME_CALL} It takes 32 shuffles."
        )
        for name in _REDUCTIONS
    },
}

# These keep their names, and would change their meaning in silence.
_VERSIONS = ("CUDART_VERSION", "CUDA_VERSION", "__CUDACC_VER_MAJOR__", "__CUDACC_VER_MINOR__")
_MATH = "abs|fabs|fmin|fmax|fmod|fma|sqrt|cbrt|hypot|pow|exp|exp2|expm1|log|log2|log10|log1p|erf|erfc"
_MATH += "|sin|cos|tan|sinh|cosh|tanh|asin|acos|atan|atan2|floor|ceil|round|rint|trunc"
HOST_OVERLOADS = frozenset(_MATH.split("|"))
SUPPLEMENTS = {
    **dict.fromkeys(HOST_OVERLOADS, ("host_overloads", "The host gets the overload for float too.")),
    **dict.fromkeys(("min", "max"), ("min_max", "Overloads are added for the types that HIP lacks.")),
    **dict.fromkeys(_VERSIONS, ("version", "Defined as for CUDA 12.0.")),
    **dict.fromkeys(("isfinite", "isinf", "isnan", "signbit"), ("classify", "Declared for the host too.")),
    **dict.fromkeys(("rsqrt", "rsqrtf"), ("host_math", "Defined for the host too.")),
}

_DEFINITIONS: dict[str, list[Definition]] = defaultdict(list)
for _definition in definitions():
    _DEFINITIONS[_definition.cuda].append(_definition)

_NO_HINT = "The cache hint is dropped."
_OWN_TYPE = "The port's own type, with CUDA's conversions and members."
_RUNTIME = "hip/hip_runtime.h"
_GROUPS = Wrapper("kw_groups", ("groups",), caveat="Tiles and coalesced groups stay within 32 lanes.")
_CUB = Wrapper("kw_cub", ("hipcub",), caveat="The port's own block and warp primitives, over 32 lanes.")
_FP8 = Wrapper("", ("cuda_fp8",), caveat="OCP's formats, converted in software.")
_SPINS = "A wait spins, so a wavefront's threads must all arrive before any of them waits."
_PORTABLE = HOME / "include" / "portable"
_FP8_NAMES = set(
    re.findall(r"\b__(?:nv_\w*fp8\w*|nv_saturation_t|NV_\w+)", (_PORTABLE / "fp8.h").read_text())
)
CUB_NAMES = frozenset(re.findall(r"\b[A-Z]\w+", (_PORTABLE / "cub.h").read_text()))

# HIP 5 answers these only for NVIDIA: the field, the attribute, and those that say the same for AMD.
_PROPERTIES = (
    (
        "sharedMemPerBlockOptin",
        "MaxSharedMemoryPerBlockOptin",
        "sharedMemPerBlock",
        "MaxSharedMemoryPerBlock",
    ),
    (
        "sharedMemPerMultiprocessor",
        "MaxSharedMemoryPerMultiprocessor",
        "maxSharedMemoryPerMultiProcessor",
        "MaxSharedMemoryPerMultiprocessor",
    ),
    ("regsPerMultiprocessor", "MaxRegistersPerMultiprocessor", "regsPerBlock", "MaxRegistersPerBlock"),
    ("unifiedAddressing", "UnifiedAddressing", "canMapHostMemory", "CanMapHostMemory"),
    ("deviceOverlap", "GpuOverlap", "concurrentKernels", "ConcurrentKernels"),
    ("asyncEngineCount", "AsyncEngineCount", "concurrentKernels", "ConcurrentKernels"),
)
PROPERTY_FIELDS = frozenset(row[0] for row in _PROPERTIES)
_NEAREST = "HIP 5 has no answer on an AMD GPU, so the nearest property stands for it."

# Used whatever the toolkit has.
ALWAYS = {
    **{field: Wrapper(own, caveat=_NEAREST) for field, _, own, _ in _PROPERTIES},
    **{
        f"cudaDevAttr{name}": Wrapper(f"hipDeviceAttribute{own}", caveat=_NEAREST * (name != own))
        for _, name, _, own in _PROPERTIES
    },
    **WARP,
    **{name: Wrapper(name, (part,), caveat=caveat) for name, (part, caveat) in SUPPLEMENTS.items()},
    **{name: Wrapper(each[0].name, (name,), caveat=each[0].reason) for name, each in _DEFINITIONS.items()},
    **{f"__ld{hint}": Wrapper("kw_load", ("cache_hints",), caveat=_NO_HINT) for hint in ("ca", "cs", "lu")},
    "__ldg": Wrapper("kw_load", ("cache_hints",), caveat="HIP's takes only some types."),
    **{
        f"__ld{hint}": Wrapper(
            "kw_load_fresh", ("cache_hints",), "__threadfence", "A fence precedes the load."
        )
        for hint in ("cg", "cv")
    },
    **{
        f"__st{hint}": Wrapper("kw_store", ("cache_hints",), caveat=_NO_HINT)
        for hint in ("wb", "cg", "cs", "wt")
    },
    **{
        prefix + name: Wrapper(own, (part,), caveat=_OWN_TYPE)
        for prefix in ("", "__")
        for name, own, part in (
            ("nv_bfloat16", "kw_bfloat16", "bfloat16"),
            ("nv_bfloat16_raw", "kw_bfloat16_raw", "bfloat16"),
            ("nv_bfloat162", "kw_bfloat162", "halves"),
            ("nv_bfloat162_raw", "kw_half2_raw", "halves"),
            ("half2", "kw_half2", "halves"),
            ("half2_raw", "kw_half2_raw", "halves"),
        )
    },
    "cuda_bf16.h": Wrapper("hip/hip_fp16.h", ("bfloat16",), caveat=_OWN_TYPE),
    "cuda_fp8.h": Wrapper("hip/hip_fp16.h", _FP8.parts, caveat=_FP8.caveat),
    **{name: Wrapper(name, _FP8.parts, caveat=_FP8.caveat) for name in _FP8_NAMES},
    "cooperative_groups": _GROUPS,
    **{
        f"cooperative_groups{rest}.h": Wrapper(
            "hip/hip_cooperative_groups.h", _GROUPS.parts, caveat=_GROUPS.caveat
        )
        for rest in ("", "/reduce", "/scan")
    },
    "cub": _CUB,
    "cuda/barrier": Wrapper(_RUNTIME, ("barrier",), caveat=_SPINS),
    **{
        f"cuda::{name}": Wrapper(f"kw_libcu::{name}", ("barrier",), caveat=_SPINS)
        for name in ("barrier", "thread_scope_block")
    },
    **{
        f"cudaLaunch{name}": Wrapper(own, ("launch_config",), caveat="Launches do not overlap.")
        for name, own in (
            ("KernelEx", "kw_launch_with"),
            ("Config_t", "KwLaunchConfig"),
            ("Attribute", "KwLaunchAttribute"),
            ("AttributeProgrammaticStreamSerialization", "kw_overlaps_launch"),
        )
    },
    **{
        f"cuda{name}": Wrapper(f"kw_{own}", ("kernel_handles",), f"hip{name}", "Takes a kernel of any type.")
        for name, own in (
            ("FuncSetAttribute", "func_set_attribute"),
            ("FuncSetCacheConfig", "func_set_cache_config"),
            ("FuncGetAttributes", "func_get_attributes"),
        )
    },
}

_ATOMICS = ("Add", "Sub", "Exch", "Min", "Max", "And", "Or", "Xor", "Inc", "Dec", "CAS")

# Used where the toolkit has nothing of the name.
FALLBACKS = {
    **{
        f"atomic{name}_block": Wrapper(
            f"atomic{name}", (), f"atomic{name}", "Atomic over the device, which includes the block."
        )
        for name in _ATOMICS
    },
    "__grid_constant__": Wrapper("", caveat="The parameter may be copied where its address is taken."),
    "__trap": Wrapper("__builtin_trap"),
    "__nanosleep": Wrapper("(void)", caveat="A hint that is dropped."),
    "CUDART_CB": Wrapper("", caveat="A calling convention that is empty outside Windows."),
    "CUDART_INF_F": Wrapper("__builtin_inff()"),
    "CUDART_INF": Wrapper("__builtin_inf()"),
    "CUDART_NAN_F": Wrapper('__builtin_nanf("")'),
    "CUDART_NAN": Wrapper('__builtin_nan("")'),
    "CUDART_PI_F": Wrapper("float(M_PI)"),
    "CUDART_PI": Wrapper("M_PI"),
    "omp.h": Wrapper(
        "time.h", ("openmp",), caveat="Where hipcc lacks it too, parallel regions have one thread."
    ),
    "math_constants.h": Wrapper("math.h", caveat="Its constants are replaced one by one."),
}


def wrapper_for(name: str) -> Wrapper | None:
    """What stands for a name or a header whatever the toolkit has."""
    if CUB_PRIMITIVES.match(name):
        return Wrapper(_RUNTIME, _CUB.parts, caveat=_CUB.caveat)
    if name.startswith(("cuda/std/", "cuda::std")):
        return Wrapper(
            name[5:].lstrip(":").removeprefix("std/"), caveat="Its constexpr parts work on the device."
        )
    return ALWAYS.get(name)


def compat_text(parts: Collection[str]) -> str:
    """The named parts, each after those that it includes."""
    written: set[str] = set()

    def text_of(part: str) -> str:
        if part in written:
            return ""
        written.add(part)
        if overloads := _DEFINITIONS.get(part):
            return "".join(
                [*(text_of(need) for each in overloads for need in each.needs), *map(str, overloads)]
            )
        return re.sub(r'#include "(\w+)\.h"\n', lambda found: text_of(found[1]), _file_text(part)) + "\n"

    ordered = sorted(parts, key=lambda part: (part in _DEFINITIONS, part))
    return re.sub(r"\n{3,}", "\n\n", "".join(map(text_of, ordered))).rstrip("\n") + "\n" * bool(parts)


def _file_text(part: str) -> str:
    """The emulator's portable headers are CUDA, so their own names are ported too."""
    if not (portable := _PORTABLE / f"{part}.h").exists():
        return (resources.files(__package__) / "compat" / f"{part}.h").read_text(encoding="utf-8")
    text = portable.read_text(encoding="utf-8")
    return re.sub(r"\w+", lambda word: ALWAYS[word[0]].hip if word[0] in ALWAYS else word[0], text)


def dialect_text(part: str, is_hip: bool) -> str:
    """A part that serves the original too: KW_GPU(Malloc) becomes hipMalloc or cudaMalloc."""
    text = compat_text([part]).replace(
        "KW_GPU(DeviceProp)", "hipDeviceProp_t" if is_hip else "cudaDeviceProp"
    )
    return re.sub(r"KW_GPU\((\w+)\)", r"hip\1" if is_hip else r"cuda\1", text)
