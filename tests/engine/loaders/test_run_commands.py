"""`run:` MODELs: which model is taken, on which inputs, and that nothing trains or is saved."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import dl_depth
from dl_depth.engine.loaders.scripts import running
from dl_depth.engine.loaders.scripts.command import parse_command

HEAD = """
import argparse, os, sys, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
def mlp(width=8): return nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 3))
def loader(batch=16, **options):
    return DataLoader(TensorDataset(torch.randn(64, 6), torch.randint(3, (64,))), batch, **options)
"""
PARAMS = 6 * 8 + 8 + 8 * 3 + 3
MACS = 6 * 8 + 8 * 3  # for each sample
TRAINING = """
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=8)
model = mlp(parser.parse_args().width)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for x, y in loader(shuffle=True, num_workers=2, persistent_workers=True):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


@pytest.fixture
def script(write):
    return lambda body, name="train.py": write(name, HEAD + textwrap.dedent(body))


def figures(command="run:train.py", **options):
    report = dl_depth.profile(command, **options)
    return report.params.total, report.macs.total, [item.shape for item in report.inputs]


def test_the_model_and_its_batch_come_from_the_script(script):
    script(TRAINING)
    assert figures() == (PARAMS, 16 * MACS, [(16, 6)])
    assert figures("run:python -u train.py --width=2")[0] == 6 * 2 + 2 + 2 * 3 + 3
    assert not multiprocessing.active_children()


def test_a_module_runs_with_m_and_in_another_folder(script, write):
    script(TRAINING, "src/pkg/train.py")
    write("src/pkg/__init__.py", "")
    assert figures("Mine=run:cd src && -m pkg.train")[0] == PARAMS
    assert "pkg" not in sys.modules


def test_nothing_is_saved_on_the_way_out(script, program):
    script("""
        import atexit, signal
        model = mlp()
        def save(*_): torch.save(model.state_dict(), "last.pt")
        class Saver:
            def __del__(self): save()
            def __enter__(self): return self
            def __exit__(self, *_): save()
        atexit.register(save)
        sys.excepthook = save
        signal.signal(signal.SIGTERM, save)
        torch.save(model.state_dict(), "best.pt")
        os.system("echo from the shell")
        try:
            with Saver() as saver:
                model(torch.ones(2, 6))
        except BaseException:
            save()
        finally:
            save()
    """)
    Path("best.pt").write_text("precious")
    assert program("profile", "run:train.py", "--json").json["params"]["total"] == PARAMS
    assert sorted(map(str, Path().iterdir())) == ["best.pt", "train.py"]
    assert Path("best.pt").read_text() == "precious"


def test_the_process_is_as_it_was(script):
    script("""
        import logging
        os.environ["SET_BY_SCRIPT"] = "3"
        os.mkdir("work"); os.chdir("work")
        logging.basicConfig(filename="log.txt", force=True)
        torch.set_default_dtype(torch.float64)
        class Net(nn.Linear):
            def forward(self, x): return super().forward(x @ torch.ones(6, int(os.environ["SET_BY_SCRIPT"])))
        Net(3, 2)(torch.ones(4, 6))
    """)

    def state():
        call = torch.nn.Module.__call__
        return Path.cwd(), dict(os.environ), sys.argv, sys.path.copy(), sys.modules["__main__"], sys.stdin, call

    before = state()
    assert figures()[1] == 4 * (6 * 3 + 3 * 2)
    assert state() == before
    assert torch.get_default_dtype() == torch.float32


def test_a_script_runs_once_for_a_gate(script, cli):
    script('print("ran", file=open("runs.txt", "a"), flush=True)' + TRAINING)
    assert cli("check", "--init", "run:train.py").code == 0
    Path("runs.txt").unlink()
    assert cli("check").code == 0
    assert Path("runs.txt").read_text() == "ran\n"


