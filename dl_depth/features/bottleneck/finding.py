"""From a plan to the result of `bottleneck`."""

from typing import TYPE_CHECKING

from dl_depth.features.bottleneck.ranking import find_bottlenecks, with_forecast_rewrites, with_type_totals
from dl_depth.features.bottleneck.result import Bottlenecks
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import examine, forward_report, opened, with_passes
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.reporting import build_report
from dl_depth.support.errors import DlDepthError

if TYPE_CHECKING:
    from dl_depth.engine.capture.open_model import OpenModel
    from dl_depth.engine.graph.trace import Trace
    from dl_depth.features.hardware.latency import TimedPass


def bottlenecks_of(plan: Plan, top: int) -> Bottlenecks:
    """Runs the plan's passes, and returns the speedups and the rankings, with rewrites for the `top` layers."""
    if plan.decode and (plan.latency or plan.step or plan.is_saved):
        raise DlDepthError(
            "--decode ranks the layers of one more token. It takes no --latency, training step or saved report."
        )
    if plan.is_saved:
        saved = examine(plan).unbroken()
        return with_type_totals(find_bottlenecks(saved, top), saved)
    with opened(plan) as open_model:
        report = with_passes(forward_report(open_model, plan).unbroken(), open_model, plan, plan.passes - {"latency"})
        trace = open_model.traces["decode" if report.decode else "forward"]
        if report.decode:
            report = _report_of_next_token(report, trace)
        timed = None
        if plan.latency:
            from dl_depth.features.bottleneck.timed_rewrites import timed_bottlenecks
            from dl_depth.features.hardware.latency import TimedPass

            timed = TimedPass(open_model, plan.threads)
            bottlenecks = timed_bottlenecks(open_model, timed, report, top)
        else:
            bottlenecks = find_bottlenecks(report, top)._replace(is_decoding=plan.decode)
        if not plan.decode and not open_model.loaded.is_export:  # speedups are edits of PyTorch code
            bottlenecks = _with_speedups(bottlenecks, open_model, plan, timed)
    bottlenecks = with_type_totals(bottlenecks, report)
    return with_forecast_rewrites(bottlenecks, report, trace, plan.step.amp if plan.step else None)


def _with_speedups(found: Bottlenecks, model: "OpenModel", plan: Plan, timed: "TimedPass | None") -> Bottlenecks:
    """Adds the changes that keep the outputs. They are of the forward pass, under the autocast of a step if any."""
    from dl_depth.engine.capture.forward import autocast_trace
    from dl_depth.features.speedups.finding import find_speedups

    trace = model.traces["forward"]
    if plan.step and plan.step.amp:
        trace = autocast_trace(model, plan.step.amp)
        model = model.with_settings(amp=plan.step.amp)
    advice = find_speedups(model, trace, compiled=plan.compile, timed=timed)
    return found._replace(
        speedups=advice.speedups,
        rejected_speedups=advice.rejected,
        withheld_speedups=advice.withheld,
        speedups_priced_on=advice.hardware,
        speedups_baseline_ms=advice.ms,
    )


def _report_of_next_token(report: Report, decode_trace: "Trace") -> Report:
    """Returns a report of the pass that generates one more token, with the inputs and settings of the prompt's."""
    assert report.decode is not None
    names = ("inputs", "args", "dtype", "amp", "lora", "lora_targets", "frozen", "in_4_bits")
    settings = {name: getattr(report, name) for name in names}
    token_report = build_report(decode_trace, report.model, {})
    return token_report._replace(**settings, roofline=report.decode.roofline, forecast=report.decode.forecast)
