"""The tensors that a model holds between passes, and the memory that a pass gives back by replacing one.

`weight_norm`, `spectral_norm` and pruning assign a new `weight` at each call, which frees the old one. A weak reference
would not show that, since a snapshot or a skipped operator of ours may keep the old tensor alive. So this compares
what the modules hold before the pass and after it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture.module_tree import ModuleTree
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.graph.trace import Allocation, Kind, Trace
from dl_depth.engine.operators import torch_private
from dl_depth.support.interpreter import identity
from dl_depth.support.records import Record

_REGISTRIES = ("_parameters", "_buffers")
# What every module has, and keeps no tensor in: its mode, its children and its tables of hooks.
_BOOKKEEPING = frozenset(vars(nn.Module())).difference(_REGISTRIES)
_NO_TENSORS = frozenset((int, float, bool, str, type(None)))


class _Place(Record, frozen=True):
    """Where a module holds a tensor."""

    module: int  # its identity
    attribute: str
    key: object = None  # in a list, tuple or dict


class _Held(Record, frozen=True):
    """The memory of a tensor that a module holds."""

    storage: torch.UntypedStorage
    is_counted: bool  # as a parameter or a registered buffer


class HeldTensors:
    """Finds the memory in a model's plain attributes, and what a pass gives back by replacing a tensor.

    Make one before a recorded pass, run the pass in `noting_assignments`, and give its trace to `added_to`.
    """

    def __init__(self, tree: ModuleTree, recorder: Recorder, *, only_weights: bool = False) -> None:
        """It keeps what it watches alive. A step must see other tensors freed, and so watches `only_weights`."""
        self._watched = nn.Parameter if only_weights else torch.Tensor
        self._modules = tree.modules
        self._recorder = recorder
        self._before = self._places()
        self._assigned_after: dict[_Place, int] = {}  # the latest node when each place was first assigned

    def noting_assignments(self) -> AbstractContextManager[object]:
        """Returns a context in which it notes when an attribute of a module gets another tensor."""
        return patched({"torch.nn.Module.__setattr__": self._noting})

    def _noting(self, assign: Callable[..., None]) -> Callable[..., None]:
        """Wraps `nn.Module.__setattr__`."""

        def noted(module: nn.Module, name: str, value: Any) -> None:
            place = _Place(identity(module), name)
            if place in self._before and not _is_stored_in(value, self._before[place].storage):
                self._assigned_after.setdefault(place, len(self._recorder.nodes) - 1)
            assign(module, name, value)

        return noted

    def added_to(self, trace: Trace) -> Trace:
        """Returns the trace with plain attributes among its buffers, and with the memory that the pass gave back."""
        storages = {held.storage for held in self._before.values()}
        counted = {held.storage for held in self._before.values() if held.is_counted}
        attribute_bytes = sum(storage.nbytes() for storage in storages - counted)
        return trace._replace(
            allocations=(*trace.allocations, *self._given_back(trace)),
            buffer_bytes=trace.buffer_bytes + attribute_bytes,
            attribute_bytes=attribute_bytes,
        )

    def _given_back(self, trace: Trace) -> Iterator[Allocation]:
        """Yields a negative allocation for each replaced tensor, so that its successor counts only by what it adds."""
        for held, new, freed in self._replacements(trace):
            if freed + 1 < len(trace.nodes):
                yield Allocation(-min(held.storage.nbytes(), new.nbytes()), born=freed + 1)

    def with_weights_replaced(self, step: Trace) -> Trace:
        """Returns a step's trace, in which a tensor that becomes a weight counts only until the old weight is freed."""
        allocations = list(step.allocations)
        for held, new, freed in self._replacements(step):
            made = self._allocation_of(new, step)
            if made is not None and new.nbytes() <= held.storage.nbytes():
                allocations[made] = allocations[made]._replace(died=freed)
        return step._replace(allocations=tuple(allocations))

    def _replacements(self, trace: Trace) -> Iterator[tuple[_Held, torch.UntypedStorage, int]]:
        """Yields each tensor that the pass replaced, its successor, and the node after which it is freed."""
        if not self._assigned_after and not _leaves_tensors_behind(trace):
            return  # as most passes do, which spares a second walk through the modules
        after = self._places()
        settled = {held.storage for held in after.values()}  # each storage is given back once, unless it is still held
        for place, held in self._before.items():
            old = held.storage
            if old in settled or place not in after or not self._recorder.has_made(after[place].storage):
                continue
            settled.add(old)
            new = after[place].storage
            # An assignment to `.data` or into a list is not seen, and is taken to follow at once.
            assigned = self._assigned_after.get(place)
            if assigned is None:
                assigned = self._made_at(new, trace)
            yield held, new, max(assigned, self._last_read(old, trace))

    def _allocation_of(self, storage: torch.UntypedStorage, trace: Trace) -> int | None:
        value = self._recorder.value_in(storage)
        return None if value is None else trace.values[value].allocation

    def _made_at(self, storage: torch.UntypedStorage, trace: Trace) -> int:
        """Returns the node that made a storage of this pass."""
        allocation = self._allocation_of(storage, trace)
        return len(trace.nodes) if allocation is None else trace.allocations[allocation].born

    def _last_read(self, storage: torch.UntypedStorage, trace: Trace) -> int:
        """Returns the last node that reads this storage, as through a local variable, or -1 if none does."""
        value = self._recorder.value_in(storage)
        if value is None:
            return -1
        last = -1
        views = {value}
        for index, node in enumerate(trace.nodes):
            if not views.isdisjoint(node.operands):
                last = index
                if node.kind is Kind.VIEW:
                    views.update(node.outputs)
        return last if views.isdisjoint(trace.outputs) else len(trace.nodes)

    def _places(self) -> dict[_Place, _Held]:
        """Returns each tensor that a module holds now, directly or in a plain container."""
        found = {}
        for module in self._modules:
            for place, tensor, is_registered in _tensors_of(module):
                if not isinstance(tensor, self._watched) or nn.parameter.is_lazy(tensor):
                    continue
                if (storage := torch_private.storage_of(tensor)) is not None:
                    found[place] = _Held(storage, is_registered or isinstance(tensor, nn.Parameter))
        return found


