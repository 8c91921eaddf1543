"""The gradient-weighted depth: over every path when they are few, and otherwise by importance sampling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dl_depth.errors import DlDepthError
from dl_depth.measurements import GradientDepth
from dl_depth.progress import Progress
from dl_depth.training.cuts import INPUTS, CutPass, Signal, Station
from dl_depth.training.scaling import NOTHING, Arrivals, log_norm, to_unit

TARGET_ERROR = 0.01
MAX_CONNECTIONS = 2_000_000
_HISTORIES = 4
_PILOT_PATHS = 16
_FEWEST_SAMPLES = 100  # with fewer, the standard error is itself too uncertain
_RESCALE_PAST = 10.0
_NO_GRADIENT = GradientDepth(None, None, True, 0)


class _Flow(NamedTuple):
    """One path's gradient on its way: the true one is `signal` times exp(`log_scale`)."""

    station: int
    signal: Signal
    log_scale: float
    log_norm: float  # of the true one
    length: int


class PathGradients:
    def __init__(self, passed: CutPass, stations: list[Station], start: Signal, progress: Progress) -> None:
        if sum(len(station.feeds) for station in stations) > MAX_CONNECTIONS:
            raise DlDepthError(
                f"The layers have more than {MAX_CONNECTIONS:,} connections, the limit for gradients. "
                "Measure a shallower version of the model."
            )
        self._pass = passed
        self._stations = _by_history(stations)
        self._start = _Flow(len(self._stations) - 1, start, 0.0, 0.0, 0)
        self._progress = progress

    def depth(self, max_paths: int, seed: int) -> GradientDepth:
        feeds = [station.feeds for station in self._stations]
        if _count(feeds) <= max_paths:
            return self._every_path(feeds)
        random = np.random.default_rng(seed)
        gains = self._typical_gains(random)
        live = [
            [feed for feed, gain in zip(*pair, strict=True) if gain > NOTHING]
            for pair in zip(feeds, gains, strict=True)
        ]
        return self._every_path(live) if _count(live) <= max_paths else self._sampled(gains, max_paths, random)

    def _step(self, flow: _Flow, feeds: Sequence[int]) -> list[_Flow]:
        """The gradient that goes from this station straight to each of these, where any does."""
        station = self._stations[flow.station]
        length = flow.length + station.length
        if station.is_lookup:
            return [flow._replace(station=INPUTS, signal={}, length=length)]
        signal, log_scale = flow.signal, flow.log_scale
        if abs(flow.log_norm - log_scale) > _RESCALE_PAST:
            signal, log_scale = to_unit(signal, flow.log_norm - log_scale), flow.log_norm
        arrived, _ = self._pass.pull(signal, [port for feed in feeds for port in self._stations[feed].ports])
        flows = []
        for feed in feeds:
            part = {port: arrived[port] for port in self._stations[feed].ports if port in arrived}
            flows.append(_Flow(feed, part, log_scale, log_scale + log_norm(part.values()), length))
        return [flow for flow in flows if flow.log_norm > NOTHING]

    def _every_path(self, feeds: list[list[int]]) -> GradientDepth:
        """Depth first, so that paths share the work on what they have in common."""
        lengths, logs, pending, total = [], [], [self._start], _count(feeds)
        while pending:
            flow = pending.pop()
            if flow.station == INPUTS:
                lengths.append(flow.length)
                logs.append(flow.log_norm)
                self._progress("Following every path", len(logs), total)
            elif feeds[flow.station]:
                pending += self._step(flow, feeds[flow.station])
        if not logs:
            return _NO_GRADIENT
        shares = np.bincount(lengths, _normalised(np.array(logs)))
        return GradientDepth(_mean_length(shares), 0.0, True, len(logs), _histogram(shares))

    def _typical_gains(self, random: np.random.Generator) -> list[np.ndarray]:
        """For each connection, the log of how much it scales a gradient: a random mix of all that reach it."""
        gains = [np.full(len(station.feeds), NOTHING) for station in self._stations]
        arrivals = [Arrivals() for _ in range(_HISTORIES)]
        arrivals[0].add(self._start.signal, 0.0)
        for number in range(self._start.station, INPUTS, -1):
            self._progress("Sizing up the layers", self._start.station - number, self._start.station)
            feeds = self._stations[number].feeds
            signal, log = arrivals[self._stations[number].history].take(self._stations[number].ports)
            flows = self._step(_Flow(number, signal, log, log, 0), feeds) if signal and feeds else []
            gains[number][np.searchsorted(feeds, [flow.station for flow in flows])] = [f.log_norm - log for f in flows]
            # Random factors keep paths from cancelling, or from reinforcing one another.
            factors = random.uniform(0.5, 1.5, len(flows)) * random.choice([-1, 1], len(flows))
            for flow, factor in zip(flows, factors.tolist(), strict=True):
                if flow.station != INPUTS:
                    arrivals[self._stations[flow.station].history].add(flow.signal, flow.log_scale, factor)
        return gains

    def _walk(self, guess: "_Guess", random: np.random.Generator) -> tuple[int, dict[int, float]]:
        """Draws a path. Returns its length, and at each station the log of the true gain over the guessed one."""
        flow: _Flow | None = self._start
        surprises = {}
        number, length = self._start.station, 0
        while number != INPUTS:
            station = self._stations[number]
            choice = random.choice(len(station.feeds), p=guess.chances[number])
            if flow:
                before, flow = flow, next(iter(self._step(flow, [station.feeds[choice]])), None)
                surprises[number] = flow.log_norm - before.log_norm - guess.gains[number][choice] if flow else NOTHING
            number, length = station.feeds[choice], length + station.length
        return length, surprises

    def _sampled(self, gains: list[np.ndarray], budget: int, random: np.random.Generator) -> GradientDepth:
        guess = _Guess(self._stations, gains)
        pilot = [self._walk(guess, random)[1] for _ in range(_PILOT_PATHS)]
        guess = _Guess(self._stations, _corrected(gains, pilot))
        shares = guess.shares_by_length()
        guessed = _mean_length(shares)
        lengths: list[int] = []
        logs: list[float] = []
        value, error = guessed, math.inf
        while len(logs) < _FEWEST_SAMPLES or (len(logs) < budget and error >= TARGET_ERROR * value):
            length, surprises = self._walk(guess, random)
            lengths.append(length)
            logs.append(sum(surprises.values()))
            if len(logs) >= _FEWEST_SAMPLES and sum(log > NOTHING for log in logs) > 1:
                value, error = _estimate(guessed, np.array(lengths), _normalised(np.array(logs)))
            needed = len(logs) * (error / (TARGET_ERROR * value)) ** 2 if math.isfinite(error) and value else 0
            self._progress("Sampling paths", len(logs), max(_FEWEST_SAMPLES, len(logs), min(needed, budget)))
        if not math.isfinite(error):
            return GradientDepth(None, None, False, len(logs))
        possible = np.flatnonzero(shares)
        value = float(np.clip(value, possible[0], possible[-1]))
        return GradientDepth(value, error, False, len(logs), _histogram(_tilted(shares, value)))


