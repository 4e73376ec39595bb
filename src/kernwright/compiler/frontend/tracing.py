"""Turn a problem into a graph: record its reference, then lower each call to primitives."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves

from kernwright.compiler.frontend.calls import Call, Recording, Value
from kernwright.compiler.frontend.checks import (
    check,
    leaves_finite,
    out_of_range,
    overflows,
    skipped_lookups,
    wholly_used,
)
from kernwright.compiler.frontend.halves import computed_node, dequantizing, to_round
from kernwright.compiler.frontend.integers import bears_out, widened, with_given_zeros
from kernwright.compiler.frontend.operators import ANY_SIZE, OPERATORS, Site, dtype_of
from kernwright.compiler.frontend.record import Untraced, record
from kernwright.compiler.frontend.sizes import NotASize, Refined, Sizes, because, to_index, to_sympy
from kernwright.compiler.frontend.structure import Structure
from kernwright.compiler.frontend.tape import Again, Approach
from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import (
    Alias,
    Check,
    Convolution,
    Fill,
    Graph,
    Grouping,
    Input,
    Map,
    Matmul,
    Node,
    Table,
    View,
    from_line,
    lookups_of,
    topological,
)
from kernwright.compiler.ir.index import Binary, Dim, Index, Shape, product, smaller
from kernwright.compiler.ir.loop import all_nodes
from kernwright.compiler.ir.varying import Unroll, indices_of, varying_in
from kernwright.compiler.passes.last_write import with_last_writes_only
from kernwright.compiler.passes.narrowing import group_sizes
from kernwright.compiler.passes.padding import Padding
from kernwright.compiler.passes.rewrite import in_every_body, with_scalar_types, without_idle_states
from kernwright.compiler.passes.writes import settle_writes
from kernwright.dtypes import DType
from kernwright.errors import BadInput, Unsupported
from kernwright.machine import Kind
from kernwright.problem.model import Problem, Tensor, dim_symbol, evaluate

MAX_TABLE_ELEMENTS = 1 << 16

_FLOAT_FUNCTIONS = {
    **{"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum", "Abs": "abs"},
    **{"FloatTrueDiv": "div", "IntTrueDiv": "div", "FloatPow": "pow", "Pow": "pow"},
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "log2")},
}
# Python raises where these would make an infinity or NaN of finite numbers.
_RAISING = ("div", "pow", "sqrt", "exp", "log", "log2")
_PYTHON_RAISES = "Python's arithmetic on a scalar would raise, as in a division by zero"


class _OpaqueScalars(Exception):
    """The reference uses the value of these scalars in a way that no primitive expresses."""


def trace(
    problem: Problem, kind: Kind = "cpu", rounds_halves: bool = False, any_filter: bool = False
) -> Graph:
    """The problem's graph. Its `problem` gains result shapes, index bounds and further constraints.

    Where eager's answer depends on the device, it is that on this `kind` of target. With `rounds_halves`,
    every half is rounded as in eager, because code outside the problem may compare the results.
    """
    if problem.is_opaque:
        raise Unsupported(
            "The reference computes outside PyTorch, where its operators cannot be followed.",
            "Write it with PyTorch's operators, or name such a function with --entry.",
        )
    traced = functools.partial(
        _traced, device="cpu" if kind == "cpu" else "cuda", rounds_halves=rounds_halves, any_filter=any_filter
    )
    problem = with_given_zeros(problem)
    graph, pinned = traced(problem)
    if problem.may_be_negative and (pinned & {*problem.may_be_negative} or not bears_out(graph)):
        raise Unsupported(
            f"{' or '.join(problem.may_be_negative)} is negative, and gives a size or a position.",
            "Write the number into the reference, or give it a default and leave it out of --dims.",
        )
    wider = widened(problem, graph)
    if (wider.may_be_zero, wider.may_be_negative) != (graph.problem.may_be_zero, problem.may_be_negative):
        with contextlib.suppress(BadInput):
            other, also_pinned = traced(wider)
            graph = other if also_pinned == pinned and bears_out(other) else graph
    for dims in problem.dim_sets:
        for constraint in graph.problem.constraints:
            if not constraint.holds(dims):
                raise BadInput(
                    f"The dims {dict(dims)} break {constraint.condition}: {constraint.reason}.",
                    "Build those dims as a case of their own.",
                )
    fixed = tuple(replace(scalar, pinned=scalar.name in pinned) for scalar in problem.scalars)
    graph = in_every_body(replace(graph, problem=replace(graph.problem, scalars=fixed)), without_idle_states)
    if kind != "cpu":
        graph = in_every_body(graph, with_last_writes_only)
    return with_scalar_types(settle_writes(graph))


def trace_for_all_filters(problem: Problem, kind: Kind) -> Graph:
    """Fast convolutions unroll their filters. Where dims give a filter's size, other sizes get plain sums."""
    try:
        graph = trace(problem, kind)
    except Unsupported:
        raise
    except BadInput:  # The sets of dims may have several.
        return trace(problem, kind, any_filter=True)
    found = {each.condition for each in graph.problem.constraints} - {
        each.condition for each in problem.constraints
    }
    has_pins = any(
        isinstance(each, sympy.Eq) and each.rhs.is_Integer and each.lhs.is_Symbol for each in found
    )
    if has_pins and any(isinstance(node, Convolution) for node in all_nodes(graph.nodes)):
        with contextlib.suppress(BadInput):
            general = trace(problem, kind, any_filter=True)
            wider, own = general.problem, graph.problem
            kept = {each.condition for each in wider.constraints}
            special = tuple(each for each in own.constraints if each.condition not in kept)
            if special and (wider.scalars, wider.may_be_zero) == (own.scalars, own.may_be_zero):
                return replace(graph, problem=wider, general=general, special=special)
    return graph


