"""PyTorch's random operators, drawn from a seed and an offset that are a parameter of `solve`.

A case's `ref.py` gets the source of `FUNCTIONS`, so they name nothing but each other, `math` and `torch`.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from kernwright.random import dropout, multinomial, philox, uniform


class PhiloxDraws(torch.overrides.TorchFunctionMode):
    """`state` holds the seed and the offset. Each draw moves the offset on by the counters that it takes."""

    def __init__(self, state: torch.Tensor) -> None:
        super().__init__()
        self.seed, self.offset = state[0], state[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = dict(kwargs or {}), getattr(func, "__name__", "")
        own = getattr(self, f"draw_{name}", None)
        is_plain = own and options.pop("generator", None) is None and options.pop("out", None) is None
        result = own(*args, **options) if own and is_plain else NotImplemented
        return func(*args, **(kwargs or {})) if result is NotImplemented else result

    def taken(self, shape: Any) -> tuple[torch.Tensor, torch.Tensor]:
        start, self.offset = self.offset, self.offset + math.prod(shape)
        return self.seed, start

    def draw_rand(self, *given: Any, size: Any = None, dtype: Any = None, **_: Any) -> torch.Tensor:
        shape = size if size is not None else given[0] if isinstance(given[0], list | tuple) else given
        values, dtype = uniform(shape, *self.taken(shape)), dtype or torch.get_default_dtype()
        if dtype.itemsize < 4:  # Rounding could give 1.
            step = torch.finfo(dtype).eps / 2
            values = (values / step).floor() * step
        return values.to(dtype)

    def draw_randn(self, *given: Any, size: Any = None, dtype: Any = None, **_: Any) -> torch.Tensor:
        first, second = (self.draw_rand(*given, size=size, dtype=torch.float32) for _ in range(2))
        values = (-2 * torch.log1p(-first)).sqrt() * (math.tau * second).cos()
        return values.to(dtype or torch.get_default_dtype())

    def draw_rand_like(self, input: torch.Tensor, dtype: Any = None, **_: Any) -> torch.Tensor:
        return self.draw_rand(input.shape, dtype=dtype or input.dtype)

    def draw_randn_like(self, input: torch.Tensor, dtype: Any = None, **_: Any) -> torch.Tensor:
        return self.draw_randn(input.shape, dtype=dtype or input.dtype)

    def draw_uniform_(self, input: torch.Tensor, low: float = 0, high: float = 1, **ends: float) -> Any:
        low, high = ends.get("from", low), ends.get("to", high)
        return input.copy_(self.draw_rand_like(input) * (high - low) + low)

    def draw_normal_(self, input: torch.Tensor, mean: float = 0, std: float = 1) -> torch.Tensor:
        return input.copy_(self.draw_randn(input.shape, dtype=torch.float32) * std + mean)

    def draw_randint(self, *given: Any, dtype: Any = None, **named: Any) -> torch.Tensor:
        *ends, shape = *given, *(named[key] for key in ("low", "high", "size") if key in named)
        low, high = [0, *ends][-2:]
        torch._check(low < high, lambda: "randint needs low to be less than high")
        places = torch.arange(math.prod(shape), device=self.seed.device).view(tuple(shape))
        first, second = (philox(places + self.taken(shape)[1], self.seed) for _ in range(2))
        return ((first << 31 | second >> 1) % (high - low) + low).to(dtype or torch.int64)

    def draw_exponential_(self, input: torch.Tensor, lambd: float = 1.0) -> torch.Tensor:
        waits = -torch.log1p(-uniform(input.shape, *self.taken(input.shape))).clamp(max=-(2.0**-24))
        return input.copy_(waits / lambd)

    def draw_bernoulli(self, input: torch.Tensor, p: Any = None) -> torch.Tensor:
        chances = input if p is None else p
        return (uniform(input.shape, *self.taken(input.shape)) < chances).to(input.dtype)

    def draw_bernoulli_(self, input: torch.Tensor, p: Any = 0.5) -> torch.Tensor:
        return input.copy_(self.draw_bernoulli(input, p))

    def draw_dropout(
        self, input: torch.Tensor, p: float = 0.5, train: bool = True, inplace: bool = False, **options: Any
    ) -> Any:
        if not options.get("training", train) or (isinstance(p, int | float) and not 0 < p < 1):
            return NotImplemented
        result = dropout(input, p, *self.taken(input.shape))
        return input.copy_(result) if inplace else result

    def draw_multinomial(self, input: torch.Tensor, num_samples: int, replacement: bool = False) -> Any:
        if num_samples != 1:
            return NotImplemented
        least, most = input.amin(-1), input.amax(-1)
        is_valid = ((least >= 0) & (most > 0) & (most < math.inf)).all()
        torch._assert_async(is_valid, "multinomial has weights that are negative, not finite or all zero")
        return multinomial(input, *self.taken(input.shape))


FUNCTIONS = (philox, uniform, dropout, multinomial, PhiloxDraws)
