"""From one candidate to its row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dl_depth.engine.figures.counts import Counts
from dl_depth.features.comparing.screening.candidates import ACCURACY
from dl_depth.features.comparing.screening.result import Row
from dl_depth.features.comparing.sweeps import at_point
from dl_depth.features.comparing.violations import violations
from dl_depth.features.profile.limits import Limit, known, parse_limits
from dl_depth.features.profile.metrics import METRICS, Architecture, Totals
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import forward_report, opened, with_passes
from dl_depth.support.errors import DlDepthError

_USUAL = ("params", "macs", "live_macs", "effective_depth")
_MOST_JOBS = 1024
_COSTLY = {"gradients", "latency"}  # only for a candidate that the other metrics keep


def _args_of(candidate: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in candidate.items() if key != ACCURACY}


@dataclass
class Job:
    """Holds what was asked as it was given, so that it can be sent to another process."""

    model: Any
    inputs: Any
    args: Any
    device: str | None
    keep: Sequence[str]
    columns: Sequence[str]
    sort: str | None
    options: dict[str, Any]
    _are_small: bool = False  # going by the latest

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def filters(self) -> list[Limit]:
        limits = parse_limits(self.keep)
        for limit in (limit for limit in limits if limit.is_growth):
            raise DlDepthError(f"--keep {limit} limits growth, and candidates have no base. Give a floor or a ceiling.")
        return limits

    @cached_property
    def metrics(self) -> list[str]:
        chosen = [known(name, "show") for name in self.columns or _USUAL]
        chosen += [limit.metric.name for limit in self.filters] + [self.sort or ""]
        chosen += Plan.of("compare", self.model, self.inputs, self.args, self.device, self.options).unshown(chosen)
        return [name for name in dict.fromkeys(chosen) if name in METRICS]

    @cached_property
    def plan(self) -> Plan:
        if self.options.get("fail_on"):
            raise DlDepthError("Candidates are filtered, and fail nothing. Use --keep in place of --fail-on.")
        metrics = [METRICS[name] for name in self.metrics]
        plan = Plan.of("compare", self.model, self.inputs, self.args, self.device, self.options, metrics=metrics)
        if plan.is_saved:
            raise DlDepthError(f"{plan.name} is a saved report, which takes no candidates. Pass the model itself.")
        return plan

    def plan_of(self, candidate: Mapping[str, Any]) -> Plan:
        plan = at_point(self.plan, _args_of(candidate))
        plan.label = self.plan.label  # the row says which it is
        return plan

    def check_jobs(self, jobs: int) -> None:
        if type(jobs) is not int or not 1 <= jobs <= _MOST_JOBS:
            raise DlDepthError(f"--jobs is a whole number from 1 to {_MOST_JOBS:,}, not {jobs!r}.")
        if self.plan.latency and jobs > 1:
            raise DlDepthError("Jobs that run side by side would slow one another. Leave out --jobs to time them.")

    def check(self, candidate: Mapping[str, Any]) -> None:
        if not isinstance(candidate, Mapping):
            raise DlDepthError(f"A candidate is a mapping such as {{'width': 32}}, not {candidate!r:.60}.")
        for key in candidate.keys() & set(self.plan.args or ()):
            raise DlDepthError(f"The candidates and the command both set {key}. Keep one.")

    def blank(self, index: int, candidate: Mapping[str, Any], error: str | None = None) -> Row:
        given = {"index": index, "args": _args_of(candidate), ACCURACY: candidate.get(ACCURACY)}
        return given | dict.fromkeys(self.metrics) | {"uncounted": [], "dropped_by": [], "error": error}

    def row(self, index: int, candidate: Mapping[str, Any]) -> Row:
        # Watching a build takes twice as long as drawing small weights, and candidates tend to be alike.
        plainly, self._are_small = self._are_small, False
        try:
            return self.blank(index, candidate) | self._measured(self.plan_of(candidate), plainly=plainly)
        except DlDepthError as error:
            if plainly and not self._are_small:  # it failed by its first pass, perhaps for not being watched
                return self.row(index, candidate)
            return self.blank(index, candidate, str(error))
        except Exception as error:
            return self.blank(index, candidate, f"dldepth itself failed ({type(error).__name__}: {error}).")

    def difference(self, stored: Row, fresh: Row) -> str | None:
        """Words the first way in which two rows of one candidate differ. Times and gradients vary, and are left out."""
        if fresh["error"]:
            return f"fails now ({fresh['error'].rstrip('.')})"
        for name in self.metrics:
            was, now = stored[name], fresh[name]
            if METRICS[name].needs in _COSTLY or was == now:
                continue
            if not (isinstance(was, float) and isinstance(now, float) and math.isclose(was, now)):
                return f"now has {name} {now}, where its row has {was}"
        return None

    def _measured(self, plan: Plan, *, plainly: bool) -> Row:
        from dl_depth.engine.capture.forward import forward_trace

        with opened(plan) as model:
            trace = forward_trace(model.with_settings(builds_plainly=plainly), on_device=True)
            self._are_small = not (model.history.skipped_weight_bytes or model.history.names_a_gpu)
            if all(hasattr(Counts, name) for name in self.metrics):
                counts = Counts(trace)
                return self._judged({name: getattr(counts, name) for name in self.metrics}, trace.uncounted)
            report = with_passes(forward_report(model, plan), model, plan, plan.passes - _COSTLY)
            early = {name: METRICS[name].of(report) for name in self.metrics if METRICS[name].needs not in _COSTLY}
            if (row := self._judged(early, trace.uncounted))["dropped_by"]:
                return row
            report = with_passes(report, model, plan, plan.passes & _COSTLY)
        return self._judged({name: METRICS[name].of(report) for name in self.metrics}, trace.uncounted)

    def _judged(self, figures: dict[str, Any], uncounted: list[str]) -> Row:
        """A figure that is missing, such as the depth of a network in two pieces, passes no filter."""
        whole = Architecture(self.plan.name, [], Totals(**figures, uncounted=uncounted), [], [])
        judged = (limit for limit in self.filters if limit.metric.name in figures)
        broken = [str(it) for it in judged if figures[it.metric.name] is None or violations([it], whole)]
        return figures | {"uncounted": uncounted, "dropped_by": list(dict.fromkeys(broken))}
