"""What a diff records of a model beyond its eval pass."""

from dl_depth.engine.figures.backward import GradientRule
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import Output
from dl_depth.support.records import Record


class TrainingPass(Record, frozen=True):
    """The forward pass in training mode, and what of the backward pass does not follow from it."""

    layers: list[Layer]
    outputs: list[str]  # the layers where paths end
    returned: list[Output]
    gradient_rules: list[GradientRule] = []  # the model's own backward code: custom functions and hooks
    without_gradient: list[str] = []  # the trainable weights that the loss does not reach


class Behaviour(Record, frozen=True):
    """The keys that a model saves, and what it does in training."""

    state: dict[str, list[int]]  # the shapes in its state dict
    training: TrainingPass | None
    can_train: bool | None  # None if finding out would take more than this machine has
    error: str | None = None  # why there is no training pass
