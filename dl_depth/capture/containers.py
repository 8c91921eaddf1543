"""The tensors inside whatever a model takes or returns."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, FunctionType, nn.Module, torch.ScriptObject)


def find_tensors(root: Any) -> list[torch.Tensor]:
    """Each distinct tensor in nested sequences, mappings and the attributes of any object, in order."""
    found, seen, pending = [], {}, [root]
    while pending:
        item = pending.pop()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            found.append(item)
        else:
            pending += reversed(_parts(item))
    return found


def _parts(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, list | tuple | set | frozenset | deque):
        return list(item)
    slots = [getattr(item, name, None) for kind in type(item).__mro__ for name in getattr(kind, "__slots__", ())]
    return [*getattr(item, "__dict__", {}).values(), *slots]


def with_tensors(root: T, change: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """A copy of the containers, with each tensor replaced."""
    return copy.deepcopy(root, {id(tensor): change(tensor) for tensor in find_tensors(root)})
