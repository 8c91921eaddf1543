"""Puts one edit into words: what kind it is, where it is, and what it did."""

from collections import Counter
from typing import Any

from dl_depth.engine.figures.layers import WEIGHT_KINDS, Layer
from dl_depth.engine.graph.module_paths import ancestors, common_module, is_within, outermost_outside
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.diff.edits import Edits
from dl_depth.features.diff.facts import NEW, OLD, USUAL_SETTINGS, Pair, chosen_facts, plain_settings
from dl_depth.features.diff.resizing import only_adapts
from dl_depth.features.diff.result import Change
from dl_depth.support.errors import listed
from dl_depth.support.units import counted

_NEARBY = 32  # positions on each side in which a source line is looked for


def _is_plain_function(layer: Layer) -> bool:
    return layer.is_function and layer.kind not in WEIGHT_KINDS


def describe_edit(edits: Edits, group: list[int]) -> Change:
    """Returns the change that this group of positions makes, without its shares of depth."""
    edit = _SortedEdit(edits, group)
    module = edit.find_module()
    kind, detail = edit.describe(module)
    return Change(
        kind,
        module,
        detail,
        edit.params,
        edit.macs,
        previous_module=common_module([layer.module for layer in edit.before]) if edit.before else None,
        layers=tuple(layer.name for layer in edit.after),
        removed_layers=tuple(layer.name for layer in edit.removed),
        source=_find_source(edits, group[0], edit.after, module),
        only_of_input=not edit.params and {layer.kind for layer in edit.before + edit.after} == {"input"},
        changes_weights=edit.changes_weights,
        also_rewires=edit.changes_weights and edit.only_resizes_weights and edit.has_weightless_part,
    )


