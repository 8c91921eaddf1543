"""What a result looks like, before a format is chosen. Every string here is plain text, never markup."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from dl_depth.support.units import show_bytes, show_share

WRITER = "Written by dldepth"  # the mark on a file that a later result may replace
Point = tuple[float, float]
Tone = Literal["plain", "good", "warning", "bad", "faint", "heading"]


class Number(NamedTuple):
    text: str
    value: float | None  # what it sorts by
    share: float | None = None  # drawn behind it on a page


class Bar(NamedTuple):
    share: float
    width: int = 8  # in a terminal


Cell = str | Number | Bar


class Text(NamedTuple):
    text: str
    tone: Tone = "plain"


class Code(NamedTuple):
    text: str


class Histogram(NamedTuple):
    shares: dict[str, float]  # by path length

    def bins(self, most: int) -> list[tuple[int, float]]:
        """The first length and the share of each of at most `most` equal bins, none narrower than the lengths' step."""
        lengths = sorted(map(int, self.shares))
        step = math.gcd(*(length - lengths[0] for length in lengths)) or 1
        width = step * math.ceil(((lengths[-1] - lengths[0]) // step + 1) / most)
        totals = dict.fromkeys(range(lengths[0], lengths[-1] + 1, width), 0.0)
        for length, share in self.shares.items():
            totals[int(length) - (int(length) - lengths[0]) % width] += share
        return list(totals.items())


class Facts(NamedTuple):
    rows: Sequence[tuple[str, str | Text | Histogram]]


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    total: Sequence[Cell] | None = None
    title: str = ""
    tones: Sequence[Tone] = ()

    @staticmethod
    def of_columns(columns: Sequence[tuple[str, Sequence[Cell]]], title: str = "") -> "Table":
        headings, cells = zip(*columns, strict=True)
        return Table(headings, list(zip(*cells, strict=True)), title=title)

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Number) for row in self.rows)

    def has_bars(self, column: int) -> bool:
        return any(isinstance(row[column], Bar) for row in self.rows)


class Picture(NamedTuple):
    """Shown only on an HTML page."""

    title: str
    draw: Callable[[], str]  # returns SVG
    caption: str = ""


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    style: Literal["line", "dots", "bars", "guide", "area"] = "line"
    colour: int = 0
    error: float | None = None


class Chart(NamedTuple):
    """Shown on an HTML page, and drawn by --plot."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    y_is_power: bool = False  # y holds base-10 logarithms, which reach further than floats do
    caption: str = ""
    x_is_power: bool = False

    @property
    def points(self) -> list[Point]:
        return [point for series in self.series for point in series.points]


class PageOnly(NamedTuple):
    """What a terminal has no room for."""

    make: Callable[[], Table | Text]


Block = Text | Code | Facts | Table | Picture | Chart | PageOnly


class Document(NamedTuple):
    title: str
    blocks: Sequence[Block]
    records: Callable[[], list[dict[str, Any]]]  # the rows of the CSV

    @property
    def charts(self) -> list[Chart]:
        return [block for block in self.blocks if isinstance(block, Chart) and block.points]


class Detail(NamedTuple):
    """How far to open a result up."""

    layers: bool = False
    depth: int | None = None
    all: bool = False  # also the rows that only say that something is fine


class Screen(NamedTuple):
    width: int = 80
    colour: bool = False
    unicode: bool = True


def exact(count: int) -> Number:
    return Number(f"{count:,}", count)


def size(nbytes: int, share: float | None = None) -> Number:
    return Number(show_bytes(nbytes), nbytes, share)


def share_of(part: float, whole: float) -> Number:
    return Number(show_share(part, whole), part, max(min(part / (whole or 1), 1), 0))


def printable(text: str) -> str:
    """Control characters in a name could move the cursor, or start a line of their own."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def cell_text(cell: Cell) -> str:
    return "" if isinstance(cell, Bar) else printable(cell if isinstance(cell, str) else cell.text)


def sparkline(histogram: Histogram, glyphs: str = "▁▂▃▄▅▆▇█") -> str:
    lengths = sorted(map(int, histogram.shares))
    if len(lengths) == 1:
        return f"all {lengths[0]}"
    bins = histogram.bins(40)
    tallest = max(share for _, share in bins)
    bars = "".join(glyphs[round(share / tallest * (len(glyphs) - 1))] if share else " " for _, share in bins)
    return f"{lengths[0]} {bars} {lengths[-1]}"


def fact_text(value: str | Text | Histogram) -> str:
    return sparkline(value) if isinstance(value, Histogram) else printable(getattr(value, "text", str(value)))
