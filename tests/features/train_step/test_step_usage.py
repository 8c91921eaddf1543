"""The options, the output, the refusals, and what a step leaves behind."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import real_steps
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dl_depth
from dl_depth.features.train_step.view import memory_chart
from dl_depth.support.search import largest_within

NETS = """
    import torch
    from torch import nn

    def mlp(width=64): return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 4))
    def normed(length=64): return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(length))
    def frozen(): return mlp().requires_grad_(False)
    def overwritten(): return nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.ReLU(inplace=True))
    def sparse(): return nn.Embedding(100, 8, sparse=True)

    class Chooses(nn.Linear):
        def __init__(self): super().__init__(8, 4)
        def forward(self, x): return super().forward(x).argmax(1)

    class Detector(nn.Linear):
        def __init__(self): super().__init__(8, 4)
        def forward(self, images, targets=None):
            boxes = super().forward(torch.stack(list(images)))
            if not self.training:
                return boxes
            assert targets is not None, "targets should not be none"
            return {"boxes": (boxes - torch.stack([each["box"] for each in targets])[:, None, None]).abs().mean()}

    def with_targets(): return [torch.rand(3, 8, 8)], [{"box": torch.rand(4)}]
"""


@pytest.fixture(autouse=True)
def nets(write, empty_folder):
    write("nets.py", NETS)


def peak(batch, model="nets.py:mlp", **options):
    return dl_depth.profile(model, [(batch, 8)], train_step=True, **options).train_step.memory.peak_bytes


@given(
    st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 999)), min_size=1), st.integers(0, 10**7), st.booleans()
)
def test_the_search_finds_the_edge_of_any_rising_cost(lines, budget, is_quadratic):
    def cost(size):
        return max(start + slope * size ** (1 + is_quadratic) for start, slope in lines)

    size, costs = largest_within(budget, cost, {3: cost(3)}, most=10**8)
    assert size == 0 or costs[size] <= budget
    assert size == 10**8 or costs[size + 1] > budget
    assert len(costs) < 100


def test_fit_is_confirmed_at_that_batch_and_the_next(cli):
    step = cli("profile", "nets.py:mlp", "-i", "2x8", "--fit", "1MB", "--json").json["train_step"]
    largest = step["largest_batch"]
    assert step["fit"]["peak_bytes"] == peak(largest) <= 10**6 < peak(largest + 1) == step["fit"]["next_peak_bytes"]


@pytest.mark.parametrize(
    ("budget", "says"),
    [("1kB", "the weights alone take"), ("5kB", "optimizer state alone take"), ("14kB", "a batch of 1 needs")],
)
def test_fit_says_what_alone_is_too_large(cli, budget, says):
    outcome = cli("profile", "nets.py:mlp", "-i", "4x8", "--fit", budget)
    assert says in outcome.text


def test_fit_stops_at_the_least_batch_that_batch_norm_takes():
    budget = peak(2, "nets.py:normed") - 1
    step = dl_depth.profile("nets.py:normed", ["4x8"], fit=budget).train_step
    assert (step.largest_batch, step.fit.next_batch) == (0, 2)


def test_without_an_input_batch_norm_gets_two_samples(cli):
    found = cli("profile", "nets.py:normed", "--fit", "1MB", "--json").json
    assert (found["guessed_inputs"], found["train_step"]["batch"]) == (["2x8"], 2)
    assert found["train_step"]["macs"]["forward"] == 2 * 8 * 64


def test_a_default_input_gets_two_samples_only_to_train_and_for_no_limit(cli, refused, write):
    write("small.yaml", "input: 1x3x1x1\nstages: [{block: conv, channels: 4, kernel: 1}]\nhead: []\n")
    assert cli("profile", "small.yaml", "--json").json["macs"]["total"] == 3 * 4
    assert "on 2x3x1x1" in cli("profile", "small.yaml", "--train-step").text
    assert "-i 2x3x1x1" in refused("profile", "small.yaml", "--fail-on", "train_memory:1GB")


def test_a_detector_steps_with_its_targets_at_any_batch():
    step = dl_depth.profile("nets.py:Detector", inputs_from="nets.py:with_targets", fit="100kB").train_step
    assert (step.loss, step.batch, step.macs.total) == ("own", 1, 2 * 24 * 8 * 4)
    assert 10 < step.largest_batch < 100_000 // (2 * 4 * 3 * 8 * 8)


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("nets.py:frozen -i 2x8 --train-step", "no trainable parameters. Unfreeze"),
        ("nets.py:Chooses -i 2x8 --train-step", "no gradient reaches its parameters"),
        ("nets.py:Detector -i 1x3x8x8 --train-step", "--inputs-from"),
        ("nets.py:normed -i 1x8 --train-step", "a batch of 2 or more"),
        ("nets.py:overwritten -i 2x8 --train-step", "out of place"),
        ("nets.py:sparse -i 2x8:int64 --train-step", "--optimizer sgd"),
        ("lenet --optimizer lion", "adamw-8bit, sgd or plain-sgd"),
        ("lenet --amp int8", "bfloat16 or float16"),
        ("lenet --dtype int8", "--dtype is float32"),
        ("lenet --shards 0", "a number of GPUs"),
        ("lenet --shards 2 --device cpu", "Keep one"),
        ("lenet --fit lots", "as in 24GB"),
        ("lenet --fit 24XB", "like 24GB"),
        ("lenet --fit 4090", "Did you mean rtx4090"),
        ("lenet --fit h10", "Did you mean h100"),
        ("lenet --fit h100 --hardware a100", "different cards"),
        ("lenet --fit h100 -i Bx1xSxS", "one symbol"),
        ("lenet --fit h100 -i 1xCx28x28 --device cpu", "needs a size"),
        ("nets.py:mlp --fit h100 -i 2xW", "none runs"),
        ("lenet --accumulate 0", "a number of batches"),
        ("lenet --lora 0", "the rank"),
        ("nets.py:sparse -i 2x8:int64 --lora 4", "has none"),
        ("nets.py:normed -i 2x8x8 --chunked-loss --arg length=8", "has none"),
        ("lenet --chunked-loss --device cpu", "Keep one"),
        ("lenet --optimizer adamw-8bit --device cpu", "Keep one"),
        ("lenet --checkpoint Conv2", "Did you mean Conv2d"),
    ],
)
def test_a_refusal_names_the_cause_and_the_remedy(refused, command, says):
    assert says in refused("profile", *command.split())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"checkpoint": "0"},
        {"amp": "float16", "fit": "1MB"},
        {"device": "cpu"},
        {"fit": "4kB"},
        {"lora": 2},
        {"amp": "bfloat16", "shards": 2},
    ],
)
def test_a_module_comes_back_as_it_was(options, skipping):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4)).eval()
    model[3].bias.grad = gradient = torch.ones(4)
    before, random = {name: tensor.clone() for name, tensor in model.state_dict().items()}, torch.get_rng_state()
    with torch.no_grad():
        assert dl_depth.profile(model, ["4x8"], train_step=True, **options).train_step.macs.backward > 0
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert [parameter.grad for parameter in model.parameters()] == [None] * 5 + [gradient]
    assert torch.equal(gradient, torch.ones(4))
    assert not any(module.training or "forward" in vars(module) for module in model.modules())
    assert torch.equal(random, torch.get_rng_state())
    assert "Mul" in torch.dropout(torch.ones(2, requires_grad=True), 0.5, True).grad_fn.name()  # the CPU's own kernel


def test_a_module_on_the_meta_device_and_a_lazy_one_step_like_any_other():
    def memory(model):
        return dl_depth.profile(model, ["4x8"], train_step=True).train_step.memory.peak_bytes

    assert memory(nn.Linear(8, 16, device="meta")) == memory(nn.LazyLinear(16)) == memory(nn.Linear(8, 16))


def test_a_real_step_is_shown_beside_the_prediction(cli):
    model, x = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)), torch.randn(512, 8)
    command = ("profile", "nets.py:mlp", "-i", "512x8", "--train-step", "--device", "cpu")
    measured = cli(*command, "--json").json["train_step"]["measured"]["peak_bytes"]
    assert measured == pytest.approx(real_steps.real_peaks(model, [x])[0], rel=0.001)
    assert "Measured peak" in cli(*command).out


def test_hugging_face_models_get_labels_and_a_cost_per_token(cli, write):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 100} | sizes
    write("llama/config.json", json.dumps(config))
    command = ("profile", "hf:llama", "-i", "2x16", "--train-step", "--json")
    step, per_token = cli(*command).json["train_step"], 2 * (4 * 32 * 32 + 3 * 32 * 64 + 2 * 16 * 32) + 32 * 100
    assert (step["loss"], step["tokens"], step["macs"]["per_token"]) == ("own", 32, 3 * per_token)
    recomputing = cli(*command, "--checkpoint", "LlamaDecoderLayer").json["train_step"]
    assert recomputing["macs"]["recomputed"] == 32 * 2 * (4 * 32 * 32 + 2 * 32 * 64 + 2 * 16 * 32)
    assert recomputing["memory"]["saved_bytes"] < step["memory"]["saved_bytes"] / 2


@pytest.mark.parametrize("options", [[], ["--checkpoint", "stage2.1"]])
def test_the_stages_add_up_to_what_is_saved(cli, options):
    command = ("profile", "resnet20", "-i", "2x3x32x32", "--train-step", *options)
    saved = cli(*command, "--json").json["train_step"]["memory"]["saved_bytes"]
    rows = csv.DictReader(cli(*command, "--depth", "2", "--format", "csv").out.splitlines())
    assert sum(int(row["saved_bytes"]) for row in rows) == saved


def test_bottleneck_ranks_by_saved_bytes(cli):
    found = cli("bottleneck", "nets.py:mlp", "-i", "32x8", "--train-step", "--json").json
    assert [(cost["module"], cost["saved_bytes"]) for cost in found["by_saved"]] == [("1", 4 * 32 * 64)]
    saved = [block.saved_bytes for block in dl_depth.bottleneck("resnet20", train_step=True).blocks]
    assert saved == sorted(saved, reverse=True)
    assert saved[0] > saved[-1]


def test_the_page_plots_memory_over_the_step(cli):
    page = cli("profile", "lenet", "--train-step", "--format", "html").out
    assert "Memory over a training step" in page
    assert page.count("<polygon") >= 6
    assert "at inference" in page


def test_the_metrics_turn_the_step_on_wherever_limits_are(cli, refused, write):
    macs = 2 * 2 * 8 * 64 + 3 * 2 * 64 * 4
    assert cli("profile", "nets.py:mlp", "-i", "2x8", "--fail-on", f"train_macs:{macs}").code == 0
    assert cli("profile", "nets.py:mlp", "-i", "2x8", "--fail-on", f"train_macs:{macs - 1}").code == 1
    assert "Training memory" in cli("compare", "resnet20", "resnet56", "--fail-on", "train_memory:+5%").out
    assert "Training" not in cli("compare", "lenet", "lenet").out
    for optimizer, code in (("adamw", 1), ("sgd", 0)):
        limits = {"train_memory": {"max": peak(2, optimizer="sgd")}}
        entry = {"model": "nets.py:mlp", "input": "2x8", "train_step": {"optimizer": optimizer}, "limits": limits}
        write("dldepth.yaml", json.dumps({"models": [entry]}))
        assert cli("check").code == code
    cli("profile", "lenet", "-o", "plain.json")
    cli("profile", "lenet", "--optimizer", "sgd", "-o", "step.json")
    saved = json.loads(Path("step.json").read_text())
    del saved["dldepth_checksum"]
    assert saved == cli("profile", "step.json", "--train-step", "--json").json
    assert "holds no such training step" in refused("profile", "plain.json", "--fail-on", "train_memory:1GB")
    assert "holds no such training step" in refused("profile", "step.json", "--amp", "bfloat16")


@pytest.mark.parametrize("command", ["profile", "bottleneck", "shapecheck", "gradients", "compare lenet"])
def test_every_command_casts_the_model(cli, command):
    assert '"dtype": "float64"' in cli(*command.split(), "lenet", "--dtype", "float64", "--json").out


def test_a_step_of_a_built_in_needs_no_compiler():
    script = "import sys, dl_depth; dl_depth.profile('resnet50', ['64x3x224x224'], train_step=True)\n"
    subprocess.run([sys.executable, "-c", script + "sys.exit('torch._dynamo' in sys.modules)"], check=True)


def test_the_chart_of_memory_follows_the_step():
    step = dl_depth.profile("lenet", ["64x1x28x28"], train_step=True).train_step
    top = memory_chart(step).series[0].points  # the stack's upper edge, in MB
    assert [1e6 * height for _, height in top] == pytest.approx([moment.total for moment in step.memory.timeline])
