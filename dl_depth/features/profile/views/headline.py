"""A profile's headline figures, and the notes that qualify them."""

from typing import Any

from dl_depth.engine.figures.depth.paths import Depth
from dl_depth.engine.figures.layers import WEIGHT_KINDS
from dl_depth.engine.figures.receptive_field.fields import ReceptiveField
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.hardware.measured import conditions
from dl_depth.features.profile.report import Report
from dl_depth.features.shapes.problem_view import verdict
from dl_depth.output.document import Facts, Histogram, Text
from dl_depth.support.units import (
    counted,
    show_bytes,
    show_count,
    show_depth,
    show_figure,
    show_macs,
    show_params,
    show_share,
)

Fact = tuple[str, str | Text | Histogram]
_SLIGHT_SHARE = 0.01  # of the other memory; the statistics of batch norms seldom reach it
_LAYER_WORDS = {"convolution": "convolutional", "lookup": "look-up"}
_MAC_WORDS = {"convolution": "convolutions", "matmul": "other products", "filter": "fixed filters"}


def show_field(field: ReceptiveField) -> str:
    return show_shape(_once(field.size)) if field.size else "global" if field.global_context else "-"


def _once(sizes: list[Any]) -> list[Any]:
    return sizes[:1] if len(set(sizes)) == 1 else sizes


def facts(report: Report, *, in_full: bool) -> Facts:
    rows = _cost_facts(report, in_full) + _depth_facts(report.depth, in_full)
    field = report.receptive_field
    # In a sequence of tokens that are all mixed, the width of a short convolution says nothing.
    is_of_tokens = report.macs.per_token and field.global_context and len(field.size or ()) == 1
    if field.size and field.stride and not is_of_tokens:
        remarks = ", wider than the input" if field.exceeds_input else ""
        remarks += ", with global context" if field.global_context else ""
        rows.append(("Receptive field", f"{show_shape(field.size)}, stride {show_shape(_once(field.stride))}{remarks}"))
    rows.append(("Memory", _memory(report)))
    if step := report.decode:
        cost = f"{'' if step.complete else 'at least '}{show_macs(step.macs)}"
        rows.append(("Next token", cost))
    rows.append(("Shapes", verdict(report.shapes.merges, report.shapes.problems)))
    if latency := report.latency:
        rows.append(("Latency", f"{show_figure(latency.median_ms)} ms ({conditions(latency)})"))
    if report.gradients:
        rows.append(("Gradient depth", show_depth(report.gradients.gradient_depth.value)))
    return Facts(rows)


def _memory(report: Report) -> str:
    """Returns the sizes of the weights, of the buffers unless they are slight, and of the activations."""
    memory = report.memory
    parts = [f"{show_bytes(memory.weight_bytes) if memory.weights_known else 'an unknown size'} of weights"]
    buffers = memory.buffer_bytes + memory.attribute_bytes
    if buffers > _SLIGHT_SHARE * (memory.weight_bytes + memory.peak_activation_bytes):
        parts.append(f"{show_bytes(buffers)} of buffers")
    parts.append(f"{show_bytes(memory.peak_activation_bytes)} of activations")
    if memory.cache_bytes:
        remark = f" ({show_bytes(memory.cache_bytes)} is cache)"
    elif report.decode:  # a config may turn the cache off, and decoding turns it on
        remark = f", {show_bytes(report.decode.cache_bytes)} of cache"
    else:
        remark = " at inference"
    return ", ".join(parts) + remark


def _cost_facts(report: Report, in_full: bool) -> list[Fact]:
    params, macs = report.params, report.macs
    parts = ((params.total - params.trainable, "frozen"), (params.unused, "unused"))
    total = f"{show_params(params.total)} ({params.total:,})" if params.total >= 1000 else str(params.total)
    if params.active not in (None, params.total):
        total += f", {show_params(params.active or 0)} active"
    cost = show_macs(macs.total) + (f", {show_count(macs.per_token)} MACs per token" if macs.per_token else "")
    if (others := report.elementwise) and others.total:
        cost += f"; {show_count(others.total)} element-wise ops"
    rows: list[Fact] = [
        ("Parameters", ", ".join([total, *(f"{show_params(count)} {word}" for count, word in parts if count)])),
        ("Compute", cost if macs.complete else Text(f"at least {cost}", "warning")),
    ]
    if params.live is not None and macs.live is not None:
        live = show_params(params.live), show_macs(macs.live)
        if live != (show_params(params.total), show_macs(macs.total)):
            rows.append(("Live", " parameters and ".join(live)))
    if macs.unmasked is not None and 100 * macs.unmasked < 99 * macs.total:
        rows.append(("Unmasked", f"{show_macs(macs.unmasked)}, without masked attention"))
    if in_full or macs.by_kind.keys() - {"convolution", "linear"}:
        rows.append(("MACs by kind", _shares(macs.by_kind, in_full) or "none"))
    if in_full and others:
        rows.append(("Element-wise", _shares(others.by_kind, in_full) or "none"))
    every = ((kind, report.layer_counts.get(kind, 0)) for kind in WEIGHT_KINDS)
    counts = ((kind, count) for kind, count in every if count or kind in ("convolution", "linear"))
    return [*rows, ("Weight layers", ", ".join(f"{count} {_LAYER_WORDS.get(kind, kind)}" for kind, count in counts))]


def _shares(by_kind: dict[str, int], in_full: bool) -> str:
    total = sum(by_kind.values())
    shown = ((kind, count) for kind, count in by_kind.items() if in_full or count > total / 2000)
    return ", ".join(f"{show_share(count, total)} {_MAC_WORDS.get(kind, kind)}" for kind, count in shown)


def _depth_facts(depth: Depth, in_full: bool) -> list[Fact]:
    if not (paths := depth.paths) or not depth.histogram:
        return [("Depth", Text("none: no path leads from an input through a weight layer to an output", "warning"))]
    count = counted(int(paths), "path") if len(paths) < 13 else f"{paths[0]}.{paths[1]}e{len(paths) - 1} paths"
    rows: list[Fact] = [("Depth", f"nominal {depth.nominal}, effective {show_depth(depth.effective)}, over {count}")]
    if in_full:
        others = {name: getattr(depth, name) for name in ("shortest", "midpoint", "core")}
        others["strict"] = depth.effective_strict
        rows.append(("Other depths", ", ".join(f"{name} {show_depth(value)}" for name, value in others.items())))
    return [*rows, ("Path lengths", Histogram({str(depth.shortest): 0.0, str(depth.nominal): 0.0} | depth.histogram))]
