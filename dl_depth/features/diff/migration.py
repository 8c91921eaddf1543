"""Brings a stored model up to today's rules, so that a change in the rules is not taken for a change in the model.

`features.profile.age` says which rules a file has. An old file does not say which of its products are zero, so that is
learned from the layers that are still there in today's profile. Whatever has been edited is left as it was stored.
"""

from collections.abc import Sequence

from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import Output
from dl_depth.features.diff.alignment import align
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.age import incomparable_metrics
from dl_depth.features.profile.metrics import METRICS, Architecture
from dl_depth.support.records import grouped


def migrate(stored: Architecture, current: Architecture, changes: Sequence[Change]) -> Architecture:
    """Returns the stored model with totals that those of the current one can be held to.

    Depths are counted again. A figure that cannot be worked out again is taken from the current model if nothing has
    changed, and is otherwise left as it was stored, so that growth does not pass unseen.
    """
    migrated = recount_paths(stored, current)
    if changes:
        return migrated
    figures = {}
    for metric in incomparable_metrics(stored.age, current.age):
        # Every profile has a receptive field. Any other figure that the file lacks was not asked for, and stays out.
        if metric == "receptive_field" or getattr(stored.totals, metric) is not None:
            figures[metric] = getattr(current.totals, metric)
    return migrated._replace(totals=migrated.totals._replace(**figures))


def outdated_figures(stored: Architecture, migrated: Architecture) -> list[str]:
    """Returns the metrics whose stored figures `migrate` has replaced with others."""
    outdated = []
    for metric in METRICS:
        figure = getattr(stored.totals, metric)
        if figure is not None and figure != getattr(migrated.totals, metric):
            outdated.append(metric)
    return outdated


def recount_paths(stored: Architecture, current: Architecture) -> Architecture:
    """Returns the stored model with the edges, lengths and depths of today's rules, if the current model has those."""
    if stored.age.has_first_stack_rule and not current.age.has_first_stack_rule:
        stored = _with_projections_into_stacks(stored, current)
    if not stored.age.has_first_path_rules or current.age.has_first_path_rules:
        return stored
    graph = _StoredGraph(stored.layers, current.layers, has_traits=stored.age.has_traits)
    outputs = graph.with_paths(stored.outputs)
    returned = stored.returned
    if returned is not None:
        returned = [_renumbered(output, stored.outputs, outputs) for output in returned]
    age = stored.age._replace(has_first_path_rules=False)
    return _with_depths(stored._replace(layers=graph.layers, outputs=outputs, returned=returned, age=age))


def _with_depths(model: Architecture) -> Architecture:
    """Returns the model with the depths that its layers give."""
    paths = PathCount(model.layers, model.outputs)
    totals = model.totals._replace(nominal_depth=paths.nominal, effective_depth=paths.effective)
    if totals.shortest_depth is not None:
        totals = totals._replace(shortest_depth=paths.shortest)
    return model._replace(totals=totals)


def _with_projections_into_stacks(stored: Architecture, current: Architecture) -> Architecture:
    """Returns the stored model with length 0 for each layer that enters a summed stack, and has that length today."""
    by_name = {layer.name: layer for layer in stored.layers}
    summed = {name for layer in stored.layers if layer.op in ("sum", "mean") for name in layer.inputs}
    pending = [layer for layer in stored.layers if layer.name in summed and layer.op in ("cat", "stack")]
    terms = {}
    while pending:
        for name in pending.pop().inputs:
            if name in by_name and name not in terms:
                terms[name] = by_name[name]
                if by_name[name].length is None:
                    pending.append(by_name[name])
    if not terms:
        return stored
    pairs = ((old, new) for old, new in align(stored.layers, current.layers) if old and new)
    found = {old.name for old, new in pairs if old.name in terms and old.length and new.length == 0}
    layers = [layer._replace(length=0) if layer.name in found else layer for layer in stored.layers]
    return _with_depths(stored._replace(layers=layers)) if found else stored


def _renumbered(output: Output, old_ends: list[str], new_ends: list[str]) -> Output:
    """Returns the output with its layers given by their positions in the new list of the layers where paths end."""
    names = [old_ends[place] for place in output.layers if 0 <= place < len(old_ends)]
    return output._replace(layers=[new_ends.index(name) for name in names if name in new_ends])


