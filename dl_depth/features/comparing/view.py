"""Models side by side, and what changed between two."""

from typing import Any

from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.loaders.onnx.refusals import is_onnx
from dl_depth.features.comparing.charts import draw_additions, draw_removals, sweep_charts
from dl_depth.features.comparing.result import Comparison, DropReason
from dl_depth.features.confirming.view import weights_blocks
from dl_depth.features.diff.view import change_blocks, metric_rows
from dl_depth.features.hardware.forecast import Forecast
from dl_depth.features.hardware.roofline import Roofline
from dl_depth.features.hardware.view import LEAST_WAITING
from dl_depth.features.profile.metrics import METRICS, Metric, measured_alike, totals_of
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.views import charts
from dl_depth.features.profile.views.columns import decimals_for, headed_column
from dl_depth.features.profile.views.estimates import rooflines_of
from dl_depth.features.profile.views.headline import show_field
from dl_depth.features.profile.views.violations import violation_blocks
from dl_depth.features.profile.warnings import warnings_about
from dl_depth.features.train_step.view import describe
from dl_depth.features.training import view as training
from dl_depth.output.document import Block, Cell, Detail, Document, Number, Picture, Table, Text, cell_text
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import TIME, counted, show_figure, show_percent

_ROOM_FOR_A_NAME = 16  # characters
_PER_DEPTH = "ms per depth"
# Shown as far as there is room, in this order of preference.
_OPTIONAL_COLUMNS = ("effective_depth", "nominal_depth", "activation_memory", "receptive_field")
_WIDE_COLUMNS = ("latency", "forecast", "accuracy")  # each takes the room of two
_TIME_NOTE = "* No other model is as accurate in less time."


def document_of(comparison: Comparison, _: Detail) -> Document:
    """Lays a comparison out: what is wrong first, then the table, the edits, the notes and the pictures."""
    models = comparison.models
    blocks = violation_blocks(comparison.violations, named=not comparison.is_diff)
    blocks += _guess_warnings(models)
    for failure in comparison.failures:
        blocks.append(Text(f"Skipped {failure.model}: {' '.join(failure.error.split())}", "warning"))
    if comparison.is_diff and not comparison.columns:  # chosen columns make a table to be pasted, without the edits
        blocks += weights_blocks(comparison.existing_weights, comparison.keys, comparison.run, comparison.changes)
        blocks.append(_wide_table(comparison) if comparison.sort else _before_and_after_table(*models))
        blocks += _export_blocks(comparison) if comparison.across_export else change_blocks(comparison.changes)
    elif models:
        blocks.append(_wide_table(comparison))
    blocks += _notes(comparison)
    if comparison.limits and not comparison.violations and not comparison.failures:
        blocks.append(Text(f"Within the limits: {listed(comparison.limits)}.", "good"))
    if comparison.is_diff:
        blocks += _diagrams(comparison)
    blocks += sweep_charts(comparison) or charts.for_reports(models)
    return Document(_title(comparison), blocks, lambda: [_record(report, comparison) for report in models])


def _guess_warnings(models: list[Report]) -> list[Block]:
    """Returns a line for each input that was guessed, and one more if the models are not all on the same."""
    guesses = grouped((report for report in models if report.guess), lambda report: listed(report.guess))
    sentences = [
        f"For {listed(dict.fromkeys(report.model for report in reports), most=3)}, the input {guess} is a guess."
        for guess, reports in guesses.items()
    ]
    if not sentences:
        return []
    if len(set(map(_show_inputs, models))) > 1:
        sentences.append("The models are on different inputs, so their MACs and activations do not compare.")
    return [Text(" ".join([*sentences, "Give the real one with -i."]), "warning")]


def _title(comparison: Comparison) -> str:
    if comparison.is_diff:
        before, after = comparison.pair
        title = f"{after.model} against {before.model}"
    else:
        title = counted(len(comparison.models) + len(comparison.dropped) + len(comparison.failures), "model")
    if swept_model := _swept_model_in_title(comparison):
        title = f"{swept_model}, as {title}"
    inputs = set(map(_show_inputs, comparison.models))
    if len(inputs) == 1:
        title += f" on {inputs.pop()}"
    return title


def _swept_model_in_title(comparison: Comparison) -> str:
    """Returns the name of the one swept model if the rows have no room for it, and otherwise an empty text."""
    names = {point.model for point in comparison.sweep.values()}
    if len(names) == 1 and max(map(len, comparison.sweep)) > _ROOM_FOR_A_NAME:
        return names.pop()
    return ""


