"""Explains what some layers of torch.nn check in Python, before any operator could fail."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from dl_depth.engine.graph.faults import Edit, Fault, Fix
from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.features.shapes.explaining import refits, widths
from dl_depth.features.shapes.explaining.layouts import Reader, Refit
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.repair.editing import torch_base

ValueOf = Callable[[torch.Tensor], int]


def constructor_arguments(layer: nn.Module, cls: type, required: int, **changes: Any) -> dict[str, Any]:
    """The first few, and each other one that the layer keeps by its name and that is not at its default."""
    arguments = {}
    for position, (name, parameter) in enumerate(inspect.signature(cls).parameters.items()):
        item = changes.get(name, vars(layer).get(name, parameter.default))
        if position < required or (item != parameter.default and isinstance(item, int | float | str)):
            arguments[name] = item
    return arguments


def _wrong_features(
    site: Site, value: int, expected: int, refit: Callable[[Shape], Refit], unit: str = ""
) -> list[Fault]:
    reader = Reader(value, len(site.shape(value)) - 1, expected, lambda fed: [refit(fed)], f"features{unit}")
    return widths.wrong_width(site, reader)


def _recurrent(site: Site, value_of: ValueOf, layer: Any, given: dict[str, Any]) -> list[Fault]:
    """Layers and cells. A cell reads one step, and its state has no axis for layers."""
    data, state, is_cell = given["input"], given.get("hx"), isinstance(layer, nn.RNNCellBase)
    sequence, cls = data.data if isinstance(data, PackedSequence) else data, torch_base(layer)
    if not isinstance(sequence, torch.Tensor) or sequence.dim() not in ((1, 2) if is_cell else (2, 3)):
        return []

    def refit(**changes: Any) -> Refit:
        arguments = constructor_arguments(layer, cls if is_cell else nn.RNNBase, 2 if is_cell else 3, **changes)
        arguments.pop("mode", None)
        return Refit(
            cls.__name__, arguments | ({"nonlinearity": "relu"} if vars(layer).get("nonlinearity") == "relu" else {})
        )

    if sequence.shape[-1] != layer.input_size:
        return _wrong_features(site, value_of(sequence), layer.input_size, lambda fed: refit(input_size=fed[-1]))
    shape, is_pair = tuple(sequence.shape), isinstance(layer, nn.LSTM | nn.LSTMCell)
    parts: list[Any] = list(state) if isinstance(state, tuple | list) else [state]
    if sequence is not data or not parts or not all(isinstance(part, torch.Tensor) for part in parts):
        return []

    def needed(batch_first: bool) -> list[Shape]:
        if is_cell:
            return [(*shape[:-1], layer.hidden_size)] * (2 if is_pair else 1)
        batch = (shape[0 if batch_first else 1],) if len(shape) == 3 else ()
        sizes = (layer.proj_size or layer.hidden_size, layer.hidden_size) if is_pair else (layer.hidden_size,)
        return [(layer.num_layers * (1 + layer.bidirectional), *batch, size) for size in sizes]

    batch_first = getattr(layer, "batch_first", False)
    got, wanted = [tuple(part.shape) for part in parts], needed(batch_first)
    if got == wanted:
        return []
    first, needs = next((pair for pair in zip(got, wanted, strict=False) if pair[0] != pair[1]), (got[0], wanted[0]))
    message = f"Its state is {show_shape(first)}, but for an input of {show_shape(shape)} it needs {show_shape(needs)}."
    if len(got) != len(wanted):
        message = f"Its state must be {'a pair of tensors' if is_pair else 'one tensor'} of {show_shape(needs)}."
    sizes = [list(map(str, each)) for each in wanted]
    for words in sizes if len(shape) == (2 if is_cell else 3) else ():
        words[-2] = f"x.size({0 if batch_first or is_cell else 1})"
    code = ", ".join(f"x.new_zeros({', '.join(words)})" for words in sizes)
    axes = "batch, hidden size" if is_cell else "layers x directions, batch, hidden size"
    advice = f"A state is ({axes}), whatever the input's layout. Leave it out to start from zeros."
    fix = Fix(advice, edits=(Edit("state", site.module, f"({code})" if is_pair else code),))
    if site.values[value_of(parts[0])].carries:  # zeros would cut it off
        fix = Fix(f"Bring the state to ({axes}). An encoder's two directions can be added, or joined and projected.")
    if got == needed(not batch_first):
        fix = _other_layout(site, refit(batch_first=not batch_first), batch_first)
    return [site.fault([value_of(parts[0])], [first, needs], message, fix)]


def _other_layout(site: Site, refit: Refit, batch_first: bool) -> Fix:
    return refit.fix(site, f"It takes its batch from axis {int(not batch_first)}. Set batch_first={not batch_first}.")


def attention_arguments(layer: nn.MultiheadAttention, **changes: Any) -> dict[str, Any]:
    changes = {"bias": layer.in_proj_bias is not None, "add_bias_kv": layer.bias_k is not None} | changes
    arguments = constructor_arguments(layer, nn.MultiheadAttention, 2, **changes)
    width = arguments["embed_dim"]
    return {name: item for name, item in arguments.items() if name not in ("kdim", "vdim") or item != width}


def _attention(site: Site, value_of: ValueOf, layer: Any, given: dict[str, Any]) -> list[Fault]:
    expected = {"query": layer.embed_dim, "key": layer.kdim, "value": layer.vdim}
    tensors = [given[name] for name in expected]
    if any(tensor.is_nested or tensor.dim() not in (2, 3) or tensor.dim() != tensors[0].dim() for tensor in tensors):
        return []
    query, key, value = (tuple(tensor.shape) for tensor in tensors)

    def refit(**changes: Any) -> Refit:
        changes |= {"embed_dim": query[-1], "kdim": key[-1], "vdim": value[-1]}
        heads = refits.nearest_divisors(query[-1], layer.num_heads)[0]
        return Refit("MultiheadAttention", attention_arguments(layer, num_heads=heads, **changes))

    for name, width in expected.items():
        if given[name].shape[-1] != width:
            unit = "" if name == "query" else f" in its {name}"
            return _wrong_features(site, value_of(given[name]), width, lambda _: refit(), unit)
    # The keys and the padding mask both say what the batch is.
    axis, mask = 0 if layer.batch_first else 1, given.get("key_padding_mask")
    batch = key[axis] if mask is None or len(query) < 3 or key[axis] != query[axis] else len(mask)
    other = key[1 - axis] if mask is None else len(mask)
    if len(query) < 3 or query[axis] == batch or not query[1 - axis] == other == key[1 - axis]:
        return []
    message = f"It reads a batch of {query[axis]} from its query ({show_shape(query)}), but the rest are for {other}."
    fix = _other_layout(site, refit(batch_first=not layer.batch_first), layer.batch_first)
    return [site.fault([*map(value_of, tensors[:2])], [query, key], message, fix)]


def _transformer(site: Site, value_of: ValueOf, layer: Any, given: dict[str, Any]) -> list[Fault]:
    """Every part of such a layer has its width, so that is one mistake."""
    data, width = next(iter(given.values())), layer.self_attn.embed_dim
    if data.is_nested or data.dim() < 2 or data.shape[-1] == width or width != layer.linear1.in_features:
        return []
    shape = tuple(data.shape)
    arguments = {
        "d_model": shape[-1],
        "nhead": refits.nearest_divisors(shape[-1], layer.self_attn.num_heads)[0],
        "dim_feedforward": layer.linear1.out_features,
        "dropout": layer.dropout.p,
        "batch_first": layer.self_attn.batch_first,
    }
    arguments |= {"norm_first": True} if layer.norm_first else {}
    arguments |= {"activation": "gelu"} if layer.activation is nn.functional.gelu else {}
    faults = _wrong_features(site, value_of(data), width, lambda _: Refit(torch_base(layer).__name__, arguments))
    projection = refits.linear(shape, width, bias=True).fix(site, f"Project its input to {width} features first.")
    stack = next((path for path in ancestors(site.module)[1:] if path in site.layers), site.module)
    edit = Edit("before", stack, f"nn.Linear({shape[-1]}, {width})")
    return [*faults, faults[0]._replace(fix=projection._replace(edits=(edit,)))]


_RANKS = {"1d": (2, 3), "2d": (4,), "3d": (5,)}


def _norm(site: Site, value_of: ValueOf, layer: Any, given: dict[str, Any]) -> list[Fault]:
    name, value = torch_base(layer).__name__, value_of(given["input"])
    family, shape, ranks = name[:-2], site.shape(value), _RANKS[name[-2:]]
    if (family == "InstanceNorm" and len(shape) == ranks[-1] - 1) or not 2 <= len(shape) <= 5:  # it may be unbatched
        return []

    def refit(fed: Shape) -> Refit:
        cls, has_bias = getattr(nn, f"{family}{max(len(fed) - 2, 1)}d"), layer.bias is not None or not layer.affine
        arguments = constructor_arguments(layer, cls, 1, num_features=fed[1], bias=has_bias)
        return Refit(cls.__name__, arguments, fed[1] * len(list(layer.parameters())))

    if len(shape) in ranks:
        has_channels = layer.affine or layer.track_running_stats
        return widths.same_shape(site, value, 1, layer.num_features, refit) if has_channels else []
    message = f"The layer takes {' or '.join(map(str, ranks))} axes, but gets {len(shape)} ({show_shape(shape)})."
    fixes = [refit(shape).fix(site, "Use the norm for that many axes.")]
    if 2 in ranks and math.prod(shape[1:]) == layer.num_features:
        fixes.insert(
            0, Fix("Flatten its input first.", "Flatten", edits=(Edit("before", site.module, "nn.Flatten()"),))
        )
    return [site.fault([value], [shape], message, fix) for fix in fixes]


CHECKS: dict[type, Callable[[Site, ValueOf, Any, dict[str, Any]], list[Fault]]] = {
    **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell), _recurrent),
    nn.MultiheadAttention: _attention,
    **dict.fromkeys((nn.TransformerEncoderLayer, nn.TransformerDecoderLayer), _transformer),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), _norm),
    **dict.fromkeys((nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), _norm),
}