class _StoredGraph:
    """Rewires layers that were stored under the first rules for paths. `layers` is the result."""

    def __init__(self, stored: list[Layer], current: list[Layer], *, has_traits: bool) -> None:
        self._has_traits = has_traits
        stored = self._split_at_zeros(stored, current)
        self._stored = {layer.name: layer for layer in stored}
        self._readers: dict[str, list[Layer]] = {layer.name: [] for layer in stored}
        for layer in stored:
            for name in layer.inputs:
                self._readers.setdefault(name, []).append(layer)
        pairs = [(old, new) for old, new in align(stored, current) if old and new]
        self._counterparts = {old.name: new for old, new in pairs}
        self._stored_names = {new.name: old.name for old, new in pairs}
        self._pathless: set[str] = set()
        cut = [self._cut_paths(layer) for layer in stored]
        self.layers = [self._with_todays_length(layer) for layer in cut]

    def with_paths(self, names: list[str]) -> list[str]:
        """Returns those of these layers that paths still go through."""
        return [name for name in names if name not in self._pathless]

    def _split_at_zeros(self, stored: list[Layer], current: list[Layer]) -> list[Layer]:
        """Returns the stored layers, with a module such as `pool(x) * 0` in as many rows as it has today."""
        calls_today = _calls_by_module(current)
        rows_then = grouped((layer for layer in stored if not layer.is_function), lambda layer: layer.module)
        replacements = {}
        for module, rows in rows_then.items():
            calls = calls_today.get(module, [])
            if len(calls) != len(rows):
                continue
            for row, parts in zip(rows, calls, strict=True):
                if len(parts) > 1 and self._computes_the_same(row, parts):
                    replacements[row.name] = _chained(row, parts)
        return [part for layer in stored for part in replacements.get(layer.name, [layer])]

    def _computes_the_same(self, stored: Layer, parts: list[Layer]) -> bool:
        """Whether the stored layer does what these rows do today, as far as the file tells."""
        first = parts[0]
        if (stored.op, stored.params, stored.macs) != (first.op, first.params, first.macs):
            return False
        return not self._has_traits or _options([stored]) == _options(parts)

    def _cut_paths(self, layer: Layer) -> Layer:
        """Returns the layer without the edges that only zeros travel along. Layers must come in the order they ran."""
        inputs = self.with_paths(layer.inputs)
        if layer.inputs and (not inputs or self._gives_zeros(layer)):
            self._pathless.add(layer.name)
            return layer._replace(inputs=[], length=None, fused_with=None)
        return layer._replace(inputs=inputs)

    def _gives_zeros(self, layer: Layer) -> bool:
        """Whether it is a product that no path goes through today."""
        counterpart = self._counterparts.get(layer.name)
        if layer.op != "mul" or counterpart is None or counterpart.inputs:
            return False
        return self._computes_the_same(layer, [counterpart]) and self._keeps_its_merge(layer)

    def _with_todays_length(self, layer: Layer) -> Layer:
        """Returns the layer with the length that it has today, if the rules can explain the difference."""
        counterpart = self._counterparts.get(layer.name)
        if counterpart is None or layer.length is None or counterpart.length is None:
            return layer
        fused_with = self._stored_names.get(counterpart.fused_with or "")
        if (layer.length, layer.fused_with) == (counterpart.length, fused_with) or not self._keeps_its_merge(layer):
            return layer
        if self._pathless:  # what is a projection depends on the other terms of its sum, and those may have been cut
            return layer._replace(length=counterpart.length, fused_with=fused_with)
        if layer.length == 0 and self._has_own_activation(layer):
            return layer._replace(length=counterpart.length)
        return layer

    def _keeps_its_merge(self, layer: Layer) -> bool:
        """Whether the next merge after this layer is still there. If not, a shortcut may be lost, which must show."""
        while readers := self._readers[layer.name]:
            layer = readers[0]
            if len(layer.inputs) > 1:
                return layer.name in self._counterparts
        return True

    def _has_own_activation(self, layer: Layer) -> bool:
        """Whether an activation, or a gate such as `x * x.sigmoid()`, feeds this layer and no other."""
        while len(layer.inputs) == 1 and layer.inputs[0] in self._stored:
            layer = self._stored[layer.inputs[0]]
            if layer.length is not None or len(self._readers[layer.name]) > 1:
                return False
            if layer.kind in ("activation", "multiply"):
                return True
        return False


def _calls_by_module(layers: list[Layer]) -> dict[str, list[list[Layer]]]:
    """Returns the rows of each call of each leaf module. A call gets a further row for each operator after a zero."""
    calls: dict[str, list[list[Layer]]] = {}
    previous = None
    for layer in layers:
        if layer.is_function:
            previous = None
            continue
        is_in_same_module = previous is not None and previous.module == layer.module and previous.op != layer.op
        if is_in_same_module and not (layer.inputs or layer.params or layer.macs):
            calls[layer.module][-1].append(layer)
        else:
            calls.setdefault(layer.module, []).append([layer])
        previous = layer
    return calls


def _chained(stored: Layer, parts: list[Layer]) -> list[Layer]:
    """Returns the parts wired one after another in place of the stored layer, whose name the last of them takes."""
    chain = []
    inputs = stored.inputs
    for number, part in enumerate(parts, 1):
        name = stored.name if number == len(parts) else f"{stored.name}#part {number}"
        length = stored.length if number == 1 else None
        chain.append(part._replace(name=name, inputs=inputs, length=length, fused_with=None))
        inputs = [name]
    return chain


def _options(layers: list[Layer]) -> set[tuple[str, str]]:
    """Returns the options of these layers, such as the number that they multiply by, as names and values."""
    options: set[tuple[str, str]] = set()
    for layer in layers:
        if layer.traits:
            for name, values in layer.traits.options.items():
                options.update((name, value) for value in values.split("; "))
    return options
