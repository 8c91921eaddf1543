"""No fix for code that may be meant, and for code that fails, the change that a person would make."""

import pytest
import torch
import torch.nn.functional as F
from nets import Net, conv
from torch import nn

import dl_depth
from dl_depth.engine.graph.shapes import show_shape

Conv, Linear = nn.Conv2d, nn.Linear


def check(model, *shapes, **options):
    return dl_depth.shapecheck(model, [show_shape(shape) for shape in shapes], **options)


def only_problem(model, *shapes, **options):
    (problem,) = check(model, *shapes, **options).problems
    return problem


def pooled(x):
    return x.mean((2, 3), keepdim=True)


# The forward pass, its layers, and the shapes of its inputs.
CORRECT = {
    "scores of frames": (lambda m, x: m.a(x).view(-1, 4, 5).mean(1), {"a": Linear(8, 5)}, (8, 8)),
    "one clip": (lambda m, x: m.a(x).view(-1, 4, 5).mean(1), {"a": Linear(8, 5)}, (4, 8)),
    "joints of frames": (lambda m, x: m.a(x).view(-1, 4, 2, 3).mean(1), {"a": Linear(8, 6)}, (8, 8)),
    "maps of frames": (lambda m, x: m.a(x).view(-1, 2, 8, 4, 4).amax(1), {"a": conv()}, (6, 8, 4, 4)),
    "two gates": (
        lambda m, x: x * (m.a(pooled(x)) + m.c(m.b(x).relu())).sigmoid(),
        {"a": Conv(8, 8, 1), "b": Conv(8, 4, 1), "c": Conv(4, 1, 1)},
        (2, 8, 6, 6),
    ),
}
MAY_BE_MEANT = {
    "packed images": (lambda m, x: m.a(x.reshape(-1, 6, 8, 8)), {"a": Conv(6, 1, 3)}, (4, 3, 8, 8)),
    "packed rows": (lambda m, x: m.a(x.view(-1, 40)), {"a": Linear(40, 1)}, (8, 10)),
    "packed maps": (lambda m, x: m.b(m.a(x).view(-1, 256)), {"a": conv(), "b": Linear(256, 1)}, (4, 8, 4, 4)),
    "stacked frames": (lambda m, x: m.a(x.view(-1, 3, 8, 8)), {"a": Conv(3, 5, 3)}, (2, 12, 8, 8)),
    "each channel alone": (lambda m, x: m.a(x.view(-1, 64)), {"a": Linear(64, 5)}, (2, 3, 8, 8)),
    "each frame alone": (lambda m, x: m.a(x.view(-1, 48)), {"a": Linear(48, 5)}, (2, 12, 4, 4)),
    "windows of tokens": (lambda m, x: m.b(m.a(x).view(-1, 12)), {"a": Linear(8, 4), "b": Linear(12, 2)}, (2, 6, 8)),
    "boxes": (lambda m, x: m.a(x).view(-1, 4), {"a": Linear(8, 12)}, (2, 8)),
    "generated frames": (lambda m, x: m.b(m.a(x).view(-1, 8, 2, 2)), {"a": Linear(8, 96), "b": conv()}, (2, 8)),
    "patch scores": (lambda m, x: m.a(x).view(-1, 1), {"a": Conv(8, 1, 3)}, (2, 8, 6, 6)),
    "two views": (lambda m, x: torch.cat([m.a(x), m.b(x)]), {"a": Linear(8, 4), "b": Linear(8, 4)}, (2, 8)),
    "bias by pixel": (lambda m, x: x + m.a(x), {"a": Conv(8, 1, 1)}, (2, 8, 6, 6)),
    "global kernel": (lambda m, x: x + m.a(x), {"a": Conv(8, 8, 7, groups=8)}, (2, 8, 7, 7)),
    "ranking": (
        lambda m, x, y: F.softplus(m.a(x) - m.b(y).squeeze(1)).mean(),
        {"a": Linear(8, 1), "b": Linear(8, 1)},
        (4, 8),
        (4, 8),
    ),
    "kernel density": (lambda m, x, y: (-((m.a(x) - y) ** 2)).exp().mean(1), {"a": Linear(8, 1)}, (4, 8), (4,)),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_model_has_no_problem(name):
    forward, layers, *shapes = CORRECT[name]
    model = Net(forward, **layers)
    model(*map(torch.zeros, shapes))
    assert check(model, *shapes).ok


@pytest.mark.parametrize("name", MAY_BE_MEANT)
def test_what_may_be_meant_gets_no_fix_but_a_way_to_allow_it(name):
    forward, layers, *shapes = MAY_BE_MEANT[name]
    model = Net(forward, **layers)
    model(*map(torch.zeros, shapes))
    result = check(model, *shapes)
    (problem,) = result.problems
    assert (problem.fix["code"], result.valid_sizes) == (None, None)
    text = " ".join(repr(result).split())
    assert "Fix:" not in text and "# dldepth: allow" in text
    assert check(model, *shapes, allow=[problem.module or "."]).ok


def test_a_wrong_layer_after_packing_is_mended_and_the_packing_is_not():
    model = Net(lambda m, x: m.a(x.reshape(-1, 6, 8, 8)), a=Conv(5, 1, 3))
    mismatch, packing = check(model, (4, 3, 8, 8)).problems
    assert (mismatch.fix["in_channels"], mismatch.fix["batches"], packing.fix["code"]) == (6, [4, 8], None)


# The size of the input


def written_out_unet(m, x):
    half = F.max_pool2d(m.a(x), 2)
    quarter = F.max_pool2d(m.a(half), 2)
    quarter = m.b(torch.cat([m.up(F.max_pool2d(quarter, 2)), quarter], 1))
    half = m.b(torch.cat([m.up(quarter), half], 1))
    return m.b(torch.cat([m.up(half), x], 1))


def summing_unet(m, x, levels=3):
    return x + m.up(summing_unet(m, m.down(x), levels - 1)) if levels else x


@pytest.mark.parametrize(("forward", "side"), [(written_out_unet, 31), (written_out_unet, 22), (summing_unet, 9)])
def test_an_odd_input_to_a_unet_is_one_finding_that_leads_with_the_size(forward, side):
    model = Net(forward, a=conv(), b=conv(16, 8), down=conv(stride=2), up=nn.ConvTranspose2d(8, 8, 2, 2))
    result = check(model, (2, 8, side, side))
    (problem,) = result.problems
    assert problem.fix["changes_result"] and result.valid_sizes.step == 2**3
    text = repr(result)
    assert text.index("runs as it is") < text.index("Mismatch in") and "Fix:" not in text


def test_all_shows_the_fix_that_a_size_makes_needless(cli, write):
    code = """
        import torch
        class Net(torch.nn.Upsample):
            def __init__(self): super().__init__(scale_factor=2)
            def forward(self, x): return x + super().forward(torch.max_pool2d(x, 2))
    """
    write("net.py", code)
    assert "Fix:" not in cli("shapecheck", "net.py", "-i", "1x3x9x9").text
    assert "This changes the result." in cli("shapecheck", "net.py", "-i", "1x3x9x9", "--all").text


def test_a_size_at_which_a_sum_only_broadcasts_is_no_cure():
    model = Net(lambda m, x: x + m.a(x), a=Conv(4, 4, 3))
    assert model(torch.zeros(1, 4, 3, 3)).shape == (1, 4, 3, 3)
    assert check(model, (1, 4, 16, 16)).valid_sizes is None


# Arguments


class Forecaster(nn.Module):
    def __init__(self, enc_in=7, seq_len=96, width=16):
        super().__init__()
        self.embed, self.time, self.out = Linear(enc_in, width), Linear(seq_len, 24), Linear(width, enc_in)

    def forward(self, x):
        return self.out(self.time(self.embed(x).mT).mT)


class Patches(nn.Module):
    def __init__(self, img_size=32, width=8):
        super().__init__()
        self.embed, self.positions = Conv(3, width, 4, 4), nn.Parameter(torch.zeros((img_size // 4) ** 2, width))

    def forward(self, x):
        return self.embed(x).flatten(2).mT + self.positions


def flattening(size=(28, 28), width=8):
    return nn.Sequential(Conv(1, width, 2, 2), nn.Flatten(), Linear(width * size[0] * size[1] // 4, 10))


@pytest.mark.parametrize(
    ("build", "shape", "args"),
    [
        (Forecaster, (2, 96, 21), {"enc_in": 21}),
        (Forecaster, (2, 336, 7), {"seq_len": 336}),
        (Forecaster, (2, 336, 21), {"enc_in": 21, "seq_len": 336}),
        (Patches, (2, 3, 48, 48), {"img_size": 48}),
        (flattening, (2, 1, 32, 48), {"size": [32, 48]}),
    ],
)
def test_a_stale_argument_is_one_finding(build, shape, args):
    build(**args)(torch.zeros(shape))
    assert only_problem(build, shape).fix["args"] == args


def test_an_argument_is_not_bent_to_a_wrong_layout():
    def build(channels=7):
        return nn.Sequential(nn.Conv1d(channels, 4, 3))

    assert only_problem(build, (2, 50, 7)).fix["code"] == "x.permute(0, 2, 1)  # before 0"


def test_an_argument_is_not_changed_if_the_classes_would_change_with_it():
    def build(classes=5):
        return nn.Sequential(Linear(8, 20), Linear(classes, classes))

    assert only_problem(build, (2, 8)).fix["code"] == "nn.Linear(20, 5)"


# Numbers and layers come before resizing


@pytest.mark.parametrize(("is_repeated", "further"), [(True, []), (False, ["x.repeat_interleave(2, 1)"])])
def test_a_stale_count_of_heads_is_mended_on_its_line(is_repeated, further):
    def forward(m, x):
        query = m.q(x).view(len(x), 6, 4, 8).transpose(1, 2)
        key = m.k(x).view(len(x), 6, 4, 8).transpose(1, 2)
        value = m.v(x).view(len(x), 6, 4, 8).transpose(1, 2)
        if is_repeated:
            key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(query, key, value)

    problem = only_problem(Net(forward, q=Linear(32, 32), k=Linear(32, 16), v=Linear(32, 16)), (2, 6, 32))
    codes = dict.fromkeys(edit["code"] for edit in problem.fix["edits"])
    assert list(codes) == ["x.unflatten(-1, (-1, 8))", *further]


@pytest.mark.parametrize(
    ("encoder", "decoder", "shape"),
    [
        (nn.Conv1d(1, 4, 4, 2, 1), nn.ConvTranspose1d(4, 1, 4, 2), (2, 1, 100)),
        (Conv(1, 4, 3, 2, 1), nn.ConvTranspose2d(4, 1, 3, 2, 1), (2, 1, 28, 28)),
    ],
)
@pytest.mark.parametrize("meet", [F.mse_loss, torch.add])
def test_a_decoder_of_the_wrong_size_is_mended_in_its_layer(encoder, decoder, shape, meet):
    fix = only_problem(Net(lambda m, x: meet(m.d(m.e(x)), x), e=encoder, d=decoder), shape).fix
    assert not fix["changes_result"] and eval(fix["code"])(encoder(torch.zeros(shape))).shape == shape


@pytest.mark.parametrize("meet", [torch.add, lambda a, b: torch.cat([a, b], -1)])
def test_tokens_are_neither_cropped_nor_padded(meet):
    model = Net(lambda m, x: meet(x, m.rnn(x[:, -1:].repeat(1, 24, 1))[0]), rnn=nn.GRU(8, 8, batch_first=True))
    assert only_problem(model, (2, 20, 8)).fix["code"] is None


# Inputs that were made up


def with_lengths(m, x, lengths):
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    out, _ = nn.utils.rnn.pad_packed_sequence(m.rnn(packed)[0], batch_first=True)
    return m.head(torch.cat([out, x], -1))


@pytest.mark.parametrize(
    ("forward", "inputs", "width"),
    [(lambda m, *bags: m.head(m.bag(*bags)), ["4:int64", "4:int64"], 16), (with_lengths, ["2x5x4", "2:int64"], 6 + 4)],
)
def test_made_up_offsets_and_lengths_get_no_blame(forward, inputs, width):
    model = Net(forward, bag=nn.EmbeddingBag(100, 16), rnn=nn.GRU(4, 6, batch_first=True), head=Linear(9, 2))
    (problem,) = dl_depth.shapecheck(model, inputs).problems
    assert (problem.module, problem.fix["in_features"]) == ("head", width)


# A mask in float16


@pytest.mark.parametrize(
    "mask",
    [
        lambda x, fill: x.masked_fill(x > 0, fill),
        lambda x, fill: x.masked_fill_(mask=x > 0, value=fill),
        lambda x, fill: x.masked_fill(x > 0, torch.tensor(fill)),
        lambda x, fill: x + torch.full_like(x, fill).triu(1),
        lambda x, fill: x + torch.full(x.shape, fill, dtype=x.dtype).triu(1),
    ],
)
def test_a_mask_beyond_float16_is_a_problem_with_a_fix(mask):
    x = torch.ones(2, 8, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="overflow"):
        mask(x, -1e9)
    model = Net(lambda m, x: mask(m.a(x), -1e9), a=Linear(8, 8))
    problem = only_problem(model, (2, 8), dtype="float16")
    assert problem.source.endswith(f":{mask.__code__.co_firstlineno}") and problem.message.startswith("-1e9 ")
    assert mask(x, eval(problem.fix["code"])).isfinite().all()
    assert check(model, (2, 8), dtype="bfloat16").ok
