"""A fix that fits a layer to its operand is offered only once runs have shown where the operand's size comes from."""

from pathlib import Path

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth


def only_fix(model, *shapes):
    (problem,) = dl_depth.shapecheck(model, list(shapes)).problems
    return problem.fix


def codes(fix):
    return [edit["code"] for edit in fix["edits"]]


GROUPED = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.frames, self.head = nn.Conv1d(1, 2 * width, 4, 2), nn.Linear(width, 5)

    def forward(self, x):
        return self.head(self.frames(x).unflatten(1, (2, -1)))
"""


def test_neither_a_layer_nor_an_argument_is_set_to_the_number_of_frames():
    Path("net.py").write_text(GROUPED)
    fix = only_fix("net.py:Net", "3x1x40")
    assert codes(fix) == ["x.transpose(2, 3)"] and "args" not in fix


def over_frames(cell, clip, axis):
    """Runs a cell with a state of 5 channels over axis 1 of a clip, and stacks its states along `axis`."""
    states = [clip.new_zeros(len(clip), 5, *clip.shape[3:])]
    for frame in clip.unbind(1):
        states.append(cell(torch.cat([frame, states[-1]], 1)))
    return torch.stack(states[1:], axis)


@pytest.mark.parametrize("side", [7, 10], ids=["no axis fits", "a side fits by chance"])
def test_no_layer_is_built_for_frames_plus_channels(side):
    cells = {"a": nn.Conv2d(3 + 5, 5, 1), "b": nn.Conv2d(5 + 5, 5, 1)}
    fix = only_fix(Net(lambda m, x: over_frames(m.b, over_frames(m.a, x, 2), 1), **cells), f"2x4x3x6x{side}")
    assert not fix["known"] and "axis 1 of the input" in fix["advice"] and "length" in fix["advice"]


def clip_model():
    return Net(lambda m, x: over_frames(m.cell, x, 1), cell=nn.Conv2d(3 + 5, 5, 1))


def test_an_input_with_swapped_axes_is_named_in_place_of_a_new_layer():
    clip_model()(torch.zeros(2, 4, 3, 6, 7))
    fix = only_fix(clip_model(), "2x3x4x6x7")
    assert not fix["known"] and "2x4x3x6x7" in fix["advice"]


def test_the_input_that_is_named_is_one_that_runs():
    fix = only_fix(clip_model(), "2x4x9x6x7")
    assert fix["in_channels"] == 9 + 5 and "2x4x3x6x7" in fix["assumes"]


def test_no_input_is_named_if_none_runs():
    fix = only_fix(Net(lambda m, x: m.a(torch.cat([x, x], 1)), a=nn.Linear(7, 2)), "4x3")
    assert fix["in_features"] == 6 and "runs" not in fix["assumes"]


def test_features_of_an_input_may_join_those_of_a_layer():
    layers = {"embed": nn.Embedding(9, 4), "head": nn.Linear(8, 2)}
    model = Net(lambda m, x, ids: m.head(torch.cat([x, m.embed(ids)], 1)), **layers)
    assert only_fix(model, "5x3", "5:int64")["in_features"] == 3 + 4


def test_a_head_is_sized_for_a_flattened_map_and_says_so():
    fix = only_fix(nn.Sequential(nn.Conv1d(3, 4, 1), nn.Flatten(), nn.Linear(50, 2)), "2x3x11")
    assert fix["in_features"] == 4 * 11 and fix["assumes"] == "axis 2 of the input is always 11"


def test_a_rebuilt_layer_names_the_layer_that_it_trusts():
    fix = only_fix(Net(lambda m, x: m.b(m.a(x)), a=nn.Linear(3, 4), b=nn.Linear(5, 2)), "2x3")
    assert fix["assumes"] == "a is right to give 4"


@pytest.mark.parametrize(("sources", "given"), [(2, 6), (3, 12)])
def test_a_view_keeps_the_number_that_the_constructor_was_given(sources, given):
    model = Net(lambda m, x: m.a(x).view(len(x), m.sources, 6, x.size(2)), a=nn.Conv1d(6, given, 1))
    model.sources, model.width = sources, 6
    assert only_fix(model, "4x6x11")["out_channels"] == sources * 6


def test_a_mended_view_runs_at_another_length():
    model = Net(lambda m, x: m.a(x).view(len(x), 5, 6, x.size(2)), a=nn.Conv1d(3, 12, 1))
    code = only_fix(model, "4x3x11")["alternatives"][0]["edits"][0]["code"]
    assert eval(code, {"x": torch.zeros(4, 12, 13)}).shape == (4, 2, 6, 13)


@pytest.mark.parametrize("is_time_first", [True, False])
def test_a_fix_after_which_samples_mix_is_withheld(is_time_first):
    def forward(m, x):
        steps = m.rnn(m.a(x).permute((2, 0, 1) if is_time_first else (0, 2, 1)))[0]
        return steps.view(-1, 6).view(steps.shape)

    model = Net(forward, a=nn.Conv1d(4, 8, 1), rnn=nn.GRU(8, 6, batch_first=True))
    fix = only_fix(model, "3x4x7")
    assert ("batch_first=False" in fix["advice"]) == is_time_first
    assert fix["known"] != is_time_first


@pytest.mark.parametrize("gate", [lambda y: nn.functional.glu(y, 1), lambda y: torch.mul(*y.chunk(2, 1))])
def test_the_layer_before_a_gate_gives_both_halves(gate):
    model = Net(lambda m, x: m.head(x + gate(m.conv(x))), conv=nn.Conv2d(8, 8, 1), head=nn.Conv2d(8, 3, 1))
    (code,) = codes(only_fix(model, "2x8x5x5"))
    assert code.startswith("nn.Conv2d(8, 16,")


HIGHWAY = """
from torch import nn

