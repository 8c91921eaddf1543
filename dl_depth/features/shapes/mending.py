"""Finds the cause of each shape failure by trial: an edit is offered only once the model has run with it.

A failure has several possible explanations, each with its edits. The model is run with the edits of each in turn, and
the explanation that leaves the least wrong is kept. Its edits stay in place while the next failure is mended.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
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
from dl_depth.features.shapes import alternatives, doubts
from dl_depth.features.shapes.earlier_causes import with_earlier_cause
from dl_depth.features.shapes.explaining.regrouping import packs_samples
from dl_depth.features.shapes.explaining.size_edits import only_changes_sizes
from dl_depth.features.shapes.merges import MergeFinder, Problem, as_one
from dl_depth.features.shapes.origins import advice_on_missing_axis, advice_on_swapped_input, with_origin
from dl_depth.features.shapes.repair import divisors
from dl_depth.features.shapes.repair.diagnosis import Diagnoser
from dl_depth.features.shapes.repair.editing import EditFails
from dl_depth.features.shapes.repeats import (
    counterpart,
    first_mistake,
    fix_for_all,
    replaces_same_layer,
    role_of,
    superseding,
)
from dl_depth.features.shapes.result import Shapes
from dl_depth.features.shapes.trial_runs import Batching, TrialRun
from dl_depth.features.shapes.upstream import advice_on_shared_width
from dl_depth.features.train_step.losses import LABEL_NAMES
from dl_depth.support.errors import DlDepthError, listed

_MOST_RUNS = 200
_MOST_RUNS_TO_COMPLETE_A_FIX = 4
_MAY_BE_MEANT = Fix("It runs and may be meant, so it gets no fix. You can allow it.")
_ON_A_GUESS = Fix("The input was only guessed, and may be the cause. Give the real one with -i.")
_IN_THE_SOURCE = Fix("A file gets no fix. Run shapecheck on the model that was exported, or allow this.")
_ONLY_SHAPES = "Only the shapes of this one pass were checked. Training and other mistakes need the model's code."
Edits = tuple[Edit, ...]


class Findings(NamedTuple):
    """What is known of a model's shapes."""

    trace: Trace  # of its pass in eval mode; if that fails, as it runs once each mismatch is fixed
    shapes: Shapes
    notes: tuple[str, ...] = ()  # on what was not checked

    def with_problems(self, problems: list[Problem], stopped: str | None) -> "Findings":
        return self._replace(shapes=self.shapes._replace(ok=not problems, problems=problems, stopped=stopped))

    def with_allowed(self, problems: list[Problem]) -> "Findings":
        """Returns the findings with those of these allowed problems that they lack."""
        known = {(problem.module, problem.source) for problem in self.shapes.allowed}
        new = [problem for problem in problems if (problem.module, problem.source) not in known]
        return self._replace(shapes=self.shapes._replace(allowed=[*self.shapes.allowed, *new]))


class _CompletedFix(NamedTuple):
    """A fix, together with the further edits that it turned out to need."""

    fix: Fix
    run: TrialRun  # with all of those edits
    places: set[Place]  # of the failures that it mends, those that its first edits caused included
    further_patches: int  # the further edits that are more than the rest of an earlier one


class _Trouble(NamedTuple):
    """What is still wrong after a fix, the gravest first. Less is better, and all zeros is perfect."""

    early_stop: float  # the larger, the earlier the pass stopped
    changes_batch: bool
    failing_places: int
    changes_result: bool  # cropping, padding and resizing come last
    patches: int  # beyond the first: a cause takes one edit to mend, and its symptoms may take several


class _Attempt(NamedTuple):
    """An explanation whose edits got the model past its failures."""

    trouble: _Trouble
    fault: Fault
    fix: Fix
    mended: list[Failure]
    run: TrialRun  # with the fix


class _Step(NamedTuple):
    """A fix that was chosen, and what stood before it, in case the next failure speaks against it."""

    run: TrialRun
    attempt: _Attempt
    edits: Edits
    problems: tuple[Problem, ...]


