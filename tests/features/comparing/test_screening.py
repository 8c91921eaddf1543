"""A search space: its file, its rows, and runs that crash, are killed or are shared out."""

import itertools
import json
import runpy
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import dl_depth
from dl_depth.engine.figures.counts import Counts
from dl_depth.features.comparing.screening import candidates
from dl_depth.features.comparing.screening.candidates import CandidateFile
from dl_depth.features.profile.metrics import METRICS

SPACE = """
    import os, pathlib, signal, time
    from torch import nn

    def build(depth=1, width=4, fate=""):
        if fate == "raises":
            raise ValueError("no such network")
        if fate == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        while fate == "waits" and not pathlib.Path("go").exists():
            time.sleep(0.02)
        return nn.Sequential(*(nn.Linear(width if layer else 4, width, bias=False) for layer in range(depth)))
"""
COMMAND = ["compare", "space.py:build", "-i", "1x4", "--candidates", "space.csv"]
SPACES = str(Path(__file__).parents[3] / "examples/spaces.py")


@pytest.fixture(autouse=True)
def space(write):
    write("space.py", SPACE)
    write("space.csv", "depth,accuracy\n" + "".join(f"{depth},{50 + depth}\n" for depth in range(1, 21)))


def rows_in(name):
    return sorted(map(json.loads, Path(name).read_text(encoding="utf-8").splitlines()), key=lambda row: row["index"])


def test_filters_are_judged_against_accuracy(cli):
    found = cli(*COMMAND, "--keep", "effective_depth:2..", "--keep", "macs:288", "--sort", "accuracy", "--json").json
    assert [(row["args"], row["macs"]) for row in found["rows"]] == [({"depth": n}, 16 * n) for n in range(18, 1, -1)]
    assert [tuple(effect.values()) for effect in found["filters"]] == [
        ("effective_depth:2..", 1, 0, 1),
        ("macs:288", 2, 2, 0),
    ]
    assert found["correlations"]["macs"] == {"spearman": 1, "candidates": 20}


def test_ties_share_their_ranks_and_gaps_are_left_out(cli, write):
    write("space.csv", "depth,accuracy\n1,10\n1,20\n2,\n2,40\n3,30\n4,N/A\n")
    # The ranks are 1.5, 1.5, 3, 4 against 1, 2, 4, 3.
    found = cli(*COMMAND, "--json").json["correlations"]["params"]
    assert found == {"spearman": pytest.approx(3.5 / (4.5 * 5) ** 0.5, abs=1e-4), "candidates": 4}


def test_a_terminal_gets_the_top_rows_and_a_plot(cli):
    shown = cli(*COMMAND, "--sort", "accuracy", "--top", 2, "--plot", "space.svg", "-o", "rows.jsonl").out
    assert shown.startswith("20 candidates of space.py:build: 20 kept") and max(map(len, shown.splitlines())) <= 80
    assert [line.split()[0] for line in shown.splitlines() if "depth=" in line] == ["depth=20", "depth=19"]
    assert "Accuracy against live_macs" in Path("space.svg").read_text(encoding="utf-8")


def test_only_the_metrics_that_were_asked_for_are_in_a_row(cli):
    row = json.loads(cli(*COMMAND, "--columns", "params", "--format", "jsonl").out.splitlines()[1])
    assert row == {
        "index": 1, "args": {"depth": 2}, "accuracy": 52, "params": 32, "uncounted": [], "dropped_by": [], "error": None
    }  # fmt: skip


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_crash_is_a_row(cli, write, jobs):
    write("space.csv", "depth,fate\n1,\n2,raises\n3,dies\n4,\n5,dies\n6,\n")
    assert cli(*COMMAND, "--jobs", jobs, "-o", "rows.jsonl").code == 0
    rows = rows_in("rows.jsonl")
    assert [row["macs"] for row in rows] == [16, None, None, 64, None, 96]
    assert "no such network" in rows[1]["error"] and "was killed" in rows[2]["error"]


