"""Finds out by real runs where a wrong width comes from, and withholds the fixes that would build a layer around it.

A layer that is built again for whatever arrives always runs. So the model is first run with each axis of its inputs
doubled. A size that moves with an axis which earlier layers take at any size is a length, and no layer is built for it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from dl_depth.engine.capture import containers
from dl_depth.engine.graph.faults import Edit, Failure, Fault, Fix, Width
from dl_depth.engine.graph.settings import Join, Permute
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.engine.graph.trace import Node
from dl_depth.features.shapes.explaining.channels import find_channels
from dl_depth.features.shapes.explaining.refits import with_size
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.size_edits import only_changes_sizes
from dl_depth.features.shapes.trial_runs import Batching, TrialRun
from dl_depth.support.errors import listed

_MOST_AXES = 6  # of the inputs, that are each doubled in a run


class _InputAxis(NamedTuple):
    """One axis of one of the model's inputs."""

    position: int  # among the input tensors
    shape: Shape  # of that input
    axis: int
    name: str  # as in "axis 2 of the input"


class _Response(NamedTuple):
    """What doubling an axis of an input did to the operand that failed."""

    doubled: _InputAxis
    shape: Shape  # of the operand in that run
    is_free: bool  # earlier layers took the new size as it came


def with_origin(run: TrialRun, failure: Failure, rerun: Callable[[Batching], TrialRun]) -> Failure:
    """Returns a layer's failure without the fixes that the origin of its width rules out.

    Each remaining fix that changes only a size says what it assumes. `rerun` runs the model on changed inputs.
    """
    width = _width_of(failure)
    if width is None:
        return failure
    site = run.finder.site
    shape = site.shape(width.operand)
    got = shape[width.axis]
    channels = find_channels(site, width.operand)
    if channels and not channels.loss and (channels.axis, channels.width) == (width.axis, got):
        return _assuming(failure, f"{site.at(channels.layer).name} is right to give {got}")

    responses = list(_responses(run, failure, rerun))
    moving = [response for response in responses if response.shape[width.axis] != got]
    if not moving:
        shaper = site.shaper(width.operand)
        is_joined = shaper is not None and isinstance(shaper[1].settings, Join)
        origin = "the concatenation" if is_joined else run.finder.name_producer(width.operand)
        return _assuming(failure, f"the {got} from {origin} is right")
    free = next((response for response in moving if response.is_free), None)
    if free is None:
        return _at_first_layer(failure, width, shape, moving[0], rerun)
    if _is_meant_to_read_positions(site, width):
        return _assuming(failure, f"{free.doubled.name} is always {free.doubled.shape[free.doubled.axis]}")
    return _for_a_length(site, failure, width, free.doubled, responses)


def _width_of(failure: Failure) -> Width | None:
    return next((fault.width for fault in failure.explanations if fault.width), None)


def _assuming(failure: Failure, assumption: str) -> Failure:
    """Returns the failure with this assumption on each fix that fits the failing layer to its operand."""
    faults = []
    for fault in failure.explanations:
        if fault.width and only_changes_sizes(fault.fix):
            fault = fault._replace(fix=fault.fix._replace(assumes=assumption))
        faults.append(fault)
    return failure._replace(explanations=tuple(faults))


# The runs


def _input_axes(run: TrialRun) -> Iterator[_InputAxis]:
    """Yields each axis of each input, but for the batch's."""
    specs = run.trace.input_specs
    for position, spec in enumerate(specs):
        name = "the input" if len(specs) == 1 else f"input {spec.name or position + 1}"
        for axis in range(1, len(spec.shape)):
            if spec.shape[axis]:
                yield _InputAxis(position, tuple(spec.shape), axis, f"axis {axis} of {name}")


def _responses(run: TrialRun, failure: Failure, rerun: Callable[[Batching], TrialRun]) -> Iterator[_Response]:
    """Yields a response for each axis of the inputs with which, doubled, the model fails at the same layer.

    An axis whose size an earlier layer insists on holds that layer's channels, and gets none.
    """
    width = _width_of(failure)
    assert width is not None
    rank = len(run.finder.site.shape(width.operand))
    for doubled in itertools.islice(_input_axes(run), _MOST_AXES):
        other = rerun(_resizing(doubled, 2 * doubled.shape[doubled.axis]))
        again = next((found for found in other.failures if found.place == failure.place), None)
        new_width = _width_of(again) if again else None
        if again is None or new_width is None:
            continue
        earlier = [found for found in other.failures if found.node < again.node]
        if any(map(_width_of, earlier)):
            continue
        shape = other.finder.site.shape(new_width.operand)
        if len(shape) == rank:
            yield _Response(doubled, shape, is_free=_layer_results(other, again) != _layer_results(run, failure))


