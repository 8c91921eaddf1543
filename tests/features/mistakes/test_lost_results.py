"""Blocks and moves whose results are dropped, sorts that are not undone, and plain lists of blocks."""

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth


def kinds(model, *shapes):
    return [mistake.kind for mistake in dl_depth.shapecheck(model, list(shapes)).mistakes]


@pytest.mark.parametrize(("is_used", "found"), [(False, ["discarded"]), (True, [])])
def test_a_block_whose_result_is_dropped(is_used, found):
    def forward(m, x):
        if is_used:
            x = m.gate(x)
        else:
            m.gate(x)
        return m.head(x)

    gate = Net(lambda m, x: x * m.a(x).sigmoid(), a=nn.Linear(5, 5))
    assert kinds(Net(forward, gate=gate, head=nn.Linear(5, 2)), "3x5") == found


@pytest.mark.parametrize(("is_buffer", "found"), [(False, ["device"]), (True, [])])
def test_a_move_whose_result_is_dropped(is_buffer, found):
    def forward(m, x):
        table = torch.autograd.Variable(m.table[:5]) if is_buffer else torch.ones(5)
        if x.is_cuda:
            table.cuda()
        return m.a(x + table)

    model = Net(forward, a=nn.Linear(5, 2))
    model.register_buffer("table", torch.ones(9))
    assert kinds(model, "3x5") == found


@pytest.mark.parametrize(("is_undone", "found"), [(False, ["samples_mix"]), (True, [])])
def test_a_sort_by_length(is_undone, found):
    class Sorting(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(5, 6, batch_first=True)

        def forward(self, x, lengths):
            lengths, order = lengths.sort(descending=True)
            last = self.rnn(nn.utils.rnn.pack_padded_sequence(x[order], lengths.tolist(), batch_first=True))[1][0]
            return last[order.argsort()] if is_undone else last

    assert kinds(Sorting(), torch.randn(4, 7, 5), torch.full((4,), 7)) == found


def test_a_plain_list_of_blocks_is_one_mistake():
    def block(m, x):
        x = m.a(x)
        x = m.drop(x)
        return m.b(x)

    model = Net(lambda m, x: m.head(m.blocks[0](x)), head=nn.Linear(5, 2))
    model.blocks = [Net(block, a=nn.Linear(5, 5), drop=nn.Dropout(), b=nn.Linear(5, 5))]
    (mistake,) = dl_depth.shapecheck(model, ["3x5"]).mistakes
    assert "60 parameters in the plain list blocks" in mistake.evidence
