"""Shows two sets of totals and the edits between them, alike for `compare` and `check`."""

import re
from collections.abc import Collection, Sequence

from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.age import holds_least_memory_only
from dl_depth.features.profile.metrics import METRICS, Metric, Totals, measured_alike
from dl_depth.output.document import Block, Cell, Number, PageOnly, Table, Text, Tone
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import TIME, counted, show_percent

_SHARES = ("params", "macs", "effective_depth")
_MOST_ROWS = 20
_TONES: dict[str, Tone] = {"added": "good", "removed": "bad", "renamed": "faint"}


def metric_rows(before: Totals | None, after: Totals, limited: Collection[str] = ()) -> dict[str, list[Cell]]:
    """Returns a row for each metric worth showing: its label and figures, and with `before` their difference.

    `limited` names the metrics that have a limit.
    """
    columns = measured_alike(before, after) if before else [after]
    rows: dict[str, list[Cell]] = {}
    for name, metric in METRICS.items():
        if not _is_worth_showing(metric, columns, is_limited=name in limited):
            continue
        label = metric.label
        if name == "activation_memory" and before and any(map(holds_least_memory_only, columns)):
            label = "Least activation memory"
        rows[name] = [label, *(_figure_cell(metric, totals) for totals in columns)]
        if before:
            rows[name].append(_difference_cell(metric, *(getattr(totals, name) for totals in columns)))
    return rows


def _is_worth_showing(metric: Metric, columns: Sequence[Totals], *, is_limited: bool) -> bool:
    """Whether the metric was measured, and either has a limit or says more than another does."""
    if (metric.needs or metric.needs_card) and getattr(columns[-1], metric.name) is None:
        return False
    if not metric.usually or is_limited:
        return True
    return any(getattr(totals, metric.name) not in (None, getattr(totals, metric.usually)) for totals in columns)


def _figure_cell(metric: Metric, totals: Totals) -> Number:
    value = getattr(totals, metric.name)
    prefix = ">= " if metric.is_counted and totals.uncounted else ""
    return Number(prefix + metric.show(value), value)


def _difference_cell(metric: Metric, was: float | None, now: float | None) -> Number:
    if was is None or now is None:
        return Number("", None)
    difference = now - was
    text = metric.show_change(difference)
    if difference and (metric.unit.is_whole or metric.unit is TIME) and (percent := show_percent(was, now)):
        text += f" ({percent})"
    return Number(text, difference)


def change_blocks(changes: Sequence[Change]) -> list[Block]:
    """Returns the table of changes, with one row for each edit however often it is made. A page gets all its rows."""
    if not changes:
        return [Text("The architecture is unchanged.", "faint")]
    groups = list(grouped(changes, lambda change: (change.kind, change.detail, change.in_training)).values())
    if len(groups) <= _MOST_ROWS + 1:
        return [_change_table(groups, len(groups))]
    return [_change_table(groups, _MOST_ROWS), PageOnly(lambda: _change_table(groups, len(groups)))]


def _change_table(groups: Sequence[Sequence[Change]], most_rows: int) -> Table:
    """Returns a table with a row for each of the first groups of equal changes, and one for all the rest."""
    shown = groups[:most_rows]
    rows = [_change_row(group) for group in shown]
    tones = [_TONES.get(group[0].kind, "warning") for group in shown]
    if rest := [change for group in groups[most_rows:] for change in group]:
        rows.append(["", f"{len(rest):,} more", *_share_cells(rest), "--json lists them all"])
        tones.append("faint")
    changes = [change for group in groups for change in group]
    total: list[Cell] | None = ["Total", "", *_share_cells(changes), ""] if len(rows) > 1 else None
    title = counted(len(changes), "change") + ", with shares of parameters, MACs and effective depth"
    return Table(["Edit", "Module", "Params", "MACs", "Depth", "Detail"], rows, total, title, tones)


def _change_row(group: Sequence[Change]) -> list[Cell]:
    first = group[0]
    detail = f"in training: {first.detail}" if first.in_training else first.detail
    if len(group) > 1:
        detail += f", {len(group):,} times"
    return [first.kind, _places(group), *_share_cells(group), detail]


def _share_cells(changes: Sequence[Change]) -> list[Cell]:
    """Returns what these changes together add to parameters, MACs and effective depth."""
    cells: list[Cell] = []
    for metric in _SHARES:
        total = round(sum(getattr(change, metric) or 0 for change in changes), 9)
        cells.append(Number(METRICS[metric].show_change(total), total))
    return cells


def _places(changes: Sequence[Change]) -> str:
    """Returns the modules of these changes in few words: as a pattern, if they differ only in their numbers.

    >>> _places([Change("changed", module, "") for module in ("layer1.0.act", "layer2.1.act")])
    'layer*.*.act'
    """
    modules = list(dict.fromkeys(change.module for change in changes))
    pieces = [re.split(r"([0-9]+)", module) for module in modules]  # text and numbers in turn
    if len({tuple(of_module[::2]) for of_module in pieces}) == 1:
        pattern = "".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*pieces, strict=True))
        return pattern or "(model)"
    if common := common_module(modules):
        return f"{common}.*"
    return listed((module or "(model)" for module in modules), most=2)
