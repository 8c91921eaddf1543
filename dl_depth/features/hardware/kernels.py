"""The kernels that eager PyTorch runs for an operator, and the work of each. `kernels.yaml` says what that costs."""

import math
from typing import NamedTuple

from dl_depth.engine.figures.traffic import Cost, itemsize
from dl_depth.engine.graph.attention import AttentionCall
from dl_depth.engine.graph.card import Hardware
from dl_depth.engine.graph.settings import Convolution, Mix, Settings, Sliding
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import Kind, Node, Trace
from dl_depth.features.hardware.attention import is_fused

_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (32, 128), (32, 32))
_CHEAP_ACTIVATIONS = ("relu", "relu6", "hardtanh", "leaky_relu", "clamp")
_SORTS = ("sort", "topk")
_THREADS_OF_AN_SM = 1024
_LAYER_NORM_ROW, _SOFTMAX_ROW = 256, 64  # what starting and reducing a row costs, in elements


class Tensor(NamedTuple):
    shape: Shape
    dtype: str
    strides: Shape | None = None  # None if it is contiguous

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> float:
        return self.elements * itemsize(self.dtype)

    @property
    def inner_axis(self) -> int:
        """Along which its elements lie closest together, counted from the end."""
        axes = [axis for axis in range(-1, -len(self.shape) - 1, -1) if self.shape[axis] > 1] or [-1]
        strides = self.strides
        return min(axes, key=lambda axis: strides[axis] or math.inf) if strides else axes[0]

    @property
    def is_channels_last(self) -> bool:
        return bool(self.strides) and self.inner_axis == 1 - len(self.shape)


class Operation(NamedTuple):
    """All that the time of an operator depends on."""

    op: str
    kind: Kind
    cost: Cost
    settings: Settings
    inputs: tuple[Tensor, ...]
    others: tuple[Tensor, ...]  # biases, masks and indices
    outputs: tuple[Tensor, ...]
    attention: AttentionCall | None = None  # without it, attention is a fused kernel already


class Kernel(NamedTuple):
    kind: str
    work: float  # FLOPs, with those wasted on tiles; or elements, if it multiplies nothing
    nbytes: float
    launches: int = 1


def operation_of(trace: Trace, node: Node, cost: Cost) -> Operation:
    def tensors(numbers: tuple[int, ...]) -> tuple[Tensor, ...]:
        return tuple([Tensor((it := trace.values[number]).shape, it.dtype, it.strides) for number in numbers])

    operands = tensors(node.inputs), tensors(node.selectors + node.extras), tensors(node.outputs)
    return Operation(node.op, node.kind, cost, node.settings, *operands, node.attention)


def kernels_of(operation: Operation, hardware: Hardware) -> list[Kernel]:
    op, kind, (macs, moved, _), _, inputs, _, outputs, _ = operation
    if not moved:
        return []
    if not outputs or not all(tensor.elements for tensor in outputs):
        return [Kernel("elementwise", 0, moved)]
    if not macs:
        return _without_products(operation, hardware.sms)
    has_shapes = len(inputs) > 1 and all(len(tensor.shape) > 1 for tensor in inputs[:2])
    if has_shapes and (isinstance(operation.settings, Convolution) or op == "convolution_backward"):
        return _convolution(operation, hardware.sms)
    if has_shapes and (kind is Kind.ATTENTION or "attention" in op):
        return _attention(operation, hardware)
    if has_shapes and kind is Kind.RECURRENT:
        return _recurrent(operation, hardware.sms)
    return _product(operation, hardware.sms) if has_shapes else [Kernel("matmul", 2 * macs, moved)]


def _rounded_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _tiled_flops(count: int, rows: int, columns: int, depth: float, sms: int | None) -> float:
    """Of `count` matrix products, on the tiles that waste least. Smaller tiles reuse less, and so run slower.

    The last wave of tiles leaves SMs idle, unless the product is so deep that it is split.
    """
    if not sms:
        return 2 * count * rows * columns * depth
    idle = sms if depth < 4 * max(rows, columns) else 0
    counts = {(high, wide): count * math.ceil(rows / high) * math.ceil(columns / wide) for high, wide in _TILES}
    areas = ((tiles + idle) * high * wide * (64 / high + 64 / wide) ** 0.3 for (high, wide), tiles in counts.items())
    return float(2 * min(areas) * (_rounded_up(depth, 32) + 32))  # writing a tile takes about one more step


def _copy(tensor: Tensor) -> Kernel:
    return Kernel("strided" if tensor.inner_axis == -1 else "transpose", tensor.elements, 2 * tensor.nbytes)


