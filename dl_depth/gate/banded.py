"""Sequence alignment of two lists of layers, with a cost for opening a gap, within a band around the diagonal."""

import itertools
import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from dl_depth.analysis.layers import Layer
from dl_depth.gate.ordering import Pair, all_facts, own_facts, plain_settings
from dl_depth.graph import common_module


def _role(layer: Layer) -> str:
    """Its path without the numbers of blocks, which shift. This tells apart layers that are alike by chance."""
    return re.sub(r"[0-9]+(?=\.)|(?<![^.])[0-9]+$", "", layer.module)


_UNIT = 10**9  # the score of an equal layer without weights; one with weights has three
# Each likeness that two layers of one kind share adds its part of that score.
_LIKENESSES: tuple[tuple[Callable[[Layer], Hashable], float], ...] = (
    (lambda layer: layer.kind, 0.3),
    (lambda layer: (layer.kind, layer.op, repr(plain_settings(layer).get("kernel_size"))), 0.2),
    (lambda layer: (layer.kind, repr(layer.output_shape)), 0.1),
    (own_facts, 0.3),
    (all_facts, 0.1),
    (_role, 0.6),
)
_GAP = _UNIT * 3 // 4
_CUT_THROUGH_MODULE = 10**6  # for each level, at each end of a gap: whole modules are what gets added
_SAME_NAME = 1
_NEVER = -(2**60)
_SLACK = 256
_MOST_CELLS = 2 * 10**8


class _Side(NamedTuple):
    codes: np.ndarray  # for each layer, the number of its facts
    names: np.ndarray
    cuts: np.ndarray  # what it costs for a gap to start or end before each layer, and after the last


def _encode(long: list[Layer], short: list[Layer]) -> tuple[_Side, _Side, Callable[[int], np.ndarray]]:
    numbers: dict[Hashable, int] = {}
    examples: dict[str, tuple[int, Layer]] = {}

    def side(layers: list[Layer]) -> _Side:
        codes = [examples.setdefault(all_facts(layer) + _role(layer), (len(examples), layer))[0] for layer in layers]
        shared = (common_module([a.module, b.module]) for a, b in itertools.pairwise(layers))
        cuts = [0, *(_CUT_THROUGH_MODULE * (path.count(".") + bool(path)) for path in shared), 0][: len(layers) + 1]
        return _Side(
            np.array(codes, int),
            np.array([numbers.setdefault(layer.name, len(numbers)) for layer in layers], int),
            np.array(cuts),
        )

    first, second = side(long), side(short)
    layers = [layer for _, layer in examples.values()]
    traits = np.array(
        [[numbers.setdefault(trait(layer), len(numbers)) for trait, _ in _LIKENESSES] for layer in layers]
    )
    parts = np.array([round(part * _UNIT) for _, part in _LIKENESSES])

    def scores(code: int) -> np.ndarray:
        """Of pairing these facts with each other set of facts."""
        alike = traits == traits[code]
        return np.where(alike[:, 0], alike @ parts * (3 if layers[code].macs else 1), _NEVER // 2)

    return first, second, scores


def best_pairs(long: list[Layer], short: list[Layer]) -> list[Pair]:
    if len(long) < len(short):
        return [(first, second) for second, first in best_pairs(short, long)]
    if not short:
        return [(layer, None) for layer in long]
    rows, columns, scores = _encode(long, short)
    height, width = len(long), len(short)
    reach = max(min(height - width + _SLACK, _MOST_CELLS // height // 2), _SLACK)
    # The best scores that end at each column: in any way, and inside a gap in the short model.
    best, down = np.full(width + 2, _NEVER), np.full(width + 1, _NEVER)  # best[j + 1] is column j's
    codes, names = np.append(0, columns.codes), np.append(-1, columns.names)
    trail = []
    for row in range(height + 1):
        low, high = max(row * width // height - reach, 0), min(row * width // height + reach, width) + 1
        if row:
            paired = (
                best[low:high]
                + scores(rows.codes[row - 1])[codes[low:high]]
                + (names[low:high] == rows.names[row - 1]) * _SAME_NAME
            )
            opened = best[low + 1 : high + 1] - (_GAP + rows.cuts[row - 1])
            goes_on_down = down[low:high] > opened
            down[low:high] = np.maximum(down[low:high], opened)
            closed = down[low:high] - rows.cuts[row]
        else:
            paired, closed, goes_on_down = (
                np.append(0, np.full(high - 1, _NEVER)),
                np.full(high, _NEVER),
                np.zeros(high, bool),
            )
        here = np.maximum(paired, closed)
        opening = here - (_GAP + columns.cuts[low:high])
        across = np.append(_NEVER, np.maximum.accumulate(opening)[:-1])
        goes_on_across = across > np.append(_NEVER, opening[:-1])
        across -= columns.cuts[low:high]
        best[low], best[low + 1 : high + 1] = _NEVER, np.maximum(here, across)
        choices = np.array([across >= here, closed >= paired, goes_on_across, goes_on_down])
        trail.append((low, np.packbits(choices, axis=0, bitorder="little")[0]))
    return _traced(trail, long, short)


_ENDS_ACROSS, _ENDS_DOWN, _GOES_ON_ACROSS, _GOES_ON_DOWN = 1, 2, 4, 8


def _traced(trail: list[tuple[int, np.ndarray]], long: list[Layer], short: list[Layer]) -> list[Pair]:
    """Follows the choices back from the end. Ties go to gaps, which puts an added copy of a block last."""
    pairs: list[Pair] = []
    row, column = len(long), len(short)

    def chose(choice: int) -> bool:
        low, choices = trail[row]
        return bool(choices[column - low] & choice)

    while row or column:
        going = column > 0 and (not row or chose(_ENDS_ACROSS))
        while going:
            going, column = chose(_GOES_ON_ACROSS), column - 1
            pairs.append((None, short[column]))
        if row and column and not chose(_ENDS_DOWN):
            row, column = row - 1, column - 1
            pairs.append((long[row], short[column]))
            continue
        going = row > 0
        while going:
            going, row = chose(_GOES_ON_DOWN), row - 1
            pairs.append((long[row], None))
    return pairs[::-1]
