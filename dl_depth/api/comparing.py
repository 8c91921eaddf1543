"""compare()."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dl_depth.api.profiling import Args, Model, is_saved, profile, with_gradients
from dl_depth.errors import DlDepthError, did_you_mean, listed
from dl_depth.files import fold_name, read_json
from dl_depth.gate.figures import METRICS, architecture_of, totals_of
from dl_depth.gate.limits import Limit, needs_gradients, parse_limit, violations
from dl_depth.gate.results import Comparison, Failure
from dl_depth.progress import Progress, silent
from dl_depth.protocol import TrainingResults
from dl_depth.report import Report, Violation
from dl_depth.stored import parse_stored

if TYPE_CHECKING:
    from dl_depth.models.inputs import Inputs

SORT_KEYS = (*METRICS, "receptive_field", "accuracy", "name")


def compare(
    models: Sequence[Model],
    inputs: "Inputs" = None,
    args: Args = None,
    device: str | None = None,
    *,
    inputs_from: str | None = None,
    fail_on: Sequence[str] = (),
    keep: Sequence[str] = (),
    sort: str | None = None,
    gradients: bool = False,
    progress: Progress = silent,
) -> Comparison:
    """Models side by side; for two, what changed. Among more than two, one that fails is listed in `failures`."""
    limits, filters = list(map(parse_limit, fail_on)), list(map(parse_limit, keep))
    key = sort and fold_name(sort)
    if key and key not in SORT_KEYS:
        raise DlDepthError(f"Cannot sort by {sort!r}.{did_you_mean(key, SORT_KEYS, 2)} Use {listed(SORT_KEYS, 'or')}.")
    if all(map(is_saved, models)) and (inputs or args or device or inputs_from or gradients):
        raise DlDepthError("Saved reports cannot be run again. Leave out the options that build or run a model.")
    gradients = gradients or key == "gradient_depth" or needs_gradients(limits + filters)
    cheap = [limit for limit in filters if not needs_gradients([limit])]
    reference: Report | None = None
    kept: list[Report] = []
    dropped: list[Violation] = []
    failures: list[Failure] = []
    for done, model in enumerate(models):
        name = str(model) if isinstance(model, str | Path) else type(model).__name__
        progress(name, done, len(models))
        try:
            for report in (
                _saved(model) if is_saved(model) else [profile(model, inputs, args, device, inputs_from=inputs_from)]
            ):
                broken = _dropping(cheap, report, reference)
                if gradients and (not broken or reference is None):
                    report = with_gradients(report, model, inputs, args, device, inputs_from=inputs_from)
                    broken = _dropping(filters, report, reference)
                reference = reference or report
                dropped += broken[:1]
                kept += [] if broken else [report]
        except DlDepthError as error:
            is_the_base = reference is None and any(limit.is_growth for limit in limits + filters)
            if is_the_base or (len(models) <= 2 and not filters):
                raise
            failures.append(Failure(name, str(error)))
    if reference is None:
        raise DlDepthError(
            f"No model could be profiled. {failures[0].error}" if failures else "There is no model to compare."
        )
    is_diff = len(kept) == 2 and not dropped and not failures
    base, changes = architecture_of(reference), []
    if is_diff:
        from dl_depth.gate.diff import diff

        changes = diff(base, architecture_of(kept[1]))
    # The first of two is the past, which no ceiling binds. Among more, it has nothing to grow from.
    first_limits = [] if is_diff else [limit for limit in limits if not limit.is_growth or len(kept) == 1]
    found = violations(first_limits, base) if kept and kept[0] is reference else []
    for report in (report for report in kept if report is not reference):
        found += violations(limits, architecture_of(report), base, changes)
    return Comparison(
        models=sorted(kept, key=lambda report: _rank(report, key)) if key and not is_diff else kept,
        reference=reference.model,
        reference_totals=base.totals,
        is_diff=is_diff,
        changes=changes,
        limits=list(map(str, limits)),
        violations=found,
        dropped=dropped,
        failures=failures,
    )


def _dropping(filters: Sequence[Limit], report: Report, reference: Report | None) -> list[Violation]:
    return violations(filters, architecture_of(report), architecture_of(reference or report))


def _saved(model: Model) -> Iterator[Report]:
    """A report, or every model in training results."""
    if isinstance(model, Report):
        yield replace(model).unbroken()
        return
    path = Path(str(model)).expanduser()
    data = read_json(path)
    if isinstance(data, dict) and "protocol" in data:
        yield from parse_stored(TrainingResults, data, path, "training results").models
    else:
        yield parse_stored(Report, data, path, "a dldepth report").unbroken()


def _rank(report: Report, key: str) -> tuple[bool, Any]:
    """Smallest first, but most accurate first. Models without the figure go last."""
    accuracy = report.training.accuracy if report.training else None
    others = {"name": report.model, "receptive_field": report.receptive_field.size, "accuracy": accuracy and -accuracy}
    value = others[key] if key in others else getattr(totals_of(report), key)
    return value is None, 0 if value is None else value
