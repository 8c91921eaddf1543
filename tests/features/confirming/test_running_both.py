"""Edits on which the graphs and a real run disagree. Each expected verdict follows from the arithmetic of the edit."""

# ruff: noqa: E501

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dl_depth
from dl_depth.features.confirming import trial

SOURCE = """
import math
import random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.stem = nn.Embedding(20, 8), nn.Linear(8, 8)
        self.q, self.k, self.v = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.branches = nn.ModuleDict({name: nn.Linear(8, 8) for name in "abc"})
        self.gain, self.head = nn.Parameter(torch.ones(8)), nn.Linear(8, 20)
        self.register_buffer("rates", 1 / 100 ** (torch.arange(8) / 8), persistent=False)
        self.register_buffer("order", torch.randperm(8), persistent=False)
        self.register_buffer("seen", torch.zeros(8), persistent=False)
        self.noise = np.random.default_rng()

    def forward(self, tokens, mask, labels=None):
        x = self.stem(self.embed(tokens) + (torch.arange(6)[:, None] * self.rates).sin())[..., self.order]
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12) * self.gain
        q, k, v = self.q(x), self.k(x), self.v(x)
        scores = (q @ k.mT / math.sqrt(8)).masked_fill(mask[:, None] == 0, -1e9)
        x = x + F.dropout(scores.softmax(-1), 0.1, self.training) @ v
        x = sum(F.relu6(self.branches[name](x) / 4) for name in "abc")
        x = x * x.sigmoid() * float(np.sqrt(2.0)) - self.seen
        if self.training:
            self.seen = x.detach().mean((0, 1))
            x = x * self.noise.uniform(0.9, 1.1) * random.Random().uniform(0.9, 1.1)
        logits = self.head(x)
        logits = 1e4 * torch.tanh(logits / 1e4)
        if labels is not None:
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=-1)
        return logits
"""
INPUTS = ["1x6:int64", "1x6:int64"]
BY_HAND = "scores = (q @ k.mT / math.sqrt(8)).masked_fill(mask[:, None] == 0, -1e9)\n        x = x + F.dropout(scores.softmax(-1), 0.1, self.training) @ v"
RMS_NORM = "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12) * self.gain"
FUSED = "x = x + F.scaled_dot_product_attention(q, k, v, {}, 0.1 * self.training)"
SAME = {
    "fused attention": (BY_HAND, FUSED.format("mask[:, None].bool()")),
    "a scale that moves": ("q @ k.mT / math.sqrt(8)", "(q / 8**0.25) @ (k / 8**0.25).mT"),
    "another way to mask": ("-1e9", "-math.inf"),
    "a fused norm": (RMS_NORM, "F.rms_norm(x, [8], self.gain, 1e-12)"),
    "a fused activation": ("x * x.sigmoid()", "F.silu(x)"),
    "a sum in another order": ('/ 4) for name in "abc"', '/ 4) for name in "cab"'),
    "the same table": ("1 / 100 ** (torch.arange(8) / 8)", "torch.exp(-math.log(100) * torch.arange(8.0) / 8)"),
    "a constant of float32's precision": ("float(np.sqrt(2.0))", "1.4142135"),
    "a new initialisation": ('self.register_buffer("rates"', 'nn.init.trunc_normal_(self.q.weight); self.register_buffer("rates"'),
    "a cast to float32": ("self.head(x)", "self.head(x.float())"),
}  # fmt: skip
DIFFERENT = {
    "a mask that is ignored": (BY_HAND, FUSED.format("None")),
    "samples that mix": ("- self.seen", "- self.seen + x.mean(0) - x"),
    "labels that are not shifted": ("labels[:, 1:]", "labels[:, :-1]"),
    "rounding to 16 bits": ("self.head(x)", "self.head(x.half().float())"),
    "state that no checkpoint holds": ("x.detach().mean((0, 1))", "x.detach().amax((0, 1))"),
}
NOT_REACHED = {
    "a fused norm with another epsilon": (RMS_NORM, "F.rms_norm(x, [8], self.gain, 1e-11)", "epsilon 1e-12 to 1e-11"),
    "a bound removed": ("F.relu6(", "F.relu(", "bound 6 removed"),
    "a bound added": ("self.head(x)", "self.head(torch.minimum(x, torch.tensor(1e3)))", "bound 1000 added"),
    "a gradient clipped": (
        "logits = 1e4",
        "x.requires_grad and x.register_hook(lambda it: it.clamp(-1e3, 1e3)); logits = 1e4",
        "clamp -1000 1000",
    ),
    "a soft cap removed": ("1e4 * torch.tanh(logits / 1e4)", "logits", "soft cap 10000 removed"),
    "another soft cap": ("1e4", "2e4", "10000 to 20000"),
    "another label to ignore": ("ignore_index=-1", "ignore_index=-2", "ignore_index -1 to -2"),
}


def edited(old, new, source=SOURCE, inputs=INPUTS, **options):
    assert old in source
    Path("before.py").write_text(source)
    Path("after.py").write_text(source.replace(old, new))
    return dl_depth.compare(["before.py:Net", "after.py:Net"], inputs, **options)


