"""What a layer computes and trains beyond its operator and sizes, in a form that no spelling changes."""

import functools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dl_depth.engine.figures.arrangements import Arrangement
from dl_depth.engine.figures.spelling import COMMUTATIVE, respelled
from dl_depth.engine.graph.module_paths import is_within
from dl_depth.engine.graph.settings import Flip, Join, Mix, Permute, Reduce, Repeat, Roll, Select, Slice, Split
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import REARRANGING, Call, Kind, Node, Trace, Value
from dl_depth.support.records import Record

_MOST_STEPS = 4
_BROADCASTING = (Kind.SUM, Kind.MULTIPLY)
_ALONG_AXES = (Mix, Join, Flip, Roll, Repeat)
_WITH_OWN_WEIGHTS = (Kind.CONVOLUTION, Kind.NORM, Kind.RECURRENT, Kind.GATHER)


class Traits(Record, frozen=True):
    options: dict[str, str] = {}  # such as an epsilon, a slope or frozen weights
    digest: str = ""  # of which elements it reads, along which axes, and how the constants that it reads are made
    reads: str = ""  # the same in words, which may vary with the spelling
    same_as: str = ""  # the usual operator for what it does, if that is not its own
    dropouts: list[list[str]] = []  # the module and rate of each that follows it
    caller: str | None = None  # the module that runs it, if it belongs to another
    is_dead: bool = False  # nothing that it computes reaches an output
    # Only beside a `Behaviour`:
    by_value: str | None = None  # the digest with each constant's making left out, if that differs
    constants: list[list[float]] = []  # a sketch of each that it reads
    weights: list[str] = []  # those that it reads, unless they are its own module's


NO_TRAITS = Traits()


class Output(Record, frozen=True):
    """A tensor that the model returns."""

    key: str  # its position or name in what is returned
    shape: list[int]
    dtype: str
    layers: list[int] = []  # those that give it, by position in the model's `outputs`
    digest: str = ""
    reads: str = ""
    by_value: str | None = None  # these two are as in `Traits`
    constants: list[list[float]] = []


@dataclass(eq=False, slots=True)
class _Reading:
    """How a value comes from the nearest layer, input or weight. Values that are read alike share one."""

    shape: Shape
    arrangement: Arrangement
    source: tuple[object, ...] = ()  # what else was done on the way
    steps: tuple[str, ...] = ()
    is_detached: bool = False
    sketches: tuple[list[float], ...] = ()  # of the constants behind it
    weights: tuple[str, ...] = ()

    def key(self, shape: Shape | None = None) -> tuple[object, ...]:
        """Empty for a whole tensor in its own order. With `shape`, once it is broadcast to that."""
        spread = self.arrangement.over(shape) if shape and shape != self.shape else None
        return self.source + (spread or self.arrangement).key


def _whole(shape: Shape, position: int) -> _Reading:
    """For an input, a weight, or the result of a layer at this position among its results."""
    return _Reading(shape, Arrangement.of(shape), (position,) if position else ())


def _steady_readings(trace: Trace) -> dict[int, _Reading]:
    """One for each constant that owes nothing to a draw or to running statistics."""
    unsteady = set(trace.unsteady)
    for node in trace.nodes if unsteady else ():
        unsteady.update(() if unsteady.isdisjoint(node.operands) else node.outputs)
    found = {}
    for number, (own, sketch, name) in trace.constants.items():
        shape = trace.values[number].shape
        if number not in unsteady and (spread := Arrangement.of(own).over(shape)):
            found[number] = _Reading(shape, spread, ("constant",), (name or "a constant",), sketches=(sketch,))
    return found


def _behind(readings: Sequence[_Reading]) -> tuple[tuple[list[float], ...], tuple[str, ...]]:
    """The distinct constants and weights behind these."""
    sketches = {id(sketch): sketch for reading in readings for sketch in reading.sketches}
    return tuple(sketches.values()), tuple(dict.fromkeys(name for reading in readings for name in reading.weights))


def _digest(facts: object) -> str:
    return f"{zlib.crc32(repr(facts).encode()):08x}"


