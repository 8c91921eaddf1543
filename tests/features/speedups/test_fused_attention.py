"""The fused call is pasted into the model's source, and the edited model is compared with the first in real PyTorch."""

import ast
import importlib.util
import re
import textwrap
from pathlib import Path

import pytest
import torch

import dl_depth

BATCH, HEADS, TOKENS, WIDTH = 2, 2, 64, 8
MODEL = """
import math
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.drop = nn.Linear(16, 48), nn.Linear(16, 16), nn.Dropout(0.5)
        self.softmax, self.dropout, self.scale = nn.Softmax(-1), nn.Dropout(0.2), 0.3
        self.bias, self.heat = nn.Parameter(torch.randn(2, 64, 64)), nn.Parameter(torch.rand(2, 1, 1) + 1)
        self.register_buffer("seen", torch.ones(1, 1, 128, 128).tril())
        self.register_buffer("shift", torch.randn(2, 64, 64))

    def forward(self, x, mask=None):
        B, T, C = x.shape
        q, k, v = self.qkv(x).view(B, T, 3, 2, 8).permute(2, 0, 3, 1, 4)
        near = ((at := torch.arange(T, device=x.device))[:, None] - at).abs() < 9
{body}
        return self.out(y.transpose(1, 2).reshape(B, T, C))
"""

