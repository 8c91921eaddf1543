"""Changes that leave every layer and size in place: settings, indexing, what is trained, and what is returned."""

import re
from collections import Counter

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import NO_TRAITS, Output
from dl_depth.engine.graph.constants import MASKING_NUMBER, are_equal
from dl_depth.engine.graph.module_paths import common_module
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.diff.constants import ChangedConstants, buffer_change
from dl_depth.features.diff.edits import Edits
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.age import Age
from dl_depth.features.profile.behaviour import RANDOM_CHOICE, UPDATED_BUFFER
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed

_OPTIONS_THAT_FOLLOW_SIZES = ("other", "scale")  # as one over the root of a width does
GRADIENT_CUTS = ("detached", "no_grad", "frozen tensors")  # options that a backward pass shows
_OPTION_LABELS = {"other": "constant"}
_OPPOSITES = {"true": "false", "false": "true"}


def detail_changes(edits: Edits, old: Architecture, new: Architecture) -> list[Change]:
    """Returns the changes in the traits of paired layers, in what is returned, and in the size of the buffers."""
    if not (old.age.has_traits and new.age.has_traits):
        return []
    edited = {at for group in edits.groups for at in group}
    changes = _layer_changes(edits, edited, old, new) + _newly_cut_off(edits)
    end = len(edits.pairs) - 1  # where the layer that stands for the outputs is
    if edited.isdisjoint([end, *edits.producers(end)]) and not _follows_a_resize(edits, edited, new):
        changes += _returned_changes(old.returned or [], new.returned or [])
    if not edited and old.buffer_bytes != new.buffer_bytes:
        changes.append(buffer_change(old, new))
    return changes


def _follows_a_resize(edits: Edits, edited: set[int], new: Architecture) -> bool:
    """Whether an output has the new shape of an edited layer. That explains it even where no edge leads there."""
    shapes = [output.shape for output in new.returned or ()]
    pairs = (edits.pairs[at] for at in edited)
    return any(
        was and now and was.output_shape != now.output_shape and now.output_shape in shapes for was, now in pairs
    )


def is_cut_off(layer: Layer) -> bool:
    """Whether it has weights or MACs, and no output depends on it."""
    return layer.kind == "unused" or (bool(layer.params or layer.macs) and (layer.traits or NO_TRAITS).is_dead)


def _layer_changes(edits: Edits, edited: set[int], old: Architecture, new: Architecture) -> list[Change]:
    """Returns the changes in each paired layer's traits and weights, and in the dropouts that follow it."""
    feeds_an_edit = {producer for at in edited if not edits.is_paired(at) for producer in edits.producers(at)}
    has_same_keys = bool(old.behaviour and new.behaviour and old.behaviour.state == new.behaviour.state)
    edited_modules = {layer.holder for at in edited for layer in edits.pairs[at] if layer}
    constants = ChangedConstants(old, new)
    resized = {now.module for was, now in edits.pairs if was and now and was.params != now.params and not has_same_keys}
    changes = []
    for at, (before, after) in enumerate(edits.pairs):
        if not before or not after:
            continue
        differences = []
        is_setting = False
        if before.op == after.op:
            is_settled = edited.isdisjoint([at, *edits.producers(at)])
            is_alone = is_settled and after.holder not in edited_modules
            differences += _option_differences(before, after, is_settled)
            is_setting = _has_other_setting(before, after, is_alone)
            if is_settled:
                differences += _reading_differences(before, after, constants)
                is_setting |= is_alone and constants.has_other_small_one(before, after)
        if has_same_keys:
            differences += _weight_differences(before, after)
        if differences:
            change = Change("changed", after.module, f"{after.type}: {'; '.join(differences)}", source=after.source)
            change = change._replace(previous_module=before.module, layers=(after.name,), beyond_run=is_setting)
            change = change._replace(in_saved_buffer=constants.are_saved(differences))
            changes.append(
                change._replace(changes_weights=after.module in resized and _may_follow_sizes(before, after))
            )
        # A dropout is kept with the layer before it, so it moves when a layer is put between them.
        if at not in feeds_an_edit:
            changes += _dropout_changes(before, after, old.age, new.age)
    return changes


def _may_follow_sizes(old: Layer, new: Layer) -> bool:
    """Whether no option comes or goes, and only whole numbers differ, such as the index of a table's last row."""
    return all((was or "").isdigit() and (now or "").isdigit() for _, was, now in _other_options(old, new))


def _other_options(old: Layer, new: Layer) -> list[tuple[str, str | None, str | None]]:
    """Returns the name of each option that differs, with what it was and what it is."""
    before, after = (old.traits or NO_TRAITS).options, (new.traits or NO_TRAITS).options
    return [(name, before.get(name), after.get(name)) for name in before | after if before.get(name) != after.get(name)]


