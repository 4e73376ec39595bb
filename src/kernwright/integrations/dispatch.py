"""Find the launch for a call in a few microseconds, from its arguments and the state that it reads."""

from __future__ import annotations

import collections
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from kernwright.integrations.binding import OWNERS, Binding, layout_of
from kernwright.integrations.gradients import refuse_tangents, under_transform
from kernwright.integrations.overlap import Aliased
from kernwright.integrations.state.autocast import autocast_state
from kernwright.integrations.state.capture import Opaque
from kernwright.integrations.state.facts import twin_of
from kernwright.integrations.state.guard import is_plain
from kernwright.integrations.state.stand_ins import require_dense

Same = tuple[tuple[str, str], ...]

_HANDLES = itertools.count()
_MOST_KEYS = 4096
_MOST_BINDINGS = 32
_DICTS = (dict, collections.OrderedDict)
_any_autocast = torch._C._is_any_autocast_enabled
_any_transform = torch._C._are_functorch_transforms_active


def _is_sequence(item: Any) -> bool:
    return type(item) in (list, tuple) or (isinstance(item, tuple) and hasattr(item, "_fields"))


def _describe(items: Sequence[Any], values: list[Any], key: list[Any]) -> None:
    """Adds the leaves to `values` and what a launch depends on to `key`."""
    for item in items:
        if isinstance(item, torch.Tensor):
            key.append(layout_of(item))
            values.append(item)
        elif isinstance(item, float):
            key.append(float)
            values.append(item)
        elif type(item) in _DICTS:
            key.append((type(item), *item))
            _describe(list(item.values()), values, key)
        elif _is_sequence(item):
            key.append((type(item), len(item)))
            _describe(item, values, key)
        elif is_plain(item):
            key.append((type(item), item))
        else:
            key.append(Opaque)
            values.append(item)


def distinct(item: Any, leaves: list[Any]) -> Any:
    """An equal argument whose leaves have identities of their own, by which their places are found again."""
    if type(item) in _DICTS:
        return type(item)({key: distinct(value, leaves) for key, value in item.items()})
    if _is_sequence(item):
        items = [distinct(value, leaves) for value in item]
        return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
    if isinstance(item, torch.Tensor):
        require_dense(item)
        leaves.append(twin_of(item))
    elif isinstance(item, float):
        leaves.append(float.fromhex(float(item).hex()))
    elif is_plain(item):
        return item
    else:
        leaves.append(Opaque(item))
    return leaves[-1]


def refilling(
    args: Sequence[Any], kwargs: Mapping[str, Any], places: Mapping[int, int]
) -> Callable[[Sequence[Any]], Any]:
    """From the values of another such call to its `distinct` arguments. It keeps none of these."""

    def mapped(item: Any, change: Callable[[Any], Any]) -> Any:
        if type(item) in _DICTS:
            return type(item)({key: mapped(value, change) for key, value in item.items()})
        if _is_sequence(item):
            items = [mapped(value, change) for value in item]
            return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
        return change(item)

    form = mapped(
        (tuple(args), kwargs), lambda leaf: _Place(places[id(leaf)]) if id(leaf) in places else leaf
    )
    return lambda values: distinct(
        mapped(form, lambda leaf: values[leaf] if type(leaf) is _Place else leaf), []
    )


class _Place(int):
    pass


class Dispatcher(ABC):
    """A callable that hands each call to a launch, and makes one for a kind of call that it has not seen."""

    _can_build = False

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._bindings: dict[Hashable, tuple[Binding, ...]] = {}
        self._lock = threading.RLock()
        self.handle = str(next(_HANDLES))
        OWNERS[self.handle] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from kernwright.integrations.traced import traced_call

            return traced_call(self, args, kwargs)
        if _any_transform():
            raise under_transform(self.__name__)
        values: list[Any] = []
        key = [
            len(args),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            _any_autocast() and autocast_state(),
        ]
        _describe((*args, kwargs) if kwargs else args, values, key)
        try:
            return self._run(tuple(key), args, kwargs, values, ())
        except Aliased as aliased:
            if not aliased.same or not self._can_build:
                raise
            same = aliased.same
        return self._run((*key, same), args, kwargs, values, same)

    def _run(
        self, key: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any], values: list[Any], same: Same
    ) -> Any:
        for binding in self._bindings.get(key, ()):
            state = (
                binding.check(*[values[n] for n in binding.objects]) if binding.objects else binding.check()
            )
            if isinstance(state, str) or (binding.takes and not binding.takes(values)):
                continue
            layouts = binding.layouts
            if not layouts or layouts == list(map(layout_of, state[: len(layouts)])):
                break
        else:
            with self._lock:
                binding, _, state = self.bound(args, kwargs, same)
                if len(self._bindings) >= _MOST_KEYS:
                    self._bindings.clear()
                self._bindings[key] = (binding, *self._bindings.get(key, ())[: _MOST_BINDINGS - 1])
        assert not isinstance(state, str)
        if forward_ad._current_level >= 0:
            refuse_tangents(self.__name__, values + state)
        return binding.run(values + state)

    def bound(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], same: Same = ()
    ) -> tuple[Binding, list[Any], list[Any]]:
        """With the call's values, and those that the binding's `check` gives now."""
        values: list[Any] = []
        leaves: list[Any] = []
        _describe((*args, kwargs), values, [])
        args, kwargs = distinct((tuple(args), kwargs), leaves)
        binding, state = self._bind(args, kwargs, {id(leaf): n for n, leaf in enumerate(leaves)}, same)
        return binding, values, state

    @abstractmethod
    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], places: Mapping[int, int], same: Same
    ) -> tuple[Binding, list[Any]]:
        """With what its `check` gives now. `places` has each leaf's position in the values, by its `id`."""
