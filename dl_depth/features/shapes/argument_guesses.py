"""Guesses which of a model's arguments is stale, from the sizes that its layers expect and those that they get."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dl_depth.engine.graph.shapes import Input
from dl_depth.features.shapes.merges import Problem

_CHANNEL_ARGUMENTS = ("in_chans", "in_channels")  # libraries take these through **kwargs, so no signature shows them
_TOLERANCE = 0.4  # of a ratio's logarithm: borders and class tokens keep a size from scaling exactly
_LEAST_SIDE = 4


def guess_arguments(
    settings: Mapping[str, Any], inputs: Sequence[Input], problems: Sequence[Problem]
) -> Iterator[dict[str, Any]]:
    """Yields sets of arguments to try, the likeliest first. `settings` are those that the model was built from."""
    wrong_sizes = list(dict.fromkeys(pair for problem in problems for pair in _wrong_sizes(problem)))
    sample = inputs[0].shape[1:] if inputs else ()
    by_size = [_equal_to(settings, expected, got) for got, expected in wrong_sizes]
    for guesses in by_size:
        yield from guesses
    if sum(map(bool, by_size)) > 1:  # several arguments may be stale at once
        yield {name: value for guesses in by_size for guess in guesses[:1] for name, value in guess.items()}
    if problems[0].producers == ["the input"] and len(sample) > 2 and any(got == sample[0] for got, _ in wrong_sizes):
        yield from ({name: sample[0]} for name in _CHANNEL_ARGUMENTS if name not in settings)
    yield from _sizes_of_the_input(settings, sample, _ratios(problems[0]))


def _wrong_sizes(problem: Problem) -> list[tuple[int, int]]:
    """Returns the size that arrives and the size that is expected, for each axis on which those differ."""
    if len(problem.shapes) != 2:
        return []
    got, expected = ([int(size) for size in shape] for shape in problem.shapes)
    pairs = zip(reversed(got), reversed(expected), strict=False)
    return [(size, wanted) for size, wanted in pairs if size != wanted and wanted > 0]


def _equal_to(settings: Mapping[str, Any], expected: int, got: int) -> list[dict[str, Any]]:
    """Returns a guess for each argument that equals the expected size."""
    return [{name: got} for name, value in settings.items() if type(value) is int and value == expected]


def _ratios(problem: Problem) -> list[float]:
    """Returns how many times too large the operand may be: along each axis, and as a whole sample."""
    ratios = [got / expected for got, expected in _wrong_sizes(problem)]
    if len(problem.shapes) == 2:
        got, expected = (math.prod(int(size) for size in shape[1:]) for shape in problem.shapes)
        if expected > 0 and got != expected:
            ratios.append(got / expected)
    return [ratio for ratio in ratios if ratio > 0]


def _sizes_of_the_input(
    settings: Mapping[str, Any], sample: Sequence[int], ratios: list[float]
) -> list[dict[str, Any]]:
    """Returns guesses that set an argument to a size of the input, where that explains one of the `ratios`.

    A layer's size follows a sequence's length, or the square or cube of an image's side. With no ratio to go by, as
    after an assertion, an argument is tried if it is within a factor of four.
    """
    ranked: list[tuple[float, dict[str, Any]]] = []
    for name, value in settings.items():
        for new, scale in _replacements(value, sample):
            if ratios:
                error = min(abs(math.log(ratio / scale**axes)) for ratio in ratios for axes in (1, 2, 3))
                is_likely = error < _TOLERANCE and any((ratio > 1) == (scale > 1) for ratio in ratios)
            else:
                error = abs(math.log(scale))
                is_likely = error <= math.log(4)
            if is_likely:
                ranked.append((error, {name: new}))
    ranked.sort(key=lambda entry: entry[0])
    return [guess for _, guess in ranked]


def _replacements(value: Any, sample: Sequence[int]) -> Iterator[tuple[Any, float]]:
    """Yields each value that the input suggests for an argument, and by how many times that is larger."""
    if type(value) is int and value >= _LEAST_SIDE:
        for size in dict.fromkeys(sample):
            if size != value and size >= _LEAST_SIDE:
                yield size, size / value
    elif isinstance(value, tuple | list) and len(value) <= len(sample) and min(*value, *sample) > 0:
        sizes = type(value)(sample[-len(value) :])
        if sizes != value:
            yield sizes, math.prod(sizes) / math.prod(value)
