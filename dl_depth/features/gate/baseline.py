"""Writes and reads the baseline file: a model's totals, and a line for each layer with its own facts and edges."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from dl_depth.engine.figures.backward import GradientRule
from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.guards import EPSILON, Guard
from dl_depth.engine.figures.layers import Layer, input_name
from dl_depth.engine.figures.traits import NO_TRAITS, Output, Traits
from dl_depth.engine.graph.module_paths import ancestors, is_within
from dl_depth.engine.graph.shapes import Input
from dl_depth.features.diff.facts import plain_settings
from dl_depth.features.profile.age import age_of
from dl_depth.features.profile.behaviour import Behaviour, HeldConstant, Precision, TrainingPass
from dl_depth.features.profile.fingerprint import Fingerprint
from dl_depth.features.profile.metrics import METRICS, Architecture, PlacedMistake, Totals, architecture_of
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step.result import StepSettings
from dl_depth.output.result import SCHEMA_VERSION
from dl_depth.output.stored import check_version, parse_stored
from dl_depth.support.arguments import for_forward
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import MAX_JSON_BYTES, read_bytes, read_json
from dl_depth.support.records import Record

_SHARED_FIELDS = ("name", "type", "kind", "op", "params", "macs", "length", "fused_with", "traits")  # with `Layer`
_MOST_ITEMS_ON_A_LINE = 8
_START_OF_A_BASELINE = re.compile(rb'"schema_version":[^{}]*"kind":\s*"baseline"')
_REMEDY = "Restore it, or write it again with `dldepth check --update`."


class _StoredLayer(Record, frozen=True):
    """A layer's line in the file. Fields that have their default are left out of it."""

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
    inputs: list[str] = []  # as `_EdgeNames` writes them
    traits: Traits | None = None


class _StoredTraining(Record, frozen=True):
    """A `TrainingPass` in the file."""

    layers: list[str | _StoredLayer]  # a name stands for that line of eval mode
    outputs: list[str]
    returned: list[Output]
    gradient_rules: list[GradientRule]
    without_gradient: list[str]


class _BaselineFile(Record, frozen=True):
    """The whole file. A field with a default may be missing from an older one."""

    schema_version: int
    kind: Literal["baseline"]
    inputs: list[Input]
    totals: Totals
    layers: list[_StoredLayer]
    outputs: list[str]
    returned: list[Output] | None = None
    buffer_bytes: int = 0
    step: StepSettings | None = None
    hardware: str | None = None
    state: dict[str, list[int]] | None = None
    can_train: bool | None = None
    training: _StoredTraining | None = None
    args: dict[str, str] | None = None  # those for forward
    rules_version: int = 1
    guards: dict[str, dict[str, list[str]]] | None = None  # by kind and by value, the module of each
    precision: Precision | None = None
    constants: dict[str, HeldConstant] | None = None
    rewrites: list[str] | None = None
    graph_digest: str | None = None
    mistakes: list[PlacedMistake] | None = None
    run: Fingerprint | str | None = None


class _EdgeNames:
    """Translates between the names of layers and the edges in the file, as layers are added in the order they ran.

    An edge names a module, and means the latest layer in it, so a block's edits stay out of the next block's lines.
    Where a name would be taken for that of a module, `=name` means the layer itself.
    """

    def __init__(self, input_count: int) -> None:
        self._latest = {name: name for name in map(input_name, range(input_count))}  # the layer that each edge means
        self._modules: dict[str, str] = {}  # by the name of the layer

    def add(self, layer: Layer) -> None:
        self._modules[layer.name] = layer.module
        for edge in (layer.name, f"={layer.name}", *ancestors(layer.module)[:-1]):
            self._latest[edge] = layer.name

    def edge_to(self, name: str, reader: str | None) -> str:
        """Returns the edge by which the module `reader`, or with None the model's output, reads this layer."""
        around = ancestors(self._modules.get(name, ""))[:-1]
        outside_reader = [path for path in around if reader is None or not is_within(reader, path)]
        for edge in (*reversed(outside_reader), name):
            if self._latest.get(edge) == name:
                return edge
        return f"={name}"

    def layer_at(self, edge: str) -> str:
        """Returns the name of the layer that the edge means. Raises KeyError if there is none."""
        return self._latest[edge]


def _module_in(name: str) -> str:
    """Returns the module that a layer's name starts with."""
    return re.split("[:#]", name)[0]


