"""Draws a chart as SVG, coloured by the page's style sheet."""

import math
from collections.abc import Callable

from dl_depth.output.document import Chart, Point, Series
from dl_depth.output.formats.markup import Markup, element, label

_COLOURS = 8  # in the style sheet
_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 18, 12, 44  # the margins around the plotted area
_MOST_NAMED = 16  # series in a legend
_Scale = Callable[[float], float]  # from a value to a position in the picture


def ticks(low: float, high: float, *, whole: bool) -> list[float]:
    """Returns round values that span the range. With `whole`, they are at least 1 apart.

    >>> ticks(2, 50, whole=True)
    [0, 10, 20, 30, 40, 50]
    """
    if low == high:
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 6)
    if whole:
        step = max(step, 1)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def to_svg(chart: Chart) -> Markup:
    """Returns a chart with its axes and legend. It must have at least one point."""
    bars = [series for series in chart.series if series.style == "bars"]
    bar_spacing = _bar_spacing(bars)
    x_ticks, y_ticks = _x_ticks(chart), _y_ticks(chart)
    x = _scale(x_ticks[0] - bar_spacing / 2, x_ticks[-1] + bar_spacing / 2, _LEFT + 6, _WIDTH - _RIGHT)
    y = _scale(y_ticks[0], y_ticks[-1], _HEIGHT - _BOTTOM, _TOP)
    parts = [*_x_axis(chart, x_ticks, x), *_y_axis(chart, y_ticks, y), *_axis_titles(chart)]
    for series in chart.series:
        if series.style == "bars":
            width = min((x(bar_spacing) - x(0)) * 0.85, 60) / len(bars)
            shift = (bars.index(series) - len(bars) / 2) * width
            marks = [_bar(at, value, x, y, width, shift) for at, value in series.points]
        else:
            marks = _marks(series, x, y)
        style = "dots" if series.style == "area" else series.style  # filled, as in the legend
        parts.append(element("g", element("title", series.name), *marks, class_=f"{style} c{series.colour % _COLOURS}"))
    legend, height = _legend(chart)
    view_box = f"0 0 {_WIDTH} {height}"
    return element("svg", *parts, *legend, viewBox=view_box, class_="chart", role="img", aria_label=chart.title)


def _bar_spacing(bars: list[Series]) -> float:
    """Returns the distance along x from one bar to the next, or 0 without bars."""
    if not bars:
        return 0
    points = bars[0].points
    return points[1][0] - points[0][0] if len(points) > 1 else 1


def _x_ticks(chart: Chart) -> list[float]:
    xs = [x for x, _ in chart.points]
    return ticks(min(xs), max(xs), whole=chart.x_is_power or all(x == int(x) for x in xs))


def _y_ticks(chart: Chart) -> list[float]:
    """Returns ticks that span every point and whisker. Bars and areas start from zero."""
    ys = [y + side * (series.error or 0) for series in chart.series for _, y in series.points for side in (-1, 1)]
    starts_at_zero = any(series.style in ("bars", "area") for series in chart.series)
    return ticks(0 if starts_at_zero else min(ys), max(ys), whole=chart.y_is_power)


def _scale(low: float, high: float, start: float, end: float) -> _Scale:
    """Returns the linear map that takes `low` to `start` and `high` to `end`."""
    return lambda value: round(start + (value - low) / (high - low or 1) * (end - start), 1)


def _x_axis(chart: Chart, values: list[float], x: _Scale) -> list[Markup]:
    pattern = "1e{:.0f}" if chart.x_is_power else "{:.10g}"
    return [label(pattern.format(tick), x(tick), _HEIGHT - _BOTTOM + 16, "tick middle") for tick in values]


def _y_axis(chart: Chart, values: list[float], y: _Scale) -> list[Markup]:
    pattern = "1e{:.0f}" if chart.y_is_power else "{:.6g}"
    parts = []
    for tick in values:
        parts.append(element("path", d=f"M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}", class_="grid"))
        parts.append(label(pattern.format(tick), _LEFT - 6, y(tick) + 4, "tick end"))
    return parts


def _axis_titles(chart: Chart) -> list[Markup]:
    upright = f"translate(13 {(_HEIGHT - _BOTTOM) / 2}) rotate(-90)"
    return [
        label(chart.x_label, (_LEFT + _WIDTH) / 2, _HEIGHT - 8, "middle"),
        element("text", chart.y_label, transform=upright, class_="middle"),
    ]


def _bar(at: float, value: float, x: _Scale, y: _Scale, width: float, shift: float) -> Markup:
    return element(
        "rect",
        element("title", f"{at:g}: {value:.3g}"),
        x=round(x(at) + shift, 1),
        y=y(value),
        width=round(width, 1),
        height=round(y(0) - y(value), 1),
    )


def _marks(series: Series, x: _Scale, y: _Scale) -> list[Markup]:
    """Draws a series of any style but bars. A single point is a large dot with its whisker."""
    points = list(series.points)

    def outline(corners: list[Point]) -> str:
        return " ".join(f"{x(at)},{y(value)}" for at, value in corners)

    if series.style == "area":
        return [element("polygon", points=outline([*points, (points[-1][0], 0), (points[0][0], 0)]))]
    if len(points) == 1:
        at, value = points[0]
        error = series.error or 0
        whisker = element("path", d=f"M{x(at)} {y(value - error)}V{y(value + error)}")
        return [whisker, element("circle", cx=x(at), cy=y(value), r=5)]
    if series.style == "dots" and points:
        return [element("circle", cx=x(at), cy=y(value), r=3) for at, value in points]
    return [element("polyline", points=outline(points))]


def _legend(chart: Chart) -> tuple[list[Markup], int]:
    """Returns the parts of the legend, which stands below the chart, and the height of the picture with it."""
    colours = {series.name: series.colour for series in chart.series if series.style != "guide" and series.points}
    if not 1 < len(colours) <= _MOST_NAMED:
        return [], _HEIGHT
    parts = []
    left = _LEFT
    top = _HEIGHT + 12
    for name, colour in colours.items():
        width = 28 + 7 * len(name)
        if left > _LEFT and left + width > _WIDTH:  # start another line
            left = _LEFT
            top += 18
        parts.append(element("g", element("circle", cx=left + 5, cy=top - 4, r=5), class_=f"dots c{colour % _COLOURS}"))
        parts.append(label(name, left + 14, top))
        left += width
    return parts, top + 8
