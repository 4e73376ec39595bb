"""Find out which elements beyond their last few places are still within what sound arithmetic may give."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernwright.judge.expectation import Expectation, Wanted
from kernwright.judge.memory import chunk_elements, chunks
from kernwright.judge.noise import gain_of
from kernwright.judge.oracle import Selection
from kernwright.judge.reference import Reference
from kernwright.judge.reruns import Reruns, Rows
from kernwright.judge.rounding import epsilon

# A kernel may be this many times as far from the oracle as the farthest rerun.
MARGIN = 1.5
# Where they leave an element no correct digit, errors are amplified, and a few are far larger than the rest.
_LOST_MARGIN = 16
# After so many runs, more will not bring in an element that is this many times too far off, unless by a step.
_TELLING_RUNS, _HOPELESS = 8, 64
_USUAL_RUNS, _TAIL_SHARE = 64, 1 / 128
_NEAR_TIE_UNITS = 16
_MOST_NUDGES = 24


def distance(values: Tensor, exact: Tensor) -> Tensor:
    if exact.is_floating_point():
        return (values - exact).abs_()
    # Large integers may differ and still be one double.
    return torch.maximum((values.double() - exact.double()).abs_(), values != exact)


def allowed(wanted: Wanted, places: Tensor | slice) -> Tensor:
    """As far as the reruns so far have shown."""
    exact, reach = wanted.values[places], wanted.reach.distances
    own = wanted.bound.at(exact if exact.is_floating_point() else exact.double())
    if reach is None:
        return own
    reach = reach[places]
    if exact.is_floating_point():
        reach = torch.where(reach > exact.abs(), reach * _LOST_MARGIN, reach)
    return own.add_(reach)


def _is_decided(runs: int, suspects: int, elements: int) -> bool:
    """The fewer of the elements are still out, the likelier it is that they only lie far in the tails."""
    if runs > 2 * _TELLING_RUNS and 4 * suspects > max(elements, chunk_elements("cpu")):
        return True
    return not suspects or (runs >= _USUAL_RUNS and suspects > _TAIL_SHARE * elements)


def _margin(number: int) -> float:
    """A run whose errors were enlarged has had its margin."""
    return 1.0 if gain_of(number - 1) > 1 else MARGIN


def is_same(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


class Bounds:
    def __init__(self, reference: Reference, expectation: Expectation) -> None:
        self._reference, self._expectation = reference, expectation
        self._reruns = Reruns(reference, expectation)

    def refused(self, wanted: Wanted, got: Tensor, suspects: Tensor) -> Tensor:
        """Those of the suspects that no sound kernel gives."""
        if not got.is_floating_point():
            if wanted.values.dtype is torch.bool and (got[suspects] > 1).any():
                return suspects[got[suspects] > 1]
            misplaced = self._misplaced(wanted, got, suspects)
            return self._out_of_reach(wanted, got, suspects) if misplaced is None else misplaced
        is_finite = got[suspects].isfinite() & wanted.values[suspects].isfinite()
        if (special := suspects[~is_finite]).numel() and (
            special := self._special(wanted, got, special)
        ).numel():
            return special
        suspects = suspects[is_finite]
        if wanted.final and suspects.numel():
            rows = Rows(self._expectation, wanted, suspects)
            if (eager := self._reruns.run(wanted, rows, 0)) is None:
                return suspects
            eager = eager[rows.positions(suspects)].to(wanted.values.dtype)
            return suspects[~(distance(got[suspects], eager) <= wanted.bound.at(eager))]
        if self._expectation.is_long_and_smooth:
            suspects = self._beyond_nudges(wanted, got, suspects)
        return self._out_of_reach(wanted, got, suspects)

    def _beyond_nudges(self, wanted: Wanted, got: Tensor, suspects: Tensor) -> Tensor:
        """To disturb each operator of a long loop takes a hundred times as long as to run it."""
        for number in range(1, _MOST_NUDGES) if len(suspects) else ():
            rows, before = Rows(self._expectation, wanted, suspects), len(suspects)
            self._widen(wanted, rows, self._reruns.nudged(wanted, rows, number), number)
            suspects = suspects[
                ~(distance(got[suspects], wanted.values[suspects]) <= allowed(wanted, suspects))
            ]
            if not len(suspects) or len(suspects) > max(0.6 * before, _TELLING_RUNS):
                break
        return suspects

    def _out_of_reach(self, wanted: Wanted, got: Tensor, suspects: Tensor) -> Tensor:
        reach, reruns = wanted.reach, self._reruns
        for number in reruns.numbers(reach.runs):
            if _is_decided(number, len(suspects), len(got)):
                break
            rows = Rows(self._expectation, wanted, suspects)
            self._widen(wanted, rows, reruns.run(wanted, rows, number), number)
            if number == 1 and reruns.has_special_inputs:
                self._widen(wanted, rows, reruns.run(wanted, rows, 1, spreads=True), number)
            reach.runs += rows.are_all and reach.runs == number
            exact, bound = wanted.values[suspects], allowed(wanted, suspects)
            error = distance(got[suspects], exact)
            is_far = torch.minimum(error, exact.double().abs()) > _HOPELESS * bound
            if number >= _TELLING_RUNS and is_far.any() and not reruns.has_steps:
                return suspects[is_far]
            suspects = suspects[~(error <= bound)]
        return suspects

    def _widen(self, wanted: Wanted, rows: Rows, run: Tensor | None, number: int) -> None:
        """A run that overflows says nothing of a finite result there, and nor does eager's NaN."""
        if run is None:
            return
        if wanted.reach.distances is None:
            dtype = torch.float64 if wanted.values.dtype is torch.float64 else torch.bfloat16
            wanted.reach.distances = torch.zeros_like(wanted.values, dtype=dtype)
        reach, exact = wanted.reach.distances, wanted.values[rows.places]
        for chunk in chunks(run):
            places = chunk if isinstance(rows.places, slice) else rows.places[chunk]
            moved = distance(run[chunk], exact[chunk]).mul_(_margin(number))
            moved = moved.nan_to_num_(0 if number else math.inf, math.inf).to(reach.dtype)
            reach[places] = torch.maximum(reach[places], moved)

    def _special(self, wanted: Wanted, got: Tensor, suspects: Tensor) -> Tensor:
        """Of elements where the kernel or the oracle has a NaN or an infinity."""
        reruns, rows = self._reruns, Rows(self._expectation, wanted, suspects)
        positions = rows.positions(suspects)
        mine, exact = got[suspects], wanted.values[suspects]

        def rerun(number: int, spreads: bool = False) -> Tensor:
            run = reruns.run(wanted, rows, number, spreads)
            return exact.to(got.dtype) if run is None else run[positions]

        eager, spread, oracle = rerun(0), rerun(1, spreads=True), exact.to(got.dtype)
        is_special, was_special = ~mine.isfinite(), ~oracle.isfinite() | ~eager.isfinite()
        passes = is_same(mine, eager)
        # Where eager and the oracle part ways, an intermediate overflowed, or an infinity met another.
        passes |= is_special & was_special & ~is_same(oracle, eager) & ~eager.isfinite()
        if reruns.met_infinity:
            passes |= is_special & was_special & (spread.isnan() | oracle.isnan())
        if reruns.has_special_inputs:
            passes |= is_special & is_same(mine, spread)
            passes |= is_special & spread.isnan() & reruns.met_infinity
        # Short of an overflow, rounding can make a NaN only where it shows in eager's result too.
        is_rounded = eager != exact
        may_be_chosen = mine.isinf() | reruns.has_special_inputs
        low, high = (torch.full_like(exact, bound) for bound in (math.inf, -math.inf))
        for number in reruns.numbers():
            if _is_decided(number, int((~passes).sum()), len(got)):
                break
            run = rerun(number) if number else eager
            passes |= is_same(mine, run) & (is_rounded | may_be_chosen | reruns.overflowed)
            # Between NaN and finite values lies the edge of a domain, where a pole may be.
            passes |= mine.isinf() & oracle.isnan() & run.isfinite()
            passes |= is_special & is_rounded & ~was_special & ~run.isfinite()
            low = torch.where(run.isfinite(), torch.minimum(low, run), low)
            high = torch.where(run.isfinite(), torch.maximum(high, run), high)
            middle = low / 2 + high / 2
            passes |= ~is_special & ((mine - middle).abs() <= wanted.bound.at(middle) + MARGIN * (high - low))
        return suspects[~passes]

    def _misplaced(self, wanted: Wanted, got: Tensor, suspects: Tensor) -> Tensor | None:
        """An index is judged by the value that it selects. None for an output that no selection made."""
        if not self._expectation.selects or got.numel() < wanted.values.numel():
            return None
        rows = Rows(self._expectation, wanted, suspects)
        _, facts = self._reference.oracle(rows.arguments, self._expectation.width, keep_selections=True)
        right, mine = wanted.values[rows.places].long(), got[rows.places].long()
        selection = next((s for s in facts.selections if torch.equal(s.indices.reshape(-1), right)), None)
        if selection is None:
            return None
        positions = rows.positions(suspects)
        best, chosen = (_selected(selection, indices)[positions] for indices in (right, mine))
        is_tie, gap = is_same(chosen, best), distance(chosen, best)
        passes = is_tie & selection.ties_are_free
        if best.is_floating_point():
            # A tie among values that their type holds exactly is a tie in every kernel.
            may_move = ~is_tie | (best.to(selection.dtype) != best) & ~best.isnan()
            own = best.abs().nan_to_num(0, 0, 0) * _NEAR_TIE_UNITS * epsilon(selection.dtype)
            passes |= may_move & (gap <= own) & (not selection.is_exact)
        else:
            may_move = ~is_tie
        is_valid = _is_valid(selection, mine)[positions]
        for number in self._reruns.numbers():
            if _is_decided(number, int((~passes & is_valid).sum()), len(got)):
                break
            for spreads in (False, True)[: 1 + (number == 1 and self._reruns.has_special_inputs)]:
                if (run := self._reruns.run(wanted, rows, number, spreads)) is None:
                    continue
                reach = _margin(number) * distance(_selected(selection, run.long())[positions], best)
                has_moved = run[positions] != right[positions]
                passes |= (run[positions] == mine[positions]) & (may_move | spreads | (not number))
                passes |= may_move & has_moved & (gap <= reach)
        return suspects[~(passes & is_valid)]


def _along_axis(selection: Selection, indices: Tensor) -> tuple[Tensor, Tensor, int]:
    among, axis = selection.among, selection.axis
    if axis is None:
        among, axis = among.reshape(-1), 0
    return among, indices.view(*among.shape[:axis], -1, *among.shape[axis + 1 :]), axis


def _selected(selection: Selection, indices: Tensor) -> Tensor:
    among, indices, axis = _along_axis(selection, indices)
    return among.gather(axis, indices.clamp(0, among.shape[axis] - 1)).reshape(-1)


def _is_valid(selection: Selection, indices: Tensor) -> Tensor:
    """In range, and in a sort each only once."""
    among, indices, axis = _along_axis(selection, indices)
    is_valid = (indices >= 0) & (indices < among.shape[axis])
    if selection.is_sort:
        is_valid &= (indices.sort(axis).values.diff(dim=axis) != 0).all(axis, keepdim=True)
    return is_valid.reshape(-1)
