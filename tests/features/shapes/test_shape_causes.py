"""Mistakes whose symptom shows far from their cause, or only in training."""

import pytest
import torch
import torch.nn.functional as F
from nets import Net, conv, weight
from torch import nn

import dl_depth
from dl_depth.engine.graph.settings import Convolution
from dl_depth.features.shapes.explaining.refits import centred

Linear = nn.Linear


def only_problem(model, *inputs, **options):
    (problem,) = dl_depth.shapecheck(model, list(inputs), **options).problems
    return problem


@pytest.mark.parametrize(
    "loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, lambda a, b: (a - b).square().mean(), lambda a, b: (b * a).sum()]
)
def test_a_column_against_a_vector_is_a_problem_although_it_runs(loss):
    problem = only_problem(Net(lambda m, x, y: loss(m.a(x), y), a=Linear(5, 1)), "8x5", "8")
    assert (problem.kind, problem.fix["code"], problem.fix["batches"]) == ("broadcast", "x.squeeze(1)", [8, 9])


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, y: m.a(x).squeeze(1)[:, None] - y,  # every pair, on purpose
        lambda m, x, y: x.square().sum(1, keepdim=True) + x.square().sum(1),
        lambda m, x, y: m.a(x) + m.a(x).T,
        lambda m, x, y: (m.a(x) + m.a(x).squeeze(1)).softmax(1) @ x,  # graph attention
        lambda m, x, y: (risk := m.a(x)) - risk.squeeze(1),
        lambda m, x, y: F.mse_loss(m.a(x), y[:, None]),
    ],
)
def test_pairwise_terms_are_no_problem(forward):
    assert dl_depth.shapecheck(Net(forward, a=Linear(5, 1)), ["8x5", "8"]).ok


def test_a_recurrent_layers_last_state_is_spread_on_purpose():
    model = Net(lambda m, x: x + m.rnn(x)[1].transpose(0, 1), rnn=nn.GRU(8, 8, batch_first=True))
    assert dl_depth.shapecheck(model, ["2x5x8"]).ok


def attend(m, x, mask):
    heads = m.a(x).unflatten(-1, (4, 2)).transpose(1, 2)
    return (heads @ heads.mT).masked_fill(mask, 0) @ heads


@pytest.mark.parametrize(
    ("forward", "inputs", "code"),
    [
        (lambda m, x, y: F.cross_entropy(m.a(x), y), ["2x5x8", "2x5:int64"], "x.mT"),
        (lambda m, x, y: F.cross_entropy(m.a(x), y), ["2x8", "2x1:int64"], "target.squeeze(1)"),
        (lambda m, x, y: F.cross_entropy(m.a(x).view(-1, 8), y), ["2x5x8", "2x5:int64"], "target.flatten(0, 1)"),
        (lambda m, x, y: F.binary_cross_entropy(m.a(x).sigmoid(), y), ["2x8", "2x8:int64"], "target.to(torch.float32)"),
        (lambda m, x, y: F.mse_loss(m.a(y), x), ["2x2x4", "2x8"], "target.flatten(1)"),
        (lambda m, x, y: x.mT.view(len(x), x[0].numel()), ["2x5x8", "2"], "x.contiguous()"),
        (
            lambda m, x, y: x.masked_fill(torch.ones(9, 9) > 0, 0),
            ["2x5x5", "2"],
            "x[..., :other.size(-2), :other.size(-1)]",
        ),
        (lambda m, x, y: torch.cat([torch.ones(1, 1, 8), x], 1), ["2x5x8", "2"], "x.expand(len(other), -1, -1)"),
        (attend, ["2x5x8", "2x5:bool"], "x[:, None, None]"),
        (attend, ["2x5x8", "2x5x5:bool"], "x[:, None]"),
        (lambda m, x, y: m.b(x, x, x, attn_mask=y), ["2x5x8", "2x5x5"], "attn_mask.repeat_interleave(4, 0)"),
        (lambda m, x, y: m.a(torch.cat([x, y])), ["2x4", "2x4"], "torch.cat(parts, dim=1)"),
        (lambda m, x, y: m.a(torch.cat([x, y], 1)), ["2x5x4", "2x5x4"], "torch.cat(parts, dim=2)"),
        (lambda m, x, y: m.a(x.mean(2)), ["2x5x8", "2"], "x.mean(1)"),
        (lambda m, x, y: x - x.mean(2), ["2x5x8", "2"], "x.mean(2, keepdim=True)"),
    ],
)
def test_the_fix_changes_the_operand_or_the_axis_and_no_layer(forward, inputs, code):
    model = Net(forward, a=Linear(8, 8), b=nn.MultiheadAttention(8, 4, batch_first=True))
    problem = only_problem(model, *inputs)
    assert (problem.fix["code"], problem.fix["batches"]) == (code, [2, 3])


