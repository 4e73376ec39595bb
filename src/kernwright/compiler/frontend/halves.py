"""Which half-precision values are rounded as in eager PyTorch. All others stay in float32.

A value is rounded if a step function sees it, where the last bit decides the result, or if it is both stored
and used again, so that both uses see one number. So is a difference at a pole, where the last bit decides
whether the result is finite. And so is every half that such a value comes from. A half that a float32 matmul
reads is rounded too, and on a GPU each step of a dequantization, since that then works on pairs of halves.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from kernwright.compiler.ir.graph import (
    COMPARISONS,
    Fill,
    Grouped,
    Input,
    Map,
    Matmul,
    Node,
    Reduce,
    Scatter,
    Sort,
    View,
)
from kernwright.dtypes import DType

_STEPS = COMPARISONS | {"floor", "ceil", "trunc", "round", "floor_div", "mod", "fmod", "copysign"}
# Not finite at zero, or below it.
_POLES = {"log", "log2", "log10", "sqrt", "rsqrt"}
# Not finite past 1, so each holds a difference from 1.
_POLES_AT_ONE = {"asin", "acos", "acosh", "atanh"}

_BOTH = {(device, dtype) for device in ("cpu", "cuda") for dtype in (torch.float16, torch.bfloat16)}
_ON_CPU = {(device, dtype) for device, dtype in _BOTH if device == "cpu"}
# Where eager rounds each step of an operator's decomposition, and not only its result.
IN_HALF_STEPS = {
    **dict.fromkeys(["mse_loss", "binary_cross_entropy_with_logits"], _BOTH),
    **dict.fromkeys(["xlogy", "special_xlog1py", "logit"], _ON_CPU),
    "smooth_l1_loss": {("cpu", torch.float16)},
    "huber_loss": {("cpu", torch.bfloat16)},
}
# On a GPU their mean and inverse deviation are float32. A CPU, where the trace is made, gives halves.
WIDE_STATISTICS = {"native_layer_norm", "native_batch_norm", "_native_batch_norm_legit_functional"}


def computed_node(node: Node) -> Node:
    """The one whose elements it shows."""
    while isinstance(node, View):
        node = node.inputs[0]
    return node


def to_round(nodes: Sequence[Node], halves: Collection[Node]) -> set[Node]:
    """`nodes` are in topological order. `halves` are the float32 ones among them that eager has as halves."""
    stored: set[Node] = set()
    used: set[Node] = set()
    exact: set[Node] = set()
    at_pole: set[Node] = set()
    for node in reversed(nodes):
        if node in halves and (
            (node in stored and node in used) or (node in at_pole and _is_difference(node))
        ):
            exact.add(node)
        if node in exact or _is_step(node):
            exact.update(node.inputs)
        at_pole.update(_at_pole(node, node in at_pole))
        moved = _moved_inputs(node)
        if node in stored or node.dtype.is_half:
            stored.update(moved)
        # Whoever reads a half gets it rounded already.
        is_read_unrounded = node in used and not node.dtype.is_half
        used.update(source for source in node.inputs if source not in moved or is_read_unrounded)
    operands = (source for node in nodes if isinstance(node, Matmul) for source in node.inputs)
    return exact.union(*map(_widened_operands, operands)).intersection(halves)


def dequantizing(nodes: Sequence[Node]) -> set[Node]:
    """The elementwise steps between integer or fp8 weights and a matmul of halves."""
    decoded: set[Node] = set()
    for node in nodes:
        if isinstance(node, Map | View) and any(
            each in decoded or (isinstance(each, Input) and each.dtype.family in ("integer", "fp8"))
            for each in (node.inputs[:1] if isinstance(node, View) else node.inputs)
        ):
            decoded.add(node)
    wanted = {
        each for n in nodes if isinstance(n, Matmul | Grouped) and n.operand_type.is_half for each in n.inputs
    }
    for node in reversed(nodes):
        if node in wanted and node in decoded:
            wanted.update(node.inputs)
    return wanted & decoded


def _widened_operands(node: Node) -> Sequence[Node]:
    """What a float32 matmul reads, perhaps scaled. If that is a half, tensor cores can take it as one."""
    if node.dtype is not DType.F32:
        return ()
    node = computed_node(node)
    if isinstance(node, Map) and node.op in ("mul", "div"):
        scaled = [
            source
            for source in map(computed_node, node.inputs)
            if source.shape and not isinstance(source, Fill)
        ]
        return [node, *scaled] if len(scaled) == 1 else [node]
    return [node]


def _is_step(node: Node) -> bool:
    if isinstance(node, Map):
        is_at_one = node.op in _POLES_AT_ONE or (node.op == "log1p" and _is_negated(node.inputs[0]))
        is_coarse = node.op == "bitcast" or (node.op == "cast" and node.dtype.family not in ("half", "float"))
        return node.op in _STEPS or is_at_one or is_coarse
    return isinstance(node, Sort) or (isinstance(node, Reduce) and node.kind.startswith("arg"))


def _is_negated(node: Node) -> bool:
    node = computed_node(node)
    if isinstance(node, Fill):
        return not isinstance(node.value, str) and node.value < 0
    return isinstance(node, Map) and node.op == "neg"


def _is_difference(node: Node) -> bool:
    return isinstance(node, Map) and (
        node.op == "sub" or (node.op == "add" and any(map(_is_negated, node.inputs)))
    )


def _at_pole(node: Node, is_at_pole: bool) -> Sequence[Node]:
    """The inputs whose zero or sign decides whether it is finite, or a pole that it stands at."""
    op = node.op if isinstance(node, Map) else None
    if op in _POLES or (is_at_pole and op in ("neg", "abs", "mul", "div", "cast")):
        return node.inputs
    if op == "div":
        return node.inputs[1:]
    return node.inputs[:1] if is_at_pole and isinstance(node, View) else ()


def _moved_inputs(node: Node) -> Sequence[Node]:
    """Those whose elements it passes on, changed by nothing but the rounding of a store."""
    if isinstance(node, View) or (isinstance(node, Map) and node.op == "cast" and node.dtype.is_half):
        return node.inputs[:1]
    if isinstance(node, Map) and node.op == "where":
        return node.inputs[1:]
    return node.inputs[:2] if isinstance(node, Scatter) and node.combine is None else ()
