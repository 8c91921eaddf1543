"""The ways in which the encoders of transformers take an image or a clip, told from a model's arguments."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.loaders.huggingface.inputs import TOKENS, setting

_SIDE = 448  # for an encoder that takes any size
_FRAMES = 8
_MOST_TILES = 5
_SOUND_FRAMES = 3000  # 30 seconds
_SOUND_MASKS = ("feature_attention_mask", "input_features_mask")

# By argument: a shape to draw at random, or else the values as nested lists or a tensor.
Arrangement = dict[str, Any]


def picture_shape(config: Any) -> Shape:
    """Returns the channels, height and width of a default image, with sides that divide into merged patches."""
    sides = _pair(setting(config, "image_size", "img_size", "resolution", default=_SIDE))
    merge = _merge_side(config)
    step = _patch_side(config) * merge if merge > 1 else 1
    height, width = (math.ceil(side / step) * step for side in sides)
    return setting(config, "num_channels", "in_channels", default=3), height, width


def sound_shape(config: Any) -> Shape:
    """Returns the bins and frames of a default spectrogram."""
    positions = setting(config, "max_source_positions")
    frames = 2 * positions if positions else _SOUND_FRAMES
    return setting(config, "input_dim", "num_mel_bins", default=80), frames


def arrangements(config: Any, accepted: Collection[str], name: str, shape: Shape, is_video: bool) -> list[Arrangement]:
    """Returns the ways to pass a batch of this shape as the argument `name`, likeliest first.

    Only those are kept whose every argument is `accepted`.
    """
    if len(shape) == 4:
        options = [*_with_layout(config, name, shape), *_without_layout(config, name, shape, is_video)]
    else:
        options = list(_spectrograms(name, shape))
    if "qformer_input_ids" in accepted:
        options = [option | {"qformer_input_ids": [[1] * TOKENS] * shape[0]} for option in options]
    return [option for option in options if all(key in accepted for key in option)]


def tensors_for(arrangement: Arrangement, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Makes the tensors that an arrangement describes, on the CPU."""

    def made(item: Any) -> torch.Tensor:
        if isinstance(item, tuple):
            return torch.randn(item, dtype=dtype, device="cpu")
        if isinstance(item, torch.Tensor):
            return item.to(dtype)
        return torch.tensor(item, device="cpu")

    return {name: made(item) for name, item in arrangement.items()}


