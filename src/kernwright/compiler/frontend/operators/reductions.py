"""Reductions, cumulative operators and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernwright.compiler.frontend.operators.elementwise import isinf
from kernwright.compiler.frontend.operators.registry import Site, Size, axes_of, axis_of, operator
from kernwright.compiler.frontend.operators.views import transpose
from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.build import Operand, binary
from kernwright.compiler.ir.graph import Combine, Node, Sort, places
from kernwright.compiler.ir.index import ONE, ZERO, Index, is_within_a_dim, product
from kernwright.compiler.ir.varying import bordered, extremes, varying_in
from kernwright.dtypes import DType
from kernwright.problem.abi import INT_MAX

Dims = int | Sequence[int] | None


def count(x: Node, axes: Sequence[int]) -> Index:
    return product(x.shape[axis] for axis in axes)


def mean(x: Node, axes: Sequence[int]) -> Node:
    return g.div(g.reduce("sum", x, axes), count(x, axes))


def near_zero(x: Node, axes: Sequence[int], in_double: bool = False) -> Node:
    """Moved to where the squares of its deviations can be summed. Floats need no pass for that."""
    x = g.widen(x)
    pivot = mean(x, axes)
    if x.dtype is not DType.F64 and not varying_in([count(x, axes)]):
        pivot = x
        for axis in axes:
            pivot = g.narrow(pivot, axis, ZERO, ONE)
    return g.sub(g.cast(x, DType.F64) if in_double else x, pivot)


def _as_result(site: Site, x: Node) -> Node:
    """The input of a reduction with a `dtype` argument, which casts before it reduces."""
    return site.promote(
        x if site.call.arguments.get("dtype") in (None, site.first.dtype) else g.cast(x, site.dtype)
    )


def _factors(site: Site, x: Node) -> Node:
    """Floats multiply in double: taken in another order, a part of a product may overflow where none did."""
    x = _as_result(site, x)
    return g.cast(x, DType.F64) if x.dtype.is_float else x


@operator("sum")
def _sum(site: Site, x: Node, dim: Dims = None) -> Node:
    return g.reduce("sum", _as_result(site, x), axes_of(x, dim))


@operator("prod")
def _prod(site: Site, x: Node, dim: Dims = None) -> Node:
    return g.reduce("prod", _factors(site, x), axes_of(x, dim))


@operator("mean")
def _mean(site: Site, x: Node, dim: Dims = None) -> Node:
    return mean(_as_result(site, x), axes_of(x, dim))


def _nonempty(site: Site, x: Node, axes: Sequence[int]) -> Sequence[int]:
    """Eager raises for the extreme of no elements."""
    site.require_at_run_time(*(x.shape[axis] - 1 for axis in axes if varying_in([x.shape[axis]])))
    return axes


@operator("amax", "amin")
def _extreme(site: Site, x: Node, dim: Dims) -> Node:
    return g.reduce("max" if site.name == "amax" else "min", x, _nonempty(site, x, axes_of(x, dim)))


def _fits_an_int(site: Site, length: Index) -> bool:
    """A dim that fits an int is passed as one, so it stays below. Any other length is held there if it is."""
    is_int = is_within_a_dim(length, INT_MAX, site.sizes.dim_sets)
    return is_int or site.is_nonnegative(INT_MAX - length)


@operator("argmax", "argmin")
def _position(site: Site, x: Node, dim: Dims) -> Node:
    axes = _nonempty(site, x, axes_of(x, dim))
    length = (extremes(count(x, axes)) or (ZERO, ONE))[1]
    # Positions fill twice the lanes in 32 bits.
    dtype = DType.I32 if _fits_an_int(site, length) else DType.I64
    return g.reduce("argmax" if site.name.endswith("max") else "argmin", x, axes, position=dtype)


@operator("max", "min")
def _max(site: Site, x: Node, dim: Dims = None, other: Node | None = None) -> list[Node]:
    if other is not None:
        return [binary(f"{site.name}imum", site.promote(x), site.promote(other))]
    values = g.reduce("max" if site.name == "max" else "min", x, _nonempty(site, x, axes_of(x, dim)))
    return [values] if dim is None else [values, _position(site, x, dim)]


@operator("any", "all")
def _any(site: Site, x: Node, dim: Dims = None) -> Node:
    axes = () if dim == [] else axes_of(x, dim)
    return g.reduce("max" if site.name == "any" else "min", g.cast(x, DType.BOOL), axes)


@operator("var", "std", "var_mean", "std_mean")
def _var(
    site: Site, x: Node, dim: Dims = None, correction: Operand | None = None, unbiased: bool = True
) -> list[Node]:
    axes = axes_of(x, dim)
    is_root = site.name.startswith("std")
    # Eager sums in double, so its result overflows or underflows only if the true one does.
    in_double = is_root and site.dtype is not DType.F16
    deviations = near_zero(x, axes, in_double)
    number = g.cast(count(x, axes), deviations.dtype)
    biased = g.reduce("m2", g.mul(deviations, g.rsqrt(number)), axes)
    lost = int(unbiased) if correction is None else correction
    variance = g.mul(biased, g.div(number, g.maximum(g.sub(number, lost), 0)))
    return [g.sqrt(variance) if is_root else variance, mean(g.cast(x, deviations.dtype), axes)]


@operator("linalg_vector_norm")
def _norm(site: Site, x: Node, ord: float, dim: Dims) -> Node:
    x, axes = site.promote(x), axes_of(x, dim)
    if isinstance(ord, int | float) and (ord < 0 or ord == math.inf):
        _nonempty(site, x, axes)
    if ord == 0:
        return g.reduce("sum", site.promote(g.ne(x, 0)), axes)
    if ord == 2:
        return g.sqrt(g.reduce("sum", g.mul(x, x), axes))
    if ord in (1, math.inf, -math.inf):
        return g.reduce("sum" if ord == 1 else "max" if ord > 0 else "min", g.absolute(x), axes)
    total = g.reduce("sum", g.apply("pow", g.absolute(x), ord), axes)
    return g.apply("pow", total, g.div(1, site.promote(ord)))


@operator("_cdist_forward")
def _distances(site: Site, x1: Node, x2: Node, p: float) -> Node:
    a, b = site.promote(x1), site.promote(x2)
    a = g.reshape(a, (*a.shape[:-1], ONE, a.shape[-1]))
    b = g.reshape(b, (*b.shape[:-2], ONE, *b.shape[-2:]))
    if a.size == 0:
        return g.cast(0, site.dtype)
    gaps = g.sub(a, b)
    if p == 0:  # Unlike a norm's count, this one passes a NaN on.
        return g.reduce("sum", g.where(g.ne(gaps, gaps), gaps, g.ne(gaps, 0)), [gaps.rank - 1])
    return _norm(site, gaps, p, -1)


def _exponentials(x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node, Node]:
    """The maximum, the distance below it, its exponential, and their sum."""
    peak = g.reduce("max", x, axes)
    below = g.sub(x, peak)
    weights = g.exp(below)
    return peak, below, weights, g.reduce("sum", weights, axes)


@operator("_softmax", "_safe_softmax")
def _softmax(site: Site, x: Node, dim: int) -> Node:
    x, axis = _as_result(site, x), axis_of(x, dim)
    if x.rank and varying_in([x.shape[axis]]):
        return _softmax_of_varying_length(x, axis, site.name == "_safe_softmax")
    peak, _, weights, total = _exponentials(x, axes_of(x, dim))
    shares = g.mul(weights, g.div(1, total))
    return g.where(g.eq(peak, -math.inf), 0, shares) if site.name == "_safe_softmax" else shares


def _softmax_of_varying_length(x: Node, axis: int, is_safe: bool) -> Node:
    """One mask on the scores serves the maximum, the sum, and a matmul that follows."""
    for other in range(x.rank):  # Attention then skips the rows past the end, too.
        x = bordered(x, other, -math.inf) if other != axis and varying_in([x.shape[other]]) else x
    x = bordered(x, axis, -math.inf)
    peak = g.reduce("max", x, [axis])
    weights = bordered(g.exp(g.sub(x, peak)), axis, 0, is_known=True)
    shares = g.mul(weights, g.div(1, g.reduce("sum", weights, [axis])))
    is_empty = g.eq(peak, -math.inf) if is_safe else g.mask((), -x.shape[axis])
    return bordered(g.where(is_empty, 0, shares), axis, 0, is_known=True)


@operator("_softmax_backward_data")
def _softmax_gradient(site: Site, gradient: Node, output: Node, dim: int) -> Node:
    """In eager's form. PyTorch's decomposition multiplies out, which turns an infinity into NaN."""
    gradient, output = site.promote(gradient), site.promote(output)
    return g.mul(output, g.sub(gradient, g.reduce("sum", g.mul(gradient, output), axes_of(output, dim))))


@operator("_log_softmax")
def _log_softmax(site: Site, x: Node, dim: int) -> Node:
    _, below, _, total = _exponentials(site.promote(x), axes_of(x, dim))
    if site.device == "cpu" and axis_of(x, dim) == x.rank - 1:
        return g.sub(below, site.rounded(g.log(site.rounded(total))))
    return g.sub(below, g.log(total))


@operator("logsumexp")
def _logsumexp(site: Site, x: Node, dim: Dims) -> Node:
    x, axes, rounded = site.promote(x), axes_of(x, dim), site.rounded
    peak = g.reduce("max", x, axes)
    total = g.reduce("sum", rounded(g.exp(rounded(g.sub(x, peak)))), axes)
    return g.where(isinf(site, peak), peak, g.add(peak, rounded(g.log(rounded(total)))))


@operator("cumsum")
def _cumsum(site: Site, x: Node, dim: int) -> Node:
    return g.scan("sum", _as_result(site, x), axis_of(x, dim))


@operator("cumprod")
def _cumprod(site: Site, x: Node, dim: int) -> Node:
    return g.scan("prod", _factors(site, x), axis_of(x, dim))


@operator("cummax", "cummin")
def _running_extreme(site: Site, x: Node, dim: int) -> list[Node]:
    if x.rank == 0:
        return [x, g.cast(0, DType.I64)]
    axis, x = axis_of(x, dim), g.cast(x, DType.I32) if x.dtype is DType.BOOL else x
    kind: Combine = "max" if site.name == "cummax" else "min"
    values = g.scan(kind, x, axis)
    # The index is the last position that held the running value, or a NaN.
    holds = g.apply("or", g.eq(x, values), g.ne(x, x))
    return [values, g.scan("max", g.where(holds, g.iota(x.shape, places(x.shape)[axis]), 0), axis)]


@operator("kthvalue")
def _kth(site: Site, x: Node, k: Size, dim: int) -> list[Node]:
    x, axis = g.reshape(x, x.shape or (ONE,)), axis_of(x, dim)
    return [g.narrow(node, axis, Index.of(k) - 1, ONE) for node in _sorted(site, x, axis, Index.of(k), False)]


@operator("median", "nanmedian")
def _median(site: Site, x: Node, dim: int | None = None) -> list[Node]:
    """The lower of the middle two. NaN sorts last, so the first of them follows the numbers."""
    if x.size == 0:
        return [g.cast(math.nan, site.dtype), g.cast(0, DType.I64)]
    x, axis = (g.reshape(x, (x.size,)), 0) if dim is None or x.rank == 0 else (x, axis_of(x, dim))
    length = x.shape[axis]
    numbers = g.reduce("sum", g.cast(g.eq(x, x), DType.I64), [axis])
    place = g.apply("floor_div", g.maximum(g.sub(numbers, 1), 0), 2)
    if site.name == "median":
        place = g.where(g.lt(numbers, length), numbers, place)
    return [g.take_along(node, axis, place) for node in _sorted(site, x, axis, length, False)]


def _sorted(site: Site, x: Node, axis: int, count: Index, descending: bool) -> list[Node]:
    keys = transpose(site, x if x.dtype in (DType.F16, DType.BF16) else g.widen(x), axis, -1)
    if site.device != "cpu" and not varying_in(x.shape) and not _fits_an_int(site, x.shape[axis]):
        raise site.refuse("on a GPU for 2**31 elements or more in a row", "Sort shorter rows.")
    site.is_nonnegative(x.shape[axis] - count)
    order = Sort((*keys.shape[:-1], count), DType.I64, (keys,), descending)
    return [transpose(site, node, axis, -1) for node in (g.take_along(keys, x.rank - 1, order), order)]


@operator("sort", "topk")
def _sort(site: Site, x: Node, dim: int, descending: bool = False, largest: bool = False) -> list[Node]:
    if x.rank == 0 or product(site.shape) == 0:
        return [g.cast(0, site.dtype) if x.rank else x, g.cast(0, DType.I64)]
    return _sorted(site, x, axis_of(x, dim), site.shape[dim], descending or largest)
