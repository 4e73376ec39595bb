"""Errors at run time. PyTorch raises on a bad value even where nothing uses the result, and so do we."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import (
    Check,
    CheckKind,
    Fill,
    Grouped,
    Grouping,
    Input,
    Iota,
    Map,
    Node,
    Reduce,
    Sort,
    View,
    from_line,
    lookups_of,
    places,
    topological,
)
from kernwright.compiler.ir.index import ZERO, Axis, Index, Shape, product
from kernwright.dtypes import DType
from kernwright.errors import SourceLine
from kernwright.problem.model import Dims

_FULL = ("full", "full_like", "new_full")
# By operator, the scalars that eager converts to the result's type, with an error if they overflow it.
_STORED = {
    **dict.fromkeys(_FULL, ("fill_value",)),
    **dict.fromkeys(["fill", "masked_fill", "index_fill", "scatter", "constant_pad_nd"], ("value",)),
    "scalar_tensor": ("s",),
}
# A GPU converts these to the type that it computes in.
_BOUNDS = {
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], ("min", "max")),
    "hardtanh": ("min_val", "max_val"),
}
# Only a CPU converts these, to a half.
_FACTORS = {**dict.fromkeys(["add", "sub", "rsub"], ("alpha",)), "pow": ("exponent",)}


def check(is_bad: Node, cause: str, kind: CheckKind = "value") -> list[Check]:
    """Fails if any element of `is_bad` is true. The list is empty where none can be."""
    is_bad = g.without_repeats(is_bad)
    if is_bad.size == 0 or (isinstance(is_bad, Fill) and not is_bad.value):
        return []
    found = g.reduce("max", g.cast(is_bad, DType.I32), range(is_bad.rank))
    return [Check((), DType.I32, (g.reshape(found, ()),), cause, kind)]


def out_of_range(holds: Node, line: SourceLine | None) -> list[Check]:
    if isinstance(holds, Fill) and holds.value:
        return []
    return check(
        g.apply("not", holds), f"a length is out of range{f' (line {line.number})' if line else ''}", "index"
    )


def leaves_finite(node: Node) -> Node:
    """True where it is an infinity or NaN, and none of its operands is."""

    def is_finite(value: Node) -> Node:
        return g.lt(g.absolute(value), math.inf)

    result = g.apply("not", is_finite(node))
    for operand in node.inputs:
        is_number = (
            isinstance(operand, Fill) and not isinstance(operand.value, str) and math.isfinite(operand.value)
        )
        result = result if is_number else g.apply("and", result, is_finite(operand))
    return result


def overflows(
    name: str, scalars: Mapping[str, Node], shape: Shape, dtype: DType, device: str
) -> Iterator[Node]:
    """For each of an operator's run-time `scalars` that eager converts: true if `dtype` cannot hold it."""
    converted = _STORED.get(name, ()) + _BOUNDS.get(name, ())
    if dtype.is_half and device == "cpu":
        # A lone half becomes an infinity in silence.
        is_lone = name in (*_FULL, "scalar_tensor") and product(shape) == 1
        converted = () if is_lone else converted + _FACTORS.get(name, ())
    elif name in _BOUNDS or name == "scalar_tensor":
        dtype = g.compute_type(dtype)
    for value in (scalars[each] for each in converted if each in scalars):
        if dtype.is_float and dtype is not DType.F64:
            size, most = g.absolute(value), torch.finfo(getattr(torch, dtype.value)).max
            yield g.apply("and", g.lt(most, size), g.lt(size, math.inf))
        elif dtype not in (DType.F64, DType.BOOL):
            low, high = g.integer_range(dtype)
            yield g.apply("not", g.apply("and", g.le(low, value), g.le(value, high)))


