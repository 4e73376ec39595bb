"""The compiler's kernels for a layer: traced once for each kind, and checked once for each schedule."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from kernwright.compiler import emit
from kernwright.compiler.frontend import trace
from kernwright.compiler.ir.graph import Graph
from kernwright.compiler.lowering.knobs import Schedule
from kernwright.compiler.lowering.plan import Plan, make_plan
from kernwright.errors import BadInput
from kernwright.integrations.checking import BUILDING, WrongKernel, is_capturing, plain_modes
from kernwright.integrations.kernel import BoundKernel, Launch
from kernwright.judge import Depth, Judge, Verdict
from kernwright.machine import Target
from kernwright.moe.activation import without_modes
from kernwright.moe.layer import Layer
from kernwright.moe.problems import dims_of, problem_of
from kernwright.moe.settings import Knobs, Pass, Settings
from kernwright.problem.model import Dims, Problem
from kernwright.targets.cache import Cache, cache_folder, digest

# The judge tries a source at sizes like these, whatever the layer's are.
_CHECKED_SIZES = {"tokens": 150, "experts": 5, "all_experts": 7}
_CHECKED_WIDTH, _WIDTH_STEP = 256, 128
_MOST_LAUNCHES = 4096

_graphs: dict[Hashable, Graph] = {}
_kernels: dict[Hashable, BoundKernel] = {}
_launches: dict[Hashable, Launch] = {}


def rounded_tokens(tokens: int) -> int:
    """Counts that share a schedule: each power of two serves those from just over its half."""
    return max(1 << (tokens - 1).bit_length(), 2)


def _kind(layer: Layer, which: Pass, target: Target) -> Hashable:
    """All that a graph depends on. Sizes count too, since an activation or a format may have fixed them."""
    tensors = (
        (n, t.dtype, t.shape[n in ("x", "top_k_index", "top_k_weights") :])
        for n, t in layer.tensors().items()
    )
    return which, target.kind, layer.activation, layer.down.packing, *layer.transposed, *tensors


@dataclass(frozen=True)
class Compilation:
    """One pass of a layer, for a target."""

    layer: Layer
    which: Pass
    target: Target

    @cached_property
    def graph(self) -> Graph:
        dims = dims_of(self.layer) | {"tokens": rounded_tokens(self.layer.tokens)}
        if (kind := _kind(self.layer, self.which, self.target)) not in _graphs:
            # A size of 1 would be taken for a constant.
            example = dims | {name: max(dims[name], 2) for name in dims if name.endswith("experts")}
            _graphs[kind] = trace(problem_of(self.layer, self.which, example), self.target.kind)
        return replace(_graphs[kind], problem=replace(_graphs[kind].problem, dim_sets=(dims,)))

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.graph, self.target, rewrites=True)

    def schedule(self, knobs: Knobs = ()) -> Schedule:
        """The default, with those of the knobs that this plan has and admits."""
        schedule = self.plan.default_schedule()
        for name, values in knobs:
            if name in self.plan.spaces and all(hasattr(schedule.of(name), knob) for knob, _ in values):
                settings = schedule.of(name).changed(**dict(values))
                if self.plan.spaces[name].is_valid(settings):
                    schedule = schedule.with_settings(name, settings)
        return schedule

    def text(self, knobs: Knobs = ()) -> str:
        """Without the heading, so that layers of other sizes share the build."""
        text = emit.tuned(self.plan, self.schedule(knobs), ())
        return text[text.index("#include") :]

    def verdict(self, text: str, depth: Depth) -> Verdict:
        small = replace(self.graph.problem, dim_sets=(_smaller(self.graph.problem),))
        with tempfile.TemporaryDirectory() as folder, Judge(small, self.target) as judge:
            (path := Path(folder, f"experts{self.target.suffix}")).write_text(text, encoding="utf-8")
            return judge.check(path, depth)

    def source(self, knobs: Knobs = ()) -> Path:
        """In the cache, once the judge has passed it."""
        text, name = self.text(knobs), f"experts{self.target.suffix}"

        def checked() -> dict[str, bytes]:
            if not (verdict := self.verdict(text, "quick")).passed:
                raise WrongKernel(self.graph.problem.name, verdict)
            return {name: text.encode()}

        key = digest(text, repr(self.target.hardware))
        return Cache(cache_folder() / "checked").get(key, checked) / name

    def kernel(self, knobs: Knobs = ()) -> BoundKernel:
        return BoundKernel.built(self.source(knobs), self.graph.problem, self.target, frozenset())


def _smaller(problem: Problem) -> Dims:
    """The widths keep their remainders, which decide the instance that runs and how its tiles end."""
    dims = dict(problem.dims)
    for name, size in problem.dims.items():
        wanted = _CHECKED_SIZES.get(name) or min(size, _CHECKED_WIDTH + size % _WIDTH_STEP)
        dims |= {name: wanted} if problem.admits(dims | {name: wanted}) else {}
    return dims


def launch_of(kernel: BoundKernel, layer: Layer, tensors: Mapping[str, Tensor]) -> Launch:
    arguments = {**tensors, **dims_of(layer)}
    if refusal := kernel.refusal(arguments):
        raise BadInput(f"The experts' kernel cannot take this call. {refusal}")
    return Launch(kernel, layer.x.device, arguments, {name: n for n, name in enumerate(tensors)}, None)


def run(layer: Layer, which: Pass, target: Target, settings: Settings, **more: Tensor) -> Sequence[Tensor]:
    """`more` has what a backward pass takes beside the layer."""
    tensors = {name: tensor.contiguous() for name, tensor in (layer.in_memory() | more).items()}
    kind = _kind(layer, which, target), layer.x.device, target.arch, (knobs := settings.knobs_of(which))
    if (launch := _launches.get((kind, layer.tokens))) is None:
        kernel = _once(
            (kind, rounded_tokens(layer.tokens)), lambda: Compilation(layer, which, target).kernel(knobs)
        )
        if len(_launches) >= _MOST_LAUNCHES:
            _launches.clear()
        launch = _launches[kind, layer.tokens] = launch_of(kernel, layer, tensors)
    results = launch(list(tensors.values()))
    return results if isinstance(results, tuple) else (results,)


def _once(key: Hashable, build: Callable[[], BoundKernel]) -> BoundKernel:
    with BUILDING:
        if key not in _kernels:
            if is_capturing():
                raise BadInput(
                    "The experts' kernel is not built yet, and a CUDA graph is being captured.",
                    "Call the layer once with as many tokens before the capture.",
                )
            with plain_modes():
                _kernels[key] = without_modes(build)
    return _kernels[key]
