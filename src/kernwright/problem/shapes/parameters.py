"""Decide what each parameter of a reference is: a tensor, a scalar, a dim or a fixed value."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kernwright.dtypes import DType
from kernwright.errors import BadInput
from kernwright.problem.expressions import parse_size
from kernwright.problem.options import ProblemOptions, did_you_mean
from kernwright.problem.origin import map_named_leaves
from kernwright.problem.shapes.given import Description, GivenDim, GivenTensor
from kernwright.problem.source.entry import Entry
from kernwright.problem.source.script import Script
from kernwright.problem.source.usage import Shape, Usage, role_of, usage_of

_AXIS_NAMES = ("dim", "axis")


@dataclass(frozen=True, eq=False)
class TensorArgument:
    """`shape` and `dtype` are None where convention must choose. `given` is its place in get_inputs()."""

    name: str
    shape: Shape | None
    dtype: DType | None
    usage: Usage = field(default_factory=Usage)
    given: int | None = None
    may_be_scalar: bool = False
    # Then `dtype` is that of its parts.
    is_complex: bool = False


@dataclass(frozen=True, eq=False)
class ScalarArgument:
    name: str
    value: float | None


@dataclass(frozen=True)
class Arguments:
    """Leaves are `TensorArgument`, `ScalarArgument`, `GivenDim` or constants, under the user's names."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    # Names in --dims that turned out to be a scalar or an axis.
    not_dims: frozenset[str]
    assumptions: tuple[str, ...]


def parameters_of_target(target: Callable[..., Any]) -> list[inspect.Parameter]:
    function = target.forward if isinstance(target, torch.nn.Module) else target
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return [inspect.Parameter("x", inspect.Parameter.VAR_POSITIONAL)]


def read_arguments(
    script: Script,
    entry: Entry,
    target: Callable[..., Any],
    given: Description | None,
    options: ProblemOptions,
) -> Arguments:
    reader = _Reader(script, entry, options, parameters_of_target(target))
    arguments = reader.read(given.values if given else [])
    for flag, named in (
        ("--shape", options.shapes),
        ("--dtype", options.dtypes),
        ("--scalar", options.scalars),
    ):
        for name in named:
            if name not in reader.seen_names:
                cause = f"{flag} names {name}, which {entry.name} does not take."
                if flag == "--scalar":
                    cause = f"{name} is {options.scalars[name]}: not a whole dim, and not a scalar parameter."
                known = ", ".join(reader.seen_names)
                raise BadInput(
                    cause + did_you_mean(name, reader.seen_names), f"It takes: {known}.", entry.line
                )
    return arguments


class _Reader:
    def __init__(
        self, script: Script, entry: Entry, options: ProblemOptions, parameters: list[inspect.Parameter]
    ) -> None:
        self.script, self.entry, self.options, self.parameters = script, entry, options, parameters
        self.dims = options.dims[0] if options.dims else {}
        self.named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.seen_names = dict.fromkeys(parameter.name for parameter in self.named)
        self.given_count = 0
        self.not_dims: set[str] = set()
        self.assumptions: list[str] = []

    def read(self, given: list[Any] | dict[str, Any]) -> Arguments:
        positional = [p.name for p in self.named if p.kind is not p.KEYWORD_ONLY]
        variadic = next((p.name for p in self.parameters if p.kind is p.VAR_POSITIONAL), None)
        args, kwargs = [], {}
        if isinstance(given, dict):
            kwargs = {name: map_named_leaves(self._given, value, name) for name, value in given.items()}
        elif len(given) > len(positional) and variadic is None:
            cause = (
                f"get_inputs() returns {len(given)} values, but {self.entry.name} takes {len(positional)}."
            )
            raise BadInput(cause, "Make them agree.", self.entry.line)
        else:
            names = positional + [f"{variadic}{count}" for count in range(len(given))]
            args = [
                map_named_leaves(self._given, value, name) for name, value in zip(names, given, strict=False)
            ]
        for parameter in self.named:
            if parameter.name in kwargs or parameter.name in positional[: len(args)]:
                continue
            value = self._undescribed(parameter)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(value)
            elif value is not parameter.default:
                kwargs[parameter.name] = value
        if not self.named and not given:
            # `*args` or `**kwargs` alone: only --shape can say what they are.
            for name in self.options.shapes:
                self.seen_names[name] = None
                tensor = TensorArgument(name, self._stated_shape(name), self.options.dtypes.get(name))
                args.append(tensor) if variadic else kwargs.update({name: tensor})
            if variadic and not args:
                args.append(TensorArgument("x", None, None))
        return Arguments(tuple(args), kwargs, frozenset(self.not_dims), tuple(self.assumptions))

    def _stated_shape(self, name: str) -> Shape | None:
        if name not in self.options.shapes:
            return None
        return tuple(parse_size(size, f"--shape {name}") for size in self.options.shapes[name])

    def _given(self, name: str, value: Any) -> Any:
        self.seen_names[name] = None
        place = self.given_count
        self.given_count += 1
        if isinstance(value, GivenTensor):
            common = self.options.dtype if value.dtype.is_float and not value.is_complex else None
            dtype = self.options.dtypes.get(name) or common or value.dtype
            stated = self._stated_shape(name)
            if stated is not None:
                return TensorArgument(name, stated, dtype, is_complex=value.is_complex)
            return TensorArgument(name, value.shape, dtype, given=place, is_complex=value.is_complex)
        if isinstance(value, float):
            return self._scalar(name, value)
        if type(value) is int and name in self.dims:
            return self._integer(name)
        if not isinstance(value, GivenDim):
            self.assumptions.append(f"{name} is fixed at {value!r}, as get_inputs() gives it.")
        return value

    def _undescribed(self, parameter: inspect.Parameter) -> Any:
        name, default = parameter.name, parameter.default
        usage = usage_of(self.script, self.entry.function, name)
        role = role_of(name, usage, default, self.options, list(self.seen_names))
        if role == "scalar":
            return self._scalar(name, default if isinstance(default, int | float) else None)
        if role == "dim":
            return self._integer(name) if name in self.dims else GivenDim(name)
        if role == "default":
            flag = f"--shape {name}=..." if default is None else f"--dims {name}=..."
            hint = f"; {flag} passes it" if default is None or type(default) is int else ""
            self.assumptions.append(f"{name} keeps its default, {default!r}{hint}.")
            return default
        stated = self._stated_shape(name)
        dtype = self.options.dtypes.get(name) or usage.dtype
        shape = usage.shape if stated is None else stated
        may_be_scalar, is_complex = role == "scalar or tensor", name in self.options.complexes
        return TensorArgument(name, shape, dtype, usage, may_be_scalar=may_be_scalar, is_complex=is_complex)

    def _scalar(self, name: str, default: float | None) -> ScalarArgument:
        self.not_dims.add(name)
        value = self.options.scalars.get(name, self.dims.get(name, default))
        return ScalarArgument(name, None if value is None else float(value))

    def _integer(self, name: str) -> GivenDim | int:
        if name not in _AXIS_NAMES or (name == "dim" and self.dims[name] > 4):
            return GivenDim(name)
        self.not_dims.add(name)
        self.assumptions.append(f"{name} is an axis, so it is fixed at {self.dims[name]}.")
        return self.dims[name]
