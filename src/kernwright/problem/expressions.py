"""Sizes and conditions on dims, to and from Python's syntax. Nothing is ever passed to `eval`."""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy

from kernwright.errors import BadInput, Unsupported
from kernwright.problem.model import dim_symbol
from kernwright.problem.options import did_you_mean

_MAX_LENGTH = 4000
_MAX_POWER_BITS = 256


def _power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    bits = int(base).bit_length() if base.is_Integer else 4
    if not exponent.is_Integer or not 0 <= int(exponent) * bits <= _MAX_POWER_BITS:
        raise ValueError("the exponent is too large")
    return base**exponent


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda a, b: sympy.floor(a / b),
    ast.Div: lambda a, b: sympy.floor(a / b),
    ast.Mod: sympy.Mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.Not: sympy.Not,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
}
_ON_NUMBERS: dict[type[ast.AST], Callable[..., Any]] = {
    **_OPERATORS,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS = {"min": sympy.Min, "max": sympy.Max, "abs": sympy.Abs}


def from_syntax(node: ast.expr, name: Callable[[str], sympy.Expr] = dim_symbol) -> sympy.Basic:
    """Raises ValueError for anything but integer arithmetic, comparisons and logic."""

    def apply(op: ast.AST, *operands: ast.expr) -> sympy.Basic:
        if type(op) not in _OPERATORS:
            raise ValueError(f"{ast.unparse(node)} uses an operator that sizes do not have")
        try:
            return _OPERATORS[type(op)](*(from_syntax(operand, name) for operand in operands))
        except (TypeError, ZeroDivisionError):
            raise ValueError(f"{ast.unparse(node)} has no meaning") from None

    match node:
        case ast.Constant(int(value)):
            return sympy.sympify(value)
        case ast.Name(identifier):
            return name(identifier)
        case ast.BinOp(left, op, right):
            return apply(op, left, right)
        case ast.UnaryOp(unary, operand):
            return apply(unary, operand)
        case ast.BoolOp(logic, values):
            return apply(logic, *values)
        case ast.Compare(left, ops, rest):
            return sympy.And(*(apply(op, a, b) for op, a, b in zip(ops, [left, *rest], rest, strict=False)))
        case ast.IfExp(test, body, other):
            chosen, condition, otherwise = (from_syntax(part, name) for part in (body, test, other))
            return sympy.Piecewise((chosen, condition), (otherwise, True))
        case ast.Call(ast.Name(function), [_, *_] as args, []) if function in _FUNCTIONS:
            return _FUNCTIONS[function](*(from_syntax(arg, name) for arg in args))
    raise ValueError(f"{ast.unparse(node)} is not integer arithmetic")


def parse_size(text: str, origin: str) -> sympy.Expr:
    size = _parse(text, origin, "Write sizes such as N, 128, 2*N or N//4.")
    if not isinstance(size, sympy.Expr) or size.has(sympy.zoo, sympy.nan) or size.is_negative:
        raise BadInput(f"{origin} has {text!r}, which is not a size.")
    return size


def parse_condition(text: str, origin: str) -> sympy.Basic:
    example = "Write a comparison such as 'K % 128 == 0' or '1 <= M <= 64'."
    condition = _parse(text.replace("&&", " and ").replace("||", " or "), origin, example)
    if isinstance(condition, sympy.Expr):
        raise BadInput(f"{origin} has {text!r}, which is not a condition.", example)
    return condition


def _parse(text: str, origin: str, example: str) -> sympy.Basic:
    try:
        if len(text) > _MAX_LENGTH:
            raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
        return from_syntax(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise BadInput(f"{origin} has {text[:80]!r}: {reason}.", example) from None


def dim_names(*expressions: sympy.Basic) -> list[str]:
    """In the order of the expressions, each name once."""
    return list(dict.fromkeys(n for e in expressions for n in sorted(s.name for s in e.free_symbols)))


def rename(expression: sympy.Basic, names: Mapping[str, str]) -> sympy.Basic:
    return expression.xreplace({dim_symbol(old): dim_symbol(new) for old, new in names.items()})


def require_known(expression: sympy.Basic, known: Iterable[str], origin: str) -> None:
    known = list(known)
    for name in dim_names(expression):
        if name not in known:
            cause = f"{origin} names {name}, which is not a dim.{did_you_mean(name, known)}"
            raise BadInput(cause, f"The dims are: {', '.join(known) or 'none'}.")


# By class name, so that PyTorch's own sympy functions print too.
_INFIX = {
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Pow": "**",
    "PowByNatural": "**",
    "And": "and",
    "Or": "or",
}


def to_python(expression: sympy.Basic) -> str:
    """Exact integer arithmetic in Python's syntax, which `parse_size` or `parse_condition` reads back."""
    kind, args = type(expression).__name__, expression.args
    if expression.is_Symbol or expression.is_Integer or expression in (sympy.true, sympy.false):
        return str(expression)
    if expression.is_Relational and args[0].is_Integer and not args[1].is_Integer:
        return to_python(expression.reversed)
    if expression.is_Relational:
        return f"{to_python(args[0])} {expression.rel_op} {to_python(args[1])}"
    if kind == "ceiling":
        return f"-({to_python(sympy.floor(-args[0], evaluate=False))})"
    if kind in ("floor", "Add", "Mul"):
        top, bottom = sympy.together(args[0] if kind == "floor" else expression).as_numer_denom()
        if bottom != 1 or kind == "floor":
            return f"{_operand(top)} // {_operand(bottom)}"
    if kind == "Add":
        first, *rest = expression.as_ordered_terms()
        signed = (("-", -term) if term.could_extract_minus_sign() else ("+", term) for term in rest)
        return to_python(first) + "".join(f" {sign} {to_python(term)}" for sign, term in signed)
    if kind == "Mul":
        return " * ".join(map(_operand, args))
    if kind in _INFIX:
        show = to_python if kind == "Or" else _operand
        return f" {_INFIX[kind]} ".join(map(show, args))
    if kind in ("Min", "Max", "Abs"):
        return f"{kind.lower()}({', '.join(map(to_python, args))})"
    if kind == "Not":
        return f"not {_operand(args[0])}"
    if kind == "Piecewise":
        *cases, (otherwise, _) = args
        choices = "".join(f"{to_python(value)} if {to_python(when)} else " for value, when in cases)
        return f"({choices}{to_python(otherwise)})"
    raise Unsupported(f"The size {expression} is not integer arithmetic.", "Pass --fixed-dims.")


def _operand(expression: sympy.Basic) -> str:
    bare = (
        expression.is_Atom or expression.is_Relational or type(expression).__name__ in ("Min", "Max", "Abs")
    )
    return to_python(expression) if bare else f"({to_python(expression)})"


def computed(expression: sympy.Basic, numbers: Mapping[str, Any]) -> Any:
    """By Python's own operators, so the numbers may be PyTorch's symbolic integers."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return numbers[name]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _ON_NUMBERS[type(op)](value(left), value(right))
            case ast.UnaryOp(unary, operand):
                return _ON_NUMBERS[type(unary)](value(operand))
            case ast.BoolOp(logic, values):
                return (all if isinstance(logic, ast.And) else any)(map(value, values))
            case ast.IfExp(test, body, other):
                return value(body if value(test) else other)
            case ast.Call(ast.Name(function), args):
                return getattr(builtins, function)(*map(value, args))
        return ast.literal_eval(node)

    return value(ast.parse(to_python(expression), mode="eval").body)


def shape_text(shape: Iterable[sympy.Expr]) -> str:
    """As `--shape` takes it: `M,2*N`."""
    return ",".join(to_python(size).replace(" ", "") for size in shape)
