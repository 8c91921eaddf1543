"""Files as each released format version wrote them. They must open whole for ever, so they are never written again."""

import json
import re
import shutil
from pathlib import Path

import pytest

import dl_depth

STORED = Path(__file__).with_name("stored")
VERSIONS = [STORED / "1", STORED / "1-0a7a58f"]  # the first is of b1b8ec9
PARAMS = 2 * 28 + 2 * 2 * 19 + 2 * 3
# The code that `1-edf0278/rows.jsonl` was screened from.
SPACE = """
    from torch import nn

    def build(depth=1):
        return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(depth)))
"""
# The code behind `first-path-rules`. By those rules its first sum has a projection, and its second a shortcut, so that
# paths cross 2, 0 or 0 layers before the last block. By today's they cross 2 or 1. The last block adds 1 on average.
ZEROS_AND_ACTIVATION = """
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d, self.e = (nn.Linear(4, 4) for _ in range(5))

        def forward(self, x):
            y = self.b(self.a(x).relu()) + self.c(x.relu())
            y = y + x * 0
            return y + self.e(self.d(y).relu())
"""
NO_DEEPER = "limits: {effective_depth: {max_increase: 0}, nominal_depth: {max_increase: 0}}"


def holds(opened, stored):
    if isinstance(stored, dict):
        return all(key == "schema_version" or holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_stored_files_open_whole(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    report, trained = dl_depth.compare(["report.json", "results.json"]).models
    assert holds(report.to_dict(), json.loads(Path("report.json").read_text()))
    assert holds(trained.to_dict(), json.loads(Path("results.json").read_text())["models"][0])
    (checked,) = dl_depth.check().models
    assert (checked.ok, checked.changes) == (True, [])
    assert report.params.total == checked.totals.params == checked.baseline_totals.params == PARAMS


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_training_folder_resumes(folder, images):
    """It holds one finished run of two epochs, and one that stopped after the first."""
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    stored = json.loads(Path("runs/results.json").read_text())["models"][0]["training"]["runs"]
    lines = []
    (model,) = dl_depth.train(["net.yaml"], images, epochs=2, seeds=2, out="runs", log=lines.append).models
    assert holds(model.to_dict()["training"]["runs"][:1], stored)
    assert [run.epochs[-1].epoch for run in model.training.runs] == [2, 2]
    assert re.findall(r"seed \d, epoch \d", "".join(lines)) == ["seed 1, epoch 2"]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_growth_in_stored_activation_memory_is_judged_like_with_like(folder, cli):
    """These files freed each tensor at its last read. The widest tensors are 2x8x8 floats, and then 3x8x8."""
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    Path("wider.yaml").write_text(Path("net.yaml").read_text().replace("channels: 2", "channels: 3"))
    limit = ("--fail-on", "activation_memory:+0%")
    same, wider = (cli("compare", "report.json", model, *limit) for model in ("net.yaml", "wider.yaml"))
    assert (same.code, wider.code) == (0, 1)
    assert re.search(r"Least activation memory (\S+ kB) \1 0 ", same.text)


def test_the_report_and_the_baseline_of_edf0278_open_and_gate():
    shutil.copytree(STORED / "1-edf0278", ".", dirs_exist_ok=True)
    compared = dl_depth.compare(["report.json", "net.yaml"], fail_on=["effective_depth:+0", "receptive_field:+0"])
    assert holds(compared.models[0].to_dict(), json.loads(Path("report.json").read_text()))
    assert (compared.changes, compared.violations) == ([], [])
    (checked,) = dl_depth.check().models
    assert (checked.ok, checked.changes, checked.run.outcome) == (True, [], "unconfirmed")
    Path("net.yaml").write_text(Path("net.yaml").read_text().replace("block: basic", "block: basic, shortcut: false"))
    assert "lost_shortcut" in [violation.metric for violation in dl_depth.check().models[0].violations]


def test_rows_that_edf0278_screened_resume(cli, write):
    shutil.copytree(STORED / "1-edf0278", ".", dirs_exist_ok=True)
    write("space.py", SPACE)
    stored = Path("rows.jsonl").read_text()
    outcome = cli("compare", "space.py:build", "-i", "1x4", "--candidates", "space.csv", "-o", "rows.jsonl")
    assert outcome.code == 0, outcome.text
    resumed = Path("rows.jsonl").read_text()
    assert stored.count("\n") == 2 and resumed.startswith(stored)
    assert [json.loads(line)["macs"] for line in resumed.splitlines()] == [16, 32, 48]


@pytest.fixture
def check_against(write):
    """Checks the model above, with an edit, against a file that was stored under the first rules for paths."""
    shutil.copytree(STORED / "first-path-rules", ".", dirs_exist_ok=True)

    def check(file, settings="name: net", edit=("", "")):
        assert edit[0] in ZEROS_AND_ACTIVATION
        write("net.py", ZEROS_AND_ACTIVATION.replace(*edit))
        write("dldepth.yaml", f"models: [{{model: 'net.py:Net', input: 1x4, baseline: {file}, {settings}}}]")
        return dl_depth.check().models[0]

    return check


@pytest.mark.parametrize("file", ["b1b8ec9.json", "0a7a58f.json", "report.json"])
def test_other_rules_for_paths_are_no_change(file, check_against, cli):
    checked = check_against(file)
    assert (checked.ok, checked.changes, checked.is_outdated) == (True, [], True)
    assert checked.baseline_totals.effective_depth == checked.totals.effective_depth == 2.5
    assert "figures are outdated: effective_depth" in cli("check").text
    assert check_against(file, NO_DEEPER, ("self.c", "self.renamed")).ok


def test_a_saved_report_is_compared_by_todays_rules_for_paths(check_against):
    check_against("report.json")
    compared = dl_depth.compare(["report.json", "net.py:Net"], ["1x4"], fail_on=["effective_depth:+0"])
    assert (compared.changes, compared.violations) == ([], [])
    assert dl_depth.compare(["net.py:Net", "report.json"], ["1x4"]).changes == []


@pytest.mark.parametrize(
    "edit",
    [("return y + ", "return "), (" + self.c(x.relu())", ""), ("y + x * 0", "y"), ("y + x * 0", "x * 0")],
    ids=["plain", "activated", "zeroed", "all zeros"],
)
def test_a_shortcut_is_still_lost_under_other_rules_for_paths(edit, check_against):
    assert not check_against("b1b8ec9.json", NO_DEEPER, edit).ok
    checked = check_against("0a7a58f.json", "fail_on: [lost_shortcut]", edit)
    assert [violation.metric for violation in checked.violations] == ["lost_shortcut"]


def test_a_zero_that_now_carries_data_is_a_change(check_against):
    assert not check_against("0a7a58f.json", edit=("y + x * 0", "y + x")).ok


def test_a_ceiling_that_only_the_new_rules_break_holds_until_the_depth_changes(check_against):
    """The stored depth is 5/3, and 2.5 by today's rules."""
    assert check_against("0a7a58f.json", "limits: {effective_depth: {max: 2}}").ok
    assert not check_against("0a7a58f.json", "limits: {effective_depth: {max: 1.5}}").ok
    assert not check_against("0a7a58f.json", "limits: {effective_depth: {max: 2}}", ("return y + ", "return ")).ok


def test_a_stored_fingerprint_still_holds():
    """It was taken once. A change to the weights, inputs or draws of a run would fail users' unchanged code."""
    shutil.copytree(STORED / "fingerprint", ".", dirs_exist_ok=True)
    Path("net.py.txt").rename("net.py")
    (checked,) = dl_depth.check().models
    assert (checked.ok, checked.changes, checked.run.outcome) == (True, [], "same")
