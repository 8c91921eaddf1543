"""A skipped value never steers a model or outlives its pass, and one build never sees what another changed."""

import copy
import ctypes
import functools
import io
import itertools
import logging
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nets import Net
from torch import nn

import dl_depth
from dl_depth.engine.capture import devices
from dl_depth.engine.capture.skipping import deferral

pytestmark = pytest.mark.filterwarnings("ignore")


def through_numpy_buffer(count):
    shared = np.zeros(1, dtype="int64")
    torch.from_numpy(shared).copy_(count)
    return shared[0]


def through_an_earlier_export(count):
    tensor = torch.zeros(1, dtype=torch.int64)
    shared = tensor.numpy()
    tensor += count
    return shared[0]


def before_numpy_overwrites_it(count):
    shared = np.ones(1, dtype="int64")
    product = count * torch.from_numpy(shared)
    shared[0] = 0
    return product.item()


def before_torch_overwrites_it(count):
    factor = torch.tensor(1)
    product = count * factor
    factor.zero_()
    return product.item()


def through_a_file(count):
    file = io.BytesIO()
    torch.save(count, file)
    return torch.load(io.BytesIO(file.getvalue())).item()


@torch.jit.script
def through_a_scripted_function(count):
    counts: list[int] = count[None].tolist()
    return counts[0]


def through_a_thread(count):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(count.item).result()


READS = {
    "scripted function": through_a_scripted_function,
    "thread": through_a_thread,
    "capsule": lambda count: torch.from_dlpack(torch.to_dlpack(count)).item(),
    "item": lambda count: count.item(),
    "legacy constructor": lambda count: torch.LongTensor([count])[0],
    "legacy float constructor": lambda count: int(torch.Tensor([count.float()])[0]),
    "new": lambda count: count.new([count])[0],
    "list of tensors": lambda count: torch.tensor([[count]])[0, 0],
    "list as an index": lambda count: torch.arange(99)[[count, count], None][0, 0],
    "numpy": lambda count: int(np.asarray(count)),
    "dlpack": lambda count: int(np.from_dlpack(count)),
    "text": lambda count: int(f"{count}"),
    "pickle": lambda count: pickle.loads(pickle.dumps(count)).item(),
    "deep copy": lambda count: copy.deepcopy(count).item(),
    "address": lambda count: ctypes.c_int64.from_address(count.data_ptr()).value,
    "storage": lambda count: count.untyped_storage().tolist()[0],
    "size of a range": lambda count: len(torch.arange(count)),
    "sections": lambda count: len(torch.arange(99).tensor_split(count[None])[0]),
    **{
        read.__name__: read
        for read in (
            through_numpy_buffer,
            through_an_earlier_export,
            before_numpy_overwrites_it,
            before_torch_overwrites_it,
            through_a_file,
        )
    },
}


@pytest.mark.parametrize("name", READS)
def test_a_skipped_value_is_computed_before_it_steers(name, skipping):
    def forward(m, x):
        count = (m.score(x).sigmoid() > 2).sum() + 7  # no sigmoid is over 2
        return m.wide(x[: READS[name](count)])

    model = Net(forward, score=nn.Linear(4, 1), wide=nn.Linear(4, 8))
    assert dl_depth.profile(model, ["20x4"]).macs.total == 20 * 4 + 7 * 4 * 8


def test_a_scripted_module_that_reads_a_list(skipping):
    class Keep(nn.Module):
        def forward(self, x, scores):
            counts: list[int] = ((scores > 2).sum(0) + 7).tolist()
            return x[: counts[0]]

    model = Net(lambda m, x: m.a(m.keep(x, m.a(x).sigmoid())), a=nn.Linear(4, 1), keep=torch.jit.script(Keep()))
    assert dl_depth.profile(model, ["20x4"]).macs.total == (20 + 7) * 4


RANDOM = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(600, 600)
            nn.init.trunc_normal_(self.first.weight, a=-1, b=1)
            {between}
            self.second = nn.Linear(600, int(torch.randint(1, 1000, ())))

        def forward(self, x):
            noise = torch.randn(2000, 1000)
            kept = (self.first(x) + noise[0, 0])[:, 0] > 0
            return self.second(x[: int(torch.randint(1, 100, ())) + int(kept.sum())])
