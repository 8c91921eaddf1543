"""Models from torchvision and timm, without weights."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.graph.shapes import Input
from dl_depth.engine.loaders.huggingface.hub import read_config
from dl_depth.support.errors import DlDepthError, did_you_mean, import_extra
from dl_depth.support.files import bare_name

_WEIGHT_ARGUMENTS = ("weights", "pretrained", "checkpoint")
_CLIP_FRAMES = 16
_DETECTION_SIZE = 800
_FLOW_SIZE = (520, 960)


def _listed_name(library: str, name: str, known: Iterable[str]) -> str:
    """Returns the library's own spelling of a model's name."""
    names = list(known)
    matches = [name] if name in names else [other for other in names if bare_name(other) == bare_name(name)]
    if len(matches) != 1:
        raise DlDepthError(f"{library} has no model named {name!r}.{did_you_mean(name, names)}")
    return matches[0]


def _refuse_weights(args: dict[str, Any]) -> None:
    for name, value in args.items():
        if value and name.startswith(_WEIGHT_ARGUMENTS):
            raise DlDepthError(f"Leave out --arg {name}: dldepth never downloads weights, and its figures need none.")


def from_torchvision(name: str, args: dict[str, Any]) -> Loaded:
    """Returns the torchvision model of this name, with the input that its task and default weights call for."""
    models = import_extra("torchvision.models", "torchvision")
    name = _listed_name("torchvision", name, models.list_models())
    _refuse_weights(args)
    builder = models.get_model_builder(name)
    options: dict[str, Any] = {}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # by default a backbone downloads its weights

    def default_inputs(model: nn.Module) -> list[Input]:
        task = builder.__module__.split(".")[2]
        if task == "optical_flow":
            return [Input((1, 3, *_FLOW_SIZE))] * 2
        if task == "detection":
            size = getattr(model.transform, "fixed_size", None) or (_DETECTION_SIZE, _DETECTION_SIZE)
            return [Input((1, 3, *size))]
        preset = models.get_model_weights(name).DEFAULT.transforms()
        side = getattr(model, "image_size", None) or (getattr(preset, "crop_size", None) or preset.resize_size)[0]
        if task == "video":
            return [Input((1, 3, _CLIP_FRAMES, side, side))]
        return [Input((1, 3, side, side))]

    return Loaded(f"torchvision:{name}", lambda: builder(**options | copy.deepcopy(args)), default_inputs)


def from_timm(name: str, args: dict[str, Any]) -> Loaded:
    """Returns the timm model of this name, or the one that `hf-hub:REPO` or `local-dir:FOLDER` has a config for."""
    timm = import_extra("timm", "timm")
    _refuse_weights(args)
    source, colon, place = name.partition(":")
    if colon and source.lower().replace("_", "-") in ("hf-hub", "local-dir"):
        architecture, saved = _saved_timm_model(place.strip())
        args = saved | args
    else:
        architecture = name
    stem, dot, tag = architecture.partition(".")
    # An old name, such as tf_efficientnet_b0_ns, still builds but is no longer listed.
    architecture = _listed_name("timm", stem, {*timm.list_models(), *timm.models.get_deprecated_models()}) + dot + tag

    def default_inputs(model: nn.Module) -> list[Input]:
        channels, *size = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
        size = args.get("img_size", size)
        if isinstance(size, int):
            size = [size, size]
        return [Input((1, args.get("in_chans", channels), *size))]

    label = f"timm:{name if colon else architecture}"
    return Loaded(label, lambda: timm.create_model(architecture, **copy.deepcopy(args)), default_inputs)


def _saved_timm_model(place: str) -> tuple[str, dict[str, Any]]:
    """Returns the architecture that a repository's config.json names, and its arguments."""
    path, settings = read_config(place, "config.json")
    args = settings.get("model_args") or {}
    trained = settings.get("pretrained_cfg") or settings  # older files have no such section
    if not (isinstance(settings.get("architecture"), str) and isinstance(args, dict) and isinstance(trained, dict)):
        raise DlDepthError(f"{path} is not a timm config. For a transformers model, pass hf:{place}.")
    overlay = {key: trained[key] for key in ("input_size", "fixed_input_size", "num_classes") if key in trained}
    if "num_classes" in settings:
        overlay["num_classes"] = settings["num_classes"]
    args = {key: value for key, value in args.items() if not key.startswith(_WEIGHT_ARGUMENTS)}
    if "input_size" in overlay:
        args.setdefault("in_chans", overlay["input_size"][0])
    return settings["architecture"], args | {"pretrained_cfg_overlay": overlay}
