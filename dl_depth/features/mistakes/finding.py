"""Runs the passes that show a model's mistakes, and reports each once, at its cause.

No failure of the search reaches the caller. Each part that fails, or would cost too much, leaves a note instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torch import nn

from dl_depth.engine.capture import devices
from dl_depth.engine.capture.batches import batch_of, with_batch
from dl_depth.engine.capture.containers import Arguments
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.integers import spread_fills
from dl_depth.engine.capture.open_model import Build, OpenModel, set_mode
from dl_depth.engine.capture.skipping.runners import NeedsRealRun
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.hardware.naming import parse_hardware
from dl_depth.features.mistakes import plain_rules
from dl_depth.features.mistakes.default_device import find_default_gpu
from dl_depth.features.mistakes.devices import Placements, fails_on_a_gpu
from dl_depth.features.mistakes.discarding import find_discarded
from dl_depth.features.mistakes.eval_pass import EvalPass, record_eval
from dl_depth.features.mistakes.experiments import Experiments
from dl_depth.features.mistakes.flow import AxisFlow
from dl_depth.features.mistakes.mixing import (
    find_one_sample_taken,
    note_time_first,
    suspect_future,
    suspect_mixed_samples,
    suspect_unseen_mixing,
)
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.mistakes.scrambling import find_scrambling
from dl_depth.features.mistakes.training_pass import TrainingPass, record_training
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.interpreter import replaced
from dl_depth.support.records import grouped
from dl_depth.support.units import counted

_BATCH = 3  # in place of 1, which hides what mixes samples; 2 is too often the number of heads as well
_MOST_COMPUTED = 20 * 10**9  # MACs that a pass may really carry out, because the model reads their results
_ARRAYS_NOTE = (
    "NumPy inputs are not followed, so what comes from them was not checked for broadcasts, mixed samples or "
    "positions, or unused results. Give it tensors, or check the part of it that takes them."
)


class Findings(NamedTuple):
    """A model's mistakes, the error that stops it from training, and notes on what could not be checked."""

    mistakes: list[Mistake] | None  # None if nothing could be checked
    errors: list[Mistake]
    notes: list[str]


def find_mistakes(model: OpenModel) -> Findings:
    """Returns the mistakes of a model whose forward pass runs."""
    search = _Search(model)
    search.record()
    found = search.trace_mistakes()
    if found is None:
        return Findings(None, [], search.notes)
    found += [*search.training.mistakes, *search.device_mistakes()]
    errors = [search.training.error] if search.training.error else []
    found = _once_for_each_list(_without_consequences(found), search.eval)
    return Findings(_once_each(found), errors, search.notes)


def find_obstacles(model: OpenModel) -> list[Mistake]:
    """Returns only the mistakes by which training fails on a GPU: a graph that is kept, or a tensor on the CPU."""
    search = _Search(model, only_training=True)
    search.record()
    kept = [mistake for mistake in search.training.mistakes if mistake.kind == "kept_graph"]
    return _once_each([*kept, *search.device_mistakes()])


def _without_consequences(found: list[Mistake]) -> list[Mistake]:
    """Leaves out what follows from an unregistered layer, which model.eval() and model.to() do not reach either."""
    unregistered = [mistake for mistake in found if mistake.kind == "unregistered"]
    lines = {mistake.source for mistake in unregistered if mistake.source}
    modules = {mistake.module for mistake in unregistered}
    dropouts = [mistake for mistake in found if mistake.kind == "random_in_eval"]
    lines |= {mistake.source for mistake in dropouts if mistake.module in modules and mistake.source}
    return [mistake for mistake in found if mistake.kind == "unregistered" or mistake.source not in lines]


