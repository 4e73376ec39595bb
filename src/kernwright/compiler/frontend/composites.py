"""PyTorch functions written again, where its own pin dims, read values, skip checks or have no parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from kernwright.problem.running.lists import FOR_EACH, for_each

_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}
_SEGMENT_REDUCTIONS = {
    **dict.fromkeys(["sum", "mean"], ("sum", 0.0)),
    **{"prod": ("prod", 1.0), "max": ("amax", -math.inf), "min": ("amin", math.inf)},
}
_BAG_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "amax"}


def _refuse(is_bad: torch.Tensor, cause: str) -> None:
    torch._assert_async(~is_bad.any(), cause)


def _for_each_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    *batch, own, tokens, features = x.shape
    repeated = x.unsqueeze(-3).expand(*batch, own, heads // own, tokens, features)
    return repeated.reshape(*batch, heads, tokens, features)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p or (is_causal and attn_mask is not None):
        return NotImplemented
    if enable_gqa:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    # PyTorch's kernels keep the scores of half inputs in float too.
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (query, key, value))
    scores = q @ k.mT * (1 / torch.sym_sqrt(q.shape[-1]) if scale is None else scale)
    if materialise := getattr(attn_mask, "_materialize", None):  # of torch.nn.attention.bias
        attn_mask = materialise(q.device)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if attn_mask is not None:
        scores = (
            scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
        )
    return (torch.ops.aten._safe_softmax(scores, -1) @ v).to(query.dtype)


def _max_pool1d(*args: Any, **kwargs: Any) -> Any:
    if kwargs.get("return_indices"):
        return NotImplemented
    return torch.nn.functional.max_pool1d_with_indices(*args, **kwargs)[0]


def _bilinear(
    input1: torch.Tensor, input2: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> Any:
    halfway = (input1 @ weight.transpose(0, 1).flatten(1)).unflatten(-1, (weight.shape[0], weight.shape[2]))
    result = (halfway * input2.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _without_later_nans(rows: torch.Tensor, is_first: torch.Tensor) -> torch.Tensor:
    """A bag's maximum starts as its first row, and only a greater value replaces it."""
    return torch.where(rows.isnan() & ~is_first.unsqueeze(-1), -math.inf, rows)


def _bags(input: torch.Tensor, rows: torch.Tensor, count: int, options: dict[str, Any]) -> torch.Tensor:
    """Those that start at `offsets`. The table has `count` rows."""
    offsets, padding = options["offsets"], options["padding_idx"]
    bags = offsets.shape[0] - int(options["include_last_offset"])
    places = torch.arange(input.shape[0], device=input.device)
    is_misplaced = (offsets[0] != 0) | (offsets[-1] > input.shape[0]) | (offsets.cummax(0)[0] != offsets)
    if options["include_last_offset"]:
        is_misplaced = is_misplaced | (offsets[-1] != input.shape[0])
    _refuse(is_misplaced, "embedding_bag has offsets that do not divide its input in order")
    # One more bag takes what is in none.
    bag = torch.searchsorted(offsets[1:] if options["include_last_offset"] else offsets, places, right=True)
    bag = bag if options["include_last_offset"] else bag - 1
    bag = bag if padding is None else torch.where(input == padding % count, bags, bag)
    reduce, wide = _BAG_REDUCTIONS[options["mode"]], rows.to(torch.promote_types(rows.dtype, torch.float32))
    if reduce == "amax":
        first = places.new_full([bags + 1], input.shape[0]).scatter_reduce(0, bag, places, "amin")
        wide = _without_later_nans(wide, first[bag] == places)
    result = wide.new_zeros(bags + 1, rows.shape[1])
    result = result.scatter_reduce(
        0, bag.unsqueeze(1).expand_as(wide), wide, reduce, include_self=reduce == "sum"
    )
    return result[:bags].to(rows.dtype)


