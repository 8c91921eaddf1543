"""The training protocol, on generated images."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dl_depth
from dl_depth.features.profile.protocol import Protocol
from dl_depth.features.training.images import Images, Sample, augment, find_data

SPEC = (
    "input: 3x8x8\nstem: {block: conv, channels: 4}\n"
    "stages: [{block: basic, channels: 4, repeat: 2}]\nhead: [global_pool, dropout, classifier]\n"
)
QUICK = {"epochs": 3, "seeds": 1, "batch_size": 8, "crop_padding": 1, "device": "cpu"}
OPTIONS = ("--data", "images", "--epochs", 2, "--seeds", 2, "--batch-size", 8, "--device", "cpu")


@pytest.fixture(autouse=True)
def models(write, images):
    write("net.yaml", SPEC)
    write("plain.yaml", SPEC + "shortcut: false\n")


def test_the_defaults_are_the_papers():
    protocol = Protocol()
    assert (protocol.epochs, protocol.batch_size, protocol.lr, protocol.lr_step, protocol.lr_factor) == (
        100,
        128,
        0.01,
        30,
        0.1,
    )
    assert (protocol.momentum, protocol.init, protocol.crop_padding, protocol.flip) == (0.9, "he", 4, True)


def test_it_learns_and_records_each_epoch():
    (report,) = dl_depth.train(["net.yaml"], "images", **QUICK | {"epochs": 8}).models
    (run,) = report.training.runs
    assert (report.training.accuracy, report.layers[-1].output_shape) == (1, [1, 2])
    assert [epoch.epoch for epoch in run.epochs] == list(range(9))
    assert all(2 < epoch.gradient_depth < 6 and len(epoch.log10_gradient_norms) == 6 for epoch in run.epochs)


def test_probes_and_workers_do_not_disturb_the_training():
    dl_depth.train(["net.yaml"], "images", out="a", **QUICK)
    dl_depth.train(["net.yaml"], "images", out="b", probes=False, workers=1, **QUICK)
    first, second = (torch.load(next(Path(out).rglob("seed0.pt"))) for out in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_an_interrupted_run_resumes_to_the_same_result():
    def interrupt(line):
        if "epoch 2/" in line:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dl_depth.train(["net.yaml"], "images", log=interrupt, **QUICK)
    lines = []
    resumed = dl_depth.train(["net.yaml"], "images", log=lines.append, **QUICK)
    assert len(lines) == 1
    assert resumed.to_json() == dl_depth.train(["net.yaml"], "images", out="whole", **QUICK).to_json()


def test_other_settings_are_never_resumed_or_overwritten(cli, refused, write, images):
    assert cli("train", "net.yaml", *OPTIONS).code == 0
    before = Path("dldepth-runs/results.json").read_text()
    assert "lr 0.01 (now 0.1)" in refused("train", "net.yaml", *OPTIONS, "--lr", 0.1)
    write("net.yaml", SPEC.replace("repeat: 2", "repeat: 1"))
    assert "another architecture" in refused("train", "net.yaml", *OPTIONS)
    shutil.copy(images / "train/red/0.png", images / "train/red/1.png")
    assert "other images" in refused("train", "plain.yaml", *OPTIONS)
    assert Path("dldepth-runs/results.json").read_text() == before


def test_a_diverging_run_is_recorded_and_the_others_go_on(cli, write):
    write("wild.py", """
        from torch import nn
        class Wild(nn.Linear):
            def __init__(self, num_classes): super().__init__(192, num_classes)
            def forward(self, x): return super().forward(x.flatten(1)) * 1e30
    """)  # fmt: skip
    outcome = cli("train", "wild.py", "net.yaml", *OPTIONS, "--size", 8, "--json")
    assert outcome.code == 0
    assert [[run["diverged"] for run in model["training"]["runs"]] for model in outcome.json["models"]] == [
        [True, True],
        [False, False],
    ]


def test_compare_reads_the_results_of_several_commands(cli):
    cli("train", "net.yaml", *OPTIONS)
    assert "* " in cli("train", "plain.yaml", *OPTIONS, "--plot", "figures.png", "--format", "html").out
    models = cli("compare", "dldepth-runs/results.json", "lenet", "--sort", "name", "--json").json["models"]
    assert [(model["model"], bool(model["training"])) for model in models] == [
        ("lenet", False),
        ("net.yaml", True),
        ("plain.yaml", True),
    ]
    assert Path("figures.png").read_bytes().startswith(b"\x89PNG")


def test_stray_files_are_skipped_and_a_bad_image_is_named(refused, write, images):
    for stray in ("train/notes.txt", "train/red/Thumbs.db", "train/red/._0.png", "train/.ipynb_checkpoints/0.png"):
        write(images / stray, "not an image")
    (images / "test").rename(images / "Val")
    data = find_data("images")
    assert (data.classes, len(data.train), len(data.test)) == (["blue", "red"], 32, 16)
    assert sorted(sample.label for sample in find_data("images", limit=4).train) == [0, 0, 1, 1]
    write(images / "Val/red/bad.png", "not an image")
    assert "bad.png" in refused("train", "net.yaml", *OPTIONS)
    assert not Path("dldepth-runs").exists()


def test_cifar10_comes_through_torchvision(monkeypatch):
    def cifar10(root, train, download):
        return SimpleNamespace(classes=["a", "b", "c"], data=np.zeros((6, 32, 32, 3), np.uint8), targets=[0, 1, 2] * 2)

    monkeypatch.setattr("torchvision.datasets.CIFAR10", cifar10)
    assert dl_depth.train(["lenet"], "CIFAR-10", **QUICK).models[0].layers[-1].output_shape == [1, 3]


def test_augmentation_shifts_and_flips():
    torch.manual_seed(0)
    rows = {
        tuple(image[0, 1].tolist()) for image in augment(torch.tensor([1, 2, 3]).expand(200, 1, 3, 3), 1, flip=True)
    }
    assert rows == {(0, 1, 2), (1, 2, 3), (2, 3, 0), (2, 1, 0), (3, 2, 1), (0, 3, 2)}


RANK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(*command):
    if sys.platform != "linux":
        pytest.skip("names the loopback interface")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, *command],
        capture_output=True,
        text=True,
        env=os.environ | RANK_ENVIRONMENT,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_torchrun_shares_the_runs(program):
    command = ["train", "net.yaml", "plain.yaml", *map(str, OPTIONS), "--json"]
    done = torchrun("-m", "dl_depth", *command)
    assert done.stderr.count("epoch 2/2") == 4
    assert (
        json.loads(done.stdout)
        == json.loads(Path("dldepth-runs/results.json").read_text())
        == program(*command, "--out", "alone", **RANK_ENVIRONMENT).json
    )


def test_the_group_that_ranks_talk_over_ends_before_the_process(write):
    script = """
        import weakref
        from dl_depth.features.training.ranks import join_ranks
        with join_ranks() as ranks:
            import torch.distributed.nn  # as the first optimizer does; it keeps the default group alive
            assert ranks.gather([ranks.rank]) == [0, 1]
            group = weakref.ref(ranks.group)
        del ranks
        print("alive" if group() else "ended")
    """
    write("talk.py", script)
    assert torchrun("talk.py").stdout.count("ended") == 2


OWN = """
    import torch
    from torch import nn
    class Net(nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.blur = nn.Conv2d(3, 3, 3).requires_grad_(False)
            self.drop, self.head = nn.Dropout(RATE), nn.Linear(3, num_classes)
            self.blur.weight.fill_(0.5)
        def forward(self, x): return self.head(self.drop(self.blur(x) * 0.1).mean((2, 3)))
    RATE = 0.1
"""


def test_an_edited_model_is_not_resumed_and_frozen_weights_stay(cli, refused, write):
    command = ("train", write("own.py", OWN), *OPTIONS, "--size", 8)
    assert cli(*command).code == 0
    assert torch.load(next(Path().rglob("seed0.pt")))["blur.weight"].eq(0.5).all()
    write("own.py", OWN.replace("RATE = 0.1", "RATE = 0.9"))
    assert "differs in drop.p" in refused(*command)
    write("own.py", OWN.replace("* 0.1", "* 0.2"))
    assert "differs in the code of Net" in refused(*command)
    write("own.py", OWN.replace("__init__()", "__init__()  # a comment"))
    assert cli(*command).code == 0


def test_sixteen_bit_images_are_scaled():
    from PIL import Image

    Image.fromarray(np.full((4, 4), 100 * 256, np.uint16)).save("deep.png")
    assert Images([Sample(Path("deep.png"), 0)], (1, 4, 4))[0][0].eq(100).all()


HELPED = """
    from torch import nn
    RATE = 0.1
    def noise(x):
        return x * (1 - RATE)
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(3, 2)
        def forward(self, x):
            return super().forward((noise(x) if self.training else x).mean((2, 3)))
    def build():
        return nn.Sequential(Net())
"""


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("RATE = 0.1", "RATE = 0.2", "the constant RATE"),
        ("1 - RATE", "1 + RATE", "the code of noise"),
        ("(Net())", "(Net()).apply(id)", "the code of build"),
        ("RATE = 0.1", "RATE = 0.1  # a comment\n    OTHER = 3", None),
    ],
)
def test_an_edited_constant_or_helper_is_not_resumed(old, new, cause, cli, write, images):
    command = ["train", "net.py:build", "-i", "1x3x8x8", "--data", images, "--epochs", 1, "--seeds", 1, "--out", "runs"]
    write("net.py", HELPED)
    assert cli(*command).code == 0
    write("net.py", HELPED.replace(old, new))
    outcome = cli(*command)
    assert outcome.code == (2 if cause else 0) and (cause or "") in outcome.text


def test_two_commands_never_train_one_model_in_one_folder(images):
    errors = []

    def meanwhile(_):
        for settings in ({}, {"lr": 0.5}):
            with pytest.raises(dl_depth.DlDepthError) as error:
                dl_depth.train(
                    ["resnet20" if settings else "lenet"], images, epochs=1, seeds=1, size=32, out="runs", **settings
                )
            errors.append(str(error.value))

    dl_depth.train(["lenet"], images, epochs=1, seeds=1, size=32, out="runs", log=meanwhile)
    assert "Another command is training lenet" in errors[0] and "lr 0.01 (now 0.5)" in errors[1]


def test_images_are_read_as_a_viewer_shows_them():
    from PIL import Image

    from dl_depth.features.training.images import _decode

    drawing, turned = Image.new("RGBA", (2, 1)), Image.Exif()
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    turned[0x0112] = 6  # to be shown turned a quarter clockwise
    drawing.save("a.png", exif=turned)
    assert np.asarray(_decode(Path("a.png"))).tolist() == [[[0, 0, 0]], [[255, 255, 255]]]
