"""Turns ONNX's messages into a `Graph`: inlines functions, gathers the stored tensors, and orders the steps."""

import heapq
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dl_depth.engine.loaders.onnx.exporters import find_folded_constants, find_learned_numbers
from dl_depth.engine.loaders.onnx.graph import Declared, Graph, OnnxFile, Step
from dl_depth.engine.loaders.onnx.reading import MOST_NESTED, Damaged, TooDeep
from dl_depth.engine.loaders.onnx.tensors import FLOAT, INT64, StoredTensor, TensorReader, from_numbers
from dl_depth.support.errors import DlDepthError

MOST_NODES = 500_000  # with each function counted at every call


class _Context(NamedTuple):
    """Where a node lies: in which subgraphs and function calls."""

    names: ChainMap[str, str]  # the unique name of each value that it can see
    opsets: dict[str, int]
    arguments: dict[str, Any]  # the attributes that the function was called with
    caller: Any  # the outermost node that calls a function, or None
    depth: int


def convert(model: Any, name: str, tensors: TensorReader) -> OnnxFile:
    """Returns the contents of a `ModelProto`."""
    converter = _Converter(model, name, tensors)
    graph = converter.graph(model.graph, _Context(ChainMap(), _opsets(model), {}, None, 0))
    learned, folded = find_learned_numbers(model), find_folded_constants(model)
    return OnnxFile(name, graph, converter.stored, converter.declared, learned, folded)


class _Converter:
    def __init__(self, model: Any, name: str, tensors: TensorReader) -> None:
        self.stored: dict[str, StoredTensor] = {}
        self.declared: dict[str, Declared] = {}
        self._name = name
        self._tensors = tensors
        self._functions = {_function_key(function, function.name): function for function in model.functions}
        self._taken: set[str] = set()
        self._node_numbers = itertools.count(1)

    def graph(self, proto: Any, outer: _Context) -> Graph:
        """Returns one graph, and adds its stored tensors to the file's."""
        if proto.sparse_initializer:
            raise DlDepthError(f"{self._name} has sparse initializers, which are not read. Export them dense.")
        given = [value.name for value in (*proto.input, *proto.initializer)]
        context = outer._replace(names=outer.names.new_child(self._unique_names(given, proto.node)))
        for tensor in proto.initializer:
            self.stored[context.names[tensor.name]] = self._tensors.read(tensor, is_initializer=True)
        self._declare([*proto.value_info, *proto.output, *proto.input], context)

        inputs = [context.names[value.name] for value in proto.input if context.names[value.name] not in self.stored]
        outputs = [_look_up(value.name, context) for value in proto.output]
        steps = _constants_last(_sorted_steps(list(self._steps(proto.node, context))), outputs, self.stored)
        own = {*inputs, *(name for step in steps for name in step.outputs)}
        needed = dict.fromkeys([*(name for step in steps for name in step.reads), *outputs])
        return Graph(inputs, outputs, steps, [name for name in needed if name not in own])

    def _unique_names(self, given: Iterable[str], nodes: Iterable[Any]) -> dict[str, str]:
        """Returns a name that nothing else has for each of these values, and for each result of these nodes."""
        names = {"": ""}
        for name in dict.fromkeys(filter(None, given)):
            names[name] = self._unique(name)
        for node in nodes:
            for name in filter(None, node.output):
                if name in names:
                    raise Damaged(f"the value {name!r} is defined twice")
                names[name] = self._unique(name)
        return names

    def _unique(self, name: str) -> str:
        unique = _text(name)
        while unique in self._taken:
            unique += f"#{len(self._taken)}"
        self._taken.add(unique)
        return unique

    def _declare(self, values: Iterable[Any], context: _Context) -> None:
        for value in values:
            if value.name in context.names and value.type.HasField("tensor_type"):
                tensor = value.type.tensor_type
                axes = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
                self.declared[context.names[value.name]] = Declared(tensor.elem_type, axes)

    def _steps(self, nodes: Iterable[Any], context: _Context) -> Iterator[Step]:
        """Yields a step for each node, and the steps of its body for one that calls a function."""
        if context.depth > MOST_NESTED:
            raise TooDeep
        for node in nodes:
            if next(self._node_numbers) > MOST_NODES:
                raise DlDepthError(
                    f"{self._name} has over {MOST_NODES:,} nodes once its functions are inlined, which is the limit. "
                    "Export a part of the model."
                )
            step = self._step(node, context)
            if function := self._functions.get(_function_key(node, node.op_type)):
                yield from self._inline(function, step, context._replace(caller=context.caller or node))
            elif step.op == "Constant" and len(step.outputs) == 1:
                self.stored[step.outputs[0]] = _value_of_constant(step)
            else:
                yield step

    def _step(self, node: Any, context: _Context) -> Step:
        domain = _domain(node.domain)
        if not domain and domain not in context.opsets:
            raise Damaged("it names no version of ONNX's operators")
        op = f"{domain}.{_text(node.op_type)}".lstrip(".")
        name = _text(node.name)
        if context.caller and not name.startswith("/"):
            name = f"{_text(context.caller.name)}/{name or op}"
        labelled = context.caller or node
        return Step(
            op=op,
            name=name,
            inputs=[_look_up(name, context) for name in node.input],
            outputs=[context.names[name] for name in node.output],
            attributes=self._attributes(node.attribute, context),
            opset=context.opsets.get(domain, 1),
            metadata={_text(entry.key): _text(entry.value) for entry in labelled.metadata_props},
        )

    def _inline(self, function: Any, call: Step, outer: _Context) -> Iterator[Step]:
        """Yields the steps of a function's body, on the operands of one call."""
        names = self._unique_names((), function.node)
        names |= dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))
        arguments = self._attributes(function.attribute_proto, outer) | call.attributes
        context = _Context(ChainMap(names), outer.opsets | _opsets(function), arguments, outer.caller, outer.depth + 1)
        self._declare(function.value_info, context)
        last = call
        for last in self._steps(function.node, context):
            yield last
        for inner, result in zip(function.output, call.outputs, strict=False):
            value = _look_up(inner, context)
            if result in self.declared:
                self.declared.setdefault(value, self.declared[result])
            yield Step("Identity", last.name, [value], [result], {}, context.opsets.get("", 1), last.metadata)

    def _attributes(self, protos: Iterable[Any], context: _Context) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            if not proto.ref_attr_name:
                attributes[_text(proto.name)] = self._attribute(proto, context)
            elif proto.ref_attr_name in context.arguments:
                attributes[_text(proto.name)] = context.arguments[proto.ref_attr_name]
        return attributes

    def _attribute(self, proto: Any, context: _Context) -> Any:
        """Returns an attribute's value, or None for a kind that no operator of ours takes."""
        match proto.type:
            case proto.FLOAT:
                return float(str(np.float32(proto.f)))  # 1e-05 as the source wrote it, and not 9.9999997e-06
            case proto.INT:
                return proto.i
            case proto.STRING:
                return _text(proto.s)
            case proto.FLOATS:
                return list(proto.floats)
            case proto.INTS:
                return list(proto.ints)
            case proto.STRINGS:
                return list(map(_text, proto.strings))
            case proto.TENSOR:
                return self._tensors.read(proto.t)
            case proto.GRAPH:
                return self.graph(proto.g, context._replace(depth=context.depth + 1))
        return None


