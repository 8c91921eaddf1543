"""Shows where a model's cost sits: one sentence, the rankings, the rewrites, and the runs without a shortcut."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from dl_depth.features.bottleneck.result import Bottlenecks, LayerCost, ranked_by
from dl_depth.features.bottleneck.rewrites import Rewrite
from dl_depth.features.bottleneck.timing_view import rewrite_time_blocks, time_blocks, with_times
from dl_depth.features.hardware.view import with_roofline
from dl_depth.features.profile.views.columns import with_totals
from dl_depth.features.profile.views.estimates import forecast_blocks, roofline_blocks
from dl_depth.features.profile.warnings import step_warnings
from dl_depth.features.train_step.result import TrainStep
from dl_depth.output.document import Bar, Block, Cell, Detail, Document, Number, Table, Text, exact, share_of, size
from dl_depth.support.errors import listed
from dl_depth.support.units import show_bytes, show_count, show_depth, show_params, show_share

_MOST_NAMED = 3  # stages in the opening sentence
# For each field of a cost, the heading of its column and how its values are shown.
_MEASURES: dict[str, tuple[str, Callable[[int], str]]] = {
    "macs": ("MACs", show_count),
    "params": ("Params", show_params),
    "activation_bytes": ("Output", show_bytes),
    "saved_bytes": ("Saved", show_bytes),
}
_REWRITE_NAMES = {
    "reduction": "1x1 reduction",
    "stacked": "stacked 3x3s",
    "separable": "separable",
    "global_pool": "global pooling",
}


def document_of(found: Bottlenecks, _: Detail) -> Document:
    """Returns the rankings as a document: by time first, if there are any, then by counted cost."""
    blocks: list[Block] = [Text(_opening_sentence(found), "heading")]
    blocks += time_blocks(found)
    blocks += forecast_blocks(found)
    blocks += roofline_blocks(found, found.top, found.by_repeats)
    if found.uncounted:
        blocks.append(Text(f"The MACs are a lower bound: no rule counts {listed(found.uncounted)}.", "warning"))
    if found.train_step:
        blocks += _saved_activation_rankings(found, found.train_step)
    blocks += _stage_and_block_tables(found)
    blocks += _layer_rankings(found)
    if found.rewrites:
        blocks += _rewrite_tables(found)
    if found.plain_runs[: found.top]:
        blocks.append(_plain_run_table(found))
    return Document(_title(found), blocks, lambda: _csv_rows(found))


def _title(found: Bottlenecks) -> str:
    inputs = ", ".join(map(str, found.inputs))
    if found.is_decoding:
        return f"{found.variant} on the next token after {inputs}"
    return f"{found.variant} on {inputs}"


def _opening_sentence(found: Bottlenecks) -> str:
    """Returns a sentence that says which stages hold most of the MACs and of the parameters."""
    shares_by_subject: dict[str, list[str]] = defaultdict(list)
    for field, noun, total in (("macs", "MACs", found.macs), ("params", "parameters", found.params)):
        if not total or not found.by_stage:
            continue
        holders = _majority_holders(found.by_stage, field, total)
        subject = f"{listed(cost.name for cost in holders)} {'hold' if len(holders) > 1 else 'holds'}"
        held = sum(getattr(cost, field) for cost in holders)
        shares_by_subject[subject].append(f"{show_share(held, total)} of the {noun}")
    if not shares_by_subject:
        return "It has no parameters and no MACs."
    return "; ".join(f"{subject} {' and '.join(shares)}" for subject, shares in shares_by_subject.items()) + "."


def _majority_holders(costs: list[LayerCost], field: str, total: int) -> list[LayerCost]:
    """Returns the fewest costs that make over half of the total, or only the largest if that would take too many."""
    ranked = sorted(costs, key=attrgetter(field), reverse=True)[:_MOST_NAMED]
    held = 0
    for count, cost in enumerate(ranked, 1):
        held += getattr(cost, field)
        if 2 * held > total:
            return ranked[:count]
    return ranked[:1]


def _ranking(title: str, costs: list[LayerCost], field: str, total: int, what: str = "Layer") -> list[Block]:
    """Returns a table of these ranked costs by one field, or nothing if there are none."""
    if not costs:
        return []
    heading, show = _MEASURES[field]
    largest = getattr(costs[0], field)
    rows: list[list[Cell]] = []
    for cost in costs:
        amount = getattr(cost, field)
        figure = Number(show(amount), amount)
        rows.append([cost.name, cost.type, figure, share_of(amount, total), Bar(amount / largest)])
    return [Table([what, "Type", heading, "Share", ""], rows, title=title)]


def _saved_activation_rankings(found: Bottlenecks, step: TrainStep) -> list[Block]:
    """Returns the blocks and the layers that save most for the backward pass, and the step's warnings."""
    total = step.memory.saved_bytes
    measure = f"by saved activations (of {show_bytes(total)}; the step peaks at {show_bytes(step.memory.peak_bytes)})"
    saving_blocks = [cost for cost in found.blocks if cost.saved_bytes and not cost.is_stage]
    layer_title = "By saved activations" if saving_blocks else f"Layers {measure}"
    return [
        *_ranking(f"Blocks {measure}", saving_blocks[: found.top], "saved_bytes", total, "Block"),
        *_ranking(layer_title, (found.by_saved or [])[: found.top], "saved_bytes", total),
        *(Text(warning, "warning") for warning in step_warnings(step)),
    ]


