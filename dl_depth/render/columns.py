"""Columns of figures, each with one unit and one precision."""

import math
from collections.abc import Sequence

from dl_depth.render.document import Cell, Number
from dl_depth.results.metrics import Metric, Totals
from dl_depth.support.units import BYTES, PARAMS, prefix_for

_MOST_DECIMALS = 6


def decimals_for(values: Sequence[float], fewest: int) -> int:
    """Enough for two figures of the smallest.

    >>> decimals_for([25.5, 0.0617], 2), decimals_for([25.5, 0], 2)
    (3, 2)
    """
    smallest = min((abs(value) for value in values if value), default=1)
    return min(max(fewest, 1 - math.floor(math.log10(smallest))), _MOST_DECIMALS)


def metric_column(metric: Metric, totals: Sequence[Totals]) -> tuple[str, list[Cell]]:
    """The unit, and a cell without it for each model."""
    values = [getattr(own, metric.name) for own in totals]
    known = [value for value in values if value is not None]
    prefix, size = prefix_for(max(known, default=0)) if metric.unit.is_whole else ("", 1)
    if size > 1:
        decimals = decimals_for([value / size for value in known], 1 if metric.unit is BYTES else 2)
    elif all(isinstance(value, int) for value in known):
        decimals = 0
    else:
        decimals = 1 if all(round(value, 1) == round(value, 2) for value in known) else 2
    cells: list[Cell] = []
    for value, own in zip(values, totals, strict=True):
        text = metric.blank if value is None else f"{value / size:,.{decimals}f}"
        cells.append(Number(f">= {text}" if metric.is_counted and own.uncounted else text, value))
    if metric.unit is BYTES:
        return f"{prefix.replace('K', 'k')}B", cells
    return prefix.replace("G", "B") if metric.unit is PARAMS else prefix, cells
