"""Charts of path lengths and of gradient norms."""

import statistics
from collections.abc import Iterable, Mapping

from dl_depth.engine.figures.depth.paths import Depth
from dl_depth.features.gradients.result import GradientDepth, Gradients
from dl_depth.output.document import Chart, Histogram, Point, Series
from dl_depth.support.records import grouped

_MOST_BARS = 60


def path_lengths(depth: Depth, gradient: GradientDepth | None = None) -> Chart:
    span = {str(depth.shortest): 0.0, str(depth.nominal): 0.0}
    named = {"paths": depth.histogram, "gradient": gradient.histogram if gradient else None}
    span |= dict.fromkeys(depth.histogram or (), 0.0)
    bins = {name: Histogram(span | shares).bins(_MOST_BARS) for name, shares in named.items() if shares}
    series = [Series(name, [(x, 100 * y) for x, y in bins[name]], "bars", colour) for colour, name in enumerate(bins)]
    return Chart("Path lengths", "Weight layers on the path", "Share, %", series)


def mean_at_each_x(points: Iterable[tuple[float, float | None]]) -> list[Point]:
    by_x = grouped([(x, y) for x, y in points if y is not None], lambda point: point[0])
    return [(x, statistics.fmean(y for _, y in by_x[x])) for x in sorted(by_x)]


def norm_chart(lines: Mapping[str, Iterable[tuple[float, float | None]]], when: str = "") -> Chart:
    series = [
        Series(name, mean_at_each_x(points), colour=colour) for colour, (name, points) in enumerate(lines.items())
    ]
    caption = "The geometric mean of the layers at each depth."
    return Chart(f"Gradient norm against depth{when}", "Depth of the layer", "Gradient norm", series, True, caption)


def gradient_norms(measured: Mapping[str, Gradients]) -> Chart:
    return norm_chart({name: [(it.depth, it.log10_norm) for it in found.layers] for name, found in measured.items()})
