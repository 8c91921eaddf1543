"""Finds the cause of each shape failure by trial: an edit is offered only once the model has run with it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, cast

import torch

from dl_depth.engine.capture import containers
from dl_depth.engine.capture.batches import batch_of, with_batch
from dl_depth.engine.capture.failures import PassFailed, TooFewSamples, drop_frames
from dl_depth.engine.capture.forward import record_call
from dl_depth.engine.capture.integers import spread_fills
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.runners import NeedsRealRun
from dl_depth.engine.figures.counts import Counts
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.graph.faults import Edit, Failure, Fault, Fix, Place
from dl_depth.engine.graph.trace import Kind, Trace
from dl_depth.features.shapes.merges import MergeFinder, Problem
from dl_depth.features.shapes.repair import divisors
from dl_depth.features.shapes.repair.diagnosis import Diagnoser
from dl_depth.features.shapes.repair.editing import EditFails
from dl_depth.features.shapes.result import Shapes
from dl_depth.features.train_step.losses import LABEL_NAMES
from dl_depth.support.errors import DlDepthError

_MOST_RUNS = 200
_MOST_COMPLETIONS = 4
Edits = tuple[Edit, ...]
Batching = Callable[[containers.Arguments], containers.Arguments]


class Run(NamedTuple):
    trace: Trace
    finder: MergeFinder
    failures: list[Failure]  # less those that no edit mends
    batch: int


class Attempt(NamedTuple):
    trouble: tuple[float, ...]  # all zero if nothing is left
    reading: Fault
    fix: Fix
    mended: list[Failure]
    after: Run


class Findings(NamedTuple):
    """What is known of a model's shapes."""

    trace: Trace  # of its pass in eval mode; if that fails, as it runs once each mismatch is fixed
    shapes: Shapes
    notes: tuple[str, ...] = ()  # on what was not checked

    def with_problems(self, problems: list[Problem], stopped: str | None) -> "Findings":
        return self._replace(shapes=self.shapes._replace(ok=not problems, problems=problems, stopped=stopped))


def add_fixes(model: OpenModel, known: Findings | None, *, training: bool = False) -> Findings:
    """Returns the findings with a fix for each problem, and with `training` the problems of that mode too.

    Nothing is `known` of a pass that failed.
    """
    found = known

    def work(build: Build) -> None:
        nonlocal found
        mender, found = _Mender(model, build), known
        if known is None or known.shapes.problems:
            found = mender.in_eval_mode(known)
        if training and found:
            found = mender.in_training_mode(found)

    try:
        model.run(work, f"Checking {model.name}")
    except DlDepthError as error:
        if found is None:
            raise
        if training:
            found = found._replace(notes=(f"Training mode was not checked. {error}",))
    return cast(Findings, found)


def explain_failure(model: OpenModel, failure: PassFailed, *, training: bool = False) -> Findings:
    """Returns the mismatches that made a pass fail, with their fixes. Raises the failure if it has another cause."""
    trace = failure.trace or Recorder(torch.nn.Module(), model.sources).finish([])
    with suppress(DlDepthError), divisors.nearest_taken(model.sources):
        found = add_fixes(model.with_traces(forward=trace), None, training=training)
        if any(problem.kind == "mismatch" for problem in found.shapes.problems):
            return found
    raise failure


