"""Everything that dldepth replaces in torch and the standard library while a model runs, and why.

A target that this release of torch lacks is skipped: no model can reach it either.
"""

import concurrent.futures  # noqa: F401 (a target)
import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.library import fallthrough_kernel

from dl_depth.engine.operators import torch_private
from dl_depth.support.interpreter import replaced

PATCHES = {
    # While the model is open
    "numpy.random.bit_generator.randbits": "A generator without a seed would give other figures at each run.",
    "random.Random.seed": "The same.",
    # While the model is built
    "torch.nn.init._no_grad_trunc_normal_": "It reads its own samples, so it is put off whole, however it is imported.",
    "torch.jit.ScriptModule.__init__": "TorchScript may save or fold weights, which must be computed first.",
    "torch._C._freeze_module": "Freezing folds constants, and fails if a function mode sees that.",
    "torch.jit._freeze.run_frozen_optimizations": "The second half of freezing.",
    "torch.nn.MultiheadAttention.__init__": "After a failure, it takes heads that do not divide, to explain them.",
    "torch.nn.GroupNorm.__init__": "After a failure, it takes groups that do not divide, to explain them.",
    # While a model that should be small is built
    "torch.nn.modules.conv._ConvNd.__init__": "The size of its weight says enough, and watching each operator is slow.",
    "torch.nn.modules.batchnorm._NormBase.__init__": "The same.",
    "torch.nn.Linear.__init__": "The same.",
    "torch.nn.LayerNorm.__init__": "The same.",
    # Reads of memory that no mode sees, before which all that was skipped is computed
    "torch.jit.ScriptFunction.__call__": "TorchScript's `tolist` calls no operator.",
    "torch._C._from_dlpack": "Every `from_dlpack` calls it, and a capsule may hold any tensor.",
    "torch.utils.dlpack._from_dlpack": "Older releases import it by name.",
    "threading.Thread.start": "Modes belong to one thread.",
    "concurrent.futures.ThreadPoolExecutor.submit": "Its threads may have been started before the pass.",
    # Code that names a GPU
    "torch.utils._device.DeviceContext.__init__": "`set_default_device` and `with torch.device()` name one here.",
    "torch.set_default_tensor_type": "It may be given `torch.cuda.FloatTensor`.",
    "torch.cuda.__class__": "Its streams, events and tensor types need a driver.",
    "torch.mps.__class__": "Its `synchronize` needs a Mac.",
    "torch.accelerator.__class__": "Its `synchronize` needs a GPU.",
    "torch.autocast.__init__": "Without a GPU, a block for CUDA forgets that it was enabled.",
    "torch.autocast.__enter__": "The model's `autocast('cuda')` must apply to the CPU, and ours must answer for CUDA.",
    "torch.autocast.__exit__": "The end of such a block.",
    "torch.clear_autocast_cache": "The casts of weights that are made in place of CUDA's are dropped with torch's.",
    "torch.amp.autocast_mode._cast": "`custom_fwd` casts only the tensors that are on its device.",
    "torch._C._set_sdp_use_flash": "The CPU's flash attention stands for each of a GPU's fused kernels.",
    "torch._C._set_sdp_use_mem_efficient": "The CPU lacks this kernel.",
    "torch._C._set_sdp_use_cudnn": "The CPU lacks this one too.",
    "torch._C._set_sdp_use_math": "The CPU needs it for calls that a GPU would fuse.",
    "torch._C._get_flash_sdp_enabled": "It must give the model's choice, and not what the CPU runs with.",
    "torch._C._get_mem_efficient_sdp_enabled": "The same.",
    "torch._C._get_cudnn_sdp_enabled": "The same.",
    "torch._C._get_math_sdp_enabled": "The same.",
    "transformers.PreTrainedModel._check_and_adjust_attn_implementation": "Flash attention needs a package and a GPU.",
    # While a script runs
    "torch.nn.Module.__call__": "Torch's hooks for all modules are not given the keywords of a call.",
    "torch.nn.Module.__init__": "The methods of each class are watched, since `forward` may never be called.",
    "torch.jit._recursive.create_script_module": "TorchScript must read those methods as they were written.",
    "torch.optim.Optimizer.__init__": "The optimizers say what is trained, and how.",
    "torch.autograd.backward": "A script may train without an optimizer.",
    "torch.utils.data.DataLoader.__iter__": "One batch needs no workers.",
    "torch.distributed.init_process_group": "The other ranks never come.",
    "torch.nn.parallel.DistributedDataParallel.__init__": "It would wait for them.",
    "torch.distributed.all_gather": "A collective cannot be skipped, and would need the values of all before it.",
    "torch.distributed.all_gather_into_tensor": "The same.",
    "torch.distributed.all_reduce": "The same.",
    "torch.distributed.broadcast": "The same.",
    "torch.nn.SyncBatchNorm.convert_sync_batchnorm": "The converted layers refuse a CPU.",
    "torch.multiprocessing.spawn": "Rank 0 runs in this process.",
    "torch.multiprocessing.set_start_method": "It fails in a second run.",
    "multiprocessing.set_start_method": "The same.",
    "torch.set_num_interop_threads": "The same.",
    "torch.serialization.default_restore_location": "A checkpoint may name a GPU.",
    "torch.compile": "A compiled function would hide the call of the model.",
    "multiprocessing.process.BaseProcess.start": "Only a fork is watched as its parent is.",
    "multiprocessing.pool.Pool.__init__": "A pool would replace the workers that are ended.",
    "signal.signal": "The script's thread may not set a handler, which might save a checkpoint.",
    "subprocess.Popen.__init__": "Another Python program would really train.",
    "os.system": "The same.",
    "os.execv": "The same.",
    "os.execve": "The same.",
    # A forward pass
    "torch.nn.Module.__setattr__": "Assigning a tensor frees the old one, which a snapshot of ours may keep alive.",
    "torch.no_grad.__enter__": "The pass has no gradients, so torch's switch cannot show the model's own blocks.",
    "torch.no_grad.__exit__": "The end of such a block.",
    # The search for mistakes
    "torch.nn.Module.train": "The line at which a pass leaves eval mode is the cause of its dropouts.",
    # A pass with a speedup
    "torch.nn.MultiheadAttention.forward": "It is given `need_weights=False`, as the advised edit would give it.",
    "torch.nn.functional.multi_head_attention_forward": "The same.",
    # A run that confirms a diff
    "torch.Tensor.numpy": "It calls no operator, and what NumPy is given must be compared.",
    "torch.Tensor.item": "The number that a draw is compared with in Python is seen by no operator.",
    "random.random": "The same.",
    "random.uniform": "The same.",
    "numpy.random.random": "The same.",
    "numpy.random.rand": "The same.",
    "numpy.random.uniform": "The same.",
    # A training step; the last two are dispatch keys, whose kernels are replaced
    "torch.autograd.function.BackwardCFunction.apply": "A `backward` that only hands its gradient on runs no operator.",
    "torch.nn.attention.flex_attention._validate_device": "It refuses gradients on a CPU.",
    "torch.nn.attention.flex_attention.flex_attention_hop": "Compiled for a GPU, it is one fused kernel.",
    "random._inst._randbelow": "A drawn number of layers is pinned. Pinned bits alone would be rejected as too large.",
    "numpy.random.randint": "The same.",
    "torch.backends.mkldnn.enabled": "oneDNN would hide an LSTM's products and what it saves.",
    "AutogradCPU": "Dropout, attention and RMS norm save what they do on a GPU, and `einsum` is priced whole.",
    "AutocastCPU": "CUDA's autocast casts other operators than the CPU's, and some in other ways.",
}
_GONE: Any = object()  # stands for an owner that this release lacks
_Kernel = Callable[..., Any]


