"""U-Nets, transformers and autoencoders from diffusers, with the inputs of one denoising step."""

import copy
import inspect
import math
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture.containers import Arguments
from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.graph.shapes import Input, Shape
from dl_depth.engine.loaders.huggingface import quantization
from dl_depth.engine.loaders.huggingface.inputs import setting
from dl_depth.support.arguments import refuse_dotted
from dl_depth.support.errors import DlDepthError, did_you_mean, import_extra

_SCHEME = "quantization_config"
_PROMPT_TOKENS = 77
# Where the config has no size: an image of 512 pixels, or its latent.
_PIXELS, _LATENT = 512, 64
_FRAMES = 5
_TIME_IDS = 6  # the original size, the crop's corner and the target size
_PROMPT_WIDTHS = (
    "caption_channels", "encoder_hid_dim", "joint_attention_dim", "text_embed_dim", "text_dim", "cap_feat_dim",
    "cross_attention_dim",
)  # fmt: skip


def from_diffusers(reference: str, settings: dict[str, Any], args: dict[str, Any]) -> Loaded:
    """Returns the diffusers model with these settings, changed by `args`."""
    diffusers = import_extra("diffusers", "diffusers")
    model_class = getattr(diffusers, str(settings["_class_name"]), None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise DlDepthError(
            f"diffusers {diffusers.__version__} has no model class {settings['_class_name']!r}, and dldepth never runs "
            "code from a hub. Upgrade diffusers, or save the model's code and pass it as file.py:build."
        )
    scheme = _quantization_scheme(settings, args)
    notes: list[str] = []
    args = {name: value for name, value in args.items() if name.partition(".")[0] != _SCHEME}
    refuse_dotted(args)
    known = [*inspect.signature(model_class).parameters, _SCHEME]
    if unknown := args.keys() - set(known):
        name = min(unknown)
        raise DlDepthError(f"The config of {reference} has no {name!r}.{did_you_mean(name, known, 3)}")
    # An argument would lose to a default that the file only records as such.
    settings = {key: value for key, value in settings.items() if key not in (_SCHEME, "_use_default_values")}

    def build() -> nn.Module:
        model = model_class.from_config(copy.deepcopy(settings | args))  # type: ignore[attr-defined]
        if scheme:
            notes.append(quantization.declare(model, scheme))
        return model

    return Loaded(f"hf:{reference}", build, _default_inputs, complete_inputs=_complete_inputs, notes=notes)


def _quantization_scheme(settings: dict[str, Any], args: dict[str, Any]) -> Any:
    """Returns the `quantization_config`. A dict or a dotted key among the arguments changes that of the file."""
    in_file = settings.get(_SCHEME)
    given = args.get(_SCHEME, {})
    if not isinstance(given, dict):
        return given  # None takes the file's away
    dotted = {name.removeprefix(f"{_SCHEME}."): value for name, value in args.items() if name.startswith(f"{_SCHEME}.")}
    if not given and not dotted:
        return in_file
    return (in_file if isinstance(in_file, dict) else {}) | given | dotted


def _first(value: Any) -> Any:
    """Returns the first of a setting that may be given once, or once for each block."""
    return value[0] if isinstance(value, list | tuple) else value


def _default_inputs(model: Any) -> list[Input]:
    """Returns a sample and a timestep, and each condition that the config calls for and `forward` takes."""
    accepted = inspect.signature(model.forward).parameters
    config = model.config
    sample = _sample_shape(model, accepted)
    # By argument, the shape without the batch axis, and the dtype if it is not the model's.
    shapes: dict[str, tuple[Shape, str | None]] = {next(iter(accepted)): (sample, None)}
    has_continuous_time = len(sample) == 2 and "img_ids" in accepted  # as FLUX has
    shapes["timestep"] = ((), None if has_continuous_time else "int64")
    if width := _first(setting(config, *_PROMPT_WIDTHS)):
        tokens = setting(config, "max_text_seq_length", default=_PROMPT_TOKENS)
        shapes["encoder_hidden_states"] = ((tokens, width), None)
        if (mask := accepted.get("encoder_attention_mask")) and mask.default is mask.empty:
            shapes["encoder_attention_mask"] = ((tokens,), "int64")
    if width := setting(config, "pooled_projection_dim"):
        shapes["pooled_projections"] = ((width,), None)
    if setting(config, "guidance_embeds"):
        shapes["guidance"] = ((), None)
    if setting(config, "class_embed_type") in ("projection", "simple_projection"):
        shapes["class_labels"] = ((config["projection_class_embeddings_input_dim"],), None)
    elif setting(config, "num_class_embeds", "num_embeds_ada_norm", "class_embed_type"):
        shapes["class_labels"] = ((), "int64")
    if widths := setting(config, "conditioning_embedding_out_channels"):
        sides = (side * 2 ** (len(widths) - 1) for side in sample[1:])
        shapes["controlnet_cond"] = ((setting(config, "conditioning_channels", default=3), *sides), None)
    if "added_time_ids" in accepted:
        count = config["projection_class_embeddings_input_dim"] // config["addition_time_embed_dim"]
        shapes["added_time_ids"] = ((count,), None)
    return [Input((1, *shape), dtype, name) for name, (shape, dtype) in shapes.items() if name in accepted]


def _sample_shape(model: Any, accepted: Any) -> Shape:
    """Returns the shape of one image, clip or sound, or of its latent, without the batch axis."""
    config = model.config
    channels = setting(config, "in_channels", "audio_channels", default=3)
    size = setting(config, "sample_size", default=_PIXELS if hasattr(model, "decode") else _LATENT)
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    sides = (setting(config, "sample_height", default=sides[0]), setting(config, "sample_width", default=sides[-1]))
    if "img_ids" in accepted or "img_shapes" in accepted:  # the pipeline packs each 2x2 patch into a token
        return math.prod(sides) // 4, channels
    if frames := setting(config, "sample_frames", "num_frames"):
        return (frames - 1) // setting(config, "temporal_compression_ratio", default=1) + 1, channels, *sides
    kernels = (part.kernel_size for part in model.modules() if isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d))
    rank = len(next(kernels, sides))  # the first convolution tells a sound from an image or a clip
    return channels, *(_FRAMES, *sides)[-rank:]


