"""Where a CPU would keep other tensors for the backward pass than a GPU does, these stand in for the GPU's kernels.

Their results are true, except that attention drops nothing and `flex_attention` masks nothing. Their gradients are
zeros, which no figure depends on.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dl_depth.engine.capture.attention import describe_attention
from dl_depth.engine.capture.autocast import RECURRENT
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.masks import MaskReader
from dl_depth.engine.capture.patches import kernels_replaced, patched
from dl_depth.engine.graph.trace import Kind, Node
from dl_depth.engine.operators import pricing, torch_private
from dl_depth.engine.operators.invocation import Invocation, Work, tensors_in
from dl_depth.engine.operators.registry import operator_of, works_of
from dl_depth.engine.operators.torch_private import by_parts
from dl_depth.features.hardware.attention import is_fused
from dl_depth.features.train_step.recorder import StepRecorder

_aten = torch.ops.aten


def _is_dense(*tensors: torch.Tensor) -> bool:
    return all(tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() for tensor in tensors)


def _suit_attention(factors: tuple[torch.Tensor, ...]) -> bool:
    """Returns whether they pass the checks that torch makes before it chooses a kernel. If not, it words the error."""
    return len({factor.dtype for factor in factors}) == 1 and all(factor.dim() >= 2 for factor in factors)


def _zeros_by_position(like: torch.Tensor) -> torch.Tensor:
    """Returns zeros that lie in memory as fused attention's results do: by position, then by head."""
    batch, heads, positions, width = like.shape
    return like.new_zeros(batch, positions, heads, width).transpose(1, 2)


class _FusedAttention(torch.autograd.Function):
    """Keeps its operands, its result and one number for each query, and never the scores."""

    @staticmethod
    def forward(
        ctx: Any, query: Any, key: Any, value: Any, mask: Any, call: Invocation, gpu: "GpuKernels", skipped: float
    ) -> Any:
        with gpu.one_kernel(call, skipped=skipped) as results:
            plain_mask = None if mask is None else mask.detach()
            result = by_parts(call.operator.func, query, key, value, plain_mask, 0, *call.args[5:], **call.kwargs)
            if value.shape[-1] != query.shape[-1]:  # a CPU has no fused kernel for these
                result = result.transpose(1, 2).contiguous().transpose(1, 2)
            results += [result, query.new_zeros(query.shape[:-1], dtype=torch.float32)]
        ctx.save_for_backward(query, key, value, mask, *results)
        ctx.gpu = gpu
        ctx.skipped = gpu.recorder.nodes[-1].skipped
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        saved = ctx.saved_tensors  # checkpointing gives them only once
        query, key, value, mask = saved[:4]
        by_query, by_key, by_value, by_mask = ctx.needs_input_grad[:4]
        by_scores = by_query or by_key or by_mask
        rows = math.prod(query.shape[:-1])
        keys = key.shape[-2]
        # Each of the two products runs once more for each of its factors that needs a gradient.
        macs = (by_query + by_key) * pricing.product(rows, query.shape[-1], keys)
        macs += (by_scores + by_value) * pricing.product(rows, keys, value.shape[-1])
        call = Invocation(operator_of(_aten._scaled_dot_product_efficient_attention_backward.default), (), {})
        work = Work(Kind.OTHER, tensors_in([gradient, saved]), macs=macs, skipped=ctx.skipped)
        with ctx.gpu.one_kernel(call, work) as results:
            results += map(_zeros_by_position, (query, key, value))
            if by_mask:
                results.append(mask.new_zeros(*query.shape[:-1], keys))
        return *results[:3], results[3] if by_mask else None, None, None, None


class _FusedRmsNorm(torch.autograd.Function):
    """Keeps its input and one number for each row."""

    @staticmethod
    def forward(ctx: Any, data: Any, weight: Any, call: Invocation, gpu: "GpuKernels") -> Any:
        with gpu.one_kernel(call) as results:
            results += [call.run_parts(), data.new_zeros(data.shape[: -len(call.args[1])], dtype=torch.float32)]
        ctx.save_for_backward(data, weight, results[1])
        ctx.gpu = gpu
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        saved = ctx.saved_tensors
        call = Invocation(operator_of(_aten._fused_rms_norm_backward.default), (), {})
        with ctx.gpu.one_kernel(call, Work(Kind.OTHER, tensors_in([gradient, saved]))) as results:
            pairs = zip(saved[:2], ctx.needs_input_grad, strict=False)
            gradients = [tensor.new_zeros(tensor.shape) if needed else None for tensor, needed in pairs]
            results += tensors_in(gradients)
        return *gradients, None, None


