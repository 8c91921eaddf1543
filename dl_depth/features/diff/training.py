"""Changes that only training shows: in the forward pass in training mode, and in the backward pass."""

from collections import Counter

from dl_depth.engine.figures.backward import GradientRule
from dl_depth.engine.graph.module_paths import common_module
from dl_depth.engine.graph.trace import UNREGISTERED
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.behaviour import TrainingPass
from dl_depth.support.errors import listed

_GUARDING = ("clamp", "nan_to_num", "minimum", "maximum")  # which leave ordinary gradients as they are
_RuleCounts = Counter[tuple[str, ...]]  # of what a rule does, followed by the modules that it stands after


def only_in_training(in_training: list[Change], in_eval: list[Change]) -> list[Change]:
    """Returns those changes in training mode that no change in eval mode accounts for.

    They have no share in the totals, which are of eval mode.
    """
    edits = [change for change in in_eval if change.kind != "renamed"]
    known_edits = {(change.module, change.detail) for change in edits}
    known_layers = {name for change in edits for name in change.layers + change.removed_layers}
    knows_of_lost_shortcut = any(change.loses_shortcut for change in edits)

    def is_news(change: Change) -> bool:
        if change.kind == "renamed":
            return False
        if change.loses_shortcut and not knows_of_lost_shortcut:
            return True
        is_known = (change.module, change.detail) in known_edits
        return not is_known and known_layers.isdisjoint(change.layers + change.removed_layers)

    no_shares = {"params": 0, "macs": 0, "nominal_depth": 0, "effective_depth": 0.0, "layers": (), "removed_layers": ()}
    return [change._replace(**no_shares, in_training=True) for change in in_training if is_news(change)]


def backward_changes(
    old: TrainingPass, new: TrainingPass, new_paths: dict[str, str], in_forward: list[Change]
) -> list[Change]:
    """Returns the changes in the model's own backward code, and in the weights that gradients reach.

    `new_paths` maps old modules to new ones. If layers have changed too, rules are compared wherever they stand.
    """
    if any(change.kind != "renamed" for change in in_forward):
        before = Counter[tuple[str, ...]]((rule.does,) for rule in old.gradient_rules)
        after = Counter[tuple[str, ...]]((rule.does,) for rule in new.gradient_rules)
        return _rule_changes(before, after)
    before = _count_by_place(old.gradient_rules, new_paths)
    after = _count_by_place(new.gradient_rules, {})
    return _rule_changes(before, after) + _reach_changes(old, new)


def _count_by_place(rules: list[GradientRule], new_paths: dict[str, str]) -> _RuleCounts:
    return Counter((rule.does, *sorted(new_paths.get(path, path) for path in rule.after)) for rule in rules)


def _rule_changes(before: _RuleCounts, after: _RuleCounts) -> list[Change]:
    if before == after:
        return []
    gone, added = before - after, after - before
    was, now = _describe_rules(gone), _describe_rules(added)
    what = f"runs {now} on other gradients" if was == now else f"now runs {now}; it ran {was}"
    module = common_module([path for _, *paths in gone + added for path in paths])
    is_guard = any(does.startswith(_GUARDING) for does, *_ in gone + added)
    return [Change("changed", module, f"its own backward code {what}", in_training=True, beyond_run=is_guard)]


def _describe_rules(rules: _RuleCounts) -> str:
    return listed(dict.fromkeys(does for does, *_ in rules), most=3) or "nothing"


def _reach_changes(old: TrainingPass, new: TrainingPass) -> list[Change]:
    """Returns a change if gradients reach more weights than before, or fewer."""
    before, after = _unreached(old), _unreached(new)
    if len(before) == len(after):
        return []
    verb = "no longer reach" if len(after) > len(before) else "now reach"
    names = sorted(set(before) ^ set(after))
    return [Change("changed", "", f"gradients {verb} {listed(names, most=3)}", in_training=True)]


def _unreached(training: TrainingPass) -> list[str]:
    """Returns the weights without a gradient, less those that the model does not register, whose names do not last."""
    return [name for name in training.without_gradient if not name.startswith(UNREGISTERED)]
