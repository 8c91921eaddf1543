"""Turns operator calls into nodes and values, following views and writes in place through their storages.

A value is what a tensor holds at one time, and is known by its number in `values`. A write makes a new value, so the
recorder keeps the latest value of each storage, and the version of that storage at which it last saw each tensor.

Most of this file runs for every operator. It avoids calls and temporary objects, and so has some long functions.
"""

import ctypes
import functools
import math
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture import parameters
from dl_depth.engine.capture.failures import TooManyOperators
from dl_depth.engine.capture.lineage import Lineages, without_idle_choices
from dl_depth.engine.capture.masks import FLEX
from dl_depth.engine.capture.module_calls import ModuleCalls, shape_of
from dl_depth.engine.capture.module_tree import ModuleTree
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.graph import trace
from dl_depth.engine.graph.shapes import Input, Shape, dtype_name
from dl_depth.engine.graph.trace import REARRANGING, Flow, Kind, Lineage, Node, Trace, Value
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation, Role, Work, literal_options, options_of
from dl_depth.engine.operators.layouts import is_plain
from dl_depth.engine.operators.memo import remembered_works
from dl_depth.support.interpreter import identity

OUTSIDE_TORCH = "code outside torch's operators"
_dtype_name = functools.cache(dtype_name)
_UNWRITTEN = -1  # in place of a checksum
_CONSTANT = Lineage()
_LEARNED = Lineage(learned=True)
# These are used for every operator, and looking up an attribute of a module or an enum is slow.
_ORDINARY_TYPES = torch_private.ORDINARY_TYPES
_STRIDED = torch.strided
_holder = torch_private.holder_of
_FORWARD = trace.Phase.FORWARD
_VIEW = Kind.VIEW
_UNKNOWN = Kind.UNKNOWN
_ALLOCATES = Role.ALLOCATES


class _StorageRecord(weakref.ref[Any]):
    """A weak reference to a storage, with what that holds now."""

    __slots__ = ("allocation", "checksum", "latest", "version")
    allocation: int | None  # its number; None for memory that the pass did not take, such as a weight's
    checksum: int | None  # while code outside torch may write it
    latest: int | None  # the value that it holds; None until the pass meets a tensor on it
    version: int  # how often it has been written


