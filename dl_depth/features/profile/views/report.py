"""A profile: the headline figures, then cost by stage or by layer."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.receptive_field.fields import ReceptiveField
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.gradients.charts import path_lengths
from dl_depth.features.hardware.view import show_forecast, with_roofline
from dl_depth.features.profile import cost_rows
from dl_depth.features.profile.cost_rows import Stage
from dl_depth.features.profile.report import Opinion, Report
from dl_depth.features.profile.views import charts
from dl_depth.features.profile.views.columns import with_totals
from dl_depth.features.profile.views.estimates import forecast_blocks, parts_of, roofline_blocks
from dl_depth.features.profile.views.fit import fit_blocks
from dl_depth.features.profile.views.headline import facts, show_field
from dl_depth.features.profile.views.summary import summary
from dl_depth.features.profile.views.violations import violation_blocks
from dl_depth.features.profile.warnings import warnings_about
from dl_depth.features.shapes.problem_view import last_layers, problem_blocks
from dl_depth.features.train_step.view import peak_parts, step_blocks
from dl_depth.output import document as doc
from dl_depth.support.records import grouped
from dl_depth.support.units import show_count, show_params

_MARKS = {
    "exceeds_input": ("*", "The window is wider than the input."),
    "global_context": ("+", "It also has global context."),
}
_EXACT_BELOW = 10**12
_ROOM_BESIDE_EXACT, _ROOM_BESIDE_SHARES = 20, 30  # letters of a name, on 80 columns


def document_of(report: Report, detail: doc.Detail) -> doc.Document:
    is_open = detail.layers or detail.depth is not None
    shown = cost_rows.to_depth(report, None if detail.layers else detail.depth) if is_open else summary(report)
    warnings = [doc.Text(note, "warning") for note in warnings_about(report)]
    blocks: list[doc.Block] = [*forecast_blocks(report), facts(report, in_full=is_open), *warnings]
    blocks += [_diagram(report, detail), doc.PageOnly(lambda: doc.Text("Cost by stage", "heading"))]
    blocks.append(_stage_table(report, shown, detail))
    fields = [stage.layers[-1].receptive_field for stage in shown if detail.layers and _field(stage)]
    legend = [" ".join(mark) for flag, mark in _MARKS.items() if any(getattr(field, flag) for field in fields)]
    blocks += [doc.Text(" ".join(legend), "faint")] if legend else []
    blocks += step_blocks(report.train_step) if report.train_step else []
    blocks += roofline_blocks(report, len(report.layers) if detail.layers else None)
    if (verdicts := fit_blocks(report)) and is_open:
        blocks = [*verdicts, *blocks]
    elif verdicts:  # the rest of the profile is one command away, and on a page
        drawn = (block for block in blocks if isinstance(block, doc.Picture | doc.Chart))
        blocks = [*verdicts, *_beside_a_verdict(report), *warnings, *drawn]
    blocks += [_opinion(opinion) for opinion in report.verification or ()]
    blocks[:0] = violation_blocks(report.violations or ()) + problem_blocks(report.shapes.problems)
    blocks += [doc.Text("Within the limits.", "good")] if report.violations == [] else []
    blocks += [path_lengths(report.depth), *charts.for_reports([report])]
    blocks.append(doc.PageOnly(lambda: _layer_table(report)))
    records = (lambda: _stage_records(report, shown)) if detail.depth else (lambda: _records(report))
    return doc.Document(title(report), blocks, lambda: with_totals(records(), report))


def _beside_a_verdict(report: Report) -> list[doc.Block]:
    """The figures that bear on it, and those that were asked for."""
    wanted = ("Parameters", "Latency", *(("Memory", "Next token") if report.decode else ()))
    rows = [row for row in facts(report, in_full=False).rows if row[0] in wanted]
    subject, part = list(parts_of(report).items())[-1]
    if part.forecast:
        rows.append(("Forecast", f"{show_forecast(part.forecast)}, for {subject} on {part.forecast.hardware}"))
    if not report.train_step:
        return [doc.Facts(rows)]
    heading, own, *_ = step_blocks(report.train_step)
    assert isinstance(own, doc.Facts)
    return [heading, doc.Facts([*own.rows, ("At the peak", peak_parts(report.train_step)), *rows])]


def until_failure(report: Report) -> doc.Document:
    """The layers that ran before the first mismatch."""
    ran = list(itertools.takewhile(lambda layer: layer.name != report.mismatches[0].layer, report.layers))
    rows = [[layer.label, layer.type, _shape(layer.output_shape), doc.exact(layer.params)] for layer in ran]
    return doc.Document(
        title(report), last_layers(["Layer", "Type", "Output", "Params"], rows, "before the failure"), list
    )


def title(report: Report) -> str:
    return f"{report.variant} on {', '.join(map(str, report.inputs)) or 'no tensors'}"


def _shape(shape: list[int] | None) -> str:
    return "" if shape is None else show_shape(shape)


def _rows(report: Report, shown: list[Stage], *, each: bool) -> list[tuple[Stage, int]]:
    """With their saved bytes. Last come idle parameters, and saved activations that no layer of eval mode made."""

    def name_of_idle(layer: Layer) -> str:
        kind = "(unused)" if layer.kind == "unused" else "(other)"
        return f"{layer.module} {kind}" if each else kind

    idle = grouped((layer for layer in report.layers if layer.output_shape is None), name_of_idle)
    every, saved = [*shown, *(Stage(name, "", own, None) for name, own in idle.items())], cost_rows.saved_by_layer(report)
    rows = [(stage, stage.times * sum(saved.get(layer.name, 0) for layer in stage.layers)) for stage in every]
    if step := report.train_step:
        elsewhere = {"(training only)": step.memory.saved_in_training_only, "(loss)": step.memory.saved_by_loss}
        rows += [(Stage(name, "", [], None), nbytes) for name, nbytes in elsewhere.items() if nbytes]
    return rows


def _stage_table(report: Report, shown: list[Stage], detail: doc.Detail) -> doc.Table:
    params, macs, step = report.params.total, report.macs.total, report.train_step
    is_summary = not detail.layers and detail.depth is None
    longest = max((len(stage.label) for stage in shown if is_summary), default=0)
    needs_room = step or longest > _ROOM_BESIDE_EXACT or (is_summary and (params >= 10**9 or macs >= 10**11))
    is_exact = max(params, macs) < _EXACT_BELOW and not needs_room
    has_shares, saved = not detail.layers and not step, step.memory.saved_bytes if step else 0
    whole = Stage("Total", "", report.layers, None)
    has_frozen = whole.trainable_params not in (None, params)

    def cells(stage: Stage, nbytes: int) -> Iterator[tuple[str, doc.Cell]]:
        def figure(count: int, show: Callable[[int], str]) -> doc.Cell:
            return "" if not stage.layers else doc.exact(count) if is_exact else doc.Number(show(count), count)

        yield "Layer" if detail.layers else "Stage", stage.label
        yield "Output", _shape(stage.output_shape)
        yield "Params", figure(stage.params, show_params)
        if has_frozen:
            yield "Trainable", figure(stage.trainable_params or 0, show_params)
        elif has_shares and longest <= _ROOM_BESIDE_SHARES:
            yield "Share", doc.share_of(stage.params, params)
        yield "MACs", figure(stage.macs, show_count)
        if has_shares:
            yield "Share", doc.share_of(stage.macs, macs)
        if detail.layers:
            yield "Field", doc.Number(_field(stage), None)
        if step:
            yield "Saved", doc.size(nbytes, nbytes / (saved or 1))

    headings, total = zip(*cells(whole, saved), strict=True)
    rows = [[cell for _, cell in cells(*row)] for row in _rows(report, shown, each=detail.layers)]
    return doc.Table(headings, rows, total)


def _field(stage: Stage) -> str:
    """A folded row stands for layers with different fields."""
    return _marked_field(stage.layers[-1].receptive_field) if stage.times == 1 and stage.output_shape else ""


def _marked_field(field: ReceptiveField | None) -> str:
    marks = "".join(mark for flag, (mark, _) in _MARKS.items() if getattr(field, flag, False))
    return show_field(field) + marks if field and field.size else ""


def _layer_table(report: Report) -> doc.Table:
    failing = {problem.layer for problem in report.shapes.problems}
    rows: list[list[doc.Cell]] = []
    for order, layer in enumerate(report.layers, 1):
        field = layer.receptive_field
        rows.append([
            doc.Number(str(order), order), layer.label, layer.type, _shape(layer.output_shape),
            doc.exact(layer.params), doc.exact(layer.macs), doc.size(layer.output_bytes),
            doc.Number("" if layer.depth is None else str(layer.depth), layer.depth),
            doc.Number(_marked_field(field), max(field.size) if field and field.size else None),
        ])  # fmt: skip
    tones: list[doc.Tone] = ["bad" if layer.name in failing else "plain" for layer in report.layers]
    headings = ["#", "Layer", "Type", "Output", "Params", "MACs", "Activation", "Depth", "Field"]
    return doc.Table(headings, rows, title="Layers", tones=tones)


def _diagram(report: Report, detail: doc.Detail) -> doc.Picture:
    def draw() -> str:
        from dl_depth.features.profile.diagram import svg

        return svg.draw(report, detail.depth)

    caption = (
        "Shortcuts are orange. A dashed frame is a block that repeats, drawn as its first. Point at a box for its cost."
    )
    return doc.Picture(
        "Block diagram", draw, f"{caption} Shape problems are red." if report.shapes.problems else caption
    )


def _opinion(opinion: Opinion) -> doc.Block:
    what = f"{opinion.tool} on {'MACs' if opinion.metric == 'macs' else 'parameters'}"
    if opinion.theirs is None:
        return doc.Text(f"{what}: it failed ({opinion.error}).", "warning")
    steps = [(difference.reason, difference.amount) for difference in opinion.differences]
    steps += [("UNEXPLAINED", opinion.unexplained)] if opinion.unexplained else []
    rows = [
        ("dldepth", doc.exact(opinion.ours)),
        *((reason, doc.Number(f"{amount:+,}", amount)) for reason, amount in steps),
    ]
    return doc.Table([what, ""], rows, [opinion.tool, doc.exact(opinion.theirs)])


def _records(report: Report) -> list[dict[str, Any]]:
    records, saved = list(map(_record, report.layers)), cost_rows.saved_by_layer(report)
    for record in records if report.train_step else ():
        record["saved_bytes"] = saved.get(record["name"], 0)
    return with_roofline(records, report.roofline)


def _record(layer: Layer) -> dict[str, Any]:
    field = layer.receptive_field or ReceptiveField()
    return {
        **{key: getattr(layer, key) for key in ("name", "module", "type", "kind")},
        "output_shape": _shape(layer.output_shape),
        **{key: getattr(layer, key) for key in ("params", "macs", "depth", "weight_bytes", "output_bytes")},
        "receptive_field": _shape(field.size),
        "stride": "x".join(map(str, field.stride or ())),
        "source": layer.source,
        "flops": 2 * layer.macs,
        "trainable_params": layer.trainable_params,
    }


def _stage_records(report: Report, shown: list[Stage]) -> list[dict[str, Any]]:
    return [
        {"stage": stage.label, "output_shape": _shape(stage.output_shape), "params": stage.params, "macs": stage.macs}
        | ({"saved_bytes": nbytes} if report.train_step else {})
        | {"flops": 2 * stage.macs, "trainable_params": stage.trainable_params}
        for stage, nbytes in _rows(report, shown, each=False)
    ]


def diagram_of(report: Report, format: str, detail: doc.Detail) -> str:
    """Returns the block diagram as the source text of Mermaid or DOT."""
    from dl_depth.features.profile.diagram import text

    return text.to_dot(report, detail.depth) if format == "dot" else text.to_mermaid(report, detail.depth)
