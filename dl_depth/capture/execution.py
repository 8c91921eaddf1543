"""Runs a model: under an interceptor, or plainly with real weights."""

import sys
from contextlib import ExitStack, nullcontext
from types import GeneratorType
from typing import Any

import torch
from torch import nn

from dl_depth.analysis.memory import built_weight_bytes, peak_activation_bytes
from dl_depth.capture import containers, devices, isolation, parameters, snapshots
from dl_depth.capture.deferral import ACTIVATION_HEADROOM
from dl_depth.capture.integers import PassFailed
from dl_depth.capture.interception import Interceptor
from dl_depth.capture.module_calls import shape_of
from dl_depth.capture.recorder import Recorder
from dl_depth.capture.repairs import Repairer, is_about_shapes
from dl_depth.capture.runners import IndexOutOfTable
from dl_depth.capture.subject import Arguments, Subject, set_mode
from dl_depth.graph.nodes import UNREGISTERED, Graph
from dl_depth.graph.shapes import Input
from dl_depth.operators import torch_private
from dl_depth.support.errors import DlDepthError
from dl_depth.support.stack import with_stack_room
from dl_depth.support.units import show_bytes

SEED = 0


class ForwardFailed(PassFailed):
    """The model's own forward pass raised. If that was about shapes, `graph` has it as a fault."""

    model = ""


class Weightless(DlDepthError):
    """The model is on the meta device, and cannot run for real."""


def bytes_to_run(graph: Graph, *, has_weights: bool = False) -> int:
    return ACTIVATION_HEADROOM * peak_activation_bytes(graph) + (0 if has_weights else built_weight_bytes(graph))


def ready_to_run(
    subject: Subject, graph: Graph, device: torch.device, purpose: str, *, seed: int = SEED, backward: bool = False
) -> tuple[nn.Module, Arguments]:
    """A private model with real weights, in eval mode on the device, and its inputs."""
    # A backward pass keeps the activations, and makes gradients as large.
    needed = built_weight_bytes(graph) + 2 * sum(graph.allocations) if backward else bytes_to_run(graph)
    budget = devices.memory_budget(device)
    if needed > budget:
        raise DlDepthError(
            f"{purpose} needs a real run, which would take {show_bytes(needed)} of the {show_bytes(budget)} that may "
            f"be used on {device}. Try a smaller model or input."
        )
    isolation.seed_everything(seed, device)
    subject.start_afresh(device)
    isolation.seed_everything(seed, device)
    with subject.running_on(device):
        model = subject.copy_of(subject.module()) if subject.borrowed else subject.module()
        require_weights(subject, model)
        set_mode(model.to(device), training=False)
        arguments = subject.make_inputs(model, subject.fills).to(device)
        if has_lazy_parameters(model):
            run_forward(subject, model, arguments.to(device))
    built = [parameter.elements for _, parameter in parameters.find_parameters(model)]
    if built != [parameter.elements for parameter in graph.parameters if parameter.owner != UNREGISTERED]:
        raise built_differently(subject.name)
    return model, arguments


def built_differently(name: str) -> DlDepthError:
    return DlDepthError(
        f"{name} has other layers each time that it is built, so its figures would be those of another network. "
        "Give its architecture a seed of its own, and keep no state between builds."
    )


def require_weights(subject: Subject, model: nn.Module) -> None:
    if any(tensor.is_meta for tensor in snapshots.own_tensors(model)):
        raise no_weights(subject)


def no_weights(subject: Subject) -> DlDepthError:
    return Weightless(
        f"{subject.name} must run for real, but it has no weights: it is on the meta device. Build it on the CPU."
    )


def has_lazy_parameters(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def record(
    subject: Subject, model: nn.Module, arguments: Arguments, interceptor: Interceptor, recorder: Recorder
) -> tuple[Graph, list[torch.Tensor]]:
    """Run the model once under the interceptor. Returns the graph and the tensors behind `graph.outputs`."""
    for tensor, name in arguments.named_tensors():
        recorder.add_input(tensor, name)
    recorder.sources.outermost = sys._getframe()
    interceptor.recorder = recorder
    repairer = interceptor if isinstance(interceptor, Repairer) else None
    try:
        with (
            repairer.checking(model, recorder) if repairer else nullcontext(),
            recorder.modules.following(),
            interceptor.intercepting(),
        ):
            result = with_stack_room(run_forward, subject, model, arguments, recorder)
    except ForwardFailed as failure:
        failure.model, failure.graph = subject.name, recorder.finish([], failure=str(failure))
        if not repairer:
            raise
        was_repaired = bool(repairer.faults or repairer.readings)
        repairer.note_failure(failure.__cause__)
        failure.graph = failure.graph._replace(faults=tuple(repairer.faults))
        if not was_repaired:
            raise
        return failure.graph, []
    finally:
        recorder.sources.outermost = None
    outputs = containers.find_tensors(result)
    graph = recorder.finish(outputs, keys=containers.keys_of(result, outputs))
    return graph._replace(faults=tuple(repairer.faults if repairer else ())), outputs


def run_forward(subject: Subject, model: nn.Module, arguments: Arguments, recorder: Recorder | None = None) -> Any:
    with ExitStack() as stack:
        if torch_private.may_have_compiled():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # TorchScript's optimiser would fuse operators into kernels that nothing can see.
        stack.enter_context(torch.jit.optimized_execution(False))
        for module in model.modules():
            if isinstance(module, nn.DataParallel):  # its replicas would run in threads of their own
                stack.enter_context(torch_private.replaced(module, "device_ids", []))
        forward = subject.entry_point(model)
        try:
            result = forward(*arguments.args, **arguments.kwargs)
            return list(result) if isinstance(result, GeneratorType) else result
        except (DlDepthError, MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            reason = subject.explain(error, recorder.modules.raiser_of(error) if recorder else "")
            shapes = ", ".join(_described(tensor, name) for tensor, name in arguments.named_tensors())
            is_accepted = bool(recorder and any(value.varies and value.learned for value in recorder.values))
            advice = _input_advice(error, subject.method or "forward", is_accepted)
            given = f"It was given {shapes or 'no tensors'}. {advice}".strip()
            raise ForwardFailed(f"The forward pass of {subject.name} failed{reason}\n{given}") from error


def _described(tensor: torch.Tensor, name: str | None) -> str:
    return f"{Input(shape_of(tensor), name=name)}:{str(tensor.dtype).removeprefix('torch.')}"


def _input_advice(error: BaseException, method: str, is_accepted: bool) -> str:
    """Once a layer has accepted the input, other inputs are an unlikely cure."""
    text = str(error)
    if "NVIDIA" in text or "CUDA" in text:
        return "The model names a GPU itself. Take the device from its input, or pass --device cuda."
    if isinstance(error, IndexOutOfTable):
        return "If that is a table of positions, the input is too long; shorten it with -i."
    if "indices" in text and "Float" in text:
        return "Token inputs need an integer dtype, as in -i 1x128:int64."
    if isinstance(error, TypeError) and f"{method.rpartition('.')[2]}()" in text:
        return "Give -i once for each input, as -i SHAPE or -i NAME=SHAPE."
    if is_accepted:
        return (
            "dldepth shapecheck shows the shapes up to there, and the sizes that work."
            if is_about_shapes(error)
            else ""
        )
    return "If the model expects other inputs, set them with -i or --inputs-from."
