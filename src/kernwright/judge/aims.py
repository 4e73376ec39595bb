"""Aim trials at a reference: at its constants, at its long sums, and short of where it overflows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import sympy
import torch

from kernwright.dtypes import DType
from kernwright.files import read_python
from kernwright.judge.dims import DimChooser
from kernwright.judge.inputs import SPECIAL, Draw, Values
from kernwright.judge.noise import nudged
from kernwright.judge.reference import Tensors
from kernwright.judge.study import Study
from kernwright.judge.uses import Uses, watch
from kernwright.problem.domains import value_at
from kernwright.problem.model import Dims, dim_symbol

# A side of a constant counts as tried once this share of the values is on it.
_ENOUGH = 1 / 16
_MOST_SCALED_TRIALS = 4
_MOST_CALLS = 200
_SEARCH_STEPS = 2**26
_MOST_DOUBLED_ELEMENTS = 2**20
_MANY_NORMS = 8
_WEIGHT_SCALES = (1.0, 2.0**-7, 2.0**-9, 2.0**-11)
# Of a result's spread. A kernel errs a few times as much as a nudge, and a rerun a hundred times.
_LOST = 2.0**-7
# Each weight that is multiplied by this rounds in its own way.
_NUDGE = 1 + 3 * 2.0**-23
# Half of TF32's spacing, in float32's.
_TF32_UNITS = 2**12
_LAST_RESULTS = 16

_Side = tuple[int, float, bool]


def _watch(study: Study, draw: Draw) -> Uses:
    try:
        return watch(study.reference, study.arguments(draw))
    except Exception as error:  # no such inputs exist at these dims
        return Uses(error=error)


def _is_hidden(study: Study) -> bool:
    """Whether the reference computes where no operator shows it."""
    origin = study.problem.origin
    return study.problem.is_opaque or bool(origin and origin.interprets_kernels)


def tempered(study: Study, draw: Draw) -> Draw:
    """Extreme inputs, but gentle where they overflow an exponential, or make a recurrence chaotic."""
    draw = _with_telling_weights(study, draw)
    if draw.values not in ("large", "shifted", "negative", "peaks"):
        return draw
    while study.has_exponentials and (seen := _watch(study, draw)).overflowing - draw.gentle:
        if seen.error is None and not seen.has_nan and seen.finite_share > 0.5:
            break
        draw = dataclasses.replace(draw, gentle=draw.gentle | seen.overflowing)
    if study.is_recurrent and _is_chaotic(study, draw):
        return dataclasses.replace(draw, gentle=frozenset(tensor.name for tensor in study.maker.drawn))
    return draw


def _with_telling_weights(study: Study, draw: Draw) -> Draw:
    """A batch norm over a few values magnifies errors, and dozens in a row leave no digit to compare.

    Smaller weights bring the variances down to the norms' epsilon, which ends that.
    """
    if study.facts.batch_norms < _MANY_NORMS or draw.values in SPECIAL or not study.maker.matrices:
        return draw
    arguments = study.arguments(draw)

    moved, nudge = dict(arguments.tensors), _NUDGE
    if study.problem.precision != "strict":
        singles = (name for name in study.maker.matrices if moved[name].dtype is torch.float32)
        moved, nudge = moved | {name: nudged(moved[name], 0, _TF32_UNITS) for name in singles}, 1

    def outputs(given: Tensors, scale: float) -> list[torch.Tensor]:
        tensors = study.maker.with_weights_times(given, scale)
        found = study.reference.eager(dataclasses.replace(arguments, tensors=tensors)).values()
        return [each for each in found if each.dtype in (torch.float32, torch.float64) and each.numel() > 1]

    losses = {}
    for scale in _WEIGHT_SCALES:
        pairs = list(zip(outputs(arguments.tensors, scale), outputs(moved, scale * nudge), strict=True))
        # Later results have been through more norms.
        lost = [(one - other).abs().mean() > _LOST * one.std() for one, other in pairs[-_LAST_RESULTS:]]
        losses[scale] = int(torch.stack(lost).sum()) if lost else 0
        if not losses[scale]:
            break
    # A result that is nothing but rounding, as the mean of normalised values is, is lost at every scale.
    return dataclasses.replace(draw, weight_scale=min(losses, key=losses.__getitem__))


def _is_chaotic(study: Study, draw: Draw) -> bool:
    """Whether a change in the inputs' last places takes half of some result's digits."""
    arguments, reference = study.arguments(draw), study.reference
    tensors = {name: nudged(tensor, 0) for name, tensor in arguments.tensors.items()}
    outputs, others = (
        reference.eager(arguments),
        reference.eager(dataclasses.replace(arguments, tensors=tensors)),
    )
    for name, output in outputs.items():
        if output.dtype in (torch.float32, torch.float64) and output.numel():
            size = output.abs().nan_to_num_(0, 0, 0)
            moved = (output - others[name]).abs_().nan_to_num_(0, 0, 0)
            if (moved > torch.finfo(output.dtype).eps ** 0.5 * (size + size.median())).any():
                return True
    return False


def at_constants(study: Study, dims: Dims, beyond: bool) -> Iterator[Draw]:
    """Inputs on the constants that they meet, and at scales that take what follows from them across one."""
    ordinary = Draw.at(dims, study.main_values[0], number=5)
    seen = Uses() if _is_hidden(study) else _watch(study, ordinary)
    edges = {name: set(constants) for name, constants in seen.edges.items()}
    for name, label in seen.ignored.items():
        # Every loss ignores -100, but only a reference that names it says that such labels occur.
        if beyond or label != -100 or _mentions(study.problem.path, "ignore_index"):
            edges.setdefault(name, set()).add(label)
    for tensor in study.maker.drawn:
        domain = study.maker.domain(tensor.name)
        if domain and tensor.dtype.is_float:
            ends = (end.value for end in (domain.low, domain.high) if end and not end.is_open)
            edges.setdefault(tensor.name, set()).update(value_at(end, dims) for end in ends)
        elif domain and (domain.is_sorted or domain.total is not None or domain.plus):
            edges.pop(tensor.name, None)
        if tensor.is_state:
            edges.pop(tensor.name, None)
    floats = {tensor.name for tensor in study.maker.drawn if tensor.dtype.is_float}
    # The trial with ties has zeros.
    if any(any(found) or (found and name not in floats) for name, found in edges.items()):
        constants = tuple((name, tuple(sorted(found))) for name, found in edges.items())
        yield Draw.at(dims, "edges", number=5, constants=constants)
    if seen.error is None and seen.gates and study.maker.varied_floats:
        yield from _scaled(study, dims, seen)


def _mentions(path: Path | None, word: str) -> bool:
    return path is not None and path.is_file() and word in read_python(path)


def _sides(seen: Uses) -> set[_Side]:
    return {
        (place, gate.constant, is_above)
        for place, gate in enumerate(seen.gates)
        for is_above, share in ((False, gate.below), (True, gate.above))
        if share >= _ENOUGH
    }


def _scaled(study: Study, dims: Dims, ordinary: Uses) -> list[Draw]:
    """The mildest scales that reach a side which the ordinary inputs do not."""
    missing = {
        (place, gate.constant, side) for place, gate in enumerate(ordinary.gates) for side in (False, True)
    }
    missing -= _sides(ordinary)
    is_narrow = any(tensor.dtype is DType.F16 for tensor in study.maker.varied_floats)
    powers = [2, *range(4, 14 if is_narrow else 53, 3)]
    scales = [2.0 ** (sign * power) for power in powers for sign in (1, -1)]
    found: list[tuple[Draw, set[_Side]]] = []
    for scale in scales[: max(_SEARCH_STEPS // max(ordinary.steps, 1), 6)]:
        if not missing:
            break
        draw = Draw.at(dims, "scaled", number=6, scale=scale)
        seen = _watch(study, draw)
        is_sound = seen.error is None and seen.finite_share >= 0.9 * ordinary.finite_share
        if is_sound and (reached := _sides(seen) & missing):
            missing -= reached
            found.append((draw, _sides(seen) - _sides(ordinary)))
    # A milder scale is not needed where the later ones reach all that it does.
    needed = [
        draw
        for place, (draw, sides) in enumerate(found)
        if sides.difference(*(s for _, s in found[place + 1 :]))
    ]
    return needed[-_MOST_SCALED_TRIALS:]


def grown(study: Study, chooser: DimChooser, dims: Dims, names: Sequence[str], elements: int) -> Dims:
    """These dims grow in turn, while the tensors stay within `elements` and the reference stays quick."""
    calls = 0
    for name in () if _is_hidden(study) else [*names] * 16:
        room = min(elements / max(chooser.elements(dims), 1), 2 if len(names) > 1 else 4)
        larger = chooser.near({name: max(int(dims[name] * room) - 1, 1) | 1}, dims)
        larger = chooser.near({name: 3}, dims) if dims[name] == 1 and room >= 2 else larger
        if room > 1.2 and larger[name] > dims[name] and 0 < chooser.elements(larger) <= elements:
            seen = _watch(study, Draw.at(larger, study.main_values[0]))
            # A loop in Python over this dim would make it slow.
            calls = calls or max(seen.calls, _MOST_CALLS)
            is_slow = seen.steps > 12 * elements or seen.largest_result > elements or seen.calls > calls
            if seen.error or is_slow:
                break
            dims = larger
    return dims


def summed_dims(study: Study) -> frozenset[str] | None:
    """The dims that make the reference's sums longer, or None if it has no sum."""
    probe = study.probe
    if _is_hidden(study):
        return None

    def terms(dims: Dims) -> int | None:
        seen = _watch(study, Draw.at(dims, study.main_values[0]))
        return seen.summed_terms if seen.error is None else None

    if not (own := terms(probe)):
        return None
    is_small = all(math.prod(t.shape_at(probe)) <= _MOST_DOUBLED_ELEMENTS for t in study.maker.drawn)
    moved = {name: 2 * size if is_small else max(size // 2, 1) for name, size in probe.items()}
    return frozenset(name for name, size in moved.items() if terms({**probe, name: size}) != own)


def kinds_for_sums(study: Study, dims: Dims) -> list[Values]:
    """Zeros and ones only where they make the sums exact: other equal terms would all round the same way."""
    ordinary = study.main_values[0]
    zeros = _watch(study, Draw.at(dims, ordinary, scale=0.0))
    ones = _watch(study, Draw.at(dims, "exact"))
    is_sparse = zeros.error is None and zeros.sums_zeros and zeros.finite_share == 1
    is_exact = ones.error is None and ones.sums_exactly
    kinds: list[Values] = ["sparse" if is_sparse else "spiked"]
    return [*kinds, "exact"] if is_exact else kinds


def summed_axes(study: Study, dims: frozenset[str]) -> dict[str, tuple[int, ...]]:
    """An axis of fixed length counts if it is the last."""
    symbols = set(map(dim_symbol, dims))
    return {
        tensor.name: tuple(
            axis
            for axis, size in enumerate(map(sympy.sympify, shape))
            if size.free_symbols & symbols or (size.is_Integer and axis == len(shape) - 1)
        )
        for tensor in study.maker.varied_floats
        if (shape := tensor.shape or ())
    }
