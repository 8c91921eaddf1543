"""`shapecheck --weights`, with `load_state_dict` as the judge."""

import argparse
import json
import os
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import dl_depth
from dl_depth.features.checkpoints.keys import compare_keys

SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width=8, classes=3, depth=2, bias=True):
        super().__init__()
        self.stem = nn.Linear(4, width, bias)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(width, 2 * width), nn.Linear(2 * width, width)) for _ in range(depth)))
        self.norm, self.head = nn.BatchNorm1d(width), nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.norm(self.layers(self.stem(x))))
"""  # noqa: E501


@pytest.fixture
def net(write):
    return runpy.run_path(write("net.py", SOURCE))["Net"]


def tried(file, **args):
    return dl_depth.shapecheck("net.py:Net", ["2x4"], args, weights=file)


def prefixed(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


def in_shards(state):
    Path("shards").mkdir()
    homes = {key: f"part{number % 2}.safetensors" for number, key in enumerate(state)}
    for name in set(homes.values()):
        save_file({key: state[key] for key in state if homes[key] == name}, f"shards/{name}")
    Path("shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


SAVERS = {
    "plain.pth": lambda state: torch.save(state, "plain.pth"),
    "old.pth": lambda state: torch.save(state, "old.pth", _use_new_zipfile_serialization=False),
    "run.ckpt": lambda state: torch.save(
        {"epoch": 3, "state_dict": prefixed(state, "model."), "options": argparse.Namespace(rate=0.1)}, "run.ckpt"
    ),
    "ddp.pt": lambda state: torch.save({"model": prefixed(state, "module._orig_mod.")}, "ddp.pt"),
    "w.safetensors": lambda state: save_file(prefixed(state, "_orig_mod."), "w.safetensors"),
    "ema.pth": lambda state: torch.save({"params_ema": state, "epoch": 1}, "ema.pth"),
    "shards": in_shards,
}


@pytest.mark.parametrize("file", SAVERS)
def test_each_way_of_saving_is_read_by_both_commands(file, net):
    SAVERS[file](net().state_dict())
    assert tried(file).ok
    assert dl_depth.gradients("net.py:Net", ["2x4"], weights=file).setup.weights == file
    assert [it.key for it in tried(file, classes=5).checkpoint.keys.resized] == ["head.weight", "head.bias"]


@pytest.mark.parametrize(
    "args",
    [
        {"classes": 10},
        {"width": 12},
        {"depth": 4},
        {"depth": 1},
        {"bias": False},
        {"width": 6, "classes": 7, "depth": 3},
    ],
    ids=str,
)
def test_the_constructors_arguments_are_found(args, net, cli):
    torch.save(state := net(**args).state_dict(), "w.pth")
    found = tried("w.pth").checkpoint
    assert (found.args, found.mended) == ({name: repr(value) for name, value in args.items()}, True)
    same_shapes = {key: it for key, it in state.items() if key not in [own.key for own in found.keys.resized]}
    real = net().load_state_dict(same_shapes, strict=False)
    assert sorted(found.keys.missing + [it.key for it in found.keys.resized]) == sorted(real.missing_keys)
    assert found.keys.unexpected == real.unexpected_keys
    outcome = cli("shapecheck", "net.py:Net", "-i", "2x4", "--weights", "w.pth")
    assert (outcome.code, "Fix: build the model with" in outcome.text) == (1, True)


def test_the_printed_code_mends_renamed_keys(net, cli):
    state = {
        key.replace("layers", "body.blocks").replace("head", "fc").replace("norm", "bn"): it
        for key, it in net().state_dict().items()
    }
    torch.save({"state_dict": prefixed(state, "module."), "options": argparse.Namespace()}, "w.pth")
    assert tried("w.pth").checkpoint.keys.renamed == {"body.blocks.": "layers.", "bn.": "norm.", "fc.": "head."}
    printed = cli("shapecheck", "net.py:Net", "-i", "2x4", "--weights", "w.pth").out
    scope = {"torch": torch}
    exec("\n".join(line[4:] for line in printed.splitlines() if line.startswith("    ")), scope)
    assert str(net().load_state_dict(scope["state"])) == "<All keys matched successfully>"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_in_a_file_is_run(net, cli):
    torch.save({"model": net().state_dict(), "trap": Trap()}, "w.pth")
    cli("shapecheck", "net.py:Net", "-i", "2x4", "--weights", "w.pth")
    assert not Path("ran").exists()


def test_only_shapes_are_read(net):
    """The header describes 100 GB, which the file holds as a hole."""
    size = 3_125_000_000 * 8 * 4
    text = json.dumps({"head.weight": {"dtype": "F32", "shape": [3_125_000_000, 8], "data_offsets": [0, size]}})
    Path("huge.safetensors").write_bytes(len(text).to_bytes(8, "little") + text.encode())
    os.truncate("huge.safetensors", 8 + len(text) + size)
    assert tried("huge.safetensors").checkpoint.keys.resized[0].saved == [3_125_000_000, 8]


@pytest.mark.parametrize("change", [-200, -30, -1, 1])
@pytest.mark.parametrize("file", ["w.safetensors", "shards", "plain.pth", "old.pth"])
def test_a_file_of_the_wrong_length_is_judged_as_its_library_judges_it(file, change, net, cli, write):
    SAVERS[file](net().state_dict())
    damaged = Path("shards/part1.safetensors" if file == "shards" else file)
    os.truncate(damaged, damaged.stat().st_size + change)
    try:
        (load_file if damaged.suffix == ".safetensors" else torch.load)(damaged)
        expected = 0
    except Exception:
        expected = 2
    assert expected == 2 or change > 0
    write("dldepth.yaml", f"models: [{{model: 'net.py:Net', input: 2x4, weights: {file}}}]")
    assert cli("shapecheck", "net.py:Net", "--weights", file).code == cli("check").code == expected


def linears(names):
    return {f"{name}.{part}": shape for name in names.split() for part, shape in (("weight", [8, 8]), ("bias", [8]))}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("query key value dense", "q_proj k_proj v_proj o_proj"),
        ("l.0.query l.0.output.dense l.1.query l.1.output.dense", "l.0.q l.0.o l.1.q l.1.o"),
        ("pre post", "block.0 final"),
        ("block.0 final", "pre head.0"),
        ("seq.1 seq.2", "seq.2 seq.3"),
        ("conv1 conv2 conv3", "conv0 conv1 conv2"),
        ("old.1 old.2 old.3", "new.0 new.1 new.2"),
        ("first second", "only"),
        ("first second", "stem first"),
    ],
)
def test_modules_of_equal_shapes_are_not_paired_by_order_or_by_elimination(old, new):
    keys = compare_keys(linears(old), linears(new))
    assert keys.renamed == {} and keys.ambiguous == keys.unexpected != []


@pytest.mark.parametrize(
    ("old", "new", "renamed"),
    [
        ("q k v out", "q k v o", {"out.": "o."}),
        ("fc", "head.1", {"fc.": "head.1."}),
        ("stage1.b stage1.a layer2.a", "layer1.a layer1.b layer2.a", {"stage1.": "layer1."}),
        ("h.10.fc h.2.fc", "blocks.2.fc blocks.10.fc", {"h.": "blocks."}),
        ("ln_2 ln_1", "norm1 norm2", {"ln_1.": "norm1.", "ln_2.": "norm2."}),
    ],
)
def test_modules_are_paired_where_their_names_settle_it(old, new, renamed):
    assert compare_keys(linears(old), linears(new)).renamed == renamed


def test_a_modules_tensors_are_paired_only_if_their_shapes_pair_them_all():
    assert compare_keys({"a.w": [8, 4], "a.b": [8]}, {"a.bias": [8], "a.kernel": [8, 4]}).renamed["a.w"] == "a.kernel"
    assert compare_keys({"a.weight_g": [8, 1], "a.weight_v": [8, 4]}, {"a.weight": [8, 4]}).renamed == {}
    assert compare_keys({"norm.beta": [8], "norm.gamma": [8]}, {"norm.weight": [8]}).renamed == {}


def test_weights_that_may_only_be_renamed_are_not_to_be_started_afresh(net, cli):
    state = {key.replace("layers.0", "first").replace("layers.1", "last"): it for key, it in net().state_dict().items()}
    torch.save(state, "w.pth")
    outcome = cli("shapecheck", "net.py:Net", "--weights", "w.pth")
    assert outcome.code == 1 and "which is which" in outcome.text
    assert "strict=False" not in outcome.text and "rename its keys" not in outcome.text


def test_layers_that_moved_along_a_sequential_are_not_to_be_started_afresh(write, cli):
    code = """
        from torch import nn
        def build(): return nn.Sequential(nn.Flatten(), nn.Linear(4, 8), nn.Linear(8, 6), nn.Linear(6, 2))
    """
    layers = list(runpy.run_path(write("net.py", code))["build"]())
    torch.save({"model": torch.nn.Sequential(*layers[1:]).state_dict()}, "w.pth")
    text = cli("shapecheck", "net.py:build", "--weights", "w.pth").text
    assert "which is which" in text and "strict=False" not in text and "['model']" in text


def test_a_layer_is_not_paired_while_another_of_its_shapes_seems_resized():
    """Padding was put before each convolution, so 0, 1, 3 became 1, 2, 5, with a new layer at 3."""
    saved = {"0.weight": [8, 8, 3, 3], "1.weight": [8], "3.weight": [8, 8, 3, 3]}
    wanted = {"1.weight": [8, 8, 3, 3], "2.weight": [8], "3.weight": [1], "5.weight": [8, 8, 3, 3]}
    assert compare_keys(saved, wanted).renamed == {}


def test_weights_that_need_only_a_reshape_are_not_given_up(cli):
    torch.save(torch.nn.Linear(4, 2).state_dict(), "w.pth")
    text = cli("shapecheck", "torch.nn:Conv2d(4, 2, (1, 1))", "--weights", "w.pth").text
    assert "a reshape" in text and "strict=False" not in text


def test_tied_weights_that_are_saved_once_need_strict_false():
    layer = torch.nn.Linear(4, 4, bias=False)
    model, state = torch.nn.Sequential(layer, layer), {"0.weight": layer.weight.detach()}
    assert model.load_state_dict(state, strict=False).missing_keys == ["1.weight"]
    torch.save(state, "w.pth")
    result = dl_depth.shapecheck(model, weights="w.pth")
    assert result.ok and "needs strict=False, since the file has 1.weight" in repr(result)


def test_no_argument_is_suggested_for_a_size_that_matches_by_chance(write):
    code = """
        from torch import nn
        def build(channels=1, start=0):
            sizes = [(channels, 64), (64, 32), (32, channels)]
            return nn.ModuleDict({f"conv{start + at}": nn.Conv2d(*size, 3) for at, size in enumerate(sizes)})
        def renamed(channels=1): return build(channels)
    """
    torch.save(runpy.run_path(write("net.py", code))["build"](start=1).state_dict(), "w.pth")
    assert dl_depth.shapecheck("net.py:renamed", weights="w.pth").checkpoint.args == {}


def test_no_argument_drops_weights_that_the_file_has_under_another_name(write):
    code = """
        from torch import nn
        def build(bias=True):
            return nn.ModuleDict({name: nn.Linear(8, 8, bias) for name in ("q_proj", "k_proj")})
    """
    write("net.py", code)
    torch.save({key: torch.ones(shape) for key, shape in linears("query key").items()}, "w.pth")
    assert dl_depth.shapecheck("net.py:build", weights="w.pth").checkpoint.args == {}


def test_the_printed_renaming_suits_the_printed_arguments(net, cli):
    torch.save({key.replace("layers", "blocks"): it for key, it in net(depth=4).state_dict().items()}, "w.pth")
    printed = cli("shapecheck", "net.py:Net", "--weights", "w.pth").out
    assert "Fix: build the model with depth=4." in printed
    scope = {"torch": torch}
    exec("\n".join(line[4:] for line in printed.splitlines() if line.startswith("    ")), scope)
    net(depth=4).load_state_dict(scope["state"])


def test_names_that_a_module_still_takes_are_no_fault():
    """torchvision's ViT loads `mlp.linear_1` as `mlp.0`, from a state dict that has no version."""
    from torchvision.models import VisionTransformer

    model = VisionTransformer(8, 4, 1, 2, 8, 8)
    state = {key.replace("mlp.0", "mlp.linear_1"): it for key, it in model.state_dict().items()}
    torch.save(state, "w.pth")
    model.load_state_dict(state)
    before = list(model.parameters())
    assert dl_depth.shapecheck(model, ["1x3x8x8"], weights="w.pth").ok
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize("content", [b"", b"not a checkpoint", b"PK\x03\x04"])
@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_a_damaged_file_is_named(name, content, refused):
    Path(name).write_bytes(content)
    assert "damaged" in refused("shapecheck", "lenet", "--weights", name)


