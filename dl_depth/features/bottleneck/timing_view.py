"""Measured time: the slowest layers and blocks, and what each rewrite does to it."""

from collections.abc import Mapping
from typing import Any

from dl_depth.features.bottleneck.result import TOLERANCE, Bottlenecks, LayerTime, RewriteTime, added_up
from dl_depth.features.hardware.measured import conditions
from dl_depth.features.hardware.view import milliseconds
from dl_depth.output.document import Block, Cell, Number, Table, Text, Tone, share_of
from dl_depth.support.units import counted

_HEADINGS = ["ms", "Time", "MACs", "G-MAC/s"]


def time_blocks(found: Bottlenecks) -> list[Block]:
    latency, layers = found.latency, _folded(found.by_time, found)
    if latency is None:
        return []
    whole, macs = latency.median_ms, sum(layer.macs for layer in layers)
    largest = layers[0].ms if layers else whole

    def figures(ms: float, own_macs: int | None) -> list[Cell]:
        time: list[Cell] = [milliseconds(ms, largest), share_of(ms, whole)]
        if own_macs is None:
            return [*time, "", ""]
        rate = own_macs / ms / 1e6 if ms else 0
        return [*time, share_of(own_macs, macs), Number(f"{rate:,.1f}" if rate else "-", rate)]

    rows: list[list[Cell]] = [[row.name, _type_of(row), *figures(row.ms, row.macs)] for row in layers[: found.top]]
    if rest := layers[found.top :]:
        others = figures(sum(row.ms for row in rest), sum(row.macs for row in rest))
        rows.append([f"({counted(len(rest), 'other')})", "", *others])
    overhead = found.overhead_ms or 0
    rows.append(["(overhead)", "", *figures(overhead, None)])
    total = ["Pass", "", *figures(whole, macs)]
    blocks: list[Block] = [Table(["Layer", "Type", *_HEADINGS], rows, total, f"By time ({conditions(latency)})")]
    if abs(overhead) > TOLERANCE * whole:
        cause = "The rest is Python, the launching of kernels, or other load on the machine."
        cause = cause if overhead > 0 else "Timing slows layers this small, or the machine is busy."
        text = f"The layers add up to {1 - overhead / whole:.0%} of the pass. {cause} Try a larger batch."
        blocks.append(Text(text, "warning"))
    if slowest := _folded(found.blocks_by_time, found)[: found.top]:
        rows = [[row.name, *figures(row.ms, row.macs)] for row in slowest]
        blocks.append(Table(["Block", *_HEADINGS], rows, title="Blocks by time"))
    return blocks


def _folded(rows: list[LayerTime] | None, found: Bottlenecks) -> list[LayerTime]:
    joined = (added_up(own, own[0].module, name, own[0].type) for name, own in found.by_repeats(rows or []).items())
    return sorted(joined, key=lambda row: -row.ms)


def _type_of(row: LayerTime) -> str:
    """A function's name says it already."""
    return "" if f":{row.type}" in row.name else row.type


def rewrite_time_blocks(found: Bottlenecks, names: Mapping[str, str]) -> list[Block]:
    blocks: list[Block] = []
    if found.timed_rewrites and found.latency:
        blocks.append(_rewrite_table("timed alone", found.timed_rewrites, found.latency.median_ms, found.macs, names))
    if found.forecast_rewrites and found.forecast:
        blocks.append(_rewrite_table("as forecast", found.forecast_rewrites, found.forecast.ms, found.macs, names))
    return blocks


def _rewrite_table(how: str, rewrites: list[RewriteTime], ms: float, macs: int, names: Mapping[str, str]) -> Table:
    largest = min(rewrite.ms_before for rewrite in rewrites)
    rows: list[list[Cell]] = []
    for rewrite in rewrites:
        changes = ((rewrite.ms_after - rewrite.ms_before) / ms, -rewrite.macs_saved / max(macs, 1))
        times = (milliseconds(each, 10 * largest) for each in (rewrite.ms_before, rewrite.ms_after))
        rows.append([rewrite.name, names[rewrite.kind], *times, *(Number(f"{it:+.1%}", it) for it in changes)])
    title = f"Rewrites {how}, in ms, and as a change to the whole pass"
    tones: list[Tone] = ["warning" if each.ms_after > each.ms_before else "plain" for each in rewrites]
    return Table(["Layer", "Rewrite", "Before", "After", "Time", "MACs"], rows, title=title, tones=tones)


def with_times(records: list[dict[str, Any]], layers: list[LayerTime] | None) -> list[dict[str, Any]]:
    """Adds a column to a CSV's rows of layers, and a row for each timed layer that it lacks."""
    if layers is None:
        return records
    times, known = {layer.name: layer.ms for layer in layers}, {record["name"] for record in records}
    blank = dict.fromkeys(records[0] if records else ())
    unlisted = (layer for layer in layers if layer.name not in known)
    added = [blank | {key: getattr(layer, key) for key in ("module", "name", "type", "macs")} for layer in unlisted]
    return [record | {"ms": times.get(record["name"])} for record in (*records, *added)]
