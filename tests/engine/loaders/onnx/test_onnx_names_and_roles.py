"""Names of nodes change no verdict, and a file's fixed filters and single biases are told by their use."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_files import graph, node, onnx, save, weights
from test_onnx_across_exports import Net
from test_onnx_exports import export
from torch import nn

import dl_depth

BLUR = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16


def gated(name, path="net.onnx", factor=2, difference="s t"):
    """Saves two linear layers, each time with new weights. `name` is the pattern for the nodes between them."""
    inner = [node("Mul", "h k", "s"), node("Tanh", "s", "t"), node("Sub", difference, "a")]
    for each in inner:
        each.name = name.format(each.op_type)
    nodes = [node("MatMul", "x w1", "h"), *inner, node("MatMul", "a w2", "y")]
    stored = {"w1": weights(4, 8), "w2": weights(8, 2), "k": np.float32(factor)}
    return save(graph(nodes, {"x": [1, 4]}, {"y": None}, stored), path)


@pytest.mark.parametrize("name", ["", "n_{}", "/other/{0}/{0}"])
def test_renamed_nodes_are_no_change_and_hide_none(cli, name):
    assert dl_depth.compare([gated("/act/{}", "a.onnx"), gated(name, "b.onnx")]).changes == []
    assert cli("check", "--init", gated("/act/{}")).code == 0
    for edit, code in [({}, 0), ({"factor": 3}, 1), ({"difference": "t s"}, 1)]:
        gated(name, **edit)
        assert cli("check").code == code


@pytest.mark.parametrize(
    ("op", "shape", "settings", "params"),
    [
        ("MatMul", (1, 4), {}, 4 + 1),
        ("MatMul", (4,), {}, 4 + 1),
        ("Gemm", (4, 1), {"transA": 1}, 4 + 1),
        ("MatMul", (3, 4), {}, 3 * 4),  # one number for three outputs is a setting
    ],
)
def test_a_single_bias_counts_behind_a_weight_on_the_left(op, shape, settings, params):
    nodes = [node(op, "w x", "h", **settings), node("Add", "h b", "y")]
    path = save(graph(nodes, {"x": [4, 2]}, {"y": None}, {"w": weights(*shape), "b": weights(1)}))
    assert dl_depth.profile(path).params.total == params


@pytest.mark.parametrize(
    ("kernel", "is_constant_node", "is_fixed"),
    [
        (np.tile(BLUR, (4, 1, 1, 1)), False, True),
        (weights(4, 1, 3, 3), True, True),
        (weights(4, 1, 3, 3), False, False),
        (np.full((4, 1, 3, 3), 0.1, np.float32), False, False),
        (nn.init.dirac_(torch.empty(4, 1, 3, 3), groups=4).numpy(), False, False),
    ],
)
def test_a_fixed_filter_has_macs_but_no_parameters_or_depth(kernel, is_constant_node, is_fixed):
    nodes = [node("Conv", "x w", "h"), node("Relu", "h", "a"), node("Conv", "a k", "y", group=4)]
    stored = {"w": weights(4, 3, 1, 1), "k": kernel}
    if is_constant_node:
        nodes.insert(0, node("Constant", "", "k", value=onnx.numpy_helper.from_array(stored.pop("k"))))
    report = dl_depth.profile(save(graph(nodes, {"x": [1, 3, 5, 5]}, {"y": None}, stored)))
    assert (report.params.total, report.depth.nominal) == ((12, 1) if is_fixed else (12 + 36, 2))
    assert report.macs.total == 12 * 25 + 36 * 9


def test_another_activation_shows_beside_a_response_norm():
    def model(activation):
        def forward(net, x):
            x = activation(net.first(x))
            return net.last(torch.addcmul(x, x, x.norm(p=2, dim=1, keepdim=True)))

        return Net(forward, first=nn.Linear(4, 8), last=nn.Linear(8, 2))

    example = torch.randn(1, 5, 4)
    path = export(model(F.relu), example)
    assert dl_depth.compare([model(F.relu), path], [example]).changes == []
    (change,) = dl_depth.compare([model(F.gelu), path], [example]).changes
    assert "gelu to relu" in change.detail
