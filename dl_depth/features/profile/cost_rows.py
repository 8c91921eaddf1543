"""Groups layers by module for the tables, folding blocks that repeat. Rows always add up to the totals."""

import itertools
import math
from collections.abc import Sequence
from operator import attrgetter
from string import digits
from typing import NamedTuple

from dl_depth.engine.figures.blocks import signature
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import show_module
from dl_depth.features.profile.report import Report

_PARAMS, _MACS = attrgetter("params"), attrgetter("macs")  # a loop has a stage for each of its operators
_WITHOUT_NUMBERS = str.maketrans("", "", digits + "#")


class Stage(NamedTuple):
    """A module, a single layer, or several in a row. `layers` are those of one of its `times` repeats."""

    name: str
    type: str
    layers: Sequence[Layer]
    output_shape: list[int] | None
    path: str | None = None  # the module to look into, if it can be opened
    times: int = 1
    last_name: str | None = None  # when it spans several

    @property
    def params(self) -> int:
        return self.times * sum(map(_PARAMS, self.layers))

    @property
    def macs(self) -> int:
        return self.times * sum(map(_MACS, self.layers))

    @property
    def trainable_params(self) -> int | None:
        """None in a report that was stored without them."""
        counts = [layer.trainable_params for layer in self.layers]
        return None if None in counts else self.times * sum(filter(None, counts))

    @property
    def label(self) -> str:
        name = span_name(self.name, self.last_name) if self.last_name else show_module(self.name, self.type)
        return f"{name} x{self.times}" if self.times > 1 else name


def span_name(first: str, last: str) -> str:
    """
    >>> span_name("layers.0", "layers.79"), span_name("conv1", "maxpool")
    ('layers.0-79', 'conv1..maxpool')
    """
    parent, _, start = first.rpartition(".")
    other_parent, _, end = last.rpartition(".")
    if parent != other_parent:
        return f"{first}..{last.removeprefix(parent) if last.startswith(parent + ':') else last}"
    stem = start.rstrip(digits)
    is_numbered = stem != start and stem == end.rstrip(digits) != end
    return f"{first}-{end.removeprefix(stem)}" if is_numbered else f"{first}..{end}"


def whole_model(report: Report) -> Stage:
    return Stage("", "", [layer for layer in report.layers if layer.output_shape is not None], None, path="")


def child_of(module: str, parent: str) -> str | None:
    """The child of `parent` that holds `module`."""
    if module == parent:
        return None
    start = len(parent) + bool(parent)
    return module[:start] + module[start:].partition(".")[0]


def opened(report: Report, stage: Stage, *, in_order: bool = False, most_functions: float = math.inf) -> list[Stage]:
    """One level down. `in_order` lists a module again each time that the pass comes back to it.

    A longer run of functions than `most_functions`, as a Python loop makes, stays one stage.
    """
    if stage.path is None:
        return [stage]
    groups: dict[tuple[str, int], list[Layer]] = {}
    runs = itertools.groupby(stage.layers, attrgetter("module"))
    for number, (child, parts) in enumerate(itertools.groupby(runs, lambda run: child_of(run[0], stage.path or ""))):
        layers = [layer for _, run in parts for layer in run]
        if child:
            groups.setdefault((child, number * in_order), []).extend(layers)
        elif len(layers) > most_functions:
            groups[f"{stage.path} ({len(layers)} functions)".lstrip(), -1 - number] = layers
        else:
            groups |= {(layer.name, -2): [layer] for layer in layers}
    children = []
    for (child, number), group in groups.items():
        last, module = group[-1], report.modules.get(child)
        if len(group) == 1:
            children.append(Stage(last.label, last.type, group, last.output_shape))
        else:
            shape = (not in_order and module and module.output_shape) or last.output_shape
            children.append(Stage(child, (module or last).type, group, shape, None if number < 0 else child))
    return [_inside(stage, child) for child in _folded(children, saved_by_layer(report))]


def _inside(parent: Stage, child: Stage) -> Stage:
    """A child of a folded block stands for that child in every repeat."""
    if parent.times == 1 or parent.path is None:
        return child
    prefix = span_name(parent.name, parent.last_name) if parent.last_name else parent.name
    first, last = (name and prefix + name.removeprefix(parent.path) for name in (child.name, child.last_name))
    return child._replace(name=first or "", last_name=last, times=parent.times * child.times)


def saved_by_layer(report: Report) -> dict[str, int]:
    return report.train_step.memory.saved_by_layer if report.train_step else {}


def _folded(stages: list[Stage], saved: dict[str, int]) -> list[Stage]:
    def likeness(stage: Stage) -> object:
        """Modules with names of their own, such as a student and its teacher, stay apart."""
        training = [(it.trainable_params, saved.get(it.name)) for it in stage.layers if it.params or saved]
        return stage.name.translate(_WITHOUT_NUMBERS), signature(stage.layers), training

    runs = [list(run) for _, run in itertools.groupby(stages, likeness)]
    return [run[0]._replace(times=len(run), last_name=run[-1].name) if len(run) > 1 else run[0] for run in runs]


def to_depth(report: Report, depth: int | None) -> list[Stage]:
    """Modules `depth` levels down, or with None every layer."""
    stages = [whole_model(report)]
    for _ in itertools.count() if depth is None else range(depth):
        if all(stage.path is None for stage in stages):
            break
        stages = [child for stage in stages for child in opened(report, stage, in_order=depth is None)]
    return stages
