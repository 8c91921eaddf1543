"""What a remedy changes besides memory and compute, and what it needs of the training loop."""

from dl_depth.engine.graph.trace import Phase
from dl_depth.features.train_step.fit.mixing import uses_batch_statistics
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.masters import trained_dtype
from dl_depth.features.train_step.memory import whole_gradient_bytes
from dl_depth.features.train_step.recording import Recording
from dl_depth.features.train_step.result import AMP_DTYPES, OPTIMIZERS
from dl_depth.features.train_step.steps import Steps
from dl_depth.support.units import show_bytes


def caveats_of(steps: Steps, iteration: TrainingIteration, recording: Recording) -> list[str]:
    """Returns a sentence for each side effect of going from the given step to this iteration and its recording."""
    given = steps.iteration.settings
    settings = iteration.settings
    caveats = []
    if recording.batch != steps.first.batch:
        settings = settings._replace(accumulate=max(settings.accumulate, 2))
        caveats += _of_smaller_batches(recording)
    if settings.checkpoint != given.checkpoint and uses_batch_statistics(recording.trace, Phase.RECOMPUTED):
        caveats.append("Under --checkpoint, batch norm updates its running statistics twice a step.")
    caveats += _of_precision(steps, iteration)
    if iteration.packed:
        caveats.append(
            "--load-in-4bit is QLoRA with bitsandbytes. It rounds the frozen weights, and steps take longer."
        )
    if settings.optimizer != given.optimizer and OPTIMIZERS[settings.optimizer].is_8bit:
        caveats.append("adamw-8bit is bitsandbytes' optimizer, and rounds its state.")
    if settings.shards > given.shards:
        caveats.append("With --shards, each GPU takes such a batch, so a step has more samples.")
    if nbytes := whole_gradient_bytes(recording.trace, settings):
        caveats.append(
            f"Trainer and accelerate accumulate whole gradients, which take up to {show_bytes(nbytes)} more on each "
            "GPU. There is room for them."
        )
    return caveats


def _of_smaller_batches(recording: Recording) -> list[str]:
    """Returns the ways in which accumulated gradients may differ from those of the whole batch."""
    caveats = []
    if uses_batch_statistics(recording.trace, Phase.FORWARD):
        caveats.append("Under --accumulate, batch norm sees only the smaller batch.")
    # The user's loss may not have been seen, and `where_samples_meet` does not know every way.
    caveats.append("Do not accumulate if your loss compares samples, as a contrastive one does.")
    return caveats


def _of_precision(steps: Steps, iteration: TrainingIteration) -> list[str]:
    """Returns what training in 16 bits risks or needs."""
    caveats = []
    if iteration.settings.amp == "float16" and not steps.iteration.settings.amp:
        caveats.append("--amp float16 needs a GradScaler.")
    if iteration.dtype and not iteration.model.lora:  # adapters stay in float32
        caveats.append(f"--dtype {iteration.dtype} keeps no float32 master weights, so small updates are rounded away.")
        if any("float" in str(item.dtype) for item in steps.first.trace.input_specs):
            caveats[-1] += " Inputs are rounded too: keep times and coordinates in float32."
    elif trained_dtype(steps) in AMP_DTYPES:
        caveats.append("No float32 master weights are counted: --dtype float32 with --amp adds them.")
    return caveats
