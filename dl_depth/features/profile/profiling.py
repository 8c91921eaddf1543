"""Runs a plan to make its report.

torch is imported only once a model has to run, and each pass only if it is wanted.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dl_depth.engine.figures.experts import find_routing
from dl_depth.engine.graph.shapes import Input
from dl_depth.engine.loaders.guessing.request import GuessWanted
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.features.mistakes.plain_rules import quick_suspicions
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.reporting import build_report, with_estimates
from dl_depth.features.profile.script_recipe import describe_carried_state, describe_outside_loss, describe_unseen_work
from dl_depth.features.profile.training_results import TrainingResults
from dl_depth.features.shapes.allowing import is_allowed
from dl_depth.features.train_step.result import BatchFit, StepSettings
from dl_depth.features.train_step.whole_run import whole_run
from dl_depth.output.stored import parse_stored
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.files import read_json
from dl_depth.support.interpreter import collector_paused, release_free_memory
from dl_depth.support.progress import ONE_AT_A_TIME

if TYPE_CHECKING:
    from dl_depth.engine.capture.failures import PassFailed
    from dl_depth.engine.capture.open_model import OpenModel

_WORTH_RELEASING = 2**30  # bytes of tensors in its passes
_USUAL_SIZES = (64, 256, 224, 16, 1)  # of sequences and images


def examine(plan: Plan) -> Report:
    """Runs all that a plan asks for, or reads its saved report. A model whose shapes do not fit gets a report too."""
    if plan.is_saved:
        _refuse_to_run_saved(plan)
        return saved_reports(plan)[0]
    with opened(plan) as model:
        largest_fit = None
        if plan.symbol:
            model, largest_fit = _settle_symbol(model, plan)
        report = _full_report(model, plan, largest_fit)
        if report.mistakes is None and not report.mismatches:
            report = report._replace(suspected=_suspected_kinds(model, plan))
    return report._replace(checkpoint=checkpoint_of(plan))


def _full_report(model: "OpenModel", plan: Plan, found: BatchFit | None) -> Report:
    """Returns the report with all of the plan's passes. If our own input is too small to train on, it guesses two."""
    from dl_depth.engine.capture.failures import TooFewSamples

    try:
        return with_passes(forward_report(model, plan), model, plan, plan.passes, found)
    except TooFewSamples:
        may_guess = isinstance(plan.inputs, GuessWanted) and not plan.inputs_from and not model.loaded.script_batch
        if not may_guess or not plan.step:
            raise
    model.history.guessed_inputs = [_with_two_samples(item) for item in model.traces["forward"].input_specs]
    model.forget_traces()
    report = with_passes(forward_report(model, plan), model, plan, plan.passes, found)
    return report._replace(notes=[*report.notes, "The batch is 2, since batch norm cannot train on one sample."])


def _with_two_samples(item: Input) -> Input:
    return item._replace(shape=(2, *item.shape[1:])) if item.shape[:1] == (1,) else item


def _suspected_kinds(model: "OpenModel", plan: Plan) -> list[str]:
    suspicions = quick_suspicions(model.traces["forward"])
    standing = (mistake for mistake in suspicions if not is_allowed([mistake.module], mistake.source, plan.allow))
    return list(dict.fromkeys(mistake.kind for mistake in standing))


def _refuse_to_run_saved(plan: Plan) -> None:
    """Refuses the options that would need the model itself."""
    if plan.latency:
        raise DlDepthError("A saved report cannot be timed. Pass the model itself, or leave out --latency.")
    if plan.builds or plan.verify or plan.weights or plan.card or (plan.decode and plan.fit):
        raise DlDepthError("A saved report cannot be run again. Leave out the options that build or run a model.")


def _settle_symbol(model: "OpenModel", plan: Plan) -> tuple["OpenModel", BatchFit | None]:
    """Returns the model with a value for the symbol in its inputs, and what the search for the largest one found.

    The value is the largest at which a step fits, or else one at which the model runs.
    """
    from dl_depth.features.train_step.fit.search import largest_value

    sized, report = _at_a_usual_size(model, plan)
    if not plan.step:
        return sized, None
    largest = largest_value(sized, plan.step, str(plan.symbol), report.blocks)
    if largest and largest.value and not largest.is_extrapolated:
        return _with_symbol_at(model, largest.value), largest
    return sized, largest


def _at_a_usual_size(model: "OpenModel", plan: Plan) -> tuple["OpenModel", Report]:
    """Returns the model at the first usual value of its symbol at which it runs, and its report there."""
    failures = []
    for value in _USUAL_SIZES:
        if model.loaded.positions and value > model.loaded.positions:
            continue
        sized = _with_symbol_at(model, value)
        try:
            return sized, forward_report(sized, plan).unbroken()
        except DlDepthError as failure:
            failures.append(failure)
    tried = listed(map(str, _USUAL_SIZES), "or")
    raise DlDepthError(f"--fit starts from {plan.symbol}={tried}, and none runs. {failures[0]}") from failures[0]


