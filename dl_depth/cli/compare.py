"""dldepth compare"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from dl_depth.cli import github, options
from dl_depth.cli.commands import command
from dl_depth.cli.printing import Printer, progress_bar, tell
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import is_stream

_TOP = 10
_SCREENING = ("candidates", "jobs", "top")
_OPTIONS = {
    "keep": options.texts("METRIC:LIMIT", "Show only the models within this."),
    "sort": options.text("METRIC", "Order the models by this, or by accuracy or name."),
    "sweep": options.texts("KEY=A,B,C", "A row for each value of an argument, or of a symbol in -i."),
    "candidates": options.text("FILE.csv", "Screen one model, with a row of arguments for each line.", kind=Path),
    "jobs": options.number("Screen the candidates on this many cores."),
    "top": options.number("How many candidates to show: 10, or all in JSON and CSV.", min=1),
    "columns": options.texts("METRIC,...", "The table's columns."),
}


@command(_OPTIONS, plots=True)
def compare(printer: Printer, models: options.Models, *, keep: Any, sweep: Any, columns: Any, **plan: Any) -> None:
    """Models side by side; with two, what changed and whether it is allowed."""
    from dl_depth.api import comparing
    from dl_depth.features.comparing.sweeps import parse_sweep

    chosen = [name for text in columns or () for name in text.split(",") if name.strip()]
    if plan["candidates"]:
        if len(models) > 1 or sweep:
            raise DlDepthError("--candidates takes one model, and no --sweep. Give each setting a column in the file.")
        return _screen(printer, models[0], keep or (), chosen, plan)
    _, jobs, top = (plan.pop(name) for name in _SCREENING)
    if jobs is not None or top or printer.format == "jsonl":
        raise DlDepthError("--jobs, --top and jsonl are for a file of candidates. Add --candidates, or leave them out.")
    sweep = parse_sweep(sweep or ())
    with progress_bar() as progress:
        result = comparing.compare(models, keep=keep or (), sweep=sweep, columns=chosen, progress=progress, **plan)
    printer.show(result)
    printer.tell_hidden(violation.message for violation in result.violations)
    if plan["fail_on"]:
        github.report(result, github.for_violations(result.violations, result.changes))
    # In a screening, candidates that cannot be built are expected.
    if result.failures and (plan["fail_on"] or not keep):
        for failure in result.failures:
            tell(f"Error: {failure.error}")
        raise typer.Exit(2)
    printer.tell_hidden(f"Skipped {failure.model}: {failure.error}" for failure in result.failures)
    raise typer.Exit(1 if result.violations else 0)


def _screen(printer: Printer, model: str, keep: Sequence[str], columns: list[str], plan: dict[str, Any]) -> None:
    from dl_depth.features.comparing.screening.candidates import CandidateFile
    from dl_depth.features.comparing.screening.job import Job
    from dl_depth.features.comparing.screening.running import screen_file
    from dl_depth.features.profile.limits import known

    path, jobs, top = (plan.pop(name) for name in _SCREENING)
    inputs, args, device, sort = (plan.pop(name) for name in ("inputs", "args", "device", "sort"))
    job = Job(model, inputs, args, device, keep, columns, sort and known(sort, "sort by"), plan)
    job.check_jobs(jobs := 1 if jobs is None else jobs)
    gc.set_threshold(50_000)  # a long run must free its cycles, and reading a literal makes some
    candidates, lines = CandidateFile(path.expanduser()), printer.format == "jsonl"
    if (printer.plot or job.sort == "accuracy") and not candidates.has_accuracy:
        raise DlDepthError(f"--plot and --sort accuracy need accuracies, and {path} has none. Add that column.")
    if lines and not printer.output and (sort or top or printer.plot):
        raise DlDepthError("Lines come as they finish, so --sort, --top and --plot need them in a file. Add -o.")
    top = top or (None if printer.format in ("json", "csv") else _TOP)
    output: Path | Callable[[str], None] | None = None
    if lines:
        output = printer.output if printer.output and not is_stream(printer.output) else printer.write
    with progress_bar() as progress:
        result = screen_file(job, candidates, jobs, top, output, printer.force, progress, printer.protect_files)
    if result is None:
        return
    if result.failed == result.candidates:
        if isinstance(output, Path):
            output.unlink()  # it holds only this error, and would stand in the way of the remedy
        raise DlDepthError(f"No candidate could be profiled. {result.failures[0]['error']}")
    if not lines:
        printer.show(result)
        if result.failed or not result.kept:
            printer.tell_hidden([f"{result.kept:,} kept, {result.failed:,} failed."])
            printer.tell_hidden(f"Candidate {row['index']}: {row['error']}" for row in result.failures)
    elif isinstance(output, Path):
        replace(printer, format="table", output=None, force=printer.force and bool(printer.plot)).show(result)
