"""The curves of a sweep: each metric against the first key whose values are numbers."""

from collections import defaultdict

from dl_depth.render.columns import metric_column
from dl_depth.render.document import Chart, Point, Series
from dl_depth.results.comparison import Comparison
from dl_depth.results.metrics import METRICS, totals_of
from dl_depth.support.units import prefix_for

_USUAL = ("macs", "params", "activation_memory", "train_memory")


def sweep_charts(comparison: Comparison) -> list[Chart]:
    shown = [
        (comparison.sweep[report.model], report) for report in comparison.models if report.model in comparison.sweep
    ]
    keys = shown[0][0].values if shown else {}
    along = next((key for key in keys if all(type(point.values[key]) in (int, float) for point, _ in shown)), None)
    if along is None:
        return []
    totals = [totals_of(report) for _, report in shown]
    figures: list[tuple[str, str, list[float | None]]] = []
    for metric in (METRICS[name] for name in comparison.columns or _USUAL if name in METRICS):
        values = [getattr(own, metric.name) for own in totals]
        size = prefix_for(max(filter(None, values), default=0))[1] if metric.unit.is_whole else 1
        figures.append((metric.label, metric_column(metric, totals)[0], [value and value / size for value in values]))
    if all(report.latency for _, report in shown):
        figures.append(("Latency", "ms", [report.latency.median_ms for _, report in shown if report.latency]))
    charts = []
    for label, unit, values in figures:
        curves: dict[str, list[Point]] = defaultdict(list)
        for (point, _), value in zip(shown, values, strict=True):
            if value is not None:
                others = (f"{key}={item}" for key, item in point.values.items() if key != along)
                curves[" ".join([point.model, *others])].append((point.values[along], value))
        lines = [Series(name, sorted(points), colour=colour) for colour, (name, points) in enumerate(curves.items())]
        series = [*lines, *(line._replace(style="dots") for line in lines if len(line.points) > 1)]
        charts.append(Chart(f"{label} against {along}", along, f"{label}, {unit}".strip(", "), series))
    return charts
