"""Which nodes are weight layers, which of them are fused, and which feed which (rules 1 to 5 of docs/depth.md).

Paths run through *vertices*: the inputs, then the weight layers in the order they ran. Each is one bit of a set.
The *frontier* of a value is the set of vertices that reach it without crossing another weight layer.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dl_depth.engine.figures.depth.bitsets import is_subset, members, union
from dl_depth.engine.graph.trace import Kind, Node, Trace, Value

_MAY_BE_LAYERS = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.RECURRENT, Kind.GATHER)
_PRODUCTS = (Kind.MULTIPLY, Kind.PRODUCT, Kind.ATTENTION)


def layer_kind(values: Sequence[Value], node: Node) -> str | None:
    """What sort of weight layer this node is, if it is one."""
    kind = node.kind
    if kind not in _MAY_BE_LAYERS:
        return None
    if kind is Kind.CONVOLUTION:
        kernel = values[node.inputs[1]]
        return "convolution" if kernel.learned or kernel.varies else None
    if kind is Kind.RECURRENT:
        return "recurrent"
    if not any(values[value].is_weight for value in node.inputs):
        return None
    if kind is Kind.PRODUCT:
        return "linear"
    return "lookup" if any(values[value].carries for value in node.selectors) else None


def _may_route(trace: Trace, node: Node) -> bool:
    """Whether this is a look-up by indices that a layer could have decided, and not by the input itself."""
    return node.kind is Kind.GATHER and any(trace.values[value].producer is not None for value in node.selectors)


class _Routed(NamedTuple):
    """Marks the data inside one expert of a mixture."""

    routers: int
    expert: int | None  # the value that its first layers read, once one has


class Topology:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        candidates = (index for index, node in enumerate(trace.nodes) if node.kind in _MAY_BE_LAYERS)
        layers = [index for index in candidates if layer_kind(trace.values, trace.nodes[index])]
        self.vertex_of = {node: vertex for vertex, node in enumerate(layers, len(trace.inputs))}
        self.node_of = dict(enumerate(layers, len(trace.inputs)))
        self.frontier: list[int] = []
        self.feed: dict[int, int] = {}  # for each fused layer on a path from an input, the frontier that it reads
        self.merging: set[int] = set()  # the nodes whose operands have different frontiers
        self._fused_into: dict[int, int] = {}
        self.routers: set[int] = set()  # those that are fused with their experts
        self._may_route = any(_may_route(trace, node) for node in trace.nodes if node.selectors)
        self.starters = self._inputs_that_start_paths()
        while self._sweep():  # a fusion can show that later layers share their input
            pass
        self.ends = self._outputs_that_end_paths()

    def leader(self, vertex: int) -> int:
        """The layer that stands for this one and for all that are fused with it."""
        while vertex in self._fused_into:
            vertex = self._fused_into[vertex]
        return vertex

    def carriers(self, node: Node) -> Sequence[int]:
        """The operands whose paths go on through this node."""
        frontier, carriers = self.frontier, node.carriers
        if 0 < len(carriers) <= 2 and frontier[carriers[0]] and frontier[carriers[-1]]:
            return carriers
        reached = [value for value in carriers if frontier[value]]
        return reached or [value for value in node.selectors if frontier[value]]

    def _inputs_that_start_paths(self) -> int:
        """The inputs that a layer reads before they have mixed with a layer's output (rule 3)."""
        trace = self.trace
        if len(trace.inputs) == 1:
            return int(any(trace.nodes[index].carriers for index in self.vertex_of))  # it has nothing to mix with
        mixed = 1 << len(trace.inputs)
        self.frontier = frontier = [0] * len(trace.values)
        for vertex, value in enumerate(trace.inputs):
            frontier[value] = 1 << vertex
        starters = 0
        for index, node in enumerate(trace.nodes):
            read = [frontier[value] for value in self.carriers(node)]
            if index in self.vertex_of and read:
                starters |= union(bits for bits in read if bits < mixed)
                read = [mixed]
            self._set_frontiers(node, union(read))
        return starters

    def _set_frontiers(self, node: Node, vertices: int) -> None:
        for value in node.outputs:
            if self.trace.values[value].lineage.flow:
                self.frontier[value] = vertices

    def _sweep(self) -> bool:
        """Work out every frontier with the fusions known so far. Returns whether it found more."""
        trace = self.trace
        known = len(self._fused_into) + len(self.routers)
        self.frontier = frontier = [0] * len(trace.values)
        self.feed, self.merging = {}, set()
        for starter in members(self.starters):
            frontier[trace.inputs[starter]] = 1 << starter
        siblings: defaultdict[int, int] = defaultdict(int)
        experts = _Experts(self) if self._may_route else None
        for index, node in enumerate(trace.nodes):
            carriers = self.carriers(node)
            result = frontier[carriers[0]] if carriers else 0
            for value in carriers[1:]:
                if frontier[value] != result:
                    self.merging.add(index)
                    result = union(map(frontier.__getitem__, carriers))
                    break
            vertex = self.vertex_of.get(index)
            if experts:
                experts.follow(node, carriers, vertex, result)
            if vertex is not None and result:
                leader = self.leader(vertex)
                self.feed.setdefault(leader, result)
                siblings[result] |= 1 << leader
                result = 0 if vertex in self.routers else 1 << leader
            elif index in self.merging and node.kind in _PRODUCTS:
                result = frontier[carriers[0]]
                for value in carriers[1:]:
                    result = self._multiply(result, frontier[value], siblings)
            self._set_frontiers(node, result)
        return len(self._fused_into) + len(self.routers) > known

    def _multiply(self, left: int, right: int, siblings: dict[int, int]) -> int:
        """The frontier of a product. Two layers count as one if they share their input, like query and key (rule 2).

        Layers that are in both factors met earlier, in a sum, and stay apart.
        """
        few, many = sorted((left & ~right, right & ~left), key=int.bit_count)
        result = left | right
        for vertex in members(few):
            partners = siblings.get(self.feed.get(vertex, 0), 0) & many
            if partners:
                partner = next(members(partners))
                many ^= 1 << partner
                self.fuse(vertex, partner)
                result ^= 1 << max(vertex, partner)
        return result

    def fuse(self, first: int, second: int) -> None:
        earlier, later = sorted((self.leader(first), self.leader(second)))
        if earlier != later:
            self._fused_into[later] = earlier

    def _outputs_that_end_paths(self) -> list[int]:
        """The outputs, less those whose paths all go on to another output, such as features beside logits (rule 5)."""
        outputs = [value for value in self.trace.outputs if self.frontier[value]]
        reaching = union(self.frontier[value] for value in outputs)
        continuing = 0
        for vertex in sorted(self.feed, reverse=True):
            if reaching >> vertex & 1:
                reaching |= self.feed[vertex]
                continuing |= self.feed[vertex]
        return [value for value in outputs if not is_subset(self.frontier[value], continuing)]


