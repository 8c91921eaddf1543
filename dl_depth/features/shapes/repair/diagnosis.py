"""A pass with edits, which notes the readings of each failure and carries on with the first that runs on the spot."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from dl_depth.engine.capture.failures import SHAPE_ERRORS, is_about_shapes, sentence
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.runners import IndexOutOfTable, RealRunner
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.graph.faults import NO_FIX, Edit, Failure, Fault, Fix, FunctionCall
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.engine.operators.layouts import elementwise_size
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.repair import divisors, mismatches, variations
from dl_depth.features.shapes.repair.editing import EditFails, Function, replacement, torch_base
from dl_depth.features.shapes.repair.layer_checks import CHECKS
from dl_depth.support.records import grouped

_NOT_LAYERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity)


class Diagnoser(Interceptor):
    """It changes the model's modules, so they are to be put back after the pass."""

    def __init__(
        self, runner: RealRunner, model: nn.Module, sources: SourceFinder, edits: Sequence[Edit], *, repairs: bool
    ) -> None:
        super().__init__(runner, [_FailureListener(self)])
        self._edits, self._by_call, self._repairs = edits, grouped(edits, lambda edit: edit.call), repairs
        self.model = self._with_replacements(model)
        self._modules = _by_path(self.model)
        self.recording = Recorder(self.model, sources)
        self._layers: dict[str, str] = {}
        self._held: dict[int, str] = {}  # by the tensor's id
        self._names: dict[int, str] = {}
        self._functions: list[tuple[int, FunctionCall, list[int]]] = []
        self._on_line: Counter[str] = Counter()
        self._of_operator: list[Fault] = []  # the readings of the one that failed inside the running function
        self._is_by_element = False
        self._uncured: tuple[str, Failure | None] = ("", None)  # with its error's words, as the model may catch that
        for path, module in self._modules.items():
            self._follow(path, module)
        self.failures = list(divisors.failures_in(self._modules, self.site()))

    def _with_replacements(self, model: nn.Module) -> nn.Module:
        for edit in (edit for edit in self._edits if edit.action == "replace"):
            with Interceptor(self.runner).intercepting():
                new = replacement(old := _by_path(model)[edit.module], edit.code)
            for parent in list(model.modules()):
                parent._modules.update({name: new for name, child in parent._modules.items() if child is old})
            model = new if old is model else model
        return model

    def _follow(self, path: str, module: nn.Module) -> None:
        held, base = vars(module) | module._buffers | module._parameters, torch_base(module)
        self._held |= {id(it): f"{path}.{name}".lstrip(".") for name, it in held.items() if torch.is_tensor(it)}
        if base not in _NOT_LAYERS:
            self._layers[path] = "" if type(module).forward is base.forward else type(module).__name__
        if self._repairs and self._layers.get(path) == "" and base in CHECKS:
            vars(module)["forward"] = functools.partial(self._checked, module, module.forward)
        if own := [it for it in self._edits if it.module == path and it.action in ("before", "after", "state")]:
            forward = module.forward
            vars(module)["forward"] = lambda *args, **kwargs: Function(forward, args, kwargs).with_edits(own).run()

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with super().intercepting(), _Calls(self._call):
            yield

    def site(self) -> Site:
        it = self.recording
        place = it.modules.running, it.sources.current(), len(it.nodes)
        return Site(
            it.values, it.nodes, it.modules.calls, self._layers, *place, self._edits, self._functions, self._names
        )

    def _value(self, tensor: torch.Tensor) -> int:
        with torch_private.outside_the_pass():
            value = self.recording.number_of(tensor)
        self._names |= {value: self._held[id(tensor)]} if id(tensor) in self._held else {}
        return value

    def _checked(self, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Puts our own checks before those that a layer makes in Python."""
        function = Function(forward, args, kwargs)
        if not (given := function.by_name) or not function.tensors:
            return function.run()  # torch says best what is wrong with that
        faults = CHECKS[torch_base(layer)](self.site(), self._value, layer, given)
        if not faults:
            return function.run()
        return self._carry_on(function, self.site().failure(faults), ValueError(faults[0].message))

    def note_failed_operator(self, call: Invocation) -> None:
        """Notes the readings of the first operator that fails inside the running function."""
        if self.recorder and call.tensors and not self._of_operator:
            values = list(map(self.recorder.number_of, call.tensors))
            self._of_operator = mismatches.readings(call, self.site(), values)
            self._is_by_element = bool(self._of_operator) and call.operator.entry.size is elementwise_size

    def _call(self, function: Function) -> Any:
        """Each torch function as the model calls it, which is where an edit applies and a loss is checked."""
        if not self.recorder or not function.tensors or function.name == "__get__":
            return function.run()
        line = self.recording.modules.running, self.recording.sources.current()
        if not self._functions or self._functions[-1][1][:2] != line:
            self._on_line.clear()
        call = FunctionCall(*line, function.name, self._on_line[function.name])
        self._on_line[function.name] += 1
        values: list[int] = []
        self._functions.append((len(self.recording.nodes), call, values))
        function = function.with_edits(self._by_call.get(call, ()))
        self._of_operator, self._is_by_element = [], False
        values += map(self._value, function.tensors)
        if too_large := variations.labels_past_classes(self.site, self.runner, function, values):
            self.failures.append(self.site().failure(too_large))
            function = function.with_tensor(1, function.tensors[1] * 0)
        try:
            return function.run()
        except SHAPE_ERRORS as error:
            if not self._repairs:
                raise
            # Nobody can edit the reshapes inside torch's attention.
            site, faults = self.site(), [] if "multi_head" in function.name else self._of_operator
            if not faults or self._layers.get(site.module) != "":
                with self.unrecorded():
                    faults = faults + variations.accepted(site, function, values, error, self._is_by_element)
            if not faults and not is_about_shapes(error):
                raise
            return self._carry_on(function, site.failure(faults or [_without_a_fix(site, values, error)]), error)

    def _carry_on(self, function: Function, failure: Failure, error: BaseException) -> Any:
        call = self._functions[-1][1] if self._functions and function.name != "forward" else None
        for edits in (fault.fix.edits for fault in failure.readings):
            if edits and all(it.call == call if it.call else it.module == failure.module for it in edits):
                with suppress(EditFails, *SHAPE_ERRORS):
                    result = (
                        self._with_layer(function, edits).with_edits(it for it in edits if it.action != "replace").run()
                    )
                    self.failures.append(failure)
                    return result
        if call and self._is_by_element:  # so its larger operand has the result's shape
            self.failures.append(failure)
            return max(function.tensors, key=lambda it: (self.recording.value_of(it).varies, it.numel()))
        self._uncured = str(error), failure
        raise error

    def _with_layer(self, function: Function, edits: Sequence[Edit]) -> Function:
        for edit in (edit for edit in edits if edit.action == "replace"):
            with self.unrecorded():
                new = replacement(self._modules[edit.module], edit.code)
            own = function if function.name == "forward" else Function(None, (function.tensors[0],), {})
            function = own._replace(func=functools.partial(torch_base(new).forward, new))
        return function

    def note_failure(self, error: BaseException | None) -> None:
        """Keeps the error that ended the pass, if it is about shapes."""
        words, failure = self._uncured
        if failure and words == str(error):
            self.failures.append(failure)
        elif error and is_about_shapes(error):  # the model's own code raised it
            module = self.recording.modules.raiser_of(error).partition(" (")[0]
            site = self.site()._replace(module=module, source=self.recording.sources.of_error(error))
            latest = [value for value, item in enumerate(site.values) if item.varies][-1:]
            self.failures.append(site.failure([_without_a_fix(site, latest, error)]))


class _FailureListener(Observer):
    """Tells a diagnoser of each operator that fails in a way that shapes could cause."""

    def __init__(self, diagnoser: Diagnoser) -> None:
        self._diagnoser: Diagnoser = weakref.proxy(diagnoser)  # a cycle would keep the model's skipped weights

    def on_failure(self, call: Invocation, recorder: Recorder | None, error: Exception) -> None:
        if isinstance(error, SHAPE_ERRORS):
            self._diagnoser.note_failed_operator(call)


class _Calls(TorchFunctionMode):
    def __init__(self, handle: Callable[[Function], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._handle(Function(func, args, kwargs or {}))


def _by_path(model: nn.Module) -> dict[str, nn.Module]:
    return {torch_private.public_path(path): module for path, module in model.named_modules()}


def _without_a_fix(site: Site, values: list[int], error: BaseException) -> Fault:
    values, fix = [value for value in values if site.values[value].varies] or values, NO_FIX
    if isinstance(error, IndexOutOfTable):
        fix = Fix("Give the table more rows. If it holds positions, the input is too long for it.")
    elif values and not any(site.values[value].learned for value in values):
        fix = Fix("No layer has changed the input yet. If the model expects another, set it with -i.")
    return site.fault(values, [*map(site.shape, values)], sentence(error), fix, depends_on_size=True)
