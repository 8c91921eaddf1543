"""Two sets of totals, the edits between them and the limits broken, shown alike by `compare` and `check`."""

import re
from collections.abc import Collection, Sequence

from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import METRICS, Metric, Totals, measured_alike
from dl_depth.output.document import Block, Cell, Number, PageOnly, Table, Text, Tone
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import TIME, counted, show_percent

_SHARES = ("params", "macs", "effective_depth")
_MOST_CHANGES = 20
_TONES: dict[str, Tone] = {"added": "good", "removed": "bad", "renamed": "faint"}


def _cell(metric: Metric, totals: Totals) -> Number:
    value, bound = getattr(totals, metric.name), ">= " if metric.is_counted and totals.uncounted else ""
    return Number(bound + metric.show(value), value)


def metric_rows(before: Totals | None, after: Totals, limited: Collection[str] = ()) -> dict[str, list[Cell]]:
    rows: dict[str, list[Cell]] = {}
    before, after = measured_alike(before, after) if before else (None, after)
    for name, metric in METRICS.items():
        if name == "activation_memory" and before and None in (t.least_activation_memory for t in (before, after)):
            metric = metric._replace(label="Least activation memory")
        was, now = getattr(before, name, None), getattr(after, name)
        if (metric.needs or metric.needs_card) and now is None:
            continue
        usual = (getattr(own, name) in (None, getattr(own, metric.usually or name)) for own in (before or after, after))
        if metric.usually and all(usual) and name not in limited:
            continue
        rows[name] = [metric.label, *(_cell(metric, own) for own in (before, after) if own)]
        if before:
            change = None if was is None or now is None else now - was
            percent = show_percent(was, now) if change and (metric.unit.is_whole or metric.unit is TIME) else ""
            text = metric.show_change(change) + (f" ({percent})" if percent else "")
            rows[name].append(Number(text, change))
    return rows


def _places(changes: Sequence[Change]) -> str:
    """
    >>> _places([Change("changed", module, "") for module in ("layer1.0.act", "layer2.1.act")])
    'layer*.*.act'
    """
    modules = list(dict.fromkeys(change.module for change in changes))
    parts = [re.split(r"([0-9]+)", module) for module in modules]
    if len({tuple(own[::2]) for own in parts}) == 1:
        return "".join(same[0] if len(set(same)) == 1 else "*" for same in zip(*parts, strict=True)) or "(model)"
    common = common_module(modules)
    return f"{common}.*" if common else listed((module or "(model)" for module in modules), most=2)


def change_blocks(changes: Sequence[Change]) -> list[Block]:
    # One row for each edit, wherever it is made.
    groups = list(grouped(changes, lambda change: (change.kind, change.detail, change.in_training)).values())
    if len(groups) <= _MOST_CHANGES + 1:
        return [_table(groups, len(groups))] if changes else [Text("The architecture is unchanged.", "faint")]
    return [_table(groups, _MOST_CHANGES), PageOnly(lambda: _table(groups, len(groups)))]


def _table(groups: Sequence[Sequence[Change]], shown: int) -> Table:
    def shares(group: Sequence[Change]) -> list[Cell]:
        sums = ((metric, round(sum(getattr(change, metric) or 0 for change in group), 9)) for metric in _SHARES)
        return [Number(METRICS[metric].show_change(total), total) for metric, total in sums]

    def row(group: Sequence[Change]) -> list[Cell]:
        detail = "in training: " * group[0].in_training + group[0].detail
        times = f", {len(group):,} times" if len(group) > 1 else ""
        return [group[0].kind, _places(group), *shares(group), detail + times]

    changes = [change for group in groups for change in group]
    rows = list(map(row, groups[:shown]))
    tones = [_TONES.get(group[0].kind, "warning") for group in groups[:shown]]
    if rest := [change for group in groups[shown:] for change in group]:
        rows.append(["", f"{len(rest):,} more", *shares(rest), "--json lists them all"])
        tones.append("faint")
    total: list[Cell] | None = ["Total", "", *shares(changes), ""] if len(rows) > 1 else None
    title = counted(len(changes), "change") + ", with shares of parameters, MACs and effective depth"
    return Table(["Edit", "Module", "Params", "MACs", "Depth", "Detail"], rows, total, title, tones)
