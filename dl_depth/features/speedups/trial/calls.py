"""Notes the calls of one function in a pass, and makes real arguments for them: smaller ones, and other ones."""

import ast
import copy
import inspect
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from dl_depth.engine.capture.containers import find_tensors
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.operators import torch_private

MANY_ELEMENTS = 2**22
_SMALL_SIZES = (2, 6, 10, 12, 14, 18)  # even, since features are often paired
_MOST_AXES = 7  # kinds of them that are resized
_PERIOD = 65_537  # of made-up numbers. A prime, so that no two rows of a weight are alike.

Axis = tuple[int, str]  # its size, and whether it is the first, the last or neither
Sizes = dict[Axis, int]
Variables = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """One call of a function, with its arguments by name."""

    function: FunctionType
    arguments: Variables

    @property
    def inputs(self) -> list[torch.Tensor]:
        """The tensors among its arguments, less those of modules."""
        return [tensor for tensor in find_tensors(self.arguments) if not isinstance(tensor, nn.Parameter)]

    @property
    def held(self) -> list[torch.Tensor]:
        """The weights, buffers and other tensors of the modules among its arguments."""
        inputs = set(map(id, self.inputs))
        return [tensor for tensor in find_tensors(self.arguments, within_modules=True) if id(tensor) not in inputs]

    def run(self) -> Any:
        bound = inspect.BoundArguments(inspect.signature(self.function, follow_wrapped=False), self.arguments)  # type: ignore[arg-type]
        return self.function(*bound.args, **bound.kwargs)


class CallNotes:
    """Keeps one call of each kind: those differ in more than sizes and numbers."""

    def __init__(self) -> None:
        self.calls: dict[object, Call] = {}

    def note(self, function: FunctionType, variables: Variables) -> None:
        """Keeps a call as it is on entry, since the function may add to a cache among its arguments."""
        with torch_private.outside_the_pass():
            names = inspect.signature(function, follow_wrapped=False).parameters
            arguments = {name: variables[name] for name in names if name in variables}
            kind = tuple(map(_kind_of, arguments.values()))
            if kind in self.calls:
                return
            modules = [item for item in arguments.values() if isinstance(item, nn.Module)]
            shared = {id(item): item for item in (*find_tensors(arguments), *modules)}
            with suppress(Exception):  # what cannot be copied fails again in the trial, which says so
                arguments = copy.deepcopy(arguments, shared)
            self.calls[kind] = Call(function, arguments)


def _kind_of(item: Any) -> object:
    if isinstance(item, torch.Tensor):
        return item.dim(), item.dtype
    if isinstance(item, nn.Module):
        flags = [(name, value) for name, value in vars(item).items() if value is None or isinstance(value, bool)]
        return type(item), *flags, *(name for name, _ in item.named_children())
    if isinstance(item, dict | list | tuple):
        return tuple(map(_kind_of, item.values() if isinstance(item, dict) else item))
    return item if isinstance(item, bool) else type(item)


def _axes_of(tensor: torch.Tensor) -> list[Axis]:
    places = {tensor.dim() - 1: "last", 0: "first"}
    return [(size, places.get(at, "neither")) for at, size in enumerate(tensor.shape)]


def shape_under(sizes: Sizes, tensor: torch.Tensor) -> list[int]:
    return [sizes.get(axis, axis[0]) for axis in _axes_of(tensor)]


def share_under(sizes: Sizes, call: Call) -> float:
    """Returns the share of its elements that the largest input keeps."""
    largest = max(call.inputs, key=torch.Tensor.numel, default=torch.empty(()))
    return math.prod(shape_under(sizes, largest)) / (largest.numel() or 1)


def smaller_sizes(call: Call) -> list[Sizes]:
    """Returns ways to shrink the inputs, the smallest first. Only a run tells which axes are free to change."""
    axes = sorted({axis for tensor in call.inputs for axis in _axes_of(tensor) if axis[0] > 2})[-_MOST_AXES:]
    ways = []
    for count in range(len(axes) + 1):
        for chosen in itertools.combinations(axes, count):
            lengths = sorted({size for size, _ in chosen})
            apart = dict(zip(lengths, itertools.cycle(_SMALL_SIZES[1:])))
            batches = {axis: _SMALL_SIZES[0] for axis in chosen if axis[1] == "first"}
            by_length = {axis: min(axis[0], apart[axis[0]]) for axis in chosen}
            ways += [by_length | batches, by_length] if batches else [by_length]
    return sorted(ways, key=lambda sizes: (share_under(sizes, call), -len(sizes)))


def other_batches(call: Call, sizes: Sizes) -> Iterator[Sizes]:
    """Yields the sizes with another batch, which is the first axis of the first input, or its second."""
    for size, _ in (axis for tensor in call.inputs[:1] for axis in _axes_of(tensor)[:2]):
        axes = [axis for tensor in call.inputs for axis in _axes_of(tensor)[:2] if axis[0] == size]
        leading = [axis for axis in axes if axis[1] == "first"] or axes
        for batch in (1, 3):
            yield sizes | dict.fromkeys(leading, batch)


