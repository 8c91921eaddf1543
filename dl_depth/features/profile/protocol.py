"""The training protocol. Its defaults are written here alone."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from dl_depth.support.errors import DlDepthError

SEEDS, OUT = 5, "dldepth-runs"


def _from(low: float, high: float, default: Any) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Protocol:
    """The defaults are the paper's. Without `size`, images are scaled to each model's own input."""

    epochs: int = _from(1, 10**6, default=100)
    batch_size: int = _from(2, 10**6, default=128)
    lr: float = _from(0, 1e30, default=0.01)
    lr_step: int = _from(1, 10**6, default=30)
    lr_factor: float = _from(0, 1, default=0.1)
    momentum: float = _from(0, 1, default=0.9)
    weight_decay: float = _from(0, 1e30, default=0.0)
    init: str = "he"
    crop_padding: int = _from(0, 1024, default=4)
    flip: bool = True
    size: int | None = _from(1, 8192, default=None)
    limit: int | None = _from(2, math.inf, default=None)
    probes: bool = True

    def check(self) -> None:
        for name, (low, high) in ((it.name, it.metadata["range"]) for it in fields(self) if it.metadata):
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise DlDepthError(f"--{name.replace('_', '-')} must be from {low} to {high:g}, not {value}.")
        if self.init not in ("he", "own"):
            raise DlDepthError(f"--init is he or own, not {self.init!r}.")
