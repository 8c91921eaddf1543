"""The verdict of the gate, model by model."""

from typing import Any

from dl_depth.features.checkpoints.view import checkpoint_blocks, verdict_blocks
from dl_depth.features.diff.view import change_blocks, metric_rows
from dl_depth.features.gate.result import CheckResult, ModelCheck
from dl_depth.features.profile.metrics import METRICS
from dl_depth.features.profile.views.violations import violation_blocks
from dl_depth.features.shapes.problem_view import problem_blocks
from dl_depth.output.document import Block, Detail, Document, Table, Text
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped
from dl_depth.support.units import counted


def document_of(result: CheckResult, detail: Detail) -> Document:
    failures_first = sorted(result.models, key=lambda model: model.ok)
    blocks = [block for model in failures_first for block in _blocks(model, detail)]
    failed = sum(not model.ok for model in result.models)
    if result.written:
        blocks.append(Text(f"Wrote {listed(result.written)}.", "heading"))
    elif edited := [model for model in result.models if model.is_outdated and model.changes]:
        remedy, passes = "run `dldepth check --update` and commit the baseline.", all(model.ok for model in edited)
        lead = Text("To judge later edits from here,") if passes else Text("If the changes are meant,", "heading")
        blocks.append(lead._replace(text=f"{lead.text} {remedy}"))
    count = counted(len(result.models), "model")
    title = f"dldepth check: {failed} of {count} failed" if failed else f"dldepth check: {count} passed"
    return Document(title, blocks, lambda: list(map(_record, result.models)))


def _blocks(model: ModelCheck, detail: Detail) -> list[Block]:
    name = f"{model.model} on {', '.join(map(str, model.inputs))}" if model.inputs else model.model
    if model.error:
        return [Text(f"{name}: could not be checked", "bad"), Text(" ".join(model.error.split()))]
    against = f", against {model.baseline}" if model.baseline else ""
    outcome = f"{name}{against}: {'passed' if model.ok else 'FAILED'}"
    blocks: list[Block] = [Text(outcome, "heading" if model.ok else "bad")]
    blocks += violation_blocks(model.violations) + problem_blocks(model.problems) + checkpoint_blocks(model.checkpoint)
    if detail.all or model.changes or model.existing_weights != "same":
        blocks += verdict_blocks(model.existing_weights, model.keys)
    blocks += _figures(model, detail) if model.totals else []
    blocks += change_blocks(model.changes) if model.changes or (model.baseline and detail.all) else []
    if model.is_outdated and not model.changes:
        blocks.append(
            Text("This baseline holds only an eval pass. --update adds training, constants and keys.", "faint")
        )
    return blocks + [Text(warning, "warning") for warning in model.warnings]


def _figures(model: ModelCheck, detail: Detail) -> list[Block]:
    """Those that broke a limit, and then those that moved."""
    limits = grouped((limit.split(":", 1) for limit in model.limits), lambda limit: limit[0])
    rows = metric_rows(model.baseline_totals, model.totals, limits)
    broken = [name for name in rows if any(violation.metric == name for violation in model.violations)]
    moved = (name for name, row in rows.items() if detail.all or any(getattr(it, "value", 0) for it in row[3:]))
    shown = dict.fromkeys([*broken, *moved])
    cells = [[*rows[name], ", ".join(amount for _, amount in limits[name])] for name in shown]
    headings = ["", "Before", "Now", "Change", "Limit"] if model.baseline_totals else ["", "Now", "Limit"]
    return [Table(headings, cells, tones=["bad" if name in broken else "plain" for name in shown])] if shown else []


def _record(model: ModelCheck) -> dict[str, Any]:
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
