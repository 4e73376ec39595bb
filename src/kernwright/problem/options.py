"""What the user says about a reference, beyond its file."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast, get_args

from kernwright.dtypes import DType
from kernwright.errors import BadInput
from kernwright.files import parse_json, read_json, read_text

Mode = Literal["auto", "train", "eval"]
Precision = Literal["strict", "tf32", "tf32-matmul", "tf32-conv"]

MAX_DIM = 2**63 - 1
_DIMS_EXAMPLE = """Write --dims M=4096,N=4096 or --dims '{"M":4096,"N":4096}'."""
_DTYPE_NAMES = {
    **{dtype.value: dtype for dtype in DType},
    **{dtype.name.lower(): dtype for dtype in DType},
    **{"fp16": DType.F16, "fp32": DType.F32, "fp64": DType.F64, "half": DType.F16, "float": DType.F32},
    **{"double": DType.F64, "short": DType.I16, "int": DType.I32, "long": DType.I64},
    **{"fp8": DType.E4M3, "e4m3fn": DType.E4M3},
}
_COMPLEX_PARTS = {"complex64": DType.F32, "complex128": DType.F64}


def allows_tf32(precision: Precision, is_convolution: bool) -> bool:
    return precision in ("tf32", "tf32-conv" if is_convolution else "tf32-matmul")


def precision_with(matmuls: bool, convolutions: bool) -> Precision:
    """The one in which these may use TF32."""
    if matmuls == convolutions:
        return "tf32" if matmuls else "strict"
    return "tf32-matmul" if matmuls else "tf32-conv"


@dataclass(frozen=True)
class ProblemOptions:
    """Names are the user's own. `parse` builds this from the flags' text."""

    dims: tuple[Mapping[str, int], ...] = ()
    shapes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    dtype: DType | None = None
    dtypes: Mapping[str, DType] = field(default_factory=dict)
    scalars: Mapping[str, float] = field(default_factory=dict)
    # Parameters that are scalars, whether or not `scalars` has a value for them.
    floats: tuple[str, ...] = ()
    entry: str | None = None
    fixed_dims: bool = False
    require: tuple[str, ...] = ()
    precision: Precision = "strict"
    atol: float | None = None
    rtol: float | None = None
    mode: Mode = "auto"
    output_name: str = "out"
    # Of the inputs that are not contiguous, in elements.
    strides: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    domain: tuple[str, ...] = ()
    # What a kernel's launcher is told of the GPU: see `answering_for_gpu`.
    device: str = ""
    # The tensors of complex numbers. `dtypes` has the type of their parts.
    complexes: tuple[str, ...] = ()

    @property
    def eases_the_check(self) -> bool:
        """Whether a kernel may pass with these that would fail without them."""
        is_looser = self.precision != "strict" or self.atol is not None or self.rtol is not None
        return is_looser or self.fixed_dims or bool(self.require or self.domain)

    @classmethod
    def parse(
        cls,
        dims: str | Sequence[str] = (),
        *,
        dims_file: Path | None = None,
        shape: Sequence[str] = (),
        dtype: Sequence[str] = (),
        scalar: Sequence[str] = (),
        entry: str | None = None,
        fixed_dims: bool = False,
        require: Sequence[str] = (),
        precision: str = "strict",
        atol: float | None = None,
        rtol: float | None = None,
        mode: str = "auto",
        layout: Sequence[str] = (),
        domain: str | Sequence[str] = (),
    ) -> ProblemOptions:
        number_sets = _numbers_in(dims_file) if dims_file else []
        for text in [dims] if isinstance(dims, str) else dims:
            number_sets += _parse_numbers(text, "--dims")
        # A number with a fraction among the dims can only be a scalar's value.
        scalars = {k: v for numbers in number_sets for k, v in numbers.items() if isinstance(v, float)}
        dim_sets = [{k: v for k, v in numbers.items() if isinstance(v, int)} for numbers in number_sets]
        for text in scalar:
            scalars |= {
                k: float(v) for numbers in _parse_numbers(text, "--scalar") for k, v in numbers.items()
            }
        typed = [part.rpartition("=") for text in dtype for part in text.split(",")]
        parts = {
            name.strip(): _COMPLEX_PARTS.get(value.strip().removeprefix("torch."))
            for name, _, value in typed
            if name
        }
        dtypes = {name.strip(): parts.get(name.strip()) or parse_dtype(value) for name, _, value in typed}
        statements = tuple(domain) if isinstance(domain, list | tuple) else (domain,)
        if not all(isinstance(text, str) for text in statements):
            raise BadInput(
                f"The domain is {domain!r}.", "Give text such as '0 <= lens <= T', or a list of it."
            )
        for flag, bound in (("--atol", atol), ("--rtol", rtol)):
            if bound is not None and not 0 <= bound < math.inf:
                raise BadInput(f"{flag} is {bound}.", "Give a finite bound that is not negative.")
        return cls(
            dims=tuple(dims for dims in dim_sets if dims),
            shapes=dict(map(_parse_shape, shape)),
            strides=dict(_parse_layout(text) for text in layout if text.strip().lower() != "contiguous"),
            dtype=dtypes.pop("", None),
            dtypes=dtypes,
            complexes=tuple(name for name, part in parts.items() if part),
            scalars=scalars,
            entry=entry,
            fixed_dims=fixed_dims,
            require=tuple(require),
            domain=tuple(map(str, statements)),
            precision=cast(Precision, _one_of("--precision", precision, get_args(Precision))),
            atol=atol,
            rtol=rtol,
            mode=cast(Mode, _one_of("--mode", mode, ("auto", "train", "eval"))),
        )


def parse_dtype(text: str) -> DType:
    name = text.strip().lower().removeprefix("torch.")
    if name not in _DTYPE_NAMES:
        known = (
            "fp32, fp64, fp16, bf16, e4m3, e5m2, e4m3fnuz, e5m2fnuz, e8m0, "
            "int8, int16, int32, int64, uint8, uint16, uint32 or bool"
        )
        raise BadInput(f"The dtype {text.strip()!r} is not covered.", f"Use {known}.")
    return _DTYPE_NAMES[name]


def check_range(dims: Mapping[str, int]) -> None:
    for name, size in dims.items():
        if not 0 <= size <= MAX_DIM:
            raise BadInput(f"The dim {name} is {size}.", "A dim is a whole number from 0 to 2**63 - 1.")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question about the nearest known name, with a space before it, or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def _one_of(flag: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise BadInput(f"{flag} is {value!r}.", f"Use one of: {', '.join(choices)}.")
    return value


def _numbers_in(path: Path) -> list[dict[str, int | float]]:
    if path.suffix.lower() == ".json":
        return _named_numbers(read_json(path), str(path))
    return _parse_numbers(read_text(path), str(path))


def _named_numbers(document: Any, origin: str) -> list[dict[str, int | float]]:
    objects = document if isinstance(document, list) else [document]
    if not all(isinstance(item, dict) for item in objects):
        raise BadInput(f"{origin} gives sizes without names.", _DIMS_EXAMPLE)
    return [{k.strip(): _number(k, v, origin) for k, v in item.items()} for item in objects]


def _parse_numbers(text: str, origin: str) -> list[dict[str, int | float]]:
    """`M=1,N=2`, or JSON: an object or a list of them."""
    if text.lstrip().startswith(("{", "[")):
        try:
            document = parse_json(text, origin)
        except BadInput as error:
            remedy = f"{error.remedy} Where a shell removes the quotes, write M=4096,N=4096."
            raise BadInput(error.cause, remedy, error.line) from None
        return _named_numbers(document, origin)
    numbers: dict[str, int | float] = {}
    pairs = re.sub(r"\s*[=:]\s*", "=", re.sub(r"#.*", "", text).strip())
    for pair in re.findall(r"[^,;\s]+", pairs):
        name, equals, value = pair.partition("=")
        if not equals or not name.isidentifier():
            raise BadInput(f"{origin} has {pair[:40]!r} where NAME=VALUE belongs.", _DIMS_EXAMPLE)
        if name in numbers:
            raise BadInput(f"{origin} gives {name} twice.", "Repeat --dims to give several shapes.")
        numbers[name] = _number(name, value, origin)
    if not numbers:
        raise BadInput(f"{origin} is empty.", _DIMS_EXAMPLE)
    return [numbers]


def _number(name: str, value: object, origin: str) -> int | float:
    try:
        text = str(value).strip()
        if re.fullmatch(r"[-+]?[\d_]+", text):
            return int(text)
        if math.isnan(number := float(text)):
            raise ValueError(text)
        return int(number) if number.is_integer() else number
    except ValueError:
        cause = f"{origin} gives {name} as {str(value)[:40]!r}, which is not a number."
        raise BadInput(cause, _DIMS_EXAMPLE) from None


def _parse_layout(text: str) -> tuple[str, tuple[str, ...]]:
    try:
        return _parse_shape(text)
    except BadInput:
        remedy = "Write --layout contiguous, or an input's strides in elements: --layout x=1,M."
        raise BadInput(f"--layout has {text!r}.", remedy) from None


def _parse_shape(text: str) -> tuple[str, tuple[str, ...]]:
    name, equals, sizes = (part.strip() for part in text.partition("="))
    if not equals or not name or "=" in sizes:
        raise BadInput(f"--shape has {text!r}.", "Write --shape x=M,N, once for each tensor.")
    if bracketed := re.fullmatch(r"\[(.*)\]|\(([^()]*)\)", sizes):
        sizes = bracketed[1] or bracketed[2] or ""
    # A comma inside parentheses belongs to min or max.
    return name, tuple(size.strip() for size in re.split(r",(?![^()]*\))", sizes) if size.strip())
