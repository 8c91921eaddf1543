"""Records one training step of a built model, at any batch size."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dl_depth.engine.capture.autocast import RefusedByAutocast
from dl_depth.engine.capture.batches import batch_of
from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.held_tensors import HeldTensors
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.module_tree import ModuleTree
from dl_depth.engine.capture.open_model import Build
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.figures.memory import peak_bytes, weight_bytes
from dl_depth.engine.graph.trace import Node, Trace
from dl_depth.engine.operators import torch_private
from dl_depth.features.train_step.chance import PinnedDraws
from dl_depth.features.train_step.checkpointing import checkpointed, modules_matching
from dl_depth.features.train_step.gpu_kernels import GpuKernels
from dl_depth.features.train_step.iteration import TrainingIteration, first_output_shape, no_gradient_error
from dl_depth.features.train_step.losses import label_kinds
from dl_depth.features.train_step.recorder import StepInterceptor, StepRecorder
from dl_depth.support.errors import DlDepthError, listed

_NEGLIGIBLE = 1000  # what an iteration leaves behind matters from one part in this many of its peak


class Recording(NamedTuple):
    """One recorded step: its trace, and what was noticed on the way."""

    trace: Trace
    batch: int | None
    checkpointed: list[str]
    differs_on_cpu: list[str]
    recurrent: list[Node]  # the layers that its trace has as loops
    unfused_attention: list[str]  # the modules
    loss_kind: str


def first_step(iteration: TrainingIteration, build: Build, batch: int | None = None) -> Recording:
    """Records a step, and leaves in `iteration` the kind of labels and the draws that later steps are to use.

    It tries each kind of labels that may suit the model. If the model wants another, such as boxes, it gets none.
    """
    model = iteration.model
    module = build.module
    with model.prepared(build, lambda: model.make_inputs(module, model.fills)) as given:
        candidates = label_kinds(module, model.parameters_of(module), given, first_output_shape(model))
    for kind in candidates:
        iteration.label_kind = kind
        try:
            return _longest_step(iteration, build, batch)
        except RefusedByAutocast:
            raise  # without labels, the step would only leave out the loss that CUDA refuses
        except PassFailed:
            continue
    iteration.label_kind = None
    return _longest_step(iteration, build, batch)


def _longest_step(iteration: TrainingIteration, build: Build, batch: int | None) -> Recording:
    """Records a step. Where chance decides which layers run, it returns the step that runs most."""
    steps = {}
    failures = []
    for draws_high in (True, False):
        iteration.draws_high = draws_high
        try:
            steps[draws_high] = record_step(iteration, build, batch)
        except PassFailed as failure:
            failures.append(failure)
        if not iteration.has_drawn:
            break
    if not steps:
        raise failures[0]
    iteration.draws_high = max(steps, key=lambda high: (steps[high].trace.macs, len(steps[high].trace.nodes)))
    return steps[iteration.draws_high]


def record_step(iteration: TrainingIteration, build: Build, batch: int | None = None) -> Recording:
    """Records one iteration, and a second if tensors survive the first."""
    model = iteration.model
    module = build.module
    with _weights_cast(iteration, build), iteration.prepared(build, batch) as arguments:
        if (
            iteration.settings.fit_bytes
        ):  # or the next step, if it read running statistics, would have to compute this one
            build.runner.protect(tensor for tensor in module.buffers() if not build.runner.lacks_values(tensor))
        recorder = StepRecorder(module, model.sources)
        step = _record_iteration(iteration, build, arguments, recorder)
        left_behind = sum(size for _, size in recorder.survivors())
        if left_behind * _NEGLIGIBLE > peak_bytes(step.trace) + weight_bytes(step.trace):
            gc.collect()  # what only garbage holds, as after an import in the pass, does not survive for long
            step = _record_iteration(iteration, build, arguments, StepRecorder(module, model.sources, recorder))
    if iteration.settings.checkpoint and not step.checkpointed:
        raise DlDepthError(
            f"No module that matches --checkpoint {listed(iteration.settings.checkpoint, 'or')} is called in a "
            "training step. Name the modules inside it, or one around it."
        )
    return step


@contextmanager
def _weights_cast(iteration: TrainingIteration, build: Build) -> Iterator[None]:
    """Casts the build's weights to the iteration's dtype, if it has one, and restores them afterwards.

    --dtype comes before --lora, and so leaves the adapters as they are.
    """
    if not iteration.weight_dtype:
        yield
        return
    dtype = getattr(torch, iteration.weight_dtype)
    spares_adapters = iteration.model.lora and iteration.weight_dtype != iteration.settings.amp
    tensors = (*build.module.parameters(), *build.module.buffers())
    floats = (
        tensor for tensor in tensors if tensor.is_floating_point() and not (spares_adapters and tensor.requires_grad)
    )
    kept = [(tensor, tensor.data, tensor.grad) for tensor in floats]
    try:
        with Interceptor(build.runner).intercepting():
            for tensor, data, _ in kept:
                tensor.grad = None
                tensor.data = data.to(dtype)
        yield
    finally:
        for tensor, data, gradient in kept:
            tensor.data = data
            tensor.grad = gradient


def _record_iteration(
    iteration: TrainingIteration, build: Build, arguments: Arguments, recorder: StepRecorder
) -> Recording:
    """Runs both passes once into this recorder, with a GPU's kernels, and leaves no gradients behind."""
    module = build.module
    draws = PinnedDraws(high=iteration.draws_high)
    interceptor = StepInterceptor(build.runner, recorder, [draws])
    kernels = GpuKernels(interceptor, recorder, iteration.model.capability)
    _clear_gradients(module, arguments)
    noting = patched({"torch.autograd.function.BackwardCFunction.apply": recorder.noting_functions})
    held = HeldTensors(ModuleTree(module), recorder, only_weights=True)
    called: set[str] = set()
    recomputing = checkpointed(modules_matching(module, iteration.settings.checkpoint), called)
    try:
        with noting, recomputing, kernels.applied(), draws.applied():
            loss, loss_kind = interceptor.record(
                recorder, arguments, lambda: iteration.run(module, arguments, CPU, recorder.enter_phase)
            )
    finally:
        iteration.has_drawn = draws.by_python or bool(draws.by_torch and recorder.has_read)

    weights = [(torch_private.public_path(path), weight) for path, weight in module.named_parameters()]
    if iteration.settings.optimizer not in ("sgd", "plain-sgd"):
        _refuse_sparse_gradients(iteration.model.name, weights)
    trace = held.with_weights_replaced(recorder.finish_step(loss, weights))
    if not trace.gradients:
        raise no_gradient_error(iteration.model.name, module)
    _clear_gradients(module, arguments)
    return Recording(
        trace=trace,
        batch=batch_of(arguments, iteration.batch_axis),
        checkpointed=[path for path in trace.module_types if path in called],
        differs_on_cpu=sorted(kernels.differing),
        recurrent=kernels.recurrent,
        unfused_attention=list(kernels.unfused),
        loss_kind=loss_kind,
    )


def _refuse_sparse_gradients(model_name: str, weights: Sequence[tuple[str, torch.Tensor]]) -> None:
    """Raises if a weight has a sparse gradient, which AdamW cannot take."""
    sparse = [path for path, weight in weights if weight.grad is not None and weight.grad.is_sparse]
    if sparse:
        raise DlDepthError(
            f"{model_name} cannot take a step with AdamW: the gradient of {sparse[0]} is sparse. "
            "Use --optimizer sgd, or build it with sparse=False."
        )


def _clear_gradients(module: torch.nn.Module, arguments: Arguments) -> None:
    for tensor in (*module.parameters(), *find_tensors(arguments)):
        if tensor.is_leaf:
            tensor.grad = None
