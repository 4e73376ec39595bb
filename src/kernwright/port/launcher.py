"""Reads the function that a case calls, and writes the `solve` that calls it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import sympy

from kernwright.cxx import Source
from kernwright.dtypes import DType
from kernwright.errors import BadInput, SourceLine, Unsupported
from kernwright.machine import Kind
from kernwright.port.project import File, Project
from kernwright.port.rendering import bindings
from kernwright.port.syntax import QUALIFIERS, CudaSource, Function
from kernwright.port.wrappers import dialect_text
from kernwright.problem.abi import Parameter, signature
from kernwright.problem.model import Problem, Tensor
from kernwright.problem.options import ProblemOptions, did_you_mean
from kernwright.problem.source.signature import element_dtype, is_integer

Role = Literal["pointer", "tensor", "integer", "real", "fixed"]

_SAME_BITS = {"unsigned": "int", "unsigned int": "int", "uint": "int", "uint32_t": "int", "uchar": "uint8_t"}
_SAME_BITS |= {
    "uint64_t": "int64_t",
    "size_t": "int64_t",
    "unsigned long long": "int64_t",
    "longlong": "int64_t",
}
_SAME_BITS |= {
    "uint16_t": "short",
    "unsigned short": "short",
    "ushort": "short",
    "Half": "half",
    "BFloat16": "nv_bfloat16",
}
_NO_PART_OF_TYPE = ("*", "&", "std", "at", "c10", "torch", "::")
_OPTIONAL = "optional < Tensor >"
_TORCH_TYPES = {
    DType.BOOL: "Bool",
    DType.U8: "Byte",
    DType.F16: "Half",
    DType.BF16: "BFloat16",
    DType.I8: "Char",
}


@dataclass(frozen=True)
class Argument:
    """`type` is the C type without qualifiers; for a pointer, that of its elements.

    `value` is the C++ that is passed. Unless the argument is fixed, its own name stands in it for solve's.
    `note` says so, where the user did not choose that value.
    """

    name: str
    role: Role
    type: str
    dtype: DType
    is_const: bool = False
    value: str | None = None
    note: str = ""


@dataclass(frozen=True)
class Geometry:
    """How to launch a bare kernel: C expressions over its integer parameters and the dims."""

    grid: str | None = None
    block: str | None = None
    shared_bytes: str | None = None


@dataclass(frozen=True)
class Launcher:
    """`results` counts the tensors that it returns. `is_solve`: it is the source's own `solve`.

    `rank` is how many axes the source's tensors seem to have.
    """

    file: File
    callee: str
    arguments: tuple[Argument, ...]
    results: int = 0
    geometry: Geometry | None = None
    is_solve: bool = False
    rank: int = 1
    macros: frozenset[str] = frozenset()
    needs_alignment: bool = False
    setup: str = ""

    def having(self, *roles: Role) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role in roles]


def bound_functions(project: Project) -> list[str]:
    """The functions that a PyTorch extension offers to Python."""
    defined = {function.name for file in project.files.values() for function in file.code.functions}
    bodies = [
        (f.code, f.code.body_after(index) or ()) for f in project.files.values() for index in bindings(f.code)
    ]
    return sorted({code.at(index) for code, body in bodies for index in body} & defined)


def _find(project: Project, name: str, as_kernel: bool) -> tuple[File, int, CudaSource, Function] | None:
    """A definition after the preprocessor: its file and line, and the expanded text that holds it."""
    for unit in sorted(project.units, key=lambda unit: not unit.code.find(name)):
        expansion = project.expansion(unit)
        for function in sorted(expansion.code.functions, key=lambda each: each.is_kernel != as_kernel):
            if function.name == name:
                number, line = expansion.place(function.index)
                return project.reached_from(unit)[number], line, expansion.code, function
    return None


def read_launcher(
    project: Project, name: str, geometry: Geometry, options: ProblemOptions, values: Mapping[str, str]
) -> Launcher:
    """`values` are C++ expressions for some of its parameters."""
    base, _, template = name.partition("<")
    found = _find(project, base.rpartition("::")[2].strip(), geometry != Geometry())
    if not found:
        known = [function.name for file in project.files.values() for function in file.code.functions]
        raise BadInput(
            f"The source defines no function {base}.{did_you_mean(base, known)}",
            f"It defines: {', '.join(known[:20]) or 'none'}.",
        )
    file, number, code, function = found
    line = SourceLine(file.name, number, file.code.line_text(number))
    if function.is_kernel and not (geometry.grid and geometry.block):
        raise BadInput(
            f"{base} is a kernel, so solve must launch it.",
            "Say how, for example: --grid '(N + 255) / 256' --block 256",
            line,
        )
    if not function.is_kernel and geometry != Geometry():
        raise BadInput(
            f"{base} is a host function, which chooses its own grid.", "Leave out --grid and --block.", line
        )
    for expression in filter(None, vars(geometry).values()):
        if not re.fullmatch(r"[\w \t+\-*/%(),<>?:]+", expression) or "//" in expression or "/*" in expression:
            raise BadInput(
                f"{expression!r} is not an integer expression.", "Write it in C, such as (N + 255) / 256."
            )
    aliases = _aliases(code, function) | _template_types(code, function, template, options, line)
    spans = [span for span in function.parameters if code.spell(span) != "void"]
    reader = _Parameters(code, function, aliases, options, values, line)
    arguments = tuple(map(reader.argument, spans))
    for unknown in values.keys() - set(names := [argument.name for argument in arguments]):
        raise BadInput(
            f"{base} has no parameter {unknown}.{did_you_mean(unknown, names)}",
            f"It has: {', '.join(names)}.",
        )
    scopes = [
        code.at(i + 1)
        for i in code.find("namespace")
        if code.at(i + 2) == "{" and i < function.index < (code.partner(i + 2) or 0)
    ]
    callee = name if "::" in base else "::".join([*scopes, name])
    is_solve = function.name == "solve" and not function.is_kernel
    return Launcher(
        file,
        callee,
        arguments,
        _count_results(code, function),
        geometry if function.is_kernel else None,
        is_solve,
        _rank(project),
        frozenset(file.code.at(i + 1) for file in project.files.values() for i in file.code.find("define")),
    )


def _rank(project: Project) -> int:
    text = "\n".join(file.code.text for file in project.files.values())
    axes = map(int, re.findall(r"\.size\(\s*(-?\d)\s*\)", text))
    ranks = map(int, re.findall(r"\.dim\(\)\s*==\s*(\d)", text))
    return max([1, *ranks, *(axis + 1 if axis >= 0 else -axis for axis in axes)])


def _aliases(code: CudaSource, function: Function) -> dict[str, list[str]]:
    """Those that are declared before the function, outside all functions and classes."""
    aliases, skip_to = {}, -1
    for index in code.find("typedef", "using", "{"):
        if index > function.index:
            break
        if index > skip_to and code.at(index) == "{":
            opens_scope = {"namespace", "extern"} & {code.at(index - 1), code.at(index - 2)}
            skip_to = skip_to if opens_scope else code.partner(index) or index
        elif index > skip_to:
            words = [code.at(position) for position in code.until(index + 1, ";")]
            if code.at(index) == "typedef" and len(words) > 1:
                aliases[words[-1]] = words[:-1]
            elif words[1:2] == ["="]:
                aliases[words[0]] = words[2:]
    return aliases


def _template_types(
    code: CudaSource, function: Function, given: str, options: ProblemOptions, line: SourceLine
) -> dict[str, list[str]]:
    start = function.head.start
    if code.at(start) != "template":
        return {}
    stated = Source(given.rpartition(">")[0])
    values = [[stated.at(index) for index in part] for part in stated.split(range(len(stated.tokens)))]
    types = {}
    for place, part in enumerate(code.split(range(start + 2, code.template_end(start + 1) or start))):
        words = [code.at(index) for index in part]
        if words[0] in ("typename", "class"):
            types[words[1]] = (
                values[place] if place < len(values) else [(options.dtype or DType.F32).c_name("cuda")]
            )
        elif place >= len(values) and "=" not in words:
            raise BadInput(
                f"{function.name} needs its template argument {words[-1]}.",
                f"Give it in the name: --launcher '{function.name}<...>'",
                line,
            )
    return types


def _dispatched_type(code: CudaSource) -> DType:
    """The type that the extension reads its tensors as, where it names only one."""
    places = [index for index in code.find("data_ptr") if code.at(index + 1) == "<"]
    named = {_dtype(code.at((code.template_end(index + 1) or 0) - 1)) for index in places}
    floats = [dtype for dtype in named if dtype and dtype.is_float]
    if len(floats) == 1:
        return floats[0]
    # Beside floats, the one type of integers is that of indices.
    has_floats = (
        code.find("Float", "Half", "BFloat16", "kFloat", "kHalf", "kBFloat16") or "_FLOATING_" in code.text
    )
    return next(iter(named)) or DType.F32 if len(named) == 1 and not has_floats else DType.F32


def _dtype(type_name: str) -> DType | None:
    """The elements of a vector type count one by one, and unsigned ones as the signed of the same size."""
    scalar = re.sub(r"(?<=[a-z])[1-4]$|(?<=bfloat16)2$", "", type_name)
    return element_dtype(Parameter(_SAME_BITS.get(scalar, scalar), ""))


@dataclass(frozen=True)
class _Parameters:
    code: CudaSource
    function: Function
    aliases: Mapping[str, list[str]]
    options: ProblemOptions
    values: Mapping[str, str]
    line: SourceLine

    def argument(self, span: range) -> Argument:
        code = self.code
        declarator = [index for index in span if index < code.until(span.start, "=", "[").stop]
        *words, name = map(code.at, declarator)
        words += ["*"] * (code.at(declarator[-1] + 1) == "[")
        for _ in range(8):
            words = [part for word in words for part in self.aliases.get(word, [word])]
        default = (
            code.spell(range(declarator[-1] + 2, span.stop)) if code.at(declarator[-1] + 1) == "=" else None
        )
        given = self.values.get(name)
        if given is not None and not re.search(rf"\b{name}\b", given):
            return Argument(name, "fixed", "", DType.I64, value=given)
        if found := self._typed(name, words, default):
            return replace(found, value=given or found.value)
        if default:
            return _defaulted(name, default)
        remedy = f"Give its value in C++ with --argument {name}=VALUE."
        if words.count("*") == 1:
            remedy = f"Give its elements' type with --dtype {name}=TYPE."
        raise Unsupported(f"solve cannot pass `{code.spell(span)}`.", remedy, self.line)

    def _typed(self, name: str, words: list[str], default: str | None) -> Argument | None:
        options = self.options
        is_const = "const" in words[: words.index("*") if "*" in words else None]
        plain = " ".join(word for word in words if word not in (*QUALIFIERS, *_NO_PART_OF_TYPE))
        stated, dims = options.dtypes.get(name), options.dims[0] if options.dims else {}
        if plain.startswith("optional") and not (plain == _OPTIONAL and (stated or name in options.shapes)):
            note = f"{name} is None; --shape {name}=... passes a tensor." * (plain == _OPTIONAL)
            return Argument(name, "fixed", plain, DType.I64, value="{}", note=note)
        if plain in ("Tensor", _OPTIONAL):
            access = r"(?:const_|mutable_)?data(?:_ptr)?|packed_accessor\d*"
            pattern = rf"\b{name}(?:\.|->)(?:{access})<(?:\w+::)?(\w+) ?[,>]"
            own = re.search(pattern, self.code.spell(self.function.body)) or re.search(
                pattern, self.code.text
            )
            read_as = _dtype(own[1]) if own else None
            return Argument(
                name,
                "tensor",
                plain,
                stated or read_as or options.dtype or _dispatched_type(self.code),
                is_const,
            )
        if plain == "cudaStream_t":
            return Argument(name, "fixed", plain, DType.I64, value="nullptr")
        dtype = _dtype(plain)
        if words.count("*") == 1 and (
            element := stated or dtype or (options.dtype if plain == "void" else None)
        ):
            return Argument(
                name, "pointer", "at::" * (plain in ("Half", "BFloat16")) + plain, element, is_const
            )
        if "*" in words or not words:
            return None
        if name not in dims and name not in options.scalars and (default or plain == "bool"):
            return _defaulted(name, default or "false")
        if is_integer(Parameter(plain, name)):
            return Argument(name, "integer", plain, DType.I64)
        if dtype and dtype.is_float and not plain[-1].isdigit():
            return Argument(name, "real", plain, DType.F64 if dtype is DType.F64 else DType.F32)
        return None


def _defaulted(name: str, value: str) -> Argument:
    note = f"{name} is {value}; --argument {name}=VALUE sets it."
    return Argument(name, "fixed", "", DType.I64, value=value, note=note)


def _count_results(code: CudaSource, function: Function) -> int:
    head = re.sub(r"optional<[\w:]*Tensor>(?=\s*[,>])", "", code.spell(function.head))
    if "vector" not in head or "Tensor" not in head:
        return len(re.findall(r"\bTensor\b", head))
    lists = [index + 1 for index in function.body if code.at(index) == "return" and code.at(index + 1) == "{"]
    if not lists:
        raise Unsupported(
            f"How many tensors {function.name} returns cannot be told.",
            "Name the function that ends in `return {a, b};`.",
        )
    return len(code.arguments(lists[-1]))


def solve_text(
    launcher: Launcher, problem: Problem, binding: Mapping[str, str], kind: Kind, renamed: Mapping[str, str]
) -> str:
    """`binding` gives each argument's value in solve's names, and `renamed` the dialect's names of types."""
    tensors = {tensor.name: tensor for tensor in problem.tensors}
    setup = _in_names(launcher.setup, renamed)
    lines, values = [setup.rstrip("; ") + ";"] * bool(setup), []
    address = {name: f"{name}_aligned.data" if launcher.needs_alignment else name for name in tensors}
    for tensor in problem.tensors if launcher.needs_alignment else ():
        lines.append(
            f"KwAligned {tensor.name}_aligned({tensor.name}, {_c_size(sympy.Mul(*tensor.shape or ()))});"
        )
    for argument in launcher.arguments:
        value = binding.get(argument.name, "nullptr")
        if argument.role == "pointer":
            tensor, element = tensors[value], renamed.get(argument.type, argument.type)
            value = address[value]
            if element != tensor.dtype.c_name(kind) or (tensor.access == "in" and not argument.is_const):
                value = f"({'const ' * argument.is_const}{element}*){value}"
        elif argument.role == "tensor":
            tensor = tensors[value]
            sizes = ", ".join(map(_c_size, tensor.shape or ()))
            value = f"at::Tensor((void*){address[tensor.name]}, {{{sizes}}}, {_torch_type(tensor)})"
        if argument.value:
            value = _in_names(argument.value, {**binding, argument.name: value})
        if argument.type in ("Tensor", _OPTIONAL):  # It may be taken by reference.
            type_ = "at::Tensor" if argument.type == "Tensor" else "std::optional<at::Tensor>"
            lines.append(f"{type_} {argument.name}_tensor = {value};")
            value = f"{argument.name}_tensor"
        values.append(value)
    names = [parameter.name for parameter in signature(problem, kind)]
    call = "::" * (launcher.callee in names) + launcher.callee
    if geometry := launcher.geometry:
        grid, block, shared = (_in_names(text or "0", binding) for text in vars(geometry).values())
        call += f"<<<::dim3({grid}), ::dim3({block}), {shared}>>>"
    call += f"({', '.join(values)})"
    returned = [tensor for tensor in problem.tensors if tensor.name not in binding.values()]
    if launcher.having("tensor") or launcher.results:
        offers = [
            f"{{{address[t.name]}, sizeof *{t.name} * {_c_size(sympy.Mul(*t.shape))}}}"
            for t in returned
            if t.shape is not None
        ]
        lines.append(f"at::memory.begin({{{', '.join(offers) * (len(returned) == 1)}}});")
    lines.append(f"auto kw_results = at::listed({call});" if launcher.results else f"{call};")
    lines += [
        f"kw_results[{place}].copy_to({address[t.name]}, {_torch_type(t)});"
        for place, t in enumerate(returned)
    ]
    halves = {DType.F16: ("cuda_fp16.h", "hip/hip_fp16.h"), DType.BF16: ("cuda_bf16.h", "hip/hip_bfloat16.h")}
    includes = [
        f"#include <{headers[kind == 'hip']}>\n"
        for dtype, headers in halves.items()
        if any(t.dtype is dtype for t in problem.tensors)
    ]
    includes += [f"\n{dialect_text('aligned', kind == 'hip')}"] * launcher.needs_alignment
    parameters = ", ".join(map(str, signature(problem, kind)))
    body = "".join(f"    {line}\n" for line in lines)
    includes += [f"#undef {name}\n" for name in names if name in launcher.macros]
    includes.insert(0, "#include <cstdint>\n")
    return f'\n{"".join(includes)}\nextern "C" void solve({parameters}) {{\n{body}}}\n'


def _in_names(expression: str, names: Mapping[str, str]) -> str:
    """Strings, members and qualified names stay."""
    return re.sub(r'"[^"]*"|(?<![.:])\b\w+', lambda word: names.get(word[0], word[0]), expression)


def _torch_type(tensor: Tensor) -> str:
    return f"at::k{_TORCH_TYPES.get(tensor.dtype, tensor.dtype.value.capitalize())}"


def _c_size(size: sympy.Expr) -> str:
    """In 64-bit integers."""
    if size.is_Atom:
        return str(size)
    if isinstance(size, sympy.floor):
        numerator, denominator = sympy.fraction(sympy.together(size.args[0]))
        return f"({_c_size(numerator)} / {_c_size(denominator)})"
    if isinstance(size, sympy.Pow) and size.exp.is_Integer and size.exp > 0:
        return f"(1LL * {' * '.join([_c_size(size.base)] * int(size.exp))})"
    if isinstance(size, sympy.Mul | sympy.Add):
        return "(1LL * " + (" * " if size.is_Mul else " + ").join(map(_c_size, size.args)) + ")"
    raise Unsupported(f"solve cannot spell the size {size}.", "Use sums, products and // in shapes.")
