"""A screen gives no stale or missing row, whatever changes while it runs or before it resumes."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import dl_depth

# Candidate n has 4 * n * FACTOR parameters. Building candidate 3 first runs the shell command in `meanwhile.sh`, once.
SPACE = """
    import importlib, os, subprocess
    from torch import nn

    FACTOR = 1

    def build(width):
        if width == 3:
            subprocess.run("mv meanwhile.sh ran.sh 2>/dev/null && sh ran.sh", shell=True)
        return nn.Linear(4, width * FACTOR * {more}, bias=False)
"""
COMMAND = ["compare", "space.py:build", "-i", "1x4", "--candidates", "space.csv", "--columns", "params"]
SAVING = [*COMMAND, "-o", "rows.jsonl"]
WIDTHS = range(1, 31)
EXPECTED = {width: 4 * width for width in WIDTHS}


@pytest.fixture(autouse=True)
def space(write):
    write("space.py", SPACE.format(more=1))
    write("space.csv", "width\n" + "".join(f"{width}\n" for width in WIDTHS))


def saved_params():
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    assert len({row["index"] for row in rows}) == len(rows)
    return {row["args"]["width"]: row["params"] for row in rows}


def test_an_edit_during_the_run_stops_it_and_gets_into_no_row(cli, refused, write):
    write("meanwhile.sh", "sed -i 's/FACTOR = 1/FACTOR = 3/' space.py")
    assert "the file space.py, which changed during the run" in refused(*SAVING)
    assert saved_params() == {1: 4, 2: 8}
    write("space.py", SPACE.format(more=1))
    assert cli(*SAVING).code == 0 and saved_params() == EXPECTED


@pytest.mark.parametrize(
    "command",
    [
        "echo '# a remark' >> space.py",
        "printf 'width\\n1\\n' > space.csv",
        "sleep 0.2; sed -i 1d rows.jsonl",
        "sleep 0.2; rm rows.jsonl",
        'sleep 0.2; rows=$(cat rows.jsonl); printf %s "$rows" > rows.jsonl',
    ],
    ids=["a comment", "the candidates", "a row deleted", "the rows deleted", "the last line break dropped"],
)
def test_a_harmless_save_during_the_run_loses_no_row(command, cli, write):
    write("meanwhile.sh", command)
    assert cli(*SAVING).out.startswith("30 candidates of space.py:build: 30 kept")
    assert Path("ran.sh").exists() and saved_params() == EXPECTED


# Only the last candidate reads these, so profiling a few others again would not show the change.
@pytest.mark.parametrize(
    ("reading", "change", "named"),
    [
        ("importlib.import_module('ops.' + 'a').SIZE", "echo SIZE = 2 > ops/a.py", "file ops/a.py"),
        ("int(open('size.txt').read())", "echo 2 > size.txt", "file size.txt"),
        ("len(importlib.import_module('safetensors.torch').load_file('w.bin'))", "cp two.bin w.bin", "file w.bin"),
        ("1 + os.path.exists('wide')", "touch wide", "path wide"),
        ("int(os.getenv('SIZE', 1))", "", "variable SIZE"),
    ],
)
def test_a_run_is_not_resumed_after_a_change_to_what_a_candidate_read(
    reading, change, named, cli, refused, write, monkeypatch
):
    write("space.py", SPACE.format(more=f"({reading} if width == 30 else 1)"))
    write("ops/a.py", "SIZE = 1")
    save_file({"a": torch.ones(1)}, "w.bin")
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, "two.bin")
    write("size.txt", "1")
    assert [cli(*SAVING).code for _ in range(2)] == [0, 0]
    subprocess.run(change, shell=True, check=True)
    monkeypatch.setenv("SIZE", "2")
    assert f"the {named}, which has changed" in refused(*SAVING) and saved_params() == EXPECTED
    assert cli(*SAVING, "--force").code == 0 and saved_params() == EXPECTED | {30: 240}


def test_rows_that_do_not_say_what_they_read_are_all_checked_if_the_model_reads_files(cli, refused, write):
    write("space.py", SPACE.format(more="int(open(f'sizes/{width}.txt').read())"))
    for width in WIDTHS:
        write(f"sizes/{width}.txt", "1")
    cli(*SAVING)
    rows = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    write("rows.jsonl", "".join(json.dumps({key: row[key] for key in row if key != "reads"}) + "\n" for row in rows))
    assert cli(*SAVING).code == 0
    for width in (2, 17):
        write(f"sizes/{width}.txt", "2")
        assert f"candidate {width - 1} now has params" in refused(*SAVING)
        write(f"sizes/{width}.txt", "1")


def test_a_new_file_in_a_listed_folder_stops_a_resume_only_if_it_changes_a_figure(cli, refused, write):
    write("space.py", "    import glob" + SPACE.format(more="(len(glob.glob('*.txt')) if width == 30 else 1)"))
    write("a.txt", "")
    write("meanwhile.sh", "touch notes.md")
    assert cli(*SAVING).code == 0
    write("more.md", "")
    assert cli(*SAVING).code == 0
    write("b.txt", "")
    assert "candidate 29 now has params 240" in refused(*SAVING)


def test_a_change_during_the_run_that_no_read_shows_is_found_at_its_end(refused, write):
    write("space.py", SPACE.format(more="int(subprocess.check_output(['cat', 'size.txt']))"))
    write("size.txt", "1")
    write("meanwhile.sh", "echo 2 > size.txt")
    assert "changed during the run" in refused(*SAVING)
    assert "Cannot resume" in refused(*SAVING)


def test_a_change_that_no_read_shows_is_found_by_profiling_again(cli, refused, write):
    write("space.py", SPACE.format(more="int(subprocess.check_output(['cat', 'size.txt']))"))
    write("size.txt", "1")
    cli(*SAVING)
    write("size.txt", "2")
    assert "now has params" in refused(*SAVING) and saved_params() == EXPECTED


def test_files_and_variables_that_the_model_keeps_for_itself_stop_nothing(cli, write):
    bookkeeping = """
    os.environ.setdefault("MODE", "quick")
    os.makedirs("logs", exist_ok=True)
    os.mkdir(f"logs/run{len(os.listdir('logs'))}")
    print("imported", file=open("logs/log.txt", "a"))
    count = int(open("count.txt").read()) if os.path.exists("count.txt") else 0
    with open("count.txt", "w") as file:
        file.write(str(count + 1))
    """
    write("space.py", SPACE.format(more=1) + bookkeeping)
    assert [cli(*SAVING).code for _ in range(2)] == [0, 0] and saved_params() == EXPECTED


def test_a_row_holds_no_variables_value(cli, write, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    write("space.py", SPACE.format(more="bool(os.environ['TOKEN'])"))
    assert cli(*SAVING).code == 0 and "hunter2" not in Path("rows.jsonl").read_text()


@pytest.mark.parametrize("name", ["data.jsonl", "data.json"])
def test_force_replaces_no_file_that_the_model_reads(name, refused, write):
    write("space.py", SPACE.format(more=f"len(open('{name}').readlines())"))
    write(name, '{"text": "my data"}\n')
    assert "which this command reads" in refused(*COMMAND, "-o", name, "--force")
    assert Path(name).read_text() == '{"text": "my data"}\n'


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_does_not_get_around_the_lock(link, refused, write):
    write("meanwhile.sh", "while [ ! -e go ]; do sleep 0.05; done")
    with subprocess.Popen([sys.executable, "-m", "dl_depth", *SAVING]) as running:
        try:
            while running.poll() is None and not Path("ran.sh").exists():
                time.sleep(0.05)
            link("rows.jsonl", "link.jsonl")
            assert "Another command is writing" in refused(*COMMAND, "-o", "link.jsonl")
        finally:
            write("go", "")
    assert saved_params() == EXPECTED


def test_a_model_that_asks_for_threads_does_not_hang_a_fork(write):
    threads = "    import torch\n    torch.set_num_threads(2)\n    torch.linspace(0, 1, 2_000_000).sin()\n"
    write("space.py", SPACE.format(more=1) + threads)
    script = (
        "import dl_depth, runpy; runpy.run_path('space.py'); "
        "print([row['params'] for row in dl_depth.screen('space.py:build', [{'width': 2}], ['1x4'], jobs=2)])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120, text=True) == "[8]\n"
    subprocess.run([sys.executable, "-m", "dl_depth", *SAVING], timeout=120, check=True)
    assert saved_params() == EXPECTED


@pytest.mark.parametrize(
    "table",
    ["torch.randn(n, 1000)", "torch.ones(1, 1000).repeat(n, 1)", "torch.arange(float(n))[:, None] * torch.ones(1000)"],
)
def test_a_large_tensor_after_a_small_candidate_is_not_allocated(table, write):
    """The second would take 4 GB."""
    resource = pytest.importorskip("resource")
    code = f"""
        import torch
        def build(n):
            model = torch.nn.Linear(4, 1, bias=False)
            model.table = torch.nn.Parameter({table})
            return model
    """
    write("space.py", code)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rows = dl_depth.screen("space.py:build", [{"n": 5}, {"n": 5}, {"n": 10**6}], ["1x4"], columns="params")
    assert [row["params"] for row in rows] == [5004, 5004, 10**9 + 4]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 10**6  # in kB


@pytest.mark.parametrize(
    ("variables", "says"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        ({"RANK": "0", "WORLD_SIZE": "two"}, "no whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, "one less than WORLD_SIZE"),
    ],
)
def test_a_half_set_launch_is_refused(variables, says, refused, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert says in refused(*COMMAND)


def on_two_nodes(folders, *arguments):
    """Returns the exit code and all the output of each rank."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )
        for rank, folder in enumerate(folders)
    ]  # fmt: skip
    outputs = [rank.communicate(timeout=180)[0] for rank in ranks]
    assert not any("itself failed" in output for output in outputs)
    return [rank.returncode for rank in ranks], outputs


