"""On GitHub Actions, writes a job summary, and annotates the lines that are responsible for a failure."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dl_depth.cli.printing import tell
from dl_depth.output.rendering import render
from dl_depth.output.result import Result

if TYPE_CHECKING:
    from dl_depth.features.diff.result import Change
    from dl_depth.features.gate.result import CheckResult
    from dl_depth.features.profile.report import Violation

_MOST_SUMMARY_BYTES = 500_000  # GitHub drops a step's summary past 1 MiB


def violation_annotations(
    violations: "Sequence[Violation]", changes: "Sequence[Change]", config_place: str = ""
) -> Iterator[str]:
    """Yields an annotation for each broken limit: at an edit that caused it, or else at the model's config entry."""
    source_by_module = {change.module: change.source for change in reversed(changes)}  # the first change wins
    for violation in violations:
        sources = [source_by_module.get(module) for module in violation.modules]
        yield _annotation(violation.model, violation.message, *sources, config_place)


def check_annotations(result: "CheckResult") -> Iterator[str]:
    """Yields an annotation for each broken limit, shape problem and error that the gate found."""
    from dl_depth.features.shapes.merges import fix_lines

    for model in result.models:
        yield from violation_annotations(model.violations, model.changes, model.place)
        for problem in model.problems:
            message = "\n".join([f"{problem.module or 'The model'}: {problem.message}", *fix_lines(problem.fix)])
            yield _annotation(model.model, message, problem.source, model.place)
        if model.error:
            yield _annotation(model.model, model.error, model.place)


def _annotation(model: str, message: str, *places: str | None) -> str:
    """Returns the workflow command that shows this error at the first FILE:LINE that is in the repository."""
    properties = _first_in_repository(places) | {"title": f"dldepth: {model}"}
    listing = ",".join(f"{key}={_percent_encoded(value, also=':,')}" for key, value in properties.items())
    return f"::error {listing}::{_percent_encoded(message)}"


def _first_in_repository(places: Sequence[str | None]) -> dict[str, str]:
    """Returns the `file` and `line` of the first place that is in the repository, or nothing."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    for place in filter(None, places):
        name, _, line = place.rpartition(":")
        file = Path(name).resolve()
        if file.is_file() and file.is_relative_to(workspace):
            return {"file": file.relative_to(workspace).as_posix(), "line": line}
    return {}


def _percent_encoded(text: str, also: str = "") -> str:
    for character in "%\r\n" + also:
        text = text.replace(character, f"%{ord(character):02X}")
    return text


def publish(result: Result, annotations: Iterator[str]) -> None:
    """Prints the annotations, and adds the result to the job's summary. Outside GitHub Actions it does nothing."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    for line in annotations:
        print(line, file=sys.stderr)  # the runner reads both streams, and standard output is the result's
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("ab") as file:
                file.write(render(result, "markdown").encode()[:_MOST_SUMMARY_BYTES] + b"\n")
        except OSError as error:
            tell(f"Cannot write the job summary: {error.strerror}.")
