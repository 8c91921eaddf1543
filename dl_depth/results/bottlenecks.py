"""The result of `bottleneck` for a model."""

from collections.abc import Collection
from dataclasses import dataclass, field

from dl_depth.analysis.bottlenecks import LayerCost, PlainRun, block_costs, layer_costs, plain_runs
from dl_depth.analysis.rewrites import Rewrite, rewrites_for
from dl_depth.analysis.roles import role_costs
from dl_depth.graph.shapes import Input
from dl_depth.results.base import Result
from dl_depth.results.report import Latency, Report
from dl_depth.results.roofline import Roofline
from dl_depth.results.timing import LayerTime, RewriteTime
from dl_depth.results.train_step import TrainStep


@dataclass(frozen=True, kw_only=True, repr=False)
class Bottlenecks(Result):
    model: str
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
    blocks: list[LayerCost]
    rewrites: list[Rewrite]
    plain_runs: list[PlainRun]
    by_role: list[LayerCost] = field(default_factory=list)
    by_saved: list[LayerCost] | None = None
    train_step: TrainStep | None = None
    roofline: Roofline | None = None
    latency: Latency | None = None
    by_time: list[LayerTime] | None = None
    blocks_by_time: list[LayerTime] | None = None
    overhead_ms: float | None = None  # the pass, less its layers
    timed_rewrites: list[RewriteTime] | None = None
    is_decoding: bool = False  # the figures are those of one more token after the inputs


def find_bottlenecks(report: Report, top: int, slowest: Collection[str] = ()) -> Bottlenecks:
    """The modules in `slowest` get rewrites too."""
    containers = {path: module.type for path, module in report.modules.items()}
    saved = report.train_step.memory.saved_by_layer if report.train_step else None
    costs = layer_costs(report.layers, containers, saved)
    blocks = block_costs(report.layers, containers, report.shapes.merges, saved)

    def ranked(name: str) -> list[LayerCost]:
        return sorted((cost for cost in costs if getattr(cost, name)), key=lambda cost: -getattr(cost, name))

    by_macs, by_params = ranked("macs"), ranked("params")
    by_name = {layer.name: layer for layer in report.layers}
    leading = dict.fromkeys(by_macs[:top] + by_params[:top] + [cost for cost in by_macs if cost.module in slowest])
    rewrites = [rewrite for cost in leading for rewrite in rewrites_for(costs[cost], by_name)]
    params, macs = max(report.params.total, 1), max(report.macs.total, 1)
    return Bottlenecks(
        model=report.model,
        inputs=report.inputs,
        params=report.params.total,
        macs=report.macs.total,
        uncounted=report.macs.uncounted,
        peak_activation_bytes=report.memory.peak_activation_bytes,
        effective_depth=report.depth.effective,
        top=top,
        by_macs=by_macs,
        by_params=by_params,
        by_memory=ranked("activation_bytes"),
        blocks=sorted(blocks, key=lambda cost: (-(cost.saved_bytes or 0), -cost.macs, -cost.params)),
        rewrites=sorted(rewrites, key=lambda rewrite: -max(rewrite.params_saved / params, rewrite.macs_saved / macs)),
        plain_runs=plain_runs(by_name, report.outputs),
        by_role=role_costs(report.layers, containers),
        by_saved=ranked("saved_bytes") if report.train_step else None,
        train_step=report.train_step,
        roofline=report.roofline,
    )
