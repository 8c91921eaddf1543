"""Limits as people type them, and whether a model keeps them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from dl_depth.results.comparison import Change
from dl_depth.results.metrics import METRICS, Architecture, Metric
from dl_depth.results.report import Violation
from dl_depth.support.errors import DlDepthError, did_you_mean, listed
from dl_depth.support.files import fold_name
from dl_depth.support.units import show_percent

_AMOUNT = re.compile(
    r"(?P<sign>[+-]?)\s*(?P<number>(?:[0-9]{1,3}(?:[, '][0-9]{3})+|[0-9][0-9_]*)(?:\.[0-9]*)?|\.[0-9]+)"
    r"(?P<exponent>e[+-]?[0-9]{1,2})?\s*(?P<unit>[a-z% -]*)"
)
_ROUNDING = Fraction(1, 10**9)  # depths are floats
_MOST_CAUSES = 3


class Limit(NamedTuple):
    metric: Metric
    amount: Fraction
    is_growth: bool
    is_relative: bool
    text: str

    def __str__(self) -> str:
        return f"{self.metric.name}:{self.text}"


def parse_metric(text: str) -> Metric:
    name = fold_name(text)
    if name not in METRICS:
        hint = " A MAC is two FLOPs." if "flop" in name else did_you_mean(name, METRICS, 3)
        raise DlDepthError(f"Unknown metric {text!r}.{hint} The metrics are {listed(METRICS, most=len(METRICS))}.")
    return METRICS[name]


def parse_limit(text: str) -> Limit:
    """
    >>> parse_limit("MACs: 4.2 g").amount, parse_limit("params:+5%").amount
    (Fraction(4200000000, 1), Fraction(1, 20))
    """
    metric, colon, amount = text.partition(":")
    if not colon:
        raise DlDepthError(f"Cannot read the limit {text!r}. Write it like macs:4.2G or macs:+5%.")
    amount = amount.strip()
    return parse_amount(parse_metric(metric), amount, is_growth=amount.startswith(("+", "-")) or amount.endswith("%"))


def parse_amount(metric: Metric, text: str, *, is_growth: bool) -> Limit:
    def unreadable(cause: str) -> DlDepthError:
        remedy = f"Write it like {metric.example}, or +5% for growth."
        return DlDepthError(f"Cannot read {text!r} as a limit on {metric.name}: {cause}. {remedy}")

    match = _AMOUNT.fullmatch(" ".join(text.lower().split())) if len(text) < 100 else None
    if not match:
        raise unreadable("a comma may only part thousands" if "," in text else "it is not a number")
    unit = re.sub("[ -]", "", match["unit"])
    units = metric.unit.suffixes | {"%": Fraction(1, 100)}
    if unit not in units:
        raise unreadable("a MAC is two FLOPs, so halve it" if "flop" in unit else f"{unit!r} is not a unit for it")
    if "," in match["number"] and (unit or not metric.unit.is_whole or match["exponent"] or match["number"][0] == "0"):
        raise unreadable("its comma could be a decimal point")
    if not is_growth and (unit == "%" or match["sign"]):
        raise unreadable("a ceiling has no sign or percentage; growth is max_increase")
    amount = (
        Fraction(Decimal(match["sign"] + re.sub("[, '_]", "", match["number"]) + (match["exponent"] or "")))
        * units[unit]
    )
    if metric.unit.is_whole and not unit and amount.denominator > 1:
        raise unreadable("it is a count, so a fraction needs a unit")
    shown = f"+{text.strip()}" if is_growth and not match["sign"] else text.strip()
    return Limit(metric, amount, is_growth, unit == "%", shown)


def parse_bytes(text: str, option: str) -> int:
    """
    >>> parse_bytes("24GB", "--fit"), parse_bytes("1 GiB", "--fit")
    (24000000000, 1073741824)
    """
    with suppress(DlDepthError):
        if (amount := parse_amount(METRICS["train_memory"], text, is_growth=False).amount) >= 1:
            return int(amount)
    raise DlDepthError(f"Cannot read {text!r} as a size for {option}. Write it like 24GB, 80GiB or 500MB.")


def needs_decoding(limits: Sequence[Limit]) -> bool:
    return any(limit.metric.needs_decoding for limit in limits)


def needs_step(limits: Sequence[Limit]) -> bool:
    return any(limit.metric.needs_step for limit in limits)


def needs_gradients(limits: Sequence[Limit]) -> bool:
    return any(limit.metric.needs_gradients for limit in limits)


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


def require_same_inputs(before: Architecture, after: Architecture, remedy: str) -> None:
    if [(item.shape, item.dtype) for item in before.inputs] != [(item.shape, item.dtype) for item in after.inputs]:
        first, second = (f"{model.name} is on {', '.join(map(str, model.inputs))}" for model in (before, after))
        raise DlDepthError(f"Growth can be judged only on the same inputs, but {first} and {second}. {remedy}")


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
            require_same_inputs(base, model, "Give both the same -i.")
            before = _value(base, limit)
            allowed = Fraction(before) * (1 + limit.amount) if limit.is_relative else Fraction(before) + limit.amount
        if Fraction(value) > allowed + _ROUNDING:
            ceiling = allowed // 1 if isinstance(value, int) else float(allowed)
            causes, share = _causes(limit.metric, model, changes)
            message = _message(limit, value, before, ceiling, causes, share)
            found.append(
                Violation(limit.metric.name, model.name, limit.text, value, ceiling, before, list(causes), message)
            )
    return found


def _causes(metric: Metric, model: Architecture, changes: Sequence[Change]) -> tuple[dict[str, str], float]:
    """The edits that added most; failing those, the layers that cost most. With their share of all such."""
    amounts: dict[str, float] = defaultdict(int)
    kinds: dict[str, str] = {}
    for change in changes:
        if (amount := getattr(change, metric.name, 0) or 0) > 0:
            amounts[change.module] += amount
            kinds.setdefault(change.module, change.kind)
    if not amounts and metric.at_layer and model.layers:
        return {max(model.layers, key=metric.at_layer).module: "at the peak"}, 0
    for layer in model.layers if not amounts and metric.in_layer else ():
        amounts[layer.module] += metric.in_layer(layer) if metric.in_layer else 0
    largest = [
        module for module in sorted(amounts, key=lambda module: -amounts[module])[:_MOST_CAUSES] if amounts[module]
    ]
    causes = {
        module: f"{kinds[module]}, {metric.show_change(amounts[module])}" if kinds else metric.show(amounts[module])
        for module in largest
    }
    return causes, sum(amounts[module] for module in largest) / (sum(amounts.values()) or 1)


def _message(
    limit: Limit, value: float, before: float | None, ceiling: float, causes: dict[str, str], share: float
) -> str:
    metric, percent = limit.metric, show_percent(before, value)
    state = f"is {metric.show(value)}" if before is None else f"went from {metric.show(before)} to {metric.show(value)}"
    excess = metric.show_change(value - ceiling).lstrip("+")
    blamed = listed(f"{module or '(model)'} ({effect})" for module, effect in causes.items())
    message = f"{metric.name} {state}{f' ({percent})' if percent else ''}, {excess} over the limit of {limit.text}."
    lead = "Most of it:" if share > 0.5 else "The largest parts:" if share else "See"
    return f"{message} {lead} {blamed}." if blamed else message
