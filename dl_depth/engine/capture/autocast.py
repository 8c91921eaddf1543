"""Makes autocast on the CPU cast as CUDA's does, which keeps far more operators in float32."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch

from dl_depth.engine.capture.cuda_casts import Casts, casts_on_cuda
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.patches import kernels_replaced, patched
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation, substitute
from dl_depth.engine.operators.registry import operator_of

RECURRENT = "lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data"
# CUDA casts the one operator that each of these comes down to: cuDNN's RNN, or a convolution. We record them whole.
_CAST_INSIDE = frozenset(
    f"aten::{name}" for name in (*RECURRENT.split(), "conv1d.padding", "conv2d.padding", "conv3d.padding")
)
# CUDA takes these in 16 bits. The CPU does not, so it keeps its own cast to float32.
_FOURIER = ("aten::fft_", "aten::stft")


class RefusedByAutocast(PassFailed):
    """The model calls an operator that CUDA's autocast does not allow."""

    def __init__(self, operator: str, error: RuntimeError) -> None:
        line = SourceFinder().current()
        if operator == "binary_cross_entropy":
            remedy = "Give the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid"
            reason = "as unsafe in 16 bits"
        else:
            remedy = "Cast its operands to float32"
            reason = f"with these operands ({str(error).strip().splitlines()[0]})"
        place = f" at {line}" if line else ""
        super().__init__(f"CUDA's autocast refuses {operator}{place}, {reason}. {remedy}, or run it without autocast.")


class _Caster:
    """The CPU's autocast kernel for each operator that CUDA casts."""

    def __init__(self, *, keeps_weights: bool) -> None:
        """With `keeps_weights`, it caches the casts of weights, as torch does within a block."""
        self._keeps_weights = keeps_weights
        self.blocks: list[Any] = []  # the autocast blocks that are open, as they were written
        # By a weight's id and a dtype: the weight, held so that the id stays its own, and its cast.
        self._cast_weights: dict[tuple[int, torch.dtype], tuple[torch.Tensor, torch.Tensor]] = {}

    def forget_weights(self) -> None:
        self._cast_weights.clear()

    def __call__(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs an operator with its operands and results cast as on CUDA."""
        with torch_private.unobserved(), torch_private.without_cpu_autocast():
            call = Invocation(operator_of(func), args, kwargs)
            casts = _casts_of(call, is_for_gpu=any(map(_is_for_gpu, self.blocks)))
            dtypes = iter(casts.operands)
            call = call.with_tensors(lambda tensor: self._cast(tensor, next(dtypes)))
            if casts.dtype_arguments:
                by_name = {name: call[name] for name in call.operator.positions}
                result = casts.func(**by_name | casts.dtype_arguments)
            else:
                result = func(*call.args, **call.kwargs)
            if not any(casts.results):
                return result
            result_dtypes = iter(casts.results)
            return substitute(result, lambda tensor: tensor.to(next(result_dtypes) or tensor.dtype))

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns the tensor in this dtype. As in torch, a trainable weight is cast once for the whole block."""
        if tensor.dtype == dtype:
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and not torch_private.is_view_of_another(tensor)
        is_caching = self._keeps_weights and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (is_weight and is_caching and tensor.dtype == torch.float32):
            return tensor.to(dtype)
        key = id(tensor), dtype
        if key not in self._cast_weights:
            with torch.enable_grad():  # a later use may need a gradient, though this one does not
                self._cast_weights[key] = tensor, tensor.to(dtype)
        return self._cast_weights[key][1]


def amp_block(device: torch.device, dtype: str) -> AbstractContextManager[object]:
    """Returns the autocast block of --amp, which on the CPU stands for a GPU's."""
    block: Any = torch.autocast(device.type, getattr(torch, dtype))
    block.stands_for_gpu = True
    return cast(AbstractContextManager[object], block)


def _is_for_gpu(block: Any) -> bool:
    """Returns whether an autocast block was written for a GPU, or is that of --amp."""
    return block.device != "cpu" or hasattr(block, "stands_for_gpu")


def _casts_of(call: Invocation, *, is_for_gpu: bool) -> Casts:
    """Returns CUDA's casts. In a block that is written for the CPU, a call that CUDA refuses runs in float32."""
    func = call.operator.func
    lower_precision = torch.get_autocast_dtype("cpu")
    if func.name() in _CAST_INSIDE:
        given = [tensor.dtype for tensor in call.tensors]
        dtypes = [lower_precision if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in given]
        return Casts(dtypes, func, {}, [])
    try:
        return casts_on_cuda(call, lower_precision)
    except RuntimeError as error:
        if is_for_gpu:
            raise RefusedByAutocast(call.name, error) from None
    dtypes = [torch.float32 if tensor.dtype == lower_precision else tensor.dtype for tensor in call.tensors]
    return Casts(dtypes, func, {}, [])


def noting_blocks() -> AbstractContextManager[object]:
    """Returns a context in which each new autocast block remembers whether it was meant to be enabled.

    Without a GPU, `autocast("cuda")` disables itself as it is made, which for a decorator is at import.
    """

    def noting(start: Callable[..., None]) -> Callable[..., None]:
        def noted(block: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any) -> None:
            start(block, device_type, dtype, enabled, *args, **kw)
            block.was_enabled = enabled

        return noted

    return patched({"torch.autocast.__init__": noting})


@contextmanager
def as_on_cuda() -> Iterator[None]:
    """Makes autocast on the CPU cast as CUDA's does, in this thread.

    The CPU stands for the GPU, so a block for either device applies to both.
    """
    thread = threading.get_ident()
    caster = _Caster(keeps_weights=True)
    enter = torch.autocast.__enter__
    leave = torch.autocast.__exit__
    stand_ins: list[list[Any]] = []  # for each open block, those that were entered in its place

    def enter_both(block: Any) -> Any:
        if threading.get_ident() != thread:
            return enter(block)
        devices = ("cpu", "cuda") if block.device in ("cpu", "cuda") else (block.device,)
        stand_ins.append([torch_private.autocast_for(block, device) for device in devices])
        caster.blocks.append(block)
        for stand_in in stand_ins[-1]:
            enter(stand_in)
        return block

    def leave_both(block: Any, *error: Any) -> None:
        if threading.get_ident() != thread:
            leave(block, *error)
            return
        caster.blocks.pop()
        for stand_in in reversed(stand_ins.pop()):
            leave(stand_in, *error)

    def clearing_ours_too(clear: Callable[[], None]) -> Callable[[], None]:
        def clear_both() -> None:
            if threading.get_ident() == thread:
                caster.forget_weights()
            clear()

        return clear_both

    wrappers: dict[str, Callable[[Any], Any]] = {
        "torch.autocast.__enter__": lambda _: enter_both,
        "torch.autocast.__exit__": lambda _: leave_both,
        "torch.clear_autocast_cache": clearing_ours_too,
        "torch.amp.autocast_mode._cast": lambda convert: lambda value, _, dtype: convert(value, "cpu", dtype),
    }
    try:
        with kernels_replaced("AutocastCPU", _kernels(caster), _Caster(keeps_weights=False)), patched(wrappers):
            yield
    finally:
        caster.forget_weights()


def _kernels(caster: _Caster) -> dict[str, _Caster | None]:
    """Returns the caster for each operator that CUDA casts, and None for each that only the CPU would."""
    kernels: dict[str, _Caster | None] = {
        name: None for name in torch_private.autocast_operators("cpu") if not name.startswith(_FOURIER)
    }
    return kernels | dict.fromkeys(torch_private.autocast_operators("cuda") | _CAST_INSIDE, caster)
