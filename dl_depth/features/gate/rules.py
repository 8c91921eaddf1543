"""The checks of dldepth.yaml that are no numbers: `fail_on`, `forbid`, `weights`, and that a model can still train."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.loaders.onnx.refusals import is_onnx
from dl_depth.features.checkpoints.keys import owner
from dl_depth.features.confirming.verdict import Verdict
from dl_depth.features.diff.details import is_cut_off, output_changes
from dl_depth.features.diff.result import Change
from dl_depth.features.diff.weights import is_edit, silent_changes
from dl_depth.features.profile.metrics import Architecture
from dl_depth.features.profile.report import Report, Violation
from dl_depth.support.errors import DlDepthError, did_you_mean, listed

_WHOLE_GRAPH = "the graph"
# By the outcome of the run.
_SILENT_CHANGES = {
    "differs": "The model computes something else",
    "same": "A setting has changed",
    "unconfirmed": "The graph has changed",
}


class Breach(NamedTuple):
    """The modules that break a rule, where "" is the model itself, and what to tell the user."""

    modules: list[str]
    message: str

    def as_violation(self, rule: str, model: str, limit: str = "0") -> Violation:
        return Violation(rule, model, limit, len(self.modules), 0, None, self.modules, self.message)


def _places(modules: Sequence[str]) -> str:
    return listed(dict.fromkeys(module or "the model's own forward" for module in modules), most=3)


def _places_of_changes(changes: Sequence[Change], model: Architecture) -> str:
    """Returns where changes lie. An ONNX file has no forward, so outside its modules the layers are named."""
    if not is_onnx(model.name):
        return _places([change.module for change in changes])
    places = []
    for change in changes:
        layers = [name.removeprefix(":") for name in change.layers or change.removed_layers]
        if change.module:
            places.append(change.module)
        else:
            places += layers or [_WHOLE_GRAPH]
    return _places(places)


def _lost_shortcut(before: Architecture, after: Architecture, verdict: Verdict) -> Breach | None:
    changes = [change for change in verdict.changes if change.loses_shortcut]
    if not changes:
        return None
    modules = [change.module for change in changes]
    where = _places_of_changes(changes, after)
    return Breach(modules, f"A shortcut is lost in {where}, and the layers that it went around are still there.")


def _cut_off_in_both_modes(model: Architecture) -> list[Layer]:
    """Returns the layers that no output depends on, less the weights that only training uses, as for noise."""
    cut_off = list(filter(is_cut_off, model.layers))
    if not model.behaviour or not model.behaviour.training:
        return cut_off
    idle_in_training = {layer.module for layer in model.behaviour.training.layers if is_cut_off(layer)}
    return [layer for layer in cut_off if layer.kind != "unused" or layer.module in idle_in_training]


def _cut_off_layer(before: Architecture, after: Architecture, verdict: Verdict) -> Breach | None:
    # If both models compute the same, idle work without weights may only be spelled otherwise.
    needs_weights = verdict.run.outcome == "same" and not verdict.changes
    cut_off_now = [layer.module for layer in _cut_off_in_both_modes(after) if layer.params or not needs_weights]
    cut_off_before = [layer.module for layer in _cut_off_in_both_modes(before) if layer.params or not needs_weights]
    if len(cut_off_now) <= len(cut_off_before):
        return None
    known = set(cut_off_before)
    modules = [module for module in cut_off_now if module not in known] or cut_off_now
    working = {layer.module for layer in after.layers if not is_cut_off(layer)}
    working |= {owner(weight) for layer in after.layers if layer.traits for weight in layer.traits.weights}
    unused = {layer.module for layer in after.layers if layer.kind == "unused"}
    parts = []
    for module in modules:
        part = "a parameter" if module in unused else "some of the work"
        parts.append(f"{part} of {module or 'the model'}" if module in working else module)
    return Breach(modules, f"No output depends on {_places(parts)}. Use its result, or remove it.")


def _changed_outputs(before: Architecture, after: Architecture, verdict: Verdict) -> Breach | None:
    differences = output_changes(before.returned or [], after.returned or [])
    if not differences:
        return None
    return Breach([""], f"The outputs have changed: {'; '.join(differences[:3])}.")


def _silent_change(before: Architecture, after: Architecture, verdict: Verdict) -> Breach | None:
    is_file = is_onnx(after.name)  # it brings its own weights, so no load would show any edit
    changes = list(filter(is_edit, verdict.changes)) if is_file else silent_changes(before, after, verdict.changes)
    if not changes:
        return None
    modules = [change.module for change in changes]
    what = _SILENT_CHANGES[verdict.run.outcome]
    where = _places_of_changes(changes, after)
    if is_file:
        return Breach(modules, f"{what}." if where == _WHOLE_GRAPH else f"{what} in {where}.")
    return Breach(modules, f"{what} in {where}, and no weight differs to show it.")


def _incompatible_weights(before: Architecture, after: Architecture, verdict: Verdict) -> Breach | None:
    keys = verdict.keys
    if not keys:
        return None
    names = [*(resized.key for resized in keys.resized), *keys.missing, *keys.unexpected, *keys.renamed.values()]
    modules = list(dict.fromkeys(map(owner, names)))
    where = listed((module or "the model itself" for module in modules), most=3)
    return Breach(modules, f"Checkpoints of the earlier model no longer load: their keys or shapes differ in {where}.")


# What `fail_on` may name.
RULES: dict[str, Callable[[Architecture, Architecture, Verdict], Breach | None]] = {
    "lost_shortcut": _lost_shortcut,
    "cut_off_layer": _cut_off_layer,
    "changed_outputs": _changed_outputs,
    "silent_change": _silent_change,
    "incompatible_weights": _incompatible_weights,
}


def broken_rules(rules: Sequence[str], before: Architecture, after: Architecture, verdict: Verdict) -> list[Violation]:
    """Returns those of these `fail_on` rules that the changes break. Raises if the baseline is too old to tell."""
    needs_keys = not {"silent_change", "incompatible_weights"}.isdisjoint(rules)
    if (rules and not before.age.has_traits) or (needs_keys and not before.age.has_behaviour):
        raise DlDepthError(
            f"{before.name} lacks what fail_on needs. On unchanged code, run `dldepth check --update`, and commit it."
        )
    found = []
    for rule in rules:
        if breach := RULES[rule](before, after, verdict):
            found.append(breach.as_violation(rule, after.name))
    return found


def lost_training(before: Architecture, after: Architecture) -> list[Violation]:
    """Returns a violation if the model could train and now cannot. Raises if this machine is too small to tell."""
    if not (before.behaviour and before.behaviour.training and after.behaviour and after.behaviour.error):
        return []
    if after.behaviour.can_train is None:
        raise DlDepthError(f"{before.name} has a training pass, which cannot be recorded here. {after.behaviour.error}")
    breach = Breach([""], f"It could train, and now cannot. {after.behaviour.error}")
    return [breach.as_violation("training", after.name)]


def unloadable_weights(report: Report) -> list[Violation]:
    """Returns a violation if the checkpoint under `weights` does not load."""
    checkpoint = report.checkpoint
    if not checkpoint or checkpoint.is_sound:
        return []
    keys = [*checkpoint.keys.missing, *(resized.key for resized in checkpoint.keys.resized), *checkpoint.hollow]
    keys += [key for group in checkpoint.untied for key in group]
    what = "loads wrongly" if checkpoint.loads else "no longer loads"
    breach = Breach([owner(key) for key in keys] or [""], f"{checkpoint.file} {what}.")
    return [breach.as_violation("weights", report.model, checkpoint.file)]


def any_change(model: Architecture, changes: Sequence[Change]) -> list[Violation]:
    """Returns a violation if anything but names has changed. This is the rule for a baseline without limits."""
    edited = [change.module for change in changes if change.kind != "renamed"]
    if not edited:
        return []
    message = "The architecture differs from its baseline, and with no limits given, only names may change."
    return [Breach(edited, message).as_violation("changes", model.name)]


def forbidden_uses(patterns: Sequence[str], report: Report) -> list[Violation]:
    """Returns a violation for each pattern under `forbid` that matches something that runs."""
    if not patterns:
        return []
    uses = [(_normalise(name), module) for name, module in _uses(report)]
    found = []
    for pattern in patterns:
        normalised = _normalise(pattern)
        modules = list(dict.fromkeys(module for name, module in uses if fnmatchcase(name, normalised)))
        if modules:
            breach = Breach(modules, f"{pattern} is forbidden, and is used in {_places(modules)}.")
            found.append(breach.as_violation("forbid", report.model, pattern))
    return found


def _normalise(name: str) -> str:
    """Returns the name of a class or an operator without its case, underscores and prefix.

    >>> _normalise("nn.LayerNorm"), _normalise("aten::layer_norm.default"), _normalise("F.interpolate")
    ('layernorm', 'layernorm', 'upsample*')
    """
    unprefixed = name.strip().removesuffix(".default").replace("::", ".").rpartition(".")[2]
    bare = unprefixed.replace("_", "").lower()
    return "upsample*" if bare in ("interpolate", "upsample") else bare


def _uses(report: Report) -> Iterator[tuple[str, str]]:
    """Yields the type of each module that runs, and the name of each operator, with the module where it does."""
    for layer in report.layers:
        if layer.kind != "unused":
            yield layer.type, layer.module
    for path, module in report.modules.items():
        if module.output_shape is not None:
            yield module.type, path
    yield from report.operators.items()


def misspelling_warnings(patterns: Sequence[str]) -> list[str]:
    """Returns a warning for each name under `forbid` that torch lacks, and that is close to one of torch's.

    A misspelt name would forbid nothing. But it may be a class of the user's, so it is no error.
    """
    if not patterns:
        return []
    import torch

    from dl_depth.engine.operators.registry import ENTRIES

    suggestions = [*dir(torch.nn), *dir(torch.nn.functional), *ENTRIES]
    known = set(map(_normalise, [*suggestions, *dir(torch), *dir(torch.fft), *dir(torch.linalg), *dir(torch.Tensor)]))
    warnings = []
    for pattern in patterns:
        if "*" in pattern or _normalise(pattern) in known:
            continue
        if hint := did_you_mean(pattern, suggestions, 1):
            warnings.append(f"torch has no {pattern}, which is forbidden.{hint}")
    return warnings