"""


@pytest.mark.parametrize(
    "between",
    [
        "pass",
        "torch.manual_seed(7)",
        "torch.manual_seed(7); torch.randn(500, 500)",
        "with torch.random.fork_rng(devices=[]): torch.randn(500, 500)",
        "torch.randn(500, 500, generator=torch.Generator().manual_seed(3))",
    ],
)
def test_skipped_draws_do_not_shift_the_random_stream(between, write):
    write("net.py", RANDOM.format(between=between))
    quick, real = (dl_depth.profile("net.py", ["200x600"], device=device) for device in (None, "cpu"))
    assert quick.to_json() == real.to_json()


class Helper:
    __slots__ = ("mask",)


def remembered(store, key, make):
    if key not in store:
        store[key] = make()
    return store[key]


def caching_models():
    """Each makes a large tensor once, some from its weights, and keeps it somewhere else."""

    def mask():
        return torch.ones(1500, 1500).tril()

    cached, shared, closure = functools.cache(mask), {}, {}

    def in_slot(m):
        if not hasattr(m.helper, "mask"):
            m.helper.mask = mask()
        return m.helper.mask

    def in_nested_list(m):
        if not m.nested[0]["masks"]:
            m.nested[0]["masks"].append(mask())
        return m.nested[0]["masks"][0]

    return {
        "lru_cache": lambda m: cached(),
        "slot of a helper": in_slot,
        "helper": lambda m: remembered(vars(m.space), "mask", mask),
        "nested list": in_nested_list,
        "closure": lambda m: remembered(shared, "mask", mask),
        "closure, from the weights": lambda m: remembered(closure, "fused", lambda: m.a.weight @ m.a.weight.T),
        "cache on the model": functools.lru_cache(lambda m: m.a.weight @ m.a.weight.T),
    }


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("name", caching_models())
def test_a_module_computes_the_same_after_a_profile(name, fails):
    def build():
        find = caching_models()[name]
        torch.manual_seed(0)
        parts = {"helper": Helper(), "space": SimpleNamespace(), "nested": [{"masks": []}]}
        return Net(lambda m, x: (m.a(x) @ find(m)).view(m.shape), a=nn.Linear(1500, 1500), shape=-1, **parts)

    model, x = build(), torch.randn(2, 1500)
    if fails:
        model.shape = 7
        with pytest.raises(dl_depth.DlDepthError, match="has 3,000 elements"):
            dl_depth.profile(model, ["2x1500"])
        model.shape = -1
    else:
        assert dl_depth.profile(model, ["2x1500"]).macs.complete
    torch.testing.assert_close(model(x), build()(x))


def test_a_hook_sees_true_activations():
    model, x, seen = nn.Sequential(nn.Linear(900, 900), nn.ReLU(True), nn.Linear(900, 900)), torch.randn(40, 900), []
    model[1].register_forward_hook(lambda _, __, output: seen.append(output))
    dl_depth.profile(model, [x])
    torch.testing.assert_close(seen[0], model[0](x).relu())


def test_a_helper_comes_back_as_it_was():
    class Cache:
        def __init__(self):
            self.keys, self.length, self.total = [[]], 0, torch.zeros(4)

    def forward(m, x):
        m.cache.keys[0].append(m.a(x))
        m.cache.length += 1
        m.cache.total += m.a(x)[0]
        return m.a(x)

    model = Net(forward, a=nn.Linear(4, 4), cache=Cache())
    dl_depth.profile(model, ["1x4"])
    assert (model.cache.keys, model.cache.length, model.cache.total.tolist()) == ([[]], 0, [0] * 4)


def test_a_cached_model_gets_its_weights(write, monkeypatch):
    write(
        "kept.py",
        "from torch import nn\nMODELS = []\ndef build():\n  MODELS.append(nn.Linear(500, 500))\n  return MODELS[-1]",
    )
    monkeypatch.syspath_prepend(Path.cwd())
    kept = __import__("kept")
    dl_depth.profile("kept:build", ["1x500"])
    del sys.modules["kept"]
    torch.manual_seed(0)
    torch.testing.assert_close(kept.MODELS[0].weight, nn.Linear(500, 500).weight)


def test_nothing_is_computed_for_a_model_that_keeps_nothing(monkeypatch):
    monkeypatch.setattr(deferral, "_run", lambda call: pytest.fail(f"{call.recipe.func} ran"))
    assert dl_depth.profile("resnet18").macs.total == 1_814_073_344


def test_a_read_that_needs_no_weights_is_computed_even_for_a_model_too_large_to_run(write, monkeypatch):
    write(
        "net.py",
        """
        import torch
        from torch import nn

        class Net(nn.Linear):
            def forward(self, x):
                rows = int(torch.ones(2000, 2000).tril()[4].sum())
                y = super().forward(x[:rows])
                return y[: int(y.sum() > 0)] if self.bias is None else y
        """,
    )
    monkeypatch.setattr(devices, "memory_budget", lambda _: 200_000_000)
    args = {"in_features": 10_000, "out_features": 10_000}
    assert dl_depth.profile("net.py", ["9x10000"], args).macs.total == 5 * 10**8
    with pytest.raises(dl_depth.DlDepthError, match=r"needs real values at net\.py:8"):
        dl_depth.profile("net.py", ["9x10000"], args | {"bias": False})


STATEFUL = """
    import itertools
    from torch import nn

    WIDTHS, NUMBERS = [9, 8, 5], itertools.count(5)

    class Net(nn.Sequential):
        built = 0

        def __init__(self, given, default=[4], num_classes=2):
            Net.built += 1
            given.append(6)
            default.append(3)
            widths = [3 * 4 * 4, *given, *default, Net.built, {extra} num_classes]
            super().__init__(nn.Flatten(), *map(nn.Linear, widths, widths[1:]))
