"""compare()."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dl_depth.api.profiling import Args, Inputs, Model
from dl_depth.features.comparing.result import Comparison, Failure, SweepPoint
from dl_depth.features.comparing.shortlist import Shortlist
from dl_depth.features.comparing.sweeps import Sweep, swept
from dl_depth.features.comparing.violations import violations, with_field_of
from dl_depth.features.diff.changes import diff
from dl_depth.features.diff.weights import existing_weights
from dl_depth.features.profile.limits import known, parse_limits
from dl_depth.features.profile.metrics import METRICS, architecture_of, totals_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.report import Report
from dl_depth.support.arguments import as_json, one_or_many
from dl_depth.support.errors import DlDepthError
from dl_depth.support.progress import Progress, silent
from dl_depth.support.references import parse_reference


def compare(
    models: "Sequence[Model | tuple[Model, Inputs]] | Mapping[str, Model | tuple[Model, Inputs]]",
    inputs: Inputs = None,
    args: Args = None,
    device: str | None = None,
    *,
    keep: Sequence[str] = (),
    sort: str | None = None,
    sweep: Sweep | None = None,
    columns: Sequence[str] = (),
    progress: Progress = silent,
    **options: Any,
) -> Comparison:
    """Models side by side; for two, what changed. Among more than two, one that fails is listed in `failures`.

    A mapping gives the models labels, and a pair `(model, inputs)` gives one its own inputs. `sweep` gives values to
    arguments, or to symbols in the inputs' shapes.
    `options` are the others of `dldepth compare`, such as `fail_on=["macs:+5%"]` or `latency=True`.
    """
    filters = parse_limits(keep)
    key = known(sort, "sort by") if sort else None
    columns = [known(name, "show") for name in one_or_many(columns)]
    metrics = [limit.metric for limit in filters] + [METRICS[name] for name in (key, *columns) if name in METRICS]
    labels = list(map(str, models)) if isinstance(models, Mapping) else [None] * len(models)
    named = list(zip(labels, models.values() if isinstance(models, Mapping) else models, strict=True))
    if not named:
        raise DlDepthError("There is no model to compare.")
    if all(_has_inputs(it) for _, it in named) and (inputs is not None or options.get("inputs_from")):
        raise DlDepthError("Every model has inputs of its own. Leave out -i and --inputs-from.")
    given = []
    for label, it in named:
        model, own = it if isinstance(it, tuple) else (it, None if _has_inputs(it) else inputs)
        shared = options | {"inputs_from": None} if _has_inputs(it) else options
        given.append(Plan.of("compare", model, own, args, device, shared, label=label, metrics=metrics))
    names = [plan.name for plan in given]
    for plan, (_, it) in zip(given, named, strict=True):
        if isinstance(it, str) and _has_inputs(it) and names.count(plan.name) > 1:
            plan.label = it.strip()  # only their inputs tell them apart
    points, limits = swept(given, sweep or {}, args or ()), given[0].limits
    plans = [plan for plan, _ in points]
    if len(plans) == 2 and not sweep:
        plans = [replace(plan, behaviour=not plan.is_saved) for plan in plans]
    if all(plan.is_saved and (plan.builds or plan.gradients) for plan in plans):
        raise DlDepthError("Saved reports cannot be run again. Leave out the options that build or run a model.")
    shortlist, failures = Shortlist(filters), []
    for done, plan in enumerate(plans):
        progress(plan.name, done, len(plans))
        try:
            shortlist.add(plan)
        except DlDepthError as error:
            is_the_base = shortlist.reference is None and any(limit.is_growth for limit in limits + filters)
            if is_the_base or (len(plans) <= 2 and not filters and not sweep):
                raise
            failures.append(Failure(plan.name, str(error)))
    shortlist.finish(next((plan for plan in plans if plan.latency), plans[0]))
    reference, kept = shortlist.reference, shortlist.kept
    if reference is None:
        symbol = next((key for key in plans[0].args or () if key in (sweep or ()) and key.isupper()), None)
        hint = f" If {symbol} is a size, write it in the input, as in -i 1x3x{symbol}x{symbol}." if symbol else ""
        raise DlDepthError(f"No model could be profiled. {failures[0].error}{hint}")
    is_diff = len(kept) == 2 and not shortlist.dropped and not failures and not sweep
    base = architecture_of(reference)
    second = architecture_of(kept[1]) if is_diff else None
    changes = diff(base, second) if second else []
    base = with_field_of(second, base, changes) if second else base
    verdict, keys = existing_weights(base, second, changes) if second else (None, None)
    # The first of two is the past, which no ceiling binds. Among more, it has nothing to grow from.
    first_limits = [] if is_diff else [limit for limit in limits if not limit.is_growth or len(kept) == 1]
    found = violations(first_limits, base) if kept and kept[0] is reference else []
    for report in (report for report in kept if report is not reference):
        found += violations(limits, architecture_of(report), base, changes)
    if key == "accuracy" and kept and not any(report.training for report in kept):
        raise DlDepthError("No model has an accuracy to sort by. Pass the results of `dldepth train`.")
    rows = sorted(kept, key=lambda report: _rank(report, key)) if key else kept
    each = len(points) // len(given)
    return Comparison(
        models=rows,
        reference=reference.model,
        reference_totals=base.totals,
        is_diff=is_diff and len(rows) == 2,
        changes=changes,
        limits=list(dict.fromkeys(map(str, limits))),
        violations=found,
        dropped=shortlist.dropped,
        dropped_totals=shortlist.dropped_totals,
        budgets={it.metric.name: float(it.amount) for it in (*limits, *filters) if not (it.is_growth or it.is_floor)},
        failures=failures,
        sweep={
            plan.name: SweepPoint(given[number // each].name, {name: as_json(item) for name, item in values.items()})
            for number, (plan, values) in enumerate(points)
            if values
        },
        columns=columns and columns + plans[0].unshown(columns),
        sort=key,
        existing_weights=verdict,
        keys=keys,
        is_reversed=is_diff and rows[0] is not kept[0],
    )


def _has_inputs(model: object) -> bool:
    return isinstance(model, tuple) or (isinstance(model, str) and bool(parse_reference(model).inputs))


def _rank(report: Report, key: str) -> tuple[bool, Any]:
    """Smallest first, but most accurate first. Models without the figure go last."""
    accuracy = report.training and report.training.accuracy
    others = {"name": report.model, "accuracy": accuracy and -accuracy}
    value = others[key] if key in others else getattr(totals_of(report), key)
    return value is None, 0 if value is None else value
