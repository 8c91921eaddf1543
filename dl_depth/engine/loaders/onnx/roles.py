"""Tells a file's learned tensors from its other constants, by how the graph uses each and never by its name."""

from enum import Enum
from typing import NamedTuple

import torch

from dl_depth.engine.loaders.onnx.graph import OnnxFile, Step
from dl_depth.engine.loaders.onnx.operators.registry import operand_name, rule_for
from dl_depth.engine.loaders.onnx.tensors import StoredTensor

# These hand their first operand on, as a weight goes through them on its way to a layer.
_MOVING = frozenset(
    ("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile",
     "Slice", "Split", "QuantizeLinear", "DequantizeLinear")
)  # fmt: skip
_SCALING = ("Mul", "Div")
_PRODUCTS = ("MatMul", "Einsum", *_SCALING)
_NEUTRAL_AFFINE = {"weight": 1, "bias": 0}  # what each of a norm's operands holds if it changes nothing
# The axis of a layer's weight that counts its outputs.
_OUTPUT_AXES = {
    "Conv": 0, "ConvInteger": 0, "QLinearConv": 0, "ConvTranspose": 1, "MatMul": -1, "MatMulInteger": -1,
    "QLinearMatMul": -1, "Gemm": -1,
}  # fmt: skip
_ADDING = ("Add", "com.microsoft.QLinearAdd")
_QUANTIZING = ("Cast", "QuantizeLinear", "DequantizeLinear")
_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_TAKING_FRESH_WEIGHTS = ("Add", "Sub", *_SCALING, "Concat")  # as a shift, a scale or a class token
_MOST_MASKING_STEPS = 4  # from a mask to its softmax, past other masks, a bias and a scale
_LARGEST_MASKING = -100  # what Swin adds to the scores that it masks


class TensorRole(Enum):
    """What a stored tensor is to the model."""

    PARAMETER = "parameter"
    RUNNING_MEAN = "running_mean"
    RUNNING_VAR = "running_var"
    CALIBRATION = "onnx_calibration"  # a scale or a zero point of quantization
    CONSTANT = "constant"


class _Use(NamedTuple):
    step: Step
    operand: str  # the name that the operator's function has for it


