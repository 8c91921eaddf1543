"""Whole models, as exporters and quantizers write them, against their sources and against onnxruntime."""

import warnings

import numpy as np
import pytest
import torch
from onnx_files import assert_agrees_with_onnxruntime, graph, node, onnx, save, weights
from torch import nn

import dl_depth


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(after)
        self.relu = nn.ReLU()
        self.conv2 = nn.Conv2d(after, after, 3, padding=1)
        self.shortcut = nn.Conv2d(before, after, 1) if before != after else nn.Identity()

    def forward(self, x):
        return self.relu(self.conv2(self.relu(self.norm(self.conv1(x)))) + self.shortcut(x))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, stride=2)
        self.blocks = nn.Sequential(Block(4, 8), Block(8, 8), Block(8, 8), Block(8, 8))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 16)
        self.memory = nn.LSTM(16, 8, batch_first=True, bidirectional=True)
        self.norm = nn.LayerNorm(16)
        self.qkv = nn.Linear(16, 48)
        self.head = nn.Linear(16, 50)

    def forward(self, tokens):
        x = self.memory(self.table(tokens))[0]
        angles = torch.arange(6.0)[:, None] * 0.5 ** torch.arange(16.0)
        query, key, value = self.qkv(self.norm(x)).chunk(3, -1)
        scores = (query * angles.cos()) @ key.transpose(1, 2) + torch.full((6, 6), -1e9).triu(1)
        return self.head(x + scores.softmax(-1) @ value)


def export(model, example, path="net.onnx", dynamo=False):
    if dynamo:
        pytest.importorskip("onnxscript")
    for parameter in model.eval().parameters():  # an exporter would merge equal tensors
        nn.init.normal_(parameter, std=0.2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=dynamo)
    return path


def figures(report):
    data = report.to_dict()
    return data["macs"]["total"], data["macs"]["complete"], data["depth"], data["receptive_field"]


def weight_layers(report):
    return [layer.name for layer in report.layers if layer.length is not None]


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_convolutional_export_has_its_sources_figures_names_and_blocks(dynamo):
    model, image = Residual(), torch.randn(1, 3, 33, 33)
    path = export(model, image, dynamo=dynamo)
    source, ours = dl_depth.profile(model, [image]), dl_depth.profile(path)
    assert figures(ours) == figures(source)
    assert weight_layers(ours) == weight_layers(source)
    assert ours.blocks == source.blocks
    assert ours.params.total == sum(map(torch.numel, model.parameters())) - 4 * 8  # a bias for a weight and a bias
    assert "folded into 4 convolutions" in " ".join(ours.notes)
    assert "fewer" not in " ".join(ours.notes)  # folded tables and copied weights may outweigh the norms
    assert_agrees_with_onnxruntime(path, {"x": image.numpy()})

    comparison = dl_depth.compare([model, path], [image])
    assert comparison.existing_weights is None
    assert comparison.changes == []  # folding the norms is no change


@pytest.mark.parametrize("dynamo", [False, True])
def test_masks_and_angles_are_no_parameters(dynamo):
    model, tokens = Text(), torch.randint(50, (1, 6))
    path = export(model, tokens, dynamo=dynamo)
    ours = dl_depth.profile(path)
    assert figures(ours) == figures(dl_depth.profile(model, [tokens]))
    assert ours.params.total == sum(map(torch.numel, model.parameters()))
    assert not ours.notes
    assert_agrees_with_onnxruntime(path, {"x": tokens.numpy()})


def test_no_figure_depends_on_a_name():
    path = export(Residual(), torch.randn(1, 3, 33, 33))
    model = onnx.load(path)
    numbers = {"": ""}
    for item in [*model.graph.node, *model.graph.initializer, *model.graph.input, *model.graph.output]:
        item.name = numbers.setdefault(item.name, str(len(numbers)))
    for step in model.graph.node:
        for names in (step.input, step.output):
            names[:] = [numbers.setdefault(name, str(len(numbers))) for name in names]
    onnx.save(model, "bare.onnx")
    named, bare = dl_depth.profile(path), dl_depth.profile("bare.onnx")
    assert (figures(bare), bare.params.total, bare.memory) == (figures(named), named.params.total, named.memory)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantized_graph_has_the_figures_of_the_float_one(form):
    quantization = pytest.importorskip("onnxruntime.quantization")
    feeds = {"x": weights(1, 3, 33, 33)}
    path = export(Residual(), torch.from_numpy(feeds["x"]))

    class Samples(quantization.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self):
            return next(self.left, None)

    bytes_ = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(path, "small.onnx", weight_type=bytes_)
    else:
        quantization.quantize_static(
            path, "small.onnx", Samples(), quantization.QuantFormat[form], activation_type=bytes_, weight_type=bytes_
        )
    floats, small = dl_depth.profile(path), dl_depth.profile("small.onnx")
    assert figures(small) == figures(floats)
    assert small.params.total == floats.params.total
    assert small.memory.weight_bytes < 0.3 * floats.memory.weight_bytes
    assert_agrees_with_onnxruntime("small.onnx", feeds, 0.1)


