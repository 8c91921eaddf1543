"""compare()."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dl_depth.api.profiling import Args, Dtype, Model
from dl_depth.api.steps import step_settings
from dl_depth.diff.changes import diff
from dl_depth.gate.limits import Limit, needs_gradients, parse_limit, violations
from dl_depth.gradient_flow.options import with_gradients
from dl_depth.loaders.hardware import parse_hardware
from dl_depth.loaders.request import Request
from dl_depth.loaders.sweeps import Sweep, swept
from dl_depth.measure.interleaving import with_latencies
from dl_depth.measure.profiling import examine, holding_step
from dl_depth.measure.threads import check_threads
from dl_depth.results.comparison import Comparison, Failure, SweepPoint
from dl_depth.results.metrics import METRICS, architecture_of, totals_of
from dl_depth.results.report import Report, Violation
from dl_depth.results.stored import parse_stored
from dl_depth.results.training import TrainingResults
from dl_depth.support.arguments import one_or_many
from dl_depth.support.errors import DlDepthError, did_you_mean, listed
from dl_depth.support.files import fold_name, read_json
from dl_depth.support.progress import Progress, silent

if TYPE_CHECKING:
    from dl_depth.loaders.inputs import Inputs

COLUMNS = (*METRICS, "latency", "accuracy")
SORT_KEYS = (*COLUMNS, "name")


def compare(
    models: Sequence[Model] | Mapping[str, Model],
    inputs: "Inputs" = None,
    args: Args = None,
    device: str | None = None,
    *,
    inputs_from: str | None = None,
    fail_on: Sequence[str] = (),
    keep: Sequence[str] = (),
    sort: str | None = None,
    gradients: bool = False,
    latency: bool = False,
    threads: int | None = None,
    hardware: str | None = None,
    decode: bool = False,
    sweep: Sweep | None = None,
    columns: Sequence[str] = (),
    dtype: Dtype = None,
    train_step: bool = False,
    optimizer: str | None = None,
    amp: Dtype = None,
    checkpoint: str | Sequence[str] = (),
    shards: int | None = None,
    progress: Progress = silent,
) -> Comparison:
    """Models side by side; for two, what changed. Among more than two, one that fails is listed in `failures`.

    A mapping gives the models labels. `sweep` gives values to arguments, or to symbols in the inputs' shapes.
    """
    fail_on, keep, columns = map(one_or_many, (fail_on, keep, columns))
    limits, filters = list(map(parse_limit, fail_on)), list(map(parse_limit, keep))
    key = _known(sort, SORT_KEYS, "sort by") if sort else ""
    columns = [_known(name, COLUMNS, "show") for name in columns]
    check_threads(threads, latency or "latency" in (key, *columns))
    target = None if hardware is None else parse_hardware(hardware)
    wanted = [limit.metric for limit in limits + filters] + [
        METRICS[name] for name in (key, *columns) if name in METRICS
    ]
    train_step = train_step or any(metric.needs_step for metric in wanted)
    step = step_settings(train_step, optimizer, amp, checkpoint, shards)
    decode = decode or any(metric.needs_decoding for metric in wanted)
    labelled: list[tuple[str | None, Model]] = [(None, model) for model in models]
    if isinstance(models, Mapping):
        labelled = [(str(label), model) for label, model in models.items()]
    given = [
        Request(model, inputs, args, device, inputs_from, dtype, step, decode, label=label) for label, model in labelled
    ]
    points = swept(given, sweep or {})
    requests = [request for request, _ in points]
    if requests and all(request.is_saved and (request.has_options or gradients) for request in requests):
        raise DlDepthError("Saved reports cannot be run again. Leave out the options that build or run a model.")
    if target and (saved := next((request for request in requests if request.is_saved), None)):
        raise DlDepthError(f"{saved.name} is saved, and --hardware needs its graph. Pass the model itself.")
    gradients = gradients or any(metric.needs_gradients for metric in wanted)
    cheap = [limit for limit in filters if not needs_gradients([limit])]
    reference: Report | None = None
    kept: list[Report] = []
    to_time: list[Request] = []
    dropped: list[Violation] = []
    failures: list[Failure] = []
    for done, request in enumerate(requests):
        progress(request.name, done, len(requests))
        try:
            for report in _saved(request) if request.is_saved else [examine(request, hardware=target).unbroken()]:
                report = holding_step(report, request)
                broken = _dropping(cheap, report, reference)
                if gradients and (not broken or reference is None):
                    report = with_gradients(report, request)
                    broken = _dropping(filters, report, reference)
                reference = reference or report
                dropped += broken[:1]
                kept += [] if broken else [report]
                to_time += [] if broken else [request]
        except DlDepthError as error:
            is_the_base = reference is None and any(limit.is_growth for limit in limits + filters)
            if is_the_base or (len(requests) <= 2 and not filters and not sweep):
                raise
            failures.append(Failure(request.name, str(error)))
    if reference is None:
        if not failures:
            raise DlDepthError("There is no model to compare.")
        symbol = next((key for key in requests[0].args or () if key in (sweep or ()) and key.isupper()), None)
        hint = f" If {symbol} is a size, write it in the input, as in -i 1x3x{symbol}x{symbol}." if symbol else ""
        raise DlDepthError(f"No model could be profiled. {failures[0].error}{hint}")
    is_diff = len(kept) == 2 and not dropped and not failures and not sweep
    base = architecture_of(reference)
    changes = diff(base, architecture_of(kept[1])) if is_diff else []
    # The first of two is the past, which no ceiling binds. Among more, it has nothing to grow from.
    first_limits = [] if is_diff else [limit for limit in limits if not limit.is_growth or len(kept) == 1]
    found = violations(first_limits, base) if kept and kept[0] is reference else []
    for report in (report for report in kept if report is not reference):
        found += violations(limits, architecture_of(report), base, changes)
    if latency or ("latency" in (key, *columns) and not any(request.is_saved for request in to_time)):
        kept = with_latencies(kept, to_time, threads)
    each = len(points) // len(given)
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
        sweep={
            request.name: SweepPoint(given[number // each].name, {name: _plain(item) for name, item in values.items()})
            for number, (request, values) in enumerate(points)
            if values
        },
        columns=columns,
    )


def _known(text: str, names: Sequence[str], verb: str) -> str:
    if (name := fold_name(text)) not in names:
        raise DlDepthError(f"Cannot {verb} {text!r}.{did_you_mean(name, names, 2)} Use {listed(names, 'or', 20)}.")
    return name


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    return value if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)) else str(value)


def _dropping(filters: Sequence[Limit], report: Report, reference: Report | None) -> list[Violation]:
    return violations(filters, architecture_of(report), architecture_of(reference or report))


def _saved(request: Request) -> Iterator[Report]:
    """A report, or every model in training results."""
    if isinstance(request.model, Report):
        reports = [request.model.unbroken()]
    else:
        path = Path(str(request.model)).expanduser()
        data = read_json(path)
        if isinstance(data, dict) and "protocol" in data:
            reports = parse_stored(TrainingResults, data, path, "training results").models
        else:
            reports = [parse_stored(Report, data, path, "a dldepth report").unbroken()]
    for report in reports:
        names = [request.label, report.model if len(reports) > 1 or not request.label else None]
        yield replace(report, model=" ".join(filter(None, names)))


def _rank(report: Report, key: str) -> tuple[bool, Any]:
    """Smallest first, but most accurate first. Models without the figure go last."""
    accuracy = report.training.accuracy if report.training else None
    others = {
        "name": report.model,
        "latency": report.latency and report.latency.median_ms,
        "accuracy": accuracy and -accuracy,
    }
    value = others[key] if key in others else getattr(totals_of(report), key)
    return value is None, 0 if value is None else value
