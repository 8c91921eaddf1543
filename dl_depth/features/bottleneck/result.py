"""The result of `bottleneck` for a model, with its measured times."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

from dl_depth.engine.figures.blocks import Blocks
from dl_depth.engine.graph.shapes import Input
from dl_depth.features.bottleneck.rewrites import Rewrite
from dl_depth.features.hardware.forecast import Forecast
from dl_depth.features.hardware.measured import Latency
from dl_depth.features.hardware.roofline import LayerRoofline, Roofline
from dl_depth.features.speedups.result import Speedup, Withheld
from dl_depth.features.train_step.result import TrainStep
from dl_depth.output.result import Result
from dl_depth.support.records import Record, grouped

_Timed = TypeVar("_Timed", "LayerTime", LayerRoofline)


class LayerCost(Record, frozen=True):
    """The cost of a layer, a block or a stage.

    For a block or a stage, `activation_bytes` is the most that is live while it runs. For a layer it is its output.
    """

    module: str
    name: str
    type: str
    params: int
    macs: int
    activation_bytes: int
    saved_bytes: int | None = None  # for the backward pass, if a training step was asked for
    is_stage: bool = False


class TypeCost(Record, frozen=True):
    """The total of all the layers of one type."""

    type: str
    layers: int
    params: int
    macs: int
    ms: float | None = None  # as measured, or else as forecast


class PlainRun(Record, frozen=True):
    """Weight layers in a row that every path crosses."""

    first: str
    last: str
    layers: int
    effective_depth_with_shortcut: float


class LayerTime(Record, frozen=True):
    """The time of all the calls of a leaf module, of a block, or of one function in another module's forward."""

    module: str
    name: str
    type: str
    ms: float
    macs: int
    macs_per_second: int


class RewriteTime(Record, frozen=True):
    """The times of a layer and of its replacement, each run alone."""

    module: str
    kind: str
    macs_saved: int
    ms_before: float
    ms_after: float
    name: str  # with its repeats, which the times include


def ranked_by(field: str, costs: Iterable[LayerCost]) -> list[LayerCost]:
    """Sorts costs by one field, largest first, and leaves out those in which it is zero or missing."""
    amount = attrgetter(field)
    return sorted(filter(amount, costs), key=amount, reverse=True)


def layer_time(module: str, name: str, kind: str, ms: float, macs: int) -> LayerTime:
    """Returns a row with its time rounded and its rate worked out."""
    macs_per_second = round(1000 * macs / ms) if ms else 0
    return LayerTime(module, name, kind, round(ms, 5), macs, macs_per_second)


def total_time(rows: Sequence[LayerTime], module: str, name: str, kind: str) -> LayerTime:
    """Returns one row, under this name, with the summed time and MACs of these."""
    return layer_time(module, name, kind, sum(row.ms for row in rows), sum(row.macs for row in rows))


def slowest_first(rows: Iterable[LayerTime]) -> list[LayerTime]:
    return sorted(rows, key=lambda row: -row.ms)


class Bottlenecks(Result, frozen=True, kw_only=True):
    """Where a model's cost sits. Each ranking is whole, and `top` says how many of its rows a table shows."""

    model: str
    variant: str  # the model with its arguments, dtype and adapters
    inputs: list[Input]
    params: int
    macs: int
    uncounted: list[str]
    peak_activation_bytes: int
    effective_depth: float | None
    top: int
    by_macs: list[LayerCost]
    by_params: list[LayerCost]
    by_memory: list[LayerCost]
    blocks: list[LayerCost]  # with the stages, each of which ranks before its blocks
    rewrites: list[Rewrite]
    plain_runs: list[PlainRun]
    speedups: list[Speedup] = []  # changes that keep the outputs, the largest saving of time first
    rejected_speedups: list[Speedup] = []  # they save nothing here, or a real run gave other outputs with them
    withheld_speedups: list[Withheld] = []  # no code for them is known to be right
    speedups_priced_on: str | None = None  # the device; None if none were looked for
    speedups_baseline_ms: float | None = None  # the forecast there, without any of them
    by_type: list[TypeCost] = []
    by_stage: list[LayerCost] = []  # with the blocks and layers outside any, so that they add up
    by_role: list[LayerCost] = []
    structure: Blocks = Blocks()
    stacks: list[str] = []  # those whose blocks are shown as one
    by_saved: list[LayerCost] | None = None
    train_step: TrainStep | None = None
    roofline: Roofline | None = None
    forecast: Forecast | None = None
    by_forecast: list[LayerTime] | None = None
    forecast_rewrites: list[RewriteTime] | None = None
    latency: Latency | None = None
    by_time: list[LayerTime] | None = None
    blocks_by_time: list[LayerTime] | None = None
    overhead_ms: float | None = None  # the pass, less its layers
    timed_rewrites: list[RewriteTime] | None = None
    is_decoding: bool = False  # the figures are those of one more token after the inputs

    view = "dl_depth.features.bottleneck.view"

    @property
    def most_rewrites(self) -> int:
        """How many rewrites are shown, and so timed or forecast."""
        return 2 * self.top

    def by_repeats(self, rows: Sequence[_Timed]) -> dict[str, list[_Timed]]:
        """Returns rows by name, with counterparts that do equal work under one, such as `layers.*.mlp.up x32`.

        Times are no guide to that, since measured ones always differ.
        """
        by_name = grouped(rows, lambda row: row.name)
        output_bytes = {cost.name: cost.activation_bytes for cost in self.by_memory}
        work = {}
        for name, calls in by_name.items():
            moved = sum(row.bytes_moved for row in calls if isinstance(row, LayerRoofline))
            work[name] = sum(row.macs for row in calls), output_bytes.get(name), moved
        groups = self.structure.folded(work, self.stacks)
        return {label: [row for name in names for row in by_name[name]] for label, names in groups.items()}
