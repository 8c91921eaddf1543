"""Each fix is applied, and PyTorch then runs the model at two batch sizes."""

import importlib.util
import random
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from nets import Net, conv, weight
from torch import nn

import dl_depth
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.shapes.sizes import Outcome, search

_spec = importlib.util.spec_from_file_location("injected", Path(__file__).parents[3] / "benchmarks/mistakes.py")
benchmark = sys.modules["injected"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(benchmark)
Step, Chain, Linear = benchmark.Step, nn.Sequential, nn.Linear


def check(model, *sample, batch=2):
    return dl_depth.shapecheck(model, [show_shape((batch, *sample))])


def lenet(view="x.view(-1, 400)"):
    layers = nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)
    return Chain(*layers, Step(view), Linear(400, 10))


def with_state(layer, state):
    return Net(lambda m, x: m.rnn(x, m.state(x))[0], rnn=layer, state=Step(state))


def attending(layer, keys=slice(None)):
    return Net(lambda m, x: m.a(x, x[:, keys], x[:, keys])[0], a=layer)


def encoder(width):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 8, batch_first=True), 3)


PAIR = "(x.new_zeros(1, len(x), 8),) * 2"
# The model, one sample's shape, the module at fault, and one output's shape once it is fixed.
MISTAKES = {
    "fixed view": (lenet, (1, 28, 28), "4", (10,)),
    "view that runs": (lenet, (1, 52, 52), "4", (10,)),
    "fixed batch": (lambda: lenet("x.view(64, -1)"), (1, 32, 32), "4", (10,)),
    "batch in one row": (lambda: lenet("x.view(1, -1)"), (1, 32, 32), "4", (10,)),
    "batch flattened": (lambda: Chain(conv(), nn.Flatten(0), Linear(9, 3)), (8, 4, 4), "1", (3,)),
    "batch flattened before a norm": (lambda: Chain(conv(), nn.Flatten(0), nn.LayerNorm(8)), (8, 1, 1), "1", (8,)),
    "rows of tokens": (lambda: Chain(Linear(4, 6), Step("x.view(-1, 7)"), Linear(7, 2)), (1, 4), "1", (2,)),
    "not contiguous": (lambda: Chain(Step("x.mT"), Step("x.view(-1, 12)")), (3, 4), "1", (12,)),
    "decoder": (lambda: Chain(Linear(4, 50), Step("x.view(-1, 8, 3, 3)"), conv()), (4,), "0", (8, 3, 3)),
    "square": (lambda: Chain(conv(), Step("x.flatten(2)"), Step("x.view(-1, 8, 7, 7)")), (8, 5, 5), "2", (8, 5, 5)),
    "heads": (lambda: Chain(Step("x.view(len(x), 6, 4, 2)")), (6, 10), "0", (6, 5, 2)),
    "no flatten": (lambda: Chain(conv(), Linear(32, 4)), (8, 6, 6), "1", (4,)),
    "no flatten before a norm": (lambda: Chain(conv(), nn.LayerNorm(8), Linear(8, 4)), (8, 1, 1), "1", (4,)),
    "no flatten before a batch norm": (lambda: Chain(conv(), nn.BatchNorm1d(32)), (8, 2, 2), "1", (32,)),
    "no pool": (lambda: Chain(conv(), Linear(8, 4)), (8, 6, 6), "1", (4,)),
    "linear by pixel": (lambda: Chain(conv(), Linear(8, 4), conv(4, 2)), (8, 6, 6), "1", (2, 6, 6)),
    "kernel": (lambda: Chain(conv(stride=2), nn.Conv2d(8, 1, 4)), (8, 6, 6), "1", (1, 1, 1)),
    "pool": (lambda: Chain(conv(), nn.AvgPool2d(7), nn.Flatten(), Linear(8, 3)), (8, 4, 4), "1", (3,)),
    "functional pool": (lambda: Chain(conv(), Step("F.max_pool2d(x, 5)")), (8, 4, 4), "1", (8, 1, 1)),
    "no channel axis": (lambda: Chain(nn.Conv1d(1, 4, 3)), (9,), "0", (4, 7)),
    "channels last": (lambda: Chain(conv(3, 4)), (6, 6, 3), "0", (4, 6, 6)),
    "depthwise": (lambda: Chain(conv(), nn.Conv2d(6, 6, 1, groups=6), conv()), (8, 4, 4), "1", (8, 4, 4)),
    "output width": (lambda: Chain(conv(8, 6), nn.BatchNorm2d(8), conv()), (8, 4, 4), "0", (8, 4, 4)),
    "norm width": (lambda: Chain(conv(), nn.BatchNorm2d(6), conv()), (8, 4, 4), "1", (8, 4, 4)),
    "norm rank": (lambda: Chain(Linear(4, 6), nn.BatchNorm2d(6)), (4,), "1", (6,)),
    "norm on tokens": (lambda: Chain(Linear(7, 5), nn.BatchNorm1d(5), Linear(5, 2)), (12, 7), "1", (12, 2)),
    "instance norm": (lambda: Chain(conv(), nn.InstanceNorm2d(3, affine=True)), (8, 4, 4), "1", (8, 4, 4)),
    "groups": (lambda: Chain(conv(), nn.GroupNorm(3, 6, affine=False)), (8, 4, 4), "1", (8, 4, 4)),
    "norm over a map": (lambda: Chain(conv(), nn.LayerNorm([8, 5, 5])), (8, 4, 4), "1", (8, 4, 4)),
    "prelu": (lambda: Chain(conv(), nn.PReLU(3)), (8, 4, 4), "1", (8, 4, 4)),
    "weight": (lambda: Chain(Step("x @ weight", weight(5, 20))), (20,), "0", (5,)),
    "tall weight": (lambda: Chain(Step("x @ weight", weight(50, 20))), (20,), "0", (50,)),
    "weight in linear": (lambda: Chain(Step("F.linear(x, weight)", weight(20, 5))), (20,), "0", (5,)),
    "input size": (lambda: with_state(nn.LSTM(6, 8, batch_first=True), PAIR), (10, 12), "rnn", (10, 8)),
    "batch_first": (lambda: with_state(nn.LSTM(6, 8), PAIR), (10, 6), "rnn", (10, 8)),
    "state": (lambda: with_state(nn.LSTM(6, 8, 2, batch_first=True), PAIR), (10, 6), "rnn", (10, 8)),
    "pair for a GRU": (lambda: with_state(nn.GRU(6, 8, batch_first=True), PAIR), (10, 6), "rnn", (10, 8)),
    "cell": (lambda: with_state(nn.LSTMCell(6, 8), "(x.new_zeros(1, 8),) * 2"), (6,), "rnn", (8,)),
    "attention width": (lambda: attending(nn.MultiheadAttention(16, 4)), (5, 10), "a", (5, 10)),
    "attention layout": (lambda: attending(nn.MultiheadAttention(8, 4), slice(3)), (5, 8), "a", (5, 8)),
    "encoder width": (lambda: Chain(encoder(16), Linear(16, 2)), (5, 12), "0.layers.0", (5, 2)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_one_problem_whose_fix_works(name):
    build, sample, module, output = MISTAKES[name]
    model, expected = build(), [(2, *output), (3, *output)]
    assert benchmark.output_shapes(model, sample) != expected
    (problem,) = check(model, *sample).problems
    assert problem.module == module
    benchmark.apply(model, problem.fix["edits"])
    assert benchmark.output_shapes(model, sample) == expected


@pytest.mark.parametrize(
    "name", ["lenet", "resnet20", "bilstm", "rnn", "language 0", "language 1", "segmenter 0", "regressor 0"]
)
def test_a_slice_of_the_benchmark(name):
    outcomes = list(benchmark.outcomes(name, seed=0))
    assert len(outcomes) > 5
    assert [outcome for outcome in outcomes if not (outcome.fixed and outcome.alone)] == []
    # In a plain chain, nothing tells lost padding from a linear layer of the wrong width.
    unnamed = ["window off centre"] if name == "lenet" else []
    assert [outcome.kind for outcome in outcomes if not outcome.named] == unnamed


def test_one_run_carries_on_past_every_kind():
    model = Net(
        lambda m, x: m.rnn(m.head(m.pool(m.act(m.a(x))).view(-1, 5))[:, None])[0] @ m.w,
        a=conv(), act=nn.PReLU(3), pool=nn.AvgPool2d(9), head=Linear(8, 4), rnn=nn.GRU(3, 6), w=weight(2, 6),
    )  # fmt: skip
    result = check(model, 8, 4, 4)
    assert ([problem.module for problem in result.problems], result.stopped) == (["act", "pool", "", "rnn", ""], None)
    assert not any("forward" in vars(module) for module in model.modules())


def test_heads_that_do_not_divide_are_one_problem_however_often_they_are_used():
    def forward(m, x):
        query, key, value = (layer(x).view(len(x), 6, 4, 2).transpose(1, 2) for layer in (m.q, m.k, m.v))
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(len(x), 6, 8)

    (problem,) = check(Net(forward, q=Linear(10, 10), k=Linear(10, 10), v=Linear(10, 10)), 6, 10).problems
    assert "2 or 5" in problem.fix["advice"]


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        ("TransformerEncoderLayer(10, 4, dropout=0)", "MultiheadAttention(10, 5)"),
        ("GroupNorm(4, 10)", "GroupNorm(5, 10)"),
    ],
)
def test_a_layer_that_torch_refuses_to_build_is_a_finding(cli, write, layer, code):
    write("net.py", f"from torch import nn\ndef build(): return nn.Sequential(nn.{layer})")
    outcome = cli("shapecheck", "net.py:build", "-i", "2x10x10", "--json")
    (problem,) = outcome.json["problems"]
    assert (outcome.code, problem["source"], problem["fix"]["code"]) == (1, "net.py:2", f"nn.{code}")
    with pytest.raises((AssertionError, ValueError)):
        eval(f"nn.{layer}")


