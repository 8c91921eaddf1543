"""The verdict on realistic edits, under the starter config and under a baseline without limits."""

import json
from pathlib import Path

import pytest

import dl_depth
from dl_depth.output.rendering import render

SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.attention_dropout = 0.1

    def forward(self, x):
        q, k, v = (part.view(1, -1, 2, 4).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        rate = self.attention_dropout if self.training else 0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=rate)
        return x + self.out(y.transpose(1, 2).reshape(1, -1, 8))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn, self.act = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6()
        self.mix = nn.Conv2d(8, 8, 3, padding=1)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.drop, self.head, self.side = nn.Dropout(0.2), nn.Linear(8, 6), nn.Linear(8, 2)

    def forward(self, x):
        x = self.act(self.bn(self.stem(x / 2)))
        x = self.mix(x) - x
        pooled = x.mean((2, 3))
        x = self.blocks(x.flatten(2).transpose(1, 2))
        return {"scores": self.head(self.drop(x[:, 0])).softmax(1), "side": self.side(pooled)}
"""
RETURN = '{"scores": self.head(self.drop(x[:, 0])).softmax(1), "side": self.side(pooled)}'
INIT = "self.mix = nn.Conv2d(8, 8, 3, padding=1)"
SAME = [
    ("x / 2", "0.5 * x"),
    ("self.act(self.bn(self.stem(x / 2)))", "self.bn(self.stem(x / 2)).clamp(0, 6)"),
    ("nn.ReLU6()", "nn.ReLU6(inplace=True)"),
    ("x.mean((2, 3))", "F.adaptive_avg_pool2d(x, 1).flatten(1)"),
    ("x.mean((2, 3))", "F.avg_pool2d(x, 4).view(1, 8)"),
    ("x.mean((2, 3))", "x.flatten(2).mean(-1)"),
    ("x.mean((2, 3))", "x.permute(0, 2, 3, 1).mean((1, 2))"),
    ("x.mean((2, 3))", "x.mean((2, 3), keepdim=True).squeeze()[None]"),
    ("x.flatten(2).transpose(1, 2)", "x.permute(0, 2, 3, 1).contiguous().view(1, 16, 8)"),
    (".chunk(3, -1)", ".view(1, -1, 3, 8).unbind(2)"),
    (".chunk(3, -1)", ".split(8, 2)"),
    ("self.drop(x[:, 0])", "F.dropout(x[:, :1, :].squeeze(1), 0.2, self.training)"),
    ("dropout_p=rate", "dropout_p=rate, scale=0.5, is_causal=False"),
    ("x + self.out(y.transpose(1, 2).reshape(1, -1, 8))", "self.out(y.permute(0, 2, 1, 3).flatten(2)) + x"),
    (".softmax(1)", ".softmax(-1)"),
    (RETURN, '{"side": self.side(pooled), "scores": self.head(self.drop(x[:, 0])).softmax(1)}'),
    ("pooled = x", "assert not x.isnan().any() and (x * 2).abs().max() < 1e9; pooled = x"),
]
# With words that the diff must hold.
SILENT = [
    ("x / 2", "x / 3", "constant 2 to 3"),
    ("x / 2", "x[:, [2, 1, 0]] / 2", "index"),
    ("x[:, 0]", "x[:, -1]", "[:, 15]; was"),
    ("x.flatten(2)", "x.transpose(2, 3).flatten(2)", "permuted"),
    ("x.mean((2, 3))", "x.amax((2, 3))", "mean to amax"),
    ("x.mean((2, 3))", "x[..., 1:, 1:].mean((2, 3))", "1:4"),
    (".softmax(1)", ".softmax(0)", "along axis 0"),
    ("self.mix(x) - x", "x - self.mix(x)", "reads"),
    ("q, k, v = ", "k, q, v = ", "scaled_dot_product_attention"),
    ("nn.LayerNorm(8)", "nn.LayerNorm(8, eps=1e-6)", "eps set to 1e-06, 3 times"),
    ("nn.BatchNorm2d(8)", "nn.BatchNorm2d(8, momentum=0.01)", "momentum 0.1 to 0.01"),
    ("nn.Dropout(0.2)", "nn.Dropout(0.3)", "in training: Dropout: p 0.2 to 0.3"),
    ("nn.Dropout(0.2)", "nn.Identity()", "in training: Dropout"),
    ("attention_dropout = 0.1", "attention_dropout = 0.0", "dropout_p 0.1 to its default, 3 times"),
    ("dropout_p=rate", "dropout_p=rate, is_causal=True", "is_causal false to true"),
    ("dropout_p=rate", "q.new_ones(16, 16).tril().bool(), dropout_p=rate", "a mask"),
    ("self.side(pooled)", "self.side(pooled.detach())", "detached false to true"),
    ("pooled = x.mean((2, 3))", "with torch.no_grad(): pooled = x.mean((2, 3))", "no_grad false to true"),
    (INIT, f"{INIT}.requires_grad_(False)", "frozen tensors 0 to 2"),
]
HARMLESS = [
    (INIT, f"{INIT}; self.register_buffer('steps', torch.zeros(100))", "buffer steps added"),
    ("range(3)", "range(2)", "removed"),
    (INIT, "self.mix = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1))", "groups"),
]
HARMFUL = [
    ("x + self.out(", "self.out(", "lost_shortcut"),
    ("self.mix(x) - x", "self.mix(x)", "lost_shortcut"),
    ("x = self.mix(x) - x", "self.mix(x)", "cut_off_layer"),
    ("x = self.mix(x) - x", "pass", "cut_off_layer"),
    (".softmax(1)", ".softmax(1)[:, :3]", "changed_outputs"),
    ("nn.Linear(8, 6)", "nn.Linear(8, 5)", "changed_outputs"),
    ('"side": self', '"features": pooled, "side": self', "changed_outputs"),
    ("range(3)", "range(4)", "params"),
]
FROZEN = "models:\n- {model: 'net.py:Net', input: 1x3x4x4, baseline: baselines/net.json}\n"


@pytest.fixture
def verdicts(cli):
    Path("net.py").write_text(SOURCE)
    Path("frozen.yaml").write_text(FROZEN)
    assert cli("check", "--init", "net.py:Net", "-i", "1x3x4x4").code == 0

    def after(old, new):
        assert old in SOURCE
        Path("net.py").write_text(SOURCE.replace(old, new))
        return dl_depth.check(), dl_depth.check("frozen.yaml")

    return after


def text(result):
    return " ".join(render(result, "markdown").replace("\\", "").split())


@pytest.mark.parametrize(("old", "new"), SAME)
def test_another_spelling_passes(old, new, verdicts):
    starter, frozen = verdicts(old, new)
    assert starter.ok and frozen.ok, frozen
    assert "--update" not in text(frozen)


def test_a_rename_breaks_only_the_rule_on_weights(verdicts):
    starter, frozen = verdicts("self.mix", "self.other_name")
    assert [violation.metric for violation in starter.models[0].violations] == ["incompatible_weights"]
    assert frozen.ok and "--update" in text(frozen)


@pytest.mark.parametrize(("old", "new", "words"), SILENT)
def test_the_starter_fails_a_silent_change(old, new, words, verdicts):
    starter, frozen = verdicts(old, new)
    assert [violation.metric for violation in starter.models[0].violations] == ["silent_change"]
    assert (frozen.ok, frozen.models[0].existing_weights) == (False, "changed")
    assert words in text(frozen)


@pytest.mark.parametrize(("old", "new", "words"), HARMLESS)
def test_a_change_to_the_weights_is_not_silent(old, new, words, verdicts):
    starter, frozen = verdicts(old, new)
    assert [violation.metric for violation in starter.models[0].violations] == ["incompatible_weights"], starter
    assert (frozen.ok, frozen.models[0].existing_weights) == (False, "incompatible")
    assert words in text(frozen)


def test_a_config_without_the_rule_passes_a_silent_change(verdicts):
    config = Path("dldepth.yaml")
    config.write_text("".join(line for line in config.read_text().splitlines(True) if "silent_change" not in line))
    assert verdicts("x / 2", "x / 3")[0].ok


@pytest.mark.parametrize(("old", "new", "rule"), HARMFUL)
def test_the_starter_fails_a_harmful_edit(old, new, rule, verdicts):
    starter, frozen = verdicts(old, new)
    assert rule in [violation.metric for violation in starter.models[0].violations] and not frozen.ok


def test_a_baseline_without_traits_passes_until_it_is_enriched(verdicts, cli):
    file = Path("baselines/net.json")
    stored = json.loads(file.read_text())
    del (
        stored["returned"],
        stored["buffer_bytes"],
        stored["totals"]["weight_memory"],
        stored["state"],
        stored["training"],
    )
    stored["layers"] = [{key: item for key, item in line.items() if key != "traits"} for line in stored["layers"]]
    file.write_text(json.dumps(stored))
    starter, frozen = verdicts("nn.Dropout(0.2)", "nn.Dropout(0.3)")
    assert frozen.ok and "--update" in text(frozen) and "--update" in starter.models[0].error
    assert cli("check", "--update").code == 0
    assert not verdicts("nn.Dropout(0.2)", "nn.Dropout(0.4)")[1].ok


@pytest.mark.parametrize(
    ("names", "broken"),
    [
        ("[nn.LayerNorm, GELU]", ["nn.LayerNorm"]),
        ("layer_norm, softmax", ["layer_norm", "softmax"]),
        ("['aten::scaled_dot*', Block, Conv3d]", ["aten::scaled_dot*", "Block"]),
        ("[transpose]", ["transpose"]),
        ("[GLEU]", []),
    ],
)
def test_forbid(names, broken, write):
    write("net.py", SOURCE)
    write("dldepth.yaml", f"models:\n- model: net.py:Net\n  input: 1x3x4x4\n  forbid: {names}\n")
    (model,) = dl_depth.check().models
    assert ([violation.limit for violation in model.violations], model.ok) == (broken, not broken)
    assert bool(model.warnings) == (names == "[GLEU]")


def test_check_and_compare_show_what_profile_warns_of(verdicts, cli):
    _, frozen = verdicts("x = self.mix(x) - x", "self.mix(x).sum().item()")
    compared = cli("compare", "net.py:Net", "net.py:Net", "-i", "1x3x4x4").text
    for warning in ("may depend on the data", "No path leads from mix"):
        assert warning in text(frozen) and warning in compared


def test_numbers_in_the_config_are_read_as_typed(write):
    from dl_depth.features.gate.config import read_config

    config = "models:\n- {model: lenet, allow: [1.10, 010], args: {max: 010}, limits: {nominal_depth: {max: 050}}}"
    ((entry, _),) = read_config(write("dldepth.yaml", config))
    assert (entry.allow, entry.args, entry.limits.parsed()[0].amount) == (["1.10", "010"], {"max": "010"}, 50)


def test_keywords_in_the_config_may_have_any_case(write):
    from dl_depth.features.gate.config import read_config

    config = "models:\n- {model: lenet, dtype: BF16, train_step: {optimizer: SGD}, fail_on: Lost Shortcut}"
    ((entry, _),) = read_config(write("dldepth.yaml", config))
    assert (entry.dtype, entry.train_step.optimizer, entry.fail_on) == ("bfloat16", "sgd", ["lost_shortcut"])


def test_a_field_that_older_rules_measured_has_not_grown_on_unchanged_code(cli, write):
    """Those rules took the side output's 3 pixels, since it is computed last. The deep output sees 7."""
    code = """
        from torch import nn
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.deep, self.side = nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 5), nn.Conv2d(1, 1, 1)
            def forward(self, x):
                x = self.stem(x)
                return self.deep(x), self.side(x)
    """
    write("net.py", code)
    limits = "{receptive_field: {max_increase: 0}}"
    write("dldepth.yaml", f"models: [{{model: net.py, input: 1x1x16x16, baseline: b.json, limits: {limits}}}]")
    cli("check", "--update")
    baseline = json.loads(Path("b.json").read_text())
    assert baseline["totals"]["receptive_field"] == 7
    baseline["totals"]["receptive_field"] = 3
    del baseline["rules_version"]
    write("b.json", json.dumps(baseline))
    assert cli("check").code == 0
    write("net.py", code.replace("1, 1, 5", "1, 1, 7"))
    assert cli("check").code == 1
