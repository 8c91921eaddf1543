"""--watch, as a process of its own."""

import json
import os
import py_compile
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

NET = """
    from pathlib import Path
    from torch import nn
    from parts import OUT

    def build():
        return nn.Linear(4, OUT * int(Path("times.txt").read_text()), bias=False)
"""
MODEL = ("net.py:build", "-i", "1x4")
AS_ON_MACOS = """
import os
from dl_depth.cli.main import run
from dl_depth.support import processes
processes.can_fork = lambda: False
del os.fork
run()
"""


def heed_ctrl_c():
    """Tests that a shell starts in the background inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Session:
    def __init__(self, arguments, forks=True):
        command = [sys.executable, *(["-m", "dl_depth"] if forks else ["-c", AS_ON_MACOS]), *arguments, "--watch"]
        self._out = Path("out.log").open("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            command, stdout=self._out, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed_ctrl_c
        )
        self._read = 0

    def answer(self):
        """What the next run prints, and what it tells."""
        told = ""
        while "Ctrl-C ends it" not in told:
            signal.alarm(120)  # a save that is missed must fail the test, and not hang it
            line = self.process.stderr.readline()
            assert line, told
            told += line
        signal.alarm(0)
        printed = Path("out.log").read_text()[self._read :]
        self._read += len(printed)
        return printed, told

    def params(self):
        return json.loads(self.answer()[0])["params"]["total"]

    def end(self):
        """As a terminal does it."""
        os.killpg(self.process.pid, signal.SIGINT)
        told = self.process.communicate(timeout=60)[1]
        self._out.close()
        return self.process.returncode, told


@pytest.fixture
def watching(write):
    write("net.py", NET)
    write("parts.py", "OUT = 1")
    write("times.txt", "1")
    sessions = []
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("No answer came."))
    yield lambda *arguments, **how: sessions.append(Session(arguments, **how)) or sessions[-1]
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)
    for session in sessions:
        session.process.kill()


def test_each_kind_of_save_gets_a_fresh_runs_answer(watching, write, cli):
    session = watching("profile", *MODEL, "--json")
    assert session.params() == 4
    write("times.txt", "2")
    printed, told = session.answer()
    assert printed == cli("profile", *MODEL, "--json").out
    assert "times.txt changed" in told and "- Parameters 4 + Parameters 8" in " ".join(told.split())
    write("parts.py.new", "OUT = 3").replace("parts.py")
    assert session.params() == 24
    write("parts.py", "OUT = (")
    printed, told = session.answer()
    assert printed == "" and "parts.py:1" in told
    write("parts.py", "from later import OUT")
    assert "no module 'later'" in session.answer()[1]
    write("later.py", "OUT = 5")
    assert session.params() == 40
    write("later.py", "OUT = 5  # a remark")
    assert "The same as the last answer" in session.answer()[1]
    write("later.py", "import os; os.abort()")
    assert "crashed" in session.answer()[1]
    write("later.py", "OUT = 6")
    assert session.params() == 48
    code, told = session.end()
    assert (code, told.strip()) == (130, "")


def wait_until(is_so):
    signal.alarm(120)
    while not is_so():
        time.sleep(0.02)
    signal.alarm(0)


def is_running(process_id):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(process_id)], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def test_a_system_that_cannot_fork_gets_the_same_answers(watching, write):
    session = watching("profile", *MODEL, "--json", forks=False)
    assert session.params() == 4
    write("parts.py", "OUT = 2")
    assert session.params() == 8
    code, told = session.end()
    assert (code, told.strip()) == (130, "")


def test_a_save_that_is_half_done_gets_no_answer(watching):
    """On a busy machine, an editor may be held up between emptying the file and writing it."""
    session = watching("profile", *MODEL, "--json")
    assert session.params() == 4
    with Path("parts.py").open("w") as file:
        time.sleep(0.3)
        file.write("OUT = 2")
    assert session.params() == 8


def test_a_save_ends_a_first_run_that_never_would(watching, write):
    write("parts.py", "open('began', 'w')\nwhile True: pass")
    session = watching("profile", *MODEL, "--json")
    wait_until(Path("began").exists)
    write("parts.py", "OUT = 2")
    assert [session.answer()[0], session.params()] == ["", 8]


def test_whatever_the_model_looks_at_is_watched(watching, write):
    write("parts.py", "import os\nOUT = 1 + os.path.exists('wide')")
    session = watching("profile", *MODEL, "--json")
    assert session.params() == 4
    write("wide", "yes")
    assert session.params() == 8
    write("ops/a.py", "pass")
    write("parts.py", "from pathlib import Path\nOUT = len(list(Path('ops').glob('*.py')))")
    assert session.params() == 4
    write("ops/b.py", "pass")
    assert session.params() == 8
    write("size.txt", "3")
    write(
        "parts.py",
        "from pathlib import Path\nfile = Path('size.txt')\nfile.write_text(str(OUT := int(file.read_text())))",
    )
    assert session.params() == 12
    write("size.txt", "4")
    assert session.params() == 16
    write("helper.py", "import os; os._exit(1)")
    write("parts.py", "from helper import OUT")
    assert "crashed" in session.answer()[1]
    write("helper.py", "OUT = 5")
    assert session.params() == 20


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_process_outlives_the_watcher(ending, watching, write):
    hanging = """
        import os, pathlib, subprocess, time
        pathlib.Path("new").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '300']).pid}")
        os.rename("new", "ids")
        time.sleep(300)
    """
    write("parts.py", hanging)
    session = watching("profile", *MODEL)
    wait_until(Path("ids").exists)
    run_and_its_child = Path("ids").read_text().split()
    assert all(map(is_running, run_and_its_child))
    session.process.send_signal(ending)
    wait_until(lambda: not any(map(is_running, run_and_its_child)))


def test_bytecode_from_the_same_second_is_not_used(watching, write):
    second = 1_700_000_000 * 10**9
    os.utime("parts.py", ns=(second, second))
    os.utime(py_compile.compile("parts.py"), ns=(second + 10**8, second + 10**8))
    session = watching("profile", *MODEL, "--json")
    assert session.params() == 4
    os.utime(write("parts.new", "OUT = 2"), ns=(second + 2 * 10**8, second + 2 * 10**8))
    Path("parts.new").replace("parts.py")
    assert session.params() == 8


def test_a_save_during_a_run_is_answered(watching, write):
    write("parts.py", "OUT = 1\nimport subprocess; subprocess.run('echo OUT = 7 > parts.py', shell=True)")
    session = watching("profile", *MODEL, "--json")
    assert [session.params(), session.params()] == [4, 28]


def test_a_save_ends_a_run_that_never_would(watching, write):
    session = watching("profile", *MODEL, "--json")
    assert session.params() == 4
    write("parts.py", "import subprocess; subprocess.run('echo OUT = 7 > parts.py', shell=True)\nwhile True: pass")
    assert [session.answer()[0], session.params()] == ["", 28]


def test_a_package_that_was_missing_is_noticed(watching, write):
    write("parts.py", "from later.sizes import OUT")
    session = watching("profile", *MODEL, "--json")
    assert "no module 'later'" in session.answer()[1]
    write("draft/sizes.py", "OUT = 5").parent.rename("later")
    assert session.params() == 20


def test_what_a_run_writes_starts_no_other(watching, write, cli):
    cli("models", "lenet", "-o", "net.yaml")
    cli("bottleneck", "net.yaml", "-o", "out.md")
    session = watching("bottleneck", "net.yaml", "-o", "out.md")
    assert "Watching net.yaml. " in session.answer()[1]
    write("net.yaml", "input: 1x3x8x8\nhead: classifier")
    assert "net.yaml changed" in session.answer()[1]
    cli("bottleneck", "net.yaml", "-o", "fresh.md")
    assert Path("out.md").read_text() == Path("fresh.md").read_text()


def test_the_gate_follows_its_config_its_baseline_and_its_code(watching, write, cli):
    cli("check", "--init", *MODEL)
    session = watching("check")
    assert "1 model passed" in session.answer()[0]
    write("parts.py", "OUT = 2")
    assert "1 model failed" in session.answer()[0]
    cli("check", "--update")
    assert "1 model passed" in session.answer()[0]
    write("dldepth.yaml", "models: [")
    assert "not valid YAML" in session.answer()[1]


def test_the_copy_of_a_revision_is_not_watched(watching, write):
    write("dldepth.yaml", "models: [{model: 'net.py:build', input: 1x4, limits: {params: {max_increase: 0}}}]")
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *words.split()], check=True)
    session = watching("check", "--base", "HEAD")
    assert "1 model passed" in session.answer()[0]
    write("parts.py", "OUT = 2")
    printed, told = session.answer()
    assert "] parts.py changed" in told and "1 model failed" in printed


def test_a_library_stays_loaded_but_sees_the_variables_that_the_model_sets(watching, write, monkeypatch):
    write("site-packages/library.py", "import os; print('loading'); OUT = int(os.environ['OUT'])")
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").resolve()), prepend=os.pathsep)
    code = "import os; os.environ['OUT'] = '{}'; from library import OUT"
    write("parts.py", code.format(2))
    session = watching("shapecheck", *MODEL)
    assert "loading" in session.answer()[1]
    write("times.txt", "3")
    assert "loading" not in session.answer()[1]
    write("parts.py", code.format(0) + "; assert OUT, 'read anew'")
    assert "read anew" in session.answer()[1]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("profile lenet", "nothing to watch"),
        ("shapecheck 4x8 4x8", "nothing to watch"),
        ("profile missing.py", "no file missing.py"),
        ("check --update", "each save the baseline"),
    ],
)
def test_what_no_save_could_change_is_refused(words, says, program):
    outcome = program(*words.split(), "--watch")
    assert (outcome.code, outcome.out) == (2, "") and says in outcome.err