def test_without_a_fix_the_layers_that_ran_are_shown():
    model = Chain(conv(8, 4), nn.MaxPool2d(2), Step("x.permute(0, 2, 1)"))
    result = check(model, 8, 6, 6)
    (problem,) = result.problems
    assert (problem.module, problem.shapes, problem.producers) == ("2", [[2, 4, 3, 3]], ["0"])
    assert [layer.output_shape for layer in result.layers] == [[2, 4, 6, 6], [2, 4, 3, 3]]
    assert "-i" not in repr(result) and not result.ok


def test_an_error_that_is_not_about_shapes_is_no_finding():
    with pytest.raises(dl_depth.DlDepthError, match="KeyError") as raised:
        check(Chain(conv(), Step("{}['a']")), 8, 4, 4)
    assert "-i" not in str(raised.value)


def test_a_batch_that_changes_by_accident_still_has_a_profile():
    model = lenet()
    assert [problem.kind for problem in dl_depth.profile(model, ["2x1x52x52"]).shapes.problems] == ["batch"]
    assert dl_depth.shapecheck(model, ["2x1x52x52"], allow=["4"]).ok


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.head(m.a(x).permute(0, 2, 3, 1).reshape(-1, 8)),  # pixels
        lambda m, x: m.a(x).permute(0, 2, 3, 1).reshape(-1, 4),  # boxes, two at each pixel
        lambda m, x: m.a(torch.stack([x, x], 1).flatten(0, 1)),  # frames
        lambda m, x: m.a(torch.cat([x, x.flip(-1)])).unflatten(0, (2, -1)).mean(0),  # augmentation
        lambda m, x: m.group(m.a(x).view(-1, 64)).view(len(x), -1),  # groups of channels, and back
        lambda m, x: m.group(m.a(x).view(-1, 64)).mean(0),
    ],
)
def test_a_batch_that_changes_on_purpose_is_no_problem(forward):
    assert check(Net(forward, a=conv(), head=Linear(8, 2), wide=Linear(16, 2), group=Linear(64, 2)), 8, 4, 4).ok


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.wide(m.a(x).view(-1, 16)),  # as view(-1, 784) does to images in colour
        lambda m, x: m.wide(F.adaptive_avg_pool2d(m.a(x), 1).view(-1, 16)),
        lambda m, x: m.wide(m.a(x).permute(0, 2, 3, 1).reshape(-1, 16)),  # pairs of pixels
        lambda m, x: m.group(x.flatten(1).view(-1, 64)),
        lambda m, x: m.a(torch.cat([x, m.a(x)])),
        lambda m, x: m.a(x).view(-1),
        lambda m, x: m.wide(F.adaptive_avg_pool2d(m.a(x), 1).flatten()),
    ],
)
def test_any_other_change_of_the_batch_is_one_finding(forward):
    model = Net(forward, a=conv(), wide=Linear(16, 2), group=Linear(64, 2))
    assert model(torch.zeros(2, 8, 4, 4)).shape[:2] != (2, 2)
    assert [problem.kind for problem in check(model, 8, 4, 4).problems] == ["batch"]
    assert dl_depth.profile(model, ["2x8x4x4"]).macs.total


