"""The three exported functions, and the C header that declares them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import ExitStack

import sympy

from kernwright.compiler.emit.code import Code, Lines, call, comment_text, infix, prefix
from kernwright.compiler.emit.dialects import DIALECTS
from kernwright.compiler.emit.indices import IndexPrinter
from kernwright.compiler.emit.routine import Context, Routine, element_type
from kernwright.compiler.emit.scalars import literal
from kernwright.compiler.frontend.sizes import to_index
from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.loop import Boundary
from kernwright.machine import Cpu, Kind
from kernwright.problem import abi
from kernwright.problem.model import Constraint, Problem, dim_symbol

FALLBACK = "at_other_dims"

_ON_DOUBLES = "// As solve_ex, with doubles for the scalars that the reference computes with in Python."


def _declarations(problem: Problem, kind: Kind) -> tuple[str, str, str]:
    parameters = [str(parameter) for parameter in abi.signature(problem, kind)]
    return (
        f"size_t solve_workspace_bytes({', '.join(map(str, abi.dim_parameters(problem))) or 'void'})",
        f"int solve_ex({', '.join([*parameters, 'void* workspace', 'void* stream'])})",
        f"void solve({', '.join(parameters)})",
    )


def _exact_declaration(problem: Problem, kind: Kind) -> str:
    parameters = [*map(str, abi.signature(problem, kind, exact=True)), "void* workspace", "void* stream"]
    return f"int {call(abi.exact_entry(problem), *parameters)}"


def header(problem: Problem, kind: Kind) -> str:
    """A C header for a case's baseline and tuned kernel alike."""
    workspace_bytes, solve_ex, solve = _declarations(problem, kind)
    exact = _exact_declaration(problem, kind)
    halves = [name for name, words in DIALECTS[kind].includes.items() if "16" in name and words[0] in solve]
    statuses = ", ".join(f"{status.value} {status.name}" for status in abi.Status)
    lines = [
        f"// The entry points of {comment_text(problem.name)}.",
        "#pragma once",
        "",
        *(f"#include <{name}>" for name in ["stdbool.h", "stddef.h", "stdint.h", *halves]),
        "",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        "",
        "// Keeps its own workspace, uses the default stream, and prints the cause and aborts if it fails.",
        f"{solve};",
        "",
        f"// Allocates nothing. Returns {statuses}.",
        f"{solve_ex};",
        "",
        *[_ON_DOUBLES, f"{exact};", ""] * (exact != solve_ex),
        "// The size of the workspace that solve_ex needs; on a GPU, in device memory.",
        f"{workspace_bytes};",
        "",
        "#ifdef __cplusplus\n}\n#endif",
    ]
    return "\n".join(lines) + "\n"


def condition_code(condition: sympy.Basic, dims: dict[str, str]) -> Code:
    if isinstance(condition, sympy.And | sympy.Or):
        first, *rest = (condition_code(part, dims) for part in condition.args)
        for part in rest:
            first = infix(first, "&&" if isinstance(condition, sympy.And) else "||", part)
        return first
    if isinstance(condition, sympy.Not):
        return prefix("!", condition_code(condition.args[0], dims))
    if not condition.is_Relational:
        return Code("true" if condition else "false")
    left, right = (IndexPrinter(dims).code(to_index(side)) for side in condition.args)
    return infix(left, condition.rel_op, right)


def stated_conditions(problem: Problem) -> dict[sympy.Basic, str]:
    """Each condition on the dims, with its reason."""
    stated = {part: c.reason for c in problem.constraints for part in sympy.And.make_args(c.condition)}
    pinned = {c.lhs for c in stated if isinstance(c, sympy.Eq) and c.rhs.is_Integer}
    least = {dim_symbol(name): problem.least(name) for name in problem.dims if dim_symbol(name) not in pinned}
    positive = {sympy.Ge(dim, low, evaluate=False): "" for dim, low in least.items() if low is not None}
    return positive | stated