def test_a_killed_run_resumes_to_the_same_rows(cli, write):
    write("space.csv", "depth,fate\n1,\n2,raises\n3,\n4,waits\n5,\n")
    with subprocess.Popen([sys.executable, "-m", "dl_depth", *COMMAND, "-o", "rows.jsonl"]) as running:
        while running.poll() is None and (
            not Path("rows.jsonl").exists() or Path("rows.jsonl").read_text().count("\n") < 3
        ):
            time.sleep(0.05)
        running.send_signal(signal.SIGKILL)
    write("go", "")
    kept = Path("rows.jsonl").read_text().replace('"macs": 16', '"macs":  16')  # shows that it is not made again
    Path("rows.jsonl").write_text(kept + '{"index": 3, "ar')
    assert cli(*COMMAND, "-o", "rows.jsonl").out == cli(*COMMAND, "-o", "whole.jsonl").out
    assert rows_in("rows.jsonl") == rows_in("whole.jsonl") and Path("rows.jsonl").read_text().startswith(kept)


@pytest.mark.parametrize(
    ("file", "more", "options", "cause"),
    [
        ("space.py", "WIDTH = 3\n", [], "a change in the model's code"),
        ("helper.py", "WIDTH = 3\n", [], "a change in the model's code"),
        ("space.csv", "21,71\n", [], "a change in the candidates"),
        ("space.py", "", ["--arg", "width=8"], "metrics or filters since"),
        ("rows.jsonl", "my notes", [], "line 21 is no row"),
    ],
)
def test_a_changed_run_is_not_resumed(cli, refused, write, file, more, options, cause):
    write("helper.py", "")
    write("space.py", SPACE + "    def rarely():\n        import helper\n")
    cli(*COMMAND, "-o", "rows.jsonl")
    Path(file).write_text(Path(file).read_text() + more)
    before = Path("rows.jsonl").read_text()
    assert cause in refused(*COMMAND, *options, "-o", "rows.jsonl") and Path("rows.jsonl").read_text() == before
    assert cli(*COMMAND, *options, "-o", "rows.jsonl", "--force").code == 0
    assert len(rows_in("rows.jsonl")) == 20 + (file == "space.csv")


def test_accuracies_may_be_filled_in_afterwards(cli, write):
    write("space.csv", "depth\n1\n2\n3\n")
    cli(*COMMAND, "-o", "rows.jsonl")
    write("space.csv", "depth,accuracy\n1,70\n2,60\n3,50\n")
    assert "macs -1.00 3" in cli(*COMMAND, "-o", "rows.jsonl").text and len(rows_in("rows.jsonl")) == 3


def test_any_value_makes_valid_json(cli, write):
    write("space.csv", 'fate\n"{(1, 2): 3}"\n1e999\n"(1, 2)"\n')
    assert [row["args"]["fate"] for row in cli(*COMMAND, "--json").json["rows"]] == ["{(1, 2): 3}", "inf", [1, 2]]


def test_a_comment_or_another_order_does_not_stop_a_resume(cli, write):
    cli(*COMMAND, "-o", "rows.jsonl")
    write("space.py", SPACE + "    # a note\n")
    assert cli(*COMMAND, "-o", "rows.jsonl", "--sort", "macs").code == 0 and len(rows_in("rows.jsonl")) == 20


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_torchrun_deals_the_candidates_out(write):
    write("space.py", SPACE + "    open(f'rank{os.environ[\"RANK\"]}', 'a').write('.')\n")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run([*launch, "-m", "dl_depth", *COMMAND, "-o", "rows.jsonl"], capture_output=True, text=True)
    assert done.stdout.count("20 candidates") == 1, done.stderr
    assert [row["macs"] for row in rows_in("rows.jsonl")] == [16 * depth for depth in range(1, 21)]
    assert [len(Path(f"rank{rank}").read_text()) for rank in (0, 1)] == [
        16,
        11,
    ]  # with one to check the command, and five again at the end


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffrate,Accuracy\r\n0.5,81.5\r\n",
        "\n rate ;ACCURACY (%);;\n0,5;81,5;;\n;;;\n",
        'rate\taccuracy\n"5,0E-01"\t81.5%',
        "sep=;\nrate;accuracy\n0,5;81,5\n",
        'rate, accuracy\r0.5, "81,5"\r',
    ],
)
def test_a_file_as_a_spreadsheet_saves_it(text):
    Path("space.csv").write_bytes(text.encode())
    assert list(CandidateFile(Path("space.csv"))) == [{"rate": 0.5, "accuracy": 81.5}]


