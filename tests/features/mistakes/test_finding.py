"""One correct model, and an edit for each mistake. Whether an edit is a mistake follows from what it does."""

# ruff: noqa: E501

from pathlib import Path

import pytest

import dl_depth
from dl_depth.features.mistakes import experiments

SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(30, 12), nn.Conv1d(12, 12, 3), nn.LayerNorm(12)
        self.qkv, self.rnn, self.head = nn.Linear(12, 36), nn.GRU(12, 12, batch_first=True), nn.Linear(12, 30)
        self.blocks = nn.ModuleList([nn.Linear(12, 12), nn.Linear(12, 12)])
        self.register_buffer("scale", torch.ones(12))
        self.register_buffer("mean", torch.zeros(12))

    def forward(self, tokens, labels=None):
        batch, length = tokens.shape
        x = self.embed(tokens) * self.scale
        x = x + torch.arange(length, device=x.device).sin()[:, None]
        x = self.conv(F.pad(x.transpose(1, 2), (2, 0)))
        x = x.transpose(1, 2)
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 6).permute(2, 0, 3, 1, 4)
        hidden = torch.ones(length, length, device=x.device).triu(1).bool()
        scores = (q @ k.mT).masked_fill(hidden, -1e4)
        y = F.dropout(scores.softmax(-1), 0.1, self.training) @ v
        y = y + F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1 * self.training)
        x = x + y.transpose(1, 2).reshape(batch, length, 12)
        x = x + self.rnn(x)[0]
        for block in self.blocks:
            x = block(x)
            x = x.relu()
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))
        logits = self.head(x)
        if labels is not None:
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return logits
"""
INPUT = "1x7:int64"
# The kind, the edit, and words on the line that is to be named if that is not the edited one.
WRONG = [
    ("samples_mix", "batch_first=True", "batch_first=False", "self.rnn(x)"),
    ("samples_mix", "x = x.relu()", "x = x - x.mean(0)", None),
    ("samples_mix", "x = x.relu()", "x = F.batch_norm(x.mT, None, None, training=True).mT", None),
    ("sees_future", "is_causal=True", "is_causal=False", None),
    ("sees_future", "triu(1)", "triu(2)", "masked_fill"),
    ("sees_future", "triu(1)", "tril(-1)", "masked_fill"),
    ("sees_future", "(2, 0)", "(1, 1)", None),
    ("sees_future", "x = x.relu()", "x = x - x.mean(1, keepdim=True)", None),
    ("sees_future", "x = x.relu()", "x = F.group_norm(x.mT, 2).mT", None),
    ("sees_future", "scores.softmax(-1)", "scores.softmax(-2)", None),
    ("scrambled", "x = x.transpose(1, 2)\n", "x = x.reshape(batch, length, 12)\n", None),
    ("scrambled", "y.transpose(1, 2).reshape", "y.reshape", None),
    ("scrambled", "view(batch, length, 3, 2, 6).permute(2, 0, 3, 1, 4)", "view(batch, 6, length, 6).chunk(3, 1)", None),
    ("scrambled", "x = x.relu()", "x = x.reshape(batch * 2, length, 6).relu().view(batch, 2, length, 6).transpose(1, 2).flatten(2)", None),
    ("unregistered", "nn.ModuleList(", "list(", "block(x)"),
    ("unregistered", "x = x.relu()", "x = nn.Linear(12, 12).to(x.device)(x)", None),
    ("unregistered", "x = x.relu()", "x = nn.BatchNorm1d(7).to(x.device)(x)", None),  # which also mixes samples
    ("no_gradient", "self.head(x)", "self.head(x.detach())", None),
    ("no_gradient", "x = x.transpose(1, 2)\n", "x = x.transpose(1, 2).round()\n", None),
    ("random_in_eval", "0.1, self.training", "0.1", None),
    ("random_in_eval", "0.1 * self.training", "0.1", None),
    ("discarded", "x = x.relu()", "x.relu()", None),
    ("discarded", "y = F.dropout(", "scores.masked_fill(hidden, 0); y = F.dropout(", None),
    ("loss_input", "logits = self.head(x)", "logits = self.head(x).softmax(-1)", None),
    ("loss_input", "F.cross_entropy(", "F.nll_loss(", None),
    ("device", "arange(length, device=x.device)", "arange(length)", None),
    ("device", "length, length, device=x.device", "length, length", None),
    ("device", 'self.register_buffer("scale", torch.ones(12))', "self.scale = torch.ones(12)", "* self.scale"),
    ("device", "0.1 * x.detach().mean((0, 1))", "0.1 * torch.randn(12)", None),
    ("kept_graph", "x.detach().mean", "x.mean", None),
    ("kept_graph", "self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))", "self.seen = [*getattr(self, 'seen', []), x.sum()]", None),
    ("kept_graph", "self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))", "vars(self).setdefault('seen', []).append(x)", None),
    ("kept_graph", "self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))", "self.mean.add_(x.mean((0, 1)))", None),
    ("samples_mix", "12, 12, batch_first=True", "12, 12, 2", "self.rnn(x)"),
    ("sees_future", "x = x.relu()", "x = x + x.flip(1)", None),
    ("unregistered", "x = x.relu()", "x = x * nn.Parameter(torch.ones(1, device=x.device))", None),
    ("unregistered", 'self.register_buffer("scale", torch.ones(12))', "self.scale = torch.ones((), requires_grad=True)", "* self.scale"),
    ("no_gradient", "x = x.transpose(1, 2)\n", "x = (x.transpose(1, 2) > 0).float()\n", None),
    ("no_gradient", "logits = self.head(x)", "with torch.no_grad(): x = x * 2\n        logits = self.head(x)", None),
    ("no_gradient", "logits = self.head(x)", "logits = self.head(x).detach()", None),
    ("random_in_eval", "x = x.relu()", "x = x * (0.9 + torch.rand_like(x)).floor()", None),
    ("discarded", "x = x.relu()", "F.dropout(x, 0.1, self.training)", None),
    ("discarded", "x = x.relu()", "F.normalize(x, dim=-1)", None),
    ("loss_input", "logits.flatten(0, 1), labels", "logits.flatten(0, 1).softmax(1) / 2, labels", None),
    ("samples_mix", "x = x.relu()", "x = x * (x @ self.norm.weight).softmax(0)[..., None]", None),
    ("samples_mix", "x = x.relu()", "x = x * (self.norm.weight @ x.mT).softmax(0)[..., None]", None),
    ("sees_future", "hidden, -1e4", "hidden, 1e-9", None),
    ("sees_future", "hidden, -1e4", "hidden, 0", None),
    ("device", 'self.register_buffer("scale", torch.ones(12))', "self.scale = torch.ones(12).to('cpu')", "* self.scale"),
    ("device", 'self.register_buffer("scale", torch.ones(12))', "self.scale = torch.ones(12).cuda().cpu()", "* self.scale"),
]  # fmt: skip
RIGHT = [
    ("", ""),
    ("x = x.relu()", "x = x * (torch.rand_like(x).argsort(-1) >= 3)"),  # a subset is sampled
    ("x = x.relu()", "x = x * (x @ self.norm.weight).sigmoid()[..., None]"),
    ("scores.softmax(-1)", "scores.softmax(-1).masked_fill(hidden, 0)"),
    ("(q @ k.mT).masked_fill", "(q @ k.mT).masked_fill(hidden, 0).masked_fill"),
    ('self.register_buffer("scale", torch.ones(12))', "self.scale = torch.ones(12).to('cuda' if torch.cuda.is_available() else 'cpu')"),
    ('self.register_buffer("scale", torch.ones(12))', "self.scale = 2 * torch.ones(12, device=torch.device('cuda' if torch.cuda.is_available() else 'cpu'))"),
    ('self.register_buffer("scale", torch.ones(12))', "self.scale = torch.ones(12).cuda().float()"),
    ("x = x.relu()", "x = (x - x.amax().detach()).softmax(-1)"),  # the maximum cancels
    ("x = x.relu()", "x = x.cumsum(1)"),
    ("x = x.relu()", "self.head.weight.data.clamp_(max=9); x = x.relu()"),
    ("x = x.relu()", "latent = type('Latent', (), {})(); latent.std = x.exp()"),
    ("x = x.relu()", "x = x + torch.cat([torch.ones(6).to(dtype=x.dtype), torch.ones(6)]).to(x.device)"),
    ("x = x.relu()", "x = x + torch.zeros(12, device=x.device, requires_grad=True)"),
    ("x = x.relu()", "x = x + torch.rand_like(x)"),
    ("x = x.relu()", "x = x + self.conv(F.pad(x.mT.flip(2), (2, 0))).flip(2).mT"),  # both directions, on purpose
    ("x = x.relu()", "x = x + (x.round() - x).detach()"),
    ("x = x.relu()", "x = x + 0.1 * torch.randn_like(x)"),
    ("x = x.relu()", "x = x.view(batch, length, 3, 4).mT.reshape(batch, length, 12)"),
    ("x = x.relu()", "assert x.relu().isfinite().all()"),
    ("x = x.relu()", "x = x[:, :, torch.arange(12).flip(0)] * torch.tensor(2.0)"),
    ("arange(length, device=x.device)", "arange(length).to(x)"),
    ("torch.arange(length, device=x.device)", "(torch.arange(length).cuda() if x.is_cuda else torch.arange(length))"),
    ("torch.arange(length, device=x.device)", "(torch.arange(length).cuda() if torch.cuda.is_available() else torch.arange(length))"),
    ("logits = self.head(x)", "logits = self.head(x).log_softmax(-1)"),
    ("0.9 * self.mean + 0.1 * x.detach().mean", "x.mean"),
    ("self.register_buffer(\"mean\"", "self.embed.requires_grad_(False); self.register_buffer(\"mean\""),
]  # fmt: skip


def checked(old, new, **options):
    assert old in SOURCE
    Path("net.py").write_text(SOURCE.replace(old, new))
    return dl_depth.shapecheck("net.py:Net", [INPUT], **options)


def line_with(words):
    lines = Path("net.py").read_text().splitlines()
    return f"net.py:{next(number for number, line in enumerate(lines, 1) if words.strip() in line)}"


@pytest.mark.parametrize("is_cheap", [True, False], ids=["run", "too large to run"])
@pytest.mark.parametrize(("kind", "old", "new", "words"), WRONG, ids=lambda text: str(text)[:24])
def test_each_mistake_comes_once_at_its_line(kind, old, new, words, is_cheap, monkeypatch):
    if not is_cheap:
        monkeypatch.setattr(experiments, "_MOST_PARAMS", 0)
    found = checked(old, new)
    edited_line = f"net.py:{SOURCE[: SOURCE.index(old)].count(chr(10)) + 1}"
    assert [(mistake.kind, mistake.source) for mistake in found.mistakes] == [
        (kind, line_with(words) if words else edited_line)
    ]
    assert found.ok


def test_the_trace_alone_accepts_a_mask_in_stock_attention(monkeypatch):
    monkeypatch.setattr(experiments, "_MOST_PARAMS", 0)
    Path("net.py").write_text(
        SOURCE.replace("nn.GRU(12, 12,", "nn.MultiheadAttention(12, 2,").replace(
            "rnn(x)", "rnn(x, x, x, attn_mask=hidden)"
        )
    )
    assert dl_depth.shapecheck("net.py:Net", [INPUT]).mistakes == []


@pytest.mark.parametrize(("old", "new"), RIGHT, ids=lambda text: text[:40])
def test_what_resembles_a_mistake_is_none(old, new):
    found = checked(old, new)
    assert (found.mistakes, found.problems) == ([], []) and "not checked" not in str(found)


@pytest.mark.parametrize("mask", ["triu(2)", "tril(-1)"])
def test_a_run_confirms_that_a_mask_is_off(mask):
    (mistake,) = checked("triu(1)", mask).mistakes
    assert (mistake.kind, mistake.source, mistake.confirmed) == ("sees_future", line_with("masked_fill"), True)
    assert "when position 6 changes" in mistake.evidence


@pytest.mark.parametrize("flattened", ["logits.flatten(0, 1)", "logits.transpose(0, 1).flatten()"])
@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [("", "", []), ("triu(1)", "triu(2)", ["sees_future"]), ("scores.softmax(-1)", "scores.softmax(0)", ["samples_mix"])],
)  # fmt: skip
def test_flattened_logits_hide_nothing(flattened, old, new, kinds):
    Path("net.py").write_text(SOURCE.replace(old, new).replace("return logits", f"return {flattened}"))
    found = dl_depth.shapecheck("net.py:Net", [INPUT]).mistakes
    assert [mistake.kind for mistake in found if mistake.confirmed] == [mistake.kind for mistake in found] == kinds


def test_flattened_logits_of_time_first_inputs_are_accepted():
    layers = "nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.Flatten(0, 1))"
    Path("net.py").write_text(f"from torch import nn\ndef build():\n    return {layers}\n")
    assert dl_depth.shapecheck("net.py:build", "7x3x8").mistakes == []


@pytest.mark.parametrize("distribution", ["Normal", "Laplace"])
def test_a_sample_that_cuts_the_gradient_is_told_to_use_rsample(distribution):
    (mistake,) = checked("self.head(x)", f"self.head(torch.distributions.{distribution}(x, 1.0).sample())").mistakes
    assert mistake.kind == "no_gradient" and "rsample()" in mistake.fix


def test_a_write_that_breaks_the_backward_pass_is_a_problem():
    found = checked("x = x.relu()", "x = x.relu()\n            x += 1")
    assert (found.ok, [(problem.kind, problem.source) for problem in found.problems]) == (
        False,
        [("error", line_with("x += 1"))],
    )


def test_a_mistake_is_allowed_by_a_comment_or_by_name():
    assert checked("x = x.relu()", "x.relu()  # dldepth: allow").mistakes == []
    found = checked("batch_first=True", "batch_first=False", allow=["rnn"], fail_on="mistakes:0")
    assert (found.ok, [mistake.kind for mistake in found.allowed_mistakes]) == (True, ["samples_mix"])


def test_only_a_limit_changes_the_exit_code(cli, refused):
    checked("x = x.relu()", "x.relu()")
    assert cli("shapecheck", "net.py:Net", "-i", INPUT).code == 0
    for command in ("shapecheck", "profile"):
        assert cli(command, "net.py:Net", "-i", INPUT, "--fail-on", "mistakes:0").code == 1
        assert cli(command, "net.py:Net", "-i", INPUT, "--fail-on", "mistakes:1").code == 0
    assert "a result is thrown away" in cli("profile", "net.py:Net", "-i", INPUT).text
    assert "only a ceiling on mistakes" in refused("shapecheck", "net.py:Net", "-i", INPUT, "--fail-on", "macs:1G")


def test_the_starter_config_allows_no_new_mistake(cli):
    checked("x = x.relu()", "x.relu()")
    assert (cli("check", "--init", "net.py:Net", "-i", INPUT).code, cli("check").code) == (0, 0)
    Path("net.py").write_text(Path("net.py").read_text().replace("length, device=x.device).sin", "length).sin"))
    outcome = cli("check")
    assert (outcome.code, "A tensor stays on the CPU" in outcome.text) == (1, True)


@pytest.mark.parametrize("edit", [("x.detach().mean", "x.mean"), ("length, device=x.device).sin", "length).sin")])
def test_a_model_that_cannot_train_on_a_gpu_does_not_fit(edit):
    checked(*edit)
    report = dl_depth.profile("net.py:Net", [INPUT], fit="h100")
    assert "no: training fails on a GPU of any size" in str(report) and not report.train_step.roofline.fits


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x = x.relu()", "order = x.argmax(-1).flatten().argsort(); x = x + block(x.flatten(0, 1)[order])[order.argsort()].view_as(x)"),
        ("x = x.relu()", "x = x + 0 * x.argmax(-1).float().histc(12, 0, 11).long()"),
        ("x = x.relu()", "x = x + x[torch.arange(batch), (tokens[:, 0] * 0)][:, None]"),
        ("scores.softmax(-1)", "(scores - scores.amax(-1, keepdim=True)).softmax(-1)"),
    ],
    ids=["experts sort tokens", "experts count tokens", "each picks its own", "the largest masked score"],
)  # fmt: skip
def test_the_trace_alone_accepts(old, new, monkeypatch):
    monkeypatch.setattr(experiments, "_MOST_PARAMS", 0)
    assert checked(old, new).mistakes == []


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("self.head(self.patches(x).reshape(-1, 4, 4, 16))", ["scrambled"]),
        ("self.head(self.patches(x).flatten(2).view(-1, 16, 16))", ["scrambled"]),
        ("self.head(self.patches(x).flatten(2).view(-1, 16, 16).mT)", []),
        ("self.patches(x).flatten(2)[..., 1:].reshape(2, 15, 16)[:, 1:].reshape(2, 16, 14)", []),  # a skew
        ("self.head(self.patches(x).flatten(2))", []),  # a layer that mixes tokens
    ],
)
def test_sizes_that_coincide_do_not_hide_a_reshape(body, kinds):
    Path("net.py").write_text(
        "from torch import nn\nclass Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.patches, self.head = nn.Conv2d(3, 16, 2, 2), nn.Linear(16, 5)\n"
        f"    def forward(self, x):\n        return {body}\n"
    )
    assert [mistake.kind for mistake in dl_depth.shapecheck("net.py:Net", "2x3x8x8").mistakes] == kinds
