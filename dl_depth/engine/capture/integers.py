"""Made-up integer inputs that are valid for their use: indices spread over their table, and lengths full.

Every integer input starts as ones, which is right for most masks. One pass then shows what each is used for.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.graph.settings import Equals, Mix
from dl_depth.engine.graph.trace import Kind, Node, Trace
from dl_depth.support.errors import DlDepthError

_MOST_LENGTHS = 4
_HALVINGS = (0, 1, 2, 4, 8)


class Span(NamedTuple):
    """The integers from `start` up to `stop`."""

    start: int
    stop: int

    def spread(self, like: torch.Tensor) -> torch.Tensor:
        """As many distinct ones as there is room for, in random order."""
        largest = 1 if like.dtype is torch.bool else torch.iinfo(like.dtype).max
        count, stop = like.numel(), min(self.stop, largest + 1)
        places = torch.randperm(count, device="cpu") * (stop - self.start) // count + self.start
        return places.view(like.shape).to(like.dtype)


Fills = dict[int, Span]  # by position among the input tensors


def with_valid_integers(
    record: Callable[[Fills], Trace], *, always_spread: bool, can_fill: Callable[[], bool] = lambda: True
) -> tuple[Trace, Fills]:
    """The graph for the best fills, and those. Values can change a figure only where the pass reads them."""
    failure = best = None
    try:
        first = best = record({})
    except PassFailed as error:
        if error.trace is None:
            raise
        first, failure = error.trace, error
    fills: Fills = {}

    def improves(change: Fills, *, on_a_tie: bool) -> bool:
        nonlocal best, fills
        if not can_fill():
            return False
        try:
            trace = record(fills | change)
        except DlDepthError:
            return False
        if best is None or trace.macs > best.macs or (on_a_tie and trace.macs == best.macs):
            best, fills = trace, fills | change
            return True
        return False

    tables = _tables(first)
    for change in _lengths(first, tables):
        improves(change, on_a_tie=False)
    for position in _steering_inputs(first):
        if position not in tables and position not in fills:
            improves({position: Span(0, 1)}, on_a_tie=False)  # a mask of what to leave out, or offsets
    if always_spread or first.value_reads:
        spans = {position: span for position, span in spread_fills(first).items() if position not in fills}
        # With an offset added to its indices, only part of a table is valid.
        for shift in _HALVINGS if spans else ():
            spread = {position: _narrowed(span, shift) for position, span in spans.items()}
            if improves(spread, on_a_tie=True):
                if best and first.inputs_read and best.macs != first.macs:  # special tokens lie at the ends
                    improves({position: _middle(span) for position, span in spread.items()}, on_a_tie=False)
                break
    if best is None:
        assert failure
        raise failure
    return best, fills


def spread_fills(trace: Trace) -> Fills:
    return {position: span for position, (span, _) in _tables(trace).items()}


def _narrowed(span: Span, shift: int) -> Span:
    return Span(span.start, span.start + max((span.stop - span.start) >> shift, 1))


def _middle(span: Span) -> Span:
    quarter = (span.stop - span.start) // 4
    return Span(span.start + quarter, span.stop - quarter)


def _steering_inputs(trace: Trace) -> list[int]:
    """The positions of the masks and integers whose own values the pass reads."""
    dtypes = (trace.values[value].dtype for value in trace.inputs)
    return [at for at, dtype in enumerate(dtypes) if trace.inputs_read >> at & 1 and dtype.startswith(("int", "bool"))]


def _integer_inputs(trace: Trace) -> dict[int, int]:
    """Their values, by position. Bytes are pixels."""
    return {
        position: value for position, value in enumerate(trace.inputs) if trace.values[value].dtype.startswith("int")
    }


def _tables(trace: Trace) -> dict[int, tuple[Span, bool]]:
    """For each input that indexes tables, the rows to use, and whether any of the tables is learned."""
    behind = {value: {position} for position, value in _integer_inputs(trace).items()}
    rows: dict[int, int] = {}
    learned: set[int] = set()
    special: dict[int, set[int]] = {position: {0} for position in _integer_inputs(trace)}  # such as padding
    for node in trace.nodes if behind else ():
        for position in {position for value in node.selectors for position in behind.get(value, ())}:
            if size := _table_size(trace, node):
                rows[position] = min(rows.get(position, size), size)
                learned.update([position] if trace.values[node.inputs[0]].is_weight else [])
        positions = {position for value in node.inputs for position in behind.get(value, ())}
        if isinstance(node.settings, Equals):
            for position in positions:
                special[position].add(int(node.settings.number))
        elif positions and node.kind is not Kind.REDUCE and node.op != "cumsum":  # those count the ones in a mask
            behind.update((value, positions) for value in node.outputs if "int" in trace.values[value].dtype)
    return {
        position: (widest_span(size, special[position] if position in learned else set()), position in learned)
        for position, size in rows.items()
    }


def _table_size(trace: Trace, node: Node) -> int | None:
    if not isinstance(node.settings, Mix) or not node.inputs:
        return None
    shape = trace.values[node.inputs[0]].shape
    return min((shape[axis] for axis in node.settings.axes if axis < len(shape)), default=None)


def widest_span(rows: int, avoided: set[int]) -> Span:
    """
    >>> widest_span(100, {0, 1, 99})
    Span(start=2, stop=99)
    """
    edges = [-1, *sorted(row for row in avoided if 0 <= row < rows), rows]
    widest = max((Span(low + 1, high) for low, high in pairwise(edges)), key=lambda span: span.stop - span.start)
    return widest if widest.stop > widest.start else Span(0, rows)


def _lengths(trace: Trace, tables: dict[int, tuple[Span, bool]]) -> Iterator[Fills]:
    """Fills to try for each input that has one number a sample and steers the pass: the axes of the other inputs."""
    shapes = [trace.values[value].shape for value in trace.inputs]
    for position in _integer_inputs(trace):
        own = shapes[position]
        if trace.inputs_read >> position & 1 and set(own[1:]) <= {1} and not tables.get(position, (None, False))[1]:
            batch = own[0] if own else 1
            others = (shape for shape in shapes if len(shape) > 1 and (batch in shape[:2] or not own))
            sizes = dict.fromkeys(size for shape in others for size in shape[shape[0] == batch :] if size > 1)
            yield from ({position: Span(size, size + 1)} for size in list(sizes)[:_MOST_LENGTHS])
