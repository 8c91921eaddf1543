"""Operators that combine every position along some axes: reductions, running totals and Fourier transforms."""

from dl_depth.engine.graph.settings import Mix, Reduce
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, Role, Work, axes_of, every_tensor
from dl_depth.engine.operators.layouts import elementwise_size
from dl_depth.engine.operators.registry import BY_TAG, free_work, register

_REDUCTION = BY_TAG["reduction"] = OperatorEntry(Kind.REDUCE, settings=lambda call: Reduce(axes_of(call)))
register(
    "sum nansum mean prod amax amin aminmax var std var_mean std_mean logsumexp norm linalg_vector_norm count_nonzero",
    _REDUCTION,
)
register("any all", _REDUCTION, role=Role.COMPARES)
register("argmax argmin median nanmedian mode kthvalue", _REDUCTION, role=Role.FINDS_INDICES)


def _max_or_min_works(call: Invocation) -> list[Work]:
    """Returns the node for `max` or `min`: a reduction of one tensor, or an element-wise choice between two."""
    work = free_work(call)
    if len(work.inputs) == 2:
        return [work._replace(kind=Kind.ACTIVATION, settings=None)]
    return [work]


register("max min", _REDUCTION, role=Role.FINDS_INDICES, works=_max_or_min_works, size=elementwise_size)

_MIXES = OperatorEntry(Kind.OTHER, settings=lambda call: Mix(axes_of(call)))
register("cumsum cumprod logcumsumexp _logcumsumexp _sparse_softmax", _MIXES)
register("trace dist _aminmax _is_all_true _is_any_true _sparse_sum", _MIXES)
register("histogram _histogramdd_bin_edges _histogramdd_from_bin_cts", _MIXES, reads=every_tensor)
register("_fft_c2c _fft_c2r _fft_r2c", Kind.OTHER, settings=lambda call: Mix(axes_of(call), is_fourier=True))
