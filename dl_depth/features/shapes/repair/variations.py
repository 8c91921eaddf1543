"""The trial search: explains any call that fails, by asking torch which small changes to an operand it accepts."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum, auto
from typing import NamedTuple

import torch

from dl_depth.engine.capture.failures import sentence
from dl_depth.engine.graph.faults import Edit, Fault, Fix
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.engine.graph.trace import Value
from dl_depth.engine.operators.invocation import substitute
from dl_depth.features.shapes.explaining.fixes import channel_permutation
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.size_edits import SizeEdit
from dl_depth.features.shapes.repair.editing import EditFails, PendingCall

_MOST_OPERANDS = 12
_MOST_REPEATS = 256


class _Variation(NamedTuple):
    """One change to some of a call's tensors."""

    positions: list[int]  # among the call's tensors
    code: str  # an expression in the tensor, as `x`
    advice: str  # with {} for the tensor
    changes_result: bool = False
    completes: bool = False  # it is the rest of an edit that was just made
    only_changes_a_size: bool = False
    moves_axes: bool = False


class _Plainness(IntEnum):
    """The kinds of rearrangement, in the order in which they are offered."""

    TIDY = auto()
    TRANSPOSE = auto()
    CUT_OR_FLATTEN = auto()
    ADD_AXES = auto()
    MOVE_CHANNELS = auto()
    SWAP_BATCH = auto()
    MERGE_BATCH = auto()
    REPEAT = auto()
    RESIZE = auto()


_MOVES = (_Plainness.TRANSPOSE, _Plainness.MOVE_CHANNELS, _Plainness.SWAP_BATCH)


def explain_by_trial(
    site: Site, call: PendingCall, values: list[int], error: BaseException, is_elementwise: bool
) -> list[Fault]:
    """Returns an explanation for each single change that torch accepts, or else each rearrangement with a cast.

    The changes are tried on zeros, which are cheap. `values` holds the number of each tensor in the call. If the
    shapes cannot tell where an operand's missing axes go, the one explanation has both readings and no edit.
    """
    if len(values) > _MOST_OPERANDS:
        return []
    if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in call.tensors):
        return []
    on_zeros = PendingCall(call.func, *substitute([call.args, call.kwargs], _zeros_like))
    if _runs(on_zeros, ()):  # then it is the values that are wrong
        return []

    def is_accepted(fault: Fault) -> bool:
        if not _runs(on_zeros, fault.fix.edits, is_elementwise):
            return False
        return not (is_elementwise and _lays_table_along_batch(site, on_zeros, values, fault))

    names = _tensor_names(call)

    def explain(variation: _Variation) -> Fault:
        edits = []
        for position in variation.positions:
            code = re.sub(r"\bx\b", names[position] or "x", variation.code)
            edit = site.operand_edit(values[position], code)._replace(operand=position)
            edits.append(SizeEdit(*edit) if variation.only_changes_a_size else edit)
        first = variation.positions[0]
        shape = site.shape(values[first])
        described = f"the {names[first] or 'operand'} of {call.name.strip('_')} ({show_shape(shape)})"
        fix = Fix(variation.advice.format(described), edits=tuple(edits), changes_result=variation.changes_result)
        fix = fix._replace(moves_axes=variation.moves_axes)
        if variation.changes_result:  # with both maps, the search can go back to the layer that made them differ
            maps = [values[first], values[call.largest_other_than(first)]]
            return site.fault(maps, [*map(site.shape, maps)], sentence(error), fix, is_guess=True, depends_on_size=True)
        return site.fault([values[first]], [shape], sentence(error), fix, is_guess=True, completes=variation.completes)

    found = []
    casts = []
    for dtype, variation in _casts(site, values):
        cast = explain(variation)
        casts.append(cast)
        if is_accepted(cast):
            found += _trace_odd_dtype(site, cast, dtype)
    rearrangements = [explain(variation) for variation in _rearrangements(site, call, values)]
    accepted = list(filter(is_accepted, rearrangements))
    if is_elementwise and not found:
        accepted = _without_silent_tie(site, on_zeros, values, accepted)
    found += accepted
    if found:
        return found
    pairs = (fault._replace(fix=fault.fix.then(cast.fix)) for fault in rearrangements for cast in casts)
    return list(filter(is_accepted, pairs))


