"""One spelling for operators that torch lets people write in several ways."""

import math
from typing import Any

from dl_depth.engine.graph.settings import Adaptive, Reduce, Sliding
from dl_depth.engine.graph.trace import Kind, Node, Trace

COMMUTATIVE = ("add", "mul", "maximum", "minimum")
_SYNONYMS = {"hardtanh": "clamp", "clamp_min": "clamp", "clamp_max": "clamp", "bmm": "matmul", "mm": "matmul"}
_CLAMPS = {(0, None): "relu", (0, 6): "relu6"}
KINDS = {"mean": Kind.REDUCE, "amax": Kind.REDUCE, "pow": Kind.ACTIVATION}  # of those that others are spelled as


def respelled(trace: Trace, node: Node) -> Node:
    """A global pool is a reduction, dividing by a number is multiplying, and so on."""
    if node.kind is Kind.POOL:
        return _pool(trace, node)
    if node.kind is Kind.REDUCE:
        return node._replace(op=f"a{node.op}") if node.op in ("max", "min") else node
    if node.op == "mul" and len(node.inputs) == 2 and node.inputs[0] == node.inputs[1]:
        return node._replace(op="pow", kind=Kind.ACTIVATION, inputs=node.inputs[:1], options=(("exponent", 2),))
    if not node.options and node.op not in _SYNONYMS:
        return node
    op, options = _SYNONYMS.get(node.op, node.op), dict(node.options)
    if op in ("div", "sub") and options.keys() == {"other"} and options["other"]:
        op, options = ("mul", {"other": 1 / options["other"]}) if op == "div" else ("add", {"other": -options["other"]})
    elif op == "clamp":
        op, options = _clamp(node, options)
    elif "normalized_shape" in options:
        rank = len(options.pop("normalized_shape"))
        options |= {"axes": rank} if rank > 1 else {}
    elif node.kind is Kind.ATTENTION and "scale" in options and (shape := trace.values[node.inputs[0]].shape):
        if math.isclose(options["scale"] * options["scale"] * shape[-1], 1, rel_tol=1e-5):  # which is the default
            del options["scale"]
    elif op == "pad" and not options.get("value"):
        options.pop("value", None)
    return node._replace(op=op, options=tuple(options.items()))


def _clamp(node: Node, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if node.op == "hardtanh":
        options = {"min": options.get("min_val", -1), "max": options.get("max_val", 1)}
    named = _CLAMPS.get((options.get("min"), options.get("max")))  # type: ignore[arg-type]
    return (named, {}) if named else ("clamp", options)


def _pool(trace: Trace, node: Node) -> Node:
    settings = node.settings
    if not isinstance(settings, Adaptive | Sliding) or not node.inputs or not node.outputs:
        return node
    shape = trace.values[node.inputs[0]].shape
    if isinstance(settings, Adaptive):
        rank, is_global = len(settings.output_size), set(settings.output_size) == {1}
    else:
        rank = len(settings.kernel_size)
        is_global = settings.kernel_size == shape[-rank:] and not any(settings.padding)
    if not is_global:
        return node
    axes = tuple(range(len(shape) - rank, len(shape)))
    return node._replace(op="mean" if "avg" in node.op else "amax", kind=Kind.REDUCE, settings=Reduce(axes), options=())
