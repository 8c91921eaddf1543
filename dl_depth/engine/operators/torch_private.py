"""Every call of a private torch API. A torch release that breaks dldepth should break only this file."""

import copy
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_KEY = torch._C.DispatchKey
_COMPOSITE = _KEY.CompositeImplicitAutograd
_KEYS_AT_ENTRY = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
_PACKED_ATTRIBUTES = ("_packed_params", "_packed_weight", "_packed_weight_ih", "_packed_weight_hh", "param")
_AUTOCAST = {"cpu": _KEY.AutocastCPU, "cuda": _KEY.AutocastCUDA}

SCRIPT_MODULE = torch._C.ScriptModule  # what every scripted or traced model saves itself through
PARSES_DEVICE = torch._C._nn._parse_to  # what `Module.to` calls
keep_gpu_busy = torch.cuda._sleep  # for a number of cycles
ORDINARY_TYPES = frozenset((torch.Tensor, nn.Parameter))  # these wrap nothing, and are not lazy
has_storage = torch._C._has_storage
unobserved = torch._C.DisableTorchFunction  # a context in which torch functions skip the Python-level mode
packed_identity = hash  # each crossing into Python wraps the same packed weights in a new object, with the same hash


def _key_set(first: Any, *others: Any) -> Any:
    return reduce(torch._C.DispatchKeySet.add, others, torch._C.DispatchKeySet(first))


_AUTOGRAD = _key_set(_KEY.AutogradFunctionality, _KEY.AutogradOther, _KEY.AutogradNestedTensor, _KEY.ADInplaceOrView)
_LAZY_VALUES = _key_set(_KEY.Conjugate, _KEY.Negative, _KEY.ZeroTensor)
_NOT_PLAIN = _key_set(*_AUTOCAST.values()) | _AUTOGRAD


@dataclass(slots=True)  # quicker to read than a named tuple
class Signature:
    """What an overload's schema and tags say about it."""

    kernel: Callable[..., Any]  # the quickest way to call it
    name: str  # namespace::name, without the overload
    overload: str
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    tensors: tuple[str, ...] = ()  # the arguments that take tensors
    written: tuple[str, ...] = ()  # those that it writes
    is_view: bool = False
    is_composite: bool = False  # it has no kernel of its own, and calls other operators
    is_random: bool = False
    tags: frozenset[str] = frozenset()


class Autocast(NamedTuple):
    """The settings of an autocast block that is on."""

    device_type: str
    dtype: torch.dtype


def signature(func: Any) -> Signature:
    """Reads the schema and tags of an overload. A higher-order operator, such as `cond`, has neither."""
    if isinstance(func, torch._ops.HigherOrderOperator):
        return Signature(func, f"higher_order::{func.name()}", "", (), {})
    arguments = func._schema.arguments
    known = torch._C._dispatch_has_kernel(func.name())
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    tags = frozenset(tag.name for tag in func.tags) if known else frozenset()
    return Signature(
        kernel=func._op if type(func) is torch._ops.OpOverload else func,  # an ordinary one only passes arguments on
        name=func._schema.name,
        overload=func._schema.overload_name,
        arguments=tuple(argument.name for argument in arguments),
        defaults={argument.name: argument.default_value for argument in arguments},
        tensors=tuple(argument.name for argument in arguments if "Tensor" in str(argument.type)),
        written=tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write),
        is_view=func.is_view,
        is_composite=known and has_kernel(_COMPOSITE) and not has_kernel(_KEY.CPU),  # `silu_backward` has both
        is_random="nondeterministic_seeded" in tags,
        tags=tags,
    )