def _edited_operand(call: PendingCall, fault: Fault) -> tuple[int, Shape]:
    """Returns the position of the first tensor that an explanation edits, and its shape after that."""
    position = fault.fix.edits[0].operand or 0
    return position, tuple(call.with_edits(fault.fix.edits).tensors[position].shape)


def _lays_table_along_batch(site: Site, call: PendingCall, values: list[int], fault: Fault) -> bool:
    """Whether an edit gives each sample another row of a table, so that it depends on its place in the batch."""
    position, shape = _edited_operand(call, fault)
    edited, other = values[position], values[call.largest_other_than(position)]
    if shape == site.shape(edited):
        return False
    if site.is_table(edited):
        samples, table_shape, samples_shape = other, shape, site.shape(other)
    elif site.is_table(other):
        samples, table_shape, samples_shape = edited, site.shape(other), shape
    else:
        return False
    batch = site.batch_behind(samples)
    if batch == 1 or batch not in site.shape(samples)[:2]:
        return False
    batch_axis = site.shape(samples).index(batch)  # which is 1 once the model has put time first
    if samples == edited and fault.fix.edits[0].code.endswith((".transpose(0, 1)", ".T")):
        batch_axis = 1 - batch_axis
    table_axis = batch_axis + len(table_shape) - len(samples_shape)  # shapes are aligned at their ends
    return table_axis >= 0 and table_shape[table_axis] == batch


def _without_silent_tie(site: Site, call: PendingCall, values: list[int], faults: list[Fault]) -> list[Fault]:
    """Returns the explanations, or one without an edit if the likeliest adds axes that fit in two places."""
    if not faults or faults[0].fix.changes_result or "None" not in faults[0].fix.edits[0].code:
        return faults
    position, first_shape = _edited_operand(call, faults[0])
    readings: dict[Shape, Fault] = {}
    for fault in faults:
        edited, shape = _edited_operand(call, fault)
        if edited == position and len(shape) == len(first_shape) and "None" in fault.fix.edits[0].code:
            readings.setdefault(shape, fault)
    if len(readings) < 2:
        return faults

    given = site.shape(values[position])
    if len(given) == 2 and site.is_map(values[call.largest_other_than(position)]):  # one number for each channel
        return [fault for shape, fault in readings.items() if shape[:2] == given]
    options = " or ".join(f"{fault.fix.edits[0].code} for {show_shape(shape)}" for shape, fault in readings.items())
    advice = (
        f"The {show_shape(given)} operand lacks an axis, and equal sizes hide which. "
        f"Use {options}. Both fit, with different results."
    )
    return [faults[0]._replace(fix=Fix(advice), is_guess=False)]


def _tensor_names(call: PendingCall) -> list[str | None]:
    """Returns the name of each tensor's parameter, such as "target", where that says more than `x` would."""
    by_id = {id(argument): name for name, argument in call.arguments_by_name.items() if name not in ("self", "input")}
    return [by_id.get(id(tensor)) for tensor in call.tensors]


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Returns real zeros with the tensor's shape, dtype and strides."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    device = "cpu" if tensor.is_meta else tensor.device
    return torch.zeros(count, dtype=tensor.dtype, device=device).as_strided(tensor.shape, tensor.stride())


def _runs(call: PendingCall, edits: tuple[Edit, ...], is_elementwise: bool = False) -> bool:
    """Whether torch accepts the edited call, without a warning and without an outer broadcast."""
    with warnings.catch_warnings(), suppress(Exception, EditFails):
        warnings.simplefilter("error", UserWarning)  # as a loss warns that it broadcasts
        result = call.with_edits(edits).run()
        if is_elementwise and isinstance(result, torch.Tensor):
            # Almost any two tensors broadcast, once each is spread over the other's axes.
            return result.numel() <= max(tensor.numel() for tensor in call.tensors)
        return True
    return False