def unet(levels, **pooling):
    def forward(m, x, level=levels):
        if not level:
            return m.a(x)
        return x + F.interpolate(
            forward(m, F.max_pool2d(m.a(x), **pooling), level - 1), scale_factor=pooling["kernel_size"]
        )

    return Net(forward, a=conv(1, 1))


def asserting(m, x):
    assert x.shape[-1] == 40, f"The width must be 40, not {x.shape[-1]}"
    return m.a(x)


@pytest.mark.parametrize(
    ("build", "size", "expected"),
    [
        (lenet, 28, (32, 1, 35)),
        (lenet, 52, (32, 1, 35)),
        (lambda: lenet("x.flatten(1)"), 64, (32, 1, 35)),
        (lambda: Chain(conv(1, 1, stride=2), conv(1, 1, stride=2), nn.Conv2d(1, 1, 5)), 9, (17, 1, None)),
        (lambda: unet(3, kernel_size=2), 30, (8, 8, None)),
        (lambda: unet(2, kernel_size=3), 30, (9, 9, None)),
        (lambda: Net(asserting, a=conv(1, 1)), 30, (40, 1, 40)),
    ],
)
def test_the_sizes_that_work_are_those_that_torch_runs(build, size, expected):
    model = build()
    found = check(model, 1, size, size).valid_sizes
    assert (found.minimum, found.step, found.maximum) == expected
    runs = [side for side in range(2, 70) if (benchmark.output_shapes(model, (1, side, side)) or [[0]])[0][0] == 2]
    assert set(range(found.minimum, (found.maximum or 69) + 1, found.step)) <= set(runs)
    assert {side for side, _ in found.nearest} <= set(runs)


