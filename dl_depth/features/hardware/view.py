"""A forecast and its roofline: their figures, where the time goes, and a chart."""

import math
from collections.abc import Sequence
from typing import Any

from dl_depth.engine.graph.card import ANY_DTYPE
from dl_depth.features.hardware.forecast import Forecast
from dl_depth.features.hardware.roofline import LayerRoofline, Roofline
from dl_depth.output.document import Cell, Chart, Number, Point, Series, Table, share_of, size
from dl_depth.support.units import show_figure, show_share


def milliseconds(ms: float, largest: float) -> Number:
    """For a column, which has the decimals that its largest figure needs, and one more."""
    decimals = len(show_figure(largest).partition(".")[2])
    return Number(f"{ms:,.{decimals + 1}f}", ms)


def show_forecast(forecast: Forecast) -> str:
    rates = (("tokens", forecast.tokens_per_second), ("samples", forecast.samples_per_second))
    rate = next((f", {show_figure(count)} {what}/s" for what, count in rates if count), "")
    return f"{show_figure(forecast.ms)} ms ({show_figure(forecast.low_ms)} to {show_figure(forecast.high_ms)}){rate}"


def show_rate(roofline: Roofline, name: str) -> str:
    rate = f"{roofline.hardware.flops_per_second[name] / 1e12:,.6g} TFLOP/s"
    return rate if name == ANY_DTYPE else f"{rate} in {name}"


def time_table(heading: str, groups: dict[str, list[LayerRoofline]], roofline: Roofline, count: int) -> Table:
    """By the forecast, unless it was stored without one."""

    def time(layers: Sequence[LayerRoofline]) -> float:
        return sum(layer.forecast_ms or layer.ms for layer in layers)

    slowest, whole = sorted(groups.items(), key=lambda group: -time(group[1]))[:count], time(roofline.layers)
    rows: list[list[Cell]] = []
    for name, layers in slowest:
        bound, largest = sum(layer.ms for layer in layers), time(slowest[0][1])
        by_memory = sum(layer.ms for layer in layers if layer.bound == "memory") / bound
        rows.append([
            name, milliseconds(time(layers), largest), share_of(time(layers), whole), milliseconds(bound, largest),
            size(sum(layer.bytes_moved for layer in layers)),
            "memory" if by_memory > 0.99 else "compute" if by_memory < 0.01 else f"{by_memory:.0%} memory",
        ])  # fmt: skip
    return Table([heading, "ms", "Share", "At least", "Moves", "Bound by"], rows)


def with_roofline(records: list[dict[str, Any]], roofline: Roofline | None) -> list[dict[str, Any]]:
    """Adds columns to a CSV's rows of layers. A later call that has no row counts in that of the first."""
    if roofline is None:
        return records
    names = [record["name"].removeprefix(":") for record in records]
    calls: dict[str, list[LayerRoofline]] = {name: [] for name in names}
    for layer in roofline.layers:
        calls.setdefault(layer.name if layer.name in calls else layer.name.partition("#")[0], []).append(layer)

    def columns(own: list[LayerRoofline]) -> dict[str, Any]:
        return {
            "bytes_moved": sum(layer.bytes_moved for layer in own),
            "roofline_ms": sum(layer.ms for layer in own),
            "forecast_ms": sum(layer.forecast_ms or 0 for layer in own),
            "bound": max(own, key=lambda layer: layer.ms).bound if own else None,
        }

    return [record | columns(calls[name]) for record, name in zip(records, names, strict=True)]


def _point(macs: int, intensity: float, ms: float) -> Point:
    return round(math.log10(intensity), 2), round(math.log10(2 * macs / (ms / 1000)), 2)


def chart(subject: str, roofline: Roofline) -> Chart:
    """Both axes hold base-10 logarithms, so layers without MACs have no place."""
    hardware, title = roofline.hardware, f"Roofline: {subject}"
    series = []
    for colour, bound in ((1, "memory"), (0, "compute")):
        layers = (layer for layer in roofline.layers if layer.macs and layer.bound == bound)
        points = sorted({_point(layer.macs, layer.intensity, layer.ms) for layer in layers})
        series.append(Series(f"bound by {bound}", points, "dots", colour))
    if roofline.macs:
        series.append(Series("whole", [_point(roofline.macs, roofline.intensity, roofline.ms)], "dots", 4))
    bandwidth = math.log10(hardware.bytes_per_second)
    peaks = {name: math.log10(hardware.flops_per_second[name]) for name in roofline.rates}
    xs = [x for each in series for x, _ in each.points] + [peak - bandwidth for peak in peaks.values()]
    low, high = math.floor(min(xs, default=0) - 0.1), math.ceil(max(xs, default=0) + 0.1)
    roofs = [
        Series(
            show_rate(roofline, name), [(low, low + bandwidth), (peak - bandwidth, peak), (high, peak)], colour=colour
        )
        for colour, (name, peak) in zip((2, 3, 5, 6, 7), peaks.items(), strict=False)
    ]
    unseen = show_share(sum(layer.ms for layer in roofline.layers if not layer.macs), roofline.ms)
    caption = f"{hardware.name}. Layers without MACs, {unseen} of the time, are not drawn."
    return Chart(title, "FLOPs per byte", "FLOP/s", [*roofs, *series], True, caption, x_is_power=True)