def _layer_results(run: TrialRun, failure: Failure) -> list[Shape]:
    """Returns the shape that each weight layer gave before a failure."""
    site = run.finder.site
    return [site.result_shape(node) for node in site.nodes[: failure.node] if site.is_weight_layer(node)]


def _resizing(changed: _InputAxis, size: int) -> Batching:
    """Returns the change that gives an input's axis this size. Another input, such as a mask, follows if as long."""
    axis, old_size = changed.axis, changed.shape[changed.axis]

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.shape[axis : axis + 1] != (old_size,):
            return tensor
        copies = torch.cat([tensor.detach()] * math.ceil(size / old_size), axis)
        return copies.narrow(axis, 0, size).contiguous()

    return lambda arguments: containers.with_tensors(arguments, resize)


def advice_on_swapped_input(run: TrialRun, rerun: Callable[[Batching], TrialRun]) -> str | None:
    """Returns advice if the model runs with two axes of an input swapped. A new size would only hide that."""
    for first, second in itertools.combinations(itertools.islice(_input_axes(run), _MOST_AXES), 2):
        if first.position == second.position and (advice := _try_swap(first, second.axis, rerun)):
            return advice
    return None


def advice_on_missing_axis(run: TrialRun, failure: Failure, rerun: Callable[[Batching], TrialRun]) -> str | None:
    """Returns advice if a layer fails on an input, and the model runs once that has another axis of size 1."""
    width, site = _width_of(failure), run.finder.site
    if width is None or width.operand not in run.trace.inputs:
        return None
    shape = site.shape(width.operand)
    position = run.trace.inputs.index(width.operand)
    working = []
    for axis in range(1, len(shape) + 1):
        if rerun(_unsqueezing(position, axis)).is_clean:
            working.append(show_shape((*shape[:axis], 1, *shape[axis:])))
    if not working:
        return None
    shapes = listed(dict.fromkeys(working), "or")
    return f"The model runs as it is on {shapes}, so the {show_shape(shape)} may lack an axis."


def _unsqueezing(position: int, axis: int) -> Batching:
    """Returns the change that gives one input a new axis of size 1."""

    def change(arguments: containers.Arguments) -> containers.Arguments:
        positions = itertools.count()
        return containers.with_tensors(
            arguments, lambda tensor: tensor.unsqueeze(axis) if next(positions) == position else tensor
        )

    return change


