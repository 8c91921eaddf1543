"""A fix that runs is withheld if it may only hide the cause. Each case has a neighbour that keeps its fix."""

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth


def fixes(model, *shapes):
    return [problem.fix for problem in dl_depth.shapecheck(model, list(shapes)).problems]


@pytest.mark.parametrize("join", [lambda y: y, lambda y: y.flatten(1), lambda y: y.transpose(1, 2).flatten(2)])
def test_no_layer_is_fitted_to_heads_that_were_joined_wrongly(join):
    def forward(m, x):
        heads = m.a(x).unflatten(2, (3, 4))
        return x + m.out(join(torch.einsum("bihf,bjhf,bjhg->bihg", heads, heads, heads)))

    (fix,) = fixes(Net(forward, a=nn.Linear(12, 12), out=nn.Linear(12, 12)), "2x7x12")
    assert not fix["known"] and "only moves the failure" in fix["advice"]


def test_two_wrong_widths_in_a_row_both_get_their_fix():
    found = fixes(nn.Sequential(nn.Linear(3, 4), nn.Linear(5, 6), nn.Linear(7, 2)), "2x3")
    assert [fix["code"] for fix in found] == ["nn.Linear(4, 6)", "nn.Linear(6, 2)"]


def test_heads_that_lie_in_the_batch_are_not_moved_to_suit_a_wrong_join():
    def forward(m, x):
        y = m.a(x)
        queries, keys, values = (torch.cat(y.split(5, 2), axis) for axis in (0, 0, 1))
        return queries + queries.bmm(keys.mT).softmax(2).bmm(values)

    assert not any(fix["known"] for fix in fixes(Net(forward, a=nn.Linear(6, 20)), "3x11x6"))


@pytest.mark.parametrize(("is_known", "lay_out"), [(False, lambda y: y.view(20, 3)), (True, lambda y: y.T)])
def test_a_view_with_its_sizes_in_the_wrong_order_is_not_transposed(is_known, lay_out):
    model = Net(lambda m, x: torch.cat([m.a(x), lay_out(m.b(x))], 1), a=nn.Linear(6, 14), b=nn.Linear(6, 20))
    (fix,) = fixes(model, "3x6")
    assert fix["known"] == is_known


def test_channels_are_not_cropped_for_a_missing_layer():
    model = Net(lambda m, x: (y := m.a(x)) + m.mix(m.b(y)), a=nn.Linear(4, 10), b=nn.Linear(10, 14))
    model.mix = nn.Conv1d(9, 9, 1)
    (fix,) = fixes(model, "5x9x4")
    assert not fix["changes_result"]


def test_no_operand_is_chosen_where_moving_either_would_do():
    (fix,) = fixes(Net(lambda m, x: m.a(x) * m.b(x).mT, a=nn.Linear(4, 6), b=nn.Linear(4, 6)), "2x5x4")
    assert not fix["known"] and "2x5x6" in fix["advice"] and "2x6x5" in fix["advice"]


def test_a_time_first_model_is_run_at_another_batch_and_not_another_length():
    (fix,) = fixes(Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=nn.GRU(2, 8), head=nn.Linear(9, 3)), "11x5x2")
    assert fix["batches"] == [5, 6]


@pytest.mark.parametrize(("spare", "is_known"), [(nn.Linear(4, 6), False), (nn.Linear(4, 9), True)])
def test_a_layer_that_is_never_called_is_named_before_another_is_fitted(spare, is_known):
    (fix,) = fixes(Net(lambda m, x: m.c(m.a(x)), a=nn.Linear(3, 4), b=spare, c=nn.Linear(6, 2)), "2x3")
    assert fix["known"] == is_known and ("b.weight" in fix["advice"]) != is_known