def test_the_gate_holds_a_model_to_its_released_weights(net, cli, write):
    torch.save(net().state_dict(), "released.pth")
    write("dldepth.yaml", "models: [{model: 'net.py:Net', input: 2x4, weights: released.pth}]")
    assert cli("check").code == 0
    write("net.py", SOURCE.replace("self.head", "self.classifier"))
    outcome = cli("check", "--json")
    assert (outcome.code, [it["metric"] for it in outcome.json["models"][0]["violations"]]) == (1, ["weights"])


def test_a_lazy_module_takes_any_shape_and_needs_no_input():
    torch.save(torch.nn.Linear(5, 3).state_dict(), "w.pth")
    model = torch.nn.LazyLinear(3)
    assert dl_depth.shapecheck(model, weights="w.pth").ok
    assert model.has_uninitialized_params()


def test_a_file_with_two_state_dicts_is_ambiguous(net, refused):
    torch.save({"generator": net().state_dict(), "critic": net().state_dict()}, "w.pth")
    assert "generator and critic" in refused("shapecheck", "net.py:Net", "--weights", "w.pth")


def test_the_input_may_be_a_bare_tensor():
    assert dl_depth.shapecheck(torch.nn.Linear(4, 2), torch.ones(3, 4)).ok


def test_an_argument_that_only_fits_the_shapes_is_a_question(cli, write):
    write("net.py", "from torch import nn\ndef build(heads=8, width=6): return nn.Linear(5, heads * width)")
    torch.save(torch.nn.Linear(5, 8 * 3).state_dict(), "narrow.pth")
    printed = cli("shapecheck", "net.py:build", "--weights", "narrow.pth").text
    assert "Was it built with" in printed and "Fix" not in printed


def test_a_question_allows_for_a_like_layer_that_kept_its_name(cli, write):
    write("net.py", "from torch import nn\ndef build(): return nn.ModuleDict({n: nn.Linear(4, 4) for n in 'ab'})")
    torch.save(torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in "bc"}).state_dict(), "old.pth")
    assert (
        "Has c taken the place of b, or is it now a?" in cli("shapecheck", "net.py:build", "--weights", "old.pth").text
    )