def _once_for_each_list(found: list[Mistake], seen: EvalPass) -> list[Mistake]:
    """Returns one mistake for the plain lists of a module, in place of one for each line that their blocks run."""
    made_at = {mistake.source for mistake in seen.mistakes}
    for owner, lists in grouped(seen.plain_lists, lambda plain: plain.path.rpartition(".")[0]).items():
        own = [mistake for mistake in found if (mistake.kind, mistake.module) == ("unregistered", owner)]
        own = [mistake for mistake in own if mistake.source not in made_at]
        if len({mistake.source for mistake in own}) <= len(lists):
            continue
        names = listed(f"the plain {plain.kind} {plain.path}" for plain in lists)
        lacking = counted(sum(plain.params for plain in lists), "parameter")
        evidence = f"model.parameters() lacks the {lacking} in {names}, so none is trained or saved."
        one = own[0]._replace(evidence=evidence, fix="Keep the layers in an nn.ModuleList or an nn.ModuleDict.")
        found = [one if mistake is own[0] else mistake for mistake in found if mistake is own[0] or mistake not in own]
    return found


def _once_each(found: list[Mistake]) -> list[Mistake]:
    """Returns one mistake for each kind and line, however many blocks run that line."""
    mistakes = []
    for alike in grouped(found, lambda mistake: (mistake.kind, mistake.source or mistake.module)).values():
        modules = list(dict.fromkeys(mistake.module for mistake in alike))
        mistakes.append(alike[0]._replace(repeats=modules[1:]))
    return mistakes


def _computed_macs(trace: Trace) -> int:
    """Returns the MACs that a pass cannot skip, since the model's code reads what follows from them."""
    if not trace.read:
        return 0
    needed = trace.reaching_reads()
    return sum(node.macs for node in trace.nodes if not needed.isdisjoint(node.outputs))


