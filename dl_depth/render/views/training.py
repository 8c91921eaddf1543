"""The results table of the training protocol."""

from typing import Any

from dl_depth.measurements import Training
from dl_depth.protocol import TrainingResults
from dl_depth.render import charts
from dl_depth.render.document import Block, Cell, Detail, Document, Number, Table, Text
from dl_depth.report import Report
from dl_depth.units import counted, g_macs, show_count, show_depth

FRONT_NOTE = "* No other model is as accurate with fewer MACs."


def document(results: TrainingResults, _: Detail) -> Document:
    protocol, data, best = results.protocol, results.data, front(results.models)
    rows = [_row(report, index in best) for index, report in enumerate(results.models)]
    headings = ["Model", "Nominal depth", "Effective depth", "Gradient depth", "Params", "G-MACs", "Top-1 %"]
    blocks: list[Block] = [Table(headings, rows)]
    blocks.append(Text(f"Top-1 after the last epoch, as mean and standard deviation over seeds. {FRONT_NOTE}", "faint"))
    blocks += [*divergences(results.models), *charts.for_reports(results.models)]
    seeds = max((len(report.training.runs) for report in results.models if report.training), default=0)
    images = f"{data.train_images:,} images of {data.classes:,} classes"
    title = f"{counted(protocol.epochs, 'epoch')} on {images}, {counted(seeds, 'seed')}"
    return Document(title, blocks, lambda: _records(results))


def _row(report: Report, is_on_front: bool) -> list[Cell]:
    depths = (report.depth.nominal, report.depth.effective, report.training.gradient_depth if report.training else None)
    return [
        report.model,
        *(Number(show_depth(depth), depth) for depth in depths),
        Number(show_count(report.params.total), report.params.total),
        Number(g_macs(report.macs.total), report.macs.total),
        accuracy(report.training, is_on_front),
    ]


def front(reports: list[Report]) -> set[int]:
    """The models that no other matches in both accuracy and MACs while beating it in one."""
    points = {
        index: (report.training.accuracy, -report.macs.total)
        for index, report in enumerate(reports)
        if report.training and report.training.accuracy is not None
    }
    return {
        index
        for index, point in points.items()
        if not any(other != point and other[0] >= point[0] and other[1] >= point[1] for other in points.values())
    }


def accuracy(training: Training | None, is_on_front: bool) -> Number:
    if training is None or training.accuracy is None:
        return Number("diverged" if training else "", None)
    spread = "" if training.accuracy_spread is None else f" ± {100 * training.accuracy_spread:.1f}"
    return Number(f"{'* ' * is_on_front}{100 * training.accuracy:.1f}{spread}", training.accuracy)


def divergences(reports: list[Report]) -> list[Text]:
    return [
        Text(
            f"{report.model}, seed {run.seed}, diverged in epoch {len(run.epochs)} and is left out of the mean.",
            "warning",
        )
        for report in reports
        for run in (report.training.runs if report.training else ())
        if run.diverged
    ]


def _records(results: TrainingResults) -> list[dict[str, Any]]:
    return [
        {"model": report.model, "seed": run.seed, "diverged": run.diverged}
        | {key: value for key, value in vars(epoch).items() if key != "log10_gradient_norms"}
        for report in results.models
        for run in (report.training.runs if report.training else ())
        for epoch in run.epochs
    ]
