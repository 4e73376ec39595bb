"""Give a kernel's results their place in autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.autograd import forward_ad

from kernwright.errors import Error, Unsupported
from kernwright.integrations.checking import has_saving_hooks
from kernwright.integrations.derivatives import Derivatives, Kernels, Need, NoBackward
from kernwright.integrations.kernel import BoundKernel, ByName, Launch, drawn_seed
from kernwright.integrations.overlap import shares_memory
from kernwright.problem.model import Problem

Tensors = Mapping[str, torch.Tensor]

# The old values of written tensors are kept up to this size before anything shows that they are needed.
_MOST_COPIED_BYTES = 1 << 20


@dataclass(frozen=True)
class Flow:
    """`sources` has the `tracked` tensors that each output depends on. It may depend on any other."""

    tracked: Collection[str] = ()
    sources: Mapping[str, Collection[str]] = field(default_factory=dict)

    def need(self, problem: Problem, arguments: Mapping[str, Any]) -> Need | None:
        """What a backward pass must compute, for calls whose tensors require gradients as these do."""
        given = [tensor.name for tensor in problem.tensors if tensor.is_given]
        needing = [name for name in given if arguments[name].requires_grad and torch.is_grad_enabled()]
        wanted, outputs = set(), set()
        for output in (tensor for tensor in problem.outputs if tensor.dtype.is_float):
            known = self.sources.get(output.name, ())
            # Running statistics and the like are written with autograd off.
            is_assumed = not output.is_state
            if sources := [n for n in needing if n in known or (is_assumed and n not in self.tracked)]:
                wanted.update(sources)
                outputs.add(output.name)
        return Need(frozenset(wanted), frozenset(outputs)) if outputs else None


@dataclass(frozen=True)
class KernelCall:
    """One kind of call of a kernel. `places` are its parameters' among a call's values.

    `result` makes the caller's result from the tensors by name, and `call_of` the form of a call that the
    `derivatives` take from its values. `need` is None where autograd records nothing.
    """

    bound: BoundKernel
    device: torch.device
    places: Mapping[str, int]
    numbers: Mapping[str, Any]
    result: Callable[[Tensors], Any]
    need: Need | None
    derivatives: Derivatives
    call_of: Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class _Step:
    kernels: Kernels
    forward: ByName | None
    backward: ByName | None
    # The forward pass's own arguments that the backward pass reads.
    kept: list[str]


class Recorded:
    """A launch whose results have a backward pass, for one kind of call.

    Nothing is built until that pass runs, so inference without `no_grad` pays for no kernel. The first one
    then runs the forward pass again, if it needs saved results.
    """

    def __init__(
        self, kernel: KernelCall, arguments: Mapping[str, Any], builds_at_once: bool = False
    ) -> None:
        assert kernel.need
        problem, device, places, need = kernel.bound.problem, kernel.device, kernel.places, kernel.need
        # Both passes must draw the same random numbers, so the seed is one more value of the call.
        self._draws = any(tensor.is_seed for tensor in problem.tensors)
        for seed in (tensor.name for tensor in problem.tensors if tensor.is_seed):
            blank = torch.empty(2, dtype=torch.int64, device=device)
            places, arguments = {**places, seed: -1}, {**arguments, seed: blank}
        self._launch = Launch(kernel.bound, device, arguments, places, dict)
        self._device, self._need, self._derivatives = device, need, kernel.derivatives
        self._call_of, self._result = kernel.call_of, kernel.result
        given = [tensor for tensor in problem.tensors if not tensor.returned]
        self._tensors = {tensor.name: places[tensor.name] for tensor in given}
        self._scalars = {s.name: places[s.name] for s in problem.scalars if s.name in places}
        self._defaults = {s.name: arguments[s.name] for s in problem.scalars if s.name not in places}
        self._wanted = [name for name in self._tensors if name in need.wanted]
        self._elsewhere = {n: arguments[n].device for n in self._wanted if arguments[n].device != device}
        self._complexes = [name for name in self._wanted if arguments[name].is_complex()]
        self._outputs = [tensor for tensor in problem.outputs if tensor.name in need.outputs]
        self._written = [tensor.name for tensor in given if tensor.access != "in"]
        self._overwritten = [tensor.name for tensor in given if tensor.access == "out"]
        sizes = (arguments[t.name].numel() * t.dtype.size for t in given if t.access == "inout")
        self._writes_much = sum(sizes) > _MOST_COPIED_BYTES
        # What is computed from data that requires a gradient is surely for training.
        self._builds_at_once = builds_at_once or any(t.name in need.wanted and not t.is_state for t in given)
        self._blanks = {
            n: (arguments[n].shape, arguments[n].dtype, arguments[n].device) for n in self._tensors
        }
        self._steps: dict[Any, _Step | None] = {}
        self._pinned: list[int] = []

    @property
    def has_pins(self) -> bool:
        return self._launch.has_pins

    def takes(self, values: Sequence[Any]) -> bool:
        return self._launch.takes(values)

    def __call__(self, values: Sequence[Any]) -> Any:
        values = [*values, drawn_seed(self._device)] if self._draws else values
        key = self._key(self._need, values)
        # Checkpointing runs a call twice, and both must save the same.
        if (step := self._steps.get(key)) is None and (key not in self._steps or has_saving_hooks()):
            with contextlib.suppress(Error):  # It is raised again if a gradient does come.
                step = self._step(self._need, values, self._builds_at_once or has_saving_hooks())
            self._steps.setdefault(key, None)
        tensors: dict[str, torch.Tensor] = {}
        found = _run(self, step, values, tensors, *[values[self._tensors[name]] for name in self._wanted])
        for output, tensor in zip(self._outputs, found, strict=False):
            tensors[output.name] = tensor if output.returned else _attach(tensors[output.name], tensor)
        return self._result(tensors)

    def _key(self, need: Need, values: Sequence[Any]) -> Any:
        return (need, *[values[place] for place in self._pinned]) if self._pinned else need

    def _step(self, need: Need, values: Sequence[Any], builds: bool = True) -> _Step | None:
        call = self._call_of(values)
        if not (found := (self._derivatives.get if builds else self._derivatives.found)(need, call)):
            return None
        kernels, numbers = found
        both = kernels.forward, kernels.backward
        pins = {s.name for kernel in both if kernel for s in kernel.problem.scalars if s.pinned}
        self._pinned = sorted({*self._pinned, *(self._scalars[name] for name in pins & self._scalars.keys())})
        forward, backward = (ByName(kernel, self._device, numbers) if kernel else None for kernel in both)
        kept = [name for name in (backward.tensors if backward else ()) if name in self._tensors]
        step = self._steps[self._key(need, values)] = _Step(kernels, forward, backward, kept)
        return step

    def _numbers(self, values: Sequence[Any]) -> dict[str, Any]:
        return self._defaults | {name: values[place] for name, place in self._scalars.items()}

    def forward(self, context: Any, step: _Step | None, values: Sequence[Any], tensors: Any) -> Any:
        given = {name: values[place] for name, place in self._tensors.items()}
        kept = {name: given[name] for name in (step.kept if step else given)}
        if self._written:
            if not step:
                lost = self._written if self._writes_much else self._overwritten
                kept = {name: tensor for name, tensor in kept.items() if name not in lost}
            for name, tensor in kept.items():
                if any(shares_memory(tensor, given[written]) for written in self._written):
                    kept[name] = tensor.clone()
        if step and step.forward:
            tensors.update(step.forward(given | self._numbers(values)))
            kept |= {name: tensors[name] for name in step.kernels.roles.saved}
        else:
            tensors.update(self._launch(values))
        # Through this output, a gradient's own history leads back to every input.
        anchor = torch.empty(0)
        context.set_materialize_grads(False)
        context.save_for_backward(anchor, *kept.values())
        context.call = self, step, list(kept), [self._light(value) for value in values]
        return *[tensors[t.name] if t.returned else _carrier(tensors[t.name]) for t in self._outputs], anchor

    @staticmethod
    def _light(value: Any) -> Any:
        """Only autograd may hold a call's tensors, since it knows when to let go of them."""
        return None if isinstance(value, torch.Tensor) else value

    def backward(self, context: Any, gradients: Sequence[torch.Tensor | None]) -> list[Any]:
        _, step, names, values = context.call
        anchor, *saved = context.saved_tensors
        kept = dict(zip(names, saved, strict=True))
        incoming = {t.name: g for t, g in zip(self._outputs, gradients, strict=False) if g is not None}
        if not incoming:
            return [None] * len(self._wanted)
        if step is None or len(incoming) < len(self._outputs):
            step = self._step_after(step, frozenset(incoming), kept, values)
        if step.backward is None:
            return [None] * len(self._wanted)
        roles = step.kernels.roles
        arguments = kept | self._numbers(values) | {own: incoming[n] for n, own in roles.incoming.items()}
        tensors = step.backward(arguments)
        found = {name: tensors[own] for name, own in roles.outgoing.items() if name in self._need.wanted}
        found |= {name: torch.view_as_complex(found[name]) for name in self._complexes if name in found}
        found |= {name: found[name].to(device) for name, device in self._elsewhere.items() if name in found}
        return [
            *map(
                once_differentiable(self._derivatives.name, found, (anchor, *incoming.values())).get,
                self._wanted,
            )
        ]

    def _step_after(
        self, used: _Step | None, outputs: frozenset[str], kept: dict[str, Any], light: Sequence[Any]
    ) -> _Step:
        """For a call that ran before its backward pass was built, or of which only some results were used."""
        need = self._need if outputs == self._need.outputs else replace(self._need, outputs=outputs)
        if used:
            need = replace(need, saved=tuple(used.kernels.roles.saved.items()))
        step = self._steps.get(self._key(need, light))
        if step and (used or not step.forward) and kept.keys() >= set(step.kept):
            return step
        given = {
            name: kept[name].detach() if name in kept else torch.zeros(shape, dtype=dtype, device=device)
            for name, (shape, dtype, device) in self._blanks.items()
        }
        values = list(light)
        for name, place in self._tensors.items():
            values[place] = given[name].requires_grad_(name in self._need.wanted)
        step = step or self._step(need, values)
        assert step
        runs_again = step.forward and not used
        read = [name for name in self._tensors if name not in self._overwritten] if runs_again else step.kept
        if lost := [name for name in read if name not in kept]:
            raise NoBackward(
                f"The backward pass of {self._derivatives.name} needs {lost[0]} as it was before the call.",
                "Pass backward=True to kernwright.compile, or build the case with --backward.",
            )
        if step.forward and not used:
            with torch.no_grad():
                copies = {name: given[name].clone() for name in self._written}
                again = step.forward(given | copies | self._numbers(light))
            kept |= {name: again[name] for name in step.kernels.roles.saved}
        return step


