"""The CI gate."""

import difflib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from nets import PROJECT, Block, tower

import dl_depth
from dl_depth.features.diff.changes import diff
from dl_depth.features.gate.baseline import baseline_text, read_baseline
from dl_depth.features.profile.metrics import architecture_of

WIDENED = PROJECT.replace("Block(8)", "Block(16)")
ENTRY = "models:\n  - model: net.py:Net\n    input: 1x3x8x8\n"
GROWTH = "    limits:\n      macs:\n        max_increase: 5%\n"


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


def commit():
    git("init", "-q")
    git("add", "-A")
    git("commit", "-qm", "Work")


@pytest.fixture
def project(cli, write):
    write("net.py", PROJECT)
    assert cli("check", "--init", "net.py:Net", "-i", "1x3x8x8").code == 0
    return Path("baselines/net.json")


def test_a_teams_week(cli, write, project):
    commit()
    assert cli("check").code == 0

    renamed = PROJECT.replace("self.blocks", "self.trunk")
    write("net.py", renamed)
    outcome = cli("check")
    assert outcome.code == 1 and "renamed trunk" in outcome.text and "no longer load" in outcome.text
    assert cli("check", "--update").code == 0
    commit()

    write("net.py", renamed.replace("Block(8)", "Block(16)"))
    outcome = cli("check")
    assert outcome.code == 1 and "Most of it: trunk.1 (changed, +1.16 K)" in outcome.text  # 8 * (2 * 8 * 9 + 1)

    write("net.py", renamed.replace("Block(8)", "Block(8, skip=False)"))
    outcome = cli("check", "--json")
    assert outcome.code == 1
    assert [(found["metric"], found["modules"]) for found in outcome.json["models"][0]["violations"]] == [
        ("lost_shortcut", ["trunk.1"]),
        ("silent_change", ["trunk.1"]),
    ]

    assert cli("check", "--update").code == 0
    assert cli("check").code == 0
    assert git("status", "--short").split() == ["M", "baselines/net.json", "M", "net.py"]


@pytest.mark.parametrize("name", ["resnet50", "torchvision:densenet121", "torchvision:googlenet", "vit_b_16"])
def test_a_baseline_reads_back_as_the_same_architecture(write, name):
    model = architecture_of(dl_depth.profile(name))
    read = read_baseline(write("baseline.json", baseline_text(model)))
    assert [(layer.name, layer.module, layer.inputs) for layer in read.layers] == [
        (layer.name, layer.module, layer.inputs) for layer in model.layers
    ]
    assert diff(read, model) == []


def test_a_baseline_is_small():
    assert len(baseline_text(architecture_of(dl_depth.profile("resnet50")))) < 40_000


@pytest.mark.parametrize("block", [Block(16), Block(8, skip=False)])
def test_an_edit_changes_only_its_blocks_lines_and_the_totals(block):
    old, new = (
        baseline_text(architecture_of(dl_depth.profile(model, ["1x3x8x8"])))
        for model in (tower(4, 8, 12), tower(4, block, 12))
    )
    changed = [
        line for line in difflib.ndiff(old.splitlines(), new.splitlines()) if line[0] in "+-" and '"name"' in line
    ]
    assert changed and all('{"name":"blocks.1' in line for line in changed)


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda text: None, "no baseline"),
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 2'), "Upgrade"),
        (lambda text: text.replace('"macs": ', '"macs": 9'), "do not add up"),
        (lambda text: text.replace('["stem"]', '["gone"]'), "damaged"),
        (lambda text: text.replace("[1,3,8,8]", "[1,3,9,9]"), "same inputs"),
    ],
)
def test_a_bad_baseline_never_passes(cli, project, damage, says):
    text = damage(project.read_text())
    project.write_text(text) if text else project.unlink()
    outcome = cli("check")
    assert outcome.code == 2 and says in outcome.err


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ("", "is empty"),
        ("models: []", "nothing to check"),
        (ENTRY, "nothing to check"),
        (ENTRY + GROWTH, "nothing to compare with"),
        (ENTRY + "    limits:\n      macs:\n", "give min, max or max_increase"),
        (ENTRY + "    limits:\n      macs:\n        max:\n", "not a number"),
        (ENTRY + "    limits:\n      macs: {max: 5%}\n", "max_increase"),
        (ENTRY + "    baseline: net.py\n", ".json"),
    ],
)
def test_a_config_that_checks_nothing_never_passes(cli, write, config, says):
    write("net.py", PROJECT)
    write("dldepth.yaml", config)
    outcome = cli("check")
    assert outcome.code == 2 and says in outcome.err


def test_config_errors_come_together_with_their_lines(refused, write):
    write(
        "dldepth.yaml",
        ENTRY.replace("8x8", "8xa")
        + "    baselin: a.json\n    limits:\n      mcas: {max: 1}\n      params:\n        max: lots\n",
    )
    message = refused("check")
    for expected in (":3: input", ":4: unknown key 'baselin'", ":6: unknown key 'mcas'", ":8: max"):
        assert f"dldepth.yaml{expected}" in message


