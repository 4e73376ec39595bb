"""The kernels that differentiate one forward kernel: built when they are first needed, and then shared."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kernwright.build.backward import Roles, differentiate
from kernwright.build.calling import Pairs
from kernwright.compiler.ir.graph import Graph
from kernwright.errors import BadInput, Error, Unsupported
from kernwright.integrations.checking import BUILDING, checked_kernel, is_capturing, plain_modes
from kernwright.integrations.kernel import BoundKernel
from kernwright.machine import Target
from kernwright.problem.model import Problem
from kernwright.search.tuning import Effort

# From a call, in its owner's form, to the dims and scalars. None if the call is of another problem.
Fit = Callable[[Any], Mapping[str, Any] | None]
Describe = Callable[[Any], tuple[Graph, Fit]]


class NoBackward(Unsupported, RuntimeError):
    code = "no_backward"


@dataclass(frozen=True)
class Need:
    """The gradients of the `wanted` inputs, from those of the `outputs`. `saved` is None before the call."""

    wanted: frozenset[str]
    outputs: frozenset[str]
    saved: tuple[tuple[str, int], ...] | None = None


@dataclass(frozen=True)
class Kernels:
    """Of a `problem`. `forward` is None if nothing is saved, and `backward` if no gradient flows."""

    problem: Problem
    roles: Roles
    forward: BoundKernel | None
    backward: BoundKernel | None
    fit: Fit
    # What they were built for, which is more than `roles` has if some of it has no gradient.
    need: Need

    def serve(self, need: Need) -> bool:
        # A gradient of zeros would not do for an unused output: it may meet an infinity.
        return (
            need.wanted <= self.need.wanted
            and self.roles.incoming.keys() <= need.outputs <= self.need.outputs
            and need.saved in (None, tuple(self.roles.saved.items()))
        )

    def numbers(self, call: Any) -> dict[str, Any] | None:
        found = self.fit(call)
        if found is None or any(k and k.refusal(found) for k in (self.forward, self.backward)):
            return None
        return {name: value for name, value in found.items() if isinstance(value, int | float)}


def bare(problem: Problem) -> Problem:
    """The examples and the state at the build may be large, and are not needed again."""
    return replace(problem, reference=lambda arguments: (), examples=lambda dims, device: {})


class Derivatives:
    """`describe` traces a call again, with its reference, which no kernel keeps."""

    def __init__(
        self,
        name: str,
        target: Target,
        effort: Effort,
        describe: Describe,
        used_after_writes: Pairs,
        built: Collection[Kernels] = (),
        on_source: Callable[[str], object] = lambda text: None,
    ) -> None:
        self.name = name
        self._target, self._effort, self._describe = target, effort, describe
        self._used_after_writes, self._on_source = used_after_writes, on_source
        self._built = list(built)
        self._failures: dict[Need, Error] = {}

    def found(self, need: Need, call: Any) -> tuple[Kernels, dict[str, Any]] | None:
        """With the dims and the scalars that they take in this call."""
        for kernels in reversed(self._built):
            if kernels.serve(need) and (numbers := kernels.numbers(call)) is not None:
                return kernels, numbers
        return None

    def get(self, need: Need, call: Any) -> tuple[Kernels, dict[str, Any]]:
        if found := self.found(need, call):
            return found
        if is_capturing():
            raise BadInput(
                f"The backward pass of {self.name} needs a new kernel, and a CUDA graph is being captured.",
                "Run the same forward and backward pass once before the capture.",
            )
        with BUILDING:
            if need not in self._failures and not self.found(need, call):
                try:
                    self._built.append(self._build(need, call))
                except NoBackward:
                    raise
                except Unsupported as error:
                    self._failures[need] = error
        if found := self.found(need, call):
            return found
        failure = self._failures.get(need) or Unsupported("Its kernel refuses this call's sizes.")
        raise NoBackward(
            f"A gradient must flow through {self.name}, and its backward pass cannot be built. "
            f"{failure.cause}",
            'To train it, use torch.compile(..., backend="kernwright"). '
            "To leave it frozen, call it under torch.no_grad(), or set requires_grad_(False) on its weights.",
            failure.line,
        )

    def _build(self, need: Need, call: Any) -> Kernels:
        graph, fit = self._describe(call)
        saved = None if need.saved is None else dict(need.saved)
        with plain_modes():
            found = differentiate(graph, self._target.kind, sorted(need.wanted), need.outputs, saved)
            if found is None:
                return Kernels(bare(graph.problem), Roles({}, {}, saved or {}), None, None, fit, need)
            forward = self._bound(found.forward, self._used_after_writes) if found.forward else None
            backward = self._bound(found.backward, frozenset())
        return Kernels(bare(graph.problem), found.roles, forward, backward, fit, need)

    def _bound(self, graph: Graph, used_after_writes: Pairs) -> BoundKernel:
        source = checked_kernel(graph, self._target, self._effort).source
        self._on_source(source.read_text(encoding="utf-8"))
        return BoundKernel.built(source, bare(graph.problem), self._target, used_after_writes)
