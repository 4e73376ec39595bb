"""What a module's result depends on besides its tensors, as text that a case keeps and `load` compares."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kernwright.errors import Unsupported
from kernwright.problem.origin import Origin
from kernwright.problem.running.calling import invoke
from kernwright.problem.running.execution import Loader, OnDevice, seeded
from kernwright.problem.running.modules import Module
from kernwright.problem.running.probe import quiet
from kernwright.problem.source.functions import does_the_same, text_of
from kernwright.problem.source.mentions import computes_names, is_library, names_in, nested_names, reads_state
from kernwright.problem.source.script import Script

_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
_DEEPEST = 4
_METHODS = (types.MethodType, staticmethod, classmethod)
_TENSOR = "a tensor"


@dataclass(frozen=True)
class _Instance:
    kind: type


@dataclass(frozen=True)
class Settings:
    """`values` has the text of each setting by its dotted path.

    `names` are the attributes that the code mentions, or None if it may read any. It assigns those at the
    paths `assigned`. The kernel leaves out the assignments in `dropped`, and the next call's result depends
    on those in `carried`. `code` has the text of each function that ran, or None for one without a source.
    """

    names: Sequence[str] | None
    values: Mapping[str, str]
    assigned: Sequence[str]
    dropped: Sequence[str]
    carried: Sequence[str]
    code: Mapping[str, str | None] = field(default_factory=dict)

    def require_nothing_carried(self, name: str) -> None:
        if self.carried:
            cause = f"{name} carries {self.carried[0]} from call to call by assigning it."
            raise Unsupported(cause, "Make it a buffer that keeps its shape, or use kernwright.compile.")

    def difference(self, module: torch.nn.Module) -> tuple[str, str, str] | None:
        """The path of a setting that `module` has otherwise, its text there, and its text here."""
        held = _settings(module, self.names, self.assigned)
        found = {path: _text(value) for path, value in held.items()}
        for path in {**self.values, **found}:
            is_any_tensor = self.values.get(path) == _TENSOR and isinstance(held.get(path), torch.Tensor)
            if found.get(path) != self.values.get(path) and not is_any_tensor:
                return path, found.get(path, "absent"), self.values.get(path, "absent")
        functions = _functions(module, held, lambda label, _: label in self.code)
        for label, text in self.code.items():
            if label not in functions:
                return label, "absent", "a function"
            if text and not does_the_same(functions[label], text):
                return label, *_first_difference(text_of(functions[label]), text)
        return None

    def constants(self, module: torch.nn.Module) -> list[torch.Tensor]:
        """The tensors that are no weights, as in a list. The kernel has their values in its source."""
        return [
            v for v in _settings(module, self.names, self.assigned).values() if isinstance(v, torch.Tensor)
        ]


def _first_difference(now: str | None, built: str) -> tuple[str, str]:
    pairs = zip((now or "").splitlines(), built.splitlines(), strict=False)
    lines = ((f"`{a.strip()}`", f"`{b.strip()}`") for a, b in pairs if a != b)
    return next(lines, ("other code", f"`{built.splitlines()[-1].strip()}`"))


def constructor(origin: Origin) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
    """The reference, read again from its file, with the arguments that construct it if it is a class."""
    loader = Loader(Script(origin.path), origin.skipped)
    names = loader.load(origin.options.dims[0] if origin.options.dims else {})
    if not isinstance(found := names[origin.entry], type):
        return found, (), {}
    with seeded(), OnDevice("cpu"):
        given = (names["get_init_inputs"]() or ()) if origin.init_kwargs is None else origin.init_kwargs
    return (found, (), given) if isinstance(given, Mapping) else (found, given, {})


def settings_of(origin: Origin, blanks: Mapping[str, Any]) -> Settings:
    """`blanks` are the arguments of `solve` on the meta device. Two runs show what the code reads."""
    found, args, kwargs = constructor(origin)
    module = Module.constructed(lambda: found(*args, **kwargs)).instance if isinstance(found, type) else found
    if module.training != origin.training or origin.options.mode != "auto":
        module.train(bool(origin.training))
    for path, name in origin.call.state.items():
        owner, _, attribute = path.rpartition(".")
        next(held for held in _holders(module.get_submodule(owner)) if attribute in held)[attribute] = blanks[
            name
        ]
    codes: set[types.CodeType] = set()
    saved = [(held, dict(held)) for part in module.modules() for held in _holders(part)]
    names: list[str] | None = None
    assigned: list[str] = []
    carried: list[str] = []
    has_run = False
    with contextlib.suppress(Exception):  # not every reference runs without values
        run = functools.partial(
            invoke,
            getattr(module, origin.method) if origin.method else module,
            replace(origin.call, state={}),
            blanks,
        )
        assigned, _ = _assignments(module, run, codes)
        again, used = _assignments(module, run, codes) if assigned else ([], [])
        assigned, carried = sorted({*assigned, *again}), used
        has_run = True
        watched = [code for code in codes if reads_state(code)]
        names = None if any(map(computes_names, watched)) else sorted(set().union(*map(names_in, watched)))
    for holder, before in saved:
        holder.clear()
        holder.update(before)
    held = _settings(module, names, assigned)
    # Where the run failed, any function may have a part.
    functions = _functions(module, held, lambda _, function: function.__code__ in codes or not has_run)
    code = {label: text_of(function) for label, function in functions.items()}
    return Settings(names, {path: _text(v) for path, v in held.items()}, assigned, assigned, carried, code)


def _holders(part: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    return part._parameters, part._buffers, vars(part)


class _Uses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _assignments(
    module: torch.nn.Module, run: Callable[[], object], codes: set[types.CodeType]
) -> tuple[list[str], list[str]]:
    """The paths that a run assigns, and those among them whose earlier value it may have used."""

    def attributes() -> dict[str, list[Any]]:
        return {
            f"{prefix}.{name}".lstrip("."): tree_leaves(value)
            for prefix, part in module.named_modules()
            for held in _holders(part)
            for name, value in held.items()
            if name not in _BOOKKEEPING
        }

    def same(old: Any, new: Any) -> bool:
        return old is new or (not isinstance(old, torch.Tensor) and repr(old) == repr(new))

    before, profile = attributes(), sys.getprofile()
    with torch.no_grad(), quiet(), OnDevice("meta"), _Uses() as uses:
        sys.setprofile(lambda frame, event, _: codes.add(frame.f_code))
        try:
            run()
        finally:
            sys.setprofile(profile if callable(profile) else None)
    assigned, carried = [], []
    for path, now in attributes().items():
        earlier = before.get(path, [])
        replaced = [old for old, new in zip(earlier, now, strict=False) if not same(old, new)]
        if replaced or len(earlier) != len(now):
            assigned.append(path)
            if any(id(old) in uses.used or isinstance(old, int | float) for old in replaced or earlier):
                carried.append(path)
    return assigned, carried


def _functions(
    module: torch.nn.Module, settings: Mapping[str, Any], counts: Callable[[str, types.FunctionType], bool]
) -> dict[str, types.FunctionType]:
    """By a label, the user's functions in the settings and their classes, and those that they refer to."""
    pending = [(path, value) for path, value in settings.items() if callable(value)]
    kinds = [*map(type, module.modules()), *(v.kind for v in settings.values() if isinstance(v, _Instance))]
    for kind in dict.fromkeys(kinds):
        for name in sorted({name for base in kind.__mro__ for name in vars(base)} - {"__init__"}):
            versions = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
            pending += [(f"{'super ' * n}{kind.__name__}.{name}", each) for n, each in enumerate(versions)]
    found: dict[str, types.FunctionType] = {}
    seen: set[types.FunctionType] = set()
    for label, value in pending:
        function = getattr(value, "fget", None) if isinstance(value, property) else value
        function = function.__func__ if isinstance(function, _METHODS) else function
        if not isinstance(function, types.FunctionType):
            continue
        is_own = not is_library(function.__code__.co_filename)
        # Two classes may share a name.
        while found.get(label, function) is not function:
            label += "'"
        if is_own and not counts(label, function):
            continue
        found |= {label: function} if is_own else {}
        if function not in seen:
            seen.add(function)
            pending += [(f"{label}.{name}", held) for name, held in _cells(function).items()]
            pending += _globals(function) if is_own else []
    return found


