import pytest
import torch
from test_counting import CASES

import dl_depth

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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
