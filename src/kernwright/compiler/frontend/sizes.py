"""Read sympy's sizes into indices, and keep the constraints that a graph relies on."""

from __future__ import annotations

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import Any

import sympy

from kernwright.compiler.ir.index import (
    ONE,
    ZERO,
    Atom,
    Binary,
    Dim,
    Index,
    Natural,
    Signed,
    ceil_div,
    exact_quotient,
    larger,
    nonnegative,
    product,
    smaller,
)
from kernwright.compiler.ir.varying import extremes, has_data, varying_in
from kernwright.compiler.passes.padding import refusal
from kernwright.errors import SourceLine
from kernwright.problem.model import Constraint, Problem, dim_symbol, evaluate

_LONGEST_PERIOD = 64


class Refined(Exception):
    """Something new is known about a dim, so what was built from the old knowledge must be built again."""


class NotASize(Exception):
    """An expression that indices cannot hold, such as the square root of a dim."""


def to_sympy(size: Index) -> sympy.Expr:
    return sympy.Add(*(factor * sympy.Mul(*map(_atom_to_sympy, monomial)) for monomial, factor in size.terms))


def _atom_to_sympy(atom: Atom) -> sympy.Expr:
    if isinstance(atom, Dim):
        return sympy.floor(dim_symbol(atom.name) / atom.unit)
    assert isinstance(atom, Binary)
    left, right = to_sympy(atom.left), to_sympy(atom.right)
    if atom.op == "min":
        return sympy.Min(left, right)
    return sympy.floor(left / right) if atom.op == "//" else sympy.Mod(left, right)


def to_index(size: Any, dims: dict[str, Index] | None = None) -> Index:
    """Takes sympy's integer functions and those that torch adds to them."""
    if isinstance(size, int) or size.is_Integer:
        return Index.of(int(size))
    if size.is_Symbol and size.is_integer:
        return dims[size.name] if dims else Dim(size.name).index
    name = type(size).__name__
    if name in ("floor", "ceiling"):
        top, bottom = (to_index(part, dims) for part in sympy.fraction(sympy.together(size.args[0])))
        return top // bottom if name == "floor" else ceil_div(top, bottom)
    if name in ("FloorToInt", "CeilToInt") and type(size.args[0]).__name__ == "IntTrueDiv":
        top, bottom = (to_index(part, dims) for part in size.args[0].args)
        return top // bottom if name == "FloorToInt" else ceil_div(top, bottom)
    if name in ("Add", "Mul") and (fraction := sympy.fraction(sympy.together(size)))[1] != 1:
        return to_index(fraction[0], dims) // to_index(fraction[1], dims)
    parts = [to_index(part, dims) for part in size.args]
    if name in ("Add", "Identity"):
        return sum(parts, Index.of(0))
    if name == "Mul":
        return product(parts)
    if name in ("Min", "Max"):
        return reduce(smaller if name == "Min" else larger, parts)
    if name in ("Pow", "PowByNatural") and (power := parts[1].constant) is not None and power >= 0:
        return product([parts[0]] * power)
    if name in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") and not nonnegative(-parts[1]):
        return parts[0] % parts[1] if name.endswith("Mod") else parts[0] // parts[1]
    raise NotASize(size)


def because(line: SourceLine | None) -> str:
    return f"the reference relies on it ({line.file}:{line.number})" if line else "the reference relies on it"


_RELATIONS = {"==": sympy.Eq, "!=": sympy.Ne, ">=": sympy.Ge, ">": sympy.Gt, "<=": sympy.Le, "<": sympy.Lt}


