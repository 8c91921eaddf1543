"""Operators that move elements and compute none: views, copies, casts, padding and concatenation."""

import math
from typing import Any

import torch

from dl_depth.engine.graph import settings as ops
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.families.elementwise import elementwise
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, Role, arguments, axes_of, every_tensor
from dl_depth.engine.operators.layouts import enlarged, shrunk
from dl_depth.engine.operators.registry import register


def _rank(call: Invocation) -> int:
    """Returns how many axes the first operand has. A scalar counts as one, since torch lets callers name its axis 0."""
    return call.tensors[0].dim() or 1


def _swapped_axes(call: Invocation, first: int, second: int) -> ops.Permute:
    """Returns the permutation that exchanges two axes of the first operand."""
    order = list(range(_rank(call)))
    order[first], order[second] = order[second], order[first]
    return ops.Permute(tuple(order))


def _slice_settings(call: Invocation) -> ops.Slice | None:
    data = call["self"]
    if data.is_nested:
        return None
    axis = call["dim"] % _rank(call)
    start, _, _ = slice(call["start"], None).indices(data.shape[axis])
    return ops.Slice(axis, start, call["step"])


def _select_settings(call: Invocation) -> ops.Select:
    axis = call["dim"] % _rank(call)
    index = call.get("index") or 0
    if index < 0:
        index += call["self"].size(axis)
    return ops.Select(axis, index)


def _unfold_settings(call: Invocation) -> ops.Unfold:
    return ops.Unfold(call["dimension"] % _rank(call), call["size"], call["step"])


def _strided_settings(call: Invocation) -> ops.Mix | None:
    """Returns a mix of all axes for `as_strided`, or None if it moves no element.

    torch itself uses it to relabel the strides of axes of size 1.
    """
    data, result = call.tensors[0], call.outputs[0]
    if data is result or _element_addresses(data) == _element_addresses(result):
        return None
    return ops.Mix(axes_of(call))


def _element_addresses(tensor: torch.Tensor) -> tuple[object, ...]:
    """Returns what decides where each element lies: the offset, then the size and stride of each axis longer than 1."""
    return tensor.storage_offset(), *(axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] > 1)


# The recorder tells a copy from a view by where the result lies.
register(
    "permute permute_copy",
    Kind.VIEW,
    settings=lambda call: ops.Permute(tuple(axis % _rank(call) for axis in call["dims"])),
)
register("transpose transpose_copy", Kind.VIEW, settings=lambda call: _swapped_axes(call, call["dim0"], call["dim1"]))
register("t t_copy", Kind.VIEW, settings=lambda call: _swapped_axes(call, 0, -1))
register("slice slice_copy", Kind.VIEW, settings=_slice_settings)
register("select select_copy unbind", Kind.VIEW, settings=_select_settings)
_SPLIT = OperatorEntry(Kind.VIEW, settings=lambda call: ops.Split(call["dim"] % _rank(call)))
register("split split_with_sizes", _SPLIT)
register("unsafe_split unsafe_split_with_sizes", _SPLIT, role=Role.DESCRIBES)
register("unfold unfold_copy", Kind.VIEW, settings=_unfold_settings)
register("as_strided", Kind.VIEW, settings=_strided_settings)
register("view_as_real", Kind.VIEW, settings=lambda call: ops.NewAxis(call["self"].dim()))
register("view_as_complex", Kind.VIEW, settings=lambda call: ops.Select(_rank(call) - 1))
register("clone _to_copy", elementwise(Kind.VIEW))
register("copy", elementwise(Kind.VIEW, Role.OVERWRITES))
_COPIES = """
    reshape contiguous _reshape_copy _lazy_clone lift_fresh_copy _pin_memory _to_dense _to_sparse_csc _to_sparse_bsr
    _to_sparse_bsc _coalesce _coalesced to_mkldnn to_padded_tensor quantize_per_tensor quantize_per_channel
    quantize_per_tensor_dynamic dequantize int_repr _make_per_tensor_quantized_tensor
    _make_per_channel_quantized_tensor quantized::dropout
"""
register(_COPIES, Kind.VIEW)
register("_to_sparse _to_sparse_csr", Kind.VIEW, reads=every_tensor)
register("tensor_split", OperatorEntry(reads=arguments("tensor_indices_or_sections")))
register("set resize resize_as _unsafe_view lift lift_fresh detach", Kind.VIEW, Role.DESCRIBES)
_QUERIES = """
    record_stream is_same_size is_set_to is_pinned is_coalesced dense_dim sparse_dim _nnz _dimI _dimV qscheme q_scale
    q_zero_point q_per_channel_axis _has_same_storage_numel _assert_tensor_metadata _fused_sdp_choice sym_size
    sym_stride sym_numel sym_storage_offset sym_is_contiguous is_contiguous size stride numel dim storage_offset
    _cudnn_rnn_flatten_weight
"""
register(_QUERIES, Kind.OTHER, Role.DESCRIBES)
_REPACKING = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_compressed_tensor
    _nested_tensor_from_tensor_list _nested_from_padded q_per_channel_scales q_per_channel_zero_points
    quantized::linear_unpack quantized::embedding_bag_unpack channel_shuffle
