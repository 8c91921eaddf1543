"""Fusing, quantizing and folding lose no shortcut and no layer, and the gate fails every edit of a file."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_files import graph, mlp, node, save, weights
from test_onnx_across_exports import Net
from test_onnx_exports import export
from torch import nn

import dl_depth

NORM = "LayerNormalization"
PLAIN = [("MatMul", "a w2", "b"), ("Add", "b a", "s"), (NORM, "s g c", "n")]
FUSED = [("MatMul", "a w2", "b"), ("com.microsoft.SkipLayerNormalization", "b a g c", "n")]
QUANTIZED = [("QuantizeLinear", "a q z", "i"), ("DequantizeLinear", "i q z", "d"), ("MatMul", "d w2", "b"), *PLAIN[1:]]
NO_SHORTCUT = [("MatMul", "a w2", "b"), (NORM, "b g c", "n")]


def block(inner, path="net.onnx"):
    """Saves three linear layers, with these nodes for the second."""
    steps = [("MatMul", "x w1", "a"), *inner, ("MatMul", "n w3", "y")]
    nodes = [node(*step, epsilon=1e-5) if NORM in step[0] else node(*step) for step in steps]
    stored = {"w1": weights(4, 8), "w2": weights(8, 8), "w3": weights(8, 2), "g": weights(8), "c": weights(8)}
    stored |= {"q": np.float32(0.1), "z": np.int8(0)}
    read = {name for each in nodes for name in each.input}
    return save(graph(nodes, {"x": [1, 5, 4]}, {"y": None}, {name: stored[name] for name in read & set(stored)}), path)


def gate(cli, before, after):
    assert cli("check", "--init", block(before)).code == 0
    block(after)
    (model,) = cli("check", "--json").json["models"]
    return model


@pytest.mark.parametrize("inner", [FUSED, QUANTIZED])
@pytest.mark.parametrize("is_baseline", [False, True])
def test_a_rewritten_file_keeps_its_shortcuts_and_layers(cli, inner, is_baseline):
    assert dl_depth.compare([block(PLAIN, "a.onnx"), block(inner, "b.onnx")]).changes == []
    model = gate(cli, *([inner, PLAIN] if is_baseline else [PLAIN, inner]))
    (change,) = model["changes"]
    assert "fused or quantized otherwise" in change["detail"] and not change["loses_shortcut"]
    assert not model["ok"]


def test_merged_projections_add_no_layer_beside_one_of_their_size():
    def attention(path, nodes, stored):
        nodes = [*nodes, node("MatMul", "a out", "y")]
        return save(graph(nodes, {"x": [1, 5, 8]}, {"y": None}, stored | {"out": weights(8, 8)}), path)

    parts = [node("MatMul", f"x w{name}", name) for name in "qkv"]
    parts.append(node("com.microsoft.MultiHeadAttention", "q k v", "a", num_heads=2))
    apart = attention("a.onnx", parts, {f"w{name}": weights(8, 8) for name in "qkv"})
    merged = attention("b.onnx", [node("com.microsoft.Attention", "x w", "a", num_heads=2)], {"w": weights(8, 24)})
    assert dl_depth.compare([apart, merged]).changes == []


def test_a_shortcut_that_goes_with_its_fused_operator_is_lost(cli):
    assert any(change["loses_shortcut"] for change in gate(cli, FUSED, NO_SHORTCUT)["changes"])


def test_the_starter_gate_fails_a_removed_norm_and_speaks_of_no_weights_to_load(cli):
    model = gate(cli, PLAIN, [("MatMul", "a w2", "b"), ("Add", "b a", "n")])
    assert (model["ok"], model["existing_weights"], model["keys"]) == (False, None, None)
    assert "Existing weights" not in cli("check").text


def test_a_codebook_with_a_folded_copy_is_no_added_layer():
    def forward(net, x):
        return net.last(net.codes((net.first(x) @ F.normalize(net.codes.weight).T).argmax(-1)))

    model = Net(forward, first=nn.Linear(8, 4), codes=nn.Embedding(16, 4), last=nn.Linear(4, 2))
    example = torch.randn(1, 5, 8)
    path = export(model, example, dynamo=True)
    assert dl_depth.compare([model, path], [example]).changes == []
    assert dl_depth.compare([path, model], [example]).changes == []
    assert f"Of its parameters, {16 * 4} may be constants" in str(dl_depth.profile(path))
    assert "may be constants" not in str(dl_depth.profile(mlp()))


@pytest.mark.parametrize("size", [(2, 16), (16, 2), (2, 2)])
def test_a_side_of_one_position_is_followed_through_a_group_norm(size):
    model = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 3, padding=1))
    assert dl_depth.profile(export(model, torch.randn(1, 3, *size))).receptive_field.size == [2 + 2 * 2] * 2


def test_fields_that_differ_along_the_shorter_axis_show_that():
    models = [nn.Conv2d(3, 4, (3, 9)), nn.Conv2d(3, 4, (5, 9))]
    assert "3x9 5x9 +2, 0" in " ".join(str(dl_depth.compare(models, [torch.randn(1, 3, 16, 16)])).split())
