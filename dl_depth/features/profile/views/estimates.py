"""The forecasts and rooflines of a result, for each pass that it has."""

from collections.abc import Callable
from typing import Any, Protocol

from dl_depth.features.hardware import verdicts
from dl_depth.features.hardware.forecast import Forecast
from dl_depth.features.hardware.measured import Latency
from dl_depth.features.hardware.needs import Needs
from dl_depth.features.hardware.roofline import LayerRoofline, Roofline
from dl_depth.features.hardware.view import chart, show_forecast, show_rate, time_table
from dl_depth.features.train_step import fit_view as fit
from dl_depth.features.train_step.result import TrainStep
from dl_depth.output.document import Block, Facts, Text
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import show_bytes, show_figure, show_share

_TYPES_SHOWN = 5
_BOUND = "The roofline is the time of unfused kernels at peak rates, with nothing cached."
_DOUBTS = {
    "card": "this card", "dtype": "this dtype on it", "launches": "the speed of the host",
    "quantization": "quantized kernels", "training": "training on it", "operators": "some of its operators",
}  # fmt: skip


class Estimated(Protocol):
    """A result that may hold estimates of time: a report, or the rankings of `bottleneck`."""

    @property
    def roofline(self) -> Roofline | None: ...
    @property
    def forecast(self) -> Forecast | None: ...
    @property
    def train_step(self) -> TrainStep | None: ...
    @property
    def latency(self) -> Latency | None: ...


def parts_of(result: Estimated) -> dict[str, Any]:
    """Maps each pass's name to what holds its `roofline` and `forecast`."""
    parts: dict[str, Any] = {"the next token" if getattr(result, "is_decoding", False) else "a forward pass": result}
    if decode := getattr(result, "decode", None):
        parts["the next token"] = decode
    if result.train_step:
        parts["a training step"] = result.train_step
    return parts


def rooflines_of(result: Estimated) -> dict[str, Roofline]:
    return {subject: part.roofline for subject, part in parts_of(result).items() if part.roofline}


def forecast_blocks(result: Estimated) -> list[Block]:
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


def roofline_blocks(
    result: Estimated,
    layers: int | None = None,
    fold: Callable[[list[LayerRoofline]], dict[str, list[LayerRoofline]]] | None = None,
) -> list[Block]:
    """Time is shown by type of layer, or else for this many of the slowest layers, which `fold` may group."""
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
            blocks.append(
                time_table("Type", grouped(roofline.layers, lambda layer: layer.type), roofline, _TYPES_SHOWN)
            )
        else:
            each = {layer.name: [layer] for layer in roofline.layers}
            groups = fold(roofline.layers) if fold else each
            blocks.append(time_table("Layer", groups, roofline, layers))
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
    peaks = [f"{hardware.bytes_per_second / 1e9:,.6g} GB/s", *(show_rate(roofline, name) for name in roofline.rates)]
    needs = roofline.needs or Needs(hardware.memory_bytes, roofline.needed_bytes)
    if step and step.roofline is roofline:
        verdict = fit.step_verdict(needs, step, step.card_needs_with_masters)
    else:
        verdict = verdicts.verdict(needs)
    rows += [("Peak rates", ", ".join(peaks)), ("Fits", verdict)]
    return Facts([*rows, ("Needs", verdicts.parts(needs))] if needs.context_bytes else rows)
