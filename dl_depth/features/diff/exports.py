"""Compares a model with its export, or two exporters' files, by what survives any export.

Exporters spell operators in parts, fold norms and pads away, and lay tensors out anew. So each model is cut down to its
weight layers, and `stretches.py` judges what lies between them.
"""

from collections import Counter
from collections.abc import Iterator

from dl_depth.engine.figures.layers import WEIGHT_KINDS, Layer, layers_behind
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.diff.edits import Edits
from dl_depth.features.diff.equivalence import comparable
from dl_depth.features.diff.result import Change
from dl_depth.features.diff.stretches import Stretch, stretch_differences, with_plain_numbers
from dl_depth.features.diff.wording import describe_edit
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped

_FOLDED_INTO = ("bias", "padding")  # a layer takes them over from a norm or a pad beside it
_Place = tuple[int, str]  # how many weight layers lead up to one, and its sizes; twins on parallel branches share it


def export_changes(old: Architecture, new: Architecture, *, with_stretches: bool = True) -> list[Change]:
    """Returns the differences that exporting alone cannot bring about.

    Without `with_stretches`, what lies between the weight layers is not compared.
    """
    old, new = with_plain_numbers(old, new), with_plain_numbers(new, old)
    before, after = (_Outline(model) for model in comparable(old, new))
    respelled = _respelled(before, after), _respelled(after, before)
    before.leave_out(respelled[0])
    after.leave_out(respelled[1])

    if before.sizes() != after.sizes() or (before.wiring() != after.wiring() and not any(respelled)):
        changes = _weight_layer_changes(before, after, is_wiring_known=not any(respelled))
    else:
        changes = list(_stretch_changes(before, after)) if with_stretches else []
        if not any(respelled) and before.other_macs != after.other_macs:
            macs = after.other_macs - before.other_macs
            changes.append(Change("changed", "", "other products without weights, as of attention", macs=macs))
    changes = changes or _output_changes(old, new)
    return [change._replace(nominal_depth=None, effective_depth=None) for change in changes]


def file_changes(old: Architecture, new: Architecture) -> list[Change] | None:
    """Returns the changes between two files whose rows cannot be compared or need not be, and otherwise None.

    Nodes' names decide how operators are grouped into rows, so one graph may have other rows. To be fused or quantized
    otherwise is a change in itself, since it hides any edit that a spelling could explain.
    """
    before, after = (model.behaviour.graph_digest if model.behaviour else None for model in (old, new))
    if before and before == after and old.inputs == new.inputs:
        return []
    was, now = (model.behaviour.rewrites if model.behaviour else None for model in (old, new))
    if was is None or now is None or was == now:
        return None
    detail = "fused or quantized otherwise, so only weight layers and outputs are compared"
    changes = export_changes(old, new, with_stretches=False)  # a baseline does not hold the parts of a fused layer
    return [*changes, Change("changed", "", detail, nominal_depth=None, effective_depth=None)]


