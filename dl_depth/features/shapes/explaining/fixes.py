"""What would let a shortcut be added to a branch, as a layer to paste where one exists.

It needs only the two shapes, so it serves shapes that the user typed as well as those in a model.
"""

import math
from typing import Any

from dl_depth.engine.graph.faults import Fix
from dl_depth.engine.graph.shapes import Shape, show_shape

_WIDEST_STRIDE = 4
# The arguments that people write without their names.
_BY_POSITION = {
    "in_channels", "out_channels", "in_features", "out_features", "num_features", "num_groups", "num_channels",
    "num_parameters", "normalized_shape", "input_size", "hidden_size", "embed_dim", "num_heads", "d_model", "nhead",
}  # fmt: skip


def layer_code(layer: str, arguments: dict[str, Any]) -> str:
    """Returns the code that builds a layer of torch.nn, as a person would write it.

    >>> layer_code("Conv2d", {"in_channels": 64, "out_channels": 128, "kernel_size": 1, "stride": (2, 2)})
    'nn.Conv2d(64, 128, kernel_size=1, stride=2)'
    """
    words = []
    for name, argument in arguments.items():
        if isinstance(argument, tuple) and len(set(argument)) == 1:
            argument = argument[0]
        words.append(repr(argument) if name in _BY_POSITION else f"{name}={argument!r}")
    return f"nn.{layer}({', '.join(words)})"


def channel_permutation(rank: int, *, to_last: bool) -> tuple[int, ...]:
    """Returns the order of axes that moves the channels from axis 1 to the end, or back.

    >>> channel_permutation(4, to_last=True), channel_permutation(4, to_last=False)
    ((0, 2, 3, 1), (0, 3, 1, 2))
    """
    if to_last:
        return (0, *range(2, rank), 1)
    return (0, rank - 1, *range(1, rank - 1))


def permuted_shape(shape: Shape, order: tuple[int, ...]) -> Shape:
    return tuple(shape[axis] for axis in order)


def fit_shortcut(shortcut: Shape, branch: Shape, *, channels_last: bool, is_strided: bool = True) -> Fix:
    """Returns the fix that lets `shortcut` be added to `branch`.

    Both start with a batch axis, unless they have only one axis. A branch that has shrunk although it is not
    `is_strided` lacks padding.
    """
    if len(shortcut) != len(branch):
        return _match_ranks(shortcut, branch)
    if len(branch) > 1 and shortcut[0] != branch[0]:
        sizes = f"{shortcut[0]} and {branch[0]}"
        return Fix(f"The batch sizes differ ({sizes}). No layer can change that; check the reshapes.")

    last_axis = len(branch) - 1
    channel_axis = last_axis if channels_last or len(branch) < 3 else 1
    before = _map_sizes(shortcut, channel_axis)
    after = _map_sizes(branch, channel_axis)
    if before == after and (channel_axis == last_axis or len(after) > 3):  # torch has no convolution over four axes
        return _project_linearly(shortcut, branch, channel_axis)
    if not is_strided and before != after and _never_grows(before, after):
        preface = "Nothing in the branch strides, so it has lost its borders. "
        return _restore_borders(shortcut, branch, channel_axis, preface)
    if projection := _project_by_convolution(shortcut, branch, channel_axis, channels_last):
        return projection
    for to_last in (True, False):
        order = channel_permutation(len(branch), to_last=to_last)
        if permuted_shape(branch, order) == shortcut:
            advice = "The same sizes stand in another order. Move the branch's channels back."
            return Fix(advice, code=f"branch.permute{order}", moves_axes=True)
    return _resize(shortcut, branch, channel_axis)


def pad_branch(branch: Shape, target: Shape, preface: str = "") -> Fix:
    """Returns the fix that pads or crops a branch to `target`, evenly on both sides.

    A sequence is cropped at its end alone: to crop the start of a causal one would let it see the future.
    """
    gaps = [wanted - size for size, wanted in zip(branch, target, strict=True)]
    first_axis = next(axis for axis, gap in enumerate(gaps) if gap)
    amounts: list[int] = []
    for gap in reversed(gaps[first_axis:]):  # F.pad takes the last axis first
        at_start = 0 if gap < 0 and len(branch) == 3 else gap // 2
        amounts += [at_start, gap - at_start]

    distinct_gaps = set(gaps) - {0}
    widest = max(distinct_gaps)
    if widest < 0 and len(branch) == 3:
        advice = "Cut off the branch's end."
    elif widest < 0:
        advice = "Crop the branch."
    elif len(distinct_gaps) == 1 and widest % 2 == 0:
        advice = f"Give the branch's convolutions {widest // 2} more padding in all, or pad its output."
    else:
        advice = "Pad the branch."
    return Fix(preface + advice, code=f"F.pad(branch, {tuple(amounts)})", changes_result=True)


def _map_sizes(shape: Shape, channel_axis: int) -> Shape:
    """Returns the shape without its batch and its channels."""
    return shape[1:channel_axis] + shape[channel_axis + 1 :]


def _never_grows(before: Shape, after: Shape) -> bool:
    return all(size >= target for size, target in zip(before, after, strict=True))


def _match_ranks(shortcut: Shape, branch: Shape) -> Fix:
    fewer, more = sorted((shortcut, branch), key=len)
    if fewer != more[: len(fewer)]:
        return Fix(f"The shortcut has {len(shortcut)} axes and the branch {len(branch)}. Reshape one to match.")
    new_axes = ", ".join(["None"] * (len(more) - len(fewer)))
    advice = f"Give the {show_shape(fewer)} term the axes that it is to be spread over."
    return Fix(advice, code=f"x[..., {new_axes}]")