def _try_swap(source: _InputAxis, axis: int, rerun: Callable[[Batching], TrialRun]) -> str | None:
    """Returns advice if the model runs with these two axes swapped in each input of this shape."""

    def swap(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.shape != source.shape:
            return tensor
        return tensor.detach().transpose(source.axis, axis).contiguous()

    shape = source.shape
    if shape[axis] == shape[source.axis]:
        return None
    trace = rerun(lambda arguments: containers.with_tensors(arguments, swap)).trace
    if trace.failure or trace.failures:
        return None
    swapped = show_shape(with_size(with_size(shape, axis, shape[source.axis]), source.axis, shape[axis]))
    return f"The model runs as it is on {swapped}, so {source.name} is probably swapped with axis {axis}."


# A size that comes straight from an input


def _at_first_layer(
    failure: Failure, width: Width, shape: Shape, response: _Response, rerun: Callable[[Batching], TrialRun]
) -> Failure:
    """Returns the failure of the first layer that reads an input's axis, with another input named if that has run."""
    source = response.doubled
    got, size = shape[width.axis], source.shape[source.axis]
    growth = response.shape[width.axis] - got  # when the axis grows by its own size
    missing, remainder = divmod((width.expected - got) * size, growth)
    fitting = size + missing
    assumption = f"the {size} on {source.name} is right"
    if remainder or fitting < 1:
        return _assuming(failure, assumption)

    for axis in range(1, len(source.shape)):
        if source.shape[axis] == fitting and (advice := _try_swap(source, axis, rerun)):
            faults = list(filter(_does_more_than_resize, failure.explanations))
            return _with_only(failure, faults, f"{advice} If it is not, make the layer take {got}.")
    if rerun(_resizing(source, fitting)).is_clean:
        resized = with_size(source.shape, source.axis, fitting)
        assumption += f". If not, the model runs as it is on {show_shape(resized)}"
    return _assuming(failure, assumption)


# A size that is a length


def _is_meant_to_read_positions(site: Site, width: Width) -> bool:
    """Whether the code flattens the positions into the layer's operand, or moves them to the axis that it reads.

    A move does not count if the width that the layer expects lies on another axis.
    """
    is_width_elsewhere = width.expected in site.shape(width.operand)[1:]
    for node in _nodes_since_layers(site, width.operand):
        if isinstance(node.settings, Permute) and not is_width_elsewhere:
            return True
        if site.is_reshape(node) and _merges_axes_of_a_sample(site.shape(node.inputs[0]), site.result_shape(node)):
            return True
    return False


def _nodes_since_layers(site: Site, value: int) -> Iterator[Node]:
    """Yields the nodes on every path from a value back to the latest weight layers."""
    pending, seen = [value], set()
    while pending:
        index = site.values[pending.pop()].producer
        if index is None or index in seen or site.is_weight_layer(site.nodes[index]):
            continue
        seen.add(index)
        yield site.nodes[index]
        pending += [operand for operand in site.nodes[index].inputs if site.values[operand].varies]


def _merges_axes_of_a_sample(before: Shape, after: Shape) -> bool:
    """Whether a reshape flattens: it leaves fewer axes, and one after the first is new or the only one."""
    return len(after) < len(before) and (len(after) <= 2 or any(size not in before for size in after[1:]))


def _for_a_length(
    site: Site, failure: Failure, width: Width, source: _InputAxis, responses: list[_Response]
) -> Failure:
    """Returns the failure of a layer that gets a length for its width. Only a move of axes may mend that."""
    shape = site.shape(width.operand)
    fitting_axes = [axis for axis in range(1, len(shape)) if shape[axis] == width.expected]
    fixed_axes = [axis for axis in fitting_axes if all(found.shape[axis] == shape[axis] for found in responses)]
    faults = [fault for fault in failure.explanations if _does_more_than_resize(fault)]
    if fitting_axes and not fixed_axes:  # another length has the expected size by chance, so no permute helps
        faults = [fault for fault in faults if not any("permute" in edit.code for edit in fault.fix.edits)]
    symptom = next(fault for fault in failure.explanations if fault.width)
    if site.is_layer(failure.module) and symptom.module == failure.module:
        for axis in fixed_axes:
            edit = Edit("before", failure.module, "x.transpose({}, {})".format(*sorted((axis, width.axis))))
            advice = f"It reads axis {width.axis}, but its {width.expected} are on axis {axis}."
            fix = Fix(advice, edits=(edit,), moves_axes=True)
            faults.append(symptom._replace(fix=fix, is_guess=True))
    advice = (
        f"The {shape[width.axis]} follows {source.name}, which earlier layers take at any size. "
        "So it holds a length. Either the layer was built for another, or an axis is missing or out of place before it."
    )
    if not fitting_axes and not faults:  # else a size that works would only make two axes equal
        failure = failure._replace(
            explanations=tuple(fault._replace(depends_on_size=True) for fault in failure.explanations)
        )
    return _with_only(failure, faults, advice)


def _does_more_than_resize(fault: Fault) -> bool:
    """Whether an explanation has edits, and they do more than change a size."""
    return bool(fault.fix.edits) and not only_changes_sizes(fault.fix)


def _with_only(failure: Failure, faults: list[Fault], advice: str) -> Failure:
    """Returns the failure with only these fixes, and last this advice, unless a rule has given its own."""
    symptom = next(fault for fault in failure.explanations if fault.width)
    by_rule = [fault for fault in failure.explanations if not fault.fix.edits]
    last = by_rule[0] if by_rule else symptom._replace(fix=Fix(advice), is_guess=True)
    return failure._replace(explanations=(*faults, last._replace(fix=last.fix._replace(suspects_axes=True))))
