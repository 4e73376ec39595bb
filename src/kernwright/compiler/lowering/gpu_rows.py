"""Tuned GPU kernels with reductions or scans: `THREADS` threads share each of a block's `ROWS` rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from kernwright.compiler.ir import kernel as k
from kernwright.compiler.ir.combiners import combiner
from kernwright.compiler.ir.hopper import PREFETCH_ROWS
from kernwright.compiler.ir.index import ONE, ZERO, Axis, Index, ceil_div, flatten
from kernwright.compiler.ir.nouns import noun
from kernwright.compiler.ir.scalar import Apply, Expr, Prefix
from kernwright.compiler.ir.steps import RowKernel, Store
from kernwright.compiler.ir.tiles import (
    BLOCK,
    GRID_SPLIT,
    THREAD,
    Constant,
    Flag,
    Switch,
    Tile,
    Variable,
    all_of,
    compare,
    invocation,
    span,
)
from kernwright.compiler.lowering.gpu_space import GpuSettings
from kernwright.compiler.lowering.gpu_vectors import (
    ITEM,
    ITEMS,
    LANE,
    RANK,
    ROWS,
    THREADS,
    TILE,
    VEC,
    VECTOR_WIDTH,
    GpuLowering,
)
from kernwright.compiler.lowering.row_passes import Pass, Phase
from kernwright.compiler.lowering.rows import PART, SPLIT, SPLITS, Accumulators, Carries
from kernwright.dtypes import DType
from kernwright.problem.model import Dims

# Whether the row fits the registers of its threads, and how many blocks then hold it.
RESIDENT, CLUSTER = Switch("RESIDENT"), Constant("CLUSTER")
_IS_RESIDENT = Flag(DType.BOOL, (), RESIDENT)
_ROW, _BOUNDS = Variable("row"), (Variable("split_start"), Variable("split_end"))


class GpuRows(GpuLowering):
    """One phase of a kernel. Across rows, a vector holds `VEC` rows."""

    def __init__(
        self,
        kernel: RowKernel,
        settings: GpuSettings,
        dims: Dims,
        phase: Phase,
        partials: Accumulators,
        fast_exp: bool,
    ) -> None:
        super().__init__(kernel, settings, dims)
        self.current, self.partials, self.fast_exp = phase, partials, fast_exp
        self.cluster = CLUSTER.index if settings.cluster > 1 else ONE
        # The threads that share a row.
        self.team = self.cluster * THREADS
        self.active: Expr | None = None
        self.template += (RESIDENT,) * settings.resident + (CLUSTER,) * (settings.cluster > 1)
        self.blocks = (ceil_div(kernel.row_count * self.cluster, ROWS * (VEC if self.across else 1)),)
        self.find_row()
        if settings.peeled and phase.passes:
            self.find_aligned_part()
        self.phase(phase)

    def function(self, role: str) -> k.Function:
        function = replace(
            super().function(role), cluster=self.cluster, given=(SPLITS,) * bool(self.partials)
        )
        # With a position for each item, a block would take over half the registers, and so be alone.
        is_ranking = self.across and any(each.kind.startswith("arg") for each in self.kernel.reductions)
        return replace(function, least_resident=2) if is_ranking and function.threads == 512 else function

    def opening(self) -> k.Block:
        kernel, axes = self.kernel, (*self.kernel.rows, *self.kernel.columns)
        dense = flatten([axis.index for axis in axes], [axis.extent for axis in axes])
        is_fetched = self.settings.early and kernel.rows and not self.across
        matrices = [load.buffer for load in kernel.loads if is_fetched and load.offset == dense]
        sizes = kernel.row_count * kernel.row_length, ROWS * kernel.row_length
        fetches = (
            invocation(PREFETCH_ROWS, span(m, ZERO), *sizes) for m in matrices if m.storage == "argument"
        )
        return (*map(k.Invoke, fetches), *super().opening())

    def launch(self, function: k.Function, arguments: Mapping[Constant, Index], is_narrow: bool) -> k.Launch:
        if self.across and not self.current.passes:
            # Merging partial accumulators moves little, so it wants many threads more than wide accesses.
            arguments = {**arguments, VECTOR_WIDTH: ONE}
        launch = super().launch(function, arguments, is_narrow)
        return replace(launch, splits=SPLITS.index) if self.current.shared else launch

    def find_row(self) -> None:
        thread, block, has_several = THREAD.index, BLOCK.index, self.settings.rows > 1
        if self.across:
            rank, row = thread // ROWS, (block * ROWS + thread % ROWS) * VEC
        elif has_several:
            rank, row = thread % THREADS, block * ROWS + thread // THREADS
        else:
            rank, row = block % self.cluster * THREADS + thread, block // self.cluster
        self.define(RANK, rank)
        if self.current.shared:
            self.define(SPLIT, GRID_SPLIT.index)
        # A block with one row always has one to work on.
        if has_several:
            self.add(
                k.Comment(
                    "Threads past the last row repeat the first, so that they still reach every barrier."
                )
            )
            own = self.define(Variable("own_row"), row)
            self.active = self.let(compare(own, "<", self.kernel.row_count), "active")
            row = own
        if self.kernel.rows or self.partials:
            self.add(k.Define(_ROW, row, self.active), k.Unravel(self.kernel.rows, _ROW.index))

    def each_row(self) -> AbstractContextManager[None]:
        return self.each_lane() if self.across else nullcontext()

    def leader(self, *conditions: Expr | None) -> AbstractContextManager[None]:
        return self.when(all_of(self.active, compare(RANK, "==", 0), *conditions))

    @property
    def is_first_split(self) -> Expr | None:
        return compare(SPLIT, "==", 0) if self.current.shared else None

    def partial_index(self, split: Axis) -> Index:
        if self.across:
            return split.index * self.kernel.row_count + _ROW.index + LANE.index
        return _ROW.index * SPLITS.index + split.index

    def partial_range(self, count: Index) -> k.Range:
        return k.Range(PART, RANK.index, count, THREADS)

    def reduce(self, accumulators: Accumulators) -> None:
        places = tuple(map(self.own, accumulators.values()))
        spacing = ROWS if self.across else ONE
        # Two accumulators travel together, which halves the barriers.
        for first in range(0, len(places), 2):
            with self.each_row():
                self.add(
                    k.ReduceTile(places[first : first + 2], THREADS, spacing, THREADS * ROWS, self.cluster)
                )

    def store_rows(self, stores: Sequence[Store], phase: Phase) -> None:
        with self.leader(self.is_first_split):
            if self.across:
                self.elements(Pass((), tuple(stores)), {}, {})
            else:
                self.store_all(stores)

    def item_position(self) -> Index:
        return TILE.index + (ITEM.index * self.team + RANK.index) * (ONE if self.across else VEC)

    def each_element(self, current: Pass, accumulators: Accumulators, carries: Carries) -> None:
        fresh, again = self.declare_early(current.roots)
        with self.tiles():
            self.load_early(fresh)
            self.load_early(
                again, Apply(DType.BOOL, (_IS_RESIDENT,), "not") if self.settings.resident else None
            )
            with self.each_item() as test:
                for scan, carry in () if self.across else carries.items():
                    self.scan_threads(scan, carry, test)
                with self.located(test):
                    self.elements(current, accumulators, carries if self.across else {}, self.active)
        if self.settings.peeled:
            with self.when(self.is_first_split):
                self.edges(current, accumulators, self.team, self.active)

    @contextmanager
    def tiles(self) -> Iterator[None]:
        start, stop, step = ZERO, self.length, self.team * ITEMS * (ONE if self.across else VEC)
        if self.current.shared and self.kernel.scans:
            self.add(k.Partition(_BOUNDS, stop, step, SPLIT.index, SPLITS.index))
            start, stop = (bound.index for bound in _BOUNDS)
        elif self.current.shared:
            start, step = SPLIT.index * step, SPLITS.index * step
        with self.inside(k.For((k.Range(TILE, start, stop, step),))):
            yield
            if self.settings.resident:
                self.add(k.If(_IS_RESIDENT, (k.Exit("loop"),)))

    def scan_threads(self, scan: Prefix, carry: Tile, test: Expr | None) -> None:
        neutral = combiner(scan.kind, scan.dtype, scan.dtype).neutral
        values = self.alloc(Tile(noun(scan), scan.dtype, (VEC,)))
        with self.each_lane():
            self.add(k.Assign(values.at(LANE), neutral))
        with self.located(test):
            self.read_windows(scan.args)
            with self.each_lane():
                self.add(k.Assign(values.at(LANE), scan.args[0]))
        self.add(k.ScanTile(values.at(), carry.at(), THREADS, THREADS * ROWS))
        self.held[scan] = values.at(LANE)
