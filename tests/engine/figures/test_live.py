"""Constant zeros cut paths, and layers that they starve, or that reach no output, are not live."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Net, weight
from torch import nn

import dl_depth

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
            edge = {"none": lambda state: state * 0, "skip": torch.clone, "layer": layer}[kind]
            states[end] = states[end] + edge(states[start])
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
