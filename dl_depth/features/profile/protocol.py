"""The training protocol. Its defaults are written here alone."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from dl_depth.support.errors import DlDepthError

SEEDS = 5  # runs of each model
OUT = "dldepth-runs"  # the folder for them


def _ranged(low: float, high: float, default: Any) -> Any:
    """Declares a field whose value must lie from `low` to `high`."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Protocol:
    """The defaults are the paper's. Without `size`, images are scaled to each model's own input."""

    epochs: int = _ranged(1, 10**6, default=100)
    batch_size: int = _ranged(2, 10**6, default=128)
    lr: float = _ranged(0, 1e30, default=0.01)
    lr_step: int = _ranged(1, 10**6, default=30)
    lr_factor: float = _ranged(0, 1, default=0.1)
    momentum: float = _ranged(0, 1, default=0.9)
    weight_decay: float = _ranged(0, 1e30, default=0.0)
    init: str = "he"
    crop_padding: int = _ranged(0, 1024, default=4)
    flip: bool = True
    size: int | None = _ranged(1, 8192, default=None)
    limit: int | None = _ranged(2, math.inf, default=None)
    probes: bool = True

    def check(self) -> None:
        """Refuses a setting that is out of its range."""
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is None or "range" not in setting.metadata:
                continue
            low, high = setting.metadata["range"]
            if not low <= value <= high:
                raise DlDepthError(f"--{setting.name.replace('_', '-')} must be from {low} to {high:g}, not {value}.")
        if self.init not in ("he", "own"):
            raise DlDepthError(f"--init is he or own, not {self.init!r}.")