def shown(value: Any) -> str:
    """Five figures, so that arithmetic on another machine gives the same."""
    if isinstance(value, tuple):
        return ", ".join(map(shown, value))
    return f"{value:.5g}" if type(value) in (int, float) and abs(value) < 1e300 else str(value).lower()


def _axes(axes: Sequence[int]) -> str:
    return f"{'axis' if len(axes) == 1 else 'axes'} {', '.join(map(str, axes))}"


class TraitFinder:
    """Does the work once for all nodes that are alike, since a loop may repeat them a million times."""

    def __init__(self, trace: Trace, row_of: Mapping[int, int], *, by_value: bool = False) -> None:
        self._trace, self._row_of, self._by_value = trace, row_of, by_value
        self._draws: Counter[int] = Counter()  # by module call
        self._views: dict[object, _Reading] = {}
        self._traits: dict[object, Traits | None] = {}
        self._callers = [_caller(trace, call) for call in trace.calls]
        whole = functools.cache(_whole)
        self._readings = readings = [whole(value.shape, 0) for value in trace.values]
        constants = _steady_readings(trace) if by_value else {}
        for number, own in enumerate(trace.values if by_value else ()):
            if own.parameter is not None:
                readings[number] = replace(readings[number], weights=(trace.parameters[own.parameter].name,))
            readings[number] = constants.get(number, readings[number])
        for index, node in enumerate(trace.nodes):
            if index not in row_of:
                self._follow(node)
            elif len(node.outputs) > 1:
                for position, value in enumerate(node.outputs):
                    readings[value] = whole(trace.values[value].shape, position)
            for value in constants.keys() & node.outputs if constants else ():
                readings[value] = constants[value]
        self._live = trace.reaching()
        self._dropouts: dict[int, list[list[str]]] = defaultdict(list)
        for value, module, rate in trace.dropouts:
            producer = trace.values[self._source_of(value)].producer
            self._dropouts[0 if producer is None else row_of.get(producer, 0)].append([module, rate])

    def _follow(self, node: Node) -> None:
        """Carries readings through a node that is no layer: a view, or part of computing a constant."""
        is_view = node.kind in REARRANGING and len(node.inputs) == 1 and not node.options
        position = 0
        for number, value in enumerate(node.outputs):
            if is_view and (reading := self._viewed(node, self._trace.values[value], position)):
                self._readings[value] = reading
                position += reading.shape[node.settings.axis] if isinstance(node.settings, Split) else 1
            else:
                self._readings[value] = self._computed(node, number)

    def _viewed(self, node: Node, result: Value, position: int) -> _Reading | None:
        before, settings, shape = self._readings[node.inputs[0]], node.settings, result.shape
        cast = result.dtype if result.dtype != self._trace.values[node.inputs[0]].dtype else None
        detaches = node.op == "detach" and result.learned
        key = before, type(settings), settings, shape, position, cast, detaches
        reading = self._views.get(key)
        if reading is None and (arrangement := before.arrangement.after(settings, shape, position)):
            source, steps = before.source, before.steps + _step(node, shape, position)
            if cast is not None:
                source, steps = (*source, cast), (*steps, f"as {cast}")
            is_detached, behind = before.is_detached or detaches, (before.sketches, before.weights)
            reading = _Reading(shape, arrangement, source, steps[-_MOST_STEPS:], is_detached, *behind)
            self._views[key] = reading
        return reading

    def _computed(self, node: Node, number: int) -> _Reading:
        shape, own = self._trace.values[node.outputs[number]].shape, respelled(self._trace, node)
        read = [self._readings[operand] for operand in own.operands]
        options = [(name, shown(item)) for name, item in own.options]
        op = self._spelled_out(own) if self._by_value else own.op
        made = (op, options, own.settings, number, [reading.key() for reading in read])
        is_detached = any(reading.is_detached for reading in read)
        step = " ".join([own.op, *(f"{name} {item[:24]}" for name, item in options)]).removeprefix("lift_fresh ")
        steps = (*(earlier for reading in read for earlier in reading.steps), step)
        return _Reading(
            shape, Arrangement.of(shape), (_digest(made),), steps[-_MOST_STEPS:], is_detached, *_behind(read)
        )

    def _spelled_out(self, node: Node) -> str:
        """A write says where it lands, and a draw which of its module's it is, since noise may be shared."""
        if node.op == "write":
            return node.called_as
        if node.outputs[0] in self._trace.unsteady and not node.op.startswith(("empty", "new_empty", "lift_fresh")):
            self._draws[node.call] += 1
            return f"{node.op} {self._draws[node.call]}"
        return node.op

    def of_row(self, row: int, nodes: Sequence[Node], frozen: int) -> Traits | None:
        caller, is_dead, likeness = self._callers[nodes[0].call], True, []
        for node in nodes:
            is_dead = is_dead and self._live.isdisjoint(node.outputs)
            likeness.append(self._likeness(node))
        key = frozen, is_dead, caller, *likeness
        traits = self._traits.get(key, NO_TRAITS)
        if traits is NO_TRAITS:
            traits = self._traits[key] = self._traits_of(nodes, frozen, caller, is_dead)
        return (traits or NO_TRAITS)._replace(dropouts=self._dropouts[row]) if row in self._dropouts else traits

    def by_value(self, row: int, nodes: Sequence[Node]) -> Traits:
        traits = self.of_row(row, nodes, 0) or NO_TRAITS
        wiring = self._wiring([respelled(self._trace, node) for node in nodes])
        return traits._replace(digest=_digest((traits.digest, wiring))) if wiring else traits

    def _source_of(self, value: int) -> int:
        """The value that this one is a view of: a layer's result, an input, a weight or a constant."""
        values, nodes = self._trace.values, self._trace.nodes
        while (index := values[value].producer) is not None and index not in self._row_of and nodes[index].inputs:
            value = nodes[index].inputs[0]
        return value

    def _wiring(self, nodes: Sequence[Node]) -> list[object]:
        """What a layer's edges leave open, since they list each source once, and only of data. Usually nothing."""
        trace, facts = self._trace, list[object]()
        inner = {value: place for place, node in enumerate(nodes) for value in node.outputs}
        for node in nodes:
            operands = [value for value in node.operands if trace.values[value].varies]
            sources = [self._source_of(value) for value in operands]
            if len(nodes) > 1:
                places = [inner.get(source, -1) for source in sources]
                facts.append(sorted(places) if node.op in COMMUTATIVE else places)
            if node.op in COMMUTATIVE:
                keys = [self._readings[value].key() for _, value in sorted(zip(sources, operands, strict=True))]
                facts += [keys] if len(set(sources)) > 1 and keys.count(keys[0]) < len(keys) else []
                continue
            producers = [trace.values[source].producer for source in sources]
            rows = [-1 - source if at is None else at for source, at in zip(sources, producers, strict=True)]
            if 1 < len(set(rows)) < len(rows):  # as in `cat([a, b, a])`
                facts.append(list(map(rows.index, rows)))
            if len(operands) < len(node.operands) and node.kind not in _WITH_OWN_WEIGHTS and node.op != "linear":
                facts.append([value in operands for value in node.operands])  # as in `weight - x`
        for value in (it for node in nodes for it in node.operands if it not in node.carriers and it not in inner):
            if trace.values[value].varies:  # a mask or an index, which has no edge
                own = trace.values[self._source_of(value)]
                maker = None if own.producer is None else trace.nodes[own.producer]
                facts.append((own.lineage.origins, own.lineage.products_before, maker and (maker.op, maker.options)))
        return facts + [node.settings for node in nodes if node.kind is Kind.OTHER and hasattr(node.settings, "stride")]

    def _likeness(self, node: Node) -> tuple[object, ...]:
        """All of a node that its traits can depend on."""
        inputs = node.inputs
        return (
            node.op,
            node.kind,
            type(node.settings),
            node.settings,
            repr(node.options) if node.options else "",  # which keeps 1 apart from True
            len(inputs),
            len(inputs) == 2 and inputs[0] == inputs[1],
            len(node.extras),
            self._trace.values[node.outputs[0]].shape if node.outputs else None,
            *map(self._readings.__getitem__, node.operands),
        )

    def _traits_of(self, written: Sequence[Node], frozen: int, caller: str | None, is_dead: bool) -> Traits | None:
        nodes = [respelled(self._trace, node) for node in written]
        options: dict[str, str] = {}
        facts: list[object] = [node.op for node in nodes[1:]]
        steps: list[str] = []
        for node in nodes:
            for name, item in node.options:
                options[name] = f"{options[name]}; {shown(item)}" if name in options else shown(item)
            for value in node.operands:
                steps += self._readings[value].steps
                if self._readings[value].is_detached:
                    options["detached"] = "true"
            facts += self._facts(node, steps)
        if frozen:
            options["frozen tensors"] = str(frozen)
        same_as = nodes[0].op if nodes[0].op != written[0].op else ""
        read = [self._readings[value] for node in nodes for value in node.operands] if self._by_value else []
        sketches, weights = _behind(read) if read else ((), ())
        if not (options or facts or same_as or is_dead or weights) and caller is None:
            return None
        digest, reads = (_digest(facts), ", ".join(list(dict.fromkeys(steps))[-_MOST_STEPS:])) if facts else ("", "")
        return Traits(options, digest, reads, same_as, [], caller, is_dead, None, list(sketches), list(weights))

    def _facts(self, node: Node, steps: list[str]) -> list[object]:
        """Empty for a node that reads whole tensors, element by element or as its sizes say. Adds to `steps`."""
        values, settings = self._trace.values, node.settings
        if isinstance(settings, Reduce) and len(node.inputs) == 1:
            reading = self._readings[node.inputs[0]]
            steps.append(f"over {_axes(settings.axes)}")
            return [reading.source, reading.arrangement.reduced(settings.axes)]
        is_by_element = self._by_value and settings is None and node.kind in (Kind.OTHER, Kind.ACTIVATION)
        shape = (
            values[node.outputs[0]].shape if (is_by_element or node.kind in _BROADCASTING) and node.outputs else None
        )
        keys = [self._readings[value].key(shape) for value in node.operands]
        facts: list[object] = [sorted(keys, key=repr) if node.op in COMMUTATIVE else keys] if any(keys) else []
        if isinstance(settings, _ALONG_AXES) and node.inputs and node.outputs:
            axes = (settings.axis,) if isinstance(settings, Join | Repeat) else settings.axes
            shape = values[node.outputs[0] if isinstance(settings, Join) else node.inputs[0]].shape
            steps.append(f"along {_axes(axes)}")
            facts.append([(shape[axis : axis + 1], math.prod(shape[axis + 1 :])) for axis in axes])
        if node.kind is Kind.ATTENTION and node.extras:
            steps.append("a mask")
            facts.append("mask")
        return facts

    def of_output(self, key: str, value: int, layers: list[int]) -> Output:
        own, reading = self._trace.values[value], self._readings[value]
        detached = ("detached",) * reading.is_detached
        facts = reading.key() + detached
        digest, reads = (_digest(facts), ", ".join(reading.steps + detached)) if facts else ("", "")
        return Output(key, list(own.shape), own.dtype, layers, digest, reads, None, list(reading.sketches))


def _caller(trace: Trace, call: Call) -> str | None:
    caller = trace.calls[call.parent].module
    return None if is_within(call.module, caller) else caller


def _step(node: Node, shape: tuple[int, ...], position: int) -> tuple[str, ...]:
    """A view in words, as Python would index it."""
    settings = node.settings
    if isinstance(settings, Permute):
        return (f"permuted {', '.join(map(str, settings.order))}",)
    if isinstance(settings, Select):
        index = str(settings.start + position)
    elif isinstance(settings, Split):
        index = f"{position}:{position + shape[settings.axis]}"
    elif isinstance(settings, Slice):
        stop = settings.start + shape[settings.axis] * settings.step
        index = f"{settings.start}:{stop}" + (f":{settings.step}" if settings.step > 1 else "")
    else:
        return ()
    return (f"[{':, ' * settings.axis}{index}]",)
