"""The cost of a training step, as plain values."""

from typing import NamedTuple

from dl_depth.features.hardware.forecast import Forecast
from dl_depth.features.hardware.needs import Needs
from dl_depth.features.hardware.roofline import Roofline
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.files import bare_name
from dl_depth.support.records import Record


class Optimizer(NamedTuple):
    """What an optimizer keeps and moves for each trained parameter."""

    label: str
    states: int  # tensors for each parameter
    passes: int  # how many tensors of a parameter's size its operators read and write
    has_denominators: bool = False  # it makes one more such tensor while it runs
    is_8bit: bool = False


OPTIMIZERS = {
    # Passes: decay 2, first moment 3, second moment 2 + 3, denominator 2 + 2 + 2, update 4.
    "adamw": Optimizer("AdamW", 2, 20, has_denominators=True),
    "fused-adamw": Optimizer("fused AdamW", 2, 7),
    "amsgrad": Optimizer("AMSGrad", 3, 23, has_denominators=True),  # the running maximum adds 3
    "adamw-8bit": Optimizer("8-bit AdamW", 2, 4, is_8bit=True),
    "sgd": Optimizer("SGD with momentum", 1, 8),  # momentum 2 + 3, update 3
    "plain-sgd": Optimizer("plain SGD", 0, 3),
}
AMP_DTYPES = ("bfloat16", "float16")
MOST = 2**20  # shards, batches to accumulate, and the rank of an adapter


def optimizer_name(text: object) -> str:
    """Returns the key in `OPTIMIZERS` that the text spells, or the text itself if there is none.

    >>> optimizer_name(" Fused_AdamW"), optimizer_name("AdamW8bit")
    ('fused-adamw', 'adamw-8bit')
    """
    return next((name for name in OPTIMIZERS if bare_name(name) == bare_name(str(text))), str(text))


def check_count(option: str, count: object, what: str) -> None:
    """Raises unless the option's value is a whole number in range. `what` says what it counts."""
    if type(count) is not int or not 1 <= count <= MOST:
        raise DlDepthError(f"{option} is {what}, from 1 to {MOST:,}, not {count!r}.")


class StepSettings(Record, frozen=True):
    optimizer: str = "adamw"
    amp: str | None = None
    checkpoint: list[str] = []  # patterns of the modules to recompute
    shards: int = 1
    fit_bytes: int | None = None
    accumulate: int = 1  # batches for each step of the optimizer
    chunked_loss: bool = False
    compile: bool = False
    gpus: int = 1  # that train together, if they are more than the shards
    network: int | None = None  # bytes a second from each node to the others, if not the card's usual rate

    @property
    def cards(self) -> int:
        """The GPUs that take the step together, each with its own batch."""
        return max(self.gpus, self.shards)

    @property
    def replicas(self) -> int:
        """The copies of the model, whole or in shards, whose gradients are averaged."""
        return self.cards // self.shards

    def is_like(self, other: "StepSettings") -> bool:
        """Returns whether both describe the same step, whatever memory it was to fit in."""
        return self._replace(fit_bytes=None) == other._replace(fit_bytes=None)

    def check(self) -> None:
        """Raises if a setting has no valid value."""
        if self.optimizer not in OPTIMIZERS:
            raise DlDepthError(f"--optimizer is {listed(OPTIMIZERS, 'or')}, not {self.optimizer!r}.")
        if self.amp is not None and self.amp not in AMP_DTYPES:
            raise DlDepthError(f"--amp is bfloat16 or float16, or off, not {self.amp!r}.")
        check_count("--shards", self.shards, "a number of GPUs")
        check_count("--gpus", self.gpus, "a number of GPUs")
        check_count("--accumulate", self.accumulate, "a number of batches")


class StepMacs(Record, frozen=True):
    forward: int
    backward: int
    recomputed: int
    total: int
    per_sample: int | None
    per_token: int | None
    uncounted: list[str]  # with any, these are lower bounds


class Moment(Record, frozen=True):
    """The bytes that are held while one operator runs."""

    operator: int  # its place in the step
    phase: str
    module: str
    weights: int  # with buffers
    optimizer: int
    gradients: int
    inputs: int
    saved: int
    temporaries: int

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.gradients + self.inputs + self.saved + self.temporaries


