"""What changed between two models, edit by edit, with each edit's share of the change in the totals."""

from collections import Counter
from typing import Any

from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import ancestors, common_module, is_within, outermost_outside
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import UNREGISTERED
from dl_depth.features.diff.depths import with_depths
from dl_depth.features.diff.details import detail_changes
from dl_depth.features.diff.edits import NEW, OLD, Edits
from dl_depth.features.diff.equivalence import comparable
from dl_depth.features.diff.ordering import USUAL_SETTINGS, own_facts, plain_settings
from dl_depth.features.diff.renames import find_renames
from dl_depth.features.diff.resizing import only_adapts
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.behaviour import TrainingPass
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed
from dl_depth.support.units import counted

_NEARBY = 32


def diff(old: Architecture, new: Architecture) -> list[Change]:
    """Largest effect first, then those that only training shows, then renames."""
    changes, _ = _of_one_pass(old, new)
    was, now = (model.behaviour and model.behaviour.training for model in (old, new))
    if was and now:
        passes = (_as_architecture(model, own) for model, own in ((old, was), (new, now)))
        own, paired = _of_one_pass(*passes)
        changes += _only_in_training(own, changes) + _in_backward(was, now, paired.new_paths, changes + own)
    elif old.behaviour and new.behaviour and {old.behaviour.can_train, new.behaviour.can_train} == {True, False}:
        detail = "it can no longer train" if was else "it can now train"
        changes.append(Change("changed", "", detail, in_training=True))
    return sorted(changes, key=lambda change: change.kind == "renamed")


def _of_one_pass(old: Architecture, new: Architecture) -> tuple[list[Change], Edits]:
    first, second = comparable(old, new)
    edits = Edits(first, second)
    changes = with_depths([_change(edits, group) for group in edits.groups], edits, old, new)
    changes += detail_changes(edits, first, second)
    has_shifted = not all(map(edits.is_paired, range(len(edits.pairs))))
    renames = find_renames(edits.pairs, ignore_numbering=has_shifted)

    def effect(change: Change) -> float:
        metrics = ("params", "macs", "effective_depth")
        return float(max(abs(getattr(change, metric) or 0) / (getattr(old.totals, metric) or 1) for metric in metrics))

    changes.sort(key=effect, reverse=True)
    return changes + [Change("renamed", now, detail, previous_module=was) for was, now, detail in renames], edits


def _change(edits: Edits, group: list[int]) -> Change:
    pairs = [edits.pairs[at] for at in group]
    paired = [(a, b) for a, b in pairs if a and b]
    removed, added = [a for a, b in pairs if a and not b], [b for a, b in pairs if b and not a]
    altered = [(a, b) for a, b in paired if own_facts(a) != own_facts(b) or (a.kind == "input" and a != b)]
    rewired = [pair for at, pair in zip(group, pairs, strict=True) if at in edits.rewired]
    params, macs = (
        sum(getattr(b, cost) for _, b in pairs if b) - sum(getattr(a, cost) for a, _ in pairs if a)
        for cost in ("params", "macs")
    )
    resized = altered if bool(added) != bool(removed) and all(only_adapts(a, b) for a, b in altered) else []
    altered = [] if resized else altered
    # Layers whose shapes only follow from the edit say nothing about where it is.
    made = [*altered, *rewired, *((a, None) for a in removed), *((None, b) for b in added)] or paired
    before, after = ([layer for pair in made if (layer := pair[side])] for side in (OLD, NEW))
    # Nor do those that only take a new width, which may lie in the next stage.
    adapting = {b.name for a, b in altered if only_adapts(a, b)}
    altered.sort(key=lambda pair: pair[NEW].name in adapting)
    causes = [layer for layer in after if layer.name not in adapting] or after
    module = _place(edits, after, removed)
    if not module or any(layer.holder != module for layer in causes):
        module = _place(edits, causes, removed)
    if not module and not removed and (own := [layer for layer in causes if layer.module]):
        module = _place(edits, own, [])  # a new module, with the functions that wire it in
    merges = sum(len(layer.inputs) > 1 for layer in added) - sum(len(layer.inputs) > 1 for layer in removed)
    is_free = not altered and not params and not macs
    if is_free and added and Counter(map(own_facts, added)) == Counter(map(own_facts, removed)):
        kind, detail = "rewired", f"moved {_named([layer for layer in added if layer.params] or added, module)}"
    elif is_free and (merges or rewired) and not any(layer.macs for layer in removed + added):
        kind, detail = "rewired", _rewiring(merges, rewired)
    elif not altered and bool(added) != bool(removed):
        kind, detail = "added" if added else "removed", _summary(added or removed, module, edits.shared[bool(added)])
        detail += f"; {counted(len(resized), 'later layer')} resized" if resized else ""
    else:
        kind = "changed"
        parts = [_alteration(a, b, module) for a, b in (altered or paired[: not added])[:2]]
        parts += [f"{len(altered) - 2} more changed"] if len(altered) > 2 else []
        for verb, layers, side in (("removed", removed, OLD), ("added", added, NEW)):
            parts += [f"{verb} {_summary(layers, module, edits.shared[side])}"] if layers else []
        detail = "; ".join(parts)
    return Change(
        kind, module, detail, params, macs,
        previous_module=common_module([layer.module for layer in before]) if before else None,
        layers=tuple(layer.name for layer in after),
        removed_layers=tuple(layer.name for layer in removed),
        source=_source(edits, group[0], after, module),
        only_of_input=not params and {layer.kind for layer in (*before, *after)} == {"input"},
    )  # fmt: skip


