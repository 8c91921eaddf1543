"""Where a failure happened, and what ran before it.

Values and nodes are passed around as their numbers in the trace. A "map" is a feature map: a batch of images, volumes
or signals with its channels on axis 1.
"""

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

# One step back towards the input: a node's index, the node, and its operand on that path.
PathStep = tuple[int, Node, int]
# A call of a torch function: the index of its first node, the call, and the values of its tensors.
RecordedFunction = tuple[int, FunctionCall, list[int]]


class Site(Record, frozen=True):
    """A place in a pass (`module`, `source` and `node`), with all that was recorded around it."""

    values: Sequence[Value]
    nodes: Sequence[Node]
    calls: Sequence[Call]
    # The modules that are layers of torch.nn, by path. A subclass with a forward of its own has its class's name here,
    # and any other layer has "".
    layers: Mapping[str, str] = {}
    module: str = ""
    source: str | None = None
    node: int = 0
    # The rest are known only in a pass that tries edits.
    edits: Sequence[Edit] = ()
    functions: Sequence[RecordedFunction] = ()
    names: Mapping[int, str] = {}  # by value, of the tensors that modules hold
    ties: Mapping[str, str] = {}  # by each module that shares a weight, another that holds it
    held_numbers: Mapping[str, frozenset[int]] = {}  # by module, the whole numbers that it keeps as attributes

    def at(self, index: int) -> "Site":
        """Returns the site of an earlier node."""
        node = self.nodes[index]
        return self._replace(module=self.calls[node.call].module, source=node.source, node=index)

    @property
    def name(self) -> str:
        """What a message calls the module here."""
        return self.module or "the model"

    def shape(self, value: int) -> Shape:
        return self.values[value].shape

    def result_shape(self, node: Node) -> Shape:
        return self.values[node.outputs[0]].shape

    def is_layer(self, module: str) -> bool:
        """Whether the module is a layer of torch.nn, or a subclass of one."""
        return module in self.layers

    def is_stock_layer(self, module: str) -> bool:
        """Whether the module runs the `forward` of a layer of torch.nn, which the user cannot edit."""
        return self.layers.get(module) == ""

    def is_reshape(self, node: Node) -> bool:
        return node.kind in REARRANGING and node.op.endswith(("view", "reshape")) and not node.settings

    def is_weight_layer(self, node: Node) -> bool:
        is_layer = node.kind in MULTIPLYING or node.op == "embedding"
        return is_layer and any(self.values[value].is_weight for value in node.operands)

    # Following a value back towards the input

    def behind(self, value: int) -> Iterator[PathStep]:
        """Yields the nodes on the way from a value back to the input. At a fork it follows the largest operand."""
        while (index := self.values[value].producer) is not None:
            node = self.nodes[index]
            varying = [operand for operand in node.inputs if self.values[operand].varies]
            if not varying:
                return
            value = max(varying, key=self._size_and_depth)
            yield index, node, value

    def _size_and_depth(self, value: int) -> tuple[int, int]:
        return math.prod(self.shape(value)), self.values[value].products_before

    def shaper(self, value: int) -> PathStep | None:
        """Returns the node that gave a value its shape: the latest that did more than work element by element."""
        for index, node, operand in self.behind(value):
            if node.kind not in _BY_ELEMENT or self.shape(operand) != self.shape(value):
                return index, node, operand
        return None

    def path_since_fork(self, value: int, operands: Sequence[int]) -> list[PathStep]:
        """Returns what is behind one operand of a merge, back to where it parted from the other operands."""
        shared = {index for other in operands if other != value for index, _, _ in self.behind(other)}
        return list(itertools.takewhile(lambda step: step[0] not in shared, self.behind(value)))

    def shortcut_first(self, operands: Sequence[int]) -> list[int]:
        """Sorts the operands of a merge by how many layers they have crossed. Tables and constants come last."""

        def depth(operand: int) -> tuple[bool, int, int]:
            value = self.values[operand]
            return not value.carries, value.products_before, operand

        return sorted(operands, key=depth)

    # What a value is

    def is_input(self, value: int) -> bool:
        """Whether the value comes from the model's input, and no layer has touched it."""
        return self.values[value].varies and not self.values[value].learned

    def is_table(self, value: int) -> bool:
        """Whether the value comes from a stored tensor or a range, and was not repeated for each sample."""
        if self.values[value].varies:
            return False
        while (producer := self.values[value].producer) is not None:
            node = self.nodes[producer]
            if node.op in ("expand", "repeat"):
                return False
            if not node.operands:
                return node.op == "arange"
            value = node.operands[0]
        return True

    def batch_behind(self, value: int) -> int | None:
        """Returns the size of the first axis of the input that the value comes from, if that may be a batch."""
        if not self.values[value].varies:
            return None
        inputs = [value, *(operand for _, _, operand in self.behind(value))]
        shape = self.shape(inputs[-1])
        return shape[0] if len(shape) > 1 else None

    def has_batch_first(self, value: int) -> bool:
        return self.shape(value)[:1] == (self.batch_behind(value),)

    def is_map(self, value: int) -> bool:
        """Whether the value is a batch of images or signals, with its channels on axis 1."""
        rank = len(self.shape(value))
        if rank <= 2:
            return False
        axis = 1  # where the value's axis 1 lies at each earlier step
        for _, node, operand in self.behind(value):
            if node.kind in MULTIPLYING or node.kind is Kind.GATHER:
                is_linear_by_pixel = node.op == "linear" and rank > 3 and axis == rank - 1
                return is_linear_by_pixel or (node.kind is Kind.CONVOLUTION and axis == 1)
            if isinstance(node.settings, Permute) and len(self.shape(operand)) == rank:
                axis = node.settings.order[axis]
            elif node.kind in REARRANGING and self.shape(operand)[:2] != self.result_shape(node)[:2]:
                return False
        return rank > 3 and axis == 1

    def is_channels_last(self, value: int) -> bool:
        """Whether the layer that made the value left its channels on the last axis.

        Without such a layer, a value of up to three axes is taken to have them there.
        """
        rank = len(self.shape(value))
        if rank == 0:
            return True
        axis = rank - 1  # where the value's last axis lies at each earlier step
        for _, node, operand in self.behind(value):
            if node.kind in MULTIPLYING or node.op in ("embedding", "layer_norm", "rms_norm"):
                channel_axis = 1 if node.kind is Kind.CONVOLUTION else rank - 1
                return axis == channel_axis
            if len(self.shape(operand)) != rank:
                break
            if isinstance(node.settings, Permute):
                axis = node.settings.order[axis]
        return rank <= 3

    def grows_with_input(self, value: int) -> bool:
        """Whether a larger input would give the value more elements a sample."""
        for _, node, _ in self.behind(value):
            is_dense = node.kind is Kind.PRODUCT and len(self.result_shape(node)) < 3
            if is_dense or isinstance(node.settings, Adaptive | Reduce):
                return False
        return self.values[value].varies

    # Edits and findings at this place

    def _function(self) -> tuple[FunctionCall | None, list[int]]:
        """Returns the call of a torch function that this node belongs to, and the values of its tensors."""
        started = bisect_right(self.functions, self.node, key=lambda function: function[0])
        if not started:
            return None, []
        _, call, values = self.functions[started - 1]
        return call, values

    @property
    def is_edited(self) -> bool:
        """Whether one of the edits that are being tried applies here."""
        call, _ = self._function()
        return any(edit_applies(edit, self.module, call) for edit in self.edits)

    def replacing_edit(self, layer: str, expression: str) -> Edit:
        """Returns an edit that replaces what runs here: a stock layer by `layer`, or else the call by `expression`."""
        if self.is_stock_layer(self.module):
            return Edit("replace", self.module, layer)
        return self.call_edit(expression)

    def call_edit(self, code: str) -> Edit:
        """Returns an edit that replaces the call of a torch function here."""
        call, _ = self._function()
        return Edit("call", self.module, code, call)

    def operand_edit(self, value: int, code: str) -> Edit:
        """Returns an edit that changes one tensor before the call here gets it."""
        call, values = self._function()
        if value not in values:  # it was made inside torch, where nobody can edit
            return Edit("operand", self.module, code)
        return Edit("operand", self.module, code, call, values.index(value))

    def fault(self, operands: Sequence[int], shapes: Sequence[Shape], message: str, fix: Fix, **flags: Any) -> Fault:
        """Returns an explanation whose cause lies here."""
        return Fault(self.module, self.source, tuple(operands), tuple(shapes), message, fix, **flags)

    def failure(self, faults: Sequence[Fault], kind: str = "mismatch") -> Failure:
        """Returns a failure that shows here, with these possible explanations."""
        function = ""
        if not self.is_stock_layer(self.module):
            call, _ = self._function()
            if call and call.module == self.module and call.source == self.source:
                function = call.function
        return Failure(self.node, self.module, self.source, function, tuple(faults), kind)


def edit_applies(edit: Edit, module: str, call: FunctionCall | None) -> bool:
    """Whether the edit changes this call, or else the whole of this module."""
    if edit.call:
        return edit.call == call
    return edit.module == module
