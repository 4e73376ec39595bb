"""From a call's arguments to a kernel's dims, and the conditions under which it serves that call.

All is written in Python's syntax, which `in_cpp` translates.
"""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass

import sympy

from kernwright.problem import abi
from kernwright.problem.expressions import dim_names, to_python
from kernwright.problem.model import Problem, dim_symbol

_FUNCTIONS = {ast.FloorDiv: "floor_div", ast.Mod: "floor_mod", ast.Pow: "power"}
_INFIX: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.And: "&&", ast.Or: "||"}
_INFIX |= {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


@dataclass(frozen=True)
class Shapes:
    """Each of the `dims` needs only earlier ones. `passed` are those that no shape gives."""

    dims: dict[str, str]
    passed: tuple[str, ...]
    conditions: tuple[str, ...]


def shapes_of(problem: Problem, given: Collection[str]) -> Shapes:
    """`given` are the dims that a call has as arguments."""
    sizes = [
        (f"{tensor.name}.shape[{axis}]", size)
        for tensor in problem.tensors
        if not tensor.returned
        for axis, size in enumerate(tensor.shape or ())
    ]
    dims: dict[str, str] = {}
    passed: list[str] = []
    while unknown := [name for name in problem.dims if name not in (*given, *dims, *passed)]:
        solved = [
            (actual, size, dim_symbol(names[0]))
            for actual, size in sizes
            if len(names := [name for name in dim_names(size) if name in unknown]) == 1
            and size.is_polynomial(dim_symbol(names[0]))
            and sympy.degree(size, dim_symbol(names[0])) == 1
        ]
        if not solved:
            passed.append(unknown[0])
            continue
        actual, size, dim = min(solved, key=lambda each: not each[1].is_Symbol)
        slope, rest = size.diff(dim), size.subs(dim, 0)
        top = f"({actual} - ({to_python(rest)}))" if rest else actual
        dims[dim.name] = top if slope == 1 else f"{top} // max({to_python(slope)}, 1)"
    axes = {name for name, size in dims.items() if size.endswith("]")}
    conditions = [
        f"{name} >= 0" for name in problem.dims if problem.least(name) is not None and name not in axes
    ]
    for parameter in abi.dim_parameters(problem):
        conditions += [f"{parameter.name} <= {abi.INT_MAX}"] * (parameter.type == "int")
        conditions += [f"{parameter.name} >= {-abi.INT_MAX}"] * (
            parameter.type == "int" and problem.least(parameter.name) is None
        )
    conditions += [
        f"{actual} == {to_python(size)}" for actual, size in sizes if dims.get(str(size)) != actual
    ]
    conditions += [f"({to_python(constraint.condition)})" for constraint in problem.constraints]
    conditions += [
        f"{s.name} == {repr(s.value).replace('inf', '1e999')}" for s in problem.scalars if s.pinned
    ]
    return Shapes(dims, tuple(passed), tuple(conditions))


def in_cpp(text: str) -> str:
    def code(node: ast.expr, is_outermost: bool = False) -> str:
        match node:
            case ast.Subscript(ast.Attribute(ast.Name(tensor), "shape"), ast.Constant(axis)):
                return f"{tensor}.size({axis!r})"
            case ast.BinOp(left, op, right) if type(op) in _FUNCTIONS:
                return f"kw::{_FUNCTIONS[type(op)]}({code(left, True)}, {code(right, True)})"
            case ast.Call(ast.Name(function), args):
                return f"kw::{function}_of({{{', '.join(code(each, True) for each in args)}}})"
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                inner = f"{code(left)} {_INFIX[type(op)]} {code(right)}"
            case ast.BoolOp(logic, values):
                inner = f" {_INFIX[type(logic)]} ".join(map(code, values))
                is_outermost = False
            case ast.UnaryOp(unary, operand):
                inner = f"{'!' if isinstance(unary, ast.Not) else '-'}{code(operand)}"
            case ast.IfExp(test, body, other):
                inner, is_outermost = f"{code(test)} ? {code(body)} : {code(other)}", False
            case ast.Constant(bool(value)):
                return str(value).lower()
            case _:
                return ast.unparse(node).replace("1e309", "HUGE_VAL")
        return inner if is_outermost else f"({inner})"

    return code(ast.parse(text, mode="eval").body, True)
