"""From what the user said about inputs to the tensors themselves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.integers import IntegerRanges
from dl_depth.engine.graph.shapes import Input, dtype_name, is_tokens, parse_input
from dl_depth.support.errors import DlDepthError

Inputs = Sequence[Any] | Mapping[str, Any] | str | torch.Tensor | None
# A model takes one input of such a pair, and not both.
_SAME_ROLE = {"inputs_embeds": "input_ids", "decoder_inputs_embeds": "decoder_input_ids"}


class TooFewTokens(DlDepthError):
    """The text has no room for the placeholders of its images."""


class Adjustments(NamedTuple):
    """What a data set or a measurement asks of a model, beyond what the user said."""

    classes: int | None = None
    size: int | None = None  # the side of each image
    batch: Callable[[int], int] | None = None  # returns the batch size to use, given that of the first input
    more_tokens: int = 0  # in each sequence of the first input that holds tokens

    def set_classes(self, args: dict[str, Any], name: str) -> None:
        """Sets the argument `name` to the count of classes, unless the user has set it."""
        if self.classes:
            args.setdefault(name, self.classes)

    def applied_to(self, given: Arguments) -> Arguments:
        """Returns the inputs with the batch size, image size and length that are asked for."""
        if self.size and not given.args and not given.kwargs:
            given = Arguments((Input((1, 3, self.size, self.size)),), {})
        if self.more_tokens:
            given = _lengthened(given, self.more_tokens)
        shapes = [item.shape for item in (*given.args, *given.kwargs.values()) if isinstance(item, Input)]

        def resized(item: Any) -> Any:
            if not isinstance(item, Input) or not item.shape or len(shapes[0]) < 2:
                return item
            batch, *rest = item.shape
            if self.batch and batch == shapes[0][0]:
                batch = self.batch(batch)
            if self.size and len(rest) > 2:
                rest[-2:] = self.size, self.size
            return item._replace(shape=(batch, *rest))

        return _with_each(given, resized)


def _with_each(arguments: Arguments, change: Callable[[Any], Any]) -> Arguments:
    """Returns the arguments with `change` applied to each, positional ones first."""
    args = tuple(change(item) for item in arguments.args)
    return Arguments(args, {name: change(item) for name, item in arguments.kwargs.items()})


def _lengthened(given: Arguments, more: int) -> Arguments:
    """Returns the inputs with `more` tokens in each sequence of the first that holds tokens.

    Masks and the like grow with their tokens, but a decoder's own tokens stay as they are.
    """
    first_tokens = None  # whether they are the decoder's, and their shape
    for name, item in [*(("", item) for item in given.args), *given.kwargs.items()]:
        described = _as_input(item)
        if isinstance(described, Input) and is_tokens(described):
            first_tokens = (name.startswith("decoder_"), described.shape)
            break

    def lengthen(name: str, item: Any) -> Any:
        described = _as_input(item)
        if not isinstance(described, Input) or (name.startswith("decoder_"), described.shape) != first_tokens:
            return item
        return described._replace(shape=(described.shape[0], max(described.shape[1] + more, 1)))

    return Arguments(
        tuple(lengthen("", item) for item in given.args),
        {name: lengthen(name, item) for name, item in given.kwargs.items()},
    )


def _as_input(item: Any) -> Any:
    """Returns a tensor's shape and dtype as an `Input`, and anything else as it is."""
    if isinstance(item, torch.Tensor):
        return Input(tuple(item.shape), dtype_name(item.dtype))
    return item


def read_inputs(inputs: Inputs) -> Arguments:
    """Sorts the user's inputs into positional and keyword arguments.

    Strings and shapes become `Input`s, still to be made. Everything else is passed to the model as it is.
    """
    if isinstance(inputs, Mapping):
        return Arguments((), {name: _read_keyword(name, item) for name, item in inputs.items()})
    is_single = isinstance(inputs, str | torch.Tensor) or _is_shape(inputs)
    items: Any = [inputs] if is_single else inputs or ()
    if all(map(_is_shape, items)):
        items = [str(shape) for shape in items]
    args = []
    kwargs = {}
    for item in items:
        if isinstance(item, str):
            item = parse_input(item)
        if not isinstance(item, Input) or item.name is None:
            args.append(item)
        elif item.name in kwargs:
            raise DlDepthError(f"The input {item.name!r} is given twice. Keep one.")
        else:
            kwargs[item.name] = item
    return Arguments(tuple(args), kwargs)


def _is_shape(item: Any) -> bool:
    return isinstance(item, tuple | list) and bool(item) and all(type(size) is int for size in item)


def _read_keyword(name: str, item: Any) -> Any:
    """Returns an `Input` for a string that starts like a shape. Any other value is the argument itself."""
    if isinstance(item, str) and item.strip("([ ")[:1].isdigit():
        return parse_input(item)._replace(name=name)
    return item


def with_defaults(given: Arguments, defaults: list[Input]) -> Arguments:
    """Fills in the inputs, batch axes and dtypes that the user left out."""
    args: list[Any] = []
    kwargs = dict(given.kwargs)
    # A positional input takes the place, and so the name, of the default in its position.
    for position, item in enumerate(given.args):
        default = defaults[position] if position < len(defaults) else None
        if default is not None and default.name:
            kwargs.setdefault(default.name, item)
        else:
            args.append(_completed(item, default))
    if not all(isinstance(item, Input) for item in (*given.args, *given.kwargs.values())):
        defaults = defaults[: len(given.args)]  # nothing is made up beside the user's own tensors
    named = {default.name: default for default in defaults}
    kwargs = {name: _completed(item, named.get(name)) for name, item in kwargs.items()}

    # The other defaults are added at the batch size of the first input.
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
    """Returns an input with the batch axis, dtype and name of its default, where it lacks them."""
    if default is None or not isinstance(item, Input):
        return item
    shape = (1, *item.shape) if len(item.shape) == len(default.shape) - 1 else item.shape
    return Input(shape, item.dtype or default.dtype, default.name)


def make_tensors(arguments: Arguments, model: nn.Module, fills: IntegerRanges) -> Arguments:
    """Returns the arguments with a tensor on the CPU in place of each `Input`.

    Floats are random, in the dtype of the model's weights unless one is named. Bytes are random too. Other integers are
    ones, except where `fills` has a range for the tensor in that position.
    """
    floating = next((tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()), torch.float32)
    if floating.itemsize == 1:
        floating = torch.float32

    def make(item: Any) -> Any:
        if not isinstance(item, Input):
            return item
        dtype = getattr(torch, item.dtype) if item.dtype else floating
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(item.shape, dtype=dtype, device="cpu")
        if dtype == torch.uint8:
            return torch.randint(256, item.shape, dtype=dtype, device="cpu")
        return torch.ones(item.shape, dtype=dtype, device="cpu")

    made = _with_each(arguments, make)
    given = set(map(id, find_tensors(arguments)))
    for position, tensor in enumerate(find_tensors(made)):
        if position in fills and id(tensor) not in given:
            tensor.copy_(fills[position].spread(tensor))
    return made


def as_arguments(returned: Any) -> Arguments:
    """Reads what an --inputs-from function returned: a tuple of arguments, a dict of keywords, or one argument."""
    if isinstance(returned, Mapping):
        return Arguments((), dict(returned))
    return Arguments(returned if type(returned) is tuple else (returned,), {})
