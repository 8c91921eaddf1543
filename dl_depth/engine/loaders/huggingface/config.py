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
    """The config of a transformers model, built from its file's settings and the user's arguments."""

    def __init__(self, reference: str, settings: dict[str, Any], args: dict[str, Any]) -> None:
        self._reference = reference
        self._settings = _without_fetching({key: value for key, value in settings.items() if key not in _OTHER_FILES})
        self._args = flattened(args)
        if any(word in name and "/" in str(value) for name, value in self._args.items() for word in _FETCHING_KEYS):
            raise DlDepthError("dldepth never runs kernels from a hub. Use attn_implementation=sdpa or eager.")
        self._original = self._read(self._settings)
        self.config = self._config_with(self._args) if self._args else self._original

    @contextmanager
    def watching(self, optional: set[str]) -> Iterator[None]:
        """A context that notes which settings are read, while the model is built and run.

        At its end, it refuses an argument if the model read none of the settings that it changed. `optional` are the
        arguments that the user did not give, and so are never refused.
        """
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
        """Returns the settings that would differ without this argument. Refuses one that the config overrides."""
        try:
            without = self._config_with({other: value for other, value in self._args.items() if other != name})
        except DlDepthError:
            return set()  # the others are not valid without it
        fields = _differences(without, self.config)
        if not fields and not name.endswith(_FETCHING_KEYS):
            actual = _plain_value(self._look_up(name))
            asked = _plain_value(_checked_value(name.rpartition(".")[2], self._args[name]))
            if actual != asked:
                raise self._no_effect(name, f"the config sets it to {actual!r} regardless")
        return fields

    def _look_up(self, name: str) -> Any:
        """Returns the setting with this dotted name in the finished config, or None if it has none."""
        value = self.config
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else getattr(value, _ALIASES.get(key, key), None)
        return value

    def _no_effect(self, name: str, reason: str) -> DlDepthError:
        return DlDepthError(
            f"--arg {name} has no effect on {self._reference}: {reason}. Leave it out.{self._suggest_parts(name)}"
        )

    def _suggest_parts(self, name: str) -> str:
        """Returns a hint that names the sub-configs with such a setting, or "" if there are none."""
        if name == "dtype":  # it holds for every part already
            return ""
        places = [f"{key}.{name}" for key, part in _sub_configs(self._original) if hasattr(part, name)]
        return f" Did you mean {' or '.join(places)}?" if places else ""

    def _config_with(self, args: dict[str, Any]) -> Any:
        """Returns the config that the file's settings make with these arguments."""
        settings = self._settings
        for name, value in args.items():
            settings = self._merged(settings, self._original, name.split("."), value, name)
        return self._read(settings)

    def _merged(self, settings: dict[str, Any], current: Any, keys: list[str], value: Any, name: str) -> dict[str, Any]:
        """Returns a copy of the settings with `value` at the path `keys`.

        `current` is what the settings came to: a config, or a dict in one. `name` is the whole argument, for errors.
        """
        key, *deeper = keys
        if isinstance(current, dict):
            old = current.get(key)
        else:
            key = self._stored_key(current, key, name)
            old = getattr(current, key, None)
        if deeper:
            inner = {} if old is None else old
            if not isinstance(inner, dict | transformers.PreTrainedConfig):
                raise DlDepthError(f"{key} in the config of {self._reference} has no parts. Set it whole: --arg {key}=")
            inner_settings = settings.get(key)
            if not inner_settings:  # the file leaves this part at its defaults
                inner_settings = inner if isinstance(inner, dict) else _without_fetching(inner.to_dict())
            return settings | {key: self._merged(inner_settings, inner, deeper, value, name)}
        kept = {other: item for other, item in settings.items() if other not in _REPLACES.get(key, ())}
        if not isinstance(current, dict) and key == current.attribute_map.get("num_hidden_layers", "num_hidden_layers"):
            kept = _with_layer_count(kept, old, value)
        return kept | {key: _checked_value(key, value)}

    def _stored_key(self, config: Any, key: str, name: str) -> str:
        """Returns the name under which this config stores a setting. Refuses one that it does not have."""
        if key == "torch_dtype" or not hasattr(config, key):
            key = _ALIASES.get(key, key)
        key = config.attribute_map.get(key, key)
        if not hasattr(config, key) and key not in _FETCHING_KEYS and key != "quantization_config":
            hint = self._suggest_parts(name) or did_you_mean(key, config.to_dict(), 3)
            raise DlDepthError(f"The config of {self._reference} has no {name!r}.{hint}")
        return key

    def _read(self, settings: dict[str, Any]) -> Any:
        """Returns the config that transformers makes of these settings, with one dtype for all of its parts.

        transformers' reader takes only a file, so it is given one that is clean.
        """
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(settings, default=_plain_value), encoding="utf-8")
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config.name_or_path = ""
            _set_dtype(config, _dtype_to_build_in(config, settings))
        except Exception as error:
            raise invalid_config(self._reference, error) from error
        return config


