"""Naming a training script neither trains its model nor replaces its files."""

from pathlib import Path

import pytest

import dl_depth

HEAD = "import functools, math, torch, torchvision\nfrom torch import nn\nfrom parts import Net\n"
NETS = """
    from torch import nn
    class Net(nn.Linear):
        def __init__(self): super().__init__(4, 2)
        def fit(self): open("best.pt", "w")
"""
SAVE = 'torch.save(Net().state_dict(), "best.pt")'


@pytest.fixture(autouse=True)
def checkpoint(write):
    write("parts.py", NETS)
    write("best.pt", "precious")
    yield
    assert Path("best.pt").read_text() == "precious"


@pytest.mark.parametrize(
    "code",
    [
        f"def main():\n    {SAVE}",
        f"def main():\n    {SAVE}\n    return Net()",
        f"def _save():\n    {SAVE}\ndef main():\n    _save()\n    return Net()",
        f"def _save():\n    {SAVE}\ndef main(len=_save):\n    len()\n    return Net()",
        f"def _save():\n    {SAVE}\ndef main():\n    [len() for len in [_save]]\n    return Net()",
        f"def _save(size):\n    {SAVE}\ndef main():\n    sorted([1], key=_save)\n    return Net()",
        "def main():\n    model = Net()\n    model.fit()\n    return model",
        "def main():\n    open('best.pt', 'w')\n    return Net()",
        f"def _saving(run):\n    return functools.wraps(run)(lambda: {SAVE})\n@_saving\ndef main():\n    return Net()",
        f"main = lambda: {SAVE}",
        f"def train():\n    {SAVE}\n    return 1\ndef main():\n    return train()",
    ],
)
def test_a_function_that_may_do_more_than_build_is_neither_called_nor_suggested(code, write, refused):
    write("train.py", HEAD + code)
    assert "as in train.py:Net," in refused("profile", "train.py", "-i", "1x4")


@pytest.mark.parametrize(
    "code",
    [
        "def build(): return Net()",
        "def build(): return nn.Sequential(*(nn.Linear(4, 2) for _ in range(math.ceil(0.5)))).eval()",
        "def _head(): return Net()\ndef build():\n    layers = []\n    layers.append(_head())\n    return layers[0]",
        "def build():\n    model = Net()\n    nn.init.zeros_(model.bias)\n    return model",
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    width: int\n"
        "def build(): return nn.Linear(4, Config(2).width)",
        "def build(depth=1): return build(depth - 1) if depth else Net()",
        "def build():\n    from torch import nn as layers\n    return layers.Linear(4, 2)",
        "def build():\n    import torch.nn\n    return torch.nn.Linear(4, 2)",
        f"def build(): return Net()\ndef main():\n    {SAVE}",
    ],
)
def test_a_function_that_only_builds_needs_no_name(code, write):
    write("train.py", HEAD + code)
    assert dl_depth.profile("train.py", ["1x4"]).params.total == 4 * 2 + 2


def test_a_librarys_factory_only_builds(write):
    write("train.py", HEAD + "def build(): return torchvision.models.resnet18()")
    assert dl_depth.profile("train.py", ["1x3x32x32"]).params.total == 11_689_512  # as torchvision publishes it


@pytest.mark.parametrize(
    ("code", "says"),
    [
        (SAVE, "would overwrite or delete best.pt when it is imported at train.py:4"),
        ("torch.save({}, open('best.pt', 'wb'))", "overwrite or delete best.pt"),
        ("open('best.pt', 'rb'); import pathlib; pathlib.Path('best.pt').write_bytes(b'')", "best.pt"),
        ("import os; torch.save({}, 'new.pt'); os.replace('new.pt', 'best.pt')", "overwrite or delete best.pt"),
        ("torch.jit.trace(Net(), torch.ones(4)).save('best.pt')", "overwrite or delete best.pt"),
        ("from safetensors.torch import save_file; save_file({}, 'best.pt')", "overwrite or delete best.pt"),
        ("torch.export.save(None, 'best.pt')", "overwrite or delete best.pt"),
        ("import pathlib; pathlib.Path('best.pt').unlink()", "overwrite or delete best.pt"),
        ("from shutil import rmtree; rmtree('.', ignore_errors=True)", "overwrite or delete ."),
        (
            "model = Net()\noptimizer = torch.optim.SGD(model.parameters(), 0.1)\ntry:\n"
            "    model(torch.ones(4)).sum().backward()\n    optimizer.step()\n    open('best.pt', 'w')\n"
            "except Exception:\n    open('best.pt', 'w')",
            "trains when it is imported at train.py:8",
        ),
        (
            "model = Net()\nfor _ in range(2):\n    model(torch.ones(4)).sum().backward()\n"
            "    model.bias.data -= model.bias.grad",
            "trains when it is imported at train.py:6",
        ),
        (
            "from torch.autograd import grad\nmodel = Net()\n"
            "def step(): return grad(model(torch.ones(4)).sum(), model.bias)\nwhile step(): break",
            "trains when it is imported at train.py:6",
        ),
    ],
)
def test_a_script_without_a_guard_is_stopped_before_it_saves(code, says, write, refused):
    write("train.py", HEAD + code)
    assert says in refused("profile", "train.py:Net", "-i", "1x4")


def test_an_import_may_write_files_of_its_own_each_time(write):
    code = """
import os, shutil, tempfile
print("imported", file=open("new.log", "w"), flush=True)
with tempfile.TemporaryDirectory() as folder:
    torch.save({}, f"{folder}/scratch.pt")
with tempfile.NamedTemporaryFile() as file:
    torch.save({}, file)
"""
    write("train.py", HEAD + code)
    assert [dl_depth.profile("train.py:Net", ["1x4"]).params.total for _ in range(2)] == [10, 10]


def test_an_import_may_try_one_backward_pass_wherever_dldepth_is_called_from(write):
    write("train.py", HEAD + "Net()(torch.ones(4)).sum().backward()")
    for _ in range(2):
        assert dl_depth.profile("train.py:Net", ["1x4"]).params.total == 4 * 2 + 2


def test_a_word_for_false_is_not_taken_for_true(refused):
    assert "Write false" in refused("profile", "torch.nn:Linear(4, 2, bias=no)", "-i", "1x4")


def test_a_scripts_exit_handler_is_not_run(write, program):
    write("train.py", f"{HEAD}import atexit\natexit.register(lambda: {SAVE})")
    assert program("profile", "train.py:Net", "-i", "1x4").code == 0


def test_a_namespace_package_may_follow_a_plain_one_of_its_name(write):
    net = "import inspect, torch, my_blocks.layer\ndef build(): inspect.stack(); return torch.nn.Linear(4, 4)"
    for file in ("first/my_blocks/__init__.py", "first/my_blocks/layer.py", "second/my_blocks/layer.py"):
        write(file, "")
    for folder in ("first", "second"):
        write(f"{folder}/net.py", net)
        assert dl_depth.profile(f"{folder}/net.py:build", "1x4").params.total == 20
