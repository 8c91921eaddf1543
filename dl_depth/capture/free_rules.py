"""What a call without MACs does with its operands, and the geometry that receptive fields need."""

from collections.abc import Mapping
from typing import Any

import torch

from dl_depth.capture import vocabulary
from dl_depth.capture.operators import NO_SETTINGS, Invocation, Work, per_axis, tensors_in
from dl_depth.graph import Kind


def describe(call: Invocation) -> Work:
    operator = call.operator
    kind = operator.kind
    if kind is None:
        return Work(Kind.UNKNOWN, call.tensors)
    if call.name in vocabulary.FACTORIES:
        return Work(kind, ())
    inputs: list[Any] = []
    selectors: list[torch.Tensor] = []
    for name in operator.signature.arguments:
        argument = call[name]
        if name in operator.signature.written and (name != "self" or call.name in vocabulary.OVERWRITES):
            continue
        if isinstance(argument, torch.ScriptObject) and kind is Kind.GATHER:
            inputs.append(argument)
        elif isinstance(argument, torch.Tensor | list | tuple):
            (selectors if name in vocabulary.SELECTOR_ARGUMENTS else inputs).extend(tensors_in([argument]))
    if kind is Kind.REDUCE and len(inputs) == 2:
        kind = Kind.ACTIVATION  # max and min of two tensors
    return Work(kind, inputs, selectors, settings=_settings(call, kind))


def _settings(call: Invocation, kind: Kind) -> Mapping[str, Any]:
    if not call.tensors or not call.outputs:
        return NO_SETTINGS
    name, rank = call.name, max(call.tensors[0].dim(), 1)
    if kind is Kind.POOL or name == "im2col":
        return _window(call)
    if kind is Kind.CONCAT:
        return {"axis": (call["dim"] or 0) % call.outputs[0].dim()}
    if kind is Kind.REDUCE:
        return {"axes": reduced_axes(call)}
    if name == "group_norm":
        return {"groups": call["num_groups"]}
    if kind is Kind.VIEW:
        return _rearrangement(call, rank)
    if name == "pad" or "_pad" in name:
        amounts = call["pad"] or call["padding"]
        return {"before": tuple(reversed(amounts[::2])), "mode": call["mode"]} if amounts else NO_SETTINGS
    if kind is Kind.RESIZE and (call["align_corners"] is not None):
        return {"taps": 4 if "cubic" in name else 2, "align_corners": call["align_corners"]}
    return NO_SETTINGS


def reduced_axes(call: Invocation) -> tuple[int, ...]:
    rank, axes = call.tensors[0].dim(), call["dim"]
    if axes is None or axes == [] or rank == 0:
        return tuple(range(rank))
    return tuple(sorted(axis % rank for axis in ([axes] if isinstance(axes, int) else axes)))


def _window(call: Invocation) -> Mapping[str, Any]:
    axes = next((int(letter) for letter in call.name if letter.isdigit()), 2)
    if call["output_size"] is not None:
        return {"output_size": tuple(call.outputs[0].shape[-axes:])}
    kernel = per_axis(call["kernel_size"], axes)
    return {
        "kernel_size": kernel,
        "stride": per_axis(call["stride"], axes, kernel),
        "padding": per_axis(call["padding"], axes, 0),
        "dilation": per_axis(call["dilation"], axes),
    }


def _rearrangement(call: Invocation, rank: int) -> Mapping[str, Any]:
    name = call.name
    if name == "permute":
        return {"order": tuple(axis % rank for axis in call["dims"])}
    if name in ("transpose", "t"):
        order = list(range(rank))
        first, second = (call["dim0"], call["dim1"]) if name == "transpose" else (0, -1)
        order[first], order[second] = order[second], order[first]
        return {"order": tuple(order)}
    if name == "slice":
        start = slice(call["start"], None).indices(call.tensors[0].shape[call["dim"]])[0]
        return {"axis": call["dim"] % rank, "start": start, "step": call["step"]}
    if name in ("select", "unbind"):
        return {"dropped": call["dim"] % rank}
    return NO_SETTINGS
