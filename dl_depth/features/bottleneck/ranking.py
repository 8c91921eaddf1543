"""Ranks a report's stages, blocks and layers by cost, and finds where it lacks shortcuts. This file needs no torch."""

import functools
from collections.abc import Iterator
from operator import attrgetter

from dl_depth.engine.figures.blocks import FEWEST_REPEATS, find_blocks
from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import ancestors, common_module
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.bottleneck.result import Bottlenecks, LayerCost, PlainRun, layer_time
from dl_depth.features.bottleneck.rewrite_forecasts import forecast_rewrite
from dl_depth.features.bottleneck.rewrites import Rewrite, ranked_rewrites
from dl_depth.features.profile.plan import DTYPES
from dl_depth.features.profile.report import Report
from dl_depth.support.records import grouped


def find_bottlenecks(report: Report, top: int) -> Bottlenecks:
    by_forecast = None
    if report.forecast and report.roofline:
        rows = (layer_time(it.module, it.name, it.type, it.forecast_ms or 0, it.macs) for it in report.roofline.layers)
        by_forecast = sorted(rows, key=lambda row: -row.ms)
    costs = [_cost(report, own[0].module, own[0].label, own) for own in _calls(report)]
    holding = functools.cache(report.blocks.holding)
    members = {path: own for path, own in grouped(report.layers, lambda it: holding(it.module)).items() if path}
    parts = _parts(report, members)
    blocks = [_cost(report, path, path, own, memory="live_bytes") for path, own in members.items()]
    stacks = _repeated_stacks(report, blocks)
    # A block that no stage holds, such as a head that joins its own branches, is the stage of any blocks inside it.
    outermost = members.keys() & {part.name for part in parts}
    inner = find_blocks(report.layers, report.containers, {it.module for it in report.shapes.merges} - outermost)
    opened = [path for path in inner.stages if path in outermost]
    parts = [part._replace(is_stage=True) if part.name in opened else part for part in parts]
    finer = grouped((it for path in opened for it in members[path]), lambda it: inner.holding(it.module))
    blocks += (_cost(report, path, path, own, memory="live_bytes") for path, own in finer.items() if path)
    blocks = [part for part in parts if part.is_stage] + [it for it in blocks if it.name not in opened]

    def ranked(name: str) -> list[LayerCost]:
        return sorted(filter(attrgetter(name), costs), key=attrgetter(name), reverse=True)

    return Bottlenecks(
        model=report.model,
        variant=report.variant,
        inputs=report.inputs,
        params=report.params.total,
        macs=report.macs.total,
        uncounted=report.macs.uncounted,
        peak_activation_bytes=report.memory.peak_activation_bytes,
        effective_depth=report.depth.effective,
        top=top,
        by_macs=ranked("macs"),
        by_params=ranked("params"),
        by_memory=ranked("activation_bytes"),
        blocks=sorted(blocks, key=lambda cost: (-(cost.saved_bytes or 0), -cost.macs, -cost.params)),
        rewrites=[rewrite for rewrite, _ in ranked_rewrites(_calls(report), report.params.ties)],
        plain_runs=_plain_runs(report),
        by_stage=_dearest_first(parts),
        by_role=_dearest_first(_roles(report, stacks)) if stacks else [],
        structure=report.blocks,
        stacks=sorted(stacks),
        by_saved=ranked("saved_bytes") if report.train_step else None,
        train_step=report.train_step,
        roofline=report.roofline,
        forecast=report.forecast,
        by_forecast=by_forecast,
    )


def _calls(report: Report) -> list[list[Layer]]:
    """All those of each layer."""
    leaves = {layer.module for layer in report.layers} - report.modules.keys() - {""}
    return list(grouped(report.layers, lambda it: (it.module, it.op) if it.module in leaves else it.name).values())


def _cost(report: Report, module: str, name: str, layers: list[Layer], memory: str = "output_bytes") -> LayerCost:
    is_a_holder = module in report.modules and not name.startswith(layers[0].label.partition("#")[0])
    kind = report.modules[module].type if is_a_holder else layers[0].type
    params, macs = sum(layer.params for layer in layers), sum(layer.macs for layer in layers)
    step = report.train_step
    saved = sum(step.memory.saved_by_layer.get(layer.name, 0) for layer in layers) if step else None
    return LayerCost(module, name, kind, params, macs, max(map(attrgetter(memory), layers)), saved)


def _dearest_first(costs: list[LayerCost]) -> list[LayerCost]:
    return sorted((cost for cost in costs if cost.macs or cost.params), key=lambda cost: (-cost.macs, -cost.params))


