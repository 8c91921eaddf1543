"""Labels, arguments of a model's own, sweeps, columns, and models timed in turns."""

import csv
import io
from pathlib import Path

import pytest
from torch import nn

import dl_depth
from dl_depth.features.hardware.latency import in_turns
from dl_depth.support.references import Reference, parse_reference

NET = """
    from torch import nn
    def Net(width, act="relu", bias=False):
        return nn.Sequential(nn.Conv2d(3, width, 1, bias=bias), {"relu": nn.ReLU, "gelu": nn.GELU}[act]())
"""


@pytest.fixture(autouse=True)
def net(write):
    write("net.py", NET)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("resnet18", Reference("resnet18")),
        ("resnet18(num_classes=10)", Reference("resnet18", None, (), (("num_classes", 10),))),
        ("Ours (small)=a/net.py:Net('a/b=c', true)", Reference("a/net.py:Net", "Ours (small)", ("a/b=c", True))),
        ("runs/lr=0.1/report.json", Reference("runs/lr=0.1/report.json")),
        ("old (1)/net.py:Net(2)", Reference("old (1)/net.py:Net", None, (2,))),
        ("net (1).yaml", Reference("net (1).yaml")),
        ("A=hf:org/name@main", Reference("hf:org/name@main", "A")),
        ("hf:org/name@8x7b", Reference("hf:org/name@8x7b")),
        ("hf:org/name@1234567@1x64", Reference("hf:org/name@1234567", inputs=("1x64",))),
        ("net.py:Net@1x3xSxS@t=1:int64", Reference("net.py:Net", inputs=("1x3xSxS", "t=1:int64"))),
        (
            "A@416=n.py:N('a.b=', forward.n=.5)@x=1x3",
            Reference("n.py:N", "A@416", ("a.b=",), (("forward.n", 0.5),), ("x=1x3",)),
        ),
    ],
)
def test_references(text, expected):
    assert parse_reference(text) == expected


def test_a_file_keeps_its_name(cli):
    cli("profile", "lenet", "-o", "lr=0.1.json")
    assert cli("profile", "lr=0.1.json", "--json").json["model"] == "lenet"
    assert cli("profile", "Mine=lr=0.1.json", "--json").json["model"] == "Mine"


@pytest.mark.parametrize("arguments", ["__import__('os').mkdir('ran')", "**{'a': 1}", "1)(2", "width=1 +"])
def test_arguments_never_run(arguments, refused):
    assert "literals" in refused("profile", f"net.py:Net({arguments})", "-i", "1x3x2x2") and not Path("ran").exists()


def test_each_model_has_its_own_label_and_arguments(cli, refused, write):
    models = ["A=net.py:Net(2)", "net.py:Net(4, gelu, bias=false)", "C=net.py:Net(width=5)"]
    rows = cli("compare", *models, "-i", "1x3x2x2", "--arg", "bias=true", "--json").json["models"]
    assert [(row["model"], row["params"]["total"]) for row in rows] == [("A", 8), (models[1], 12), ("C", 20)]
    labelled = dl_depth.compare({"one": nn.Linear(2, 2), "two": nn.Linear(2, 3)}, ["1x2"])
    assert [report.model for report in labelled.models] == ["one", "two"]
    assert "by name" in refused("profile", "resnet18(10)")
    write("dldepth.yaml", "models:\n- model: A=net.py:Net(2)\n  input: 1x3x2x2\n  limits: {params: {max: 5}}")
    assert [(model.model, model.ok) for model in dl_depth.check().models] == [("A", False)]


def test_a_gate_starts_from_a_model_with_arguments(cli):
    assert cli("check", "--init", "A=net.py:Net(2, gelu)", "-i", "1x3x2x2", "-c", "ci/dldepth.yaml").code == 0
    assert dl_depth.check("ci/dldepth.yaml").models[0].totals.params == 6


def test_a_sweep_of_symbols_and_arguments(cli):
    outcome = cli(
        "compare", "net.py:Net", "-i", "1x3xSxS", "--sweep", "S=2,4", "--sweep", "width=1,5", "--format", "csv"
    )
    rows = [(row["sweep_S"], row["sweep_width"], int(row["macs"])) for row in csv.DictReader(io.StringIO(outcome.out))]
    assert rows == [(str(size), str(width), 3 * width * size**2) for size in (2, 4) for width in (1, 5)]


