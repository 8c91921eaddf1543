"""Tables, limits and screening."""

import csv
import io
from fractions import Fraction
from pathlib import Path

import pytest
from nets import tower, with_unknown_operator
from torch import nn

import dl_depth
from dl_depth import DlDepthError
from dl_depth.features.profile.limits import parse_limits


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("macs:4.2G", 4_200_000_000),
        ("MACs: 4.2 g", 4_200_000_000),
        ("macs:4.2e9", 4_200_000_000),
        ("macs:4.2 G-MACs", 4_200_000_000),
        ("params:25,000,000", 25_000_000),
        ("params:7B", 7 * 10**9),
        ("activation-memory:2MiB", 2**21),
        ("activation_memory:200 MB", 2 * 10**8),
        ("macs:+5 %", Fraction(1, 20)),
        ("effective depth:+0", 0),
        ("params:-10%", Fraction(-1, 10)),
    ],
)
def test_limits_read_as_people_type_them(text, amount):
    assert parse_limits(text)[0].amount == amount


@pytest.mark.parametrize(
    "text",
    [
        "macs",
        "mcas:5",
        "macs:",
        "macs:4,2G",
        "macs:4,200G",
        "macs:4.2",
        "macs:8GFLOPs",
        "macs:nan",
        "macs:inf",
        "effective_depth:2K",
    ],
)
def test_an_unclear_limit_is_refused(text):
    with pytest.raises(DlDepthError):
        parse_limits(text)


def test_a_ceiling_is_inclusive(cli):
    params = 156 + 2416 + 48120 + 10164 + 850
    assert cli("profile", "lenet", "--fail-on", f"params:{params}").code == 0
    outcome = cli("profile", "lenet", "--fail-on", f"params:{params - 1}", "--json")
    assert (outcome.code, outcome.json["violations"][0]["allowed"]) == (1, params - 1)
    assert "1 over the limit" in outcome.err


def test_growth_names_the_module_that_caused_it():
    (violation,) = dl_depth.compare(
        [tower(4, 8), tower(4, 16)], ["1x3x8x8"], fail_on=["params:+1K", "params:+1152"]
    ).violations
    assert (violation.metric, violation.value - violation.baseline, violation.modules) == (
        "params",
        2 * 8 * 8 * 9,
        ["blocks.1"],
    )


def test_of_two_models_only_the_second_is_held_to_a_ceiling(cli):
    assert cli("compare", "resnet56", "resnet20", "--fail-on", "params:300K").code == 0
    assert cli("compare", "resnet56", "resnet20", "lenet", "--fail-on", "params:300K").code == 1


def test_no_limit_passes_by_accident(refused):
    assert "same inputs" in refused("compare", "lenet", "resnet20", "--fail-on", "params:+900%")
    assert "two models" in refused("profile", "lenet", "--fail-on", "macs:+5%")
    with pytest.raises(DlDepthError, match="lower bound"):
        dl_depth.profile(with_unknown_operator(), ["1x4"], fail_on=["macs:1T"])
    with pytest.raises(DlDepthError, match="no path"):
        dl_depth.profile(nn.ReLU(), ["1x4"], fail_on=["nominal_depth:100"])


def test_screening_keeps_going_past_a_broken_candidate(cli, write):
    for repeat in (3, 1, 9, 0):
        write(f"c{repeat}.yaml", f"input: 3x8x8\nstages: [{{block: conv, channels: 4, repeat: {repeat}}}]")
    names = ["c3.yaml", "c0.yaml", "c9.yaml", "c1.yaml"]
    outcome = cli("compare", *names, "--keep", "nominal_depth:3", "--sort", "macs", "--json")
    assert outcome.code == 0
    assert [[item["model"] for item in outcome.json[key]] for key in ("models", "dropped", "failures")] == [
        ["c1.yaml", "c3.yaml"],
        ["c9.yaml"],
        ["c0.yaml"],
    ]
    unscreened = cli("compare", *names)
    assert unscreened.code == 2 and "c9.yaml" in unscreened.out


def test_a_model_without_the_figure_is_dropped_and_says_why():
    comparison = dl_depth.compare({"bare": nn.ReLU(), "linear": nn.Linear(4, 4)}, ["1x4"], keep="nominal_depth:9")
    assert ([report.model for report in comparison.models], comparison.failures) == (["linear"], [])
    (reason,) = comparison.to_dict()["dropped"]
    assert (reason["model"], reason["value"], reason["allowed"]) == ("bare", None, None)
    assert reason["message"] == "It has no nominal_depth: no path leads through a weight layer."
    assert "bare (no nominal_depth: no path leads" in " ".join(repr(comparison).split())