"""


def linear_params(*widths):
    return sum((before + 1) * after for before, after in itertools.pairwise(widths))


def test_every_build_starts_afresh(write, images):
    write("net.py", STATEFUL.format(extra="WIDTHS.pop(), next(NUMBERS),"))
    args, expected = {"given": [7]}, linear_params(48, 7, 6, 4, 3, 1, 5, 5, 2)
    assert dl_depth.profile("net.py", ["1x3x4x4"], args, "cpu", latency=True).params.total == expected
    results = dl_depth.train(["net.py"], images, ["1x3x4x4"], args, "cpu", epochs=1, seeds=2, probes=False, out="runs")
    assert (results.models[0].params.total, args) == (expected, {"given": [7]})
    trained = [torch.load(file) for file in Path("runs").glob("*/seed*.pt")]
    assert [sum(map(torch.numel, weights.values())) for weights in trained] == [expected] * 2


def test_so_does_a_build_from_a_module_that_was_imported_before(write, monkeypatch):
    write("stateful.py", STATEFUL.format(extra=""))
    write("popping.py", STATEFUL.format(extra="WIDTHS.pop(),"))
    monkeypatch.syspath_prepend(Path.cwd())
    for name in ("stateful", "popping"):
        monkeypatch.setitem(sys.modules, name, __import__(name))
    for _ in range(2):
        report = dl_depth.profile("stateful:Net", ["1x3x4x4"], {"given": [7]}, "cpu", latency=True)
        assert report.params.total == linear_params(48, 7, 6, 4, 3, 1, 2)
    with pytest.raises(dl_depth.DlDepthError, match="other layers each time"):
        dl_depth.profile("popping:Net", ["1x3x4x4"], {"given": [7]}, latency=True)


def switches():
    backends = torch.backends
    return (
        torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled(), torch.get_num_threads(),
        torch.get_deterministic_debug_mode(), torch.get_float32_matmul_precision(), torch.is_anomaly_enabled(),
        backends.cudnn.benchmark, backends.cudnn.deterministic, backends.cudnn.enabled, backends.cudnn.allow_tf32,
        backends.cuda.matmul.allow_tf32, backends.cuda.flash_sdp_enabled(), backends.mha.get_fastpath_enabled(),
        torch.is_autocast_enabled("cpu"), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(),
        nn.init._no_grad_trunc_normal_, sys.stdout, logging.root.manager.disable, type(torch.cuda), list(sys.path),
        torch.jit.ScriptModule.__init__, torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack(),
    )  # fmt: skip


FLIPS = """
    import torch
    from torch import nn

    def flip():
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("cuda")
        torch.set_grad_enabled(False)
        torch.set_num_threads(3)
        torch.use_deterministic_algorithms(True)
        torch.set_float32_matmul_precision("medium")
        torch.autograd.set_detect_anomaly(True)
        torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.enabled = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.mha.set_fastpath_enabled(False)
        torch.set_autocast_enabled("cpu", True)
        torch.manual_seed(5)
        {ending}

    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            {building}

        def forward(self, x):
            {running}
            return super().forward(x)

    {importing}
