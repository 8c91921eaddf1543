"""Gradient norms and the gradient-weighted depth, against arithmetic, plain autograd and explicit Jacobians."""

import itertools
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from counting_cases import mixture
from nets import Net, linears
from torch import nn

import dl_depth


def scaled(factor, width=4):
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data = torch.eye(width) * factor
    return layer


def scaled_residuals(factors):
    """Block i multiplies by 1 + a, so a path takes it with weight |a| against 1."""
    return nn.Sequential(*(Net(lambda m, x: x + m.a(x), a=scaled(factor)) for factor in factors))


@pytest.mark.parametrize(
    ("factors", "exact"), [([0.1, 0.2, 0.3] * 2, True), ([0.1, 0.5, 2] * 10, False), ([-1] * 20, False)]
)
def test_scaled_residuals(factors, exact):
    depth = dl_depth.gradients(scaled_residuals(factors), ["8x4"]).gradient_depth
    assert (depth.value, depth.exact) == (pytest.approx(sum(abs(a) / (1 + abs(a)) for a in factors), rel=1e-3), exact)
    assert sum(int(length) * share for length, share in depth.histogram.items()) == pytest.approx(depth.value, rel=1e-4)


class Wired(nn.Module):
    """Each unit is tanh(linear(...)) of earlier results, summed or concatenated. 0 is the input."""

    def __init__(self, reads, concatenate):
        super().__init__()
        self.reads, self.concatenate = reads, concatenate
        self.units = nn.ModuleList(nn.Linear(3 * (len(sources) if concatenate else 1), 3) for sources in reads[:-1])

    def join(self, parts):
        return torch.cat(parts, -1) if self.concatenate else sum(parts)

    def results(self, x):
        results = [x]
        for unit, sources in zip(self.units, self.reads, strict=False):
            results.append((2 * unit(self.join([results[source] for source in sources]))).tanh())
        return results

    def forward(self, x):
        results = self.results(x)
        return self.join([results[source] for source in self.reads[-1]])[None]

    def brute_force(self, x, direction):
        """Multiplies out each path's Jacobians."""
        results = [result.detach() for result in self.results(x)]
        jacobians = []
        for unit, sources in zip([*self.units, None], self.reads, strict=True):

            def step(*parts, unit=unit):
                return (2 * unit(self.join(parts))).tanh() if unit else self.join(parts)

            jacobians.append(torch.autograd.functional.jacobian(step, tuple(results[source] for source in sources)))
        total = weighted = 0
        pending = [(len(self.reads), direction, -1)]
        while pending:
            at, gradient, length = pending.pop()
            if at == 0:
                total, weighted = total + gradient.norm(), weighted + length * gradient.norm()
                continue
            for source, jacobian in zip(self.reads[at - 1], jacobians[at - 1], strict=True):
                pending.append((source, torch.tensordot(gradient, jacobian, 2), length + 1))
        return float(weighted / total)


def inception_reads(modules):
    reads, ends = [], [0]
    for _ in range(modules):
        first = len(reads) + 1
        reads += [ends, ends, [first + 1], ends, [first + 3]]
        ends = [first, first + 2, first + 4]
    return [*reads, ends]