def words(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize("name", SAME)
def test_graphs_that_agree_in_a_run_are_the_same(name):
    found = edited(*SAME[name])
    assert (found.existing_weights, found.run.outcome, found.changes) == ("same", "same", []), found


@pytest.mark.parametrize("name", DIFFERENT)
def test_the_run_reaches_what_a_profiles_inputs_pass_by(name):
    found = edited(*DIFFERENT[name])
    assert (found.existing_weights, found.run.outcome) == ("changed", "differs"), found
    assert all(change.source for change in found.changes)


@pytest.mark.parametrize("name", NOT_REACHED)
def test_a_setting_that_the_run_does_not_reach_is_a_change(name):
    old, new, expected = NOT_REACHED[name]
    found = edited(old, new)
    assert (found.existing_weights, found.run.outcome) == ("changed", "same"), found
    assert expected in words(found) and "this input does not show" in words(found)


def stack(forward, layers="nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)"):
    return f"""
import numpy as np
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = {layers}

    def forward(self, x):
        {forward}
"""


def by_chance(step):
    return "import random" + stack(f"x = self.a(x)\n        if self.training: {step}\n        return self.c(self.b(x))")


@pytest.mark.parametrize(
    "step",
    [
        "x = x * x.new_empty(len(x), 1).bernoulli_(0.901)",
        "x = x * torch.bernoulli(0.901 * torch.ones_like(x))",
        "x = x * torch.bernoulli(torch.full_like(x, 0.901))",
        "x = x * (torch.rand_like(x) < 0.901)",
        "x = x * (0.901 + torch.rand(len(x), 1)).floor()",
        "x = 2 * x if random.random() < 0.901 else x",
        "x = 2 * x if 0.901 > np.random.uniform(0, 1) else x",
        "x = 2 * x if torch.rand(1).item() < 0.901 else x",
    ],
)
def test_another_rate_is_a_change_even_if_this_draw_falls_alike(step):
    found = edited("0.901", "0.902", by_chance(step), ["2x8"])
    assert found.existing_weights == "changed" and "0.901" in words(found) and "0.902" in words(found), found
    assert edited("0.901", "(0.901)", by_chance(step), ["2x8"]).existing_weights == "same"


def test_bernoulli_of_a_tensor_is_a_comparison_with_a_uniform_draw():
    spellings = "torch.bernoulli(0.2 * torch.ones_like(x))", "(torch.rand_like(x) < 0.2).to(x.dtype)"
    draws = []
    for spelling in spellings:
        torch.manual_seed(0)
        draws.append(eval(spelling, {"torch": torch, "x": torch.ones(64)}))
    assert torch.equal(*draws)
    assert edited(*spellings, by_chance(f"x = x * {spellings[0]}"), ["16x8"]).existing_weights == "same"


def test_growth_from_another_spelling_is_blamed_on_what_grew():
    source = stack("return self.c(self.b(self.a(x)))")
    found = edited("self.a(x)", "self.a(x @ torch.eye(8))", source, ["2x8"], fail_on=["macs:+0"])
    assert found.violations[0].message.endswith(f"Most of it: (model) (+{2 * 8 * 8}).")


def test_a_rename_has_the_line_of_its_own_layer():
    source = stack("x = self.a(x)\n        x = self.b(x)\n        return self.c(x)")
    (change,) = edited("self.b", "self.middle", source, ["2x8"]).changes
    assert (change.kind, change.source) == ("renamed", "after.py:13")


EQUALIZED = """
import torch
from torch import nn

class Equalized(nn.Linear):
    def forward(self, x):
        return {}.relu()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.style = nn.Sequential(*(Equalized(16, 16) for _ in range(8)))

    def forward(self, z):
        first, second = self.style(z / z.norm(dim=1, keepdim=True)), self.style(-z)
        return first + 2 * second
"""


@pytest.mark.parametrize(
    ("layer", "old", "new"),
    [
        ("nn.functional.linear(x, self.weight * 0.002, self.bias)", "first, second =", "second, first ="),
        ("nn.functional.linear(x, self.weight / 500, self.bias)", "dim=1", "dim=0"),
        ("super().forward(x * 0.002)", "dim=1", "dim=0"),
    ],
)
def test_layers_that_scale_down_hide_no_edit_before_them(layer, old, new):
    assert edited(old, new, EQUALIZED.format(layer), ["4x16"]).existing_weights == "changed"


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("(x * x).clamp(min=1e-9).sqrt()", "(x * x).sqrt().clamp(min=1e-9)", "changed"),
        ("x / (x.var(1, keepdim=True) + 1e-12).sqrt()", "x / (x.std(1, keepdim=True) + 1e-12)", "changed"),
        ("nn.functional.normalize(x)", "x / (x * x).sum(1).sqrt()[:, None].clamp(min=1e-12)", "same"),
    ],
)
def test_an_epsilon_is_held_to_its_side_of_a_root(old, new, verdict):
    assert edited(old, new, stack(f"x = self.a(x); return self.b({old})"), ["4x8"]).existing_weights == verdict


