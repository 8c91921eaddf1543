"""dldepth gradients"""

from pathlib import Path
from typing import Any

from dl_depth.cli import options
from dl_depth.cli.commands import command
from dl_depth.cli.options import number, switch, text
from dl_depth.cli.printing import Printer, progress_bar
from dl_depth.features.gradients.options import GradientOptions
from dl_depth.output.document import Detail

_OPTIONS = {
    "batch": number("Batch size; 8 in place of 1.", min=1, max=2**20),
    "data": text("DIR|cifar10", "Real images and labels."),
    "init": text("own|he", "The model's own initialisation, or He's."),
    "weights": text("FILE", "A checkpoint. FILE#KEY chooses a state dict in it.", kind=Path),
    "eval_mode": switch("--eval", "Measure in eval mode."),
    "seed": number("For weights, inputs and paths.", min=0, max=2**32 - 1),
    "max_paths": number("The budget; up to it, the depth is exact.", min=1),
    "layers": switch("--layers", "Show every layer."),
}


@command(_OPTIONS, GradientOptions, plots=True)
def gradients(printer: Printer, model: options.ModelArgument, *, eval_mode: bool, layers: bool, **given: Any) -> None:
    """Gradient norms by layer, and the gradient-weighted depth."""
    from dl_depth.api import experiments

    with progress_bar() as progress:
        result = experiments.gradients(model, training=not eval_mode, progress=progress, **given)
    printer.show(result, Detail(layers))