NETWORKS = {
    "residual": ([list(range(n + 1)) for n in range(9)], False),
    "inception": (inception_reads(5), True),
    "dense": ([list(range(n + 1)) for n in range(9)], True),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_exact_and_sampled_depths_agree_with_brute_force(name):
    torch.manual_seed(0)
    model, x = Wired(*NETWORKS[name]), torch.randn(6, 3)
    for seed in range(3):
        direction = torch.randn(model(x).shape, generator=torch.Generator().manual_seed(seed))[0]
        expected = model.brute_force(x, direction)
        exact, sampled = (
            dl_depth.gradients(model, [x], seed=seed, max_paths=most).gradient_depth for most in (512, 200)
        )
        assert exact.exact and exact.value == pytest.approx(expected, rel=1e-4)
        assert not sampled.exact and abs(sampled.value - expected) < 3 * sampled.standard_error < 0.15 * expected


def test_layer_norms_are_those_of_an_ordinary_backward_pass():
    def forward(m, x):
        x = m.norm(m.a(x)).relu_()
        return m.encoder(m.gru(m.b(x).add_(x))[0])

    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, norm_first=True)
    model, x = (
        Net(forward, **linears("a b"), norm=nn.LayerNorm(4), gru=nn.GRU(4, 4, 2), encoder=encoder),
        torch.randn(5, 2, 4),
    )
    found = dl_depth.gradients(model, [x])
    direction = torch.randn(5, 2, 4, generator=torch.Generator().manual_seed(0))
    (model(x) * direction / direction.norm()).sum().backward()
    gru, attention = model.gru, encoder.self_attn
    weights = [
        [model.a.weight],
        [model.b.weight],
        [gru.weight_ih_l0, gru.weight_hh_l0],
        [gru.weight_ih_l1, gru.weight_hh_l1],
    ]
    weights += [
        [tensor]
        for tensor in (
            attention.in_proj_weight,
            attention.out_proj.weight,
            encoder.linear1.weight,
            encoder.linear2.weight,
        )
    ]
    expected = [math.hypot(*(tensor.grad.norm() for tensor in layer_weights)) for layer_weights in weights]
    assert [layer.norm for layer in found.layers] == pytest.approx(expected, rel=1e-4)
    assert (found.gradient_depth.paths_measured, found.setup.loss) == (int(found.depth.paths), "projection")


def test_a_thousand_layers_neither_underflow_nor_overflow():
    layers = [scaled(0.1) for _ in range(1000)]
    for layer in layers:
        layer.bias = nn.Parameter(torch.ones(4))
    found = dl_depth.gradients(nn.Sequential(*layers), ["8x4"])
    assert (found.gradient_depth.value, found.verdict) == (1000, "vanishing")
    assert found.log10_first_to_last == pytest.approx(-999, abs=1)
    growing = dl_depth.gradients(scaled_residuals([3] * 200), ["8x4"])
    assert (growing.gradient_depth.value, growing.verdict, growing.setup.dtype) == (
        pytest.approx(150),
        "exploding",
        "float64",
    )


@pytest.mark.parametrize(
    ("build", "shape", "depth"),
    [
        (lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), "1x5:int64", 2),
        (lambda: Net(lambda m, x: m.a(x.float() / 255), **linears("a")), "1x4:uint8", 1),
        (lambda: Net(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), **linears("a b c")), "1x4", 2),
        (lambda: nn.LSTM(4, 4, 3), "5x2x4", 3),
        (lambda: nn.Linear(4, 4).half().requires_grad_(False), "1x4", 1),
        (mixture, "16x8", 2),
    ],
)
def test_one_path_has_its_own_length(build, shape, depth):
    assert dl_depth.gradients(build(), [shape]).gradient_depth.value == depth


def test_auxiliary_heads_add_no_paths():
    model = Net(lambda m, x: (m.b(h := m.a(x)), *[m.aux(h) for _ in range(m.training)]), **linears("a b aux"))
    assert dl_depth.gradients(model, ["1x4"]).depth.paths == "1"


def test_zero_initialised_layers_are_named_with_the_way_round(cli, write):
    write(
        "net.py",
        "from torch import nn\nmodel = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))\n"
        "model[1].weight.data.zero_()\nmodel[2].weight.data.zero_()",
    )
    found = cli("gradients", "net.py", "-i", "1x4", "--json").json
    assert (found["gradient_depth"]["value"], found["verdict"], found["zero_initialised"]) == (
        None,
        "blocked",
        ["1", "2"],
    )
    assert "--init he" in cli("gradients", "net.py", "-i", "1x4").text
    assert cli("gradients", "net.py", "-i", "1x4", "--init", "he", "--json").json["gradient_depth"]["value"] == 2


