"""Groups the failures that one mistake causes in the repeats of a block, so that they are one problem with one fix."""

import re

import torch

from dl_depth.engine.graph.faults import Failure, Fault, Fix
from dl_depth.engine.graph.trace import Trace


def first_mistake(trace: Trace, failures: list[Failure]) -> list[Failure]:
    """Returns the first failure, and then the others that come from the same mistake.

    Those are on the same line, which either fails in every such block that runs it, or fails there in the same words.
    """
    first, *later = failures
    on_same_line = [
        failure
        for failure in later
        if (failure.source, failure.function, failure.kind) == (first.source, first.function, first.kind)
    ]
    role = role_of(trace, first.module)
    running_the_line = {trace.calls[node.call].module for node in trace.nodes if node.source == first.source}
    peers = {module for module in running_the_line - {first.module} if role_of(trace, module) == role}

    modules = set()
    if peers <= {failure.module for failure in on_same_line}:
        modules.update(peers)
    for failure in on_same_line:
        is_same_class = role_of(trace, failure.module)[0] == role[0]
        if is_same_class and failure.explanations[0].message == first.explanations[0].message:
            modules.add(failure.module)
    return [first, *(failure for failure in on_same_line if failure.module in modules)]


def role_of(trace: Trace, module: str) -> tuple[str, ...]:
    """Returns what the repeats of a module share: its class, and for a layer of torch its place in its block."""
    class_name = trace.module_types.get(module, "")
    if not hasattr(torch.nn, class_name):
        return (class_name,)
    parent, _, name = module.rpartition(".")
    return class_name, trace.module_types.get(parent, ""), name


def counterpart(fault: Fault, failure: Failure) -> Fault | None:
    """Returns the explanation of another failure whose advice is the same as this one's, whatever its numbers."""
    advice = _without_numbers(fault.fix.advice)
    return next((other for other in failure.explanations if _without_numbers(other.fix.advice) == advice), None)


def fix_for_all(fault: Fault, failures: list[Failure]) -> tuple[Fix, list[Failure]]:
    """Extends an explanation of the first failure to its repeats. Returns one fix, and the failures that it is for."""
    first, *repeats = failures
    covered = [first]
    edits = list(fault.fix.edits)
    for failure in repeats:
        if other := counterpart(fault, failure):
            covered.append(failure)
            edits += other.fix.edits
    return fault.fix._replace(edits=tuple(dict.fromkeys(edits))), covered


def replaces_same_layer(first: Fix, first_block: str, second: Fix, second_block: str) -> bool:
    """Whether two fixes, each for its own repeat of a block, replace the same layer in it for the same reason."""

    def replaced(fix: Fix, block: str) -> str | None:
        if not fix.edits or fix.edits[0].action != "replace" or not fix.edits[0].module.startswith(f"{block}."):
            return None
        return fix.edits[0].module.removeprefix(block)

    layer = replaced(first, first_block)
    if layer is None or first_block == second_block or layer != replaced(second, second_block):
        return False
    return _without_numbers(first.advice) == _without_numbers(second.advice)


def superseding(earlier: Fix, later: Fix) -> Fix | None:
    """Returns both fixes as one, if the later only builds layers again that the earlier has just built."""
    replaced = {edit.module for edit in earlier.edits if edit.action == "replace"}
    newer = {edit.module: edit for edit in later.edits if edit.action == "replace" and edit.module in replaced}
    if not newer or len(newer) < len(later.edits) or len(replaced) < len(earlier.edits):
        return None
    edits = tuple(newer.get(edit.module, edit) for edit in earlier.edits)
    base = later if earlier.edits[0].module in newer else earlier  # whose cost is that of the first layer
    advice = "Make it take what reaches it, and give what the layers after it expect."
    return base._replace(advice=advice, edits=edits, assumes=earlier.assumes, batches=later.batches)


def _without_numbers(advice: str) -> str:
    return re.sub("[0-9]+", "", advice)