def entry_points(
    context: Context,
    routines: Sequence[Routine],
    special: Sequence[Constraint] = (),
    is_fallback: bool = False,
) -> str:
    """Dims that do not meet the `special` conditions go to the fallback's, which are not exported."""
    problem, inner, code = context.problem, context.inner, Lines()
    workspace_bytes, solve_ex, solve = _declarations(problem, context.target.kind)
    dims = ", ".join(problem.dims)
    wide_dims = ", ".join(f"int64_t {inner[name]}" for name in problem.dims)
    regions = [
        _largest([f"{context.size(buffer.size * buffer.dtype.size)}" for buffer in slot])
        for slot in context.program.slots
    ]
    if scratch := [routine.scratch_bytes for routine in routines if routine.scratch_bytes]:
        regions.append(_largest(scratch))
    names = context.outer_names()
    allowed, regions_of = names.fresh("dims_are_allowed"), names.fresh("workspace_layout")

    with code.block(f"static bool {allowed}({wide_dims})"):
        conditions = [condition_code(part, inner).within(2) for part in stated_conditions(problem)]
        code.add(f"return {' && '.join(conditions) or 'true'};")
    if regions:
        code.add("")
        with code.block(f"static kw::Layout<{len(regions)}> {regions_of}({wide_dims})"):
            code.add(f"return kw::Layout<{len(regions)}>({', '.join(regions)});")
    code.add("")
    linkage = "static" if is_fallback else 'extern "C"'
    wide = {name: f"int64_t({name})" for name in problem.dims}
    is_special = condition_code(sympy.And(*(each.condition for each in special)), wide)
    with code.block(f"{linkage} {workspace_bytes}"):
        if special:
            code.add(f"if ({prefix('!', is_special)}) return {FALLBACK}::solve_workspace_bytes({dims});")
        code.add(f"return {allowed}({dims}) ? {regions_of}({dims}).bytes() : 0;" if regions else "return 0;")
    code.add("")
    exact = _exact_declaration(problem, context.target.kind)
    arguments = [parameter.name for parameter in abi.signature(problem, context.target.kind)]
    with code.block(f"{linkage} {exact}"):
        if special:
            general = call(f"{FALLBACK}::{abi.exact_entry(problem)}", *arguments, "workspace", "stream")
            code.add(f"if ({prefix('!', is_special)}) return {general};")
        _checks(context, code, allowed)
        layout = names.fresh("layout")
        if regions:
            code.add(f"const auto {layout} = {regions_of}({dims});")
        _calls(context, code, routines, layout, names.fresh("status"))
    if is_fallback:
        return str(code)
    code.add("")
    if exact != solve_ex:
        built = {s.name: literal(s.value, s.exact_dtype) for s in problem.scalars if s.needs_double}
        widened = [call("kw::as_built", name, built[name]) if name in built else name for name in arguments]
        with code.block(f'extern "C" {solve_ex}'):
            code.add(f"return {call(abi.exact_entry(problem), *widened, 'workspace', 'stream')};")
        code.add("")
    # One line, however long: other harnesses parse it.
    code.lines.append(f'extern "C" {solve} {{')
    code.depth += 1
    has_workspace = regions or special
    if has_workspace:
        code.add(f"void* workspace = kw::kept_workspace(solve_workspace_bytes({dims}));")
    solved = call("solve_ex", *arguments, "workspace" if has_workspace else "nullptr", "nullptr")
    code.add(f"kw::abort_unless_ok({solved});")
    return f"{code}\n}}"


def _largest(sizes: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(sizes))
    return distinct[0] if len(distinct) == 1 else f"kw::largest({', '.join(distinct)})"


def _checks(context: Context, code: Lines, allowed: str) -> None:
    problem = context.problem
    if isinstance(cpu := context.target.hardware, Cpu) and cpu.isa.startswith("sve"):
        code.add(f"if (!kw::has_sve_of({cpu.vector_bytes})) return kw::Status::WRONG_CPU;")
    shapes = [[size for size in tensor.shape or () if size.is_Symbol] for tensor in problem.outputs]
    emptying = [name for name in problem.dims if all(dim_symbol(name) in shape for shape in shapes)]
    if emptying:
        is_empty = " || ".join(f"{name} == 0" for name in emptying)
        code.add(f"if ({is_empty}) return kw::Status::OK;  // Nothing to write.")
    code.add(f"if (!{allowed}({', '.join(problem.dims)})) return kw::Status::BAD_DIMS;")
    for scalar in problem.scalars:
        if scalar.pinned:
            value = literal(g.convert(scalar.value, scalar.dtype), scalar.dtype)
            code.add(f"if ({scalar.name} != {value}) return kw::Status::BAD_DIMS;")


def _calls(context: Context, code: Lines, routines: Sequence[Routine], layout: str, status: str) -> None:
    program, dialect = context.program, context.dialect
    passed = {inner: outer for outer, inner in context.inner.items()}
    for region, slot in enumerate(program.slots):
        for buffer in slot:
            code.add(f"auto* {buffer.name} = {layout}.at<{element_type(buffer.dtype)}>(workspace, {region});")
    read_only = {tensor.name for tensor in program.problem.tensors if tensor.access == "in"}
    for buffer in program.buffers:
        is_raw = buffer.dtype.is_fp8 or (buffer.dtype.is_half and not dialect.is_gpu) or buffer.alias_of
        if buffer.storage == "argument" and is_raw:
            name = buffer.alias_of or buffer.name
            pointer = context.pointer(buffer, name in read_only)
            passed[context.inner[buffer.name]] = f"reinterpret_cast<{pointer}>({name})"
        if buffer.storage == "table" and dialect.is_gpu:
            passed[context.inner[buffer.name]] = f"kw::device_address({buffer.name})"
    passed["scratch"] = f"{layout}.at<void>(workspace, {len(program.slots)})"
    passed["stream"] = f"static_cast<{dialect.runtime('Stream_t')}>(stream)"
    passed |= {context.inner[name]: context.inner[name] for name in program.counters}
    wide = IndexPrinter({name: f"int64_t({name})" for name in program.problem.dims})
    loops: list[ExitStack] = []
    marks = (f"kw_mark({number}, stream);" for number in itertools.count())
    for step, routine in zip(program.steps, routines, strict=True):
        if context.times_file and not loops:
            code.add(next(marks))
        if isinstance(step, Boundary):
            name, trips = context.inner[step.counter.name], wide.code(step.counter.trips)
            if step.is_start:
                loops.append(ExitStack())
                loops[-1].enter_context(code.block(f"for (int64_t {name} = 0; {name} < {trips}; ++{name})"))
            else:
                loops.pop().close()
            continue
        invocation = call(routine.name, *(passed[name] for name in routine.arguments))
        code.add(
            f"if (const int {status} = {invocation}) return {status};"
            if routine.can_fail
            else f"{invocation};"
        )
    if context.times_file:
        code.add(next(marks))
    code.add("return kw::Status::OK;")
