"""Run a reference once, without data where it can do without, and see what it writes and returns."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten_with_path, tree_leaves

from kernwright.dtypes import DType
from kernwright.errors import BadInput, SourceLine, Unsupported
from kernwright.problem.model import Access, Dims, Scalar, Tensor
from kernwright.problem.options import MAX_DIM
from kernwright.problem.origin import Call
from kernwright.problem.running.calling import attributes_restored, invoke
from kernwright.problem.running.execution import NEEDS_VALUES, OnDevice, seeded, torch_dtype
from kernwright.problem.running.integers import filled

MAX_OPERATORS = 50_000
_QUICK_OPERATORS = 4_000
_REAL_ELEMENTS = (2**9, 2**16)
_MAX_REAL_BYTES = 2**31
_OVERWRITES = {"copy_", "fill_", "zero_"}
_SHAPE_ONLY = {
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
}
_MEMORY_ERRORS = (".numpy()", "data pointer")
# Such a failure is the fake tensors', and eager may run the code.
_FAKE_ERRORS = (
    "fake impl",
    "Could not guard on data-dependent",
    "meta tensor",
    "data is not allocated",
    "got FakeTensor",
)
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<"
_NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


@dataclass(frozen=True)
class ReturnedLeaf:
    """One leaf of what the reference returns. `label` is its key or field, where it has one."""

    value: Any
    label: str = ""
    # The argument that it is, where the reference returns what it wrote in place.
    written_argument: str | None = None


@dataclass(frozen=True)
class Observation:
    dims: Dims
    access: Mapping[str, Access]
    results: tuple[ReturnedLeaf, ...]
    structure: Any
    # Outputs that were written in part or by broadcasting, so that a smaller tensor may be meant.
    oversized: frozenset[str] = frozenset()
    devices: frozenset[str] = frozenset()
    keeps_attributes: bool = False
    draws_random: bool = False
    # The tensor that stood for PyTorch's generator.
    seed: str = ""
    captures_tensors: bool = False
    leaves_pytorch: bool = False
    largest_bytes: int = 0
    # It was idle, but other values might have taken another branch.
    may_write: bool = False

    @property
    def is_idle(self) -> bool:
        """It returned nothing, and wrote nothing."""
        return all(leaf.value is None for leaf in self.results) and set(self.access.values()) <= {"in"}


class _TooManyOperators(Exception):
    pass


@dataclass(frozen=True)
class Probe:
    """`free` are the dims that may shrink where the run needs real data or takes many steps."""

    target: Callable[..., Any]
    call: Call
    free: frozenset[str] = frozenset()
    device: str = "cpu"
    # Tensors whose shape is a guess, which a slice past their end refutes.
    guessed: frozenset[str] = frozenset()
    state_values: Callable[[], Mapping[str, torch.Tensor]] = field(default=dict)

    def observe(self, parameters: Sequence[Tensor | Scalar], dims: Dims) -> Observation:
        """The user's own exceptions pass through."""
        tensors = [parameter for parameter in parameters if isinstance(parameter, Tensor)]
        scalars = {p.name: p.value for p in parameters if isinstance(p, Scalar)}
        for tensor in tensors:
            if math.prod(shape := tensor.shape_at(dims)) * tensor.dtype.size > MAX_DIM:
                raise BadInput(
                    f"{tensor.name} of shape {list(shape)} is too large for any memory.",
                    "Pass smaller --dims.",
                )
        leaves_pytorch = self.call.leaves_pytorch or bool(self.call.launches)
        with quiet():
            try:
                if not leaves_pytorch:
                    return self._without_data(tensors, scalars, dims)
            except Exception as error:
                if higher := re.search(
                    r"no rule registered for (?:HigherOrderOperator|HOP) (\w+)", str(error)
                ):
                    frames = traceback.extract_tb(error.__traceback__)
                    own = [f for f in frames if not f.filename.startswith(_LIBRARIES)][-1:]
                    raise Unsupported(
                        f"PyTorch's {higher[1]} is not covered.",
                        "Choose with torch.where, and loop with `for` or scan.",
                        next((SourceLine(f.filename, f.lineno or 1, f.line or "") for f in own), None),
                    ) from None
                leaves_pytorch = any(sign in str(error) for sign in _MEMORY_ERRORS)
                needs_data = isinstance(error, _NEEDS_DATA) or any(
                    sign in str(error) for sign in _FAKE_ERRORS
                )
                if not leaves_pytorch and not needs_data:
                    raise
            # Triton's interpreter takes milliseconds for each block, but a kernel may need a whole tile.
            trials = [self._smaller_dims(tensors, dims, elements) for elements in _REAL_ELEMENTS]
            *smaller, largest = trials if self.guessed else [*trials, dims]
            # Fractions are for references that check their variances or probabilities.
            failures, idle = [], None
            for draw in (torch.randn, torch.rand):
                for trial in [*smaller, largest]:
                    try:
                        seen = self._with_data(tensors, scalars, trial, leaves_pytorch, draw)
                    except Exception as error:
                        if leaves_pytorch and trial == largest:
                            raise
                        failures += [error] * (trial == largest)
                        continue
                    if leaves_pytorch or not seen.is_idle:
                        return seen
                    idle = seen  # Lengths of zero may have emptied its loops, or a test skipped them.
                    break
            for integers in _counts_and_offsets(tensors, largest):
                with contextlib.suppress(Exception):
                    seen = self._with_data(tensors, scalars, largest, leaves_pytorch, torch.rand, integers)
                    if not seen.is_idle:
                        return seen
                    idle = seen
            if idle is None:
                failures[0].add_note(NEEDS_VALUES)
                raise failures[0]
            return replace(idle, may_write=True)

    def _smaller_dims(self, tensors: Sequence[Tensor], dims: Dims, elements: int) -> Dims:
        """Halved until the inputs are that small."""
        while any(math.prod(t.shape_at(dims)) > elements for t in tensors if not t.is_state):
            halved = {name: size // 2 for name, size in dims.items() if name in self.free and size >= 8}
            if not halved:
                break
            dims = {**dims, **halved}
        return dims

    def _without_data(
        self, tensors: Sequence[Tensor], scalars: Mapping[str, float], dims: Dims
    ) -> Observation:
        with contextlib.suppress(_TooManyOperators):
            return self._on_fake_tensors(tensors, scalars, dims, _QUICK_OPERATORS)
        try:
            try:
                smallest = self._smaller_dims(tensors, dims, 1)
                return self._on_fake_tensors(tensors, scalars, smallest, MAX_OPERATORS)
            except _TooManyOperators:
                raise
            except Exception:  # the user's code, at dims that it may not have been written for
                return self._on_fake_tensors(tensors, scalars, dims, MAX_OPERATORS)
        except _TooManyOperators:
            remedy = "Write its loops as operations on whole tensors, or pass smaller --dims."
            raise Unsupported(f"The reference runs more than {MAX_OPERATORS:,} operators.", remedy) from None

    def _on_fake_tensors(
        self, tensors: Sequence[Tensor], scalars: Mapping[str, float], dims: Dims, limit: int
    ) -> Observation:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
            values = {
                t.name: torch.empty(t.shape_at(dims), dtype=torch_dtype(t.dtype), device=self.device)
                for t in tensors
            }
            with _Recorder(values, limit) as recorder:
                seen = self._run(values, scalars, dims)
        access = {name: recorder.access(name) for name in values}
        return replace(
            _with_access(seen, values, access),
            oversized=frozenset(recorder.oversized()),
            draws_random=recorder.draws_random,
            captures_tensors=recorder.captures_tensors,
            largest_bytes=recorder.largest_bytes,
        )

    def _with_data(
        self,
        tensors: Sequence[Tensor],
        scalars: Mapping[str, float],
        dims: Dims,
        leaves_pytorch: bool,
        draw: Callable[[int], torch.Tensor],
        integers: Mapping[str, torch.Tensor] | None = None,
    ) -> Observation:
        """Judges by values, so it also sees the writes of NumPy and of Triton's interpreter."""
        sizes = {t.name: math.prod(t.shape_at(dims)) for t in tensors}
        if sum(sizes[t.name] * t.dtype.size for t in tensors) > _MAX_REAL_BYTES:
            cause = "The reference depends on its tensors' values, and they are too large to try it on."
            raise Unsupported(cause, "Pass smaller --dims.")
        # Room past each end: an interpreted kernel may overrun a shape that convention only guessed.
        room = 4 * max([2**14, *sizes.values()]) if leaves_pytorch else 0
        with seeded():
            memory = {t.name: _arbitrary(sizes[t.name] + room, t, draw).to(self.device) for t in tensors}
            for name, value in {**(integers or {}), **self.state_values()}.items():
                memory[name][: sizes[name]] = value.reshape(-1)

            def run(start: Mapping[str, torch.Tensor]) -> tuple[Observation, dict[str, torch.Tensor]]:
                copies = {name: held.clone() for name, held in start.items()}
                values = {t.name: copies[t.name][: sizes[t.name]].view(t.shape_at(dims)) for t in tensors}
                seen = self._run(values, scalars, dims)
                for name, size in sizes.items():
                    if not torch.equal(copies[name][size:], start[name][size:]):
                        raise IndexError(f"it writes past the end of {name}")
                return seen, values

            generator_state = torch.get_rng_state()
            seen, first = run(memory)
            draws_random = not torch.equal(generator_state, torch.get_rng_state())
            access: dict[str, Access] = dict.fromkeys(sizes, "in")
            oversized = set()
            for name, value in first.items():
                kept = value.reshape(-1) == memory[name][: sizes[name]]
                if value._version == 0 and bool(kept.all()):
                    continue
                other = memory[name] + 1 if value.dtype != torch.bool else ~memory[name]
                again, second = run({**memory, name: other})
                pairs = [(first[n], second[n]) for n in first]
                pairs += [(a.value, b.value) for a, b in zip(seen.results, again.results, strict=False)]
                access[name] = "out" if all(_same(a, b) for a, b in pairs) else "inout"
                if access[name] == "inout" and value.is_floating_point() and bool(kept.any()):
                    oversized.add(name)
        return replace(
            _with_access(seen, first, access),
            oversized=frozenset(oversized),
            draws_random=draws_random,
            leaves_pytorch=leaves_pytorch,
        )

    def _run(
        self, values: Mapping[str, torch.Tensor], scalars: Mapping[str, float], dims: Dims
    ) -> Observation:
        shapes = {name: value.shape for name, value in values.items()}
        with (
            torch.no_grad(),
            OnDevice(self.device) as placement,
            _WholeSlices(values, self.guessed),
            attributes_restored(self.target) as changed,
        ):
            returned = invoke(self.target, self.call, {**values, **scalars, **dims})
        for name, value in values.items():
            if value.shape != shapes[name]:
                raise ValueError(f"it changes the shape of {name} to {list(value.shape)}")
        leaves, structure = tree_flatten_with_path(returned)
        results = tuple(ReturnedLeaf(leaf, label_of(path)) for path, leaf in leaves)
        return Observation(
            dims, {}, results, structure, devices=frozenset(placement.named), keeps_attributes=bool(changed)
        )


def label_of(path: Sequence[object]) -> str:
    return str(getattr(path[-1], "key", None) or getattr(path[-1], "name", "")) if path else ""


def _with_access(
    seen: Observation, values: Mapping[str, torch.Tensor], access: Mapping[str, Access]
) -> Observation:
    def written_argument(leaf: object) -> str | None:
        if isinstance(leaf, torch.Tensor) and leaf.is_contiguous():
            for name, value in values.items():
                if (
                    access[name] != "in"
                    and _storage(value) == _storage(leaf)
                    and value.numel() == leaf.numel()
                ):
                    return name
        return None

    results = tuple(
        replace(result, written_argument=written_argument(result.value)) for result in seen.results
    )
    return replace(seen, access=access, results=results)


def _arbitrary(count: int, tensor: Tensor, draw: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Integers are zero, which is a valid index into anything."""
    dtype = torch_dtype(tensor.dtype)
    if tensor.dtype.is_float:
        return draw(count).to(dtype)
    return torch.rand(count) < 0.5 if dtype == torch.bool else torch.zeros(count, dtype=dtype)


def _counts_and_offsets(tensors: Sequence[Tensor], dims: Dims) -> Iterator[dict[str, torch.Tensor]]:
    """Where zeros will not do: ones, then each vector as the parts of each size, or as their ends."""
    shapes = {t.name: t.shape_at(dims) for t in tensors if "int" in t.dtype.value and not t.is_state}
    masks = {
        t.name: torch.ones(t.shape_at(dims)) for t in tensors if t.dtype is DType.BOOL and not t.is_state
    }
    if shapes or masks:
        yield masks | {name: filled(shape, "all", 1) for name, shape in shapes.items()}
    sizes = sorted({size for tensor in tensors for size in tensor.shape_at(dims)}, reverse=True)
    for name in (name for name, shape in shapes.items() if len(shape) == 1):
        for size in sizes:
            yield {name: filled(shapes[name], "ramp", size)}
            yield {name: filled(shapes[name], "shares", size)}


def _same(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return True
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Fake tensors log a traceback for each operator that fails."""
    logger = logging.getLogger(fake_tensor.__name__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = was_disabled


class _WholeSlices(TorchFunctionMode):
    """PyTorch cuts `x[:n]` short in silence where `x` has fewer than `n` elements."""

    def __init__(self, values: Mapping[str, torch.Tensor], guessed: frozenset[str]) -> None:
        super().__init__()
        self.names = {id(value): name for name, value in values.items() if name in guessed}

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and id(args[0]) in self.names:
            tensor, index = args[:2]
            if (
                isinstance(index, slice)
                and not index.start
                and isinstance(index.stop, int)
                and tensor.dim()
                and index.stop > len(tensor)
            ):
                raise IndexError(
                    f"{self.names[id(tensor)]}[:{index.stop}] reaches past its {len(tensor)} elements"
                )
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """An argument is "out" when all of it is overwritten before any of it is read."""

    def __init__(self, values: Mapping[str, torch.Tensor], limit: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names = {_storage(value): name for name, value in values.items()}
        self.sizes = {name: value.numel() for name, value in values.items()}
        self.operators_left, self.is_quick = limit, limit == _QUICK_OPERATORS
        self.overwritten: dict[str, dict[object, int]] = {}
        self.written: set[str] = set()
        self.read_early: set[str] = set()
        self.broadcast: set[str] = set()
        self.draws_random = False
        self.captures_tensors = False
        self.largest_bytes = 0

    def access(self, name: str) -> Access:
        if name not in self.written:
            return "in"
        return "out" if self._is_covered(name) and name not in self.read_early else "inout"

    def oversized(self) -> set[str]:
        return self.broadcast | {
            n for n in self.overwritten if not self._is_covered(n) and n not in self.read_early
        }

    def _is_covered(self, name: str) -> bool:
        parts = self.overwritten.get(name, {}).values()
        return self.sizes[name] in (sum(parts), max(parts, default=0))

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        # Many selections show a loop, which is short at smaller dims.
        self.operators_left -= 16 if self.is_quick and func is torch.ops.aten.select.int else 1
        if self.operators_left < 0:
            raise _TooManyOperators
        result = func(*args, **kwargs)
        operator = func.overloadpacket.__name__
        if not operator.startswith("lift") and any(
            type(arg) in (torch.Tensor, torch.nn.Parameter) for arg in args
        ):
            self.captures_tensors = True
        if not func.is_view:
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor):
                    self.largest_bytes = max(self.largest_bytes, leaf.numel() * leaf.element_size())
            # `set_` shares its source's memory and writes none of it. cuDNN's recurrent layers call it.
            if operator not in _SHAPE_ONLY and operator != "set_":
                self._note(func, operator, args, kwargs)
        # Fused attention and recurrent layers carry this tag even when their dropout is zero.
        if torch.Tag.nondeterministic_seeded in func.tags and not any(
            w in operator for w in ("attention", "rnn")
        ):
            self.draws_random = True
        return result

    def _note(self, func: Any, operator: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        schema = {argument.name: argument for argument in func._schema.arguments}
        given = dict(zip(schema, args, strict=False)) | dict(kwargs)
        overwrites = []
        for key, value in given.items():
            writes = schema[key].alias_info is not None and schema[key].alias_info.is_write
            # Batch norm's schema does not admit to updating its running statistics.
            writes = writes or (key.startswith("running_") and bool(given.get("training")))
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if not isinstance(tensor, torch.Tensor) or (name := self.names.get(_storage(tensor))) is None:
                    continue
                if writes:
                    self.written.add(name)
                if writes and (operator in _OVERWRITES or schema[key].is_out):
                    overwrites.append((name, tensor))
                elif not self._is_covered(name):
                    self.read_early.add(name)
        for name, tensor in overwrites:
            part = (tensor.storage_offset(), tensor.shape, tensor.stride())
            self.overwritten.setdefault(name, {})[part] = tensor.numel()
            source = given.get("src", given.get("value"))
            if isinstance(source, torch.Tensor):
                distinct = math.prod(n for n, step in zip(source.shape, source.stride(), strict=True) if step)
                if distinct < tensor.numel() and getattr(source, "constant", None) is None:
                    self.broadcast.add(name)
