"""Turn a traced iteration into nodes of the graph around it.

What does not depend on an earlier iteration is computed for all of them at once. The rest is a `Loop`.
"""

from __future__ import annotations

import functools
from collections import Counter as Tally
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernwright.compiler.ir import build as g
from kernwright.compiler.ir.graph import (
    Check,
    Contract,
    Fill,
    Graph,
    Input,
    Iota,
    Map,
    Mask,
    Matmul,
    Node,
    Scatter,
    View,
    from_line,
    lookups_of,
    places,
    topological,
)
from kernwright.compiler.ir.index import ONE, Index, Shape, nonnegative, product
from kernwright.compiler.ir.loop import Loop, Outcome, all_nodes
from kernwright.compiler.ir.varying import Counter, Unroll, indices_of, varying_in
from kernwright.compiler.passes.forwarding import forward_writes
from kernwright.compiler.passes.rewrite import rewrite
from kernwright.compiler.passes.vectorise import Vectoriser, is_vectorisable
from kernwright.compiler.passes.writes import as_view, settle_writes, tells_apart
from kernwright.dtypes import DType
from kernwright.problem.model import Dims


@dataclass(frozen=True)
class Closed:
    """Each output of the body after the last iteration, and the checks of all iterations."""

    outputs: dict[str, Node]
    checks: tuple[Node, ...]


def counters_of(node: Node) -> set[Counter]:
    """Those that it uses itself, and that it does not count through."""
    if isinstance(node, Loop):
        return {each for inner in node.body.nodes for each in counters_of(inner)} - {node.counter}
    return {atom for atom in varying_in(indices_of(node)) if isinstance(atom, Counter)}


def downstream(nodes: Iterable[Node], sources: Collection[Node], counter: Counter | None = None) -> set[Node]:
    """The sources, the nodes that use the counter, and all that follows from them."""
    found: set[Node] = set()
    for node in nodes:
        if node in sources or not found.isdisjoint(node.inputs) or (counter and counter in counters_of(node)):
            found.add(node)
    return found


def stacked(name: str, value: Node, counter: Counter, axis: int, backwards: bool) -> Node:
    """An output of the body, to which each iteration gives its own slice."""
    whole = Input((*value.shape[:axis], counter.trips, *value.shape[axis:]), value.dtype, (), name)
    at, own = places(value.shape), counter.trips - 1 - counter.index if backwards else counter.index
    return g.scatter(whole, value, (*at[:axis], own, *at[axis:]))


def guarded(body: Graph, is_real: Node, state: Sequence[Input], counter: Counter) -> Graph:
    """Where `is_real` is false, the iteration follows no index, fails no check, and changes no state."""

    def quiet(old: Node, node: Node) -> Node:
        if isinstance(node, Loop) and any(isinstance(n, Check) or lookups_of(n) for n in all_nodes([node])):
            raise Unroll(counter.line, "a tensor gives its length")
        count = 1 if isinstance(node, Check) else len(lookups_of(node))
        if not count or old in outside:
            return node
        masked = (g.cast(g.where(is_real, each, 0), each.dtype) for each in node.inputs[-count:])
        return replace(node, inputs=(*node.inputs[:-count], *masked))

    def kept(node: Node, before: Node) -> Node:
        if node is before:
            return node
        if not isinstance(node, Scatter):
            return g.cast(g.where(is_real, node, before), node.dtype)
        mask = g.apply("and", is_real, node.inputs[2]) if node.is_masked else is_real
        base = kept(node.inputs[0], before)
        return g.scatter(
            base, node.values, node.coordinates, lookups_of(node), node.combine, mask, node.keeps_last
        )

    body = settle_writes(body)
    outside = set(body.nodes) - downstream(body.nodes, state, counter)
    body = rewrite(body, quiet)
    return replace(body, outputs=body.outputs | {s.name: kept(body.outputs[s.name], s) for s in state})


