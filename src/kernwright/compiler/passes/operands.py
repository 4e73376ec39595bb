"""Bring a matmul's operands into a form that tensor cores can read, and split a long sum between blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernwright.compiler.ir.build import compute_type
from kernwright.compiler.ir.index import Axis, Index, ceil_div, flatten, product, unflatten
from kernwright.compiler.ir.scalar import (
    Apply,
    Buffer,
    Column,
    Const,
    Expr,
    Fold,
    Load,
    Reduction,
    Rewriter,
    Sums,
    find,
    lookups_in,
)
from kernwright.compiler.ir.steps import RowKernel, Step, Store
from kernwright.compiler.ir.tile_matmul import LOW_SCALE, Factor, Scaling, TileMatmul, strided
from kernwright.compiler.ir.tiles import Variable
from kernwright.compiler.passes.axes import tidy_axes
from kernwright.compiler.passes.epilogues import NewName
from kernwright.compiler.passes.unpacking import is_packed
from kernwright.dtypes import DType
from kernwright.problem.model import Dims

# What TMA and cp.async need of every address and stride.
CHUNK_BYTES = 16
_LINE_BYTES = 128
# By the number of parts: a scaled element below the first value loses digits, and each that does adds the
# second to its line's doubt. That is its error (2^-25, or 2^-36 with a low part) times the largest element of
# the other operand (2^15), over the error that is allowed (2^-11 as in TF32, or 2^-24).
_IMPRECISE = {1: (2.0**-14, 2.0), 2: (2.0**-13, 8.0)}


def alignment_of(step: TileMatmul, factor: Factor) -> list[Index] | None:
    """The sizes that must be whole chunks for a factor to be copied as it lies. None if it never can be."""
    line, sizes = step.line_of(factor), []
    for part in factor.parts:
        matrix, dense = strided(part, (*step.batch, line, step.k)), step.k if factor.is_k_major else line
        if (
            matrix is None
            or matrix.buffer.dtype is not step.dtype
            or not {line, step.k} <= set(matrix.strides)
        ):
            return None
        if matrix.strides[dense] != 1 or (not step.dtype.is_half and not factor.is_k_major):
            return None
        sizes += [matrix.start, *(stride for axis, stride in matrix.strides.items() if axis != dense)]
    return sizes


def is_direct(step: TileMatmul, factor: Factor, dims: Dims) -> bool:
    sizes = alignment_of(step, factor)
    return sizes is not None and all(
        size.at(dims) >= 0 and size.at(dims) * step.dtype.size % CHUNK_BYTES == 0 for size in sizes
    )


def gather_alignment(step: TileMatmul, factor: Factor, dims: Dims) -> list[Index] | None:
    """As `alignment_of`, for a factor whose rows of memory are looked up. None unless they are aligned."""
    (load, *others), dense = factor.parts, step.k if factor.is_k_major else step.line_of(factor)
    if others or not isinstance(load, Load) or load.conditions or not lookups_in(load.indices):
        return None
    is_served = load.buffer.dtype is step.dtype and (
        step.dtype.is_half or (step.dtype.size == 1 and factor.is_k_major)
    )
    sizes = [dense.extent, *(load.offset - dense.index).by_axes().values()]
    is_aligned = all(size.at(dims) * step.dtype.size % CHUNK_BYTES == 0 for size in sizes)
    return sizes if is_served and is_aligned and load.offset.stride(dense) == 1 else None


def is_quantized(step: TileMatmul, factor: Factor) -> bool:
    """Whether it is computed from codes: integers or fp8, of another type than tensor cores are given."""
    loads, axes = find(Load, factor.parts), {step.line_of(factor), step.k}
    return any(
        is_packed(each) and each.buffer.dtype is not step.dtype and axes <= each.axes for each in loads
    )


def _producer(steps: Sequence[Step], step: TileMatmul, factor: Factor) -> RowKernel | None:
    """The elementwise step that makes this operand and nothing else, if it can wait until the matmul."""
    (load,) = factor.parts
    if not isinstance(load, Load) or load.buffer.storage != "workspace":
        return None
    users = [place for place, each in enumerate(steps) if load.buffer in each.buffers]
    producer = steps[users[0]]
    uses = [
        expr
        for expr in (*step.prologue, *step.epilogue)
        if isinstance(expr, Load) and expr.buffer == load.buffer
    ]
    # Two slices of one operand are two factors.
    operands = {part for each in step.factors for part in each.parts}
    if (
        len(users) != 2
        or not operands.issuperset(uses)
        or set(uses) & set(step.epilogue)
        or not isinstance(producer, RowKernel)
    ):
        return None
    shape = [axis.extent for axis in producer.rows]
    is_dense = [store.offset for store in producer.stores] == [
        flatten([a.index for a in producer.rows], shape)
    ]
    is_plain = not (producer.columns or producer.scatters or find(Fold, producer.expressions))
    can_wait = all(set(producer.reads).isdisjoint(each.writes) for each in steps[users[0] : users[1] + 1])
    return producer if is_dense and is_plain and can_wait else None


def has_prologue(steps: Sequence[Step], step: TileMatmul, factor: Factor) -> bool:
    return _producer(steps, step, factor) is not None


def with_prologues(
    steps: Sequence[Step], step: TileMatmul, chosen: Callable[[Factor, Factor], bool] = lambda old, new: True
) -> tuple[list[Step], TileMatmul]:
    """The operands that elementwise steps made are computed as they are loaded, where `chosen`."""
    producers = {factor: producer for factor in step.factors if (producer := _producer(steps, step, factor))}

    def inlined(factor: Factor) -> Factor:
        if factor not in producers:
            return factor
        (load,), producer = factor.parts, producers[factor]
        assert isinstance(load, Load)
        coordinates = unflatten(load.offset, [axis.extent for axis in producer.rows])
        rewriter = Rewriter(dict(zip(producer.rows, coordinates, strict=True)))
        return replace(factor, parts=(rewriter.expr(producer.stores[0].value),))

    producers = {
        factor: producer for factor, producer in producers.items() if chosen(factor, inlined(factor))
    }
    lines = dict.fromkeys(line for each in (*producers.values(), step) for line in each.lines)
    changed = replace(step.with_factors(inlined), lines=tuple(lines))
    unread = [each for each in producers.values() if each.writes[0] not in changed.reads]
    kept = (each for each in steps if not any(each is producer for producer in unread))
    return [changed if each is step else each for each in kept], changed


@dataclass
class Packing:
    """Gathers the `steps` that copy operands to the workspace before the matmul."""

    step: TileMatmul
    dims: Dims
    new_name: NewName
    steps: list[Step]

    def aligned(self) -> TileMatmul:
        """Stored operands that cannot be copied in chunks get padded rows. Only halves can be transposed."""
        step = self.step
        rights = {self._major(factor) or is_quantized(step, factor) for factor in step.rights}

        def packed(factor: Factor) -> Factor:
            is_k_major = self._major(factor) if factor is step.left else any(rights)
            stays = is_direct(step, factor, self.dims) and factor.is_k_major == is_k_major
            if is_quantized(step, factor):
                return replace(factor, is_k_major=True)
            if stays or not strided(factor.parts[0], (*step.axes, step.k)):
                return replace(factor, is_k_major=is_k_major)
            (copy,) = self._copies(factor, is_k_major, step.dtype, "packed")
            lines, own = self._axes(factor)
            axes = [*lines, own] if is_k_major else [*lines[:-1], own, lines[-1]]
            self._add(factor, "run_pack", axes, [], [Store(copy.buffer, copy.offset, factor.parts[0])])
            return replace(factor, parts=(copy,), is_k_major=is_k_major)

        return step.with_factors(packed)

    def _major(self, factor: Factor) -> bool:
        if self.step.ragged == self.step.k:
            return False  # A group may start anywhere, and so not at a whole chunk.
        matrix = strided(factor.parts[0], (*self.step.axes, self.step.k))
        is_along_lines = matrix is None or matrix.strides.get(self.step.line_of(factor)) == 1
        return factor.is_k_major or not is_along_lines or not self.step.dtype.is_half

    def in_halves(self, parts: int) -> TileMatmul:
        """Floats as one half each, which has TF32's digits, or as two, which have float32's.

        Each line is scaled so that its largest element is near the largest half.
        """

        def constant(value: float) -> Expr:
            return Const(DType.F32, (), value)

        def apply(op: str, *args: Expr) -> Expr:
            return Apply(DType.BOOL if op in ("lt", "ne", "and") else DType.F32, args, op)

        def scaled(factor: Factor) -> Factor:
            (value,), (lines, k), (smallest, doubt) = factor.parts, self._axes(factor), _IMPRECISE[parts]
            assert isinstance(value, Load)
            largest = Reduction(DType.F32, (apply("abs", value),), "max")
            root = apply("scale_root", largest)
            inverse = apply("div", constant(1.0), root)
            high = apply("mul", apply("mul", value, inverse), inverse)
            low = apply("mul", apply("sub", high, apply(DType.F16.value, high)), constant(LOW_SCALE))
            is_lost = apply(
                "and", apply("lt", apply("abs", high), constant(smallest)), apply("ne", value, constant(0.0))
            )
            lost = Reduction(DType.F32, (apply("where", is_lost, constant(doubt), constant(0.0)),), "sum")
            # With a NaN, the sums are NaN whatever else the line holds.
            doubts = apply("where", apply("ne", largest, largest), largest, lost)
            copies = self._copies(factor, factor.is_k_major, DType.F16, *("high", "low")[:parts])
            shape = [axis.extent for axis in lines]
            offset = flatten([axis.index for axis in lines], shape)
            kept = [self._buffer(factor, name, DType.F32, product(shape)) for name in ("roots", "doubts")]
            stores = [
                Store(c.buffer, c.offset, v, along_row=True)
                for c, v in zip(copies, (high, low), strict=False)
            ]
            stores += [Store(buffer, offset, v) for buffer, v in zip(kept, (root, doubts), strict=True)]
            self._add(factor, "run_split", lines, [k], stores)
            scaling = Scaling(value, *(Load(DType.F32, (), buffer, offset) for buffer in kept))
            return Factor(copies, factor.is_k_major, scaling)

        return replace(self.step.with_factors(scaled), dtype=DType.F16)

    def _axes(self, factor: Factor) -> tuple[list[Axis], Axis]:
        """An operand that the batch shares is copied once."""
        step = self.step
        return [*(a for a in step.batch if a in factor.parts[0].axes), step.line_of(factor)], step.k

    def _buffer(self, factor: Factor, role: str, dtype: DType, size: Index) -> Buffer:
        source = find(Load, factor.parts)[0].buffer
        return Buffer(self.new_name(f"{source.name}_{role}"), dtype, size, "workspace")

    def _copies(self, factor: Factor, is_k_major: bool, dtype: DType, *roles: str) -> tuple[Load, ...]:
        (*batch, line), k = self._axes(factor)
        axes, unit = [*batch, *((line, k) if is_k_major else (k, line))], _LINE_BYTES // dtype.size
        shape = [*(axis.extent for axis in axes[:-1]), ceil_div(axes[-1].extent, unit) * unit]
        offset = flatten([axis.index for axis in axes], shape)
        return tuple(
            Load(compute_type(dtype), (), self._buffer(factor, role, dtype, product(shape)), offset)
            for role in roles
        )

    def _add(
        self,
        factor: Factor,
        name: str,
        rows: Sequence[Axis],
        columns: Sequence[Axis],
        stores: Sequence[Store],
    ) -> None:
        source = find(Load, factor.parts)[0].buffer
        kernel = row_kernel(self.new_name(f"{name}_{source.name}"), rows, columns, stores, self.dims)
        self.steps.append(replace(kernel, lines=self.step.lines[:1]))


def row_kernel(
    name: str, rows: Sequence[Axis], columns: Sequence[Axis], stores: Sequence[Store], dims: Dims
) -> RowKernel:
    """From stores that are written in a matmul's axes."""
    own_rows = tuple(Axis(f"r{number}", axis.extent) for number, axis in enumerate(rows))
    own_columns = tuple(Column(f"c{number}", axis.extent) for number, axis in enumerate(columns))
    moved = {old: new.index for old, new in zip((*rows, *columns), (*own_rows, *own_columns), strict=True)}
    kernel = RowKernel(own_rows, own_columns, tuple(stores), name=name)
    return tidy_axes(kernel.rewritten(Rewriter(moved)), dims)


def with_split_sum(step: TileMatmul, splits: int, dims: Dims, new_name: NewName) -> list[Step]:
    """Each split leaves its sums in the workspace. A second step adds them, and runs the epilogue."""
    assert not step.partials and not step.picks
    split = Variable("split", Index.of(splits))
    shape = [axis.extent for axis in (split, *step.axes)]
    offset = flatten([axis.index for axis in (split, *step.axes)], shape)
    dtype = step.sums_type
    buffers = [Buffer(new_name("split_sums"), dtype, product(shape), "workspace") for _ in step.rights]

    def added(expr: Expr) -> Expr:
        if not isinstance(expr, Sums):
            return expr
        return Reduction(dtype, (Load(dtype, (), buffers[expr.product], offset),), "sum")

    stores = [replace(store, value=Rewriter({}, added).expr(store.value)) for store in step.stores]
    merge = row_kernel(new_name("run_add_splits"), step.axes, [split], stores, dims)
    parts = (Store(buffer, offset, Sums(dtype, (), offset, number)) for number, buffer in enumerate(buffers))
    return [replace(step, split=split, stores=tuple(parts)), replace(merge, lines=step.lines)]
