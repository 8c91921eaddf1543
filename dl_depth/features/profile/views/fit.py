"""The answer to --fit, for a training step or for decoding."""

from dl_depth.engine.graph.shapes import Input, is_tokens, show_shape
from dl_depth.features.hardware.needs import Needs
from dl_depth.features.hardware.verdicts import parts, verdict
from dl_depth.features.profile.report import ContextFit, Report
from dl_depth.features.train_step.fit_view import largest_row, remedy_blocks, step_verdict
from dl_depth.output.document import Block, Facts, Text
from dl_depth.support.units import counted, show_bytes


def fit_blocks(report: Report) -> list[Block]:
    """Empty without --fit."""
    blocks: list[Block] = []
    if report.decode and (context := report.decode.fit):
        rows: list[tuple[str, str | Text]] = [("Longest context", _context(context, report.inputs))]
        if context.given:
            rows = [("Fits", verdict(context.given, of="generating")), *rows, ("Needs", parts(context.given))]
        blocks.append(Facts(rows))
    if (step := report.train_step) and (fit := step.fit):
        given = fit.given or Needs(step.settings.fit_bytes or 0, step.memory.peak_bytes)
        is_of_batch = step.batch and not fit.symbol
        subject = f"a batch of {step.batch:,}" if is_of_batch else f"a step on {show_shape(report.inputs[0].shape)}"
        rows = [("Fits", step_verdict(given, step, fit.given_with_masters, of=subject))]
        rows.insert(0 if fit.symbol else 1, largest_row(step, fit))
        blocks.append(Facts([*rows, *([("Needs", parts(given))] if given.context_bytes else [])]))
        if fit.given and not given.fits:
            blocks += remedy_blocks(fit.remedies, step, report.lora)
    return blocks


def _context(fit: ContextFit, inputs: list[Input]) -> str:
    budget = show_bytes(fit.budget_bytes)
    if fit.limited_by == "weights":
        return f"none in {budget}: the weights alone take {show_bytes(fit.bytes)}"
    length = "any" if fit.longest_context is None else counted(fit.longest_context, "token")
    tokens, *others = [item for item in inputs if is_tokens(item)]
    if any((item.name or "").endswith("input_ids") for item in others):
        length += f" of {tokens.name}"
    if tokens.shape[0] > 1:
        length += f" for each of {tokens.shape[0]:,} sequences"
    end = ", where its positions end" if fit.limited_by == "positions" else ""
    return f"{length} in {budget}{end}. Weights and cache take {show_bytes(fit.bytes)}."