def _option_differences(old: Layer, new: Layer, is_settled: bool) -> list[str]:
    """Returns how the layer's options differ. It `is_settled` if no other edit has changed it or what feeds it."""
    return [
        _describe_option(name, _as_written(old, name, was), _as_written(new, name, now))
        for name, was, now in _other_options(old, new)
        if is_settled or name not in _OPTIONS_THAT_FOLLOW_SIZES
    ]


def _as_written(layer: Layer, name: str, option: str | None) -> str | None:
    """Returns an option as the code has it. A divisor is recorded as a factor, and a subtrahend as a term."""
    if name != "other" or option is None or (layer.type, layer.op) not in (("div", "mul"), ("sub", "add")):
        return option
    try:
        return _reciprocal(option) if layer.type == "div" else f"{-float(option):.5g}"
    except (ValueError, ZeroDivisionError):  # several numbers, in a layer of several steps
        return option


def _reciprocal(factor: str) -> str:
    """Returns the divisor with the fewest digits that gives this rounded factor.

    >>> _reciprocal("0.14286"), _reciprocal("0.70711"), _reciprocal("0.70718")
    ('7', '1.4142', '1.41407')
    """
    divisors = [float(f"{1 / float(factor):.{digits}g}") for digits in range(1, 7)]
    fitting = (divisor for divisor in divisors if float(f"{1 / divisor:.5g}") == float(factor))
    return f"{next(fitting, divisors[-1]):g}"


def _has_other_setting(old: Layer, new: Layer, is_alone: bool) -> bool:
    """Whether something that it is given differs, such as a cap or an ignored label, which one input may not reach.

    A factor may have moved from another layer, so it counts only if it `is_alone`: its module has no other edit.
    """
    options = _other_options(old, new)
    is_respelled = any(was is None for _, was, _ in options) and any(now is None for _, _, now in options)
    if is_respelled or (old.traits or NO_TRAITS).digest != (new.traits or NO_TRAITS).digest:
        return False
    for name, was, now in options:
        if name in GRADIENT_CUTS or (name in _OPTIONS_THAT_FOLLOW_SIZES and not is_alone):
            continue
        if not all(_masks(text) for text in (was, now)):
            return True
    return False


def _masks(option: str | None) -> bool:
    """Whether an option is a number that is low enough to mask a score."""
    try:
        return float(option or 0) <= MASKING_NUMBER
    except ValueError:
        return False


def _reading_differences(old: Layer, new: Layer, constants: ChangedConstants) -> list[str]:
    """Returns how the elements and the constants that the layer reads differ."""
    before, after = old.traits or NO_TRAITS, new.traits or NO_TRAITS
    if before.digest != after.digest:
        return constants.read_by(old, new) or [_describe_reading(before.reads, after.reads)]
    if _same_constants(before.constants, after.constants):
        return constants.read_by(old, new) if constants.has_other_small_one(old, new) else []
    if named := constants.read_by(old, new) or constants.held_around(new):
        return named
    if before.reads and after.reads and before.reads != after.reads:
        return [f"its constant is now {after.reads}; it was {before.reads}"]
    return ["reads a constant with other values"]


def _describe_option(name: str, was: str | None, now: str | None) -> str:
    """Returns an option's change in words. One that has its default is not recorded, and so is None.

    >>> _describe_option("eps", None, "1e-06"), _describe_option("is_causal", None, "true")
    ('eps set to 1e-06', 'is_causal false to true')
    """
    default = "0" if name == "frozen tensors" else _OPPOSITES.get(was or now or "")
    return f"{_OPTION_LABELS.get(name, name)} {was or default or 'set'} to {now or default or 'its default'}"


def _describe_reading(was: str, now: str) -> str:
    """Returns a change in which elements are read, from the words for those before and now."""
    if not was and not now:  # no view names it, so it may lie in how the layer's own steps feed each other
        return "combines its operands in another way, such as in another order or grouping"
    if was == now:
        return "takes other elements, or takes them in another order"
    return f"now {now or 'takes all as it comes'}; was {was or 'all as it came'}"


def _same_constants(old: list[list[float]], new: list[list[float]]) -> bool:
    return len(old) == len(new) and all(map(are_equal, old, new))


def _weight_differences(old: Layer, new: Layer) -> list[str]:
    """Returns a remark if the layer uses the weights of another module than it did."""
    was, now = listed(_weight_owners(old), most=99), listed(_weight_owners(new), most=99)
    if was and now and was != now:
        return [f"uses the weights of {now}; it used those of {was}"]
    return []


def _weight_owners(layer: Layer) -> list[str]:
    """Returns whose weights the layer reads.

    A module stands for all of its own, so that calling it and passing its weights to a function are the same.
    """
    if weights := (layer.traits or NO_TRAITS).weights:
        return list(dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in weights))
    if not layer.is_function and (layer.params or layer.length is not None):
        return [layer.name.partition("#")[0]]
    return []