def _parts(report: Report, blocks: dict[str, list[Layer]]) -> list[LayerCost]:
    """What the model adds up from: its stages, and the blocks and layers outside them."""
    shapes = {path: [it.output_shape for it in own if it.output_shape] or [[]] for path, own in blocks.items()}
    stages = report.blocks.in_stages({path: own[-1][2:] for path, own in shapes.items()})
    # The part that each of these modules belongs to. A stage that is a module may have layers outside its blocks.
    parts = {path: path for path in blocks} | {path: name for name, own in stages.items() for path in (name, *own)}
    part_of = functools.cache(lambda module: next((parts[it] for it in ancestors(module) if it in parts), None))
    costs = []
    for name, own in grouped(report.layers, lambda it: part_of(it.module) or it.label.partition("#")[0]).items():
        module = name if name in report.modules else common_module([layer.module for layer in own])
        costs.append(_cost(report, module, name, own, memory="live_bytes")._replace(is_stage=name in stages))
    return costs


def _repeated_stacks(report: Report, costs: list[LayerCost]) -> set[str]:
    """Empty unless repeats of a block hold most of the MACs, since only then do single layers mislead."""
    blocks, repeats = report.blocks.blocks, report.blocks.repeats()
    repeated = [cost for cost in costs if repeats[blocks[cost.module].like] >= FEWEST_REPEATS]
    holds_most = 2 * sum(cost.macs for cost in repeated) > report.macs.total
    return {str(blocks[cost.module].stack) for cost in repeated if holds_most}


def _roles(report: Report, stacks: set[str]) -> list[LayerCost]:
    """Returns the cost of each role: the same child in the blocks of a stack, wherever it costs the same.

    All the MLPs of a transformer are one role, but its windowed and its global attention are two.
    """

    @functools.cache
    def child(module: str) -> str:
        path = report.blocks.holding(module)
        is_in_a_stack = path and report.blocks.blocks[path].stack in stacks
        return ".".join(module.split(".")[: path.count(".") + 2]) if path and is_in_a_stack else module

    children = grouped(report.layers, lambda layer: child(layer.module) or layer.label)
    alone = {name: _cost(report, name, name, layers) for name, layers in children.items()}
    figures = {name: (cost.macs, cost.params, cost.activation_bytes) for name, cost in alone.items()}
    costs = []
    for label, names in report.blocks.folded(figures, stacks).items():
        cost = _cost(report, names[0], names[0], [layer for name in names for layer in children[name]])
        costs.append(cost._replace(module=report.blocks.starred(names[0], stacks), name=label))
    return costs


def _plain_runs(report: Report) -> list[PlainRun]:
    """A shortcut over n such layers doubles the paths, and the new half are n shorter."""
    by_name, paths = {layer.name: layer for layer in report.layers}, PathCount(report.layers, report.outputs)
    runs: list[list[Layer]] = []
    for layer in map(by_name.__getitem__, paths.unavoidable()):
        previous = runs[-1][-1] if runs else None
        if previous and previous.kind == layer.kind and (previous.depth or 0) + 1 == layer.depth:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    longest = sorted((run for run in runs if len(run) > 1), key=len, reverse=True)
    return [PlainRun(run[0].label, run[-1].label, len(run), (paths.effective or 0) - len(run) / 2) for run in longest]


def shown_rewrites(found: Bottlenecks, report: Report, trace: Trace) -> Iterator[tuple[Rewrite, list[Layer], str]]:
    """Those in the table, each with the calls and the dtype of its layer, unless that is quantized or complex."""
    dtypes = {trace.module_of(it): trace.values[it.inputs[0]].dtype for it in trace.nodes if it.macs and it.inputs}
    priced = ranked_rewrites(_calls(report), report.params.ties)[: 2 * found.top]
    return ((it, calls, dtypes[it.module]) for it, calls in priced if dtypes.get(it.module) in DTYPES)


def with_forecast_rewrites(found: Bottlenecks, report: Report, trace: Trace, amp: str | None) -> Bottlenecks:
    if not found.forecast or not found.roofline:
        return found
    hardware, waits = found.roofline.hardware, found.forecast.launch_share > 0
    priced = [
        forecast_rewrite(rewrite, calls, amp or dtype, hardware, waits_for_host=waits)
        for rewrite, calls, dtype in shown_rewrites(found, report, trace)
    ]
    return found._replace(forecast_rewrites=priced)