def _carrier(written: torch.Tensor) -> torch.Tensor:
    """It takes no memory, and receives the gradient of a tensor that was written in place."""
    return written.new_empty_strided(written.shape, (0,) * written.dim())


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, owner: Recorded, step: Any, values: Any, tensors: Any, *inputs: Any) -> Any:
        return owner.forward(context, step, values, tensors)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, None, None, None, *context.call[0].backward(context, gradients)


class _Attach(torch.autograd.Function):
    """Autograd lets a function write a view only if that is its one result."""

    @staticmethod
    def forward(context: Any, written: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        # The old values get theirs from the kernel. None would also lose that of a view's base.
        return torch.zeros_like(gradient) if context.needs_input_grad[0] else None, gradient


class _Once(torch.autograd.Function):
    """Without it, a second derivative would be zero in silence."""

    @staticmethod
    def forward(context: Any, name: str, gradients: list[torch.Tensor], *sources: torch.Tensor) -> Any:
        context.kernwright_name = name
        return tuple(gradients)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        cause = f"A second derivative must flow through {context.kernwright_name}, and it has only a first."
        raise NoBackward(
            cause, "Call the PyTorch code there, or compile a function that calls autograd.grad."
        )


# The Python wrapper of `apply` serves functorch, whose tensors no kernel takes, and costs microseconds.
_run, _attach, _once = (
    super(torch.autograd.Function, each).apply  # type: ignore[misc]
    for each in (_Kernel, _Attach, _Once)
)


def once_differentiable(name: str, gradients: Tensors, sources: Iterable[torch.Tensor]) -> Tensors:
    """Under `create_graph`, they get a history that raises."""
    if not torch.is_grad_enabled() or not gradients:
        return gradients
    return dict(zip(gradients, _once(name, list(gradients.values()), *sources), strict=True))


def refuse_tangents(name: str, values: Sequence[Any]) -> None:
    if any(isinstance(v, torch.Tensor) and forward_ad.unpack_dual(v).tangent is not None for v in values):
        cause = f"A tensor of {name} has a forward-mode tangent, and a kernel has only a backward pass."
        raise Unsupported(cause, "Call the PyTorch code there, or pass the tensor's detach().")


def under_transform(name: str) -> Unsupported:
    cause = f"{name} is called under vmap, jvp, grad or another of torch.func's transforms."
    return Unsupported(cause, "A kernel cannot be transformed. Call the PyTorch code there.")
