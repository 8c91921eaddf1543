"""What real backward passes and training runs find, as plain values."""

import statistics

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


class Epoch(Record, frozen=True):
    """Epoch 0 is the model before training. A figure that was not finite, or not measured, is null."""

    epoch: int
    train_loss: float | None
    validation_loss: float | None
    accuracy: float  # top-1, from 0 to 1
    gradient_depth: float | None = None
    gradient_depth_error: float | None = None
    log10_gradient_norms: list[float | None] | None = None  # for the run's `layers`


class Run(Record, frozen=True):
    seed: int
    diverged: bool
    layers: dict[str, int]  # each weight layer's depth
    epochs: list[Epoch]


class Training(Record, frozen=True):
    """Means over the last epoch of the runs that did not diverge; the spread is their standard deviation."""

    accuracy: float | None
    accuracy_spread: float | None
    gradient_depth: float | None
    runs: list[Run]

    @staticmethod
    def of(runs: list[Run]) -> "Training":
        last = [run.epochs[-1] for run in runs if not run.diverged]
        accuracies = [epoch.accuracy for epoch in last]
        depths = [epoch.gradient_depth for epoch in last if epoch.gradient_depth is not None]
        return Training(
            statistics.fmean(accuracies) if accuracies else None,
            statistics.stdev(accuracies) if len(accuracies) > 1 else None,
            statistics.fmean(depths) if depths else None,
            runs,
        )
