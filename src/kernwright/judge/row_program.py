"""Compute some rows of a reference's results without the rest, where its temporaries dwarf its tensors.

Attention's scores grow with the square of the length, and its masks depend on a row's position, so slices of
the inputs will not do. The reference's operators are recorded instead, and the demand for rows is passed back
from each result to its operands, for as long as those are too large to compute whole.
"""

# fx types its arguments too narrowly for what stands in their places here.
# mypy: disable-error-code="arg-type, assignment, return-value, union-attr, misc"

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from kernwright.problem.running.probe import quiet

_BROADCASTING = frozenset(
    {"_to_copy", "clone", "alias", "detach", "copy", "masked_fill", "where", "fill", "expand"}
)
_RESHAPING = frozenset({"view", "_unsafe_view", "reshape", "unsqueeze", "squeeze"})
_SIZED = frozenset(
    {"full", "ones", "zeros", "empty", "expand", "new_full", "new_ones", "new_zeros", "new_empty"}
)
# These work along their `dim`, and on each position of the other axes alone.
_ALONG_DIM = frozenset(
    """_softmax _safe_softmax _log_softmax _softmax_backward_data logsumexp sum mean amax amin max min any all
    cumsum cat slice select""".split()  # noqa: SIM905
)


class _Inseparable(Exception):
    """These rows need all of a tensor that is too large."""


@dataclass(frozen=True)
class _Rows:
    """They lie along `axis`, `step` elements apart. Other axes may have been merged into it."""

    axis: int
    step: int = 1


@dataclass(frozen=True)
class _Result:
    number: int


@dataclass(frozen=True)
class _Size:
    """That of an axis, for each row."""

    each: int


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(tree_leaves(node.meta["val"])[0].shape)


def _elements(node: Node) -> int:
    return max(
        (leaf.numel() for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)), default=0
    )


def record(function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]) -> GraphModule:
    """On fake tensors, with no operator in place."""
    triangles = get_decompositions([torch.ops.aten.tril, torch.ops.aten.triu])
    recorder = functools.partial(
        make_fx, decomposition_table=triangles, tracing_mode="fake", _allow_non_fake_inputs=True
    )
    # In two turns, since a transform would keep the function from using autograd or vmap itself.
    with torch.no_grad(), quiet(), sdpa_kernel(SDPBackend.MATH):
        recorded: GraphModule = recorder(torch.func.functionalize(recorder(function)(*tensors)))(*tensors)
    return recorded


def largest_temporary(recorded: GraphModule) -> int:
    return max(map(_elements, recorded.graph.nodes))


