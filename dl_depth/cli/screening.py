"""dldepth compare --candidates"""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dl_depth.cli.printing import Printer, progress_bar
from dl_depth.plans.columns import known
from dl_depth.screening.candidates import CandidateFile
from dl_depth.screening.job import Job
from dl_depth.screening.running import screen_file
from dl_depth.support.errors import DlDepthError

_TOP = 10


def screen(
    printer: Printer, model: str, path: Path, jobs: int, top: int | None, keep: Sequence[str], columns: list[str],
    plan: dict[str, Any],
) -> None:  # fmt: skip
    inputs, args, device, sort = (plan.pop(name) for name in ("inputs", "args", "device", "sort"))
    job = Job(model, inputs, args, device, keep, columns, sort and known(sort, "sort by"), plan)
    job.check_jobs(jobs)
    gc.set_threshold(50_000)  # a long run must free its cycles, and reading a literal makes some
    candidates, lines = CandidateFile(path.expanduser()), printer.format == "jsonl"
    if (printer.plot or job.sort == "accuracy") and not candidates.has_accuracy:
        raise DlDepthError(f"--plot and --sort accuracy need accuracies, and {path} has none. Add that column.")
    if lines and not printer.output and (sort or top or printer.plot):
        raise DlDepthError("Lines come as they finish, so --sort, --top and --plot need them in a file. Add -o.")
    top = top or (None if printer.format in ("json", "csv") else _TOP)
    output = (printer.output or printer.write) if lines else None
    with progress_bar() as progress:
        result = screen_file(job, candidates, jobs, top, output, printer.force, progress)
    if result is None:
        return
    if result.failed == result.candidates:
        if isinstance(output, Path):
            output.unlink()  # it holds only this error, and would stand in the way of the remedy
        raise DlDepthError(f"No candidate could be profiled. {result.failures[0]['error']}")
    if not lines:
        printer.show(result)
    elif printer.output:
        replace(printer, format="table", output=None, force=printer.force and bool(printer.plot)).show(result)
    printer.tell_hidden(
        [f"{result.kept:,} kept, {result.failed:,} failed."] * (not lines and bool(result.failed or not result.kept))
    )
