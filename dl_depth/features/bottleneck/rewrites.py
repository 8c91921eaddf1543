"""Prices the usual replacements for a costly layer. They change the model, and nothing is claimed about accuracy."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from dl_depth.engine.figures.blocks import spanning
from dl_depth.engine.figures.layers import Layer, Ties
from dl_depth.engine.graph.settings import window_count
from dl_depth.features.bottleneck.convolutions import Conv, reduced, separable, stacked
from dl_depth.support.records import Record, grouped

REDUCTION = 4  # as in ResNet's bottleneck
LEAST_SAVING = 0.01  # of the model's parameters or MACs
_NARROWEST_REDUCED = 16
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1}
_Size = tuple[int, int]  # weights and biases
_Design = tuple[
    str, list[str], _Size, _Size, int
]  # the kind, the new layers, its size before and after, and MACs saved


class Rewrite(Record, frozen=True):
    """Of a layer and its repeats, which are alike in all but the numbers in their names. `module` is the first's."""

    module: str
    kind: str  # reduction, stacked, separable or global_pool
    layers: list[str]
    params_saved: int
    macs_saved: int
    name: str  # of them all
    repeats: list[str]  # the name of each, with the first
    weights: int  # of one replacement


def ranked_rewrites(layers: Sequence[list[Layer]], ties: Ties) -> list[tuple[Rewrite, list[Layer]]]:
    """Those that save enough, each with the calls that it replaces. Each of `layers` is all the calls of one."""
    by_name = {call.name: call for calls in layers for call in calls}
    params, macs = (max(sum(getattr(it, name) for it in by_name.values()), 1) for name in ("params", "macs"))

    def saving(rewrite: Rewrite) -> float:
        return max(rewrite.params_saved / params, rewrite.macs_saved / macs)

    def likeness(calls: list[Layer]) -> object:
        shapes = [call.input_shape for call in calls]
        return re.sub("[0-9]+", "0", calls[0].label), repr((calls[0].settings, shapes))

    learned = (own for own in layers if (own[0].params or own[0].name in ties) and own[0].settings)
    alike = grouped(learned, likeness).values()
    found = [(it, [call for own in same for call in own]) for same in alike for it in rewrites_for(same, by_name, ties)]
    return sorted((it for it in found if saving(it[0]) >= LEAST_SAVING), key=lambda it: -saving(it[0]))


def rewrites_for(repeats: Sequence[list[Layer]], by_name: Mapping[str, Layer], ties: Ties) -> Iterator[Rewrite]:
    """Each of `repeats` is all the calls of one layer. Ties among them are kept, as is what another layer reads."""
    calls, count, names = repeats[0], len(repeats), [own[0].label for own in repeats]
    if any(call.input_shape is None for call in calls):
        return
    name = f"{spanning(names)} x{count}" if count > 1 else names[0]
    replaced = {call.name for own in repeats for call in own}
    kept = dict(tie for reader, tie in ties.items() if tie[0] in replaced and reader not in replaced)
    distinct = len({ties.get(own[0].name, [own[0].name])[0] for own in repeats})
    with_biases = max(distinct, sum(own[0].params > 0 for own in repeats))
    designs = _convolution_designs(calls) if calls[0].kind == "convolution" else _pooling_designs(calls, by_name)
    for kind, layers, before, (weights, biases), macs in designs:
        freed = sum(min(own[0].params, sum(before)) for own in repeats) - sum(kept.values())
        params = freed - distinct * weights - with_biases * biases
        yield Rewrite(calls[0].module, kind, layers, params, count * macs, name, names, weights)


def designs_for(layer: Layer) -> dict[str, list[Conv]]:
    """A dense convolution as it is, under "direct", and as each kind of rewrite would have it."""
    settings = layer.settings
    if not settings or settings["transposed"] or settings["groups"] > 1 or max(settings["kernel_size"]) == 1:
        return {}
    kernel, geometry = tuple(settings["kernel_size"]), {name: settings[name] for name in _GEOMETRY}
    conv = Conv(settings["in_channels"], settings["out_channels"], kernel, 1, geometry)
    designs = {"direct": [conv]}
    if conv.in_channels >= _NARROWEST_REDUCED:
        designs["reduction"] = reduced(conv, conv.in_channels // REDUCTION)
    is_plain = set(settings["stride"]) == set(settings["dilation"]) == {1}
    if len(set(kernel)) == 1 and kernel[0] > 3 and kernel[0] % 2 and is_plain:
        designs["stacked"] = stacked(conv)
    return designs | {"separable": separable(conv)}


def _convolution_designs(calls: Sequence[Layer]) -> Iterator[_Design]:
    def size(convs: list[Conv]) -> _Size:
        return sum(it.weights for it in convs), calls[0].settings["bias"] * sum(it.out_channels for it in convs)

    designs = designs_for(calls[0])
    direct = designs.pop("direct", [])
    for kind, convs in designs.items():
        macs = sum(_macs(direct, call) - _macs(convs, call) for call in calls)
        yield kind, list(map(str, convs)), size(direct), size(convs), macs


def _macs(convs: list[Conv], call: Layer) -> int:
    shapes = shapes_through(convs, call)
    return sum(conv.weights * math.prod(shape) // conv.out_channels for conv, shape in zip(convs, shapes, strict=True))


def shapes_through(convs: list[Conv], call: Layer) -> Iterator[tuple[int, ...]]:
    """Of the result of each of these in a row, on the input of this call."""
    shape, axes = call.input_shape or [], len(convs[0].kernel)
    sizes = shape[-axes:]
    for conv in convs:
        geometry = (conv.geometry.get(name, [usual] * axes) for name, usual in _GEOMETRY.items())
        is_as_before = list(conv.kernel) == call.settings["kernel_size"]  # whose padding may be uneven
        sizes = (
            (call.output_shape or [])[-axes:] if is_as_before else [*map(window_count, sizes, conv.kernel, *geometry)]
        )
        yield (*shape[: -axes - 1], conv.out_channels, *sizes)


def _pooling_designs(calls: Sequence[Layer], by_name: Mapping[str, Layer]) -> Iterator[_Design]:
    """For a linear layer that reads a whole flattened feature map."""
    layer = calls[0]
    source = by_name.get(layer.inputs[0]) if layer.kind == "linear" and len(layer.inputs) == 1 else None
    while source and source.kind in ("activation", "norm") and len(source.output_shape or ()) == 2:
        source = by_name.get(source.inputs[0]) if len(source.inputs) == 1 else None
    if not source or len(source.output_shape or ()) < 3 or not (source.receptive_field and source.receptive_field.size):
        return
    channels, *grid = (source.output_shape or [])[1:]
    width, outputs = layer.settings.get("in_features"), layer.settings.get("out_features", 0)
    if width == channels * math.prod(grid):
        macs = sum(call.macs for call in calls)
        layers = ["global average pooling", f"linear {channels} to {outputs}"]
        before, after = ((reads * outputs, layer.settings["bias"] * outputs) for reads in (width, channels))
        yield "global_pool", layers, before, after, macs - macs // math.prod(grid)
