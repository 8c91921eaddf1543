"""Charts of path lengths and of gradient norms."""

import statistics
from collections.abc import Iterable, Mapping

from dl_depth.engine.figures.depth.paths import Depth
from dl_depth.features.gradients.result import GradientDepth, Gradients
from dl_depth.output.document import Chart, Histogram, Point, Series
from dl_depth.support.records import grouped

_MOST_BARS = 60


def path_lengths(depth: Depth, gradient: GradientDepth | None = None) -> Chart:
    """Returns a chart of the share of the paths that has each length, beside that of the gradient if it is given."""
    histograms = {"paths": depth.histogram, "gradient": gradient.histogram if gradient else None}
    # Both histograms get the same lengths, and so the same bins.
    zeros = dict.fromkeys([str(depth.shortest), str(depth.nominal), *(depth.histogram or ())], 0.0)
    series: list[Series] = []
    for name, shares in histograms.items():
        if shares:
            bins = Histogram(zeros | shares).bins(_MOST_BARS)
            series.append(Series(name, [(length, 100 * share) for length, share in bins], "bars", len(series)))
    return Chart("Path lengths", "Weight layers on the path", "Share, %", series)


def mean_at_each_x(points: Iterable[tuple[float, float | None]]) -> list[Point]:
    """Returns one point for each x, in order, with the mean of its ys that are not None."""
    by_x = grouped([(x, y) for x, y in points if y is not None], lambda point: point[0])
    return [(x, statistics.fmean(y for _, y in by_x[x])) for x in sorted(by_x)]


def norm_chart(lines: Mapping[str, Iterable[tuple[float, float | None]]], when: str = "") -> Chart:
    """Returns a chart with these lines of (depth, log10 of the norm). `when` ends its title."""
    series = [
        Series(name, mean_at_each_x(points), colour=colour) for colour, (name, points) in enumerate(lines.items())
    ]
    caption = "The geometric mean of the layers at each depth."
    return Chart(f"Gradient norm against depth{when}", "Depth of the layer", "Gradient norm", series, True, caption)


def gradient_norms(measured: Mapping[str, Gradients]) -> Chart:
    """Returns a chart of the gradient's norm against depth, with a line for each model."""
    return norm_chart(
        {name: [(layer.depth, layer.log10_norm) for layer in found.layers] for name, found in measured.items()}
    )
