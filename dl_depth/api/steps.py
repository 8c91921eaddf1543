"""The keywords that describe a training step, as the public functions take them."""

from collections.abc import Sequence

from dl_depth.gate.limits import parse_bytes
from dl_depth.loaders.request import dtype_name
from dl_depth.results.train_step import StepSettings
from dl_depth.support.arguments import one_or_many


def step_settings(
    wanted: bool,
    optimizer: str | None,
    amp: object,
    checkpoint: str | Sequence[str],
    shards: int | None,
    fit: int | str | None = None,
) -> StepSettings | None:
    """None unless a step is wanted, which any of its settings implies."""
    if not wanted and not checkpoint and all(setting is None for setting in (optimizer, amp, shards, fit)):
        return None
    settings = StepSettings(
        optimizer="adamw" if optimizer is None else str(optimizer).strip().lower(),
        amp=None if amp is None else dtype_name(amp),
        checkpoint=one_or_many(checkpoint),
        shards=1 if shards is None else shards,
        fit_bytes=None if fit is None else parse_bytes(str(fit), "--fit"),
    )
    settings.check()
    return settings
