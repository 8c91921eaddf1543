"""check(): holds the models in dldepth.yaml to their limits, baselines and shapes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from dl_depth.analysis.merges import Problem
from dl_depth.analysis.shapecheck import split_allowed
from dl_depth.api.profiling import examine, with_gradients
from dl_depth.arguments import parse_value
from dl_depth.errors import DlDepthError
from dl_depth.files import read_json, replacing, write_text
from dl_depth.gate.baseline import baseline_text, read_baseline
from dl_depth.gate.config import Entry, Placed, read_config, starter_text
from dl_depth.gate.diff import diff
from dl_depth.gate.figures import Architecture, architecture_of
from dl_depth.gate.limits import needs_gradients, require_same_inputs, violations
from dl_depth.gate.results import Change, CheckResult, ModelCheck
from dl_depth.progress import Progress, silent
from dl_depth.report import Report, Violation
from dl_depth.stored import check_version

_Located = TypeVar("_Located", Change, Problem)


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def profile_entry(entry: Entry, folder: Path) -> Report:
    """Even if its shapes do not fit."""
    with _working_in(folder):
        report = examine(entry.model, entry.input, entry.args, None, entry.inputs_from)
        if needs_gradients(entry.limits.parsed()) and not report.mismatches:
            report = with_gradients(report, entry.model, entry.input, entry.args, inputs_from=entry.inputs_from)
    return replace(report, model=entry.title)


def check(
    config: str | Path = "dldepth.yaml", *, update: bool = False, base: str | None = None, progress: Progress = silent
) -> CheckResult:
    """`update` first writes the baselines, all or none. With `base`, a git revision stands in for them."""
    path = Path(config)
    if update and base is not None:
        raise DlDepthError("--base needs no baseline, so there is nothing for --update to write. Keep one.")
    entries = read_config(path)
    if update and not any(entry.baseline for entry, _ in entries):
        raise DlDepthError(
            f"No model in {path} has a baseline to write. Add one, as in `baseline: baselines/net.json`."
        )
    befores: Sequence[Architecture | DlDepthError | None] = [None] * len(entries)
    if base is not None:
        from dl_depth.api.revision import profile_revision

        progress(base, 0, len(entries))
        befores = profile_revision(base, path, [entry for entry, _ in entries])
    checks, texts = [], {}
    for done, (placed, before) in enumerate(zip(entries, befores, strict=True)):
        entry = placed.entry
        progress(entry.title, done, len(entries))
        outcome = ModelCheck(entry.title, placed.place, False, list(map(str, entry.limits.parsed())))
        try:
            report = profile_entry(entry, path.parent)
            outcome = _with_shapes(outcome, report, entry, path.parent)
            if not report.mismatches:
                outcome = _judged(outcome, architecture_of(report), placed, path.parent, before, update)
            if update and entry.baseline:
                texts[path.parent / entry.baseline] = baseline_text(architecture_of(report.unbroken()))
        except DlDepthError as error:
            outcome = replace(outcome, ok=False, error=str(error))
        checks.append(outcome)
    if any(outcome.error for outcome in checks):
        texts = {}
    with ExitStack() as stack:  # every file is whole before the first takes its place
        for file, text in texts.items():
            stack.enter_context(replacing(file)).write_bytes(text.encode())
    return CheckResult(
        ok=all(outcome.ok for outcome in checks), models=checks, written=[file.as_posix() for file in texts]
    )


def _from_here(items: list[_Located], folder: Path) -> list[_Located]:
    """Source lines are found relative to the config."""
    return [
        replace(item, source=Path(os.path.normpath(folder / item.source)).as_posix())
        if item.source and (folder / item.source.rpartition(":")[0]).exists()
        else item
        for item in items
    ]


def _with_shapes(outcome: ModelCheck, report: Report, entry: Entry, folder: Path) -> ModelCheck:
    problems = split_allowed(report.shapes.problems, entry.allow)[0]
    return replace(outcome, inputs=report.inputs, problems=_from_here(problems, folder))


def _judged(
    outcome: ModelCheck,
    model: Architecture,
    placed: Placed,
    folder: Path,
    before: Architecture | DlDepthError | None,
    update: bool,
) -> ModelCheck:
    entry, limits = placed.entry, placed.entry.limits.parsed()
    limits_growth = any(limit.is_growth for limit in limits)
    if not (limits or entry.baseline or outcome.problems or "allow" in entry.model_fields_set):
        raise DlDepthError(
            f"{placed.place}: nothing to check. Add limits or a baseline, or `allow: []` to check shapes alone."
        )
    if isinstance(before, DlDepthError):
        if limits_growth or not limits:
            raise before
        before = None  # ceilings need no past, so a new model can be added
    elif before is None and entry.baseline:
        before = _replaced_baseline(folder / entry.baseline) if update else read_baseline(folder / entry.baseline)
    elif before is None and limits_growth:
        raise DlDepthError(
            f"{placed.place}: max_increase has nothing to grow from. Add a baseline, or pass --base REVISION."
        )
    if before and not update:
        require_same_inputs(
            before, model, "If the input was meant to change, run `dldepth check --update` and commit the baseline."
        )
    changes = _from_here(diff(before, model), folder) if before else []
    found = violations([limit for limit in limits if not (update and limit.is_growth)], model, before, changes)
    if update:
        violations(limits, model, model)  # raises if the next check could not judge them
    elif entry.baseline and not limits and (edits := [change for change in changes if change.kind != "renamed"]):
        message = "The architecture differs from its baseline, and with no limits given, only names may change."
        found = [
            Violation("changes", model.name, "0", len(edits), 0, None, [change.module for change in edits], message)
        ]
    return replace(
        outcome,
        ok=not found and not outcome.problems,
        totals=model.totals,
        baseline=before.name if before else None,
        baseline_totals=before.totals if before else None,
        changes=changes,
        violations=found,
    )


def _replaced_baseline(path: Path) -> Architecture | None:
    """A missing or damaged baseline may be replaced, but not some other JSON file, or one from a newer dldepth."""
    data = None
    with suppress(DlDepthError):
        data = read_json(path)
    if data:
        check_version(data, path, "a baseline, so it is not overwritten")
    with suppress(DlDepthError):
        return read_baseline(path)
    return None


def start_config(
    config: Path, model: str, inputs: Sequence[str], args: dict[str, Any], inputs_from: str | None
) -> CheckResult:
    """Writes a starter config for a model, and its first baseline."""
    if config.exists():
        raise DlDepthError(f"{config} exists already. Add the model to it by hand, or choose another --config.")
    report = examine(model, list(inputs), args, None, inputs_from).unbroken()
    stem = Path(model.rpartition(":")[0] if ".py:" in model else model.rpartition(":")[2]).stem.lower() or "model"
    baseline = config.parent / "baselines" / f"{stem}.json"
    if baseline.exists():
        raise DlDepthError(f"{baseline} exists already. Move it away, or write {config} by hand.")
    shapes = [] if inputs_from else list(inputs) or list(map(str, report.inputs))
    entry = {
        "model": _relative(model, config.parent),
        "input": shapes[0] if len(shapes) == 1 else shapes,
        "inputs_from": inputs_from and _relative(inputs_from, config.parent),
        "args": {name: _as_yaml(value) for name, value in args.items()},
        "baseline": f"baselines/{baseline.name}",
    }
    write_text(config, starter_text(entry))
    try:
        result = check(config, update=True)
    finally:
        if not baseline.exists():
            config.unlink()
    return replace(result, written=[config.as_posix(), *result.written] if result.written else [])


def _as_yaml(value: Any) -> Any:
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and parse_value(value) == value)
    return value if is_plain else repr(value)


def _relative(reference: str, folder: Path) -> str:
    """The same MODEL, with its file named from this folder."""
    for path in (reference, reference.rpartition(":")[0], reference.removeprefix("hf:")):
        if path and Path(path).exists() and (Path(path).is_file() or reference == f"hf:{path}"):
            return reference.replace(path, Path(os.path.relpath(path, folder)).as_posix(), 1)
    return reference