def _without_fetching(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings without those, at any depth, that could fetch weights or kernels."""
    kept = ((key, value) for key, value in settings.items() if not any(word in str(key) for word in _FETCHING_KEYS))
    return {key: _without_fetching(value) if isinstance(value, dict) else value for key, value in kept}


def _sub_configs(config: Any) -> list[tuple[str, Any]]:
    return [(key, part) for key, part in vars(config).items() if isinstance(part, transformers.PreTrainedConfig)]


def _dtype_to_build_in(config: Any, settings: dict[str, Any]) -> torch.dtype:
    """Returns the first dtype that the config or a sub-config names, or else the usual one."""
    for part in (config, *(part for _, part in _sub_configs(config))):
        dtype = getattr(part, "dtype", None)
        if dtype in BUILD_DTYPES:
            return dtype
    if settings.get("quantization_config"):
        return torch.bfloat16  # what a quantized checkpoint leaves alone has 16 bits
    return torch.float32


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """Sets the dtype in every part, since `from_pretrained` loads all in one, whatever the sub-configs say."""
    config.dtype = dtype
    for _, part in _sub_configs(config):
        _set_dtype(part, dtype)


def _plain_value(value: Any) -> Any:
    """Returns a value as JSON would hold it: a tuple as a list, and a dtype as its name."""
    if isinstance(value, list | tuple):
        return list(map(_plain_value, value))
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def _checked_value(key: str, value: Any) -> Any:
    """Returns the value to store for a setting. A dtype becomes its name, and must be one that a model is built in."""
    if _ALIASES.get(key, key) != "dtype":
        return value
    if (dtype := dtype_name(value)) in map(dtype_name, BUILD_DTYPES):
        return dtype
    raise DlDepthError(f"A model cannot be built in {value!r}. Use float32, bfloat16, float16 or float64.")


def _with_layer_count(settings: dict[str, Any], old: Any, new: Any) -> dict[str, Any]:
    """Returns the settings with each list by layer, such as `layer_types`, cut or repeated to the new count."""
    if not isinstance(new, int):
        return settings
    resized = {}
    for key, value in settings.items():
        if isinstance(value, list) and value and len(value) == old and "layer" in key:
            resized[key] = [value[index % old] for index in range(new)]
    return settings | resized


def _differences(first: Any, second: Any) -> set[Field]:
    """Returns the settings in which two configs differ, those of their sub-configs included."""
    fields: set[Field] = set()
    for key in vars(first).keys() | vars(second).keys():
        ours, theirs = vars(first).get(key), vars(second).get(key)
        if isinstance(ours, transformers.PreTrainedConfig) and type(ours) is type(theirs):
            fields |= _differences(ours, theirs)
        elif _plain_value(ours) != _plain_value(theirs):
            fields.add((type(second), key))
    return fields
