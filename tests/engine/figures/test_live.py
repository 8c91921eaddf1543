"""Constant zeros cut paths, and layers that they starve, or that reach no output, are not live."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Net, weight
from torch import nn

import dl_depth
from dl_depth.features.gate.baseline import baseline_text
from dl_depth.features.gate.checking import profile_entry
from dl_depth.features.gate.config import read_config
from dl_depth.features.profile.metrics import architecture_of

ZEROS = {
    "a number": lambda x: x * 0,
    "a number first": lambda x: 0.0 * x,
    "in place": lambda x: x.clone().mul_(0.0),
    "zeros_like": torch.zeros_like,
    "a tensor": lambda x: x * torch.zeros(1, 4).expand_as(x),
    "a literal": lambda x: x * torch.tensor(0.0),
    "full": lambda x: torch.full((4,), 0.0) * x,
    "zero_": lambda x: x.clone().zero_(),
}


def figures(run, **parts):
    layers = {name: nn.Linear(4, 4, bias=False) for name in "ab"}
    report = dl_depth.profile(Net(run, **layers, **parts), ["1x4"])
    return report.macs.live, report.params.live, report.depth.effective


@pytest.mark.parametrize("zero", ZEROS.values(), ids=ZEROS)
def test_however_zero_is_spelled(zero):
    assert figures(lambda m, x: m.b(m.a(x)) + zero(x)) == (32, 32, 2)
    assert figures(lambda m, x: m.a(x) + zero(m.b(x))) == (16, 16, 1)
    assert figures(lambda m, x: m.a(x) + m.b(zero(x).relu())) == (16, 16, 1)
    assert figures(lambda m, x: m.b(zero(m.a(x)))) == (0, 0, None)


def test_a_parameter_that_starts_at_zero_is_no_constant():
    assert figures(lambda m, x: m.a(x) + m.gate * m.b(m.a(x)), gate=nn.Parameter(torch.zeros(4))) == (48, 36, 1.5)


@pytest.mark.parametrize(
    ("fed", "params"),
    [
        (lambda m, zeros: zeros + 1, 32),
        (lambda m, zeros: zeros + m.query, 36),
        (lambda m, zeros: zeros.copy_(m.query), 36),
        (lambda m, zeros: (zeros[:, :1].fill_(1), zeros)[1], 32),
    ],
)
def test_zeros_that_are_filled_feed_a_layer(fed, params):
    assert figures(lambda m, x: m.a(x) + m.b(fed(m, torch.zeros(1, 4))), query=weight(4)) == (32, params, 1)


def test_a_zero_that_python_read_is_no_constant():
    gated = figures(lambda m, x: m.b(x + m.a(x) * m.gate.item()), gate=nn.Parameter(torch.zeros(1)))
    assert gated == (32, 33, 1.5)
    assert figures(lambda m, x: m.b(x) * float((m.a(x) > 1e9).sum())) == (32, 32, 1)


def test_zeros_that_numpy_may_have_written_are_no_constant():
    def run(m, x):
        mask = torch.zeros(4)
        mask.numpy()[:2] = 1
        return m.b(m.a(x) * mask)

    assert figures(run) == (32, 32, 2)


def test_a_fused_model_that_keeps_its_old_branch():
    report = dl_depth.profile(Net(lambda m, x: m.a(x), a=nn.Linear(4, 4), old=nn.Linear(4, 9)), ["1x4"])
    assert "Live 20 parameters and 16 MACs" in " ".join(repr(report).split())
    assert "Live" not in repr(dl_depth.profile("lenet"))


EDGES = [(start, end) for end in range(1, 4) for start in range(end)]


@given(st.lists(st.sampled_from(["none", "skip", "layer"]), min_size=6, max_size=6))
def test_a_layer_is_live_if_autograd_gives_it_a_gradient(kinds):
    def run(m, x):
        states = [x, 0, 0, 0]
        for kind, layer, (start, end) in zip(kinds, m.layers, EDGES, strict=True):
            states[end] = states[end] + {"none": lambda it: it * 0, "skip": torch.clone, "layer": layer}[kind](
                states[start]
            )
        return states[3]

    model = Net(run, layers=nn.ModuleList(nn.Linear(3, 3, bias=False) for _ in EDGES))
    model(torch.randn(1, 3, requires_grad=True)).sum().backward()
    live = sum(9 for layer in model.layers if layer.weight.grad is not None and layer.weight.grad.any())
    report = dl_depth.profile(model, ["1x3"])
    assert (report.macs.live, report.params.live) == (live, live)


@pytest.mark.parametrize(
    ("run", "depth"),
    [
        (lambda m, x: m.b(m.a(x).relu()) + m.c(x), 1),
        (lambda m, x: m.b(m.a(x).relu()) + m.c(x.relu()), 1.5),
        (lambda m, x: m.b(m.a(x).relu()) + m.c(x * x.sigmoid()), 1.5),
        (lambda m, x: m.b(m.a(y := x.relu()).relu()) + m.c(y), 1),  # as in a pre-activation ResNet
    ],
)
def test_an_activation_of_its_own_makes_a_layer_no_projection(run, depth):
    assert figures(run, c=nn.Linear(4, 4))[2] == depth


def test_a_baseline_without_live_totals_is_judged_by_its_own_rules(cli, write):
    """Those gave each line below a shortcut of length 0: paths of 2, 0 and 0 layers."""
    code = """
        from torch import nn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))

            def forward(self, x):
                y = self.b(self.a(x).relu()) + self.c(x.relu())
                return y + x * 0
    """
    write("net.py", code)
    write("dldepth.yaml", "models:\n- {model: 'net.py:Net', input: 1x4, baseline: net.json}")
    ((entry, _),) = read_config(Path("dldepth.yaml"))
    stored = architecture_of(profile_entry(entry, Path(), is_compared=False, earlier_paths=True))
    assert stored.totals.effective_depth == pytest.approx(2 / 3)
    write("net.json", baseline_text(stored))
    assert (outcome := cli("check")).code == 0 and "--update" in outcome.text
    write("net.py", code.replace("y + x * 0", "y + x"))
    assert cli("check").code == 1
