"""Records one forward pass by the quickest route that gives exact figures."""

import gc
import traceback
from contextlib import ExitStack, nullcontext, suppress
from types import FrameType, FunctionType

import torch
from torch import nn

from dl_depth.capture import deferral, devices, divisors, isolation, snapshots
from dl_depth.capture.deferral import NoWeights
from dl_depth.capture.devices import CPU
from dl_depth.capture.execution import (
    SEED,
    Weightless,
    built_differently,
    bytes_to_run,
    has_lazy_parameters,
    no_weights,
    record,
    require_weights,
    run_forward,
)
from dl_depth.capture.integers import Fills, PassFailed, with_valid_integers
from dl_depth.capture.interception import Interceptor
from dl_depth.capture.recorder import Recorder
from dl_depth.capture.repairs import Choices, Repairer, Trial, best_reading
from dl_depth.capture.runners import NeedsRealRun, RealRunner, SkippingRunner
from dl_depth.capture.storages import TooLarge
from dl_depth.capture.subject import Subject, set_mode
from dl_depth.graph.nodes import Graph
from dl_depth.support.errors import DlDepthError
from dl_depth.support.units import show_bytes

# A real run rules out that skipping caused a failure. Past this size it would take minutes, for the same error.
_WORTH_CONFIRMING = 2**31  # bytes


def capture(subject: Subject, device: torch.device | None = None, *, always_spread: bool = False) -> Graph:
    """The graph of one pass in eval mode. If operands do not fit, its nodes say so and the pass carries on.

    With `always_spread`, later runs get tokens that are spread over their table even if no figure depends on that.
    """
    with isolation.sandbox(device):
        if not subject.makes_up_inputs:
            return _Attempts(subject, device, {}).graph()
        graph, subject.fills = with_valid_integers(
            lambda fills: _Attempts(subject, device, fills).graph(),
            always_spread=always_spread,
            can_fill=lambda: subject.makes_up_inputs,
        )
        return graph


