"""A report on a file must state no change, layer or parameter that the model does not have."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_files import assert_agrees_with_onnxruntime, graph, mlp, node, save, weights
from test_onnx_exports import export
from test_onnx_spellings import count
from torch import nn

import dl_depth

# Diffs


class WithNumber(nn.Module):
    """A linear layer, and then a function of its result and a number, which is plain or in a buffer."""

    def __init__(self, function, number=0.2, *, is_buffer=False):
        super().__init__()
        self.fc = nn.Linear(8, 6)
        self.function = function
        if is_buffer:
            self.register_buffer("number", torch.tensor(number))
        else:
            self.number = number

    def forward(self, x):
        return self.function(self.fc(x), self.number)


FUNCTIONS = {
    "add": lambda x, number: x + number,
    "sub": lambda x, number: x - number,
    "rsub": lambda x, number: number - x,
    "mul": lambda x, number: number * x,
    "div": lambda x, number: x / number,
    "rdiv": lambda x, number: number / x,
    "pow": lambda x, number: x.abs() ** number,
    "where": lambda x, number: torch.where(x > number, x, 0.5),
}


@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_number_that_the_file_keeps_is_no_change(name, is_buffer):
    model, tokens = WithNumber(FUNCTIONS[name], is_buffer=is_buffer), torch.randn(1, 4, 8)
    path = export(model, tokens)
    assert dl_depth.compare([model, path], [tokens]).changes == []
    assert dl_depth.compare([path, model], [tokens]).changes == []
    assert_agrees_with_onnxruntime(path, {"x": tokens.numpy()}, tolerance=1e-3)


@pytest.mark.parametrize(("is_buffer", "dynamo"), [(False, False), (False, True), (True, False)])
def test_a_changed_number_is_named_with_both_values(is_buffer, dynamo):
    tokens = torch.randn(1, 4, 8)
    path = export(WithNumber(torch.mul, 0.5, is_buffer=is_buffer), tokens, dynamo=dynamo)
    (change,) = dl_depth.compare([WithNumber(torch.mul, 0.2, is_buffer=is_buffer), path], [tokens]).changes
    assert change.detail == "mul: constant 0.2 to 0.5"


class Product(nn.Module):
    def __init__(self, *, transposes_input=False):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))
        self.transposes_input = transposes_input

    def forward(self, x):
        return (x.transpose(-1, -2) if self.transposes_input else x) @ self.weight


@pytest.mark.parametrize("dynamo", [False, True])
def test_how_a_weight_is_stored_is_no_change(dynamo):
    model = nn.Sequential(nn.Linear(8, 8), nn.PReLU(4), nn.Linear(8, 8, bias=False), Product())
    image = torch.randn(1, 4, 8, 8)
    path = export(model, image, dynamo=dynamo)
    assert dl_depth.compare([model, path], [image]).changes == []
    assert_agrees_with_onnxruntime(path, {"x": image.numpy()})


def test_a_transposed_input_is_still_a_change():
    square = torch.randn(1, 8, 8)
    (change,) = dl_depth.compare([Product(), export(Product(transposes_input=True), square)], [square]).changes
    assert "permuted 0, 2, 1" in change.detail


# Layers and parameters


class Residual(nn.Module):
    def __init__(self, *, relu_follows_sum):
        super().__init__()
        self.first, self.second, self.last = (nn.Conv2d(4, 4, 1) for _ in range(3))
        self.relu_follows_sum = relu_follows_sum

    def forward(self, x):
        x = self.first(x).relu()
        if self.relu_follows_sum:
            return self.last((x + self.second(x)).relu())
        return self.last(x + self.second(x).relu())


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("relu_follows_sum", [False, True])
def test_a_quantized_file_has_the_relus_of_its_source(form, relu_follows_sum):
    quantization = pytest.importorskip("onnxruntime.quantization")
    torch.manual_seed(0)
    image = torch.randn(1, 4, 8, 8)
    path = export(Residual(relu_follows_sum=relu_follows_sum), image)

    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": 10 * image.numpy()}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(path, "small.onnx", Samples(), quantization.QuantFormat[form])
    elementwise = dl_depth.profile("small.onnx").to_dict()["elementwise"]
    assert elementwise["by_kind"]["activation"] == 2 * image.numel()


class StandardisedConv(nn.Conv2d):
    def forward(self, x):
        rows = self.weight.reshape(1, self.out_channels, -1)
        kernel = F.batch_norm(rows, None, None, training=True, momentum=0.0).reshape_as(self.weight)
        return F.conv2d(x, kernel, self.bias)


def test_a_standardised_kernel_counts_once():
    model, image = nn.Sequential(StandardisedConv(8, 16, 3), nn.ReLU()), torch.randn(1, 8, 8, 8)
    path = export(model, image)
    report = dl_depth.profile(path)
    assert report.params.total == count(model) == 16 * 8 * 9 + 16
    assert [row.kind for row in report.layers] == ["convolution", "activation"]
    assert_agrees_with_onnxruntime(path, {"x": image.numpy()})


@pytest.mark.parametrize("window", [{"border": [1, 2, 0, 1]}, {"border": [1, 2, 0, 0], "scale": [3, 4]}])
def test_the_operators_of_early_files_are_taken(window):
    nodes = [
        node("ImageScaler", "x", "scaled", scale=0.5, bias=[1.0, 2.0, 3.0]),
        node("Conv", "scaled w", "map"),
        node("Crop", "map", "cut", **window),
        node("Affine", "cut", "y", alpha=2.0, beta=-1.0),
    ]
    path = save(graph(nodes, {"x": [1, 3, 8, 8]}, {"y": None}, {"w": weights(4, 3, 3, 3)}), opset=7)
    report = dl_depth.profile(path)
    assert (report.params.total, report.macs.total) == (4 * 27, 4 * 6 * 6 * 27)
    assert report.receptive_field.stride == [1, 1]
    assert_agrees_with_onnxruntime(path, {"x": weights(1, 3, 8, 8)})


# Files without the names of modules


def test_a_long_graph_without_modules_still_has_stages():
    nodes = []
    stored = {}
    for place in range(300):
        nodes += [node("MatMul", f"x{place} w{place}", f"h{place}"), node("Tanh", f"h{place}", f"x{place + 1}")]
        stored[f"w{place}"] = np.full((place + 2, place + 3), 0.01, np.float32)
    text = str(dl_depth.profile(save(graph(nodes, {"x0": [1, 2]}, {"x300": None}, stored))))
    assert "functions)" not in text and text.count("\nlinear") > 1


def test_a_failed_gate_names_the_layer(cli):
    assert cli("check", "--init", mlp()).code == 0
    assert "silent_change" in Path("dldepth.yaml").read_text()
    mlp(activation="Tanh")
    assert "has changed in tanh." in " ".join(cli("check").text.split())


def test_regrouped_factors_are_no_change_between_exporters():
    model, image = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GELU()).eval(), torch.randn(2, 3, 8, 8)
    pytest.importorskip("onnxscript")
    for path, dynamo in ("old.onnx", False), ("new.onnx", True):
        torch.onnx.export(model, (image,), path, dynamo=dynamo, opset_version=18, input_names=["x"])
    assert dl_depth.compare(["old.onnx", "new.onnx"]).changes == []  # (x * e) * 0.5 against x * (0.5 * e)