def add_fixes(model: OpenModel, known: Findings | None, *, training: bool = False) -> Findings:
    """Returns the findings with a fix for each problem, and with `training` the problems of that mode too.

    Nothing is `known` of a pass that failed.
    """
    if known and model.loaded.is_export:  # it has no code to edit, and no training mode
        problems = [problem._replace(fix=_IN_THE_SOURCE.to_dict()) for problem in known.shapes.problems]
        return known.with_problems(problems, known.shapes.stopped)._replace(notes=(*model.loaded.notes, _ONLY_SHAPES))
    if known and known.shapes.problems and model.guessed_inputs:  # a fix would bend the model to our own guess
        problems = [problem._replace(fix=_ON_A_GUESS.to_dict()) for problem in known.shapes.problems]
        return known.with_problems(problems, known.shapes.stopped)
    found = known

    def work(build: Build) -> None:
        nonlocal found
        found = known  # this may be a second try, on another build
        mender = _Mender(model, build)
        if known is None or known.shapes.problems:
            found = mender.mend_eval_mode(known)
        if training and found:
            found = mender.mend_training_mode(found)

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
    if model.loaded.is_export:
        raise failure
    if following := model.history.following_inputs:  # a fix would bend the model to shapes that were only guessed
        advice = f"The shape of {listed(following)} was not given, and may not suit -i. Give it with -i too."
        shown = str(failure).partition(" dldepth shapecheck")[0]  # which would only say this again
        raise DlDepthError(f"{shown}\n{advice} If it suits, that lets shapecheck find the cause.") from failure
    trace = failure.trace or Recorder(torch.nn.Module(), model.sources).finish([])
    if failure.fills:
        model.history.fills = failure.fills
    with suppress(DlDepthError), divisors.lenient_constructors(model.sources):
        found = add_fixes(model.with_traces(forward=trace), None, training=training)
        if any(problem.kind == "mismatch" for problem in found.shapes.problems):
            return found
    raise failure


