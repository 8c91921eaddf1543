"""Look-ups, scatters, and operators that find indices."""

import math

import torch

from dl_depth.engine.graph.settings import Mix, NewAxis
from dl_depth.engine.graph.shapes import broadcast
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import (
    Invocation,
    OperatorEntry,
    Role,
    arguments,
    axes_of,
    every_tensor,
    tensors_in,
)
from dl_depth.engine.operators.registry import register


def _mix_along_dim(call: Invocation) -> Mix:
    return Mix(axes_of(call))


def _mix_of_all_axes(call: Invocation) -> Mix:
    return Mix(tuple(range(call.tensors[0].dim())))


def _masks(call: Invocation) -> list[torch.Tensor]:
    """Returns those of the call's indices that are masks, whose elements decide the result's shape."""
    return [index for index in tensors_in(call["indices"]) if index.dtype in (torch.bool, torch.uint8)]


def _indices_by_axis(call: Invocation) -> list[tuple[int, torch.Tensor]]:
    """Returns each indexed axis with its indices, or nothing if there is a mask, which may span several axes."""
    if _masks(call):
        return []
    return [(axis, index) for axis, index in enumerate(call["indices"]) if index is not None]


def _indexed_axes(call: Invocation) -> Mix:
    """Returns the axes along which indexing may read any position."""
    if _masks(call):
        return _mix_of_all_axes(call)
    return Mix(tuple(axis for axis, _ in _indices_by_axis(call)))


def _indexed_size(call: Invocation) -> int:
    """Returns how many elements `table[indices]` has. With a mask, that is at most the table's own count."""
    table = call.args[0]
    by_axis = dict(_indices_by_axis(call))
    picked = broadcast((), *(index.shape for index in by_axis.values())) or ()
    return math.prod(picked) * math.prod(size for axis, size in enumerate(table.shape) if axis not in by_axis)


register(
    "index _unsafe_index",
    Kind.GATHER,
    settings=_indexed_axes,
    size=_indexed_size,
    reads=_masks,
    indices=_indices_by_axis,
)
_LOOK_UP = OperatorEntry(
    Kind.GATHER,
    settings=lambda _: Mix((0,)),
    size=lambda call: call["indices"].numel() * call["weight"].shape[1],
    indices=lambda call: [(0, call["indices"])],
)
register("embedding", _LOOK_UP)
register("embedding_bag _embedding_bag _embedding_bag_forward_only", _LOOK_UP, reads=arguments("offsets"))
_ALONG_DIM = OperatorEntry(Kind.GATHER, settings=_mix_along_dim, indices=lambda call: [(call["dim"], call["index"])])
register("gather", _ALONG_DIM, size=lambda call: call["index"].numel())
register(
    "index_select",
    _ALONG_DIM,
    size=lambda call: call["index"].numel() * call["self"].numel() // call["self"].shape[call["dim"]],
)
register("take _unsafe_masked_index", Kind.GATHER, settings=_mix_of_all_axes)
register("masked_select", Kind.GATHER, settings=_mix_of_all_axes, reads=arguments("mask"))
_QUANTIZED = """
    quantized::embedding_byte quantized::embedding_4bit quantized::embedding_bag_byte quantized::embedding_bag_4bit
"""
register(_QUANTIZED, Kind.GATHER)

register("index_add index_copy index_reduce scatter scatter_add scatter_reduce", _ALONG_DIM, kind=Kind.OTHER)
register("index_fill", _ALONG_DIM, kind=Kind.OTHER, settings=None)
register("index_put _index_put_impl _unsafe_index_put", Kind.OTHER, indices=_indices_by_axis)
_SCATTERING = """
    put masked_scatter slice_scatter select_scatter diagonal_scatter as_strided_scatter embedding_renorm sparse_mask
"""
register(_SCATTERING, Kind.OTHER)
_SAMPLING = """
    grid_sampler grid_sampler_2d grid_sampler_3d cudnn_grid_sampler segment_reduce torchvision::roi_align
    torchvision::roi_pool torchvision::ps_roi_align torchvision::ps_roi_pool torchvision::qroi_align
    torchvision::box_iou_rotated _chunk_cat hash_tensor lu_unpack _unsafe_masked_index_put_accumulate
"""
register(_SAMPLING, Kind.OTHER, settings=_mix_of_all_axes)
register(
    "one_hot",
    Kind.OTHER,
    settings=lambda call: NewAxis(call["self"].dim()),
    size=lambda call: call["self"].numel() * max(call["num_classes"], 1),
    reads=lambda call: call.tensors if call["num_classes"] < 0 else [],
)

_FINDS = OperatorEntry(Kind.OTHER, Role.FINDS_INDICES)
register("sort topk cummax cummin", _FINDS, settings=_mix_along_dim)
register("bucketize searchsorted", _FINDS)
register("nonzero_static histc multinomial", _FINDS, settings=_mix_of_all_axes)
register(
    "nonzero unique_dim _unique _unique2 unique_consecutive unique_dim_consecutive bincount",
    _FINDS,
    settings=_mix_of_all_axes,
    reads=every_tensor,
)
register("torchvision::nms torchvision::qnms", Kind.OTHER, settings=_mix_of_all_axes, reads=every_tensor)
register("_convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo", Kind.OTHER, reads=every_tensor)
