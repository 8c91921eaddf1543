"""The layers of torch.nn, built again for the operand that they really get."""

import math
from typing import Any, TypeVar

from dl_depth.engine.graph.settings import Convolution, Sliding, window_count
from dl_depth.engine.graph.shapes import Shape
from dl_depth.features.shapes.explaining.layouts import Refit

Window = TypeVar("Window", bound=Convolution | Sliding)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis:][1:])


def nearest_divisors(number: int, wanted: int) -> list[int]:
    """The nearest first, and 1 only as a last resort.

    >>> nearest_divisors(10, 4)
    [5, 2, 10]
    """
    divisors = [divisor for divisor in range(2, number + 1) if number % divisor == 0]
    return [1] if wanted == 1 else sorted(divisors, key=lambda divisor: abs(divisor - wanted)) or [1]


def slid(sizes: Shape, window: Convolution | Sliding) -> Shape:
    """What a window makes of a map. A size under 1 means that it does not fit."""
    axes = zip(sizes, window.kernel_size, window.stride, window.padding, window.dilation, strict=True)
    if isinstance(window, Convolution) and window.transposed:
        extras = window.output_padding or (0,) * len(sizes)
        return tuple(
            (size - 1) * stride - 2 * padding + (taps - 1) * gap + 1 + extra
            for (size, taps, stride, padding, gap), extra in zip(axes, extras, strict=True)
        )
    return tuple(window_count(*axis) for axis in axes)


def spans(window: Convolution | Sliding) -> Shape:
    return tuple((taps - 1) * gap + 1 for taps, gap in zip(window.kernel_size, window.dilation, strict=True))


def centred(window: Window) -> Window:
    """The nearest window with which only the stride changes a map's size. At stride 1 its kernel is odd."""
    kernel = (taps | 1 if step == 1 else taps for taps, step in zip(window.kernel_size, window.stride, strict=True))
    odd: Any = window._replace(kernel_size=tuple(kernel))
    overhangs = [max(span - step, 0) for span, step in zip(spans(odd), odd.stride, strict=True)]
    if isinstance(odd, Convolution) and odd.transposed:
        extras = tuple(overhang % 2 for overhang in overhangs)
        odd = odd._replace(output_padding=extras if any(extras) else ())
    return odd._replace(padding=tuple(-(-overhang // 2) for overhang in overhangs))


def convolution(settings: Convolution, shape: Shape, written: dict[str, Any] | None = None) -> Refit:
    """`written` holds padding that the operator does not show as the user gave it."""
    axes, written = len(settings.kernel_size), written or {}
    sizes = shape[-axes:] if written.get("padding") == "same" else slid(shape[-axes:], settings)
    defaults = {"dilation": (1,) * axes, "groups": 1, "bias": True, "output_padding": ()}
    given = settings._asdict() | written
    layer = f"Conv{'Transpose' if given.pop('transposed') else ''}{axes}d"
    weights = settings.in_channels // settings.groups * settings.out_channels * math.prod(settings.kernel_size)
    positions = math.prod(shape[: -axes - 1]) * math.prod(shape[-axes:] if settings.transposed else sizes)
    arguments = {name: item for name, item in given.items() if defaults.get(name) != item}
    return Refit(layer, arguments, weights + settings.out_channels * settings.bias, positions * weights)


def convolutions(settings: Convolution, shape: Shape, written: dict[str, Any]) -> list[Refit]:
    """For this operand's channels. A depthwise convolution stays one if what follows allows."""
    width = shape[-len(settings.kernel_size) - 1]
    is_depthwise = settings.groups == settings.in_channels > 1
    groups = math.gcd(width, settings.out_channels if is_depthwise else settings.groups)
    options = [settings._replace(in_channels=width, groups=groups)]
    if is_depthwise:
        each = settings.out_channels // settings.groups
        options.insert(0, settings._replace(in_channels=width, out_channels=width * each, groups=width))
    return [convolution(option, shape, written) for option in options]


def linear(shape: Shape, features: int, *, bias: bool) -> Refit:
    arguments = {"in_features": shape[-1], "out_features": features} | ({} if bias else {"bias": False})
    return Refit("Linear", arguments, (shape[-1] + bias) * features, math.prod(shape) * features)
