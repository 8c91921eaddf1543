"""Runs the passes that show a model's mistakes, and reports each once, at its cause."""

import itertools
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_parameter_registration_hook

from dl_depth.engine.capture import devices
from dl_depth.engine.capture.batches import batch_of, with_batch
from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed, TooFewSamples
from dl_depth.engine.capture.forward import record_call
from dl_depth.engine.capture.integers import spread_fills
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel, set_mode
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.operators import torch_private
from dl_depth.features.hardware.naming import parse_hardware
from dl_depth.features.mistakes import plain_rules, training
from dl_depth.features.mistakes.devices import DeviceWatch, fails_on_a_gpu
from dl_depth.features.mistakes.experiments import Experiments
from dl_depth.features.mistakes.flow import AxisFlow
from dl_depth.features.mistakes.mixing import suspect_future, suspect_mixed_samples
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.mistakes.scrambling import find_scrambling
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.recording import first_step
from dl_depth.features.train_step.result import StepSettings
from dl_depth.support.errors import DlDepthError
from dl_depth.support.interpreter import replaced
from dl_depth.support.records import grouped

_BATCH = 3  # in place of 1, which hides what mixes samples; 2 is too often the number of heads as well


class Findings(NamedTuple):
    """A model's mistakes, the error that stops it from training, and notes on what could not be checked."""

    mistakes: list[Mistake]
    errors: list[Mistake]
    notes: list[str]


def find_mistakes(model: OpenModel) -> Findings:
    """Returns the mistakes of a model whose forward pass runs."""
    search = _Search(model)
    model.run(search.look, f"Checking {model.name}", CPU)
    found = [*search.trace_mistakes(), *search.training_mistakes, *search.confirmed_device_mistakes()]
    return Findings(_once_each(found), search.errors, search.notes)


def find_obstacles(model: OpenModel) -> list[Mistake]:
    """Returns only the mistakes by which training fails on a GPU: a graph that is kept, or a tensor on the CPU."""
    search = _Search(model)
    model.run(search.take_a_step, f"Checking {model.name}", CPU)
    kept = [mistake for mistake in search.training_mistakes if mistake.kind == "kept_graph"]
    return _once_each([*kept, *search.confirmed_device_mistakes()])


def _once_each(found: list[Mistake]) -> list[Mistake]:
    """Returns one mistake for each kind and line, however many blocks run that line."""
    mistakes = []
    for alike in grouped(found, lambda mistake: (mistake.kind, mistake.source or mistake.module)).values():
        modules = list(dict.fromkeys(mistake.module for mistake in alike))
        mistakes.append(alike[0]._replace(repeats=modules[1:]))
    return mistakes


def _made_in_forward(module: str, source: str | None) -> Mistake:
    evidence = "This line makes new weights during the forward pass, so no optimizer has them, and none is trained."
    return Mistake("unregistered", module, source, evidence, "Make the layer once, in __init__.", confirmed=True)


