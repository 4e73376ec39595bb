"""Choose the function or module of a file that defines the right answer."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from dataclasses import dataclass

from kernwright.errors import BadInput, SourceLine, Unsupported
from kernwright.problem.options import ProblemOptions, did_you_mean
from kernwright.problem.source.script import KERNEL_PACKAGES, Script
from kernwright.problem.source.usage import NO_DEFAULT, defaults_of, parameters_of, role_of, usage_of

PREFERRED_NAMES = ("reference", "torch_ref", "golden", "ref", "forward", "model_forward", "run")
HARNESS_NAMES = ("get_inputs", "get_init_inputs", "output_extents", "main")


@dataclass(frozen=True)
class Entry:
    """`function` is the syntax of the function or of the module's `forward`, where the file has it."""

    name: str
    function: ast.FunctionDef | None
    line: SourceLine
    kernel_packages: frozenset[str]
    # It is a TileLang kernel, or returns one, and takes no tensors in that case.
    makes_kernel: bool = False
    # Of the class or the instance that `name` is.
    method: str = ""

    @property
    def dotted(self) -> str:
        return f"{self.name}.{self.method}" if self.method else self.name


def is_jit_kernel(script: Script, node: ast.FunctionDef | ast.ClassDef) -> bool:
    for decorator in node.decorator_list:
        name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
        root, last = name.split(".")[0], name.split(".")[-1]
        if script.packages_of(root) & KERNEL_PACKAGES:
            if last not in ("perf_report", "register_fake"):
                return True
        elif last in ("jit", "prim_func", "autotune", "heuristics"):
            return True
    return False


def _makes_tilelang_kernel(script: Script, node: ast.FunctionDef | ast.ClassDef) -> bool:
    def is_marked(each: ast.AST) -> bool:
        marks = (getattr(mark, "func", mark) for mark in getattr(each, "decorator_list", ()))
        return any(ast.unparse(mark).endswith(("jit", "prim_func")) for mark in marks)

    inner = {each.name for each in node.body if isinstance(each, ast.FunctionDef) and is_marked(each)}
    returns_one = any(isinstance(s, ast.Return) and getattr(s.value, "id", "") in inner for s in node.body)
    return "tilelang" in script.packages_of(node.name) and (is_marked(node) or returns_one)


def choose_entry(script: Script, name: str | None) -> Entry:
    name, _, method = (name or _default_entry(script)).partition(".")
    method = "" if method == "apply" and _function_of(script, name, method) is None else method
    if not script.binds(name):
        cause = f"{script.path} does not define {name}.{did_you_mean(name, script.definitions)}"
        raise BadInput(cause, f"Pass --entry with one of: {', '.join(script.definitions) or 'nothing'}.")
    node = script.definitions.get(name)
    number = next(s.node.lineno for s in script.statements if name in s.binds)
    line = script.line(node.lineno if node else number)
    if node is not None and _makes_tilelang_kernel(script, node):
        return Entry(name, None, line, frozenset({"tilelang"}), makes_kernel=True)
    if node is not None and is_jit_kernel(script, node):
        remedy = "Pass --entry with a PyTorch function, or with the function that launches the kernel."
        raise BadInput(f"{name} is a device kernel, which cannot be the oracle.", remedy, line)
    packages = script.packages_of(name) & KERNEL_PACKAGES
    return Entry(name, _function_of(script, name, method or "forward"), line, packages, method=method)


def _function_of(script: Script, name: str, method: str = "forward") -> ast.FunctionDef | None:
    node = script.definitions.get(name)
    match node or script.assigned(name):
        case ast.FunctionDef() as function:
            return function
        case ast.ClassDef(body=body):
            found = next((n for n in body if isinstance(n, ast.FunctionDef) and n.name == method), None)
            if found and found.args.args and found.args.args[0].arg in ("ctx", "cls"):
                found = copy.deepcopy(found)
                del found.args.args[0]
            return found
        case ast.Name(other) | ast.Call(ast.Name(other)) | ast.Attribute(ast.Name(other), "apply") if (
            other in script.definitions
        ):
            return _function_of(script, other, method)
    return None


def _default_entry(script: Script) -> str:
    if script.published:
        return "run"
    kernels = [name for name, node in script.definitions.items() if is_jit_kernel(script, node)]
    usable = [
        name
        for name in script.definitions
        if name not in (*HARNESS_NAMES, *kernels)
        and not name.startswith(("test_", "bench"))
        and _function_of(script, name) is not None
    ]
    usable += [name for name in PREFERRED_NAMES if script.assigned(name) and name not in usable]
    packages = {name: script.packages_of(name) & KERNEL_PACKAGES for name in usable}
    plain = [name for name in usable if not packages[name]]
    makers = [name for name, node in script.definitions.items() if _makes_tilelang_kernel(script, node)]
    launchers = [
        name
        for name in usable
        if packages[name] == {"triton"}
        or (packages[name] and name not in makers and _takes_tensors(script, name))
    ]
    if "Model" in plain and script.binds("get_inputs"):
        plain = [name for name in plain if name == "Model" or name not in script.needed_by(["Model"])]
    on_device = [*kernels, *(name for name in usable if packages[name])]
    if on_device:
        # What serves a kernel or its launcher (a grid size, a list of configurations) is no twin.
        serving = script.needed_by(on_device)
        plain = [n for n in plain if n in PREFERRED_NAMES or (n not in serving and _takes_tensors(script, n))]
    for candidates in (plain, launchers, makers):
        if candidates:
            return _best(script, candidates)
    if on_device:
        remedy = "Add a PyTorch function named `reference` that computes the same, or name one with --entry."
        raise Unsupported(f"{script.path} has device kernels but no function to check them against.", remedy)
    remedy = "Define `def reference(x): ...`, or a KernelBench `Model`, or pass --entry Class.method."
    raise BadInput(f"{script.path} has no function to translate.", remedy)


def _best(script: Script, candidates: Sequence[str]) -> str:
    """A preferred name, or else the one candidate that is not another's helper."""
    for name in (*PREFERRED_NAMES, "Model"):
        if name in candidates:
            return name
    helpers = script.needed_by(["get_inputs", "get_init_inputs"]).union(
        *(script.needed_by([name]) - {name} for name in candidates)
    )
    outermost = [name for name in candidates if name not in helpers and _takes_tensors(script, name)]
    first, *others = [name for name in outermost if not name.startswith("_")] or outermost or candidates
    if others:
        cause = (
            f"{script.path} has several functions that could be the reference: {', '.join([first, *others])}."
        )
        raise BadInput(cause, f"Choose one with --entry {first}, or name it `reference`.")
    return first


def _takes_tensors(script: Script, name: str) -> bool:
    function = _function_of(script, name)
    if function is None or function.args.vararg or function.args.kwarg:
        return True
    required = [a.arg for a in parameters_of(function) if a.arg not in defaults_of(function)]
    roles = (
        role_of(n, usage_of(script, function, n), NO_DEFAULT, ProblemOptions(), required) for n in required
    )
    return "tensor" in roles
