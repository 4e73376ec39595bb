"""Scale a problem down to a memory budget without allocating it."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from kernwright.errors import BadInput
from kernwright.problem.model import Problem
from kernwright.problem.options import ProblemOptions
from kernwright.problem.readers.reference_file import ReferenceFile
from kernwright.problem.readers.workloads import with_workloads
from kernwright.problem.source.script import Script

# A constant under this is likelier a window, a stride or a group count than a size.
_SMALLEST_SETTING = 8
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


@dataclass(frozen=True)
class Fitted:
    """`options` give `problem`. Bytes count the inputs, weights, results and the largest temporary."""

    problem: Problem
    options: ProblemOptions
    changes: Mapping[str, tuple[int, int]]
    original_bytes: int
    bytes: int

    def __str__(self) -> str:
        changes = ", ".join(f"{name} {old} -> {new}" for name, (old, new) in self.changes.items())
        sizes = f"{self.original_bytes / 2**20:,.0f} MB to {self.bytes / 2**20:,.1f} MB"
        return f"Scaled from {sizes}: {changes}." if changes else "Not scaled."


def parse_bytes(text: str) -> int:
    """`256MB`, `1.5G` or a number of bytes. The units are powers of 1024."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?\s*", text.lower())
    if match is None or float(match[1]) == 0:
        raise BadInput(f"{text!r} is not an amount of memory.", "Write it like 256MB or 2GB.")
    return int(float(match[1]) * _UNITS[match[2]])


def fit(path: Path, options: ProblemOptions, limit: int) -> Fitted:
    """Halves the largest size at which the reference still runs, until the problem fits or none can shrink.

    Only the first set of dims is kept. `bytes` exceeds `limit` where sizes are written into the code.
    """
    script = Script(path)
    options = with_workloads(options, script.published) if script.published else options
    file = ReferenceFile(script, replace(options, dims=options.dims[:1]))
    best = _measured(file)
    assert best.problem.origin is not None
    dims = {name: best.problem.dims[c_name] for name, c_name in best.problem.origin.dim_names.items()}
    literals = {n: size for n, size in file.constants().items() if script.constants[n].literal is not None}
    original = {**literals, **file.asked, **dims}
    free = dims.keys() - file.fixed_sizes().keys()
    sizes, original_bytes = dict(original), best.bytes
    inert: set[tuple[str, ...]] = set()
    while best.bytes > limit:
        for names in (names for names in _moves(sizes, free) if names not in inert):
            trial = sizes | {name: _halved(sizes[name]) for name in names}
            asked = {**file.asked, **{name: size for name, size in trial.items() if size != original[name]}}
            smaller = None
            with contextlib.suppress(BadInput):
                smaller = _measured(ReferenceFile(script, replace(options, dims=(asked,))))
            if smaller is not None and 0 < smaller.bytes < best.bytes:
                best, sizes = smaller, trial
                break
            if smaller is not None:
                inert.add(names)
        else:
            break
    changes = {name: (original[name], size) for name, size in sizes.items() if size != original[name]}
    fitted = replace(best, changes=changes, original_bytes=original_bytes)
    notes = (*best.problem.assumptions, *([str(fitted)] if changes else []))
    return replace(fitted, problem=replace(best.problem, assumptions=notes))


def _moves(sizes: Mapping[str, int], free: set[str]) -> Iterator[tuple[str, ...]]:
    """Largest first; a size alone, then with those equal to it, which the code may need to stay equal."""
    movable = [n for n, size in sizes.items() if _halved(size) >= (2 if n in free else _SMALLEST_SETTING)]
    ordered = sorted(movable, key=lambda name: (-sizes[name], name not in free))
    for _, group in itertools.groupby(ordered, key=sizes.__getitem__):
        equal = tuple(group)
        yield from dict.fromkeys([*((name,) for name in equal), *itertools.combinations(equal[:4], 2), equal])
    if len(ordered) > 1:
        yield tuple(ordered)


def _halved(size: int) -> int:
    """An awkward size stays awkward."""
    return size // 2 | (size % 2 if size > 3 else 0)


def _measured(file: ReferenceFile) -> Fitted:
    """Zero bytes stand for a problem that has shrunk to an empty result."""
    problem, seen = file.read()
    inputs = sum(
        math.prod(t.shape_at(problem.dims)) * t.dtype.size for t in problem.tensors if not t.returned
    )
    results = [
        r.value.numel() * r.value.element_size() for r in seen.results if isinstance(r.value, torch.Tensor)
    ]
    total = inputs + max(sum(results), seen.largest_bytes) if all(results) else 0
    return Fitted(problem, file.options, {}, total, total)
