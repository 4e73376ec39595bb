"""A reference file as syntax: its definitions, its size constants and what depends on what. Nothing runs."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import re
import symtable
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

from kernwright.dtypes import DType
from kernwright.errors import BadInput, SourceLine
from kernwright.files import read_python
from kernwright.problem.expressions import from_syntax
from kernwright.problem.options import parse_dtype
from kernwright.problem.origin import Place
from kernwright.problem.source.published import RECORD_NAME, Published, is_definition, python_text, record_in

MAX_SCRIPT_BYTES = 2**20
KERNEL_PACKAGES = frozenset({"triton", "tilelang", "tvm"})
TYPING_PACKAGES = frozenset({"jaxtyping", "beartype", "typeguard"})
# These would change how the judge and its peers run, or fail without a GPU.
_PROCESS_SETTINGS = re.compile(r"torch\.(set_(?!printoptions)|backends\.|cuda\.)")
# TileLang's annotations are its tensors' shapes, and it evaluates those of its other functions too.
_EVALUATES_ANNOTATIONS = re.compile(r"(prim_func|macro|(?<!triton\.)\bjit)(\(|$)")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_Node = TypeVar("_Node", bound=ast.stmt)


@dataclass(frozen=True)
class Constant:
    """A top-level integer, or one element of a top-level tuple or list (`shape_0` for `shape[0]`)."""

    name: str
    variable: str
    index: int | None
    line: int
    # None where the file computes it from other names.
    literal: int | None


@dataclass(frozen=True)
class Statement:
    """A top-level statement, with the global names that it binds or alters and those that it reads."""

    node: ast.stmt
    binds: frozenset[str]
    reads: frozenset[str]
    packages: frozenset[str]
    # The names that it binds by importing, each with its package.
    imported: frozenset[tuple[str, str]] = frozenset()

    @property
    def place(self) -> Place:
        return self.node.lineno, self.node.col_offset

    def packages_of(self, name: str) -> frozenset[str]:
        return frozenset(package for bound, package in self.imported if bound == name) or self.packages


class Script:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = python_text(path) if is_definition(path) else read_python(path, MAX_SCRIPT_BYTES)
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(self.text, str(path))
                compile(self.tree, str(path), "exec", dont_inherit=True)
            self.tree.body = [part for node in self.tree.body for part in one_import_each(node)]
            self.statements = tuple(map(statement_of, self.tree.body))
        except SyntaxError as error:
            is_source = path.suffix in (".cu", ".cuh", ".hip", ".cpp", ".cc", ".cxx")
            remedy = (
                "A reference is Python; `kernwright port` takes CUDA." if is_source else "Mend that line."
            )
            raise BadInput(f"Syntax error: {error.msg}.", remedy, self.line(error.lineno or 1)) from None
        except (RecursionError, MemoryError):
            raise BadInput(f"{path} is nested too deeply.", "Split its longest expression.") from None

    def line(self, number: int) -> SourceLine:
        lines = self.text.split("\n")
        return SourceLine(str(self.path), number, lines[min(number, len(lines)) - 1][:200])

    @cached_property
    def definitions(self) -> dict[str, ast.FunctionDef | ast.ClassDef]:
        """Top-level functions and classes, those under an `if` or a `try` included."""
        nodes = (node for statement in self.tree.body for node in _outside_definitions(statement))
        return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}

    @cached_property
    def published(self) -> Published | None:
        """The record of a benchmark's definition, where the text was written from one."""
        return record_in(self.assigned(RECORD_NAME), self.path)

    @cached_property
    def imports(self) -> list[str]:
        return list(dict.fromkeys(name for node in ast.walk(self.tree) for name in _imported(node)))

    @cached_property
    def has_relative_imports(self) -> bool:
        return any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(self.tree))

    @cached_property
    def device_variables(self) -> list[str]:
        """`DEVICE = triton.runtime.driver.active.get_active_torch_device()` fails without a GPU."""
        return [name for s in self.statements if _asks_triton_for_device(s.node) for name in s.binds]

    @cached_property
    def default_dtype(self) -> DType | None:
        settings = (
            re.fullmatch(r"torch.set_default_dtype\((torch.\w+)\)", _simple_text(n)) for n in self.tree.body
        )
        return next((parse_dtype(setting[1]) for setting in settings if setting), None)

    def binds(self, name: str) -> bool:
        return any(name in statement.binds for statement in self.statements)

    def needed_by(self, names: Iterable[str]) -> frozenset[str]:
        """These global names, and every one that their definitions read in turn."""
        needed = set(names)
        while True:
            more = {name for s in self.statements if s.binds & needed for name in s.reads} - needed
            if not more:
                return frozenset(needed)
            needed |= more

    def packages_of(self, name: str) -> frozenset[str]:
        needed = self.needed_by([name])
        return frozenset(p for s in self.statements for name in s.binds & needed for p in s.packages_of(name))

    def skipped(
        self, names: Iterable[str], only_needed: bool = False, runs_kernels: bool = False
    ) -> frozenset[Place]:
        """The statements that are left out when the file runs for the sake of `names`.

        A file with Triton or TileLang in it often launches kernels as it loads, so there only what
        `names` need runs. Settings of the whole process, and imports of an absent typing package, never do.
        """
        setting_the_path = (s for s in self.statements if _sets_the_import_path(s.node))
        needed = self.needed_by([*names, *(name for s in setting_the_path for name in s.reads)])
        only_needed = only_needed or any(name.split(".")[0] in KERNEL_PACKAGES for name in self.imports)
        absent = {package for package in TYPING_PACKAGES if importlib.util.find_spec(package) is None}
        skipped: set[Place] = set()
        unbound: set[str] = set()
        for s in self.statements:
            if _asks_triton_for_device(s.node) or _PROCESS_SETTINGS.match(_simple_text(s.node)):
                skipped.add(s.place)
                continue
            if s.binds & needed or _sets_the_import_path(s.node):
                continue
            is_kept_import = "*" in s.binds and (runs_kernels or not s.packages & KERNEL_PACKAGES)
            if s.packages & absent or s.reads & unbound or (only_needed and not is_kept_import):
                skipped.add(s.place)
                unbound |= s.binds
        return frozenset(skipped)

    @cached_property
    def constants(self) -> dict[str, Constant]:
        """Candidates only: whether one that is not a literal holds an integer shows when the file runs."""
        found: dict[str, Constant] = {}
        for node in self.tree.body:
            for variable, value in _assignments(node):
                found = {name: c for name, c in found.items() if c.variable != variable}
                if isinstance(value, ast.Tuple | ast.List):
                    if any(isinstance(element, ast.Starred) for element in value.elts):
                        continue
                    for index, element in enumerate(value.elts):
                        name, literal = f"{variable}_{index}", literal_integer(element)
                        if literal is not None and not self.binds(name):
                            found[name] = Constant(name, variable, index, node.lineno, literal)
                else:
                    found[variable] = Constant(variable, variable, None, node.lineno, literal_integer(value))
        return found

    def constants_of(self, statement: ast.stmt) -> list[Constant]:
        """Those that this statement sets; others may share its line."""
        variables = {variable for variable, _ in _assignments(statement)}
        return [c for c in self.constants.values() if c.line == statement.lineno and c.variable in variables]

    def assigned(self, name: str) -> ast.expr | None:
        """The expression last assigned to a top-level name."""
        values = [value for node in self.tree.body for target, value in _assignments(node) if target == name]
        return values[-1] if values else None


