import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Net, conv
from torch import nn

import dl_depth


@pytest.mark.parametrize(("name", "size"), [("alexnet", 195), ("vgg16", 212)])
def test_the_table_of_araujo_et_al(name, size):
    field = dl_depth.profile(name).receptive_field
    assert (field.size, field.stride) == ([size, size], [32, 32])


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 2), st.integers(1, 2)), min_size=1, max_size=4))
def test_the_window_is_the_span_of_pixels_that_a_gradient_reaches(layers):
    model = nn.Sequential(*(nn.Conv1d(1, 1, kernel, stride, dilation=dilation) for kernel, stride, dilation in layers))
    for layer in model:
        nn.init.ones_(layer.weight)
    x = torch.ones(1, 1, 200, requires_grad=True)
    out = model(x)
    first, second = (torch.autograd.grad(out[0, 0, at], x, retain_graph=True)[0].flatten().nonzero() for at in (0, 1))
    field = dl_depth.profile(model, ["1x1x200"]).receptive_field
    assert (field.size, field.stride) == ([int(first.max()) + 1], [int(second.min())])


def test_global_pooling_marks_the_layer_and_widens_nothing():
    model = Net(
        lambda m, x: m.b((h := m.a(x)) * m.gate(h.mean((2, 3), keepdim=True))), a=conv(), b=conv(), gate=conv(kernel=1)
    )
    field = dl_depth.profile(model, ["1x8x4x4"]).receptive_field
    assert (field.size, field.global_context, field.exceeds_input) == ([5, 5], True, True)
