"""Read a PyTorch profiler trace: what ran, for how long, and on behalf of which operator."""

from __future__ import annotations

import bisect
import gzip
import io
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kernwright.errors import BadInput
from kernwright.files import parse_json, read_bytes
from kernwright.problem.options import did_you_mean

_MOST_BYTES = 1 << 29
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHERS = ("cuda_runtime", "cuda_driver")
_OPERATOR, _LABEL = "cpu_op", "user_annotation"
_PYTHON = "python_function"
# A module's range, which the profiler records with `with_stack=True`.
_MOE_BLOCK = re.compile(r"nn\.Module: \w*(moe|sparse)\w*_\d+|nn\.Module: GptOssMLP_\d+", re.IGNORECASE)
_OTHER_MODULES = re.compile(r"Model|LM|Layer|Attention|Norm|Embedding|Router|Gate|Experts|(?<!Oss)MLP")
_STEP = re.compile(r"ProfilerStep#\d+")
_BACKWARD = "autograd::engine::evaluate_function"
_HOW_TO_RECORD = "Write one with torch.profiler.profile(...) and export_chrome_trace()."


@dataclass(frozen=True)
class Item:
    """A kernel, or on a CPU an outermost operator. Times are in microseconds.

    `operators` and `labels` (of record_function) are those around its launch, innermost first. Autograd's
    `sequences` are shared by a forward operator and its backward.
    """

    name: str
    start: float
    duration: float
    call: int
    operators: tuple[str, ...] = ()
    operator_starts: tuple[float, ...] = ()
    labels: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    sequences: tuple[int, ...] = ()
    is_backward: bool = False


@dataclass(frozen=True)
class Trace:
    """`arch` is that of the GPU, if the trace names it."""

    items: tuple[Item, ...]
    calls: int
    is_gpu: bool
    device: str = ""
    arch: str = ""

    @property
    def idle_us(self) -> float:
        """When nothing ran, between the first and the last item of each call."""
        idle, ends = 0.0, dict[int, float]()
        for item in self.items:
            end = ends.get(item.call, item.start)
            idle += max(item.start - end, 0)
            ends[item.call] = max(end, item.start + item.duration)
        return idle


@dataclass(eq=False)
class _Event:
    name: str
    category: str
    start: float
    end: float
    thread: str
    arguments: Mapping[str, Any]
    around: tuple[_Event, ...] = field(default=(), repr=False)
    inside: list[_Event] = field(default_factory=list, repr=False)


def read_trace(path: Path, within: str | None = None) -> Trace:
    """Each range labelled `within`, or else each MoE module or profiler step, is one call of the layer."""
    document = _document(path)
    listed = document.get("traceEvents") if isinstance(document, dict) else document
    if not isinstance(listed, list):
        raise BadInput(f"{path} is not a profiler trace.", _HOW_TO_RECORD)
    events = sorted(_events(listed), key=lambda event: (event.start, -event.end))
    on_host = [event for event in events if event.category not in _ON_DEVICE]
    _nest(on_host)
    calls = _calls(on_host, within, path)
    kernels = [event for event in events if event.category in _ON_DEVICE]
    if not kernels and any(event.category in _LAUNCHERS and "Launch" in event.name for event in on_host):
        raise BadInput(f"{path} has launches but no kernels.", "Record with ProfilerActivity.CUDA as well.")
    _trim_overlaps(kernels)
    pairs = _with_launchers(kernels, on_host) if kernels else ((e, e) for e in _cpu_work(on_host))
    items, starts = [], [call.start for call in calls]
    for event, launcher in pairs:
        call = bisect.bisect_right(starts, launcher.start) - 1
        is_stray = within is not None and launcher.category == "gpu_memset"  # such as a flush of the cache
        if not calls or (call >= 0 and launcher.start <= calls[call].end and not is_stray):
            items.append(_item(event, launcher, call))
    if not any(item.duration for item in items):
        raise BadInput(
            f"{path} holds no kernels or operators{f' in {within}' if within else ''}.", _HOW_TO_RECORD
        )
    trace = Trace(tuple(items), len({item.call for item in items}), bool(kernels))
    return replace(trace, **_gpu(document, kernels[0])) if kernels else trace


def _document(path: Path) -> Any:
    data = read_bytes(path, _MOST_BYTES)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise BadInput(f"{path} is a damaged gzip file.", "Copy or record it again.") from None
        if len(data) > _MOST_BYTES:
            raise BadInput(f"{path} unpacks to more than {_MOST_BYTES >> 20} MB.", "Record fewer steps.")
    return parse_json(data, str(path))


def _events(listed: Iterable[Any]) -> Iterator[_Event]:
    for entry in listed:
        if not isinstance(entry, dict) or entry.get("ph") != "X":
            continue
        category, start, duration = str(entry.get("cat")).lower(), entry.get("ts"), entry.get("dur")
        if category == _PYTHON and _is_block(str(entry.get("name"))):
            category = _LABEL
        if category not in (*_ON_DEVICE, *_LAUNCHERS, _OPERATOR, _LABEL):
            continue
        if isinstance(start, int | float) and isinstance(duration, int | float) and 0 <= duration < math.inf:
            arguments = entry["args"] if isinstance(entry.get("args"), dict) else {}
            thread = f"{entry.get('pid')}/{entry.get('tid')}"
            yield _Event(str(entry.get("name")), category, start, start + duration, thread, arguments)


