"""The mistakes that one look at a trace shows. This file needs no torch."""

from collections.abc import Iterator

from dl_depth.engine.graph.trace import REARRANGING, UNIFORM_DRAWS, UNREGISTERED, Kind, Node, Phase, Trace, Value
from dl_depth.features.mistakes.discarding import find_discarded
from dl_depth.features.mistakes.result import Mistake, mistake_at
from dl_depth.support.units import counted

_PROBABILITIES = ("softmax", "_softmax", "sigmoid")
_LOG_SOFTMAX = ("log_softmax", "_log_softmax")
_DRAWS = ("bernoulli", *UNIFORM_DRAWS)
_THRESHOLDS = ("gt", "ge", "lt", "le", "floor")
_RANKING = ("sort", "argsort", "topk")  # of a draw, they make a random order, by which a subset is sampled
_APPLYING = ("mul", "masked_fill", "where")


def quick_suspicions(trace: Trace) -> list[Mistake]:
    """Returns the mistakes that an eval pass suggests at little cost."""
    live = trace.reaching()
    return [
        *find_unregistered(trace),
        *find_dropout(trace, live),
        *find_loss_inputs(trace),
        *find_discarded(trace, live),
    ]


def find_unregistered(trace: Trace) -> Iterator[Mistake]:
    """Yields one mistake for each line and module that reads trainable weights which no module has registered."""
    sizes = {
        index: parameter.elements
        for index, parameter in enumerate(trace.parameters)
        if parameter.owner == UNREGISTERED and parameter.trainable
    }
    if not sizes:
        return
    by_line: dict[tuple[str | None, str], tuple[Node, int]] = {}
    for node in trace.nodes:
        indices = [trace.values[value].parameter for value in node.operands]
        read = sum(sizes.pop(index, 0) for index in indices if index is not None)
        if read:
            place = node.source, trace.module_of(node)
            first, count = by_line.get(place, (node, 0))
            by_line[place] = first, count + read
    for node, count in by_line.values():
        evidence = (
            f"model.parameters() lacks {counted(count, 'parameter')} that this line uses, so none is trained or saved."
        )
        fix = "Make the layers in __init__, and keep them in attributes, an nn.ModuleList or an nn.ModuleDict."
        yield mistake_at(trace, node, "unregistered", evidence, fix)._replace(confirmed=True)


def made_in_forward(module: str, source: str | None) -> Mistake:
    """Returns the mistake of making weights at this line of the forward pass."""
    evidence = "This line makes new weights during the forward pass, so no optimizer has them, and none is trained."
    return Mistake("unregistered", module, source, evidence, "Make them once, in __init__.", confirmed=True)


def left_eval_mode(module: str, source: str | None) -> Mistake:
    """Returns the mistake of calling `train()` at this line of the forward pass, behind which dropout runs."""
    evidence = "This line turns training mode back on, so the model drops at random after model.eval()."
    return Mistake("random_in_eval", module, source, evidence, "Call train() in the training loop, and not here.")


def find_dropout(trace: Trace, live: set[int]) -> Iterator[Mistake]:
    """Yields each dropout among the `live` values of an eval pass. A draw whose chance is computed is sampling."""
    drawing = [node for node in trace.nodes if node.op in _DRAWS or (node.kind is Kind.ATTENTION and node.options)]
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
    uniform = [node for node in drawing if node.op in UNIFORM_DRAWS and not live.isdisjoint(node.outputs)]
    for node in _draws_that_mask(trace, uniform):
        fix = "Draw and apply the mask only if self.training."
        yield mistake_at(trace, node, "random_in_eval", "It still drops at random after model.eval().", fix)


def _draws_that_mask(trace: Trace, draws: list[Node]) -> Iterator[Node]:
    """Yields those uniform draws that a fixed threshold turns into a mask on activations: dropout, spelled by hand."""
    if not draws:
        return
    # By each value that follows from a draw and constants alone: that draw, and whether it has passed a threshold.
    drawn = {node.outputs[0]: (node, False) for node in draws}
    for node in trace.nodes:
        sources = [drawn[value] for value in node.operands if value in drawn]
        if not sources or node.op in _DRAWS or node.op in _RANKING:
            continue
        draw, is_mask = sources[0]
        others = [trace.values[value] for value in node.operands if value not in drawn]
        if not any(map(_is_computed, others)):
            drawn.update(dict.fromkeys(node.outputs, (draw, is_mask or node.op in _THRESHOLDS)))
        elif is_mask and node.op in _APPLYING and any(map(_can_be_dropped, others)):
            yield draw


def _can_be_dropped(value: Value) -> bool:
    """Whether a value holds activations, or a label for each sample. Tokens are masked on purpose in eval mode too."""
    return value.varies and ("float" in value.dtype or len(value.shape) == 1)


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
        if node.phase is not Phase.FORWARD or not node.inputs:
            continue
        if node.op.startswith(("nll_loss", "binary_cross_entropy", "ctc_loss", "_ctc_loss")):
            scores = node.inputs[0]
        elif node.op == "mul" and node.called == "kl_div":
            scores = node.inputs[-1]
        elif node.op in _LOG_SOFTMAX and node.called == "cross_entropy_loss":  # soft labels have no nll_loss
            scores = node.outputs[0]
        else:
            continue
        maker = _maker_of(trace, scores)
        if maker and (found := _wrong_input(trace, node, maker)):
            cause, evidence, fix = found
            if cause.source != node.source and node.source:
                evidence = f"{evidence[:-1]}, at {node.source}."
            yield mistake_at(trace, cause, "loss_input", evidence, fix)


def _wrong_input(trace: Trace, loss: Node, maker: Node) -> tuple[Node, str, str] | None:
    """Returns the node to change, the evidence and the fix, if `maker` gives this loss the wrong kind of numbers."""
    has_weights = any(trace.values[value].is_weight for value in maker.inputs)
    is_logits = has_weights and maker.kind in (Kind.PRODUCT, Kind.CONVOLUTION)
    if loss.op.startswith("binary_cross_entropy_with_logits"):
        return _applied_twice(maker, "sigmoid") if maker.op in _PROBABILITIES else None
    if loss.op.startswith("binary_cross_entropy"):
        if is_logits:
            return loss, "Logits go to a loss that takes probabilities.", "Use binary_cross_entropy_with_logits."
        return None
    if maker.op in _LOG_SOFTMAX:
        earlier = _probabilities_behind(trace, maker.inputs[0])
        return _applied_twice(earlier, "softmax") if earlier else None
    if maker.op in _PROBABILITIES:
        evidence = f"This {maker.op.lstrip('_')} feeds a loss that takes log-probabilities."
        return maker, evidence, "Give the loss the log_softmax of the logits."
    if is_logits:
        return loss, "Logits go to a loss that takes log-probabilities.", "Apply log_softmax to them first."
    return None


def _probabilities_behind(trace: Trace, value: int) -> Node | None:
    """Returns the softmax or sigmoid that gave this value. A softmax may be scaled, but a scaled sigmoid is a cap."""
    maker = _maker_of(trace, value)
    if maker and maker.op in ("mul", "div") and len(maker.inputs) == 1:
        maker = _maker_of(trace, maker.inputs[0])
        return maker if maker and maker.op in ("softmax", "_softmax") else None
    return maker if maker and maker.op in _PROBABILITIES else None


def _applied_twice(maker: Node, by_loss: str) -> tuple[Node, str, str]:
    name = maker.op.lstrip("_")
    evidence = f"This {name} feeds a loss that applies a {by_loss} of its own."
    return maker, evidence, f"Give it the logits from before the {name}."
