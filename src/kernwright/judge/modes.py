"""What the judge's dispatch modes share: one ATen call as a record, and a base that hands such calls over."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernwright.judge import narrow, operators
from kernwright.problem.running.lists import FOR_EACH, for_each

_SEQUENCES, _NUMBERS = (list, tuple), (int, float)


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    found = []
    for branch in (
        tree if isinstance(tree, _SEQUENCES) else tree.values() if isinstance(tree, Mapping) else ()
    ):
        if isinstance(branch, Tensor):
            found.append(branch)
        elif branch is not None and not isinstance(branch, _NUMBERS):
            found += tensors_in(branch)
    return found


@functools.cache
def name_of(func: Any) -> str:
    """The same for an operator and its in-place form."""
    return str(func.overloadpacket.__name__.removesuffix("_"))


@functools.cache
def only_views(func: Any) -> bool:
    """Whether it reads no values as numbers: a view, a factory, or an operator on bits."""
    name = name_of(func)
    is_factory = name.endswith("_like") or name.startswith("new_")
    return func.is_view or is_factory or torch.Tag.inplace_view in func.tags or name in operators.DTYPE_BOUND


@functools.cache
def _parameters(func: Any) -> dict[str, tuple[int, Any]]:
    return {each.name: (at, each.default_value) for at, each in enumerate(func._schema.arguments)}


@functools.cache
def _written(func: Any) -> list[str]:
    return [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]


@dataclass(frozen=True)
class Call:
    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return name_of(self.func)

    @property
    def only_views(self) -> bool:
        return only_views(self.func)

    @property
    def written(self) -> list[Tensor]:
        return tensors_in(list(map(self.argument, names))) if (names := _written(self.func)) else []

    @property
    def updated(self) -> list[int]:
        return operators.running_statistics(self.name, self.args)

    def argument(self, name: str) -> Any:
        position, default = _parameters(self.func)[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def functional(self) -> Callable[[], Any] | None:
        """For an in-place call, or one with `out`, the call that returns the same results."""
        outs = {parameter.name for parameter in self.func._schema.arguments if parameter.is_out}
        is_in_place = self.func.overloadpacket.__name__.endswith("_")
        name = "index_put" if self.name == "_index_put_impl" else self.name
        if self.func.namespace != "aten" or not (outs or is_in_place) or not hasattr(torch.ops.aten, name):
            return None
        kwargs = {key: value for key, value in self.kwargs.items() if key not in outs}
        args = self.args[:4] if name == "index_put" else self.args
        return functools.partial(getattr(torch.ops.aten, name), *args, **kwargs)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Call:
        return Call(self.func, *tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def replacing(self, places: Collection[int], change: Callable[[Tensor], Tensor]) -> Call:
        args = [change(value) if at in places else value for at, value in enumerate(self.args)]
        return dataclasses.replace(self, args=args)

    def with_copies(self) -> Call:
        """Of the tensors that it changes."""
        changed = [*self.written, *(self.args[at] for at in self.updated)]
        if not changed:
            return self
        return self.mapped(lambda tensor: tensor.clone() if any(tensor is c for c in changed) else tensor)

    def widened(self, width: torch.dtype) -> Call:
        def wider(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return width if value.is_floating_point and value.itemsize < width.itemsize else value
            return value.to(wider(value.dtype)) if isinstance(value, Tensor) else value

        args = [wider(value) for value in operators.with_defaults(self.name, self.args)]
        return Call(self.func, args, {name: wider(value) for name, value in self.kwargs.items()})


class Mode(TorchDispatchMode):
    """Arithmetic on fp8 reaches `dispatch` as casts and float32 operators."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.in_fp8_product = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        if call.name.startswith(FOR_EACH):
            with self:
                results = for_each(func.overloadpacket.__name__.removeprefix(FOR_EACH), *args, **call.kwargs)
            if results is not NotImplemented:
                return list(results) if func._schema.returns else None
        if call.only_views or not any(
            isinstance(each, Tensor) and narrow.is_fp8(each.dtype) for each in args
        ):
            return self.dispatch(call)
        if call.written or operators.only_moves(call.name, args, call.kwargs):
            return self.dispatch(call)
        with self:
            return self._scaled_product(call) if call.name == "_scaled_mm" else self._in_float32(call)

    def _in_float32(self, call: Call) -> Any:
        dtype = next(each.dtype for each in tensors_in(call.args) if narrow.is_fp8(each.dtype))
        self.in_fp8_product = call.name in operators.PRODUCTS
        result = call.mapped(narrow.plain).run()
        self.in_fp8_product = False
        return tree_map_only(
            Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, result
        )

    def _scaled_product(self, call: Call) -> Tensor:
        a, after_a = narrow.scaled_operand(call.args[0], call.argument("scale_a"), 1)
        b, after_b = narrow.scaled_operand(call.args[1], call.argument("scale_b"), 0)
        self.in_fp8_product = True
        result = torch.mm(a, b)
        self.in_fp8_product = False
        for scales in (after_a, after_b):
            result = result if scales is None else result * scales
        if (bias := call.argument("bias")) is not None:
            result = result + bias.float()
        return result.to(call.argument("out_dtype") or call.args[0].dtype)

    def dispatch(self, call: Call) -> Any:
        raise NotImplementedError


class Counting(Mode):
    calls = 0

    def dispatch(self, call: Call) -> Any:
        self.calls += 1
        return call.run()