class _Mender:
    """Mends one build of a model, a mistake at a time, and keeps the edits that it has chosen."""

    def __init__(self, model: OpenModel, build: Build) -> None:
        self._model = model
        self._build = build
        self._trace = model.traces["forward"]
        self._edits: Edits = ()
        self._given_up: set[Place] = set()
        self._run_count = 0
        # How the model is run.
        self._training = False
        self._fills = model.fills
        self._needs_two_samples = False

    def mend_eval_mode(self, known: Findings | None) -> Findings:
        """Returns the findings of eval mode, with fixes. Nothing is `known` if the plain pass failed."""
        first = self._run((), repairs=known is None)
        if known and first.trace.failure and self._build.runner.skips:  # it has run, so skipping broke it
            raise NeedsRealRun
        problems, last = self._mend_all(first)
        if first.trace.failures and all(problem.kind != "mismatch" for problem in problems):
            problems[0] = problems[0]._replace(kind="mismatch")  # it runs itself, but a later operator fails by it
        if problems and problems[-1].fix["known"] and last.is_clean and (warning := doubts.warn_of_mistake(last)):
            problems[-1] = problems[-1]._replace(fix=problems[-1].fix | {"warning": warning})

        findings = known
        if findings is None:
            all_merges = MergeFinder(Counts(first.trace).table).merges
            findings = Findings(first.trace, Shapes(False, all_merges, []))
        # A merge that failed ran only as it was mended.
        failed_lines = {(failure.module, failure.source) for failure in first.trace.failures}
        merges = [merge for merge in findings.shapes.merges if (merge.module, merge.source) not in failed_lines]
        findings = findings._replace(shapes=findings.shapes._replace(merges=merges, allowed=last.finder.allowed))
        return findings.with_problems(problems, last.trace.failure)

    def mend_training_mode(self, findings: Findings) -> Findings:
        """Returns the findings together with the problems that only training mode has."""
        if findings.shapes.stopped:
            return findings
        found, last = self._mend_all(self._start_training())
        findings = findings.with_allowed(last.finder.allowed)
        problems = [*findings.shapes.problems, *(problem._replace(in_training=True) for problem in found)]
        error = last.trace.failure
        error_is_last_problem = bool(found) and not found[-1].fix["known"]
        if error and not error_is_last_problem:
            note = f"In training mode it was checked only up to an error. {error.splitlines()[0]}"
            return findings.with_problems(problems, None)._replace(notes=(note,))
        return findings.with_problems(problems, error)._replace(notes=self._notes_on_missing_labels())

    def _start_training(self) -> TrialRun:
        """Switches to training mode, and returns the first run in it.

        Repairs are made only once a run without them has failed, because a model may catch its own shape errors.
        """
        self._training = True
        # Tokens may be labels too, so they are spread over their table, unless the model cannot take that.
        self._fills = spread_fills(self._trace) | self._fills
        run = self._run((), repairs=False)
        if run.trace.failure and self._fills != self._model.fills:
            self._fills = self._model.fills
            run = self._run((), repairs=False)
        if run.trace.failure:
            return self._run(())
        return run

    def _notes_on_missing_labels(self) -> tuple[str, ...]:
        """Returns a note if the model takes labels and was given none.

        A guess at the labels' shape could be the only mistake, so none are made up.
        """
        parameters = self._model.parameters_of(self._build.module)
        inputs = self._trace.input_specs
        positional_count = sum(not spec.name for spec in inputs)
        given = {spec.name for spec in inputs} | set(parameters[:positional_count])
        for name in parameters:
            if name in LABEL_NAMES and name not in given:
                return (f"To check its loss too, give it labels, as in -i {name}=SHAPE:int64.",)
        return ()

    # Choosing among the explanations

    def _mend_all(self, run: TrialRun) -> tuple[list[Problem], TrialRun]:
        """Returns a problem for each mistake that shows in a run, and the run with all of their fixes."""
        problems: list[Problem] = []
        rounding: Fix | None = None  # the fix of the last problem, if an odd size of input caused that
        last_fix: Fix | None = None  # of the last problem, if it has one
        step: _Step | None = None
        while run.failures:
            failures = first_mistake(run.trace, run.failures)
            if self._run_count < _MOST_RUNS:
                failures[0] = with_origin(run, failures[0], partial(self._run, ()))
            failures[0] = with_earlier_cause(run.finder.site, failures[0])
            best = self._best_attempt(run, failures)
            doubt = self._doubt(run, failures, best)
            if step and _has_only_moved_the_failure(step.attempt, failures[0], None if doubt else best):
                self._edits = step.edits
                advice = doubts.advice_on_a_moved_failure(step.run.finder.site, step.attempt.mended[0], failures[0])
                return _withheld(step.problems, step.run, step.attempt.mended, advice)
            if doubt:
                return _withheld(problems, run, best.mended if best else failures, doubt)
            step = None
            previous_fix, last_fix = last_fix, None
            if failures[0].may_be_meant:
                problem, run = self._leave_alone(run, failures, best)
            elif best:
                step = _Step(run, best, self._edits, tuple(problems))
                self._edits += best.fix.edits
                # Whichever is meant, this layer then gives the same, so the check goes on.
                shared = advice_on_shared_width(run.finder.site, failures[0], best.fix, best.run, self._build.module)
                problem = _problem(run, best.mended, best.fault, shared or best.fix)
                run = best.run
                last_fix = best.fix
                if shared:
                    last_fix = None
                elif previous_fix and _is_repeat(problems[-1], previous_fix, problem, best.fix):
                    last_fix = previous_fix._replace(
                        edits=previous_fix.edits + best.fix.edits, batches=best.fix.batches
                    )
                    problem = as_one([problems.pop(), problem], last_fix.to_dict())
                elif previous_fix and (merged := superseding(previous_fix, best.fix)):
                    last_fix = merged
                    problem = problems.pop()._replace(fix=merged.to_dict())
            else:
                problem, run = self._give_up(run, failures)

            if best is None or not best.fix.undoes_rounding:
                rounding = None
            elif rounding is None:
                rounding = best.fix
            else:  # the same odd size shows at each level of a U-Net
                rounding = rounding.then(best.fix)._replace(batches=best.fix.batches)
                problem = as_one([problems.pop(), problem], rounding.to_dict())
            problems.append(problem)
        return problems, run

    def _doubt(self, run: TrialRun, failures: list[Failure], best: _Attempt | None) -> Fix | None:
        """Returns advice in place of the best fix, if something else is as likely to be the cause."""
        failure = failures[0]
        if failure.kind != "mismatch" or self._run_count >= _MOST_RUNS:
            return None
        is_first = not self._edits and not self._given_up and not self._training
        is_explained = any(fault.fix.suspects_axes for fault in failure.explanations)
        may_hide_a_swap = is_first and not is_explained and (best is None or only_changes_sizes(best.fix))
        if may_hide_a_swap and (advice := advice_on_swapped_input(run, partial(self._run, ()))):
            return Fix(advice, suspects_axes=True)
        if best is None:
            advice = advice_on_missing_axis(run, failure, partial(self._run, ())) if is_first else None
            return Fix(advice, suspects_axes=True) if advice else None
        if best.trouble.patches and (outvoted := doubts.advice_on_outvoted_term(run.finder.site, best.fault, best.fix)):
            return outvoted
        doubt = doubts.doubt_of(run, failure, best.fix, best.run, self._build.module)
        return doubt or self._rivalry(run, failures, best) or self._alternatives(run, failures, best)

    def _alternatives(self, run: TrialRun, failures: list[Failure], best: _Attempt) -> Fix | None:
        """Returns advice if an edit elsewhere does as well as the best fix, and gives another model."""
        cures = [alternatives.Cure(best.fix, best.run)]
        for fault in alternatives.other_causes(run.finder.site, failures[0], best.fault):
            with suppress(EditFails):
                rival = self._attempt(run, fault, failures)
                if rival is None or rival.trouble > best.trouble:
                    continue
                cure = alternatives.Cure(rival.fix, rival.run)
                if alternatives.give_other_models(cures[0], cure):
                    cures.append(cure)
        return alternatives.as_alternatives(cures) if len(cures) > 1 else None

    def _rivalry(self, run: TrialRun, failures: list[Failure], best: _Attempt) -> Fix | None:
        """Returns advice if the best fix moves one operand's axes, and moving another's does as well."""
        site = run.finder.site
        for fault in doubts.rivals_of(site, failures[0], best.fault):
            with suppress(EditFails):
                rival = self._attempt(run, fault, failures)
                if rival is None or rival.trouble > best.trouble:
                    continue
                # A rule names both operands, so only the outputs show that the rival is another edit.
                if best.fault.is_guess or _sample_shapes(rival.run.trace) != _sample_shapes(best.run.trace):
                    return doubts.advice_on_rivals(site, best.fault, fault)
        return None

    def _leave_alone(self, run: TrialRun, failures: list[Failure], best: _Attempt | None) -> tuple[Problem, TrialRun]:
        """Returns a problem without a fix for code that may be meant, and the run without its failures.

        The `best` attempt at a fix is not kept. It only shows where the cause lies, and what else follows from it.
        """
        fault = failures[0].explanations[-1 if failures[0].kind == "batch" else 0]
        if best:
            fault, failures = best.fault, best.mended
            cured = run.failing_places - best.run.failing_places
            self._given_up.update(
                failure.place for failure in run.failures if failure.kind != "mismatch" and failure.place in cured
            )
        self._given_up.update(failure.place for failure in failures)
        problem = _problem(run, failures, fault, _MAY_BE_MEANT)._replace(depends_on_size=False)
        return problem, run._replace(failures=self._not_given_up(run.failures))

    def _give_up(self, run: TrialRun, failures: list[Failure]) -> tuple[Problem, TrialRun]:
        """Returns the problem of a mistake that no edit mends, and the run without its failures."""
        faults = failures[0].explanations
        resizings = [fault for fault in faults if fault.fix.changes_result and fault.fix.edits]
        fault = next((fault for fault in faults if not fault.fix.edits), (resizings or faults)[0])
        alike = [later for later in run.failures if later not in failures and _is_alike(later, failures[0])]
        failures = [*failures, *alike]
        problem = _problem(run, failures, fault, fault.fix.as_advice())
        self._given_up.update(failure.place for failure in failures)
        if fault.is_guess or resizings:  # the pass went on by a wrong guess, so what followed means nothing
            return problem, run._replace(trace=run.trace._replace(failure=fault.message), failures=[])
        return problem, run._replace(failures=self._not_given_up(run.failures))

    def _not_given_up(self, failures: list[Failure]) -> list[Failure]:
        return [failure for failure in failures if failure.place not in self._given_up]

    def _best_attempt(self, run: TrialRun, failures: list[Failure]) -> _Attempt | None:
        """Tries the explanations of one mistake, and returns the one that leaves the least trouble, if any works."""
        best = None
        tried: set[Edits] = {()}
        for fault in failures[0].explanations:
            if fault.fix.edits in tried or self._run_count >= _MOST_RUNS:
                continue
            tried.add(fault.fix.edits)
            try:
                attempt = self._attempt(run, fault, failures)
            except EditFails:
                continue
            if attempt is None:
                continue
            if not any(attempt.trouble):
                return attempt
            if best is None or attempt.trouble < best.trouble:
                best = attempt
        return best

    # Trying one explanation

    def _attempt(self, before: TrialRun, fault: Fault, failures: list[Failure]) -> _Attempt | None:
        """Tries one explanation of a mistake.

        Returns None unless the model then gets past its failures, and those that the edits cause, at both batch sizes.
        """
        fix, mended = fix_for_all(fault, failures)
        completed = self._complete(before, fix, mended)
        if completed is None:
            return None
        after = completed.run
        if after.trace.failure and len(after.trace.nodes) <= mended[0].node:  # it stops no later than before
            return None
        resizes = completed.fix.changes_result and not completed.fix.undoes_rounding
        if resizes and (after.trace.failure or _only_moves_the_failure(completed)):
            return None  # nothing shows that the resized map is what the later layers want
        if fault.is_guess and _only_moves_the_failure(completed):
            return None
        if mended[0].kind == "batch" and _changes_samples_out(before, after):
            return None
        axis = after.batch_axis
        other_batch, new_places = self._try_other_batch(completed, axis)
        if new_places & completed.places:
            return None

        edited_roles = {role_of(before.trace, (counterpart(fault, failure) or fault).module) for failure in mended}
        left = [failure for failure in after.failures if not _was_meant_before(failure, before, after, mended[0])]
        trouble = _Trouble(
            early_stop=1 / (len(after.trace.calls) + 1) if after.trace.failure else 0,
            changes_batch=any(failure.kind == "batch" for failure in left),
            failing_places=len({failure.place for failure in left}) + len(new_places),
            changes_result=completed.fix.changes_result and mended[0].kind == "mismatch",
            patches=len(edited_roles) - 1 + completed.further_patches,
        )
        batches = [after.batch_along(axis)]
        if not new_places and other_batch != batches[0]:
            batches.append(other_batch)
        return _Attempt(trouble, fault, completed.fix._replace(batches=tuple(batches)), mended, after)

    def _complete(self, before: TrialRun, fix: Fix, mended: list[Failure]) -> _CompletedFix | None:
        """Runs a fix, and adds edits for the failures that follow from it. Returns None if they do not end."""
        places = {failure.place for failure in mended}
        symptoms = {_symptom(failure) for failure in mended}
        further_patches = 0
        for _ in range(_MOST_RUNS_TO_COMPLETE_A_FIX):
            after = self._run(fix.edits)
            consequences = _consequences(before, after, places)
            if not consequences:
                return _CompletedFix(fix, after, places, further_patches)
            failures = first_mistake(after.trace, consequences)
            fault = _next_step(failures[0])
            if fault is None or _symptom(failures[0]) in symptoms or failures[0].kind == "batch":
                return None
            if not fault.completes:
                if fault.fix.layer and not fix.layer and not fix.changes_result:
                    return None  # the later layers were not built for what this edit gives them
                if fault.is_guess and only_changes_sizes(fault.fix):
                    return None  # it would cut away what the first edit has broken
                further_patches += 1
            further_fix, _ = fix_for_all(fault, failures)
            fix = fix.then(further_fix)
            places.update(failure.place for failure in failures)
        return None

    def _try_other_batch(self, completed: _CompletedFix, axis: int) -> tuple[int, set[Place]]:
        """Runs a fix at another batch size. Returns that size, and the places that fail only there.

        If there are two ways to make that batch and both fail, the first one counts.
        """
        outcomes = []
        for batching in _other_batches(completed.run, axis):
            run = self._run(completed.fix.edits, batching)
            new_places = run.failing_places - completed.run.failing_places
            if not new_places:
                return run.batch_along(axis), new_places
            outcomes.append((run.batch_along(axis), new_places))
        if outcomes:
            return outcomes[0]
        return completed.run.batch_along(axis), set()

    def _run(self, edits: Edits, batching: Batching | None = None, *, repairs: bool = True) -> TrialRun:
        """Runs the model once, with these edits after those that are already chosen."""
        model = self._model
        module, runner = self._build
        self._run_count += 1

        def make_inputs() -> containers.Arguments:
            arguments = model.make_inputs(module, self._fills)
            if self._needs_two_samples:
                arguments = with_batch(arguments, 2)
            return batching(arguments) if batching else arguments

        has_too_few_samples = False
        with model.prepared(self._build, make_inputs, training=self._training, again=True) as arguments:
            batch = batch_of(arguments) or 1
            diagnoser = Diagnoser(runner, module, model.sources, self._edits + edits, repairs=repairs)
            try:
                trace = record_call(model, diagnoser.model, arguments, diagnoser, diagnoser.recording)[0]
            except PassFailed as failure:
                diagnoser.note_final_error(failure.__cause__)
                trace = cast(Trace, failure.trace)
                has_too_few_samples = isinstance(failure, TooFewSamples)
                drop_frames(failure)
        if has_too_few_samples and batch == 1 and not batching:
            # A norm in training needs two samples. The retry has a `batching`, so it is not retried in its turn.
            self._needs_two_samples = True
            return self._run(edits, lambda arguments: with_batch(arguments, 2), repairs=repairs)
        trace = trace._replace(failures=tuple(diagnoser.failures))
        finder = MergeFinder(LayerTable(Topology(trace)), diagnoser.site())
        return TrialRun(trace, finder, self._not_given_up(finder.failures), batch)


