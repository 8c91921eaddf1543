"""One image or clip for a multimodal language model, with a placeholder token in the text for each of its features.

A processor would arrange the pixels and count the placeholders, but a config alone gives none. So the arrangements
that the model's arguments allow are tried on its own encoder, and what that returns is counted.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from dl_depth.engine.capture.containers import Arguments, find_tensors, with_tensors
from dl_depth.engine.capture.integers import widest_span
from dl_depth.engine.graph.shapes import Input, Shape
from dl_depth.engine.loaders.huggingface.arrangements import (
    Arrangement,
    arrangements,
    picture_shape,
    sound_shape,
    tensors_for,
)
from dl_depth.engine.loaders.huggingface.inputs import TOKENS, default_inputs, placeholder_of, setting, text_config
from dl_depth.engine.loaders.inputs import TooFewTokens, make_tensors
from dl_depth.support.errors import DlDepthError

# These are 1 at each placeholder.
_MARKERS = ("mm_token_type_ids", "token_type_ids", "moe_mm_token_type_ids", "image_embeds_position_mask")
# A model with one of these joins an image to its text without a placeholder token.
_OTHER_JOINS = ("image_embeds_position_mask", "image_attention_mask", "visual_bbox", "flattened_patches")
_TEXTS = ("input_ids", "decoder_input_ids")

Tensors = dict[str, torch.Tensor]
T = TypeVar("T")


class Medium(NamedTuple):
    """One way for a model to take images, videos or sounds."""

    word: str  # as configs and notes name it
    argument: str  # of `forward`
    encoder: str  # the method that turns it into features


_MEDIA = (
    Medium("image", "pixel_values", "get_image_features"),
    Medium("image", "pixel_values_images", "get_image_features"),
    Medium("image", "flattened_patches", "get_image_features"),
    Medium("video", "pixel_values", "get_video_features"),
    Medium("audio", "input_features", "get_audio_features"),
)


class MediaInputs:
    """Makes up the inputs of a transformers model, with an image, clip or sound if it takes one beside text."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        # By the shape of the images, what `_find_arrangement` returned.
        self._found: dict[Shape, tuple[int, int] | str] = {}

    def defaults(self, model: Any) -> list[Input]:
        """Returns the default inputs: for a multimodal model the text, one image, and whatever else it requires."""
        inputs = default_inputs(model)
        if not (medium := _medium_of(model)):
            return inputs
        accepted = _accepted_arguments(model)
        config = model.config
        names = _TEXTS if getattr(config, "is_encoder_decoder", False) else _TEXTS[:1]
        given = {item.name: item for item in inputs}
        text = [given.get(name) or Input((1, TOKENS), "int64", name) for name in names if name in accepted]
        shape = sound_shape(config) if medium.word == "audio" else picture_shape(config)
        others = [item for item in inputs if item.name not in (*_TEXTS, medium.argument)]
        needed = [item for item in others if _is_required(accepted[item.name])]
        return [*text, Input((1, *shape), None, medium.argument), *needed]

    def complete(self, model: Any, wanted: Arguments, given: Arguments) -> Arguments:
        """Returns the inputs with the images arranged as the model takes them, and their placeholders in the text.

        `given` is what the user said, and `wanted` is that with the defaults. A default image is dropped, with a note,
        if the user gave text alone or no arrangement fits.
        """
        medium = _medium_of(model)
        if medium is None:
            return wanted
        kwargs = wanted.kwargs
        source = kwargs.get(medium.argument)
        if not isinstance(source, Input):
            return wanted
        accepted = _accepted_arguments(model)
        needs_source = _is_required(accepted[medium.argument])
        has_text = bool(given.args) or not given.kwargs.keys().isdisjoint(("input_ids", "inputs_embeds"))
        has_source = medium.argument in given.kwargs or len(given.args) > 1
        text = kwargs.get("input_ids") if "input_ids" in accepted else Input((source.shape[0], 0))
        rest = {name: item for name, item in kwargs.items() if name != medium.argument}
        if has_text and not has_source and not needs_source:
            self._notes.append(f"The input is text alone. To add one {medium.word}, give -i {source} too.")
            return Arguments(wanted.args, rest)
        if not isinstance(text, Input) or len(text.shape) != 2:
            return wanted
        if source.shape not in self._found:
            self._found[source.shape] = _find_arrangement(model, medium, source.shape, rest)
        found = self._found[source.shape]
        if isinstance(found, str):
            if has_source or needs_source:
                return wanted
            self._notes.append(
                f"The input is text alone, since no made-up {medium.word} fits this config ({found}). "
                "Give the model what its processor returns, with --inputs-from."
            )
            return Arguments(wanted.args, rest)
        index, count = found
        sequences, length = text.shape
        images, left_over = divmod(source.shape[0], sequences)
        if left_over:
            raise DlDepthError(f"{source} cannot be shared out over {sequences} sequences. Give each as many.")
        if not has_text:  # the user's length includes the placeholders, and the default one does not
            length += images * count
        if length < images * count:
            raise TooFewTokens(
                f"{source} takes {images * count} placeholder tokens, and input_ids has only {length}. Make it longer."
            )
        media = tensors_for(_arrangements(model, medium, source.shape)[index], model.dtype)
        made = _make_text(model, medium, (sequences, length), count, images) | media
        return Arguments(wanted.args, made | {name: item for name, item in rest.items() if name != "input_ids"})