class _SortedEdit:
    """The layers of one edit, sorted by what happened to them."""

    def __init__(self, edits: Edits, group: list[int]) -> None:
        self._edits = edits
        pairs = [edits.pairs[at] for at in group]
        self.paired = [(old, new) for old, new in pairs if old and new]
        self.removed = [old for old, new in pairs if old and not new]
        self.added = [new for old, new in pairs if new and not old]
        self.rewired = [edits.pairs[at] for at in group if at in edits.rewired]
        self.altered = [(old, new) for old, new in self.paired if _is_altered(old, new)]
        self.resized: list[tuple[Layer, Layer]] = []  # only to fit what was added or removed
        self._only_adds_or_removes = bool(self.added) != bool(self.removed)
        if self._only_adds_or_removes and all(only_adapts(old, new) for old, new in self.altered):
            self.resized = self.altered
            self.altered = []

        old_layers, new_layers = _side(pairs, OLD), _side(pairs, NEW)
        self.params = sum(layer.params for layer in new_layers) - sum(layer.params for layer in old_layers)
        self.changes_weights = _weight_counts(old_layers) != _weight_counts(new_layers)
        self.macs = sum(layer.macs for layer in new_layers) - sum(layer.macs for layer in old_layers)

        # Layers whose shapes only follow from the edit say nothing about where it is, so they are left out of these.
        self.before = _side([*self.altered, *self.rewired], OLD) + self.removed
        self.after = _side([*self.altered, *self.rewired], NEW) + self.added
        if not self.before and not self.after:
            self.before, self.after = old_layers, new_layers
        self._adapting = {new.name for old, new in self.altered if only_adapts(old, new)}

    @property
    def only_resizes_weights(self) -> bool:
        """Whether no layer with weights comes or goes, which would bring its own activation and wiring along."""
        return not any(layer.params or layer.length is not None for layer in self.added + self.removed)

    @property
    def has_weightless_part(self) -> bool:
        """Whether layers come, go or are rewired, or one without weights becomes another operator."""
        is_replaced = any(old.op != new.op and not (old.params or new.params) for old, new in self.altered)
        return bool(self.added or self.removed or self.rewired) or is_replaced

    def find_module(self) -> str:
        """Returns the module that the edit was made in."""
        # A layer that only takes a new width may lie in the next stage, so it says little about that.
        causes = [layer for layer in self.after if layer.name not in self._adapting] or self.after
        module = self._smallest_module(self.after)
        if not module or any(layer.holder != module for layer in causes):
            module = self._smallest_module(causes)
        in_modules = [layer for layer in causes if layer.module]
        if not module and not self.removed and in_modules:
            return self._smallest_module(in_modules)  # a new module, with the functions that wire it in
        return module

    def _smallest_module(self, layers: list[Layer]) -> str:
        """Returns the smallest module around these layers and the removed ones, by its new path if it has one."""
        modules = [layer.module for layer in layers]
        if not self.removed:
            return common_module(modules)
        new_paths = self._edits.new_paths
        removed_from = common_module([layer.module for layer in self.removed])
        if not layers:
            return new_paths.get(removed_from, removed_from)
        surviving = next(path for path in ancestors(removed_from) if path in new_paths)
        is_replaced = removed_from != surviving and any(is_within(module, removed_from) for module in modules)
        if not is_replaced:
            modules.append(new_paths[surviving])
        return common_module(modules)

    def describe(self, module: str) -> tuple[str, str]:
        """Returns the kind of the edit, and its detail, in which layers are named from inside `module`."""
        if detail := self._describe_rewiring(module):
            return "rewired", detail
        if self.removed and not self.altered and {layer.kind for layer in self.added} == {"unused"}:
            summary = _summarise(self.removed, module, self._edits.shared_modules[OLD])
            return "removed", f"{summary}; the weights stay, unused"
        if self.altered or not self._only_adds_or_removes:
            return "changed", self._describe_alterations(module)
        kind, layers, side = ("added", self.added, NEW) if self.added else ("removed", self.removed, OLD)
        detail = _summarise(layers, module, self._edits.shared_modules[side])
        if self.resized:
            detail += f"; {counted(len(self.resized), 'later layer')} resized"
        return kind, detail

    def _describe_rewiring(self, module: str) -> str | None:
        """Returns what the edit did to the wiring, or None if it did more than that."""
        if self.altered or self.params or self.macs:
            return None
        if self.added and Counter(map(chosen_facts, self.added)) == Counter(map(chosen_facts, self.removed)):
            moved = [layer for layer in self.added if layer.params] or self.added
            return f"moved {listed((_name_within(layer, module) or layer.type for layer in moved), most=3)}"
        if any(layer.macs for layer in self.removed + self.added):
            return None
        if merges := self._count_shortcuts(self.added, NEW) - self._count_shortcuts(self.removed, OLD):
            shortcuts = "a shortcut" if abs(merges) == 1 else counted(abs(merges), "shortcut")
            return f"{shortcuts} {'gained' if merges > 0 else 'lost'}"
        if self.rewired:
            old, new = _side(self.rewired, OLD)[0], _side(self.rewired, NEW)[0]
            reader = new.op if new.is_function else new.label
            was, now = self._list_inputs(old, OLD), self._list_inputs(new, NEW)
            if was == now:
                return f"{reader} still reads {now}, but from a different call"
            return f"{reader} reads {now}; it read {was}"
        return None

    def _count_shortcuts(self, layers: list[Layer], side: int) -> int:
        """Returns how many of these join what different layers gave, which `x * sigmoid(x)` does not."""
        return sum(
            len({self._origins(name, side) for name in layer.inputs}) > 1 for layer in layers if layer.inputs[1:]
        )

    def _origins(self, name: str, side: int) -> frozenset[str]:
        """Returns the nearest weight layers and inputs behind the layer of this name, or that itself if it is one."""
        found = set()
        seen = set()
        pending = [name]
        while pending:
            name = pending.pop()
            layer = self._edits.layer_named(name, side)
            if layer is None or layer.length is not None or not layer.inputs:
                found.add(name)
            elif name not in seen:
                seen.add(name)
                pending += layer.inputs
        return frozenset(found)

    def _list_inputs(self, reader: Layer, side: int) -> str:
        """Returns what a layer reads, in the words of the code: a function is told by the module before it.

        A function with weights goes by its name in the layer table, as a module does.
        """
        modules, functions = [], []
        for name in reader.inputs:
            first = layer = self._edits.layer_named(name, side)
            while layer and _is_plain_function(layer) and layer.inputs:
                layer = self._edits.layer_named(layer.inputs[0], side)
            if not first or not _is_plain_function(first):
                modules.append(name)
            elif layer and not _is_plain_function(layer):
                functions.append(f"the {first.op} after {layer.name}")
            else:
                functions.append(f"a {first.op}")
        calls = [text if count == 1 else f"{text} ({count} calls)" for text, count in Counter(functions).items()]
        return listed(modules + calls, most=3) or "nothing"

    def _describe_alterations(self, module: str) -> str:
        """Returns what became of the first two altered layers, and what was removed and added."""
        shown = sorted(self.altered, key=lambda pair: pair[1].name in self._adapting)[:2]
        if not shown and not self.added:
            shown = self.paired[:1]  # only shapes differ
        parts = [_describe_alteration(old, new, module) for old, new in shown]
        if len(self.altered) > 2:
            parts.append(f"{len(self.altered) - 2} more changed")
        if self.removed:
            parts.append(f"removed {_summarise(self.removed, module, self._edits.shared_modules[OLD])}")
        if self.added:
            parts.append(f"added {_summarise(self.added, module, self._edits.shared_modules[NEW])}")
        return "; ".join(parts)


