"""The baseline file: a model's totals, and a line for each layer with that layer's own facts and edges."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from dl_depth.engine.figures.backward import GradientRule
from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.layers import Layer, input_name
from dl_depth.engine.figures.traits import NO_TRAITS, Output, Traits
from dl_depth.engine.graph.module_paths import ancestors, is_within
from dl_depth.engine.graph.shapes import Input
from dl_depth.features.diff.ordering import plain_settings
from dl_depth.features.profile.behaviour import Behaviour, TrainingPass
from dl_depth.features.profile.metrics import METRICS, Architecture, Totals, architecture_of
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step.result import StepSettings
from dl_depth.output.result import SCHEMA_VERSION
from dl_depth.output.stored import check_version, parse_stored
from dl_depth.support.arguments import for_forward
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import MAX_JSON_BYTES, read_bytes, read_json
from dl_depth.support.records import Record

_AS_IN_LAYER = ("name", "type", "kind", "op", "params", "macs", "length", "fused_with", "traits")
_REMEDY = "Restore it, or write it again with `dldepth check --update`."


class _Line(Record, frozen=True):
    name: str
    type: str
    kind: str
    op: str = ""
    module: str | None = None  # when the name does not give it
    params: int = 0
    macs: int = 0
    shape: list[int] | None = None
    settings: dict[str, int | bool | list[int]] = {}
    length: int | None = None
    fused_with: str | None = None
    inputs: list[str] = []
    traits: Traits | None = None


class _Training(Record, frozen=True):
    layers: list[str | _Line]  # a name stands for that line of eval mode
    outputs: list[str]
    returned: list[Output]
    gradient_rules: list[GradientRule]
    without_gradient: list[str]


class _File(Record, frozen=True):
    schema_version: int
    kind: Literal["baseline"]
    inputs: list[Input]
    totals: Totals
    layers: list[_Line]
    outputs: list[str]
    returned: list[Output] | None = None
    buffer_bytes: int = 0
    step: StepSettings | None = None
    hardware: str | None = None
    state: dict[str, list[int]] | None = None
    can_train: bool | None = None
    training: _Training | None = None
    args: dict[str, str] | None = None  # those for forward
    rules_version: int = 1


class _Edges:
    """An edge names a module, and means the latest layer in it, so a block's edits stay out of the next one's lines."""

    def __init__(self, inputs: int) -> None:
        self._latest = {name: name for name in map(input_name, range(inputs))}
        self._modules: dict[str, str] = {}

    def add(self, layer: Layer) -> None:
        self._modules[layer.name] = layer.module
        self._latest.update(dict.fromkeys((layer.name, f"={layer.name}", *ancestors(layer.module)[:-1]), layer.name))

    def written(self, name: str, reader: str | None) -> str:
        around = ancestors(self._modules.get(name, ""))[:-1]
        outside = [path for path in around if reader is None or not is_within(reader, path)]
        return next((edge for edge in (*reversed(outside), name) if self._latest.get(edge) == name), f"={name}")

    def read(self, edge: str) -> str:
        return self._latest[edge]


def _module_in(name: str) -> str:
    return re.split("[:#]", name)[0]


def _without_defaults(item: Any) -> dict[str, Any]:
    blank = (_Line("\0", "\0", "\0") if isinstance(item, _Line) else NO_TRAITS)._asdict()
    return {key: value for key, value in item._asdict().items() if key not in blank or value != blank[key]}


def _lines(layers: list[Layer], outputs: list[str], inputs: int) -> tuple[list[_Line], list[str]]:
    edges, lines = _Edges(inputs), []
    for layer in layers:
        line = _Line(
            **{key: getattr(layer, key) for key in _AS_IN_LAYER},
            module=None if layer.module == _module_in(layer.name) else layer.module,
            shape=layer.output_shape,
            settings=plain_settings(layer),
            inputs=[edges.written(name, layer.module) for name in layer.inputs],
        )
        lines.append(line)
        edges.add(layer)
    return lines, [edges.written(name, None) for name in outputs]


def _layers(lines: list[_Line], outputs: list[str], inputs: int) -> tuple[list[Layer], list[str]]:
    edges, layers = _Edges(inputs), []
    for line in lines:
        own = {key: getattr(line, key) for key in (*_AS_IN_LAYER, "settings")}
        module = _module_in(line.name) if line.module is None else line.module
        layers.append(Layer(**own, module=module, output_shape=line.shape, inputs=list(map(edges.read, line.inputs))))
        edges.add(layers[-1])
    return layers, list(map(edges.read, outputs))


def _text(value: Any, indent: str = "\n") -> str:
    """JSON with a line for each layer, output and key, so that an edit changes few lines."""
    if isinstance(value, _File | _Training | Totals | dict):
        named = value if isinstance(value, dict) else value._asdict()
        parts = [f"{json.dumps(key)}: {_text(item, indent + '  ')}" for key, item in named.items()]
    elif isinstance(value, list) and value and (isinstance(value[0], _Line | Output | GradientRule) or len(value) > 8):
        parts = [_text(item) for item in value]
    else:
        return json.dumps(value, default=_without_defaults, separators=(",", ":"))
    opening, closing = "[]" if isinstance(value, list) else "{}"
    return f"{opening}{indent}  {f',{indent}  '.join(parts)}{indent}{closing}"


def baseline_text(model: Architecture) -> str:
    lines, outputs = _lines(model.layers, model.outputs, len(model.inputs))
    totals = model.totals._replace(latency=None)  # it would differ at each update
    file = _File(SCHEMA_VERSION, "baseline", model.inputs, totals, lines, outputs, model.returned or [])
    file = file._replace(buffer_bytes=model.buffer_bytes, step=model.step, hardware=model.hardware)
    file = file._replace(args=for_forward(model.args) or None, rules_version=model.rules_version)
    if model.behaviour:
        file = file._replace(state=model.behaviour.state, can_train=model.behaviour.can_train)
    if own := model.behaviour and model.behaviour.training:
        in_eval = {line.name: line for line in lines}
        lines, outputs = _lines(own.layers, own.outputs, len(model.inputs))
        short = [line.name if in_eval.get(line.name) == line else line for line in lines]
        file = file._replace(training=_Training(short, outputs, own.returned, own.gradient_rules, own.without_gradient))
    return _text(file) + "\n"


def read_baseline(path: Path) -> Architecture:
    """A saved report serves too."""
    name = f"the baseline {path}"
    if not path.exists():
        raise DlDepthError(f"There is no baseline {path}. Write it with `dldepth check --update`, and commit it.")
    data = read_json(path)
    if isinstance(data, dict) and "model" in data:
        return architecture_of(parse_stored(Report, data, path, "a dldepth report"))._replace(name=name)
    file = parse_stored(_File, data, path, "a baseline")
    training = None
    try:
        layers, outputs = _layers(file.layers, file.outputs, len(file.inputs))
        if own := file.training:
            in_eval = {line.name: line for line in file.layers}
            lines = [in_eval[line] if isinstance(line, str) else line for line in own.layers]
            graph = _layers(lines, own.outputs, len(file.inputs))
            training = TrainingPass(*graph, own.returned, own.gradient_rules, own.without_gradient)
    except KeyError as error:
        raise DlDepthError(f"{path} is damaged: a layer reads {error}, which it lacks. {_REMEDY}") from error
    paths = PathCount(layers, outputs)
    sums = {name: sum(map(metric.in_layer, layers)) for name, metric in METRICS.items() if metric.in_layer}
    if file.totals._replace(**sums, nominal_depth=paths.nominal, effective_depth=paths.effective) != file.totals:
        raise DlDepthError(f"{path} is damaged: its layers do not add up to its totals, as after a merge. {_REMEDY}")
    more = file.buffer_bytes, None if file.state is None else Behaviour(file.state, training, file.can_train), file.step
    args = file.args or {}
    return Architecture(
        name, file.inputs, file.totals, layers, outputs, file.returned, *more, file.hardware, args, file.rules_version
    )


def read_to_replace(path: Path) -> Architecture | None:
    """A missing or damaged baseline may be replaced, but no other file, and none from a newer dldepth."""
    data = None
    with suppress(DlDepthError):
        data = read_json(path)
    if data:
        check_version(data, path, "a baseline, so it is not overwritten")
    with suppress(DlDepthError):
        return read_baseline(path)
    text = read_bytes(path, MAX_JSON_BYTES) if path.exists() else b""
    if text.strip() and not re.search(rb'"schema_version":[^{}]*"kind":\s*"baseline"', text[:500]):
        raise DlDepthError(f"{path} is not a baseline, so it is not overwritten. Move it, or name another baseline.")
    return None
