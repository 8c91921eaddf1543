"""Records one forward pass by the quickest route that gives exact figures."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import GeneratorType
from typing import Any

import torch
from torch import nn

from dl_depth.analysis.memory import peak_activation_bytes, weight_bytes
from dl_depth.capture import containers, devices, isolation, torch_private
from dl_depth.capture.interception import Interceptor
from dl_depth.capture.module_calls import shape_of
from dl_depth.capture.recorder import Recorder
from dl_depth.capture.runners import NeedsValues, RealRunner, SkippingRunner, TooLarge, is_blank
from dl_depth.capture.subject import Arguments, Subject
from dl_depth.errors import DlDepthError
from dl_depth.graph import Graph
from dl_depth.units import show_bytes

SEED = 0
# Kernels need scratch space, and Python holds tensors past their last use.
_ACTIVATION_HEADROOM = 2


class ForwardFailed(DlDepthError):
    """The model's own forward pass raised."""


def capture(subject: Subject, device: torch.device | None = None) -> Graph:
    """The graph of one pass in eval mode. If operands do not fit, its nodes say so and the pass carries on."""
    with isolation.quiet(), isolation.global_state_restored(device):
        try:
            return _Attempts(subject, device).graph()
        except (TooLarge, MemoryError, torch.OutOfMemoryError) as error:
            raise DlDepthError(
                f"{subject.name} does not fit in memory with these inputs. Try a smaller input."
            ) from error


class _Attempts:
    """First without weights; for real if the model reads a value, fails, or a device was asked for."""

    def __init__(self, subject: Subject, device: torch.device | None) -> None:
        self.subject = subject
        self.device = device
        self.recorder: Recorder | None = None
        self.built_bytes = 0

    def graph(self) -> Graph:
        failure: DlDepthError | None = None
        place = None
        try:
            graph = self._with_repair(real=False)
            if self.device is None or any(node.misfit for node in graph.nodes):
                return graph
        except NeedsValues as read:
            place = self.subject.sources.of_error(read)
        except DlDepthError as error:
            if error.__cause__ is None:  # ours, and a real run would raise it again
                raise
            failure = error
        self._check_room(failure, place)
        return self._with_repair(real=True)

    def _with_repair(self, *, real: bool) -> Graph:
        """Repairs only after a failure, because a model may catch its own shape errors."""
        with suppress(ForwardFailed):
            return self._attempt(real=real, repair=False)
        return self._attempt(real=real, repair=True)

    def _check_room(self, failure: DlDepthError | None, place: str | None) -> None:
        needed = self.built_bytes
        if self.recorder:
            needed = _bytes_to_run(self.recorder.finish([]), has_weights=self.subject.borrowed)
        budget = devices.memory_budget(self.device or devices.CPU)
        if needed <= budget:
            return
        if failure:
            raise failure
        size = f"a real run would take at least {show_bytes(needed)}, and {show_bytes(budget)} may be used"
        if self.device:
            raise DlDepthError(f"{self.subject.name} is too large for {self.device}: {size}. Leave --device out.")
        raise DlDepthError(
            f"{self.subject.name} needs real values{f' at {place}' if place else ''}, which could change its figures, "
            f"but {size}. Profile a smaller configuration or input, or remove that read."
        )

    def _attempt(self, *, real: bool, repair: bool) -> Graph:
        isolation.seed_everything(SEED, self.device)
        with ExitStack() as stack:
            runner: RealRunner
            model, runner = self._real_model() if real else self._skipped_model()
            if self.subject.borrowed:
                stack.enter_context(isolation.attributes_restored(model))
                stack.callback(runner.undo_writes)
                runner.protect(isolation.own_tensors(model))
            interceptor = Interceptor(runner, repair=repair)
            with interceptor.intercepting(), torch.no_grad(), _giving_up(runner):
                model.eval()
                isolation.seed_everything(SEED, self.device)
                arguments = self.subject.make_inputs(model).to(runner.device)
                if has_lazy_parameters(model):
                    run_forward(self.subject, model, arguments.to(runner.device))
            self.recorder = Recorder(model, self.subject.sources)
            with torch.no_grad(), _giving_up(runner):
                return record(self.subject, model, arguments, interceptor, self.recorder)[0]

    def _skipped_model(self) -> tuple[nn.Module, SkippingRunner]:
        runner = SkippingRunner()
        if self.subject.borrowed:
            model = self.subject.module()
            model = self.subject.copy_of(model) if has_lazy_parameters(model) else model
            runner.ignore_values([tensor for tensor in model.parameters() if not nn.parameter.is_lazy(tensor)])
            return model, runner
        runner.building = True
        try:
            with Interceptor(runner).intercepting(), torch_private.no_rejection_sampling(), _giving_up(runner):
                return self.subject.module(), runner
        finally:
            runner.building = False
            self.built_bytes = runner.built_bytes

    def _real_model(self) -> tuple[nn.Module, RealRunner]:
        with devices.GpuAsCpu():
            model = self.subject.module()
        device = self.device or next(
            (tensor.device for tensor in model.parameters() if not tensor.is_meta), devices.CPU
        )
        tensors = isolation.own_tensors(model)
        require_weights(self.subject, model)
        is_elsewhere = any(tensor.device != device for tensor in tensors)
        if self.subject.borrowed and (has_lazy_parameters(model) or (self.device and is_elsewhere)):
            model = self.subject.copy_of(model)
        if self.device and is_elsewhere:
            model.to(device)
        return model, RealRunner(device, devices.memory_budget(device))


