"""What would make two shapes fit, as a layer to paste where one exists."""

import math
from typing import Any

from dl_depth.engine.graph.faults import Fix
from dl_depth.engine.graph.shapes import Shape, show_shape

_WIDEST_STRIDE = 4
_BY_POSITION = {
    "in_channels", "out_channels", "in_features", "out_features", "num_features", "num_groups", "num_channels",
    "num_parameters", "normalized_shape", "input_size", "hidden_size", "embed_dim", "num_heads", "d_model", "nhead",
}  # fmt: skip


def layer_code(layer: str, arguments: dict[str, Any]) -> str:
    """
    >>> layer_code("Conv2d", {"in_channels": 64, "out_channels": 128, "kernel_size": 1, "stride": (2, 2)})
    'nn.Conv2d(64, 128, kernel_size=1, stride=2)'
    """
    words = []
    for name, item in arguments.items():
        text = repr(item[0] if isinstance(item, tuple) and len(set(item)) == 1 else item)
        words.append(text if name in _BY_POSITION else f"{name}={text}")
    return f"nn.{layer}({', '.join(words)})"


def layer_fix(advice: str, layer: str, arguments: dict[str, Any], params: int, positions: int) -> Fix:
    return Fix(advice, layer, arguments, params, positions * params, layer_code(layer, arguments))


def fit(shortcut: Shape, branch: Shape, *, channels_last: bool, is_strided: bool = True) -> Fix:
    """How to add `shortcut` to `branch`. Both start with a batch axis, unless they have only one axis.

    A branch that has shrunk although it is not `is_strided` lacks padding.
    """
    if len(shortcut) != len(branch):
        fewer, more = sorted((shortcut, branch), key=len)
        if fewer == more[: len(fewer)]:
            code = f"x[..., {', '.join(['None'] * (len(more) - len(fewer)))}]"
            return Fix(f"Give the {show_shape(fewer)} term the axes that it is to be spread over.", code=code)
        return Fix(f"The shortcut has {len(shortcut)} axes and the branch {len(branch)}. Reshape one to match.")
    if len(branch) > 1 and shortcut[0] != branch[0]:
        sizes = f"{shortcut[0]} and {branch[0]}"
        return Fix(f"The batch sizes differ ({sizes}). No layer can change that; check the reshapes.")
    axis = len(branch) - 1 if channels_last or len(branch) < 3 else 1
    before, after = (shape[1:axis] + shape[axis + 1 :] for shape in (shortcut, branch))
    width, new_width = shortcut[axis], branch[axis]
    positions = math.prod(branch) // max(new_width, 1)
    if before == after and (axis == len(branch) - 1 or len(after) > 3):
        arguments: dict[str, Any] = {"in_features": width, "out_features": new_width, "bias": False}
        where = "" if axis == len(branch) - 1 else ", with its channels moved last"
        fix = layer_fix(f"Project the shortcut{where}.", "Linear", arguments, width * new_width, positions)
        return fix._replace(only_projects=True)
    if not is_strided and before != after and all(size >= target for size, target in zip(before, after, strict=True)):
        return _restored(shortcut, branch, axis, "Nothing in the branch strides, so it has lost its borders. ")
    # A stride that leaves one position would throw the rest of the map away.
    is_pooled = any(size > _WIDEST_STRIDE and target == 1 for size, target in zip(before, after, strict=True))
    for strides, kernel in ((_strides(before, after, _ceiling), 1), (_strides(before, after, int.__floordiv__), None)):
        if strides and len(after) <= 3 and not is_pooled:
            arguments = {"in_channels": width, "out_channels": new_width}
            arguments |= {"kernel_size": kernel or strides, "stride": strides, "bias": False}
            params = width * new_width * (kernel or math.prod(strides))
            advice = "Project the shortcut." if kernel else (
                f"No strided 1x1 turns {show_shape(before)} into {show_shape(after)}, since the branch rounds down. "
                "Pad the branch so that it rounds up, or project the shortcut with a kernel as wide as its stride."
            )  # fmt: skip
            advice += " Move its channels to axis 1 first, and back after." if channels_last else ""
            fix = layer_fix(advice, f"Conv{len(after)}d", arguments, params, positions)
            return fix._replace(only_projects=kernel == 1)
    for moved in (channels_moved(len(branch), to_last=True), channels_moved(len(branch), to_last=False)):
        if tuple(branch[dim] for dim in moved) == shortcut:
            advice = "The same sizes stand in another order. Move the branch's channels back."
            return Fix(advice, code=f"branch.permute{moved}")
    return _resizing(shortcut, branch, axis, before, after)