def test_a_value_that_fails_is_reported_and_the_rest_are_shown(cli):
    outcome = cli("compare", "net.py:Net(2)", "-i", "1x3x2x2", "--sweep", "act=relu,tanh", "--json")
    assert (outcome.code, len(outcome.json["models"])) == (2, 1)
    assert "act=tanh" in outcome.json["failures"][0]["model"]


def test_a_sweep_has_curves_and_a_limit(cli, refused):
    page = cli("compare", "net.py:Net", "-i", "1x3x2x2", "--sweep", "width=1,2,3", "--format", "html").out
    assert "MACs against width" in page
    many = ",".join(map(str, range(30)))
    assert "900 combinations" in refused("compare", "lenet", "--sweep", f"a={many}", "--sweep", f"b={many}")


def test_a_column_has_one_unit_and_one_precision(cli):
    command = ["compare", "A=net.py:Net(20)", "B=net.py:Net(500)", "C=net.py:Net(70000)", "-i", "1x3x1x1"]
    table = cli(*command, "--columns", "params, Weight-Memory", "--format", "markdown").out.splitlines()[2:]
    assert [table[0], table[2], table[4]] == [
        "| Model | Params (K) | Weight memory (kB) |",
        "| A | 0.060 | 0.24 |",
        "| C | 210.000 | 840.00 |",
    ]


def test_rows_with_one_name_show_how_they_differ():
    reports = [dl_depth.profile("net.py:Net", [shape], {"width": 2}) for shape in ("1x3x2x2", "1x3x4x4", "1x3x8x8")]
    assert "net.py:Net  1x3x4x4" in repr(dl_depth.compare(reports))


def test_the_receptive_field_is_a_limit(cli):
    assert [cli("profile", "resnet50", "--fail-on", f"receptive_field:{size}").code for size in (427, 426)] == [0, 1]


def test_models_are_timed_in_turns():
    order = []
    times = in_turns([lambda: order.append("a") or 1000.0, lambda: order.append("b") or 3000.0], share=0)
    assert order == ["a", "b"] * 5 and times == [(1000,) * 5, (3000,) * 5]


def test_trained_models_are_timed(cli, write, images, monkeypatch):
    monkeypatch.setattr("dl_depth.features.hardware.latency.SECONDS", 0)
    write("own.py", "from torch import nn\ndef Net(): return nn.Sequential(nn.Flatten(), nn.Linear(3072, 2))")
    dl_depth.train(["lenet", "resnet20", "own.py:Net"], images, size=32, epochs=1, seeds=1, probes=False, out="runs")
    assert "beside its results" in cli("compare", "runs/results.json", "--latency").err
    outcome = cli("compare", "runs/results.json", "own.py:Net", "-i", "1x3x32x32", "--latency")
    assert "3 models" in outcome.text and "Latency" in outcome.text and "in less time" in outcome.text


def test_a_sweep_replaces_an_argument_given_by_position():
    swept = dl_depth.compare(["net.py:Net(16)"], ["1x3x2x2"], sweep={"width": [2, 5]})
    assert [report.params.total for report in swept.models] == [3 * 2, 3 * 5]


def test_python_takes_a_class_and_single_limits():
    swept = dl_depth.compare(
        [nn.Linear], ["1x3"], {"in_features": 3}, sweep={"out_features": range(1, 4)}, keep="params:8"
    )
    assert [report.params.total for report in swept.models] == [4, 8]
    assert "out_features=3 (params 12)" in repr(swept)
    numbered = dl_depth.compare({width: nn.Linear(3, width) for width in (1, 2, 3)}, ["1x3"], columns="params")
    assert [report.model for report in numbered.models] == ["1", "2", "3"]
    assert "Linear #3" in repr(dl_depth.compare([nn.Linear(3, width) for width in (1, 2, 3)], ["1x3"]))


@pytest.mark.parametrize("sweep", [{"act": "relu"}, {"width": 8}, ["width=8,16"]])
def test_a_sweep_without_lists_is_refused(sweep):
    with pytest.raises(dl_depth.DlDepthError, match="Give each key a list"):
        dl_depth.compare(["net.py:Net(4)"], ["1x3x2x2"], sweep=sweep)


def test_a_symbol_without_its_other_half_gets_a_hint(refused):
    assert "--sweep S=" in refused("compare", "lenet", "resnet20", "-i", "1x3xSxS")
    assert "-i 1x3xSxS" in refused("compare", "resnet20", "--sweep", "S=8,16")
