"""Charts of a sweep."""

from collections import defaultdict
from collections.abc import Sequence

from dl_depth.engine.graph.module_paths import is_within
from dl_depth.features.comparing.result import Comparison
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.diagram.svg import draw
from dl_depth.features.profile.metrics import METRICS, totals_of
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.views.charts import GREY
from dl_depth.features.profile.views.columns import metric_column
from dl_depth.output.document import Chart, Point, Series
from dl_depth.output.formats.markup import Markup
from dl_depth.support.units import prefix_for

_USUAL = (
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
    """Each metric against the first swept key whose values are numbers, with its budget and what --keep dropped."""
    every = {report.model: totals_of(report) for report in comparison.models} | comparison.dropped_totals
    totals = {name: own for name, own in every.items() if name in comparison.sweep}
    points = [comparison.sweep[name] for name in totals]
    keys = points[0].values if points else {}
    along = next((key for key in keys if all(type(point.values[key]) in (int, float) for point in points)), None)
    if along is None:
        return []
    charts = []
    for name in dict.fromkeys([*comparison.budgets, *(comparison.columns or _USUAL)]):
        if (metric := METRICS.get(name)) is None:
            continue
        values = {model: value for model, own in totals.items() if (value := getattr(own, name)) is not None}
        size = prefix_for(max(values.values(), default=0))[1] if metric.unit.is_whole else 1
        curves: dict[str, list[Point]] = defaultdict(list)
        dropped: list[Point] = []
        for model, value in values.items():
            point = comparison.sweep[model]
            others = (f"{key}={item}" for key, item in point.values.items() if key != along)
            if model in comparison.dropped_totals:
                dropped.append((point.values[along], value / size))
            else:
                curves[" ".join([point.model, *others])].append((point.values[along], value / size))
        lines = [Series(name, sorted(points), colour=colour) for colour, (name, points) in enumerate(curves.items())]
        series = [*lines, *(line._replace(style="dots") for line in lines if len(line.points) > 1)]
        series += [Series("dropped", dropped, "dots", GREY)] if dropped else []
        budget, xs = comparison.budgets.get(name), [point.values[along] for point in points]
        if budget is not None and values:
            series.append(Series("budget", [(x, budget / size) for x in (min(xs), max(xs))], "guide"))
        label = f"{metric.label}, {metric_column(metric, list(totals.values()))[0]}".strip(", ")
        caption = "" if budget is None else f"The dotted line is the budget of {metric.show(budget)}."
        charts.append(Chart(f"{metric.label} against {along}", along, label, series, caption=caption))
    return charts


def draw_changes(report: Report, changes: Sequence[Change], *, is_before: bool) -> Markup:
    if is_before:
        return draw(report, marks={name: "removed" for change in changes for name in change.removed_layers})
    marks = {name: "added" if change.kind == "added" else "changed" for change in changes for name in change.layers}
    for change in changes:
        if change.kind == "rewired" and change.module and not change.layers:  # what it lost is not here to mark
            marks.update((layer.name, "changed") for layer in report.layers if is_within(layer.module, change.module))
    return draw(report, marks=marks)