class _Mender:
    def __init__(self, model: OpenModel, build: Build) -> None:
        self._model, self._build, self._trace = model, build, model.traces["forward"]
        self._edits: Edits = ()
        self._given_up: set[Place] = set()
        self._training, self._fills, self._runs = False, model.fills, 0
        self._batching: Batching = lambda arguments: arguments

    def in_eval_mode(self, findings: Findings | None = None) -> Findings:
        first = self._run((), repairs=not findings)
        if findings and first.trace.failure and self._build.runner.skips:  # it has run, so skipping broke it
            raise NeedsRealRun
        problems, last = self._mend(first)
        if first.trace.failures and all(problem.kind != "mismatch" for problem in problems):
            problems[0] = problems[0]._replace(kind="mismatch")  # it runs itself, but a later operator fails by it
        findings = findings or Findings(first.trace, Shapes(False, MergeFinder(Counts(first.trace).table).merges, []))
        failed = {it.place[:2] for it in first.trace.failures}  # those ran only as they were mended
        merges = [merge for merge in findings.shapes.merges if (merge.module, merge.source) not in failed]
        findings = findings._replace(shapes=findings.shapes._replace(merges=merges))
        return findings.with_problems(problems, last.trace.failure)

    def in_training_mode(self, findings: Findings) -> Findings:
        """The first run repairs nothing, because a model may catch its own shape errors."""
        if findings.shapes.stopped:
            return findings
        # Tokens may be labels too, so they are spread over their table, unless the model cannot take that.
        self._training, self._fills = True, spread_fills(self._trace) | self._fills
        run = self._run((), repairs=False)
        if run.trace.failure and self._fills != self._model.fills:
            self._fills = self._model.fills
            run = self._run((), repairs=False)
        found, last = self._mend(self._run(()) if run.trace.failure else run)
        problems = [*findings.shapes.problems, *(it._replace(in_training=True) for it in found)]
        if last.trace.failure and not (found and not found[-1].fix["known"]):
            note = f"In training mode it was checked only up to an error. {last.trace.failure.splitlines()[0]}"
            return findings.with_problems(problems, None)._replace(notes=(note,))
        return findings.with_problems(problems, last.trace.failure)._replace(notes=tuple(self._unchecked_loss()))

    def _unchecked_loss(self) -> list[str]:
        """A guess at the labels' shape could be the only mistake, so none are made up."""
        accepted, inputs = self._model.parameters_of(self._build.module), self._trace.input_specs
        given = {item.name for item in inputs} | set(accepted[: sum(not item.name for item in inputs)])
        missing = [name for name in accepted if name in LABEL_NAMES and name not in given]
        return [f"To check its loss too, give it labels, as in -i {name}=SHAPE:int64." for name in missing[:1]]

    def _mend(self, run: Run) -> tuple[list[Problem], Run]:
        problems = []
        while run.failures:
            failure, *repeats = alike = _alike(run)
            attempts = []
            for attempt in self._attempts(run, alike):
                attempts.append(attempt)
                if not any(attempt.trouble):
                    break
            if attempts:
                _, reading, fix, (_, *repeats), after = min(attempts, key=lambda attempt: attempt.trouble)
                self._edits += fix.edits
            else:
                reading = next((it for it in failure.readings if not it.fix.edits), failure.readings[0])
                self._given_up.update(it.place for it in alike)
                fix = reading.fix.as_advice()
                after = run._replace(failures=[it for it in run.failures if it.place not in self._given_up])
                if reading.is_guess:  # the pass went on by a wrong guess, so what followed means nothing
                    after = run._replace(trace=run.trace._replace(failure=reading.message), failures=[])
            others = dict.fromkeys((_twin(it, reading) or it).module for it in repeats)
            problem = run.finder.problem(failure, reading, fix)
            problems.append(problem._replace(repeats=[module for module in others if module != reading.module]))
            run = after
        return problems, run

    def _attempts(self, run: Run, alike: list[Failure]) -> Iterator[Attempt]:
        tried: set[Edits] = {()}
        for reading in alike[0].readings:
            if reading.fix.edits not in tried and self._runs < _MOST_RUNS:
                tried.add(reading.fix.edits)
                with suppress(EditFails):
                    if attempt := self._attempt(run, reading, *_for_all(reading, alike)):
                        yield attempt

    def _attempt(self, before: Run, reading: Fault, fix: Fix, mended: list[Failure]) -> Attempt | None:
        """None unless the model gets past these failures, and those that the edits cause, at both batch sizes."""
        places, messages = {it.place for it in mended}, set(map(_message, mended))
        # A cause takes one edit to mend. Its symptoms may take several.
        patches = len({_role(before.trace, (_twin(it, reading) or reading).module) for it in mended}) - 1
        earlier = {it.place for it in before.failures}

        def is_ours(it: Failure) -> bool:
            is_new = it.place not in earlier and it.kind == "mismatch" and not before.trace.failure
            follows_norm = any(place in places and kind is Kind.NORM for place, kind in _feeding(after, it))
            return is_new or follows_norm or it.place in places or bool(_completion(it))

        for _ in range(_MOST_COMPLETIONS):
            after = self._run(fix.edits)
            if not (rest := list(filter(is_ours, after.failures))):
                break
            rest = _alike(after._replace(failures=rest))
            first = _completion(rest[0]) or next((it for it in rest[0].readings if it.fix.edits), None)
            if not first or _message(rest[0]) in messages or rest[0].kind == "batch":
                return None
            patches += not first.completes
            fix = fix.then(_for_all(first, rest)[0])
            places.update(it.place for it in rest)
        if rest or (after.trace.failure and len(after.trace.nodes) <= mended[0].node):
            return None
        if reading.is_guess and any(place in places for it in after.failures for place, _ in _feeding(after, it)):
            return None
        known = {it.place for it in after.failures}
        extra, other = set[Place](), after
        for number, batching in enumerate(_other_batches(after)):
            run = self._run(fix.edits, batching)
            if not (new := {it.place for it in run.failures} - known) or not number:
                extra, other = new, run
            if not new:
                break
        if extra & places:
            return None
        stop = 1 / (len(after.trace.calls) + 1) if after.trace.failure else 0
        trouble = (stop, any(it.kind == "batch" for it in after.failures), len(known) + len(extra), patches)
        batches = dict.fromkeys([after.batch] if extra else [after.batch, other.batch])
        return Attempt(trouble, reading, fix._replace(batches=tuple(batches)), mended, after)

    def _run(self, edits: Edits, batching: Batching | None = None, *, repairs: bool = True) -> Run:
        model, (module, runner) = self._model, self._build
        self._runs += 1
        needs_two_samples = False

        def inputs() -> containers.Arguments:
            given = self._batching(model.make_inputs(module, self._fills))
            return batching(given) if batching else given

        with model.prepared(self._build, inputs, training=self._training, again=True) as arguments:
            batch = batch_of(arguments) or 1
            run = Diagnoser(runner, module, model.sources, self._edits + edits, repairs=repairs)
            try:
                trace = record_call(model, run.model, arguments, run, run.recording)[0]
            except PassFailed as failure:
                run.note_failure(failure.__cause__)
                trace = cast(Trace, failure.trace)
                needs_two_samples = isinstance(failure, TooFewSamples)
                drop_frames(failure)
        if needs_two_samples and batch == 1 and not batching:
            self._batching = lambda arguments: with_batch(arguments, 2)
            return self._run(edits, self._batching, repairs=repairs)
        trace = trace._replace(failures=tuple(run.failures))
        finder = MergeFinder(LayerTable(Topology(trace)), run.site())
        return Run(trace, finder, [it for it in finder.failures if it.place not in self._given_up], batch)


