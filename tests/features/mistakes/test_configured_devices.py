"""A device that comes from a setting is the GPU wherever the user has one."""

import pytest

import dl_depth

SOURCE = """
import torch
class Net(torch.nn.Linear):
    def __init__(self, device):
        super().__init__(4, 4)
        self.device = device
        self.shift = torch.ones(4, device=device)
    def forward(self, x):
        return super().forward(x) + self.shift + torch.zeros(4, device=self.device) + torch.ones(4).to(self.device)
"""


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [("", "", []), ("device=self.device", "device='cpu'", ["device"]), ("device=device", "device='cpu'", ["device"])],
)
def test_only_a_cpu_that_is_written_out_stays_the_cpu(write, old, new, kinds):
    write("net.py", SOURCE.replace(old, new))
    assert [
        mistake.kind for mistake in dl_depth.shapecheck("net.py:Net", "2x4", args={"device": "cpu"}).mistakes
    ] == kinds