def _diagrams(comparison: Comparison) -> list[Block]:
    before, after = comparison.pair
    return [
        Picture(
            f"Before: {before.model}",
            lambda: draw_removals(before, comparison.changes),
            "Removed layers are red.",
        ),
        Picture(
            f"After: {after.model}",
            lambda: draw_additions(after, comparison.changes),
            "Added layers are green, and changed ones amber.",
        ),
    ]


def _show_inputs(report: Report) -> str:
    return ", ".join(map(str, report.inputs))


def _before_and_after_table(before: Report, after: Report) -> Table:
    """Returns the table of a diff, which has a row for each metric."""
    pair = [before, after]
    rows_by_metric = metric_rows(totals_of(before), totals_of(after))
    rows_by_metric["receptive_field"][1:3] = map(_receptive_field_cell, pair)
    was, now = (report.receptive_field.size or [] for report in pair)
    if was and now and max(was) == max(now) and show_field(before.receptive_field) != show_field(after.receptive_field):
        rows_by_metric["receptive_field"][3] = Number(_change_by_axis(was, now), 0)
    rows = []
    for name, row in rows_by_metric.items():
        rows.append(row)
        if forecasts := _forecasts_for(name, pair):
            rows.append(["Its range", *(Number(f"{_show_range(each)} ms", each.ms) for each in forecasts), ""])
        if _kernel_cells(forecasts):
            rows.append(["Its kernels", *(Number(TIME.show(each.kernel_ms), each.kernel_ms) for each in forecasts), ""])
    if _show_inputs(before) != _show_inputs(after):
        rows.insert(0, ["Input", *map(_show_inputs, pair), ""])
    if before.latency and after.latency:
        rows.append([_PER_DEPTH, *_time_per_depth_cells(pair), ""])
    if fits := _fits_cells(pair):
        rows.append(["Fits", *fits, ""])
    if before.training or after.training:
        rows.append(["Top-1 %", *(training.accuracy_cell(report.training, is_on_front=False) for report in pair), ""])
    return Table(["", "Before", "After", "Change"], rows)


def _wide_table(comparison: Comparison) -> Table:
    """Returns the table that has a row for each model."""
    models = comparison.models
    totals = list(map(totals_of, models))
    fits = _fits_cells(models)
    shows_inputs = _rows_need_their_inputs(comparison)
    columns: list[tuple[str, list[Cell]]] = [("Model", [*_row_names(comparison)])]
    if shows_inputs:
        columns.append(("Input", list(map(_show_inputs, models))))
    for name in comparison.columns or _usual_columns(models, beside_inputs=shows_inputs):
        if name == "accuracy":
            columns.append(("Top-1 %", _accuracy_cells(models)))
        elif name == _main_forecast(models):
            columns += _forecast_columns(name, models)
        else:
            columns.append(headed_column(name, totals))
        if name == "latency":
            columns.append((_PER_DEPTH, _time_per_depth_cells(models)))
        if name in ("params", "macs") and _shows_changes(comparison):
            reference = getattr(comparison.reference_totals, name)
            values = [getattr(model_totals, name) for model_totals in totals]
            columns.append(("Change", [Number(show_percent(reference, value), value) for value in values]))
    if fits:
        columns.append(("Fits", fits))
    return Table.of_columns(columns)


def _forecasts_of(report: Report) -> dict[str, Forecast]:
    """Returns each forecast that the report has, by the name of its metric."""
    parts = {"forecast": report, "decode_forecast": report.decode, "train_forecast": report.train_step}
    return {name: part.forecast for name, part in parts.items() if part and part.forecast}


def _main_forecast(models: list[Report]) -> str | None:
    """Returns the metric of the forecast that was asked for: a step's or a token's, or else the forward pass's."""
    return next(reversed(_forecasts_of(models[0])), None)


def _forecasts_for(metric: str, models: list[Report]) -> list[Forecast]:
    """Returns each model's forecast of this metric, or nothing unless all have one."""
    forecasts = [forecast for report in models if (forecast := _forecasts_of(report).get(metric))]
    return forecasts if len(forecasts) == len(models) else []


def _show_range(forecast: Forecast) -> str:
    """Returns the range to two significant figures, or in whole milliseconds."""
    decimals = decimals_for([forecast.low_ms], 0)
    return f"{forecast.low_ms:,.{decimals}f}-{forecast.high_ms:,.{decimals}f}"