class _Search:
    """The passes of one search, and what they have shown."""

    def __init__(self, model: OpenModel, *, finds_a_gpu: bool = False) -> None:
        """With `finds_a_gpu`, the model's code is told that its tensors are on one."""
        self._model = model
        self._finds_a_gpu = finds_a_gpu
        self._trace = model.traces["forward"]  # or that of a larger batch, once it is recorded
        self._batch: int | None = None
        self._fills = model.fills
        self._parts: set[int] | None = None  # the values that modules have returned beside others
        self._made_in_forward: list[Mistake] = []
        self._step: Trace | None = None
        self._devices: dict[bool, list[Mistake]] = {}  # by whether they show in training
        self.training_mistakes: list[Mistake] = []
        self.errors: list[Mistake] = []
        self.notes: list[str] = []

    def look(self, build: Build) -> None:
        """Records an eval pass and a training step of this build."""
        model = self._model
        has_one_sample = bool(self._trace.input_specs) and self._trace.input_specs[0].shape[:1] == (1,)
        spread = spread_fills(self._trace) | model.fills
        batches = (_BATCH, None) if has_one_sample else (None,)
        for batch, fills in itertools.product(batches, [spread, model.fills] if spread != model.fills else [spread]):
            self._batch, self._fills = batch, fills
            with suppress(PassFailed):
                self._record_eval(build)
                break
        if has_one_sample and self._batch is None:
            self.notes.append(f"It does not run on a batch of {_BATCH}, so whether samples mix was not checked.")
        self.take_a_step(build)

    def _inputs(self, module: nn.Module) -> Arguments:
        arguments = self._model.make_inputs(module, self._fills)
        if self._batch and batch_of(arguments) != self._batch:
            return with_batch(arguments, self._batch)
        return arguments

    def _record_eval(self, build: Build) -> None:
        model, module = self._model, build.module
        parts: set[int] = set()
        made: list[tuple[nn.Parameter, str, str | None]] = []  # in the pass, each with its module and line
        known = set(map(id, module.parameters()))
        with model.prepared(build, lambda: self._inputs(module), again=True) as arguments:
            recorder = Recorder(module, model.sources)

            def note_parts(called: nn.Module, args: Any, output: Any) -> None:
                if not isinstance(output, torch.Tensor):
                    with torch_private.outside_the_pass():
                        parts.update(map(recorder.number_of, find_tensors(output)))

            def note_weight(owner: nn.Module, name: str, weight: nn.Parameter | None) -> None:
                if weight is not None and not model.sources.is_importing():
                    made.append((weight, recorder.modules.running, model.sources.current()))

            watch = DeviceWatch(module, model.sources, says_is_cuda=self._finds_a_gpu)
            interceptor = Interceptor(build.runner, reads_masks=True)
            with (
                register_module_forward_hook(note_parts),
                register_module_parameter_registration_hook(note_weight),
                watch.watching(),
            ):
                self._trace, _ = record_call(model, module, arguments, interceptor, recorder)
        self._parts = parts
        new = [(path, line) for weight, path, line in made if weight.requires_grad and id(weight) not in known]
        self._made_in_forward = [_made_in_forward(path, line) for path, line in new]
        self._devices[False] = list(watch.mistakes.values())

    def take_a_step(self, build: Build) -> None:
        """Records a training step of this build, and notes the mistakes that it shows."""
        model, module = self._model, build.module
        turn = TrainingIteration(model, StepSettings(optimizer="sgd"))
        watch = DeviceWatch(module, model.sources, says_is_cuda=self._finds_a_gpu)
        holds_graphs = []

        def note_graphs(called: nn.Module, args: Any, output: Any) -> None:
            if called is module:
                with torch_private.outside_the_pass():
                    holds_graphs.append(bool(training.tensors_with_graphs(module)))

        batch = None
        try:
            with register_module_forward_hook(note_graphs), watch.watching():
                try:
                    step = first_step(turn, build)
                except TooFewSamples:
                    batch = 2
                    step = first_step(turn, build, batch)
            self._step = step.trace
        except DlDepthError as failure:
            is_in_place = "modified by an inplace operation" in str(failure)
            if is_in_place and (problem := training.find_spoiling_write(turn, build, batch)):
                self.errors.append(problem)
            elif not any(holds_graphs):
                self.notes.append(f"Its gradients were not checked. {str(failure).splitlines()[0]}")
        self._devices[True] = list(watch.mistakes.values())
        self.training_mistakes = list(training.find_ungraded(self._step)) if self._step else []
        if any(holds_graphs) and (kept := training.find_kept_graph(turn, build, batch)):
            self.training_mistakes.append(kept)

    def trace_mistakes(self) -> list[Mistake]:
        """Returns what the rules find in the traces, less what a real run refutes and what follows from another."""
        trace = self._trace
        experiments = Experiments(self._model, trace, self._inputs)
        flow = AxisFlow(trace)
        found = list(find_scrambling(flow))
        dependences = [*filter(None, [suspect_mixed_samples(flow)]), *suspect_future(flow)]
        if not found:  # a scrambled tensor mixes positions, and may mix samples
            found += list(filter(None, map(experiments.decide, dependences)))[:1]
        dropouts = list(plain_rules.find_dropout(trace))
        if dropouts:
            found += [experiments.with_two_seeds(dropouts[0]), *dropouts[1:]]
        used_in_training = plain_rules.live_operators(self._step) if self._step else set()
        found += plain_rules.find_discarded(trace, self._parts, used_in_training)
        for recorded in filter(None, (trace, self._step)):
            found += [*plain_rules.find_unregistered(recorded), *plain_rules.find_loss_inputs(recorded)]
        return found + self._made_in_forward

    def confirmed_device_mistakes(self) -> list[Mistake]:
        """Returns the tensors that stay on the CPU even when the model's code finds a GPU, unless torch takes them."""
        if not any(self._devices.values()):
            return []
        model = self._model
        with replaced(devices.Redirection, "card", model.card or parse_hardware("h100")), suppress(DlDepthError):
            again = _Search(model, finds_a_gpu=True)
            model.run(again.look, f"Checking {model.name}", CPU)
            self._devices = again._devices
        found = []
        for in_training, mistakes in self._devices.items():
            fails = self._fails_on_a_gpu(in_training) if mistakes else False
            if fails is not False:
                found += [mistake._replace(confirmed=bool(fails)) for mistake in mistakes]
        return found

    def _fails_on_a_gpu(self, in_training: bool) -> bool | None:
        model = self._model

        def try_build(build: Build) -> bool | None:
            module = model.copy_of(build.module) if model.is_borrowed else build.module
            set_mode(module, training=in_training)
            return fails_on_a_gpu(model, module, self._inputs(module))

        return model.with_build(try_build)
