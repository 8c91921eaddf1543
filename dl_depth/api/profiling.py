"""profile() and bottleneck()."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dl_depth.errors import DlDepthError
from dl_depth.report import Report, build_report
from dl_depth.stored import load_stored

if TYPE_CHECKING:
    from torch import nn

    from dl_depth.bottlenecks import Bottlenecks
    from dl_depth.models.inputs import Inputs

Model: TypeAlias = "str | Path | nn.Module | Report"
Args: TypeAlias = Mapping[str, Any] | None


def profile(
    model: Model,
    inputs: "Inputs" = None,
    args: Args = None,
    device: str | None = None,
    *,
    inputs_from: str | None = None,
    latency: bool = False,
    verify: bool = False,
    fail_on: Sequence[str] = (),
) -> Report:
    """Parameters, MACs, depth, receptive field and memory of one forward pass in eval mode.

    A module that is passed in comes back as it was. Raises DlDepthError if the model cannot be evaluated.
    """
    if not fail_on:
        return examine(model, inputs, args, device, inputs_from, latency=latency, verify=verify).unbroken()
    from dl_depth.gate.figures import architecture_of
    from dl_depth.gate.limits import needs_gradients, parse_limit, violations

    limits = list(map(parse_limit, fail_on))
    report = profile(model, inputs, args, device, inputs_from=inputs_from, latency=latency, verify=verify)
    if needs_gradients(limits):
        report = with_gradients(report, model, inputs, args, device, inputs_from=inputs_from)
    return replace(report, violations=violations(limits, architecture_of(report)))


def with_gradients(report: Report, model: Model, *how: Any, inputs_from: str | None = None) -> Report:
    """Adds what `dldepth gradients` measures by default. `how` is the inputs, arguments and device."""
    if is_saved(model):
        return report
    from dl_depth.api.experiments import gradients

    return replace(report, gradients=gradients(model, *how, inputs_from=inputs_from))


def bottleneck(
    model: Model,
    inputs: "Inputs" = None,
    args: Args = None,
    device: str | None = None,
    *,
    inputs_from: str | None = None,
    top: int = 5,
) -> "Bottlenecks":
    """Layers and blocks ranked by cost, rewrites for the `top` ones, and the longest runs without a shortcut."""
    from dl_depth.bottlenecks import find_bottlenecks

    return find_bottlenecks(profile(model, inputs, args, device, inputs_from=inputs_from), top)


def is_saved(model: Model) -> bool:
    return isinstance(model, Report) or (
        isinstance(model, str | Path)
        and str(model).lower().endswith(".json")
        and not str(model).lower().startswith("hf:")
    )


def examine(
    model: Model,
    inputs: "Inputs",
    args: Args,
    device: str | None,
    inputs_from: str | None = None,
    *,
    latency: bool = False,
    verify: bool = False,
) -> Report:
    """A report even of a model whose shapes do not fit."""
    if isinstance(model, Report) or is_saved(model):
        if inputs or args or device or inputs_from or latency or verify:
            raise DlDepthError("A saved report cannot be run again. Leave out the options that build or run a model.")
        return model if isinstance(model, Report) else load_stored(Report, Path(str(model)), "a dldepth report")

    from dl_depth.capture.devices import parse_device
    from dl_depth.capture.forward import capture
    from dl_depth.models.loading import open_model

    target = None if device is None else parse_device(device)
    with open_model(model, inputs, dict(args or {}), inputs_from) as subject:
        graph = capture(subject, target)
        report = build_report(graph, subject.name, subject.args)
        if latency and not report.mismatches:
            from dl_depth.capture.latency import measure_latency

            report = replace(report, latency=measure_latency(subject, graph, target))
        if verify and not report.mismatches:
            from dl_depth.capture.second_opinions import reconcile

            report = replace(report, verification=reconcile(subject, graph, target))
    return report
