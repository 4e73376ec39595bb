"""A tuned CPU kernel: OpenMP over rows or tiles, and vectors along one axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from kernwright.compiler.ir import kernel as k
from kernwright.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    ceil_div,
    flatten,
    power_of_two_at_least,
    product,
    smaller,
)
from kernwright.compiler.ir.intervals import interval
from kernwright.compiler.ir.lanes import VectorAxis
from kernwright.compiler.ir.nouns import noun
from kernwright.compiler.ir.packed import LOOK_UP
from kernwright.compiler.ir.scalar import EVERY_COLUMN, Apply, Const, Expr, IndexValue, Load, Rewriter, walk
from kernwright.compiler.ir.steps import RowKernel, Store
from kernwright.compiler.ir.tiles import (
    SLOT,
    Constant,
    Tile,
    Variable,
    Window,
    all_of,
    compare,
    invocation,
    span,
)
from kernwright.compiler.lowering.access import lanes_for, streams, transposed_loads, windows_of
from kernwright.compiler.lowering.cpu_space import FEW_COLUMNS, KEPT_BYTES, PARALLEL_ELEMENTS, CpuSettings
from kernwright.compiler.lowering.row_passes import Pass, Phase, passes_of, phases_of, worth_keeping
from kernwright.compiler.lowering.rows import SPLIT, SPLITS, Accumulators, Carries, RowLowering, partial_tiles
from kernwright.compiler.passes.online_sums import with_online_sums
from kernwright.compiler.passes.unpacking import nibble_functions
from kernwright.dtypes import DType
from kernwright.problem.model import Dims

# The elements of an elementwise task.
TASK_ELEMENTS = 1 << 14
# Those of a task whose state stays in the first cache through a loop.
_TASK_STATE = 1 << 10
# Far enough to cross a page before the hardware's prefetcher would.
_PREFETCH_BYTES = 4096
_MOST_PREFETCHES = 9
_LINE_BYTES = 64
_CODES, _WORTH_A_TABLE = 16, 5

_CONSTANTS = [Constant(name) for name in ("LANES", "UNROLL", "TILE", "CHUNK", "KEPT")]
LANES, UNROLL, TILE, CHUNK, KEPT = (constant.index for constant in _CONSTANTS)
_TILE, _TILE_END, _TOP, _BOTTOM, _FIRST, _LAST = map(
    Variable, ("tile", "tile_end", "row_tile", "row_tile_end", "first", "last")
)


def lower_for_cpu(
    kernel: RowKernel, settings: CpuSettings, dims: Dims, time: k.Range | None = None
) -> k.Procedure:
    """With `time`, each task runs the kernel on its rows for every step of that."""
    kernel = with_online_sums(kernel) if settings.online else kernel
    has_row_tiles = settings.tile > 1 and not settings.across_rows
    lowering = _Transposing if settings.transposed else _RowTiles if has_row_tiles else CpuRows
    return lowering(kernel, settings, dims).procedure(time)


class CpuRows(RowLowering):
    """Along rows, a task is one row. Across rows, it is a tile of `TILE` vectors of rows."""

    has_vectors = True
    row_slot, rows_of_a_thread = SLOT, TILE

    def __init__(self, kernel: RowKernel, settings: CpuSettings, dims: Dims) -> None:
        super().__init__(lanes_for(kernel, dims, bool(settings.across_rows)))
        self.settings, self.dims, self.passes = settings, dims, passes_of(kernel)
        self.is_tiled = self.across or not kernel.columns
        # Whether a lone vector is whole is asked once for the task, and not at every column.
        self.has_one_slot = self.across and settings.tile == 1
        self.outer = kernel.rows[:-1] if self.is_tiled else kernel.rows
        self.kept: dict[Expr, Tile] = {}
        self.fits = compare(kernel.row_length * settings.tile, "<=", KEPT)
        tiles = ceil_div(self.lanes.axis.extent, settings.tile * settings.lanes) if self.across else ONE
        tasks = product(axis.extent for axis in self.outer) * tiles
        self.splits, self.split_axis = ceil_div(Index.of(settings.tasks), tasks), None
        if settings.tasks:
            wide_enough = [axis for axis in kernel.columns if axis.extent.at(dims) >= 8 * settings.tasks]
            self.split_axis = next(iter(wide_enough), max(kernel.columns, key=lambda a: a.extent.at(dims)))
            count = tasks * self.splits * (settings.tile if self.across else 1)
            self.partials = partial_tiles(kernel, count, vectors=True)

    def procedure(self, time: k.Range | None) -> k.Procedure:
        settings, kernel = self.settings, self.kernel
        if settings.tasks:
            self.define(SPLITS, self.splits)
        for phase in phases_of(self.passes, bool(settings.tasks)):
            self.share_out(phase, time)
            self.add(*[k.Barrier()] * (not phase.is_last))
        self.add(*[k.Barrier("stores")] * settings.stream)
        is_large = compare(
            kernel.row_count * kernel.row_length * (time.stop if time else 1), ">=", PARALLEL_ELEMENTS
        )
        if kernel.may_collide:  # Stores to one element must keep their order.
            is_large = Const(DType.BOOL, (), False)
        launch = k.Launch(self.function("thread", _TASK_STATE if time else TASK_ELEMENTS), is_large=is_large)
        return k.Procedure((launch,), tuple(self.partials.values()))

    def function(self, role: str, task: int = TASK_ELEMENTS) -> k.Function:
        settings = self.settings
        row = 2 * power_of_two_at_least(self.kernel.row_length.at(self.dims) * settings.tile)
        kept, chunk = min(max(4096, row), KEPT_BYTES // 4), settings.transposed or task
        values = map(Index.of, (settings.lanes, settings.unroll, settings.tile, chunk, kept))
        return k.Function(role, tuple(self.statements), dict(zip(_CONSTANTS, values, strict=True)))

    def share_out(self, phase: Phase, time: k.Range | None) -> None:
        extent, step = self.lanes.axis.extent, TILE * LANES if self.across else CHUNK
        ranges = self.outer_ranges() + [k.Range(_TILE, ZERO, extent, step)] * self.is_tiled
        ranges += [k.Range(SPLIT, ZERO, SPLITS.index)] * phase.shared
        with self.inside(k.For(tuple(ranges), "shared")):
            if self.is_tiled:
                self.define(_TILE_END, smaller(_TILE.index + step, extent))
            in_time = self.inside(k.For((time,))) if time else nullcontext()
            with in_time, self.each_slot() if self.has_one_slot else nullcontext():
                self.phase(phase)

    def outer_ranges(self) -> list[k.Range]:
        return list(map(k.over, self.outer))

    def phase(self, phase: Phase) -> None:
        if phase.shared and self.split_axis:
            unit = LANES if self.split_axis == self.lanes.axis else ONE
            self.add(k.Partition((_FIRST, _LAST), self.split_axis.extent, unit, SPLIT.index, SPLITS.index))
        self.declare_kept()
        super().phase(phase)

    def declare_kept(self) -> None:
        for expr in worth_keeping(self.passes) if self.settings.keep else ():
            self.let(self.fits, "fits")
            self.kept[expr] = self.alloc(Tile(f"kept_{noun(expr)}", expr.dtype, (KEPT,), "stack"))

    def is_vector(self, expr: Expr) -> bool:
        return self.lanes.varies(expr.axes)

    @property
    def accumulator_shape(self) -> tuple[Index, ...]:
        return (TILE if self.across else UNROLL,)

    def each_slot(self) -> AbstractContextManager[None]:
        return self.inside(k.VectorFor(self.lanes, _TILE.index, _TILE_END.index, LANES))

    def each_row(self) -> AbstractContextManager[None]:
        return self.each_slot() if self.across and not self.has_one_slot else nullcontext()

    def leader(self, *conditions: Expr | None) -> AbstractContextManager[None]:
        return self.when(all_of(*conditions))

    def partial_index(self, split: Axis) -> Index:
        """Those of one row, or of one vector of rows, lie together."""
        row = flatten([axis.index for axis in self.outer], [axis.extent for axis in self.outer])
        if self.across:
            axis, width = self.lanes.axis, self.settings.lanes
            row = row * ceil_div(axis.extent, width) + axis.index // width
        return row * SPLITS.index + split.index

    def store_rows(self, stores: Sequence[Store], phase: Phase) -> None:
        with self.leader(compare(SPLIT, "==", 0) if phase.shared else None), self.each_row():
            self.store_all(self.streamed(stores) if self.across else stores)

    def streamed(self, stores: Sequence[Store]) -> list[Store]:
        return [
            replace(store, streamed=bool(self.settings.stream) and self.lanes.stride(store.offset) == 1)
            for store in stores
        ]

    def each_element(self, current: Pass, accumulators: Accumulators, carries: Carries) -> None:
        with self.element_loops(current):
            # The pass that reduces a scan's splits reads as the scan's own does.
            number = self.passes.index(current) if current in self.passes else 0
            if self.settings.prefetch:
                self.prefetch(number)
            self.open_windows([load for load in current.loads if not self.has(load)])
            for expr, tile in self.kept.items():
                if expr in current.expressions:
                    self.keep(expr, tile, any(expr in each.expressions for each in self.passes[:number]))
            self.add(*(k.Scan(scan, self.own(tile)) for scan, tile in carries.items()))
            self.add(
                *(k.Accumulate(tile.at(SLOT), reduction.streamed) for reduction, tile in accumulators.items())
            )
            self.store_all(self.streamed(current.stores))

    @contextmanager
    def element_loops(self, current: Pass) -> Iterator[None]:
        lane = self.lanes.axis
        serial = [axis for axis in self.kernel.columns if axis != lane]
        with ExitStack() as nest:
            for depth, axis in enumerate(serial, 1):
                # Unrolled, each column has a load of its own, which a stride prefetcher can follow.
                unroll = self.settings.unroll if self.across and depth == len(serial) else 1
                nest.enter_context(self.inside(k.For((k.Range(axis, *self.bounds(axis)),), unroll=unroll)))
                self.hoist(current.roots, self.lanes.with_markers({*serial[depth:], EVERY_COLUMN, lane}))
            if not self.across and self.settings.lanes >= _CODES // 2:
                self.tabulate(current.roots)
            starts = (
                span(store.buffer, store.offset.substitute({lane: ZERO}))
                for store in self.streamed(current.stores)
                if store.streamed
            )
            along = k.VectorFor(self.lanes, *self.bounds(lane), LANES, UNROLL, next(starts, None))
            nest.enter_context(self.each_row() if self.across else self.inside(along))
            yield

    def tabulate(self, roots: Sequence[Expr]) -> None:
        """A group's 4-bit weights have 16 values. Those are computed once, and each weight is a shuffle."""
        code, tables = Variable("code", Index.of(_CODES), small=True), dict[Expr, Tile]()
        for expr, nibble in nibble_functions(roots, self.is_vector).items():
            lowest, _ = interval(nibble) or (0, 0)
            rewriter = Rewriter({})
            rewriter.done = {e: e for e in walk([expr]) if not self.is_vector(e)}
            # Each value lies at its low four bits, which are all that a shuffle reads.
            position: Expr = IndexValue(DType.I32, (), code.index - lowest)
            for op, number in (("and", _CODES - 1), ("add", lowest)) if lowest else ():
                position = Apply(DType.I32, (position, Const(DType.I32, (), number)), op)
            rewriter.done[nibble] = Apply(nibble.dtype, (position,), "cast")
            value = rewriter.expr(expr)
            if sum(code in each.axes for each in walk([value])) < _WORTH_A_TABLE:
                continue
            if value not in tables:
                tables[value] = self.alloc(Tile("decoded", DType.F32, (code.extent,), "stack"))
                with self.inside(k.VectorFor(VectorAxis(code, False), ZERO, code.extent, LANES, ONE)):
                    self.add(k.Assign(tables[value].at(code), value))
            if isinstance(nibble, Apply) and nibble.op == "and" and interval(nibble.args[1]) == (15, 15):
                nibble = nibble.args[0]
            self.held[expr] = invocation(
                LOOK_UP, tables[value].at(), nibble, parameters=(code.extent,), dtype=DType.F32
            )

    def bounds(self, axis: Axis) -> tuple[Index, Index]:
        if axis == self.split_axis:
            return _FIRST.index, _LAST.index
        return (ZERO, axis.extent) if self.kernel.columns else (_TILE.index, _TILE_END.index)

    def open_windows(self, loads: Sequence[Load]) -> None:
        """Read each row of a stencil once, and make its elements by shuffling."""
        for window in windows_of(loads, self.lanes, 1, self.dims):
            bounds, shifts = window.bounds(self.lanes), [shift for _, shift in window.shifts]
            dtype, first, last = window.buffer.dtype, min(shifts), max(shifts)
            # One 64-bit mask must cover the window in the widest vectors.
            if (
                bounds
                and first < last
                and 0 < window.stride * 15 < 64 - last + first
                and dtype is not DType.BOOL
            ):
                tile = Tile(
                    f"{window.buffer.name}_row",
                    Window(dtype, LANES, window.stride, first, last),
                    vectors=True,
                )
                self.alloc(tile, window.span(bounds))
                self.held.update({load: tile.at(shift) for load, shift in window.shifts})

    def prefetch(self, number: int) -> None:
        """The second pass over a cached row fetches the next row; any other pass fetches ahead of itself."""
        kernel, settings = self.kernel, self.settings
        is_cached = (
            len(self.passes) > 1 and kernel.rows and not (self.across or settings.tasks or settings.online)
        )
        if is_cached and number != 1:
            return
        large, own = streams(kernel, self.dims), {*kernel.rows, *kernel.columns}
        loads = [
            load
            for load in self.passes[0 if is_cached else number].loads
            if load in large and load.offset.axes <= own
        ]
        for window in windows_of(loads, self.lanes, 1, self.dims)[-_MOST_PREFETCHES:]:
            load = window.shifts[-1][0]
            axis, steps = (kernel.rows[-1], settings.tile) if is_cached else self.columns_ahead(load)
            source = span(load.buffer, load.offset.substitute({axis: axis.index + steps} if axis else {}))
            for line in range(0, window.stride * settings.lanes * load.buffer.dtype.size, _LINE_BYTES):
                self.add(k.Prefetch(source, line + (0 if axis else _PREFETCH_BYTES)))

    def columns_ahead(self, load: Load) -> tuple[Axis | None, int]:
        """Across many columns: their axis, and how many of them make about a page."""
        if not self.across or self.kernel.row_length.at(self.dims) <= FEW_COLUMNS:
            return None, 0
        axis = self.kernel.columns[-1]
        apart = (load.offset.stride(axis) or ZERO).at(self.dims) * load.buffer.dtype.size
        return axis, max(1, _PREFETCH_BYTES // abs(apart)) if apart else 1

    def kept_offset(self) -> Index:
        columns = self.kernel.columns
        return flatten([axis.index for axis in columns], [axis.extent for axis in columns])

    def keep(self, expr: Expr, kept: Tile, is_filled: bool) -> None:
        place = kept.at(self.kept_offset())
        if not is_filled:
            self.add(k.If(self.fits, (k.Assign(place, self.let(expr)),)))
            return
        value = self.alloc(Tile(noun(expr), expr.dtype, vectors=True)).at()
        with self.block() as computed:
            self.add(k.Assign(value, expr))
        self.add(k.If(self.fits, (k.Assign(value, place),), tuple(computed)), k.Let(expr, value))


class _RowTiles(CpuRows):
    """Short rows take each pass in tiles of `TILE`, so no pass waits for the reduction just before it."""

    @property
    def within_tile(self) -> Index:
        return self.outer[-1].index - _TOP.index

    def outer_ranges(self) -> list[k.Range]:
        return [*map(k.over, self.outer[:-1]), k.Range(_TOP, ZERO, self.outer[-1].extent, TILE)]

    def kept_offset(self) -> Index:
        return self.within_tile * self.kernel.row_length + super().kept_offset()

    def phase(self, phase: Phase) -> None:
        self.define(_BOTTOM, smaller(_TOP.index + TILE, self.outer[-1].extent))
        self.declare_kept()
        each_row = k.For((k.Range(self.outer[-1], _TOP.index, _BOTTOM.index),))
        for current in phase.passes:
            results = {
                reduction: self.alloc(Tile(noun(reduction), reduction.dtype, (TILE,)))
                for reduction in current.reductions
            }
            self.held.update({reduction: tile.at(self.within_tile) for reduction, tile in results.items()})
            with self.inside(each_row):
                accumulators = self.walk(current)
                for reduction, tile in results.items():
                    self.add(k.Assign(tile.at(self.within_tile), self.result(reduction, accumulators)))
        with self.inside(each_row):
            self.store_all([store for store in self.kernel.stores if not store.along_row])


class _Transposing(CpuRows):
    """Some loads are dense along another axis than the stores. A task takes a tile of `CHUNK` elements a
    side, and first copies those loads into cache, transposed."""

    def __init__(self, kernel: RowKernel, settings: CpuSettings, dims: Dims) -> None:
        super().__init__(kernel, settings, dims)
        self.dense, self.loads = transposed_loads(kernel, dims)

    def outer_ranges(self) -> list[k.Range]:
        others = [k.over(axis) for axis in self.outer if axis != self.dense]
        return [*others, k.Range(_TOP, ZERO, self.dense.extent, CHUNK)]

    def phase(self, phase: Phase) -> None:
        top, left, lane = _TOP.index, _TILE.index, self.lanes.axis
        bottom = self.define(_BOTTOM, smaller(top + CHUNK, self.dense.extent))
        for load in self.loads:
            # The padding spreads the rows over the cache.
            shape = CHUNK, CHUNK + _LINE_BYTES // load.buffer.dtype.size
            tile = self.alloc(Tile(f"{load.buffer.name}_transposed", load.buffer.dtype, shape, "stack"))
            corner = span(load.buffer, load.offset.substitute({self.dense: top, lane: left}))
            stride = self.lanes.step(load.offset) or ZERO
            self.add(k.Transpose(tile, corner, stride, _TILE_END.index - left, bottom - top))
            self.held[load] = tile.at(self.dense.index - top, lane.index - left)
        with self.inside(k.For((k.Range(self.dense, top, bottom),))):
            super().phase(phase)