def test_the_last_token_that_a_short_mask_leaves_is_no_padding():
    last = "tags[torch.arange(3), mask.sum(1) - 1]"
    source = stack(f"return self.a(tags).sum(1) + self.b({last})", "nn.Embedding(50, 4), nn.Embedding(50, 4), None")
    source = source.replace("self, x", "self, tags, mask")
    assert edited(last, "tags[:, -1]", source, ["3x7:int64", "3x7:bool"]).existing_weights == "changed"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_parametrized_layer_that_feeds_nothing_is_the_same():
    source = stack("self.b(x); return self.a(x)", "(nn.utils.weight_norm(nn.Linear(8, 8)) for _ in range(3))")
    assert edited("utils.weight", "utils.parametrizations.weight", source, ["2x8"]).existing_weights == "same"


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("y.square().mean()", "y.abs().mean()", "changed"),
        ("y.square().mean()", "y.detach().square().mean()", "changed"),
        ("self.loss =", "self.extra_loss =", "same"),
        ("return y", "self.largest = y.detach().max(); return y", "same"),
    ],
)
def test_a_loss_that_is_kept_in_an_attribute_counts(old, new, verdict):
    source = stack("y = self.a(x); self.loss = y.square().mean(); return y")
    assert edited(old, new, source, ["2x8"]).existing_weights == verdict


def test_a_rare_choice_is_taken_by_one_sample():
    source = by_chance("x = torch.where(torch.rand(len(x), 1) < 0.01, 7.0, x)")
    assert edited("7.0, x", "x.flip(1), x", source, ["2x8"]).run.outcome == "differs"


def test_weights_that_are_untied_start_equal():
    source = stack("return self.b(self.a(x))").replace(
        "\n\n    def forward", "; self.b.weight = self.a.weight\n    def forward"
    )
    assert edited("; self.b.weight = self.a.weight", "", source, ["2x8"]).run.detail.startswith("gradients differ")


def test_an_unused_parameter_does_not_cut_off_its_layer(cli):
    source = stack("return self.c(self.b(self.a(x)))")
    Path("net.py").write_text(source)
    cli("check", "--init", "net.py:Net", "-i", "2x8")
    Path("net.py").write_text(
        source.replace("\n\n    def forward", "; self.b.gain = nn.Parameter(torch.ones(8))\n    def forward")
    )
    assert "No output depends on a parameter of b." in words(cli("check").out)


@pytest.mark.parametrize("new", ["ids.clamp(max=998)", "ids.masked_fill(ids >= 999, 1)"])
def test_a_bound_on_integers_is_a_change(new):
    source = stack("return self.a(ids)", "nn.Embedding(1000, 4), None, None").replace("self, x", "self, ids")
    assert edited("self.a(ids)", f"self.a({new})", source, ["1x2:int64"]).existing_weights == "changed"


def test_work_in_numpy_is_placed_and_sized():
    source = stack(
        "return self.c(self.b(torch.from_numpy(self.a(x).detach().numpy() * 1.0)))",
        "nn.Linear(8, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)",
    )
    found = edited("* 1.0", "* 1.25", source, ["4x8"])
    assert (found.run.first_layer, found.run.source, found.existing_weights) == ("b", "after.py:12", "changed")
    assert 0.2 <= found.run.difference < 0.5  # the rest is linear, so it is 0.25 / 1.25, which projections estimate


TOKENS = "nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 8)"
IMAGES = "nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.MaxPool2d(2)"
TABLE = "nn.Linear(8, 8), nn.Linear(8, 8), torch.arange(40.0).clamp(max=99)"


@pytest.mark.parametrize(
    ("source", "old", "new", "inputs"),
    [
        (
            stack("return self.c(self.b(self.a(x)) * (x > 0)[..., None])", TOKENS),
            " * (x > 0)[..., None]",
            "",
            "1x8:int64",
        ),
        (
            stack("return self.c(self.b(self.a(x)) * (x != 3)[..., None])", TOKENS),
            " * (x != 3)[..., None]",
            "",
            "1x8:int64",
        ),
        (stack("return self.c(self.b(self.a(x))) * (x > 0)"), "x > 0", "x >= 0", "2x8"),
        (stack("return self.c(self.b(self.a(x)))", IMAGES), "MaxPool2d(2", "MaxPool2d(2, ceil_mode=True", "2x2x4x4"),
        (stack("return self.c(self.b(self.a(x)))", TOKENS), "20, 8", "20, 8, max_norm=50", "1x8:int64"),
        (stack("return self.b(self.a(x) + self.c[:8])", TABLE), "max=99", "max=20", "2x8"),
    ],
    ids=["padding is 0", "padding is 3", "a zero", "ceil_mode", "max_norm", "the end of a table"],
)
def test_what_other_inputs_would_show_is_a_change(source, old, new, inputs):
    assert edited(old, new, source, [inputs]).existing_weights == "changed"


def test_checkpointing_that_updates_a_norm_twice_is_a_change(monkeypatch):
    monkeypatch.setattr(trial, "_WORTH_A_QUICK_RUN", 0)
    source = stack("return self.c(self.b(self.a(x)))", IMAGES).replace(
        "import numpy", "import torch.utils.checkpoint, numpy"
    )
    found = edited(
        "self.b(self.a(x))",
        "torch.utils.checkpoint.checkpoint(self.b, self.a(x), use_reentrant=True)",
        source,
        ["2x2x4x4"],
    )
    assert (found.existing_weights, found.run.first_layer) == ("changed", "b")


def test_the_parametrized_weight_norm_takes_the_old_ones_keys():
    old, new = (norm(nn.Linear(8, 8)) for norm in (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm))
    new.load_state_dict(old.state_dict())
    source = stack(
        "return self.c(self.b(self.a(x)))", "nn.utils.weight_norm(nn.Linear(8, 8)), nn.ReLU(), nn.Linear(8, 8)"
    )
    assert edited("utils.weight_norm", "utils.parametrizations.weight_norm", source, ["2x8"]).existing_weights == "same"


