"""Give a reference's arguments their C names, and each the forms that it may take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from kernwright.dtypes import DType
from kernwright.problem.expressions import dim_names, rename, shape_text
from kernwright.problem.model import Scalar, Tensor, dim_symbol
from kernwright.problem.names import Names
from kernwright.problem.options import ProblemOptions
from kernwright.problem.origin import Slot
from kernwright.problem.shapes.conventions import Forms, conventional_shapes
from kernwright.problem.shapes.given import GivenDim
from kernwright.problem.shapes.parameters import ScalarArgument, TensorArgument
from kernwright.problem.source.usage import Shape, looks_like_output

_WEIGHT_NAMES = ("w", "weight", "bias", "gamma", "beta")


def scalar_value(name: str, position: int) -> float:
    """Each differs from 1 and from the others, so that a kernel that drops or swaps one fails."""
    return 1e-5 if name.startswith("eps") else 0.625 + 0.25 * position


class FormTable:
    """Call `slot` on each leaf of the arguments, in order."""

    def __init__(
        self,
        names: Names,
        dims: Mapping[str, str],
        axes: Sequence[str],
        options: ProblemOptions,
        is_wide: bool,
    ) -> None:
        self._names, self._dims, self._axes, self._options = names, dims, axes, options
        self._scalar_dtype = DType.F64 if is_wide else DType.F32
        self._inputs_seen = 0
        self.arguments: list[TensorArgument | ScalarArgument] = []
        self.candidates: list[Forms] = []

    def slot(self, leaf: Any) -> Any:
        if isinstance(leaf, GivenDim):
            return Slot(self._dims[leaf.name])
        if not isinstance(leaf, TensorArgument | ScalarArgument):
            return leaf
        name = self._names.claim(leaf.name)
        if isinstance(leaf, ScalarArgument):
            self.candidates.append([self._scalar(name, leaf.value)])
        else:
            self.candidates.append(self._tensor_forms(name, leaf))
        self.arguments.append(leaf)
        return Slot(name)

    @property
    def complexes(self) -> frozenset[str]:
        forms = (form for forms in self.candidates for form in forms)
        return frozenset(form.name for form in forms if isinstance(form, Tensor) and form.is_complex)

    def undecided(self) -> list[str]:
        return [leaf.name for leaf, forms in zip(self.arguments, self.candidates, strict=True) if not forms]

    def guessed(self) -> list[str]:
        return [
            leaf.name for leaf in self.arguments if isinstance(leaf, TensorArgument) and leaf.shape is None
        ]

    def _matrix(self) -> Shape | None:
        return tuple(dim_symbol(self._dims[axis]) for axis in self._axes[:2]) if len(self._axes) > 1 else None

    def _scalar(self, name: str, value: float | None) -> Scalar:
        return Scalar(
            name, self._scalar_dtype, scalar_value(name, len(self.arguments)) if value is None else value
        )

    def _tensor_forms(self, name: str, leaf: TensorArgument) -> Forms:
        usage = leaf.usage
        is_output = usage.is_written or looks_like_output(leaf.name)
        position = -1 if is_output and self._inputs_seen else self._inputs_seen
        self._inputs_seen += not leaf.may_be_scalar
        common = self._options.dtype or (DType.I32 if usage.is_bits else DType.F32)
        special = [DType.BOOL] if usage.is_mask else [DType.I64] if usage.is_index else []
        dtypes = [leaf.dtype] if leaf.dtype else list(dict.fromkeys([*special, common]))
        if leaf.shape is not None:
            shapes = [leaf.shape]
        else:
            is_known = usage.extent is not None and all(n in self._dims for n in dim_names(*usage.extent))
            shapes = [usage.extent] if usage.extent and is_known else []
            if usage.vector_axis is not None and len(self._axes) > 1:
                shapes.append((dim_symbol(self._axes[:2][usage.vector_axis]),))
            shapes += conventional_shapes(self._axes, position, usage.is_index)
        forms: list[Tensor | Scalar] = [self._scalar(name, None)] if leaf.may_be_scalar else []
        for shape in dict.fromkeys(shapes):
            sizes = *(rename(size, self._dims) for size in shape), *[sympy.Integer(2)] * leaf.is_complex
            forms += [Tensor(name, dtype, sizes, is_complex=leaf.is_complex) for dtype in dtypes]
        return forms

    def assumptions(self, chosen: Sequence[Tensor | Scalar]) -> list[str]:
        """Everything that was chosen rather than stated, with the flag that states it."""
        notes, shapes, dtypes = [], [], []
        for leaf, form in zip(self.arguments, chosen, strict=False):
            if isinstance(form, Scalar):
                if isinstance(leaf, TensorArgument):
                    notes.append(
                        f"{leaf.name} is a scalar by its name; --shape {leaf.name}=... makes it a tensor."
                    )
                if isinstance(leaf, TensorArgument) or leaf.value is None:
                    notes.append(
                        f"{leaf.name} is checked at {form.value}; --scalar {leaf.name}=VALUE sets it."
                    )
            elif isinstance(leaf, TensorArgument) and form.shape is not None:
                if leaf.shape is None:
                    shapes.append(f"{leaf.name}[{shape_text(form.shape)}]")
                if leaf.shape is None and leaf.name in _WEIGHT_NAMES and form.shape == self._matrix():
                    flag = f"--shape {leaf.name}={self._axes[1]}"
                    notes.append(f"{leaf.name} is a whole matrix; for one value to a column, add {flag}.")
                if leaf.dtype is None and form.dtype is not self._options.dtype:
                    dtypes.append(f"{leaf.name} is {form.dtype.value}")
        chosen_by_default = [
            f"Shapes by convention: {', '.join(shapes)}; --shape NAME=... states one." if shapes else "",
            f"Types by default: {', '.join(dtypes)}; --dtype states them." if dtypes else "",
        ]
        return [note for note in (*chosen_by_default, *notes) if note]
