"""Places boxes on a grid: the longest chain straight down, with branches and shortcuts in columns beside it."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.profile.diagram.boxes import Box
from dl_depth.features.profile.diagram.folding import Diagram, Frame

_TALLEST_PANEL = 12


class Panel(NamedTuple):
    boxes: list[Box]
    frames: list[Frame]
    row: dict[Box, int]
    column: dict[Box, int]
    lane: dict[Box, int]  # the column down which a box's long edges run
    successor: dict[Box, Box]  # the next box straight below


def panels(diagram: Diagram) -> list[Panel]:
    """A tall diagram is cut where one tensor carries everything. Each later panel starts with that tensor's box."""
    boxes, rows = diagram.boxes, _rows(diagram.boxes, diagram.frames)
    index = {box: at for at, box in enumerate(boxes)}
    crossed = {at for box in boxes for producer in box.inputs for at in range(index[producer] + 1, index[box])}
    crossed |= {at for frame in diagram.frames for at in range(index[frame.boxes[0]], index[frame.boxes[-1]])}

    def split(first: int, last: int) -> list[int]:
        cuts = [at for at in range(first + 3, last - 4) if at not in crossed and boxes[at] in boxes[at + 1].inputs]
        if rows[boxes[last]] - rows[boxes[first]] <= _TALLEST_PANEL or not cuts:
            return [last]
        cut = min(cuts, key=lambda at: (_shared_levels(boxes[at], boxes[at + 1]), abs(2 * at - first - last)))
        return split(first, cut) + split(cut, last)

    ends = [0]
    for end in split(0, len(boxes) - 1) if boxes else []:
        is_short = len(ends) > 1 and rows[boxes[end]] - rows[boxes[ends[-2]]] <= _TALLEST_PANEL
        ends[len(ends) - is_short :] = [end]
    return [
        _placed(boxes[first : last + 1], [frame for frame in diagram.frames if first < index[frame.boxes[0]] <= last])
        for first, last in itertools.pairwise(ends)
    ]


def _shared_levels(first: Box, second: Box) -> int:
    shared = common_module([first.module, second.module])
    return shared.count(".") + bool(shared)


def _rows(boxes: list[Box], frames: Sequence[Frame] = ()) -> dict[Box, int]:
    """Each box stands just below its producers. A repeated block has its rows to itself."""
    repeated = [frame.boxes for frame in frames if frame.times > 1]
    firsts, lasts = {own[0] for own in repeated}, {own[-1] for own in repeated}
    rows: dict[Box, int] = {}
    floor = 0
    for previous, box in zip([None, *boxes], boxes, strict=False):
        if box in firsts or previous in lasts:
            floor = max(rows.values(), default=-1) + 1
        rows[box] = max([floor, *(rows[producer] + 1 for producer in box.inputs if producer in rows)])
    return rows


def _chains(boxes: list[Box]) -> list[list[Box]]:
    """The longest chain, then the longest of what is left, and so on."""
    chains = []
    while boxes:
        rows = _rows(boxes)
        chain = [max(boxes, key=rows.__getitem__)]
        while producers := [producer for producer in chain[-1].inputs if producer in rows]:
            chain.append(max(producers, key=rows.__getitem__))
        chains.append(chain[::-1])
        boxes = [box for box in boxes if box not in chain]
    return chains


def _placed(boxes: list[Box], frames: list[Frame]) -> Panel:
    row, readers = _rows(boxes, frames), defaultdict(list)
    for box in boxes[1:]:
        for producer in box.inputs:
            readers[producer].append(box)
    chains = _chains(boxes)
    successor = {box: below for chain in chains for box, below in itertools.pairwise(chain)}

    def last_row_of_edges(box: Box) -> int:
        return max([row[box], *(row[reader] - 1 for reader in readers[box] if reader is not successor.get(box))])

    # A track is the rows that it takes, its boxes, and the box whose long edges run on down it.
    tracks = [(range(row[chain[0]], last_row_of_edges(chain[-1]) + 1), chain, chain[-1]) for chain in chains]
    shortcuts = [(range(row[box] + 1, last_row_of_edges(box) + 1), list[Box](), box) for box in successor]
    taken: list[set[int]] = []
    column, lane = {}, {}
    for rows, chain, producer in tracks[:1] + sorted(
        tracks[1:] + shortcuts, key=lambda track: (not track[1], len(track[0]))
    ):
        if not rows:
            continue
        free = next((number for number, used in enumerate(taken) if used.isdisjoint(rows)), len(taken))
        taken += [set()] if free == len(taken) else []
        taken[free].update(rows)
        column.update(dict.fromkeys(chain, free))
        lane[producer] = free
    return Panel(boxes, frames, row, column, lane, successor)
