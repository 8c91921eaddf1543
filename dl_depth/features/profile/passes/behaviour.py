"""Records what a diff needs beyond the eval pass: the training pass, its backward pass, and constants by value."""

from dataclasses import replace
from typing import Any

import torch

from dl_depth.engine.capture.constants import RUNNING_STATISTICS, ConstantReader, held_constants
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed, TooFewSamples
from dl_depth.engine.capture.forward import record_call
from dl_depth.engine.capture.interception import DROPOUTS, Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.open_model import SEED, Build, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.runners import NeedsRealRun
from dl_depth.engine.figures.backward import gradient_rules
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.figures.experts import find_routing
from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.figures.traits import Output
from dl_depth.engine.graph.constants import Constant, are_equal
from dl_depth.engine.graph.trace import Kind, Trace
from dl_depth.engine.operators.families.elementwise import elementwise
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.features.profile.behaviour import Behaviour, TrainingPass
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step.recording import first_step
from dl_depth.features.train_step.result import StepSettings
from dl_depth.features.train_step.turn import Turn
from dl_depth.support.errors import DlDepthError


def with_behaviour(report: Report, model: OpenModel) -> Report:
    """This build has another seed, and is trained on. So a tensor that it holds alike is a constant of the code."""
    turn, held = Turn(model, StepSettings(optimizer="sgd")), dict[str, Constant | None]()
    training = error = None
    can_train: bool | None = True

    def record(build: Build) -> tuple[Trace, Trace]:
        try:
            return _both_passes(turn, build)
        finally:
            held.update(held_constants(*build))

    try:
        forward, step = model.run(record, f"A training step of {model.name}", CPU, SEED + 1)
    except DlDepthError as failure:
        error = " ".join(str(failure).split())
        can_train = False if isinstance(failure, PassFailed) else None
    changing = {name for name, it in model.history.held.items() if name in held and not _are_alike(it, held[name])}
    if error is None:
        table, returned = _table(forward, changing)
        reached = {step.values[weight].parameter for weight, _ in step.gradients}
        idle = [own.name for index, own in enumerate(step.parameters) if own.trainable and index not in reached]
        training = TrainingPass(table.layers, table.outputs, returned, gradient_rules(step), idle)
    table, returned = _table(model.traces["forward"], changing)
    return report._replace(
        layers=table.layers, returned=returned, behaviour=Behaviour(model.history.state, training, can_train, error)
    )


def _are_alike(first: Constant | None, second: Constant | None) -> bool:
    return bool(first and second and first.shape == second.shape and are_equal(first.sketch, second.sketch))


def _table(trace: Trace, changing: set[str]) -> tuple[LayerTable, list[Output]]:
    unsteady = trace.unsteady.union(value for value, constant in trace.constants.items() if constant.name in changing)
    table = LayerTable(Topology(find_routing(trace._replace(unsteady=unsteady)).trace))
    return table, table.add_values()


def _both_passes(turn: Turn, build: Build) -> tuple[Trace, Trace]:
    """The forward pass as it is written, which no spelling changes; and a whole step, as autograd runs it."""
    model, module, batch = turn.model, build.module, None
    try:
        step = first_step(turn, build)
    except TooFewSamples:
        step = first_step(turn, build, batch := 2)
    with turn.prepared(build, batch) as arguments:
        reader, recorder = ConstantReader(build.runner, module), Recorder(module, model.sources)
        interceptor = Interceptor(build.runner, [_WholeDropouts(), reader])

        def effects(_: Any) -> list[tuple[str, torch.Tensor]]:
            """What later passes depend on, such as a moving average. They are numbered, so that renames pass."""
            buffers = (it for name, it in module.named_buffers() if not name.endswith(RUNNING_STATISTICS))
            updated = [tensor for tensor in buffers if recorder.value_of(tensor).producer is not None]
            kinds = {"updated buffer": updated, "random choice": reader.choices}
            return [(f"{kind} {number}", it) for kind, own in kinds.items() for number, it in enumerate(own, 1)]

        try:
            forward, outputs = record_call(model, module, arguments, interceptor, recorder, effects)
        except PassFailed:
            if build.runner.skips:  # the step ran, so it wants autograd, as a hook on a tensor does
                raise NeedsRealRun from None
            raise
        return reader.added_to(forward, outputs), step.trace


class _WholeDropouts(Observer):
    """Records each dropout as one layer with its rate, where torch would spell it as a draw and two products."""

    def before_operator(self, call: Invocation, recorder: Recorder | None) -> None:
        if call.name in DROPOUTS and call["train"] and call["p"]:
            call.operator = replace(call.operator, entry=elementwise(Kind.OTHER), is_whole=True)
