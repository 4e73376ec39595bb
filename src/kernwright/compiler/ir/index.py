"""Sizes and offsets: integer polynomials over dims, loop axes and floor divisions.

Every `Index` is kept in one canonical form, so `==` decides whether two accesses are the same. The
simplifier knows that a dim is at least 1 and that an axis lies within its extent. Where it cannot
prove something, it leaves the division in place: that costs speed and never correctness.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, Literal


class Atom:
    """A factor that polynomial arithmetic does not look into."""

    @cached_property
    def key(self) -> str:
        return self.describe()

    def describe(self) -> str:
        raise NotImplementedError

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset()

    @property
    def index(self) -> Index:
        return Index({(self,): 1})

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __repr__(self) -> str:
        return self.key


@dataclass(frozen=True, eq=False, repr=False)
class Dim(Atom):
    """A run-time dim, divided by a `unit` that the constraints say it is a multiple of."""

    name: str
    unit: int = 1
    # What it is never below, if anything.
    least: ClassVar[int | None] = 1

    def at(self, dims: Mapping[str, int]) -> int:
        return dims[self.name] // self.unit

    def describe(self) -> str:
        return self.name if self.unit == 1 else f"({self.name}/{self.unit})"


class Natural(Dim):
    """An integer argument that may be 0."""

    least = 0

    def describe(self) -> str:
        return f"{super().describe()}>=0"


class Signed(Dim):
    """An integer argument of either sign."""

    least = None

    def describe(self) -> str:
        return f"+-{super().describe()}"


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Atom):
    """A variable that takes the values 0 to `extent` - 1."""

    name: str
    extent: Index

    def describe(self) -> str:
        return f"{self.name}<{self.extent}>"

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset({self})


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Atom):
    """Floor division or its remainder by a positive size, or the smaller of two values."""

    op: Literal["//", "%", "min"]
    left: Index
    right: Index

    def describe(self) -> str:
        return f"(({self.left}) {self.op} ({self.right}))"

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.left.axes | self.right.axes


Monomial = tuple[Atom, ...]


def _order(monomial: Monomial) -> tuple[int, tuple[str, ...]]:
    return -len(monomial), tuple(atom.key for atom in monomial)


def _product(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.key))


class Index:
    """An immutable sum of integer multiples of monomials, highest degree first."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = tuple(sorted(((m, c) for m, c in terms.items() if c), key=lambda t: _order(t[0])))
        self._hash = hash(self.terms)

    @staticmethod
    def of(value: Index | int) -> Index:
        return value if isinstance(value, Index) else Index({(): value})

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Index) and self.terms == other.terms

    def __repr__(self) -> str:
        parts = [
            "*".join([str(factor)] * (factor != 1 or not monomial) + [atom.key for atom in monomial])
            for monomial, factor in self.terms
        ]
        return " + ".join(parts).replace("+ -", "- ") or "0"

    def __add__(self, other: Index | int) -> Index:
        terms = dict(self.terms)
        for monomial, factor in Index.of(other).terms:
            terms[monomial] = terms.get(monomial, 0) + factor
        return Index(terms)

    def __mul__(self, other: Index | int) -> Index:
        terms: dict[Monomial, int] = {}
        for right, right_factor in Index.of(other).terms:
            for left, left_factor in self.terms:
                monomial = _product(left + right)
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return Index(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index | int) -> Index:
        return _divide(self, Index.of(divisor))[0]

    def __mod__(self, divisor: Index | int) -> Index:
        return _divide(self, Index.of(divisor))[1]

    @cached_property
    def constant(self) -> int | None:
        return None if any(monomial for monomial, _ in self.terms) else self.constant_term

    @property
    def constant_term(self) -> int:
        return self.terms[-1][1] if self.terms and not self.terms[-1][0] else 0

    @property
    def atom(self) -> Atom | None:
        """The atom that this index is, if it is nothing more."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and len(self.terms[0][0]) == 1:
            return self.terms[0][0][0]
        return None

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for monomial, _ in self.terms for atom in monomial for axis in atom.axes)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside divisions too."""
        for monomial, _ in self.terms:
            for atom in monomial:
                yield atom
                if isinstance(atom, Binary):
                    yield from atom.left.atoms()
                    yield from atom.right.atoms()

    def rewrite(self, replace: Callable[[Atom], Index | None]) -> Index:
        """Replace atoms, all at once, and simplify again."""
        total = ZERO
        for monomial, factor in self.terms:
            term = Index.of(factor)
            for atom in monomial:
                value = replace(atom)
                if value is None and isinstance(atom, Binary):
                    value = _BINARY[atom.op](atom.left.rewrite(replace), atom.right.rewrite(replace))
                term = term * (atom.index if value is None else value)
            total = total + term
        return total

    def substitute(self, values: Mapping[Axis, Index]) -> Index:
        if self.axes.isdisjoint(values):
            return self
        return self.rewrite(lambda atom: values.get(atom) if isinstance(atom, Axis) else None)

    def at(self, dims: Mapping[str, int]) -> int:
        """The value of a size."""
        return sum(factor * math.prod(_atom_at(a, dims) for a in monomial) for monomial, factor in self.terms)

    def stride(self, axis: Axis) -> Index | None:
        """How much one step along `axis` adds, or None where the steps differ."""
        terms: dict[Monomial, int] = {}
        for monomial, factor in self.terms:
            if any(axis in atom.axes for atom in monomial):
                rest = tuple(atom for atom in monomial if atom != axis)
                if len(rest) != len(monomial) - 1 or any(axis in atom.axes for atom in rest):
                    return None
                terms[rest] = factor
        return Index(terms)

    def by_axes(self) -> dict[Monomial, Index]:
        """The terms grouped by their part that varies in a loop, each with its size-only factor."""
        groups: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, factor in self.terms:
            varying = tuple(atom for atom in monomial if atom.axes)
            groups.setdefault(varying, {})[tuple(atom for atom in monomial if not atom.axes)] = factor
        return {varying: Index(terms) for varying, terms in groups.items()}


