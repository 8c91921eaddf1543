"""Less usual spellings of the mistakes, each beside the correct code."""

import functools

import pytest
import torch
import torch.nn.functional as F
from nets import Net
from torch import nn

import dl_depth


def kinds(model, shape):
    check = dl_depth.shapecheck(model, [shape])
    assert not check.problems
    return [mistake.kind for mistake in check.mistakes]


@pytest.mark.parametrize(("scale", "found"), [(F.softmax, ["loss_input"]), (F.log_softmax, [])])
def test_ctc_takes_log_probabilities(scale, found):
    def forward(m, x):
        labels = torch.ones(3, 2, dtype=torch.long, device=x.device)
        return F.ctc_loss(scale(m.a(x), -1), labels, (9,) * 3, (2,) * 3)

    assert kinds(Net(forward, a=nn.Linear(4, 6)), "9x3x4") == found


@pytest.mark.parametrize(("shape", "found"), [("6:int64", ["random_in_eval"]), ("6x5:int64", [])])
def test_labels_are_not_dropped_in_eval_mode_but_tokens_may_be_masked(shape, found):
    def forward(m, ids):
        return m.embed(ids.masked_fill(torch.rand(ids.shape, device=ids.device) < 0.5, 8))

    assert kinds(Net(forward, embed=nn.Embedding(9, 4)), shape) == found


@pytest.mark.parametrize(("axis", "found"), [(0, ["samples_mix"]), (1, [])])
def test_samples_are_followed_through_index_add(axis, found):
    def forward(m, x):
        y = m.a(x)
        pairs = torch.arange(8, device=x.device) // 2
        return y.new_zeros(len(y), 5, 4).index_add(2, pairs, y - y.mean(axis, keepdim=True))

    assert kinds(Net(forward, a=nn.Conv1d(2, 5, 1)), "3x2x8") == found


@pytest.mark.parametrize(("order", "found"), [((0, 1, 2, 3, 4, 5), ["scrambled"]), ((0, 5, 1, 3, 2, 4), [])])
def test_patches_are_permuted_before_they_become_an_image(order, found):
    def forward(m, x):
        patches = m.a(x).flatten(2).mT.reshape(len(x), 4, 6, 2, 2, 3)
        return patches.permute(order).reshape(len(x), 3, 8, 12)

    assert kinds(Net(forward, a=nn.Conv2d(3, 12, 2, 2)), "5x3x8x12") == found


@pytest.mark.parametrize(("order", "found"), [((0, 1, 2, 3), ["scrambled"]), ((0, 2, 3, 1), [])])
def test_an_inputs_own_channels_are_permuted_for_a_convolution(order, found):
    model = Net(lambda m, x: m.a(x.permute(order).reshape(len(x), 3, 7, 11)), a=nn.Conv2d(3, 5, 1))
    assert kinds(model, "4x11x3x7") == found


@pytest.mark.parametrize("first", [nn.Identity(), nn.Conv2d(4, 4, 1)])
def test_axes_that_merge_and_split_in_order_may_have_each_others_sizes(first):
    model = Net(lambda m, x: m.a(m.first(x).reshape(len(x), 20, 4, 5)), first=first, a=nn.Conv2d(20, 2, 1))
    assert kinds(model, "3x4x5x20") == []


@pytest.mark.parametrize(
    "layer", [nn.GRU(8, 8, batch_first=True), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)]
)
def test_a_flag_that_is_set_already_is_to_be_cleared(layer):
    def forward(m, x):
        result = m.layer(m.a(x).permute(2, 0, 1))
        return result[0] if isinstance(result, tuple) else result

    (mistake,) = dl_depth.shapecheck(Net(forward, a=nn.Conv1d(4, 8, 3), layer=layer), ["3x4x9"]).mistakes
    assert "batch_first=False" in mistake.fix


def test_a_variable_is_on_the_device_of_its_tensor():
    def forward(m, ids):
        return m.rnn(m.embed(torch.autograd.Variable(ids)))[0]

    assert kinds(Net(forward, embed=nn.Embedding(9, 4), rnn=nn.GRU(4, 4, batch_first=True)), "3x5:int64") == []


