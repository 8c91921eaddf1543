"""A faithful export has no changes, however it is spelled, and an unfaithful one has."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_files import graph, node, save, weights
from test_onnx_exports import export
from test_onnx_spellings import count
from torch import nn

import dl_depth


class Net(nn.Module):
    """Some modules or parameters, and a function that wires them."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def recurrent(layer):
    return Net(lambda net, x: net.head(net.layer(x)[0]), layer=layer, head=nn.Linear(16, 4))


def convolutions(*between, width=8, kernel=3, **settings):
    first = nn.Conv1d(5, width, kernel, padding=kernel // 2, **settings)
    return nn.Sequential(first, *between, nn.Conv1d(width, 4, 1))


def shortcut(*, is_kept):
    def forward(net, x):
        x = net.first(x)
        return net.last(net.inner(x).relu() + x if is_kept else net.inner(x).relu())

    return Net(forward, first=nn.Linear(8, 6), inner=nn.Linear(6, 6), last=nn.Linear(6, 2))


STEPS = torch.randn(2, 5, 8)
FAITHFUL = {
    "two-layer GRU": lambda: recurrent(nn.GRU(8, 16, 2, batch_first=True)),
    "unrolled RNN": lambda: recurrent(nn.RNN(8, 16, nonlinearity="relu")),
    "attention": lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu")),
    "in parts": lambda: convolutions(nn.BatchNorm1d(8), nn.SiLU(), nn.GroupNorm(2, 8), nn.Mish(), nn.LogSigmoid()),
    "same call twice": lambda: Net(lambda net, x: net.fc(x).relu() + net.fc(x).tanh(), fc=nn.Linear(8, 4)),
}


@pytest.mark.parametrize("name", FAITHFUL)
def test_a_faithful_export_differs_neither_from_its_source_nor_from_the_other_exporters(name):
    model = FAITHFUL[name]()
    files = [export(model, STEPS, f"{dynamo}.onnx", dynamo) for dynamo in (False, True)]
    for pair in [model, files[0]], [files[1], model], files:
        comparison = dl_depth.compare(pair, [STEPS])
        assert comparison.changes == []
        text = " ".join(str(comparison).split())
        assert "Neither model was run" in text and "unchanged" not in text


def test_a_bilinear_layer_in_parts_is_no_change():
    model = Net(lambda net, x: net.layer(x, x.relu()), layer=nn.Bilinear(8, 8, 3))
    assert dl_depth.compare([model, export(model, STEPS[0], dynamo=True)], [STEPS[0]]).changes == []


UNFAITHFUL = [
    (convolutions(nn.ReLU()), convolutions(nn.ReLU(), width=6), "out_channels 8 to 6"),
    (convolutions(), convolutions(kernel=5), "kernel_size 3 to 5"),
    (convolutions(), convolutions(stride=2), "stride 1 to 2"),
    (convolutions(width=10), convolutions(width=10, groups=5), "groups 1 to 5"),
    (convolutions(nn.ReLU(), nn.Conv1d(8, 8, 3, padding=1)), convolutions(nn.ReLU()), "removed"),
    (convolutions(nn.BatchNorm1d(8), nn.ReLU()), convolutions(nn.BatchNorm1d(8), nn.Tanh()), "relu to tanh"),
    (convolutions(nn.ReLU()), convolutions(), "removed relu"),
    (convolutions(nn.ReLU()), convolutions(nn.ReLU6()), "relu to relu6"),
    (convolutions(nn.GELU()), convolutions(nn.SiLU()), "gelu to sigmoid"),
    (convolutions(nn.Tanh()), convolutions(nn.GELU()), "added gelu"),
    (convolutions(nn.SiLU()), convolutions(nn.Sigmoid()), "removed silu"),
    (convolutions(nn.Sigmoid()), convolutions(nn.SiLU()), "sigmoid times a value"),
    (convolutions(nn.LeakyReLU()), convolutions(nn.LeakyReLU(0.2)), "negative_slope"),
    (convolutions(nn.LayerNorm(8)), convolutions(), "removed layer_norm"),
    (convolutions(nn.MaxPool1d(2)), convolutions(nn.AvgPool1d(2)), "removed max_pool"),
    (recurrent(nn.GRU(8, 16, 2)), recurrent(nn.GRU(8, 16)), "removed"),
    (recurrent(nn.GRU(8, 16)), recurrent(nn.LSTM(8, 16)), "GRU to LSTM"),
    (shortcut(is_kept=True), shortcut(is_kept=False), "last reads inner; it read first and inner"),
    (convolutions(), Net(lambda net, x: net.body(x)[:, :2], body=convolutions()), "returns 2x2x8"),
]


@pytest.mark.parametrize(("source", "exported", "words"), UNFAITHFUL, ids=[case[-1] for case in UNFAITHFUL])
def test_an_unfaithful_export_shows(source, exported, words):
    (change,) = dl_depth.compare([source.eval(), export(exported, STEPS)], [STEPS]).changes
    assert words in f"{change.kind} {change.detail}"


def test_a_quantizers_range_is_no_added_relu():
    quantization = pytest.importorskip("onnxruntime.quantization")
    model = convolutions(nn.Softmax(1))
    path = export(model, STEPS)

    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": STEPS.numpy()}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(path, "small.onnx", Samples())
    assert dl_depth.compare([model, "small.onnx"], [STEPS]).changes == []


@pytest.mark.parametrize(("shape", "dynamo"), [((1,), False), ((1,), True), ((), True)])
def test_a_learned_number_is_a_parameter_so_retraining_passes_the_gate(cli, shape, dynamo):
    def forward(net, x):
        return net.fc(x) * net.scale.exp() * 0.3 + net.shift

    numbers = {name: nn.Parameter(torch.zeros(shape)) for name in ("scale", "shift")}
    model = Net(forward, fc=nn.Linear(8, 4), **numbers)
    path = export(model, STEPS, dynamo=dynamo)
    assert dl_depth.profile(path).params.total == count(model) == 8 * 4 + 4 + 2
    assert cli("check", "--init", path).code == 0
    export(model, STEPS, dynamo=dynamo)  # which draws other weights
    assert cli("check").code == 0


@pytest.mark.parametrize(("side", "stride"), [(30, 1), (34, 1), (15, 2), (65, 0.5), (48, 0.6667)])
def test_an_unknown_operator_that_crops_or_pads_leaves_a_whole_stride(side, stride):
    nodes = [node("Conv", "x k", "a", pads=[1, 1]), node("acme.Mix", "a", "b"), node("Conv", "b k", "y")]
    stored = {"k": weights(2, 2, 3)}
    path = save(graph(nodes, {"x": [1, 2, 32]}, {"y": None}, stored, {"b": [1, 2, side]}))
    field = dl_depth.profile(path).receptive_field
    assert (field.stride, field.global_context) == ([stride], True)


def test_a_window_is_followed_through_attention_with_the_keys_first():
    def forward(net, x):
        x = net.first(x)
        return net.last(x @ F.softmax(x.transpose(1, 2) @ x, 1))

    model = Net(forward, first=nn.Conv1d(5, 4, 3, padding=1), last=nn.Conv1d(4, 4, 5))
    for field in (
        dl_depth.profile(model, [STEPS]).receptive_field,
        dl_depth.profile(export(model, STEPS)).receptive_field,
    ):
        assert (field.size, field.global_context) == ([3 + 4], True)


def summed_stack():
    def forward(net, x):
        inner = net.inner(F.conv1d(x, net.kernel, padding=1).relu())
        return torch.stack([F.conv1d(x, net.skip), inner]).sum(0)

    kernels = {"kernel": nn.Parameter(torch.ones(4, 5, 3)), "skip": nn.Parameter(torch.ones(4, 5, 1))}
    return Net(forward, inner=nn.Conv1d(4, 4, 3, padding=1), **kernels)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_projection_into_a_summed_stack_has_no_length(dynamo):
    assert dl_depth.profile(export(summed_stack(), STEPS, dynamo=dynamo)).depth.effective == (0 + 2) / 2


def test_totals_that_an_exporter_folded_are_explained():
    model = Net(lambda net, x: net.fc(x) + net.fc(net.table), fc=nn.Linear(8, 4), table=nn.Parameter(STEPS[0].clone()))
    assert "fold work on constants" in str(dl_depth.compare([model, export(model, STEPS, dynamo=True)], [STEPS]))
    model = convolutions()
    assert "fold work on constants" not in str(dl_depth.compare([model, export(model, STEPS)], [STEPS]))


@pytest.mark.parametrize("make", [np.ones, np.zeros, lambda shape: weights(*shape)])
def test_a_scale_and_a_shift_over_two_axes_are_learned_whatever_they_hold(make):
    nodes = [node("MatMul", "x w", "h"), node("Mul", "h scale", "s"), node("Add", "s shift", "y")]
    stored = {"w": weights(8, 4), **{name: make((5, 4)).astype(np.float32) for name in ("scale", "shift")}}
    assert dl_depth.profile(save(graph(nodes, {"x": [1, 5, 8]}, {"y": None}, stored))).params.total == 32 + 2 * 20


def test_a_mask_that_hides_nothing_is_not_learned():
    nodes = [node("MatMul", "x w", "h"), node("Add", "h mask", "s"), node("Softmax", "s", "y")]
    stored = {"w": weights(8, 5), "mask": np.zeros((5, 5), np.float32)}
    assert dl_depth.profile(save(graph(nodes, {"x": [1, 5, 8]}, {"y": None}, stored))).params.total == 40


def test_the_biases_of_keras_layers():
    nodes = [
        node("LSTM", "x w r b", "h", hidden_size=2),
        node("Reshape", "h rows", "flat"),
        node("MatMul", "flat dense", "product"),
        node("Reshape", "product steps", "shaped"),
        node("Add", "shaped bias", "y"),
    ]
    padded = np.concatenate([weights(1, 8), np.zeros((1, 8), np.float32)], 1)
    stored = {"w": weights(1, 8, 4), "r": weights(1, 8, 2), "b": padded, "dense": weights(2, 1), "bias": weights(1)}
    stored |= {"rows": np.array([3, 2]), "steps": np.array([1, 3, 1])}
    report = dl_depth.profile(save(graph(nodes, {"x": [3, 1, 4]}, {"y": None}, stored)))
    assert report.params.total == 32 + 16 + 16 + 2 + 1
    assert "8 zeros in the second bias" in " ".join(str(report).split())


def test_a_rewiring_tells_functions_with_weights_apart():
    def model(is_summed):
        def forward(net, x):
            first, second = F.conv1d(x, net.first), F.conv1d(x, net.second, padding=1)
            return net.last(first + second if is_summed else first), second

        kernels = {"first": nn.Parameter(torch.ones(4, 5, 1)), "second": nn.Parameter(torch.ones(4, 5, 3))}
        return Net(forward, last=nn.Conv1d(4, 2, 1), **kernels)

    (change,) = dl_depth.compare([model(True), export(model(False), STEPS)], [STEPS]).changes
    first, second = change.detail.partition("it read ")[2].split(" and ")
    assert first != second


def test_distances_to_a_codebook_as_a_product_are_no_change():
    model = Net(lambda net, x: torch.cdist(x, net.codes), codes=nn.Parameter(torch.ones(32, 3)))
    points = torch.randn(40, 3)
    assert dl_depth.compare([model, export(model, points)], [points]).changes == []