class Sizes:
    """What is known of a problem's dims.

    Equalities and divisibility are built into the index that stands for each dim, where the simplifier
    can use them: after `C % 32 == 0`, C is 32 times an atom.
    """

    def __init__(self, problem: Problem, any_filter: bool = False) -> None:
        # A convolution's filter keeps its size at run time, and its speed is given up for that.
        self.any_filter = any_filter
        self.example, self.dim_sets = problem.dims, problem.dim_sets
        kinds = {1: Dim, 0: Natural, None: Signed}
        self.dims = {name: kinds[problem.least(name)](name).index for name in problem.dims}
        # The index of each integer that varies at run time, by its symbol's name.
        self.varying: dict[str, Index] = {}
        # For a position that a tensor gives and its dim's size: that position, counted from the start.
        self.positions: dict[tuple[Index, Index], Index] = {}
        # The counters of the loops over sequences that turned out not to suit tiles.
        self.untiled: set[sympy.Symbol] = set()
        self.given = {constraint.condition for constraint in problem.constraints}
        self.constraints: dict[sympy.Basic, Constraint] = {}
        self._unsolved: list[sympy.Basic] = []
        # Those that the dims hold, which therefore prove them.
        self.built_in: set[sympy.Basic] = set()
        for constraint in problem.constraints:
            self.constraints[constraint.condition] = constraint
            for condition in sympy.And.make_args(constraint.condition):
                self._learn(condition)

    def index(self, size: Any, line: SourceLine | None = None) -> Index:
        try:
            return to_index(size, self.dims | self.varying)
        except NotASize:
            self.refuse_varying(size)
            if self.pin((symbol.name for symbol in size.free_symbols), because(line)):
                raise Refined from None
            return Index.of(int(evaluate(size, self.example)))

    def refuse_varying(self, number: sympy.Expr) -> None:
        if found := [self.varying[each.name] for each in number.free_symbols if each.name in self.varying]:
            raise refusal(found, "a number by arithmetic that only Python has")

    def pin(self, names: Iterable[str], reason: str) -> bool:
        """Fix these dims at their example values. Says whether that is news."""
        free = sorted(set(names) & set(self.dims))
        learnt = [self._add(sympy.Eq(dim_symbol(name), self.example[name]), reason) for name in free]
        return any(learnt)

    def constant(self, size: Index, line: SourceLine | None) -> int:
        if varying_in([size]):
            raise refusal([size], "a size that this operator needs to know")
        if size.constant is None:
            self.pin([atom.name for atom in size.atoms() if isinstance(atom, Dim)], because(line))
            raise Refined
        return size.constant

    def decide(self, size: Index, line: SourceLine | None) -> bool:
        """Whether a size is at least 0. Where that depends on the dims, the example's answer is required."""
        answer = self._least(size).at(self.example) >= 0
        self.require_nonnegative(size if answer else -size - 1, because(line))
        return answer

    def _least(self, size: Index) -> Index:
        """Over all iterations of the loops whose counters it has."""
        if not varying_in([size]):
            return size
        if nonnegative(size) or nonnegative(-size - 1):
            return ZERO if nonnegative(size) else -ONE
        if has_data(size) or (span := extremes(size)) is None:
            raise refusal([size], "which elements this operator takes")
        return span[0]

    def require_nonnegative(self, size: Index, reason: str) -> None:
        if varying_in([size]) and self._least(size).at(self.example) < 0:
            raise refusal([size], "whether a position lies within its tensor")
        size = self._least(size)
        for least in (each for each in size.atoms() if isinstance(each, Binary) and each.op == "min"):
            if least not in set((rest := size - least.index).atoms()):
                self.require_nonnegative(rest + least.left, reason)
                self.require_nonnegative(rest + least.right, reason)
                return
        # `(H + 1) // 2 >= 3` reads better as `H >= 5`.
        while isinstance(atom := (size - size.constant_term).atom, Binary) and atom.op == "//":
            size = atom.left + atom.right * size.constant_term
        (*_, factor), *others = (size - size.constant_term).terms or [((), 1)]
        if factor > 1 and not others:
            size //= factor
        if not nonnegative(size) and not nonnegative(_below_rounding(size)):
            self._add(sympy.Ge(*_sides(size), evaluate=size.constant is not None), reason)

    def require_equal(self, a: Index, b: Index, line: SourceLine | None) -> None:
        if self._equate(a, b, because(line)):
            raise Refined

    def settles(self, gap: Index, line: SourceLine | None) -> bool:
        """Whether a condition on the dims alone makes a gap that varies 0. It is then required."""
        parts: dict[tuple[Atom, ...], Index] = {}
        for monomial, factor in gap.terms:
            varying = tuple(atom for atom in monomial if varying_in([atom.index]))
            rest = Index({tuple(atom for atom in monomial if atom not in varying): factor})
            parts[varying] = parts.get(varying, ZERO) + rest
        if any(part.at(self.example) for part in parts.values()):
            return False
        for part in parts.values():
            self.require_equal(part, ZERO, line)
        return True

    def _equate(self, a: Index, b: Index, reason: str) -> bool:
        if a == b:
            return False
        is_news = self._add(_equality(a - b), reason)
        if is_news or ONE not in (a, b):
            return is_news
        # A size of 1 broadcasts, so it must be known to be 1.
        dims = [atom.name for atom in (a - b).atoms() if isinstance(atom, Dim)]
        return self.pin(dims, "a size that follows from it is 1, and broadcasts")

    def require(self, condition: sympy.Basic, reason: str) -> None:
        """Take over a guard of torch's, in plain sympy; one too odd for that pins its dims."""
        try:
            for part in sympy.And.make_args(condition):
                if part.is_Relational and part.rel_op in ("<", "<=", ">", ">="):
                    left, right = (to_index(side, self.dims) for side in part.args)
                    gap = right - left if "<" in part.rel_op else left - right
                    self.require_nonnegative(gap - ("=" not in part.rel_op), reason)
                elif isinstance(part, sympy.Eq):
                    self._equate(to_index(part.lhs, self.dims), to_index(part.rhs, self.dims), reason)
                else:
                    self._add(self._plain(part), reason)
        except NotASize:
            self.pin([symbol.name for symbol in condition.free_symbols], reason)

    def _plain(self, condition: sympy.Basic) -> sympy.Basic:
        if isinstance(condition, sympy.And | sympy.Or | sympy.Not):
            return type(condition)(*map(self._plain, condition.args))
        if isinstance(condition, sympy.logic.boolalg.BooleanAtom):
            return condition
        if not condition.is_Relational:
            raise NotASize(condition)
        return _RELATIONS[condition.rel_op](*(to_sympy(to_index(side, self.dims)) for side in condition.args))

    def stated(self) -> tuple[Constraint, ...]:
        """The problem's own constraints, and those found here that no simpler one implies."""
        least = dict.fromkeys(self.dims, 1)
        for condition in self.constraints:
            if isinstance(condition, sympy.Ge) and condition.lhs.is_Symbol and condition.rhs.is_Integer:
                least[condition.lhs.name] = max(least[condition.lhs.name], int(condition.rhs))
        from_least = {Dim(name): Dim(name).index + floor - 1 for name, floor in least.items()}
        dims = {name: size.rewrite(from_least.get) for name, size in self.dims.items()}  # type: ignore[arg-type]
        bounds = {sympy.Ge(dim_symbol(name), floor) for name, floor in least.items() if floor > 1}
        kept, implied = bounds | self.given | self.built_in, set()
        # With `H % G == 0`, H is G times some dim, which proves much else.
        for condition in (c for c in self.constraints if isinstance(c, sympy.Eq) and _is_divisibility(c)):
            whole, part = (to_index(side, dims) for side in condition.lhs.args)
            if isinstance(whole.atom, Dim) and whole.atom not in set(part.atoms()):
                multiple: dict[Atom, Index] = {whole.atom: part * Dim(f"@times {whole}").index}
                dims = {name: size.rewrite(multiple.get) for name, size in dims.items()}
                kept.add(condition)
        gaps = {
            c: to_index(c.lhs, dims) - to_index(c.rhs, dims)
            for c in self.constraints
            if isinstance(c, sympy.Ge) and c not in self.given
        }
        for condition in list(gaps):
            if any(
                other is not condition and nonnegative(gaps[condition] - gap) for other, gap in gaps.items()
            ):
                implied.add(condition)
                del gaps[condition]
        return tuple(
            constraint
            for condition, constraint in self.constraints.items()
            if condition in kept or not (condition in implied or _is_proven(condition, dims))
        )

    def equalities(self) -> tuple[tuple[Index, Index], ...]:
        """Those that are not built into the dims."""
        pairs = []
        for condition in (part for each in self.constraints for part in sympy.And.make_args(each)):
            with contextlib.suppress(NotASize):
                if isinstance(condition, sympy.Eq) and _is_divisibility(condition):
                    whole, part = (to_index(each, self.dims) for each in condition.lhs.args)
                    pairs.append((whole, whole // part * part))
                elif isinstance(condition, sympy.Eq):
                    pairs.append((to_index(condition.lhs, self.dims), to_index(condition.rhs, self.dims)))
        return tuple((left, right) for left, right in pairs if left != right)

    def _add(self, condition: sympy.Basic, reason: str) -> bool:
        if condition is sympy.true or condition in self.constraints:
            return False
        self.constraints[condition] = Constraint(condition, reason)
        is_news = any([self._learn(part) for part in sympy.And.make_args(condition)])  # noqa: C419
        if is_news:
            self.built_in.add(condition)
            # The others may now be simpler, or say more.
            for other in [each for each in self.constraints if each not in self.built_in | self.given]:
                if isinstance(other, sympy.Eq) and other in self.constraints.keys() - self.built_in:
                    gap = to_index(other.lhs, self.dims) - to_index(other.rhs, self.dims)
                    self._add(_equality(gap), self.constraints.pop(other).reason)
        return is_news

    def _learn(self, condition: sympy.Basic) -> bool:
        if not isinstance(condition, sympy.Eq):
            return False
        try:
            gap = to_index(condition.lhs, self.dims) - to_index(condition.rhs, self.dims)
        except NotASize:
            return False
        found = _solve(gap) or _solve(-gap)
        if found is None:
            self._unsolved += [condition] * (gap != 0)
            return False
        dim, value = found
        self.dims = {name: size.rewrite({dim: value}.get) for name, size in self.dims.items()}
        # `H - K + 3 == R` has a solution only once K is known.
        waiting, self._unsolved = self._unsolved, []
        for earlier in waiting:
            self._learn(earlier)
        return True


def _below_rounding(size: Index) -> Index:
    """A size that is no larger: a multiple of 128 that is rounded down loses at most 127."""
    for monomial, factor in size.terms:
        if len(monomial) == 1 and isinstance(atom := monomial[0], Binary) and atom.op == "//":
            divisor = atom.right.constant
            if divisor and factor > 0 and factor % divisor == 0:
                return size - atom.index * factor + (atom.left - divisor + 1) * (factor // divisor)
    return size


def _sides(gap: Index) -> tuple[sympy.Expr, sympy.Expr]:
    """Two sides with whole dims and no minus sign. Their difference is a positive multiple of it."""
    whole = {atom: Dim(atom.name).index for m, _ in gap.terms for atom in m if isinstance(atom, Dim)}
    units = {monomial: math.prod(getattr(atom, "unit", 1) for atom in monomial) for monomial, _ in gap.terms}
    scale = math.lcm(*(units[monomial] // math.gcd(units[monomial], n) for monomial, n in gap.terms))
    terms = (product(whole.get(a, a.index) for a in m) * (n * scale // units[m]) for m, n in gap.terms)  # type: ignore[call-overload]
    gap = sum(terms, ZERO)
    rising = Index({monomial: factor for monomial, factor in gap.terms if factor > 0})
    return to_sympy(rising), to_sympy(rising - gap)


def _is_divisibility(condition: sympy.Eq) -> bool:
    return isinstance(condition.lhs, sympy.Mod) and bool(condition.rhs == 0)


def _equality(gap: Index) -> sympy.Basic:
    """`gap == 0` as a person would write it: with no common factor, and as `a % b == 0` where it is that."""
    if gap.constant is not None:
        return sympy.Eq(gap.constant, 0)
    common = reduce(operator.and_, (Counter(a for a in m if nonnegative(a.index - 1)) for m, _ in gap.terms))
    factor = product(atom.index for atom in common.elements()) * math.gcd(*(n for _, n in gap.terms))
    gap = exact_quotient(gap, factor) or gap
    divisions = [atom for atom in gap.atoms() if isinstance(atom, Binary) and atom.op != "min"]
    dims = {atom for atom in gap.atoms() if isinstance(atom, Dim)}
    period = math.lcm(*(atom.right.constant or 0 for atom in divisions))
    if len(dims) == 1 and 1 < period <= _LONGEST_PERIOD:
        (dim,) = dims
        by_remainder = [gap.rewrite({dim: dim.index * period - n}.get).constant for n in range(period)]  # type: ignore[arg-type]
        if by_remainder[0] == 0 and all(by_remainder[1:]):
            return sympy.Eq(sympy.Mod(dim_symbol(dim.name), period * dim.unit), 0)
    for atom in divisions:
        remainder = atom.left - atom.left // atom.right * atom.right
        if not {gap, -gap}.isdisjoint([remainder, atom.left % atom.right]):
            return sympy.Eq(sympy.Mod(to_sympy(atom.left), to_sympy(atom.right)), 0)
    return sympy.Eq(*sorted(_sides(gap), key=lambda side: (bool(side.is_Integer), len(str(side)), str(side))))


def _is_proven(condition: sympy.Basic, dims: dict[str, Index]) -> bool:
    if isinstance(condition, sympy.And | sympy.Or):
        return (all if isinstance(condition, sympy.And) else any)(_is_proven(c, dims) for c in condition.args)
    if not condition.is_Relational:
        return False
    left, right = (to_index(side, dims) for side in condition.args)
    if condition.rel_op == "==":
        return left == right
    if condition.rel_op == "!=":
        return nonnegative(left - right - 1) or nonnegative(right - left - 1)
    return nonnegative(
        (right - left if "<" in condition.rel_op else left - right) - ("=" not in condition.rel_op)
    )


def _solve(gap: Index) -> tuple[Atom, Index] | None:
    """A dim and what `gap == 0` makes of it."""
    for atom in gap.atoms():
        if isinstance(atom, Binary) and atom.op != "min" and (divisor := atom.right.constant):
            remainder = atom.left % divisor
            is_remainder = gap in (remainder, atom.left - atom.left // divisor * divisor)
            if is_remainder and len(atom.left.terms) == 1:
                (monomial, factor), *_ = atom.left.terms
                if len(monomial) == 1 and isinstance(dim := monomial[0], Dim):
                    unit = divisor // math.gcd(divisor, factor)
                    return dim, Dim(dim.name, dim.unit * unit).index * unit
    for monomial, factor in reversed(gap.terms):
        if len(monomial) == 1 and isinstance(dim := monomial[0], Dim):
            rest = dim.index * factor - gap
            if dim not in set(rest.atoms()) and rest % abs(factor) == 0:
                value = rest // abs(factor) * (1 if factor > 0 else -1)
                if nonnegative(value):
                    return dim, value
    return None
