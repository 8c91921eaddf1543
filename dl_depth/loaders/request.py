"""What a user asks to have run."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dl_depth.results.report import Report
from dl_depth.results.train_step import StepSettings
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.references import parse_reference

DTYPES = ("float32", "bfloat16", "float16", "float64")
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp64": "float64"}


def dtype_name(dtype: object) -> str:
    """
    >>> dtype_name("BF16"), dtype_name("torch.float16")
    ('bfloat16', 'float16')
    """
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


@dataclass(frozen=True)
class Request:
    model: Any  # a MODEL string, a module or a report
    inputs: Any = None
    args: Any = None  # a mapping
    device: str | None = None
    inputs_from: str | None = None
    dtype: Any = None  # to cast the model to: a name or a torch.dtype
    step: StepSettings | None = None
    decode: bool = False
    context_budget: int | None = None  # bytes, for the longest context that fits
    label: str | None = None  # shown in place of the model's name
    positional: tuple[Any, ...] = ()  # arguments without names
    swept: tuple[str, ...] = ()  # the arguments that a sweep has set

    def __post_init__(self) -> None:
        """A MODEL string may bring a label and arguments of its own, which take precedence."""
        if isinstance(self.model, str) and (reference := parse_reference(self.model)).model != self.model:
            own = {
                "model": reference.model,
                "label": self.label or reference.label or self.model.strip(),
                "positional": reference.positional,
                "args": dict(self.args or {}) | dict(reference.named),
            }
            vars(self).update(own)

    @property
    def cast_to(self) -> str | None:
        name = None if self.dtype is None else dtype_name(self.dtype)
        if name is not None and name not in DTYPES:
            raise DlDepthError(f"--dtype is {listed(DTYPES, 'or')}, not {str(self.dtype)!r}.")
        return name

    @property
    def name(self) -> str:
        return self.label or self._own_name

    @property
    def _own_name(self) -> str:
        if isinstance(self.model, str | Path):
            return str(self.model)
        is_factory = inspect.isclass(self.model) or inspect.isfunction(self.model)
        return self.model.__name__ if is_factory else type(self.model).__name__

    @property
    def is_saved(self) -> bool:
        """Whether the model is a report, which cannot be run."""
        text = self._own_name.lower()
        return isinstance(self.model, Report) or (text.endswith(".json") and not text.startswith("hf:"))

    @property
    def has_options(self) -> bool:
        return bool(self.inputs or self.args or self.positional or self.device or self.inputs_from or self.dtype)
