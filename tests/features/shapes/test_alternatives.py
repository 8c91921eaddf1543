"""Code is a fix only if the evidence singles out its cause. Edits that do equally well are set side by side."""

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth


def only_fix(model, *shapes):
    (problem,) = dl_depth.shapecheck(model, list(shapes)).problems
    return problem.fix


def outputs_by_code(fix):
    assert not fix["known"] and not fix["edits"]
    return {found["edits"][0]["code"]: found["output_shapes"] for found in fix["alternatives"]}


def test_a_cats_axis_and_a_layers_width_are_alternatives():
    parts = {"a": nn.Linear(5, 16), "b": nn.Linear(5, 16), "head": nn.Linear(16, 3)}
    check = dl_depth.shapecheck(Net(lambda m, x: m.head(torch.cat([m.a(x), m.b(x)], -1)), **parts), ["4x10x5"])
    expected = {"torch.cat(parts, dim=1)": [[4, 20, 3]], "nn.Linear(32, 3)": [[4, 10, 3]]}
    assert outputs_by_code(check.problems[0].fix) == expected
    assert "Fix" not in str(check) and "The model then gives 4x20x3." in str(check)


def test_a_reduction_behind_a_cat_is_an_alternative_to_the_layer():
    def forward(m, x):
        keys = m.a(x)
        return m.head(torch.cat([(keys[:, :, None] * m.memory).sum(-1), keys], -1))

    model = Net(forward, a=nn.Linear(5, 16), memory=nn.Parameter(torch.ones(6, 16)), head=nn.Linear(32, 3))
    assert set(outputs_by_code(only_fix(model, "4x10x5"))) == {"x.sum(2)", "nn.Linear(22, 3)"}


@pytest.mark.parametrize(("mean", "spread", "wrong"), [(20, 10, "spread"), (10, 20, "mean")])
def test_of_two_heads_the_one_that_the_decoder_disagrees_with_is_resized(mean, spread, wrong):
    def forward(m, x):
        hidden = m.body(x)
        mu, std = m.mean(hidden), m.spread(hidden).exp()
        return m.decoder(mu + torch.randn_like(std) * std)

    heads = {"mean": nn.Linear(8, mean), "spread": nn.Linear(8, spread)}
    fix = only_fix(Net(forward, body=nn.Linear(5, 8), decoder=nn.Linear(20, 5), **heads), "4x5")
    assert fix["edits"] == [{"action": "replace", "module": wrong, "code": "nn.Linear(8, 20)"}]


def test_a_table_is_not_cut_to_a_batch_that_lies_on_axis_1():
    model = Net(lambda m, x: m.a(x).transpose(0, 1) + m.table[None], a=nn.Linear(5, 16))
    model.table = nn.Parameter(torch.ones(10, 16))
    assert "other.size" not in (only_fix(model, "4x10x5")["code"] or "")


def test_an_image_is_not_transposed_to_suit_its_gates():
    def forward(m, x):
        rows, columns = m.a(torch.cat([x.mean(3), x.mean(2)], 2)).split([14, 10], 2)
        return x * columns[:, :, None] * rows[..., None]

    fix = only_fix(Net(forward, a=nn.Conv1d(6, 6, 1)), "3x6x10x14")
    assert not fix["known"] and "split" in fix["advice"]