def _parameters_of(function: Any) -> Any:
    return inspect.signature(function).parameters


def _accepted_arguments(model: Any) -> Any:
    """Returns the parameters of the model's `forward`, by name.

    If that names no medium and passes keywords on, those of the part that does name one are added.
    """
    outer = _parameters_of(model.forward)
    media = {medium.argument for medium in _MEDIA}
    passes_keywords_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in outer.values())
    if not media.isdisjoint(outer) or not passes_keywords_on:
        return outer
    for part in model.modules():
        if any(hasattr(part, medium.encoder) for medium in _MEDIA):
            inner = _parameters_of(part.forward)
            if not media.isdisjoint(inner):
                return {**inner, **outer}
    return outer


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD


def _find_encoder(model: Any, medium: Medium) -> Any:
    """Returns the method that turns this medium into features, or None if there is none.

    The inner model's is preferred, since it is the one that the forward pass calls.
    """
    owners = (getattr(model, "model", None), model.base_model, *model.modules())
    return next((getattr(owner, medium.encoder) for owner in owners if hasattr(owner, medium.encoder)), None)


def _medium_of(model: Any) -> Medium | None:
    """Returns the first medium that the model joins to its text, or None if it joins none."""
    accepted = _accepted_arguments(model)
    config = model.config
    if accepted.keys().isdisjoint(_TEXTS):
        return None
    for medium in _MEDIA:
        tower = "audio_config" if medium.word == "audio" else "vision_config"
        has_tower = getattr(config, tower, True) is not None
        is_joined = placeholder_of(config, medium.word) is not None or not accepted.keys().isdisjoint(_OTHER_JOINS)
        if medium.argument in accepted and has_tower and is_joined:
            return medium
    return None


def _arrangements(model: Any, medium: Medium, shape: Shape) -> list[Arrangement]:
    return arrangements(model.config, _accepted_arguments(model), medium.argument, shape, medium.word == "video")


def _find_arrangement(model: Any, medium: Medium, shape: Shape, others: dict[str, Any]) -> tuple[int, int] | str:
    """Returns the index of the arrangement that the model takes and its count of placeholders, or why there is none.

    The encoder is tried first. The whole model runs only where that leaves doubt.
    """
    token = placeholder_of(model.config, medium.word)
    table = model.get_input_embeddings().weight
    index = 0
    count = 0 if token is None else 1  # if the text attends to the image, one token may mark its place
    if encoder := _find_encoder(model, medium):
        encoded = _first_that_works(model, medium, shape, lambda tensors: _encode(encoder, medium, tensors))
        if isinstance(encoded, str):
            return encoded
        index, features = encoded
        vectors = sum(math.prod(part.shape[:-1]) for part in features)
        count = setting(model.config, "num_query_tokens") or vectors // shape[0]
        # Only some models allow for features of another width, or a placeholder outside the table.
        if features[0].shape[-1] == table.shape[1] and (token or 0) < len(table):
            return index, count
    rest = make_tensors(Arguments((), others), model, {}).kwargs
    rest = _to_device(model.device, rest | _make_text(model, medium, (shape[0], count + 2), count))
    passed = _first_that_works(model, medium, shape, lambda tensors: model(**rest | tensors), start=index)
    if isinstance(passed, str):
        return passed
    return passed[0], count