def _with_layout(config: Any, name: str, shape: Shape) -> Iterator[Arrangement]:
    """Yields the arrangements in which other arguments say how the patches or tiles lie."""
    batch, channels, height, width = shape
    patch = _patch_side(config)
    merge = _merge_side(config)
    rows, columns = (max(round(side / patch / merge), 1) * merge for side in (height, width))  # as processors resize
    count = rows * columns  # of patches in an image
    area = channels * patch * patch  # the elements in a patch
    frames = _frames_per_patch(config)

    # The patches of all images in one list, with a grid for each image.
    for patch_shape in ((frames * area,), (channels, patch, patch), (frames, patch, patch, channels)):
        flat = {name: (batch * count, *patch_shape), "image_grid_thw": [[1, rows, columns]] * batch}
        yield flat | {"image_merge_sizes": [merge] * batch}
        yield flat
    merged = (batch * count // merge**2, patch * merge, patch * merge, channels)
    yield {name: merged, "image_grid_thw": [[1, rows // merge, columns // merge]] * batch}
    yield {name: (batch * count, area), "image_grid_hw": [[rows, columns]] * batch}

    # A sequence of patches for each image.
    for side in dict.fromkeys((1, merge)):  # some take their patches already merged
        places = _patch_positions(rows // side, columns // side)
        yield {name: (batch, len(places), area * side * side), "image_position_ids": [places] * batch}
    yield {
        name: (batch, count, area),
        "spatial_shapes": [[rows, columns]] * batch,
        "pixel_attention_mask": [[1] * count] * batch,
    }
    pooled = {
        name: (batch, count, area),
        "image_token_pooling": _pooling_windows(rows, columns) * batch,
        "image_grids": [[math.ceil(rows / 2), math.ceil(columns / 2), 0, 0]] * batch,
        "image_num_crops": [1] * batch,
    }
    in_time = [[0, y, x] for x, y in _patch_positions(rows, columns)]
    yield pooled | {"image_position_ids": [in_time] * batch}
    yield pooled

    # Pixels: the patches side by side in one strip, or whole images.
    yield {name: (batch, channels, patch, count * patch), "target_sizes": [[rows, columns]] * batch}
    yield {name: shape, "num_local_patches": [0] * batch}
    if fine := getattr(config, "high_res_vision_config", None):
        yield {name: shape, "high_res_pixel_values": (batch, channels, *_pair(fine.image_size))}
    if tiles := setting(config, "max_num_tiles"):  # padded to the most, of which one is real
        masks = {"aspect_ratio_ids": [[1]] * batch, "aspect_ratio_mask": [[[1] + [0] * (tiles - 1)]] * batch}
        yield {name: (batch, 1, tiles, *shape[1:]), **masks}


def _without_layout(config: Any, name: str, shape: Shape, is_video: bool) -> Iterator[Arrangement]:
    """Yields the arrangements that give no more than the images' sizes beside their pixels."""
    batch, channels, height, width = shape
    sizes = [[height, width]] * batch
    patch = _patch_side(config)
    rows, columns = height // patch, width // patch
    area = channels * patch * patch
    if name == "flattened_patches":  # each starts with its row and column, counted from 1
        places = torch.cartesian_prod(*(torch.arange(1.0, size + 1, device="cpu") for size in (rows, columns)))
        pixels = torch.randn(batch, len(places), area, device="cpu")
        yield {name: torch.cat([places.expand(batch, -1, -1), pixels], -1)}
        return
    if is_video:
        yield {name: (batch, setting(config, "num_frames", default=_FRAMES), *shape[1:])}
    yield {name: shape}
    yield {name: shape, "image_sizes": sizes}
    yield {name: (batch, 1, *shape[1:])}
    yield {name: (batch, 1, *shape[1:]), "pixel_attention_mask": [[True]] * batch}
    yield {name: (batch, rows * columns, area)}
    yield {name: (batch * rows * columns, _frames_per_patch(config), patch, patch, channels)}
    for tiles in range(2, _MOST_TILES + 1):
        yield {name: (batch, tiles, *shape[1:]), "image_sizes": sizes}


def _patch_positions(rows: int, columns: int) -> list[list[int]]:
    """Returns the x and y of each patch, row by row."""
    return [[x, y] for y in range(rows) for x in range(columns)]


def _spectrograms(name: str, shape: Shape) -> Iterator[Arrangement]:
    """Yields the arrangements of a sound, whose frames lie along either axis and may need a mask."""
    batch, *sides = shape
    for turned in dict.fromkeys((shape, (batch, *reversed(sides)))):
        yield {name: turned}
        for mask in _SOUND_MASKS:
            yield {name: turned, mask: [[1] * max(sides, default=1)] * batch}


def _pooling_windows(rows: int, columns: int) -> list[list[int]]:
    """Returns the numbers of the patches in each square of four, with -1 past the edge.

    >>> _pooling_windows(2, 3)
    [[0, 1, 3, 4], [2, -1, 5, -1]]
    """
    return [
        [y * columns + x if y < rows and x < columns else -1 for y in (top, top + 1) for x in (left, left + 1)]
        for top in range(0, rows, 2)
        for left in range(0, columns, 2)
    ]


def _pair(size: Any) -> tuple[int, int]:
    """Returns a height and a width, from one number or from the end of a list."""
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def _patch_side(config: Any) -> int:
    flattened = setting(config, "patch_embed_hidden_size")
    side = math.isqrt(flattened // 3) if flattened else 14
    return _pair(setting(config, "patch_size", "spatial_patch_size", default=side))[0]


def _frames_per_patch(config: Any) -> int:
    return int(setting(config, "temporal_patch_size", "patch_temporal", default=1))


def _merge_side(config: Any) -> int:
    """Returns the side of the square of patches that becomes one token."""
    names = ("spatial_merge_size", "merge_size", "merge_kernel_size", "pooling_kernel_size", "downsample_factor")
    return _pair(setting(config, *names, "hidden_stride", default=1))[0]
