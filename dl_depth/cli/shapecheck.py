"""dldepth shapecheck"""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dl_depth.cli.commands import command
from dl_depth.cli.options import complete_model, text, texts
from dl_depth.cli.printing import Printer
from dl_depth.output.document import Detail
from dl_depth.support.errors import DlDepthError

if TYPE_CHECKING:
    from dl_depth.features.shapes.result import ShapeCheck

_LOOKS_LIKE_A_SHAPE = re.compile(r"[(\[]?(N|[0-9]+)([xX×, ]+[0-9]+)+[)\]]?")
_SUBJECTS = typer.Argument(
    metavar="MODEL | SHAPE SHAPE", help="A model, or an input's shape and its branch's.", autocompletion=complete_model
)
_OPTIONS = {
    "allow": texts("PATTERN", "Accept what is meant in these modules or lines."),
    "sizes": text("224,225,256", "Repeat the check at these input sizes."),
    "layout": text("NCHW|CHW|NLC|...", "How to read two shapes."),
}


@command(_OPTIONS)
def shapecheck(
    printer: Printer,
    subjects: Annotated[list[str], _SUBJECTS],
    every: Annotated[bool, typer.Option("--all", help="Also show every fix, and the sums that fit.")] = False,
    *,
    layout: str | None,
    **plan_options: Any,
) -> None:
    """Explain every shape error with its fix, and find the mistakes that run."""
    if every and (len(subjects) == 2 or printer.format in ("json", "jsonl", "csv")):
        raise DlDepthError("--all adds a model's sums to the table. JSON and CSV always list them. Leave it out.")
    if len(subjects) == 2:
        if any(plan_options.values()):
            raise DlDepthError("Two shapes take only --layout. The other options are for a model.")
        result = _check_two_shapes(subjects[0], subjects[1], layout)
    elif len(subjects) > 2 or _LOOKS_LIKE_A_SHAPE.fullmatch(subjects[0]):
        raise DlDepthError(
            "Give one model, or two shapes, as in: dldepth shapecheck 64x56x56 128x28x28. Quote a shape with spaces."
        )
    elif layout:
        raise DlDepthError("--layout is for two shapes. A model's layers show where its channels are.")
    else:
        from dl_depth.api import shapes

        result = shapes.shapecheck(subjects[0], allow=plan_options.pop("allow") or (), **plan_options)
    printer.show(result, Detail(all=every))
    raise typer.Exit(0 if result.ok else 1)


def _check_two_shapes(input_shape: str, branch_shape: str, layout: str | None) -> "ShapeCheck":
    """Returns whether a block's input can be added to its branch, and if not, what would mend it."""
    from dl_depth.features.shapes.pairs import check_shapes
    from dl_depth.features.shapes.result import ShapeCheck

    pair = check_shapes(input_shape, branch_shape, layout)
    return ShapeCheck(ok=not pair.problems, **pair._asdict())
