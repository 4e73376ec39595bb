"""What can be told of C++ from its tokens alone: declarations, functions, `#if` branches, constants."""

from __future__ import annotations

import ast
import bisect
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernwright.cxx import Source

ATTRIBUTES = ("__launch_bounds__", "__align__", "alignas", "__attribute__", "__declspec", "decltype")
QUALIFIERS = ("const", "volatile", "__restrict__", "__restrict", "restrict")
TYPE_BYTES = {
    **dict.fromkeys(("bool", "char", "int8_t", "uint8_t"), 1),
    **dict.fromkeys(("short", "half", "__half", "nv_bfloat16", "__nv_bfloat16", "int16_t", "uint16_t"), 2),
    **dict.fromkeys(("int", "unsigned", "uint", "float", "int32_t", "uint32_t", "half2", "__half2"), 4),
    **dict.fromkeys(("long", "double", "size_t", "int64_t", "uint64_t", "float2", "int2", "uint2"), 8),
    **dict.fromkeys(("float4", "int4", "uint4", "double2"), 16),
}

_NO_TYPE = {
    "return",
    "else",
    "case",
    "goto",
    "do",
    "new",
    "delete",
    "throw",
    "sizeof",
    "namespace",
    "typedef",
}
_NO_TYPE |= {
    "using",
    "static",
    "extern",
    "inline",
    "typename",
    "struct",
    "enum",
    "class",
    "union",
    "constexpr",
}
_NO_FUNCTION = ("if", "for", "while", "switch", "catch", "constexpr", *ATTRIBUTES)
_ASSIGNMENT = re.compile(r"(\.[xyz])?(\+\+|--|([-+*/%&|^]|<<|>>)?=(?!=))")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.LShift: lambda value, by: value << min(by, 64),
    ast.RShift: operator.rshift,
}


@dataclass(frozen=True)
class Function:
    """A definition. `head` is what comes before the name, from any `template` on."""

    name: str
    index: int
    head: range
    parameters: tuple[range, ...]
    body: range
    is_kernel: bool


@dataclass(frozen=True)
class Branch:
    """One arm of an `#if`. `condition` is spelt as after `#if`; that of an `#else` is the negation."""

    directive: range
    condition: str
    body: range
    is_guard: bool


class CudaSource(Source):
    @cached_property
    def functions(self) -> list[Function]:
        found: list[Function] = []
        for opening in self.find("("):
            index, closing = opening - 1, self.partner(opening)
            if closing is None or index < 1 or (found and index in found[-1].body):
                continue
            token = self.tokens[index]
            if token.kind != "name" or token.directive or token.text in _NO_FUNCTION:
                continue
            if self.at(closing + 1) in ("{", "const", "noexcept", "->") and (
                body := self.body_after(opening)
            ):
                head = range(self._statement_start(index), index)
                is_kernel = any(self.at(position) == "__global__" for position in head)
                found.append(Function(token.text, index, head, self.arguments(opening), body, is_kernel))
        return found

    @cached_property
    def branches(self) -> list[Branch]:
        found: list[Branch] = []
        unfinished: list[tuple[range, str]] = []
        for start in self.find("#"):
            word = self.at(start + 1)
            if self.tokens[start].directive != self.tokens[start].line:
                continue
            directive = self.directive_at(start)
            condition = self.spell(directive[2:])
            if word in ("elif", "else", "endif") and unfinished:
                opened, before = unfinished.pop()
                name = self.at(opened.start + 2)
                is_guard = (self.at(opened.stop + 1), self.at(opened.stop + 2)) == ("define", name)
                found.append(Branch(opened, before, range(opened.stop, start), is_guard and word == "endif"))
                if word != "endif":
                    unfinished.append((directive, condition if word == "elif" else f"!({before})"))
            elif word in ("if", "ifdef", "ifndef"):
                prefix = {"if": "", "ifdef": "defined ", "ifndef": "!defined "}[word]
                unfinished.append((directive, prefix + condition))
        return found

    @cached_property
    def declarations(self) -> dict[str, list[int]]:
        """Where each macro, type, enumerator, function, variable and parameter is declared."""
        found: dict[str, list[int]] = {}
        indices = {index for index in range(1, len(self.tokens)) if self._declares(index)}
        for index in sorted(
            {*indices, *self._later_declarators(indices), *self._enumerators(), *self._parameters()}
        ):
            found.setdefault(self.at(index), []).append(index)
        return found

    @cached_property
    def computed_includes(self) -> list[int]:
        """The token of the macro in each `#include MACRO`."""
        words = (index for index in self.find("include") if self.at(index - 1) == "#" and self.at(index + 1))
        return [i + 1 for i in words if self.tokens[i + 1].kind == "name" and len(self.directive_at(i)) > 1]

    def directive_at(self, index: int) -> range:
        """From `index` to the end of its directive."""
        stop = index
        while stop < len(self.tokens) and self.tokens[stop].directive == self.tokens[index].directive:
            stop += 1
        return range(index, stop)

    def function_at(self, index: int) -> Function | None:
        place = bisect.bisect_right(self.functions, index, key=lambda function: function.index)
        return self.functions[place - 1] if place and index < self.functions[place - 1].body.stop else None

    def until(self, index: int, *ends: str) -> range:
        """From `index` to one of `ends` outside brackets, or to the enclosing bracket."""
        stop = index
        for position in self.following(index):
            if self.at(position) in ends:
                break
            stop = max(self.partner(position) or 0, position) + 1
        return range(index, stop)

    def _statement_start(self, index: int) -> int:
        while index and self.at(index - 1) not in (";", "{", "}") and not self.tokens[index - 1].directive:
            index -= 1
        return index

    def _declares(self, index: int) -> bool:
        token, before, after = self.tokens[index], self.at(index - 1), self.at(index + 1)
        if token.kind != "name" or self.tokens[index - 1].directive != token.directive:
            return False
        if self.at(index - 2) == "#":
            return before == "define"
        if before in ("struct", "class", "enum", "union", "namespace", "using", "typename"):
            return after in ("{", ":", "=")
        if after not in ("(", ")", "[", "{", ";", ",", "=", ":") or token.text in (*QUALIFIERS, *TYPE_BYTES):
            return False
        position = index - 1
        while self.at(position) in ("*", "&", *QUALIFIERS):
            position -= 1
        kind = self.at(position)
        is_macro_name = self.tokens[position].directive and "#" in (
            self.at(position - 1),
            self.at(position - 2),
        )
        if position < 0 or kind in _NO_TYPE or is_macro_name:
            return False
        if kind == ">":  # a template's end, unless it compares
            return after in ("(", ";", "=", "{", ",") and self._ends_template(position)
        if kind == "}":  # typedef struct { ... } name;
            return after == ";" and position == index - 1
        is_product = any(self.at(between) in "*&" for between in range(position + 1, index))
        is_type = kind in TYPE_BYTES or kind in ("void", "auto") or kind.endswith("_t")
        starts_statement = self.at(position - 1) in (";", "{", "}", "const", "static", "struct")
        return self.tokens[position].kind == "name" and (not is_product or is_type or starts_statement)

    def _ends_template(self, closing: int) -> bool:
        openings = (index for index in range(max(closing - 24, 1), closing) if self.at(index) == "<")
        return any(self.template_end(opening) == closing for opening in openings)

    def _later_declarators(self, firsts: set[int]) -> Iterator[int]:
        """The `b` of `float *a, *b;`."""
        for first in firsts:
            statement = self.until(first, ";", "{")
            if self.at(statement.stop) == ";" and not self.tokens[first].directive:
                for part in self.split(statement)[1:]:
                    yield from [index for index in part if self.tokens[index].kind == "name"][:1]

    def _parameters(self) -> Iterator[int]:
        """`Mine* name` could be a product anywhere else."""
        for function in self.functions:
            for span in function.parameters:
                if len(span) > 2 and self.tokens[span[-1]].kind == "name" and self.at(span[-2]) in ("*", "&"):
                    yield span[-1]

    def _enumerators(self) -> Iterator[int]:
        for index in self.find("enum"):
            opening = self.until(index, "{", ";", "(", "=").stop
            if self.at(opening) == "{":
                yield from (part.start for part in self.arguments(opening) if part)


