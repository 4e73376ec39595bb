"""Make nodes: broadcasting, views and reductions, with their shapes worked out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy
import torch
from torch.utils._python_dispatch import _disable_current_modes

from kernwright.compiler.ir.graph import (
    COMPARISONS,
    Combine,
    Fill,
    Iota,
    Map,
    Mask,
    Node,
    Number,
    Reduce,
    ReduceKind,
    Scan,
    Scatter,
    View,
    bind,
    places,
)
from kernwright.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Shape,
    count_divisions,
    nonnegative,
    product,
    reshape_coordinates,
)
from kernwright.dtypes import DType

Operand = Node | Index | Number

# Reshapes and transposes in turn can double an index's divisions with each step.
_MOST_DIVISIONS = 32
# Longer windows are shared between threads like any other reduction.
LONGEST_SERIAL_WINDOW = 256
SAFE_LOOKUP = "@within"
_ON_BOOL = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def compute_type(dtype: DType) -> DType:
    return DType.F32 if dtype.is_narrow else dtype


def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype is DType.BOOL:
        return 0, 1
    limits = numpy.iinfo(dtype.value)
    return limits.min, limits.max


def convert(value: Number, dtype: DType) -> Number:
    """A number as `dtype` holds it."""
    if dtype is DType.BOOL:
        return bool(value)
    if not dtype.is_float:
        low, high = integer_range(dtype)
        return (int(value) - low) % (high - low + 1) + low if math.isfinite(value) else low
    if dtype.is_fp8:
        with _disable_current_modes():
            return float(torch.tensor(float(value), device="cpu").to(getattr(torch, dtype.value)))
    with numpy.errstate(over="ignore"):
        if dtype is DType.BF16 and not math.isnan(value):
            bits = int(numpy.float32(value).view(numpy.uint32))
            return float(numpy.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(numpy.float32))
        return float(value if dtype is DType.BF16 else numpy.dtype(dtype.value).type(value))


def identity(kind: ReduceKind, dtype: DType) -> Number:
    """The value that leaves a reduction unchanged."""
    if kind in ("sum", "m2", "prod"):
        return convert(kind == "prod", dtype)
    low, high = (-math.inf, math.inf) if dtype.is_float else integer_range(dtype)
    return convert(low if kind.endswith("max") else high, dtype)


def full(shape: Shape, value: Number, dtype: DType) -> Node:
    return Fill(shape, dtype, (), convert(value, dtype))


def iota(shape: Shape, index: Index) -> Node:
    if index.constant is not None:
        return full(shape, index.constant, DType.I64)
    return Iota(shape, DType.I64, (), index)


def unproven(conditions: Iterable[Index]) -> tuple[Index, ...] | None:
    """The conditions that may fail, or None where one always does."""
    rest = tuple(dict.fromkeys(condition for condition in conditions if not nonnegative(condition)))
    return None if any(nonnegative(-condition - 1) for condition in rest) else rest


def mask(shape: Shape, *conditions: Index) -> Node:
    rest = unproven(conditions)
    return Mask(shape, DType.BOOL, (), rest) if rest else full(shape, rest is not None, DType.BOOL)


def cast(value: Operand, dtype: DType) -> Node:
    if isinstance(value, Index):
        value = iota((), value)
    if not isinstance(value, Node):
        return full((), value, dtype)
    if value.dtype is dtype:
        return value
    if isinstance(value, Fill) and not isinstance(value.value, str):
        return full(value.shape, value.value, dtype)
    if isinstance(value, Map) and value.op == "cast" and value.dtype is DType.F32:
        source = value.inputs[0]
        if source.dtype is dtype and dtype.is_narrow:
            return source
    if (value.dtype.is_narrow or dtype.is_narrow) and DType.F32 not in (value.dtype, dtype):
        value = cast(value, DType.F32)
    return Map(value.shape, dtype, (value,), "cast")


def bitcast(node: Node, dtype: DType) -> Node:
    """The same bits as another type of the same size."""
    if isinstance(node, Map) and node.op == "bitcast":
        return bitcast(node.inputs[0], dtype)
    if not (node.dtype.is_float or dtype.is_float) or node.dtype is dtype:
        return cast(node, dtype)
    return Map(node.shape, dtype, (node,), "bitcast")


def widen(node: Node) -> Node:
    return cast(node, compute_type(node.dtype))


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    result: list[Index] = []
    for shape in shapes:
        result[:0] = [ONE] * (len(shape) - len(result))
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
    return tuple(result)


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise primitive. Numbers and sizes take the type of the first tensor."""
    conditions, values = (operands[:1], operands[1:]) if op == "where" else ((), operands)
    dtype = compute_type(next(value.dtype for value in values if isinstance(value, Node)))
    nodes = [cast(c, DType.BOOL) for c in conditions] + [cast(value, dtype) for value in values]
    shape = broadcast_shape(node.shape for node in nodes)
    inputs = tuple(expand(node, shape) for node in nodes)
    if op == "where" and isinstance(inputs[0], Fill) and not isinstance(inputs[0].value, str):
        return inputs[1] if inputs[0].value else inputs[2]
    return Map(shape, DType.BOOL if op in COMPARISONS else dtype, inputs, op)


