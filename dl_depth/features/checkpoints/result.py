"""Whether a checkpoint would load."""

from dl_depth.features.checkpoints.keys import Keys
from dl_depth.support.records import Record


class Checkpoint(Record, frozen=True):
    """Whether a file of weights would load."""

    file: str
    keys: Keys
    loading: str  # Python that gives its state dict
    prefix: str | None = None  # on all of its keys, and not on the model's
    args: dict[str, str] = {}  # with which the model fits the file better
    mended: bool = False  # with those and the renaming, it would load
    renamed: dict[str, str] | None = None  # as in `keys`, but for the model that is built with those arguments
    saved_once: list[str] = []  # keys that the file lacks, since they are tied to one that it has

    @property
    def is_sound(self) -> bool:
        """Whether it loads, and gives the model the weights that were saved."""
        return not self.keys.count
