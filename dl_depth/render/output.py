"""The one way from a result to text."""

import importlib
from typing import TYPE_CHECKING

from dl_depth.errors import DlDepthError
from dl_depth.render.document import Detail, Document
from dl_depth.result import Result

if TYPE_CHECKING:
    from dl_depth.render.terminal import Screen

# Views are imported when used, since start-up time is most of what a command takes.
_VIEWS = {
    "Report": "profile",
    "Catalog": "catalog",
    "ShapeCheck": "shapecheck",
    "ReductionTable": "reduction",
    "Bottlenecks": "bottlenecks",
    "Comparison": "compare",
    "CheckResult": "check",
    "Gradients": "gradients",
    "TrainingResults": "training",
}


def document_of(result: Result, detail: Detail | None = None) -> Document:
    view = importlib.import_module(f"dl_depth.render.views.{_VIEWS[type(result).__name__]}")
    document: Document = view.document(result, detail or Detail())
    return document


def render(result: Result, format: str, detail: Detail | None = None, screen: "Screen | None" = None) -> str:
    if format == "json":
        return result.to_json()
    if format in ("mermaid", "dot"):
        from dl_depth.render.diagram import text
        from dl_depth.report import Report

        if not isinstance(result, Report):
            raise DlDepthError(f"Only `dldepth profile` writes {format}. Choose another format.")
        return (text.to_dot if format == "dot" else text.to_mermaid)(result, (detail or Detail()).depth)
    document = document_of(result, detail)
    if format == "table":
        from dl_depth.render.terminal import Screen, to_terminal

        return to_terminal(document, screen or Screen())
    if format == "html":
        from dl_depth.render.page import to_html

        return to_html(document)
    from dl_depth.render import text_formats

    return {"csv": text_formats.to_csv, "markdown": text_formats.to_markdown, "latex": text_formats.to_latex}[format](
        document
    )


def for_notebook(result: Result) -> str:
    """In a frame of its own, so that the page's styles and the notebook's stay apart."""
    from html import escape

    return f'<iframe srcdoc="{escape(render(result, "html"))}" style="width: 100%; height: 720px; border: 0"></iframe>'