def _kernel_cells(forecasts: list[Forecast]) -> list[Cell]:
    """Returns the time of each model's kernels alone, or nothing unless some model waits for the host."""
    if all(forecast.launch_share < LEAST_WAITING for forecast in forecasts):
        return []
    return [Number(show_figure(forecast.kernel_ms), forecast.kernel_ms) for forecast in forecasts]


def _forecast_columns(metric: str, models: list[Report]) -> list[tuple[str, list[Cell]]]:
    """Returns a forecast's column with each range, and beside it that of the kernels if it says anything more."""
    heading, cells = headed_column(metric, list(map(totals_of, models)))
    forecasts = _forecasts_for(metric, models)
    for place, forecast in enumerate(forecasts):
        cells[place] = Number(f"{cell_text(cells[place])} ({_show_range(forecast)})", forecast.ms)
    if kernels := _kernel_cells(forecasts):
        return [(heading, cells), ("Kernels (ms)", kernels)]
    return [(heading, cells)]


def _shows_changes(comparison: Comparison) -> bool:
    """Returns whether the wide table has room to show how parameters and MACs differ from the first model's."""
    return not comparison.columns and not _fits_cells(comparison.models)


def _row_names(comparison: Comparison) -> list[str]:
    """Returns the name of each row. Namesakes show the arguments in which they differ, or else their order as given."""
    models = comparison.models
    names = [_with_differing_args(report, models) for report in models]
    if not comparison.sort:
        labels = list(zip(names, map(_show_inputs, models), strict=True))
        for place, label in enumerate(labels):
            if labels.count(label) > 1:
                names[place] += f" #{labels[: place + 1].count(label)}"
    if swept_model := _swept_model_in_title(comparison):
        return [name.removeprefix(swept_model).strip() for name in names]
    return names


def _with_differing_args(report: Report, models: list[Report]) -> str:
    """Returns a model's name, followed by each argument that another model of that name does not share."""
    namesakes = [other for other in models if other.model == report.model]
    words = [report.model]
    for key, text in report.args.items():
        if any(other.args.get(key) != text for other in namesakes):
            words.append(f"{key}={text}")
    return " ".join(words)


def _rows_need_their_inputs(comparison: Comparison) -> bool:
    """Returns whether rows differ in their inputs, beyond what their names say of a sweep."""

    def swept_values(report: Report) -> str:
        point = comparison.sweep.get(report.model)
        return repr(point.values) if point else ""

    groups = grouped(comparison.models, swept_values).values()
    return any(len(set(map(_show_inputs, reports))) > 1 for reports in groups)


def _usual_columns(models: list[Report], *, beside_inputs: bool) -> list[str]:
    """Returns the columns to show if none were chosen: parameters, MACs, what was asked for, and what else fits.

    A terminal has room for nine columns. The name, parameters, MACs and their two changes leave four.
    """
    asked_for = [name for name, metric in METRICS.items() if any(_was_asked_for(metric, report) for report in models)]
    if any(report.training for report in models):
        asked_for.append("accuracy")
    room = 4 - sum(2 if name in _WIDE_COLUMNS else 1 for name in asked_for)
    if beside_inputs:
        room -= 2
    fewest = 0 if room < 0 and _main_forecast(models) else 1  # a forecast's range takes the last place
    optional = _OPTIONAL_COLUMNS[: max(room, fewest)]
    return ["params", "macs", *(name for name in METRICS if name in optional), *asked_for]


def _was_asked_for(metric: Metric, report: Report) -> bool:
    """Returns whether this metric needs a card or a pass of its own, and the report has that."""
    if metric.needs_card:
        return bool(metric.of(report))
    return metric.needs is not None and bool(getattr(report, metric.needs))


def _change_by_axis(was: list[int], now: list[int]) -> str:
    """Returns how a field has changed along each axis, for which the change along its longest cannot stand.

    >>> _change_by_axis([563, 627], [499, 627]), _change_by_axis([9], [3, 9])
    ('-64, 0', '')
    """
    if len(was) != len(now):
        return ""
    return ", ".join(f"{new - old:+,}" if new != old else "0" for old, new in zip(was, now, strict=True))


def _receptive_field_cell(report: Report) -> Cell:
    return Number(show_field(report.receptive_field), max(report.receptive_field.size or [0]))


def _accuracy_cells(models: list[Report]) -> list[Cell]:
    """Returns each model's accuracy, with a star on the front against time, or against MACs if there is no time."""
    front = training.pareto_front(models, _shared_time_metric(models) or "macs")
    return [training.accuracy_cell(report.training, place in front) for place, report in enumerate(models)]


