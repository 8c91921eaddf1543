"""Where a failure happened, and what ran before it."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dl_depth.engine.graph.faults import Edit, Failure, Fault, Fix, FunctionCall
from dl_depth.engine.graph.settings import Adaptive, Permute, Reduce
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import MULTIPLYING, REARRANGING, Call, Kind, Node, Value
from dl_depth.support.records import Record

_BY_ELEMENT = (Kind.ACTIVATION, Kind.OTHER, *REARRANGING)


class Site(Record, frozen=True):
    values: Sequence[Value]
    nodes: Sequence[Node]
    calls: Sequence[Call]
    # The modules that are layers of torch.nn. A subclass with a forward of its own has its name here.
    layers: Mapping[str, str] = {}
    module: str = ""
    source: str | None = None
    node: int = 0
    # The rest are known only in a pass that tries edits.
    edits: Sequence[Edit] = ()
    functions: Sequence[tuple[int, FunctionCall, list[int]]] = ()  # each with its first node, and its tensors' values
    names: Mapping[int, str] = {}  # by value, of the tensors that modules hold

    def shape(self, value: int) -> Shape:
        return self.values[value].shape

    def at(self, index: int) -> "Site":
        """The place of an earlier node."""
        node = self.nodes[index]
        return self._replace(module=self.calls[node.call].module, source=node.source, node=index)

    @property
    def name(self) -> str:
        return self.module or "the model"

    def behind(self, value: int) -> Iterator[tuple[int, Node, int]]:
        """The nodes on the way back to the input, each with the largest operand that it got from there."""
        while (index := self.values[value].producer) is not None:
            node = self.nodes[index]
            varying = [operand for operand in node.inputs if self.values[operand].varies]
            if not varying:
                return
            value = max(varying, key=lambda it: (math.prod(self.shape(it)), self.values[it].products_before))
            yield index, node, value

    def shaper(self, value: int) -> tuple[int, Node, int] | None:
        """The latest node behind this value that did more than work element by element."""
        for index, node, operand in self.behind(value):
            if node.kind not in _BY_ELEMENT or self.shape(operand) != self.shape(value):
                return index, node, operand
        return None

    def is_reshape(self, node: Node) -> bool:
        return node.kind in REARRANGING and node.op.endswith(("view", "reshape")) and not node.settings

    def is_input(self, value: int) -> bool:
        """Whether no layer has touched it."""
        return self.values[value].varies and not self.values[value].learned

    def is_map(self, value: int) -> bool:
        """Whether this is a batch of images or signals, with its channels on axis 1."""
        rank, axis = len(self.shape(value)), 1
        for _, node, operand in self.behind(value) if rank > 2 else ():
            if node.kind in MULTIPLYING or node.kind is Kind.GATHER:
                is_by_pixel = node.op == "linear" and axis == rank - 1 > 2
                return is_by_pixel or (node.kind is Kind.CONVOLUTION and axis == 1)
            if isinstance(node.settings, Permute) and len(self.shape(operand)) == rank:
                axis = node.settings.order[axis]
            elif node.kind in REARRANGING and self.shape(operand)[:2] != self.shape(node.outputs[0])[:2]:
                return False
        return rank > 3 and axis == 1

    def is_channels_last(self, value: int) -> bool:
        """Whether the layer that made this value left its channels on the last axis."""
        rank = len(self.shape(value))
        axis = rank - 1
        for _, node, operand in self.behind(value) if rank else ():
            if node.kind in MULTIPLYING or node.op in ("embedding", "layer_norm", "rms_norm"):
                return axis == (1 if node.kind is Kind.CONVOLUTION else rank - 1)
            if len(self.shape(operand)) != rank:
                break
            axis = node.settings.order[axis] if isinstance(node.settings, Permute) else axis
        return rank <= 3

    def by_depth(self, operands: Sequence[int]) -> list[int]:
        """The shortcut first: it has crossed the fewest layers."""
        return sorted(operands, key=lambda it: (not self.values[it].carries, self.values[it].products_before, it))

    def own_way(self, value: int, operands: Sequence[int]) -> list[tuple[int, Node, int]]:
        """What is behind one operand of a merge, back to where it parted from the others."""
        shared = {index for other in operands if other != value for index, _, _ in self.behind(other)}
        return list(itertools.takewhile(lambda step: step[0] not in shared, self.behind(value)))

    def grows_with_input(self, value: int) -> bool:
        """Whether a larger input would give this value more elements a sample."""
        for _, node, _ in self.behind(value):
            is_dense = node.kind is Kind.PRODUCT and len(self.shape(node.outputs[0])) < 3
            if is_dense or isinstance(node.settings, Adaptive | Reduce):
                return False
        return self.values[value].varies

    def _function(self) -> tuple[FunctionCall | None, list[int]]:
        position = bisect_right(self.functions, self.node, key=lambda function: function[0])
        return self.functions[position - 1][1:] if position else (None, [])

    @property
    def is_edited(self) -> bool:
        call = self._function()[0]
        return any(edit.call == call if edit.call else edit.module == self.module for edit in self.edits)

    def edit(self, layer: str, expression: str) -> Edit:
        """Replaces what runs here, which is either a module or a call inside one."""
        return Edit("replace", self.module, layer) if self.layers.get(self.module) == "" else self.call_edit(expression)

    def call_edit(self, code: str) -> Edit:
        return Edit("call", self.module, code, self._function()[0])

    def operand_edit(self, value: int, code: str) -> Edit:
        call, values = self._function()
        if value not in values:  # it was made inside torch, where nobody can edit
            return Edit("operand", self.module, code)
        return Edit("operand", self.module, code, call, values.index(value))

    def fault(self, operands: Sequence[int], shapes: Sequence[Shape], message: str, fix: Fix, **more: Any) -> Fault:
        return Fault(self.module, self.source, tuple(operands), tuple(shapes), message, fix, **more)

    def failure(self, readings: Sequence[Fault], **more: Any) -> Failure:
        call = self._function()[0] if self.layers.get(self.module) != "" else None
        function = call.function if call and (call.module, call.source) == (self.module, self.source) else ""
        return Failure(self.node, self.module, self.source, function, tuple(readings), **more)
