"""Tells from a function's code whether it is safe to call without being asked to.

A file's only function may be a `main()` that trains and saves. So a function is taken for the model's factory only
if every call in it is known to do nothing but build a model.
"""

import ast
import builtins
import dataclasses
import functools
import importlib
import inspect
import json
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

# Their functions make layers and models, or work out sizes.
_BUILDING_PACKAGES = (
    "torch.nn", "torchvision.models", "timm.models", "timm.layers", "collections", "copy", "itertools", "math",
)  # fmt: skip
_BUILDING_FUNCTIONS = (
    abs, bool, dict, enumerate, float, int, isinstance, len, list, max, min, print, range, reversed, round, sorted, str,
    sum, tuple, zip, ValueError, functools.partial, json.load, json.loads, np.prod, torch.arange, torch.device,
    torch.cuda.is_available, torch.empty,
    torch.linspace, torch.manual_seed, torch.no_grad, torch.ones, torch.rand, torch.randn, torch.tensor, torch.zeros,
)  # fmt: skip
# Of the lists, tensors and modules that a factory makes. `train` is left out, since a trainer has one too.
_BUILDING_METHODS = frozenset((
    "add_module", "append", "apply", "bfloat16", "children", "cuda", "eval", "extend", "fill_", "half", "insert",
    "items", "modules", "named_modules", "named_parameters", "normal_", "numel", "parameters", "requires_grad_", "to",
    "uniform_", "zero_",
))  # fmt: skip
_UNKNOWN = object()


def returns_a_value(function: Any) -> bool:
    """Returns whether the function may give its caller something. One whose source cannot be read may."""
    definition = _definition(function)
    if definition is None:
        return True
    return any(isinstance(node, ast.Return) and node.value is not None for node in ast.walk(definition))


def only_builds(function: Any, callers: tuple[Any, ...] = ()) -> bool:
    """Returns whether the code shows that the function only builds a model. `callers` are being judged already."""
    definition = _definition(function)
    if definition is None or definition.decorator_list:
        return False
    scope, callers = _Scope(function, definition), (*callers, function)
    for call in _calls_in(definition):
        callee = scope.resolve(call.func)
        if callee is _UNKNOWN:
            if not (isinstance(call.func, ast.Attribute) and call.func.attr in _BUILDING_METHODS):
                return False
        elif not _is_for_building(callee, callers) and not _opens_to_read(callee, call):
            return False
        # A function that is passed on may be called too.
        for argument in map(scope.resolve, [*call.args, *(keyword.value for keyword in call.keywords)]):
            if inspect.isfunction(argument) and not _is_for_building(argument, callers):
                return False
    return True


def _is_for_building(callee: Any, callers: tuple[Any, ...]) -> bool:
    if isinstance(callee, type) and issubclass(callee, nn.Module):
        return True
    if isinstance(callee, type) and dataclasses.is_dataclass(callee):  # a config, which only stores its fields
        return not hasattr(callee, "__post_init__") or only_builds(callee.__post_init__, callers)
    if any(callee is known for known in (*_BUILDING_FUNCTIONS, *callers)):
        return True
    home = f"{getattr(callee, '__module__', '')}."
    if any(home.startswith(f"{package}.") for package in _BUILDING_PACKAGES):
        return True
    return inspect.isfunction(callee) and only_builds(callee, callers)


def _opens_to_read(callee: Any, call: ast.Call) -> bool:
    has_mode = len(call.args) > 1 or any(keyword.arg in ("mode", None) for keyword in call.keywords)
    return callee is open and not has_mode and not any(isinstance(argument, ast.Starred) for argument in call.args)


def _definition(function: Any) -> ast.FunctionDef | None:
    """Parses the code that a call would run, which for a decorated function is the decorator's."""
    try:
        statement = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    return statement if isinstance(statement, ast.FunctionDef) else None


def _calls_in(definition: ast.FunctionDef) -> Iterator[ast.Call]:
    for statement in definition.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Call):
                yield node


def _known_module(name: str) -> Any:
    if any(package.partition(".")[0] == name.partition(".")[0] for package in _BUILDING_PACKAGES):
        with suppress(ImportError):
            return importlib.import_module(name)
    return sys.modules.get(name, _UNKNOWN)


class _Scope:
    """What the names in a function stand for, as far as that is known before it runs."""

    def __init__(self, function: Any, definition: ast.FunctionDef) -> None:
        self._objects = vars(builtins) | function.__globals__
        code = function.__code__
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            self._objects[name] = _UNKNOWN
        for node in ast.walk(definition):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._objects[node.id] = _UNKNOWN  # a comprehension's variable is not among the function's
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self._bind_imports(node)

    def _bind_imports(self, statement: ast.Import | ast.ImportFrom) -> None:
        """Notes what an import inside the function gives, if that is loaded already or is a library of models."""
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                package = None if statement.level else _known_module(statement.module or "")
                self._objects[alias.asname or alias.name] = getattr(package, alias.name, _UNKNOWN)
            elif alias.asname:
                self._objects[alias.asname] = _known_module(alias.name)
            else:
                top_level = alias.name.partition(".")[0]
                self._objects[top_level] = _known_module(top_level)

    def resolve(self, expression: ast.expr) -> Any:
        """Returns the object that a global name, or a dotted path through modules, stands for."""
        if isinstance(expression, ast.Name):
            return self._objects.get(expression.id, _UNKNOWN)
        if isinstance(expression, ast.Attribute) and inspect.ismodule(owner := self.resolve(expression.value)):
            return getattr(owner, expression.attr, _UNKNOWN)
        return _UNKNOWN
