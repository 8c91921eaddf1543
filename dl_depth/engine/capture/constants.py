"""Reads the constants that a pass uses, so that they can be compared by value, however they were made."""

import functools
from collections.abc import Iterable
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
from dl_depth.engine.operators.layouts import is_plain

MOST_ELEMENTS = 2**24
# How the names of buffers end that follow from the data. The last is a scale or a zero point of an ONNX file.
RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "onnx_calibration")
_MOST_LISTED = 16  # elements of a constant that are kept one by one
_PERIOD = 65_521  # a prime, so that no row's length lines up with it


@functools.cache
def _directions() -> np.ndarray:
    """Returns the two fixed random directions that a constant is projected on."""
    return np.random.RandomState(0).standard_normal((_PERIOD, 2))  # NumPy never changes this stream


def constant_of(tensor: torch.Tensor, runner: RealRunner, name: str = "") -> Constant | None:
    """Returns a sketch of the tensor's elements, by which two constants can be compared.

    Returns None if it is large, is no plain array, or would take weights or products to compute.
    """
    array = _read_elements(tensor, runner)
    if array is None:
        return None
    array = _without_repeats(np.nan_to_num(array, nan=0.12345, posinf=1e300, neginf=-1e300))
    # On this scale a mask's -1e9 or infinity does not drown the other elements.
    constant = Constant(array.shape, _sketch(np.arcsinh(array).ravel()), name)
    if array.size <= _MOST_LISTED:
        return constant._replace(values=tuple(_rounded(array.ravel())))
    return constant._replace(extent=tuple(_rounded([array.min(), array.mean(), array.max()])))


def _read_elements(tensor: torch.Tensor, runner: RealRunner) -> np.ndarray | None:
    """Returns the tensor as a dense array of doubles, or None if that cannot be had cheaply."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or torch_private.is_wrapper(tensor)
    if is_special or nn.parameter.is_lazy(tensor) or not 0 < tensor.numel() <= MOST_ELEMENTS:
        return None
    with torch_private.outside_the_pass():
        if runner.lacks_values(tensor) and not (deferral.is_cheap(tensor) and runner.try_to_compute([tensor])):
            return None
        dense = tensor.detach().to_dense().cpu()
        if dense.is_complex():
            dense = dense.real + 2**0.5 * dense.imag
        return dense.to(torch.float64, copy=True).numpy()  # a copy, or torch would take its memory for NumPy's


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """Returns the array with a size of one along each axis on which it only repeats itself."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (first == array).all():
            array = first
    return array


def _sketch(flat: np.ndarray) -> list[float]:
    """Returns the norm of the elements and two random projections of them, to seven digits."""
    periods = np.split(flat, range(_PERIOD, len(flat), _PERIOD))
    folded = sum(np.pad(period, (0, _PERIOD - len(period))) for period in periods)
    return _rounded([np.linalg.norm(flat), *(folded @ _directions())])


def _rounded(figures: Iterable[Any]) -> list[float]:
    return [float(f"{figure:.7g}") for figure in figures]


