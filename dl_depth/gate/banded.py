"""Fills a large table of scores a row at a time, within a band around the diagonal."""

import numpy as np

from dl_depth.gate.scoring import GAP, NEVER, PARTS, SAME_NAME, Scoring, Trail

_SLACK = 256
_MOST_CELLS = 2 * 10**8


def banded_trail(scoring: Scoring) -> Trail:
    rows, columns = scoring.rows, scoring.columns
    traits, parts = np.array(scoring.traits), np.array(PARTS)

    def scores(code: int) -> np.ndarray:
        """Of pairing these facts with each other set of facts."""
        alike = traits == traits[code]
        return np.where(alike[:, 0], alike @ parts * scoring.weights[code], NEVER // 2)

    height, width = len(rows.codes), len(columns.codes)
    reach = max(min(height - width + _SLACK, _MOST_CELLS // height // 2), _SLACK)
    # The best scores that end at each column: in any way, and inside a gap in the short model.
    best, down = np.full(width + 2, NEVER), np.full(width + 1, NEVER)  # best[j + 1] is column j's
    codes, names = np.append(0, columns.codes), np.append(-1, columns.names)
    cuts = np.array(columns.cuts)
    trail = []
    for row in range(height + 1):
        low, high = max(row * width // height - reach, 0), min(row * width // height + reach, width) + 1
        if row:
            paired = (
                best[low:high]
                + scores(rows.codes[row - 1])[codes[low:high]]
                + (names[low:high] == rows.names[row - 1]) * SAME_NAME
            )
            opened = best[low + 1 : high + 1] - (GAP + rows.cuts[row - 1])
            goes_on_down = down[low:high] > opened
            down[low:high] = np.maximum(down[low:high], opened)
            closed = down[low:high] - rows.cuts[row]
        else:
            paired, closed, goes_on_down = (
                np.append(0, np.full(high - 1, NEVER)),
                np.full(high, NEVER),
                np.zeros(high, bool),
            )
        here = np.maximum(paired, closed)
        opening = here - (GAP + cuts[low:high])
        across = np.append(NEVER, np.maximum.accumulate(opening)[:-1])
        goes_on_across = across > np.append(NEVER, opening[:-1])
        across -= cuts[low:high]
        best[low], best[low + 1 : high + 1] = NEVER, np.maximum(here, across)
        choices = np.array([across >= here, closed >= paired, goes_on_across, goes_on_down])
        trail.append((low, np.packbits(choices, axis=0, bitorder="little").tobytes()))
    return trail
