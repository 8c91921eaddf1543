"""Pairs of layers that shapes allow and names do not settle, as questions for the user. It needs no torch."""

import math
import re
from collections.abc import Iterator
from typing import Literal

from dl_depth.features.checkpoints.keys import Keys, Shapes, owner, squeezed
from dl_depth.support.records import Record, grouped

_NUMBER = re.compile("[0-9]+")
_MOST_CANDIDATES = 6


class Question(Record, frozen=True):
    """Whether a saved layer has become one of the model's, or was `split` into them, or `joined` into one."""

    kind: Literal["renamed", "split", "joined"]
    saved: list[str]
    wanted: list[str]  # the first few, where many have that shape
    alike: list[str] = []  # layers of that shape beside it that kept their names, and yet may have moved


def find_questions(keys: Keys, saved: Shapes, wanted: Shapes) -> list[Question]:
    """Returns a question for each layer that does not load, and whose weights would fit some that get none."""
    ambiguous = set(keys.ambiguous)
    shifted = [entry.key for entry in keys.resized] if ambiguous else []
    spare = _largest_by_layer([*keys.unexpected, *shifted], saved)
    lacking = _largest_by_layer([*keys.missing, *shifted], wanted)
    questions = [Question("split", [layer], parts) for layer, parts in _wholes(spare, lacking)]
    questions += [Question("joined", parts, [layer]) for layer, parts in _wholes(lacking, spare)]
    asked = {layer for question in questions for layer in question.saved}
    reformed = set(map(owner, keys.unexpected)) & set(map(owner, keys.missing)) - {""}  # they kept their names
    by_shape = grouped(lacking, lambda layer: squeezed(lacking[layer]))
    by_block = grouped(lacking, lambda layer: (_block(layer), squeezed(lacking[layer])))
    kept = _largest_by_layer([key for key in saved if wanted.get(key) == saved[key]], saved)
    kept_beside = grouped(kept, lambda layer: (owner(layer), squeezed(kept[layer])))
    for layer, shape in spare.items():
        candidates = by_block.get((_block(layer), squeezed(shape))) or by_shape.get(squeezed(shape))
        if candidates and layer not in asked and layer not in reformed and layer not in kept:
            alike = kept_beside[owner(layer), squeezed(shape)][:_MOST_CANDIDATES]
            questions.append(Question("renamed", [layer], candidates[:_MOST_CANDIDATES], alike))
    return questions


def _largest_by_layer(keys: list[str], shapes: Shapes) -> dict[str, list[int]]:
    """Returns the shape of the largest tensor of each layer."""
    by_layer = grouped((key for key in keys if shapes.get(key)), _layer_of)
    return {layer: max((shapes[key] for key in its_keys), key=math.prod) for layer, its_keys in by_layer.items()}


def _layer_of(key: str) -> str:
    """Returns the layer that holds a key. A tensor of the model itself, or of a ParameterList, is its own layer."""
    return key if key.rpartition(".")[2].isdigit() else owner(key) or key


def _block(layer: str) -> tuple[str, ...]:
    return tuple(_NUMBER.findall(owner(layer)))


def _wholes(wholes: Shapes, parts: Shapes) -> Iterator[tuple[str, list[str]]]:
    """Yields each matrix that is as large as two or more of a block's others together, with those."""
    matrices = [layer for layer in parts if len(parts[layer]) > 1]
    by_block = grouped(matrices, _block)
    for layer, shape in wholes.items():
        in_block = by_block.get(_block(layer), [])
        if len(shape) < 2 or len(in_block) > 2 * _MOST_CANDIDATES:
            continue
        rows, columns = shape[0], shape[1:]
        if len(shape) == 2 and shape[1] > shape[0] and not any(parts[part][1:] == columns for part in in_block):
            rows, columns = shape[1], shape[:1]  # as in GPT-2's Conv1D, which has its inputs first
        smaller = [part for part in in_block if parts[part][1:] == columns and 0 < parts[part][0] < rows]
        heights = [parts[part][0] for part in smaller]
        are_enough_alike = len(set(heights)) == 1 and rows % heights[0] == 0 and sum(heights) >= rows
        if layer not in smaller and (sum(heights) == rows or are_enough_alike):
            yield layer, smaller
