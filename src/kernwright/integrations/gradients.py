"""A kernel has no backward pass. Where eager's result would have one, ours has one that raises."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import forward_ad

from kernwright.errors import Unsupported
from kernwright.problem.model import Problem

Tensors = Mapping[str, torch.Tensor]


class NoBackward(Unsupported, RuntimeError):
    code = "no_backward"


@dataclass(frozen=True)
class Flow:
    """`sources` has the `tracked` tensors that each output depends on. It may depend on any other."""

    tracked: Collection[str] = ()
    sources: Mapping[str, Collection[str]] = field(default_factory=dict)


class _Barrier(torch.autograd.Function):
    """Gives its history to tensors that exist: new ones in a list, or one that was written, as an input."""

    @staticmethod
    def forward(context: Any, name: str, outputs: Any, *sources: torch.Tensor) -> Any:
        context.kernwright_name = name
        if type(outputs) is list:
            return tuple(outputs)
        context.mark_dirty(outputs)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise NoBackward(
            f"A gradient must flow through {context.kernwright_name}, and its kernel has no backward pass.",
            'To train it, use torch.compile(..., backend="kernwright"). '
            "To leave it frozen, call it under torch.no_grad(), or set requires_grad_(False) on its weights.",
        )


# The Python wrapper of `apply` serves functorch, whose tensors no kernel takes, and costs microseconds.
_apply: Callable[..., Any] = super(torch.autograd.Function, _Barrier).apply


def barrier(problem: Problem, arguments: Mapping[str, Any], flow: Flow) -> Callable[[Tensors], None] | None:
    """For calls whose tensors need gradients as these do, what to do with the tensors after the kernel."""
    given = [tensor for tensor in problem.tensors if tensor.is_given]
    needing = [t.name for t in given if arguments[t.name].requires_grad and torch.is_grad_enabled()]
    groups: dict[tuple[str, ...], list[str]] = {}
    written: dict[str, tuple[str, ...]] = {}
    for output in (tensor for tensor in problem.outputs if tensor.dtype.is_float):
        known = flow.sources.get(output.name, ())
        # Running statistics and the like are written with autograd off.
        is_assumed = not output.is_state
        sources = tuple(n for n in needing if n in known or (is_assumed and n not in flow.tracked))
        if sources and output.returned:
            groups.setdefault(sources, []).append(output.name)
        elif sources and output.name not in needing:
            written[output.name] = sources

    def mark(tensors: Tensors) -> None:
        for sources, names in groups.items():
            _apply(problem.name, [tensors[name] for name in names], *[tensors[name] for name in sources])
        for name, sources in written.items():
            _apply(problem.name, tensors[name], *[tensors[source] for source in sources])

    return mark if groups or written else None


def refuse_tangents(name: str, values: Sequence[Any]) -> None:
    if any(isinstance(v, torch.Tensor) and forward_ad.unpack_dual(v).tangent is not None for v in values):
        cause = f"A tensor of {name} has a forward-mode tangent, and a kernel has no derivative."
        raise Unsupported(cause, "Call the PyTorch code there, or pass the tensor's detach().")


def under_transform(name: str) -> Unsupported:
    cause = f"{name} is called under vmap, jvp, grad or another of torch.func's transforms."
    return Unsupported(cause, "A kernel cannot be transformed. Call the PyTorch code there.")


def follows_a_kernel(values: Sequence[Any]) -> bool:
    """Whether each input that needs a gradient was computed from a kernel's result, as in a pipeline."""
    return all(_has_barrier(v.grad_fn) for v in values if isinstance(v, torch.Tensor) and v.requires_grad)


def _has_barrier(node: Any) -> bool:
    nodes, seen = [node], {node, None}
    for node in nodes:
        if hasattr(node, "kernwright_name"):
            return True
        for following, _ in node.next_functions if node else ():
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return False
