"""Writes a starter dldepth.yaml for a model, and its first baseline."""

import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from dl_depth.engine.loaders.onnx.refusals import is_onnx
from dl_depth.engine.loaders.scripts.command import from_folder, parse_command
from dl_depth.features.gate.checking import check_entries
from dl_depth.features.gate.result import CheckResult
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import examine
from dl_depth.features.profile.report import Report
from dl_depth.support.arguments import file_named_by, parse_value, section_named_by
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import write_text
from dl_depth.support.references import is_script, split_reference

_STARTER = """\
# `dldepth check` holds these models to their limits. Paths are relative to this file.
# After a change that is meant, run `dldepth check --update` and commit the baseline.
models:
{entry}    limits:
      # Each metric takes max_increase (5%, 100K) over the baseline, max (26M, 4.2G), or both.
      params:
        max_increase: 0%
{macs}{mistakes}    fail_on:
      - lost_shortcut         # a shortcut is gone, and the layers that it went around are not
      - cut_off_layer         # no output depends on a layer any more
      - changed_outputs       # their number, shapes or dtypes differ
      - silent_change         # an edit computes something else, and no weight shows it
{checkpoints}"""
_LIMIT_ON_MISTAKES = "      mistakes:  # those that run, as `dldepth shapecheck` finds them\n        max_increase: 0\n"
_RULE_ON_CHECKPOINTS = "      - incompatible_weights  # earlier checkpoints no longer load\n"
_LIMIT_ON_MACS = "      macs:\n        max_increase: 0%\n"
_NO_LIMIT_ON_MACS = "      # There is no limit on macs, since some of this model's operators cannot be counted.\n"


def starter_baseline(config: Path, plan: Plan) -> Path:
    """Returns where the starter config keeps this model's baseline."""
    if is_script(plan.model):
        command = parse_command(plan.model.partition(":")[2])
        stem = command.file.stem if command.file else command.target.rpartition(".")[2]
        return config.parent / "baselines" / f"{stem.lower()}.json"
    before_colon, _, after_colon = plan.model.rpartition(":")
    file_or_name = before_colon if ".py:" in plan.model or ".yaml:" in plan.model else after_colon
    stem = Path(file_or_name.removeprefix("hydra:")).stem.lower() or "model"
    return config.parent / "baselines" / f"{stem}.json"


def start_config(config: Path, plan: Plan) -> CheckResult:
    """Writes a config for the plan's model, and its baseline. If the baseline cannot be written, neither is left."""
    if config.exists():
        raise DlDepthError(f"{config} exists already. Add the model to it by hand, or choose another --config.")
    report = examine(plan).unbroken()
    baseline = starter_baseline(config, plan)
    if baseline.exists():
        raise DlDepthError(f"{baseline} exists already. Move it away, or write {config} by hand.")
    entry = _entry_for(plan, report, config.parent) | {"baseline": f"baselines/{baseline.name}"}
    write_text(config, _starter_text(entry, plan, report))
    try:
        result = check_entries(config, plan.script_runs, update=True)
    finally:
        if not baseline.exists():
            config.unlink()
    if not result.written:
        return result
    return result._replace(written=[config.as_posix(), *result.written])


def _starter_text(entry: dict[str, Any], plan: Plan, report: Report) -> str:
    """Returns the config for this entry, with the limits and rules that can apply to its model."""
    lines = yaml.safe_dump([entry], sort_keys=False, allow_unicode=True, width=math.inf).splitlines()
    is_file = is_onnx(plan.model)  # it has no code to find mistakes in, and loads no checkpoint
    return _STARTER.format(
        entry="".join(f"  {line}\n" for line in lines),
        macs=_LIMIT_ON_MACS if report.macs.complete else _NO_LIMIT_ON_MACS,
        mistakes="" if is_file else _LIMIT_ON_MISTAKES,
        checkpoints="" if is_file else _RULE_ON_CHECKPOINTS,
    )


def _entry_for(plan: Plan, report: Report, folder: Path) -> dict[str, Any]:
    """Returns the keys that name the model and its inputs, for a config in this folder."""
    entry: dict[str, Any] = {"model": _relative(plan.model, folder), "name": plan.label}
    if plan.inputs_from:
        entry["inputs_from"] = _relative(plan.inputs_from, folder)
    elif plan.inputs or not (is_script(plan.model) or is_onnx(plan.model)):  # those two bring their own inputs
        shapes = plan.inputs or _typed_inputs(report)
        entry["input"] = shapes[0] if len(shapes) == 1 else shapes
    arguments = plan.args
    if plan.positional:  # the report has found their names
        arguments = {name: parse_value(text) for name, text in report.args.items()}
    entry["args"] = {name: _as_yaml(value, folder) for name, value in arguments.items()}
    return {key: value for key, value in entry.items() if value}


def _typed_inputs(report: Report) -> list[str]:
    """Returns the inputs as -i takes them. Those that share a name lie in one dict, which the loader adds by itself."""
    names = Counter(tensor.name for tensor in report.inputs)
    return [str(tensor) for tensor in report.inputs if not tensor.name or names[tensor.name] == 1]


def _as_yaml(value: Any, folder: Path) -> Any:
    """Returns the value in a form that a config in this folder reads back as the same."""
    if file := file_named_by(value):
        section = section_named_by(value)
        return f"@{_path_from(folder, file)}" + (f":{section}" if section else "")
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and parse_value(value) == value)
    return value if is_plain else repr(value)


def _relative(reference: str, folder: Path) -> str:
    """Returns the same MODEL, with its file named from this folder."""
    if is_script(reference):
        return f"run:{from_folder(reference.partition(':')[2], folder)}"
    if reference.lower().startswith("hydra:"):
        file, key = split_reference(reference.partition(":")[2].strip())
        return f"hydra:{_path_from(folder, Path(file).expanduser())}" + (f":{key}" if key else "")
    for path in (reference, reference.rpartition(":")[0], reference.removeprefix("hf:")):
        if path and Path(path).exists() and (Path(path).is_file() or reference == f"hf:{path}"):
            return reference.replace(path, _path_from(folder, Path(path)), 1)
    return reference


def _path_from(folder: Path, path: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix()
