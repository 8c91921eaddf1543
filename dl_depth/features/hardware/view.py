"""A forecast and its roofline: their figures, where the time goes, and a chart."""

import math
from collections.abc import Sequence
from typing import Any

from dl_depth.engine.graph.card import ANY_DTYPE
from dl_depth.features.bottleneck.result import Bottlenecks
from dl_depth.features.hardware import verdicts
from dl_depth.features.hardware.forecast import Forecast
from dl_depth.features.hardware.needs import Needs
from dl_depth.features.hardware.roofline import LayerRoofline, Roofline
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step import fit_view as fit
from dl_depth.features.train_step.result import TrainStep
from dl_depth.output.document import Block, Cell, Chart, Facts, Number, Point, Series, Table, Text, share_of, size
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import show_bytes, show_figure, show_share

_TYPES_SHOWN = 5
_BOUND = "The roofline is the time of unfused kernels at peak rates, with nothing cached."
_DOUBTS = {
    "card": "this card", "dtype": "this dtype on it", "launches": "the speed of the host",
    "quantization": "quantized kernels", "training": "training on it", "operators": "some of its operators",
}  # fmt: skip


def milliseconds(ms: float, largest: float) -> Number:
    """For a column, which has the decimals that its largest figure needs, and one more."""
    decimals = len(show_figure(largest).partition(".")[2])
    return Number(f"{ms:,.{decimals + 1}f}", ms)


def parts_of(result: Report | Bottlenecks) -> dict[str, Any]:
    """Maps each pass's name to what holds its `roofline` and `forecast`."""
    is_token = isinstance(result, Bottlenecks) and result.is_decoding
    parts: dict[str, Any] = {"the next token" if is_token else "a forward pass": result}
    parts |= {"the next token": result.decode} if isinstance(result, Report) and result.decode else {}
    return parts | ({"a training step": result.train_step} if result.train_step else {})


def rooflines_of(result: Report | Bottlenecks) -> dict[str, Roofline]:
    return {subject: part.roofline for subject, part in parts_of(result).items() if part.roofline}


def show_forecast(forecast: Forecast) -> str:
    rates = (("tokens", forecast.tokens_per_second), ("samples", forecast.samples_per_second))
    rate = next((f", {show_figure(count)} {what}/s" for what, count in rates if count), "")
    return f"{show_figure(forecast.ms)} ms ({show_figure(forecast.low_ms)} to {show_figure(forecast.high_ms)}){rate}"


def forecast_blocks(result: Report | Bottlenecks) -> list[Block]:
    found: dict[str, Forecast] = {subject: part.forecast for subject, part in parts_of(result).items() if part.forecast}
    if not found:
        return []
    rows: list[tuple[str, str]] = []
    for subject, forecast in found.items():
        waiting = f"; {forecast.launch_share:.0%} waits for the host" if forecast.launch_share >= 0.05 else ""
        rows.append((subject.partition(" ")[2].capitalize(), show_forecast(forecast) + waiting))
    doubts = dict.fromkeys(_DOUBTS.get(name, name) for forecast in found.values() for name in forecast.unmeasured)
    note = Text(f"The range is wider, since no measurement covers {listed(doubts, 'or')}.", "faint")
    heading = f"Forecast for eager PyTorch on {next(iter(found.values())).conditions}"
    return [Text(heading, "heading"), Facts(rows), *[note] * bool(doubts)]


def roofline_blocks(result: Report | Bottlenecks, layers: int | None = None) -> list[Block]:
    """Time is shown by type of layer, or else for this many of the slowest layers."""
    found = rooflines_of(result)
    if not found:
        return []
    hardware = next(iter(found.values())).hardware
    blocks: list[Block] = []
    for subject, roofline in found.items():
        blocks += [Text(f"Roofline: {subject} on {hardware.name}", "heading"), _facts(roofline, result.train_step)]
        if not roofline.layers:
            continue
        if layers is None:
            blocks.append(_table("Type", grouped(roofline.layers, lambda layer: layer.type), roofline, _TYPES_SHOWN))
        else:
            each = {layer.name: [layer] for layer in roofline.layers}
            groups = result.by_repeats(roofline.layers) if isinstance(result, Bottlenecks) else each
            blocks.append(_table("Layer", groups, roofline, layers))
    if missing := sorted({dtype for roofline in found.values() for dtype in roofline.without_rate}):
        text = f"{hardware.name} has no rate for {listed(missing)} here, so that of float32 stands in. Try --dtype."
        blocks.append(Text(text, "warning"))
    if not all(roofline.complete for roofline in found.values()):
        blocks.append(Text("Operators that no rule counts are timed by their bytes alone.", "warning"))
    if not all(roofline.weights_known for roofline in found.values()):
        blocks.append(Text("The quantization is unknown, so the weights count at their full size.", "warning"))
    return [*blocks, Text(_BOUND, "faint"), *(chart(subject, roofline) for subject, roofline in found.items())]


def _facts(roofline: Roofline, step: TrainStep | None) -> Facts:
    hardware = roofline.hardware
    bound = show_share(roofline.memory_bound_ms, roofline.ms)
    rows: list[tuple[str, str | Text]] = [("At least", f"{show_figure(roofline.ms)} ms, {bound} bound by memory")]
    rows.append(("Moves", f"{show_bytes(roofline.bytes_moved)}, at {show_figure(roofline.intensity)} FLOPs per byte"))
    peaks = [f"{hardware.bytes_per_second / 1e9:,.6g} GB/s", *(_rate(roofline, name) for name in roofline.rates)]
    needs = roofline.needs or Needs(hardware.memory_bytes, roofline.needed_bytes)
    if step and step.roofline is roofline:
        verdict = fit.step_verdict(needs, step, step.card_needs_with_masters)
    else:
        verdict = verdicts.verdict(needs)
    rows += [("Peak rates", ", ".join(peaks)), ("Fits", verdict)]
    return Facts([*rows, ("Needs", verdicts.parts(needs))] if needs.context_bytes else rows)


def _rate(roofline: Roofline, name: str) -> str:
    rate = f"{roofline.hardware.flops_per_second[name] / 1e12:,.6g} TFLOP/s"
    return rate if name == ANY_DTYPE else f"{rate} in {name}"


def _table(heading: str, groups: dict[str, list[LayerRoofline]], roofline: Roofline, count: int) -> Table:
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
        Series(_rate(roofline, name), [(low, low + bandwidth), (peak - bandwidth, peak), (high, peak)], colour=colour)
        for colour, (name, peak) in zip((2, 3, 5, 6, 7), peaks.items(), strict=False)
    ]
    unseen = show_share(sum(layer.ms for layer in roofline.layers if not layer.macs), roofline.ms)
    caption = f"{hardware.name}. Layers without MACs, {unseen} of the time, are not drawn."
    return Chart(title, "FLOPs per byte", "FLOP/s", [*roofs, *series], True, caption, x_is_power=True)
