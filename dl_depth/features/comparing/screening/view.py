"""The top rows of a search space, and what its metrics and filters are worth against accuracy."""

from typing import Any

from dl_depth.features.comparing.screening.result import Row, Screening
from dl_depth.features.profile.metrics import METRICS, Totals
from dl_depth.features.profile.views.charts import GREY
from dl_depth.features.profile.views.columns import headed_column
from dl_depth.output.document import Block, Cell, Chart, Detail, Document, Number, Series, Table, Text, exact
from dl_depth.support.units import counted, prefix_for


def document_of(result: Screening, _: Detail) -> Document:
    counts = {"kept": result.kept, "dropped": result.dropped, "failed": result.failed}
    outcomes = [f"{count:,} {word}" for word, count in counts.items() if count or word == "kept"]
    blocks: list[Block] = [_top_rows(result)] if result.rows else []
    blocks += [_correlations(result)] if result.correlations else []
    blocks += [_filters(result)] if result.filters else []
    blocks += (Text(f"Failed: {_name(row)}: {' '.join(row['error'].split())}", "warning") for row in result.failures)
    blocks += (_chart(result, name) for name in result.correlations)
    title = f"{counted(result.candidates, 'candidate')} of {result.model}: {', '.join(outcomes)}"
    return Document(title, blocks, lambda: _records(result))


def _name(row: Row) -> str:
    return " ".join(f"{key}={value}" for key, value in row["args"].items()) or "(defaults)"


def _top_rows(result: Screening) -> Table:
    rows = result.rows
    totals = [Totals(**{name: row[name] for name in (*result.metrics, "uncounted")}) for row in rows]
    columns: list[tuple[str, list[Cell]]] = [("Candidate", list(map(_name, rows)))]
    columns += (headed_column(name, totals) for name in result.metrics)
    if result.with_accuracy:
        accuracies = (row["accuracy"] for row in rows)
        columns.append(("Accuracy", [Number("" if it is None else f"{it:g}", it) for it in accuracies]))
    count = "Kept" if len(rows) == result.kept else f"The first {len(rows):,} of those kept"
    return Table.of_columns(columns, count + (f", by {result.sort}" if result.sort else ""))


def _correlations(result: Screening) -> Table:
    rows: list[list[Cell]] = [
        [name, Number("-" if it.spearman is None else f"{it.spearman:+.2f}", it.spearman), exact(it.candidates)]
        for name, it in result.correlations.items()
    ]
    return Table(["Metric", "Spearman", "Candidates"], rows, title="Rank correlation with accuracy")


def _filters(result: Screening) -> Table:
    headings = ["Filter", "Dropped", *(f"Of the {end} {result.tenth:,}" for end in ("best", "worst") if result.tenth)]
    rows = [[it.limit, *map(exact, (it.dropped, it.of_best, it.of_worst))][: len(headings)] for it in result.filters]
    return Table(headings, rows)  # type: ignore[arg-type]


def _chart(result: Screening, name: str) -> Chart:
    metric, sample = METRICS[name], result.sample
    points = [it for it in zip(sample[name], sample["accuracy"], sample["dropped"], strict=True) if it[0] is not None]
    prefix, size = prefix_for(max((x for x, _, _ in points), default=0)) if metric.unit.is_whole else ("", 1)
    dropped, kept = ([(x / size, y) for x, y, is_dropped in points if is_dropped == wanted] for wanted in (True, False))
    series = [Series("dropped", dropped, "dots", GREY), Series("kept", kept, "dots")]
    shown, label = len(sample["accuracy"]), f"{metric.label}, {prefix}".strip(", ")
    caption = f"{shown:,} of {result.with_accuracy:,} candidates." if shown < result.with_accuracy else ""
    return Chart(f"Accuracy against {name}", label, "Accuracy", series, caption=caption)


def _records(result: Screening) -> list[dict[str, Any]]:
    keys = dict.fromkeys(key for row in result.rows for key in row["args"])
    return [
        {"index": row["index"], **{f"arg_{key}": row["args"].get(key) for key in keys}}
        | {name: row[name] for name in (*result.metrics, "accuracy")}
        | {"macs_complete": not row["uncounted"]}
        for row in result.rows
    ]
