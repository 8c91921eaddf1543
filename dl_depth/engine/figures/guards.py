"""The numbers that guard a computation against extreme values, and the precision of its products.

An ordinary input leaves these idle, so two models can differ in them and still give the same results in a run.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from dl_depth.engine.figures.spelling import respelled, show_option
from dl_depth.engine.graph.constants import MASKING_NUMBER
from dl_depth.engine.graph.trace import MULTIPLYING, NORMAL_DRAWS, REARRANGING, UNIFORM_DRAWS, Node, Trace
from dl_depth.support.records import Record

EPSILON = "epsilon"
CHANCE = "chance"
THRESHOLD = "threshold of a branch"
_TINY = 1e-3  # a number up to this size is an epsilon, whether it is added or is a floor
_WEAKEST_VISIBLE_CAP = 100  # a soft cap that is wider bends ordinary values too little to show
_WEAKEST_MASK = -20  # a score this much lower has no share in a softmax, unless the scores are large
_LARGEST_EXPONENT = 700  # that a float can be raised to
_COMPARING = ("gt", "ge", "lt", "le")
_BOUNDING = ("clamp", "threshold", "maximum", "minimum", *_COMPARING)
_HUGE = 1e4  # a positive number from here on stands for infinity, as the last distance along a ray does
_FILLING = ("cat", "stack", "pad", "constant_pad_nd")
_BUILT_IN_BOUNDS = {"relu6": 6, "hardswish": 6, "hardsigmoid": 6}  # as they are written by hand
_DEFAULT_EPSILONS = {"layer_norm": 1e-5, "group_norm": 1e-5, "cosine_similarity": 1e-8, "pairwise_distance": 1e-6}
_ROOTS = ("sqrt", "std", "std_mean", "norm", "linalg_vector_norm", "hypot")
_DEFAULT_CHANCE = 0.5


class Guard(Record, frozen=True):
    """One use of an epsilon, a bound, a soft cap, a finite mask, a replacement for NaN, noise, or a chance."""

    kind: str
    value: str
    module: str
    source: str | None = None


def find_guards(trace: Trace) -> list[Guard]:
    """Returns the guards that an output depends on, however each is spelled, and the thresholds that steer Python."""
    live = trace.reaching()
    steering = trace.reaching_reads()
    exponents = {node.inputs[0] for node in trace.nodes if node.op == "exp" and node.inputs}
    guards = []
    for written in trace.nodes:
        if live.isdisjoint(written.outputs):
            if written.op in _COMPARING and not steering.isdisjoint(written.outputs):
                numbers = _numbers_in(trace, written)
                guards += [
                    Guard(THRESHOLD, show_option(number), trace.module_of(written), written.source)
                    for number in numbers
                ]
            continue
        node = respelled(trace, written)
        if node.op in ("min", "max") and len(node.operands) == 2:
            node = node._replace(op=f"{node.op}imum")
        for kind, value in _guards_in(trace, node):
            if kind == "bound" and written.outputs[0] in exponents and isinstance(value, int | float):
                value = math.exp(min(value, _LARGEST_EXPONENT))  # as if it stood after the `exp`
            shown = show_option(value)
            if kind == EPSILON and _follows_a_root(trace, node):  # where the same number is a far weaker guard
                shown += " after a root"
            guards.append(Guard(kind, shown, trace.module_of(written), written.source))
    return guards


def _follows_a_root(trace: Trace, node: Node) -> bool:
    """Whether the node guards a square root or a norm, and not the square."""
    if node.op == "cosine_similarity":
        return True
    if node.op not in ("add", *_BOUNDING) or not node.inputs:
        return False
    producer = trace.values[node.inputs[0]].producer
    while producer is not None and trace.nodes[producer].kind in REARRANGING and trace.nodes[producer].inputs:
        producer = trace.values[trace.nodes[producer].inputs[0]].producer
    if producer is None:
        return False
    root = trace.nodes[producer]
    return root.op in _ROOTS or (root.op == "pow" and _numbers_in(trace, root) == [0.5])


def _guards_in(trace: Trace, node: Node) -> Iterator[tuple[str, object]]:
    if node.op in NORMAL_DRAWS:  # since one draw that is shared and two that are not look alike in a repeatable run
        yield "noise", ""
    if node.op.startswith("randint"):
        yield "bound of a draw", " ".join(f"{number:g}" for number in _numbers_in(trace, node))
    # A draw of a few numbers may fall alike at two rates.
    yield from ((CHANCE, chance) for chance in _chances_in(trace, node) if 0 < chance < 1)
    operands = [trace.values[value] for value in node.inputs]
    if not any((value.varies or value.learned) and "float" in value.dtype for value in operands):
        if node.op in _BOUNDING and any(value.varies and "int" in value.dtype for value in operands):
            # A mask of zeros and ones has many spellings, and a run shows them all. A count may be kept from zero.
            is_floor = node.op == "clamp" and dict(node.options).get("min") == 1
            yield from (("bound", number) for number in _numbers_in(trace, node) if abs(number) > 1 or is_floor)
        return
    if not any(value.varies for value in operands) and (function := _treatment_of_negatives(node)):
        yield f"{function} of a weight", ""  # a made-up scale is positive, so a run does not show it
    if node.op in ("add", "masked_fill", "where", "scaled_dot_product_attention"):
        lowest = min(_lowest_numbers_in(trace, node), default=0)
        if MASKING_NUMBER < lowest <= _WEAKEST_MASK:
            yield "mask", lowest
    if node.op in _FILLING:
        yield from (("stand-in for infinity", number) for number in _numbers_in(trace, node) if number >= _HUGE)
    options = dict(node.options)
    if epsilon := options.get("eps", _default_epsilon(node, operands[0].dtype)):
        yield EPSILON, epsilon
    elif node.op in _BUILT_IN_BOUNDS:
        yield "bound", _BUILT_IN_BOUNDS[node.op]
    elif node.op in _BOUNDING:
        for number in _numbers_in(trace, node):
            yield EPSILON if abs(number) <= _TINY else "bound", number
    elif node.op == "add":
        yield from ((EPSILON, number) for number in _numbers_in(trace, node) if abs(number) <= _TINY)
    elif node.op.endswith("renorm"):
        yield "bound", options.get("max_norm", options.get("maxnorm"))
    elif node.op in ("huber_loss", "smooth_l1_loss"):
        yield "bound", options.get("delta", options.get("beta", 1))
    elif options.get("reduce") == "mean" and options.get("include_self") is False:
        yield "bound", 1  # of the count, as it is written by hand
    elif node.op == "nan_to_num":
        yield "replacement for NaN", ""
    elif node.op == "tanh" and (producer := operands[0].producer) is not None:
        scaling = respelled(trace, trace.nodes[producer])
        if scaling.op == "mul":
            caps = (1 / abs(number) for number in _numbers_in(trace, scaling))
            yield from (("soft cap", cap) for cap in caps if cap > _WEAKEST_VISIBLE_CAP)


def _default_epsilon(node: Node, dtype: str) -> float | None:
    """Returns the epsilon that the node's operator takes where none is given, if it has one."""
    if node.op == "rms_norm":  # that of the dtype in which it computes
        return 2**-52 if dtype == "float64" else 2**-23
    return _DEFAULT_EPSILONS.get(node.op)


