"""The answer to --fit, for a training step or for decoding."""

from dl_depth.engine.graph.shapes import Input, is_tokens, show_shape
from dl_depth.features.hardware.needs import Needs
from dl_depth.features.hardware.verdicts import parts, verdict
from dl_depth.features.mistakes.view import mistake_blocks
from dl_depth.features.profile.report import ContextFit, Report
from dl_depth.features.train_step.fit_view import kept_gradient_blocks, largest_row, remedy_blocks, step_verdict
from dl_depth.features.train_step.result import TrainStep
from dl_depth.output.document import Block, Facts, Text
from dl_depth.support.units import counted, show_bytes


def fit_blocks(report: Report) -> list[Block]:
    """Returns whether the model fits and the most that would, or nothing without --fit."""
    blocks: list[Block] = []
    if report.decode and report.decode.fit:
        blocks.append(_decoding_facts(report.decode.fit, report.inputs))
    if report.train_step:
        blocks += _step_fit_blocks(report, report.train_step)
    return blocks


def _step_fit_blocks(report: Report, step: TrainStep) -> list[Block]:
    """Returns the verdict on the given training step, the largest that fits, and any remedies."""
    fit = step.fit
    if not fit:
        return []
    if report.obstacles:
        verdict_text = Text("no: training fails on a GPU of any size, until this is mended", "bad")
        return [Facts([("Fits", verdict_text)]), *mistake_blocks(report.obstacles)]
    given = fit.given or Needs(step.settings.fit_bytes or 0, step.memory.peak_bytes)
    if step.batch and not fit.symbol and not fit.is_one_sample:
        subject = f"a batch of {step.batch:,}"
    else:
        subject = f"a step on {show_shape(report.inputs[0].shape)}"
    fits = ("Fits", step_verdict(given, step, fit.given_with_masters, of=subject))
    rows: list[tuple[str, str | Text]] = [fits]
    if fit.symbol:
        rows.insert(0, largest_row(step, fit))
    elif not fit.is_one_sample:
        rows.append(largest_row(step, fit))
    elif fit.refusal:
        rows.append(("Largest batch", f"unknown: {fit.refusal}"))
    if given.context_bytes:
        rows.append(("Needs", parts(given)))
    blocks: list[Block] = [Facts(rows), *kept_gradient_blocks(given, step)]
    if fit.given and not given.fits:
        blocks += remedy_blocks(fit.remedies, step, report.lora)
    return blocks


def _decoding_facts(fit: ContextFit, inputs: list[Input]) -> Facts:
    longest = ("Longest context", _longest_context(fit, inputs))
    if not fit.given:
        return Facts([longest])
    return Facts([("Fits", verdict(fit.given, of="generating")), longest, ("Needs", parts(fit.given))])


def _longest_context(fit: ContextFit, inputs: list[Input]) -> str:
    """Says how many tokens fit in the budget, and what the weights and the cache then take."""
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
