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
    protocol, data, best = results.protocol, results.data, front(results.models)
    unit, macs = headed_column("macs", list(map(totals_of, results.models)))
    rows = [_row(report, macs[index], index in best) for index, report in enumerate(results.models)]
    headings = ["Model", "Nominal depth", "Effective depth", "Gradient depth", "Params", unit, "Top-1 %"]
    blocks: list[Block] = [Table(headings, rows)]
    blocks.append(Text(f"Top-1 after the last epoch, as mean and standard deviation over seeds. {FRONT_NOTE}", "faint"))
    blocks += [*divergences(results.models), *charts.for_reports(results.models)]
    seeds = max((len(report.training.runs) for report in results.models if report.training), default=0)
    images = f"{data.train_images:,} images of {data.classes:,} classes"
    title = f"{counted(protocol.epochs, 'epoch')} on {images}, {counted(seeds, 'seed')}"
    return Document(title, blocks, lambda: _records(results))


def _row(report: Report, macs: Cell, is_on_front: bool) -> list[Cell]:
    depths = (report.depth.nominal, report.depth.effective, report.training.gradient_depth if report.training else None)
    shown, params = (Number(show_depth(depth), depth) for depth in depths), report.params.total
    return [report.model, *shown, Number(show_params(params), params), macs, accuracy(report.training, is_on_front)]


def front(reports: list[Report], cost: str = "macs") -> set[int]:
    """The models that no other matches in both accuracy and cost while beating it in one."""
    scores = [report.training.accuracy if report.training else None for report in reports]
    costs = [METRICS[cost].of(report) or 0 for report in reports]
    points = {index: (score, -costs[index]) for index, score in enumerate(scores) if score is not None}
    beaten = {at for at, a in points.items() for b in points.values() if a != b and b[0] >= a[0] and b[1] >= a[1]}
    return points.keys() - beaten


def accuracy(training: Training | None, is_on_front: bool) -> Number:
    if training is None or training.accuracy is None:
        return Number("diverged" if training else "", None)
    spread = "" if training.accuracy_spread is None else f" ± {100 * training.accuracy_spread:.1f}"
    return Number(f"{'* ' if is_on_front else ''}{100 * training.accuracy:.1f}{spread}", training.accuracy)


def _runs(reports: list[Report]) -> list[tuple[str, Run]]:
    return [(report.model, run) for report in reports if report.training for run in report.training.runs]


def divergences(reports: list[Report]) -> list[Text]:
    text = "{}, seed {}, diverged in epoch {} and is left out of the mean."
    return [
        Text(text.format(name, run.seed, len(run.epochs)), "warning") for name, run in _runs(reports) if run.diverged
    ]


def _records(results: TrainingResults) -> list[dict[str, Any]]:
    return [
        {"model": name, "seed": run.seed, "diverged": run.diverged}
        | {key: value for key, value in epoch._asdict().items() if key != "log10_gradient_norms"}
        for name, run in _runs(results.models)
        for epoch in run.epochs
    ]
