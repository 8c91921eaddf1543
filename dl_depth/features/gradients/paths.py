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
_ATTENTION_COUNTS = 4
_PILOT_PATHS = 16
_FEWEST_SAMPLES = 100  # with fewer, the standard error is itself too uncertain
_MORE_SAMPLES = 25  # at a time
_RESCALE_PAST = 10.0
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
    def __init__(self, passed: DetachedPass, vertices: list[Vertex], start: Gradient, progress: Progress) -> None:
        if sum(len(vertex.feeds) for vertex in vertices) > MAX_CONNECTIONS:
            raise DlDepthError(
                f"The layers have more than {MAX_CONNECTIONS:,} connections, the limit for gradients. "
                "Measure a shallower version of the model."
            )
        self._pass = passed
        self._vertices = _by_attentions(vertices)
        self._start = _PathGradient(len(self._vertices) - 1, start, 0.0, 0.0, 0)
        self._progress = progress

    def depth(self, max_paths: int, seed: int) -> GradientDepth:
        feeds = [vertex.feeds for vertex in self._vertices]
        if _count(feeds) <= max_paths:
            return self._every_path(feeds)
        random = np.random.default_rng(seed)
        gains = self._typical_gains(random)
        live = [
            [feed for feed, gain in zip(*pair, strict=True) if gain > NOTHING]
            for pair in zip(feeds, gains, strict=True)
        ]
        return self._every_path(live) if _count(live) <= max_paths else self._sampled(gains, max_paths, random)

    def _step(self, flow: _PathGradient, feeds: Sequence[int]) -> list[_PathGradient]:
        """Sends a path's gradient one layer back, to each of these vertices that gets any of it."""
        vertex = self._vertices[flow.vertex]
        length = flow.length + vertex.length
        if vertex.is_lookup:
            return [flow._replace(vertex=INPUTS, gradient={}, length=length)]
        gradient, log_scale = flow.gradient, flow.log_scale
        if abs(flow.log_norm - log_scale) > _RESCALE_PAST:
            gradient, log_scale = to_unit(gradient, flow.log_norm - log_scale), flow.log_norm
        arrived, _ = self._pass.backward(gradient, [point for feed in feeds for point in self._vertices[feed].points])
        flows = []
        for feed in feeds:
            part = {point: arrived[point] for point in self._vertices[feed].points if point in arrived}
            flows.append(_PathGradient(feed, part, log_scale, log_scale + log_norm(part.values()), length))
        return [flow for flow in flows if flow.log_norm > NOTHING]

    def _every_path(self, feeds: list[list[int]]) -> GradientDepth:
        """Depth first, so that paths share the work on what they have in common."""
        lengths, logs, pending, total = [], [], [self._start], _count(feeds)
        while pending:
            flow = pending.pop()
            if flow.vertex == INPUTS:
                lengths.append(flow.length)
                logs.append(flow.log_norm)
                self._progress("Following every path", len(logs), total)
            elif feeds[flow.vertex]:
                pending += self._step(flow, feeds[flow.vertex])
        if not logs:
            return _NO_GRADIENT
        shares = np.bincount(lengths, _normalised(np.array(logs)))
        return GradientDepth(_mean_length(shares), 0.0, True, len(logs), _histogram(shares))

    def _typical_gains(self, random: np.random.Generator) -> list[np.ndarray]:
        """For each edge, the log of how much it scales a gradient, measured on a random mix of all that reach it."""
        gains = [np.full(len(vertex.feeds), NOTHING) for vertex in self._vertices]
        sums = [ScaledSums() for _ in range(_ATTENTION_COUNTS)]
        sums[0].add(self._start.gradient, 0.0)
        for number in range(self._start.vertex, INPUTS, -1):
            self._progress("Sizing up the layers", self._start.vertex - number, self._start.vertex)
            feeds = self._vertices[number].feeds
            gradient, log = sums[self._vertices[number].attentions].take(self._vertices[number].points)
            flows = self._step(_PathGradient(number, gradient, log, log, 0), feeds) if gradient and feeds else []
            gains[number][np.searchsorted(feeds, [flow.vertex for flow in flows])] = [f.log_norm - log for f in flows]
            # Random factors keep paths from cancelling, or from reinforcing one another.
            factors = random.uniform(0.5, 1.5, len(flows)) * random.choice([-1, 1], len(flows))
            for flow, factor in zip(flows, factors.tolist(), strict=True):
                if flow.vertex != INPUTS:
                    sums[self._vertices[flow.vertex].attentions].add(flow.gradient, flow.log_scale, factor)
        return gains

    def _walks(self, proposal: "_Proposal", count: int, random: np.random.Generator) -> list[_Walk]:
        """Draws paths, and follows them together for as long as they agree."""
        walks = [proposal.draw(random) for _ in range(count)]
        pending, done = [(self._start, walks)], 0
        while pending:
            before, together = pending.pop()
            number, feeds = before.vertex, self._vertices[before.vertex].feeds
            parting = grouped(together, lambda walk, number=number: walk.choices[number])  # type: ignore[misc]
            flows = {flow.vertex: flow for flow in self._step(before, [feeds[choice] for choice in parting])}
            for choice, own in parting.items():
                flow = flows.get(feeds[choice])
                for walk in own:
                    walk.errors[number] = (
                        flow.log_norm - before.log_norm - proposal.gains[number][choice] if flow else NOTHING
                    )
                if flow and flow.vertex != INPUTS:
                    pending.append((flow, own))
                else:
                    self._progress("Sampling paths", done := done + len(own), count)
        return walks

    def _sampled(self, gains: list[np.ndarray], budget: int, random: np.random.Generator) -> GradientDepth:
        pilot = self._walks(_Proposal(self._vertices, gains), _PILOT_PATHS, random)
        proposal = _Proposal(self._vertices, _corrected(gains, [walk.errors for walk in pilot]))
        shares = proposal.shares_by_length()
        proposed = _mean_length(shares)
        lengths: list[int] = []
        logs: list[float] = []
        value, error = proposed, math.inf
        walks: list[_Walk] = []
        while len(logs) < _FEWEST_SAMPLES or (len(logs) < budget and error >= TARGET_ERROR * value):
            walks = walks or self._walks(proposal, _MORE_SAMPLES if logs else _FEWEST_SAMPLES, random)
            length, _, errors = walks.pop(0)
            lengths.append(length)
            logs.append(sum(errors.values()))
            if len(logs) >= _FEWEST_SAMPLES and sum(log > NOTHING for log in logs) > 1:
                value, error = _estimate(proposed, np.array(lengths), _normalised(np.array(logs)))
        if not math.isfinite(error):
            return GradientDepth(None, None, False, len(logs))
        possible = np.flatnonzero(shares)
        value = float(np.clip(value, possible[0], possible[-1]))
        return GradientDepth(value, error, False, len(logs), _histogram(_tilted(shares, value)))


