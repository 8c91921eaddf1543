"""Records a step below autograd: each operator's MACs, and when each storage is made and freed."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dl_depth.capture.module_calls import ModuleCalls
from dl_depth.graph.nodes import Kind
from dl_depth.operators import torch_private
from dl_depth.operators.invocation import Invocation
from dl_depth.operators.registry import works_of
from dl_depth.support.errors import DlDepthError
from dl_depth.train_step.timeline import Allocation, Tick
from dl_depth.train_step.traffic import StepTraffic

MAX_OPERATORS = 2_000_000
_RESIDENT = ("weights", "buffers", "inputs")
# Autograd runs these in place on a tensor that nothing else holds, but only while no mode watches it.
_IN_PLACE_UNWATCHED = {"add", "scatter", "scatter_add", "index_add", "index_put", "masked_scatter", "put"}


def storages_of(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    parts = (
        part
        for tensor in tensors
        for part in (
            [tensor]
            if type(tensor) is torch.Tensor and tensor.layout is torch.strided
            else torch_private.stored_tensors(tensor)
        )
    )
    return [part.untyped_storage() for part in parts if torch_private.has_storage(part)]


class StepCalls(ModuleCalls):
    def _leave(self, module: nn.Module, arguments: Any, output: Any) -> None:
        super()._leave(module, arguments, output)
        self._failure = None  # checkpointing stops a module with an exception, whose frames hold its tensors


class Tape:
    """Holds storages only weakly, so each dies when it would in a real step."""

    def __init__(self, modules: ModuleCalls, *, with_traffic: bool = False) -> None:
        self._modules, self._with_traffic = modules, with_traffic
        self._live: dict[int, tuple[weakref.ref[torch.UntypedStorage], Allocation]] = {}
        self._is_fused = False
        self.start_turn()

    def start_turn(self) -> None:
        """What an earlier turn of the loop left behind stays."""
        self.allocations = [allocation for _, allocation in self._live.values()]
        for allocation in self.allocations:
            allocation.born = 0
            allocation.kind = "temporaries" if allocation.kind == "saved" else allocation.kind
        self.ticks = [Tick("forward", "")]
        self.macs: Counter[str] = Counter()
        self.traffic = StepTraffic()
        self.uncounted: set[str] = set()
        self.saved: list[Allocation] = []  # when the backward pass starts
        self.stage = "forward"  # then loss, then backward
        self._fresh: list[Allocation] = []  # made by the forward pass, or by the latest recomputation
        self._reusable: Allocation | None = None
        self._module_of_node: dict[int, str] = {}
        self._owed_by_node: dict[int, int] = {}
        self._owed_by_extension: dict[int, int] = {}  # paid only if its derivative is an operator without a rule

    def holds(self, storage: torch.UntypedStorage) -> bool:
        """Whether the step itself may free this."""
        known = self._live.get(id(storage))
        return known is not None and known[1].kind not in _RESIDENT

    def held_storages(self) -> list[torch.UntypedStorage]:
        references = [reference for reference, each in list(self._live.values()) if each.kind not in _RESIDENT]
        return [storage for reference in references if (storage := reference()) is not None]

    def label(self, tensors: Iterable[torch.Tensor], kind: str, module: str = "") -> None:
        for storage in storages_of(tensors):
            allocation = self._live[id(storage)][1] if id(storage) in self._live else self._allocate(storage, module)
            if allocation.kind in ("temporaries", "saved"):
                allocation.kind, allocation.module = kind, module

    def start_backward(self) -> None:
        self.saved = self._mark_saved()
        self.stage = "backward"

    def left_behind(self) -> int:
        return sum(allocation.nbytes for _, allocation in self._live.values() if allocation.born)

    @contextmanager
    def one_kernel(self, *operands: torch.Tensor | None) -> Iterator[list[torch.Tensor]]:
        """Of all that is made inside, only the tensors that are put in the list take memory."""
        results: list[torch.Tensor] = []
        self._is_fused = True
        try:
            yield results
        finally:
            self._is_fused = False
        self._take(results)
        self.traffic.end_fused(self.ticks[-1], operands, results)

    def record(self, call: Invocation) -> None:
        is_derivative = self.stage == "backward" and not self._is_recomputing()
        if is_derivative and (node := torch_private.running_autograd_node()) in self._owed_by_node:
            self.macs["backward"] += self._owed_by_node[node]
            self._owed_by_node[node] = 0
        if not call.operator.touches_elements and call.name not in ("lift_fresh", "resize", "set"):
            return
        if len(self.ticks) > MAX_OPERATORS:
            raise DlDepthError(f"The training step runs more than {MAX_OPERATORS:,} operators. Try a smaller input.")
        if self._reusable and self._reusable.died == len(self.ticks) - 1:
            self._reusable.died -= 1
        self._reusable = None
        if is_derivative:
            self._record_backward(call)
        else:
            self._record_forward(call)
        if self._with_traffic:
            self.traffic.add(self.ticks[-1], call, sum(macs for macs, _ in self._priced(call)), is_fused=self._is_fused)
        if not self._is_fused:
            self._take(call.outputs)

    def _is_recomputing(self) -> bool:
        return torch.is_grad_enabled() or len(self._modules.stack) > 1 or torch_private.is_inside_autograd_function()

    def _record_forward(self, call: Invocation) -> None:
        module = self._modules.running
        self.ticks.append(Tick(self.stage, module))
        self._module_of_node.setdefault(torch_private.newest_autograd_node(), module)
        self.add_product(call)

    def add_product(self, call: Invocation) -> None:
        """Pays for a call that has just run, and notes what its autograd node will cost."""
        account, node = "recomputed" if self.stage == "backward" else "forward", torch_private.newest_autograd_node()
        products = self._priced(call)
        self.macs[account] += sum(macs for macs, _ in products)
        if not any(tensor.requires_grad for tensor in call.tensors):
            return
        # However torch spells the derivative, it costs the product once for each factor that needs one.
        owed = sum(macs for macs, factors in products for factor in factors if getattr(factor, "requires_grad", False))
        if products and torch.is_grad_enabled():
            self._owed_by_node[node] = self._owed_by_node.get(node, 0) + owed
        elif "::" in call.name and not _is_unknown(call):  # an extension's operator runs inside its autograd function
            self._owed_by_extension[node] = owed

    def _record_backward(self, call: Invocation) -> None:
        self._mark_saved()
        node = torch_private.running_autograd_node()
        self.ticks.append(Tick("backward", self._module_of_node.get(node or 0, self.ticks[-1].module)))
        if node in self._owed_by_extension and _is_unknown(call):
            self.macs["backward"] += self._owed_by_extension[node]
            self._owed_by_extension[node] = 0
        elif node not in self._owed_by_node:
            self.macs["backward"] += sum(macs for macs, _ in self._priced(call))
        if call.name in _IN_PLACE_UNWATCHED and not call.operator.signature.written and _is_called_by_autograd():
            (first, *_), (result,) = call.tensors, call.outputs
            if first.layout is torch.strided and (first.shape, first.dtype) == (result.shape, result.dtype):
                known = self._live.get(id(first.untyped_storage()))
                self._reusable = known[1] if known and known[1].nbytes == first.nbytes else None

    def _priced(self, call: Invocation) -> list[tuple[int, Iterable[object]]]:
        """The MACs and the factors of each product in a call."""
        entry = call.operator.entry
        if _is_unknown(call):
            self.uncounted.add(call.name)
        if not entry.works or not call.outputs:
            return []
        return [
            (work.cost.macs, work.inputs[:2] if work.kind is Kind.CONVOLUTION else work.inputs)
            for work in works_of(call)
            if work.cost.macs
        ]

    def _mark_saved(self) -> list[Allocation]:
        saved = [each for each in self._fresh if each.died is None and each.kind == "temporaries"]
        for allocation in saved:
            allocation.kind = "saved"
        self._fresh = []
        return saved

    def _take(self, tensors: list[torch.Tensor]) -> None:
        for storage in storages_of(tensors):
            known = self._live.get(id(storage))
            if known and known[1].nbytes == storage.nbytes():
                continue
            if known:  # it was resized
                self._free(id(storage))
            allocation = self._allocate(storage, self.ticks[-1].module)
            if self.stage != "backward" or self._is_recomputing():
                self._fresh.append(allocation)

    def _allocate(self, storage: torch.UntypedStorage, module: str) -> Allocation:
        allocation = Allocation(storage.nbytes(), len(self.ticks) - 1, module)
        self._live[id(storage)] = (weakref.ref(storage, functools.partial(self._free, id(storage))), allocation)
        self.allocations.append(allocation)
        return allocation

    def _free(self, key: int, _: object = None) -> None:
        self._live.pop(key)[1].died = len(self.ticks) - 1


def _is_unknown(call: Invocation) -> bool:
    return call.operator.entry.kind is None and not call.operator.entry.works


def _is_called_by_autograd() -> bool:
    """Not by the `backward` of a model's own `autograd.Function`, whose operators run as they are written."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("dl_depth."):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("torch.autograd")