def _problem(run: TrialRun, failures: list[Failure], fault: Fault, fix: Fix) -> Problem:
    """Returns the one problem of a mistake that shows as these failures, and has this explanation."""
    first, *repeats = failures
    modules = dict.fromkeys((counterpart(fault, failure) or failure).module for failure in repeats)
    problem = run.finder.problem(first, fault, fix)
    return problem._replace(repeats=[module for module in modules if module != fault.module])


def _withheld(
    earlier: Sequence[Problem], run: TrialRun, failures: list[Failure], advice: Fix
) -> tuple[list[Problem], TrialRun]:
    """Returns the problems up to a failure that gets only advice, and the run as one that stopped there.

    Whatever followed would rest on the edit that is withheld.
    """
    failure = failures[0]
    here = (fault for fault in failure.explanations if (fault.module, fault.source) == failure.place[:2])
    fault = next(here, failure.explanations[0])
    if advice.alternatives:  # the message of an earlier cause has the sizes at both places
        edits = {edit for alternative in advice.alternatives for edit in alternative.edits}
        fault = next((found for found in failure.explanations if edits.intersection(found.fix.edits)), fault)
    problem = _problem(run, failures, fault, advice)
    if advice.suspects_axes and not advice.alternatives:  # a size that works would only make two axes equal
        problem = problem._replace(depends_on_size=False)
    stopped = run._replace(trace=run.trace._replace(failure=fault.message), failures=[])
    return [*earlier, problem], stopped


