"""Each piece of advice is followed, and the changed model is compared with the first in real PyTorch."""

import ast
import contextlib
import copy
import math
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nets import Net, conv
from torch import nn

import dl_depth
from dl_depth.features.speedups import folding
from dl_depth.features.speedups.wrapping import wrapped


def advice(model, inputs, kind, **options):
    speedups = dl_depth.bottleneck(model, inputs, **options).speedups
    for speedup in speedups:
        ast.parse(speedup.change)
        assert max(map(len, speedup.change.splitlines())) <= 76
    return [speedup for speedup in speedups if speedup.kind == kind]


def followed(model, speedups):
    """Returns a copy of the model on which the code of these speedups has run."""
    changed = copy.deepcopy(model)
    for speedup in speedups:
        exec(speedup.change, {"model": changed, "torch": torch, "nn": nn, "F": F})
    return changed


def norm(width=8, kind=nn.BatchNorm2d, **options):
    layer = kind(width, **options)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 2)
    return layer


class NormAndRelu(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(super().forward(x))


class NormWithReluInside(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight / self.weight.std())


def aliased():
    shared = norm()
    return Net(lambda m, x: m.body(x), first_name=shared, body=nn.Sequential(conv(), shared))


FOLDED = {
    "a few": (lambda: nn.Sequential(conv(), norm(), nn.ReLU(), nn.Conv2d(8, 8, 1), norm(affine=False)), 2),
    "by a rule": (lambda: nn.Sequential(*(layer for _ in range(5) for layer in (conv(), norm()))), 5),
    "not all neighbours": (
        lambda: nn.Sequential(
            *(layer for _ in range(4) for layer in (conv(), norm())),
            Net(lambda m, x: m.b(m.a(x).relu()), a=conv(), b=norm()),
        ),
        4,
    ),
    "transposed": (lambda: nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2), norm(4)), 1),
    "linear": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(8 * 36, 8), norm(kind=nn.BatchNorm1d)), 1),
    "with an activation": (lambda: nn.Sequential(conv(), norm(kind=NormAndRelu)), 1),
    "under two names": (aliased, 1),
}
NOT_FOLDED = {
    "before the layer": lambda: nn.Sequential(norm(), conv()),
    "batch statistics": lambda: nn.Sequential(conv(), norm(track_running_stats=False)),
    "read twice": lambda: Net(lambda m, x: m.b(y := m.a(x)) + y, a=conv(), b=norm()),
    "layer called again": lambda: Net(lambda m, x: m.a(m.b(m.a(x))), a=conv(), b=norm()),
    "norm called again": lambda: Net(lambda m, x: m.b(m.b(m.a(x))), a=conv(), b=norm()),
    "weight read again": lambda: Net(lambda m, x: F.conv2d(m.b(m.a(x)), m.a.weight), a=conv(), b=norm()),
    "computed weight": lambda: nn.Sequential(Standardized(8, 8, 3), norm()),
    "more in the norm": lambda: nn.Sequential(conv(), norm(kind=NormWithReluInside)),
    "along another axis": lambda: nn.Sequential(nn.Flatten(2), nn.Linear(36, 8), norm(kind=nn.BatchNorm1d)),
}


@pytest.mark.parametrize("name", FOLDED)
def test_folding_keeps_the_outputs_and_removes_the_norms(name):
    build, count = FOLDED[name]
    model = build().eval()
    (speedup,) = advice(model, ["2x8x6x6"], "fold_batch_norm")
    assert len(speedup.modules) == count and "inference only" in speedup.notes[0]
    x = torch.randn(2, 8, 6, 6)
    torch.testing.assert_close(followed(model, [speedup])(x), model(x), rtol=1e-4, atol=1e-4)

    def norms(network):
        return sum(layer.op == "batch_norm" for layer in dl_depth.profile(network, ["2x8x6x6"]).layers)

    assert norms(model) - norms(followed(model, [speedup])) == count


@pytest.mark.parametrize("name", NOT_FOLDED)
def test_look_alikes_are_not_folded(name):
    assert advice(NOT_FOLDED[name](), ["2x8x6x6"], "fold_batch_norm") == []


