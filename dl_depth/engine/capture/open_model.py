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
from dl_depth.engine.capture.entry_points import cannot_be_called, no_forward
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
from dl_depth.engine.capture.integers import IntegerRanges
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.capture.lora import add_adapters, freeze
from dl_depth.engine.capture.module_calls import shape_of
from dl_depth.engine.capture.module_tree import ModuleTree
from dl_depth.engine.capture.packing import load_in_4_bits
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
from dl_depth.engine.operators.memo import Memo
from dl_depth.support.arguments import FORWARD, for_forward
from dl_depth.support.errors import DlDepthError
from dl_depth.support.interpreter import collector_paused, replaced
from dl_depth.support.references import split_reference
from dl_depth.support.units import show_bytes

T = TypeVar("T")
SEED = 0
MOST_COMPUTED = 500 * 10**6  # bytes of activations in one pass of --fit; a backward pass copies them
# Unlike `to`, these leave complex tensors complex.
_CAST_METHODS = {torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "half", torch.float64: "double"}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes


class Build(NamedTuple):
    """One instance of a model, with the runner that carries out its operators."""

    module: nn.Module
    runner: RealRunner


@dataclass
class PassHistory:
    """What the passes of a model have shown so far, which later ones need too, whatever their settings."""

    makes_up_inputs: bool  # some are given only as shapes
    fills: IntegerRanges = field(default_factory=dict)  # the integers that those accept
    needs_gradients: bool = False  # the forward pass takes a derivative
    names_a_gpu: bool = False
    skipped_weight_bytes: int = 0
    was_built: bool = False
    guessed_inputs: list[Input] = field(default_factory=list)  # that stand in where the user gave none
    following_inputs: list[str] = field(default_factory=list)  # a script's, whose shapes follow those that were given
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
        """`input_maker` is given the module, its fills, the value of the symbol, and a `Adjustments` or None."""
        self.loaded = loaded
        self.name = request.label or loaded.name
        self.args = args
        self.dtype = dtype  # what the model is cast to
        self.device = device  # where the user wants it run for real
        self.lora = request.lora
        self._request = request
        self.card = request.card  # what the CPU stands for
        self.capability = request.card.capability if request.card else None
        self.is_fitting = request.is_fitting  # so its passes may be far too large to compute
        self.is_compared = request.is_compared  # so the forward pass reads its constants
        self.sources = SourceFinder(loaded.file)
        self.history = PassHistory(makes_up_inputs)
        self._settings = PassSettings(amp=request.amp, channels_last=request.channels_last, memo=Memo())
        self._traces: dict[str, Trace] = {}
        self._input_maker = input_maker
        self.reimport = reimport  # imports the user's code afresh

    @property
    def settings(self) -> PassSettings:
        """The settings that its passes run under."""
        return self._settings

    @property
    def is_borrowed(self) -> bool:
        """Whether its passes run on the user's own module. One that has to be changed is a copy."""
        changes = (self.dtype, self.lora, self._request.frozen, self._request.in_4_bits, self._settings.channels_last)
        return self.loaded.borrowed and not any(changes)

    @property
    def traces(self) -> Mapping[str, Trace]:
        """The traces that passes have kept, by the name of the pass: forward, train_step or decode."""
        return self._traces

    @property
    def fills(self) -> IntegerRanges:
        """The integers that its made-up inputs are filled with."""
        return self.history.fills

    @property
    def makes_up_inputs(self) -> bool:
        """Whether some inputs are given only as shapes."""
        return self.history.makes_up_inputs

    @property
    def guessed_inputs(self) -> list[str]:
        """The inputs that were guessed for it, as -i takes them, or nothing if there was no need."""
        return list(map(str, self.history.guessed_inputs))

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

    def with_lora(self, rank: int) -> "OpenModel":
        """Returns the same model with adapters of this rank in each build, and with no traces."""
        other = self.with_traces()
        other.lora = rank
        return other

    def keep_trace(self, name: str, trace: Trace) -> None:
        """Keeps the trace of a pass, for the passes and reports that follow."""
        self._traces[name] = trace

    def forget_traces(self) -> None:
        """Frees the traces that were kept. The model itself lies in a cycle, and waits for the garbage collector."""
        self._traces.clear()

    def make_inputs(self, module: nn.Module, fills: IntegerRanges, fit: Any = None) -> Arguments:
        """Returns fresh inputs for a build. `fit` is a loader's `Adjustments`, which resizes them."""
        arguments = self._input_maker(module, fills, self._settings.symbol_value, fit)
        if self._settings.channels_last:
            return containers.with_tensors(arguments, _in_channels_last)
        return arguments

    def with_build(
        self, work: Callable[[Build], T], *, real: bool = False, device: torch.device | None = None, seed: int = SEED
    ) -> T:
        """Builds the model, and returns what `work` makes of that build.

        Costly operators are skipped unless the build is `real`. No skipped tensor outlives this call.
        """
        try:
            return work(self._build(real, device, seed))
        except BaseException as error:
            if isinstance(error, TooLarge):
                error.place = self.sources.of_error(error)
            drop_frames(error)
            raise
        finally:
            # A hook may have kept the activations of every batch that --fit has tried.
            deferral.settle(MOST_COMPUTED if self.is_fitting else devices.memory_budget(CPU))

    def run(self, work: Callable[[Build], T], what: str, device: torch.device | None = None, seed: int = SEED) -> T:
        """Runs a pass that follows the forward one: with costly operators skipped if it can, and otherwise for real.

        `what` names the pass in messages.
        """
        with self.within_memory(what):
            with suppress(NeedsRealRun):
                return self.with_build(work, device=device, seed=seed)
            self.require_room(bytes_to_run(self.traces["forward"], backward=True), CPU, what)
            return self.with_build(work, real=True, device=device, seed=seed)

    def ready_to_run(
        self, device: torch.device, purpose: str, *, seed: int = SEED, needed: int | None = None, **resizing: Any
    ) -> tuple[nn.Module, Arguments]:
        """Returns a private module with real weights, in eval mode on the device, and its inputs.

        `needed` is the memory that the caller's run takes, if that is not a forward pass's. `resizing` goes to
        `make_inputs`.
        """
        trace = self.traces["forward"]
        self.require_room(needed or bytes_to_run(trace), device, purpose)
        if device != CPU and not self.is_borrowed:
            self.require_room(built_weight_bytes(trace), CPU, f"{purpose} builds the model on the host first, so it")
        module = self._build(real=True, device=device, seed=seed, is_private=True).module
        with self.running_on(device):
            set_mode(module, training=False)
            arguments = self.make_inputs(module, self.fills, **resizing).to(device)
            if _has_lazy_tensors(module):
                self.forward(module, arguments.to(device))
        built_sizes = [parameter.elements for _, parameter in parameters.find_parameters(module)]
        traced_sizes = [parameter.elements for parameter in trace.parameters if parameter.owner != UNREGISTERED]
        if built_sizes != traced_sizes:
            raise BuiltDifferently(self.name)
        return module, arguments

    def require_room(self, needed: int, device: torch.device, purpose: str) -> None:
        """Raises unless a real run may take this many bytes on the device."""
        budget = devices.memory_budget(device)
        if needed > budget:
            raise DlDepthError(
                f"{purpose} needs a real run, which would take {show_bytes(needed)} of the {show_bytes(budget)} that "
                f"may be used on {device}. Try a smaller model or input."
            )

    @contextmanager
    def within_memory(self, what: str) -> Iterator[None]:
        """Turns a lack of memory or of weights into a message. These come from the machine, and not from the model."""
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
                raise self._values_too_large(what, place, error.needed) from error
            raise DlDepthError(
                f"{what} does not fit in memory with these inputs.{devices.address_limit()} Try a smaller input."
            ) from error

    def _values_too_large(self, what: str, place: str | None, needed: int) -> DlDepthError:
        """Returns the error for a pass that reads values which would take too much memory to compute."""
        cause = f"{what} needs real values"
        if place:
            cause += f" at {place}"
        if self.is_fitting:
            return TooCostly(
                f"{cause}, and --fit computes at most {show_bytes(MOST_COMPUTED)} of them. Give a smaller "
                "input with -i, from which it extrapolates; or judge this one with --train-step --hardware."
            )
        return DlDepthError(
            f"{cause}, which could change its figures, but finding them would take {show_bytes(needed)}, "
            f"and {show_bytes(devices.memory_budget(CPU))} may be used. Profile a smaller configuration or "
            "input, or remove that read."
        )

    def _build(self, real: bool, device: torch.device | None, seed: int = SEED, *, is_private: bool = False) -> Build:
        """Returns a seeded build. Each imports the user's code afresh, so that none sees what another changed."""
        isolation.seed_everything(seed, device)
        if self.history.was_built or device not in (None, CPU):
            with self.running_on(device or CPU):
                self.reimport()
        self.history.was_built = True
        isolation.seed_everything(seed, device)
        if real:
            return self._real_build(device, is_private)
        return self._skipping_build(device)

    def _real_build(self, device: torch.device | None, is_private: bool) -> Build:
        """Returns a build with real weights. A borrowed module is copied if it is to be private, or would change."""
        deferral.compute_lasting(devices.memory_budget(CPU))
        with self.running_on(device or CPU):
            module = self._make_module().model
            used_devices = {tensor.device for tensor in snapshots.tensors_of_model(module)}
            used_devices |= {parameter.device for parameter in module.parameters()}  # which adds the lazy ones
            if any(used.type == "meta" for used in used_devices):
                raise Weightless(self.name)
            must_move = device is not None and bool(used_devices - {device})
            if self.is_borrowed and (is_private or must_move or _has_lazy_tensors(module)):
                module = self.copy_of(module)
        if must_move:
            module = module.to(device)
        return Build(module, _real_runner(module, device))

    def _skipping_build(self, device: torch.device | None) -> Build:
        """Returns a build whose costly operators are skipped. One that lies on a GPU runs for real all the same."""
        runner = SkippingRunner(self.settings.memo)
        if self.is_borrowed:
            tree = self._make_module()
        elif self.settings.builds_plainly:
            tree = build_if_small(self._make_module)
        else:
            tree = self._make_module_without_weights(runner)
        module = tree.model

        to_move = []
        if device:
            to_move = [tensor for tensor in snapshots.tensors_of_model(module) if tensor.device != device]
        if to_move or (self.is_borrowed and tree.has_lazy_tensors):
            with Interceptor(runner).intercepting():  # the copy of a meta tensor is a skipped one
                moved = {id(tensor): _on_cpu(tensor) for tensor in to_move}
            module = self.copy_of(module, moved)
            tree = ModuleTree(module)
        if _device_of(module) != CPU:
            return Build(module, _real_runner(module, None))
        runner.take_over(tree)
        return Build(module, runner)

    def _make_module_without_weights(self, runner: SkippingRunner) -> ModuleTree:
        """Makes the module, and puts off the drawing of its large weights until something reads them."""
        try:
            with runner.building(), (interceptor := Interceptor(runner)).intercepting():
                tree = self._make_module()
        finally:
            self.history.skipped_weight_bytes = deferral.pending_weight_bytes()
        self.history.names_a_gpu |= interceptor.functions.was_needed
        return tree

    def _make_module(self) -> ModuleTree:
        """Calls the loader's factory, checks its result, and applies the options that change the model."""
        with self.wrap_user_errors(f"Building {self.name}"), _without_flash_attention():
            built = self.loaded.build()
            if isinstance(built, torch.export.ExportedProgram):
                built = built.module()
        if not isinstance(built, nn.Module):
            raise DlDepthError(
                f"{self.name} gave a {type(built).__name__}, not a torch.nn.Module. Return the model alone."
            )
        tree = ModuleTree(built)
        if any(map(torch_private.computes_unseen, tree.scripts)):
            raise DlDepthError(
                f"{self.name} was rewritten by torch.jit.optimize_for_inference into kernels that cannot be counted. "
                "Profile the model from before that step."
            )
        module = torch_private.unwrap(built)
        if self.loaded.borrowed and not self.is_borrowed:  # it is about to be cast or adapted
            with nullcontext() if deferral.has_lasting() else torch_private.outside_the_pass():
                module = self.copy_of(module)
        if self.dtype:
            with self.wrap_user_errors(f"Casting {self.name}", lambda _: "Leave --dtype out."):
                module = getattr(module, _CAST_METHODS[self.dtype])()
        request = self._request
        if request.in_4_bits:
            load_in_4_bits(module, self.name)
        if request.frozen:
            freeze(module, request.frozen)
        if self.lora:
            with self.wrap_user_errors(f"Adapting {self.name}", lambda _: "Leave --lora out."):
                add_adapters(module, self.lora, self.name, request.lora_targets, request.frozen)
        if self._settings.channels_last:
            for tensor in chain(module.parameters(), module.buffers()):
                if not nn.parameter.is_lazy(tensor) and tensor.dim() in _CHANNELS_LAST:
                    tensor.data = _in_channels_last(tensor.data)
        is_as_built = module is built and not (self.dtype or self.lora or request.in_4_bits)
        return tree if is_as_built else ModuleTree(module)

    def copy_of(self, module: nn.Module, replacements: dict[int, torch.Tensor] | None = None) -> nn.Module:
        """Returns a deep copy of the module, in which `replacements` stand for the tensors with those ids."""
        # deepcopy refuses a tensor that was computed from parameters, and a lazy buffer.
        copies = {id(tensor): tensor.detach() for tensor in snapshots.tensors_of_model(module) if not tensor.is_leaf}
        for buffer in filter(nn.parameter.is_lazy, module.buffers()):
            copies[id(buffer)] = cast(Any, type(buffer))(device=buffer.device, dtype=buffer.dtype)
        with self.wrap_user_errors(f"This needs a copy of {self.name}, and copying it"):
            return copy.deepcopy(module, copies | (replacements or {}))

    @contextmanager
    def prepared(
        self, build: Build, make: Callable[[], Arguments], *, training: bool = False, again: bool = False
    ) -> Iterator[Arguments]:
        """Sets the modes and seeds for one pass, and yields the inputs that `make` gives.

        A module that is borrowed, or is to run `again`, is put back as it was when the context ends.
        """
        module, runner = build
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.needs_gradients))
            if _has_lazy_tensors(module):  # a first call gives them their sizes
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
        """Gives the user's code this device in place of any GPU that it names."""
        redirection = devices.Redirection(device)
        try:
            with redirection.applied():
                yield
        finally:
            self.history.names_a_gpu |= redirection.was_needed

    def entry_point(self, module: nn.Module) -> Callable[..., Any]:
        """Returns what a pass calls, with the user's plain values bound to it, such as `forward.iters=32`."""
        values = {key.removeprefix(FORWARD): copy.deepcopy(value) for key, value in for_forward(self.args).items()}
        function = functools.partial(self.module_or_method(module), **values)

        def call_guarded(*args: Any, **kwargs: Any) -> Any:
            with self.loaded.guard():
                return function(*args, **kwargs)

        return call_guarded

    def module_or_method(self, module: nn.Module) -> Callable[..., Any]:
        """Returns the method that the MODEL names, or else the module itself."""
        if self.loaded.method:
            return containers.attribute(module, self.loaded.method, self.name)
        return module

    def require_entry_point(self, module: nn.Module, refusal: str = "") -> None:
        """Raises, with a list of its methods, if the module to be called has no `forward` that works.

        `refusal` is the error with which it has refused a call.
        """
        called = self.module_or_method(module)
        if not isinstance(called, nn.Module) or self.loaded.default_inputs:  # a library's MODEL names no method
            return
        if not refusal and not cannot_be_called(called):
            return
        typed = stem = self.loaded.name
        if self.loaded.file and split_reference(typed)[1] is None:  # the file has one candidate
            stem = f"{typed.removesuffix(':')}:{getattr(self.loaded.factory(), '__name__', 'NAME')}"
        elif ":" not in typed:  # it was passed in Python
            stem = "model"
        raise no_forward(called, self.name, typed, stem, refusal)

    def parameters_of(self, module: Any) -> list[str]:
        """Returns the names of the arguments that the module's entry point takes."""
        if hasattr(type(module), "get_base_model"):  # an adapter passes its keywords on to its base model
            module = module.get_base_model()
        function = self.module_or_method(module)
        if isinstance(function, nn.Module):
            function = function.forward
        try:
            return list(inspect.signature(function).parameters)
        except ValueError:  # TorchScript has no signature
            return []

    def forward(self, module: nn.Module | ModuleTree, arguments: Arguments, recorder: Recorder | None = None) -> Any:
        """Calls the module, and turns a failure into a message that lists the inputs and gives advice."""

        def advice(error: BaseException) -> str:
            shapes = ", ".join(
                f"{Input(shape_of(tensor), name=name)}:{dtype_name(tensor.dtype)}"
                for tensor, name in arguments.named_tensors()
            )
            is_accepted = bool(recorder and any(value.varies and value.learned for value in recorder.values))
            remedy = input_advice(error, self.loaded.method or "forward", is_accepted)
            return f"It was given {shapes or 'no tensors'}. {remedy}".strip()

        with self.wrap_user_errors(f"The forward pass of {self.name}", advice, recorder):
            return self.call(module, arguments)

    def autocast(self) -> AbstractContextManager[object]:
        """Returns the autocast block that its settings ask for, or a context that does nothing."""
        if not self.settings.amp:
            return nullcontext()
        return autocast.amp_block(self.device or CPU, self.settings.amp)

    def call(self, module: nn.Module | ModuleTree, arguments: Arguments) -> Any:
        """Calls the module eagerly and in this thread, so that every operator is seen. Its errors are not caught."""
        tree = ModuleTree.of(module)
        with ExitStack() as stack:
            if torch_private.may_have_compiled():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # TorchScript's optimiser would fuse operators into kernels that nothing can see.
            stack.enter_context(torch.jit.optimized_execution(False))
            for part in tree.modules:
                if isinstance(part, nn.DataParallel):  # its replicas would run in threads of their own
                    stack.enter_context(replaced(part, "device_ids", []))
            stack.enter_context(self.autocast())
            stack.enter_context(self.loaded.guard())  # a generator runs on after its entry point has returned
            result = self.entry_point(tree.model)(*arguments.args, **arguments.kwargs)
            return list(result) if isinstance(result, GeneratorType) else result

    @contextmanager
    def wrap_user_errors(
        self, what: str, advice: Callable[[BaseException], str] = lambda _: "", recorder: Recorder | None = None
    ) -> Iterator[None]:
        """Turns an error in the user's code into a `PassFailed` that says where it was raised.

        `what` is the subject of the message. With a `recorder`, the message names the module too.
        """
        try:
            yield
        except (DlDepthError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            if devices.is_out_of_memory(error):
                raise MemoryError from error
            place = ""
            if recorder and (module := recorder.modules.raiser_of(error)):
                place += f" in {module}"
            if line := self.sources.of_error(error):
                place += f" at {line}"
            failure_type = TooFewSamples if is_about_one_sample(error) else PassFailed
            raise failure_type(f"{what} failed{place}: {_describe_error(error)}\n{advice(error)}".strip()) from error


def bytes_to_run(trace: Trace, *, has_weights: bool = False, backward: bool = False, times: int = 1) -> int:
    """Returns the memory that a real run needs on `times` the traced batch, with its weights unless it `has_weights`.

    A `backward` pass keeps every activation, and makes gradients as large.
    """
    activations = sum(allocation.nbytes for allocation in trace.allocations) if backward else peak_bytes(trace)
    weights = 0 if has_weights else built_weight_bytes(trace)
    return deferral.ACTIVATION_HEADROOM * times * activations + weights


def set_mode(module: nn.Module, *, training: bool) -> None:
    """Puts the module in training or eval mode, if it has modes."""
    with suppress(NotImplementedError):  # an exported program keeps the mode that it was exported in
        if training:
            module.train()
        else:
            module.eval()


def _without_flash_attention() -> ExitStack:
    """Returns a context in which transformers gets torch's fused attention for flash attention. They cost the same."""

    def wrap(choose: Callable[..., str]) -> Callable[..., str]:
        def choose_another(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
            is_flash = str(attn_implementation).startswith("flash_attention_")
            return choose(model, None if is_flash else attn_implementation, *args, **kwargs)

        return choose_another

    if "transformers.modeling_utils" not in sys.modules:
        return ExitStack()
    return patched({"transformers.PreTrainedModel._check_and_adjust_attn_implementation": wrap})


def _in_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a dense tensor of four or five axes with its channels last in memory, and any other as it is."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dim() not in _CHANNELS_LAST:
        return tensor
    return tensor.to(memory_format=_CHANNELS_LAST[tensor.dim()])


def _has_lazy_tensors(module: nn.Module) -> bool:
    return ModuleTree(module).has_lazy_tensors


def _real_runner(module: nn.Module, device: torch.device | None) -> RealRunner:
    """Returns a runner for the device. Without one, a module that comes on GPUs stays there, perhaps on several."""
    home = device or _device_of(module)
    return RealRunner(home, keeps_gpus=device is None and home != CPU)


def _device_of(module: nn.Module) -> torch.device:
    """Returns the device of the module's first tensor that has memory, or the CPU."""
    for tensor in chain(module.parameters(), module.buffers()):
        if not tensor.is_meta:
            return tensor.device
    return CPU


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor on the CPU. A parameter stays a parameter."""
    moved = tensor.detach().to(CPU)
    return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved


def _describe_error(error: BaseException) -> str:
    """Returns an error's type and the gist of its message, on one line."""
    if isinstance(error, SystemExit):
        return "it exits the program, or parses the command line."
    lines = [line for line in str(error).strip().splitlines() if line.strip()]
    # TorchScript puts a traceback of its own before the cause.
    gist = lines[-1] if "TorchScript" in str(error) else " ".join(lines[:4])
    return f"{type(error).__name__}: {gist[:600]}"
