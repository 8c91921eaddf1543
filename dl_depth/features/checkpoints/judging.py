"""Loads a state dict with the model's own `load_state_dict`, and notes what came of it."""

import copy
import math
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build
from dl_depth.engine.capture.snapshots import module_restored
from dl_depth.engine.operators import torch_private
from dl_depth.features.checkpoints.choosing import Saved
from dl_depth.features.checkpoints.files.stored import Unread
from dl_depth.features.checkpoints.keys import Resized
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped

LARGE = 2**14  # elements; a trial copies no tensor that has more
_COMPARED_AT_ONCE = 2**22  # elements
_SHARDED_KINDS = ("DTensor", "ShardedTensor")
_NO_VERSIONS = (
    "The file lacks the versions of its modules, which state_dict() keeps as `_metadata`. Safetensors drops those, "
    "and so does a copy into a new dict."
)
# The lines of the error that `load_state_dict` raises.
_HEADING = "Error(s) in loading state_dict"
_KEYS_LINE = re.compile(r'(Missing|Unexpected) key\(s\) in state_dict: "(.*)"\. ?')
_SIZE_LINE = re.compile(r"size mismatch for (.*): copying a param with shape .*?\[(.*?)\].* model is .*?\[(.*?)\].*")
_COPY_LINE = re.compile(r'While \w+ the parameter named "(.*?)", .* an exception occurred : \(.(.*).,\)')


@dataclass
class Outcome:
    """What came of loading a state dict into a model."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    resized: list[Resized] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # whatever else the loader raised
    untied: list[list[str]] = field(default_factory=list)  # keys of one tensor, for which the file has different values
    hollow: list[str] = field(default_factory=list)  # keys that have no values in the file, or only one rank's
    saved_once: list[str] = field(default_factory=list)  # keys that the file lacks, and that are tied to one it has
    notes: list[str] = field(default_factory=list)

    @property
    def is_sound(self) -> bool:
        """Whether the model got every weight, as it was saved."""
        return not (self.missing or self.unexpected or self.resized or self.errors or self.untied or self.hollow)

    def note_resized(self, key: str, saved: list[int], wanted: list[int]) -> None:
        """Notes a key with the wrong shape. An empty tensor has none: it stands for one that was never gathered."""
        if math.prod(saved):
            self.resized.append(Resized(key, saved, wanted))
        else:
            self.hollow.append(key)

    def note_error(self, error: BaseException, given: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        """Notes an error that ended the loading. The keys can then be compared only by their names."""
        self.errors.append(describe_error(error))
        self.missing = [key for key in own if key not in given]
        self.unexpected = [key for key in given if key not in own]


def describe_error(error: BaseException) -> str:
    """Returns an error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def shapes_of(state: Mapping[str, Any]) -> dict[str, list[int]]:
    """Returns the shape of each entry of a state dict. One that is lazy, or no tensor, has no axes."""
    return {key: [] if is_lazy(item) else list(getattr(item, "shape", None) or ()) for key, item in state.items()}


def has_loading_code(model: nn.Module) -> bool:
    """Returns whether any module has loading code of its own. That of torch's norms does without versions."""
    for module in model.modules():
        loader = type(module)._load_from_state_dict
        if not loader.__module__.startswith("torch.nn.modules.") or getattr(module, "_load_state_dict_pre_hooks", None):
            return True
    return False


def load_state(module: nn.Module, own: Mapping[str, Any], saved: Saved) -> Outcome:
    """Loads the saved state into a module, whose own state dict is `own`, as far as it goes."""
    outcome = Outcome()
    state: Any = OrderedDict(readable_entries(saved.state, own, outcome))
    with torch_private.outside_the_pass():
        for keys in tied_keys(own):
            given = [key for key in keys if key in state]
            if have_different_values([state[key] for key in given]):
                outcome.untied.append(given)
            if given:  # safetensors holds a tied weight once
                outcome.saved_once += [key for key in keys if key not in state]
                state.update({key: state[given[0]] for key in keys if key not in state})
    if saved.versions is not None:
        state._metadata = copy.deepcopy(saved.versions)
    try:
        module.load_state_dict(state)
    except MemoryError:
        raise
    except Exception as error:
        if str(error).startswith(_HEADING):
            _read_complaints(str(error), outcome)
        else:
            outcome.note_error(error, state, own)
    if saved.versions is None and any("version" in error for error in outcome.errors):
        outcome.notes.append(_NO_VERSIONS)
    outcome.hollow += [key for key in outcome.unexpected if key.endswith("flat_param")]  # FSDP's local state dict
    return outcome