@pytest.mark.parametrize(
    "body",
    [
        "model = torch.compile(mlp()); model(x)",
        "model = mlp(); torch.compile(lambda x: model(x).sum())(x)",
        "model = nn.DataParallel(mlp()).cuda(); model(x.to('cuda:1'))",
        "mlp().forward(x)",
        "torch.jit.script(mlp())(x)",
        "model = mlp(); nn.Flatten()(x); nn.CrossEntropyLoss(torch.ones(6))(x, x); model(input=x)",
        "import torchinfo; model = mlp(); torchinfo.summary(model, (1, 6)); model(x)",
        "import threading; model = mlp(); job = threading.Thread(target=model, args=(x,)); job.start(); job.join()",
        """
        class Net(nn.Sequential):
            def __init__(self):
                super().__init__(*mlp())
                self[0](torch.ones(1, 6))
        Net()(x)
        """,
        """
        import torch.distributed as dist
        def work(rank, size):
            dist.init_process_group("nccl", "tcp://localhost:1", rank=rank, world_size=size)
            torch.cuda.set_device(rank)
            dist.barrier()
            model = nn.SyncBatchNorm.convert_sync_batchnorm(mlp()).cuda(rank)
            nn.parallel.DistributedDataParallel(model, device_ids=[rank]).train()(x)
        torch.multiprocessing.spawn(work, (4,), nprocs=4)
        """,
        """
        encoder = nn.Linear(2, 6).requires_grad_(False)
        model = mlp()
        model(encoder(x[:, :2]))
        """,
        """
        encoder, model = nn.Linear(2, 6), mlp()
        optimizer = torch.optim.Adam(model.parameters())
        with torch.no_grad(): x = encoder(x[:, :2])
        model(x)
        """,
        """
        class Task(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = mlp()
            def loss(self, x): return self.net(x).sum()
        Task().loss(x)
        """,
    ],
)
def test_wrappers_transforms_and_frozen_encoders_are_not_the_model(script, body):
    if "torchinfo" in body:
        pytest.importorskip("torchinfo")
    script("x = torch.randn(5, 6)\n" + textwrap.dedent(body))
    assert figures() == (PARAMS, 5 * MACS, [(5, 6)])
    assert not torch.distributed.is_initialized()


def test_torchrun_gives_the_batch_of_one_rank(script, refused):
    script("""
        import torch.distributed as dist
        rank = int(os.environ["LOCAL_RANK"])
        dist.init_process_group("nccl")
        class Net(nn.Linear):
            def forward(self, x): return super().forward(x) * (dist.get_rank() + 1)
        Net(6, 3)(torch.ones(64 // dist.get_world_size(), 6))
    """)
    assert figures("run:torchrun --standalone --nproc_per_node=8 train.py")[2] == [(8, 6)]
    assert '"run:torchrun train.py"' in refused("profile", "run:train.py")


def test_collectives_in_forward_are_copies(script):
    script("""
        import torch.distributed as dist
        class Contrast(nn.Linear):
            def forward(self, x):
                features = super().forward(x)
                gathered = [torch.empty_like(features) for _ in range(dist.get_world_size())]
                dist.all_gather(gathered, features)
                dist.all_reduce(features.mean(), async_op=True).wait()
                return features @ torch.cat(gathered).T
        dist.init_process_group("nccl")
        Contrast(6, 3)(torch.ones(4, 6))
    """)
    macs = dl_depth.profile("run:torchrun --nproc-per-node 2 train.py").macs
    assert (macs.total, macs.complete) == (4 * 6 * 3 + 4 * 3 * (2 * 4), True)


