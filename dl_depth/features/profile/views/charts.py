"""Charts of depth, gradients and training, as plain data. The HTML page and matplotlib each draw them."""

from collections.abc import Callable, Mapping, Sequence

from dl_depth.features.gradients.charts import gradient_norms, mean_at_each_x, norm_chart
from dl_depth.features.profile.metrics import METRICS
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.training_runs import Epoch, Training
from dl_depth.output.document import Chart, Series

GREY = 7  # among the colours


def for_reports(reports: Sequence[Report]) -> list[Chart]:
    """Returns every chart of these reports. One whose figures they lack has no points, and so is not drawn."""
    return [
        _depth_chart(reports),
        gradient_norms({report.model: report.gradients for report in reports if report.gradients}),
        *_training_charts({report.model: report.training for report in reports if report.training}),
        _accuracy_chart(reports, "nominal depth", lambda report: report.depth.nominal),
        _accuracy_chart(reports, "effective depth", lambda report: report.depth.effective),
        _accuracy_chart(reports, "G-MACs", lambda report: report.macs.total / 1e9),
        _accuracy_chart(reports, "forecast, ms", METRICS["forecast"].of),
    ]


def _depth_chart(reports: Sequence[Report]) -> Chart:
    """Returns a dot for each model, below the line on which a model without shortcuts would lie."""
    series = []
    for colour, report in enumerate(reports):
        nominal, effective = report.depth.nominal, report.depth.effective
        if nominal is not None and effective is not None:
            series.append(Series(report.model, [(nominal, effective)], "dots", colour))
    if series:
        deepest = max(report.depth.nominal or 0 for report in reports)
        series.insert(0, Series("no shortcuts", [(0, 0), (deepest, deepest)], "guide"))
    return Chart("Effective against nominal depth", "Nominal depth", "Effective depth", series)


def _accuracy_chart(reports: Sequence[Report], label: str, x_of: Callable[[Report], float | None]) -> Chart:
    """Returns a dot for each trained model, with the spread over its seeds as a whisker."""
    series = []
    for colour, report in enumerate(reports):
        x = x_of(report)
        training = report.training
        if x is None or training is None or training.accuracy is None:
            continue
        spread = None if training.accuracy_spread is None else 100 * training.accuracy_spread
        series.append(Series(report.model, [(x, 100 * training.accuracy)], "dots", colour, spread))
    return Chart(f"Accuracy against {label}", label[0].upper() + label[1:], "Top-1 accuracy, %", series)


def _training_charts(trained: Mapping[str, Training]) -> list[Chart]:
    """Returns the losses and gradient depth by epoch, and the gradient norms at the start and the end."""
    training_loss = _curves(trained, lambda epoch: epoch.train_loss)
    # Until batch norm has its statistics, the validation loss can be so high that it would flatten every curve.
    ceiling = 2 * max((loss for series in training_loss for _, loss in series.points), default=0)
    validation_loss = [
        series._replace(points=[(epoch, loss) for epoch, loss in series.points if epoch and loss <= ceiling])
        for series in _curves(trained, lambda epoch: epoch.validation_loss)
    ]
    left_out = f"Losses above {ceiling:.2g} are left out."
    return [
        Chart("Training loss", "Epoch", "Cross-entropy", training_loss, caption="Means over seeds."),
        Chart("Validation loss", "Epoch", "Cross-entropy", validation_loss, caption=left_out),
        Chart("Gradient-weighted depth", "Epoch", "Depth", _curves(trained, lambda epoch: epoch.gradient_depth)),
        norm_chart(_norms_by_depth(trained, at_end=False), ", at the start"),
        norm_chart(_norms_by_depth(trained, at_end=True), ", at the end"),
    ]


def _curves(trained: Mapping[str, Training], figure: Callable[[Epoch], float | None]) -> list[Series]:
    """Returns a line for each model: a figure by epoch, as the mean over the runs that did not diverge."""
    series = []
    for colour, (name, training) in enumerate(trained.items()):
        epochs = (epoch for run in training.runs if not run.diverged for epoch in run.epochs)
        series.append(Series(name, mean_at_each_x((epoch.epoch, figure(epoch)) for epoch in epochs), colour=colour))
    return series


def _norms_by_depth(trained: Mapping[str, Training], *, at_end: bool) -> dict[str, list[tuple[float, float | None]]]:
    """Returns, for each model, the depth and the logarithm of the gradient norm of each layer in each run.

    A run that diverged counts at the start, but not at the end.
    """
    points: dict[str, list[tuple[float, float | None]]] = {name: [] for name in trained}
    for name, training in trained.items():
        for run in training.runs:
            if not run.epochs or (at_end and run.diverged):
                continue
            epoch = run.epochs[-1 if at_end else 0]
            points[name] += zip(run.layers.values(), epoch.log10_gradient_norms or (), strict=False)
    return points
