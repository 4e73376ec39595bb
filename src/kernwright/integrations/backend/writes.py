"""Write into an input where it lies. AOTAutograd computes a whole new tensor, and copies that back last."""

from __future__ import annotations

from typing import cast

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from kernwright.integrations.backend.values import is_view, name_of, value_of

aten = torch.ops.aten

# Each has a twin that works in place, with an underscore after its name.
_INDEXED = frozenset(
    {"index_put", "index_copy", "index_add", "index_fill", "scatter", "scatter_add", "scatter_reduce"}
)
_SLICED = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_ONE_TO_ONE = frozenset(
    {"slice", "select", "view", "permute", "transpose", "t", "squeeze", "unsqueeze", "alias"}
)


def write_in_place(graph: Graph) -> None:
    for last in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, value = last.args[:2]
        assert isinstance(target, Node) and isinstance(value, Node)
        writes = _writes(value, target)
        if writes and _is_safe(graph, target, writes, last):
            for write in writes:
                _convert(graph, write)
            if last.args[1] is target:
                last.replace_all_uses_with(target)
                graph.erase_node(last)


def stack_in_place(graph: Graph) -> None:
    """Matmuls whose results are only stacked write their rows of the stack."""
    for stack in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts, whole = cast(list[Node], stack.args[0]), value_of(stack)
        are_own = all(part.target is aten.mm.default and len(part.users) == 1 for part in parts)
        is_static = all(isinstance(size, int) for size in whole.shape) and whole.is_contiguous()
        if not are_own or not is_static or any(stack.args[1:]) or stack.kwargs or parts != sorted({*parts}):
            continue
        if any(value_of(part).dtype != whole.dtype for part in parts):
            continue
        with graph.inserting_before(parts[0]):
            options = {"dtype": whole.dtype, "device": whole.device}
            rows, start = graph.call_function(aten.empty.memory_format, (list(whole.shape),), options), 0
            rows.meta = dict(stack.meta)
        for part in parts:
            height = value_of(part).shape[0]
            part.target, part.args, part.meta["val"] = mm_into, (rows, start, *part.args), whole
            rows, start = part, start + height
        stack.replace_all_uses_with(rows)
        graph.erase_node(stack)


def mm_into(stack: torch.Tensor, start: int, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    torch.mm(left, right, out=stack[start : start + len(left)])
    return stack


def _writes(node: Node, target: Node) -> list[Node] | None:
    """Those that lead from the target to this node, in order. None if it comes from elsewhere."""
    if node is target:
        return []
    is_write = node.target in _SLICED or name_of(node) in _INDEXED
    if not is_write and name_of(node) not in _ONE_TO_ONE:
        return None
    if (earlier := _writes(node.all_input_nodes[0], target)) is None or not is_write:
        return earlier
    within = _writes(cast(Node, node.args[1]), target) if _is_put_back(node) else None
    return list(dict.fromkeys([*earlier, *(within or ()), node]))


def _is_put_back(node: Node) -> bool:
    """Whether it puts a slice, changed or not, where that was taken from."""
    part = node.args[1] if node.target in _SLICED else None
    while isinstance(part, Node) and (part.target in _SLICED or name_of(part) in _INDEXED | _ONE_TO_ONE):
        if _spelling(part) == (_SLICED[node.target], *map(_spelling, (node.args[0], *node.args[2:]))):  # type: ignore[index]
            return True
        part = part.args[0]
    return False


def _spelling(argument: object) -> object:
    """Equal for views that are taken alike. Tracing takes each anew."""
    if isinstance(argument, list | tuple):
        return tuple(map(_spelling, argument))
    if isinstance(argument, Node) and name_of(argument) in _ONE_TO_ONE:
        return argument.target, *map(_spelling, argument.args)
    is_size = isinstance(argument, Node) and isinstance(value_of(argument), torch.SymInt)
    return str(value_of(argument)) if is_size else argument  # type: ignore[arg-type]


def _is_safe(graph: Graph, target: Node, writes: list[Node], last: Node) -> bool:
    """Whether nothing reads elements after a write has replaced them, and no result would be the input."""
    # For each node that will share the input's memory: how many writes it has seen.
    seen, done = {target: 0}, 0
    for node in graph.nodes:
        if node is last:
            continue
        shared = [source for source in node.all_input_nodes if source in seen]
        is_size = isinstance(value_of(node), torch.SymInt)
        if node in writes:
            others = [source for source in shared if source is not node.args[0]]
            is_current = seen[node.all_input_nodes[0]] == done and not others
            if not (is_current or (_is_put_back(node) and [seen[each] for each in others] == [done])):
                return False
            seen[node] = done = done + 1
        elif shared and is_view(node):
            seen[node] = seen[shared[0]]
        elif any(node.op == "output" or seen[source] < done for source in shared) and not is_size:
            return False
    return True


def _convert(graph: Graph, write: Node) -> None:
    """A copy onto itself, which then remains of each write back, returns at once."""
    target, (base, *rest) = write.target, write.args
    assert isinstance(target, OpOverload) and isinstance(base, Node)
    with graph.inserting_before(write):
        if target in _SLICED:
            part = graph.call_function(_SLICED[target], (base, *rest[1:]), write.kwargs)
            part.meta = {**write.meta, "val": _sliced(part)}
            made = graph.call_function(aten.copy_.default, (part, _source(cast(Node, rest[0]))))
            made.meta = dict(part.meta)
        else:
            twin = getattr(getattr(aten, f"{name_of(write)}_"), target._overloadname)
            made = graph.call_function(twin, write.args, write.kwargs)
            made.meta = {**write.meta, "val": value_of(base)}
    write.replace_all_uses_with(base)
    graph.erase_node(write)
    if (
        target in _SLICED
        and isinstance(rest[0], Node)
        and rest[0].target is aten.copy.default
        and not rest[0].users
    ):
        graph.erase_node(rest[0])


def _source(values: Node) -> Node:
    """Without a `copy` into a slice, which first clones all that the slice was taken from."""

    def owner(node: Node) -> Node:
        return owner(node.all_input_nodes[0]) if is_view(node) else node

    if values.target is not aten.copy.default:
        return values
    part, source = cast(tuple[Node, Node], values.args[:2])
    return values if owner(part) is owner(source) else source


def _sliced(part: Node) -> torch.Tensor:
    args, kwargs = torch.fx.map_arg((part.args, part.kwargs), value_of)
    result: torch.Tensor = part.target(*args, **kwargs)  # type: ignore[operator]
    return result