def test_each_of_two_outputs_that_are_filled_step_by_step_has_its_gradient():
    def forward(m, x):
        scores, weights = x.new_zeros(len(x), 3, 5), x.new_zeros(len(x), 3, 2)
        for step in range(3):
            scores[:, step], weights[:, step] = m.a(x[:, step]), m.b(x[:, step])
        return scores, weights

    assert kinds(Net(forward, a=nn.Linear(4, 5), b=nn.Linear(4, 2)), "2x3x4") == []


@pytest.mark.parametrize(
    ("make", "found"), [(lambda x: torch.zeros(1, 3, 5), ["device"]), (lambda x: x.new_zeros(1, 3, 5), [])]
)
def test_the_first_state_of_a_recurrence_must_move_too(make, found):
    model = Net(lambda m, x: m.rnn(x, make(x))[0][:, -1], rnn=nn.GRU(4, 5, batch_first=True))
    assert kinds(model, "3x7x4") == found


def test_a_cast_to_a_tensor_on_the_cpu_moves_nothing():
    assert kinds(Net(lambda m, x: m.a(x) + torch.ones(5).type_as(torch.ones(1)), a=nn.Linear(4, 5)), "3x4") == [
        "device"
    ]


def test_each_tensor_in_a_variable_is_placed_at_its_own_line():
    def forward(m, x):
        first = torch.autograd.Variable(torch.zeros(5))
        second = torch.autograd.Variable(torch.zeros(5))
        return m.a(x) + first + second

    assert kinds(Net(forward, a=nn.Linear(4, 5)), "3x4") == ["device", "device"]


def test_noise_does_not_hide_that_samples_mix():
    model = Net(lambda m, x: (m.a(x) + torch.randn(len(x), 5, device=x.device)).softmax(0), a=nn.Linear(4, 5))
    assert kinds(model, "3x4") == ["samples_mix"]


def test_sampling_a_grid_mixes_no_samples(monkeypatch):
    monkeypatch.setattr("dl_depth.features.mistakes.experiments._MOST_MACS", 0)  # so that no run refutes it
    model = Net(lambda m, x: F.grid_sample(x, m.a(x).permute(0, 2, 3, 1), align_corners=False), a=nn.Conv2d(3, 2, 1))
    assert kinds(model, "3x3x4x5") == []


def test_a_table_that_is_cached_by_device_is_not_left_on_the_cpu():
    table = functools.cache(lambda device: torch.ones(5, device=device))

    def forward(m, x):
        y = m.a(x)
        return y * float(y.detach().max()) + table(x.device)[None]  # the read rules out a pass on fake tensors

    assert kinds(Net(forward, a=nn.Linear(4, 5)), "3x4") == []


def test_a_kernel_may_be_built_on_the_cpu_and_then_moved():
    def forward(m, x):
        steps = torch.linspace(0, 1, 5)
        kernel = torch.where(steps == 0, torch.ones(5, device=steps.device), steps)
        return m.rnn(x)[0] * kernel.to(x)  # a recurrent layer rules out a pass on fake tensors

    assert kinds(Net(forward, rnn=nn.LSTM(4, 5, batch_first=True)), "3x7x4") == []


def test_a_forward_pass_that_calls_train_is_the_cause_of_its_dropouts():
    def forward(m, x):
        m.train()
        x = F.dropout(m.a(x), training=m.training)
        return F.dropout(x, training=m.training)

    (mistake,) = dl_depth.shapecheck(Net(forward, a=nn.Linear(4, 6)), ["3x4"]).mistakes
    assert (mistake.kind, mistake.confirmed) == ("random_in_eval", True)
    assert mistake.source.endswith(f":{forward.__code__.co_firstlineno + 1}")


def test_a_bank_of_centred_kernels_is_not_causal_for_its_kernel_of_two():
    def forward(m, x):
        return torch.cat([conv(x)[..., :9] for conv in m.bank], 1)

    bank = nn.ModuleList(nn.Conv1d(4, 4, size, padding=size // 2) for size in range(1, 5))
    assert kinds(Net(forward, bank=bank), "3x4x9") == []
