"""How gradients are measured unless the user says otherwise. This file needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from dl_depth.support.errors import DlDepthError

_BATCH = 8  # in place of 1


@dataclass(frozen=True)
class GradientOptions:
    batch: int | None = None
    data: str | None = None
    init: str = "own"
    weights: str | Path | None = None
    training: bool = True
    seed: int = 0
    max_paths: int = 512

    def batch_for(self, given: int) -> int:
        """Returns the batch size to measure with, where the inputs' shapes have the `given` one."""
        if self.batch:
            return self.batch
        return _BATCH if given == 1 else given

    def __post_init__(self) -> None:
        if self.init not in ("own", "he"):
            raise DlDepthError(f"--init is own or he, not {self.init!r}.")
        if self.weights and self.init == "he":
            raise DlDepthError("--weights and --init he both set the weights. Keep one.")
