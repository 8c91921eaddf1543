"""What a run needs of a card's memory: its tensors, and what CUDA takes beside them."""

import math
import operator
from collections.abc import Iterable

from dl_depth.engine.figures.memory import live_bytes, peak_bytes, weight_bytes
from dl_depth.engine.figures.traffic import itemsize
from dl_depth.engine.graph.card import RECENT
from dl_depth.engine.graph.trace import Kind, Node, Trace
from dl_depth.features.hardware.attention import is_fused
from dl_depth.support.records import Record

SMALLEST_CARD = 10**9  # bytes; a smaller size is a budget for tensors alone
# What the caching allocator holds and cannot hand out, as a share of the tensors. Weights are made once, and
# packed closely, so they add none. `benchmarks/fit.py` fits this.
SLACK = 0.1
TIGHT = 0.1  # within this share of the limit, real runs have gone either way
_CONTEXT_BYTES = 2**29
_NCCL_BYTES = 3 * 2**29


class Needs(Record, frozen=True):
    """The memory that a run takes on one card, and the memory that there is."""

    memory_bytes: int
    tensor_bytes: int
    slack_bytes: int = 0
    workspace_bytes: int = 0
    context_bytes: int = 0  # with NCCL's buffers, if there are several cards

    @property
    def total(self) -> int:
        return self.tensor_bytes + self.slack_bytes + self.workspace_bytes + self.context_bytes

    @property
    def fits(self) -> bool:
        return self.total <= self.memory_bytes

    @property
    def is_tight(self) -> bool:
        """Whether it is so near a card's limit, on either side, that a real run could go either way."""
        return self.context_bytes > 0 and abs(self.total - self.memory_bytes) <= TIGHT * self.memory_bytes


def needs_within(
    memory: int, tensors: int, weights: int, workspace: int = 0, cards: int = 1, largest: int = 0
) -> Needs:
    """Returns what a run with these bytes of tensors needs of a card with this much `memory`.

    `weights` are part of `tensors`. A block as large as the `largest` of them can be left idle between others.

    >>> needs_within(8 * 2**30, tensors=3000, weights=2000).total - 2**29, needs_within(10**6, 3000, 2000).total
    (3100, 3000)
    """
    if memory < SMALLEST_CARD:
        return Needs(memory, tensors)
    slack = max(round(SLACK * (tensors - weights)), largest - workspace)
    context = _CONTEXT_BYTES + _NCCL_BYTES if cards > 1 else _CONTEXT_BYTES
    return Needs(memory, tensors, slack, workspace, context)


def as_held(trace: Trace, capability: float | None) -> Trace:
    """Returns the trace with its weights as this card holds them: unpacked, if it has no kernels for their packing."""
    held = []
    for parameter in trace.parameters:
        if (capability or RECENT) < parameter.packed_from:
            unpacked_bytes = parameter.element_bytes + parameter.unpacking_bytes
            parameter = parameter._replace(element_bytes=unpacked_bytes, unpacking_bytes=0)
        held.append(parameter)
    return trace._replace(parameters=tuple(held))


def inference_needs(trace: Trace, memory: int, capability: float | None) -> Needs:
    """Returns what a forward pass needs of a card with this memory and compute capability."""
    trace = as_held(trace, capability)
    weights = weight_bytes(trace) + trace.buffer_bytes
    peak = peak_bytes(trace)
    scratch = (workspace_of(trace, node) + _unfused_bytes(trace, node, capability) for node in trace.nodes)
    return needs_within(memory, weights + peak, weights, max(_peak_with(trace, scratch) - peak, 0))


def peak_with_scores(trace: Trace, capability: float | None) -> int:
    """Returns the peak of activations, with the scores of any attention that this card has no fused kernel for."""
    scores = (_unfused_bytes(trace, node, capability) for node in trace.nodes)
    return max(peak_bytes(trace), _peak_with(trace, scores))


def _peak_with(trace: Trace, scratch: Iterable[int]) -> int:
    """Returns the most bytes in use at any node, if each takes its `scratch` beside the live activations."""
    return max(map(operator.add, live_bytes(trace.allocations, len(trace.nodes)), scratch), default=0)


def workspace_of(trace: Trace, node: Node) -> int:
    """Returns the bytes of workspace that a node takes while it runs.

    cuDNN copies a convolution's operands and results into the layout that tensor cores take.
    """
    if node.kind is not Kind.CONVOLUTION and node.op != "convolution_backward":
        return 0
    values = (trace.values[number] for number in {*node.operands, *node.outputs})
    return round(sum(math.prod(value.shape) * itemsize(value.dtype) for value in values))


def _unfused_bytes(trace: Trace, node: Node, capability: float | None) -> int:
    """Returns the bytes that attention takes beyond its result, if the card has no fused kernel for it.

    A forward pass has attention as one node. The math kernel holds its scores and their softmax, in float32.
    """
    call = node.attention
    if call is None or is_fused(call, capability):
        return 0
    scores = math.prod(trace.values[node.outputs[0]].shape[:-1]) * call.key[-2]
    return round(2 * scores * max(itemsize(call.dtype), 4))
