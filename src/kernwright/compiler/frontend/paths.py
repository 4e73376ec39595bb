"""A loop whose body branches on a tensor's values becomes one masked loop for each path through the body.

That changes the order of the iterations, so no path may see what another did in a different iteration.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from kernwright.compiler.frontend.calls import Call, Value
from kernwright.errors import SourceLine, Unsupported

MOST_PATHS = 8
_OWN_ROW = ("select", "select_scatter")
# Stands for any path's own.
_COUNTER = sympy.Symbol("counter", integer=True)

# The dim and the index of each selection in turn.
_Row = tuple[tuple[int, sympy.Expr], ...]


def too_many_paths(line: SourceLine | None) -> Unsupported:
    return Unsupported(
        f"A tensor's values choose among more than {MOST_PATHS} paths through this loop.",
        "Write some of its branches with torch.where.",
        line,
    )


def _entangled(path: Sequence[Call]) -> Unsupported:
    return Unsupported(
        "A tensor's values choose a branch here, and one branch depends on another's iterations.",
        "Let the branches share only each iteration's own row, as in out[i] = ..., or use torch.where.",
        next(call.line for call in path if call.operator == "only_if"),
    )


def _origins(paths: Sequence[Sequence[Call]]) -> dict[Value, Value]:
    """For each version of a tensor that the loops change, the first one."""
    origins: dict[Value, Value] = {}
    for path in paths:
        begun: list[Call] = []
        for call in path:
            pairs: list[tuple[Any, Any]] = []
            if call.operator == "begin":
                begun.append(call)
                for carried, first in zip(call.results, call.arguments["first"], strict=True):
                    origin = first if isinstance(first, Value) else carried
                    if call is path[0] and origin:
                        origins.setdefault(origin, origin)
                    pairs.append((carried, origin))
            elif call.operator == "end":
                pairs = [*zip(call.arguments["following"], begun.pop().results, strict=True)]
            elif call.name == "select_scatter":
                pairs = [(call.results[0], call.arguments["self"])]
            origins |= {new: origins[old] for new, old in pairs if old in origins}
    return origins


def _last_test(path: Sequence[Call]) -> int:
    return max((place for place, call in enumerate(path) if call.operator == "only_if"), default=0)


def reads_of_first_values(paths: Sequence[Sequence[Call]]) -> dict[int, Call]:
    """Until its last test, an iteration finds a row that no other uses as it was before the loop.

    Gives the calls that read it there, by the id of the call that each replaces.
    """
    origins = _origins(paths)
    rows: dict[Value, set[_Row | None]] = defaultdict(set)
    for _, origin, row in (use for path in paths for use in _uses(path, origins)):
        rows[origin].add(row)
    own = {origin for origin, (row, *others) in rows.items() if row and len(row) == 1 and not others}
    reads = {}
    for path in paths:
        written = {value for call in path[1:] for value in call.results}
        for call in (each for each in path[: _last_test(path)] if each.name == "select"):
            if (whole := call.arguments["self"]) not in written and origins.get(whole) in own:
                reads[id(call)] = replace(call, arguments=call.arguments | {"self": origins[whole]})
    return reads


def require_own_rows(paths: Sequence[Sequence[Call]]) -> None:
    """Each path is a whole loop. What several use, an iteration may use at one row."""
    origins = _origins(paths)
    users: dict[Value, set[int]] = defaultdict(set)
    rows: dict[Value, set[_Row | None]] = defaultdict(set)
    for number, path in enumerate(paths):
        tested = _last_test(path)
        for place, origin, row in _uses(path, origins):
            # A test must not see what an earlier path has written.
            is_current = place > tested or path[place].arguments.get("self") is origin
            users[origin].add(number)
            rows[origin].add(row if is_current else None)
    if any(len(users[each]) > 1 and (len(rows[each]) > 1 or None in rows[each]) for each in users):
        raise _entangled(paths[0])


def _uses(path: Sequence[Call], origins: Mapping[Value, Value]) -> Iterator[tuple[int, Value, _Row | None]]:
    """Where in the path, of which tensor that the loops change, and of which row, or None for any."""
    counter = path[0].arguments["counter"]
    # Also their parts that no counter has picked from yet, as `out[b]` is in a loop over `t`.
    parts: dict[Any, tuple[Value, _Row]] = {value: (origin, ()) for value, origin in origins.items()}
    for place, call in enumerate(path):
        given = {} if call.operator in ("begin", "end") else dict(call.arguments)
        if call.name in _OWN_ROW and given["self"] in parts:
            whole, index = given.pop("self"), sympy.sympify(given["index"])
            origin, outer = parts[whole]
            row = (*outer, (given["dim"] % len(whole.shape), index.subs(counter, _COUNTER)))
            if call.name == "select_scatter":
                parts[call.results[0]] = origin, outer
            if index.has(counter):
                is_own = any(not free_unbacked_symbols(index + step * counter) for step in (1, -1))
                yield place, origin, row if is_own else None
            elif call.name == "select":
                parts[call.results[0]] = origin, row
            elif parts.get(given.pop("src")) != (origin, row):
                yield place, origin, None
        yield from (
            (place, parts[v][0], None) for v in tree_leaves(given) if isinstance(v, Value) and v in parts
        )


def twins_of(
    paths: Sequence[Sequence[Call]],
    repeated: Sequence[Sequence[Call]],
    is_same: Callable[[Any, Any], bool],
) -> dict[Value, Value]:
    """`repeated` is each path's body again, after all have run. Gives its values' twins in the paths.

    It differs if one path sets a Python variable that another reads.
    """
    origins = _origins(paths)
    twins: dict[Value, Value] = {}

    def first(leaf: Any) -> Any:
        return origins.get(own := twins.get(leaf, leaf), own) if isinstance(leaf, Value) else leaf

    for (_, *body, _), again in zip(paths, repeated, strict=True):
        once, twice = ([call for call in calls if call.operator != "require"] for calls in (body, again))
        if [call.operator for call in once] != [call.operator for call in twice]:
            raise _entangled(paths[0])
        for old, new in zip(once, twice, strict=True):
            ours, theirs = ([*map(first, tree_leaves(call.arguments))] for call in (old, new))
            if len(ours) != len(theirs) or not all(map(is_same, ours, theirs)):
                raise _entangled(paths[0])
            twins |= {a: b for a, b in zip(new.results, old.results, strict=True) if a and b}
    return twins