def _other_batches(run: Run) -> Iterator[Batching]:
    """One more sample. An input with one or three axes may instead have no axis for the batch."""
    rank = next((len(item.shape) for item in run.trace.input_specs), 0)
    if rank:
        yield lambda arguments: with_batch(arguments, run.batch + 1)
    if rank in (1, 3):
        yield lambda arguments: containers.with_tensors(arguments, lambda it: torch.stack([it, it]))


def _feeding(run: Run, failure: Failure) -> Iterator[tuple[Place, Kind]]:
    """The operators that gave its operands their shapes."""
    for index, node, _ in filter(None, map(run.finder.site.shaper, failure.readings[0].operands)):
        yield run.finder.site.at(index).failure([]).place, node.kind


def _message(failure: Failure) -> tuple[object, ...]:
    return failure.place, failure.readings[0].message


def _completion(failure: Failure) -> Fault | None:
    return next((reading for reading in failure.readings if reading.completes), None)


def _twin(failure: Failure, reading: Fault) -> Fault | None:
    """The same reading of another failure, whatever its sizes."""
    words = [re.sub("[0-9]+", "", it.fix.advice) for it in (reading, *failure.readings)]
    return failure.readings[words.index(words[0], 1) - 1] if words[0] in words[1:] else None


def _for_all(reading: Fault, alike: list[Failure]) -> tuple[Fix, list[Failure]]:
    """A reading of the first failure with its twins' edits, and the failures that those are for."""
    twins = [(alike[0], reading), *((it, twin) for it in alike[1:] if (twin := _twin(it, reading)))]
    edits = dict.fromkeys(edit for _, twin in twins for edit in twin.fix.edits)
    return reading.fix._replace(edits=tuple(edits)), [failure for failure, _ in twins]


def _role(trace: Trace, module: str) -> tuple[str, ...]:
    """What the repeats of a block have in common: their class, and for a layer of torch its place in the block."""
    parent, _, name = module.rpartition(".")
    kind = trace.module_types.get(module, "")
    return (kind, trace.module_types.get(parent, ""), name) if hasattr(torch.nn, kind) else (kind,)


def _alike(run: Run) -> list[Failure]:
    """The first failure, and those from the same mistake: its line fails wherever it runs, or in the same words."""
    (first, *others), trace = run.failures, run.trace
    role, message = _role(trace, first.module), first.readings[0].message
    others = [it for it in others if (*it.place[1:], it.kind) == (*first.place[1:], first.kind)]
    running = {trace.calls[node.call].module for node in trace.nodes if node.source == first.source}
    peers = {module for module in running - {first.module} if _role(trace, module) == role}
    peers = peers if peers <= {it.module for it in others} else set()
    same_words = (it for it in others if it.readings[0].message == message and _role(trace, it.module)[0] == role[0])
    modules = peers | {it.module for it in same_words}
    return [first, *(it for it in others if it.module in modules)]