FUSED = {
    "one line": "y = (q @ k.mT / 8).softmax(-1) @ v",
    "unscaled": "y = torch.matmul(F.softmax(torch.matmul(q, k.transpose(-1, -2)), dim=3), v)",
    "scale on the left": "s = self.scale * (q @ k.mT)\ny = self.softmax(s) @ v",
    "scaled queries": "s = (q * self.scale) @ k.mT\ns *= 2\ny = s.softmax(dim=-1).matmul(v)",
    "causal": """
        s = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        s = s.masked_fill(self.seen[:, :, :T, :T] == 0, float("-inf"))
        s = F.softmax(s, dim=-1)
        s = self.drop(s)
        y = s @ v""",
    "triangle": """
        later = torch.ones(T, T, dtype=torch.bool, device=x.device).triu(1)
        y = (q @ k.mT).masked_fill(later, -math.inf).softmax(-1) @ v""",
    "added triangle": "y = (q @ k.mT + torch.triu(torch.full((T, T), -math.inf), diagonal=1)).softmax(-1) @ v",
    "anticausal": "s = (q @ k.mT).masked_fill(self.seen[:, :, :T, :T].mT == 0, -math.inf)\ny = s.softmax(-1) @ v",
    "window": "s = q @ k.mT\ns.masked_fill_(~near, -torch.inf)\ny = s.softmax(-1) @ v",
    "where": "s = torch.where(near, q @ k.mT, -1e9)\ny = s.softmax(-1) @ v",
    "where, the other way": "s = torch.where(~near, torch.tensor(-1e9), q @ k.mT)\ny = s.softmax(-1) @ v",
    "bias before the scale": "s = (q @ k.mT + self.bias) / 3\ny = s.softmax(-1) @ v",
    "bias and mask": """
        s = q @ k.mT / 3
        s = self.bias + s
        s = s.masked_fill(~near, torch.finfo(s.dtype).min)
        y = F.softmax(s, -1, dtype=torch.float32).to(q.dtype) @ v""",
    "subtracted": "s = q @ k.mT - 1e4 * (~near).float()\ny = s.softmax(-1) @ v",
    "less its maximum": "s = q @ k.mT\ns = s - s.amax(dim=-1, keepdim=True).detach()\ny = s.softmax(-1) @ v",
    "less its maximum, in steps": """
        s = (q @ k.mT).masked_fill(~near, -math.inf)
        top, _ = s.max(-1, keepdim=True)
        s = s - top
        y = s.softmax(-1) @ v""",
    "without a batch": """
        q, k, v = (each[:64].reshape(-1, 8) for each in (q, k, v))
        y = torch.mm((q @ k.T).softmax(1), v)
        y = y.mean() + self.qkv(x)[..., :16].view(B, T, 2, 8).transpose(1, 2)""",
    "learned temperature": "s = (q @ k.mT) * self.heat\ny = s.softmax(-1) @ v",
    "functional dropout": "p = F.dropout((q @ k.mT).softmax(-1), p=0.25, training=self.training)\ny = p @ v",
    "modules named as functions": "p = self.dropout(self.softmax(q @ k.transpose(2, 3)))\ny = p @ v",
    "dropout in a branch": "p = (q @ k.mT).softmax(-1)\nif self.training:\n    p = self.drop(p)\ny = p @ v",
    "mask that was not given": """
        s = q @ k.mT / 3
        if mask is not None:
            s = s.masked_fill(mask == 0, -1e9)
        y = s.softmax(-1) @ v""",
    "causal, and a mask that was not given": """
        s = (q @ k.mT).masked_fill(self.seen[:, :, :T, :T] == 0, -math.inf)
        if mask is not None:
            s += mask.log()
        y = s.softmax(-1) @ v""",
    "einsum": """
        s = torch.einsum("b h i d, b h j d -> b h i j", q, k) * self.scale
        y = torch.einsum("bhij,bhjd->bhid", s.softmax(-1), v)""",
    "einsum by position": """
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        s = torch.einsum("nkhd,nqhd->nhqk", [k, q])
        y = torch.einsum("nhql,nlhd->nqhd", torch.softmax(s / 2, dim=3), v)
        y = y.transpose(1, 2)""",
    "transposed weights": """
        q, k, v = q.flatten(0, 1), k.flatten(0, 1).mT.contiguous(), v.flatten(0, 1).mT.contiguous()
        w = torch.bmm(q, k) * C**-0.5
        w = F.softmax(w, dim=2).permute(0, 2, 1)
        y = torch.bmm(v, w)
        y = y.mT.unflatten(0, (B, 2))""",
    "baddbmm": """
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        s = torch.baddbmm(self.shift[:1], q, k.mT, beta=0.5, alpha=self.scale)
        y = torch.bmm(s.softmax(-1), v)
        y = y.unflatten(0, (B, 2))""",
    "mask under a view": """
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        s = q @ k.mT
        s = s.view(B, 2, T, T) + self.shift
        s = s.view(B * 2, T, T)
        y = s.softmax(-1) @ v
        y = y.unflatten(0, (B, 2))""",
}
NOT_FUSED = {
    "returned": "p = (q @ k.mT).softmax(-1)\nreturn p @ v, p",
    "kept": "self.last = (q @ k.mT).softmax(-1)\ny = self.last @ v",
    "used": "p = (q @ k.mT).softmax(-1)\ny = p @ v + p.amax(-1, keepdim=True)",
    "used in training": "p = (q @ k.mT).softmax(-1)\ny = p @ v\nif self.training:\n    y = y + p.square().mean()",
    "kept in training": "p = (q @ k.mT).softmax(-1)\ny = p @ v\nif self.training:\n    self.last = p",
    "over the queries": "y = (q @ k.mT).softmax(-2) @ v",
    "summed over the queries": "y = (q @ k.mT).softmax(-1).mT @ v",
    "less the maximum of each key": "s = q @ k.mT\ny = (s - s.amax(-2, keepdim=True)).softmax(-1) @ v",
    "capped": "y = (q @ k.mT).tanh().softmax(-1) @ v",
    "masked afterwards": "y = ((q @ k.mT).softmax(-1) * near) @ v",
    "filled with a small number": "y = (q @ k.mT).masked_fill(~near, 1e-9).softmax(-1) @ v",
    "multiplied by a mask": "y = (q @ k.mT * near).softmax(-1) @ v",
    "without a softmax": "y = (q @ k.mT).sigmoid() @ v",
    "asked for its shape afterwards": "p = (q @ k.mT).softmax(-1)\ny = p @ v\ny = y / p.shape[-1]",
    "asked for its type in the last line": "p = (q @ k.mT).softmax(-1)\ny = (p @ v).to(p.dtype)",
    "a number for a bias": "shift = 0.0 if mask is None else mask\ny = (q @ k.mT + shift).softmax(-1) @ v",
    "fused already": "y = F.scaled_dot_product_attention(q, k, v)",
}


def source_of(body):
    return MODEL.format(body=textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8))


def advice(source, kind="fused_attention", inputs=("2048x64x16",), **options):
    Path("net.py").write_text(source)
    found = dl_depth.bottleneck("net.py:Net", list(inputs), **options)
    for speedup in found.speedups:
        ast.parse(speedup.change)
        assert max(map(len, speedup.change.splitlines())) <= 76
    return [speedup for speedup in found.speedups if speedup.kind == kind]


