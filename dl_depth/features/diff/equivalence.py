"""Takes out of two models what is no difference between them: assertions, spellings and the order of a dict."""

from typing import TypeVar

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.spelling import KINDS_OF_RESPELLED
from dl_depth.engine.figures.traits import Output, Traits
from dl_depth.features.diff.facts import Pair
from dl_depth.features.profile.metrics import Architecture

_Facts = TypeVar("_Facts", Traits, Output)


def comparable(old: Architecture, new: Architecture) -> tuple[Architecture, Architecture]:
    """Returns both models in a form in which only real differences show. If either lacks traits, both go without."""
    if not (old.age.has_traits and new.age.has_traits):
        idle = {layer.name for layer in old.layers + new.layers if _is_idle(layer)}
        return _without_traits(old, idle), _without_traits(new, idle)
    by_value = _know_the_same_constants(old, new)
    return _canonical(old, by_value), _canonical(new, by_value)


def _know_the_same_constants(old: Architecture, new: Architecture) -> bool:
    """Whether constants can be compared by value. Which tensors they are is known only as far as training was tried."""
    if old.behaviour is None or new.behaviour is None:
        return False
    return (old.behaviour.can_train is None) == (new.behaviour.can_train is None)


def _is_idle(layer: Layer) -> bool:
    """Whether it costs nothing and reaches no output, as in an assertion."""
    is_dead = layer.traits is not None and layer.traits.is_dead
    return is_dead and not (layer.params or layer.macs or layer.kind == "unknown")


def _without_traits(model: Architecture, idle: set[str]) -> Architecture:
    layers = [layer._replace(traits=None) for layer in model.layers if layer.name not in idle]
    return model._replace(layers=layers, returned=None, age=model.age._replace(has_traits=False))


def _canonical(model: Architecture, by_value: bool) -> Architecture:
    """Returns the model without idle layers, in the usual spellings, and with its outputs in order of key."""
    returned = model.returned or []
    places = dict.fromkeys(place for output in returned for place in output.layers)
    in_key_order = [model.outputs[place] for place in places if 0 <= place < len(model.outputs)]
    return model._replace(
        layers=[_respelled(layer, by_value) for layer in model.layers if not _is_idle(layer)],
        outputs=list(dict.fromkeys(in_key_order + model.outputs)),
        returned=[_as_compared(output, by_value) for output in returned],
    )


def _as_compared(facts: _Facts, by_value: bool) -> _Facts:
    """Returns the facts with their constants told either by value or by how they are made, and not by both."""
    if not by_value:
        return facts._replace(constants=[])
    if facts.by_value is None:
        return facts
    return facts._replace(digest=facts.by_value)


def _respelled(layer: Layer, by_value: bool) -> Layer:
    """Returns the layer with the usual operator for what it does, in the module that runs it."""
    if layer.traits is None:
        return layer
    traits = _as_compared(layer.traits, by_value)
    # By value there is a training pass, which has the dropouts that really run. Otherwise one may not know its weights.
    traits = traits._replace(dropouts=[]) if by_value else traits._replace(weights=[])
    layer = layer._replace(traits=traits)
    if traits.caller is not None and not layer.params:  # one activation may serve every block
        attribute = layer.module.rpartition(".")[2]
        layer = layer._replace(module=f"{traits.caller}.{attribute}".lstrip("."))
    if traits.same_as in KINDS_OF_RESPELLED and layer.kind in ("pool", "multiply"):
        layer = layer._replace(kind=KINDS_OF_RESPELLED[traits.same_as].value, settings={})
    if traits.same_as:
        layer = layer._replace(op=traits.same_as)
    return layer


def without_unit_axes(pair: Pair) -> Pair:
    """Returns the pair with one shape for both, if theirs differ only as 1x16x1x1 does from 1x16."""
    old, new = pair
    if old and new and old.output_shape != new.output_shape and _squeezed(old) == _squeezed(new):
        return old._replace(output_shape=new.output_shape), new
    return pair


def _squeezed(layer: Layer) -> list[int]:
    return [size for size in layer.output_shape or () if size != 1]
