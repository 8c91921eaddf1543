"""On GitHub Actions, a job summary and annotations on the lines responsible."""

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


def for_violations(violations: "Sequence[Violation]", changes: "Sequence[Change]", entry: str = "") -> Iterator[str]:
    sources = {change.module: change.source for change in reversed(changes)}
    return (_annotation(it.model, it.message, *map(sources.get, it.modules), entry) for it in violations)


def for_check(result: "CheckResult") -> Iterator[str]:
    from dl_depth.features.shapes.merges import fix_lines

    for model in result.models:
        yield from for_violations(model.violations, model.changes, model.place)
        for problem in model.problems:
            message = "\n".join([f"{problem.module or 'The model'}: {problem.message}", *fix_lines(problem.fix)])
            yield _annotation(model.model, message, problem.source, model.place)
        if model.error:
            yield _annotation(model.model, model.error, model.place)


def _escaped(text: str, also: str = "") -> str:
    for character in "%\r\n" + also:
        text = text.replace(character, f"%{ord(character):02X}")
    return text


def _annotation(model: str, message: str, *places: str | None) -> str:
    """At the first FILE:LINE that is in the repository."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    properties = {"title": f"dldepth: {model}"}
    for name, _, line in (place.rpartition(":") for place in places if place):
        if (file := Path(name).resolve()).is_file() and file.is_relative_to(workspace):
            properties = {"file": file.relative_to(workspace).as_posix(), "line": line} | properties
            break
    listing = ",".join(f"{key}={_escaped(value, ':,')}" for key, value in properties.items())
    return f"::error {listing}::{_escaped(message)}"


def report(result: Result, annotations: Iterator[str]) -> None:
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
