"""A group of operators apart from its graph, in a form that equal groups share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from kernwright.integrations.backend.attention import attend
from kernwright.integrations.backend.freeing import Freeing
from kernwright.integrations.backend.partition import Partition
from kernwright.integrations.backend.placement import ATTENTION, CAST, CONTRACTIONS, MATRIX_PRODUCTS, is_free
from kernwright.integrations.backend.pools import POOL_GRADIENT, pool_gradient
from kernwright.integrations.backend.values import (
    Order,
    ancestors,
    elements_of,
    expression,
    hints,
    inverse,
    is_write,
    memory_order,
    name_of,
    results_of,
    value_of,
)
from kernwright.problem.model import Access, Problem, Tensor, dim_symbol
from kernwright.problem.names import Names
from kernwright.problem.running.execution import dtype_of

aten = torch.ops.aten

_WRITTEN_OUT: dict[str, Callable[..., Any]] = {ATTENTION: attend, POOL_GRADIENT: pool_gradient}
_MOST_NAME_PARTS = 4
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class _Result:
    """Of an earlier step, counting the inputs first."""

    position: int


@dataclass(frozen=True)
class _Size:
    factor: int
    dims: tuple[str, ...]

    @property
    def formula(self) -> sympy.Expr:
        return sympy.Mul(self.factor, *map(dim_symbol, self.dims))

    def at(self, dims: Mapping[str, Any]) -> Any:
        return math.prod((dims[name] for name in self.dims), start=self.factor)


@dataclass(frozen=True)
class _Device:
    """Wherever the inputs are."""


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Port:
    """A tensor that goes in or out. The kernel sees it with its axes in `order`, where it is contiguous."""

    tensor: Tensor
    order: Order


@dataclass(frozen=True)
class Subgraph:
    """`text` says all that it computes. `shapes` are those of the outputs at `dims`.

    `largest` is the most elements that one of its operators gives.
    """

    text: str
    device: torch.device
    name: str = field(compare=False)
    is_contraction: bool = field(compare=False)
    largest: int = field(compare=False)
    rounds_halves: bool = field(compare=False)
    dims: Mapping[str, int] = field(compare=False)
    inputs: tuple[Port, ...] = field(compare=False)
    outputs: tuple[Port, ...] = field(compare=False)
    shapes: tuple[tuple[int, ...], ...] = field(compare=False)
    steps: tuple[_Step, ...] = field(compare=False)
    returned: tuple[_Result, ...] = field(compare=False)

    def problem(self) -> Problem:
        tensors = tuple(port.tensor for port in (*self.inputs, *self.outputs))
        return Problem(self.name, tensors, (), (self.dims,), self.run)

    def run(self, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """In PyTorch, with the kernel's parameters by name."""
        values = [arguments[port.tensor.name] for port in self.inputs]

        def filled(item: Any) -> Any:
            if isinstance(item, _Result):
                return values[item.position]
            if isinstance(item, _Size):
                return item.at(arguments)
            return values[0].device if isinstance(item, _Device) else item

        for step in self.steps:
            args, kwargs = map_aggregate((step.args, dict(step.kwargs)), filled)
            values.append(step.function(*args, **kwargs))
        return tuple(map(filled, self.returned))


@dataclass(frozen=True)
class Site:
    """Where a graph uses a subgraph. `sizes` has the graph's own formula for each dim."""

    subgraph: Subgraph
    members: tuple[Node, ...]
    inputs: tuple[Node, ...]
    sizes: tuple[sympy.Expr, ...]
    outputs: tuple[Node, ...]


def site_of(members: Sequence[Node], partition: Partition) -> Site:
    return _Extraction(members, partition).site()


def _finished(tensor: torch.Tensor, order: Order, dtype: torch.dtype) -> torch.Tensor:
    # The trace is made on a CPU, where a norm's statistics may have another type than on a GPU.
    return tensor.permute(order).to(dtype).contiguous()


