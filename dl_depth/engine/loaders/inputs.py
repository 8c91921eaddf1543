"""From what the user said about inputs to the tensors themselves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.integers import Fills
from dl_depth.engine.graph.shapes import Input, dtype_name, is_tokens, parse_input
from dl_depth.support.errors import DlDepthError

Inputs = Sequence[Any] | Mapping[str, Any] | str | torch.Tensor | None
_SAME_ROLE = {"inputs_embeds": "input_ids", "decoder_inputs_embeds": "decoder_input_ids"}


class TooFewTokens(DlDepthError):
    """The text has no room for the placeholders of its images."""


class Fit(NamedTuple):
    """What a data set or a measurement asks of a model, beyond what the user said."""

    classes: int | None = None
    size: int | None = None
    batch: Callable[[int], int] | None = None  # given the first input's
    more_tokens: int = 0  # in each sequence of the first input that holds tokens

    def set_classes(self, args: dict[str, Any], name: str) -> None:
        if self.classes:
            args.setdefault(name, self.classes)

    def applied_to(self, given: Arguments) -> Arguments:
        if self.size and not given.args and not given.kwargs:
            given = Arguments((Input((1, 3, self.size, self.size)),), {})
        given = _lengthened(given, self.more_tokens) if self.more_tokens else given
        shapes = [item.shape for item in (*given.args, *given.kwargs.values()) if isinstance(item, Input)]

        def fitted(item: Any) -> Any:
            if not isinstance(item, Input) or not item.shape or len(shapes[0]) < 2:
                return item
            count, *rest = item.shape
            count = self.batch(count) if self.batch and (count,) == shapes[0][:1] else count
            return item._replace(
                shape=(count, *rest[:-2], self.size, self.size) if self.size and len(rest) > 2 else (count, *rest)
            )

        return Arguments(tuple(map(fitted, given.args)), {name: fitted(item) for name, item in given.kwargs.items()})


def _lengthened(given: Arguments, more: int) -> Arguments:
    """Masks and the like grow with their tokens, but a decoder's own tokens stay as they are."""

    def described(item: Any) -> Any:
        return Input(tuple(item.shape), dtype_name(item.dtype)) if isinstance(item, torch.Tensor) else item

    named = [("", item) for item in given.args] + list(given.kwargs.items())
    sides = [(name.startswith("decoder_"), described(item)) for name, item in named]
    tokens = [(side, item.shape) for side, item in sides if isinstance(item, Input) and is_tokens(item)]

    def changed(name: str, item: Any) -> Any:
        own = described(item)
        if not isinstance(own, Input) or (name.startswith("decoder_"), own.shape) not in tokens[:1]:
            return item
        return own._replace(shape=(own.shape[0], max(own.shape[1] + more, 1)))

    return Arguments(
        tuple(changed("", item) for item in given.args),
        {name: changed(name, item) for name, item in given.kwargs.items()},
    )


def read_inputs(inputs: Inputs) -> Arguments:
    """Strings become `Input`s, still to be made. Everything else is passed to the model as it is."""
    if isinstance(inputs, Mapping):
        return Arguments((), {name: _keyword(name, item) for name, item in inputs.items()})
    args, kwargs = [], {}
    items = [inputs] if isinstance(inputs, str | torch.Tensor) or _is_shape(inputs) else inputs or ()
    for item in map(str, items) if all(map(_is_shape, items)) else items:
        item = parse_input(item) if isinstance(item, str) else item
        if not isinstance(item, Input) or item.name is None:
            args.append(item)
        elif item.name in kwargs:
            raise DlDepthError(f"The input {item.name!r} is given twice. Keep one.")
        else:
            kwargs[item.name] = item
    return Arguments(tuple(args), kwargs)


def _is_shape(item: Any) -> bool:
    return isinstance(item, tuple | list) and bool(item) and all(type(size) is int for size in item)


def _keyword(name: str, item: Any) -> Any:
    is_shape = isinstance(item, str) and item.strip("([ ")[:1].isdigit()
    return parse_input(item)._replace(name=name) if is_shape else item


def with_defaults(given: Arguments, defaults: list[Input]) -> Arguments:
    """Fills in the inputs, batch axes and dtypes that the user left out."""
    args: list[Any] = []
    kwargs = dict(given.kwargs)
    for item, default in zip(given.args, [*defaults, *[None] * len(given.args)], strict=False):
        if default is not None and default.name:
            kwargs.setdefault(default.name, item)
        else:
            args.append(_completed(item, default))
    if not all(isinstance(item, Input) for item in (*given.args, *given.kwargs.values())):
        defaults = defaults[: len(given.args)]
    named = {default.name: default for default in defaults}
    kwargs = {name: _completed(item, named.get(name)) for name, item in kwargs.items()}
    batch = next((item.shape[0] for item in (*args, *kwargs.values()) if isinstance(item, Input) and item.shape), 1)
    covered = {*kwargs, *(_SAME_ROLE.get(name) for name in kwargs)}
    for default in defaults[len(given.args) :]:
        default = default._replace(shape=(batch * default.shape[0], *default.shape[1:]))
        if default.name is None and not given.kwargs:
            args.append(default)
        elif default.name is not None and default.name not in covered:
            kwargs[default.name] = default
    return Arguments(tuple(args), kwargs)


def _completed(item: Any, default: Input | None) -> Any:
    if default is None or not isinstance(item, Input):
        return item
    shape = (1, *item.shape) if len(item.shape) == len(default.shape) - 1 else item.shape
    return Input(shape, item.dtype or default.dtype, default.name)


def make_tensors(arguments: Arguments, model: nn.Module, fills: Fills) -> Arguments:
    floating = next((tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()), torch.float32)
    floating = floating if floating.itemsize > 1 else torch.float32

    def make(item: Any) -> Any:
        if not isinstance(item, Input):
            return item
        dtype = getattr(torch, item.dtype) if item.dtype else floating
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(item.shape, dtype=dtype, device="cpu")
        if dtype == torch.uint8:
            return torch.randint(256, item.shape, dtype=dtype, device="cpu")
        return torch.ones(item.shape, dtype=dtype, device="cpu")

    made = Arguments(tuple(map(make, arguments.args)), {name: make(item) for name, item in arguments.kwargs.items()})
    given = set(map(id, find_tensors(arguments)))
    for position, tensor in enumerate(find_tensors(made)):
        if position in fills and id(tensor) not in given:
            tensor.copy_(fills[position].spread(tensor))
    return made


def as_arguments(returned: Any) -> Arguments:
    """What an --inputs-from function returned: a tuple of arguments, a dict of keywords, or the one argument."""
    if isinstance(returned, Mapping):
        return Arguments((), dict(returned))
    return Arguments(returned if type(returned) is tuple else (returned,), {})
