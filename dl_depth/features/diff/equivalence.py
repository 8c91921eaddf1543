"""Takes out of two models what is no difference between them: assertions, spellings and the order of a dict."""

from typing import TypeVar

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.spelling import KINDS
from dl_depth.engine.figures.traits import Output, Traits
from dl_depth.features.diff.ordering import Pair
from dl_depth.features.profile.metrics import Architecture

_Facts = TypeVar("_Facts", Traits, Output)


def comparable(old: Architecture, new: Architecture) -> tuple[Architecture, Architecture]:
    """If either was stored without traits, both go without."""
    if old.returned is not None and new.returned is not None:
        # Which tensors are constants is known only as far as training could be tried.
        tried = [model.behaviour and model.behaviour.can_train is not None for model in (old, new)]
        by_value = tried[0] is not None and tried[0] == tried[1]
        return _canonical(old, by_value), _canonical(new, by_value)
    idle = {layer.name for layer in old.layers + new.layers if _is_idle(layer)}
    was, now = ([it._replace(traits=None) for it in model.layers if it.name not in idle] for model in (old, new))
    return old._replace(layers=was, returned=None), new._replace(layers=now, returned=None)


def _is_idle(layer: Layer) -> bool:
    return bool(layer.traits and layer.traits.is_dead) and not (layer.params or layer.macs or layer.kind == "unknown")


def _canonical(model: Architecture, by_value: bool) -> Architecture:
    places = dict.fromkeys(place for output in model.returned or () for place in output.layers)
    by_key = [model.outputs[place] for place in places if 0 <= place < len(model.outputs)]
    return model._replace(
        layers=[_respelled(layer, by_value) for layer in model.layers if not _is_idle(layer)],
        outputs=list(dict.fromkeys(by_key + model.outputs)),
        returned=[_as_compared(output, by_value) for output in model.returned or ()],
    )


def _as_compared(facts: _Facts, by_value: bool) -> _Facts:
    if not by_value:
        return facts._replace(constants=[])
    return facts if facts.by_value is None else facts._replace(digest=facts.by_value)


def _respelled(layer: Layer, by_value: bool) -> Layer:
    if not (traits := layer.traits):
        return layer
    # The training pass has the dropouts that really run.
    layer = layer._replace(
        traits=_as_compared(traits, by_value)._replace(**{"dropouts" if by_value else "weights": []})
    )
    if traits.caller is not None and not layer.params:  # one activation may serve every block
        layer = layer._replace(module=f"{traits.caller}.{layer.module.rpartition('.')[2]}".lstrip("."))
    if traits.same_as in KINDS and layer.kind in ("pool", "multiply"):
        layer = layer._replace(kind=KINDS[traits.same_as].value, settings={})
    return layer._replace(op=traits.same_as) if traits.same_as else layer


def without_unit_axes(pair: Pair) -> Pair:
    """A result of 1x16x1x1 is the same as one of 1x16."""
    old, new = pair
    if old and new and old.output_shape != new.output_shape:
        before, after = ([size for size in layer.output_shape or () if size != 1] for layer in (old, new))
        if before == after:
            return old._replace(output_shape=new.output_shape), new
    return pair
