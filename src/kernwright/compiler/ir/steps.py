"""The steps of a program. Each runs after the one before it, and they meet only in buffers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

from kernwright.compiler.ir.graph import Combine, Convolution, Matmul
from kernwright.compiler.ir.index import Axis, Index, Shape, product
from kernwright.compiler.ir.scalar import (
    Buffer,
    Expr,
    Failure,
    Load,
    Prefix,
    Reduction,
    Rewriter,
    find,
    lookups_in,
    walk,
)
from kernwright.errors import SourceLine


@dataclass(frozen=True)
class Store:
    """A store with a `combine` adds to what is there, or the like, and several may hit one element.

    A `streamed` one bypasses the cache. One with a condition happens only `when` that holds.
    """

    buffer: Buffer
    offset: Index
    value: Expr
    along_row: bool = False
    combine: Combine | None = None
    streamed: bool = False
    when: Expr | None = None

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.value, *lookups_in([self.offset]), *filter(None, [self.when]))


@dataclass(frozen=True, kw_only=True)
class Step:
    name: str
    lines: tuple[SourceLine, ...] = ()

    @property
    def reads(self) -> tuple[Buffer, ...]:
        raise NotImplementedError

    @property
    def writes(self) -> tuple[Buffer, ...]:
        raise NotImplementedError

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys([*(b for b in self.reads if b not in self.writes), *self.writes]))

    def renamed(self, buffers: Mapping[Buffer, Buffer]) -> Step:
        raise NotImplementedError

    @cached_property
    def form(self) -> Hashable:
        """Equal for steps that do the same to their `buffers`, as a network's layers do."""
        numbered = {
            buffer: Buffer(f"@{n}", buffer.dtype, buffer.size, "workspace")
            for n, buffer in enumerate(self.buffers)
        }
        return replace(self.renamed(numbered), name="", lines=()).key()

    def key(self) -> Hashable:
        """What compares equal where two steps are the same."""
        return self


@dataclass(frozen=True)
class RowKernel(Step):
    """Independent `rows`, each with reductions and scans over the `columns`. Elementwise work has none.

    If it `scatters`, it writes only a part of some buffer, whose other elements stay.
    """

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    stores: tuple[Store, ...]
    scatters: bool = False

    @cached_property
    def expressions(self) -> list[Expr]:
        return walk(root for store in self.stores for root in store.roots)

    @cached_property
    def loads(self) -> list[Load]:
        return [expr for expr in self.expressions if isinstance(expr, Load)]

    @property
    def reductions(self) -> list[Reduction]:
        return [expr for expr in self.expressions if isinstance(expr, Reduction)]

    @property
    def scans(self) -> bool:
        return bool(find(Prefix, self.expressions))

    @property
    def may_collide(self) -> bool:
        """Whether several of its stores may hit one element."""
        return any(store.combine or lookups_in([store.offset]) for store in self.stores)

    @property
    def checks_scalars(self) -> bool:
        """Then it reads no tensor, and its result is only a status."""
        return any(isinstance(s.value, Failure) and s.value.kind == "scalar" for s in self.stores)

    @property
    def indices(self) -> list[Index]:
        return [store.offset for store in self.stores] + [i for e in self.expressions for i in e.indices]

    @property
    def row_count(self) -> Index:
        return product(axis.extent for axis in self.rows)

    @property
    def row_length(self) -> Index:
        return product(axis.extent for axis in self.columns)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.buffer for load in self.loads))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    def rewritten(self, rewriter: Rewriter) -> RowKernel:
        def moved(store: Store) -> Store:
            offset, value = rewriter.index(store.offset), rewriter.expr(store.value)
            return replace(store, offset=offset, value=value, when=store.when and rewriter.expr(store.when))

        return replace(self, stores=tuple(map(moved, self.stores)))

    def renamed(self, buffers: Mapping[Buffer, Buffer]) -> RowKernel:
        def rename(expr: Expr) -> Expr:
            return (
                replace(expr, buffer=buffers.get(expr.buffer, expr.buffer))
                if isinstance(expr, Load)
                else expr
            )

        stores = self.rewritten(Rewriter({}, rename)).stores
        return replace(self, stores=tuple(replace(s, buffer=buffers.get(s.buffer, s.buffer)) for s in stores))


