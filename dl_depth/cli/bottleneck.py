"""dldepth bottleneck"""

from typing import Annotated

import typer

from dl_depth.cli import options
from dl_depth.cli.printing import Printer
from dl_depth.graph.shapes import parse_shape
from dl_depth.support.arguments import parse_args
from dl_depth.support.errors import DlDepthError


def bottleneck(
    model: options.OptionalModel = None,
    in_channels: Annotated[int | None, typer.Option(metavar="N", help="Calculator: channels in.")] = None,
    out_channels: Annotated[int | None, typer.Option(metavar="N", help="Calculator: channels out.")] = None,
    kernel: Annotated[int | None, typer.Option(metavar="N", help="Calculator: kernel size; 3 by default.")] = None,
    reduce: Annotated[
        int | None, typer.Option(metavar="N", help="Calculator: reduced width; a sweep by default.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="H[xW]", help="Calculator: feature map size, for MACs.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Calculator: count biases.")] = False,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many layers to show and price.")] = 5,
    inputs: options.Inputs = None,
    inputs_from: options.InputsFrom = None,
    args: options.Args = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    latency: Annotated[bool, typer.Option("--latency", help="Time each layer, and the rewrites.")] = False,
    threads: options.Threads = None,
    hardware: options.Hardware = None,
    decode: Annotated[bool, typer.Option("--decode", help="Rank the layers for one more token.")] = False,
    train_step: options.TrainStep = False,
    optimizer: options.Optimizer = None,
    amp: options.Amp = None,
    checkpoint: options.Checkpoint = None,
    format: options.FormatOption = None,
    json: options.Json = False,
    output: options.Output = None,
    plot: options.Plot = None,
    debug: options.Debug = False,
) -> None:
    """Where a model's cost sits; without a model, what a 1x1 reduction saves."""
    if plot and hardware is None:
        raise DlDepthError("--plot draws the roofline. Add --hardware, as in --hardware h100.")
    printer = Printer(format, json, output, plot, reads=[model or ""])
    for_a_model = (
        inputs,
        inputs_from,
        args,
        device,
        dtype,
        latency,
        threads,
        hardware,
        decode,
        train_step,
        optimizer,
        amp,
        checkpoint,
    )
    if model is not None:
        from dl_depth.api import profiling

        if bias or any(value is not None for value in (in_channels, out_channels, kernel, reduce, size)):
            raise DlDepthError(
                "Give either a model or the calculator's options, not both. A model's input is set with -i."
            )
        found = profiling.bottleneck(
            model, inputs, parse_args(args), device, inputs_from=inputs_from, top=top, dtype=dtype,
            train_step=train_step, optimizer=optimizer, amp=amp, checkpoint=checkpoint or (), latency=latency,
            threads=threads, hardware=hardware, decode=decode,
        )  # fmt: skip
        printer.show(found)
    elif in_channels is None or out_channels is None or any(for_a_model):
        raise DlDepthError(
            "Give a model, or a convolution: dldepth bottleneck --in-channels 192 --out-channels 32 --kernel 5"
        )
    else:
        import dl_depth.render.views.reduction  # noqa: F401 (the other views would slow this command)
        from dl_depth.results.reduction import reduction_table

        grid = None if size is None else parse_shape(size)
        printer.show(reduction_table(in_channels, out_channels, 3 if kernel is None else kernel, reduce, grid, bias))