def close(body: Graph, counter: Counter, first: Mapping[str, Node], may_meet: bool) -> Closed:
    """The body's inputs with the names of its outputs are its state, and have their `first` values there.

    Unless they `may_meet`, iterations that write through indices are taken to write different places.
    """
    body, first = forward_writes(settle_writes(body), counter, first)
    body = _with_split_matmuls(body)
    unmasked = {
        n: _unmasked(node, first.get(n), counter, body.problem.dims) for n, node in body.outputs.items()
    }
    body = replace(body, outputs=unmasked)
    state = {node.name: node for node in body.nodes if isinstance(node, Input) and node.name in body.outputs}
    variant = downstream(body.nodes, state.values(), counter)
    # An output that is only written, and by each iteration elsewhere, carries nothing from one to the next.
    readers = Tally([*body.outputs.values(), *(source for node in body.nodes for source in node.inputs)])
    written = {
        name: node
        for name, node in body.outputs.items()
        if isinstance(node, Scatter) and node.inputs[0] is state.get(name)
        if readers[node] == readers[state[name]] == 1
        if node.lookups or node.combine or is_apart(node, counter, body.problem.dims)
    }
    serial: list[Node] = [node for name, node in state.items() if name not in written]
    serial += [
        node
        for node in variant
        if not isinstance(node, Input) and not is_vectorisable(node, map(variant.__contains__, node.inputs))
    ]
    in_order, at_once = downstream(body.nodes, serial), Vectoriser(counter, variant)
    first = {
        name: node
        for name, node in first.items()
        if not (name in written and _covers(written[name], counter))
    }
    outputs = {}

    def scattered(name: str) -> Node:
        node = written[name]
        if may_meet and not node.combine and not is_apart(node, counter, body.problem.dims):
            node = replace(node, keeps_last=True)
        return _scattered(node, first.get(name), at_once)

    for name, node in body.outputs.items():
        if name in written and node not in in_order:
            outputs[name] = scattered(name)
        elif node not in variant:
            outputs[name] = node
        elif node not in in_order and downstream(topological([node]), state.values()) == set():
            outputs[name] = g.reshape(g.narrow(at_once(node), 0, counter.trips - 1, ONE), node.shape)
    checks = [at_once(each) if each in variant else each for each in body.checks if each not in in_order]
    rest = replace(
        body,
        outputs={name: node for name, node in body.outputs.items() if name not in outputs},
        checks=tuple(each for each in body.checks if each in in_order),
    )
    later = {name: node for name, node in written.items() if name in rest.outputs}
    handed = _handed_on(rest, later, variant, in_order)
    if handed:
        stacks = {name: stacked(name, node, counter, 0, False) for name, node in handed.items()}
        added = {each for stack in stacks.values() for each in (stack, stack.inputs[0])}
        variant |= added
        in_order |= added
        rest = replace(rest, outputs={n: v for n, v in rest.outputs.items() if n not in later} | stacks)
    if rest.outputs or rest.checks:
        loop = _Body(counter, variant, in_order, at_once, body.problem.dims).loop(rest, first)
        outputs |= {
            name: Outcome(node.shape, node.dtype, (loop,), name) for name, node in rest.outputs.items()
        }
        checks += [loop] * bool(rest.checks)
    if handed:
        at_once.done |= {node: outputs.pop(name) for name, node in handed.items()}
        outputs |= {name: scattered(name) for name in later}
    return Closed(outputs, tuple(checks))


def _unmasked(node: Node, first: Node | None, counter: Counter, dims: Dims) -> Node:
    """Where each element is written at most once, a skipped write may as well store the first constant."""
    if not (isinstance(node, Scatter) and node.is_masked and isinstance(first, Fill)):
        return node
    state, values, mask, *_ = node.inputs
    whole = replace(node, inputs=(state, values), is_masked=False)
    if not isinstance(state, Input) or not _covers(whole, counter) or not is_apart(whole, counter, dims):
        return node
    if isinstance(values, Fill) and repr(values.value) == repr(first.value):
        return whole
    chosen = g.where(mask, values, replace(first, shape=values.shape))
    return replace(whole, inputs=(state, g.cast(chosen, node.dtype)))


def _with_split_matmuls(body: Graph) -> Graph:
    """`cat([x, h]) @ w` is two matmuls, of which the first needs no earlier iteration."""
    state = [node for node in body.nodes if isinstance(node, Input) and node.name in body.outputs]
    carried = downstream(body.nodes, state)

    def split(old: Node, node: Node) -> Node:
        if type(node) is not Matmul or node.operand_type.size < 4 or old.inputs[1] in carried:
            return node
        left, weight = node.inputs
        if not (isinstance(left, Map) and left.op == "where" and isinstance(mask := left.inputs[0], Mask)):
            return node
        cut = mask.conditions[0] + places(left.shape)[-1] + 1
        sides = [side in carried for side in old.inputs[0].inputs[1:]]
        if len(mask.conditions) > 1 or cut.axes or sum(sides) != 1:
            return node
        if not (nonnegative(cut - 1) and nonnegative(left.shape[-1] - cut - 1)):
            return node
        spans = zip(left.inputs[1:], (Index.of(0), cut), (cut, left.shape[-1] - cut), strict=True)
        return g.add(
            *(
                replace(
                    node,
                    inputs=(g.narrow(side, left.rank - 1, *span), g.narrow(weight, weight.rank - 2, *span)),
                )
                for side, *span in spans
            )
        )

    return rewrite(body, split) if any(isinstance(node, Matmul) for node in carried) else body


