"""Any built kernel as a PyTorch operator, which graphs can hold and fake tensors can pass through."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernwright.integrations.kernel import BoundKernel, ByName, drawn_seed
from kernwright.problem.abi import INT_MAX, dim_parameters
from kernwright.problem.expressions import computed
from kernwright.problem.record import problem_to_json
from kernwright.problem.running.execution import torch_dtype
from kernwright.targets.cache import digest

Tensors = Mapping[str, torch.Tensor]

_MOST_LAUNCHES = 4096
_LIBRARY = torch.library.Library("kernwright", "FRAGMENT")
_OPERATORS: dict[str, Operator] = {}


class Operator:
    """A kernel with the scalars among `numbers`. `dims_of` finds a call's dims, unless it comes with them."""

    def __init__(
        self,
        kernel: BoundKernel,
        device: torch.device,
        numbers: Mapping[str, Any],
        dims_of: Callable[[Tensors], Mapping[str, Any]] = lambda tensors: {},
    ) -> None:
        self._kernel, self._device, self._dims_of, problem = kernel, device, dims_of, kernel.problem
        self._scalars = {scalar.name: numbers[scalar.name] for scalar in problem.scalars}
        self.read = [tensor.name for tensor in problem.tensors if tensor.access == "in"]
        self.written = [tensor.name for tensor in problem.outputs if not tensor.returned]
        self._returned = [tensor for tensor in problem.tensors if tensor.returned]
        self._overload = _defined(bool(self.written), len(self._returned))
        self._launches: dict[tuple[int, ...], ByName] = {}
        # Inductor's cache on disk knows the call by this alone, so it must tell what the results are like.
        self._key = f"{digest(json.dumps(problem_to_json(problem)))[:16]}-{len(_OPERATORS)}"
        _OPERATORS[self._key] = self

    def guard(self, dims: Mapping[str, Any]) -> None:
        """Asks symbolic dims all that `BoundKernel.refusal` asks, so that the tracer guards the answers."""
        problem = self._kernel.problem
        for parameter in dim_parameters(problem):
            bool(dims[parameter.name] >= 1 and (parameter.type != "int" or dims[parameter.name] <= INT_MAX))
        for constraint in problem.constraints:
            bool(computed(constraint.condition, dims))

    def seeds(self) -> dict[str, torch.Tensor]:
        return {t.name: drawn_seed(self._device) for t in self._kernel.problem.tensors if t.is_seed}

    def __call__(self, tensors: Tensors, dims: Mapping[str, Any] | None = None) -> dict[str, torch.Tensor]:
        dims = dims or self._dims_of(tensors)
        read, sizes = (
            [tensors[name] for name in self.read],
            [dims[name] for name in self._kernel.problem.dims],
        )
        groups = [read, [tensors[name] for name in self.written]] if self.written else [read]
        results = self._overload(self._key, *groups, sizes)
        results = [results] if isinstance(results, torch.Tensor) else results or []
        return {**tensors, **{t.name: result for t, result in zip(self._returned, results, strict=True)}}

    def run(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        if (launch := self._launches.get(key := tuple(sizes))) is None:
            if len(self._launches) >= _MOST_LAUNCHES:
                self._launches.clear()
            dims = dict(zip(self._kernel.problem.dims, sizes, strict=True))
            launch = self._launches[key] = ByName(self._kernel, self._device, dims)
        found = launch(dict(zip([*self.read, *self.written], tensors, strict=True)) | self._scalars)
        return [found[tensor.name] for tensor in self._returned]

    def fake(self, sizes: Sequence[Any]) -> list[torch.Tensor]:
        dims = dict(zip(self._kernel.problem.dims, sizes, strict=True))
        return [
            torch.empty(
                [computed(n, dims) for n in t.shape or ()], dtype=torch_dtype(t.dtype), device=self._device
            )
            for t in self._returned
        ]


@functools.cache
def _defined(writes: bool, count: int) -> Any:
    """One for each count of results, since PyTorch cannot follow a write by an operator that gives a list."""

    def as_declared(results: Sequence[torch.Tensor]) -> Any:
        return results[0] if count == 1 else tuple(results) or None

    def launch(key: str, *arguments: Any) -> Any:
        *groups, sizes = arguments
        return as_declared(_OPERATORS[key].run([tensor for group in groups for tensor in group], sizes))

    name, written = (f"write{count}", "Tensor(a!)[] written, ") if writes else (f"launch{count}", "")
    results = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    _LIBRARY.define(f"{name}(str kernel, Tensor[] read, {written}SymInt[] dims) -> {results}")
    _LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"kernwright::{name}", lambda key, *rest: as_declared(_OPERATORS[key].fake(rest[-1]))
    )
    return getattr(torch.ops.kernwright, name).default