def test_growth_is_not_filtered_from_a_base_without_the_figure():
    models = [nn.Linear(4, 4), nn.ReLU()]
    assert len(dl_depth.compare(models, ["1x4"], keep="nominal_depth:+0").dropped) == 1
    with pytest.raises(DlDepthError, match="ReLU has no nominal_depth"):
        dl_depth.compare(models[::-1], ["1x4"], keep="nominal_depth:+0")


def test_gradient_depth_is_a_metric(cli):
    outcome = cli("compare", "plain20", "resnet20", "-i", "3x8x8", "--keep", "gradient_depth:19", "--json")
    assert [model["model"] for model in outcome.json["models"]] == ["resnet20"]
    assert cli("profile", "plain20", "--fail-on", "gradient_depth:19").code == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reports_saved_by_a_windows_shell_open(cli, encoding):
    Path("saved.json").write_bytes(cli("profile", "lenet", "--json").out.replace("\n", "\r\n").encode(encoding))
    assert cli("compare", "saved.json", "lenet", "--json").json["changes"] == []


def test_a_saved_report_opens_whole(cli):
    cli("profile", "googlenet", "-o", "saved.json")
    cli("profile", "saved.json", "-o", "again.json")
    assert Path("again.json").read_text() == Path("saved.json").read_text()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("{", "not valid JSON"),
        ('{"schema_version": 1, "macs": NaN}', "NaN is no figure"),
        ("[]", "schema_version"),
        ('{"schema_version": 2}', "Upgrade"),
        ('{"schema_version": 1}', "damaged"),
    ],
)
def test_a_bad_report_is_refused(refused, write, text, says):
    assert says in refused("compare", write("saved.json", text), "lenet")


def test_csv_holds_exact_changes(cli):
    rows = list(csv.DictReader(io.StringIO(cli("compare", "resnet20", "plain20", "resnet56", "--format", "csv").out)))
    assert [row["nominal_depth_change"] for row in rows] == ["0", "0", "36"]
    assert int(rows[1]["params_change"]) == -(16 * 32 + 32 * 64 + 2 * (32 + 64))


@pytest.mark.parametrize(("limit", "code"), [("20..", 0), ("20.5..", 1), ("..20", 0), ("3 .. 19", 1), ("20..20", 0)])
def test_floors_and_ranges_are_inclusive(cli, write, limit, code):
    assert cli("profile", "plain20", "--fail-on", f"effective_depth:{limit}").code == code
    bounds = {key: text for key, text in zip(("min", "max"), limit.split(".."), strict=True) if text}
    write("dldepth.yaml", f"models:\n- model: plain20\n  limits: {{effective_depth: {bounds}}}")
    assert cli("check").code == code


def test_a_broken_floor_says_by_how_much():
    (found,) = dl_depth.profile("plain20", fail_on=["nominal_depth:22.5..30"]).violations
    assert (found.allowed, found.message) == (23, "nominal_depth is 20, 3 under the floor of 22.5.")


@pytest.mark.parametrize("limit", ["macs:..", "macs:2G..1G", "macs:1..5G", "macs:+5%..", "nominal_depth:1...2"])
def test_a_range_that_could_be_misread_is_refused(limit):
    with pytest.raises(dl_depth.DlDepthError):
        parse_limits(limit)


def test_digits_with_a_leading_zero_are_text_everywhere(cli, write):
    write("net.py", "from torch import nn\ndef build(code): return nn.Linear(1, len(code), bias=False)")
    write(
        "dldepth.yaml", "models:\n- {model: 'net.py:build', input: 1x1, args: {code: 000}, limits: {params: {min: 3}}}"
    )
    assert cli("check").code == 0
    assert cli("profile", "net.py:build", "-i", "1x1", "--arg", "code=000", "--json").json["params"]["total"] == 3
    assert dl_depth.profile("net.py:build(code=0012)", ["1x1"]).params.total == 4
    swept = cli("compare", "net.py:build", "-i", "1x1", "--sweep", "code=00,222", "--json").json["models"]
    assert [report["params"]["total"] for report in swept] == [2, 3]


def test_another_size_of_input_is_no_silent_change():
    def verdict(activation):
        models = [nn.Sequential(nn.Conv2d(3, 4, 3), last) for last in (nn.ReLU(), activation)]
        return dl_depth.compare(list(zip(models, (["1x3x8x8"], ["1x3x12x12"]), strict=True))).existing_weights

    assert [verdict(nn.ReLU()), verdict(nn.GELU())] == ["same", "changed"]