def _tensors_of(module: nn.Module) -> list[tuple[_Place, torch.Tensor, bool]]:
    """Returns the module's own tensors, each with its place and whether it is registered."""
    owner = identity(module)
    found = []
    for attribute, content in vars(module).items():
        if attribute in _BOOKKEEPING or (kind := type(content)) in _NO_TENSORS:
            continue
        # `isinstance` would raise for a dead weak proxy.
        if issubclass(kind, torch.Tensor):
            found.append((_Place(owner, attribute), content, False))
        elif issubclass(kind, (dict, list, tuple)) and content:
            is_registry = attribute in _REGISTRIES
            for key, item in content.items() if isinstance(content, dict) else enumerate(content):
                if type(item) not in _NO_TENSORS and issubclass(type(item), torch.Tensor):
                    place = _Place(owner, str(key)) if is_registry else _Place(owner, attribute, key)
                    found.append((place, item, is_registry))
    return found


def _leaves_tensors_behind(trace: Trace) -> bool:
    """Returns whether any tensor that the pass made outlives it, other than its outputs."""
    returned = {trace.values[value].allocation for value in trace.outputs}
    return any(
        born >= 0 and died is None and index not in returned for index, (_, born, died) in enumerate(trace.allocations)
    )


def _is_stored_in(value: Any, storage: torch.UntypedStorage) -> bool:
    """Returns whether the value is a tensor on this storage, as after `self.count += 1`."""
    with torch_private.outside_the_pass():
        return isinstance(value, torch.Tensor) and torch_private.storage_of(value) is storage