def test_a_word_for_a_statistic_may_be_a_value(write):
    found = CandidateFile(write("space.csv", "pool,accuracy\nmax,90%\nsum,91\nmean,0\n'Total',\nmean,\n"))
    assert [candidate["pool"] for candidate in found] == ["max", "sum", "mean", "Total", "mean"]


def test_a_column_of_codes_is_text_throughout(write):
    found = list(CandidateFile(write("space.csv", "a,b,c,d\n00,1s3p,bn1d,(3)\n22,1111,None,\n")))
    assert found == [{"a": "00", "b": "1s3p", "c": "bn1d", "d": 3}, {"a": "22", "b": "1111", "c": None}]


@pytest.mark.parametrize(
    ("text", "options", "says"),
    [
        ("depth\n", [], "has no candidates"),
        ("1\n2\n", [], "which is no name"),
        ("depth,depth\n1,2\n", [], "two columns named depth"),
        ("depth\n1,2\n", [], "space.csv:2: a value has no heading"),
        ("depth,accuracy\n1,good\n", [], "space.csv:2: the accuracy 'good'"),
        ('depth\n"1,024"\n', [], "space.csv:2: 1,024 is ambiguous"),
        ("depth;width\n1;1.024\n", [], "1.024 is ambiguous"),
        ('depth\n"1\n', [], "Check its quotes"),
        ("depth,accuracy\n1,90%\n2,0.93\n", [], "90% on line 2, and 0.93 on line 3"),
        ("depth,accuracy\n1,0.93\n2,90%\n", [], "90% on line 3, and 0.93 on line 2"),
        ("depth,accuracy\n1,70\nTotal,70\n", [], "space.csv:3: the line 'Total' seems to sum up"),
        ("depth,accuracy\n1,70\nmean,70\n2,80\n", [], "space.csv:3: the line 'mean'"),
        ("fate,accuracy\nfine,70\nAverage,70\n", [], "space.csv:3: the line 'Average'"),
        ("fate,accuracy\nfine,70\ngrand total:,\n", [], "space.csv:3: the line 'grand total:'"),
        ("depth\n" + "1\n" * 31, [], "limit of 30 candidates"),
        ("dpeth\n1\n", [], "Did you mean depth"),
        ("fate\nraises\n", ["-o", "rows.jsonl"], "No candidate could be profiled"),
        ("depth\n1\n", ["--arg", "depth=2"], "both set depth"),
        ("depth\n1\n", ["--keep", "macs:+5%"], "no base"),
        ("depth\n1\n", ["--fail-on", "macs:5"], "Use --keep"),
        ("depth\n1\n", ["--plot", "a.png"], "need accuracies"),
        ("depth\n1\n", ["--jobs", 0], "whole number"),
        ("depth\n1\n", ["--jobs", 2, "--latency"], "slow one another"),
        ("depth\n1\n", ["--sweep", "width=1,2"], "one model"),
        ("depth\n1\n", ["--format", "jsonl", "--sort", "macs"], "Add -o"),
    ],
)
def test_mistakes(refused, write, monkeypatch, text, options, says):
    monkeypatch.setattr(candidates, "MOST_CANDIDATES", 30)
    write("space.csv", text)
    assert says in refused(*COMMAND, *options) and not Path("rows.jsonl").exists()


@pytest.mark.parametrize("options", [["--jobs", 2], ["--top", 2], ["-o", "rows.jsonl"]])
def test_its_options_need_candidates(refused, options):
    assert "Add --candidates" in refused("compare", "lenet", "resnet20", *options)


@pytest.mark.parametrize("jobs", [1, 2])
def test_python_takes_an_endless_stream(jobs):
    rows = dl_depth.screen("space.py:build", ({"B": size} for size in itertools.count(1)), ["Bx4"], jobs=jobs)
    assert all(row["macs"] == 16 * (row["index"] + 1) for row in itertools.islice(rows, 5))


