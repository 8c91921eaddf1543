"""The pictures of a comparison: the charts of a sweep, and the diagrams of a diff."""

from collections import defaultdict
from collections.abc import Sequence

from dl_depth.engine.graph.module_paths import is_within
from dl_depth.features.comparing.result import Comparison, SweepPoint
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.diagram.svg import draw
from dl_depth.features.profile.metrics import METRICS, Metric, Totals, totals_of
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.views.charts import GREY
from dl_depth.features.profile.views.columns import metric_column
from dl_depth.output.document import Chart, Point, Series
from dl_depth.output.formats.markup import Markup
from dl_depth.support.units import prefix_for

_USUAL_METRICS = (
    "macs",
    "params",
    "activation_memory",
    "train_memory",
    "latency",
    "forecast",
    "train_forecast",
    "decode_forecast",
)


def sweep_charts(comparison: Comparison) -> list[Chart]:
    """Returns a chart of each metric against the first swept key whose values are numbers, if there is such a key."""
    kept_totals = {report.model: totals_of(report) for report in comparison.models}
    totals_by_row = {
        row: totals for row, totals in (kept_totals | comparison.dropped_totals).items() if row in comparison.sweep
    }
    x_key = _first_numeric_key([comparison.sweep[row] for row in totals_by_row])
    if x_key is None:
        return []
    names = dict.fromkeys([*comparison.budgets, *(comparison.columns or _USUAL_METRICS)])
    return [_sweep_chart(comparison, totals_by_row, METRICS[name], x_key) for name in names if name in METRICS]


def _first_numeric_key(points: list[SweepPoint]) -> str | None:
    if not points:
        return None
    for key in points[0].values:
        if all(type(point.values[key]) in (int, float) for point in points):
            return key
    return None


def _sweep_chart(comparison: Comparison, totals_by_row: dict[str, Totals], metric: Metric, x_key: str) -> Chart:
    """Returns the chart of one metric: its curves, the points that --keep dropped, and its budget."""
    values = {
        row: value for row, totals in totals_by_row.items() if (value := getattr(totals, metric.name)) is not None
    }
    scale = prefix_for(max(values.values(), default=0))[1] if metric.unit.is_whole else 1
    series = _sweep_series(comparison, {row: value / scale for row, value in values.items()}, x_key)
    caption = ""
    budget = comparison.budgets.get(metric.name)
    if budget is not None:
        caption = f"The dotted line is the budget of {metric.show(budget)}."
        if values:
            xs = [comparison.sweep[row].values[x_key] for row in totals_by_row]
            series.append(Series("budget", [(min(xs), budget / scale), (max(xs), budget / scale)], "guide"))
    unit, _ = metric_column(metric, list(totals_by_row.values()))
    y_label = f"{metric.label}, {unit}".strip(", ")
    return Chart(f"{metric.label} against {x_key}", x_key, y_label, series, caption=caption)


def _sweep_series(comparison: Comparison, y_by_row: dict[str, float], x_key: str) -> list[Series]:
    """Returns a curve for each model and each setting of the other keys, and grey dots for the dropped rows."""
    curves: dict[str, list[Point]] = defaultdict(list)
    dropped: list[Point] = []
    for row, y in y_by_row.items():
        swept = comparison.sweep[row]
        if row in comparison.dropped_totals:
            dropped.append((swept.values[x_key], y))
        else:
            other_settings = [f"{key}={value}" for key, value in swept.values.items() if key != x_key]
            curves[" ".join([swept.model, *other_settings])].append((swept.values[x_key], y))
    lines = [Series(name, sorted(points), colour=colour) for colour, (name, points) in enumerate(curves.items())]
    series = lines + [line._replace(style="dots") for line in lines if len(line.points) > 1]
    if dropped:
        series.append(Series("dropped", dropped, "dots", GREY))
    return series


def draw_removals(before: Report, changes: Sequence[Change]) -> Markup:
    """Draws the first model of a diff, with the layers that were removed marked."""
    return draw(before, marks={name: "removed" for change in changes for name in change.removed_layers})


def draw_additions(after: Report, changes: Sequence[Change]) -> Markup:
    """Draws the second model of a diff, with the layers that were added or changed marked."""
    marks = {name: "added" if change.kind == "added" else "changed" for change in changes for name in change.layers}
    for change in changes:
        if change.kind == "rewired" and change.module and not change.layers:  # what it lost is not here to mark
            marks.update((layer.name, "changed") for layer in after.layers if is_within(layer.module, change.module))
    return draw(after, marks=marks)
