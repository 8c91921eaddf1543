"""Where a model's cost sits, what could replace it, and where it lacks shortcuts."""

from collections import defaultdict
from dataclasses import dataclass

from dl_depth.analysis.depth import PathCount
from dl_depth.analysis.layers import Layer
from dl_depth.analysis.rewrites import Rewrite, rewrites_for
from dl_depth.graph import ancestors
from dl_depth.report import Report
from dl_depth.result import Result
from dl_depth.shapes import Input


@dataclass(frozen=True)
class Cost:
    """A layer or a block. For a block, `activation_bytes` is the most that is live while it runs."""

    module: str
    name: str
    type: str
    params: int
    macs: int
    activation_bytes: int


@dataclass(frozen=True)
class PlainRun:
    """Weight layers in a row that every path crosses."""

    first: str
    last: str
    layers: int
    effective_depth_with_shortcut: float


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
    by_macs: list[Cost]
    by_params: list[Cost]
    by_memory: list[Cost]
    blocks: list[Cost]
    rewrites: list[Rewrite]
    plain_runs: list[PlainRun]


def find_bottlenecks(report: Report, top: int) -> Bottlenecks:
    calls = defaultdict(list)
    for layer in report.layers:
        is_leaf_module = layer.module and layer.module not in report.modules
        calls[(layer.module, layer.op) if is_leaf_module else layer.name].append(layer)
    costs = {
        _cost(group[0].module, group[0].label, group[0].type, group, max(call.output_bytes for call in group)): group
        for group in calls.values()
    }

    def ranked(field: str) -> list[Cost]:
        return sorted((cost for cost in costs if getattr(cost, field)), key=lambda cost: -getattr(cost, field))

    by_macs, by_params = ranked("macs"), ranked("params")
    by_name = {layer.name: layer for layer in report.layers}
    leading = dict.fromkeys(by_macs[:top] + by_params[:top])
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
        blocks=sorted(_blocks(report), key=lambda cost: (-cost.macs, -cost.params)),
        rewrites=sorted(rewrites, key=lambda rewrite: -max(rewrite.params_saved / params, rewrite.macs_saved / macs)),
        plain_runs=_plain_runs(report, by_name),
    )


def _cost(module: str, name: str, kind: str, layers: list[Layer], activation_bytes: int) -> Cost:
    return Cost(
        module, name, kind, sum(layer.params for layer in layers), sum(layer.macs for layer in layers), activation_bytes
    )


def _blocks(report: Report) -> list[Cost]:
    """A block is the outermost module that holds a merge of its own, is a numbered unit, or holds no such module."""
    units = {merge.module for merge in report.shapes.merges} | {
        path
        for path, module in report.modules.items()
        if path.rpartition(".")[2].isdigit() and module.type not in ("Sequential", "ModuleList")
    }
    holders = {holder for path in units for holder in ancestors(path)[1:]}
    members = defaultdict(list)
    for layer in report.layers:
        paths = reversed(ancestors(layer.module)[:-1])
        members[next((path for path in paths if path in units or path not in holders), "")].append(layer)
    return [
        _cost(path, path, report.modules[path].type, layers, max(layer.live_bytes for layer in layers))
        for path, layers in members.items()
        if path and path in report.modules and any(layer.params or layer.macs for layer in layers)
    ]


def _plain_runs(report: Report, by_name: dict[str, Layer]) -> list[PlainRun]:
    """A shortcut over n such layers doubles the paths, and the new half are n shorter."""
    runs: list[list[Layer]] = []
    for layer in map(by_name.__getitem__, PathCount(report.layers, report.outputs).unavoidable()):
        previous = runs[-1][-1] if runs else None
        if previous and previous.kind == layer.kind and (previous.depth or 0) + 1 == layer.depth:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    found = [
        PlainRun(run[0].label, run[-1].label, len(run), (report.depth.effective or 0) - len(run) / 2)
        for run in runs
        if len(run) > 1
    ]
    return sorted(found, key=lambda run: -run.layers)
