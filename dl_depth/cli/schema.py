"""dldepth schema"""

import json
from typing import Annotated

import typer

from dl_depth.cli import options
from dl_depth.cli.printing import Printer


def schema(
    name: Annotated[str, typer.Argument(metavar="report|config|spec|training")],
    output: options.Output = None,
    debug: options.Debug = False,
) -> None:
    """Print the JSON Schema of a file format."""
    from dl_depth.api.schemas import schema_of

    Printer(None, True, output).write(json.dumps(schema_of(name), indent=2) + "\n")
