"""profile() and bottleneck()."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dl_depth.features.bottleneck.finding import bottlenecks_of
from dl_depth.features.bottleneck.result import Bottlenecks
from dl_depth.features.comparing.violations import violations
from dl_depth.features.profile.metrics import architecture_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import examine
from dl_depth.features.profile.report import Report

if TYPE_CHECKING:
    from torch import Tensor, nn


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
    return bottlenecks_of(plan, top)
