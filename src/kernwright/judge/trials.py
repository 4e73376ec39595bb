"""Plan the inputs that a kernel is tried on, and keep their expectations for the next candidate."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from kernwright.errors import BadInput
from kernwright.judge import aims, refusals
from kernwright.judge.dims import DimChooser
from kernwright.judge.expectation import Expectation, expect, has_thin_slices, is_unwieldy
from kernwright.judge.inputs import ORDINARY, SPECIAL, Draw, Placement, Values
from kernwright.judge.memory import available_bytes, describe_bytes, release_cached, trim_heap
from kernwright.judge.operators import Undefined
from kernwright.judge.records import describe_dims
from kernwright.judge.study import Study, reference_failure
from kernwright.judge.uses import watch
from kernwright.problem.domains import describe_domains
from kernwright.problem.model import Dims, Problem
from kernwright.problem.running.execution import torch_dtype

_STRESSES: tuple[Values, ...] = ("large", "shifted", "ties", "negative", "small", "large", "positive")
_PLACEMENTS: tuple[Placement, ...] = ("fenced", "offset", "aligned")
_LEAST_SMALL_DRAWS = 6
_MOST_LONG_DIMS = 6
# Small trials with less room than this are for an emulator.
_LEAST_NATIVE_ELEMENTS = 2**17
_SMALL_BYTES = 64 << 20
# From these lengths on, one term of an ordinary sum may be lost in its rounding.
_LONG_SUM, _LONG_SUM_OF_HALVES = 4097, 128
# The arithmetic steps up to which a problem is worth more than three trials at full size.
_AFFORDABLE_STEPS = {"cpu": 2**30, "cuda": 2**38}
_SMALL_STEPS = {"cpu": 2**31, "cuda": 2**36}


@dataclass(frozen=True)
class Allowance:
    """The most that one call may be given: elements in a tensor, and arithmetic steps."""

    elements: int
    steps: int


@dataclass(frozen=True)
class Trial:
    draw: Draw
    expectation: Expectation
    description: str
    # Where the draw's own weights would have left no digit to compare.
    has_smaller_weights: bool = False


class Trials:
    """A kernel that must follow PyTorch everywhere is tried `beyond` the domains that were inferred, too."""

    def __init__(self, problem: Problem, device: str, seed: int, beyond: bool = False) -> None:
        self._beyond = beyond
        self._is_narrowed = False
        self._refused: set[Draw] = set()
        self.problem = problem
        self.device = device
        self.chooser = DimChooser(problem)
        self._seed = seed
        self._cache: dict[Draw, Trial | None] = {}
        self._available = available_bytes(device)
        self._largest = 0
        # Called before the reference runs on large tensors, which is when memory peaks.
        self.before_large_run: Callable[[], None] = lambda: None
        self.small_draws = functools.cache(self._small_draws)
        self.grown_draws = functools.cache(self._grown_draws)
        self._kinds_for_sums = functools.cache(lambda sizes: aims.kinds_for_sums(self.study, dict(sizes)))

    @functools.cached_property
    def study(self) -> Study:
        return Study(self.problem, self.chooser, self.device, self._seed)

    def domains(self) -> list[str]:
        """Those that the trials kept to without being told."""
        maker = self.study.maker
        used = (maker.domain(tensor.name) for tensor in maker.drawn)
        return describe_domains(self.problem, (d for d in used if d and d not in self.problem.domains))

    def narrow(self, elements: int) -> None:
        """Where the reference refuses some small trials' dims, the problem gets constraints that say so."""
        if self._is_narrowed:
            return
        self._is_narrowed, ordinary = True, self.study.main_values[0]
        plain = [draw for draw in self.small_draws(elements) if draw.values == ordinary]
        if any(not self.optional(draw) and draw in self._refused for draw in plain):
            self.problem = refusals.narrowed(self.problem, self._takes, elements)
            self.chooser = DimChooser(self.problem)
            self.small_draws.cache_clear()

    def _takes(self, dims: Dims) -> bool | None:
        """None where its values, and not its dims, may be what stops the reference."""
        for values in dict.fromkeys(self.study.main_values):
            try:
                self.study.reference.oracle(self.study.arguments(Draw.at(dims, values)))
            except (Undefined, MemoryError, torch.OutOfMemoryError):
                return None
            except Exception:
                continue
            return True
        return False

    def require_room(self, dims: Dims) -> None:
        size = self._bytes(dims)
        # The judge's copy, the kernel's, and what the reference makes.
        if 3 * size > self._available:
            where = "of memory" if self.device == "cpu" else "on the GPU"
            raise BadInput(
                f"The tensors{' at ' if dims else ''}{describe_dims(dims)} take {describe_bytes(size)}. "
                f"Checking needs three times that, and {describe_bytes(self._available)} {where} are free.",
                "Give smaller --dims: the kernel takes its dims at run time.",
            )

    def _bytes(self, dims: Dims) -> int:
        tensors = self.problem.tensors
        size = sum(math.prod(t.shape_at(dims)) * t.dtype.size for t in tensors if t.shape is not None)
        is_untraced = any(tensor.shape is None for tensor in tensors)
        if is_untraced and 3 * size <= self._available < 32 * max(math.prod(dims.values()), size):
            with contextlib.suppress(Exception):  # not every reference runs without values
                given = {
                    tensor.name: torch.empty(
                        tensor.shape_at(dims), dtype=torch_dtype(tensor.dtype), device="meta"
                    )
                    for tensor in tensors
                    if not tensor.returned
                }
                scalars = {scalar.name: scalar.value for scalar in self.problem.scalars}
                size += sum(result.nbytes for result in self.problem.reference({**given, **scalars, **dims}))
        return size

    def main(self, dims: Dims, number: int = 0) -> Trial:
        """The first or second ordinary trial at `dims`. Here a reference that raises is bad input."""
        draw = Draw.at(dims, self.study.main_values[number], number=number)
        try:
            return self._get(draw)
        except Exception as error:
            failure = reference_failure(self.problem, dims, error)
        for values in ("examples", "positive"):
            if values != draw.values and (trial := self.optional(Draw.at(dims, values, number=number))):
                self._cache[draw] = trial
                return trial
        raise failure

    def pair(self, dims: Dims) -> list[Trial]:
        """Both ordinary trials, where memory holds them at once."""
        return [self.main(dims, number) for number in range(1 + self.holds_pair(dims))]

    def holds_pair(self, dims: Dims) -> bool:
        return 2 * self.main(dims).expectation.size < self._room()

    def _room(self) -> float:
        # Reruns of a problem that cannot be sliced need the second trial's room.
        held = sum(1 if is_unwieldy(self.study, dims) else 2 for dims in self.problem.dim_sets)
        small = _SMALL_BYTES if self.device == "cpu" else max(_SMALL_BYTES, self._available // 64)
        return min(held * self._largest + small, 0.4 * self._available)

    def optional(self, draw: Draw) -> Trial | None:
        """None where the reference raises, or has no one answer."""
        if draw in self._cache and self._cache[draw] is None:
            return None
        try:
            return self._get(draw)
        except Exception as error:
            self._refused |= set() if isinstance(error, Undefined) else {draw}
            self._cache[draw] = None
            return None

    def _get(self, draw: Draw) -> Trial:
        trial = self._cache.pop(draw, None)
        if trial is None:
            self._make_room(self.chooser.elements(draw.dims))
            try:
                tempered = aims.tempered(self.study, draw)
                description = tempered.describe(self.study.maker.is_confined)
                trial = Trial(draw, self._expect(tempered), description, tempered.weight_scale != 1)
            finally:
                release_cached(self.device, only_if_short=True)
            if self.device == "cpu" and trial.expectation.size > _SMALL_BYTES // 4:
                trim_heap()
            self._largest = max(self._largest, trial.expectation.size)
        self._cache[draw] = trial
        return trial

    def _expect(self, draw: Draw) -> Expectation:
        """Short of memory, other trials go first. Where fp64 still does not fit, the oracle is fp32."""
        arguments, is_ordinary = self.study.arguments(draw), draw.values in ORDINARY
        if (
            self.study.may_overrun
            and draw.values != "beyond"
            and watch(self.study.reference, arguments).overruns
        ):
            raise Undefined("a length is greater than the size that it slices")
        if self.chooser.elements(draw.dims) > _SMALL_BYTES // 8 and not has_thin_slices(
            self.study, draw.dims
        ):
            self.before_large_run()
        while True:
            with contextlib.suppress(MemoryError, torch.OutOfMemoryError):
                return expect(self.study, arguments, is_ordinary)
            large = [d for d, trial in self._cache.items() if trial and trial.expectation.size > _SMALL_BYTES]
            if not large:
                return expect(self.study, arguments, is_ordinary, torch.float32)
            for other in large:
                del self._cache[other]

    def _make_room(self, elements: int) -> None:
        """Two full-size trials stay for each set of dims, if memory allows; the least recently used go."""
        shared = {id(tensor) for tensor in self.study.maker.shared}
        kept = {draw: trial.expectation.size_without(shared) for draw, trial in self._cache.items() if trial}
        sizes = [size for draw, size in kept.items() if self.chooser.elements(draw.dims) <= elements]
        excess = sum(kept.values()) + max(sizes, default=0) - self._room()

        def worth(draw: Draw) -> tuple[bool, int]:
            """Small trials cost little to keep. Of the large, the first ordinary one is asked for most."""
            is_main = draw.values in ORDINARY and draw.dims in self.problem.dim_sets
            return kept[draw] < self._largest // 8, is_main * (2 - draw.number)

        for draw in sorted(kept, key=worth):
            if excess > 0:
                excess -= kept[draw]
                del self._cache[draw]

    def reduced(self, dims: Dims, allowance: Allowance) -> Dims | None:
        """`dims` scaled down to the allowance, or None where the constraints keep them far above it."""
        dims = self.chooser.within(dims, allowance.elements)
        if self.chooser.elements(dims) > 32 * allowance.elements:
            return None
        self.require_room(dims)
        while (steps := self.main(dims).expectation.steps) > allowance.steps:
            halvings = math.ceil(math.log2(steps / allowance.steps))
            smaller = list(itertools.islice(self.chooser.shrunk(dims), halvings))
            if not smaller or not self.optional(Draw.at(smaller[-1], self.study.main_values[0])):
                return dims if steps <= 32 * allowance.steps else None
            dims = smaller[-1]
        return dims

    def _small_draws(self, elements: int) -> list[Draw]:
        """The most telling first, and fewer where the constraints keep them large."""
        ordinary, own = self.study.main_values
        awkward = self.chooser.awkward(elements)
        if self.study.is_deep:
            awkward = list({tuple(d.values()): d for d in map(self._with_little_work, awkward)}.values())
        if elements < _LEAST_NATIVE_ELEMENTS:
            awkward = [self._with_few_sequences(dims, 4 * elements) for dims in awkward]
        # Of those at which it loops for long, the longest tells most.
        long = [dims for dims in awkward if self.study.is_long(dims)]
        longest = sorted(long, key=lambda dims: math.prod(dims[name] for name in self.study.looped))[-1:]
        awkward = [dims for dims in awkward if dims not in long] or awkward
        sizes = [self.chooser.elements(dims) for dims in awkward]
        plain = [
            Draw.at(dims, ordinary, placement, number)
            for number, (dims, placement) in enumerate(zip(awkward, itertools.cycle(_PLACEMENTS)), 2)
        ]
        # Extreme values need rows of some length to matter, and the second round ends at the tuned sizes.
        roomy = [dims for dims, size in zip(awkward, sizes, strict=True) if size >= min(max(sizes), 200)]
        factors = itertools.cycle((1.0, 1.75, 0.5)) if self.problem.scalars else itertools.repeat(1.0)
        stressed = [
            Draw.at(roomy[position % len(roomy)], values, "aligned", position, factor)
            for position, (values, factor) in enumerate(zip(_STRESSES, factors, strict=False))
        ]
        last = [
            Draw.at(roomy[0], own, "offset", 3, 1.5 if self.problem.scalars else 1.0),
            *(Draw.at(dims, "large", "aligned", 4) for dims in roomy[:-5:-1]),
        ]
        mixed = [draw for pair in itertools.zip_longest(plain, stressed) for draw in pair if draw]
        draws = list(dict.fromkeys([*mixed[:5], last[0], *mixed[5:], *last[1:]]))
        totals = itertools.accumulate(self.chooser.elements(draw.dims) for draw in draws)
        count = sum(total <= 128 * elements for total in totals)
        aimed = list(aims.at_constants(self.study, roomy[0], self._beyond))
        maker = self.study.maker
        if len(maker.interchangeable) > 1:
            aimed.append(Draw.at(roomy[0], "equal", number=5))
        if not self.study.facts.operators.isdisjoint(("any", "all")):
            aimed += [Draw.at(roomy[0], "uniform", number=number) for number in range(4)]
        if self._beyond and maker.inferred:
            aimed.append(Draw.at(roomy[0], "beyond", number=5))
        return [
            *draws[: max(count, _LEAST_SMALL_DRAWS)],
            *aimed,
            *(Draw.at(dims, ordinary, "fenced", 2) for dims in longest),
            *(Draw.at(roomy[0], values, number=1) for values in SPECIAL if maker.takes_special_values),
        ]

    def further(self, dim_sets: Sequence[Dims], small_elements: int) -> Iterator[Trial]:
        """Trials about as large as the real dims: at awkward sizes, and with sums that show each term."""
        for dims in map(self._with_short_loops, dim_sets):
            size, steps = self.chooser.elements(dims), 0
            affordable = _AFFORDABLE_STEPS[torch.device(self.device).type]
            for trial in filter(
                None, map(self.optional, self._beside(dims) if size > small_elements else ())
            ):
                steps = trial.expectation.steps
                yield trial
                del trial  # making the next one may need its memory
                if steps > affordable or size > 8 * small_elements:
                    break
            is_dear = (steps or self.main(dims).expectation.steps) > affordable
            yield from filter(None, map(self.optional, self._for_long_sums(dims, small_elements, is_dear)))
            yield from filter(None, map(self.optional, self._for_masks(dims, small_elements)))

    def _with_few_sequences(self, dims: Dims, elements: int) -> Dims:
        """Each packed sequence takes blocks of its own, however short, and an emulator is slow at blocks."""
        size = self.chooser.elements(dims)
        for name in self.study.looped:
            if self.chooser.elements({**dims, name: 2 * dims[name]}) == size:
                dims = self.chooser.near({name: min(dims[name], max(elements // max(size, 1), 3))}, dims)
        return dims

    def _with_little_work(self, dims: Dims) -> Dims:
        """A network's work on each element of its input is thousands of times an operator's."""
        most = _SMALL_STEPS[torch.device(self.device).type]
        for smaller in itertools.chain([dims], self.chooser.shrunk(dims)):
            if self.study.steps_at(smaller) <= most:
                return smaller
        # Odd sizes tell more than the least ones do, where all are dear.
        return dims if self.study.steps_at(dims) <= 4 * self.study.steps_at(smaller) else smaller

    def _with_short_loops(self, dims: Dims) -> Dims:
        while self.study.is_long(dims):
            shorter = self.chooser.near({name: -(-dims[name] // 4) for name in self.study.looped}, dims)
            if shorter == dims:
                break
            dims = shorter
        return dims

    def _for_masks(self, dims: Dims, small_elements: int) -> list[Draw]:
        """A kernel may skip a tile that is wholly masked, which chance would never give it."""
        if not self.study.maker.masks:
            return []
        sizes = self.chooser.within(dims, 8 * small_elements)
        return [Draw.at(sizes, "runs", number=number) for number in range(4)]

    def _grown_draws(self, sizes: tuple[tuple[str, int], ...], elements: int) -> list[Draw]:
        """Threads and chunks come into play only from some size on: of the whole, or of any one dim."""
        chooser, dims = self.chooser, dict(sizes)
        whole = aims.grown(self.study, chooser, dims, chooser.free, elements)
        draws = [Draw.at(whole, self.study.main_values[0], number=7)] if whole != dims else []
        # Sizes grow to odd ones, which a kernel's path for whole vectors never sees.
        aligned = [chooser.aligned(whole, chooser.free)] if whole != dims else []
        innermost = chooser.innermost(dims)
        for name in sorted(chooser.free, key=lambda name: -dims[name])[:_MOST_LONG_DIMS]:
            # A few rows, and no more, or they would take the room that this dim is to fill.
            others = [other for other in chooser.free if other != name]
            rows = dict.fromkeys(others[:1], max(4 - len(others), 1))
            few = chooser.near({**dict.fromkeys(others, 1), **rows, name: 3}, dims)
            # An emulator may spend a whole block on each short row.
            room = elements if elements >= _LEAST_NATIVE_ELEMENTS or name == innermost else elements // 32
            if (long := aims.grown(self.study, chooser, few, [name], room)) != few:
                draws.append(Draw.at(long, "peaks", number=9))
                aligned += [chooser.aligned(long, [name])] * (name == innermost)
        odd = [draw.dims for draw in draws]
        return [*draws, *(Draw.at(other, "peaks", number=9) for other in aligned if other not in odd)]

    def _beside(self, dims: Dims) -> list[Draw]:
        """Every dim moves; then each alone, which leaves the others on their tuned paths."""
        largest = sorted(self.chooser.free, key=lambda name: -dims[name])
        moved = (self.chooser.beside(dims, names) for names in (largest, *([name] for name in largest[:3])))
        return list(dict.fromkeys(Draw.at(other, "peaks", number=7) for other in moved if other != dims))

    @functools.cached_property
    def _summed_dims(self) -> frozenset[str]:
        summed = aims.summed_dims(self.study)
        self.study.maker.summed_axes = {} if summed is None else aims.summed_axes(self.study, summed)
        return summed or frozenset()

    def _for_long_sums(self, dims: Dims, small_elements: int, is_dear: bool) -> list[Draw]:
        summed, chooser, maker = self._summed_dims, self.chooser, self.study.maker
        shapes = {tensor.name: tensor.shape_at(dims) for tensor in maker.drawn}
        lengths = (math.prod(shapes[name][axis] for axis in axes) for name, axes in maker.summed_axes.items())
        if (length := max(lengths, default=0)) < _LONG_SUM_OF_HALVES:
            return []
        few = chooser.near({name: min(dims[name], 3) for name in chooser.free if name not in summed}, dims)
        odd = chooser.beside(few, summed)
        is_cheap = chooser.elements(few) <= max(chooser.elements(dims) // 4, small_elements)
        heavy, *exact = self._kinds_for_sums(tuple(chooser.within(odd, 2**12).items()))
        draws = [Draw.at(odd, values, number=8) for values in (heavy, *exact) if is_cheap]
        # A kernel may take another path for few rows, so the real dims get these trials too.
        real = few if is_dear else dims
        if length >= _LONG_SUM or any(tensor.dtype.is_half for tensor in self.problem.outputs):
            draws += [Draw.at(sizes, heavy, number=8) for sizes in ([real] if is_dear else [odd, real])]
        draws += [Draw.at(real, values, number=8) for values in exact if length >= _LONG_SUM]
        return list(dict.fromkeys(draws))

    def close(self) -> None:
        self._cache.clear()
        self.__dict__.pop("study", None)
        release_cached(self.device)
