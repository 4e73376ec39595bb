"""The `solve` ABI: the parameters of a problem's entry points, and the statuses of `solve_ex`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from kernwright.machine import Kind
from kernwright.problem.model import INT_MAX as INT_MAX
from kernwright.problem.model import Problem


class Status(IntEnum):
    OK = 0
    BAD_DIMS = 1
    BAD_INDEX = 2
    LAUNCH_FAILED = 3
    WRONG_CPU = 4
    BAD_VALUE = 5


@dataclass(frozen=True)
class Parameter:
    """One parameter of `solve`. `type` is spelt as in C, without const: `float*`, `long long`."""

    type: str
    name: str
    is_const: bool = False

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*")

    def __str__(self) -> str:
        return f"{'const ' if self.is_const else ''}{self.type} {self.name}"


def dim_parameters(problem: Problem) -> tuple[Parameter, ...]:
    return tuple(
        Parameter("long long" if any(dims[name] > INT_MAX for dims in problem.dim_sets) else "int", name)
        for name in problem.dims
    )


def exact_entry(problem: Problem) -> str:
    """The form of `solve_ex` that loses no digit of a scalar. It has the `exact` signature."""
    return "solve_ex_double" if any(scalar.needs_double for scalar in problem.scalars) else "solve_ex"


def signature(problem: Problem, kind: Kind, exact: bool = False) -> tuple[Parameter, ...]:
    """Inputs, then outputs, then scalars, then dims, unless the problem has an order of its own."""
    tensors = sorted(problem.tensors, key=lambda tensor: tensor.access != "in")
    parameters = (
        *(
            Parameter(f"{tensor.dtype.c_name(kind)}*", tensor.name, tensor.access == "in")
            for tensor in tensors
        ),
        *(Parameter((s.exact_dtype if exact else s.dtype).c_name(kind), s.name) for s in problem.scalars),
        *dim_parameters(problem),
    )
    by_name = {parameter.name: parameter for parameter in parameters}
    return (
        tuple(map(by_name.__getitem__, problem.order)) if by_name.keys() == {*problem.order} else parameters
    )
