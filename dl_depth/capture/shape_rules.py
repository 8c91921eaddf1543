"""The result of an operator, worked out without running it.

The meta device answers for any operator, but its first use imports most of torch's compiler. So the common
operators are answered here, largely by running torch's own kernel on an empty or one-element stand-in.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dl_depth.capture import free_rules, mac_rules, vocabulary
from dl_depth.capture.operators import Invocation
from dl_depth.graph import Kind
from dl_depth.shapes import Shape, broadcast, show_shape

_SMALL_ENOUGH_TO_TRY = 2**20


class Outline(NamedTuple):
    """A tensor without its elements. `order` lists the axes from the outermost in memory."""

    shape: Shape
    dtype: torch.dtype
    order: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _like(tensor: torch.Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Outline:
    strides = tensor.stride()
    permuted = not tensor.is_contiguous() and 0 not in strides and (shape is None or len(shape) == len(strides))
    order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis])) if permuted else None
    return Outline(tuple(tensor.shape if shape is None else shape), dtype or tensor.dtype, order)


def _substitute(item: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_substitute(part, change, kind) for part in item)
    return item


def fill_in(outlines: Any, make: Callable[[Outline], torch.Tensor]) -> Any:
    """The operator's result, with a tensor made for each outline."""
    return _substitute(outlines, make, Outline)


def _run_on(call: Invocation, stand_in: Callable[[torch.Tensor], torch.Tensor], device: str = "cpu") -> Any:
    kwargs = {name: _substitute(item, stand_in) for name, item in call.kwargs.items() if name != "generator"}
    if "device" in call.operator.positions and call.operator.positions["device"] >= len(call.args):
        kwargs["device"] = torch.device(device)
    return call.operator.func(*_substitute(call.args, stand_in), **kwargs)


