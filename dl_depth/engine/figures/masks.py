"""Which products belong to attention under a mask, and the MACs that are left without its masked pairs."""

import math

from dl_depth.engine.graph.trace import Kind, Mask, Trace


def masked_products(trace: Trace) -> dict[int, Mask]:
    """By node. Attention may be one operator, or two products around a softmax."""
    found: dict[int, Mask] = {}
    # What each value has been through since the latest product: that node, a mask, and whether a softmax.
    scores: dict[int, tuple[int | None, Mask, bool]] = {}
    for index, node in enumerate(trace.nodes):
        if not trace.masks and not node.skipped:
            continue
        before = [scores[value] for value in node.operands if value in scores]
        masks = [trace.masks.get(index, Mask()), Mask(node.skipped), *(mask for _, mask, _ in before)]
        mask = max(masks, key=lambda it: (math.isnan(it.share), it.share))
        if node.kind is Kind.ATTENTION:
            found[index] = mask
        elif node.kind is Kind.PRODUCT:
            for first, masked, is_normalised in before:
                if is_normalised and masked.share:
                    found |= {at: masked for at in (first, index) if at is not None}
            is_of_activations = not any(trace.values[value].is_weight for value in node.inputs)
            scores |= dict.fromkeys(node.outputs, (index if is_of_activations else None, masks[0], False))
        elif (before or mask.share) and not node.macs:
            products = (first for first, _, _ in before if first is not None)
            first = max(products, key=lambda at: trace.nodes[at].macs, default=None)
            is_normalised = "softmax" in node.op or any(own for _, _, own in before)
            scores |= dict.fromkeys(node.outputs, (first, mask, is_normalised))
    return found


def unmasked_macs(trace: Trace) -> int | None:
    """None if a mask was too large to read."""
    masked = sum(mask.share * trace.nodes[index].macs for index, mask in masked_products(trace).items())
    return None if math.isnan(masked) else trace.macs - round(masked)
