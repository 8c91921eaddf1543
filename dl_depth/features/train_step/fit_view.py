"""Whether a run fits on a card: the verdict, the largest size that does, and what to change."""

from dl_depth.engine.graph.shapes import Input, is_tokens, show_shape
from dl_depth.features.hardware.needs import Needs
from dl_depth.features.profile.report import ContextFit, Report
from dl_depth.features.train_step.result import AMP_DTYPES, OPTIMIZERS, BatchFit, Remedy, TrainStep
from dl_depth.output.document import Block, Facts, Text, Tone
from dl_depth.support.units import counted, show_bytes, show_count

_TOO_LARGE = {"weights": "the weights alone take", "state": "weights, gradients and optimizer state alone take"}


def verdict(needs: Needs, *, of: str = "") -> Text:
    """
    >>> verdict(Needs(8 * 10**9, 7 * 10**9, context_bytes=5 * 10**8)).text
    'yes, but tight: it needs 7.5 GB of 8.0 GB'
    """
    word = ("yes", "yes, but tight") if needs.fits else ("no", "no, narrowly")
    needed, there = (show_bytes(nbytes) for nbytes in (needs.total, needs.memory_bytes))
    if needed == there and not needs.fits:
        needed, there = _told_apart(needs.total, needs.memory_bytes)
    tone: Tone = "bad" if not needs.fits else "warning" if needs.is_tight else "good"
    return Text(f"{word[needs.is_tight]}: {of or 'it'} needs {needed} of {there}", tone)


def step_verdict(needs: Needs, step: TrainStep, with_masters: Needs | None, *, of: str = "") -> Text:
    """Returns the verdict on a step, which names the dtype of trained weights of 16 bits.

    `with_masters` is what it needs with float32 master weights, if it fits only without them.
    """
    plain = verdict(needs, of=of)
    if step.weight_dtype not in AMP_DTYPES:
        return plain
    kept = "weights" if OPTIMIZERS[step.settings.optimizer].is_8bit else "weights and optimizer state"
    text = f"{plain.text}, with {kept} in {step.weight_dtype}"
    if with_masters is None:
        return Text(text, plain.tone)
    amp = step.settings.amp or step.weight_dtype
    return Text(
        f"only without float32 master weights: {text.partition(': ')[2]}. With master weights "
        f"(--dtype float32 --amp {amp}) it needs {show_bytes(with_masters.total)}.",
        "warning",
    )


def parts(needs: Needs) -> str:
    sizes = {
        "tensors": needs.tensor_bytes,
        "allocator": needs.slack_bytes,
        "workspace": needs.workspace_bytes,
        "context": needs.context_bytes,
    }
    return ", ".join(f"{show_bytes(nbytes)} {name}" for name, nbytes in sizes.items() if 1000 * nbytes > needs.total)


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
        rows.insert(0 if fit.symbol else 1, _largest(step, fit))
        blocks.append(Facts([*rows, *([("Needs", parts(given))] if given.context_bytes else [])]))
        if fit.given and not given.fits:
            blocks += _remedies(fit.remedies, step, report.lora)
    return blocks


def _largest(step: TrainStep, fit: BatchFit) -> tuple[str, Text]:
    label, largest = (f"Largest {fit.symbol}", fit.value) if fit.symbol else ("Largest batch", step.largest_batch)
    following = fit.next_needs.total if fit.next_needs else fit.next_peak_bytes
    if fit.peak_bytes is None:
        least = f"{fit.symbol}={fit.next_batch}" if fit.symbol else f"a batch of {fit.next_batch}"
        cause = _TOO_LARGE.get(fit.too_large or "")
        nbytes = fit.too_large_bytes if cause else following
        return label, Text(f"none: {cause or f'{least} needs'} {show_bytes(nbytes or 0)}", "bad")
    own = fit.needs.total if fit.needs else fit.peak_bytes
    if following is None:
        text = f"{largest:,}, the most that the model takes: it needs {show_bytes(own)}"
    elif fit.is_extrapolated:
        text = f"about {largest:,}, extrapolated from smaller steps"
    else:
        needed, following_needed = _told_apart(own, following)
        text = f"{largest:,} at {needed}; {fit.next_batch:,} needs {following_needed}"
    return label, Text(text, "good")


def _remedies(remedies: list[Remedy], step: TrainStep, lora: int | None) -> list[Block]:
    rows = []
    for remedy in remedies:
        extra = f"+{remedy.extra_macs:.0%}" if round(remedy.extra_macs, 2) else "same"
        batch = "" if remedy.batch == step.batch else f", with a batch of {remedy.batch:,}"
        text = " ".join(remedy.options) + batch + (" (tight)" if remedy.needs.is_tight else "")
        rows.append((f"{show_bytes(remedy.needs.total)}, {extra} compute", text))
    heading = Text(f"It fits with{' any of these' * (len(rows) > 1)}", "heading")
    blocks: list[Block] = [heading, Facts(rows)] if rows else []
    caveats = dict.fromkeys(caveat for remedy in remedies for caveat in remedy.caveats)
    blocks += [Text(caveat, "warning") for caveat in caveats]
    if step.fit and (place := step.fit.samples_meet_at):
        text = f"--accumulate would change the loss, since the samples of a batch meet in {place}. It is left out."
        blocks.append(Text(text, "warning"))
    if all(remedy.options[-1].startswith("--shards") for remedy in remedies):
        trains_most = 2 * step.memory.gradient_bytes > step.memory.weight_bytes
        is_of_state = step.fit and step.fit.too_large == "state" and trains_most and not lora
        smaller = "a smaller or quantized model" if step.fit and step.fit.too_large in _TOO_LARGE else "a smaller input"
        hint = "--lora 8, which trains few weights" if is_of_state else smaller
        cards = counted(step.settings.shards, "GPU")
        blocks.append(Text(f"No setting makes it fit on {cards}. Try {hint}.", "warning"))
    return blocks


def _told_apart(first: int, second: int) -> list[str]:
    """
    >>> _told_apart(7_999_386_184, 8_003_618_568), _told_apart(900, 1200)
    (['7.999 GB', '8.004 GB'], ['900 B', '1.20 kB'])
    """
    digits = next((digits for digits in range(2, 9) if show_count(first, digits) != show_count(second, digits)), 9)
    return [show_count(size, digits).replace(" K", " k") + ("B" if size >= 1000 else " B") for size in (first, second)]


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