"""
register(_REPACKING, Kind.OTHER)
register("_nested_tensor_from_mask", Kind.OTHER, reads=every_tensor)
register("_pack_padded_sequence", Kind.OTHER, reads=arguments("lengths"))
register("_pad_packed_sequence", Kind.OTHER, reads=arguments("batch_sizes"))


def _join_settings(call: Invocation) -> ops.Join:
    return ops.Join((call.get("dim") or 0) % call.outputs[0].dim(), is_new_axis="stack" in call.name)


def _concatenated_layout(call: Invocation) -> Any:
    """Returns the layout of what `cat` makes.

    The kernel itself gives the dtype and the order in memory, on parts that are cut down to two an axis.
    """
    shapes = [part.shape for part in call.tensors]
    if call.written or not all(shape and shape.numel() for shape in shapes):
        return NotImplemented
    try:
        small = call.with_tensors(shrunk).run_whole()
    except Exception:
        return None  # at full size, the kernel's message has the true shapes
    axis = call["dim"] % small.dim()
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        return None
    return enlarged(small, (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]))


_JOINS = OperatorEntry(
    Kind.CONCAT, settings=_join_settings, size=lambda call: sum(tensor.numel() for tensor in call.tensors)
)
register("cat", _JOINS, layout=_concatenated_layout)
register("stack _stack block_diag quantized::cat quantized::cat_relu", _JOINS)


def _pad_settings(call: Invocation) -> ops.Pad:
    amounts = call.args[1]
    return ops.Pad(before=tuple(reversed(amounts[::2])), mode=call.get("mode") or "constant")


def _padded_size(call: Invocation) -> int:
    """Returns how many elements the padded tensor has. Cropping, by a negative amount, is ignored."""
    data, amounts = call.args[:2]
    added = [before + after for before, after in zip(amounts[::2], amounts[1::2], strict=True)] + [0] * data.dim()
    return math.prod(size + max(more, 0) for size, more in zip(reversed(data.shape), added, strict=False))


_PADS = """
    pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d
"""
register(_PADS, Kind.OTHER, settings=_pad_settings, size=_padded_size)


def _roll_settings(call: Invocation) -> ops.Settings:
    if not call["dims"]:
        return ops.Mix(axes_of(call))  # it rolls the flattened tensor
    return ops.Roll(tuple(axis % _rank(call) for axis in call["dims"]), tuple(call["shifts"]))


def _flip_settings(call: Invocation) -> ops.Flip:
    return ops.Flip(axes_of(call, "dims") if call["dims"] else (), tuple(range(call["self"].dim())))


def _rotation_settings(call: Invocation) -> ops.Flip:
    """Returns `rot90` as a flip and a permutation."""
    first, second = (axis % _rank(call) for axis in call["dims"])
    turns = call["k"] % 4
    flipped = [(), (second,), (first, second), (first,)][turns]
    if turns % 2:
        return ops.Flip(flipped, _swapped_axes(call, first, second).order)
    return ops.Flip(flipped, tuple(range(_rank(call))))


def _interleave_settings(call: Invocation) -> ops.Settings:
    if isinstance(call["repeats"], int) and call["dim"] is not None and call["self"].dim():
        return ops.Repeat(call["dim"] % _rank(call), call["repeats"])
    return ops.Mix(axes_of(call))


def _repeats_to_read(call: Invocation) -> list[torch.Tensor]:
    """Returns the tensor of repeats if its elements decide the result's shape."""
    return call.selectors if call["output_size"] is None else []


def _interleaved_size(call: Invocation) -> int:
    repeats = call["repeats"]
    return call.tensors[0].numel() * (repeats if isinstance(repeats, int) else 1)


register("roll", Kind.OTHER, settings=_roll_settings)
register("flip", Kind.OTHER, settings=_flip_settings)
register("rot90", Kind.OTHER, settings=_rotation_settings)
register("repeat", Kind.OTHER, size=lambda call: call["self"].numel() * math.prod(call["repeats"]))
register("repeat_interleave", Kind.OTHER, settings=_interleave_settings, size=_interleaved_size, reads=_repeats_to_read)
register("diag_embed", Kind.OTHER, size=lambda call: call["self"].numel() * call["self"].shape[-1])