class RoleFinder:
    """Finds the role of each of a file's stored tensors."""

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._readers = file.readers()
        self._producers = {name: step for step in file.graph.all_steps() for name in step.outputs}
        # Some exporters, such as Paddle's, write every weight as a `Constant` node.
        floats = [tensor for tensor in file.stored.values() if tensor.is_initializer and tensor.dtype.is_floating_point]
        self._has_initializers = bool(floats)
        self._has_weight_initializers = any(len(tensor.shape) > 1 for tensor in floats)  # and not only scales

    def role_of(self, name: str) -> TensorRole:
        tensor = self._file.stored[name]
        uses = self._uses(name)
        operands = {use.operand for use in uses}
        if "running_mean" in operands:
            return TensorRole.RUNNING_MEAN
        if "running_var" in operands:
            return TensorRole.RUNNING_VAR
        if any(map(self._calibrates, uses)):
            return TensorRole.CALIBRATION
        return TensorRole.PARAMETER if self._is_learned(name, tensor, uses) else TensorRole.CONSTANT

    def is_bias(self, name: str) -> bool:
        """Whether a tensor is added to a layer's result, once it is dequantized or reshaped."""
        return any(use.step.op in _ADDING or use.operand == "bias" for use in self._uses(name)[:1])

    def may_be_filler(self, name: str) -> bool:
        """Whether a tensor holds ones or zeros that may as well be the exporter's as the model's untrained weights."""
        if self._is_neutral_in_norms(name):
            return True
        return not any(map(self._is_weight, self._uses(name))) and self._file.stored[name].is_ones_or_zeros()

    def _is_neutral_in_norms(self, name: str) -> bool:
        """Whether a tensor holds only ones that norms scale by, or only zeros that they add.

        Exporters write those for a norm that learns nothing. An untrained norm's real weights look the same.
        """
        uses = self._uses(name)
        if not uses or not all("Normalization" in use.step.op and use.operand in _NEUTRAL_AFFINE for use in uses):
            return False
        tensor = self._file.stored[name]
        if not tensor.elements or not tensor.dtype.is_floating_point:
            return False
        return set(tensor.first_row()) == {_NEUTRAL_AFFINE[uses[0].operand]}

    def _is_filler(self, name: str, tensor: StoredTensor, uses: list[_Use]) -> bool:
        """Whether the graph shows that a norm's ones or zeros are no weights of the model."""
        if not self._is_neutral_in_norms(name):
            return False
        if not tensor.shape or (self._has_initializers and not tensor.is_initializer):
            return True
        return all(self._normalises_groups(use.step) for use in uses)

    def _is_helper(self, name: str, tensor: StoredTensor, uses: list[_Use]) -> bool:
        """Whether a tensor holds only ones or only zeros, and none of its uses is one for an untrained weight.

        Exporters write those as a first state, a tensor to fill, the result of an empty case, or a default factor.
        """
        if any(self._may_take_fresh_weight(name, tensor, use) for use in uses):
            return False
        return tensor.is_ones_or_zeros()

    def _may_take_fresh_weight(self, name: str, tensor: StoredTensor, use: _Use) -> bool:
        """Whether models have weights that start as ones or zeros and are used like this."""
        step = use.step
        if rule_for(step) is None or self._is_weight(use) or len(step.inputs) == 1:
            return True
        return step.op in _TAKING_FRESH_WEIGHTS and not self._has_entry_per_row(name, tensor, step)

    def _has_entry_per_row(self, name: str, tensor: StoredTensor, step: Step) -> bool:
        """Whether an operand spans the first axis of a step's result, which counts samples and not features."""
        result = self._file.declared.get(step.outputs[0]) if step.outputs else None
        if result is None or result.axes is None or name not in step.inputs:
            return False
        return len(tensor.shape) == len(result.axes) > 1 and tensor.shape[0] > 1

    def _normalises_groups(self, step: Step) -> bool:
        """Whether this is a group norm as exporters spell it: an instance norm between two reshapes."""
        if step.op != "InstanceNormalization" or not step.outputs:
            return False
        before = self._producers.get(step.inputs[0])
        after = {reader.op for reader, _ in self._readers.get(step.outputs[0], ())}
        return before is not None and before.op == "Reshape" and after == {"Reshape"}

    def _is_fixed_kernel(self, tensor: StoredTensor, use: _Use) -> bool:
        """Whether the file shows that a convolution does not learn this kernel, as a blur does not."""
        if use.step.op not in ("Conv", "ConvTranspose") or use.operand != "weight":
            return False
        if self._has_weight_initializers and not tensor.is_initializer:
            return True
        # A learned upsampling may start as one bilinear filter for all channels.
        return use.step.op == "Conv" and use.step.attributes.get("group", 1) > 1 and tensor.repeats_one_filter()

    def _is_single_bias(self, use: _Use) -> bool:
        """Whether this is an addition to the result of a layer that has one output and no bias of its own."""
        if use.step.op not in _ADDING:
            return False
        for name in use.step.inputs:
            source = self._source(name, through=(*_QUANTIZING, *_RESHAPING, "Mul"))  # a scale multiplies
            layer = self._producers.get(source)
            if layer is None or layer.op not in _OUTPUT_AXES:
                continue
            has_bias = any(given and operand_name(layer, place) == "bias" for place, given in enumerate(layer.inputs))
            if not has_bias and self._count_outputs(layer) == 1:
                return True
        return False

    def _count_outputs(self, layer: Step) -> int | None:
        """Returns a layer's output features, or None if it has no stored weight. A product's may be on either side."""
        right = 3 if layer.op.startswith("QLinear") else 1  # after the left one's scale and zero point
        if len(layer.inputs) <= right:
            return None
        axes = {right: 0 if layer.attributes.get("transB") else _OUTPUT_AXES[layer.op]}
        if "Conv" not in layer.op:
            axes[0] = -1 if layer.attributes.get("transA") else -2
        for position, axis in axes.items():
            weight = self._file.stored.get(self._source(layer.inputs[position], through=_QUANTIZING))
            if weight and weight.shape:
                return weight.shape[axis] if len(weight.shape) > 1 else 1  # a vector gives one number
        return None

    def _source(self, name: str, through: tuple[str, ...]) -> str:
        """Returns the value that this one is made from, going back along the first operands of these operators."""
        while name and (step := self._producers.get(name)) and step.op in through and step.inputs:
            name = step.inputs[0]
        return name

    def _is_learned(self, name: str, tensor: StoredTensor, uses: list[_Use]) -> bool:
        if not tensor.elements or not (tensor.dtype.is_floating_point or self._is_quantized(name, tensor, uses)):
            return False
        if self._is_helper(name, tensor, uses):
            return False
        if not uses:
            return tensor.is_initializer and tensor.elements > 1 and name not in self._readers
        if all(map(self._makes_angles, uses)) or self._is_filler(name, tensor, uses):
            return False
        if all(self._is_fixed_kernel(tensor, use) for use in uses):
            return False
        if any(self._is_weight(use) and not self._is_lookup_of_factors(use) for use in uses):
            return tensor.is_initializer or not self._has_initializers or not _is_made_by_formula(tensor)
        if self._has_initializers and not tensor.is_initializer:
            return False
        is_data = any(use.operand not in _settings_of(use.step) for use in uses)
        if tensor.elements == 1:
            is_bias = bool(tensor.shape) and any(map(self._is_single_bias, uses))
            return is_bias or (is_data and name in self._file.learned_numbers)
        return is_data and not self._is_fixed_table(tensor, uses)

    def _is_fixed_table(self, tensor: StoredTensor, uses: list[_Use]) -> bool:
        """Whether a tensor is a folded mask, or a table of sines and cosines.

        Only a mask that hides nothing is all ones or all zeros. Elsewhere that is how a scale or a shift starts.
        """
        if tensor.is_ones_or_zeros() and not any(map(self._may_mask, uses)):
            return False
        return _is_made_by_formula(tensor)

    def _may_mask(self, use: _Use) -> bool:
        """Whether an operand is no scale, shift or token, or one that goes into a softmax with no layer between."""
        if use.step.op not in _TAKING_FRESH_WEIGHTS:
            return True
        steps = {use.step}
        for _ in range(_MOST_MASKING_STEPS):
            following = {later.step for step in steps for later in self._next_uses(step)}
            if any(step.op == "Softmax" or "Attention" in step.op for step in following):
                return True
            steps = {step for step in following if step.op in ("Add", "Where", "Max", *_SCALING)}
        return False

    def _is_quantized(self, name: str, tensor: StoredTensor, uses: list[_Use]) -> bool:
        """Whether a tensor of integers stands for other numbers. Bytes may also be a mask."""
        for step, position in self._readers.get(name, ()):
            if "DequantizeLinear" in step.op or "QLinear" in step.op or operand_name(step, position) == "bias":
                return True
        return tensor.dtype in (torch.int8, torch.uint8) and any(map(self._is_weight, uses))

    def _uses(self, name: str) -> list[_Use]:
        """Returns the steps that compute with a value, past those that only move it."""
        uses = []
        pending = [name]
        seen = {name}
        while pending:
            for step, position in self._readers.get(pending.pop(), ()):
                if step.op.removeprefix("com.microsoft.") in _MOVING and position == 0:
                    pending += set(step.outputs) - seen
                    seen.update(step.outputs)
                elif step.op not in ("Shape", "Size", "CastLike"):
                    uses.append(_Use(step, operand_name(step, position)))
        return uses

    def _next_uses(self, step: Step) -> list[_Use]:
        return self._uses(step.outputs[0]) if step.outputs else []

    def _is_weight(self, use: _Use) -> bool:
        """Whether this is an operand that a layer learns, such as a kernel, a bias or a table."""
        rule = rule_for(use.step)
        return rule is not None and use.operand in rule.weights

    def _is_lookup_of_factors(self, use: _Use) -> bool:
        """Whether the rows of a table only ever scale other data, as a rotary table's do."""
        if use.step.op != "Gather":
            return False
        following = [later.step for later in self._next_uses(use.step)]
        return bool(following) and all(
            step.op in _SCALING and self._file.stored.keys().isdisjoint(step.inputs) for step in following
        )

    def _makes_angles(self, use: _Use) -> bool:
        """Whether this is a product of which only the sine and the cosine are taken, as of fixed frequencies."""
        if use.step.op not in _PRODUCTS:
            return False
        functions = set()
        for later in self._next_uses(use.step):
            if later.step.op == "Concat":
                functions |= {last.step.op for last in self._next_uses(later.step)}
            else:
                functions.add(later.step.op)
        return functions == {"Sin", "Cos"}

    def _calibrates(self, use: _Use) -> bool:
        """Whether this is a scale or a zero point. Dynamic quantization multiplies a weight's scale by the data's."""
        if use.operand.endswith(("_scale", "zero_point")):
            return True
        producers = (self._producers.get(name) for name in use.step.inputs)
        return use.step.op == "Mul" and any(step and step.op == "DynamicQuantizeLinear" for step in producers)


def _settings_of(step: Step) -> frozenset[str]:
    """Returns the operands of a step that are never learned."""
    rule = rule_for(step)
    return rule.reads | rule.constants if rule else frozenset()


def _is_made_by_formula(tensor: StoredTensor) -> bool:
    """Whether a tensor of several rows starts with one that no training leaves.

    Exporters fold masks, sines and cosines into such tables. Their first row holds only 0, 1 and masking numbers.
    """
    if sum(size > 1 for size in tensor.shape) < 2 or not tensor.dtype.is_floating_point:
        return False
    row = tensor.first_row()
    return bool(row) and all(number in (0, 1) or number <= _LARGEST_MASKING for number in row)
