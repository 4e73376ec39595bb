"""PyTorch's `_foreach_*` operators as ordinary ones, which the compiler and the judge know."""

from __future__ import annotations

from typing import Any

import torch

FOR_EACH = "_foreach_"


def for_each(name: str, *lists: Any, **options: Any) -> Any:
    """The operator of that name on each tensor of the lists, with its own scalar where those are a list."""
    base = name.rstrip("_")
    if base in ("addcmul", "addcdiv") and len(lists) == 4:
        *tensors, value = lists
        is_several = isinstance(value, torch.Tensor) and value.dim() == 1
        return for_each(name, *tensors, value=value.unbind() if is_several else value)
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    options = {"value" if key == "scalars" else key: value for key, value in options.items()}
    function = torch.linalg.vector_norm if name == "norm" else getattr(torch, name, None)
    function = getattr(torch.Tensor, name, None) if name.endswith("_") else function
    lengths = {len(each) for each in (*lists, *options.values()) if isinstance(each, list | tuple)}
    if function is None or len(lengths) != 1:
        return NotImplemented

    def own(given: Any, number: int) -> Any:
        return given[number] if isinstance(given, list | tuple) else given

    return tuple(
        function(*(own(each, n) for each in lists), **{key: own(each, n) for key, each in options.items()})
        for n in range(lengths.pop())
    )
