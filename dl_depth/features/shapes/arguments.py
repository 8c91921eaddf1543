"""Finds constructor arguments or config keys that cure every mismatch, such as `seq_len=336`.

A person would sooner change one of those than each layer that was built from it. Each guess is built and run.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.request import ModelRequest
from dl_depth.engine.capture.skipping.runners import NeedsRealRun
from dl_depth.engine.figures.counts import Counts
from dl_depth.engine.graph.faults import Fix
from dl_depth.engine.graph.shapes import Input
from dl_depth.engine.loaders.loading import open_model
from dl_depth.features.checkpoints.arguments import find_settings
from dl_depth.features.shapes.argument_guesses import guess_arguments
from dl_depth.features.shapes.explaining.size_edits import only_changes_a_size
from dl_depth.features.shapes.mending import Findings, add_fixes
from dl_depth.features.shapes.merges import MergeFinder, Problem, as_one
from dl_depth.features.shapes.result import Shapes
from dl_depth.support.errors import DlDepthError, listed

_MOST_BUILDS = 8
# Parts of an argument's name by which its author says that it counts positions. Only those are set to a length.
_NUMBER_OF_POSITIONS = re.compile(
    "len|seq|step|frame|window|horizon|lookback|context|token|patch|point|node|img|image|resolution", re.IGNORECASE
)


def with_argument_fix(request: ModelRequest, inputs: Sequence[Input], shapes: Shapes) -> Shapes:
    """Returns the shapes with all mismatches as one problem if other arguments cure them, and else as they are."""
    mismatches = [problem for problem in shapes.problems if problem.kind == "mismatch"]
    if not mismatches or not all(map(_may_be_a_stale_size, mismatches)):
        return shapes
    others = [problem for problem in shapes.problems if problem.kind != "mismatch"]
    settings = _settings_of(request)
    if settings is None:
        return shapes
    input_sizes = {size for spec in inputs for size in spec.shape[1:]}
    suspects_axes = any(problem.fix.get("suspects_axes") for problem in mismatches)
    guesses = _distinct(guess_arguments(settings, inputs, mismatches))
    if suspects_axes:
        guesses = [args for args in guesses if all(map(_NUMBER_OF_POSITIONS.search, args))]
    for args in guesses[:_MOST_BUILDS]:
        if _is_cured(request, args, others, input_sizes):
            problem = as_one(mismatches, _fix(args, settings, mismatches[0].fix.get("assumes")))
            if any(value in input_sizes for value in args.values() if isinstance(value, int)):
                problem = problem._replace(depends_on_size=True)
            return shapes._replace(problems=[problem, *others], stopped=None)
    return shapes


def _may_be_a_stale_size(problem: Problem) -> bool:
    """Whether a problem may come from a wrong number. One that moving axes or a cast mends does not."""
    return all(map(only_changes_a_size, problem.fix["edits"]))


def _settings_of(request: ModelRequest) -> dict[str, Any] | None:
    """Returns the numbers that the model was built from, or None if it came already built."""
    try:
        with open_model(request) as model:
            if model.loaded.borrowed:
                return None
            return model.with_build(lambda build: find_settings(model, build.module))
    except (DlDepthError, NeedsRealRun):
        return None


def _distinct(guesses: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
    distinct = []
    for guess in guesses:
        if guess not in distinct:
            distinct.append(guess)
    return distinct


def _is_cured(request: ModelRequest, args: dict[str, Any], others: Sequence[Problem], input_sizes: set[int]) -> bool:
    """Whether the model runs with these arguments, in both modes, and has no problems but the `others`.

    An argument that also sizes the output, such as a number of classes, may only follow one of the `input_sizes`.
    """
    try:
        with open_model(replace(request, args=dict(request.args or {}) | args)) as model:
            trace = forward_trace(model)
            finder = MergeFinder(Counts(trace).table)
            found = add_fixes(model, Findings(trace, Shapes(True, [], finder.problems)), training=True)
    except DlDepthError:
        return False
    output_sizes = {size for value in trace.outputs for size in trace.values[value].shape[1:]}
    if any(value in output_sizes - input_sizes for value in args.values() if isinstance(value, int)):
        return False
    known = {(problem.kind, problem.source) for problem in others}
    return all((problem.kind, problem.source) in known for problem in found.shapes.problems)


def _fix(args: dict[str, Any], settings: dict[str, Any], assumption: str | None) -> dict[str, Any]:
    """Returns the fix that builds the model with these arguments, as JSON holds it."""
    written = [f"{name}={value!r}" for name, value in args.items()]
    advice = f"Build the model with {listed(written)}"
    if old := [f"{name}={settings[name]!r}" for name in args if name in settings]:
        advice += f", in place of {listed(old)}"
    as_json = {name: list(value) if isinstance(value, tuple) else value for name, value in args.items()}
    options = " ".join("--arg " + shlex.quote(f"{name}={value}".replace(" ", "")) for name, value in as_json.items())
    return Fix(f"{advice}.", code=options, assumes=assumption).to_dict() | {"args": as_json}
