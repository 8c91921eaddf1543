"""Recurrent layers and cells."""

import math
from typing import Any

import torch

from dl_depth.engine.graph.settings import Mix
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators import pricing, torch_private
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, Work, arguments, tensors_in
from dl_depth.engine.operators.layouts import enlarged, layout_of
from dl_depth.engine.operators.registry import register

_PROBED_STEPS = 2


def _layer_work(call: Invocation, inputs: list[Any], weights: list[Any], settings: Mix) -> Work:
    """Returns the node for one layer or cell.

    Each matrix multiplies one vector for every real time step of every sequence.
    """
    data = call.args[0]
    steps = math.prod(data.shape[:-1]) * pricing.real_products(data)
    tensors = []
    for weight in weights:
        if isinstance(weight, torch.Tensor):
            tensors.append(weight)
        else:
            tensors += torch_private.unpack(weight)
    macs = sum(pricing.product(steps, *tensor.shape) for tensor in tensors if tensor.dim() == 2)
    return Work(Kind.RECURRENT, inputs + weights, macs=macs, settings=settings)


def _time_axis(call: Invocation) -> int:
    return 1 if call.get("batch_first") else 0


def _stack_works(call: Invocation) -> list[Work]:
    """Returns a node for each layer of a stack. Only the first reads the sequence and the initial state."""
    data = call.args[0]
    axis = _time_axis(call)
    batch_sizes = call.get("batch_sizes")  # only a packed sequence has them
    steps = data.shape[axis] if batch_sizes is None else len(batch_sizes)
    settings = Mix((axis, data.dim() - 1), steps=steps)
    weights = list(call["params"])
    per_layer = len(weights) // call["num_layers"]
    inputs = tensors_in([data, call["hx"]])
    works = []
    for start in range(0, len(weights), per_layer):
        works.append(_layer_work(call, inputs, weights[start : start + per_layer], settings))
        inputs = []
    return works


def _stack_layout(call: Invocation) -> Any:
    """Returns the layouts of the output sequence and the final states, or None if the operands may be wrong.

    The kernel itself runs two time steps, on the zeros that stand in for the operands.
    """
    data, *others = call.args
    batch_sizes = call.get("batch_sizes")
    if batch_sizes is None:
        if data.dim() != 3:
            return None
        axis = _time_axis(call)
        start = data.narrow(axis, 0, min(data.shape[axis], _PROBED_STEPS))
    else:
        if data.dim() != 2 or batch_sizes.sum() != len(data):
            return None
        # The first step and the last, since torch takes another route if their sizes are equal.
        others[0] = batch_sizes[[0, -1]] if len(batch_sizes) > 1 else batch_sizes
        start = data[: int(others[0].sum())]
    try:
        sequence, *states = call.operator.func(start, *others, **call.kwargs)
    except Exception:
        return None  # at full length, the kernel's message has the true shapes
    return enlarged(sequence, (*data.shape[:-1], sequence.shape[-1])), *map(layout_of, states)


def _cell_works(call: Invocation) -> list[Work]:
    weights = [*call.args[2:4], *tensors_in(call.args[4:])]
    return [_layer_work(call, tensors_in(call.args[:2]), weights, Mix((call.args[0].dim() - 1,)))]


_STACK = OperatorEntry(Kind.RECURRENT, works=_stack_works, reads=arguments("batch_sizes"))
register("lstm gru rnn_tanh rnn_relu", _STACK, layout=_stack_layout)
register("quantized_lstm quantized_gru", _STACK)
for _name in ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"):
    register(f"{_name} quantized::quantized_{_name}_dynamic", OperatorEntry(Kind.RECURRENT, works=_cell_works))