class StepMemory(Record, frozen=True):
    """On one GPU. The first four are each at their largest, which they never are together."""

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    saved_bytes: int
    peak_bytes: int
    at_peak: Moment
    timeline: list[Moment]  # the highest moment of each stretch of the step
    saved_by_layer: dict[str, int]  # by the layer that made the tensor
    saved_by_loss: int
    saved_in_training_only: int  # by modules that do not run in eval mode


class CodeEdit(Record, frozen=True):
    """A change to the model's code that keeps its outputs, as one of `bottleneck`'s speedups."""

    title: str
    source: str | None
    change: str  # the code to paste
    notes: list[str]


class Remedy(Record, frozen=True):
    """Changes with which the given batch fits."""

    options: list[str]  # as they are typed
    batch: int | None  # for -i; smaller than the given one, if gradients are accumulated
    needs: Needs
    extra_macs: float  # for each sample, as a share of those without the changes
    caveats: list[str] = []  # sentences on what else the changes do, or need
    edits: list[CodeEdit] = []  # to be made beside the options

    @property
    def adds_gpus(self) -> bool:
        """Whether it needs more GPUs than the given step has."""
        return any(option.startswith("--shards") for option in self.options)


class BatchFit(Record, frozen=True):
    """The peaks of the largest batch that fits, and of the next. If none fits, `too_large` is the part to blame.

    With a symbol in the inputs, they are of its values.
    """

    peak_bytes: int | None
    next_batch: int
    next_peak_bytes: int | None  # None if the model refuses that size
    too_large: str | None = None  # weights, state (with gradients and optimizer state) or batch
    too_large_bytes: int | None = None
    needs: Needs | None = None  # of the largest
    next_needs: Needs | None = None
    symbol: str | None = None
    value: int | None = None  # the symbol's largest; 0 if none fits
    is_extrapolated: bool = False  # from smaller steps, since one of this size was too costly to record
    given: Needs | None = None  # of the step that the report describes
    remedies: list[Remedy] = []  # if that does not fit
    given_with_masters: Needs | None = None  # with float32 master weights, if the given step fits only without them
    samples_meet_at: str | None = None  # where the loss comes to depend on the batch, if that rules out accumulating
    is_one_sample: bool = False  # the batch cannot vary, as with a whole graph or a fixed buffer; so none is largest
    refusal: str | None = None  # how a batch that was tried has failed, which ended the search


class MeasuredStep(Record, frozen=True):
    device: str
    peak_bytes: int


class WholeRun(Record, frozen=True):
    """Training on a given number of tokens or samples: its steps alone, without evaluation, saving or restarts."""

    amount: int
    unit: str  # tokens or samples
    steps: int
    in_a_step: int  # of that unit, on all GPUs
    hours: float
    low_hours: float
    high_hours: float
    gpu_hours: float
    mfu: float  # the unmasked FLOPs of both passes in a second, as a share of the card's dense peak
    peak_rate: str  # the dtype whose peak that is
    price: float | None = None  # of one GPU for an hour
    cost: float | None = None


class TrainStep(Record, frozen=True):
    settings: StepSettings
    loss: str  # own, cross-entropy or mean-square; or several, as in `own + cross-entropy`
    batch: int | None
    tokens: int | None
    macs: StepMacs
    memory: StepMemory
    checkpointed: list[str]
    without_gradient: list[str]  # trainable parameters that the loss does not reach
    differs_on_cpu: list[str]  # the kernels that were counted as a GPU has them: dropout, attention, rms_norm
    has_recurrent_layers: bool
    largest_batch: int | None = None  # 0 if none fits
    fit: BatchFit | None = None
    measured: MeasuredStep | None = None
    roofline: Roofline | None = None
    trains_quantized: bool = False  # if so, those weights were counted as dense ones
    has_padded_shards: bool = False  # large weights have fewer rows than there are shards
    forecast: Forecast | None = None
    batch_axis: int = 0
    unfused_attention: list[str] = []  # the modules for which CUDA has no fused kernel
    weight_dtype: str | None = None  # of most of the trained weights as they are kept, and so of the optimizer's state
    card_needs_with_masters: Needs | None = None  # as `fit.given_with_masters`, for the card of the roofline
    whole_gradient_bytes: int | None = None  # if shards accumulate: what a loop holds besides if it reduces only once
    run: WholeRun | None = None
