"""What a step is of: its loss, labels, batch and draws; and the user's recipe, against real steps."""

import itertools
import json
import random

import numpy as np
import pytest
import real_steps
import torch
import torch.nn.functional as F
from nets import Net
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import dl_depth
from dl_depth.features.train_step.chance import PinnedDraws

LLAMA = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 512, "hidden_size": 64,
    "intermediate_size": 224, "num_hidden_layers": 3, "num_attention_heads": 4, "dtype": "bfloat16",
}  # fmt: skip


def step_of(model, *inputs, **options):
    return dl_depth.profile(model, list(inputs), train_step=True, **options).train_step


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize(
    ("outputs", "loss", "layers"),
    [
        (lambda net, x: (net.head(x), net.gate(x).square().mean()), "own + cross-entropy", 2),
        (lambda net, x: {"loss": net.gate(x).sum(), "maps": net.head(x)[None]}, "own + mean-square", 2),
        (lambda net, x: (net.head(x), net.scale.exp()), "cross-entropy", 1),
        (lambda net, x: ((scores := net.head(x)).t(), scores.sum()), "own", 1),
        (lambda net, x: (net.head(x), net.gate(x)[None]), "cross-entropy + mean-square", 2),
    ],
)
def test_each_output_that_no_scalar_depends_on_adds_a_term(outputs, loss, layers):
    model = Net(outputs, head=nn.Linear(8, 4), gate=nn.Linear(8, 4), scale=nn.Parameter(torch.ones(())))
    step = step_of(model, "2x8")
    assert (step.loss, step.macs.backward) == (loss, layers * 2 * 8 * 4)


class LastToken(nn.Module):
    def __init__(self, last=slice(-1, None)):
        super().__init__()
        self.table, self.head, self.last = nn.Embedding(300, 16), nn.Linear(16, 300), last

    def forward(self, ids, targets=None):
        if targets is None:
            return self.head(self.table(ids)[:, self.last]), None
        scores = self.head(self.table(ids))
        return scores, F.cross_entropy(scores.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize("last", [slice(-1, None), -1])
def test_a_model_that_takes_targets_gets_them(last):
    step = step_of(LastToken(last), "2x32:int64")
    assert (step.loss, step.macs.forward) == ("own", 2 * 32 * 16 * 300)


def test_prompt_tuning_keeps_its_own_loss(write):
    write("base/config.json", json.dumps(LLAMA))
    adapter = {"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM", "num_virtual_tokens": 5}
    write("prompt/adapter_config.json", json.dumps(adapter | {"base_model_name_or_path": "base"}))
    assert step_of("hf:prompt", "2x16").loss == "own"


def looped(net, x):
    state = None
    for row in x:
        state = net.cell(row, state)
    return state


@pytest.mark.parametrize("shape", [(12, 5, 8), (6, 6, 8)])
@pytest.mark.parametrize(
    ("model", "axis"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), 1),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 0),
        (lambda: nn.LSTM(8, 4), 1),
        (lambda: nn.GRU(8, 4, batch_first=True), 0),
        (lambda: Net(looped, cell=nn.GRUCell(8, 4)), 1),
        (lambda: Net(lambda net, x: torch.stack([net.layer(sample) for sample in x]), layer=nn.Linear(8, 4)), 0),
        (lambda: Net(lambda net, x: net.layer(x.permute(1, 2, 0)), layer=nn.Conv1d(8, 4, 3)), 1),
        (lambda: Net(lambda net, x: net.layer(x).mean(0), layer=nn.Linear(8, 4)), 1),
        (lambda: nn.Sequential(nn.Linear(8, 4), nn.Flatten(0, 1), nn.BatchNorm1d(4)), 0),
    ],
)
def test_the_batch_is_the_axis_along_which_samples_do_not_mix(model, axis, shape):
    step = step_of(model(), shape)
    assert (step.batch_axis, step.batch) == (axis, shape[axis])


def test_the_largest_batch_of_time_first_inputs():
    model = nn.TransformerEncoderLayer(8, 2, 16)
    assert step_of(model, "64x2x8", fit=step_of(model, "64x37x8").memory.peak_bytes).largest_batch == 37


