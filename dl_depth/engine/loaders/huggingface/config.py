"""A transformers config, with the user's arguments merged in. One that would change nothing is refused."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from dl_depth.engine.graph.shapes import dtype_name
from dl_depth.engine.loaders.huggingface.hub import invalid_config
from dl_depth.support.arguments import flattened
from dl_depth.support.errors import DlDepthError, did_you_mean

# Keys through which a config could ask for weights, or for kernels from a hub.
_FETCHING_KEYS = ("attn_implementation", "experts_implementation", "use_pretrained_backbone", "use_kernels")
_OTHER_FILES = ("auto_map", "configuration_files")
_ALIASES = {"num_classes": "num_labels", "torch_dtype": "dtype"}
# What an older or a derived key says would win over the key that is set.
_REPLACES = {"num_labels": ("id2label", "label2id"), "dtype": ("torch_dtype",)}
BUILD_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

Field = tuple[type, str]  # a config's class, and the name of a setting


class Configuration:
    def __init__(self, reference: str, settings: dict[str, Any], args: dict[str, Any]) -> None:
        self._reference = reference
        self._settings = _without_fetching({key: value for key, value in settings.items() if key not in _OTHER_FILES})
        self._args = flattened(args)
        if any(word in name and "/" in str(value) for name, value in self._args.items() for word in _FETCHING_KEYS):
            raise DlDepthError("dldepth never runs kernels from a hub. Use attn_implementation=sdpa or eager.")
        self._plain = self._read(self._settings)
        self.config = self._with(self._args) if self._args else self._plain

    @contextmanager
    def watching(self, optional: set[str]) -> Iterator[None]:
        """Afterwards, refuses an argument if the model read none of the settings that it changed."""
        changes = {name: self._changed_by(name) for name in self._args if name not in optional}
        changes = {name: fields for name, fields in changes.items() if fields}
        if not changes:
            yield
            return
        read: set[Field] = set()
        lookup = transformers.PreTrainedConfig.__getattribute__

        def noting(config: Any, name: str) -> Any:
            read.add((type(config), type(config).attribute_map.get(name, name)))
            return lookup(config, name)

        with mock.patch.object(transformers.PreTrainedConfig, "__getattribute__", noting):
            yield
        for name, fields in changes.items():
            if read.isdisjoint(fields):
                raise self._no_effect(name, "the model never reads it")

    def _changed_by(self, name: str) -> set[Field]:
        try:
            without = self._with({other: value for other, value in self._args.items() if other != name})
        except DlDepthError:
            return set()  # the others are not valid without it
        fields = _differences(without, self.config)
        if not fields and not name.endswith(_FETCHING_KEYS):
            value = self.config
            for key in name.split("."):
                value = value.get(key) if isinstance(value, dict) else getattr(value, _ALIASES.get(key, key), None)
            if _plain_value(value) != _plain_value(_checked(name.rpartition(".")[2], self._args[name])):
                raise self._no_effect(name, f"the config sets it to {_plain_value(value)!r} regardless")
        return fields

    def _no_effect(self, name: str, reason: str) -> DlDepthError:
        return DlDepthError(
            f"--arg {name} has no effect on {self._reference}: {reason}. Leave it out.{self._elsewhere(name)}"
        )

    def _elsewhere(self, name: str) -> str:
        places = [f"{key}.{name}" for key, part in _parts(self._plain) if hasattr(part, name) and name != "dtype"]
        return f" Did you mean {' or '.join(places)}?" if places else ""

    def _with(self, args: dict[str, Any]) -> Any:
        settings = self._settings
        for name, value in args.items():
            settings = self._merged(settings, self._plain, name.split("."), value, name)
        return self._read(settings)

    def _merged(self, settings: dict[str, Any], current: Any, keys: list[str], value: Any, name: str) -> dict[str, Any]:
        """A copy of the settings with one more. `current` is what they came to: a config, or a dict in one."""
        key, *deeper = keys
        if isinstance(current, dict):
            old = current.get(key)
        else:
            key = _ALIASES.get(key, key) if key == "torch_dtype" or not hasattr(current, key) else key
            key = current.attribute_map.get(key, key)
            if not hasattr(current, key) and key not in _FETCHING_KEYS and key != "quantization_config":
                hint = self._elsewhere(name) or did_you_mean(key, current.to_dict(), 3)
                raise DlDepthError(f"The config of {self._reference} has no {name!r}.{hint}")
            old = getattr(current, key, None)
        if deeper:
            inner = {} if old is None else old
            if not isinstance(inner, dict | transformers.PreTrainedConfig):
                raise DlDepthError(f"{key} in the config of {self._reference} has no parts. Set it whole: --arg {key}=")
            written = settings.get(key) or (inner if isinstance(inner, dict) else _without_fetching(inner.to_dict()))
            return settings | {key: self._merged(written, inner, deeper, value, name)}
        kept = {other: item for other, item in settings.items() if other not in _REPLACES.get(key, ())}
        if not isinstance(current, dict) and key == current.attribute_map.get("num_hidden_layers", "num_hidden_layers"):
            kept = _for_layers(kept, old, value)
        return kept | {key: _checked(key, value)}

    def _read(self, settings: dict[str, Any]) -> Any:
        """transformers' reader takes only a file, so it is given one that is clean."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(settings, default=_plain_value), encoding="utf-8")
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config.name_or_path = ""
            named = (getattr(part, "dtype", None) for part in (config, *(part for _, part in _parts(config))))
            # What a quantized checkpoint leaves alone has 16 bits.
            usual = torch.bfloat16 if settings.get("quantization_config") else torch.float32
            _set_dtype(config, next((dtype for dtype in named if dtype in BUILD_DTYPES), usual))
        except Exception as error:
            raise invalid_config(self._reference, error) from error
        return config


def _without_fetching(settings: dict[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in settings.items() if not any(word in str(key) for word in _FETCHING_KEYS))
    return {key: _without_fetching(value) if isinstance(value, dict) else value for key, value in kept}


def _parts(config: Any) -> list[tuple[str, Any]]:
    return [(key, part) for key, part in vars(config).items() if isinstance(part, transformers.PreTrainedConfig)]


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """`from_pretrained` loads every part in one dtype, whatever the sub-configs say."""
    config.dtype = dtype
    for _, part in _parts(config):
        _set_dtype(part, dtype)


def _plain_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain_value, value))
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def _checked(key: str, value: Any) -> Any:
    if _ALIASES.get(key, key) != "dtype":
        return value
    if (dtype := dtype_name(value)) in map(dtype_name, BUILD_DTYPES):
        return dtype
    raise DlDepthError(f"A model cannot be built in {value!r}. Use float32, bfloat16, float16 or float64.")


def _for_layers(settings: dict[str, Any], old: Any, new: Any) -> dict[str, Any]:
    """Lists with an entry for each layer, such as `layer_types`, are cut or repeated to the new count."""
    if not isinstance(new, int):
        return settings
    by_layer = (
        key for key, it in settings.items() if isinstance(it, list) and it and len(it) == old and "layer" in key
    )
    return settings | {key: [settings[key][index % old] for index in range(new)] for key in by_layer}


def _differences(first: Any, second: Any) -> set[Field]:
    fields: set[Field] = set()
    for key in vars(first).keys() | vars(second).keys():
        ours, theirs = vars(first).get(key), vars(second).get(key)
        if isinstance(ours, transformers.PreTrainedConfig) and type(ours) is type(theirs):
            fields |= _differences(ours, theirs)
        elif _plain_value(ours) != _plain_value(theirs):
            fields.add((type(second), key))
    return fields
