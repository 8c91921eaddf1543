"""Weight memory, and the memory of tensors from their lifetimes."""

import itertools
from collections.abc import Iterable

from dl_depth.engine.graph.trace import Trace

Lifetime = tuple[int, int, int | None]  # the fields of an Allocation


def weight_bytes(trace: Trace) -> int:
    return round(sum(parameter.elements * parameter.element_bytes for parameter in trace.parameters))


def built_weight_bytes(trace: Trace) -> int:
    """What the weights take in a real run of ours."""
    return weight_bytes(trace) + round(sum(item.elements * item.unpacking_bytes for item in trace.parameters))


def live_bytes(allocations: Iterable[Lifetime], nodes: int) -> list[int]:
    """For each node, the size of the tensors that exist while it runs.

    >>> live_bytes([(8, -1, None), (4, 1, 1)], nodes=3)
    [8, 12, 8]
    """
    change = [0] * (nodes + 2)
    for nbytes, born, died in allocations:
        change[born + 1] += nbytes
        change[nodes + 1 if died is None else died + 2] -= nbytes
    return list(itertools.accumulate(change))[1:-1]


def peak_bytes(trace: Trace, allocations: Iterable[Lifetime] | None = None) -> int:
    at_the_start = sum(allocation.nbytes for allocation in trace.allocations if allocation.born < 0)
    return max([at_the_start, *live_bytes(trace.allocations if allocations is None else allocations, len(trace.nodes))])


def least_peak_bytes(trace: Trace) -> int:
    """The peak if each tensor were freed at its last read, as an inference runtime does and Python does not."""
    homes = [value.allocation for value in trace.values]
    last = {homes[value]: index for index, node in enumerate(trace.nodes) for value in node.operands + node.outputs}
    last.update((homes[value], len(trace.nodes) - 1) for value in trace.outputs)
    lifetimes = [(nbytes, born, last.get(home, born)) for home, (nbytes, born, _) in enumerate(trace.allocations)]
    if all(nbytes >= 0 for nbytes, _, _ in lifetimes):
        return peak_bytes(trace, lifetimes)
    # A tensor that takes the place of an older one is cheaper to keep than to count until its last read.
    return min(peak_bytes(trace), peak_bytes(trace, [lifetime for lifetime in lifetimes if lifetime[0] >= 0]))
