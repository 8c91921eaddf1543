"""Every format, and how the program starts and ends."""

import csv
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import OrderedDict
from html.parser import HTMLParser
from pathlib import Path

import pytest
from nets import Block, Net, conv, tower
from torch import nn

import dl_depth
from dl_depth.features.profile import cost_rows
from dl_depth.features.profile.diagram.folding import diagram_of
from dl_depth.features.profile.views.summary import summary
from dl_depth.output.document import Detail
from dl_depth.output.rendering import render

NAMES = ["[bold]", "<script>", "=1+1", "a|b", "50%_x", "::error::", 'say "hi"\\', "new\nline"]
COMMAND = [sys.executable, "-m", "dl_depth"]


@pytest.fixture(scope="module")
def awkward():
    layers = OrderedDict((name, conv(3 + number, 4 + number)) for number, name in enumerate(NAMES))
    return dl_depth.profile(type("<b>&[red]", (nn.Sequential,), {})(layers), ["1x3x4x4"])


@pytest.mark.parametrize("name", ["resnet50", "vgg19", "densenet121", "vit_b_16", "googlenet"])
def test_the_summary_fits_one_screen_and_every_table_adds_up(name):
    report = dl_depth.profile(name)
    lines = render(report, "table").splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    for rows in (summary(report), *(cost_rows.rows_to_depth(report, depth) for depth in (1, 2, 3, None))):
        assert (sum(row.params for row in rows), sum(row.macs for row in rows)) == (
            report.params.total,
            report.macs.total,
        )


def test_the_headline(cli):
    outcome = cli("profile", "resnet50")
    assert outcome.err == ""
    for figure in ("25.56 M", "4.09 G-MACs (8.18 GFLOPs)", "53 convolutional, 1 linear", "nominal 50, effective 26.0"):
        assert figure in outcome.out
    assert "stage3.1-5 x5" in cli("profile", "resnet50", "--depth", 2).out


def test_names_stay_text_in_a_terminal(awkward):
    text = render(awkward, "table")
    assert all(name in text for name in [*NAMES[:-1], "<b>&[red]", "new\\nline"])


def test_names_stay_text_in_csv(awkward):
    names = [row["name"] for row in csv.DictReader(io.StringIO(render(awkward, "csv")))]
    assert names == [*NAMES[:2], "'=1+1", *NAMES[3:-1], "new\\nline"]


def test_names_stay_text_in_markdown(awkward):
    from markdown_it import MarkdownIt

    page = Page(MarkdownIt().enable("table").render(render(awkward, "markdown")))
    assert set(NAMES[:-1]) <= set(page.texts) and "script" not in page.tags


def test_names_stay_text_in_latex(awkward):
    text = render(awkward, "latex")
    assert all(escaped in text for escaped in (r"50\%\_x", r"a\textbar{}b", "{[}bold{]}", r"\textless{}script"))


def test_names_stay_text_in_diagrams(awkward):
    assert not re.search(r'<script|\[bold|a\|b|"hi"|new\nline', render(awkward, "mermaid"))
    assert r"say \"hi\"\\" in render(awkward, "dot")


def needs(program):
    """CI installs these programs, so there a missing one fails the test."""
    return pytest.mark.skipif("CI" not in os.environ and not shutil.which(program), reason=f"needs {program}")


@needs("dot")
def test_graphviz_draws_the_dot(awkward):
    for report, text in ((awkward, "<script>"), (dl_depth.profile("resnet50"), "Conv 7×7 /2, 64")):
        drawn = subprocess.run(["dot", "-Tsvg"], input=render(report, "dot").encode(), capture_output=True, check=True)
        assert text in Page(drawn.stdout.decode()).texts