@pytest.mark.parametrize("conversion", ["torch.LongTensor(ids)", "torch.from_numpy(ids).long()", "torch.tensor(ids)"])
def test_arrays_are_inputs(script, conversion):
    script(f"""
        import numpy as np
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.mix = nn.Embedding(10, 8), nn.Linear(8, 8)
            def forward(self, ids):
                assert type(ids) is np.ndarray
                x = self.table({conversion}) * torch.from_numpy(ids != 0)[..., None]
                return x + self.mix(x)
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        model(np.ones((4, 20), dtype=np.int32))
    """)
    report = dl_depth.profile("run:train.py", fit="10MB")
    assert (report.inputs[0].shape, report.macs.total, report.macs.complete) == ((4, 20), 4 * 20 * 64, True)
    assert report.depth.paths == "2" and report.train_step.largest_batch > 4
    assert figures(inputs=["ids=9x5:int32"])[1:] == (9 * 5 * 64, [(9, 5)])
    assert dl_depth.compare(["run:train.py", "b=run:train.py"]).run.outcome == "same"


def test_a_batch_that_copies_its_own_tensors_is_resized(script):
    script("""
        class Batch:
            def __init__(self, x): self.x = x
            def __deepcopy__(self, memo): return Batch(self.x.clone())
        class Net(nn.Linear):
            def forward(self, batch): return super().forward(batch.x)
        Net(6, 3)(Batch(torch.ones(4, 6)))
    """)
    assert figures(inputs=["32x6"])[1] == 32 * 6 * 3


def test_the_scripts_own_seed_for_numpy_holds(script):
    script("""
        import numpy as np
        np.random.seed(43)
        model = mlp()
        torch.optim.Adam(model.parameters())
        model(torch.ones(np.random.randint(2, 97), 6))
    """)
    assert figures()[2] == [(np.random.RandomState(43).randint(2, 97), 6)]


def test_an_average_is_no_other_model_and_no_part_takes_its_name(script, refused):
    script("""
        class Encoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = mlp()
            def forward(self, x): return self.net(x)
        model = Encoder()
        net = torch.optim.swa_utils.AveragedModel(model)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2, 6)).sum().backward()
        optimizer.step()
    """)
    assert dl_depth.profile("run:train.py").notes == []
    refused("profile", "run:train.py", "--arg", "model=net")


