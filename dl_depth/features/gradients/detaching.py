"""A real forward pass in which the output of every weight layer is detached.

A backward pass then stops at the next layers that it meets, so a gradient can be sent down one path at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dl_depth.engine.capture import containers
from dl_depth.engine.capture.forward import record_call
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.open_model import Arguments, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.figures.depth.bitsets import members, union
from dl_depth.engine.figures.depth.topology import Topology, layer_kind
from dl_depth.engine.graph.trace import Kind, Node
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.support.errors import DlDepthError
from dl_depth.support.records import grouped

# Maps each detach point to the gradient that reached it.
Gradient = dict[int, torch.Tensor]
INPUTS = 0  # the vertex where every path starts
_SMALLEST_SAFE_ACTIVATION = 1e-30
_SCALING = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.MULTIPLY, Kind.NORM)


class DetachPoint(NamedTuple):
    """One detached tensor. A gradient is collected at `after`, and can be sent on from `before`."""

    value: int | None
    before: GradientEdge | None
    after: GradientEdge


class DetachedCall(NamedTuple):
    """One operator's results. A stack of recurrent layers is several nodes."""

    points: list[int]
    weights: dict[int, list[torch.Tensor]]  # by node


class Vertex(NamedTuple):
    """The inputs, a fused layer or the loss, in the graph of paths. `feeds` are the earlier vertices that it reads."""

    points: list[int]
    length: int
    feeds: list[int]
    is_lookup: bool = False  # of tokens, which have no gradient: a path's is measured here
    is_attended: bool = False  # it makes the queries, keys or values of an attention
    attentions: int = 0  # for sampling: how many attentions the gradient has crossed on its way here


