"""The gradient-weighted depth: over every path when they are few, and otherwise by importance sampling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dl_depth.features.gradients.detaching import INPUTS, DetachedPass, Gradient, Vertex
from dl_depth.features.gradients.result import GradientDepth
from dl_depth.features.gradients.scaling import NOTHING, ScaledSums, log_norm, to_unit
from dl_depth.support.errors import DlDepthError
from dl_depth.support.progress import Progress
from dl_depth.support.records import grouped

TARGET_ERROR = 0.01
MAX_CONNECTIONS = 2_000_000
_ATTENTION_COUNTS = 4  # a gradient has crossed 0, 1, 2, or 3 and more attentions
_PILOT_PATHS = 16
_FEWEST_SAMPLES = 100  # with fewer, the standard error is itself too uncertain
_MORE_SAMPLES = 25  # at a time
_RESCALE_PAST = 10.0  # the log norm, either way, at which a gradient is brought back to a unit vector
_NO_GRADIENT = GradientDepth(None, None, True, 0)


class _PathGradient(NamedTuple):
    """One path's gradient on its way: the true one is `gradient` times exp(`log_scale`)."""

    vertex: int
    gradient: Gradient
    log_scale: float
    log_norm: float  # of the true one
    length: int


class _Walk(NamedTuple):
    """A path that was drawn. By vertex: which feed it takes, and the log of the true gain over the proposed one."""

    length: int
    choices: dict[int, int]
    errors: dict[int, float]


