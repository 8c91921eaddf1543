"""The tensors that a model holds outside its parameters, and those among them that autograd takes for weights."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from dl_depth.engine.capture.containers import keyed_tensors
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.operators import torch_private
from dl_depth.features.mistakes.plain_rules import made_in_forward
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.train_step.losses import derivatives_behind

_STOCK = frozenset(vars(nn.Module()))  # the tables of hooks and weights that every module has


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Returns the buffers and plain attributes of a module and of those in it, by their paths."""
    found = {}
    for path, part in module.named_modules():
        for name, item in (*vars(part).items(), *part._buffers.items()):
            if name not in _STOCK:
                found[torch_private.public_path(f"{path}.{name}".lstrip("."))] = item
    return found


def tensors_of(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Returns the tensors in a model's buffers and plain attributes, however deeply, each with its path."""
    return keyed_tensors(attributes_of(module))


def tensors_with_graphs(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Returns those that hold an autograd graph."""
    return [(name, tensor) for name, tensor in tensors_of(module) if tensor.grad_fn is not None]


class PlainList(NamedTuple):
    """A list, tuple or dict of layers, which registers none of them."""

    path: str
    kind: str
    params: int


def find_plain_lists(module: nn.Module) -> Iterator[PlainList]:
    """Yields each attribute that holds layers with trainable weights which the model lacks."""
    registered = set(map(id, module.parameters()))
    for path, item in attributes_of(module).items():
        if not isinstance(item, list | tuple | dict):
            continue
        layers = [part for part in (item.values() if isinstance(item, dict) else item) if isinstance(part, nn.Module)]
        weights = {weight for layer in layers for weight in layer.parameters() if id(weight) not in registered}
        sizes = [weight.numel() for weight in weights if weight.requires_grad and not nn.parameter.is_lazy(weight)]
        if sizes:
            yield PlainList(path, type(item).__name__, sum(sizes))


def _leaves(derivatives: Iterable[Any]) -> list[torch.Tensor]:
    return [derivative.variable for derivative in derivatives if hasattr(derivative, "variable")]


def unregistered_weights(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Returns the plain tensors that a model holds which want a gradient, and pass it on to no parameter of its own."""
    registered = set(map(id, module.parameters()))
    found = []
    for name, tensor in tensors_of(module):
        is_plain = tensor.requires_grad and not isinstance(tensor, nn.Parameter)
        if is_plain and registered.isdisjoint(map(id, _leaves(derivatives_behind([tensor])))):
            found.append((name, tensor))
    return found


def find_stray_weights(
    module: nn.Module, attributes: list[tuple[str, torch.Tensor]], derivatives: set[Any], recorder: Recorder
) -> Iterator[Mistake]:
    """Yields the weights behind a loss that the pass made itself, or that are among these unregistered `attributes`."""
    leaves = _leaves(derivatives)
    registered = set(map(id, module.parameters()))
    for leaf in leaves:
        if isinstance(leaf, nn.Parameter) and id(leaf) not in registered:
            value = recorder.value_of(leaf)
            if value.producer is not None and not value.varies:
                node = recorder.nodes[value.producer]
                yield made_in_forward(recorder.modules.calls[node.call].module, node.source)
    for name, tensor in attributes:
        if tensor.grad_fn not in derivatives and not any(tensor is leaf for leaf in leaves):
            continue
        number = recorder.number_of(tensor)
        if reader := next((node for node in recorder.nodes if number in node.operands), None):
            evidence = f"{name} gets a gradient, but model.parameters() lacks it, so it is not trained or saved."
            fix = "Assign an nn.Parameter to the attribute, and cast or scale the tensor before wrapping it."
            yield Mistake(
                "unregistered", recorder.modules.calls[reader.call].module, reader.source, evidence, fix, True
            )
