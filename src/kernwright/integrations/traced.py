"""A call of `compile`'s or `load`'s callable inside `torch.compile`: operators in Dynamo's graph.

As it traces, Dynamo runs `_prepare`. That finds the kernels as an eager call would, has Dynamo guard their
constraints, and makes our own check of the Python state one of its guards. Dynamo's private APIs are used
here alone.
"""

# mypy: disable-error-code="attr-defined, no-untyped-call, untyped-decorator"

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import tracing
from torch.fx.experimental.symbolic_shapes import guard_scalar

from kernwright.errors import Error, Unsupported
from kernwright.integrations.binding import OWNERS, Binding, Owner, layouts_of
from kernwright.integrations.derivatives import Kernels, Need
from kernwright.integrations.gradients import once_differentiable
from kernwright.integrations.operators import Operator
from kernwright.problem.expressions import computed
from kernwright.problem.model import Problem, dim_symbol

Tensors = Mapping[str, torch.Tensor]

# Each call's `_Site` is an attribute, which Dynamo reads anew. It would keep its first view of a dict.
_SITES = types.SimpleNamespace()
_TRACING = threading.local()


@dataclass(frozen=True)
class _Dims:
    """Each dim is an axis of a tensor, or else a constant."""

    sources: Mapping[str, tuple[str, int] | int]

    @classmethod
    def guarded(cls, problem: Problem, numbers: Mapping[str, Any], fakes: Tensors, ints: set[int]) -> _Dims:
        """Dynamo guards the answer to each question that is put to a symbolic size."""
        given = [tensor for tensor in problem.tensors if tensor.is_given]
        axes = {size: (t.name, n) for t in given for n, size in enumerate(t.shape or ())}
        # One that an integer argument may give stays as it is.
        sources = {
            name: numbers[name] if numbers[name] in ints else axes.get(dim_symbol(name), numbers[name])
            for name in problem.dims
        }
        dims = cls(sources).of(fakes)
        for tensor in given:
            for size, actual in zip(tensor.shape or (), fakes[tensor.name].shape, strict=False):
                bool(computed(size, dims) == actual)
        return cls(sources)

    def of(self, tensors: Tensors) -> dict[str, Any]:
        return {
            n: at if isinstance(at, int) else tensors[at[0]].shape[at[1]] for n, at in self.sources.items()
        }


@dataclass(frozen=True)
class _Site:
    """One call in one graph. `state` are the tensors that the code finds outside its arguments."""

    name: str
    state: list[torch.Tensor]
    # Of each tensor, among those of the arguments and then the state.
    places: Mapping[str, int]
    outputs: tuple[str, ...]
    result: Callable[[Tensors], Any]
    dims: _Dims
    forward: Operator
    training: tuple[Need, Kernels, Operator] | None