@pytest.mark.parametrize(
    "drops",
    [
        lambda draw=random.random: draw() < 0.4,
        lambda: random.uniform(0, 1) > 0.6,
        lambda: np.random.rand() < 0.4,
        lambda: torch.rand([]) < 0.4,
        lambda: torch.empty(3).uniform_(1, 2)[1] > 1.6,
        lambda: not torch.bernoulli(torch.tensor(0.6)).item(),
    ],
)
def test_layer_drop_gets_the_step_that_drops_nothing(drops, skipping):
    def body(net, x):
        for block in net.blocks:
            x = x if net.training and drops() else x + F.dropout(block(x), 0.1, net.training)
        return x

    blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(24))
    assert step_of(Net(body, blocks=blocks), "4x8").macs.forward == 24 * 4 * 8 * 8


@pytest.mark.parametrize("high", [True, False])
def test_pinned_draws_lie_at_the_ends(high):
    with dl_depth.engine.capture.isolation.global_state_restored(), PinnedDraws(high=high).applied():
        draws = [draw() for draw in (random.random, np.random.rand) for _ in range(312)]
    assert draws == pytest.approx([float(high)] * 624, abs=0.001)


@pytest.mark.parametrize("rows", [1, 512])
@pytest.mark.parametrize(("optimizer", "batches"), [("fused-adamw", 1), ("sgd", 3), ("fused-adamw", 2)])
def test_accumulation_and_fused_adamw_are_real_steps(rows, optimizer, batches):
    model, x = mlp(64, 256, 256, 10), torch.randn(rows, 64)
    step = step_of(model, x, optimizer=optimizer, accumulate=batches, device="cpu")
    real = real_steps.real_peaks(model, [x], optimizer, batches=batches)
    assert step.memory.peak_bytes == pytest.approx(real[1], rel=0.02)
    assert step.measured.peak_bytes == pytest.approx(real[0], rel=0.02)
    assert step.macs.forward == batches * rows * (64 * 256 + 256 * 256 + 256 * 10)


def test_the_state_of_8_bit_adamw():
    """The weight has 32 blocks of 256, each with a scale. The bias is small, and stays in float32."""
    step = step_of(nn.Linear(64, 128), "2x64", optimizer="AdamW8bit")
    assert step.memory.optimizer_bytes == 2 * (64 * 128 + 32 * 4 + 128 * 4)


class Chunked(nn.Module):
    """Takes each chunk through the head and back, and then goes on with the gradient that they leave."""

    def __init__(self, whole):
        super().__init__()
        self.body, self.head = whole[:-1], whole[-1]

    def forward(self, x):
        hidden = self.body(x)
        cut = hidden.detach().requires_grad_()
        for chunk in cut.chunk(8):
            F.cross_entropy(self.head(chunk), torch.zeros(len(chunk), dtype=torch.int64)).backward()
        return (hidden * cut.grad).sum()


@pytest.mark.parametrize("trains_head", [True, False])
def test_a_chunked_loss_is_a_real_one(trains_head):
    model, x = mlp(32, 32, 4000), torch.randn(1024, 32)
    model[-1].requires_grad_(trains_head)
    chunked, whole = (step_of(model, x, chunked_loss=each) for each in (True, False))
    assert chunked.memory.peak_bytes == pytest.approx(real_steps.real_peaks(Chunked(model), [x])[1], rel=0.05)
    assert chunked.macs == whole.macs


@pytest.mark.parametrize("options", [{}, {"checkpoint": "layers.*"}, {"amp": "bfloat16"}])
def test_lora_is_what_peft_makes(write, options):
    write("base/config.json", json.dumps(LLAMA))
    adapter = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"}
    write("peft/adapter_config.json", json.dumps(adapter | {"base_model_name_or_path": "base"}))
    ours = dl_depth.profile("hf:base", ["2x64"], lora=4, train_step=True, **options)
    theirs = dl_depth.profile("hf:peft", ["2x64"], train_step=True, **options)
    assert ours.params.trainable == theirs.params.trainable == 3 * 4 * (4 * (64 + 64) + 3 * (64 + 224))
    assert ours.train_step.macs == theirs.train_step.macs
    assert ours.train_step.memory.peak_bytes == pytest.approx(theirs.train_step.memory.peak_bytes, rel=0.001)


def test_lora_reaches_the_projections_of_torchs_attention():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 3))
    report = dl_depth.profile(model, ["2x5x8"], lora=2, train_step=True)
    assert report.params.trainable == 2 * ((8 + 24) + (8 + 8) + 2 * (8 + 16))
    assert report.train_step.without_gradient == []


