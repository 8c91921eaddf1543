"""Explains a kernel or pool that is larger than its map."""

from dl_depth.engine.graph.faults import Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Sliding
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.shapes.explaining import refits
from dl_depth.features.shapes.explaining.site import Site


def _faults(site: Site, operand: int, window: Convolution | Sliding, noun: str, fixes: list[Fix]) -> list[Fault]:
    shape, spans = site.shape(operand), refits.spans(window)
    sizes = shape[-len(spans) :]
    least = (max(span - 2 * pad, size) for span, pad, size in zip(spans, window.padding, sizes, strict=True))
    padded = ", even with its padding" if any(window.padding) else ""
    message = f"Its {noun} of {show_shape(spans)} is larger than the {show_shape(sizes)} map that it gets{padded}."
    shapes, depends_on_size = [shape, (*shape[: -len(spans)], *least)], site.grows_with_input(operand)
    return [site.fault([operand], shapes, message, fix, depends_on_size=depends_on_size) for fix in fixes]


def kernel_too_large(site: Site, operand: int, settings: Convolution) -> list[Fault]:
    shape = site.shape(operand)
    sizes = shape[-len(settings.kernel_size) :]
    if settings.transposed or min(refits.slid(sizes, settings)) > 0 or 0 in shape:
        return []
    axes = zip(sizes, settings.kernel_size, settings.padding, settings.dilation, strict=True)
    kernel = tuple(min(taps, (size + 2 * padding - 1) // gap + 1) for size, taps, padding, gap in axes)
    padding = tuple(span // 2 for span in refits.spans(settings))
    centred = tuple(2 * pad // gap + 1 for pad, gap in zip(settings.padding, settings.dilation, strict=True))
    changed = {
        "Shrink the kernel to the map, or downsample less before it.": settings._replace(kernel_size=kernel),
        "Use the kernel that its padding suits, which keeps the map's size.": settings._replace(kernel_size=centred),
        "Pad it, so that the map keeps its size.": settings._replace(padding=padding),
    }
    for taps in (taps for taps in (3, 5, 7) if taps < min(kernel)):
        changed[f"Use a kernel of {taps}."] = settings._replace(kernel_size=(taps,) * len(kernel))
    fixes = [refits.convolution(each, shape).fix(site, advice) for advice, each in changed.items()]
    return _faults(site, operand, settings, "kernel", fixes)


def pool_too_large(site: Site, operand: int, window: Sliding, *, is_max: bool) -> list[Fault]:
    shape, axes = site.shape(operand), len(window.kernel_size)
    if len(shape) - axes not in (1, 2) or 0 in shape or min(sizes := refits.slid(shape[-axes:], window)) > 0:
        return []
    sizes = tuple(max(size, 1) for size in sizes)
    size, kind = sizes if max(sizes) > 1 else 1, "Max" if is_max else "Avg"
    layer = f"Adaptive{kind}Pool{axes}d"
    edit = site.edit(f"nn.{layer}({size})", f"F.adaptive_{kind.lower()}_pool{axes}d(x, {size})")
    advice = f"Use nn.{layer}, which takes a map of any size."
    adaptive = Fix(advice, layer, {"output_size": size}, edits=(edit,))
    removed = Fix("Leave this pool out.", edits=(site.edit("nn.Identity()", "x"),))
    return _faults(site, operand, window, "window", [adaptive, removed])
