"""Memory that a model holds between passes, judged by the CPU allocator in a real run."""

import gc
import itertools

import pytest
import torch
from differential import ROUTES
from nets import Net
from real_steps import memory_events
from torch import nn
from torch.nn.utils import parametrizations, prune

import dl_depth

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
WIDTH = 256
MATRIX = 4 * WIDTH * WIDTH  # bytes


def pruned(layer):
    return prune.random_unstructured(layer, "weight", 0.5)


def clipped(layer):
    layer.register_forward_pre_hook(lambda layer, _: setattr(layer.weight, "data", layer.weight.data.clamp(-1, 1)))
    return layer


def tower(change):
    return nn.Sequential(*(change(nn.Linear(WIDTH, WIDTH)) for _ in range(6)))


def holding(forward, registered=False):
    model = Net(forward, layer=nn.Linear(WIDTH, WIDTH))
    if registered:
        model.register_buffer("state", torch.zeros(WIDTH, WIDTH))
    else:
        model.state = torch.zeros(WIDTH, WIDTH)
    return model


def widened(model, x):
    """Takes twice the state's size for a moment, so that the peak lies wherever this is called."""
    return model.layer(x).repeat(2 * WIDTH // len(x), 1)[: len(x)].clone()


def decays(model, x):
    model.state = model.state * 0.5
    return widened(model, x)


def grows(model, x):
    model.state = torch.cat([model.state, x])
    return widened(model, x)


def assigns_late(model, x):
    new = model.state * 0.5
    x = widened(model, x)
    model.state = new
    return x


def reads_the_old(model, x):
    old, model.state = model.state[:1], model.state * 0.5
    return widened(model, x) + old


def keeps_the_old(model, x):
    model.previous, model.state = model.state, model.state * 0.5
    return widened(model, x)


def updates_a_list(model, x):
    model.states[0] = model.states[0] * 0.5
    return widened(model, x)


MODELS = {
    "weight_norm": lambda: tower(nn.utils.weight_norm),
    "spectral_norm": lambda: tower(nn.utils.spectral_norm),
    "pruned": lambda: tower(pruned),
    "parametrized": lambda: tower(parametrizations.weight_norm),
    "data": lambda: tower(clipped),
    "twice": lambda: Net(lambda model, x: model.tower(model.tower(x)), tower=tower(pruned)),
    "attribute": lambda: holding(decays),
    "buffer": lambda: holding(decays, registered=True),
    "grows": lambda: holding(grows),
    "assigns_late": lambda: holding(assigns_late),
    "reads_the_old": lambda: holding(reads_the_old),
    "keeps_the_old": lambda: holding(keeps_the_old),
    "list": lambda: Net(updates_a_list, layer=nn.Linear(WIDTH, WIDTH), states=[torch.zeros(WIDTH, WIDTH)]),
}


def real_memory(build, x):
    """Returns the bytes that the built model holds, and the most that a pass adds to them."""
    kept, marker = [], 12_345_678

    def build_and_run():
        with torch.no_grad():
            kept.append(build().eval())
            torch.empty(marker, dtype=torch.uint8)
            kept[0](x)

    gc.collect()  # or an earlier test's model may be freed in the middle
    changes = [nbytes for _, nbytes in memory_events(build_and_run)[0]]
    start = changes.index(-marker) + 1
    return sum(changes[:start]), max(itertools.accumulate(changes[start:]))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("rows", [1, 128])
@pytest.mark.parametrize("name", MODELS)
def test_a_tensor_that_replaces_another_counts_by_what_it_adds(name, rows, route):
    torch.manual_seed(0)
    x = torch.randn(rows, WIDTH)
    at_rest, added = real_memory(MODELS[name], x)
    with ROUTES[route]():
        memory = dl_depth.profile(MODELS[name](), [x]).memory
    assert memory.peak_activation_bytes == pytest.approx(x.nbytes + added, rel=0.02)
    assert memory.least_activation_bytes <= memory.peak_activation_bytes
    if name != "spectral_norm":  # its first `weight` is a view of the parameter
        assert memory.weight_bytes + memory.buffer_bytes + memory.attribute_bytes == pytest.approx(at_rest, rel=0.01)


def test_a_card_must_hold_the_replaced_weights_too():
    needs = dl_depth.profile(tower(pruned), [f"1x{WIDTH}"], hardware="t4").roofline.needs
    assert needs.tensor_bytes == pytest.approx((3 * 6 + 1) * MATRIX, rel=0.01)  # original, mask and product; one more


@pytest.mark.parametrize("registered", [False, True])
def test_large_buffers_are_in_the_memory_line(registered):
    report = dl_depth.profile(holding(lambda model, x: model.layer(x), registered), [f"1x{WIDTH}"])
    assert "263.2 kB of weights, 262.1 kB of buffers, 2.0 kB of activations" in " ".join(repr(report).split())
    assert report.memory.buffer_bytes == registered * MATRIX


def test_slight_buffers_are_not():
    assert "buffers" not in repr(dl_depth.profile("resnet18"))


def test_a_weight_whose_data_is_assigned_is_still_trained():
    step = dl_depth.profile(tower(clipped), [f"4x{WIDTH}"], train_step=True).train_step
    assert step.without_gradient == []
    assert step.memory.optimizer_bytes == 2 * 6 * (MATRIX + 4 * WIDTH)


def test_a_step_counts_a_replaced_buffer_as_it_does_an_attribute():
    steps = (dl_depth.profile(holding(decays, registered), [f"4x{WIDTH}"], train_step=True) for registered in (0, 1))
    assert len({report.train_step.memory.peak_bytes for report in steps}) == 1
