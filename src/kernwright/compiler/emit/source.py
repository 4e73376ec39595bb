"""Assemble a whole source file: its heading, includes, helpers, steps and entry points."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from kernwright.compiler.emit.code import LINE_WIDTH, Lines, comment_text
from kernwright.compiler.emit.entry import FALLBACK, condition_code, entry_points, stated_conditions
from kernwright.compiler.emit.marks import mark_function
from kernwright.compiler.emit.prelude import helpers_for
from kernwright.compiler.emit.routine import Context, Routine, element_type
from kernwright.compiler.emit.scalars import literal
from kernwright.compiler.ir.loop import Boundary
from kernwright.compiler.ir.steps import Step
from kernwright.compiler.lowering.knobs import Schedule, Settings
from kernwright.machine import Gpu
from kernwright.problem.domains import describe_domains
from kernwright.problem.model import Constraint

_NO_FAST_MATH = """\
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__)
#error "Fast math changes this kernel's results. Add -fno-fast-math after your other flags."
#endif"""

_PTX_OR_TWINS = """\
// Each function that uses PTX has a portable twin, which shows what it does.
#if defined(__NVCC__) && !defined(KERNWRIGHT_EMULATOR) && !defined(KERNWRIGHT_TWINS)
#define KW_PTX 1
#else
#define KW_PTX 0
#endif"""


@dataclass(frozen=True)
class Fallback:
    """A second program, for the dims that do not meet the `special` conditions of the first."""

    special: Sequence[Constraint]
    context: Context
    print_step: Callable[[Step, Settings], Routine]
    schedule: Schedule


def assemble(
    context: Context,
    print_step: Callable[[Step, Settings], Routine],
    command: Sequence[str],
    schedule: Schedule | None = None,
    rewrites: Sequence[str] = (),
    fallback: Fallback | None = None,
) -> str:
    """Without a `schedule`, every step has its plain form."""
    dialect, hardware, tuned = context.dialect, context.target.hardware, schedule is not None
    routines = _routines(context, lambda step: schedule.of(step.name) if schedule else Settings(), print_step)
    parts = [
        *_tables(context),
        *(routine.definition for routine in routines if routine.definition),
        *([mark_function(context)] if context.times_file else []),
        entry_points(context, routines, fallback.special if fallback else ()),
    ]
    if fallback:
        others = _routines(
            fallback.context, lambda step: fallback.schedule.of(step.name), fallback.print_step
        )
        definitions = [*_tables(fallback.context), *(each.definition for each in others if each.definition)]
        ends = entry_points(fallback.context, others, is_fallback=True), f"}}  // namespace {FALLBACK}"
        parts[-1:-1], routines = [f"namespace {FALLBACK} {{", *definitions, *ends], [*routines, *others]
    body = "\n\n".join(parts)
    own = dict.fromkeys(prelude for routine in routines for prelude in routine.preludes)
    helpers = helpers_for(body, [*dialect.preludes, *(dialect.tuned_preludes if tuned else ()), *own])
    text = helpers + body
    includes = [
        name for name, words in dialect.includes.items() if not words or any(w in text for w in words)
    ]
    includes += [name for routine in routines for name in routine.includes]
    macros = [f"#define KW_INLINE {dialect.inline}"] * ("KW_INLINE" in text)
    macros += [f"#define KW_ANYWHERE {'__host__ ' * dialect.is_gpu}{dialect.inline}"] * (
        "KW_ANYWHERE" in text
    )
    macros += ["#define KW_ALWAYS __attribute__((always_inline))"] * ("KW_ALWAYS" in text)
    if isinstance(hardware, Gpu) and "KW_WARP" in text:
        macros.append(f"#define KW_WARP {hardware.warp_size}")
    macros += [_PTX_OR_TWINS] * ("KW_PTX" in text)
    sections = [
        _heading(context, command, tuned, rewrites),
        "\n".join(f"#include <{name}>" for name in dict.fromkeys(includes)),
        _NO_FAST_MATH,
        "\n".join(macros),
        helpers,
        body,
    ]
    return "\n\n".join(section for section in sections if section) + "\n"