def _projection_fix(advice: str, layer: str, arguments: dict[str, Any], params: int, branch: Shape, width: int) -> Fix:
    """Returns the fix of a layer without a bias, which runs once at each position of a branch of this width."""
    positions = math.prod(branch) // max(width, 1)
    return Fix(advice, layer, arguments, params, positions * params, layer_code(layer, arguments))


def _project_linearly(shortcut: Shape, branch: Shape, channel_axis: int) -> Fix:
    width, new_width = shortcut[channel_axis], branch[channel_axis]
    advice = "Project the shortcut."
    if channel_axis != len(branch) - 1:
        advice = "Project the shortcut, with its channels moved last."
    arguments = {"in_features": width, "out_features": new_width, "bias": False}
    fix = _projection_fix(advice, "Linear", arguments, width * new_width, branch, new_width)
    return fix._replace(only_projects=True)


def _project_by_convolution(shortcut: Shape, branch: Shape, channel_axis: int, channels_last: bool) -> Fix | None:
    """Returns the strided convolution that gives the shortcut the branch's shape, if there is one."""
    before = _map_sizes(shortcut, channel_axis)
    after = _map_sizes(branch, channel_axis)
    # A stride that leaves one position would throw the rest of the map away.
    is_pooled = any(size > _WIDEST_STRIDE and target == 1 for size, target in zip(before, after, strict=True))
    if is_pooled or len(after) > 3:
        return None

    width, new_width = shortcut[channel_axis], branch[channel_axis]
    params = width * new_width
    kernel_size: int | Shape
    if strides := _smallest_strides(before, after, rounds_up=True):
        kernel_size = 1
        advice = "Project the shortcut."
    elif strides := _smallest_strides(before, after, rounds_up=False):
        kernel_size = strides
        params *= math.prod(strides)
        advice = (
            f"No strided 1x1 turns {show_shape(before)} into {show_shape(after)}, since the branch rounds down. "
            "Pad the branch so that it rounds up, or project the shortcut with a kernel as wide as its stride."
        )
    else:
        return None
    if channels_last:
        advice += " Move its channels to axis 1 first, and back after."
    arguments = {
        "in_channels": width,
        "out_channels": new_width,
        "kernel_size": kernel_size,
        "stride": strides,
        "bias": False,
    }
    fix = _projection_fix(advice, f"Conv{len(after)}d", arguments, params, branch, new_width)
    return fix._replace(only_projects=kernel_size == 1)


def _smallest_strides(before: Shape, after: Shape, *, rounds_up: bool) -> Shape | None:
    """Returns the smallest strides that turn the sizes `before` into those `after`.

    They are the same for every axis that shrinks, if one stride serves them all. A 1x1 kernel rounds a size up, and a
    kernel as wide as its stride rounds it down.
    """
    if 0 in after:
        return None

    def strided(size: int, stride: int) -> int:
        return _divide_up(size, stride) if rounds_up else size // stride

    def smallest_stride(size: int, target: int) -> int:
        if rounds_up:
            return max(_divide_up(size, target), 1)
        return size // (target + 1) + 1

    pairs = list(zip(before, after, strict=True))
    by_axis = tuple(smallest_stride(size, target) for size, target in pairs)
    shared = tuple(1 if size == target else max(by_axis) for size, target in pairs)
    for strides in (shared, by_axis):
        if tuple(map(strided, before, strides)) == after:
            return strides
    return None


def _divide_up(size: int, divisor: int) -> int:
    return -(-size // divisor)


def _resize(shortcut: Shape, branch: Shape, channel_axis: int) -> Fix:
    """Returns the fix for sizes that no stride connects: lost padding if they are close, or else a resizing."""
    before = _map_sizes(shortcut, channel_axis)
    after = _map_sizes(branch, channel_axis)
    preface = f"No strided 1x1 turns {show_shape(before)} into {show_shape(after)}. "
    is_close = all(2 * abs(size - target) < min(size, target) for size, target in zip(before, after, strict=True))
    if is_close:
        return _restore_borders(shortcut, branch, channel_axis, preface)
    if channel_axis != 1 or len(after) > 3:
        return Fix(preface + "Resize the shortcut with F.interpolate, with its channels on axis 1.")

    if _never_grows(before, after):
        layer = f"AdaptiveAvgPool{len(after)}d"
        arguments = {"output_size": after}
        code = f"nn.{layer}({after})"
    else:
        layer = "Upsample"
        arguments = {"size": after}
        code = f"nn.Upsample(size={after})"
    if shortcut[channel_axis] == branch[channel_axis]:
        return Fix(preface + "Resize the shortcut.", layer, arguments, code=code, changes_result=True)
    projection = fit_shortcut((*shortcut[:2], *after), branch, channels_last=False)
    return projection._replace(
        advice=preface + "Resize the shortcut, then project it.",
        code=f"nn.Sequential({code}, {projection.code})",
        only_projects=False,
        changes_result=True,
    )


def _restore_borders(shortcut: Shape, branch: Shape, channel_axis: int, preface: str) -> Fix:
    """Returns the fix that pads or crops the branch to the shortcut's size, with a projection if widths differ."""
    restored = (*shortcut[:channel_axis], branch[channel_axis], *shortcut[channel_axis + 1 :])
    padding = pad_branch(branch, restored, preface)
    if restored == shortcut:
        return padding
    projection = fit_shortcut(shortcut, restored, channels_last=channel_axis == len(branch) - 1)
    advice = f"{padding.advice.removesuffix('.')}, with {padding.code}. Then project the shortcut."
    return projection._replace(advice=advice, only_projects=False, changes_result=True)
