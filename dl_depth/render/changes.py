"""Two sets of totals, the edits between them and the limits broken, shown alike by `compare` and `check`."""

from collections.abc import Sequence

from dl_depth.gate.figures import METRICS, Totals, show_change, show_metric, show_percent
from dl_depth.gate.results import Change
from dl_depth.render.document import Block, Cell, Number, PageOnly, Table, Text, Tone
from dl_depth.report import Violation
from dl_depth.units import counted

LABELS = dict(
    zip(
        METRICS,
        ("Parameters", "MACs", "Nominal depth", "Effective depth", "Activation memory", "Gradient depth"),
        strict=True,
    )
)
_SHARES = ("params", "macs", "effective_depth")
_MOST_CHANGES = 20
_TONES: dict[str, Tone] = {
    "added": "good",
    "removed": "bad",
    "changed": "warning",
    "rewired": "warning",
    "renamed": "faint",
}


def metric_cell(metric: str, totals: Totals) -> Number:
    value = getattr(totals, metric)
    return Number(">= " * bool(metric == "macs" and totals.uncounted) + show_metric(metric, value), value)


def metric_rows(before: Totals | None, after: Totals) -> dict[str, list[Cell]]:
    rows: dict[str, list[Cell]] = {}
    for metric, label in LABELS.items():
        if metric == "gradient_depth" and after.gradient_depth is None:
            continue
        rows[metric] = [label, metric_cell(metric, after)]
        if before:
            was, now = getattr(before, metric), getattr(after, metric)
            change = None if was is None or now is None else now - was
            percent = show_percent(was, now) if change and not metric.endswith("depth") else ""
            text = show_change(metric, change) + f" ({percent})" * bool(percent)
            rows[metric] = [label, metric_cell(metric, before), metric_cell(metric, after), Number(text, change)]
    return rows


def change_blocks(changes: Sequence[Change]) -> list[Block]:
    if len(changes) <= _MOST_CHANGES + 1:
        return [_table(changes, len(changes))] if changes else [Text("The architecture is unchanged.", "faint")]
    return [_table(changes, _MOST_CHANGES), PageOnly(lambda: _table(changes, len(changes)))]


def _table(changes: Sequence[Change], shown: int) -> Table:
    def shares(group: Sequence[Change]) -> list[Cell]:
        sums = ((metric, round(sum(getattr(change, metric) or 0 for change in group), 9)) for metric in _SHARES)
        return [Number(show_change(metric, total), total) for metric, total in sums]

    rows: list[list[Cell]] = [
        [change.kind, change.module or "(model)", *shares([change]), change.detail] for change in changes[:shown]
    ]
    tones = [_TONES[change.kind] for change in changes[:shown]]
    if rest := changes[shown:]:
        rows.append(["", f"{len(rest):,} more", *shares(rest), "--json lists them all"])
        tones.append("faint")
    total: list[Cell] | None = ["Total", "", *shares(changes), ""] if len(rows) > 1 else None
    return Table(
        ["Edit", "Module", "Params", "MACs", "Depth", "Detail"],
        rows,
        total,
        counted(len(changes), "change") + ", with shares of parameters, MACs and effective depth",
        tones,
    )


def violation_blocks(violations: Sequence[Violation], *, named: bool = False) -> list[Block]:
    return [Text(f"{violation.model}: " * named + violation.message, "bad") for violation in violations]
