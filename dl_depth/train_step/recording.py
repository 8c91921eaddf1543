"""Records training steps of one model, at any batch size, without allocating it."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from dl_depth.analysis.traffic import Kernel
from dl_depth.capture import deferral, devices, isolation, snapshots
from dl_depth.capture.containers import find_tensors
from dl_depth.capture.devices import CPU
from dl_depth.capture.execution import SEED, has_lazy_parameters, require_weights, run_forward
from dl_depth.capture.interception import Interceptor
from dl_depth.capture.parameters import packed_bytes, stored_bytes
from dl_depth.capture.runners import RealRunner
from dl_depth.capture.subject import Arguments, set_mode
from dl_depth.operators import torch_private
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.train_step import autocast
from dl_depth.train_step.batches import batch_of, tokens_of
from dl_depth.train_step.checkpointing import checkpointed, modules_matching
from dl_depth.train_step.gpu_kernels import GpuKernels
from dl_depth.train_step.products import priced_whole
from dl_depth.train_step.tape import StepCalls, Tape
from dl_depth.train_step.timeline import Allocation, Tick, Weight, live_bytes
from dl_depth.train_step.turn import Turn, no_gradient
from dl_depth.train_step.watching import StepInterceptor, StepRunner

_NEGLIGIBLE = 1000  # what a turn leaves behind matters from one part in this many of its peak


class Recording(NamedTuple):
    batch: int | None
    tokens: int | None
    ticks: list[Tick]
    allocations: list[Allocation]
    saved: list[Allocation]
    weights: list[Weight]
    macs: Counter[str]
    uncounted: list[str]
    checkpointed: list[str]
    without_gradient: list[str]
    differs_on_cpu: list[str]
    has_recurrent_layers: bool
    kernels: list[tuple[Tick, Kernel]]
    trains_quantized: bool


class StepRecorder:
    """Builds the model once. A module that was passed in is used as it is, and put back after each step."""

    def __init__(self, turn: Turn, *, skips: bool) -> None:
        self._turn, self._subject = turn, turn.subject
        self._runner = StepRunner() if skips else RealRunner(CPU)
        self._model = self._build()

    def _build(self) -> nn.Module:
        subject, runner = self._subject, self._runner
        isolation.seed_everything(SEED)
        subject.start_afresh(CPU)
        isolation.seed_everything(SEED)
        with ExitStack() as stack:
            if isinstance(runner, StepRunner) and not subject.borrowed:
                stack.enter_context(runner.building())
                stack.enter_context(Interceptor(runner).intercepting())
            else:
                stack.enter_context(subject.running_on(CPU))
            model = subject.module()
        if not runner.skips:
            require_weights(subject, model)
        elsewhere = [tensor for tensor in snapshots.own_tensors(model) if not tensor.is_cpu]
        if elsewhere or (subject.borrowed and has_lazy_parameters(model)):
            with Interceptor(runner).intercepting():  # the copy of a meta tensor is a skipped one
                moved = {id(tensor): _on_cpu(tensor) for tensor in elsewhere}
            model = subject.copy_of(model, moved)
        if isinstance(runner, StepRunner):
            runner.take_over(model)
        if has_lazy_parameters(model):
            with Interceptor(runner).intercepting(), torch.no_grad():
                set_mode(model, training=False)
                run_forward(subject, model, subject.make_inputs(model, subject.fills).to(CPU))
        return model

    def record(self, batch: int | None = None, *, with_traffic: bool = False) -> Recording:
        """Of the second turn of the loop, which is like the first unless that leaves tensors behind."""
        model, runner, subject = self._model, self._runner, self._subject
        with ExitStack() as stack:
            stack.enter_context(_no_collection())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            held = stack.enter_context(snapshots.module_restored(model))
            if subject.borrowed:
                runner.protect(held)
                stack.callback(runner.undo_writes)
            with Interceptor(runner).intercepting():
                set_mode(model, training=True)
                isolation.seed_everything(SEED)
                arguments = self._turn.inputs(model, subject.make_inputs(model, subject.fills).to(CPU), batch)
            calls = StepCalls(model)
            tape, called = Tape(calls, with_traffic=with_traffic), set[str]()
            kernels = GpuKernels(tape)
            for name, parameter in model.named_parameters():
                tape.label([parameter], "weights", name)
            tape.label(snapshots.own_tensors(model), "buffers")
            tape.label(find_tensors(arguments), "inputs")
            stack.enter_context(checkpointed(modules_matching(model, self._turn.settings.checkpoint), called))
            for context in (kernels.applied(), priced_whole(tape), autocast.as_on_cuda(), calls.following()):
                stack.enter_context(context)
            self._clear_gradients(arguments)
            recording = self._one_turn(tape, arguments)
            if tape.left_behind() * _NEGLIGIBLE > max(live_bytes(recording.allocations, len(recording.ticks))):
                tape.start_turn()
                recording = self._one_turn(tape, arguments)
        if self._turn.settings.checkpoint and not called:
            raise DlDepthError(
                f"No module that matches --checkpoint {listed(self._turn.settings.checkpoint, 'or')} is called in a "
                "training step. Name the modules inside it, or one around it."
            )
        return recording._replace(
            checkpointed=[path for path in calls.types if path in called],
            differs_on_cpu=sorted(kernels.differing),
            has_recurrent_layers=kernels.has_recurrent_layers,
        )

    def _one_turn(self, tape: Tape, arguments: Arguments) -> Recording:
        model, turn = self._model, self._turn
        with StepInterceptor(self._runner, tape).intercepting():
            loss = turn.forward(model, arguments, CPU, lambda: setattr(tape, "stage", "loss"))
            tape.start_backward()
            turn.backward(loss)
        named = [(torch_private.public_path(name), parameter) for name, parameter in model.named_parameters()]
        if all(parameter.grad is None for _, parameter in named):
            raise no_gradient(self._subject.name, model)
        for name, parameter in named:
            if parameter.grad is not None:
                self._check_gradient(name, parameter.grad)
                tape.label([parameter.grad], "gradients", name)
        packed = {name: size for name, each in model.named_parameters() if (size := _frozen_and_packed(each))}
        recording = Recording(
            batch=batch_of(arguments),
            tokens=tokens_of(arguments),
            ticks=tape.ticks,
            allocations=[
                replace(each, nbytes=packed.get(each.module, each.nbytes) if each.kind == "weights" else each.nbytes)
                for each in tape.allocations
            ],
            saved=tape.saved,
            weights=[_described(name, parameter) for name, parameter in named],
            macs=tape.macs,
            uncounted=sorted(tape.uncounted),
            checkpointed=[],
            without_gradient=[name for name, each in named if each.requires_grad and each.grad is None],
            differs_on_cpu=[],
            has_recurrent_layers=False,
            kernels=tape.traffic.kernels,
            trains_quantized=any(each.requires_grad and packed_bytes(each) for _, each in named),
        )
        self._clear_gradients(arguments)
        return recording

    def _check_gradient(self, name: str, gradient: torch.Tensor) -> None:
        if gradient.is_sparse and self._turn.settings.optimizer == "adamw":
            raise DlDepthError(
                f"{self._subject.name} cannot take a step with AdamW: the gradient of {name} is sparse. "
                "Use --optimizer sgd, or build it with sparse=False."
            )

    def _clear_gradients(self, arguments: Arguments) -> None:
        for tensor in (*self._model.parameters(), *find_tensors(arguments)):
            if tensor.is_leaf:
                tensor.grad = None

    def close(self) -> None:
        """No skipped tensor outlives this."""
        del self._model, self._runner
        deferral.settle(devices.memory_budget(CPU))


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    moved = tensor.detach().to(CPU)
    return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved


def _frozen_and_packed(parameter: torch.Tensor) -> int | None:
    """Under an adapter, a weight stays quantized. One that is trained cannot."""
    return None if parameter.requires_grad else packed_bytes(parameter)


def _described(name: str, parameter: torch.Tensor) -> Weight:
    gradient_bytes = None if parameter.grad is None else stored_bytes(parameter.grad)
    rows = parameter.size(0) if parameter.dim() else 1
    return Weight(
        name, _frozen_and_packed(parameter) or stored_bytes(parameter), rows, str(parameter.dtype), gradient_bytes
    )


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector runs when it likes, and the figures must not depend on that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
