"""dldepth profile"""

import sys
from typing import Annotated, Any

import typer

from dl_depth.cli import github, options
from dl_depth.cli.commands import command
from dl_depth.cli.printing import DIAGRAMS, Printer, screen_of
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.loaders.specs.catalog import is_spec
from dl_depth.output.document import Detail
from dl_depth.support.errors import DlDepthError


@command(plots=True)
def profile(
    printer: Printer,
    model: options.Model,
    layers: Annotated[bool, typer.Option("--layers", help="Show every layer.")] = False,
    depth: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show modules N levels down.")] = None,
    **plan: Any,
) -> None:
    """Parameters, MACs, depth, receptive field, memory and shapes."""
    from dl_depth.api import profiling
    from dl_depth.features.profile.report import BrokenModel

    if depth and (layers or printer.format == "json"):
        raise DlDepthError("--depth folds the layers, and --layers and JSON list them all. Keep one.")
    drawn = ("inputs", "inputs_from", "args", "device", "dtype", "fail_on")
    unseen = [name for name, value in (plan | {"layers": layers}).items() if value and name not in drawn]
    if unseen and printer.format in DIAGRAMS:
        raise DlDepthError(f"A diagram has no place for --{unseen[0].replace('_', '-')}. Choose another format.")
    try:
        report = profiling.profile(model, **plan)
    except BrokenModel as broken:
        from dl_depth.features.profile.views.report import until_failure
        from dl_depth.output.formats.terminal import to_terminal

        lines = [str(broken)]
        if (plan["inputs"] or "@" in model) and is_spec(model.partition("@")[0]):
            lines += [f"To build the spec for this input, add --arg input={show_shape(broken.report.inputs[0].shape)}."]
        if printer.format in ("html", *DIAGRAMS):
            printer.show(broken.report, Detail(layers, depth))  # the picture marks where it breaks
        elif (ran := until_failure(broken.report)).blocks:
            lines += ["", to_terminal(ran, screen_of(sys.stderr)._replace(colour=False)).rstrip()]
        raise DlDepthError("\n".join(lines)) from broken
    printer.show(report, Detail(layers, depth))
    if plan["fail_on"]:
        broken_limits = report.violations or []
        printer.tell_hidden(violation.message for violation in broken_limits)
        github.report(report, github.for_violations(broken_limits, []))
        raise typer.Exit(1 if broken_limits else 0)
