"""dldepth compare"""

from pathlib import Path
from typing import Any

import typer

from dl_depth.cli import github, options
from dl_depth.cli.commands import command
from dl_depth.cli.printing import Printer, progress_bar, tell
from dl_depth.support.errors import DlDepthError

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
    from dl_depth.plans.sweeps import parse_sweep

    chosen = [name for text in columns or () for name in text.split(",") if name.strip()]
    candidates, jobs, top = (plan.pop(name) for name in ("candidates", "jobs", "top"))
    if candidates:
        if len(models) > 1 or sweep:
            raise DlDepthError("--candidates takes one model, and no --sweep. Give each setting a column in the file.")
        from dl_depth.cli.screening import screen

        return screen(printer, models[0], candidates, 1 if jobs is None else jobs, top, keep or (), chosen, plan)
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
