"""Draws a chart as SVG, coloured by the page's style sheet."""

import math
from collections.abc import Callable

from dl_depth.output.document import Chart, Series
from dl_depth.output.formats.markup import Markup, element, label

COLOURS = 8
_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 18, 12, 44
_MOST_NAMED = 16
_Scale = Callable[[float], float]


def ticks(low: float, high: float, *, whole: bool) -> list[float]:
    """Round values that span the range.

    >>> ticks(2, 50, whole=True)
    [0, 10, 20, 30, 40, 50]
    """
    if low == high:
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 6)
    step = max(step, 1) if whole else step
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def to_svg(chart: Chart) -> Markup:
    xs = [x for x, _ in chart.points]
    ys = [y + side * (series.error or 0) for series in chart.series for _, y in series.points for side in (-1, 1)]
    bars = [series for series in chart.series if series.style == "bars"]
    gap = (bars[0].points[1][0] - bars[0].points[0][0] if len(bars[0].points) > 1 else 1) if bars else 0
    x_ticks = ticks(min(xs), max(xs), whole=chart.x_is_power or all(x == int(x) for x in xs))
    has_areas = any(series.style == "area" for series in chart.series)
    y_ticks = ticks(0 if bars or has_areas else min(ys), max(ys), whole=chart.y_is_power)
    x = _scale(x_ticks[0] - gap / 2, x_ticks[-1] + gap / 2, _LEFT + 6, _WIDTH - _RIGHT)
    y = _scale(y_ticks[0], y_ticks[-1], _HEIGHT - _BOTTOM, _TOP)
    x_format, y_format = "1e{:.0f}" if chart.x_is_power else "{:.10g}", "1e{:.0f}" if chart.y_is_power else "{:.6g}"
    parts = [label(x_format.format(tick), x(tick), _HEIGHT - _BOTTOM + 16, "tick middle") for tick in x_ticks]
    for tick in y_ticks:
        parts.append(element("path", d=f"M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}", class_="grid"))
        parts.append(label(y_format.format(tick), _LEFT - 6, y(tick) + 4, "tick end"))
    parts.append(label(chart.x_label, (_LEFT + _WIDTH) / 2, _HEIGHT - 8, "middle"))
    upright = f"translate(13 {(_HEIGHT - _BOTTOM) / 2}) rotate(-90)"
    parts.append(element("text", chart.y_label, transform=upright, class_="middle"))
    for series in chart.series:
        if series.style == "bars":
            width = min((x(gap) - x(0)) * 0.85, 60) / len(bars)
            marks = [_bar(*point, x, y, width, (bars.index(series) - len(bars) / 2) * width) for point in series.points]
        else:
            marks = _line(series, x, y)
        style = "dots" if series.style == "area" else series.style  # filled, as in the legend
        parts.append(element("g", element("title", series.name), *marks, class_=f"{style} c{series.colour % COLOURS}"))
    legend, height = _legend(chart)
    box = f"0 0 {_WIDTH} {height}"
    return element("svg", *parts, *legend, viewBox=box, class_="chart", role="img", aria_label=chart.title)


def _scale(low: float, high: float, start: float, end: float) -> _Scale:
    return lambda value: round(start + (value - low) / (high - low or 1) * (end - start), 1)


def _bar(at: float, value: float, x: _Scale, y: _Scale, width: float, shift: float) -> Markup:
    size = {"width": round(width, 1), "height": round(y(0) - y(value), 1)}
    return element("rect", element("title", f"{at:g}: {value:.3g}"), x=round(x(at) + shift, 1), y=y(value), **size)


def _line(series: Series, x: _Scale, y: _Scale) -> list[Markup]:
    if series.style == "dots" and len(series.points) > 1:
        return [element("circle", cx=x(at), cy=y(value), r=3) for at, value in series.points]
    if len(series.points) != 1 or series.style == "area":
        feet = [(series.points[end][0], 0) for end in (-1, 0) if series.style == "area"]
        outline = " ".join(f"{x(at)},{y(value)}" for at, value in [*series.points, *feet])
        return [element("polygon" if feet else "polyline", points=outline)]
    (at, value), error = series.points[0], series.error or 0
    whisker = element("path", d=f"M{x(at)} {y(value - error)}V{y(value + error)}")
    return [whisker, element("circle", cx=x(at), cy=y(value), r=5)]


def _legend(chart: Chart) -> tuple[list[Markup], int]:
    named = {series.name: series.colour for series in chart.series if series.style != "guide" and series.points}
    if not 1 < len(named) <= _MOST_NAMED:
        return [], _HEIGHT
    parts, left, top = [], _LEFT, _HEIGHT + 12
    for name, colour in named.items():
        width = 28 + 7 * len(name)
        if left > _LEFT and left + width > _WIDTH:
            left, top = _LEFT, top + 18
        parts.append(element("g", element("circle", cx=left + 5, cy=top - 4, r=5), class_=f"dots c{colour % COLOURS}"))
        parts.append(label(name, left + 14, top))
        left += width
    return parts, top + 8
