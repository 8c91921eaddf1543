"""Whether two shapes that the user typed can be added."""

import re

from dl_depth.engine.graph.shapes import Shape, broadcast, shape_words, sizes_from
from dl_depth.features.shapes.explaining.fixes import fit_shortcut
from dl_depth.features.shapes.merges import Merge, Problem
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.records import Record

_AXIS_NAMES = {"N": "batch", "C": "channels", "L": "length", "D": "depth", "H": "height", "W": "width"}
LAYOUTS = (
    "NC", "NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC",
    "C", "CL", "LC", "CHW", "HWC", "CDHW", "DHWC",
)  # fmt: skip
_USUAL_LAYOUTS = {1: "C", 2: "NC", 4: "NCHW", 5: "NCDHW"}  # by rank


class ComparedAxis(Record, frozen=True):
    """One axis of the two shapes. A size is a string where the user gave a symbol for the batch."""

    name: str
    input: int | str
    branch: int | str
    verdict: str  # equal, broadcasts or differs


class PairCheck(Record, frozen=True):
    """The fields of a `ShapeCheck` that two typed shapes have."""

    merges: list[Merge]
    problems: list[Problem]
    layout: str | None = None
    axes: list[ComparedAxis] = []


def check_shapes(input_text: str, branch_text: str, layout: str | None = None) -> PairCheck:
    """Returns whether an input can be added to a branch's output, and if not, the projection that would let it."""
    shortcut, shortcut_symbol = _parse(input_text)
    branch, branch_symbol = _parse(branch_text)
    # A batch of 1 may be left out on one side.
    if len(shortcut) == len(branch) - 1 and branch[0] == 1 and not shortcut_symbol:
        shortcut = (1, *shortcut)
    elif len(branch) == len(shortcut) - 1 and shortcut[0] == 1 and not branch_symbol:
        branch = (1, *branch)
    if len(shortcut) != len(branch):
        return _check_different_ranks(shortcut, branch)
    if len(shortcut) > 5:
        raise DlDepthError("A shape can have up to 5 axes here: batch, channels, depth, height and width.")

    has_symbol = bool(shortcut_symbol or branch_symbol)
    layout = _valid_layout(layout or _guess_layout(shortcut, branch, has_symbol), len(shortcut), has_symbol)
    if has_symbol:  # a symbol stands for the other shape's batch
        batch = max(shortcut[0], branch[0])
        shortcut = (batch, *shortcut[1:])
        branch = (batch, *branch[1:])
    shown = [_as_typed(shortcut, shortcut_symbol), _as_typed(branch, branch_symbol)]
    axes = [
        ComparedAxis(_AXIS_NAMES[letter], shown[0][axis], shown[1][axis], _compare(shortcut[axis], branch[axis]))
        for axis, letter in enumerate(layout)
    ]
    if shortcut == branch:
        return PairCheck([Merge("identity", "", [list(shortcut), list(branch)])], [], layout, axes)

    batch_axis = () if layout.startswith("N") else (1,)
    fix = fit_shortcut(batch_axis + shortcut, batch_axis + branch, channels_last=layout.endswith("C")).to_dict()
    if broadcast(shortcut, branch) is None:
        problem = Problem("mismatch", "", shown, "They cannot be added.", fix)
    else:
        problem = Problem(
            "broadcast", "", shown, "They add only by broadcasting, which a residual sum rarely means.", fix
        )
    return PairCheck([], [problem], layout, axes)


def _parse(text: str) -> tuple[Shape, str | None]:
    """Returns the sizes of a typed shape, with 1 for a symbolic batch, and that symbol."""
    words = shape_words(text)
    if len(words) > 1 and re.fullmatch(r"[A-Za-z_]+|\?", words[0]):
        return sizes_from(["1", *words[1:]], text), words[0]
    return sizes_from(words, text), None


def _as_typed(shape: Shape, symbol: str | None) -> list[int | str]:
    return [symbol or shape[0], *shape[1:]]


def _compare(size: int, other: int) -> str:
    if size == other:
        return "equal"
    if 1 in (size, other):
        return "broadcasts"
    return "differs"


def _check_different_ranks(shortcut: Shape, branch: Shape) -> PairCheck:
    kind = "mismatch" if broadcast(shortcut, branch) is None else "broadcast"
    fix = fit_shortcut(shortcut, branch, channels_last=False).to_dict()
    problem = Problem(kind, "", [list(shortcut), list(branch)], "They differ in their number of axes.", fix)
    return PairCheck([], [problem])


def _guess_layout(shortcut: Shape, branch: Shape, has_symbol: bool) -> str:
    """Returns the likeliest layout. Three axes could be an image, a batch of signals or a batch of tokens."""
    if len(shortcut) != 3:
        return _USUAL_LAYOUTS[len(shortcut)]
    axis_1_grows = branch[1] > shortcut[1]
    first_axis_differs = shortcut[0] != branch[0]  # so it is no batch
    is_square = shortcut[1] == shortcut[2] and (branch[1] == branch[2] or not axis_1_grows)
    both_sides_shrink = branch[1] < shortcut[1] and branch[2] < shortcut[2]
    if not has_symbol and (first_axis_differs or is_square or both_sides_shrink):
        return "CHW"
    return "NCL" if axis_1_grows else "NLC"


def _valid_layout(layout: str, rank: int, has_symbol: bool) -> str:
    """Returns a layout as `LAYOUTS` spells it, or raises if it does not suit the shapes. B is N, and T is L."""
    layout = layout.strip().upper().replace("B", "N").replace("T", "L")
    fitting = [name for name in LAYOUTS if len(name) == rank and (name.startswith("N") or not has_symbol)]
    if layout not in fitting:
        raise DlDepthError(f"The layout {layout!r} does not fit these shapes. Use {listed(fitting, 'or')}.")
    return layout
