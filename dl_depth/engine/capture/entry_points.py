"""Tells a model that cannot be called, and lists what can be called in its place. This file needs no torch."""

import dis
import inspect
import itertools
import re
import traceback
from collections.abc import Callable
from typing import Any

from dl_depth.support.errors import DlDepthError

_MOST_LISTED = 12
_FRAMEWORKS = ("builtins", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "huggingface_hub")
_IDLE_STEPS = ("RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST")
# These set a model up, train it or store it, so nobody should be led to run one.
_NO_PASS = re.compile(
    r"(forward|train|eval|fit|learn|update|optimi[sz]e|save|load|init|initiali[sz]e|reset|configure|setup|on|set|to"
    r"|from|build|make|extra|state|freeze|unfreeze)(_|$)"
)


class NoForward(DlDepthError):
    """A model has no `forward` that works. `choices` are the MODELs that name its other methods and its parts."""

    def __init__(self, cause: str, typed: str, choices: list[str]) -> None:
        self.cause = cause
        self.typed = typed  # the MODEL that each choice stands in for
        self.choices = choices
        super().__init__(self.with_lines(choices))

    def with_lines(self, lines: list[str]) -> str:
        """Returns the message, with one of these lines for each choice."""
        if not lines:
            return f"{self.cause}, and no other method that takes an input. Name a subclass that has one."
        shown = [f"  {line}" for line in lines[:_MOST_LISTED]]
        if len(lines) > _MOST_LISTED:
            shown.append(f"  ... and {len(lines) - _MOST_LISTED} more")
        return "\n".join([f"{self.cause}. Name a method or a part in its place:", *shown])


def cannot_be_called(module: Any) -> bool:
    """Returns whether it is useless to call a module: it has no `forward`, or a stub beside methods that do the work.

    A `forward` that takes an input and raises is still called, so that the user sees its own words.
    """
    if _has_own_call(module):
        return False
    if _lacks_forward(module):
        return True
    is_stub = _is_empty(module.forward) or (_never_returns(module.forward) and not takes_input(module.forward))
    return is_stub and bool(_alternatives(module))


def has_refused(module: Any, error: BaseException) -> bool:
    """Returns whether this error is how a module's `forward` says that something else is to be called."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_code.co_name != "forward":  # an operator without a kernel raises NotImplementedError too
        return False
    is_meant = isinstance(error, NotImplementedError) or _never_returns(module.forward)
    return is_meant and bool(_alternatives(module))


def takes_input(function: Callable[..., Any]) -> bool:
    """Returns whether a bound method takes any argument, as far as its signature shows."""
    try:
        return bool(inspect.signature(function).parameters)
    except (ValueError, TypeError):  # TorchScript has no signature
        return True


def no_forward(module: Any, name: str, typed: str, stem: str, refusal: str = "") -> NoForward:
    """Returns the error for a module that cannot be called.

    `typed` is its MODEL, and `stem` that with the name of the class, to which a method's can be added.
    """
    if _lacks_forward(module):
        cause = f"{name} has no forward"
    elif refusal:
        cause = f"{name} has a forward that raises {refusal}"
    elif _is_empty(module.forward):
        cause = f"{name} has a forward that does nothing"
    else:
        cause = f"{name} has a forward that only raises"
    return NoForward(cause, typed, [f"{stem}.{member}" for member in _alternatives(module)])


def _has_own_call(module: Any) -> bool:
    return not getattr(type(module).__call__, "__module__", "").startswith("torch.")


def _lacks_forward(module: Any) -> bool:
    return getattr(module.forward, "__name__", "") == "_forward_unimplemented"


def _alternatives(module: Any) -> list[str]:
    """Returns the names of the methods and the parts that could be called in place of `forward`."""
    return [*other_methods(module), *_parts(module)]


def other_methods(module: Any) -> list[str]:
    """Returns the public methods that take an input and return something, in the order of their definition."""
    functions: dict[str, Any] = {}
    for cls in type(module).__mro__:
        if cls.__module__.partition(".")[0] not in _FRAMEWORKS:
            functions = functions | {name: member for name, member in vars(cls).items() if name not in functions}
    return [
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and not name.startswith("_")
        and (name.startswith("forward_") or not _NO_PASS.match(name))
        and len(inspect.signature(function).parameters) > 1
        and _returns_a_value(function)
    ]


def methods_beside(module: Any, entry: str) -> list[str]:
    """Returns the `other_methods` that the method `entry` does not call, either itself or through others."""
    reached = {entry}
    waiting = [entry]
    while waiting:
        function = getattr(type(module), waiting.pop(), None)
        steps = _instructions(function) if inspect.isfunction(function) else None
        named = {step.argval for step in steps or () if step.opname in ("LOAD_ATTR", "LOAD_METHOD")} - reached
        reached |= named
        waiting += named
    return [name for name in other_methods(module) if name not in reached]


def _parts(module: Any) -> list[str]:
    """Returns the children that can be called and hold layers of their own."""
    return [
        name
        for name, child in module.named_children()
        if name.isidentifier() and any(True for _ in child.children()) and not _never_returns(child.forward)
    ]


def _instructions(function: Callable[..., Any]) -> list[dis.Instruction] | None:
    """Returns a function's bytecode, under its decorators, or None if it is not written in Python."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return None if code is None else list(dis.get_instructions(code))


def _never_returns(function: Callable[..., Any]) -> bool:
    instructions = _instructions(function)
    return instructions is not None and not any(step.opname.startswith("RETURN") for step in instructions)


def _is_empty(function: Callable[..., Any]) -> bool:
    """Returns whether a function's whole body is like `pass`."""
    instructions = _instructions(function)
    return instructions is not None and all(step.opname in _IDLE_STEPS for step in instructions)


def _returns_a_value(function: Callable[..., Any]) -> bool:
    """Returns whether some `return` gives more than a constant."""
    instructions = _instructions(function) or []
    pairs = itertools.pairwise(instructions)
    return any(step.opname == "RETURN_VALUE" and before.opname != "LOAD_CONST" for before, step in pairs)
