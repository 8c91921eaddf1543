"""Changes that leave every layer and size in place: settings, indexing, what is trained, and what is returned."""

import re
from collections import Counter
from collections.abc import Iterator

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import NO_TRAITS, Output
from dl_depth.engine.graph.constants import are_equal
from dl_depth.engine.graph.module_paths import common_module
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.diff.edits import NEW, OLD, Edits
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed
from dl_depth.support.units import show_bytes

_FOLLOW_SIZES = ("other", "scale")  # as one over the root of a width does
_NAMES = {"other": "constant"}
_ABSENT = {"frozen tensors": "0"}


def detail_changes(edits: Edits, old: Architecture, new: Architecture) -> list[Change]:
    if old.returned is None or new.returned is None:
        return []
    touched = {at for group in edits.groups for at in group}
    feeds_an_edit = {producer for at in touched if not edits.is_paired(at) for producer in edits.sources(at)}
    has_same_keys = bool(old.behaviour and new.behaviour and old.behaviour.state == new.behaviour.state)
    # Files from before `least_activation_memory` also hold rates that were guessed from attributes' names.
    has_guesses = [model.totals.least_activation_memory is None for model in (old, new)]
    changes, cut_off = [], []
    for at, (a, b) in enumerate(edits.pairs):
        if not a or not b:
            continue
        is_settled = touched.isdisjoint([at, *edits.sources(at)])
        found = list(_differences(a, b, is_settled)) if a.op == b.op else []
        if has_same_keys and all(owners := [listed(_weights_of(it), most=99) for it in (b, a)]) and len({*owners}) > 1:
            found.append("uses the weights of {}; it used those of {}".format(*owners))
        if found:
            detail = f"{b.type}: {'; '.join(found)}"
            changes += [
                Change("changed", b.module, detail, previous_module=a.module, layers=(b.name,), source=b.source)
            ]
        # A dropout is kept with the layer before it, so it moves when a layer is put between them.
        changes += [] if at in feeds_an_edit else _dropout_changes(a, b, has_guesses)
        cut_off += [b] if is_cut_off(b) and not is_cut_off(a) else []
    if cut_off:
        names = tuple(layer.name for layer in cut_off)
        detail = f"no output depends on {listed((layer.label for layer in cut_off), most=3)} any more"
        module = common_module([layer.module for layer in cut_off])
        changes.append(Change("rewired", module, detail, layers=names, source=cut_off[0].source))
    end = len(edits.pairs) - 1
    if touched.isdisjoint([end, *edits.sources(end)]):
        found = output_changes(old.returned, new.returned) or _other_elements(old.returned, new.returned)
        changes += [Change("changed", "", "; ".join(found[:3]))] if found else []
    if not touched and old.buffer_bytes != new.buffer_bytes:
        sizes = (old.buffer_bytes, new.buffer_bytes)
        was, now = map(show_bytes, sizes) if len(set(map(show_bytes, sizes))) > 1 else (f"{size:,} B" for size in sizes)
        changes.append(Change("changed", "", f"buffers {was} to {now}"))
    return changes


def is_cut_off(layer: Layer) -> bool:
    """Whether it has weights or MACs, and no output depends on it."""
    return layer.kind == "unused" or (bool(layer.params or layer.macs) and (layer.traits or NO_TRAITS).is_dead)


def _differences(old: Layer, new: Layer, is_settled: bool) -> Iterator[str]:
    """It `is_settled` if no other edit has changed it or what it reads."""
    before, after = old.traits or NO_TRAITS, new.traits or NO_TRAITS
    for name in before.options | after.options:
        was, now = before.options.get(name), after.options.get(name)
        if was != now and (is_settled or name not in _FOLLOW_SIZES):
            absent = _ABSENT.get(name) or {"true": "false", "false": "true"}.get(was or now or "")
            yield f"{_NAMES.get(name, name)} {was or absent or 'set'} to {now or absent or 'its default'}"
    if is_settled and before.digest != after.digest:
        yield _reading(before.reads, after.reads)
    elif is_settled and not _same_constants(before.constants, after.constants):
        yield "reads a constant with other values"


def _same_constants(old: list[list[float]], new: list[list[float]]) -> bool:
    return len(old) == len(new) and all(map(are_equal, old, new))


def _weights_of(layer: Layer) -> list[str]:
    """A module stands for all of its own, so that calling it and passing its weights to a function are the same."""
    named = (layer.traits or NO_TRAITS).weights
    own = [layer.name.partition("#")[0]] if not layer.is_function and (layer.params or layer.length is not None) else []
    return list(dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in named)) or own


def _dropout_changes(old: Layer, new: Layer, has_guesses: list[bool]) -> list[Change]:
    before, after = ((layer.traits or NO_TRAITS).dropouts for layer in (old, new))
    rates = [Counter(own[-1] for own in dropouts) for dropouts in (before, after)]
    if any(has_guesses[side] > has_guesses[1 - side] and rates[1 - side] <= rates[side] for side in (OLD, NEW)):
        return []
    was, now = (listed((one - other).elements(), most=3) or "0" for one, other in (rates, rates[::-1]))
    module = next((own[0] for own in [*after, *before] if (own in before) != (own in after)), new.module)
    return [Change("changed", module, f"dropout {was} to {now}", source=new.source)] if rates[0] != rates[1] else []


def _reading(was: str, now: str) -> str:
    if was == now:
        return "takes other elements, or takes them in another order"
    return f"now {now or 'takes all as it comes'}; was {was or 'all as it came'}"


def _name(output: Output) -> str:
    return f"output {output.key}" if output.key else "the output"


def _described(output: Output) -> str:
    return f"{output.key} ({show_shape(output.shape)})" if output.key else show_shape(output.shape)


def output_changes(old: list[Output], new: list[Output]) -> list[str]:
    """In their number, keys, shapes and dtypes."""
    before, after = ({output.key: output for output in outputs} for outputs in (old, new))
    if before.keys() != after.keys():
        was, now = (listed(map(_described, outputs), most=4) for outputs in (old, new))
        return [f"returns {now or 'no tensor'}; it returned {was or 'none'}"]
    found = []
    for key, output in after.items():
        for was, now in ((show_shape(before[key].shape), show_shape(output.shape)), (before[key].dtype, output.dtype)):
            found += [f"{_name(output)} {was} to {now}"] if was != now else []
    return found


def _other_elements(old: list[Output], new: list[Output]) -> list[str]:
    pairs = list(zip(old, new, strict=True))
    found = [f"{_name(b)}: {_reading(a.reads, b.reads)}" for a, b in pairs if a.digest != b.digest]
    return found or [f"{_name(b)} has other values" for a, b in pairs if not _same_constants(a.constants, b.constants)]
