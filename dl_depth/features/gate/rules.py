"""The rules of dldepth.yaml that are no numbers: `fail_on` and `forbid`."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from dl_depth.features.checkpoints.keys import owner
from dl_depth.features.diff.details import is_cut_off, output_changes
from dl_depth.features.diff.result import Change
from dl_depth.features.diff.weights import silent_changes
from dl_depth.features.profile.metrics import Architecture
from dl_depth.features.profile.report import Report, Violation
from dl_depth.support.errors import DlDepthError, did_you_mean, listed

# Each gives the modules that break it, and a message. No modules means that it is kept.
Finding = tuple[list[str], str]


def _places(modules: Sequence[str]) -> str:
    return listed(dict.fromkeys(module or "the model's own forward" for module in modules), most=3)


def _lost_shortcut(before: Architecture, after: Architecture, changes: Sequence[Change]) -> Finding:
    modules = [change.module for change in changes if change.loses_shortcut]
    return modules, f"A shortcut is lost in {_places(modules)}, and the layers that it went around are still there."


def _cut_off_layer(before: Architecture, after: Architecture, changes: Sequence[Change]) -> Finding:
    was, now = ([layer.module for layer in model.layers if is_cut_off(layer)] for model in (before, after))
    known = set(was)
    modules = ([module for module in now if module not in known] or now) if len(now) > len(was) else []
    return modules, f"No output depends on {_places(modules)}. Use its result, or remove it."


def _changed_outputs(before: Architecture, after: Architecture, changes: Sequence[Change]) -> Finding:
    found = output_changes(before.returned or [], after.returned or [])
    return [""] if found else [], f"The outputs have changed: {'; '.join(found[:3])}."


def _silent_change(before: Architecture, after: Architecture, changes: Sequence[Change]) -> Finding:
    modules = [change.module for change in silent_changes(before, after, changes)]
    return modules, f"The model computes something else in {_places(modules)}, and no weight differs to show it."


RULES = {rule.__name__[1:]: rule for rule in (_lost_shortcut, _cut_off_layer, _changed_outputs, _silent_change)}


def _violation(rule: str, model: str, limit: str, finding: Finding) -> Violation:
    modules, message = finding
    return Violation(rule, model, limit, len(modules), 0, None, modules, message)


def broken_rules(
    rules: Sequence[str], before: Architecture, after: Architecture, changes: Sequence[Change]
) -> list[Violation]:
    if (rules and before.returned is None) or ("silent_change" in rules and before.behaviour is None):
        raise DlDepthError(
            f"{before.name} lacks what fail_on needs. On unchanged code, run `dldepth check --update`, and commit it."
        )
    findings = ((rule, RULES[rule](before, after, changes)) for rule in rules)
    return [_violation(rule, after.name, "0", finding) for rule, finding in findings if finding[0]]


def lost_training(before: Architecture, after: Architecture) -> list[Violation]:
    if not (before.behaviour and before.behaviour.training and after.behaviour and after.behaviour.error):
        return []
    if after.behaviour.can_train is None:
        raise DlDepthError(f"{before.name} has a training pass, which cannot be recorded here. {after.behaviour.error}")
    return [_violation("training", after.name, "0", ([""], f"It could train, and now cannot. {after.behaviour.error}"))]


def unloadable(report: Report) -> list[Violation]:
    if not (file := report.checkpoint) or not file.keys.count:
        return []
    modules = [owner(key) for key in (*file.keys.missing, *(it.key for it in file.keys.resized))] or [""]
    return [_violation("weights", report.model, file.file, (modules, f"{file.file} no longer loads."))]


def any_change(model: Architecture, changes: Sequence[Change]) -> list[Violation]:
    edited = [change.module for change in changes if change.kind != "renamed"]
    message = "The architecture differs from its baseline, and with no limits given, only names may change."
    return [_violation("changes", model.name, "0", (edited, message))] if edited else []


def _folded(name: str) -> str:
    """
    >>> _folded("nn.LayerNorm"), _folded("aten::layer_norm.default"), _folded("F.interpolate")
    ('layernorm', 'layernorm', 'upsample*')
    """
    bare = name.strip().removesuffix(".default").replace("::", ".").rpartition(".")[2].replace("_", "").lower()
    return "upsample*" if bare in ("interpolate", "upsample") else bare


def _uses(report: Report) -> Iterator[tuple[str, str]]:
    """The type of each module that runs, and each operator, with where."""
    yield from ((layer.type, layer.module) for layer in report.layers if layer.kind != "unused")
    yield from ((module.type, path) for path, module in report.modules.items() if module.output_shape is not None)
    yield from report.operators.items()


def forbidden(patterns: Sequence[str], report: Report) -> list[Violation]:
    found, uses = [], [(_folded(name), module) for name, module in _uses(report)] if patterns else []
    for pattern in patterns:
        folded = _folded(pattern)
        if modules := list(dict.fromkeys(module for name, module in uses if fnmatchcase(name, folded))):
            message = f"{pattern} is forbidden, and is used in {_places(modules)}."
            found.append(_violation("forbid", report.model, pattern, (modules, message)))
    return found


def doubtful_names(patterns: Sequence[str]) -> list[str]:
    """A misspelt name would forbid nothing. But it may be a class of the user's, so this only warns."""
    if not patterns:
        return []
    import torch

    from dl_depth.engine.operators.registry import ENTRIES

    names = [*dir(torch.nn), *dir(torch.nn.functional), *ENTRIES]
    known = set(map(_folded, [*names, *dir(torch), *dir(torch.fft), *dir(torch.linalg), *dir(torch.Tensor)]))
    hints = ((pattern, did_you_mean(pattern, names, 1)) for pattern in patterns if _folded(pattern) not in known)
    return [
        f"torch has no {pattern}, which is forbidden.{hint}" for pattern, hint in hints if hint and "*" not in pattern
    ]