def _routines(
    context: Context, settings: Callable[[Step], Settings], print_step: Callable[[Step, Settings], Routine]
) -> list[Routine]:
    """A step that differs from an earlier one only in its buffers calls that one's code."""
    printed: dict[Hashable, tuple[Step, Routine]] = {}
    routines = []
    for step in context.program.steps:
        if isinstance(step, Boundary):
            routines.append(Routine(step.name, "", ()))
            continue
        # On a GPU, only the caller's pointers are tested for their alignment.
        callers = [buffer.storage == "argument" for buffer in step.buffers if context.dialect.is_gpu]
        key = step.form, settings(step), *callers
        if key not in printed:
            printed[key] = step, print_step(step, settings(step))
        first, routine = printed[key]
        if first is not step:
            pairs = zip(first.buffers, step.buffers, strict=True)
            names = {context.inner[theirs.name]: context.inner[own.name] for theirs, own in pairs}
            arguments = tuple(names.get(name, name) for name in routine.arguments)
            routine = replace(routine, definition="", arguments=arguments)
        routines.append(routine)
    return routines


def _heading(context: Context, command: Sequence[str], tuned: bool, rewrites: Sequence[str]) -> str:
    problem, target = context.problem, context.target
    origin = f" from {problem.path.name}" if problem.path else ""
    language = context.dialect.language
    role = "tuned kernel" if tuned else "baseline"
    lines = [
        f"{problem.name}: the {role} in {language} for {target.arch}, made by Kernwright{origin}.",
        "",
    ]
    width = max(len(name) for name in problem.names if name not in problem.dims)
    for tensor in problem.tensors:
        shape = ", ".join(map(str, tensor.shape or ()))
        lines.append(f"  {tensor.name:{width}}  {tensor.access:5}  {tensor.dtype.value} [{shape}]")
    for scalar in problem.scalars:
        lines.append(
            f"  {scalar.name:{width}}  in     {scalar.dtype.value}" + f", only {scalar.value}" * scalar.pinned
        )
    lines.append("")
    if tuned and problem.dims:
        sets = "; ".join(
            ", ".join(f"{name}={value}" for name, value in dims.items()) for dims in problem.dim_sets
        )
        lines += textwrap.wrap(f"Tuned for {sets}.", LINE_WIDTH - 3)
    stated = {condition: reason for condition, reason in stated_conditions(problem).items() if reason}
    if problem.dims:
        others = (
            f"{name} may be {'0' if problem.least(name) == 0 else 'any integer'}"
            for name in problem.may_be_zero
        )
        but = f" ({', '.join(others)})" if problem.may_be_zero else ""
        lines.append(f"Right for all positive dims{but}" + (" where" if stated else "."))
    names = {name: name for name in problem.dims}
    lines += [f"  {condition_code(condition, names)}  ({reason})" for condition, reason in stated.items()]
    if domains := describe_domains(problem):
        lines += ["Checked only on inputs in this domain:", *(f"  {text}" for text in domains)]
    lines += [f"It fails where {cause}." for cause in problem.value_errors]
    lines += ["Tensors are contiguous and do not overlap.", *(f"Rewritten: {each}" for each in rewrites)]
    lines += ["", f"Build: {shlex.join(command)}"]
    return "\n".join(f"// {comment_text(line)}".rstrip() for line in lines)


def _tables(context: Context) -> list[str]:
    tables = []
    for buffer in context.program.buffers:
        if buffer.storage == "table":
            code = Lines()
            storage = "__device__" if context.dialect.is_gpu else "const"
            with code.block(
                f"alignas(64) static {storage} {element_type(buffer.dtype)} {buffer.name}[] =", "};"
            ):
                values = ", ".join(str(literal(value, buffer.dtype)) for value in buffer.values)
                code.add(*textwrap.wrap(values, LINE_WIDTH - 2))
            tables.append(str(code))
    return tables
