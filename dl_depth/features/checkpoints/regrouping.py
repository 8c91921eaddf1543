"""Finds saved tensors that the model holds in another form: fused, split, reshaped or folded. It needs no torch."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from dl_depth.features.checkpoints.keys import Shapes, owner, squeezed
from dl_depth.support.records import Record, grouped

_WORD = re.compile("[a-z]+|[0-9]+")
_NUMBER = re.compile("[0-9]+")
_FILLERS = ("proj", "projection", "to", "linear", "lin", "fc", "layer", "dense", "conv", "w")
_INITIALS = {"query": "q", "key": "k", "value": "v"}
_STANDS_FOR = {"in_proj": "qkv", "c_attn": "qkv"}  # in nn.MultiheadAttention, and in GPT-2
_BY_HEAD = "query_key_value"  # GPT-NeoX, BLOOM and Falcon interleave the three, head by head
# How torch's utilities store a tensor, by the kind of fold that gives it back.
_FOLDS: tuple[tuple[Literal["weight_norm", "prune"], str, str], ...] = (
    ("weight_norm", "{name}_g", "{name}_v"),
    ("weight_norm", "parametrizations.{name}.original0", "parametrizations.{name}.original1"),
    ("prune", "{name}_mask", "{name}_orig"),
)


class Regrouping(Record, frozen=True):
    """Saved tensors that give some of the model's. `split` and `join` work along the first axis."""

    kind: Literal["split", "join", "reshape", "weight_norm", "prune"]
    saved: list[str]
    wanted: list[str]
    shapes: list[list[int]]  # of the wanted ones


class _Tensor(NamedTuple):
    """A key, in the parts that tell which layer it belongs to."""

    key: str
    parent: str  # the module around the layer
    layer: str
    name: str  # such as `weight`
    shape: list[int]


def find_regroupings(unexpected: Shapes, missing: Shapes) -> list[Regrouping]:
    """Returns how unexpected tensors give missing ones, where names and shapes both say so.

    >>> find_regroupings({"kv.weight": [4, 2]}, {"v.weight": [2, 2], "k.weight": [2, 2]})[0].wanted
    ['k.weight', 'v.weight']
    """
    found = list(_folds(unexpected, missing))
    for fused, parts in _fusions(unexpected, missing):
        found.append(Regrouping("split", [fused], parts, [missing[key] for key in parts]))
    for fused, parts in _fusions(missing, unexpected):
        found.append(Regrouping("join", parts, [fused], [missing[fused]]))
    uses = grouped((key for entry in found for key in (*entry.saved, *entry.wanted)), str)
    return [entry for entry in found if all(len(uses[key]) == 1 for key in (*entry.saved, *entry.wanted))]


def find_reshape(key: str, saved: list[int], wanted: list[int]) -> Regrouping | None:
    """Returns a reshape if two shapes differ only by axes of size 1, as a linear layer's and a 1x1 convolution's do."""
    is_transposed = len(saved) == len(wanted)
    if is_transposed or squeezed(saved) != squeezed(wanted):
        return None
    return Regrouping("reshape", [key], [key], [wanted])


def _folds(unexpected: Shapes, missing: Shapes) -> Iterator[Regrouping]:
    """Yields the missing tensors that were saved in two factors, by weight normalisation or by pruning."""
    for key, shape in missing.items():
        name = key.rpartition(".")[2]
        for kind, *forms in _FOLDS:
            factor, full = (key.removesuffix(name) + form.format(name=name) for form in forms)
            if factor in unexpected and unexpected.get(full) == shape:
                yield Regrouping(kind, [factor, full], [key], [shape])


def _fusions(fused: Shapes, separate: Shapes) -> Iterator[tuple[str, list[str]]]:
    """Yields each fused key with its parts, in the order in which its name spells them, as `qkv` does.

    Parts are sought in the same module, or else in the block with the same numbers.
    """
    parts = [_parse(key, shape) for key, shape in separate.items() if shape]
    by_parent = grouped(parts, lambda part: (part.parent, part.name, _role(part.layer)))
    by_block = grouped(parts, lambda part: (_numbers(part.parent), part.name, _role(part.layer)))
    found = {}
    for key, shape in fused.items():
        whole = _parse(key, shape)
        roles = _roles_in(whole.layer)
        if not shape or len(roles) < 2:
            continue
        matches = [by_parent.get((whole.parent, whole.name, role), []) for role in roles]
        if not any(matches):
            matches = [by_block.get((_numbers(whole.parent), whole.name, role), []) for role in roles]
        if all(len(match) == 1 for match in matches) and _stack_up_to([match[0] for match in matches], shape):
            found[key] = [match[0].key for match in matches]
    for key, its_parts in found.items():
        weight = key.removesuffix("bias") + "weight"
        if weight in found or weight not in fused:  # a bias alone is no use
            yield key, its_parts


def _parse(key: str, shape: list[int]) -> _Tensor:
    """Parts a key. `attn.in_proj_weight` is read as the weight of a layer `in_proj`."""
    module, _, name = key.rpartition(".")
    layer, _, last_word = name.rpartition("_")
    if layer and last_word in ("weight", "bias"):
        return _Tensor(key, module, layer, last_word, shape)
    return _Tensor(key, owner(module), module.rpartition(".")[2], name, shape)


def _numbers(path: str) -> tuple[str, ...]:
    return tuple(_NUMBER.findall(path))


def _role(layer: str) -> str:
    """Returns what a layer's name says of its role, without the words that any projection may have.

    >>> [_role(name) for name in ("to_q", "query", "Wqkv", "gate_up_proj", "w12")]
    ['q', 'q', 'qkv', 'gate_up', '12']
    """
    words = [_INITIALS.get(word, word) for word in _WORD.findall(layer.lower()) if word not in _FILLERS]
    return re.sub("^w(?=[qkv]+$)", "", "_".join(words))


def _roles_in(layer: str) -> list[str]:
    """Returns the roles that a fused layer's name lists: its words, or its letters if it is one word."""
    if layer == _BY_HEAD or layer.isdigit():
        return []
    roles = _STANDS_FOR.get(layer) or _role(layer)
    return roles.split("_") if "_" in roles else list(roles)


def _stack_up_to(parts: list[_Tensor], shape: list[int]) -> bool:
    """Returns whether tensors of one module, joined along their first axis, have this shape."""
    if len({part.parent for part in parts}) > 1 or any(part.shape[1:] != shape[1:] for part in parts):
        return False
    return sum(part.shape[0] for part in parts) == shape[0]