def test_a_target_may_need_a_squeeze_and_a_cast():
    model = Net(lambda m, x, y: F.binary_cross_entropy(m.a(x).sigmoid(), y), a=Linear(5, 1))
    edits = only_problem(model, "8x5", "8:int64").fix["edits"]
    assert [edit["code"] for edit in edits] == ["x.squeeze(1)", "target.to(torch.float32)"]


@pytest.mark.parametrize(
    ("forward", "code"),
    [(lambda m, x: m.rnn(x)[0][-1], "x[:, -1]"), (lambda m, x: m.rnn(x)[1].view(-1, 6), "x[-1]")],
)
def test_a_recurrent_layers_results_keep_their_samples(forward, code):
    model = Net(forward, rnn=nn.GRU(4, 6, 2, batch_first=True))
    assert len(model(torch.zeros(3, 7, 4))) != 3
    problem = only_problem(model, "3x7x4")
    assert (problem.kind, problem.fix["code"]) == ("batch", code)


def test_a_bare_squeeze_is_the_cause_at_a_batch_of_one():
    model = Net(lambda m, x: m.b(m.a(x).squeeze()).log_softmax(1), a=conv(), b=Linear(8, 4))
    assert only_problem(model, "1x8x1x1").fix["code"] == "x.squeeze((2, 3))"


def test_a_number_in_a_reshape_and_the_head_are_alternatives_unless_a_later_layer_takes_a_side():
    model = Net(lambda m, x: m.a(x).view(len(x), 3, 25, 4, 4), a=nn.Conv2d(8, 255, 1))
    view, head = only_problem(model, "2x8x4x4").fix["alternatives"]
    assert view["edits"][0]["code"] == "x.reshape(len(x), 3, -1, x.size(-2), x.size(-1))"
    assert (view["output_shapes"], head["output_shapes"]) == ([[2, 3, 85, 4, 4]], [[2, 3, 25, 4, 4]])
    model = Net(lambda m, x: m.b(m.a(x).view(len(x), 3, 25, 4, 4).movedim(2, -1)), a=model.a, b=Linear(25, 2))
    assert only_problem(model, "2x8x4x4").fix["out_channels"] == 75


def test_a_change_that_only_moves_the_failure_is_no_fix():
    assert not only_problem(nn.Sequential(conv(8, 6), nn.PixelShuffle(2), conv(3, 3)), "2x8x4x4").fix["known"]


def test_zeros_are_not_offered_for_an_encoders_state():
    parts = {"a": nn.GRU(4, 6, bidirectional=True), "b": nn.GRU(4, 6)}
    assert not only_problem(Net(lambda m, x: m.b(x, m.a(x)[1])[0], **parts), "5x2x4").fix["known"]


def test_labels_past_the_last_class_widen_the_head():
    model = Net(lambda m, x, y: F.cross_entropy(m.head(x), y, ignore_index=255), head=Linear(5, 3))
    x = torch.zeros(3, 5)
    assert dl_depth.shapecheck(model, [x, torch.tensor([0, 2, 255])]).ok
    assert only_problem(model, x, torch.tensor([1, 3, 255])).fix["code"] == "nn.Linear(5, 4)"