def test_a_weight_that_another_layer_reads_first_is_no_change():
    source = stack(
        "return self.c(self.b.weight[(x @ self.b.weight.T + x.pow(2).sum(1, True) * self.b.weight.sum() * 0).argmin(1)])"
    )
    assert edited(" + x.pow(2).sum(1, True) * self.b.weight.sum() * 0", "", source, ["4x8"]).existing_weights == "same"


def test_a_change_behind_an_argmax_is_seen():
    source = stack("return self.c(self.b(self.a(x))).argmax(-1)")
    assert edited("self.a(x)", "self.a(x) * 1.001", source, ["2x8"]).run.outcome == "differs"


def test_a_change_at_the_start_of_a_deep_stack_is_seen():
    layers = "nn.Linear(8, 8), nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(150))), nn.Linear(8, 8)"
    source = stack("return self.c(self.b(nn.functional.gelu(self.a(x))))", layers)
    assert edited("self.a(x))", "self.a(x), approximate='tanh')", source, ["2x8"]).existing_weights == "changed"


def test_a_chaotic_model_is_left_to_its_graph():
    """The logistic map doubles an error at each step, so after 200 no two spellings agree."""
    loop = "y = self.a(x).sigmoid()\n        for _ in range(200): y = 4 * y * (1 - y)\n        return self.c(self.b(y))"
    found = edited("4 * y * (1 - y)", "4 * y - 4 * y * y", stack(loop), ["2x8"])
    assert (found.run.outcome, "rounding alone" in found.run.detail) == ("unconfirmed", True)


def test_a_model_that_is_too_large_gets_other_words(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_PARAMS", 100)
    unchanged, respelled = edited("", ""), edited(*SAME["a fused activation"])
    assert "the graph is the same. No run confirms this, since it has over 100 parameters" in words(unchanged)
    assert "may compute something else" in words(respelled) and "compute the same" not in words(unchanged)


def test_a_renaming_comes_from_the_wiring():
    renamed = SOURCE.replace("self.q, self.k, self.v =", "self.third, self.first, self.second =")
    renamed = renamed.replace("self.q(x), self.k(x), self.v(x)", "self.first(x), self.second(x), self.third(x)")
    found = edited(SOURCE, renamed)
    assert (found.keys.renamed, found.run.outcome) == ({"q.": "first.", "k.": "second.", "v.": "third."}, "same")


def test_an_autocast_guard_shows_under_amp():
    guarded = "with torch.autocast('cuda', enabled=False): y = self.b(self.a(x).float())\n        return self.c(y)"
    arguments = "with torch.autocast('cuda', enabled=False): ", "", stack(guarded), ["2x8"]
    assert edited(*arguments).existing_weights == "same"
    found = edited(*arguments, amp="bfloat16")
    assert (found.existing_weights, "float32 to bfloat16" in words(found)) == ("changed", True)


def test_a_model_in_16_bits_is_run_wide():
    assert edited(*SAME["fused attention"], dtype="bfloat16").existing_weights == "same"
    assert edited(*DIFFERENT["a mask that is ignored"], dtype="bfloat16").run.outcome == "differs"


def test_modules_that_are_passed_in_keep_their_weights():
    class Swish(nn.Module):
        def forward(self, x):
            return x * x.sigmoid()

    first, second = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), act) for act in (nn.SiLU(), Swish()))
    before = {key: tensor.clone() for key, tensor in second.state_dict().items()}
    assert dl_depth.compare([first, second], ["3x4"]).existing_weights == "same"
    torch.testing.assert_close(dict(second.state_dict()), before, rtol=0, atol=0)
    assert torch.get_default_dtype() == torch.float32


@pytest.fixture
def gate(write):
    def after(*edits, source=SOURCE, settings=f"input: {INPUTS}, fail_on: [silent_change]"):
        write("net.py", source)
        write("dldepth.yaml", f"models: [{{model: 'net.py:Net', baseline: net.json, {settings}}}]")
        assert dl_depth.check(update=True).ok
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        write("net.py", source)
        return dl_depth.check().models[0]

    return after


NO_BIAS = ("nn.Embedding(20, 8), nn.Linear(8, 8)", "nn.Embedding(20, 8), nn.Linear(8, 8, bias=False)")
WIDER_HEAD = ("nn.Linear(8, 20)", "nn.Linear(8, 24)")


@pytest.mark.parametrize("weights", [NO_BIAS, WIDER_HEAD])
def test_each_edit_is_judged_alone(gate, weights):
    assert gate(weights).ok
    assert gate(weights, SAME["fused attention"]).ok
    assert not gate(weights, DIFFERENT["a mask that is ignored"]).ok
    assert not gate(weights, ("F.relu6(", "F.relu(")).ok


def test_a_resized_head_hides_no_change_before_it(gate):
    source = stack("return self.c(self.b(torch.from_numpy(self.a(x).detach().numpy() * 1.0)))")
    wider = "nn.Linear(8, 8)\n", "nn.Linear(8, 9)\n"
    settings = "input: 4x8, fail_on: [silent_change]"
    assert gate(wider, source=source, settings=settings).ok
    assert not gate(wider, ("* 1.0", "* 1.1"), source=source, settings=settings).ok