def binary(op: str, a: Node, b: Operand) -> Node:
    """Arithmetic that also takes booleans."""
    return apply(_ON_BOOL.get(op, op) if a.dtype is DType.BOOL else op, a, b)


def _primitive(op: str) -> Callable[..., Node]:
    return lambda *operands: apply(op, *operands)


add, sub, mul, div, neg, where = map(_primitive, ["add", "sub", "mul", "div", "neg", "where"])
lt, le, eq, ne, maximum, minimum = map(_primitive, ["lt", "le", "eq", "ne", "maximum", "minimum"])
multiply_add = _primitive("multiply_add")
exp, log, sqrt, rsqrt, absolute = map(_primitive, ["exp", "log", "sqrt", "rsqrt", "abs"])


def view(
    source: Node,
    shape: Shape,
    coordinates: Sequence[Index],
    conditions: Sequence[Index] = (),
    fill: Number = 0,
) -> Node:
    """`source` at `coordinates`, which are written in terms of `places(shape)`."""
    rest = unproven(conditions)
    if rest is None or source.size == 0 or product(shape) == 0:
        return full(shape, fill, source.dtype)
    if not rest and shape == source.shape and tuple(coordinates) == places(shape):
        return source
    if not rest and isinstance(source, Fill):
        return replace(source, shape=shape)
    if isinstance(source, View) and not source.lookups:
        at = bind(source.shape, coordinates)
        composed = [coordinate.substitute(at) for coordinate in source.coordinates]
        avoids_padding = all(nonnegative(condition.substitute(at)) for condition in source.conditions)
        if avoids_padding and sum(map(count_divisions, composed)) <= _MOST_DIVISIONS:
            return view(source.inputs[0], shape, composed, rest, fill)
    return View(shape, source.dtype, (source,), tuple(coordinates), rest, convert(fill, source.dtype))


def within(coordinate: Index, size: Index) -> tuple[Index, Index]:
    """The conditions that keep a coordinate inside its dim."""
    return coordinate, size - 1 - coordinate


def padded(source: Node, shape: Shape, coordinates: Sequence[Index], fill: Number = 0) -> Node:
    """A view that gives `fill` outside the source."""
    conditions = [c for at, size in zip(coordinates, source.shape, strict=True) for c in within(at, size)]
    return view(source, shape, coordinates, conditions, fill)


def expand(source: Node, shape: Shape) -> Node:
    if source.shape == shape:
        return source
    trailing = places(shape)[len(shape) - source.rank :]
    return view(
        source, shape, [ZERO if size == 1 else at for at, size in zip(trailing, source.shape, strict=True)]
    )


def reshape(source: Node, shape: Shape) -> Node:
    if source.shape == shape:
        return source
    return view(source, shape, reshape_coordinates(places(shape), shape, source.shape))


def permute(source: Node, order: Sequence[int]) -> Node:
    shape = tuple(source.shape[axis] for axis in order)
    at = places(shape)
    return view(source, shape, [at[order.index(axis)] for axis in range(source.rank)])


