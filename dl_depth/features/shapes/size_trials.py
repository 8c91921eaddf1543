"""Runs a model on other sizes of input, to find those that work. `sizes` decides which to try."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from dl_depth.engine.capture import containers
from dl_depth.engine.capture.forward import record_call
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.deferral import NoWeights
from dl_depth.engine.capture.skipping.runners import IndexOutOfTable, NeedsRealRun
from dl_depth.engine.capture.skipping.storages import TooLarge
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.figures.layers import Layer, LayerTable
from dl_depth.engine.graph.settings import Convolution, Sliding
from dl_depth.engine.graph.shapes import Input, Shape
from dl_depth.engine.graph.trace import Kind, Trace
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.features.shapes.explaining.refits import spans
from dl_depth.features.shapes.merges import MergeFinder, Problem, split_allowed
from dl_depth.features.shapes.repair.mismatches import RESHAPES, reshape_target
from dl_depth.features.shapes.sizes import Outcome, ValidSizes, resized, search_axes
from dl_depth.support.errors import DlDepthError

_MOST_HINTS = 4
_FAILURES = (DlDepthError, NeedsRealRun, TooLarge, NoWeights, MemoryError)
_WHOLE_NUMBER = r"(?<![0-9.])[1-9][0-9]{1,4}(?![0-9])"  # of two to five digits


def find_valid_sizes(
    model: OpenModel, inputs: list[Input], layers: list[Layer], found: list[Problem], allow: Sequence[str]
) -> ValidSizes | None:
    """Returns the sizes of input that work, or None unless another size cures every problem that is not allowed.

    A trial costs little, since it is not recorded. Only the size that is found is, to see that it has no problem.
    """
    problems, _ = split_allowed(found, allow)
    if not problems or not inputs or not all(problem.depends_on_size for problem in problems):
        return None
    training = any(problem.in_training for problem in problems)
    if training:  # where a norm needs two samples
        inputs = [_with_two_samples(spec) for spec in inputs]

    def search(build: Build) -> ValidSizes | None:
        # The pass may have stopped before its first layer, so the modules' own strides count too.
        strides = _total_strides(layers) | _module_strides(build.module)
        hints: dict[int, None] = {}  # an ordered set
        with model.prepared(build, lambda: model.make_inputs(build.module, {}), training=training) as given:

            def probe(axes: Shape, sizes: Shape) -> Outcome:
                return _probe(model, build, given, resized(inputs, sizes, axes), hints)

            def works_only_at_this_batch(valid: ValidSizes) -> bool:
                """Whether a size that was found equals the batch, and fails with one more sample."""
                batch = inputs[0].shape[0]
                for sizes in valid.nearest:
                    if batch in sizes:
                        larger = _with_one_more_sample(resized(inputs, tuple(sizes), tuple(valid.axes)), batch)
                        if _probe(model, build, given, larger, {}) is not Outcome.FITS:
                            return True
                return False

            valid = search_axes(probe, inputs[0].shape, strides, hints)
            if valid is None:
                return None
            if works_only_at_this_batch(valid):
                return None

            axes = tuple(valid.axes)

            def record(sizes: Sequence[int]) -> Trace:
                with Interceptor(build.runner).intercepting():
                    arguments = _resize(given, resized(inputs, tuple(sizes), axes))
                recorder = Recorder(build.module, model.sources)
                return record_call(model, build.module, arguments, Interceptor(build.runner), recorder)[0]

            trace = record(valid.nearest[0])
            for size in _sizes_without_rounding(valid, strides) if _drops_positions(trace) else ():
                sizes = [size] * len(axes)
                if not _drops_positions(other := record(sizes)):
                    valid, trace = valid._replace(nearest=[sizes]), other
                    break
            # At a small size, a wrong sum may run by broadcasting.
            left, _ = split_allowed(MergeFinder(LayerTable(Topology(trace))).problems, allow)
            return None if left else valid

    with suppress(*_FAILURES):
        return model.with_build(search)
    return None


def _sizes_without_rounding(valid: ValidSizes, strides: set[int]) -> list[int]:
    """Returns the sizes likeliest to be read whole, if all that work are rounded to one map by the strides."""
    widest = max(strides, default=1)
    if valid.maximum is None or valid.step > 1 or not 0 < valid.maximum - valid.minimum < 2 * widest:
        return []
    multiple = valid.maximum - valid.maximum % widest
    return [size for size in dict.fromkeys((multiple, valid.minimum)) if size >= valid.minimum]


def _drops_positions(trace: Trace) -> bool:
    """Whether the last window of some convolution or pool ends before its map does."""
    for node in trace.nodes:
        window = node.settings
        if not isinstance(window, Convolution | Sliding) or not node.inputs or getattr(window, "transposed", False):
            continue
        axes = len(window.kernel_size)
        sizes, counts = (trace.values[value].shape[-axes:] for value in (node.inputs[0], node.outputs[0]))
        along = zip(sizes, counts, spans(window), window.stride, window.padding, strict=False)
        for size, count, span, stride, padding in along:
            if (count - 1) * stride + span - padding < size and span >= stride:  # a narrower one skips by design
                return True
    return False


def _resize(given: containers.Arguments, inputs: Sequence[Input]) -> containers.Arguments:
    """Returns copies of the arguments at the shapes of `inputs`. A tensor whose shape changes is filled with ones."""
    shapes = (spec.shape for spec in inputs)

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        shape = next(shapes)
        return tensor.clone() if tensor.shape == shape else tensor.new_ones(shape)

    return containers.with_tensors(given, resize)


def _with_two_samples(spec: Input) -> Input:
    if spec.shape[:1] == (1,):
        return spec._replace(shape=(2, *spec.shape[1:]))
    return spec


def _with_one_more_sample(inputs: Sequence[Input], batch: int) -> list[Input]:
    larger = []
    for spec in inputs:
        if spec.shape[:1] == (batch,):
            spec = spec._replace(shape=(batch + 1, *spec.shape[1:]))
        larger.append(spec)
    return larger


def _total_strides(layers: list[Layer]) -> set[int]:
    """Returns the whole numbers by which the layers have downsampled the input."""
    strides: set[int] = set()
    for layer in layers:
        field = layer.receptive_field
        if field and field.stride:
            strides.update(int(stride) for stride in field.stride if stride > 0 and stride == int(stride))
    return strides


def _module_strides(model: torch.nn.Module) -> set[int]:
    strides: set[int] = set()
    for module in model.modules():
        by_axis = getattr(module, "stride", None)
        if isinstance(by_axis, tuple):
            strides.update(stride for stride in by_axis if isinstance(stride, int) and stride > 0)
    return strides


def _probe(
    model: OpenModel, build: Build, given: containers.Arguments, inputs: Sequence[Input], hints: dict[int, None]
) -> Outcome:
    """Runs the model on its `given` arguments at the shapes of `inputs`, and returns how that went.

    An error often says which size was wanted, so its other numbers go to `hints`.
    """
    judge = _SizeJudge()
    try:
        with Interceptor(build.runner, [judge]).intercepting():
            outputs = containers.find_tensors(model.forward(build.module, _resize(given, inputs)))
    except _FAILURES as error:
        if len(hints) < _MOST_HINTS and judge.outcome is Outcome.FAILS:
            numbers = map(int, re.findall(_WHOLE_NUMBER, str(error.__cause__)))
            hints.update(dict.fromkeys(number for number in numbers if number not in inputs[0].shape))
        return judge.outcome
    batch = inputs[0].shape[0]
    if judge.changed_batch:
        rows, outcome = judge.changed_batch
        if rows != batch and any(output.shape[:1] == (rows,) for output in outputs):
            return outcome
    return Outcome.FITS


class _SizeJudge(Observer):
    """Watches a pass for an operator that shows whether the input is too small or too large."""

    outcome = Outcome.FAILS  # of the last operator that failed
    changed_batch: tuple[int, Outcome] | None = None  # the rows of a reshape that ran, but did not keep the batch

    def on_failure(self, call: Invocation, recorder: Recorder | None, error: Exception) -> None:
        if isinstance(error, IndexOutOfTable):
            self.outcome = Outcome.TOO_LARGE
        elif isinstance(error, RuntimeError | ValueError):
            self.outcome = _judge_size(call)

    def after_operator(self, call: Invocation, recorder: Recorder | None, result: Any) -> None:
        if call.name not in RESHAPES:
            return
        operand = call.args[0]
        if result.dim() == 2 and operand.dim() > 2 and len(result) != len(operand):
            self.changed_batch = len(result), _judge_size(call)


def _judge_size(call: Invocation) -> Outcome:
    """Returns whether an operator got too little or too much, or only that it fails."""
    sizes = _got_and_wanted(call)
    if sizes is None and call.operator.entry.kind in (Kind.CONVOLUTION, Kind.POOL):
        return Outcome.TOO_SMALL
    if sizes is None:
        return Outcome.FAILS
    got, wanted = sizes
    if got < wanted:
        return Outcome.TOO_SMALL
    if got > wanted:
        return Outcome.TOO_LARGE
    return Outcome.FAILS


def _got_and_wanted(call: Invocation) -> tuple[int, int] | None:
    """Returns how many elements an operator gets and how many it is made for, if it is made for a fixed number."""
    if call.name in RESHAPES:
        target = reshape_target(call)
        if len(target) == 2 and target[1] != -1:
            return math.prod(call.args[0].shape[1:]), target[1]
    if call.name == "linear" and call.args[0].dim():
        return call.args[0].shape[-1], call.args[1].shape[-1]
    if call.name == "conv1d" and call.args[0].dim() == 3:  # which may take tokens for its channels
        got, wanted = call.args[0].shape[1], call.args[1].shape[1] * call["groups"]
        return None if got == wanted else (got, wanted)
    if call.name == "layer_norm":
        normalized_shape = call.args[1]
        return math.prod(call.args[0].shape[-len(normalized_shape) :]), math.prod(normalized_shape)
    is_sum = call.operator.entry.kind is Kind.SUM and len(call.tensors) == 2
    if is_sum and isinstance(call.args[1], torch.nn.Parameter):  # a table of positions
        tokens, table = call.tensors
        return math.prod(tokens.shape[-2:]), math.prod(table.shape[-2:])
    return None
