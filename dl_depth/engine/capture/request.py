"""What the engine must know to open a model. This file needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dl_depth.engine.graph.card import Hardware

if TYPE_CHECKING:
    from dl_depth.engine.operators.memo import Memo


@dataclass(frozen=True)
class PassSettings:
    """What may differ from one pass of an open model to the next. See `OpenModel.with_settings`."""

    amp: str | None = None  # the autocast that the forward pass runs under
    channels_last: bool = False  # the layout of its weights and inputs of four or five axes
    symbol_value: int | None = None  # of the symbol in the shapes of the inputs
    builds_plainly: bool = False  # the weights are expected to be small; if one is not, the build fails
    # Shared by its passes, and in a screen with those of like models. It changes no trace.
    memo: "Memo | None" = field(default=None, compare=False)


class ScriptRuns(dict[Any, Any]):
    """The scripts that have been run for a plan, so that none runs twice. Another process starts with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ScriptRuns, ()


@dataclass(frozen=True)
class ModelRequest:
    """Which model to open, with which arguments, and on which inputs. A `Plan` makes one from the user's options."""

    model: Any  # a MODEL string without its label, arguments or inputs; or a module, its class or its factory
    inputs: Any = None
    args: Mapping[str, Any] | None = None
    positional: tuple[Any, ...] = ()  # arguments without names
    swept: tuple[str, ...] = ()  # the arguments that a sweep has set
    inputs_from: str | None = None
    symbol: str | None = None  # in the shapes of the inputs, for --fit to vary
    label: str | None = None  # shown in place of the model's name
    device: str | None = None  # where the user wants it run for real
    dtype: str | None = None  # what the model is cast to
    lora: int | None = None  # the rank of the adapters that it gets
    lora_targets: tuple[str, ...] = ()  # patterns of the modules that get them
    frozen: tuple[str, ...] = ()  # patterns of modules
    in_4_bits: bool = False
    card: Hardware | None = None  # what the CPU stands for
    amp: str | None = None  # the autocast that its forward passes run under
    channels_last: bool = False  # the layout of its weights and inputs
    is_fitting: bool = False  # so its passes may be far too large to compute
    is_compared: bool = False  # so the forward pass reads its constants
    script_runs: ScriptRuns = field(default_factory=ScriptRuns, compare=False, repr=False)
