"""How a kernel finds its place along a ragged axis, by the structures of `preludes/groups.h`."""

from __future__ import annotations

from kernwright.compiler.ir.atoms import Operation
from kernwright.compiler.ir.index import ZERO, Axis, Index, smaller
from kernwright.compiler.ir.tile_matmul import TileMatmul
from kernwright.compiler.ir.tiles import Span, Structure, Tile, Variable, span
from kernwright.compiler.lowering.builder import Builder

START, END = (Variable(name, small=True) for name in ("group_start", "group_end"))
_INIT, _SEEK, _THROUGH = (Operation(n, n, 0, is_collective=True) for n in ("init", "seek", "tiles_through"))
_FIND, _FIRST, _LAST, TAKE = (Operation(name, name, 0) for name in ("find", "first", "last", "take"))


def end_of(step: TileMatmul, axis: Axis) -> Index:
    """The first position that does not belong to the current tile's matmul."""
    return END.index if axis == step.ragged else axis.extent


def most_tiles(step: TileMatmul, height: Index) -> Index:
    """However the rows are divided."""
    assert step.groups
    rows, groups = step.m.extent, step.batch[0].extent + step.groups.covers_rest
    return smaller(rows, (rows + groups * (height - 1)) // height)


def _ends(step: TileMatmul) -> Span:
    assert step.groups
    return span(step.groups.ends.buffer, step.groups.ends.offset.substitute({step.batch[0]: ZERO}))


def _define_bounds(own: Builder, of: Tile) -> None:
    own.invoke(_FIRST, on=of, result=START)
    own.invoke(_LAST, on=of, result=END)


def find_bounds(own: Builder, step: TileMatmul) -> None:
    """Defines `START` and `END` of the current group's sum."""
    bounds = own.alloc(Tile("bounds", Structure("GroupBounds")))
    own.invoke(_FIND, _ends(step), step.batch[0], step.k.extent, on=bounds)
    _define_bounds(own, bounds)


class RowTiles:
    """The tiles of `height` rows that cover the groups. There are `count`, and whole warps look them up."""

    def __init__(self, own: Builder, step: TileMatmul, height: Index) -> None:
        assert step.groups
        self.own, self.step, self.height = own, step, height
        self.tiles = own.alloc(
            Tile("group_tiles", Structure("GroupTiles", (height, step.groups.covers_rest)))
        )
        count = Variable("row_tiles", small=True)
        own.invoke(_INIT, _ends(step), step.batch[0].extent, step.m.extent, on=self.tiles, result=count)
        self.count = count.index

    def seek(self, tile: Index) -> tuple[Index, Index]:
        """Defines the tile's group, `START` and `END`. Gives the group's first tile, and how many it has."""
        own, group = self.own, self.step.batch[0]
        assert isinstance(group, Variable)
        own.invoke(_SEEK, tile, on=self.tiles, result=group)
        _define_bounds(own, self.tiles)
        own.invoke(_THROUGH, on=self.tiles, result=(through := Variable("tiles_through", small=True)))
        rows = own.define(Variable("group_rows", small=True), END.index - START.index)
        count = own.define(Variable("own_tiles", small=True), (rows + self.height - 1) // self.height)
        return own.define(Variable("first_tile", small=True), through.index - count), count