class _Outline:
    """The layers that lead from a model's inputs to its outputs. An exporter may drop or fold any other."""

    def __init__(self, model: Architecture) -> None:
        self.model = model
        needed = layers_behind(model.layers, model.outputs)
        on_paths = [layer for layer in model.layers if layer.name in needed and layer.inputs]
        self.layers = on_paths or model.layers  # without weight layers there are no paths
        self.weight_layers = {layer.name: layer for layer in self.layers if layer.kind in WEIGHT_KINDS}

    @property
    def other_macs(self) -> int:
        return sum(layer.macs for layer in self.layers if layer.name not in self.weight_layers)

    def leave_out(self, names: set[str]) -> None:
        """Stops taking these for weight layers."""
        self.weight_layers = {name: layer for name, layer in self.weight_layers.items() if name not in names}

    def sizes(self) -> Counter[str]:
        return Counter(map(_sizes, self.weight_layers.values()))

    def beyond(self, other: "_Outline") -> list[Layer]:
        """Returns the weight layers of which it has more than the other model."""
        spare = self.sizes() - other.sizes()
        return [layer for layer in self.weight_layers.values() if _sizes(layer) in spare]

    def skeleton(self) -> Architecture:
        """Returns the model with only its weight layers, each reading the nearest ones behind it."""
        behind: dict[str, list[str]] = {}

        def nearest(names: list[str]) -> list[str]:
            return sorted({found for name in names for found in behind.get(name, [name])})

        layers = []
        for layer in self.model.layers:
            if layer.name in self.weight_layers:
                layers.append(layer._replace(inputs=nearest(layer.inputs)))
            else:
                behind[layer.name] = nearest(layer.inputs)
        age = self.model.age._replace(has_traits=False)  # so the order of operands does not count
        return self.model._replace(layers=layers, outputs=nearest(self.model.outputs), age=age)

    def wiring(self) -> Counter[tuple[str, ...]]:
        """Returns which sizes of layer read which, whatever their names and the order in which they run."""
        skeleton = self.skeleton()
        sizes = {layer.name: _sizes(layer) for layer in skeleton.layers}
        readers = [(sizes[layer.name], layer.inputs) for layer in skeleton.layers] + [("", skeleton.outputs)]
        return Counter((reader, *sorted(sizes.get(name, "") for name in inputs)) for reader, inputs in readers)

    def stretches(self) -> dict[_Place, Stretch]:
        """Returns the other layers, each under the deepest weight layer behind it."""
        start = 0, ""
        places: dict[str, _Place] = {}
        found = {start: Stretch("", [], [])}
        for layer in self.layers:
            place = max((places.get(name, start) for name in layer.inputs), default=start)
            if layer.name in self.weight_layers:
                found[place].readers.append(layer)
                place = place[0] + 1, _sizes(layer)
                found.setdefault(place, Stretch(layer.label, [], []))
            found[place].layers.append(layer)
            places[layer.name] = place
        # What follows a layer that was left out lies elsewhere in the other model: behind its twin, if it has one.
        left_out = [
            layer for layer in self.layers if layer.kind in WEIGHT_KINDS and layer.name not in self.weight_layers
        ]
        unsure = {places[layer.name] for layer in left_out}
        twins = set(map(_sizes, left_out))
        return {place: stretch for place, stretch in found.items() if place not in unsure and place[1] not in twins}


def _kept_settings(layer: Layer) -> dict[str, object]:
    return {name: value for name, value in layer.settings.items() if name not in _FOLDED_INTO}


def _sizes(layer: Layer) -> str:
    """Returns a key for what any export keeps of a weight layer."""
    if layer.kind == "lookup":
        return repr((layer.kind, layer.params))
    cell = layer.op if layer.kind == "recurrent" else ""
    return repr((layer.kind, cell, layer.macs, sorted(_kept_settings(layer).items())))


def _respelled(own: _Outline, other: _Outline) -> set[str]:
    """Returns the weight layers that the other model may hold in another form, so that their absence proves nothing."""
    spare, others = own.beyond(other), other.beyond(own)
    if other.model.totals.uncounted:  # an unknown operator may hold any
        return {layer.name for layer in spare}
    found = _repeated_calls(spare) | _in_steps(spare, others)
    # Products are merged or split, as those of queries, keys and values are.
    products, other_products = ([layer for layer in side if layer.kind == "linear"] for side in (spare, others))
    if len(products) != len(other_products) and _spare_macs(own, other) == _spare_macs(other, own):
        merged = set(map(_sizes, products + other_products))  # a layer of the same sizes cannot be told from a part
        found |= {name for name, layer in own.weight_layers.items() if _sizes(layer) in merged}
    # A file does not tell a fixed filter, matrix or table from a learned one, and may index where torch looks up.
    fixed = {layer.macs for layer in other.layers if layer.macs and layer.name not in other.weight_layers}
    fixed -= {layer.macs for layer in own.layers if layer.name not in own.weight_layers}
    found |= {layer.name for layer in spare if layer.macs in fixed}
    indexes, other_indexes = (sum(layer.kind == "gather" for layer in side.layers) for side in (own, other))
    lookups = [layer for layer in spare if layer.kind == "lookup"]
    found |= {layer.name for layer in lookups if other_indexes > indexes or not layer.params}
    return found | _counted_elsewhere(lookups, others)


def _counted_elsewhere(lookups: list[Layer], others: list[Layer]) -> set[str]:
    """Returns the look-ups that the other model has too, but with their table counted at an earlier reader.

    An exporter gives that reader a folded copy, as of a normalised codebook, so the table counts again at its look-up.
    """
    tied = Counter(_row_width(layer) for layer in others if layer.kind == "lookup" and not layer.params)
    found = set()
    for layer in lookups:
        if layer.params and tied[_row_width(layer)]:
            tied[_row_width(layer)] -= 1
            found.add(layer.name)
    return found


