"""The default inputs of a transformers model, from its forward's arguments and its config."""

import inspect
from typing import Any

from torch import nn

from dl_depth.engine.graph.shapes import Input

TOKENS = 128
_AUDIO_SAMPLES = 16_000
_AUDIO_FRAMES = 100
# The parts of a config that describe its first tower, or hold one that does.
_TOWERS = (
    "vision_config",
    "encoder",
    "audio_config",
    "encoder_config",
    "backbone_config",
    "vlm_config",
    "vq_config",
    "sam_config",
)


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """Returns the first of these settings that the config or one of its towers has, outermost first.

    A setting that is None, 0 or empty counts as missing.
    """
    parts = [config]
    for part in parts:
        # Only stored ones: a property may make a new config each time, which has that property too.
        parts += filter(None, map(getattr(part, "__dict__", {}).get, _TOWERS))
    found = (getattr(part, name, None) for part in parts for name in names)
    return next((value for value in found if value), default)


def placeholder_of(config: Any, medium: str) -> int | None:
    """Returns the token that stands in the text for each feature of an image, a video or a sound."""
    found = (getattr(_unwrapped(config), f"{medium}_token_{kind}", None) for kind in ("id", "index"))
    return next((token for token in found if isinstance(token, int)), None)


def text_config(config: Any) -> Any:
    """Returns the config of the language model: the encoder's, if encoder and decoder each have one."""
    return getattr(config, "text_encoder", None) or _unwrapped(config).get_text_config()


def positions_of(config: Any) -> int | None:
    """Returns the most tokens that the model has positions for, or None if there is no limit."""
    limit = getattr(text_config(config), "max_position_embeddings", None)
    if not limit or limit < 0:  # some configs write -1
        return None
    return limit


def _unwrapped(config: Any) -> Any:
    """Returns the config of the vision-language model that a policy for robots wraps, or else the config itself."""
    return getattr(config, "vlm_config", config)


def default_inputs(model: Any) -> list[Input]:
    """Returns one sample of each input that the model needs, in the shape that its config calls for."""
    inputs = []
    for name in _needed_inputs(model):
        shape = (_rows_per_sample(model, name), *_SHAPES[name](model.config))
        dtype = "int64" if name.endswith(("_ids", "_mask")) else None
        inputs.append(Input(shape, dtype, name))
    return inputs


def _needed_inputs(model: Any) -> list[str]:
    """Returns the names of the arguments to make up, the main input first. Each has a shape in `_SHAPES`."""
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    main = model.main_input_name
    if isinstance(main, str):
        main = [main]
    names = [name for name in main if name in accepted]
    if not names:
        names = [name for name in accepted if name in _SHAPES][:1]
    names += [name for name, parameter in accepted.items() if parameter.default is parameter.empty]
    if hasattr(config, "vision_config") and placeholder_of(config, "image") is None:  # two towers, as in CLIP
        names += [name for name in ("input_ids", "pixel_values") if name in accepted]
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    names += [name for name in accepted if name.startswith("protein_")]
    return [name for name in dict.fromkeys(names) if name in _SHAPES]


def _rows_per_sample(model: Any, name: str) -> int:
    """Returns how many rows of this input make one sample.

    That is 1, except for a decoder of audio codes, which has a table and takes a row of tokens for each codebook.
    """
    owner = {"input_ids": model, "decoder_input_ids": getattr(model, "decoder", None)}.get(name)
    if not isinstance(owner, nn.Module):
        return 1
    for part in owner.modules():
        table = getattr(part, "embed_tokens", None)
        if table is not None:
            return len(table) if isinstance(table, nn.ModuleList) else 1
    return 1


def _token_shape(config: Any) -> tuple[int, ...]:
    return (min(TOKENS, positions_of(config) or TOKENS),)


def _pixel_shape(config: Any) -> tuple[int, ...]:
    size = setting(config, "image_size", "crop_size", default=224)
    frames = setting(config, "num_frames", "frames_per_clip")
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels = setting(config, "num_channels", default=3)
    if frames:
        return (frames, channels, *sides)
    return (channels, *sides)


def _waveform_shape(config: Any) -> tuple[int, ...]:
    if setting(config, "num_mel_bins") and setting(config, "max_length"):
        return config.max_length, config.num_mel_bins
    if channels := setting(config, "audio_channels"):
        return channels, setting(config, "sampling_rate", default=_AUDIO_SAMPLES)
    return (_AUDIO_SAMPLES,)


def _spectrogram_shape(config: Any) -> tuple[int, ...]:
    bins = setting(config, "num_mel_bins")
    positions = setting(config, "max_source_positions")
    if bins and positions:
        return bins, 2 * positions
    return _AUDIO_FRAMES, setting(config, "feature_projection_input_dim", "input_feat_per_channel", default=bins or 80)


# By the name of an argument, a function from the config to its shape without the batch axis.
_SHAPES = {
    "input_ids": _token_shape,
    "decoder_input_ids": _token_shape,
    "pixel_values": _pixel_shape,
    "pixel_values_videos": _pixel_shape,
    "input_values": _waveform_shape,
    "input_features": _spectrogram_shape,
    "inputs": _waveform_shape,
    "state": lambda config: (config.max_state_dim,),
    "protein_input_ids": _token_shape,
    "protein_attention_mask": _token_shape,
}