def _first_that_works(
    model: Any, medium: Medium, shape: Shape, run: Callable[[Tensors], T], start: int = 0
) -> tuple[int, T] | str:
    """Returns the index of the first arrangement on which `run` succeeds, and its result.

    If there is none, returns the failure of the one that got furthest.
    """
    finished: list[nn.Module] = []
    failures: dict[int, str] = {}  # by how many modules had finished
    for index, arrangement in enumerate(_arrangements(model, medium, shape)[start:], start):
        finished.clear()
        try:
            with torch.no_grad(), register_module_forward_hook(lambda module, *_: finished.append(module)):
                return index, run(_to_device(model.device, tensors_for(arrangement, model.dtype)))
        except Exception as error:
            failures.setdefault(len(finished), f"{type(error).__name__}: {' '.join(str(error).split())[:120]}")
    return failures[max(failures)] if failures else ""


def _encode(encoder: Any, medium: Medium, tensors: Tensors) -> list[torch.Tensor]:
    """Runs the encoder on those of the tensors that it takes, and returns its features."""
    named = _parameters_of(encoder)
    pixels = tensors[medium.argument]
    others = {name: tensors[name] for name in tensors.keys() & named.keys() - {medium.argument}}
    unset = {name: None for name in list(named)[1:] if _is_required(named[name])}
    encoded = encoder(pixels, **unset | others, return_dict=True)
    if isinstance(encoded, Mapping):
        key = next(key for key in ("pooler_output", "last_hidden_state", "deepstack_features") if key in encoded)
        encoded = encoded[key][0] if key == "deepstack_features" else encoded[key]  # one for each of several layers
    return find_tensors(encoded)


def _to_device(device: torch.device, tensors: Tensors) -> Tensors:
    return with_tensors(tensors, lambda tensor: tensor.to(device))


def _make_text(model: Any, medium: Medium, shape: Shape, count: int, images: int = 1) -> Tensors:
    """Returns the tokens, and the other arguments that have an entry for each token.

    Each sequence starts with `count` placeholders for each of its `images`, and goes on with ordinary tokens.
    """
    accepted = _accepted_arguments(model)
    if "input_ids" not in accepted:
        return {}
    marks = torch.zeros(shape, dtype=torch.int64, device="cpu")
    spare = shape[1] - images * count
    gap = min(2, spare // images)  # for the markers of each image's start and end
    starts = [min(1, spare) + image * (count + gap) for image in range(images)]
    runs = [range(start, start + count) for start in starts]
    for run in runs:
        marks[:, run.start : run.stop] = 1
    beside: Tensors = {}
    if medium.word == "image":
        beside = {name: marks.clone() for name in _MARKERS}
    elif medium.word == "audio":
        beside = {"attention_mask": torch.ones_like(marks)}
    beside["image_attention_mask"] = torch.ones((*shape, 1), dtype=torch.bool, device="cpu")
    beside["bbox"] = torch.zeros((*shape, 4), dtype=model.dtype, device="cpu")
    tokens = _make_tokens(model.config, medium, shape, runs)
    return {"input_ids": tokens} | {name: tensor for name, tensor in beside.items() if name in accepted}


def _make_tokens(config: Any, medium: Medium, shape: Shape, runs: list[range]) -> torch.Tensor:
    """Returns ordinary tokens, with placeholders at the positions in `runs` and the model's markers around each run."""
    language = text_config(config)
    placeholder = placeholder_of(config, medium.word)
    settings = [*vars(config).items(), *vars(language).items()]
    special = {value for key, value in settings if "token_i" in key and type(value) is int}
    span = widest_span(language.vocab_size, special | {0, placeholder or 0})
    tokens = span.spread(torch.empty(shape, dtype=torch.int64, device="cpu"))
    markers = [getattr(config, f"{medium.word}_{edge}_token_id", None) for edge in ("start", "end")]
    for run in runs:
        for place, marker in zip((run.start - 1, run.stop), markers, strict=True):
            if isinstance(marker, int) and marker < language.vocab_size and 0 <= place < shape[1]:
                tokens[:, place] = marker
    if placeholder is not None:
        for run in runs:
            tokens[:, run.start : run.stop] = placeholder
    return tokens
