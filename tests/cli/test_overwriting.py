"""-o and --plot replace only what dldepth wrote and nobody has changed since."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
USERS_FILES = {
    "package.json": '{"name": "mine"}',
    "versioned.json": '{"schema_version": 1, "mine": true}',
    "weights": "PK\x03\x04",
    "README.md": README,
    "notes.md": "### lenet on 1x1x32x32\n\nMy own remarks.\n",
    "paper.tex": "% draft\n\\documentclass{article}\n",
    "data.csv": "image,label\na.png,1\n",
    "index.html": "<!DOCTYPE html>\n<html></html>",
    "notes.txt": "Try 3x3 kernels.\n\nAnd more.",
    "graph.dot": "digraph {\n  a -> b\n}\n",
    "graph.mmd": "flowchart TD\n  a --> b\n",
}


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_is_replaced_only_by_force(name, cli, refused):
    Path(name).write_text(USERS_FILES[name], encoding="utf-8")
    Path(link := f"link{Path(name).suffix}").symlink_to(name)
    for path in (name, link):
        assert "--force" in refused("profile", "lenet", "-o", path)
    assert Path(name).read_text(encoding="utf-8") == USERS_FILES[name]
    assert cli("profile", "lenet", "-o", name, "--force").code == 0
    assert Path(name).read_text(encoding="utf-8") != USERS_FILES[name]


@pytest.mark.parametrize("suffix", ["json", "csv", "md", "tex", "html", "txt"])
@pytest.mark.parametrize(
    "command",
    ["profile lenet", "compare lenet lenet", "shapecheck lenet", "shapecheck 4x4 4x4", "bottleneck lenet", "models"],
)
def test_a_command_can_write_its_file_again(command, suffix, cli):
    assert [cli(*command.split(), "-o", f"out.{suffix}").code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("r.csv", lambda text: text.replace("\n", ",remark\n")),
        ("r.csv", lambda text: text.replace("Conv2d", "Conv", 1)),
        ("r.json", lambda text: text.replace('"latency": null', '"latency": 3')),
        ("r.txt", lambda text: text + "My remark.\n"),
        ("r.txt", lambda text: text.replace("Parameters", "Weights")),
        ("r.md", lambda text: text + "My remark.\n"),
        ("r.md", lambda text: text.replace("Parameters", "Weights")),
        ("r.tex", lambda text: "\\section{Results}\n" + text),
    ],
)
def test_a_result_that_was_edited_by_hand_is_kept(name, edit, cli, refused):
    cli("profile", "lenet", "-o", name)
    Path(name).write_text(edited := edit(Path(name).read_text(encoding="utf-8")), encoding="utf-8")
    assert "overwrite" in refused("profile", "lenet", "-o", name)
    assert Path(name).read_text(encoding="utf-8") == edited


@pytest.mark.parametrize("suffix", ["json", "csv", "md", "txt"])
def test_an_unedited_result_is_replaced_by_any_other_wherever_it_was_copied(suffix, cli):
    cli("profile", "lenet", "-o", f"first.{suffix}")
    Path(copy := f"copy.{suffix}").write_bytes(Path(f"first.{suffix}").read_bytes().replace(b"\n", b"\r\n"))
    assert cli("compare", "nin", "resnet20", "-o", copy).code == 0
    assert "lenet" not in Path(copy).read_text(encoding="utf-8")


def test_a_file_holds_the_printed_result_and_a_checksum(cli):
    for suffix in ("json", "csv"):
        cli("profile", "lenet", "-o", f"r.{suffix}")
    saved = json.loads(Path("r.json").read_text())
    assert saved.pop("dldepth_checksum") and saved == cli("profile", "lenet", "--json").json
    rows = list(csv.reader(Path("r.csv").read_text().splitlines()))
    assert [row[:-1] for row in rows] == list(csv.reader(cli("profile", "lenet", "--format", "csv").out.splitlines()))


@pytest.mark.parametrize("name", ["notes.txt", "data.csv", "package.json", "notes.txt/r.md"])
def test_a_refusal_comes_before_the_work(name, write, refused):
    write(name.partition("/")[0], "mine")
    write("net.py", "open('imported', 'w')")
    refused("profile", "net.py:Net", "-i", "1x4", "-o", name)
    assert not Path("imported").exists()


def test_an_edit_during_the_work_is_kept_and_so_is_the_result(write, refused):
    write("net.py", "from torch.nn import ReLU as Net\nopen('r.txt', 'w').write('mine')")
    assert "The result is in r-2.txt" in refused("profile", "net.py:Net", "-i", "1x4", "-o", "r.txt")
    assert Path("r.txt").read_text() == "mine" and "Parameters" in Path("r-2.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["dldepth.yaml", "baselines/net.json", "net.py", "parts.py", "sizes.json"])
def test_force_never_replaces_what_the_gate_reads(name, write, cli, refused):
    write("sizes.json", "[4, 2]")
    write("parts.py", "import json\nSIZES = json.load(open('sizes.json'))")
    write("net.py", "from parts import SIZES\nfrom torch import nn\ndef build(): return nn.Linear(*SIZES)")
    cli("check", "--init", "net.py:build", "-i", "1x4")
    before = Path(name).read_bytes()
    assert "this command reads" in refused("check", "--json", "-o", name, "--force")
    assert Path(name).read_bytes() == before


def test_a_result_takes_the_place_of_no_new_baseline(refused):
    assert "--init writes" in refused("check", "--init", "lenet", "-o", "baselines/lenet.json")
    assert not list(Path().iterdir())


def test_a_read_only_report_is_kept(cli, refused):
    cli("profile", "lenet", "-o", "r.json")
    Path("r.json").chmod(0o444)
    assert "read-only" in refused("profile", "resnet20", "-o", "r.json")
    assert '"model": "lenet"' in Path("r.json").read_text()


def test_force_never_replaces_the_commands_own_input(cli, refused):
    cli("models", "lenet", "-o", "net.yaml")
    Path("net.py").write_text("from torch.nn import ReLU as Net")
    for model in ("net.yaml", "S=net.yaml(num_classes=2)", "net.py:Net", "S=net.py:Net(False)", "net:Net"):
        file = "net.yaml" if "yaml" in model else "net.py"
        assert "reads" in refused("profile", model, "-o", file, "--format", "table", "--force")


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_our_own(suffix, cli, refused):
    from matplotlib.figure import Figure

    assert [cli("profile", "lenet", "--plot", f"ours.{suffix}").code for _ in range(2)] == [0, 0]
    Figure().savefig(f"theirs.{suffix}")
    assert "overwrite" in refused("profile", "lenet", "--plot", f"theirs.{suffix}")
    edited = Path(f"ours.{suffix}")
    edited.write_bytes(edited.read_bytes().replace(b"Creator", b"creator").replace(b"stroke", b"fill"))
    assert "overwrite" in refused("profile", "lenet", "--plot", edited)


def test_a_plot_with_its_checksum_is_still_an_image(cli):
    from PIL import Image

    assert [cli("profile", "lenet", "--plot", name).code for name in ("a.png", "a.svg")] == [0, 0]
    Image.open("a.png").verify()
    assert ElementTree.parse("a.svg").getroot().tag.endswith("svg")


def test_a_suffix_of_no_format_is_refused(refused):
    assert "--format" in refused("profile", "lenet", "-o", "r.xlsx")
    assert not Path("r.xlsx").exists()
