"""Puts Python objects back as they were, after a build or a pass has changed them."""

import argparse
import functools
import operator
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from dl_depth.engine.capture.containers import attributes_of, builtin_container, slot_values, slots_of

_ATOMS = (str, bytes, int, float, type(None), type, ModuleType, FunctionType)
_ENTERED = (nn.Module, SimpleNamespace, argparse.Namespace, functools.partial)  # whichever package defines them


def loose_tensors(model: nn.Module) -> list[torch.Tensor]:
    """Returns the tensors that the model's modules hold as plain attributes."""
    attributes = (attribute for module in model.modules() for attribute in vars(module).values())
    found = {id(attribute): attribute for attribute in attributes if issubclass(type(attribute), torch.Tensor)}
    return list(found.values())


def tensors_of_model(model: nn.Module) -> list[torch.Tensor]:
    """Returns the model's parameters, buffers and plain tensor attributes, less those that are still lazy."""
    every = (*model.parameters(), *model.buffers(), *loose_tensors(model))
    return [tensor for tensor in every if not nn.parameter.is_lazy(tensor)]


class Snapshot:
    """The contents of every container, module and helper object that can be reached from some roots."""

    def __init__(self, roots: list[Any], packages: set[str]) -> None:
        """Saves all that the roots reach, and empties that list.

        Of installed packages, only the objects of these `packages` are entered: a trainer or a logger is not the
        model's.
        """
        self.tensors: list[torch.Tensor] = []
        self._undo: list[Callable[[], Any]] = []
        self._packages = packages
        self._slots: dict[type, list[Any]] = {}
        seen: dict[int, Any] = {}
        while roots:
            item = roots.pop()
            if type(item) not in weakref.ProxyTypes and not isinstance(item, _ATOMS) and id(item) not in seen:
                seen[id(item)] = item
                roots += self._save(item)

    def restore(self) -> None:
        """Puts everything back as it was when it was saved."""
        for undo in self._undo:
            undo()

    def _save(self, item: Any) -> list[Any]:
        """Saves one object, and returns what it holds."""
        if isinstance(item, torch.Tensor):
            return self._save_tensor(item)
        if isinstance(item, torch.Generator | np.random.RandomState):
            self._undo.append(functools.partial(item.set_state, item.get_state()))  # type: ignore[arg-type]
        elif isinstance(item, np.random.Generator):
            self._undo.append(functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state))
        elif type(item) is random.Random:
            self._undo.append(functools.partial(item.setstate, item.getstate()))
        elif type(item) is np.ndarray and item.flags.writeable:
            self._undo.append(functools.partial(np.copyto, item, item.copy()))
        base = builtin_container(item)
        if type(item) is base:
            return self._save_contents(item, base, base)
        is_entered = isinstance(item, _ENTERED) or self._is_helper(type(item))
        # A library's container may keep an index that is not saved, so it is refilled by its own methods.
        refiller = base if is_entered else type(item)
        held = self._save_contents(item, base, refiller) if base else []
        if is_entered:
            return held + self._save_attributes(item)
        return held

    def _save_contents(self, container: Any, base: Any, refiller: Any) -> list[Any]:
        """Saves a container's contents, and returns them.

        It is read by the methods of `base`, and refilled by those of `refiller`.
        """
        contents = _contents(container, base)
        if base not in (tuple, frozenset):
            self._undo.append(functools.partial(_refill, container, contents, base, refiller))
        return contents

    def _save_attributes(self, item: Any) -> list[Any]:
        """Saves an object's slots, and returns what its attributes hold, with its `__dict__`."""
        kind = type(item)
        if kind not in self._slots:
            self._slots[kind] = slots_of(kind)
        values = slot_values(item, self._slots[kind])
        if self._slots[kind]:
            self._undo.append(functools.partial(_reset_slots, item, self._slots[kind], values))
        bound = [item.func, item.args, item.keywords] if isinstance(item, functools.partial) else []
        return [attributes_of(item), *values.values(), *bound]

    def _save_tensor(self, tensor: torch.Tensor) -> list[Any]:
        """Saves which memory and gradient a tensor has, but not its elements. Returns what it holds."""
        if nn.parameter.is_lazy(tensor):
            return []
        self.tensors.append(tensor)
        if not tensor.is_leaf:
            return []
        data = tensor.data
        gradient = tensor.grad
        requires_grad = tensor.requires_grad

        def undo() -> None:
            if type(data) is torch.Tensor and data.layout is torch.strided and not data.is_nested:
                tensor.data = data
            if not tensor.is_leaf and tensor._base is None:  # the pass wrote into it from a tensor with a graph
                tensor.detach_()
            tensor.grad = gradient
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad = requires_grad

        self._undo.append(undo)
        return [gradient]

    def _is_helper(self, kind: type) -> bool:
        """Returns whether the class is the user's own, or comes from one of the model's packages."""
        package = str(kind.__module__).partition(".")[0]
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        is_installed = package in sys.stdlib_module_names or "-packages" in file
        return package in self._packages or package == "__main__" or not is_installed


def _reset_slots(item: Any, slots: list[Any], values: dict[Any, Any]) -> None:
    """Gives an object's slots these values, and empties the others."""
    for slot in slot_values(item, slots).keys() - values.keys():
        slot.__delete__(item)
    for slot, value in values.items():
        slot.__set__(item, value)


def _contents(container: Any, base: Any) -> list[Any]:
    """Returns a container's items, or a dict's keys and values in turn."""
    if issubclass(base, dict):
        return [part for pair in base.items(container) for part in pair]
    return list(base.__iter__(container))


def _refill(container: Any, contents: list[Any], base: Any, refiller: Any) -> None:
    """Puts these contents back into a container, if it has changed."""
    now = _contents(container, base)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    refiller.clear(container)
    if issubclass(base, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            refiller.__setitem__(container, key, value)
    elif base is set:
        refiller.update(container, contents)
    else:
        refiller.extend(container, contents)


@contextmanager
def module_restored(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Puts back each module's mode and attributes, and whatever those hold. Yields every tensor among them."""
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()} - {"torch"}
    snapshot = Snapshot([model], packages)
    try:
        yield snapshot.tensors
    finally:
        snapshot.restore()


@contextmanager
def definitions_restored(module: ModuleType) -> Iterator[None]:
    """Puts back the default arguments and class attributes in a Python module that cannot be imported afresh."""
    definitions = [
        item
        for item in vars(module).values()
        if isinstance(item, type | FunctionType) and item.__module__ == module.__name__
    ]
    classes = {kind: dict(vars(kind)) for kind in definitions if isinstance(kind, type)}  # with their attributes
    members = [item for attributes in classes.values() for name, item in attributes.items() if name[:2] != "__"]
    methods = [getattr(item, "__func__", item) for attributes in classes.values() for item in attributes.values()]
    functions = [item for item in (*definitions, *methods) if isinstance(item, FunctionType)]
    defaults = [item for function in functions for item in (function.__defaults__, function.__kwdefaults__)]
    snapshot = Snapshot(members + defaults, set())
    try:
        yield
    finally:
        snapshot.restore()
        for kind, attributes in classes.items():
            _reset_class(kind, attributes)


def _reset_class(kind: type, attributes: dict[str, Any]) -> None:
    """Gives a class these attributes, and removes those that have been added since."""
    added = [name for name in vars(kind) if name not in attributes and not name.startswith("__")]
    for name in added:
        delattr(kind, name)
    for name, item in attributes.items():
        if vars(kind).get(name) is not item:
            setattr(kind, name, item)
