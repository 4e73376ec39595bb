"""Call a subgraph's kernel with the tensors, and give the strides, of the graph around it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernwright.errors import Error
from kernwright.integrations.backend.subgraph import Port, Subgraph
from kernwright.integrations.backend.values import inverse
from kernwright.integrations.kernel import BoundKernel, Launch
from kernwright.integrations.tf32 import Tf32
from kernwright.problem import abi
from kernwright.problem.model import Dims
from kernwright.problem.options import allows_tf32
from kernwright.problem.running.execution import torch_dtype

_Call = Callable[[list[Tensor]], Sequence[Tensor]]

_MOST_KEYS = 4096


@dataclass(frozen=True)
class NativeCall:
    """Of `solve_ex`, at the address `function`. Its `arguments` lack the workspace and the stream."""

    function: int
    arguments: list[Tensor | int]
    workspace_bytes: int
    results: list[Tensor]
    failure: Callable[[int], Error]


class Runner:
    """Takes the dims and then the inputs. A call that the kernel is not checked for runs in PyTorch."""

    def __init__(self, subgraph: Subgraph, kernel: BoundKernel, on_refusal: Callable[[str], None]) -> None:
        self._subgraph, self._kernel, self._on_refusal = subgraph, kernel, on_refusal
        self._names = [port.tensor.name for port in subgraph.inputs]
        self._calls: dict[Hashable, _Call] = {}
        self.__name__ = subgraph.name
        # Dynamo guards the setting for matmuls, but not that for convolutions.
        self.follows_tf32 = allows_tf32(kernel.problem.precision, is_convolution=True)
        self.is_as_precise = Tf32(convolutions=self.follows_tf32 or None).holds

    def __call__(self, *given: Any) -> Sequence[Tensor]:
        """PyTorch's real strides can differ from the traced ones. The launch then makes copies."""
        dims, tensors = self._operands(given)
        layouts = [(each.shape, each.dtype, each.is_contiguous(), each.is_neg()) for each in tensors]
        key = self.is_as_precise(), *dims.values(), *layouts
        if (call := self._calls.get(key)) is None:
            if len(self._calls) >= _MOST_KEYS:
                self._calls.clear()
            call = self._calls[key] = self._bound(dims, tensors)
        return list(map(_in_traced_order, call(tensors), self._subgraph.outputs))

    def native(self, *given: Any) -> NativeCall | None:
        """For tensors without memory. None unless the kernel can take them where they lie."""
        (dims, tensors), kernel = self._operands(given), self._kernel
        memories = [tensor.untyped_storage()._cdata for tensor in tensors]
        ports = zip(self._subgraph.inputs, memories, strict=True)
        overlaps = any(port.tensor.access != "in" and memories.count(memory) > 1 for port, memory in ports)
        if overlaps or self._refusal(dims, tensors) or not all(tensor.is_contiguous() for tensor in tensors):
            return None
        results = {
            tensor.name: torch.empty(tensor.shape_at(dims), dtype=torch_dtype(tensor.dtype), device="meta")
            for tensor in kernel.problem.tensors
            if tensor.returned
        }
        arguments: dict[str, Tensor | int] = {
            **dims,
            **dict(zip(self._names, tensors, strict=True)),
            **results,
        }
        function = getattr(kernel.library, abi.exact_entry(kernel.problem))
        return NativeCall(
            ctypes.cast(function, ctypes.c_void_p).value or 0,
            [arguments[parameter.name] for parameter in kernel.parameters],
            kernel.library.solve_workspace_bytes(*(dims[name] for name in kernel.problem.dims)),
            list(map(_in_traced_order, results.values(), self._subgraph.outputs)),
            functools.partial(kernel.failure, dims=dims),
        )

    def _operands(self, given: Sequence[Any]) -> tuple[Dims, list[Tensor]]:
        subgraph, count = self._subgraph, len(self._subgraph.dims)
        tensors = [
            each.permute(port.order) for each, port in zip(given[count:], subgraph.inputs, strict=True)
        ]
        return dict(zip(subgraph.dims, given[:count], strict=True)), tensors

    def _refusal(self, dims: Dims, tensors: Sequence[Tensor]) -> str | None:
        for port, tensor in zip(self._subgraph.inputs, tensors, strict=True):
            if (tensor.shape, tensor.dtype) != (port.tensor.shape_at(dims), torch_dtype(port.tensor.dtype)):
                return f"{port.tensor.name} is {tensor.dtype}{list(tensor.shape)}, which is not as traced."
        return (
            self._kernel.refusal(dims) if self.is_as_precise() else "TF32 was switched off for convolutions."
        )

    def _bound(self, dims: Dims, tensors: Sequence[Tensor]) -> _Call:
        subgraph, names = self._subgraph, self._names
        if refusal := self._refusal(dims, tensors):
            self._on_refusal(refusal)
            return lambda given: [
                t.clone() for t in subgraph.run({**dims, **dict(zip(names, given, strict=True))})
            ]
        arguments = {**dims, **dict(zip(names, tensors, strict=True))}
        returned = [port.tensor.name for port in subgraph.outputs]
        places = {name: place for place, name in enumerate(names)}
        return Launch(
            self._kernel, subgraph.device, arguments, places, lambda made: [made[n] for n in returned]
        )


def _in_traced_order(result: Tensor, port: Port) -> Tensor:
    """In place, because autograd forbids changes to a view that a compiled function returns."""
    view = result.permute(inverse(port.order))
    return result.as_strided_(view.shape, view.stride())