def _has_only_moved_the_failure(attempt: _Attempt, failure: Failure, best: _Attempt | None) -> bool:
    """Whether an attempt's result goes straight into the next failure, and rules do not explain both of them."""
    if failure.kind != "mismatch" or attempt.mended[0].kind != "mismatch" or attempt.fix.undoes_rounding:
        return False
    if best and not attempt.fault.is_guess:
        values = attempt.run.trace.values
        turns_a_weight = best.fix.moves_axes and all(values[operand].is_weight for operand in best.fault.operands)
        if not best.fault.is_guess or turns_a_weight:  # which no earlier edit can have made wrong
            return False
    return doubts.reaches(attempt.run, attempt.fix, failure)


def _is_repeat(earlier: Problem, earlier_fix: Fix, problem: Problem, fix: Fix) -> bool:
    """Whether a problem is the earlier one again, on the same line of another block of the same class."""
    if (earlier.kind, earlier.source, earlier.module_type) != (problem.kind, problem.source, problem.module_type):
        return False
    return replaces_same_layer(earlier_fix, earlier.module, fix, problem.module)


def _is_alike(failure: Failure, first: Failure) -> bool:
    """Whether a failure is in the same call of the source as the first, and on an operand of the same shape."""
    if not first.function or (failure.source, failure.function) != (first.source, first.function):
        return False
    return not set(failure.explanations[0].shapes).isdisjoint(first.explanations[0].shapes)


