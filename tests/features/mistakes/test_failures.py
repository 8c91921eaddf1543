"""The search for mistakes never costs the verdict on shapes, and never changes a module that it is lent."""

import copy

import pytest
import torch
from torch import nn

import dl_depth
from dl_depth.features.mistakes import finding
from dl_depth.support.errors import DlDepthError


def plain():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))


def on_meta():
    with torch.device("meta"):
        return plain()


def in_inference_mode():
    with torch.inference_mode():
        return plain()


UNUSUAL = {
    "frozen": lambda: plain().requires_grad_(False),
    "quantized": lambda: torch.ao.quantization.quantize_dynamic(plain().eval(), {nn.Linear}),
    "scripted": lambda: torch.jit.script(plain()),
    "scripted and frozen": lambda: torch.jit.freeze(torch.jit.script(plain().eval())),
    "traced": lambda: torch.jit.trace(plain().eval(), torch.ones(1, 3, 8, 8)),
    "lazy": lambda: nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(5)),
    "meta": on_meta,
    "inference mode": in_inference_mode,
    "weight norm": lambda: nn.utils.weight_norm(nn.Conv2d(3, 4, 3)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Conv2d(3, 4, 3)),
    "no weights": nn.ReLU,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_module_has_no_mistakes(name):
    assert dl_depth.shapecheck(UNUSUAL[name](), "1x3x8x8", fail_on="mistakes:0").mistakes == []


class Careless(nn.Module):
    """Has enough mistakes to set off every pass of the search."""

    def __init__(self):
        super().__init__()
        self.body, self.seen, self.scale = plain(), [], torch.ones(5)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        x = self.body(x).softmax(0) * self.scale
        if self.training:
            self.seen.append(x)
            self.total += x.sum()
        return nn.functional.dropout(x)


def test_a_borrowed_module_comes_back_as_it_was():
    module = Careless()
    module.body[1].eval()
    module.body[0].bias.grad = gradient = torch.ones(4)
    before = copy.deepcopy(module)
    found = dl_depth.shapecheck(module, "1x3x8x8")
    assert {mistake.kind for mistake in found.mistakes} >= {"random_in_eval", "kept_graph", "device"}
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (module.seen, module.total.requires_grad) == ([], False)
    assert [weight.grad for weight in module.parameters() if weight.grad is not None] == [gradient]
    for part, original in zip(module.modules(), before.modules(), strict=True):
        assert (part.training, vars(part).keys()) == (original.training, vars(original).keys())
        assert not part._forward_hooks and not part._forward_pre_hooks


def fail(*args, **kwargs):
    raise IndexError("out of range")


@pytest.mark.parametrize("part", ["record_eval", "record_training", "AxisFlow", "find_discarded"])
def test_a_part_that_fails_leaves_a_note(part, monkeypatch):
    monkeypatch.setattr(finding, part, fail)
    found = dl_depth.shapecheck(plain(), "2x3x8x8", fail_on="mistakes:0")
    assert found.ok and "not checked. IndexError: out of range" in str(found.notes)


def test_a_limit_is_refused_only_if_nothing_was_checked(monkeypatch):
    monkeypatch.setattr(finding, "AxisFlow", fail)
    monkeypatch.setattr(finding, "find_discarded", fail)
    assert dl_depth.shapecheck(plain(), "2x3x8x8").ok
    for command in (dl_depth.shapecheck, dl_depth.profile):
        with pytest.raises(DlDepthError, match="could not be counted"):
            command(plain(), "2x3x8x8", fail_on="mistakes:0")


class Reading(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return nn.functional.dropout(x if x.sum() > 0 else -x)


def test_a_costly_model_is_judged_by_the_trace_that_there_is(monkeypatch):
    monkeypatch.setattr(finding, "_MOST_COMPUTED", 10)
    found = dl_depth.shapecheck(Reading(4, 4), "1x4")
    assert [mistake.kind for mistake in found.mistakes] == ["random_in_eval"]
    assert "computed in full" in str(found.notes)