def _cells(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


def _globals(function: types.FunctionType) -> list[tuple[str, Any]]:
    """Those that it names, and what it names in the modules and classes among them."""
    names = sorted(nested_names(function.__code__))
    found = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    holders = [(label, vars(held)) for label, held in found if isinstance(held, types.ModuleType | type)]
    return found + [
        (f"{label}.{name}", held[name]) for label, held in holders for name in names if name in held
    ]


def _settings(
    module: torch.nn.Module, names: Collection[str] | None, assigned: Collection[str]
) -> dict[str, Any]:
    """By its path, each setting as text, or as an object that `_text` can write."""
    found: dict[str, Any] = {}
    mentioned = None if names is None else set(names)
    for prefix, part in module.named_modules(remove_duplicate=False):
        found[prefix] = f"a {type(part).__name__}"
        hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
        hooks += [*part._backward_pre_hooks.values(), *part._backward_hooks.values()]
        held = {**_attributes(part, mentioned), **part._parameters, **part._buffers}
        held |= {"hooks": hooks} if hooks else {}
        held |= {"forward": part.forward} if "forward" in vars(part) else {}
        held |= {"parts": tuple(part._modules)} if isinstance(part, torch.nn.Sequential) else {}
        for name, value in held.items():
            if (path := f"{prefix}.{name}".lstrip(".")) not in assigned:
                is_weight = isinstance(value, torch.Tensor) and any(name in each for each in _holders(part))
                found |= {path: _TENSOR} if is_weight else dict(_leaves(path, value, mentioned, _DEEPEST))
    return found


def _attributes(value: Any, names: Collection[str] | None) -> dict[str, Any]:
    """With the data of its classes, which it may hide."""
    classes = [
        c for c in type(value).__mro__[::-1] if c.__module__.split(".")[0] not in ("torch", "builtins")
    ]
    held = {n: v for kind in classes for n, v in vars(kind).items() if not hasattr(v, "__get__")}
    held |= {name: getattr(value, name, None) for kind in classes for name in vars(kind).get("__slots__", ())}
    held |= getattr(value, "__dict__", {})
    is_layer = type(value).__module__.startswith("torch.")
    return {
        name: item
        for name, item in held.items()
        if name not in _BOOKKEEPING and not name.startswith("_" if is_layer else ("__", "_abc"))
        if names is None or name in names
    }


def _text(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        if leaf.is_meta:
            return _TENSOR
        elements = leaf.detach().cpu().resolve_neg().flatten().contiguous().view(torch.uint8).numpy()
        digest = hashlib.sha256(elements.data).hexdigest()[:12]
        return f"a {leaf.dtype} {list(leaf.shape)} with the hash {digest}"
    if isinstance(leaf, _Instance):
        return f"a {leaf.kind.__name__}"
    return leaf if isinstance(leaf, str) else leaf.__name__


def _leaves(path: str, value: Any, names: Collection[str] | None, depth: int) -> Iterator[tuple[str, Any]]:
    """Where a module lies is no setting."""
    parts: Mapping[Any, Any] = {}
    if isinstance(value, torch.Tensor | torch.device):
        yield path, value if isinstance(value, torch.Tensor) else "a device"
    elif isinstance(value, np.ndarray | np.generic):
        yield path, repr(value.tolist())
    elif isinstance(value, int | float | str | bytes | range | enum.Enum | torch.dtype | None):
        yield path, repr(value)
    elif isinstance(value, set | frozenset):
        yield path, repr(sorted(map(repr, value)))
    elif isinstance(value, list | tuple) and all(isinstance(v, int | float | str | None) for v in value):
        yield path, repr(list(value))
    elif isinstance(value, list | tuple | Mapping):
        parts = value if isinstance(value, Mapping) else dict(enumerate(value))
    elif isinstance(value, functools.partial):
        parts = {"func": value.func, "args": value.args, **value.keywords}
    elif isinstance(value, types.FunctionType):
        yield path, value
        # The module itself is compared where it stands.
        parts = {name: held for name, held in _cells(value).items() if not isinstance(held, torch.nn.Module)}
        if not is_library(value.__code__.co_filename):
            parts |= {"defaults": value.__defaults__, **(value.__kwdefaults__ or {})}
    elif isinstance(value, type | types.ModuleType | types.MethodType | types.BuiltinFunctionType):
        yield path, value
    else:
        yield path, _Instance(type(value))
        parts = _attributes(value, names)
        if isinstance(value, torch.nn.Module):  # in a list, so its weights are constants
            parts |= {**value._parameters, **value._buffers, **value._modules}
    for key, item in parts.items() if depth else ():
        yield from _leaves(f"{path}.{key}", item, names, depth - 1)