"""


@pytest.mark.parametrize("ending", ["pass", "raise KeyboardInterrupt"])
@pytest.mark.parametrize("when", ["importing", "building", "running"])
def test_global_switches_come_back(when, ending, write):
    places = dict.fromkeys(["importing", "building", "running"], "pass") | {when: "flip()"}
    write("net.py", FLIPS.format(ending=ending, **places))
    before = switches()
    if ending == "pass":
        assert dl_depth.profile("net.py:Net", ["1x4"]).macs.total == 16
    else:
        with pytest.raises(KeyboardInterrupt):
            dl_depth.profile("net.py:Net", ["1x4"])
    assert switches() == before


def test_calls_from_two_threads_take_turns():
    inside, overlapped, totals = threading.Event(), [], []

    def waits(m, x):
        inside.set()
        threading.Event().wait(0.3)
        overlapped.append(len(totals))
        return m.a(x)

    def second():
        inside.wait()
        totals.append(dl_depth.profile("lenet").macs.complete)

    thread = threading.Thread(target=second)
    model = Net(waits, a=nn.Linear(4, 4))
    before = switches()
    thread.start()
    dl_depth.profile(model, ["1x4"])
    thread.join()
    assert (overlapped, totals) == ([0], [True])
    assert switches() == before


def test_a_factory_that_saves_and_loads_its_weights(write):
    write("net.py", """
        import io, torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                file = io.BytesIO()
                torch.save(torch.rand(600, 600) + 1, file)
                self.table, self.a = torch.load(io.BytesIO(file.getvalue())), torch.nn.Linear(4, 2)
            def forward(self, x):
                return self.a(x[: 7 if self.table.min() >= 1 else 1])
    """)  # fmt: skip
    assert dl_depth.profile("net.py", ["20x4"]).macs.total == 7 * 8


def test_an_interrupted_settling_never_writes_later(skipping, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(deferral, "_compute", interrupt)
        kept = []
        dl_depth.profile(Net(lambda m, x: kept.append(m.a(x)), a=nn.Linear(4, 4)), ["1x4"])
    kept[0].fill_(5)
    dl_depth.profile(nn.Linear(4, 4), ["1x4"])
    assert kept[0].eq(5).all()


def test_a_profile_inside_autocast_leaves_gradients_working():
    model = nn.Linear(8, 8)
    with torch.autocast("cpu"):
        dl_depth.profile(model, ["2x8"])
        assert model(torch.randn(2, 8)).requires_grad


def test_arrays_and_generators_come_back_as_they_were():
    def forward(m, x):
        m.array += m.numpy.random() + m.python.random()
        return x.relu()

    model = Net(forward, array=np.zeros(2), numpy=np.random.default_rng(0), python=random.Random(0))
    dl_depth.profile(model, ["1x4"])
    assert not model.array.any()
    assert (model.numpy.random(), model.python.random()) == (
        np.random.default_rng(0).random(),
        random.Random(0).random(),
    )


def test_a_real_run_of_another_network_is_refused(write, monkeypatch):
    """A module that the caller has imported cannot be imported afresh."""
    write("growing.py", """
        from torch import nn
        WIDTH = [2]
        def build():
            WIDTH[0] *= 2
            return nn.Linear(4, WIDTH[0])
    """)  # fmt: skip
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "growing", __import__("growing"))
    with pytest.raises(dl_depth.DlDepthError, match="other layers each time"):
        dl_depth.profile("growing:build", ["1x4"], device="cpu")
