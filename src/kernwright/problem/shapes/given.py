"""The results of a file's `get_inputs()`: their shapes in terms of its size constants, and their values."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from kernwright.dtypes import DType
from kernwright.errors import BadInput, Error
from kernwright.problem.origin import map_leaves
from kernwright.problem.running.execution import SEED, Loader, OnDevice, as_real, dtype_of, running, seeded
from kernwright.problem.running.probe import quiet
from kernwright.problem.running.symbols import Symbols
from kernwright.problem.source.script import Script
from kernwright.problem.source.usage import Shape, parameters_of


@dataclass(frozen=True)
class GivenTensor:
    dtype: DType
    shape: Shape
    is_complex: bool


@dataclass(frozen=True)
class GivenDim:
    name: str


@dataclass(frozen=True)
class Description:
    """`values` is a list or a dictionary whose leaves are `GivenTensor`, `GivenDim` or constants."""

    values: Any
    # Each constant or argument that get_inputs() may depend on, with its value.
    sizes: Mapping[str, int]
    # Those at whose value alone the shapes are known to hold.
    fixed: frozenset[str] = frozenset()


class GivenInputs:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._loader = Loader(script, script.skipped(["get_inputs"], only_needed=True))
        definition = script.definitions.get("get_inputs")
        parameters = parameters_of(definition) if isinstance(definition, ast.FunctionDef) else []
        self.parameters = [parameter.arg for parameter in parameters]

    def describe(self, sizes: Mapping[str, int]) -> Description:
        with contextlib.suppress(Error):
            return self._symbolically(sizes)
        # Sizes went where a symbol cannot (NumPy, say), or values are needed: the shapes are plain numbers.
        try:
            with quiet(), Symbols().faking():
                values = self.values(sizes, "cpu")
        except Error:
            values = self.values(sizes, "cpu")
        return Description(_described(values, lambda size: sympy.Integer(size)), {})

    def values(self, sizes: Mapping[str, int], device: str) -> Any:
        namespace = self._loader.load(sizes)
        with seeded(SEED + 1, device), OnDevice(device):
            return self._call(namespace, sizes, lambda name, value: value)

    def _call(
        self, namespace: Mapping[str, Any], sizes: Mapping[str, int], wrap: Callable[[str, int], Any]
    ) -> Any:
        # Nothing compiles this copy of the file, and there is one for every call.
        del sys.modules[namespace["__name__"]]
        with running(self._script.path, "get_inputs()"):
            arguments = {}
            for name, parameter in inspect.signature(namespace["get_inputs"]).parameters.items():
                value = sizes.get(name, parameter.default)
                if type(value) is int:
                    arguments[name] = wrap(name, value)
                elif value is parameter.empty and name in self.parameters:
                    raise BadInput(
                        f"get_inputs() takes {name}, which has no value.", f"Add --dims {name}=SIZE."
                    )
            values = namespace["get_inputs"](**arguments)
        if values is None:
            raise BadInput("get_inputs() returns nothing.", "Return a list of the reference's arguments.")
        return (
            values
            if isinstance(values, dict)
            else list(values if isinstance(values, list | tuple) else [values])
        )

    def _symbolically(self, sizes: Mapping[str, int]) -> Description:
        symbols = Symbols()
        made: dict[tuple[str, int], int | torch.SymInt] = {}

        def wrap(name: str, value: int) -> int | torch.SymInt:
            if value > 0 and (name, value) not in made:
                made[name, value] = symbols.size(name, value)
            return made.get((name, value), value)

        with seeded(), quiet(), symbols.faking(), OnDevice("cpu"):
            values = self._call(self._loader.run(sizes, wrap), sizes, wrap)
        described = _described(values, symbols.expression)
        return Description(described, dict(made.keys()), symbols.decided_on())


def _described(values: Any, size_of: Callable[[Any], sympy.Expr]) -> Any:
    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return GivenTensor(
                dtype_of(as_real(value), "An input"), tuple(map(size_of, value.shape)), value.is_complex()
            )
        if isinstance(value, torch.SymInt):
            # Converting to a plain number leaves a guard, which fixes the constants behind it.
            return GivenDim(size.name) if (size := size_of(value)).is_Symbol else int(value)
        return float(value) if isinstance(value, torch.SymFloat) else value

    return map_leaves(describe, values)
