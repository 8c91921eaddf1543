"""Charts of depth, gradients, training and sweeps, as plain data. The HTML page and matplotlib each draw them."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dl_depth.features.gradients.charts import gradient_norms, mean_at_each_x, norm_chart
from dl_depth.features.profile.metrics import METRICS
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.training_runs import Epoch, Training
from dl_depth.output.document import Chart, Series

GREY = 7  # among the colours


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
            series.append(Series(name, mean_at_each_x((epoch.epoch, figure(epoch)) for epoch in epochs), colour=colour))
        return series

    def norms(index: int, when: str) -> Chart:
        lines: dict[str, list[tuple[float, float | None]]] = {name: [] for name in trained}
        for name, training in trained.items():
            for run in (run for run in training.runs if run.epochs and not (index and run.diverged)):
                lines[name] += zip(run.layers.values(), run.epochs[index].log10_gradient_norms or (), strict=False)
        return norm_chart(lines, when)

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
