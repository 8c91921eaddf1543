"""Tries LoRA as a remedy of --fit. Adapters change the model itself, so that takes another build."""

from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.features.profile.reporting import build_report
from dl_depth.features.train_step.fit.remedies import find_remedies
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.result import BatchFit, Remedy, TrainStep
from dl_depth.features.train_step.steps import Steps
from dl_depth.support.errors import DlDepthError

_RANK = 8
_CAVEAT = "--lora is for fine-tuning only: it freezes the pretrained weights."


def with_lora_remedy(step: TrainStep, model: OpenModel) -> TrainStep:
    """Returns the step with one more remedy, if it fits on its GPUs with adapters and in no other way.

    Only a library's model is tried, since one of the user's own may have no pretrained weights to adapt.
    """
    fit = step.fit
    if not fit or not fit.given or fit.given.fits or not all(remedy.adds_gpus for remedy in fit.remedies):
        return step
    if model.lora or model.device or not model.loaded.default_inputs:
        return step
    try:
        remedy = _remedy_with_adapters(step, fit, model.with_lora(_RANK))
    except DlDepthError:  # it has adapters already, or nothing to adapt
        return step
    if remedy is None:
        return step
    return step._replace(fit=fit._replace(remedies=[*fit.remedies, remedy]))


def _remedy_with_adapters(step: TrainStep, fit: BatchFit, adapted: OpenModel) -> Remedy | None:
    """Returns the first way in which the adapted model fits on the same GPUs, or None."""
    blocks = build_report(forward_trace(adapted), adapted.name, adapted.args).blocks

    def search(build: Build) -> Remedy | None:
        steps = Steps(TrainingIteration(adapted, step.settings), build, blocks)
        needs = steps.first_timeline.needs(steps.memory)
        if needs.fits:
            remedies = [Remedy([], step.batch, needs, extra_macs=0)]
        else:
            may_accumulate = not (fit.is_one_sample or fit.samples_meet_at)
            remedies = find_remedies(steps, may_accumulate=may_accumulate, may_add_gpus=False)
        if not remedies:
            return None
        remedy = remedies[0]
        macs = (1 + remedy.extra_macs) * step.settings.accumulate * steps.first.trace.macs
        return remedy._replace(
            options=[f"--lora {_RANK}", *remedy.options],
            extra_macs=round(macs / (step.macs.total or 1) - 1, 4),
            caveats=[_CAVEAT, *remedy.caveats],
        )

    return adapted.run(search, f"A training step of {adapted.name}", CPU)
