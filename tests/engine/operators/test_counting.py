"""Parameters and MACs. Every expected value is arithmetic on the shapes."""

import cProfile
import pstats
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from counting_cases import CASES
from nets import Net, conv, linears, weight, with_unknown_operator
from operator_list import all_operators
from torch import nn

import dl_depth
from dl_depth.engine.operators.registry import operator_of

pytestmark = pytest.mark.filterwarnings("ignore")
needs_higher_order = pytest.mark.skipif(torch.__version__ < "2.9", reason="older torch hides these operators")


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_higher_order] * (name == "torch.cond")) for name in CASES]
)
def test_macs(name, device):
    build, shape, macs = CASES[name]
    report = dl_depth.profile(build(), [shape], device=device)
    assert (report.macs.total, report.macs.complete) == (macs, True)
    assert sum(layer.macs for layer in report.layers) == macs
    assert sum(layer.params for layer in report.layers) == report.params.total


@needs_higher_order
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    report = dl_depth.profile(Net(lambda m, x: flex_attention(*[m.a(x)] * 3), a=nn.Linear(16, 16)), ["1x2x6x16"])
    assert (report.macs.total, report.macs.complete) == (12 * 16 * 16 + 2 * 2 * 6 * 6 * 16, True)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(
    ("multiply", "macs"),
    [
        (lambda edges, x: edges @ x, 11 * 4),
        (lambda edges, x: x.T @ edges, 11 * 4),
        (lambda edges, x: torch.addmm(x, edges, x), 11 * 4),
        (lambda edges, x: torch.mv(edges, x[:, 0]), 11),
        (lambda edges, x: (edges @ edges) @ x, 4 * 4 + 2 * 2 + 15 * 4),  # 20 pairs meet, and leave 15 entries
    ],
)
def test_a_sparse_product_is_paid_per_stored_entry(multiply, macs, layout):
    edges = (torch.eye(6) + torch.eye(6).roll(1, 1).triu()).to_sparse(layout=layout)  # two diagonals
    report = dl_depth.profile(Net(lambda m, edges, x: multiply(edges, x)), [edges, torch.ones(6, 4)])
    assert (report.macs.total, report.macs.complete) == (macs, True)
    assert report.memory.peak_activation_bytes < 1000


def test_a_long_loop_is_analysed_in_steps_that_grow_linearly():
    """Calls are counted in place of seconds."""

    def forward(m, x):
        x, out, total, states = m.a(x), torch.zeros_like(x), 0, []
        for time in range(x.shape[1]):
            states.append(m.cell(x[:, time], states[-1] if states else None) + x[:, time].tanh())
            out[:, time], total = states[-1], total + m.b(states[-1])
        return m.c(torch.stack(states, 1) + out), total

    def calls(steps):
        with cProfile.Profile() as profiler:
            dl_depth.profile(Net(forward, cell=nn.GRUCell(4, 4), **linears("a b c")), [f"1x{steps}x4"])
        return pstats.Stats(profiler).total_calls

    calls(2)
    assert calls(600) < 10.5 * calls(60)


def test_fourier_transforms_are_named():
    report = dl_depth.profile(Net(lambda m, x: torch.fft.irfft2(torch.fft.rfft2(x))), ["1x4x4"])
    assert (report.macs.total, report.macs.complete, report.macs.left_out) == (0, True, ["fft_irfft2", "fft_rfft2"])
    assert "leave out Fourier transforms" in repr(report)


@pytest.mark.parametrize(
    ("rearrange", "copies"),
    [
        (lambda h: h.t().contiguous(), 1),
        (lambda h: h.t().reshape(-1), 1),
        (lambda h: h.t().flatten(), 1),
        (lambda h: h.clone(), 1),
        (lambda h: h.reshape(-1).contiguous(), 0),
        (lambda h: h.t(), 0),
    ],
)
def test_a_copy_counts_in_peak_memory_and_a_view_does_not(rearrange, copies):
    report = dl_depth.profile(Net(lambda m, x: rearrange(m.a(x)), a=nn.Linear(1, 2000)), ["1000x1"])
    assert report.memory.peak_activation_bytes == pytest.approx(8e6 * (1 + copies), rel=0.001)


