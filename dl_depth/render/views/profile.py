"""A profile: the headline figures, then cost by stage or by layer."""

from collections import Counter
from typing import Any

from dl_depth.analysis.layers import Layer
from dl_depth.analysis.receptive_field import ReceptiveField
from dl_depth.errors import listed
from dl_depth.render import stages
from dl_depth.render.document import (
    Block,
    Cell,
    Detail,
    Document,
    Facts,
    Histogram,
    Number,
    PageOnly,
    Table,
    Text,
    Tone,
    exact,
)
from dl_depth.render.problems import problem_blocks, verdict
from dl_depth.render.stages import Stage
from dl_depth.report import Opinion, Report
from dl_depth.shapes import show_shape
from dl_depth.units import counted, g_macs, show_bytes, show_count, show_depth, show_share

_EXACT_BELOW = 10**12
_LAYER_WORDS = {"convolution": "convolutional", "lookup": "look-up"}
_MAC_WORDS = {"convolution": "convolutions", "matmul": "other products", "filter": "fixed filters"}


def document(report: Report, detail: Detail) -> Document:
    is_open = detail.layers or detail.depth is not None
    shown = stages.to_depth(report, None if detail.layers else detail.depth) if is_open else stages.summary(report)
    blocks: list[Block] = [Facts(_facts(report, is_open)), *notes(report)]
    for problem in report.shapes.problems:
        blocks += problem_blocks(problem)
    blocks += [*_pictures(report, detail), _stage_table(report, shown, detail)]
    blocks += [Text("* The window is wider than the input. + It also has global context.", "faint")] * detail.layers
    blocks += [_opinion(opinion) for opinion in report.verification or ()]
    blocks.append(PageOnly(lambda: _layer_table(report)))
    by_stage = detail.depth is not None and not detail.layers
    return Document(
        title(report), blocks, lambda: _stage_records(report, shown) if by_stage else list(map(_record, report.layers))
    )


def until_failure(report: Report) -> Document:
    """The layers that ran before the first mismatch."""
    names = [layer.name for layer in report.layers]
    failed = report.mismatches[0].layer
    ran = report.layers[: names.index(failed) if failed in names else len(names)]
    rows: list[list[Cell]] = [
        [layer.name.removeprefix(":"), layer.type, _shape(layer.output_shape), exact(layer.params)]
        for layer in ran[-12:]
    ]
    heading = (
        f"The last {len(rows)} of the {len(ran)} layers before the failure"
        if len(ran) > len(rows)
        else "Layers before the failure"
    )
    return Document(
        title(report), [Table(["Layer", "Type", "Output", "Params"], rows, title=heading)] if rows else [], list
    )


def title(report: Report) -> str:
    arguments = f" ({', '.join(f'{name}={value}' for name, value in report.args.items())})" if report.args else ""
    return f"{report.model}{arguments} on {', '.join(map(str, report.inputs)) or 'no tensors'}"


def show_field(field: ReceptiveField) -> str:
    return show_shape(_once(field.size)) if field.size else "global" if field.global_context else "-"


def _once(sizes: list[Any]) -> list[Any]:
    return sizes[:1] if len(set(sizes)) == 1 else sizes


def _shape(shape: list[int] | None) -> str:
    return "" if shape is None else show_shape(shape)