def _text(text: str | bytes) -> str:
    """Returns a string of the file, without what a terminal would act on. One that is not UTF-8 arrives as bytes."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(proto: Any) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in proto.opset_import}


def _function_key(proto: Any, name: str) -> tuple[str, str, str]:
    return _domain(proto.domain), name, proto.overload


def _axis(dimension: Any) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return _text(dimension.dim_param).strip("?") or None


def _look_up(name: str, context: _Context) -> str:
    if name not in context.names:
        raise Damaged(f"nothing defines the value {name!r}")
    return context.names[name]


def _value_of_constant(step: Step) -> StoredTensor:
    for key, value in step.attributes.items():
        if isinstance(value, StoredTensor):
            return value
        if key in ("value_float", "value_floats", "value_int", "value_ints") and not isinstance(value, str | None):
            return from_numbers(value, FLOAT if "float" in key else INT64)
    raise Damaged(f"the constant {step.outputs[0]!r} holds no dense tensor of numbers")


def _sorted_steps(steps: list[Step]) -> list[Step]:
    """Returns the steps in topological order (Kahn's algorithm), which is the file's own wherever that is valid."""
    producers = {name: index for index, step in enumerate(steps) for name in step.outputs}
    waits_for = [{producers[name] for name in step.reads if name in producers} for step in steps]
    followers = defaultdict(list)
    for index, earlier in enumerate(waits_for):
        for producer in earlier:
            followers[producer].append(index)
    ready = [index for index, earlier in enumerate(waits_for) if not earlier]
    ordered = []
    while ready:
        done = heapq.heappop(ready)
        ordered.append(steps[done])
        for index in followers[done]:
            waits_for[index].remove(done)
            if not waits_for[index]:
                heapq.heappush(ready, index)
    if len(ordered) < len(steps):
        raise Damaged("its nodes form a cycle")
    return ordered


def _constants_last(steps: list[Step], outputs: list[str], stored: dict[str, StoredTensor]) -> list[Step]:
    """Returns the steps, with each that reads only constants moved to where its result is first needed.

    Quantizers put the unpacking of all weights first, where all would be in memory at once.
    """
    constants: set[str] = set()
    movable = set()
    for step in steps:
        if all(name in stored or name in constants for name in step.reads):
            constants.update(step.outputs)
            movable.add(step)
    needed_at = dict.fromkeys(outputs, len(steps))
    places = {}
    for place, step in reversed(list(enumerate(steps))):
        if step in movable:
            place = min((needed_at[name] for name in step.outputs if name in needed_at), default=place)
        places[step] = place
        for name in step.reads:
            needed_at[name] = min(place, needed_at.get(name, place))
    return sorted(steps, key=places.__getitem__)