class _Experts:
    """Finds routed experts: layers that read rows, or use weights, picked by indices that a layer computed."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._steered_by: dict[int, int] = {}  # values without paths, and the layers that decided them
        self._routed: dict[int, _Routed] = {}
        self._first: dict[tuple[int, int, int], int] = {}
        self._seen: Counter[tuple[int, int | None, int]] = Counter()

    def follow(self, node: Node, carriers: Sequence[int], vertex: int | None, feed: int) -> None:
        values = self._topology.trace.values
        steered = self._steered_by
        if vertex is not None and vertex in self._topology.routers:
            steered.update(dict.fromkeys(node.outputs, 1 << vertex))
            return
        decided_by = union(steered.get(value, 0) for value in node.operands) if steered else 0
        for value in node.outputs:
            if not values[value].carries or not feed:
                layers = (decided_by | feed) >> len(self._topology.trace.inputs) << len(self._topology.trace.inputs)
                if layers and values[value].varies:
                    steered[value] = layers
        mark = self._mark(node, carriers)
        if mark and vertex is not None and feed:
            mark = self._join(vertex, feed, mark, carriers[0])
        if mark:
            self._routed.update(dict.fromkeys(node.outputs, mark))

    def _mark(self, node: Node, carriers: Sequence[int]) -> _Routed | None:
        if node.kind is Kind.GATHER:
            routers = union(self._steered_by.get(value, 0) for value in node.selectors)
            if routers:
                return _Routed(routers, None)
        if not self._routed:
            return None
        marks = {self._routed.get(value) for value in carriers or node.inputs[:1]}
        if marks == {None} and node.kind is Kind.PRODUCT:
            values = self._topology.trace.values
            marks = {self._routed.get(value) for value in node.inputs if values[value].is_weight}
        return marks.pop() if len(marks) == 1 else None

    def _join(self, vertex: int, feed: int, mark: _Routed, read: int) -> _Routed:
        """Fuses this layer with its counterpart in the first expert, and with a router that shares its input."""
        topology = self._topology
        if mark.expert is None:
            mark = _Routed(mark.routers, read)
            for router in members(mark.routers):
                if topology.feed.get(topology.leader(router)) == feed:
                    topology.routers.add(router)
                    topology.fuse(router, vertex)
        self._seen[mark.routers, mark.expert, feed] += 1
        position = self._seen[mark.routers, mark.expert, feed]
        topology.fuse(self._first.setdefault((mark.routers, feed, position), vertex), vertex)
        return mark
