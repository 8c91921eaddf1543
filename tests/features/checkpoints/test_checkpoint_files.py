"""Reading checkpoints as people save them. `torch.load` and safetensors say what a file holds."""

import argparse
import collections
import dataclasses
import enum
import io
import json
import os
import pickle
import struct
import tarfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import dl_depth
from dl_depth.features.checkpoints.choosing import CheckpointFile


def small():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))


def read(file, like):
    return CheckpointFile(file).state_for({key: list(item.shape) for key, item in like.items()}).state


def printed_state(result):
    """Runs the code that a result shows, and returns the state dict that it leaves."""
    scope = {"torch": torch}
    exec("\n".join(line[4:] for line in repr(result).splitlines() if line.startswith("    ")), scope)
    return scope["state"]


def assert_same(found, state):
    torch.testing.assert_close(dict(found), dict(state), rtol=0, atol=0)


def prefixed(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


class Settings(dict):
    pass


class History(list):
    pass


class Stage(enum.Enum):
    FIT = 1


@dataclasses.dataclass
class Run:
    weights: object

    class Nested:
        __slots__ = ("rate",)

        def __getstate__(self):
            return (None, {"rate": 1})


def other_objects():
    model = small()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 8)).sum().backward()
    optimizer.step()
    return {
        "settings": Settings(rate=1),
        "history": collections.defaultdict(list, loss=[1.0]),
        "losses": History([1, 2]),
        "recent": collections.deque([1]),
        "odd": [Stage.FIT, Path("runs"), frozenset([1]), {Stage.FIT}, range(3), b"\xff", bytearray(2), Run.Nested()],
        "numpy": [np.float64(1), np.arange(3), np.random.RandomState(0), np.random.default_rng(0)],
        "options": argparse.Namespace(device=torch.device("cpu"), dtype=torch.float16, activation=nn.ReLU),
        "optimizer": optimizer.state_dict(),
        "whole": [model, optimizer],
        "best": torch.tensor(0.5),
    }


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_any_object_may_lie_beside_the_weights_in_any_protocol(protocol, is_zip):
    state = small().state_dict()
    contents = other_objects() | {"trained": state}
    torch.save(contents, "w.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_same(read("w.pth", state), state)
    result = dl_depth.shapecheck(small, weights="w.pth")
    assert result.ok and "trust it first" in repr(result)
    assert_same(printed_state(result), state)


def pickled(contents, file):
    Path(file).write_bytes(pickle.dumps(contents))


def compressed(state, file):
    torch.save(state, "plain.pth")
    with zipfile.ZipFile("plain.pth") as plain, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))


WRAPPINGS = {
    "protocol 4": lambda state, file: torch.save(state, file, pickle_protocol=4),
    "a subclass": lambda state, file: torch.save(Settings(model=Settings(state)), file),
    "a tuple": lambda state, file: torch.save((3, state), file),
    "a dataclass": lambda state, file: torch.save(Run(state), file),
    "nested": lambda state, file: torch.save({"run": {"nets": {"g": state, "d": nn.Linear(2, 2).state_dict()}}}, file),
    "a plain pickle": pickled,
    "compressed": lambda state, file: compressed({"model": state}, file),
    "safetensors": lambda state, file: save_file(prefixed(state, "module."), file),
}


@pytest.mark.parametrize("way", WRAPPINGS)
def test_the_printed_code_gives_the_saved_weights(way):
    state = small().state_dict()
    WRAPPINGS[way](state, "w.bin")
    assert_same(read("w.bin", state), state)
    assert_same(printed_state(dl_depth.shapecheck(small, weights="w.bin")), state)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_zip", [True, False])
def test_each_kind_of_tensor_is_read_as_torch_reads_it(is_zip):
    base = torch.randn(4, 6)
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.zeros(4, dtype=torch.long)
    state = {
        "view": base[1:, ::2].t(),
        "parameter": nn.Parameter(base),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 3),
        "half": base.bfloat16(),
        "complex": base.cfloat(),
        "sparse": base.relu().to_sparse(),
        "rows": base.relu().to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(base, 0.1, 2, torch.quint8),
        "by_channel": torch.quantize_per_channel(base, scales, zeros, 0, torch.qint8),
    }
    if is_zip:
        state["float8"] = base.to(torch.float8_e4m3fn)
    torch.save(state, "w.pth", _use_new_zipfile_serialization=is_zip)
    assert_same(read("w.pth", state), torch.load("w.pth", weights_only=False))


