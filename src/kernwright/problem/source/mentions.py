"""Whose a piece of Python code is, and which attributes it can read."""

from __future__ import annotations

import functools
import sysconfig
import types
from pathlib import Path

import numpy as np
import torch

_PACKAGES = (torch.__file__, np.__file__, Path(__file__).parents[1])
_LIBRARIES = (*(f"{Path(file).parent}/" for file in _PACKAGES), "<frozen", "<kernwright")
_NN = Path(torch.nn.__file__).parent
_LAYERS = (str(_NN / "modules"), str(_NN / "utils"), str(_NN.with_name("distributions")))
_COMPUTED_NAMES = {
    *("getattr", "hasattr", "setattr", "delattr", "vars", "dir", "eval", "exec", "__dict__", "attrgetter"),
    *("__getattribute__", "__setattr__", "asdict", "astuple", "replace", "copy", "deepcopy", "methodcaller"),
}


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@functools.cache
def is_library(file: str) -> bool:
    """Python's, PyTorch's, NumPy's or our own."""
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and not is_installed(file)
    return is_standard or file.startswith(_LIBRARIES)


def reads_state(code: types.CodeType) -> bool:
    """The user's code does, and PyTorch's layers. What `Module` itself reads is the same for all."""
    file = code.co_filename
    return not is_library(file) or (file.startswith(_LAYERS) and file != torch.nn.modules.module.__file__)


def names_in(code: types.CodeType) -> set[str]:
    """Strings count, as `getattr(self, "scale")` names an attribute too."""
    constants = (item for c in code.co_consts for item in (c if type(c) in (tuple, frozenset) else [c]))
    return {*code.co_names, *(text for text in constants if type(text) is str and text.isidentifier())}


def nested_names(code: types.CodeType) -> set[str]:
    """The globals and attributes that it names, or that the functions and comprehensions in it do."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(nested_names, inner))


def computes_names(code: types.CodeType) -> bool:
    return not is_library(code.co_filename) and not _COMPUTED_NAMES.isdisjoint(code.co_names)
