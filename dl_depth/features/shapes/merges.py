"""Residual sums and concatenations, and the places where shapes do not fit."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from dl_depth.engine.figures.depth.bitsets import is_subset
from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.graph.faults import Failure, Fault, Fix
from dl_depth.engine.graph.module_paths import is_within, show_module
from dl_depth.engine.graph.settings import Join
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import Kind
from dl_depth.features.shapes.explaining import causes
from dl_depth.features.shapes.explaining.broadcasts import outer_broadcasts, shrank_by_accident
from dl_depth.features.shapes.explaining.operands import wrong_sum
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.support.errors import listed
from dl_depth.support.records import Record, grouped

_UNTRIED = Fix("No fix was tried here. dldepth shapecheck tries them.")


class Merge(Record, frozen=True):
    """`kind` is identity, projection, parallel (a sum of two branches) or concatenation. The shortcut is first."""

    kind: str
    module: str
    shapes: list[list[int]]
    source: str | None = None


class Problem(Record, frozen=True):
    """`kind` is mismatch, or broadcast or batch, which run. A layer's `shapes` are what it got and expects."""

    kind: str
    module: str
    shapes: list[list[int | str]]
    message: str
    fix: dict[str, Any]
    source: str | None = None
    producers: list[str] | None = None
    layer: str | None = None  # its name in the layer table
    module_type: str = ""
    depends_on_size: bool = False  # an input of another height, width or length might not have it
    repeats: list[str] = []  # the other modules with the same mistake, which the fix mends too
    in_training: bool = False  # it was found in the pass in training mode


class MergeFinder:
    """Lists the merges, and completes the trace's failures with those that run and with their earlier causes."""

    def __init__(self, table: LayerTable, site: Site | None = None) -> None:
        self._topology = topology = table.topology
        self._ancestry, self._table = table.ancestry, table
        self._trace = trace = topology.trace
        self.site = site = site or Site(trace.values, trace.nodes, trace.calls)
        self._input_bits = (1 << len(trace.inputs)) - 1
        self.merges: list[Merge] = []
        running = [*causes.changed_batch(site, trace), *outer_broadcasts(site)]
        for index in sorted(topology.merging):
            node = trace.nodes[index]
            operands = site.by_depth(topology.carriers(node))
            kind = self._residual_kind(*operands) if node.kind is Kind.SUM and len(operands) == 2 else None
            if isinstance(node.settings, Join) and len({topology.frontier[part] for part in operands}) > 1:
                kind = "concatenation"
            if kind:
                shapes = [list(site.shape(value)) for value in operands]
                self.merges.append(Merge(kind, trace.module_of(node), shapes, node.source))
            if kind in ("identity", "projection") and self._is_accidental_broadcast(*operands):
                faults = wrong_sum(site.at(index), operands, "are added only by broadcasting")
                running.append(site.at(index).failure(faults, kind="broadcast"))
        found = sorted([*trace.failures, *{it.node: it for it in reversed(running)}.values()], key=lambda it: it.node)
        self.failures = [causes.with_causes(site, it) if site.functions else it for it in found]

    @property
    def problems(self) -> list[Problem]:
        """Without fixes, since none has run."""
        return [self.problem(it, it.readings[0], _UNTRIED) for it in self.failures]

    def problem(self, failure: Failure, fault: Fault, fix: Fix) -> Problem:
        rows = self._table.row_of
        row = next((rows[index] for index in range(failure.node, len(self._trace.nodes)) if index in rows), None)
        return Problem(
            kind=failure.kind,
            module=fault.module,
            shapes=[list(shape) for shape in fault.shapes],
            message=fault.message,
            fix=fix.to_dict(),
            source=fault.source,
            producers=[self._producer(value) for value in fault.operands],
            layer=None if row is None else self._table.names[row],
            module_type=self._trace.module_types.get(fault.module, ""),
            depends_on_size=any(reading.depends_on_size for reading in failure.readings),
        )

    def _producer(self, value: int) -> str:
        """The latest weight layer behind this value; failing that, the input or the tensor that it comes from."""
        trace, latest = self._trace, self._topology.frontier[value].bit_length() - 1
        if latest in self._topology.node_of:
            return self._table.names[self._table.row_of[self._topology.node_of[latest]]]
        if origins := trace.values[value].lineage.origins:
            number = origins.bit_length()
            return "the input" if len(trace.inputs) == 1 else f"input {trace.input_specs[number - 1].name or number}"
        while (producer := trace.values[value].producer) is not None and trace.nodes[producer].inputs:
            value = trace.nodes[producer].inputs[0]
        if (parameter := trace.values[value].parameter) is not None:
            return trace.parameters[parameter].name
        line = None if producer is None else trace.nodes[producer].source
        return self.site.names.get(value, f"a constant made at {line}" if line else "a constant")

    def _residual_kind(self, shortcut: int, branch: int) -> str | None:
        frontier, behind = self._topology.frontier, self._ancestry[branch].any
        if frontier[shortcut] == frontier[branch]:
            return None
        if is_subset(frontier[shortcut], behind):
            return "identity"
        if (self._ancestry[shortcut].any ^ behind) & self._input_bits:
            return None  # an embedding from another input
        own = frontier[shortcut] & ~behind
        is_deeper = self._trace.values[branch].products_before > self._trace.values[shortcut].products_before
        is_one_layer = own.bit_count() == 1 and is_subset(self._topology.feed.get(own.bit_length() - 1, 0), behind)
        return "projection" if is_deeper and is_one_layer else "parallel"

    def _is_accidental_broadcast(self, shortcut: int, branch: int) -> bool:
        if (self._ancestry[shortcut].any ^ self._ancestry[branch].any) & self._input_bits:
            return False
        sizes = zip(reversed(self.site.shape(shortcut)), reversed(self.site.shape(branch)), strict=False)
        spread = (
            (shortcut if one == 1 else branch, axis) for axis, (one, other) in enumerate(sizes, 1) if one != other
        )
        return any(shrank_by_accident(self.site, term, axis) for term, axis in spread)


