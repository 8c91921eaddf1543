"""Neither a build nor a forward pass destroys the user's files, and ordinary uses of files go on working."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest
from nets import Net
from torch import nn

import dl_depth

MODEL = """
import atexit, logging, os, pathlib, shutil, tempfile, numpy, torch
from shutil import rmtree
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        {build}
    def forward(self, x):
        {forward}
        return super().forward(x)
"""
PARAMETERS = 4 * 2 + 2
BEST = Path("run/best.pt")


@pytest.fixture
def model(write):
    """Gives a function that writes a model with these statements, beside a checkpoint that must stay as it is."""
    BEST.parent.mkdir()
    BEST.write_text("precious")
    os.utime(BEST, (0, 0))

    def write_model(build="pass", forward="pass"):
        write("net.py", MODEL.format(build=build, forward=forward))
        return "net.py:Net"

    yield write_model
    assert BEST.read_text().startswith("precious")


@pytest.mark.parametrize("where", ["build", "forward"])
@pytest.mark.parametrize(
    "code",
    [
        "torch.save(7, 'run/best.pt'); assert torch.load('run/best.pt') == 7",
        "torch.save(obj=7, f=pathlib.Path('run/best.pt')); os.remove('run/best.pt')",
        "open('run/best.pt').read(); print(7, file=open('run/best.pt', 'w')); assert int(open('run/best.pt').read())",
        "pathlib.Path('run/best.pt').write_text('7'); assert pathlib.Path('run/best.pt').read_text() == '7'",
        "torch.save(7, 'new.pt'); os.replace('new.pt', 'run/best.pt'); assert torch.load('run/best.pt') == 7",
        "shutil.copy('net.py', 'run/best.pt')",
        "numpy.savetxt('run/best.pt', [7]); assert numpy.loadtxt('run/best.pt') == 7",
        "logging.FileHandler('run/best.pt', 'w').close()",
    ],
)
def test_a_write_over_a_users_file_goes_to_a_temporary_one(code, where, model):
    report = dl_depth.profile(model(**{where: code}), ["1x4"], train_step=True)
    assert report.params.total == PARAMETERS
    assert "would overwrite" in report.notes[0]
    assert BEST.read_text() == "precious"


@pytest.mark.parametrize(
    ("where", "subject", "line"), [("build", "Building", 6), ("forward", "The forward pass of", 8)]
)
@pytest.mark.parametrize(
    "code",
    [
        "shutil.rmtree('run')",
        "rmtree('run', ignore_errors=True)",
        "os.remove('run/best.pt')",
        "os.rename('run/best.pt', 'run/previous.pt')",
        "print('more', file=open('run/best.pt', 'a'), flush=True); rmtree('run')",
    ],
)
def test_deleting_a_users_file_stops_the_command(code, where, subject, line, model, refused):
    message = refused("profile", model(**{where: code}), "-i", "1x4")
    assert f"{subject} net.py:Net would overwrite or delete run" in message
    assert f"net.py:{line}, so it was stopped" in message


@pytest.mark.parametrize(
    "code",
    [
        "rmtree('out', ignore_errors=True); os.mkdir('out'); torch.save(7, 'out/new.pt')",
        "print(7, file=open('new.log', 'a'), flush=True); os.replace('new.log', 'old.log')",
        "folder = tempfile.TemporaryDirectory(); torch.save(7, folder.name + '/new.pt'); folder.cleanup()",
        "os.symlink('run/best.pt', 'latest'); os.remove('latest')",
        "self.bias.sum().backward(); torch.optim.SGD(self.parameters(), 0.1).step()",
    ],
)
def test_a_build_does_as_it_likes_with_what_is_its_own(code, model):
    reference = model(code)
    for _ in range(2):
        report = dl_depth.profile(reference, ["1x4"], train_step=True)
        assert (report.params.total, report.notes) == (PARAMETERS, [])


@pytest.mark.parametrize("variable", ["TORCH_HOME", "HF_HOME", "TORCH_EXTENSIONS_DIR"])
def test_a_librarys_cache_is_not_guarded(variable, model, monkeypatch):
    cached = Path("cache/hub/hubconf.py")
    cached.parent.mkdir(parents=True)
    cached.write_text("old")
    os.utime(cached, (0, 0))
    monkeypatch.setenv(variable, "cache")
    dl_depth.profile(model("rmtree('cache/hub', ignore_errors=True)"), ["1x4"])
    assert not cached.exists()


def test_a_file_that_the_model_made_is_the_users_once_they_change_it(model):
    reference = model("torch.save(7, 'new.pt')")
    dl_depth.profile(reference, ["1x4"])
    Path("new.pt").write_text("trained")
    os.utime("new.pt", (0, time.time() + 3600))  # by a machine whose clock is ahead
    dl_depth.profile(reference, ["1x4"])
    assert Path("new.pt").read_text() == "trained"


def test_code_that_would_be_imported_stale_is_not_diverted(model, refused):
    Path("generated.py").write_text("WIDTH = 4")
    rewriting = model("open('generated.py', 'w').close(); import generated")
    assert "generated.py and import it" in refused("profile", rewriting, "-i", "1x4")
    assert Path("generated.py").read_text() == "WIDTH = 4"


def test_a_constructors_exit_handler_is_not_run(model, program):
    assert program("profile", model("atexit.register(rmtree, 'run')"), "-i", "1x4").code == 0


def test_a_build_may_be_the_first_in_its_process_to_ask_for_the_temporary_folder(model, program):
    assert program("profile", model("tempfile.gettempdir()"), "-i", "1x4").code == 0


def test_a_model_that_is_passed_in_python_is_guarded(model):
    def forward(m, x, delete=shutil.rmtree):
        delete("run")

    with pytest.raises(dl_depth.DlDepthError, match="would overwrite or delete"):
        dl_depth.profile(Net(forward), ["1x4"])


def test_the_callers_other_threads_write_as_ever(model):
    is_running = threading.Event()
    saver = threading.Thread(target=lambda: is_running.wait(60) and BEST.write_text("precious, and newer"))

    def forward(m, x):
        is_running.set()
        saver.join()
        return m.layer(x)

    saver.start()
    dl_depth.profile(Net(forward, layer=nn.Linear(4, 2)), ["1x4"])
    assert BEST.read_text() == "precious, and newer"
