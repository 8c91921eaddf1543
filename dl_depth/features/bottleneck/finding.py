"""From a plan to the result of `bottleneck`."""

from typing import TYPE_CHECKING

from dl_depth.features.bottleneck.ranking import find_bottlenecks, with_forecast_rewrites
from dl_depth.features.bottleneck.result import Bottlenecks
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import examine, forward_report, opened, with_passes
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.reporting import build_report
from dl_depth.support.errors import DlDepthError

if TYPE_CHECKING:
    from dl_depth.engine.graph.trace import Trace


def bottlenecks_of(plan: Plan, top: int) -> Bottlenecks:
    """Runs the plan's passes, and returns the rankings, with rewrites for the `top` layers."""
    if plan.decode and (plan.latency or plan.step or plan.is_saved):
        raise DlDepthError(
            "--decode ranks the layers of one more token. It takes no --latency, training step or saved report."
        )
    if plan.is_saved:
        return find_bottlenecks(examine(plan).unbroken(), top)
    with opened(plan) as open_model:
        report = with_passes(forward_report(open_model, plan).unbroken(), open_model, plan, plan.passes - {"latency"})
        trace = open_model.traces["decode" if report.decode else "forward"]
        if report.decode:
            report = _report_of_next_token(report, trace)
        if plan.latency:
            from dl_depth.features.bottleneck.timed_rewrites import timed_bottlenecks

            bottlenecks = timed_bottlenecks(open_model, report, top, plan.threads)
        else:
            bottlenecks = find_bottlenecks(report, top)._replace(is_decoding=plan.decode)
    return with_forecast_rewrites(bottlenecks, report, trace, plan.step.amp if plan.step else None)


def _report_of_next_token(report: Report, decode_trace: "Trace") -> Report:
    """Returns a report of the pass that generates one more token, with the inputs and settings of the prompt's."""
    assert report.decode is not None
    settings = {name: getattr(report, name) for name in ("inputs", "args", "dtype", "amp", "lora")}
    token_report = build_report(decode_trace, report.model, {})
    return token_report._replace(**settings, roofline=report.decode.roofline, forecast=report.decode.forecast)