def _single(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ones([1] * tensor.dim(), dtype=tensor.dtype)


def _fitting(*shapes: Sequence[int]) -> Shape:
    shape = broadcast(*shapes)
    if shape is None:
        raise RuntimeError(f"the shapes {' and '.join(map(show_shape, shapes))} do not broadcast")
    return shape


def _pointwise(call: Invocation) -> Any:
    operands = [tensor for tensor in call.tensors if tensor is not call["out"]]
    shape = _fitting(*(tensor.shape for tensor in operands))
    if call.operator.signature.written == ("self",) and shape != operands[0].shape:
        raise RuntimeError(
            f"a result of shape {show_shape(shape)} cannot be written into {show_shape(operands[0].shape)}"
        )
    model = next((tensor for tensor in operands if tensor.shape == shape), operands[0])
    return _substitute(_run_on(call, _single), lambda result: _like(model, shape, result.dtype))


def _same_shape(call: Invocation) -> Outline:
    source = call.args[0]
    outline = _like(source, dtype=call["dtype"])
    return outline if call["memory_format"] in (None, torch.preserve_format) else outline._replace(order=None)


def _norm(call: Invocation) -> Outline:
    source, normalised = call.args[0], call["normalized_shape"]
    expected = source.shape[-len(normalised) :] if normalised else source.shape[1:2]
    for shape in [tensor.shape for tensor in call.tensors[1:]] + ([normalised] if normalised else []):
        if math.prod(shape) != math.prod(expected):
            raise RuntimeError(f"a norm over {show_shape(shape)} got a tensor of shape {show_shape(source.shape)}")
    if expected[0] % (call["num_groups"] or 1):
        raise RuntimeError(f"{expected[0]} channels do not divide into {call['num_groups']} groups")
    return Outline(tuple(source.shape), source.dtype) if normalised else _like(source)


def _reduction(call: Invocation) -> Any:
    if len(call.tensors) > 1:
        return None
    source, axes = call.tensors[0], free_rules.reduced_axes(call)
    kept = [
        1 if axis in axes else size for axis, size in enumerate(source.shape) if call["keepdim"] or axis not in axes
    ]
    result = _run_on(call, lambda tensor: torch.ones([min(size, 2) for size in tensor.shape], dtype=tensor.dtype))
    return _substitute(result, lambda tensor: Outline(tuple(kept), tensor.dtype))


def _per_sample(call: Invocation) -> Any:
    """Run the kernel on a batch of none: torch checks the shapes and gives the result's."""
    source, *others = call.args
    if call.name in _CONVOLUTIONS:
        _same_dtype(source, others[0])
        if any(tensor.is_meta for tensor in call.tensors):
            others = _substitute(others, lambda tensor: _single(tensor).expand(tensor.shape))
        batched = source.dim() != others[0].dim() - 1
    else:
        axes = next((int(letter) for letter in call.name if letter.isdigit()), 2)
        batched = source.dim() != axes + 1 or call.operator.kind is Kind.RESIZE
        if len(call.tensors) > 1 or source.dim() < axes + 1:
            return None
    nothing = torch.empty((0, *source.shape[batched:]), dtype=source.dtype)
    result = call.operator.func(nothing, *others, **call.kwargs)
    return _substitute(result, lambda empty: _like(source, (*source.shape[:batched], *empty.shape[1:]), empty.dtype))


def _same_dtype(left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype != right.dtype:
        raise RuntimeError(f"expected the same dtype, but got {left.dtype} and {right.dtype}")


def product_shape(left: Sequence[int], right: Sequence[int]) -> Shape:
    """The shape of `left @ right`, whether or not their inner sizes agree."""
    return (*_fitting(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def _product(call: Invocation) -> Outline:
    left, right = call.args[1:3] if call.name in _ADDED_PRODUCTS else call.args[:2]
    _same_dtype(left, right)
    other = right.shape[::-1] if call.name == "linear" else right.shape
    if not left.dim() or not other or left.shape[-1] != other[-min(len(other), 2)]:
        raise RuntimeError(f"the shapes {show_shape(left.shape)} and {show_shape(other)} cannot be multiplied")
    shape = product_shape(left.shape, other)
    return Outline(shape[1:] if call.name == "addbmm" else shape, call["out_dtype"] or left.dtype)


def _grouped_product(call: Invocation) -> Outline:
    left, right = call.args[:2]
    if left.dim() != right.dim():
        groups: Shape = ()
    else:
        groups = (len(left) if left.dim() == 3 else len(call["offs"]),)
    return Outline((*groups, left.shape[-2], right.shape[-1]), call["out_dtype"] or left.dtype)


def _attention(call: Invocation) -> Outline:
    query, key, value = call.args[:3]
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            f"queries, keys and values do not fit: {', '.join(show_shape(t.shape) for t in call.args[:3])}"
        )
    batch = query.shape[:-2] if call["enable_gqa"] else _fitting(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    if call["attn_mask"] is not None:
        _fitting(call["attn_mask"].shape, (*batch, query.shape[-2], key.shape[-2]))
    return _like(query, (*batch, query.shape[-2], value.shape[-1]))


def _recurrent(call: Invocation) -> Any:
    source, state = call.args[0], call["hx"]
    states = tuple(Outline(tuple(part.shape), part.dtype) for part in ([state] if torch.is_tensor(state) else state))
    first_matrix = call["w_ih"] if call["params"] is None else call["params"][0]
    if source.shape[-1] != first_matrix.shape[-1]:
        raise RuntimeError(f"expected {first_matrix.shape[-1]} input features, but got {source.shape[-1]}")
    if call["params"] is None:
        return states if len(states) > 1 else states[0]
    width = states[0].shape[-1] * (1 + call["bidirectional"])
    return (Outline((*source.shape[:-1], width), source.dtype, (1, 0, 2) if call["batch_first"] else None), *states)


def _concatenation(call: Invocation) -> Outline:
    parts = [part for part in call.args[0] if part.shape != (0,)] or call.args[0]
    dtype = parts[0].dtype
    for part in parts:
        dtype = torch.promote_types(dtype, part.dtype)
    rank = parts[0].dim() + (call.name == "stack")
    axis = range(rank)[call["dim"]]
    shapes = [(*part.shape[:axis], 1, *part.shape[axis:]) if call.name == "stack" else part.shape for part in parts]
    if len({(*shape[:axis], *shape[axis + 1 :], len(shape)) for shape in shapes}) > 1:
        raise RuntimeError(f"cannot join {', '.join(show_shape(part.shape) for part in parts)} along axis {axis}")
    return Outline((*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]), dtype)


def _embedding(call: Invocation) -> Outline:
    table, indices = call.args[:2]
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"an embedding needs integer indices, but got {indices.dtype}")
    return Outline((*indices.shape, table.shape[1]), table.dtype)


def _padded(call: Invocation) -> Outline:
    source, amounts = call.args[:2]
    shape = list(source.shape)
    for axis in range(len(amounts) // 2):
        shape[-1 - axis] += amounts[2 * axis] + amounts[2 * axis + 1]
    return _like(source, shape)


def _repeated(call: Invocation) -> Outline:
    source, times = call.args
    shape = (1,) * (len(times) - source.dim()) + tuple(source.shape)
    return Outline(tuple(size * count for size, count in zip(shape, times, strict=True)), source.dtype)


def _sized(call: Invocation) -> Outline | None:
    if call["size"] is None:
        return None
    position = call.operator.positions["size"]
    args = [[1] * len(item) if index == position else item for index, item in enumerate(call.args)]
    kwargs = {name: item for name, item in call.kwargs.items() if name != "generator"}
    tiny = Invocation(call.operator, tuple(args), kwargs)
    return Outline(tuple(call["size"]), _run_on(tiny, _single).dtype)


def _counted(call: Invocation) -> Outline:
    start, end, step = call["start"] or 0, call["end"], call["step"] or 1
    whole = all(isinstance(bound, int) for bound in (start, end, step))
    dtype = call["dtype"] or (torch.int64 if whole else torch.get_default_dtype())
    return Outline((max(math.ceil((end - start) / step), 0),), dtype)


def _square(call: Invocation) -> Outline:
    return Outline((call["n"], call["m"] or call["n"]), call["dtype"] or torch.get_default_dtype())


_CONVOLUTIONS = vocabulary.names(mac_rules.CONVOLUTIONS)
_ADDED_PRODUCTS = vocabulary.names(mac_rules.ADDED_PRODUCTS)
_RULES: dict[str, Callable[[Invocation], Any]] = {
    name: rule
    for rule, text in {
        _per_sample: f"{mac_rules.CONVOLUTIONS} im2col",
        _product: f"{mac_rules.PRODUCTS} {mac_rules.ADDED_PRODUCTS} linear",
        _grouped_product: "_grouped_mm",
        _attention: "scaled_dot_product_attention",
        _recurrent: f"{mac_rules.RECURRENT_STACKS} {mac_rules.RECURRENT_CELLS}",
        _norm: "batch_norm instance_norm layer_norm group_norm rms_norm",
        _pointwise: "gelu hardswish mish relu6 threshold rsub floor_divide masked_fill copy eq ne lt le gt ge",
        _same_shape: """
            clone _to_copy softmax log_softmax _softmax prelu roll flip tril triu channel_shuffle
            empty_like zeros_like ones_like full_like rand_like randn_like
        """,
        _concatenation: "cat stack",
        _embedding: "embedding",
        _padded: "pad constant_pad_nd",
        _repeated: "repeat",
        _sized: "empty zeros ones full rand randn randint new_empty new_zeros new_ones new_full",
        _counted: "arange",
        _square: "eye",
    }.items()
    for name in text.split()
}


def quick_outlines(call: Invocation) -> Any:
    """The outlines of the result, or None if that takes the meta device. Raises where torch would."""
    operator = call.operator
    rule = _RULES.get(operator.name)
    if rule is None and operator.is_pointwise:
        rule = _pointwise
    elif rule is None and operator.kind in (Kind.POOL, Kind.RESIZE):
        rule = _per_sample
    elif rule is None and operator.kind is Kind.REDUCE:
        rule = _reduction
    try:
        return rule(call) if rule else None
    except NotImplementedError:  # no CPU kernel for this dtype
        return None


def any_outlines(call: Invocation) -> Any:
    """The outlines of the result of any operator that has a meta kernel."""
    is_small = call.tensors and sum(tensor.numel() for tensor in call.tensors) < _SMALL_ENOUGH_TO_TRY
    if call.operator.kind is not None and is_small and call.name in _BOUNDED:
        return _substitute(_run_on(call, lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype)), _like)
    return meta_outlines(call)


def meta_outlines(call: Invocation) -> Any:
    def meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    return _substitute(_run_on(call, meta, "meta"), _like)


# Zeros are valid operands of these, and their results are no larger than their operands.
_BOUNDED = vocabulary.names("""
    gather scatter scatter_add index_add index_put index_copy topk sort cumsum cumprod glu _weight_norm_interface
""")