def _is_block(name: str) -> bool:
    return bool(_MOE_BLOCK.fullmatch(name)) and not _OTHER_MODULES.search(name.partition(" ")[2])


def _nest(events: Sequence[_Event]) -> None:
    open_events: dict[str, list[_Event]] = defaultdict(list)
    for event in events:
        stack = open_events[event.thread]
        # By the middle, since rounding can push an event's end past its parent's.
        while stack and stack[-1].end <= (event.start + event.end) / 2:
            stack.pop()
        event.around = tuple(reversed(stack))
        for outer in stack:
            outer.inside.append(event)
        stack.append(event)


def _calls(events: Sequence[_Event], within: str | None, path: Path) -> list[_Event]:
    if within is None:
        blocks = [e for e in events if _is_block(e.name) and not any(_is_block(o.name) for o in e.around)]
        return blocks or [event for event in events if _STEP.fullmatch(event.name)]
    if calls := [event for event in events if event.name == within]:
        return calls
    labels = {event.name for event in events if event.category == _LABEL}
    raise BadInput(
        f"{path} has no range named {within!r}.{did_you_mean(within, labels)}",
        f"Put the layer under torch.profiler.record_function({within!r}).",
    )


def _with_launchers(kernels: Iterable[_Event], on_host: Sequence[_Event]) -> Iterator[tuple[_Event, _Event]]:
    """A kernel whose launch is not in the trace stands for itself."""
    launches = {str(e.arguments.get("correlation")): e for e in on_host if e.category in _LAUNCHERS}
    operators = {str(e.arguments.get("External id")): e for e in on_host if e.category not in _LAUNCHERS}
    for kernel in kernels:
        launch = launches.get(str(kernel.arguments.get("correlation", "")))
        operator = operators.get(str(kernel.arguments.get("External id", "")))
        # The tracer may number a launch's thread differently from its operator's.
        yield kernel, launch if launch and launch.around else operator or launch or kernel


def _trim_overlaps(kernels: Iterable[_Event]) -> None:
    """A dependent launch starts while the kernel before it in the stream runs, and waits for it."""
    ends: dict[str, float] = {}
    for kernel in kernels:
        kernel.start = min(max(kernel.start, ends.get(kernel.thread, kernel.start)), kernel.end)
        ends[kernel.thread] = max(kernel.end, ends.get(kernel.thread, kernel.end))


def _cpu_work(events: Sequence[_Event]) -> Iterator[_Event]:
    """The outermost operators, and labels around native code that the profiler does not see.

    A custom operator that spends its time in other operators only holds them.
    """
    own, inner = defaultdict[str, float](float), defaultdict[str, float](float)
    for event in (event for event in events if event.category == _OPERATOR):
        own[event.name] += event.end - event.start
        if outer := next((outer for outer in event.around if outer.category == _OPERATOR), None):
            inner[outer.name] += event.end - event.start
    holders = {
        name for name in own if 2 * inner[name] > own[name] and not name.startswith(("aten::", _BACKWARD))
    }
    for event in events:
        if any(outer.category == _OPERATOR and outer.name not in holders for outer in event.around):
            continue
        is_bare_label = event.category == _LABEL and not event.inside and not _STEP.fullmatch(event.name)
        if is_bare_label or (event.category == _OPERATOR and event.name not in holders):
            yield event


def _item(event: _Event, launcher: _Event, call: int) -> Item:
    chain = (launcher, *launcher.around)
    operators = [link for link in chain if link.category == _OPERATOR]
    dims: object = next(
        (op.arguments["Input Dims"] for op in operators if op.arguments.get("Input Dims")), []
    )
    shapes = (shape for shape in dims if isinstance(shape, list)) if isinstance(dims, list) else ()
    numbers = (op.arguments.get("Sequence number") for op in (*event.inside, *operators))
    return Item(
        event.name,
        event.start,
        event.end - event.start,
        call,
        operators=tuple(op.name for op in operators),
        operator_starts=tuple(op.start for op in operators),
        labels=tuple(link.name for link in chain if link.category == _LABEL),
        shapes=tuple(tuple(shape) for shape in shapes if all(isinstance(size, int) for size in shape)),
        sequences=tuple(number for number in numbers if isinstance(number, int)),
        is_backward=any(op.name.startswith(_BACKWARD) for op in operators),
    )


def _gpu(document: Any, kernel: _Event) -> dict[str, Any]:
    devices = document.get("deviceProperties") if isinstance(document, dict) else None
    for device in devices if isinstance(devices, list) else ():
        if isinstance(device, dict) and device.get("id") == kernel.arguments.get("device", 0):
            arch = f"sm_{device.get('computeMajor')}{device.get('computeMinor')}"
            is_nvidia = device.get("warpSize", 32) == 32 and re.fullmatch(r"sm_[1-9]\d{1,2}", arch)
            return {"device": str(device.get("name", "")), "arch": arch if is_nvidia else ""}
    return {}
