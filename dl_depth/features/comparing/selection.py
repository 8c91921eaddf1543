"""How models are chosen among many: the filters of --keep, the passes that wait for them, and the order of --sort.

Tables and sweeps (`shortlist.py`) and files of candidates (`screening/`) all go by these rules.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dl_depth.features.comparing.result import DropReason
from dl_depth.features.comparing.violations import violations
from dl_depth.features.profile.limits import Limit
from dl_depth.features.profile.metrics import Architecture, architecture_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import with_passes
from dl_depth.features.profile.report import Report

if TYPE_CHECKING:
    from dl_depth.engine.capture.open_model import OpenModel

COSTLY_PASSES = frozenset({"gradients", "latency"})  # run only for a model that the other filters keep


class Filters:
    """The limits of --keep. A model is kept if it is within them all."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self.limits = list(limits)

    def needing(self, pass_name: str) -> "Filters":
        """Returns the filters on the metrics that this pass measures."""
        return Filters([limit for limit in self.limits if limit.metric.needs == pass_name])

    def reasons_to_drop(
        self, model: Architecture, base: Architecture | None = None, postponed: Collection[str] = ()
    ) -> list[DropReason]:
        """Returns a reason for each filter that the model does not pass. Filters on `postponed` passes are left out.

        A model without a figure, such as the depth of a network in two pieces, passes no filter on it.
        Growth is measured from `base`, or for the base itself from `model`. This raises if a filter cannot be judged:
        if the MACs are only a lower bound, or the base lacks the figure from which others are to grow.
        """
        reasons = []
        for limit in self.limits:
            if limit.metric.needs in postponed:
                continue
            is_base_of_growth = limit.is_growth and base is None
            if getattr(model.totals, limit.metric.name) is None and not is_base_of_growth:
                reasons.append(_missing_figure(model, limit))
            else:
                reasons += [DropReason(**broken._asdict()) for broken in violations([limit], model, base or model)]
        return reasons


def _missing_figure(model: Architecture, limit: Limit) -> DropReason:
    return DropReason(
        metric=limit.metric.name,
        model=model.name,
        limit=limit.text,
        value=None,
        allowed=None,
        baseline=None,
        modules=[],
        message=f"It has no {limit.metric.name}: {limit.metric.why_missing}.",
    )


class MeasuredModel(NamedTuple):
    """A model's report, and the costly passes of its plan that are not in it."""

    report: Report
    postponed: set[str]


def run_passes_while_kept(
    report: Report,
    model: "OpenModel",
    plan: Plan,
    filters: Filters,
    base: Architecture | None = None,
    *,
    leave_out: Collection[str] = (),
    even_if_dropped: bool = False,
) -> MeasuredModel:
    """Adds the plan's cheap passes to a report of the forward pass, and then the costly ones if the filters keep it.

    `leave_out` names costly passes that the caller will run itself. `even_if_dropped` runs the others regardless.
    """
    report = with_passes(report, model, plan, plan.passes - COSTLY_PASSES)
    postponed = plan.passes & COSTLY_PASSES
    due = postponed.difference(leave_out)
    if due and (even_if_dropped or not filters.reasons_to_drop(architecture_of(report), base, postponed)):
        return MeasuredModel(with_passes(report, model, plan, due), postponed - due)
    return MeasuredModel(report, postponed)


def rank_key(sort: str | None, value: Any) -> tuple[bool, Any]:
    """Returns what orders a model with this value of `sort`: the smallest first, but the most accurate first.

    Models without the figure go last.

    >>> sorted([0.7, None, 0.9], key=lambda accuracy: rank_key("accuracy", accuracy))
    [0.9, 0.7, None]
    """
    if value is None:
        return True, 0
    return False, -value if sort == "accuracy" else value
