"""Kernwright turns a reference into a kernel that is checked and tuned."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwright.errors import Error, Unsupported

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from kernwright.integrations.backend.report import Report
    from kernwright.integrations.compiled import Compiled
    from kernwright.integrations.loaded import Loaded
    from kernwright.integrations.weights import WeightSource

__all__ = ["Error", "Unsupported", "backend_reports", "compile", "load"]


def compile(
    function_or_module: Callable[..., Any],
    example_inputs: Any,
    budget: float = 10,
    *,
    rewrites: bool = True,
    libraries: bool = True,
    domain: str | Sequence[str] = (),
    backward: bool = False,
) -> Compiled:
    """A callable with the same arguments and results, which runs a checked kernel on the inputs' device.

    `example_inputs` are the positional arguments, or a dict of keyword arguments. `budget` is in seconds of
    search; 0 takes the default schedule. Without `rewrites` the kernel keeps to the reference's own algebra,
    and without `libraries` it calls none, such as cuBLAS. `domain` says which values the check tries, as
    `--domain` does. With `backward`, a call that autograd records builds its backward pass at once, even if
    only weights require gradients. Kernels are cached on disk.
    """
    from kernwright.integrations.checking import effort_for
    from kernwright.integrations.compiled import Compiled
    from kernwright.problem.options import ProblemOptions

    options = ProblemOptions.parse(domain=domain)
    effort = effort_for(budget, rewrites, libraries)
    return Compiled(function_or_module, example_inputs, effort, options, backward)


def load(case: str | Path, weights: WeightSource | None = None) -> Loaded:
    """The tuned kernel of a case folder, as a callable with its reference's arguments.

    For a module's case, `weights` is the module or its `state_dict()`.
    """
    from kernwright.case.journal import locked
    from kernwright.integrations.loaded import Loaded

    path = Path(case)
    with locked(path if path.is_dir() else path.parent):
        return Loaded(path, weights)


def backend_reports() -> list[Report]:
    """What became of each graph of `torch.compile(..., backend="kernwright")` so far, oldest first."""
    from kernwright.integrations.backend.report import REPORTS

    return list(REPORTS)