def test_the_recipe_in_a_config(cli, write):
    write("net.py", "from torch import nn\ndef net(): return nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 500))")
    recipe = {"lora": 2, "accumulate": 4, "chunked_loss": True, "optimizer": "Fused AdamW"}
    peak = step_of("net.py:net", "64x8", **recipe).memory.peak_bytes
    for limit, code in ((peak, 0), (peak - 1, 1)):
        entry = {"model": "net.py:net", "input": "64x8", "train_step": recipe}
        write("dldepth.yaml", json.dumps({"models": [entry | {"limits": {"train_memory": {"max": limit}}}]}))
        assert cli("check").code == code


def test_autocast_keeps_no_dense_copy_of_packed_weights(write):
    """The packed weights are 3 * (4 * 64 * 64 + 3 * 64 * 224); a dense copy would take two bytes for each."""
    write("base/config.json", json.dumps(LLAMA | {"quantization_config": {"load_in_4bit": True}}))
    same, cast = (step_of("hf:base", "1x2", lora=1, amp=amp).memory for amp in ("bfloat16", "float16"))
    head = 2 * 512 * 64
    assert cast.saved_bytes - same.saved_bytes == pytest.approx(head, rel=0.2)


def attend(net, x):
    return F.scaled_dot_product_attention(*net.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)).square().mean()


@pytest.mark.parametrize(
    ("head", "dtype", "card", "is_fused"),
    [
        (6, torch.float32, "h100", False), (6, torch.float32, "t4", True), (6, torch.bfloat16, "h100", True),
        (8, torch.bfloat16, "v100", False), (6, torch.float16, "t4", False), (8, torch.float64, None, False),
    ],
)  # fmt: skip
def test_attention_is_fused_where_the_card_would_fuse_it(head, dtype, card, is_fused):
    model, x = Net(attend, qkv=nn.Linear(8, 6 * head)).to(dtype), torch.randn(2, 256, 8, dtype=dtype)
    report = dl_depth.profile(model, [x], train_step=True, hardware=card)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if is_fused else SDPBackend.MATH):
        real = real_steps.real_peaks(model, [x])[1]
    assert report.train_step.memory.peak_bytes == pytest.approx(real, rel=0.06)
    assert bool(report.train_step.unfused_attention) != is_fused
    if card:
        assert report.roofline.needs.workspace_bytes // (2 * 2 * 256 * 256 * 4) in ((0,) if is_fused else (1, 2))


def test_flex_attention_trains_as_a_fused_kernel():
    from torch.nn.attention.flex_attention import flex_attention

    def flex(net, x):
        heads = net.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return flex_attention(*heads, score_mod=lambda score, *_: 2 * score).square().mean()

    ours, plain = (step_of(Net(body, qkv=nn.Linear(8, 96)), "1x128x8") for body in (flex, attend))
    assert ours.macs == plain.macs
    assert ours.macs.backward == 128 * 8 * 96 + 4 * 2 * 128 * 128 * 16
    assert ours.memory.peak_bytes == pytest.approx(plain.memory.peak_bytes, rel=0.02)


def test_flash_attention_needs_no_package(write):
    write("base/config.json", json.dumps(LLAMA))
    flash = step_of("hf:base", "1x32", args={"attn_implementation": "flash_attention_2"})
    assert flash == step_of("hf:base", "1x32")


class Recycled(nn.Linear):
    """In training, it runs as many times as `turns` draws."""

    def __init__(self, turns):
        super().__init__(8, 8)
        self.turns = turns

    def forward(self, x):
        for _ in range(self.turns() if self.training else 1):
            x = super().forward(x)
        return x


@pytest.mark.parametrize(
    "turns",
    [
        lambda: random.randint(1, 19),
        lambda: 19 - random.randrange(18),
        lambda: random.choice([1, 2, 3, 19]),
        lambda: np.random.randint(1, 20),
        lambda: 19 - np.random.randint(18),
        lambda: torch.randint(1, 20, ()).item(),
        lambda: 19 - int(torch.randint(18, (1,))),
        lambda: 17 + len(random.sample(range(1000), 2)),  # which draws until the two differ
    ],
)
def test_a_drawn_number_of_layers_gets_its_most(turns):
    step = dl_depth.profile(Recycled(turns), ["2x8"], train_step=True).train_step
    assert step.macs.forward == 19 * 2 * 8 * 8