def _consequences(before: TrialRun, after: TrialRun, places: set[Place]) -> list[Failure]:
    """Returns the failures after a fix of these places that belong to the same mistake, or that the fix caused."""
    earlier_places = before.failing_places
    consequences = []
    for failure in after.failures:
        # If the earlier pass stopped, a failure that it did not have may be one that it never reached.
        is_new = failure.place not in earlier_places and failure.kind == "mismatch" and not before.trace.failure
        follows_mended_norm = any(place in places and kind is Kind.NORM for place, kind in after.shapers(failure))
        completes_fix = any(fault.completes for fault in failure.explanations)
        if is_new or follows_mended_norm or completes_fix or failure.place in places:
            consequences.append(failure)
    return consequences


def _was_meant_before(failure: Failure, before: TrialRun, after: TrialRun, mended: Failure) -> bool:
    """Whether a failure after a fix is a reshape that may be meant, and did the same on the way to the mended one."""
    if not failure.may_be_meant or failure.kind != "batch" or failure.node >= mended.node:
        return False
    old, new = before.finder.site, after.finder.site
    old_node, new_node = old.nodes[failure.node], new.nodes[failure.node]
    return old.is_reshape(old_node) and old.result_shape(old_node) == new.result_shape(new_node)


def _sample_shapes(trace: Trace) -> list[tuple[int, ...]]:
    return [trace.values[value].shape[1:] for value in trace.outputs]


