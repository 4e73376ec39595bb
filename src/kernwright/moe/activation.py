"""What lies between an expert's two products: a known gate, or any function that can be traced."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from kernwright.errors import Unsupported

Result = TypeVar("Result")

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda values: functional.relu(values).square(),
}
NAMES = (*_FUNCTIONS, "clamped_swiglu")
_EXAMPLE_ROWS = 3
_TRACED: dict[str, Activation] = {}


@dataclass(frozen=True)
class Traced:
    """The operators that a function ran on rows of this `width`. `code` is a digest of them."""

    width: int
    outputs: int
    code: str
    operators: Callable[[Tensor], Tensor] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Activation:
    """`function(gate) * up`, or gpt-oss's `clamped_swiglu`, which alone uses `alpha` and `limit`.

    `interleaved` says that the rows of `gate_up_proj` alternate between gate and up. Experts that are not
    `gated` have only an up projection, to which the function applies.
    """

    function: str = "silu"
    interleaved: bool = False
    alpha: float = 1.702
    limit: float = 7.0
    gated: bool = True
    traced: Traced | None = None

    def __post_init__(self) -> None:
        if not self.traced and self.function not in (NAMES if self.gated else tuple(_FUNCTIONS)):
            remedy = f"Use one of {', '.join(NAMES)}, or Activation.of(function, width)."
            raise Unsupported(f"The experts have no activation {self.function!r}.", remedy)

    @classmethod
    def of(cls, function: Callable[[Tensor], Tensor], width: int) -> Activation:
        """Any function from [rows, width] to [rows, I] that treats each row alone. It is read once, now."""
        remedy = "Write it with PyTorch's operators and Python's numbers."
        try:
            graph = without_modes(lambda: _graph_of(function, width))
            result = graph(torch.empty(_EXAMPLE_ROWS, width, dtype=torch.float32, device="meta"))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise Unsupported(f"The activation cannot be traced: {cause}", remedy) from error
        if any(node.op == "get_attr" for node in graph.graph.nodes):
            raise Unsupported("The activation holds tensors of its own.", remedy)
        if not isinstance(result, Tensor) or result.ndim != 2 or len(result) != _EXAMPLE_ROWS:
            raise Unsupported("The activation does not give one row for each of its input's.", remedy)
        code = hashlib.sha256(f"{width} {graph.code}".encode()).hexdigest()
        return _TRACED.setdefault(code, cls("traced", traced=Traced(width, result.shape[1], code, graph)))

    @property
    def spelling(self) -> str:
        if self.traced:
            return self.traced.code
        return f"{self.function} {int(self.interleaved)} {self.alpha} {self.limit} {int(self.gated)}"

    @classmethod
    def spelt(cls, spelling: str) -> Activation:
        if spelling in _TRACED:
            return _TRACED[spelling]
        function, interleaved, alpha, limit, gated = spelling.split()
        return cls(function, interleaved == "1", float(alpha), float(limit), gated == "1")

    def width(self, outputs: int) -> int:
        """Of the rows from which it makes so many values."""
        if self.traced:
            times, rest = divmod(self.traced.width, self.traced.outputs)
            return self.traced.width if rest else times * outputs
        return outputs * (1 + self.gated)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.traced:
            return self.traced.operators(rows)
        if not self.gated:
            return _FUNCTIONS[self.function](rows)
        gate, up = (rows[:, ::2], rows[:, 1::2]) if self.interleaved else rows.chunk(2, dim=-1)
        if self.function != "clamped_swiglu":
            return _FUNCTIONS[self.function](gate) * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + 1)


@functools.lru_cache(maxsize=64)
def derivative(activation: Activation, outputs: int) -> Callable[[Tensor, Tensor], Tensor]:
    """From the rows and the result's gradient to the rows' gradient, in operators that need no autograd."""

    def backward(rows: Tensor, gradient: Tensor) -> Tensor:
        rows = rows.detach().requires_grad_()
        return torch.autograd.grad(activation(rows), rows, gradient)[0]

    return without_modes(lambda: _graph_of(backward, activation.width(outputs), outputs))


def without_modes(work: Callable[[], Result]) -> Result:
    """In a thread of its own, which has none of the caller's autograd, autocast or dispatch state."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _graph_of(function: Callable[..., Tensor], *widths: int) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    # The rows are a number that no width is, so that the trace keeps them apart.
    rows = _EXAMPLE_ROWS + 2 * max(widths)
    examples = [torch.empty(rows, width, dtype=torch.float32, device="meta") for width in widths]
    trace = make_fx(lambda *args: function(*args), tracing_mode="symbolic", _allow_non_fake_inputs=True)
    graph: torch.fx.GraphModule = trace(*examples)
    for node in (node for node in graph.graph.nodes if "device" in node.kwargs):
        # What it creates belongs where its input is.
        first = next(iter(graph.graph.nodes))
        with graph.graph.inserting_before(node):
            node.update_kwarg("device", graph.graph.call_function(getattr, (first, "device")))
    graph.recompile()
    return graph