def test_tokens_that_are_labels_need_a_class_for_each_row():
    model = Net(lambda m, x: F.cross_entropy(m.head(m.e(x)).mT, x), e=nn.Embedding(50, 4), head=Linear(4, 30))
    assert only_problem(model, "2x12:int64").fix["code"] == "nn.Linear(4, 50)"


def test_a_head_that_only_training_runs_is_checked_with_two_samples_for_its_norm():
    def forward(m, x):
        x = m.norm(m.a(x))
        return m.aux(x) if m.training else x

    model = Net(forward, a=Linear(8, 6), norm=nn.BatchNorm1d(6), aux=Linear(9, 2)).eval()
    problem = only_problem(model, "1x8")
    assert (problem.module, problem.in_training, problem.fix["code"]) == ("aux", True, "nn.Linear(6, 2)")
    assert not model.training and model.norm.num_batches_tracked == 0 and model.aux.in_features == 9


def test_training_may_catch_its_own_error_or_fail_for_another_reason():
    def careful(m, x):
        try:
            return x.mT.view(len(x), -1)
        except RuntimeError:
            return x.mT.reshape(len(x), -1)

    assert dl_depth.shapecheck(Net(careful), ["2x3x4"]).ok
    result = dl_depth.shapecheck(Net(lambda m, x: {}["targets"] if m.training else x), ["2x3"])
    assert result.ok and "KeyError" in result.notes[0]


def test_a_loss_without_labels_is_said_to_be_unchecked():
    class Model(Linear):
        def forward(self, x, labels=None):
            return super().forward(x)

    assert "-i labels=" in dl_depth.shapecheck(Model(3, 3), ["2x3"]).notes[0]
    assert not dl_depth.shapecheck(Model(3, 3), ["2x3", "2:int64"]).notes


@pytest.mark.parametrize("layer", [nn.MaxPool2d(8, 1, 4), nn.AvgPool2d(3, 1), nn.Conv2d(8, 8, 3, dilation=2)])
def test_a_wrong_size_is_traced_to_the_window_that_made_it(layer):
    model = Net(lambda m, x: torch.cat([x, m.after(m.window(x))], 1), window=layer, after=conv())
    problem = only_problem(model, "2x8x12x12")
    model.window = eval(problem.fix["code"])
    assert (problem.module, model(torch.zeros(3, 8, 9, 9)).shape) == ("window", (3, 16, 9, 9))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("kernel", "stride"), [(k, s) for k in range(1, 8) for s in (1, 2, 3) if k >= s])
