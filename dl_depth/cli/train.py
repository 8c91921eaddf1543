"""dldepth train"""

import gc
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from dl_depth.cli import options
from dl_depth.cli.commands import command
from dl_depth.cli.options import number, switch, text
from dl_depth.cli.printing import Printer, progress_bar, tell
from dl_depth.features.profile.protocol import OUT, SEEDS, Protocol

_OPTIONS = {
    "epochs": number(),
    "size": number("Image size; each model's own by default."),
    "limit": number("Use at most N images of each split."),
    "batch_size": number(),
    "lr": text("RATE", "SGD's first learning rate.", kind=float),
    "lr_step": number("Epochs between drops of the rate."),
    "lr_factor": text("X", "What each drop multiplies it by.", kind=float),
    "momentum": text("X", kind=float),
    "weight_decay": text("X", kind=float),
    "init": text("he|own", "He's initialisation, or the model's own."),
    "crop_padding": number("Pixels of padding for random crops."),
    "flip": switch("--flip/--no-flip", "Random horizontal flips."),
    "probes": switch("--probes/--no-probes", "Measure gradients after each epoch."),
    "workers": number("Processes that load images.", min=0, max=256),
    "device": text("cpu|cuda|cuda:N", "CUDA if there is one."),
}


@command(_OPTIONS, Protocol, plots=True)
def train(
    printer: Printer,
    models: options.ModelArguments,
    data: Annotated[str, typer.Option(metavar="DIR|cifar10", help="A folder with train/ and test/, or CIFAR-10.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For checkpoints and results.json.")] = Path(OUT),
    seeds: Annotated[int, typer.Option(metavar="N", help="Runs of each model.")] = SEEDS,
    **settings: Any,
) -> None:
    """Train models by the paper's protocol, and compare them. It resumes where it was stopped."""
    from dl_depth.api import experiments

    gc.set_threshold(10_000)  # a long run must free its cycles, which may hold tensors
    printer.protect_files([out / "results.json"], "holds the results of training")
    settings["init"] = settings["init"].strip().lower()
    with progress_bar() as progress:
        results = experiments.train(models, data, out=out, seeds=seeds, progress=progress, log=tell, **settings)
    is_first_rank = os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
    if is_first_rank:  # under torchrun, every rank has the results
        printer.show(results)
