"""dldepth models"""

from typing import Annotated

import typer

from dl_depth.cli import options
from dl_depth.cli.printing import Printer, choose_format
from dl_depth.engine.loaders.specs import catalog
from dl_depth.features.catalog.listing import list_builtins
from dl_depth.support.errors import DlDepthError


def models(
    name: Annotated[
        str | None, typer.Argument(help="Print this model's spec.", autocompletion=options.complete_model)
    ] = None,
    format: options.FormatOption = None,
    json: options.Json = False,
    output: options.Output = None,
    force: options.Force = False,
    debug: options.Debug = False,
) -> None:
    """List the built-in models, or print one's spec."""
    if name is None:
        Printer(choose_format(format, json, output), output, force=force).show(list_builtins())
    elif json or format or (output and output.suffix.lower() not in ("", *catalog.SPEC_SUFFIXES)):
        raise DlDepthError("A spec is printed as YAML. Leave the format out, and name its file NAME.yaml.")
    else:
        Printer("yaml", output, force=force).write(catalog.find_builtin(name).read_text(encoding="utf-8"))
