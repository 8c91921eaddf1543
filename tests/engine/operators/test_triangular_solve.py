import pytest
import torch
from nets import Net

import dl_depth


@pytest.mark.parametrize(("left", "sides"), [(True, "3x5x7"), (False, "3x7x5")])
def test_substitution_pays_for_the_entries_off_the_diagonal(left, sides):
    model = Net(lambda m, a, b: torch.linalg.solve_triangular(a, b, upper=False, left=left))
    macs = dl_depth.profile(model, ["5x5", sides]).macs
    assert (macs.total, macs.complete) == (3 * 7 * (0 + 1 + 2 + 3 + 4), True)
