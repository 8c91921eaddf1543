"""Whether a run fits on a card: the verdict, the largest size that does, and what to change."""

from dl_depth.features.hardware.needs import Needs
from dl_depth.features.hardware.verdicts import told_apart, verdict
from dl_depth.features.train_step.result import AMP_DTYPES, OPTIMIZERS, BatchFit, Remedy, TrainStep
from dl_depth.output.document import Block, Facts, Text
from dl_depth.support.units import counted, show_bytes

_TOO_LARGE = {"weights": "the weights alone take", "state": "weights, gradients and optimizer state alone take"}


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


def largest_row(step: TrainStep, fit: BatchFit) -> tuple[str, Text]:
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
        needed, following_needed = told_apart(own, following)
        text = f"{largest:,} at {needed}; {fit.next_batch:,} needs {following_needed}"
    return label, Text(text, "good")


def remedy_blocks(remedies: list[Remedy], step: TrainStep, lora: int | None) -> list[Block]:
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