needs_gloo = pytest.mark.skipif(not dist.is_available(), reason="needs gloo")


@needs_gloo
@pytest.mark.parametrize(("file", "says"), [("space.py", "differ in the model's code"), ("size.txt", "file size.txt")])
def test_nodes_whose_files_differ_are_refused(file, says, write):
    for folder in ("a", "b"):
        write(f"{folder}/space.py", SPACE.format(more="int(open('size.txt').read())"))
        write(f"{folder}/space.csv", Path("space.csv").read_text())
        write(f"{folder}/size.txt", "1")
    write(f"b/{file}", Path("b", file).read_text().replace("1", "2"))
    codes, outputs = on_two_nodes(["a", "b"], "-m", "dl_depth", *SAVING)
    assert codes == [2, 2] and says in outputs[0]


@needs_gloo
def test_a_process_group_may_exist_already_or_be_made_by_the_model(write):
    joining = "import torch.distributed as dist; dist.init_process_group('gloo')\n"
    write("space.py", SPACE.format(more=1) + "    " + joining)
    write("caller.py", f"{joining}from dl_depth.cli.main import main\nassert main({SAVING}) == 0\ndist.barrier()")
    assert on_two_nodes([".", "."], "caller.py")[0] == [0, 0] and saved_params() == EXPECTED
