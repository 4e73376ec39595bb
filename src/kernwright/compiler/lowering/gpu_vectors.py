"""What tuned GPU kernels share: a thread loads `ITEMS` vectors of `VEC` elements, then works on them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from kernwright.compiler.ir import kernel as k
from kernwright.compiler.ir import tiles as t
from kernwright.compiler.ir.hopper import AWAIT_EARLIER
from kernwright.compiler.ir.index import ZERO, Axis, Binary, Index, product, smaller
from kernwright.compiler.ir.kernel_walk import expressions_in, operands, roots_of, statements_in
from kernwright.compiler.ir.nouns import noun
from kernwright.compiler.ir.scalar import (
    EVERY_COLUMN,
    Apply,
    Buffer,
    Const,
    Expr,
    IndexValue,
    Inside,
    Load,
    Param,
    walk,
)
from kernwright.compiler.ir.steps import RowKernel, Store
from kernwright.compiler.ir.tiles import Constant, Place, Span, Tile, Variable, all_of, compare, span
from kernwright.compiler.lowering.access import Bounds, Window, lanes_for, streams, windows_of
from kernwright.compiler.lowering.gpu_space import GpuSettings
from kernwright.compiler.lowering.row_passes import Pass
from kernwright.compiler.lowering.rows import Accumulators, Carries, RowLowering
from kernwright.dtypes import DType
from kernwright.problem.model import Dims

VECTOR_WIDTH = Constant("VEC")
VEC = VECTOR_WIDTH.index
THREADS, ROWS, ITEMS = (Constant(name).index for name in ("THREADS", "ROWS", "ITEMS"))
# `i` counts a thread's vectors, and `j` the elements of one.
ITEM, LANE = Variable("i", ITEMS, small=True), Variable("j", VEC, small=True)
# A thread's number among those that share a row.
RANK = Variable("thread", small=True)
TILE, ELEMENT, FIRST, LAST, EDGE = map(Variable, ("tile", "element", "first", "last", "edge"))
_ON_HOST = frozenset({"add", "sub", "mul", "div", "neg", "pow", "sqrt", "exp", "log", "cast"})


def constants(**values: Index | int) -> dict[Constant, Index]:
    return {Constant(name): Index.of(value) for name, value in values.items()}


class GpuLowering(RowLowering):
    """Builds one kernel, and notes what its launcher must test before it picks the instance with vectors."""

    row_slot, rows_of_a_thread = LANE, VEC
    # Whether the grid can have far more threads than the tensors have elements.
    may_outnumber_elements = True

    def __init__(self, kernel: RowKernel, settings: GpuSettings, dims: Dims) -> None:
        super().__init__(lanes_for(kernel, dims, bool(settings.across_rows), bool(settings.peeled)))
        self.settings, self.dims = settings, dims
        self.walked = kernel.columns or kernel.rows
        self.length = product(axis.extent for axis in self.walked)
        self.windows = windows_of(kernel.loads, self.lanes, settings.vec, dims)
        self.loaded: dict[Window, Tile] = {}
        self.multiples: list[Index] = [] if settings.peeled else [self.lanes.axis.extent]
        self.packed: list[Buffer] = []
        self.constants = constants(THREADS=settings.threads, ROWS=settings.rows, ITEMS=settings.items)
        self.template: tuple[Constant, ...] = (VECTOR_WIDTH,)
        self.blocks: tuple[Index, ...] = ()

    def function(self, role: str) -> k.Function:
        body, threads = (*self.opening(), *self.statements), self.settings.threads * self.settings.rows
        return k.Function(
            role,
            body,
            self.constants,
            self.template,
            threads,
            dividers=_divisors(body, self.walked),
            uniforms=uniforms_of(body),
            starts_early=bool(self.settings.early),
        )

    def opening(self) -> k.Block:
        return (k.Invoke(t.invocation(AWAIT_EARLIER)),) * self.settings.early

    def launch(self, function: k.Function, arguments: Mapping[Constant, Index], is_narrow: bool) -> k.Launch:
        blocks = tuple(t.specialised(t.specialised(size, self.constants), arguments) for size in self.blocks)
        own = {constant: arguments[constant] for constant in function.template}
        return k.Launch(function, own, blocks, has_32_bit_indices=is_narrow)

    def each_lane(self) -> AbstractContextManager[None]:
        return self.unrolled(LANE, advances=self.lanes.axis)

    def item_position(self) -> Index:
        return TILE.index + (ITEM.index * THREADS + RANK.index) * VEC

    @contextmanager
    def each_item(self) -> Iterator[Expr | None]:
        """Gives the test that the item lies within the row."""
        with self.unrolled(ITEM):
            position, is_peeled = self.walked[0] if len(self.walked) == 1 else ELEMENT, self.settings.peeled
            self.define(position, self.item_position() + FIRST.index * is_peeled)
            yield compare(position, "<", LAST if is_peeled else self.length)

    @contextmanager
    def located(self, test: Expr | None) -> Iterator[None]:
        """Inside, an item that passes the test has its coordinates."""
        with self.when(test):
            self.locate()
            yield

    def locate(self) -> None:
        if len(self.walked) > 1:
            self.add(k.Unravel(self.walked, ELEMENT.index))

    def find_aligned_part(self) -> None:
        self.add(k.Comment("Whole, aligned vectors cover [first, last); the edges go element by element."))
        start = self.lanes.anchor.substitute({self.lanes.axis: ZERO})
        first = self.define(FIRST, smaller(-start % VEC, self.length))
        self.define(LAST, first + (self.length - first) // VEC * VEC)

    def edges(
        self, current: Pass, accumulators: Accumulators, threads: Index, stores_if: Expr | None
    ) -> None:
        first, last, edge = FIRST.index, LAST.index, EDGE.index
        with self.inside(k.For((k.Range(EDGE, RANK.index, first + self.length - last, threads),))):
            self.add(k.Define(self.lanes.axis, edge, compare(edge, "<", first), last + edge - first))
            for reduction, tile in accumulators.items():
                self.add(k.Accumulate(tile.at(), reduction.streamed, in_order=False))
            self.store_all(current.stores, stores_if)

    def needed(self, roots: Sequence[Expr]) -> list[Window]:
        wanted = set(self.invariants(roots, lambda expr: not isinstance(expr, Load)))
        return [window for window in self.windows if any(load in wanted for load, _ in window.shifts)]

    def declare_early(self, roots: Sequence[Expr]) -> tuple[list[Window], list[Window]]:
        """The large loads, which start for all items at once: new ones, and an earlier pass's."""
        large = streams(self.kernel, self.dims)
        early = [
            window
            for window in self.needed(roots)
            if any(load in large for load, _ in window.shifts) and EVERY_COLUMN not in window.base.axes
        ]
        fresh = [window for window in early if window not in self.loaded]
        for window in fresh:
            self.loaded[window] = self.registers_for(window, "items", (ITEMS,))
        return fresh, [window for window in early if window not in fresh]

    def load_early(self, windows: Sequence[Window], condition: Expr | None = None) -> None:
        if windows:
            with self.each_item() as test, self.located(all_of(condition, test)):
                self.add(*(k.Copy(self.loaded[window].at(ITEM), self.source(window)) for window in windows))

    def registers_for(self, window: Window, role: str, shape: tuple[Index, ...] = ()) -> Tile:
        self.packed.append(window.buffer)
        self.multiples += window.multiples(self.lanes)
        dtype, shifts = window.buffer.dtype, [shift for _, shift in window.shifts]
        element = (
            t.Pack(dtype, VEC)
            if window.is_plain
            else t.Window(dtype, VEC, window.stride, min(shifts), max(shifts))
        )
        return self.alloc(Tile(f"{window.buffer.name}_{role}", element, shape))

    def aligned_bounds(self, window: Window) -> Bounds | None:
        """Bounds that fall between vectors, so a whole vector is read or filled and no load is tested."""
        bounds = window.bounds(self.lanes)
        sides = [] if bounds is None else [side for side in (bounds.low, bounds.high) if side is not None]
        multiples = [size for side in sides for size in self.lanes.multiples(side)]
        if bounds is None or any(size.at(self.dims) % self.settings.vec for size in multiples):
            return None
        self.multiples += multiples
        return bounds

    def source(self, window: Window) -> Span:
        if bounds := self.aligned_bounds(window):
            return window.span(bounds)
        tests, lane = [], self.lanes.axis
        for condition in window.shifts[0][0].conditions:
            stride = self.lanes.stride(condition)
            if stride is not None and all(condition in load.conditions for load, _ in window.shifts):
                # The lane that is likeliest to meet it.
                tests.append(condition.substitute({lane: lane.index + VEC - 1}) if stride > 0 else condition)
        return span(window.buffer, window.base, Inside(DType.BOOL, (), tuple(tests)) if tests else None)

    def read_windows(self, roots: Sequence[Expr]) -> None:
        """To the end of the block, the loads under these roots read lane `j` from registers."""
        self.hoist(roots, self.lanes.with_markers({self.lanes.axis, EVERY_COLUMN}))
        for window in self.needed(roots):
            if window in self.loaded:
                registers = self.loaded[window].at(ITEM)
            else:
                registers = self.registers_for(window, "pack").at()
                self.add(k.Copy(registers, self.source(window)))
            for load, shift in window.shifts:
                element: Expr = registers.tile.at(*registers.at, LANE, *[shift] * (not window.is_plain))
                if load.conditions and self.aligned_bounds(window) is None:
                    test, fill = Inside(DType.BOOL, (), load.conditions), Const(load.dtype, (), load.fill)
                    element = Apply(load.dtype, (test, element, fill), "where")
                self.held[load] = element

    def elements(
        self, current: Pass, accumulators: Accumulators, carries: Carries, stores_if: Expr | None = None
    ) -> None:
        """The work on one vector. Its stores come last, since they may overwrite an input."""
        gathered = (
            [] if self.across else [value for reduction in current.reductions for value in reduction.streamed]
        )
        wishes = {value: f"{noun(value)}s" for value in gathered}
        wishes |= {store.value: f"{store.buffer.name}_values" for store in current.stores}
        self.read_windows(current.roots)
        arrays = {expr: self.alloc(Tile(wish, expr.dtype, (VEC,))) for expr, wish in wishes.items()}
        with self.each_lane():
            self.add(*(k.Scan(scan, self.own(tile)) for scan, tile in carries.items()))
            self.add(*(k.Assign(tile.at(LANE), expr) for expr, tile in arrays.items()))
            for reduction, tile in accumulators.items() if self.across else ():
                self.add(k.Accumulate(self.own(tile), reduction.streamed))
        for reduction, tile in () if self.across else accumulators.items():
            self.add(k.Accumulate(tile.at(), tuple(arrays[value].at() for value in reduction.streamed)))
        with self.when(stores_if):
            for store in current.stores:
                with self.when(store.when):
                    self.store_vector(store, arrays[store.value].at())

    def store_vector(self, store: Store, values: Place) -> None:
        stride = self.lanes.stride(store.offset)
        multiples = self.lanes.multiples(store.offset + (stride == -1))
        if stride in (1, -1) and not any(size.at(self.dims) % self.settings.vec for size in multiples):
            self.packed.append(store.buffer)
            self.multiples += multiples
            self.add(
                k.Copy(span(store.buffer, store.offset), values, "vector" if stride == 1 else "reversed")
            )
            return
        with self.each_lane():
            self.add(Store(store.buffer, store.offset, values.tile.at(LANE)))


