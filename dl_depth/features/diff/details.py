"""Changes that leave every layer and size in place: settings, indexing, what is trained, and what is returned."""

import re
from collections import Counter

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import NO_TRAITS, Output
from dl_depth.engine.graph.constants import are_equal
from dl_depth.engine.graph.module_paths import common_module
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.diff.edits import Edits
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.age import Age
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed
from dl_depth.support.units import show_bytes

_OPTIONS_THAT_FOLLOW_SIZES = ("other", "scale")  # as one over the root of a width does
_OPTION_LABELS = {"other": "constant"}
_OPPOSITES = {"true": "false", "false": "true"}


def detail_changes(edits: Edits, old: Architecture, new: Architecture) -> list[Change]:
    """Returns the changes in the traits of paired layers, in what is returned, and in the size of the buffers."""
    if not (old.age.has_traits and new.age.has_traits):
        return []
    edited = {at for group in edits.groups for at in group}
    changes = _layer_changes(edits, edited, old, new) + _newly_cut_off(edits)
    end = len(edits.pairs) - 1  # where the layer that stands for the outputs is
    if edited.isdisjoint([end, *edits.producers(end)]):
        changes += _returned_changes(old.returned or [], new.returned or [])
    if not edited and old.buffer_bytes != new.buffer_bytes:
        changes.append(_buffer_change(old.buffer_bytes, new.buffer_bytes))
    return changes


def is_cut_off(layer: Layer) -> bool:
    """Whether it has weights or MACs, and no output depends on it."""
    return layer.kind == "unused" or (bool(layer.params or layer.macs) and (layer.traits or NO_TRAITS).is_dead)


def _layer_changes(edits: Edits, edited: set[int], old: Architecture, new: Architecture) -> list[Change]:
    """Returns the changes in each paired layer's traits and weights, and in the dropouts that follow it."""
    feeds_an_edit = {producer for at in edited if not edits.is_paired(at) for producer in edits.producers(at)}
    has_same_keys = bool(old.behaviour and new.behaviour and old.behaviour.state == new.behaviour.state)
    changes = []
    for at, (before, after) in enumerate(edits.pairs):
        if not before or not after:
            continue
        differences = []
        if before.op == after.op:
            is_settled = edited.isdisjoint([at, *edits.producers(at)])
            differences += _trait_differences(before, after, is_settled)
        if has_same_keys:
            differences += _weight_differences(before, after)
        if differences:
            change = Change("changed", after.module, f"{after.type}: {'; '.join(differences)}", source=after.source)
            changes.append(change._replace(previous_module=before.module, layers=(after.name,)))
        # A dropout is kept with the layer before it, so it moves when a layer is put between them.
        if at not in feeds_an_edit:
            changes += _dropout_changes(before, after, old.age, new.age)
    return changes


def _trait_differences(old: Layer, new: Layer, is_settled: bool) -> list[str]:
    """Returns how the layer's options differ, and what it reads.

    It `is_settled` if no other edit has changed it or the layers that feed it.
    """
    before, after = old.traits or NO_TRAITS, new.traits or NO_TRAITS
    differences = []
    for name in before.options | after.options:
        was, now = before.options.get(name), after.options.get(name)
        if was != now and (is_settled or name not in _OPTIONS_THAT_FOLLOW_SIZES):
            differences.append(_describe_option(name, was, now))
    if not is_settled:
        return differences
    if before.digest != after.digest:
        differences.append(_describe_reading(before.reads, after.reads))
    elif not _same_constants(before.constants, after.constants):
        differences.append("reads a constant with other values")
    return differences


def _describe_option(name: str, was: str | None, now: str | None) -> str:
    """Returns an option's change in words. One that has its default is not recorded, and so is None.

    >>> _describe_option("eps", None, "1e-06"), _describe_option("is_causal", None, "true")
    ('eps set to 1e-06', 'is_causal false to true')
    """
    default = "0" if name == "frozen tensors" else _OPPOSITES.get(was or now or "")
    return f"{_OPTION_LABELS.get(name, name)} {was or default or 'set'} to {now or default or 'its default'}"


def _describe_reading(was: str, now: str) -> str:
    """Returns a change in which elements are read, from the words for those before and now."""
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
    return [Change("changed", module, f"dropout {was} to {now}", source=new.source)]


def _newly_cut_off(edits: Edits) -> list[Change]:
    """Returns one change for all the layers that an output depended on, and no longer does."""
    layers = [new for old, new in edits.pairs if old and new and is_cut_off(new) and not is_cut_off(old)]
    if not layers:
        return []
    detail = f"no output depends on {listed((layer.label for layer in layers), most=3)} any more"
    module = common_module([layer.module for layer in layers])
    return [Change("rewired", module, detail, layers=tuple(layer.name for layer in layers), source=layers[0].source)]


def _buffer_change(old_bytes: int, new_bytes: int) -> Change:
    was, now = show_bytes(old_bytes), show_bytes(new_bytes)
    if was == now:  # once rounded
        was, now = f"{old_bytes:,} B", f"{new_bytes:,} B"
    return Change("changed", "", f"buffers {was} to {now}")


def _returned_changes(old: list[Output], new: list[Output]) -> list[Change]:
    differences = output_changes(old, new) or _content_differences(old, new)
    return [Change("changed", "", "; ".join(differences[:3]))] if differences else []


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