def test_the_nearest_sizes_keep_an_oblong():
    result = check(unet(4, kernel_size=2), 1, 250, 128)
    assert result.valid_sizes.nearest == [[240, 128], [256, 128]]
    assert "a multiple of 16 on axes 2 and 3 of its input, as on 2x1x240x128 and 2x1x256x128" in " ".join(
        repr(result).split()
    )


def test_no_size_is_offered_for_a_wrong_width():
    assert check(Chain(conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), Linear(9, 2)), 8, 4, 4).valid_sizes is None


def test_other_sizes_are_checked_although_the_given_one_fails():
    result = dl_depth.shapecheck(Net(asserting, a=conv(1, 1)), ["1x1x8x8"], sizes="39-41")
    assert [size.ok for size in result.sizes] == [False, True, False]


@given(st.sampled_from([1, 2, 4, 16, 32]), st.integers(1, 9), st.integers(1, 300))
def test_the_search_finds_any_lattice_in_few_trials(step, least, size):
    tried = []

    def attempt(side):
        tried.append(side)
        if side < step * least:
            return Outcome.TOO_SMALL
        return Outcome.FAILS if side % step else Outcome.FITS

    if attempt(size) is not Outcome.FITS:
        found = search(attempt, size, {step}, [])
        assert (found.minimum, found.step, found.maximum) == (step * least, step, None)
        assert len(tried) < 35


