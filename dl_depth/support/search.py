"""Searches over sizes: for the largest whose cost is within a budget, and for the step between those that work."""

from collections.abc import Callable, Iterable, Mapping

_GROWTH = 8  # of the size, while nothing says how the cost grows


def largest_within(
    budget: int,
    cost_of: Callable[[int], int],
    known: Mapping[int, int],
    *,
    least: int = 1,
    most: int,
    hint: Callable[[], int | None] = lambda: None,
) -> tuple[int, dict[int, int]]:
    """Returns the largest size whose cost is within the budget, or `least - 1` if none is, and every cost found.

    The costs of that size and the next are among those. Costs must not fall as the size grows. They are dear to find,
    and nearly linear, so this is the secant method, unless there is a `hint`. It bisects whenever three guesses in a
    row fail to halve the range.

    >>> largest_within(1000, lambda size: 100 + 7 * size, {1: 107}, most=10**6)
    (128, {1: 107, 8: 156, 128: 996, 129: 1003})
    """
    costs = dict(known)
    widths: list[int] = []  # of the range at each guess, once some size is known to cost too much
    while True:
        high = min((size for size, cost in costs.items() if cost > budget), default=most + 1)
        low = max((size for size, cost in costs.items() if cost <= budget and size < high), default=least - 1)
        if high - low <= 1:
            return low, costs
        if high <= most:
            widths.append(high - low)
        guess = hint() or _secant(costs, budget)
        is_stalling = len(widths) > 3 and 2 * widths[-1] > widths[-4]
        if guess is None or is_stalling:
            if high > most:
                guess = max(low, 1) * _GROWTH
            elif low < least:
                guess = least
            else:
                guess = (low + high) // 2
        size = min(max(guess, low + 1), high - 1)
        costs[size] = cost_of(size)


def _secant(costs: dict[int, int], budget: int) -> int | None:
    """Returns where the line through the two costs nearest to the budget meets it, or None if no such line rises."""
    if len(costs) < 2:
        return None
    (size, cost), (other, other_cost) = sorted(costs.items(), key=lambda item: abs(item[1] - budget))[:2]
    if (other_cost - cost) * (other - size) <= 0:
        return None
    return size + (budget - cost) * (other - size) // (other_cost - cost)


def smallest_step(size: int, repeats: Callable[[int], bool], *, most: int, others: Iterable[int] = ()) -> int | None:
    """Returns the smallest step between the sizes that a model takes, given one that it does, or None if none is found.

    Such sizes are usually the multiples of a stride or a patch, so it tries the divisors of `size` up to `most`, and
    any `others`. `repeats` says whether sizes that lie some of these steps from `size` work too.

    >>> smallest_step(224, lambda step: (224 + step) % 32 == 0, most=64)
    32
    """
    divisors = (step for step in range(1, min(size, most) + 1) if size % step == 0)
    return next(filter(repeats, sorted({*divisors, *others})), None)
