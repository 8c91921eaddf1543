"""Applies edits to a running model, as if the user had made them in its source."""

import copy
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from dl_depth.engine.graph.faults import Edit
from dl_depth.engine.operators.invocation import substitute, tensors_in


class EditFails(BaseException):
    """The edit's own code raised. Not an Exception, so that the model cannot swallow it."""


class Function(NamedTuple):
    """One call of a torch function or of a module's `forward`, with its arguments."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", "")

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in([self.args, *self.kwargs.values()])

    @property
    def by_name(self) -> dict[str, Any]:
        """A function that is written in C names only its keywords."""
        with suppress(ValueError, TypeError):
            return inspect.signature(self.func).bind(*self.args, **self.kwargs).arguments
        return self.kwargs

    def with_tensor(self, position: int, tensor: torch.Tensor) -> "Function":
        count = itertools.count()
        arguments = substitute([self.args, self.kwargs], lambda old: tensor if next(count) == position else old)
        return Function(self.func, *arguments)

    def other_than(self, position: int) -> int:
        """The position of the largest other tensor, if there is one."""
        return max(range(len(self.tensors)), key=lambda at: (at != position, self.tensors[at].numel()))

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def edited(self, edit: Edit) -> "Function":
        x = self.tensors[edit.operand or 0]
        if edit.action == "after":
            return self._replace(func=lambda *args, **kwargs: _applied_to_first(edit.code, self.func(*args, **kwargs)))
        if edit.action == "state":
            return Function(self.func, (x, _applied(edit.code, x)), {})
        if edit.action == "call":
            return Function(functools.partial(_applied, edit.code, parts=self.args[0]), (x,), {})
        other = self.tensors[self.other_than(edit.operand or 0)]
        return self.with_tensor(edit.operand or 0, _applied(edit.code, x, other=other))

    def with_edits(self, edits: Iterable[Edit]) -> "Function":
        return functools.reduce(Function.edited, edits, self)


def _evaluated(code: str, x: Any, **names: Any) -> Any:
    """The code is ours, made from shapes and settings. Any other name in it stands for `x`."""
    try:
        return eval(code, {}, defaultdict(lambda: x, {"torch": torch, "nn": nn, "F": F, "len": len} | names))
    except Exception as error:
        raise EditFails from error


def _applied(code: str, x: torch.Tensor, **names: Any) -> Any:
    result = _evaluated(code, x, **names)
    return result.to(x.device, x.dtype).eval()(x) if isinstance(result, nn.Module) else result


def _applied_to_first(code: str, result: Any) -> Any:
    return (_applied(code, result[0]), *result[1:]) if isinstance(result, tuple) else _applied(code, result)


def torch_base(module: nn.Module) -> Any:
    return next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn.modules."))


def replacement(old: nn.Module, code: str) -> nn.Module:
    """A subclass keeps its own methods and attributes, and gets the layer's new arguments."""
    new = _evaluated(code, torch_base(old)).train(old.training)
    for weight in list(old.parameters())[:1]:
        new.to(weight.device, weight.dtype)
    if code.startswith("nn."):
        return new
    own = copy.copy(old)
    vars(own).update(vars(new), **{it: vars(old)[it] | vars(new)[it] for it in ("_modules", "_parameters", "_buffers")})
    return own