def test_a_head_that_another_method_runs_is_named(script):
    script("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = mlp(), nn.Linear(3, 50)
            def forward(self, x): return self.body(x)
            def scores(self, features): return self.head(features)
        model = Net()
        model.scores(model(torch.ones(2, 6)))
    """)
    (note,) = dl_depth.profile("run:train.py").notes
    assert "does not use head" in note and "goes on to scores" in note


def test_a_method_that_runs_several_parts_is_the_model(script):
    script("""
        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.actor, self.critic = nn.Linear(6, 3), nn.Linear(6, 1)
            def act(self, batch):
                x = batch.pop("state").flatten(1)
                return self.actor(x), self.critic(x)
        Agent().act({"state": torch.ones(4, 2, 3)})
    """)
    assert figures() == (21 + 7, 4 * 24, [(4, 2, 3)])
    assert dl_depth.profile("run:train.py").notes == ["This is the script's Agent.act."]


def test_a_method_that_calls_no_layer_is_the_model(script):
    script("""
        class Factors(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = nn.Parameter(torch.ones(10, 4))
            def loss(self, users): return (self.table[users] @ self.table.T).sum()
        Factors().loss(torch.arange(3)).backward()
    """)
    assert figures() == (40, 3 * 4 * 10, [(3,)])


GAN = """
    generator, critic = nn.Linear(2, 6), mlp()
    optimizers = [torch.optim.Adam(net.parameters()) for net in (generator, critic)]
    critic(torch.ones(4, 6)).sum().backward()
    critic(generator(torch.ones(4, 2))).sum().backward()
    optimizers[1].step()
"""


def test_the_output_says_how_to_take_another_model(script, cli, refused):
    script(GAN)
    text = cli("profile", "run:train.py").text
    assert "the script's Sequential. It also has generator; to take another, add --arg model=generator." in text
    assert figures(args={"model": "generator"}) == (18, 4 * 12, [(4, 2)])
    message = refused("profile", "run:train.py", "--arg", "model=genrator")
    assert "Before it called genrator" in message
    assert "It holds critic and generator" in message


def test_arguments_fill_marked_places(script, cli, refused):
    script(TRAINING)
    rows = cli("compare", "run:train.py --width {width}", "--sweep", "width=1,2,3", "--json").json["models"]
    assert [row["params"]["total"] for row in rows] == [13, 23, 33]
    assert '"run:train.py --width {width}"' in refused("profile", "run:train.py", "--arg", "width=2")


TEXT = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(50, 4), nn.Linear(4, 50)
        def forward(self, tokens, batch, scale):
            assert scale == 2 and batch["lengths"].max() == tokens.size(1)
            return F.cross_entropy(self.head(self.table(tokens)).flatten(0, 1), batch["labels"].flatten())
    tokens = torch.randint(50, (3, 7))
    Net()(tokens, {"labels": tokens.clone(), "lengths": torch.tensor([7, 5, 2])}, scale=2)
"""


def test_other_inputs_follow_the_one_that_is_replaced(script, refused):
    script(TEXT)
    assert figures(inputs="2x20")[1:] == (2 * 20 * 200, [(2, 20), (2, 20), (2,)])
    assert figures(inputs="labels=5x9")[2] == [(5, 9), (5, 9), (5,)]
    assert "3 tensors (tokens, batch.labels and batch.lengths)" in refused(
        "profile", "run:train.py", *["-i", "1x2"] * 4
    )


@pytest.mark.parametrize(
    ("optimizer", "name", "states"),
    [
        ("SGD(weights, 0.1)", "plain-sgd", 0),
        ("SGD(weights, 0.1, momentum=0.9)", "sgd", 1),
        ("RMSprop(weights)", "sgd", 1),
        ("Adam(weights)", "adamw", 2),
        ("AdamW(weights, fused=True)", "fused-adamw", 2),
        ("Adam(weights, amsgrad=True)", "amsgrad", 3),
    ],
)
def test_the_scripts_optimizer_is_the_default(script, optimizer, name, states):
    script(f"model = mlp(); weights = model.parameters(); optimizer = torch.optim.{optimizer}; model(torch.ones(4, 6))")
    step = dl_depth.profile("run:train.py", fit="rtx4090").train_step
    assert (step.settings.optimizer, step.settings.amp) == (name, None)
    assert step.memory.optimizer_bytes // (4 * PARAMS) == states


def test_the_scripts_autocast_is_the_default(script, cli):
    script("""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = mlp().to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            model(torch.ones(4, 6, device=device))
    """)

    def settings(**options):
        return dl_depth.profile("run:train.py", hardware="h100", **options).train_step.settings

    assert "From the script: bfloat16 autocast and AdamW." in cli("profile", "run:train.py", "--fit", "rtx4090").text
    assert (settings().amp, settings(amp="float16").amp, settings(amp="off").amp) == ("bfloat16", "float16", None)
    assert settings(optimizer="sgd").optimizer == "sgd"
    assert dl_depth.profile("run:train.py", hardware="h100", train_step=False).forecast.amp == "bfloat16"
    assert dl_depth.profile("run:train.py").amp is None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_large_weights_take_no_memory(script):
    script("""
        import copy
        model = nn.Sequential(*(nn.Linear(2**15, 2**15, bias=False) for _ in range(16)))
        model.apply(lambda part: isinstance(part, nn.Linear) and nn.init.normal_(part.weight))
        average = copy.deepcopy(model.cuda()).requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(2, 2**15))
    """)
    code = "import dl_depth; report = dl_depth.profile('run:train.py', train_step=True, lora=2); "
    # `ru_maxrss` would start at the peak of the process that runs the tests.
    code += "print(report.params.total, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    params, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert params == 16 * 2**30 + 15 * 4 * 2**15  # the head gets no adapter
    assert kilobytes < 2 * 2**20  # of 64 GiB


def test_skipped_weights_get_their_values_for_a_real_run(script, monkeypatch):
    monkeypatch.setattr("dl_depth.engine.loaders.scripts.weights._DRAWN_FOR_REAL", 0)
    script("""
        class Net(nn.Linear):
            def forward(self, x):
                assert 0.9 < float(self.weight.std()) < 1.1
                return super().forward(x)
        model = Net(1024, 1024)
        nn.init.normal_(model.weight)
        model(torch.ones(2, 1024))
    """)
    assert figures()[1] == figures(device="cpu")[1] == 2 * 2**20


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("print('one'); print('all done')", ["train.py ended", "Its last lines: one all done"]),
        ("argparse.ArgumentParser().error('--data is required')", ["exited with status 2", "--data is required"]),
        ("open('data/train.bin')", ["failed at train.py:8: FileNotFoundError", "made-up samples"]),
        ("input('Go on? ')", ["waited for input at train.py:8", "Go on?"]),
        ("import shutil; shutil.rmtree('runs')", ["went to overwrite or delete runs at train.py:8"]),
        ("import subprocess; subprocess.run([sys.executable, 'other.py'])", ["went to start", "other.py"]),
        ("os.system('bash job.sh')", ["went to start `bash job.sh`"]),
        ("w = torch.ones(1, requires_grad=True); w.sum().backward(); open('new', 'w')", ["began to train"]),
        (
            """
            process = torch.multiprocessing.get_context("spawn").Process(target=lambda: mlp()(torch.ones(6)))
            process.start(); process.join()
            """,
            ["started another process", "Name the model itself"],
        ),
    ],
)
def test_a_script_that_calls_no_model_gets_a_message(script, write, refused, body, words):
    script(body)
    write("runs/old.txt", "precious")
    message = refused("profile", "run:train.py")
    assert all(word in message for word in words), message
    assert sorted(map(str, Path().iterdir())) == ["runs", "train.py"]


