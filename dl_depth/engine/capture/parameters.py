"""A model's distinct parameter elements, however they are tied, sliced or packed."""

import sys
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from dl_depth.engine.graph.trace import Parameter
from dl_depth.engine.operators import torch_private

_PACKING = "_dldepth_packing"


def declare_packed(tensor: torch.Tensor, size: float | None, capability: float = 0) -> None:
    """This parameter is built dense, but its checkpoint stores it in `size` bytes, or in an unknown number.

    It stays so on cards of this compute capability or more.
    """
    setattr(tensor, _PACKING, (size, capability))


def is_linear(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with its weight transposed."""
    return isinstance(module, nn.Linear) or ("nf" in vars(module) and hasattr(module, "weight"))


def head_of(model: Any) -> nn.Module | None:
    """The output layer that the model names, or else its last linear layer, unless that is in a numbered block."""
    if hasattr(model, "get_output_embeddings") and isinstance(named := model.get_output_embeddings(), nn.Module):
        return named
    diffusers = sys.modules.get("diffusers.models.modeling_utils")
    if diffusers and isinstance(model, diffusers.ModelMixin):
        return None  # its last layer gives noise, and no scores
    path, last = [("", None), *((path, it) for path, it in model.named_modules() if is_linear(it))][-1]
    return None if any(part.isdigit() for part in path.split(".")[:-1]) else last


def find_parameters(model: nn.Module) -> list[tuple[Any, Parameter]]:
    """Each parameter's tensor, or the opaque object that holds it when quantized, with its description."""
    named = [(torch_private.public_path(name), tensor) for name, tensor in model.named_parameters()]
    packed: list[tuple[str, Any]] = []
    for path, module in model.named_modules():
        held = [("weight", weights) for weights in torch_private.packed_weights(module)]
        held += torch_private.script_constants(module) if torch_private.is_frozen(module) else []
        for name, holder in held:
            place = named if isinstance(holder, torch.Tensor) else packed
            place.append((torch_private.public_path(f"{path}.{name}".lstrip(".")), holder))
    sizes = _distinct_sizes([tensor for _, tensor in named])
    found = [(tensor, describe(name, tensor, size)) for (name, tensor), size in zip(named, sizes, strict=True)]
    return [*found, *((holder, describe_packed(name, holder)) for name, holder in packed)]


def describe(name: str, tensor: torch.Tensor, elements: int) -> Parameter:
    built, count = stored_bytes(tensor) if _size(tensor) else 0, max(_size(tensor), 1)
    packed, capability = getattr(tensor, _PACKING, (built, 0))
    stored = built if packed is None else packed
    unpacking = (built - stored) / count
    return Parameter(name, elements, stored / count, tensor.requires_grad, unpacking, packed is not None, capability)


def stored_bytes(tensor: torch.Tensor) -> int:
    """A quantized tensor takes its integers and scales, and a sparse one its entries and their indices."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
        return tensor.numel() * tensor.element_size()
    return sum(_size(part) * part.itemsize for part in torch_private.stored_tensors(tensor))


def describe_packed(name: str, packed: Any) -> Parameter:
    tensors = torch_private.unpack(packed)
    elements = sum(tensor.numel() for tensor in tensors)
    return Parameter(name, elements, sum(t.numel() * t.element_size() for t in tensors) / elements, trainable=False)


def buffer_bytes(model: nn.Module) -> int:
    return sum(stored_bytes(buffer) for buffer in model.buffers() if _size(buffer))


def _size(tensor: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel()


def _distinct_sizes(tensors: list[Any]) -> list[int]:
    sizes = [_size(tensor) for tensor in tensors]
    sharing = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if sizes[index] and torch_private.has_storage(tensor) and not torch_private.is_wrapper(tensor):
            sharing[tensor.untyped_storage()].append(index)
    for storage, indices in sharing.items():
        capacity = storage.nbytes() // tensors[indices[0]].element_size()
        if len(indices) > 1 and sizes[indices[0]] == capacity:
            for index in indices[1:]:
                sizes[index] = 0
        elif len(indices) > 1:
            taken = torch.zeros(capacity, dtype=torch.bool, device="cpu")
            for index in indices:
                tensor = tensors[index]
                part = taken.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                sizes[index] -= int(part.count_nonzero())
                part.fill_(True)
    return sizes
