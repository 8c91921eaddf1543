"""The verdict on existing weights, with PyTorch as the judge: do real outputs and gradients differ?"""

# ruff: noqa: E501

import json
import runpy
from pathlib import Path

import pytest
import torch

import dl_depth
from dl_depth.features.train_step.recorder import StepRecorder

SOURCE = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

class Round(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.head, self.aux, self.side = nn.Linear(18, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.gain, self.shift = nn.Parameter(torch.ones(6)), nn.Parameter(torch.zeros(6))
        self.backdrop_weight = 0.3
        self.register_buffer("mask", torch.ones(6, 6).tril())
        self.register_buffer("features", torch.randn(6))
        self.register_buffer("average", torch.zeros(6))
        self.offsets = torch.from_numpy(np.linspace(0, 1, 6)).float()

    def forward(self, x):
        a = self.a(x + self.offsets) @ self.mask
        b = self.norm(self.b(a.relu()) * self.features) * self.gain - self.shift
        if self.training:
            self.average.lerp_(b.detach().mean(0), 0.1)
            b = b + 0.1 * torch.randn_like(b)
        c = Round.apply(self.c(b - self.average) * torch.arange(1, 7))
        joined = x.new_zeros(len(x), 18)
        joined[:, :6], joined[:, 6:12], joined[:, 12:] = a, b, c
        scores = self.head(joined + torch.cat([a, b, a], 1)) + a[:, :1] * b[:, 1:2]
        if self.training:
            noise = torch.randn_like(a)
            scores = scores + self.aux(F.dropout(a, 0.5)) * (a + noise) * (c + noise)
        last = self.side(Scale.apply(c))
        last[:, 0] = 0
        return scores, last, torch.arange(4.0)
"""
LAST = "self.offsets = torch.from_numpy"
EDITS = [
    ("0.1 * torch.randn_like(b)", "0.2 * torch.randn_like(b)"),
    ("0.1 * torch.randn_like(b)", "torch.randn_like(b) / 10"),
    ("F.dropout(a, 0.5)", "F.dropout(a, 0.4)"),
    ("F.dropout(a, 0.5)", "F.dropout(a, 0.5, False)"),
    ("F.dropout(a, 0.5)", "nn.Dropout()(a)"),
    ("self.aux(F.dropout(a, 0.5))", "self.aux(F.dropout(b, 0.5))"),
    ("a = self.a(", "self.norm.eval(); a = self.a("),
    ("return -gradient", "return gradient * -1"),
    ("return -gradient", "return gradient * -2"),
    ("return -gradient", "return None"),
    ("Scale.apply(c)", "c"),
    ("self.side(Scale.apply(c))", "self.side(c); scores = Scale.apply(scores)"),
    ("Round.apply(", "torch.round("),
    ("joined = x", "b.requires_grad and b.register_hook(lambda it: it.clamp(-0.01, 0.01)); joined = x"),
    ("joined = x", "b.requires_grad and b.register_hook(lambda it: print(it.norm())); joined = x"),
    ("joined = x", "self.training and b.register_hook(lambda it: it * 2); joined = x"),
    (LAST, f"self.gain.register_hook(lambda it: it * 2); {LAST}"),
    (LAST, f"self.c.register_full_backward_hook(lambda _, into, out: (into[0] / 2,)); {LAST}"),
    ("self.b(a.relu())", "self.b(a.relu().data)"),
    ("torch.ones(6, 6).tril()", "torch.ones(6, 6)"),
    ("torch.ones(6, 6).tril()", "torch.ones(6, 6).triu()"),
    ("torch.ones(6, 6).tril()", "(torch.arange(6)[:, None] >= torch.arange(6)).float()"),
    ("np.linspace(0, 1, 6)", "np.linspace(0, 1, 6)[::-1].copy()"),
    ("np.linspace(0, 1, 6)", "np.arange(6) / 5 + 1e-9"),
    ("torch.arange(1, 7)", "(torch.arange(6) + 1.0)[None]"),
    ("torch.arange(1, 7)", "torch.arange(2, 8)"),
    ("self.backdrop_weight = 0.3", "self.backdrop_weight = 0.4"),
    ("self.backdrop_weight = 0.3", "nn.init.normal_(self.a.weight)"),  # which shifts the draw of `features`
    ("torch.zeros(6))\n        self.offsets", "torch.ones(6))\n        self.offsets"),
    (LAST, f"self.norm.running_mean += 1; {LAST}"),
    ("* self.gain - self.shift", "* self.shift - self.gain"),
    ("self.norm(self.b(a.relu()) * self.features) * self.gain - self.shift", "self.shift - self.norm(self.b(a.relu()) * self.features) * self.gain"),
    ("self.b(a.relu())", "F.linear(a.relu(), self.b.weight, self.b.bias)"),
    ("self.a(x + self.offsets) @ self.mask\n        b = self.norm(self.b(", "self.b(x + self.offsets) @ self.mask\n        b = self.norm(self.a("),
    ("joined[:, :6], joined[:, 6:12],", "joined[:, 6:12], joined[:, :6],"),
    ("[a, b, a]", "[a, b, b]"),
    ("a[:, :1] * b[:, 1:2]", "a[:, 1:2] * b[:, :1]"),
    ("a[:, :1] * b[:, 1:2]", "b[:, 1:2] * a[:, :1]"),
    ("last[:, 0] = 0", "scores[:, 0] = 0"),
    ("last[:, 0] = 0", "last[:, 1] = 0"),
    ("torch.arange(4.0)", "torch.arange(4.0) + 0.5"),
    ("torch.arange(4.0)", "torch.linspace(0, 3, 4)"),
    ("mean(0), 0.1)", "mean(0), 0.5)"),
    ("c + noise", "c + torch.randn_like(c)"),
    ("joined = x", "assert not c.isnan().any(); joined = x"),
]  # fmt: skip
LEARNED = ("features", "average", "running")


def real_results(file):
    """Given the same weights, statistics, inputs and seeds."""
    model, found = runpy.run_path(file)["Net"](), []
    for is_training in (False, True):
        torch.manual_seed(0)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.requires_grad or any(word in name for word in LEARNED):
                tensor.data, tensor.grad = torch.rand(tensor.shape) - 0.4 * tensor.requires_grad, None
        outputs = model.train(is_training)(torch.randn(4, 6))
        sum((output * torch.randn_like(output)).sum() for output in outputs).backward()
        found += outputs
        found += (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters())
    return torch.cat([tensor.detach().flatten() for tensor in found])


def edited(old, new):
    assert old in SOURCE
    Path("before.py").write_text(SOURCE)
    Path("after.py").write_text(SOURCE.replace(old, new))
    return dl_depth.compare(["before.py:Net", "after.py:Net"], ["4x6"])


@pytest.mark.parametrize(("old", "new"), EDITS, ids=lambda text: text[:40])
def test_the_verdict_is_what_real_passes_show(old, new):
    found = edited(old, new)
    is_same = torch.allclose(real_results("before.py"), real_results("after.py"), rtol=1e-4, atol=1e-4)
    assert found.existing_weights == ("same" if is_same else "changed"), found


def test_the_verdict_opens_the_output_and_names_the_keys():
    found = edited("self.head, self.aux, self.side = nn.Linear(18, 6), nn.Linear(6, 6), nn.Linear(6, 6)", "self.head, self.aux, self.side = nn.Linear(18, 6, False), nn.Linear(6, 6), nn.Linear(6, 2)")  # fmt: skip
    assert str(found).splitlines()[2] == "Existing weights no longer load."
    assert (found.keys.unexpected, [resized.key for resized in found.keys.resized]) == (
        ["head.bias"],
        ["side.weight", "side.bias"],
    )
    assert edited("self.aux", "self.extra").keys.renamed == {"aux.": "extra."}


@pytest.fixture
def gate(cli, write):
    def after(old, new, settings="limits: {params: {max_increase: 0}}"):
        write("net.py", SOURCE)
        write("dldepth.yaml", f"models: [{{model: 'net.py:Net', input: 4x6, baseline: net.json, {settings}}}]")
        assert cli("check", "--update").code == 0
        assert cli("check").code == 0
        write("net.py", SOURCE.replace(old, new))
        return cli("check")

    return after


def test_a_model_that_can_no_longer_train_fails_under_any_config(gate):
    outcome = gate("c = Round", "a += self.a(a); c = Round")
    assert outcome.code == 1
    assert "It could train, and now cannot" in outcome.text and "inplace" in outcome.text


def test_a_model_that_needs_targets_is_judged_on_its_eval_pass(cli, write):
    write("net.py", SOURCE.replace("a = self.a(", "assert not self.training, 'no targets'; a = self.a("))
    assert cli("check", "--init", "net.py:Net", "-i", "4x6").code == 0
    outcome = cli("check")
    assert (outcome.code, "It is judged on its eval pass alone" in outcome.text) == (0, True)
    Path("net.py").write_text(Path("net.py").read_text().replace(".tril()", ""))
    assert cli("check").code == 1


def test_batch_norm_is_given_two_samples_to_train_on(write):
    write("net.py", SOURCE)
    assert dl_depth.compare(["net.py:Net"] * 2, ["1x6"]).models[0].behaviour.error is None


def test_other_settings_of_the_step_are_no_growth(gate, cli):
    limits = "limits: {train_memory: {max_increase: 0%}}"
    assert gate("", "", f"train_step: {{optimizer: sgd}}, {limits}").code == 0
    Path("dldepth.yaml").write_text(Path("dldepth.yaml").read_text().replace("sgd", "adamw"))
    outcome = cli("check")
    assert (outcome.code, "other settings" in outcome.text) == (2, True)


def test_a_baseline_passes_on_a_machine_that_rounds_otherwise(gate, cli):
    gate("", "", "fail_on: [silent_change]")
    stored = json.loads(Path("net.json").read_text())
    sketches = [sketch for line in stored["layers"] for sketch in line.get("traits", {}).get("constants", ())]
    for sketch in sketches:
        sketch[:] = [figure + 1e-6 * sketch[0] for figure in sketch]
    Path("net.json").write_text(json.dumps(stored))
    assert (len(sketches) >= 3, cli("check").code) == (True, 0)


def test_a_rate_that_an_older_baseline_guessed_is_no_change(gate, cli):
    gate("", "", "name: net")
    stored = json.loads(Path("net.json").read_text())
    del stored["state"], stored["training"], stored["totals"]["least_activation_memory"]
    stored["layers"][-2].setdefault("traits", {})["dropouts"] = [["", "0.3"]]
    Path("net.json").write_text(json.dumps(stored))
    assert cli("check").code == 0


PYRAMID = """
from torch import nn

def unit():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.neck, self.heads = (nn.ModuleList(unit() for _ in range(3)) for _ in range(3))

    def forward(self, x):
        c1 = self.trunk[0](x)
        c2 = self.trunk[1](c1)
        c3 = self.trunk[2](c2)
        p3 = self.neck[2](c3)
        p2 = self.neck[1](c2 + p3)
        p1 = self.neck[0](c1 + p2)
        return self.heads[0](p3), self.heads[1](p2), self.heads[2](p1)
"""


@pytest.mark.parametrize(("head", "was", "now"), [(0, "p3", "p1"), (0, "p3", "c1"), (1, "p2", "p1"), (1, "p2", "c2")])
def test_a_head_that_reads_another_map_is_one_edit(head, was, now, write):
    write("before.py", PYRAMID)
    write("after.py", PYRAMID.replace(f"heads[{head}]({was})", f"heads[{head}]({now})"))
    changes = dl_depth.compare(["before.py:Net", "after.py:Net"], ["2x4x8x8"]).changes
    assert [(change.kind, change.module) for change in changes] == [("rewired", f"heads.{head}.0")]


def test_a_machine_that_is_too_small_changes_no_verdict(gate, cli, monkeypatch):
    """The gate cannot judge there; and a baseline that was written there passes on a larger one."""
    gate("", "", "fail_on: [silent_change]")
    with monkeypatch.context() as small:
        small.setattr(StepRecorder, "most_operators", 5)
        assert cli("check").code == 2
        assert cli("check", "--update").code == 0
    assert cli("check").code == 0


def test_the_chance_of_skipping_a_layer_is_compared():
    """No one seed shows this, so the expected verdict is not taken from real passes."""
    source = SOURCE.replace("joined = x", "c = c if torch.rand([]) < 1e-9 else c * 2; joined = x")
    for name, text in (("before.py", source), ("after.py", source.replace("1e-9", "2e-9"))):
        Path(name).write_text(text)
    assert dl_depth.compare(["before.py:Net", "after.py:Net"], ["4x6"]).existing_weights == "changed"


@pytest.mark.parametrize("is_saved", [True, False])
def test_old_weights_compute_something_else_only_if_they_lack_the_changed_buffer(write, is_saved):
    source = f"""
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]), persistent={is_saved})
    def forward(self, x):
        return super().forward(x - self.mean)
"""
    write("old.py", source)
    write("new.py", source.replace("0.4", "0.1"))
    old, new = (runpy.run_path(file)["Net"]() for file in ("old.py", "new.py"))
    new.load_state_dict(old.state_dict())
    differs = not torch.equal(old(torch.ones(3)), new(torch.ones(3)))
    text = str(dl_depth.compare(["old.py:Net", "new.py:Net"], ["2x3"]))
    assert ("Existing weights load, but compute something else." in text) == differs
    assert ("A new model starts from others." in text) != differs
