"""The mistakes that one look at a trace shows. This file needs no torch."""

from collections.abc import Collection, Iterator

from dl_depth.engine.graph.trace import MULTIPLYING, REARRANGING, UNREGISTERED, Kind, Node, Phase, Trace, Value
from dl_depth.features.mistakes.result import Mistake, mistake_at
from dl_depth.support.units import counted

_PROBABILITIES = ("softmax", "_softmax", "sigmoid")
_LOG_SOFTMAX = ("log_softmax", "_log_softmax")
_WORTH_KEEPING = (*MULTIPLYING, Kind.ACTIVATION, Kind.NORM)
_MASKING = ("masked_fill", "where", "clamp")


def quick_suspicions(trace: Trace) -> list[Mistake]:
    """Returns the mistakes that an eval pass suggests at little cost."""
    return [*find_unregistered(trace), *find_dropout(trace), *find_loss_inputs(trace), *find_discarded(trace)]


def find_unregistered(trace: Trace) -> Iterator[Mistake]:
    """Yields one mistake for each line that reads trainable weights which no module has registered."""
    sizes = {
        index: parameter.elements
        for index, parameter in enumerate(trace.parameters)
        if parameter.owner == UNREGISTERED and parameter.trainable
    }
    if not sizes:
        return
    by_line: dict[str | None, tuple[Node, int]] = {}
    for node in trace.nodes:
        indices = [trace.values[value].parameter for value in node.operands]
        read = sum(sizes.pop(index, 0) for index in indices if index is not None)
        if read:
            first, count = by_line.get(node.source, (node, 0))
            by_line[node.source] = first, count + read
    for node, count in by_line.values():
        evidence = (
            f"model.parameters() lacks {counted(count, 'parameter')} that this line uses, so none is trained or saved."
        )
        fix = "Make the layers in __init__, and keep them in attributes, an nn.ModuleList or an nn.ModuleDict."
        yield mistake_at(trace, node, "unregistered", evidence, fix)._replace(confirmed=True)


def find_dropout(trace: Trace) -> Iterator[Mistake]:
    """Yields each dropout that an output of this eval pass depends on. A draw whose chance is computed is sampling."""
    drawing = [node for node in trace.nodes if node.op == "bernoulli" or (node.kind is Kind.ATTENTION and node.options)]
    live = trace.reaching() if drawing else set()
    for node in drawing:
        if live.isdisjoint(node.outputs):
            continue
        if rate := dict(node.options).get("dropout_p"):
            evidence = f"Attention drops {rate:.0%} of its weights after model.eval()."
            fix = "Pass dropout_p=rate if self.training else 0.0."
            yield mistake_at(trace, node, "random_in_eval", evidence, fix)
        elif node.op == "bernoulli" and not any(_is_computed(trace.values[value]) for value in node.operands):
            fix = "Pass training=self.training, or call an nn.Dropout that is made in __init__."
            yield mistake_at(trace, node, "random_in_eval", "It still drops at random after model.eval().", fix)


def _is_computed(value: Value) -> bool:
    return value.varies or value.learned


def _maker_of(trace: Trace, value: int) -> Node | None:
    """Returns the node that computed this value, before any views and copies."""
    while (index := trace.values[value].producer) is not None:
        node = trace.nodes[index]
        if node.kind not in REARRANGING or not node.inputs:
            return node
        value = node.inputs[0]
    return None


def find_loss_inputs(trace: Trace) -> Iterator[Mistake]:
    """Yields each loss of the model's own that takes logits and gets probabilities, or the reverse."""
    for node in trace.nodes:
        is_loss = node.op.startswith(("nll_loss", "binary_cross_entropy")) or (
            node.op == "mul" and node.called == "kl_div"
        )
        if is_loss and node.phase is Phase.FORWARD and node.inputs and (found := _wrong_input(trace, node)):
            cause, evidence, fix = found
            if cause.source != node.source and node.source:
                evidence = f"{evidence[:-1]}, at {node.source}."
            yield mistake_at(trace, cause, "loss_input", evidence, fix)


