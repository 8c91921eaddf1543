"""Draws a block that repeats once, in a frame that says how often."""

from collections.abc import Hashable, Mapping
from itertools import cycle, groupby
from typing import NamedTuple

from dl_depth.features.profile.cost_rows import child_of, span_name
from dl_depth.features.profile.diagram.boxes import Box, boxes_of, collapse_modules
from dl_depth.features.profile.report import Report

_MOST_BOXES = 300
_LONGEST_PERIOD = 8  # children in one repeating unit
_WIDEST_UNFOLDED = 4  # branches that are alike and stand side by side


class Frame(NamedTuple):
    """A labelled outline around the boxes of a block, which stands `times` times in the model."""

    label: str
    boxes: list[Box]
    times: int = 1


class Diagram(NamedTuple):
    boxes: list[Box]
    frames: list[Frame]  # inner ones first
    left_out: int = 0  # the number of boxes at the end that there is no room for


class _Child(NamedTuple):
    """The boxes of one visit to a child module. A box that the parent makes itself stands alone, without a path."""

    path: str
    boxes: list[Box]


class _Repetition(NamedTuple):
    period: int  # how many children make the repeating unit
    times: int  # how often the unit stands
    is_chain: bool  # whether each feeds the next, or they stand side by side


def diagram_of(report: Report, depth: int | None = None, marks: Mapping[str, str] | None = None) -> Diagram:
    """Returns a report's boxes with repeats folded, and each module `depth` levels down as one box.

    Without `depth`, modules are opened as far as the picture stays readable.
    """
    problems = {problem.layer: "problem" for problem in report.shapes.problems if problem.layer}
    boxes = boxes_of(report, problems | dict(marks or {}))
    deepest = max((box.module.count(".") + 2 for box in boxes), default=1)
    levels = [depth] if depth else range(deepest, 0, -1)
    for level in levels:
        diagram = _RepeatFolder(report).diagram(collapse_modules(boxes, level, report.containers))
        if len(diagram.boxes) <= _MOST_BOXES:
            return diagram
    shown = diagram.boxes[:_MOST_BOXES]
    frames = [frame for frame in diagram.frames if frame.boxes[-1] in shown]
    return Diagram(shown, frames, len(diagram.boxes) - len(shown))


class _RepeatFolder:
    """Walks down the tree of modules, keeping the first of each run of repeats and making a frame for it."""

    def __init__(self, report: Report) -> None:
        self._blocks = report.blocks.blocks
        self._frames: list[Frame] = []
        self._drawn_as: dict[Box, Box] = {}  # for a box in a later repeat, its counterpart in the first

    def diagram(self, boxes: list[Box]) -> Diagram:
        """Folds these boxes, and rewires those that are kept so that they read only from each other."""
        shown = self._fold(boxes, "")
        for box in shown:
            box.inputs = list(dict.fromkeys(map(self._stand_in, box.inputs)))
        return Diagram(shown, self._frames)

    def _stand_in(self, box: Box) -> Box:
        """Returns the box that is drawn for this one."""
        while box in self._drawn_as:
            box = self._drawn_as[box]
        return box

    def _fold(self, boxes: list[Box], parent: str) -> list[Box]:
        """Returns those of a module's boxes that are drawn."""
        groups = groupby(boxes, lambda box: child_of(box.module, parent) or box)
        children = [_Child(key if isinstance(key, str) else "", list(run)) for key, run in groups]
        likeness = [tuple(map(_likeness, child.boxes)) for child in children]
        shown: list[Box] = []
        start = 0
        while start < len(children):
            repetition = _longest_repetition(children, likeness, start)
            end = start + repetition.period * repetition.times
            shown += self._draw_once(children[start:end], repetition, parent)
            start = end
        return shown

    def _draw_once(self, children: list[_Child], repetition: _Repetition, parent: str) -> list[Box]:
        """Returns the boxes of the first unit among these children, and frames them if they repeat or are a block."""
        unit, repeats = children[: repetition.period], children[repetition.period :]
        self._drawn_as.update(zip(_boxes_in(repeats), cycle(_boxes_in(unit))))
        first_inner = len(self._frames)
        drawn: list[Box] = []
        for child in unit:
            drawn += self._fold(child.boxes, child.path) if len(child.boxes) > 1 else child.boxes
        inner_frames = self._frames[first_inner:]
        paths = [child.path for child in children if child.path] or [parent]
        if repetition.times > 1:
            self._frames[first_inner:] = [frame for frame in inner_frames if frame.times > 1]
            self._frames.append(Frame(_repeat_label(paths, repetition, len(drawn)), drawn, repetition.times))
        elif not inner_frames and unit[0].path in self._blocks and any(box.kind == "merge" for box in drawn):
            self._frames.append(Frame(paths[0], drawn))
        return drawn


def _boxes_in(children: list[_Child]) -> list[Box]:
    return [box for child in children for box in child.boxes]


def _repeat_label(paths: list[str], repetition: _Repetition, box_count: int) -> str:
    """Returns the label of a repeat's frame, such as `layer3.1-5  ×5`. Around a single box it is the count alone."""
    count = f"×{repetition.times}" if repetition.is_chain else f"×{repetition.times} side by side"
    if box_count == 1:
        return count
    name = paths[0] if paths[0] == paths[-1] else span_name(paths[0], paths[-1])
    return f"{name}  {count}".strip()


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


def _longest_repetition(children: list[_Child], likeness: list[tuple[Hashable, ...]], start: int) -> _Repetition:
    """Returns the repetition that covers most children from `start`. If there is none, it is one child once."""
    best = _Repetition(period=1, times=1, is_chain=True)
    for period in range(1, min(_LONGEST_PERIOD, (len(children) - start) // 2) + 1):
        unit = likeness[start : start + period]
        times = 1
        while likeness[start + times * period : start + (times + 1) * period] == unit:
            times += 1
        if times == 1 or period * times <= best.period * best.times:
            continue
        first = set(_boxes_in(children[start : start + period]))
        second = set(_boxes_in(children[start + period : start + 2 * period]))
        feeding_second = _feeding(second)
        is_chain = not feeding_second.isdisjoint(first)
        is_wired_alike = feeding_second <= _feeding(first) | first  # self-attention and cross-attention are not
        if is_wired_alike and (is_chain or times > _WIDEST_UNFOLDED):
            best = _Repetition(period, times, is_chain)
    return best


def _feeding(boxes: set[Box]) -> set[Box]:
    """Returns the boxes outside this set that feed it."""
    return {producer for box in boxes for producer in box.inputs} - boxes