def held_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the buffers of a module and the tensors in its plain attributes, by name."""
    named = dict(module.named_buffers())
    for path, part in module.named_modules():
        for name, attribute in vars(part).items():
            if isinstance(attribute, torch.Tensor):
                named[f"{path}.{name}".lstrip(".")] = attribute
    return {torch_private.public_path(name): tensor for name, tensor in named.items()}


def held_constants(module: nn.Module, runner: RealRunner) -> dict[str, Constant | None]:
    """Returns a sketch of each held tensor, by name. Running statistics belong with the weights, and get None."""
    return {
        name: None if name.endswith(RUNNING_STATISTICS) else constant_of(tensor, runner, name)
        for name, tensor in held_tensors(module).items()
    }


class ConstantReader(Observer):
    """Reads each constant where it meets an input or a weight, and notes which values differ from run to run."""

    def __init__(self, runner: RealRunner, module: nn.Module) -> None:
        self._runner = runner
        self.held = held_constants(module, runner)
        self.choices: list[torch.Tensor] = []  # random values that Python has read, as to skip a layer
        self._names = {id(tensor): name for name, tensor in held_tensors(module).items()}
        # These go by the number of a value in the trace.
        self._constants: dict[int, Constant | None] = {}
        self._unsteady: set[int] = set()  # drawn, left unwritten, made from data, or held without a sketch
        self._random: set[int] = set()  # drawn, or computed from constants and draws alone
        self._unwritten: set[int] = set()  # memory that was only allocated, as by `empty_like`
        self._by_view: dict[tuple[Any, ...], Constant | None] = {}  # by a storage's value, and a layout on it
        self._has_random_operands: dict[int, bool] = {}  # by the id of each call that is running

    def before_operator(self, call: Invocation, recorder: Recorder | None) -> None:
        """Reads the constants among the operands, before the operator can write to them."""
        if not recorder or not call.operator.is_whole:
            return
        entry = call.operator.entry
        values = recorder.values
        operands = {recorder.number_of(tensor): tensor for tensor in call.tensors}
        fixed = [number for number in operands if not values[number].varies and not values[number].learned]
        are_all_fixed = len(fixed) == len(operands)
        is_used = (not are_all_fixed or entry.kind in MULTIPLYING) and call.operator.touches_elements
        unread = set(map(recorder.number_of, call.written)) if entry.role is Role.OVERWRITES else ()
        for number in fixed:
            if number in self._constants or number in unread:  # scratch memory may hold anything until it is filled
                continue
            if values[number].producer is None and (name := self._names.get(id(operands[number]))):
                self._constants[number] = self.held[name]
                if not self.held[name]:
                    self._unsteady.add(number)
            elif is_used and number not in self._random:
                self._constants[number] = self._read(operands[number], recorder)
        is_random = are_all_fixed and not self._random.isdisjoint(fixed)
        if is_random and entry.reads:
            self.choices += entry.reads(call)
        self._has_random_operands[id(call)] = is_random

    def _read(self, tensor: torch.Tensor, recorder: Recorder) -> Constant | None:
        """Returns a tensor's sketch. Each block may cut the same view from a large table, which is read only once."""
        contents = recorder.value_in(torch_private.storage_of(tensor)) if is_plain(tensor) else None
        if contents is None:
            return constant_of(tensor, self._runner)
        if contents in self._unwritten:
            return None
        view = contents, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if view not in self._by_view:
            self._by_view[view] = constant_of(tensor, self._runner)
        return self._by_view[view]

    def after_operator(self, call: Invocation, recorder: Recorder | None, result: Any) -> None:
        """Notes whether the results are random, or unsteady for another reason."""
        if not recorder or not call.operator.is_whole:
            return
        has_random_operands = self._has_random_operands.pop(id(call))
        if call.generator or has_random_operands:
            self._random.update(map(recorder.number_of, call.outputs))
        if call.operator.entry.role is Role.ALLOCATES:
            self._unwritten.update(map(recorder.number_of, call.outputs))
        is_from_data = call.name == "lift_fresh" and recorder.has_read_numbers
        if call.generator or call.operator.entry.role is Role.ALLOCATES or is_from_data:
            self._unsteady.update(map(recorder.number_of, call.outputs))

    def added_to(self, trace: Trace, outputs: list[torch.Tensor]) -> Trace:
        """Returns the trace with its constants, including any among its outputs, such as a grid of anchors."""
        for number, tensor in zip(trace.outputs, outputs, strict=True):
            value = trace.values[number]
            if not value.varies and not value.learned and number not in self._constants:
                self._constants[number] = constant_of(tensor, self._runner, self._names.get(id(tensor), ""))
        constants = {number: constant for number, constant in self._constants.items() if constant}
        return trace._replace(constants=constants, unsteady=frozenset(self._unsteady))


def state_of(module: nn.Module, runner: RealRunner) -> dict[str, Any]:
    """Returns the module's state dict, without computing any weight that was skipped."""
    with Interceptor(runner).intercepting():
        return {torch_private.public_path(key): item for key, item in module.state_dict(keep_vars=True).items()}


def state_shapes(module: nn.Module, runner: RealRunner) -> dict[str, list[int]]:
    """Returns the shape of each entry in the module's state dict."""
    return {key: list(getattr(item, "shape", ())) for key, item in state_of(module, runner).items()}