@pytest.mark.parametrize("edit", [(".relu()", ""), (", padding_idx=0", ""), ("self.a(x))", "self.a(x.flip(1)))")])
def test_a_resize_hides_no_edit_among_the_layers_that_it_resizes(gate, edit):
    source = stack(
        "return self.c(self.b(self.a(x)).relu())",
        "nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 6), nn.Linear(6, 8)",
    )
    resizes = [("(20, 8", "(21, 8"), ("8, 6), nn.Linear(6", "8, 5), nn.Linear(5")]
    settings = "input: '2x4:int64', fail_on: [silent_change]"
    assert gate(*resizes, source=source, settings=settings).ok
    assert not gate(*resizes, edit, source=source, settings=settings).ok


def test_a_loss_of_another_shape_is_a_change():
    source = stack("y = self.c(self.b(self.a(x)))\n        return y.square().mean() if self.training else y")
    assert edited("y.square().mean()", "torch.zeros(1) + (y * y).mean()", source, ["2x8"]).existing_weights == "changed"


def test_a_row_of_one_loads_into_a_scalar():
    source = stack(
        "return self.b(self.a(x)) * self.c", "nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(torch.ones([1]))"
    )
    found = edited("ones([1])", "ones([])", source, ["2x8"])
    runpy.run_path("after.py")["Net"]().load_state_dict(runpy.run_path("before.py")["Net"]().state_dict())
    assert found.existing_weights == "same"


def test_a_model_may_write_a_tensor_with_a_graph_into_one_that_it_holds():
    source = stack(
        "y = self.b(self.a(x))\n        self.c.copy_(y.mean(0))\n        return y",
        "nn.Linear(8, 8), nn.Linear(8, 8), torch.zeros(8)",
    )
    assert edited("", "", source, ["2x8"]).existing_weights == "same"


def test_lengths_that_only_pass_through_are_full_and_odd():
    source = stack("return self.c(self.b(self.a(x))), lengths >> 2").replace("(self, x)", "(self, x, lengths)")
    assert edited("lengths >> 2", "(lengths + 1) >> 2", source, ["2x40x8", "2:int64"]).run.outcome == "differs"


def test_a_frozen_parameter_may_become_a_buffer_and_back():
    frozen = "self.table = nn.Parameter(torch.arange(8.0), requires_grad=False)"
    buffer = "self.register_buffer('table', torch.arange(8.0))"
    source = stack("return self.b(self.a(x) + self.table)", f"nn.Linear(8, 8), nn.Linear(8, 8), None; {frozen}")
    assert edited(frozen, buffer, source, ["2x8"]).existing_weights == "same"
    assert edited(buffer, frozen, source.replace(frozen, buffer), ["2x8"]).existing_weights == "same"


def test_a_weaker_mask_in_a_buffer_is_a_change():
    source = stack(
        "return (self.b(self.a(x)) + self.c).softmax(-1)",
        "nn.Linear(8, 8), nn.Linear(8, 8), -100 * torch.ones(8, 8).triu(1)",
    )
    assert edited("-100", "-50", source, ["8x8"]).existing_weights == "changed"


def test_a_model_that_takes_a_log_determinant_is_run():
    layers = "nn.Linear(8, 8), nn.ModuleList(nn.Linear(8, 8) for _ in range(12)), None"
    source = stack("return self.a(x) + sum(layer.weight.logdet() for layer in self.b)", layers)
    assert edited("", "", source, ["2x8"]).run.outcome == "same"


def test_a_new_initialisation_passes_where_shapes_depend_on_values(gate):
    source = stack("y = self.a(x)\n        return self.c(self.b(y[y[:, 0] > 0]))")
    shifted = "\n\n    def forward", "\n        nn.init.constant_(self.a.bias, 9)\n\n    def forward"
    settings = "input: 64x8, fail_on: [silent_change, changed_outputs], limits: {macs: {max_increase: 0}}"
    outcome = gate(shifted, source=source, settings=settings)
    assert outcome.ok, outcome.violations


def test_a_new_initialisation_passes_where_only_training_reads_values(gate):
    source = stack(
        "y = self.a(x)\n        return self.c(self.b(y.roll(int(y[0].argmax()), 1) if self.training else y))"
    )
    for place in (2, 5):
        shifted = "\n\n    def forward", f"\n        self.a.bias.data[{place}] = 99\n\n    def forward"
        assert gate(shifted, source=source, settings="input: 4x8, fail_on: [silent_change]").ok


def test_a_fingerprint_holds_on_another_processor_thread_count_and_hash_seed(gate):
    source = SOURCE.replace('/ 4) for name in "abc"', '/ 4) for name in set("abc")')
    assert gate(source=source).run.outcome == "same"
    elsewhere = {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_CBWR": "COMPATIBLE",
        "OMP_NUM_THREADS": "3",
        "PYTHONHASHSEED": "7",
    }
    command = [sys.executable, "-m", "dl_depth", "check", "--json"]
    done = subprocess.run(command, env=os.environ | elsewhere, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["models"][0]["run"]["outcome"]) == (0, "same"), done.stdout


def test_a_larger_model_is_confirmed_in_float32_and_still_shows_a_hidden_change(gate, monkeypatch):
    monkeypatch.setattr(trial, "_WORTH_A_QUICK_RUN", 0)
    source = stack("return self.c(self.b(torch.from_numpy(self.a(x).detach().numpy() * 1.0)))")
    settings = "input: 4x8, fail_on: [silent_change]"
    assert gate(source=source, settings=settings).run.detail.startswith("outputs and buffers agree")
    assert gate(("* 1.0", "* 1.001"), source=source, settings=settings).run.outcome == "differs"