@pytest.mark.parametrize("length", [30, 38, 70, 150])
def test_code_with_long_names_fits_and_runs(length):
    model = nn.Sequential(OrderedDict({"c" * length: conv(), "n" * length: norm()})).eval()
    x = torch.randn(2, 8, 6, 6)
    (speedup,) = advice(model, ["2x8x6x6"], "fold_batch_norm")
    torch.testing.assert_close(followed(model, [speedup])(x), model(x), rtol=1e-4, atol=1e-4)

    model = nn.Sequential(OrderedDict({"a" * length: nn.Linear(64, 901), "b" * length: nn.Linear(901, 64)}))
    x = torch.randn(2, 64)
    (speedup,) = advice(model, ["65536x64"], "padded_width", **HALF)
    torch.testing.assert_close(followed(model, [speedup])(x), model(x))

    model = Net(lambda m, x: (m.main(x), getattr(m, "s" * 60)(x))[0], main=conv(), **{"s" * 60: conv()})
    assert advice(model, ["2x8x6x6"], "idle_layers")


@pytest.mark.parametrize(
    "code",
    [
        "for a, b in [('first.of.the.layers.in.a.stage', 'b c')]:\n  m[a].weight = m[b].weight + m[a].bias",
        "self.average = self.average * self.momentum + x.abs().max().detach() * (1 - self.momentum)",
        "assert self.first_setting is None and not self.second_setting",
        "y, _ = self.attend(x, x, x, attn_mask=masks[f'{a} {b}'], need_weights=False)",
        'self.register_buffer("table_of_positions", table_of_positions, persistent=False)',
        'with torch.autocast("cuda", torch.bfloat16): y = model(x)',
        "# Delete the call of first, second and third, and what only uses its result.",
    ],
)
def test_wrapped_code_means_the_same_at_any_width(code):
    for width in range(30, 100):
        lines = wrapped(code, width)
        assert ast.dump(ast.parse(lines)) == ast.dump(ast.parse(code))
        assert max(map(len, lines.splitlines())) <= width


def test_the_price_of_folding_is_that_of_the_folded_model():
    model = FOLDED["by a rule"][0]().eval()
    (speedup,) = advice(model, ["2x8x6x6"], "fold_batch_norm", hardware="t4")
    before, after = (dl_depth.profile(each, ["2x8x6x6"], hardware="t4") for each in (model, followed(model, [speedup])))
    assert speedup.saved_ms == pytest.approx(before.forecast.ms - after.forecast.ms, rel=1e-3)
    assert speedup.saved_bytes == before.memory.peak_activation_bytes - after.memory.peak_activation_bytes


def test_latency_runs_what_it_can_says_what_it_did_not_and_leaves_the_model_alone(quick_timing):
    model = FOLDED["a few"][0]().eval()
    x = torch.randn(2, 8, 6, 6)
    expected = model(x)
    found = dl_depth.bottleneck(model, ["2x8x6x6"], latency=True)
    by_kind = {speedup.kind: speedup for speedup in found.speedups}
    assert by_kind["fold_batch_norm"].run.outputs_agree
    assert by_kind["compile"].run is None and "Not run: compiling" in " ".join(repr(found).split())
    assert torch.equal(model(x), expected) and model[0].bias is None


def test_a_change_that_gives_other_outputs_is_left_out(quick_timing, monkeypatch):
    monkeypatch.setattr(folding, "_code", lambda *_: "model[1] = nn.Identity()")
    found = dl_depth.bottleneck(nn.Sequential(conv(), norm()), ["2x8x6x6"], latency=True)
    assert "fold_batch_norm" not in [speedup.kind for speedup in found.speedups]
    assert "gave other outputs" in " ".join(repr(found).split())


def with_side(forward):
    return Net(forward, main=nn.Linear(64, 64), side=nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)))