def replaced(values: Sequence[Index], axis: int, value: Index) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def narrow(source: Node, axis: int, start: Index, length: Index, step: Index = ONE) -> Node:
    shape = replaced(source.shape, axis, length)
    at = places(shape)
    return view(source, shape, replaced(at, axis, start + at[axis] * step))


def without_repeats(node: Node) -> Node:
    """One element along each dim that is only broadcast."""
    if not isinstance(node, View) or node.lookups:
        return node
    varying = {axis for index in (*node.coordinates, *node.conditions) for axis in index.axes}
    for dim, place in enumerate(places(node.shape)):
        if varying.isdisjoint(place.axes):
            node = narrow(node, dim, ZERO, ONE)
    return node


def overlay(base: Node, part: Node, coordinates: Sequence[Index], conditions: Sequence[Index]) -> Node:
    """`part`, read at `coordinates` where the conditions hold, and `base` elsewhere."""
    if part.dtype is not base.dtype:
        base, part = widen(base), cast(part, compute_type(base.dtype))
    inside = view(part, base.shape, coordinates, conditions)
    return inside if unproven(conditions) == () else where(mask(base.shape, *conditions), inside, base)


def scatter(
    base: Node,
    values: Node,
    coordinates: Sequence[Index],
    lookups: Sequence[tuple[Axis, Node]] = (),
    combine: Combine | None = None,
    mask: Node | None = None,
    keeps_last: bool = False,
) -> Node:
    if values.size == 0:
        return base
    dtype = base.dtype
    if combine:  # Atomics need at least 32 bits.
        dtype = compute_type(dtype) if dtype.is_float or dtype.size >= 4 else DType.I32
    others = (
        expand(each, values.shape) for each in (*filter(None, [mask]), *(index for _, index in lookups))
    )
    inputs, axes = (cast(base, dtype), cast(values, dtype), *others), tuple(axis for axis, _ in lookups)
    return Scatter(base.shape, dtype, inputs, tuple(coordinates), axes, combine, mask is not None, keeps_last)


def lookup_axis(number: int, extent: Index, is_safe: bool = False) -> Axis:
    """One that `is_safe` has an index of our own making, which needs no check where nothing follows it."""
    return Axis(f"{SAFE_LOOKUP if is_safe else '@lookup'}{number}", extent)


def gather(
    source: Node, shape: Shape, coordinates: Sequence[Index], lookups: Sequence[tuple[Axis, Node]]
) -> Node:
    if product(shape) == 0:
        return full(shape, 0, source.dtype)
    indices = tuple(expand(index, shape) for _, index in lookups)
    axes = tuple(axis for axis, _ in lookups)
    return View(shape, source.dtype, (source, *indices), tuple(coordinates), lookups=axes)


def take_along(source: Node, axis: int, index: Node) -> Node:
    lookup = lookup_axis(0, source.shape[axis])
    return gather(source, index.shape, replaced(places(index.shape), axis, lookup.index), [(lookup, index)])


def reduce(
    kind: ReduceKind, source: Node, axes: Iterable[int], window: bool = False, position: DType = DType.I64
) -> Node:
    """The reduced axes stay, with size 1. `position` is the type of an argmax or an argmin."""
    source = widen(source)
    axes = tuple(sorted(axis for axis in axes if source.shape[axis] != 1))
    shape = tuple(ONE if axis in axes else size for axis, size in enumerate(source.shape))
    dtype = position if kind.startswith("arg") else source.dtype
    if source.size == 0:
        return full(shape, identity(kind, dtype), dtype)
    if not axes and kind == "m2":
        return sub(source, source)
    if not axes:
        return full(shape, 0, dtype) if kind.startswith("arg") else source
    if source.dtype is DType.BOOL:
        return cast(reduce(kind, cast(source, DType.I32), axes, window, position), dtype)
    return Reduce(shape, dtype, (source,), kind, axes, window)


def scan(kind: Combine, source: Node, axis: int) -> Node:
    source = widen(source)
    if source.rank == 0 or source.shape[axis] == 1 or source.size == 0:
        return source
    if source.dtype is DType.BOOL:
        return cast(scan(kind, cast(source, DType.I32), axis), DType.BOOL)
    return Scan(source.shape, source.dtype, (source,), kind, axis)
