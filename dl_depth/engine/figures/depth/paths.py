"""The depth figures, from the layer table alone, without listing a single path."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

from dl_depth.engine.figures.depth.bitsets import members
from dl_depth.support.records import Record

if TYPE_CHECKING:
    from dl_depth.engine.figures.layers import Layer

_NEGLIGIBLE_SHARE = 1e-18
_WIDEST_WHOLE_HISTOGRAM = 1024


class Depth(Record, frozen=True):
    """All null for a model with no path. `histogram` maps each length to its share of the paths."""

    nominal: int | None = None
    effective: float | None = None
    effective_strict: float | None = None
    shortest: int | None = None
    midpoint: float | None = None
    core: float | None = None
    paths: str | None = None
    histogram: dict[str, float] | None = None


class _PathSet(NamedTuple):
    """Totals over a set of paths: the union of the sets in `parts`, extended by a layer if `length` is given."""

    paths: int
    lengths: int = 0
    strict_lengths: int = 0
    shortest: int = 0
    longest: int = 0
    parts: tuple[int, ...] = ()
    length: int | None = None


class _Frontier(NamedTuple):
    vertices: int  # bit 0 for the inputs, and one for each weight layer
    path_set: int  # the paths that end at those


_OF_INPUTS = _Frontier(1, 0)


def _added(one: tuple[int, Any], other: tuple[int, Any]) -> tuple[int, Any]:
    """The sum of two histograms, each given by its first length and an array of shares."""
    import numpy as np

    first = min(one[0], other[0])
    total = np.zeros(max(start + len(shares) for start, shares in (one, other)) - first)
    for start, shares in (one, other):
        total[start - first : start - first + len(shares)] += shares
    return first, total


class PathCount:
    """Counts paths by dynamic programming, over layers in the order they ran. Any other name is an input."""

    def __init__(self, layers: Sequence["Layer"], outputs: Sequence[str]) -> None:
        self._sets = [_PathSet(paths=1)]
        self._of_vertex = [0]
        self._names = [""]
        self._frontiers: dict[str, _Frontier | None] = {}
        for layer in layers:
            if layer.fused_with is not None and layer.length is not None:
                self._frontiers[layer.name] = self._frontiers.get(layer.fused_with)
                continue
            frontier = self._join(layer.inputs)
            if frontier and layer.length is not None:
                frontier = self._cross(layer.name, layer.length, frontier)
            self._frontiers[layer.name] = frontier
        self._end = self._join(outputs)
        total = self._sets[self._end.path_set] if self._end else None
        self.nominal = total.longest if total else None
        self.shortest = total.shortest if total else None
        self.effective = total.lengths / total.paths if total else None

    def _join(self, names: Sequence[str]) -> _Frontier | None:
        """Adds to the largest set only what it lacks, so a long residual stream costs one step a block."""
        frontiers = [frontier for name in names if (frontier := self._frontiers.get(name, _OF_INPUTS))]
        if not frontiers or frontiers.count(frontiers[0]) == len(frontiers):
            return frontiers[0] if frontiers else None
        frontiers.sort(key=lambda frontier: -frontier.vertices.bit_count())
        vertices, parts = frontiers[0].vertices, [frontiers[0].path_set]
        for frontier in frontiers[1:]:
            if vertices & frontier.vertices:
                parts += (self._of_vertex[vertex] for vertex in members(frontier.vertices & ~vertices))
            else:
                parts.append(frontier.path_set)
            vertices |= frontier.vertices
        if len(parts) == 1:
            return frontiers[0]
        sets = [self._sets[part] for part in parts]
        sums = {name: sum(getattr(each, name) for each in sets) for name in ("paths", "lengths", "strict_lengths")}
        shortest, longest = min(each.shortest for each in sets), max(each.longest for each in sets)
        self._sets.append(_PathSet(**sums, shortest=shortest, longest=longest, parts=tuple(parts)))
        return _Frontier(vertices, len(self._sets) - 1)

    def _cross(self, name: str, length: int, frontier: _Frontier) -> _Frontier:
        old = self._sets[frontier.path_set]
        new = old._replace(lengths=old.lengths + length * old.paths, strict_lengths=old.strict_lengths + old.paths)
        new = new._replace(shortest=old.shortest + length, longest=old.longest + length)
        self._sets.append(new._replace(parts=(frontier.path_set,), length=length))
        self._of_vertex.append(len(self._sets) - 1)
        self._names.append(name)
        return _Frontier(1 << len(self._names) - 1, len(self._sets) - 1)

    def longest_to(self, name: str) -> int | None:
        frontier = self._frontiers.get(name)
        return self._sets[frontier.path_set].longest if frontier else None

    def _paths_through(self) -> list[int]:
        """For each vertex, how many paths cross it."""
        if not self._end:
            return [0] * len(self._names)
        onward = [0] * len(self._sets)
        onward[self._end.path_set] = 1
        for index in reversed(range(len(onward))):
            for part in self._sets[index].parts:
                onward[part] += onward[index]
        return [self._sets[index].paths * onward[index] for index in self._of_vertex]

    def shares(self) -> dict[str, float]:
        """The share of all paths that crosses each weight layer. Times the layers' lengths, they sum to `effective`."""
        through = self._paths_through()
        return {name: count / through[0] for name, count in zip(self._names[1:], through[1:], strict=True) if count}

    def unavoidable(self) -> list[str]:
        """The layers that every path crosses."""
        through = self._paths_through()
        return [name for name, count in zip(self._names[1:], through[1:], strict=True) if count and count == through[0]]

    def depth(self) -> Depth:
        if not self._end:
            return Depth()
        total = self._sets[self._end.path_set]
        lengths = (self._sets[index].length or 0 for index in self._of_vertex)
        shared = sum(compress(lengths, (count == total.paths for count in self._paths_through())))
        return Depth(
            nominal=total.longest,
            effective=total.lengths / total.paths,
            effective_strict=total.strict_lengths / total.paths,
            shortest=total.shortest,
            midpoint=(total.shortest + total.longest) / 2,
            core=(total.lengths - shared * total.paths) / total.paths,
            paths=f"{Decimal(total.paths):f}",  # str() refuses more than 4,300 digits
            histogram=self._histogram(self._end.path_set),
        )

    def _histogram(self, end: int) -> dict[str, float]:
        import numpy as np

        # Each set's histogram is added to those that it is part of as soon as it is known, so few are held at once.
        wholes: list[list[int]] = [[] for _ in self._sets]
        for index, own in enumerate(self._sets[: end + 1]):
            for member in own.parts:
                wholes[member].append(index)
        spreads = {0: (0, np.ones(1))}  # the first length, and the shares from there on
        for index, own in enumerate(self._sets[: end + 1]):
            first, shares = spreads.pop(index)
            first += own.length or 0
            if len(own.parts) > 1 and len(shares) > _WIDEST_WHOLE_HISTOGRAM:
                # Without the far tails, the width grows only as the square root of the depth.
                is_kept = shares > _NEGLIGIBLE_SHARE
                low, high = int(is_kept.argmax()), len(shares) - int(is_kept[::-1].argmax())
                first, shares = first + low, shares[low:high]
            for whole in wholes[index]:
                weight = own.paths / self._sets[whole].paths
                part = (first, shares if weight == 1 else shares * weight)
                spreads[whole] = _added(spreads[whole], part) if whole in spreads else part
        return {str(length): float(f"{share:.12g}") for length, share in enumerate(shares.tolist(), first) if share}