def _ceiling(size: int, stride: int) -> int:
    return -(-size // stride)


def _strides(before: Shape, after: Shape, divide: Any) -> tuple[int, ...] | None:
    """The smallest strides that give these sizes; the same for every axis that shrinks, if one serves them all."""

    def smallest(size: int, target: int) -> int:
        return max(_ceiling(size, target) if divide is _ceiling else size // (target + 1) + 1, 1)

    pairs = list(zip(before, after, strict=True))
    if 0 in after:
        return None
    own = tuple(smallest(size, target) for size, target in pairs)
    shared = tuple(1 if size == target else max(own) for size, target in pairs)
    for strides in (shared, own):
        if all(divide(size, stride) == target for (size, target), stride in zip(pairs, strides, strict=True)):
            return strides
    return None


def _resizing(shortcut: Shape, branch: Shape, axis: int, before: Shape, after: Shape) -> Fix:
    """For sizes that no stride connects: restore lost padding if that is all it is, or else resize."""
    width, new_width = shortcut[axis], branch[axis]
    cannot = f"No strided 1x1 turns {show_shape(before)} into {show_shape(after)}. "
    is_close = all(2 * abs(size - target) < min(size, target) for size, target in zip(before, after, strict=True))
    if is_close:
        return _restored(shortcut, branch, axis, cannot)
    if axis != 1 or len(after) > 3:
        return Fix(cannot + "Resize the shortcut with F.interpolate, with its channels on axis 1.")
    shrinks = all(size >= target for size, target in zip(before, after, strict=True))
    code = f"nn.AdaptiveAvgPool{len(after)}d({after})" if shrinks else f"nn.Upsample(size={after})"
    if width == new_width:
        layer, name = (f"AdaptiveAvgPool{len(after)}d", "output_size") if shrinks else ("Upsample", "size")
        return Fix(cannot + "Resize the shortcut.", layer, {name: after}, code=code)
    projection = fit((*shortcut[:2], *after), branch, channels_last=False)
    code = f"nn.Sequential({code}, {projection.code})"
    return projection._replace(advice=cannot + "Resize the shortcut, then project it.", code=code, only_projects=False)


def _restored(shortcut: Shape, branch: Shape, axis: int, preface: str) -> Fix:
    """Pads or crops the branch to the shortcut's size."""
    result = (*shortcut[:axis], branch[axis], *shortcut[axis + 1 :])
    fix = padding(branch, result, preface)
    if result == shortcut:
        return fix
    projection = fit(shortcut, result, channels_last=axis == len(branch) - 1)
    advice = f"{fix.advice[:-1]}, with {fix.code}. Then project the shortcut."
    return projection._replace(advice=advice, only_projects=False)


def padding(branch: Shape, result: Shape, preface: str = "") -> Fix:
    gaps = [target - size for size, target in zip(branch, result, strict=True)]
    first = next(dim for dim, gap in enumerate(gaps) if gap)
    amounts = tuple(side for gap in reversed(gaps[first:]) for side in (gap // 2, gap - gap // 2))
    changed = set(gaps) - {0}
    advice = "Crop the branch." if max(changed) < 0 else "Pad the branch."
    if len(changed) == 1 and max(changed) > 0 and max(changed) % 2 == 0:
        advice = f"Give the branch's convolutions {max(changed) // 2} more padding in all, or pad its output."
    return Fix(preface + advice, code=f"F.pad(branch, {amounts})")


def channels_moved(rank: int, *, to_last: bool) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if to_last else (0, rank - 1, *range(1, rank - 1))
