"""A model that is ready to run: the one place that seeds it, builds it, keeps it within memory and cleans up."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from types import GeneratorType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn

from dl_depth.engine.capture import autocast, containers, devices, isolation, parameters, snapshots
from dl_depth.engine.capture.containers import Arguments
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import (
    BuiltDifferently,
    PassFailed,
    TooCostly,
    TooFewSamples,
    Weightless,
    drop_frames,
    input_advice,
    is_about_one_sample,
)
from dl_depth.engine.capture.integers import Fills
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.capture.lora import add_adapters
from dl_depth.engine.capture.module_calls import shape_of
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.request import ModelRequest, PassSettings
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.capture.skipping.runners import NeedsRealRun, RealRunner, SkippingRunner
from dl_depth.engine.capture.skipping.storages import TooLarge
from dl_depth.engine.capture.small_builds import build_if_small
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.figures.memory import built_weight_bytes, peak_bytes
from dl_depth.engine.graph.constants import Constant
from dl_depth.engine.graph.shapes import Input, dtype_name
from dl_depth.engine.graph.trace import UNREGISTERED, Trace
from dl_depth.engine.operators import torch_private
from dl_depth.support.arguments import FORWARD, for_forward
from dl_depth.support.errors import DlDepthError
from dl_depth.support.interpreter import collector_paused, replaced
from dl_depth.support.units import show_bytes

T = TypeVar("T")
SEED = 0
MOST_COMPUTED = 500 * 10**6  # bytes of activations in one pass of --fit; a backward pass copies them
# Unlike `to`, these leave complex tensors complex.
_CASTS = {torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "half", torch.float64: "double"}


class Build(NamedTuple):
    """One build of a model, with what carries out its operators."""

    module: nn.Module
    runner: RealRunner


@dataclass
class PassHistory:
    """What the passes of a model have shown so far, which later ones need too, whatever their settings."""

    makes_up_inputs: bool  # some are given only as shapes
    fills: Fills = field(default_factory=dict)  # the integers that those accept
    needs_gradients: bool = False  # the forward pass takes a derivative
    names_a_gpu: bool = False
    skipped_weight_bytes: int = 0
    was_built: bool = False
    # The forward pass notes these two if the model `is_compared`.
    held: dict[str, Constant | None] = field(default_factory=dict)  # buffers and plain attributes, as they were built
    state: dict[str, list[int]] = field(default_factory=dict)  # the shapes in its state dict


class OpenModel:
    """A loaded model, from which each pass gets a fresh build and inputs.

    A pass assigns none of its fields. One that needs other settings runs on `with_settings(...)`; what it learns
    goes to `history`, and its trace to `keep_trace`.
    """

    def __init__(
        self,
        loaded: Loaded,
        request: ModelRequest,
        args: dict[str, Any],
        input_maker: Callable[..., Arguments],
        reimport: Callable[[], None],
        makes_up_inputs: bool,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`input_maker` is given the module, its fills, the value of the symbol, and a `Fit` or None."""
        self.loaded = loaded
        self.name = request.label or loaded.name
        self.args = args
        self.dtype = dtype  # what the model is cast to
        self.device = device  # where the user wants it run for real
        self.lora = request.lora
        self.card = request.card  # what the CPU stands for
        self.capability = request.card.capability if request.card else None
        self.is_fitting = request.is_fitting  # so its passes may be far too large to compute
        self.is_compared = request.is_compared  # so the forward pass reads its constants
        self.is_borrowed = loaded.borrowed and not (dtype or request.lora)  # one that is changed is a copy
        self.sources = SourceFinder(loaded.file)
        self.history = PassHistory(makes_up_inputs)
        self._settings = PassSettings(amp=request.amp)
        self._traces: dict[str, Trace] = {}
        self._input_maker = input_maker
        self._reimport = reimport

    @property
    def settings(self) -> PassSettings:
        """The settings that its passes run under."""
        return self._settings

    @property
    def traces(self) -> Mapping[str, Trace]:
        """The traces that passes have kept, by the name of the pass: forward, train_step or decode."""
        return self._traces

    @property
    def fills(self) -> Fills:
        """The integers that its made-up inputs are filled with."""
        return self.history.fills

    @property
    def makes_up_inputs(self) -> bool:
        """Whether some inputs are given only as shapes."""
        return self.history.makes_up_inputs

    @property
    def needs_gradients(self) -> bool:
        """Whether the forward pass takes a derivative."""
        return self.history.needs_gradients

    @property
    def names_a_gpu(self) -> bool:
        """Whether its code has asked for a GPU, as with `.cuda()`."""
        return self.history.names_a_gpu

    def with_settings(self, **changes: Any) -> "OpenModel":
        """Returns the same model with these fields of its `PassSettings` changed. The two share their traces."""
        other = copy.copy(self)
        other._settings = replace(self._settings, **changes)
        return other

    def with_traces(self, **traces: Trace) -> "OpenModel":
        """Returns the same model with only these traces. What its passes keep is not seen by this one."""
        other = copy.copy(self)
        other._traces = traces
        return other

    def keep_trace(self, name: str, trace: Trace) -> None:
        """Keeps the trace of a pass, for the passes and reports that follow."""
        self._traces[name] = trace

    def make_inputs(self, module: nn.Module, fills: Fills, fit: Any = None) -> Arguments:
        """Returns fresh inputs for a build. `fit` is a loader's `Fit`, which resizes them."""
        return self._input_maker(module, fills, self._settings.symbol_value, fit)

    def with_build(
        self, work: Callable[[Build], T], *, real: bool = False, device: torch.device | None = None, seed: int = SEED
    ) -> T:
        """Builds the model, with costly operators skipped unless it is `real`. No skipped tensor outlives this."""
        try:
            return work(self._build(real, device, seed))
        except BaseException as error:
            if isinstance(error, TooLarge):
                error.place = self.sources.of_error(error)
            drop_frames(error)
            raise
        finally:
            deferral.settle(devices.memory_budget(CPU))

    def run(self, work: Callable[[Build], T], what: str, device: torch.device | None = None, seed: int = SEED) -> T:
        """For a pass after the forward one: with costly operators skipped, or else for real."""
        with self.within_memory(what):
            with suppress(NeedsRealRun):
                return self.with_build(work, device=device, seed=seed)
            self.require_room(bytes_to_run(self.traces["forward"], backward=True), CPU, what)
            return self.with_build(work, real=True, device=device, seed=seed)

    def ready_to_run(
        self, device: torch.device, purpose: str, *, seed: int = SEED, needed: int | None = None, **resizing: Any
    ) -> tuple[nn.Module, Arguments]:
        """A private module with real weights, in eval mode on the device, and its inputs."""
        trace = self.traces["forward"]
        self.require_room(needed or bytes_to_run(trace), device, purpose)
        if device != CPU and not self.is_borrowed:
            self.require_room(built_weight_bytes(trace), CPU, f"{purpose} builds the model on the host first, so it")
        module = self._build(True, device, seed, is_private=True).module
        with self.running_on(device):
            set_mode(module, training=False)
            arguments = self.make_inputs(module, self.fills, **resizing).to(device)
            if _is_lazy(module):
                self.forward(module, arguments.to(device))
        built = [parameter.elements for _, parameter in parameters.find_parameters(module)]
        if built != [parameter.elements for parameter in trace.parameters if parameter.owner != UNREGISTERED]:
            raise BuiltDifferently(self.name)
        return module, arguments

    def require_room(self, needed: int, device: torch.device, purpose: str) -> None:
        if needed > (budget := devices.memory_budget(device)):
            raise DlDepthError(
                f"{purpose} needs a real run, which would take {show_bytes(needed)} of the {show_bytes(budget)} that "
                f"may be used on {device}. Try a smaller model or input."
            )

    @contextmanager
    def within_memory(self, what: str) -> Iterator[None]:
        """Words the failures that come from the machine, and not from the model."""
        try:
            yield
        except deferral.NoWeights as error:
            raise Weightless(self.name) from error
        except (TooLarge, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not devices.is_out_of_memory(error):
                raise
            if isinstance(error, TooLarge) and error.for_values:
                place = error.place or self.sources.of_error(error)
                drop_frames(error)
                cause = f"{what} needs real values{f' at {place}' if place else ''}"
                if self.is_fitting:
                    raise TooCostly(
                        f"{cause}, and --fit computes at most {show_bytes(MOST_COMPUTED)} of them. Give a smaller "
                        "input with -i, from which it extrapolates; or judge this one with --train-step --hardware."
                    ) from error
                raise DlDepthError(
                    f"{cause}, which could change its figures, but finding them would take {show_bytes(error.needed)}, "
                    f"and {show_bytes(devices.memory_budget(CPU))} may be used. Profile a smaller configuration or "
                    "input, or remove that read."
                ) from error
            raise DlDepthError(
                f"{what} does not fit in memory with these inputs.{devices.address_limit()} Try a smaller input."
            ) from error

    def _build(self, real: bool, device: torch.device | None, seed: int = SEED, *, is_private: bool = False) -> Build:
        """Each build imports the user's code afresh, so that none sees what another changed."""
        isolation.seed_everything(seed, device)
        if self.history.was_built or device not in (None, CPU):
            with self.running_on(device or CPU):
                self._reimport()
        self.history.was_built = True
        isolation.seed_everything(seed, device)
        if not real:
            return self._skipping_build(device)
        with self.running_on(device or CPU):
            module = self._module()
            homes = {tensor.device for tensor in (*snapshots.own_tensors(module), *module.parameters())}  # lazy too
            if any(home.type == "meta" for home in homes):
                raise Weightless(self.name)
            is_elsewhere = device is not None and bool(homes - {device})
            if self.is_borrowed and (is_private or is_elsewhere or _is_lazy(module)):
                module = self.copy_of(module)
        return Build(module.to(device) if is_elsewhere else module, _real_runner(module, device))

    def _skipping_build(self, device: torch.device | None) -> Build:
        runner = SkippingRunner()
        if self.is_borrowed:
            module = self._module()
        elif self.settings.builds_plainly:
            module = build_if_small(self._module)
        else:
            try:
                with runner.building(), (interceptor := Interceptor(runner)).intercepting():
                    module = self._module()
            finally:
                self.history.skipped_weight_bytes = deferral.pending_weight_bytes()
            self.history.names_a_gpu |= interceptor.functions.was_needed
        elsewhere = [tensor for tensor in snapshots.own_tensors(module) if tensor.device != device] if device else []
        if elsewhere or (self.is_borrowed and _is_lazy(module)):
            with Interceptor(runner).intercepting():  # the copy of a meta tensor is a skipped one
                moved = {id(tensor): _on_cpu(tensor) for tensor in elsewhere}
            module = self.copy_of(module, moved)
        if _home(module) != CPU:
            return Build(module, _real_runner(module, None))
        runner.take_over(module)
        return Build(module, runner)

    def _module(self) -> nn.Module:
        with self.blamed(f"Building {self.name}"), _without_flash_attention():
            built = self.loaded.build()
            built = built.module() if isinstance(built, torch.export.ExportedProgram) else built
        if not isinstance(built, nn.Module):
            raise DlDepthError(
                f"{self.name} gave a {type(built).__name__}, not a torch.nn.Module. Return the model alone."
            )
        if any(map(torch_private.computes_unseen, built.modules())):
            raise DlDepthError(
                f"{self.name} was rewritten by torch.jit.optimize_for_inference into kernels that cannot be counted. "
                "Profile the model from before that step."
            )
        module = torch_private.unwrap(built)
        if self.loaded.borrowed and not self.is_borrowed:
            with torch_private.outside_the_pass():
                module = self.copy_of(module)
        if self.dtype:
            with self.blamed(f"Casting {self.name}", lambda _: "Leave --dtype out."):
                module = getattr(module, _CASTS[self.dtype])()
        if self.lora:
            with self.blamed(f"Adapting {self.name}", lambda _: "Leave --lora out."):
                add_adapters(module, self.lora, self.name)
        return module

    def copy_of(self, module: nn.Module, replacements: dict[int, torch.Tensor] | None = None) -> nn.Module:
        """`replacements` stand in the copy for the tensors with those ids."""
        # deepcopy refuses a tensor that was computed from parameters, and a lazy buffer.
        copies = {id(tensor): tensor.detach() for tensor in snapshots.own_tensors(module) if not tensor.is_leaf}
        for buffer in filter(nn.parameter.is_lazy, module.buffers()):
            copies[id(buffer)] = cast(Any, type(buffer))(device=buffer.device, dtype=buffer.dtype)
        with self.blamed(f"This needs a copy of {self.name}, and copying it"):
            return copy.deepcopy(module, copies | (replacements or {}))

    @contextmanager
    def prepared(
        self, build: Build, make: Callable[[], Arguments], *, training: bool = False, again: bool = False
    ) -> Iterator[Arguments]:
        """Seeds one pass and gives its inputs. A module that is borrowed, or is to run `again`, is put back after."""
        module, runner = build
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.history.needs_gradients))
            if _is_lazy(module):
                with Interceptor(runner).intercepting():
                    set_mode(module, training=False)
                    self.forward(module, make().to(runner.device))
            if self.is_borrowed or again:
                held = stack.enter_context(snapshots.module_restored(module))
                runner.protect(held if self.is_borrowed else ())
                stack.callback(runner.undo_writes)
            if training:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
            if self.is_fitting:
                stack.enter_context(runner.computing_at_most(MOST_COMPUTED))
            if (training or self.card or self.settings.amp) and runner.device == CPU:
                stack.enter_context(autocast.as_on_cuda())
            stack.enter_context(collector_paused())  # it runs when it likes, and lifetimes must not depend on that
            with Interceptor(runner).intercepting():
                set_mode(module, training=training)
                isolation.seed_everything(SEED, runner.device)
                arguments = make().to(runner.device)
            yield arguments

    @contextmanager
    def running_on(self, device: torch.device) -> Iterator[None]:
        """The user's code gets this device for any GPU that it names."""
        redirection = devices.Redirection(device)
        try:
            with redirection.applied():
                yield
        finally:
            self.history.names_a_gpu |= redirection.was_needed

    def entry_point(self, module: nn.Module) -> Callable[..., Any]:
        """It is given the user's plain values, such as `forward.iters=32`."""
        values = {key.removeprefix(FORWARD): copy.deepcopy(value) for key, value in for_forward(self.args).items()}
        return functools.partial(self._called(module), **values)

    def _called(self, module: nn.Module) -> Callable[..., Any]:
        return containers.attribute(module, self.loaded.method, self.name) if self.loaded.method else module

    def parameters_of(self, module: Any) -> list[str]:
        """The names that its entry point takes. An adapter passes its keywords on to its base model."""
        called = self._called(module.get_base_model() if hasattr(type(module), "get_base_model") else module)
        with suppress(ValueError):  # TorchScript has no signature
            return list(inspect.signature(called.forward if isinstance(called, nn.Module) else called).parameters)
        return []

    def forward(self, module: nn.Module, arguments: Arguments, recorder: Recorder | None = None) -> Any:
        def advice(error: BaseException) -> str:
            named = arguments.named_tensors()
            shapes = ", ".join(f"{Input(shape_of(it), name=name)}:{dtype_name(it.dtype)}" for it, name in named)
            is_accepted = bool(recorder and any(value.varies and value.learned for value in recorder.values))
            remedy = input_advice(error, self.loaded.method or "forward", is_accepted)
            return f"It was given {shapes or 'no tensors'}. {remedy}".strip()

        with self.blamed(f"The forward pass of {self.name}", advice, recorder):
            return self.call(module, arguments)

    def autocast(self) -> AbstractContextManager[object]:
        return autocast.amp_block(self.device or CPU, self.settings.amp) if self.settings.amp else nullcontext()

    def call(self, module: nn.Module, arguments: Arguments) -> Any:
        with ExitStack() as stack:
            if torch_private.may_have_compiled():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # TorchScript's optimiser would fuse operators into kernels that nothing can see.
            stack.enter_context(torch.jit.optimized_execution(False))
            for part in module.modules():
                if isinstance(part, nn.DataParallel):  # its replicas would run in threads of their own
                    stack.enter_context(replaced(part, "device_ids", []))
            stack.enter_context(self.autocast())
            result = self.entry_point(module)(*arguments.args, **arguments.kwargs)
            return list(result) if isinstance(result, GeneratorType) else result

    @contextmanager
    def blamed(
        self, what: str, advice: Callable[[BaseException], str] = lambda _: "", recorder: Recorder | None = None
    ) -> Iterator[None]:
        """Turns an error in the user's code into a message that says where it was raised."""
        try:
            yield
        except (DlDepthError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            if devices.is_out_of_memory(error):
                raise MemoryError from error
            module, line = recorder and recorder.modules.raiser_of(error), self.sources.of_error(error)
            place = (f" in {module}" if module else "") + (f" at {line}" if line else "")
            failure_type = TooFewSamples if is_about_one_sample(error) else PassFailed
            raise failure_type(f"{what} failed{place}: {_cause(error)}\n{advice(error)}".strip()) from error


def bytes_to_run(trace: Trace, *, has_weights: bool = False, backward: bool = False, times: int = 1) -> int:
    """For a real run on `times` the batch. A backward pass keeps the activations, and makes gradients as large."""
    activations = sum(allocation.nbytes for allocation in trace.allocations) if backward else peak_bytes(trace)
    return deferral.ACTIVATION_HEADROOM * times * activations + (0 if has_weights else built_weight_bytes(trace))


def set_mode(module: nn.Module, *, training: bool) -> None:
    with suppress(NotImplementedError):  # an exported program keeps the mode that it was exported in
        module.train() if training else module.eval()


def _without_flash_attention() -> ExitStack:
    """transformers gets torch's fused attention in its place, which costs the same."""

    def wrap(choose: Callable[..., str]) -> Callable[..., str]:
        def chosen(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
            is_flash = str(attn_implementation).startswith("flash_attention_")
            return choose(model, None if is_flash else attn_implementation, *args, **kwargs)

        return chosen

    target = "transformers.PreTrainedModel._check_and_adjust_attn_implementation"
    return patched({target: wrap} if "transformers.modeling_utils" in sys.modules else {})


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(module.parameters(), module.buffers())))


def _real_runner(module: nn.Module, device: torch.device | None) -> RealRunner:
    """Without a device, a module that comes on GPUs stays where it is, perhaps on several."""
    home = device or _home(module)
    return RealRunner(home, keeps_gpus=device is None and home != CPU)


def _home(module: nn.Module) -> torch.device:
    return next((it.device for it in chain(module.parameters(), module.buffers()) if not it.is_meta), CPU)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    moved = tensor.detach().to(CPU)
    return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved


def _cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "it exits the program, or parses the command line."
    lines = [line for line in str(error).strip().splitlines() if line.strip()]
    return f"{type(error).__name__}: {(lines[-1] if 'TorchScript' in str(error) else ' '.join(lines[:4]))[:600]}"
