"""The parts that the brief and the full output of `bottleneck` are made of."""

from collections import defaultdict
from operator import attrgetter

from dl_depth.features.bottleneck.result import Bottlenecks, LayerCost, TypeCost, ranked_by
from dl_depth.features.bottleneck.rewrites import Rewrite
from dl_depth.features.bottleneck.timing_view import fold_repeats
from dl_depth.features.hardware.view import milliseconds
from dl_depth.features.profile.warnings import step_warnings
from dl_depth.features.speedups.result import Speedup
from dl_depth.features.speedups.view import rejection_blocks, speedup_blocks, withheld_blocks
from dl_depth.output.document import Bar, Block, Cell, Number, Table, Text, exact, share_of, size
from dl_depth.support.errors import listed
from dl_depth.support.units import counted, show_bytes, show_count, show_figure, show_params, show_share

_MOST_NAMED = 3  # stages in the opening sentence
REWRITE_NAMES = {
    "reduction": "1x1 reduction",
    "stacked": "stacked 3x3s",
    "separable": "separable",
    "global_pool": "global pooling",
}


def speedup_section(
    found: Bottlenecks, shown: list[Speedup], *, is_brief: bool = False, hides_long_code: bool = False
) -> list[Block]:
    """Returns these speedups under a heading that says what they were priced on, and names any others."""
    if found.speedups_baseline_ms is None:
        return []
    pass_ms = found.speedups_baseline_ms
    priced = f"a pass of {show_figure(pass_ms)} ms on {found.speedups_priced_on}"
    heading = f"Speedups that keep the outputs, for {priced}" if shown else f"No speedup of note for {priced}"
    if found.speedups and not shown:
        heading = f"Speedups for {priced}"
    blocks: list[Block] = [Text(heading, "heading")]
    for speedup in shown:
        blocks += speedup_blocks(speedup, pass_ms, hides_long_code=hides_long_code)
    if left_out := [speedup for speedup in found.speedups if speedup not in shown]:
        titles = "; ".join(dict.fromkeys(each.title[0].lower() + each.title[1:] for each in left_out))
        blocks.append(Text(f"{len(left_out)} more with --all: {titles}.", "faint"))
    blocks += rejection_blocks(found.rejected_speedups, is_brief=is_brief)
    blocks += withheld_blocks(found.withheld_speedups, is_brief=is_brief)
    if not found.forecast and not found.latency:
        blocks.append(Text("With --hardware, it also tries channels_last, autocast and compiling.", "faint"))
    return blocks


def opening_sentence(found: Bottlenecks) -> str:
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


def warnings_of(found: Bottlenecks) -> list[Block]:
    """Returns what makes the figures less than exact."""
    warnings = list(step_warnings(found.train_step)) if found.train_step else []
    if found.uncounted:
        warnings.insert(0, f"The MACs are a lower bound: no rule counts {listed(found.uncounted)}.")
    return [Text(warning, "warning") for warning in warnings]


def _time_heading(found: Bottlenecks) -> str:
    """Returns the heading of a column of times, which says where they come from."""
    return f"ms on {found.latency.device}" if found.latency else "Forecast ms"


def type_table(found: Bottlenecks, count: int, title: str = "By type of layer") -> list[Block]:
    """Returns the totals of the leading types of layer, and one row for the rest."""
    totals = [total for total in found.by_type if total.ms or total.macs or total.params]
    if not totals:
        return []
    if len(totals) > count + 1:
        rest = totals[count:]
        layers, params, macs = (sum(getattr(total, field) for total in rest) for field in ("layers", "params", "macs"))
        others = TypeCost(f"({counted(len(rest), 'other')})", layers, params, macs, sum(each.ms or 0 for each in rest))
        totals = [*totals[:count], others]
    whole_ms = sum(total.ms or 0 for total in totals)
    rows: list[list[Cell]] = []
    for total in totals:
        time = [milliseconds(total.ms or 0, whole_ms), share_of(total.ms or 0, whole_ms)] if whole_ms else []
        shares = [share_of(total.macs, found.macs), share_of(total.params, found.params)]
        rows.append([total.type, exact(total.layers), *time, *shares])
    time_headings = [_time_heading(found), "Time"] if whole_ms else []
    return [Table(["Type", "Layers", *time_headings, "MACs", "Params"], rows, title=title)]


