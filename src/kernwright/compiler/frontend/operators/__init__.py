"""The covered ATen operators. Any other is decomposed into these where PyTorch knows how."""

from kernwright.compiler.frontend.operators import (  # noqa: F401 - importing a module registers its operators
    contractions,
    creation,
    elementwise,
    groups,
    indexing,
    norms,
    reductions,
    views,
    windows,
)
from kernwright.compiler.frontend.operators.registry import ANY_SIZE, OPERATORS, Site, dtype_of

__all__ = ["ANY_SIZE", "OPERATORS", "Site", "dtype_of"]
