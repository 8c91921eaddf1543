"""Which products belong to attention under a mask, and the MACs that are left without its masked pairs."""

import math

from dl_depth.engine.graph.trace import Kind, Mask, Trace

_NO_MASK = Mask()

# What a value has been through since the latest product: that product's node, a mask, and whether a softmax.
# The node is None unless both of its factors were activations, as queries and keys are.
_Scores = tuple[int | None, Mask, bool]


def masked_products(trace: Trace) -> dict[int, Mask]:
    """Returns the mask of each node that is a product of attention, by the node's index.

    Attention may be one operator, or two products around a softmax.
    """
    found: dict[int, Mask] = {}
    scores: dict[int, _Scores] = {}
    for index, node in enumerate(trace.nodes):
        if not trace.masks and not node.skipped:
            continue
        earlier = [scores[value] for value in node.operands if value in scores]
        applied = trace.masks.get(index, _NO_MASK)
        strictest = max([applied, Mask(node.skipped), *(mask for _, mask, _ in earlier)], key=_strictness)
        if node.kind is Kind.ATTENTION:
            found[index] = strictest
        elif node.kind is Kind.PRODUCT:
            for first_product, mask, is_normalised in earlier:
                if is_normalised and mask.share:  # this is the product of masked scores with the values
                    if first_product is not None:
                        found[first_product] = mask
                    found[index] = mask
            has_weight = any(trace.values[value].is_weight for value in node.inputs)
            scores |= dict.fromkeys(node.outputs, (None if has_weight else index, applied, False))
        elif (earlier or strictest.share) and not node.macs:
            products = (product for product, _, _ in earlier if product is not None)
            largest = max(products, key=lambda product: trace.nodes[product].macs, default=None)
            is_normalised = "softmax" in node.op or any(was_normalised for _, _, was_normalised in earlier)
            scores |= dict.fromkeys(node.outputs, (largest, strictest, is_normalised))
    return found


def _strictness(mask: Mask) -> tuple[bool, float]:
    """Returns a key that ranks masks by the share that they rule out. One whose share is unknown ranks highest."""
    return math.isnan(mask.share), mask.share


def unmasked_macs(trace: Trace) -> int | None:
    """Returns the MACs without the pairs that attention masks rule out, or None if a mask was too large to read."""
    masked = sum(mask.share * trace.nodes[index].macs for index, mask in masked_products(trace).items())
    if math.isnan(masked):
        return None
    return trace.macs - round(masked)