class Maker:
    """Makes real copies of a call. Weights are made up, since those of a new model may be zeros that hide a fault."""

    def __init__(self, call: Call, runner: RealRunner) -> None:
        self._call = call
        self._runner = runner
        self._inputs, self._held = call.inputs, call.held
        self._noise = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0))
        self._values = {id(tensor): self._telling(tensor) for tensor in self._inputs}
        self._states: dict[int, torch.Tensor] = {}
        self._weights: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def made(self, sizes: Sizes, dtype: torch.dtype) -> Call:
        """Returns the call with inputs of these sizes, and with this dtype for all floats of at most 32 bits."""
        copies = {id(tensor): self._input(tensor, at, sizes, dtype) for at, tensor in enumerate(self._inputs)}
        for at, tensor in enumerate(self._held, len(copies)):
            if not isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
                if at not in self._states:
                    known = self._known(tensor)
                    self._states[at] = self._made_up(tensor, at, tensor.shape) if known is None else known
                copies[id(tensor)] = _cast(self._states[at].clone(), dtype)
                continue
            if (at, dtype) not in self._weights:
                weight = self._made_up(tensor, at, tensor.shape)
                weight = weight.div_(tensor.shape[1:].numel() ** 0.5) if tensor.dim() > 1 else weight / 8 + 0.5
                self._weights[at, dtype] = nn.Parameter(_cast(weight, dtype), tensor.numel() <= MANY_ELEMENTS)
            copies[id(tensor)] = self._weights[at, dtype]
        return Call(self._call.function, copy.deepcopy(self._call.arguments, copies))  # type: ignore[arg-type]

    def _input(self, tensor: torch.Tensor, at: int, sizes: Sizes, dtype: torch.dtype) -> torch.Tensor:
        shape = shape_under(sizes, tensor)
        known = self._values[id(tensor)]
        if known is None:
            return _cast(self._made_up(tensor, at, shape), dtype)
        for axis, size in enumerate(shape):
            if size != known.shape[axis]:
                known = known.index_select(axis, torch.arange(size) % known.shape[axis])
        return _cast(known.clone(), dtype)

    def _telling(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Returns an input's own values, if those are known and are indices or tell positions apart, as a mask's do."""
        known = self._known(tensor)
        is_index = not tensor.is_floating_point() and tensor.dtype != torch.bool
        if known is None or is_index or known.numel() < 2:
            return known
        return known if (known != known.flatten()[0]).any() else None

    def _known(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Returns a copy of a tensor's values, unless they are costly to get."""
        if tensor.numel() > MANY_ELEMENTS and (deferral.is_pending(tensor) or tensor.is_floating_point()):
            return None
        if deferral.is_pending(tensor):
            is_cheap = deferral.is_cheap(tensor) and deferral.bytes_behind([tensor]) <= 16 * MANY_ELEMENTS
            if not is_cheap or not self._runner.try_to_compute([tensor]):
                return None
        return tensor.detach().to("cpu", copy=True)

    def _made_up(self, like: torch.Tensor, at: int, shape: Any) -> torch.Tensor:
        count = math.prod(shape)
        noise = self._noise.roll(1009 * at).repeat(count // _PERIOD + 1)[:count].view(tuple(shape))
        if like.is_floating_point() or like.is_complex():
            return noise.to(torch.promote_types(like.dtype, torch.float32))
        return (noise > 0).to(like.dtype)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


class Setting(NamedTuple):
    """Another value for an argument, or for an attribute of one."""

    path: str  # as the code spells it
    value: Any

    def apply(self, arguments: Variables) -> None:
        owner, _, name = self.path.rpartition(".")
        value = self.value.clone() if isinstance(self.value, torch.Tensor) else self.value
        if owner:
            setattr(_held_at(owner, arguments), name, value)
        else:
            arguments[name] = value


def _held_at(path: str, arguments: Variables) -> Any:
    first, *attributes = path.split(".")
    item = arguments.get(first, ...)
    for attribute in attributes:
        item = getattr(item, attribute, ...)
    return item


def other_settings(call: Call, definition: ast.FunctionDef, scores: torch.Size | None) -> Iterator[list[Setting]]:
    """Yields values that take other branches, for each argument or attribute that the function tests.

    What was None gets masks that suit scores of this shape. Its last value, True, is for a flag that takes no mask.
    """
    tests = [node.test for node in ast.walk(definition) if isinstance(node, ast.If | ast.IfExp)]
    read = (node for test in tests for node in ast.walk(test) if isinstance(node, ast.Name | ast.Attribute))
    for path in dict.fromkeys(map(ast.unparse, read)):
        value = _held_at(path, call.arguments)
        if isinstance(value, bool) and not path.endswith(".training"):
            yield [Setting(path, not value)]
        elif value is None:
            yield [Setting(path, other) for other in (*_masks_for(call, scores), True)]
        elif isinstance(value, torch.Tensor) and any(f"{path} is " in ast.unparse(test) for test in tests):
            yield [Setting(path, None)]


def _masks_for(call: Call, scores: torch.Size | None) -> Iterator[torch.Tensor]:
    if scores is None or len(scores) < 2:
        return
    batch = len(call.inputs[0]) if call.inputs and call.inputs[0].dim() else 1
    queries, keys = scores[-2:]
    shapes = [scores, (batch, 1, 1, keys), (batch, queries, keys), (queries, keys), (batch, keys), (keys,)]
    for shape in dict.fromkeys(map(tuple, shapes)):
        mask = torch.rand(shape, generator=torch.Generator().manual_seed(0)) > 0.4
        yield from (mask, mask.float())
