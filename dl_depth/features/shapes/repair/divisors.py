"""Lets a model be built although its heads or groups do not divide a width, which torch refuses in the constructor."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from dl_depth.engine.capture.patches import patched
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.graph.faults import Failure
from dl_depth.features.shapes.explaining.layouts import Refit
from dl_depth.features.shapes.explaining.refits import nearest_divisors
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.repair.layer_checks import attention_arguments, constructor_arguments
from dl_depth.support.errors import listed

# The argument that is divided, the one that divides it, and their nouns.
_DIVIDED: dict[Any, tuple[str, str, str, str]] = {
    nn.MultiheadAttention: ("embed_dim", "num_heads", "features", "heads"),
    nn.GroupNorm: ("num_channels", "num_groups", "channels", "groups"),
}
_MARK = "_dldepth_asked_for"  # on the layer itself, so that its copies have it too


def nearest_taken(sources: SourceFinder) -> ExitStack:
    """In this context, such a layer takes the nearest number that does divide, and remembers what it was given."""

    def lenient(width_name: str, count_name: str, original: Any) -> Any:
        @functools.wraps(original)
        def build(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(layer, *args, **kwargs)
            width, count = given.arguments[width_name], given.arguments[count_name]
            if isinstance(width, int) and isinstance(count, int) and min(width, count) > 0 and width % count:
                given.arguments[count_name] = nearest_divisors(width, count)[0]
                vars(layer)[_MARK] = (count, sources.current())
            original(*given.args, **given.kwargs)

        return build

    return patched({f"torch.nn.{c.__name__}.__init__": functools.partial(lenient, *_DIVIDED[c][:2]) for c in _DIVIDED})


def failures_in(layers: dict[str, nn.Module], site: Site) -> Iterator[Failure]:
    for path, layer in layers.items():
        if _MARK not in vars(layer):
            continue
        count, source = vars(layer)[_MARK]
        cls = next(cls for cls in _DIVIDED if isinstance(layer, cls))
        width_name, _, unit, parts = _DIVIDED[cls]
        width, here = getattr(layer, width_name), site._replace(module=path, source=source)
        is_attention = isinstance(layer, nn.MultiheadAttention)
        arguments = attention_arguments(layer) if is_attention else constructor_arguments(layer, cls, 2)  # type: ignore[arg-type]
        nearest = listed(map(str, sorted(nearest_divisors(width, count)[:2])), "or")
        advice = f"Use a number of {parts} that divides {width}, such as {nearest}."
        message = f"It cannot be built: {width} {unit} do not split into {count} {parts}."
        fault = here.fault([], [(width,), (count,)], message, Refit(cls.__name__, arguments).fix(here, advice))
        yield here.failure([fault])
