"""The top rows of a search space, and what its metrics and filters are worth against accuracy."""

from typing import Any

from dl_depth.features.comparing.screening.result import Row, Screening
from dl_depth.features.profile.metrics import METRICS, Totals
from dl_depth.features.profile.views.charts import GREY
from dl_depth.features.profile.views.columns import headed_column
from dl_depth.output.document import Block, Cell, Chart, Detail, Document, Number, Point, Series, Table, Text, exact
from dl_depth.support.units import counted, prefix_for


def document_of(screening: Screening, _: Detail) -> Document:
    blocks: list[Block] = []
    if screening.rows:
        blocks.append(_top_rows_table(screening))
    if screening.correlations:
        blocks.append(_correlations_table(screening))
    if screening.filters:
        blocks.append(_filters_table(screening))
    for row in screening.failures:
        blocks.append(Text(f"Failed: {_name_of(row)}: {' '.join(row['error'].split())}", "warning"))
    blocks += [_accuracy_chart(screening, name) for name in screening.correlations]
    return Document(_title(screening), blocks, lambda: _records(screening))


def _title(screening: Screening) -> str:
    outcomes = [f"{screening.kept:,} kept"]
    if screening.dropped:
        outcomes.append(f"{screening.dropped:,} dropped")
    if screening.failed:
        outcomes.append(f"{screening.failed:,} failed")
    return f"{counted(screening.candidates, 'candidate')} of {screening.model}: {', '.join(outcomes)}"


def _name_of(row: Row) -> str:
    return " ".join(f"{key}={value}" for key, value in row["args"].items()) or "(defaults)"


def _number(value: float | None, format_spec: str, *, missing: str) -> Number:
    return Number(missing if value is None else format(value, format_spec), value)


def _top_rows_table(screening: Screening) -> Table:
    rows = screening.rows
    totals = [Totals(**{name: row[name] for name in (*screening.metrics, "uncounted")}) for row in rows]
    columns: list[tuple[str, list[Cell]]] = [("Candidate", list(map(_name_of, rows)))]
    columns += [headed_column(name, totals) for name in screening.metrics]
    if screening.with_accuracy:
        columns.append(("Accuracy", [_number(row["accuracy"], "g", missing="") for row in rows]))
    title = "Kept" if len(rows) == screening.kept else f"The first {len(rows):,} of those kept"
    if screening.sort:
        title += f", by {screening.sort}"
    return Table.of_columns(columns, title)


def _correlations_table(screening: Screening) -> Table:
    rows: list[list[Cell]] = [
        [name, _number(correlation.spearman, "+.2f", missing="-"), exact(correlation.candidates)]
        for name, correlation in screening.correlations.items()
    ]
    return Table(["Metric", "Spearman", "Candidates"], rows, title="Rank correlation with accuracy")


def _filters_table(screening: Screening) -> Table:
    headings = ["Filter", "Dropped"]
    if screening.tenth:
        headings += [f"Of the best {screening.tenth:,}", f"Of the worst {screening.tenth:,}"]
    rows = []
    for effect in screening.filters:
        row: list[Cell] = [effect.limit, exact(effect.dropped)]
        if screening.tenth:
            row += [exact(effect.of_best), exact(effect.of_worst)]
        rows.append(row)
    return Table(headings, rows)


def _accuracy_chart(screening: Screening, name: str) -> Chart:
    """Returns a scatter plot of accuracy against this metric, with the dropped candidates in grey."""
    metric = METRICS[name]
    sample = screening.sample
    prefix, scale = "", 1
    if metric.unit.is_whole:
        prefix, scale = prefix_for(max((value for value in sample[name] if value is not None), default=0))
    dropped: list[Point] = []
    kept: list[Point] = []
    for value, accuracy, is_dropped in zip(sample[name], sample["accuracy"], sample["dropped"], strict=True):
        if value is not None:
            points = dropped if is_dropped else kept
            points.append((value / scale, accuracy))
    series = [Series("dropped", dropped, "dots", GREY), Series("kept", kept, "dots")]
    axis_label = f"{metric.label}, {prefix}".strip(", ")
    shown = len(sample["accuracy"])
    caption = f"{shown:,} of {screening.with_accuracy:,} candidates." if shown < screening.with_accuracy else ""
    return Chart(f"Accuracy against {name}", axis_label, "Accuracy", series, caption=caption)


def _records(screening: Screening) -> list[dict[str, Any]]:
    """Returns a CSV row for each candidate that is shown."""
    arg_names = dict.fromkeys(key for row in screening.rows for key in row["args"])
    return [
        {
            "index": row["index"],
            **{f"arg_{key}": row["args"].get(key) for key in arg_names},
            **{name: row[name] for name in (*screening.metrics, "accuracy")},
            "macs_complete": not row["uncounted"],
        }
        for row in screening.rows
    ]
