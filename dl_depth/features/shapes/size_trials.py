"""Runs a model on other sizes of input, to find those that work."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from dl_depth.engine.capture import containers
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.deferral import NoWeights
from dl_depth.engine.capture.skipping.runners import IndexOutOfTable, NeedsRealRun
from dl_depth.engine.capture.skipping.storages import TooLarge
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.shapes import Input, Shape
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.features.shapes.merges import Problem
from dl_depth.features.shapes.repair.mismatches import RESHAPES, target_of
from dl_depth.features.shapes.sizes import Outcome, ValidSizes, resized, search_axes
from dl_depth.support.errors import DlDepthError

_MOST_HINTS = 4
_FAILURES = (DlDepthError, NeedsRealRun, TooLarge, NoWeights, MemoryError)


def valid_sizes(
    model: OpenModel, inputs: list[Input], layers: list[Layer], problems: list[Problem]
) -> ValidSizes | None:
    """None unless another size cures every problem. Nothing is recorded, so a trial costs little."""
    if not problems or not inputs or not all(it.depends_on_size for it in problems):
        return None
    if training := any(problem.in_training for problem in problems):  # where a norm needs two samples
        inputs = [it._replace(shape=(2, *it.shape[1:])) if it.shape[:1] == (1,) else it for it in inputs]
    fields = (layer.receptive_field for layer in layers if layer.receptive_field)
    strides = {int(stride) for field in fields for stride in field.stride or () if stride == int(stride) > 0}

    def find(build: Build) -> ValidSizes | None:
        # The pass may have stopped before its first layer.
        own = (getattr(module, "stride", None) for module in build.module.modules())
        strides.update(step for it in own if isinstance(it, tuple) for step in it if isinstance(step, int) and step > 0)
        hints: dict[int, None] = {}
        with model.prepared(build, lambda: model.make_inputs(build.module, {}), training=training) as given:

            def probe(axes: Shape, sizes: Shape) -> Outcome:
                return _probe(model, build, given, resized(inputs, sizes, axes), hints)

            return search_axes(probe, inputs[0].shape, strides, hints)

    with suppress(*_FAILURES):
        return model.with_build(find)
    return None


def _probe(
    model: OpenModel, build: Build, given: containers.Arguments, inputs: Sequence[Input], hints: dict[int, None]
) -> Outcome:
    """An error often says which size was wanted, so its other numbers go to `hints`."""
    prober, shapes = _Prober(), (item.shape for item in inputs)

    def like(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.shape == (shape := next(shapes)) else tensor.new_ones(shape)

    try:
        with Interceptor(build.runner, [prober]).intercepting():
            outputs = containers.find_tensors(model.forward(build.module, containers.with_tensors(given, like)))
    except _FAILURES as error:
        numbers = map(int, re.findall(r"(?<![0-9.])[1-9][0-9]{1,4}(?![0-9])", str(error.__cause__)))
        if len(hints) < _MOST_HINTS and prober.outcome is Outcome.FAILS:
            hints.update(dict.fromkeys(number for number in numbers if number not in inputs[0].shape))
        return prober.outcome
    batch = inputs[0].shape[0]
    if prober.cut_rows and any(output.shape[:1] == prober.cut_rows[:1] != (batch,) for output in outputs):
        return prober.cut_rows[1]
    return Outcome.FITS


class _Prober(Observer):
    """Compares what an operator gets with what it is made for."""

    outcome = Outcome.FAILS
    cut_rows: tuple[int, Outcome] | None = None  # of a reshape that ran, but did not keep the batch

    def on_failure(self, call: Invocation, recorder: Recorder | None, error: Exception) -> None:
        if isinstance(error, RuntimeError | ValueError | IndexOutOfTable):
            self.outcome = Outcome.TOO_LARGE if isinstance(error, IndexOutOfTable) else _direction(call)

    def after_operator(self, call: Invocation, recorder: Recorder | None, result: Any) -> None:
        if call.name in RESHAPES and result.dim() == 2 < call.args[0].dim() and len(result) != len(call.args[0]):
            self.cut_rows = len(result), _direction(call)


def _direction(call: Invocation) -> Outcome:
    kind, got, wanted = call.operator.entry.kind, 0, 0
    if kind in (Kind.CONVOLUTION, Kind.POOL):
        return Outcome.TOO_SMALL
    if call.name in RESHAPES and -1 not in (target := target_of(call))[1:] and len(target) == 2:
        got, wanted = math.prod(call.args[0].shape[1:]), target[1]
    elif call.name == "linear" and call.args[0].dim():
        got, wanted = call.args[0].shape[-1], call.args[1].shape[-1]
    elif call.name == "layer_norm":
        got, wanted = (math.prod(sizes) for sizes in (call.args[0].shape[-len(call.args[1]) :], call.args[1]))
    elif kind is Kind.SUM and len(call.tensors) == 2 and isinstance(call.args[1], torch.nn.Parameter):
        got, wanted = (math.prod(tensor.shape[-2:]) for tensor in call.tensors)
    return Outcome.FAILS if got == wanted else Outcome.TOO_SMALL if got < wanted else Outcome.TOO_LARGE
