"""A constructor gets its config from a file or from parts, and a missing one gets advice that works."""

import argparse
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from torch import nn

import dl_depth
from dl_depth.support.reads import Read, Reads

NETS = """
    import argparse, copy, dataclasses, enum, json, pickle
    from torch import nn

    class Net(nn.Linear):
        def __init__(self, config): super().__init__(config.data.width, config["classes"])
    class Spread(nn.Sequential):
        def __init__(self, args): super().__init__(nn.Linear(**vars(args)))
    class Late(nn.Linear):
        def __init__(self, cfg):
            super().__init__(cfg.width, 2)
            self.cfg = cfg
        def forward(self, x): return super().forward(x) * self.cfg.scale
    class Tasks(nn.Linear):
        def __init__(self, args): super().__init__(args.width, args.classes if args.task == "classify" else 1)
    class Coded(nn.Linear):
        def __init__(self, config): super().__init__(4, {"1": 1, "2": 2}[config.kind])
    class Keyed(nn.Linear):
        def __init__(self, config): super().__init__(config["rows"], config["columns"])
    class Opaque(nn.Linear):
        def __init__(self, config): super().__init__(*config.values())
    class Demanding(nn.Linear):
        def __init__(self, config):
            assert isinstance(config, argparse.Namespace) and not hasattr(config, "absent")
            config = pickle.loads(pickle.dumps(copy.deepcopy(config)))
            config.extra = getattr(config, "absent", 1) + config.get("absent", 1)
            super().__init__(config.layers[0].width, config.items + config["extra"])

    class Act(enum.Enum):
        relu = 0
        gelu = 1
    @dataclasses.dataclass
    class Sizes:
        width: int
        heads: int = 2
        act: Act = Act.relu
        def __post_init__(self): self.out = self.width * self.heads + self.act.value
    class Typed(nn.Linear):
        def __init__(self, sizes: "Sizes"): super().__init__(sizes.width, sizes.out)
    class Defaulted(nn.Linear):
        def __init__(self, sizes=Sizes(4)): super().__init__(sizes.width, sizes.out)
"""
SETTINGS = "data:\n  width: 4\nclasses: 3\n"


@pytest.fixture(autouse=True)
def nets(write):
    write("net.py", NETS)


def linear(outputs, inputs=4):
    return inputs * outputs + outputs


def options(*args):
    return [word for arg in args for word in ("--arg", arg)]


def advised(message):
    """Returns the words of the options that a message has on lines of their own, as a shell would take them."""
    lines = [line for line in message.splitlines() if line.startswith("  --arg")]
    assert lines and all(len(line) <= 80 for line in lines)
    assert all(line.endswith("\\") for line in lines[:-1])
    return shlex.split("\n".join(lines).replace("\\\n", ""))


@pytest.fixture
def params(cli):
    return lambda model, *words: cli("profile", model, "-i", "2x4", "--json", *words).json["params"]["total"]


