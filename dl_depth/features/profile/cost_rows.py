"""Groups layers by module into the rows of a profile's cost table. Rows always add up to the totals.

The table heads its first column "Stage", but a row is whatever suits the table: a module, a layer, or a run of
either. The stages of a model's structure are another thing, which `engine/figures/blocks.py` finds.
"""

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

# These are summed often, since a Python loop has a row for each of its operators.
_PARAMS = attrgetter("params")
_MACS = attrgetter("macs")
_WITHOUT_NUMBERS = str.maketrans("", "", digits + "#")


class CostRow(NamedTuple):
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
        """The trainable parameters of all its repeats, or None in a report that was stored without them."""
        counts = [layer.trainable_params for layer in self.layers]
        if None in counts:
            return None
        return self.times * sum(filter(None, counts))

    @property
    def label(self) -> str:
        """Its name in the table, such as `layers.0-31 x32`."""
        name = span_name(self.name, self.last_name) if self.last_name else show_module(self.name, self.type)
        return f"{name} x{self.times}" if self.times > 1 else name


def span_name(first: str, last: str) -> str:
    """Returns one name for the modules from the first to the last.

    >>> span_name("layers.0", "layers.79"), span_name("conv1", "maxpool")
    ('layers.0-79', 'conv1..maxpool')
    """
    parent, _, start = first.rpartition(".")
    other_parent, _, end = last.rpartition(".")
    if parent != other_parent:
        if last.startswith(parent + ":"):  # a function that the first's parent calls
            return f"{first}..{last.removeprefix(parent)}"
        return f"{first}..{last}"
    stem = start.rstrip(digits)
    differ_only_in_number = stem == end.rstrip(digits) and stem not in (start, end)
    if differ_only_in_number:
        return f"{first}-{end.removeprefix(stem)}"
    return f"{first}..{end}"


def whole_model(report: Report) -> CostRow:
    """Returns one row with every layer that ran."""
    return CostRow("", "", [layer for layer in report.layers if layer.output_shape is not None], None, path="")


def child_of(module: str, parent: str) -> str | None:
    """Returns the child of `parent` that holds `module`, or None if the two are the same."""
    if module == parent:
        return None
    start = len(parent) + 1 if parent else 0
    return module[:start] + module[start:].partition(".")[0]


def rows_to_depth(report: Report, depth: int | None) -> list[CostRow]:
    """Returns a row for each module `depth` levels down, or with None for every layer. Repeats are folded."""
    rows = [whole_model(report)]
    level = 0
    while (depth is None or level < depth) and any(row.path is not None for row in rows):
        rows = [child for row in rows for child in open_row(report, row, in_order=depth is None)]
        level += 1
    return rows


def open_row(
    report: Report, row: CostRow, *, in_order: bool = False, most_functions: float = math.inf
) -> list[CostRow]:
    """Returns the rows one level down, or the row itself if it cannot be opened.

    `in_order` lists a module again each time that the pass comes back to it. A longer run of functions than
    `most_functions`, as a Python loop makes, stays one row.
    """
    if row.path is None:
        return [row]
    children = []
    for (name, visit), layers in _layers_by_child(row.layers, row.path, in_order, most_functions).items():
        last = layers[-1]
        if len(layers) == 1:
            children.append(CostRow(last.label, last.type, layers, last.output_shape))
            continue
        module = report.modules.get(name)
        shape = last.output_shape
        if module and module.output_shape and not in_order:
            shape = module.output_shape
        is_module = visit >= 0
        children.append(CostRow(name, (module or last).type, layers, shape, name if is_module else None))
    return [_in_every_repeat(row, child) for child in _fold_repeats(children, saved_by_layer(report))]


def _layers_by_child(
    layers: Sequence[Layer], parent: str, in_order: bool, most_functions: float
) -> dict[tuple[str, int], list[Layer]]:
    """Groups a module's layers by its child that holds them. Each function that it calls itself stays alone.

    A key is a name, and a number that tells the visits to that name apart. The number is negative for functions.
    """
    groups: dict[tuple[str, int], list[Layer]] = {}
    by_module = itertools.groupby(layers, attrgetter("module"))
    for visit, (child, runs) in enumerate(itertools.groupby(by_module, lambda run: child_of(run[0], parent))):
        members = [layer for _, run in runs for layer in run]
        if child:
            groups.setdefault((child, visit if in_order else 0), []).extend(members)
        elif len(members) > most_functions:
            groups[f"{parent} ({len(members)} functions)".lstrip(), -1 - visit] = members
        else:
            groups |= {(layer.name, -2): [layer] for layer in members}
    return groups


def _in_every_repeat(parent: CostRow, child: CostRow) -> CostRow:
    """Makes the child of a folded row stand for that child in each of the row's repeats."""
    if parent.times == 1 or parent.path is None:
        return child
    prefix = span_name(parent.name, parent.last_name) if parent.last_name else parent.name
    return child._replace(
        name=prefix + child.name.removeprefix(parent.path),
        last_name=prefix + child.last_name.removeprefix(parent.path) if child.last_name else None,
        times=parent.times * child.times,
    )


def saved_by_layer(report: Report) -> dict[str, int]:
    """Returns the bytes that each layer saves for the backward pass. It is empty without a training step."""
    return report.train_step.memory.saved_by_layer if report.train_step else {}


def _fold_repeats(rows: list[CostRow], saved: dict[str, int]) -> list[CostRow]:
    """Replaces each run of rows that are alike by its first, with the count.

    Modules with names of their own, such as a student and its teacher, stay apart.
    """

    def likeness(row: CostRow) -> object:
        training = [(layer.trainable_params, saved.get(layer.name)) for layer in row.layers if layer.params or saved]
        return row.name.translate(_WITHOUT_NUMBERS), signature(row.layers), training

    folded = []
    for _, alike in itertools.groupby(rows, likeness):
        first, *repeats = alike
        folded.append(first._replace(times=1 + len(repeats), last_name=repeats[-1].name) if repeats else first)
    return folded
