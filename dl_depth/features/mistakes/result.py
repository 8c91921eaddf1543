"""A mistake that raises no error."""

from dl_depth.engine.graph.trace import Node, Trace
from dl_depth.support.records import Record

# What a heading calls each kind.
KINDS = {
    "samples_mix": "Samples mix",
    "sees_future": "A causal model sees the future",
    "scrambled": "A reshape scrambles axes",
    "unregistered": "Weights are not registered",
    "no_gradient": "Weights get no gradient",
    "random_in_eval": "Dropout runs in eval mode",
    "discarded": "A result is thrown away",
    "loss_input": "A loss gets the wrong input",
    "device": "A tensor stays on the CPU",
    "kept_graph": "Each step's graph is kept",
}


class Mistake(Record, frozen=True):
    """One mistake, at its cause. `kind` is a key of `KINDS`, and `fix` is advice in words."""

    kind: str
    module: str
    source: str | None
    evidence: str
    fix: str
    confirmed: bool = False  # PyTorch has shown it, where otherwise only the trace does
    repeats: list[str] = []  # the other modules that run the same line
    allowed: bool = False  # the user has said that it is meant


def mistake_at(trace: Trace, node: Node, kind: str, evidence: str, fix: str) -> Mistake:
    """Returns a mistake whose cause is this node."""
    return Mistake(kind, trace.module_of(node), node.source, evidence, fix)