def _embedding_bag(input: torch.Tensor, weight: torch.Tensor, *others: Any, **options: Any) -> Any:
    """Without offsets, the bags are the rows of `input`."""
    if others or "mode" not in options or options["max_norm"] is not None:
        return NotImplemented
    rows = torch.nn.functional.embedding(input, weight)
    if options["per_sample_weights"] is not None:
        rows = rows * options["per_sample_weights"].unsqueeze(-1)
    if input.dim() == 1:
        return _bags(input, rows, weight.shape[0], options)
    mode, padding = options["mode"], options["padding_idx"]
    if padding is None:
        is_first = torch.arange(input.shape[1], device=input.device) == 0
        return _REDUCTIONS[mode](_without_later_nans(rows, is_first) if mode == "max" else rows, 1)
    kept = (input != padding % weight.shape[0]).unsqueeze(-1)
    if mode == "max":
        rows = _without_later_nans(rows, kept.squeeze(-1).cumsum(1) == 1)
        return torch.where(kept.any(1), torch.where(kept, rows, -math.inf).amax(1), 0)
    total = torch.where(kept, rows, 0).sum(1)
    return total / kept.sum(1).clamp(min=1) if mode == "mean" else total


def _gaussian_nll_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    var: torch.Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    if not isinstance(var, torch.Tensor):
        return NotImplemented
    _refuse(var < 0, "gaussian_nll_loss has a negative variance")
    var = (var.unsqueeze(-1) if var.dim() < input.dim() else var).clamp(min=eps)
    losses = (var.log() + (input - target).square() / var + full * math.log(math.tau)) / 2
    return losses if reduction == "none" else _REDUCTIONS[reduction](losses)


def _softshrink(input: torch.Tensor, lambd: float = 0.5) -> Any:
    """Its decomposition rounds a half at each step, and multiplies an infinite gradient by zero."""
    if not input.is_floating_point():
        return NotImplemented
    wide = input.float() if input.element_size() == 2 else input
    return torch.where(wide.abs() <= lambd, wide.detach() * 0, wide - wide.detach().sign() * lambd).to(
        input.dtype
    )


def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> Any:
    if tensor.dtype is not torch.int64 or (isinstance(num_classes, int) and num_classes < 1):
        return NotImplemented
    _refuse((tensor < 0) | (tensor >= num_classes), "one_hot has a class outside [0, num_classes)")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def _bincount(input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> Any:
    """With `minlength` bins. A larger value, for which eager would add bins, is a bad index."""
    if isinstance(minlength, int) and minlength < 1:
        return NotImplemented
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.int32)
        return weights.new_zeros(minlength).index_add(0, input.long(), weights).long()
    weights = weights if weights.dtype is torch.float32 else weights.double()
    return weights.new_zeros(minlength).index_add(0, input.long(), weights)


