"""Run a built kernel on PyTorch's tensors. A `Launch` holds all that is the same from call to call."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernwright import targets
from kernwright.build.calling import Pairs
from kernwright.errors import BadInput, BadValue, CheckFailed, Error, IndexOutOfRange, Unsupported
from kernwright.integrations.overlap import Aliased, has_overlap, is_same_view, shares_memory
from kernwright.machine import Target
from kernwright.problem import abi
from kernwright.problem.expressions import to_python
from kernwright.problem.model import Problem, evaluate
from kernwright.problem.running.execution import torch_dtype
from kernwright.targets.launch import c_type, load_failure


def target_on(device: torch.device) -> Target:
    if device.type == "cpu":
        return targets.resolve(targets.TargetOptions("cpu", threads=torch.get_num_threads()))
    if device.type != "cuda":
        raise Unsupported(f"The tensors are on the device {device}.", "Move them to the CPU or a GPU.")
    return targets.resolve(targets.TargetOptions("hip" if torch.version.hip else "cuda", gpu=device.index))


@dataclass(frozen=True)
class BoundKernel:
    """A loaded library. `used_after_writes` are the pairs of tensors whose overlap changes the result."""

    problem: Problem
    parameters: tuple[abi.Parameter, ...]
    library: ctypes.CDLL
    used_after_writes: Pairs

    @classmethod
    def built(cls, source: Path, problem: Problem, target: Target, used_after_writes: Pairs) -> BoundKernel:
        parameters = abi.signature(problem, target.kind, exact=True)
        try:
            library = ctypes.CDLL(str(targets.build(source, target).library))
            solve_ex, workspace_bytes = (
                getattr(library, abi.exact_entry(problem)),
                library.solve_workspace_bytes,
            )
        except (OSError, AttributeError) as error:
            raise load_failure(str(error).split(".so: ", 1)[-1]) from None
        solve_ex.argtypes = [*map(c_type, parameters), ctypes.c_void_p, ctypes.c_void_p]
        workspace_bytes.argtypes = [c_type(parameter) for parameter in abi.dim_parameters(problem)]
        workspace_bytes.restype = ctypes.c_size_t
        return cls(problem, parameters, library, used_after_writes)

    def refusal(self, arguments: Mapping[str, Any]) -> str | None:
        """Why it does not take these dims and scalars, if it does not."""
        problem = self.problem
        dims = {name: arguments[name] for name in problem.dims}
        for parameter in abi.dim_parameters(problem):
            most = abi.INT_MAX if parameter.type == "int" else 2**63 - 1
            least = problem.least(parameter.name)
            least = -most - 1 if least is None else min(problem.dims[parameter.name], least)
            if not least <= dims[parameter.name] <= most:
                return f"{parameter.name} is {dims[parameter.name]}, and must be from {least} to {most}."
        for constraint in problem.constraints:
            if not constraint.holds(dims):
                return f"The dims {dims} break {to_python(constraint.condition)}: {constraint.reason}."
        for scalar in problem.scalars:
            if scalar.pinned and arguments[scalar.name] != scalar.value:
                return f"{scalar.name} is {arguments[scalar.name]}, and the kernel takes only {scalar.value}."
        return None

    def failure(self, status: int, dims: Mapping[str, Any]) -> Error:
        problem = self.problem
        if status == abi.Status.BAD_INDEX:
            bounds = [
                f"{t.name} {verb} {evaluate(bound, dims)} elements"
                for t in problem.tensors
                for verb, bound in (("indexes", t.index_bound), ("slices", t.length_bound))
                if bound is not None
            ]
            cause = f"An index is out of range in {problem.name}{': ' if bounds else ''}{', '.join(bounds)}."
            return IndexOutOfRange(cause, "Tensors that it writes in place may be partly written.")
        if status == abi.Status.BAD_VALUE:
            cause = f"In {problem.name}, {', or '.join(problem.value_errors)}."
            return BadValue(cause, "Tensors that it writes in place may be partly written.")
        if status == abi.Status.BAD_DIMS:
            return BadInput(f"The kernel of {problem.name} refused these dims.", "See the top of its source.")
        return CheckFailed(
            f"A launch or a library call failed in {problem.name}.",
            "An earlier fault on the device, such as an index out of range, also shows here.",
        )


class Launch:
    """A kernel at one set of dims, for calls whose values come in one order.

    `arguments` has each parameter of `solve` but the returned tensors, and `places` says which of a call's
    values it is. One that has no place keeps the value that it has here. `result` makes the caller's result
    from the tensors by name; None stands for the returned tensors: one, or a tuple of several.
    """

    def __init__(
        self,
        kernel: BoundKernel,
        device: torch.device,
        arguments: Mapping[str, Any],
        places: Mapping[str, int],
        result: Callable[[Mapping[str, torch.Tensor]], Any] | None,
    ) -> None:
        problem = kernel.problem
        dims = {name: arguments[name] for name in problem.dims}
        position = {parameter.name: n for n, parameter in enumerate(kernel.parameters)}
        given = [
            tensor
            for tensor in problem.tensors
            if tensor.is_given or (tensor.is_seed and tensor.name in places)
        ]
        self._seeds = [position[t.name] for t in problem.tensors if t.is_seed and t.name not in places]
        self._kernel, self._device, self._dims, self._result = kernel, device, dims, result
        self._gpu = None if device.type == "cpu" else device.index
        self._solve_ex = getattr(kernel.library, abi.exact_entry(problem))
        self._workspace_bytes = kernel.library.solve_workspace_bytes(*dims.values())
        self._constants: list[Any] = [
            *(None if p.is_pointer else arguments[p.name] for p in kernel.parameters),
            None,
            None,
        ]
        self._given = {tensor.name: places[tensor.name] for tensor in given}
        self._pointers = [(position[name], place) for name, place in self._given.items()]
        self._scalars = [(position[s.name], places[s.name]) for s in problem.scalars if s.name in places]
        self._pinned = [(places[s.name], s.value) for s in problem.scalars if s.pinned and s.name in places]
        returned = [tensor for tensor in problem.tensors if tensor.returned]
        self._empty = allocator_on(device)
        self._returned_names = [tensor.name for tensor in returned]
        self._returned = [
            (position[t.name], *_layout(t.shape_at(dims)), torch_dtype(t.dtype)) for t in returned
        ]
        self._written = [tensor.name for tensor in given if tensor.access != "in"]
        self._written_places = [places[name] for name in self._written]
        self._extents = [
            (position[t.name], math.prod(t.shape_at(dims)) * t.dtype.size, t.access != "in") for t in given
        ]
        self._needs_copies = any(
            not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj() or tensor.device != device
            for tensor in map(arguments.__getitem__, self._given)
        )

    @property
    def has_pins(self) -> bool:
        return bool(self._pinned)

    def takes(self, values: Sequence[Any]) -> bool:
        return all(values[place] == value for place, value in self._pinned)

    def __call__(self, values: Sequence[Any]) -> Any:
        if self._needs_copies:
            return self._through_copies(values)
        passed = self._constants.copy()
        for position, place in self._pointers:
            passed[position] = address = values[place].data_ptr()
            if not address:  # Autograd has tensors of zeros with no memory, as the gradient of sgn is.
                return self._through_copies(values)
        if not self._written:
            return self._assembled(values, self._run(passed, values))
        if has_overlap([(passed[at], size, is_written) for at, size, is_written in self._extents]):
            return self._through_copies(values)
        results = self._run(passed, values)
        # Autograd must learn that a tensor which it saved has changed.
        torch.autograd.graph.increment_version([values[place] for place in self._written_places])
        return self._assembled(values, results)

    def _run(self, passed: list[Any], values: Sequence[Any]) -> list[torch.Tensor]:
        device, gpu, results = self._device, self._gpu, []
        if gpu is not None and torch._C._cuda_getDevice() != gpu:
            with torch.cuda.device(gpu):
                return self._run(passed, values)
        for position, place in self._scalars:
            passed[position] = values[place]
        for position, shape, strides, dtype in self._returned:
            results.append(tensor := self._empty(shape, strides, dtype))
            passed[position] = tensor.data_ptr()
        for position in self._seeds:
            seed = drawn_seed(device)
            passed[position] = seed.data_ptr()
        if self._workspace_bytes:
            # PyTorch's allocator orders its reuse on the stream, and keeps it for a graph under capture.
            workspace = self._empty((self._workspace_bytes,), (1,), torch.uint8)
            passed[-2] = workspace.data_ptr()
        if gpu is not None:
            # The public current_stream() costs several microseconds.
            passed[-1] = torch._C._cuda_getCurrentRawStream(gpu)
        if status := self._solve_ex(*passed):
            raise self._kernel.failure(status, self._dims)
        return results

    def _assembled(self, values: Sequence[Any], results: Sequence[torch.Tensor]) -> Any:
        if self._result is None:
            return results[0] if len(results) == 1 else tuple(results) or None
        tensors = {name: values[place] for name, place in self._given.items()}
        return self._result(tensors | dict(zip(self._returned_names, results, strict=True)))

    def _through_copies(self, values: Sequence[Any]) -> Any:
        """The kernel takes contiguous tensors on its device, and none that it writes may overlap another."""
        tensors = {name: values[place] for name, place in self._given.items()}
        overlapping = self._overlapping(tensors)
        with torch.no_grad():
            copies = {
                name: tensor.to(self._device, copy=name in overlapping or tensor._is_zerotensor())
                .resolve_neg()
                .resolve_conj()
                .contiguous()
                for name, tensor in tensors.items()
            }
            passed = self._constants.copy()
            for (position, _), copy in zip(self._pointers, copies.values(), strict=True):
                passed[position] = copy.data_ptr()
            results = self._run(passed, values)
            for name in self._written:
                if copies[name] is tensors[name]:
                    torch.autograd.graph.increment_version(tensors[name])
                else:
                    tensors[name].copy_(copies[name])
        return self._assembled(values, results)

    def _overlapping(self, tensors: Mapping[str, torch.Tensor]) -> set[str]:
        """The written tensors that share memory with another, where a copy gives eager's result."""
        for name in self._written:
            if any(
                n > 1 and not step
                for n, step in zip(tensors[name].shape, tensors[name].stride(), strict=True)
            ):
                raise BadInput(f"{name} is written, and is an expanded tensor.", "Pass a clone() of it.")
        pairs = [
            (first, other)
            for first, other in itertools.product(self._written, tensors)
            if first != other and shares_memory(tensors[first], tensors[other])
        ]
        if ordered := [pair for pair in pairs if pair in self._kernel.used_after_writes]:
            is_same = all(is_same_view(tensors[first], tensors[other]) for first, other in pairs)
            raise Aliased(ordered[0], tuple(pairs) if is_same else ())
        return {first for first, _ in pairs}


