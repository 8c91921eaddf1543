"""Records one training step of a built model, at any batch size."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dl_depth.engine.capture.autocast import RefusedByAutocast
from dl_depth.engine.capture.batches import batch_of
from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.figures.memory import peak_bytes, weight_bytes
from dl_depth.engine.graph.trace import Node, Trace
from dl_depth.engine.operators import torch_private
from dl_depth.features.train_step.chance import PinnedDraws
from dl_depth.features.train_step.checkpointing import checkpointed, modules_matching
from dl_depth.features.train_step.gpu_kernels import GpuKernels
from dl_depth.features.train_step.losses import label_kinds
from dl_depth.features.train_step.recorder import StepInterceptor, StepRecorder
from dl_depth.features.train_step.turn import Turn, no_gradient, scores_of
from dl_depth.support.errors import DlDepthError, listed

_NEGLIGIBLE = 1000  # what an iteration leaves behind matters from one part in this many of its peak


class Recording(NamedTuple):
    trace: Trace
    batch: int | None
    checkpointed: list[str]
    differs_on_cpu: list[str]
    recurrent: list[Node]  # the layers that its trace has as loops
    unfused_attention: list[str]  # the modules
    loss_kind: str


def first_step(turn: Turn, build: Build, batch: int | None = None) -> Recording:
    """Also finds labels that the model accepts. If it wants another kind, such as boxes, it gets none."""
    model, module = turn.model, build.module
    with model.prepared(build, lambda: model.make_inputs(module, model.fills)) as given:
        candidates = label_kinds(module, model.parameters_of(module), given, scores_of(model))
    for turn.labels in candidates:
        try:
            return _longest_step(turn, build, batch)
        except RefusedByAutocast:
            raise  # without labels, the step would only leave out the loss that CUDA refuses
        except PassFailed:
            continue
    turn.labels = None
    return _longest_step(turn, build, batch)


def _longest_step(turn: Turn, build: Build, batch: int | None) -> Recording:
    """Where chance decides which layers run, the step that runs most."""
    steps, failures = {}, []
    for turn.draws_high in (True, False):
        try:
            steps[turn.draws_high] = record_step(turn, build, batch)
        except PassFailed as failure:
            failures.append(failure)
        if not turn.has_drawn:
            break
    if not steps:
        raise failures[0]
    turn.draws_high = max(steps, key=lambda high: (steps[high].trace.macs, len(steps[high].trace.nodes)))
    return steps[turn.draws_high]


def record_step(turn: Turn, build: Build, batch: int | None = None) -> Recording:
    """Records one iteration, and a second if tensors survive the first."""
    model, module = turn.model, build.module
    with _weights_cast(turn, build), turn.prepared(build, batch) as arguments:
        if turn.settings.fit_bytes:  # or the next step, if it read running statistics, would have to compute this one
            build.runner.protect(it for it in module.buffers() if not build.runner.lacks_values(it))
        recorder = StepRecorder(module, model.sources)
        step = _record_iteration(turn, build, arguments, recorder)
        left_behind = sum(size for _, size in recorder.survivors())
        if left_behind * _NEGLIGIBLE > peak_bytes(step.trace) + weight_bytes(step.trace):
            gc.collect()  # what only garbage holds, as after an import in the pass, does not survive for long
            step = _record_iteration(turn, build, arguments, StepRecorder(module, model.sources, recorder))
    if turn.settings.checkpoint and not step.checkpointed:
        raise DlDepthError(
            f"No module that matches --checkpoint {listed(turn.settings.checkpoint, 'or')} is called in a "
            "training step. Name the modules inside it, or one around it."
        )
    return step


@contextmanager
def _weights_cast(turn: Turn, build: Build) -> Iterator[None]:
    """--dtype comes before --lora, and so leaves the adapters as they are."""
    spares_adapters = turn.model.lora and turn.weight_dtype != turn.settings.amp
    tensors = (*build.module.parameters(), *build.module.buffers()) if turn.weight_dtype else ()
    floats = (it for it in tensors if it.is_floating_point() and not (spares_adapters and it.requires_grad))
    kept = [(tensor, tensor.data, tensor.grad) for tensor in floats]
    try:
        with Interceptor(build.runner).intercepting():
            for tensor, data, _ in kept:
                tensor.grad, tensor.data = None, data.to(getattr(torch, str(turn.weight_dtype)))
        yield
    finally:
        for tensor, data, gradient in kept:
            tensor.data, tensor.grad = data, gradient


def _record_iteration(turn: Turn, build: Build, arguments: Arguments, recorder: StepRecorder) -> Recording:
    module, name, called = build.module, turn.model.name, set[str]()
    draws = PinnedDraws(high=turn.draws_high)
    interceptor = StepInterceptor(build.runner, recorder, [draws])
    kernels = GpuKernels(interceptor, recorder, turn.model.capability)
    _clear_gradients(module, arguments)
    noting = patched({"torch.autograd.function.BackwardCFunction.apply": recorder.noting_functions})
    recomputing = checkpointed(modules_matching(module, turn.settings.checkpoint), called)
    try:
        with noting, recomputing, kernels.applied(), draws.applied():
            loss, loss_kind = interceptor.record(
                recorder, arguments, lambda: turn.run(module, arguments, CPU, lambda it: setattr(recorder, "phase", it))
            )
    finally:
        turn.has_drawn = draws.by_python or bool(draws.by_torch and recorder.has_read)
    weights = [(torch_private.public_path(path), weight) for path, weight in module.named_parameters()]
    for path, weight in weights:
        if weight.grad is not None and weight.grad.is_sparse and turn.settings.optimizer != "sgd":
            raise DlDepthError(
                f"{name} cannot take a step with AdamW: the gradient of {path} is sparse. "
                "Use --optimizer sgd, or build it with sparse=False."
            )
    trace = recorder.finish_step(loss, weights)
    if not trace.gradients:
        raise no_gradient(name, module)
    _clear_gradients(module, arguments)
    paths = [path for path in trace.module_types if path in called]
    batch, differing = batch_of(arguments, turn.axis), sorted(kernels.differing)
    return Recording(trace, batch, paths, differing, kernels.recurrent, list(kernels.unfused), loss_kind)


def _clear_gradients(module: torch.nn.Module, arguments: Arguments) -> None:
    for tensor in (*module.parameters(), *find_tensors(arguments)):
        if tensor.is_leaf:
            tensor.grad = None
