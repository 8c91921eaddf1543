"""Quantities for people to read."""


def show_count(count: float, digits: int = 2) -> str:
    """
    >>> show_count(25_557_032), show_count(768), show_count(999_999)
    ('25.56 M', '768', '1.00 M')
    """
    return _scaled(count, 1000, ("", " K", " M", " G", " T", " P", " E"), digits)


def show_bytes(count: float) -> str:
    """
    >>> show_bytes(102_228_128)
    '102.2 MB'
    """
    return _scaled(count, 1000, (" B", " kB", " MB", " GB", " TB", " PB", " EB"), 1)


def _scaled(count: float, base: int, suffixes: tuple[str, ...], digits: int) -> str:
    power = 0
    while round(abs(count) / base**power, digits) >= base and power + 1 < len(suffixes):
        power += 1
    return f"{count / base**power:,.{digits if power else 0}f}{suffixes[power]}"


def show_depth(depth: float | None) -> str:
    """
    >>> show_depth(50), show_depth(26.0), show_depth(5 / 3), show_depth(None)
    ('50', '26.0', '1.67', 'none')
    """
    if depth is None:
        return "none"
    return str(depth) if isinstance(depth, int) else f"{depth:.2f}".removesuffix("0")


def g_macs(count: float) -> str:
    """Two decimals, or three figures for a small model."""
    giga = count / 1e9
    return f"{giga:,.2f}" if giga >= 1 or not count else f"{float(f'{giga:.3g}'):.9f}".rstrip("0")


def show_power(log10: float | None) -> str:
    """A number given by its logarithm; None is that of zero.

    >>> show_power(1.5), show_power(-400.5), show_power(None)
    ('31.6', '3.16e-401', '0')
    """
    if log10 is None:
        return "0"
    return f"{10**log10:.3g}" if -3 <= log10 < 2.999 else f"{10 ** (log10 % 1):.2f}e{log10 // 1:.0f}"


def show_share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """
    >>> counted(1, "layer"), counted(2000, "layer")
    ('1 layer', '2,000 layers')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
