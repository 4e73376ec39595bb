"""A matmul in which every warp loads and multiplies: by `mma.sync`, MFMA or packed dot products.

A block sums one tile, and each warp a part of that. The operands pass through a ring of stages.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernwright.compiler.ir import kernel as k
from kernwright.compiler.ir.atoms import CP_ASYNC, LDMATRIX, LDMATRIX_TRANSPOSED, LOAD_HALVES, MmaAtom
from kernwright.compiler.ir.index import ZERO, Axis, Index, product
from kernwright.compiler.ir.scalar import Apply, Const, Load
from kernwright.compiler.ir.tile_matmul import LOW_SCALE, TileMatmul
from kernwright.compiler.ir.tiles import BLOCK, THREAD, Fragment, Place, Tile, Variable, all_of, compare, span
from kernwright.compiler.lowering.contraction_space import ContractionSettings
from kernwright.compiler.lowering.matmul import (
    DEPTH,
    FIRST_COLUMN,
    FIRST_ROW,
    IS_DIRECT,
    STAGES,
    MatmulLowering,
    PatchLoader,
    Side,
    stage_bytes,
)
from kernwright.compiler.lowering.matmul_epilogue import SLAB_ROWS, Epilogue, staging_bytes
from kernwright.compiler.lowering.ragged import end_of
from kernwright.dtypes import DType
from kernwright.problem.model import Dims

# Every NVIDIA GPU that has the atom can give a block this much, and the larger ones two blocks.
_SHARED_BYTES, _AMD_SHARED_BYTES = 96 << 10, 64 << 10
_MOST_STAGES = 4
_ZERO = Const(DType.F32, (), 0.0)


def stages_of(atom: MmaAtom, settings: ContractionSettings, parts: int) -> int:
    """Without asynchronous copies, more than two gain nothing."""
    size = stage_bytes(settings, parts)
    return min(_SHARED_BYTES // size, _MOST_STAGES) if atom.capability else min(_AMD_SHARED_BYTES // size, 2)


def warp_tile(atom: MmaAtom, settings: ContractionSettings) -> tuple[int, int]:
    across = atom.shape[1] // atom.run
    return settings.own_rows * atom.lanes // across, settings.own_columns * across


def lower_multistage(
    step: TileMatmul, settings: ContractionSettings, dims: Dims, atom: MmaAtom
) -> k.Procedure:
    lowering = _Multistage(step, settings, dims, atom)
    body, template = tuple(lowering.statements), lowering.template
    function = k.Function("kernel", body, lowering.constants, template, lowering.threads)
    return lowering.dispatch(replace(function, shared_bytes=lowering.shared_bytes))


class _Multistage(MatmulLowering):
    def __init__(self, step: TileMatmul, settings: ContractionSettings, dims: Dims, atom: MmaAtom) -> None:
        self.has_async_copies = bool(atom.capability)
        super().__init__(step, settings, dims, atom, stages_of(atom, settings, len(step.left.parts)))
        self.threads = settings.rows * settings.columns // (settings.own_rows * settings.own_columns)
        (height, width), warps = warp_tile(atom, settings), self.threads // atom.lanes
        self.own_width = width // len(step.rights)
        jobs = product(self.count_tiles())
        if self.row_tiles:
            self.add(k.If(compare(BLOCK, ">=", jobs), (k.Exit("function"),)))
        self.find_tile(BLOCK.index)
        self.define(self.lane, THREAD.index % atom.lanes)
        warp, in_a_row = (
            self.define(Variable("own_warp", small=True), THREAD.index // atom.lanes),
            settings.columns // width,
        )
        self.top = self.define(Variable("warp_row", small=True), warp // in_a_row * height)
        self.left = self.define(Variable("warp_column", small=True), warp % in_a_row * self.own_width)
        self.slab = Variable("slab", Index.of(height // SLAB_ROWS), small=True)
        self.blocks = width // atom.shape[1]
        sums = Tile("sums", step.sums_type, (self.slab.extent, Index.of(self.blocks * atom.registers[2])))
        self.alloc(sums, _ZERO)
        small = self.alloc(replace(sums, name="small"), _ZERO) if self.parts > 1 else None

        own_steps = self.steps if self.has_ragged_sum else None
        turn, stage = (
            Variable("step") if own_steps else Variable("step", self.steps),
            Variable("stage", small=True),
        )
        with self.block() as produce:
            self.produce(stage, self.first_k + turn.index * DEPTH)
        with self.inside(k.Pipeline(turn, stage, STAGES, tuple(produce), steps=own_steps)):
            if small:
                self.add(k.Comment("Tensor cores round towards zero, so the large terms are added outside."))
                large = self.alloc(replace(sums, name="large"), _ZERO)
                self.multiply(stage, [(large, 0, 0), (small, 1, 0), (small, 0, 1)])
                self.add_to(sums, large)
            else:
                self.multiply(stage, [(sums, 0, 0)])
        if small:
            self.add_to(sums, small, 1 / LOW_SCALE)

        # The ring is free by now.
        epilogue = Epilogue(self, sums, SLAB_ROWS, self.own_width)
        staged = epilogue.staging(warps, 0)
        self.shared_bytes = max(self.shared_bytes, warps * staging_bytes(step))
        if step.stores:
            self.alloc(staged)
        epilogue.begin(FIRST_ROW.index + self.top, FIRST_COLUMN.index + self.left, registers=32)
        epilogue.load_column_terms()
        epilogue.finish(staged, warp)

    def produce(self, stage: Axis, first_k: Index) -> None:
        for side in self.sides:
            for number, factor in enumerate(side.factors):
                if factor not in (*self.direct, *self.gathered, *self.patches):
                    self.load_by_threads(side, number, stage, first_k, THREAD.index, self.threads, 4)
                    continue
                with self.block() as in_chunks:
                    (self.decode if factor in self.patches else self.copy)(side, number, stage, first_k)
                with self.block() as by_elements, self.in_general_instance():
                    self.load_by_threads(side, number, stage, first_k, THREAD.index, self.threads, 2)
                self.add(k.If(IS_DIRECT, tuple(in_chunks), tuple(by_elements)))

    def decode(self, side: Side, number: int, stage: Axis, first_k: Index) -> None:
        loader = PatchLoader(self, side, number, THREAD.index, self.threads)
        loader.fetch(held := loader.registers("codes"), first_k)
        loader.decode(held, stage, first_k)

    def copy(self, side: Side, number: int, stage: Axis, first_k: Index) -> None:
        """A thread keeps its column of the stage. What lies outside the operand is zero."""
        step, width = self.matmul, CP_ASYNC.bytes // self.matmul.dtype.size
        rows, columns = side.stored(Index.of(side.width), Index.of(self.depth))
        axes = (side.line, step.k) if side.is_k_major else (step.k, side.line)
        firsts, across = side.stored(side.first.index, first_k), columns // width
        with self.unrolled(item := Variable("copy", rows * across // self.threads, small=True)):
            row = self.define(
                Variable("own_row", small=True),
                item.index * (Index.of(self.threads) // across) + THREAD.index // across,
            )
            column = self.define(Variable("own_column", small=True), THREAD.index % across * width)
            if side.factors[number] in self.gathered:
                has_row = self.clamped(axes[0], "row", firsts[0] + row)
            else:
                has_row = compare(self.define(axes[0], firsts[0] + row), "<", end_of(step, axes[0]))
            inside = all_of(has_row, compare(self.define(axes[1], firsts[1] + column), "<", axes[1].extent))
            line, depth = side.stored(row, column)
            for part, load in enumerate(side.factors[number].parts):
                assert isinstance(load, Load)
                source = replace(span(load.buffer, load.offset, inside), high=axes[1].extent - axes[1].index)
                self.add(
                    k.Copy(
                        side.at(stage, part, line + number * side.width, depth),
                        source,
                        CP_ASYNC,
                        Index.of(width),
                    )
                )

    def multiply(self, stage: Axis, terms: Sequence[tuple[Tile, int, int]]) -> None:
        """Each term adds the product of a part of `a` and a part of `b` to its sums."""
        atom, (a_side, b_side), slab = self.atom, self.sides, self.slab
        block = Variable("atom", Index.of(self.blocks), small=True)
        with self.unrolled(piece := Variable("slice", DEPTH // atom.shape[2], small=True)):
            a, b = (
                [self.fragments(side, part, stage, piece.index * atom.shape[2]) for part in range(self.parts)]
                for side in (a_side, b_side)
            )
            with self.unrolled(slab, block):
                for sums, left, right in terms:
                    at = (block.index // 2, block.index % 2) if atom.capability else (block.index,)
                    first = sums.at(slab, block.index * atom.registers[2])
                    self.add(k.Mma(atom, first, a[left].at(slab), b[right].at(*at)))

    def fragments(self, side: Side, part: int, stage: Axis, depth: Index) -> Tile:
        """The warp's share of a slice of the stage, 16 lines at a time."""
        atom, is_left = self.atom, side is self.sides[0]
        count = self.slab.extent if is_left else Index.of(self.blocks * atom.shape[1] // 16)
        group = Variable("group", count, small=True)
        line = self.top + group.index * 16
        if not is_left:
            in_a_product = self.own_width // 16
            line = self.left + group.index // in_a_product * side.width + group.index % in_a_product * 16
        pieces = Variable("piece", Index.of(1 if is_left else atom.b_pieces), small=True)
        element = Fragment(self.matmul.dtype, atom.registers[not is_left])
        name = side.name + ("_high", "_low")[part] * (self.parts > 1) + "_fragments"
        tile = self.alloc(Tile(name, element, (count,) if is_left else (count, pieces.extent)))
        corner_of = atom.a_corner if is_left else atom.b_corner
        with self.unrolled(group):
            if atom.capability:
                corner = corner_of(self.lane.index // 8, ZERO)
                row, column = side.stored(line + corner[0], depth + corner[1])
                source: Place = side.ring.at(*side.stage(stage, part).at, row + self.lane.index % 8, column)
                self.add(k.Copy(tile.at(group), source, LDMATRIX if side.is_k_major else LDMATRIX_TRANSPOSED))
                return tile
            with self.unrolled(pieces):
                corner = corner_of(self.lane.index, pieces.index)
                at = side.stored(line + corner[0], depth + corner[1])
                into = tile.at(group) if is_left else tile.at(group, pieces)
                self.invoke(
                    LOAD_HALVES, into, side.stage(stage, part), *at, parameters=(not side.is_k_major,)
                )
        return tile

    def add_to(self, sums: Tile, other: Tile, scale: float = 1.0) -> None:
        at = self.slab, Variable("number", sums.shape[1], small=True)
        args = (
            (sums.at(*at), other.at(*at))
            if scale == 1
            else (other.at(*at), Const(DType.F32, (), scale), sums.at(*at))
        )
        with self.unrolled(*at):
            self.add(k.Assign(sums.at(*at), Apply(DType.F32, args, "add" if scale == 1 else "multiply_add")))
