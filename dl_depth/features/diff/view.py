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
from dl_depth.support.units import DEPTH, TIME, counted, show_percent

# By metric: the heading of its column, and its name in a sentence.
_SHARES = {
    "params": ("Params", "parameters"),
    "macs": ("MACs", "MACs"),
    "effective_depth": ("Depth", "effective depth"),
}
_LEAST_SHOWN = 0.005
_MOST_ROWS = 20
_LONGEST_SOURCE = 28  # characters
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
    if metric.unit is DEPTH and abs(difference) < _LEAST_SHOWN:
        return Number("0", 0)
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
    changes = [change for group in groups for change in group]
    shown = groups[:most_rows]
    metrics = [metric for metric in _SHARES if any(_share(group, metric) for group in groups)]
    rows = [_change_row(group, metrics) for group in shown]
    tones = [_TONES.get(group[0].kind, "warning") for group in shown]
    if rest := [change for group in groups[most_rows:] for change in group]:
        rows.append(["", f"{len(rest):,} more", *_share_cells(rest, metrics), "--json lists them all"])
        tones.append("faint")
    title = counted(len(changes), "change")
    total: list[Cell] | None = None
    if metrics:
        title += f", with shares of {listed(_SHARES[metric][1] for metric in metrics)}"
        if len(rows) > 1:
            total = ["Total", "", *_share_cells(changes, metrics), ""]
    return Table(["Edit", "Module", *(_SHARES[metric][0] for metric in metrics), "Detail"], rows, total, title, tones)


def _change_row(group: Sequence[Change], metrics: Sequence[str]) -> list[Cell]:
    first = group[0]
    detail = f"in training: {first.detail}" if first.in_training else first.detail
    if len(group) > 1:
        detail += f", {len(group):,} times"
    if sources := dict.fromkeys(_short_source(change.source) for change in group if change.source):
        detail += f" ({listed(sources, most=2)})"
    return [first.kind, _places(group), *_share_cells(group, metrics), detail]


def _short_source(source: str) -> str:
    """Returns a file and line without the folders, if those would break it over two lines of a cell."""
    return source if len(source) <= _LONGEST_SOURCE else source.rpartition("/")[2]


def _share(changes: Sequence[Change], metric: str) -> float:
    """Returns what these changes together add to a metric. Less depth than a table would show is none."""
    total: float = round(sum(getattr(change, metric) or 0 for change in changes), 9)
    return total if abs(total) >= _LEAST_SHOWN else 0


def _share_cells(changes: Sequence[Change], metrics: Sequence[str]) -> list[Cell]:
    shares = {metric: _share(changes, metric) for metric in metrics}
    return [Number(METRICS[metric].show_change(share), share) for metric, share in shares.items()]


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
