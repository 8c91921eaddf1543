"""The structural diff."""

import itertools
import random
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Block, Net, conv, linears, pair, tower
from torch import nn

import dl_depth
from dl_depth.features.diff import gotoh


def compared(old, new, shape="1x3x8x8"):
    result = dl_depth.compare([old, new], [shape] if shape else None)
    before, after = result.models
    for share, total in (
        ("params", lambda report: report.params.total),
        ("macs", lambda report: report.macs.total),
        ("nominal_depth", lambda report: report.depth.nominal),
        ("effective_depth", lambda report: report.depth.effective),
    ):
        assert sum(getattr(change, share) for change in result.changes) == pytest.approx(
            total(after) - total(before), abs=1e-6
        )
    return result.changes


def edits(old, new, shape="1x3x8x8"):
    return [(change.kind, change.module) for change in compared(old, new, shape)]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (tower(4, 8, 12), []),
        (tower(4, 16, 12), [("changed", "blocks.1")]),
        (tower(4, 6, 8, 12), [("added", "blocks.1")]),
        (tower(6, 4, 8, 12), [("added", "blocks.0")]),
        (tower(4, 12), [("removed", "blocks.1")]),
        (tower(4, 8, 12, name="trunk"), [("renamed", "trunk")]),
        (tower(4, Block(8, skip=False), 12), [("rewired", "blocks.1")]),
        (tower(4, nn.Identity(), nn.Dropout(0), 8, 12), []),
        (tower(4, nn.Dropout(), 8, 12), [("added", "blocks.1")]),
        (tower(4, nn.MaxPool2d(2), 8, 12), [("added", "blocks.1")]),
        (tower(5, 8, 30, name="trunk"), [("changed", "trunk.2"), ("changed", "trunk.0"), ("renamed", "trunk")]),
        (tower(Block(4, skip=False), 8, 20, 12), [("added", "blocks.2"), ("rewired", "blocks.0")]),
    ],
)
def test_each_edit_is_reported_once_at_its_module(new, expected):
    assert edits(tower(4, 8, 12), new) == expected


def test_shares_belong_to_their_edits():
    added, rewired = compared(tower(4, 8), tower(4, 20, Block(8, skip=False)))
    assert (added.params, added.macs, added.nominal_depth, added.effective_depth) == (
        2 * 8 * 20 * 9,
        64 * 2 * 8 * 20 * 9,
        2,
        1,
    )
    assert (rewired.params, rewired.nominal_depth, rewired.effective_depth, rewired.detail) == (
        0,
        0,
        1,
        "a shortcut lost",
    )


def test_among_equal_blocks_the_last_is_the_new_one():
    assert edits(tower(8, 8), tower(8, 8, 8)) == [("added", "blocks.2")]
    assert edits(tower(8, 8, 8), tower(8, 8)) == [("removed", "blocks.2")]


def test_the_order_in_which_branches_run_is_no_change():
    parts = {"body": pair(3, 8), "side": conv(3, 8, 1), "other": conv(3, 8, 5)}
    old = Net(lambda m, x: m.body(x) + (m.side(x) + m.other(x)), **parts)
    assert edits(old, Net(lambda m, x: (m.other(x) + m.side(x)) + m.body(x), **parts)) == []


def test_a_shortcut_moved_to_another_source():
    def model(forward):
        return nn.Sequential(conv(3, 8), Net(forward, a=conv(), b=conv()))

    assert edits(model(lambda m, x: x + m.b(m.a(x))), model(lambda m, x: (h := m.a(x)) + m.b(h))) == [("rewired", "1")]


def test_a_branch_added_to_a_concatenation_is_one_edit():
    def model(*kernels):
        branches = nn.ModuleList(conv(3, 4, kernel) for kernel in kernels)
        return nn.Sequential(Net(lambda m, x: torch.cat([b(x) for b in m.branches], 1), branches=branches), nn.ReLU())

    assert edits(model(1, 5), model(1, 3, 5)) == [("added", "0.branches.1")]


def test_an_activation_swapped_or_moved():
    def model(*middle):
        return nn.Sequential(OrderedDict(unit=nn.Sequential(conv(3, 8), *middle), head=conv()))

    assert edits(model(nn.ReLU()), model(nn.GELU())) == [("changed", "unit.1")]
    assert [kind for kind, _ in edits(model(nn.BatchNorm2d(8), nn.ReLU()), model(nn.ReLU(), nn.BatchNorm2d(8)))] == [
        "rewired"
    ]


def test_a_rename_inside_a_class_is_one_edit():
    def model(name):
        return nn.Sequential(*(nn.Sequential(OrderedDict([(name, conv(3, 3)), ("act", nn.ReLU())])) for _ in range(4)))

    (change,) = compared(model("conv"), model("mix"))
    assert (change.kind, change.detail) == ("renamed", "conv is now mix, in 4 places")


def test_real_networks():
    assert sorted(edits("resnet50", "resnet101", None)) == sorted(("added", f"stage3.{n}") for n in range(6, 23))
    assert {kind for kind, _ in edits("resnet50", "torchvision:resnet50", None)} == {"renamed"}
    assert compared("googlenet", "vit_b_16", None)


BLOCKS = st.lists(st.tuples(st.integers(2, 5), st.booleans()), max_size=6)