def _with_symbol_at(model: "OpenModel", value: int) -> "OpenModel":
    """Returns the model with this value for the symbol in its inputs, and no traces, since those depend on it."""
    return model.with_settings(symbol_value=value).with_traces()


def checkpoint_of(plan: Plan) -> Checkpoint | None:
    """Returns whether the plan's weights load, or None if it has none.

    This opens the model anew, to try it with other arguments.
    """
    if plan.weights is None:
        return None
    from dl_depth.features.checkpoints.loading import try_checkpoint

    return try_checkpoint(plan.request, plan.weights)


@contextmanager
def opened(plan: Plan) -> Iterator["OpenModel"]:
    """Opens a plan's model for its passes. After large ones, free memory is handed back to the system."""
    with ONE_AT_A_TIME, collector_paused():  # imports and a trace make millions of objects, and no garbage
        from dl_depth.engine.loaders.loading import open_model

        with open_model(plan.request) as model:
            if model.loaded.recipe:
                plan.follow_script(model.loaded.recipe)
                model = model.with_settings(amp=plan.inference_amp)
            yield model
        traced_bytes = sum(allocation.nbytes for trace in model.traces.values() for allocation in trace.allocations)
        if traced_bytes > _WORTH_RELEASING or plan.symbol:  # the passes at a symbol's values keep their own traces
            release_free_memory()


def forward_report(model: "OpenModel", plan: Plan) -> Report:
    """Returns the report of the forward pass alone, with any shape problems and their fixes."""
    return _forward_report(model, plan).on_a_guess(model.guessed_inputs)


def _forward_report(model: "OpenModel", plan: Plan) -> Report:
    from dl_depth.engine.capture.forward import PassFailed, autocast_trace, forward_trace

    try:
        trace = forward_trace(model, on_device=True)
    except PassFailed as failure:
        report = _report_of_failure(model, failure, training=False)
        if report.shapes.stopped and not report.mismatches[0].fix["known"]:
            raise
        return report
    if plan.channels_last and not any(len(value.shape) in (4, 5) for value in trace.values if value.producer is None):
        raise DlDepthError(
            f"--channels-last is for inputs and weights of four or five axes, and {model.name} has none. Leave it out."
        )
    step_amp = plan.step.amp if plan.step else None
    compiled = bool(plan.compile)
    card = None if step_amp else plan.card
    traits = plan.traits or bool(plan.passes)
    report = build_report(trace, model.name, model.args, card, compiled=compiled, traits=traits)
    if report.shapes.problems:
        report = _with_fixes(report, model, training=False)
    if plan.card and step_amp:  # only the estimates are under a step's autocast
        under_amp = find_routing(autocast_trace(model, step_amp)).trace
        report = with_estimates(report, under_amp, plan.card, compiled=compiled)
    if report.forecast:
        forecast = report.forecast._replace(amp=plan.autocast, channels_last=model.settings.channels_last)
        if not plan.step:  # a step finds the batch itself
            forecast = forecast.of_samples(_batch_size(model))
        report = report._replace(forecast=forecast)
    unseen = describe_unseen_work(model.loaded.recipe, report.params.unused_parts or report.params.unused_names)
    if plan.step:
        unseen += describe_carried_state(model.loaded.recipe, model.traces["forward"])
    cache_bytes = round((report.memory.cache_bytes or 0) * model.loaded.cache_share)
    return report._replace(
        memory=report.memory._replace(cache_bytes=cache_bytes or None),
        dtype=plan.dtype,
        lora=plan.lora,
        lora_targets=list(plan.request.lora_targets),
        frozen=list(plan.request.frozen),
        in_4_bits=plan.request.in_4_bits,
        amp=model.settings.amp,
        channels_last=model.settings.channels_last,
        notes=list(dict.fromkeys([*unseen, *model.loaded.notes, *plan.recipe_notes])),
    )


def report_despite_errors(model: "OpenModel") -> Report:
    """Returns a report with the shape problems of eval mode and of training mode, even if they end the pass."""
    from dl_depth.engine.capture.forward import PassFailed, forward_trace

    try:
        trace = forward_trace(model, on_device=True)
    except PassFailed as failure:
        return _report_of_failure(model, failure, training=True)
    return _with_fixes(build_report(trace, model.name, {}), model, training=True)


def _report_of_failure(model: "OpenModel", failure: "PassFailed", *, training: bool) -> Report:
    """Returns a report of the model as if each mismatch had been fixed. Raises any other failure."""
    from dl_depth.features.shapes.mending import explain_failure

    found = explain_failure(model, failure, training=training)
    return build_report(found.trace, model.name, model.args)._replace(shapes=found.shapes, notes=list(found.notes))


