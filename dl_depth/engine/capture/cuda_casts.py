"""Finds out what CUDA's autocast does with a call, by running its own kernel on tensors that claim to be on a GPU."""

from typing import Any, NamedTuple

import torch

from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation, substitute, tensors_in
from dl_depth.engine.operators.registry import operator_of

_UNCAST = torch.float64  # autocast never casts to it, so a result that still has it was left alone


class Casts(NamedTuple):
    """What autocast makes of one call."""

    operands: list[torch.dtype]  # of each tensor among the arguments, in order
    func: Any  # the operator that then runs; `norm` moves to an overload that takes a dtype
    dtype_arguments: dict[str, torch.dtype]  # those that autocast sets, as for `softmax`
    results: list[torch.dtype | None]  # torchvision casts results back; None for one that stays as it is


_KNOWN: dict[tuple[Any, ...], Casts] = {}


def casts_on_cuda(call: Invocation, lower_precision: torch.dtype) -> Casts:
    """Returns the casts for this call, or raises what CUDA's autocast would. They depend on dtypes alone."""
    given_dtypes = [item for item in (*call.args, *call.kwargs.values()) if isinstance(item, torch.dtype)]
    key = call.operator.func, lower_precision, tuple(tensor.dtype for tensor in call.tensors), tuple(given_dtypes)
    if key not in _KNOWN:
        with torch_private.outside_the_pass():
            _KNOWN[key] = _KernelTrial(call).run(lower_precision)
    return _KNOWN[key]


class _KernelTrial:
    """Runs the kernel of one call, and answers the operators that the kernel calls in turn."""

    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._casts = Casts([tensor.dtype for tensor in call.tensors], call.operator.func, {}, [])
        self._has_called_operator = False

    def run(self, lower_precision: torch.dtype) -> Casts:
        """Returns the casts that the kernel made, or raises its refusal."""
        positions = iter(range(len(self._call.tensors)))
        args, kwargs = substitute(
            (self._call.args, self._call.kwargs), lambda tensor: self._probe(tensor.dtype, next(positions))
        )
        try:
            result = torch_private.run_cuda_autocast(self._call.operator.func, args, kwargs, lower_precision)
        except Exception:
            if self._call.operator.func.namespace == "aten" and not self._has_called_operator:
                raise
            return self._casts  # a library's kernel may want more than empty tensors, and has refused nothing
        if not self._has_called_operator:
            return self._casts
        results = [None if tensor.dtype == _UNCAST else tensor.dtype for tensor in tensors_in([result])]
        return self._casts._replace(results=results)

    def _probe(self, dtype: torch.dtype, position: int | None) -> torch.Tensor:
        """Returns a stand-in for the operand at this position among the call's tensors, or for a result."""
        return torch_private.CudaProbe(dtype, position, self._answer)

    def _answer(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns stand-ins for the results of an operator that the kernel calls, and notes the dtypes that it got."""
        inner = Invocation(operator_of(func), args, kwargs)
        if inner.name != self._call.name:  # a cast, or a step such as `contiguous`, which changes no dtype
            probe: Any = inner.tensors[0]
            return self._probe(inner.get("dtype") or probe.dtype, probe.position)
        self._has_called_operator = True
        for probe in inner.tensors:
            if probe.position is not None:
                self._casts.operands[probe.position] = probe.dtype
        dtypes = {name: inner[name] for name in inner.operator.positions if isinstance(inner[name], torch.dtype)}
        added = {name: dtype for name, dtype in dtypes.items() if self._call.get(name) != dtype}
        self._casts = self._casts._replace(func=func, dtype_arguments=added)
        results = tuple(self._probe(_UNCAST, None) for _ in range(torch_private.count_results(func)))
        return results[0] if len(results) == 1 else results
