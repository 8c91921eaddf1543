"""Turns operator calls into nodes and values, following views and writes in place through their storages."""

import weakref
from typing import Any

import torch
from torch import nn

from dl_depth.capture import free_rules, parameters, torch_private, vocabulary
from dl_depth.capture.mac_rules import RULES
from dl_depth.capture.module_calls import ModuleCalls, shape_of
from dl_depth.capture.operators import NO_SETTINGS, Invocation, Work
from dl_depth.capture.sources import SourceFinder
from dl_depth.errors import DlDepthError
from dl_depth.graph import UNREGISTERED, Graph, Kind, Node, Parameter, Value
from dl_depth.shapes import Input

MAX_OPERATORS = 500_000
OUTSIDE_TORCH = "code outside torch's operators"


class _Contents:
    """What one storage holds now."""

    __slots__ = ("allocation", "is_unwritten", "latest", "version")

    def __init__(self, latest: int, allocation: int | None) -> None:
        self.latest = latest
        self.allocation = allocation
        self.version = 0
        self.is_unwritten = False


class Recorder:
    """Holds tensors only weakly, so a real run frees its activations as usual."""

    def __init__(self, model: nn.Module, sources: SourceFinder) -> None:
        self.modules = ModuleCalls(model)
        self.sources = sources
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.step = 0
        self.called_as = ""
        self._allocations: list[int] = []
        self._parameters: list[Parameter] = []
        self._inputs: dict[int, Input] = {}
        self._reads: dict[str, None] = {}
        self._exported: list[int] = []
        self._storages: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], int, _Contents, int]] = {}
        self._held: tuple[torch.Tensor, int] | None = None
        self._packed: dict[Any, int] = {}
        self._buffer_bytes = parameters.buffer_bytes(model)
        for holder, parameter in parameters.find_parameters(model):
            self._add_parameter(holder, parameter)

    def add_input(self, tensor: torch.Tensor, name: str | None) -> None:
        allocation = self._allocate(tensor)
        value = self._add_value(tensor, Value((), "", allocation=allocation, carries=True, varies=True))
        self._bind(tensor, value, allocation)
        self._inputs[value] = Input(self.values[value].shape, self.values[value].dtype, name)

    def finish(self, outputs: list[torch.Tensor], failure: str | None = None) -> Graph:
        self._flag_unwritten(outputs)
        returned = tuple(map(self.number_of, outputs))
        return Graph(
            values=tuple(self.values),
            nodes=tuple(self.nodes),
            inputs=tuple(self._inputs),
            input_specs=tuple(self._inputs.values()),
            outputs=returned,
            allocations=tuple(self._allocations),
            parameters=tuple(self._parameters),
            buffer_bytes=self._buffer_bytes,
            calls=tuple(self.modules.calls),
            module_types=self.modules.types,
            value_reads=tuple(self._reads),
            failure=failure,
        )

    def value_of(self, tensor: torch.Tensor) -> Value:
        return self.values[self.number_of(tensor)]

    def number_of(self, tensor: Any) -> int:
        """The value that this tensor holds now."""
        if not isinstance(tensor, torch.Tensor):
            return self._number_of_packed(tensor)
        if self._held and self._held[0] is tensor:
            return self._held[1]
        contents = self._contents(tensor)
        known = self._tensors.get(id(tensor))
        if known and known[0]() is tensor and known[2] is contents and known[3] == contents.version:
            return known[1]
        if contents is not None:  # written through another view since, or made behind the dispatcher's back
            return self._derive("alias", Kind.VIEW, (contents.latest,), tensor, contents)
        if isinstance(tensor, nn.Parameter):
            name = f"{UNREGISTERED}.{len(self._parameters)}"
            return self._add_parameter(tensor, parameters.describe(name, tensor, tensor.numel()))
        return self._bind(tensor, self._add_value(tensor, Value((), "")), None)

    def stand_for(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        """The model gets `copy` in place of an operator's result, and the graph shows no difference."""
        number = self.number_of(original)
        self._bind(copy, number, self.values[number].allocation)

    def hold(self, tensor: torch.Tensor) -> None:
        """Until the next operator is recorded, this tensor stands for its present value, whatever it is given."""
        self._held = (tensor, self.number_of(tensor))

    def note_read(self, tensors: list[torch.Tensor], *, exported: bool = False) -> None:
        """Python is about to see these elements, or a shape that depends on them."""
        varying = [number for number in map(self.number_of, tensors) if self.values[number].varies]
        if varying:
            self._reads[self.sources.current() or "a torch module"] = None
        if exported:
            self._exported += varying

    def record(self, call: Invocation, *, misfit: bool = False) -> None:
        self.step += 1
        if self.step > MAX_OPERATORS:
            raise DlDepthError(f"The forward pass runs more than {MAX_OPERATORS:,} operators. Try a smaller input.")
        if not call.outputs and call.operator.kind is not None:
            return
        if call.name == "set" and self._contents(call.outputs[0]):
            return  # it is now a view of what that storage holds
        if call.name == "lift_fresh" and self._exported and self._is_new_array(call.outputs[0]):
            self._derive("numpy", Kind.UNKNOWN, tuple(self._exported), call.outputs[0], None)
            self._exported.clear()
            return
        rule = RULES.get(call.name)
        works = rule(call) if rule else [free_rules.describe(call)]
        if (works[0].macs or works[0].kind is Kind.UNKNOWN) and self._is_part_of_an_import(call):
            return
        written = call.written if call.operator.touches_elements else []
        if works[0].kind is not Kind.VIEW and not written:
            self._flag_unwritten(works[0].inputs)
        carried: tuple[int, ...] = ()
        for work in works:
            node = self._node(call.name, work, carried, misfit)
            if work is works[-1]:
                results = call.outputs + [t for t in written if not any(t is output for output in call.outputs)]
                self._add_results(call, node, results, written)
            else:
                between = self._flags(node)._replace(allocation=self._allocate(call.outputs[0]))
                carried = (self._add_value(call.outputs[0], between),)
                self.nodes.append(node._replace(outputs=carried))
        self._held = None

    def _node(self, op: str, work: Work, carried: tuple[int, ...], misfit: bool) -> Node:
        number = self.number_of
        inputs = carried + tuple(map(number, work.inputs))
        selectors, extras = tuple(map(number, work.selectors)), tuple(map(number, work.extras))
        call, source = self.modules.stack[-1], self.sources.current()
        return Node(
            op,
            work.kind,
            inputs,
            selectors,
            extras,
            (),
            work.macs,
            work.settings,
            call,
            source,
            self.step,
            self.called_as,
            misfit,
        )

    def _flags(self, node: Node) -> Value:
        values = self.values
        carries = learned = varies = False
        depth = 0
        for number in node.inputs:
            value = values[number]
            learned = learned or value.learned
            depth = max(depth, value.products_before)
        for number in node.inputs + node.selectors:
            carries = carries or values[number].carries
        for number in node.operands:
            varies = varies or values[number].varies
        return Value((), "", len(self.nodes), None, None, carries, learned, varies, depth + (carries and node.macs > 0))

    def _add_results(
        self, call: Invocation, node: Node, results: list[torch.Tensor], written: list[torch.Tensor]
    ) -> None:
        flags = self._flags(node)
        outputs = []
        for tensor in results:
            contents = self._contents(tensor)
            if contents is not None:
                allocation = contents.allocation
            elif call.name in ("reshape", "contiguous") and 0 not in call.args[0].stride():
                # Whether these copy depends on the memory layout, which differs between devices.
                allocation = self.values[node.inputs[0]].allocation
            else:
                allocation = self._allocate(tensor)
            value = flags._replace(allocation=allocation)
            if self._is_computed_index(call, tensor, flags):
                value = value._replace(carries=False, learned=False)
            outputs.append(self._add_value(tensor, value))
            self._bind(tensor, outputs[-1], allocation)
        self.nodes.append(node._replace(outputs=tuple(outputs)))
        if call.name in vocabulary.UNINITIALISED and results[0].numel():
            self._tensors[id(results[0])][2].is_unwritten = True
        for tensor in written:
            self._write(tensor)

    def _write(self, tensor: torch.Tensor) -> None:
        reference, value, contents, _ = self._tensors[id(tensor)]
        is_part = torch_private.has_storage(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes()
        if is_part and contents.latest != value:
            node = self._plain_node("write", Kind.VIEW, (contents.latest, value))
            whole = self.values[contents.latest]
            self.values.append(
                self._flags(node)._replace(shape=whole.shape, dtype=whole.dtype, allocation=whole.allocation)
            )
            contents.latest = len(self.values) - 1
            self.nodes.append(node._replace(outputs=(contents.latest,)))
        else:
            contents.latest = value
        contents.version += 1
        contents.is_unwritten = False
        self._tensors[id(tensor)] = (reference, value, contents, contents.version)

    def _flag_unwritten(self, tensors: Any) -> None:
        """Reading memory that no operator wrote means that an extension or a Triton kernel filled it."""
        for tensor in tensors:
            contents = self._contents(tensor) if isinstance(tensor, torch.Tensor) else None
            if contents is not None and contents.is_unwritten:
                contents.is_unwritten = False
                self._derive(OUTSIDE_TORCH, Kind.UNKNOWN, (contents.latest,), tensor, contents)

    def _is_part_of_an_import(self, call: Invocation) -> bool:
        """What a lazily imported module computes for itself is no work of the model's."""
        return not any(self.value_of(tensor).varies for tensor in call.tensors) and self.sources.is_importing()

    def _is_new_array(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dim() > 0 and self._contents(tensor) is None

    @staticmethod
    def _is_computed_index(call: Invocation, result: torch.Tensor, flags: Value) -> bool:
        if call.name in vocabulary.COMPARISONS:
            return True
        if result.dtype not in (torch.int64, torch.int32, torch.bool):
            return False
        if call.name == "_to_copy" and call.args[0].is_floating_point():
            return flags.learned or result.dtype == torch.bool
        return call.name in vocabulary.FINDS_INDICES

    def _plain_node(self, op: str, kind: Kind, inputs: tuple[int, ...]) -> Node:
        return Node(op, kind, inputs, (), (), (), 0, NO_SETTINGS, self.modules.stack[-1], self.sources.current(), -1)

    def _derive(
        self, op: str, kind: Kind, inputs: tuple[int, ...], tensor: torch.Tensor, contents: _Contents | None
    ) -> int:
        node = self._plain_node(op, kind, inputs)
        allocation = contents.allocation if contents else self._allocate(tensor)
        value = self._add_value(tensor, self._flags(node)._replace(allocation=allocation))
        self.nodes.append(node._replace(outputs=(value,)))
        return self._bind(tensor, value, allocation)

    def _add_parameter(self, holder: Any, parameter: Parameter) -> int:
        value = Value((), "", parameter=len(self._parameters), learned=True)
        self._parameters.append(parameter)
        if isinstance(holder, torch.Tensor) and not nn.parameter.is_lazy(holder):
            return self._bind(holder, self._add_value(holder, value), None)
        self.values.append(value)
        if not isinstance(holder, torch.Tensor):
            self._packed[torch_private.packed_identity(holder)] = len(self.values) - 1
        return len(self.values) - 1

    def _number_of_packed(self, packed: Any) -> int:
        if torch_private.packed_identity(packed) not in self._packed:
            self._add_parameter(packed, parameters.describe_packed(f"{UNREGISTERED}.{len(self._parameters)}", packed))
        return self._packed[torch_private.packed_identity(packed)]

    def _add_value(self, tensor: torch.Tensor, value: Value) -> int:
        self.values.append(Value(shape_of(tensor), str(tensor.dtype)[len("torch.") :], *value[2:]))
        return len(self.values) - 1

    def _allocate(self, tensor: torch.Tensor) -> int:
        self._allocations.append(tensor.numel() * tensor.element_size())
        return len(self._allocations) - 1

    def _contents(self, tensor: torch.Tensor) -> _Contents | None:
        if torch_private.has_storage(tensor):
            return self._storages.get(tensor.untyped_storage())
        known = self._tensors.get(id(tensor))
        return known[2] if known and known[0]() is tensor else None

    def _bind(self, tensor: torch.Tensor, value: int, allocation: int | None) -> int:
        contents = self._contents(tensor)
        if contents is None:
            contents = _Contents(value, allocation)
            if torch_private.has_storage(tensor):
                self._storages[tensor.untyped_storage()] = contents
        self._tensors[id(tensor)] = (weakref.ref(tensor), value, contents, contents.version)
        return value
