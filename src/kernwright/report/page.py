"""What a page is made of. Every string is plain text; only the template makes markup."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["good", "bad", "warn", "ours", "peer", "plain"]


@dataclass(frozen=True)
class Badge:
    text: str
    tone: Tone


@dataclass(frozen=True)
class Verbatim:
    text: str


Cell = str | Badge | Verbatim


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Heading:
    text: str
    badge: Badge | None = None


@dataclass(frozen=True)
class Missing:
    """Stands where a measurement would."""

    reason: str
    label: str = "Not measured"


@dataclass(frozen=True)
class Notes:
    lines: Sequence[str]


@dataclass(frozen=True)
class Facts:
    pairs: Sequence[tuple[str, Cell]]


@dataclass(frozen=True)
class Table:
    """The columns in `numeric` are aligned right."""

    heads: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    numeric: Sequence[int] = ()


@dataclass(frozen=True)
class Tick:
    """Positions are percentages of a chart's width or height."""

    at: float
    label: str


@dataclass(frozen=True)
class Bar:
    """`box` and `whisker` are ranges drawn over it. One that `overflows` goes on beyond the axis."""

    label: str
    figures: Sequence[str]
    tone: Tone
    span: tuple[float, float] | None
    box: tuple[float, float] | None = None
    whisker: tuple[float, float] | None = None
    overflows: bool = False
    note: str = ""
    # A heading for it and the bars after it.
    group: str = ""


@dataclass(frozen=True)
class Bars:
    """`heads` name the labels, and then each bar's figures. `rules` are lines across all bars."""

    heads: Sequence[str]
    bars: Sequence[Bar]
    ticks: Sequence[Tick]
    rules: Sequence[Tick]
    caption: str


@dataclass(frozen=True)
class Columns:
    heights: Sequence[float]
    caption: str


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    tone: Tone
    title: str
    label: str = ""
    label_y: float = 0.0


@dataclass(frozen=True)
class Roofline:
    """`roof` runs from the left or the lower edge, through the ridge, to the right edge."""

    roof: Sequence[tuple[float, float]]
    roof_labels: tuple[str, str]
    dots: Sequence[Dot]
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    axes: tuple[str, str]
    facts: Facts
    caption: str


@dataclass(frozen=True)
class Passage:
    """Lines of (style, text) pairs from line `first` on, folded away if it has a `summary`."""

    first: int
    lines: Sequence[Sequence[tuple[str, str]]]
    summary: str = ""


@dataclass(frozen=True)
class Listing:
    name: str
    role: str
    passages: Sequence[Passage]
    is_open: bool


Block = Text | Heading | Missing | Notes | Facts | Table | Bars | Columns | Roofline | Listing | Verbatim


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Figure:
    """Without a `value` it was not measured."""

    value: str | None
    label: str
    detail: str = ""


@dataclass(frozen=True)
class Verdict:
    badge: Badge
    headline: str
    detail: str = ""
    figures: Sequence[Figure] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Page:
    kind: str
    title: str
    setting: Sequence[str]
    verdict: Verdict
    sections: Sequence[Section]
    # In place of the sections that have nothing to show.
    absent: Sequence[Missing] = ()
