"""The mistakes that a training step shows: weights without a gradient, graphs that are kept, and writes in place."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture.containers import Arguments, keyed_tensors
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.open_model import Build
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.graph.trace import UNREGISTERED, Node, Phase, Trace
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.features.mistakes.result import Mistake, mistake_at
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.losses import derivatives_behind
from dl_depth.features.train_step.recorder import StepInterceptor, StepRecorder
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped

_CUTTING = ("detach", "numpy", "round", "floor", "ceil", "trunc", "sign")
_TURNS = 3  # the first may only fill what the others replace


def find_ungraded(step: Trace) -> Iterator[Mistake]:
    """Yields a mistake for each place that keeps the gradient from trainable weights which feed the loss."""
    forward = [node for node in step.nodes if node.phase in (Phase.FORWARD, Phase.LOSS)]
    feeding = step._replace(nodes=tuple(forward), outputs=step.outputs[:1]).reaching(as_data=True)
    ungraded = {
        number
        for number in feeding
        if (index := step.values[number].parameter) is not None
        and step.parameters[index].trainable
        and step.parameters[index].owner != UNREGISTERED
    }
    ungraded -= _graded(step)
    cut_by: dict[int, Node] = {}  # by weight, the first node that cuts it off, or else that reads it
    behind = {weight: {weight} for weight in ungraded}
    is_cut: set[int] = set()
    for node in forward:
        weights = {weight for value in node.inputs for weight in behind.get(value, ())}
        if not weights or feeding.isdisjoint(node.outputs):
            continue
        for weight in weights:
            cut_by.setdefault(weight, node)
        if node.op in _CUTTING:
            cut_by.update(dict.fromkeys(weights - is_cut, node))
            is_cut |= weights
        else:
            behind.update(dict.fromkeys(node.outputs, weights))
    in_no_grad = {weight for weight, node in cut_by.items() if dict(node.options).get("no_grad")}

    def cause(weight: int) -> object:
        return cut_by[weight].source if weight in is_cut - in_no_grad else None  # one block may hold many lines

    for alike in grouped(cut_by, cause).values():
        node = cut_by[alike[0]]
        owners = dict.fromkeys(step.parameters[step.values[weight].parameter or 0].owner for weight in alike)
        names = listed((owner or "the model's own weights" for owner in owners), most=3)
        evidence = f"The loss depends on {names}, and a backward pass does not reach that."
        if node.op in _CUTTING[2:]:
            fix = f"The slope of {node.op} is zero. Pass the gradient around it: x + (x.{node.op}() - x).detach()."
        else:
            fix = "Remove the detach, no_grad, .data or torch.tensor(). To freeze it, use requires_grad_(False)."
        yield mistake_at(step, node, "no_gradient", evidence, fix)._replace(confirmed=True)


def _graded(step: Trace) -> set[int]:
    """Returns the weights whose gradient comes from the loss's, and not from zeros such as a rounding's derivative."""
    backward = [node for node in step.nodes if node.phase is Phase.BACKWARD]
    from_zeros: set[int] = set()
    alive: set[int] = set()
    for node in backward:
        if node.op == "zeros_like":
            from_zeros.update(node.outputs)
        elif node is backward[0] or not alive.isdisjoint(node.operands):
            alive.update(node.outputs)
        elif not from_zeros.isdisjoint(node.operands):
            from_zeros.update(node.outputs)
    return {weight for weight, gradient in step.gradients if gradient not in from_zeros}


def tensors_with_graphs(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Returns the tensors that the module holds, however deeply, and that hold an autograd graph."""
    found = []
    for path, part in module.named_modules():
        held = {name: item for name, item in vars(part).items() if not name.startswith("_") or name not in _STOCK}
        for name, tensor in keyed_tensors(held | part._buffers):
            if tensor.grad_fn is not None:
                found.append((torch_private.public_path(f"{path}.{name}".lstrip(".")), tensor))
    return found


_STOCK = frozenset(vars(nn.Module()))  # the tables of hooks and weights that every module has


def _run_turn(turn: TrainingIteration, build: Build, arguments: Arguments, *observers: Observer) -> StepRecorder:
    recorder = StepRecorder(build.module, turn.model.sources)
    interceptor = StepInterceptor(build.runner, recorder, observers)
    with suppress(PassFailed):  # a kept graph may fail the next backward pass, and is still there to be found
        interceptor.record(recorder, arguments, lambda: turn.run(build.module, arguments, CPU, recorder.enter_phase))
    return recorder


def find_kept_graph(turn: TrainingIteration, build: Build, batch: int | None) -> Mistake | None:
    """Takes a few steps, and returns a mistake if the autograd graphs that the model holds grow with each."""
    sizes = []
    with turn.prepared(build, batch) as arguments:
        for _ in range(_TURNS):
            recorder = _run_turn(turn, build, arguments)
            held = tensors_with_graphs(build.module)
            sizes.append(len(derivatives_behind([tensor for _, tensor in held])))
        if not sizes[-3] < sizes[-2] < sizes[-1]:
            return None
        name, _ = max(reversed(held), key=lambda item: len(derivatives_behind([item[1]])))
        holder = name.rstrip("0123456789").rstrip(".") if name.rpartition(".")[2].isdigit() else name
        latest = [tensor for key, tensor in held if key.startswith(holder)][-1]
        producer = recorder.value_of(latest).producer
    evidence = (
        f"After {_TURNS} steps, {holder} keeps {listed(map(str, sizes))} autograd nodes alive, and so memory grows."
    )
    source = None if producer is None else recorder.nodes[producer].source
    module = "" if producer is None else recorder.modules.calls[recorder.nodes[producer].call].module
    return Mistake("kept_graph", module, source, evidence, "Store .detach() of it, or update it under no_grad.", True)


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
