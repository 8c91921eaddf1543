"""A mistake names the line to change, and its advice can be followed to the letter."""

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth

CARRIES_STATE = """from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.state = nn.LSTM(5, 8, batch_first=True), None
    def step(self, x):
        return self.rnn(x, self.state)
    def forward(self, x):
        {}
        {}
        return y
"""
MAKES_A_TENSOR = """import torch
if torch.cuda.is_available():
    {}
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
    def forward(self, x):
        return super().forward(x) + torch.ones(3)
"""


def check_source(tmp_path, source, shape):
    (tmp_path / "net.py").write_text(source)
    return dl_depth.shapecheck(f"{tmp_path / 'net.py'}:Net", [shape])


@pytest.mark.parametrize(
    ("lines", "number"),
    [(("y, state = self.step(x)", "self.state = state"), 10), (("y, self.state = self.step(x)", "y = y + 1"), 9)],
)
def test_a_kept_graph_is_named_where_it_is_stored(tmp_path, lines, number):
    (mistake,) = check_source(tmp_path, CARRIES_STATE.format(*lines), "4x7x5").mistakes
    assert mistake.kind == "kept_graph" and mistake.source.endswith(f"net.py:{number}")
    assert "detach" in mistake.fix and "no_grad" not in mistake.fix


@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("torch.set_default_tensor_type(torch.cuda.FloatTensor)", []),
        ("torch.set_default_device('cuda')", []),
        ("torch.set_default_tensor_type(torch.FloatTensor)", ["device"]),
    ],
)
def test_a_gpu_that_is_the_default_device_raises_no_alarm(tmp_path, line, kinds):
    check = check_source(tmp_path, MAKES_A_TENSOR.format(line), "4x5")
    assert [mistake.kind for mistake in check.mistakes] == kinds


@pytest.mark.parametrize(("axis", "kinds"), [(0, ["samples_mix"]), (1, [])])
def test_parts_that_are_joined_along_the_batch_and_reshaped_mix_samples(axis, kinds):
    def forward(m, x):
        return m.head(torch.cat([m.a(x), m.b(x)], axis).reshape(-1, 12))

    model = Net(forward, a=nn.Linear(5, 6), b=nn.Linear(5, 6), head=nn.Linear(12, 3))
    assert [mistake.kind for mistake in dl_depth.shapecheck(model, ["4x5"]).mistakes] == kinds
