"""The result of `shapecheck`."""

from dl_depth.engine.graph.shapes import Input
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.features.shapes.merges import Merge, Problem
from dl_depth.features.shapes.pairs import Axis
from dl_depth.features.shapes.sizes import ValidSizes
from dl_depth.output.result import Result
from dl_depth.support.records import Record


class Shapes(Record, frozen=True):
    ok: bool
    merges: list[Merge]
    problems: list[Problem]
    stopped: str | None = None  # an error after a mismatch, past which nothing was checked


class SizeCheck(Record, frozen=True):
    inputs: list[Input]
    ok: bool
    problems: list[Problem]
    error: str | None = None


class Ran(Record, frozen=True):
    name: str
    type: str
    output_shape: list[int]


class ShapeCheck(Result, frozen=True, kw_only=True):
    ok: bool
    merges: list[Merge]
    problems: list[Problem]
    model: str | None = None
    inputs: list[Input] = []
    allowed: list[Problem] = []
    stopped: str | None = None
    notes: list[str] = []  # on what was not checked
    sizes: list[SizeCheck] = []
    valid_sizes: ValidSizes | None = None
    layers: list[Ran] = []  # those before the error, if the pass stopped
    layout: str | None = None
    axes: list[Axis] = []
    checkpoint: Checkpoint | None = None

    view = "dl_depth.features.shapes.view"
