"""One spelling for operators that torch lets people write in several ways."""

import math
from typing import Any

from dl_depth.engine.graph.settings import Adaptive, Reduce, Sliding
from dl_depth.engine.graph.trace import Kind, Node, Trace

COMMUTATIVE = ("add", "mul", "maximum", "minimum")
# The kinds of the operators that others are respelled as.
KINDS_OF_RESPELLED = {"mean": Kind.REDUCE, "amax": Kind.REDUCE, "pow": Kind.ACTIVATION}
_SYNONYMS = {"hardtanh": "clamp", "clamp_min": "clamp", "clamp_max": "clamp", "bmm": "matmul", "mm": "matmul"}
_NAMED_CLAMPS: dict[tuple[object, object], str] = {(0, None): "relu", (0, 6): "relu6"}  # by their bounds


def respelled(trace: Trace, node: Node) -> Node:
    """Returns the node in its canonical form: a global pool as a reduction, `x / 2` as `x * 0.5`, and so on."""
    if node.kind is Kind.POOL:
        return _global_pool_as_reduction(trace, node)
    if node.kind is Kind.REDUCE:
        if node.op in ("max", "min"):
            return node._replace(op=f"a{node.op}")
        return node
    if node.op == "mul" and len(node.inputs) == 2 and node.inputs[0] == node.inputs[1]:
        return node._replace(op="pow", kind=Kind.ACTIVATION, inputs=node.inputs[:1], options=(("exponent", 2),))
    if not node.options and node.op not in _SYNONYMS:
        return node

    op = _SYNONYMS.get(node.op, node.op)
    options = dict(node.options)
    if op == "div" and options.keys() == {"other"} and options["other"]:
        op = "mul"
        options["other"] = 1 / options["other"]
    elif op == "sub" and options.keys() == {"other"} and options["other"]:
        op = "add"
        options["other"] = -options["other"]
    elif op == "clamp":
        op, options = _respelled_clamp(node, options)
    elif "normalized_shape" in options:
        rank = len(options.pop("normalized_shape"))
        if rank > 1:
            options["axes"] = rank
    elif node.kind is Kind.ATTENTION and "scale" in options and (shape := trace.values[node.inputs[0]].shape):
        is_default_scale = math.isclose(options["scale"] * options["scale"] * shape[-1], 1, rel_tol=1e-5)
        if is_default_scale:
            del options["scale"]
    elif op == "pad" and not options.get("value"):
        options.pop("value", None)
    return node._replace(op=op, options=tuple(options.items()))


def _respelled_clamp(node: Node, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the operator and the options of a clamp, which is a ReLU if it has a ReLU's bounds."""
    if node.op == "hardtanh":
        options = {"min": options.get("min_val", -1), "max": options.get("max_val", 1)}
    if name := _NAMED_CLAMPS.get((options.get("min"), options.get("max"))):
        return name, {}
    return "clamp", options


def _global_pool_as_reduction(trace: Trace, node: Node) -> Node:
    """Returns a pool over the whole map as a mean or a maximum, and any other pool as it is."""
    settings = node.settings
    if not isinstance(settings, Adaptive | Sliding) or not node.inputs or not node.outputs:
        return node
    shape = trace.values[node.inputs[0]].shape
    if isinstance(settings, Adaptive):
        rank = len(settings.output_size)
        is_global = set(settings.output_size) == {1}
    else:
        rank = len(settings.kernel_size)
        is_global = settings.kernel_size == shape[-rank:] and not any(settings.padding)
    if not is_global:
        return node
    axes = tuple(range(len(shape) - rank, len(shape)))
    return node._replace(op="mean" if "avg" in node.op else "amax", kind=Kind.REDUCE, settings=Reduce(axes), options=())


def show_option(value: Any) -> str:
    """Returns an operator's option as text. A number has five figures, so that another machine gives the same."""
    if isinstance(value, tuple):
        return ", ".join(map(show_option, value))
    if type(value) in (int, float) and abs(value) < 1e300:
        return f"{value:.5g}"
    return str(value).lower()