class _Proposal:
    """The proposal for importance sampling: a path's gradient norm is taken to be the product of its edges' gains."""

    def __init__(self, vertices: list[Vertex], gains: list[np.ndarray]) -> None:
        self.vertices, self.gains = vertices, gains
        self.chances = [np.zeros(0)] * len(vertices)
        log_totals = np.full(len(vertices), NOTHING)
        log_totals[INPUTS] = 0
        for number, vertex in enumerate(vertices):
            logs = gains[number] + log_totals[vertex.feeds]
            if np.any(logs > NOTHING):
                log_totals[number], self.chances[number] = np.logaddexp.reduce(logs), _normalised(logs)

    def draw(self, random: np.random.Generator) -> _Walk:
        number, length, choices = len(self.vertices) - 1, 0, {}
        while number != INPUTS:
            vertex = self.vertices[number]
            choices[number] = int(self.chances[number].cumsum()[:-1].searchsorted(random.random(), "right"))
            number, length = vertex.feeds[choices[number]], length + vertex.length
        return _Walk(length, choices, {})

    def shares_by_length(self) -> np.ndarray:
        shares = np.zeros((len(self.vertices), 1 + sum(vertex.length for vertex in self.vertices)))
        shares[INPUTS, 0] = 1
        for number, vertex in enumerate(self.vertices):
            if self.chances[number].size:
                shares[number] = np.roll(self.chances[number] @ shares[vertex.feeds], vertex.length)
        return shares[-1]


