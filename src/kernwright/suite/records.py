"""One problem of a suite, and how it ended."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kernwright.machine import Environment, Kind
from kernwright.records import Derived

if TYPE_CHECKING:
    from kernwright.problem.options import ProblemOptions
    from kernwright.search.tuning import Effort
    from kernwright.targets import TargetOptions

REPORT = "suite.json"

Status = Literal["passed", "unchecked", "failed", "unsupported", "error", "crashed", "timeout"]


@dataclass(frozen=True)
class Job:
    """`folder` is its case. With `fit_bytes` the problem is scaled down to that much memory.

    If it `has_allowance`, its time limit grows with its size.
    """

    name: str
    ref: Path
    folder: Path
    options: ProblemOptions
    target: TargetOptions
    effort: Effort
    fit_bytes: int | None = None
    has_allowance: bool = True


@dataclass(frozen=True)
class Machine:
    """Where a problem was built and timed. `name` tells a cluster's devices apart, and names no host."""

    name: str
    description: str
    environment: Environment


@dataclass(frozen=True)
class Score(Derived):
    """How a problem ended. `timing_ms` is as in result.json.

    `lacked_memory` marks an end that a neighbour may have caused.
    """

    name: str
    status: Status
    message: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)
    timing_ms: Mapping[str, float | None] = field(default_factory=dict)
    spread: float | None = None
    fits_in_cache: bool | None = None
    scaled: str = ""
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    lacked_memory: bool = False

    derived = ("speedup", "speedup_vs_eager", "share_of_floor")

    @property
    def is_settled(self) -> bool:
        return self.status in ("passed", "unchecked")

    @property
    def keeps_worker(self) -> bool:
        """After any other end, the process or its device context may be unusable."""
        return self.status not in ("error", "crashed", "timeout")

    def _over_best(self, *names: str) -> float | None:
        best, others = self.timing_ms.get("best"), [ms for name in names if (ms := self.timing_ms.get(name))]
        return min(others) / best if best and others and self.status == "passed" else None

    @property
    def speedup(self) -> float | None:
        """Over the faster of the peers that were timed."""
        return self._over_best("eager", "compiled")

    @property
    def speedup_vs_eager(self) -> float | None:
        return self._over_best("eager")

    @property
    def share_of_floor(self) -> float | None:
        return self._over_best("floor")


@dataclass(frozen=True)
class Entry(Score):
    machine: Machine | None = None


@dataclass(frozen=True)
class Row(Score):
    """An entry in suite.json, which describes each machine once."""

    machine: str | None = None


@dataclass(frozen=True)
class Distribution:
    count: int
    geometric_mean: float
    median: float
    worst: float
    worst_problem: str


@dataclass(frozen=True)
class Statistics:
    """KernelBench's fast_p is the share of all problems that are right and over p times as fast as eager."""

    problems: int
    passed: int
    statuses: Mapping[str, int]
    fast_p: Mapping[str, float | None]
    speedup: Distribution | None
    share_of_floor: Distribution | None


@dataclass(frozen=True)
class SuiteResult:
    """`target`, `arch` and `environment` are those of the first problem's machine."""

    ok: bool
    target: Kind | None
    arch: str | None
    summary: Statistics
    problems: tuple[Row, ...]
    seconds: float
    environment: Environment | None
    machines: tuple[Machine, ...] = ()
