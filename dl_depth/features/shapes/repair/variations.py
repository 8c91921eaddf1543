"""Readings of any call that fails, found by asking torch which small changes to an operand it accepts."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
import torch.nn.functional as F

from dl_depth.engine.capture.failures import sentence
from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.graph.faults import Edit, Fault, Fix
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.engine.graph.trace import Kind, Value
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import substitute
from dl_depth.features.shapes.explaining.fixes import channels_moved
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.widths import widened
from dl_depth.features.shapes.repair.editing import EditFails, Function

_MOST_OPERANDS = 12


_Change = tuple[list[int], str, str]  # positions among the tensors, an expression in each as `x`, and the advice


def accepted(
    site: Site, function: Function, values: list[int], error: BaseException, is_by_element: bool
) -> list[Fault]:
    """One change if that will do, or else a rearrangement and a cast. They are tried on zeros, which are cheap."""
    if len(values) > _MOST_OPERANDS or any(it.is_nested or it.layout is not torch.strided for it in function.tensors):
        return []
    zeros = Function(function.func, *substitute([function.args, function.kwargs], _zeros))
    if _runs(zeros, ()):  # then it is the values that are wrong
        return []
    named = {id(item): name for name, item in function.by_name.items() if name not in ("self", "input")}
    names = [named.get(id(tensor)) for tensor in function.tensors]

    def faults(positions: list[int], code: str, advice: str) -> list[Fault]:
        edits = (
            site.operand_edit(values[at], re.sub(r"\bx\b", names[at] or "x", code))._replace(operand=at)
            for at in positions
        )
        value, name = values[positions[0]], names[positions[0]] or "operand"
        what = f"the {name} of {function.name.strip('_')} ({show_shape(site.shape(value))})"
        fix = Fix(advice.format(what), edits=tuple(edits))
        fault = site.fault([value], [site.shape(value)], sentence(error), fix, is_guess=True)
        return _never_cast(site, fault, code) if code.startswith("x.to(") else [fault]

    casts, forms = (
        [faults(*it) for it in changes] for changes in (_casts(site, values), _rearrangements(site, function, values))
    )
    found = [it for own in (*casts, *forms) if _runs(zeros, own[-1].fix.edits, is_by_element) for it in own]
    pairs = (form._replace(fix=form.fix.then(cast[-1].fix)) for (form,) in forms for cast in casts)
    return found or [it for it in pairs if _runs(zeros, it.fix.edits, is_by_element)]


def _zeros(like: torch.Tensor) -> torch.Tensor:
    count, device = like.untyped_storage().nbytes() // like.itemsize, "cpu" if like.is_meta else like.device
    return torch.zeros(count, dtype=like.dtype, device=device).as_strided(like.shape, like.stride())


def _runs(function: Function, edits: tuple[Edit, ...], is_by_element: bool = False) -> bool:
    with warnings.catch_warnings(), suppress(Exception, EditFails):
        warnings.simplefilter("error", UserWarning)  # as a loss warns that it broadcasts
        result = function.with_edits(edits).run()
        # Almost any two tensors broadcast, once each is spread over the other's axes.
        sizes = [tensor.numel() for tensor in function.tensors]
        return not (is_by_element and isinstance(result, torch.Tensor) and result.numel() > max(sizes))
    return False


def _casts(site: Site, values: list[int]) -> Iterator[_Change]:
    """What has the dtype of most weights stays a float, unless no layer has touched it."""
    usual = Counter(value.dtype for value in site.values if value.parameter is not None).most_common(1)
    dtypes = [site.values[value].dtype for value in values]
    for old, new in itertools.product(dict.fromkeys(dtypes), dict.fromkeys([*dtypes, "int64", "bool", "float32"])):
        positions = [at for at, dtype in enumerate(dtypes) if dtype == old]
        is_usual, is_float = [old] == [dtype for dtype, _ in usual], "float" in new
        fixed = [at for at in positions if site.values[values[at]].learned and (is_usual or not is_float)]
        if "float" in old and not is_float and any(site.values[values[at]].producer is None for at in positions):
            continue  # that input lacks its dtype in -i, and its made-up values are no indices
        if old != new and not (is_usual and is_float) and len(fixed) < len(positions):
            yield [at for at in positions if at not in fixed], f"x.to(torch.{new})", f"Cast {{}} to {new}."


def _rearrangements(site: Site, function: Function, values: list[int]) -> Iterator[_Change]:
    """The plainest first, and of each kind first on the operand that has crossed the fewest layers."""
    is_stock = site.layers.get(site.module) == ""
    free = [at for at, value in enumerate(values) if not (is_stock and site.values[value].is_weight)]
    counts = sorted({item for item in function.args if type(item) is int and 1 < item <= 256})
    found = [
        (order, site.values[values[at]].products_before, -at, code, advice)
        for at in free
        for order, code, advice in _forms(site.values[values[at]], site.shape(values[function.other_than(at)]), counts)
        if order in (0, 3) or len(free) > 1  # axes are moved only to meet another operand's
    ]
    yield from (([-at], code, advice) for _, _, at, code, advice in sorted(found, key=lambda it: it[:3]))


def _forms(value: Value, other: Shape, counts: list[int]) -> Iterator[tuple[int, str, str]]:
    shape, rank, missing = value.shape, len(value.shape), len(other) - len(value.shape)
    if value.strides:
        yield 0, "x.contiguous()", "Make {} contiguous, or use reshape, which copies where it has to."
    for axis in (axis for axis, size in enumerate(shape) if size == 1 and axis):
        yield 0, f"x.squeeze({axis})", "Squeeze the stray axis out of {}."
    cut = [f":other.size({axis})" if shape[axis] > other[axis] else ":" for axis in range(-min(rank, len(other)), 0)]
    if not value.varies and set(cut) - {":"}:
        yield 2, f"x[..., {', '.join(itertools.dropwhile(':'.__eq__, cut))}]", "Cut {} to the other's size."
    if rank > 1:
        yield 1, "x.T" if rank == 2 else "x.mT", "Transpose {}."
    if rank > 2:
        yield 2, "x.flatten(1)", "Flatten {}."
    for count in sorted({max(missing, 1), max(missing - 1, 1), 1}, reverse=True) if rank else ():
        for start in (":", "..."):
            yield 3, f"x[{start}, {', '.join(['None'] * count)}]", "Add the missing axes to {}."
    if rank > 2:
        yield 4, f"x.permute{channels_moved(rank, to_last=False)}", "In {}, move the last axis to axis 1."
        yield 4, f"x.permute{channels_moved(rank, to_last=True)}", "In {}, move axis 1 to the end."
        yield 5, "x.transpose(0, 1)", "Swap the first two axes of {}."
    if rank > 1:
        yield 6, "x.flatten(0, 1)", "Merge the first two axes of {}."
        yield from ((7, f"x.repeat_interleave({it}, 0)", f"Repeat each sample of {{}} {it} times.") for it in counts)
    if rank == 4 and value.learned and value.varies:
        yield 8, "F.interpolate(x, size=other.shape[-2:])", "Resize {}."


def _never_cast(site: Site, fault: Fault, cast: str) -> list[Fault]:
    """Follows the odd dtype back to the tensor that brought it, and casts that where it is first used."""
    (value,), user = fault.operands, None
    dtype, producer = site.values[value].dtype, site.values[value].producer
    while producer is not None:
        odd = [operand for operand in site.nodes[producer].inputs if site.values[operand].dtype == dtype]
        if not odd:
            break
        value, user = odd[0], producer
        producer = site.values[value].producer
    line = None if producer is None else site.nodes[producer].source
    name = site.names.get(
        value, f"The tensor made at {line}" if line else "The input" if site.is_input(value) else "It"
    )
    message = f"{name} ({show_shape(site.shape(value))}) is {dtype}, and is never cast. {fault.message}"
    found = [fault._replace(message=message)]
    if user is not None and not (producer is not None and site.values[value].varies):
        cause, advice = site.at(user), f"Cast it to {cast[11:-1]} where it is used."
        advice += " A registered buffer is cast with the model." if value in site.names else ""
        fix = Fix(advice, edits=(cause.operand_edit(value, cast),))
        found.insert(0, cause.fault([value], [site.shape(value)], message, fix))
    return found


def labels_past_classes(
    where: Callable[[], Site], runner: RealRunner, function: Function, values: list[int]
) -> list[Fault]:
    """On a GPU that ends the process, and a skipped loss would not notice."""
    if function.func not in (F.cross_entropy, F.nll_loss):
        return []
    scores, target = function.tensors[:2]
    with torch_private.outside_the_pass():
        fits = scores.dim() > 1 and target.shape == (len(scores), *scores.shape[2:]) and not target.is_floating_point()
        if not fits or not runner.try_to_compute([target]):
            return []
        labels = target[target != function.kwargs["ignore_index"]]
        largest, classes = int(labels.max()) if len(labels) else 0, scores.shape[1]
    if largest < classes:
        return []
    site = where()
    origins = site.values[values[1]].lineage.origins
    # Tokens that are also the labels may be any row of their table.
    lookups = (it for it in site.nodes if it.kind is Kind.GATHER and it.op == "embedding")
    tables = (site.shape(it.inputs[0])[0] for it in lookups if site.values[it.selectors[0]].lineage.origins & origins)
    needed = min((rows for rows in tables if rows > largest), default=largest + 1)
    message = f"A label is {largest}, but the scores ({show_shape(scores.shape)}) have {classes} classes, from 0."
    faults = [site.fault(values[:2], [*map(site.shape, values[:2])], message, Fix(f"Give it {needed} classes."))]
    if head := widened(site, values[0], 1, needed):
        advice = f"Make {head[0].name} give {needed} classes. If labels start at 1, or this one is padding, mend them."
        faults.insert(0, faults[0]._replace(fix=head[1]._replace(advice=advice)))
    return faults
