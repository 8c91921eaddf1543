"""The versioned result of a profile."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from dl_depth.analysis import memory
from dl_depth.analysis.caches import cache_bytes
from dl_depth.analysis.depth.paths import Depth
from dl_depth.analysis.depth.shortcuts import find_projections, trace_ancestry
from dl_depth.analysis.depth.topology import Topology
from dl_depth.analysis.experts import find_routing
from dl_depth.analysis.layers import WEIGHT_KINDS, Layer, LayerTable
from dl_depth.analysis.receptive_field.fields import ReceptiveField, ReceptiveFields
from dl_depth.analysis.shapes.merges import Merge, MergeFinder, Problem, explain_each
from dl_depth.analysis.tokens import count_tokens
from dl_depth.analysis.traits import Output
from dl_depth.graph.nodes import UNREGISTERED, Graph, Kind, Node
from dl_depth.graph.settings import Mix
from dl_depth.graph.shapes import Input
from dl_depth.results.base import Result
from dl_depth.results.decoding import Decode
from dl_depth.results.measurements import Gradients, Training
from dl_depth.results.roofline import Hardware, Roofline, pass_roofline
from dl_depth.results.train_step import TrainStep
from dl_depth.support.errors import DlDepthError


@dataclass(frozen=True)
class Params:
    total: int
    trainable: int
    unused: int
    unused_names: list[str]
    unregistered: int  # read by the pass, but missing from model.parameters()
    from_constants: bool = False  # those of frozen TorchScript, which no longer says what was a parameter
    active: int | None = None  # the total, less the experts that one token is not routed to


@dataclass(frozen=True)
class Macs:
    total: int
    complete: bool  # if not, `total` is a lower bound
    uncounted: list[str]
    by_kind: dict[str, int]
    data_dependent: list[str]  # the lines where a value computed from the input steered the pass
    left_out: list[str] = field(default_factory=list)  # Fourier transforms, which are no products but are not free
    masked_experts: int = 0  # not in the total: experts that the code runs, and then masks
    per_token: int | None = None


@dataclass(frozen=True)
class Memory:
    weight_bytes: int
    buffer_bytes: int
    peak_activation_bytes: int
    weights_known: bool = True  # if not, `weight_bytes` is their size before an unknown quantization
    cache_bytes: int | None = None  # the part of the activations that the pass returns as its cache


@dataclass(frozen=True)
class Module:
    """A module that holds others, with the first output of its last call."""

    type: str
    output_shape: list[int] | None


@dataclass(frozen=True)
class Shapes:
    ok: bool
    merges: list[Merge]
    problems: list[Problem]
    stopped: str | None = None  # an error after a mismatch, past which nothing was checked


@dataclass(frozen=True)
class Latency:
    device: str
    runs: int
    median_ms: float
    quartiles_ms: list[float]
    min_ms: float
    threads: int


@dataclass(frozen=True)
class Difference:
    reason: str
    amount: int  # theirs less ours


@dataclass(frozen=True)
class Opinion:
    """Another tool's total: ours, plus the differences, plus what is unexplained."""

    tool: str
    metric: str
    ours: int
    theirs: int | None
    differences: list[Difference] = field(default_factory=list)
    unexplained: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Violation:
    """`value` is over `allowed`, the ceiling that `limit` comes to. `modules` caused most of it."""

    metric: str
    model: str
    limit: str
    value: float
    allowed: float
    baseline: float | None
    modules: list[str]
    message: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Result):
    """The profile of one model on one set of inputs."""

    model: str
    args: dict[str, str]
    inputs: list[Input]
    params: Params
    macs: Macs
    depth: Depth
    receptive_field: ReceptiveField
    memory: Memory
    layer_counts: dict[str, int]
    shapes: Shapes
    modules: dict[str, Module]
    layers: list[Layer]
    outputs: list[str]  # the layers where paths end
    returned: list[Output] | None = None  # None in a report that has no traits
    operators: dict[str, str] = field(default_factory=dict)  # each that ran, and the module where it first did
    notes: list[str] = field(default_factory=list)
    decode: Decode | None = None
    latency: Latency | None = None
    verification: list[Opinion] | None = None
    gradients: Gradients | None = None
    training: Training | None = None
    violations: list[Violation] | None = None
    dtype: str | None = None  # what the model was cast to
    train_step: TrainStep | None = None
    roofline: Roofline | None = None

    @property
    def mismatches(self) -> list[Problem]:
        return [problem for problem in self.shapes.problems if problem.kind == "mismatch"]

    def unbroken(self) -> "Report":
        if self.mismatches:
            raise BrokenModel(self)
        return self


