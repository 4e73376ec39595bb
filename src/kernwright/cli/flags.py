"""The flags that several commands take. `@command` spreads a parameter of these types into them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from kernwright.problem.options import ProblemOptions
    from kernwright.targets import TargetOptions


def _problem(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Problem", show_default=False)


def _target(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(
        *flag.split(), metavar=metavar, help=text, rich_help_panel="Target", show_default=False
    )


_DIMS = _problem("--dims", "M=4096,N=4096", "Sizes, also as JSON. Repeat it for a set of shapes.")
_DIMS_FILE = _problem("--dims-file", "FILE", "The same, from a file: one object, or a list of them.")
_SHAPE = _problem("--shape", "x=M,N", "A tensor's shape. Repeatable.")
_DTYPE = _problem(
    "--dtype", "bf16|ids=int64", "The type of the floating-point tensors, or of one. Repeatable."
)
_LAYOUT = _problem("--layout", "contiguous|x=1,M", "An input's strides, in elements. Repeatable.")
_SCALAR = _problem("--scalar", "alpha=0.5", "The value at which a scalar is checked and timed. Repeatable.")
_ENTRY = _problem("--entry", "NAME", "The function, module or Class.method that is the reference.")
_MODE = _problem(
    "--mode", "auto|train|eval", "A module's mode. auto: as constructed, or eval if that is random."
)
_FIXED_DIMS = _problem("--fixed-dims", None, "The kernel need handle only the given dims.")
_REQUIRE = _problem("--require", "'K % 128 == 0'", "A condition that the dims always meet. Repeatable.")
_DOMAIN = _problem(
    "--domain", "'0 <= lens <= T'", "The values of an input: a range, sorted(x), or finite. Repeatable."
)
_PRECISION = _problem(
    "--precision", "strict|tf32|tf32-matmul|tf32-conv", "Which fp32 products may be rounded to TF32."
)
_ATOL = _problem("--atol", "BOUND", "Absolute error allowed, in place of the default bound.")
_RTOL = _problem("--rtol", "BOUND", "Relative error allowed, in place of the default bound.")


@dataclass(frozen=True)
class ProblemFlags:
    dims: Annotated[list[str] | None, _DIMS] = None
    dims_file: Annotated[Path | None, _DIMS_FILE] = None
    shape: Annotated[list[str] | None, _SHAPE] = None
    dtype: Annotated[list[str] | None, _DTYPE] = None
    layout: Annotated[list[str] | None, _LAYOUT] = None
    scalar: Annotated[list[str] | None, _SCALAR] = None
    entry: Annotated[str | None, _ENTRY] = None
    mode: Annotated[str, _MODE] = "auto"
    fixed_dims: Annotated[bool, _FIXED_DIMS] = False
    require: Annotated[list[str] | None, _REQUIRE] = None
    domain: Annotated[list[str] | None, _DOMAIN] = None
    precision: Annotated[str, _PRECISION] = "strict"
    atol: Annotated[float | None, _ATOL] = None
    rtol: Annotated[float | None, _RTOL] = None

    def options(self) -> ProblemOptions:
        from kernwright.problem.options import ProblemOptions

        return ProblemOptions.parse(
            **{name: value for name, value in vars(self).items() if value is not None}
        )


_TARGET = _target("--target", "auto|cpu|cuda|hip", "What to write for. auto takes a GPU where there is one.")
_ARCH = _target("--arch --isa", "NAME", "native, sm_90a, gfx936, avx2, avx512, neon, sve256, ...")
_THREADS = _target("--threads", "COUNT", "CPU threads.")
_GPU = _target("--gpu", "INDEX", "Which of the visible devices.")
_ON = _target("--on", "ssh://HOST", "Compile and run on another machine.")
_ON_PREFIX = _target("--on-prefix", "COMMAND", "Goes before each remote command: 'docker exec NAME'.")


@dataclass(frozen=True)
class TargetFlags:
    target: Annotated[str, _TARGET] = "auto"
    arch: Annotated[str | None, _ARCH] = None
    threads: Annotated[int | None, _THREADS] = None
    gpu: Annotated[int | None, _GPU] = None
    on: Annotated[str | None, _ON] = None
    on_prefix: Annotated[str | None, _ON_PREFIX] = None

    def options(self) -> TargetOptions:
        from kernwright.targets import TargetOptions

        return TargetOptions(**vars(self))


def told_of_gpu(options: ProblemOptions, target: TargetOptions) -> ProblemOptions:
    """A launcher that asks about its GPU gets the target's figures."""
    from kernwright.machine import Gpu
    from kernwright.targets import resolve
    from kernwright.targets.archs import capability_of, processor

    resolved = resolve(target)
    if not isinstance(gpu := resolved.hardware, Gpu):
        return options
    chip = (
        f"cuda {capability}"
        if (capability := capability_of(resolved.arch))
        else f"hip {processor(resolved.arch)}"
    )
    return replace(
        options, device=f"{chip} {gpu.warp_size} {gpu.multiprocessors} {gpu.shared_bytes_per_block}"
    )