def _facts(report: Report, is_open: bool) -> list[tuple[str, str | Text | Histogram]]:
    params, macs, depth, field = report.params, report.macs, report.depth, report.receptive_field
    frozen = params.total - params.trainable
    extras = [f"{show_count(count)} {word}" for count, word in ((frozen, "frozen"), (params.unused, "unused")) if count]
    sizes = f"{show_count(params.total)} ({params.total:,})" if params.total >= 1000 else str(params.total)
    cost = f"{g_macs(macs.total)} G-MACs ({g_macs(2 * macs.total)} GFLOPs)"
    layers = [
        f"{count} {_LAYER_WORDS.get(kind, kind)}"
        for kind, count in report.layer_counts.items()
        if count or kind in ("convolution", "linear")
    ]
    facts: list[tuple[str, str | Text | Histogram]] = [
        ("Parameters", ", ".join([sizes, *extras])),
        ("Compute", cost if macs.complete else Text(f"at least {cost}", "warning")),
    ]
    if is_open or macs.by_kind.keys() - {"convolution", "linear"}:
        kinds = (
            f"{show_share(count, macs.total)} {_MAC_WORDS.get(kind, kind)}" for kind, count in macs.by_kind.items()
        )
        facts.append(("MACs by kind", ", ".join(kinds) or "none"))
    facts.append(("Weight layers", ", ".join(layers)))
    if depth.paths and depth.histogram:
        count = (
            counted(int(depth.paths), "path")
            if len(depth.paths) < 13
            else f"{depth.paths[0]}.{depth.paths[1]}e{len(depth.paths) - 1} paths"
        )
        facts.append(("Depth", f"nominal {depth.nominal}, effective {show_depth(depth.effective)}, over {count}"))
        others = {
            "shortest": depth.shortest,
            "midpoint": depth.midpoint,
            "core": depth.core,
            "strict": depth.effective_strict,
        }
        facts += [
            ("Other depths", ", ".join(f"{name} {show_depth(value)}" for name, value in others.items()))
        ] * is_open
        facts.append(("Path lengths", Histogram({str(depth.shortest): 0.0, str(depth.nominal): 0.0} | depth.histogram)))
    else:
        facts.append(
            ("Depth", Text("none: no path leads from an input through a weight layer to an output", "warning"))
        )
    if field.size and field.stride:
        remarks = ", wider than the input" * field.exceeds_input + ", with global context" * field.global_context
        facts.append(
            ("Receptive field", f"{show_shape(field.size)}, stride {show_shape(_once(field.stride))}{remarks}")
        )
    memory = report.memory
    facts.append(
        (
            "Memory",
            f"{show_bytes(memory.weight_bytes)} of weights, {show_bytes(memory.peak_activation_bytes)} of activations at the peak",
        )
    )
    facts.append(("Shapes", verdict(report.shapes.merges, report.shapes.problems)))
    if latency := report.latency:
        low, high = latency.quartiles_ms
        facts.append(
            (
                "Latency",
                f"{latency.median_ms:.3g} ms on {latency.device} (median of {latency.runs}; quartiles {low:.3g} to {high:.3g})",
            )
        )
    return facts


def notes(report: Report) -> list[Text]:
    found = []
    if not report.macs.complete:
        found.append(
            f"The MACs are a lower bound: no rule counts {listed(report.macs.uncounted)}. dl_depth.register_rule adds one."
        )
    if report.macs.data_dependent:
        places = listed(report.macs.data_dependent, most=2)
        found.append(
            f"The cost may depend on the data: the pass reads values at {places}. These figures are for a seeded run."
        )
    if report.params.unused:
        owners = dict.fromkeys(_unused_owner(report, name) for name in report.params.unused_names)
        found.append(f"Unused in eval mode: {listed(owners, most=4)}.")
    if report.params.unregistered:
        found.append(
            f"The count includes {report.params.unregistered:,} parameters that model.parameters() lacks, so no optimizer would see them. Are some modules in a plain list?"
        )
    return [Text(note, "warning") for note in found]