def test_weights_from_a_file(refused):
    from safetensors.torch import save_file

    trained = scaled_residuals([3]).state_dict()
    save_file(trained, "w.safetensors")
    torch.save({"state_dict": {f"module.{name}": tensor for name, tensor in trained.items()}}, "w.pt")
    for file in ("w.safetensors", "w.pt"):
        assert dl_depth.gradients(scaled_residuals([1]), ["1x4"], weights=file).gradient_depth.value == pytest.approx(
            0.75
        )
    assert "lacks" in refused("gradients", "lenet", "--weights", "w.pt")
    Path("w.pt").write_bytes(b"cos\nmkdir\n(Vunpickled\ntR.")
    assert "more than tensors" in refused("gradients", "lenet", "--weights", "w.pt")
    assert not Path("unpickled").exists()


def test_it_is_seeded_and_says_how_it_measured(cli, images):
    first, second, other = (cli("gradients", "lenet", "--json", "--seed", seed).out for seed in (1, 1, 2))
    assert first == second != other
    assert (
        "own initialisation, in training mode, on random inputs, with cross-entropy on random labels"
        in cli("gradients", "lenet").text
    )
    assert cli("gradients", "lenet", "--data", images, "--json").json["inputs"][0]["shape"] == [8, 1, 28, 28]


def test_a_layer_that_cannot_be_split_is_refused():
    from torch.utils.checkpoint import checkpoint

    model = Net(lambda m, x: x + checkpoint(m.a, x, use_reentrant=True), **linears("a"))
    with pytest.raises(dl_depth.DlDepthError, match="cannot be split"):
        dl_depth.gradients(model, ["1x4"])


def test_a_model_that_needs_targets_is_told_of_eval():
    model = Net(lambda m, x: m.a(x) + (None if m.training else 0), **linears("a"))
    with pytest.raises(dl_depth.DlDepthError, match="gradients --eval"):
        dl_depth.gradients(model, ["1x4"])
    assert dl_depth.gradients(model, ["1x4"], training=False).gradient_depth.value == 1


def test_blocks_that_are_all_alike():
    shares = dl_depth.gradients(scaled_residuals(itertools.repeat(1, 3)), ["1x4"]).gradient_depth.histogram
    assert shares == pytest.approx({"0": 1 / 8, "1": 3 / 8, "2": 3 / 8, "3": 1 / 8})


@pytest.mark.parametrize("change", [lambda x: x, lambda x: x + 90, lambda x: F.pad(x, (1, 0))])
def test_tokens_are_random_and_valid(change):
    seen = []
    dl_depth.gradients(
        Net(lambda m, x: seen.append(x.clone()) or m.table(change(x)), table=nn.Embedding(100, 4)), ["1x20:int64"]
    )
    assert len(seen[-1].unique()) > 4


def test_the_verdict_ignores_the_order_of_terms():
    parts = linears("base down") | {"up": scaled(0)}
    for forward in (lambda m, x: m.base(x) + m.up(m.down(x)), lambda m, x: m.up(m.down(x)) + m.base(x)):
        assert dl_depth.gradients(Net(forward, **parts), ["1x4"]).verdict == "healthy"


def test_layers_skipped_in_training_are_counted():
    model = Net(lambda m, x: m.a(x) if m.training else m.b(m.a(x)), **linears("a b"))
    assert [dl_depth.gradients(model, ["1x4"], training=mode).layers_skipped for mode in (True, False)] == [1, 0]


def test_a_deeper_models_weights_are_refused():
    torch.save(scaled_residuals([1, 1]).state_dict(), "w.pt")
    with pytest.raises(dl_depth.DlDepthError, match=r"also holds 1\.a\.weight"):
        dl_depth.gradients(scaled_residuals([1]), ["1x4"], weights="w.pt")


def test_sampling_through_attention():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 64, 0, norm_first=True) for _ in range(4)))
    exact, sampled = (dl_depth.gradients(model, ["16x8x64"], max_paths=most).gradient_depth for most in (256, 200))
    assert (exact.paths_measured, sampled.exact) == (256, False)
    assert abs(sampled.value - exact.value) < 3 * sampled.standard_error < 0.03 * exact.value