def _casts(site: Site, values: list[int]) -> Iterator[tuple[str, _Variation]]:
    """Yields each cast of the operands of one dtype, with its new dtype.

    What has the dtype of most weights stays a float, unless no layer has touched it.
    """
    weight_dtypes = Counter(value.dtype for value in site.values if value.parameter is not None)
    usual = weight_dtypes.most_common(1)[0][0] if weight_dtypes else None
    operands = [site.values[value] for value in values]
    dtypes = [operand.dtype for operand in operands]
    for old, new in itertools.product(dict.fromkeys(dtypes), dict.fromkeys([*dtypes, "int64", "bool", "float32"])):
        to_float = "float" in new
        if old == new or (old == usual and to_float):
            continue
        positions = [position for position, dtype in enumerate(dtypes) if dtype == old]
        if not to_float:
            if "float" in old and any(operands[position].producer is None for position in positions):
                continue  # that input lacks its dtype in -i, and its made-up values are no indices
            positions = [position for position in positions if not operands[position].learned]
        if positions:
            yield new, _Variation(positions, f"x.to(torch.{new})", f"Cast {{}} to {new}.")


def _rearrangements(site: Site, call: PendingCall, values: list[int]) -> list[_Variation]:
    """Returns the rearrangements of each operand that the user can edit, the plainest first.

    Of each kind, the first is on the operand that has crossed the fewest layers, and among equals on the last one.
    A matrix that has the batch first is transposed only if no other operand can be.
    """
    editable = list(range(len(values)))
    if site.is_stock_layer(site.module):
        editable = [position for position in editable if not site.values[values[position]].is_weight]
    # A whole number among the arguments may be the number of heads, over which a mask is to be repeated.
    repeats = sorted({argument for argument in call.args if type(argument) is int and 1 < argument <= _MOST_REPEATS})
    ranked = []
    for position in editable:
        value = site.values[values[position]]
        other = values[call.largest_other_than(position)]
        other_shape = site.shape(other)
        for plainness, code, advice in _forms(value, other_shape, repeats):
            resizes = plainness is _Plainness.RESIZE
            if resizes and not _is_same_image_at_another_scale(site, values[position], other):
                continue
            # Axes are moved only to meet another operand's.
            if len(editable) > 1 or plainness in (_Plainness.TIDY, _Plainness.ADD_AXES):
                is_cut = plainness is _Plainness.CUT_OR_FLATTEN
                variation = _Variation([position], code, advice, changes_result=resizes, only_changes_a_size=is_cut)
                variation = variation._replace(moves_axes=plainness in _MOVES)
                buries_batch = code == "x.T" and site.has_batch_first(values[position])
                ranked.append(((plainness, buries_batch, value.products_before, -position), variation))
    ranked.sort(key=lambda entry: entry[0])
    return [*_repeated_heads(site, values), *(variation for _, variation in ranked)]


def _is_same_image_at_another_scale(site: Site, value: int, other: int) -> bool:
    """Whether a map is larger than `other` in both height and width, or smaller in both.

    Where only one axis differs, or the other is a matrix, the axes may well be time or a graph's nodes.
    """
    if not site.is_map(value) or len(site.shape(other)) < 3:
        return False
    (height, width), (other_height, other_width) = site.shape(value)[-2:], site.shape(other)[-2:]
    return (height - other_height) * (width - other_width) > 0


def _repeated_heads(site: Site, values: list[int]) -> list[_Variation]:
    """Returns the change that repeats grouped heads of keys or values, if the first operand has a multiple of them."""
    shapes = [site.shape(value) for value in values]
    if len(shapes[0]) != 4 or any(map(site.is_map, values)) or site.is_stock_layer(site.module):
        return []
    batch, heads = shapes[0][:2]
    fewer = [
        position
        for position, shape in enumerate(shapes)
        if len(shape) == 4 and shape[0] == batch and 1 < shape[1] < heads and site.values[values[position]].learned
    ]
    if not fewer or heads % shapes[fewer[0]][1]:
        return []
    times = heads // shapes[fewer[0]][1]
    follows_recount = any(edit.module == site.module and "unflatten" in edit.code for edit in site.edits)
    advice = f"Repeat each of the {shapes[fewer[0]][1]} heads {times} times."
    return [_Variation(fewer, f"x.repeat_interleave({times}, 1)", advice, completes=follows_recount)]


