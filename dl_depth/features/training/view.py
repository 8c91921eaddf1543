"""The results table of the training protocol."""

from typing import Any

from dl_depth.features.profile.metrics import METRICS, totals_of
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.training_results import TrainingResults
from dl_depth.features.profile.training_runs import Run, Training
from dl_depth.features.profile.views import charts
from dl_depth.features.profile.views.columns import headed_column
from dl_depth.output.document import Block, Cell, Detail, Document, Number, Table, Text
from dl_depth.support.units import counted, show_depth, show_params

FRONT_NOTE = "* No other model is as accurate with fewer MACs."


def document_of(results: TrainingResults, _: Detail) -> Document:
    """Returns the paper's table for these results, with warnings about diverged runs, and the charts."""
    reports = results.models
    front = pareto_front(reports)
    macs_heading, macs_cells = headed_column("macs", list(map(totals_of, reports)))
    headings = ["Model", "Nominal depth", "Effective depth", "Gradient depth", "Params", macs_heading, "Top-1 %"]
    rows = [_row(report, macs_cells[index], index in front) for index, report in enumerate(reports)]
    blocks: list[Block] = [
        Table(headings, rows),
        Text(f"Top-1 after the last epoch, as mean and standard deviation over seeds. {FRONT_NOTE}", "faint"),
        *divergence_warnings(reports),
        *charts.for_reports(reports),
    ]
    return Document(_title(results), blocks, lambda: _records(results))


def _title(results: TrainingResults) -> str:
    seeds = max((len(report.training.runs) for report in results.models if report.training), default=0)
    images = f"{results.data.train_images:,} images of {results.data.classes:,} classes"
    return f"{counted(results.protocol.epochs, 'epoch')} on {images}, {counted(seeds, 'seed')}"


def _row(report: Report, macs: Cell, is_on_front: bool) -> list[Cell]:
    gradient_depth = report.training.gradient_depth if report.training else None
    depths = (report.depth.nominal, report.depth.effective, gradient_depth)
    return [
        report.model,
        *(Number(show_depth(depth), depth) for depth in depths),
        Number(show_params(report.params.total), report.params.total),
        macs,
        accuracy_cell(report.training, is_on_front),
    ]


def pareto_front(reports: list[Report], cost_metric: str = "macs") -> set[int]:
    """Returns the places of the trained models that no other matches in accuracy and cost while beating it in one."""
    points = {}
    for index, report in enumerate(reports):
        if report.training and report.training.accuracy is not None:
            points[index] = (report.training.accuracy, METRICS[cost_metric].of(report) or 0)

    def is_beaten(accuracy: float, cost: float) -> bool:
        others = (point for point in points.values() if point != (accuracy, cost))
        return any(other_accuracy >= accuracy and other_cost <= cost for other_accuracy, other_cost in others)

    return {index for index, point in points.items() if not is_beaten(*point)}


def accuracy_cell(training: Training | None, is_on_front: bool) -> Number:
    """Returns the mean accuracy in percent, with its spread over seeds, and a star for a model on the front."""
    if training is None:
        return Number("", None)
    if training.accuracy is None:
        return Number("diverged", None)
    star = "* " if is_on_front else ""
    spread = "" if training.accuracy_spread is None else f" ± {100 * training.accuracy_spread:.1f}"
    return Number(f"{star}{100 * training.accuracy:.1f}{spread}", training.accuracy)


def divergence_warnings(reports: list[Report]) -> list[Text]:
    return [
        Text(f"{name}, seed {run.seed}, diverged in epoch {len(run.epochs)} and is left out of the mean.", "warning")
        for name, run in _named_runs(reports)
        if run.diverged
    ]


def _named_runs(reports: list[Report]) -> list[tuple[str, Run]]:
    """Returns every run, with the name of its model."""
    return [(report.model, run) for report in reports if report.training for run in report.training.runs]


def _records(results: TrainingResults) -> list[dict[str, Any]]:
    """Returns a CSV row for each epoch of each run."""
    records = []
    for name, run in _named_runs(results.models):
        for epoch in run.epochs:
            figures = {key: value for key, value in epoch._asdict().items() if key != "log10_gradient_norms"}
            records.append({"model": name, "seed": run.seed, "diverged": run.diverged} | figures)
    return records
