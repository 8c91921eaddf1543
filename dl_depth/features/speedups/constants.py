"""Finds tensors that each call builds again from no input and no weight, such as a table of positions."""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from dl_depth.engine.graph.trace import REARRANGING, Kind, Node, Trace
from dl_depth.features.speedups.change import Change
from dl_depth.features.speedups.dataflow import Dataflow, without_nodes
from dl_depth.features.speedups.other_calls import is_up_to_caller, varies_by_call
from dl_depth.features.speedups.recording import Recordings
from dl_depth.features.speedups.statements import line_of, show_lines, statement_at
from dl_depth.support.records import grouped

_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson", "exponential", "dropout", "gamma")
_UNWRITTEN = ("empty", "new_empty")


def built_constants(flow: Dataflow) -> dict[int, set[int]]:
    """Returns the kernels of each constant that takes more than one to build, by the last of them."""
    trace = flow.trace
    steady = _steady_nodes(flow)
    needed = flow.needed_nodes() if steady else set()
    finished = [
        index
        for index in sorted(steady & needed)
        if any(reader not in steady for value in trace.nodes[index].outputs for reader in flow.readers[value])
    ]
    behind = [_kernels_behind(trace, index, steady) for index in finished]
    return {max(kernels): kernels for kernels in behind if len(kernels) > 1}


def constant_changes(flow: Dataflow, kernels: dict[int, set[int]], recordings: Recordings) -> Iterator[Change]:
    """Yields a change for each class of module that finishes such constants, and could keep them as buffers."""
    trace = flow.trace
    movable = _movable_constants(flow, kernels, recordings)
    taken: set[int] = set()
    for ends in grouped(movable, lambda end: _maker(flow, end)).values():
        removed = {index for end in ends for index in kernels[end]} - taken
        sources = list(dict.fromkeys(trace.nodes[index].source for index in sorted(removed)))
        if len(removed) < 2 or not sources[-1]:
            continue
        taken |= removed
        source = sources[-1]
        file_name = source.rpartition(":")[0]
        lines = [line_of(each) for each in sources if each and each.startswith(f"{file_name}:")]
        notes = [f"In __init__, with the work on constants of {show_lines(lines)}."]
        modules = flow.modules_of(sorted(removed))
        title = "Build a constant once"
        code = "\n".join(dict.fromkeys(_code(trace.nodes[end].source) for end in ends))
        yield Change("constant", title, modules, source, code, without_nodes(trace, removed), notes)


def _movable_constants(flow: Dataflow, kernels: dict[int, set[int]], recordings: Recordings) -> list[int]:
    """Returns the last kernels of the constants for which a buffer is right in every call of their line."""
    movable = []
    training = Dataflow(recordings.in_training) if kernels and recordings.in_training else None
    kernels_in_training = built_constants(training) if training else {}
    for source, ends in grouped(kernels, lambda end: flow.trace.nodes[end].source).items():
        owners = map(recordings.module.get_submodule, flow.modules_of(ends))
        if not source or not all(_is_in_method_of(owner, source) for owner in owners) or _asks_for_mode(source):
            continue
        if not all(_is_known_in_init(flow.trace, index) for end in ends for index in kernels[end]):
            continue
        recipes = _recipes_at(flow, kernels, source)
        if recipes and (training is None or _recipes_at(training, kernels_in_training, source) == recipes):
            movable += ends
    return sorted(movable)


def _is_known_in_init(trace: Trace, index: int) -> bool:
    """Returns whether a kernel depends on no argument, no size of one, and no tensor that a checkpoint may load."""
    node = trace.nodes[index]
    file, statement = statement_at(node.source)
    if statement is None or varies_by_call(file, statement) or is_up_to_caller(file, statement):
        return False
    return not _reads_stored_tensor(trace, node)


def _reads_stored_tensor(trace: Trace, node: Node) -> bool:
    """Returns whether a node reads a tensor from before the pass, or a view of one."""
    if node.op == "lift_fresh":  # its operand is the numbers that the code spells
        return False
    for value in node.operands:
        maker = trace.values[value].producer
        if maker is None or (trace.nodes[maker].kind is Kind.VIEW and _reads_stored_tensor(trace, trace.nodes[maker])):
            return True
    return False


def _is_in_method_of(module: nn.Module, source: str) -> bool:
    """Returns whether a line is in one of a module's own methods, from which `self` reaches its buffers."""
    file_name = Path(source.rpartition(":")[0]).name
    members = (member for kind in type(module).__mro__ for member in vars(kind).values())
    for method in filter(inspect.isfunction, members):
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        if Path(code.co_filename).name == file_name and any(line == line_of(source) for *_, line in code.co_lines()):
            return True
    return False


