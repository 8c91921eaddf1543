"""Where a model's cost sits."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

from dl_depth.features.bottleneck.result import Bottlenecks, LayerCost
from dl_depth.features.bottleneck.rewrites import Rewrite
from dl_depth.features.bottleneck.timing_view import rewrite_time_blocks, time_blocks, with_times
from dl_depth.features.hardware.view import with_roofline
from dl_depth.features.profile.views.columns import with_totals
from dl_depth.features.profile.views.estimates import forecast_blocks, roofline_blocks
from dl_depth.features.profile.warnings import step_warnings
from dl_depth.output.document import Bar, Block, Cell, Detail, Document, Number, Table, Text, exact, share_of, size
from dl_depth.support.errors import listed
from dl_depth.support.units import show_bytes, show_count, show_depth, show_params, show_share

_MOST_NAMED = 3  # in the opening sentence
_MEASURES: dict[str, tuple[str, Callable[[int], str]]] = {
    "macs": ("MACs", show_count),
    "params": ("Params", show_params),
    "activation_bytes": ("Output", show_bytes),
    "saved_bytes": ("Saved", show_bytes),
}
_REWRITES = {
    "reduction": "1x1 reduction",
    "stacked": "stacked 3x3s",
    "separable": "separable",
    "global_pool": "global pooling",
}


def document_of(found: Bottlenecks, _: Detail) -> Document:
    def ranking(title: str, costs: list[LayerCost], field: str, total: int, what: str = "Layer") -> list[Block]:
        (heading, show), rows = _MEASURES[field], list[list[Cell]]()
        for cost in costs[: found.top]:
            amount = getattr(cost, field)
            bar = Bar(amount / getattr(costs[0], field))
            rows.append([cost.name, cost.type, Number(show(amount), amount), share_of(amount, total), bar])
        title = title.format(show(total))
        return [Table([what, "Type", heading, "Share", ""], rows, title=title)] if rows else []

    blocks: list[Block] = [Text(_where_it_sits(found), "heading"), *time_blocks(found)]
    blocks += forecast_blocks(found) + roofline_blocks(found, found.top, found.by_repeats)
    if found.uncounted:
        blocks.append(Text(f"The MACs are a lower bound: no rule counts {listed(found.uncounted)}.", "warning"))
    if step := found.train_step:
        saved, saving = step.memory.saved_bytes, [it for it in found.blocks if it.saved_bytes and not it.is_stage]
        of_all = f"by saved activations (of {{}}; the step peaks at {show_bytes(step.memory.peak_bytes)})"
        blocks += ranking(f"Blocks {of_all}", saving, "saved_bytes", saved, "Block")
        title = "By saved activations" if saving else f"Layers {of_all}"
        blocks += ranking(title, found.by_saved or [], "saved_bytes", saved)
        blocks += [Text(warning, "warning") for warning in step_warnings(step)]
    blocks += [_cost_table("Stage", found.by_stage, found)] if found.blocks else []
    outermost = {cost.name for cost in found.by_stage}
    inner = [cost for cost in found.blocks if cost.name not in outermost]
    blocks += [_cost_table("Block", inner, found)] if inner and not found.stacks else []  # or else roles say more
    for title, costs, field, total in (
        ("By MACs (of {})", found.by_macs, "macs", found.macs),
        ("By parameters (of {})", found.by_params, "params", found.params),
        ("By activation memory (of a peak of {})", found.by_memory, "activation_bytes", found.peak_activation_bytes),
    ):
        roles = sorted(filter(attrgetter(field), found.by_role), key=attrgetter(field), reverse=True)
        blocks += ranking(title, roles or costs, field, total)
    if found.rewrites:
        rows = [_rewrite_row(rewrite, found) for rewrite in found.rewrites[: 2 * found.top]]
        title = "Rewrites, each as a change to the whole model"
        blocks.append(Table(["Layer", "Replaced by", "Params", "MACs"], rows, title=title))
        blocks += rewrite_time_blocks(found, _REWRITES)
        blocks.append(Text("These change what the model can learn; the figures say nothing about accuracy.", "faint"))
    if runs := found.plain_runs[: found.top]:
        change = show_depth(found.effective_depth) + " to {}"
        depths = (Number(change.format(show_depth(it.effective_depth_with_shortcut)), None) for it in runs)
        rows = [[run.first, run.last, exact(run.layers), next(depths)] for run in runs]
        title = "Longest runs without a shortcut"
        blocks.append(Table(["From", "To", "Layers", "Effective depth with one"], rows, title=title))
    layers = {cost.name: cost for cost in (*found.by_macs, *found.by_params, *found.by_memory, *(found.by_saved or ()))}
    hidden = ("is_stage",) if found.train_step else ("is_stage", "saved_bytes")
    records = [{key: value for key, value in cost._asdict().items() if key not in hidden} for cost in layers.values()]
    return Document(
        f"{found.variant} on {'the next token after ' if found.is_decoding else ''}{', '.join(map(str, found.inputs))}",
        blocks,
        lambda: with_totals(with_roofline(with_times(records, found.by_time), found.roofline), found),
    )


def _rewrite_row(rewrite: Rewrite, found: Bottlenecks) -> list[Cell]:
    design = f"{_REWRITES[rewrite.kind]}: {', '.join(rewrite.layers[rewrite.kind == 'global_pool' :])}"
    savings = ((rewrite.params_saved, found.params), (rewrite.macs_saved, found.macs))
    return [rewrite.name, design, *(Number(f"{-saved / max(whole, 1):+.1%}", -saved) for saved, whole in savings)]


def _where_it_sits(found: Bottlenecks) -> str:
    """Names the fewest stages that hold most of each cost, or else the dearest."""
    clauses: dict[str, list[str]] = defaultdict(list)
    for field, noun in (("macs", "MACs"), ("params", "parameters")):
        ranked, total = sorted(found.by_stage, key=attrgetter(field), reverse=True)[:_MOST_NAMED], getattr(found, field)
        sums = list(itertools.accumulate(map(attrgetter(field), ranked)))
        count = next((count for count, held in enumerate(sums, 1) if 2 * held > total), 1)
        if total and ranked:
            subject = f"{listed(it.name for it in ranked[:count])} {'hold' if count > 1 else 'holds'}"
            clauses[subject].append(f"{show_share(sums[count - 1], total)} of the {noun}")
    sentence = "; ".join(f"{subject} {' and '.join(shares)}" for subject, shares in clauses.items())
    return f"{sentence or 'It has no parameters and no MACs'}."


def _cost_table(what: str, blocks: list[LayerCost], found: Bottlenecks) -> Table:
    """The leaders by each measure, in order of MACs. One more row holds the rest of the stages."""
    leaders = {
        cost.name
        for field, count in (("macs", found.top), ("params", 2), ("activation_bytes", 1))
        for cost in sorted(blocks, key=lambda cost: -getattr(cost, field))[:count]
    }
    by_macs = sorted(blocks, key=lambda cost: (-cost.macs, -cost.params))
    if len(rest := [cost for cost in by_macs if cost.name not in leaders]) > 1 or what != "Stage":
        by_macs = [cost for cost in by_macs if cost.name in leaders]
    if len(rest) > 1 and what == "Stage":
        params, macs, live = zip(*((it.params, it.macs, it.activation_bytes) for it in rest), strict=True)
        by_macs.append(LayerCost("", f"({len(rest)} others)", "", sum(params), sum(macs), max(live)))
    most = max(1, *(cost.macs for cost in by_macs))
    rows: list[list[Cell]] = [
        [
            cost.name, Number(show_count(cost.macs), cost.macs), share_of(cost.macs, found.macs),
            Bar(cost.macs / most), Number(show_params(cost.params), cost.params),
            share_of(cost.params, found.params), size(cost.activation_bytes),
        ]
        for cost in by_macs
    ]  # fmt: skip
    return Table([what, "MACs", "Share", "", "Params", "Share", "Live"], rows, title=f"{what}s")
