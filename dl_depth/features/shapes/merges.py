"""Residual sums and concatenations, and the places where shapes do not fit."""

import re
from collections.abc import Sequence
from typing import Any

from dl_depth.engine.figures.depth.bitsets import is_subset
from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.graph.faults import Failure, Fault, Fix
from dl_depth.engine.graph.module_paths import show_module
from dl_depth.engine.graph.settings import Join
from dl_depth.engine.graph.shapes import broadcast, show_shape
from dl_depth.engine.graph.trace import Kind, Node
from dl_depth.features.shapes.allowing import has_allow_comment, is_named
from dl_depth.features.shapes.explaining import causes
from dl_depth.features.shapes.explaining.broadcasts import outer_broadcasts, shrank_by_accident
from dl_depth.features.shapes.explaining.operands import wrong_sum
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.ties import without_untying
from dl_depth.support.errors import listed
from dl_depth.support.records import Record, grouped

_UNTRIED = Fix("No fix was tried here. dldepth shapecheck tries them.")
_MEANT = Fix("A comment on its line allows it.")
_KINDS_THAT_RUN = ("broadcast", "batch")
_MOST_EDITS_SHOWN = 4
_WIDEST_CODE = 76


class Merge(Record, frozen=True):
    """A residual sum or a concatenation that ran."""

    kind: str  # identity, projection, parallel (a sum of two branches) or concatenation
    module: str
    shapes: list[list[int]]  # the shortcut's first
    source: str | None = None


class Problem(Record, frozen=True):
    """One shape mistake as it is reported: its cause, and its fix."""

    kind: str  # mismatch, which fails on shapes; error, which fails otherwise; or broadcast or batch, which run
    module: str
    shapes: list[list[int | str]]  # for a layer, what it got and what it expects
    message: str
    fix: dict[str, Any]
    source: str | None = None
    producers: list[str] | None = None  # where the first shapes came from
    layer: str | None = None  # its name in the layer table
    module_type: str = ""
    depends_on_size: bool = False  # an input of another height, width or length might not have it
    repeats: list[str] = []  # the other modules with the same mistake, which the fix mends too
    in_training: bool = False  # it was found in the pass in training mode

    @property
    def runs(self) -> bool:
        """Whether the code runs in spite of it, so that it may be meant."""
        return self.kind in _KINDS_THAT_RUN


