"""What a diff records of a model beyond its eval pass."""

from dl_depth.engine.figures.backward import GradientRule
from dl_depth.engine.figures.guards import Guard
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import Output
from dl_depth.support.records import Record

# What later passes depend on is listed among a training pass's outputs, under keys that start with these.
UPDATED_BUFFER = "updated buffer"
RANDOM_CHOICE = "random choice"


class TrainingPass(Record, frozen=True):
    """The forward pass in training mode, and what of the backward pass does not follow from it."""

    layers: list[Layer]
    outputs: list[str]  # the layers where paths end
    returned: list[Output]
    gradient_rules: list[GradientRule] = []  # the model's own backward code: custom functions and hooks
    without_gradient: list[str] = []  # the trainable weights that the loss does not reach


class HeldConstant(Record, frozen=True):
    """A buffer or a plain attribute whose values the code alone decides. Its fields are those of a `Constant`."""

    shape: list[int]
    sketch: list[float]
    values: list[float] = []
    extent: list[float] = []
    is_read: bool = False  # in whole or in part


class Precision(Record, frozen=True):
    """The dtypes in which a model's convolutions and products run."""

    usual: str
    unusual: dict[str, str]  # by module
    amp: str | None = None  # the autocast that they run under


class Behaviour(Record, frozen=True):
    """The keys that a model saves, and what it does in training."""

    state: dict[str, list[int]]  # the shapes in its state dict
    training: TrainingPass | None
    can_train: bool | None  # None if finding out would take more than this machine has
    error: str | None = None  # why there is no training pass
    # These three are None in a baseline that was stored without them.
    guards: list[Guard] | None = None  # of training, or else of eval mode, with those that only eval mode has
    precision: Precision | None = None
    constants: dict[str, HeldConstant] | None = None  # by name
    rewrites: list[str] | None = None  # of an ONNX file: the marks of an optimiser or a quantizer
    graph_digest: str | None = None  # of an ONNX file: its graph without names or the values of weights
    # What a real run must know. A baseline holds none of these.
    trained_buffers: list[str] = []  # saved ones that are drawn at random or that training writes, as weights are
    label_kind: str | None = None  # of the labels that it takes in training
    recomputes: bool = False  # its backward pass runs layers again, as checkpointing does
    reads_values: bool = False  # in eval mode or in training, so its graph may depend on its weights
    has_loading_code: bool = False  # which may take other keys than its own