def _handed_on(
    body: Graph, written: Mapping[str, Node], variant: set[Node], in_order: set[Node]
) -> dict[str, Node]:
    """What the loop must store so that its `written` outputs are projected after it, in one matmul.

    Empty where there is no such matmul, or where its operands are much smaller than that.
    """
    core = set(topological([*body.checks, *(v for name, v in body.outputs.items() if name not in written)]))
    roots = [source for node in written.values() for source in node.inputs[1:]]
    used = [node for node in topological(roots, core) if node in in_order and node not in core]
    operands = [n.inputs[0] for n in used if isinstance(n, Matmul) and n.inputs[1] not in variant]
    if not operands or not all(is_vectorisable(n, map(variant.__contains__, n.inputs)) for n in used):
        return {}
    sources = dict.fromkeys([*roots, *(source for node in used for source in node.inputs)])
    handed = [node for node in sources if node in core and node in in_order]
    stored, multiplied = (sum(n.size.at(body.problem.dims) for n in nodes) for nodes in (handed, operands))
    return {f"@handed{n}": node for n, node in enumerate(handed)} if stored <= 2 * multiplied else {}


def is_apart(node: Scatter, counter: Counter, dims: Dims) -> bool:
    """Whether no two iterations write one element."""
    indices = [index.rewrite({counter: counter.axis.index}.get) for index in node.coordinates]  # type: ignore[arg-type]
    return any(counter.axis in index.axes and tells_apart(index, dims) for index in indices)


def _covers(node: Scatter, counter: Counter) -> bool:
    """Whether the iterations write every element between them."""
    return node.is_slice and node.values.size * counter.trips == node.size


def _scattered(node: Scatter, base: Node | None, at_once: Vectoriser) -> Node:
    with from_line(node.line):
        result = at_once.scatter(node, base or g.full(node.shape, 0, node.dtype))
        return result if base else as_view(result)


class _Body:
    """Cuts the iteration off from the graph around it. `given` has what crosses, as the body's inputs."""

    def __init__(
        self, counter: Counter, variant: set[Node], in_order: set[Node], at_once: Vectoriser, dims: Dims
    ) -> None:
        self.dims = dims
        self.counter, self.variant, self.in_order, self.at_once = counter, variant, in_order, at_once
        self.given: dict[Node, Input] = {}
        self.outside = functools.cache(self._outside)
        self.part = functools.cache(self._part)

    def loop(self, body: Graph, first: Mapping[str, Node]) -> Loop:
        # A matmul of every iteration's input with one weight is a single large one.
        hoisted = {
            node
            for node in self.variant - self.in_order
            if isinstance(node, Contract) and not self.variant.issuperset(node.inputs)
        }
        invariant = {node for node in body.nodes if node not in self.variant}
        new: dict[Node, Node] = {}
        for node in topological([*body.checks, *body.outputs.values()], hoisted | invariant):
            with from_line(node.line):
                if node in hoisted:
                    own = (self.counter.index, *places(node.shape))
                    new[node] = g.view(self.outside(self.at_once(node)), node.shape, own)
                elif node in self.variant:
                    new[node] = self._inside(node, new)
        outputs = {name: new[node] for name, node in body.outputs.items()}
        body = replace(body, outputs=outputs, checks=tuple(new[each] for each in body.checks))
        used = set(body.nodes)
        inputs = {own.name: node for node, own in self.given.items() if own in used}
        inputs |= {
            node.name: first[node.name]
            for node in body.nodes
            if isinstance(node, Input) and node.name in first
        }
        return Loop((), DType.I32, tuple(inputs.values()), self.counter, body, tuple(inputs))

    def _inside(self, node: Node, new: Mapping[Node, Node]) -> Node:
        is_slice = isinstance(node, View) and not node.conditions and not node.lookups
        if isinstance(node, View) and is_slice and node.inputs[0] not in self.variant:
            used = {axis for coordinate in node.coordinates for axis in coordinate.axes}
            own = tuple(
                size if at.axes & used else ONE
                for size, at in zip(node.shape, places(node.shape), strict=True)
            )
            return g.expand(self.part(node.inputs[0], own, node.coordinates), node.shape)
        return replace(node, inputs=tuple(new.get(source) or self.outside(source) for source in node.inputs))

    def _part(self, node: Node, shape: Shape, coordinates: tuple[Index, ...]) -> Node:
        """A slice of an elementwise result is computed from slices, with no pass before the loop."""
        is_once = (node.size - product(shape) * self.counter.trips).at(self.dims) >= 0
        if isinstance(node, Map) and is_once and self.counter in varying_in(coordinates):
            parts = (self.part(source, shape, coordinates) for source in node.inputs)
            return replace(node, shape=shape, inputs=tuple(parts))
        return g.view(self.outside(node), shape, coordinates)

    def _outside(self, node: Node) -> Node:
        if isinstance(node, Fill | Iota | Mask):
            return node
        if isinstance(node, View) and not node.lookups:
            return replace(node, inputs=(self.outside(node.inputs[0]),))
        return self.given.setdefault(node, Input(node.shape, node.dtype, (), f"@given{len(self.given)}"))
