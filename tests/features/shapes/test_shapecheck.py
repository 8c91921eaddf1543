"""Residual sums and concatenations, in two typed shapes and in a model."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from nets import PROJECT, Net, conv, pair, weight
from torch import nn

import dl_depth
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.shapes.pairs import check_shapes


def test_the_projection_is_ready_to_paste(cli):
    outcome = cli("shapecheck", "64x56x56", "128x28x28")
    assert outcome.code == 1
    assert "nn.Conv2d(64, 128, kernel_size=1, stride=2, bias=False)" in outcome.out
    assert f"8,192 parameters and takes {8192 * 28 * 28:,} MACs" in outcome.text
    assert "Read as CHW" in outcome.text


@pytest.mark.parametrize(
    ("shapes", "code"),
    [
        (("1x64x7x7", "1x64x4x7"), "nn.Conv2d(64, 64, kernel_size=1, stride=(2, 1), bias=False)"),
        (("Nx197x384", "Nx197x768"), "nn.Linear(384, 768, bias=False)"),
        (("Nx8x100", "Nx16x50"), "nn.Conv1d(8, 16, kernel_size=1, stride=2, bias=False)"),
        (("1x8x32x32", "1x8x30x30"), "F.pad(branch, (1, 1, 1, 1))"),
        (("1x8x16x16", "1x8x32x32"), "nn.Upsample(size=(32, 32))"),
    ],
)
def test_fixes(shapes, code):
    assert check_shapes(*shapes).problems[0].fix["code"] == code


@given(st.lists(st.tuples(st.integers(1, 17), st.integers(1, 17)), min_size=2, max_size=4))
def test_each_suggested_layer_gives_the_branchs_shape(axes):
    shortcut, branch = ((2, *sizes) for sizes in zip(*axes, strict=True))
    result = check_shapes(show_shape(shortcut), show_shape(branch), "NC" + ("L", "HW", "DHW")[len(axes) - 2])
    assert bool(result.problems) == (shortcut != branch)
    for fix in (problem.fix for problem in result.problems):
        made = eval(fix["code"], {"nn": nn, "F": F, "branch": torch.ones(branch)})
        if isinstance(made, torch.Tensor):
            assert made.shape == shortcut
            continue
        padding = fix["advice"].partition(", with ")[2].partition(". Then")[0]
        target = eval(padding, {"F": F, "branch": torch.ones(branch)}).shape if padding.startswith("F.") else branch
        assert made(torch.ones(shortcut)).shape == target
        assert sum(tensor.numel() for tensor in made.parameters()) == fix["params"]
        assert dl_depth.profile(made, [show_shape(shortcut)]).macs.total == fix["macs"]


def residual(body, in_place=False):
    return Net(lambda m, x: m.body(x).add_(x) if in_place else x + m.body(x), body=body)


def test_one_run_reports_every_mistake_and_no_noise():
    model = nn.Sequential(
        residual(pair(8, 16)),
        residual(pair(16, 16)),
        residual(pair(16, 16, 2), True),
        conv(12, 4),
        nn.Flatten(),
        nn.Linear(10, 2),
    )
    problems = dl_depth.shapecheck(model, ["1x8x8x8"]).problems
    assert [(problem.module, problem.fix["code"]) for problem in problems] == [
        ("0", "nn.Conv2d(8, 16, kernel_size=1, stride=1, bias=False)"),
        ("2", "nn.Conv2d(16, 16, kernel_size=1, stride=2, bias=False)"),
        ("3", "nn.Conv2d(16, 4, kernel_size=3, stride=1, padding=1, bias=False)"),
        ("5", "nn.Linear(64, 2)"),
    ]
    assert (problems[0].shapes, problems[0].producers) == ([[1, 8, 8, 8], [1, 16, 8, 8]], ["the input", "0.body.2"])


def test_merges_are_listed_by_kind():
    kinds = [merge.kind for merge in dl_depth.shapecheck("resnet50").merges]
    assert (kinds.count("identity"), kinds.count("projection")) == (12, 4)


def test_an_accidental_broadcast_is_a_problem_unless_allowed():
    model = nn.Sequential(residual(nn.Conv2d(8, 8, 3)))
    assert [problem.kind for problem in dl_depth.shapecheck(model, ["1x8x3x3"]).problems] == ["broadcast"]
    assert dl_depth.shapecheck(model, ["1x8x3x3"], allow=["0"]).ok


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, t: m.a(x) + m.table,
        lambda m, x, t: m.a(x) + m.time(t)[..., None, None],
        lambda m, x, t: x + m.a(x.mean((2, 3), keepdim=True)),
        lambda m, x, t: x + m.a(F.adaptive_avg_pool2d(x, 1)),
    ],
)
def test_intended_broadcasts_are_no_problem(forward):
    assert dl_depth.shapecheck(
        Net(forward, a=conv(), time=nn.Linear(3, 8), table=weight(8, 4, 4)), ["2x8x4x4", "2x3"]
    ).ok


def test_sizes_show_which_inputs_a_unet_accepts():
    model = Net(
        lambda m, x: torch.cat([x, m.up(m.down(x))], 1), down=nn.Conv2d(8, 8, 2, 2), up=nn.ConvTranspose2d(8, 8, 2, 2)
    )
    result = dl_depth.shapecheck(model, ["1x8x8x8"], sizes="1,8-10")
    assert [size.ok for size in result.sizes] == [False, True, False, True]


def test_profile_gives_the_same_diagnosis(cli, refused, write):
    write("net.py", PROJECT.replace("Conv2d(hidden, 8, 3", "Conv2d(hidden, 8 if hidden < 12 else 6, 3"))
    message = refused("profile", "net.py:Net", "-i", "1x3x8x8")
    assert "Mismatch in module blocks.2 (net.py:14)" in message and "blocks.2.second" in message
    assert cli("shapecheck", "net.py:Net", "-i", "1x3x8x8").code == 1


@pytest.mark.parametrize(
    "arguments", [["0x4", "4x4"], ["4xa", "4x4"], ["64x56x56"], ["4x4", "4x4", "--layout", "NCHW"]]
)
def test_bad_shapes_are_refused(refused, arguments):
    assert "Error" in refused("shapecheck", *arguments)


@pytest.mark.parametrize(
    "make",
    [
        lambda width: nn.Conv2d(width, 4, 3, padding=1, padding_mode="reflect"),
        lambda width: nn.Conv2d(width, 4, 4, padding="same", bias=False),
        lambda width: nn.ConvTranspose2d(width, 4, 3, 2, 1, output_padding=1),
        lambda width: nn.Conv2d(width, 4, 3, 2, 2, dilation=2, groups=2),
        lambda width: nn.GroupNorm(2, width),
    ],
)
def test_a_refitted_layer_keeps_its_other_settings(make):
    (problem,) = dl_depth.shapecheck(nn.Sequential(make(6)), ["1x8x5x5"]).problems
    assert (repr(eval(problem.fix["code"])), problem.shapes[0]) == (repr(make(8)), [1, 8, 5, 5])


@pytest.mark.parametrize(
    ("layers", "code"),
    [
        ([nn.AdaptiveAvgPool2d(1), nn.Linear(8, 2), nn.BatchNorm1d(2)], "nn.Flatten()  # before 2"),
        ([nn.LayerNorm(8), conv()], "x.permute(0, 2, 3, 1)  # before 1\nx.permute(0, 3, 1, 2)  # after 1"),
        ([Net(lambda m, x: x.permute(0, 2, 3, 1)), conv(), conv()], "x.permute(0, 3, 1, 2)  # before 2"),
        ([Net(lambda m, x: x + m.a(x.permute(0, 2, 3, 1)), a=nn.Linear(8, 8)), conv()], "branch.permute(0, 3, 1, 2)"),
        ([Net(lambda m, x: torch.cat([x, m.a(x)]), a=conv(8, 4)), conv(12)], "torch.cat(parts, dim=1)"),
        ([Net(lambda m, x: x + m.a(x.mean((2, 3))), a=nn.Linear(8, 8)), conv()], "x[..., None, None]"),
        ([residual(nn.Conv2d(8, 8, 4)), conv()], "nn.Conv2d(8, 8, kernel_size=5, stride=1, padding=2)"),
    ],
)
def test_mistakes_of_layout_and_padding_get_their_own_fix_and_no_noise(layers, code):
    problems = dl_depth.shapecheck(nn.Sequential(conv(), *layers), ["2x8x6x6"]).problems
    assert [problem.fix["code"] for problem in problems] == [code]


def test_a_spec_can_be_built_for_another_input(cli, refused):
    assert "--arg input=1x1x28x28" in refused("profile", "resnet20", "-i", "1x28x28")
    assert cli("profile", "resnet20", "--arg", "input=1x1x28x28").code == 0