class RowProgram:
    """Each result has `total` rows, along its entry in `axes`. No tensor over `limit` is computed whole."""

    def __init__(self, recorded: GraphModule, total: int, limit: int) -> None:
        self.total, self._recorded = total, recorded
        self._steps: list[tuple[Callable[..., Any], Any, Any]] = []
        self._planned: dict[tuple[Node, _Rows | None], _Result] = {}
        self._inputs = [node for node in recorded.graph.nodes if node.op == "placeholder"]
        self._large = {node for node in recorded.graph.nodes if _elements(node) > limit} - {*self._inputs}
        self._costly = set(self._large)
        for node in recorded.graph.nodes:
            if not self._costly.isdisjoint(node.all_input_nodes):
                self._costly.add(node)
        found = [self._first_separable(node) for node in recorded.graph.output_node().args[0]]
        self.axes, self._results = [axis for axis, _ in found], [result for _, result in found]

    @staticmethod
    def find(recorded: GraphModule, limit: int) -> RowProgram | None:
        for total in sorted(
            {size for node in recorded.graph.nodes if _elements(node) > limit for size in _shape(node)}
        )[::-1]:
            try:
                return RowProgram(recorded, total, limit)
            except (_Inseparable, RecursionError):
                continue
        return None

    def __call__(self, tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        values: dict[int, Any] = dict(enumerate([*tensors, rows], -len(tensors) - 1))
        last_use = {leaf.number: at for at, step in enumerate(self._steps) for leaf in _results_in(step[1:])}

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, _Size):
                return leaf.each * len(rows)
            return values[leaf.number] if isinstance(leaf, _Result) else leaf

        for at, (function, args, kwargs) in enumerate(self._steps):
            values[at] = function(*map_aggregate(args, filled), **map_aggregate(kwargs, filled))
            for used in _results_in((args, kwargs)):
                if last_use[used.number] == at and used not in self._results:
                    values.pop(used.number, None)
        return [values[result.number] for result in self._results]

    def _first_separable(self, node: Node) -> tuple[int, _Result]:
        for axis in (axis for axis, size in enumerate(_shape(node)) if size == self.total):
            steps, planned = list(self._steps), dict(self._planned)
            try:
                return axis, self._plan(node, _Rows(axis))
            except _Inseparable:
                self._steps, self._planned = steps, planned
        raise _Inseparable

    def _add(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> _Result:
        self._steps.append((function, args, kwargs))
        return _Result(len(self._steps) - 1)

    def _plan(self, node: Node, rows: _Rows | None) -> _Result:
        if (node, rows) not in self._planned:
            self._planned[node, rows] = self._part(node, rows) if rows else self._whole(node)
        return self._planned[node, rows]

    def _whole(self, node: Node) -> _Result:
        if node in self._large:
            raise _Inseparable
        if node.op == "placeholder":
            return _Result(self._inputs.index(node) - len(self._inputs) - 1)
        if node.op == "get_attr":
            return self._add(functools.partial(getattr, self._recorded, str(node.target)))
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: self._plan(source, None))
        return self._add(node.target, *args, **kwargs)

    def _part(self, node: Node, rows: _Rows) -> _Result:
        if node not in self._costly:
            return self._add(_taken, self._plan(node, None), rows, self.total, _Result(-1))
        if node.target is operator.getitem:
            return self._add(operator.getitem, self._plan(node.args[0], rows), node.args[1])
        name, shape = getattr(node.target, "__name__", "").partition(".")[0], _shape(node)
        sizes = [_Size(size // self.total) if axis == rows.axis else size for axis, size in enumerate(shape)]
        if name in _RESHAPING:
            source = node.all_input_nodes[0]
            return self._add(
                torch.reshape, self._plan(source, self._before_reshape(shape, _shape(source), rows)), sizes
            )
        args = [
            map_arg(arg, lambda source, at=at: self._plan(source, _demand(node, name, at, source, rows)))
            for at, arg in enumerate(node.args)
        ]
        if name in _SIZED:
            args[int(isinstance(node.args[0], Node))] = sizes
        return self._add(node.target, *args, **map_arg(node.kwargs, lambda source: self._plan(source, None)))

    def _before_reshape(self, shape: Sequence[int], source: Sequence[int], rows: _Rows) -> _Rows:
        apart = rows.step * math.prod(shape[rows.axis + 1 :])
        for axis, size in enumerate(source):
            step, rest = divmod(apart, math.prod(source[axis + 1 :]))
            if step and not rest and size % (step * self.total) == 0:
                return _Rows(axis, step)
        raise _Inseparable


def _results_in(tree: Any) -> list[_Result]:
    found: list[_Result] = []
    map_aggregate(tree, lambda leaf: found.append(leaf) if isinstance(leaf, _Result) else None)
    return found


def _taken(tensor: Tensor, rows: _Rows, total: int, chosen: Tensor) -> Tensor:
    parts = torch.unflatten(tensor, rows.axis, (-1, total, rows.step))
    return parts.index_select(rows.axis + 1, chosen).flatten(rows.axis, rows.axis + 2)


def _demand(node: Node, name: str, position: int, source: Node, rows: _Rows) -> _Rows | None:
    """What these rows of an operator's result need of the argument at this position. None is all of it."""
    shape, own, axis = _shape(node), _shape(source), rows.axis
    arguments: Mapping[str, Any] = {
        **{each.name: each.default_value for each in node.target._schema.arguments},
        **dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False)),
        **node.kwargs,
    }

    def broadcast(rank: int) -> _Rows | None:
        aligned = axis - rank + len(own)
        return _Rows(aligned, rows.step) if 0 <= aligned < len(own) and own[aligned] == shape[axis] else None

    is_pointwise = torch.Tag.pointwise in node.target.tags
    if name.startswith("new_"):
        return None
    if is_pointwise or name in _BROADCASTING or name.endswith("_like"):
        return broadcast(len(shape))
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        side = position - ("add" in name)
        return broadcast(len(shape)) if side < 0 else None if axis == len(shape) - 1 - side else rows
    if name in ("permute", "transpose", "t"):
        order = list(arguments.get("dims", range(len(shape))))
        first, second = (arguments.get("dim0", 0), arguments.get("dim1", -1 if name == "t" else 0))
        order[first], order[second] = order[second], order[first]
        return _Rows(order[axis] % len(shape), rows.step)
    if name in ("index", "embedding"):
        indices = arguments["indices"] if name == "index" else [arguments["indices"]]
        rank = max(len(_shape(index)) for index in indices if index)
        if None not in indices and axis < rank:
            return broadcast(rank) if position else None
    if name in _ALONG_DIM and arguments.get("dim") not in (None, []):
        along = {dim % len(own) for dim in tree_leaves(arguments["dim"])}
        kept = [each for each in range(len(own)) if len(own) == len(shape) or each not in along]
        if kept[axis] not in along or (name == "slice" and own == shape and arguments["start"] in (None, 0)):
            return _Rows(kept[axis], rows.step)
    raise _Inseparable