def _changes_samples_out(before: TrialRun, after: TrialRun) -> bool:
    """Whether a model that ran to its end now gives another shape for each sample, such as more classes."""
    old, new = _sample_shapes(before.trace), _sample_shapes(after.trace)
    return list(map(len, old)) == list(map(len, new)) and old != new


def _next_step(failure: Failure) -> Fault | None:
    """Returns the explanation that is the rest of an edit already made, or else the likeliest that has edits."""
    for fault in failure.explanations:
        if fault.completes:
            return fault
    return next((fault for fault in failure.explanations if fault.fix.edits), None)


def _only_moves_the_failure(completed: _CompletedFix) -> bool:
    """Whether something now fails on the shape that a mended place gives."""
    run = completed.run
    return any(place in completed.places for failure in run.failures for place, _ in run.shapers(failure))


def _symptom(failure: Failure) -> tuple[Place, str]:
    """Returns where a failure shows and in what words, by which it is known again in another run."""
    return failure.place, failure.explanations[0].message


def _other_batches(run: TrialRun, axis: int) -> Iterator[Batching]:
    """Yields the ways to make a larger batch than the run's, which is on this axis of the inputs.

    The first is one more sample. An input with one or three axes may instead have no axis for the batch, and a
    model that packs several samples into one may need twice the batch.
    """
    inputs = run.trace.input_specs
    rank = len(inputs[0].shape) if inputs else 0
    if rank:
        yield lambda arguments: with_batch(arguments, run.batch_along(axis) + 1, axis)
    if rank and packs_samples(run.finder.site, run.batch):
        yield lambda arguments: with_batch(arguments, 2 * run.batch)
    if rank in (1, 3):
        yield lambda arguments: containers.with_tensors(arguments, lambda tensor: torch.stack([tensor, tensor]))