def test_a_buffer_that_holds_nan_is_not_taken_for_updated(gate):
    buffer = 'self.register_buffer("spare", torch.tensor([{}])); self.noise ='
    source = SOURCE.replace("self.noise =", buffer.format("math.nan"))
    assert gate((buffer.format("math.nan"), buffer.format("1.0")), source=source).ok


NARROWER = [("8, 6), nn.Linear(6", "8, 5), nn.Linear(5")]
AFTER_A_RESIZE = stack(
    "y = self.b(self.a(x).relu())\n        y = y * y.sigmoid()\n        y = self.c(y)\n        return y + 0",
    "nn.Linear(8, 6), nn.Linear(6, 8), nn.Linear(8, 8)",
)
THROUGH_NUMPY = "y + torch.from_numpy(y.detach().numpy() * 0.5)"


@pytest.mark.parametrize("place", ["y * y.sigmoid()", "y + 0"])
def test_a_resize_hides_no_change_after_it(gate, place):
    options = {
        "source": AFTER_A_RESIZE.replace(place, THROUGH_NUMPY),
        "settings": "input: 4x8, fail_on: [silent_change]",
    }
    assert gate(*NARROWER, **options).ok
    assert not gate(*NARROWER, ("* 0.5", "* 0.6"), **options).ok


def test_a_resize_hides_no_change_that_only_training_shows(gate):
    source = AFTER_A_RESIZE.replace("y * y.sigmoid()", THROUGH_NUMPY)
    edit = ("* 0.5", "* (0.6 if self.training else 0.5)")
    assert not gate(*NARROWER, edit, source=source, settings="input: 4x8, fail_on: [silent_change]").ok


def test_another_spelling_after_a_resize_is_no_change(gate):
    options = {"source": AFTER_A_RESIZE, "settings": "input: 4x8, fail_on: [silent_change]"}
    assert gate(*NARROWER, ("y * y.sigmoid()", "nn.functional.silu(y)"), **options).ok
    assert not gate(*NARROWER, ("y * y.sigmoid()", "nn.functional.mish(y)"), **options).ok


def test_a_change_in_what_numpy_chooses_by_is_seen():
    forward = "y = self.a(x)\n        return self.b(y)[np.argsort((y * 1.0).detach().numpy()[:, 0])]"
    assert edited("(y * 1.0)", "(y + 1e-3 * y.flip(1))", stack(forward), ["2x8"]).existing_weights == "changed"


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ("y + 0.5 * self.c", "changed"),
        ("y.masked_fill(self.c < 0, -torch.inf)", "changed"),
        ("self.c[None][0] + y", "same"),
    ],
)
def test_a_finite_mask_is_compared_by_its_value(new, verdict):
    layers = "nn.Linear(8, 8), nn.Linear(8, 8), -100 * torch.ones(8, 8).triu(1)"
    source = stack("y = self.b(self.a(x))\n        return (y + self.c).softmax(-1)", layers)
    assert edited("y + self.c", new, source, ["8x8"]).existing_weights == verdict


@pytest.mark.parametrize(("bound", "verdict"), [(100, "same"), (50, "changed")])
def test_a_bound_may_move_past_an_exponential(bound, verdict):
    layers = "nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(torch.ones(8))"
    source = stack("return self.b(self.a(x)) * self.c.clamp(max=np.log(100)).exp()", layers)
    found = edited("clamp(max=np.log(100)).exp()", f"exp().clamp(max={bound})", source, ["2x8"])
    assert found.existing_weights == verdict


RENAMING = """
from torch import nn

class Old(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.b(self.a(x).relu())

class New(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def _load_from_state_dict(self, state, prefix, *rest):
        for old, new in {names}.items():
            for part in ("weight", "bias"):
                if f"{{old}}.{{part}}" in state:
                    state[f"{{new}}.{{part}}"] = state.pop(f"{{old}}.{{part}}")
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return self.head(self.stem(x).relu())
"""


@pytest.mark.parametrize("names", [{"a": "stem", "b": "head"}, {"a": "head", "b": "stem"}, {"a": "stem"}], ids=str)
def test_a_hook_that_renames_keys_is_judged_as_a_real_load_is(names):
    Path("net.py").write_text(RENAMING.format(names=names))
    classes = runpy.run_path("net.py")
    old, new, x = classes["Old"](), classes["New"](), torch.randn(2, 8)
    try:
        new.load_state_dict(old.state_dict())
        expected = "same" if torch.equal(old(x), new(x)) else "changed"
    except RuntimeError:
        expected = "incompatible"
    assert dl_depth.compare(["net.py:Old", "net.py:New"], ["2x8"]).existing_weights == expected


def test_a_removed_function_is_placed_at_the_line_beside_it():
    source = stack("y = self.a(x).relu()\n        y = self.b(y)\n        return y.softmax(1)")
    line = next(number for number, text in enumerate(source.splitlines(), 1) if ".relu()" in text)
    (change,) = edited(".relu()", "", source, ["2x8"]).changes
    assert change.source.endswith(f":{line}")


