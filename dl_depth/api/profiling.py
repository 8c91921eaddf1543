"""profile() and bottleneck()."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dl_depth.features.bottleneck.ranking import find_bottlenecks, with_forecast_rewrites
from dl_depth.features.bottleneck.result import Bottlenecks
from dl_depth.features.comparing.violations import violations
from dl_depth.features.profile.metrics import architecture_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import examine, forward_report, opened, with_passes
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.reporting import build_report
from dl_depth.support.errors import DlDepthError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from dl_depth.engine.graph.trace import Trace

TOP = 5  # layers that `bottleneck` shows and prices
Model: TypeAlias = "str | Path | nn.Module | Callable[..., nn.Module] | Report"
Inputs: TypeAlias = "Sequence[Any] | Mapping[str, Any] | str | Tensor | None"
Args: TypeAlias = Mapping[str, Any] | None


def profile(
    model: Model, inputs: Inputs = None, args: Args = None, device: str | None = None, **options: Any
) -> Report:
    """Returns the parameters, MACs, depth, receptive field and memory of one forward pass in eval mode.

    `options` are those of `dldepth profile`, such as `train_step=True`, `fit="24GB"` or `fail_on=["macs:4G"]`.
    A module that is passed in comes back as it was. Raises DlDepthError if the model cannot be evaluated.
    """
    plan = Plan.of("profile", model, inputs, args, device, options)
    report = examine(plan).unbroken()
    if not plan.limits:
        return report
    return report._replace(violations=violations(plan.limits, architecture_of(report)))


def bottleneck(
    model: Model,
    inputs: Inputs = None,
    args: Args = None,
    device: str | None = None,
    *,
    top: int = TOP,
    **options: Any,
) -> Bottlenecks:
    """Returns layers and blocks ranked by cost, rewrites for the `top` ones, and the longest runs without a shortcut.

    `options` are those of `dldepth bottleneck`, such as `latency=True` or `hardware="h100"`.
    """
    plan = Plan.of("bottleneck", model, inputs, args, device, options)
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