class _Guess:
    """Takes a path's gradient norm to be the product of its connections' gains. Sums over such paths are exact."""

    def __init__(self, stations: list[Station], gains: list[np.ndarray]) -> None:
        self.stations, self.gains = stations, gains
        self.chances = [np.zeros(0)] * len(stations)
        log_totals = np.full(len(stations), NOTHING)
        log_totals[INPUTS] = 0
        for number, station in enumerate(stations):
            logs = gains[number] + log_totals[station.feeds]
            if np.any(logs > NOTHING):
                log_totals[number], self.chances[number] = np.logaddexp.reduce(logs), _normalised(logs)

    def shares_by_length(self) -> np.ndarray:
        shares = np.zeros((len(self.stations), 1 + sum(station.length for station in self.stations)))
        shares[INPUTS, 0] = 1
        for number, station in enumerate(self.stations):
            if self.chances[number].size:
                shares[number] = np.roll(self.chances[number] @ shares[station.feeds], station.length)
        return shares[-1]


def _by_history(stations: list[Station]) -> list[Station]:
    """The same paths, through a copy of each station for each count of attentions crossed so far.

    Attention averages over tokens, so it passes far more of a gradient that an earlier one has already averaged.
    """
    if not any(station.is_attended for station in stations):
        return stations

    def copy_of(station: Station, history: int) -> Station:
        feeds = [
            feed and 1 + (feed - 1) * _HISTORIES + min(history + stations[feed].is_attended, _HISTORIES - 1)
            for feed in station.feeds
        ]
        return station._replace(feeds=feeds, history=history)

    layers = [copy_of(station, history) for station in stations[1:-1] for history in range(_HISTORIES)]
    return [stations[INPUTS], *layers, copy_of(stations[-1], 0)]


def _count(feeds: list[list[int]]) -> int:
    counts = [1]
    for sources in feeds[1:]:
        counts.append(sum(counts[source] for source in sources))
    return counts[-1]


def _corrected(gains: list[np.ndarray], pilot: list[dict[int, float]]) -> list[np.ndarray]:
    """Shifts each station's gains by its mean surprise, drawn towards none where the paths through it were few."""
    seen = ([walk[number] for walk in pilot if walk.get(number, NOTHING) > NOTHING] for number in range(len(gains)))
    return [gain + sum(surprises) / (len(surprises) + 1) for gain, surprises in zip(gains, seen, strict=True)]


def _estimate(guessed: float, lengths: np.ndarray, ratios: np.ndarray) -> tuple[float, float]:
    """With r the true norm over the guessed one, the mean is the guess's plus Cov(r, length) / Mean(r).

    So only the guess's error is sampled. The standard error is the jackknife's.
    """

    def shift(count: int, ratio_sum: np.ndarray, length_sum: np.ndarray, product_sum: np.ndarray) -> np.ndarray:
        return (product_sum / ratio_sum - length_sum / count) * count / (count - 1)

    count, terms = len(lengths), (ratios, lengths, ratios * lengths)
    if ratios.max() > 1 - 1e-9:
        return guessed, math.inf  # one path outweighs the rest, so nothing is known of the spread
    without_each = shift(count - 1, *(term.sum() - term for term in terms))
    value = guessed + shift(count, *(term.sum() for term in terms))
    return float(value), float(without_each.std() * math.sqrt(count - 1))


def _tilted(shares: np.ndarray, mean: float) -> np.ndarray:
    """The distribution nearest to the guess's that has this mean."""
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