def test_the_first_format_is_a_tar():
    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            return "2" if isinstance(item, torch.Tensor) else None

    def dumps(*items):
        return b"".join(pickle.dumps(item, 2) for item in items)

    main = io.BytesIO()
    Pickler(main, 2).dump(collections.OrderedDict(weight=torch.zeros(0)))
    members = {
        "storages": dumps(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q6f", 6, *range(6)) + dumps([]),
        "tensors": dumps(1, (2, 1, None)) + struct.pack("<i4x5q", 2, 2, 3, 3, 1, 0),
        "pickle": main.getvalue(),
    }
    with tarfile.open("w.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    state = torch.load("w.pth", weights_only=False)
    assert state["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert_same(read("w.pth", state), state)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "save",
    [torch.save, pickled, lambda *given: torch.save(*given, pickle_protocol=5, _use_new_zipfile_serialization=False)],
)
def test_no_format_runs_its_code(save):
    save({"model": small().state_dict(), "trap": Trap()}, "w.pth")
    assert dl_depth.shapecheck(small, weights="w.pth").ok
    dl_depth.gradients(small, ["2x8"], weights="w.pth")
    assert not Path("ran").exists()


def in_shards(state, names, save=save_file):
    Path("shards").mkdir()
    for number, name in enumerate(names):
        save({key: state[key] for key in list(state)[number :: len(names)]}, f"shards/{name}")


@pytest.mark.parametrize(
    ("names", "save", "given"),
    [
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], save_file, ""),
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], save_file, 1),
        (["part-0-of-2.pt", "part-1-of-2.pt"], torch.save, 0),
        (["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"], torch.save, ""),
        (["encoder.safetensors", "head.safetensors"], save_file, ""),
    ],
)
def test_shards_need_no_index(names, save, given):
    state = small().state_dict()
    in_shards(state, names, save)
    torch.save(argparse.Namespace(), "shards/training_args.bin")
    result = dl_depth.shapecheck(small, weights="shards" if given == "" else f"shards/{names[given]}")
    assert result.ok
    assert_same(printed_state(result), state)


def test_a_missing_shard_is_named(refused):
    in_shards(small().state_dict(), ["model-00001-of-00003.safetensors", "model-00003-of-00003.safetensors"])
    assert "lacks model-00002-of-00003.safetensors" in refused("shapecheck", "lenet", "--weights", "shards")


def test_two_checkpoints_in_a_folder_are_not_merged(refused):
    Path("runs").mkdir()
    for name in ("best", "last"):
        save_file(small().state_dict(), f"runs/{name}.safetensors")
    assert "pass one of them" in refused("shapecheck", "lenet", "--weights", "runs")


AVERAGED = {
    "params_ema": lambda plain, averaged: {"params_ema": averaged, "params": plain},
    "ema.module": lambda plain, averaged: {"model": plain, "ema": {"module": averaged, "updates": 3}},
    "state_dict.model_ema": lambda plain, averaged: {
        "state_dict": prefixed(plain, "model.") | prefixed(averaged, "model_ema.module.")
    },
}


@pytest.mark.parametrize("key", AVERAGED)
def test_averaged_weights_are_named_and_can_be_chosen(key):
    plain, averaged = small().state_dict(), small().state_dict()
    torch.save(AVERAGED[key](plain, averaged), "w.pth")
    torch.save(averaged, "averaged.pth")
    result = dl_depth.shapecheck(small, weights="w.pth")
    assert result.ok and f"w.pth#{key}" in repr(result)
    assert_same(printed_state(result), plain)
    assert_same(printed_state(dl_depth.shapecheck(small, weights=f"w.pth#{key}")), averaged)
    chosen, alone = (dl_depth.gradients(small, ["2x8"], weights=file) for file in (f"w.pth#{key}", "averaged.pth"))
    assert chosen.layers == alone.layers
    assert f"w.pth#{key}" in repr(dl_depth.gradients(small, ["2x8"], weights="w.pth"))


def test_averaged_weights_that_are_no_state_dict_are_named():
    torch.save({"model": small().state_dict(), "ema": {"shadow_params": list(small().parameters())}}, "w.pth")
    assert "also holds ema" in repr(dl_depth.shapecheck(small, weights="w.pth"))