def _unused_owner(report: Report, name: str) -> str:
    """The largest module around this parameter that never runs."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        path = ".".join(parts[:count])
        module = report.modules.get(path)
        if module is None or (module.output_shape is None and not module.type.endswith(("List", "Dict"))):
            return path if module or count < len(parts) - 1 else name.removesuffix(".weight").removesuffix(".bias")
    return name


def _stage_table(report: Report, shown: list[Stage], detail: Detail) -> Table:
    params, macs = report.params.total, report.macs.total
    is_exact = max(params, macs) < _EXACT_BELOW

    def number(count: int) -> Number:
        return exact(count) if is_exact else Number(show_count(count), count)

    def row(label: str, shape: str, own_params: int, own_macs: int, field: str) -> list[Cell]:
        if detail.layers:
            return [label, shape, number(own_params), number(own_macs), Number(field, None)]
        shares = (Number(show_share(part, whole), part) for part, whole in ((own_params, params), (own_macs, macs)))
        return [label, shape, number(own_params), next(shares), number(own_macs), next(shares)]

    rows = [row(stage.label, _shape(stage.output_shape), stage.params, stage.macs, _field(stage)) for stage in shown]
    rows += [row(label, "", count, 0, "") for label, count in _idle(report, each=detail.layers).items()]
    headings = (
        ["Layer", "Output", "Params", "MACs", "Field"]
        if detail.layers
        else ["Stage", "Output", "Params", "Share", "MACs", "Share"]
    )
    return Table(headings, rows, row("Total", "", params, macs, ""))


def _field(stage: Stage) -> str:
    """A folded row stands for layers with different fields."""
    return _marked_field(stage.layers[-1].receptive_field) if stage.times == 1 else ""


def _marked_field(field: ReceptiveField | None) -> str:
    return show_field(field) + "*" * field.exceeds_input + "+" * field.global_context if field and field.size else ""


def _idle(report: Report, *, each: bool) -> Counter[str]:
    """Parameters that no layer reads."""
    counts: Counter[str] = Counter()
    for layer in report.layers:
        if layer.output_shape is None:
            counts[f"{layer.module} " * each + ("(unused)" if layer.kind == "unused" else "(other)")] += layer.params
    return counts


def _layer_table(report: Report) -> Table:
    failing = {problem.layer for problem in report.shapes.problems}
    rows: list[list[Cell]] = []
    for order, layer in enumerate(report.layers, 1):
        field = layer.receptive_field
        rows.append([
            Number(str(order), order), layer.name.removeprefix(":"), layer.type, _shape(layer.output_shape),
            exact(layer.params), exact(layer.macs), Number(show_bytes(layer.output_bytes), layer.output_bytes),
            Number("" if layer.depth is None else str(layer.depth), layer.depth),
            Number(_marked_field(field), max(field.size) if field and field.size else None),
        ])  # fmt: skip
    tones: list[Tone] = ["bad" if layer.name in failing else "plain" for layer in report.layers]
    return Table(
        ["#", "Layer", "Type", "Output", "Params", "MACs", "Activation", "Depth", "Field"],
        rows,
        title="Layers",
        tones=tones,
    )


def _pictures(report: Report, detail: Detail) -> list[Block]:
    return []


def _opinion(opinion: Opinion) -> Block:
    what = f"{opinion.tool} on {'MACs' if opinion.metric == 'macs' else 'parameters'}"
    if opinion.theirs is None:
        return Text(f"{what}: it failed ({opinion.error}).", "warning")
    steps = [(difference.reason, difference.amount) for difference in opinion.differences]
    steps += [("UNEXPLAINED", opinion.unexplained)] * bool(opinion.unexplained)
    rows: list[list[Cell]] = [
        ["dldepth", exact(opinion.ours)],
        *([reason, Number(f"{amount:+,}", amount)] for reason, amount in steps),
    ]
    return Table([what, ""], rows, [opinion.tool, exact(opinion.theirs)])


def _record(layer: Layer) -> dict[str, Any]:
    field = layer.receptive_field or ReceptiveField()
    return {
        **{key: getattr(layer, key) for key in ("name", "module", "type", "kind")},
        "output_shape": _shape(layer.output_shape),
        **{key: getattr(layer, key) for key in ("params", "macs", "depth", "weight_bytes", "output_bytes")},
        "receptive_field": _shape(field.size),
        "stride": "x".join(map(str, field.stride or ())),
        "source": layer.source,
    }


def _stage_records(report: Report, shown: list[Stage]) -> list[dict[str, Any]]:
    rows = [(stage.label, _shape(stage.output_shape), stage.params, stage.macs) for stage in shown]
    rows += [(label, "", count, 0) for label, count in _idle(report, each=False).items()]
    return [dict(zip(("stage", "output_shape", "params", "macs"), row, strict=True)) for row in rows]