class PathGradients:
    """Sends the loss's gradient down single paths, to weight each path's length by the gradient that it carries."""

    def __init__(
        self, detached_pass: DetachedPass, vertices: list[Vertex], start: Gradient, progress: Progress
    ) -> None:
        if sum(len(vertex.feeds) for vertex in vertices) > MAX_CONNECTIONS:
            raise DlDepthError(
                f"The layers have more than {MAX_CONNECTIONS:,} connections, the limit for gradients. "
                "Measure a shallower version of the model."
            )
        self._pass = detached_pass
        self._vertices = _split_by_attentions(vertices)
        self._start = _PathGradient(len(self._vertices) - 1, start, 0.0, 0.0, 0)
        self._progress = progress

    def depth(self, max_paths: int, seed: int) -> GradientDepth:
        """Returns the exact depth if at most `max_paths` paths carry any gradient, and otherwise an estimate."""
        feeds = [vertex.feeds for vertex in self._vertices]
        if _count_paths(feeds) <= max_paths:
            return self._exact_depth(feeds)
        random = np.random.default_rng(seed)
        gains = self._typical_gains(random)
        live_feeds = [
            [feed for feed, gain in zip(vertex_feeds, vertex_gains, strict=True) if gain > NOTHING]
            for vertex_feeds, vertex_gains in zip(feeds, gains, strict=True)
        ]
        if _count_paths(live_feeds) <= max_paths:
            return self._exact_depth(live_feeds)
        return self._sampled_depth(gains, max_paths, random)

    def _send_back(self, path: _PathGradient, feeds: Sequence[int]) -> list[_PathGradient]:
        """Sends a path's gradient one layer back, to each of these vertices that gets any of it."""
        vertex = self._vertices[path.vertex]
        length = path.length + vertex.length
        if vertex.is_lookup:
            return [path._replace(vertex=INPUTS, gradient={}, length=length)]
        gradient, log_scale = path.gradient, path.log_scale
        if abs(path.log_norm - log_scale) > _RESCALE_PAST:
            gradient = to_unit(gradient, path.log_norm - log_scale)
            log_scale = path.log_norm
        arrived, _ = self._pass.backward(gradient, [point for feed in feeds for point in self._vertices[feed].points])
        paths = []
        for feed in feeds:
            part = {point: arrived[point] for point in self._vertices[feed].points if point in arrived}
            paths.append(_PathGradient(feed, part, log_scale, log_scale + log_norm(part.values()), length))
        return [path for path in paths if path.log_norm > NOTHING]

    def _exact_depth(self, feeds: list[list[int]]) -> GradientDepth:
        """Returns the depth over every path through these feeds.

        They are followed depth first, so that they share the work on what they have in common.
        """
        lengths, logs = [], []
        total = _count_paths(feeds)
        pending = [self._start]
        while pending:
            path = pending.pop()
            if path.vertex == INPUTS:
                lengths.append(path.length)
                logs.append(path.log_norm)
                self._progress("Following every path", len(logs), total)
            elif feeds[path.vertex]:
                pending += self._send_back(path, feeds[path.vertex])
        if not logs:
            return _NO_GRADIENT
        shares = np.bincount(lengths, _softmax(np.array(logs)))
        return GradientDepth(_mean_length(shares), 0.0, True, len(logs), _histogram(shares))

    def _typical_gains(self, random: np.random.Generator) -> list[np.ndarray]:
        """Returns, by vertex and feed, the log of how much that edge scales a gradient.

        Each is measured once, on a random mix of all the gradients that reach it.
        """
        gains = [np.full(len(vertex.feeds), NOTHING) for vertex in self._vertices]
        sums = [ScaledSums() for _ in range(_ATTENTION_COUNTS)]
        sums[0].add(self._start.gradient, 0.0)
        for number in range(self._start.vertex, INPUTS, -1):
            self._progress("Sizing up the layers", self._start.vertex - number, self._start.vertex)
            vertex = self._vertices[number]
            gradient, log = sums[vertex.attentions].take(vertex.points)
            if not gradient or not vertex.feeds:
                continue
            paths = self._send_back(_PathGradient(number, gradient, log, log, 0), vertex.feeds)
            reached = np.searchsorted(vertex.feeds, [path.vertex for path in paths])
            gains[number][reached] = [path.log_norm - log for path in paths]
            # Random factors keep paths from cancelling, or from reinforcing one another.
            factors = random.uniform(0.5, 1.5, len(paths)) * random.choice([-1, 1], len(paths))
            for path, factor in zip(paths, factors.tolist(), strict=True):
                if path.vertex != INPUTS:
                    sums[self._vertices[path.vertex].attentions].add(path.gradient, path.log_scale, factor)
        return gains

    def _draw_and_follow(self, proposal: "_Proposal", count: int, random: np.random.Generator) -> list[_Walk]:
        """Draws paths, and returns them with their errors. They are followed together for as long as they agree."""
        walks = [proposal.draw(random) for _ in range(count)]
        pending = [(self._start, walks)]
        done = 0
        while pending:
            before, together = pending.pop()
            number = before.vertex
            feeds = self._vertices[number].feeds
            by_choice = grouped(together, lambda walk, number=number: walk.choices[number])  # type: ignore[misc]
            arrived = {path.vertex: path for path in self._send_back(before, [feeds[choice] for choice in by_choice])}
            for choice, alike in by_choice.items():
                after = arrived.get(feeds[choice])
                error = after.log_norm - before.log_norm - proposal.gains[number][choice] if after else NOTHING
                for walk in alike:
                    walk.errors[number] = error
                if after and after.vertex != INPUTS:
                    pending.append((after, alike))
                else:
                    done += len(alike)
                    self._progress("Sampling paths", done, count)
        return walks

    def _sampled_depth(self, gains: list[np.ndarray], budget: int, random: np.random.Generator) -> GradientDepth:
        """Returns the depth by importance sampling, which stops at the target error or the budget of paths."""
        pilot = self._draw_and_follow(_Proposal(self._vertices, gains), _PILOT_PATHS, random)
        proposal = _Proposal(self._vertices, _corrected_gains(gains, [walk.errors for walk in pilot]))
        shares = proposal.shares_by_length()
        proposed = _mean_length(shares)
        lengths: list[int] = []
        logs: list[float] = []
        value, error = proposed, math.inf
        walks: list[_Walk] = []
        while len(logs) < _FEWEST_SAMPLES or (len(logs) < budget and error >= TARGET_ERROR * value):
            if not walks:
                walks = self._draw_and_follow(proposal, _MORE_SAMPLES if logs else _FEWEST_SAMPLES, random)
            length, _, errors = walks.pop(0)
            lengths.append(length)
            logs.append(sum(errors.values()))
            if len(logs) >= _FEWEST_SAMPLES and sum(log > NOTHING for log in logs) > 1:
                value, error = _estimate_mean(proposed, np.array(lengths), _softmax(np.array(logs)))
        if not math.isfinite(error):
            return GradientDepth(None, None, False, len(logs))
        possible = np.flatnonzero(shares)
        value = float(np.clip(value, possible[0], possible[-1]))
        return GradientDepth(value, error, False, len(logs), _histogram(_tilted(shares, value)))


