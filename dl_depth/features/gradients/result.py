"""What real backward passes find, as plain values."""

from dl_depth.engine.figures.depth.paths import Depth
from dl_depth.engine.graph.shapes import Input
from dl_depth.output.result import Result
from dl_depth.support.records import Record


class GradientDepth(Record, frozen=True):
    """`value` is null when no gradient arrives. `histogram` maps each path length to its share of the gradient."""

    value: float | None
    standard_error: float | None
    exact: bool
    paths_measured: int
    histogram: dict[str, float] | None = None


class LayerGradient(Record, frozen=True):
    """The gradient of a layer's weight. A norm too small or large for a float still has its logarithm."""

    name: str
    depth: int
    norm: float | None
    log10_norm: float | None  # null for a norm of zero


class Setup(Record, frozen=True):
    weights: str  # own, he, or a file
    data: str | None  # null for random inputs and labels
    mode: str  # training or eval
    device: str
    seed: int
    loss: str = "cross-entropy"  # or projection; this and the dtype follow from the model
    dtype: str = "float32"
    averaged_beside: list[str] = []  # the keys of averaged weights in the file, which were not the ones measured


class Gradients(Result, frozen=True, kw_only=True):
    model: str
    inputs: list[Input]
    setup: Setup
    depth: Depth
    gradient_depth: GradientDepth
    verdict: str  # healthy, vanishing, exploding or blocked
    log10_first_to_last: float | None
    zero_initialised: list[str]  # modules whose zero weight or scale lets no gradient through
    layers_skipped: int  # how many fewer weight layers ran than in eval mode
    layers: list[LayerGradient]
    reason: str = ""  # for the verdict

    view = "dl_depth.features.gradients.view"
