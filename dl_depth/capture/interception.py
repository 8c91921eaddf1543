"""Stands between a model and torch: hands each operator to a runner, and tells the recorder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dl_depth.capture import misfits, torch_private
from dl_depth.capture.devices import call_on_cpu
from dl_depth.capture.expansions import expansion_for
from dl_depth.capture.mac_rules import RULES
from dl_depth.capture.operators import Invocation, operator_of, tensors_in
from dl_depth.capture.recorder import Recorder
from dl_depth.capture.runners import RealRunner
from dl_depth.graph import Kind
from dl_depth.shapes import show_shape

# Given a call, the nodes recorded for it and its result, returns the result that the model gets.
Tap = Callable[[Invocation, range, Any], Any]


class Interceptor(torch_private.OperatorMode):
    def __init__(self, runner: RealRunner, *, repair: bool = False, tap: Tap | None = None) -> None:
        super().__init__()
        self.runner = runner
        self.recorder: Recorder | None = None
        self._repair = repair
        self._tap = tap
        self._nesting = 0

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with self.active(), _DirectReads(self):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        if self.recorder and not self._nesting:
            self.recorder.called_as = f"{operator.name}.{operator.signature.overload}"
        self._nesting += 1
        try:
            with torch_private.unobserved():
                return self._handle(Invocation(operator, args, kwargs or {}))
        finally:
            self._nesting -= 1

    def _handle(self, call: Invocation) -> Any:
        operator, recorder = call.operator, self.recorder
        if recorder and (expansion := expansion_for(call, recorder.value_of)):
            return self.reenter(expansion, (call,), {})
        if steering := call.steering:
            self.runner.require(steering)
            if recorder:
                recorder.note_read(steering)
        is_whole = operator.kind is not None or operator.name in RULES or not operator.signature.is_composite
        if not is_whole:
            return self._decompose(call)
        if recorder and operator.signature.written:
            for tensor in call.tensors:
                recorder.number_of(tensor)  # before the operator can change its shape
        if operator.kind is Kind.GATHER:
            self.runner.check_indices(call)
        misfit = False
        try:
            result = self._relayout(call) if operator.name in ("reshape", "contiguous") else self.runner.run(call)
        except (RuntimeError, ValueError):
            if not (self._repair and recorder) or (result := misfits.carry_on(call, recorder, self.runner)) is None:
                raise
            misfit = True
        if recorder:
            call.outputs, first = tensors_in([result]), len(recorder.nodes)
            recorder.record(call, misfit=misfit)
            if self._tap:
                result = self._tap(call, range(first, len(recorder.nodes)), result)
        return result

    def _decompose(self, call: Invocation) -> Any:
        return self.reenter(torch_private.decomposition(call.operator.func), call.args, call.kwargs)

    def _relayout(self, call: Invocation) -> Any:
        """A view or a copy, as the layout demands, but one node either way."""
        if call.args[0].is_nested:
            return self.runner.run(call)
        recorder, self.recorder = self.recorder, None
        try:
            return self._decompose(call)
        finally:
            self.recorder = recorder


_Tensor = torch.Tensor
_EXPORTS = {_Tensor.numpy, _Tensor.__array__, _Tensor.__dlpack__}
_READS = {_Tensor.tolist, _Tensor.apply_, _Tensor.map_, _Tensor.__reduce_ex__, *_EXPORTS}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor}


class _DirectReads(TorchFunctionMode):
    """Catches the few ways in which Python reads elements without calling an operator.

    While any such mode is active, torch's attention modules also leave their fused paths.
    """

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self._interceptor = interceptor

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        runner, recorder = self._interceptor.runner, self._interceptor.recorder
        read = []
        if func is _Tensor.__deepcopy__ and recorder and recorder.value_of(args[0]).varies:
            return args[0].clone()
        if func in _READS:
            read = [args[0]]
        elif func in _FROM_LISTS:
            read = tensors_in(arg for arg in args if isinstance(arg, list | tuple))
        elif func is _Tensor.__repr__ or func is _Tensor.__format__:
            return self._show(func, args, kwargs or {})
        if read:
            runner.require(read)
            if recorder:
                recorder.note_read(
                    read, exported=func in _EXPORTS or (func is _Tensor.tolist and read[0].is_floating_point())
                )
        return call_on_cpu(func, args, kwargs or {}) if runner.device.type == "cpu" else func(*args, **(kwargs or {}))

    def _show(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Printing a tensor is no part of the model's work."""
        if self._interceptor.runner.lacks_values(args[0]):
            return f"tensor(<{show_shape(args[0].shape)}, not computed>)"
        with torch_private.no_operator_modes():
            return str(func(*args, **kwargs))
