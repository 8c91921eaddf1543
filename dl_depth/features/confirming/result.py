"""What running two models has shown."""

from dl_depth.support.records import Record


class NotRun(Exception):
    """The model cannot be run on made-up weights. The message says why, as a clause."""


class Confirmation(Record, frozen=True):
    """The outcome of running both models on the same weights and inputs.

    `outcome` is same, differs, or unconfirmed if the graphs alone decided. `detail` says what was seen, or why not.
    """

    outcome: str
    detail: str
    difference: float | None = None  # as a share of the norm of what differs
    first_layer: str | None = None  # the first module at which the difference appears
    source: str | None = None  # the line that calls it
    in_training: bool = False  # eval mode does not show it