def test_a_large_candidate_among_small_ones_is_not_allocated():
    rows = dl_depth.screen("space.py:build", [{"width": width} for width in (4, 4, 10**6, 4)], ["1x4"], {"depth": 2})
    assert [row["params"] for row in rows] == [32, 32, 4 * 10**6 + 10**12, 32]


def test_gradients_are_measured_only_for_what_the_other_filters_keep():
    keep = ["effective_depth:2..", "gradient_depth:2"]
    rows = dl_depth.screen("space.py:build", [{"depth": depth} for depth in (1, 2, 3)], ["2x4"], keep=keep)
    assert [(row["gradient_depth"], row["dropped_by"]) for row in rows] == [(None, keep[:1]), (2, []), (3, keep[1:])]


def counted_by_torch(arch):
    """Returns the parameters and MACs of a network of cells, by torch's own counts."""
    net = runpy.run_path(SPACES)["cells"](arch).eval()
    with FlopCounterMode(display=False) as counter:
        net(torch.zeros(1, 3, 8, 8))
    return sum(parameter.numel() for parameter in net.parameters()), counter.get_total_flops() // 2


def depths_by_arithmetic(paths):
    """Returns the depths of 15 cells in a row, given how many convolutions lie on each path through one cell.

    The stem and the classifier add one each. Each of two reductions adds two, or none by its shortcut.
    """
    if not paths:
        return dict.fromkeys(["nominal_depth", "effective_depth", "shortest_depth"])
    return {
        "nominal_depth": 2 + 2 * 2 + 15 * max(paths),
        "effective_depth": 2 + 2 * 1 + 15 * statistics.mean(paths),
        "shortest_depth": 2 + 15 * min(paths),
    }


@pytest.mark.parametrize(
    ("arch", "without_dead_layers", "paths"),
    [
        ("333nnn", None, []),  # nothing reaches the cell's output
        ("3nnsn3", "nnnsnn", [0]),  # one convolution feeds nothing, and the other is fed zeros
        ("p1s1ss", "p1s1ss", [1, 1, 0]),  # its two routes without weights are one path
        ("n13p3n", "nnnpnn", [0]),
        ("333s33", "333s33", [0, 2, 2, 3]),
    ],
)
def test_rows_agree_with_a_whole_profile(arch, without_dead_layers, paths):
    params, macs = counted_by_torch(arch)
    live_params, live_macs = counted_by_torch(without_dead_layers) if without_dead_layers else (0, 0)
    expected = dict.fromkeys(["params", "trainable_params", "active_params"], params) | depths_by_arithmetic(paths)
    expected |= {"macs": macs, "flops": 2 * macs, "live_params": live_params, "live_macs": live_macs}

    # These metrics take the quick path, and a second candidate is built without being watched.
    names = [name for name in METRICS if hasattr(Counts, name)]
    rows = list(dl_depth.screen(f"{SPACES}:cells", [{"arch": arch}] * 2, ["1x3x8x8"], columns=names))
    report = dl_depth.profile(f"{SPACES}:cells", ["1x3x8x8"], {"arch": arch})
    whole = {name: METRICS[name].of(report) for name in names}
    assert {name: whole[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert [{name: row[name] for name in names} for row in rows] == [whole, whole]


def test_the_quick_path_finds_the_peak_of_activations():
    (row,) = dl_depth.screen("space.py:build", [{"depth": 2, "width": 100}], ["1x4"], columns="activation_memory")
    assert row["activation_memory"] == 4 * (
        4 + 100 + 100
    )  # the caller's input, and the second layer's input and output


def test_a_network_in_two_pieces_passes_no_filter_on_depth():
    (row,) = dl_depth.screen(f"{SPACES}:cells", [{"arch": "333nnn"}], ["1x3x8x8"], keep="effective_depth:99")
    assert (row["live_macs"], row["dropped_by"], row["error"]) == (0, ["effective_depth:99"], None)