class ByName:
    """A kernel at one set of dims. It takes its tensors and scalars by name, and gives all its tensors."""

    def __init__(self, kernel: BoundKernel, device: torch.device, numbers: Mapping[str, Any]) -> None:
        self._kernel, self._device, self._numbers = kernel, device, numbers
        self.tensors = [tensor.name for tensor in kernel.problem.tensors if not tensor.returned]
        self._scalars = [scalar.name for scalar in kernel.problem.scalars]
        self._launches: dict[bool, Launch] = {}

    def __call__(self, arguments: Mapping[str, Any]) -> Mapping[str, torch.Tensor]:
        values = [arguments[name] for name in self.tensors]
        is_dense = all(
            t.is_contiguous() and not (t.is_neg() or t.is_conj()) and t.device == self._device for t in values
        )
        if (launch := self._launches.get(is_dense)) is None:
            places = {name: n for n, name in enumerate([*self.tensors, *self._scalars])}
            given = {**self._numbers, **arguments}
            launch = self._launches[is_dense] = Launch(self._kernel, self._device, given, places, dict)
        tensors: Mapping[str, torch.Tensor] = launch([*values, *(arguments[name] for name in self._scalars)])
        return tensors


def allocator_on(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """`empty_strided` without PyTorch's argument parser. A GPU must be the current one when it is called."""
    native: Any = torch._C._dynamo.guards
    return native._empty_strided_cuda if device.type == "cuda" else native._empty_strided_cpu  # type: ignore[no-any-return]


def drawn_seed(device: torch.device) -> torch.Tensor:
    """From PyTorch's generator, so it follows `manual_seed` and changes in each replay of a graph."""
    return torch.randint(2**62, (2,), device=device)


def _layout(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return shape, torch.empty(shape, device="meta").stride()
