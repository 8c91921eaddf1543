"""The result of `shapecheck`, and the part of a profile that is about shapes."""

from dl_depth.engine.graph.shapes import Input
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.shapes.merges import Merge, Problem
from dl_depth.features.shapes.pairs import ComparedAxis
from dl_depth.features.shapes.sizes import ValidSizes
from dl_depth.output.result import Result
from dl_depth.support.records import Record


class Shapes(Record, frozen=True):
    """What a profile says of a model's shapes."""

    ok: bool
    merges: list[Merge]
    problems: list[Problem]
    stopped: str | None = None  # an error after a mismatch, past which nothing was checked
    allowed: list[Problem] = []  # those that `# dldepth: allow` accepts


class SizeCheck(Record, frozen=True):
    """The check at one of the sizes in `--sizes`."""

    inputs: list[Input]
    ok: bool
    problems: list[Problem]
    error: str | None = None


class LayerThatRan(Record, frozen=True):
    name: str
    type: str
    output_shape: list[int]


class ShapeCheck(Result, frozen=True, kw_only=True):
    """Whether the shapes in a model fit, or two shapes that were typed. The latter have no `model`."""

    ok: bool
    merges: list[Merge]
    problems: list[Problem]
    model: str | None = None
    inputs: list[Input] = []
    allowed: list[Problem] = []  # those that `--allow` or `# dldepth: allow` accepts
    stopped: str | None = None  # an error past which nothing was checked
    notes: list[str] = []  # on what was not checked
    sizes: list[SizeCheck] = []
    valid_sizes: ValidSizes | None = None  # if another size of input cures every problem
    layers: list[LayerThatRan] = []  # those before the error, if the pass stopped
    layout: str | None = None  # how two typed shapes were read, such as NCHW
    axes: list[ComparedAxis] = []  # of two typed shapes
    checkpoint: Checkpoint | None = None
    mistakes: list[Mistake] = []  # those that run. They change `ok` only through a limit.
    allowed_mistakes: list[Mistake] = []
    broken_limits: list[str] = []  # on the number of mistakes

    view = "dl_depth.features.shapes.view"