def by_parts(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ body of a composite operator. Python decompositions vary with what has been imported."""
    return func._op_dk(_COMPOSITE, *args, **kwargs)


class OperatorMode(TorchDispatchMode):
    """Sees each operator whole, before autograd would split `lstm` or attention into device-specific pieces."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes as long as torch itself

    @contextmanager
    def active(self) -> Iterator[None]:
        """A context in which operators come to this mode, and bypass autograd on their way."""
        with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD), self:
            yield

    def reenter(self, body: Callable[[], Any], autocast: Autocast | None = None, *, autograd: bool = False) -> Any:
        """Runs `body` from inside a handler, so that its operators come to this mode."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            with as_if_eager(autocast, autograd=autograd):
                return body()
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def bypassed(self, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `body`. If this mode is the only one that is active, it does not see the operators in there."""
        if torch._C._len_torch_dispatch_stack() != 1 or torch._C._get_dispatch_stack_at(0) is not self:
            return body(*args, **kwargs)
        torch._C._pop_torch_dispatch_stack(None)
        try:
            return body(*args, **kwargs)
        finally:
            torch._C._push_on_torch_dispatch_stack(self)


def as_if_eager(autocast: Autocast | None = None, *, autograd: bool = False) -> Any:
    """Returns a context that gives an operator's parts back the dispatch keys that a handler runs without.

    Inside a handler, torch turns off all that comes before it. This restores conjugate, negative and zero tensors, and
    on request autocast and autograd.
    """
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_VALUES
    excluded = (excluded - _AUTOGRAD) if autograd else (excluded | _AUTOGRAD)
    if autocast:
        excluded = excluded.remove(_AUTOCAST[autocast.device_type])
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def callers_autocast() -> Autocast | None:
    """Returns the autocast that the model has turned on, if any. It is called inside a handler."""
    with _KEYS_AT_ENTRY():
        if not torch._C._is_any_autocast_enabled():
            return None
        for device_type in _AUTOCAST:
            if torch.is_autocast_enabled(device_type):
                return Autocast(device_type, torch.get_autocast_dtype(device_type))
        return None


def is_cast_whole(func: Any, autocast: Autocast) -> bool:
    """Whether autocast has cast this operator's operands already, and so leaves its parts alone."""
    place = func.name(), _AUTOCAST[autocast.device_type]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(*place)
    return has_kernel and not torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(*place)


def autocast_operators(device_type: str) -> set[str]:
    """Returns the full names of the overloads that have an autocast kernel for this device, in any library."""
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device_type.upper()}"))


class CudaProbe(torch.Tensor):
    """An empty tensor that claims to be on a GPU, in any build of torch. `answer` gets each operator on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    position: int | None  # of the operand that it stands for
    answer: Callable[..., Any]

    def __new__(cls, dtype: torch.dtype, position: int | None, answer: Callable[..., Any]) -> "CudaProbe":
        data = torch.empty(0, dtype=dtype, device="cpu")
        probe = torch.Tensor._make_subclass(cls, data, dispatch_device=True)
        probe.position = position
        probe.answer = answer
        return probe

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return torch.device("cuda", 0)
        probe = next(item for item in tree_leaves((args, kwargs)) if isinstance(item, cls))
        return probe.answer(func, args, kwargs or {})


def run_cuda_autocast(func: Any, args: Any, kwargs: Any, lower_precision: torch.dtype) -> Any:
    """Calls the kernel that CUDA's autocast has for this operator."""
    earlier = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", lower_precision)
    try:
        return func._op_dk(_KEY.AutocastCUDA, *args, **kwargs)
    finally:
        torch.set_autocast_dtype("cuda", earlier)


def count_results(func: Any) -> int:
    return len(func._schema.returns)


