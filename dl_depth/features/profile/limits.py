"""Reads limits and sizes as people type them, such as `macs:4.2G`, `params:+5%` or `24GB`."""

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
_LONGEST_AMOUNT = 99  # characters
_ROUNDING = Fraction(1, 10**9)  # depths are floats
# What one can name, apart from the metrics, for each thing that one may do with a name.
_OTHER_NAMES = {"limit": [], "show": ["accuracy"], "sort by": ["accuracy", "name"]}


class Limit(NamedTuple):
    """A ceiling or a floor on one metric, or on its growth from a baseline."""

    metric: Metric
    amount: Fraction
    is_growth: bool
    is_relative: bool  # the amount is a share of the baseline
    text: str  # the amount as it is shown
    is_floor: bool = False

    def __str__(self) -> str:
        return f"{self.metric.name}:{self.text}"

    def is_past(self, value: float, bound: Fraction) -> bool:
        """Whether a value is below `bound` if this is a floor, or else above it, by more than rounding."""
        if self.is_floor:
            return Fraction(value) < bound - _ROUNDING
        return Fraction(value) > bound + _ROUNDING


def parse_metric_name(text: str, verb: str) -> str:
    """Returns the metric's name that this text spells, or refuses it with the names that there are.

    `verb` is "limit", "show" or "sort by". The last two take a few names that are no metrics.
    """
    names = [*METRICS, *_OTHER_NAMES[verb]]
    name = fold_name(text)
    if name not in names:
        raise DlDepthError(f"Cannot {verb} {text!r}.{did_you_mean(name, names, 3)} Use {listed(names, 'or', 30)}.")
    return name


def parse_limits(texts: str | Iterable[str] | None) -> list[Limit]:
    """Reads limits written as METRIC:AMOUNT. A range gives a floor and a ceiling.

    >>> limits = parse_limits(["MACs: 4.2 g", "params:+5%", "nominal_depth:2..3.5"])
    >>> [(str(limit.amount), limit.is_floor) for limit in limits]
    [('4200000000', False), ('1/20', False), ('2', True), ('7/2', False)]
    """
    limits: list[Limit] = []
    for text in one_or_many(texts or ()):
        name, colon, amount = (part.strip() for part in text.partition(":"))
        if not colon or amount == ".." or "..." in amount:
            raise DlDepthError(f"Cannot read the limit {text!r}. Write it like macs:4.2G, macs:1G..4G or macs:+5%.")
        metric = METRICS[parse_metric_name(name, "limit")]
        low, dots, high = amount.partition("..")
        if dots:
            limits += (limit._replace(text=amount) for limit in parse_range(metric, low.strip(), high.strip()))
        else:
            limits.append(parse_amount(metric, amount, is_growth=amount.startswith(("+", "-")) or amount.endswith("%")))
    return limits


def parse_range(metric: Metric, low: str | None, high: str | None) -> list[Limit]:
    """Returns a floor for `low` and a ceiling for `high`, each if it is given."""
    limits = []
    if low:
        limits.append(parse_amount(metric, low, is_growth=False)._replace(text=f"{low}..", is_floor=True))
    if high:
        limits.append(parse_amount(metric, high, is_growth=False))
    if not low or not high:
        return limits
    floor, ceiling = limits
    if floor.amount > ceiling.amount:
        raise DlDepthError(f"No {metric.name} lies from {low} to {high}. Put the smaller first.")
    # In 1..4G, the 1 could be meant as 1G.
    with_unit = re.fullmatch(r"([0-9.]+) *[a-zA-Z]+", high)
    if metric.unit.is_whole and with_unit and low[-1].isdigit() and 0 < floor.amount <= Decimal(with_unit[1]):
        raise DlDepthError(f"{high} has a unit and {low} has none, which is ambiguous. Give both ends a unit.")
    return limits


def parse_amount(metric: Metric, text: str, *, is_growth: bool) -> Limit:
    """Reads a number and its unit as a ceiling on a metric, or with `is_growth` on its growth."""

    def unreadable(cause: str) -> DlDepthError:
        remedy = f"Write it like {metric.example}, {metric.example}.. for a floor, or +5% for growth."
        return DlDepthError(f"Cannot read {text!r} as a limit on {metric.name}: {cause}. {remedy}")

    match = _AMOUNT.fullmatch(" ".join(text.lower().split())) if len(text) <= _LONGEST_AMOUNT else None
    if not match:
        raise unreadable("a comma may only part thousands" if "," in text else "it is not a number")
    sign, number, exponent = match.group("sign", "number", "exponent")
    unit = re.sub("[ -]", "", match["unit"])
    scales = metric.unit.suffixes | {"%": Fraction(1, 100)}
    if unit not in scales:
        if "flop" in unit:
            raise unreadable("a MAC is two FLOPs, so halve it or limit flops")
        raise unreadable(f"{unit!r} is not a unit for it")
    is_plain_count = metric.unit.is_whole and not unit
    if "," in number and (not is_plain_count or exponent or number[0] == "0"):
        raise unreadable("its comma could be a decimal point")
    if not is_growth and (unit == "%" or sign):
        raise unreadable("a floor or ceiling has no sign or percentage; growth is max_increase")
    digits = re.sub("[, '_]", "", number)
    amount = Fraction(Decimal(sign + digits + (exponent or ""))) * scales[unit]
    if is_plain_count and amount.denominator > 1:
        raise unreadable("it is a count, so a fraction needs a unit")
    shown = f"+{text.strip()}" if is_growth and not sign else text.strip()
    return Limit(metric, amount, is_growth=is_growth, is_relative=unit == "%", text=shown)


def parse_bytes(text: str, option: str) -> int:
    """Reads a size in bytes. `option` is named in the error.

    >>> parse_bytes("24GB", "--fit"), parse_bytes("1 GiB", "--fit")
    (24000000000, 1073741824)
    """
    with suppress(DlDepthError):
        if (amount := parse_amount(METRICS["train_memory"], text, is_growth=False).amount) >= 1:
            return int(amount)
    raise DlDepthError(f"Cannot read {text!r} as a size for {option}. Write it like 24GB, 80GiB or 500MB.")
