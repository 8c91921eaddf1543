"""Models side by side, and what changed between two."""

from typing import Any

from dl_depth.features.checkpoints.view import verdict_blocks
from dl_depth.features.comparing.charts import sweep_charts
from dl_depth.features.comparing.result import Comparison
from dl_depth.features.diff.view import change_blocks, metric_rows
from dl_depth.features.hardware.roofline import Roofline
from dl_depth.features.profile.metrics import METRICS, measured_alike, totals_of
from dl_depth.features.profile.report import Report, Violation
from dl_depth.features.profile.views import charts
from dl_depth.features.profile.views.columns import decimals_for, headed_column
from dl_depth.features.profile.views.estimates import rooflines_of
from dl_depth.features.profile.views.headline import show_field
from dl_depth.features.profile.views.violations import violation_blocks
from dl_depth.features.profile.warnings import warnings_about
from dl_depth.features.train_step.view import describe
from dl_depth.features.training import view as training
from dl_depth.output.document import Block, Cell, Detail, Document, Number, Picture, Table, Text
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import counted, show_percent

_ROOM_FOR_A_NAME = 16
_PER_DEPTH = "ms per depth"
_TIME_NOTE = "* No other model is as accurate in less time."


def document_of(comparison: Comparison, _: Detail) -> Document:
    models = comparison.models
    blocks = violation_blocks(comparison.violations, named=not comparison.is_diff)
    blocks += (Text(f"Skipped {it.model}: {' '.join(it.error.split())}", "warning") for it in comparison.failures)
    shows_edits = comparison.is_diff and not comparison.columns  # chosen columns make a table to be pasted
    blocks += verdict_blocks(comparison.existing_weights, comparison.keys) if shows_edits else []
    if models:
        blocks.append(_pair_table(*models) if shows_edits and not comparison.sort else _wide_table(comparison))
    blocks += change_blocks(comparison.changes) if shows_edits else []
    blocks += _notes(comparison)
    if comparison.limits and not comparison.violations and not comparison.failures:
        blocks.append(Text(f"Within the limits: {listed(comparison.limits)}.", "good"))
    blocks += _diagrams(comparison) if comparison.is_diff else []
    blocks += sweep_charts(comparison) or charts.for_reports(models)
    count = len(models) + len(comparison.dropped) + len(comparison.failures)
    pair = " against ".join(report.model for report in comparison.pair[::-1])
    title = pair if comparison.is_diff else counted(count, "model")
    title = f"{swept}, as {title}" if (swept := _long_swept_name(comparison)) else title
    inputs = set(map(_inputs, models))
    title += f" on {inputs.pop()}" if len(inputs) == 1 else ""
    return Document(title, blocks, lambda: [_record(report, comparison) for report in models])


def _diagrams(comparison: Comparison) -> list[Block]:
    def draw(index: int) -> str:
        from dl_depth.features.comparing.charts import draw_changes

        return draw_changes(comparison.pair[index], comparison.changes, is_before=not index)

    before, after = comparison.pair
    return [
        Picture(f"Before: {before.model}", lambda: draw(0), "Removed layers are red."),
        Picture(f"After: {after.model}", lambda: draw(1), "Added layers are green, and changed ones amber."),
    ]


def _long_swept_name(comparison: Comparison) -> str | None:
    """The title gives it once, since the rows have no room for it."""
    names = {point.model for point in comparison.sweep.values()}
    return names.pop() if len(names) == 1 and max(map(len, comparison.sweep)) > _ROOM_FOR_A_NAME else None


def _inputs(report: Report) -> str:
    return ", ".join(map(str, report.inputs))


def _field(report: Report) -> Number:
    return Number(show_field(report.receptive_field), max(report.receptive_field.size or [0]))


