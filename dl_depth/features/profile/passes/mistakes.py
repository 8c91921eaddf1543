"""Adds the mistakes that run to a report, and marks those that the user allows."""

from collections.abc import Iterable, Sequence

from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.graph.faults import Fix
from dl_depth.features.mistakes import finding
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.profile.report import Report
from dl_depth.features.shapes.allowing import is_allowed
from dl_depth.features.shapes.merges import Problem
from dl_depth.support.errors import DlDepthError


def with_mistakes(report: Report, model: OpenModel, allow: Sequence[str], *, with_errors: bool = False) -> Report:
    """Returns the report with its `mistakes`. `with_errors` adds notes, and what breaks the backward pass.

    If nothing could be checked, those notes say so. Without them it raises, since a count was asked for.
    """
    found = finding.find_mistakes(model)
    if found.mistakes is not None:
        report = report._replace(mistakes=_marked(found.mistakes, allow))
    elif not with_errors:
        raise DlDepthError(f"The mistakes of {model.name} could not be counted. {found.notes[-1]}")
    if not with_errors:
        return report
    errors = [
        Problem("error", error.module, [], error.evidence, Fix(error.fix).to_dict(), error.source, in_training=True)
        for error in found.errors
    ]
    shapes = report.shapes._replace(ok=report.shapes.ok and not errors, problems=[*report.shapes.problems, *errors])
    return report._replace(shapes=shapes, notes=[*report.notes, *found.notes])


def with_obstacles(report: Report, model: OpenModel, allow: Sequence[str]) -> Report:
    """Returns the report with the mistakes by which training on a GPU fails, however much memory that has."""
    obstacles = [mistake for mistake in _marked(finding.find_obstacles(model), allow) if not mistake.allowed]
    step = report.train_step
    if obstacles and step and step.roofline:
        step = step._replace(roofline=step.roofline._replace(fits=False))
    return report._replace(obstacles=obstacles, train_step=step)


def _marked(mistakes: Iterable[Mistake], allow: Sequence[str]) -> list[Mistake]:
    return [
        mistake._replace(allowed=is_allowed([mistake.module, *mistake.repeats], mistake.source, allow))
        for mistake in mistakes
    ]