def one_import_each(node: ast.stmt) -> list[ast.stmt]:
    """`import a, b` as two statements, since only one of them may be needed."""
    if not isinstance(node, ast.Import):
        return [node]
    return [ast.copy_location(ast.Import([alias]), alias) for alias in node.names]


def literal_integer(node: ast.expr) -> int | None:
    """The value of `4096`, `2 * 1024`, `1 << 20` or `int(1e6)`."""
    match node:
        case ast.BinOp(left, ast.LShift(), right):
            node = ast.BinOp(left, ast.Mult(), ast.BinOp(ast.Constant(2), ast.Pow(), right))
        case ast.Call(ast.Name("int"), [ast.Constant(float(number))]) if number.is_integer():
            return int(number)
    if not any(isinstance(child, ast.Name | ast.Div) for child in ast.walk(node)):
        with contextlib.suppress(ValueError):
            value = from_syntax(node)
            return int(value) if value.is_Integer else None
    return None


def _assignments(node: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    def unpack(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
        match target, value:
            case ast.Name(name), _:
                yield name, value
            case ast.Tuple(targets), ast.Tuple(values) | ast.List(values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    yield from unpack(*pair)

    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from unpack(target, node.value)


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module else []


def _outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    """The node and its descendants, short of the bodies of definitions and of the `__main__` block."""
    if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
        return
    yield node
    if not isinstance(node, _DEFINITIONS):
        for child in ast.iter_child_nodes(node):
            yield from _outside_definitions(child)


class _WithoutTyping(ast.NodeTransformer):
    """Removes annotations and run-time type checkers, which say nothing about what is computed."""

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(_EVALUATES_ANNOTATIONS.search(ast.unparse(each)) for each in node.decorator_list):
            return node
        node.returns = None
        node.decorator_list = [d for d in node.decorator_list if not is_type_checker(d)]
        return self.generic_visit(node)


def without_typing(node: _Node) -> _Node:
    """A copy of the statement."""
    return cast(_Node, _WithoutTyping().visit(ast.parse(ast.unparse(node)).body[0]))


def is_type_checker(decorator: ast.expr) -> bool:
    name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
    return name.rpartition(".")[2] in ("jaxtyped", "beartype", "typechecked")


def statement_of(node: ast.stmt) -> Statement:
    binds: set[str] = set()
    outside = list(_outside_definitions(node))
    for child in outside:
        match child:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                binds.add(name)
            case ast.alias(name, alias):
                binds.add(alias or name.split(".")[0])
            case ast.Subscript(ast.Name(name), _, ast.Store()) | ast.Attribute(
                ast.Name(name), _, ast.Store()
            ):
                binds.add(name)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method))) if _alters_its_object(method):
                binds.add(name)
    if not outside or _asks_triton_for_device(node):
        return Statement(node, frozenset(binds), frozenset(), frozenset())
    tables = [symtable.symtable(ast.unparse(without_typing(node)), "", "exec")]
    for table in tables:
        tables.extend(table.get_children())
    reads = {s.get_name() for t in tables for s in t.get_symbols() if s.is_global() and s.is_referenced()}
    packages = {name.split(".")[0] for child in ast.walk(node) for name in _imported(child)}
    imported = {
        (
            alias.asname or alias.name.split(".")[0],
            (getattr(child, "module", None) or alias.name).split(".")[0],
        )
        for child in outside
        if isinstance(child, ast.Import | ast.ImportFrom)
        for alias in child.names
    }
    return Statement(node, frozenset(binds), frozenset(reads), frozenset(packages), frozenset(imported))


def _alters_its_object(method: str) -> bool:
    return method.endswith("_") or method in ("append", "extend", "insert", "update", "eval", "train")


def _simple_text(node: ast.stmt) -> str:
    return ast.unparse(node) if isinstance(node, ast.Expr | ast.Assign) else ""


def _sets_the_import_path(node: ast.stmt) -> bool:
    return _simple_text(node).startswith("sys.path.")


def _asks_triton_for_device(node: ast.stmt) -> bool:
    return _simple_text(node).endswith(".get_active_torch_device()")
