"""Shapes and input descriptions, as people type them."""

import math
import re
from collections.abc import Sequence

from dl_depth.support.errors import DlDepthError, did_you_mean
from dl_depth.support.records import Record

Shape = tuple[int, ...]

MAX_AXES = 16
MAX_ELEMENTS = 2**36
DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64")
_DTYPE_ALIASES = {
    "float": "float32", "fp32": "float32", "double": "float64", "fp64": "float64", "half": "float16",
    "fp16": "float16", "bf16": "bfloat16", "long": "int64", "int": "int32",
}  # fmt: skip


class Input(Record, frozen=True):
    """One input tensor. Without a name it is positional; without a dtype it takes the model's."""

    shape: Shape
    dtype: str | None = None
    name: str | None = None

    def __str__(self) -> str:
        """Returns the input as --input takes it."""
        name = f"{self.name}=" if self.name else ""
        dtype = f":{self.dtype}" if self.dtype not in (None, "float32") else ""
        return f"{name}{show_shape(self.shape)}{dtype}"


def dtype_name(dtype: object) -> str:
    """Returns torch's name for a dtype, without `torch.`, however it was typed.

    >>> dtype_name("BF16"), dtype_name("torch.float16")
    ('bfloat16', 'float16')
    """
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def show_shape(shape: Sequence[int | str]) -> str:
    """Returns a shape as in `1x3x224x224`."""
    return "x".join(map(str, shape)) or "scalar"


def shape_words(text: str) -> list[str]:
    """Returns the axes of a typed shape, not yet read as numbers. One that was left out is an empty word."""
    bare = re.sub(r"^torch\.Size", "", text.strip()).strip("()[] \t").removesuffix(",")
    words = [word.strip() for word in re.split(r"[xX×,*]", bare)]
    return [part for word in words for part in (word.split() or [""])]


def is_tokens(item: Input) -> bool:
    """Returns whether this input looks like a batch of sequences of token ids."""
    return len(item.shape) == 2 and (item.dtype or "").startswith("int")


def parse_shape(text: str) -> Shape:
    """Reads a shape in any of the ways that people type one.

    >>> parse_shape("(1, 3, 224, 224)") == parse_shape("1X3×224x224")
    True
    """
    if text.strip() in ("()", "[]", "scalar"):
        return ()
    return sizes_from(shape_words(text), text)


def sizes_from(words: Sequence[str], text: str) -> Shape:
    """Returns the shape with these axes, or raises an error that quotes `text`, in which they were typed."""
    for word in words:
        if not re.fullmatch(r"[0-9]{1,30}", word) or int(word) == 0:
            found = repr(word) if word else "an empty axis"
            advice = "Write it like 1x3x224x224"
            if word.isidentifier():
                advice += f"; for a symbol, add --fit CARD, or --sweep {word}=160,224 to compare"
            raise DlDepthError(f"Cannot read the shape {text!r}: {found} is not a positive whole number. {advice}.")
    shape = tuple(map(int, words))
    if len(shape) > MAX_AXES or math.prod(shape) > MAX_ELEMENTS:
        raise DlDepthError(
            f"The shape {text!r} is too large: the limit is {MAX_AXES} axes and {MAX_ELEMENTS:,} elements."
        )
    return shape


def parse_input(text: str) -> Input:
    """Reads an input that is typed as `[NAME=]SHAPE[:DTYPE]`.

    >>> parse_input("input_ids=1x128:long")
    Input(shape=(1, 128), dtype='int64', name='input_ids')
    """
    name, equals, rest = text.rpartition("=")
    name = name.strip()
    if equals and not name.isidentifier():
        raise DlDepthError(f"Cannot read the input {text!r}: write it like 1x3x224x224 or input_ids=1x128:int64.")
    shape, colon, dtype = rest.partition(":")
    dtype = dtype_name(dtype)
    if colon and dtype not in DTYPES:
        hint = did_you_mean(dtype, DTYPES) or f" Use one of {', '.join(DTYPES)}."
        raise DlDepthError(f"Unknown dtype {dtype!r} in the input {text!r}.{hint}")
    return Input(parse_shape(shape), dtype or None, name or None)


def broadcast(*shapes: Sequence[int]) -> Shape | None:
    """Returns the shape that torch broadcasts these to, or None when they do not fit."""
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                return None
    return tuple(result)