def _shared_time_metric(models: list[Report]) -> str | None:
    """Returns the time metric that every model has, preferring latency to the forecast."""
    for name in ("latency", "forecast"):
        if all(map(METRICS[name].of, models)):
            return name
    return None


def _time_per_depth_cells(models: list[Report]) -> list[Cell]:
    """Returns each model's latency for one unit of its effective depth."""
    values = [
        report.latency.median_ms / report.depth.effective if report.latency and report.depth.effective else None
        for report in models
    ]
    decimals = decimals_for([value for value in values if value], 1)
    return [Number(f"{value:,.{decimals}f}" if value else "", value) for value in values]


def _main_roofline(report: Report) -> tuple[str, Roofline] | None:
    """Returns what the model's main roofline is of, and that roofline: a step's or a token's, if one was asked for."""
    return next(reversed(rooflines_of(report).items()), None)


def _fits_cells(models: list[Report]) -> list[Cell]:
    """Returns whether each model fits its card, or nothing unless all have an estimate of the same work on one card."""
    estimates = [estimate for report in models if (estimate := _main_roofline(report))]
    kinds = {(subject, roofline.hardware.name) for subject, roofline in estimates}
    if len(estimates) != len(models) or len(kinds) != 1:
        return []
    return ["yes" if roofline.fits else "no" for _, roofline in estimates]


def _export_blocks(comparison: Comparison) -> list[Block]:
    """Returns the changes across an export, and how far the two were compared."""
    rest = "Exporters spell the rest their own way: it was compared only where no spelling explains a difference."
    none = Text("No difference was found in the weight layers or in the shapes of the outputs.")
    blocks = change_blocks(comparison.changes) if comparison.changes else [none]
    totals = {(report.params.total, report.macs.total) for report in comparison.models}
    if not comparison.changes and len(totals) > 1:
        blocks.append(Text("Totals can differ, as exporters fold work on constants and drop or copy weights."))
    return [*blocks, Text(f"{rest} Neither model was run.", "faint")]


def _notes(comparison: Comparison) -> list[Block]:
    """Returns the lines under the table: how to read it, then the warnings, and last what was dropped."""
    models = comparison.models
    remarks = [_legend(comparison), _forecast_note(models), _step_note(models), _eval_only_note(comparison)]
    notes: list[Block] = [Text(remark, "faint") for remark in remarks if remark]
    notes += training.divergence_warnings(models)
    notes += _resizing_warnings(comparison)
    notes += _cell_warnings(models)
    notes += _model_warnings(models)
    if comparison.dropped:
        swept_model = _swept_model_in_title(comparison)
        names = listed((_describe_dropped(reason, swept_model) for reason in comparison.dropped), most=6)
        notes.append(Text(f"Kept {len(models):,} and dropped {len(comparison.dropped):,}: {names}."))
    return notes


def _legend(comparison: Comparison) -> str:
    """Returns what the wide table's changes are from, and what its stars mean."""
    models = comparison.models
    if not models or comparison.is_diff:
        return ""
    sentences = []
    if _shows_changes(comparison):
        sentences.append(f"Changes are from {comparison.reference}.")
    if any(report.training for report in models):
        sentences.append(_TIME_NOTE if _shared_time_metric(models) else training.FRONT_NOTE)
    return " ".join(sentences)


def _forecast_note(models: list[Report]) -> str:
    if not any(report.forecast for report in models):
        return ""
    devices = [report.forecast.conditions if report.forecast else "none" for report in models]
    where = devices[0] if len(set(devices)) == 1 else f"different devices, in order: {listed(devices, most=9)}"
    software = dict.fromkeys(report.forecast.software for report in models if report.forecast)
    note = f"Forecasts are for {listed(software, 'or')} on {where}"
    if _fits_cells(models) and (estimate := _main_roofline(models[0])):
        subject, _ = estimate
        note += f"; Fits is of {subject}"
    if any(forecast.launch_share >= LEAST_WAITING for report in models for forecast in _forecasts_of(report).values()):
        note += ". Beyond the time of its kernels, a model waits for the host"
    return f"{note}."


def _step_note(models: list[Report]) -> str:
    steps = dict.fromkeys(describe(report.train_step.settings) for report in models if report.train_step)
    return f"Training step: {'; or '.join(steps)}." if steps else ""


def _eval_only_note(comparison: Comparison) -> str:
    eval_only = [report.model for report in comparison.models if report.behaviour is None]
    if not comparison.is_diff or not eval_only:
        return ""
    return f"Only eval mode is compared, since no more was recorded of {listed(eval_only)}."


