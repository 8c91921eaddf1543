"""One change between two models."""

from dl_depth.support.records import Record


class Change(Record, frozen=True):
    """One edit, with its shares of the change in parameters, MACs and depth.

    `kind` is added, removed, changed, renamed or rewired. `module` is the new path, unless it was removed.
    """

    kind: str
    module: str
    detail: str
    params: int = 0
    macs: int = 0
    nominal_depth: int | None = 0
    effective_depth: float | None = 0.0
    previous_module: str | None = None
    layers: tuple[str, ...] = ()  # of the second model
    removed_layers: tuple[str, ...] = ()  # of the first
    source: str | None = None
    loses_shortcut: bool = False  # and keeps the layers that it went around
    in_training: bool = False  # eval mode does not show it
    only_of_input: bool = False  # the model was given another size, and is as it was
    changes_weights: bool = False  # it adds, removes or resizes something that a checkpoint holds
    also_rewires: bool = False  # among the layers that it resizes, some without weights come, go or move
    beyond_run: bool = False  # a run on one input may not show it, so none clears it
    in_saved_buffer: bool = False  # it is only in the values of a buffer, which a checkpoint overwrites

    @property
    def flops(self) -> int:
        return 2 * self.macs
