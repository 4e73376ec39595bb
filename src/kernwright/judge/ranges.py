"""Infer the domains of integer inputs from their use: indices, page tables, lengths, offsets and counts.

A value is in range while it stays within whatever it indexes, slices or is compared with the positions of.
Its limit is found by running the reference at small dims, and a formula for it by running it at others.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import sympy
import torch

from kernwright.judge.inputs import Draw, InputMaker
from kernwright.judge.reference import Arguments, Reference
from kernwright.judge.uses import Role, Uses, watch
from kernwright.problem.model import Dims, Domain, Limit, dim_symbol, evaluate
from kernwright.problem.running.execution import torch_dtype
from kernwright.problem.running.integers import Pattern, filled

Fills = Mapping[str, tuple[Pattern, int | sympy.Expr]]

_MOST_DOUBLED_ELEMENTS = 2**20
_ZERO, _ONE = sympy.Integer(0), sympy.Integer(1)


@dataclass
class Inferred:
    """`spans` has how far to draw an input that has no upper limit, such as an index that is clamped."""

    domains: dict[str, Domain] = field(default_factory=dict)
    spans: dict[str, sympy.Expr] = field(default_factory=dict)
    indices: set[str] = field(default_factory=set)
    packed: set[str] = field(default_factory=set)
    exponents: set[str] = field(default_factory=set)
    # At some dims a limit is too high, and lets a slice run past its tensor's end.
    may_overrun: bool = False


def infer_domains(reference: Reference, maker: InputMaker, probe: Dims) -> Inferred:
    return _Survey(reference, maker, probe).run()


def _upper(greatest: sympy.Expr) -> Limit:
    """`< T` reads better than `<= T - 1`."""
    is_open = bool((greatest + 1).count_ops() < greatest.count_ops())
    return Limit(greatest + int(is_open), is_open)


def _is_sound(seen: Uses, full: Uses) -> bool:
    """Too small a value makes the reference raise, index from the end, or normalise nothing."""
    is_worse = seen.finite_share < full.finite_share or seen.negative_indices > full.negative_indices
    return seen.error is None and not is_worse


def _last_true(holds: Callable[[int], bool], low: int, high: int, guess: int | None = None) -> int:
    """`holds(low)` is true, and `holds(high)` is not."""
    guesses = [] if guess is None else [guess + 1, guess]
    while high - low > 1:
        middle = guesses.pop() if guesses else min((low + high) // 2, 4 * low + 16)
        if low < middle < high:
            low, high = (middle, high) if holds(middle) else (low, middle)
    return low


class _Survey:
    def __init__(self, reference: Reference, maker: InputMaker, probe: Dims) -> None:
        self._reference = reference
        self._maker = maker
        self._probe = probe
        self._tensors = {tensor.name: tensor for tensor in maker.drawn}
        self._integers = [t.name for t in maker.drawn if "int" in t.dtype.value and not t.is_state]
        self._found = Inferred()
        # What the other inputs hold while one is varied.
        self._base: dict[str, tuple[Pattern, int | sympy.Expr]] = {}
        self._runs: dict[object, Uses] = {}
        self._arguments = functools.cache(self._drawn)
        sizes = [size for tensor in reference.problem.tensors for size in tensor.shape or ()]
        self._sizes = list(dict.fromkeys([*map(sympy.sympify, sizes), *map(dim_symbol, probe)]))

    def run(self) -> Inferred:
        has_examples = any(map(self._maker.has_example, self._integers))
        # Zero indexes anything, but it also empties a loop, and then what is used in there does not show.
        for fill in (0, 1, None)[: 2 + has_examples] if self._integers else (0,):
            self._base |= {
                name: ("all", fill) for name in self._integers if fill is not None and self._is_plain(name)
            }
            if fill is None:
                self._base = {}
            if self._watch({}).error is not None and not self._find_totals():
                continue
            seen = self._watch({})
            self._found.packed |= seen.packed
            self._found.exponents |= seen.exponents - seen.packed if seen.summed_terms else set()
            while fresh := [name for name in self._watch({}).roles if name not in self._found.domains]:
                self._found.domains[fresh[0]] = self._domain(fresh[0], self._watch({}).roles[fresh[0]])
            if set(self._integers) <= self._found.domains.keys():
                break
        self._join_pairs()
        self._found.domains = {n: d for n, d in self._found.domains.items() if d != Domain(n)}
        return self._found

    def _is_plain(self, name: str) -> bool:
        return self._base.get(name, ("all", 0))[0] == "all"

    def _drawn(self, sizes: tuple[tuple[str, int], ...]) -> Arguments:
        draw = Draw(sizes, "examples")
        return Arguments(draw.dims, self._maker.tensors(draw), self._maker.scalars(draw), draw.poison)

    def _watch(self, fills: Fills, dims: Dims | None = None) -> Uses:
        dims = dims or self._probe
        chosen = {
            n: (p, int(evaluate(sympy.sympify(v), dims))) for n, (p, v) in {**self._base, **fills}.items()
        }
        key = (*dims.values(), *sorted(chosen.items()))
        if key not in self._runs:
            arguments = self._arguments(tuple(dims.items()))
            tensors = {
                name: filled(self._tensors[name].shape_at(dims), *fill).to(arguments.tensors[name])
                for name, fill in chosen.items()
            }
            self._runs[key] = watch(
                self._reference,
                replace(arguments, tensors={**arguments.tensors, **tensors}),
                finds_roles=True,
            )
        return self._runs[key]

    def _fits(self, fills: Fills, dims: Dims | None = None) -> bool:
        """Whether the reference takes these values, and none goes past the end of what it is used on."""
        seen, base = self._watch(fills, dims), self._watch({}, dims)
        if seen.error is not None or seen.overruns > base.overruns:
            return False
        starts = base.reaches if len(base.reaches) == len(seen.reaches) else [None] * len(seen.reaches)
        for reach, start in zip(seen.reaches, starts, strict=True):
            # A window's width moves what is compared, and not the range of its centre.
            width = start.furthest if start and not start.is_shifted and abs(start.furthest) > 2 else 0
            if reach.names & fills.keys() and reach.furthest > reach.limit + width * self._is_at_zero(
                reach.names
            ):
                return False
        if not any(names & fills.keys() for names, _ in base.mixed):
            return True
        # Where positions and integers were mixed, a value is past the end once the one before covers all.
        before = self._watch({name: (pattern, value - 1) for name, (pattern, value) in fills.items()}, dims)
        return not any(
            names & fills.keys() and share == 1 - (start > 0.5) and start != share
            for (names, share), (_, start) in zip(before.mixed, base.mixed, strict=False)
        )

    def _is_at_zero(self, names: frozenset[str]) -> bool:
        return all(self._base.get(name) == ("all", 0) for name in names)

    def _domain(self, name: str, roles: set[Role]) -> Domain:
        tensor = self._tensors[name]
        if "share" in roles:
            return Domain(name, Limit(_ZERO), Limit(_ZERO + 1))
        if tensor.dtype.is_float or tensor.is_state or roles == {"boundaries"}:
            return Domain(name, is_sorted="boundaries" in roles)
        if not roles - {"neighbours"}:
            return Domain(name)
        if "index" in roles:
            self._found.indices.add(name)
        if tensor.index_bound is not None and roles <= {"index", "neighbours"} and not self._wraps(name):
            return Domain(name, Limit(_ZERO), Limit(tensor.index_bound, is_open=True))
        if self._is_offsets(name, roles):
            return self._offsets(name, roles, self._limit(name, "ramp"))
        high = self._limit(name, "all")
        if high is None:
            return self._unlimited(name, roles)
        length = (tensor.shape_at(self._probe) or (1,))[-1]
        if length > 1 and self._fits({name: ("first", self._at(high) + 1)}):
            total = self._limit(name, "first")
            if total is not None and self._at(total) // length == self._at(high):
                return self._counts(name, total)
        return Domain(name, Limit(self._least(name, high)), _upper(high))

    def _at(self, size: sympy.Expr, dims: Dims | None = None) -> int:
        return int(evaluate(size, dims or self._probe))

    def _wraps(self, name: str) -> bool:
        return self._watch({name: ("all", 0)}).negative_indices > 0

    def _unlimited(self, name: str, roles: set[Role]) -> Domain:
        limits = [int(reach.limit) for reach in self._watch({}).reaches if name in reach.names]
        near = [size for size in self._sizes if self._at(size) - 1 in limits or self._at(size) in limits]
        if near:
            self._found.spans.setdefault(name, 2 * near[0])
        is_counted = name in self._found.spans or "repeats" in roles
        return Domain(name, Limit(_ZERO) if is_counted else None)

    def _is_offsets(self, name: str, roles: set[Role]) -> bool:
        shape = self._tensors[name].shape or ()
        if roles & {"boundaries", "bags"}:
            return True
        if len(shape) != 1 or (length := self._at(shape[0])) < 2 or not roles - {"index", "neighbours"}:
            return False
        if "neighbours" in roles or self._is_one_longer(name):
            return True
        # Each element ends the slice that the one before it starts.
        pair, rising = (2, 4), self._watch({name: ("ramp", 2 * length - 2)})
        if length > 2 and pair in rising.slices and pair not in self._watch({name: ("all", 2)}).slices:
            return True
        example = self._maker.example(name)
        if example is None or example.numel() < 3:
            return False
        return bool(example[0] == 0 < example[-1] and (example.diff() >= 0).all())

    def _is_one_longer(self, name: str) -> bool:
        return bool(((self._tensors[name].shape or (_ZERO,))[-1] - 1).is_Symbol)

    def _offsets(self, name: str, roles: set[Role], high: sympy.Expr | None) -> Domain:
        if high is None:
            return Domain(name, Limit(_ZERO), is_sorted=True)
        self._base[name] = ("ramp", high)
        first, last = _ZERO, None if "bags" in roles else high
        if (example := self._maker.example(name)) is not None and example.numel():
            first = _ZERO if (example[..., 0] == 0).all() else None
            ends = (self._at(high, dims) for dims in self._maker.example_dims(name))
            last = high if any((example[..., -1] == end).all() for end in ends) else None
        elif roles <= {"boundaries", "position", "index"} and not self._is_one_longer(name):
            first = last = None
        domain = Domain(name, Limit(_ZERO), Limit(high), is_sorted=True, first=first, last=last)
        return replace(domain, is_distinct=not self._takes_empty_parts(name, high))

    def _counts(self, name: str, total: sympy.Expr) -> Domain:
        self._base[name] = ("shares", total)
        return Domain(name, Limit(_ZERO if self._takes_empty_parts(name, total) else _ONE), total=total)

    def _takes_empty_parts(self, name: str, total: sympy.Expr) -> bool:
        return _is_sound(self._watch({name: ("last", total)}), self._watch({}))

    def _find_totals(self) -> bool:
        """Where a constant will not do, since counts or offsets must add up to a size: as in a split."""
        sizes = {self._at(size): size for size in self._sizes}
        used = self._watch({}).roles
        for name, pattern in itertools.product(filter(self._is_plain, self._integers), ("shares", "ramp")):
            if name in self._found.domains or not used.get(name, set()) - {"index", "neighbours"}:
                continue
            exact = self._exact(name, pattern)  # type: ignore[arg-type]
            value = next((value for value in sizes if exact(self._probe, value)), None)
            if value is not None and (total := self._formula(value, exact, may_fail=True)) is not None:
                is_counts = pattern == "shares"
                domain = self._counts(name, total) if is_counts else self._offsets(name, {"python"}, total)
                self._found.domains[name] = domain
                return True
        return False

    def _exact(self, name: str, pattern: Pattern) -> Callable[[Dims, int], bool]:
        def is_total(dims: Dims, value: int) -> bool:
            right, wrong = (self._watch({name: (pattern, value + step)}, dims) for step in (0, 1))
            return right.error is None and (wrong.error is not None or wrong.overruns > right.overruns)

        return is_total

    def _limit(self, name: str, pattern: Pattern, beside: Fills | None = None) -> sympy.Expr | None:
        """The greatest value that fits. None where every value does, or no formula gives it."""

        def fits(dims: Dims, value: int) -> bool:
            return self._fits({**(beside or {}), name: (pattern, value)}, dims)

        arguments = self._arguments(tuple(self._probe.items()))
        reaches = [reach for reach in self._watch({}).reaches if name in reach.names]
        largest = max(*(t.numel() for t in arguments.tensors.values()), *(int(r.limit) for r in reaches), 8)
        far = min(4 * largest, torch.iinfo(torch_dtype(self._tensors[name].dtype)).max)
        if fits(self._probe, far):
            return None
        guess = min((int(reach.limit) for reach in reaches), default=None)
        value = _last_true(functools.partial(fits, self._probe), 0, far, guess)

        def is_edge(dims: Dims, value: int) -> bool:
            return fits(dims, value) and not fits(dims, value + 1)

        found = self._formula(value, is_edge)
        if found is None:
            # Where sizes that belong together differ, as the pages of keys and of values, no edge is clean.
            found = self._formula(value, is_edge, may_fail=True)
            found = found if found is not None and found.free_symbols else None
            self._found.may_overrun |= found is not None and not self._watch({}).overruns
        if found is None:
            self._found.spans[name] = sympy.Integer(value)
        return found

    def _least(self, name: str, high: sympy.Expr) -> sympy.Expr:
        def is_sound(dims: Dims, value: int) -> bool:
            return _is_sound(*(self._watch({name: ("all", fill)}, dims) for fill in (value, high)))

        if is_sound(self._probe, 0) or self._at(high) < 1:
            return _ZERO
        value = 1 + _last_true(lambda value: not is_sound(self._probe, value), 0, self._at(high), 0)
        found = self._formula(value, lambda dims, v: is_sound(dims, v) and not is_sound(dims, v - 1))
        return _ONE if found is None else found

    def _formula(
        self, value: int, is_edge: Callable[[Dims, int], bool], may_fail: bool = False
    ) -> sympy.Expr | None:
        """The simplest that gives `value` at the probe, and the edge at other dims too.

        With `may_fail`, some dims have no edge: there may be more parts than elements.
        """
        left = [formula for formula in self._formulas(value) if self._at(formula) == value]
        for dims in self._other_dims:
            edges = {self._at(formula, dims) for formula in left}
            edge = next(
                (e for e in sorted(edges, key=lambda e: e != value) if e >= 0 and is_edge(dims, e)), None
            )
            if edge is not None or not may_fail:
                left = [formula for formula in left if self._at(formula, dims) == edge]
        return left[0] if left else None

    def _formulas(self, value: int) -> Iterator[sympy.Expr]:
        sizes = [(size, self._at(size)) for size in self._sizes if size.free_symbols and self._at(size)]
        yield from (size - step for step in (0, 1) for size, _ in sizes)
        yield sympy.Integer(value)
        for step in (0, 1):
            whole = value + step
            for count in (2, 3):
                for chosen in itertools.combinations(sizes, count):
                    if math.prod(number for _, number in chosen) == whole:
                        yield sympy.Mul(*(size for size, _ in chosen)) - step
            for (first, one), (second, other) in itertools.permutations(sizes, 2):
                forms = {
                    one - other: first - second,
                    one + other: first + second,
                    one // other: sympy.floor(first / second),
                    min(one, other): None,
                }
                if whole in forms:
                    yield (sympy.Min(first, second) if forms[whole] is None else forms[whole]) - step
            for chosen in itertools.combinations(sizes, 3):
                if min(number for _, number in chosen) == whole:
                    yield sympy.Min(*(size for size, _ in chosen)) - step
            for size, number in sizes:
                yield size * (whole // number) - step
                yield sympy.floor(size / max(number // max(whole, 1), 1)) - step
        yield from (size + value - number for size, number in sizes)

    @functools.cached_property
    def _other_dims(self) -> list[Dims]:
        """Each dim doubled, which keeps what divides it, then equal ones at once. Large ones are halved."""
        elements = max(t.numel() for t in self._arguments(tuple(self._probe.items())).tensors.values())
        found: list[Dims] = []
        equals = (tuple(n for n in self._probe if self._probe[n] == size) for size in self._probe.values())
        for names in dict.fromkeys([*((name,) for name in self._probe), *equals]):
            size = self._probe[names[0]]
            size = 2 * size if elements <= _MOST_DOUBLED_ELEMENTS else size // 2
            dims = {**self._probe, **dict.fromkeys(names, size)}
            with contextlib.suppress(Exception):  # a shape or a stated domain may not allow them
                error = self._watch({}, dims).error
                if size and (error is None or type(error) is type(self._watch({}).error)):
                    found.append(dims)
        return found

    def _join_pairs(self) -> None:
        """Two inputs that each fit may not fit together: a start and a length, or a row and a column."""
        domains = self._found.domains
        highs = {
            name: domain.high.value - int(domain.high.is_open)
            for name, domain in domains.items()
            if domain.high and self._is_plain(name)
        }
        for pair in itertools.combinations(highs, 2):
            self._base |= {name: ("all", domains[name].low.value) for name in pair}  # type: ignore[union-attr]
            small, large = sorted(pair, key=lambda name: self._at(highs[name]))
            if self._watch({}).error is not None or self._fits({n: ("all", highs[n]) for n in pair}):
                continue
            least, most = self._at(domains[small].low.value), self._at(highs[small])  # type: ignore[union-attr]
            middle = (least + most + 1) // 2
            rest = self._limit(large, "all", {small: ("all", least)})
            is_sum = self._tensors[small].shape == self._tensors[large].shape
            if is_sum and rest is not None:
                left = self._at(rest) + least - middle
                fitting = (self._fits({small: ("all", middle), large: ("all", left + n)}) for n in (0, 1))
                is_sum = next(fitting) and not next(fitting)
            if is_sum and rest is not None:
                domains[pair[1]] = replace(domains[pair[1]], plus=(pair[0], rest + least))
            elif (high := self._limit(large, "all", {small: ("all", highs[small])})) is not None:
                highs[large] = high
                domains[large] = replace(domains[large], high=_upper(high))