def _traced(problem: Problem, device: str, rounds_halves: bool, any_filter: bool) -> tuple[Graph, set[str]]:
    """The graph, and the dims and scalars that it has fixed. Each failure narrows the next attempt."""
    approach, scalars = Approach(), {scalar.name for scalar in problem.scalars}
    pins = {
        name: "the tensors are empty"
        for name, value in problem.dims.items()
        if value == 0 and problem.least(name)
    }
    pins |= {scalar.name: "" for scalar in problem.scalars if scalar.pinned}
    # Some code works only with plain numbers, or broadcasts a dim because its example is 1.
    retreats = [{name for name, value in problem.dims.items() if value == 1}, scalars, set(problem.dims)]
    while True:
        sizes = Sizes(problem, any_filter)
        for name, reason in pins.items():
            sizes.pin([name], reason)
        pinned = {*pins, *(name for name, size in sizes.dims.items() if size.constant is not None)}
        try:
            graph = _lower(
                problem, _recorded(problem, pinned, device, approach), sizes, device, rounds_halves
            )
            # A dim that must be 1 may be squeezed away, which PyTorch does only to a plain 1.
            ones = {name for name, size in sizes.dims.items() if size == 1} - pinned
            if not ones:
                return graph, pinned
            reasons = {each.condition: each.reason for each in graph.problem.constraints}
            pins |= {name: reasons.get(sympy.Eq(dim_symbol(name), 1), because(None)) for name in ones}
            approach.guards = {}
        except Again:
            pass
        except Unroll as loop:
            approach.guards = {}
            if loop.line and loop.line not in approach.peeled and loop.first_may_differ:
                approach.peeled.add(loop.line)
                continue
            if loop.line in approach.unrolled:
                approach.repeats = 0
            approach.unrolled[loop.line] = loop.reason
            approach.repeats *= loop.line is not None
        except _OpaqueScalars as opaque:
            assert set(opaque.args) <= scalars - pinned, f"unknown symbols {opaque.args}"
            pins |= dict.fromkeys(opaque.args, "")
            approach.guards = {}
        except BadInput as failure:
            retreats, approach.guards = [names for names in retreats if names - pinned], {}
            if isinstance(failure, Unsupported) and not isinstance(failure, Untraced):
                raise
            if not approach.tells_ones:
                approach.tells_ones = True
            elif approach.met_loop and approach.repeats:
                approach.repeats, approach.unrolled[None] = 0, "Python needs the items of a sequence"
            elif approach.namespaces:
                approach.namespaces = None
            elif retreats:
                pins |= dict.fromkeys(retreats[0], because(failure.line))
            else:
                raise