class _Extraction:
    def __init__(self, members: Sequence[Node], partition: Partition) -> None:
        self._members, self._partition = tuple(members), partition
        self._inside = {*members, *(result for member in members for result in results_of(member))}
        # With every size a dim, the judge tries a large product at small sizes.
        self._frees_sizes = len(members) == 1 and name_of(members[0]) in MATRIX_PRODUCTS
        self._written = {member.all_input_nodes[0] for member in members if is_write(member)}
        self._freeing = Freeing(members)
        self._names = Names()
        self._dims: dict[sympy.Expr, str] = {}
        self._inputs: dict[Node, Port] = {}
        self._steps: list[_Step] = []
        self._results: dict[Node, _Result] = {}

    def site(self) -> Site:
        for member in self._members:
            self._find_inputs(member)
        for position, (node, port) in enumerate(self._inputs.items()):
            self._results[node] = self._step(aten.permute.default, _Result(position), inverse(port.order))
        for member in self._members:
            self._result(member)
        outputs = [
            result
            for member in self._members
            for result in results_of(member)
            if not is_write(member) and self._partition.is_read_outside(result, self._inside)
        ]
        ports, shapes, returned = [], [], []
        for node in outputs:
            value, name = value_of(node), self._names.claim("out")
            order = memory_order(value) or ()
            ports.append(Port(Tensor(name, dtype_of(value, name), None, "out", returned=True), order))
            shapes.append(tuple(hints(value.shape[axis] for axis in order)))
            returned.append(self._step(_finished, self._result(node), order, value.dtype))
        dims = {name: self._partition.placement.symbols.hint(size) for size, name in self._dims.items()}
        inputs = tuple(self._inputs.values())
        steps = [(step.function.__name__, step.args, step.kwargs) for step in self._steps]
        made = [*outputs, *filter(is_write, self._members)]
        has_halves = any(getattr(value_of(node), "dtype", None) in _HALVES for node in self._inside)
        rounds_halves = has_halves and any(node in self._partition.placement.exact for node in made)
        subgraph = Subgraph(
            text=repr((dims, inputs, steps, returned, rounds_halves)),
            device=value_of(results_of(self._members[0])[0]).device,
            name=self._title(),
            is_contraction=any(name_of(member) in CONTRACTIONS for member in self._members),
            largest=max(map(elements_of, self._inside)),
            rounds_halves=rounds_halves,
            dims=dims,
            inputs=inputs,
            outputs=tuple(ports),
            shapes=tuple(shapes),
            steps=tuple(self._steps),
            returned=tuple(returned),
        )
        return Site(subgraph, self._members, tuple(self._inputs), tuple(self._dims), tuple(outputs))

    def _title(self) -> str:
        names = [
            name_of(member).rpartition(":")[2].strip("_") for member in self._members if not is_free(member)
        ]
        names = [name.removeprefix("native_").partition("_legit")[0] for name in names]
        distinct = list(dict.fromkeys(names))
        # Long names belong to the operators that say most.
        telling = sorted(distinct, key=len, reverse=True)[:_MOST_NAME_PARTS]
        return "_".join(name for name in distinct if name in telling) or "clone"

    def _find_inputs(self, member: Node) -> None:
        parameters = member.target._schema.arguments  # type: ignore[union-attr]
        named: dict[str, Any] = {
            **dict(zip((p.name for p in parameters), member.args, strict=False)),
            **member.kwargs,
        }
        for label, argument in named.items():
            for node in argument if isinstance(argument, list | tuple) else [argument]:
                is_tensor = isinstance(node, Node) and isinstance(value_of(node), torch.Tensor)
                if is_tensor and self._partition.base(node) not in self._inside:
                    self._take(self._nearest_dense(node), "x" if label in ("self", "input") else label)

    def _nearest_dense(self, node: Node) -> Node:
        """A slice or an expansion is read through the tensor that it views, and so is not copied."""
        if (candidate := self._partition.base(node)) in self._written:
            return candidate  # The kernel must see that they share memory.
        candidate = node
        while not isinstance(value := value_of(candidate), torch.Tensor) or memory_order(value) is None:
            if candidate not in self._partition.views:
                return node
            candidate = candidate.all_input_nodes[0]
        return candidate

    def _take(self, node: Node, label: str) -> None:
        if node in self._inputs:
            return
        value, name = value_of(node), self._names.claim(label)
        order = memory_order(value) or tuple(range(value.dim()))
        access: Access = "inout" if node in self._written else "in"
        sizes = [self._size(expression(value.shape[axis])) for axis in order]
        if not self._frees_sizes and all(isinstance(size, int) for size in value.shape):
            freed = self._freeing.of_input(label, [size.factor for size in sizes])
            sizes = [self._product(factors) or size for size, factors in zip(sizes, freed, strict=True)]
        shape = tuple(size.formula for size in sizes)
        if [name_of(user) for user in node.users] == ["unfold"] and len(shape) == 1 and shape[0].is_Integer:
            # Rows with gaps between them.
            _, _, width, step = next(iter(node.users)).args
            count = (shape[0] - width) // step + 1
            if rows := self._product(self._freeing.of_input(label, [int(count), 0])[0]):
                shape = (sympy.expand(shape[0] + (rows.formula - count) * step),)
        self._inputs[node] = Port(Tensor(name, dtype_of(value, name), shape, access), order)

    def _product(self, factors: Sequence[int] | None) -> _Size | None:
        return _Size(1, tuple(self._dim(sympy.Integer(each)) for each in factors)) if factors else None

    def _size(self, size: sympy.Expr) -> _Size:
        """A product of dims. Any other formula becomes a dim, and tracing finds its ties to the rest."""
        if self._frees_sizes and size != 1:
            return _Size(1, (self._dim(size),))
        factor, dims = 1, list[str]()
        for part in sympy.Mul.make_args(size):
            base, power = part.as_base_exp()
            if part.is_Integer:
                factor *= int(part)
            elif power.is_Integer and power > 0 and base.is_integer:
                dims += [self._dim(base)] * int(power)
            else:
                return _Size(1, (self._dim(size),))
        return _Size(factor, tuple(dims))

    def _dim(self, size: sympy.Expr) -> str:
        if size not in self._dims:
            self._dims[size] = self._names.claim(f"n{len(self._dims)}")
        return self._dims[size]

    def _step(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> _Result:
        self._steps.append(_Step(function, args, kwargs))
        return _Result(len(self._inputs) + len(self._steps) - 1)

    def _result(self, node: Node) -> _Result:
        if node not in self._results:
            function: Any = node.target
            args, kwargs = map_aggregate((node.args, node.kwargs), self._argument)
            if len(args) > 1 and isinstance(args[1], list) and self._follows_dims(node):
                freed = zip(args[1], self._freeing.of_argument(node, args[1]), strict=True)
                shape: Any = [self._product(factors) or size for size, factors in freed]
                args = (args[0], shape, *args[2:])
            if name_of(node) in ("view", "_unsafe_view"):
                function = aten.reshape.default  # Strides inside may differ from those in the graph.
            elif name_of(node) in _WRITTEN_OUT:
                function = _WRITTEN_OUT[name_of(node)]
            elif name_of(node) == CAST:
                function, args, kwargs = aten._to_copy.default, args[:1], {"dtype": args[1]}
            self._results[node] = self._step(function, *args, **kwargs)
        return self._results[node]

    def _follows_dims(self, node: Node) -> bool:
        """Whether one of the inputs that it is computed from has a dim."""
        sources = ancestors([node], self._inputs.__contains__) & self._inputs.keys()
        return any(
            size.free_symbols for source in sources for size in self._inputs[source].tensor.shape or ()
        )

    def _argument(self, item: Any) -> Any:
        if isinstance(item, Node) and isinstance(value_of(item), torch.SymInt):
            size = expression(value_of(item))
            return int(size) if size.is_Integer else self._size(size)
        if isinstance(item, Node):
            return self._result(item)
        return _Device() if isinstance(item, torch.device) else item
