"""What a file tells of the exporter that wrote it, and of the tensors that the exporter was given."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from dl_depth.engine.loaders.onnx.reading import read_model

_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_RUNTIME_DOMAIN = "com.microsoft"
_LAYOUT_DOMAIN = "com.microsoft.nchwc"  # onnxruntime declares it in every file that it has optimised, used or not
_QUANTIZED = re.compile("Quantize|QLinear|Integer")


class Exporter(NamedTuple):
    """All that decides how a file spells a model."""

    name: str
    version: str
    is_annotating: bool  # torch's two exporters have one name, and only the newer annotates the graph
    opset: int
    rewrites: list[str]  # the marks of an optimiser or a quantizer, which may leave the exporter's name in place


def exporter_of(reference: str) -> Exporter:
    """Returns what wrote this file, which must be a sound one."""
    model = read_model(Path(reference).expanduser())
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    return Exporter(model.producer_name, model.producer_version, _is_annotated(model.graph), opset, _rewrites(model))


def _rewrites(model: Any) -> list[str]:
    """Returns a file's fused and quantized operators, and "onnxruntime" if that has saved it."""
    nodes = model.graph.node
    found = {node.op_type for node in nodes if node.domain == _RUNTIME_DOMAIN or _QUANTIZED.search(node.op_type)}
    if any(entry.domain == _LAYOUT_DOMAIN for entry in model.opset_import):
        found.add("onnxruntime")
    return sorted(found)


def _is_annotated(graph: Any) -> bool:
    return any(item.metadata_props for item in (graph, *graph.node))


def find_learned_numbers(model: Any) -> set[str]:
    """Returns the initializers that were parameters, as far as a file tells that of those with one element.

    Torch's newer exporter marks them. The older writes plain numbers as nodes, which leaves parameters and buffers. Of
    those, one with axes is taken for a parameter.
    """
    graph = model.graph
    if not _is_annotated(graph):
        return {tensor.name for tensor in graph.initializer if tensor.dims and model.producer_name == "pytorch"}
    parameters = _in_signature(graph, "PARAMETER")
    found = set()
    for value in (*graph.value_info, *graph.input):
        if _annotation(value, _KIND) == "PARAMETER" or not parameters.isdisjoint(_origins(value)):
            found.add(value.name)
    return found


def find_folded_constants(model: Any) -> set[str]:
    """Returns the tensors that torch's newer exporter has computed, less those that only stand for a parameter.

    One is left out if it was only transposed, or is made of parameters alone and the file no longer holds those.
    """
    graph = model.graph
    parameters, buffers = _in_signature(graph, "PARAMETER"), _in_signature(graph, "BUFFER")
    if not parameters:
        return set()
    still_held = parameters & {tensor.name for tensor in graph.initializer}
    found = set()
    for value in graph.value_info:
        origins = _origins(value)
        if len(origins) > 1 and (origins.isdisjoint(parameters) or origins & still_held or origins & buffers):
            found.add(value.name)
    return found


def _in_signature(graph: Any, kind: str) -> set[str]:
    return set(re.findall(f"{kind} target='([^']*)'", _annotation(graph, _SIGNATURE)))


def _origins(value: Any) -> set[str]:
    """Returns the names of all that a tensor was folded from."""
    return set(re.findall("'([^']*)'", _annotation(value, _FOLDED_FROM)))


def _annotation(proto: Any, key: str) -> str:
    return next(
        (entry.value for entry in proto.metadata_props if entry.key == key and isinstance(entry.value, str)), ""
    )
