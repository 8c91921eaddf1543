"""Turns a script's autocast and optimizer into the defaults of a plan's options, and says so."""

from collections.abc import Sequence

from dl_depth.engine.capture.loaded import ScriptOptimizer, ScriptRecipe
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.train_step.result import OPTIMIZERS, TrainStep
from dl_depth.support.errors import listed

_BY_STATES = ("plain-sgd", "sgd", "adamw", "amsgrad")  # the optimizer that keeps this many tensors for each weight


def optimizer_like(optimizer: ScriptOptimizer | None) -> str:
    """Returns the key in `OPTIMIZERS` of the one that takes as much memory, or comes closest."""
    if optimizer is None:
        return "adamw"
    if optimizer.is_8bit:
        return "adamw-8bit"
    if optimizer.states in (None, 2):
        return "fused-adamw" if optimizer.is_fused else "adamw"
    return _BY_STATES[min(optimizer.states or 0, len(_BY_STATES) - 1)]


def describe_recipe(recipe: ScriptRecipe, *, takes_amp: bool, takes_optimizer: bool) -> list[str]:
    """Returns notes on what was taken from the script, and on what it had not shown by its first call."""
    taken = []
    notes = []
    if takes_amp:
        taken.append(f"{recipe.amp} autocast" if recipe.amp else "no autocast")
    if takes_optimizer and (optimizer := recipe.optimizer):
        priced = OPTIMIZERS[optimizer_like(optimizer)]
        is_named = optimizer.name in priced.label.split()
        taken.append(priced.label if is_named else f"{optimizer.name}, priced as {priced.label}")
        if optimizer.states and optimizer.states > priced.states:
            notes.append(
                f"Its optimizer keeps {optimizer.states} tensors for each weight, of which {priced.states} are "
                "counted. So the real step needs more memory."
            )
    elif takes_optimizer:
        notes.append("The script had made no optimizer for this model by its first call, so AdamW is assumed.")
    if takes_optimizer and not recipe.has_gradients:
        notes.append("Its first call takes no gradients. If it trains on other batches, give those with -i.")
    return [f"From the script: {' and '.join(taken)}.", *notes] if taken else notes


def describe_unseen_work(recipe: ScriptRecipe | None, unused: Sequence[str]) -> list[str]:
    """Returns a note if weights are `unused` in the script's first call, and another method may go on to use them."""
    if not recipe or not recipe.other_methods or not unused:
        return []
    return [
        f"This may be only a part of the work: the call does not use {listed(unused, most=3)}. If the script goes on "
        f"to {listed(recipe.other_methods, 'or', most=3)}, a real pass takes more MACs and memory than shown, and a "
        "smaller batch fits. To count all, name a module whose forward makes each call."
    ]


def describe_outside_loss(recipe: ScriptRecipe | None, step: TrainStep) -> list[str]:
    """Returns a note that a script's own loss is not in the step, and may use weights that the step does not."""
    if not recipe:
        return []
    if not step.without_gradient:
        return [] if "own" in step.loss else ["The step's loss stands in for the script's, which was not run."]
    return [
        "The script's own loss was not run. If it uses the weights that get no gradient here, as an output layer, a "
        "real step takes more MACs and memory than shown, and a smaller batch fits."
    ]


def describe_carried_state(recipe: ScriptRecipe | None, trace: Trace) -> list[str]:
    """Returns a note if a script's model gives back something like a later input, as a recurrent state is."""
    states = {spec.shape for spec in trace.input_specs[1:] if len(spec.shape) > 1 and "float" in str(spec.dtype)}
    later_outputs = {trace.values[value].shape for value in trace.outputs[1:]}
    if not recipe or states.isdisjoint(later_outputs):
        return []
    return [
        "This is one call, which seems to pass on a state. If the script makes many before each backward pass, it "
        "keeps the activations of them all, and a step may not fit. To count all, name a module that runs the loop."
    ]
