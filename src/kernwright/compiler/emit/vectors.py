"""Print expressions a vector at a time, for CPUs. What is the same in every lane stays scalar.

The code runs inside a lambda whose `lanes` says which lanes are live. Booleans are masks of 32-bit lanes.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernwright.compiler.emit.code import Code, call, infix, prefix, ternary
from kernwright.compiler.emit.routine import Context, element_type
from kernwright.compiler.emit.scalars import BITWISE, POLYNOMIALS, SYMBOLS, literal
from kernwright.compiler.emit.statements import StatementPrinter
from kernwright.compiler.ir.index import Index
from kernwright.compiler.ir.intervals import is_in_range
from kernwright.compiler.ir.kernel import Block, Procedure
from kernwright.compiler.ir.lanes import VectorAxis
from kernwright.compiler.ir.nouns import noun
from kernwright.compiler.ir.scalar import (
    ROUNDINGS,
    Apply,
    Bitcast,
    Checked,
    Const,
    Dots,
    Expr,
    IndexValue,
    Inside,
    Load,
    Lookup,
    lookups_in,
    walk,
)
from kernwright.compiler.ir.steps import Step, Store
from kernwright.compiler.ir.tiles import Finished, Invocation, Place, Variable
from kernwright.compiler.passes.online_sums import is_softmax_weight
from kernwright.dtypes import SIGNED, DType

VECTOR_TYPES = {
    DType.F32: "Floats",
    DType.F64: "Doubles",
    DType.I64: "Longs",
    DType.I32: "Ints",
    DType.I16: "Shorts",
    DType.I8: "Chars",
    DType.U8: "Bytes",
    DType.U16: "Ushorts",
    DType.U32: "Uints",
}
_VECTOR_MATH = POLYNOMIALS | {"sqrt", "floor", "ceil", "trunc", "round", "abs", "copysign", "multiply_add"}
_LONGEST_SHUFFLED = 32
_LANE = Variable("j", small=True)


class VectorPrinter(StatementPrinter):
    """`lanes` is None outside a vector loop, and while one lane is printed."""

    def __init__(self, context: Context, step: Step, procedure: Procedure, body: Block) -> None:
        super().__init__(context, step, procedure, body)
        self.lanes: VectorAxis | None = None
        self.vector_types: set[DType] = set()

    def vector_type(self, dtype: DType) -> str:
        self.vector_types.add(dtype := DType.I32 if dtype is DType.BOOL else dtype)
        return VECTOR_TYPES[dtype]

    def is_vector(self, expr: Expr) -> bool:
        return self.lanes is not None and self.lanes.varies(expr.axes)

    def type_of(self, expr: Expr) -> str:
        return self.vector_type(expr.dtype) if self.is_vector(expr) else super().type_of(expr)

    def vector(self, expr: Expr) -> Code:
        code = self.value(expr)
        if self.is_vector(expr):
            return code
        return call(
            f"kw::splat<{self.vector_type(expr.dtype)}>",
            prefix("-", code) if expr.dtype is DType.BOOL else code,
        )

    def compute(self, expr: Expr) -> Code:
        lanes = self.lanes
        if lanes is None or not self.is_vector(expr):
            return super().compute(expr)
        match expr:
            case Place():
                return (
                    self.place(expr) if expr.tile.vectors else call("kw::load", self.address(expr), "lanes")
                )
            case Finished():
                return self.read(expr)
            case Load():
                code = self.load(expr, lanes)
            case Inside():
                live = self.live_lanes(expr.conditions, lanes)
                code = live and call("kw::mask_of", live)
            case IndexValue() if (step := lanes.step(expr.index)) is not None:
                code = call(
                    f"kw::ramp<{self.vector_type(expr.dtype)}>", self.index(expr.index), self.index(step)
                )
            case Dots():
                loads = [arg for arg in expr.args if isinstance(arg, Load) and not arg.conditions]
                steps = [(lanes.stride(load.offset) or 0) * load.buffer.dtype.size for load in loads]
                is_dense = steps == [expr.count] * len(expr.args)
                code = self.dots(expr, "kw::sums_of_bytes", "lanes") if is_dense else None
            case Invocation():
                parameters = ", ".join(str(self.index(each)) for each in expr.indices)
                return call(f"kw::{expr.operation.function}<{parameters}>", *map(self.value, expr.args))
            case Apply():
                code = self.vector_apply(expr)
            case _:
                code = None
        return code or self.lane_by_lane(expr, lanes)

    def live_lanes(self, conditions: Sequence[Index], lanes: VectorAxis) -> Code | None:
        live = Code("lanes")
        strides = {condition: lanes.stride(condition) for condition in conditions}
        if None in strides.values():
            return None
        for condition, stride in strides.items():
            if stride:
                live = call(f"kw::while_nonnegative<{stride}>", live, self.index(condition))
        uniform = [condition for condition, stride in strides.items() if not stride]
        return call("kw::only_if", self.indices.conditions(uniform), live) if uniform else live

    def load(self, load: Load, lanes: VectorAxis) -> Code | None:
        index, count = load.offset.atom, len(load.buffer.values)
        is_looked_up = (
            isinstance(index, Lookup) and isinstance(index.value, Checked) and is_in_range(index.value)
        )
        if is_looked_up and 0 < count <= _LONGEST_SHUFFLED and load.dtype.size == 4 and not load.conditions:
            position = self.vector(load.children[0].args[0])
            return call(f"kw::look_up<{count}>", self.inner[load.buffer.name], position)
        step, live = lanes.step(load.offset), self.live_lanes(load.conditions, lanes)
        if step is None or live is None:
            return None
        arguments = [Code(f"&{self.element(load.buffer, load.offset)}"), live]
        arguments += [literal(load.fill, load.dtype)] if load.fill else []
        if step.constant in (1, 2, -1):
            return call(
                {1: "kw::load", 2: "kw::load_every_other", -1: "kw::load_reversed"}[step.constant], *arguments
            )
        return call("kw::load_strided", arguments[0], self.index(step), *arguments[1:])

    def one_lane(self, roots: Sequence[Expr], operands: bool) -> dict[Expr, Code]:
        """Name the vectors that scalar code for one lane will read, and give that lane of each."""
        for root in roots if operands else ():
            self.named(root)
        found = [
            expr
            for expr in walk(roots, self.known.__contains__)
            if expr in self.known and self.is_vector(expr)
        ]
        lane = {expr: Code(f"{self.known[expr].within(100)}[{self.axis(_LANE)}]") for expr in found}
        return {
            e: infix(code, "!=", Code("0")) if e.dtype is DType.BOOL else code for e, code in lane.items()
        }

    def lane_by_lane(self, expr: Expr, lanes: VectorAxis) -> Code:
        """The fallback for whatever has no vector form."""
        lane = self.one_lane(expr.children, operands=isinstance(expr, Apply) and not isinstance(expr, Dots))
        name, kind = Code(self.names.fresh(noun(expr))), self.vector_type(expr.dtype)
        opening = f"const auto {name} = kw::from_lanes<{kind}>(lanes, [&](int {self.axis(_LANE)})"
        with self.scope(opening, "});"), self.advanced(lanes.axis, _LANE):
            self.lanes = None
            self.known.update(lane.items())
            code = self.compute(expr)
            self.code.add(f"return {prefix('-', code) if expr.dtype is DType.BOOL else code};")
            self.lanes = lanes
        self.known[expr] = name
        return name

    def vector_apply(self, expr: Apply) -> Code | None:
        op, args, dtype = expr.op, expr.args, expr.args[-1].dtype
        if op == "where":
            condition = self.value(args[0])
            if self.is_vector(args[0]) and dtype.size != 4 and dtype is not DType.BOOL:
                condition = call(f"kw::convert<{self.vector_type(SIGNED[dtype.size])}>", condition)
            return ternary(condition, self.vector(args[1]), self.vector(args[2]))
        if op == "cast":
            return self.vector_cast(args[0], expr.dtype)
        if isinstance(expr, Bitcast):
            types = ", ".join(map(element_type, (expr.source, expr.target)))
            return call(f"kw::reinterpreted<{types}>", self.value(args[0]))
        if op in ("shift_left", "shift_right"):
            if (
                isinstance(count := args[1], Const)
                and 0 <= count.value < 8 * dtype.size
                and op == "shift_right"
            ):
                return Code(f"({self.value(args[0]).within(100)} >> {count.value})")
            return call(f"kw::{op}", *map(self.vector, args))
        if op in ROUNDINGS:
            return call(f"kw::rounded_to<{element_type(DType(op))}>", self.value(args[0]))
        if op in ("not", "neg"):
            return prefix("~" if op == "not" else "-", self.value(args[0]))
        if expr in self.fusable:
            return call("kw::mul_rounded", *map(self.value, args))
        if op in BITWISE or (op in SYMBOLS and (op != "div" or dtype.is_float)):
            operands = [self.value(arg) if dtype.is_float else self.vector(arg) for arg in args]
            code = infix(operands[0], (BITWISE | SYMBOLS)[op], operands[1])
            return self.as_mask(code, dtype) if expr.dtype is DType.BOOL else code
        if op in ("maximum", "minimum"):
            bound = args[1]
            if isinstance(bound, Const) and dtype is DType.F32 and bound.value == bound.value:
                return call("kw::at_least" if op == "maximum" else "kw::at_most", *map(self.value, args))
            return call(f"kw::{op}", *map(self.vector, args))
        if op == "rsqrt":
            return infix(literal(1, dtype), "/", call("kw::sqrt", self.value(args[0])))
        if op in _VECTOR_MATH and dtype.is_float:
            return call(
                "kw::exp_nonpositive" if is_softmax_weight(expr) else f"kw::{op}", *map(self.vector, args)
            )
        return None

    def vector_cast(self, source: Expr, dtype: DType) -> Code:
        code = self.value(source)
        if dtype is DType.BOOL:
            return self.as_mask(infix(code, "!=", Code("0")), source.dtype)
        if source.dtype is DType.BOOL:
            code = prefix("-", code)
        elif source.dtype.is_float and dtype.size < 4:
            code = call(f"kw::convert<{self.vector_type(DType.I32)}>", code)
        return call(f"kw::convert<{self.vector_type(dtype)}>", code)

    def as_mask(self, comparison: Code, dtype: DType) -> Code:
        is_mask = dtype.size == 4 or dtype is DType.BOOL
        return comparison if is_mask else call(f"kw::convert<{self.vector_type(DType.BOOL)}>", comparison)

    def store(self, store: Store) -> None:
        if self.lanes is None:
            super().store(store)
            return
        value, stride = self.vector(store.value), self.lanes.stride(store.offset)
        if stride in (1, -1):
            function = "store_reversed" if stride == -1 else "stream" if store.streamed else "store"
            self.code.add(f"kw::{function}({self.address(store)}, {value}, lanes);")
            return
        self.known = self.known.new_child(self.one_lane(lookups_in([store.offset]), operands=True))  # type: ignore[arg-type]
        with self.advanced(self.lanes.axis, _LANE):
            place = f"[&](int {self.axis(_LANE)}) {{ return {self.address(store)}; }}"
        self.known = self.known.parents
        self.code.add(f"kw::store_lanes({value}, lanes, {place});")
