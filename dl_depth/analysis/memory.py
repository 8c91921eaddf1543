"""Weight memory, and activation memory from the lifetimes of tensors."""

from dl_depth.graph.nodes import Graph


def weight_bytes(graph: Graph) -> int:
    return round(sum(parameter.elements * parameter.element_bytes for parameter in graph.parameters))


def built_weight_bytes(graph: Graph) -> int:
    """What the weights take in a real run of ours."""
    return weight_bytes(graph) + round(sum(item.elements * item.unpacking_bytes for item in graph.parameters))


def live_bytes(graph: Graph) -> list[int]:
    """For each node, the size of the tensors that exist while it runs. Each dies after its last use."""
    end = len(graph.nodes)
    first: dict[int | None, int] = {graph.values[value].allocation: 0 for value in graph.inputs}
    last = dict(first)
    allocations = [value.allocation for value in graph.values]
    for index, node in enumerate(graph.nodes):
        for value in node.operands + node.outputs:
            allocation = allocations[value]
            if allocation not in last:
                first[allocation] = index
            last[allocation] = index
    last.update((graph.values[value].allocation, end) for value in graph.outputs)
    change = [0] * (end + 2)
    for allocation, born in first.items():
        if allocation is not None:
            change[born] += graph.allocations[allocation]
            change[last[allocation] + 1] -= graph.allocations[allocation]
    live, total = [], 0
    for step in change[:end]:
        total += step
        live.append(total)
    return live


def peak_activation_bytes(graph: Graph, live: list[int] | None = None) -> int:
    at_the_start = sum(graph.allocations[index] for index in range(len(graph.inputs)))
    return max([at_the_start, *(live_bytes(graph) if live is None else live)])
