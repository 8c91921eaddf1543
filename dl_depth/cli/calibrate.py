"""dldepth calibrate"""

from pathlib import Path
from typing import Annotated

import typer

from dl_depth.cli import options
from dl_depth.cli.printing import Printer, progress_bar, tell
from dl_depth.support.errors import DlDepthError


def calibrate(
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="NAME.yaml", help="Write it here.")] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda|cuda:N", help="By default a GPU, if there is one.")
    ] = None,
    threads: Annotated[int | None, typer.Option(metavar="N", help="CPU threads.")] = None,
    force: options.Force = False,
    debug: options.Debug = False,
) -> None:
    """Time kernels on this machine, for --hardware NAME.yaml anywhere."""
    from dl_depth.api import experiments
    from dl_depth.features.hardware.cards import is_calibration

    if output is None or not is_calibration(str(output)):
        raise DlDepthError("Name a YAML file for the result, as in: dldepth calibrate -o orin.yaml")
    if not output.parent.is_dir():
        raise DlDepthError(f"There is no folder {output.parent}. Make it, or choose another name.")
    printer = Printer("yaml", output, force=force)
    with progress_bar() as progress:
        printer.write(experiments.calibrate(output.stem, device, threads=threads, progress=progress))
    tell(f"Wrote {output}. Use it from any machine, as in: dldepth profile resnet50 --hardware {output}")
