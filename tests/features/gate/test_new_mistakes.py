"""The gate fails a mistake that is new, whatever has become of the others."""

import json
from pathlib import Path

import pytest

SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)

    def forward(self, x):
        return self.fc(x) + torch.ones(6)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Stem()
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.stem(x))
"""
MENDED = SOURCE.replace("ones(6)", "ones(6, device=x.device)")
CONFIG = "models: [{model: 'net.py:Net', input: 4x6, baseline: net.json, limits: {mistakes: {max_increase: 0}}}]"


@pytest.fixture
def check(cli, write):
    write("net.py", SOURCE)
    write("dldepth.yaml", CONFIG)
    assert cli("check", "--update").code == 0

    def after(source):
        write("net.py", source)
        return cli("check")

    return after


@pytest.mark.parametrize("new", ["F.dropout(self.stem(x))", "self.stem(x) + torch.zeros(6)"])
def test_a_mended_mistake_makes_no_room_for_another(check, new):
    outcome = check(MENDED.replace("self.stem(x)", new))
    assert (outcome.code, "It has 1 new mistake, in the model's own forward." in outcome.text) == (1, True)


def test_only_the_new_mistake_is_shown(check):
    outcome = check(SOURCE.replace("self.stem(x)", "F.dropout(self.stem(x))"))
    assert "Dropout runs in eval mode in the model's own forward" in outcome.text
    assert "in module stem" not in outcome.text


@pytest.mark.parametrize("source", [SOURCE, MENDED, SOURCE.replace("self.stem", "self.first")])
def test_a_mistake_that_stays_goes_or_is_renamed_passes(check, source):
    assert check(source).code == 0


def test_a_baseline_that_holds_only_their_number_is_held_to_that(check):
    stored = json.loads(Path("net.json").read_text())
    del stored["mistakes"]
    Path("net.json").write_text(json.dumps(stored))
    assert check(SOURCE).code == 0
    assert check(SOURCE.replace("self.stem(x)", "F.dropout(self.stem(x))")).code == 1
