"""A change that keeps the outputs, with what it saves. This file needs no torch."""

from dl_depth.support.records import Record


class SpeedupRun(Record, frozen=True):
    """What a real run with the change showed, beside one without it."""

    ms_before: float
    ms_after: float
    outputs_agree: bool
    largest_difference: float | None  # as a share of that output's largest element; None if they cannot be compared


class Speedup(Record, frozen=True):
    """One change, priced alone against the model as it is."""

    kind: str
    title: str
    module: str  # the first of `modules`; empty for the model itself
    modules: list[str]
    source: str | None
    change: str  # the code to paste
    saved_ms: float  # as forecast
    saved_bytes: int  # of the peak of activations. Either saving is negative if the change costs that.
    notes: list[str] = []  # what someone who makes the change must know
    replaced_lines: list[int] = []  # of the source's file, if the code takes the place of the last and the rest go
    run: SpeedupRun | None = None
    not_run: str | None = None  # why --latency did not run it


class Withheld(Record, frozen=True):
    """A change that might help, for which no code is given."""

    kind: str
    title: str
    source: str  # empty for the whole model
    reason: str


class Advice(Record, frozen=True):
    """The speedups of a forward pass, the largest saving of time first, and what they were priced on."""

    speedups: list[Speedup]
    rejected: list[Speedup]  # they save nothing on this device, or a real run gave other outputs with them
    hardware: str
    ms: float  # the forecast without any of them
    withheld: list[Withheld] = []
