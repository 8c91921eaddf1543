"""Gotoh's alignment of two lists of layers: opening a gap has a cost, and extending it has none.

The table of scores has a row for each layer of the longer list, and a column for each of the shorter. A step "across"
leaves a layer of the shorter list unpaired, and a step "down" one of the longer. The table is filled a row at a time,
within a band around the diagonal.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.diff.facts import Pair, all_facts, chosen_facts, plain_settings, role_of

_UNIT = 10**9  # the score of an equal layer without weights; one with weights has three
# Each likeness that two layers of one kind share adds its part of that score.
_LIKENESSES: tuple[tuple[Callable[[Layer], Hashable], float], ...] = (
    (lambda layer: layer.kind, 0.3),
    (lambda layer: (layer.kind, layer.op, repr(plain_settings(layer).get("kernel_size"))), 0.2),
    (lambda layer: (layer.kind, repr(layer.output_shape)), 0.1),
    (chosen_facts, 0.3),
    (all_facts, 0.1),
    (role_of, 0.6),
)
_LIKENESS_SCORES = np.array([round(part * _UNIT) for _, part in _LIKENESSES])
_SAME_NAME = 1
_GAP = _UNIT * 3 // 4
_CUT_THROUGH_MODULE = 10**6  # for each level, at each end of a gap: whole modules are what gets added
_NEVER = -(2**60)
SLACK = 256  # how far the band reaches past the difference in length
_MOST_CELLS = 2 * 10**8

# For each row of the table: its first column, and the choices made in each cell, as these bits.
_Trail = list[tuple[int, bytes]]
_ENDS_ACROSS, _ENDS_DOWN, _GOES_ON_ACROSS, _GOES_ON_DOWN = 1, 2, 4, 8


def best_pairs(first: list[Layer], second: list[Layer]) -> list[Pair]:
    """Returns the alignment with the highest score, with the layers of `first` on the left of each pair."""
    if len(first) < len(second):
        return [(left, right) for right, left in best_pairs(second, first)]
    if not second:
        return [(layer, None) for layer in first]
    return _trace_back(_fill_table(first, second), first, second)


def _numbered(items: Iterable[Hashable]) -> np.ndarray:
    """Returns a number for each item, from 0, with the same number for equal items."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items])


def _cut_costs(layers: list[Layer]) -> np.ndarray:
    """Returns what it costs for a gap to start or end before each layer, and after the last."""
    shared = (common_module([layer.module, following.module]) for layer, following in itertools.pairwise(layers))
    levels = [len(path.split(".")) if path else 0 for path in shared]
    return _CUT_THROUGH_MODULE * np.array([0, *levels, 0])


class _PairScores:
    """Scores a layer of the long list against many of the short one at once."""

    def __init__(self, long: list[Layer], short: list[Layer]) -> None:
        self._long = long
        layers = long + short
        # Layers with the same facts share a code, and each code has a number for each likeness.
        self._codes = _numbered(all_facts(layer) + role_of(layer) for layer in layers)
        self._names = _numbered(layer.name for layer in layers)
        examples = dict(zip(self._codes.tolist(), layers, strict=True)).values()
        self._likenesses = np.stack([_numbered(map(likeness, examples)) for likeness, _ in _LIKENESSES], axis=1)
        # Columns are counted from 1, so these begin with an entry that is never chosen.
        self._column_codes = self._codes[len(long) - 1 :]
        self._column_names = self._names[len(long) - 1 :]

    def of(self, index: int, columns: slice) -> np.ndarray:
        """Returns the scores of pairing this layer of the long list with those of these columns."""
        is_shared = self._likenesses == self._likenesses[self._codes[index]]
        is_same_kind = is_shared[:, 0]
        weight = 3 if self._long[index].macs else 1
        by_code = np.where(is_same_kind, is_shared @ _LIKENESS_SCORES * weight, _NEVER // 2)
        return by_code[self._column_codes[columns]] + _SAME_NAME * (self._column_names[columns] == self._names[index])


def _fill_table(long: list[Layer], short: list[Layer]) -> _Trail:
    """Fills the table of scores, and returns the choice that gave each cell its score."""
    height, width = len(long), len(short)
    scores = _PairScores(long, short)
    row_cuts, column_cuts = _cut_costs(long), _cut_costs(short)
    reach = max(min(height - width + SLACK, _MOST_CELLS // height // 2), SLACK)
    best = np.full(width + 2, _NEVER)  # the best score that ends at each column; best[j + 1] is column j's
    down = np.full(width + 1, _NEVER)  # the same, inside a gap that goes down
    trail = []
    for row in range(height + 1):
        diagonal = row * width // height
        low, high = max(diagonal - reach, 0), min(diagonal + reach, width) + 1

        # From the row above: by pairing two layers, or by a gap that goes down.
        if row:
            paired = best[low:high] + scores.of(row - 1, slice(low, high))
            opened_down = best[low + 1 : high + 1] - (_GAP + row_cuts[row - 1])
            goes_on_down = down[low:high] > opened_down
            down[low:high] = np.maximum(down[low:high], opened_down)
            closed_down = down[low:high] - row_cuts[row]
        else:
            closed_down = np.full(high, _NEVER)
            goes_on_down = np.zeros(high, bool)
            paired = np.append(0, closed_down[1:])
        from_above = np.maximum(paired, closed_down)

        # From the left, by a gap that goes across. Extending one is free, so its score is a running maximum.
        opened_across = from_above - (_GAP + column_cuts[low:high])
        across = np.append(_NEVER, np.maximum.accumulate(opened_across)[:-1])
        goes_on_across = across > np.append(_NEVER, opened_across[:-1])
        across -= column_cuts[low:high]

        best[low] = _NEVER
        best[low + 1 : high + 1] = np.maximum(from_above, across)
        choices = np.array([across >= from_above, closed_down >= paired, goes_on_across, goes_on_down])
        trail.append((low, np.packbits(choices, axis=0, bitorder="little").tobytes()))
    return trail


def _trace_back(trail: _Trail, long: list[Layer], short: list[Layer]) -> list[Pair]:
    """Follows the choices back from the end. Ties go to gaps, which puts an added copy of a block last."""
    pairs: list[Pair] = []
    row, column = len(long), len(short)

    def chose(choice: int) -> bool:
        low, choices = trail[row]
        return bool(choices[column - low] & choice)

    while row or column:
        is_in_gap = column > 0 and (row == 0 or chose(_ENDS_ACROSS))
        while is_in_gap:
            is_in_gap = chose(_GOES_ON_ACROSS)
            column -= 1
            pairs.append((None, short[column]))
        if row and column and not chose(_ENDS_DOWN):
            row -= 1
            column -= 1
            pairs.append((long[row], short[column]))
            continue
        is_in_gap = row > 0
        while is_in_gap:
            is_in_gap = chose(_GOES_ON_DOWN)
            row -= 1
            pairs.append((long[row], None))
    return pairs[::-1]
