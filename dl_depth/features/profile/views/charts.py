"""Charts of depth, gradients, training and sweeps, as plain data. The HTML page and matplotlib each draw them."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dl_depth.engine.figures.depth.paths import Depth
from dl_depth.features.comparing.result import Comparison
from dl_depth.features.gradients.result import Epoch, GradientDepth, Gradients, Training
from dl_depth.features.profile.metrics import METRICS, totals_of
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.views.columns import metric_column
from dl_depth.output.document import Chart, Histogram, Point, Series
from dl_depth.support.records import grouped
from dl_depth.support.units import prefix_for

_MOST_BARS = 60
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
GREY = 7  # among the colours


def path_lengths(depth: Depth, gradient: GradientDepth | None = None) -> Chart:
    span = {str(depth.shortest): 0.0, str(depth.nominal): 0.0}
    named = {"paths": depth.histogram, "gradient": gradient.histogram if gradient else None}
    span |= dict.fromkeys(depth.histogram or (), 0.0)
    bins = {name: Histogram(span | shares).bins(_MOST_BARS) for name, shares in named.items() if shares}
    series = [Series(name, [(x, 100 * y) for x, y in bins[name]], "bars", colour) for colour, name in enumerate(bins)]
    return Chart("Path lengths", "Weight layers on the path", "Share, %", series)


def _means(points: Iterable[tuple[float, float | None]]) -> list[Point]:
    by_x = grouped([(x, y) for x, y in points if y is not None], lambda point: point[0])
    return [(x, statistics.fmean(y for _, y in by_x[x])) for x in sorted(by_x)]


def _norm_chart(lines: Mapping[str, Iterable[tuple[float, float | None]]], when: str = "") -> Chart:
    series = [Series(name, _means(points), colour=colour) for colour, (name, points) in enumerate(lines.items())]
    caption = "The geometric mean of the layers at each depth."
    return Chart(f"Gradient norm against depth{when}", "Depth of the layer", "Gradient norm", series, True, caption)


def gradient_norms(measured: Mapping[str, Gradients]) -> Chart:
    return _norm_chart({name: [(it.depth, it.log10_norm) for it in found.layers] for name, found in measured.items()})


def _dots(reports: Sequence[Report], xs: Iterable[Any], ys: Iterable[Any], errors: Sequence[Any] = ()) -> list[Series]:
    points = enumerate(itertools.zip_longest(reports, xs, ys, errors))
    return [Series(it.model, [(x, y)], "dots", at, error) for at, (it, x, y, error) in points if None not in (x, y)]


def for_reports(reports: Sequence[Report]) -> list[Chart]:
    """Every figure that these reports hold the data for."""
    deepest = max((report.depth.nominal or 0 for report in reports), default=0)
    dots = _dots(reports, [it.depth.nominal for it in reports], [it.depth.effective for it in reports])
    guide = Series("no shortcuts", [(0, 0), (deepest, deepest)], "guide")
    charts = [Chart("Effective against nominal depth", "Nominal depth", "Effective depth", dots and [guide, *dots])]
    charts.append(gradient_norms({report.model: report.gradients for report in reports if report.gradients}))
    charts += _training_charts({report.model: report.training for report in reports if report.training})
    percents, spreads = (
        [(share := getattr(report.training, name, None)) and 100 * share for report in reports]
        for name in ("accuracy", "accuracy_spread")
    )
    for label, x in (
        ("nominal depth", lambda report: report.depth.nominal),
        ("effective depth", lambda report: report.depth.effective),
        ("G-MACs", lambda report: report.macs.total / 1e9),
        ("forecast, ms", METRICS["forecast"].of),
    ):
        dots = _dots(reports, list(map(x, reports)), percents, spreads)
        charts.append(Chart(f"Accuracy against {label}", label[0].upper() + label[1:], "Top-1 accuracy, %", dots))
    return charts


def _training_charts(trained: Mapping[str, Training]) -> list[Chart]:
    def curves(figure: Callable[[Epoch], float | None]) -> list[Series]:
        series = []
        for colour, (name, training) in enumerate(trained.items()):
            epochs = (epoch for run in training.runs if not run.diverged for epoch in run.epochs)
            series.append(Series(name, _means((epoch.epoch, figure(epoch)) for epoch in epochs), colour=colour))
        return series

    def norms(index: int, when: str) -> Chart:
        lines: dict[str, list[tuple[float, float | None]]] = {name: [] for name in trained}
        for name, training in trained.items():
            for run in (run for run in training.runs if run.epochs and not (index and run.diverged)):
                lines[name] += zip(run.layers.values(), run.epochs[index].log10_gradient_norms or (), strict=False)
        return _norm_chart(lines, when)

    training = curves(lambda epoch: epoch.train_loss)
    # Until batch norm has its statistics, the validation loss can be so high that it would flatten every curve.
    ceiling = 2 * max((loss for series in training for _, loss in series.points), default=0)
    validation = [
        series._replace(points=[(epoch, loss) for epoch, loss in series.points if epoch and loss <= ceiling])
        for series in curves(lambda epoch: epoch.validation_loss)
    ]
    left_out = f"Losses above {ceiling:.2g} are left out."
    return [
        Chart("Training loss", "Epoch", "Cross-entropy", training, caption="Means over seeds."),
        Chart("Validation loss", "Epoch", "Cross-entropy", validation, caption=left_out),
        Chart("Gradient-weighted depth", "Epoch", "Depth", curves(lambda epoch: epoch.gradient_depth)),
        norms(0, ", at the start"),
        norms(-1, ", at the end"),
    ]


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
