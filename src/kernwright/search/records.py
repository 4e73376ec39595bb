"""What a search and its ablations found."""

from __future__ import annotations

from dataclasses import dataclass, field

from kernwright.errors import SourceLine
from kernwright.judge.records import Work


@dataclass(frozen=True)
class Ablation:
    """`slowdown` is the time without the method over the time with it. A wrong variant has none."""

    knob: str
    meaning: str
    slowdown: float | None
    note: str = ""


@dataclass(frozen=True)
class Promotion:
    change: str
    speedup: float


@dataclass(frozen=True)
class Rejection:
    change: str
    reason: str


@dataclass
class SearchLog:
    tried: int = 0
    duplicates: int = 0
    seconds: float = 0.0
    # Every neighbour of the champion has been tried.
    converged: bool = False
    promotions: list[Promotion] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)


@dataclass(frozen=True)
class KernelStep:
    """One kernel, or the several of a loop on the host. `work` counts the FLOPs of matmuls only."""

    names: tuple[str, ...]
    lines: tuple[SourceLine, ...]
    work: Work
    ms: float | None