class MergeFinder:
    """Finds the `merges` of a pass, and all its `failures`: those that raised, and the mistakes that run.

    A pass that tries edits gives its `site`, and its failures are then followed back to earlier causes too.
    """

    def __init__(self, table: LayerTable, site: Site | None = None) -> None:
        self._table = table
        self._topology = table.topology
        self._ancestry = table.ancestry
        self._trace = table.topology.trace
        self._input_bits = (1 << len(self._trace.inputs)) - 1
        self.site = site or Site(self._trace.values, self._trace.nodes, self._trace.calls)
        self.merges, broadcast_sums = self._find_merges()
        self.failures: list[Failure] = []
        self.allowed: list[Problem] = []  # by a comment on their line
        for failure in self._find_failures(broadcast_sums):
            if failure.kind in _KINDS_THAT_RUN and _is_commented(failure):
                self.allowed.append(self.problem(failure, failure.explanations[0], _MEANT))
            else:
                self.failures.append(failure)

    def _find_merges(self) -> tuple[list[Merge], list[Failure]]:
        """Returns the merges, and a failure for each residual sum among them that runs only by broadcasting."""
        site, trace, topology = self.site, self._trace, self._topology
        merges = []
        broadcast_sums = []
        for index in sorted(topology.merging):
            node = trace.nodes[index]
            operands = site.shortcut_first(topology.carriers(node))
            kind = self._merge_kind(node, operands)
            if kind is None:
                continue
            shapes = [list(site.shape(value)) for value in operands]
            merges.append(Merge(kind, trace.module_of(node), shapes, node.source))
            if kind in ("identity", "projection") and self._is_accidental_broadcast(*operands):
                here = site.at(index)
                faults = wrong_sum(here, operands, "are added only by broadcasting")
                broadcast_sums.append(here.failure(faults, kind="broadcast")._replace(may_be_meant=True))
        return merges, broadcast_sums

    def _find_failures(self, broadcast_sums: list[Failure]) -> list[Failure]:
        """Returns the failures in the order of the pass. Of the mistakes that run, a node has at most one."""
        silent: dict[int, Failure] = {}
        if changed_batch := causes.changed_batch(self.site, self._trace):
            silent[changed_batch.node] = changed_batch
        for failure in (*outer_broadcasts(self.site), *broadcast_sums):
            silent.setdefault(failure.node, failure)
        failures = sorted([*self._trace.failures, *silent.values()], key=lambda failure: failure.node)
        if not self.site.functions:  # no edit could be tried
            return failures
        return [without_untying(self.site, causes.with_earlier_causes(self.site, failure)) for failure in failures]

    @property
    def problems(self) -> list[Problem]:
        """Each failure with its likeliest explanation, and without a fix, since none has run."""
        return [self.problem(failure, failure.explanations[0], _UNTRIED) for failure in self.failures]

    def problem(self, failure: Failure, fault: Fault, fix: Fix) -> Problem:
        """Returns a failure as it is reported, with the explanation and the fix that were chosen."""
        return Problem(
            kind=failure.kind,
            module=fault.module,
            shapes=[list(shape) for shape in fault.shapes],
            message=fault.message,
            fix=fix.to_dict(),
            source=fault.source,
            producers=[self.name_producer(value) for value in fault.operands],
            layer=self._next_layer(failure.node),
            module_type=self._trace.module_types.get(fault.module, ""),
            depends_on_size=any(explanation.depends_on_size for explanation in failure.explanations),
        )

    def _next_layer(self, start: int) -> str | None:
        """Returns the name of the first row of the layer table that has a node at or after this one."""
        for index in range(start, len(self._trace.nodes)):
            if index in self._table.row_of:
                return self._table.names[self._table.row_of[index]]
        return None

    def name_producer(self, value: int) -> str:
        """Names the latest weight layer behind a value, or else the input or the tensor that it comes from."""
        trace = self._trace
        latest = self._topology.frontier[value].bit_length() - 1
        if latest in self._topology.node_of:
            # A frontier has only one of the layers that are fused, as two factors of a product are.
            leader = self._topology.leader
            layers = (index for index, _, _ in self.site.behind(value) if index in self._topology.vertex_of)
            nearest = next(layers, None)
            if nearest is None or leader(self._topology.vertex_of[nearest]) != latest:
                nearest = self._topology.node_of[latest]
            return self._table.names[self._table.row_of[nearest]]
        if origins := trace.values[value].lineage.origins:
            if len(trace.inputs) == 1:
                return "the input"
            number = origins.bit_length()
            return f"input {trace.input_specs[number - 1].name or number}"

        while (producer := trace.values[value].producer) is not None and trace.nodes[producer].inputs:
            value = trace.nodes[producer].inputs[0]
        if (parameter := trace.values[value].parameter) is not None:
            return trace.parameters[parameter].name
        if value in self.site.names:
            return self.site.names[value]
        if producer is not None and (line := trace.nodes[producer].source):
            return f"a constant made at {line}"
        return "a constant"

    def _merge_kind(self, node: Node, operands: list[int]) -> str | None:
        """Returns the node's `Merge.kind`, or None if it does not join different paths. The shortcut is first."""
        frontier = self._topology.frontier  # by value, the latest weight layers behind it, as bits
        if isinstance(node.settings, Join) and len({frontier[part] for part in operands}) > 1:
            return "concatenation"
        if node.kind is not Kind.SUM or len(operands) != 2:
            return None
        shortcut, branch = operands
        if frontier[shortcut] == frontier[branch]:
            return None
        behind_branch = self._ancestry[branch].any
        if is_subset(frontier[shortcut], behind_branch):
            return "identity"
        if self._have_different_inputs(shortcut, branch):
            return None  # an embedding from another input
        # A projection is the shortcut's one layer, and reads what the branch has read too.
        shortcut_layers = frontier[shortcut] & ~behind_branch
        if shortcut_layers.bit_count() != 1:
            return "parallel"
        reads_from_branch = is_subset(self._topology.feed.get(shortcut_layers.bit_length() - 1, 0), behind_branch)
        is_branch_deeper = self._trace.values[branch].products_before > self._trace.values[shortcut].products_before
        return "projection" if reads_from_branch and is_branch_deeper else "parallel"

    def _have_different_inputs(self, first: int, second: int) -> bool:
        """Whether one of the model's inputs is behind one value and not behind the other."""
        return bool((self._ancestry[first].any ^ self._ancestry[second].any) & self._input_bits)

    def _is_accidental_broadcast(self, shortcut: int, branch: int) -> bool:
        """Whether one term of a sum is spread over an axis that a layer shrank to 1.

        If each term is spread over the other's axes, as a gate by channel and a gate by pixel are, that is meant.
        """
        shortcut_shape, branch_shape = self.site.shape(shortcut), self.site.shape(branch)
        if shortcut_shape == branch_shape or self._have_different_inputs(shortcut, branch):
            return False
        if broadcast(shortcut_shape, branch_shape) not in (shortcut_shape, branch_shape):
            return False
        for axis in range(1, min(len(shortcut_shape), len(branch_shape)) + 1):  # counted from the end
            if shortcut_shape[-axis] != branch_shape[-axis]:
                spread = shortcut if shortcut_shape[-axis] == 1 else branch
                if shrank_by_accident(self.site, spread, axis):
                    return True
        return False