def test_torchs_own_averaged_model_is_unwrapped():
    averaged = torch.optim.swa_utils.AveragedModel(small())
    torch.save(averaged.state_dict(), "w.pth")
    assert_same(printed_state(dl_depth.shapecheck(small, weights="w.pth")), averaged.module.state_dict())


def test_a_part_of_a_larger_model_loads_only_if_it_is_chosen():
    whole = nn.ModuleDict({"body": small(), "head": nn.Linear(4, 2)})
    torch.save(whole.state_dict(), "w.pth")
    result = dl_depth.shapecheck(small, weights="w.pth")
    assert not result.ok and "w.pth#body" in repr(result)
    assert_same(printed_state(dl_depth.shapecheck(small, weights="w.pth#body")), whole.body.state_dict())


def test_a_wrong_choice_lists_the_right_ones(refused):
    torch.save({"params": small().state_dict(), "params_ema": small().state_dict()}, "w.pth")
    assert "under params and params_ema" in refused("shapecheck", "lenet", "--weights", "w.pth#ema")


def test_a_file_may_have_the_sign_in_its_name():
    torch.save(small().state_dict(), "run#2.pth")
    assert dl_depth.shapecheck(small, weights="run#2.pth").ok


def test_the_gate_takes_a_choice_and_no_output_replaces_its_file(cli, write):
    torch.save({"params": nn.Linear(2, 2).state_dict(), "params_ema": nn.Linear(2, 3).state_dict()}, "w.json.pth")
    saved = Path("w.json.pth").read_bytes()
    for key, code in (("params", 0), ("params_ema", 1)):
        write("dldepth.yaml", f"models:\n- model: torch.nn:Linear(2, 2)\n  input: 1x2\n  weights: w.json.pth#{key}")
        assert cli("check").code == code
    assert cli("check", "--json", "-o", "w.json.pth", "--force").code == 2
    assert Path("w.json.pth").read_bytes() == saved


def test_a_torchscript_file_is_named_with_the_way_to_its_weights():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.script(small()).save("w.pt")
        with pytest.raises(dl_depth.DlDepthError, match="is a TorchScript model") as error:
            dl_depth.shapecheck(small, weights="w.pt")
        exec(str(error.value).splitlines()[-1], {"torch": torch})
    assert dl_depth.shapecheck(small, weights="extracted.pth").ok


def test_an_exported_program_is_named_with_the_way_to_its_weights():
    torch.export.save(torch.export.export(small().eval(), (torch.zeros(2, 8),)), "w.pt2")
    with pytest.raises(dl_depth.DlDepthError, match=r"from torch\.export") as error:
        dl_depth.shapecheck(small, weights="w.pt2")
    exec(str(error.value).splitlines()[-1], {"torch": torch})
    assert dl_depth.shapecheck(small, weights="extracted.pth").ok


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("given", ["run", "run/__0_0.distcp", "run/.metadata"])
def test_a_distributed_checkpoint_is_named_with_the_way_to_join_it(given):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp.save({"model": small().state_dict()}, checkpoint_id="run")
    with pytest.raises(dl_depth.DlDepthError, match=r"(?s)run is a distributed checkpoint.*dcp_to_torch run joined"):
        dl_depth.shapecheck(small, weights=given)
    dcp_to_torch_save("run", "joined.pth")
    assert dl_depth.shapecheck(small, weights="joined.pth").ok


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda file: Path(file).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda file: Path(file).write_bytes(b"GGUF\x03\0\0\0"), "GGUF"),
        (lambda file: torch.save(small(), file), "whole pickled model"),
        (lambda file: torch.save(torch.ones(2), file), "no state dict"),
        (lambda file: torch.save(other_objects()["optimizer"], file), "optimizer"),
    ],
)
def test_a_sound_file_without_a_state_dict_is_not_called_damaged(save, cause, refused):
    save("w.pth")
    message = refused("shapecheck", "lenet", "--weights", "w.pth")
    assert cause in message and "damaged" not in message


def test_a_tensor_may_not_reach_past_its_bytes(refused):
    text = json.dumps({"weight": {"dtype": "F32", "shape": [4, 4], "data_offsets": [0, 8]}}).encode()
    Path("w.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    assert "damaged" in refused("shapecheck", "lenet", "--weights", "w.safetensors")
