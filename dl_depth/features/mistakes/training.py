"""Finds the causes that take further training steps to see: a graph that is kept, and a write in place."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.open_model import Build
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.features.mistakes import held
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.losses import derivatives_behind
from dl_depth.features.train_step.recorder import StepInterceptor, StepRecorder
from dl_depth.support.errors import listed
from dl_depth.support.ownership import OUR_FOLDER, TORCH_FOLDER

_TURNS = 3  # the first may only fill what the others replace


def _run_turn(turn: TrainingIteration, build: Build, arguments: Arguments, *observers: Observer) -> None:
    recorder = StepRecorder(build.module, turn.model.sources)
    interceptor = StepInterceptor(build.runner, recorder, observers)
    with suppress(PassFailed):  # a kept graph may fail the next backward pass, and is still there to be found
        interceptor.record(recorder, arguments, lambda: turn.run(build.module, arguments, CPU, recorder.enter_phase))


def find_kept_graph(turn: TrainingIteration, build: Build, batch: int | None) -> Mistake | None:
    """Takes a few steps, and returns a mistake if the autograd graphs that the model holds grow with each."""
    module = build.module
    sizes = []
    with turn.prepared(build, batch) as arguments:
        for _ in range(_TURNS):
            _run_turn(turn, build, arguments)
            graphs = held.tensors_with_graphs(module)
            sizes.append(len(derivatives_behind([tensor for _, tensor in graphs])))
        if not sizes[-3] < sizes[-2] < sizes[-1]:
            return None
        name, _ = max(reversed(graphs), key=lambda item: len(derivatives_behind([item[1]])))
        holder = next(path for path in held.attributes_of(module) if f"{name}.".startswith(f"{path}."))
        path, _, attribute = holder.rpartition(".")
        owner = next(part for found, part in module.named_modules() if torch_private.public_path(found) == path)
        with _noting_store(owner, attribute, turn.model.sources) as lines:
            _run_turn(turn, build, arguments)
    evidence = (
        f"After {_TURNS} steps, {holder} keeps {listed(map(str, sizes))} autograd nodes alive, and so memory grows."
    )
    fix = f"Store the .detach() of each tensor in {attribute}, and compute the rest of this step from the original."
    return Mistake("kept_graph", path, next(iter(lines), None), evidence, fix, confirmed=True)


@contextmanager
def _noting_store(owner: nn.Module, attribute: str, sources: SourceFinder) -> Iterator[list[str]]:
    """Yields a list that gets the first line of the model's code which puts a new graph into this attribute.

    No hook sees a list grow, so this steps through the code as a debugger does.
    """

    def graphs() -> set[Any]:
        with torch_private.outside_the_pass():
            return {tensor.grad_fn for tensor in find_tensors(getattr(owner, attribute, None))} - {None}

    lines: list[str] = []
    known = graphs()
    running: list[str | None] = [None]  # the latest line of each frame, since a call's result is stored by its caller

    def step(frame: FrameType, event: str, argument: Any) -> Any:
        if lines or frame.f_code.co_filename.startswith((OUR_FOLDER, TORCH_FOLDER)):
            return None
        if running[-1] and not graphs() <= known:
            lines.append(running[-1])
        if event == "call":
            running.append(sources.current())
        elif event == "return":
            running.pop()
        else:
            running[-1] = sources.current()
        return step

    before = sys.gettrace()
    sys.settrace(step)
    try:
        yield lines
    finally:
        sys.settrace(before)


class _Writes(Observer):
    """Finds the write in place that spoils a tensor which autograd has saved."""

    def __init__(self) -> None:
        self._writes: list[tuple[int, str, str, str | None]] = []  # each storage's id, operator, module and line
        self.found: tuple[str, str, str | None] | None = None

    def before_operator(self, call: Invocation, recorder: Recorder | None) -> None:
        if recorder and call.operator.signature.written:
            for tensor in call.written:
                place = call.name, recorder.modules.running, recorder.sources.current()
                self._writes.append((id(torch_private.storage_of(tensor)), *place))

    def pack(self, tensor: torch.Tensor) -> Any:
        return tensor, tensor._version, len(self._writes)

    def unpack(self, packed: Any) -> torch.Tensor:
        tensor, version, start = packed
        if tensor._version != version and self.found is None:
            storage = id(torch_private.storage_of(tensor))
            self.found = next((write[1:] for write in self._writes[start:] if write[0] == storage), None)
        return tensor  # type: ignore[no-any-return]


def find_spoiling_write(turn: TrainingIteration, build: Build, batch: int | None) -> Mistake | None:
    """Returns the cause of a backward pass that torch has refused for a write in place."""
    writes = _Writes()
    with turn.prepared(build, batch) as arguments, torch.autograd.graph.saved_tensors_hooks(writes.pack, writes.unpack):
        _run_turn(turn, build, arguments, writes)
    if writes.found is None:
        return None
    operator, module, source = writes.found
    message = f"This {operator} in place overwrites a tensor that the backward pass needs, so training fails."
    fix = "Make it out of place: x = x + y for x += y, inplace=False for a layer, or clone() before a write to a part."
    return Mistake("error", module, source, message, fix, confirmed=True)
