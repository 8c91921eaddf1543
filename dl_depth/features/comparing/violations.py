"""Holds a model to its limits, and says which modules broke them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from dl_depth.features.diff.migration import migrate
from dl_depth.features.diff.mistakes import added_mistakes
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.limits import Limit
from dl_depth.features.profile.metrics import Architecture, Metric, PlacedMistake, fed_alike, measured_alike
from dl_depth.features.profile.report import Violation
from dl_depth.support.arguments import for_forward
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.units import counted, show_percent

_MOST_CAUSES = 3


class _Blame(NamedTuple):
    """The modules that did most to break a limit."""

    effects: dict[str, str]  # what each module did, in words
    share: float = 0  # their part of the whole, or 0 if the figure is no sum


def migrate_base(after: Architecture, before: Architecture, changes: Sequence[Change]) -> Architecture:
    """Returns `before` with totals that `after` can be held to, even if it was stored under other rules."""
    return migrate(before, after, changes)


def violations(
    limits: Sequence[Limit], model: Architecture, base: Architecture | None = None, changes: Sequence[Change] = ()
) -> list[Violation]:
    """Returns the limits that the model breaks. Raises if one cannot be judged, so that none passes by accident."""
    found = []
    for limit in limits:
        if violation := _judge(limit, model, base, changes):
            found.append(violation)
    return found


def require_same_inputs(before: Architecture, after: Architecture, remedy: str) -> None:
    """Raises unless both models were given the same shapes, dtypes and values for `forward`."""
    if not fed_alike(before, after):
        raise DlDepthError(
            f"Growth can be judged only on the same inputs, but {_describe_feed(before)} and {_describe_feed(after)}. "
            f"{remedy}"
        )


def _describe_feed(model: Architecture) -> str:
    tensors = [str(tensor) for tensor in model.inputs]
    values = [f"{name}={value}" for name, value in for_forward(model.args).items()]
    return f"{model.name} is on {', '.join(tensors + values)}"


def _judge(limit: Limit, model: Architecture, base: Architecture | None, changes: Sequence[Change]) -> Violation | None:
    """Returns the violation of this limit, or None if the model keeps it."""
    value = _figure(model, limit)
    before = None
    allowed = limit.amount
    if limit.is_growth:
        before, value = _comparable_figures(limit, base, model)
        growth = Fraction(before) * limit.amount if limit.is_relative else limit.amount
        allowed = Fraction(before) + growth
        if base and limit.metric.name == "mistakes" and (added := added_mistakes(base, model)) is not None:
            return _new_mistakes(limit, model, added, before, growth) if len(added) > growth else None
    if not limit.is_past(value, allowed):
        return None
    bound = _as_bound(allowed, limit, is_whole=isinstance(value, int))
    blame = _Blame({}) if limit.is_floor else _blame(limit.metric, model, changes, base if limit.is_growth else None)
    message = _message(limit, value, before, bound, blame)
    return Violation(limit.metric.name, model.name, limit.text, value, bound, before, list(blame.effects), message)


def _new_mistakes(
    limit: Limit, model: Architecture, added: list[PlacedMistake], before: float, most: Fraction
) -> Violation:
    """Returns the violation of a limit on added mistakes. One that was mended makes no room for another."""
    modules = list(dict.fromkeys(mistake.module for mistake in added))
    places = listed((module or "the model's own forward" for module in modules), most=_MOST_CAUSES)
    message = f"It has {counted(len(added), 'new mistake')}, in {places}."
    value = _figure(model, limit)
    bound = value - len(added) + math.floor(most)
    return Violation(limit.metric.name, model.name, limit.text, value, bound, before, modules, message)


def _figure(model: Architecture, limit: Limit) -> float:
    """Returns the model's figure for the limit's metric. Raises if it has none, or only a lower bound."""
    value: float | None = getattr(model.totals, limit.metric.name)
    if limit.metric.is_counted and model.totals.uncounted:
        raise DlDepthError(
            f"The MACs of {model.name} are only a lower bound, so they cannot be held to {limit}: no rule counts "
            f"{listed(model.totals.uncounted)}. Add one with dl_depth.register_rule."
        )
    if value is None:
        raise DlDepthError(f"{model.name} has no {limit.metric.name} to hold to {limit}: {limit.metric.why_missing}.")
    return value


def _comparable_figures(limit: Limit, base: Architecture | None, model: Architecture) -> tuple[float, float]:
    """Returns the base's figure and the model's, for a limit on growth. Raises unless they were measured alike."""
    if base is None:
        raise DlDepthError(f"{limit} limits growth, which needs two models. Use `dldepth compare` or `dldepth check`.")
    require_same_inputs(base, model, "Give both the same.")
    if limit.metric.needs == "train_step" and base.step and model.step and not base.step.is_like(model.step):
        raise DlDepthError(
            f"{limit} can be judged only on the same training step, and that of {base.name} has other "
            "settings. If they are meant to change, run `dldepth check --update` on unchanged code."
        )
    if limit.metric.needs_card and base.hardware not in (None, model.hardware):
        raise DlDepthError(
            f"{limit} can be judged only on the same hardware, and these forecasts are for {base.hardware} "
            f"and for {model.hardware}. Make both alike; a baseline takes `dldepth check --update`."
        )
    base_totals, totals = measured_alike(base.totals, model.totals)
    return _figure(base._replace(totals=base_totals), limit), _figure(model._replace(totals=totals), limit)


def _as_bound(allowed: Fraction, limit: Limit, *, is_whole: bool) -> float:
    """Returns the last figure that keeps the limit."""
    if not is_whole:
        return float(allowed)
    return math.ceil(allowed) if limit.is_floor else math.floor(allowed)


def _blame(metric: Metric, model: Architecture, changes: Sequence[Change], base: Architecture | None) -> _Blame:
    """Returns the edits that added most to the metric; failing those, the parts that grew over `base`, or cost most."""
    growth: dict[str, float] = defaultdict(int)
    kinds: dict[str, str] = {}
    for change in changes:
        amount = getattr(change, metric.name, None)
        if amount and amount > 0:
            growth[change.module] += amount
            kinds.setdefault(change.module, change.kind)
    if growth:
        largest, share = _largest(growth)
        return _Blame({module: f"{kinds[module]}, {metric.show_change(growth[module])}" for module in largest}, share)
    if metric.at_layer and model.layers:
        return _Blame({max(model.layers, key=metric.at_layer).module: "at the peak"})
    if metric.in_layer and base:  # another spelling is no edit, and may still cost more
        for sign, layers in ((1, model.layers), (-1, base.layers)):
            for layer in layers:
                growth[layer.module] += sign * metric.in_layer(layer)
        largest, share = _largest({module: amount for module, amount in growth.items() if amount > 0})
        return _Blame({module: metric.show_change(growth[module]) for module in largest}, share)
    if metric.in_layer:
        costs = _sum_by_part([(layer.module.split("."), metric.in_layer(layer)) for layer in model.layers])
        largest, share = _largest(costs)
        return _Blame({module: metric.show(costs[module]) for module in largest}, share)
    return _Blame({})


def _largest(amounts: dict[str, float]) -> tuple[list[str], float]:
    """Returns the few modules with the largest amounts, and their share of the sum."""
    modules = [module for module, amount in amounts.items() if amount]
    largest = sorted(modules, key=lambda module: -amounts[module])[:_MOST_CAUSES]
    return largest, sum(amounts[module] for module in largest) / (sum(amounts.values()) or 1)


def _sum_by_part(costs: list[tuple[list[str], float]]) -> dict[str, float]:
    """Adds up the costs of layers by module, as many levels down as a few modules still hold most of the total."""
    deepest = max((len(path) for path, _ in costs), default=1)
    for depth in range(deepest, 0, -1):
        amounts: dict[str, float] = defaultdict(int)
        for path, cost in costs:
            amounts[".".join(path[:depth])] += cost
        in_largest = sum(sorted(amounts.values())[-_MOST_CAUSES:])
        if 2 * in_largest > sum(amounts.values()):
            break
    return amounts


def _message(limit: Limit, value: float, before: float | None, bound: float, blame: _Blame) -> str:
    """Returns what the figure is, how far it is past the limit, and which modules did that."""
    metric = limit.metric
    state = f"is {metric.show(value)}" if before is None else f"went from {metric.show(before)} to {metric.show(value)}"
    if percent := show_percent(before, value):
        state += f" ({percent})"
    excess = metric.show_change(abs(value - bound)).lstrip("+")
    low, _, high = limit.text.rpartition("..")
    side = f"under the floor of {low.strip()}" if limit.is_floor else f"over the limit of {high.strip()}"
    message = f"{metric.name} {state}, {excess} {side}."
    if not blame.effects:
        return message
    modules = listed(f"{module or '(model)'} ({effect})" for module, effect in blame.effects.items())
    if blame.share > 0.5:
        return f"{message} Most of it: {modules}."
    if blame.share:
        return f"{message} The largest parts: {modules}."
    return f"{message} See {modules}."