def _resizing_warnings(comparison: Comparison) -> list[Text]:
    """Returns a warning for each swept model whose first convolution gets one size from inputs of several."""
    swept = (report for report in comparison.models if report.model in comparison.sweep)
    warnings = []
    for name, reports in grouped(swept, lambda report: comparison.sweep[report.model].model).items():
        for seen, alike in grouped(reports, _size_at_first_convolution).items():
            given = {tuple(item.shape[-2:] for item in report.inputs if len(item.shape) > 3) for report in alike}
            if seen and len(given) > 1:
                sentence = f"{name} resizes, crops or pads its input: {len(given)} of these sizes all become {seen}."
                warnings.append(Text(sentence, "warning"))
    return warnings


def _size_at_first_convolution(report: Report) -> str | None:
    shape = next((layer.input_shape for layer in report.layers if layer.kind == "convolution"), None)
    return show_shape(shape[-2:]) if shape and len(shape) > 3 else None


def _cell_warnings(models: list[Report]) -> list[Text]:
    """Returns a warning if a model with recurrent cells has other depths than an ONNX file beside it."""
    files = [report for report in models if is_onnx(report.model)]
    for report in models:
        has_other_depth = any(file.depth != report.depth for file in files)
        if has_other_depth and any(layer.kind == "recurrent" and "_cell" in layer.op for layer in report.layers):
            sentence = (
                f"A recurrent cell is one weight layer in {report.model}. An export spells it as two products, so "
                "its paths and depths may differ."
            )
            return [Text(sentence, "warning")]
    return []


def _model_warnings(models: list[Report]) -> list[Text]:
    """Returns each warning once, after the names of the models that have it."""
    names_by_warning: dict[str, list[str]] = {}
    for report in models:
        for warning in warnings_about(report):
            names_by_warning.setdefault(warning, []).append(report.model)
    return [
        Text(f"{listed(dict.fromkeys(names), most=3)}: {warning}", "warning")
        for warning, names in names_by_warning.items()
    ]


def _describe_dropped(reason: DropReason, swept_model: str) -> str:
    """Returns a dropped model's name, with the figure that is outside the limit, or why it has none."""
    name = reason.model.removeprefix(swept_model).strip()
    metric = METRICS[reason.metric]
    if reason.value is None:
        return f"{name} (no {metric.name}: {metric.why_missing})"
    return f"{name} ({metric.name} {metric.show(reason.value)})"


def _record(report: Report, comparison: Comparison) -> dict[str, Any]:
    """Returns a model's CSV row."""
    record = _all_figures(report, comparison)
    if comparison.columns:
        chosen = ["latency_ms" if name == "latency" else name for name in comparison.columns]
        record = {key: record[key] for key in ("model", "inputs", *chosen)}
    if any(model.guess for model in comparison.models):
        record["guessed_inputs"] = " ".join(report.guess)
    if estimate := _main_roofline(report):
        _, roofline = estimate
        record.update(estimated_ms=roofline.ms, fits=roofline.fits)
    if report.forecast:
        record["hardware"] = report.forecast.conditions
    for name, forecast in _forecasts_of(report).items():
        if name in record and not comparison.columns:
            record |= {f"{name}_low": forecast.low_ms, f"{name}_high": forecast.high_ms}
            record[f"{name}_kernels"] = forecast.kernel_ms
    if comparison.is_diff and not comparison.columns:
        record["existing_weights"] = comparison.existing_weights
    if point := comparison.sweep.get(report.model):
        record.update({f"sweep_{key}": value for key, value in point.values.items()})
    return record


def _all_figures(report: Report, comparison: Comparison) -> dict[str, Any]:
    """Returns every metric of a model, and its exact change from the first model's."""
    totals = totals_of(report)
    comparable, reference = measured_alike(totals, comparison.reference_totals)
    changes = {}
    for name in METRICS:
        now, was = getattr(comparable, name), getattr(reference, name)
        changes[f"{name}_change"] = None if now is None or was is None else now - was
    return {
        "model": report.model,
        "inputs": _show_inputs(report),
        **{name: getattr(totals, name) for name in METRICS},
        "macs_complete": report.macs.complete,
        "receptive_field": "x".join(map(str, report.receptive_field.size or ())),
        "weight_bytes": report.memory.weight_bytes,
        **changes,
        "accuracy": report.training.accuracy if report.training else None,
        "latency_ms": totals.latency,
    }