def test_a_layer_that_feeds_nothing_saves_what_the_model_without_it_does(quick_timing):
    model = with_side(lambda m, x: (m.side(x), m.main(x))[1])
    (speedup,) = advice(model, ["32x64"], "idle_layers", hardware="t4", latency=True)
    assert speedup.modules == ["side"] and speedup.run.outputs_agree and Path(__file__).name in speedup.source
    times = [dl_depth.profile(each, ["32x64"], hardware="t4").forecast.ms for each in (model, model.main)]
    assert speedup.saved_ms == pytest.approx(times[0] - times[1], rel=1e-3)


def only_its_shape(m, x):
    side = m.side(x)
    return m.main(x).view(side.shape)


def test_a_layer_that_gives_only_its_shape_says_so():
    (speedup,) = advice(with_side(only_its_shape), ["32x64"], "idle_layers")
    assert f"shape is asked for in line {only_its_shape.__code__.co_firstlineno + 2}" in speedup.notes[1]


def read_in_training(m, x):
    side = m.side(x)
    return m.main(x) + side if m.training else m.main(x)


def stored(m, x):
    m.features = m.side(x)
    return m.main(x)


def steering(m, x):
    return m.main(x) if m.side(x).sum() > 0 else -m.main(x)


def failing_in_training(m, x):
    m.side(x)
    assert not m.training, "training needs targets"
    return m.main(x)


