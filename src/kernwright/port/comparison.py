"""Compares two runs of a program: what their kernels computed, and what they printed."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kernwright.port.programs import ASCENDING, DESCENDING, RECORD, SHUFFLED
from kernwright.port.records import Step
from kernwright.targets.commands import Completed

_PRINTED_ERROR = 1e-4
_IN_ORDER = ", with the threads of both in the same order: the original's depend on that order"
_UNSTEADY = (
    "The original's results change from run to run, or with the order of threads, and the port's differ."
)
_SAME_OUTPUT = "Both end with status 0 and print the same."
_NUMBER = re.compile(r"[-+]?(?:0x[0-9a-f]+|\d+\.?\d*(?:e[-+]?\d+)?|\bnan\b|\binf\b)", re.IGNORECASE)
_TIMING = re.compile(
    r"time|elapsed|throughput|bandwidth|flop|cycles|/s(ec)?\b|[\d ][mu]?s(ec|econds)?\b", re.IGNORECASE
)
_HARDWARE = re.compile(
    r"GPU Device|capability|NVIDIA|Radeon|Instinct|\bDCU\b|Kernwright emulator|multi-?processor|\bSMs?\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class WrittenBuffer:
    """A buffer that kernels wrote. `data` is empty past the record's limit."""

    size: int
    digest: int
    data: memoryview = field(compare=False)


def results_of(run: Completed) -> list[WrittenBuffer]:
    record, position, results = memoryview(run.files.get(RECORD, b"")), 0, []
    while position + 24 <= len(record):
        size, digest, stored = struct.unpack_from("<3Q", record, position)
        results.append(WrittenBuffer(size, digest, record[position + 24 : position + 24 + stored]))
        position += 24 + stored
    return results


def compare(
    name: str,
    original: Callable[[int], Completed],
    port: Callable[[int], Completed],
    kernels_print: bool,
    has_host_threads: bool,
) -> Step:
    """Each is run by giving it an order of threads.

    Memory has no types, so buffers must be equal bit for bit: any tolerance for floats would hide a wrong
    half, byte or integer.
    """
    first = original(SHUFFLED)
    if RECORD not in first.files or RECORD not in port(SHUFFLED).files:
        if lines := _differing_lines(first.stdout, port(SHUFFLED).stdout):
            return Step(name, False, _line_message(lines[0]))
        has_output = any(map(str.strip, _lines(first.stdout)))
        return Step(name, has_output or None, f"{_SAME_OUTPUT} Device memory was not compared.")

    def results(run: Completed) -> list[WrittenBuffer]:
        found = results_of(run)
        return sorted(found, key=lambda each: (each.size, each.digest)) if has_host_threads else found

    def differences(one: Completed, other: Completed) -> dict[int | str, str]:
        wanted, got = results(one), results(other)
        if len(wanted) != len(got):
            return {"count": f"The original's kernels give {len(wanted)} results, and the port's {len(got)}."}
        pairs = enumerate(zip(wanted, got, strict=True))
        found: dict[int | str, str] = {n: _result_message(n, a, b) for n, (a, b) in pairs if a != b}
        lines = _differing_lines(one.stdout, other.stdout)
        return found | ({"lines": _line_message(lines[0])} if lines else {})

    wanted = results(first)
    if not (wanted or (kernels_print and any(map(str.strip, _lines(first.stdout))))):
        return Step(name, None, "No kernel wrote to memory, so there is nothing to compare.")
    agreement = f"The {len(wanted)} results of their kernels ({sum(r.size for r in wanted):,} bytes) agree"
    if differing := differences(first, port(SHUFFLED)):
        orders = ASCENDING, DESCENDING
        unsteady = {place for order in orders for place in differences(first, original(order))}
        if "count" not in unsteady and (steady := [differing[at] for at in differing if at not in unsteady]):
            return Step(name, False, steady[0])
        for order in orders:
            runs = original(order), port(order)
            if not any(run.status or run.timed_out for run in runs) and not differences(*runs):
                break
        else:
            return Step(name, None, f"{_UNSTEADY} {next(iter(differing.values()))}")
        sides = [results(run) for run in (port(SHUFFLED), first, *map(original, orders))]
        if any(map(_differs_where_steady, *sides)):
            return Step(name, None, f"{_UNSTEADY} So do some that no order changes in the original.")
        agreement += _IN_ORDER
    if not wanted:
        return Step(name, True, f"{_SAME_OUTPUT} Their kernels write to no memory.")
    return Step(name, True, f"{_SAME_OUTPUT} {agreement}.")


def _differs_where_steady(port: WrittenBuffer, *originals: WrittenBuffer) -> bool:
    """In a word that all of the original's runs agree on."""
    if len({len(each.data) for each in (port, *originals)}) > 1:
        return False
    got, *runs = (np.frombuffer(each.data, np.uint32, len(each.data) // 4) for each in (port, *originals))
    return bool(((np.stack(runs) == runs[0]).all(0) & (got != runs[0])).any())


def _result_message(place: int, a: WrittenBuffer, b: WrittenBuffer) -> str:
    if a.size != b.size:
        return f"Result {place + 1} has {a.size} bytes in the original, and {b.size} in the port."
    if not a.data or not b.data:
        return f"Result {place + 1} ({a.size} bytes) differs."
    start = int(np.argmax(np.frombuffer(a.data, np.uint8) != np.frombuffer(b.data, np.uint8))) // 4 * 4
    words = [bytes(result.data[start : start + 4]).ljust(4, b"\0") for result in (a, b)]
    shown = [
        f"{struct.unpack('<i', word)[0]} (as a float, {struct.unpack('<f', word)[0]:g})" for word in words
    ]
    values = f"{shown[0]} in the original, {shown[1]} in the port"
    return f"Result {place + 1} ({a.size} bytes) differs at byte {start}: {values}."


def _lines(text: str) -> list[str]:
    """Sorted, since threads print in any order, and without the lines about time or the hardware."""
    return sorted(line for line in text.splitlines() if not (_TIMING.search(line) or _HARDWARE.search(line)))


def _differing_lines(original: str, port: str) -> list[Sequence[str]]:
    wanted, got = _lines(original), _lines(port)
    length = max(len(wanted), len(got))
    pairs = zip(wanted + [""] * (length - len(wanted)), got + [""] * (length - len(got)), strict=True)
    return [pair for pair in pairs if not _same_line(*pair)]


def _same_line(a: str, b: str) -> bool:
    if a == b or _NUMBER.sub("", a) != _NUMBER.sub("", b):
        return a == b
    pairs = zip(_NUMBER.findall(a), _NUMBER.findall(b), strict=False)
    return all(
        x == y or ("." in x and "." in y and math.isclose(float(x), float(y), rel_tol=_PRINTED_ERROR))
        for x, y in pairs
    )


def _line_message(pair: Sequence[str]) -> str:
    return f"The original prints {pair[0][:120]!r} where the port prints {pair[1][:120]!r}."