def _place(edits: Edits, after: list[Layer], removed: list[Layer]) -> str:
    """The smallest module that holds the edit, by its new path unless it is gone."""
    places = [layer.module for layer in after]
    if removed:
        gone = common_module([layer.module for layer in removed])
        left = next(path for path in ancestors(gone) if path in edits.new_paths)
        is_replaced = any(is_within(layer.module, gone) for layer in after)
        if not after:
            return edits.new_paths.get(gone, gone)
        places += [] if is_replaced and gone != left else [edits.new_paths[left]]
    return common_module(places)


def _source(edits: Edits, at: int, after: list[Layer], module: str) -> str | None:
    """For something removed, the nearest line that is left."""
    near = sorted(range(max(at - _NEARBY, 0), min(at + _NEARBY, len(edits.pairs))), key=lambda other: abs(other - at))
    nearby = [layer for other in near if (layer := edits.pairs[other][NEW])]
    candidates = after or [layer for layer in nearby if is_within(layer.module, module)] or nearby
    return next((layer.source for layer in candidates if layer.source), None)


def _short(layer: Layer, module: str) -> str:
    name = layer.name if layer.name.startswith(layer.module) else layer.module  # a shared module, where it runs
    if not module or not is_within(layer.module, module):
        return name.removeprefix(":")
    return name[len(module) :].replace("#", "call ") if name.startswith(f"{module}#") else name[len(module) + 1 :]


def _named(layers: list[Layer], module: str) -> str:
    return listed((_short(layer, module) or layer.type for layer in layers), most=3)


def _summary(layers: list[Layer], module: str, shared: set[str]) -> str:
    """Names the modules that only one model has, unless the edit's own place does."""
    if len(layers) <= 3:
        text = listed(f"unused {it.type}".strip() if it.kind == "unused" else it.type or it.kind for it in layers)
    else:
        text = f"{counted(len(layers), 'layer')}, {sum(layer.length is not None for layer in layers)} with weights"
    outermost = dict.fromkeys(outermost_outside(layer.module, shared) for layer in layers)
    names = [path.removeprefix(f"{module}.") for path in outermost if path and not is_within(module, path)]
    return f"{listed(names, most=3)} ({text})" if names else text


