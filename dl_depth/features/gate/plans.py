"""From an entry of dldepth.yaml to a plan, and the folder in which that runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dl_depth.engine.capture.request import ScriptRuns
from dl_depth.features.gate.config import Entry
from dl_depth.features.profile.plan import Plan
from dl_depth.support.progress import ONE_AT_A_TIME


def plan_of(entry: Entry, *, is_compared: bool = True, script_runs: ScriptRuns | None = None) -> Plan:
    """Returns the plan for an entry's model. Make it and run it while `working_in` the config's folder."""
    options = entry.model_dump(include={"inputs_from", "dtype", "weights", "compile", "channels_last"})
    if entry.train_step:  # what it leaves out may come from a script
        options |= entry.train_step.model_dump(exclude_unset=True) | {"train_step": True}
    options |= {"hardware": entry.hardware, "behaviour": is_compared, "allow": entry.allow}
    metrics = [limit.metric for limit in entry.limits.parsed()]
    return Plan(
        entry.model, entry.input, entry.args, **options, metrics=metrics, script_runs=script_runs or ScriptRuns()
    )


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Makes this the working directory, since an entry's paths are relative to its config."""
    with ONE_AT_A_TIME:
        before = Path.cwd()
        try:
            os.chdir(folder)
            yield
        finally:
            os.chdir(before)