def _recorded(problem: Problem, pinned: set[str], device: str, approach: Approach) -> Recording:
    recording = record(problem, pinned, OPERATORS, ANY_SIZE, device, approach)
    if recording.has_users_loop:
        # Only another count shows Python's own state, such as the length of a list that a loop fills.
        longer = record(
            problem, pinned, OPERATORS, ANY_SIZE, device, replace(approach, repeats=approach.repeats + 1)
        )
        if longer.spelling() != recording.spelling():
            raise Unroll(None, "the code after it counts its iterations")
    return recording


def _lower(problem: Problem, recording: Recording, sizes: Sizes, device: str, rounds_halves: bool) -> Graph:
    guards = [
        (guard.condition.xreplace(recording.symbols), guard.reason or because(guard.line))
        for guard in recording.guards
    ]
    if opaque := {s.name for condition, _ in guards for s in condition.free_symbols} - set(problem.dims):
        raise _OpaqueScalars(*opaque)
    # Equalities first: they often settle the other guards.
    for condition, reason in sorted(guards, key=lambda guard: not isinstance(guard[0], sympy.Eq)):
        sizes.require(condition, reason)
    while True:
        try:
            # Loops and lengths rebuild their nodes, so which of those must be rounded cannot be told.
            if any(isinstance(call.operator, str) for call in recording.calls):
                made = {value for call in recording.calls for value in call.results if value}
                return Lowering(problem, recording, sizes, device, made - recording.temporaries).graph()
            unrounded = Lowering(problem, recording, sizes, device, ())
            graph = unrounded.graph()
            halves = unrounded.halves()
            exact = set(halves.values()) if rounds_halves else to_round(graph.nodes, set(halves.values()))
            exact |= dequantizing(graph.nodes) if device == "cuda" else set()
            rounded = {value for value, node in halves.items() if node in exact}
            # With only some of its steps rounded, an operator can be further off than eager's.
            rounded.update(*(steps & halves.keys() for steps in recording.half_steps if steps & rounded))
            return Lowering(problem, recording, sizes, device, rounded).graph() if rounded else graph
        except Refined:
            continue