def uniforms_of(body: k.Block) -> tuple[Expr, ...]:
    """Python's arithmetic on scalars, which is in double, and which no thread need repeat."""

    def is_for_host(expr: Expr) -> bool:
        if isinstance(expr, Apply):
            return (
                expr.op in _ON_HOST
                and expr.dtype.size >= 4
                and expr.dtype.is_float
                and all(map(is_for_host, expr.args))
            )
        return isinstance(expr, Const | Param | IndexValue) and not expr.axes

    found = walk((root for each in statements_in(body) for root in roots_of(each)), is_for_host)
    return tuple(
        expr
        for expr in found
        if is_for_host(expr)
        and any(isinstance(e, Apply) and e.op != "cast" and e.dtype is DType.F64 for e in walk([expr]))
    )


def _divisors(body: k.Block, walked: Collection[Axis]) -> tuple[Index, ...]:
    """The sizes that positions are divided by, and that the host knows but the C++ compiler does not."""
    statements = list(statements_in(body))
    sizes = [axis.extent for each in statements if isinstance(each, k.Unravel) for axis in each.axes[:0:-1]]
    indices = [part for each in statements for part in operands(each) if isinstance(part, Index)]
    indices += [index for expr in expressions_in(body) for index in expr.indices]
    for atom in (atom for index in indices for atom in index.atoms()):
        if isinstance(atom, Binary) and atom.op != "min" and atom.left.atom in walked:
            sizes.append(atom.right)
    return tuple(
        size
        for size in dict.fromkeys(sizes)
        if size.constant is None and not size.axes and not any(isinstance(a, Constant) for a in size.atoms())
    )
