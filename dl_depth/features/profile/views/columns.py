"""Columns of figures, each with one unit and one precision."""

import math
from collections.abc import Sequence
from typing import Any

from dl_depth.features.profile.metrics import METRICS, Metric, Totals
from dl_depth.features.profile.views.estimates import Estimated
from dl_depth.output.document import Cell, Number
from dl_depth.support.units import BYTES, PARAMS, TIME, prefix_for

_MOST_DECIMALS = 6
_HEADINGS = {
    "params": "Params", "nominal_depth": "Nom. depth", "effective_depth": "Eff. depth", "receptive_field": "Field",
    "gradient_depth": "Grad. depth", "activation_memory": "Peak", "train_macs": "Train MACs",
    "train_memory": "Train peak", "decode_macs": "Token MACs", "train_forecast": "Step",
    "decode_forecast": "Token", "live_params": "Live params", "shortest_depth": "Shortest",
    "trainable_params": "Trainable", "elementwise": "Element-wise",
}  # fmt: skip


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
    elif metric.unit is TIME:
        decimals, prefix = decimals_for(known, 1), "ms"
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


def headed_column(name: str, totals: Sequence[Totals]) -> tuple[str, list[Cell]]:
    unit, cells = metric_column(METRICS[name], totals)
    heading = _HEADINGS.get(name, METRICS[name].label)
    with_unit = {"macs": f"{unit}-MACs", "flops": f"{unit}FLOPs"}.get(name, f"{heading} ({unit})")
    return with_unit if unit else heading, cells


def with_totals(records: list[dict[str, Any]], result: Estimated) -> list[dict[str, Any]]:
    """A CSV has only rows, so what was measured of the whole model is repeated in each, in columns named `model_*`."""
    totals: dict[str, Any] = {}
    if latency := result.latency:
        totals |= {"latency_ms": latency.median_ms, "threads": latency.threads}
    if step := result.train_step:
        totals |= {"train_macs": step.macs.total, "train_memory": step.memory.peak_bytes}
        totals |= {"measured_train_memory": step.measured.peak_bytes} if step.measured else {}
        if fit := step.fit:
            totals |= {f"largest_{fit.symbol}": fit.value} if fit.symbol else {"largest_batch": step.largest_batch}
            totals |= {"needed_bytes": fit.given.total} if fit.given else {}
    if decode := getattr(result, "decode", None):
        totals |= {"decode_macs": decode.macs, "cache_memory": decode.cache_bytes}
        totals |= {"longest_context": decode.fit.longest_context} if decode.fit else {}
    for prefix, part in (("", result), ("train_", step), ("decode_", decode)):
        if part and part.forecast:
            totals |= {f"{prefix}forecast_{key}": getattr(part.forecast, key) for key in ("ms", "low_ms", "high_ms")}
        if part and part.roofline:
            totals |= {f"{prefix}roofline_ms": part.roofline.ms, f"{prefix}fits": part.roofline.fits}
    totals |= {f"{it.tool}_{it.metric}": it.theirs for it in getattr(result, "verification", None) or ()}
    named = {f"model_{name}": value for name, value in totals.items()}
    return [record | named for record in records] if named else records
