"""Applies edits to a running model, as if the user had made them in its source."""

import copy
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from dl_depth.engine.graph.faults import Edit
from dl_depth.engine.operators.invocation import substitute, tensors_in


class EditFails(BaseException):
    """The edit's own code raised. Not an Exception, so that the model cannot swallow it."""


class PendingCall(NamedTuple):
    """A call of a torch function or of a module's `forward`, which can be edited before it runs."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", "")

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The tensors among the arguments. An edit names its operand by its position here."""
        return tensors_in([self.args, *self.kwargs.values()])

    @property
    def arguments(self) -> list[Any]:
        """The positional arguments, and then the keywords' values. An edit names a number by its position here."""
        return [*self.args, *self.kwargs.values()]

    @property
    def arguments_by_name(self) -> dict[str, Any]:
        """The arguments whose names are known. A function that is written in C names only its keywords."""
        try:
            return inspect.signature(self.func).bind(*self.args, **self.kwargs).arguments
        except (ValueError, TypeError):
            return self.kwargs

    def largest_other_than(self, position: int) -> int:
        """Returns the position of the largest other tensor, or `position` itself if there is no other."""
        tensors = self.tensors
        return max(range(len(tensors)), key=lambda other: (other != position, tensors[other].numel()))

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def with_tensor(self, position: int, tensor: torch.Tensor) -> "PendingCall":
        """Returns the call with another tensor at this position among its tensors."""
        positions = itertools.count()
        arguments = substitute([self.args, self.kwargs], lambda old: tensor if next(positions) == position else old)
        return PendingCall(self.func, *arguments)

    def with_edit(self, edit: Edit) -> "PendingCall":
        """Returns the edited call. An edit of an operand or a state is computed now, and any other when it runs."""
        position = edit.operand or 0
        if edit.action == "number":
            return self._with_number(position, edit.code)
        operand = self.tensors[position]
        if edit.action == "after":
            return self._replace(func=lambda *args, **kwargs: _apply_to_first(edit.code, self.func(*args, **kwargs)))
        if edit.action == "state":
            return PendingCall(self.func, (operand, _apply(edit.code, operand)), {})
        if edit.action == "call":
            return PendingCall(functools.partial(_apply, edit.code, parts=self.args[0]), (operand,), {})
        other = self.tensors[self.largest_other_than(position)]
        return self.with_tensor(position, _apply(edit.code, operand, other=other))

    def _with_number(self, position: int, code: str) -> "PendingCall":
        """Returns the call with the value of `code` as one of its `arguments`. `x` is its narrowest float tensor."""
        floats = [tensor for tensor in self.tensors if tensor.is_floating_point()]
        arguments = self.arguments
        arguments[position] = _evaluate(code, min(floats, key=lambda tensor: tensor.itemsize, default=None))
        count = len(self.args)
        return PendingCall(self.func, tuple(arguments[:count]), dict(zip(self.kwargs, arguments[count:], strict=True)))

    def with_edits(self, edits: Iterable[Edit]) -> "PendingCall":
        return functools.reduce(PendingCall.with_edit, edits, self)


def _evaluate(code: str, x: Any, **names: Any) -> Any:
    """Evaluates an edit's code, in which any unknown name stands for `x`.

    The code is ours, made from shapes and settings.
    """
    scope = defaultdict(lambda: x, {"torch": torch, "nn": nn, "F": F, "len": len} | names)
    try:
        return eval(code, {}, scope)
    except Exception as error:
        raise EditFails from error


def _apply(code: str, x: torch.Tensor, **names: Any) -> Any:
    """Returns what an edit's code makes of a tensor. The code is an expression in it, or a layer to call on it."""
    result = _evaluate(code, x, **names)
    if isinstance(result, nn.Module):
        return result.to(x.device, x.dtype).eval()(x)
    return result


def _apply_to_first(code: str, result: Any) -> Any:
    """Applies an edit's code to a module's result, or to the first of several."""
    if isinstance(result, tuple):
        return (_apply(code, result[0]), *result[1:])
    return _apply(code, result)


def torch_base(module: nn.Module) -> Any:
    """Returns the nearest class of torch.nn that the module is an instance of."""
    return next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn.modules."))


def build_replacement(old: nn.Module, code: str) -> nn.Module:
    """Builds the layer that an edit puts in place of `old`, in the same mode, dtype and device.

    A subclass keeps its own methods and attributes, and gets the layer's new arguments.
    """
    layer = _evaluate(code, torch_base(old)).train(old.training)
    weight = next(old.parameters(), None)
    if weight is not None:
        layer.to(weight.device, weight.dtype)
    if code.startswith("nn."):
        return layer
    subclassed = copy.copy(old)
    vars(subclassed).update(vars(layer))
    for registry in ("_modules", "_parameters", "_buffers"):
        vars(subclassed)[registry] = vars(old)[registry] | vars(layer)[registry]
    return subclassed