def baseline_text(model: Architecture) -> str:
    """Returns the contents of the model's baseline file."""
    lines, outputs = _store_graph(model.layers, model.outputs, len(model.inputs))
    file = _BaselineFile(
        schema_version=SCHEMA_VERSION,
        kind="baseline",
        inputs=model.inputs,
        totals=model.totals._replace(latency=None),  # it would differ at each update
        layers=lines,
        outputs=outputs,
        returned=model.returned or [],
        buffer_bytes=model.buffer_bytes,
        step=model.step,
        hardware=model.hardware,
        args=for_forward(model.args) or None,
        rules_version=model.age.rules_version,
        mistakes=model.mistakes,
        run=model.run,
    )
    if behaviour := model.behaviour:
        file = file._replace(state=behaviour.state, can_train=behaviour.can_train, rewrites=behaviour.rewrites)
        file = file._replace(precision=behaviour.precision, constants=behaviour.constants)
        file = file._replace(graph_digest=behaviour.graph_digest)
        if behaviour.guards is not None:
            file = file._replace(guards=_store_guards(behaviour.guards))
        if behaviour.training:
            file = file._replace(training=_store_training(behaviour.training, lines, len(model.inputs)))
    return _to_text(file) + "\n"


def _store_graph(layers: list[Layer], outputs: list[str], input_count: int) -> tuple[list[_StoredLayer], list[str]]:
    """Returns the layers and the outputs as the file holds them."""
    edges = _EdgeNames(input_count)
    lines = []
    for layer in layers:
        line = _StoredLayer(
            **{field: getattr(layer, field) for field in _SHARED_FIELDS},
            module=None if layer.module == _module_in(layer.name) else layer.module,
            shape=layer.output_shape,
            settings=plain_settings(layer),
            inputs=[edges.edge_to(name, layer.module) for name in layer.inputs],
        )
        lines.append(line)
        edges.add(layer)
    return lines, [edges.edge_to(name, None) for name in outputs]


def _store_training(training: TrainingPass, eval_lines: list[_StoredLayer], input_count: int) -> _StoredTraining:
    """Returns the training pass, with a name alone for each line that is the same in eval mode."""
    in_eval = {line.name: line for line in eval_lines}
    lines, outputs = _store_graph(training.layers, training.outputs, input_count)
    shortened = [line.name if in_eval.get(line.name) == line else line for line in lines]
    return _StoredTraining(shortened, outputs, training.returned, training.gradient_rules, training.without_gradient)


def _store_guards(guards: list[Guard]) -> dict[str, dict[str, list[str]]]:
    stored: dict[str, dict[str, list[str]]] = {}
    for guard in guards:
        modules = stored.setdefault(guard.kind, {}).setdefault(guard.value, [])
        if guard.kind != EPSILON or not modules:  # which counts once, however many norms have it
            modules.append(guard.module)
    return stored


def _restore_guards(stored: dict[str, dict[str, list[str]]]) -> list[Guard]:
    return [
        Guard(kind, value, module)
        for kind, by_value in stored.items()
        for value, modules in by_value.items()
        for module in modules
    ]


def _to_text(value: Any, indent: str = "\n") -> str:
    """Returns JSON with a line for each layer, output and key, so that an edit changes few lines."""
    inner = indent + "  "
    if isinstance(value, Fingerprint):  # any edit changes most of it, so it keeps to one line
        return msgspec.json.encode(value).decode()
    if isinstance(value, _BaselineFile | _StoredTraining | Totals):
        value = value._asdict()
    if isinstance(value, dict):
        parts = [f"{json.dumps(key)}: {_to_text(item, inner)}" for key, item in value.items()]
        return "{" + inner + f",{inner}".join(parts) + indent + "}"
    if _needs_a_line_each(value):
        return "[" + inner + f",{inner}".join(map(_to_text, value)) + indent + "]"
    return json.dumps(value, default=_without_defaults, separators=(",", ":"))


