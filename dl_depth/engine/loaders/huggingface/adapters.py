"""A PEFT adapter around its base model, as it is set up for training."""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.loaders.huggingface.hub import ConfigFile, invalid_config, read_config
from dl_depth.support.errors import DlDepthError, import_extra

# A base saved with another head gets the task's, as in peft's AutoPeftModel classes.
_HEADS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
# These import a module that the file names, or start the adapter from weights, data or a tokenizer.
_LEFT_OUT = (
    "megatron_config", "megatron_core", "init_lora_weights", "loftq_config", "eva_config", "corda_config",
    "prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs",
)  # fmt: skip


def from_adapter(reference: str, file: ConfigFile, args: dict[str, Any], load_base: Callable[..., Loaded]) -> Loaded:
    """Returns the base model that an adapter's config names, with the adapter around it.

    Each argument goes to the adapter if it has such a setting, and otherwise to the base model.
    """
    peft = import_extra("peft", "peft")
    kind = str(file.settings["peft_type"])
    if kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING or "adapters" in file.settings:
        raise DlDepthError(
            f"An adapter of type {kind} cannot be built from its config with peft {peft.__version__}. "
            "Upgrade peft, or build it in a function and pass file.py:build."
        )
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    known = {field.name for field in dataclasses.fields(config_class) if field.init} - set(_LEFT_OUT)
    settings = file.settings | {"inference_mode": False} | args
    try:
        config = config_class(**{name: value for name, value in settings.items() if name in known})
    except Exception as error:
        raise invalid_config(reference, error) from error
    base_file = read_config(_base_of(file.path, settings), "config.json")
    base_args = {name: value for name, value in args.items() if name not in known}
    base = load_base(base_file, base_args, _HEADS.get(str(settings.get("task_type"))))
    defaults, complete = base.default_inputs, base.complete_inputs
    assert defaults and complete
    return base._replace(
        build=lambda: peft.get_peft_model(base.build(), copy.deepcopy(config)),
        default_inputs=lambda model: defaults(model.get_base_model()),
        complete_inputs=lambda model, wanted, given: complete(model.get_base_model(), wanted, given),
    )


def _base_of(path: Path, settings: dict[str, Any]) -> str:
    """Returns the folder or repository of the base model, for the adapter whose config is at `path`."""
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise DlDepthError(f"{path} names no base model. Give one with --arg base_model_name_or_path=REPO.")
    # A relative path was written from wherever the training ran, which is often above the adapter.
    for folder in (Path(), *path.absolute().parents):
        if (folder / name / "config.json").is_file():
            return str(folder / name)
    return f"{name}@{settings['revision']}" if settings.get("revision") else name
