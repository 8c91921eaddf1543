"""Tests that need a GPU, and what can be checked without one on fake CUDA tensors."""

import pytest
import torch
from counting_cases import CASES
from nets import STEP, Net, packed, with_lstm
from torch import nn
from torch._subclasses import FakeTensorMode

import dl_depth
from dl_depth.engine.capture import devices, isolation
from dl_depth.engine.capture.request import ModelRequest
from dl_depth.engine.loaders.loading import open_model
from dl_depth.features.training.loop import prefer_repeatable_kernels

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


GPU = torch.device("cuda", 0)
NAMES_A_GPU = """
    import torch
    from torch import nn

    OFFSET = torch.zeros(4, device="mps")

    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.scale, self.offset = torch.ones(4).cuda(), OFFSET

        def forward(self, x):
            return super().forward(x * self.scale + self.offset)
"""


@pytest.fixture
def fake_gpu(monkeypatch):
    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build of torch")
    monkeypatch.setattr(devices, "memory_budget", lambda device: 10**9 if device == GPU else 1)
    return FakeTensorMode(allow_non_fake_inputs=True)


def test_a_plain_attribute_goes_to_the_gpu_that_was_asked_for(write, fake_gpu):
    with (
        open_model(ModelRequest(str(write("net.py", NAMES_A_GPU)), ["1x4"])) as subject,
        fake_gpu,
        subject.running_on(GPU),
    ):
        subject.reimport()
        model = subject.loaded.build()
    assert (model.scale.device, model.offset.device) == (GPU, GPU)


def test_packing_lengths_stay_on_the_cpu(fake_gpu):
    class Seen(Exception):
        pass

    class Kernel(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch._pack_padded_sequence:
                raise Seen(args[0].device.type, args[1].device.type)
            return func(*args, **(kwargs or {}))

    with fake_gpu, Kernel(), devices.Redirection(GPU).applied() as redirection, pytest.raises(Seen) as seen:
        nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, 4, device=GPU), torch.ones(2, dtype=int, device=GPU))
    assert (seen.value.args, redirection.was_needed) == (("cuda", "cpu"), True)


def test_a_module_on_a_gpu_runs_there_within_that_gpus_memory(fake_gpu):
    with fake_gpu:
        model = nn.Module()
        model.weight = nn.Parameter(torch.empty(4, 4, device=GPU))
    with open_model(ModelRequest(model, ["1x4"])) as subject:
        runner = subject.with_build(lambda build: build.runner)
    assert (runner.device, runner.budget, runner.skips) == (GPU, 10**9, False)


def test_every_gpus_generator_comes_back(monkeypatch):
    restored = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: ["first", "second"])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", restored.extend)
    dl_depth.profile(nn.Linear(4, 4), ["1x4"])
    assert restored[-2:] == ["first", "second"]


def test_a_recurrent_layer_in_eval_mode_is_differentiated_as_cudnn_allows():
    seen = []

    def run(m, x):
        seen.append((m.training, m.lstm.training, m.lstm.dropout))
        return m.lstm(x)[0]

    measured = dl_depth.gradients(Net(run, lstm=nn.LSTM(4, 4, 2, dropout=0.5)), ["3x2x4"], training=False)
    assert (seen[-1], measured.gradient_depth.value) == ((False, True, 0), 2)


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_training_keeps_the_users_choice_of_tf32(switch):
    if switch == "fp32_precision" and torch.__version__ < "2.9":
        pytest.skip("older torch has only allow_tf32")
    owner, value = (torch.backends.cudnn, False) if switch == "allow_tf32" else (torch.backends.cudnn.conv, "ieee")
    before = getattr(owner, switch)
    with isolation.global_state_restored():
        setattr(owner, switch, value)
        with isolation.global_state_restored():
            prefer_repeatable_kernels(GPU)
            assert getattr(owner, switch) == value
            assert torch.backends.cudnn.deterministic and torch.are_deterministic_algorithms_enabled()
        assert getattr(owner, switch) == value and not torch.are_deterministic_algorithms_enabled()
    assert getattr(owner, switch) == before and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("groups", "files", "limits"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": "2000"}, [2000]),
        ("0::/", {"memory.max": "3000"}, [3000]),
        ("4:cpu:/\n3:memory:/docker/a1", {"memory/memory.limit_in_bytes": "4000"}, [4000]),
        ("0::/", {}, []),
    ],
)
def test_a_containers_memory_limit_is_found(groups, files, limits, write, tmp_path):
    write("proc/self/cgroup", groups)
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert list(devices.container_limits(tmp_path)) == limits


def test_a_real_run_keeps_within_half_of_that_limit(monkeypatch, refused):
    monkeypatch.setattr(devices, "container_limits", lambda: [100_000_000])
    assert "50.0 MB may be used" in refused("profile", "resnet50", "--device", "cpu")


@needs_gpu
def test_code_that_names_devices_on_a_real_gpu(write):
    write("net.py", NAMES_A_GPU)
    assert dl_depth.profile("net.py", ["1x4"], device="cuda", latency=True).macs.total == 16
    assert (
        dl_depth.profile(with_lstm(packed), ["2x9x4", "2:int64"], device="cuda", latency=True).macs.total == 18 * STEP
    )
    assert dl_depth.gradients(nn.LSTM(4, 4), ["3x2x4"], device="cuda", training=False).gradient_depth.value == 1


@needs_gpu
def test_a_module_on_a_gpu_leaves_its_generator_alone():
    model, before = Net(lambda m, x: m.a(x) + torch.randn_like(x), a=nn.Linear(4, 4)).cuda(), torch.cuda.get_rng_state()
    assert dl_depth.profile(model, ["1x4"]).macs.total == 16
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_missing_gpu_is_an_error(refused):
    assert "cuda:99" in refused("profile", "lenet", "--device", "cuda:99")


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_macs(name):
    build, shape, macs = CASES[name]
    assert dl_depth.profile(build(), [shape], device="cuda").macs.total == macs


@needs_gpu
@pytest.mark.parametrize("name", ["resnet50", "vit_b_16"])
def test_the_report_is_the_same(name):
    assert dl_depth.profile(name, device="cuda").to_json() == dl_depth.profile(name).to_json()


@needs_gpu
def test_latency_gradients_and_training(images):
    assert dl_depth.profile("lenet", device="cuda", latency=True).latency.device.startswith("cuda")
    assert dl_depth.gradients("plain20", device="cuda").gradient_depth.value == 20
    results = dl_depth.train(["resnet20"], images, device="cuda", epochs=1, seeds=1, batch_size=8)
    assert len(results.models[0].training.runs[0].epochs) == 2