def _with_fixes(report: Report, model: "OpenModel", *, training: bool) -> Report:
    """Adds a fix to each of a report's shape problems. With `training`, it looks for those of training mode too."""
    from dl_depth.features.shapes.mending import Findings, add_fixes

    found = add_fixes(model, Findings(model.traces["forward"], report.shapes), training=training)
    return report._replace(shapes=found.shapes, notes=list(found.notes))


def _batch_size(model: "OpenModel") -> int | None:
    """Returns the number of samples in the first input, or None if it has no batch axis."""
    from dl_depth.engine.capture.batches import batch_axis
    from dl_depth.engine.capture.devices import CPU

    shape = next((item.shape for item in model.traces["forward"].input_specs), ())
    if len(shape) < 2:
        return None
    if model.loaded.default_inputs:
        return shape[0]
    axis = model.run(lambda build: batch_axis(model, build), model.name, CPU)
    return None if axis is None else shape[axis]


def with_passes(
    report: Report, model: "OpenModel", plan: Plan, passes: Collection[str], found: BatchFit | None = None
) -> Report:
    """Runs each of these passes, and adds its figures to the report. A model whose shapes do not fit gets none.

    `found` is the largest value of the symbol in the inputs.
    """
    if report.mismatches:
        return report
    if "behaviour" in passes:
        from dl_depth.features.profile.passes.behaviour import with_behaviour

        report = with_behaviour(report, model, plan.step.amp if plan.step else None)
    if "mistakes" in passes:
        from dl_depth.features.profile.passes.mistakes import with_mistakes

        report = with_mistakes(report, model, plan.allow)
    if "train_step" in passes and plan.step:
        from dl_depth.features.train_step.estimating import estimate_step

        step = estimate_step(model, plan.step, report.layers, report.blocks, found)
        if step.fit:
            from dl_depth.features.profile.passes.lora_remedy import with_lora_remedy

            step = with_lora_remedy(step, model)
        if plan.length and not plan.generates:
            masked_macs = report.macs.total - (report.macs.unmasked or report.macs.total)
            step = step._replace(run=whole_run(step, plan.length, masked_macs))
        notes = describe_outside_loss(model.loaded.recipe, step)
        report = report._replace(train_step=step, notes=[*notes, *report.notes])
        if report.forecast and step.forecast and step.forecast.samples_per_second:  # the step has found the batch
            report = report._replace(forecast=report.forecast.of_samples(step.batch))
        if step.fit:
            from dl_depth.features.profile.passes.mistakes import with_obstacles

            report = with_obstacles(report, model, plan.allow)
    if "decode" in passes:
        from dl_depth.features.profile.passes.decoding import with_decoding

        report = with_decoding(report, model, plan)
    if "latency" in passes:
        from dl_depth.features.hardware.latency import TimedPass, latencies

        report = report._replace(latency=latencies([TimedPass(model, plan.threads)], plan.threads)[0])
    if "verify" in passes:
        from dl_depth.features.profile.passes.second_opinions import reconcile

        report = report._replace(verification=reconcile(model))
    if "gradients" in passes:
        from dl_depth.features.gradients.measuring import GradientOptions, measure_gradients

        report = report._replace(gradients=measure_gradients(model, GradientOptions()))
    return report


def saved_reports(plan: Plan, *, or_trained: bool = False) -> list[Report]:
    """Returns the plan's saved report, or with `or_trained` that of every model in saved training results.

    Each answers only for the passes that it was saved with.
    """
    if isinstance(plan.model, Report):
        reports = [plan.model]
    else:
        reports = _read_reports(Path(str(plan.model)).expanduser(), or_trained)
    for report in reports:
        _check_saved_passes(report, plan)
    if not plan.label:
        return reports
    if len(reports) == 1:
        return [reports[0]._replace(model=plan.label)]
    return [report._replace(model=f"{plan.label} {report.model}") for report in reports]


def _read_reports(path: Path, or_trained: bool) -> list[Report]:
    data = read_json(path)
    if or_trained and isinstance(data, dict) and "protocol" in data:
        return parse_stored(TrainingResults, data, path, "training results").models
    return [parse_stored(Report, data, path, "a dldepth report")]


def _check_saved_passes(saved: Report, plan: Plan) -> None:
    """Refuses a saved report that lacks a pass of the plan's. A step without settings is answered by any saved one."""
    if plan.step and (not saved.train_step or plan.step not in (StepSettings(), saved.train_step.settings)):
        raise DlDepthError(
            f"The saved report of {saved.model} holds no such training step, and cannot be run again. "
            "Save it with --train-step and the same settings, or pass the model itself."
        )
    if "decode" in plan.passes and not saved.decode:
        raise DlDepthError(f"{saved.model} was saved without --decode. Save it with that, or pass the model.")
