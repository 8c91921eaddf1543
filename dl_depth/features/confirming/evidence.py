"""Says how large a difference between two runs is, and at which layer it first appears."""

from dl_depth.engine.figures.layers import Layer
from dl_depth.features.confirming.gaps import ROUNDING, Gap, gaps_in
from dl_depth.features.confirming.result import Confirmation
from dl_depth.features.confirming.spans import OUTPUTS
from dl_depth.features.diff.weights import KeyMatch
from dl_depth.features.profile.fingerprint import Fingerprint
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed

_MODES = {
    "eval": "in eval mode",
    "training": "in training",
    "later": "in eval mode after a training pass",
    "again": "in a second training pass",
}


def describe_difference(
    gap: Gap, before: Fingerprint, after: Fingerprint, model: Architecture, match: KeyMatch
) -> Confirmation:
    """Returns the confirmation that two runs differ. `gap` is the widest in the first group in which they do."""
    if gap.subject == "chances":
        was, now = (listed(run.sketches[gap.group], most=4) or "none" for run in (before, after))
        detail = f"the chance of a random choice {_MODES[gap.mode]} is {now}; it was {was}"
        if was == now:
            detail = f"it makes another number of random choices {_MODES[gap.mode]}"
        return Confirmation("differs", detail, in_training=gap.mode != "eval")
    first = _first_layer(gap, before, after)
    module = None if first is None else match.later_module(first)
    layer = _layer_of(model, module, in_training=gap.mode == "training")
    source = layer.source if layer else None

    detail = f"{_what_differs(gap, before, after)} {_MODES[gap.mode]}"
    if after.recipe.batch:
        detail += f", on a batch of {after.recipe.batch}"
    if module and gap.subject != "buffers":
        detail += f". It first shows at {module}"
    elif gap.subject in ("outputs", "magnitudes") and after.sketches.get(f"{gap.mode} layers"):
        detail += ". Every layer with weights agrees, so it comes after those"
    return Confirmation("differs", detail, float(f"{gap.size:.2g}"), module or None, source, gap.mode != "eval")


def describe_span(gap: Gap, model: Architecture, match: KeyMatch) -> Confirmation:
    """Returns the confirmation that the code which leads to one layer, or to the outputs, gives something else."""
    module = None if gap.name == OUTPUTS else match.later_module(gap.name)
    layer = _layer_of(model, module, in_training=gap.mode == "training")
    place = f"before {module}" if module else "after the last layer"
    detail = f"the code {place} gives a result that differs by about {_show_share(gap.size)} {_MODES[gap.mode]}"
    source = layer.source if layer else None
    return Confirmation("differs", detail, float(f"{gap.size:.2g}"), module, source, gap.mode != "eval")


def _what_differs(gap: Gap, before: Fingerprint, after: Fingerprint) -> str:
    size = _show_share(gap.size)
    name = gap.name or "the model"
    if after.has_nan and not before.has_nan:
        return "the outputs now hold NaN"
    if gap.subject == "buffers":
        if gap.is_one_sided:
            return f"{name} is {'now' if gap.name in after.sketches[gap.group] else 'no longer'} updated"
        return f"the update of {name} differs by {size}"
    if gap.subject == "gradients":
        if gap.is_one_sided:
            return f"{name} {'now gets a' if gap.name in after.sketches[gap.group] else 'no longer gets a'} gradient"
        return f"gradients differ by up to {size}"
    if gap.subject == "losses":
        if gap.is_one_sided:
            return (
                f"it {'now' if after.sketches[gap.group] else 'no longer'} keeps a loss with gradients in an attribute"
            )
        return f"the loss that it keeps in an attribute differs by {size}"
    if gap.subject == "exports":
        return f"the {gap.name} tensor that it hands to NumPy differs by {size}"
    if gap.subject == "layers":
        return f"the output of {name} differs by {size}"
    if gap.is_one_sided:
        return _other_outputs(list(before.sketches[gap.group]), list(after.sketches[gap.group]))
    output = f"output {gap.name}" if gap.name else "the output"
    if gap.subject == "magnitudes":
        return f"the smallest elements of {output} differ"
    return f"{output} differs by about {size}"


def _other_outputs(before: list[str], after: list[str]) -> str:
    """Returns which outputs have come and gone, by their keys.

    >>> _other_outputs(["mean", "bound"], ["mean"]), _other_outputs([""], ["0", "1"])
    ('it no longer returns bound', 'it returns 0 and 1 in place of one tensor')
    """
    gone = listed((key or "one tensor" for key in before if key not in after), most=4)
    added = listed((key or "one tensor" for key in after if key not in before), most=4)
    if gone and added:
        return f"it returns {added} in place of {gone}"
    return f"it no longer returns {gone}" if gone else f"it also returns {added}"


def _show_share(share: float) -> str:
    """Returns a relative difference to two digits.

    >>> _show_share(0.0321), _show_share(1.3), _show_share(3.21e-5)
    ('3.2%', '130%', '1 part in 31,000')
    """
    if share >= 0.001:
        return f"{float(f'{100 * share:.2g}'):g}%"
    return f"1 part in {int(float(f'{1 / share:.2g}')):,}"


def _first_layer(gap: Gap, before: Fingerprint, after: Fingerprint) -> str | None:
    """Returns the first module whose output differs; or for gradients, the first that the backward pass reaches."""
    layers = f"{gap.mode} layers"
    if gap.subject == "buffers":
        return gap.name if gap.name in after.sketches.get(layers, ()) else None
    if layers not in after.sketches:
        return None
    least = max(ROUNDING[after.recipe.dtype], gap.size / 1000)
    if gap.subject != "gradients":
        return next((layer.name for layer in gaps_in(layers, before, after) if layer.size > least), None)
    differing = {module.name for module in gaps_in(gap.group, before, after) if module.size > least}
    return next((name for name in reversed(after.sketches[layers]) if name in differing), gap.name)


def _layer_of(model: Architecture, module: str | None, *, in_training: bool) -> Layer | None:
    """Returns the module's first layer that has a line, or with None the model's last."""
    layers = model.layers
    if in_training and model.behaviour and model.behaviour.training:
        layers = model.behaviour.training.layers
    located = [layer for layer in layers if layer.source]
    if not module:
        return located[-1] if located else None
    return next((layer for layer in located if layer.module == module), None)
