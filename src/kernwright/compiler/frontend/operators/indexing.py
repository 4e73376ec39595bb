"""Gathers and scatters. Each index is checked at run time against the dim that it selects from."""

from __future__ import annotations

from collections.abc import Sequence

from kernwright.compiler.frontend.calls import Value
from kernwright.compiler.frontend.operators.elementwise import common_type, scaled
from kernwright.compiler.frontend.operators.registry import Site, axis_of, operator
from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.build import Operand
from kernwright.compiler.ir.graph import Combine, Iota, Node, Scan, View, places
from kernwright.compiler.ir.index import ONE, Axis, Index, Shape, nonnegative, product
from kernwright.compiler.passes.padding import compacted
from kernwright.dtypes import DType

_SPARE_STEPS = 4
_COMBINE: dict[str | None, Combine | None] = {
    None: None,
    "add": "sum",
    "sum": "sum",
    "mean": "sum",
    "multiply": "prod",
    "prod": "prod",
    "amax": "max",
    "amin": "min",
}


def _at_least_1d(x: Node) -> Node:
    return x if x.rank else g.reshape(x, (ONE,))


def _along(index: Node, shape: Shape, axis: int) -> Node:
    """A vector of indices laid along one axis of `shape`."""
    return g.expand(g.reshape(index, (index.size, *[ONE] * (len(shape) - axis - 1))), shape)


@operator("gather")
def _gather(site: Site, x: Node, dim: int, index: Node) -> Node:
    if index.size == 0:
        return g.cast(0, site.dtype)
    return g.take_along(_at_least_1d(x), axis_of(x, dim), _at_least_1d(index))


@operator("index_select")
def _index_select(site: Site, x: Node, dim: int, index: Node) -> Node:
    x, axis = _at_least_1d(x), axis_of(x, dim)
    return g.take_along(x, axis, _along(index, g.replaced(x.shape, axis, index.size), axis))


@operator("embedding")
def _embedding(site: Site, weight: Node, indices: Node) -> Node:
    lookup = g.lookup_axis(0, weight.shape[0])
    rows = g.reshape(indices, (*indices.shape, ONE))
    return g.gather(weight, site.shape, [lookup.index, places(site.shape)[-1]], [(lookup, rows)])


def _is_counted(index: Node) -> bool:
    """Whether an index comes from `arange`, and so needs no wrapping."""
    while isinstance(index, View) and not index.conditions:
        index = index.inputs[0]
    return isinstance(index, Iota) and nonnegative(index.index)


def wrapped(index: Node, extent: Index) -> Node:
    """A negative index counts from the end."""
    index = g.cast(index, DType.I64)
    return index if _is_counted(index) else g.where(g.lt(index, 0), g.add(index, extent), index)


def _advanced(
    site: Site, x: Node, indices: Sequence[Node | None]
) -> tuple[Shape, list[Index], list[tuple[Axis, Node]]]:
    """The shape of `x[indices]`, the coordinates in `x` of its elements, and their lookups."""
    chosen = {axis: index for axis, index in enumerate(indices) if index is not None}
    common = g.broadcast_shape(index.shape for index in chosen.values())
    for index in chosen.values():
        site.broadcast(index, common)  # PyTorch ties their sizes only in a read.
    kept = [size for axis, size in enumerate(x.shape) if axis not in chosen]
    start = min(chosen) if max(chosen) - min(chosen) == len(chosen) - 1 else 0
    shape = (*kept[:start], *common, *kept[start:])
    at = places(shape)
    others = iter(at[:start] + at[start + len(common) :])
    lookups = {}
    for axis, index in chosen.items():
        index = wrapped(index, x.shape[axis])
        placed = g.reshape(index, (*index.shape, *[ONE] * (len(kept) - start)))
        lookups[axis] = g.lookup_axis(axis, x.shape[axis]), placed
    coordinates = [lookups[axis][0].index if axis in chosen else next(others) for axis in range(x.rank)]
    return shape, coordinates, list(lookups.values())


@operator("index", "_unsafe_index")
def _index(site: Site, x: Node, indices: Sequence[Node | None]) -> Node:
    return g.gather(x, *_advanced(site, x, indices))