@pytest.mark.parametrize(
    ("new", "verdict"), [("self.c", "changed"), ("self.c.abs()", "changed"), ("self.c.clamp(min=0)", "same")]
)
def test_what_is_done_to_a_negative_scale_is_compared(new, verdict):
    layers = "nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(torch.ones(8))"
    source = stack("return self.b(self.a(x)) * self.c.relu()", layers)
    assert edited("self.c.relu()", new, source, ["2x8"]).existing_weights == verdict


@pytest.mark.parametrize(("reuses", "verdict"), [("not self.training", "changed"), ("False", "same")])
def test_a_cache_that_outlives_a_step_of_training_is_seen(reuses, verdict):
    forward = "if CACHED and hasattr(self, 'w'): return self.b(x @ self.w)\n"
    forward += "        self.w = self.a.weight.tanh()\n        return self.b(x @ self.w)"
    source = stack(forward).replace("CACHED", "None")
    assert edited("if None", f"if {reuses}", source, ["2x8"]).existing_weights == verdict


@pytest.mark.parametrize(
    "mean",
    [
        "total / torch.bincount(rows[:, 0], minlength=2)[:, None].clamp(min=1)",
        "y.new_zeros(2, 8).scatter_reduce(0, rows, y, 'mean', include_self=False)",
    ],
)
def test_a_count_that_is_kept_from_zero_has_several_spellings(mean):
    by_hand = "total / y.new_zeros(2, 8).scatter_add(0, rows, torch.ones_like(y)).clamp(min=1)"
    forward = "y = self.b(self.a(x))\n        rows = (x[:, :1] > 0).long().expand(-1, 8)\n"
    forward += f"        total = y.new_zeros(2, 8).scatter_add(0, rows, y)\n        return {by_hand}"
    assert edited(by_hand, mean, stack(forward), ["6x8"]).existing_weights == "same"


def test_a_weight_that_only_training_uses_is_not_cut_off(gate):
    layers = "nn.Linear(8, 8), nn.Linear(8, 8), None"
    source = stack("return self.b(self.a(x))", layers)
    noisy = ("return self.b(self.a(x))", "return self.b(self.a(x)) + (self.c * torch.randn(8) if self.training else 0)")
    weight = (layers, layers.replace("None", "nn.Parameter(torch.ones(8))"))
    options = {"source": source, "settings": "input: 4x8, fail_on: [cut_off_layer]"}
    assert gate(noisy, weight, **options).ok
    assert not gate(weight, **options).ok


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("torch.min(100 * torch.ones_like(y), y)", "torch.min(50 * torch.ones_like(y), y)", "changed"),
        ("torch.min(100 * torch.ones_like(y), y)", "y.clamp(max=100)", "same"),
        ("torch.cat([y, torch.full([2, 1], 1e10)], 1).tanh()", "torch.cat([y, torch.full([2, 1], 1e5)], 1).tanh()", "changed"),
        ("torch.cat([y, torch.full([2, 1], 1e10)], 1).tanh()", "nn.functional.pad(y, (0, 1), value=1e10).tanh()", "same"),
    ],
)  # fmt: skip
def test_a_number_that_no_input_reaches_is_compared_in_a_tensor_too(old, new, verdict):
    source = stack(f"y = self.b(self.a(x))\n        return {old}")
    assert edited(old, new, source, ["2x8"]).existing_weights == verdict


def test_the_default_epsilon_of_rms_norm_is_that_of_its_dtype():
    source = SOURCE.replace(RMS_NORM, "F.rms_norm(x, [8], self.gain)")
    by_hand = RMS_NORM.replace("1e-12", "torch.finfo(x.dtype).eps")
    assert edited("F.rms_norm(x, [8], self.gain)", by_hand, source).changes == []
    assert "epsilon 1.1921e-07 to 1e-12" in words(edited("F.rms_norm(x, [8], self.gain)", RMS_NORM, source))


def test_a_model_that_checks_the_dtype_of_its_table_is_run():
    source = SOURCE.replace("        self.noise =", "        self.rates = self.rates.bfloat16()\n        self.noise =")
    source = source.replace(
        "        x = self.stem(", "        assert self.rates.dtype == torch.bfloat16\n        x = self.stem("
    )
    assert edited(*SAME["fused attention"], source).run.outcome == "same"
    assert edited(*DIFFERENT["a mask that is ignored"], source).run.outcome == "differs"


@pytest.mark.parametrize(("momentum", "outcome"), [(0.1, "same"), (None, "differs")])
def test_a_count_of_batches_matters_only_through_the_statistics(momentum, outcome):
    source = f"""
import torch.nn.functional as F
from torch import nn
class Net(nn.BatchNorm1d):
    def __init__(self): super().__init__(4, momentum={momentum})
    def forward(self, x): return super().forward(x)
"""
    by_hand = "F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training, 0.1)"
    assert edited("super().forward(x)", by_hand, source, ["3x4"]).run.outcome == outcome


