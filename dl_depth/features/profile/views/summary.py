"""The few stages that a profile shows by default: a model's own parts, opened where the cost sits."""

import functools
import itertools
from collections.abc import Callable

from dl_depth.engine.figures.blocks import FEWEST_REPEATS
from dl_depth.features.profile.cost_rows import Stage, opened, whole_model
from dl_depth.features.profile.report import Report

MOST_STAGES = 8  # of one module, if they have only numbers for names
_MOST_NAMED = 24
_DOMINANT_SHARE = 0.6
_TOWER_SHARE = 0.125
_opened = functools.partial(opened, most_functions=64 * MOST_STAGES)


def summary(report: Report) -> list[Stage]:
    position = {layer.name: index for index, layer in enumerate(report.layers)}
    stages = sorted(_parts(report, whole_model(report)), key=lambda stage: position[stage.layers[0].name])

    def adds_nothing(previous: Stage, stage: Stage) -> bool:
        is_idle = len(stages) > MOST_STAGES or (not stage.params and stage.output_shape == previous.output_shape)
        return is_idle and _is_function(stage) and _is_slight(report, stage)

    return list(map(_joined, _runs(stages, adds_nothing)))


def _parts(report: Report, parent: Stage) -> list[Stage]:
    """Its children, of which some are opened in turn. Only neighbours among the rest are ever joined."""
    children, parts = _opened(report, parent), list[Stage]()
    is_crowded = len(children) > MOST_STAGES or bool(parent.path)

    def are_of_one_stack(first: Stage, second: Stage) -> bool:
        stack, other = (getattr(report.blocks.blocks.get(it.name), "stack", None) for it in (first, second))
        return is_crowded and stack is not None and stack == other and first.output_shape == second.output_shape

    def follows(previous: Stage, stage: Stage) -> bool:
        """As a norm and an activation follow a convolution. A named part with layers of its own takes in no other."""
        is_nameless = _is_function(stage) or _is_numbered(stage) or len(previous.layers) == len(stage.layers) == 1
        return is_crowded and is_nameless and _is_slight(report, stage)

    for is_opened, neighbours in itertools.groupby(children, lambda child: _is_worth_opening(report, child)):
        if is_opened:
            parts += (part for child in neighbours for part in _parts(report, child))
        else:
            runs = _runs(list(map(_joined, _runs(list(neighbours), are_of_one_stack))), follows)
            is_list = all(_is_numbered(run[0]) or _is_function(run[0]) for run in runs)
            parts += map(_joined, _fewer(report, runs, MOST_STAGES if is_list else _MOST_NAMED))
    return parts


def _is_worth_opening(report: Report, stage: Stage) -> bool:
    if stage.path is None or stage.times > 1 or sum(bool(layer.macs) for layer in stage.layers) <= 1:
        return False
    if stage.macs > _DOMINANT_SHARE * report.macs.total or _has_a_stack(report, stage):
        return True
    is_a_head = stage.name not in report.blocks.stages and len(_opened(report, stage)) <= MOST_STAGES
    return is_a_head and _share(report, stage) > _DOMINANT_SHARE


def _has_a_stack(report: Report, stage: Stage) -> bool:
    """Whether this is a tower, such as an encoder, around a list of repeated blocks."""
    if stage.path is None or stage.times > 1 or _is_numbered(stage) or _share(report, stage) <= _TOWER_SHARE:
        return False
    is_list = stage.type == "ModuleList"
    return any((is_list and it.times >= FEWEST_REPEATS) or _has_a_stack(report, it) for it in _opened(report, stage))


def _fewer(report: Report, runs: list[list[Stage]], most: int) -> list[list[Stage]]:
    """Joins the cheapest neighbours, and first those whose maps are of one size."""
    while len(runs) > 8 * most:
        runs = [[stage for run in runs[start : start + 2] for stage in run] for start in range(0, len(runs), 2)]

    def reluctance(index: int) -> tuple[bool, float]:
        first, second = runs[index], runs[index + 1]
        is_resized = (first[0].output_shape or [])[2:] != (second[0].output_shape or [])[2:]
        return is_resized, sum(_share(report, stage) for stage in first + second)

    while len(runs) > most:
        index = min(range(len(runs) - 1), key=reluctance)
        runs[index : index + 2] = [runs[index] + runs[index + 1]]
    return runs


def _share(report: Report, stage: Stage) -> float:
    return max(stage.params / max(report.params.total, 1), stage.macs / max(report.macs.total, 1))


def _is_slight(report: Report, stage: Stage) -> bool:
    return not stage.macs and (not stage.params or _share(report, stage) < 0.01)


def _runs(stages: list[Stage], belongs: Callable[[Stage, Stage], bool]) -> list[list[Stage]]:
    """A stage joins the run before it if it belongs with that run's first."""
    runs: list[list[Stage]] = []
    for stage in stages:
        if runs and belongs(runs[-1][0], stage):
            runs[-1].append(stage)
        else:
            runs.append([stage])
    return runs


def _is_numbered(stage: Stage) -> bool:
    return stage.name.rpartition(".")[2].isdigit()


def _is_function(stage: Stage) -> bool:
    return ":" in stage.layers[0].name and not stage.path


def _joined(run: list[Stage]) -> Stage:
    """Named and shaped for its modules and products; a function called after them needs no mention."""
    if len(run) == 1:
        return run[0]
    last = next((stage for stage in reversed(run) if stage.macs or not _is_function(stage)), run[0])
    layers = list(itertools.chain.from_iterable([*stage.layers] * stage.times for stage in run))
    last_name = last.last_name or (None if last is run[0] else last.name)
    return Stage(run[0].name, "", layers, last.output_shape, last_name=last_name)
