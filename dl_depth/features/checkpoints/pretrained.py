"""Loads a state dict as Hugging Face's `from_pretrained` would, which renames and converts keys on the way."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.skipping.runners import SkippingRunner
from dl_depth.engine.loaders.huggingface.hub import offline
from dl_depth.engine.operators import torch_private
from dl_depth.features.checkpoints.choosing import Saved
from dl_depth.features.checkpoints.judging import (
    LARGE,
    Outcome,
    describe_error,
    have_different_values,
    load_state,
    on_trial,
    readable_entries,
    shapes_of,
    tied_keys,
)
from dl_depth.features.checkpoints.keys import Shapes, owner
from dl_depth.support.errors import DlDepthError, listed

_NUMBER = re.compile("[0-9]+")
# Its own message only points to a report in its log.
_CONVERSION_FAILED = "Some tensors cannot be joined into the model's, as when an expert is missing or has another size."


def is_from(module: nn.Module, library: str, base_class: str) -> bool:
    """Returns whether a module derives from a class of this library, without importing the library."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], base_class))


def is_transformers_model(module: nn.Module) -> bool:
    return is_from(module, "transformers", "PreTrainedModel")


def with_base_prefix(model: Any, wanted: Shapes) -> dict[str, list[int]]:
    """Returns a transformers model's shapes under every name that it takes: with and without its base's prefix."""
    prefix = f"{model.base_model_prefix}."
    if any(key.startswith(prefix) for key in wanted):
        return {key.removeprefix(prefix): shape for key, shape in wanted.items()} | dict(wanted)
    return {prefix + key: shape for key, shape in wanted.items()} | dict(wanted)


def try_pretrained(build: Build, own: Mapping[str, Any], saved: Saved) -> Outcome:
    """Returns what `from_pretrained` makes of a state dict, for a model from transformers, peft or diffusers."""
    model: Any = build.module
    if is_transformers_model(model):
        return _try_transformers(model, own, saved.state)
    if is_from(model, "peft", "PeftModel") and not saved.state.keys() >= own.keys():
        return _try_adapter(build, own, saved.state)
    if hasattr(model, "_fix_state_dict_keys_on_load"):  # diffusers renames the keys of its old attention blocks
        state = dict(saved.state)
        model._fix_state_dict_keys_on_load(state)
        saved = saved._replace(state=state)
    with on_trial(build):
        return load_state(model, own, saved)


def _try_transformers(model: Any, own: Mapping[str, Any], saved: Mapping[str, Any]) -> Outcome:
    """Calls `from_pretrained` with skipped tensors in place of the large ones, so that it reads and allocates none."""
    outcome = Outcome()
    state = readable_entries(saved, own, outcome)
    for keys in tied_keys(own):
        given = [key for key in keys if key in state and getattr(state[key], "shape", None) == own[key].shape]
        if have_different_values([state[key] for key in given]):
            outcome.notes.append(
                f"{listed(given)} are tied in the model but differ in the file, so from_pretrained leaves them untied. "
                "load_state_dict would keep only one."
            )
        for key in given[1:]:  # transformers would compare them in full
            del state[key]
    runner = SkippingRunner()
    # Its threads would not be intercepted.
    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), runner.building():  # noqa: SIM117
        with Interceptor(runner).intercepting():
            load_transformers(model, own, {key: _stand_in(item) for key, item in state.items()}, outcome)
    return outcome


def _stand_in(item: Any) -> Any:
    """Returns a tensor like this one that is not mapped to its file. A large one has no values."""
    if not torch.is_tensor(item):
        return item
    if item.numel() > LARGE:
        return torch.zeros(item.shape, dtype=item.dtype)
    with torch_private.outside_the_pass():
        return item.clone()