def test_a_script_that_waits_is_stopped_for_good(script, refused, monkeypatch):
    monkeypatch.setattr(running, "IDLE_SECONDS", 0)
    monkeypatch.setattr(sys, "gate", threading.Event(), raising=False)
    script("print('waiting for a peer')\nsys.gate.wait()\nopen('late.txt', 'w')")
    assert "train.py waited at train.py:9, and was stopped" in refused("profile", "run:train.py")
    sys.gate.set()
    threading.Event().wait(0.2)
    assert not Path("late.txt").exists()


def test_a_model_that_is_called_during_an_import_can_be_taken_twice(script, write):
    script("mlp()(torch.ones(2, 6))", "work.py")
    write("train.py", "import work")
    assert figures() == figures() == (PARAMS, 2 * MACS, [(2, 6)])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run:", "needs a script or a module"),
        ("run:trian.py", "Did you mean train.py?"),
        ("run:train.py > log.txt", "no shell for the >"),
        ("run:train.py --name 'a", "Check its quotes"),
        ("run:bash train.sh", "no shell script"),
    ],
)
def test_a_wrong_command_is_refused(script, refused, command, words):
    script(TRAINING)
    assert words in refused("profile", command)


def test_a_command_keeps_its_own_brackets_and_suffixes(script):
    script("assert sys.argv[1:] == ['lr=(1)', 'a@1x2', 'big.json']; mlp()(torch.ones(1, 6))")
    assert figures("run:train.py lr=(1) a@1x2 \\\n big.json")[0] == PARAMS
    assert parse_command("accelerate launch --mixed_precision bf16 a.py -x").arguments == ("-x",)


VARYING = """
    model = nn.Sequential(nn.Embedding(50, 4), nn.ReLU(), nn.Linear(4, 3))
    model(torch.tensor([list(map(int, open("data/batch.txt").read().split()))]))
"""


