"""The architecture spec: a stem, stages and a head, each a list of blocks. It is data, and runs no code."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from dl_depth.engine.graph.shapes import parse_shape
from dl_depth.support.errors import DlDepthError, did_you_mean, listed
from dl_depth.support.files import fold_name, read_yaml
from dl_depth.support.validation import Section, as_list, checked, no_truth_value, validate

MAX_BLOCKS = 5_000

_CONV = "kernel stride padding"
_STYLE = "norm activation"
_RESIDUAL = f"stride repeat shortcut {_STYLE}"
# For each block, the keys that it needs and those that it may have.
BLOCK_KEYS: dict[str, tuple[str, str]] = {
    "conv": ("channels", f"{_CONV} dilation groups bias repeat {_STYLE}"),
    "vgg": ("channels", f"repeat {_STYLE}"),
    "nin": ("channels", f"{_CONV} {_STYLE}"),
    "inception": ("branches", f"repeat {_STYLE}"),
    "basic": ("channels", _RESIDUAL),
    "bottleneck": ("channels", f"width groups {_RESIDUAL}"),
    "preact_basic": ("channels", _RESIDUAL),
    "preact_bottleneck": ("channels", f"width groups {_RESIDUAL}"),
    "dense": ("growth", f"width repeat {_STYLE}"),
    "transition": ("", f"channels {_STYLE}"),
    "inverted_residual": ("channels", f"expansion kernel {_RESIDUAL}"),
    "patches": ("channels kernel", ""),
    "transformer": ("heads", "width repeat shortcut activation"),
    "class_token": ("", ""),
    "max_pool": ("", _CONV),
    "avg_pool": ("", _CONV),
    "adaptive_pool": ("size", ""),
    "global_pool": ("", ""),
    "norm": ("", _STYLE),
    "dropout": ("", "rate"),
    "linear": ("channels", "bias repeat activation"),
    "classifier": ("", "bias"),
}


def _keyword(value: Any) -> Any:
    """Returns a keyword in its usual spelling. `norm: None`, `norm: no` and `norm: null` all mean none."""
    if value is None or value is False:
        return "none"
    if isinstance(value, str):
        return fold_name(value)
    return value


_Number = BeforeValidator(no_truth_value)
Width = Annotated[int, Field(gt=0, le=2**20), _Number]
Small = Annotated[int, Field(gt=0, le=1024), _Number]
Norm = Annotated[Literal["batch", "group", "layer", "none"], BeforeValidator(_keyword)]
Activation = Annotated[Literal["relu", "relu6", "gelu", "silu", "sigmoid", "tanh", "none"], BeforeValidator(_keyword)]


class Block(Section):
    """One block, or `repeat` of them in a row. Only the first of a row has the stride."""

    block: Annotated[str, Field(json_schema_extra={"enum": list(BLOCK_KEYS)})]
    channels: Annotated[Width | None, Field(description="Output channels, or num_classes")] = None
    repeat: Annotated[int, Field(gt=0, le=MAX_BLOCKS), _Number] = 1
    kernel: Small | None = None
    stride: Small | None = None
    padding: Annotated[int, Field(ge=0, le=1024), _Number] | None = None
    dilation: Small = 1
    groups: Width = 1
    width: Annotated[Width | None, Field(description="Channels inside the block")] = None
    growth: Width | None = None
    expansion: Small = 6
    heads: Small | None = None
    size: Small | None = None
    branches: Annotated[list[Width], Field(min_length=6, max_length=6)] | None = None
    rate: Annotated[float, Field(ge=0, lt=1)] = 0.5
    bias: bool | None = None
    shortcut: bool | None = None
    norm: Norm = "batch"
    activation: Activation = "relu"

    @field_validator("block")
    @classmethod
    def _check_kind(cls, name: str) -> str:
        if fold_name(name) not in BLOCK_KEYS:
            advice = did_you_mean(name, BLOCK_KEYS, 3) or f" Known blocks: {listed(BLOCK_KEYS, most=30)}"
            raise ValueError(f"unknown block {name!r}.{advice}")
        return fold_name(name)

    @field_validator("channels", mode="wrap", json_schema_input_type=Width | Literal["num_classes"])
    @classmethod
    def _read_channels(cls, value: Any, check: Any) -> Any:
        """Returns None for `num_classes`. An empty value is checked as 0, so that it is refused."""
        if isinstance(value, str) and fold_name(value) == "num_classes":
            return None
        return check(value or 0)

    @model_validator(mode="after")
    def _check_keys(self) -> "Block":
        """Refuses a block that lacks a key that its kind needs, or has one that its kind does not take."""
        needed, optional = (keys.split() for keys in BLOCK_KEYS[self.block])
        given = {key for key in self.model_fields_set if key == "channels" or getattr(self, key) is not None}
        if missing := [key for key in needed if key not in given]:
            raise ValueError(f"a {self.block} block needs {listed(missing)}")
        if foreign := sorted(given - {"block", *needed, *optional}):
            takes = listed([*needed, *optional]) or "no keys"
            raise ValueError(f"a {self.block} block has no {listed(foreign, 'or')}; it takes {takes}")
        return self


def _named_blocks(value: Any) -> Any:
    """Returns a section as a list of blocks, in which a bare name has become a block without settings."""
    return [{"block": item} if isinstance(item, str) else item for item in as_list(value)]


Blocks = Annotated[
    list[Block], BeforeValidator(_named_blocks, json_schema_input_type=list[Block | str] | Block | str | None)
]


class Spec(Section):
    """An architecture. `norm`, `activation` and `shortcut` are defaults for every block."""

    description: str | None = None
    input: str = "1x3x224x224"
    num_classes: Width = 1000
    norm: Norm = "batch"
    activation: Activation = "relu"
    shortcut: bool = True
    stem: Blocks = Field(default_factory=list)
    stages: Annotated[list[Blocks], BeforeValidator(as_list)] = Field(default_factory=list)
    head: Blocks = Field(default_factory=list)

    @field_validator("input", mode="before", json_schema_input_type=str | list[int])
    @classmethod
    def _read_input(cls, value: Any) -> str:
        """Returns the shape of an image in one spelling, with a batch axis."""
        shape = checked(parse_shape, str(value))
        if len(shape) not in (3, 4):
            raise ValueError(f"should be an image, like 1x3x224x224, not {value!r}")
        return "x".join(map(str, (1, *shape)[-4:]))

    @model_validator(mode="after")
    def _check_size(self) -> "Spec":
        count = sum(block.repeat for blocks in (self.stem, *self.stages, self.head) for block in blocks)
        if not 0 < count <= MAX_BLOCKS:
            raise ValueError(f"a spec needs from 1 to {MAX_BLOCKS:,} blocks, counting repeats, and this has {count:,}")
        return self


SETTINGS = ("num_classes", "input", "norm", "activation", "shortcut")


def load_spec(path: Path, args: dict[str, Any]) -> Spec:
    """Reads and checks a spec. `args` replace its top-level settings."""
    for name in args:
        if name not in SETTINGS:
            raise DlDepthError(
                f"A spec has no argument {name!r}.{did_you_mean(name, SETTINGS)} It takes {listed(SETTINGS)}. "
                "A model from torchvision:NAME or timm:NAME takes those of its library."
            )
    file = read_yaml(path)
    if isinstance(file.data, dict):
        kept = {key: value for key, value in file.data.items() if fold_name(str(key)) not in args}
        file = file._replace(data=kept | args)
    subject = "an architecture spec"
    if args:
        subject += " with " + ", ".join(f"{name}={value}" for name, value in args.items())
    return validate(Spec, file, subject)