def _bytes_to_run(graph: Graph, *, has_weights: bool = False) -> int:
    return _ACTIVATION_HEADROOM * peak_activation_bytes(graph) + (0 if has_weights else weight_bytes(graph))


def ready_to_run(
    subject: Subject, graph: Graph, device: torch.device, purpose: str, *, seed: int = SEED, backward: bool = False
) -> tuple[nn.Module, Arguments]:
    """A private model with real weights, in eval mode on the device, and its inputs."""
    # A backward pass keeps the activations, and makes gradients as large.
    needed = weight_bytes(graph) + 2 * sum(graph.allocations) if backward else _bytes_to_run(graph)
    budget = devices.memory_budget(device)
    if needed > budget:
        raise DlDepthError(
            f"{purpose} needs a real run, which would take {show_bytes(needed)} of the {show_bytes(budget)} that may "
            f"be used on {device}. Try a smaller model or input."
        )
    isolation.seed_everything(seed, device)
    model = subject.private_module()
    require_weights(subject, model)
    model.to(device).eval()
    arguments = subject.make_inputs(model).to(device)
    if has_lazy_parameters(model):
        run_forward(subject, model, arguments.to(device))
    return model, arguments


def require_weights(subject: Subject, model: nn.Module) -> None:
    if any(map(is_blank, isolation.own_tensors(model))):
        raise DlDepthError(
            f"{subject.name} must run for real, but it has no weights: it is on the meta device, or its factory "
            "returned a cached model. Have it build a new model on the CPU."
        )


def has_lazy_parameters(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


@contextmanager
def _giving_up(runner: RealRunner) -> Iterator[None]:
    """A request for values stands even if the model swallowed or rewrapped it."""
    try:
        yield
    except Exception as error:
        if not getattr(runner, "needs_values", False):
            raise
        raise NeedsValues from error
    if getattr(runner, "needs_values", False):
        raise NeedsValues


def record(
    subject: Subject, model: nn.Module, arguments: Arguments, interceptor: Interceptor, recorder: Recorder
) -> tuple[Graph, list[torch.Tensor]]:
    """Run the model once under the interceptor. Returns the graph and the tensors behind `graph.outputs`."""
    for tensor, name in arguments.named_tensors():
        recorder.add_input(tensor, name)
    recorder.sources.outermost = sys._getframe()
    interceptor.recorder = recorder
    try:
        with recorder.modules.following(), interceptor.intercepting():
            result = run_forward(subject, model, arguments, recorder)
    except ForwardFailed as failure:
        if not any(node.misfit for node in recorder.nodes):
            raise
        return recorder.finish([], failure=str(failure)), []
    finally:
        recorder.sources.outermost = None
    outputs = containers.find_tensors(result)
    return recorder.finish(outputs), outputs


def run_forward(subject: Subject, model: nn.Module, arguments: Arguments, recorder: Recorder | None = None) -> Any:
    with ExitStack() as stack:
        if torch_private.may_have_compiled():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if isinstance(module, nn.DataParallel):  # its replicas would run in threads of their own
                stack.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = []
        try:
            result = model(*arguments.args, **arguments.kwargs)
            return list(result) if isinstance(result, GeneratorType) else result
        except (DlDepthError, MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            reason = subject.explain(error, recorder.modules.raiser_of(error) if recorder else "")
            shapes = ", ".join(
                f"{name}=" * bool(name) + _described(tensor) for tensor, name in arguments.named_tensors()
            )
            raise ForwardFailed(
                f"The forward pass of {subject.name} failed{reason}\nIt was given {shapes or 'no tensors'}. "
                + _input_advice(error)
            ) from error


def _described(tensor: torch.Tensor) -> str:
    return f"{'x'.join(map(str, shape_of(tensor)))}:{str(tensor.dtype).removeprefix('torch.')}"


def _input_advice(error: BaseException) -> str:
    text = str(error)
    if "NVIDIA" in text or "CUDA" in text:
        return "The model names a GPU itself. Take the device from its input, or pass --device cuda."
    if isinstance(error, IndexError) and "table of" in text:
        return "If that is a table of positions, the input is too long; shorten it with -i."
    if "indices" in text and "Float" in text:
        return "Token inputs need an integer dtype, as in -i 1x128:int64."
    if isinstance(error, TypeError) and "forward()" in text:
        return "Give -i once for each input, as -i SHAPE or -i NAME=SHAPE."
    return "If the model expects other inputs, set them with -i or --inputs-from."