@given(BLOCKS, BLOCKS)
def test_shares_add_up_and_only_equal_models_have_no_changes(old, new):
    assert bool(compared(*(tower(*(Block(*block) for block in blocks)) for blocks in (old, new)))) == (old != new)


@pytest.mark.parametrize("seed", range(4))
def test_a_band_finds_the_alignment_that_the_whole_table_does(seed):
    generator = random.Random(seed)
    old = [generator.randint(2, 9) for _ in range(80)]
    new = list(old)
    for _ in range(3):
        new.insert(generator.randrange(len(new)), generator.randint(10, 20))
        del new[generator.randrange(len(new))]
    models = [dl_depth.profile(tower(*widths), ["1x3x8x8"]).layers for widths in (old, new)]
    whole = gotoh.best_pairs(*models)
    assert 4 * 32 < len(models[0]) <= 2 * gotoh.SLACK
    with mock.patch.object(gotoh, "SLACK", 32):
        assert gotoh.best_pairs(*models) == whole


def test_long_towers():
    widths = [2 + n % 7 for n in range(400)]
    assert edits(tower(*widths), tower(*widths[:3], 30, *widths[3:390], *widths[391:])) == [
        ("added", "blocks.3"),
        ("removed", "blocks.390"),
    ]


def test_edits_after_a_change_of_resolution_stay_apart():
    old, new = tower(nn.MaxPool2d(2), 4, 8, 12), tower(4, 20, 12, 6)
    assert sorted(edits(old, new)) == [("added", "blocks.3"), ("changed", "blocks.1"), ("removed", "blocks.0")]


def test_a_stride_changed_on_both_sides_of_a_sum_is_one_edit():
    def model(stride):
        block = Net(lambda m, x: m.body(x) + m.side(x), body=pair(8, 8, stride), side=conv(8, 8, 1, stride))
        return tower(4, block, 8)

    assert edits(model(1), model(2)) == [("changed", "blocks.1")]


def test_a_widened_stream_is_one_edit(cli, write):
    spec = cli("models", "resnet20").out
    assert edits("resnet20", str(write("wide.yaml", spec.replace("channels: 32", "channels: 40"))), None) == [
        ("changed", "stage2")
    ]


def test_a_layer_added_to_a_dense_block():
    from torchvision.models import DenseNet

    changes = edits(DenseNet(4, (2, 2), 8), DenseNet(4, (2, 3), 8), "1x3x32x32")
    assert changes == [("added", "features.denseblock2.denselayer3")]


def test_a_lost_shortcut_beside_a_removed_twin():
    def block(skip=True):
        return Net(lambda m, x: (x + m.a(x) if skip else m.a(x)).relu(), a=conv())

    found = edits(tower(block(), block(), block()), tower(block(skip=False), block()))
    assert sorted(kind for kind, _ in found) == ["removed", "rewired"] and ("rewired", "blocks.0") in found


def test_pre_norm_to_post_norm_reads_as_moved_norms():
    def model(forward):
        blocks = (Net(forward, **linears("a b"), norm1=nn.LayerNorm(4), norm2=nn.LayerNorm(4)) for _ in range(3))
        return nn.Sequential(*blocks)

    before = model(lambda m, x: (h := x + m.a(m.norm1(x))) + m.b(m.norm2(h)))
    after = model(lambda m, x: m.norm2((h := m.norm1(x + m.a(x))) + m.b(h)))
    changes = compared(before, after, "1x4")
    assert changes and all(change.detail.startswith("moved") and "norm" in change.detail for change in changes)


def test_a_shared_activation_is_placed_where_it_runs_and_shown_once():
    def model(activation):
        return nn.Sequential(*(Net(lambda m, x: m.act(m.a(x)), a=conv(3, 3), act=activation) for _ in range(5)))

    result = dl_depth.compare([model(nn.ReLU()), model(nn.SiLU())], ["1x3x8x8"])
    assert [change.module for change in result.changes] == [f"{number}.act" for number in range(5)]
    assert "ReLU to SiLU, 5 times" in " ".join(repr(result).split())


def test_a_new_module_is_named():
    old, new = Net(lambda m, x: m.a(x), a=conv(3)), Net(lambda m, x: (h := m.a(x)) * m.gate(h), a=conv(3), gate=pair())
    assert edits(old, new) == [("added", "gate")]


def test_a_change_of_depth_from_the_projection_rule_says_so():
    def model(forward):
        return nn.Sequential(conv(3), Net(forward, side=conv(8, 8, 1), body=pair()))

    changes = compared(model(lambda m, x: m.side(x) + m.body(x)), model(lambda m, x: m.body(m.side(x))))
    assert any("side no longer counts as a projection shortcut" in change.detail for change in changes)


def test_most_of_it_is_said_only_of_most():
    def message(count):
        return (
            dl_depth.compare([tower(2), tower(*[2] * count)], ["1x3x8x8"], fail_on=["params:+0%"]).violations[0].message
        )

    assert "Most of it" in message(3) and "The largest parts" in message(9)


def test_a_shorter_chain_into_a_concatenation_loses_no_shortcut():
    def model(count):
        def forward(m, x):
            return torch.cat(list(itertools.accumulate(m.blocks, lambda h, block: block(h), initial=m.stem(x))), 1)

        return Net(forward, stem=conv(3), blocks=nn.ModuleList(Block(4) for _ in range(count)))

    assert [change.loses_shortcut for change in compared(model(3), model(2))] == [False]
