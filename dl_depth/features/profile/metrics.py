"""The table of metrics, which limits, the config, `compare`, `check` and the schemas all read."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import defstruct
from msgspec.structs import force_setattr

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import Output
from dl_depth.engine.graph.shapes import Input
from dl_depth.features.profile.age import Age, age_of, holds_least_memory_only
from dl_depth.features.profile.behaviour import Behaviour
from dl_depth.features.profile.fingerprint import Fingerprint
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step.result import StepSettings
from dl_depth.support.arguments import for_forward
from dl_depth.support.records import Record
from dl_depth.support.units import BYTES, DEPTH, MACS, PARAMS, PIXELS, TIME, Unit, count_of


class Metric(NamedTuple):
    """A figure that can be limited, shown in a column and sorted by."""

    name: str
    label: str
    unit: Unit
    of: Callable[[Report], float | None]  # reads it from a report
    example: str  # of a ceiling
    why_missing: str = "no path leads through a weight layer"
    blank: str = "none"  # shown where it is missing
    needs: str | None = None  # the pass that measures it, unless the forward pass does
    in_layer: Callable[[Layer], float] | None = None  # each layer's part, if the total is their sum
    at_layer: Callable[[Layer], float] | None = None  # the figure while each layer runs, if the total is their peak
    needs_card: bool = False
    is_counted: bool = False  # an operator without a rule makes it a lower bound
    # While it equals this metric, a diff shows it only if it has a limit. A metric that names itself is always so.
    usually: str | None = None

    def show_change(self, change: float | None) -> str:
        """Returns a difference in this metric as text, with its sign.

        >>> METRICS["macs"].show_change(-2_500_000), METRICS["effective_depth"].show_change(1.0)
        ('-2.50 M', '+1.0')
        """
        if change is None:
            return ""
        if change == 0:
            return "0"
        sign = "+" if change > 0 else "-"
        if abs(change) < 0.005:  # which would be rounded to zero
            return f"{sign}{abs(change):.1g}"
        return sign + self.show(abs(change))

    def show(self, value: float | None) -> str:
        """Returns a figure of this metric as text, with its unit."""
        return self.blank if value is None else self.unit.show(value)


def _reader(path: str, *, only_if: str | None = None) -> Callable[[Report], Any]:
    """Returns a function that reads a report at this dotted path.

    It gives None if a part on the way is missing, or if the value at the path `only_if` is false.
    """

    def read(report: Report) -> Any:
        if only_if and not _follow(report, only_if):
            return None
        return _follow(report, path)

    return read


def _follow(part: Any, path: str) -> Any:
    for name in path.split("."):
        if part is None:
            return None
        part = getattr(part, name)
    return part


def _receptive_field(report: Report) -> int | None:
    """Returns the size of the receptive field along its longest axis."""
    return max(report.receptive_field.size or [0]) or None


def _train_macs(report: Report) -> int | None:
    step = report.train_step
    if step is None or step.macs.uncounted:
        return None
    return step.macs.total


def _count_mistakes(report: Report) -> int | None:
    return None if report.mistakes is None else sum(not mistake.allowed for mistake in report.mistakes)


_NO_CARD = "it was stored without one (save it with --hardware, or run `dldepth check --update`)"
_NOT_STORED = "it was stored without one (save it again, or run `dldepth check --update`)"
_NOT_LIVE = f"it returns no tensor, or {_NOT_STORED}"
_NO_STEP = "it was saved without a training step (save it again, or run `dldepth check --update`)"
_ROWS = (
    Metric("params", "Parameters", PARAMS, _reader("params.total"), "26M", in_layer=lambda layer: layer.params),
    Metric("active_params", "Active parameters", PARAMS, _reader("params.active"), "3B",
           why_missing=_NOT_STORED, usually="params"),
    Metric("macs", "MACs", MACS, _reader("macs.total"), "4.2G", in_layer=lambda layer: layer.macs, is_counted=True),
    Metric("live_params", "Live parameters", PARAMS, _reader("params.live"), "26M",
           why_missing=_NOT_LIVE, usually="params"),
    Metric("live_macs", "Live MACs", MACS, _reader("macs.live"), "4.2G",
           why_missing=_NOT_LIVE, is_counted=True, usually="macs"),
    Metric("nominal_depth", "Nominal depth", DEPTH, _reader("depth.nominal"), "26"),
    Metric("effective_depth", "Effective depth", DEPTH, _reader("depth.effective"), "26"),
    Metric("shortest_depth", "Shortest path", DEPTH, _reader("depth.shortest"), "26", usually="shortest_depth"),
    Metric("receptive_field", "Receptive field", PIXELS, _receptive_field, "224",
           why_missing=f"no window slides over its input, or {_NOT_STORED}"),
    Metric("weight_memory", "Weight memory", BYTES, _reader("memory.weight_bytes", only_if="memory.weights_known"),
           "100MB", blank="unknown", why_missing=f"its quantization is unknown, or {_NOT_STORED}"),
    Metric("activation_memory", "Activation memory", BYTES, _reader("memory.peak_activation_bytes"), "200MB",
           at_layer=lambda layer: layer.live_bytes),
    Metric("gradient_depth", "Gradient depth", DEPTH, _reader("gradients.gradient_depth.value"), "26",
           needs="gradients",
           why_missing="it was saved without one, or no gradient reaches its input (see `dldepth gradients`)"),
    Metric("train_macs", "Training MACs", MACS, _train_macs, "800G",
           needs="train_step", is_counted=True, why_missing=f"no rule counts an operator in its step, or {_NO_STEP}"),
    Metric("train_memory", "Training memory", BYTES, _reader("train_step.memory.peak_bytes"), "24GB",
           needs="train_step", why_missing=_NO_STEP),
    Metric("decode_macs", "Next token's MACs", MACS, _reader("decode.macs", only_if="decode.complete"), "8G",
           needs="decode", why_missing=f"no rule counts an operator in its step, or {_NOT_STORED}"),
    Metric("cache_memory", "Cache", BYTES, _reader("decode.cache_bytes"), "4GB",
           needs="decode", why_missing=_NOT_STORED),
    Metric("latency", "Latency", TIME, _reader("latency.median_ms"), "30ms", needs="latency",
           why_missing="it was not timed, and a baseline holds no measured time (use a ceiling, --base or forecast)"),
    Metric("forecast", "Forecast", TIME, _reader("forecast.ms"), "30ms",
           needs_card=True, is_counted=True, why_missing=_NO_CARD),
    Metric("train_forecast", "Step's forecast", TIME, _reader("train_step.forecast.ms"), "300ms",
           needs="train_step", needs_card=True, is_counted=True, why_missing=_NO_CARD),
    Metric("decode_forecast", "Token's forecast", TIME, _reader("decode.forecast.ms"), "30ms",
           needs="decode", needs_card=True, is_counted=True, why_missing=_NO_CARD),
    Metric("trainable_params", "Trainable parameters", PARAMS, _reader("params.trainable"), "26M",
           why_missing=_NOT_STORED, usually="params"),
    Metric("flops", "FLOPs", count_of("flop", "flops"), lambda report: 2 * report.macs.total, "8.4G",
           is_counted=True, in_layer=lambda layer: 2 * layer.macs, usually="flops"),
    Metric("elementwise", "Element-wise operations", count_of("ops"), _reader("elementwise.total"), "40M",
           why_missing=_NOT_STORED, usually="elementwise"),
    Metric("mistakes", "Mistakes", count_of("mistakes"), _count_mistakes, "0",
           needs="mistakes", why_missing=_NOT_STORED),
)  # fmt: skip
METRICS = {metric.name: metric for metric in _ROWS}
# Each has a default, so that a file stored before a metric was added still opens.
_FIGURES = [(name, int | float | None, None) for name in (*METRICS, "least_activation_memory")]


class _WithFlops(Record, frozen=True):
    """Works out FLOPs from MACs, since a baseline may have been stored without them."""

    def __post_init__(self: Any) -> None:
        if self.macs is not None:
            force_setattr(self, "flops", 2 * self.macs)


# A record with a field for each metric. With anything `uncounted`, `macs` is a lower bound.
if TYPE_CHECKING:
    Totals = Any
else:
    Totals = defstruct(
        "Totals", [*_FIGURES, ("uncounted", list[str])], bases=(_WithFlops,), module=__name__, kw_only=True
    )


class PlacedMistake(NamedTuple):
    """As much of a mistake as tells it from another, after an edit has moved its line."""

    kind: str
    module: str


class Architecture(NamedTuple):
    """As much of a model as a diff or a gate needs."""

    name: str
    inputs: list[Input]
    totals: Totals
    layers: list[Layer]
    outputs: list[str]  # the layers where paths end
    returned: list[Output] | None = None
    buffer_bytes: int = 0
    behaviour: Behaviour | None = None
    step: StepSettings | None = None  # what the totals of training are of
    hardware: str | None = None  # what its forecasts are for
    args: dict[str, str] = {}  # as in `Report`; a baseline holds only those for forward
    age: Age = Age()
    run: Fingerprint | str | None = None  # as it was stored, or why it could not be run
    mistakes: list[PlacedMistake] | None = None  # those that are not allowed, if they were looked for and stored


def totals_of(report: Report) -> Totals:
    """Returns the report's figure for every metric."""
    figures = {name: metric.of(report) for name, metric in METRICS.items()}
    least = report.memory.least_activation_bytes
    return Totals(**figures, least_activation_memory=least, uncounted=report.macs.uncounted)