def _pair_table(first: Report, second: Report) -> Table:
    by_metric = metric_rows(totals_of(first), totals_of(second))
    by_metric["receptive_field"][1:3] = [_field(first), _field(second)]
    rows = list(by_metric.values())
    rows += [[_PER_DEPTH, *_per_depth([first, second]), ""]] if first.latency and second.latency else []
    rows += [["Fits", *fits, ""]] if (fits := _fits([first, second])) else []
    if _inputs(first) != _inputs(second):
        rows.insert(0, ["Input", _inputs(first), _inputs(second), ""])
    if first.training or second.training:
        rows.append(["Top-1 %", *(training.accuracy(own.training, False) for own in (first, second)), ""])
    return Table(["", "Before", "After", "Change"], rows)


def _names(models: list[Report], *, is_sorted: bool) -> list[str]:
    """Rows that share a name show the arguments in which they differ, or else their order as given."""
    names = []
    for report in models:
        twins = [twin.args for twin in models if twin.model == report.model]
        differing = (f"{key}={text}" for key, text in report.args.items() if any(it.get(key) != text for it in twins))
        names.append(" ".join([report.model, *differing]))
    rows = list(zip(names, map(_inputs, models), strict=True))
    return [
        f"{row[0]} #{rows[: at + 1].count(row)}" if rows.count(row) > 1 and not is_sorted else row[0]
        for at, row in enumerate(rows)
    ]


def _need_their_inputs(comparison: Comparison) -> bool:
    """Whether rows differ in their inputs, beyond what their names say of a sweep."""
    points = grouped(comparison.models, lambda it: repr(getattr(comparison.sweep.get(it.model), "values", None)))
    return any(len(set(map(_inputs, own))) > 1 for own in points.values())


def _per_depth(models: list[Report]) -> list[Cell]:
    values = [it.latency.median_ms / it.depth.effective if it.latency and it.depth.effective else None for it in models]
    decimals = decimals_for([value for value in values if value], 1)
    return [Number(f"{value:,.{decimals}f}" if value else "", value) for value in values]


def _time_metric(models: list[Report]) -> str | None:
    """That all of them have, measured if possible."""
    return next((name for name in ("latency", "forecast") if all(map(METRICS[name].of, models))), None)


def _estimate(report: Report) -> tuple[str, Roofline] | None:
    """That of the training step or the next token, if one was asked for, and what it is of."""
    return next(reversed(rooflines_of(report).items()), None)


def _fits(models: list[Report]) -> list[Cell]:
    """Empty if saved reports hold estimates that cannot be compared."""
    found = [estimate for report in models if (estimate := _estimate(report))]
    are_alike = len(found) == len(models) and len({(subject, own.hardware.name) for subject, own in found}) == 1
    return ["yes" if roofline.fits else "no" for _, roofline in found if are_alike]


def _usual_columns(models: list[Report], *, beside_inputs: bool) -> list[str]:
    """A terminal has room for nine, and inputs take that of two."""
    measured = (metric for metric in METRICS.values() if metric.needs or metric.needs_card)
    extra = [
        it.name
        for it in measured
        if any(it.of(own) if it.needs_card else getattr(own, str(it.needs)) for own in models)
    ]
    extra += ["accuracy"] * any(report.training for report in models)
    room = 4 - 2 * beside_inputs - len(extra) - len({"latency", "forecast", "accuracy"}.intersection(extra))
    kept = ["effective_depth", "nominal_depth", "activation_memory", "receptive_field"][: max(room, 1)]
    return ["params", "macs", *(name for name in METRICS if name in kept), *extra]


def _wide_table(comparison: Comparison) -> Table:
    models, base = comparison.models, comparison.reference_totals
    totals = list(map(totals_of, models))
    names, fits = _names(models, is_sorted=bool(comparison.sort)), _fits(models)
    if swept := _long_swept_name(comparison):
        names = [name.removeprefix(swept).strip() for name in names]
    columns: list[tuple[str, list[Cell]]] = [("Model", [*names])]
    if beside_inputs := _need_their_inputs(comparison):
        columns.append(("Input", list(map(_inputs, models))))
    for name in comparison.columns or _usual_columns(models, beside_inputs=beside_inputs):
        if name == "accuracy":
            front = training.front(models, _time_metric(models) or "macs")
            columns.append(("Top-1 %", [training.accuracy(own.training, at in front) for at, own in enumerate(models)]))
        else:
            columns.append(headed_column(name, totals))
        columns += [(_PER_DEPTH, _per_depth(models))] if name == "latency" else []
        if name in ("params", "macs") and not comparison.columns and not fits:
            values = [getattr(own, name) for own in totals]
            columns.append(("Change", [Number(show_percent(getattr(base, name), value), value) for value in values]))
    return Table.of_columns([*columns, ("Fits", fits)] if fits else columns)


