"""The docs show real commands, real output and current schemas."""

import json
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml

import dl_depth
from dl_depth.cli.schema import schema_of
from dl_depth.engine.loaders.specs.catalog import builtin_files

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_run_and_print_what_is_shown(page, cli, images):
    shutil.copytree(ROOT / "examples", "examples")
    for block in blocks(page, "console"):
        command, _, shown = block.partition("\n")
        printed = cli(*shlex.split(command)[2:]).out
        # Spacing differs between releases of rich, and measured figures between machines.
        word = r"[A-Za-z]{2,}" if "gradients" in command else r"\w[\w.,%]*"
        remaining = iter(re.findall(word, printed))
        assert [found for found in re.findall(word, shown) if found not in remaining] == [], command
    for line in (line for block in blocks(page, "sh") for line in block.splitlines() if "# needs" not in line):
        assert cli(*shlex.split(line, comments=True)[1:]).code == ("broken" in line), line
    for block in blocks(page, "python"):
        exec(block, {"__name__": "example"})
    for link in re.findall(r"\]\(([^)#]*)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists()


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"(?m)^(.*?) +# test$", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert command in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.parametrize("name", ["report", "config", "spec", "training", "calibration"])
def test_the_published_schemas_have_every_key(name):
    """Only the keys are compared, since pydantic's wording changes between releases."""

    def keys(schema):
        return {title: list(part.get("properties", ())) for title, part in (schema["$defs"] | {"": schema}).items()}

    assert keys(published(name)) == keys(schema_of(name))


def published(name):
    return json.loads((ROOT / "docs/schemas" / f"{name}.json").read_text())


def test_real_files_follow_the_published_schemas(cli, images):
    for file in builtin_files().values():
        jsonschema.validate(yaml.safe_load(file.read_text()), published("spec"))
    cli("check", "--init", "lenet")
    for config in (Path("dldepth.yaml").read_text(), blocks(ROOT / "docs/ci.md", "yaml")[0]):
        jsonschema.validate(yaml.safe_load(config), published("config"))
    report = dl_depth.profile("lenet", verify=True, fail_on=["gradient_depth:1"])
    jsonschema.validate(report.to_dict(), published("report"))
    jsonschema.validate(dl_depth.train(["lenet"], images, epochs=1, seeds=1).to_dict(), published("training"))
    for name, wrong in (
        ("spec", {"stem": {"block": "cnov"}}),
        ("config", {"models": [{"model": "a", "limits": {"mcas": {}}}]}),
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, published(name))


def test_the_tour_of_the_code_names_only_paths_that_exist():
    tour = (ROOT / "docs/code.md").read_text(encoding="utf-8")
    paths = re.findall(r"`((?:cli|api|features|output|engine|support|tests|benchmarks|docs)/[\w/.]*)`", tour)
    for folder, starts in re.findall(r"^\| `([\w/]+/)` \|.*\| (.*) \|$", tour, re.MULTILINE):
        paths += [folder + name for name in re.findall(r"`(.*?)`", starts)]
    assert len(paths) > 60
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "dl_depth" / path).exists()] == []
