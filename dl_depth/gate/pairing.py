"""Sequence alignment of two lists of layers, with a cost for opening a gap."""

import functools
import itertools
import operator

from dl_depth.analysis.layers import Layer
from dl_depth.gate.ordering import Pair
from dl_depth.gate.scoring import (
    ENDS_ACROSS,
    ENDS_DOWN,
    GAP,
    GOES_ON_ACROSS,
    GOES_ON_DOWN,
    NEVER,
    PARTS,
    SAME_NAME,
    Scoring,
    Trail,
    scoring_of,
)

_FEW_CELLS = 256**2  # filled one by one in less time than numpy takes to import


def best_pairs(long: list[Layer], short: list[Layer]) -> list[Pair]:
    if len(long) < len(short):
        return [(first, second) for second, first in best_pairs(short, long)]
    if not short:
        return [(layer, None) for layer in long]
    scoring = scoring_of(long, short)
    if len(long) * len(short) <= _FEW_CELLS:
        return _traced(_whole_trail(scoring), long, short)
    from dl_depth.gate.banded import banded_trail

    return _traced(banded_trail(scoring), long, short)


def _whole_trail(scoring: Scoring) -> Trail:
    rows, columns = scoring.rows, scoring.columns

    @functools.cache
    def score(first: int, second: int) -> int:
        alike = list(map(operator.eq, scoring.traits[first], scoring.traits[second]))
        return sum(itertools.compress(PARTS, alike)) * scoring.weights[first] if alike[0] else NEVER // 2

    # The best scores that end at each column: in any way, and inside a gap in the short model.
    best, down = [NEVER] * len(columns.cuts), [NEVER] * len(columns.cuts)
    trail = []
    for row, row_cut in enumerate(rows.cuts):
        paired = [NEVER if row else 0] + [
            before + score(rows.codes[row - 1], code) + (name == rows.names[row - 1]) * SAME_NAME if row else NEVER
            for before, code, name in zip(best, columns.codes, columns.names, strict=False)
        ]
        choices, across, opened_across, opening_down = bytearray(), NEVER, NEVER, GAP + rows.cuts[row - 1]
        for column, (here, cut) in enumerate(zip(paired, columns.cuts, strict=True)):
            choice = 0
            if down[column] > best[column] - opening_down:
                choice |= GOES_ON_DOWN
            else:
                down[column] = best[column] - opening_down
            if down[column] - row_cut >= here:
                here, choice = down[column] - row_cut, choice | ENDS_DOWN
            if across > opened_across:
                choice |= GOES_ON_ACROSS
            else:
                across = opened_across
            opened_across = here - GAP - cut
            if across - cut >= here:
                here, choice = across - cut, choice | ENDS_ACROSS
            best[column] = here
            choices.append(choice)
        trail.append((0, bytes(choices)))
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