def _rewiring(merges: int, rewired: list[Any]) -> str:
    if merges:
        shortcuts = "a shortcut" if abs(merges) == 1 else counted(abs(merges), "shortcut")
        return f"{shortcuts} {'gained' if merges > 0 else 'lost'}"
    old, new = rewired[0]
    now, was = (listed((name.removeprefix(":") for name in layer.inputs), most=3) or "nothing" for layer in (new, old))
    return f"{new.label} reads {now}; it read {was}"


def _alteration(old: Layer, new: Layer, module: str) -> str:
    before, after = plain_settings(old), plain_settings(new)
    chosen = {f"{key} ": [own.get(key, USUAL_SETTINGS.get(key)) for own in (before, after)] for key in before | after}
    if old.op != new.op:
        chosen = {"": [old.op, new.op] if old.type == new.type else [old.type, new.type]}
    shapes = [show_shape(layer.output_shape or ()) for layer in (old, new)]
    sizes = {"shape ": shapes, "parameters ": [old.params, new.params], "MACs ": [old.macs, new.macs]}
    differing = _worded(chosen)[:2] or _worded(sizes)[:1]
    is_named = new.is_function and old.op != new.op
    name = "the input" if new.kind == "input" else "" if is_named else _short(new, module)
    return (f"{name}: " if name else "") + ", ".join(differing)


def _worded(pairs: dict[str, Any]) -> list[str]:
    return [f"{what}{was} to {now}" for what, (was, now) in pairs.items() if was != now]


def _as_architecture(model: Architecture, own: TrainingPass) -> Architecture:
    totals = model.totals._replace(effective_depth=PathCount(own.layers, own.outputs).effective)
    return model._replace(totals=totals, layers=own.layers, outputs=own.outputs, returned=own.returned, buffer_bytes=0)


def _only_in_training(changes: list[Change], in_eval: list[Change]) -> list[Change]:
    """Those that no change in eval mode accounts for. They have no share in the totals, which are of eval mode."""
    edits = [change for change in in_eval if change.kind != "renamed"]
    known = {(change.module, change.detail) for change in edits}
    layers = {name for change in edits for name in change.layers + change.removed_layers}
    loses_one = any(change.loses_shortcut for change in edits)

    def is_new(change: Change) -> bool:
        is_known = (change.module, change.detail) in known or layers.intersection(change.layers + change.removed_layers)
        return change.kind != "renamed" and (not is_known or change.loses_shortcut > loses_one)

    blank = {"params": 0, "macs": 0, "nominal_depth": 0, "effective_depth": 0.0, "layers": (), "removed_layers": ()}
    return [change._replace(**blank, in_training=True) for change in filter(is_new, changes)]


def _in_backward(old: TrainingPass, new: TrainingPass, moved: dict[str, str], others: list[Change]) -> list[Change]:
    """`moved` maps old modules to new ones. Where layers have changed too, rules are compared wherever they stand."""
    has_edits = any(change.kind != "renamed" for change in others)
    before, after = (
        Counter((rule.does, *sorted(paths.get(it, it) for it in rule.after if not has_edits)) for rule in rules)
        for rules, paths in ((old.gradient_rules, moved), (new.gradient_rules, {}))
    )
    found = []
    if before != after:
        gone, added = before - after, after - before
        was, now = (listed(dict.fromkeys(does for does, *_ in rules), most=3) or "nothing" for rules in (gone, added))
        what = f"runs {now} on other gradients" if was == now else f"now runs {now}; it ran {was}"
        module = common_module([path for _, *paths in gone + added for path in paths])
        found.append(Change("changed", module, f"its own backward code {what}", in_training=True))
    # Weights that the model does not register have no lasting names.
    unreached_before, unreached = (
        [name for name in each.without_gradient if not name.startswith(UNREGISTERED)] for each in (old, new)
    )
    if not has_edits and len(unreached_before) != len(unreached):
        verb = "no longer reach" if len(unreached) > len(unreached_before) else "now reach"
        names = sorted({*unreached_before} ^ {*unreached})
        found.append(Change("changed", "", f"gradients {verb} {listed(names, most=3)}", in_training=True))
    return found