def patched(wrappers: Mapping[str, Callable[[Any], Any]]) -> ExitStack:
    """Replaces these targets at once, and returns a stack that puts them back when it is closed.

    Each wrapper is given its target's original, and returns what is to stand for that. Every target must be listed in
    `PATCHES`.
    """
    with ExitStack() as stack:
        for target, wrap in wrappers.items():
            assert target in PATCHES, target
            root, *path, name = target.split(".")
            owner = __import__(root)
            for part in path:
                owner = getattr(owner, part, _GONE)
            if owner is not _GONE and hasattr(owner, name):
                stack.enter_context(replaced(owner, name, wrap(getattr(owner, name))))
        return stack.pop_all()


def kernels_replaced(
    key: str, kernels: Mapping[str, _Kernel | None], otherwise: _Kernel
) -> AbstractContextManager[None]:
    """Returns a context in which a dispatch key has these kernels, by the name of an overload.

    Each kernel takes that overload, and then its arguments. None makes the key pass that overload on. Calls from C++
    and TorchScript reach the kernels too. `otherwise` runs in other threads, and in place of NotImplemented.
    """
    assert key in PATCHES, key
    thread = threading.get_ident()

    def run(kernel: _Kernel, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            result = kernel(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return otherwise(func, *args, **kwargs)

    by_overload = {}
    for name, kernel in kernels.items():
        if func := torch_private.operator_named(name):
            by_overload[func] = functools.partial(run, kernel, func) if kernel else fallthrough_kernel
    return torch_private.kernels_registered(key, by_overload)
