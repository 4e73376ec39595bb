"""Watch what one run of a reference does with each input: what it indexes, bounds, and compares with."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernwright.judge import operators
from kernwright.judge.narrow import plain
from kernwright.judge.reference import Arguments, Reference, precision_policy

Names = frozenset[str]
Role = Literal["index", "position", "python", "repeats", "boundaries", "bags", "neighbours", "share"]

# The source of what `arange` makes, and of a module's integer buffers.
_POSITIONS = "<positions>"
_NOTHING: Names = frozenset()
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
# The results of these hold values of one argument only.
_TAKEN_FROM = {"index": 0, "gather": 0, "index_select": 0, "embedding": 0, "take": 0}
_PLACES = frozenset({"searchsorted", "bucketize", "argmax", "argmin", "nonzero", "repeat_interleave"})
_UNCHANGED = frozenset({"_to_copy", "clone", "_unsafe_view", "abs", "neg"})
_UNPACKING = frozenset({"bitwise_right_shift", "__rshift_", "__irshift_", "bitwise_and"})
_PLAIN_SUMS = frozenset(
    [
        "sum",
        "nansum",
        "mean",
        "cumsum",
        "dot",
        "vdot",
        "mv",
        "addmv",
        "mm",
        "_int_mm",
        "_scaled_mm",
        "addmm",
        "bmm",
        "baddbmm",
        "addbmm",
        "convolution",
        "_convolution",
        "mse_loss",
        "linalg_vector_norm",
        "avg_pool2d",
        "avg_pool3d",
        "_adaptive_avg_pool2d",
        "_adaptive_avg_pool3d",
        "index_add",
        "scatter_add",
    ]
)
# The arguments at which an operator changes its formula, with the side that the value itself is on.
_STEPS: Mapping[str, Mapping[str, str]] = {
    "clamp": {"min": "lt", "max": "gt"},
    "clamp_min": {"min": "lt"},
    "clamp_max": {"max": "gt"},
    "hardtanh": {"min_val": "lt", "max_val": "gt"},
    "threshold": {"threshold": "gt"},
    "maximum": {"self": "lt", "other": "lt"},
    "minimum": {"self": "gt", "other": "gt"},
    "fmax": {"self": "lt", "other": "lt"},
    "fmin": {"self": "gt", "other": "gt"},
    **{name: {"self": _MIRRORED[name], "other": name} for name in _MIRRORED},
}


@dataclass(frozen=True)
class Reach:
    """How far values from `names` went among positions that end at `limit`."""

    names: Names
    furthest: float
    limit: float
    # Whether they were added to positions first, as a prefix's length is to those of its queries.
    is_shifted: bool


@dataclass(frozen=True)
class Gate:
    """A constant that values from the inputs are held against, and the shares of them on each side."""

    constant: float
    below: float
    above: float


@dataclass
class Uses:
    """`error` is what the reference raised. The rest is what it did until then."""

    roles: dict[str, set[Role]] = field(default_factory=dict)
    reaches: list[Reach] = field(default_factory=list)
    # For comparisons of positions and integers that were mixed first: the share that holds.
    mixed: list[tuple[Names, float]] = field(default_factory=list)
    slices: list[tuple[int, int]] = field(default_factory=list)
    overruns: int = 0
    negative_indices: int = 0
    gates: list[Gate] = field(default_factory=list)
    # For each input, the constants that it meets unchanged; for integers, a value on each side.
    edges: dict[str, set[float]] = field(default_factory=dict)
    # The integer inputs whose bits are taken apart.
    packed: set[str] = field(default_factory=set)
    # Those that are a float's biased exponent, as the scales of MX formats are.
    exponents: set[str] = field(default_factory=set)
    ignored: dict[str, int] = field(default_factory=dict)
    overflowing: set[str] = field(default_factory=set)
    summed_terms: int = 0
    # Whether the terms of every sum were zero; and whether they were short binary fractions.
    sums_zeros: bool = True
    sums_exactly: bool = True
    steps: int = 0
    calls: int = 0
    largest_result: int = 0
    # Of the output that has least.
    finite_share: float = 1.0
    has_nan: bool = False
    error: Exception | None = None


def watch(reference: Reference, arguments: Arguments, finds_roles: bool = False) -> Uses:
    given = reference.bind(arguments)
    buffers = {tensor.name for tensor in reference.problem.tensors if tensor.is_state}
    mode = _Operators({name: given[name] for name in arguments.tensors}, buffers)
    try:
        python = _Python(mode) if mode.integers or finds_roles else contextlib.nullcontext()
        with precision_policy(), python, mode:
            returned = reference.problem.reference(given)
        floats = [
            plain(t)
            for t in reference.outputs(given, returned).values()
            if t.is_floating_point() and t.numel()
        ]
        mode.uses.finite_share = min((_share(output.isfinite()) for output in floats), default=1.0)
        mode.uses.has_nan = any(bool(output.isnan().any()) for output in floats)
    except Exception as error:  # the user's code, on values that it may not have been written for
        mode.uses.error = error.with_traceback(None)
    return mode.uses


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool


def _share(holds: Tensor) -> float:
    return int(holds.sum()) / max(holds.numel(), 1)


class _Operators(TorchDispatchMode):
    def __init__(self, inputs: Mapping[str, Tensor], buffers: set[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uses = Uses()
        self.integers = frozenset(n for n, value in inputs.items() if _is_integer(value) and n not in buffers)
        self._bytes = frozenset(name for name in self.integers if inputs[name].dtype is torch.uint8)
        # Keyed by storage, so that views need no handling.
        self._sources: weakref.WeakKeyDictionary[Any, Names] = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        for name, value in inputs.items():
            is_positions = name in buffers and _is_integer(value)
            self._sources[value.untyped_storage()] = frozenset([_POSITIONS if is_positions else name])
            self._copies[value.untyped_storage()] = name

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import Dynamo, which takes seconds

    def sources(self, value: Any) -> Names:
        return self._sources.get(value.untyped_storage(), _NOTHING) if isinstance(value, Tensor) else _NOTHING

    def _copy_of(self, value: Any) -> str | None:
        return self._copies.get(value.untyped_storage()) if isinstance(value, Tensor) else None

    def mark(self, value: Any, role: Role) -> None:
        for name in self.sources(value) & self.integers:
            self.uses.roles.setdefault(name, set()).add(role)

    def mark_copy(self, value: Any, role: Role) -> None:
        """For a role that says something of an input only if that is used as it is."""
        if original := self._copy_of(value):
            self.uses.roles.setdefault(original, set()).add(role)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        if func.is_view:
            if name == "slice" and len(args) > 2 and args[0].dim() == 1 and args[2] == 1:
                self.mark(args[0], "neighbours")
            if func is torch.ops.aten.view.dtype and not args[1].is_floating_point:
                self.uses.packed |= self.sources(args[0]) & self.integers
            if func is torch.ops.aten.view.dtype and args[1] is torch.float8_e8m0fnu:
                self.uses.exponents |= self.sources(args[0]) & self._bytes
            return func(*args, **kwargs)
        named = {p.name: p.default_value for p in func._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        self._note_integers(name, args, named)
        self._note_constants(name, named)
        operators.require_defined(name, args, kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        was_finite = name in operators.GROWING and all(bool(t.isfinite().all()) for t in inputs)
        result = func(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if results:
            self._follow(name, args, inputs, results)
            if length := operators.sum_length(name, args, results):
                self._note_sum(name, length, [t for t in inputs if t.is_floating_point() and t.numel()])
            self.uses.calls += 1
            self.uses.largest_result = max(self.uses.largest_result, results[0].numel())
            self.uses.steps += max(tensor.numel() for tensor in (*inputs, *results))
            if name in operators.CONVOLUTIONS:  # No tensor shows the work of a very long filter.
                self.uses.steps += results[0].numel() * (math.prod(args[1].shape[2:]) // 16)
            if was_finite and results[0].isinf().any():
                self.uses.overflowing |= self.sources(results[0])
            mixed = self.sources(args[0]) | self.sources(args[1]) if name in _MIRRORED else _NOTHING
            if _POSITIONS in mixed and not self._positions_first(name, args):
                self.uses.mixed.append((mixed & self.integers, _share(results[0])))
        return result

    def _note_sum(self, name: str, length: int, operands: Sequence[Tensor]) -> None:
        uses, is_plain = self.uses, name in _PLAIN_SUMS
        uses.summed_terms += length
        if operands and (uses.sums_zeros or uses.sums_exactly):
            uses.sums_zeros &= is_plain and not all(plain(each).any() for each in operands)
            # Weights may be large, and a corner of them says as much.
            corners = (t[(slice(256),) * t.dim()].float() for t in operands)
            uses.sums_exactly &= is_plain and not any((t * 2**12).frac_().any() for t in corners)

    def _follow(self, name: str, args: Sequence[Any], inputs: list[Tensor], results: list[Tensor]) -> None:
        if name.endswith("_like") or name.startswith("new_"):
            return
        taken = [args[_TAKEN_FROM[name]]] if name in _TAKEN_FROM else inputs
        sources = frozenset([_POSITIONS]) if name == "arange" else _NOTHING.union(*map(self.sources, taken))
        for place, result in enumerate(results):
            # A mask or a chosen place follows from the inputs, but holds none of their values.
            is_derived = result.dtype is torch.bool or (_is_integer(result) and (place or name in _PLACES))
            storage = result.untyped_storage()
            self._sources[storage] = self.sources(result) | (_NOTHING if is_derived else sources)
            if name in _UNCHANGED and (original := self._copy_of(args[0])):
                is_same = args[0].is_floating_point() == result.is_floating_point()
                if is_same and (result.is_floating_point() or name not in ("abs", "neg")):
                    self._copies[storage] = original
                    continue
            self._copies.pop(storage, None)

    def _note_integers(self, name: str, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        uses = self.uses
        for index, _, bound in operators.indices(name, args):
            if names := self.sources(index) & self.integers:
                self.mark(index, "index")
                if index.numel():
                    uses.reaches.append(Reach(names, int(index.max()), bound - 1, is_shifted=True))
                    uses.negative_indices += int(index.min()) < 0
                if "ignore_index" in named and (original := self._copy_of(index)):
                    uses.ignored[original] = named["ignore_index"]
        is_shifted_up = (
            name in ("__lshift_", "bitwise_left_shift") and isinstance(args[1], int) and args[1] in (7, 23)
        )
        if is_shifted_up or name in ("exp2", "pow"):
            uses.exponents |= self.sources(args[name == "pow"]) & self._bytes
        if name in _UNPACKING:
            uses.packed |= self.sources(args[0]) & self.integers
        if name == "_local_scalar_dense":
            self.mark(args[0], "python")
        elif name == "repeat_interleave":
            self.mark(named.get("repeats"), "repeats")
        elif name == "segment_reduce":
            self.mark(named["lengths"], "repeats")
            self.mark(named["offsets"], "python")
            self._reach(named["offsets"], named["data"].shape[named["axis"]])
            if named["offsets"] is not None and (named["offsets"] > named["data"].shape[named["axis"]]).any():
                raise IndexError("an offset is past the end")  # PyTorch would read there.
        elif "embedding_bag" in name and "offsets" in named:
            self.mark(named["offsets"], "bags")
            self._reach(named["offsets"], named["indices"].numel())
        elif name in ("searchsorted", "bucketize"):
            boundaries = named.get("sorted_sequence", named.get("boundaries"))
            if named.get("sorter") is None:
                self.mark_copy(boundaries, "boundaries")
            if self.sources(named["self"]) == {_POSITIONS}:
                self._compare("lt", named["self"], boundaries)
        elif name == "histogram":
            self.mark_copy(named.get("bins"), "boundaries")
        elif name in _MIRRORED:
            if ordered := self._positions_first(name, args):
                self._compare(*ordered)
            elif _POSITIONS in self.sources(args[0]) | self.sources(args[1]):
                for value in args[:2]:
                    self.mark(value, "position")

    def _positions_first(self, name: str, args: Sequence[Any]) -> tuple[str, Tensor, Any] | None:
        if self.sources(args[0]) == {_POSITIONS}:
            return name, args[0], args[1]
        return (_MIRRORED[name], args[1], args[0]) if self.sources(args[1]) == {_POSITIONS} else None

    def _compare(self, relation: str, positions: Tensor, values: Any) -> None:
        """`positions < values` has room for one step past the last position, and `<=` has none."""
        if self.sources(values) & self.integers and positions.numel():
            self.mark(values, "position")
            distinct = positions.unique()
            step = distinct.diff().min().item() if len(distinct) > 1 else 1
            self._reach(values, distinct[-1].item() + step * (relation in ("lt", "ge")))

    def _reach(self, values: Tensor, limit: float) -> None:
        if (names := self.sources(values) & self.integers) and values.numel():
            is_shifted = _POSITIONS in self.sources(values)
            self.uses.reaches.append(Reach(names, values.max().item(), limit, is_shifted))

    def _note_constants(self, name: str, named: Mapping[str, Any]) -> None:
        for operand, constant, relation in self._steps(name, named):
            if not self.sources(operand) - {_POSITIONS} or not math.isfinite(constant):
                continue
            if original := self._copy_of(operand):
                beside = {"lt": -1, "ge": -1, "gt": 1, "le": 1}.get(relation, 0) * _is_integer(operand)
                self.uses.edges.setdefault(original, set()).update((constant, constant + beside))
            if operand.is_floating_point() and constant:
                self._gate(operand, constant)
        operand = named.get("self", named.get("input"))
        if not isinstance(operand, Tensor) or not operand.is_floating_point():
            return
        if not self.sources(operand) - {_POSITIONS}:
            return
        # A term that is far from 1, such as an epsilon, shows only beside values that are smaller.
        term = self._constant(named["other"]) if name in ("add", "sub") else None
        if term and math.isfinite(term) and not 0.01 < abs(term) < 100:
            self._gate(operand.abs(), abs(term) / (16 if abs(term) < 1 else 1))
        elif name in operators.NORMS and named.get("eps"):
            self._gate(operand.abs(), math.sqrt(named["eps"]) / 16)
        elif name in ("huber_loss", "smooth_l1_loss"):
            delta = named.get("delta", named.get("beta", 1.0))
            self._gate((operand - named["target"]).abs(), delta)
            # Its two formulas meet smoothly, so they differ only at some distance from where they meet.
            for value, constants in ((operand, (delta * 0.98, delta * 1.02)), (named["target"], (0.0,))):
                if original := self._copy_of(value):
                    self.uses.edges.setdefault(original, set()).update(constants)

    def _steps(self, name: str, named: Mapping[str, Any]) -> Iterator[tuple[Tensor, float, str]]:
        """Each tensor, a constant at which the operator treats it differently, and their relation."""
        for key, relation in _STEPS.get(name, {}).items():
            operand = named.get("other" if key == "self" else "self")
            if isinstance(operand, Tensor) and (constant := self._constant(named.get(key))) is not None:
                yield operand, constant, relation
        if name in ("hardshrink", "softshrink", "hardswish", "hardsigmoid"):
            yield from ((named["self"], sign * named.get("lambd", 3.0), "lt") for sign in (-1, 1))
        elif name == "softplus" and named["beta"]:
            yield named["self"], named["threshold"] / named["beta"], "gt"
        elif name == "logit" and named["eps"]:
            yield from ((named["self"], end, "lt") for end in (named["eps"], 1 - named["eps"]))

    def _constant(self, value: Any) -> float | None:
        if isinstance(value, Tensor) and value.numel() and not self.sources(value):
            first = value.reshape(-1)[0]
            return first.item() if value.dtype is not torch.bool and (value == first).all() else None
        return value if isinstance(value, int | float) and not isinstance(value, bool) else None

    def _gate(self, operand: Tensor, constant: float) -> None:
        self.uses.gates.append(Gate(constant, _share(operand < constant), _share(operand > constant)))


class _Python(TorchFunctionMode):
    """Sees what no operator shows: integers that leave as a list, slices cut short, and quantiles."""

    def __init__(self, operators: _Operators) -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.tolist:
            self._operators.mark(args[0], "python")
        elif func in (torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile):
            # Under a mode, PyTorch does not check their range.
            named = dict(zip(("input", "q", "dim", "keepdim"), args, strict=False)) | (kwargs or {})
            self._operators.mark_copy(share := named.pop("q"), "share")
            return func(named.pop("input"), share.clamp(0, 1) if torch.is_tensor(share) else share, **named)
        elif func in (Tensor.__getitem__, Tensor.__setitem__):
            self._note_slices(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        return func(*args, **(kwargs or {}))

    def _note_slices(self, tensor: Tensor, index: tuple[Any, ...]) -> None:
        def axes(part: Any) -> int:
            is_mask = isinstance(part, Tensor) and part.dtype is torch.bool
            return part.dim() if is_mask else int(part is not None and part is not Ellipsis)

        axis, uses = 0, self._operators.uses
        for part in index:
            if isinstance(part, slice) and axis < tensor.dim():
                start, stop = (
                    int(part.start or 0),
                    tensor.shape[axis] if part.stop is None else int(part.stop),
                )
                uses.slices.append((start, stop))
                uses.overruns += max(start, stop) > tensor.shape[axis]
            axis += tensor.dim() - sum(map(axes, index)) if part is Ellipsis else axes(part)