def test_paths_are_relative_to_the_config(cli, write):
    write("ml/models/net.py", PROJECT)
    config = (
        "Models:\r\n- Model: models\\net.py:Net\r\n  input: [1, 3, 8, 8]\r\n"
        "  args: {num_classes: 2}\r\n  limits: {Params: {Max: 3.8 k}}\r\n"
    )
    Path("ml/dldepth.yaml").write_bytes(config.encode("utf-8-sig"))
    (model,) = cli("check", "-c", "ml/dldepth.yaml", "--json").json["models"]
    assert (model["ok"], model["totals"]["params"]) == (True, 224 + 24 * 145 + 24 + 18)


def test_a_baseline_without_limits_allows_only_renames(cli, write, project):
    write("dldepth.yaml", ENTRY + "    baseline: baselines/net.json\n")
    write("net.py", PROJECT.replace("Block(8)", "Block(2)"))
    assert cli("check").code == 1


def test_shape_problems_fail_and_allow_accepts_a_broadcast(cli, write):
    write("net.py", PROJECT.replace("hidden, 8, 3, padding=1", "hidden, 8, 6"))
    write("dldepth.yaml", ENTRY + "    allow: []\n")
    assert cli("check").code == 1
    write("dldepth.yaml", ENTRY + "    allow: [blocks]\n")
    assert cli("check").code == 0


def test_a_failed_update_leaves_every_baseline_whole(cli, write, project, monkeypatch):
    before, config = project.read_text(), Path("dldepth.yaml").read_text()
    write("net.py", WIDENED)
    write("dldepth.yaml", config + "  - {model: missing.py:Net, baseline: other.json}\n")
    assert cli("check", "--update").code == 2
    write("dldepth.yaml", config)

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    assert cli("check", "--update").code == 130
    assert project.read_text() == before and list(project.parent.iterdir()) == [project]


def test_figures_that_are_fine_come_on_request(cli, refused, project):
    assert ["Parameters" in cli("check", *options).out for options in ([], ["--all"])] == [False, True]
    assert "Leave out --all" in refused("check", "--all", "--json")


def test_a_field_that_was_stored_by_older_rules_is_no_growth(cli, write, project):
    write("dldepth.yaml", ENTRY + f"    baseline: {project}\n" + GROWTH.replace("macs", "receptive_field"))
    stored = json.loads(project.read_text())
    codes = []
    for rules in ({}, {"rules_version": 1}):
        project.write_text(json.dumps(stored | rules | {"totals": stored["totals"] | {"receptive_field": 1}}))
        codes.append(cli("check").code)
    assert codes == [1, 0]


def test_nothing_else_is_overwritten(cli, refused, write, project):
    assert "exists already" in refused("check", "--init", "lenet")
    project.write_text('{"name": "my-package"}')
    assert cli("check", "--update").code == 2
    assert json.loads(project.read_text()) == {"name": "my-package"}


def test_base_profiles_the_revisions_own_code(cli, write, monkeypatch):
    """The package is importable from the working tree, as after `pip install -e`."""
    write("src/team/parts.py", PROJECT)
    write("src/team/__init__.py", "from . import generated")
    write("src/team/generated.py", "")
    write(".gitignore", "generated.py")
    write("net.py", "from team.parts import Net")
    write("dldepth.yaml", ENTRY + "    args: {num_classes: 5}\n" + GROWTH)
    commit()
    monkeypatch.setenv("PYTHONPATH", str(Path("src").resolve()), prepend=":")
    monkeypatch.syspath_prepend("src")
    write("src/team/parts.py", WIDENED)
    write("dldepth.yaml", ENTRY + "    args: {num_classes: 6}\n" + GROWTH)
    status = git("status", "--short", "--ignored")
    outcome = cli("check", "--base", "HEAD", "--json")
    assert outcome.code == 1
    assert [change["module"] for change in outcome.json["models"][0]["changes"]] == ["blocks.1", "head"]
    assert git("status", "--short", "--ignored") == status


def test_an_unknown_base_is_refused(refused, project):
    commit()
    assert "fetch-depth" in refused("check", "--base", "origin/main")


