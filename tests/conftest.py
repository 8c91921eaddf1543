import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from differential import as_if_large
from hypothesis import HealthCheck, settings
from releases import NEEDS

from dl_depth.cli.main import main
from dl_depth.engine.operators import registry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if not all(is_met() for names, is_met in NEEDS.items() if any(name in item.nodeid for name in names.split())):
        pytest.skip("needs a newer library: see tests/releases.py")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        """Both streams, without the terminal's line breaks."""
        return " ".join((self.out + self.err).split())


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GIT_"))] + [
        "COLUMNS",
        "FORCE_COLOR",
        "NO_COLOR",
    ]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_rules_left_behind():
    yield
    registry.OVERRIDES.clear()
    registry.operator_of.cache_clear()


@pytest.fixture
def skipping():
    with as_if_large():
        yield


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def run(*arguments):
        capsys.readouterr()
        outcome = Outcome(main(list(map(str, arguments))), *capsys.readouterr())
        assert "dldepth itself failed" not in outcome.err
        return outcome

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must exit 2 with nothing on standard output, and returns its message."""

    def run(*arguments):
        outcome = cli(*arguments)
        assert (outcome.code, outcome.out) == (2, "")
        assert "Traceback" not in outcome.err
        return outcome.text

    return run


@pytest.fixture
def program():
    """Runs a command in a process of its own."""

    def run(*arguments, **environment):
        command = [sys.executable, "-m", "dl_depth", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def write():
    def write_file(name, text):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write_file


@pytest.fixture
def images():
    """A folder of two classes that are easy to tell apart: mostly red, and mostly blue."""
    import numpy as np
    from PIL import Image

    random = np.random.default_rng(0)
    for split, count in (("train", 16), ("test", 8)):
        for name, channel in (("red", 0), ("blue", 2)):
            Path("images", split, name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 100, (12, 12, 3), dtype=np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(Path("images", split, name, f"{number}.png"))
    return Path("images")
