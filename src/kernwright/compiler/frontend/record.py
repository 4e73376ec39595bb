"""Run a reference on fake tensors with symbolic dims, and record its ATen calls.

Only this module, `tape.py` and `guards.py` touch PyTorch's private tracing APIs.
"""

# mypy: disable-error-code="attr-defined, no-untyped-call"

from __future__ import annotations

import collections
import contextlib
import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from kernwright.compiler.frontend import complexes, lengths, recurrent
from kernwright.compiler.frontend.calls import (
    Call,
    Guard,
    Recording,
    Value,
    current_line,
    symbolic,
    user_line,
)
from kernwright.compiler.frontend.composites import COMPOSITES, CORRECTIONS, PRECONDITIONS
from kernwright.compiler.frontend.halves import IN_HALF_STEPS, WIDE_STATISTICS
from kernwright.compiler.frontend.loops import SHORTEST_KEPT, Loops
from kernwright.compiler.frontend.resizing import interpolate
from kernwright.compiler.frontend.stand_ins import (
    between_indices,
    numbers_of,
    pieces_of,
    rows_of,
    standing_in,
)
from kernwright.compiler.frontend.tape import Approach, Tape, unwrapped
from kernwright.compiler.ir.build import convert
from kernwright.compiler.ir.graph import MOST_GROUPS
from kernwright.compiler.ir.varying import Unroll
from kernwright.dtypes import DType
from kernwright.errors import Error, SourceLine, Unsupported
from kernwright.grouping import by_sorting
from kernwright.problem.model import Problem, dim_symbol, evaluate
from kernwright.problem.running.backward_operators import BACKWARD
from kernwright.problem.running.probe import quiet

MAX_CALLS = 20_000

_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_LEAVES_TORCH = {"numpy", "__array__", "__dlpack__", "tolist", "data_ptr", "untyped_storage", "storage"}
_WRITING = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor"))}


def _data_dependent(line: SourceLine | None) -> Unsupported:
    return Unsupported(
        "A tensor's values decide the control flow or a shape here, and a kernel is traced for all values.",
        "Use torch.where or a mask. An integer from a tensor may index, bound a slice, or join arithmetic.",
        line,
    )


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return {**decomposition_table, **core_aten_decompositions()}


