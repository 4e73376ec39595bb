"""What `torch.compile`'s `mode` and `options` may say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from kernwright.errors import BadInput
from kernwright.integrations.checking import effort_for

Products = Literal["auto", "kernwright", "pytorch"]

# Seconds of search for each kernel.
_BUDGETS = {"default": 0, "reduce-overhead": 0, "max-autotune": 10, "max-autotune-no-cudagraphs": 10}


@dataclass(frozen=True)
class Options:
    budget: float = 0
    products: Products = "auto"
    rewrites: bool = True
    libraries: bool = True
    cuda_graphs: bool = False
    verbose: bool = False

    @classmethod
    def of(cls, mode: str, given: Mapping[str, Any]) -> Options:
        names = [field.name for field in fields(cls)]
        if mode not in _BUDGETS:
            raise BadInput(f"Kernwright has no mode {mode!r}.", f"Use one of {', '.join(_BUDGETS)}.")
        if unknown := [name for name in given if name not in names]:
            raise BadInput(f"Kernwright has no option {unknown[0]!r}.", f"It has {', '.join(names)}.")
        options = cls(**{"budget": _BUDGETS[mode], "cuda_graphs": mode == "reduce-overhead", **given})
        effort_for(options.budget)
        if options.products not in get_args(Products):
            choices = ", ".join(get_args(Products))
            raise BadInput(f"The option products is {options.products!r}.", f"Use one of {choices}.")
        return options