def _is_commented(failure: Failure) -> bool:
    """Whether `# dldepth: allow` stands on the line of a failure, or on that of one of its possible causes."""
    return any(map(has_allow_comment, {failure.source, *(fault.source for fault in failure.explanations)}))


def as_one(problems: Sequence[Problem], fix: dict[str, Any]) -> Problem:
    """Returns the first of several problems that have one cause, with the fix that mends them all."""
    first = problems[0]
    modules = dict.fromkeys(module for problem in problems for module in (problem.module, *problem.repeats))
    del modules[first.module]
    return first._replace(fix=fix, repeats=[module for module in modules if module])


def explain_each(problems: Sequence[Problem]) -> list[tuple[Problem, list[str]]]:
    """Returns each problem with its lines of plain text. The same problem in the repeats of a block comes once."""

    def likeness(problem: Problem) -> tuple[object, ...]:
        return problem.kind, problem.source, problem.message, re.sub("[0-9]+", "*", problem.module)

    explained = []
    for alike in grouped(problems, likeness).values():
        first = alike[0]
        lines = _problem_lines(first)
        modules = dict.fromkeys(module for problem in alike for module in (problem.module, *problem.repeats))
        del modules[first.module]
        if modules:
            lines.append(f"The same in {listed(modules, most=2)}.")
        explained.append((first, lines))
    return explained


def _problem_lines(problem: Problem) -> list[str]:
    """Returns a problem as lines of plain text: where, what, and from which layers."""
    place = "the model's own forward"
    if problem.module:
        place = f"module {show_module(problem.module, problem.module_type)}"
    if problem.source:
        place += f" ({problem.source})"
    if problem.in_training:
        place += ", in training"
    title = "Batch size changed" if problem.kind == "batch" else problem.kind.title()
    lines = [f"{title} in {place}", problem.message]
    origins = dict.fromkeys(
        f"{show_shape(shape)} from {producer}"
        for shape, producer in zip(problem.shapes, problem.producers or (), strict=False)
    )
    if origins:
        lines.append(f"From: {'; '.join(origins)}")
    return lines


def fix_lines(fix: dict[str, Any]) -> list[str]:
    """Returns a fix as lines of plain text: its advice, and then its code. Only what has run is called a fix."""
    if not fix["code"]:
        return [fix["advice"]]
    warning = " This changes the result." if fix.get("changes_result") else ""
    return [f"Fix: {fix['advice']}{warning}", *code_lines(fix["code"])]


def code_lines(code: str) -> list[str]:
    """Returns the lines to show of some edits' code, which are few and fit a terminal."""
    edits = code.splitlines()
    if len(edits) > _MOST_EDITS_SHOWN:
        kept = _MOST_EDITS_SHOWN - 1
        edits = [*edits[:kept], f"# and {len(edits) - kept} more, which --json lists"]
    lines = []
    for edit in edits:
        if len(edit) <= _WIDEST_CODE:
            lines.append(edit)
        else:  # its comment goes on a line above it
            lines += reversed(re.split("  (?=#)", edit))
    return lines


def split_allowed(problems: Sequence[Problem], patterns: Sequence[str]) -> tuple[list[Problem], list[Problem]]:
    """Returns the problems that stand, and those that the patterns allow.

    Only a problem that runs can be allowed. Those that a comment accepts were set aside when the model was profiled.
    """
    standing = []
    allowed = []
    for problem in problems:
        if problem.runs and is_named((problem.module, *problem.repeats), problem.source, patterns):
            allowed.append(problem)
        else:
            standing.append(problem)
    return standing, allowed