def _product(operation: Operation, sms: int | None) -> list[Kernel]:
    op, (macs, moved, _), factors, result = operation.op, operation.cost, operation.inputs[:2], operation.outputs[0]
    *_, rows, columns = (1, 1, *result.shape)
    rows = rows if len(factors[1].shape) > 2 else result.elements // columns
    flops = _tiled_flops(result.elements // (rows * columns), rows, columns, macs / result.elements, sms)
    # Operands that cannot be viewed as a stack of matrices are copied, and a bias is then added apart.
    most_axes = {"linear": 2, "matmul": 3}.get(op, math.inf)
    copies = [_copy(factor) for factor in factors if factor.strides and len(factor.shape) > most_axes]
    biases = [Kernel("strided", result.elements, 2 * result.nbytes)] if copies and operation.others else []
    # Tensor cores take rows of 16 bytes. With any other length, the tiles are fetched in smaller pieces.
    piece = math.gcd(8, *(it.shape[it.inner_axis] for it in (*factors, result) if it.shape))
    is_ragged = sms and piece < 8 and itemsize(result.dtype) == 2
    fetches = [Kernel("strided", flops / _TILES[0][0] / piece, 0, 0)] if is_ragged else []
    return [Kernel("matmul", flops, moved), *copies, *biases, *fetches]


def _recurrent(operation: Operation, sms: int | None) -> list[Kernel]:
    """The inputs of all time steps go through one product. Each step then reads the weights of the state again."""
    (macs, moved, _), settings, (data, *others) = operation.cost, operation.settings, operation.inputs
    steps, hidden = settings.steps if isinstance(settings, Mix) else 1, operation.outputs[0].shape[-1]
    rows, width = data.elements // data.shape[-1], data.shape[-1]
    if steps == 1:
        return [Kernel("matmul", _tiled_flops(1, rows, max(macs // (rows * hidden), 1), hidden, sms), moved, 2)]
    directions = 2 if sum(len(it.shape) == 2 for it in others) > 3 else 1  # each has two matrices, or three
    hidden //= directions
    gates = max(macs // (rows * (width + hidden)), 1)
    weights = max(moved - data.nbytes - operation.outputs[0].nbytes, 0) * hidden / (width + hidden)
    each = _tiled_flops(1, math.ceil(rows / steps), gates, hidden, sms)
    return [
        Kernel("matmul", _tiled_flops(1, rows, gates, width, sms), moved),
        Kernel("recurrent", steps * each, steps * weights, 2 * steps if sms else 1),
    ]


def _convolution(operation: Operation, sms: int | None) -> list[Kernel]:
    (macs, moved, _), settings, (first, weight, *_) = operation.cost, operation.settings, operation.inputs
    data, result, is_backward = first, operation.outputs[0], operation.op.endswith("backward")
    if not isinstance(settings, Convolution):  # only the weight's gradient, from that of the result and the data
        result, data, weight = first, weight, result
    elif settings.transposed:  # as the gradient of the data is
        data, result = result, data
    if len(data.shape) == len(result.shape) == len(weight.shape) - 1:  # one sample, without an axis for the batch
        data, result = (Tensor((1, *it.shape), it.dtype, it.strides and (0, *it.strides)) for it in (data, result))
    if not 2 < len(data.shape) == len(result.shape) == len(weight.shape):
        return [Kernel("convolution", 2 * macs, moved)]
    taps, width, positions = math.prod(weight.shape[2:]), weight.shape[1], result.elements // result.shape[1]
    groups, is_strided = max(data.shape[1] // width, 1), data.elements // data.shape[1] > 2 * positions
    passes, suffix = macs / (result.elements * width * taps), "_backward" * is_backward
    is_last, filters = data.is_channels_last, max(result.shape[1] // groups, 1)
    found = []
    if is_backward and len(operation.outputs) > 2:
        found.append(Kernel("reduce", result.elements, result.nbytes))
    elif sms and not is_backward and isinstance(settings, Convolution) and settings.bias:
        found.append(Kernel("strided", result.elements, 2 * result.nbytes))  # cuDNN leaves it to a kernel of torch's
    if width == 1 < groups:
        if is_last:
            return [*found, Kernel("depthwise_channels_last", 2 * macs, moved)]
        is_usual = not is_strided and (is_backward or taps in (1, 9, 25, 49))  # for which cuDNN has kernels
        is_usual &= not sms or data.dtype == "float16"
        idle = max(16 / data.shape[-1], 1) if is_usual or is_backward else 1  # a narrow map leaves lanes empty
        return [*found, Kernel(("depthwise" if is_usual else "depthwise_strided") + suffix, 2 * macs * idle, moved)]
    if taps == groups == 1 and not is_strided:
        samples = 1 if is_last or positions // result.shape[0] % 2 else result.shape[0]
        flops = passes * _tiled_flops(samples, positions // samples, filters, width, sms)
        return [*found, Kernel("matmul" if is_last else "pointwise" + suffix, flops, moved)]
    depth = _rounded_up(width, 8) * taps
    if groups > 1:
        found.append(Kernel("grouped", passes * 2 * positions * groups * _rounded_up(filters, 8) * depth, moved))
    else:
        found.append(Kernel("convolution", passes * _tiled_flops(1, positions, filters, depth, sms), moved))
    for tensor in () if is_last else (data, result):  # to and from the layout that the kernel takes
        padded = tensor.elements / tensor.shape[1] * _rounded_up(tensor.shape[1], 8)
        found.append(Kernel("layout", passes * padded, passes * 2 * tensor.nbytes))
    return found


def _attention(operation: Operation, hardware: Hardware) -> list[Kernel]:
    (macs, moved, _), sms, has_mask = operation.cost, hardware.sms, bool(operation.others)
    query, _, value = operation.inputs[operation.op.endswith("backward") :][:3]
    (queries, head), (keys, width) = query.shape[-2:], value.shape[-2:]
    heads = query.elements // (queries * head)
    if operation.attention is None or is_fused(operation.attention, hardware.capability):
        padded = _rounded_up(queries, 64) * _rounded_up(keys, 64) * (_rounded_up(head, 32) + _rounded_up(width, 32))
        waste = padded / (queries * keys * (head + width)) if sms else 1
        if operation.op.endswith("backward"):  # the scores are computed once more
            return [Kernel("attention_backward", 2.5 * macs * waste, moved)]
        return [Kernel("attention", 2 * macs * waste, moved)]
    scores = 4 * heads * queries * keys  # bytes, since the math kernel works in float32
    flops = _tiled_flops(heads, queries, keys, head, sms) + _tiled_flops(heads, queries, width, keys, sms)
    return [
        Kernel("matmul", flops * hardware.slowdown_in_float32(query.dtype), 2 * moved + 2 * scores, 2),
        Kernel("softmax", scores / 4, 2 * scores),
        Kernel("strided", scores / 4, 2 * (1 + has_mask) * scores + 3 * moved, 8),
    ]


def _without_products(operation: Operation, sms: int | None) -> list[Kernel]:
    op, kind, (_, moved, _), settings, inputs, others, (result, *_), _ = operation
    data, largest = (*inputs, result)[0], max((*inputs, *operation.outputs), key=lambda tensor: tensor.elements)
    count, row = largest.elements, (1, *largest.shape)[-1]
    suffix = "_backward" * op.endswith(("backward", "backward_data"))
    if isinstance(settings, Mix) and data.shape and (settings.is_fourier or op in _SORTS):
        kept = result if op in _SORTS else largest
        levels = math.log2(max(math.prod(kept.shape[axis] for axis in settings.axes), 2))
        work = max(kept.elements * levels, count / 4)  # `topk` sorts only what it keeps, after a look at the rest
        return [Kernel("sort" if op in _SORTS else "fourier", work, moved * len(settings.axes))]
    if "batch_norm" in op:
        if "native" not in op:
            return [Kernel("batch_norm", count, moved)]
        idle = max((sms or 1) / (*data.shape, 1, 1)[1], 1)  # an SM takes a whole channel
        return [Kernel(f"batch_norm{suffix or '_training'}", count * idle, moved)]
    if "layer_norm" in op or "rms_norm" in op:
        copies = [_copy(data)] if data.strides else []
        return [Kernel(f"layer_norm{suffix}", count + count // row * _LAYER_NORM_ROW, moved), *copies]
    if kind is Kind.NORM or "group_norm" in op:
        return [Kernel("reduce", count, moved / 2), Kernel("strided", count, moved)]
    if "softmax" in op:
        return [Kernel("softmax", count + count // row * _SOFTMAX_ROW, moved)]
    if isinstance(settings, Sliding) or ("pool" in op and suffix) or op == "col2im":
        window = math.prod(settings.kernel_size) if kind is Kind.POOL and isinstance(settings, Sliding) else 0
        indices = 8 * result.elements if op in ("max_pool1d", "max_pool2d", "max_pool3d") else 0
        return [Kernel("pool", max(result.elements * window, 4 * count if suffix else count), moved + indices)]
    if kind is Kind.RESIZE and "nearest" not in op and not result.strides:
        # A thread takes one position, through all samples and channels.
        positions = max(math.prod(result.shape[2:]), (sms or 0) * _THREADS_OF_AN_SM)
        return [Kernel("resize", math.prod(result.shape[:2]) * positions, moved)]
    if kind in (Kind.REDUCE, Kind.POOL):
        return [Kernel("reduce", count, moved)]
    if "pad" in op:
        return [Kernel("elementwise", 0, result.nbytes), Kernel("strided", count, moved)]
    operands = [tensor for tensor in inputs + others if tensor.shape]
    whole = (it for it in operands if it.elements == count and (it.strides or result.strides))
    if any(it.inner_axis != (result.inner_axis if len(it.shape) == len(result.shape) else -1) for it in whole):
        return [Kernel("transpose", count, moved)]
    if any((it.shape, it.strides) != (result.shape, result.strides) for it in operands):
        return [Kernel("strided", count, moved)]
    if any(it.dtype != result.dtype for it in operands):
        return [Kernel("cast", count, moved)]
    is_curved = kind is Kind.ACTIVATION and op not in _CHEAP_ACTIVATIONS
    return [Kernel("activation" if is_curved else "elementwise", count, moved)]