class Net(nn.Module):
    def __init__(self, window=30, series=8, recent=8):
        super().__init__()
        self.series, self.recent = series, recent
        self.dense, self.highway = nn.Linear(window * series, series), nn.Linear(recent, 1)

    def forward(self, x):
        last = x[:, -self.recent :].permute(0, 2, 1).reshape(-1, self.recent)
        return self.dense(x.flatten(1)) + self.highway(last).view(-1, self.series)
"""


def test_a_swapped_input_is_named_before_an_argument_that_would_hide_it():
    Path("net.py").write_text(HIGHWAY)
    check = dl_depth.shapecheck("net.py:Net", ["4x8x30"])
    (problem,) = check.problems
    assert "4x30x8" in problem.fix["advice"] and not problem.fix["known"] and check.valid_sizes is None


def test_heads_of_an_uneven_split_are_not_joined_where_they_were_cut():
    fix = only_fix(Net(lambda m, x: torch.cat(m.a(x).split(20 // 6, 2), 0), a=nn.Linear(3, 20)), "2x10x3")
    assert not fix["known"] and "cuts 20 into parts of 3, which leaves 2" in fix["advice"]


def test_no_transpose_is_offered_behind_a_softmax_over_one_element():
    fix = only_fix(Net(lambda m, x: torch.mm(m.a(x).softmax(1), x), a=nn.Linear(4, 1)), "9x4")
    assert not fix["known"] and "over one element" in fix["advice"]


@pytest.mark.parametrize(("axis", "is_known"), [(0, True), (1, False)])
def test_weights_are_transposed_only_if_their_softmax_is_then_along_the_sum(axis, is_known):
    fix = only_fix(Net(lambda m, x: torch.mm(m.a(x).softmax(axis), x), a=nn.Linear(4, 2)), "9x4")
    assert fix["known"] == is_known and "softmax" in fix["assumes" if is_known else "advice"]


def test_the_operand_with_the_batch_first_is_not_transposed():
    model = Net(lambda m, x: m.a(x).T * m.b(x), a=nn.Linear(4, 3), b=nn.Linear(4, 3))
    (problem,) = dl_depth.shapecheck(model, ["5x4"]).problems
    assert "(3x5)" in problem.fix["advice"] and problem.producers == ["a"]


def test_the_final_states_of_two_layers_are_not_taken_for_a_sequence():
    layers = {"rnn": nn.GRU(2, 6, 2), "a": nn.Linear(6, 4), "norm": nn.BatchNorm1d(4)}
    fix = only_fix(Net(lambda m, x: m.norm(m.a(m.rnn(x)[1].squeeze())), **layers), "11x5x2")
    assert not fix["known"] and "h[-1]" in fix["advice"]
