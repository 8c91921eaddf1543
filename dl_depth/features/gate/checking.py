"""Holds the models in dldepth.yaml to their limits, baselines and shapes."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from dl_depth.engine.capture.request import ScriptRuns
from dl_depth.features.confirming.trial import with_fingerprint
from dl_depth.features.gate.baseline import baseline_text
from dl_depth.features.gate.config import read_config
from dl_depth.features.gate.judging import Judge, Past
from dl_depth.features.gate.plans import plan_of, working_in
from dl_depth.features.gate.result import CheckResult
from dl_depth.features.gate.revision import profile_revision
from dl_depth.features.gate.script_inputs import earlier_inputs, examine_on
from dl_depth.features.profile.metrics import architecture_of
from dl_depth.features.profile.profiling import examine
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import replacing
from dl_depth.support.progress import Progress, silent


def check(
    config: str | Path = "dldepth.yaml", *, update: bool = False, base: str | None = None, progress: Progress = silent
) -> CheckResult:
    """Profiles each model in the config, and returns whether it keeps its limits and rules.

    `update` writes the baselines, all or none. With `base`, a git revision stands in for them.
    """
    return check_entries(Path(config), ScriptRuns(), update=update, base=base, progress=progress)


def check_entries(
    path: Path, script_runs: ScriptRuns, *, update: bool, base: str | None = None, progress: Progress = silent
) -> CheckResult:
    """Does the work of `check`. A script that is among the `script_runs` is not run again."""
    if update and base is not None:
        raise DlDepthError("--base needs no baseline, so there is nothing for --update to write. Keep one.")
    entries = read_config(path)
    if update and not any(entry.baseline for entry, _ in entries):
        raise DlDepthError(
            f"No model in {path} has a baseline to write. Add one, as in `baseline: baselines/net.json`."
        )
    pasts: Sequence[Past] = [None] * len(entries)
    if base is not None:
        progress(base, 0, len(entries))
        pasts = profile_revision(base, path, [entry for entry, _ in entries])

    outcomes = []
    baselines: dict[Path, str] = {}
    for done, ((entry, place), past) in enumerate(zip(entries, pasts, strict=True)):
        progress(entry.title, done, len(entries))
        judge = Judge(entry, place, path.parent, update=update)
        try:
            with working_in(path.parent):
                plan = plan_of(entry, is_compared=bool(entry.baseline or base), script_runs=script_runs)
                if inputs := earlier_inputs(entry, past, update=update):
                    report, plan = examine_on(inputs, plan)
                else:
                    report = examine(plan)
                report = report._replace(model=entry.title)
                if update and entry.baseline:
                    model = with_fingerprint(architecture_of(report.unbroken()), plan)
                    baselines[path.parent / entry.baseline] = baseline_text(model)
                    if isinstance(model.run, str):
                        note = f"Its baseline holds no run, since {model.run}. So the graphs alone will decide."
                        report = report._replace(notes=[*report.notes, note])
            outcomes.append(judge.verdict(report, plan, past))
        except DlDepthError as error:
            outcomes.append(judge.failure(error))

    if any(outcome.error for outcome in outcomes):
        baselines = {}
    _write_together(baselines)
    written = [file.as_posix() for file in baselines]
    return CheckResult(ok=all(outcome.ok for outcome in outcomes), models=outcomes, written=written)


def _write_together(texts: dict[Path, str]) -> None:
    """Writes the files so that every one is whole before the first takes its place."""
    with ExitStack() as stack:
        for file, text in texts.items():
            stack.enter_context(replacing(file)).write_bytes(text.encode())
