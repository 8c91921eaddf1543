"""Finds results that are computed and never used. This file needs no torch."""

from collections.abc import Iterator
from typing import NamedTuple

from dl_depth.engine.graph.trace import MULTIPLYING, REARRANGING, Kind, Node, Phase, Trace
from dl_depth.features.mistakes.result import Mistake

_WORTH_KEEPING = (*MULTIPLYING, Kind.ACTIVATION, Kind.NORM)
_MASKING = ("masked_fill", "where", "clamp")


class Fates(NamedTuple):
    """What the model's code did with some results, which no trace shows."""

    parts: set[int]  # values that a module has returned beside others, and that its caller need not use
    stored: set[int]  # nodes whose result went into an attribute, for whoever wants it
    dropped: set[int]  # nodes of a call that is a statement of its own
    dropped_modules: dict[int, Mistake]  # by the value that a module has returned to such a statement


def find_discarded(
    trace: Trace, live: set[int], fates: Fates | None = None, training: Trace | None = None
) -> Iterator[Mistake]:
    """Yields each activation, mask or layer whose result nothing reads, returns or keeps.

    `live` holds the values that an output depends on. Without `fates`, only a result that is freed at once counts.
    What the `training` pass uses does not count.
    """
    unused = [trace.nodes[index] for index in _dead_ends(trace) if _is_thrown_away(trace, index, fates)]
    if not unused:
        return
    used = _live_nodes(trace, live)
    used_at = {(node.source, node.op) for node in used}
    only_in_training = set()
    if training:
        only_in_training = _places(training, _live_nodes(training, training.reaching())) - _places(trace, used)
    for node in unused:
        module = trace.module_of(node)
        if fates and node.outputs[0] in fates.dropped_modules and (node.source, module) not in only_in_training:
            yield fates.dropped_modules[node.outputs[0]]
            continue
        # The last turn of a loop may leave a result that the other turns used.
        if (node.source, node.op) in used_at or (node.source, module) in only_in_training:
            continue
        name = module if trace.calls[node.call].is_leaf and module else node.called
        yield thrown_away(name, module, node.source)


def thrown_away(name: str, module: str, source: str | None) -> Mistake:
    """Returns the mistake of not using the result of this layer or function."""
    evidence = f"Nothing reads the result of {name}, so the model runs as if it were not there."
    return Mistake("discarded", module, source, evidence, "Assign the result and use it.")


def _dead_ends(trace: Trace) -> list[int]:
    """Returns the nodes whose results no operator reads, Python does not see, and the model does not return."""
    used = {*trace.outputs, *trace.read}
    for node in trace.nodes:
        used.update(node.operands)
    return [index for index, node in enumerate(trace.nodes) if node.outputs and used.isdisjoint(node.outputs)]


def _is_thrown_away(trace: Trace, index: int, fates: Fates | None) -> bool:
    """Returns whether a dead end was worth keeping, and nothing kept it."""
    node = trace.nodes[index]
    result = trace.values[node.outputs[0]]
    is_rearranged = node.kind in REARRANGING and not (fates and node.outputs[0] in fates.dropped_modules)
    if is_rearranged or not result.varies or result.allocation is None:
        return False
    died = trace.allocations[result.allocation].died
    is_worth_keeping = node.kind in _WORTH_KEEPING or node.op in _MASKING or node.called == "dropout"
    if fates is None:
        return is_worth_keeping and died == index
    if died is None or index in fates.stored or not fates.parts.isdisjoint(node.outputs):
        return False
    is_dropped = index in fates.dropped or node.outputs[0] in fates.dropped_modules
    return is_worth_keeping or (is_dropped and "float" in result.dtype and bool(result.shape))


def _live_nodes(trace: Trace, live: set[int]) -> list[Node]:
    """Returns the nodes of the forward pass that an output depends on."""
    return [node for node in trace.nodes if node.phase is Phase.FORWARD and not live.isdisjoint(node.outputs)]


def _places(trace: Trace, nodes: list[Node]) -> set[tuple[str | None, str]]:
    return {(node.source, trace.module_of(node)) for node in nodes}
