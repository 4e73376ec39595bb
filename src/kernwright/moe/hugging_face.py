"""`experts_implementation="kernwright"` for transformers, registered without importing it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernwright.errors import Unsupported
from kernwright.moe.settings import EXPERT_COUNT_KEYS

if TYPE_CHECKING:
    from torch import Tensor

_NAME, _MODELS = "kernwright", "transformers.modeling_utils"
_INTERFACES = {
    "transformers.integrations.moe": "ExpertsInterface",
    "transformers.integrations.finegrained_fp8": "FP8ExpertsInterface",
}
_WATCHED = (*_INTERFACES, _MODELS)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    from kernwright.moe.modules import run_module

    return run_module(module, hidden_states, top_k_index, top_k_weights)


def register() -> None:
    """Now where transformers is loaded, and otherwise as it loads: importing it takes seconds."""
    for name in _WATCHED:
        if name in sys.modules:
            _register_in(sys.modules[name])
    if not all(name in sys.modules for name in _WATCHED):
        sys.meta_path.insert(0, _Finder())


def _register_in(module: ModuleType) -> None:
    if module.__name__ == _MODELS:
        _refuse_models_with_own_experts(getattr(module, "PreTrainedModel", None))
    elif interface := getattr(module, _INTERFACES[module.__name__], None):
        interface.register(_NAME, forward)


def _refuse_models_with_own_experts(base: Any) -> None:
    """transformers accepts any registered name, also for a model that will never look it up."""
    if not (choose := getattr(base, "get_correct_experts_implementation", None)):
        return

    @functools.wraps(choose)
    def checked(model: Any, requested_experts: str | None) -> Any:
        has_experts = requested_experts == _NAME and any(vars(model.config).get(k) for k in EXPERT_COUNT_KEYS)
        kinds: Any = (kind for kind in type(model).__mro__ if issubclass(kind, base) and kind is not base)
        if has_experts and not any(kind._can_set_experts_implementation() for kind in kinds):
            raise Unsupported(
                f"{type(model).__name__} runs its experts itself, and would never call Kernwright's.",
                "Leave experts_implementation out, or call kernwright.moe.experts from the model's own code.",
            )
        return choose(model, requested_experts)

    base.get_correct_experts_implementation = checked


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register_in(module)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _WATCHED else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec
