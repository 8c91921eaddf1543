"""Gradient norms by layer, and the gradient-weighted depth."""

import math

from dl_depth.features.gradients.charts import gradient_norms, path_lengths
from dl_depth.features.gradients.result import GradientDepth, Gradients, LayerGradient, Setup
from dl_depth.output import document as doc
from dl_depth.support.errors import listed
from dl_depth.support.units import counted, show_depth, show_power

_ROWS = 12
_WEIGHTS = {"own": "the model's own initialisation", "he": "He initialisation"}


def document_of(found: Gradients, detail: doc.Detail) -> doc.Document:
    """Returns the output of `dldepth gradients`."""
    blocks: list[doc.Block] = [
        _facts(found),
        doc.Text(_describe_setup(found.setup), "faint"),
        *_warnings(found),
        gradient_norms({found.model: found}),
        path_lengths(found.depth, found.gradient_depth),
    ]
    ordered = sorted(found.layers, key=lambda layer: layer.depth)
    shown = ordered if detail.layers else _evenly_spaced(ordered)
    if shown:
        blocks.append(_norm_table(shown, ordered))
    if len(shown) < len(ordered):
        blocks.append(doc.PageOnly(lambda: _norm_table(ordered, ordered)))
    model_columns = {"model_gradient_depth": found.gradient_depth.value, "model_verdict": found.verdict}
    title = f"{found.model} on {', '.join(map(str, found.inputs))}"
    return doc.Document(title, blocks, lambda: [layer._asdict() | model_columns for layer in found.layers])


def _facts(found: Gradients) -> doc.Facts:
    """Returns the headline: the verdict, the depths and their histograms."""
    ratio = found.log10_first_to_last
    verdict = f"{found.verdict}: {found.reason}" if found.reason else found.verdict
    facts: list[tuple[str, str | doc.Text | doc.Histogram]] = [
        ("Verdict", doc.Text(verdict, "good" if found.verdict == "healthy" else "bad")),
        ("First / last", "none" if ratio is None else f"{show_power(ratio)} (the first layer's norm over the last's)"),
        ("Depth", f"nominal {show_depth(found.depth.nominal)}, effective {show_depth(found.depth.effective)}"),
        ("Gradient depth", _describe_depth(found.gradient_depth)),
    ]
    span = {str(found.depth.shortest): 0.0, str(found.depth.nominal): 0.0}
    if found.depth.histogram:
        facts.append(("Paths by length", doc.Histogram(span | found.depth.histogram)))
    if found.gradient_depth.histogram:
        facts.append(("Gradient by length", doc.Histogram(span | found.gradient_depth.histogram)))
    return doc.Facts(facts)


def _warnings(found: Gradients) -> list[doc.Text]:
    warnings = []
    if found.zero_initialised:
        names = listed((name or "(model)" for name in found.zero_initialised), most=4)
        remedy = "To measure past them, use --init he, or --weights with trained ones."
        warnings.append(doc.Text(f"Weights of zero block the gradient in {names}. {remedy}", "warning"))
    if found.layers_skipped:
        skipped = f"This pass skipped {counted(found.layers_skipped, 'weight layer')}"
        warnings.append(doc.Text(f"{skipped}, and the depths are of the rest. --eval runs all.", "warning"))
    return warnings


def _evenly_spaced(layers: list[LayerGradient]) -> list[LayerGradient]:
    """Returns as many layers as the table has rows, from the first to the last."""
    step = max((len(layers) - 1) / (_ROWS - 1), 1)
    return [layers[round(row * step)] for row in range(min(_ROWS, len(layers)))]


def _describe_depth(depth: GradientDepth) -> str | doc.Text:
    if depth.value is None:
        why = "none: no gradient reaches the input" if depth.exact else "unknown: too few sampled paths carry any"
        return doc.Text(why, "warning")
    if depth.exact:
        return f"{show_depth(depth.value)}, exact over {counted(depth.paths_measured, 'path')}"
    estimate = f"{depth.value:.2f} +/- {depth.standard_error:.2f} (standard error)"
    return f"{estimate}, from {depth.paths_measured:,} sampled paths"


def _describe_setup(setup: Setup) -> str:
    weights = _WEIGHTS.get(setup.weights, f"the weights in {setup.weights}")
    inputs = f"images from {setup.data}" if setup.data else "random inputs"
    loss = "a fixed random projection of the output"
    if setup.loss == "cross-entropy":
        loss = f"cross-entropy on {'their' if setup.data else 'random'} labels"
    description = (
        f"Measured with {weights}, in {setup.mode} mode, on {inputs}, with {loss} "
        f"(seed {setup.seed}, {setup.dtype}, {setup.device})."
    )
    if setup.averaged_beside:
        description += f" For its averaged weights, give the file as {setup.weights}#{setup.averaged_beside[0]}"
    return description


def _norm_table(shown: list[LayerGradient], every: list[LayerGradient]) -> doc.Table:
    """Returns a table of the `shown` layers, with bars on a scale that spans `every` layer."""
    logs = [layer.log10_norm for layer in every if layer.log10_norm is not None] or [0.0]
    low = math.ceil(min(logs)) - 1
    high = math.floor(max(logs)) + 1
    rows: list[list[doc.Cell]] = []
    for layer in shown:
        log = layer.log10_norm
        bar = doc.Bar(0 if log is None else (log - low) / (high - low), width=24)
        rows.append([doc.exact(layer.depth), layer.name, doc.Number(show_power(log), log), bar])
    title = f"{len(shown)} of {len(every):,} weight layers" if len(shown) < len(every) else "Weight layers"
    return doc.Table(["Depth", "Layer", "Norm", f"Log scale, 1e{low} to 1e{high}"], rows, title=title)