class Recorder:
    """Builds the trace of one pass from the calls that an interceptor hands it.

    It holds tensors only weakly, so each is freed when it would be in a plain run, and notes when that is.
    """

    most_operators = 1_000_000

    def __init__(self, model: nn.Module | ModuleTree, sources: SourceFinder) -> None:
        tree = ModuleTree.of(model)
        self.modules = ModuleCalls(tree)
        self.dropouts: list[trace.Dropout] = []
        self.masks: dict[int, trace.Mask] = {}
        self.sources = sources
        sources.follow(tree)
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.called_as = ""  # the outermost operator that is running, as the model called it
        self.has_read_numbers = False  # Python has seen more of the data than a truth value
        self._allocations: list[list[Any]] = []  # the bytes, birth and death of each, while they may still change
        self._parameters: list[trace.Parameter] = []
        self._inputs: dict[int, Input] = {}
        self._reads: dict[str, None] = {}  # the lines at which Python has read data, in order
        self._waits: dict[int, None] = {}  # the nodes that followed those reads
        self._inputs_read = 0  # a bit for each input that Python has read before any layer
        self._exported: list[int] = []  # data that has left torch, from which a new array may be made
        self._lineages = Lineages(self.values)
        self._is_watching = False  # some storage has a checksum
        self._shapes: dict[Shape, Shape] = {}  # a long pass has few, and its values share them
        # These go by identity, which is quicker than a weak key. An entry counts only while its reference holds.
        self._storages: dict[int, _StorageRecord] = {}
        # For each tensor: a reference to it, its value, its storage, and that storage's version at the time.
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], int, _StorageRecord, int]] = {}
        self._freed: list[_StorageRecord] = []  # since the latest node
        self._on_freed = self._freed.append  # bound once, and not for each storage
        self._packed: dict[Any, int] = {}  # the values of quantized weights that are no tensors
        self._buffer_bytes = parameters.buffer_bytes(tree)
        self._is_frozen = any(map(torch_private.is_frozen, tree.scripts))
        for holder, parameter in parameters.find_parameters(tree):
            self._add_parameter(holder, parameter)

    def add_input(self, tensor: torch.Tensor, name: str | None) -> None:
        """Makes this tensor the next input of the trace."""
        allocation = self._allocate(parameters.stored_bytes(tensor), born=-1)
        start = Flow.MASK if torch_private.is_sparse(tensor) else Flow.DATA
        value = self._add_value(tensor, Lineage(start, origins=1 << len(self._inputs)), None, allocation)
        self._bind(tensor, value, self._record_of(tensor, allocation))
        self._inputs[value] = Input(self.values[value].shape, self.values[value].dtype, name)

    def finish(self, outputs: list[torch.Tensor], failure: str | None = None, keys: Sequence[str] = ()) -> Trace:
        """Returns the trace so far, with these outputs under these `keys`. `failure` is what ended the pass early."""
        self._note_foreign_writes(outputs)
        returned = tuple(map(self.number_of, outputs))
        self._note_freed()
        return Trace(
            values=tuple(without_idle_choices(self.values, self.nodes, returned)),
            nodes=tuple(self.nodes),
            inputs=tuple(self._inputs),
            input_specs=tuple(self._inputs.values()),
            outputs=returned,
            allocations=tuple(map(trace.Allocation._make, self._allocations)),
            parameters=tuple(self._parameters),
            buffer_bytes=self._buffer_bytes,
            calls=tuple(self.modules.calls),
            module_types=self.modules.types,
            value_reads=tuple(self._reads),
            waits=tuple(self._waits),
            inputs_read=self._inputs_read,
            is_frozen=self._is_frozen,
            failure=failure,
            output_keys=tuple(keys),
            dropouts=tuple(self.dropouts),
            masks=self.masks,
            zeros=frozenset(self._lineages.zeros),
            read=frozenset(self._lineages.read),
        )

    def value_of(self, tensor: torch.Tensor) -> Value:
        """Returns the value that this tensor holds now."""
        return self.values[self.number_of(tensor)]

    def number_of(self, tensor: Any) -> int:
        """Returns the number of the value that this tensor holds now. A tensor that is new to the pass gets one."""
        if known := self._tensors.get(identity(tensor)):
            reference, number, storage, version = known
            if storage.version == version and reference() is tensor and storage() is _holder(tensor):
                return number
        if not isinstance(tensor, torch.Tensor):
            return self._number_of_packed(tensor)
        contents = self._contents(tensor)
        if contents is not None and contents.latest is not None:
            # It was written through another view since, or made behind the dispatcher's back.
            return self._derive("alias", Kind.VIEW, (contents.latest,), tensor, contents)
        if isinstance(tensor, nn.Parameter):
            name = f"{trace.UNREGISTERED}.{len(self._parameters)}"
            return self._add_parameter(tensor, parameters.describe(name, tensor, tensor.numel()))
        value = self._add_value(tensor, _CONSTANT)
        self._lineages.note_constant(value, tensor)
        return self._bind(tensor, value, contents or self._follow(_holder(tensor), None))

    def stand_for(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        """Gives `copy` the value of `original`, so that the model can get it and the graph shows no difference."""
        number = self.number_of(original)
        self._bind(copy, number, self._record_of(copy, self.values[number].allocation))

    def has_made(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether an operator of this pass allocated the storage."""
        contents = self._storages.get(identity(storage))
        if contents is None or contents() is not storage or contents.allocation is None:
            return False
        return contents.allocation >= len(self._inputs)  # the first allocations are the inputs'

    def value_in(self, storage: object) -> int | None:
        """Returns the value that a storage holds now, or None if the pass has not met it."""
        contents = self._storages.get(identity(storage))
        return contents.latest if contents is not None and contents() is storage else None

    def watch(self, tensor: torch.Tensor) -> None:
        """Takes a checksum of memory that code outside torch is about to get, and may write its own results to."""
        if tensor.is_floating_point() and is_plain(tensor):
            self._note_foreign_writes([tensor])
            self._set_checksum(tensor, _checksum(tensor))

    def _set_checksum(self, tensor: torch.Tensor, checksum: int) -> None:
        self.number_of(tensor)
        self._is_watching = True
        self._tensors[identity(tensor)][2].checksum = checksum

    def before_write(self, call: Invocation) -> None:
        """Numbers the operands of a call that writes in place, while they still have their shapes and contents."""
        for tensor in call.tensors:
            self.number_of(tensor)
        if self._is_watching:
            written = [tensor for tensor in call.tensors if self._tensors[identity(tensor)][2].checksum != _UNWRITTEN]
            self._note_foreign_writes(written)

    def note_dropout(self, call: Invocation) -> None:
        """Notes a dropout and its rate, since in eval mode it leaves no node."""
        if not call["p"]:
            return
        rate = f"{call['p']:.5g}"
        if kind := call.name.removesuffix("dropout").replace("_", " ").strip():
            rate += f" ({kind})"
        self.dropouts.append(trace.Dropout(self.number_of(call.args[0]), self.modules.running, rate))

    def note_mask(self, mask: trace.Mask) -> None:
        """Notes the mask of the latest node. Only `flex_attention` skips what its mask rules out."""
        if self.nodes[-1].op == FLEX and not math.isnan(mask.share):
            self.nodes[-1] = self.nodes[-1]._replace(skipped=mask.share)
        if mask.share:
            self.masks[len(self.nodes) - 1] = mask

    def note_read(self, tensors: list[torch.Tensor], *, exported: bool = False) -> None:
        """Notes that Python is about to see these elements, or a shape that depends on them.

        Elements that are `exported` leave torch, and may come back as a new array.
        """
        numbers = self._numbers_of(tensors)
        self._lineages.note_read(numbers, exported=exported)
        varying = [number for number in numbers if self.values[number].varies]
        if varying:
            self._reads[self.sources.current() or self.sources.place_outside_code] = None
            self._waits[len(self.nodes)] = None
            self.has_read_numbers |= any(self.values[number].dtype != "bool" for number in varying)
        for number in varying:
            lineage = self.values[number].lineage
            if not lineage.learned and not lineage.products_before:
                self._inputs_read |= lineage.origins
        if exported:
            self._exported += varying

    def record(self, call: Invocation) -> None:
        """Adds the nodes for a call that has run, and follows what it wrote in place."""
        if len(self.nodes) > self.most_operators:
            raise TooManyOperators(f"The pass runs more than {self.most_operators:,} operators. Try a smaller input.")
        operator = call.operator
        outputs = call.outputs
        written = call.written if operator.signature.written and operator.touches_elements else []
        if not outputs and not written and operator.entry.kind is not None:
            return  # it only asks about a tensor
        if operator.name == "set" and self._contents(outputs[0]):
            return  # it is now a view of what that storage holds
        if operator.name == "lift_fresh" and self._is_new_array(outputs[0]):
            if self._exported:  # so the array is taken to be computed from that data
                self._derive("numpy", Kind.UNKNOWN, tuple(self._exported), outputs[0], None)
                self._exported.clear()
                return
            if deferral.is_shared(outputs[0].untyped_storage()):
                self.watch(outputs[0])
        works = remembered_works(call)
        last = works[-1]
        is_fused = len(works) > 1  # and so is recorded as a chain of nodes
        if (is_fused or last.macs or last.kind is _UNKNOWN) and self._is_part_of_an_import(call):
            return
        if self._is_watching and operator.touches_elements and not written:
            self._note_foreign_writes(works[0].inputs)
        carried: tuple[int, ...] = ()
        if is_fused:
            for work in works[:-1]:
                self.add_node(call, work, carried, None)
                carried = self.nodes[-1].outputs
        for tensor in written:
            if not any(tensor is output for output in outputs):
                outputs = [*outputs, tensor]
        self.add_node(call, last, carried, outputs)
        if operator.entry.role is _ALLOCATES and outputs[0].numel():
            self._set_checksum(outputs[0], _UNWRITTEN)
        for tensor in written:
            self._write(tensor)

    def add_node(self, call: Invocation, work: Work, carried: tuple[int, ...], results: Any) -> None:
        """Adds the node for one piece of a call's work, and a value for each of its `results`.

        `carried` are the values from the piece before. If `results` is None, this is an inner part of a fused operator,
        whose result the model never sees.
        """
        kind = work.kind
        inputs = carried + self._numbers_of(work.inputs)
        selectors = self._numbers_of(work.selectors) if work.selectors else ()
        extras = self._numbers_of(work.extras) if work.extras else ()
        carriers, lineage = self._lineages.through(kind, inputs, selectors, extras)
        if is_zero := self._lineages.gives_zeros(call, inputs):
            carriers, lineage = (), Lineage(origins=lineage.origins)
        if self._freed:
            self._note_freed()
        index = len(self.nodes)
        outputs = []
        if results is None:
            allocation = self._allocate(parameters.stored_bytes(call.outputs[0]), index, index + 1)
            outputs.append(self._add_value(call.outputs[0], lineage, index, allocation))
        for tensor in results or ():
            holder = _holder(tensor)
            contents = self._storages.get(identity(holder))
            is_new = contents is None or contents() is not holder
            if contents is None or is_new:
                contents = self._follow(holder, self._allocate(parameters.stored_bytes(tensor), index))
            if kind is _VIEW and call.operator.touches_elements and (is_new or call.written):
                kind = Kind.COPY
            result_lineage = self._lineages.of_result(call, tensor, lineage, inputs, index)
            value = self._add_value(tensor, result_lineage, index, contents.allocation)
            outputs.append(self._bind(tensor, value, contents))
        if is_zero:
            self._lineages.zeros.update(outputs)
        source = self.sources.current(skipping=5)  # the frames from here up to the interceptor's dispatch
        options = self._options(call, kind, lineage)
        self.nodes.append(
            Node(call.operator.name, kind, inputs, selectors, extras, carriers, tuple(outputs), work.macs,
                 work.settings, self.modules.stack[-1], source, self.called_as, options,
                 _FORWARD, work.skipped)
        )  # fmt: skip

    def _numbers_of(self, tensors: Sequence[Any]) -> tuple[int, ...]:
        if len(tensors) == 1:
            return (self.number_of(tensors[0]),)
        numbers = []
        for tensor in tensors:  # a call from `map` or a comprehension would cost more than the look-up
            numbers.append(self.number_of(tensor))
        return tuple(numbers)

    def _options(self, call: Invocation, kind: Kind, lineage: Lineage) -> trace.Options:
        """Returns the plain arguments that tell this call from others of its operator."""
        if kind in REARRANGING:
            is_literal = call.operator.name == "lift_fresh" and not self._reads
            return literal_options(call.outputs[0]) if is_literal else ()
        options = options_of(call) if call.kwargs or len(call.args) != len(call.tensors) else ()
        if self.modules.no_grad_depth and lineage.learned:
            return (*options, ("no_grad", True))
        return options

    def _write(self, tensor: torch.Tensor) -> None:
        """Makes a tensor's new value the latest of its storage. A write to only a part gets a `write` node."""
        reference, value, contents, _ = self._tensors[identity(tensor)]
        storage = torch_private.storage_of(tensor)
        assert contents.latest is not None
        if storage is not None and tensor.numel() * tensor.itemsize < storage.nbytes() and contents.latest != value:
            whole = self.values[contents.latest]
            steps = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
            offset = int(tensor.storage_offset())
            place = f"write.{offset}{steps}"
            lineage = self._add_plain_node("write", Kind.VIEW, (contents.latest, value), place, offset)
            self.values.append(Value(whole.shape, whole.dtype, lineage, len(self.nodes) - 1, whole.allocation))
            contents.latest = len(self.values) - 1
        else:
            contents.latest = value
        contents.version += 1
        contents.checksum = None if contents.checksum in (None, _UNWRITTEN) else _checksum(tensor)
        if contents.allocation is not None:  # `out=` may have resized it
            allocation = self._allocations[contents.allocation]
            if not allocation[0]:
                allocation[0] = parameters.stored_bytes(tensor)
        self._tensors[identity(tensor)] = (reference, value, contents, contents.version)

    def _note_foreign_writes(self, tensors: Sequence[Any]) -> None:
        """Adds a node for each of these tensors that code outside torch has filled.

        That shows as memory that no operator has written, or that has changed without one.
        """
        for tensor in tensors:
            contents = self._contents(tensor) if isinstance(tensor, torch.Tensor) else None
            if contents is None or contents.latest is None or contents.checksum is None:
                continue
            if contents.checksum == _UNWRITTEN:
                contents.checksum = None
                self._derive(OUTSIDE_TORCH, Kind.UNKNOWN, (contents.latest,), tensor, contents)
            elif contents.checksum != (now := _checksum(tensor)):
                contents.checksum = now
                if self._exported:
                    self._derive("numpy", Kind.UNKNOWN, (contents.latest, *self._exported), tensor, contents)

    def _is_part_of_an_import(self, call: Invocation) -> bool:
        """Returns whether a lazily imported module makes this call for itself, which is no work of the model's."""
        for tensor in call.tensors:
            if self.value_of(tensor).varies:
                return False
        return self.sources.is_importing()

    def _is_new_array(self, tensor: torch.Tensor) -> bool:
        """Returns whether this is an array of floats that the pass has not met, as `torch.from_numpy` gives."""
        return tensor.is_floating_point() and tensor.dim() > 0 and self._contents(tensor) is None

    def _add_plain_node(
        self, op: str, kind: Kind, inputs: tuple[int, ...], called_as: str = "", write_offset: int = 0
    ) -> Lineage:
        """Adds a node that no operator stands for, and returns the lineage of its result, which is the next value."""
        carriers, lineage = self._lineages.through(kind, inputs)
        call = self.modules.stack[-1]
        source = self.sources.current()
        self._note_freed()
        self.nodes.append(
            Node(
                op,
                kind,
                inputs,
                (),
                (),
                carriers,
                (len(self.values),),
                0,
                None,
                call,
                source,
                called_as,
                write_offset=write_offset,
            )
        )
        return lineage

    def _derive(
        self, op: str, kind: Kind, inputs: tuple[int, ...], tensor: torch.Tensor, contents: _StorageRecord | None
    ) -> int:
        """Gives the tensor a new value, made by a node that no operator stands for, and returns its number."""
        lineage = self._add_plain_node(op, kind, inputs)
        born = len(self.nodes) - 1
        allocation = contents.allocation if contents else self._allocate(parameters.stored_bytes(tensor), born)
        value = self._add_value(tensor, lineage, born, allocation)
        return self._bind(tensor, value, contents or self._follow(_holder(tensor), allocation))

    def _add_parameter(self, holder: Any, parameter: trace.Parameter) -> int:
        """Adds a parameter, which a tensor or a packed object holds, and returns the number of its value."""
        index = len(self._parameters)
        self._parameters.append(parameter)
        if type(holder) in _ORDINARY_TYPES:
            value = self._add_value(holder, _LEARNED, None, None, index)
            return self._bind(holder, value, self._record_of(holder, None))
        if isinstance(holder, torch.Tensor) and not nn.parameter.is_lazy(holder):
            # A quantized tensor's own code reads the tensors that it wraps.
            wrapped = torch_private.stored_tensors(holder) if torch_private.is_wrapper(holder) else ()
            for part in [*wrapped, holder]:
                self._bind(part, self._add_value(part, _LEARNED, None, None, index), self._record_of(part, None))
        else:
            self.values.append(Value((), "", _LEARNED, parameter=index))
        if not isinstance(holder, torch.Tensor):
            self._packed[torch_private.packed_identity(holder)] = len(self.values) - 1
        return len(self.values) - 1

    def _number_of_packed(self, packed: Any) -> int:
        """Returns the number of the value for a packed quantized weight."""
        if (number := self._packed.get(torch_private.packed_identity(packed))) is not None:
            return number
        name = f"{trace.UNREGISTERED}.{len(self._parameters)}"
        return self._add_parameter(packed, parameters.describe_packed(name, packed))

    def _add_value(
        self,
        tensor: torch.Tensor,
        lineage: Lineage,
        producer: int | None = None,
        allocation: int | None = None,
        parameter: int | None = None,
    ) -> int:
        """Adds a value with this tensor's shape, dtype and strides, and returns its number."""
        strides = None
        if tensor.is_nested:
            shape = shape_of(tensor)
        else:
            size = tensor.shape
            shape = self._shapes.get(size) or self._shapes.setdefault(tuple(size), tuple(size))
            if tensor.layout is _STRIDED and not tensor.is_contiguous():
                strides = tensor.stride()
        self.values.append(Value(shape, _dtype_name(tensor.dtype), lineage, producer, allocation, parameter, strides))
        return len(self.values) - 1

    def _allocate(self, nbytes: int, born: int, died: int | None = None) -> int:
        """Adds an allocation that lives from node `born`, or from before the pass if that is -1. Returns its number."""
        self._allocations.append([nbytes, born, died])
        return len(self._allocations) - 1

    def _contents(self, tensor: torch.Tensor) -> _StorageRecord | None:
        """Returns the record of the tensor's storage, or None if the pass has not met that."""
        holder = _holder(tensor)
        contents = self._storages.get(identity(holder))
        return contents if contents is not None and contents() is holder else None

    def _record_of(self, tensor: torch.Tensor, allocation: int | None) -> _StorageRecord:
        """Returns the record of the tensor's storage. If the pass has not met that, it starts one for `allocation`."""
        holder = _holder(tensor)
        contents = self._storages.get(identity(holder))
        if contents is None or contents() is not holder:
            return self._follow(holder, allocation)
        return contents

    def _note_freed(self) -> None:
        """Ends the allocations that have been freed since the latest node."""
        while self._freed:
            if (allocation := self._freed.pop().allocation) is not None:
                self._allocations[allocation][2] = len(self.nodes) - 1

    def _follow(self, holder: object, allocation: int | None) -> _StorageRecord:
        """Starts a record for a storage, which will tell us when that is freed."""
        contents = self._storages[identity(holder)] = _StorageRecord(holder, self._on_freed)
        contents.allocation = allocation
        contents.checksum = None
        contents.latest = None
        contents.version = 0
        return contents

    def _bind(self, tensor: torch.Tensor, value: int, contents: _StorageRecord) -> int:
        """Notes that the tensor, whose storage has this record, holds this value. Returns the value."""
        if contents.latest is None:
            contents.latest = value
        self._tensors[identity(tensor)] = (weakref.ref(tensor), value, contents, contents.version)
        return value


def _checksum(tensor: torch.Tensor) -> int:
    """Returns a CRC of the tensor's whole storage."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return 0
    return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
