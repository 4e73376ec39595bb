"""What the judge must know of ATen operators: their kind of arithmetic, and where they are undefined."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernwright.judge import narrow


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_REDUCTIONS = _names(
    "sum nansum mean var std var_mean std_mean prod norm linalg_vector_norm logsumexp trace dot vdot mv "
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss multi_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d"
)
_ALONG_AN_AXIS = _names("cumsum cumprod logcumsumexp _softmax _safe_softmax _log_softmax")
SCATTERED_SUMS = _names("index_add scatter_add scatter_reduce index_reduce index_put _index_put_impl")
_MATRIX_OPERAND = {
    "mm": 0,
    "_int_mm": 0,
    "_scaled_mm": 0,
    "bmm": 0,
    "addmm": 1,
    "baddbmm": 1,
    "addbmm": 1,
    "addmv": 1,
    "mv": 0,
}
CONVOLUTIONS = _names("convolution _convolution")
_ATTENTION = _names("_scaled_dot_product_flash_attention_for_cpu")
_LOSSES = _names("nll_loss_forward nll_loss2d_forward")
_ALONG_DIM = _names(
    "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill index_reduce"
)
_INTEGER_DIVISIONS = _names("div floor_divide remainder fmod")

NORMS = _names(
    "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit cudnn_batch_norm "
    "miopen_batch_norm _fused_rms_norm _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update"
)
# Those that have the same arguments in training and out of it.
BATCH_NORMS = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit")
CONTRACTIONS = frozenset(_MATRIX_OPERAND) | CONVOLUTIONS | _ATTENTION
GROWING = _names("exp exp2 expm1 pow sinh cosh prod cumprod")
SORTS = _names("sort topk kthvalue median nanmedian")
SELECTIONS = SORTS | _names("argmax argmin max min cummax cummin")

# The kinds of arithmetic that `rounding` has a rule for. Any other operator is decomposed into them.
PRODUCTS = frozenset(_MATRIX_OPERAND) | CONVOLUTIONS | _names("dot vdot")
MEANS = _names("mean avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
SUMS = (
    PRODUCTS | MEANS | SCATTERED_SUMS - {"scatter_reduce", "index_reduce"} | _names("sum nansum cumsum trace")
)
VARIANCES = _names("var std var_mean std_mean")
COMPARISONS = _names("eq ne lt le gt ge")
RAMPS = _names("arange linspace")
ADDITIONS = _names("add sub rsub remainder fmod")
ARITHMETIC = _names("mul div floor_divide reciprocal sqrt rsqrt leaky_relu")
# Sound formulas for these subtract near-equal terms, as large as `constant + slope * |operand|`.
ABSOLUTE_ERRORS = {
    **dict.fromkeys(_names("tanh erf log log2 log10 elu celu softplus hardsigmoid lgamma"), (1, 0)),
    **dict.fromkeys(_names("gelu mish hardswish"), (0, 1)),
    **dict.fromkeys(_names("sin cos"), (1, 0.25)),
}
# These have a `tanh` inside, and no decomposition that would show it.
RECURRENT_LAYERS = _names("mkldnn_rnn_layer _cudnn_rnn miopen_rnn _thnn_fused_lstm_cell _thnn_fused_gru_cell")
FUNCTIONS = (
    ADDITIONS
    | ARITHMETIC
    | frozenset(ABSOLUTE_ERRORS)
    | _names("exp exp2 expm1 log1p pow sigmoid silu erfc tan sinh cosh asin acos atan atan2 hypot")
)
RANGES = {**dict.fromkeys(_names("tanh erf sin cos"), (-1, 1)), "sigmoid": (0, 1), "softplus": (0, math.inf)}
# Their decompositions are their definitions, so PyTorch's own result need not anchor them.
DEFINITIONS = NORMS | _names("_softmax _safe_softmax _log_softmax")
# At a NaN, PyTorch's scalar code passes the gradient on, and its vector code does not.
UNSETTLED_AT_NAN = _names(
    "hardtanh_backward hardswish_backward hardshrink_backward softshrink_backward elu_backward"
)
# These have a step or a kink, as has any integer made from a float: what small changes do tells nothing.
STEPS = _names(
    "floor ceil trunc round sign sgn copysign remainder fmod floor_divide threshold threshold_backward "
    "hardtanh_backward leaky_relu_backward atan2 nan_to_num relu leaky_relu hardtanh clamp clamp_min "
    "clamp_max maximum minimum fmax fmin amax amin max min"
)
# These can turn a small change into a large one.
JUMPS = (
    COMPARISONS
    | SELECTIONS
    | _names("floor ceil trunc round sign sgn copysign remainder fmod floor_divide _to_copy")
)
# These choose, copy or cast values, and so have one right result.
_MOVES = SELECTIONS | _names(
    "_to_copy copy clone fill zero zeros ones full empty empty_strided empty_permuted scalar_tensor eye "
    "cat stack repeat flip roll tril triu constant_pad_nd where masked_fill masked_scatter masked_select "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d index _unsafe_index index_select gather take embedding index_copy index_fill im2col "
    "diag_embed slice_scatter select_scatter diagonal_scatter slice_backward select_backward unsafe_split "
    "unsafe_split_with_sizes pixel_shuffle pixel_unshuffle channel_shuffle upsample_nearest1d "
    "upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d amax amin aminmax maximum minimum fmax fmin clamp clamp_min clamp_max relu "
    "hardtanh threshold threshold_backward hardtanh_backward nan_to_num abs neg sign sgn copysign floor ceil "
    "trunc max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
# These read a tensor's dtype or bits, not its values.
DTYPE_BOUND = _names("_local_scalar_dense _unsafe_view frexp nextafter lift_fresh lift_fresh_copy")


class Undefined(Exception):
    """The reference has no one answer for these inputs."""


def sum_length(name: str, args: Sequence[Any], results: Sequence[Tensor]) -> int:
    """How many terms go into one result; 0 where the operator adds none up."""
    outputs = max(results[0].numel(), 1) if results else 1
    if name in _MATRIX_OPERAND:
        return int(args[_MATRIX_OPERAND[name]].shape[-1])
    if name in CONVOLUTIONS:
        return int(args[1].numel() // max(results[0].shape[1], 1))
    if name in _ATTENTION:
        return int(args[1].shape[-2] + args[1].shape[-1])
    if name in ("avg_pool2d", "avg_pool3d"):
        return int(math.prod(args[1]) ** (int(name[-2]) if len(args[1]) == 1 else 1))
    if name in _REDUCTIONS:
        return max(int(args[0].numel() // outputs), 1)
    if name in _LOSSES:
        return int(args[1].numel() // outputs + 1)
    if name in _ALONG_AN_AXIS:
        return int(args[0].shape[args[1]]) if args[0].dim() else 1
    if name in NORMS:
        return int(args[0].numel() // results[1].numel()) if results[1].numel() else 1
    if name == "native_layer_norm_backward":
        return math.prod(args[2])
    if name in SCATTERED_SUMS:
        return 1 + max(value.numel() for value in args if isinstance(value, Tensor)) // outputs
    return 0


def only_moves(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name in ("index_put", "_index_put_impl"):
        return not (len(args) > 3 and args[3])
    if name in ("scatter_reduce", "index_reduce"):
        return args[4] in ("amax", "amin")
    if name == "round":
        return not kwargs.get("decimals")
    return name in _MOVES or (name == "scatter" and "reduce" not in kwargs)


def has_steps(name: str, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Tensor]) -> bool:
    source, dtype = cast_of(name, args, kwargs)
    if source is not None and dtype is not None:
        return source.is_floating_point() and narrow.rounds(source.dtype, dtype)
    reads_floats = any(isinstance(value, Tensor) and value.is_floating_point() for value in args)
    is_discrete = not all(result.is_floating_point() for result in results)
    return reads_floats and (is_discrete or name in STEPS or bool(kwargs.get("rounding_mode")))


def factors(name: str, args: Sequence[Any]) -> list[int]:
    """The places of the arguments whose elements, or the products of them, are a sum's terms."""
    if name in PRODUCTS:
        first = _MATRIX_OPERAND.get(name, 0)
        return [first, first + 1]
    return [at for at, value in enumerate(args) if isinstance(value, Tensor) and value.is_floating_point()]


