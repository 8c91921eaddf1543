"""Explains a kernel or pool that is larger than its map."""

from dl_depth.engine.graph.faults import Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Sliding
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.shapes.explaining import refits
from dl_depth.features.shapes.explaining.site import Site

_USUAL_KERNELS = (3, 5, 7)


def kernel_too_large(site: Site, operand: int, settings: Convolution) -> list[Fault]:
    """Explains a convolution that leaves no output, with each smaller kernel or wider padding that would."""
    shape = site.shape(operand)
    sizes = shape[-len(settings.kernel_size) :]
    if settings.transposed or min(refits.output_sizes(sizes, settings)) > 0 or 0 in shape:
        return []
    axes = list(zip(sizes, settings.kernel_size, settings.padding, settings.dilation, strict=True))
    largest = tuple(min(kernel, (size + 2 * padding - 1) // dilation + 1) for size, kernel, padding, dilation in axes)
    suited = tuple(2 * padding // dilation + 1 for _, _, padding, dilation in axes)
    full_padding = tuple(span // 2 for span in refits.spans(settings))
    options = {
        "Shrink the kernel to the map, or downsample less before it.": settings._replace(kernel_size=largest),
        "Use the kernel that its padding suits, which keeps the map's size.": settings._replace(kernel_size=suited),
        "Pad it, so that the map keeps its size.": settings._replace(padding=full_padding),
    }
    for kernel in _USUAL_KERNELS:
        if kernel < min(largest):
            options[f"Use a kernel of {kernel}."] = settings._replace(kernel_size=(kernel,) * len(axes))
    fixes = [refits.convolution(option, shape).fix(site, advice) for advice, option in options.items()]
    return _faults(site, operand, settings, "kernel", fixes)


def pool_too_large(site: Site, operand: int, window: Sliding, *, is_max: bool) -> list[Fault]:
    """Explains a pool that leaves no output. It should be an adaptive one, or be left out."""
    shape = site.shape(operand)
    axes = len(window.kernel_size)
    if len(shape) - axes not in (1, 2) or 0 in shape:
        return []
    sizes = refits.output_sizes(shape[-axes:], window)
    if min(sizes) > 0:
        return []
    sizes = tuple(max(size, 1) for size in sizes)
    output_size = sizes if max(sizes) > 1 else 1
    kind = "Max" if is_max else "Avg"
    layer = f"Adaptive{kind}Pool{axes}d"
    edit = site.replacing_edit(f"nn.{layer}({output_size})", f"F.adaptive_{kind.lower()}_pool{axes}d(x, {output_size})")
    advice = f"Use nn.{layer}, which takes a map of any size."
    adaptive = Fix(advice, layer, {"output_size": output_size}, edits=(edit,))
    removed = Fix("Leave this pool out.", edits=(site.replacing_edit("nn.Identity()", "x"),))
    return _faults(site, operand, window, "window", [adaptive, removed])


def _faults(site: Site, operand: int, window: Convolution | Sliding, noun: str, fixes: list[Fix]) -> list[Fault]:
    """Returns one explanation for each fix, all with the same message."""
    shape = site.shape(operand)
    spans = refits.spans(window)
    sizes = shape[-len(spans) :]
    padded = ", even with its padding" if any(window.padding) else ""
    message = f"Its {noun} of {show_shape(spans)} is larger than the {show_shape(sizes)} map that it gets{padded}."
    least = (max(span - 2 * padding, size) for span, padding, size in zip(spans, window.padding, sizes, strict=True))
    wanted = (*shape[: -len(spans)], *least)
    depends_on_size = site.grows_with_input(operand)
    return [site.fault([operand], [shape, wanted], message, fix, depends_on_size=depends_on_size) for fix in fixes]
