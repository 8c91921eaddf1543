"""Whether a checkpoint would load."""

from typing import Literal

from dl_depth.features.checkpoints.keys import Keys
from dl_depth.features.checkpoints.questions import Question
from dl_depth.features.checkpoints.regrouping import Regrouping
from dl_depth.support.records import Record


class Checkpoint(Record, frozen=True):
    """Whether a file of weights would load."""

    file: str
    keys: Keys
    loading: str  # Python that gives its state dict
    prefix: str | None = None  # on all of its keys, and not on the model's
    args: dict[str, str] = {}  # with which the model fits the file better
    mended: bool = False  # with those, the regrouping and the renaming, it would load
    renamed: dict[str, str] | None = None  # as in `keys`, but after those arguments and that regrouping
    saved_once: list[str] = []  # keys that the file lacks, since they are tied to one that it has
    judge: Literal["load_state_dict", "from_pretrained"] = "load_state_dict"
    errors: list[str] = []  # what the judge raised, beyond the keys
    untied: list[list[str]] = []  # the keys of each tied weight for which the file has different values
    hollow: list[str] = []  # keys whose tensors are empty, or only one rank's part
    is_part: bool = False  # keys without the prefix are left out
    beside: list[str] = []  # other weights in the file, such as averaged ones, which `FILE#KEY` chooses
    keeps_versions: bool = False  # code that changes its keys must carry its `_metadata` over
    regrouped: list[Regrouping] = []  # tensors that the model holds in another form
    rest: Keys | None = None  # what still differs after the fixes, unless it is mended
    questions: list[Question] = []  # on the layers among those that may be each other
    notes: list[str] = []

    @property
    def loads(self) -> bool:
        """Whether the judge takes it, even if the model then has the wrong weights."""
        return not (self.keys.count or self.errors or self.hollow)

    @property
    def is_sound(self) -> bool:
        """Whether it loads, and gives the model the weights that were saved."""
        return self.loads and not self.untied
