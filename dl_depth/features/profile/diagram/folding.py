"""Draws a block that repeats once, in a frame that says how often."""

from collections.abc import Hashable, Mapping
from itertools import chain, cycle, groupby
from typing import NamedTuple

from dl_depth.features.profile.cost_rows import child_of, span_name
from dl_depth.features.profile.diagram.boxes import Box, boxes_of, collapsed
from dl_depth.features.profile.report import Report

MOST_BOXES = 300
_LONGEST_PERIOD = 8
_WIDEST_UNFOLDED = 4


class Frame(NamedTuple):
    label: str
    boxes: list[Box]
    times: int = 1


class Diagram(NamedTuple):
    boxes: list[Box]
    frames: list[Frame]  # inner ones first
    left_out: int = 0


def diagram_of(report: Report, depth: int | None = None, marks: Mapping[str, str] | None = None) -> Diagram:
    """Without `depth`, modules are opened as far as the picture stays readable."""
    marks = {problem.layer: "problem" for problem in report.shapes.problems if problem.layer} | dict(marks or {})
    boxes = boxes_of(report, marks)
    deepest = max((box.module.count(".") + 2 for box in boxes), default=1)
    for level in [depth] if depth else range(deepest, 0, -1):
        diagram = _Folder(collapsed(boxes, level, report.containers), report).diagram()
        if len(diagram.boxes) <= MOST_BOXES:
            return diagram
    shown = diagram.boxes[:MOST_BOXES]
    frames = [frame for frame in diagram.frames if frame.boxes[-1] in shown]
    return Diagram(shown, frames, len(diagram.boxes) - len(shown))


class _Folder:
    def __init__(self, boxes: list[Box], report: Report) -> None:
        self._boxes = boxes
        self._blocks = report.blocks.blocks
        self._frames: list[Frame] = []
        self._drawn_as: dict[Box, Box] = {}

    def diagram(self) -> Diagram:
        shown = self._fold(self._boxes, "")
        for box in shown:
            box.inputs = list(dict.fromkeys(map(self._stand_in, box.inputs)))
        return Diagram(shown, self._frames)

    def _stand_in(self, box: Box) -> Box:
        while box in self._drawn_as:
            box = self._drawn_as[box]
        return box

    def _fold(self, boxes: list[Box], parent: str) -> list[Box]:
        groups = groupby(boxes, lambda box: child_of(box.module, parent) or box)
        children = [(path if isinstance(path, str) else "", list(run)) for path, run in groups]
        members = [own for _, own in children]
        likeness = [tuple(map(_likeness, own)) for own in members]
        shown: list[Box] = []
        at = 0
        while at < len(children):
            period, times, is_chain = _longest_repeat(members[at : at + 2 * _LONGEST_PERIOD], likeness, at)
            first, *others = ([*chain(*members[n : n + period])] for n in range(at, at + period * times, period))
            self._drawn_as.update(zip(chain(*others), cycle(first)))
            framed = len(self._frames)
            unit = children[at : at + period]
            drawn = [box for path, own in unit for box in (self._fold(own, path) if len(own) > 1 else own)]
            names = [path for path, _ in children[at : at + period * times] if path] or [parent]
            if times > 1:
                self._frames[framed:] = [frame for frame in self._frames[framed:] if frame.times > 1]
                name = "" if len(drawn) == 1 else names[0] if names[0] == names[-1] else span_name(names[0], names[-1])
                label = f"{name}  ×{times}{'' if is_chain else ' side by side'}".strip()
                self._frames.append(Frame(label, drawn, times))
            elif len(self._frames) == framed and unit[0][0] in self._blocks and any(it.kind == "merge" for it in drawn):
                self._frames.append(Frame(names[0], drawn))
            shown += drawn
            at += period * times
        return shown


def _likeness(box: Box) -> Hashable:
    """Returns what is equal for boxes that may be drawn as one.

    It is blind to how many channels come in, so that the layers of a dense block fold. It is not blind to how far
    attention reaches, which changes its cost and no shape of a block's.
    """
    if box.mark or box.kind in ("input", "output"):
        return box
    map_size = tuple((box.shape or [])[2:])
    attention_macs = sum(layer.macs for layer in box.layers if layer.kind in ("attention", "matmul"))
    if box.kind == "module":
        return tuple(box.after), len(box.layers), map_size, attention_macs, box.layers[-1].params
    return box.title, map_size, attention_macs, tuple(box.after if box.kind != "merge" else ())


def _longest_repeat(children: list[list[Box]], likeness: list[tuple[Hashable, ...]], at: int) -> tuple[int, int, bool]:
    """How many children from `at` make the repeating unit, how often it stands, and whether each feeds the next."""
    best = (1, 1, True)
    for period in range(1, len(children) // 2 + 1):
        unit, times = likeness[at : at + period], 1
        while likeness[at + times * period : at + (times + 1) * period] == unit:
            times += 1
        first = {box for members in children[:period] for box in members}
        second = {box for members in children[period : 2 * period] for box in members}
        producers = [{producer for box in boxes for producer in box.inputs} - boxes for boxes in (first, second)]
        is_chain = not producers[1].isdisjoint(first)
        is_wired_alike = producers[1] <= producers[0] | first  # self-attention and cross-attention are not
        if times > (1 if is_chain else _WIDEST_UNFOLDED) and is_wired_alike and period * times > best[0] * best[1]:
            best = (period, times, is_chain)
    return best