def test_a_baseline_without_a_run_says_so_when_it_is_written(cli, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_PARAMS", 10)
    Path("net.py").write_text(SOURCE)
    assert (
        "Its baseline holds no run, since it has over"
        in cli("check", "--init", "net.py:Net", "-i", INPUTS[0], "-i", INPUTS[1]).text
    )


DISTRIBUTIONS = """
from torch import distributions as D, nn
class Wrapper:
    def __init__(self, inner, bound): self._inner, self.bound = inner, bound
    def sample(self): return self._inner.sample().clamp(max=self.bound)
class Net(nn.Linear):
    def __init__(self): super().__init__(4, 3)
    def forward(self, x):
        y = super().forward(x)
        squashed = D.TransformedDistribution(D.Normal(y, 1), [D.TanhTransform(), D.AffineTransform(0, 2)])
        return D.OneHotCategorical(logits=y / 0.5), Wrapper(D.Independent(D.Normal(y, 1), 1), 3.0), squashed
"""


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("y / 0.5", "y / 0.1", "differs"),
        ("1), 1), 3.0", "1), 0), 3.0", "differs"),
        ("3.0", "None", "differs"),
        ("(0, 2)", "(0, 5)", "differs"),
        ("y / 0.5)", "y + y, validate_args=False)", "same"),
    ],
)
def test_a_distribution_is_compared_through_its_wrappers_and_private_parts(old, new, outcome):
    assert edited(old, new, DISTRIBUTIONS, ["2x4"]).run.outcome == outcome


def test_a_table_that_an_input_looks_up_is_named():
    source = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.table = torch.arange(40.0).view(10, 4) / 10
    def forward(self, positions): return super().forward(self.table[positions])
"""
    (change,) = edited("/ 10", "/ 20", source, ["2x5:int64"]).changes
    assert "table was 0..3.9 with mean 1.95, and is 0..1.95 with mean 0.975" in change.detail


def test_a_codebook_that_starts_empty_is_filled_for_the_run():
    source = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("codes", torch.zeros(16, 4))
    def forward(self, x):
        y = super().forward(x)
        return y + (self.codes[(y @ self.codes.T).argmax(-1)] - y).detach()
"""
    assert edited("argmax", "argmin", source, ["8x4"]).run.outcome == "differs"


def test_a_branch_that_is_no_longer_called_is_one_edit():
    source = """
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.deep = nn.Linear(4, 1), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    def forward(self, x): return self.wide(x) + self.deep(x)
"""
    (change,) = edited(" + self.deep(x)", "", source, ["2x4"]).changes
    assert (change.kind, change.params, change.macs) == ("removed", 0, -2 * (4 * 8 + 8))
    assert "the weights stay, unused" in change.detail


EARLY_EXIT = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        x = self.first(x)
        if x.sigmoid().mean() > 0.95:
            return x
        return self.second(x)
"""


def test_another_threshold_for_a_branch_is_a_change_and_a_new_assertion_is_none():
    (change,) = edited("0.95", "0.9", EARLY_EXIT, ["8x4"]).changes
    assert change.detail == "threshold of a branch 0.95 to 0.9"
    assert (
        edited(
            "        x = self.first", "        assert x.max() < 99\n        x = self.first", EARLY_EXIT, ["8x4"]
        ).changes
        == []
    )


def test_a_number_of_results_that_follows_from_initial_weights_is_no_change(cli):
    source = EARLY_EXIT.replace("return self.second(x)", "y = self.second(x)\n        return y[y > 0] * 2")
    Path("net.py").write_text(source)
    assert cli("check", "--init", "net.py:Net", "-i", "64x4").code == 0
    source = source.replace("y[y > 0] * 2", "(y + y)[y > 0]")
    Path("net.py").write_text(
        source.replace("    def forward", "        nn.init.constant_(self.second.bias, 9)\n    def forward")
    )
    assert cli("check").code == 0


def test_a_running_sum_that_starts_with_the_second_step_is_compared():
    source = """
from torch import nn
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.total = None
    def forward(self, x):
        if not self.training:
            return super().forward(x)
        self.total = x if self.total is None else 0.99 * self.total + x
        return super().forward(self.total)
"""
    found = edited("0.99", "0.9", source, ["2x4"])
    assert found.run.outcome == "differs" and "in a second training pass" in found.run.detail


def test_a_constructor_that_now_fails_in_plain_pytorch_does_not_pass(cli):
    source = """
from torch import nn
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4000, 400)
        self.weight.view(4, -1).data[:, 4] += 1
"""
    Path("net.py").write_text(source)
    assert cli("check", "--init", "net.py:Net", "-i", "2x4000").code == 0
    Path("net.py").write_text(source.replace(".data", ""))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        runpy.run_path("net.py")["Net"]()
    outcome = cli("check")
    assert (outcome.code, "leaf Variable" in outcome.text) == (2, True)


def test_a_saved_mask_that_is_inverted_along_with_its_code_is_a_change():
    source = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mask", torch.ones(6, 6).tril() == 1)
    def forward(self, x): return super().forward(x).masked_fill(self.mask == 1, 0)
"""
    found = edited("== 1", "== 0", source, ["6x6"])
    old, new = (runpy.run_path(file)["Net"]() for file in ("before.py", "after.py"))
    new.load_state_dict(old.state_dict())
    assert not torch.equal(old(torch.ones(6, 6)), new(torch.ones(6, 6)))
    assert found.existing_weights == "changed" and "bring back buffers" in words(found)


def test_a_second_name_for_a_layer_changes_only_the_keys(cli):
    plain, aliased = (
        SOURCE,
        SOURCE.replace("        self.noise =", "        self.alias = self.head\n        self.noise ="),
    )
    inputs = [word for shape in INPUTS for word in ("-i", shape)]
    Path("net.py").write_text(plain)
    assert cli("check", "--init", "net.py:Net", *inputs).code == 0
    Path("net.py").write_text(aliased)
    assert [violation.metric for violation in dl_depth.check().models[0].violations] == ["incompatible_weights"]
