"""The IR: every tensor is one of a few primitives over other tensors.

Arithmetic never happens in a half or an fp8 type: those are loaded, cast and stored, and multiplied by the
contractions. Booleans and integers keep their width, so they wrap as PyTorch's do.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from kernwright.compiler.ir.index import Axis, Index, Shape, position, product
from kernwright.dtypes import DType
from kernwright.errors import SourceLine
from kernwright.problem.model import Constraint, Problem

Number = bool | int | float
# "m2" is the sum of squared deviations from the mean; its input should lie around zero.
ReduceKind = Literal["sum", "prod", "max", "min", "argmax", "argmin", "m2"]
# What a check looks at: a tensor's values, its values as indices, or only scalars and dims.
CheckKind = Literal["value", "index", "scalar"]
Combine = Literal["sum", "prod", "max", "min"]

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
TRANSCENDENTAL = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logistic", "pow", "erf", "erfc", "lgamma"}
    | {
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    }
)
# Each primitive rounds once, "multiply_add" too where the hardware fuses it, and no two are ever fused.
# "div" truncates integers, "fmod" is its remainder; "floor_div" and "mod" are Python's.
MAP_OPS = (
    COMPARISONS
    | TRANSCENDENTAL
    | {"add", "sub", "mul", "multiply_add", "div", "floor_div", "mod", "fmod"}
    | {"maximum", "minimum", "copysign", "neg", "abs", "sqrt", "rsqrt", "floor", "ceil", "trunc", "round"}
    | {"and", "or", "xor", "not", "shift_left", "shift_right", "philox", "where", "cast", "bitcast"}
)

_current_line: ContextVar[SourceLine | None] = ContextVar("line", default=None)


@contextmanager
def from_line(line: SourceLine | None) -> Iterator[None]:
    """Nodes made inside remember this line of the user's."""
    token = _current_line.set(line)
    try:
        yield
    finally:
        _current_line.reset(token)


def places(shape: Shape) -> tuple[Index, ...]:
    """The coordinates of an element, as a node's own index expressions name them."""
    return tuple(position(f"@{axis}", size) for axis, size in enumerate(shape))


def bind(shape: Shape, coordinates: Iterable[Index]) -> dict[Axis, Index]:
    """The substitution that reads a node of this shape at these coordinates."""
    return {Axis(f"@{i}", size): at for i, (size, at) in enumerate(zip(shape, coordinates, strict=True))}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    shape: Shape
    dtype: DType
    inputs: tuple[Node, ...]
    line: SourceLine | None = field(default_factory=_current_line.get, kw_only=True)

    @cached_property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    name: str
    is_written: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Alias(Input):
    """The memory of an input that is never written, as elements of another type that are no larger."""