def _needs_a_line_each(value: Any) -> bool:
    """Whether it is a list of records, or a long one."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], _StoredLayer | Output | GradientRule) or len(value) > _MOST_ITEMS_ON_A_LINE


_LAYER_DEFAULTS = _StoredLayer("\0", "\0", "\0")._asdict()  # no real name, type or kind equals these
_TRAIT_DEFAULTS = NO_TRAITS._asdict()  # which an output shares


def _without_defaults(record: Any) -> dict[str, Any]:
    defaults = _LAYER_DEFAULTS if isinstance(record, _StoredLayer) else _TRAIT_DEFAULTS
    return {key: value for key, value in record._asdict().items() if key not in defaults or value != defaults[key]}


def read_baseline(path: Path) -> Architecture:
    """Returns the model that a baseline or a saved report describes. Raises if the file is missing or damaged."""
    name = f"the baseline {path}"
    if not path.exists():
        raise DlDepthError(f"There is no baseline {path}. Write it with `dldepth check --update`, and commit it.")
    data = read_json(path)
    if isinstance(data, dict) and "model" in data:
        report = parse_stored(Report, data, path, "a dldepth report")
        return architecture_of(report)._replace(name=name)
    file = parse_stored(_BaselineFile, data, path, "a baseline")
    try:
        layers, outputs = _restore_graph(file.layers, file.outputs, len(file.inputs))
        training = _restore_training(file)
    except KeyError as error:
        raise DlDepthError(f"{path} is damaged: a layer reads {error}, which it lacks. {_REMEDY}") from error
    if not _adds_up(layers, outputs, file.totals):
        raise DlDepthError(f"{path} is damaged: its layers do not add up to its totals, as after a merge. {_REMEDY}")
    behaviour = None
    if file.state is not None:
        behaviour = Behaviour(file.state, training, file.can_train, precision=file.precision, constants=file.constants)
        behaviour = behaviour._replace(rewrites=file.rewrites, graph_digest=file.graph_digest)
        if file.guards is not None:
            behaviour = behaviour._replace(guards=_restore_guards(file.guards))
    return Architecture(
        name=name,
        inputs=file.inputs,
        totals=file.totals,
        layers=layers,
        outputs=outputs,
        returned=file.returned,
        buffer_bytes=file.buffer_bytes,
        behaviour=behaviour,
        step=file.step,
        hardware=file.hardware,
        args=file.args or {},
        age=age_of(file.rules_version, file.totals, returned=file.returned, behaviour=behaviour, run=file.run),
        run=file.run,
        mistakes=file.mistakes,
    )


def _restore_graph(lines: list[_StoredLayer], outputs: list[str], input_count: int) -> tuple[list[Layer], list[str]]:
    """Returns the layers and the outputs that the file's lines stand for."""
    edges = _EdgeNames(input_count)
    layers = []
    for line in lines:
        layer = Layer(
            **{field: getattr(line, field) for field in _SHARED_FIELDS},
            module=_module_in(line.name) if line.module is None else line.module,
            output_shape=line.shape,
            settings=line.settings,
            inputs=[edges.layer_at(edge) for edge in line.inputs],
        )
        layers.append(layer)
        edges.add(layer)
    return layers, [edges.layer_at(edge) for edge in outputs]


def _restore_training(file: _BaselineFile) -> TrainingPass | None:
    stored = file.training
    if stored is None:
        return None
    in_eval = {line.name: line for line in file.layers}
    lines = [in_eval[line] if isinstance(line, str) else line for line in stored.layers]
    layers, outputs = _restore_graph(lines, stored.outputs, len(file.inputs))
    return TrainingPass(layers, outputs, stored.returned, stored.gradient_rules, stored.without_gradient)


def _adds_up(layers: list[Layer], outputs: list[str], totals: Totals) -> bool:
    """Whether the layers give the sums and the depths that the totals state."""
    paths = PathCount(layers, outputs)
    sums = {name: sum(map(metric.in_layer, layers)) for name, metric in METRICS.items() if metric.in_layer}
    return bool(totals._replace(**sums, nominal_depth=paths.nominal, effective_depth=paths.effective) == totals)


def read_to_replace(path: Path) -> Architecture | None:
    """Returns the baseline that --update is about to replace, or None if it is missing or damaged.

    Raises for any other file, and for one from a newer dldepth, since those may not be replaced.
    """
    data = None
    with suppress(DlDepthError):
        data = read_json(path)
    if data:
        check_version(data, path, "a baseline, so it is not overwritten")
    with suppress(DlDepthError):
        return read_baseline(path)
    text = read_bytes(path, MAX_JSON_BYTES) if path.exists() else b""
    if text.strip() and not _START_OF_A_BASELINE.search(text[:500]):
        raise DlDepthError(f"{path} is not a baseline, so it is not overwritten. Move it, or name another baseline.")
    return None