class Constants:
    """The values of integer expressions over macros and over variables that never change."""

    def __init__(self, files: Sequence[CudaSource]) -> None:
        self._files = files

    def value(self, code: CudaSource, span: range, depth: int = 0) -> int | None:
        """For a `dim3`, the product of its sides."""
        if not span or depth > 8:
            return None
        if code.at(span.start) == "dim3" and code.partner(span.start + 1) == span[-1]:
            return self._product(code, span.start + 1, depth)
        words, positions = [], iter(span)
        for index in positions:
            token = code.tokens[index]
            if token.text == "sizeof" and code.at(index + 3) == ")":
                words.append(str(TYPE_BYTES.get(code.at(index + 2))))
                for _ in range(3):
                    next(positions, None)
            elif token.kind == "name":
                words.append(str(self._variable(code, index, depth)))
            else:
                words.append(re.sub(r"[uUlL]+$|'", "", token.text))
        try:
            return _evaluate(ast.parse(" ".join(words), mode="eval").body)
        except (SyntaxError, ValueError, ZeroDivisionError, RecursionError):
            return None

    def _product(self, code: CudaSource, opening: int, depth: int) -> int | None:
        total = 1
        for side in code.arguments(opening):
            if (value := self.value(code, side, depth + 1)) is None:
                return None
            total *= value
        return total

    def _variable(self, code: CudaSource, use: int, depth: int) -> int | None:
        name = code.at(use)
        if name == "warpSize":
            return 32
        places = [(code, index) for index in code.declarations.get(name, ()) if index < use]
        places = places or [(file, i) for file in self._files for i in file.declarations.get(name, ())]
        if not places or (len(places) > 1 and any(file.at(i - 1) == "define" for file, i in places)):
            return None
        file, index = places[-1]
        if file.at(index - 1) == "define":
            return self.value(file, file.directive_at(index)[1:], depth + 1)
        function = file.function_at(index)
        if (function and index < function.body.start) or _changes(file, index, function):
            return None
        if file.at(index + 1) == "=":
            initializer = file.until(index + 2, ";", ",")
            is_template_default = any(file.at(position) == ">" for position in initializer)
            return None if is_template_default else self.value(file, initializer, depth + 1)
        return self._product(file, index + 1, depth) if file.at(index + 1) in ("(", "{") else None


def _changes(code: CudaSource, declaration: int, function: Function | None) -> bool:
    name = code.at(declaration)
    for index in function.body if function else code.find(name):
        if index > declaration and code.at(index) == name:
            after = "".join(code.at(index + step) for step in range(1, 5))
            if _ASSIGNMENT.match(after) or code.at(index - 1) in ("&", "++", "--"):
                return True
    return False


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError("not a constant")