@dataclass(frozen=True, eq=False, repr=False)
class Table(Node):
    """A tensor that the reference spells out, flat."""

    values: tuple[Number, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Fill(Node):
    """One value everywhere: a number, or the scalar parameter of that name."""

    value: Number | str


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """An expression of the element's coordinates and the dims, as a value."""

    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Mask(Node):
    """True where none of the `conditions` is negative."""

    conditions: tuple[Index, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    op: str


@dataclass(frozen=True)
class BitField:
    """`width` bits of a byte from `shift` on, XORed with `flip`. Only a whole byte is signed."""

    shift: int
    width: int
    flip: int


@dataclass(frozen=True, eq=False, repr=False)
class ByteDots(Map):
    """A sum of products of `count` neighbouring bytes. Its inputs are views of the first of each.

    The first input has the weights. Each of its `fields` is multiplied by one further input, which is int8.
    """

    count: int
    fields: tuple[BitField, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Kept(Map):
    """A cast, perhaps to the same type, that gets a buffer: its readers want its elements in this order."""


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """`inputs[0]` at `coordinates`, or `fill` where one of the `conditions` is negative.

    A gather has further inputs, of the view's shape. Each gives the value of one of the `lookups`, which
    the coordinates may use; a value outside that axis's extent is an error at run time.
    """

    coordinates: tuple[Index, ...]
    conditions: tuple[Index, ...] = ()
    fill: Number = 0
    lookups: tuple[Axis, ...] = ()

    def source_at(self, at: Iterable[Index]) -> tuple[Index, ...]:
        """The coordinates in `inputs[0]` of its element at these."""
        here = bind(self.shape, at)
        return tuple(coordinate.substitute(here) for coordinate in self.coordinates)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Reduces `axes` to size 1. A `window` is short enough to be one element's own loop."""

    kind: ReduceKind
    axes: tuple[int, ...]
    window: bool = False

    @property
    def length(self) -> Index:
        return product(self.inputs[0].shape[axis] for axis in self.axes)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    kind: Combine
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """`inputs[0]`, with each element of `inputs[1]` stored or combined at `coordinates`.

    The coordinates are over the shape of `inputs[1]`; the last inputs feed the `lookups`, as in a `View`.
    Without lookups, no two elements go to one place. If it `is_masked`, `inputs[2]` says which ones go.
    Of those that go to one place any may stay, or if it `keeps_last`, the last.
    """

    coordinates: tuple[Index, ...]
    lookups: tuple[Axis, ...] = ()
    combine: Combine | None = None
    is_masked: bool = False
    keeps_last: bool = False

    @property
    def values(self) -> Node:
        return self.inputs[1]

    @property
    def is_slice(self) -> bool:
        return not self.lookups and self.combine is None and not self.is_masked


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Node):
    """The first `shape[-1]` positions of a stable sort along the last axis. NaN is the largest value."""

    descending: bool


@dataclass(frozen=True, eq=False, repr=False)
class Crossing(Sort):
    """Where in sorted order a running sum first passes each row's threshold, or with `or_equal` reaches it.

    The inputs are the keys, the thresholds and the terms, which are not negative. Without terms, each is 1.
    A row's four results are the place, and the positions of the elements at that place, at the first and at
    the last. The place is the row's length if no sum passes, and -1 if a term or the threshold is NaN.
    """

    or_equal: bool


@dataclass(frozen=True, eq=False, repr=False)
class Contract(Node):
    """Sums of products. The result has the type of the operands or of the sums, and is rounded once."""

    @property
    def operand_type(self) -> DType:
        return self.inputs[0].dtype

    @property
    def accumulator_type(self) -> DType:
        if self.operand_type.size >= 4:
            return self.operand_type
        return DType.F32 if self.operand_type.is_float else DType.I32


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Contract):
    """[..., M, K] times [..., K, N], with equal leading dims.

    One that `is_coarse` may sum as fp8 tensor cores do, where its operands turn out to be scaled fp8.
    """

    is_coarse: bool = field(default=False, kw_only=True)


# The products that share a scale in a `BlockScaled`.
SCALED_DEPTH = 128


@dataclass(frozen=True, eq=False, repr=False)
class BlockScaled(Matmul):
    """Two more inputs scale its operands, in blocks of so many `lines` by `SCALED_DEPTH`."""

    lines: tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Grouped(Contract):
    """A matmul for each group of a ragged axis. `inputs[2]` has the positions at which the groups end.

    [M, K] times [G, K, N] has ragged rows, and gives [M, N]. Rows after the last group are undefined.
    [M, K] times [K, N] has a ragged sum, and gives [G, M, N]. With `lines`, it is as a `BlockScaled`.
    """

    lines: tuple[int, int] | None = None

    @property
    def has_ragged_rows(self) -> bool:
        return self.rank == 2


# The most that a `Grouping` can have.
MOST_GROUPS = 4095


@dataclass(frozen=True, eq=False, repr=False)
class Grouping(Node):
    """A stable sort of keys into `count` groups: the order, its inverse and the groups' ends, in one vector.

    The keys -1 and `count` come last, in no group. Any other outside the groups is an error at run time.
    """

    count: Index


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Contract):
    """An image and a weight in PyTorch's layouts; no bias."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: Index
    transposed: bool


@dataclass(frozen=True, eq=False, repr=False)
class Check(Node):
    """An error at run time unless its one input, a single integer, is 0. Nothing reads its value."""

    cause: str
    kind: CheckKind


def lookups_of(node: Node) -> list[tuple[Axis, Node]]:
    """Each lookup of a gather or a scatter, with the input that feeds it."""
    lookups = node.lookups if isinstance(node, View | Scatter) else ()
    return list(zip(lookups, node.inputs[len(node.inputs) - len(lookups) :], strict=True))


def topological(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """Every node that the roots need, each after its inputs. Those of the `ends` are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs) if node not in ends)
    return order


@dataclass(frozen=True)
class Graph:
    """A completed problem, and the value of each tensor that it writes, by name.

    `checks` are where PyTorch raises on a value. `rewrites` says where the graph computes by other algebra
    than the reference. `equal_sizes` are pairs such as `H` and `G * (H // G)`, which the constraints equate.
    With a `general` graph, this one serves only the dims that meet its `special` conditions.
    """

    problem: Problem
    outputs: dict[str, Node]
    checks: tuple[Node, ...] = ()
    rewrites: tuple[str, ...] = ()
    equal_sizes: tuple[tuple[Index, Index], ...] = ()
    general: Graph | None = None
    special: tuple[Constraint, ...] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        return topological([*self.checks, *self.outputs.values()])
