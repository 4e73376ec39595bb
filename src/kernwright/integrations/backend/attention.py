"""Give `scaled_dot_product_attention` the operands that its fastest kernels take, before PyTorch picks one.

Traced code cannot look at a mask, so transformers passes one always, and repeats the heads of the keys for
it.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.nn import functional

from kernwright.integrations.backend.calls import (
    called,
    calls_of,
    example,
    is_never_written,
    replace,
    sizes_of,
)
from kernwright.integrations.backend.options import Products
from kernwright.integrations.backend.values import ancestors, expression, hints, inverse, memory_order

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# Each gives the same result whenever it runs, and writes nothing.
_PURE = frozenset(
    """arange ones zeros full new_ones new_zeros ones_like getitem unsqueeze squeeze expand view reshape to
    bool long contiguous transpose repeat_interleave add sub floordiv abs cumsum diff cat tril triu eq ne lt
    le gt ge
    and_ or_ and or invert logical_and logical_or logical_not size""".split()  # noqa: SIM905
)
# With fewer, PyTorch's kernels leave most of a GPU idle. With more and no mask, they are about as fast as
# ours.
_FEW_QUERIES = 16


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    is_grouped = bool(query.shape[1] != key.shape[1])
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
    )


def _blank(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    batch, heads, tokens, _width = query.shape
    return query.new_empty(batch, tokens, heads, value.shape[3]).transpose(1, 2)


@torch.library.custom_op("kernwright::attention", mutates_args=())
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Stays whole through AOTAutograd, so that a kernel can take it. It has no gradient."""
    return _blank(query, key, value).copy_(attend(query, key, value, mask, is_causal, scale))


attention.register_fake(_blank)


def simplify_attention(module: GraphModule, products: Products) -> None:
    constant = functools.cache(_constant)
    for node, given in calls_of(module, functional.scaled_dot_product_attention, *_PARAMETERS):
        query, key, value = (given[name] for name in _PARAMETERS[:3])
        mask, is_causal = given.get("attn_mask"), given.get("is_causal", False)
        result, dropout, scale = example(node), given.get("dropout_p", 0.0), given.get("scale")
        if not _is_ordinary(query, key, value) or any(isinstance(x, Node) for x in (is_causal, scale)):
            continue
        if (mask and is_causal) or (not result.is_cuda and products != "kernwright"):
            continue
        if mask and (known := constant(mask)) and (known == "all" or sizes_of(query)[2] == sizes_of(key)[2]):
            mask, is_causal = None, known == "causal"
        is_ours = not dropout and not result.requires_grad and _suits_kernel(result, query, mask, products)
        # Of PyTorch's fused kernels, only those for halves without a mask take grouped heads.
        if is_ours or (mask is None and result.itemsize == 2):
            key, value = _ungrouped(node, key, value)
        order = None if _ignores_layout(node) else memory_order(result)
        options = is_causal, scale, dropout, result.dtype, is_ours, order
        replace(node, _simplified, query, key, value, mask, *options)


def _simplified(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    dropout: float,
    dtype: torch.dtype,
    is_ours: bool,
    order: tuple[int, ...] | None,
) -> Tensor:
    key, value = (each.squeeze(2) if each.dim() == 5 else each for each in (key, value))
    if is_ours:
        # The casts are autocast's.
        mask = (
            mask.to(dtype) if mask is not None and mask.is_floating_point() and query.dtype != dtype else mask
        )
        result: Tensor = attention(query.to(dtype), key.to(dtype), value.to(dtype), mask, is_causal, scale)
    else:
        if mask is not None and hints(mask.stride()[-1:]) != [1]:
            mask = mask.contiguous()  # or no fused kernel takes it
        is_grouped = bool(query.shape[1] != key.shape[1])
        result = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
        )
    return result.permute(order).contiguous().permute(inverse(order)) if order else result


def _is_ordinary(query: Node, key: Node, value: Node) -> bool:
    """Batch, heads, tokens and features, with nothing broadcast."""
    q, k, v = map(sizes_of, (query, key, value))
    if not len(q) == len(k) == len(v) == 4 or 0 in hints([*example(query).shape, *example(value).shape]):
        return False
    return bool(q[0] == k[0] and k[:3] == v[:3] and q[1] % k[1] == 0)


def _suits_kernel(result: Tensor, query: Node, mask: Node | None, products: Products) -> bool:
    if products != "auto":
        return products == "kernwright"
    tokens, width = expression(result.shape[2]), *hints(result.shape[3:])
    is_decoding = bool(tokens.is_Integer and tokens <= _FEW_QUERIES)
    has_tensor_cores = not torch.version.hip and torch.cuda.get_device_capability(result.device) >= (8, 0)
    fits = all(size % 8 == 0 and size <= 256 for size in (width, *hints(example(query).shape[3:])))
    return has_tensor_cores and fits and result.itemsize == 2 and (bool(mask) or is_decoding)


def _ignores_layout(node: Node) -> bool:
    return all(
        called(user) in ("reshape", "contiguous", "flatten", "size")
        or (called(user) in ("transpose", "permute") and _ignores_layout(user))
        for user in node.users
    )


def _constant(mask: Node) -> str | None:
    """Whether a mask that no input has a part in keeps `all`, or is `causal`."""
    needed = ancestors([mask])
    if example(mask).dtype != torch.bool or not all(
        called(n) in _PURE and is_never_written(n) for n in needed
    ):
        return None

    def kind() -> str | None:
        values: dict[Node, Any] = {}
        for node in filter(needed.__contains__, mask.graph.nodes):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
            values[node] = function(*args, **kwargs)
        kept = values[mask]
        if kept.all():
            return "all"
        is_square = kept.dim() >= 2 and kept.shape[-1] == kept.shape[-2] > 1
        return "causal" if is_square and torch.equal(kept, torch.ones_like(kept).tril()) else None

    # Another thread has none of the trace's modes.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(kind).result()


def _ungrouped(node: Node, key: Node, value: Node) -> tuple[Node, Node]:
    """The keys and values before each of their heads was repeated."""
    first, second = _repeated(key), _repeated(value)
    if not first or not second or sizes_of(first)[1] != sizes_of(second)[1]:
        return key, value
    between = min(key, value)  # Nothing may write to them after they were copied.
    while between is not node and called(between) in _PURE:
        between = between.next
    return (first, second) if between is node else (key, value)


def _repeated(node: Node) -> Node | None:
    """With an axis of 1 for the repeats, where they were made by `expand`."""
    source, shape = next(iter(node.all_input_nodes), node), sizes_of(node)
    if called(node) == "repeat_interleave":
        repeats, axis = (*node.args[1:], *node.kwargs.values(), None, None)[:2]
        return source if isinstance(repeats, int) and axis in (1, -3) and len(node.kwargs) < 2 else None
    if called(node) not in ("reshape", "flatten") or called(source) != "expand" or example(source).dim() != 5:
        return None
    (batch, heads, repeats, *rest), source = sizes_of(source), source.all_input_nodes[0]
    is_repeat = sizes_of(source) == [batch, heads, 1, *rest] and shape == [batch, heads * repeats, *rest]
    return source if is_repeat else None