def load_transformers(model: Any, own: Mapping[str, Any], state: dict[str, Any], outcome: Outcome) -> Any:
    """Returns a model like this one that `from_pretrained` made from a state dict, or None if it raised.

    What did not fit is added to the outcome.
    """
    options = {"dtype": model.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with offline(), _without_progress_bars():
            loaded, info = type(model).from_pretrained(None, config=model.config, state_dict=state, **options)
    except MemoryError:
        raise
    except Exception as error:
        if getattr(model.config, "quantization_config", None):
            raise DlDepthError(
                "Whether these quantized weights load cannot be told here, since from_pretrained cannot run: "
                f"{' '.join(str(error).split())[:300].rstrip('.')}. Provide what it asks for, or leave the weights out."
            ) from error
        outcome.errors.append(_CONVERSION_FAILED if "CONVERSION" in str(error) else describe_error(error))
        return None
    places = {key: place for place, key in enumerate(own)}
    outcome.missing = sorted(info["missing_keys"], key=lambda key: (places.get(key, len(places)), key))
    for key, saved_shape, shape in sorted(info["mismatched_keys"], key=lambda entry: places.get(entry[0], 0)):
        outcome.note_resized(key, list(saved_shape), list(shape))
    outcome.errors += info.get("error_msgs", [])
    outcome.unexpected = sorted(info["unexpected_keys"])
    if not outcome.missing:  # otherwise they may be the missing ones, renamed
        _excuse_other_heads(outcome, with_base_prefix(model, shapes_of(own)))
    return loaded


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """A context in which transformers draws no progress bar."""
    logging = sys.modules["transformers"].logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _excuse_other_heads(outcome: Outcome, wanted: Shapes) -> None:
    """Turns the unexpected keys that the model does without, such as the head for another task, into a note.

    A further block stays unexpected, and so does a further tensor of a layer: without those it computes something else.
    """
    patterns = {_NUMBER.sub("#", key) for key in wanted}
    faults = []
    unused = []
    for key in outcome.unexpected:
        is_of_a_layer = f"{owner(key)}.weight" in wanted or f"{owner(owner(key))}.weight" in wanted
        is_counter = key.endswith("num_batches_tracked")
        if not is_counter and (is_of_a_layer or _NUMBER.sub("#", key) in patterns):
            faults.append(key)
        else:
            unused.append(key)
    if faults:
        return
    outcome.unexpected = []
    if unused:
        outcome.notes.append(f"from_pretrained leaves out {listed(unused, most=2)}, which this model has no use for.")


def leave_output_alone(model: OpenModel, keys: list[str]) -> bool:
    """Returns whether these are all parameters on which the model's output in inference does not depend.

    Such are a mask token, and a pooler whose result is dropped. A layer that does not run is not, since other inputs
    may reach it.
    """
    try:
        trace = forward_trace(model)
    except DlDepthError:
        return False
    reaching = trace._replace(outputs=(*trace.outputs, *trace.read)).reaching()
    needed = {trace.values[value].parameter for value in reaching}
    read = {trace.values[value].parameter for node in trace.nodes for value in node.operands}
    idle = set()
    for index, parameter in enumerate(trace.parameters):
        is_of_a_layer = parameter.name.endswith(("weight", "bias"))
        if index not in needed and (index in read or not is_of_a_layer):
            idle.add(parameter.name)
    return idle.issuperset(keys)


def _try_adapter(build: Build, own: Mapping[str, Any], state: Mapping[str, Any]) -> Outcome:
    """Compares a file with what peft saves of a model, which is its adapter alone."""
    with Interceptor(build.runner).intercepting():
        adapter = sys.modules["peft"].get_peft_model_state_dict(build.module, save_embedding_layers=False)
    wanted = shapes_of(own) | shapes_of(adapter)
    outcome = Outcome(missing=[key for key in adapter if key not in state])
    for key, shape in shapes_of(state).items():
        if key not in wanted:
            outcome.unexpected.append(key)
        elif shape != wanted[key]:
            outcome.note_resized(key, shape, wanted[key])
    return outcome
