"""Learn what checking needs to know of a reference, by running it at small dims."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping

import sympy
import torch

from kernwright.dtypes import DType
from kernwright.errors import BadInput, Error
from kernwright.judge.dims import DimChooser
from kernwright.judge.inputs import POISONS, Draw, InputMaker, Values
from kernwright.judge.modes import Counting
from kernwright.judge.narrow import plain
from kernwright.judge.operators import GROWING, RECURRENT_LAYERS, Undefined
from kernwright.judge.oracle import Facts, Oracle
from kernwright.judge.ranges import infer_domains
from kernwright.judge.records import describe_dims
from kernwright.judge.reference import Arguments, Reference, Tensors, Window
from kernwright.judge.values import lies_in
from kernwright.problem.model import Dims, Problem, dim_symbol
from kernwright.problem.running.execution import user_error

# A run that makes more calls of operators than this, as a long loop does, is slow however small its tensors.
MANY_CALLS = 2**13
_MANY_LAYERS = 8


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*as_words(first, second))


def as_words(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    first, second = (tensor.reshape(-1).view(torch.uint8) for tensor in (first, second))
    if first.numel() % 8 == first.storage_offset() % 8 == second.storage_offset() % 8 == 0:
        first, second = first.view(torch.int64), second.view(torch.int64)
    return first, second


def reference_failure(problem: Problem, dims: Dims, error: BaseException) -> Error:
    if isinstance(error, Error):
        return error
    where = f" at {describe_dims(dims)}" if dims else ""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return BadInput(f"The reference runs out of memory{where}.", "Give smaller --dims.")
    if isinstance(error, Undefined) and problem.domains:
        return BadInput(f"No inputs can be made{where}: {error}.", "Widen the --domain.")
    remedy = "Check the dims, shapes and dtypes. If it needs particular values, give them in get_inputs()."
    return user_error(error, problem.path, f"The reference{where}", remedy)


class Study:
    def __init__(self, problem: Problem, chooser: DimChooser, device: str, seed: int) -> None:
        self.problem, self._chooser = problem, chooser
        self.reference = Reference(problem, device)
        self._keeps_arguments = self.may_overrun = False
        self._last: tuple[Draw, Tensors] | None = None
        failure: Exception | None = None
        for self.probe in {tuple(dims.values()): dims for dims in chooser.probes()}.values():
            try:
                self.maker = InputMaker(problem, device, seed, self.probe)
                self._learn_domains()
                self._learn_effects()
            except Exception as error:  # the user's code, at dims that it may not have been written for
                failure = error
            else:
                self._keeps_arguments = self.is_deep
                return
        assert failure is not None
        raise reference_failure(problem, problem.dims, failure)

    def arguments(self, draw: Draw) -> Arguments:
        """A network's are kept until the next draw, since hundreds of tensors are slow to make."""
        plain = dataclasses.replace(draw, weight_scale=1.0)
        tensors = self._last[1] if self._last and self._last[0] == plain else self.maker.tensors(plain)
        self._last = (plain, tensors) if self._keeps_arguments else None
        tensors = self.maker.with_weights_times(tensors, draw.weight_scale)
        return Arguments(draw.dims, tensors, self.maker.scalars(draw), draw.poison)

    def _learn_domains(self) -> None:
        """An example that lies outside what was inferred has a structure that only its author knows."""
        maker = self.maker
        if sum(not tensor.is_state for tensor in maker.drawn) < 2 and all(
            t.dtype.is_float for t in maker.drawn
        ):
            return
        found = infer_domains(self.reference, maker, self.probe)
        maker.indices |= found.indices
        self.may_overrun = found.may_overrun
        maker.spans, maker.packed, maker.exponents = found.spans, found.packed, found.exponents
        for name, domain in found.domains.items():
            example = maker.example(name)
            is_plain_index = name in maker.indices and not domain.is_sorted and domain.total is None
            is_inside = example is None or any(lies_in(example, domain, d) for d in maker.example_dims(name))
            agrees = is_plain_index or is_inside
            if agrees and (domain.high or name not in {*maker.inferred, *maker.packed}):
                maker.inferred[name] = domain

    def is_long(self, dims: Dims) -> bool:
        """Whether the reference loops so often at these dims that it makes `MANY_CALLS`."""
        if self.facts.calls * math.prod(max(size, 1) for size in dims.values()) <= MANY_CALLS:
            return False
        return bool(self.looped) and self._calls_at(dims) > MANY_CALLS

    def _calls_at(self, dims: Dims) -> int:
        growth = (1 + share * (dims[name] - self.probe[name]) for name, share in self.looped.items())
        return int(self.facts.calls * math.prod(growth))

    def steps_at(self, dims: Dims) -> int:
        """An estimate, by the size of the inputs that are no weights."""
        inputs = [tensor for tensor in self.maker.drawn if not tensor.is_state]
        now, then = (sum(math.prod(t.shape_at(each)) for t in inputs) for each in (dims, self.probe))
        return self.facts.steps * now // max(then, 1)

    @property
    def is_deep(self) -> bool:
        return len(self.maker.matrices) >= _MANY_LAYERS

    def long_oracle(self, arguments: Arguments) -> tuple[Tensors, Facts] | None:
        """As `Reference.oracle`, and ten times as fast, for a long loop that eager can run in fp64 itself.

        The facts are scaled from those at the probe.
        """
        if arguments.rows is not None or not self.is_long(arguments.dims) or not self._runs_in_doubles:
            return None
        steps, calls = self.steps_at(arguments.dims), self._calls_at(arguments.dims)
        facts = dataclasses.replace(self.facts, steps=steps, calls=calls, has_exact_sum=False)
        return self.reference.in_doubles(arguments), facts

    @functools.cached_property
    def _runs_in_doubles(self) -> bool:
        """Whether that gives the oracle's results, as it does not after a cast or with a default epsilon."""
        if self.facts.contraction_flops or any(t.dtype is not DType.F32 for t in self.problem.tensors):
            return False
        with contextlib.suppress(Exception):  # the user's code
            results = self.reference.in_doubles(self._example)
            gaps = (
                ((results[name] - exact).abs().max(), exact.abs().max())
                for name, exact in self._exact.items()
            )
            return all(gap <= 1e-13 * size for gap, size in gaps)
        return False

    @functools.cached_property
    def looped(self) -> dict[str, float]:
        """The dims that the reference loops over, each with the share of its calls that one step makes."""

        @functools.cache
        def calls_at(sizes: tuple[tuple[str, int], ...]) -> int:
            arguments = self.arguments(Draw(sizes, "examples"))
            mode = Counting()
            with mode:
                self.reference.eager(arguments)
            return mode.calls

        def growth(names: Collection[str]) -> float:
            """A dim that may not pass another can still shrink."""
            for step in (1, -1):
                dims = self._chooser.near(
                    {name: max(self.probe[name] + step, 1) for name in names}, self.probe
                )
                if moved := sum(dims.values()) - sum(self.probe.values()):
                    with contextlib.suppress(Exception):  # the user's code
                        added = calls_at(tuple(dims.items())) - calls_at(tuple(self.probe.items()))
                        return added / moved / self.facts.calls
            return 0

        free = [] if self.reference.is_opaque else self._chooser.free
        found = {name: growth([name]) for name in free} if free and growth(free) > 0 else {}
        return {name: share for name, share in found.items() if share > 0}

    @property
    def is_recurrent(self) -> bool:
        """Whether it may multiply a state by a matrix again and again."""
        has_layer = not self.facts.operators.isdisjoint(RECURRENT_LAYERS)
        is_saturating = self.facts.contraction_flops and not self.facts.operators.isdisjoint(
            ("tanh", "sigmoid")
        )
        return has_layer or bool(is_saturating and self.looped)

    @property
    def has_exponentials(self) -> bool:
        return not self.facts.operators.isdisjoint(GROWING)

    @functools.cached_property
    def fuses_attention(self) -> bool:
        """Whether eager PyTorch runs it in a kernel that stores no scores."""
        with Oracle() as mode:
            self.reference.eager(self._example)
        return any("attention" in name for name in mode.facts.operators)

    def _learn_effects(self) -> None:
        reference, problem = self.reference, self.problem
        arguments = self._example = self.arguments(Draw.at(self.probe, "examples"))
        self._exact, self.facts = reference.oracle(arguments)
        self.maker.needs_distinct_indices = self.facts.overwrites
        given = reference.bind(arguments)
        with torch.no_grad():
            self._eager = reference.outputs(given, problem.reference(given))
        changed = {name for name, value in arguments.tensors.items() if not same_bits(value, given[name])}
        # An in-place ReLU leaves these positive examples as they were, but counts as a write.
        changed |= {name for name in arguments.tensors if given[name]._version}
        reference.changes = changed | {tensor.name for tensor in problem.outputs}
        in_place = [tensor for tensor in problem.outputs if tensor.access == "out" and not tensor.returned]
        if in_place:
            again = reference.eager(dataclasses.replace(arguments, poison=POISONS[1]))
            for tensor in in_place:
                first, second = self._eager[tensor.name], again[tensor.name]
                was_written = (
                    (second.reshape(-1, 1).view(torch.uint8) != POISONS[1]).any(1).view(second.shape)
                )
                if not torch.isclose(plain(first), plain(second), rtol=0.1, equal_nan=True)[
                    was_written
                ].all():
                    self.maker.drawn.append(tensor)  # it reads this output, so it needs values there

    @functools.cached_property
    def main_values(self) -> tuple[Values, Values]:
        """Two kinds of ordinary input for full-size runs: signed ones first, if the reference takes them."""
        own: Values = "examples" if self.maker.has_examples else "positive"
        try:
            results, _ = self.reference.oracle(self.arguments(Draw.at(self.probe, "normal", number=1)))
        except Exception:
            self.maker.is_signed = False
            return own, "positive"
        is_defined = all(_finite(results[name]) >= 0.99 * _finite(self._exact[name]) for name in results)
        self.maker.is_signed = is_defined
        return ("normal", own) if is_defined else (own, "positive")

    @functools.cached_property
    def slicing(self) -> tuple[str, Mapping[str, int]] | None:
        """A dim along which the problem is so many independent ones, with each tensor's axis for it."""

        def rank(found: tuple[str, dict[str, int]]) -> tuple[int, int, int]:
            dim, axes = found
            return -self._sliced_elements(axes), -min(self.problem.dims[dim], 16), sum(axes.values())

        for dim, axes in sorted(self._sliceable(), key=rank)[:3]:
            try:
                if (complete := self._verified(dim, axes)) is not None:
                    return dim, complete
            except Exception:
                continue
        return None

    def _sliceable(self) -> Iterator[tuple[str, dict[str, int]]]:
        for dim in (name for name, value in self.probe.items() if value >= 3):
            symbol, axes = dim_symbol(dim), {}
            for tensor in self.problem.tensors:
                sizes = [sympy.sympify(size) for size in tensor.shape or ()]
                holding = [axis for axis, size in enumerate(sizes) if symbol in size.free_symbols]
                if holding and (len(holding) > 1 or symbol in (sizes[holding[0]] / symbol).free_symbols):
                    break
                if holding:
                    axes[tensor.name] = holding[0]
                elif tensor.access != "in" and tensor.shape is not None:
                    break
            else:
                yield dim, axes

    def _sliced_elements(self, axes: Mapping[str, int]) -> int:
        known = [tensor for tensor in self.maker.drawn if tensor.name in axes]
        return sum(torch.Size(tensor.shape_at(self.problem.dims)).numel() for tensor in known)

    def _verified(self, dim: str, axes: dict[str, int]) -> dict[str, int] | None:
        total = self.probe[dim]
        for start, size in ((0, 2), (total - 2, 2)):
            window = Window(dim, axes, start, size, total)
            parts, _ = self.reference.oracle(self._example.within(window))
            for name, part in parts.items():
                whole = self._exact[name]
                shorter = [axis for axis, length in enumerate(part.shape) if length != whole.shape[axis]]
                if len(shorter) != 1 or whole.shape[shorter[0]] * size != part.shape[shorter[0]] * total:
                    return None
                axes[name] = shorter[0]
            if not self._agree(parts, window):
                return None
        return axes

    def _agree(self, parts: Tensors, window: Window) -> bool:
        for name, part in parts.items():
            whole, eager = (
                window.cut(name, results[name]).double() for results in (self._exact, self._eager)
            )
            rounding = float((eager - whole).nan_to_num(0, 0, 0).abs().max())
            scale = float(whole.nan_to_num(0, 0, 0).abs().mean())
            if not torch.allclose(
                part.double(), whole, 1e-10, 1e-3 * rounding + 1e-12 * scale, equal_nan=True
            ):
                return False
        return True


def _finite(tensor: torch.Tensor) -> float:
    return float(plain(tensor).isfinite().sum())
