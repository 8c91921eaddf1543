"""What is known about an operator, and one call of it with its arguments by name."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from dl_depth.capture import torch_private, vocabulary
from dl_depth.graph import Kind

NO_SETTINGS: Mapping[str, Any] = MappingProxyType({})


class Operator(NamedTuple):
    func: Any
    name: str
    signature: torch_private.Signature
    positions: dict[str, int]
    kind: Kind | None  # None unless it is known to hold no MACs
    touches_elements: bool
    is_random: bool
    is_pointwise: bool


@functools.cache
def operator_of(func: Any) -> Operator:
    signature = torch_private.signature(func)
    name = short_name(signature.name)
    is_view = (signature.is_view or "inplace_view" in signature.tags) and not signature.is_composite
    is_marker = name.startswith(vocabulary.FREE_NAMESPACES)
    kind = vocabulary.KINDS.get(name)
    if kind is None and not signature.is_composite:
        if is_view or "view_copy" in signature.tags:
            kind = Kind.VIEW
        elif "reduction" in signature.tags:
            kind = Kind.REDUCE
        elif (
            is_marker
            or "pointwise" in signature.tags
            or name.startswith("special_")
            or ("::" not in name and re.fullmatch(vocabulary.FREE_DERIVATIVES, name))
        ):
            kind = Kind.OTHER
    return Operator(
        func=func,
        name=name,
        signature=signature,
        positions={argument: index for index, argument in enumerate(signature.arguments)},
        kind=kind,
        touches_elements=not (is_view or is_marker or name in vocabulary.METADATA),
        is_random="nondeterministic_seeded" in signature.tags,
        is_pointwise="pointwise" in signature.tags,
    )


def short_name(qualified: str) -> str:
    """
    >>> short_name("aten::add_"), short_name("mylib.scan")
    ('add', 'mylib::scan')
    """
    name = qualified if "::" in qualified else qualified.replace(".", "::", 1)
    name = name.partition(".")[0].removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def tensors_in(items: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(item)
    return found


class Invocation:
    """One call of an operator. `call["stride"]` is that argument, its default, or None if there is no such."""

    __slots__ = ("args", "kwargs", "operator", "outputs", "tensors")

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.tensors = tensors_in((*args, *kwargs.values()))
        self.outputs: list[torch.Tensor] = []

    def __getitem__(self, name: str) -> Any:
        position = self.operator.positions.get(name)
        if position is None:
            return None
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, self.operator.signature.defaults[name])

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def written(self) -> list[torch.Tensor]:
        return tensors_in(self[name] for name in self.operator.signature.written)

    @property
    def steering(self) -> list[torch.Tensor]:
        """The tensors whose elements decide a Python value, or the shape of the result."""
        name = self.operator.name
        if name in vocabulary.READS_VALUES:
            arguments = vocabulary.READS_VALUES[name]
            return tensors_in(self[argument] for argument in arguments) if arguments else self.tensors
        if name == "index":
            return [index for index in tensors_in(self.args[1]) if index.dtype in (torch.bool, torch.uint8)]
        if name == "repeat_interleave" and self["output_size"] is None:
            return tensors_in([self["repeats"]])
        if name == "one_hot" and self["num_classes"] < 0:
            return self.tensors
        return []


class Work(NamedTuple):
    """What a rule says about one call: a graph node, with tensors in place of value numbers."""

    kind: Kind
    inputs: Sequence[Any]
    selectors: Sequence[torch.Tensor] = ()
    extras: Sequence[Any] = ()
    macs: int = 0
    settings: Mapping[str, Any] = NO_SETTINGS


def per_axis(setting: int | Sequence[int] | None, axes: int, default: Sequence[int] | int = 1) -> tuple[int, ...]:
    """A kernel size, stride or the like, which torch lets callers give once for all axes or leave out."""
    given = default if setting is None or setting == [] else setting
    sizes = (given,) if isinstance(given, int) else tuple(given)
    return sizes * axes if len(sizes) == 1 else sizes
