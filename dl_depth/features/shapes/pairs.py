"""Whether two shapes that the user typed can be added."""

import re

from dl_depth.engine.graph.shapes import Shape, broadcast, shape_words, sizes_from
from dl_depth.features.shapes.explaining import fixes
from dl_depth.features.shapes.merges import Merge, Problem
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.records import Record

_AXES = {"N": "batch", "C": "channels", "L": "length", "D": "depth", "H": "height", "W": "width"}
_MAPS = ("", "L", "HW", "DHW")
LAYOUTS = tuple(
    dict.fromkeys(batch + axes for batch in ("N", "") for grid in _MAPS for axes in (f"C{grid}", f"{grid}C"))
)


class Axis(Record, frozen=True):
    name: str
    input: int | str
    branch: int | str
    verdict: str  # equal, broadcasts or differs


class PairCheck(Record, frozen=True):
    merges: list[Merge]
    problems: list[Problem]
    layout: str | None = None
    axes: list[Axis] = []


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


def check_shapes(input_text: str, branch_text: str, layout: str | None = None) -> PairCheck:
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
        return PairCheck([], [Problem(kind, "", shapes, "They differ in their number of axes.", fix)])
    if len(first) > 5:
        raise DlDepthError("A shape can have up to 5 axes here: batch, channels, depth, height and width.")
    layout = layout or _guess_layout(first, second, bool(symbol or other_symbol))
    layout = layout.strip().upper().replace("B", "N").replace("T", "L")
    fitting = [name for name in LAYOUTS if len(name) == len(first) and (name[0] == "N" or not (symbol or other_symbol))]
    if layout not in fitting:
        raise DlDepthError(f"The layout {layout!r} does not fit these shapes. Use {listed(fitting, 'or')}.")
    if symbol or other_symbol:  # a symbol stands for the other shape's batch
        batch = max(first[0], second[0])
        first, second = (batch, *first[1:]), (batch, *second[1:])
    shown: list[list[int | str]] = [[symbol or first[0], *first[1:]], [other_symbol or second[0], *second[1:]]]
    verdicts = [
        "equal" if a == b else "broadcasts" if 1 in (a, b) else "differs" for a, b in zip(first, second, strict=True)
    ]
    axes = list(map(Axis, [_AXES[letter] for letter in layout], *shown, verdicts))
    if first == second:
        return PairCheck([Merge("identity", "", [list(first), list(second)])], [], layout, axes)
    batch_axis = () if layout[0] == "N" else (1,)
    fix = fixes.fit(batch_axis + first, batch_axis + second, channels_last=layout[-1] == "C").to_dict()
    kind, message = "broadcast", "They add only by broadcasting, which a residual sum rarely means."
    if broadcast(first, second) is None:
        kind, message = "mismatch", "They cannot be added."
    return PairCheck([], [Problem(kind, "", shown, message, fix)], layout, axes)
