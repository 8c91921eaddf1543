"""FLOPs, trainable parameters and element-wise operations."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nets import Net, conv
from torch import nn

import dl_depth
from dl_depth.output.rendering import render


def by_kind(model, shape):
    found = dl_depth.profile(model, [shape]).elementwise
    assert found.total == sum(found.by_kind.values())
    return found.by_kind


def test_each_operator_counts_the_more_of_what_it_reads_and_writes():
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(12, mode="bilinear")
    model = Net(lambda m, x: (-m.body(x) + 1).mean((2, 3)).softmax(1), body=nn.Sequential(*layers))
    assert by_kind(model, "2x3x8x8") == {
        **dict.fromkeys(("norm", "activation", "pool"), 2 * 4 * 8 * 8),
        **dict.fromkeys(("interpolation", "reduction"), 2 * 4 * 12 * 12),
        "arithmetic": 2 * (2 * 4 * 12 * 12),
        "softmax": 2 * 4,
    }


def test_moving_and_choosing_elements_is_no_operation():
    def forward(m, x):
        moved = F.interpolate(F.pad(x, (1, 1)).roll(1, 2).flip(3).repeat(1, 2, 1, 1), scale_factor=2).mT.contiguous()
        return torch.cat([moved.masked_fill(moved > 0, 0), torch.zeros_like(moved)])[torch.arange(2) * 1]

    assert by_kind(Net(forward), "1x2x4x4") == {}


def sampled(mode):
    return lambda x: F.grid_sample(x, torch.zeros(1, 5, 6, 2), mode, align_corners=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: F.max_pool2d(x.relu(), 2), {"activation": 32, "pool": 32}),
        (lambda x: F.avg_pool2d(x.clamp(min=1e-6) ** 3, 4) ** 0.3, {"activation": 32, "pool": 32, "arithmetic": 34}),
        (lambda x: (x.sigmoid() * 2 - 0.5) * 8, {"activation": 32, "arithmetic": 3 * 32}),
        (lambda x: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(), {"reduction": 32, "arithmetic": 2 * 32 + 2 * 8}),
        (lambda x: F.rms_norm(x, [4]), {"norm": 32}),
        (lambda x: F.local_response_norm(x, 3), {"pool": (2 + 2) * 16, "arithmetic": 5 * 32}),
        (sampled("bilinear"), {"interpolation": 2 * 5 * 6}),
        (sampled("nearest"), {}),
    ],
)
def test_operators_count_alike_in_a_module_of_their_own_and_inline(function, expected):
    inline = Net(lambda m, x: function(m.conv(x)), conv=conv(2, 2))
    apart = nn.Sequential(conv(2, 2), Net(lambda m, x: function(x)))
    assert by_kind(inline, "1x2x4x4") == by_kind(apart, "1x2x4x4") == expected


def test_fused_attention_has_the_softmax_of_the_spelled_one():
    fused = Net(lambda m, x: F.scaled_dot_product_attention(x[:, :, :3], x, x[..., :2]))
    spelled = Net(lambda m, x: (x[:, :, :3] @ x.mT).softmax(-1) @ x[..., :2])
    assert by_kind(fused, "2x4x5x8") == by_kind(spelled, "2x4x5x8") == {"softmax": 2 * 4 * 3 * 5}


def lstm_cell(m, x):
    i, f, g, o = m.gates(x).chunk(4, -1)
    return o.sigmoid() * (f.sigmoid() * x + i.sigmoid() * g.tanh()).tanh()


def gru_cell(m, x):
    r, z, n, hidden = m.gates(x).chunk(4, -1)
    n = (n + r.sigmoid() * hidden).tanh()
    return n + z.sigmoid() * (x - n)


@pytest.mark.parametrize(("layer", "cell"), [(nn.LSTM, lstm_cell), (nn.GRU, gru_cell)])
def test_a_recurrent_layer_has_the_gates_of_its_cell_at_each_step(layer, cell):
    once = by_kind(Net(cell, gates=nn.Linear(6, 24)), "3x6")
    stack = layer(6, 6, num_layers=2, bidirectional=True)
    assert by_kind(stack, "5x3x6") == {kind: 5 * 2 * 2 * count for kind, count in once.items()}


def test_trainable_parameters_by_layer_and_in_total():
    model = nn.Sequential(conv().requires_grad_(False), conv(), nn.Conv2d(8, 2, 1))
    model[2].bias.requires_grad_(False)
    report = dl_depth.profile(model, ["1x8x4x4"])
    rows = csv.DictReader(io.StringIO(render(report, "csv")))
    assert [(row["trainable_params"], row["flops"]) for row in rows] == [
        ("0", "18432"),
        ("576", "18432"),
        ("16", "512"),
    ]
    assert re.search(r"Total +1,170 +592 ", render(report, "table"))


def test_flops_are_a_column_and_a_limit(cli):
    flops = 2 * (117_600 + 240_000 + 48_000 + 10_080 + 840)
    table = cli("compare", "lenet", "alexnet", "--columns", "flops,trainable_params,elementwise")
    assert "GFLOPs" in table.out and re.search(r"alexnet 1x3x224x224 1\.428\d* 61\.1", table.text)
    limits = (f"flops:{flops}", f"flops:{flops - 1}", "flops:1MFLOPs", "flops:1MMACs")
    assert [cli("profile", "lenet", "--fail-on", limit).code for limit in limits] == [0, 1, 0, 2]


def test_a_baseline_without_flops_can_limit_their_growth(cli, write):
    write("dldepth.yaml", "models: [{model: lenet, baseline: b.json, limits: {flops: {max_increase: 0}}}]")
    cli("check", "--update")
    stored = json.loads(Path("b.json").read_text())
    del stored["totals"]["flops"]
    write("b.json", json.dumps(stored))
    assert cli("check").code == 0