def _layer_rankings(found: Bottlenecks) -> list[Block]:
    """Returns the rankings by MACs, parameters and memory: of roles if the model has them, and else of layers."""
    peak = found.peak_activation_bytes
    rankings = (
        (f"By MACs (of {show_count(found.macs)})", found.by_macs, "macs", found.macs),
        (f"By parameters (of {show_params(found.params)})", found.by_params, "params", found.params),
        (f"By activation memory (of a peak of {show_bytes(peak)})", found.by_memory, "activation_bytes", peak),
    )
    blocks: list[Block] = []
    for title, layers, field, total in rankings:
        costs = ranked_by(field, found.by_role) or layers
        blocks += _ranking(title, costs[: found.top], field, total)
    return blocks


def _stage_and_block_tables(found: Bottlenecks) -> list[Block]:
    """Returns a table of the stages, whose rows add up to the model, and one of the leading blocks inside them."""
    if not found.blocks:
        return []
    stages, rest = _split_off_leaders(found.by_stage, found.top)
    if len(rest) > 1:
        stages.append(_others(rest))
    else:
        stages = _by_macs(found.by_stage)
    tables: list[Block] = [_cost_table("Stage", stages, found)]
    outermost = {cost.name for cost in found.by_stage}
    inner = [cost for cost in found.blocks if cost.name not in outermost]
    if inner and not found.stacks:  # where blocks repeat, the rankings of roles say more
        leaders, _ = _split_off_leaders(inner, found.top)
        tables.append(_cost_table("Block", leaders, found))
    return tables


def _by_macs(costs: list[LayerCost]) -> list[LayerCost]:
    return sorted(costs, key=lambda cost: (-cost.macs, -cost.params))


def _split_off_leaders(costs: list[LayerCost], top: int) -> tuple[list[LayerCost], list[LayerCost]]:
    """Returns the costs that lead by MACs, parameters or memory, and the rest, each in order of MACs."""
    leaders: set[str] = set()
    for field, count in (("macs", top), ("params", 2), ("activation_bytes", 1)):
        leaders.update(cost.name for cost in sorted(costs, key=attrgetter(field), reverse=True)[:count])
    ordered = _by_macs(costs)
    return [cost for cost in ordered if cost.name in leaders], [cost for cost in ordered if cost.name not in leaders]


def _others(costs: list[LayerCost]) -> LayerCost:
    """Returns one row that stands for all of these."""
    return LayerCost(
        module="",
        name=f"({len(costs)} others)",
        type="",
        params=sum(cost.params for cost in costs),
        macs=sum(cost.macs for cost in costs),
        activation_bytes=max(cost.activation_bytes for cost in costs),
    )


def _cost_table(what: str, costs: list[LayerCost], found: Bottlenecks) -> Table:
    most_macs = max(1, *(cost.macs for cost in costs))
    rows: list[list[Cell]] = [
        [
            cost.name,
            Number(show_count(cost.macs), cost.macs),
            share_of(cost.macs, found.macs),
            Bar(cost.macs / most_macs),
            Number(show_params(cost.params), cost.params),
            share_of(cost.params, found.params),
            size(cost.activation_bytes),
        ]
        for cost in costs
    ]
    return Table([what, "MACs", "Share", "", "Params", "Share", "Live"], rows, title=f"{what}s")


def _rewrite_tables(found: Bottlenecks) -> list[Block]:
    rows = [_rewrite_row(rewrite, found) for rewrite in found.rewrites[: found.most_rewrites]]
    return [
        Table(["Layer", "Replaced by", "Params", "MACs"], rows, title="Rewrites, each as a change to the whole model"),
        *rewrite_time_blocks(found, _REWRITE_NAMES),
        Text("These change what the model can learn; the figures say nothing about accuracy.", "faint"),
    ]


def _rewrite_row(rewrite: Rewrite, found: Bottlenecks) -> list[Cell]:
    def change(saved: int, total: int) -> Number:
        return Number(f"{-saved / max(total, 1):+.1%}", -saved)

    layers = rewrite.layers
    if rewrite.kind == "global_pool":
        layers = layers[1:]  # the rewrite's name says what the first is
    design = f"{_REWRITE_NAMES[rewrite.kind]}: {', '.join(layers)}"
    return [rewrite.name, design, change(rewrite.params_saved, found.params), change(rewrite.macs_saved, found.macs)]


def _plain_run_table(found: Bottlenecks) -> Table:
    rows: list[list[Cell]] = []
    for run in found.plain_runs[: found.top]:
        change = f"{show_depth(found.effective_depth)} to {show_depth(run.effective_depth_with_shortcut)}"
        rows.append([run.first, run.last, exact(run.layers), Number(change, None)])
    return Table(["From", "To", "Layers", "Effective depth with one"], rows, title="Longest runs without a shortcut")


def _csv_rows(found: Bottlenecks) -> list[dict[str, Any]]:
    """Returns a row for each layer that is in any ranking."""
    ranked = (*found.by_macs, *found.by_params, *found.by_memory, *(found.by_saved or ()))
    records = []
    for cost in {cost.name: cost for cost in ranked}.values():
        record = cost._asdict()
        del record["is_stage"]
        if not found.train_step:
            del record["saved_bytes"]
        records.append(record)
    records = with_times(records, found.by_time)
    records = with_roofline(records, found.roofline)
    return with_totals(records, found)
