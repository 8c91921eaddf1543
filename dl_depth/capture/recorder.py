"""Turns operator calls into nodes and values, following views and writes in place through their storages."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dl_depth.capture import parameters
from dl_depth.capture.lineage import Lineages, without_idle_choices
from dl_depth.capture.module_calls import ModuleCalls, shape_of
from dl_depth.capture.sources import SourceFinder
from dl_depth.graph.nodes import (
    FREE,
    REARRANGING,
    UNREGISTERED,
    Flow,
    Graph,
    Kind,
    Lineage,
    Node,
    Options,
    Parameter,
    Value,
)
from dl_depth.graph.shapes import Input, Shape
from dl_depth.operators import torch_private
from dl_depth.operators.invocation import Invocation, Role, Work
from dl_depth.operators.options import literal_options, options_of
from dl_depth.operators.registry import works_of
from dl_depth.support.errors import DlDepthError

MAX_OPERATORS = 1_000_000
OUTSIDE_TORCH = "code outside torch's operators"
_CONSTANT, _LEARNED = Lineage(), Lineage(learned=True)
_VIEW, _UNKNOWN, _ALLOCATES = Kind.VIEW, Kind.UNKNOWN, Role.ALLOCATES  # looking up a member of an enum is slow


class _Contents:
    """What one storage holds now."""

    __slots__ = ("allocation", "holder", "is_unwritten", "latest", "version")

    def __init__(self, holder: object, latest: int, allocation: int | None) -> None:
        self.holder = weakref.ref(holder)
        self.latest = latest
        self.allocation = allocation
        self.version = 0
        self.is_unwritten = False


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Recorder:
    """Holds tensors only weakly, so a real run frees its activations as usual."""

    def __init__(self, model: nn.Module, sources: SourceFinder) -> None:
        self.modules = ModuleCalls(model, self.number_of)
        self.sources = sources
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.step = 0
        self.called_as = ""
        self._allocations: list[int] = []
        self._parameters: list[Parameter] = []
        self._inputs: dict[int, Input] = {}
        self._reads: dict[str, None] = {}
        self._inputs_read = 0
        self._exported: list[int] = []
        self._lineages = Lineages(self.values)
        self._has_unwritten = False
        self._shapes: dict[Shape, Shape] = {}  # a long pass has few, and its values share them
        # These go by id, which is quicker than a weak key. An entry counts only while its weak reference holds.
        self._storages: dict[int, _Contents] = {}
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], int, _Contents, int]] = {}
        self._held: tuple[torch.Tensor, int] | None = None
        self._packed: dict[Any, int] = {}
        self._buffer_bytes = parameters.buffer_bytes(model)
        self._is_frozen = any(map(torch_private.is_frozen, model.modules()))
        for holder, parameter in parameters.find_parameters(model):
            self._add_parameter(holder, parameter)

    def add_input(self, tensor: torch.Tensor, name: str | None) -> None:
        allocation = self._allocate(tensor)
        start = Flow.MASK if torch_private.is_sparse(tensor) else Flow.DATA
        value = self._add_value(tensor, Lineage(start, origins=1 << len(self._inputs)), allocation=allocation)
        self._bind(tensor, value, allocation, self._contents(tensor))
        self._inputs[value] = Input(self.values[value].shape, self.values[value].dtype, name)

    def finish(self, outputs: list[torch.Tensor], failure: str | None = None, keys: Sequence[str] = ()) -> Graph:
        self._flag_unwritten(outputs)
        returned = tuple(map(self.number_of, outputs))
        return Graph(
            values=tuple(without_idle_choices(self.values, self.nodes, returned)),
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
            inputs_read=self._inputs_read,
            is_frozen=self._is_frozen,
            failure=failure,
            output_keys=tuple(keys),
            dropouts=tuple(self.modules.dropouts.found),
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
        value = self._add_value(tensor, _CONSTANT)
        self._lineages.note_constant(value, tensor)
        return self._bind(tensor, value, None)

    def stand_for(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        """The model gets `copy` in place of an operator's result, and the graph shows no difference."""
        number = self.number_of(original)
        self._bind(copy, number, self.values[number].allocation, self._contents(copy))

    def hold(self, tensor: torch.Tensor) -> None:
        """Until the next operator is recorded, this tensor stands for its present value, whatever it is given."""
        self._held = (tensor, self.number_of(tensor))

    def note_read(self, tensors: list[torch.Tensor], *, exported: bool = False) -> None:
        """Python is about to see these elements, or a shape that depends on them."""
        varying = [number for number in map(self.number_of, tensors) if self.values[number].varies]
        if varying:
            self._reads[self.sources.current() or "a torch module"] = None
        for lineage in (self.values[number].lineage for number in varying):
            if not lineage.learned and not lineage.products_before:
                self._inputs_read |= lineage.origins
        if exported:
            self._exported += varying

    def record(self, call: Invocation, is_mismatch: bool = False) -> None:
        self.step += 1
        if self.step > MAX_OPERATORS:
            raise DlDepthError(f"The forward pass runs more than {MAX_OPERATORS:,} operators. Try a smaller input.")
        operator, outputs = call.operator, call.outputs
        written = call.written if operator.signature.written and operator.touches_elements else []
        if not outputs and not written and operator.entry.kind is not None:
            return
        if operator.name == "set" and self._contents(outputs[0]):
            return  # it is now a view of what that storage holds
        if self._exported and operator.name == "lift_fresh" and self._is_new_array(outputs[0]):
            self._derive("numpy", Kind.UNKNOWN, tuple(self._exported), outputs[0], None)
            self._exported.clear()
            return
        *earlier, last = works_of(call)
        if (earlier or last.cost.macs or last.kind is _UNKNOWN) and self._is_part_of_an_import(call):
            return
        if self._has_unwritten and last.kind is not _VIEW and not written:
            self._flag_unwritten((earlier[0] if earlier else last).inputs)
        carried: tuple[int, ...] = ()
        for work in earlier:
            self._add_node(call, work, carried, None, is_mismatch)
            carried = self.nodes[-1].outputs
        for tensor in written:
            if not any(tensor is output for output in outputs):
                outputs = [*outputs, tensor]
        self._add_node(call, last, carried, outputs, is_mismatch)
        if operator.entry.role is _ALLOCATES and outputs[0].numel():
            self._has_unwritten = self._tensors[id(outputs[0])][2].is_unwritten = True
        for tensor in written:
            self._write(tensor)
        self._held = None

    def _add_node(
        self,
        call: Invocation,
        work: Work,
        carried: tuple[int, ...],
        results: list[torch.Tensor] | None,
        is_mismatch: bool,
    ) -> None:
        """Without `results`, this is an inner part of a fused operator, whose result the model never sees."""
        kind, read, chosen_by, added, cost, settings = work
        inputs = carried + self._numbers_of(read)
        selectors = self._numbers_of(chosen_by) if chosen_by else ()
        extras = self._numbers_of(added) if added else ()
        carriers, lineage = self._lineages.through(kind, inputs, selectors, extras)
        index, outputs = len(self.nodes), []
        if results is None:
            outputs.append(self._add_value(call.outputs[0], lineage, index, self._allocate(call.outputs[0])))
        for tensor in results or ():
            contents = self._contents(tensor)
            allocation = self._allocate(tensor) if contents is None else contents.allocation
            if kind is _VIEW and call.operator.touches_elements and (contents is None or call.written):
                kind = Kind.COPY
            own = self._lineages.of_result(call, tensor, lineage, inputs, index)
            outputs.append(self._add_value(tensor, own, index, allocation))
            self._bind(tensor, outputs[-1], allocation, contents)
        self.nodes.append(
            Node(
                call.operator.name,
                kind,
                inputs,
                selectors,
                extras,
                carriers,
                tuple(outputs),
                cost,
                settings,
                self.modules.stack[-1],
                self.sources.current(skipping=5),
                self.step,
                self.called_as,
                is_mismatch,
                self._options(call, kind, lineage),
            )
        )

    def _numbers_of(self, tensors: Sequence[Any]) -> tuple[int, ...]:
        numbers = []
        for tensor in tensors:  # a call from `map` or a comprehension would cost more than the look-up
            numbers.append(self.number_of(tensor))
        return tuple(numbers)

    def _options(self, call: Invocation, kind: Kind, lineage: Lineage) -> Options:
        if kind in REARRANGING:
            is_literal = call.operator.name == "lift_fresh" and not self._reads
            return literal_options(call.outputs[0]) if is_literal else ()
        options = options_of(call) if call.kwargs or len(call.args) != len(call.tensors) else ()
        return (*options, ("no_grad", True)) if self.modules.no_grad_depth and lineage.learned else options

    def _write(self, tensor: torch.Tensor) -> None:
        reference, value, contents, _ = self._tensors[id(tensor)]
        storage = torch_private.storage_of(tensor)
        if storage is not None and tensor.numel() * tensor.itemsize < storage.nbytes() and contents.latest != value:
            whole = self.values[contents.latest]
            lineage = self._add_plain_node("write", Kind.VIEW, (contents.latest, value))
            self.values.append(Value(whole.shape, whole.dtype, lineage, len(self.nodes) - 1, whole.allocation))
            contents.latest = len(self.values) - 1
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
        for tensor in call.tensors:
            if self.value_of(tensor).varies:
                return False
        return self.sources.is_importing()

    def _is_new_array(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dim() > 0 and self._contents(tensor) is None

    def _add_plain_node(self, op: str, kind: Kind, inputs: tuple[int, ...]) -> Lineage:
        """Adds a node that no operator stands for. Its result is the next value."""
        carriers, lineage = self._lineages.through(kind, inputs)
        call, source = self.modules.stack[-1], self.sources.current()
        self.nodes.append(Node(op, kind, inputs, (), (), carriers, (len(self.values),), FREE, None, call, source, -1))
        return lineage

    def _derive(
        self, op: str, kind: Kind, inputs: tuple[int, ...], tensor: torch.Tensor, contents: _Contents | None
    ) -> int:
        lineage = self._add_plain_node(op, kind, inputs)
        allocation = contents.allocation if contents else self._allocate(tensor)
        return self._bind(
            tensor, self._add_value(tensor, lineage, len(self.nodes) - 1, allocation), allocation, contents
        )

    def _add_parameter(self, holder: Any, parameter: Parameter) -> int:
        index = len(self._parameters)
        self._parameters.append(parameter)
        if isinstance(holder, torch.Tensor) and not nn.parameter.is_lazy(holder):
            # A quantized tensor's own code reads the tensors that it wraps.
            for part in torch_private.stored_tensors(holder) if torch_private.is_wrapper(holder) else ():
                self._bind(part, self._add_value(part, _LEARNED, parameter=index), None, self._contents(part))
            return self._bind(holder, self._add_value(holder, _LEARNED, parameter=index), None, self._contents(holder))
        self.values.append(Value((), "", _LEARNED, parameter=index))
        if not isinstance(holder, torch.Tensor):
            self._packed[torch_private.packed_identity(holder)] = len(self.values) - 1
        return len(self.values) - 1

    def _number_of_packed(self, packed: Any) -> int:
        if torch_private.packed_identity(packed) not in self._packed:
            self._add_parameter(packed, parameters.describe_packed(f"{UNREGISTERED}.{len(self._parameters)}", packed))
        return self._packed[torch_private.packed_identity(packed)]

    def _add_value(
        self,
        tensor: torch.Tensor,
        lineage: Lineage,
        producer: int | None = None,
        allocation: int | None = None,
        parameter: int | None = None,
    ) -> int:
        shape = None if tensor.is_nested else self._shapes.get(tensor.shape)
        if shape is None:
            shape = shape_of(tensor)
            self._shapes[shape] = shape
        self.values.append(Value(shape, _dtype_name(tensor.dtype), lineage, producer, allocation, parameter))
        return len(self.values) - 1

    def _allocate(self, tensor: torch.Tensor) -> int:
        self._allocations.append(parameters.stored_bytes(tensor))
        return len(self._allocations) - 1

    def _contents(self, tensor: torch.Tensor) -> _Contents | None:
        holder = _holder(tensor)
        contents = self._storages.get(id(holder))
        return contents if contents and contents.holder() is holder else None

    def _bind(self, tensor: torch.Tensor, value: int, allocation: int | None, contents: _Contents | None = None) -> int:
        """Without `contents`, the tensor's storage is a new one."""
        if contents is None:
            holder = _holder(tensor)
            contents = self._storages[id(holder)] = _Contents(holder, value, allocation)
        self._tensors[id(tensor)] = (weakref.ref(tensor), value, contents, contents.version)
        return value


def _holder(tensor: torch.Tensor) -> object:
    """What stands for this tensor's memory: its storage, or else the tensor itself."""
    if type(tensor) is torch.Tensor and torch_private.has_storage(tensor):
        return tensor.untyped_storage()
    storage = torch_private.storage_of(tensor)
    return tensor if storage is None else storage