class _Proposal:
    """The proposal for importance sampling: a path's gradient norm is taken to be the product of its edges' gains."""

    def __init__(self, vertices: list[Vertex], gains: list[np.ndarray]) -> None:
        self.vertices = vertices
        self.gains = gains
        self.chances = [np.zeros(0)] * len(vertices)  # by vertex, of taking each of its feeds
        log_totals = np.full(len(vertices), NOTHING)  # by vertex, of the norms of all paths from it to the inputs
        log_totals[INPUTS] = 0
        for number, vertex in enumerate(vertices):
            logs = gains[number] + log_totals[vertex.feeds]
            if np.any(logs > NOTHING):
                log_totals[number] = np.logaddexp.reduce(logs)
                self.chances[number] = _softmax(logs)

    def draw(self, random: np.random.Generator) -> _Walk:
        """Returns a path from the loss to the inputs, with a chance in proportion to its proposed norm."""
        number = len(self.vertices) - 1
        length = 0
        choices = {}
        while number != INPUTS:
            vertex = self.vertices[number]
            choices[number] = int(self.chances[number].cumsum()[:-1].searchsorted(random.random(), "right"))
            length += vertex.length
            number = vertex.feeds[choices[number]]
        return _Walk(length, choices, {})

    def shares_by_length(self) -> np.ndarray:
        """Returns the chance that a drawn path has each length, exactly, by dynamic programming."""
        shares = np.zeros((len(self.vertices), 1 + sum(vertex.length for vertex in self.vertices)))
        shares[INPUTS, 0] = 1
        for number, vertex in enumerate(self.vertices):
            if self.chances[number].size:
                shares[number] = np.roll(self.chances[number] @ shares[vertex.feeds], vertex.length)
        return shares[-1]


def _split_by_attentions(vertices: list[Vertex]) -> list[Vertex]:
    """Returns a graph with the same paths, through a copy of each vertex for each count of attentions crossed so far.

    Attention averages over tokens, so it passes far more of a gradient that an earlier one has already averaged.
    """
    if not any(vertex.is_attended for vertex in vertices):
        return vertices

    def number_of_copy(feed: int, attentions: int) -> int:
        if feed == INPUTS:
            return INPUTS
        crossed = min(attentions + vertices[feed].is_attended, _ATTENTION_COUNTS - 1)
        return 1 + (feed - 1) * _ATTENTION_COUNTS + crossed

    def copy_of(vertex: Vertex, attentions: int) -> Vertex:
        feeds = [number_of_copy(feed, attentions) for feed in vertex.feeds]
        return vertex._replace(feeds=feeds, attentions=attentions)

    layers = [copy_of(vertex, attentions) for vertex in vertices[1:-1] for attentions in range(_ATTENTION_COUNTS)]
    return [vertices[INPUTS], *layers, copy_of(vertices[-1], 0)]


def _count_paths(feeds: list[list[int]]) -> int:
    """Returns the number of paths from the first vertex to the last, given the feeds of each."""
    counts = [1]
    for producers in feeds[1:]:
        counts.append(sum(counts[producer] for producer in producers))
    return counts[-1]


def _corrected_gains(gains: list[np.ndarray], pilot: list[dict[int, float]]) -> list[np.ndarray]:
    """Returns each layer's log-gains, moved by their mean error in the pilot samples, less so if those were few."""
    corrected = []
    for number, gain in enumerate(gains):
        errors = [walk[number] for walk in pilot if walk.get(number, NOTHING) > NOTHING]
        corrected.append(gain + sum(errors) / (len(errors) + 1))
    return corrected


def _estimate_mean(proposed: float, lengths: np.ndarray, ratios: np.ndarray) -> tuple[float, float]:
    """Returns the mean length of a path, and its standard error by the jackknife.

    With r the true norm over the proposed one, the mean is the proposal's plus Cov(r, length) / Mean(r). So only the
    proposal's error is sampled.
    """

    def shift(count: int, ratio_sum: np.ndarray, length_sum: np.ndarray, product_sum: np.ndarray) -> np.ndarray:
        return (product_sum / ratio_sum - length_sum / count) * count / (count - 1)

    count = len(lengths)
    terms = (ratios, lengths, ratios * lengths)
    if ratios.max() > 1 - 1e-9:
        return proposed, math.inf  # one path outweighs the rest, so nothing is known of the spread
    without_each = shift(count - 1, *(term.sum() - term for term in terms))
    value = proposed + shift(count, *(term.sum() for term in terms))
    return float(value), float(without_each.std() * math.sqrt(count - 1))


def _tilted(shares: np.ndarray, mean: float) -> np.ndarray:
    """Returns the distribution with this mean that is nearest to these shares, by exponential tilting."""
    with np.errstate(divide="ignore"):
        logs = np.log(shares)
    low, high = -50.0, 50.0
    for _ in range(60):
        slope = (low + high) / 2
        tilted = _softmax(logs + slope * np.arange(len(logs)))
        if _mean_length(tilted) < mean:
            low = slope
        else:
            high = slope
    return tilted


def _softmax(logs: np.ndarray) -> np.ndarray:
    weights = np.exp(logs - logs.max())
    return np.asarray(weights / weights.sum())


def _mean_length(shares: np.ndarray) -> float:
    return float(shares @ np.arange(len(shares)))


def _histogram(shares: np.ndarray) -> dict[str, float]:
    """Returns the shares by length as JSON has them: rounded, and without those that are next to nothing."""
    return {str(length): float(f"{share:.6g}") for length, share in enumerate(shares.tolist()) if share > 1e-12}