def _result(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The fake result of a call, where PyTorch would lose or pin its sizes."""
    if func is torch.ops.aten.slice.Tensor:
        with symbolic_config.patch(backed_size_oblivious=False):
            return func(*args, **kwargs)
    if func is torch.ops.aten._scaled_mm.default:
        dtype = args[6] if len(args) > 6 else kwargs.get("out_dtype")
        return args[0].new_empty(args[0].shape[0], args[1].shape[1], dtype=dtype or args[0].dtype)
    if func is torch.ops.aten.logsumexp.default and args[0].is_floating_point():
        return torch.ops.aten.sum.dim_IntList(*args, **kwargs)
    if func is torch.ops.aten._grouped_mm.default:
        a, b, ends = *args[:2], args[2] if len(args) > 2 else kwargs.get("offs")
        groups = a.shape[:-2] if ends is None else ends.shape[: a.ndim == b.ndim]
        return a.new_empty(*groups, a.shape[-2], b.shape[-1])
    if func is torch.ops.aten.bmm.default:
        return args[0].new_empty(*args[0].shape[:2], args[1].shape[2])
    return func(*args, **kwargs)


def _half_among(args: tuple[Any, ...]) -> DType:
    return DType.F16 if any(getattr(each, "dtype", None) is torch.float16 for each in args) else DType.BF16


class _Recorder(Tape, TorchDispatchMode):
    def __init__(
        self, approach: Approach, covered: Mapping[str, Any], any_size: Collection[str], device: str
    ) -> None:
        Tape.__init__(self, approach, MAX_CALLS)
        TorchDispatchMode.__init__(self)
        self.covered, self.any_size, self.device = covered, any_size, device
        self.loops = Loops(self)
        self.decomposing: list[OpOverload] = []
        self.aliased: set[int] = set()
        self.temporaries: set[Value] = set()
        self.in_half_steps = False
        self.half_steps: list[set[Value]] = []
        # The name of the function that Python has called last.
        self.called = ""
        self.selections: collections.Counter[SourceLine | None] = collections.Counter()

    def define(self, tensor: torch.Tensor, data: torch.Tensor | None = None, is_part: bool = False) -> Value:
        value = super().define(tensor, data, is_part)
        if len(self.decomposing) > self.in_half_steps:
            self.temporaries.add(value)
        if self.decomposing and self.in_half_steps:
            self.half_steps[-1].add(value)
        return value

    def varying_part(self, name: str, given: dict[str, Any]) -> torch.Tensor | None:
        """The result of a call on a slice whose place or length varies. PyTorch would forget how they do."""
        if name not in ("slice", "select", "slice_scatter", "select_scatter"):
            return None
        x, dim = given["self"], given["dim"]
        if not self.varies(x.shape[dim], *(given.get(key) for key in ("start", "end", "index"))):
            return None
        shape, strides = list(x.shape), list(x.stride())
        if name.startswith("slice"):
            given["start"], length = self.span(given["start"], given["end"], shape[dim])
            shape[dim], strides[dim] = (
                (length + given["step"] - 1) // given["step"],
                strides[dim] * given["step"],
            )
            given["end"] = None
        else:
            del shape[dim], strides[dim]
        result: torch.Tensor = x.new_empty_strided(
            *((x.shape, x.stride()) if "scatter" in name else (shape, strides))
        )
        return result

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name == "_local_scalar_dense" or torch.Tag.data_dependent_output in func.tags:
            if getattr(args[0], "constant", None) is not None:
                return func(*args, **kwargs)
            if name != "_local_scalar_dense" or args[0].is_floating_point() or args[0].dtype is torch.bool:
                self.ask_for_stand_ins(None)  # It may be Python's `min` or `max` that asks.
                raise _data_dependent(current_line())
            return self.read("item", self.value(args[0]), None)
        if name not in self.covered and not any("Tensor" in str(each.type) for each in func._schema.returns):
            return func(*args, **kwargs)
        if func._schema.is_mutable and name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            return self.update(func, args, kwargs)
        if name not in self.covered or func.namespace != "aten":
            return self.decompose(func, args, kwargs)
        parameters, line = func._schema.arguments, current_line()
        given = {p.name: p.default_value for p in parameters if p.has_default_value()}
        given |= dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        part = self.varying_part(name, given)
        # Some operators guard on sizes only to pick a backend or a memory format.
        with self.shapes.suppress_guards() if name in self.any_size else contextlib.nullcontext():
            result = _result(func, args, kwargs) if part is None else part
        self.selections[line] += name == "select"
        if name == "select" and self.selections[line] == SHORTEST_KEPT and self.loops.repeats:
            self.ask_for_stand_ins(None)  # A long loop of a fixed length.
        if self.device == "cuda" and name in WIDE_STATISTICS and result[0].element_size() == 2:
            result = (result[0], result[1].float(), result[2].float(), *result[3:])
        sizes = [size for tensor in tree_leaves(result) if tensor is not None for size in tensor.shape]
        if not set(free_unbacked_symbols(sizes)).issubset(map(symbolic, self.integers.values())):
            raise _data_dependent(current_line())
        if len(self.calls) >= MAX_CALLS:
            raise Unsupported(
                f"The reference calls more than {MAX_CALLS} operators.",
                "Use operators on whole tensors, or fewer layers.",
                current_line(),
            )
        arguments = tree_map(self.value, {p.name: given[p.name] for p in parameters})
        results = tuple(
            None if tensor is None else self.define(tensor, is_part=part is not None)
            for tensor in tree_leaves(result)
        )
        if func.is_view:
            self.aliased.update(id(tensor) for tensor in (args[0], *tree_leaves(result)))
        if func.is_view and self.loops.open and isinstance(result, torch.Tensor):
            # PyTorch takes a view again if its base was ever written, so later iterations would differ.
            first = self.known.setdefault((func, *tree_leaves(arguments)), results[0])
            if first is not results[0]:
                self.values[id(result)] = result, first
                return result
        self.calls.append(Call(func, arguments, results, line))
        return result

    def update(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """PyTorch's own composite operators update their temporaries, below where writes are removed."""
        target: torch.Tensor = args[0]
        if id(target) in self.aliased:
            raise self.refusal(func)
        with self:
            result = getattr(torch.ops.aten, func.overloadpacket.__name__[:-1])(*args, **kwargs).to(
                target.dtype
            )
        self.values[id(target)] = target, self.value(result)
        return target

    def decompose(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.dynamic_output_shape in func.tags:
            raise Unsupported(
                f"The shape of the result of {self.called} depends on a tensor's values.",
                "Use a mask or nonzero. bincount is covered with a minlength.",
                current_line(),
            )
        if func in self.decomposing:
            raise self.refusal(func)
        decomposition = _decompositions().get(func, lambda *_, **__: NotImplemented)
        decomposition = BACKWARD.get(func.overloadpacket.__name__, decomposition)
        if correction := CORRECTIONS.get(func.overloadpacket.__name__):
            decomposition = partial(correction, self.device, decomposition)
        if not self.decomposing:
            self.in_half_steps = self.rounds_each_step(func, args, kwargs)
        if self.in_half_steps and not self.decomposing:
            self.half_steps.append(set())
            # Its wrappers would widen the operands.
            decomposition, half = inspect.unwrap(decomposition), _half_among(args)
            args = tuple(convert(each, half) if isinstance(each, float) else each for each in args)
        self.decomposing.append(func)
        try:
            with self:
                PRECONDITIONS.get(func.overloadpacket.__name__, lambda *_, **__: None)(*args, **kwargs)
                result = decomposition(*args, **kwargs)
                result = func.decompose(*args, **kwargs) if result is NotImplemented else result
            if result is NotImplemented:
                raise self.refusal(func)
            if len(self.decomposing) == 1 + self.in_half_steps:
                tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
                self.temporaries.difference_update(map(self.value, tensors))
            return result
        finally:
            self.decomposing.pop()

    def rounds_each_step(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        kinds = {(self.device, x.dtype) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        return len(kinds) == 1 and kinds <= IN_HALF_STEPS.get(func.overloadpacket.__name__, set())

    def refusal(self, func: OpOverload) -> Unsupported:
        """Names the operator that the user called, not the part of it that failed."""
        calls = [*self.decomposing, func]
        # A private name means nothing to the user.
        name = calls[0].overloadpacket.__name__
        name = self.called if name.startswith("_") and self.called[:1].isalpha() else name
        if any(torch.Tag.nondeterministic_seeded in call.tags for call in calls):
            return Unsupported(
                f"The operator {name} is random, and does not draw from a seed that a kernel has.",
                "Draw with rand, randn, randint, bernoulli, dropout or one multinomial, and no generator.",
                current_line(),
            )
        return Unsupported(
            f"The operator {name} is not covered.",
            "Rewrite this line with covered operators; docs/operators.md lists them.",
            current_line(),
        )


def _philox(tape: Tape, counter: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    arguments = {"counter": tape.value_of(counter), "seed": tape.value_of(seed)}
    return tape.made("philox", arguments, counter.shape, torch.int64)


def _grouped_keys(recorder: _Recorder, keys: torch.Tensor, count: int) -> torch.Tensor:
    if recorder.device == "cpu" or count > MOST_GROUPS:
        return by_sorting(keys, count)
    return recorder.made(
        "grouping", {"keys": recorder.value_of(keys)}, [2 * keys.shape[0] + count], torch.int32
    )


class _PythonCalls(TorchFunctionMode):
    """Catches what never reaches the dispatcher, or reaches it with its dims already pinned."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder, self.shapes, loops = recorder, recorder.shapes, recorder.loops
        self.composites = (
            COMPOSITES | complexes.COMPOSITES | lengths.composites(recorder) | recurrent.composites(loops)
        )
        self.composites |= {name: partial(loops.joined, "cat") for name in ("cat", "concat", "concatenate")}
        self.composites |= {
            "interpolate": partial(interpolate, recorder.device),
            "philox": partial(_philox, recorder),
            "grouped_matmul": torch._grouped_mm,
            "grouped_keys": partial(_grouped_keys, recorder),
            "stack": partial(loops.joined, "stack"),
            "unbind": partial(rows_of, loops),
            "tolist": partial(numbers_of, loops),
            "split": partial(pieces_of, loops),
            "tensor_split": partial(between_indices, loops),
            "__bool__": lambda test: NotImplemented if (answer := loops.answer(test)) is None else answer,
        }

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs, result = getattr(func, "__name__", ""), kwargs or {}, NotImplemented
        if any(isinstance(each, complexes.Pair) for each in args):
            with self:
                return complexes.Pair.__torch_function__(func, types, args, kwargs)
        if name in self.composites:
            with self:
                result = self.composites[name](*args, **kwargs)
        if result is NotImplemented:
            if name in _LEAVES_TORCH and args and torch._is_functional_tensor(args[0]):
                raise Unsupported(
                    f"Tensor.{name} takes the values out of PyTorch, where they cannot be followed.",
                    "Write this computation with PyTorch's operators.",
                    current_line(),
                )
            self.recorder.called = name
            # A copy guards on sizes to choose strides; its lowering states what it really needs.
            with self.shapes.suppress_guards() if name == "copy_" else contextlib.nullcontext():
                result = func(*args, **kwargs)
        # A write through a view is recorded only when its tensor is next read, perhaps an iteration later.
        is_write = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        for tensor in tree_leaves([args[:1] * is_write, kwargs.get("out")]):
            if isinstance(tensor, torch.Tensor):
                unwrapped(tensor)
                unwrapped(tensor if tensor._base is None else tensor._base)
        return result


@contextlib.contextmanager
def _plain_operators() -> Iterator[None]:
    """Keep PyTorch off its fused fast paths, and keep its log of a failed trace to itself."""
    fast_path, mkldnn = torch.backends.mha.get_fastpath_enabled(), torch._C._get_mkldnn_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), quiet():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch._C._set_mkldnn_enabled(mkldnn)


def _size(size: sympy.Expr, dims: Mapping[str, Any]) -> Any:
    """A size of the problem, computed on torch's symbolic integers."""
    if size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return dims[size.name]
    if isinstance(size, sympy.floor | sympy.ceiling):
        top, bottom = (_size(part, dims) for part in sympy.fraction(sympy.together(size.args[0])))
        return top // bottom if isinstance(size, sympy.floor) else (top + bottom - 1) // bottom
    top, bottom = sympy.fraction(sympy.together(size))
    if bottom != 1:
        return _size(top, dims) // _size(bottom, dims)
    operations: dict[type, Callable[[Any, Any], Any]] = {
        sympy.Add: lambda a, b: a + b,
        sympy.Mul: lambda a, b: a * b,
        sympy.Pow: lambda a, b: a**b if b != 2 else a * a,
        sympy.Mod: lambda a, b: a % b,
        sympy.Max: torch.sym_max,
        sympy.Min: torch.sym_min,
    }
    result, *rest = (_size(part, dims) for part in size.args)
    for part in rest:
        result = operations[type(size)](result, part)
    return result


def _above_one(problem: Problem, pinned: Collection[str]) -> dict[str, int]:
    """PyTorch takes short cuts by an example of 1. The guards are then held against the real dims."""
    dims = {name: size + (size == 1 and name not in pinned) for name, size in problem.dims.items()}
    for tie in (each.condition for each in problem.constraints if isinstance(each.condition, sympy.Eq)):
        if tie.lhs.is_Symbol and tie.lhs.name not in pinned and tie.rhs.free_symbols:
            dims[tie.lhs.name] = int(evaluate(tie.rhs, dims))
    return dims


def record(
    problem: Problem,
    pinned: Collection[str],
    covered: Mapping[str, Any],
    any_size: Collection[str],
    device: str,
    approach: Approach,
) -> Recording:
    """Trace with every dim and scalar symbolic but the `pinned` ones, down to the `covered` operators."""
    recorder = _Recorder(approach, covered, any_size, device)
    shapes, loops = recorder.shapes, recorder.loops
    symbols: dict[sympy.Symbol, sympy.Symbol] = {}
    numbers: dict[str, Any] = {**problem.dims, **{scalar.name: scalar.value for scalar in problem.scalars}}
    hints = problem.dims if approach.tells_ones else _above_one(problem, pinned)
    for name, value in numbers.items():
        if name in pinned:
            continue
        source = ConstantSource(name)
        if name in problem.dims:
            least = problem.least(name)
            value = hints[name]
            symbol = shapes.create_symbol(
                value,
                source,
                DimDynamic.DYNAMIC,
                positive=least == 1 or None,
                do_not_specialize_zero_one=True,
            )
            shapes.constrain_symbol_range(symbol, -(2**62) if least is None else least, 2**62)
            numbers[name] = shapes.create_symintnode(symbol, hint=value)
            symbols[symbol] = sympy.Symbol(name, integer=True) if least is None else dim_symbol(name)
        else:
            symbol = shapes.create_unspecified_symbol(float(value), source, DimDynamic.DYNAMIC)
            numbers[name] = shapes.create_symfloatnode(symbol, hint=float(value))
            symbols[symbol] = sympy.Symbol(name, real=True)

    shapes.assume(approach.guards)
    fake_mode = fake_tensor.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    with symbolic_config.patch(backed_size_oblivious=True), _plain_operators(), fake_mode:
        tensors = {
            tensor.name: torch.empty(
                [_size(size, numbers) for size in tensor.shape or ()],
                dtype=getattr(torch, tensor.dtype.value),
            )
            for tensor in problem.tensors
            if not tensor.returned
        }
        arguments = {name: recorder.define(tensor) for name, tensor in tensors.items()}
        try:
            with (
                recorder,
                _PythonCalls(recorder),
                enable_python_dispatcher(),
                standing_in(approach.namespaces or (), loops),
            ):
                returned, written = _run_functional(problem, tensors, numbers)
        except Error:
            raise
        except Exception as failure:
            raise _explained(failure, recorder) from failure
        finally:
            approach.met_loop = bool(loops.open or loops.kept or loops.has_items)
        results = tuple(recorder.value(tensor) for tensor in returned)
        last = {name: recorder.value(tensor) for name, tensor in written.items()}
    for line in recorder.open_sizes.values():
        raise Unsupported(
            "The length of this repeat_interleave depends on a tensor's values, and meets no size.",
            "Give it an output_size.",
            line,
        )
    lines = shapes.guard_lines + [None] * len(shapes.guards)
    guards = [
        Guard(guard.expr, line, loops.why_unrolled(line))
        for guard, line in zip(shapes.guards, lines, strict=False)
    ]
    guards += [Guard(sympy.Eq(symbol, value), None) for symbol, value in shapes.replacements.items()]
    calls, temporaries = tuple(recorder.calls), frozenset(recorder.temporaries)
    real = {
        symbol: sympy.Integer(problem.dims[own.name])
        for symbol, own in symbols.items()
        if own.name in problem.dims
    }
    for guard in guards if 1 in problem.dims.values() else ():
        if guard.condition.xreplace(real) is sympy.false:
            raise Untraced("The reference treats a size of 1 apart.", "", guard.line)
    loops.require_closed(calls, [*results, *last.values()])
    symbols |= {
        symbolic(each): sympy.Symbol(f"@{symbolic(each)}", integer=True)
        for each in recorder.integers.values()
    }
    half_steps = tuple(map(frozenset, recorder.half_steps))
    return Recording(
        arguments, last, results, calls, tuple(guards), symbols, temporaries, half_steps, loops.has_users_loop
    )


class Untraced(Unsupported):
    """PyTorch could not trace the reference. Another approach may succeed."""


def _explained(failure: Exception, recorder: _Recorder) -> BaseException:
    frames = list(traceback.walk_tb(failure.__traceback__))
    line, asked = user_line(reversed(frames)), getattr(failure, "cond", None)
    if isinstance(failure, GuardOnDataDependentSymNode) and asked is not None:
        recorder.ask_for_stand_ins(frames)
        if recorder.loops.open and not recorder.is_data(asked):
            loop = next(
                each for each in recorder.loops.open[::-1] if symbolic(each.counter) in asked.free_symbols
            )
            where = f" at line {line.number}" if line else ""
            return Unroll(loop.line, f"Python needs the value of its variable{where}", first_may_differ=True)
    if isinstance(failure, _DATA_DEPENDENT):
        return _data_dependent(line)
    # Reading the problem has run it, on fake tensors or on real ones.
    return Untraced(
        "This line runs in eager, but PyTorch cannot follow it on tensors that have no values.",
        "Write it with other operators; docs/operators.md lists those that are covered.",
        line,
    )


def _run_functional(
    problem: Problem, tensors: Mapping[str, torch.Tensor], numbers: Mapping[str, Any]
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """Call the reference with its writes turned into new values. Gives its results, and what it wrote."""

    wrapped = {name: torch._to_functional_tensor(tensor) for name, tensor in tensors.items()}
    torch._enable_functionalization(reapply_views=True)
    try:
        returned = [unwrapped(tensor) for tensor in problem.reference({**wrapped, **numbers})]
        last = {name: unwrapped(tensor) for name, tensor in wrapped.items()}
    finally:
        torch._disable_functionalization()
    return returned, {name: tensor for name, tensor in last.items() if tensor is not tensors[name]}