def _histc(input: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    x = input.flatten().to(torch.promote_types(input.dtype, torch.float32))
    low, high = (x.amin(), x.amax()) if min == max else (x.new_full((), min), x.new_full((), max))
    if min == max:
        _refuse(~(low.isfinite() & high.isfinite()), "histc has a range that is not finite")
    is_inside = (x >= low) & (x <= high)
    share = torch.where(low == high, bins // 2, (x - low) * bins / (high - low))
    place = torch.where(is_inside, share, 0).long().clamp(max=bins - 1)
    return place.new_zeros(bins, dtype=torch.int32).index_add(0, place, is_inside.int()).to(input.dtype)


def _histogram(
    input: torch.Tensor,
    bins: int | torch.Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: torch.Tensor | None = None,
    density: bool = False,
) -> Any:
    x = input.flatten()
    if isinstance(bins, torch.Tensor):
        edges = bins.clone()
    else:
        low, high = (x.amin(), x.amax()) if range is None else (x.new_full((), end) for end in range)
        _refuse(~(low.isfinite() & high.isfinite()), "histogram has a range that is not finite")
        low, high = torch.where(low == high, low - 0.5, low), torch.where(low == high, high + 0.5, high)
        # As `linspace` does, each edge is counted from the nearer end.
        steps, width = torch.arange(bins + 1, device=x.device), ((high - low) / bins).double()
        edges = torch.where(steps < (bins + 1) // 2, low + width * steps, high - width * (bins - steps))
        edges = edges.to(x.dtype)
    count = edges.shape[0] - 1
    place = (torch.searchsorted(edges, x, right=True) - 1).clamp(0, count - 1)
    terms = torch.ones_like(x, dtype=torch.int32) if weight is None else weight.flatten()
    terms = torch.where((x >= edges[0]) & (x <= edges[-1]), terms, 0)
    sums = terms.new_zeros(count).index_add(0, place, terms).to(x.dtype)
    return torch.return_types.histogram((sums / sums.sum() / edges.diff() if density else sums, edges))


def _segment_of_each(lengths: torch.Tensor, total: int, name: str) -> torch.Tensor:
    ends = lengths.cumsum(0)
    _refuse((lengths < 0) | (ends[-1] != total), f"{name} has lengths that are negative, or do not add up")
    places = torch.arange(total, device=lengths.device)
    return torch.searchsorted(ends, places, right=True).clamp(max=lengths.shape[0] - 1)


def _repeat_interleave(
    input: torch.Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Any:
    counts = input if repeats is None else repeats
    if output_size is None or not isinstance(counts, torch.Tensor) or counts.dim() != 1:
        return NotImplemented
    if repeats is None:
        return _segment_of_each(counts, output_size, "repeat_interleave").to(counts.dtype)
    x, dim = (input.flatten(), 0) if dim is None else (input, dim)
    return x.index_select(
        dim, _segment_of_each(counts.expand(x.shape[dim]), output_size, "repeat_interleave")
    )


def _segment_reduce(
    data: torch.Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0, **others: Any
) -> Any:
    """Along the first dim. Offsets may leave rows out, which one more segment takes."""
    given = offsets if lengths is None else lengths
    if axis or given is None or given.dim() != 1 or others.get("initial") is not None:
        return NotImplemented
    count = given.shape[0] - int(lengths is None)
    if lengths is None:
        _refuse((offsets < 0) | (offsets > data.shape[0]), "segment_reduce has an offset out of range")
        segment = torch.searchsorted(offsets, torch.arange(data.shape[0], device=data.device), right=True) - 1
        segment, lengths = torch.where(segment < 0, count, segment), offsets.diff()
    else:
        segment = _segment_of_each(lengths, data.shape[0], "segment_reduce")
    kind, start = _SEGMENT_REDUCTIONS[reduce]
    wide, column = data.to(torch.promote_types(data.dtype, torch.float32)), (-1, *[1] * (data.dim() - 1))
    result = wide.new_full((count + 1, *data.shape[1:]), start)
    result = result.scatter_reduce(0, segment.view(column).expand_as(wide), wide, kind)[:count]
    return (result / lengths.view(column) if reduce == "mean" else result).to(data.dtype)


def _fill_diagonal(tensor: torch.Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if tensor.dim() != 2:
        return NotImplemented
    rows, columns = (torch.arange(size, device=tensor.device) for size in tensor.shape)
    rows = rows % (tensor.shape[1] + 1) if wrap else rows
    return tensor.masked_fill_(rows.unsqueeze(1) == columns, fill_value)


def _quantile(input: torch.Tensor, q: torch.Tensor | float, *_: Any, **__: Any) -> Any:
    if isinstance(q, torch.Tensor):
        _refuse(~((q >= 0) & (q <= 1)), "a quantile is outside [0, 1]")
    return NotImplemented


def _tensor(data: Any, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    """Of a size, which PyTorch would fix."""
    if not isinstance(data, torch.SymInt):
        return NotImplemented
    return torch.full((), cast(int, data), dtype=dtype or torch.int64, device=device)


def assign(tensor: torch.Tensor, where: Any, value: Any) -> Any:
    parts = where if isinstance(where, tuple) else (where,)
    is_basic = all(
        p is None or p is ... or isinstance(p, slice) or type(p) in (int, torch.SymInt) for p in parts
    )
    if not is_basic or not isinstance(value, torch.Tensor) or value.dim() > tensor[where].dim():
        return NotImplemented
    tensor[where].copy_(value)
    return None


# By the function's name. One that gives NotImplemented leaves the call to PyTorch.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "max_pool1d": _max_pool1d,
    "bilinear": _bilinear,
    "embedding_bag": _embedding_bag,
    "gaussian_nll_loss": _gaussian_nll_loss,
    "softshrink": _softshrink,
    "one_hot": one_hot,
    "bincount": _bincount,
    "repeat_interleave": _repeat_interleave,
    "segment_reduce": _segment_reduce,
    "histc": _histc,
    "histogram": _histogram,
    "fill_diagonal_": _fill_diagonal,
    "tensor": _tensor,
    "_is_all_true": torch.all,
    **dict.fromkeys(["quantile", "nanquantile"], _quantile),
    **{
        name: partial(for_each, name.removeprefix(FOR_EACH))
        for name in dir(torch)
        if name.startswith(FOR_EACH)
    },
}


def _probabilities(input: torch.Tensor, target: torch.Tensor, *_: Any, **__: Any) -> None:
    is_inside = (input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)
    _refuse(~is_inside, "binary_cross_entropy has an input or a target outside [0, 1]")


def _labels(input: torch.Tensor, target: torch.Tensor, *_: Any, **__: Any) -> None:
    classes = input.shape[-1] if input.dim() else 1
    _refuse((target < -1) | (target >= classes), "multilabel_margin_loss has a target out of range")


def _offsets(input: torch.Tensor, indices: torch.Tensor, size: Sequence[int], *_: Any, **__: Any) -> None:
    _refuse((indices < 0) | (indices >= math.prod(size)), "max_unpool has an index out of range")


def _replacement(input: torch.Tensor, threshold: float, value: float) -> None:
    if isinstance(value, torch.SymFloat):
        torch.full_like(input, value)  # which has the check for an overflow


# By ATen's name: what the operator checks in eager, and its decomposition does not.
PRECONDITIONS: dict[str, Callable[..., None]] = {
    "binary_cross_entropy": _probabilities,
    "multilabel_margin_loss_forward": _labels,
    "max_unpool2d": _offsets,
    "max_unpool3d": _offsets,
    "threshold": _replacement,
}


def _sampled(
    device: str, usual: Callable[..., Any], x: torch.Tensor, grid: torch.Tensor, *options: Any
) -> Any:
    """With zeros around it, a CPU's bilinear sample at an infinity or NaN is NaN."""
    result = usual(x, grid, *options)
    if device != "cpu" or options[:2] != (0, 0):
        return result
    return torch.where(grid.isfinite().all(-1).unsqueeze(1), result, math.nan)


def _masked_index(
    device: str, usual: Callable[..., Any], x: torch.Tensor, mask: torch.Tensor, indices: Any, fill: Any
) -> Any:
    """A negative index counts from the end."""
    pairs = zip(indices, x.shape, strict=False)
    return usual(x, mask, [i if i is None else torch.where(i < 0, i + n, i) for i, n in pairs], fill)


def _batch_norm(device: str, usual: Callable[..., Any], x: torch.Tensor, *args: Any) -> Any:
    """A GPU does not round the statistics of halves."""
    if device == "cpu" or x.element_size() > 2:
        return usual(x, *args)
    normal, *statistics = usual(x.float(), *args)
    return normal.to(x.dtype), *statistics


def _is_in(device: str, usual: Callable[..., Any], x: Any, wanted: Any, **options: Any) -> Any:
    """A NaN among the wanted values would lead the search astray, so another of them stands in for it."""
    if not isinstance(wanted, torch.Tensor) or not wanted.is_floating_point() or wanted.numel() == 0:
        return usual(x, wanted, **options)
    is_nan = wanted.isnan()
    found = usual(x, torch.where(is_nan, torch.where(is_nan, math.inf, wanted).amin(), wanted), **options)
    return torch.where(is_nan.all(), bool(options.get("invert")), found)


# By ATen's name: where the `usual` decomposition gives other values than eager.
CORRECTIONS: dict[str, Callable[..., Any]] = {
    "grid_sampler_2d": _sampled,
    "_unsafe_masked_index": _masked_index,
    "isin": _is_in,
    "_native_batch_norm_legit": _batch_norm,
    # It has none. `lerp` calls it to give its result the strides of eager's.
    "copy_strided": lambda device, usual, x, strides: x.clone(),
}
