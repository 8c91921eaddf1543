"""shapecheck() for a model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from dl_depth.api.profiling import Args, Model
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import checkpoint_of, examine, report_despite_errors
from dl_depth.features.profile.report import Report
from dl_depth.features.shapes.merges import split_allowed
from dl_depth.features.shapes.result import Ran, ShapeCheck, SizeCheck
from dl_depth.features.shapes.sizes import parse_sizes, resized
from dl_depth.support.errors import DlDepthError

if TYPE_CHECKING:
    from dl_depth.engine.loaders.inputs import Inputs


def shapecheck(
    model: Model,
    inputs: "Inputs" = None,
    args: Args = None,
    device: str | None = None,
    *,
    allow: Sequence[str] = (),
    sizes: str | None = None,
    **options: Any,
) -> ShapeCheck:
    """Every residual sum and concatenation, and each place where shapes do not fit, even if the pass crashes."""
    plan = Plan.of("shapecheck", model, inputs, args, device, options)
    if sizes is not None and (plan.inputs_from or plan.is_saved):
        raise DlDepthError("--sizes makes the inputs itself, so it needs a model that runs, and -i or a default input.")
    if plan.is_saved:
        return _result(examine(plan), allow, [])
    wanted = None if sizes is None else parse_sizes(sizes)
    from dl_depth.engine.capture.failures import PassFailed
    from dl_depth.engine.loaders.loading import open_model
    from dl_depth.features.shapes.size_trials import valid_sizes

    with open_model(plan.request) as opened:
        has_input = plan.inputs is not None or plan.inputs_from or opened.loaded.default_inputs
        first = report_despite_errors(opened) if has_input or wanted or plan.weights is None else None
        valid = None
        if first and wanted is None:
            valid = valid_sizes(opened, first.inputs, first.layers, split_allowed(first.shapes.problems, allow)[0])
    checkpoint = checkpoint_of(plan)
    if first is None:  # loading needs no input
        is_loading = bool(checkpoint and not checkpoint.keys.count)
        return ShapeCheck(ok=is_loading, merges=[], problems=[], model=opened.name, checkpoint=checkpoint)
    if wanted is None:
        return _result(first, allow, [], checkpoint)._replace(valid_sizes=valid)
    checks, reports = [], []
    for sized in (resized(first.inputs, size) for size in wanted):
        try:
            with open_model(replace(plan.request, inputs=sized)) as opened:
                reports.append(first if sized == first.inputs else report_despite_errors(opened))
        except PassFailed as failure:
            checks.append(SizeCheck(sized, False, [], str(failure)))
            continue
        problems = split_allowed(reports[-1].shapes.problems, allow)[0]
        checks.append(SizeCheck(sized, not problems, problems, reports[-1].shapes.stopped))
    failing = (report for report in reports if split_allowed(report.shapes.problems, allow)[0])
    return _result(next(failing, reports[0] if reports else first), allow, checks, checkpoint)


def _result(report: Report, allow: Sequence[str], sizes: list[SizeCheck], file: Checkpoint | None = None) -> ShapeCheck:
    problems, allowed = split_allowed(report.shapes.problems, allow)
    before = takewhile(lambda layer: layer.name != problems[-1].layer, report.layers)
    ran = [layer for layer in before if layer.output_shape is not None] if report.shapes.stopped and problems else []
    return ShapeCheck(
        ok=not problems and all(size.ok for size in sizes) and not (file and file.keys.count),
        checkpoint=file,
        merges=report.shapes.merges,
        problems=problems,
        model=report.model,
        inputs=report.inputs,
        allowed=allowed,
        stopped=report.shapes.stopped,
        sizes=sizes,
        notes=report.notes,
        layers=[Ran(layer.name, layer.type, layer.output_shape or []) for layer in ran],
    )