@dataclass(frozen=True)
class SideBySide(Step):
    """Elementwise kernels in one launch. None touches a buffer that another writes."""

    members: tuple[RowKernel, ...]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for member in self.members for buffer in member.reads))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for member in self.members for buffer in member.writes)

    def renamed(self, buffers: Mapping[Buffer, Buffer]) -> SideBySide:
        return replace(self, members=tuple(member.renamed(buffers) for member in self.members))

    def key(self) -> Hashable:
        return tuple(replace(member, name="", lines=()) for member in self.members)


@dataclass(frozen=True)
class Operand:
    """A strided tensor in a buffer. A dim of size 1 has stride 0."""

    buffer: Buffer
    start: Index
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Contraction(Step):
    """A matrix product or a convolution, written contiguously to `result`.

    A convolution's operands are contiguous. A matrix has stride 1, or size 1, in one of its last two dims.
    """

    node: Matmul | Convolution
    left: Operand
    right: Operand
    result: Buffer
    scales: tuple[Operand, ...] = ()

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.left.buffer, self.right.buffer, *(each.buffer for each in self.scales)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result,)

    def renamed(self, buffers: Mapping[Buffer, Buffer]) -> Contraction:
        operands = (self.left, self.right, *self.scales)
        left, right, *scales = (replace(o, buffer=buffers.get(o.buffer, o.buffer)) for o in operands)
        result = buffers.get(self.result, self.result)
        return replace(self, left=left, right=right, result=result, scales=tuple(scales))

    def key(self) -> Hashable:
        settings = [getattr(self.node, f.name) for f in fields(self.node) if f.name not in ("inputs", "line")]
        return self.left, self.right, self.result, self.scales, *settings


@dataclass(frozen=True, kw_only=True)
class GroupedContraction(Contraction):
    """Its `node` is the batch of all groups' matmuls, each of which covers only its part of the ragged axis.

    With ragged rows they share one matrix of results.
    """

    ends: Operand
    has_ragged_rows: bool

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (*super().reads, self.ends.buffer)

    def renamed(self, buffers: Mapping[Buffer, Buffer]) -> Contraction:
        step = super().renamed(buffers)
        assert isinstance(step, GroupedContraction)
        return replace(step, ends=replace(self.ends, buffer=buffers.get(self.ends.buffer, self.ends.buffer)))

    def key(self) -> Hashable:
        return super().key(), self.ends, self.has_ragged_rows


@dataclass(frozen=True)
class Sorting(Step):
    """For each of `rows` contiguous rows of `length` keys, the first `count` positions in sorted order."""

    keys: Buffer
    result: Buffer
    rows: Index
    length: Index
    count: Index
    descending: bool

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.keys,)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result,)

    def renamed(self, buffers: Mapping[Buffer, Buffer]) -> Sorting:
        return replace(
            self, keys=buffers.get(self.keys, self.keys), result=buffers.get(self.result, self.result)
        )


@dataclass(frozen=True)
class Selecting(Sorting):
    """The graph's `Crossing`."""

    or_equal: bool
    thresholds: Buffer
    weights: Buffer | None = None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(filter(None, (self.keys, self.thresholds, self.weights))))

    def renamed(self, buffers: Mapping[Buffer, Buffer]) -> Sorting:
        step = super().renamed(buffers)
        assert isinstance(step, Selecting)
        weights = self.weights and buffers.get(self.weights, self.weights)
        return replace(step, thresholds=buffers.get(self.thresholds, self.thresholds), weights=weights)


@dataclass(frozen=True)
class CountingSort(Sorting):
    """The graph's `Grouping`, of one row of keys into `count` groups."""
