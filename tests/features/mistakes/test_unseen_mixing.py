"""Samples that mix where the trace has lost sight of the batch, each beside the correct code."""

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth


def mistakes(model, shape):
    check = dl_depth.shapecheck(model, [shape])
    assert not check.problems
    return check.mistakes


def kinds(model, shape):
    return [mistake.kind for mistake in mistakes(model, shape)]


@pytest.mark.parametrize(("axis", "found"), [(0, ["samples_mix"]), (1, [])])
def test_a_softmax_after_a_loop_over_samples(axis, found):
    model = Net(lambda m, x: m.a(torch.stack([row[:8] for row in x])).softmax(axis), a=nn.Linear(8, 10))
    assert kinds(model, "5x12") == found


@pytest.mark.parametrize(("axis", "found"), [(0, ["samples_mix"]), (2, [])])
def test_copies_that_are_merged_into_the_steps(axis, found):
    def forward(m, x):
        times = [4 if place == axis else 1 for place in range(4)]
        return m.a(x).unsqueeze(axis).repeat(times).reshape(len(x), -1, 7)

    assert kinds(Net(forward, a=nn.Linear(8, 7)), "3x5x8") == found


def test_a_loop_over_time_first_steps_raises_no_alarm():
    def forward(m, x):
        steps = torch.stack([m.norm(m.a(step)) for step in x])
        return steps.cumsum(0)

    assert kinds(Net(forward, a=nn.Linear(4, 6), norm=nn.BatchNorm1d(6)), "9x3x4") == []


class MultiheadAttention(nn.Module):
    """Causal attention that takes time first. It shares its name with torch's layer."""

    def __init__(self, moves_heads_back=True):
        super().__init__()
        self.qkv, self.moves_heads_back = nn.Linear(12, 36), moves_heads_back

    def forward(self, x):
        steps, batch, _ = x.shape
        q, k, v = (part.reshape(steps, batch * 2, 6).transpose(0, 1) for part in self.qkv(x).chunk(3, -1))
        scores = q @ k.mT + torch.full((steps, steps), -torch.inf, device=x.device).triu(1)
        weights = scores.softmax(-1)
        heads = weights @ v
        return (heads.transpose(0, 1) if self.moves_heads_back else heads).reshape(steps, batch, 12)


@pytest.mark.parametrize(
    ("forward", "found"),
    [
        (lambda m, x: m.attend(x.transpose(0, 1))[-1], []),
        (lambda m, x: m.attend(x)[-1], []),  # the input has time first
        (lambda m, x: m.attend(x), []),
        (lambda m, x: m.attend(x)[:, -1], ["samples_mix"]),
        (lambda m, x: m.attend(x.transpose(0, 1))[:, -1], ["samples_mix"]),
    ],
)
def test_attention_that_takes_time_first(forward, found):
    assert kinds(Net(forward, attend=MultiheadAttention()), "4x9x12") == found


def test_a_class_that_is_named_as_torchs_attention_is_checked():
    model = Net(lambda m, x: m.attend(x.transpose(0, 1))[-1], attend=MultiheadAttention(moves_heads_back=False))
    assert kinds(model, "4x9x12") == ["scrambled"]


def test_batch_first_is_not_advised_for_a_matrix():
    (mistake,) = mistakes(Net(lambda m, x: m.attend(x, x, x)[0], attend=nn.MultiheadAttention(8, 2)), "5x8")
    assert "batch_first" not in mistake.fix