@torch.library.custom_op("dldepth_tests::scale", mutates_args=())
def scale(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x * w


@pytest.mark.parametrize("name", ["aten::layer_norm", "aten::gelu", "dldepth_tests::scale"])
def test_a_rule_for_a_norm_changes_macs_and_not_depth(name):
    def forward(m, x):
        return m.norm(m.shortcut(x)) + scale(m.b(F.gelu(m.a(x))), m.w)

    model = Net(forward, norm=nn.LayerNorm(4), w=weight(4), **linears("a b shortcut"))
    dl_depth.register_rule(name)(lambda x, *_, **__: 5 * x.numel())
    report = dl_depth.profile(model, ["2x4"])
    assert (report.macs.total, report.depth.nominal, report.depth.effective) == (3 * 32 + 5 * 8, 2, 1)


def test_dynamically_quantized_layers():
    model = Net(lambda m, x: m.head(m.lstm(x)[0]), lstm=nn.LSTM(4, 8), head=nn.Linear(8, 2))
    report = dl_depth.profile(torch.ao.quantization.quantize_dynamic(model, {nn.LSTM, nn.Linear}), ["5x1x4"])
    assert report.macs.total == 5 * (4 * 8 * 12 + 16)
    assert (report.params.total, report.depth.nominal) == (4 * 8 * (12 + 2) + 18, 2)


def test_statically_quantized_layers():
    quantization = torch.ao.quantization
    model = nn.Sequential(
        quantization.QuantStub(),
        nn.Conv2d(3, 4, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16, 2),
        quantization.DeQuantStub(),
    )
    model.eval().qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(torch.randn(1, 3, 4, 4))
    report = dl_depth.profile(quantization.convert(model), ["1x3x4x4"])
    assert (report.macs.total, report.params.total, report.depth.nominal) == (16 * 27 + 32, 112 + 34, 2)


def test_tied_frozen_and_unused_parameters():
    model = Net(lambda m, x: m.head(m.table(x)), table=nn.Embedding(10, 4), head=nn.Linear(4, 10), idle=nn.Linear(4, 1))
    model.head.weight = model.table.weight
    model.head.bias.requires_grad_(False)
    model.register_buffer("steps", torch.zeros(100))
    report = dl_depth.profile(model, ["1x3:int64"])
    assert (report.params.total, report.params.trainable, report.params.unused) == (55, 45, 5)
    assert report.params.unused_names == ["idle.weight", "idle.bias"]
    assert (report.memory.weight_bytes, report.memory.buffer_bytes) == (220, 400)


def test_parameters_that_overlap_count_once():
    whole = torch.randn(6, 4)
    model = Net(lambda m, x: x @ m.a @ m.b, a=nn.Parameter(whole[:4]), b=nn.Parameter(whole[2:]))
    assert dl_depth.profile(model, ["1x4"]).params.total == 24


def test_modules_in_a_plain_list_are_found():
    report = dl_depth.profile(Net(lambda m, x: m.layers[0](x), layers=[nn.Linear(4, 2)]), ["1x4"])
    assert (report.params.total, report.params.unregistered, report.macs.total) == (10, 10, 8)


def test_an_unknown_operator_makes_a_named_lower_bound_until_it_has_a_rule():
    macs = dl_depth.profile(with_unknown_operator(), ["2x4"]).macs
    assert (macs.total, macs.complete, macs.uncounted) == (32, False, ["dldepth_tests::mystery"])
    dl_depth.register_rule("dldepth_tests::mystery")(lambda x, w: x.shape[0] * w.numel())
    report = dl_depth.profile(with_unknown_operator(), ["2x4"])
    assert (report.macs.total, report.macs.complete, report.depth.nominal) == (64, True, 2)


def test_work_done_in_numpy_is_not_taken_for_free():
    model = Net(lambda m, x: m.a(torch.from_numpy(x.numpy() @ np.eye(4, dtype="float32"))), a=nn.Linear(4, 4))
    assert not dl_depth.profile(model, ["1x4"]).macs.complete


def test_a_cost_that_depends_on_the_data_is_flagged_and_repeatable():
    def build():
        return Net(lambda m, x: m.a(x[x[:, 0] > 0]), a=nn.Linear(4, 4))

    first, second = (dl_depth.profile(build(), ["64x4"]) for _ in range(2))
    assert first.macs.data_dependent
    assert first.macs.total == second.macs.total < 64 * 16


def test_no_product_in_torch_is_taken_for_free():
    """Composite operators are split, so only the others need a rule, or else count as unknown."""
    product = re.compile(
        r"conv(?!ert)|mm(_|$)|matmul|linear(?<!upsample_linear)(?<!bilinear)(?<!trilinear)|attention|lstm|gru|rnn|dot|mv$"
    )
    harmless = re.compile(r"upsample|unpack|flatten_weight")
    operators = map(operator_of, all_operators())
    free = {operator.name for operator in operators if operator.entry.kind and not operator.entry.works}
    assert {name for name in free if product.search(name.rpartition(":")[2]) and not harmless.search(name)} == set()


def test_peak_activation_memory_follows_lifetimes():
    chain = nn.Sequential(nn.Linear(10, 100), nn.ReLU(inplace=True), nn.Linear(100, 50), nn.Linear(50, 1))
    assert dl_depth.profile(chain, ["1x10"]).memory.peak_activation_bytes == 4 * (
        10 + 100 + 50
    )  # the input lives throughout
    skip = Net(lambda m, x: m.b(m.a(x)) + x, a=nn.Linear(10, 100), b=nn.Linear(100, 10))
    assert dl_depth.profile(skip, ["1x10"]).memory.peak_activation_bytes == 4 * (10 + 100 + 10)


def test_peak_activation_memory_matches_the_tensors_alive_in_a_real_run():
    import weakref

    model = nn.Sequential(conv(3, 16), nn.ReLU(), nn.MaxPool2d(2), conv(16, 128), nn.Tanh(), conv(128, 4))
    alive, sizes = weakref.WeakValueDictionary(), []

    def measure(module, inputs, output):
        alive.update({id(tensor): tensor for tensor in (*inputs, output)})
        sizes.append(sum(tensor.nbytes for tensor in alive.values()))

    expected = dl_depth.profile(model, ["2x3x16x16"]).memory.peak_activation_bytes
    for layer in model:
        layer.register_forward_hook(measure)
    with torch.no_grad():
        model(torch.randn(2, 3, 16, 16))
    assert expected == max(sizes)


def test_work_done_on_python_lists_is_not_taken_for_free():
    assert not dl_depth.profile(Net(lambda m, x: torch.tensor(x.tolist())), ["1x4"]).macs.complete


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_gpu_that_the_model_names_is_not_needed(device):
    model = Net(lambda m, x: m.a(x.cuda() + torch.ones(4, device="cuda:0").to("cuda")), a=nn.Linear(4, 2))
    assert dl_depth.profile(model, ["1x4"], device=device).macs.total == 8


@pytest.mark.parametrize("look_up", [lambda m, at: m.table(at), lambda m, at: m.table.weight[at]])
def test_a_sequence_longer_than_its_position_table_fails(look_up):
    model = Net(lambda m, x: x + look_up(m, torch.arange(x.shape[1])), table=nn.Embedding(8, 4, device="meta"))
    assert dl_depth.profile(model, ["1x8x4"]).params.total == 32
    with pytest.raises(dl_depth.DlDepthError, match="index 8 is out of range for a table of 8 rows"):
        dl_depth.profile(model.to_empty(device="cpu"), ["1x9x4"])