@pytest.mark.parametrize(
    ("model", "args", "outputs"),
    [
        ("Net", ["config=@settings.yaml"], 3),
        ("Net", ["config=@settings.json"], 3),
        ("Net", ["config.classes=5", "config=@settings.yaml"], 5),
        ("Net", ["config.data.width=4", "config.classes=6"], 6),
        ("Net", ["config={'classes': 2}", "config.data.width=4"], 2),
        ("Net", ["config.data=@settings.yaml:data", "config.classes=2"], 2),
        ("Net", ["config=@nested.yaml:model"], 7),
        ("Net(config=@settings.yaml, config.classes=8)", [], 8),
        ("Net(@nested.yaml:model)", [], 7),
        ("Spread", ["args.in_features=4", "args.out_features=2"], 2),
        ("Coded", ["config=@coded.json", "config.kind=2"], 2),
        ("Demanding", ["config.items=3", "config.layers=[{'width': 9}]", "config.layers.0.width=4"], 3 + 2),
        ("Typed", ["sizes.width=4"], 4 * 2),
        ("Typed", ["sizes.width=4", "sizes.act=gelu"], 4 * 2 + 1),
        ("Defaulted", ["sizes.heads=3"], 4 * 3),
    ],
)
def test_each_form_of_config(params, write, model, args, outputs):
    write("settings.yaml", SETTINGS)
    write("settings.json", '{"data": {"width": 4}, "classes": 3}')
    write("coded.json", '{"kind": "1"}')
    write("nested.yaml", "count: 7\nmodel:\n  data: {width: 4}\n  classes: ${count}\n")
    assert params(f"net.py:{model}", *options(*args)) == linear(outputs)


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbfdata:\r\n  width: 4\r\nclasses: 010\r\n",
        "data: {width: 4}\nclasses: 10\n".encode("utf-16"),
        b"base: &base {width: 4}\ndata: {<<: *base}\nclasses: 10\nsizes: !!python/tuple [1, 2]\nN: 1\nn: 2\n",
        b"data: {width: 4}\na: ${b}\nb: ${a}\nc: ${nowhere}\nd: 10\ne: ${d}\nclasses: ${e}\n",
    ],
)
def test_yaml_as_people_write_it(params, data):
    Path("settings.yaml").write_bytes(data)
    assert params("net.py:Net", "--arg", "config=@settings.yaml") == linear(10)


def test_a_reference_follows_the_part_that_is_set(params, write):
    write("settings.yaml", "data: {width: 4}\nclasses: ${count}\n")
    assert params("net.py:Net", *options("config=@settings.yaml", "config.count=6")) == linear(6)


def test_a_python_callers_config_is_not_changed():
    class Net(nn.Linear):
        def __init__(self, config):
            super().__init__(config.width, config.classes)

    config = argparse.Namespace(width=4, classes=3)
    report = dl_depth.profile(Net, "2x4", args={"config": config, "config.classes": 5})
    assert (report.params.total, config.classes) == (linear(5), 3)


def test_a_dict_without_parts_stays_plain():
    def build(config):
        assert type(config) is dict
        return nn.Linear(4, config["classes"])

    assert dl_depth.profile(build, "2x4", args={"config": {"classes": 3}}).params.total == linear(3)


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        (SETTINGS, ["config.clases=5"], "never reads it, and s.yaml has no such part. Did you mean config.classes?"),
        (SETTINGS, ["config.classes.count=5"], "config.classes is 3, which has no part count"),
        (SETTINGS + "sizes: [1]", ["config.sizes.1=5"], "config.sizes is a list of 1"),
        (SETTINGS + "classes: 4", [], "s.yaml:4: 'classes' is given twice"),
        (SETTINGS, ["config=@s.yaml:dta"], "s.yaml has no section dta. It has data."),
        (SETTINGS, ["config=s.yaml"], "write --arg config=@s.yaml."),
        (SETTINGS, ["config=s.yaml", "config.classes=2"], "write --arg config=@s.yaml."),
        (SETTINGS, ["config=@s.toml"], "Only a .json, .yaml or .yml file is read"),
        (SETTINGS, ["config=@absent.yaml"], "Cannot read absent.yaml"),
        (SETTINGS, ["width=4"], "write --arg config.data.width=4"),
        ("data: {width: 4}", [], "needs config.classes at net.py:5, which s.yaml lacks"),
        ("data: {width: 4}\nclasses: '3'", [], "The config has config.classes='3'. A size must be a whole number"),
        ("data: {width: 4.0}\nclasses: 3\nunread: 2.0", [], "The config has config.data.width=4.0."),
        ("data: {width: 4}\nclasses:", [], "The config has config.classes=None."),
        (SETTINGS, ["config.classes=VALUE"], "The config has config.classes='VALUE'."),
        ("", [], "s.yaml is empty"),
    ],
)
def test_faults_name_their_cause_and_remedy(refused, write, text, args, message):
    write("s.yaml", text)
    assert message in refused("profile", "net.py:Net", "-i", "2x4", *options("config=@s.yaml", *args))


def test_an_enum_lists_its_members(refused):
    args = options("sizes.width=4", "sizes.act=gel")
    assert "sizes.act cannot be 'gel'. Choose relu or gelu." in refused("profile", "net.py:Typed", *args)


