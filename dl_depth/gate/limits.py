"""Limits as people type them, and whether a model keeps them."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from dl_depth.errors import DlDepthError, did_you_mean, listed
from dl_depth.files import fold_name
from dl_depth.gate.figures import METRICS, Architecture, show_change, show_metric, show_percent
from dl_depth.gate.results import Change
from dl_depth.report import Violation

_AMOUNT = re.compile(
    r"(?P<sign>[+-]?)\s*(?P<number>(?:[0-9]{1,3}(?:[, '][0-9]{3})+|[0-9][0-9_]*)(?:\.[0-9]*)?|\.[0-9]+)"
    r"(?P<exponent>e[+-]?[0-9]{1,2})?\s*(?P<unit>[a-z% -]*)"
)
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_COUNTS = _PREFIXES | {"b": 10**9, "million": 10**6, "billion": 10**9}
_BYTES = _PREFIXES | {f"{prefix}b": size for prefix, size in _PREFIXES.items()}
_UNITS = {
    "params": {prefix + noun: size for prefix, size in _COUNTS.items() for noun in ("", "params")},
    "macs": {prefix + noun: size for prefix, size in _COUNTS.items() for noun in ("", "mac", "macs")},
    "activation_memory": _BYTES | {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_EXAMPLES = {"params": "26M", "macs": "4.2G", "activation_memory": "200MB"}
_ROUNDING = Fraction(1, 10**9)  # depths are floats
_MOST_CAUSES = 3


class Limit(NamedTuple):
    metric: str
    amount: Fraction
    is_growth: bool
    is_relative: bool
    text: str

    def __str__(self) -> str:
        return f"{self.metric}:{self.text}"


def parse_metric(text: str) -> str:
    name = fold_name(text)
    if name not in METRICS:
        hint = " A MAC is two FLOPs." if "flop" in name else did_you_mean(name, METRICS, 3)
        raise DlDepthError(f"Unknown metric {text!r}.{hint} The metrics are {listed(METRICS)}.")
    return name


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


def parse_amount(metric: str, text: str, *, is_growth: bool) -> Limit:
    def unreadable(cause: str) -> DlDepthError:
        example = _EXAMPLES.get(metric, "26")
        return DlDepthError(
            f"Cannot read {text!r} as a limit on {metric}: {cause}. Write it like {example}, or +5% for growth."
        )

    match = _AMOUNT.fullmatch(" ".join(text.lower().split())) if len(text) < 100 else None
    if not match:
        raise unreadable("a comma may only part thousands" if "," in text else "it is not a number")
    unit = re.sub("[ -]", "", match["unit"])
    units = _UNITS.get(metric, {"": 1}) | {"%": Fraction(1, 100)}
    if unit not in units:
        raise unreadable("a MAC is two FLOPs, so halve it" if "flop" in unit else f"{unit!r} is not a unit for it")
    if "," in match["number"] and (unit or metric not in _UNITS or match["exponent"] or match["number"][0] == "0"):
        raise unreadable("its comma could be a decimal point")
    if not is_growth and (unit == "%" or match["sign"]):
        raise unreadable("a ceiling has no sign or percentage; growth is max_increase")
    amount = (
        Fraction(Decimal(match["sign"] + re.sub("[, '_]", "", match["number"]) + (match["exponent"] or "")))
        * units[unit]
    )
    if metric in _UNITS and not unit and amount.denominator > 1:
        raise unreadable("it is a count, so a fraction needs a unit")
    shown = "+" * (is_growth and not match["sign"]) + text.strip()
    return Limit(metric, amount, is_growth, unit == "%", shown)


def needs_gradients(limits: Sequence[Limit]) -> bool:
    return any(limit.metric == "gradient_depth" for limit in limits)


def _value(model: Architecture, limit: Limit) -> float:
    value: float | None = getattr(model.totals, limit.metric)
    if limit.metric == "macs" and model.totals.uncounted:
        raise DlDepthError(
            f"The MACs of {model.name} are only a lower bound, so they cannot be held to {limit}: no rule counts "
            f"{listed(model.totals.uncounted)}. Add one with dl_depth.register_rule."
        )
    if value is None:
        cause = "no path leads through a weight layer"
        if limit.metric == "gradient_depth":
            cause = "it was saved without one, or no gradient reaches its input (see `dldepth gradients`)"
        raise DlDepthError(f"{model.name} has no {limit.metric} to hold to {limit}: {cause}.")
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
            ceiling = float(allowed) if limit.metric in ("effective_depth", "gradient_depth") else allowed // 1
            causes = _causes(limit.metric, model, changes)
            message = _message(limit, value, before, ceiling, causes)
            found.append(Violation(limit.metric, model.name, limit.text, value, ceiling, before, list(causes), message))
    return found


def _causes(metric: str, model: Architecture, changes: Sequence[Change]) -> dict[str, str]:
    """The edits that added most; failing those, the layers that cost most."""
    grown = sorted(
        (change for change in changes if (getattr(change, metric, 0) or 0) > 0), key=lambda c: -getattr(c, metric)
    )
    if grown:
        return {c.module: f"{c.kind}, {show_change(metric, getattr(c, metric))}" for c in grown[:_MOST_CAUSES]}
    if metric == "activation_memory":
        return {max(model.layers, key=lambda layer: layer.live_bytes).module: "at the peak"} if model.layers else {}
    if metric in ("params", "macs"):
        costs: Counter[str] = Counter()
        for layer in model.layers:
            costs[layer.module] += getattr(layer, metric)
        return {module: show_metric(metric, cost) for module, cost in costs.most_common(_MOST_CAUSES) if cost}
    return {}


def _message(limit: Limit, value: float, before: float | None, ceiling: float, causes: dict[str, str]) -> str:
    metric = limit.metric
    state = f"is {show_metric(metric, value)}"
    if before is not None:
        percent = show_percent(before, value)
        state = f"went from {show_metric(metric, before)} to {show_metric(metric, value)}" + f" ({percent})" * bool(
            percent
        )
    blamed = listed(f"{module or '(model)'} ({effect})" for module, effect in causes.items())
    excess = show_change(metric, value - ceiling).lstrip("+")
    return f"{metric} {state}, {excess} over the limit of {limit.text}." + f" Most of it: {blamed}." * bool(blamed)
