"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import torch

from dl_depth.engine.graph.settings import Product
from dl_depth.engine.graph.shapes import broadcast
from dl_depth.engine.graph.trace import Flow, Kind
from dl_depth.engine.operators import pricing, torch_private
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, ValueOf, Work, tensors_in
from dl_depth.engine.operators.layouts import USUAL_DTYPES, Layout, dense
from dl_depth.engine.operators.registry import register


def other_operands(call: Invocation, *factors: Any) -> list[torch.Tensor]:
    """Returns the call's tensors that are neither these factors nor `out`, such as a bias or a mask."""
    skipped = (*factors, call.get("out"))
    return [tensor for tensor in call.tensors if not any(tensor is factor for factor in skipped)]


def with_fused_activation(call: Invocation, work: Work) -> list[Work]:
    """Returns this node, and one for an activation after it if the operator's name says that it has one."""
    if "relu" in call.name or "tanh" in call.name:
        return [work, Work(Kind.ACTIVATION, [])]
    return [work]


def _product_work(call: Invocation, left: Any, right: Any, inner: int, repeats: int = 1) -> Work:
    """Returns the node for a product in which each element of the result sums `inner` terms, `repeats` times over."""
    result = call.outputs[0]
    columns = result.size(-1) if result.dim() else 1
    macs = pricing.product(repeats * result.numel() // max(columns, 1), inner, columns)
    sparse = [factor for factor in (left, right) if torch_private.is_sparse(factor)]
    if len(sparse) == 2:
        macs = _sparse_by_sparse_macs(left, right)
    elif sparse:
        macs = _macs_of_stored_entries(macs, sparse[0])
    extras = other_operands(call, left, right)
    macs *= pricing.real_products(left)
    settings = Product(inner, columns, bias=bool(extras))
    return Work(Kind.PRODUCT, (left, right), extras=extras, macs=macs, settings=settings)


def _macs_of_stored_entries(dense_macs: int, sparse: torch.Tensor) -> int:
    """Scales the MACs of a dense product by the share of entries that a sparse tensor stores."""
    return dense_macs * torch_private.sparse_parts(sparse)[-1].numel() // max(sparse.numel(), 1)


def _sparse_by_sparse_macs(left: torch.Tensor, right: torch.Tensor) -> int:
    """Returns the MACs of a product of two sparse matrices.

    Each entry in a column of the left factor meets each entry in that row of the right one.
    """
    columns = left.to_sparse().coalesce().indices()[-1]
    rows = right.to_sparse().coalesce().indices()[-2]
    inner = left.shape[-1]
    return int((columns.bincount(minlength=inner) * rows.bincount(minlength=inner)).sum())


def _product_works(call: Invocation) -> list[Work]:
    """Returns the nodes for an operator whose first two arguments are the factors."""
    left, right = call.args[:2]
    if left.is_nested and isinstance(right, torch.Tensor) and right.is_nested:
        pairs = zip(left.unbind(), right.unbind(), strict=True)
        macs = sum(pricing.product(math.prod(a.shape[:-1]), a.shape[-1], b.shape[-1]) for a, b in pairs)
        return [Work(Kind.PRODUCT, (left, right), macs=macs)]
    return with_fused_activation(call, _product_work(call, left, right, left.size(-1)))


def _added_product_works(call: Invocation) -> list[Work]:
    """Returns the node for `addmm` and its like, whose factors follow an addend."""
    left, right = call.args[1:3]
    inner = 1 if call.name == "addr" else left.shape[-1]
    repeats = left.shape[0] if call.name == "addbmm" else 1
    return [_product_work(call, left, right, inner, repeats)]


def _linear_works(call: Invocation) -> list[Work]:
    weight = call["weight"]
    return [_product_work(call, call["input"], weight, weight.shape[-1])]


def _product_layout(call: Invocation) -> Layout | None:
    """Returns the result's layout for `mm` and `bmm`, with or without an addend, or None if the call may be wrong."""
    if not 2 <= len(call.tensors) <= 3 or call.written or call.get("out_dtype"):
        return None
    *addend, left, right = call.tensors
    dtypes = {tensor.dtype for tensor in call.tensors}
    rank = 3 if "bmm" in call.name else 2
    if len(dtypes) > 1 or left.dtype not in (*USUAL_DTYPES, torch.complex64, torch.complex128):
        return None
    if not left.dim() == right.dim() == rank or (*left.shape[:-2], left.shape[-1]) != right.shape[:-1]:
        return None
    shape = (*left.shape[:-1], right.shape[-1])
    if broadcast(shape, *(tensor.shape for tensor in addend)) != shape:
        return None
    return dense(shape, left.dtype)


def product_then_sum(product: Callable[..., torch.Tensor]) -> Callable[[Invocation, ValueOf], Any]:
    """Returns the expansion that splits `addmm` or its like into this product and a sum.

    It applies only where the addend carries data past the product, as a shortcut does.
    """

    def run_in_two_steps(call: Invocation) -> torch.Tensor:
        addend, left, right = call.args[:3]
        result = product(left, right)
        is_matrix_product = "alpha" in call.operator.positions  # `addcmul` and `addcdiv` have `value` instead
        scale = call["alpha"] if is_matrix_product else call["value"]
        beta = call.get("beta")
        if call.operator.signature.written:
            if beta not in (None, 1):
                addend = addend.mul_(beta)
            return addend.add_(result, alpha=scale)
        if is_matrix_product:
            addend.expand(result.shape)  # the fused operator would not let the addend enlarge the result
        if beta not in (None, 1):
            addend = addend * beta
        return addend.add(result, alpha=scale)

    def expansion(call: Invocation, value_of: ValueOf) -> Any:
        is_added = call.get("beta") != 0 and "out" not in call.kwargs
        is_one_dtype = "alpha" not in call.operator.positions or call.args[0].dtype == call.args[1].dtype
        if is_added and is_one_dtype and value_of(call.args[0]).lineage.flow is Flow.DATA:
            return run_in_two_steps
        return None

    return expansion


register("mm bmm", Kind.PRODUCT, works=_product_works, layout=_product_layout)
_PLAIN_PRODUCTS = """
    matmul mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 _sparse_sparse_matmul _sparse_mm _sparse_mm_reduce_impl hspmm
    smm mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
    _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear _sparse_semi_structured_linear quantized::matmul
    quantized::int4mm_packed_weight_cpu quantized::linear_dynamic_fp16_unpacked_weight mkl::_mkl_linear
    quantized::linear quantized::linear_relu quantized::linear_leaky_relu quantized::linear_tanh
    quantized::linear_dynamic quantized::linear_relu_dynamic quantized::linear_dynamic_fp16
    quantized::linear_relu_dynamic_fp16
"""
register(_PLAIN_PRODUCTS, Kind.PRODUCT, works=_product_works)
register("linear", Kind.PRODUCT, works=_linear_works)

_ADDED = OperatorEntry(Kind.PRODUCT, works=_added_product_works)
register("addmm", _ADDED, layout=_product_layout, expansion=product_then_sum(torch.mm))
register("baddbmm", _ADDED, layout=_product_layout, expansion=product_then_sum(torch.bmm))
register("addmv", _ADDED, expansion=product_then_sum(torch.mv))
register("addbmm", _ADDED, expansion=product_then_sum(lambda left, right: torch.bmm(left, right).sum(0)))
register("addr", _ADDED, size=lambda call: call.args[1].numel() * call.args[2].numel())
register("_addmm_activation _sparse_addmm sspaddmm", _ADDED)


def _sampled_product_works(call: Invocation) -> list[Work]:
    """Returns the node for a product that computes only the entries that its sparse addend stores."""
    (work,) = _added_product_works(call)
    return [work._replace(macs=_macs_of_stored_entries(work.macs, call.args[0]))]


register("sparse_sampled_addmm", Kind.PRODUCT, works=_sampled_product_works)


def _grouped_product_works(call: Invocation) -> list[Work]:
    """Returns the node for a grouped product, as experts use.

    The groups partition one axis, so the cost is that of one product, whichever group a row falls in.
    """
    left, right = call.args[:2]
    work = _product_work(call, left, right, left.shape[-1])
    if left.dim() == right.dim() == 2:
        work = work._replace(macs=pricing.product(left.shape[0], left.shape[1], right.shape[-1]))
    return [work]


def _is_aligned(matrices: torch.Tensor) -> bool:
    """Whether the rows of these matrices, or else their columns, lie whole and a multiple of 16 bytes apart."""
    lines = matrices.mT if matrices.stride(-2) == 1 and matrices.stride(-1) >= matrices.shape[-2] else matrices
    return lines.stride(-1) == 1 and lines.stride(-2) >= lines.shape[-1] and lines.stride(-2) * lines.itemsize % 16 == 0


def _grouped_layout(call: Invocation) -> Layout | None:
    """Returns the result's layout for `_grouped_mm`, or None where only the kernel can tell.

    It covers rows that are dealt among a stack of matrices, as experts are, and the gradient of that stack.
    """
    left, right = call.args[:2]
    offsets = call["offs"]
    if left.dim() != 2 or right.dim() not in (2, 3) or call["bias"] is not None:
        return None
    if left.dtype not in (torch.float32, torch.float16, torch.bfloat16) or call["out_dtype"] not in (None, left.dtype):
        return None
    if offsets is None or offsets.dtype != torch.int32 or offsets.shape != (right.shape[:-2] or (offsets.numel(),)):
        return None
    if left.dtype != right.dtype or left.shape[1] != right.shape[-2]:
        return None
    if not _is_aligned(left) or not _is_aligned(right):
        return None
    if right.shape[-1] * left.itemsize % 16:
        return None  # the kernel pads each row of the result
    groups = offsets.shape if right.dim() == 2 else ()
    return dense((*groups, len(left), right.shape[-1]), left.dtype)


register("_grouped_mm", Kind.PRODUCT, works=_grouped_product_works, layout=_grouped_layout)
register(
    "_scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback",
    Kind.PRODUCT,
    works=_grouped_product_works,
)


def _sums_only_over_ones(call: Invocation) -> bool:
    """Whether this is an `einsum` of two tensors, which sums over some axes that both have, all of size 1."""
    terms, _, result = call.args[0].replace(" ", "").partition("->")
    if len(call.tensors) != 2 or terms.count(",") != 1:
        return False
    left, right = map(_sizes_by_label, terms.split(","), call.tensors)
    summed = (left.keys() & right.keys()) - set(result)
    return bool(summed) and all(left[label] == right[label] == 1 for label in summed)


def _sizes_by_label(term: str, tensor: torch.Tensor) -> dict[str, int]:
    """Returns the size of each axis that a term of an `einsum`, such as `b...ij`, has a letter for."""
    front, _, back = term.partition("...")
    return dict([*zip(front, tensor.shape, strict=False), *zip(back[::-1], tensor.shape[::-1], strict=False)])


def _contract_left_to_right(call: Invocation) -> torch.Tensor:
    """Runs an `einsum` without opt_einsum's order, so that the count is the same whether or not that is installed."""
    return torch_private.by_parts(call.operator.func, *call.args[:2])


# A product over axes of size 1 is kept whole, because torch would spell it as an element-wise one.
register(
    "einsum",
    Kind.PRODUCT,
    works=lambda call: [_product_work(call, call.tensors[0], call.tensors[-1], 1)],
    expansion=lambda call, _: None if _sums_only_over_ones(call) else _contract_left_to_right,
)


def _vector_product_works(call: Invocation) -> list[Work]:
    left, right = call.args[:2]
    return [_product_work(call, left, right, (broadcast(left.shape, right.shape) or ())[call["dim"]])]


register("linalg_vecdot", Kind.PRODUCT, works=_vector_product_works)


def _distance_works(call: Invocation) -> list[Work]:
    """Returns the node for pairwise distances.

    Euclidean distances are a matrix product in disguise; the other norms multiply nothing.
    """
    if call.get("p") not in (None, 2):
        return [Work(Kind.OTHER, call.tensors)]
    return [_product_work(call, call.tensors[0], call.tensors[-1], call.tensors[0].shape[-1])]


register(
    "cdist _cdist_forward _euclidean_dist _pdist_forward",
    Kind.PRODUCT,
    works=_distance_works,
    size=lambda call: math.prod(call.tensors[0].shape[:-1]) * max(call.tensors[-1].shape[-2:]),
)


def _triangular_solve_works(call: Invocation) -> list[Work]:
    """Returns the node for solving a triangular system.

    Substitution multiplies each entry off the diagonal once for each right-hand side. Divisions are left out.
    """
    if call.name == "triangular_solve":
        sides, matrix = call.args[:2]
    else:
        matrix, sides = call.args[:2]
    order = matrix.shape[-1]
    macs = call.outputs[0].numel() * (order - 1) // 2 * pricing.real_products(matrix)
    factors = (sides, matrix) if call.get("left") is False else (matrix, sides)
    settings = Product(order, call.outputs[0].shape[-1], bias=False)
    return [Work(Kind.PRODUCT, factors, macs=macs, settings=settings)]


register("linalg_solve_triangular triangular_solve", Kind.PRODUCT, works=_triangular_solve_works)


def _affine_grid_works(call: Invocation) -> list[Work]:
    macs = pricing.product(call.outputs[0].numel(), call.args[0].shape[-1], 1)
    return [Work(Kind.OTHER, call.tensors, macs=macs)]


register("affine_grid_generator cudnn_affine_grid_generator", Kind.OTHER, works=_affine_grid_works)


def _bilinear_works(call: Invocation) -> list[Work]:
    _, left, right = call["weight"].shape
    macs = pricing.product(call.outputs[0].numel(), left + 1, right) * pricing.real_products(call["weight"])
    return [Work(Kind.PRODUCT, call.args[:3], extras=tensors_in([call["bias"]]), macs=macs)]


register("bilinear", Kind.PRODUCT, works=_bilinear_works)


def _trilinear_works(call: Invocation) -> list[Work]:
    """Returns the node for the operator that `bilinear` calls.

    Its derivatives call it with other axes, and are priced as all derivatives are.
    """
    left, right = call.args[1].shape[-2:]
    return [Work(Kind.PRODUCT, call.args[:3], macs=pricing.product(call.outputs[0].numel(), left + 1, right))]


# Only a step prices a derivative by its product. A forward pass that meets these leaves them uncounted.
ONLY_IN_STEPS = {
    "_trilinear": OperatorEntry(Kind.PRODUCT, works=_trilinear_works),
    "_cdist_backward": OperatorEntry(Kind.OTHER),
}