def test_names_are_no_workflow_commands(cli, awkward, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    Path("saved.json").write_text(awkward.to_json())
    for format in ("table", "csv"):
        assert not re.search(r"(?m)^\s*::", cli("profile", "saved.json", "--format", format).out)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_a_page_is_self_contained_and_names_stay_text(awkward):
    page = Page(render(awkward, "html"))
    assert page.tags.count("script") == 1 and "b" not in page.tags
    assert set(NAMES[:-1]) <= set(page.texts)
    assert not {"src", "href"} & {name for name, _ in page.attributes}


def test_the_diagram_folds_repeats_and_keeps_shortcuts():
    diagram = diagram_of(dl_depth.profile("resnet50"))
    assert [frame.times for frame in diagram.frames if frame.times > 1] == [2, 3, 5, 2]
    assert sum(len(box.inputs) == 2 for box in diagram.boxes) == 8


def test_a_page_marks_changes_and_problems(cli, write):
    comparison = dl_depth.compare([tower(8, 8, 8), tower(8, 20, Block(8), 8, 8)], ["1x3x8x8"])
    assert ("class", "box convolution added") in Page(render(comparison, "html")).attributes
    assert cli("profile", "resnet18", "-i", "1x1x32x32", "-o", "broken.html").code == 2
    assert ("class", "box convolution problem") in Page(Path("broken.html").read_text(encoding="utf-8")).attributes


@pytest.mark.parametrize("format", ["table", "csv", "markdown", "latex", "html"])
def test_every_result_has_every_format(format):
    model, inputs = tower(4, 8), ["1x3x8x8"]
    for command in (dl_depth.profile, dl_depth.bottleneck, dl_depth.shapecheck, dl_depth.gradients):
        assert "blocks.1" in render(command(model, inputs), format, Detail(layers=True))
    assert "Sequential" in render(dl_depth.compare([model, nn.Sequential(nn.ReLU()), tower(4)], inputs), format)


@needs("chromium")
def test_the_layer_table_sorts_in_a_browser(awkward):
    click = """<script>
        const table = [...document.querySelectorAll("table")].pop();
        [...table.tHead.rows[0].cells].find((cell) => cell.textContent === "MACs").click();
        const drawn = document.querySelector(".diagram").getBoundingClientRect().height > 100;
        document.body.textContent = `first: ${table.tBodies[0].rows[0].cells[0].textContent}, drawn: ${drawn}`;
    </script>"""
    Path("page.html").write_text(render(awkward, "html") + click, encoding="utf-8")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run "
        "--disable-background-networking --disable-component-update --disable-sync --dump-dom"
    )
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        *as_root,
        f"--user-data-dir={Path('profile').resolve()}",
        Path("page.html").resolve().as_uri(),
    ]
    assert "first: 8, drawn: true" in subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_plots(cli, write, suffix, start):
    write("$x_^$.yaml", cli("models", "lenet").out)
    assert cli("compare", "$x_^$.yaml", "resnet20", "--plot", f"figure.{suffix}").code == 0
    assert Path(f"figure.{suffix}").read_bytes().startswith(start)


def test_output_files(cli, refused, write):
    assert cli("profile", "lenet", "-o", "out/report.md").out == ""
    assert Path("out/report.md").read_text(encoding="utf-8").startswith("### lenet")
    assert "would overwrite" in refused("profile", "lenet", "--format", "table", "-o", write("net.py", "keep"))
    assert "Cannot write" in refused("profile", "lenet", "-o", "net.py/report.md")
    assert Path("net.py").read_text() == "keep"


@pytest.mark.parametrize("number", [28, 30], ids=["full disk", "read-only"])
def test_a_failed_write_loses_nothing(cli, refused, monkeypatch, number):
    def fail(path, data):
        path.write_text("half")
        raise OSError(number, os.strerror(number))

    cli("profile", "nin", "-o", "report.json")
    old = Path("report.json").read_text()
    monkeypatch.setattr(Path, "write_bytes", fail)
    assert os.strerror(number) in refused("profile", "lenet", "-o", "report.json")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("report.json", old)]


