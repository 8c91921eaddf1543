"""Draws a result's charts into a PNG, SVG or PDF file, through matplotlib."""

import io
import math
import textwrap
import warnings
from pathlib import Path
from typing import Any

from dl_depth.output.document import WRITER, Chart, Series, printable
from dl_depth.support.errors import DlDepthError, import_extra

_KINDS = ("png", "svg", "pdf")
_MOST_NAMED = 16  # series in a legend
_COLOURS = 10  # in matplotlib's cycle
_MARKERS = "os^D"  # which tell single points apart once the colours repeat


def check_plot_file(path: Path) -> None:
    """Refuses a file that cannot be drawn, so that no work is done for it."""
    if path.suffix.lower()[1:] not in _KINDS:
        raise DlDepthError(f"Cannot draw {path}: its name must end in .png, .svg or .pdf.")
    import_extra("matplotlib", "plot")


def draw_plot(charts: list[Chart], path: Path) -> bytes:
    """Returns the charts as an image, in the format that the suffix of `path` names."""
    import matplotlib
    from matplotlib.figure import Figure

    if not charts:
        raise DlDepthError(f"There is nothing to draw in {path}: no row has both of the figures that a chart needs.")
    columns = 2 if len(charts) == 4 else min(len(charts), 3)
    rows = math.ceil(len(charts) / columns)
    buffer = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a name's letters may be missing from the font
        figure = Figure(figsize=(5.2 * columns, 3.9 * rows), layout="constrained")
        for number, chart in enumerate(charts, 1):
            _draw_chart(figure.add_subplot(rows, columns, number), chart)
        figure.savefig(buffer, format=path.suffix.lower()[1:], dpi=130, metadata={"Creator": WRITER})
    return buffer.getvalue()


def _draw_chart(axes: Any, chart: Chart) -> None:
    bars = [series for series in chart.series if series.style == "bars"]
    legend: dict[str, Any] = {}
    for series in chart.series:
        if series.points:
            drawn = _draw_series(axes, series, bars)
            legend.setdefault(printable(series.name), drawn)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.set_title("\n".join([chart.title, *textwrap.wrap(chart.caption or "", 60)]), fontsize=10)
    axes.grid(alpha=0.3)
    _set_ticks(axes, chart)
    if len(legend) <= _MOST_NAMED:
        axes.legend(legend.values(), legend.keys(), fontsize=8)


def _draw_series(axes: Any, series: Series, bars: list[Series]) -> Any:
    """Draws one series, and returns its handle for the legend. `bars` are all that stand side by side."""
    xs, ys = zip(*series.points, strict=True)
    colour = f"C{series.colour % _COLOURS}"
    if series.style == "bars":
        spacing = xs[1] - xs[0] if len(xs) > 1 else 1
        width = 0.85 * spacing / len(bars)
        shift = (bars.index(series) - (len(bars) - 1) / 2) * width
        return axes.bar([x + shift for x in xs], ys, width, color=colour)
    if series.style == "area":
        return axes.fill_between(xs, ys, color=colour, linewidth=0)
    if series.style == "guide":
        return axes.plot(xs, ys, ":", color="grey")[0]
    if len(xs) == 1:
        marker = _MARKERS[series.colour // _COLOURS % len(_MARKERS)]
        return axes.errorbar(xs, ys, series.error, fmt=marker, color=colour, capsize=3)
    return axes.plot(xs, ys, "." if series.style == "dots" else "-", color=colour)[0]


def _set_ticks(axes: Any, chart: Chart) -> None:
    """Puts ticks on whole numbers where the values are whole, and writes those of logarithms as powers of ten."""
    from matplotlib.ticker import MaxNLocator

    def show_as_powers(axis: Any) -> None:
        axis.set_major_locator(MaxNLocator(integer=True))
        axis.set_major_formatter(lambda power, _: f"1e{power:.0f}")

    if all(x == int(x) for x, _ in chart.points):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if chart.x_is_power:
        show_as_powers(axes.xaxis)
    if chart.y_is_power:
        show_as_powers(axes.yaxis)
        powers = [y for _, y in chart.points]
        axes.set_ylim(math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1)
