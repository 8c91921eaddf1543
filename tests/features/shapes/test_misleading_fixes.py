"""A change that runs is not offered if it computes something else, and the output claims only what was seen."""

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth
from dl_depth.features.shapes.explaining.fixes import pad_branch


def check(model, shape):
    return dl_depth.shapecheck(model, [shape])


def words(result):
    return " ".join(repr(result).split())


def with_table(forward, shape):
    model = Net(forward, a=nn.Linear(16, 16))
    model.register_buffer("table", torch.randn(shape))
    return model


@pytest.mark.parametrize(
    ("forward", "table"),
    [
        (lambda m, x: m.a(x) + m.table[:, : x.size(0)], (1, 200, 16)),
        (lambda m, x: m.a(x) + m.table[: x.size(0)], (200, 16)),
        (lambda m, x: m.a(x) * m.table[: x.size(0)], (200, 16)),
    ],
)
def test_a_table_that_is_cut_to_the_batch_gets_no_fix_and_no_size(forward, table):
    result = check(with_table(forward, table), "3x9x16")
    (problem,) = result.problems
    assert problem.fix["code"] is None and result.valid_sizes is None


def test_the_advice_names_the_slice_by_the_batch():
    model = with_table(lambda m, x: m.a(x) + m.table[:, : x.size(0)], (1, 200, 16))
    assert "cut to 3 on axis 1, which is the batch size" in words(check(model, "3x9x16"))


def test_a_table_may_still_be_moved_off_the_batch():
    model = with_table(lambda m, x: m.a(x) + m.table[: x.size(1)], (200, 1, 16))
    assert check(model, "3x9x16").problems[0].fix["known"]


@pytest.mark.parametrize("meet", [torch.mul, torch.add])
def test_a_tie_between_axes_gives_both_readings(meet):
    model = Net(lambda m, x: meet(m.a(x), m.b(x).squeeze(-1).softmax(1)), a=nn.Linear(5, 8), b=nn.Linear(5, 1))
    (tied,) = check(model, "4x8x5").problems
    assert tied.fix["code"] is None
    assert "x[:, None]" in tied.fix["advice"] and "x[..., None]" in tied.fix["advice"]
    assert check(model, "4x7x5").problems[0].fix["code"] == "x[..., None]"


def test_a_gate_goes_on_the_channels_of_a_map_whose_sizes_are_equal():
    model = Net(lambda m, x: m.a(x) * m.b(x.flatten(1)), a=nn.Conv2d(3, 8, 1), b=nn.Linear(192, 8))
    assert check(model, "2x3x8x8").problems[0].fix["code"] == "x[..., None, None]"


def test_a_pool_over_the_features_gets_a_permute():
    model = Net(
        lambda m, x: m.b(m.pool(m.a(x)).squeeze(-1)), a=nn.Linear(5, 12), pool=nn.MaxPool1d(8), b=nn.Linear(12, 3)
    )
    result = check(model, "4x8x5")
    assert result.problems[0].fix["code"] == "x.permute(0, 2, 1)  # before pool" and result.valid_sizes is None


@pytest.mark.parametrize(("stride", "features", "says"), [(1, 4 * 6 * 6, "Fix:"), (8, 4, "make the layer take 64")])
def test_a_lone_or_degenerate_size_does_not_hide_the_fix(stride, features, says):
    model = nn.Sequential(nn.Conv2d(3, 4, 1, stride), nn.Flatten(), nn.Linear(features, 10))
    text = words(check(model, "2x3x32x32"))
    assert "runs as it is" in text and says in text


def test_the_nodes_of_a_graph_are_not_resized():
    model = Net(lambda m, x: torch.einsum("ncwl,vw->ncvl", m.a(x), torch.ones(10, 10)), a=nn.Conv2d(2, 4, 1))
    assert check(model, "3x2x14x7").problems[0].fix["code"] is None


def test_a_branch_that_lost_time_steps_gets_no_stride_and_no_resizing():
    def forward(m, x):
        return torch.layer_norm(x + m.a(x)[..., -7:], (4, 10, 7))

    (problem,) = check(Net(forward, a=nn.Conv2d(4, 4, (1, 3))), "3x4x10x13").problems
    assert problem.fix["code"] is None


def test_a_fix_says_so_if_the_model_still_fails():
    model = Net(lambda m, x: torch.linalg.inv(m.a(x)), a=nn.Linear(6, 7))
    text = words(check(model, "2x8"))
    assert "the model still fails" in text and "It was run" not in text


class Block(nn.Module):
    """A residual block whose projection lacks its stride."""

    def __init__(self, width, out):
        super().__init__()
        self.first, self.second = nn.Conv2d(width, out, 3, 1 + (out > width), 1), nn.Conv2d(out, out, 3, 1, 1)
        self.shortcut = nn.Conv2d(width, out, 1) if out > width else nn.Identity()

    def forward(self, x):
        return self.second(self.first(x)) + self.shortcut(x)


def test_the_same_wrong_layer_in_several_blocks_is_one_finding():
    (problem,) = check(nn.Sequential(Block(4, 4), Block(4, 8), Block(8, 16)), "2x4x16x16").problems
    assert [edit["module"] for edit in problem.fix["edits"]] == ["1.shortcut", "2.shortcut"]


def test_the_count_is_that_of_the_findings_shown():
    result = check(nn.Sequential(nn.Linear(6, 7)), "2x8")
    twice = result._replace(problems=[result.problems[0], result.problems[0]._replace(module="1")])
    assert "1 mismatch." in words(twice) and words(twice).count("Mismatch in") == 1


def test_a_longer_sequence_is_not_cropped_at_both_ends():
    """That would shift a causal convolution's outputs, so that each saw a later input."""
    assert pad_branch((2, 4, 12), (2, 4, 10)).code == "F.pad(branch, (0, -2))"
