"""Finds what surrounds a graph's recurrent layers: their stacks, their states, and the inputs that they read."""

from collections.abc import Iterator
from itertools import pairwise

from dl_depth.engine.loaders.onnx.graph import OnnxFile, Step
from dl_depth.engine.loaders.onnx.operators.recurrent import GATES, STACK_STATES
from dl_depth.engine.loaders.onnx.operators.registry import operand_name, rule_for
from dl_depth.engine.loaders.onnx.tensors import StoredTensor

_RECURRENT = ("LSTM", "GRU", "RNN", "com.microsoft.DynamicQuantizeLSTM")
_RESHAPING = ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Transpose")
_SELECTING = ("Gather", "Slice", "Split")
_KEEPING_LEADING_AXES = ("Identity", "Cast", "MatMul", "Gemm", "Add", "Mul", "Relu", "Tanh", "LayerNormalization")


def mark_stacked_states(file: OnnxFile) -> None:
    """Replaces each `Concat` of the final states of stacked layers, which would count as a shortcut around them.

    Exporters write one node for each layer of a stack, and join their states to make torch's `h_n`.
    """
    producers = {name: step for step in file.graph.all_steps() for name in step.outputs if name}
    for step in file.graph.all_steps():
        if step.op != "Concat" or step.attributes != {"axis": 0} or len(step.inputs) < 2:
            continue
        if not all(_is_final_state(name, producers) for name in step.inputs):
            continue
        layers = [producers[name] for name in step.inputs]
        if all(_feeds(lower, upper, producers) for lower, upper in pairwise(layers)):
            step.op = STACK_STATES
            step.attributes = {}


def _is_final_state(name: str, producers: dict[str, Step]) -> bool:
    layer = producers.get(name)
    return layer is not None and layer.op in _RECURRENT and name in layer.outputs[1:]


def _feeds(lower: Step, upper: Step, producers: dict[str, Step]) -> bool:
    """Whether one layer's data is another's sequence, at most reshaped."""
    step = upper
    while step.inputs and step.inputs[0] in producers:
        if step.inputs[0] == lower.outputs[0]:
            return True
        step = producers[step.inputs[0]]
        if step.op not in _RESHAPING:
            break
    return False


def find_packed_weights(file: OnnxFile, parameters: list[str]) -> dict[str, tuple[int, ...]]:
    """Returns the order of torch's gates for each parameter that only recurrent layers of one kind read, as weights.

    The module holds these as torch does. Split during a pass, they would count as activations, and show in a diff.
    """
    readers = file.readers()
    returned = {name for graph in file.all_graphs() for name in graph.outputs}
    found = {}
    for name in parameters:
        uses = {(step.op, position, rule_for(step) is not None) for step, position in readers.get(name, ())}
        if len(uses) != 1 or name in returned:
            continue
        op, position, is_known = uses.pop()
        if is_known and op in GATES and _is_packed(file.stored[name].shape, position, len(GATES[op])):
            found[name] = GATES[op]
    return found


def _is_packed(shape: tuple[int, ...], position: int, gates: int) -> bool:
    """Whether the operand at this position is a matrix or a bias, in a shape that splits into directions and gates."""
    if 0 in shape:
        return False
    if position in (1, 2):
        return len(shape) == 3 and shape[0] <= 2 and shape[1] % gates == 0
    return position == 3 and len(shape) == 2 and shape[0] <= 2 and shape[1] % (2 * gates) == 0


def count_padded_biases(file: OnnxFile, parameters: list[str]) -> int:
    """Returns how many zeros fill the second of a recurrent layer's two biases, where the source may have had one."""
    packed = (file.stored[name] for name in find_packed_weights(file, parameters))
    biases = (tensor.to_torch() for tensor in packed if len(tensor.shape) == 2 and tensor.data is not None)
    halves = (bias.chunk(2, dim=1)[1] for bias in biases)
    return sum(half.numel() for half in halves if not half.any())


def find_zero_states(file: OnnxFile) -> set[tuple[Step, int]]:
    """Returns each recurrent layer that starts from a state of zeros, with that state's position as an operand."""
    if not any(step.op in _RECURRENT for step in file.graph.all_steps()):
        return set()
    zeros = {name for name, tensor in file.stored.items() if _holds_zeros(tensor)}
    found = set()
    for step in file.graph.all_steps():
        if step.op == "ConstantOfShape":
            if "value" not in step.attributes or _holds_zeros(step.attributes["value"]):
                zeros.update(filter(None, step.outputs))
        elif step.op in (*_RESHAPING, *_SELECTING, "Expand") and not zeros.isdisjoint(step.inputs[:1]):
            zeros.update(filter(None, step.outputs))
        elif step.op in _RECURRENT:
            for position, name in enumerate(step.inputs):
                if name in zeros and operand_name(step, position) in ("hidden", "cell"):
                    found.add((step, position))
    return found


def _holds_zeros(tensor: object) -> bool:
    """Whether this is a stored tensor of floats in which every byte is zero."""
    if not isinstance(tensor, StoredTensor) or tensor.data is None or not tensor.is_ones_or_zeros():
        return False
    return tensor.data[tensor.offset : tensor.offset + tensor.nbytes].count(0) == tensor.nbytes


def initial_states(file: OnnxFile) -> set[str]:
    """Returns the inputs that a recurrent layer starts from, whole or in part."""
    found = set()
    for name, layer, position in _recurrent_readers(file, _RESHAPING + _SELECTING, through_lookups=False):
        if operand_name(layer, position) in ("hidden", "cell"):
            found.add(name)
    return found


def time_major_inputs(file: OnnxFile) -> set[str]:
    """Returns the inputs that a recurrent layer reads with time as their first axis, and the batch as their second."""
    found = set()
    for name, layer, position in _recurrent_readers(file, _KEEPING_LEADING_AXES, through_lookups=True):
        if position == 0 and not layer.attributes.get("layout"):
            found.add(name)
    return found


def _recurrent_readers(
    file: OnnxFile, through: tuple[str, ...], *, through_lookups: bool
) -> Iterator[tuple[str, Step, int]]:
    """Yields each input, a recurrent layer that it reaches through these operators, and its position as an operand."""
    readers = file.readers()
    branch_results = _branch_results(file)
    for name in file.graph.inputs:
        pending = [name]
        seen = {name, ""}
        while pending:
            value = pending.pop()
            if value in branch_results and branch_results[value] not in seen:
                pending.append(branch_results[value])
                seen.add(branch_results[value])
            for step, position in readers.get(value, ()):
                is_lookup = through_lookups and step.op == "Gather" and position == 1
                if step.op in _RECURRENT:
                    yield name, step, position
                elif is_lookup or (step.op in through and position == 0):
                    pending += set(step.outputs) - seen
                    seen.update(step.outputs)


def _branch_results(file: OnnxFile) -> dict[str, str]:
    """Returns the result of its `If` that each output of a branch becomes."""
    results: dict[str, str] = {}
    for step in file.graph.all_steps():
        if step.op == "If":
            for branch in step.subgraphs:
                results.update(zip(branch.outputs, step.outputs, strict=False))
    return results