def test_github_gets_a_summary_and_an_annotation(cli, write, project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    write("summary.md", "Earlier step\n")
    write("net.py", WIDENED)
    outcome = cli("check", "--json")
    annotation = next(line for line in outcome.err.splitlines() if line.startswith("::"))
    assert annotation.startswith("::error file=net.py,line=13,title=dldepth%3A net.py%3ANet::params went from")
    assert "+0%25" in annotation and not outcome.json["ok"]
    assert Path("summary.md").read_text().startswith("Earlier step\n### dldepth check: 1 of 1 model failed")


def test_base_never_uses_an_installed_copy_of_the_new_code(cli, write, monkeypatch, tmp_path):
    write("repo/src/team/__init__.py", PROJECT)
    write("repo/dldepth.yaml", ENTRY.replace("net.py", "team") + GROWTH)
    monkeypatch.chdir("repo")
    commit()
    for folder in (Path("src"), tmp_path / "site-packages"):
        write(folder / "team/__init__.py", WIDENED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=":")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    try:
        assert cli("check", "--base", "HEAD").code == 1
    finally:
        del sys.modules["team"]


def test_base_pairs_entries_one_to_one_and_follows_a_moved_config(cli, write):
    def config(*counts):
        return "models:\n" + "".join(f"{ENTRY[8:]}    args: {{num_classes: {count}}}\n{GROWTH}" for count in counts)

    write("net.py", PROJECT)
    write("old.yaml", config(90_000, 10))
    commit()
    Path("old.yaml").unlink()
    write("dldepth.yaml", config(90_000, 9000))
    assert [model["ok"] for model in cli("check", "--base", "HEAD", "--json").json["models"]] == [True, False]
    write("dldepth.yaml", config(5, 9000))
    assert "Give them a `name`" in cli("check", "--base", "HEAD").err


def test_entries_share_no_module_state(cli, write):
    write(
        "net.py",
        "import torch\nSIZES = {'out': 9}\ndef Net(**given):\n    SIZES.update(given)\n"
        "    return torch.nn.Linear(8, SIZES['out'], bias=False)",
    )
    write("dldepth.yaml", ENTRY + "    args: {out: 1}\n    allow: []\n" + ENTRY[8:] + "    allow: []\n")
    assert [model["totals"]["params"] for model in cli("check", "--json").json["models"]] == [8, 72]


WIDTH_FROM = """
    import os, runpy
    from pathlib import Path
    from torch import nn
    def build():
        return nn.Linear(4, int({read}))
"""


@pytest.mark.parametrize(
    ("read", "code"),
    [
        ("open({path!r}).read()", 1),
        ("Path(os.environ['WIDTH']).read_text()", 1),
        ("Path('link').read_text()", 1),
        ("runpy.run_path({path!r}.replace('.txt', '.py'))['width']", 2),
    ],
)
def test_base_never_reads_the_working_tree(read, code, cli, write, monkeypatch):
    path = write("width.txt", "2").resolve()
    write("width.py", "width = 2")
    Path("link").symlink_to(path)
    monkeypatch.setenv("WIDTH", str(path))
    write("net.py", WIDTH_FROM.format(read=read.format(path=str(path))))
    write("dldepth.yaml", "models:\n  - model: net.py:build\n    input: 1x4\n" + GROWTH)
    commit()
    write("width.txt", "3")
    write("width.py", "width = 3")
    assert cli("check", "--base", "HEAD").code == code


def test_base_in_a_subfolder_that_imports_from_the_root(cli, write, monkeypatch):
    write("common/parts.py", PROJECT)
    write("teams/a/net.py", "from common.parts import Net")
    write("teams/a/dldepth.yaml", ENTRY + GROWTH)
    commit()
    write("common/parts.py", WIDENED)
    monkeypatch.chdir("teams/a")
    assert cli("check", "--base", "HEAD").code == 1


def test_base_copies_what_a_sparse_checkout_leaves_out(cli, write):
    write("net.py", PROJECT)
    write("dldepth.yaml", ENTRY + GROWTH)
    commit()
    git("sparse-checkout", "set", "--no-cone", "dldepth.yaml")
    write("net.py", WIDENED)
    assert cli("check", "--base", "HEAD").code == 1


@pytest.mark.parametrize("text", ['{"step": 1}\n{"step": 2}\n', "notes", "[]", '{"schema_version": 1, "protocol": {}}'])
def test_update_replaces_only_a_baseline(text, cli, project):
    project.write_text(text)
    assert (cli("check", "--update").code, project.read_text()) == (2, text)


def test_a_verdict_never_replaces_a_baseline(refused, project):
    before = project.read_text()
    assert "overwrite" in refused("check", "-o", project) and project.read_text() == before


def test_a_projection_into_a_stack_that_older_rules_counted_is_no_change(cli, write):
    source = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.skip, self.block = nn.Linear(4, 2), nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))

    def forward(self, x):
        return torch.stack([self.skip(x), self.block(x)]).mean(0)
"""
    write("net.py", source)
    assert cli("check", "--init", "net.py:Net", "-i", "1x4").code == 0
    path = Path("baselines/net.json")
    stored = json.loads(path.read_text().replace('"length": 0', '"length": 1').replace('"length":0', '"length":1'))
    stored["totals"] |= {"effective_depth": (1 + 2) / 2, "shortest_depth": 1}
    path.write_text(json.dumps(stored | {"rules_version": 3}))
    checked = cli("check")
    assert checked.code == 0 and "outdated: effective_depth" in " ".join(checked.out.split())
