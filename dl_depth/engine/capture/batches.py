"""The batch in a model's inputs: its axis, its size, and the same inputs with another size."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from dl_depth.engine.capture import containers
from dl_depth.engine.capture.containers import Arguments
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.forward import record_call
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.graph.settings import Mix
from dl_depth.engine.graph.trace import MULTIPLYING, Kind, Node, Trace

# These may hold the patches of all the samples along their first axis.
_PACKED = ("pixel_values", "image_token_pooling")


def batch_axis(model: OpenModel, build: Build) -> int | None:
    """The first axis of the first input along which samples do not mix, or None if no such axis takes another size."""
    given, module = model.traces["forward"], build.module
    shape = given.input_specs[0].shape if given.input_specs else ()

    def resized(axis: int, size: int) -> Trace:
        def inputs() -> Arguments:
            return with_batch(model.make_inputs(module, model.fills), size, axis)

        with model.prepared(build, inputs, again=True) as arguments:
            return record_call(model, module, arguments, Interceptor(build.runner), Recorder(module, model.sources))[0]

    for axis, size in enumerate(shape if len(shape) > 1 else ()):
        with suppress(PassFailed):
            other = resized(axis, size - 1 if size > 2 else size + 1)
            if _mixing(other) == _mixing(given) and (_results(other) != _results(given) or not _results(given)):
                return axis
    return None


def _mixing(trace: Trace) -> tuple[object, ...]:
    """What changes with any axis that is mixed: the extent of some product, or the turns of a loop through layers."""
    extents = {_extent(trace, node) for node in trace.nodes if node.kind in MULTIPLYING and node.macs}
    return extents, max(value.products_before for value in trace.values)


def _extent(trace: Trace, node: Node) -> object:
    shape = trace.values[node.inputs[0]].shape
    if isinstance(node.settings, Mix):
        return tuple(shape[axis] for axis in node.settings.axes)
    if node.kind is Kind.CONVOLUTION:
        return shape[2 - len(trace.values[node.inputs[1]].shape) :]  # one sample may have no axis for the batch
    return node.macs // max(math.prod(trace.values[node.outputs[0]].shape), 1)


def _results(trace: Trace) -> list[object]:
    """An axis that is summed away, as a set's is, leaves these as they are."""
    return [trace.values[value].shape for value in trace.outputs if trace.values[value].shape]


def batch_of(arguments: Arguments, axis: int = 0) -> int | None:
    """This axis of the first input, or its length if it is a list of samples, as a detector takes."""
    for item in (*arguments.args, *arguments.kwargs.values()):
        tensors = containers.find_tensors(item)
        if tensors and isinstance(item, list) and all(tensor.dim() == 3 for tensor in tensors):
            return len(item)
        if tensors and tensors[0].dim() > axis:
            return tensors[0].size(axis) or None
    return None


def with_batch(arguments: Arguments, size: int, axis: int = 0) -> Arguments:
    """Each input that has the batch's size, along this axis or else its first, gets copies of its first sample."""
    batch = batch_of(arguments, axis)
    first = next(item for item in (*arguments.args, *arguments.kwargs.values()) if containers.find_tensors(item))

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        own = next((each for each in (axis, 0) if each < tensor.dim() and tensor.size(each) == batch), None)
        if own is None:
            return tensor
        shape = (*tensor.shape[:own], size, *tensor.shape[own + 1 :])
        copies = tensor.detach().narrow(own, 0, 1).expand(shape).clone(memory_format=torch.contiguous_format)
        return copies.requires_grad_(tensor.requires_grad)

    def changed(item: Any, name: str = "") -> Any:
        if name in _PACKED and isinstance(item, torch.Tensor) and batch and len(item) > batch:
            return item.detach()[: len(item) // batch].repeat(size, *[1] * (item.dim() - 1))
        is_samples = isinstance(first, list) and len(first) == batch and isinstance(item, list) and len(item) == batch
        if is_samples and isinstance(item[0], torch.Tensor | Mapping):
            return [containers.with_tensors(item[0], torch.clone) for _ in range(size)]
        return containers.with_tensors(item, resized)

    return Arguments(
        tuple(map(changed, arguments.args)), {key: changed(item, key) for key, item in arguments.kwargs.items()}
    )
