"""A layer gets no new width where the code before it is as suspect. Each case has a neighbour that keeps its fix."""

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth


def only_fix(model, *shapes):
    (problem,) = dl_depth.shapecheck(model, list(shapes)).problems
    return problem.fix


@pytest.mark.parametrize(("width", "says"), [(8, "at hand"), (9, "nothing would read")])
def test_a_layer_that_is_given_the_wrong_tensor(width, says):
    def forward(m, x):
        hidden = m.a(x).relu()  # noqa: F841
        return m.b(x)

    fix = only_fix(Net(forward, a=nn.Linear(5, width), b=nn.Linear(8, 2)), "3x5")
    assert not fix["known"] and says in fix["advice"]


@pytest.mark.parametrize(("out", "is_known"), [(17, False), (6, True)])
def test_an_input_width_that_a_head_shares(out, is_known):
    fix = only_fix(Net(lambda m, x: m.head(m.a(x)), a=nn.Linear(17, 8), head=nn.Linear(8, out)), "3x11")
    assert fix["known"] == is_known and ("head" in fix["advice"]) != is_known


@pytest.mark.parametrize(("features", "is_known"), [(6, False), (50, True)])
def test_a_missing_global_pool(features, is_known):
    model = nn.Sequential(nn.Conv2d(3, 6, 1), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(features, 2))
    assert only_fix(model, "2x3x8x8")["known"] == is_known


@pytest.mark.parametrize(("features", "is_known"), [(12, False), (11, True)])
def test_a_sum_for_a_cat(features, is_known):
    model = Net(lambda m, x: m.c(m.a(x) + m.b(x)), a=nn.Linear(5, 6), b=nn.Linear(5, 6), c=nn.Linear(features, 2))
    fix = only_fix(model, "3x5")
    assert fix["known"] == is_known and ("torch.cat" in fix["advice"]) != is_known


def test_a_layer_with_its_widths_swapped_gets_one_fix():
    model = Net(lambda m, x: x + m.b(m.a(x)), a=nn.Linear(6, 20), b=nn.Linear(6, 20))
    assert only_fix(model, "3x6")["code"] == "nn.Linear(20, 6)"


def test_a_layer_is_not_built_twice():
    model = Net(lambda m, x: m.c((y := m.stem(x)) + m.b(m.a(y))), stem=nn.Linear(4, 6), a=nn.Linear(6, 20))
    model.b, model.c = nn.Linear(7, 9), nn.Linear(6, 2)
    assert only_fix(model, "3x4")["code"] == "nn.Linear(20, 6)"


def test_an_input_that_lacks_an_axis():
    assert "4x9x1x20" in only_fix(nn.Sequential(nn.Conv2d(9, 5, (1, 3))), "4x9x20")["advice"]


def test_the_size_that_is_offered_drops_no_pixels():
    model = Net(lambda m, x: m.patches(x).flatten(2).mT + m.table, patches=nn.Conv2d(3, 5, 8, 8))
    model.table = nn.Parameter(torch.zeros(1, 16, 5))
    assert dl_depth.shapecheck(model, ["2x3x48x48"]).valid_sizes.nearest == [[32, 32]]
