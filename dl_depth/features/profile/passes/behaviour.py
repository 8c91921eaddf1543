"""Records what a diff needs beyond the eval pass: the training pass, its backward pass, and constants by value."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from dl_depth.engine.capture.constants import RUNNING_STATISTICS, ConstantReader, held_constants
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed, TooFewSamples
from dl_depth.engine.capture.forward import autocast_trace, record_call
from dl_depth.engine.capture.interception import DROPOUTS, Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.open_model import SEED, Build, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.runners import NeedsRealRun
from dl_depth.engine.figures.backward import gradient_rules
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.figures.experts import find_routing
from dl_depth.engine.figures.guards import Guard, find_guards, product_dtypes
from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.figures.traits import Output
from dl_depth.engine.graph.constants import Constant, are_equal
from dl_depth.engine.graph.trace import Kind, Phase, Trace
from dl_depth.engine.loaders.onnx.refusals import is_onnx
from dl_depth.engine.operators.families.elementwise import elementwise
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.features.checkpoints.judging import has_loading_code
from dl_depth.features.profile.behaviour import (
    RANDOM_CHOICE,
    UPDATED_BUFFER,
    Behaviour,
    HeldConstant,
    Precision,
    TrainingPass,
)
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.recording import first_step
from dl_depth.features.train_step.result import StepSettings
from dl_depth.support.errors import DlDepthError


def with_behaviour(report: Report, model: OpenModel, amp: str | None) -> Report:
    """Adds what the model does in training, and the values of its constants, to a report.

    This build has another seed, and is trained on. So a tensor that it holds alike is a constant of the code. `amp` is
    the autocast of the training step that the user asked for.
    """
    turn = TrainingIteration(model, StepSettings(optimizer="sgd"))
    held: dict[str, Constant | None] = {}
    loads_by_itself = False

    def record(build: Build) -> tuple[Trace, Trace]:
        nonlocal loads_by_itself
        loads_by_itself = has_loading_code(build.module)
        try:
            return _record_training(turn, build)
        finally:
            held.update(held_constants(*build))

    traces = None
    error = None
    can_train: bool | None = True
    try:
        traces = model.run(record, f"A training step of {model.name}", CPU, SEED + 1)
    except DlDepthError as failure:
        error = " ".join(str(failure).split())
        can_train = False if isinstance(failure, PassFailed) else None
    changing = {
        name for name, constant in model.history.held.items() if name in held and not _are_alike(constant, held[name])
    }
    training = _training_pass(*traces, changing) if traces else None
    table, returned = _table_with_values(model.traces["forward"], changing)
    eval_trace = model.traces["forward"]
    sketched = {name: constant for name, constant in model.history.held.items() if constant}
    forwards = [eval_trace, traces[0]] if traces else [eval_trace]
    read = {constant.name for trace in forwards for constant in trace.constants.values()}
    behaviour = Behaviour(
        model.history.state,
        training,
        can_train,
        error,
        guards=_guards_of(forwards, changing),
        precision=_precision_of(model, forwards[-1], amp),
        constants={name: _held(constant, name in read) for name, constant in sketched.items() if name not in changing},
        trained_buffers=[name for name in sketched if name in changing and name in model.history.state],
        label_kind=turn.label_kind if traces else None,
        recomputes=traces is not None and _recomputes(traces[1]),
        reads_values=any(trace.value_reads for trace in forwards),
        has_loading_code=loads_by_itself,
    )
    if is_onnx(report.model):
        behaviour = _with_file_facts(behaviour, report.model)
    return report._replace(layers=table.layers, returned=returned, behaviour=behaviour)


def _with_file_facts(behaviour: Behaviour, reference: str) -> Behaviour:
    from dl_depth.engine.loaders.onnx.exporters import exporter_of
    from dl_depth.engine.loaders.onnx.loading import digest_of

    return behaviour._replace(rewrites=exporter_of(reference).rewrites, graph_digest=digest_of(reference))


def _recomputes(step: Trace) -> bool:
    """Whether the backward pass runs a layer again."""
    return any(node.phase is Phase.RECOMPUTED and (node.macs or node.kind is Kind.NORM) for node in step.nodes)


def _held(constant: Constant, is_read: bool) -> HeldConstant:
    return HeldConstant(list(constant.shape), constant.sketch, list(constant.values), list(constant.extent), is_read)


def _guards_of(forwards: list[Trace], changing: set[str]) -> list[Guard]:
    """Returns the guards of both modes. One that both have comes once."""
    found: Counter[Guard] = Counter()
    for trace in forwards:
        found |= Counter(find_guards(_with_unsteady(trace, changing)))
    return list(found.elements())


def _precision_of(model: OpenModel, trace: Trace, amp: str | None) -> Precision | None:
    """Returns the dtypes of the products in this trace, or in a pass under `amp`. None if it has no products."""
    if amp:
        try:
            trace = autocast_trace(model, amp)
        except PassFailed:  # the training step reports it
            return None
    dtypes = product_dtypes(trace)
    if not dtypes:
        return None
    usual = statistics.mode(dtypes.values())
    unusual = {module: names for module, names in dtypes.items() if names != usual}
    return Precision(usual, unusual, amp or model.settings.amp)


def _training_pass(forward: Trace, step: Trace, changing: set[str]) -> TrainingPass:
    """Describes training from the traces of its forward pass and of a whole step."""
    table, returned = _table_with_values(forward, changing)
    reached = {step.values[weight].parameter for weight, _ in step.gradients}
    without_gradient = [
        parameter.name
        for index, parameter in enumerate(step.parameters)
        if parameter.trainable and index not in reached
    ]
    return TrainingPass(table.layers, table.outputs, returned, gradient_rules(step), without_gradient)


def _are_alike(first: Constant | None, second: Constant | None) -> bool:
    if not first or not second:
        return False
    return first.shape == second.shape and are_equal(first.sketch, second.sketch)


def _table_with_values(trace: Trace, changing: set[str]) -> tuple[LayerTable, list[Output]]:
    """Returns a trace's layers with the values of their constants, and its outputs.

    The tensors named in `changing` differ from one build or step to the next, so their values are left out.
    """
    table = LayerTable(Topology(find_routing(_with_unsteady(trace, changing)).trace))
    return table, table.add_values()


def _with_unsteady(trace: Trace, changing: set[str]) -> Trace:
    held = (value for value, constant in trace.constants.items() if constant.name in changing)
    return trace._replace(unsteady=trace.unsteady.union(held))


def _record_training(turn: TrainingIteration, build: Build) -> tuple[Trace, Trace]:
    """Returns two traces of training mode: the forward pass, and a whole step.

    The first is as the code is written, which no spelling changes. The second is as autograd runs it.
    """
    model, module = turn.model, build.module
    batch = None
    try:
        step = first_step(turn, build)
    except TooFewSamples:
        batch = 2
        step = first_step(turn, build, batch)
    with turn.prepared(build, batch) as arguments:
        reader = ConstantReader(build.runner, module)
        recorder = Recorder(module, model.sources)
        interceptor = Interceptor(build.runner, [_WholeDropouts(), reader])

        def effects(_: Any) -> list[tuple[str, torch.Tensor]]:
            """Returns what later passes depend on, such as a moving average. They are numbered, so renames pass."""
            buffers = (buffer for name, buffer in module.named_buffers() if not name.endswith(RUNNING_STATISTICS))
            updated = [buffer for buffer in buffers if recorder.value_of(buffer).producer is not None]
            return [*_numbered(UPDATED_BUFFER, updated), *_numbered(RANDOM_CHOICE, reader.choices)]

        try:
            forward, outputs = record_call(model, module, arguments, interceptor, recorder, effects)
        except PassFailed:
            if build.runner.skips:  # the step ran, so it wants autograd, as a hook on a tensor does
                raise NeedsRealRun from None
            raise
        return reader.added_to(forward, outputs), step.trace


def _numbered(kind: str, tensors: Iterable[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    return [(f"{kind} {number}", tensor) for number, tensor in enumerate(tensors, 1)]


class _WholeDropouts(Observer):
    """Records each dropout as one layer with its rate, where torch would spell it as a draw and two products."""

    def before_operator(self, call: Invocation, recorder: Recorder | None) -> None:
        if call.name in DROPOUTS and call["train"] and call["p"]:
            call.operator = replace(call.operator, entry=elementwise(Kind.OTHER), is_whole=True)
