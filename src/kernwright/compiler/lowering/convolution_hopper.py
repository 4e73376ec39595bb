"""A convolution on Hopper. `preludes/convolution_hopper.h` has the pipeline; the epilogue is lowered here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from kernwright.compiler.ir import hopper as h
from kernwright.compiler.ir import kernel as k
from kernwright.compiler.ir.atoms import Operation
from kernwright.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    ceil_div,
    flatten,
    nonnegative,
    power_of_two_at_least,
    product,
    smaller,
)
from kernwright.compiler.ir.scalar import Apply, Buffer, Const, Expr, Load, cost_of
from kernwright.compiler.ir.steps import Step, Store
from kernwright.compiler.ir.tile_matmul import FilterAxis, TileConvolution
from kernwright.compiler.ir.tiles import (
    BLOCK,
    BLOCKS,
    THREAD,
    Constant,
    Invocation,
    Parameter,
    Structure,
    Tile,
    Variable,
    compare,
    invocation,
    span,
)
from kernwright.compiler.lowering.builder import Builder
from kernwright.compiler.lowering.contraction_space import ContractionSettings
from kernwright.compiler.lowering.gpu import either, narrow_indices
from kernwright.compiler.lowering.matmul import sums_in
from kernwright.compiler.passes.epilogues import NewName
from kernwright.compiler.passes.operands import CHUNK_BYTES, row_kernel
from kernwright.dtypes import DType
from kernwright.problem.model import Dims

_PANEL, _SPLIT_SCALE = 16, 8192.0
# The packed filters whose chunks fill one line of the cache.
_STRIP = 8
# Patches pass through L1, which gets what shared memory leaves of 256 KB.
_ROOMY_BYTES = 195 << 10
_MOST_STAGES = 8
# What the memory moves in addition for a sector that is written in two parts, as measured on an H100.
_SECTOR_BYTES, TORN_BYTES = 32, 220
_UNROLL = Constant("UNROLL")
_JOBS, _PRODUCE, _SUM = (Operation(name, name, 90) for name in ("job_count", "produce", "sum_tile"))
_GROUP, _FIRST, _STAGE = (Operation(name, name, 90) for name in ("group", "first_channel", "stage_panel"))
_FIND, _HAS, _MEND = (Operation(name, name, 90) for name in ("find_items", "has_items", "mend_sums"))
_IMAGE, _PIXEL, _OWN_SUM = (Operation(name, name, 90) for name in ("item_image", "item_pixel", "item_sum"))


class Box(NamedTuple):
    """A tile takes a `run` of the positions in each of its planes."""

    planes: int
    rows: int
    columns: int
    run: int


@dataclass(frozen=True)
class Patches:
    """What follows from the knobs. The names are the header's, and so are the sizes."""

    spatial: tuple[FilterAxis, ...]
    dtype: DType
    parts: int
    settings: ContractionSettings
    planes: int
    height: int
    width: int
    inputs: int
    outputs: int
    row_length: int

    @staticmethod
    def of(step: TileConvolution, settings: ContractionSettings, dims: Dims) -> Patches:
        depth, height, width = (-(-axis.output.at(dims) // axis.phases) for axis in step.spatial)
        planes = step.batch[0].extent.at(dims) * depth
        sizes = planes, height, width, step.inputs.at(dims), step.m.extent.at(dims)
        return Patches(
            step.spatial, step.dtype, step.parts, settings, *sizes, step.spatial[2].output.at(dims)
        )

    @property
    def slabs(self) -> int:
        return self.settings.own_columns // 2

    @property
    def consumers(self) -> int:
        return self.settings.columns // (h.WGMMA_ROWS * self.slabs)

    @property
    def words(self) -> int:
        return self.settings.depth * self.dtype.size // 4

    @property
    def results(self) -> int:
        return 16 * self.slabs * self.spatial[2].phases * self.settings.own_rows

    @property
    def items(self) -> int:
        """The outputs of one channel that a lane stores."""
        return -(-self.results // 32)

    @property
    def turns(self) -> int:
        return self.spatial[0].phases * self.spatial[1].phases // self.settings.own_rows

    @property
    def sums(self) -> int:
        return self.results * self.settings.rows // 32 * (3 if self.parts > 1 else 1)

    @property
    def quads(self) -> int:
        return self.spatial[2].taps * self.words // 4 + (self.words == 4)

    @property
    def filter_bytes(self) -> int:
        return self.quads * self.parts * self.settings.rows * CHUNK_BYTES

    def count_of(self, box: Box) -> int:
        down = -(-self.height * box.columns // box.run)
        return -(-self.planes // box.planes) * down * -(-self.width // box.columns)

    def pixels_of(self, box: Box) -> int:
        return box.planes * self.spatial[1].reach(box.rows) * self.spatial[2].reach(box.columns)

    def torn_sectors(self, box: Box) -> int:
        """In one channel of a box: where a run of outputs ends within a sector that is filled much later."""
        (z, y, x), sector = self.spatial, _SECTOR_BYTES // self.dtype.size
        is_whole = box.columns >= self.width
        if self.row_length % sector == 0 and (is_whole or box.columns * x.phases % sector == 0):
            return 0
        is_one_run = is_whole and self.settings.own_rows == y.phases
        return z.phases * box.planes * (1 if is_one_run else -(-box.run // box.columns) * y.phases)

    @cached_property
    def box(self) -> Box:
        """Few boxes, with small halos and long runs of outputs. Costs are cycles for an output channel."""
        (z, y, x), size = self.spatial, self.dtype.size
        outputs = min(self.outputs, self.settings.rows)
        products = z.taps * y.taps * x.taps * self.inputs * size * (2 * self.parts - 1) / 3000
        position = max(products, z.phases * y.phases * x.phases * size / 16)
        pixel = z.taps * self.inputs * self.turns / z.phases / (24 * outputs)

        def cost(box: Box) -> float:
            own = self.settings.columns * position + self.pixels_of(box) * pixel
            return self.count_of(box) * (own + self.torn_sectors(box) * TORN_BYTES / 12)

        return min(_boxes(self.planes, self.height, self.width, self.settings.columns), key=cost)

    @property
    def pixels(self) -> int:
        return self.pixels_of(self.box)

    @property
    def patch_bytes(self) -> int:
        step = self.spatial[2].stride // self.spatial[2].phases
        return 4 * self.words * ((self.pixels + 32) // 32 * 32 + (8 * step % 32 if step % 4 else 1))

    def shared_bytes(self, patches: int, filters: int) -> int:
        panels = self.consumers * h.WARPGROUP_WARPS * _PANEL * (self.results + 4) * 4
        return patches * (self.patch_bytes + 16) + filters * (self.filter_bytes + 16) + panels + 128

    @cached_property
    def stages(self) -> tuple[int, int]:
        """Of patches and of filters. The rings grow in turn, so that both reach equally far ahead."""
        patches, filters, rows = (
            2,
            2,
            -(-self.spatial[1].taps * self.settings.own_rows // self.spatial[1].phases),
        )
        while True:
            wants_patch = patches * rows <= filters or filters == _MOST_STAGES
            options = [(patches + 1, filters), (patches, filters + 1)][:: 1 if wants_patch else -1]
            limit = _ROOMY_BYTES if filters > 2 else h.SHARED_BYTES
            fitting = [o for o in options if max(o) <= _MOST_STAGES and self.shared_bytes(*o) <= limit]
            if not fitting:
                return patches, filters
            patches, filters = fitting[0]

    @property
    def registers(self) -> tuple[int, int]:
        """Of a producer's thread and a consumer's. Halves wait in the producer's."""
        if self.dtype.is_half:
            return {2: (104, 200), 3: (104, 136), 4: (96, 96)}[self.consumers]
        return {2: (56, 224), 3: (56, 152), 4: (32, 112)}[self.consumers]

    @property
    def fits(self) -> bool:
        if self.settings.columns % (h.WGMMA_ROWS * self.slabs) or not 2 <= self.consumers <= 4:
            return False
        operands = self.slabs * (8 * self.parts + 2)
        return (
            self.results <= 128
            and self.sums + operands + (20 if self.consumers < 4 else 26) <= self.registers[1]
            and self.shared_bytes(*self.stages) <= h.SHARED_BYTES
        )


@cache
def _boxes(planes: int, height: int, width: int, most: int) -> list[Box]:
    """Those of at most so many positions that divide the image evenly, or at multiples of a sector."""

    def parts(size: int, limit: int) -> list[int]:
        counts = range(-(-size // limit), -(-size // limit) + 8)
        even = {-(-size // count) for count in counts}
        return sorted(
            even
            | {part for each in even for unit in (8, 16) if (part := each + -each % unit) <= min(size, limit)}
        )

    widths = {*parts(width, most), *parts(width, 64)}
    whole = [
        Box(min(planes, most // (rows * columns)), rows, columns, rows * columns)
        for columns in sorted(widths)
        for rows in parts(height, most // columns)
    ]
    # A run that may start anywhere in a row leaves no position idle, and needs a row more.
    return whole + [
        Box(1, (most - 2) // columns + 2, columns, most) for columns in sorted(widths) if most % columns
    ]


def _weight(step: TileConvolution, output: Index, channel: Index, taps: list[Index]) -> Load:
    position = flatten([channel, *taps], [step.inputs, *(Index.of(axis.taps) for axis in step.spatial)])
    (load,) = step.left.parts
    assert isinstance(load, Load)
    # The channel may lie past the end, so it must not meet a division.
    start = load.offset.substitute({step.m: output, step.k: ZERO})
    count = product(Index.of(axis.taps) for axis in step.spatial)
    between = step.m.extent * count if step.spatial[2].transposed else count
    return replace(load, offset=start + channel * between + (position - channel * count))


def with_packed_filters(
    step: TileConvolution, settings: ContractionSettings, dims: Dims, new_name: NewName
) -> list[Step]:
    """A step before it lays the filters out as wgmma reads them, with zeros past their ends."""
    patches, (z, y, x), each = Patches.of(step, settings, dims), step.spatial, CHUNK_BYTES // step.dtype.size
    extents: dict[str, Index | int] = {
        "tile": ceil_div(step.m.extent, settings.rows),
        "z": z.taps,
        "chunk": ceil_div(step.inputs, settings.depth),
        "y": y.taps,
        "x": x.taps + (patches.words == 4),
        "quad": patches.words // 4,
        "part": step.parts,
        "strip": settings.rows // _STRIP,
        "line": _STRIP,
        "element": each,
    }
    axes: dict[str, Axis] = {name: Variable(name, Index.of(extent)) for name, extent in extents.items()}
    at = {name: axis.index if axis.extent != 1 else ZERO for name, axis in axes.items()}
    output = at["tile"] * settings.rows + at["strip"] * _STRIP + at["line"]
    channel = at["chunk"] * settings.depth + at["quad"] * each + at["element"]
    conditions = (step.m.extent - 1 - output, step.inputs - 1 - channel, x.taps - 1 - at["x"])
    value: Expr = replace(
        _weight(step, output, channel, [at[name] for name in "zyx"]),
        conditions=tuple(each for each in conditions if not nonnegative(each)),
    )
    if step.parts > 1:
        value = Apply(DType.F32, (value, Const(DType.F32, (), _SPLIT_SCALE)), "mul")
    high = Apply(DType.F32, (value,), "round_to_tf32") if step.dtype is DType.F32 else value
    parts = [high, Apply(DType.F32, (value, high), "sub")][: step.parts]
    order = [*step.batch[1:], *axes.values()]
    shape = [axis.extent for axis in order]
    offset = flatten([axis.index if axis.extent != 1 else ZERO for axis in order], shape)
    weights = step.left.parts[0]
    assert isinstance(weights, Load)
    packed = Buffer(new_name(f"{weights.buffer.name}_packed"), step.dtype, product(shape), "workspace")
    stores = [
        Store(packed, offset.substitute({axes["part"]: Index.of(number)}), part)
        for number, part in enumerate(parts)
    ]
    # A block takes all the taps of a few filters, so that it reads whole sectors as well as writing them.
    walked = ("tile", "chunk", "strip", "quad", "z", "y", "x", "line", "element")
    rows = [axis for axis in (*step.batch[1:], *map(axes.__getitem__, walked)) if axis.extent != 1]
    packing = row_kernel(new_name(f"run_pack_{weights.buffer.name}"), rows, [], stores, dims)
    return [replace(packing, lines=step.lines[:1]), replace(step, packed=packed)]


def epilogue_instructions(step: TileConvolution) -> int:
    """For each output."""
    own = [expr for expr in step.epilogue if step.m in expr.axes]
    return 4 + sum(cost_of(e.op) if isinstance(e, Apply) else 2 for e in own if isinstance(e, Apply | Load))


def _tiling(patches: Patches) -> Structure:
    numbers = {
        "PARTS": patches.parts,
        "OUTPUTS": patches.settings.rows,
        "TOGETHER": patches.settings.own_rows,
        "CONSUMERS": patches.consumers,
        "SLABS": patches.slabs,
        **dict(zip(("PLANES", "ROWS", "COLUMNS", "RUN"), patches.box, strict=True)),
        "WORDS": patches.words,
        **dict(zip(("PATCH_STAGES", "FILTER_STAGES"), patches.stages, strict=True)),
    }
    axes = (
        Structure("FilterAxis", (*map(Index.of, (a.taps, a.stride, a.padding, a.dilation)), a.transposed))
        for a in patches.spatial
    )
    parameters: tuple[Parameter, ...] = (patches.dtype, *map(Index.of, numbers.values()), *axes)
    return Structure("PatchConvolution", parameters, ("", *numbers, "Z", "Y", "X"))


def lower_convolution(step: TileConvolution, settings: ContractionSettings, dims: Dims) -> k.Procedure:
    patches, own = Patches.of(step, settings, dims), Builder()
    tiling, warps = _tiling(patches), patches.consumers * h.WARPGROUP_WARPS
    shape = Tile("convolution", tiling)
    stages = own.alloc(Tile("stages", Structure("Stages", within=tiling), space="shared", offset=0))
    with own.when(compare(THREAD, "==", 0)):
        own.invoke(h.INIT, on=stages)
    own.invoke(h.PUBLISH_BARRIERS, parameters=(ONE,))
    assert step.packed
    with own.inside(k.Role("The producer", warps, h.WARPGROUP_WARPS, patches.registers[0])):
        own.invoke(_PRODUCE, stages.at(), span(step.packed, ZERO), on=shape)
    with own.inside(k.Role("The consumers", 0, warps, patches.registers[1])):
        tile = Tile("tile", Structure("Consumer", within=tiling))
        own.add(k.Alloc(tile, arguments=(shape.at(), stages.at())))
        job, jobs = Variable("job", small=True), Variable("jobs", small=True)
        own.invoke(_JOBS, on=shape, result=jobs)
        turn = Variable("turn", Index.of(patches.turns), small=True)
        each_job = k.For((k.Range(job, BLOCK.index, jobs.index, BLOCKS.index),))
        with own.inside(each_job), own.inside(k.For((k.over(turn),), "rolled")):
            own.invoke(_SUM, job, turn, on=tile)
            _finish_tile(own, step, patches, tile)
    function = k.Function(
        "kernel",
        tuple(own.statements),
        template=(_UNROLL,),
        threads=(patches.consumers + 1) * h.WARPGROUP,
        shared_bytes=patches.shared_bytes(*patches.stages),
        tiles=(shape,),
        persistent=True,
    )
    (image,), (z, y, x) = step.rights[0].parts, step.spatial
    assert isinstance(image, Load)
    sizes = (
        (step.batch[0].extent, step.inputs, step.m.extent),
        (product(axis.extent for axis in step.batch[1:]), ZERO, ZERO),
        (z.input, y.input, x.input),
        (z.output, y.output, x.output),
    )
    is_narrow, tests = narrow_indices([buffer.size for buffer in step.buffers], dims)
    unroll = (_PANEL if epilogue_instructions(step) < 24 else _PANEL // 2) // power_of_two_at_least(
        patches.items
    )

    def launch(unroll: int, narrow: bool) -> k.Block:
        blocks = tuple(axis.extent for axis in step.axes)
        return (k.Launch(function, {_UNROLL: Index.of(unroll)}, blocks, has_32_bit_indices=narrow),)

    chosen = either(tests, launch(unroll, is_narrow), launch(1, False))
    return k.Procedure((k.Describe(shape, image.buffer, ZERO, sizes), *chosen))


def _finish_tile(own: Builder, step: TileConvolution, patches: Patches, tile: Tile) -> None:
    """A warp's lanes are neighbouring pixels. It goes through a panel's channels, and stores each whole."""
    first, channel, count = (Variable(name, small=True) for name in ("first_channel", "own", "channels"))
    panel = Variable("panel", Index.of(patches.settings.rows // _PANEL), small=True)
    item = Variable("item", Index.of(patches.items), small=True)
    own.invoke(_FIRST, on=tile, result=first)
    for group in step.batch[1:]:
        _name(own, group, invocation(_GROUP, on=tile))
    own.invoke(_FIND, on=tile)

    @contextmanager
    def each_item() -> Iterator[None]:
        with own.unrolled(item):
            _name(own, step.batch[0], invocation(_IMAGE, item, on=tile))
            _name(own, step.n, invocation(_PIXEL, item, on=tile))
            yield

    with own.inside(k.For((k.over(panel),), "rolled")):
        own.invoke(_STAGE, panel, on=tile)
        start = first.index + panel.index * _PANEL
        own.define(count, smaller(step.m.extent - start, Index.of(_PANEL)))
        with own.when(invocation(_HAS, on=tile, dtype=DType.BOOL)):
            if step.parts > 1:
                weights, *beside = (
                    _weight(step, start + down, Index.of(across), [ZERO] * 3)
                    for down, across in ((0, 0), (1, 0), (0, 1))
                )
                strides = (each.offset - weights.offset for each in beside)
                own.invoke(_MEND, count, span(weights.buffer, weights.offset), *strides, on=tile)
            with own.inside(k.For((k.Range(channel, ZERO, count.index),), unroll=_UNROLL.index)):
                own.define(step.m, start + channel.index)
                values = {
                    store: own.alloc(Tile(f"{store.buffer.name}_values", store.value.dtype, (item.extent,)))
                    for store in step.stores
                }
                # An item may be there twice, so all are read before the first is stored.
                with each_item():
                    for sums in sums_in([store.value for store in step.stores]):
                        own.add(
                            k.Let(sums, invocation(_OWN_SUM, item, channel, on=tile, dtype=DType.F32), "sum")
                        )
                    own.add(*(k.Assign(array.at(item), store.value) for store, array in values.items()))
                with each_item():
                    own.add(*(replace(store, value=array.at(item)) for store, array in values.items()))


def _name(own: Builder, axis: Axis, integer: Invocation) -> None:
    assert isinstance(axis, Variable)
    own.add(k.Invoke(integer, axis))
