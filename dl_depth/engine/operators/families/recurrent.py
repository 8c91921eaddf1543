"""Recurrent layers and cells."""

import math
from typing import Any

import torch

from dl_depth.engine.graph.settings import Mix
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators import pricing, torch_private
from dl_depth.engine.operators.invocation import Entry, Invocation, Work, arguments, tensors_in
from dl_depth.engine.operators.layouts import enlarged, layout_of
from dl_depth.engine.operators.registry import register

_PROBED_STEPS = 2


def _work(call: Invocation, inputs: list[Any], weights: list[Any], settings: Mix) -> Work:
    """Each matrix multiplies one vector for every real time step of every sequence."""
    data = call.args[0]
    steps = math.prod(data.shape[:-1]) * pricing.real_products(data)
    tensors = [t for w in weights for t in ([w] if isinstance(w, torch.Tensor) else torch_private.unpack(w))]
    macs = sum(pricing.product(steps, *tensor.shape) for tensor in tensors if tensor.dim() == 2)
    return Work(Kind.RECURRENT, inputs + weights, macs=macs, settings=settings)


def _time_axis(call: Invocation) -> int:
    return 1 if call.get("batch_first") else 0


def _stack(call: Invocation) -> list[Work]:
    weights, axis, packed = list(call["params"]), _time_axis(call), call.get("batch_sizes")
    settings = Mix((axis, call.args[0].dim() - 1), steps=call.args[0].shape[axis] if packed is None else len(packed))
    each = len(weights) // call["num_layers"]
    sequence = tensors_in([call.args[0], call["hx"]])
    return [
        _work(call, [] if start else sequence, weights[start : start + each], settings)
        for start in range(0, len(weights), each)
    ]


def _stack_layout(call: Invocation) -> Any:
    """The kernel itself runs two time steps, on the zeros that stand in for the operands."""
    data, *others = call.args
    axis, packed = _time_axis(call), call.get("batch_sizes")
    if data.dim() != (3 if packed is None else 2) or (packed is not None and packed.sum() != len(data)):
        return None
    if packed is None:
        start = data.narrow(axis, 0, min(data.shape[axis], _PROBED_STEPS))
    else:
        others[0] = packed[[0, -1]] if len(packed) > 1 else packed  # torch takes another route if they are equal
        start = data[: int(others[0].sum())]
    try:
        sequence, *states = call.operator.func(start, *others, **call.kwargs)
    except Exception:
        return None  # at full length, the kernel's message has the true shapes
    return enlarged(sequence, (*data.shape[:-1], sequence.shape[-1])), *map(layout_of, states)


def _cell(call: Invocation) -> list[Work]:
    weights = [*call.args[2:4], *tensors_in(call.args[4:])]
    return [_work(call, tensors_in(call.args[:2]), weights, Mix((call.args[0].dim() - 1,)))]


_STACK = Entry(Kind.RECURRENT, works=_stack, reads=arguments("batch_sizes"))
register("lstm gru rnn_tanh rnn_relu", _STACK, layout=_stack_layout)
register("quantized_lstm quantized_gru", _STACK)
for _name in ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"):
    register(f"{_name} quantized::quantized_{_name}_dynamic", Entry(Kind.RECURRENT, works=_cell))
