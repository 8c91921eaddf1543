"""Files as each released format version wrote them. They must open whole for ever, so they are never written again."""

import json
import re
import shutil
from pathlib import Path

import pytest

import dl_depth

VERSIONS = sorted(Path(__file__).with_name("stored").iterdir())
PARAMS = 2 * 28 + 2 * 2 * 19 + 2 * 3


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