def _forms(value: Value, other: Shape, repeats: list[int]) -> Iterator[tuple[_Plainness, str, str]]:
    """Yields the kind, the code and the advice of each other form of an operand, beside one of shape `other`."""
    shape = value.shape
    rank = len(shape)
    if value.strides:
        yield _Plainness.TIDY, "x.contiguous()", "Make {} contiguous, or use reshape, which copies where it has to."
    for axis in range(1, rank):
        if shape[axis] == 1:
            yield _Plainness.TIDY, f"x.squeeze({axis})", "Squeeze the stray axis out of {}."
    if not value.varies and (slices := _slices_to_fit(shape, other)):
        yield _Plainness.CUT_OR_FLATTEN, f"x[..., {slices}]", "Cut {} to the other's size."
    if rank > 0:
        missing = len(other) - rank
        for count in sorted({max(missing, 1), max(missing - 1, 1), 1}, reverse=True):
            new_axes = ", ".join(["None"] * count)
            yield _Plainness.ADD_AXES, f"x[:, {new_axes}]", "Add the missing axes to {}."
            yield _Plainness.ADD_AXES, f"x[..., {new_axes}]", "Add the missing axes to {}."
    if rank > 1:
        yield _Plainness.TRANSPOSE, "x.T" if rank == 2 else "x.mT", "Transpose {}."
        yield _Plainness.MERGE_BATCH, "x.flatten(0, 1)", "Merge the first two axes of {}."
        for count in repeats:
            yield _Plainness.REPEAT, f"x.repeat_interleave({count}, 0)", f"Repeat each sample of {{}} {count} times."
    if rank > 2:
        to_front = channel_permutation(rank, to_last=False)
        to_end = channel_permutation(rank, to_last=True)
        yield _Plainness.CUT_OR_FLATTEN, "x.flatten(1)", "Flatten {}."
        yield _Plainness.MOVE_CHANNELS, f"x.permute{to_front}", "In {}, move the last axis to axis 1."
        yield _Plainness.MOVE_CHANNELS, f"x.permute{to_end}", "In {}, move axis 1 to the end."
        yield _Plainness.SWAP_BATCH, "x.transpose(0, 1)", "Swap the first two axes of {}."
    if rank == 4 and value.learned and value.varies:
        yield _Plainness.RESIZE, "F.interpolate(x, size=other.shape[-2:])", "Resize {}."


def _slices_to_fit(shape: Shape, other: Shape) -> str:
    """Returns the code of the slices that cut a shape's last axes to the other's sizes, or "" if none is larger.

    >>> _slices_to_fit((9, 4), (2, 5, 4))
    ':other.size(-2), :'
    """
    slices = []
    for axis in range(-min(len(shape), len(other)), 0):
        if shape[axis] > other[axis]:
            slices.append(f":other.size({axis})")
        elif slices:
            slices.append(":")
    return ", ".join(slices)


def _trace_odd_dtype(site: Site, cast: Fault, new_dtype: str) -> list[Fault]:
    """Names the tensor that brought an odd dtype, and offers to cast it where it is first used.

    `cast` is the explanation that casts the operand at the failure. It comes last, with the new message.
    """
    value, first_use = _origin_of_dtype(site, cast.operands[0])
    origin = site.values[value]
    message = (
        f"{_describe(site, value)} ({show_shape(origin.shape)}) is {origin.dtype}, and is never cast. {cast.message}"
    )
    at_failure = cast._replace(message=message)
    is_computed = origin.producer is not None and origin.varies
    if first_use is None or is_computed:
        return [at_failure]
    cause = site.at(first_use)
    advice = f"Cast it to {new_dtype} where it is used."
    if value in site.names:
        advice += " A registered buffer is cast with the model."
    fix = Fix(advice, edits=(cause.operand_edit(value, f"x.to(torch.{new_dtype})"),))
    return [cause.fault([value], [origin.shape], message, fix), at_failure]


def _origin_of_dtype(site: Site, value: int) -> tuple[int, int | None]:
    """Returns the earliest value from which this one has its dtype, and the node that took it in on the way here."""
    dtype = site.values[value].dtype
    first_use = None
    while (producer := site.values[value].producer) is not None:
        same_dtype = [operand for operand in site.nodes[producer].inputs if site.values[operand].dtype == dtype]
        if not same_dtype:
            break
        value = same_dtype[0]
        first_use = producer
    return value, first_use


def _describe(site: Site, value: int) -> str:
    """Returns words for a tensor, to start a sentence with."""
    if value in site.names:
        return site.names[value]
    producer = site.values[value].producer
    if producer is not None and (line := site.nodes[producer].source):
        return f"The tensor made at {line}"
    return "The input" if site.is_input(value) else "It"
