"""Made-up integer inputs never shrink a figure."""

import pytest
import torch
from nets import STEP, packed, with_lstm
from torch import nn

import dl_depth

CASES = {
    "lengths": (packed, ["2x9x4", "2:int64"], 18 * STEP),
    "lengths of short sequences": (packed, ["2x3x4", "2:int64"], 6 * STEP),
    "lengths, channels first": (lambda m, x, n: packed(m, x.mT, n), ["2x4x9", "2:int64"], 18 * STEP),
    "lengths, time first": (lambda m, x, n: packed(m, x.transpose(0, 1), n), ["9x2x4", "2:int64"], 18 * STEP),
    "lengths that are strided": (lambda m, x, n: packed(m, x[:, ::4], n // 4), ["2x12x4", "2:int64"], 6 * STEP),
    "lengths that also index": (
        lambda m, x, n: packed(m, x, n) + x[torch.arange(2), n - 1].sum(),
        ["2x9x4", "2:int64"],
        18 * STEP,
    ),
    "lengths that slice": (lambda m, x, n: m.a(x[:, : n.max()]), ["2x9x4", "2:int32"], 18 * 8),
    "lengths that mask": (lambda m, x, n: m.a(x[torch.arange(9) < n[:, None]]), ["2x9x4", "2:int64"], 18 * 8),
    "a mask that gives lengths": (lambda m, x, mask: packed(m, x, mask.sum(1)), ["2x9x4", "2x9:int64"], 18 * STEP),
    "tokens, where 1 pads": (lambda m, ids: packed(m, m.table(ids), (ids != 1).sum(1)), ["2x90:int64"], 180 * STEP),
    "tokens, where the last pads": (lambda m, ids: m.a(m.table(ids)[ids.ne(49)]), ["2x90:int64"], 180 * 8),
    "tokens past the special ones": (lambda m, ids: m.a(m.table(ids)[ids > 2]), ["2x90:int64"], 180 * 8),
    "a mask of padding": (lambda m, x, mask: m.a(x[~mask]), ["2x9x4", "2x9:bool"], 18 * 8),
    "a mask of what to keep": (lambda m, x, mask: m.a(x[mask]), ["2x9x4", "2x9:bool"], 18 * 8),
    "offsets of bags": (
        lambda m, ids, offsets: m.a(nn.functional.embedding_bag(ids, m.table.weight, offsets)),
        ["30:int64", "3:int64"],
        3 * 8,
    ),
    "distinct tokens": (lambda m, ids: m.a(m.table(ids.unique())) + m.table(ids).sum(), ["1x30:int64"], 30 * 8),
    "edges without loops": (
        lambda m, x, edges: m.a(x[edges[0]][edges[0] != edges[1]]),
        ["1000x4", "2x20:int64"],
        20 * 8,
    ),
}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_macs(name, device):
    forward, inputs, macs = CASES[name]
    assert dl_depth.profile(with_lstm(forward), inputs, device=device).macs.total == macs


def test_integers_that_were_given_stay_as_they_are():
    assert dl_depth.profile(with_lstm(packed), ["2x9x4", torch.tensor([2, 1])]).macs.total == 3 * STEP


def test_later_runs_get_the_same_lengths():
    seen = []
    dl_depth.profile(
        with_lstm(lambda m, x, n: seen.append(n.tolist()) or packed(m, x, n)), ["2x9x4", "2:int64"], latency=True
    )
    assert seen[-1] == [9, 9]