class Lowering:
    """The `rounded` values are halves. Equal calls give one node, so that a value has one rounding."""

    def __init__(
        self, problem: Problem, recording: Recording, sizes: Sizes, device: str, rounded: Collection[Value]
    ) -> None:
        self.problem, self.recording, self.sizes, self.rounded = problem, recording, sizes, rounded
        self.device = device
        self.real = functools.cache(self._real)
        self.earlier: dict[Hashable, Call] = {}
        # Each check, with the results of its call.
        self.checks: dict[Node, list[Node]] = {}
        # By their cause, the conditions on scalars under which the reference raises.
        self.scalar_errors: dict[str, list[Node]] = collections.defaultdict(list)
        self.joined: dict[tuple[int, tuple[Node, ...]], Node] = {}
        self.padding = Padding()
        self.structure = Structure(self)
        self.inputs = {
            name: Input(self.shape(value), dtype_of(value.dtype), (), name, name in recording.written)
            for name, value in recording.arguments.items()
        }
        self.nodes: dict[Value, Node] = {
            recording.arguments[name]: node for name, node in self.inputs.items()
        }

    def forget(self, values: Iterable[Value]) -> None:
        """They were a loop's, which has ended."""
        for value in values:
            del self.nodes[value]
        self.earlier = {
            key: call for key, call in self.earlier.items() if self.nodes.keys() >= set(call.results) - {None}
        }

    def shape(self, value: Value) -> Shape:
        sizes = (self.sizes.index(size.xreplace(self.recording.symbols)) for size in value.shape)
        return tuple(self.structure.same_sizes.get(size, size) for size in sizes)

    def node(self, value: Value) -> Node:
        if value not in self.nodes:
            assert value.data is not None
            elements = value.data.flatten()
            shape, dtype = self.shape(value), dtype_of(value.dtype)
            if len(elements) == 0 or (len(elements) == 1 or (elements == elements[0]).all()):
                self.nodes[value] = g.full(shape, elements[0].item() if len(elements) else 0, dtype)
            elif len(elements) > MAX_TABLE_ELEMENTS:
                raise Unsupported(
                    f"The reference holds a constant tensor of {len(elements)} elements, too many to print.",
                    "Pass it as an argument, or register it as a buffer of the module.",
                )
            else:
                self.nodes[value] = Table(shape, g.compute_type(dtype), (), tuple(elements.tolist()))
        return self.nodes[value]

    def argument(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self.argument(item) for item in argument]
        if isinstance(argument, Value):
            return self.node(argument)
        if isinstance(argument, complex):
            raise Unsupported("Complex numbers are not covered.", "Write the two parts as real tensors.")
        if not isinstance(argument, sympy.Basic):
            return argument
        number = argument.xreplace(self.recording.symbols)
        if number.is_integer:
            size = self.sizes.index(number)
            return size if size.constant is None else size.constant
        return float(number) if number.is_Number else self.real(number)

    def _real(self, number: sympy.Expr) -> Node:
        """Python's arithmetic on float scalars and dims, in double as Python does it."""
        name = type(number).__name__
        if number.is_Number:
            return g.cast(float(number), DType.F64)
        if number.is_integer:
            try:
                return g.cast(to_index(number, self.sizes.dims | self.sizes.varying), DType.F64)
            except NotASize:
                pass
        elif number.is_Symbol:
            return Fill((), DType.F64, (), number.name)
        if name == "ToFloat":
            return self.real(number.args[0])
        if name in _FLOAT_FUNCTIONS:
            op, operands = _FLOAT_FUNCTIONS[name], list(map(self.real, number.args))
            result = functools.reduce(functools.partial(g.apply, op), operands)
            result = result if len(operands) > 1 else g.apply(op, result)
            if op in _RAISING and any(not symbol.is_integer for symbol in number.free_symbols):
                self.fail_on_scalars(leaves_finite(result), _PYTHON_RAISES)
            return result
        self.sizes.refuse_varying(number)
        names = {symbol.name for symbol in number.free_symbols}
        if names - set(self.problem.dims):
            raise _OpaqueScalars(*names - set(self.problem.dims))
        if self.sizes.pin(names, because(None)):
            raise Refined
        return g.cast(float(evaluate(number, self.problem.dims)), DType.F64)

    def call(self, call: Call) -> None:
        if isinstance(call.operator, str):
            self.structure.lower(call)
            return
        lowering = OPERATORS[call.name]
        arguments = {name: self.argument(value) for name, value in call.arguments.items()}
        results = [
            None if value is None else (self.shape(value), dtype_of(value.dtype)) for value in call.results
        ]
        types = [each.dtype for each in tree_leaves(call.arguments) if isinstance(each, Value)]
        rounds = [value in self.rounded for value in call.results]
        key = call.operator, _spelling([list(arguments.values()), types, results, rounds])
        # What as_strided reads depends on more than its operand's elements.
        same = call if "as_strided" in str(call.operator) else self.earlier.setdefault(key, call)
        if same is not call:
            pairs = zip(call.results, same.results, strict=True)
            self.nodes |= {value: self.nodes[twin] for value, twin in pairs if value and twin in self.nodes}
            return
        is_rounded = bool(results) and rounds[0] and bool(results[0] and results[0][1].is_half)
        site = Site(
            call, [result for result in results if result], self.sizes, self.device, is_rounded, self.joined
        )
        self.note_overflows(site, arguments)
        # A lowering names the schema's arguments that it reads; the first one is passed by position.
        wanted = list(inspect.signature(lowering).parameters)[2:]
        first = next(iter(arguments.values()), None)
        made = lowering(site, first, **{name: arguments[name] for name in wanted if name in arguments})
        nodes = made if isinstance(made, list | tuple) else [made]
        for value, result, node in zip(call.results, results, nodes, strict=False):
            if value is not None and result is not None and node is not None:
                self.nodes[value] = self.conform(node, *result, is_rounded=value in self.rounded)
        for each in site.checks:
            self.checks[each] = [self.nodes[value] for value in call.results if value in self.nodes]
        for name, node in site.updated.items():
            self.nodes[call.arguments[name]] = node

    def note_overflows(self, site: Site, arguments: Mapping[str, Any]) -> None:
        scalars = {
            name: arguments[name]
            for name, given in site.call.arguments.items()
            if isinstance(given, sympy.Basic) and isinstance(arguments[name], Node)
        }
        for is_bad in overflows(site.name, scalars, site.shape, site.dtype, self.device) if scalars else ():
            self.fail_on_scalars(is_bad, f"a scalar overflows {site.dtype.value}")

    def fail_on_scalars(self, is_bad: Node, cause: str) -> None:
        """The host checks them, unless a counter or a tensor has a part in them."""
        if any(varying_in(indices_of(node)) for node in topological([is_bad])):
            self.checks |= {each: [] for each in check(is_bad, cause)}
        else:
            self.scalar_errors[cause].append(is_bad)

    def conform(self, node: Node, shape: Shape, dtype: DType, is_rounded: bool) -> Node:
        """A lowering's result in the shape and type that PyTorch gives it. A half may stay unrounded."""
        if node.dtype is not dtype:
            node = g.cast(node, dtype if is_rounded or dtype.is_fp8 else g.compute_type(dtype))
        is_as_large = node.size.at(self.problem.dims) == product(shape).at(self.problem.dims)
        if varying_in([*shape, *node.shape]):
            is_as_large = node.size == product(shape)
        if node.shape != shape and is_as_large:
            return g.reshape(node, shape)
        return g.expand(node, shape)

    def halves(self) -> dict[Value, Node]:
        """The values that eager stores as halves and that are unrounded here, with what computes each."""
        return {
            value: computed_node(node)
            for value, node in self.nodes.items()
            if value.dtype in (torch.float16, torch.bfloat16) and value not in self.recording.temporaries
            if not node.dtype.is_half and not isinstance(computed_node(node), Fill | Table)
        }

    def needed_checks(self, checks: Mapping[Node, list[Node]], outputs: Collection[Node]) -> tuple[Node, ...]:
        checks = {self.padding(each): list(map(self.padding, results)) for each, results in checks.items()}
        nodes, dims = topological([*map(self.padding, self.nodes.values()), *outputs]), self.problem.dims
        skipped = [*skipped_lookups(nodes, wholly_used(nodes, outputs, dims, also_unchosen=True))]
        skipped += [
            each for node in self.padding.excesses() for each in out_of_range(g.apply("not", node), None)
        ]
        if self.device == "cpu":
            return *checks, *skipped
        # There eager divides by zero in silence, and code counts on it: `where(b != 0, a // b, 0)`.
        chosen = wholly_used(nodes, outputs, dims, also_unchosen=False)
        return *(
            each
            for each, results in checks.items()
            if chosen.issuperset(results) or getattr(each, "kind", "") == "index"
        ), *skipped

    def graph(self) -> Graph:
        for call in self.recording.calls:
            with from_line(call.line):
                try:
                    self.call(call)
                except Unsupported as refusal:
                    raise Unsupported(refusal.cause, refusal.remedy, refusal.line or call.line) from None
        returned = [tensor.name for tensor in self.problem.tensors if tensor.returned]
        values = {**self.recording.arguments, **self.recording.written}
        values |= dict(zip(returned, self.recording.returned, strict=True))
        outputs = {name: g.cast(self.node(value), dtype_of(value.dtype)) for name, value in values.items()}
        outputs = {
            name: node for name, node in outputs.items() if name in returned or node is not self.inputs[name]
        }
        for name, node in outputs.items():
            if varying_in(node.shape):
                raise Unsupported(
                    f"The shape of the result {name} depends on a tensor's values.",
                    "Write it to the start of a tensor that is large enough, and return its length too.",
                    node.line,
                )
        outputs = {name: self.padding(node) for name, node in outputs.items()}
        if not outputs:
            raise BadInput("The reference returns no tensor and writes none.", "Return its result.")
        on_host = (
            each
            for cause, conditions in self.scalar_errors.items()
            for each in check(functools.reduce(functools.partial(g.apply, "or"), conditions), cause, "scalar")
        )
        checks = (*on_host, *self.needed_checks(self.checks, outputs.values()))
        nodes = topological([*checks, *outputs.values()])
        for node in all_nodes(nodes):
            self.check_shapes(node)
        self.tie_groups(nodes)
        for size in group_sizes(nodes, self.problem.dim_sets):
            names = [atom.name for atom in size.atoms() if isinstance(atom, Dim)]
            if self.sizes.pin(names, "it gives the size of a group of quantized weights"):
                raise Refined
        read = {node.name for node in nodes if isinstance(node, Input)}
        bounds = _index_bounds(nodes)
        tensors = tuple(
            _completed(tensor, outputs.get(tensor.name), tensor.name in read, bounds.get(tensor.name))
            for tensor in self.problem.tensors
        )
        lengths = {name: to_sympy(size) for name, size in self.structure.length_bounds.items()}
        tensors = tuple(replace(tensor, length_bound=lengths.get(tensor.name)) for tensor in tensors)
        causes = dict.fromkeys(
            c.cause for c in all_nodes(nodes) if isinstance(c, Check) and c.kind != "index"
        )
        problem = replace(
            self.problem, tensors=tensors, constraints=self.sizes.stated(), value_errors=(*causes,)
        )
        return Graph(problem, outputs, checks, equal_sizes=self.sizes.equalities())

    def tie_groups(self, nodes: Sequence[Node]) -> None:
        """Keys and values are each repeated `H // their heads` times. Only as one number is that a group."""
        views = [node for node in nodes if isinstance(node, View)]
        atoms = dict.fromkeys(atom for view in views for at in view.coordinates for atom in at.atoms())
        groups: dict[tuple[Index, int], Index] = {}
        for atom in atoms if sum(isinstance(node, Matmul) for node in nodes) > 1 else ():
            if (
                isinstance(atom, Binary)
                and atom.op == "//"
                and not atom.axes
                and isinstance(atom.right.atom, Dim)
            ):
                first = groups.setdefault((atom.left, atom.right.at(self.problem.dims)), atom.right)
                if all(first.at(dims) == atom.right.at(dims) for dims in self.problem.dim_sets):
                    self.sizes.require_equal(first, atom.right, None)

    def check_shapes(self, node: Node) -> None:
        """The simplifier assumes that no dim is empty unless it always is."""
        for size in node.shape:
            if size.constant is None and size.at(self.problem.dims) == 0:
                self.sizes.constant(size, node.line)
            if size.constant is None:
                self.sizes.require_nonnegative(size - 1, "no tensor may be empty")