def _complete_inputs(model: Any, wanted: Arguments, given: Arguments) -> Arguments:
    """Adds what has no batch axis, or is no tensor: positions, and the conditions of SDXL and PixArt."""
    accepted = inspect.signature(model.forward).parameters
    kwargs = wanted.kwargs
    sample = kwargs.get(next(iter(accepted)))
    prompt = kwargs.get("encoder_hidden_states")
    if not isinstance(sample, Input) or not isinstance(prompt, Input) or min(len(sample.shape), len(prompt.shape)) < 2:
        return wanted
    batch, tokens = sample.shape[:2]
    axes = len(setting(model.config, "axes_dims_rope", default=()))
    rows = max(side for side in range(1, math.isqrt(tokens) + 1) if tokens % side == 0)  # of the squarest grid
    added: dict[str, Any] = {
        "img_ids": Input((tokens, axes)),
        "txt_ids": Input((prompt.shape[1], axes)),
        "img_shapes": [[(1, rows, tokens // rows)]] * batch,
    }
    if widths := _added_condition_widths(model):
        added["added_cond_kwargs"] = {name: torch.randn(batch, width, device="cpu") for name, width in widths.items()}
    missing = {name: value for name, value in added.items() if name in accepted and name not in kwargs}
    return Arguments(wanted.args, kwargs | missing)


def _added_condition_widths(model: Any) -> dict[str, int]:
    """Returns the width of each vector that the model takes in `added_cond_kwargs`."""
    config = model.config
    if setting(config, "addition_embed_type") == "text_time":  # SDXL
        time_width = _TIME_IDS * config["addition_time_embed_dim"]
        return {"text_embeds": config["projection_class_embeddings_input_dim"] - time_width, "time_ids": _TIME_IDS}
    if getattr(model, "use_additional_conditions", False):  # PixArt
        return {"resolution": 2, "aspect_ratio": 1}
    return {}