def _by_attentions(vertices: list[Vertex]) -> list[Vertex]:
    """The same paths, through a copy of each vertex for each count of attentions crossed so far.

    Attention averages over tokens, so it passes far more of a gradient that an earlier one has already averaged.
    """
    if not any(vertex.is_attended for vertex in vertices):
        return vertices

    def copy_of(vertex: Vertex, attentions: int) -> Vertex:
        counts = {feed: min(attentions + vertices[feed].is_attended, _ATTENTION_COUNTS - 1) for feed in vertex.feeds}
        feeds = [feed and 1 + (feed - 1) * _ATTENTION_COUNTS + counts[feed] for feed in vertex.feeds]
        return vertex._replace(feeds=feeds, attentions=attentions)

    layers = [copy_of(vertex, attentions) for vertex in vertices[1:-1] for attentions in range(_ATTENTION_COUNTS)]
    return [vertices[INPUTS], *layers, copy_of(vertices[-1], 0)]


def _count(feeds: list[list[int]]) -> int:
    counts = [1]
    for producers in feeds[1:]:
        counts.append(sum(counts[producer] for producer in producers))
    return counts[-1]


def _corrected(gains: list[np.ndarray], pilot: list[dict[int, float]]) -> list[np.ndarray]:
    """Corrects each layer's estimated log-gain by its mean error in the pilot samples, less so if they were few."""
    seen = ([walk[number] for walk in pilot if walk.get(number, NOTHING) > NOTHING] for number in range(len(gains)))
    return [gain + sum(errors) / (len(errors) + 1) for gain, errors in zip(gains, seen, strict=True)]


def _estimate(proposed: float, lengths: np.ndarray, ratios: np.ndarray) -> tuple[float, float]:
    """With r the true norm over the proposed one, the mean is the proposal's plus Cov(r, length) / Mean(r).

    So only the proposal's error is sampled. The standard error is the jackknife's.
    """

    def shift(count: int, ratio_sum: np.ndarray, length_sum: np.ndarray, product_sum: np.ndarray) -> np.ndarray:
        return (product_sum / ratio_sum - length_sum / count) * count / (count - 1)

    count, terms = len(lengths), (ratios, lengths, ratios * lengths)
    if ratios.max() > 1 - 1e-9:
        return proposed, math.inf  # one path outweighs the rest, so nothing is known of the spread
    without_each = shift(count - 1, *(term.sum() - term for term in terms))
    value = proposed + shift(count, *(term.sum() for term in terms))
    return float(value), float(without_each.std() * math.sqrt(count - 1))


def _tilted(shares: np.ndarray, mean: float) -> np.ndarray:
    """Exponential tilting: the distribution nearest to these shares that has this mean."""
    with np.errstate(divide="ignore"):
        logs = np.log(shares)
    low, high = -50.0, 50.0
    for _ in range(60):
        slope = (low + high) / 2
        tilted = _normalised(logs + slope * np.arange(len(logs)))
        low, high = (slope, high) if _mean_length(tilted) < mean else (low, slope)
    return tilted


def _normalised(logs: np.ndarray) -> np.ndarray:
    weights = np.exp(logs - logs.max())
    return np.asarray(weights / weights.sum())


def _mean_length(shares: np.ndarray) -> float:
    return float(shares @ np.arange(len(shares)))


def _histogram(shares: np.ndarray) -> dict[str, float]:
    return {str(length): float(f"{share:.6g}") for length, share in enumerate(shares.tolist()) if share > 1e-12}
