"""What a file tells of the exporter that wrote it, and of the tensors that the exporter was given."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from dl_depth.engine.loaders.onnx.reading import read_model

_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"


class Exporter(NamedTuple):
    """All that decides how a file spells a model."""

    name: str
    version: str
    is_annotating: bool  # torch's two exporters have one name, and only the newer annotates the graph
    opset: int


def exporter_of(reference: str) -> Exporter:
    """Returns what wrote this file, which must be a sound one."""
    model = read_model(Path(reference).expanduser())
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    return Exporter(model.producer_name, model.producer_version, _is_annotated(model.graph), opset)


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
    parameters = set(re.findall("PARAMETER target='([^']*)'", _annotation(graph, _SIGNATURE)))
    found = set()
    for value in (*graph.value_info, *graph.input):
        origins = re.findall("'([^']*)'", _annotation(value, _FOLDED_FROM))
        if _annotation(value, _KIND) == "PARAMETER" or not parameters.isdisjoint(origins):
            found.add(value.name)
    return found


def _annotation(proto: Any, key: str) -> str:
    return next(
        (entry.value for entry in proto.metadata_props if entry.key == key and isinstance(entry.value, str)), ""
    )