def _row_width(lookup: Layer) -> int | None:
    return lookup.output_shape[-1] if lookup.output_shape else None


def _spare_macs(own: _Outline, other: _Outline) -> int:
    """Returns the MACs of the linear layers that the other model lacks."""
    macs = {_sizes(layer): layer.macs for layer in own.weight_layers.values() if layer.kind == "linear"}
    return sum(macs.get(sizes, 0) * count for sizes, count in (own.sizes() - other.sizes()).items())


def _repeated_calls(spare: list[Layer]) -> set[str]:
    """Returns the later calls of a layer on the same operands, which an exporter computes once."""
    calls = grouped(spare, lambda layer: (layer.module, _sizes(layer), *layer.inputs))
    return {layer.name for alike in calls.values() for layer in alike[1:] if not layer.params}


def _in_steps(spare: list[Layer], others: list[Layer]) -> set[str]:
    """Returns the layers that the other model spells as products, and the products that spell its own."""
    pairs = ((layer, other) for layer in spare for other in others)
    return {layer.name for layer, other in pairs if _is_step_of(layer, other) or _is_step_of(other, layer)}


def _is_step_of(product: Layer, whole: Layer) -> bool:
    """Whether a linear layer may be part of a bilinear one, give distances, or compute a recurrent one's gates."""
    width = product.settings.get("out_features")
    if product.kind != "linear" or not width:
        return False
    if "cdist" in whole.op:  # exporters give each factor two more columns, for the squared norms
        widened = whole.settings.get("in_features", 0) + 2, whole.settings.get("out_features")
        return (product.settings.get("in_features"), width) == widened
    if whole.kind != "recurrent" or not whole.output_shape:
        return whole.op == "bilinear"
    gates = {"lstm": 4, "gru": 3}.get(whole.op.partition("_")[0], 1)
    return gates * whole.output_shape[-1] in (width, 2 * width)


def _weight_layer_changes(before: _Outline, after: _Outline, *, is_wiring_known: bool) -> list[Change]:
    """Returns the edits between the two skeletons."""
    shared = before.sizes() & after.sizes()
    usual = {_sizes(layer): layer for layer in reversed(before.weight_layers.values())}

    def plain(layer: Layer) -> Layer:
        like = usual[_sizes(layer)] if _sizes(layer) in shared else layer
        op = "linear" if layer.kind == "linear" else like.op
        return layer._replace(op=op, params=like.params, output_shape=like.output_shape, settings=_kept_settings(like))

    skeletons = before.skeleton(), after.skeleton()
    edits = Edits(*(model._replace(layers=list(map(plain, model.layers))) for model in skeletons))
    changes = [describe_edit(edits, group) for group in edits.groups]
    if _has_fewer_shortcuts(before, after):
        changes = [change._replace(loses_shortcut=change.kind == "rewired") for change in changes]
    return [change for change in changes if is_wiring_known or change.kind != "rewired"]


def _has_fewer_shortcuts(before: _Outline, after: _Outline) -> bool:
    """Whether the same weight layers have fewer links among them, and the paths through them have grown longer."""
    if before.sizes() != after.sizes():
        return False
    links_before, links_now = (sum(map(len, side.wiring().elements())) for side in (before, after))
    was, now = (side.model.totals.effective_depth or 0 for side in (before, after))
    return links_now < links_before and now > was


def _stretch_changes(before: _Outline, after: _Outline) -> Iterator[Change]:
    """Yields what differs between the weight layers of two models that have the same ones."""
    new_stretches = after.stretches()
    for place, old in before.stretches().items():
        if new := new_stretches.get(place):
            for layer, detail in stretch_differences(old, new):
                yield Change("changed", layer.module, detail, source=layer.source)


def _output_changes(old: Architecture, new: Architecture) -> list[Change]:
    """Returns a change if the outputs have other shapes. A file keeps neither their keys nor their nesting."""
    if old.returned is None or new.returned is None:
        return []
    was, now = (sorted(show_shape(output.shape) for output in side) for side in (old.returned, new.returned))
    if set(was) == set(now):
        return []
    return [
        Change(
            "changed", "", f"returns {listed(now, most=4) or 'no tensor'}; it returned {listed(was, most=4) or 'none'}"
        )
    ]
