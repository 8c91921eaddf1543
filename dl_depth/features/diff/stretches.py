"""Compares what follows a weight layer in a model and in its export, as far as no spelling can explain a difference."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from dl_depth.engine.figures.layers import WEIGHT_KINDS, Layer
from dl_depth.engine.figures.spelling import show_option
from dl_depth.engine.figures.traits import NO_TRAITS
from dl_depth.engine.graph.constants import are_equal
from dl_depth.features.profile.metrics import Architecture

_NORMS = ("layer_norm", "group_norm", "instance_norm", "rms_norm")  # a batch norm may be folded away
# The operators that leave a mark in any export, each with the other ways in which exporters spell it.
_SPELLINGS: dict[str, list[set[str]]] = {
    **{op: [] for op in ("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "softplus", "tanh", "sigmoid")},
    **{op: [] for op in ("erf", "softmax", "hardsigmoid")},
    **{op: [{"mean"}, {"sum"}, *({other} for other in _NORMS)] for op in _NORMS},
    "silu": [{"sigmoid", "mul"}],
    "glu": [{"sigmoid", "mul"}],
    "gelu": [{"erf"}, {"tanh", "mul"}],
    "mish": [{"softplus", "tanh"}],
    "hardswish": [{"hardsigmoid", "mul"}],
    "log_sigmoid_forward": [{"sigmoid", "log"}],
    "log_softmax": [{"softmax", "log"}],
    "scaled_dot_product_attention": [{"softmax"}],
    "max_pool": [{"amax"}],
}
# These hide none of the above. Beside any other operator, the absence of one proves nothing.
_PLAIN = re.compile(
    r"add|r?sub|mul|div|neg|pow|r?sqrt|reciprocal|log|cat|stack|pad|mean|sum|var|amax|batch_norm|pixel_(un)?shuffle"
    r"|linear|matmul|addmm|conv.*|embedding|lstm|gru|rnn_(tanh|relu)|(adaptive_)?avg_pool.d|upsample.*"
    r"|addc(mul|div)|linalg_vector_norm"
)
_NUMBERS = ("other", "exponent", "eps", "negative_slope", "alpha", "min", "max")  # options that a file keeps
_WITH_DEFAULTS = ("leaky_relu", "elu", "layer_norm")  # a usual value is not recorded
_FOLDED = ("batch_norm", "pad")


class Stretch(NamedTuple):
    """A weight layer and the layers that follow it, up to the next weight layers."""

    start: str  # the weight layer's label, or nothing behind the inputs
    layers: list[Layer]
    readers: list[Layer]

    @property
    def is_quantized(self) -> bool:
        return any(layer.weight_bytes < 2 * layer.params for layer in self.layers + self.readers)

    @property
    def operators(self) -> list[str]:
        return [op for layer in self.layers for op in _operators(layer)]


def _operators(layer: Layer) -> list[str]:
    return [re.sub(r".*max_pool.*", "max_pool", op) for op in layer.parts or [layer.op]]


def stretch_differences(old: Stretch, new: Stretch) -> Iterator[tuple[Layer, str]]:
    """Yields each difference in words, with a layer at which it lies."""
    gone, added = _lacking(old, new), _lacking(new, old)
    if gone or added:
        was, now = (" and ".join(ops) for ops in (gone, added))
        detail = f"{was} to {now}" if gone and added else f"added {now}" if added else f"removed {was}"
        yield next(iter((gone or added).values())), f"after {old.start or 'the input'}: {detail}"
    elif _unfolded(old.operators) == _unfolded(new.operators):
        yield from _setting_differences(old, new)
        yield from _permuted_readers(old, new)


def _unfolded(operators: list[str]) -> list[str]:
    return ["linear" if op in ("matmul", "addmm") else op for op in operators if op not in _FOLDED]


def _lacking(own: Stretch, other: Stretch) -> dict[str, Layer]:
    """Returns the operators of a stretch that the other has in no spelling, each with its layer."""
    if not all(op in _SPELLINGS or _PLAIN.fullmatch(op) for op in own.operators + other.operators):
        return {}
    has = set(other.operators)
    may_have = has.union(*(parts for op in has for parts in _SPELLINGS.get(op, ())))
    if own.is_quantized or other.is_quantized:  # a range that starts at zero may or may not stand for these
        may_have |= {"relu", "relu6"}
    found = {}
    for layer in own.layers:
        for op in _operators(layer):
            if op in _SPELLINGS and op not in may_have and not any(parts <= has for parts in _SPELLINGS[op]):
                found[op] = layer
    if may_have.isdisjoint(("mul", "div")) and "sigmoid" in has and (gate := _gate(own)):
        found["sigmoid times a value"] = gate
    return found


def _gate(stretch: Stretch) -> Layer | None:
    """Returns the layer that multiplies by the sigmoid just before it, as a SiLU in parts does."""
    steps = [(op, layer) for layer in stretch.layers for op in _operators(layer)]
    pairs = itertools.pairwise(steps)
    return next((layer for (first, _), (second, layer) in pairs if (first, second) == ("sigmoid", "mul")), None)


def _setting_differences(old: Stretch, new: Stretch) -> Iterator[tuple[Layer, str]]:
    """Yields the numbers that differ between two stretches of the same operators. Factors may come in any order."""
    before, after = _settings(old), _settings(new)
    if before.keys() != after.keys() or any(len(before[key]) != len(after[key]) for key in before):
        return
    for (op, name), values in after.items():
        was, now = (sorted(value for value, _ in side) for side in (before[op, name], values))
        if was != now:
            label = "constant" if name == "other" else name
            yield values[0][1], f"{op}: {label} {', '.join(was)} to {', '.join(now)}"


def _settings(stretch: Stretch) -> dict[tuple[str, str], list[tuple[str, Layer]]]:
    """Returns the values of each operator's settings, each with its layer."""
    found: dict[tuple[str, str], list[tuple[str, Layer]]] = {}
    for layer in stretch.layers:
        if layer.op in _FOLDED or layer.kind in WEIGHT_KINDS:
            continue
        options = (layer.traits or NO_TRAITS).options
        values = {name: options[name] for name in _NUMBERS if name in options}
        if layer.op in _WITH_DEFAULTS:
            values = dict.fromkeys(_NUMBERS, "its default") | values
        if layer.kind == "pool":
            values |= {name: str(layer.settings[name]) for name in ("kernel_size", "stride") if name in layer.settings}
        for name, value in values.items():
            found.setdefault((layer.op, name), []).append((value, layer))
    return found


