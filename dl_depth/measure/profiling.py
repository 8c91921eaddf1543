"""From a request to its report."""

from dataclasses import replace
from pathlib import Path

from dl_depth.loaders.request import Request
from dl_depth.results.report import Report, build_report
from dl_depth.results.roofline import Hardware
from dl_depth.results.stored import load_stored
from dl_depth.results.train_step import StepSettings
from dl_depth.support.errors import DlDepthError


def holding_step(saved: Report, request: Request) -> Report:
    """A saved report answers for the step that it was saved with, unless another is spelled out."""
    if request.step and (not saved.train_step or request.step not in (StepSettings(), saved.train_step.settings)):
        raise DlDepthError(
            f"The saved report of {saved.model} holds no such training step, and cannot be run again. "
            "Save it with --train-step and the same settings, or pass the model itself."
        )
    if request.decode and not saved.decode:
        raise DlDepthError(
            f"The saved report of {saved.model} has no decoding step. Save it with --decode, or pass the model itself."
        )
    return saved


def examine(
    request: Request,
    *,
    latency: bool = False,
    threads: int | None = None,
    hardware: Hardware | None = None,
    verify: bool = False,
) -> Report:
    """A report even of a model whose shapes do not fit. A saved one needs no torch."""
    if request.is_saved:
        if request.has_options or latency or hardware or verify or request.context_budget:
            raise DlDepthError("A saved report cannot be run again. Leave out the options that build or run a model.")
        model = request.model
        saved = model if isinstance(model, Report) else load_stored(Report, Path(model), "a dldepth report")
        return holding_step(replace(saved, model=request.label or saved.model), request)

    from dl_depth.capture.devices import parse_device
    from dl_depth.capture.forward import capture
    from dl_depth.loaders.loading import open_model
    from dl_depth.measure.decoding import measure_decoding
    from dl_depth.measure.latency import measure_latency
    from dl_depth.measure.second_opinions import reconcile

    device = None if request.device is None else parse_device(request.device)
    with open_model(request) as subject:
        graph = capture(subject, device)
        report = build_report(graph, subject.name, subject.args, hardware)
        report = replace(report, dtype=request.cast_to, notes=list(dict.fromkeys(subject.notes)))
        if request.step and not report.mismatches:
            from dl_depth.train_step.estimating import estimate_step

            report = replace(report, train_step=estimate_step(subject, graph, report, request.step, device))
        if request.decode and not report.mismatches:
            report = replace(report, decode=measure_decoding(subject, device, hardware))
        if latency and not report.mismatches:
            report = replace(report, latency=measure_latency(subject, graph, device, threads))
        if verify and not report.mismatches:
            report = replace(report, verification=reconcile(subject, graph, device))
    if request.context_budget and report.decode:
        from dl_depth.measure.context import fit_context

        fit = fit_context(request, report, request.context_budget, report.decode.cache_bytes, subject.positions)
        report = replace(report, decode=replace(report.decode, fit=fit))
    return report
