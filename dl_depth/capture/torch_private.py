"""Every use of a private torch API. A torch release that breaks dldepth should break only this file."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_KEY = torch._C.DispatchKey
_COMPOSITE = _KEY.CompositeImplicitAutograd
_AUTOGRAD = torch._C.DispatchKeySet(_KEY.AutogradFunctionality).add(_KEY.ADInplaceOrView)


class Signature(NamedTuple):
    name: str  # namespace::name, without the overload
    overload: str
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    is_view: bool
    is_composite: bool
    tags: frozenset[str]


def signature(func: Any) -> Signature:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return Signature(f"higher_order::{func.name()}", "", (), {}, (), False, False, frozenset())
    arguments = func._schema.arguments
    known = torch._C._dispatch_has_kernel(func.name())
    return Signature(
        name=func._schema.name,
        overload=func._schema.overload_name,
        arguments=tuple(argument.name for argument in arguments),
        defaults={argument.name: argument.default_value for argument in arguments},
        written=tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write),
        is_view=func.is_view,
        is_composite=known and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE),
        tags=frozenset(tag.name for tag in func.tags) if known else frozenset(),
    )


def decomposition(func: Any) -> Callable[..., Any]:
    """The C++ body of a composite operator. Python decompositions vary with what has been imported."""
    return functools.partial(func._op_dk, _COMPOSITE)


def all_operators() -> Iterator[Any]:
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        yield getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


class OperatorMode(TorchDispatchMode):
    """Sees each operator whole, before autograd would split `lstm` or attention into device-specific pieces."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes as long as torch itself

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD), self:
            yield

    def reenter(self, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """From inside the handler, run `body` so that its operators come back to the handler."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD):
                return body(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def with_autograd(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """From inside the handler, run an operator with the autograd that `OperatorMode` held back."""
    allow = torch._C._SetExcludeDispatchKeyGuard
    with allow(_KEY.AutogradFunctionality, False), allow(_KEY.ADInplaceOrView, False):
        return func(*args, **kwargs)


def is_inside_autograd_function() -> bool:
    """Unlike `no_grad`, the forward of an `autograd.Function` turns off forward-mode gradients too."""
    return not torch._C._is_fwd_grad_enabled()


def unobserved() -> Any:
    """A context in which torch functions skip the Python-level mode."""
    return torch._C.DisableTorchFunction()


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


@contextmanager
def no_rejection_sampling() -> Iterator[None]:
    """`trunc_normal_` reads its own samples, which a model without weights does not have."""
    original = nn.init._no_grad_trunc_normal_
    nn.init._no_grad_trunc_normal_ = lambda tensor, *_, **__: nn.init.normal_(tensor)  # type: ignore[assignment]
    try:
        yield
    finally:
        nn.init._no_grad_trunc_normal_ = original


def may_have_compiled() -> bool:
    """Asking `torch.compiler` would import the compiler, which takes as long as torch itself."""
    return "torch._dynamo" in sys.modules


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in dict(module.named_children()):
            module = module.get_submodule("_orig_mod")
        else:
            return module


def public_path(path: str) -> str:
    """A module or parameter path without the parts that compiling and quantizing add."""
    return ".".join(part for part in path.split(".") if part not in ("_orig_mod", "_packed_params"))


def packed_weights(module: nn.Module) -> Iterator[Any]:
    """The opaque objects in which a quantized module keeps its weights."""
    for name in ("_packed_params", "_packed_weight", "_packed_weight_ih", "_packed_weight_hh", "param"):
        packed = module.__dict__.get(name)
        if isinstance(packed, torch.ScriptObject):
            yield packed


def unpack(packed: Any) -> list[torch.Tensor]:
    """The weights, then the biases, inside a quantized operator's opaque argument."""
    kind = packed._type().name()
    if kind == "EmbeddingPackedParamsBase":
        return [torch.ops.quantized.embedding_bag_unpack(packed)]
    if kind == "CellParamsBase":
        _, biases, _, _, linears = packed.__getstate__()[0]
        pairs = [unpack(linear) for linear in linears]
        return [pair[0] for pair in pairs] + (list(biases) or [bias for pair in pairs for bias in pair[1:]])
    unpacked = torch.ops.quantized.linear_unpack(packed) if kind == "LinearPackedParamsBase" else packed.unpack()
    return [tensor for tensor in unpacked if tensor is not None]


def attention_by_products(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether this is a tensor subclass that implements operators itself."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def packed_identity(packed: Any) -> int:
    """Each crossing into Python wraps the same packed weights in a new object, with the same hash."""
    return hash(packed)


def no_operator_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()
