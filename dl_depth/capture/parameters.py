"""A model's distinct parameter elements, however they are tied, sliced or packed."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from dl_depth.capture import torch_private
from dl_depth.graph import Parameter


def find_parameters(model: nn.Module) -> list[tuple[Any, Parameter]]:
    """Each parameter's tensor, or the opaque object that holds it when quantized, with its description."""
    named = [(torch_private.public_path(name), tensor) for name, tensor in model.named_parameters()]
    sizes = _distinct_sizes([tensor for _, tensor in named])
    found: list[tuple[Any, Parameter]] = [
        (tensor, describe(name, tensor, size)) for (name, tensor), size in zip(named, sizes, strict=True)
    ]
    for path, module in model.named_modules():
        for packed in torch_private.packed_weights(module):
            name = torch_private.public_path(f"{path}.weight".lstrip("."))
            found.append((packed, describe_packed(name, packed)))
    return found


def describe(name: str, tensor: torch.Tensor, elements: int) -> Parameter:
    return Parameter(name, elements, tensor.element_size(), tensor.requires_grad)


def describe_packed(name: str, packed: Any) -> Parameter:
    tensors = torch_private.unpack(packed)
    elements = sum(tensor.numel() for tensor in tensors)
    return Parameter(name, elements, sum(t.numel() * t.element_size() for t in tensors) / elements, trainable=False)


def buffer_bytes(model: nn.Module) -> int:
    return sum(_size(buffer) * buffer.element_size() for buffer in model.buffers())


def _size(tensor: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel()


def _distinct_sizes(tensors: list[Any]) -> list[int]:
    sizes = [_size(tensor) for tensor in tensors]
    sharing = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if sizes[index] and torch_private.has_storage(tensor):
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