def traced_call(owner: Owner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo follows this function."""
    tensors: list[torch.Tensor] = []
    others: list[Any] = []
    form = _form((args, kwargs), tensors, others)
    comptime(_note_tensors)
    key = _prepare(owner.handle, form, *others)
    if not key.isidentifier():
        torch._dynamo.graph_break(key)
        return _untraced(owner, args, kwargs)
    site = getattr(_SITES, key)
    tensors = [*tensors, *site.state]
    named = {name: tensors[place] for name, place in site.places.items()}
    named.update(zip(site.outputs, _call(key, *tensors), strict=True))
    return site.result(named)


@torch.compiler.disable
def _untraced(owner: Owner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return owner(*args, **kwargs)


def _form(item: Any, tensors: list[torch.Tensor], others: list[Any]) -> Any:
    """The nesting of arguments as a constant. A number is compiled in."""
    if isinstance(item, torch.Tensor):
        tensors.append(item)
        return "tensor"
    if type(item) is dict:
        return dict, tuple(item), tuple([_form(value, tensors, others) for value in item.values()])
    if isinstance(item, (list, tuple)):
        return type(item), (), tuple([_form(value, tensors, others) for value in item])
    others.append(guard_scalar(item) if isinstance(item, (int, float)) else item)
    return "other"


def _filled(form: Any, tensors: Iterator[torch.Tensor], others: Iterator[Any]) -> Any:
    if isinstance(form, str):
        return next(tensors if form == "tensor" else others)
    kind, keys, forms = form
    items = [_filled(each, tensors, others) for each in forms]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _note_tensors(context: Any) -> None:
    """Passed as arguments, they would be computed, and whatever the graph writes would be written twice."""
    _TRACING.nodes = [proxy.node for proxy in context.get_local("tensors").as_proxy()]


def _example(node: torch.fx.Node) -> torch.Tensor:
    """The caller's own tensor for an input of the graph, and otherwise one like it."""
    if "grapharg" in node.meta:
        given: torch.Tensor = node.meta["grapharg"].example
        return given
    fake = node.meta["example_value"]
    shape, strides = (
        [getattr(getattr(n, "node", n), "hint", n) for n in each] for each in (fake.shape, fake.stride())
    )
    if None in (*shape, *strides):
        raise Unsupported("The size of an argument depends on a tensor's values.")
    span = 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    values = torch.linspace(0.1, 0.9, span, device=fake.device).to(fake.dtype)
    return values.as_strided(shape, strides).requires_grad_(fake.requires_grad)


@torch.compiler.assume_constant_result
def _prepare(handle: str, form: Any, *others: Any) -> str:
    """The name of the call's site, or a sentence on why it must run outside the graph."""
    owner, nodes = OWNERS[handle], vars(_TRACING).pop("nodes")
    try:
        with tracing(None):
            examples = list(map(_example, nodes))
            args, kwargs = _filled(form, iter(examples), iter(others))
            binding, values, state = owner.bound(args, kwargs)
            if (kernel := binding.kernel) is None:
                raise Unsupported(f"{owner.__name__} assigns Python state, which a graph cannot do.")
            values += state
            found = kernel.need and kernel.derivatives.get(kernel.need, kernel.call_of(values))
    except Error as error:
        return f"{error.cause} "
    at = [n for n, value in enumerate(values) if isinstance(value, torch.Tensor)]
    problem = kernel.bound.problem
    places = {t.name: at.index(kernel.places[t.name]) for t in problem.tensors if t.is_given}
    sized = [*(node.meta["example_value"] for node in nodes), *state]
    fakes, ints = {name: sized[n] for name, n in places.items()}, {n for n in others if type(n) is int}
    forward, numbers, training = kernel.bound, kernel.numbers, None
    if found and found[0].backward:
        assert kernel.need
        kernels, numbers = found
        training = kernel.need, kernels, Operator(found[0].backward, kernel.device, numbers)
        problem, forward = kernels.problem, kernels.forward or forward
    dims = _Dims.guarded(problem, numbers, fakes, ints)
    # The plain kernel has dims of its own, if the backward pass was traced at a later call.
    own = dims if forward is not kernel.bound else _Dims.guarded(forward.problem, kernel.numbers, fakes, ints)
    operator = Operator(forward, kernel.device, numbers, own.of)
    operator.guard(own.of(fakes))
    if training:
        training[2].guard(dims.of(fakes))
    _guard_state(owner.__name__, binding, values, state)
    outputs = tuple(tensor.name for tensor in kernel.bound.problem.tensors if tensor.returned)
    key = f"site{len(vars(_SITES))}"
    setattr(
        _SITES, key, _Site(owner.__name__, state, places, outputs, kernel.result, dims, operator, training)
    )
    return key


def _guard_state(name: str, binding: Binding, values: Sequence[Any], state: Sequence[torch.Tensor]) -> None:
    """Dynamo guards the arguments itself, so one without values stands for each."""

    def blank(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        like = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        if isinstance(value, torch.nn.Parameter):
            like = torch.nn.Parameter(like, value.requires_grad)
        with torch.enable_grad():
            like = (
                like.requires_grad_(value.requires_grad) if value.is_leaf else like.requires_grad_().clone()
            )
        vars(like).update(vars(value))
        return like

    objects, check, layouts = [blank(values[n]) for n in binding.objects], binding.check, layouts_of(state)
    is_recording = torch.is_grad_enabled()

    def holds(_: object) -> bool:
        with torch.set_grad_enabled(is_recording):
            now = check(*objects)
        return (
            not isinstance(now, str)
            and list(map(id, now)) == list(map(id, state))
            and layouts_of(now) == layouts
        )

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(
            holds, [f"the Python state that {name} reads"], guard.user_stack
        )

    install_guard(GlobalStateSource().make_guard(add))


@torch.compiler.allow_in_graph
def _call(key: str, *given: torch.Tensor) -> list[torch.Tensor]:
    site: _Site = getattr(_SITES, key)
    tensors = {name: given[place] for name, place in site.places.items()}
    tensors |= site.forward.seeds()
    if site.training is None:
        with torch.no_grad():
            return [found[name] for found in [site.forward(tensors)] for name in site.outputs]
    # Autograd follows a write best as a copy into the tensor.
    written, need = site.forward.written, site.training[0]
    old = tensors | {name: tensors[name].clone() for name in written}
    found = dict(
        zip([*site.outputs, *written], _Differentiable.apply(site, list(old), *old.values()), strict=True)
    )
    for name in written:
        with torch.set_grad_enabled(name in need.outputs):
            tensors[name].copy_(found[name])
    return [found[name] for name in site.outputs]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, site: _Site, names: Sequence[str], *given: torch.Tensor) -> Any:
        assert site.training
        need, kernels, backward = site.training
        old, written = dict(zip(names, given, strict=True)), site.forward.written
        tensors = site.forward(old | {name: old[name].clone() for name in written})
        kept = old | {name: tensors[name] for name in kernels.roles.saved}
        context.site, context.dims = site, site.dims.of(old)
        context.names = [name for name in kept if name in backward.read or name in need.wanted]
        context.forms = {name: (tensor.device, tensor.is_complex()) for name, tensor in old.items()}
        context.save_for_backward(*(kept[name] for name in context.names))
        outputs = {name: tensors[name] for name in (*site.outputs, *written)}
        context.mark_non_differentiable(
            *(t for name, t in outputs.items() if name not in kernels.roles.incoming)
        )
        return tuple(outputs.values())

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        site = context.site
        need, kernels, backward = site.training
        incoming = dict(zip((*site.outputs, *site.forward.written), gradients, strict=True))
        given = dict(zip(context.names, context.saved_tensors, strict=True))
        given |= {own: incoming[name] for name, own in kernels.roles.incoming.items()}
        with torch.no_grad():
            tensors = backward(given, context.dims)
        found = {
            name: (torch.view_as_complex(tensors[own]) if is_complex else tensors[own]).to(device)
            for name, (device, is_complex) in context.forms.items()
            if name in need.wanted and (own := kernels.roles.outgoing.get(name))
        }
        return None, None, *map(once_differentiable(site.name, found, given.values()).get, context.forms)
