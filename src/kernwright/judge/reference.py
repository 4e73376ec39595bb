"""Call a problem's reference on one set of inputs, eagerly or under a mode, whole or in slices."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernwright.judge.flow import Flow
from kernwright.judge.modes import Mode
from kernwright.judge.oracle import Facts, Oracle
from kernwright.judge.row_program import RowProgram, largest_temporary, record
from kernwright.problem.model import Dims, Problem
from kernwright.problem.options import Precision, allows_tf32
from kernwright.problem.running.execution import torch_dtype

Tensors = Mapping[str, torch.Tensor]
_M = TypeVar("_M", bound=Mode)


@dataclass(frozen=True)
class Window:
    """The part of a problem where one dim runs from `start` for `size` of its `total`.

    With no `dim`, it is those rows of the outputs, which a `RowProgram` computes from whole inputs.
    """

    dim: str | None
    axes: Mapping[str, int]
    start: int
    size: int
    total: int

    def cut(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self.axes:
            return tensor
        stride = tensor.shape[self.axes[name]] // self.total
        return tensor.narrow(self.axes[name], self.start * stride, self.size * stride)

    def whole_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        axis = self.axes[name]
        return (*shape[:axis], shape[axis] // self.size * self.total, *shape[axis + 1 :])


@dataclass(frozen=True)
class Arguments:
    dims: Dims
    tensors: Tensors
    scalars: Mapping[str, float]
    poison: int
    # The only rows of the outputs that are wanted.
    rows: torch.Tensor | None = None

    def within(self, window: Window | None) -> Arguments:
        if window is None:
            return self
        if window.dim is None:
            return dataclasses.replace(self, rows=torch.arange(window.start, window.start + window.size))
        tensors = {name: window.cut(name, tensor).contiguous() for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, dims={**self.dims, window.dim: window.size}, tensors=tensors)


def _key(arguments: Arguments) -> Hashable:
    return *arguments.dims.items(), *arguments.scalars.items()


def poisoned(shape: tuple[int, ...], dtype: torch.dtype, poison: int, device: str) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(-1).view(torch.uint8).fill_(poison)
    return tensor


def allow_tf32_convolutions(allowed: bool) -> None:
    """The public switch is locked in a process that has imported PyTorch's test utilities."""
    torch._C._set_cudnn_allow_tf32(allowed)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Its transforms spread a NaN to the results beside it, and a run then says nothing of their errors."""
    was_enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


@contextlib.contextmanager
def precision_policy(precision: Precision = "strict") -> Iterator[None]:
    products, convolutions = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    try:
        torch.backends.cuda.matmul.allow_tf32 = allows_tf32(precision, is_convolution=False)
        allow_tf32_convolutions(allows_tf32(precision, is_convolution=True))
        # Degenerate dims make PyTorch warn, of a call that the user never made.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = products
        allow_tf32_convolutions(convolutions)


class Reference:
    def __init__(self, problem: Problem, device: str) -> None:
        self.problem = problem
        self.device = device
        origin = problem.origin
        # Whether it computes outside PyTorch, where no mode sees its arithmetic.
        self.is_opaque = problem.is_opaque or bool(origin and origin.interprets_kernels)
        # The inputs that it may change. Each call gets copies of these.
        self.changes = {tensor.name for tensor in problem.tensors}
        self._recorded: dict[Hashable, tuple[int, RowProgram | None]] = {}

    def eager(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        given = self.bind(arguments)
        with precision_policy(self.problem.precision):
            return self._run(given, arguments)

    def oracle(
        self,
        arguments: Arguments,
        width: torch.dtype = torch.float64,
        keep_selections: bool = False,
    ) -> tuple[dict[str, torch.Tensor], Facts]:
        given = self.bind(arguments)
        mode = Oracle(width, keep_selections)
        # A GPU's fused attention has no fp64 form.
        attention = contextlib.nullcontext() if self.device == "cpu" else sdpa_kernel(SDPBackend.MATH)
        with precision_policy(), attention, mode:
            outputs = self._run(given, arguments)
        if self.problem.is_opaque:  # as for a loop over each dim, any of which may be a sum
            mode.facts.steps = math.prod(arguments.dims.values())
            mode.facts.longest_sum = max(arguments.dims.values(), default=0)
        return {name: mode.best(tensor) for name, tensor in outputs.items()}, mode.facts

    def in_doubles(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        """Eager, with fp64 tensors in place of the floats."""
        given = self.bind(arguments)
        given |= {
            name: each.double()
            for name, each in given.items()
            if torch.is_tensor(each) and each.is_floating_point()
        }
        with precision_policy():
            return self._run(given, arguments)

    def under(self, mode: Callable[[Mapping[str, Any]], _M], arguments: Arguments) -> tuple[Tensors, _M]:
        """With attention spelt out in products and a softmax. `mode` is made from the arguments."""
        given = self.bind(arguments)
        entered = mode(given)
        with precision_policy(), sdpa_kernel(SDPBackend.MATH), entered:
            outputs = self._run(given, arguments)
        return outputs, entered

    def _run(self, given: Mapping[str, Any], arguments: Arguments) -> dict[str, torch.Tensor]:
        if arguments.rows is None:
            return self.outputs(given, self.problem.reference(given))
        _, program = self._recorded[_key(arguments)]
        assert program is not None
        tensors = [given[tensor.name] for tensor in self.problem.tensors if not tensor.returned]
        results = program(tensors, arguments.rows.to(self.device))
        return {tensor.name: result for tensor, result in zip(self.problem.outputs, results, strict=True)}

    def largest_temporary(self, arguments: Arguments) -> int:
        """Its elements, where `by_rows` was asked, and else 0."""
        return self._recorded.get(_key(arguments), (0, None))[0]

    def by_rows(self, arguments: Arguments, limit: int) -> tuple[int, RowProgram | None]:
        """The elements of the largest temporary, and if those are over the limit, perhaps a way around it."""
        names = [tensor.name for tensor in self.problem.tensors if not tensor.returned]

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            copies = {n: t.clone() if n in self.changes else t for n, t in zip(names, tensors, strict=True)}
            given = {**arguments.dims, **arguments.scalars, **copies}
            return list(self.outputs(given, self.problem.reference(given)).values())

        if (key := _key(arguments)) not in self._recorded:
            given = self.bind(arguments)
            try:
                recorded = record(function, [given[name] for name in names])
            except Exception:  # not every reference runs without values
                self._recorded[key] = 0, None
            else:
                self._recorded[key] = largest_temporary(recorded), RowProgram.find(recorded, limit)
        return self._recorded[key]

    def flow(self, arguments: Arguments) -> tuple[Tensors, Flow]:
        return self.under(lambda given: Flow(given[name] for name in arguments.tensors), arguments)

    def bind(self, arguments: Arguments) -> dict[str, Any]:
        given: dict[str, Any] = {**arguments.dims, **arguments.scalars}
        for tensor in self.problem.tensors:
            if (value := arguments.tensors.get(tensor.name)) is not None:
                given[tensor.name] = value.clone() if tensor.name in self.changes else value
            elif not tensor.returned:
                shape = tensor.shape_at(arguments.dims)
                given[tensor.name] = poisoned(shape, torch_dtype(tensor.dtype), arguments.poison, self.device)
        return given

    def outputs(
        self, given: Mapping[str, Any], returned: tuple[torch.Tensor, ...]
    ) -> dict[str, torch.Tensor]:
        names = [tensor.name for tensor in self.problem.tensors if tensor.returned]
        results = {**given, **dict(zip(names, returned, strict=True))}
        return {tensor.name: results[tensor.name].detach() for tensor in self.problem.outputs}