@operator("index_put", "_unsafe_index_put")
def _index_put(site: Site, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    given: list[Value | None] = site.call.arguments["indices"]
    if any(index is not None and index.dtype.itemsize == 1 for index in given):
        *skipped, mask = indices
        if mask is None or any(skipped) or values.size != 1:
            raise site.refuse("with a boolean mask and several values", "Use torch.where.")
        mask = g.reshape(mask, (*mask.shape, *[ONE] * (x.rank - mask.rank - len(skipped))))
        value = site.stored(g.reshape(values, ()))
        return g.where(mask, g.add(value, x) if accumulate else value, x)
    shape, coordinates, lookups = _advanced(site, x, indices)
    values = g.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    return g.scatter(x, site.broadcast(values, shape), coordinates, lookups, "sum" if accumulate else None)


@operator("searchsorted", "bucketize")
def _search(
    site: Site,
    first: Node,
    self: Operand = 0,
    boundaries: Node | None = None,
    right: bool = False,
    side: str | None = None,
    sorter: Node | None = None,
) -> Node:
    edges, values = (boundaries, first) if boundaries else (first, self)
    given = [each for each in site.call.arguments.values() if each is not None][:2]
    dtype = g.compute_type(common_type(*given))
    edges, values = g.cast(edges, dtype), g.expand(g.cast(values, dtype), site.shape)
    edges, length = g.take_along(edges, edges.rank - 1, sorter) if sorter else edges, edges.shape[-1]

    def is_before(edge: Node, value: Node) -> Node:
        return g.apply("not", g.lt(value, edge) if right or side == "right" else g.le(value, edge))

    def counted(holds: Node) -> Node:
        return g.reduce("sum", g.cast(holds, DType.I32), [holds.rank - 1], window=True)

    # One search in a running sum costs no more as a count, which fuses with the sum.
    if isinstance(edges, Scan) and site.shape == (*edges.shape[:-1], ONE):
        return g.reduce("sum", g.cast(is_before(edges, values), DType.I64), [edges.rank - 1])
    if length.at(site.sizes.example) <= g.LONGEST_SERIAL_WINDOW:
        edges = g.reshape(edges, (*edges.shape[:-1], ONE, length))
        passed = is_before(edges, g.reshape(values, (*(values.shape or [ONE]), ONE)))
        if not dtype.is_float:
            return counted(passed)
        # NaN sorts last. Eager's search meets it only past all the numbers, and then runs to the end.
        is_number = g.eq(edges, edges)
        before = counted(g.apply("and", passed, is_number))
        return g.where(g.eq(before, counted(is_number)), length, before)
    # A binary search, unrolled for rows up to some times as long as the longest given.
    steps = max(length.at(dims) for dims in site.sizes.dim_sets).bit_length() + _SPARE_STEPS
    site.is_nonnegative((1 << steps) - 1 - length)
    count, lookup = g.full(site.shape, 0, DType.I64), g.lookup_axis(0, length, is_safe=True)
    for bit in reversed(range(steps)):
        further = g.add(count, 1 << bit)
        at = [*places(site.shape)[: edges.rank - 1], lookup.index]
        edge = g.gather(edges, site.shape, at, [(lookup, g.sub(g.minimum(further, length), 1))])
        count = g.where(g.apply("and", g.le(further, length), is_before(edge, values)), further, count)
    return count


@operator("nonzero_static")
def _nonzero_static(site: Site, x: Node, fill_value: Operand) -> Node:
    mask, rows = g.reshape(g.cast(x, DType.BOOL), (x.size,)), site.shape[0]
    before = g.sub(g.scan("sum", g.cast(mask, DType.I64), 0), 1)
    flat = g.reshape(compacted(mask, before, g.full((rows,), -1, DType.I64)), (rows, ONE))
    result = site.stored(fill_value)
    for dim, column in enumerate([places(site.shape)[1] - dim for dim in range(x.rank)]):
        at = g.apply("mod", g.apply("floor_div", flat, product(x.shape[dim + 1 :])), x.shape[dim])
        result = g.where(g.apply("and", g.mask(site.shape, column, -column), g.le(0, flat)), at, result)
    return result


@operator("masked_scatter")
def _masked_scatter(site: Site, x: Node, mask: Node, source: Node) -> Node:
    """A gather: each chosen element reads the source at the count of those before it."""
    chosen = g.reshape(g.expand(mask, site.shape), (product(site.shape),))
    before = g.where(chosen, g.sub(g.scan("sum", g.cast(chosen, DType.I64), 0), 1), 0)
    values = g.take_along(g.reshape(source, (source.size,)), 0, before)
    return g.where(mask, g.reshape(values, site.shape), x)


def _scatter_along(
    x: Node, axis: int, index: Node, values: Node, reduce: str | None, include_self: bool
) -> Node:
    lookup = g.lookup_axis(0, x.shape[axis])
    coordinates = g.replaced(places(index.shape), axis, lookup.index)

    def put(base: Node, source: Operand, combine: Combine | None) -> Node:
        source = g.expand(g.cast(source, g.compute_type(base.dtype)), index.shape)
        return g.scatter(base, source, coordinates, [(lookup, index)], combine)

    combine = _COMBINE[reduce]
    start = x if include_self or combine is None else put(x, g.identity(combine, x.dtype), None)
    result = put(start, values, combine)
    if reduce != "mean":
        return result
    counts = g.maximum(put(g.full(x.shape, include_self, DType.I64), 1, "sum"), 1)
    return g.apply("div" if x.dtype.is_float else "floor_div", result, counts)


@operator("scatter", "scatter_add", "scatter_reduce")
def _scatter_elements(
    site: Site,
    x: Node,
    dim: int,
    index: Node,
    src: Node | None = None,
    value: Operand = 0,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    if index.size == 0:
        return x
    index = _at_least_1d(index)
    values = (
        site.stored(value) if src is None else g.view(_at_least_1d(src), index.shape, places(index.shape))
    )
    reduce = "sum" if site.name == "scatter_add" else reduce
    return _scatter_along(_at_least_1d(x), axis_of(x, dim), index, values, reduce, include_self)


@operator("index_add", "index_copy", "index_reduce")
def _scatter_slices(
    site: Site,
    x: Node,
    dim: int,
    index: Node,
    source: Node,
    alpha: Operand = 1,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    axis, source = axis_of(x, dim), scaled(_at_least_1d(source), alpha)
    for size, wanted in zip(source.shape, g.replaced(_at_least_1d(x).shape, axis, index.size), strict=True):
        site.require_equal(size, wanted)
    reduce = "sum" if site.name == "index_add" else reduce
    return _scatter_along(
        _at_least_1d(x), axis, _along(index, source.shape, axis), source, reduce, include_self
    )


@operator("index_fill")
def _index_fill(site: Site, x: Node, dim: int, index: Node, value: Operand) -> Node:
    x, axis = _at_least_1d(x), axis_of(x, dim)
    chosen = _along(wrapped(index, x.shape[axis]), g.replaced(x.shape, axis, index.size), axis)
    return _scatter_along(x, axis, chosen, site.stored(value), None, include_self=True)