def explain(problem: Problem) -> list[str]:
    """A problem as lines of plain text: where, what, and from which layers."""
    place = (
        f"module {show_module(problem.module, problem.module_type)}" if problem.module else "the model's own forward"
    )
    place += (f" ({problem.source})" if problem.source else "") + (", in training" if problem.in_training else "")
    lines = [f"{'Batch size changed' if problem.kind == 'batch' else problem.kind.title()} in {place}", problem.message]
    origins = [
        f"{show_shape(it)} from {name}" for it, name in zip(problem.shapes, problem.producers or (), strict=False)
    ]
    return [*lines, f"From: {'; '.join(dict.fromkeys(origins))}"] if origins else lines


def fix_lines(fix: dict[str, Any]) -> list[str]:
    """Its advice, and then its code. Only what has run is called a fix."""
    edits = (fix["code"] or "").splitlines()
    shown = edits if len(edits) <= 4 else [*edits[:3], f"# and {len(edits) - 3} more, which --json lists"]
    code = [line for edit in shown for line in ([edit] if len(edit) <= 76 else re.split("  (?=#)", edit)[::-1])]
    return [f"Fix: {fix['advice']}" if edits else fix["advice"], *code]


def explain_each(problems: Sequence[Problem]) -> list[tuple[Problem, list[str]]]:
    """The same problem in the repeats of a block is explained once."""
    alike = grouped(problems, lambda it: (it.kind, it.source, it.message, re.sub("[0-9]+", "*", it.module)))
    found = []
    for first, *others in alike.values():
        modules = (module for it in (first, *others) for module in (it.module, *it.repeats))
        places = dict.fromkeys(module for module in modules if module != first.module)
        found.append((first, explain(first) + ([f"The same in {listed(places, most=2)}."] if places else [])))
    return found


def split_allowed(problems: Sequence[Problem], patterns: Sequence[str]) -> tuple[list[Problem], list[Problem]]:
    """Those that stand, and those that run and are accepted by a module path, a wildcard or a source line."""

    own = [pattern.strip() for pattern in patterns if pattern]

    def is_named(module: str, source: str) -> bool:
        places = (module or ".", source, source.rpartition("/")[2])
        return any(is_within(module, it) or any(fnmatchcase(place, it) for place in places) for it in own)

    def is_allowed(it: Problem) -> bool:
        return it.kind != "mismatch" and all(is_named(module, it.source or "") for module in (it.module, *it.repeats))

    return [p for p in problems if not is_allowed(p)], [p for p in problems if is_allowed(p)]