def leading_layers(found: Bottlenecks, count: int) -> list[Block]:
    """Returns the one ranking of layers that the options ask about: by saved activations, by time, or by MACs."""
    rows: list[list[Cell]] = []
    if found.train_step and found.by_saved:
        memory = found.train_step.memory
        for cost in found.by_saved[:count]:
            saved = cost.saved_bytes or 0
            rows.append([cost.name, cost.type, size(saved), share_of(saved, memory.saved_bytes)])
        title = f"By saved activations (of {show_bytes(memory.saved_bytes)})"
        return [Table(["Layer", "Type", "Saved", "Share"], rows, title=title)]
    if times := fold_repeats(found.by_time or found.by_forecast, found):
        whole_ms = sum(row.ms for row in times)
        for row in times[:count]:
            shares = [share_of(row.ms, whole_ms), share_of(row.macs, found.macs)]
            rows.append([row.name, milliseconds(row.ms, times[0].ms), *shares])
        return [Table(["Layer", _time_heading(found), "Time", "MACs"], rows)]
    for cost in (ranked_by("macs", found.by_role) or found.by_macs or found.by_params)[:count]:
        macs, params = Number(show_count(cost.macs), cost.macs), Number(show_params(cost.params), cost.params)
        rows.append([cost.name, macs, share_of(cost.macs, found.macs), params, share_of(cost.params, found.params)])
    return [Table(["Layer", "MACs", "Share", "Params", "Share"], rows)] if rows else []


def stage_table(found: Bottlenecks, count: int, title: str = "Stages") -> list[Block]:
    """Returns a table of the stages, whose rows add up to the model, or nothing if it has no blocks."""
    if not found.blocks:
        return []
    stages, rest = split_off_leaders(found.by_stage, count)
    if len(rest) > 1:
        stages.append(_others(rest))
    else:
        stages = _by_macs(found.by_stage)
    return [cost_table("Stage", stages, found)._replace(title=title)]


def _by_macs(costs: list[LayerCost]) -> list[LayerCost]:
    return sorted(costs, key=lambda cost: (-cost.macs, -cost.params))


def split_off_leaders(costs: list[LayerCost], top: int) -> tuple[list[LayerCost], list[LayerCost]]:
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


def cost_table(what: str, costs: list[LayerCost], found: Bottlenecks) -> Table:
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


def rewrite_rows(found: Bottlenecks, count: int) -> list[Block]:
    """Returns a table of the first rewrites, with the change of time of each that was timed or forecast."""
    if not found.rewrites[:count]:
        return []
    times, pass_ms = found.forecast_rewrites, found.forecast.ms if found.forecast else 1
    if found.latency:
        times, pass_ms = found.timed_rewrites, found.latency.median_ms
    changes = {(time.name, time.kind): (time.ms_after - time.ms_before) / pass_ms for time in times or ()}
    rows = []
    for rewrite in found.rewrites[:count]:
        name, _, *figures = rewrite_row(rewrite, found)
        if changes:
            change = changes.get((rewrite.name, rewrite.kind))
            figures.append(Number("-" if change is None else f"{change:+.1%}", change))
        rows.append([name, REWRITE_NAMES[rewrite.kind], *figures])
    headings = ["Layer", "Rewrite", "Params", "MACs", *(["Time"] if changes else [])]
    return [Table(headings, rows, title="Rewrites that change what it can learn, and say nothing about accuracy")]


def rewrite_row(rewrite: Rewrite, found: Bottlenecks) -> list[Cell]:
    def change(saved: int, total: int) -> Number:
        return Number(f"{-saved / max(total, 1):+.1%}", -saved)

    layers = rewrite.layers
    if rewrite.kind == "global_pool":
        layers = layers[1:]  # the rewrite's name says what the first is
    design = f"{REWRITE_NAMES[rewrite.kind]}: {', '.join(layers)}"
    return [rewrite.name, design, change(rewrite.params_saved, found.params), change(rewrite.macs_saved, found.macs)]
