"""Models from transformers, peft and diffusers, built from configs. No weights are fetched and no hub code runs."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.loaders.context import LoaderContext
from dl_depth.engine.loaders.huggingface import quantization
from dl_depth.engine.loaders.huggingface.hub import ConfigFile, offline, read_config
from dl_depth.engine.loaders.huggingface.inputs import positions_of, text_config
from dl_depth.engine.loaders.huggingface.media import MediaInputs
from dl_depth.support.errors import DlDepthError, import_extra, listed

_FILES = ("config.json", "adapter_config.json", "model_index.json")


def from_huggingface(reference: str, context: LoaderContext) -> Loaded:
    """Returns the model that `hf:REFERENCE` names: one from transformers or diffusers, or an adapter around one."""
    file = read_config(reference, *_FILES)
    load = functools.partial(_from_config, reference, context)
    if "peft_type" not in file.settings:
        return load(file, context.args, None)
    from dl_depth.engine.loaders.huggingface.adapters import from_adapter

    return from_adapter(reference, file, context.args, load)


def _from_config(
    reference: str, context: LoaderContext, file: ConfigFile, args: dict[str, Any], head: str | None
) -> Loaded:
    """Returns the model that a config.json describes, from whichever library wrote it."""
    settings = file.settings
    if file.path.name == "model_index.json":
        choices = listed(_models_of_pipeline(reference, settings), "or")
        raise DlDepthError(f"{reference} is a pipeline of several models. Pass one of them: {choices}.")
    context.stack.enter_context(offline())
    if "_class_name" in settings and "model_type" not in settings:
        from dl_depth.engine.loaders.huggingface.diffusion import from_diffusers

        return from_diffusers(reference, settings, args)
    if not isinstance(settings.get("model_type"), str):
        remedy = f"Pass timm:hf-hub:{reference}." if "architecture" in settings else "Pass the model's config.json."
        raise DlDepthError(f"{file.path} is not a transformers config: it has no model_type. {remedy}")
    return _from_transformers(reference, settings, context, args, head)


def _models_of_pipeline(reference: str, index: dict[str, Any]) -> list[str]:
    """Returns a MODEL for each network in a diffusers pipeline's model_index.json."""
    parts = [name for name, part in index.items() if isinstance(part, list) and part and part[0]]
    networks = [name for name in parts if not any(word in name for word in ("scheduler", "tokenizer", "extractor"))]
    place, at, revision = reference.partition("@")
    return [f"hf:{place.rstrip('/')}/{name}{at}{revision}" for name in networks]


def _from_transformers(
    reference: str, settings: dict[str, Any], context: LoaderContext, args: dict[str, Any], head: str | None
) -> Loaded:
    """Returns the transformers model with these settings, changed by `args`."""
    transformers = import_extra("transformers", "transformers")
    from dl_depth.engine.loaders.huggingface.config import Configuration

    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise DlDepthError(
            f"transformers {transformers.__version__} has no model type {settings['model_type']!r}, and dldepth "
            "never runs code from a hub. Upgrade transformers, or save the model's code and pass it as file.py:build."
        )
    asked = set(args)
    context.fit.set_classes(args, "num_labels")
    configuration = Configuration(reference, settings, args)
    context.stack.enter_context(configuration.watching(optional=set(args) - asked))
    config = configuration.config
    model_class = _model_class(transformers, config, head)
    notes = _own_code_notes(settings.get("auto_map"), model_class.__name__)
    scheme = getattr(config, "quantization_config", None) or getattr(text_config(config), "quantization_config", None)

    def build() -> nn.Module:
        model = _build_in_dtype(config.dtype, lambda: model_class(copy.deepcopy(config)))
        if scheme:
            notes.append(quantization.declare(model, scheme))
        return model

    media = MediaInputs(notes)
    cache_share: float = 1
    if bits := quantization.cache_bits(scheme):
        cache_share = bits / 8 / config.dtype.itemsize
        notes.append(
            f"The cache is counted in the {bits} bits of its kv_cache_scheme, as vLLM holds it. transformers holds it "
            "unpacked, and what a run needs counts that."
        )
    return Loaded(
        f"hf:{reference}",
        build,
        media.defaults,
        complete_inputs=media.complete,
        notes=notes,
        positions=positions_of(config),
        cache_share=cache_share,
    )


def _build_in_dtype(dtype: torch.dtype, build: Callable[[], nn.Module]) -> nn.Module:
    """Calls `build` with this as torch's default dtype."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return build()
    finally:
        torch.set_default_dtype(default)


def _own_code_notes(auto_map: Any, stock: str) -> list[str]:
    """Returns a note if the repository has a model class of its own, in place of which the `stock` one is built."""
    if not isinstance(auto_map, dict):
        return []
    classes = sorted({str(name) for role, name in auto_map.items() if role.startswith("AutoModel")})
    if not classes:
        return []
    return [
        f"This is transformers' {stock}. The repository has code of its own ({listed(classes, most=2)}), which may "
        "differ and was not run. To profile that, save it and pass it as file.py:build."
    ]


def _model_class(transformers: Any, config: Any, head: str | None) -> Any:
    """Returns the class to build: the one for an adapter's task, or else the first that the config names.

    `head` names the table of classes that the task needs, such as MODEL_FOR_CAUSAL_LM_MAPPING.
    """
    names = getattr(config, "architectures", None)
    table = getattr(transformers, head or "MODEL_MAPPING")
    if (head or not names) and type(config) in table:
        found = table[type(config)]
        return found[0] if isinstance(found, tuple) else found
    if not names:
        raise DlDepthError('The config names no class. Add "architectures": ["ClassName"] to it.')
    name = names if isinstance(names, str) else str(names[0])
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise DlDepthError(
            f"transformers has no model class {name!r}, and dldepth never runs code from a hub. "
            "Name another with --arg \"architectures=['ClassName']\"."
        )
    return found
