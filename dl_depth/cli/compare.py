"""dldepth compare"""

from typing import Annotated

import typer

from dl_depth.cli import github, options
from dl_depth.cli.printing import Printer, progress_bar, tell
from dl_depth.support.arguments import parse_args
from dl_depth.support.references import parse_reference


def compare(
    models: options.Models,
    inputs: options.Inputs = None,
    inputs_from: options.InputsFrom = None,
    args: options.Args = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    fail_on: options.FailOn = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="METRIC:LIMIT", help="Show only the models within this.")
    ] = None,
    sort: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Order the models by this, or by accuracy or name.")
    ] = None,
    gradients: Annotated[bool, typer.Option("--gradients", help="Measure each model's gradients too.")] = False,
    latency: Annotated[bool, typer.Option("--latency", help="Time the models, in turns.")] = False,
    threads: options.Threads = None,
    hardware: options.Hardware = None,
    decode: Annotated[bool, typer.Option("--decode", help="Add the cost of one more token.")] = False,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="A row for each value of an argument, or of a symbol in -i."),
    ] = None,
    columns: Annotated[str | None, typer.Option(metavar="METRIC,...", help="The table's columns.")] = None,
    train_step: options.TrainStep = False,
    optimizer: options.Optimizer = None,
    amp: options.Amp = None,
    checkpoint: options.Checkpoint = None,
    shards: options.Shards = None,
    format: options.FormatOption = None,
    json: options.Json = False,
    output: options.Output = None,
    plot: options.Plot = None,
    debug: options.Debug = False,
) -> None:
    """Models side by side; with two, what changed and whether it is allowed."""
    from dl_depth.api import comparing
    from dl_depth.loaders.sweeps import parse_sweep

    printer = Printer(format, json, output, plot, reads=[parse_reference(model).model for model in models])
    with progress_bar() as progress:
        result = comparing.compare(
            models, inputs, parse_args(args), device, inputs_from=inputs_from, fail_on=fail_on or (), keep=keep or (),
            sort=sort, gradients=gradients, progress=progress, dtype=dtype, train_step=train_step,
            optimizer=optimizer, amp=amp, checkpoint=checkpoint or (), shards=shards, latency=latency, decode=decode,
            threads=threads, hardware=hardware,
            sweep=parse_sweep(sweep or ()), columns=[name for name in (columns or "").split(",") if name.strip()],
        )  # fmt: skip
    printer.show(result)
    printer.tell_hidden(violation.message for violation in result.violations)
    if fail_on:
        github.report(result, github.for_violations(result.violations, result.changes))
    # In a screening, candidates that cannot be built are expected.
    if result.failures and (fail_on or not keep):
        for failure in result.failures:
            tell(f"Error: {failure.error}")
        raise typer.Exit(2)
    printer.tell_hidden(f"Skipped {failure.model}: {failure.error}" for failure in result.failures)
    raise typer.Exit(1 if result.violations else 0)
