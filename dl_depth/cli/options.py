"""The options that commands share."""

import ast
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from dl_depth.errors import DlDepthError
from dl_depth.models.catalog import builtin_files

MODEL_HELP = (
    "A built-in (resnet50), a spec (net.yaml), your code (net.py:Net, package.module:build), "
    "torchvision:NAME, timm:NAME, hf:REPO or a saved report.json."
)


class Format(str, Enum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"
    html = "html"
    mermaid = "mermaid"
    dot = "dot"


class Debugging:
    """Whether errors show their traceback."""

    enabled = False


def _set_debugging(enabled: bool) -> None:
    Debugging.enabled |= enabled


def complete_model(incomplete: str) -> list[str]:
    """With no suggestion, the shell falls back on file names."""
    return [name for name in builtin_files() if name.startswith(incomplete.lower())]


Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=complete_model)]
OptionalModel = Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP, autocompletion=complete_model)]
Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help=MODEL_HELP, autocompletion=complete_model)]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", "-i", metavar="[NAME=]SHAPE[:DTYPE]", help="Once per input: 1x3x224x224, input_ids=1x128:int64."
    ),
]
InputsFrom = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:FUNCTION", help="A function that returns the inputs: a tuple, a dict of keywords, or one."
    ),
]
Args = Annotated[list[str] | None, typer.Option("--arg", metavar="KEY=VALUE", help="A constructor argument.")]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda|cuda:N", help="Run the model for real there.")]
FormatOption = Annotated[
    Format | None,
    typer.Option("--format", case_sensitive=False, help="By default a table, or what the suffix of -o says."),
]
Json = Annotated[bool, typer.Option("--json", help="The same as --format json.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the result here.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE.png|svg|pdf", help="Draw the figures here too.")]
Debug = Annotated[bool, typer.Option("--debug", callback=_set_debugging, is_eager=True, help="Show tracebacks.")]


def parse_args(texts: list[str] | None) -> dict[str, Any]:
    """
    >>> parse_args(["size=(3,3)", "bias=false", "name=gelu", "rate = 1e-3"])
    {'size': (3, 3), 'bias': False, 'name': 'gelu', 'rate': 0.001}
    """
    args = {}
    for text in texts or ():
        key, equals, value = (part.strip() for part in text.partition("="))
        key = key.replace("-", "_")
        if not equals or not key.isidentifier():
            raise DlDepthError(f"Cannot read --arg {text!r}. Write it like --arg num_classes=10.")
        try:
            args[key] = value.lower() == "true" if value.lower() in ("true", "false") else ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            args[key] = value
    return args
