"""Inputs for each model, and plain values for `forward`."""

from pathlib import Path

import pytest
import torch
from torch import nn

import dl_depth

NETS = """
    import torch
    from torch import nn

    def conv():
        return nn.Conv2d(3, 2, 1)

    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = nn.Linear(4, 4)

        def forward(self, x, iters=2, note="unset"):
            print(f"<{note!r}>")
            for _ in range(iters):
                x = self.step(x)
            return x

    def inputs():
        return torch.ones(1, 4)
"""


@pytest.fixture(autouse=True)
def nets(write):
    write("nets.py", NETS)


def test_each_model_may_have_its_own_input(cli):
    """A 1x1 convolution from 3 channels to 2 has 6 MACs for each pixel."""
    models = ["A=nets.py:conv@1x3x416x416", "B=nets.py:conv@1x3x640x640", "C=nets.py:conv", "-i", "1x3x8x8"]
    rows = cli("compare", *models, "--json").json["models"]
    assert [row["macs"]["total"] for row in rows] == [6 * 416**2, 6 * 640**2, 6 * 8**2]
    assert all(shape in cli("compare", *models).out for shape in ("1x3x416x416", "1x3x640x640", "1x3x8x8"))


def test_an_input_is_part_of_a_name_only_where_that_would_repeat(refused):
    models = ["nets.py:conv@1x3x4x4", "nets.py:conv@1x3x2x2", "lenet@2x1x28x28"]
    assert [report.model for report in dl_depth.compare(models).models] == [*models[:2], "lenet"]
    assert "whole shape" in refused("profile", "resnet18@416")


def test_in_python_a_model_is_paired_with_its_inputs():
    conv = nn.Conv2d(3, 2, 1)
    models = {"a": (conv, "1x3x4x4"), "b": (conv, torch.ones(1, 3, 6, 6)), "c": conv, "d": "nets.py:conv@1x3x5x5"}
    assert [report.macs.total for report in dl_depth.compare(models, "1x3x2x2").models] == [96, 216, 24, 150]


def test_an_input_of_its_own_stands_beside_a_function_for_the_others(cli):
    printed = cli("compare", "nets.py:Loop", "nets.py:Loop@3x4", "--inputs-from", "nets.py:inputs", "--json")
    assert [row["macs"]["total"] for row in printed.json["models"]] == [32, 96]


def test_an_input_that_would_go_unused_is_refused(cli, refused):
    cli("profile", "lenet", "-o", "saved.json")
    assert "Keep one" in refused("profile", "nets.py:conv@1x3x4x4", "-i", "1x3x8x8")
    assert "Keep one" in refused("compare", "saved.json@1x1x32x32", "lenet")
    assert "Leave out -i" in refused("compare", "nets.py:conv@1x3x4x4", "nets.py:conv@1x3x2x2", "-i", "1x3x8x8")
    assert "same inputs" in refused("compare", "nets.py:conv@1x3x4x4", "nets.py:conv@1x3x2x2", "--fail-on", "macs:+5%")


@pytest.mark.parametrize(
    ("typed", "value"), [("32", 32), ("1e-3", 0.001), ("false", False), ("None", None), ("bilinear", "bilinear")]
)
def test_forward_gets_a_plain_value_which_the_report_holds(typed, value, cli):
    outcome = cli("profile", "nets.py:Loop", "-i", "1x4", "--arg", f"forward.note={typed}", "-o", "saved.json")
    assert f"<{value!r}>" in outcome.err and "unset" not in outcome.err
    assert f"forward.note={value!r}" in cli("profile", "saved.json").out


def test_every_pass_gets_the_value(cli):
    options = ["--train-step", "--verify", "--latency", "--arg", "forward.iters=5", "--arg", "forward.note=1"]
    outcome = cli("profile", "nets.py:Loop", "--inputs-from", "nets.py:inputs", *options, "--json")
    assert outcome.json["macs"]["total"] == outcome.json["train_step"]["macs"]["forward"] == 5 * 16
    assert "unset" not in outcome.err


def test_a_value_may_be_swept_or_be_one_models_own(cli):
    for models in (["nets.py:Loop", "--sweep", "forward.iters=2,7"], ["nets.py:Loop", "nets.py:Loop(forward.iters=7)"]):
        reports = cli("compare", *models, "-i", "1x4", "--json").json["models"]
        assert [report["macs"]["total"] for report in reports] == [32, 112]


def test_a_misplaced_value_is_explained(refused):
    assert "--arg forward.iters=3" in refused("profile", "nets.py:Loop", "-i", "1x4", "--arg", "iters=3")
    assert "Keep one" in refused("profile", "nets.py:Loop", "-i", "1x4", "-i", "iters=3", "--arg", "forward.iters=3")
    assert "'itres'" in refused("profile", "nets.py:Loop", "-i", "1x4", "--arg", "forward.itres=3")


def test_a_gate_sees_another_value_even_if_it_costs_less(cli, write):
    cli("check", "--init", "nets.py:Loop", "-i", "1x4", "--arg", "forward.iters=3")
    config = Path("dldepth.yaml").read_text()
    assert cli("check", "--json").json["models"][0]["totals"]["macs"] == 3 * 16
    for edited in (config.replace("iters: 3", "iters: 1"), config.replace("forward.iters: 3", "{}")):
        write("dldepth.yaml", edited)
        outcome = cli("check")
        assert outcome.code == 2 and "is on 1x4, forward.iters=3 and" in outcome.text
    assert [cli("check", "--update").code, cli("check").code] == [0, 0]


def test_growth_is_not_judged_across_values(refused):
    models = "nets.py:Loop(forward.iters=3)", "nets.py:Loop"
    assert "same inputs" in refused("compare", *models, "-i", "1x4", "--fail-on", "macs:+5%")
