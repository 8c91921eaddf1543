"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import torch

from dl_depth.engine.graph.settings import Product
from dl_depth.engine.graph.shapes import broadcast
from dl_depth.engine.graph.trace import Flow, Kind
from dl_depth.engine.operators import pricing, torch_private
from dl_depth.engine.operators.invocation import Entry, Invocation, ValueOf, Work, tensors_in
from dl_depth.engine.operators.layouts import USUAL_DTYPES, Layout, dense
from dl_depth.engine.operators.registry import register


def other_operands(call: Invocation, *factors: Any) -> list[torch.Tensor]:
    skipped = (*factors, call.get("out"))
    return [tensor for tensor in call.tensors if not any(tensor is factor for factor in skipped)]


def with_fused_activation(call: Invocation, work: Work) -> list[Work]:
    return [work, Work(Kind.ACTIVATION, [])] if "relu" in call.name or "tanh" in call.name else [work]


def _work(call: Invocation, left: Any, right: Any, inner: int, repeats: int = 1) -> Work:
    result = call.outputs[0]
    columns = result.size(-1) if result.dim() else 1
    macs = pricing.product(repeats * result.numel() // max(columns, 1), inner, columns)
    sparse = [factor for factor in (left, right) if torch_private.is_sparse(factor)]
    if len(sparse) == 2:
        macs = _meeting_entries(left, right)
    elif sparse:
        macs = _stored_share(macs, sparse[0])
    extras = other_operands(call, left, right)
    macs, settings = macs * pricing.real_products(left), Product(inner, columns, bias=bool(extras))
    return Work(Kind.PRODUCT, (left, right), extras=extras, macs=macs, settings=settings)


def _stored_share(dense_macs: int, sparse: torch.Tensor) -> int:
    return dense_macs * torch_private.sparse_parts(sparse)[-1].numel() // max(sparse.numel(), 1)


def _meeting_entries(left: torch.Tensor, right: torch.Tensor) -> int:
    """Each entry in a column of the left factor meets each entry in that row of the right one."""
    columns, rows = left.to_sparse().coalesce().indices()[-1], right.to_sparse().coalesce().indices()[-2]
    inner = left.shape[-1]
    return int((columns.bincount(minlength=inner) * rows.bincount(minlength=inner)).sum())


def _product(call: Invocation) -> list[Work]:
    left, right = call.args[:2]
    if left.is_nested and isinstance(right, torch.Tensor) and right.is_nested:
        pairs = zip(left.unbind(), right.unbind(), strict=True)
        macs = sum(pricing.product(math.prod(a.shape[:-1]), a.shape[-1], b.shape[-1]) for a, b in pairs)
        return [Work(Kind.PRODUCT, (left, right), macs=macs)]
    return with_fused_activation(call, _work(call, left, right, left.size(-1)))


def _added_product(call: Invocation) -> list[Work]:
    left, right = call.args[1:3]
    inner = 1 if call.name == "addr" else left.shape[-1]
    return [_work(call, left, right, inner, repeats=left.shape[0] if call.name == "addbmm" else 1)]


def _layout(call: Invocation) -> Layout | None:
    """For `mm` and `bmm`, with or without an addend."""
    if not 2 <= len(call.tensors) <= 3 or call.written or call.get("out_dtype"):
        return None
    *addend, left, right = call.tensors
    dtypes, rank = {tensor.dtype for tensor in call.tensors}, 3 if "bmm" in call.name else 2
    if len(dtypes) > 1 or left.dtype not in (*USUAL_DTYPES, torch.complex64, torch.complex128):
        return None
    if not left.dim() == right.dim() == rank or (*left.shape[:-2], left.shape[-1]) != right.shape[:-1]:
        return None
    shape = (*left.shape[:-1], right.shape[-1])
    return dense(shape, left.dtype) if broadcast(shape, *(tensor.shape for tensor in addend)) == shape else None


def product_then_sum(product: Callable[..., torch.Tensor]) -> Callable[[Invocation, ValueOf], Any]:
    """The expansion of `addmm` and its like, for an addend that carries data past the product."""

    def run(call: Invocation) -> torch.Tensor:
        addend, left, right = call.args[:3]
        result = product(left, right)
        scale = call["alpha"] if "alpha" in call.operator.positions else call["value"]
        in_place = bool(call.operator.signature.written)
        if not in_place and "alpha" in call.operator.positions:
            addend.expand(result.shape)  # the fused operator would not let the addend enlarge the result
        if call.get("beta") not in (None, 1):
            addend = addend.mul_(call["beta"]) if in_place else addend * call["beta"]
        return addend.add_(result, alpha=scale) if in_place else addend.add(result, alpha=scale)

    def expansion(call: Invocation, value_of: ValueOf) -> Any:
        is_added = call.get("beta") != 0 and "out" not in call.kwargs
        is_one_dtype = "alpha" not in call.operator.positions or call.args[0].dtype == call.args[1].dtype
        return run if is_added and is_one_dtype and value_of(call.args[0]).lineage.flow is Flow.DATA else None

    return expansion


register("mm bmm", Kind.PRODUCT, works=_product, layout=_layout)
_PLAIN_PRODUCTS = """
    matmul mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 _sparse_sparse_matmul _sparse_mm _sparse_mm_reduce_impl hspmm
    smm mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
    _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear _sparse_semi_structured_linear quantized::matmul
    quantized::int4mm_packed_weight_cpu quantized::linear_dynamic_fp16_unpacked_weight mkl::_mkl_linear
    quantized::linear quantized::linear_relu quantized::linear_leaky_relu quantized::linear_tanh
    quantized::linear_dynamic quantized::linear_relu_dynamic quantized::linear_dynamic_fp16
    quantized::linear_relu_dynamic_fp16
"""
register(_PLAIN_PRODUCTS, Kind.PRODUCT, works=_product)
register(
    "linear", Kind.PRODUCT, works=lambda call: [_work(call, call["input"], call["weight"], call["weight"].shape[-1])]
)

_ADDED = Entry(Kind.PRODUCT, works=_added_product)
register("addmm", _ADDED, layout=_layout, expansion=product_then_sum(torch.mm))
register("baddbmm", _ADDED, layout=_layout, expansion=product_then_sum(torch.bmm))
register("addmv", _ADDED, expansion=product_then_sum(torch.mv))
register("addbmm", _ADDED, expansion=product_then_sum(lambda left, right: torch.bmm(left, right).sum(0)))
register("addr", _ADDED, size=lambda call: call.args[1].numel() * call.args[2].numel())
register("_addmm_activation _sparse_addmm sspaddmm", _ADDED)


def _sampled_product(call: Invocation) -> list[Work]:
    """Only the entries that the addend stores are computed."""
    (work,) = _added_product(call)
    return [work._replace(macs=_stored_share(work.macs, call.args[0]))]


register("sparse_sampled_addmm", Kind.PRODUCT, works=_sampled_product)


def _grouped_product(call: Invocation) -> list[Work]:
    """The groups partition one axis, so the cost is that of one product, whichever group a row falls in."""
    left, right = call.args[:2]
    work = _work(call, left, right, left.shape[-1])
    if left.dim() == right.dim() == 2:
        work = work._replace(macs=pricing.product(left.shape[0], left.shape[1], right.shape[-1]))
    return [work]


def _is_aligned(matrices: torch.Tensor) -> bool:
    """Their rows, or else their columns, lie whole and a multiple of 16 bytes apart."""
    lines = matrices.mT if matrices.stride(-2) == 1 and matrices.stride(-1) >= matrices.shape[-2] else matrices
    return lines.stride(-1) == 1 and lines.stride(-2) >= lines.shape[-1] and lines.stride(-2) * lines.itemsize % 16 == 0


def _grouped_layout(call: Invocation) -> Layout | None:
    """For rows that are dealt among a stack of matrices, as experts are, and for the gradient of that stack."""
    left, right, offsets = call.args[0], call.args[1], call["offs"]
    if left.dim() != 2 or right.dim() not in (2, 3) or call["bias"] is not None:
        return None
    if left.dtype not in (torch.float32, torch.float16, torch.bfloat16) or call["out_dtype"] not in (None, left.dtype):
        return None
    if offsets is None or offsets.dtype != torch.int32 or offsets.shape != (right.shape[:-2] or (offsets.numel(),)):
        return None
    fits = (left.dtype, left.shape[1]) == (right.dtype, right.shape[-2]) and _is_aligned(left) and _is_aligned(right)
    shape = (*offsets.shape[: 3 - right.dim()], len(left), right.shape[-1])
    return dense(shape, left.dtype) if fits and shape[-1] * left.itemsize % 16 == 0 else None  # or it pads each row


register("_grouped_mm", Kind.PRODUCT, works=_grouped_product, layout=_grouped_layout)
register(
    "_scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback", Kind.PRODUCT, works=_grouped_product
)


def _sums_only_over_ones(call: Invocation) -> bool:
    terms, arrow, result = call.args[0].replace(" ", "").partition("->")
    if len(call.tensors) != 2 or terms.count(",") != 1:
        return False
    sizes = []
    for term, tensor in zip(terms.split(","), call.tensors, strict=True):
        front, _, back = term.partition("...")
        sizes.append(
            dict([*zip(front, tensor.shape, strict=False), *zip(back[::-1], tensor.shape[::-1], strict=False)])
        )
    summed = (sizes[0].keys() & sizes[1].keys()) - set(result if arrow else "")
    return bool(summed) and all(own[label] == 1 for label in summed for own in sizes)


def _left_to_right(call: Invocation) -> torch.Tensor:
    """Without the contraction order from opt_einsum, so that the count is the same wherever that is installed."""
    return torch_private.by_parts(call.operator.func, *call.args[:2])


# A product over axes of size 1 is kept whole, because torch would spell it as an element-wise one.
register(
    "einsum",
    Kind.PRODUCT,
    works=lambda call: [_work(call, call.tensors[0], call.tensors[-1], 1)],
    expansion=lambda call, _: None if _sums_only_over_ones(call) else _left_to_right,
)


def _vector_product(call: Invocation) -> list[Work]:
    left, right = call.args[:2]
    return [_work(call, left, right, (broadcast(left.shape, right.shape) or ())[call["dim"]])]


register("linalg_vecdot", Kind.PRODUCT, works=_vector_product)


def _distances(call: Invocation) -> list[Work]:
    """Euclidean distances are a matrix product in disguise; the other norms multiply nothing."""
    if call.get("p") not in (None, 2):
        return [Work(Kind.OTHER, call.tensors)]
    return [_work(call, call.tensors[0], call.tensors[-1], call.tensors[0].shape[-1])]


register(
    "cdist _cdist_forward _euclidean_dist _pdist_forward",
    Kind.PRODUCT,
    works=_distances,
    size=lambda call: math.prod(call.tensors[0].shape[:-1]) * max(call.tensors[-1].shape[-2:]),
)


def _triangular_solve(call: Invocation) -> list[Work]:
    """Substitution multiplies each entry off the diagonal once for each right-hand side. Divisions are left out."""
    matrix, sides = call.args[1::-1] if call.name == "triangular_solve" else call.args[:2]
    order = matrix.shape[-1]
    macs = call.outputs[0].numel() * (order - 1) // 2 * pricing.real_products(matrix)
    factors = (sides, matrix) if call.get("left") is False else (matrix, sides)
    settings = Product(order, call.outputs[0].shape[-1], bias=False)
    return [Work(Kind.PRODUCT, factors, macs=macs, settings=settings)]


register("linalg_solve_triangular triangular_solve", Kind.PRODUCT, works=_triangular_solve)


def _affine_grid(call: Invocation) -> list[Work]:
    macs = pricing.product(call.outputs[0].numel(), call.args[0].shape[-1], 1)
    return [Work(Kind.OTHER, call.tensors, macs=macs)]


register("affine_grid_generator cudnn_affine_grid_generator", Kind.OTHER, works=_affine_grid)


def _bilinear(call: Invocation) -> list[Work]:
    _, left, right = call["weight"].shape
    macs = pricing.product(call.outputs[0].numel(), left + 1, right) * pricing.real_products(call["weight"])
    return [Work(Kind.PRODUCT, call.args[:3], extras=tensors_in([call["bias"]]), macs=macs)]


register("bilinear", Kind.PRODUCT, works=_bilinear)


def _trilinear(call: Invocation) -> list[Work]:
    """What `bilinear` calls. Its derivatives call it with other axes, and are priced as all derivatives are."""
    left, right = call.args[1].shape[-2:]
    return [Work(Kind.PRODUCT, call.args[:3], macs=pricing.product(call.outputs[0].numel(), left + 1, right))]


# Only a step prices a derivative by its product. A forward pass that meets these leaves them uncounted.
ONLY_IN_STEPS = {"_trilinear": Entry(Kind.PRODUCT, works=_trilinear), "_cdist_backward": Entry(Kind.OTHER)}
