"""Reads the constants that a pass uses, so that they can be compared by value, however they were made."""

import functools
from typing import Any

import numpy as np
import torch
from torch import nn

from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.graph.constants import Constant
from dl_depth.engine.graph.trace import MULTIPLYING, Trace
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation, Role

MOST_ELEMENTS = 2**24
RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_PERIOD = 65_521  # a prime, so that no row's length lines up with it


@functools.cache
def _directions() -> np.ndarray:
    return np.random.RandomState(0).standard_normal((_PERIOD, 2))  # NumPy never changes this stream


def constant_of(tensor: torch.Tensor, runner: RealRunner, name: str = "") -> Constant | None:
    """None if it is large, is no plain array, or would take weights or products to compute."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or torch_private.is_wrapper(tensor)
    if is_special or nn.parameter.is_lazy(tensor) or not 0 < tensor.numel() <= MOST_ELEMENTS:
        return None
    with torch_private.outside_the_pass():
        if runner.lacks_values(tensor) and not (deferral.is_cheap(tensor) and runner.try_to_compute([tensor])):
            return None
        dense = tensor.detach().to_dense().cpu()
        dense = dense.real + 2**0.5 * dense.imag if dense.is_complex() else dense
        array = np.array(dense.double())  # a copy, or torch would take the tensor's memory for NumPy's
    # On this scale a mask's -1e9 or infinity does not drown the other elements.
    array = np.arcsinh(np.nan_to_num(array, nan=0.12345, posinf=1e300, neginf=-1e300))
    for axis in range(array.ndim):
        array = first if ((first := array.take([0], axis)) == array).all() else array
    flat = array.ravel()
    folded = sum(np.pad(part, (0, _PERIOD - len(part))) for part in np.split(flat, range(_PERIOD, len(flat), _PERIOD)))
    figures = (np.linalg.norm(flat), *(folded @ _directions()))
    return Constant(array.shape, [float(f"{figure:.7g}") for figure in figures], name)


def held_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its buffers and plain attributes, by name."""
    named = dict(module.named_buffers())
    for path, part in module.named_modules():
        named |= {f"{path}.{name}".lstrip("."): it for name, it in vars(part).items() if isinstance(it, torch.Tensor)}
    return {torch_private.public_path(name): tensor for name, tensor in named.items()}


def held_constants(module: nn.Module, runner: RealRunner) -> dict[str, Constant | None]:
    """None for running statistics, which belong with the weights."""
    held = held_tensors(module).items()
    return {name: None if name.endswith(RUNNING_STATISTICS) else constant_of(it, runner, name) for name, it in held}


class ConstantReader(Observer):
    """Reads each constant where it meets an input or a weight."""

    def __init__(self, runner: RealRunner, module: nn.Module) -> None:
        self._runner = runner
        self.held = held_constants(module, runner)
        self._names = {id(tensor): name for name, tensor in held_tensors(module).items()}
        self._found: dict[int, Constant | None] = {}
        self._drawn: set[int] = set()
        self._by_chance: set[int] = set()  # those, and the constants that are computed from them
        self._is_call_by_chance: dict[int, bool] = {}  # by the id of each call that is running
        self.choices: list[torch.Tensor] = []  # random values that Python has read, as to skip a layer

    def before_operator(self, call: Invocation, recorder: Recorder | None) -> None:
        entry = call.operator.entry
        if not recorder or not call.operator.is_whole:
            return
        values = {recorder.number_of(tensor): tensor for tensor in call.tensors}
        fixed = [it for it in values if not recorder.values[it].varies and not recorder.values[it].learned]
        is_used = (len(fixed) < len(values) or entry.kind in MULTIPLYING) and call.operator.touches_elements
        for number in (number for number in fixed if number not in self._found):
            if recorder.values[number].producer is None and (name := self._names.get(id(values[number]))):
                self._found[number] = self.held[name]
                self._drawn.update(() if self.held[name] else [number])
            elif is_used and number not in self._by_chance:
                self._found[number] = constant_of(values[number], self._runner)
        is_by_chance = len(fixed) == len(values) and not self._by_chance.isdisjoint(fixed)
        self.choices += entry.reads(call) if is_by_chance and entry.reads else []
        self._is_call_by_chance[id(call)] = is_by_chance

    def after_operator(self, call: Invocation, recorder: Recorder | None, result: Any) -> None:
        if not recorder or not call.operator.is_whole:
            return
        entry, is_by_chance = call.operator.entry, self._is_call_by_chance.pop(id(call))
        if call.generator or is_by_chance:
            self._by_chance.update(map(recorder.number_of, call.outputs))
        is_from_data = call.name == "lift_fresh" and recorder.has_read_numbers
        if call.generator or entry.role is Role.ALLOCATES or is_from_data:
            self._drawn.update(map(recorder.number_of, call.outputs))

    def added_to(self, trace: Trace, outputs: list[torch.Tensor]) -> Trace:
        for number, tensor in zip(trace.outputs, outputs, strict=True):  # such as a grid of anchors
            if not trace.values[number].varies and not trace.values[number].learned and number not in self._found:
                self._found[number] = constant_of(tensor, self._runner, self._names.get(id(tensor), ""))
        found = {number: constant for number, constant in self._found.items() if constant}
        return trace._replace(constants=found, unsteady=frozenset(self._drawn))


def state_of(module: nn.Module, runner: RealRunner) -> dict[str, Any]:
    with Interceptor(runner).intercepting():
        return {torch_private.public_path(key): item for key, item in module.state_dict(keep_vars=True).items()}


def state_shapes(module: nn.Module, runner: RealRunner) -> dict[str, list[int]]:
    return {key: list(getattr(item, "shape", ())) for key, item in state_of(module, runner).items()}