def _spelling(argument: Any) -> Hashable:
    """Equal only for arguments that mean the same, which 1 and 1.0, or 0.0 and -0.0, do not."""
    if isinstance(argument, list | tuple):
        return tuple(map(_spelling, argument))
    return argument if isinstance(argument, Node) else repr(argument)


def _completed(tensor: Tensor, value: Node | None, is_read: bool, bound: Index | None) -> Tensor:
    if bound is not None:
        tensor = replace(tensor, index_bound=to_sympy(bound))
    if value is None:
        return tensor if tensor.access == "in" else replace(tensor, access="inout")
    if tensor.returned:
        return replace(tensor, dtype=value.dtype, shape=tuple(map(to_sympy, value.shape)))
    return replace(tensor, access="inout" if is_read else "out")


def _index_bounds(nodes: list[Node]) -> dict[str, Index]:
    """The integer inputs whose values reach a lookup unchanged, or merely wrapped or masked."""
    bounds: dict[Node, Index] = {}

    def limit(sources: Iterable[Node], extent: Index) -> None:
        bounds.update({source: smaller(bounds.get(source, extent), extent) for source in sources})

    for node in reversed(nodes):
        for lookup, index in lookups_of(node):
            limit([index], lookup.extent)
        if isinstance(node, Grouping):
            limit(node.inputs, node.count + 1)
        if node in bounds and (isinstance(node, View) or (isinstance(node, Map) and node.op == "cast")):
            limit(node.inputs[:1], bounds[node])
        elif node in bounds and isinstance(node, Map) and node.op == "where":
            limit(node.inputs[1:], bounds[node])
    return {
        node.name: bound
        for node, bound in bounds.items()
        if isinstance(node, Input) and not isinstance(node, Alias) and node.dtype.family == "integer"
    }