def _channels_last(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the gradient in the channels-last layout.

    On a CPU, the derivative of an average pool is several times as fast for such a gradient.
    """
    return None if gradient is None else gradient.contiguous(memory_format=torch.channels_last)


class DetachedPass(Observer):
    """Runs and records the forward pass, and then sends gradients back through it one layer at a time."""

    def __init__(self, model: OpenModel, module: nn.Module, arguments: Arguments, device: torch.device) -> None:
        self.points: list[DetachPoint] = []
        self.calls: list[DetachedCall] = []
        self.zero_scaled: list[int] = []  # nodes that multiply their input by a weight of zeros
        self.is_in_range = True  # whether every layer's output kept clear of the limits of its dtype
        self._entries: list[int] = []  # the points at which the inputs enter the model as floats
        # Added to a detached tensor, this gives it a gradient again. Unlike a leaf, the sum may be written into.
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        self._recorder = Recorder(module, model.sources)
        arguments = containers.with_tensors(
            arguments, lambda tensor: tensor.detach() + self._anchor if tensor.is_floating_point() else tensor.clone()
        )
        # Taken now, since the model may write into its input.
        edges = [get_gradient_edge(tensor) if tensor.requires_grad else None for tensor, _ in arguments.named_tensors()]
        interceptor = Interceptor(RealRunner(device), [self])
        self.trace, self.outputs = record_call(model, module, arguments, interceptor, self._recorder)
        for value, edge in zip(self.trace.inputs, edges, strict=True):
            if edge:
                self._entries.append(self._add_point(value, None, edge))

    def _add_point(self, value: int | None, before: GradientEdge | None, after: GradientEdge) -> int:
        """Adds a detach point, and returns its number."""
        self.points.append(DetachPoint(value, before, after))
        return len(self.points) - 1

    def after_recording(self, call: Invocation, recorded: range, result: Any) -> Any:
        """Returns the operator's result, detached if it is a weight layer's or an input's first floats."""
        recorder = self._recorder
        if call.name == "avg_pool2d" and result.is_cpu and result.requires_grad and result.dim() == 4:
            result.register_hook(_channels_last)
        nodes = {index: recorder.nodes[index] for index in recorded if recorder.nodes[index].called_as}
        if not any(recorder.value_of(tensor).carries for tensor in call.outputs):
            return result
        layers = {index: node for index, node in nodes.items() if layer_kind(recorder.values, node)}
        weights = [tensor for tensor in call.tensors if recorder.value_of(tensor).is_weight]
        for index, node in nodes.items():
            if node.kind in _SCALING and self._is_scaled_by_zero(call, node, weights):
                self.zero_scaled.append(index)
        is_entry = not any(tensor.is_floating_point() and recorder.value_of(tensor).carries for tensor in call.tensors)
        if layers and torch_private.is_inside_autograd_function():
            raise DlDepthError(
                f"The layer {recorder.modules.calls[recorder.modules.stack[-1]].module or call.name} runs inside a "
                "custom autograd.Function, a reentrant checkpoint or inference mode, so its gradient cannot be split "
                "by path. Call it directly for this measurement."
            )
        if not torch.is_grad_enabled() or not (layers or (is_entry and not call.written)):
            return result
        first = len(self.points)
        result = tuple(map(self._detach, result)) if isinstance(result, tuple) else self._detach(result)
        points = list(range(first, len(self.points)))
        if not layers:
            self._entries += points  # integers, such as 8-bit pixels, have just become floats
            return result
        measured = {index: self._measured_weights(call, node, weights) for index, node in layers.items()}
        self.calls.append(DetachedCall(points, measured))
        return result

    def _is_scaled_by_zero(self, call: Invocation, node: Node, weights: list[torch.Tensor]) -> bool:
        """Returns whether the node multiplies its input by one of these weights that is all zeros."""
        factors = [weight for weight in weights if self._recorder.number_of(weight) in node.inputs]
        if node.kind is Kind.NORM:  # its bias and running mean may well be zeros
            factors = [factor for factor in factors if factor is call.get("weight")]
        return any(not factor.any() for factor in factors)

    def _measured_weights(self, call: Invocation, node: Node, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the tensors whose gradient is the layer's norm. Biases are not among them."""
        if node.kind is Kind.CONVOLUTION and call.args[1].requires_grad:
            return [call.args[1]]  # the kernel, even one computed from the input
        factors = [
            weight for weight in weights if self._recorder.number_of(weight) in node.inputs and weight.requires_grad
        ]
        if node.kind is Kind.RECURRENT:
            return [factor for factor in factors if factor.dim() == 2]
        return factors

    def _detach(self, tensor: Any) -> Any:
        """Returns a float tensor's copy that autograd cannot see past, with a detach point between the two."""
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            return tensor
        largest = float(tensor.detach().abs().max()) if tensor.numel() else 0
        self.is_in_range &= largest == 0 or _SMALLEST_SAFE_ACTIVATION < largest < 1 / _SMALLEST_SAFE_ACTIVATION
        with torch_private.as_if_eager(autograd=True):
            fresh = tensor.detach() + self._anchor
            before = get_gradient_edge(tensor) if tensor.requires_grad else None
            self._add_point(self._recorder.number_of(tensor), before, get_gradient_edge(fresh))
        self._recorder.stand_for(fresh, tensor)
        return fresh

    def start_at(self, loss: torch.Tensor) -> Gradient:
        """Adds a point at the loss, and returns the gradient from which every backward pass starts."""
        edge = get_gradient_edge(loss)
        return {self._add_point(None, edge, edge): torch.ones_like(loss)}

    def backward(
        self, gradient: Gradient, points: Sequence[int], weights: Sequence[torch.Tensor] = ()
    ) -> tuple[Gradient, list[torch.Tensor | None]]:
        """Sends a gradient back to these detach points and weights, without crossing another layer.

        Returns what arrives at the points, and the gradient of each weight.
        """
        roots = [(edge, part) for point, part in gradient.items() if (edge := self.points[point].before)]
        targets: list[Any] = [*(self.points[point].after for point in points), *weights]
        if not roots or not targets:
            return {}, [None] * len(weights)
        edges, gradients = zip(*roots, strict=True)
        found = torch.autograd.grad(edges, targets, gradients, retain_graph=True, allow_unused=True)
        arrived = {point: part for point, part in zip(points, found, strict=False) if part is not None}
        return arrived, list(found[len(points) :])

    def vertices(self, topology: Topology, projections: set[int], loss: Gradient) -> list[Vertex]:
        """Returns the graph of paths: the inputs, the layers on paths in the order they ran, and the loss."""
        fused = grouped(self.calls, lambda detached: topology.leader(topology.vertex_of[max(detached.weights)]))
        entries = [point for point in self._entries if topology.frontier[self.points[point].value or 0]]
        vertices = [Vertex(entries, 0, [])]
        number = dict.fromkeys(range(len(self.trace.inputs)), INPUTS)  # from the topology's vertices to these

        def feeding(frontier: int) -> list[int]:
            return sorted({number[leader] for leader in map(topology.leader, members(frontier)) if leader in number})

        attended = union(
            topology.frontier[value]
            for index, node in enumerate(self.trace.nodes)
            if node.kind in (Kind.ATTENTION, Kind.PRODUCT) and index not in topology.vertex_of
            for value in node.inputs
        )
        for leader, calls in sorted(fused.items()):
            first = min(calls[0].weights)
            if feed := topology.feed.get(topology.leader(topology.vertex_of[first])):
                points = [point for detached in calls for point in detached.points]
                length = len(calls[0].weights) - (leader in projections)
                is_lookup = self.trace.nodes[first].kind is Kind.GATHER
                vertices.append(
                    Vertex(points, length, feeding(feed), is_lookup, is_attended=bool(attended >> leader & 1))
                )
                number[leader] = len(vertices) - 1
        return [*vertices, Vertex(list(loss), 0, feeding(union(topology.frontier[end] for end in topology.ends)))]
