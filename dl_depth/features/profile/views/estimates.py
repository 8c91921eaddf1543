"""The forecasts and rooflines of a result, for each pass that it has."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dl_depth.features.hardware import verdicts
from dl_depth.features.hardware.forecast import Forecast
from dl_depth.features.hardware.measured import Latency
from dl_depth.features.hardware.needs import Needs
from dl_depth.features.hardware.roofline import LayerRoofline, Roofline
from dl_depth.features.hardware.view import chart, forecast_rows, show_rate, time_table
from dl_depth.features.train_step import fit_view as fit
from dl_depth.features.train_step.result import TrainStep
from dl_depth.output.document import Block, Facts, Table, Text
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import show_bytes, show_figure, show_share

_TYPES_SHOWN = 5
_BOUND = "The roofline is the time of {} kernels at peak rates, with nothing cached."
# The words for each thing that no measurement may cover.
_DOUBTS = {
    "card": "this card",
    "convolutions": "convolutions on it",
    "dtype": "this dtype on it",
    "launches": "the speed of the host",
    "quantization": "quantized kernels",
    "training": "training on it",
    "compiled_training": "compiled training",
    "communication": "so much communication",
    "operators": "some of its operators",
}
_Fact = tuple[str, str | Text]
_Fold = Callable[[list[LayerRoofline]], dict[str, list[LayerRoofline]]]  # groups layers under the names of rows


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


def estimates_by_pass(result: Estimated) -> dict[str, Any]:
    """Maps each pass's name to what holds its `roofline` and `forecast`."""
    first = "the next token" if getattr(result, "is_decoding", False) else "a forward pass"
    parts: dict[str, Any] = {first: result}
    if decode := getattr(result, "decode", None):
        parts["the next token"] = decode
    if result.train_step:
        parts["a training step"] = result.train_step
    return parts


def rooflines_of(result: Estimated) -> dict[str, Roofline]:
    """Returns the roofline of each pass that has one, by the pass's name."""
    return {subject: part.roofline for subject, part in estimates_by_pass(result).items() if part.roofline}


def forecast_blocks(result: Estimated, more_rows: Sequence[_Fact] = (), *, is_brief: bool = False) -> list[Block]:
    """Returns the forecast time of each pass, and a note on what widens its range. It is empty without forecasts.

    If it `is_brief`, a forward pass beside a step gets one row, and no note.
    """
    forecasts: dict[str, Forecast] = {
        subject: part.forecast for subject, part in estimates_by_pass(result).items() if part.forecast
    }
    if not forecasts:
        return []
    first = next(iter(forecasts.values()))
    rows: list[_Fact] = []
    doubts: dict[str, None] = {}
    for subject, forecast in forecasts.items():
        without_article = subject.partition(" ")[2]
        own_rows = forecast_rows(without_article.capitalize(), forecast)
        if is_brief and forecast is first:
            rows.append(own_rows[0])
        else:
            rows += own_rows
            doubts |= dict.fromkeys(_DOUBTS.get(name, name) for name in forecast.unmeasured)
    rows += more_rows
    blocks: list[Block] = [Text(f"Forecast for {first.software} on {first.conditions}", "heading"), Facts(rows)]
    if doubts:
        blocks.append(Text(f"The range is wider, since no measurement covers {listed(doubts, 'or')}.", "faint"))
    return blocks


def roofline_blocks(result: Estimated, layers: int | None = None, fold: _Fold | None = None) -> list[Block]:
    """Returns the roofline of each pass, with a table of where its time goes. It is empty without rooflines.

    Time is shown by type of layer, or else for this many of the slowest `layers`, which `fold` may group.
    """
    rooflines = rooflines_of(result)
    if not rooflines:
        return []
    card = next(iter(rooflines.values())).hardware.name
    blocks: list[Block] = []
    for subject, roofline in rooflines.items():
        blocks.append(Text(f"Roofline: {subject} on {card}", "heading"))
        blocks.append(_roofline_facts(roofline, result.train_step))
        if roofline.layers:
            blocks.append(_where_time_goes(roofline, layers, fold))
    blocks += caveat_blocks(list(rooflines.values()))
    is_compiled = result.forecast and result.forecast.compiled
    blocks.append(Text(_BOUND.format("the fused" if is_compiled else "unfused"), "faint"))
    blocks += [chart(subject, roofline) for subject, roofline in rooflines.items()]
    return blocks


def time_by_type(roofline: Roofline) -> Table:
    """Returns a table of the types of layer that take longest."""
    return time_table("Type", grouped(roofline.layers, lambda layer: layer.type), roofline, _TYPES_SHOWN)


def _where_time_goes(roofline: Roofline, layers: int | None, fold: _Fold | None) -> Block:
    if layers is None:
        return time_by_type(roofline)
    groups = fold(roofline.layers) if fold else {layer.name: [layer] for layer in roofline.layers}
    return time_table("Layer", groups, roofline, layers)


def caveat_blocks(rooflines: list[Roofline]) -> list[Block]:
    """Returns a warning for each thing that these rooflines had to assume."""
    card = rooflines[0].hardware.name
    caveats = []
    if missing := sorted({dtype for roofline in rooflines for dtype in roofline.without_rate}):
        caveats.append(f"{card} has no rate for {listed(missing)} here, so that of float32 stands in. Try --dtype.")
    if not all(roofline.complete for roofline in rooflines):
        caveats.append("Operators that no rule counts are timed by their bytes alone.")
    if not all(roofline.weights_known for roofline in rooflines):
        caveats.append("The quantization is unknown, so the weights count at their full size.")
    return [Text(caveat, "warning") for caveat in caveats]


def _roofline_facts(roofline: Roofline, step: TrainStep | None) -> Facts:
    """Returns the least time of a pass, its traffic, the card's peak rates, and whether the pass fits on it."""
    hardware = roofline.hardware
    memory_bound = show_share(roofline.memory_bound_ms, roofline.ms)
    peaks = [f"{hardware.bytes_per_second / 1e9:,.6g} GB/s", *(show_rate(roofline, name) for name in roofline.rates)]
    rows: list[tuple[str, str | Text]] = [
        ("At least", f"{show_figure(roofline.ms)} ms, {memory_bound} bound by memory"),
        ("Moves", f"{show_bytes(roofline.bytes_moved)}, at {show_figure(roofline.intensity)} FLOPs per byte"),
        ("Peak rates", ", ".join(peaks)),
    ]
    return Facts(rows + fits_rows(roofline, step))


def fits_rows(roofline: Roofline, step: TrainStep | None) -> list[_Fact]:
    """Returns whether the pass fits on its card, and what it needs. It is inference, unless it is the `step`."""
    needs = roofline.needs or Needs(roofline.hardware.memory_bytes, roofline.needed_bytes)
    if step and step.roofline is roofline:
        verdict = fit.step_verdict(needs, step, step.card_needs_with_masters)
    else:
        verdict = verdicts.verdict(needs, of="inference")
    rows: list[_Fact] = [("Fits", verdict)]
    if needs.context_bytes:
        rows.append(("Needs", verdicts.parts(needs)))
    return rows