class GpuKernels:
    """Replaces the CPU's kernels during a recorded step, and notes where it did.

    Each stand-in returns NotImplemented where a GPU would do as a CPU does.
    """

    def __init__(self, interceptor: Interceptor, recorder: StepRecorder, capability: float | None) -> None:
        self._interceptor = interceptor
        self.recorder = recorder
        self._capability = capability
        self.unfused: dict[str, None] = {}  # the modules whose attention has no fused kernel
        self.differing: set[str] = set()  # where a real step on a CPU would hold more
        self.recurrent: list[Node] = []  # each layer as the one operator that it is on a GPU
        self._masks = MaskReader(interceptor.runner)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the stand-ins in place of torch's kernels while the context lasts."""
        kernels: dict[str, Callable[..., Any]] = {
            "dropout": self._dropout,
            "scaled_dot_product_attention": self._attention,
            "rms_norm": self._rms_norm,
            **dict.fromkeys(RECURRENT.split(), self._recurrent),
            **dict.fromkeys(("einsum", "linalg_vecdot"), self._product),
        }
        flex: dict[str, Callable[[Any], Any]] = {
            "torch.nn.attention.flex_attention._validate_device": lambda _: lambda *_: None,
            "torch.nn.attention.flex_attention.flex_attention_hop": lambda _: self._flex,
        }
        with kernels_replaced("AutogradCPU", kernels, by_parts), patched(flex):
            yield

    @contextmanager
    def one_kernel(
        self, call: Invocation, work: Work | None = None, skipped: float = 0
    ) -> Iterator[list[torch.Tensor]]:
        """Records all that runs inside as one node. The caller puts its results in the list that this yields."""
        with self._interceptor.unrecorded():
            yield call.outputs
        with torch_private.outside_the_pass():
            work = work or works_of(call)[0]
            self.recorder.record_kernel(call, work._replace(skipped=skipped or work.skipped))

    def _product(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs `einsum` or `vecdot`, and gives it the MACs that it has in a profile.

        torch spells some without a product, as `einsum` over axes of size 1.
        """
        call = Invocation(operator_of(func), args, kwargs)
        first = len(self.recorder.nodes)
        expansion = call.operator.entry.expansion
        if expansion and (run_as_parts := expansion(call, self.recorder.value_of)):
            return run_as_parts(call)
        call.outputs = [call.run_parts()]
        self.recorder.charge(call, first)
        return call.outputs[0]

    def _dropout(self, _: Any, data: torch.Tensor, p: float, train: bool) -> Any:
        """Runs dropout with a mask of one byte an element, where a CPU's has the data's dtype."""
        if not (train and 0 < p < 1 and _is_dense(data)):
            return NotImplemented
        self.differing.add("dropout")
        return torch.native_dropout(data, p, train)[0]

    def _attention(self, func: Any, *args: Any, **others: Any) -> Any:
        """Runs `scaled_dot_product_attention` as one kernel if the card has one, and otherwise by products."""
        given = Invocation(operator_of(func), args, others)
        described = describe_attention(given)
        factors = args[:3]
        query, _, value = factors
        if described is None or not _suit_attention(factors):
            return NotImplemented
        mask, p, is_causal = given["attn_mask"], given["dropout_p"], given["is_causal"]
        has_fused_kernel = is_fused(described, self._capability)
        has_odd_mask = mask is not None and (mask.requires_grad or mask.dim() == 3)
        if not has_fused_kernel or p or value.shape[-1] != query.shape[-1] or has_odd_mask:
            self.differing.add("attention")
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, query.new_full((), -math.inf))
        if not has_fused_kernel:
            self.unfused[self.recorder.modules.running] = None
            return torch_private.attention_by_products(*factors, mask, p, is_causal, **others)
        is_unbatched = query.dim() == 3
        if is_unbatched:
            factors = tuple(factor.unsqueeze(0) for factor in factors)
        call = Invocation(operator_of(func), (*factors, mask, p, is_causal), others)
        result = _FusedAttention.apply(*factors, mask, call, self, 0)
        return result.squeeze(0) if is_unbatched else result

    def _flex(self, query: Any, key: Any, value: Any, _: Any, block_mask: Any, *__: Any) -> Any:
        """Runs `flex_attention` as `torch.compile` fuses it. The result leaves out the mask and `score_mod`."""
        factors = query, *(tensor.expand(len(query), -1, -1, -1) for tensor in (key, value))
        func = _aten.scaled_dot_product_attention.default
        call = Invocation(operator_of(func), (*factors, None, 0.0, False), {"enable_gqa": True})
        statistics = query.new_zeros(query.shape[:-1], dtype=torch.float32)
        skipped = self._masks.of_flex(query, key, block_mask).share
        with torch_private.unobserved():  # or the stand-in would come back here as a call of the model's
            result = _FusedAttention.apply(*factors, None, call, self, 0 if math.isnan(skipped) else skipped)
        return result, statistics, statistics

    def _rms_norm(self, func: Any, data: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
        """Runs `rms_norm` as one kernel, if this release of torch has one for CUDA."""
        has_kernel = torch_private.operator_named("_fused_rms_norm_backward") is not None
        if not has_kernel or not _is_dense(data) or (weight is not None and weight.dtype != data.dtype):
            return NotImplemented
        self.differing.add("rms_norm")
        return _FusedRmsNorm.apply(data, weight, Invocation(operator_of(func), (data, shape, weight, eps), {}), self)

    def _recurrent(self, func: Any, *args: Any) -> Any:
        """Runs a recurrent layer as a loop of products, since what oneDNN and cuDNN keep is their own secret."""
        with patched({"torch.backends.mkldnn.enabled": lambda _: False}):
            results = by_parts(func, *args)
        call = Invocation(operator_of(func), args, {})
        recorder = self.recorder
        with torch_private.outside_the_pass():
            sequence = (recorder.number_of(results[0]),)
            for layer, work in enumerate(works_of(call)):
                inputs = tuple(map(recorder.number_of, work.inputs))
                if layer > 0:  # it reads the layer below, whose result has the shape of the last one's
                    inputs = sequence + inputs
                where = recorder.modules.stack[-1], None
                self.recurrent.append(
                    Node(call.name, work.kind, inputs, (), (), (), sequence, work.macs, work.settings, *where)
                )
        return results
