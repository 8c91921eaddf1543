"""Turns layers into the boxes that a person would draw: weight layers, poolings and merges."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dl_depth.engine.figures.layers import WEIGHT_KINDS, Layer, input_name, layers_behind
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.profile.report import Report
from dl_depth.support.units import show_count, show_params

_SYMBOLS = {"sum": "+", "multiply": "×", "concatenation": "concat"}
_NAMES = {"attention": "Attention", "matmul": "Matmul", "lookup": "Embedding", "filter": "Filter"}
_BOXED = (*WEIGHT_KINDS, "pool", "resize", "unknown")


@dataclass(eq=False)
class Box:
    kind: str  # a layer's kind, or input, output, merge or module
    title: str
    module: str
    inputs: list["Box"]
    shape: list[int] | None
    layers: list[Layer] = field(default_factory=list)
    before: list[str] = field(default_factory=list)  # the norms and activations around it
    after: list[str] = field(default_factory=list)
    mark: str | None = None

    @property
    def detail(self) -> str:
        before = f"pre-{', '.join(self.before)}" if self.before else ""
        return "; ".join(filter(None, (before, ", ".join(self.after))))

    @property
    def size(self) -> str:
        """Without a batch of one."""
        shape = self.shape or []
        return show_shape(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape) if shape else ""

    @property
    def description(self) -> str:
        if not self.layers:
            return self.title
        params = show_params(sum(layer.params for layer in self.layers))
        macs = show_count(sum(layer.macs for layer in self.layers))
        name = self.module if self.kind == "module" else self.layers[0].label
        return f"{name}: {params} parameters, {macs} MACs, output {show_shape(self.shape or ())}"


def boxes_of(report: Report, marks: Mapping[str, str]) -> list[Box]:
    """In the order they ran. Layers that lead to no output are left out, unless they are marked."""
    wanted = layers_behind(report.layers, [*report.outputs, *marks])
    layers = [layer for layer in report.layers if layer.name in wanted]
    readers = Counter(name for layer in layers for name in layer.inputs)
    holder = {
        input_name(number): Box("input", item.name or "input", "", [], list(item.shape))
        for number, item in enumerate(report.inputs)
        if input_name(number) in wanted
    }
    boxes, tails = list(holder.values()), set()
    pending: dict[str, list[str]] = {}  # norms and activations that wait for the next box
    for layer in layers:
        producers = list(dict.fromkeys(holder[name] for name in layer.inputs if name in holder))
        waiting = next((pending[name] for name in layer.inputs if name in pending), [])
        words = [_word(layer)] if layer.kind in ("norm", "activation") else []
        if len(producers) != 1 or layer.kind in _BOXED or layer.macs or marks.get(layer.name) == "problem":
            is_merge = layer.kind in _SYMBOLS and len(producers) > 1
            kind, title = ("merge", _SYMBOLS[layer.kind]) if is_merge else (layer.kind, _title(layer))
            boxes.append(Box(kind, title, layer.module, producers, layer.output_shape, before=waiting))
            producers = boxes[-1:]
            tails.add(layer.name)
        elif layer.inputs[0] in tails and readers[layer.inputs[0]] == 1 and not _starts_a_module(layer, producers[0]):
            producers[0].after += words
            tails.add(layer.name)
        else:
            pending[layer.name] = waiting + words
        box = holder[layer.name] = producers[0]
        box.layers.append(layer)
        box.mark = marks.get(layer.name) or box.mark
    ends = list(dict.fromkeys(holder[name] for name in report.outputs if name in holder))
    shape = next((layer.output_shape for layer in layers if [layer.name] == report.outputs), None)
    return [*boxes, Box("output", "output", "", ends, shape)] if ends else boxes


def _starts_a_module(layer: Layer, box: Box) -> bool:
    """A norm after a merge or a pooling, in another module, comes before the next layer."""
    is_apart = layer.module.rpartition(".")[0] not in (box.module, box.module.rpartition(".")[0])
    return layer.kind == "norm" and box.kind not in WEIGHT_KINDS and is_apart


def _word(layer: Layer) -> str:
    return "norm" if layer.kind == "norm" else layer.type.strip("_").lower().removesuffix("activation")


def _title(layer: Layer) -> str:
    settings = layer.settings
    kernel, result = ("×".join(map(str, settings.get(name, ()))) for name in ("kernel_size", "output_size"))
    stride = f" /{max(settings['stride'])}" if max(settings.get("stride", [1])) > 1 else ""
    if layer.kind == "convolution" and settings:
        is_depthwise = settings["groups"] == settings["in_channels"] > 1
        name = "Up-conv" if settings["transposed"] else "DW conv" if is_depthwise else "Conv"
        return f"{name} {kernel}{'' if settings['transposed'] else stride}, {settings['out_channels']}"
    if layer.kind == "linear":
        return f"Linear {settings.get('out_features', '')}".strip()
    if layer.kind == "pool":
        name = "Max pool" if "max" in layer.op else "Avg pool"
        return f"{name} {kernel}{stride}" if kernel else f"{name} to {result}"
    return _NAMES.get(layer.kind) or ("Resize" if layer.kind == "resize" else layer.type)


def collapsed(boxes: list[Box], depth: int, types: Mapping[str, str]) -> list[Box]:
    """One box for each visit to a module `depth` levels down."""

    def unit(box: Box) -> object:
        parts = box.module.split(".")
        return ".".join(parts[:depth]) if box.module and len(parts) >= depth else box

    holder: dict[Box, Box] = {}
    for path, run in itertools.groupby(boxes, unit):
        members = list(run)
        producers = list(dict.fromkeys(holder[it] for box in members for it in box.inputs if it in holder))
        if len(members) == 1:
            whole = replace(members[0], inputs=producers)
        else:
            layers = [layer for box in members for layer in box.layers]
            mark = next((box.mark for box in members if box.mark), None)
            name, shape = str(path), members[-1].shape
            whole = Box("module", name, name, producers, shape, layers, after=[types.get(name, "")], mark=mark)
        holder.update(dict.fromkeys(members, whole))
    return list(dict.fromkeys(holder.values()))