def _notes(comparison: Comparison) -> list[Block]:
    models = comparison.models
    notes: list[Block] = []
    if models and not comparison.is_diff:
        remarks = [] if comparison.columns or _fits(models) else [f"Changes are from {comparison.reference}."]
        if any(report.training for report in models):
            remarks.append(_TIME_NOTE if _time_metric(models) else training.FRONT_NOTE)
        notes += [Text(" ".join(remarks), "faint")] if remarks else []
    if any(report.forecast for report in models):
        devices = [report.forecast.conditions if report.forecast else "none" for report in models]
        where = devices[0] if len(set(devices)) == 1 else f"different devices, in order: {listed(devices, most=9)}"
        fits = f"; Fits is of {estimate[0]}" if _fits(models) and (estimate := _estimate(models[0])) else ""
        notes.append(Text(f"Forecasts are for eager PyTorch on {where}{fits}.", "faint"))
    steps = dict.fromkeys(describe(report.train_step.settings) for report in models if report.train_step)
    notes += [Text(f"Training step: {'; or '.join(steps)}.", "faint")] if steps else []
    if comparison.is_diff and (saved := [report.model for report in models if report.behaviour is None]):
        notes.append(Text(f"Only eval mode is compared, since no more was recorded of {listed(saved)}.", "faint"))
    notes += training.divergences(models)
    warned = grouped(((it.model, text) for it in models for text in warnings_about(it)), lambda pair: pair[1])
    notes += (Text(f"{listed(dict(pairs), most=3)}: {text}", "warning") for text, pairs in warned.items())
    if comparison.dropped:
        swept = _long_swept_name(comparison) or ""
        names = listed((_dropped(violation, swept) for violation in comparison.dropped), most=6)
        notes.append(Text(f"Kept {len(models):,} and dropped {len(comparison.dropped):,}: {names}."))
    return notes


def _dropped(violation: Violation, swept: str) -> str:
    figure = METRICS[violation.metric].show(violation.value)
    return f"{violation.model.removeprefix(swept).strip()} ({violation.metric} {figure})"


def _record(report: Report, comparison: Comparison) -> dict[str, Any]:
    own = totals_of(report)._asdict()
    now, was = (each._asdict() for each in measured_alike(totals_of(report), comparison.reference_totals))
    point = comparison.sweep.get(report.model)
    record = {
        "model": report.model,
        "inputs": _inputs(report),
        **{metric: own[metric] for metric in METRICS},
        "macs_complete": report.macs.complete,
        "receptive_field": "x".join(map(str, report.receptive_field.size or ())),
        "weight_bytes": report.memory.weight_bytes,
        **{f"{name}_change": None if None in (now[name], was[name]) else now[name] - was[name] for name in METRICS},
        "accuracy": report.training.accuracy if report.training else None,
        "latency_ms": own["latency"],
    }
    chosen = ["model", "inputs", *("latency_ms" if name == "latency" else name for name in comparison.columns)]
    record = {key: record[key] for key in chosen} if comparison.columns else record
    if estimate := _estimate(report):
        record |= {"estimated_ms": estimate[1].ms, "fits": estimate[1].fits}
    record |= {"hardware": report.forecast.conditions} if report.forecast else {}
    record |= {"existing_weights": comparison.existing_weights} if comparison.is_diff and not comparison.columns else {}
    return record | {f"sweep_{key}": value for key, value in (point.values.items() if point else ())}
