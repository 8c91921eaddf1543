"""Gotoh's alignment of two lists of layers: opening a gap has a cost, and extending it has none.

The table of scores is filled a row at a time, within a band around the diagonal.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.diff.ordering import Pair, all_facts, own_facts, plain_settings, role_of

_UNIT = 10**9  # the score of an equal layer without weights; one with weights has three
# Each likeness that two layers of one kind share adds its part of that score.
_LIKENESSES: tuple[tuple[Callable[[Layer], Hashable], float], ...] = (
    (lambda layer: layer.kind, 0.3),
    (lambda layer: (layer.kind, layer.op, repr(plain_settings(layer).get("kernel_size"))), 0.2),
    (lambda layer: (layer.kind, repr(layer.output_shape)), 0.1),
    (own_facts, 0.3),
    (all_facts, 0.1),
    (role_of, 0.6),
)
PARTS = np.array([round(part * _UNIT) for _, part in _LIKENESSES])
GAP = _UNIT * 3 // 4
_CUT_THROUGH_MODULE = 10**6  # for each level, at each end of a gap: whole modules are what gets added
SAME_NAME = 1
NEVER = -(2**60)
SLACK = 256  # how far the band reaches past the difference in length
_MOST_CELLS = 2 * 10**8
# For each row of the table of scores: its first column, and the choices made in each cell, as these bits.
Trail = list[tuple[int, bytes]]
ENDS_ACROSS, ENDS_DOWN, GOES_ON_ACROSS, GOES_ON_DOWN = 1, 2, 4, 8


def best_pairs(long: list[Layer], short: list[Layer]) -> list[Pair]:
    if len(long) < len(short):
        return [(first, second) for second, first in best_pairs(short, long)]
    if not short:
        return [(layer, None) for layer in long]
    return _traced(_choices(long, short), long, short)


def _numbered(items: Iterable[Hashable]) -> np.ndarray:
    """From 0, with the same number for equal items."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items])


def _cuts(layers: list[Layer]) -> np.ndarray:
    """What it costs for a gap to start or end before each layer, and after the last."""
    shared = (common_module([a.module, b.module]) for a, b in itertools.pairwise(layers))
    return _CUT_THROUGH_MODULE * np.array([0, *(path.count(".") + bool(path) for path in shared), 0])


def _choices(long: list[Layer], short: list[Layer]) -> Trail:
    # Layers with the same facts share a code, and each code has a number for each likeness.
    layers, height, width = long + short, len(long), len(short)
    codes, names = _numbered(all_facts(it) + role_of(it) for it in layers), _numbered(it.name for it in layers)
    examples = dict(zip(codes.tolist(), layers, strict=True)).values()
    traits = np.stack([_numbered(map(likeness, examples)) for likeness, _ in _LIKENESSES], axis=1)

    def scores(row: int, columns: slice) -> np.ndarray:
        """Of pairing a layer of the long model with these of the short one, which are counted from 1."""
        alike = traits == traits[codes[row]]
        by_code = np.where(alike[:, 0], alike @ PARTS * (3 if long[row].macs else 1), NEVER // 2)
        return by_code[codes[height - 1 :][columns]] + SAME_NAME * (names[height - 1 :][columns] == names[row])

    reach = max(min(height - width + SLACK, _MOST_CELLS // height // 2), SLACK)
    # The best scores that end at each column: in any way, and inside a gap in the short model.
    best, down = np.full(width + 2, NEVER), np.full(width + 1, NEVER)  # best[j + 1] is column j's
    row_cuts, cuts = _cuts(long), _cuts(short)
    trail = []
    for row in range(height + 1):
        low, high = max(row * width // height - reach, 0), min(row * width // height + reach, width) + 1
        if row:
            paired = best[low:high] + scores(row - 1, slice(low, high))
            opened = best[low + 1 : high + 1] - (GAP + row_cuts[row - 1])
            goes_on_down = down[low:high] > opened
            down[low:high] = np.maximum(down[low:high], opened)
            closed = down[low:high] - row_cuts[row]
        else:
            closed, goes_on_down = np.full(high, NEVER), np.zeros(high, bool)
            paired = np.append(0, closed[1:])
        here = np.maximum(paired, closed)
        opening = here - (GAP + cuts[low:high])
        across = np.append(NEVER, np.maximum.accumulate(opening)[:-1])
        goes_on_across = across > np.append(NEVER, opening[:-1])
        across -= cuts[low:high]
        best[low], best[low + 1 : high + 1] = NEVER, np.maximum(here, across)
        choices = np.array([across >= here, closed >= paired, goes_on_across, goes_on_down])
        trail.append((low, np.packbits(choices, axis=0, bitorder="little").tobytes()))
    return trail


def _traced(trail: Trail, long: list[Layer], short: list[Layer]) -> list[Pair]:
    """Follows the choices back from the end. Ties go to gaps, which puts an added copy of a block last."""
    pairs: list[Pair] = []
    row, column = len(long), len(short)

    def chose(choice: int) -> bool:
        low, choices = trail[row]
        return bool(choices[column - low] & choice)

    while row or column:
        going = column > 0 and (not row or chose(ENDS_ACROSS))
        while going:
            going, column = chose(GOES_ON_ACROSS), column - 1
            pairs.append((None, short[column]))
        if row and column and not chose(ENDS_DOWN):
            row, column = row - 1, column - 1
            pairs.append((long[row], short[column]))
            continue
        going = row > 0
        while going:
            going, row = chose(GOES_ON_DOWN), row - 1
            pairs.append((long[row], None))
    return pairs[::-1]
