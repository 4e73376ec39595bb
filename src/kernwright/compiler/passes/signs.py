"""Prove that floats are not negative, from the operators that make them and the stated domains."""

from __future__ import annotations

from collections.abc import Sequence

from kernwright.compiler.ir.graph import Fill, Input, Map, Node, Reduce, View, topological
from kernwright.dtypes import DType
from kernwright.problem.model import Problem

_NEVER_NEGATIVE = ("exp", "exp2", "logistic", "abs", "sqrt", "rsqrt")
_KEEP_SIGNS = ("add", "mul", "div", "minimum", "where", "cast")


def are_never_negative(nodes: Sequence[Node], problem: Problem) -> bool:
    """They may be NaN."""
    stated = {d.name for d in problem.domains if d.low and d.low.value.is_number and d.low.value >= 0}
    proven: set[Node] = set()
    for node in topological(nodes):
        signs = [source in proven for source in node.inputs]
        match node:
            case Input():
                holds = node.name in stated
            case Fill():
                holds = not isinstance(node.value, str) and node.value >= 0
            case Map(op="maximum"):
                holds = any(signs)
            case Map():
                holds = node.op in _NEVER_NEGATIVE or (node.op in _KEEP_SIGNS and all(signs))
            case View():
                holds = signs[0] and node.fill >= 0
            case _:
                holds = isinstance(node, Reduce) and signs[0]
        if node.dtype is DType.BOOL or (holds and node.dtype.is_float):
            proven.add(node)
    return proven.issuperset(nodes)