def pasted(source, speedup):
    """Returns the source with the speedup's code in place of the last of its lines, and the others deleted."""
    lines = source.splitlines()
    last = speedup.replaced_lines[-1]
    indent = lines[last - 1].removesuffix(lines[last - 1].lstrip())
    lines[last - 1] = textwrap.indent(speedup.change, indent)
    return "\n".join(line for at, line in enumerate(lines, 1) if at == last or at not in speedup.replaced_lines)


def built(source, name):
    Path(f"{name}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(name, f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    torch.manual_seed(0)
    return module.Net()


@pytest.mark.parametrize("name", FUSED)
def test_the_pasted_call_gives_the_same_outputs_and_gradients(name):
    source = source_of(FUSED[name])
    (speedup,) = advice(source)
    assert ("is_causal" in speedup.change) == ("triangle" in name)
    old, new = built(source, "old"), built(pasted(source, speedup), "new")
    x = torch.randn(3, TOKENS, 16)
    mask = (torch.rand(3, 1, 1, TOKENS) > 0.5).float().index_fill(-1, torch.tensor(0), 1)
    for training, given in ((False, None), (False, mask), (True, None)):
        results = []
        for model in (old, new):
            torch.manual_seed(1)  # the math kernel draws its dropout as the code by hand does
            y = model.train(training)(x, given)
            results.append((y, torch.autograd.grad(y.square().sum(), list(model.parameters()), allow_unused=True)))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", NOT_FUSED)
def test_look_alikes_get_no_advice(name):
    assert advice(source_of(NOT_FUSED[name])) == []


def test_a_causal_mask_from_the_caller_stays_a_mask():
    source = source_of("s = (q @ k.mT).masked_fill(mask == 0, -math.inf)\ny = s.softmax(-1) @ v")
    source = source.replace("class Net", "class Inner") + textwrap.dedent("""
        class Net(Inner):
            def forward(self, x):
                return super().forward(x, self.seen[..., :64, :64])
    """)
    (speedup,) = advice(source)
    assert "attn_mask=mask != 0" in speedup.change


def test_it_saves_the_scores_and_the_weights():
    (speedup,) = advice(source_of("y = (q @ k.mT).softmax(-1) @ v"), inputs=["2x1024x16"], hardware="a100")
    near = 2 * 1024**2 * 8  # two tensors of int64 on the way to `near`, which are then the peak
    assert speedup.saved_bytes == pytest.approx(2 * BATCH * HEADS * 1024**2 * 4 + 1024**2 - near, rel=0.05)
    assert speedup.saved_ms > 0


@pytest.mark.parametrize("name", ["causal", "triangle", "bias and mask", "einsum"])
def test_latency_runs_it(name, quick_timing):
    (speedup,) = advice(source_of(FUSED[name]), inputs=["512x64x16"], latency=True)
    assert speedup.run.outputs_agree and speedup.run.largest_difference < 1e-4


def assert_same_in_both_modes(source, edited):
    x = torch.randn(2, TOKENS, 16)
    for training in (False, True):
        # Building seeds the draws, so both drop the same weights.
        results = [built(text, name).train(training)(x) for text, name in ((source, "old"), (edited, "new"))]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("sizes", ["s.shape[-2], s.shape[-1]", "s.size(2), s.size(3)", "*s.shape[2:]"])
def test_a_question_about_the_scores_gets_its_exact_replacement(sizes):
    source = source_of(f"""
        k, v = k[:, :, :48], v[:, :, :48]
        s = q @ k.mT
        own = torch.eye({sizes}, device=s.device).bool()
        s = s.masked_fill(own, -1e4)
        y = s.softmax(-1) @ v""")
    (speedup,) = advice(source)
    edited = pasted(source, speedup)
    for answer, question in re.findall("put `(.*?)` in place of `(.*?)`", " ".join(speedup.notes)):
        edited = edited.replace(f"({question}", f"({answer}").replace(f" {question}", f" {answer}")
        edited = edited.replace(f"={question}", f"={answer}").replace(f"*{question}", f"*{answer}")
    assert_same_in_both_modes(source, edited)


SHARED = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.bias = nn.Linear(16, 16), nn.Parameter(torch.randn(64, 64))

    def scaled(self, s, by):
        return s * by

    def attend(self, x, extra):
{body}

    def forward(self, x):
        later = torch.ones(64, 64, dtype=torch.bool, device=x.device).triu(1)
        return self.attend(self.attend(self.first(x), {first}), {second})
"""
ADDED = "s = x @ x.mT + extra\nreturn s.softmax(-1) @ x"


def shared(body, first, second):
    return SHARED.format(body=textwrap.indent(body, " " * 8), first=first, second=second)


@pytest.mark.parametrize(
    "case",
    [
        ("s = x @ x.mT * extra\nreturn s.softmax(-1) @ x", "0.2", "1.0"),
        ("s = x @ x.mT * extra\nreturn s.softmax(-1) @ x", "0.2", "self.bias[0, 0]"),
        ("p = F.dropout((x @ x.mT).softmax(-1), extra, self.training)\nreturn p @ x", "0.5", "0.0"),
        ("s = x @ x.mT\nif extra is not None:\n    s = s + extra\nreturn s.softmax(-1) @ x", "None", "self.bias"),
        (
            "s = x @ x.mT\nif extra is not None:\n    s = torch.where(extra, -1e9, s)\nreturn s.softmax(-1) @ x",
            "None", "later",
        ),
    ],
)  # fmt: skip
def test_one_code_serves_every_call_of_a_line(case):
    source = shared(*case)
    (speedup,) = advice(source)
    assert_same_in_both_modes(source, pasted(source, speedup))


@pytest.mark.parametrize(
    "case",
    [
        (ADDED, "self.bias", "0.0"),
        (ADDED, "self.bias[0]", "self.bias"),
        (ADDED, "self.bias", "0.0 if self.training else self.bias"),
        ("if extra:\n    s = x @ x.mT\nelse:\n    s = x.sin() @ x.mT\nreturn s.softmax(-1) @ x", "True", "False"),
    ],
)
def test_a_line_whose_calls_need_different_code_gets_none(case):
    assert advice(shared(*case)) == []


def test_steps_in_several_functions_get_no_code():
    assert advice(shared("s = self.scaled(x @ x.mT, extra)\nreturn s.softmax(-1) @ x", "0.2", "1.0")) == []
    (withheld,) = dl_depth.bottleneck("net.py:Net", ["512x64x16"]).withheld_speedups
    assert "several functions" in withheld.reason


STOCK = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        hidden = torch.ones(64, 64, dtype=torch.bool, device=x.device).triu(1)
        {body}
"""


@pytest.mark.parametrize(
    "body",
    [
        "return self.attend(x, x, x)[0]",
        "y, _ = self.attend(x, x, x, attn_mask=hidden, need_weights=True)\n        return y",
        "y, weights = self.attend.forward(query=x, key=x + 1, value=x)\n        return y",
    ],
)
def test_weights_that_are_thrown_away_are_not_asked_for(body, quick_timing):
    source = STOCK.format(body=body)
    (speedup,) = advice(source, "need_weights", ["2x64x16"], latency=True)
    assert "need_weights=False" in speedup.change and speedup.run.outputs_agree
    x = torch.randn(2, 64, 16)
    torch.testing.assert_close(built(pasted(source, speedup), "new")(x), built(source, "old")(x))


@pytest.mark.parametrize(
    "body",
    [
        "return self.attend(x, x, x)",
        "y, self.map = self.attend(x, x, x)\n        return y",
        "y, w = self.attend(x, x, x)\n        return y + w.std() if self.training else y",
        "return self.attend(x, x, x, need_weights=False)[0]",
    ],
)
def test_weights_that_are_wanted_stay(body):
    assert advice(STOCK.format(body=body), "need_weights") == []


def test_a_line_that_also_calls_a_module_without_the_flag_does_not_get_it():
    body = "for layer in (self.attend, Own()):\n            x = layer(x, x, x)[0]\n        return x"
    own = "class Own(nn.Module):\n    def forward(self, q, k, v):\n        return (q + k,)"
    assert advice(STOCK.format(body=body) + own, "need_weights") == []


def test_the_first_pass_of_a_process_gets_the_advice_too(program):
    """torch's attention imports a module in its first call, whose garbage holds the weights."""
    Path("net.py").write_text(STOCK.format(body="return self.attend(x, x, x)[0]"))
    assert "need_weights=False" in program("bottleneck", "net.py:Net", "-i", "64x64x16").out


def test_no_shortcut_is_suggested_inside_attention():
    for body in (FUSED["one line"], NOT_FUSED["fused already"]):
        Path("net.py").write_text(source_of(body))
        assert dl_depth.bottleneck("net.py:Net", ["2x64x16"]).plain_runs == []
    Path("stock.py").write_text(STOCK.format(body="return self.attend(x, x, x)[0]"))
    assert dl_depth.bottleneck("stock.py:Net", ["2x64x16"]).plain_runs == []