def is_view_of_another(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


@contextmanager
def kernels_registered(key: str, kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Puts these kernels, by overload, over any that are registered for the dispatch key, in Python or in C++."""
    with ExitStack() as stack:
        libraries = {}
        for func, kernel in kernels.items():
            if func.namespace not in libraries:
                libraries[func.namespace] = stack.enter_context(torch.library._scoped_library(func.namespace, "IMPL"))
            libraries[func.namespace].m.impl(func.name(), key, kernel, False)
        yield


@contextmanager
def outside_the_pass() -> Iterator[None]:
    """A context of plain eager torch without gradients, whatever modes, transforms or handlers are active."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with unobserved(), torch._C._ForceDispatchKeyGuard(_key_set(_KEY.BackendSelect), _NOT_PLAIN), torch.no_grad():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


def fake_tensors() -> Any:
    """Returns a mode in which tensors have a device, a GPU too, and no memory. Real ones may be used beside them."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_faking() -> bool:
    """Whether `torch.export` or the compiler is running the model on tensors without data."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_inside_autograd_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running.

    Unlike `no_grad`, that turns off forward-mode gradients too.
    """
    return not torch._C._is_fwd_grad_enabled()


def is_sparse(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and "sparse" in str(tensor.layout)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensors that a sparse one is stored as: its indices, then its values."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def stored_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the plain tensors that hold this one's data: itself, unless it is sparse or wraps others."""
    if is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if isinstance(each, torch.Tensor) for part in stored_tensors(each)]
    return sparse_parts(tensor) if is_sparse(tensor) else [tensor]


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Returns the storage that this tensor shares with its views, or None if it has none.

    For a subclass, that is the storage of the first tensor that it wraps.
    """
    if type(tensor) not in ORDINARY_TYPES and is_wrapper(tensor):
        tensor = stored_tensors(tensor)[0]
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def holder_of(tensor: Any) -> object:
    """Returns what stands for this tensor's memory: its storage, or else the tensor itself."""
    if type(tensor) in ORDINARY_TYPES and has_storage(tensor):
        return tensor.untyped_storage()  # the usual case, without one more call
    storage = storage_of(tensor)
    return tensor if storage is None else storage


def convolution_is_channels_last(
    data: torch.Tensor, kernel: torch.Tensor, bias: Any, geometry: Sequence[Any], transposed: bool, groups: int
) -> bool | None:
    """Whether the CPU kernel gives a channels-last result, or None if torch's own checks reject the operands."""
    *window, extra = geometry
    try:
        backend = torch._C._select_conv_backend(data, kernel, bias, *window, transposed, extra, groups)
        if data.dim() == 3:  # torch makes the input contiguous, and gives both a height of 1
            if not data.is_contiguous():
                data = data.as_strided(data.shape, (data.shape[1] * data.shape[2], data.shape[2], 1), 0)
            data, kernel = data.unsqueeze(2), kernel.unsqueeze(2)
    except RuntimeError:
        return None
    return torch._C._conv_determine_backend_memory_format(data, kernel, backend) != torch.contiguous_format


def default_device() -> torch.device | None:
    """Returns what `torch.set_default_device` was given."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def set_default_device(device: torch.device | None) -> None:
    """Sets the default device, or takes it away.

    Older releases fail in `get_default_device` once they have been given None, so that is cleared up.
    """
    torch.set_default_device(device)
    if device is None:
        del torch._GLOBAL_DEVICE_CONTEXT.device_context


def precision_switches() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Returns a getter and a setter for each switch of float32 precision.

    Since torch 2.9 each backend has switches of its own, which the older two overwrite.
    """
    switches: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = []
    getter = getattr(torch._C, "_get_fp32_precision_getter", None)
    setter = getattr(torch._C, "_set_fp32_precision_setter", None)
    if getter and setter:
        places = [(backend, op) for backend in ("mkldnn", "cuda") for op in ("rnn", "conv", "matmul", "all")]
        for backend, op in [*places, ("generic", "all")]:
            switches.append((partial(getter, backend, op), partial(setter, backend, op)))
    switches.append((torch.get_float32_matmul_precision, torch.set_float32_matmul_precision))
    switches.append((torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32))
    return switches


def set_deterministic_mode(mode: int) -> None:
    """Sets what a nondeterministic kernel does: 0 lets it run, 1 warns and 2 raises.

    The public switch would import the compiler.
    """
    torch._C._set_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def kernel_switches() -> tuple[object, ...]:
    """Returns the global settings by which torch chooses a kernel on the CPU, or refuses to run one."""
    return torch._C._get_mkldnn_enabled(), torch._C._get_deterministic_algorithms(), torch.get_num_threads()


def may_have_compiled() -> bool:
    """Whether anything has imported the compiler.

    Asking `torch.compiler` would import it, which takes as long as torch itself.
    """
    return "torch._dynamo" in sys.modules


def unwrap(module: nn.Module) -> nn.Module:
    """Returns the model inside `torch.compile` and data-parallel wrappers."""
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in dict(module.named_children()):
            module = module.get_submodule("_orig_mod")
        else:
            return module


def public_path(path: str) -> str:
    """Returns a module or parameter path without the parts that compiling and quantizing add."""
    if "_orig_mod" not in path and "_packed_params" not in path:
        return path
    return ".".join(part for part in path.split(".") if part not in ("_orig_mod", "_packed_params"))


def quantized_tensor(
    storage: torch.UntypedStorage, dtype: torch.dtype, layout: tuple[Any, ...], quantizer: Any
) -> torch.Tensor:
    """Returns a quantized tensor on a storage, from what `torch.save` keeps: its offset, shape, strides and scales."""
    typed = torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    offset, shape, strides = layout
    return torch._utils._rebuild_qtensor(typed, offset, shape, strides, quantizer, False, {})


def packed_weights(module: nn.Module) -> list[Any]:
    """Returns the opaque objects in which a quantized module keeps its weights."""
    attributes = module.__dict__
    if attributes.keys().isdisjoint(_PACKED_ATTRIBUTES):
        return []
    held = [attributes.get(name) for name in _PACKED_ATTRIBUTES]
    return [packed for packed in held if isinstance(packed, torch.ScriptObject)]


def _class_of(packed: Any) -> str:
    return str(packed._type().name())


def unpack(packed: Any) -> list[torch.Tensor]:
    """Returns the weights, then the biases, inside a quantized operator's opaque argument."""
    kind = _class_of(packed)
    if kind == "EmbeddingPackedParamsBase":
        return [torch.ops.quantized.embedding_bag_unpack(packed)]
    if kind == "CellParamsBase":
        _, biases, _, _, linears = packed.__getstate__()[0]
        pairs = [unpack(linear) for linear in linears]
        return [pair[0] for pair in pairs] + (list(biases) or [bias for pair in pairs for bias in pair[1:]])
    unpacked = torch.ops.quantized.linear_unpack(packed) if kind == "LinearPackedParamsBase" else packed.unpack()
    return [tensor for tensor in unpacked if tensor is not None]


def attention_by_products(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Runs attention with torch's math kernel, which is made of ordinary products and a softmax."""
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def attention_priority() -> list[str]:
    """Returns the names of CUDA's attention kernels, in the order in which torch tries them."""
    names = {0: "math", 1: "flash", 2: "mem_efficient", 3: "cudnn"}  # by the values of `SDPBackend`
    return [names[number] for number in map(int, torch._C._get_sdp_priority_order()) if number in names]


def attention_switch(backend: str) -> Callable[[bool], None]:
    """Returns what `sdpa_kernel` and `enable_*_sdp` call to turn this kernel on or off."""
    return getattr(torch._C, f"_set_sdp_use_{backend}")


def implements_operators(kind: type[torch.Tensor]) -> bool:
    """Whether this tensor class has a `__torch_dispatch__` of its own."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether this is a tensor subclass that implements operators itself."""
    return type(tensor) not in ORDINARY_TYPES and implements_operators(type(tensor))


def script_constants(module: Any) -> list[tuple[str, Any]]:
    """Returns the weights that freezing has made constants of `forward`, with their names.

    A norm's running statistics are left out.
    """
    if not module._c._has_method("forward"):
        return []
    found = []
    for node in module.graph.findAllNodes("prim::Constant"):
        value = node.output()
        if value.type().kind() not in ("TensorType", "ListType", "ClassType"):
            continue
        if all(map(_is_running_statistic, value.uses())):
            continue
        constant = value.toIValue()
        parts = constant if isinstance(constant, list) else [constant]
        found += [(value.debugName().removeprefix("self."), part) for part in parts if _is_weight(part)]
    return found


def _is_running_statistic(use: Any) -> bool:
    """Whether this use of a TorchScript value is as a norm's running mean or variance."""
    return use.user.kind().endswith(("batch_norm", "instance_norm")) and use.offset in (3, 4)


def _is_weight(constant: Any) -> bool:
    if isinstance(constant, torch.Tensor):
        return constant.dim() > 0 and (constant.is_floating_point() or constant.is_complex())
    return isinstance(constant, torch.ScriptObject) and "Params" in _class_of(constant)


def _script_has(script: Any, *kinds: str) -> bool:
    """Whether this is a TorchScript module or function whose graph has a node of one of these kinds."""
    is_module = isinstance(script, torch.jit.ScriptModule) and script._c._has_method("forward")
    if not is_module and not isinstance(script, torch.jit.ScriptFunction):
        return False
    with outside_the_pass():  # inlining compares constants
        text = str(script.inlined_graph)
    return any(kind in text for kind in kinds)


def may_read_unseen(script: Any) -> bool:
    """Whether this is TorchScript that calls `tolist`, which reads memory without calling an operator."""
    return _script_has(script, "prim::tolist")


def computes_unseen(module: nn.Module) -> bool:
    """Whether this is TorchScript with kernels that are no operators, as `optimize_for_inference` puts in."""
    return _script_has(module, "prim::mkldnn_convolution", "prim::ConstantMKLDNNTensor")


def is_frozen(module: nn.Module) -> bool:
    """Whether `torch.jit.freeze` has made this module."""
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")


def operator_named(name: str) -> Any:
    """Returns an overload such as `sum.dim_IntList` or `torchvision::nms`, or None if this torch lacks it."""
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None)


def autocast_for(block: Any, device_type: str) -> Any:
    """Returns a copy of an autocast block for this device, enabled if the model asked for that."""
    twin = copy.copy(block)
    twin.device = device_type
    twin._enabled = was_enabled(block)
    return twin


def was_enabled(block: Any) -> bool:
    """Returns whether an autocast block was meant to be enabled, though its device may be missing."""
    return bool(getattr(block, "was_enabled", block._enabled))


def start_group_without_peers(init_process_group: Callable[..., None], size: int) -> None:
    """Starts a process group of this size, in which this process is rank 0 and nothing is sent."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init_process_group("fake", rank=0, world_size=size, store=FakeStore())


def without_cpu_autocast() -> Any:
    """Returns a context in which operators bypass the CPU's autocast."""
    return torch._C._ExcludeDispatchKeyGuard(_key_set(_KEY.AutocastCPU))


def newest_autograd_node() -> int:
    """Returns the number of the node that autograd made last.

    Inside a handler below autograd, that is the operator's node, if it got one.
    """
    return int(torch.autograd._get_sequence_nr()) - 1


def running_autograd_node() -> int | None:
    """Returns the number of the node that a backward pass is at, or None outside one."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return None if node is None else int(node._sequence_nr())


def backward_with_modes(loss: torch.Tensor) -> None:
    """Runs the backward pass from this loss, with torch function modes left on.

    `loss.backward()` would turn them off, for what checkpointing runs again too.
    """
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def is_called_by_autograd(caller: FrameType) -> bool:
    """Whether the engine itself runs an operator, and not a hook or the `backward` of an `autograd.Function`."""
    return caller.f_code is torch.autograd.graph._engine_run_backward.__code__


def backward_of(context: Any) -> Any:
    """Returns the `backward` of the `autograd.Function` that made this context."""
    return context._forward_cls.backward


def tag_generator(generator: torch.Generator, tag: int) -> None:
    """Writes a number into the Mersenne Twister's state. Seeding it anew would change `initial_seed()` too."""
    state = generator.get_state()
    state.numpy()[1024:1028] = list(tag.to_bytes(4, "little"))
    generator.set_state(state)


def quiet_profiler() -> ExitStack:
    """Silences the profiler's logging, until the stack that it returns is closed."""
    stack = ExitStack()
    if "KINETO_LOG_LEVEL" not in os.environ:
        os.environ["KINETO_LOG_LEVEL"] = "6"
        stack.callback(os.environ.pop, "KINETO_LOG_LEVEL")
    return stack


def cpu_allocations(work: Callable[[], Any]) -> list[int]:
    """Runs `work`, and returns the size of each allocation on the CPU, in order. A release is negative."""
    with quiet_profiler(), torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        work()
    results: Any = profiler.kineto_results
    events = [event for event in results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
