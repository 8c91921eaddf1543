"""bottleneck --latency: which rows there are, and what they hold. How good the times are is a benchmark's question."""

import csv
import io

import pytest
import torch
from nets import Net
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.flop_counter import FlopCounterMode

import dl_depth
from dl_depth.features.bottleneck import layer_times
from dl_depth.features.bottleneck import timed_rewrites as bottlenecks
from dl_depth.features.bottleneck.rewrites import rewrites_for
from dl_depth.features.hardware import latency

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def fewest_runs(monkeypatch):
    monkeypatch.setattr(latency, "SECONDS", 0)
    monkeypatch.setattr(layer_times, "_ROUND_MS", 0)


def residual():
    block = Net(lambda m, x: m.act(x + m.act(m.linear(x))), linear=nn.Linear(8, 8), act=nn.Tanh())
    return nn.Sequential(block, Net(lambda m, x: x.sort().values), nn.Linear(8, 2))


@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=needs_gpu)])
def test_rows_are_leaf_modules_and_functions_and_add_up_with_the_overhead(device):
    found = dl_depth.bottleneck(residual(), ["4x8"], device=device, latency=True)
    assert {row.name: row.macs for row in found.by_time} == {"0.linear": 256, "0.act": 0, "0:add": 0, "1": 0, "2": 64}
    times = [row.ms for row in found.by_time]
    assert times == sorted(times, reverse=True)
    assert sum(times) + found.overhead_ms == pytest.approx(found.latency.median_ms, abs=1e-4)
    (block,) = found.blocks_by_time
    assert (block.module, block.macs) == ("0", 256)
    assert block.ms == pytest.approx(sum(row.ms for row in found.by_time if row.name.startswith("0")), abs=1e-4)
    assert found.latency.device.startswith(device or "cpu")


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script], ids=["eager", "scripted"])
def test_a_fused_layer_has_the_macs_of_its_parts(prepare):
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval()
    found = dl_depth.bottleneck(prepare(model), ["1x4x8"], latency=True)
    macs = 4 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * 4 * 4 * 8
    assert [(row.type, row.macs) for row in found.by_time if row.macs] == [("_transformer_encoder_layer_fwd", macs)]


def test_a_model_that_is_one_layer_has_its_operators_as_rows():
    found = dl_depth.bottleneck(nn.Linear(8, 2), ["4x8"], latency=True)
    assert [(row.name, row.macs) for row in found.by_time] == [("linear", 64)]


def compared(model, *args, **options):
    return dl_depth.compare([model], *args, **options).models[0]


@pytest.mark.parametrize("command", [dl_depth.profile, dl_depth.bottleneck, compared])
def test_threads_hold_for_the_timed_passes_only(command):
    seen, before = [], torch.get_num_threads()
    model = Net(lambda m, x: (seen.append(torch.get_num_threads()), x.exp())[1])
    found = command(model, ["4"], latency=True, threads=before + 1)
    assert found.latency.threads == seen[-1] == before + 1
    assert torch.get_num_threads() == before
    assert not torch_module._global_forward_hooks


REWRITTEN = {
    "strided": (lambda: nn.Conv2d(16, 8, 3, 2, 1), "2x16x9x9"),
    "same padding": (lambda: nn.Conv2d(16, 16, 5, padding=2, bias=False), "1x16x8x8"),
    "no padding": (lambda: nn.Conv2d(4, 4, 7), "1x4x32x32"),
    "dilated": (lambda: nn.Conv1d(16, 8, 3, dilation=2), "1x16x20"),
    "flattened": (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Linear(4 * 25, 6)), "2x3x5x5"),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_the_rewrite_that_is_timed_is_the_one_that_was_priced(name):
    build, shape = REWRITTEN[name]
    layers = dl_depth.profile(nn.Sequential(build()), [shape]).layers
    layer = layers[-1]

    def counted(steps):
        data = torch.ones(layer.input_shape)
        with FlopCounterMode(display=False) as counter:
            for step in steps:
                data = step(data)
        assert list(data.shape) == layer.output_shape
        return counter.get_total_flops() // 2

    rewrites = list(rewrites_for([[layer]], {each.name: each for each in layers}, {}))
    assert rewrites
    for rewrite in rewrites:
        before, after = map(counted, bottlenecks.before_and_after(rewrite, layer, torch.ones))
        assert (before, before - after) == (layer.macs, rewrite.macs_saved)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_command_times_the_rewrites_that_it_shows(cli, device):
    arguments = ("bottleneck", "lenet", "--latency", "--device", device, "--top", "2")
    found = cli(*arguments, "--json").json
    assert [(each["module"], each["kind"]) for each in found["timed_rewrites"]] == [
        (each["module"], each["kind"]) for each in found["rewrites"][:4]
    ]
    printed = cli(*arguments)
    assert printed.err == ""
    assert all(word in printed.text for word in ("By time", "(overhead)", "Rewrites timed alone"))
    assert all(row["ms"] for row in csv.DictReader(io.StringIO(cli(*arguments, "--format", "csv").out)))


def test_bad_options_are_refused(cli, refused):
    assert "Add --latency" in refused("profile", "lenet", "--threads", "2")
    assert "from 1 to" in refused("bottleneck", "lenet", "--latency", "--threads", "0")
    assert "Give a model" in refused("bottleneck", "--in-channels", "8", "--out-channels", "8", "--latency")
    cli("profile", "lenet", "-o", "saved.json")
    assert "cannot be timed" in refused("bottleneck", "saved.json", "--latency")
