"""Writes a starter dldepth.yaml for a model, and its first baseline."""

import os
from pathlib import Path
from typing import Any

import yaml

from dl_depth.features.gate.checking import check
from dl_depth.features.gate.result import CheckResult
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import examine
from dl_depth.support.arguments import parse_value
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import write_text

_STARTER = """\
# `dldepth check` holds these models to their limits. Paths are relative to this file.
# After a change that is meant, run `dldepth check --update` and commit the baseline.
models:
{entry}    limits:
      # Each metric takes max_increase (5%, 100K) over the baseline, max (26M, 4.2G), or both.
      params:
        max_increase: 0%
      macs:
        max_increase: 0%
    fail_on:
      - lost_shortcut    # a shortcut is gone, and the layers that it went around are not
      - cut_off_layer    # no output depends on a layer any more
      - changed_outputs  # their number, shapes or dtypes differ
      - silent_change    # old weights would load without complaint, and compute something else
"""


def starter_baseline(config: Path, plan: Plan) -> Path:
    """Returns where the starter config keeps this model's baseline."""
    model = plan.model
    stem = Path(model.rpartition(":")[0] if ".py:" in model else model.rpartition(":")[2]).stem.lower() or "model"
    return config.parent / "baselines" / f"{stem}.json"


def start_config(config: Path, plan: Plan) -> CheckResult:
    if config.exists():
        raise DlDepthError(f"{config} exists already. Add the model to it by hand, or choose another --config.")
    report, model, inputs_from = examine(plan).unbroken(), plan.model, plan.inputs_from
    baseline = starter_baseline(config, plan)
    if baseline.exists():
        raise DlDepthError(f"{baseline} exists already. Move it away, or write {config} by hand.")
    shapes = [] if inputs_from else plan.inputs or list(map(str, report.inputs))
    arguments = {name: parse_value(text) for name, text in report.args.items()} if plan.positional else plan.args
    entry = {
        "model": _relative(model, config.parent),
        "name": plan.label,
        "input": shapes[0] if len(shapes) == 1 else shapes,
        "inputs_from": inputs_from and _relative(inputs_from, config.parent),
        "args": {name: _as_yaml(value) for name, value in arguments.items()},
        "baseline": f"baselines/{baseline.name}",
    }
    text = yaml.safe_dump([{key: value for key, value in entry.items() if value}], sort_keys=False, allow_unicode=True)
    write_text(config, _STARTER.format(entry="".join(f"  {line}\n" for line in text.splitlines())))
    try:
        result = check(config, update=True)
    finally:
        if not baseline.exists():
            config.unlink()
    return result._replace(written=[config.as_posix(), *result.written] if result.written else [])


def _as_yaml(value: Any) -> Any:
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and parse_value(value) == value)
    return value if is_plain else repr(value)


def _relative(reference: str, folder: Path) -> str:
    """The same MODEL, with its file named from this folder."""
    for path in (reference, reference.rpartition(":")[0], reference.removeprefix("hf:")):
        if path and Path(path).exists() and (Path(path).is_file() or reference == f"hf:{path}"):
            return reference.replace(path, Path(os.path.relpath(path, folder)).as_posix(), 1)
    return reference