def test_colour_follows_the_environment(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in cli("models").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in cli("models").out


def test_debug_shows_the_traceback(cli):
    assert "Traceback" in cli("profile", "resnet5O", "--debug").err


def test_standard_output_holds_the_result_alone(program, write):
    write("net.py", """
        import os, warnings, torch
        print("importing")
        class Net(torch.nn.ReLU):
            def forward(self, x):
                os.write(1, b"from C")
                warnings.warn("noise")
                return x.relu()
    """)  # fmt: skip
    outcome = program("profile", "net.py", "-i", "1x4", "--json")
    assert (outcome.json["model"], outcome.err) == ("net.py", "importing\nfrom C")


def test_light_commands_never_import_torch(cli, program):
    cli("profile", "resnet18", "-o", "a.json")
    cli("profile", "resnet34", "-o", "b.json")
    for command in (
        "--help",
        "--version",
        "models",
        "shapecheck 4x4 4x4",
        "bottleneck --in-channels 8 --out-channels 8",
        "compare a.json b.json",
        "schema config",
    ):
        outcome = program(*command.split(), PYTHONPROFILEIMPORTTIME="1")
        slow = "torch" if "compare" in command else "torch|numpy"  # the aligner needs NumPy
        assert outcome.code == 0 and not re.search(rf"(?m)\| +({slow})$", outcome.err)


def test_an_ascii_terminal(cli, program):
    cli("profile", "resnet20", "-o", "a.json")
    outcome = program("profile", "a.json", PYTHONIOENCODING="ascii")
    assert outcome.code == 0 and outcome.out.isascii() and "\\u" not in outcome.out


def test_completion(program):
    assert program(
        _DLDEPTH_COMPLETE="complete_bash", COMP_WORDS="dldepth profile resnet1", COMP_CWORD="2"
    ).out.split() == ["resnet18", "resnet101", "resnet152"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and signals")
def test_a_closed_pipe_a_full_disk_and_ctrl_c_end_cleanly(write):
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run([*COMMAND, "models"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (0, b"")
    with Path("/dev/full").open("w") as full:
        assert subprocess.run([*COMMAND, "models"], stdout=full, stderr=subprocess.PIPE).returncode == 2
    write("slow.py", "import time\nprint('ready', flush=True)\ntime.sleep(60)")
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen([*COMMAND, "profile", "slow.py:Net"], stderr=subprocess.PIPE, preexec_fn=restore) as running:
        running.stderr.readline()
        running.send_signal(signal.SIGINT)
        assert (running.wait(), running.stderr.read().strip()) == (130, b"")


def test_blocks_that_are_wired_differently_do_not_fold():
    def block():
        return Net(lambda m, x, other: x + m.a(other), a=conv())

    model = Net(lambda m, x, y: m.second(m.first(x, x), y), first=block(), second=block())
    assert [frame.times for frame in diagram_of(dl_depth.profile(model, ["1x8x4x4"] * 2)).frames] == [1, 1]


def test_a_frame_holds_its_whole_block():
    """An inception block has six convolutions, a pool and a concatenation."""
    assert [len(frame.boxes) for frame in diagram_of(dl_depth.profile("googlenet")).frames] == [8] * 9


def test_problems_come_first_and_figures_that_are_fine_on_request(cli, write):
    entries = (
        "[{model: lenet, limits: {params: {max: 1M}}}, {model: alexnet, limits: {macs: {max: 1M}, params: {max: 1G}}}]"
    )
    write("dldepth.yaml", f"models: {entries}")
    text = cli("check").text
    assert text.index("alexnet") < text.index("over the limit") < text.index("MACs 714") < text.index("lenet")
    assert "Parameters" not in text and cli("check", "--all").text.count("Parameters") == 2
    for command in (("profile", "alexnet"), ("compare", "lenet", "alexnet")):
        assert "over the limit" in cli(*command, "--fail-on", "macs:1M").out.splitlines()[2]


def test_chosen_columns_of_two_models_are_one_table_with_their_inputs(cli):
    models = "A=resnet18@1x3x64x64", "B=resnet34@1x3x96x96"
    text = cli("compare", *models, "--columns", "params", "--format", "markdown").out
    assert [line for line in text.splitlines() if line.startswith("|")][2:] == [
        "| A | 1x3x64x64 | 11.69 |",
        "| B | 1x3x96x96 | 21.80 |",
    ]