ZERO = Index({})
ONE = Index.of(1)
Shape = tuple[Index, ...]


def product(sizes: Iterable[Index]) -> Index:
    return math.prod(sizes, start=ONE)


def ceil_div(size: Index, divisor: Index | int) -> Index:
    return (size + divisor - 1) // divisor


def power_of_two_at_least(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def smaller(a: Index, b: Index) -> Index:
    if nonnegative(b - a):
        return a
    if nonnegative(a - b):
        return b
    return Binary("min", *sorted((a, b), key=repr)).index


def larger(a: Index, b: Index) -> Index:
    return -smaller(-a, -b)


_BINARY: dict[str, Callable[[Index, Index], Index]] = {
    "//": Index.__floordiv__,
    "%": Index.__mod__,
    "min": smaller,
}


def _atom_at(atom: Atom, dims: Mapping[str, int]) -> int:
    if isinstance(atom, Dim):
        return atom.at(dims)
    assert isinstance(atom, Binary), f"{atom} is not a size"
    left, right = atom.left.at(dims), atom.right.at(dims)
    return min(left, right) if atom.op == "min" else left % right if atom.op == "%" else left // right


@lru_cache(maxsize=1 << 16)
def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """Polynomial division that leaves nothing over, or None."""
    if not divisor.terms:
        return None
    lead, lead_factor = divisor.terms[0]
    quotient = ZERO
    while dividend.terms:
        monomial, factor = dividend.terms[0]
        if factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        term = Index({_product((Counter(monomial) - Counter(lead)).elements()): factor // lead_factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _size_floor(atom: Atom) -> int | None:
    """A constant that a size atom is never below."""
    if isinstance(atom, Dim):
        return atom.least
    assert isinstance(atom, Binary)
    if atom.op == "%":
        return 0
    for floor in (1, 0):
        if atom.op == "//" and _size_nonnegative(atom.left - atom.right * floor):
            return floor
        if (
            atom.op == "min"
            and _size_nonnegative(atom.left - floor)
            and _size_nonnegative(atom.right - floor)
        ):
            return floor
    return None


@lru_cache(maxsize=1 << 16)
def _size_nonnegative(size: Index) -> bool:
    floors = {atom: _size_floor(atom) for monomial, _ in size.terms for atom in monomial}
    if None not in floors.values():
        shifted = size.rewrite(lambda atom: atom.index + (floors[atom] or 0))
        if all(factor >= 0 for _, factor in shifted.terms):
            return True
    for monomial, factor in size.terms:
        atom = monomial[0] if len(monomial) == 1 else None
        if factor < 0 and isinstance(atom, Binary):
            rest = size - atom.index * factor
            if atom.op == "//" and atom.right.constant:
                return _size_nonnegative(rest * atom.right + atom.left * factor)
            ceilings = {"%": [atom.right - 1], "min": [atom.left, atom.right], "//": []}[atom.op]
            return any(_size_nonnegative(rest + ceiling * factor) for ceiling in ceilings)
    return False


def _positive_multiple(size: Index, extents: frozenset[Index]) -> bool:
    """Whether a size is not negative, given that `extents` are positive."""
    if _size_nonnegative(size):
        return True
    quotients = (exact_quotient(size, extent) for extent in extents if extent.constant is None)
    return any(q is not None and _positive_multiple(q, extents) for q in quotients)


def _atom_bounds(atom: Atom) -> tuple[Index, Index] | None:
    if isinstance(atom, Axis):
        return ZERO, atom.extent - 1
    assert isinstance(atom, Binary)
    if atom.op == "%":
        return ZERO, atom.right - 1
    left, right = bounds(atom.left), bounds(atom.right)
    if left is None or right is None:
        return None
    if atom.op == "//":
        return left[0] // atom.right, left[1] // atom.right
    return smaller(left[0], right[0]), smaller(left[1], right[1])


@lru_cache(maxsize=1 << 16)
def bounds(index: Index) -> tuple[Index, Index] | None:
    """Sizes that the index never goes below and above."""
    extents = frozenset(axis.extent for axis in index.axes)
    low = high = ZERO
    for varying, factor in index.by_axes().items():
        if not varying:
            low, high = low + factor, high + factor
            continue
        span = _atom_bounds(varying[0]) if len(varying) == 1 else None
        if span is None:
            return None
        if not _positive_multiple(factor, extents):
            if not _positive_multiple(-factor, extents):
                return None
            span = span[1], span[0]
        low, high = low + span[0] * factor, high + span[1] * factor
    return low, high


def nonnegative(index: Index) -> bool:
    """True only where it is proven."""
    span = bounds(index)
    return span is not None and _positive_multiple(span[0], frozenset(axis.extent for axis in index.axes))


def is_within_a_dim(size: Index, most: int, dim_sets: Sequence[Mapping[str, int]]) -> bool:
    """Whether it never exceeds one of its dims that is at most this in every set."""
    dims = (atom for atom in size.atoms() if isinstance(atom, Dim) and nonnegative(atom.index - size))
    return any(all(dim.at(each) <= most for each in dim_sets) for dim in dims)


def _split(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest` with dividend = whole * divisor + rest."""
    whole = ZERO
    for varying, factor in dividend.by_axes().items():
        quotient = exact_quotient(factor, divisor)
        if quotient is None and not varying:
            parts = (
                exact_quotient(Index({monomial: c}), divisor) for monomial, c in factor.terms if monomial
            )
            quotient = sum((part for part in parts if part is not None), ZERO)
            if divisor.constant:
                quotient += factor.constant_term // divisor.constant
            elif (just_short := exact_quotient(factor + 1, divisor)) is not None:
                quotient = just_short - 1
        if quotient is not None:
            whole += quotient * Index({varying: 1})
    return whole, dividend - whole * divisor


def _below(index: Index, limit: Index) -> bool:
    return nonnegative(index) and nonnegative(limit - 1 - index)


@lru_cache(maxsize=1 << 16)
def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor == 0:  # Only the coordinates of an empty tensor, which nothing reads.
        return ZERO, ZERO
    if _below(dividend, divisor):
        return ZERO, dividend
    whole, rest = _split(dividend, divisor)
    if _below(rest, divisor):
        return whole, rest
    inner = rest.atom
    if isinstance(inner, Binary) and inner.op == "//":
        return whole + inner.left // (inner.right * divisor), Binary("%", rest, divisor).index
    if isinstance(inner, Binary) and inner.op == "%":
        times = exact_quotient(inner.right, divisor)
        if times is not None:
            return whole + inner.left // divisor % times, inner.left % divisor
    # (unit * a + b) // (unit * n) is a // n when b < unit.
    for varying, unit in rest.by_axes().items():
        times = exact_quotient(divisor, unit) if varying and unit != 1 and _size_nonnegative(unit) else None
        if times is not None:
            coarse, fine = _split(rest, unit)
            if _below(fine, unit):
                return whole + coarse // times, coarse % times * unit + fine
    return whole + Binary("//", rest, divisor).index, Binary("%", rest, divisor).index


def _divisions(index: Index) -> set[Binary]:
    return {atom for atom in index.atoms() if isinstance(atom, Binary) and atom.axes}


@lru_cache(maxsize=1 << 16)
def recombine(index: Index) -> Index:
    """Undo splits: `n * (i // n) + i % n` is `i`."""
    divisions = _divisions(index)
    for atom in sorted(divisions, key=repr):
        if atom.op == "%":
            written_out = atom.left - atom.left // atom.right * atom.right
            candidate = index.rewrite({atom: written_out}.get)  # type: ignore[arg-type]
            if _divisions(candidate) < divisions - {atom} or _weight(candidate) < _weight(index) - 1:
                return recombine(candidate)
    return index


def count_divisions(index: Index) -> int:
    """As it would be printed, with each repeat."""
    return sum(isinstance(atom, Binary) and bool(atom.axes) for atom in index.atoms())


def _weight(index: Index) -> int:
    return len(_divisions(index))


def flatten(coordinates: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The offset of an element in a contiguous tensor."""
    offset = ZERO
    for coordinate, size in zip(coordinates, shape, strict=True):
        offset = offset * size + coordinate
    return recombine(offset)


def unflatten(offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(offset % size)
        offset = offset // size
    return (offset, *reversed(coordinates)) if shape else ()


def reshape_coordinates(coordinates: Sequence[Index], shape: Shape, other: Shape) -> tuple[Index, ...]:
    """Where an element lies when its tensor is read as `other`. Dims that both shapes share stay apart."""
    for cut in range(1, len(shape) + 1):
        for other_cut in range(1, len(other) + 1):
            whole = cut == len(shape) and other_cut == len(other)
            if not whole and product(shape[:cut]) == product(other[:other_cut]):
                head = unflatten(flatten(coordinates[:cut], shape[:cut]), other[:other_cut])
                return head + reshape_coordinates(coordinates[cut:], shape[cut:], other[other_cut:])
    return unflatten(flatten(coordinates, shape), other)


def position(name: str, extent: Index) -> Index:
    """A loop variable, or 0 where there is only one position."""
    return ZERO if extent == 1 else Axis(name, extent).index
