"""Tells when several causes explain a failure equally well, and words their edits as alternatives.

A failure shows that two places disagree, and seldom which is wrong. So an edit is a fix only if it has no rival.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dl_depth.engine.graph.faults import Alternative, Failure, Fault, Fix, FunctionCall
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.size_edits import only_changes_sizes
from dl_depth.features.shapes.trial_runs import TrialRun
from dl_depth.support.errors import listed


class Cure(NamedTuple):
    """A fix that has run, and the pass that it gave."""

    fix: Fix
    run: TrialRun


def other_causes(site: Site, failure: Failure, chosen: Fault) -> Iterator[Fault]:
    """Yields a rule's first explanation for each other place to edit, unless the evidence is for the chosen one."""
    if _is_singled_out(site, chosen):
        return
    seen = [set(), _targets(chosen.fix)]
    for fault in failure.explanations:
        if not fault.is_guess and not fault.fix.only_projects and _targets(fault.fix) not in seen:
            seen.append(_targets(fault.fix))
            yield fault


def _is_singled_out(site: Site, fault: Fault) -> bool:
    """Whether more speaks for an explanation than that it runs."""
    fix, width = fault.fix, fault.width
    if fix.undoes_rounding or has_no_width_of_its_own(fix):
        return True
    if fix.moves_axes:
        return True  # the size that is expected lies on another axis
    is_join = any(edit.call and edit.code.startswith("torch.cat") for edit in fix.edits)
    # Nobody writes the exact sum of the parts' widths by chance, as they may the width of one part.
    return is_join and width is not None and width.expected > site.shape(width.operand)[width.axis]


def has_no_width_of_its_own(fix: Fix) -> bool:
    """Whether a fix builds a layer whose width its neighbours dictate: a norm, a PReLU or a shortcut's projection."""
    return fix.only_projects or "Norm" in (fix.layer or "") or fix.layer == "PReLU"


def _targets(fix: Fix) -> set[tuple[str, FunctionCall | None]]:
    return {(edit.module, edit.call) for edit in fix.edits}


def give_other_models(first: Cure, second: Cure) -> bool:
    """Whether two cures differ in more than a hidden width: in the output's shape, or in what an axis means."""
    if only_changes_sizes(first.fix) != only_changes_sizes(second.fix):
        return True
    return _output_shapes(first.run.trace) != _output_shapes(second.run.trace)


def _output_shapes(trace: Trace) -> tuple[tuple[int, ...], ...]:
    return tuple(trace.values[value].shape for value in trace.outputs)


def as_alternatives(cures: Sequence[Cure]) -> Fix:
    """Returns advice that sets these cures side by side, each with what it assumes and the output that it gives."""
    places = [_place_of(cure) for cure in cures]
    alternatives = []
    for place, (fix, run) in zip(places, cures, strict=True):
        others = [other for other in places if other != place]
        assumption = f"{listed(others)} {'is' if len(others) == 1 else 'are'} right" if others else fix.assumes
        shapes = _output_shapes(run.trace) if run.is_clean else ()
        alternatives.append(Alternative(fix.advice, fix.edits, assumption, shapes))
    outcome = "runs" if all(cure.run.is_clean for cure in cures) else "gets past this line"
    return Fix(
        f"It {outcome} with an edit to {listed(places, 'or')}, and the shapes do not show which is wrong.",
        suspects_axes=not all(only_changes_sizes(cure.fix) for cure in cures),
        alternatives=tuple(alternatives),
    )


def _place_of(cure: Cure) -> str:
    """Returns words for what a cure edits first, as in "the cat at net.py:7" or "head (net.py:8)"."""
    edit, trace = cure.fix.edits[0], cure.run.trace
    if edit.call:
        name = f"the {edit.call.function.strip('_')}"
        return f"{name} at {edit.call.source}" if edit.call.source else name
    source = next((node.source for node in trace.nodes if trace.module_of(node) == edit.module), None)
    name = edit.module or "the model"
    return f"{name} ({source})" if source else name