class _Search:
    """The passes of one search, and what they have shown."""

    def __init__(self, model: OpenModel, *, only_training: bool = False, placements: Placements | None = None) -> None:
        """With `placements`, which watch its builds, the model's code is told that its tensors are on a GPU."""
        self._model = model
        self._only_training = only_training
        self._placements = placements
        self._batch: int | None = None  # where it is not the given one
        self._fills = model.fills
        self.eval = EvalPass(model.traces["forward"])  # until one of its own is recorded
        self.training = TrainingPass()
        self.notes: list[str] = []

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        """Turns a failure in this context into a note that `what` was not checked."""
        try:
            with self._model.within_memory(f"Checking {self._model.name}"):
                yield
        except Exception as error:  # the model's code, torch or a rule of ours has met what it cannot take
            reason = str(error) if isinstance(error, DlDepthError) else f"{type(error).__name__}: {error}"
            self.notes.append(f"{what} not checked. {reason.splitlines()[0]}")

    # The passes

    def record(self) -> None:
        """Builds the model, and records an eval pass and a training pass."""
        if _computed_macs(self.eval.trace) > _MOST_COMPUTED:
            self.notes.append(
                "Gradients, devices and other batch sizes were not checked for mistakes: the model reads its own "
                "values, so each pass would be computed in full. A smaller input allows it."
            )
            return
        with self._noting_failure("Gradients, devices and other batch sizes were"):
            self._model.run(self._record_build, f"Checking {self._model.name}", CPU)

    def _record_build(self, build: Build) -> None:
        self.notes = []  # this may be a second try, on another build
        if not self._only_training:
            with self._noting_failure("Devices and other batch sizes were"):
                self._record_eval(build)
        with self._noting_failure("Its gradients were"):
            self.training = record_training(self._model, build, self._batch, self._placements)
            if self.training.failure:
                raise DlDepthError(self.training.failure)

    def _record_eval(self, build: Build) -> None:
        """Records an eval pass: on several samples, and on tokens that differ, as far as the model takes those."""
        model = self._model
        given = model.traces["forward"]
        has_one_sample = bool(given.input_specs) and given.input_specs[0].shape[:1] == (1,)
        spread = spread_fills(given) | model.fills
        batches = [_BATCH, None] if has_one_sample else [None]
        fills = [spread, model.fills] if spread != model.fills else [spread]
        attempts = [(batch, fill) for batch in batches for fill in fills]
        for attempt in attempts:
            self._batch, self._fills = attempt
            try:
                self.eval = record_eval(model, build, self._inputs, self._placements)
                break
            except DlDepthError:
                if attempt is attempts[-1]:
                    raise
        if self.eval.takes_arrays:
            self.notes.append(_ARRAYS_NOTE)
        if has_one_sample and self._batch is None:
            self.notes.append(f"It does not run on a batch of {_BATCH}, so whether samples mix was not checked.")

    def _inputs(self, module: nn.Module) -> Arguments:
        arguments = self._model.make_inputs(module, self._fills)
        if self._batch and batch_of(arguments) != self._batch:
            return with_batch(arguments, self._batch)
        return arguments

    # The rules

    def trace_mistakes(self) -> list[Mistake] | None:
        """Returns what the rules find in the traces and no real run refutes, or None if every rule has failed."""
        experiments = Experiments(self._model, self.eval.trace, self._inputs)
        live = self.eval.trace.reaching()  # the values that an output depends on
        results = []
        with self._noting_failure("How samples and positions mix was"):
            results.append(self._axis_mistakes(experiments, live))
        with self._noting_failure("Dropout, losses and unused results were"):
            results.append(self._plain_mistakes(experiments, live))
        return [mistake for found in results for mistake in found] if results else None

    def _axis_mistakes(self, experiments: Experiments, live: set[int]) -> list[Mistake]:
        """Returns the scrambling reshapes, or else the first dependence that stands. The rest may follow from those."""
        flow = AxisFlow(self.eval.trace, self.eval.weak_masks)
        if scrambled := list(find_scrambling(flow, live)):
            return scrambled
        if taken := find_one_sample_taken(flow):
            return [taken]
        mixing = suspect_mixed_samples(flow, has_one_sample=self._batch is not None)
        for dependence in (mixing or suspect_unseen_mixing(flow), *suspect_future(flow)):
            if dependence and (mistake := experiments.decide(dependence)):
                return [mistake]
        if not mixing and (note := note_time_first(flow)):
            self.notes.append(note)
        return []

    def _plain_mistakes(self, experiments: Experiments, live: set[int]) -> list[Mistake]:
        trace = self.eval.trace
        found = list(plain_rules.find_dropout(trace, live))
        if switch := self.eval.back_to_training:
            earlier = list(plain_rules.find_dropout(trace._replace(nodes=trace.nodes[: switch.nodes_before]), live))
            if len(found) > len(earlier):
                found = [*earlier, plain_rules.left_eval_mode(switch.module, switch.source)]
        if found:
            found[0] = experiments.with_two_seeds(found[0])
        found += find_discarded(trace, live, self.eval.fates, self.training.trace)
        for recorded in filter(None, (trace, self.training.trace)):
            found += [*plain_rules.find_unregistered(recorded), *plain_rules.find_loss_inputs(recorded)]
        return [*found, *self.eval.mistakes]

    def device_mistakes(self) -> list[Mistake]:
        """Returns the tensors that stay on the CPU even when the model's code finds a GPU, unless torch takes them."""
        if not self.eval.left_on_cpu and not self.training.left_on_cpu:
            return []
        if line := find_default_gpu():
            self.notes.append(f"Devices were not checked, since {line} may make a GPU the default device.")
            return []
        model = self._model
        placements = Placements()
        again = _Search(placements.watch(model), only_training=self._only_training, placements=placements)
        with replaced(devices.Redirection, "card", model.card or parse_hardware("h100")):
            again.record()
        search = self if len(again.notes) > len(self.notes) else again  # told of a GPU, it may no longer run here
        found = []
        for in_training, suspects in ((False, search.eval.left_on_cpu), (True, search.training.left_on_cpu)):
            if model.loaded.script_batch:  # the script has placed its own tensors, as it placed the model
                suspects = tuple(suspect for suspect in suspects if suspect.is_made_in_pass)
            fails = self._fails_on_a_gpu(in_training) if suspects else False
            if fails:
                found += [suspect.mistake._replace(confirmed=True) for suspect in suspects]
            elif fails is None:
                found += [suspect.mistake for suspect in suspects if not suspect.is_of_unknown_origin]
        return found

    def _fails_on_a_gpu(self, in_training: bool) -> bool | None:
        """Returns whether torch refuses a pass in this mode for its devices, or None if it cannot tell."""
        model = self._model

        def try_build(build: Build) -> bool | None:
            module = model.copy_of(build.module) if model.is_borrowed else build.module
            set_mode(module, training=in_training)
            return fails_on_a_gpu(model, module, self._inputs(module))

        with suppress(Exception, NeedsRealRun), model.within_memory(model.name):
            return model.with_build(try_build)
        return None
