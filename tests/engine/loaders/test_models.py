"""Built-ins, specs, libraries and the user's own files."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from nets import PROJECT
from releases import rotary_macs

import dl_depth
from dl_depth.engine.loaders.specs.catalog import builtin_files

SHARED = sorted(set(builtin_files()) & set(torchvision.models.list_models()) - {"googlenet"})


@pytest.mark.parametrize("name", SHARED)
def test_built_ins_match_what_torchvision_publishes(name):
    published, report = torchvision.models.get_model_weights(name).IMAGENET1K_V1.meta, dl_depth.profile(name)
    assert report.params.total == published["num_params"]
    assert report.macs.total / 1e9 == pytest.approx(published["_ops"], abs=0.0006)


@pytest.mark.parametrize(
    ("name", "nominal", "effective"),
    [
        ("vgg19", 19, 19),
        ("resnet18", 18, 10),
        ("resnet34", 34, 18),
        ("resnet50", 50, 26),
        ("googlenet", 22, 4 + 9 * 1.5),
        ("plain56", 56, 56),
        ("resnet56", 56, 2 + 27),
    ],
)
def test_depths_of_the_papers_networks(name, nominal, effective):
    depth = dl_depth.profile(name).depth
    assert (depth.nominal, depth.effective) == (nominal, effective)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("resnet50", "torchvision:resnet50"),
        ("preact_resnet50", "timm:resnetv2_50"),
        ("vit_b_16", "torchvision:vit_b_16"),
    ],
)
def test_one_architecture_gives_one_set_of_figures_however_it_is_spelled(ours, theirs):
    first, second = dl_depth.profile(ours), dl_depth.profile(theirs)
    assert (first.params.total, first.macs.total, first.depth) == (second.params.total, second.macs.total, second.depth)


@pytest.mark.parametrize("name", builtin_files())
def test_every_built_in_takes_num_classes(name):
    assert dl_depth.profile(name, args={"num_classes": 7}).layers[-1].output_shape[:2] == [1, 7]


def test_a_printed_spec_can_be_edited(cli, write):
    write("mine.yaml", cli("models", "ResNet-18").out.replace("num_classes: 1000", "num_classes: 10"))
    assert cli("profile", "mine.yaml", "--json").json["params"]["total"] == 11_689_512 - 990 * 513


SPEC = (
    "input: 1x3x8x8\nnum_classes: 2\nnorm: none\nstem:\n"
    "  - {block: conv, channels: 4}\nhead: [global_pool, classifier]\n"
)


@pytest.mark.parametrize(
    "saved",
    [
        SPEC.encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        SPEC.replace("\n", "  \r\n").encode(),
        SPEC.upper().encode(),
        SPEC.replace("_", "-").encode(),
        SPEC.replace("1x3x8x8", "[1, 3, 8, 8]").encode(),
    ],
)
def test_a_spec_reads_the_same_however_it_was_saved(saved):
    Path("net.YAML").write_bytes(saved)
    assert dl_depth.profile("net.YAML").params.total == 4 * 28 + 2 * 5


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (SPEC.replace("channels", "chanels"), "net.yaml:5: unknown key 'chanels'. Did you mean channels?"),
        (SPEC.replace("conv", "cnov"), "Did you mean conv"),
        (SPEC + "norm: batch\n", "given twice"),
        (SPEC.replace("4}", "4, repeat: 1000000}"), "5000"),
        (SPEC.replace("  - ", "\t- "), "tabs"),
        ("stem: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("stem: " + "[" * 5000 + "]" * 5000, "nested deeper"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)),
            "counting aliases",
        ),
        ("#" * 2**19, "larger than the limit"),
        (SPEC.replace("input: ", "input:\xa0"), "no-break spaces"),
        ("", "is empty"),
    ],
    ids=range(11),
)
def test_a_bad_spec_gets_its_cause(refused, write, text, says):
    assert says in refused("profile", write("net.yaml", text))


def test_a_file_with_arguments(cli, write):
    write("net.py", PROJECT)
    report = cli("profile", "net.py:Net", "-i", "1x3x8x8", "--arg", "num_classes=3", "--json").json
    assert report["layers"][-1] | {"name": "head", "params": 27, "source": "net.py:25"} == report["layers"][-1]


def test_siblings_relative_imports_and_dotted_paths(write):
    write("repo/models/parts.py", "from torch import nn\ndef layer(): return nn.Linear(4, 2)")
    write("repo/models/relative.py", "from .parts import layer\ndef build(): return layer()")
    write("repo/models/sibling.py", "from parts import layer\ndef build(): return layer()")
    write("repo/models/rooted.py", "from models.parts import layer\ndef build(): return layer()")
    write("repo/setup.py", "")
    for model in (
        "repo/models/relative.py",
        "repo/models/sibling.py:build",
        "repo/models/rooted.py",
        "repo.models.relative:build",
    ):
        assert dl_depth.profile(model, ["1x4"]).params.total == 10
    assert "parts" not in sys.modules
    assert not list(Path().rglob("__pycache__"))


def test_two_projects_with_the_same_module_names_stay_apart(write):
    for folder, width in (("old", 2), ("new", 3)):
        write(f"{folder}/sizes.py", f"WIDTH = {width}")
        write(
            f"{folder}/net.py", "from torch import nn\nfrom sizes import WIDTH\nmodel = nn.Linear(4, WIDTH, bias=False)"
        )
    assert [dl_depth.profile(f"{folder}/net.py", ["1x4"]).params.total for folder in ("old", "new", "old")] == [
        8,
        12,
        8,
    ]


@pytest.mark.parametrize(
    ("code", "says"),
    [
        (
            "import argparse\nargparse.ArgumentParser().parse_args()",
            "parses command-line arguments when it is imported at net.py:2",
        ),
        ("import sys\nsys.exit(0)", "exits when it is imported"),
        ("import not_installed", "no module 'not_installed'"),
        ("def Net(:", "net.py:1"),
        ("def Net(width): pass", "--arg width=VALUE"),
        ("def Net(): return 1 / 0", "net.py:1: ZeroDivisionError"),
        ("def Net(): return 3", "not a torch.nn.Module"),
        ("def Nett(): pass", "Did you mean Nett?"),
    ],
)
def test_a_bad_file_gets_its_cause(refused, write, code, says):
    write("net.py", code)
    assert says in refused("profile", "net.py:Net", "-i", "1x4")


def test_inputs_from_a_function(cli, write):
    write("net.py", """
        import torch
        class Net(torch.nn.Linear):
            def __init__(self): super().__init__(4, 2)
            def forward(self, rows, *, times): return [torch.nn.Linear.forward(self, row) for row in rows * times]
        def inputs(): return {"rows": [torch.ones(3, 4), torch.ones(1, 4)], "times": 2}
    """)  # fmt: skip
    assert cli("profile", "net.py:Net", "--inputs-from", "net.py:inputs", "--json").json["macs"]["total"] == 2 * 4 * 8


def test_a_checkpoint_is_never_unpickled(refused):
    Path("model.pt").write_bytes(b"cos\nmkdir\n(Vunpickled\ntR.")
    assert "net.py:Net" in refused("profile", "model.pt")
    assert not Path("unpickled").exists()


def test_a_missing_extra_names_its_install_command(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in refused("profile", "timm:resnet18")


def test_unused_heads_are_named():
    names = dl_depth.profile("torchvision:googlenet").params.unused_names
    assert {name.partition(".")[0] for name in names} == {"aux1", "aux2"}


def hugging_face(write, kind, **settings):
    write(
        "model/config.json",
        json.dumps({"model_type": kind.lower(), "architectures": [f"{kind}ForCausalLM"], **settings}),
    )
    return "hf:model"


def test_a_405b_llama_without_its_weights(write):
    width, hidden, layers, vocabulary, tokens = 16384, 53248, 126, 128256, 8192
    model = hugging_face(
        write,
        "Llama",
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=128,
        num_key_value_heads=8,
        vocab_size=vocabulary,
    )
    matrices = layers * (2 * width * width + 2 * width * 1024 + 3 * width * hidden) + width * vocabulary
    report = dl_depth.profile(model, [f"1x{tokens}"])
    assert report.params.total == matrices + width * vocabulary + (2 * layers + 1) * width
    assert report.macs.total == tokens * matrices + layers * 2 * tokens * tokens * width + rotary_macs(tokens, 128)
    assert (report.depth.nominal, report.depth.paths) == (4 * layers + 2, str(4**layers))


def test_a_mixtral_pays_for_the_experts_that_tokens_reach(write):
    model = hugging_face(
        write,
        "Mixtral",
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        vocab_size=50,
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    report = dl_depth.profile(model, ["1x4"])
    assert report.macs.total == 4 * (4 * 32 * 32 + 2 * 4 * 32 + 32 * 8 + 2 * 3 * 32 * 48 + 32 * 50) + rotary_macs(4, 16)
    assert report.depth.nominal == 6


def test_hub_code_is_never_run(refused, write):
    write("model/custom.py", "open('ran', 'w')")
    assert "never runs code" in refused(
        "profile", hugging_face(write, "Custom", auto_map={"AutoConfig": "custom.Config"})
    )
    assert not Path("ran").exists()


def test_an_absurd_input_is_handled_or_refused(cli, refused):
    assert (
        cli("profile", "resnet18", "-i", "100000x3x224x224", "--json").json["macs"]["total"] == 100_000 * 1_814_073_344
    )
    assert "too large" in refused("profile", "resnet18", "-i", "1x3x1000000x1000000")
    assert "too large for cpu" in refused("profile", "resnet18", "-i", "100000x3x224x224", "--device", "cpu")


def test_a_file_that_cannot_be_imported_twice(write):
    write("net.py", "import torch\ntorch.library.define('dldepth_once::op', '() -> ()')\nnet = torch.nn.Linear(4, 2)")
    assert [dl_depth.profile("net.py", ["1x4"]).params.total for _ in range(3)] == [10] * 3
    with pytest.raises(RuntimeError, match="multiple times"):
        torch.library.define("dldepth_once::op", "() -> ()")


def test_what_a_late_import_computes_is_not_counted(write):
    write("table.py", "import torch\nTABLE = torch.ones(4, 4) @ torch.ones(4, 4)")
    write("net.py", """
        import torch
        class Net(torch.nn.Module):
            def forward(self, x):
                from table import TABLE
                return x @ TABLE
    """)  # fmt: skip
    assert dl_depth.profile("net.py", ["1x4"]).macs.total == 16


def test_the_batch_of_a_specs_input_is_kept():
    one, eight = (dl_depth.profile("resnet20", args={"input": f"{batch}x3x32x32"}) for batch in (1, 8))
    assert (eight.inputs[0].shape, eight.macs.total) == ((8, 3, 32, 32), 8 * one.macs.total)