class _Attempts:
    """First with costly operators skipped; then for real, if that fails or a device was asked for."""

    def __init__(self, subject: Subject, device: torch.device | None, fills: Fills) -> None:
        self._subject, self._device, self._fills = subject, device, fills
        self._needed = 0  # the least that a real run would take, as far as the attempts have shown
        self._calls_autograd = False

    def graph(self) -> Graph:
        name = self._subject.name
        try:
            return self._quick_or_real()
        except NoWeights as error:
            raise no_weights(self._subject) from error
        except (TooLarge, MemoryError, torch.OutOfMemoryError) as error:
            if isinstance(error, TooLarge) and error.for_values:
                place = self._subject.sources.of_error(error)
                raise DlDepthError(
                    f"{name} needs real values{f' at {place}' if place else ''}, which could change its figures, but "
                    f"{_sizes(error.needed, CPU)}. Profile a smaller configuration or input, or remove that read."
                ) from error
            raise DlDepthError(f"{name} does not fit in memory with these inputs. Try a smaller input.") from error

    def _quick_or_real(self) -> Graph:
        failure = graph = None
        try:
            graph = self._with_repair(real=False)
            if self._device is None or graph.is_broken:
                return graph
        except PassFailed as error:
            is_worth_it = self._subject.explains_failures and self._needed <= _WORTH_CONFIRMING
            if self._device is None and not is_worth_it:
                raise
            failure = error
        except NeedsRealRun:
            pass
        except TooLarge:
            if self._device is None or self._device == CPU:
                raise
        device = self._device or CPU
        if self._needed > devices.memory_budget(device):
            remedy = "Leave --device out." if self._device else "Profile a smaller configuration or input."
            raise failure or DlDepthError(
                f"{self._subject.name} is too large for {device}: {_sizes(self._needed, device)}. {remedy}"
            )
        try:
            real = self._with_repair(real=True)
        except (TooLarge, Weightless):
            if failure:
                raise failure from failure.__cause__
            raise
        if graph and [own.elements for own in graph.parameters] != [own.elements for own in real.parameters]:
            raise built_differently(self._subject.name)
        return real

    def _with_repair(self, *, real: bool) -> Graph:
        """Repairs only after a failure, because a model may catch its own shape errors."""
        with suppress(PassFailed) if self._subject.explains_failures else nullcontext():
            return self._attempt(real=real).graph
        if self._calls_autograd and not self._subject.needs_gradients:
            self._subject.needs_gradients = True
            return self._with_repair(real=real)
        return best_reading(lambda choices: self._attempt(real=real, choices=choices))

    def _attempt(self, *, real: bool, choices: Choices | None = None) -> Trial:
        """With `choices`, it repairs. Whatever happens, no skipped tensor outlives it."""
        try:
            return self._record(real=real, choices=choices)
        except BaseException as error:
            _release_frames(error)
            raise
        finally:
            deferral.settle(devices.memory_budget(CPU))

    def _record(self, *, real: bool, choices: Choices | None) -> Trial:
        subject, device = self._subject, (self._device if real else None)
        isolation.seed_everything(SEED, device)
        subject.start_afresh(device or CPU)
        isolation.seed_everything(SEED, device)
        with ExitStack() as stack:
            with nullcontext() if choices is None else divisors.nearest_taken(subject.sources):
                model, runner = self._real_model() if real else self._quick_model()
            if subject.borrowed:
                runner.protect(stack.enter_context(snapshots.module_restored(model)))
                stack.callback(runner.undo_writes)
            stack.enter_context(torch.set_grad_enabled(subject.needs_gradients))
            # A module that comes on GPUs stays where it is, perhaps on several.
            keeps_gpus = runner.device != CPU and not device
            repairer = None if choices is None else Repairer(runner, choices, keeps_gpus=keeps_gpus)
            interceptor = repairer or Interceptor(runner, keeps_gpus=keeps_gpus)
            with interceptor.intercepting():
                set_mode(model, training=False)
                isolation.seed_everything(SEED, runner.device)
                arguments = subject.make_inputs(model, self._fills).to(runner.device)
                if has_lazy_parameters(model):
                    run_forward(subject, model, arguments.to(runner.device))
            recorder = Recorder(model, subject.sources)
            try:
                graph = record(subject, model, arguments, interceptor, recorder)[0]
            except BaseException:
                self._calls_autograd |= runner.calls_autograd
                self._needed = bytes_to_run(recorder.finish([]), has_weights=subject.borrowed)
                raise
            subject.names_a_gpu |= interceptor.functions.was_needed
            self._needed = bytes_to_run(graph, has_weights=subject.borrowed) if self._device else 0
            return Trial(graph, repairer.readings if repairer else [])

    def _quick_model(self) -> tuple[nn.Module, RealRunner]:
        try:
            return quick_model(self._subject)
        finally:
            self._needed = self._needed if self._subject.borrowed else deferral.pending_weight_bytes()

    def _real_model(self) -> tuple[nn.Module, RealRunner]:
        subject = self._subject
        with subject.running_on(self._device or CPU):
            model = subject.module()
        require_weights(subject, model)
        device = self._device or _device_of(model)
        is_elsewhere = self._device and any(tensor.device != device for tensor in snapshots.own_tensors(model))
        if subject.borrowed and (has_lazy_parameters(model) or is_elsewhere):
            model = subject.copy_of(model)
        return model.to(device) if is_elsewhere else model, RealRunner(device)


def quick_model(subject: Subject) -> tuple[nn.Module, RealRunner]:
    """The model, and a runner that skips what it can."""
    runner = SkippingRunner()
    if subject.borrowed:
        model = subject.module()
        model = subject.copy_of(model) if has_lazy_parameters(model) else model
        if (device := _device_of(model)) != CPU:
            return model, RealRunner(device)
    else:
        with runner.building(), Interceptor(runner).intercepting():
            model = subject.module()
    runner.take_over(model)
    return model, runner


def _device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta), CPU)


def _sizes(needed: int, device: torch.device) -> str:
    budget = devices.memory_budget(device)
    return f"a real run would take at least {show_bytes(needed)}, and {show_bytes(budget)} may be used"


def _release_frames(error: BaseException | None) -> None:
    """An exception holds the model through its frames. Their line numbers stay."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            _release_closure(frame)
        if isinstance(error, AttributeError):
            error.obj = None
        error = error.__cause__ or error.__context__


def _release_closure(frame: FrameType) -> None:
    """A cleared frame keeps its function. torch makes one for each call of a module, which closes over the module."""
    if frame.f_globals.get("__name__") != nn.Module.__module__:
        return
    for function in gc.get_referents(frame):
        is_own = isinstance(function, FunctionType) and function.__code__ is frame.f_code
        if is_own and "<locals>" in function.__qualname__:
            for cell in function.__closure__ or ():
                cell.cell_contents = None