def test_a_config_that_the_code_does_not_show_is_still_advised_as_one(refused):
    assert "--arg config=@FILE" in refused("profile", "net.py:Opaque")


@pytest.mark.parametrize(
    ("model", "kept", "replaced", "outputs"),
    [
        ("Net", [], [], 4),
        ("Net", ["config.classes=3"], [], 3),
        ("Net", ["config.data.width=4"], ["config.clases=3"], 4),
        ("Net", ["config.classes=3"], ["config.data=4"], 3),
        ("Net", [], ["config=None"], 4),
        ("Net", [], ["config=Config"], 4),
        ("Net", [], ["config={'data': {'width': 4}, 'classes': 3}"], 3),
        ("Keyed", ["config={'rows': 4}"], [], 4),
        ("Spread", [], [], 4),
        ("Spread", ["args.in_features=4"], [], 4),
        ("Late", [], [], 2),
        ("Late", ["cfg.width=4"], [], 2),
        ("Tasks", ["args.task=classify", "args.width=4"], [], 4),
        ("Typed", [], [], 8),
        ("Typed", ["sizes.heads=3"], [], 12),
    ],
)
def test_the_advice_works_at_once(cli, params, model, kept, replaced, outputs):
    outcome = cli("profile", f"net.py:{model}", "-i", "2x4", *options(*kept, *replaced))
    assert outcome.code == 2
    added = [word.replace("VALUE", "4") for word in advised(outcome.err)]
    assert params(f"net.py:{model}", *options(*kept), *added) == linear(outputs)


def test_the_advice_takes_defaults_from_a_script_without_running_it(cli, params, write):
    script = """
        open("ran", "w")
        parser.add_argument("--width", default=4)
        parser.add_argument("--task", default="forecast the next values, and those after them")
    """
    write("train.py", script)
    message = cli("profile", "net.py:Tasks").err
    assert "VALUE" not in message and "run:train.py" in message  # only another task needs the classes
    assert params("net.py:Tasks", *advised(message)) == linear(1)
    assert not Path("ran").exists()


@pytest.mark.parametrize("given", [[], ["config=@configs/small/all.yml"]])
def test_the_advice_finds_the_projects_own_file(cli, params, write, given):
    write("a.json", '{"width": ')
    write("configs/other.yaml", "data: {width: 4}")
    write("configs/small/all.yml", "rate: 1e-3\nmodel:\n  data: {width: 4}\n  classes: 6")
    words = advised(cli("profile", "net.py:Net", *options(*given)).err)
    assert words == ["--arg", "config=@configs/small/all.yml:model"]
    assert params("net.py:Net", *words) == linear(6)


def test_lightnings_hyperparameters_are_followed(cli, params, write):
    pytest.importorskip("lightning")
    code = """
        import lightning, torch
        class Net(lightning.LightningModule):
            def __init__(self, hparams):
                super().__init__()
                self.save_hyperparameters(hparams)
                self.layer = torch.nn.Linear(4, self.hparams.classes)
            def forward(self, x): return self.layer(x)
    """
    write("lit.py", code)
    assert advised(cli("profile", "lit.py").err) == ["--arg", "hparams.classes=VALUE"]
    assert params("lit.py", "--arg", "hparams.classes=3") == linear(3)


def test_a_file_of_settings_runs_no_code(refused, params, write):
    write("tag.yaml", "classes: !!python/object/apply:os.mkdir [ran]")
    assert "No code is run" in refused("profile", "net.py:Net", "--arg", "config=@tag.yaml")
    write("target.yaml", SETTINGS + "_target_: os.mkdir\n_args_: [ran]")
    assert params("net.py:Net", "--arg", "config=@target.yaml") == linear(3)
    assert not Path("ran").exists()