def test_only_its_stride_changes_the_size_that_a_centred_window_gives(kernel, stride, transposed):
    window = centred(Convolution(1, 1, (kernel,), (stride,), (0,), (1,), 1, True, transposed))
    extra = {"output_padding": window.output_padding or 0} if transposed else {}
    layer = (nn.ConvTranspose1d if transposed else nn.Conv1d)(1, 1, *window[2:5], **extra)
    assert layer(torch.zeros(1, 1, 12)).shape[2] == (12 * stride if transposed else 12 // stride)


def test_a_dtype_error_names_the_tensor_that_was_never_cast():
    model = Net(lambda m, x: m.b(m.a(x) + m.table), a=Linear(8, 4), b=Linear(4, 2), table=torch.zeros(4))
    problem = only_problem(model, "2x8", dtype="bfloat16")
    assert problem.message.startswith("table (4) is float32") and problem.fix["code"] == "x.to(torch.bfloat16)"


def test_tokens_given_as_floats_are_the_inputs_fault():
    with pytest.raises(dl_depth.DlDepthError, match="1x128:int64"):
        dl_depth.shapecheck(nn.Embedding(9, 4), ["2x5"])


class Ungated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.scale, self.down = conv(width, 2 * width), conv(width, width), conv(width, width)

    def forward(self, x):
        y = self.up(x).relu()
        return x + self.down(y * self.scale(y.mean((2, 3), keepdim=True)))


def test_one_edited_line_is_one_finding_in_blocks_of_any_width():
    stages = [(Ungated(width), Ungated(width), conv(width, 2 * width)) for width in (2, 4, 8)]
    result = dl_depth.shapecheck(nn.Sequential(*(layer for stage in stages for layer in stage)), ["2x2x4x4"])
    (problem,) = result.problems
    assert [problem.module, *problem.repeats] == [f"{block}.up" for block in (0, 1, 3, 4, 6, 7)]
    lines = repr(result).splitlines()
    assert len(lines) < 20 and max(map(len, lines)) <= 80


def test_a_width_is_followed_through_a_dense_blocks_concatenations():
    def forward(m, x):
        for layer in m.layers:
            x = torch.cat([x, layer(x)], 1)
        return x

    layers = nn.ModuleList([conv(4, 6), conv(6, 2), conv(8, 2), conv(10, 2)])
    problem = only_problem(Net(forward, layers=layers), "2x4x4x4")
    assert (problem.module, problem.fix["out_channels"]) == ("layers.0", 2)


def test_a_gate_of_the_wrong_width_is_traced_to_its_layer():
    model = Net(lambda m, x: x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid(), gate=conv(8, 16, 1))
    assert only_problem(model, "2x8x5x5").fix["out_channels"] == 8


def test_a_fix_for_one_batch_size_alone_is_not_offered():
    model = Net(lambda m, x: m.a(torch.cat(list(x))), a=Linear(5, 2))
    assert Linear(8, 2)(torch.cat(list(torch.zeros(2, 4)))).shape == (2,)
    fix = only_problem(model, "2x4").fix
    assert (fix["known"], fix["code"], fix["edits"]) == (False, None, [])


def test_the_line_is_the_users_and_not_a_librarys(cli, write, monkeypatch, tmp_path):
    write("site-packages/shuffling.py", "def patches(x): return x.view(len(x), 5, -1, 7)")
    write(
        "net.py", "import shuffling, torch\nclass Net(torch.nn.Module):\n forward = lambda _, x: shuffling.patches(x)"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert cli("shapecheck", "net.py", "-i", "2x3x4", "--json").json["problems"][0]["source"] == "net.py:3"


def tiled(m, x):
    height, width = x.shape[2:]
    assert height % 14 == width % 14 == 0
    return x


def fixed(m, x):
    assert x.shape[2] == 48, f"Height {x.shape[2]} is not 48"
    assert x.shape[3] == 20, f"Width {x.shape[3]} is not 20"
    return x


@pytest.mark.parametrize(
    ("forward", "inputs", "rule", "nearest"),
    [
        (lambda m, x: m.e(x) + m.e(torch.arange(x.shape[1])), ["1x130:int64"], (1, 1, 100), [[100]]),
        (lambda m, x: x + m.table[: x.shape[1]], ["2x70x4"], (1, 1, 50), [[50]]),
        (lambda m, x, mask: (x + m.table) * mask[..., None], ["2x70x4", "2x70"], (50, 1, 50), [[50]]),
        (lambda m, x: x + m.up(F.max_pool3d(x, 4)), ["1x1x30x16x16"], (4, 4, None), [[28], [32]]),
        (tiled, ["1x3x480x640"], (14, 14, None), [[476, 630], [490, 644]]),
        (fixed, ["1x3x32x32"], (48, 1, 48), [[48, 20]]),
    ],
)
def test_the_search_covers_lengths_depths_oblongs_and_assertions(forward, inputs, rule, nearest):
    model = Net(forward, e=nn.Embedding(100, 4), table=weight(50, 4), up=nn.Upsample(scale_factor=4))
    found = dl_depth.shapecheck(model, inputs).valid_sizes
    assert ((found.minimum, found.step, found.maximum), found.nearest) == (rule, nearest)


def test_rows_that_fit_come_on_request(cli, refused):
    assert "identity" not in cli("shapecheck", "resnet20").out
    assert "identity" in cli("shapecheck", "resnet20", "--all").out
    assert "--all" in refused("shapecheck", "resnet20", "--all", "--json")
