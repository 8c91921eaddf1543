"""Models side by side, and what changed between two."""

from typing import Any

from dl_depth.errors import listed
from dl_depth.gate.figures import METRICS, show_percent, totals_of
from dl_depth.gate.results import Comparison
from dl_depth.render import charts
from dl_depth.render.changes import change_blocks, metric_cell, metric_rows, violation_blocks
from dl_depth.render.document import Block, Cell, Detail, Document, Number, Picture, Table, Text
from dl_depth.render.headline import show_field
from dl_depth.render.views import training
from dl_depth.report import Report
from dl_depth.units import counted, g_macs, show_count, show_depth


def document(comparison: Comparison, _: Detail) -> Document:
    models = comparison.models
    blocks: list[Block] = []
    if comparison.is_diff:
        blocks += [_pair_table(*models), *change_blocks(comparison.changes)]
    elif models:
        blocks.append(_wide_table(comparison))
    blocks += _notes(comparison)
    blocks += violation_blocks(comparison.violations, named=not comparison.is_diff)
    if comparison.limits and not comparison.violations and not comparison.failures:
        blocks.append(Text(f"Within the limits: {listed(comparison.limits)}.", "good"))
    blocks += _diagrams(comparison) if comparison.is_diff else []
    blocks += charts.for_reports(models)
    count = len(models) + len(comparison.dropped) + len(comparison.failures)
    title = (
        " against ".join(report.model for report in reversed(models)) if comparison.is_diff else counted(count, "model")
    )
    inputs = set(map(_inputs, models))
    title += f" on {inputs.pop()}" if len(inputs) == 1 else ""
    return Document(title, blocks, lambda: [_record(report, comparison) for report in models])


def _diagrams(comparison: Comparison) -> list[Block]:
    def draw(index: int) -> str:
        from dl_depth.render.diagram.svg import draw_changes

        return draw_changes(comparison.models[index], comparison.changes, is_before=not index)

    before, after = comparison.models
    pictures: list[Block] = [
        Picture(f"After: {after.model}", lambda: draw(1), "Added layers are green, and changed ones amber.")
    ]
    if any(change.removed_layers for change in comparison.changes):
        pictures.append(Picture(f"Before: {before.model}", lambda: draw(0), "Removed layers are red."))
    return pictures


def _inputs(report: Report) -> str:
    return ", ".join(map(str, report.inputs))


def _field(report: Report) -> Number:
    return Number(show_field(report.receptive_field), max(report.receptive_field.size or [0]))


def _pair_table(first: Report, second: Report) -> Table:
    rows = list(metric_rows(totals_of(first), totals_of(second)).values())
    sizes = [_field(first), _field(second)]
    change = int((sizes[1].value or 0) - (sizes[0].value or 0))
    rows.insert(4, ["Receptive field", *sizes, Number(f"{change:+}" if change else "0", change)])
    if _inputs(first) != _inputs(second):
        rows.insert(0, ["Input", _inputs(first), _inputs(second), ""])
    if first.training or second.training:
        rows.append(
            ["Top-1 %", training.accuracy(first.training, False), training.accuracy(second.training, False), ""]
        )
    return Table(["", "Before", "After", "Change"], rows)


def _wide_table(comparison: Comparison) -> Table:
    models, base = comparison.models, comparison.reference_totals
    totals, front = list(map(totals_of, models)), training.front(models)
    is_trained = any(report.training for report in models)
    has_gradients = any(report.gradients for report in models)
    columns: dict[str, list[Cell]] = {
        "Model": [report.model for report in models],
        "Params": [Number(show_count(own.params), own.params) for own in totals],
        "Change": [Number(show_percent(base.params, own.params), own.params) for own in totals],
        "G-MACs": [Number(">= " * bool(own.uncounted) + g_macs(own.macs), own.macs) for own in totals],
        "Change ": [Number(show_percent(base.macs, own.macs), own.macs) for own in totals],
        "Nom. depth": [metric_cell("nominal_depth", own) for own in totals],
        "Eff. depth": [metric_cell("effective_depth", own) for own in totals],
    }
    # A terminal has room for nine columns.
    if has_gradients:
        columns["Grad. depth"] = [Number(show_depth(own.gradient_depth), own.gradient_depth) for own in totals]
    if is_trained:
        columns["Top-1 %"] = [training.accuracy(report.training, index in front) for index, report in enumerate(models)]
    if not is_trained and not has_gradients:
        columns["Field"] = list(map(_field, models))
    if not is_trained:
        columns["Peak memory"] = [metric_cell("activation_memory", own) for own in totals]
    return Table([heading.strip() for heading in columns], list(zip(*columns.values(), strict=True)))


def _notes(comparison: Comparison) -> list[Block]:
    models = comparison.models
    notes: list[Block] = []
    if models and not comparison.is_diff:
        by_input: dict[str, list[str]] = {}
        for report in models:
            by_input.setdefault(_inputs(report), []).append(report.model)
        inputs = "".join(f" On {shapes}: {listed(names, most=6)}." for shapes, names in by_input.items())
        front = f" {training.FRONT_NOTE}" * any(report.training for report in models)
        notes.append(Text(f"Changes are from {comparison.reference}.{inputs * (len(by_input) > 1)}{front}", "faint"))
    notes += training.divergences(models)
    for report in models:
        if report.macs.uncounted:
            notes.append(
                Text(
                    f"The MACs of {report.model} are a lower bound: no rule counts {listed(report.macs.uncounted)}.",
                    "warning",
                )
            )
    if comparison.dropped:
        names = listed((f"{violation.model} ({violation.metric})" for violation in comparison.dropped), most=6)
        notes.append(Text(f"Kept {len(models):,} and dropped {len(comparison.dropped):,}: {names}."))
    return notes + [
        Text(f"Skipped {failure.model}: {' '.join(failure.error.split())}", "warning")
        for failure in comparison.failures
    ]


def _record(report: Report, comparison: Comparison) -> dict[str, Any]:
    own, base = vars(totals_of(report)), vars(comparison.reference_totals)
    return {
        "model": report.model,
        "inputs": _inputs(report),
        **{metric: own[metric] for metric in METRICS},
        "macs_complete": report.macs.complete,
        "receptive_field": "x".join(map(str, report.receptive_field.size or ())),
        "weight_bytes": report.memory.weight_bytes,
        **{
            f"{metric}_change": None if None in (own[metric], base[metric]) else own[metric] - base[metric]
            for metric in METRICS
        },
        "accuracy": report.training.accuracy if report.training else None,
    }