def wholly_used(nodes: Sequence[Node], roots: Iterable[Node], dims: Dims, also_unchosen: bool) -> set[Node]:
    """Those whose every element goes into the roots. `also_unchosen` counts both sides of a `where`."""
    used = set(roots)
    # However little of one is read, all of it is computed.
    used.update(node for node in topological(used) if isinstance(node, Grouped))
    seen: set[tuple[Node, tuple[Index, ...]]] = set()
    for node in reversed(nodes):
        if node not in used:
            continue
        if isinstance(node, View):
            seen.add((node.inputs[0], node.coordinates))
            used.update(node.inputs[:1] * any((node.inputs[0], other) in seen for other in _other_half(node)))
            used.update(node.inputs if _reads_all(node, dims) else node.inputs[1:])
        elif isinstance(node, Map) and node.op == "where" and not also_unchosen:
            used.add(node.inputs[0])
        else:
            used.update(node.inputs)
    return used


def _other_half(view: View) -> Iterator[tuple[Index, ...]]:
    """Where it may lie, if the view reads half of each row, as a gate does."""
    source, at = view.inputs[0], places(view.shape)
    if view.lookups or view.conditions or not at or source.shape != (*view.shape[:-1], 2 * view.shape[-1]):
        return
    for pair in ((at[-1], at[-1] + view.shape[-1]), (2 * at[-1], 2 * at[-1] + 1)):
        halves = [(*at[:-1], last) for last in pair]
        yield from (half for half in halves if view.coordinates in halves and half != view.coordinates)


def skipped_lookups(nodes: Sequence[Node], used: set[Node]) -> Iterator[Check]:
    """A kernel checks the indices that it follows. These are of the caller's, and some are never followed."""
    from_caller: set[Node] = set()
    used = used | {node.inputs[0] for node in used if isinstance(node, View) and _follows_all(node)}
    for node in nodes:
        is_position = isinstance(node, Sort | Grouping) or (
            isinstance(node, Reduce) and node.kind.startswith("arg")
        )
        is_integer = not node.dtype.is_float and node.dtype is not DType.BOOL and not is_position
        if is_integer and (isinstance(node, Input) or not from_caller.isdisjoint(node.inputs)):
            from_caller.add(node)
        for lookup, index in () if node in used else lookups_of(node):
            is_safe = lookup.name.startswith(g.SAFE_LOOKUP) or _is_clamped(index, lookup.extent)
            if index in from_caller and not is_safe:
                with from_line(node.line):
                    wide = g.cast(g.without_repeats(index), DType.I64)
                    is_outside = g.apply("or", g.lt(wide, 0), g.le(g.cast(lookup.extent, DType.I64), wide))
                    checks = check(is_outside, "an index is out of range", "index")
                yield from checks


def _is_clamped(index: Node, extent: Index) -> bool:
    def plain(node: Node) -> Node:
        while isinstance(node, View) and not node.conditions and not node.lookups:
            node = node.inputs[0]
        return node

    for op, bound in (("minimum", extent - 1), ("maximum", ZERO)):
        if not isinstance(index := plain(index), Map) or index.op != op:
            return False
        index, given = index.inputs[0], plain(index.inputs[1])
        if bound != (
            given.index if isinstance(given, Iota) else given.value if isinstance(given, Fill) else None
        ):
            return False
    return True


def _follows_all(view: View) -> bool:
    """Whether it reads a gather, and something at each of that one's indices."""
    gather = view.inputs[0]
    indices = [g.without_repeats(index) for _, index in lookups_of(gather)]
    if not isinstance(gather, View) or not indices or view.conditions or view.lookups:
        return False
    varying = [dim for dim in range(gather.rank) if any(index.shape[dim] != 1 for index in indices)]
    axes = {view.coordinates[dim].atom: gather.shape[dim] for dim in varying}
    return len(axes) == len(varying) and all(isinstance(a, Axis) and a.extent == n for a, n in axes.items())


def _reads_all(view: View, dims: Dims) -> bool:
    """By counting: a padded view has more positions than its source, and a masked one no more."""
    axes = {axis for coordinate in view.coordinates for axis in coordinate.axes}
    spare = product(axis.extent for axis in axes).at(dims) - view.inputs[0].size.at(dims)
    return not view.lookups and (spare > 0 if view.conditions else spare >= 0)