def test_a_fault_leaves_torch_as_it_was():
    before = nn.MultiheadAttention.__init__, nn.GroupNorm.__init__, torch.get_rng_state()
    model = lenet()
    torch.set_rng_state(before[2])
    assert check(model, 1, 28, 28).valid_sizes
    assert before[:2] == (nn.MultiheadAttention.__init__, nn.GroupNorm.__init__)
    assert torch.equal(before[2], torch.get_rng_state()) and model.training


STEPS = (
    "x.flatten()", "x.flatten(1)", "x.flatten(2)", "x.view(-1, 12)", "x.view(2, -1, 3, 3)", "x.view(2, 4, 3, -1)",
    "x.permute(0, 2, 3, 1)", "x.unflatten(-1, (3, -1))", "x @ x", "x * x.mean(-1)", "x + x.mean(1)", "x.mean(-1)",
    "x.mul_(torch.ones(5, 1, 1))", "torch.cat([x, x.mT], 1)", "x[0]", "x.sum()", "x.mT", "x[:, :0]",
)  # fmt: skip


def any_layer(rng):
    a, b, k = rng.choice([3, 4, 6]), rng.choice([3, 4, 6]), rng.choice([1, 3, 7])
    makers = [
        lambda: Step(rng.choice(STEPS)),
        lambda: Step(rng.choice(STEPS)),
        lambda: Step("x @ weight", weight(a, b)),
        lambda: Linear(a, b),
        lambda: rng.choice([nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])(a, b, k, rng.choice([1, 2])),
        lambda: rng.choice([nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d])(k),
        lambda: rng.choice([nn.BatchNorm1d, nn.BatchNorm2d, nn.InstanceNorm2d, nn.LayerNorm, nn.PReLU])(a),
        lambda: nn.GroupNorm(1, a),
        lambda: with_state(nn.GRU(a, b), rng.choice(["None", "torch.zeros(1, 2, 4)"])),
        lambda: attending(nn.MultiheadAttention(a, 1)),
    ]
    return rng.choice(makers)()


def compare_with_torch(seed):
    rng = random.Random(seed)
    model, sample = Chain(*(any_layer(rng) for _ in range(rng.randint(1, 4)))), rng.choice([(4,), (4, 6), (3, 6, 4)])
    try:
        model.eval()(torch.zeros(2, *sample))
        runs = True
    except Exception:
        runs = False
    result = check(model, *sample)
    assert runs == all(problem.kind != "mismatch" for problem in result.problems)
    assert repr(result) and result.to_json()


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_have_a_mismatch_just_when_torch_fails(seed):
    compare_with_torch(seed)


def test_the_same_mismatch_in_many_blocks_is_explained_once(cli, write):
    code = """
        from torch import nn
        class Block(nn.Conv2d):
            def forward(self, x): return x + super().forward(x)
        def build(): return nn.Sequential(*(Block(4, 4, 3) for _ in range(6)))
    """
    write("stack.py", code)
    outcome = cli("shapecheck", "stack.py:build", "-i", "1x4x16x16")
    assert "1 mismatch." in outcome.text and outcome.text.count("Fix:") == 1
    assert "The same in 1, 2 and 3 more" in outcome.text
