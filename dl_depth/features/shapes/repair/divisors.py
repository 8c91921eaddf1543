"""Lets a model be built although its heads or groups do not divide a width, which torch refuses in the constructor."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from dl_depth.engine.capture.patches import patched
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.graph.faults import Failure
from dl_depth.features.shapes.explaining.refits import Refit, divisor_advice, nearest_divisors
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.repair.layer_checks import attention_arguments, constructor_arguments


class _Division(NamedTuple):
    """Two arguments of a constructor, one of which must divide the other, and the nouns for them."""

    width_argument: str
    count_argument: str
    unit: str
    parts: str


_DIVISIONS: dict[type, _Division] = {
    nn.MultiheadAttention: _Division("embed_dim", "num_heads", "features", "heads"),
    nn.GroupNorm: _Division("num_channels", "num_groups", "channels", "groups"),
}
_ASKED_FOR = "_dldepth_asked_for"  # an attribute of the layer itself, so that its copies have it too


def lenient_constructors(sources: SourceFinder) -> ExitStack:
    """Returns a context in which such a layer takes the nearest number that divides, and notes what it was given."""

    def make_lenient(division: _Division, constructor: Any) -> Any:
        @functools.wraps(constructor)
        def build(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(constructor).bind(layer, *args, **kwargs)
            width = given.arguments[division.width_argument]
            count = given.arguments[division.count_argument]
            if isinstance(width, int) and isinstance(count, int) and min(width, count) > 0 and width % count:
                given.arguments[division.count_argument] = nearest_divisors(width, count)[0]
                vars(layer)[_ASKED_FOR] = (count, sources.current())
            constructor(*given.args, **given.kwargs)

        return build

    return patched(
        {
            f"torch.nn.{cls.__name__}.__init__": functools.partial(make_lenient, division)
            for cls, division in _DIVISIONS.items()
        }
    )


def construction_failures(modules: dict[str, nn.Module], site: Site) -> Iterator[Failure]:
    """Yields a failure for each layer that only a lenient constructor could build."""
    for path, layer in modules.items():
        if _ASKED_FOR not in vars(layer):
            continue
        count, source = vars(layer)[_ASKED_FOR]
        cls = next(cls for cls in _DIVISIONS if isinstance(layer, cls))
        division = _DIVISIONS[cls]
        width = getattr(layer, division.width_argument)
        if isinstance(layer, nn.MultiheadAttention):
            arguments = attention_arguments(layer)
        else:
            arguments = constructor_arguments(layer, cls, 2)
        here = site._replace(module=path, source=source)
        fix = Refit(cls.__name__, arguments).fix(here, divisor_advice(division.parts, width, count))
        message = f"It cannot be built: {width} {division.unit} do not split into {count} {division.parts}."
        yield here.failure([here.fault([], [(width,), (count,)], message, fix)])