@pytest.mark.parametrize("text", ["${make:ran}", r"\${make:ran}", r"a \\${make:ran}"])
def test_a_dictconfig_is_a_real_one_and_calls_no_resolver(params, refused, write, text):
    code = """
        import os, torch
        from omegaconf import DictConfig, OmegaConf
        def build(cfg: DictConfig):
            OmegaConf.register_new_resolver("make", os.mkdir, replace=True)
            return torch.nn.Linear(cfg.width, len(OmegaConf.to_container(cfg, resolve=True)["name"]))
    """
    write("omega.py", code)
    write("s.yaml", f"name: '{text}'")
    assert "--arg cfg.width=VALUE" in refused("profile", "omega.py:build", "--arg", "cfg=@s.yaml")
    assert params("omega.py:build", *options("cfg=@s.yaml", "cfg.width=4")) == linear(len(text))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "words",
    [
        ["--arg", "config=@small.yaml", "--sweep", "config.classes=3,5"],
        ["--sweep", "config=@small.yaml,@large.yaml"],
        ["--arg", "config=@small.yaml", "--candidates", "parts.csv"],
        ["--candidates", "files.csv"],
    ],
)
def test_parts_and_files_can_be_swept(cli, write, words):
    write("small.yaml", SETTINGS)
    write("large.yaml", SETTINGS.replace("3", "5"))
    write("parts.csv", "config.classes\n3\n5\n")
    write("files.csv", "config\n@small.yaml\n@large.yaml\n")
    rows = cli("compare", "net.py:Net", "-i", "2x4", *words).out.splitlines()
    assert [int(row.split()[1]) for row in rows if row.startswith("config")] == [linear(3), linear(5)]


def test_the_file_is_among_what_watch_follows(write):
    settings = write("settings.yaml", SETTINGS)
    with Reads().recording() as reads:
        dl_depth.profile("net.py:Net", "2x4", args={"config": "@settings.yaml"})
    assert Read("file", str(settings.absolute())) in reads.stamps


def test_the_gate_reads_the_file_from_its_own_folder_and_revision(cli, write):
    settings = write("configs/settings.yaml", SETTINGS)
    gate = ("check", "--config", "ci/dldepth.yaml")
    assert cli(*gate, "--init", "net.py:Net", "-i", "2x4", "--arg", f"config=@{settings}").code == 0
    assert "@../configs/settings.yaml" in Path("ci/dldepth.yaml").read_text()
    for command in ("init -q", "add .", "-c user.name=A -c user.email=a@example.com commit -qm First"):
        subprocess.run(["git", *command.split()], check=True)
    write(settings, SETTINGS.replace("3", "5"))
    for more in ((), ("--base", "HEAD")):
        outcome = cli(*gate, *more)
        assert outcome.code == 1 and f"params went from {linear(3)} to {linear(5)}" in outcome.text


def test_the_manuals_commands_run_on_its_files(cli, write):
    manual = (Path(__file__).parents[3] / "docs/configs.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"(?ms)^```\w+\n# (\S+)\n(.*?)^```", manual):
        write(name, text)
    commands = re.findall(r"(?m)^dldepth (.*?) +# needs", manual)
    assert [cli(*shlex.split(command)).code for command in commands] == [0] * 5


def test_a_number_whose_default_is_none_is_asked_for(write, refused):
    source = """
from dataclasses import dataclass
from torch import nn

@dataclass
class Config:
    vocab_size: int = None

class Net(nn.Embedding):
    def __init__(self, config):
        super().__init__(config.vocab_size, 8)
"""
    write("late.py", source)
    assert "--arg config.vocab_size=VALUE" in refused("profile", "late.py:Net")


def test_the_advice_names_what_a_method_reads_that_is_passed_to_apply(write):
    source = """
        from torch import nn
        class Net(nn.Linear):
            def __init__(self, args):
                super().__init__(args.width, 2)
                self.args = args
                self.apply(self.draw)
            def draw(self, layer): layer.weight.data.normal_(std=self.args.spread)
    """
    write("drawn.py", source)
    with pytest.raises(dl_depth.DlDepthError, match=r"--arg args\.width=VALUE --arg args\.spread=VALUE"):
        dl_depth.profile("drawn.py:Net", "1x4")
