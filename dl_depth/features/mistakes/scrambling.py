"""Finds reshapes that stand where a permute should, so that features and positions change places."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from dl_depth.engine.graph.settings import Permute, Slice
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.engine.graph.trace import REARRANGING, Kind, Node, Trace
from dl_depth.features.mistakes.flow import AxisFlow
from dl_depth.features.mistakes.labels import BATCH, FEATURES, Factor, labels_of, size_of
from dl_depth.features.mistakes.result import Mistake, mistake_at

_RESHAPES = ("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "_reshape_alias")
_MOST_FACTORS = 6  # whose orders are tried
_MOST_STEPS = 20  # from a reshape to the layer that shows what it was meant to give


def find_scrambling(flow: AxisFlow, live: set[int]) -> Iterator[Mistake]:
    """Yields each reshape whose sizes fit its operand's only once features and positions are put in another order."""
    trace = flow.trace
    for index, node in enumerate(trace.nodes):
        if node.kind not in REARRANGING or node.op not in _RESHAPES or live.isdisjoint(node.outputs):
            continue
        if flow.is_torchs_attention(node):  # its reshapes are right
            continue
        factors = [factor for axis in flow.states[node.inputs[0]].axes for factor in axis]
        before, after = trace.values[node.inputs[0]].shape, trace.values[node.outputs[0]].shape
        if 0 in after or math.prod(before) != math.prod(after):
            continue
        swapped = _swapped_roles(factors, [size for size in after if size > 1])
        if not swapped and _may_be_a_permute(flow, node) and _is_misread(flow, index):
            swapped = "features and positions"
        if not swapped and _spills_features_into_pixels(factors, after):
            swapped = "positions and features"
        if not swapped and _gives_channels_of_other_axes(flow, index, factors):
            swapped = "channels and positions"
        if swapped and not _is_a_skew(flow.trace, index):
            evidence = f"{show_shape(before)} is read as {show_shape(after)}, so {swapped} change places."
            fix = "Move the axes with permute or transpose. A reshape only splits and merges them, in their order."
            yield mistake_at(trace, node, "scrambled", evidence, fix)


def _spills_features_into_pixels(factors: list[Factor], after: Shape) -> bool:
    """Returns whether patches, each with its pixels and then its channels, are read as a map with its channels first.

    >>> patches = [Factor(BATCH, 3), Factor(4, 4), Factor(8, 4), *(Factor(FEATURES, size) for size in (2, 2, 5))]
    >>> _spills_features_into_pixels(patches, (3, 5, 8, 8))
    True
    """
    rank = len(after) - 2
    sample = [factor for factor in factors if factor.labels != BATCH]
    if rank < 2 or list(map(_role, sample)) != ["positions"] * rank + ["features"] * (rank + 1):
        return False
    grid, pixels, channels = sample[:rank], sample[rank:-1], sample[-1]
    sides = [count.size * side.size for count, side in zip(grid, pixels, strict=True)]
    return after[1:] == (channels.size, *sides)


def _gives_channels_of_other_axes(flow: AxisFlow, index: int, factors: list[Factor]) -> bool:
    """Returns whether a reshape lists whole axes of the input in another order, for a convolution to read as channels.

    An input's own channels carry no label as features, so only the layer that reads them shows what they are.
    """
    trace = flow.trace
    result = trace.nodes[index].outputs[0]
    after = trace.values[result].shape
    if len(after) < 3 or not all(map(_role, factors)):
        return False
    sizes = [size for size in after[1:] if size > 1]
    last = factors[-len(sizes) :]
    last_sizes = [factor.size for factor in last]
    if after[1] == 1 or sorted(last_sizes) != sorted(sizes) or set(map(_role, last)) != {"positions"}:
        return False
    if after[1] in itertools.accumulate(last_sizes, operator.mul):  # the channels are whole axes, merged in order
        return False
    later = trace.nodes[index + 1 : index + _MOST_STEPS]
    return any(node.kind is Kind.CONVOLUTION and node.inputs[0] == result for node in later)


def _is_a_skew(trace: Trace, index: int) -> bool:
    """Returns whether this reshape is cut short and then reshaped again, which shifts each row by one more place.

    Attention with relative positions does that on purpose.
    """
    value = trace.nodes[index].outputs[0]
    is_cut = False
    for node in trace.nodes[index + 1 : index + _MOST_STEPS]:
        if value not in node.inputs:
            continue
        if node.kind not in REARRANGING or node.op in _RESHAPES or isinstance(node.settings, Permute):
            return is_cut and node.op in _RESHAPES
        is_cut |= isinstance(node.settings, Slice) and trace.values[node.outputs[0]].shape != trace.values[value].shape
        value = node.outputs[0]
    return False


