"""Limits and sizes, as people type them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from dl_depth.features.profile.metrics import METRICS, Metric
from dl_depth.support.arguments import one_or_many
from dl_depth.support.errors import DlDepthError, did_you_mean, listed
from dl_depth.support.files import fold_name

_AMOUNT = re.compile(
    r"(?P<sign>[+-]?)\s*(?P<number>(?:[0-9]{1,3}(?:[, '][0-9]{3})+|[0-9][0-9_]*)(?:\.[0-9]*)?|\.[0-9]+)"
    r"(?P<exponent>e[+-]?[0-9]{1,2})?\s*(?P<unit>[a-z\u00b5\u03bc% -]*)"
)
_ROUNDING = Fraction(1, 10**9)  # depths are floats


class Limit(NamedTuple):
    metric: Metric
    amount: Fraction
    is_growth: bool
    is_relative: bool
    text: str
    is_floor: bool = False

    def __str__(self) -> str:
        return f"{self.metric.name}:{self.text}"

    def is_past(self, value: float, bound: Fraction) -> bool:
        return Fraction(value) < bound - _ROUNDING if self.is_floor else Fraction(value) > bound + _ROUNDING


def known(text: str, verb: str) -> str:
    """The name of a metric to "limit", or of what else one can "show" or "sort by"."""
    names = [*METRICS, *{"limit": [], "show": ["accuracy"], "sort by": ["accuracy", "name"]}[verb]]
    if (name := fold_name(text)) not in names:
        raise DlDepthError(f"Cannot {verb} {text!r}.{did_you_mean(name, names, 3)} Use {listed(names, 'or', 30)}.")
    return name


def parse_limits(texts: str | Iterable[str] | None) -> list[Limit]:
    """A range gives a floor and a ceiling.

    >>> [(str(it.amount), it.is_floor) for it in parse_limits(["MACs: 4.2 g", "params:+5%", "nominal_depth:2..3.5"])]
    [('4200000000', False), ('1/20', False), ('2', True), ('7/2', False)]
    """
    limits: list[Limit] = []
    for text in one_or_many(texts or ()):
        name, colon, amount = (part.strip() for part in text.partition(":"))
        if not colon or amount == ".." or "..." in amount:
            raise DlDepthError(f"Cannot read the limit {text!r}. Write it like macs:4.2G, macs:1G..4G or macs:+5%.")
        metric, (low, dots, high) = METRICS[known(name, "limit")], amount.partition("..")
        if dots:
            limits += (limit._replace(text=amount) for limit in parse_range(metric, low.strip(), high.strip()))
        else:
            limits.append(parse_amount(metric, amount, is_growth=amount.startswith(("+", "-")) or amount.endswith("%")))
    return limits


def parse_range(metric: Metric, low: str | None, high: str | None) -> list[Limit]:
    limits = [parse_amount(metric, low, is_growth=False)._replace(text=f"{low}..", is_floor=True)] if low else []
    limits += [parse_amount(metric, high, is_growth=False)] if high else []
    if low and high:
        if limits[0].amount > limits[1].amount:
            raise DlDepthError(f"No {metric.name} lies from {low} to {high}. Put the smaller first.")
        bare = re.fullmatch(r"([0-9.]+) *[a-zA-Z]+", high)
        if metric.unit.is_whole and bare and low[-1].isdigit() and 0 < limits[0].amount <= Decimal(bare[1]):
            raise DlDepthError(f"{high} has a unit and {low} has none, which is ambiguous. Give both ends a unit.")
    return limits


def parse_amount(metric: Metric, text: str, *, is_growth: bool) -> Limit:
    def unreadable(cause: str) -> DlDepthError:
        remedy = f"Write it like {metric.example}, {metric.example}.. for a floor, or +5% for growth."
        return DlDepthError(f"Cannot read {text!r} as a limit on {metric.name}: {cause}. {remedy}")

    match = _AMOUNT.fullmatch(" ".join(text.lower().split())) if len(text) < 100 else None
    if not match:
        raise unreadable("a comma may only part thousands" if "," in text else "it is not a number")
    unit = re.sub("[ -]", "", match["unit"])
    units = metric.unit.suffixes | {"%": Fraction(1, 100)}
    if unit not in units:
        raise unreadable(
            "a MAC is two FLOPs, so halve it or limit flops" if "flop" in unit else f"{unit!r} is not a unit for it"
        )
    if "," in match["number"] and (unit or not metric.unit.is_whole or match["exponent"] or match["number"][0] == "0"):
        raise unreadable("its comma could be a decimal point")
    if not is_growth and (unit == "%" or match["sign"]):
        raise unreadable("a floor or ceiling has no sign or percentage; growth is max_increase")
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
