"""What a step's trace cannot show, since no such code ran: a chunked loss, and packed weights. It needs no torch."""

import math

from dl_depth.engine.graph.trace import REARRANGING, Allocation, Kind, Phase, Trace

CHUNKS = 8


def with_packed_weights(trace: Trace) -> Trace:
    """A frozen, packed weight is unpacked for each product, and so autocast keeps no dense copy of it."""
    dense = {}  # by value, the bytes of a packed weight once it is unpacked
    for number, value in enumerate(trace.values):
        own = None if value.parameter is None else trace.parameters[value.parameter]
        if own and own.unpacking_bytes > 0 and not own.trainable:
            dense[number] = round(math.prod(value.shape) * (own.element_bytes + own.unpacking_bytes))
    allocations = list(trace.allocations)
    for index, node in enumerate(trace.nodes if dense else ()):
        sizes = [dense[value] for value in node.inputs if value in dense]
        if sizes and node.kind in REARRANGING:
            for number in node.outputs:
                dense[number] = sizes[0]
                if (home := trace.values[number].allocation) is not None:
                    allocations[home] = allocations[home]._replace(nbytes=0)
        elif sizes and node.macs:
            allocations.append(Allocation(sum(sizes), index, index))
    return trace._replace(allocations=tuple(allocations))


def heads_of(trace: Trace) -> list[int]:
    """The products whose scores go into a cross-entropy."""
    found = []
    for node in trace.nodes:
        if node.op.startswith("nll_loss") and node.phase in (Phase.FORWARD, Phase.LOSS):
            index = trace.values[node.inputs[0]].producer
            while index is not None and not trace.nodes[index].macs and (operands := trace.nodes[index].inputs):
                index = trace.values[max(operands, key=lambda value: _elements(trace, value))].producer
            if index is not None and trace.nodes[index].kind is Kind.PRODUCT:
                found.append(index)
    return found


def with_chunked_loss(trace: Trace) -> Trace:
    """Each chunk of rows goes through the head, the loss and their derivatives before the next one does.

    So the scores and all that is made of them shrink, and the head's gradients exist from the first chunk on.
    """
    allocations = list(trace.allocations)
    for head in set(heads_of(trace)):
        scores = trace.values[trace.nodes[head].outputs[0]].shape
        derivatives = [
            index
            for index, node in enumerate(trace.nodes)
            if node.phase is Phase.BACKWARD and node.macs == trace.nodes[head].macs
            if node.call == trace.nodes[head].call and any(_is_like(trace, value, scores) for value in node.inputs)
        ][:2]
        for index in range(head, max(derivatives, default=head) + 1):
            for value in trace.nodes[index].outputs:
                home = trace.values[value].allocation
                if home is None or (own := trace.allocations[home]).born != index:
                    continue
                if index in derivatives:
                    allocations.append(Allocation(own.nbytes, head, derivatives[-1]))
                elif _is_like(trace, value, scores):
                    allocations[home] = own._replace(nbytes=own.nbytes // min(CHUNKS, math.prod(scores[:-1])))
    return trace._replace(allocations=tuple(allocations))


def _elements(trace: Trace, value: int) -> int:
    return math.prod(trace.values[value].shape)


def _is_like(trace: Trace, value: int, scores: tuple[int, ...]) -> bool:
    """A loss may leave out some rows, such as the last position's."""
    return scores[-1] in trace.values[value].shape and math.prod(scores) <= 2 * _elements(trace, value)