def test_four_bit_weights_count_one_by_one_at_their_bits():
    stored = {"w": np.zeros((6, 2, 8), np.uint8), "scales": weights(12)}
    product = node("com.microsoft.MatMulNBits", "x w scales", "y", K=32, N=6, bits=4, block_size=16)
    report = dl_depth.profile(save(graph([product], {"x": [5, 32]}, {"y": None}, stored)))
    assert (report.params.total, report.macs.total, report.depth.nominal) == (6 * 32, 5 * 6 * 32, 1)
    assert report.memory.weight_bytes == 6 * 32 // 2 + 12 * 4


def test_a_graph_in_the_style_of_tf2onnx():
    """Channels come last, padding is uneven, norms are spelled out, and names are TensorFlow's."""
    nodes = [
        node("Transpose", "input:0", "a", perm=[0, 3, 1, 2], name="Transpose__6"),
        node(
            "Conv", "a k", "b", auto_pad="SAME_UPPER", strides=[2, 2], name="StatefulPartitionedCall/model/conv/Conv2D"
        ),
        node("Transpose", "b", "c", perm=[0, 2, 3, 1], name="Transpose__8"),
        node("Mul", "c g", "d", name="StatefulPartitionedCall/model/norm/mul"),
        node("Reshape", "d flat", "e", name="StatefulPartitionedCall/model/flatten/Reshape"),
        node("MatMul", "e w", "f", name="StatefulPartitionedCall/model/dense/MatMul"),
        node("Add", "f bias", "y", name="StatefulPartitionedCall/model/dense/BiasAdd"),
    ]
    stored = {
        "k": weights(4, 3, 3, 3),
        "g": weights(4),
        "flat": np.array([-1, 64]),
        "w": weights(64, 2),
        "bias": weights(2),
    }
    path = save(graph(nodes, {"input:0": ["unk__1", 8, 8, 3]}, {"y": None}, stored), opset=13)
    report = dl_depth.profile(path, ["input_0=2x8x8x3"])
    assert weight_layers(report) == ["conv", "dense"]
    assert (report.params.total, report.macs.total) == (108 + 4 + 128 + 2, 2 * (16 * 108 + 128))
    assert_agrees_with_onnxruntime(path, {"input:0": weights(2, 8, 8, 3)})


def test_a_decoder_in_the_style_of_optimum_starts_with_an_empty_cache():
    """Its mask has an axis of its own, and its rotary frequencies multiply an input."""
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("Cast", "position_ids", "p", to=1),
        node("Unsqueeze", "p last", "column"),
        node("MatMul", "column frequencies", "angles"),
        node("Cos", "angles", "cos"),
        node("Sin", "angles", "sin"),
        node("MatMul", "x w", "q"),
        node("RotaryEmbedding", "q cos sin", "r", num_heads=2),
        node("Cast", "attention_mask", "mask", to=9),
        node("Attention", "r r r mask past.0.key past.0.value", "y k v", q_num_heads=2, kv_num_heads=2, is_causal=1),
    ]
    tokens = (7, ["batch", "length"])
    inputs = {"input_ids": tokens, "attention_mask": (7, ["batch", "past + 1"]), "position_ids": tokens}
    inputs |= {name: ["batch", 2, "past", 4] for name in ("past.0.key", "past.0.value")}
    stored = {"table": weights(20, 8), "last": np.array([2]), "frequencies": weights(1, 2), "w": weights(8, 8)}
    path = save(graph(nodes, inputs, dict.fromkeys("ykv"), stored), opset=23)

    prompt = dl_depth.profile(path, ["1x10"])
    assert (prompt.params.total, prompt.depth.nominal) == (160 + 64, 2)
    assert prompt.macs.total == 10 * (2 + 64 + 2 * 10 * 8)
    assert dl_depth.profile(path, ["1x1", "past_0_key=1x2x30x4"]).macs.total == 2 + 64 + 2 * 31 * 8
