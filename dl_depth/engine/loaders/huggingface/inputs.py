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
    """The first of these settings in the config or in its towers, outermost first."""
    parts = [config]
    for part in parts:
        # Only stored ones: a property may make a new config each time, which has that property too.
        parts += filter(None, map(getattr(part, "__dict__", {}).get, _TOWERS))
    found = (getattr(part, name, None) for part in parts for name in names)
    return next((value for value in found if value), default)


def placeholder_of(config: Any, medium: str) -> int | None:
    """The token that stands in the text for each feature of an image, a video or a sound."""
    found = (getattr(_inner(config), f"{medium}_token_{kind}", None) for kind in ("id", "index"))
    return next((token for token in found if isinstance(token, int)), None)


def text_config(config: Any) -> Any:
    """Of a model with one for its encoder and one for its decoder, the encoder's."""
    return getattr(config, "text_encoder", None) or _inner(config).get_text_config()


def positions_of(config: Any) -> int | None:
    """Some configs write -1 for no limit."""
    return max(getattr(text_config(config), "max_position_embeddings", None) or 0, 0) or None


def _inner(config: Any) -> Any:
    """A policy for robots wraps a whole vision-language model."""
    return getattr(config, "vlm_config", config)


def default_inputs(model: Any) -> list[Input]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name
    names = [name for name in ([main] if isinstance(main, str) else main) if name in accepted]
    names = names or [name for name in accepted if name in _SHAPES][:1]
    names += [name for name, parameter in accepted.items() if parameter.default is parameter.empty and name in _SHAPES]
    if hasattr(config, "vision_config") and placeholder_of(config, "image") is None:
        names += [name for name in ("input_ids", "pixel_values") if name in accepted]
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    names += [name for name in accepted if name.startswith("protein_")]
    return [
        Input((_rows(model, name), *_SHAPES[name](config)), "int64" if name.endswith(("_ids", "_mask")) else None, name)
        for name in dict.fromkeys(names)
        if name in _SHAPES
    ]


def _rows(model: Any, name: str) -> int:
    """A decoder of audio codes has a table for each codebook, and takes a row of tokens for each."""
    owner = {"input_ids": model, "decoder_input_ids": getattr(model, "decoder", None)}.get(name)
    tables = [getattr(part, "embed_tokens", None) for part in owner.modules()] if isinstance(owner, nn.Module) else []
    first = next((table for table in tables if table is not None), None)
    return len(first) if isinstance(first, nn.ModuleList) else 1


def _tokens(config: Any) -> tuple[int, ...]:
    return (min(TOKENS, positions_of(config) or TOKENS),)


def _pixels(config: Any) -> tuple[int, ...]:
    size = setting(config, "image_size", "crop_size", default=224)
    frames = setting(config, "num_frames", "frames_per_clip")
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    return (*([frames] if frames else []), setting(config, "num_channels", default=3), *sides)


def _waveform(config: Any) -> tuple[int, ...]:
    if setting(config, "num_mel_bins") and setting(config, "max_length"):
        return config.max_length, config.num_mel_bins
    channels = setting(config, "audio_channels")
    return (channels, setting(config, "sampling_rate", default=_AUDIO_SAMPLES)) if channels else (_AUDIO_SAMPLES,)


def _spectrogram(config: Any) -> tuple[int, ...]:
    bins, positions = setting(config, "num_mel_bins"), setting(config, "max_source_positions")
    if bins and positions:
        return bins, 2 * positions
    return _AUDIO_FRAMES, setting(config, "feature_projection_input_dim", "input_feat_per_channel", default=bins or 80)


_SHAPES = {
    "input_ids": _tokens,
    "decoder_input_ids": _tokens,
    "pixel_values": _pixels,
    "pixel_values_videos": _pixels,
    "input_values": _waveform,
    "input_features": _spectrogram,
    "inputs": _waveform,
    "state": lambda config: (config.max_state_dim,),
    "protein_input_ids": _tokens,
    "protein_attention_mask": _tokens,
}