def bias(name: str, args: Sequence[Any], result: Tensor) -> Tensor | None:
    """What is added to a product, in a shape that broadcasts to its result."""
    if name in CONVOLUTIONS and args[2] is not None:
        return args[2].reshape(-1, *[1] * (result.dim() - 2))  # type: ignore[no-any-return]
    return args[0] if _MATRIX_OPERAND.get(name) else None


def tests_finiteness(name: str, args: Sequence[Any]) -> bool:
    if name in COMPARISONS:
        return isinstance(args[1], float) and math.isinf(args[1])
    return name in ("nan_to_num", "isinf", "isposinf", "isneginf")


def indices(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor that the operator indexes with, the least value it may hold, and its bound."""
    if name in _ALONG_DIM:
        bound = args[0].shape[args[1]] if args[0].dim() else 1
        yield args[2], -bound if name == "index_fill" else 0, bound
    elif name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield args[1], 0, args[0].shape[0]
    elif name in _LOSSES:
        yield args[1], args[4], args[0].shape[min(args[0].dim() - 1, 1)]
    elif name == "take":
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in ("index", "_unsafe_index", "index_put", "_unsafe_index_put", "_index_put_impl"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.dim() if is_mask else 1


def overwrites(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether repeated indices would leave the result to chance."""
    if name == "scatter":
        return isinstance(args[3], Tensor) and "reduce" not in kwargs
    if name in ("index_put", "_index_put_impl"):
        return args[2].numel() > 1 and not (len(args) > 3 and args[3])
    return name == "index_copy"


def require_defined(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Runs first: a GPU answers such inputs with garbage, or with an assertion that ends its context."""
    for index, least, bound in indices(name, args):
        valid = (index == least) | (index >= 0) if name in _LOSSES else index >= least
        if not (valid & (index.long() < bound)).all():
            raise Undefined(f"{name} gets an index outside [0, {bound})")
    if name == "_assert_async" and not args[0]:
        raise Undefined(args[1] if len(args) > 1 else "an assertion fails")
    if name == "binary_cross_entropy" and not all(((t >= 0) & (t <= 1)).all() for t in args[:2]):
        raise Undefined(f"{name} gets a value outside [0, 1]")
    if name == "searchsorted" and (sorter := kwargs.get("sorter")) is not None:
        is_inside = ((sorter >= 0) & (sorter < args[0].shape[-1])).all()
        if not is_inside or not (args[0].gather(-1, sorter).double().diff() >= 0).all():
            raise Undefined(f"{name} gets a sorter that does not sort")
    if name == "masked_scatter" and torch.broadcast_tensors(*args[:2])[1].sum() > args[2].numel():
        raise Undefined(f"{name} has fewer values than its mask chooses")
    if name in _INTEGER_DIVISIONS and (name != "div" or kwargs.get("rounding_mode")):
        is_integer = not torch.result_type(args[0], args[1]).is_floating_point
        if is_integer and (torch.as_tensor(args[1]) == 0).any():
            raise Undefined("an integer is divided by zero")
    source, dtype = cast_of(name, args, kwargs)
    is_to_integer = dtype is not None and not dtype.is_floating_point and dtype is not torch.bool
    if source is not None and dtype and is_to_integer and source.is_floating_point() and source.numel():
        limits = torch.iinfo(dtype)
        low, high = (float(value) for value in torch.aminmax(narrow.plain(source)))
        if not limits.min - 1 < low <= high < limits.max + 1:
            raise Undefined(f"a float is cast to {dtype} from outside its range")


def cast_of(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Tensor | None, torch.dtype | None]:
    """The tensor that the operator converts, and to what."""
    if name == "_to_copy":
        return args[0], kwargs.get("dtype")
    if name == "copy" and isinstance(args[1], Tensor):
        return args[1], args[0].dtype
    return None, None


def with_defaults(name: str, args: Sequence[Any]) -> list[Any]:
    """The arguments for a wider dtype, with those spelt out whose default or validity depends on it."""
    given = list(args)
    if name == "nan_to_num":
        limits = torch.finfo(args[0].dtype)
        given += [None] * (4 - len(given))
        defaults = (args[0], 0.0, limits.max, limits.min)
        return [default if value is None else value for value, default in zip(given, defaults, strict=True)]
    if name == "_fused_rms_norm" and given[3] is None:
        given[3] = torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps
    if name in ("_softmax", "_log_softmax"):
        given[2] = False
    return given


def selection_axis(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
    """The axis that a selection's indices count along; None where they count through all elements."""
    for position, parameter in enumerate(func._schema.arguments):
        if parameter.name == "dim":
            axis = args[position] if position < len(args) else kwargs.get("dim", parameter.default_value)
            return None if axis is None or args[0].dim() == 0 else int(axis) % args[0].dim()
    return None


def takes_batch_statistics(name: str, args: Sequence[Any]) -> bool:
    return name == "_batch_norm_with_update" or (name in BATCH_NORMS and len(args) == 8 and args[5])


def running_statistics(name: str, args: Sequence[Any]) -> list[int]:
    """The places of the arguments that a batch norm in training updates."""
    return [at for at in (3, 4) if args[at] is not None] if takes_batch_statistics(name, args) else []
