"""What a kernel must compute: its parameters, its dims and the reference that defines it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import sympy

from kernwright.dtypes import DType
from kernwright.problem.options import Precision

if TYPE_CHECKING:
    import torch

    from kernwright.problem.origin import Origin

INT_MAX = 2**31 - 1

Dims = Mapping[str, int]
Access = Literal["in", "out", "inout"]


@functools.cache
def dim_symbol(name: str) -> sympy.Symbol:
    """The one symbol that stands for a dim in shapes and constraints."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


def evaluate(expression: sympy.Basic, dims: Dims) -> sympy.Basic:
    return expression if expression.is_Integer else _evaluated(expression, tuple(dims.items()))


@functools.lru_cache(maxsize=4096)
def _evaluated(expression: sympy.Basic, sizes: tuple[tuple[str, int], ...]) -> sympy.Basic:
    return expression.xreplace({dim_symbol(name): sympy.Integer(value) for name, value in sizes})


@dataclass(frozen=True)
class Tensor:
    """A pointer parameter of `solve`: a contiguous tensor.

    `shape` is None only for a returned tensor of a problem that has not been traced.
    """

    name: str
    dtype: DType
    shape: tuple[sympy.Expr, ...] | None
    access: Access = "in"
    returned: bool = False
    # Tracing sets this for a tensor whose elements index another: they must lie in [0, index_bound).
    index_bound: sympy.Expr | None = None
    # A module's parameter or buffer. Its shape depends on no dim, and `examples` always supplies it.
    is_state: bool = False
    # Tracing sets this for a tensor whose elements bound slices: they must lie in [0, length_bound].
    length_bound: sympy.Expr | None = None
    # The reference takes it as complex numbers, whose two parts lie along the last dim.
    is_complex: bool = False
    # The seed and the offset of the reference's random draws. With None in its place, PyTorch draws them.
    is_seed: bool = False

    @property
    def is_given(self) -> bool:
        """Whether a caller from Python has it."""
        return not self.returned and not self.is_seed

    def shape_at(self, dims: Dims) -> tuple[int, ...]:
        assert self.shape is not None, f"the shape of {self.name} is known only after tracing"
        return tuple(int(evaluate(size, dims)) for size in self.shape)


@dataclass(frozen=True)
class Scalar:
    """A floating-point parameter of `solve`, with the value it is checked and timed at."""

    name: str
    dtype: DType
    value: float
    # Tracing sets this where the reference needs the value itself: a kernel then takes no other.
    pinned: bool = False
    # Tracing sets this for a float that Python computes with before it meets a tensor, as in `1 - beta`.
    needs_double: bool = False

    @property
    def exact_dtype(self) -> DType:
        """The type in which a kernel takes it without loss."""
        return DType.F64 if self.needs_double else self.dtype


@dataclass(frozen=True)
class Constraint:
    """A condition on the dims that every call meets, and where it comes from."""

    condition: sympy.Basic
    reason: str

    def holds(self, dims: Dims) -> bool:
        return bool(evaluate(self.condition, dims))


@dataclass(frozen=True)
class Limit:
    """One end of a range: a number, or a formula of the dims. An open end is not part of the range."""

    value: sympy.Expr
    is_open: bool = False


@dataclass(frozen=True)
class Domain:
    """The values that an input takes in every call. Order, ends and sums are along its last axis."""

    name: str
    low: Limit | None = None
    high: Limit | None = None
    is_finite: bool = False
    is_sorted: bool = False
    is_distinct: bool = False
    first: sympy.Expr | None = None
    last: sympy.Expr | None = None
    total: sympy.Expr | None = None
    # Another input, and the most that the two add up to, as a start and a length do.
    plus: tuple[str, sympy.Expr] | None = None


@dataclass(frozen=True)
class Problem:
    """Every name here is a valid, distinct C identifier; `reference` maps them to the user's own.

    `reference(arguments)` takes, by name, each tensor that is not `returned` (in its shape), each
    scalar and each dim. It writes the "out" and "inout" tensors in place and gives back the `returned`
    ones in order. It accepts tensors on any device, fake tensors, and symbolic dims and scalars.

    `examples(dims, device)` gives the values that the user's file supplies for inputs (a module's
    parameters, the results of `get_inputs()`), by name. It may leave any of them out.
    """

    name: str
    tensors: tuple[Tensor, ...]
    scalars: tuple[Scalar, ...]
    dim_sets: tuple[Dims, ...]
    reference: Callable[[Mapping[str, Any]], tuple[torch.Tensor, ...]] = field(compare=False)
    examples: Callable[[Dims, str], Mapping[str, torch.Tensor]] = field(
        default=lambda dims, device: {}, compare=False
    )
    constraints: tuple[Constraint, ...] = ()
    assumptions: tuple[str, ...] = ()
    precision: Precision = "strict"
    atol: float | None = None
    rtol: float | None = None
    path: Path | None = None
    # How many leading elements of an output are valid, for each output that is longer than that.
    output_extents: Callable[[Dims], Mapping[str, int]] = field(default=lambda dims: {}, compare=False)
    # The reference computes outside PyTorch, so its operators do not show its cost or its rounding.
    is_opaque: bool = False
    origin: Origin | None = field(default=None, compare=False)
    # Those that the user stated. The judge infers more.
    domains: tuple[Domain, ...] = ()
    # Tracing sets this: the values on which PyTorch raises, in words. A kernel then gives BAD_VALUE.
    value_errors: tuple[str, ...] = ()
    # Tracing sets these: the integer arguments that may be 0, and those among them that may be negative.
    may_be_zero: tuple[str, ...] = ()
    may_be_negative: tuple[str, ...] = ()
    # The names of `solve`'s parameters, where the reference takes the same ones in an order of its own.
    order: tuple[str, ...] = ()
    # `atol` and `rtol` widen the judge's bound and do not replace it.
    allows_rounding: bool = False

    @property
    def dims(self) -> Dims:
        """The first set of dims. Its order is that of `solve`'s last parameters."""
        return self.dim_sets[0]

    @property
    def names(self) -> tuple[str, ...]:
        """Those of the tensors, the scalars and the dims."""
        return (*(t.name for t in self.tensors), *(s.name for s in self.scalars), *self.dims)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.access != "in")

    def least(self, name: str) -> int | None:
        """What a dim is never below, if anything."""
        return None if name in self.may_be_negative else 0 if name in self.may_be_zero else 1

    def admits(self, dims: Dims) -> bool:
        # A dim is passed as an int unless it was given larger.
        narrow = (name for name in dims if all(each.get(name, 0) <= INT_MAX for each in self.dim_sets))
        return all(dims[name] <= INT_MAX for name in narrow) and all(
            constraint.holds(dims) for constraint in self.constraints
        )