def test_a_verdict_does_not_depend_on_the_first_batch(script, write, cli):
    script(VARYING)
    write("data/batch.txt", "1 2 3")
    assert cli("check", "--init", "run:train.py", "--config", "ci/dldepth.yaml").code == 0
    for batch in ("7 8 9", "4 4 4 4 4 4"):
        write("data/batch.txt", batch)
        (result,) = cli("check", "--config", "ci/dldepth.yaml", "--json").json["models"]
        assert (result["ok"], result["run"]["outcome"]) == (True, "same")
    script(VARYING.replace("ReLU", "Tanh"))
    assert cli("check", "--config", "ci/dldepth.yaml").code == 1


def test_another_revision_finds_the_data_that_git_ignores(script, write, cli):
    script(VARYING)
    write("data/batch.txt", "1 2 3")
    write(".gitignore", "data")
    write("dldepth.yaml", "models:\n- model: run:train.py\n  fail_on: silent_change")
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *command.split()], check=True)
    script(VARYING.replace("ReLU", "Tanh"))
    assert cli("check", "--base", "HEAD").code == 1
    assert Path("data/batch.txt").exists()


@pytest.mark.parametrize("command", ["shapecheck", "bottleneck", "gradients"])
def test_every_command_takes_a_script(script, cli, command):
    script(TRAINING)
    assert cli(command, "run:train.py", "--json").json["model"] == "run:train.py"


def test_lightning_gives_its_training_step_and_its_precision(script):
    pytest.importorskip("lightning")
    script("""
        import lightning as L
        class Coder(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.encoder, self.decoder = nn.Linear(6, 2), nn.Linear(2, 6)
            def training_step(self, batch, index):
                loss = F.mse_loss(self.decoder(self.encoder(batch[0])), batch[0])
                self.log("loss", loss)
                return loss
            def validation_step(self, batch, index): self.encoder(batch[0])
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        saver = L.pytorch.callbacks.ModelCheckpoint("saved", save_last=True, save_on_exception=True)
        trainer = L.Trainer(accelerator="gpu", devices=4, strategy="ddp", precision="16-mixed", callbacks=saver)
        trainer.fit(Coder(), loader(num_workers=2), loader(32))
    """)
    report = dl_depth.profile("run:train.py", hardware="h100")
    assert (report.params.total, report.macs.total) == (14 + 18, 16 * 24)
    assert (report.train_step.settings.optimizer, report.train_step.settings.amp) == ("sgd", "float16")
    assert dl_depth.compare(["run:train.py", "b=run:train.py"]).to_dict()["run"]["outcome"] == "same"
    assert not list(Path().rglob("*.ckpt"))


def test_lightning_takes_any_callbacks_and_passes_over_a_baseline(script):
    pytest.importorskip("lightning")
    script("""
        import collections, lightning as L
        class Net(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = mlp()
            def setup(self, stage):
                with torch.inference_mode(): mlp()(torch.ones(99, 6))
            def training_step(self, batch, index): return self.net(batch[0]).sum()
            def configure_optimizers(self): return torch.optim.Adam(self.parameters())
        L.Trainer(callbacks=collections.deque([L.pytorch.callbacks.ModelSummary()])).fit(Net(), loader())
    """)
    assert figures()[:2] == (PARAMS, 16 * MACS)


@pytest.mark.parametrize("file", ["train.py", "data.txt"])
def test_the_output_replaces_nothing_that_the_script_reads(script, write, refused, file):
    write("data.txt", "6")
    script("mlp()(torch.ones(2, int(open('data.txt').read())))")
    before = Path(file).read_text()
    assert "this command reads" in refused("profile", "run:train.py --lr 1", "-o", file, "--format", "json", "--force")
    assert Path(file).read_text() == before


def test_the_trainer_of_transformers_gives_its_batch_and_its_precision(script):
    pytest.importorskip("accelerate")
    script("""
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=4, n_layer=1, n_head=1))
        rows = [{"input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, 3, 4, 5]}] * 9
        settings = TrainingArguments("out", per_device_train_batch_size=3, bf16=True, tf32=True, push_to_hub=True)
        Trainer(model, settings, train_dataset=rows).train()
    """)
    report = dl_depth.profile("run:train.py", fit="rtx4090")
    assert report.params.total == 20 * 4 + 8 * 4 + 12 * 4 * 4 + 13 * 4 + 2 * 4
    assert (report.inputs[0].shape, report.train_step.settings.amp) == ((3, 5), "bfloat16")