def _dropout_changes(old: Layer, new: Layer, old_age: Age, new_age: Age) -> list[Change]:
    """Returns a change if the rates of the dropouts after this layer differ, by more than rates that were guessed."""
    before, after = (old.traits or NO_TRAITS).dropouts, (new.traits or NO_TRAITS).dropouts  # each a module and a rate
    old_rates = Counter(dropout[-1] for dropout in before)
    new_rates = Counter(dropout[-1] for dropout in after)
    gone, added = old_rates - new_rates, new_rates - old_rates
    if not gone and not added:
        return []
    if old_age.has_guessed_dropouts and not new_age.has_guessed_dropouts and not added:
        return []
    if new_age.has_guessed_dropouts and not old_age.has_guessed_dropouts and not gone:
        return []
    was = listed(gone.elements(), most=3) or "0"
    now = listed(added.elements(), most=3) or "0"
    module = next((dropout[0] for dropout in after + before if (dropout in before) != (dropout in after)), new.module)
    return [Change("changed", module, f"dropout {was} to {now}", source=new.source, beyond_run=True)]


def _newly_cut_off(edits: Edits) -> list[Change]:
    """Returns one change for all the layers that an output depended on, and no longer does."""
    layers = [new for old, new in edits.pairs if old and new and is_cut_off(new) and not is_cut_off(old)]
    if not layers:
        return []
    detail = f"no output depends on {listed((layer.label for layer in layers), most=3)} any more"
    module = common_module([layer.module for layer in layers])
    return [Change("rewired", module, detail, layers=tuple(layer.name for layer in layers), source=layers[0].source)]


def _returned_changes(old: list[Output], new: list[Output]) -> list[Change]:
    differences = output_changes(old, new) or _content_differences(old, new)
    if not differences:
        return []
    # A run shows only what the outputs hold, and one seed does not show the chance of a choice.
    beyond_run = bool(output_changes(_results(old), _results(new))) or _choices(old) != _choices(new)
    return [Change("changed", "", "; ".join(differences[:3]), beyond_run=beyond_run)]


def other_outputs(old: Architecture, new: Architecture) -> list[Change]:
    """Returns a change if the outputs' keys, shapes or dtypes differ in either mode, whichever edit did that."""
    passes = [(old.returned or [], new.returned or [])]
    if old.behaviour and new.behaviour and old.behaviour.training and new.behaviour.training:
        passes.append((_results(old.behaviour.training.returned), _results(new.behaviour.training.returned)))
    source = next((layer.source for layer in reversed(new.layers) if layer.source), None)
    for in_training, (before, after) in zip((False, True), passes, strict=False):
        if differences := output_changes(before, after):
            detail = "; ".join(differences[:3])
            return [Change("changed", "", detail, source=source, in_training=in_training, beyond_run=True)]
    return []


def _results(returned: list[Output]) -> list[Output]:
    """Returns what the model itself returns, without the effects that are listed beside it in training."""
    return [output for output in returned if not output.key.startswith((UPDATED_BUFFER, RANDOM_CHOICE))]


def _choices(returned: list[Output]) -> list[str]:
    return [output.digest for output in returned if output.key.startswith(RANDOM_CHOICE)]


def output_changes(old: list[Output], new: list[Output]) -> list[str]:
    """Returns how the outputs differ in their number, keys, shapes and dtypes."""
    before = {output.key: output for output in old}
    after = {output.key: output for output in new}
    if before.keys() != after.keys():
        return [f"returns {_list_outputs(new) or 'no tensor'}; it returned {_list_outputs(old) or 'none'}"]
    differences = []
    for key, output in after.items():
        was = before[key]
        if was.shape != output.shape:
            differences.append(f"{_output_name(output)} {show_shape(was.shape)} to {show_shape(output.shape)}")
        if was.dtype != output.dtype:
            differences.append(f"{_output_name(output)} {was.dtype} to {output.dtype}")
    return differences


def _content_differences(old: list[Output], new: list[Output]) -> list[str]:
    """Returns the outputs that take other elements; failing those, the ones that hold other constants."""
    rearranged, revalued = [], []
    for before, after in zip(old, new, strict=True):
        if before.digest != after.digest:
            rearranged.append(f"{_output_name(after)}: {_describe_reading(before.reads, after.reads)}")
        elif not _same_constants(before.constants, after.constants):
            revalued.append(f"{_output_name(after)} has other values")
    return rearranged or revalued


def _output_name(output: Output) -> str:
    return f"output {output.key}" if output.key else "the output"


def _list_outputs(outputs: list[Output]) -> str:
    def with_shape(output: Output) -> str:
        return f"{output.key} ({show_shape(output.shape)})" if output.key else show_shape(output.shape)

    return listed(map(with_shape, outputs), most=4)