def _treatment_of_negatives(node: Node) -> str | None:
    """Returns the name of the node's function if that leaves positive numbers as they are, and changes the others."""
    if node.op == "clamp" and dict(node.options).get("min") == 0:
        return "relu"
    return node.op if node.op in ("abs", "relu", "leaky_relu", "elu") else None


def _chances_in(trace: Trace, node: Node) -> list[float]:
    """Returns the rate of a `bernoulli`, or the number that a uniform draw is compared with or added to."""
    if node.op not in ("bernoulli", "add", *_BOUNDING):
        return []
    producers = (trace.values[operand].producer for operand in node.operands)
    makers = [trace.nodes[producer] for producer in producers if producer is not None]
    if node.op != "bernoulli":
        return _numbers_in(trace, node) if any(maker.op in UNIFORM_DRAWS for maker in makers) else []
    if node.called_as.endswith((".p", ".float")):
        return _numbers_in(trace, node) or [_DEFAULT_CHANCE]
    return [number for maker in makers for number in _numbers_in(trace, maker)]  # as in `rate * ones`


def _numbers_in(trace: Trace, node: Node) -> list[float]:
    """Returns the node's plain numbers and its constants of one number, less zeros."""
    numbers = [value for _, value in node.options if type(value) in (int, float)]
    for operand in node.operands:
        constant = trace.constants.get(operand)
        if constant and len(constant.values) == 1 and operand not in trace.unsteady:
            numbers += constant.values
    return [number for number in numbers if number]


def _lowest_numbers_in(trace: Trace, node: Node) -> Iterator[float]:
    """Yields the number that the node fills in, and the least element of each constant that has no positive one."""
    if node.op != "add":
        yield from _numbers_in(trace, node)
    for operand in node.operands:
        constant = trace.constants.get(operand)
        if constant and operand not in trace.unsteady and max(constant.values or constant.extent) == 0:
            yield min(constant.values or constant.extent)


def product_dtypes(trace: Trace) -> dict[str, str]:
    """Returns the dtypes in which each module's convolutions and products run, as in `bfloat16 and float32`."""
    dtypes = defaultdict(set)
    for node in trace.nodes:
        if node.kind in MULTIPLYING and node.macs and node.outputs:
            dtypes[trace.module_of(node)].add(trace.values[node.outputs[0]].dtype)
    return {module: " and ".join(sorted(names)) for module, names in dtypes.items()}