def _wrong_input(trace: Trace, loss: Node) -> tuple[Node, str, str] | None:
    """Returns the node to change, the evidence and the fix, if this loss gets the wrong kind of numbers."""
    maker = _maker_of(trace, loss.inputs[-1 if loss.op == "mul" else 0])
    if maker is None:
        return None
    is_logits = maker.kind in (Kind.PRODUCT, Kind.CONVOLUTION) and any(
        trace.values[value].is_weight for value in maker.inputs
    )
    name = maker.op.lstrip("_")
    if loss.op.startswith("binary_cross_entropy_with_logits"):
        if maker.op in _PROBABILITIES:
            return (
                maker,
                f"This {name} feeds a loss that applies a sigmoid of its own.",
                f"Give it the logits from before the {name}.",
            )
    elif loss.op.startswith("binary_cross_entropy"):
        if is_logits:
            return loss, "Logits go to a loss that takes probabilities.", "Use binary_cross_entropy_with_logits."
    elif maker.op in _LOG_SOFTMAX:
        earlier = _maker_of(trace, maker.inputs[0])
        if earlier and earlier.op in _PROBABILITIES:
            name = earlier.op.lstrip("_")
            return (
                earlier,
                f"This {name} feeds a loss that applies a softmax of its own.",
                f"Give it the logits from before the {name}.",
            )
    elif maker.op in _PROBABILITIES:
        return maker, f"This {name} feeds a loss that takes log-probabilities.", "Use log_softmax."
    elif is_logits:
        return loss, "Logits go to a loss that takes log-probabilities.", "Apply log_softmax to them first."
    return None


def live_operators(trace: Trace) -> set[tuple[str | None, str]]:
    """Returns the line and the module of each operator of the forward pass that an output depends on."""
    live = trace.reaching()
    used = (node for node in trace.nodes if node.phase is Phase.FORWARD and not live.isdisjoint(node.outputs))
    return {(node.source, trace.module_of(node)) for node in used}


def find_discarded(
    trace: Trace, parts: Collection[int] | None = None, used_in_training: Collection[object] = ()
) -> Iterator[Mistake]:
    """Yields each activation, mask or layer whose result nothing reads, returns or keeps.

    `parts` are the values that a module has returned beside others, and that its caller need not use. If they are not
    known, only a result that is dropped on the spot counts. `used_in_training` are the `live_operators` of a step.
    """
    read = {value for node in trace.nodes for value in node.operands}
    ends = [
        (index, node)
        for index, node in enumerate(trace.nodes)
        if node.kind not in REARRANGING and node.outputs and read.isdisjoint(node.outputs)
    ]
    excused = {*trace.outputs, *trace.read, *(parts or ())}
    ends = [(index, node) for index, node in ends if excused.isdisjoint(node.outputs)]
    if not ends:
        return
    live = trace.reaching()
    used_at = {(node.source, node.op) for node in trace.nodes if not live.isdisjoint(node.outputs)}
    used_in_eval = live_operators(trace)
    for index, node in ends:
        result = trace.values[node.outputs[0]]
        died = None if result.allocation is None else trace.allocations[result.allocation].died
        is_kept = died is None or (parts is None and died != index)
        is_worth_keeping = node.kind in _WORTH_KEEPING or node.op in _MASKING or node.called == "dropout"
        # The last turn of a loop may leave a result that the other turns used.
        if is_kept or not is_worth_keeping or not result.varies or (node.source, node.op) in used_at:
            continue
        place = node.source, trace.module_of(node)
        if place in used_in_training and place not in used_in_eval:
            continue
        name = trace.module_of(node) if trace.calls[node.call].is_leaf and trace.module_of(node) else node.called
        evidence = f"Nothing reads the result of {name}, so the model runs as if it were not there."
        yield mistake_at(trace, node, "discarded", evidence, "Assign the result and use it, or delete the call.")