def test_hydra_takes_its_overrides_in_each_run(script, write):
    pytest.importorskip("hydra")
    write("conf/config.yaml", "width: ${twice:4}")
    script("""
        import hydra, omegaconf
        omegaconf.OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
        @hydra.main(version_base="1.1", config_path="conf", config_name="config")
        def main(config): mlp(config.width)(torch.ones(1, 6))
        main()
    """)
    assert (figures()[0], figures("run:train.py width=1")[0]) == (PARAMS, 13)


GRAPH = """
class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 7)

    def forward(self, x, edges):
        return torch.mm(edges, self.linear(x))

Graph()(torch.randn(16, 5), torch.eye(16){})
"""


def test_a_square_input_follows_on_both_axes(script):
    script(GRAPH.format(""))
    assert dl_depth.profile("run:train.py", ["32x5"]).macs.total == 32 * 5 * 7 + 32 * 32 * 7


def test_a_sparse_input_is_not_resized(script, refused):
    script(GRAPH.format(".to_sparse()"))
    assert "edges, which is sparse" in refused("profile", "run:train.py", "-i", "32x5")


def test_a_model_gets_no_fix_for_a_shape_that_was_guessed(script, refused):
    script(GRAPH.format("").replace("torch.eye(16)", "torch.ones(3, 16)"))
    assert "The shape of edges was not given" in refused("profile", "run:train.py", "-i", "32x5")


@pytest.mark.parametrize("layout", ["", ".to_sparse()"])
def test_a_whole_graph_gets_a_verdict_and_no_largest_batch(script, cli, layout):
    script(GRAPH.format(layout))
    outcome = cli("profile", "run:train.py", "--fit", "rtx4090")
    assert "yes: a step on 16x5" in outcome.out and "Largest" not in outcome.out


def test_an_optimizer_of_master_copies_trains_the_model(script):
    script("""
        model = mlp()
        master = nn.Parameter(torch.cat([weight.detach().flatten() for weight in model.parameters()]))
        optimizer = torch.optim.SGD([master], 0.1)
        model(torch.ones(4, 6)).sum().backward()
    """)
    report = dl_depth.profile("run:train.py", train_step=True)
    assert (report.macs.total, report.train_step.settings.optimizer) == (4 * MACS, "plain-sgd")


def test_a_model_that_runs_in_workers_ends_them_all(script, refused):
    script("""
        import itertools, multiprocessing, time
        def evaluate():
            twin = mlp()
            for step in itertools.count():
                twin(torch.ones(2, 6))
                torch.save(twin.state_dict(), "best.pt")
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        workers = [multiprocessing.Process(target=work) for work in (evaluate, lambda: time.sleep(600))]
        for worker in workers: worker.start()
        for worker in workers: worker.join()
    """)
    assert "another process" in refused("profile", "run:train.py")
    assert not Path("best.pt").exists() and not multiprocessing.active_children()


def test_a_verdict_on_one_turn_of_a_recurrence_says_so(script, cli):
    script("nn.GRU(4, 5)(torch.ones(1, 8, 4), torch.zeros(1, 8, 5))")
    assert "pass on a state" in " ".join(cli("profile", "run:train.py", "--fit", "rtx4090").out.split())


@pytest.mark.parametrize(
    ("term", "found"), [("self.tables[0]", []), ("torch.ones(3, device='cpu')", []), ("torch.ones(3)", ["device"])]
)
def test_a_tensor_that_the_script_has_placed_is_not_left_on_the_cpu(script, term, found):
    script(f"""
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x) + {term}
        model = Net(6, 3).cuda()
        model.tables = [torch.ones(3).cuda()]
        model(torch.ones(4, 6).cuda())
    """)
    assert [mistake.kind for mistake in dl_depth.shapecheck("run:train.py").mistakes] == found