def _side(pairs: list[Pair], side: int) -> list[Layer]:
    return [layer for pair in pairs if (layer := pair[side])]


def _weight_counts(layers: list[Layer]) -> list[int]:
    return sorted(layer.params for layer in layers if layer.params)


def _is_altered(old: Layer, new: Layer) -> bool:
    """Whether something was chosen otherwise for this layer, or it is an input of another size."""
    return chosen_facts(old) != chosen_facts(new) or (old.kind == "input" and old != new)


def _find_source(edits: Edits, at: int, layers: list[Layer], module: str) -> str | None:
    """Returns the source line of the first of these layers that has one. With no layers, the nearest that is left."""
    if not layers:
        around = range(max(at - _NEARBY, 0), min(at + _NEARBY, len(edits.pairs)))
        nearby = _side([edits.pairs[other] for other in sorted(around, key=lambda other: abs(other - at))], NEW)
        in_its_forward = [layer for layer in nearby if layer.holder == module]
        layers = in_its_forward or [layer for layer in nearby if is_within(layer.module, module)] or nearby
    return next((layer.source for layer in layers if layer.source), None)


def _name_within(layer: Layer, module: str) -> str:
    """Returns the layer's name without the path of this module, which leaves nothing of the module itself."""
    name = layer.name if layer.name.startswith(layer.module) else layer.module  # a shared module, where it runs
    if not module or not is_within(layer.module, module):
        return name.removeprefix(":")
    if name.startswith(f"{module}#"):
        return name[len(module) :].replace("#", "call ")
    return name[len(module) + 1 :]


def _summarise(layers: list[Layer], module: str, shared_modules: set[str]) -> str:
    """Returns the layers' types or their number, after the modules that only one model has, unless `module` is one."""
    if len(layers) <= 3:
        text = listed(map(_type_of, layers))
    else:
        text = f"{counted(len(layers), 'layer')}, {sum(layer.length is not None for layer in layers)} with weights"
    outermost = dict.fromkeys(outermost_outside(layer.module, shared_modules) for layer in layers)
    names = [path.removeprefix(f"{module}.") for path in outermost if path and not is_within(module, path)]
    return f"{listed(names, most=3)} ({text})" if names else text


def _type_of(layer: Layer) -> str:
    if layer.kind == "unused":
        return f"unused {layer.type}".strip()
    return layer.type or layer.kind


def _describe_alteration(old: Layer, new: Layer, module: str) -> str:
    """Returns the layer's name, and how its type or two of its settings differ; failing those, one of its sizes."""
    sizes = {
        "shape ": (show_shape(old.output_shape or ()), show_shape(new.output_shape or ())),
        "parameters ": (old.params, new.params),
        "MACs ": (old.macs, new.macs),
    }
    differences = ", ".join(_word_differences(_choices(old, new))[:2] or _word_differences(sizes)[:1])
    if new.kind == "input":
        return f"the input: {differences}"
    if new.is_function and old.op != new.op:
        return differences  # which names it already
    name = _name_within(new, module)
    return f"{name}: {differences}" if name else differences


def _choices(old: Layer, new: Layer) -> dict[str, tuple[Any, Any]]:
    """Returns what was chosen before and now, by the words to put in front: the type if it differs, or each setting."""
    if old.op != new.op:
        return {"": (old.op, new.op) if old.type == new.type else (old.type, new.type)}
    before, after = plain_settings(old), plain_settings(new)
    choices = {}
    for key in before | after:
        usual = USUAL_SETTINGS.get(key)
        choices[f"{key} "] = before.get(key, usual), after.get(key, usual)
    return choices


def _word_differences(values: dict[str, tuple[Any, Any]]) -> list[str]:
    return [f"{what}{was} to {now}" for what, (was, now) in values.items() if was != now]