def measured_alike(*totals: Totals) -> Sequence[Totals]:
    """Returns the totals with the same measure of activation memory: the least, if any of them holds only that."""
    if not any(map(holds_least_memory_only, totals)):
        return totals
    return [each._replace(activation_memory=each.least_activation_memory or each.activation_memory) for each in totals]


def fed_alike(first: Architecture, second: Architecture) -> bool:
    """Returns whether two models were called with inputs of the same shapes and dtypes, and the same arguments."""
    first_inputs = [(tensor.shape, tensor.dtype) for tensor in first.inputs]
    second_inputs = [(tensor.shape, tensor.dtype) for tensor in second.inputs]
    return first_inputs == second_inputs and for_forward(first.args) == for_forward(second.args)


def architecture_of(report: Report) -> Architecture:
    """Returns the part of a report that a diff or a gate needs."""
    totals = totals_of(report)
    return Architecture(
        name=report.model,
        inputs=report.inputs,
        totals=totals,
        layers=report.layers,
        outputs=report.outputs,
        returned=report.returned,
        buffer_bytes=report.memory.buffer_bytes,
        behaviour=report.behaviour,
        step=report.train_step.settings if report.train_step else None,
        hardware=_forecast_conditions(report),
        args=report.args,
        age=age_of(report.rules_version, totals, returned=report.returned, behaviour=report.behaviour),
        mistakes=_placed_mistakes(report),
    )


def _placed_mistakes(report: Report) -> list[PlacedMistake] | None:
    if report.mistakes is None:
        return None
    return [PlacedMistake(mistake.kind, mistake.module) for mistake in report.mistakes if not mistake.allowed]


def _forecast_conditions(report: Report) -> str | None:
    """Returns what the report's forecasts are for: the card, how the model runs on it, and any calibration."""
    forecast = report.forecast
    if forecast is None:
        return None
    conditions = forecast.conditions + (", compiled" if forecast.compiled else "")
    if forecast.calibration:
        return f"{conditions} (calibration {forecast.calibration})"
    return conditions
