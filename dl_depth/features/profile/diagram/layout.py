"""Places boxes on a grid: the longest chain straight down, with branches and shortcuts in columns beside it."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.profile.diagram.boxes import Box
from dl_depth.features.profile.diagram.folding import Diagram, Frame

_TALLEST_PANEL = 12  # rows


class Panel(NamedTuple):
    """A part of a diagram that is drawn as one picture, with the place of each box."""

    boxes: list[Box]
    frames: list[Frame]
    row: dict[Box, int]
    column: dict[Box, int]
    lane: dict[Box, int]  # the column down which a box's long edges run
    successor: dict[Box, Box]  # the next box straight below


class _Track(NamedTuple):
    """What needs a column to itself over some rows: a chain of boxes, or the shortcuts from one box."""

    rows: range
    boxes: list[Box]  # none for shortcuts
    producer: Box  # whose long edges run on down it


def panels(diagram: Diagram) -> list[Panel]:
    """Lays a diagram out in panels.

    A tall diagram is cut where one tensor carries everything. Each later panel starts with that tensor's box.
    """
    if not diagram.boxes:
        return []
    index = {box: position for position, box in enumerate(diagram.boxes)}
    laid_out = []
    for first, last in itertools.pairwise(_panel_bounds(diagram, index)):
        frames = [frame for frame in diagram.frames if first < index[frame.boxes[0]] <= last]
        laid_out.append(_place(diagram.boxes[first : last + 1], frames))
    return laid_out


def _panel_bounds(diagram: Diagram, index: dict[Box, int]) -> list[int]:
    """Returns the positions of the first box, of each box where the diagram is cut, and of the last box."""
    boxes = diagram.boxes
    rows = _rows(boxes, diagram.frames)
    crossed: set[int] = set()  # the positions where a cut would go through an edge or a frame
    for box in boxes:
        for producer in box.inputs:
            crossed.update(range(index[producer] + 1, index[box]))
    for frame in diagram.frames:
        crossed.update(range(index[frame.boxes[0]], index[frame.boxes[-1]]))

    def is_short(first: int, last: int) -> bool:
        return rows[boxes[last]] - rows[boxes[first]] <= _TALLEST_PANEL

    def split(first: int, last: int) -> list[int]:
        """Returns the end of each piece. It cuts between the outermost modules, and then nearest the middle."""
        cuts = [at for at in range(first + 3, last - 4) if at not in crossed and boxes[at] in boxes[at + 1].inputs]
        if is_short(first, last) or not cuts:
            return [last]
        cut = min(cuts, key=lambda at: (_shared_levels(boxes[at], boxes[at + 1]), abs(2 * at - first - last)))
        return split(first, cut) + split(cut, last)

    bounds = [0]
    for end in split(0, len(boxes) - 1):
        if len(bounds) > 1 and is_short(bounds[-2], end):
            bounds[-1] = end  # this piece fits in the panel before it
        else:
            bounds.append(end)
    return bounds


def _shared_levels(first: Box, second: Box) -> int:
    """Returns how deep the smallest module is that holds both boxes."""
    shared = common_module([first.module, second.module])
    return shared.count(".") + 1 if shared else 0


def _rows(boxes: list[Box], frames: Sequence[Frame] = ()) -> dict[Box, int]:
    """Returns each box's row, which is just below its producers. A repeated block has its rows to itself."""
    repeated = [frame for frame in frames if frame.times > 1]
    firsts = {frame.boxes[0] for frame in repeated}
    lasts = {frame.boxes[-1] for frame in repeated}
    rows: dict[Box, int] = {}
    first_free = 0
    previous = None
    for box in boxes:
        if box in firsts or previous in lasts:
            first_free = max(rows.values(), default=-1) + 1
        rows[box] = max([first_free, *(rows[producer] + 1 for producer in box.inputs if producer in rows)])
        previous = box
    return rows


def _chains(boxes: list[Box]) -> list[list[Box]]:
    """Divides boxes into chains: the longest, then the longest of what is left, and so on."""
    chains = []
    while boxes:
        rows = _rows(boxes)
        chain = [max(boxes, key=rows.__getitem__)]
        while producers := [producer for producer in chain[-1].inputs if producer in rows]:
            chain.append(max(producers, key=rows.__getitem__))
        chains.append(chain[::-1])
        boxes = [box for box in boxes if box not in chain]
    return chains


def _place(boxes: list[Box], frames: list[Frame]) -> Panel:
    """Gives each box a row and a column, and each long edge a lane."""
    row = _rows(boxes, frames)
    readers = defaultdict(list)
    for box in boxes[1:]:
        for producer in box.inputs:
            readers[producer].append(box)
    chains = _chains(boxes)
    successor = {box: below for chain in chains for box, below in itertools.pairwise(chain)}

    def last_row_of_edges(box: Box) -> int:
        return max([row[box], *(row[reader] - 1 for reader in readers[box] if reader is not successor.get(box))])

    trunk, *branches = (
        _Track(range(row[chain[0]], last_row_of_edges(chain[-1]) + 1), chain, chain[-1]) for chain in chains
    )
    shortcuts = [_Track(range(row[box] + 1, last_row_of_edges(box) + 1), [], box) for box in successor]
    tracks = [trunk, *_shortest_first(branches), *_shortest_first(shortcuts)]

    taken: list[set[int]] = []  # the rows that are in use, by column
    column: dict[Box, int] = {}
    lane: dict[Box, int] = {}
    for track in tracks:
        if track.rows:
            lane[track.producer] = _claim_column(taken, track.rows)
            column.update(dict.fromkeys(track.boxes, lane[track.producer]))
    return Panel(boxes, frames, row, column, lane, successor)


def _shortest_first(tracks: list[_Track]) -> list[_Track]:
    return sorted(tracks, key=lambda track: len(track.rows))


def _claim_column(taken: list[set[int]], rows: range) -> int:
    """Takes these rows in the first column where they are all free, or in a new one, and returns its number."""
    for number, used in enumerate(taken):
        if used.isdisjoint(rows):
            used.update(rows)
            return number
    taken.append(set(rows))
    return len(taken) - 1