def _permuted_readers(old: Stretch, new: Stretch) -> Iterator[tuple[Layer, str]]:
    """Yields the sole reader of a stretch, if only one model swaps the axes of what it reads and the shape stays."""
    if len(old.readers) != 1 or len(new.readers) != 1:
        return
    (before,), (after,) = old.readers, new.readers
    for layer in (*old.layers, *new.layers, before, after):
        # Exporters lay a sequence out anew, and move a transposition past layers without weights.
        if layer.kind == "recurrent" or layer.parts or (layer.length is None and (layer.traits or NO_TRAITS).reads):
            return
    was, now = _permutation(before), _permutation(after)
    if before.input_shape == after.input_shape and was is not None and now is not None and bool(was) != bool(now):
        yield after, f"now reads its input {now or 'as it comes'}; was {was or 'as it came'}"


def _permutation(layer: Layer) -> str | None:
    """Returns in words how a layer's input is permuted, or None if more is done to it. A matrix may be its weight."""
    traits = layer.traits or NO_TRAITS
    found = re.fullmatch(r"(permuted \d+(?:, \d+){2,})?(?:(?:, )?permuted 1, 0)?", traits.reads)
    if found is None or bool(found[1]) != bool(traits.digest):
        return None
    return found[1] or ""


class _Spelling(NamedTuple):
    """An operator with a plain number among its options."""

    op: str
    option: str
    number: str


def with_plain_numbers(model: Architecture, other: Architecture) -> Architecture:
    """Returns the model with the single numbers that it holds in buffers as options, spelled as in the other."""
    in_file = set()
    for layer in other.layers:
        if layer.traits:
            op = layer.traits.same_as or layer.op
            in_file |= {_Spelling(op, name, text) for name, text in layer.traits.options.items()}
    return model._replace(layers=[_with_plain_number(layer, model, in_file) for layer in model.layers])


def _with_plain_number(layer: Layer, model: Architecture, in_file: set[_Spelling]) -> Layer:
    """Returns the layer with the single number that it reads from a buffer as an option, which is how a file has it.

    A layer does not say on which side of a difference or a quotient its buffer stands, so the file's spelling decides.
    """
    number = _buffered_number(layer, model)
    if number is None or layer.traits is None:
        return layer
    spellings = [_Spelling(layer.op, "exponent" if layer.op == "pow" else "other", show_option(number))]
    if layer.op == "sub":
        spellings = [_Spelling("add", "other", show_option(-number)), _Spelling("rsub", "other", show_option(number))]
    elif layer.op == "div" and number:
        spellings = [_Spelling("mul", "other", show_option(1 / number))]
    for spelling in spellings:
        if spelling in in_file or layer.op in ("add", "mul"):
            options = {spelling.option: spelling.number} | layer.traits.options
            traits = layer.traits._replace(options=options, constants=[], by_value=None)
            return layer._replace(op=spelling.op, traits=traits)
    return layer


def _buffered_number(layer: Layer, model: Architecture) -> float | None:
    """Returns the value of the one constant that a layer reads, if the model holds that as a tensor without axes."""
    if layer.traits is None or len(layer.traits.constants) != 1 or model.behaviour is None:
        return None
    for held in (model.behaviour.constants or {}).values():
        if not held.shape and held.values and are_equal(held.sketch, layer.traits.constants[0]):
            return held.values[0]
    return None
