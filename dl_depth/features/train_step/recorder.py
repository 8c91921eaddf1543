"""Records a training step below autograd, where derivatives and all that is saved for them can be seen."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture import parameters, snapshots
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.capture.sources import SourceFinder, is_users
from dl_depth.engine.figures.backward import custom_operators
from dl_depth.engine.graph.trace import Kind, Node, Phase, Trace
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.families.products import ONLY_IN_STEPS
from dl_depth.engine.operators.invocation import Invocation, Work, tensors_in
from dl_depth.engine.operators.registry import works_of
from dl_depth.support.errors import listed
from dl_depth.support.interpreter import replaced

# Autograd runs these in place on a tensor that nothing else holds, but only while no mode watches it.
_IN_PLACE_UNWATCHED = {"add", "scatter", "scatter_add", "index_add", "index_put", "masked_scatter", "put"}


class StepRecorder(Recorder):
    """Gives each node its phase, and each derivative the module and the price of the operator that it is of.

    Autograd numbers its own nodes, which are called `grad_fn`s here.
    """

    most_operators = 2_000_000

    def __init__(self, module: nn.Module, sources: SourceFinder, earlier: "StepRecorder | None" = None) -> None:
        """What the `earlier` iteration left behind takes memory in this one too."""
        super().__init__(module, sources)
        self.phase = Phase.FORWARD
        self.is_run_by_autograd = False  # the engine itself runs the present operator
        self.has_read = False  # Python has seen the elements of some tensor
        self._labelled = 0
        self._custom_nodes: list[int] = []  # those that a hook, or the `backward` of an `autograd.Function`, runs
        self._custom_functions: list[tuple[int, str]] = []
        self._origins: dict[int | None, int] = {}  # by grad_fn, the first node of its forward operator
        self._derivatives: dict[int | None, list[int]] = defaultdict(list)  # by grad_fn, the nodes that it ran
        self._owed: dict[int | None, int] = defaultdict(int)  # by grad_fn, the MACs of its derivative
        self._owed_by_extension: dict[int | None, int] = {}  # paid only if its derivative is an operator without a rule
        self._reusable: dict[int, int] = {}  # by node, the allocation that it would write into if nothing watched
        if earlier:
            self._inherit(earlier.survivors(), module)
        loose = (tensor for tensor in snapshots.loose_tensors(module) if self._contents(tensor) is None)
        self._buffer_bytes += sum(map(parameters.stored_bytes, loose))

    def _inherit(self, survivors: list[tuple[object, int]], module: nn.Module) -> None:
        """Counts the storages that an earlier iteration left behind as allocated from the start."""
        buffers = {id(torch_private.storage_of(buffer)) for buffer in module.buffers()}
        for holder, nbytes in survivors:
            is_parameter = self.value_in(holder) is not None
            if id(holder) in buffers:  # it replaced a buffer, and is followed from here on like any other tensor
                self._buffer_bytes -= nbytes
            if not is_parameter:
                self._follow(holder, self._allocate(nbytes, born=-1))

    def enter_phase(self, phase: Phase) -> None:
        self.phase = phase

    def survivors(self) -> list[tuple[object, int]]:
        """Returns the storages that the step has made and that still exist, with their sizes."""
        made = (
            (storage(), self._allocations[storage.allocation])
            for storage in self._storages.values()
            if storage.allocation is not None
        )
        return [(holder, nbytes) for holder, (nbytes, born, _) in made if holder is not None and born >= 0]

    def record(self, call: Invocation) -> None:
        """Records an operator. In the forward pass, it also notes what the operator's derivative will cost."""
        first = len(self.nodes)
        super().record(call)
        if self._label_new_nodes() is Phase.BACKWARD:
            if not self.is_run_by_autograd and self.sources.current():
                self._custom_nodes += range(first, len(self.nodes))
            if self.is_run_by_autograd and call.name in _IN_PLACE_UNWATCHED and not call.operator.signature.written:
                target, result = self.value_of(call.tensors[0]), self.value_of(call.outputs[0])
                is_alike = (target.shape, target.dtype) == (result.shape, result.dtype)
                if target.allocation is not None and is_alike and call.tensors[0]._base is None:
                    self._reusable[len(self.nodes) - 1] = target.allocation
        elif "::" in call.name or any(node.macs for node in self.nodes[first:]):
            self._owe_derivative(call)

    def note_read(self, tensors: list[torch.Tensor], *, exported: bool = False) -> None:
        self.has_read = True
        super().note_read(tensors, exported=exported)

    def noting_functions(self, apply: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps what calls the `backward` of an `autograd.Function`, which may run no operator at all."""

        def noted(context: Any, *gradients: Any) -> Any:
            results = apply(context, *gradients)
            if is_users(torch_private.backward_of(context)) and (arrived := tensors_in(gradients)):
                numbered = enumerate(results if isinstance(results, tuple) else [results], 1)
                fed = listed(str(position) for position, result in numbered if result is not None)
                with torch_private.outside_the_pass():
                    self._custom_functions.append((self.number_of(arrived[0]), f"a function for input {fed or 'none'}"))
            return results

        return noted

    def record_kernel(self, call: Invocation, work: Work) -> None:
        """Records one node for a GPU's fused kernel, whose stand-in has run unrecorded."""
        self.called_as = call.operator.called_as
        self.add_node(call, work, (), call.outputs)
        self._label_new_nodes()

    def charge(self, call: Invocation, first: int) -> None:
        """Prices a product whose parts, the nodes from `first` on, have no MACs of their own."""
        parts = [index for index in range(first, len(self.nodes)) if self.nodes[index].kind is not Kind.VIEW]
        if parts and not any(self.nodes[index].macs for index in parts):
            self.nodes[parts[-1]] = self.nodes[parts[-1]]._replace(macs=sum(work.macs for work in works_of(call)))
            self._owe_derivative(call)

    def _label_new_nodes(self) -> Phase:
        """Labels the nodes that are new, and returns their phase."""
        phase = self.phase
        new = range(self._labelled, len(self.nodes))
        runs_forward = len(self.modules.stack) > 1 or torch.is_grad_enabled()
        if phase is Phase.BACKWARD and (runs_forward or torch_private.is_inside_autograd_function()):
            phase = Phase.RECOMPUTED
        place: dict[str, Any] = {}
        if phase is Phase.BACKWARD and new:
            grad_fn = torch_private.running_autograd_node()
            self._derivatives[grad_fn] += new
            origin = self.nodes[self._origins.get(grad_fn, new[0] - 1)]
            place = {"call": origin.call, "source": self.nodes[-1].source or origin.source}
        elif new:
            self._origins.setdefault(torch_private.newest_autograd_node(), new[-1])
        if phase is not Phase.FORWARD:
            for index in new:
                self.nodes[index] = self.nodes[index]._replace(phase=phase, **place)
        self._labelled = len(self.nodes)
        return phase

    def _owe_derivative(self, call: Invocation) -> None:
        """Notes the MACs that this operator's derivative is to be given.

        However torch spells it, a derivative costs the product once for each factor that needs one.
        """
        works = [work for work in works_of(call) if work.kind is not Kind.UNKNOWN] if call.outputs else []
        if not works or not any(tensor.requires_grad for tensor in call.tensors):
            return
        factors = ((work, work.inputs[:2] if work.kind is Kind.CONVOLUTION else work.inputs) for work in works)
        owed = sum(
            work.macs for work, tensors in factors for factor in tensors if getattr(factor, "requires_grad", False)
        )
        if torch.is_grad_enabled() and any(work.macs for work in works):
            self._owed[torch_private.newest_autograd_node()] += owed
        elif "::" in call.name:  # an extension's operator runs inside its autograd function
            self._owed_by_extension[torch_private.newest_autograd_node()] = owed

    def _pay_derivatives(self) -> None:
        """Gives the nodes of each derivative the MACs that it is owed, in place of those that they came with."""
        nodes = self.nodes
        for grad_fn, ran in self._derivatives.items():
            if grad_fn not in self._owed and grad_fn not in self._owed_by_extension:
                continue
            if grad_fn in self._owed and sum(nodes[index].macs for index in ran) != self._owed[grad_fn]:
                payer = max(ran, key=lambda index: (nodes[index].macs, nodes[index].kind is not Kind.VIEW))
                for index in ran:
                    nodes[index] = nodes[index]._replace(macs=self._owed[grad_fn] if index == payer else 0)
            for index in ran:
                if nodes[index].kind is Kind.UNKNOWN:
                    macs = self._owed_by_extension.get(grad_fn, nodes[index].macs)
                    self._owed_by_extension[grad_fn] = 0  # it is paid once
                    nodes[index] = nodes[index]._replace(kind=Kind.OTHER, macs=macs)

    def finish_step(self, loss: torch.Tensor, weights: Sequence[tuple[str, torch.Tensor]]) -> Trace:
        """Returns the step's trace.

        Its outputs are the loss and each weight's gradient, which a last node, the optimizer's, reads.
        """
        trained = [(name, weight, weight.grad) for name, weight in weights if weight.grad is not None]
        gradients = {self.number_of(weight): self.number_of(gradient) for _, weight, gradient in trained}
        self._label_new_nodes()
        self._pay_derivatives()
        self._note_freed()
        for index, allocation in self._reusable.items():
            if self._allocations[allocation][2] == index:
                self._allocations[allocation][2] -= 1
        update = Node("(optimizer)", Kind.OTHER, tuple(gradients.values()), (), (), (), (), 0, None, 0, None)
        self.nodes.append(update._replace(phase=Phase.OPTIMIZER))
        trace = self.finish(
            [loss, *(gradient for _, _, gradient in trained)], keys=["loss", *(name for name, _, _ in trained)]
        )
        custom = [*self._custom_functions, *custom_operators(trace, self._custom_nodes)]
        return trace._replace(gradients=tuple(gradients.items()), custom_backward=tuple(custom))


class StepInterceptor(Interceptor):
    """Sees each operator of a step below autograd, and tells the recorder whether autograd itself runs it."""

    is_above_autograd = False

    def __init__(self, runner: RealRunner, recorder: StepRecorder, observers: Sequence[Observer]) -> None:
        super().__init__(runner, [_StepOnlyRules(), *observers])
        self._step_recorder = recorder

    @contextmanager
    def active(self) -> Iterator[None]:
        """Leaves autograd on, and so sees each operator after autograd has."""
        with replaced(self.runner, "tracks_gradients", False), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self._step_recorder.is_run_by_autograd = torch_private.is_called_by_autograd(sys._getframe(1))
        return super().__torch_dispatch__(func, types, args, kwargs)


class _StepOnlyRules(Observer):
    """Gives their rules to the operators that are known only in a training step."""

    def before_operator(self, call: Invocation, recorder: Recorder | None) -> None:
        if call.name in ONLY_IN_STEPS and not call.operator.entry.kind:
            call.operator = replace(call.operator, entry=ONLY_IN_STEPS[call.name])