def _asks_for_mode(source: str) -> bool:
    """Returns whether a line's function reads `training`, other than to pass it on by keyword, as to a dropout."""
    file, statement = statement_at(source)
    if statement is None:
        return False
    reads = (node for node in ast.walk(file.function_of(statement)) if isinstance(node, ast.Attribute))
    return any(node.attr == "training" and not isinstance(file.parent(node), ast.keyword) for node in reads)


def _recipes_at(flow: Dataflow, kernels: dict[int, set[int]], source: str) -> dict[str, list[str]] | None:
    """Returns the operators of the constant that each module finishes at this line.

    It returns None unless each module that runs the line finishes just one there. Two may differ in their numbers.
    """
    nodes = flow.trace.nodes
    ends = [end for end in kernels if nodes[end].source == source]
    recipes = {flow.running(nodes[end]): [nodes[index].op for index in sorted(kernels[end])] for end in ends}
    calls = {node.call for node in nodes if node.source == source}
    module_calls = {call for call in calls if not _is_torchs_own_call(flow, call)}
    if len(recipes) < len(ends) or module_calls != {nodes[end].call for end in ends}:
        return None
    return recipes


def _maker(flow: Dataflow, index: int) -> tuple[str, str]:
    """Returns the class and the file whose code runs a node. All that it builds is one piece of advice."""
    node = flow.trace.nodes[index]
    return flow.trace.module_types.get(flow.running(node), ""), (node.source or "").rpartition(":")[0]


def _steady_nodes(flow: Dataflow) -> set[int]:
    """Returns the nodes whose results are the same in every call, and are neither written later nor kept."""
    trace = flow.trace
    values = trace.values
    # Once Python has read data, any number may have come from it.
    first_read = min([*trace.waits, len(trace.nodes)])
    written_later = {value.allocation for value in values if value.varies or value.learned} - {None}
    changing = _changing_state(flow)
    steady: set[int] = set()
    for index, node in enumerate(trace.nodes[:first_read]):
        if not node.outputs or any(values[value].varies or values[value].learned for value in node.outputs):
            continue
        makers = [values[value].producer for value in node.operands]
        if not changing.isdisjoint(node.operands) or any(maker is not None and maker not in steady for maker in makers):
            continue
        is_own = node.kind is not Kind.VIEW
        is_shared = any(flow.escapes(value) or values[value].allocation in written_later for value in node.outputs)
        if _is_repeatable(node) and not (is_own and is_shared) and not _is_torchs_own_call(flow, node.call):
            steady.add(index)
    return steady


def _changing_state(flow: Dataflow) -> set[int]:
    """Returns the tensors from before the pass that it writes, or from which it makes one that it keeps."""
    trace = flow.trace
    changing: set[int] = set()
    for node in reversed(trace.nodes):
        is_constant = not any(trace.values[value].varies for value in node.outputs)
        is_kept = node.kind is not Kind.VIEW and any(map(flow.escapes, node.outputs))
        if not changing.isdisjoint(node.outputs) or (is_kept and is_constant):
            changing.update(node.operands)
        elif is_kept and node.inputs and trace.values[node.outputs[0]].allocation is None:  # written in place
            changing.add(node.inputs[0])
    return changing


def _is_repeatable(node: Node) -> bool:
    """Returns whether an operator gives the same each time. An array from outside torch may not."""
    if node.kind is Kind.UNKNOWN or node.op.startswith(_UNWRITTEN) or any(word in node.op for word in _RANDOM):
        return False
    return node.op != "lift_fresh" or bool(node.options)


def _is_torchs_own_call(flow: Dataflow, call: int) -> bool:
    """Returns whether a call is of one of torch's modules, whose work the user cannot move."""
    kind = flow.trace.module_types.get(flow.trace.calls[call].module, "")
    return hasattr(nn, kind) and kind != "Module"


def _kernels_behind(trace: Trace, end: int, steady: set[int]) -> set[int]:
    """Returns the nodes that compute a constant, less its views, and less its casts if it has nothing else."""
    found = set()
    pending = [end]
    while pending:
        index = pending.pop()
        if index not in found:
            found.add(index)
            makers = (trace.values[value].producer for value in trace.nodes[index].operands)
            pending += [maker for maker in makers if maker is not None and maker in steady]
    if all(trace.nodes[index].kind in REARRANGING for index in found):
        return set()
    return {index for index in found if trace.nodes[index].kind is not Kind.VIEW}


def _code(source: str | None) -> str:
    """Returns in words how to keep the constant. The lines that must move are no edit that could be tried."""
    _, statement = statement_at(source)
    name = "it"
    if isinstance(statement, ast.Assign):
        target = statement.targets[0]
        target = target.value if isinstance(target, ast.Subscript) else target
        reads = {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
        if isinstance(target, ast.Name) and target.id not in reads:
            name = f"`{target.id}`"
    return f"# Keep {name} with register_buffer, and persistent=False."
