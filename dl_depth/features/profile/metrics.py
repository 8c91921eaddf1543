"""The table of metrics, which limits, the config, `compare`, `check` and the schemas all read."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import defstruct
from msgspec.structs import force_setattr

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import Output
from dl_depth.engine.graph.shapes import Input
from dl_depth.features.profile.behaviour import Behaviour
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step.result import StepSettings
from dl_depth.support.records import Record
from dl_depth.support.units import BYTES, DEPTH, MACS, PARAMS, PIXELS, TIME, Unit, count_of


class Metric(NamedTuple):
    name: str
    label: str
    unit: Unit
    of: Callable[[Report], float | None]
    example: str  # of a ceiling
    why_missing: str = "no path leads through a weight layer"
    blank: str = "none"  # shown where it is missing
    needs: str | None = None  # the pass that measures it, unless the forward pass does
    in_layer: Callable[[Layer], float] | None = None  # each layer's part, if the total is their sum
    at_layer: Callable[[Layer], float] | None = None  # the figure while each layer runs, if the total is their peak
    needs_card: bool = False
    is_counted: bool = False  # an operator without a rule makes it a lower bound
    usually: str | None = None  # while it equals this metric, a diff shows it only if it has a limit

    def show_change(self, change: float | None) -> str:
        """
        >>> METRICS["macs"].show_change(-2_500_000), METRICS["effective_depth"].show_change(1.0)
        ('-2.50 M', '+1.0')
        """
        if not change:
            return "" if change is None else "0"
        size = f"{abs(change):.1g}" if abs(change) < 0.005 else self.show(abs(change))
        return f"+{size}" if change > 0 else f"-{size}"

    def show(self, value: float | None) -> str:
        return self.blank if value is None else self.unit.show(value)


def _at(path: str, *, given: str = "") -> Callable[[Report], Any]:
    """Reads a report at this dotted path. None if a part on the way is missing, or if that at `given` is false."""

    def follow(report: Any, names: str) -> Any:
        return functools.reduce(lambda part, name: part and getattr(part, name), names.split("."), report)

    return lambda report: follow(report, path) if not given or follow(report, given) else None


def _train_macs(report: Report) -> int | None:
    step = report.train_step
    return step.macs.total if step and not step.macs.uncounted else None


_NO_CARD = "it was stored without one (save it with --hardware, or run `dldepth check --update`)"
_OLD = "it was stored without one (save it again, or run `dldepth check --update`)"
_NOT_LIVE = f"it returns no tensor, or {_OLD}"
_NO_STEP = "it was saved without a training step (save it again, or run `dldepth check --update`)"
_ROWS = (
    Metric("params", "Parameters", PARAMS, lambda r: r.params.total, "26M", in_layer=lambda x: x.params),
    Metric("active_params", "Active parameters", PARAMS, lambda r: r.params.active, "3B", why_missing=_OLD,
           usually="params"),
    Metric("macs", "MACs", MACS, lambda r: r.macs.total, "4.2G", in_layer=lambda x: x.macs, is_counted=True),
    Metric("live_params", "Live parameters", PARAMS, lambda r: r.params.live, "26M", why_missing=_NOT_LIVE,
           usually="params"),
    Metric("live_macs", "Live MACs", MACS, lambda r: r.macs.live, "4.2G", why_missing=_NOT_LIVE, is_counted=True,
           usually="macs"),
    Metric("nominal_depth", "Nominal depth", DEPTH, lambda r: r.depth.nominal, "26"),
    Metric("effective_depth", "Effective depth", DEPTH, lambda r: r.depth.effective, "26"),
    Metric("shortest_depth", "Shortest path", DEPTH, lambda r: r.depth.shortest, "26", usually="shortest_depth"),
    Metric("receptive_field", "Receptive field", PIXELS, lambda r: max(r.receptive_field.size or [0]) or None, "224",
           why_missing=f"no window slides over its input, or {_OLD}"),
    Metric("weight_memory", "Weight memory", BYTES, _at("memory.weight_bytes", given="memory.weights_known"), "100MB",
           blank="unknown", why_missing=f"its quantization is unknown, or {_OLD}"),
    Metric("activation_memory", "Activation memory", BYTES, lambda r: r.memory.peak_activation_bytes, "200MB",
           at_layer=lambda x: x.live_bytes),
    Metric("gradient_depth", "Gradient depth", DEPTH, _at("gradients.gradient_depth.value"), "26", needs="gradients",
           why_missing="it was saved without one, or no gradient reaches its input (see `dldepth gradients`)"),
    Metric("train_macs", "Training MACs", MACS, _train_macs, "800G", needs="train_step",
           is_counted=True, why_missing=f"no rule counts an operator in its step, or {_NO_STEP}"),
    Metric("train_memory", "Training memory", BYTES, _at("train_step.memory.peak_bytes"), "24GB", needs="train_step",
           why_missing=_NO_STEP),
    Metric("decode_macs", "Next token's MACs", MACS, _at("decode.macs", given="decode.complete"), "8G", needs="decode",
           why_missing=f"no rule counts an operator in its step, or {_OLD}"),
    Metric("cache_memory", "Cache", BYTES, _at("decode.cache_bytes"), "4GB", needs="decode", why_missing=_OLD),
    Metric("latency", "Latency", TIME, _at("latency.median_ms"), "30ms", needs="latency",
           why_missing="it was not timed, and a baseline holds no measured time (use a ceiling, --base or forecast)"),
    Metric("forecast", "Forecast", TIME, _at("forecast.ms"), "30ms", needs_card=True, is_counted=True,
           why_missing=_NO_CARD),
    Metric("train_forecast", "Step's forecast", TIME, _at("train_step.forecast.ms"), "300ms", needs="train_step",
           needs_card=True, is_counted=True, why_missing=_NO_CARD),
    Metric("decode_forecast", "Token's forecast", TIME, _at("decode.forecast.ms"), "30ms", needs="decode",
           needs_card=True, is_counted=True, why_missing=_NO_CARD),
    Metric("trainable_params", "Trainable parameters", PARAMS, lambda r: r.params.trainable, "26M", why_missing=_OLD,
           usually="params"),
    Metric("flops", "FLOPs", count_of("flop", "flops"), lambda r: 2 * r.macs.total, "8.4G", is_counted=True,
           in_layer=lambda x: 2 * x.macs, usually="flops"),
    Metric("elementwise", "Element-wise operations", count_of("ops"), _at("elementwise.total"), "40M",
           why_missing=_OLD, usually="elementwise"),
)  # fmt: skip
METRICS = {metric.name: metric for metric in _ROWS}
# Each has a default, so that a file stored before a metric was added still opens.
_FIGURES = [(name, int | float | None, None) for name in (*METRICS, "least_activation_memory")]


class _Derived(Record, frozen=True):
    def __post_init__(self: Any) -> None:
        if self.macs is not None:  # a baseline may have been stored without FLOPs
            force_setattr(self, "flops", 2 * self.macs)


if TYPE_CHECKING:
    Totals = Any
else:  # With anything `uncounted`, `macs` is a lower bound.
    Totals = defstruct(
        "Totals", [*_FIGURES, ("uncounted", list[str])], bases=(_Derived,), module=__name__, kw_only=True
    )


class Architecture(NamedTuple):
    """As much of a model as a diff or a gate needs."""

    name: str
    inputs: list[Input]
    totals: Totals
    layers: list[Layer]
    outputs: list[str]
    returned: list[Output] | None = None  # None if it was stored without traits
    buffer_bytes: int = 0
    behaviour: Behaviour | None = None
    step: StepSettings | None = None  # what the totals of training are of
    hardware: str | None = None  # what its forecasts are for
    args: dict[str, str] = {}  # as in `Report`; a baseline holds only those for forward
    rules_version: int = 1


def totals_of(report: Report) -> Totals:
    figures = {name: metric.of(report) for name, metric in METRICS.items()}
    least = report.memory.least_activation_bytes
    return Totals(**figures, least_activation_memory=least, uncounted=report.macs.uncounted)


def measured_alike(*totals: Totals) -> Sequence[Totals]:
    """Totals that can be compared. A file without `least_activation_memory` holds that as its activation memory."""
    if all(each.least_activation_memory is not None for each in totals):
        return totals
    return [each._replace(activation_memory=each.least_activation_memory or each.activation_memory) for each in totals]


def architecture_of(report: Report) -> Architecture:
    graph = report.layers, report.outputs, report.returned
    more = report.memory.buffer_bytes, report.behaviour, report.train_step.settings if report.train_step else None
    forecast = report.forecast
    digest = f" (calibration {forecast.calibration})" if forecast and forecast.calibration else ""
    hardware = forecast.conditions + digest if forecast else None
    return Architecture(
        report.model, report.inputs, totals_of(report), *graph, *more, hardware, report.args, report.rules_version
    )
