"""The roofline: each operator takes the longer of its bytes over the bandwidth and its FLOPs over the peak rate."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.figures.traffic import Cost, costs_of
from dl_depth.engine.graph.card import Hardware
from dl_depth.engine.graph.trace import Node, Phase, Trace
from dl_depth.features.hardware.forecast import Forecast, forecast_of, times_of
from dl_depth.features.hardware.needs import Needs, as_held, inference_needs
from dl_depth.support.records import Record, grouped
from dl_depth.support.units import rounded

_Row = tuple[str, str, str]  # a name, a module and a type


class LayerRoofline(Record, frozen=True):
    name: str
    module: str
    type: str
    macs: int
    bytes_moved: int
    intensity: float  # FLOPs per byte
    ms: float
    bound: str  # memory or compute: what limits the operators that take most of its time
    forecast_ms: float | None = None


class Roofline(Record, frozen=True):
    hardware: Hardware
    ms: float
    memory_bound_ms: float  # the part of `ms` in operators that are bound by memory
    macs: int
    bytes_moved: int
    intensity: float
    rates: list[str]  # those of the hardware's that were used, the one with most MACs first
    without_rate: list[str]  # dtypes that the hardware has no rate for, which got that of float32
    needed_bytes: int
    fits: bool
    complete: bool  # if not, an operator's MACs are unknown, and only its bytes were counted
    layers: list[LayerRoofline]  # in the order in which they first run
    tokens_per_second: float | None = None
    weights_known: bool = True  # if not, they were counted at their size before an unknown quantization
    is_estimate: bool = True
    needs: Needs | None = None  # the parts of `needed_bytes`

    def needing(self, needs: Needs) -> "Roofline":
        return self._replace(needs=needs, needed_bytes=needs.total, fits=needs.fits)


def estimates_of(
    trace: Trace,
    hardware: Hardware,
    table: LayerTable | None = None,
    *,
    costs: Sequence[Cost] | None = None,
    needs: Needs | None = None,
    tokens: int | None = None,
    batches: int = 1,
) -> tuple[Roofline, Forecast]:
    """Rows are those of the layer table, if there is one. Operators that it leaves out, such as copies, get theirs.

    A training step may take several `batches`, each of these `tokens`.
    """
    trace = as_held(trace, hardware.capability)
    by_row: dict[_Row, list[Cost]] = defaultdict(list)
    by_precision: Counter[str] = Counter()
    costs, forecasts = costs or costs_of(trace), defaultdict[_Row, float](float)
    times, tokens = times_of(trace, costs, hardware, batches), tokens and tokens * batches
    for index, (node, cost, ms) in enumerate(zip(trace.nodes, costs, times.each(), strict=True)):
        if batches > 1 and node.phase is not Phase.OPTIMIZER:
            cost = Cost(batches * cost.macs, batches * cost.bytes_moved, cost.precision)
        if cost.macs or cost.bytes_moved:
            layer = table.layers[table.row_of[index]] if table and index in table.row_of else None
            row = (layer.label, layer.module, layer.type) if layer else _row_of(trace, node)
            by_row[row].append(cost)
            forecasts[row] += ms
        by_precision[cost.precision] += cost.macs
    by_rate = grouped(+by_precision, hardware.rate_for)
    every = [cost for own in by_row.values() for cost in own]
    whole = _added_up(("", "", ""), every, hardware)
    needs = needs or inference_needs(trace, hardware.memory_bytes, hardware.capability)
    roofline = Roofline(
        hardware=hardware,
        ms=whole.ms,
        memory_bound_ms=rounded(_milliseconds(every, hardware)["memory"]),
        macs=whole.macs,
        bytes_moved=whole.bytes_moved,
        intensity=whole.intensity,
        rates=sorted(by_rate, key=lambda rate: -sum(by_precision[own] for own in by_rate[rate])),
        without_rate=sorted(set(by_rate.get("float32", ())) - {"float32", "tf32"}),
        needed_bytes=needs.total,
        fits=needs.fits,
        needs=needs,
        complete=not trace.uncounted,
        layers=[_added_up(row, own, hardware, rounded(forecasts[row])) for row, own in by_row.items()],
        tokens_per_second=rounded(1000 * tokens / whole.ms) if tokens and whole.ms else None,
        weights_known=all(parameter.is_size_known for parameter in trace.parameters),
    )
    return roofline, forecast_of(trace, costs, times, hardware, tokens)


def _row_of(trace: Trace, node: Node) -> _Row:
    module, call = trace.module_of(node), trace.calls[node.call]
    if module and (call.is_leaf or module != call.module):
        return module, module, trace.module_types[module]
    return f"{module}:{node.op}".removeprefix(":"), module, node.op


def _milliseconds(costs: list[Cost], hardware: Hardware) -> dict[str, float]:
    """The time of the operators that memory limits, and of those that compute limits."""
    spent = {"memory": 0.0, "compute": 0.0}
    for cost in costs:
        moving = cost.bytes_moved / hardware.bytes_per_second
        computing = 2 * cost.macs / hardware.flops_per_second[hardware.rate_for(cost.precision)]
        spent["memory" if moving >= computing else "compute"] += 1000 * max(moving, computing)
    return spent


def _added_up(row: _Row, costs: list[Cost], hardware: Hardware, forecast_ms: float | None = None) -> LayerRoofline:
    macs, moved = sum(cost.macs for cost in costs), sum(cost.bytes_moved for cost in costs)
    spent = _milliseconds(costs, hardware)
    intensity, bound = rounded(2 * macs / max(moved, 1)), max(spent, key=spent.__getitem__)
    return LayerRoofline(*row, macs, moved, intensity, rounded(sum(spent.values())), bound, forecast_ms)
