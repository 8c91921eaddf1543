"""The block diagram as SVG, coloured by the page's style sheet."""

import itertools
from collections.abc import Mapping

from dl_depth.features.profile.diagram.boxes import Box
from dl_depth.features.profile.diagram.folding import Frame, diagram_of
from dl_depth.features.profile.diagram.layout import Panel, panels
from dl_depth.features.profile.report import Report
from dl_depth.output.formats.markup import Markup, element, label

_WIDTH, _HEIGHT, _SMALL = 138, 36, 22
_LANE, _BESIDE, _BETWEEN = 8, 10, 22
_MARGIN, _LABEL, _PADDING = 16, 20, 7
_LETTERS = 27
_LABEL_LETTERS, _LABEL_LETTER = 36, 7


def draw(report: Report, depth: int | None = None, marks: Mapping[str, str] | None = None) -> Markup:
    diagram = diagram_of(report, depth, marks)
    parts = panels(diagram)
    figures = [_Drawing(panel, number, len(parts)).svg() for number, panel in enumerate(parts, 1)]
    notes = [element("p", f"{diagram.left_out:,} later boxes are left out.")] if diagram.left_out else []
    return element("div", *figures, *notes, class_="panels")


def _fitted(text: str, letters: int) -> str:
    return text if len(text) <= letters else "…" + text[1 - letters :]


class _Drawing:
    def __init__(self, panel: Panel, number: int, count: int) -> None:
        self._panel, self._number, self._count = panel, number, count
        self._carried = panel.boxes[0] if number > 1 else None
        # A frame around rows that hold other boxes too would mislead.
        self._frames = [frame for frame in panel.frames if self._is_alone(frame)]
        columns = range(max([*panel.column.values(), *panel.lane.values()]) + 1)
        widths = [_WIDTH if column in panel.column.values() else _LANE for column in columns]
        edges = list(itertools.accumulate((width + _BESIDE for width in widths), initial=_MARGIN))
        self._x = [left + width / 2 for left, width in zip(edges, widths, strict=False)]
        longest_label = max((min(len(frame.label), _LABEL_LETTERS) for frame in self._frames), default=0)
        self._width = max(edges[-1] - _BESIDE + _MARGIN, 2 * _MARGIN + _LABEL_LETTER * longest_label)
        self._top, self._bottom, y = [], [], 8
        for row in range(max(panel.row.values()) + 1):
            y += _LABEL * sum(self._rows_of(frame)[0] == row for frame in self._frames)
            self._top.append(y)
            y += max(self._height(box) for box in panel.boxes if panel.row[box] == row)
            self._bottom.append(y)
            y += _BETWEEN + _PADDING * sum(self._rows_of(frame)[-1] == row for frame in self._frames)
        self._end = y

    def _rows_of(self, frame: Frame) -> range:
        rows = [self._panel.row[box] for box in frame.boxes]
        return range(min(rows), max(rows) + 1)

    def _is_alone(self, frame: Frame) -> bool:
        rows = self._rows_of(frame)
        return sum(row in rows for row in self._panel.row.values()) == len(frame.boxes)

    def _height(self, box: Box) -> int:
        return _SMALL if box is self._carried or box.kind in ("merge", "input", "output") else _HEIGHT

    def _middle(self, box: Box) -> tuple[float, float]:
        row = self._panel.row[box]
        return self._x[self._panel.column[box]], (self._top[row] + self._bottom[row]) / 2

    def svg(self) -> Markup:
        panel = self._panel
        frames = [self._frame(frame) for frame in reversed(self._frames)]
        parts = [rectangle for rectangle, _ in frames]
        parts += [self._edge(feeder, box) for box in panel.boxes[1:] for feeder in box.inputs if feeder in panel.row]
        height, title = self._end, f"Block diagram, part {self._number}"
        if self._number < self._count:
            (x, y), height = self._middle(panel.boxes[-1]), height + 20
            parts.append(element("path", d=f"M{x} {y}V{self._end}", class_="edge"))
            parts.append(label(f"to {self._number + 1}", x, self._end + 13, "middle faint"))
        parts += [*(name for _, name in frames), *map(self._box, panel.boxes)]
        size = {"width": self._width, "height": height, "viewBox": f"0 0 {self._width} {height}"}
        return element("svg", *parts, **size, class_="diagram", role="img", aria_label=title)

    def _frame(self, frame: Frame) -> tuple[Markup, Markup]:
        rows = self._rows_of(frame)
        inner = [self._rows_of(it) for it in self._frames[: self._frames.index(frame)] if it.boxes[0] in frame.boxes]
        top = self._top[rows[0]] - _LABEL * (1 + sum(other[0] == rows[0] for other in inner)) - 2
        bottom = self._bottom[rows[-1]] + _PADDING * (1 + sum(other[-1] == rows[-1] for other in inner))
        left, right = (5, self._width - 5) if inner else (9, self._width - 9)
        style = "frame repeated" if frame.times > 1 else "frame"
        rectangle = element("rect", x=left, y=top, width=right - left, height=bottom - top, rx=8, class_=style)
        name = _fitted(frame.label, (right - left) // _LABEL_LETTER)
        return rectangle, label(name, left + 6, top + 13, f"{style} label")

    def _edge(self, producer: Box, box: Box) -> Markup:
        panel = self._panel
        (x, y), (end_x, end_y) = self._middle(producer), self._middle(box)
        first, last = panel.row[producer], panel.row[box]
        lane = x if last == first + 1 or panel.successor.get(producer) is box else self._x[panel.lane[producer]]
        end_y -= self._height(box) / 2

        def bend(start: float, end: float, row: int) -> str:
            """Between this row and the next, clear of any frame's label."""
            high = self._bottom[row] + _PADDING * sum(self._rows_of(frame)[-1] == row for frame in self._frames)
            return f"V{high}C{start} {high + 16} {end} {high} {end} {high + 16}" if start != end else ""

        path = f"M{x} {y}{bend(x, lane, first)}{bend(lane, end_x, last - 1)}V{end_y}m-3 -5l3 5l3 -5"
        is_shortcut = last > first + 1 and panel.successor.get(producer) is not box and producer in panel.successor
        return element("path", d=path, class_="edge shortcut" if is_shortcut else "edge")

    def _box(self, box: Box) -> Markup:
        (x, y), height = self._middle(box), self._height(box)
        title, style, is_small = box.title, f"{box.kind} {box.mark or ''}", height == _SMALL
        if box is self._carried:
            title, style = f"{self._number}: {box.size}", "input"
        elif is_small:
            title = f"{title} {box.detail if box.kind == 'merge' else box.size}".strip()
        width, rounding, drop = (min(_WIDTH, 16 + 7 * len(title)), 11, 4) if is_small else (_WIDTH, 5, -3)
        outline = element("rect", x=x - width / 2, y=y - height / 2, width=width, height=height, rx=rounding)
        parts = [element("title", box.description), outline, label(_fitted(title, 21), x, y + drop, "middle")]
        parts += [] if is_small else [label(_subtitle(box), x, y + 11, "middle faint small")]
        return element("g", *parts, class_=f"box {style.strip()}")


def _subtitle(box: Box) -> str:
    grid = "×".join(map(str, (box.shape or [])[2:])) if box.kind == "convolution" else box.size.replace("x", "×")
    own_name = box.module.rpartition(".")[2]
    if box.kind in ("linear", "lookup") and not own_name.isdigit():
        grid = own_name  # q_proj says more than its shape
    both = " · ".join(filter(None, (box.detail, grid)))
    return _fitted(both if len(both) <= _LETTERS else box.detail or grid, _LETTERS)
