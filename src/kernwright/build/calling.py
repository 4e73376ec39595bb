"""What a caller from Python must know of a kernel beyond `solve`'s parameters."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernwright.judge.dims import DimChooser
from kernwright.problem.model import Problem
from kernwright.problem.origin import Slot
from kernwright.problem.running.execution import torch_dtype
from kernwright.problem.running.probe import quiet
from kernwright.problem.running.settings import Settings, settings_of

Pairs = frozenset[tuple[str, str]]

_SMALL_SIZE = 8


def call_to_json(problem: Problem, parameter_names: Sequence[str], target_kind: str) -> dict[str, Any]:
    """The reference's parameters in order, each with what it holds: None where it keeps its default."""
    if problem.origin is None:
        given = [*(t.name for t in problem.tensors if not t.returned), *(s.name for s in problem.scalars)]
        held: dict[str, Any] = {name: Slot(name) for name in (*given, *problem.dims)}
        names, state = list(held), {}
    else:
        call = problem.origin.call
        names = [*parameter_names, *(f"arg{n}" for n in range(len(parameter_names), len(call.args)))]
        held, state = {**dict(zip(names, call.args, strict=False)), **call.kwargs}, dict(call.state)
    settings = module_settings(problem)
    return {
        "parameters": [
            {"name": name, "holds": _form(held[name]) if name in held else None}
            for name in dict.fromkeys([*names, *held])
        ],
        "state": state,
        "used_after_writes": sorted(used_after_writes(problem)),
        "harmless_autocast": list(map(str, harmless_autocast(problem, target_kind))),
        "module": settings and asdict(settings),
    }


def module_settings(problem: Problem) -> Settings | None:
    """An assigned buffer that the kernel writes is not among those that it drops."""
    origin = problem.origin
    if origin is None or origin.training is None:
        return None
    found, written = (
        settings_of(origin, blank_arguments(problem)),
        {tensor.name for tensor in problem.outputs},
    )
    kept = {path for path, name in origin.call.state.items() if name in written}
    return replace(found, dropped=sorted({*found.dropped} - kept), carried=sorted({*found.carried} - kept))


def blank_arguments(problem: Problem, device: str = "meta") -> dict[str, Any]:
    """At small dims, where a loop is short. The constraints keep the reference on the same path."""
    small = {name: min(size, _SMALL_SIZE) for name, size in problem.dims.items()}
    dims = DimChooser(problem).near(small, problem.dims)
    tensors = {
        t.name: torch.empty(t.shape_at(dims), dtype=torch_dtype(t.dtype), device=device)
        for t in problem.tensors
        if not t.returned
    }
    return {**tensors, **{scalar.name: scalar.value for scalar in problem.scalars}, **dims}


def harmless_autocast(problem: Problem, target_kind: str) -> list[torch.dtype]:
    """The types of autocast under which the reference runs the same operators on the target's device."""
    device, dtypes = "cpu" if target_kind == "cpu" else "cuda", [torch.bfloat16, torch.float16]
    if problem.origin and problem.origin.interprets_kernels:
        return dtypes

    is_absent = device == "cuda" and not torch.cuda.is_available()

    def operators(dtype: torch.dtype | None) -> list[Any] | None:
        fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        with contextlib.suppress(Exception), quiet(), fake, autocast_set(device, dtype):
            blanks = blank_arguments(problem, device)
            seen = Operators()
            with seen, _NoGradients() if is_absent else contextlib.nullcontext():
                problem.reference(blanks)
            return seen.calls
        return None  # not every reference runs without values

    plain = operators(None)
    return [dtype for dtype in dtypes if plain is not None and operators(dtype) == plain]


@contextlib.contextmanager
def autocast_set(device_type: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Unlike `torch.autocast`, it needs no such device."""
    before = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    torch.set_autocast_enabled(device_type, dtype is not None)
    torch.set_autocast_dtype(device_type, dtype or before[1])
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, before[0])
        torch.set_autocast_dtype(device_type, before[1])


class _NoGradients(TorchFunctionMode):
    """Autograd ends the process if it meets a fake tensor on a device that PyTorch does not have."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(getattr(each, "requires_grad", False) for each in (result, *args[:1])):
            raise NotImplementedError
        return result


class Operators(TorchDispatchMode):
    """Lists the operators that run, each with its results' types."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Any] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor | tuple | list):
            self.calls.append((function, [getattr(leaf, "dtype", None) for leaf in tree_leaves(result)]))
        return result


def _form(value: Any) -> dict[str, Any]:
    if isinstance(value, Slot):
        return {"slot": value.name}
    if isinstance(value, list | tuple):
        return {"items": [_form(item) for item in value]}
    if isinstance(value, dict):
        return {"entries": {str(key): _form(item) for key, item in value.items()}}
    return {"constant": repr(value)}


def used_after_writes(problem: Problem) -> Pairs:
    """Each (written, other) where the reference uses the argument `other` after it wrote `written`.

    Only then does it matter to the result whether a caller's two tensors share memory.
    """
    given = [tensor for tensor in problem.tensors if not tensor.returned]
    written = [tensor.name for tensor in given if tensor.access != "in"]
    if not written:
        return frozenset()
    blanks = blank_arguments(problem)
    tensors = {tensor.name: blanks[tensor.name] for tensor in given}
    try:
        with _Order(tensors) as order:
            order.use(problem.reference(blanks))
    except Exception:  # not every reference runs without values, and then any pair may matter
        order.pairs = set(itertools.product(written, tensors))
    return frozenset((first, other) for first, other in order.pairs if first != other)


class _Order(TorchDispatchMode):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {tensor.untyped_storage()._cdata: name for name, tensor in tensors.items()}
        self._written: set[str] = set()
        self.pairs: set[tuple[str, str]] = set()

    def _among(self, values: Any) -> list[str]:
        storages = (v.untyped_storage()._cdata for v in tree_leaves(values) if isinstance(v, torch.Tensor))
        return [self._names[storage] for storage in storages if storage in self._names]

    def use(self, values: Any) -> None:
        self.pairs |= set(itertools.product(self._written, self._among(values)))

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, parameters = kwargs or {}, function._schema.arguments
        if not function.is_view:
            self.use((args, kwargs))
            values = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
            changed = [values.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
            self._written.update(self._among(changed))
        return function(*args, **kwargs)
