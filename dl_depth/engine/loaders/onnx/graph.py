"""An ONNX graph as plain values. Functions are inlined, and a name means one value in all of a file's subgraphs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dl_depth.engine.loaders.onnx.tensors import StoredTensor

SHAPE_READERS = ("Shape", "Size")  # their results depend on no element


class Declared(NamedTuple):
    """What a file says of a tensor. An axis is a size, a symbol, or None if it is free and has no name."""

    data_type: int
    axes: tuple[int | str | None, ...] | None


@dataclass(eq=False)
class Step:
    """One node. An operand or a result that is left out has an empty name."""

    op: str  # with its domain in front, unless that is ONNX's own
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int  # the version of its domain
    metadata: dict[str, str] = field(default_factory=dict)
    scope: tuple[str, ...] = ()  # the paths of the modules that call it, outermost first

    @property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> list[str]:
        """The values that it needs: its operands, and those that its subgraphs take from outside."""
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captured)]


@dataclass(eq=False)
class Graph:
    """A file's graph, or the body of a branch or a loop, with its steps in the order in which they run."""

    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    captured: list[str]  # the values that it takes from outside

    def all_steps(self) -> Iterator[Step]:
        """Yields its steps, each after those of its own subgraphs."""
        for step in self.steps:
            for subgraph in step.subgraphs:
                yield from subgraph.all_steps()
            yield step


@dataclass(eq=False)
class OnnxFile:
    """All that is read from one file. Builds of its module share it."""

    name: str
    graph: Graph
    stored: dict[str, StoredTensor]
    declared: dict[str, Declared]
    learned_numbers: set[str] = field(default_factory=set)  # a tensor of one element is learned if it is here
    folded_constants: set[str] = field(default_factory=set)  # the exporter computed them, by its own account

    def __deepcopy__(self, _: Any) -> "OnnxFile":
        return self

    def all_graphs(self) -> list[Graph]:
        return [self.graph, *(subgraph for step in self.graph.all_steps() for subgraph in step.subgraphs)]

    def data_type_of(self, name: str) -> int | None:
        """Returns ONNX's number for the type of a value, if the file gives it."""
        known = self.stored.get(name) or self.declared.get(name)
        return known.data_type if known else None

    def readers(self) -> dict[str, list[tuple[Step, int]]]:
        """Returns the steps that take each value as an operand, with its position among their operands."""
        found: dict[str, list[tuple[Step, int]]] = {}
        for step in self.graph.all_steps():
            for position, name in enumerate(step.inputs):
                found.setdefault(name, []).append((step, position))
        return found

    def computed_from(self, sources: set[str]) -> set[str]:
        """Returns these values, and all whose elements may depend on theirs."""
        found = set(sources)
        _spread(self.graph, found)
        return found


def _spread(graph: Graph, found: set[str]) -> None:
    """Adds the graph's values that depend on those `found`. What enters a loop is taken to reach all its variables."""
    for step in graph.steps:
        is_reached = step.op not in SHAPE_READERS and not found.isdisjoint(step.reads)
        for subgraph in step.subgraphs:
            if is_reached:
                found.update(subgraph.inputs)
            _spread(subgraph, found)
            is_reached |= not found.isdisjoint(subgraph.outputs)
        if is_reached:
            found.update(filter(None, step.outputs))
