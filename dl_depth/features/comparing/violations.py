"""Whether a model keeps its limits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from dl_depth.features.diff.result import Change
from dl_depth.features.profile.limits import Limit
from dl_depth.features.profile.metrics import Architecture, Metric, measured_alike
from dl_depth.features.profile.report import Violation
from dl_depth.support.arguments import for_forward
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.units import show_percent

_MOST_CAUSES = 3


def _value(model: Architecture, limit: Limit) -> float:
    value: float | None = getattr(model.totals, limit.metric.name)
    if limit.metric.is_counted and model.totals.uncounted:
        raise DlDepthError(
            f"The MACs of {model.name} are only a lower bound, so they cannot be held to {limit}: no rule counts "
            f"{listed(model.totals.uncounted)}. Add one with dl_depth.register_rule."
        )
    if value is None:
        raise DlDepthError(f"{model.name} has no {limit.metric.name} to hold to {limit}: {limit.metric.why_missing}.")
    return value


def _fed(model: Architecture) -> str:
    values = map("=".join, for_forward(model.args).items())
    return f"{model.name} is on {', '.join([*map(str, model.inputs), *values])}"


def require_same_inputs(before: Architecture, after: Architecture, remedy: str) -> None:
    was, now = (([(it.shape, it.dtype) for it in own.inputs], for_forward(own.args)) for own in (before, after))
    if was != now:
        raise DlDepthError(
            f"Growth can be judged only on the same inputs, but {_fed(before)} and {_fed(after)}. {remedy}"
        )


def with_field_of(after: Architecture, before: Architecture, changes: Sequence[Change]) -> Architecture:
    """Returns `before`, with the receptive field of `after` if other rules measured it and no layer has changed."""
    if changes or before.rules_version == after.rules_version:
        return before
    return before._replace(totals=before.totals._replace(receptive_field=after.totals.receptive_field))


def violations(
    limits: Sequence[Limit], model: Architecture, base: Architecture | None = None, changes: Sequence[Change] = ()
) -> list[Violation]:
    """The limits that are broken. Raises if one cannot be judged, so that none passes by accident."""
    found = []
    for limit in limits:
        value, before, allowed = _value(model, limit), None, limit.amount
        if limit.is_growth:
            if base is None:
                raise DlDepthError(
                    f"{limit} limits growth, which needs two models. Use `dldepth compare` or `dldepth check`."
                )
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
            now, was = measured_alike(model.totals, base.totals)
            value, before = _value(model._replace(totals=now), limit), _value(base._replace(totals=was), limit)
            allowed = Fraction(before) * (1 + limit.amount) if limit.is_relative else Fraction(before) + limit.amount
        if limit.is_past(value, allowed):
            bound = (math.ceil if limit.is_floor else math.floor)(allowed) if isinstance(value, int) else float(allowed)
            causes, share = ({}, 0) if limit.is_floor else _causes(limit.metric, model, changes)
            message = _message(limit, value, before, bound, causes, share)
            found.append(
                Violation(limit.metric.name, model.name, limit.text, value, bound, before, list(causes), message)
            )
    return found


def _causes(metric: Metric, model: Architecture, changes: Sequence[Change]) -> tuple[dict[str, str], float]:
    """The edits that added most; failing those, the parts that cost most. With their share of all such."""
    amounts: dict[str, float] = defaultdict(int)
    kinds: dict[str, str] = {}
    for change in changes:
        if (amount := getattr(change, metric.name, 0) or 0) > 0:
            amounts[change.module] += amount
            kinds.setdefault(change.module, change.kind)
    if not amounts and metric.at_layer and model.layers:
        return {max(model.layers, key=metric.at_layer).module: "at the peak"}, 0
    if not amounts and metric.in_layer:
        amounts = _by_part([(layer.module.split("."), metric.in_layer(layer)) for layer in model.layers])
    largest = sorted(filter(amounts.get, amounts), key=lambda module: -amounts[module])[:_MOST_CAUSES]
    causes = {
        module: f"{kinds[module]}, {metric.show_change(amounts[module])}" if kinds else metric.show(amounts[module])
        for module in largest
    }
    return causes, sum(amounts[module] for module in largest) / (sum(amounts.values()) or 1)


def _by_part(costs: list[tuple[list[str], float]]) -> dict[str, float]:
    """Adds up by module, as many levels down as a few modules still hold most."""
    for depth in range(max((len(names) for names, _ in costs), default=1), 0, -1):
        amounts: dict[str, float] = defaultdict(int)
        for names, cost in costs:
            amounts[".".join(names[:depth])] += cost
        if 2 * sum(sorted(amounts.values())[-_MOST_CAUSES:]) > sum(amounts.values()):
            break
    return amounts


def _message(
    limit: Limit, value: float, before: float | None, bound: float, causes: dict[str, str], share: float
) -> str:
    metric, percent = limit.metric, show_percent(before, value)
    state = f"is {metric.show(value)}" if before is None else f"went from {metric.show(before)} to {metric.show(value)}"
    excess = metric.show_change(abs(value - bound)).lstrip("+")
    low, _, high = limit.text.rpartition("..")
    side = f"under the floor of {low.strip()}" if limit.is_floor else f"over the limit of {high.strip()}"
    blamed = listed(f"{module or '(model)'} ({effect})" for module, effect in causes.items())
    message = f"{metric.name} {state}{f' ({percent})' if percent else ''}, {excess} {side}."
    lead = "Most of it:" if share > 0.5 else "The largest parts:" if share else "See"
    return f"{message} {lead} {blamed}." if blamed else message
