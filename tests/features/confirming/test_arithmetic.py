"""The repeatable arithmetic and the sketches, against PyTorch's own draws and plain distances."""

import math

import pytest
import torch
import torch.nn.functional as F

from dl_depth.features.confirming.arithmetic import RepeatableArithmetic
from dl_depth.features.confirming.sketches import Sketcher

SIZE = 50_000
DRAWS = {
    "rand": lambda: torch.rand(SIZE),
    "uniform_": lambda: torch.empty(SIZE).uniform_(-3, 5),
    "randn_like": lambda: torch.randn_like(torch.empty(SIZE)),
    "normal_": lambda: torch.empty(SIZE).normal_(2, 3),
    "normal of tensors": lambda: torch.normal(torch.full([SIZE], 2.0), torch.full([SIZE], 3.0)),
    "normal of numbers": lambda: torch.normal(2.0, 3.0, [SIZE]),
    "bernoulli": lambda: torch.bernoulli(torch.full([SIZE], 0.3)),
    "bernoulli_": lambda: torch.empty(SIZE, dtype=torch.bool).bernoulli_(0.3),
    "dropout": lambda: F.dropout(torch.ones(SIZE), 0.2),
    "randint": lambda: torch.randint(10, [SIZE]),
    "exponential_": lambda: torch.empty(SIZE).exponential_(2),
}


def drawn(draw, seed):
    torch.manual_seed(seed)
    with RepeatableArithmetic(torch.float64).applied():
        return draw().double()


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_torchs_distribution_and_ignores_its_seed(name):
    torch.manual_seed(0)
    real, ours = DRAWS[name]().double(), drawn(DRAWS[name], 1)
    tolerance = 6 * real.std() / math.sqrt(SIZE)
    assert abs(ours.mean() - real.mean()) < tolerance and abs(ours.std() - real.std()) < 2 * tolerance
    assert torch.equal(ours, drawn(DRAWS[name], 2))


def test_rejection_sampling_ends():
    def sample():
        while (number := torch.randn(1)).abs() > 0.5:
            pass
        return number

    assert drawn(sample, 0).abs() <= 0.5


def test_floats_are_wide_and_a_cast_to_16_bits_still_rounds():
    narrow = torch.ones(1, dtype=torch.float32)
    with RepeatableArithmetic(torch.float64).applied():
        third = (narrow / 3).float()
        rounded = third.bfloat16()
    assert (third.item(), rounded.item(), rounded.dtype) == (1 / 3, 171 / 512, torch.float64)


@pytest.mark.parametrize("size", [1, 100, 200_000])
def test_a_sketch_has_the_norm_and_is_linear(size):
    torch.manual_seed(0)
    first, second = torch.randn(2, size, dtype=torch.float64)
    sketcher = Sketcher()
    for name, tensor in {"first": first, "second": second, "sum": first + second}.items():
        sketcher.add(name, tensor)
    found = sketcher.sketches()
    assert found["first"][0] == pytest.approx(first.norm().item())
    assert found["sum"][1] == pytest.approx(found["first"][1] + found["second"][1], rel=1e-5)
