"""A digest of all that a file computes, less the values of its weights and the names of its nodes and tensors."""

import hashlib
from typing import Any

from dl_depth.engine.loaders.onnx.graph import Graph, OnnxFile
from dl_depth.engine.loaders.onnx.roles import TensorRole
from dl_depth.engine.loaders.onnx.tensors import StoredTensor

_TRAINED = (TensorRole.PARAMETER, TensorRole.RUNNING_MEAN, TensorRole.RUNNING_VAR)


def graph_digest(file: OnnxFile, roles: dict[str, TensorRole]) -> str:
    """Returns a text that two files share only if they have the same nodes, wiring, settings and constants."""
    numbers = {"": 0}  # each value is known by the order in which it first appears

    def plain(item: Any) -> Any:
        if isinstance(item, StoredTensor):
            data = b"" if item.data is None else item.data[item.offset : item.offset + item.nbytes]
            return item.shape, item.data_type, hashlib.sha256(data).hexdigest()
        if not isinstance(item, Graph):
            return item
        steps = []
        for step in item.steps:
            attributes = [(key, plain(step.attributes[key])) for key in sorted(step.attributes)]
            steps.append((step.op, step.opset, numbered(step.inputs), numbered(step.outputs), attributes))
        return numbered(item.inputs), steps, numbered(item.outputs)

    def numbered(names: list[str]) -> list[int]:
        return [numbers.setdefault(name, len(numbers)) for name in names]

    def described(name: str) -> Any:
        tensor = file.stored.get(name)
        if tensor is None:
            return file.declared.get(name)
        return roles[name].value, plain(tensor._replace(data=None) if roles[name] in _TRAINED else tensor)

    wiring = plain(file.graph)
    numbered(list(file.stored))  # a weight that nothing reads still counts
    facts = file.graph.inputs, wiring, list(map(described, numbers))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
