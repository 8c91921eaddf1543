"""What a gate knows of a model: its totals, and its layers with their edges."""

from dataclasses import dataclass
from typing import NamedTuple

from dl_depth.analysis.layers import Layer
from dl_depth.report import Report
from dl_depth.shapes import Input
from dl_depth.units import show_bytes, show_count, show_depth

METRICS = ("params", "macs", "nominal_depth", "effective_depth", "activation_memory", "gradient_depth")


@dataclass(frozen=True)
class Totals:
    """One field for each metric. With anything `uncounted`, `macs` is a lower bound."""

    params: int
    macs: int
    uncounted: list[str]
    nominal_depth: int | None
    effective_depth: float | None
    activation_memory: int
    gradient_depth: float | None = None


class Architecture(NamedTuple):
    name: str
    inputs: list[Input]
    totals: Totals
    layers: list[Layer]
    outputs: list[str]


def totals_of(report: Report) -> Totals:
    return Totals(
        report.params.total,
        report.macs.total,
        report.macs.uncounted,
        report.depth.nominal,
        report.depth.effective,
        report.memory.peak_activation_bytes,
        report.gradients.gradient_depth.value if report.gradients else None,
    )


def architecture_of(report: Report) -> Architecture:
    return Architecture(report.model, report.inputs, totals_of(report), report.layers, report.outputs)


def show_metric(metric: str, value: float | None) -> str:
    if value is None or metric.endswith("depth"):
        return show_depth(value)
    return show_bytes(value) if metric == "activation_memory" else show_count(value)


def show_change(metric: str, change: float | None) -> str:
    """
    >>> show_change("macs", -2_500_000), show_change("effective_depth", 1.0), show_change("params", 0)
    ('-2.50 M', '+1.0', '0')
    """
    if not change:
        return "" if change is None else "0"
    size = f"{abs(change):.1g}" if abs(change) < 0.005 else show_metric(metric, abs(change))
    return "-+"[change > 0] + size


def show_percent(before: float | None, after: float | None) -> str:
    if not before or after is None:
        return ""
    change = after / before - 1
    return "0%" if not change else f"{100 * change:+.1g}%" if abs(change) < 0.0005 else f"{change:+.1%}"