@pytest.mark.skipif(sys.platform != "linux", reason="it calls glibc")
def test_the_clean_up_of_a_compiled_library_does_not_run_beside_the_stopped_script(script):
    script("import ctypes; libc = ctypes.CDLL(None); libc.on_exit(libc.abort, None)" + TRAINING)
    command = [str(Path(sys.executable).with_name("dldepth")), "profile", "run:train.py"]
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_a_method_that_the_call_has_run_is_no_further_work(script):
    script("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = mlp(), nn.Linear(3, 1)
            def forward(self, x): return self._features(x)
            def _features(self, x): return self.encode(x)
            def encode(self, x): return self.body(x)
            def scores(self, features): return self.head(features)
        Net()(torch.randn(4, 6))
    """)
    (note,) = [note for note in dl_depth.profile("run:train.py").notes if "part of the work" in note]
    assert "goes on to scores," in note


def test_weights_that_only_the_scripts_loss_uses_are_said_to_be_left_out(script):
    script("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.decoder = mlp(), nn.Linear(3, 1000)
            def forward(self, x): return self.body(x)
        model = Net()
        F.linear(model(torch.randn(4, 6)), model.decoder.weight).sum().backward()
    """)
    assert "The script's own loss was not run." in dl_depth.profile("run:train.py", train_step=True).notes[0]
    script(TRAINING)
    assert "own loss" not in " ".join(dl_depth.profile("run:train.py", train_step=True).notes)


def test_a_progress_bar_is_ended_before_anything_else_is_printed(script, capsys):
    script("print('0%', end='')" + TRAINING)
    figures()
    assert capsys.readouterr().err == "0%\n"


def test_a_summary_of_the_scripts_own_is_passed_over(script):
    script("""
        def print_summary(model):
            hook = model[0].register_forward_hook(lambda *_: None)
            model(torch.zeros(1, 6))
            hook.remove()
        model = mlp()
        print_summary(model)
        model(torch.randn(16, 6))
    """)
    assert figures()[2] == [(16, 6)]


@pytest.mark.parametrize("imports_it", [False, True])
def test_a_copy_of_the_sources_is_diverted_unless_it_is_imported(script, write, imports_it):
    write("copied.py", "WIDTH = 2")
    write("settings.py", "WIDTH = 8")
    script(f"import shutil; shutil.copy('settings.py', 'copied.py')\n{'import copied' * imports_it}" + TRAINING)
    if imports_it:
        with pytest.raises(dl_depth.DlDepthError, match=r"copied\.py and import it"):
            figures()
    else:
        assert figures()[0] == PARAMS
    assert Path("copied.py").read_text() == "WIDTH = 2"


SCRATCH = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.scratch = torch.full((16, 6), float(os.environ["LEFTOVER"]))
    def forward(self, ids): return super().forward(self.scratch.zero_().scatter_(1, ids[:, None], 1))
Net()(torch.randint(6, (16,)))
"""


def test_what_scratch_memory_held_before_it_was_filled_is_no_change(script, cli, monkeypatch):
    script(SCRATCH)
    monkeypatch.setenv("LEFTOVER", "7e26")
    assert cli("check", "--init", "run:train.py").code == 0
    monkeypatch.setenv("LEFTOVER", "3")
    assert cli("check").code == 0


def test_a_model_of_one_batch_size_is_judged_on_that(script, monkeypatch):
    script(SCRATCH.replace("self.scratch.zero_()", "self.scratch.zero_().view(len(ids), 6)"))
    monkeypatch.setenv("LEFTOVER", "0")
    step = dl_depth.profile("run:train.py", fit="1GB").train_step
    assert (step.fit.given.fits, step.largest_batch) == (True, None)


def test_starting_a_gate_runs_the_script_once(script, cli):
    script("os.mkdir('logs')" + TRAINING)
    assert cli("check", "--init", "run:train.py").code == 0