def _may_be_a_permute(flow: AxisFlow, node: Node) -> bool:
    """Returns whether the result has the operand's sizes in some order, with positions at the features' size.

    Where sizes coincide, as for 16 channels on a map of 4 by 4, such a reshape also splits and merges in order.
    """
    before, after = (flow.trace.values[value].shape for value in (node.inputs[0], node.outputs[0]))
    if sorted(before) != sorted(after):
        return False
    widths = [size_of(axis) for axis in flow.states[node.inputs[0]].axes if labels_of(axis) == FEATURES]
    axes = flow.states[node.outputs[0]].axes
    return any(size_of(axis) in widths and set(map(_role, axis)) == {"positions"} for axis in axes)


def _is_misread(flow: AxisFlow, index: int) -> bool:
    """Returns whether the first layer that needs features from this node's result gets positions instead."""
    following = set(flow.trace.nodes[index].outputs)
    for later, node in enumerate(flow.trace.nodes[index : index + _MOST_STEPS], index):
        if not following.isdisjoint(node.inputs):
            if isinstance(node.settings, Permute):  # so the code does move its axes
                return False
            if later in flow.read_as_features:
                return flow.read_as_features[later]
            following.update(node.outputs)
    return False


def _role(factor: Factor) -> str | None:
    if factor.labels.bit_count() != 1:
        return None
    return {FEATURES: "features", BATCH: "samples"}.get(factor.labels, "positions")


def _swapped_roles(factors: list[Factor], sizes: list[int]) -> str | None:
    """Returns what changes places if the reshape to these sizes is a permute in disguise, and otherwise None.

    >>> _swapped_roles([Factor(FEATURES, 16), Factor(4, 5), Factor(8, 5)], [25, 16])
    'features and positions'
    >>> _swapped_roles([Factor(FEATURES, 16), Factor(4, 5), Factor(8, 5)], [2, 8, 25])
    """
    roles = list(map(_role, factors))
    if None in roles or len(set(roles)) < 2 or len(factors) > _MOST_FACTORS or _keeps_roles_apart(factors, sizes):
        return None
    split = _with_heads_split_off(factors, sizes[-1])
    if split and _keeps_roles_apart(split, sizes, is_exact=True):  # the heads join a batch that lies just before them
        return None
    if swapped := _swapped_factors(factors, sizes):
        return swapped
    # Or the heads go in front of the positions to join the batch.
    if split and (swapped := _swapped_factors(split, sizes)):
        return swapped
    # Or the result's axes are in another order, as when heads are split off in front of the positions.
    if len(sizes) <= _MOST_FACTORS and {"features", "positions"} <= set(roles):
        orders = itertools.permutations(sizes)
        if any(_keeps_roles_apart(factors, order, is_exact=True) for order in orders):
            return "features and positions"
    return None


def _with_heads_split_off(factors: list[Factor], head_size: int) -> list[Factor] | None:
    """Returns the factors with their last split into heads of this size, if it is features that split so."""
    last = factors[-1]
    if last.labels != FEATURES or last.size <= head_size or last.size % head_size:
        return None
    return [*factors[:-1], Factor(FEATURES, last.size // head_size), Factor(FEATURES, head_size)]


def _swapped_factors(factors: list[Factor], sizes: list[int]) -> str | None:
    """Returns two roles that change places in the first order of these factors that fits the sizes, or None."""
    roles = list(map(_role, factors))
    for order in itertools.permutations(range(len(factors))):
        if not _keeps_roles_apart([factors[place] for place in order], sizes, is_exact=True):
            continue
        for first, second in itertools.combinations(order, 2):
            if first > second and roles[first] != roles[second]:
                return f"{roles[second]} and {roles[first]}"
    return None


def _keeps_roles_apart(factors: Sequence[Factor], sizes: Sequence[int], *, is_exact: bool = False) -> bool:
    """Whether a reshape of these factors to these sizes only splits them and merges them in order.

    If it `is_exact`, it may split nothing but features, as into heads, and merges only like with like or with the
    batch. Otherwise it may do any one of splitting and merging in each place.
    """
    ends = list(itertools.accumulate((factor.size for factor in factors), operator.mul))
    cuts = list(itertools.accumulate(sizes, operator.mul))
    shared = [1, *sorted(set(ends) & set(cuts))]
    for start, stop in itertools.pairwise(shared):
        inside = [factor for factor, end in zip(factors, ends, strict=True) if start < end <= stop]
        pieces = sum(start < cut <= stop for cut in cuts)
        roles = set(map(_role, inside))
        if is_exact and (len(roles - {"samples"}) > 1 or (pieces > 1 and roles != {"features"})):
            return False
        if len(roles) > 1 and pieces > 1:
            return False
    return True
