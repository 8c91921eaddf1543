"""Quantities, as people read and type them."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}


def show_count(count: float, digits: int = 2) -> str:
    """Returns a count with a metric prefix.

    >>> show_count(25_557_032), show_count(768), show_count(999_999)
    ('25.56 M', '768', '1.00 M')
    """
    return _scaled(count, ("", " K", " M", " G", " T", " P", " E"), digits)


def show_params(count: float) -> str:
    """Returns a count of parameters, with B for billions as the field writes it.

    >>> show_params(671_026_404_352), show_params(25_557_032)
    ('671.03 B', '25.56 M')
    """
    return show_count(count).replace("G", "B")


def show_bytes(count: float) -> str:
    """Returns a size in decimal units.

    >>> show_bytes(102_228_128)
    '102.2 MB'
    """
    return _scaled(count, (" B", " kB", " MB", " GB", " TB", " PB", " EB"), 1)


def _scaled(count: float, suffixes: tuple[str, ...], digits: int) -> str:
    """Returns a count divided by a power of 1,000, with the suffix for that power. Under 1,000 it has no decimals."""
    power = 0
    while round(abs(count) / 1000**power, digits) >= 1000 and power + 1 < len(suffixes):
        power += 1
    decimals = digits if power else 0
    return f"{count / 1000**power:,.{decimals}f}{suffixes[power]}"


def show_depth(depth: float | None) -> str:
    """Returns a count of layers as it is, and a mean with one or two decimals.

    >>> show_depth(50), show_depth(26.0), show_depth(5 / 3), show_depth(None)
    ('50', '26.0', '1.67', 'none')
    """
    if depth is None:
        return "none"
    if isinstance(depth, int):
        return str(depth)
    return f"{depth:.2f}".removesuffix("0")


def prefix_for(count: float) -> tuple[str, int]:
    """Returns the largest prefix that leaves this count at 1 or more once it is rounded, and what it stands for.

    >>> prefix_for(999_600_000), prefix_for(999_999_000), prefix_for(12)
    (('M', 1000000), ('G', 1000000000), ('', 1))
    """
    fitting = (name for name, size in reversed(_PREFIXES.items()) if count >= size * 0.999995)
    name = next(fitting, "")
    return name.upper(), _PREFIXES[name]


def show_macs(count: int) -> str:
    """Returns a count of MACs, followed by the same in FLOPs.

    >>> show_macs(4_089_184_256), show_macs(67_200), show_macs(48)
    ('4.09 G-MACs (8.18 GFLOPs)', '67.20 K-MACs (134.40 KFLOPs)', '48 MACs (96 FLOPs)')
    """
    macs, _, _ = show_count(count).partition(" ")
    flops, _, flops_prefix = show_count(2 * count).partition(" ")
    return f"{macs} {macs_unit(count)} ({flops} {flops_prefix}FLOPs)"


def macs_unit(count: float) -> str:
    """Returns the unit that suits this many MACs, such as `G-MACs`."""
    prefix, _ = prefix_for(count)
    return f"{prefix}-MACs" if prefix else "MACs"


def show_percent(before: float | None, after: float | None) -> str:
    """Returns the change between two figures as a signed percentage, or "" if it has none."""
    if not before or after is None:
        return ""
    change = after / before - 1
    if not change:
        return "0%"
    if abs(change) < 0.0005:  # which would be rounded to nothing
        return f"{100 * change:+.1g}%"
    return f"{change:+.1%}"


def show_power(log10: float | None) -> str:
    """Returns the number that has this logarithm, even if no float can hold it. None stands for that of zero.

    >>> show_power(1.5), show_power(-400.5), show_power(None)
    ('31.6', '3.16e-401', '0')
    """
    if log10 is None:
        return "0"
    if -3 <= log10 < 2.999:
        return f"{10**log10:.3g}"
    exponent, fraction = divmod(log10, 1)
    return f"{10**fraction:.2f}e{exponent:.0f}"


def show_figure(figure: float) -> str:
    """Returns a number to three significant figures, without an exponent.

    >>> show_figure(0.000012345), show_figure(4.5), show_figure(12345.6), show_figure(0)
    ('0.0000123', '4.50', '12,346', '0')
    """
    if not figure:
        return "0"
    decimals = max(2 - math.floor(math.log10(abs(figure))), 0)
    return f"{figure:,.{decimals}f}"


def rounded(figure: float) -> float:
    """Returns a number to seven significant figures, so that an estimate is the same on every machine."""
    return float(f"{figure:.7g}")


def show_share(part: float, whole: float) -> str:
    """Returns a part as a percentage of the whole, or a dash if the whole is zero."""
    return f"{part / whole:.1%}" if whole else "-"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Returns a count with its noun, in the plural where that is due.

    >>> counted(1, "layer"), counted(2000, "layer")
    ('1 layer', '2,000 layers')
    """
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


class Unit(NamedTuple):
    """How one kind of quantity is shown, and how it may be typed."""

    show: Callable[[float], str]
    suffixes: dict[str, Any]  # that may follow a typed number, in lower case, each with its factor
    is_whole: bool = True


def count_of(*nouns: str, show: Callable[[float], str] = show_count) -> Unit:
    """Returns the unit of a count, which may be typed with a prefix and with one of these nouns, as `4GMACs` is."""
    scales = _PREFIXES | {"b": 10**9, "million": 10**6, "billion": 10**9}
    return Unit(show, {scale + noun: size for scale, size in scales.items() for noun in ("", *nouns)})


PARAMS = count_of("params", show=show_params)
MACS = count_of("mac", "macs")
_BINARY = {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
BYTES = Unit(show_bytes, _PREFIXES | {f"{prefix}b": size for prefix, size in _PREFIXES.items()} | _BINARY)
DEPTH = Unit(show_depth, {"": 1}, is_whole=False)
_TIMES = {"": 1, "ms": 1, "s": 1000} | dict.fromkeys(("us", "\u00b5s", "\u03bcs"), Fraction(1, 1000))
TIME = Unit(lambda ms: f"{show_figure(ms)} ms", _TIMES, is_whole=False)
PIXELS = Unit(lambda size: f"{size:.0f}", {"": 1, "px": 1}, is_whole=False)