def _read_complaints(message: str, outcome: Outcome) -> None:
    """Adds each line of the error from `load_state_dict` to the outcome. Torch gives them in no other form."""
    for line in message.split("\n\t")[1:]:
        if match := _KEYS_LINE.fullmatch(line):
            keys = outcome.missing if match[1] == "Missing" else outcome.unexpected
            keys.extend(dict.fromkeys(match[2].split('", "')))  # a module's hook may name a key again
        elif match := _SIZE_LINE.fullmatch(line):
            saved, wanted = ([int(size) for size in re.findall("[0-9]+", sizes)] for sizes in match.group(2, 3))
            outcome.note_resized(match[1], saved, wanted)
        elif match := _COPY_LINE.match(line):
            outcome.errors.append(f"{match[1]} cannot be copied: {match[2][:300]}")
        else:
            outcome.errors.append(" ".join(line.split())[:400])


def _templates_among(own: Mapping[str, Any]) -> set[str]:
    """Returns the keys that a model keeps on the meta device beside real weights, as the pattern for an ensemble."""
    tensors = {key: item for key, item in own.items() if torch.is_tensor(item)}
    on_meta = {key for key, tensor in tensors.items() if tensor.is_meta}
    return on_meta if len(on_meta) < len(tensors) else set()


def readable_entries(state: Mapping[str, Any], own: Mapping[str, Any], outcome: Outcome) -> dict[str, Any]:
    """Returns the state with the model's own entry for each that has no values that we can read, and notes those."""
    entries = dict(state)
    unread = []
    templates = _templates_among(own)
    for key, item in state.items():
        if key not in own or key in templates:
            continue
        is_sharded = isinstance(item, Unread) and item.kind in _SHARDED_KINDS and type(own[key]).__name__ != item.kind
        if is_sharded or (torch.is_tensor(item) and item.is_meta):
            outcome.hollow.append(key)
        elif not isinstance(item, Unread):
            continue
        elif item.shape is not None and _is_plain(own[key]):
            outcome.errors.append(f"{key} was saved as a packed {item.kind}, where the model has a plain tensor.")
        elif item.shape is not None and item.shape != tuple(getattr(own[key], "shape", item.shape)):
            outcome.note_resized(key, list(item.shape), list(own[key].shape))
        elif item.shape is None and isinstance(own[key], nn.Parameter):
            outcome.errors.append(f"{key} was saved as an object from {item.kind}, and not as a tensor.")
        else:
            unread.append(key)
        entries[key] = own[key]
    if unread:
        outcome.notes.append(f"What {listed(unread, most=2)} holds was not read, since that would run the file's code.")
    return entries


def _is_plain(item: Any) -> bool:
    """Returns whether an item is a dense tensor that keeps its elements in the usual way."""
    if not torch.is_tensor(item) or is_lazy(item) or torch_private.is_wrapper(item):
        return False
    return item.layout is torch.strided and not item.is_quantized and not item.is_nested


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns what two plain tensors share exactly when they are views of the same elements."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def tied_keys(own: Mapping[str, Any]) -> list[list[str]]:
    """Returns each group of keys under which a model holds one and the same tensor."""
    keys = [key for key, item in own.items() if _is_plain(item) and item.numel()]
    return [group for group in grouped(keys, lambda key: _place(own[key])).values() if len(group) > 1]


def have_different_values(entries: list[Any]) -> bool:
    """Returns whether saved tensors of one shape differ anywhere. It reads them only up to the first difference."""
    tensors = [entry for entry in entries if _is_plain(entry) and not entry.is_meta]
    for other in tensors[1:]:
        first = tensors[0]
        if other.shape != first.shape or _place(other) == _place(first):
            continue
        narrowest = min(first.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
        for parts in zip(*(tensor.reshape(-1).split(_COMPARED_AT_ONCE) for tensor in (first, other)), strict=True):
            left, right = (part.to(narrowest).contiguous().view(torch.uint8) for part in parts)
            if not torch.equal(left, right):  # as bytes, so that a NaN equals itself
                return True
    return False


class _WithoutLargeCopies(TorchFunctionMode):
    """Leaves out each copy of a large tensor that could not fail, so that neither side's memory is touched."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1 and all(map(_is_plain, args[:2])):
            target, source = args[:2]
            if target.shape == source.shape and target.numel() > LARGE:
                return target
        return func(*args, **(kwargs or {}))


@contextmanager
def on_trial(build: Build) -> Iterator[None]:
    """A context for loading into a build at little cost, after which the build is as it was."""
    module, runner = build
    with module_restored(module) as held:
        runner.protect(held)
        try:
            with Interceptor(runner).intercepting():
                for buffer in module.buffers():  # a hook may resize one in place, which could not be undone
                    if _is_plain(buffer) and buffer.is_leaf and buffer.numel() <= LARGE:
                        buffer.data = buffer.data.clone()
                with _WithoutLargeCopies():
                    yield
        finally:
            runner.undo_writes()
