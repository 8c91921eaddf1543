"""The result of `shapecheck`, and the check of two typed shapes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from dl_depth.analysis import fixes
from dl_depth.analysis.merges import Merge, Problem
from dl_depth.errors import DlDepthError, listed
from dl_depth.graph import is_within
from dl_depth.result import Result
from dl_depth.shapes import Input, Shape, broadcast, shape_words, show_shape, sizes_from

_AXES = {"N": "batch", "C": "channels", "L": "length", "D": "depth", "H": "height", "W": "width"}
_MAPS = ("", "L", "HW", "DHW")
LAYOUTS = tuple(
    dict.fromkeys(batch + axes for batch in ("N", "") for grid in _MAPS for axes in (f"C{grid}", f"{grid}C"))
)
MAX_SIZES = 512


@dataclass(frozen=True)
class Axis:
    name: str
    input: int | str
    branch: int | str
    verdict: str  # equal, broadcasts or differs


@dataclass(frozen=True)
class SizeCheck:
    inputs: list[Input]
    ok: bool
    problems: list[Problem]
    error: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ShapeCheck(Result):
    ok: bool
    merges: list[Merge]
    problems: list[Problem]
    model: str | None = None
    inputs: list[Input] = field(default_factory=list)
    allowed: list[Problem] = field(default_factory=list)
    stopped: str | None = None
    sizes: list[SizeCheck] = field(default_factory=list)
    layout: str | None = None
    axes: list[Axis] = field(default_factory=list)


def split_allowed(problems: Sequence[Problem], patterns: Sequence[str]) -> tuple[list[Problem], list[Problem]]:
    """Those that stand, and the broadcasts accepted by a module path, a wildcard or a source line."""

    def is_allowed(problem: Problem) -> bool:
        places = (problem.module or ".", problem.source or "", (problem.source or "").rpartition("/")[2])
        return problem.kind == "broadcast" and any(
            is_within(problem.module, pattern) or any(fnmatchcase(place, pattern) for place in places)
            for pattern in map(str.strip, patterns)
            if pattern
        )

    return [p for p in problems if not is_allowed(p)], [p for p in problems if is_allowed(p)]


def parse_sizes(text: str) -> list[Shape]:
    """
    >>> parse_sizes("32, 48x64, 7-9")
    [(32,), (48, 64), (7,), (8,), (9,)]
    """
    sizes: list[Shape] = []
    for word in re.split(r"[,\s]+", text.strip(", ")):
        if span := re.fullmatch(r"([0-9]+)-([0-9]+)", word):
            first, last = (sizes_from([end], text)[0] for end in span.groups())
            sizes += [(size,) for size in range(first, min(last, first + MAX_SIZES) + 1)]
        else:
            sizes.append(sizes_from(shape_words(word), text))
    if not 0 < len(sizes) <= MAX_SIZES:
        raise DlDepthError(f"--sizes takes from 1 to {MAX_SIZES} sizes, as in 224,225,256 or 224-256.")
    return sizes


def resized(inputs: Sequence[Input], size: Shape) -> list[Input]:
    """Sets height and width, or the last axis of shorter shapes, on every input whose size is that of the first."""
    first = inputs[0].shape
    axes = len(size) if len(size) > 1 else 2 + (len(first) == 5 and first[-3] == first[-1]) if len(first) > 3 else 1
    if axes >= len(first):
        raise DlDepthError(f"The size {show_shape(size)} has too many axes for the input {show_shape(first)}.")
    tail = size * axes if len(size) == 1 else size
    return [
        Input(item.shape[:-axes] + tail, item.dtype, item.name) if item.shape[-axes:] == first[-axes:] else item
        for item in inputs
    ]


def _read(text: str) -> tuple[Shape, str | None]:
    """The sizes, with 1 for a symbolic batch, and that symbol."""
    words = shape_words(text)
    is_symbolic = len(words) > 1 and bool(re.fullmatch(r"[A-Za-z_]+|\?", words[0]))
    return sizes_from(["1", *words[1:]] if is_symbolic else words, text), words[0] if is_symbolic else None


def _guess_layout(first: Shape, second: Shape, has_symbol: bool) -> str:
    if len(first) != 3:
        return {1: "C", 2: "NC", 4: "NCHW", 5: "NCDHW"}[len(first)]
    grows = second[1] > first[1]
    is_image = (
        first[0] != second[0]
        or (first[1] == first[2] and (second[1] == second[2] or not grows))
        or (second[1] < first[1] and second[2] < first[2])
    )
    return "CHW" if is_image and not has_symbol else "NCL" if grows else "NLC"


def check_shapes(input_text: str, branch_text: str, layout: str | None = None) -> ShapeCheck:
    """Whether an input can be added to a branch's output, and if not, the projection that would let it."""
    (first, symbol), (second, other_symbol) = _read(input_text), _read(branch_text)
    if len(first) == len(second) - 1 and second[0] == 1 and not symbol:
        first = (1, *first)
    elif len(second) == len(first) - 1 and first[0] == 1 and not other_symbol:
        second = (1, *second)
    if len(first) != len(second):
        shapes: list[list[int | str]] = [list(first), list(second)]
        fix = fixes.fit(first, second, channels_last=False).to_dict()
        kind = "mismatch" if broadcast(first, second) is None else "broadcast"
        return ShapeCheck(
            ok=False, merges=[], problems=[Problem(kind, "", shapes, "They differ in their number of axes.", fix)]
        )
    if len(first) > 5:
        raise DlDepthError("A shape can have up to 5 axes here: batch, channels, depth, height and width.")
    layout = (
        layout.strip().upper().replace("B", "N").replace("T", "L")
        if layout
        else _guess_layout(first, second, bool(symbol or other_symbol))
    )
    fitting = [name for name in LAYOUTS if len(name) == len(first) and (name[0] == "N" or not (symbol or other_symbol))]
    if layout not in fitting:
        raise DlDepthError(f"The layout {layout!r} does not fit these shapes. Use {listed(fitting, 'or')}.")
    if symbol or other_symbol:  # a symbol stands for the other shape's batch
        batch = max(first[0], second[0])
        first, second = (batch, *first[1:]), (batch, *second[1:])
    shown: list[list[int | str]] = [[symbol or first[0], *first[1:]], [other_symbol or second[0], *second[1:]]]
    axes = [
        Axis(
            _AXES[letter],
            names[0],
            names[1],
            "equal" if one == other else "broadcasts" if 1 in (one, other) else "differs",
        )
        for letter, names, one, other in zip(layout, zip(*shown, strict=True), first, second, strict=True)
    ]
    if first == second:
        return ShapeCheck(
            ok=True, merges=[Merge("identity", "", [list(first), list(second)])], problems=[], layout=layout, axes=axes
        )
    batch_axis = () if layout[0] == "N" else (1,)
    fix = fixes.fit(batch_axis + first, batch_axis + second, channels_last=layout[-1] == "C").to_dict()
    if broadcast(first, second) is None:
        problem = Problem("mismatch", "", shown, "They cannot be added.", fix)
    else:
        problem = Problem(
            "broadcast", "", shown, "They add only by broadcasting, which a residual sum rarely means.", fix
        )
    return ShapeCheck(ok=False, merges=[], problems=[problem], layout=layout, axes=axes)
