"""Shows the verdict of the gate, model by model."""

from typing import Any

from dl_depth.features.checkpoints.view import checkpoint_blocks
from dl_depth.features.confirming.view import weights_blocks
from dl_depth.features.diff.view import change_blocks, metric_rows
from dl_depth.features.gate.result import OUTDATED, CheckResult, ModelCheck
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.mistakes.view import mistake_blocks
from dl_depth.features.profile.metrics import METRICS
from dl_depth.features.profile.views.violations import violation_blocks
from dl_depth.features.shapes.problem_view import problem_blocks
from dl_depth.output.document import Block, Cell, Detail, Document, Table, Text
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import counted

_INCOMPLETE = "This baseline is from an earlier release. --update adds what it lacks."


def document_of(result: CheckResult, detail: Detail) -> Document:
    """Returns the outcome for each model, failures first, and what to do about the baselines."""
    blocks: list[Block] = []
    for model in sorted(result.models, key=lambda model: model.ok):
        blocks += _model_blocks(model, detail)
    blocks += _baseline_advice(result)
    failed = sum(not model.ok for model in result.models)
    count = counted(len(result.models), "model")
    title = f"dldepth check: {failed} of {count} failed" if failed else f"dldepth check: {count} passed"
    return Document(title, blocks, lambda: [_record(model) for model in result.models])


def _baseline_advice(result: CheckResult) -> list[Block]:
    """Says which baselines were written, or that some need writing."""
    if result.written:
        return [Text(f"Wrote {listed(result.written)}.", "heading")]
    edited = [model for model in result.models if model.is_outdated and model.changes]
    if not edited:
        return []
    remedy = "run `dldepth check --update` and commit the baseline."
    if all(model.ok for model in edited):
        return [Text(f"To judge later edits from here, {remedy}")]
    return [Text(f"If the changes are meant, {remedy}", "heading")]


def _model_blocks(model: ModelCheck, detail: Detail) -> list[Block]:
    """Returns one model's verdict, what it breaks, and what has changed."""
    name = f"{model.model} on {', '.join(map(str, model.inputs))}" if model.inputs else model.model
    if model.error:
        return [Text(f"{name}: could not be checked", "bad"), Text(" ".join(model.error.split()))]
    if model.baseline:
        name += f", against {model.baseline}"
    blocks: list[Block] = [Text(f"{name}: passed", "heading") if model.ok else Text(f"{name}: FAILED", "bad")]
    blocks += violation_blocks(model.violations)
    blocks += problem_blocks(model.problems)
    blocks += mistake_blocks(_blamed_mistakes(model))
    blocks += checkpoint_blocks(model.checkpoint)
    is_unconfirmed = model.run is not None and model.run.outcome == "unconfirmed"
    if model.run and is_unconfirmed and not model.existing_weights:
        blocks.append(Text(f"Nothing was run, since {model.run.detail}.", "faint"))
    elif detail.all or model.changes or model.existing_weights != "same" or is_unconfirmed:
        blocks += weights_blocks(model.existing_weights, model.keys, model.run, model.changes)
    if model.totals:
        blocks += _figure_blocks(model, detail)
    if model.changes or (model.baseline and detail.all):
        blocks += change_blocks(model.changes)
    has_outdated_figures = any(warning.startswith(OUTDATED) for warning in model.warnings)
    if model.is_outdated and not model.changes and not has_outdated_figures:
        blocks.append(Text(_INCOMPLETE, "faint"))
    blocks += [Text(warning, "warning") for warning in model.warnings]
    return blocks


def _blamed_mistakes(model: ModelCheck) -> list[Mistake]:
    """Returns the mistakes that break a limit: those in the modules that it names, or all if it names none."""
    broken = [violation for violation in model.violations if violation.metric == "mistakes"]
    return [
        mistake
        for mistake in model.mistakes
        if any(mistake.module in violation.modules or not violation.modules for violation in broken)
    ]


def _figure_blocks(model: ModelCheck, detail: Detail) -> list[Block]:
    """Returns a table of the figures that broke a limit, and then of those that moved."""
    limits = grouped((limit.split(":", 1) for limit in model.limits), lambda limit: limit[0])
    rows = metric_rows(model.baseline_totals, model.totals, limits)
    violated = {violation.metric for violation in model.violations}
    broken = [name for name in rows if name in violated]
    moved = [name for name, row in rows.items() if name not in violated and (detail.all or _has_moved(row))]
    shown = broken + moved
    if not shown:
        return []
    cells = [[*rows[name], ", ".join(amount for _, amount in limits[name])] for name in shown]
    headings = ["", "Before", "Now", "Change", "Limit"] if model.baseline_totals else ["", "Now", "Limit"]
    return [Table(headings, cells, tones=["bad" if name in violated else "plain" for name in shown])]


def _has_moved(row: list[Cell]) -> bool:
    """Whether the row has a change, after its label and its two figures, that is not zero."""
    return any(getattr(change, "value", 0) for change in row[3:])


def _record(model: ModelCheck) -> dict[str, Any]:
    """Returns the model's row in CSV."""
    return {
        "model": model.model,
        "ok": model.ok,
        **{metric: getattr(model.totals, metric, None) for metric in METRICS},
        "changes": len(model.changes),
        "violations": " ".join(violation.metric for violation in model.violations),
        "problems": len(model.problems),
        "error": model.error,
        "existing_weights": model.existing_weights,
    }
