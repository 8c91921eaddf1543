"""Each rule for an operator below autograd gives the shapes, strides and dtypes that the real kernel does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dl_depth.engine.operators.invocation import Invocation, substitute
from dl_depth.engine.operators.layouts import Layout, layout_of
from dl_depth.engine.operators.registry import ENTRIES, operator_of

PARTS = "native_batch_norm native_layer_norm native_dropout _scaled_dot_product_flash_attention_for_cpu _grouped_mm"
LAYOUTS = {
    name: entry.layout
    for name, entry in ENTRIES.items()
    if entry.layout and ("backward" in name or name in PARTS.split())
}


def without_idle_strides(layout):
    return layout._replace(strides=tuple(step for size, step in zip(*layout[:2], strict=True) if size > 1))


class Checking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.checked = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, call = func(*args, **kwargs or {}), Invocation(operator_of(func), args, kwargs or {})
        if call.name in LAYOUTS and (ours := LAYOUTS[call.name](call)) is not NotImplemented:
            expected = substitute(substitute(result, layout_of), without_idle_strides, Layout)
            assert substitute(ours, without_idle_strides, Layout) == expected, call.name
            self.checked.add(call.name)
        return result


def images(memory_format):
    activations = [nn.ReLU(), nn.ReLU6(), nn.Hardswish(), nn.Hardsigmoid(), nn.GELU(), nn.SiLU(), nn.LeakyReLU()]
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), *activations, nn.ELU(), nn.Softplus(), nn.MaxPool2d(2),
        nn.ConvTranspose2d(8, 6, 3, 2, groups=2, bias=False), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3), nn.Softmax(1),
    ).to(memory_format=memory_format)  # fmt: skip
    x = torch.randn(4, 3, 12, 12).contiguous(memory_format=memory_format)
    return F.cross_entropy(torch.native_dropout(model(x), 0.5, True)[0], torch.zeros(4, 3, 3, dtype=torch.int64))


def tokens():
    x = nn.LayerNorm(16)(nn.Embedding(50, 16)(torch.ones(3, 7, dtype=torch.int64)))
    x = nn.Conv1d(16, 16, 1)(x.transpose(1, 2)).transpose(1, 2).contiguous()
    heads = x.view(3, 7, 4, 4).transpose(1, 2)
    heads = F.scaled_dot_product_attention(heads, heads, heads)  # older releases fuse no grouped heads
    x = F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], enable_gqa=True).transpose(1, 2).flatten(2)
    rows = x.transpose(0, 1).softmax(-1)[0]
    if hasattr(F, "grouped_mm"):
        rows = F.grouped_mm(rows, torch.randn(2, 16, 8, requires_grad=True), offs=torch.tensor([1, 3]).int())
    return F.cross_entropy(rows, torch.zeros(3, dtype=torch.int64))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_every_rule_agrees_with_its_kernel(memory_format):
    with Checking() as mode:
        (images(memory_format) + tokens()).backward()
    assert LAYOUTS.keys() - mode.checked <= (set() if hasattr(F, "grouped_mm") else {"_grouped_mm"})
