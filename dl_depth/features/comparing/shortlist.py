"""Profiles models one after another, and keeps those within some limits. Only these get the costly passes."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from dl_depth.engine.loaders.specs.catalog import builtin_files
from dl_depth.features.comparing.violations import violations
from dl_depth.features.profile.limits import Limit
from dl_depth.features.profile.metrics import Totals, architecture_of, totals_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import examine, forward_report, opened, saved_reports, with_passes
from dl_depth.features.profile.report import Report, Violation
from dl_depth.support.errors import DlDepthError

if TYPE_CHECKING:
    from dl_depth.engine.capture.open_model import OpenModel
    from dl_depth.features.hardware.latency import TimedPass


class Shortlist:
    def __init__(self, filters: Sequence[Limit]) -> None:
        self.reference: Report | None = None  # the first model, even if it is dropped
        self.kept: list[Report] = []
        self.dropped: list[Violation] = []
        self.dropped_totals: dict[str, Totals] = {}
        self._filters = [limit for limit in filters if limit.metric.needs != "latency"]
        self._late_filters = [limit for limit in filters if limit.metric.needs == "latency"]  # all are timed in turns
        self._timers: dict[int, TimedPass] = {}  # by place among the kept

    def add(self, plan: Plan) -> None:
        if plan.is_saved:
            for report in saved_reports(plan, or_trained=True):
                self._judge(_with_forecast(report.unbroken(), plan, self.kept), self._filters)
            return
        with opened(plan) as model:
            early = plan.passes - {"gradients", "latency"}
            report = with_passes(forward_report(model, plan).unbroken(), model, plan, early)
            filters = [limit for limit in self._filters if limit.metric.needs != "gradients"]
            if "gradients" in plan.passes and (self.reference is None or not self._broken(report, filters)):
                report, filters = with_passes(report, model, plan, ["gradients"]), list(self._filters)
            timer = self._timer(model, plan) if plan.latency and not self._broken(report, filters) else None
        self._timers |= {len(self.kept): timer} if timer else {}
        self._judge(report, filters)

    def _broken(self, report: Report, filters: Sequence[Limit]) -> list[Violation]:
        return violations(filters, architecture_of(report), architecture_of(self.reference or report))

    def _judge(self, report: Report, filters: Sequence[Limit]) -> None:
        broken = self._broken(report, filters)
        self.reference = self.reference or report
        self.dropped += broken[:1]
        self.dropped_totals |= {report.model: totals_of(report)} if broken else {}
        self.kept += [] if broken else [report]

    def _timer(self, model: "OpenModel", plan: Plan) -> "TimedPass":
        from dl_depth.features.hardware.latency import TimedPass

        return TimedPass(model, plan.threads, list(self._timers.values()))

    def finish(self, plan: Plan) -> None:
        """Times the kept models if that was asked for, and keeps those that are quick enough."""
        first = bool(self.kept) and self.kept[0] is self.reference
        # A model that is given beside its training results makes one row with them.
        trained = {_identity(report) for report in self.kept if report.training and (plan.latency or plan.card)}
        rows = {at: it for at, it in enumerate(self.kept) if it.training or _identity(it) not in trained}
        candidates, self.kept = self._timed(rows, plan) if plan.latency else list(rows.values()), []
        self.reference = candidates[0] if first and candidates else self.reference
        for report in candidates:
            self._judge(report, self._late_filters)

    def _timed(self, rows: dict[int, Report], plan: Plan) -> list[Report]:
        from dl_depth.features.hardware.latency import latencies

        live = {_identity(self.kept[at]): timer for at, timer in self._timers.items()}
        for at, report in rows.items():
            if report.training and _identity(report) in live:
                self._timers[at] = live[_identity(report)]
            elif at not in self._timers:
                with opened(_rebuilt(report, plan)) as model:
                    self._timers[at] = self._timer(model, plan)
        times = latencies([self._timers[at] for at in rows], plan.threads) if rows else []
        return [report._replace(latency=latency) for report, latency in zip(rows.values(), times, strict=True)]


def _identity(report: Report) -> tuple[object, ...]:
    return report.model, report.params.total, report.macs.total


def _with_forecast(saved: Report, plan: Plan, earlier: Sequence[Report]) -> Report:
    if not plan.card:
        return saved
    twin = next((it for it in earlier if saved.training and _identity(it) == _identity(saved)), None)
    twin = twin or examine(_rebuilt(saved, plan))
    return saved._replace(roofline=twin.roofline, forecast=twin.forecast)


def _rebuilt(report: Report, plan: Plan) -> Plan:
    """Training results hold no model, and a file never runs code. But a built-in's name is enough to build it again."""
    with suppress(ValueError, SyntaxError):
        if report.training and report.model in builtin_files():
            args = {name: ast.literal_eval(text) for name, text in report.args.items()}
            return Plan(report.model, list(map(str, report.inputs)), args, plan.device, hardware=plan.hardware)
    raise DlDepthError(
        f"{report.model} is saved, so it cannot be timed, and --hardware needs its graph. Pass the model itself; for "
        "one that was trained, pass it beside its results under the same name, and for --hardware before them."
    )