class BrokenModel(DlDepthError):
    """The forward pass fails on shapes. `report` describes the model as if each had been fixed."""

    def __init__(self, report: Report) -> None:
        self.report = report
        lines = [f"The forward pass of {report.model} fails on {', '.join(map(str, report.inputs))}."]
        for problem, (heading, *details) in explain_each(report.mismatches):
            code = (problem.fix["code"] or "").splitlines()
            lines += [heading, *(f"  {line}" for line in [*details, f"Fix: {problem.fix['advice']}", *code])]
        super().__init__("\n".join(lines))


def build_report(graph: Graph, model: str, args: dict[str, Any], hardware: Hardware | None = None) -> Report:
    routing = find_routing(graph)
    graph = routing.graph
    topology = Topology(graph)
    ancestry = trace_ancestry(topology)
    fields = ReceptiveFields(graph)
    live = memory.live_bytes(graph)
    table = LayerTable(topology, find_projections(topology, ancestry), fields, live)
    merges = MergeFinder(topology, ancestry, table)
    unused = [parameter for index, parameter in enumerate(graph.parameters) if index not in table.used]
    uncounted = sorted({node.op for node in graph.nodes if node.kind is Kind.UNKNOWN})
    by_kind: Counter[str] = Counter()
    for layer in table.layers:
        by_kind[layer.kind] += layer.macs
    counts = Counter(layer.kind for layer in table.layers)
    return Report(
        model=model,
        args={name: repr(value) for name, value in sorted(args.items())},
        inputs=list(graph.input_specs),
        params=Params(
            total=sum(parameter.elements for parameter in graph.parameters),
            trainable=sum(parameter.elements for parameter in graph.parameters if parameter.trainable),
            unused=sum(parameter.elements for parameter in unused),
            unused_names=[parameter.name for parameter in unused if parameter.elements],
            unregistered=sum(parameter.elements for parameter in graph.parameters if parameter.owner == UNREGISTERED),
            from_constants=graph.is_frozen,
            active=routing.active_parameters,
        ),
        macs=Macs(
            total=by_kind.total(),
            complete=not uncounted,
            uncounted=uncounted,
            by_kind=dict((+by_kind).most_common()),
            data_dependent=list(graph.value_reads),
            left_out=sorted({node.called_as.partition(".")[0] for node in graph.nodes if _is_fourier(node)}),
            masked_experts=routing.masked_macs,
            per_token=round(by_kind.total() / tokens) if (tokens := count_tokens(graph)) else None,
        ),
        depth=table.paths.depth(),
        receptive_field=fields.of_model(),
        memory=Memory(
            memory.weight_bytes(graph),
            graph.buffer_bytes,
            memory.peak_activation_bytes(graph, live),
            weights_known=all(parameter.is_size_known for parameter in graph.parameters),
            cache_bytes=cache_bytes(graph),
        ),
        layer_counts={kind: counts[kind] for kind in WEIGHT_KINDS},
        shapes=Shapes(not merges.problems, merges.merges, merges.problems, graph.failure),
        modules=_containers(graph),
        layers=table.layers,
        outputs=table.outputs,
        returned=table.returned(),
        operators=_operators(graph),
        roofline=pass_roofline(graph, hardware, table) if hardware else None,
    )


def _operators(graph: Graph) -> dict[str, str]:
    """Both as the model called them, such as `einsum`, and as their parts."""
    first = {(node.called_as.partition(".")[0], node.op): node.call for node in reversed(graph.nodes)}
    latest_first = sorted(first.items(), key=lambda item: -item[1])
    return dict(
        sorted({name: graph.calls[call].module for names, call in latest_first for name in names if name}.items())
    )


def _is_fourier(node: Node) -> bool:
    return isinstance(node.settings, Mix) and node.settings.is_fourier


def _containers(graph: Graph) -> dict[str, Module]:
    shapes = {call.module: list(call.output_shape) for call in graph.calls if call.output_shape is not None}
    parents = {path.rpartition(".")[0] for path in graph.module_types}
    return {path: Module(kind, shapes.get(path)) for path, kind in graph.module_types.items() if path in parents}
