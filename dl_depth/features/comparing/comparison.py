"""Compares models side by side: makes a plan for each, profiles them, and judges those that are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dl_depth.engine.loaders.onnx.refusals import is_onnx
from dl_depth.features.checkpoints.keys import Keys
from dl_depth.features.comparing.result import Comparison, FailedModel
from dl_depth.features.comparing.selection import Filters, rank_key
from dl_depth.features.comparing.shortlist import Shortlist
from dl_depth.features.comparing.sweeps import Sweep, expand_sweep
from dl_depth.features.comparing.violations import migrate_base, violations
from dl_depth.features.confirming.result import Confirmation
from dl_depth.features.confirming.verdict import judge_change
from dl_depth.features.diff.exports import export_changes
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.limits import Limit, parse_limits, parse_metric_name
from dl_depth.features.profile.metrics import METRICS, Architecture, Metric, architecture_of, totals_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.report import Report, Violation
from dl_depth.support.arguments import one_or_many
from dl_depth.support.errors import DlDepthError
from dl_depth.support.progress import Progress
from dl_depth.support.references import parse_reference


def compare_models(
    models: Sequence[Any] | Mapping[str, Any],
    inputs: Any,
    args: Mapping[str, Any] | None,
    device: str | None,
    options: dict[str, Any],
    *,
    keep: Sequence[str],
    sort: str | None,
    sweep: Sweep,
    columns: Sequence[str],
    progress: Progress,
) -> Comparison:
    """Profiles the models, and returns their comparison. The arguments are those of `dl_depth.compare`."""
    filters = Filters(parse_limits(keep))
    sort = parse_metric_name(sort, "sort by") if sort else None
    columns = [parse_metric_name(name, "show") for name in one_or_many(columns)]
    metrics = [limit.metric for limit in filters.limits]
    metrics += [METRICS[name] for name in (sort, *columns) if name in METRICS]

    given = _plan_each_model(models, inputs, args, device, options, metrics)
    points = expand_sweep(given, sweep, args or ())
    plans = [plan for plan, _ in points]
    if len(plans) == 2 and not sweep:  # a diff needs all that each model does
        plans = [replace(plan, behaviour=not plan.is_saved) for plan in plans]
    limits = given[0].limits  # those of --fail-on, which every plan has

    shortlist, failures = _profile_all(plans, filters, progress, is_sweep=bool(sweep))
    reference = shortlist.reference
    if reference is None:
        raise DlDepthError(f"No model could be profiled. {failures[0].error}{_hint_about_symbols(plans[0], sweep)}")
    kept = shortlist.kept
    is_diff = len(kept) == 2 and not shortlist.dropped and not failures and not sweep
    edits = _PairDifference(architecture_of(reference), [])
    if is_diff:
        edits = _find_edits(reference, kept[1], plans)
    broken_limits = _broken_limits(limits, kept, reference, edits, is_diff=is_diff)
    rows = _sorted(kept, sort) if sort else kept
    if columns:
        columns += plans[0].columns_to_add(columns)
    return Comparison(
        models=rows,
        reference=reference.model,
        reference_totals=edits.base.totals,
        is_diff=is_diff,
        changes=edits.changes,
        limits=list(dict.fromkeys(map(str, limits))),
        violations=broken_limits,
        dropped=shortlist.dropped,
        dropped_totals=shortlist.dropped_totals,
        budgets=_ceilings(limits + filters.limits),
        failures=failures,
        sweep={plan.name: point for plan, point in points if point.values},
        columns=columns,
        sort=sort,
        existing_weights=edits.existing_weights,
        keys=edits.keys,
        run=edits.run,
        across_export=edits.across_export,
        is_reversed=is_diff and rows[0] is not kept[0],
    )


def _plan_each_model(
    models: Sequence[Any] | Mapping[str, Any],
    inputs: Any,
    args: Mapping[str, Any] | None,
    device: str | None,
    options: dict[str, Any],
    metrics: list[Metric],
) -> list[Plan]:
    """Returns a plan for each model as it was given, with the shared inputs unless it has its own."""
    labels: Sequence[str | None]
    if isinstance(models, Mapping):
        labels = list(map(str, models))
        entries = list(models.values())
    else:
        labels = [None] * len(models)
        entries = list(models)
    if not entries:
        raise DlDepthError("There is no model to compare.")
    if all(map(_has_own_inputs, entries)) and (inputs is not None or options.get("inputs_from")):
        raise DlDepthError("Every model has inputs of its own. Leave out -i and --inputs-from.")

    plans = []
    for label, entry in zip(labels, entries, strict=True):
        if _has_own_inputs(entry):
            model, model_inputs = entry if isinstance(entry, tuple) else (entry, None)
            model_options = options | {"inputs_from": None}
        else:
            model, model_inputs = entry, inputs
            model_options = options
        plans.append(Plan.of("compare", model, model_inputs, args, device, model_options, label=label, metrics=metrics))

    names = [plan.name for plan in plans]
    for plan, entry in zip(plans, entries, strict=True):
        if isinstance(entry, str) and _has_own_inputs(entry) and names.count(plan.name) > 1:
            plan.label = entry.strip()  # only their inputs tell them apart
    return plans


def _has_own_inputs(entry: object) -> bool:
    """Returns whether this is a pair `(model, inputs)`, or a text such as resnet18@1x3x64x64."""
    return isinstance(entry, tuple) or (isinstance(entry, str) and bool(parse_reference(entry).inputs))


def _profile_all(
    plans: list[Plan], filters: Filters, progress: Progress, *, is_sweep: bool
) -> tuple[Shortlist, list[FailedModel]]:
    """Profiles and filters the models. One that fails is listed, unless the comparison means nothing without it."""
    if all(plan.is_saved and (plan.builds or plan.gradients) for plan in plans):
        raise DlDepthError("Saved reports cannot be run again. Leave out the options that build or run a model.")
    needs_every_model = len(plans) <= 2 and not filters.limits and not is_sweep
    needs_the_first = any(limit.is_growth for limit in plans[0].limits + filters.limits)
    shortlist = Shortlist(filters)
    failures = []
    for done, plan in enumerate(plans):
        progress(plan.name, done, len(plans))
        try:
            shortlist.add(plan)
        except DlDepthError as error:
            if needs_every_model or (needs_the_first and shortlist.reference is None):
                raise
            failures.append(FailedModel(plan.name, str(error)))
    shortlist.finish(next((plan for plan in plans if plan.latency), plans[0]))
    return shortlist, failures


def _hint_about_symbols(plan: Plan, sweep: Sweep) -> str:
    """Returns a hint if a swept key in capitals went to the constructor, though it was probably meant as a size."""
    for key in plan.args or ():
        if key in sweep and key.isupper():
            return f" If {key} is a size, write it in the input, as in -i 1x3x{key}x{key}."
    return ""


class _PairDifference(NamedTuple):
    """What was changed in the first model. Only a diff has more than the `base`."""

    base: Architecture
    changes: list[Change]
    existing_weights: str | None = None
    keys: Keys | None = None
    run: Confirmation | None = None
    across_export: bool = False


def _find_edits(first: Report, second: Report, plans: list[Plan]) -> _PairDifference:
    """Returns the difference between two reports. Their plans build the models again, unless they are saved ones."""
    before = architecture_of(first)
    after = architecture_of(second)
    if _are_spelled_apart(plans[0], plans[-1]):
        changes = export_changes(before, after)
        run = Confirmation("unconfirmed", "an ONNX file is compared by its graph alone")
        return _PairDifference(migrate_base(after, before, changes), changes, run=run, across_export=True)
    verdict = judge_change(before, after, plans[-1], plans[0])
    before = migrate_base(after, before, verdict.changes)
    if any(is_onnx(plan.model) for plan in plans):  # it loads no checkpoint
        return _PairDifference(before, verdict.changes, run=verdict.run)
    return _PairDifference(before, verdict.changes, verdict.existing_weights, verdict.keys, verdict.run)


def _are_spelled_apart(first: Plan, second: Plan) -> bool:
    """Returns whether only one of two models is an ONNX file, or both are, from different exporters."""
    if not (is_onnx(first.model) and is_onnx(second.model)):
        return is_onnx(first.model) or is_onnx(second.model)
    from dl_depth.engine.loaders.onnx.exporters import exporter_of

    return exporter_of(first.model) != exporter_of(second.model)


def _broken_limits(
    limits: list[Limit], kept: list[Report], reference: Report, edits: _PairDifference, *, is_diff: bool
) -> list[Violation]:
    """Holds the kept models to the limits of --fail-on."""
    broken = []
    if kept and kept[0] is reference and not is_diff:  # the first of two is the past, which no ceiling binds
        # Among several, the first has nothing to grow from. For one alone, a limit on growth is an error.
        binding = [limit for limit in limits if not limit.is_growth or len(kept) == 1]
        broken += violations(binding, edits.base)
    for report in kept:
        if report is not reference:
            broken += violations(limits, architecture_of(report), edits.base, edits.changes)
    return broken


def _sorted(reports: list[Report], sort: str) -> list[Report]:
    if sort == "accuracy" and reports and not any(report.training for report in reports):
        raise DlDepthError("No model has an accuracy to sort by. Pass the results of `dldepth train`.")
    return sorted(reports, key=lambda report: rank_key(sort, _value_to_sort_by(report, sort)))


def _value_to_sort_by(report: Report, sort: str) -> Any:
    if sort == "name":
        return report.model
    if sort == "accuracy":
        return report.training.accuracy if report.training else None
    return getattr(totals_of(report), sort)


def _ceilings(limits: list[Limit]) -> dict[str, float]:
    """Returns each metric's ceiling, which charts draw as its budget."""
    return {limit.metric.name: float(limit.amount) for limit in limits if not limit.is_growth and not limit.is_floor}