def differentiated(m, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return m.main(torch.autograd.grad(m.side(x).sum(), x, create_graph=True)[0])


@pytest.mark.parametrize("forward", [differentiated, read_in_training, stored, steering, failing_in_training])
def test_a_layer_that_something_may_read_is_not_dropped(forward):
    assert advice(with_side(forward), ["32x64"], "idle_layers") == []


def with_method(forward, **parts):
    """Returns a model whose class has this function as its `forward`."""
    return type("Model", (Net,), {"forward": forward})(None, **parts)


def positions(m, x):
    steps = torch.arange(32)[:, None] * torch.exp(torch.arange(64) * -math.log(1e4) / 64)
    table = steps.sin()
    return m.layer(x + table)


def test_a_constant_saves_what_the_model_with_a_buffer_does():
    model = with_method(positions, layer=nn.Linear(64, 64))
    (speedup,) = advice(model, ["2x32x64"], "constant", hardware="t4")
    assert speedup.change.startswith("# Keep `table` with register_buffer")
    assert speedup.source.endswith(f":{positions.__code__.co_firstlineno + 2}")
    buffered = Net(lambda m, x: m.layer(x + m.table), layer=model.layer, table=torch.ones(32, 64))
    times = [dl_depth.profile(each, ["2x32x64"], hardware="t4").forecast.ms for each in (model, buffered)]
    assert speedup.saved_ms == pytest.approx(times[0] - times[1], rel=0.1)  # its one view stays


def accumulating(m, x):
    total = torch.ones(2, 32, 64) * 2
    total += m.layer(x)
    return total


def cached(m, x):
    m.table = torch.arange(64).float().sin()
    return m.layer(x + m.table)


def counting(m, x):
    m.calls += 1
    return m.layer(x + (m.calls * 2).sin())


def counting_afterwards(m, x):
    shift = (m.calls * 2).sin()
    m.calls += 1
    return m.layer(x + shift)


def sines(steps):
    return torch.arange(64).mul(steps).sin()


class Tables:
    def sines(self):
        return torch.arange(64).mul(2).sin()


def in_a_free_function(m, x):
    return m.layer(x + sines(2))


def in_a_plain_class(m, x):
    return m.layer(x + Tables().sines())


def another_each_time(m, x):
    for step in (1, 2):
        x = m.layer(x + torch.arange(64).mul(step).sin())
    return x


def another_in_training(m, x):
    return m.layer(x + torch.arange(64).mul(2 if m.training else 1).sin())


def by_length(m, x):
    length = x.shape[1]
    table = torch.arange(length)[:, None].mul(2).sin()
    return m.layer(x + table)


def by_argument(m, x, rate=2):
    table = torch.arange(64).mul(rate).sin()
    return m.layer(x + table)


def from_a_checkpoint(m, x):
    table = m.calls[None].mul(2).sin()
    return m.layer(x + table)


NOT_CONSTANT = [
    by_length, by_argument, from_a_checkpoint,
    lambda m, x: m.layer(x + torch.randn(64).exp() * 2),
    lambda m, x: m.layer(x + (m.layer.bias * 2).sin()),
    lambda m, x: m.layer(x + torch.arange(64).mul(x.max().item()).sin()),
    accumulating, cached, counting, counting_afterwards,
    in_a_free_function, in_a_plain_class, another_each_time, another_in_training,
]  # fmt: skip


@pytest.mark.parametrize("forward", NOT_CONSTANT)
def test_what_may_change_between_calls_is_no_constant(forward):
    assert advice(with_method(forward, layer=nn.Linear(64, 64), calls=torch.zeros(1)), ["2x32x64"], "constant") == []


WAITING = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        {}
        return self.second(x)
"""


def waiting(line, **options):
    Path("net.py").write_text(WAITING.format(line))
    return advice("net.py:Net", ["4x8"], "host_wait", **options)


@pytest.mark.parametrize(
    "line",
    [
        "x = x / x.abs().max().item()",
        "x = x / x.abs().max().item() + self.first.weight.mean() + self.second.weight.mean() + self.first.bias",
        "top = float(x.detach().max()); x = x - top",
        "assert not torch.isnan(x).any()",
        "assert x.abs().max() < 1e4, 'too large'",
        "if x.isinf().any(): raise ValueError",
    ],
)
def test_a_wait_that_steers_nothing_can_go(line):
    line, _, rest = line.partition("; ")
    (speedup,) = waiting(f"{line}\n        {rest}")
    models = []
    for text in (line, speedup.change.replace("\n", "\n        ")):
        exec(WAITING.format(f"{text}\n        {rest}"), names := {})
        torch.manual_seed(0)
        models.append(names["Net"]())
    x = torch.randn(4, 8)
    results = [(y := model(x), torch.autograd.grad(y.sum(), model.first.weight)) for model in models]
    torch.testing.assert_close(*results)
    assert waiting(f"{speedup.change}\n        {rest}") == []
    if "assert" in speedup.change:
        with pytest.raises(RuntimeError):
            models[1](x * math.inf if "nan" in line else x.index_fill(1, torch.tensor(0), math.inf))


@pytest.mark.parametrize(
    "line",
    [
        "x = x * 2 if x.sum() > 0 else x",
        "self.mean = x.mean().item()",
        "x = x[: int(x.abs().sum().item()) + 1]",
        "x = x[x[:, 0] > -99]",
        "top = x.max().item()\n        x = x.clamp(max=1) if top > 9 else x",
    ],
)
def test_a_wait_that_steers_the_pass_stays(line):
    assert waiting(line) == []


HALF = {"dtype": "float16", "hardware": "a100"}
PADDED = {
    "sigmoid": lambda: nn.Sequential(nn.Linear(64, 901), nn.Sigmoid(), nn.Linear(901, 901), nn.Linear(901, 64)),
    "gated": lambda: Net(
        lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)),
        gate=nn.Linear(64, 901, bias=False), up=nn.Linear(64, 901), down=nn.Linear(901, 64),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PADDED)
def test_a_padded_width_keeps_the_outputs(name):
    model = PADDED[name]()
    (speedup,) = advice(model, ["65536x64"], "padded_width", **HALF)
    padded = followed(model, [speedup])
    assert {size for weight in padded.parameters() for size in weight.shape} == {64, 904}
    x = torch.randn(4, 64)
    torch.testing.assert_close(padded(x), model(x))
    times = [dl_depth.profile(each, ["65536x64"], **HALF).forecast.ms for each in (model, padded)]
    assert speedup.saved_ms == pytest.approx(times[0] - times[1], rel=1e-3)


@pytest.mark.parametrize("after", [nn.Softmax(-1), nn.LayerNorm(901), None], ids=str)
def test_a_width_that_more_depends_on_is_cut_back(after):
    model = nn.Sequential(nn.Linear(4096, 901), *([after, nn.Linear(901, 64)] if after else []))
    (speedup,) = advice(model, ["8192x4096"], "padded_width", **HALF)
    assert type(model[0]) is nn.Linear
    x = torch.randn(2, 4096)
    torch.testing.assert_close(followed(model, [speedup])(x), model(x))


def test_layers_with_and_without_a_bias_are_cut_back_by_one_code():
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(4096, 901, bias=False), b=nn.Linear(4096, 901))
    (speedup,) = advice(model, ["8192x4096"], "padded_width", **HALF)
    padded, x = followed(model, [speedup]), torch.randn(2, 4096)
    assert type(padded.a) is type(padded.b) is not nn.Linear
    torch.testing.assert_close(padded(x), model(x))


def test_a_width_in_float32_is_not_padded():
    assert advice(PADDED["gated"](), ["65536x64"], "padded_width", hardware="a100") == []


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        ("compile", {"compile": True}),
        ("channels_last", {"channels_last": True}),
        ("autocast", {"amp": "bfloat16", "train_step": False}),
    ],
)
def test_a_change_to_the_whole_model_is_priced_as_its_option_is_and_not_advised_twice(kind, option):
    model = nn.Sequential(conv(64, 64), norm(64), nn.ReLU(), conv(64, 64))
    given = {"inputs": ["64x64x56x56"], "hardware": "a100"}
    (speedup,) = advice(model, kind=kind, **given)
    before, after = (dl_depth.profile(model, **given, **more).forecast.ms for more in ({}, option))
    assert speedup.saved_ms == pytest.approx(before - after, rel=1e-3)
    assert ("rounds" in " ".join(speedup.notes)) == (kind == "autocast")
    assert advice(model, kind=kind, **given, **option) == []


def test_a_model_that_fails_in_channels_last_is_not_told_to_use_it():
    model = Net(lambda m, x: m.a(x).view(len(x), -1), a=conv(64, 64))
    assert advice(model, ["64x64x56x56"], "channels_last", hardware="a100") == []


@pytest.mark.parametrize("options", ["", "--hardware t4", "--hardware t4 --train-step -i 8x3x32x32", "--latency"])
def test_the_answer_takes_at_most_40_lines_and_leads_with_the_speedups(cli, options, quick_timing):
    lines = cli("bottleneck", "resnet20", *options.split()).out.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 80
    assert lines[2].startswith("Speedups")


def test_the_totals_by_type_add_up():
    found = dl_depth.bottleneck(nn.Sequential(conv(), nn.ReLU(), conv(), norm()), ["1x8x4x4"], hardware="t4")
    totals = {total.type: (total.layers, total.params, total.macs) for total in found.by_type}
    assert totals == {"Conv2d": (2, 2 * 576, 2 * 576 * 16), "ReLU": (1, 0, 0), "BatchNorm2d": (1, 16, 0)}
    assert sum(total.ms for total in found.by_type) == pytest.approx(found.forecast.ms, rel=1e-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_number_in_16_bits_stays_in_python(dtype):
    assert waiting("self.mean = x.mean().item()", dtype=dtype) == []


@pytest.mark.parametrize("is_guarded", [False, True])
def test_autocast_is_withheld_where_it_would_round_coordinates(is_guarded):
    def forward(m, x):
        weights = m.scores(x).softmax(-1)
        with torch.autocast("cuda", enabled=False) if is_guarded else contextlib.nullcontext():
            return weights.float() @ torch.arange(1024.0)[:, None]

    assert torch.tensor(1001.0).bfloat16().item() != 1001
    found = dl_depth.bottleneck(Net(forward, scores=nn.Linear(4096, 1024)), ["8192x4096"], hardware="a100")
    assert ("autocast" in [speedup.kind for speedup in found.speedups]) == is_guarded
    assert [withheld.kind for withheld in found.withheld_speedups] == ([] if is_guarded else ["autocast"])


def test_autocast_that_would_overflow_is_withheld_with_its_reason():
    model = Net(lambda m, x: m.a(x).masked_fill(x > 0, -1e9), a=nn.Linear(1024, 1024))
    (withheld,) = dl_depth.bottleneck(model, ["4096x1024"], hardware="t4").withheld_speedups
    assert withheld.reason == "the model fails under it, as --amp float16 shows"
