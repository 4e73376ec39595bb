"""The last steps that every way of reading a problem shares: its state, its outputs and its constraints."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import sympy
import torch

from kernwright.dtypes import DType
from kernwright.errors import BadInput, SourceLine, Unsupported
from kernwright.problem.domains import with_domains
from kernwright.problem.expressions import parse_condition, rename, require_known, to_python
from kernwright.problem.model import Constraint, Dims, Problem, Scalar, Tensor, dim_symbol
from kernwright.problem.names import Names
from kernwright.problem.options import ProblemOptions
from kernwright.problem.origin import Call
from kernwright.problem.running.execution import as_real, dtype_of
from kernwright.problem.running.modules import state_of
from kernwright.problem.running.probe import Observation, Probe


def state_tensors(
    module: torch.nn.Module, names: Names, dtype: DType | None = None
) -> tuple[list[Tensor], dict[str, str]]:
    """One tensor for each distinct parameter or buffer, and the tensor's name for each dotted path."""
    tensors: dict[int, Tensor] = {}
    paths = {}
    for path, value in state_of(module).items():
        if id(value) not in tensors:
            own = dtype_of(value, path)
            cast = dtype if dtype and dtype.is_float and own.is_float else own
            shape = tuple(map(sympy.Integer, value.shape))
            tensors[id(value)] = Tensor(names.claim(path), cast, shape, is_state=True)
        paths[path] = tensors[id(value)].name
    return list(tensors.values()), paths


def with_seed(
    parameters: Sequence[Tensor | Scalar], probe: Probe, seen: Observation, dims: Dims, names: Names
) -> tuple[list[Tensor], Call, Observation]:
    """The tensors, and one more if that can stand for PyTorch's generator in all of the reference's draws."""
    tensors = [each for each in parameters if isinstance(each, Tensor)]
    if not seen.draws_random or seen.leaves_pytorch:
        return tensors, probe.call, seen
    seed = Tensor(names.claim("rng"), DType.I64, (sympy.Integer(2),), is_seed=True)
    call = replace(probe.call, seed=seed.name)
    with contextlib.suppress(Exception):  # Tracing names the draw that is not covered.
        if not (again := replace(probe, call=call).observe([*parameters, seed], dims)).draws_random:
            return [*tensors, seed], call, replace(again, seed=seed.name)
    return tensors, probe.call, seen


def with_outputs(
    tensors: Sequence[Tensor],
    call: Call,
    seen: Observation,
    names: Names,
    output_names: Sequence[str] = ("out",),
    line: SourceLine | None = None,
) -> tuple[tuple[Tensor, ...], Call]:
    """The tensors with their access, then the returned ones; and the call with all that the probe saw."""
    for result in seen.results:
        if result.value is not None and not isinstance(result.value, torch.Tensor):
            cause = f"The reference returns a Python {type(result.value).__name__}."
            raise Unsupported(cause, "Return tensors only: leave out .item(), .tolist() and .numpy().", line)
    positions = [
        position
        for position, result in enumerate(seen.results)
        if result.value is not None and result.written_argument is None
    ]
    if not positions and all(access == "in" for access in seen.access.values()):
        remedy = "Return the result, or write it with `out.copy_(...)`: `out = ...` only rebinds the name."
        if any(0 in tensor.shape_at(seen.dims) for tensor in tensors if tensor.shape):
            remedy = "If an empty tensor leaves it nothing to do, skip this call."
        elif seen.may_write:
            cause = "The reference returns no tensor, and wrote none for the values that were tried."
            raise BadInput(cause, "Return its result, or a tensor that it writes for other values.", line)
        raise BadInput("The reference returns no tensor and writes none.", remedy, line)
    returned = []
    for count, position in enumerate(positions):
        result = seen.results[position]
        is_named = len(positions) == len(output_names) and result.label not in output_names
        name = names.claim(output_names[count] if is_named else result.label or f"{output_names[0]}{count}")
        dtype, is_complex = dtype_of(as_real(result.value), "A result"), result.value.is_complex()
        returned.append(Tensor(name, dtype, None, "out", returned=True, is_complex=is_complex))
    return (
        (*(replace(tensor, access=seen.access[tensor.name]) for tensor in tensors), *returned),
        replace(
            call,
            returned=tuple(positions),
            complex_results=frozenset(
                at for at, each in zip(positions, returned, strict=True) if each.is_complex
            ),
            devices=seen.devices,
            keeps_attributes=seen.keeps_attributes,
            leaves_pytorch=seen.leaves_pytorch,
        ),
    )


def notes_on(seen: Observation) -> list[str]:
    note = "Tensors that the reference takes from outside its arguments are constants of the kernel."
    draws = (
        f"Random numbers are Philox's, from the seed and the offset in {seen.seed}, and not PyTorch's own."
    )
    return [note] * seen.captures_tensors + [draws] * bool(seen.seed)


def emptiness(name: str) -> Constraint:
    return pin(name, 0, f"{name} is empty")


def pin(name: str, value: int, reason: str) -> Constraint:
    return Constraint(sympy.Eq(dim_symbol(name), value), reason)


def narrowed(problem: Problem, options: ProblemOptions, dim_names: Mapping[str, str]) -> Problem:
    """Applies the options that bound the dims, the values and the error, and checks each set of dims."""
    constraints = list(problem.constraints)
    sets = problem.dim_sets
    constraints += [emptiness(name) for name in problem.dims if any(d[name] == 0 for d in sets)]
    if options.fixed_dims:
        varying = [name for name in problem.dims if len({dims[name] for dims in sets}) > 1]
        constraints += [pin(n, size, "--fixed-dims") for n, size in problem.dims.items() if n not in varying]
        if varying:
            each = (sympy.And(*(sympy.Eq(dim_symbol(n), dims[n]) for n in varying)) for dims in sets)
            constraints.append(Constraint(sympy.Or(*each), "--fixed-dims"))
    for text in options.require:
        condition = rename(parse_condition(text, "--require"), dim_names)
        require_known(condition, problem.dims, "--require")
        parts = sorted(condition.args, key=str) if isinstance(condition, sympy.And) else [condition]
        constraints += [Constraint(part, "--require") for part in parts if part is not sympy.true]
    distinct = {constraint.condition: constraint for constraint in reversed(constraints)}
    problem = replace(
        problem,
        constraints=tuple(dict.fromkeys(distinct[constraint.condition] for constraint in constraints)),
        precision=problem.precision if options.precision == "strict" else options.precision,
        allows_rounding=problem.allows_rounding and options.atol is None and options.rtol is None,
        atol=problem.atol if options.atol is None else options.atol,
        rtol=problem.rtol if options.rtol is None else options.rtol,
    )
    for dims in sets:
        check_dims(problem, dims)
    return with_domains(problem, options.domain, "--domain", dim_names)


def check_dims(problem: Problem, dims: Dims) -> None:
    given = ",".join(f"{name}={size}" for name, size in dims.items()) or "the dims"
    for constraint in problem.constraints:
        try:
            holds = constraint.holds(dims)
        except (TypeError, ZeroDivisionError):
            holds = False
        if not holds:
            cause = f"{given} does not meet {to_python(constraint.condition)} ({constraint.reason})."
            raise BadInput(cause, "Pass --dims that do, or build another case for these.")
