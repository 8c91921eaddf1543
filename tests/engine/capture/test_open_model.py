"""One place runs the model: how often it builds, what it patches, and the traces that it keeps."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import dl_depth
from dl_depth.engine.capture import patches
from dl_depth.engine.graph.trace import Phase
from dl_depth.features.diff.changes import diff
from dl_depth.features.hardware import latency
from dl_depth.features.profile import profiling
from dl_depth.features.profile.metrics import architecture_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.reporting import build_report


@pytest.mark.parametrize(
    ("options", "passes"),
    [({}, 2), ({"latency": True, "gradients": True}, 4), ({"train_step": True, "hardware": "h100"}, 3)],
)
def test_each_kind_of_pass_builds_each_model_once(options, passes, monkeypatch):
    """A diff has two passes of its own: one in eval mode, and one in training."""
    monkeypatch.setattr(latency, "SECONDS", 0)
    built = []

    def factory(width):
        return lambda: built.append(width) or nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2))

    dl_depth.compare({"a": factory(3), "b": factory(5)}, ["2x4"], **options)
    assert sorted(built) == [3] * passes + [5] * passes


class Reversal(torch.autograd.Function):
    scale = -1.0

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient * Reversal.scale


class Adversarial(nn.Module):
    def __init__(self, noise=False):
        super().__init__()
        self.first, self.last, self.noise = nn.Linear(4, 6), nn.Linear(6, 2), noise

    def forward(self, x):
        x = Reversal.apply(self.first(x))
        return self.last(x + torch.randn_like(x) if self.noise and self.training else x)


def step_of(model):
    plan = Plan(model, ["3x4"], train_step=True)
    with profiling.opened(plan) as opened:
        profiling.with_passes(profiling.forward_report(opened, plan), opened, plan, plan.passes)
        return opened.traces["train_step"]


def test_a_training_step_is_a_trace_with_phases_and_costs():
    macs = dict.fromkeys(Phase, 0)
    for node in step_of(Adversarial()).nodes:
        macs[node.phase] += node.macs
    first, last = 3 * 4 * 6, 3 * 6 * 2
    assert (macs[Phase.FORWARD], macs[Phase.BACKWARD]) == (first + last, first + 2 * last)


def test_the_diff_reads_a_training_step(monkeypatch):
    def architecture(model):
        return architecture_of(build_report(step_of(model), "step", {}))

    before = architecture(Adversarial())
    assert diff(before, architecture(Adversarial())) == []
    assert [change.kind for change in diff(before, architecture(Adversarial(noise=True)))] == ["added"]
    monkeypatch.setattr(Reversal, "scale", -0.5)
    assert [change.detail for change in diff(before, architecture(Adversarial()))] == ["mul: constant -1 to -0.5"]


def test_a_patch_whose_target_is_gone_is_skipped(monkeypatch):
    for target in ("torch._C._freeze_module", "torch.jit._freeze", "torch.nn.init._no_grad_trunc_normal_"):
        monkeypatch.delattr(target)
    assert dl_depth.profile("lenet", train_step=True).params.total == 61_706
    with patches.patched({"torch._C._freeze_module": lambda _: pytest.fail("there is nothing to wrap")}):
        assert not hasattr(torch._C, "_freeze_module")


def test_a_profile_needs_no_torchscript():
    script = "import torch; del torch.jit.script; import dl_depth; print(dl_depth.profile('lenet').params.total)"
    assert subprocess.check_output([sys.executable, "-W", "error", "-c", script], text=True) == "61706\n"


def test_a_skipped_draw_leaves_the_seed_that_a_model_reads(skipping):
    """Tagging the generator by seeding it would be simpler, and would change this width."""

    def model():
        torch.manual_seed(7)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, torch.initial_seed()))

    assert dl_depth.profile(model, ["1x4"]).macs.total == 4 * 4 + 4 * 7


@pytest.mark.parametrize("name", ["mine", "transformers_like", "dl_depth_nets", "torch_nets", "timm_nets"])
def test_no_figure_depends_on_the_name_of_the_users_module(name, write):
    source = Path(__file__).parents[3].joinpath("examples/net.py").read_text(encoding="utf-8")
    first, second = (
        dl_depth.profile(f"{write(f'{stem}.py', source)}:Net", ["2x3x8x8"], train_step=True).to_json().replace(stem, "")
        for stem in ("reference", name)
    )
    assert first == second


class ThroughNumpy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.matrix = nn.Linear(4, 4), np.ones((4, 4), np.float32)

    def forward(self, x):
        x = self.first(x)
        x.numpy()[:] = x.numpy() @ self.matrix
        return x.relu()


def test_work_that_numpy_writes_back_passes_no_limit():
    assert dl_depth.profile(ThroughNumpy(), ["2x4"]).macs.uncounted == ["numpy"]
    with pytest.raises(dl_depth.DlDepthError, match="lower bound"):
        dl_depth.profile(ThroughNumpy(), ["2x4"], fail_on=["macs:1G"])


class Named(nn.Module):
    """Each local variable holds its tensor until `forward` returns."""

    def forward(self, x):
        a = x * 2
        b = a + 1
        c = b * 3
        return c - 1


def test_activations_live_as_long_as_python_holds_them():
    memory, each = dl_depth.profile(Named(), ["1x1000"]).memory, 4000
    assert (memory.peak_activation_bytes, memory.least_activation_bytes) == (5 * each, 2 * each)
